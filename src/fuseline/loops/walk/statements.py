"""Statements other than loops. Each method says whether the statement's end can be reached."""

from __future__ import annotations

import ast
import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from fuseline.codegen import regions
from fuseline.guards import Place
from fuseline.interop.loop_hooks import own_nodes
from fuseline.loops.forms import arrays, functions, indexing, iteration, objects
from fuseline.loops.model.code import FALSE, RETURNED, Code
from fuseline.loops.model.poly import Poly
from fuseline.loops.model.values import (
    MISSING,
    NONE,
    Array,
    Elements,
    Group,
    Object,
    OneOf,
    Selected,
    Static,
    Unsupported,
    Value,
)
from fuseline.loops.walk import syntax
from fuseline.loops.walk.callouts import Reach
from fuseline.loops.walk.calls import Calls
from fuseline.loops.walk.context import Step
from fuseline.loops.walk.entry import Entry
from fuseline.loops.walk.expressions import CONTAINERS, OPERATORS, operand_nodes, reach_of
from fuseline.loops.walk.syntax import operand_name

RESULT = "__fuseline_returned__"
_STATEMENT_NS = 1_500_000  # to compile one, without its loop nests
_ERROR_KINDS = frozenset(("all", "divide", "over", "under", "invalid"))
_LAYOUT = ("shape", "dtype", "strides", "writeable")  # An object that has one of these set may be an array in use.
_REPORTING_CALLS = 4


def _is_rare(test: ast.expr) -> bool:
    """As a test for every hundredth step, or for the last one, is."""
    nodes = list(ast.walk(test))
    divisors = [node.right for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)]
    equals = [node.comparators[0] for node in nodes if isinstance(node, ast.Compare) and type(node.ops[0]) is ast.Eq]
    return any(getattr(x, "value", 0) not in (2, 3, 4) for x in divisors) or ast.BinOp in map(type, equals)


