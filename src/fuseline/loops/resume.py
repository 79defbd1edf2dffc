"""Python functions that go on from where native code left, and those that it calls out to.

They have the program's own file, lines and names, so that an error in one reads as it would have.
"""

from __future__ import annotations

import ast
import warnings
from collections.abc import Sequence
from types import CodeType
from typing import Any

from fuseline.bytecode import inner_code
from fuseline.interop.loop_hooks import hook_loops, own_nodes
from fuseline.interop.rewriting import rewrite_function
from fuseline.loops import syntax
from fuseline.loops.boxing import SESSION
from fuseline.loops.callouts import Adapter, Reach
from fuseline.loops.code import BROKE, FINISHED, FIRST_EXIT, RETURNED
from fuseline.loops.context import Frame, Step

# A continuation gets these besides the variables.
INNER, RESUMED, UNBOUND, KEEP = (f"__fuseline_{word}__" for word in ("inner", "resumed", "unbound", "keep"))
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


def adapter_code(adapter: Adapter, always_syncs: bool) -> CodeType:
    """With `always_syncs`, a container may hold one of the region's variables."""
    scope, body = adapter.scope, adapter.statements
    if adapter.reach is Reach.ANYTHING or (always_syncs and adapter.reach is Reach.CONTAINERS):
        before, after = syntax.parsed(f"{SESSION}.before()\n{SESSION}.after()", adapter.at)
        body = [*body[:-1], before, ast.copy_location(ast.Try(body[-1:], [], [], [after]), adapter.at)]
    definition = _function(scope.source.name, [SESSION], body, adapter.at)
    if adapter.reach is not Reach.OPERANDS and _is_rewritten(scope.globals):
        # Only the program's own expression crosses to libraries.
        names = [statement.targets[0].id for statement in adapter.statements[:-1]]  # type: ignore[attr-defined]
        inner = rewrite_function(_function("f", names, adapter.statements[-1:], adapter.at), scope.globals)
        holder = body[-1] if isinstance(body[-1], ast.Try) and body is not adapter.statements else definition
        holder.body = [*holder.body[:-1], *inner.body]
    return _compiled(definition, scope.source.path)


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
        self._loop = (
            frame.source.body[0] if is_region and isinstance(frame.source.body[0], ast.For | ast.While) else None
        )
        self._is_region = is_region
        self.once: list[ast.For] = []

    def _outcome(self, number: int, at: ast.AST) -> list[ast.stmt]:
        return syntax.parsed(f"return {number}, None", at)

    def _copy(self, statements: Any) -> Any:
        return syntax.substituted(statements, {})

    def _within(self, loop: Any, rest: list[ast.stmt]) -> list[ast.stmt]:
        """The rest of an iteration, in which `break` and `continue` keep their meaning, and then the others."""
        others = self._outcome(GOES_ON, loop) if loop is self._loop else [self._copy(loop)]
        if isinstance(remaining := others[0], ast.For):
            items, position = (syntax.hidden(word, loop) for word in ("items", "position"))
            remaining.iter = syntax.parsed(f"{RESUMED}({items}, {position})", loop.iter)[0].value
        self.once.append(once := syntax.parsed(f"for {syntax.hidden('once', loop)} in (0,): pass", loop)[0])
        once.body, once.orelse = rest or once.body, others
        return [once, *(self._outcome(BROKE, loop) if loop is self._loop else [])]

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
            elif step.block == "body" and isinstance(step.parent, ast.Try):
                rest = self._copy(step.parent.handlers), self._copy(step.parent.orelse)
                statements = [ast.copy_location(ast.Try(statements or [ast.Pass()], *rest, []), step.parent)]
        return statements or [ast.Pass()]


def continuation_code(
    frame: Frame, is_region: bool, names: Sequence[str], cells: Sequence[str], scope: dict[str, Any]
) -> CodeType:
    """A function of these variables and of four helpers. The region's gives its outcome and any result."""
    source, builder = frame.source, _Continuation(frame, is_region)
    at = source.body[0]
    originals = {
        node.lineno * 1000 + node.col_offset
        for node in own_nodes(ast.Module(source.body, []))
        if isinstance(node, ast.Return)
    }
    body = builder.body()
    if is_region:
        for node in own_nodes(ast.Module(body, [])):
            if isinstance(node, ast.Return) and node.lineno * 1000 + node.col_offset in originals:
                node.value = ast.Tuple([ast.Constant(RETURNED), node.value or ast.Constant(None)], ast.Load())
        body = [ast.Try(body, [], [], syntax.parsed(f"{KEEP}()", at))]
    stored = syntax.assigned_in(
        ast.If(ast.Constant(True), body, [], **{key: getattr(at, key) for key in at._attributes})
    )
    outside = sorted(
        name for name in stored if name not in source.locals and name not in cells and not syntax.is_hidden(name)
    )
    head = [f"{word} {', '.join(each)}" for word, each in (("global", outside), ("nonlocal", cells)) if each]
    head += [f"if {name} is {UNBOUND}: del {name}" for name in names if not syntax.is_hidden(name)]
    definition = _function(
        source.name, [*names, INNER, RESUMED, UNBOUND, KEEP], [*syntax.parsed("\n".join(head), at), *body], at
    )
    holder = ast.fix_missing_locations(
        _function(
            "holder", cells, [ast.Global([source.name]), definition] if source.name not in cells else [definition], at
        )
    )
    if source.checksum is not None:
        hook_loops(ast.Module([holder], []), source.path, source.checksum, builder.once)
    if _is_rewritten(scope):
        holder = rewrite_function(holder, scope)
    return inner_code(_compiled(holder, source.path))[0]
