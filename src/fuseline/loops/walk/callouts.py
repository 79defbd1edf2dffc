"""Call-outs: Python evaluates an expression on the live values, and native code goes on with the result."""

from __future__ import annotations

import ast
import enum
import itertools
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuseline.codegen.regions import STATE
from fuseline.config import TINY
from fuseline.graph.ops.scalar import I64, Expr, constant
from fuseline.guards import Place
from fuseline.loops.forms import arrays, objects
from fuseline.loops.forms.objects import Expectation
from fuseline.loops.model.code import Code
from fuseline.loops.model.values import ANYWHERE, MISSING, Array, Group, Method, Object, Value
from fuseline.loops.walk import syntax
from fuseline.loops.walk.boxing import SESSION, example_of
from fuseline.loops.walk.context import Context
from fuseline.loops.walk.entry import Entry
from fuseline.loops.walk.syntax import Source, operand_name

_CALL_NS, _OBJECT_NS, _SYNC_NS = 300, 700, 10_000
_DEVICE_SYNC_NS = 70_000  # to give back the arrays on a GPU and take them again; four times that if Python records work
_COMPILING_NS = 1_000_000
_DISPATCH_NS = 6000  # that a call on our arrays takes beyond NumPy's own time
_ARRAY_CALL_NS = 5000  # that an array function which has no form takes itself, on a short array
_FLUSH_NS = 30_000
_SELDOM = 0.05  # of the iterations


class Reach(enum.Enum):
    """What a call-out may touch."""

    OPERANDS = enum.auto()  # It can be tried on examples, and takes real arrays.
    NOTHING = enum.auto()  # It only makes an object, or looks at one.
    CONTAINERS = enum.auto()  # or a generator, or the output, but none of the program's variables
    ANYTHING = enum.auto()


class Adapter(NamedTuple):
    """A function of the session, which is made when it is first called."""

    source: Source
    globals: dict[str, Any]
    statements: list[ast.stmt]
    reach: Reach
    at: ast.AST
    is_watched: bool = False  # whether its first result is to be the example for later variants