class Statements(Calls):
    def __init__(self, code: Code, entry: Entry, frame: Place) -> None:
        super().__init__(code, entry, frame)
        self._first_temporary: list[int] = []  # of each statement that is open
        self.completes = False  # whether native code can complete an iteration of the region, or a call of it

    def block(self, parent: Any, field: str) -> bool:
        scope, code = self.scope, self.code
        for number, statement in enumerate(getattr(parent or scope.source, field)):
            scope.path.append(Step(parent, field, number))
            code.site, temporaries = (scope.key, statement), len(code.temporaries)
            self._first_temporary.append(temporaries)
            code.costs.compiling += _STATEMENT_NS
            try:
                with self.attempt():
                    is_reached = getattr(self, f"_{type(statement).__name__}", self._as_a_statement)(statement)
            except Unsupported as reason:
                self.leave(statement, reason)
                is_reached = False
            if is_reached:
                self.end_statement(temporaries)
            scope.saved, scope.pending, scope.own = {}, [], 0
            del code.temporaries[temporaries:]
            self._first_temporary.pop()
            scope.path.pop()
            if not is_reached:
                return False
        return True

    def _end_header(self) -> None:
        """Of a compound statement, whose parts are statements of their own."""
        self.end_statement(self._first_temporary[-1])

    def _as_a_statement(self, node: ast.stmt) -> bool:
        """Python runs it, with the local variables by value. Native code sees whether it has changed any others."""
        inside, scope = [node, *own_nodes(node)], self.scope
        own = (*scope.cells, *scope.source.locals)
        assigned = syntax.assigned_in(node)
        jumps = any(isinstance(each, ast.Break | ast.Continue | ast.Return | ast.Raise) for each in inside)
        names = syntax.free_names(node)
        if (
            jumps
            or syntax.may_outlive(node)
            or any(x in own or syntax.is_hidden(x) for x in assigned)
            or scope.cells.keys() & names
        ):
            raise Unsupported(f"the statement {type(node).__name__.lower()}")
        self.note(node, f"calls out for the statement {type(node).__name__.lower()}")
        copy = syntax.substituted(node, {})
        statement = ast.If(ast.Constant(True), [ast.Global(sorted(assigned)), copy], []) if assigned else copy
        values = {name: self.read(*self.locate(name)) for name in names if name in own}
        self.run_in_python(node, ast.copy_location(statement, node), values, Reach.ANYTHING)
        return True

    def _Pass(self, node: ast.Pass) -> bool:
        return True

    def _Expr(self, node: ast.Expr) -> bool:
        self.discarded = node.value
        self.value(node.value)
        return True

    def _Assert(self, node: ast.Assert) -> bool:
        if __debug__:
            self.code.check(self.condition(node.test))
        return True

    def _unpacked(self, node: ast.Assign, value: Value, count: int) -> Sequence[Value]:
        code = self.code
        if isinstance(value, Elements | Selected):
            value = arrays.in_memory(code, value)
        if isinstance(value, Object) and value.type is None:
            code.check(objects.type_of(code, value.address.expr).eq(code.object(tuple)))
            value = Object(value.address, tuple)
        if isinstance(value, Group) and value.cls in (tuple, list):
            code.require_equal(Poly.of(len(value.items)), Poly.of(count))
            return value.items
        items = iteration.items_of(code, value)
        code.require_equal(items.length(), Poly.of(count))
        return [items.item(Poly.of(number)) for number in range(count)]

    def _Assign(self, node: ast.Assign) -> bool:
        target, (value,) = node.targets[0], self.operands([node.value])
        self.code.charge(10)
        if isinstance(target, ast.Name):
            self.assign(self.locate(target.id)[0], self.kept(node.value, value))
        elif isinstance(target, ast.Tuple | ast.List):
            if not all(isinstance(each, ast.Name) for each in target.elts):
                raise Unsupported("unpacking with a star")
            items = [
                self.kept(name, x)
                for name, x in zip(target.elts, self._unpacked(node, value, len(target.elts)), strict=True)
            ]
            for item in items:
                self._hold(item)  # An earlier store may drop the last other reference.
            for name, item in zip(target.elts, items, strict=True):
                self.assign(self.locate(name.id)[0], item)  # type: ignore[attr-defined]
        else:
            parts = self.operands(list(operand_nodes(target)))
            self._store(node, target, parts, self.scope.pending[0][1])
        return True

    def _Raise(self, node: ast.Raise) -> bool:
        self.code.check(FALSE)
        return False

    def _hold(self, value: Value) -> None:
        for item in value.items if isinstance(value, Group) else ():
            self._hold(item)
        if isinstance(value, OneOf):
            for choice in (each for each in value.choices if each.owns):
                with self.code.when(self.code.is_kind(value.tag, choice)):
                    self._hold(choice)
        if value.owns and not self.code.dry:
            self.code.hold(value.parts[0].expr)  # type: ignore[union-attr]

    def _store(self, node: ast.stmt, target: Any, parts: Sequence[Value], value: Value) -> None:
        """In an attribute or an item."""
        self.code.site = self.scope.key, target
        try:
            with self.attempt():
                if isinstance(target, ast.Attribute):
                    return self.set_attribute(target, parts[0], target.attr, value)
                if isinstance(parts[0], Array):
                    return indexing.write(self.code, parts[0], parts[1], value)
                return self.set_item(target, parts[0], parts[1], value)
        except Unsupported as reason:
            if isinstance(target, ast.Attribute) and (isinstance(parts[0], Elements) or target.attr in _LAYOUT):
                raise
            self.note(node, f"calls out for {reason}")
        names = {each: operand_name(number, each) for number, each in enumerate(operand_nodes(target))}
        statement = syntax.assignment(syntax.substituted(target, names), operand_name(len(parts), node), node)
        is_container = isinstance(parts[0], Object) and parts[0].type in CONTAINERS
        reach = reach_of(parts, 1) if is_container else reach_of([*parts, value])
        return self.run_in_python(node, statement, [*parts, value], reach)

    def _AugAssign(self, node: ast.AugAssign) -> bool:
        scope, target = self.scope, node.target
        parts = [] if isinstance(target, ast.Name) else self.operands(list(operand_nodes(target)))
        scope.own = len(scope.pending)
        if isinstance(target, ast.Name):
            old = self._Name(target)
        else:
            native = (
                partial(self.member, target, *parts)
                if isinstance(target, ast.Attribute)
                else partial(self.subscript, target, *parts)
            )
            old = self.natively(target, native, partial(self.on_operands, target, parts))
        scope.pending.append([target, old])
        is_a_copy = not isinstance(old, Array)
        self.operands([node.value])
        *parts, old, value = [value for _, value in scope.pending]
        scope.own = len(parts)
        new = self.natively(
            node,
            partial(self._in_place, node, old, value, is_a_copy),
            partial(self._in_place_in_python, node, old, value),
        )
        if isinstance(target, ast.Name):
            self.assign(self.locate(target.id)[0], self.kept(node, new))
        elif new is not old or is_a_copy or not isinstance(parts[0], Array):
            self._store(node, target, [value for _, value in scope.pending[: len(parts)]], new)
        return True

    def _in_place(self, node: ast.AugAssign, old: Value, value: Value, is_a_copy: bool) -> Value:
        code, (name, stem) = self.code, OPERATORS[type(node.op)]
        if method := self.special(old, f"__i{stem}__"):
            return self._overloaded(node, method, [old, value])
        if not isinstance(old, Elements | Selected):
            return self.operate(node, node.op, [old, value])
        if name == "matmul" or self._may_not_take_it_back(node):
            raise Unsupported("this operator in place")
        result = functions.operate(code, name, old, value)
        if isinstance(old, Array) and not is_a_copy:
            arrays.deliver(code, old, result)
            return old
        return arrays.as_output(code, old, result)

    def _may_not_take_it_back(self, node: ast.AugAssign) -> bool:
        """Whether the store that follows an operator in place could raise an error or run code."""
        if isinstance(node.target, ast.Name):
            return False
        holder = self.scope.pending[0][1]
        if isinstance(node.target, ast.Subscript):
            return not (isinstance(holder, Array) or (isinstance(holder, Object) and holder.type in (list, dict)))
        return not self.takes_attribute(holder, node.target.attr)

    def _in_place_in_python(self, node: ast.AugAssign, old: Value, value: Value) -> Value:
        function = Static(getattr(operator, f"__i{OPERATORS[type(node.op)][1]}__"))
        call = ast.Call(operand_name(0, node), [operand_name(1, node), operand_name(2, node)], [])
        reach = reach_of([old, value])
        example = old.example if isinstance(old, Object) and old.type is not None else MISSING
        return self.call_out(node, call, [function, old, value], reach, example)

    def _If(self, node: ast.If) -> bool:
        condition = self.condition(node.test)
        self._end_header()
        is_rare = _is_rare(node.test)
        self.code.costs.irregular |= condition.op != "constant" and not is_rare
        arms = [partial(self.block, node, field) for field in ("body", "orelse")]
        if is_rare and condition.op != "constant" and self._ends_in_reports(node):
            arms[0] = partial(self._leave_arm, node)
        return self.fork(condition, arms, 0.02 if is_rare else 0.5)

    def _ends_in_reports(self, node: ast.If) -> bool:
        """Whether the region's iteration ends with it, and it has the many bare calls that plotting takes."""
        loop, calls = self.scope.source.loop, sum(isinstance(each, ast.Expr) for each in node.body)
        return loop is not None and loop.body[-1] is node and calls >= _REPORTING_CALLS

    def _leave_arm(self, node: ast.If) -> bool:
        self.scope.path.append(Step(node, "body", 0))
        self.leave(node.body[0], "a branch that seldom runs")
        self.scope.path.pop()
        return False

    def _Try(self, node: ast.Try) -> bool:
        """Native code raises nothing, so the handlers are Python's to run."""
        if node.finalbody:
            return self._as_a_statement(node)
        return self.block(node, "body") and self.block(node, "orelse")

    def _With(self, node: ast.With) -> bool:
        """Native code reports no floating-point error, so only its call-outs need to be told to ignore them."""
        call = node.items[0].context_expr
        if len(node.items) > 1 or node.items[0].optional_vars or not isinstance(call, ast.Call) or call.args:
            return self._as_a_statement(node)
        modes = {each.arg: getattr(each.value, "value", None) for each in call.keywords}
        if set(modes.values()) != {"ignore"} or not _ERROR_KINDS.issuperset(modes) or not self.is_errstate(call.func):
            return self._as_a_statement(node)
        self._end_header()
        self.code.charge(3000)
        outside, self.ignored = self.ignored, self.ignored | {str(kind) for kind in modes}
        try:
            return self.block(node, "body")
        finally:
            self.ignored = outside

    def _Break(self, node: ast.Break) -> bool:
        return self.jump(self.scope.loops[-1][0])

    def _Continue(self, node: ast.Continue) -> bool:
        return self.jump(self.scope.loops[-1][1])

    def _Return(self, node: ast.Return) -> bool:
        scope = self.scope
        self.assign(scope.result, NONE if node.value is None else self.kept(node.value, self.value(node.value)))
        self._end_header()
        if scope.outer is not None:
            return self.jump(scope.returns)
        self.code.add(regions.Exit(RETURNED))
        self.completes |= scope.source.loop is None
        return False

    def region(self) -> None:
        self.adapters, self.completes = [], False
        if self.block(None, "body"):
            self.assign(self.scope.result, NONE)
            self.code.add(regions.Exit(RETURNED))
            self.completes = True
        self.variables.end()
