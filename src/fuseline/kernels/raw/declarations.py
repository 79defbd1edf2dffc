"""Parse the declarations of CUDA C and OpenCL C, as far as they are plain C. Typedefs are resolved."""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fuseline.backends.raw import Parameter
from fuseline.kernels.raw import layouts
from fuseline.kernels.raw.c_types import built_in_types
from fuseline.kernels.raw.layouts import Declared, Type, array, number, pointer
from fuseline.kernels.raw.tokens import Cursor, Token, Unreadable, evaluate

_RESTRICT = ("restrict", "__restrict", "__restrict__")
_COMMON = ("typedef", "extern", "static", "inline", "__inline", "__inline__", "register", "const", "volatile")
_QUALIFIERS = ("global", "local", "constant", "private", "read_only", "write_only", "read_write")
_WORDS = {  # each with its meaning
    "cuda": {word: word for word in (*_COMMON, *_RESTRICT[1:], "__device__", "__host__", "__forceinline__")}
    | {"__global__": "kernel", "__shared__": "shared", "__constant__": "constant", "constexpr": "const"}
    | dict.fromkeys(("__noinline__", "__grid_constant__"), "inline"),
    "opencl": {word: word for word in (*_COMMON, *_RESTRICT)}
    | {prefix + word: word for word in (*_QUALIFIERS, "kernel") for prefix in ("", "__")},
}
_INTEGER_WORDS = ("signed", "unsigned", "char", "short", "int", "long")
_OWN_BRACKETS = {"__align__": "aligned", "alignas": "aligned", "__launch_bounds__": "launch_bounds"}
_OWN_BRACKETS |= {"__cluster_dims__": "cluster_dims", "__maxnreg__": "maxnreg"}
_COUNTED = ("aligned", "reqd_work_group_size", "launch_bounds")
_HINTS = ("work_group_size_hint", "vec_type_hint", "always_inline", "noinline", "unused", "overloadable", "maxnreg")


@dataclass
class Specifiers:
    type: Type = layouts.VOID
    words: set[str] = field(default_factory=set)
    attributes: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(eq=False)
class Function:
    name: Token
    specifiers: Specifiers
    result: Type
    parameters: list[tuple[Token, Type]]
    body: int | None  # the place of its opening brace


