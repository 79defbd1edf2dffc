"""The source of loops and of the functions that they call, in a form in which each statement stores at most once."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from fuseline.errors import CompileError
from fuseline.frontend.source import definition_of
from fuseline.interop.hooked_source import module_of, rewritten_definition, statement_of
from fuseline.interop.loop_hooks import (
    COMPREHENSIONS,
    NOT_RESUMABLE,
    SCOPES,
    SEE_THE_FRAME,
    Hooks,
    LoopKey,
    hooks_for,
    local_names,
    own_nodes,
)
from fuseline.loops.model.values import Unsupported

_PREFIX = "__fuseline_"


def hidden(word: str, node: Any) -> str:
    """The name of a variable that the program does not have."""
    return f"{_PREFIX}{word}_{node.lineno}_{node.col_offset}_{node.end_lineno}_{node.end_col_offset}__"


def is_hidden(name: str) -> bool:
    return name.startswith(_PREFIX)


def name(text: str, at: ast.AST, context: type[ast.expr_context] = ast.Load) -> ast.Name:
    return ast.copy_location(ast.Name(text, context()), at)


def assignment(target: ast.expr, value: ast.expr, at: ast.AST) -> ast.Assign:
    return ast.copy_location(ast.Assign([target], value), at)


def parsed(text: str, at: ast.AST) -> list[Any]:
    """Statements that stand at that node's place."""
    body = ast.parse(text).body
    for node in (node for statement in body for node in ast.walk(statement)):
        ast.copy_location(node, at)
    return body


def substituted(node: Any, replacements: Mapping[Any, Any]) -> Any:
    """A deep copy."""
    if isinstance(node, list):
        return [substituted(item, replacements) for item in node]
    if not isinstance(node, ast.AST):
        return node
    if node in replacements:
        return substituted(replacements[node], {})
    return ast.copy_location(
        type(node)(**{field: substituted(x, replacements) for field, x in ast.iter_fields(node)}), node
    )


def _single_stores(target: ast.expr, value: ast.expr, at: ast.AST) -> list[ast.stmt]:
    parts = getattr(target, "elts", ())
    if all(isinstance(part, ast.Name) for part in parts) or any(isinstance(part, ast.Starred) for part in parts):
        return [assignment(target, value, at)]
    temporaries = [hidden("part", part) for part in parts]
    unpacked = ast.copy_location(ast.Tuple([name(each, at, ast.Store) for each in temporaries], ast.Store()), target)
    stores = (_single_stores(part, name(each, at), at) for part, each in zip(parts, temporaries, strict=True))
    return [assignment(unpacked, value, at), *(statement for each in stores for statement in each)]


