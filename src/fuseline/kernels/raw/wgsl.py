"""Read an entry point's parameters from WGSL: its bindings in order, with one for each member of a uniform struct."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fuseline.backends.raw import Parameter
from fuseline.kernels.raw import layouts, limits
from fuseline.kernels.raw.c_kernels import missing_kernel
from fuseline.kernels.raw.layouts import Declared, Type, array, number, vector
from fuseline.kernels.raw.limits import Meter
from fuseline.kernels.raw.tokens import Cursor, Token, Unreadable, check_length, check_nesting, evaluate, tokens_of

_NUMBERS = {"f32": "f4", "i32": "i4", "u32": "u4", "f16": "f2", "f64": "f8", "i64": "i8", "u64": "u8"}
_ENDINGS = {"f": "f32", "i": "i32", "u": "u32", "h": "f16"}
_TYPE = re.compile(rf"({'|'.join(_NUMBERS)}|bool|vec[234]|mat[234]x[234]|array)[fiuh]?(<.*>)?")


def _without_comments(source: str) -> str:
    """Block comments nest. Lines keep their numbers."""
    pieces, depth, in_line = [], 0, False
    parts = re.split(r"(/\*|\*/|//|\n)", source, maxsplit=limits.TOKENS.most + 1)
    limits.TOKENS.check(len(parts) // 2)
    for piece in parts:
        in_line = piece != "\n" and (in_line or (piece == "//" and not depth))
        depth += piece == "/*" and not in_line
        pieces.append(piece if piece == "\n" or not (depth or in_line) else " ")
        depth -= piece == "*/" and depth > 0
    return "".join(pieces)


def _type_of(default: str) -> str | None:
    """Of an override, if it has this for its default."""
    if found := re.fullmatch(r"([fiu]32|f16|bool)\s*\([^()]*\)", default := default.strip(" \t=-")):
        return found[1]
    if re.fullmatch(r"(0[xX][\da-fA-F]+|\d+)[iu]?", default):
        return "u32" if default[-1] == "u" else "i32"
    if re.fullmatch(r"[\d.]+([eE][+-]?\d+)?[fh]?", default):
        return "f16" if default[-1] == "h" else "f32"
    return "bool" if default in ("true", "false") else None


def _declares(code: str, name: str) -> bool:
    """Outside any function."""
    found = re.finditer(rf"\b(const|alias|struct|fn)\s+{name}\b", code)
    return any(code.count("{", 0, x.start()) == code.count("}", 0, x.start()) for x in found)


def with_defines(source: str, defines: Mapping[str, str], file: str) -> str:
    """There is no preprocessor. A define sets an override, or declares a name that the source uses and does not."""
    code = _without_comments(source)
    for name, text in defines.items():
        if found := re.search(rf"(?:@id\s*\(\s*\w+\s*\)\s*)?\boverride\s+{name}\b\s*(?::([^=;]*))?(=[^;]*)?;", code):
            if not (type := found[1] or _type_of(" ".join((found[2] or "").split()))):
                where = Token(name, file, code.count("\n", 0, found.start()) + 1)
                raise Unreadable(where, f"write the type of the override {name!r}, so that a define can set it")
            declaration = f"const {name}: {type.strip()} = {text};" + "\n" * found[0].count("\n")
            code = source = code[: found.start()] + declaration + code[found.end() :]
        elif re.search(rf"\b{name}\b", code) and not _declares(code, name):
            source += f"\n{'alias' if _TYPE.fullmatch(text) else 'const'} {name} = {text};"
            code = _without_comments(source)
    return source


def _free_names(tokens: Sequence[Token]) -> Iterator[str]:
    """Those in a declaration that are not its own parameters, members or local names."""
    texts, scopes, coming = [token.text for token in tokens], [("", set[str]())], set[str]()
    for before, text, after in zip(texts, texts[1:], texts[2:], strict=False):
        if text in ("{", "for"):
            scopes.append((text, set()))
        elif text == "}":
            scopes.pop()
            del scopes[len(scopes) - (scopes[-1][0] == "for") :]
        if text in ("{", ";"):  # A name is not in scope in its own declaration.
            scopes[-1][1].update(coming)
            coming.clear()
        elif before in ("let", "var", "const") or (after == ":" and (before == ">" or len(scopes) == 1)):
            coming.add(text)
        elif before != "." and not any(text in names for _, names in scopes):
            yield text


class _Item(NamedTuple):
    keyword: str
    attributes: dict[str, Sequence[Token]]  # each with what follows its opening parenthesis
    options: list[str]  # of a variable: its address space and access
    tokens: Sequence[Token]  # from its name on


def _attributes(cursor: Cursor) -> dict[str, Sequence[Token]]:
    found = {}
    while cursor.accept("@"):
        name = cursor.take().text
        found[name] = cursor.skip()[1:] if cursor.peek().text == "(" else ()
    return found


def _split_angles(tokens: Sequence[Token]) -> Iterator[Token]:
    """As in `array<vec2<f32>>`, where `>>` is no shift."""
    for token, after in zip(tokens, [*tokens[1:], None], strict=True):
        closes = token.text == ">>" and after and after.text in (";", ",", "}", ">", ">>", "=", ")")
        yield from [token._replace(text=">")] * 2 if closes else [token]


def checked_tokens(source: str, file: str) -> list[Token]:
    check_length(code := _without_comments(source), file)
    check_nesting(tokens := tokens_of(code, file))
    return list(_split_angles(tokens))


class _Module:
    def __init__(self, tokens: Sequence[Token]) -> None:
        cursor, self._depth = Cursor(tokens), Meter(limits.DEPTH)
        self._constants, self._types = dict[str, int | None](), dict[str, Type]()  # so that each is worked out once
        self.declared: dict[str, _Item] = {}
        while cursor.peek().text:
            attributes, keyword = _attributes(cursor), cursor.take().text
            options = [cursor.take().text for _ in cursor.items(">")] if keyword == "var" and cursor.accept("<") else []
            start = cursor.at
            while keyword != ";" and cursor.skip()[-1].text not in (";", "}"):
                pass
            if keyword in ("var", "const", "override", "alias", "struct", "fn"):
                self.declared[cursor.tokens[start].text] = _Item(
                    keyword, attributes, options, cursor.tokens[start : cursor.at]
                )

    def constant(self, name: str) -> int | None:
        if name not in self._constants:
            tokens = self.declared[name].tokens if name in self.declared else ()
            texts = [token.text for token in tokens]
            self._constants[name] = self.numbers(tokens[texts.index("=") + 1 :], ";")[0] if "=" in texts else None
        return self._constants[name]

    def numbers(self, tokens: Sequence[Token], closer: str = ")") -> list[int]:
        cursor = Cursor([token for token in tokens if token.text not in ("u32", "i32")], self._depth)
        return [evaluate(cursor, self.constant) for _ in cursor.items(closer)]

    def _struct(self, item: _Item) -> Type:
        cursor, fields = Cursor(item.tokens[2:]), []
        for _ in cursor.items("}"):
            given, name = _attributes(cursor), cursor.name().text
            cursor.expect(":")
            type = self.type(cursor)
            size, alignment = (self.numbers(given[key])[0] if key in given else 0 for key in ("size", "align"))
            fields.append((name, replace(type, size=size or type.size, alignment=alignment or type.alignment)))
        return layouts.record("struct", item.tokens[0].text, fields)

    def type(self, cursor: Cursor) -> Type:
        token = cursor.name()
        with self._depth.level(token):
            if (item := self.declared.get(token.text)) is None:
                return self._built_in(token, cursor)
            if token.text not in self._types:
                struct = item.keyword == "struct"
                self._types[token.text] = self._struct(item) if struct else self.type(Cursor(item.tokens[2:]))
            return self._types[token.text]

    def _built_in(self, token: Token, cursor: Cursor) -> Type:
        if token.text in _NUMBERS:
            return number(_NUMBERS[token.text])
        if not (found := re.fullmatch(r"(?:array|atomic|(?:vec|mat([234])x)([234])([fiuh])?)", token.text)):
            raise Unreadable(token, f"a binding of the type {token.text!r} cannot be passed")
        if found[3]:
            inner, counts = number(_NUMBERS[_ENDINGS[found[3]]]), []
        else:
            cursor.expect("<")
            inner, start = self.type(cursor), cursor.at + cursor.accept(",")
            while cursor.skip()[0].text != ">":
                pass
            counts = self.numbers([*cursor.tokens[start : cursor.at - 1], token._replace(text=")")])
        if not found[2]:
            return array(inner, *counts or [0]) if token.text == "array" else inner
        rows = int(found[2])
        column = vector(inner, rows, rows * inner.size, (rows + (rows == 3)) * inner.size)
        return array(column, int(found[1])) if found[1] else column

    def used_by(self, entries: Sequence[str]) -> set[str]:
        found, waiting = set[str](), list(entries)
        while waiting:
            if (name := waiting.pop()) in self.declared and name not in found:
                found.add(name)
                waiting += _free_names(self.declared[name].tokens)
        return found

    def parameters(self, item: _Item) -> list[Parameter]:
        name, type = item.tokens[0], self.type(Cursor(item.tokens[2:]))
        binding = self.numbers(item.attributes["group"])[0], self.numbers(item.attributes["binding"])[0]
        if item.options[0] == "storage":
            last = type.members[-1] if type.kind == "struct" else layouts.Member("", 0, type)
            open_ended = last.type.kind == "array" and not last.type.count
            least = (
                -(-(last.offset + layouts.stride_of(last.type.of)) // type.alignment) * type.alignment
                if open_ended
                else type.size
            )
            found = layouts.array_parameter(name.text, type.element, "read_write" in item.options)
            return [replace(found, binding=binding, least=least, nbytes=found.nbytes if type.kind == "array" else 1)]
        members = type.members if type.kind == "struct" else [layouts.Member(name.text, 0, type)]
        values = [layouts.value_parameter(member.name, member.type, member.offset) for member in members]
        if None in values:
            raise Unreadable(
                name, f"the uniform {name.text!r} is too large to pass by value; make it a storage binding"
            )
        return [replace(value, binding=binding, nbytes=type.size) for value in values if value]


def read_wgsl(tokens: Sequence[Token], name: str) -> Declared:
    """Bindings that only other entry points use are left out."""
    module = _Module(tokens)
    entries = [entry for entry, item in module.declared.items() if "compute" in item.attributes]
    if name not in entries:
        raise missing_kernel(name, entries)
    foreign = module.used_by(entries) - module.used_by([name])
    bound = [item for own, item in module.declared.items() if "binding" in item.attributes and own not in foreign]
    parameters = sorted((p for item in bound for p in module.parameters(item)), key=lambda p: p.binding)
    return Declared(parameters, (*module.numbers(module.declared[name].attributes["workgroup_size"]), 1, 1)[:3])
