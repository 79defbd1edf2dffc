"""Tokens of the C family, which WGSL's and PTX's resemble enough, and whole-number expressions over them."""

import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from fuseline.errors import CompileError
from fuseline.kernels.raw import limits
from fuseline.kernels.raw.limits import Meter

_SPACE = r"[ \t\f\v\r\ufeff]+|\\\r?\n|//[^\n\\]*(?:\\(?:\r?\n)?[^\n\\]*){0,999999}|/\*.*?\*/"
# Space, and then a token, which is empty if more space follows. A comment or a string that is never closed is a token,
# so that the time is linear. Each repeat of a group takes memory, and so has a bound.
_TOKEN = re.compile(
    rf"((?:{_SPACE}){{0,99}})((?={_SPACE})"
    r"""|\n|\.?\d\w*(?:(?:(?<=[eEpP])[+-]|'\w|\.)\w*){0,9999}|[\w$]+|/\*.*(?=\n)
    |"[^"\\\n]*(?:\\.[^"\\\n]*){0,999999}"?|'[^'\\\n]*(?:\\.[^'\\\n]*){0,999999}'?
    |<<=|>>=|\.\.\.|\#\#|::|->|\+\+|--|<<|>>|&&|\|\||[-+*/%&|^<>=!]=|.)""",
    re.VERBOSE | re.DOTALL,
)
_CLOSERS = {"(": ")", "[": "]", "{": "}"}


class Token(NamedTuple):
    text: str  # empty at the end
    file: str
    line: int
    spaced: bool = True  # white space comes before it
    hidden: frozenset[str] = frozenset()  # the macros that it came from

    @property
    def is_name(self) -> bool:
        return self.text.isidentifier()


class Unreadable(CompileError):
    """Our own reading of a source stopped here."""

    def __init__(self, token: Token, why: str) -> None:
        super().__init__(f"{token.file}:{token.line}: {why}")


def checked(token: Token) -> Token:
    if token.text.removeprefix(".")[:1].isdigit():
        limits.NUMBER.check(len(token.text), token)
    return token


def check_length(text: str, file: str) -> int:
    """Count its tokens and line ends, which is several times quicker than making them."""
    limits.CHARACTERS.check(len(text), where := Token("", file, 1))
    limits.TOKENS.check(count := _TOKEN.subn("", text + "\n", limits.TOKENS.most + 1)[1], where)
    return count


def lines_of(text: str, file: str, line: int = 1) -> Iterator[tuple[list[Token], int, int]]:
    """Each logical line's tokens, and where in the text it starts and stops."""
    tokens, start = list[Token](), 0
    for found in _TOKEN.finditer(text + "\n"):
        space, piece = found.groups()
        line += space.count("\n")
        if piece == "\n":
            yield tokens, start, found.start(2)
            tokens, start = [], found.end()
        elif piece:
            token = Token(piece, file, line, bool(space) or not tokens)
            tokens.append(checked(token) if len(piece) > limits.NUMBER.most else token)
        line += piece.count("\n")


def tokens_of(text: str, file: str = "", line: int = 1) -> list[Token]:
    return [token for tokens, _, _ in lines_of(text, file, line) for token in tokens]


@dataclass
class _Statement:
    """What it has so far, outside the brackets in it. A comma starts the other counts again."""

    operators: int = 0
    commas: int = 0
    links: int = 0
    prefixes: int = 0  # operators and casts in a row


def check_nesting(tokens: Sequence[Token]) -> None:
    """Before any compiler gets them, since a compiler that overflows its stack ends the process."""
    stack, before = [_Statement()], ""
    for token in tokens:
        text = token.text
        if before in (";", "}") and text not in ("else", ","):
            stack[-1] = _Statement()
        here = stack[-1]
        if text in _OPERATORS or text in ("(", "["):
            here.operators += 1
            limits.OPERATORS.check(here.operators, token)
        # After a bracket, a sign is more likely to join two terms than to follow a cast.
        here.prefixes = here.prefixes + 1 if text == "(" or (text in _OPERATORS and before != ")") else 0
        limits.DEPTH.check(here.prefixes, token)
        if text in _LINKS or (before, text) == ("array", "<"):
            here.links += 1
            limits.LINKS.check(here.links, token)
        if text == ",":
            stack[-1] = _Statement(commas=here.commas + 1)
        elif text in (";", ")", "]"):  # Commas between braces make a table, which may be long.
            limits.OPERATORS.check(here.commas, token)
        if text in _CLOSERS:
            limits.DEPTH.check(len(stack), token)
            stack.append(_Statement())
        elif text in (")", "]", "}") and len(stack) > 1:
            stack.pop()
        before = text


