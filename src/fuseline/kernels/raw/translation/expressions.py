"""Translate expressions. Both languages have C's precedence and conversions, so most expressions are unchanged."""

import re
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fuseline.kernels.raw import limits
from fuseline.kernels.raw.c_types import built_in_types
from fuseline.kernels.raw.declarations import Declarations
from fuseline.kernels.raw.layouts import LANES, Space, Type, array, number, pointer
from fuseline.kernels.raw.tokens import (
    ASSIGNMENTS,
    BINARY,
    PRECEDENCE,
    UNARY,
    Token,
    Unreadable,
    tokens_of,
    whole_number,
)
from fuseline.kernels.raw.translation.divergence import INERT, Divergence
from fuseline.kernels.raw.translation.output import Output
from fuseline.kernels.raw.translation.unsupported import category, unsupported

BOOL, INT, UINT, LONG, SIZE, FLOAT, DOUBLE = map(number, ("?", "i4", "u4", "i8", "u8", "f4", "f8"))
_TESTS = ("==", "!=", "<", ">", "<=", ">=", "&&", "||")
_REAL = re.compile(r"((?:\d+\.\d*|\.\d+|\d+(?=e))(?:e[+-]?\d+)?|0x[\da-f.]+p[+-]?\d+)(f?)")
_ESCAPES = {"'\\n'": 10, "'\\t'": 9, "'\\r'": 13, "'\\0'": 0, "'\\\\'": 92, "'\\''": 39}


class Value(NamedTuple):
    text: str
    type: Type
    space: Space | None = None  # where it is stored, if it is
    constant: int | None = None
    variable: str = ""  # the private one that it is, or is part of
    reads: range = range(0)  # of an argument: its places among the statement's uses


@dataclass
class Frame:
    """What belongs to the function that is being translated."""

    result: Type
    kernel: bool = False
    shared: list[str] = field(default_factory=list)  # declarations, which OpenCL wants at the top
    changes: list[str] = field(default_factory=list)  # the plain variable of each side effect, or else ""
    divergence: Divergence = field(default_factory=Divergence)


def promoted(type: Type) -> Type:
    return INT if type.is_integer and type.size < 4 else number(type.dtype)


def common(*types: Type) -> Type:
    """By the usual arithmetic conversions."""
    return max(map(promoted, types), key=lambda type: (type.dtype.kind == "f", type.size, type.dtype.kind == "u"))


def _wrapped(value: int | None, type: Type) -> int | None:
    if value is None or not type.is_integer:
        return None
    low = -(1 << 8 * type.size - 1) * (type.dtype.kind == "i")
    return int(bool(value)) if type.dtype.kind == "b" else (int(value) - low) % (1 << 8 * type.size) + low


def same(a: Type, b: Type) -> bool:
    """But for qualifiers."""
    return (a.kind, a.dtype, a.count, a.name) == (b.kind, b.dtype, b.count, b.name) and (not a.of or same(a.of, b.of))


