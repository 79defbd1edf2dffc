"""Get a function's syntax tree, making sure that it matches the code that Python runs.

A file may have changed since it was imported, so its text is used only if it compiles to the function's own bytecode.
If there is no such text, the tree is rebuilt from the bytecode.
"""

import __future__

import ast
import dis
import inspect
import linecache
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary

from fuseline.errors import CompileError

_Definition = ast.FunctionDef | ast.Lambda
_Rewrite = Callable[[ast.Module], object]

_rewritten: dict[str, dict[str | bytes, _Rewrite]] = {}
stand_ins = WeakKeyDictionary[CodeType, CodeType]()  # code that a function has for a while, and its own

# `math.sin(x)` compiles to a method call or a plain one, according to whether the module imports `math`.
_IGNORED = frozenset(("PUSH_NULL", "EXTENDED_ARG", "NOP"))
_SIGNATURE_FLAGS = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def note_rewriting(path: str, text: str | bytes, rewrite: _Rewrite) -> None:
    """Say that `text` is compiled as `path` after `rewrite` has changed its tree in place."""
    _rewritten.setdefault(path, {})[text] = rewrite


def rewritings(path: str) -> list[tuple[str | bytes, _Rewrite]]:
    return list(_rewritten.get(path, {}).items())


def is_rewritten(path: str) -> bool:
    return path in _rewritten


def definition_of(function: FunctionType) -> ast.FunctionDef:
    """The parameters and body, with the lines of `co_filename`. The tree is shared, so it must not be changed."""
    code = stand_ins.get(function.__code__, function.__code__)
    return _definition(code, id(code))


@lru_cache(maxsize=1024)
def _definition(code: CodeType, identity: int) -> ast.FunctionDef:
    """`identity` is in the key because equal code objects may come from different files."""
    if code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise CompileError(
            f"{code.co_name} at {code.co_filename}:{code.co_firstlineno} is an async function, which cannot be "
            "compiled. Define it with a plain def."
        )
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it first compiled the text.
        found = next((node for text, rewrite in _texts(code) for node in _matches(code, text, rewrite)), None)
    if found is None:
        return _decompiled(code)
    if isinstance(found, ast.FunctionDef):
        return found
    definition = _template("def f(): pass")
    definition.name, definition.args = code.co_name, found.args
    definition.body = [ast.copy_location(ast.Return(found.body), found.body)]
    return ast.copy_location(definition, found)


def _decompiled(code: CodeType) -> ast.FunctionDef:
    from fuseline.frontend.decompiler import UnsupportedBytecode, body_of

    definition = _template("def f(): pass")
    try:
        definition.name, definition.body = code.co_name, body_of(code)
    except UnsupportedBytecode as error:
        if linecache.getlines(code.co_filename):
            why, advice = "is not what that file now holds", "If the file has changed, import or run it again."
        else:
            why, advice = "has no source text", "Do without it, or define the function in a file or a notebook."
        raise CompileError(
            f"{code.co_name} at {code.co_filename}:{error.line} {why}, and {error.what} cannot be rebuilt from "
            f"bytecode. {advice}"
        ) from None
    arguments, names = definition.args, (ast.arg(name) for name in code.co_varnames)
    arguments.posonlyargs = list(islice(names, code.co_posonlyargcount))
    arguments.args = list(islice(names, code.co_argcount - code.co_posonlyargcount))
    arguments.kwonlyargs = list(islice(names, code.co_kwonlyargcount))
    arguments.kw_defaults = [None] * code.co_kwonlyargcount
    arguments.vararg = next(names) if code.co_flags & inspect.CO_VARARGS else None
    arguments.kwarg = next(names) if code.co_flags & inspect.CO_VARKEYWORDS else None
    definition.lineno = definition.end_lineno = code.co_firstlineno
    return ast.fix_missing_locations(definition)


def _texts(code: CodeType) -> Iterator[tuple[str | bytes, _Rewrite | None]]:
    """Each text that `code` may have come from, with what was done to its tree."""
    path = code.co_filename
    yield from rewritings(path)
    if typed := getattr(linecache, "_getlines_from_code", None):  # The prompt and -c, from Python 3.13.
        yield "".join(typed(code)), None
    rewrite = rewrite_asserts if "@pytest_ar" in code.co_names else None
    yield "".join(linecache.getlines(path)), rewrite
    linecache.checkcache(path)
    yield "".join(linecache.getlines(path)), rewrite