class Cursor:
    def __init__(self, tokens: Sequence[Token], depth: Meter | None = None) -> None:
        """`depth` is that of the cursor on whose behalf this one reads."""
        self.tokens, self.at, self._depth = tokens, 0, depth or Meter(limits.DEPTH)

    def nested(self) -> AbstractContextManager[None]:
        """Every recursion passes through here."""
        return self._depth.level(self.peek())

    def peek(self, ahead: int = 0) -> Token:
        if self.at + ahead < len(self.tokens):
            return self.tokens[self.at + ahead]
        return self.tokens[-1]._replace(text="") if self.tokens else Token("", "", 1)

    def unexpected(self, wanted: str) -> Unreadable:
        return Unreadable(self.peek(), f"expected {wanted}, but found {self.peek().text or 'the end'!r}")

    def take(self) -> Token:
        if not (token := self.peek()).text:
            raise self.unexpected("more")
        self.at += 1
        return token

    def accept(self, *texts: str) -> bool:
        """Take these tokens, if they all come next."""
        found = all(self.peek(ahead).text == text for ahead, text in enumerate(texts))
        self.at += found * len(texts)
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(repr(text))

    def name(self) -> Token:
        if not self.peek().is_name:
            raise self.unexpected("a name")
        return self.take()

    def items(self, closer: str) -> Iterator[None]:
        """Yields before each item of a list with commas, and takes the closer."""
        while not self.accept(closer):
            yield
            if not self.accept(",") and self.peek().text != closer:
                raise self.unexpected(repr(closer))

    def skip(self) -> Sequence[Token]:
        """Take one token, or all that a bracket encloses."""
        start, closers = self.at, list[str]()
        while self.at == start or closers:
            if (text := self.take().text) in _CLOSERS:
                closers.append(_CLOSERS[text])
            elif closers and text == closers[-1]:
                closers.pop()
        return self.tokens[start : self.at]


def _quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else 0


_LEVELS: tuple[dict[str, Callable[[int, int], Any]], ...] = (
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
)
PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols}
BINARY = {symbol: function for symbols in _LEVELS for symbol, function in symbols.items()}
UNARY: dict[str, Callable[[int], Any]] = {"-": operator.neg, "+": operator.pos, "~": operator.inv, "!": operator.not_}
ASSIGNMENTS = ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=")
_OPERATORS = {*BINARY, *UNARY, *ASSIGNMENTS, "++", "--", "?", ".", "->", "sizeof"}
_LINKS = {*ASSIGNMENTS, "?", "if", "for", "while", "do", "switch"}


def whole_number(text: str) -> int | None:
    """The value of a literal, if it is one of an integer."""
    found = re.fullmatch(r"(0x[\da-f]+|0b[01]+|(0[0-7]*)|[1-9]\d*)(u?l{0,2}|ll?u|i)", text.lower().replace("'", ""))
    return int(found[1], 8 if found[2] else 0) if found else None


class _Unsigned(int):
    """Of 64 bits, as in the preprocessor."""


def _typed(value: int, *operands: int) -> int:
    if _Unsigned in map(type, operands):
        return _Unsigned(value % (1 << 64))
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def _inner(cursor: Cursor, meaning: Callable[[str], object], level: int = -1) -> int:
    with cursor.nested():
        return _evaluated(cursor, meaning, level)


def _evaluated(cursor: Cursor, meaning: Callable[[str], object], level: int = -1) -> int:
    token = cursor.take()
    if token.text == "(":
        value = _inner(cursor, meaning)
        cursor.expect(")")
    elif token.text in UNARY:
        value = _inner(cursor, meaning, len(_LEVELS))
        value = int(not value) if token.text == "!" else _typed(UNARY[token.text](value), value)
    elif isinstance(known := meaning(token.text) if token.is_name else whole_number(token.text), int):
        value = _Unsigned(known) if known >= 1 << 63 or ("u" in token.text.lower() and not token.is_name) else known
    else:
        raise Unreadable(token, f"{token.text!r} is not a known whole number")
    while PRECEDENCE.get(symbol := cursor.peek().text, -2) >= level:
        cursor.take()
        other = _evaluated(cursor, meaning, PRECEDENCE[symbol] + 1)
        operands = (value,) if symbol in ("<<", ">>") else (value, other)
        result = BINARY[symbol](_typed(value, *operands), _typed(other, *operands))
        value = int(result) if isinstance(result, bool) else _typed(result, *operands)
    if level < 0 and cursor.accept("?"):
        chosen = _inner(cursor, meaning)
        cursor.expect(":")
        other = _inner(cursor, meaning)
        value = _typed(chosen if value else other, chosen, other)
    return value


def evaluate(cursor: Cursor, meaning: Callable[[str], object]) -> int:
    """Take an expression of integers, and of names that stand for them."""
    return int(_inner(cursor, meaning))
