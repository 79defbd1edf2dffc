"""Find a kernel's parameters in a source that a compiler has accepted. Anything that is not plain C is skipped."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from fuseline.backends.raw import Parameter
from fuseline.errors import CompileError
from fuseline.kernels.raw.c_types import bfloat16
from fuseline.kernels.raw.declarations import Declarations, Function, declared
from fuseline.kernels.raw.layouts import Declared, Type
from fuseline.kernels.raw.tokens import Token, Unreadable

_CHANGE_LAYOUT = ("packed", "vector_size", "ext_vector_type", "mode", "aligned")
_PIXELS = {"f": ("f4", "f2"), "i": ("i1", "i2", "i4"), "ui": ("u1", "u2", "u4")}  # by the ending of read_image


def only_kernel(name: str, kernels: Sequence[Function]) -> Function:
    found = [kernel for kernel in kernels if kernel.name.text == name]
    if len(found) > 1:
        raise CompileError(f"the source has {len(found)} kernels named {name!r}; give each a name of its own")
    if not found:
        raise missing_kernel(name, [kernel.name.text for kernel in kernels])
    return found[0]


def missing_kernel(name: str, others: Sequence[str]) -> CompileError:
    return CompileError(f"the source has no kernel named {name!r}; its kernels are: {', '.join(others) or 'none'}")


class _Reader(Declarations):
    def unknown_type(self) -> Type:
        name = self.name().text
        while self.accept("::"):
            name = self.name().text
        depth = self.accept("<") + 0
        known = None if depth else self.names.get(name)
        while depth > 0:
            depth += {"<": 1, ">": -1, ">>": -2}.get(self.skip()[0].text, 0)
        if name in ("__nv_bfloat16", "nv_bfloat16"):
            return bfloat16()
        return known if isinstance(known, Type) else Type("opaque", name=name)

    def unknown_attribute(self, name: Token) -> None:
        if name.text.strip("_") in _CHANGE_LAYOUT:
            super().unknown_attribute(name)

    def default_argument(self) -> None:
        while self.peek().text not in (",", ")"):
            self.skip()

    def _bind(self, name: str, meaning: object) -> None:
        """Namespaces are not told apart, so a name that has two meanings has none."""
        self.names[name] = meaning if self.names.maps[0].get(name, meaning) == meaning else Type("opaque", name=name)

    def defined(self, type: Type) -> Type:
        return Type("opaque", name=type.name) if type.name and f"{type.kind} {type.name}" in self.names else type

    def _declaration(self) -> Function | None:
        if self.peek().text == "template":
            raise Unreadable(self.peek(), "a template cannot be launched; call it from a kernel that is not one")
        if self.accept("using"):
            alias = self.name().text
            self.expect("=")
            self._bind(alias, self.declarator(self.specifiers())[1])
            return None
        given = self.specifiers()
        for _ in self.items(";"):
            name, type = self.declarator(given)
            if self.accept("("):
                return self.function(name, given, type)
            if "typedef" in given.words:
                self._bind(name.text, type)
            elif type.is_integer and self.accept("="):
                self._bind(name.text, self.constant())
        return None

    def _enters_block(self) -> bool:
        if not (self.accept("namespace") or self.accept("inline", "namespace")):
            return self.accept("extern", '"C"', "{")
        while self.take().text not in ("{", ";"):
            pass
        return True

    def _pass_over(self) -> list[str]:
        start = self.at
        while self.peek().text and self.skip()[-1].text not in (";", "}"):
            pass
        return [token.text for token in self.tokens[start : self.at]]

    def kernels(self, wanted: str) -> list[Function]:
        found, refusal = [], None
        while self.peek().text:
            start = self.at
            if self.accept("}") or self.accept(";") or self._enters_block():
                continue
            try:
                if (function := self._declaration()) and function.body and "kernel" in function.specifiers.words:
                    found.append(function)
            except Unreadable as error:
                self.at = start
                head = " ".join(self._pass_over()).partition("{")[0].split()
                if wanted in head and any(self.words.get(text) == "kernel" for text in head):
                    refusal = error
        if refusal and wanted not in [function.name.text for function in found]:
            raise refusal
        return found


def _with_pixels(image: Parameter, body: Sequence[str]) -> Parameter:
    """The function that reads or writes an image says what its pixels must be."""
    calls = [text for text, after in zip(body, body[2:], strict=False) if after == image.name]
    endings = {text.partition("_image")[2] for text in calls if text.startswith(("read_image", "write_image"))}
    return replace(image, dtypes=tuple(np.dtype(code) for end in sorted(endings) for code in _PIXELS.get(end, ())))


def read_c(tokens: Sequence[Token], name: str, language: str) -> Declared:
    reader = _Reader([token for token in tokens if token.text[0] != "#"], language)
    kernel = only_kernel(name, reader.kernels(name))
    found, reader.at = declared(kernel), kernel.body or 0
    packing = next((token for token in tokens if token.text.startswith("#pragma pack")), None)
    if packing and any(type.kind == "struct" for _, type in kernel.parameters):
        raise Unreadable(packing, "a struct cannot be passed by value under #pragma pack")
    body = [token.text for token in reader.skip()]
    parameters = [_with_pixels(p, body) if p.kind == "image" else p for p in found.parameters]
    return found._replace(parameters=parameters, extern_shared=("extern", "__shared__") in pairwise(body))
