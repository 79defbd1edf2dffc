"""Preprocess C for our own parser. The compiler gets the source as written, with its includes inlined.

A directive that cannot be carried out here becomes one token that starts with `#`. Then either the compiler checks it,
or the translator rejects it.

The compiler defines macros that we do not know, and so may take another branch than we did. The text that it gets is
made to fail to compile in that case.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from fuseline.errors import CompileError
from fuseline.kernels.raw import limits
from fuseline.kernels.raw.limits import Meter
from fuseline.kernels.raw.tokens import Cursor, Token, Unreadable, check_length, checked, evaluate, lines_of, tokens_of

_DISPUTE = "fuseline_took_another_branch_"
_HARMLESS = re.compile(r"pragma (OPENCL|STDC|GCC diagnostic|clang diagnostic|nv_diag|no ?unroll|message)|warning|$")


class _Macro(NamedTuple):
    parameters: list[str] | None
    body: Sequence[Token]
    characters: int


def _characters(tokens: Sequence[Token]) -> int:
    return sum([len(token.text) for token in tokens])


def _macro(parameters: list[str] | None, body: Sequence[Token]) -> _Macro:
    return _Macro(parameters, body, _characters(body))


class _File(NamedTuple):
    text: str
    tokens: int
    lines: list[tuple[list[Token], int, int]]


def _spelled(tokens: Sequence[Token]) -> str:
    return "".join(" " * token.spaced + token.text for token in tokens).strip()


def line_mark(line: int, file: str) -> str:
    return f"#line {line} {json.dumps(file, ensure_ascii=False)}\n"


def _arguments(stack: list[Token], count: int) -> list[list[Token]] | None:
    """Take a call's arguments from the top of a stack. The last takes any further commas."""
    found, depth = [list[Token]()], 0
    for place in range(len(stack) - 2, -1, -1):
        text = stack[place].text
        depth += (text == "(") - (text == ")")
        if depth < 0:
            del stack[place:]
            return found + [[] for _ in range(count - len(found))]
        if text == "," and not depth and len(found) < count:
            found.append([])
        else:
            found[-1].append(stack[place])
    return None


