"""Python functions that go on from where native code left, and those that it calls out to.

They have the program's own file, lines and names, so that an error in one reads as it would have.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

from fuseline.bytecode import inner_code
from fuseline.interop.loop_hooks import ONCE, hook_loops
from fuseline.interop.rewriting import rewrite_function
from fuseline.loops.model.code import BROKE, FINISHED, FIRST_EXIT
from fuseline.loops.walk import syntax
from fuseline.loops.walk.boxing import SESSION
from fuseline.loops.walk.callouts import Adapter, Reach
from fuseline.loops.walk.context import Frame, Step

# A continuation gets these besides the variables.
HELPERS = tuple(f"__fuseline_{word}__" for word in ("inner", "resumed", "unbound", "keep", "ended"))
INNER, RESUMED, UNBOUND, KEEP, ENDED = HELPERS
_CONTINUATION = "__fuseline_continuation__"
GOES_ON = FIRST_EXIT  # as the outcome of an iteration


def _function(title: str, parameters: Sequence[str], body: list[ast.stmt], at: ast.AST) -> ast.FunctionDef:
    definition: ast.FunctionDef = syntax.parsed(f"def f({', '.join(parameters)}): pass", at)[0]
    definition.name, definition.body = title, body
    return definition


def _compiled(definition: ast.FunctionDef, path: str) -> CodeType:
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it first compiled the text.
        code = compile(ast.fix_missing_locations(ast.Module([definition], [])), path, "exec", dont_inherit=True)
    return inner_code(code)[0]


def _is_rewritten(names: dict[str, Any]) -> bool:
    return "__fuseline_call__" in names


def adapter_for(adapter: Adapter, always_syncs: bool) -> FunctionType:
    """With `always_syncs`, a container may hold one of the region's variables."""
    source, names, (*operands, last), reach, at, _ = adapter
    body = [last]
    if reach is not Reach.OPERANDS and _is_rewritten(names):  # Only the program's own expression crosses to libraries.
        parameters = [statement.targets[0].id for statement in operands]  # type: ignore[attr-defined]
        body = rewrite_function(_function("f", parameters, body, at), names).body
    if reach is Reach.ANYTHING or (always_syncs and reach is Reach.CONTAINERS):
        before, after = syntax.parsed(f"{SESSION}.before()\n{SESSION}.after()", at)
        body = [before, ast.copy_location(ast.Try(body, [], [], [after]), at)]
    return FunctionType(_compiled(_function(source.name, [SESSION], [*operands, *body], at), source.path), names)


def _block_of(step: Step, frame: Frame) -> list[ast.stmt]:
    return getattr(step.parent or frame.source, step.block)  # type: ignore[no-any-return]


def _operator_in_place(statement: ast.AugAssign, done: dict[ast.AST, Any]) -> list[ast.stmt]:
    """Its target's parts are evaluated once."""
    target, value = statement.target, syntax.name(syntax.hidden("new", statement), statement, ast.Store)
    parts = {
        x: syntax.name(syntax.hidden("operand", x), x) for x in ast.iter_child_nodes(target) if isinstance(x, ast.expr)
    }
    steps = [
        syntax.assignment(syntax.name(y.id, x, ast.Store), syntax.substituted(x, done), x) for x, y in parts.items()
    ]
    if statement in done:
        return [*steps, syntax.assignment(syntax.substituted(target, parts), done[statement], statement)]
    old = done.get(target) or syntax.as_load(syntax.substituted(target, parts))
    update = ast.copy_location(ast.AugAssign(value, statement.op, syntax.substituted(statement.value, done)), statement)
    store = syntax.assignment(syntax.substituted(target, parts), syntax.name(value.id, statement), statement)
    return [*steps, syntax.assignment(value, old, statement), update, store]