class CallOuts(Context):
    def __init__(self, code: Code, entry: Entry, frame: Place) -> None:
        super().__init__(code, entry, frame)
        self.adapters: list[Adapter] = []
        self.examples: dict[Hashable, Any] = {}  # of the lists and objects that the loop makes, by where it does
        self.learnt: dict[ast.AST, Any] = {}  # examples of results and targets, which later variants get too
        self.ignored = frozenset[str]()  # the floating-point errors that a block around the present statement ignores
        self.discarded: ast.AST | None = None  # the present statement's value, if nothing takes it
        self._tried: dict[Hashable, Any] = {}

    def _for_python(self, array: Array) -> str:
        is_new = all(origin != ANYWHERE and origin[0] == "made" for origin in array.origins)  # type: ignore[index]
        return f"{SESSION}.{'as_ours' if is_new else 'as_given'}"

    def _invoke(self, at: ast.AST, last: ast.stmt, operands: dict[str, Value], reach: Reach) -> Expr:
        code = self.code
        boxes = sum(
            1 + isinstance(value, Array) for value in operands.values() if value.parts or isinstance(value, Group)
        )
        sync = (
            _DEVICE_SYNC_NS * (1 + 3 * any(map(_sizes_in, operands.values()))) + code.costs.bytes_on_host
            if code.offload
            else _SYNC_NS
        )
        code.charge(0, _CALL_NS + _OBJECT_NS * boxes / 2 + sync * (reach is Reach.ANYTHING))
        code.costs.compiling += _COMPILING_NS
        code.needs_python()
        if reach is not Reach.OPERANDS:
            operands = {name: objects.shared(code, value) for name, value in operands.items()}
        if code.dry:
            return Expr("variable", I64)
        numbers, finish = itertools.count(), self._for_python if reach is not Reach.OPERANDS else lambda _: None
        lines = [f"{name} = {self.boxer.spilled(value, numbers, finish)}" for name, value in operands.items()]
        if self.ignored:
            modes = ", ".join(f"{kind}='ignore'" for kind in sorted(self.ignored))
            (block,) = syntax.parsed(f"with {SESSION}.errstate({modes}): pass", at)
            block.body, last = [last], block
        self.adapters.append(
            Adapter(self.scope.source, self.scope.globals, [*syntax.parsed("\n".join(lines), at), last], reach, at)
        )
        adapters = code.load(STATE, I64, 8 * code.slot("adapters"))
        adapter = code.call("PyList_GetItem", I64, adapters, constant(len(self.adapters) - 1, I64))
        return code.call("PyObject_CallOneArg", I64, adapter, code.load(STATE, I64, 8 * code.slot("session")))

    def _require_success(self, node: ast.AST | None, result: Expr) -> None:
        """Python raises the error again in the expression's place."""
        self.code.do("take", self.code.temporary(), result)
        self.scope.waiting = node or ast.Pass()
        self.code.check(result.ne(0))
        self.scope.waiting = None

    def require_same_state(self) -> None:
        self.code.check(self.code.load(STATE, I64, 8 * self.code.slot("stale")).eq(0))

    def poll(self) -> None:
        """Let signal handlers and other threads run."""
        code = self.code
        calls, persistent, function = code.calls, code.costs.persistent, code.object(_poll)
        self._require_success(
            None, code.call("PyObject_CallOneArg", I64, function, code.load(STATE, I64, 8 * code.slot("session")))
        )
        self.require_same_state()
        code.calls, code.costs.persistent = calls, persistent

    def _operands(self, values: Sequence[Value] | dict[str, Value], at: ast.AST) -> dict[str, Value]:
        if isinstance(values, dict):
            return {name: self._computed(value) for name, value in values.items()}
        return {operand_name(number, at).id: self._computed(value) for number, value in enumerate(values)}

    def _computed(self, value: Value) -> Value:
        if isinstance(value, Method) and value.place is None:
            return Method(self._computed(value.receiver), value.name, value.function)
        return arrays.computed(self.code, value)

    def _reach(self, reach: Reach, operands: dict[str, Value]) -> Reach:
        """Python can look at no array while a GPU's session has them."""
        sizes, costs = [size for value in operands.values() for size in _sizes_in(value)], self.code.costs
        if self.code.weight >= _SELDOM:
            costs.largest_outside = max([costs.largest_outside, *sizes])
        self.code.charge_recording(_DISPATCH_NS * 3 * bool(sizes))
        may_see_arrays = sizes or reach is Reach.CONTAINERS or any(map(_may_hold_arrays, operands.values()))
        return Reach.ANYTHING if self.code.offload and may_see_arrays else reach

    def run_in_python(
        self, node: ast.stmt, statement: ast.stmt, values: Sequence[Value] | dict[str, Value], reach: Reach
    ) -> None:
        """The last thing that the present statement does. It has the names of `operand_name` for the values."""
        operands = self._operands(values, node)
        reach = self._reach(reach, operands)
        self._require_success(node, self._invoke(node, statement, operands, reach))
        if reach is not Reach.OPERANDS:
            step = self.scope.path[-1]
            self.scope.path[-1] = step._replace(number=step.number + 1)
            saved, self.scope.saved = self.scope.saved, {}
            self.require_same_state()
            self.scope.path[-1], self.scope.saved = step, saved

    def call_out(
        self,
        node: ast.AST,
        expression: ast.expr,
        values: Sequence[Value] | dict[str, Value],
        reach: Reach,
        example: Any = MISSING,
    ) -> Value:
        """The value of that node."""
        operands = self._operands(values, node)
        if node in self.learnt:
            example = self.learnt[node]
        elif reach is Reach.OPERANDS and example is MISSING:
            example = self._tried_out(expression, operands)
        reach = self._reach(reach, operands)
        self.before_effect()
        sizes = [value.size.example for value in operands.values() if isinstance(value, Array)]
        self.code.charge_ours(_DISPATCH_NS * bool(sizes) + _FLUSH_NS * (max(sizes, default=0) >= TINY))
        self.code.costs.outside += _ARRAY_CALL_NS * bool(sizes) * self.code.weight
        self.code.costs.largest = max([self.code.costs.largest, *sizes])
        result = self._invoke(node, ast.copy_location(ast.Return(expression), node), operands, reach)
        if example is MISSING and node not in self.learnt and node is not self.discarded and not self.code.dry:
            self.adapters[-1] = self.adapters[-1]._replace(is_watched=True)
        self._require_success(node, result)
        found = Object(self.code.atom(result), None, example)
        self.scope.saved.pop(node, None)
        self.save(node, found)
        if reach is not Reach.OPERANDS:
            self.require_same_state()
        self.scope.guessed = node
        value = objects.unboxed(self.code, found, Expectation())
        self.scope.guessed = None
        return value

    def quietly(self, at: ast.AST, expression: ast.expr, values: Sequence[Value], example: Any) -> Value:
        """A call-out that has no effect, so that Python can make it again if it fails."""
        last = ast.copy_location(ast.Return(expression), at)
        result = objects.owned(self.code, self._invoke(at, last, self._operands(values, at), Reach.NOTHING))
        return objects.unboxed(self.code, Object(result, None, example))

    def boxed(self, at: ast.AST, value: Value, example: Any = MISSING) -> Object:
        """As an object. That has no effect."""
        value = objects.shared(self.code, self._computed(value))
        if (address := objects.boxed(self.code, value)) is not None:
            return value if isinstance(value, Object) else Object(self.code.atom(address))
        found = self.quietly(at, operand_name(0, at), [value], MISSING)
        assert isinstance(found, Object)
        return Object(found.address, None if example is MISSING else type(example), example)

    def _tried_out(self, expression: ast.expr, operands: dict[str, Value]) -> Any:
        """What the expression gives for examples, or MISSING."""
        try:
            key = self.code.site, *map(_signature, operands.values())
            if key not in self._tried:
                self._tried[key] = MISSING
                names = {name: example_of(value) for name, value in operands.items()}
                code = compile(ast.fix_missing_locations(ast.Expression(expression)), "<example>", "eval")
                with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                    self._tried[key] = eval(code, names)
            return self._tried[key]
        except Exception:
            return MISSING


def _nested(value: Value) -> Iterator[Value]:
    yield value
    inside = [value.receiver] if isinstance(value, Method) else getattr(value, "items", getattr(value, "choices", ()))
    for each in inside:
        yield from _nested(each)


def _sizes_in(value: Value) -> list[int]:
    return [each.size.example for each in _nested(value) if isinstance(each, Array)]


def _may_hold_arrays(value: Value) -> bool:
    return any(isinstance(each, Object) and each.type is not str for each in _nested(value))


def _signature(value: Value) -> Hashable:
    if isinstance(value, Method):
        return _signature(value.receiver)
    inside = getattr(value, "items", getattr(value, "choices", None))
    shape = tuple(min(extent.example, 2) for extent in value.shape) if isinstance(value, Array) else None
    return tuple(map(_signature, inside)) if inside is not None else (value.kind, shape)


def _poll(session: Any) -> None:
    session.poll()