class Preprocessor:
    def __init__(
        self, macros: Mapping[str, str], folders: Sequence[Path], settled: Mapping[int, bool] | None = None
    ) -> None:
        """`settled` has the compiler's answers to conditions, by their places in `answers`."""
        self._settled, self.answers = settled or {}, list[bool]()
        self._characters, self._read = Meter(limits.ALL_CHARACTERS), Meter(limits.ALL_TOKENS)
        self._handled, self._repeats = Meter(limits.EXPANSION), Counter[Path]()
        self._includes, self._depth = Meter(limits.INCLUDES), Meter(limits.MACRO_DEPTH)
        self._macros = {
            name: _macro(None, [token for line in self._counted(text, name).lines for token in line[0]])
            for name, text in macros.items()
        }
        self._folders, self._once, self._files = folders, set[Path](), dict[str, _File]()
        self.tokens: list[Token] = []

    def _counted(self, text: str, file: str, known: _File | None = None) -> _File:
        """A file counts each time that it is included."""
        count, where = known.tokens if known else check_length(text, file), Token("", file, 1)
        self._characters.add(len(text), where)
        self._read.add(count, where)
        self._handled.allow(limits.ALLOWANCE * count)
        return known or _File(text, count, list(lines_of(text, file)))

    def _substituted(self, macro: _Macro, given: Mapping[str, list[Token]], where: Token) -> list[Token]:
        self._handled.add(len(body := macro.body) + limits.USE_OF_A_MACRO, where)
        self._characters.add(macro.characters, where)
        found, expanded, pasting, at = list[Token](), dict[str, list[Token]](), False, 0
        while at < len(body):
            token, following = body[at], body[at + 1].text if at + 1 < len(body) else ""
            pasted, quoted = following == "##", token.text == "#" and following in given
            pieces, at = given.get(token.text, [token]), at + 1 + (pasted or quoted)
            if quoted:
                pieces = [token._replace(text=json.dumps(_spelled(given[following])))]
            elif token.text in given and not (pasting or pasted):
                if token.text not in expanded:
                    with self._depth.level(where):
                        expanded[token.text] = self._expanded(pieces)
                pieces = expanded[token.text]
            if pasting and pieces and found[-1].text != ",":
                pieces = [checked(token._replace(text=found.pop().text + pieces[0].text)), *pieces[1:]]
            elif pasting and not pieces and found[-1].text == "," and token.text == "__VA_ARGS__":
                found.pop()
            if pasting or quoted or token.text in given:
                self._handled.add(len(pieces), where)
                self._characters.add(_characters(pieces), where)
            found += pieces
            pasting = pasted and bool(found) and (pasting or bool(pieces))
        return found

    def _expanded(self, tokens: Sequence[Token]) -> list[Token]:
        found, stack = [], list(reversed(tokens))
        while stack:
            token = stack.pop()
            macro = None if token.text in token.hidden else self._macros.get(token.text)
            given: list[list[Token]] | None = []
            if macro and macro.parameters is not None:
                given = None
                if stack and stack[-1].text == "(":
                    before, given = len(stack), _arguments(stack, len(macro.parameters))
                    self._handled.add(before if given is None else before - len(stack) + len(given), token)
            if macro is None or given is None:
                found.append(token._replace(text=str(token.line)) if token.text == "__LINE__" else token)
                continue
            pieces = self._substituted(macro, dict(zip(macro.parameters or (), given, strict=False)), token)
            hidden, file, line = token.hidden | {token.text}, token.file, token.line
            limits.MACRO_DEPTH.check(len(hidden), token)
            joined = {own: own | hidden if own else hidden for own in {piece.hidden for piece in pieces}}
            stack += [Token(text, file, line, spaced, joined[own]) for text, _, _, spaced, own in reversed(pieces)]
        return found

    def _define(self, cursor: Cursor) -> None:
        name, parameters = cursor.name().text, None
        if not cursor.peek().spaced and cursor.accept("("):
            parameters = ["__VA_ARGS__" if cursor.accept("...") else cursor.name().text for _ in cursor.items(")")]
        self._macros[name] = _macro(parameters, cursor.tokens[cursor.at :])

    def _holds(self, where: Token, directive: str, rest: Sequence[Token]) -> bool:
        text = _spelled(rest)
        text = f"{'!' * directive.endswith('ndef')}defined {text}" if directive.endswith("def") else text
        text = re.sub(
            r"\bdefined\b ?(?:\( ?(\w+) ?\)|(\w+))", lambda x: f" {int((x[1] or x[2]) in self._macros)} ", text
        )
        cursor = Cursor(self._expanded(tokens_of(text, where.file, where.line)))
        value = evaluate(cursor, lambda name: name == "true")
        cursor.expect("")
        return bool(value)

    def _answer(self, where: Token, directive: str, rest: Sequence[Token], checks: list[str]) -> bool:
        """`checks` gets the lines with which a compiler confirms it."""
        number = len(self.answers)
        self.answers.append(self._settled.get(number, False))
        try:
            if number not in self._settled:
                self.answers[number] = self._holds(where, directive, rest)
        finally:
            otherwise = "#else\n" * self.answers[number]
            test = f"#{directive} {_spelled(rest)}\n{otherwise}#error {_DISPUTE}{number}\n#endif\n"
            checks.append(line_mark(where.line, where.file) + test)
        return self.answers[number]

    def disputed(self, log: str) -> dict[int, bool]:
        """The first condition that a compiler's log answers otherwise, if there is one."""
        numbers = sorted(int(number) for number in re.findall(rf"{_DISPUTE}(\d+)", log))
        return {n: not self.answers[n] for n in numbers[:1] if n < len(self.answers) and n not in self._settled}

    def _included(self, where: Token, rest: Sequence[Token], parents: tuple[Path, ...]) -> str | None:
        name = _spelled(self._expanded(rest) if rest and rest[0].is_name else rest)
        folders = [parent.parent for parent in parents[-1:] if name.startswith('"')] + list(self._folders)
        path = next((path.resolve() for folder in folders if os.path.isfile(path := folder / name[1:-1])), None)
        if path is None or path in self._once:
            return None if path is None else ""
        limits.INCLUDE_DEPTH.check(len(parents) + 1, where)
        self._includes.add(1, where)
        self._repeats[path] += 1
        limits.REPEATS.check(self._repeats[path], where)
        try:
            with path.open(encoding="utf-8-sig", errors="replace") as file:
                text = file.read(limits.CHARACTERS.most + 1)
        except OSError as error:
            raise CompileError(f"an included file cannot be read: {error}") from None
        return f"{self.run(text, str(path), (*parents, path))}\n"

    def run(self, text: str, file: str, parents: tuple[Path, ...] = ()) -> str:
        """Add to `tokens`, and return the text with the includes that were found put in."""
        pieces, copied, waiting, shift = [[line_mark(1, file)]], 0, list[Token](), 0
        checks: list[list[str]] = []  # for each open #if, the piece that comes before it
        branches: list[bool | None] = []  # whether each open one is taken; None where no later one can be
        repeated = file in self._files and self._files[file].text == text
        self._files[file] = known = self._counted(text, file, self._files[file] if repeated else None)
        for tokens, start, stop in known.lines:
            if tokens and (shift or tokens[0].file != file):
                tokens = [token._replace(file=file, line=token.line + shift) for token in tokens]
            is_directive = bool(tokens) and tokens[0].text == "#"
            if repeated and all(branches):  # What no guard skips is an expansion, and loses its allowance.
                cost = (limits.ALLOWANCE + 1) * (len(tokens) + 1) + limits.DIRECTIVE * is_directive
                self._handled.add(cost, tokens[0] if tokens else None)
            if not is_directive:
                waiting += tokens if all(branches) else ()
                continue
            self.tokens += self._expanded(waiting)
            waiting, where, directive, rest = [], tokens[0], _spelled(tokens[1:2]), tokens[2:]
            next_line, replacement = where.line + text.count("\n", start, stop) + 1, None
            try:
                if directive in ("if", "ifdef", "ifndef"):
                    checks.append([])
                    limits.CONDITION_DEPTH.check(len(checks), where)
                    if reached := all(branches):
                        pieces += [text[copied:start]], checks[-1], [line_mark(where.line, file)]
                        copied = start
                    branches.append(False if reached else None)
                    branches[-1] = self._answer(where, directive, rest, checks[-1]) if reached else None
                elif directive in ("elif", "else") and branches:
                    untaken = branches[-1] is False
                    branches[-1] = (
                        (directive == "else" or self._answer(where, "if", rest, checks[-1])) if untaken else None
                    )
                elif directive == "endif" and branches:
                    del branches[-1], checks[-1]
                elif not all(branches) or _HARMLESS.match(_spelled(tokens[1:])):
                    pass
                elif directive == "define":
                    self._define(Cursor(rest))
                elif directive == "undef":
                    self._macros.pop(_spelled(rest), None)
                elif directive == "line":
                    shift += evaluate(cursor := Cursor(rest), lambda name: None) - next_line
                    file = cursor.peek().text.strip('"') or file
                elif (directive, _spelled(rest)) == ("pragma", "once"):
                    self._once.update(parents[-1:])
                    replacement = ""
                elif directive != "include" or (replacement := self._included(where, rest, parents)) is None:
                    self.tokens.append(where._replace(text=f"#{directive} {_spelled(self._expanded(rest))}".strip()))
            except Unreadable:
                self.tokens.append(where._replace(text=f"#{directive} {_spelled(rest)}"))
            if replacement is not None:
                pieces.append([text[copied:start], replacement, line_mark(next_line, file)])
                copied = stop + 1
        self.tokens += self._expanded(waiting)
        self.tokens += [Token("#if with no #endif", file, text.count("\n") + 1)] * bool(branches)
        return "".join(chain(*pieces)) + text[copied:]
