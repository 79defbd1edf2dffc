"""Collect the translated text, and spell types in the target language.

A vector becomes a struct with the layout that the source's language gives it. An address space is printed as a
placeholder and filled in at the end, since a pointer may be declared before anything says where it points.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from fuseline.kernels.raw import limits
from fuseline.kernels.raw.layouts import Space, Type
from fuseline.kernels.raw.limits import Meter
from fuseline.kernels.raw.tokens import Token, Unreadable

_NUMBERS = {"b1": "bool", "i2": "short", "i4": "int", "f4": "float", "f8": "double"}
_NUMBERS |= {"u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned int"}
_NAMES = {
    "cuda": _NUMBERS | {"i1": "signed char", "i8": "long long", "u8": "unsigned long long"},
    "opencl": _NUMBERS | {"i1": "char", "i8": "long", "u8": "unsigned long"},
}
_EXTENSIONS = {"double": "fp64", "atom_(add|sub|xchg|cmpxchg)": "int64_base_atomics"}
_EXTENSIONS |= {"atom_(min|max|and|or|xor)": "int64_extended_atomics"}


class Output:
    def __init__(self, language: str, features: Mapping[str, str], here: Callable[[], Token]) -> None:
        self.language, self._features, self._here = language, features, here
        self.opencl = language == "opencl"
        self.definitions: list[str] = []  # each after what it uses
        self._taken, self._spaces = Counter[str](), list[Space]()
        self._vectors: dict[object, str] = {}
        self._copied = Meter(limits.COPIED)

    def copy(self, text: str) -> str:
        """Count text that is written out once more."""
        self._copied.add(len(text), self._here())
        return text

    def fresh(self, name: str) -> str:
        self._taken[name] += 1
        return f"{name}_{self._taken[name]}" if self._taken[name] > 1 else f"{name}_"

    def require(self, extension: str, what: str) -> None:
        if self.opencl and f"cl_khr_{extension}" not in self._features:
            raise Unreadable(self._here(), f"this device has no {what}")

    def define_record(self, type: Type, name: str, ending: str) -> None:
        members = " ".join(f"{self.spell(member.type, member.name + ending)};" for member in type.members)
        keyword = "union" if type.kind == "union" else "struct"
        self.definitions.append(f"typedef {keyword} __attribute__((aligned({type.alignment}))) {{ {members} }} {name};")

    def _base(self, type: Type) -> str:
        if type.kind == "number" and type.dtype.str[1:] in _NAMES[self.language]:
            if type.dtype.char == "d":
                self.require("fp64", "double precision; write float, and 1.0f for 1.0")
            return _NAMES[self.language][type.dtype.str[1:]]
        if type.kind == "vector" and type.count <= 4:
            if (key := (type.dtype, type.count)) not in self._vectors:
                self.define_record(type, name := self.fresh(f"{type.dtype}x{type.count}"), "")
                self._vectors[key] = name
            return self._vectors[key]
        if type.kind in ("struct", "union", "void"):
            return type.name or "void"
        kinds = {"number": "half precision", "vector": "a vector of more than 4 lanes", "image": "an image"}
        raise Unreadable(
            self._here(), f"{kinds.get(type.kind, f'the incomplete type {type.name!r}')} is not translated"
        )

    def mark(self, space: Space | None) -> str:
        if space is None or not self.opencl:
            return ""
        self._spaces.append(space)
        return f"\0{len(self._spaces) - 1}\0"

    def spell(self, type: Type, name: str = "", space: Space | None = None) -> str:
        """A declaration of the name, which lives in that space."""
        if type.kind == "array":
            return self.spell(type.of, f"{name}[{type.count or ''}]", space)
        qualifiers = self.mark(space) + "const " * type.const + "volatile " * type.volatile
        if type.kind != "pointer":
            return self.copy(f"{qualifiers}{self._base(type)} {name}".rstrip())
        inner = f"*{qualifiers}{name}"
        return self.spell(type.of, f"({inner})" if type.of.kind == "array" else inner, type.space)

    def integer(self, value: int, dtype: Any) -> str:
        ending = "U" * (dtype.kind == "u") + ("L" if self.opencl else "LL") * (dtype.itemsize == 8)
        return f"{value}{ending}" if value >= 0 else f"(-{-value - 1}{ending} - 1)"

    def literal(self, type: Type, braces: str) -> str:
        return f"(({self.spell(type.bare)}){braces})" if self.opencl else f"({self.spell(type.bare)}{braces})"

    def function(self, result: Type, name: str, parameters: list[str], body: str) -> None:
        head = self.spell(result, f"{name}({', '.join(parameters) or 'void'})")
        self.definitions.append(f"{'__device__ inline ' * (not self.opencl)}{head} {body}")

    def resolved(self, text: str) -> str:
        """With its address spaces put in. One that is still open is private from now on."""

        def name(found: re.Match[str]) -> str:
            space = self._spaces[int(found[1])].root
            space.name = space.name or "private"
            return f"__{space.name} " * (space.name != "private")

        return re.sub(r"\0(\d+)\0", name, text)

    def text(self) -> str:
        text = self.resolved("\n".join(self.definitions))
        used = [name for word, name in _EXTENSIONS.items() if self.opencl and re.search(rf"\b{word}\b", text)]
        return "".join(f"#pragma OPENCL EXTENSION cl_khr_{name} : enable\n" for name in used) + text + "\n"