def rewrite_asserts(module: ast.Module, source: bytes = b"", path: str | None = None, config: Any = None) -> None:
    """As pytest does, if that has been imported."""
    if rewrite := getattr(sys.modules.get("_pytest.assertion.rewrite"), "rewrite_asserts", None):
        rewrite(module, source, path, config)
    for node in ast.walk(module):
        if isinstance(node, ast.stmt | ast.alias) and node.end_lineno is None:  # as in the imports that it adds
            node.end_lineno, node.end_col_offset = node.lineno, node.col_offset


def _matches(code: CodeType, text: str | bytes, rewrite: _Rewrite | None) -> Iterator[_Definition]:
    """The definitions in `text` that compile to `code`."""
    key = code.co_name, code.co_firstlineno
    written = _definitions(text, None).get(key, {})
    compiled = _definitions(text, rewrite).get(key, {})
    for column, node in written.items():
        if (
            column in compiled
            and (twin := compiled_like(compiled[column], code))
            and _behaviour(twin) == _behaviour(code)
        ):
            yield node


@lru_cache(maxsize=8)
def _definitions(text: str | bytes, rewrite: _Rewrite | None) -> dict[tuple[str, int], dict[int, _Definition]]:
    """By name and first line, as a code object gives them, and then by column."""
    try:
        module = ast.parse(text)
    except (SyntaxError, ValueError):
        return {}
    if rewrite:
        rewrite(module)
    found: dict[tuple[str, int], dict[int, _Definition]] = {}
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0] if node.decorator_list else node
            found.setdefault((node.name, first.lineno), {})[node.col_offset] = node
        elif isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), {})[node.col_offset] = node
    return found


def _template(text: str) -> ast.FunctionDef:
    definition = ast.parse(text).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


def compiled_like(node: _Definition, like: CodeType) -> CodeType | None:
    """The code of `node` in a scope that holds the free variables of `like`."""
    scope = _template(f"def scope({', '.join(like.co_freevars)}): pass")
    if isinstance(node, ast.Lambda):
        scope.body = [ast.Expr(node)]
    else:
        inner = _template("def f(): pass")
        inner.name, inner.args, inner.body = node.name, node.args, node.body
        scope.body = [inner] if node.name in like.co_freevars else [ast.Global([node.name]), inner]
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = ast.fix_missing_locations(ast.Module([scope], []))
    try:
        code: CodeType = compile(module, like.co_filename, "exec", flags, dont_inherit=True)
    except SyntaxError:
        return None
    for _ in range(2):  # Lambdas among the defaults come earlier.
        code = [constant for constant in code.co_consts if isinstance(constant, CodeType)][-1]
    return code


def _behaviour(value: object) -> object:
    """Equal for two constants, or two code objects, only if they act alike."""
    if isinstance(value, tuple | frozenset):
        return type(value)(map(_behaviour, value))
    if not isinstance(value, CodeType):
        return type(value), repr(value) if isinstance(value, float | complex | slice) else value
    bytecode = dis.Bytecode(value)
    kept: list[dis.Instruction] = []
    index = {}
    for instruction in bytecode:
        index[instruction.offset] = len(kept)
        if instruction.opname not in _IGNORED:
            kept.append(instruction)

    def operand(instruction: dis.Instruction) -> object:
        if instruction.opcode in dis.hasjrel:
            return index[instruction.argval]
        if instruction.opcode in dis.hasconst:
            return _behaviour(value.co_consts[instruction.arg or 0])
        return instruction.argval

    handlers = bytecode.exception_entries  # type: ignore[attr-defined]
    return (
        (value.co_argcount, value.co_kwonlyargcount, value.co_flags & _SIGNATURE_FLAGS, value.co_varnames),
        tuple((each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(each)) for each in kept),
        tuple((index.get(each.start), index.get(each.end), index.get(each.target)) for each in handlers),
    )
