"""Lower a function as elementwise operations, one for each of its results.

With no loop it becomes one expression, in which both sides of a branch are computed, so it vectorises like any
row of the op table. With loops it becomes a routine that the templates call.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from fuseline.codegen import ir
from fuseline.frontend.context import Context, Guard
from fuseline.frontend.parameters import Slot, scalar_parameter
from fuseline.frontend.statements import Lowering
from fuseline.frontend.values import Num, UnsupportedPython, converted, described, dtype_of, is_number
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import BOOL, INDEX32, Expr, Number, constant, from_parts, parts, register_type, select
from fuseline.graph.ops.table import MATH, Op
from fuseline.kernels.threads import Constant

_LOOP_COST = 400  # enough that a thread takes one element, and that nothing computes it twice


class Definition(NamedTuple):
    """One result of a lowered function."""

    name: str
    parameters: Sequence[Number]  # the arrays, then the slots
    arrays: Sequence[ir.Memory]
    body: Sequence[ir.Statement]
    result: Number


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class FunctionOp(Op):
    definition: Definition
    slopes: dict[Expr, FunctionOp] = field(default_factory=dict)  # by parameter, as gradients have needed them


class Result(NamedTuple):
    op: Op  # It takes the arrays, then the slots.
    dtype: DType
    slots: Sequence[Slot]


class Lowered(NamedTuple):
    results: Sequence[Result]
    several: bool  # The function returns a tuple.
    guards: Sequence[Guard]


class _Flattened:
    """Runs statements on expressions. A path's condition says whether it is the one taken."""

    def __init__(self, known: dict[Expr, Expr]) -> None:
        self._known, self._variables = known, dict[ir.Variable, Expr]()
        self._left: list[Expr | None] = []  # for each open Repeat: whether a break has been taken

    def value(self, wanted: Expr) -> Expr:
        for expr in sorted(ir.expressions_in((), wanted) - self._known.keys(), key=lambda expr: expr.serial):
            args = [self._known[arg] for arg in expr.args]
            self._known[expr] = Expr(expr.op, expr.type, *args, detail=expr.detail) if args else expr
        return self._known[wanted]

    def run(self, statements: Sequence[ir.Statement], path: Expr | None) -> None:
        for step in statements:
            live = ir.all_of([path, *(~left for left in self._left if left is not None)])
            if isinstance(step, ir.Read):
                self._known[step.result] = self._variables.get(step.variable, constant(0, step.variable.type))
            elif isinstance(step, ir.Assign):
                old, new = self._variables.get(step.variable), self.value(step.value)
                self._variables[step.variable] = new if old is None or live is None else select(live, new, old)
            elif isinstance(step, ir.If):
                condition = self.value(step.condition)
                self.run(step.then, ir.all_of([path, condition]))
                self.run(step.otherwise, ir.all_of([path, ~condition]))
            elif isinstance(step, ir.Repeat):
                self._left.append(None)
                self.run(step.body, path)
                self._left.pop()
            elif isinstance(step, ir.Jump):
                taken = constant(True, BOOL) if path is None else path
                self._left[-1] = taken if self._left[-1] is None else self._left[-1] | taken


def _expression(parameters: Sequence[Expr], body: Sequence[ir.Statement], result: Number, *args: Number) -> Number:
    flat = _Flattened(dict(zip(parameters, (part for arg in args for part in parts(arg)), strict=True)))
    flat.run(body, None)
    return from_parts(tuple(map(flat.value, parts(result))))


def _invocation(routines: Sequence[ir.Routine], wanted: Expr, *args: Number) -> Number:
    flat = [part for arg in args for part in parts(arg)]
    return from_parts(tuple(Expr("invoke", own.result.type, wanted, *flat, detail=own) for own in routines))


def as_op(definition: Definition) -> FunctionOp:
    name, numbers, arrays, body, result = definition
    parameters, used = [part for x in numbers for part in parts(x)], ir.expressions_in(body, *parts(result))
    loops = any(isinstance(step, ir.Repeat) and not step.once for step in ir.statements_in(body))
    routines = [ir.Routine(parameters, arrays, body, part) for part in parts(result)]
    form = partial(_invocation, routines) if loops else partial(_expression, parameters, body, result)
    cost = _LOOP_COST if loops else sum(MATH if expr.op == "call" else bool(expr.args) for expr in used)
    return FunctionOp(name, None, cost, dict.fromkeys("biufc", form), exact=True, loops=loops, definition=definition)


def _numbers(result: Any) -> Any:
    for value in result if type(result) is tuple and result else (result,):
        if not is_number(value):
            raise UnsupportedPython(f"it must return a number or a tuple of numbers, and returns {described(value)}")
        converted(value, dtype_of(value))
    return result


def lower(function: FunctionType, variant: tuple[Any, ...]) -> Lowered:
    """The variant has each argument's kind, which for an array is its dtype, and the `debug` setting."""
    context, slots, leaves, args, scalars = Context(INDEX32, variant[1]), list[Slot](), list[Number](), [], 0
    for kind in variant[0]:
        if isinstance(kind, np.dtype):
            own = [Expr("variable", register_type(kind)) for _ in range(1 + (kind.kind == "c"))]
            leaves.append(from_parts(tuple(own)))
            args.append(Num(leaves[-1], kind))
        elif isinstance(kind, Constant):
            args.append(kind.value)
        else:
            args.append(scalar_parameter(kind, scalars, slots))
            scalars += 1
    returned, body = Lowering(context).run(function, args, _numbers), context.builder.blocks[0]
    results = []
    for value in returned if type(returned) is tuple else (returned,):
        result = converted(value, dtype_of(value))
        used = ir.expressions_in(body, *parts(result))
        taken = [slot for slot in slots if slot.expr in used]
        parameters = [*leaves, *(slot.expr for slot in taken)]
        op = as_op(Definition(function.__name__, parameters, context.builder.shared, body, result))
        results.append(Result(op, dtype_of(value), taken))
    return Lowered(results, type(returned) is tuple, list(context.guards.values()))