class Expressions(Declarations):
    def __init__(self, tokens: Sequence[Token], language: str, features: Mapping[str, str]) -> None:
        super().__init__(tokens, language)
        self.cuda = language == "cuda"
        self.out = Output("opencl" if self.cuda else "cuda", features, lambda: self.peek(-1))
        self.frame, self._helpers = Frame(INT), dict[object, tuple[str, Type]]()
        self.withheld: dict[str, Unreadable] = {}  # names outside functions that are refused only if they are used
        self._source, self._readings = tokens, Counter[int]()

    def _rewind(self, place: int) -> None:
        self.at = place
        if self.tokens is self._source:
            self._readings[place] += 1
            limits.REREADINGS.check(self._readings[place], self.peek())

    def call(self, name: Token, args: Sequence[Value]) -> Value:
        raise NotImplementedError

    def built_in(self, name: Token) -> Value:
        raise NotImplementedError

    def refused(self, why: str) -> Unreadable:
        return Unreadable(self.peek(-1), why)

    def unexpected(self, wanted: str) -> Unreadable:
        return unsupported(self.peek()) if category(self.peek()) else super().unexpected(wanted)

    def unknown_type(self) -> Type:
        if self.peek().text in self.withheld:
            raise self.withheld[self.peek().text]
        raise unsupported(self.peek()) if self.peek().is_name else self.unexpected("a type")

    def defined(self, type: Type) -> Type:
        self.out.define_record(type, name := self.out.fresh(type.name or "record"), "_")
        return replace(type, name=name)

    def integer(self, value: int, type: Type = INT) -> Value:
        text = self.out.integer(value, promoted(type).dtype)
        return Value(text, type.bare, constant=value)

    def enumerator(self, value: int) -> object:
        return self.integer(value)

    def known(self) -> Value:
        if (found := self._conditional()).constant is None:
            raise self.refused("this must be a whole number that is known when compiling")
        return self.integer(found.constant, found.type)

    def constant(self) -> int:
        return self.known().constant or 0

    def decayed(self, value: Value) -> Value:
        if value.type.kind != "array":
            return value
        self.frame.divergence.escapes(value.variable)
        return Value(value.text, pointer(value.type.of, value.space))

    def _join(self, a: Type, b: Type) -> None:
        while self.cuda and a.of and b.of:
            if a.kind == b.kind == "pointer" and not a.space.join(b.space):
                spaces = " and to ".join(x.space.root.name for x in (a, b)).replace("local", "shared")
                raise self.refused(f"one pointer points both to {spaces} memory, which OpenCL C does not allow")
            a, b = a.of, b.of

    def cast(self, value: Value, type: Type) -> Value:
        value, type = self.decayed(value), type.bare
        kinds = value.type.kind, type.kind
        if kinds == ("number", "vector") and not self.cuda:
            return self.helper("a", [self.cast(value, type.members[0].type)], type)
        if type.kind not in ("number", "pointer", "void") and same(value.type, type):
            return Value(value.text, type)
        null, tested = (
            kinds == ("number", "pointer") and value.constant == 0,
            same(type, BOOL) and kinds[0] == "pointer",
        )
        if not (kinds in (("number", "number"), ("pointer", "pointer")) or null or tested or type.kind == "void"):
            raise self.refused("a conversion from {} to {} is not translated".format(*kinds))
        self._join(value.type, type)
        return Value(f"(({self.out.spell(type)})({value.text}))", type, constant=_wrapped(value.constant, type))

    def converted(self, value: Value, type: Type) -> Value:
        """As by assignment."""
        value = self.decayed(value)
        if value.type.kind == type.kind == "pointer":
            if value.type.of.element.const and not type.of.element.const:
                raise self.refused("this makes a pointer to const into one that is not")
            self._join(value.type, type)
        return value if same(value.type, type) else self.cast(value, type)

    def helper(self, form: str, args: Sequence[Value], lanes: Type | None = None, name: str = "lanes") -> Value:
        """Call a function of a, b and c whose result is this expression, or with `lanes` a vector of it."""
        key = (form, lanes, *[self.out.resolved(self.out.spell(arg.type.bare)) for arg in args])
        if key not in self._helpers:
            kept, here, results = self.names, self.peek(-1), []
            given = [Value(letter, arg.type.bare) for letter, arg in zip("abc", args, strict=False)]
            for member in lanes.members if lanes else [None]:
                own = {x.text: self._member(x, member.name) if member and x.type.members else x for x in given}
                self.names = ChainMap(own, built_in_types(self.language))
                result = self.inserted(form, here)
                results.append(self.cast(result, member.type) if member else result)
            self.names = kept
            text = self.out.literal(lanes, f"{{{', '.join(x.text for x in results)}}}") if lanes else results[0].text
            self._helpers[key] = name, type = self.out.fresh(name), (lanes or results[0].type).bare
            self.out.function(type, name, [self.out.spell(x.type, x.text) for x in given], f"{{ return {text}; }}")
        name, type = self._helpers[key]
        return Value(f"{name}({', '.join(arg.text for arg in args)})", type)

    def lanewise(self, form: str, args: Sequence[Value], name: str = "lanes") -> Value:
        """A number among the arguments stands for a vector that has it in each lane."""
        type = next(arg.type.bare for arg in args if arg.type.kind == "vector")
        if self.cuda or not all(arg.type.kind == "number" or same(arg.type, type) for arg in args):
            raise self.refused("this operation on vectors is not translated")
        return self.helper(
            form, [x if x.type.members else self.converted(x, type.members[0].type) for x in args], type, name
        )

    def _shift_count(self, count: Value, type: Type) -> Value:
        """OpenCL C takes it modulo the width."""
        mask = 8 * promoted(type).size - 1
        if self.cuda or count.constant is not None:
            return count if self.cuda else self.integer((count.constant or 0) & mask)
        return Value(f"(({count.text}) & {mask})", INT)

    def binary(self, symbol: str, left: Value, right: Value) -> Value:
        left, right = self.decayed(left), self.decayed(right)
        kinds, shift = {left.type.kind, right.type.kind}, symbol in ("<<", ">>")
        if "vector" in kinds and symbol not in _TESTS and (left.type.members or not shift):
            mask = 8 * left.type.dtype.itemsize - 1 if shift else 0
            return self.lanewise(f"a {symbol} (b & {mask})" if shift else f"a {symbol} b", [left, right])
        if not kinds <= {"number", "pointer"}:
            raise self.refused(f"{symbol!r} on a {min(kinds - {'number', 'pointer'})} is not translated")
        operands = common(left.type, right.type) if kinds == {"number"} else LONG
        if kinds == {"pointer"} and symbol not in ("&&", "||"):
            self._join(left.type, right.type)
        if symbol in _TESTS:
            type = BOOL if self.cuda else INT
        elif shift and kinds == {"number"}:
            type = operands = promoted(left.type)
            right = self._shift_count(right, type)
        else:
            type = operands if len(kinds) == 1 else (left if left.type.of else right).type.bare
        a, b = (_wrapped(x.constant, operands) for x in (left, right))
        known = None if a is None or b is None else _wrapped(BINARY[symbol](a, b), type)
        return Value(f"{left.text} {symbol} {right.text}", type, constant=known)

    def _changed(self, target: Value) -> None:
        self.frame.changes.append(target.variable * (target.text == target.variable))
        self.frame.divergence.assigned(target.variable)

    def _number(self, token: Token) -> Value:
        text = token.text.lower().replace("'", "")
        if real := _REAL.fullmatch(text):
            self.out.spell(type := FLOAT if real[2] else DOUBLE)
            return Value(text, type)
        value, ending = whole_number(text), text[len(text.rstrip("ul")) :]
        least = 8 if "ll" in ending else built_in_types(self.language)["long"].size if "l" in ending else 4
        signs = "u" if "u" in ending else "iu" if text[0] == "0" else "i"
        for type in (INT, UINT, LONG, SIZE) if value is not None and text[-1] != "i" else ():
            if type.size >= least and type.dtype.kind in signs and _wrapped(value, type) == value:
                return self.integer(value or 0, type)
        raise Unreadable(token, f"the number {token.text} is not translated")

    def arguments(self) -> list[Value]:
        found, uses = [], self.frame.divergence.uses
        for _ in self.items(")"):
            start = len(uses)
            found.append(self.decayed(self.assignment())._replace(reads=range(start, len(uses))))
        return found

    def inserted(self, text: str, where: Token) -> Value:
        """An expression that is not in the source."""
        kept = self.tokens, self.at
        self.tokens, self.at = [token._replace(file=where.file, line=where.line) for token in tokens_of(text)], 0
        value = self.expression()
        self.tokens, self.at = kept
        return value

    def type_name(self) -> Type:
        return self.declarator(self.specifiers())[1]

    def _named(self, token: Token) -> Value:
        meaning = self.names.get(token.text)
        if isinstance(meaning, Value):
            self.frame.divergence.uses.append(meaning.variable)
            self.out.copy(meaning.text)
            return meaning
        if token.text in self.withheld:
            raise self.withheld[token.text]
        if token.text in ("true", "false"):
            return self.integer(int(token.text == "true"), BOOL if self.cuda else INT)
        if self.cuda and token.text in ("static_cast", "reinterpret_cast") and self.accept("<"):
            type = self.type_name()
            self.expect(">")
            with self.nested():
                return self.cast(self._primary(), type)
        if category(token) and meaning is None:
            raise unsupported(token)
        return self.call(token, self.arguments()) if self.accept("(") else self.built_in(token)

    def _primary(self) -> Value:
        token = self.peek()
        if self.accept("("):
            inner = self.expression()
            self.expect(")")
            return inner._replace(text=f"({inner.text})")
        if self.cuda and self.starts_type():
            type = self.specifiers().type
            with self.nested():
                return self._literal(type) if self.peek().text == "{" else self.cast(self._primary(), type)
        if token.is_name:
            return self._named(self.take())
        if token.text in _ESCAPES or re.fullmatch(r"'[ -~]'", token.text):
            return self.integer(_ESCAPES.get(self.take().text, ord(token.text[1])), number("i1") if self.cuda else INT)
        if re.match(r"\.?\d", token.text):
            return self._number(self.take())
        raise self.unexpected("an expression")

    def _member(self, value: Value, name: str) -> Value:
        lane = value.type.kind == "vector"
        own = LANES[int(name[1])] if lane and not self.cuda and re.fullmatch("[sS][0-3]", name) else name
        if not (member := next((member for member in value.type.members if member.name == own), None)):
            raise self.refused(f"the swizzle .{name} is not translated" if lane else f"there is no member {name!r}")
        type = member.type.qualified(value.type.const)
        return Value(f"{value.text}.{own}{'_' * (not lane)}", type, value.space, variable=value.variable)

    def _target(self, value: Value, text: str) -> Value:
        if value.type.kind != "pointer":
            raise self.refused(f"this {value.type.kind} is used as a pointer")
        return Value(text, value.type.of, value.type.space)

    def _postfix(self, value: Value) -> Value:
        while True:
            if self.accept("["):
                value = self._target(self.decayed(value), f"{value.text}[{self.expression().text}]")
                self.expect("]")
            elif self.accept("."):
                value = self._member(value, self.name().text)
            elif self.accept("->"):
                value = self._member(self._target(self.decayed(value), f"(*{value.text})"), self.name().text)
            elif self.peek().text in ("++", "--"):
                self._changed(value)
                value = Value(value.text + self.take().text, value.type.bare)
            else:
                return value

    def _literal(self, type: Type) -> Value:
        if not type.members:
            raise self.refused(f"braces after a type are translated only for structs and vectors, not this {type.kind}")
        return Value(self.out.literal(type, self.initialiser(type)[0]), type.bare)

    def _vector(self, type: Type) -> Value:
        args = self.arguments()
        if len(args) == 1:
            return self.cast(args[0], type)
        if len(args) != type.count or any(arg.type.kind != "number" for arg in args):
            raise self.refused(f"a vector literal is translated only if it has 1 or {type.count} numbers")
        return self.vector_of(type, args)

    def vector_of(self, type: Type, args: Sequence[Value]) -> Value:
        lanes = ", ".join(self.converted(arg, type.members[0].type).text for arg in args)
        return Value(self.out.literal(type, f"{{{lanes}}}"), type.bare)

    def _bracketed_type(self) -> Type | None:
        start = self.at
        if self.peek().text == "(" and self.starts_type(1) and self.take():
            self.specifiers()
            functional = self.peek().text == "{" or (self.peek().text == "(" and self.peek(1).text != "*")
            self._rewind(start + (not functional))
            if not functional:
                type = self.type_name()
                self.expect(")")
                return type
        return None

    def _unary(self) -> Value:
        with self.nested():
            return self._prefixed()

    def _prefixed(self) -> Value:
        if self.accept("sizeof"):
            return self.integer((self._bracketed_type() or self._unary().type).size, SIZE)
        if type := self._bracketed_type():
            if self.peek().text == "{":
                return self._postfix(self._literal(type))
            if type.kind == "vector" and not self.cuda and self.accept("("):
                return self._postfix(self._vector(type))
            return self.cast(self._unary(), type)
        if self.peek().text not in (*UNARY, "*", "&", "++", "--"):
            return self._postfix(self._primary())
        symbol, value = self.take().text, self._unary()
        text = f"({symbol}{value.text})"
        if symbol == "*":
            return self._target(self.decayed(value), text)
        if symbol == "&":
            self.frame.divergence.escapes(value.variable)
            return Value(text, pointer(value.type, value.space))
        if symbol in ("++", "--"):
            self._changed(value)
            return Value(text, value.type.bare)
        if value.type.kind == "vector" and symbol != "!":
            return self.lanewise(f"{symbol}a", [value])
        if value.type.kind != "number" and (symbol, value.type.kind) != ("!", "pointer"):
            raise self.refused(f"{symbol!r} on a {value.type.kind} is not translated")
        type = promoted(value.type) if symbol != "!" else BOOL if self.cuda else INT
        return Value(
            text, type, constant=None if value.constant is None else _wrapped(UNARY[symbol](value.constant), type)
        )

    def _operations(self, level: int) -> Value:
        start, value = len(self.frame.divergence.uses), self._unary()
        while PRECEDENCE.get(symbol := self.peek().text, -1) >= level:
            deciding = self.frame.divergence.uses[start:] if self.take().text in ("&&", "||") else ()
            with self.frame.divergence.within("branch", deciding):
                value = self.binary(symbol, value, self._operations(PRECEDENCE[symbol] + 1))
        return value

    def condition(self, value: Value) -> str:
        if (value := self.decayed(value)).type.kind not in ("number", "pointer"):
            raise self.refused(f"a {value.type.kind} as a condition is not translated")
        return value.text if value.type.is_integer else f"({value.text}) != 0"  # OpenCL C takes no float before `?`.

    def _conditional(self) -> Value:
        start, test = len(self.frame.divergence.uses), self._operations(0)
        if not self.accept("?"):
            return test
        with self.nested(), self.frame.divergence.within("branch", self.frame.divergence.uses[start:]):
            text, a = self.condition(test), self.decayed(self.expression())
            self.expect(":")
            b = self.decayed(self.assignment() if self.cuda else self._conditional())  # C++ and C differ here.
        b = b._replace(text=f"({b.text})")
        if a.type.kind == b.type.kind == "number":
            type = a.type.bare if self.cuda and same(a.type, b.type) else common(a.type, b.type)
        else:
            type = max(a.type, b.type, key=lambda x: (x.kind != "number", bool(x.of and x.of.element.const))).bare
            a, b = self.converted(a, type), self.converted(b, type)
        known = None if test.constant is None else _wrapped((a if test.constant else b).constant, type)
        return Value(f"({text} ? {a.text} : {b.text})", type, constant=known)

    def assignment(self) -> Value:
        uses, changes = self.frame.divergence.uses, self.frame.changes
        start = len(uses), len(changes)
        target = self._conditional()
        if self.peek().text not in ASSIGNMENTS:
            return target
        with self.nested():
            middle, symbol, value = (len(uses), len(changes)), self.take().text, self.assignment()
        left, right = changes[start[1] : middle[1]], changes[middle[1] :]
        read = [name.lstrip(INERT) for name in uses]
        if (set(left) & set(read[middle[0] :]) | set(right) & set(read[start[0] : middle[0]])) - {""}:
            raise self.refused("one side of this assignment changes a variable that the other uses, in no fixed order")
        if target.type.kind in ("struct", "union") and symbol != "=":
            raise self.refused(f"{symbol!r} on a {target.type.kind} is not translated")
        if target.type.kind == "vector" and symbol != "=":
            if left:
                raise self.refused(f"{symbol!r} on a vector is not translated if its left side has an effect")
            self.out.copy(target.text)
            symbol, value = "=", self.binary(symbol[:-1], target, value)
        if symbol == "=":
            value = self.converted(value, target.type)
        elif value.type.members:
            raise self.refused(f"{symbol!r} with a {value.type.kind} is not translated")
        elif symbol in ("<<=", ">>=") and target.type.is_integer:
            value = self._shift_count(value, target.type)
        self._changed(target)
        return Value(f"{target.text} {symbol} {value.text}", target.type.bare)

    def expression(self) -> Value:
        value = self.assignment()
        while self.accept(","):
            last = self.decayed(self.assignment())
            value = Value(f"{value.text}, {last.text}", last.type)
        return value

    def _elements(self, type: Type, braced: bool) -> list[str]:
        members = [member.type for member in type.members[: 1 if type.kind == "union" else None]]
        found, most = list[str](), len(members) or type.count
        while self.peek().text != "}" and (not most or len(found) < most):
            if self.peek().text in (".", "["):
                raise self.refused("a designated initialiser is not translated")
            member, start = members[len(found)] if members else type.of, self.at
            if self.peek().text == "{" or not (member.members or member.kind == "array"):
                found.append(self.initialiser(member)[0])
            elif member.kind != "array" and (
                same((value := self.assignment()).type, member) or (member.kind == "vector" and not self.cuda)
            ):
                found.append(self.converted(value, member).text)
            else:
                self._rewind(start)
                with self.nested():
                    found.append(f"{{{', '.join(self._elements(member, False))}}}")
            if (braced or len(found) < most) and not self.accept(","):
                break
        return found

    def initialiser(self, type: Type) -> tuple[str, Type]:
        """With it comes the type, which it may have completed."""
        if not self.accept("{"):
            return self.converted(self.assignment(), type).text, type
        with self.nested():
            if type.members or type.kind == "array":
                found = self._elements(type, True)
                text = f"{{{', '.join(found) or 0}}}"
                type = array(type.of, len(found)) if type.kind == "array" and not type.count else type
            else:
                text = "0" if self.peek().text == "}" else self.initialiser(type)[0]
        self.expect("}")
        return text, type