class _Continuation:
    def __init__(self, frame: Frame, is_region: bool) -> None:
        self._frame = frame
        self._loop = frame.source.loop if is_region else None

    def _outcome(self, number: int, at: ast.AST) -> list[ast.stmt]:
        return syntax.parsed(f"return {ENDED}({number})", at)

    def _copy(self, statements: Any) -> Any:
        return syntax.substituted(statements, {})

    def _within(self, loop: Any, rest: list[ast.stmt]) -> list[ast.stmt]:
        """The rest of an iteration, in which `break` and `continue` keep their meaning, and then the others."""
        is_region = loop is self._loop
        others = self._outcome(GOES_ON, loop) if is_region else [self._copy(loop)]
        if isinstance(remaining := others[0], ast.For):
            items, position = (syntax.hidden(word, loop) for word in ("items", "position"))
            remaining.iter = syntax.parsed(f"{RESUMED}({items}, {position})", loop.iter)[0].value
        once = syntax.parsed(f"for {ONCE} in (0,): pass", loop)[0]
        once.body, once.orelse = rest or once.body, others
        return [once, *(self._outcome(BROKE, loop) if is_region else [])]

    def _first(self) -> list[ast.stmt]:
        """The statement at which native code left, with what has been done of it."""
        frame, step = self._frame, self._frame.path[-1]
        block = _block_of(step, frame)
        done = {node: syntax.name(name, node) for node, name in frame.saved}
        at = step.parent if not 0 <= step.number < len(block) else block[step.number]
        if frame.waiting is not None:
            where = frame.waiting if hasattr(frame.waiting, "lineno") else getattr(at, "iter", at)
            done[frame.waiting] = (call := syntax.parsed(f"{INNER}()", where)[0]).value
            if isinstance(frame.waiting, ast.stmt) and (frame.waiting is not at or not isinstance(at, ast.AugAssign)):
                return [call]
        if not 0 <= step.number < len(block):
            return []
        if isinstance(at, ast.AugAssign) and done:
            return _operator_in_place(at, done)
        if not isinstance(at, ast.While):
            return [syntax.substituted(at, done)]
        ending = self._outcome(FINISHED, at) if at is self._loop else self._copy(at.orelse)
        return [
            ast.copy_location(
                ast.If(syntax.substituted(at.test, done), self._within(at, self._copy(at.body)), ending), at
            )
        ]

    def body(self) -> list[ast.stmt]:
        frame = self._frame
        if self._loop is not None and len(frame.path) == 1 and isinstance(self._loop, ast.For):
            return self._outcome(GOES_ON, self._loop)
        statements = self._first()
        for step in frame.path[::-1]:
            statements += self._copy(_block_of(step, frame)[step.number + 1 :])
            if step.block == "body" and isinstance(step.parent, ast.For | ast.While):
                statements = self._within(step.parent, statements)
            elif isinstance(step.parent, ast.With):
                block = ast.With(self._copy(step.parent.items), statements or [ast.Pass()])
                statements = [ast.copy_location(block, step.parent)]
            elif step.block == "body" and isinstance(step.parent, ast.Try):
                rest = self._copy(step.parent.handlers), self._copy(step.parent.orelse)
                statements = [ast.copy_location(ast.Try(statements or [ast.Pass()], *rest, []), step.parent)]
        return statements or [ast.Pass()]


def continuation_code(
    frame: Frame, is_region: bool, names: Sequence[str], cells: Sequence[str], scope: dict[str, Any]
) -> CodeType:
    """A function of these variables and of the helpers. The region's says through ENDED how its iteration ended."""
    source, body = frame.source, _Continuation(frame, is_region).body()
    at = source.body[0]
    stored = syntax.assigned_in(ast.copy_location(ast.If(ast.Constant(True), body, []), at))
    outside = sorted(name for name in stored - source.locals - set(cells) if not syntax.is_hidden(name))
    head = [f"{word} {', '.join(each)}" for word, each in (("global", outside), ("nonlocal", cells)) if each]
    head += [f"if {name} is {UNBOUND}: del {name}" for name in names if not syntax.is_hidden(name)]
    definition = _function(_CONTINUATION, [*names, *HELPERS], [*syntax.parsed("\n".join(head), at), *body], at)
    holder = ast.fix_missing_locations(
        _function("holder", cells, [definition, *syntax.parsed(f"return {_CONTINUATION}", at)], at)
    )
    holder = rewrite_function(holder, scope) if _is_rewritten(scope) else holder
    if source.text is not None:
        hook_loops(holder, syntax.hooks_in(source.text, source.path), offers=False)
    if is_region and isinstance(own := holder.body[0], ast.FunctionDef):
        own.body = [ast.copy_location(ast.Try(own.body, [], [], syntax.parsed(f"{KEEP}()", at)), at)]
    return inner_code(_compiled(holder, source.path))[0].replace(co_name=source.name, co_qualname=source.name)