class _Simplifier(ast.NodeTransformer):
    def __init__(self, class_name: str) -> None:
        self._prefix = "_" + class_name.lstrip("_") if class_name.lstrip("_") else ""

    def _mangled(self, text: str) -> str:
        return self._prefix + text if text.startswith("__") and not text.endswith("__") else text

    def visit_Name(self, node: ast.Name) -> ast.AST:
        node.id = self._mangled(node.id)
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        node.attr = self._mangled(node.attr)
        return self.generic_visit(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        return (
            self.visit(assignment(node.target, node.value, node)) if node.value else ast.copy_location(ast.Pass(), node)
        )

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        self.generic_visit(node)
        if len(node.targets) == 1:
            return _single_stores(node.targets[0], node.value, node)
        value = hidden("value", node)
        stores = [statement for target in node.targets for statement in _single_stores(target, name(value, node), node)]
        return [assignment(name(value, node, ast.Store), node.value, node), *stores]

    def visit_For(self, node: ast.For) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(target := node.target, ast.Name):
            node.target = name(item := hidden("item", target), target, ast.Store)
            node.target.pattern = target  # type: ignore[attr-defined]
            node.body = [*_single_stores(target, name(item, target), target), *node.body]
        return node


@dataclass(eq=False)
class Source:
    """Statements, and what their names mean. At a module's top level there are no locals."""

    name: str
    path: str
    body: list[ast.stmt]
    locals: frozenset[str]
    arguments: ast.arguments | None = None
    text: str | bytes | None = None  # of the file, if its loops have hooks
    loop: ast.For | ast.While | None = None  # if the body is one loop of a function or a module


def _class_of(qualified: str) -> str:
    """The innermost class around a function, which mangles its private names."""
    parts = qualified.split(".")
    return next(
        (part for part, after in zip(parts[-2::-1], parts[::-1], strict=False) if "<locals>" not in (part, after)), ""
    )


@lru_cache(maxsize=8)
def hooks_in(text: str | bytes, path: str) -> Hooks:
    return hooks_for(module_of(text), path, text)


def hooked_source(key: LoopKey) -> Source:
    if (found := statement_of(key)) is None:
        raise Unsupported("its source is not at hand")
    text, (*around, loop) = found
    simplifier = _Simplifier(next((each.name for each in around[::-1] if isinstance(each, ast.ClassDef)), ""))
    if isinstance(loop, ast.FunctionDef):
        return _of_definition(loop, simplifier, key.path, text)
    own = frozenset(map(simplifier._mangled, local_names(around[-1]) if around else ()))
    title = around[-1].name if around else "<module>"
    if not isinstance(loop, ast.For | ast.While):
        result = ast.copy_location(ast.Return(simplifier.visit(substituted(loop.value, {}))), loop)
        return Source(title, key.path, [result], frozenset(), None, text)
    simple = simplifier.visit(substituted(loop, {}))
    return Source(title, key.path, [simple], own, None, text, simple)


def _definition(function: FunctionType) -> tuple[Any, str | bytes | None]:
    """`definition_of` would compile the file again, to be sure of a text that `fuseline run` has kept."""
    if found := rewritten_definition(function):
        return found
    try:
        return definition_of(function), None
    except CompileError:
        raise Unsupported("a function whose source is not at hand") from None


def may_outlive(node: ast.AST) -> bool:
    """Whether it makes a function or a generator that could use its variables later."""
    consumed = {arg for each in ast.walk(node) if isinstance(each, ast.Call) and _consumes(each) for arg in each.args}
    return any(
        isinstance(each, (*SCOPES, ast.GeneratorExp)) and each not in consumed - _lambdas(node)
        for each in ast.walk(node)
    )


def _lambdas(node: ast.AST) -> set[ast.AST]:
    return {each for each in ast.walk(node) if isinstance(each, ast.Lambda)}


def _consumes(call: ast.Call) -> bool:
    called = getattr(call.func, "id", getattr(call.func, "attr", ""))
    return called in ("sum", "min", "max", "any", "all", "list", "tuple", "set", "sorted", "join", "fsum")


_sources: dict[CodeType, Source | str] = {}


def function_source(function: FunctionType) -> Source:
    if (code := function.__code__) not in _sources or getattr(
        _sources[code], "path", code.co_filename
    ) != code.co_filename:
        try:
            _sources[code] = _function_source(function)
        except Unsupported as reason:
            _sources[code] = str(reason)
        if len(_sources) > 1024:
            del _sources[next(iter(_sources))]
    if isinstance(found := _sources[code], str):
        raise Unsupported(found)
    return found


def _function_source(function: FunctionType) -> Source:
    code = function.__code__
    if code.co_flags & (
        inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR | inspect.CO_VARKEYWORDS
    ):
        raise Unsupported("a generator, or a function that takes any keywords")
    definition, text = _definition(function)
    return _of_definition(definition, _Simplifier(_class_of(code.co_qualname)), code.co_filename, text)


def _of_definition(definition: ast.FunctionDef, simplifier: _Simplifier, path: str, text: str | bytes | None) -> Source:
    own, body = local_names(definition), ast.Module(substituted(definition.body, {}), [])
    for node in own_nodes(body):
        word = getattr(node, "id", getattr(node, "attr", ""))
        if word in SEE_THE_FRAME or word in ("super", "globals") or isinstance(getattr(node, "ctx", None), ast.Del):
            raise Unsupported("a function that looks at its frame")
    if may_outlive(body):
        raise Unsupported("a function that makes functions")
    declarations = {
        node: ast.copy_location(ast.Pass(), node) for node in own_nodes(body) if isinstance(node, NOT_RESUMABLE)
    }
    statements = simplifier.visit(substituted(body, declarations)).body
    return Source(definition.name, path, statements, frozenset(map(simplifier._mangled, own)), definition.args, text)


def free_names(node: ast.AST) -> list[str]:
    """Those that an expression reads from outside itself."""
    if isinstance(node, ast.Name):
        return [node.id]
    found = [name for child in ast.iter_child_nodes(node) for name in free_names(child)]
    if isinstance(node, COMPREHENSIONS):
        bound = {x.id for part in node.generators for x in ast.walk(part.target) if isinstance(x, ast.Name)}
        found = [*free_names(node.generators[0].iter), *(each for each in found if each not in bound)]
    return list(dict.fromkeys(found))


@lru_cache(maxsize=256)
def folded(source: Any, is_written: bool, steps: tuple[str, str, str], around: Source, used: tuple[str, ...]) -> Source:
    """A function that goes through a comprehension as it is written, or else through an iterable, with these steps."""
    items, item, result, seen = (hidden(word, source) for word in ("source", "each", "result", "seen"))
    start, step, end = (parsed(text.format(item=item, result=result, seen=seen), source) for text in steps)
    element, clauses = name(item, source), [ast.comprehension(name(item, source, ast.Store), source, [], 0)]
    if is_written:
        element, clauses = substituted(source.elt, {}), substituted(source.generators, {})
        step = [assignment(name(item, source, ast.Store), element, source), *step]
    for clause in clauses[::-1]:
        for test in clause.ifs[::-1]:
            step = [ast.copy_location(ast.If(test, step, []), test)]
        iterable = name(items, source) if clause is clauses[0] else clause.iter
        step = [ast.copy_location(ast.For(clause.target, iterable, step, []), clause.target)]
    own = {each.id for clause in clauses for each in ast.walk(clause.target) if isinstance(each, ast.Name)}
    body = _Simplifier("").visit(ast.Module([*start, *step, *end], [])).body
    return Source(around.name, around.path, body, frozenset((*own, *used)))


def operand_name(number: int, at: ast.AST) -> ast.Name:
    return name(f"{_PREFIX}operand{number}__", at)


def returns_nothing(source: Source) -> bool:
    return not any(isinstance(node, ast.Return) and node.value for node in own_nodes(ast.Module(source.body, [])))


@lru_cache(maxsize=256)
def constructor(call: ast.Call, around: Source) -> Source:
    """A function of a blank object and of the call's arguments, which initialises the object and returns it."""
    words = [""] * (1 + len(call.args)) + [f"{each.arg}=" for each in call.keywords]
    names = [operand_name(number, call).id for number in range(len(words))]
    given = ", ".join(word + each for word, each in zip(words[1:], names[1:], strict=True))
    body = parsed(f"{names[0]}.__init__({given})\nreturn {names[0]}", call)
    return Source(around.name, around.path, body, frozenset(names))


def as_load(target: Any) -> Any:
    """It changes the node."""
    if hasattr(target, "ctx"):
        target.ctx = ast.Load()
    return target


def assigned_in(statement: ast.stmt) -> set[str]:
    holder = parsed("def f(): pass", statement)[0]
    holder.body = [statement]
    return local_names(holder)
