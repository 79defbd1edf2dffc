"""Lower a function as one thread of a launch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import and_
from types import FunctionType
from typing import Any, NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.templates.choice import Given
from fuseline.frontend import arrays
from fuseline.frontend.arithmetic import operate
from fuseline.frontend.context import Context, Geometry, Guard, IndexCheck
from fuseline.frontend.parameters import Slot, scalar_parameter
from fuseline.frontend.statements import Lowering
from fuseline.frontend.values import SMALL, WHOLE, Array, Num, UnsupportedPython, lifted, python_int
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops.casts import memory_type
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import BOOL, INDEX32, INDEX64, U32, Expr, constant


class ArrayKind(NamedTuple):
    dtype: DType
    unit: tuple[bool, ...]  # for each axis, whether its stride is 1
    scalar: bool  # It is a lazy scalar, and stands for its one element.


@dataclass(frozen=True)
class Constant:
    value: Any


class Variant(NamedTuple):
    """All that decides a kernel's code, but for the outer values that it uses."""

    kinds: tuple[Any, ...]  # for each argument: an ArrayKind, a scalar's kind, a Constant, or a plain tuple of these
    group: Shape
    wide: bool
    debug: bool
    checked: bool


class Lowered(NamedTuple):
    """Its sizes are the launch shape, the counts of groups, and each array's offset, shape and strides."""

    given: Given
    slots: Sequence[Slot]
    written: tuple[int, ...]  # places among the arrays
    guards: Sequence[Guard]
    index_checks: Sequence[IndexCheck]  # If there are any, one more array holds the error flag.
    cooperates: bool


class _Arguments:
    def __init__(self, context: Context) -> None:
        self.context, self.most = context, SMALL if context.index is INDEX32 else WHOLE[1]
        self.sizes = self._scalars = 0
        self.buffers: list[ir.Memory] = []
        self.slots: list[Slot] = []

    def size(self, least: int, most: int | None = None) -> Num:
        self.sizes += 1
        return python_int(Expr("size", self.context.index, detail=self.sizes - 1), (least, most or self.most))

    def value(self, kind: Any, name: str) -> Any:
        if type(kind) is tuple:
            return tuple(self.value(item, name) for item in kind)
        if isinstance(kind, Constant):
            return kind.value
        if not isinstance(kind, ArrayKind):
            self._scalars += 1
            return scalar_parameter(kind, self._scalars - 1, self.slots)
        self.buffers.append(ir.Memory(memory_type(kind.dtype), len(self.buffers)))
        offset, shape = self.size(0), tuple(self.size(0) for _ in kind.unit)
        strides = tuple([self.size(-self.most), 1][unit] for unit in kind.unit)
        array = Array(name, self.buffers[-1], kind.dtype, offset, shape, strides)
        return arrays.item(self.context, array, ()) if kind.scalar else array

    def _unravelled(self, flat: Num, extents: Sequence[Any], tops: Sequence[int]) -> tuple[Any, ...]:
        places = []
        for axis in reversed(range(len(extents))):
            place = operate("remainder", flat, extents[axis]) if axis else flat
            places.append(replace(place, bounds=(0, tops[axis])) if tops[axis] else 0)
            flat = operate("floor_divide", flat, extents[axis])
        return tuple(places[::-1])

    def geometry(self, group: Shape) -> Geometry:
        index = self.context.index
        shape, counts = tuple(self.size(1) for _ in group), tuple(self.size(1, self.most // each) for each in group)
        thread = python_int(Expr("thread", index), (0, math.prod(group) - 1), uniform=False)
        local = self._unravelled(thread, group, [each - 1 for each in group])
        number = python_int(Expr("group", index), (0, self.most))
        groups = self._unravelled(number, counts, [count.bounds[1] - 1 for count in counts])
        places = (
            operate("add", operate("multiply", *pair), own) for *pair, own in zip(groups, group, local, strict=True)
        )
        return Geometry(thread, tuple(places), shape, local, groups, group, counts)


def _returns_nothing(result: Any) -> None:
    if result is not None:
        raise UnsupportedPython("a kernel returns nothing; write the result to an array, or use fl.vectorize")


def _forget_unused_results(body: list[ir.Statement]) -> None:
    """A device may have an atomic only in a form that gives no result."""
    blocks = [body, *(b for s in ir.statements_in(body) if isinstance(s, ir.If) for b in (s.then, s.otherwise))]
    blocks += [step.body for step in ir.statements_in(body) if isinstance(step, ir.Repeat)]
    found = [(block, at, step) for block in blocks for at, step in enumerate(block) if isinstance(step, ir.Atomic)]
    for block, at, step in found:
        assert isinstance(block, list)
        block[at] = replace(step, result=None)
    used = ir.expressions_in(body)
    for block, at, step in found:
        if step.result in used and isinstance(block, list):
            block[at] = step


def lower(function: FunctionType, variant: Variant) -> Lowered:
    context = Context(INDEX64 if variant.wide else INDEX32, variant.debug)
    builder, arguments = context.builder, _Arguments(context)
    shape = context.geometry = arguments.geometry(variant.group)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    with builder.block() as body:
        args = [
            arguments.value(kind, names[n] if n < len(names) else f"argument{n}")
            for n, kind in enumerate(variant.kinds)
        ]
        context.error_flag = ir.Memory(U32, len(arguments.buffers)) if variant.checked else None
        Lowering(context).run(function, args, _returns_nothing)
    inside = [lifted(operate("less", *pair)).expr for pair in zip(shape.global_id, shape.global_size, strict=True)]
    builder.add(ir.If(constant(True, BOOL) if context.cooperates else reduce(and_, inside), body))
    _forget_unused_results(builder.blocks[0])
    used = ir.expressions_in(builder.blocks[0])
    slots = [slot for slot in arguments.slots if slot.expr in used]
    for number, slot in enumerate(slots):
        slot.expr.detail = number
    buffers = (
        arguments.buffers + [context.error_flag] * bool(context.index_checks)
        if context.error_flag
        else arguments.buffers
    )
    written = tuple(m.number for m in buffers if m in context.written or m is context.error_flag)
    thread = replace(builder.function("threads", math.prod(variant.group)), branches=True)
    kernel = ir.Kernel(context.index, arguments.sizes, buffers, [slot.expr.type for slot in slots], [thread])
    return Lowered(
        Given(kernel), slots, written, list(context.guards.values()), context.index_checks, context.cooperates
    )