class Declarations(Cursor):
    def __init__(self, tokens: Sequence[Token], language: str) -> None:
        super().__init__(tokens)
        self.language, self.words = language, _WORDS[language]
        self.names: ChainMap[str, Any] = ChainMap({}, built_in_types(language))

    def constant(self) -> int:
        return evaluate(self, self.names.get)

    def enumerator(self, value: int) -> object:
        """What its name stands for."""
        return value

    def unknown_type(self) -> Type:
        raise self.unexpected("a type")

    def unknown_attribute(self, name: Token) -> None:
        raise Unreadable(name, f"the attribute {name.text!r} is not supported")

    def defined(self, type: Type) -> Type:
        """Takes each new struct or union."""
        return type

    def starts_type(self, ahead: int = 0) -> bool:
        text = self.peek(ahead).text
        keyword = text in self.words or text in _OWN_BRACKETS or text in _INTEGER_WORDS
        return keyword or text in ("struct", "union", "enum", "__attribute__") or isinstance(self.names.get(text), Type)

    def _attribute(self, token: Token, name: str, found: dict[str, tuple[int, ...]]) -> None:
        if name in _COUNTED and self.accept("("):
            found[name] = tuple(self.constant() for _ in self.items(")"))
            return
        if name not in _HINTS:
            self.unknown_attribute(token)
        if self.peek().text == "(":
            self.skip()

    def attributes(self, found: dict[str, tuple[int, ...]]) -> bool:
        start = self.at
        while True:
            if self.peek().text in _OWN_BRACKETS:
                self._attribute(token := self.take(), _OWN_BRACKETS[token.text], found)
            elif self.accept("__attribute__", "(", "("):
                for _ in self.items(")"):
                    self._attribute(token := self.name(), token.text.strip("_"), found)
                self.expect(")")
            else:
                return self.at > start

    def _enumeration(self) -> Type:
        values = [-1]
        for _ in self.items("}"):
            name = self.name().text
            values.append(self.constant() if self.accept("=") else values[-1] + 1)
            if not -(1 << 31) <= values[-1] < 1 << 31:
                raise Unreadable(self.peek(), f"{name} does not fit an int")
            self.names[name] = self.enumerator(values[-1])
        return number("u4" if self.language == "opencl" and min(values[1:], default=0) >= 0 else "i4")

    def _fields(self) -> list[tuple[str, Type]]:
        fields = []
        while not self.accept("}"):
            given = self.specifiers()
            if given.words & {"static", "typedef"}:
                raise Unreadable(self.peek(), "a struct that has more than data in it is not supported")
            for _ in self.items(";"):
                name, type = self.declarator(given)
                if type.element.kind in ("opaque", "void") or not name.text:
                    raise Unreadable(name, f"the layout of the member {name.text!r} is not known")
                fields.append((name.text, type))
        return fields

    def _tagged(self) -> Type:
        kind, attributes = self.take().text, dict[str, tuple[int, ...]]()
        self.attributes(attributes)
        tag = self.take().text if self.peek().is_name else ""
        if not self.accept("{"):
            known: Type = self.names.get(f"{kind} {tag}", Type("opaque", name=tag))
            return known
        if kind == "enum":
            type = self._enumeration()
        else:
            with self.nested():
                fields = self._fields()
            self.attributes(attributes)
            type = self.defined(layouts.record(kind, tag, fields, *attributes.get("aligned", ())))
        self.names.update(dict.fromkeys([f"{kind} {tag}", *[tag] * (self.language == "cuda")], type))
        return type

    def _integer(self, words: list[str]) -> Type:
        name = next((word for word in ("char", "short", "long") if word in words), "int")
        size = 8 if words.count("long") == 2 else built_in_types(self.language)[name].size
        return number(f"{'u' if 'unsigned' in words else 'i'}{size}")

    def specifiers(self) -> Specifiers:
        found, integer, type = Specifiers(), list[str](), None
        while True:
            text = self.peek().text
            if text in self.words:
                found.words.add(self.words[self.take().text])
                self.accept('"C"')
            elif text in _INTEGER_WORDS and type is None:
                integer.append(self.take().text)
            elif self.attributes(found.attributes):
                pass
            elif type or integer:
                break
            elif text in ("struct", "union", "enum"):
                type = self._tagged()
            else:
                type = self.names[self.take().text] if isinstance(self.names.get(text), Type) else self.unknown_type()
        qualifier = next((word for word in _QUALIFIERS if word in found.words and self.language == "opencl"), "")
        const = bool(found.words & {"const", "constant"})
        found.type = (type or self._integer(integer)).qualified(const, qualifier)
        return found

    def _declarator(self, type: Type, given: Specifiers) -> tuple[Token, Type]:
        while self.accept("*"):
            type = pointer(type)
            while (word := self.words.get(self.peek().text)) in ("const", "volatile", *_RESTRICT, *_QUALIFIERS):
                type = type.qualified(self.take().text == "const", word * (word in _QUALIFIERS))
        if self.peek().text in ("&", "&&"):
            raise Unreadable(self.peek(), "a reference is not supported; use a pointer")
        inner = self.at + 1 if (self.peek().text, self.peek(1).text) == ("(", "*") else None
        name = self.skip()[0] if inner or self.peek().is_name else self.peek()._replace(text="")
        counts = []
        while self.accept("["):
            counts.append(0 if self.peek().text == "]" else self.constant())
            self.expect("]")
        for count in reversed(counts):
            type = array(type, count)
        if inner:
            if self.peek().text == "(":
                raise Unreadable(name, "a pointer to a function is not supported")
            end, self.at = self.at, inner
            with self.nested():
                name, type = self._declarator(type, given)
            self.expect(")")
            self.at = end
        return name, type

    def declarator(self, given: Specifiers) -> tuple[Token, Type]:
        """The name's text is empty if there is none."""
        name, type = self._declarator(given.type.renewed(), given)
        self.attributes(attributes := dict(given.attributes))
        return name, replace(type, alignment=max((type.alignment, *attributes.get("aligned", ()))))

    def function(self, name: Token, given: Specifiers, result: Type) -> Function:
        """After its opening parenthesis. The body is passed over."""
        parameters = []
        for _ in () if self.accept("void", ")") else self.items(")"):
            parameter, type = self.declarator(self.specifiers())
            parameters.append((parameter, pointer(type.of) if type.kind == "array" else type))
            if self.peek().text == "=":
                self.default_argument()
        self.attributes(given.attributes)
        body = self.at if self.peek().text == "{" else None
        self.skip() if body else self.expect(";")
        return Function(name, given, result, parameters, body)

    def default_argument(self) -> None:
        raise Unreadable(self.peek(), "a default argument is not supported")


def _parameter(name: Token, type: Type, place: int) -> Parameter:
    text = name.text or f"number {place + 1}"
    if type.kind == "pointer" and type.of.element.qualifier == "local":
        return Parameter(text, "local")
    if type.kind == "pointer" and type.of.element.kind != "pointer":
        return layouts.array_parameter(text, type.of, not type.of.element.const)
    if type.kind == "image":
        return Parameter(text, "image", type.qualifier in ("write_only", "read_write"))
    if found := layouts.value_parameter(text, type):
        return found
    raise Unreadable(
        name,
        f"the parameter {text!r} cannot be passed: it must be a number, a vector, a plain struct or a pointer to data",
    )


def declared(kernel: Function) -> Declared:
    parameters = [_parameter(name, type, place) for place, (name, type) in enumerate(kernel.parameters)]
    attributes = kernel.specifiers.attributes
    return Declared(
        parameters, attributes.get("reqd_work_group_size"), next(iter(attributes.get("launch_bounds", ())), None)
    )
