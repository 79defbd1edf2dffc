"""Reductions and products. A sum may take its terms in any order, but takes the same order on every run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fuseline.graph.ir.orders import iteration_order
from fuseline.graph.ops.casts import cast
from fuseline.graph.ops.dtypes import FLOAT32, FLOAT64, DType
from fuseline.graph.ops.scalar import Expr, constant, fma, from_parts, register_type
from fuseline.graph.ops.scalar import Number as Register
from fuseline.graph.ops.table import IDENTITIES, OPS, Op
from fuseline.loops.forms import arrays, nests, scalars, views
from fuseline.loops.forms.launches import Reducer
from fuseline.loops.model import poly
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import LONGEST, ONE, Poly
from fuseline.loops.model.values import (
    Array,
    Elements,
    Map,
    Number,
    Selected,
    Unsupported,
    Value,
    dense_strides,
    integer,
)

_BLAS_FROM = 1 << 15  # multiply-adds from which BLAS is quicker for two matrices
_READING_NS = 50_000  # for plans to give a number, which a program reads about every other time
_WRAPPER_NS = 1500  # that NumPy spends in Python on a reduction


@lru_cache(maxsize=256)
def _result_dtype(op: Op, dtype: DType) -> DType:
    try:
        return np.asarray(op.reference.reduce(np.ones(1, dtype))).dtype
    except TypeError:
        raise Unsupported(f"{op.name} of {dtype}") from None


def _identity(op: Op, dtype: DType) -> Register:
    if dtype.kind == "c" and op.name not in ("add", "multiply"):
        raise Unsupported(f"{op.name} of complex numbers")
    start = constant(IDENTITIES[op.name](dtype), register_type(dtype))
    return from_parts((start, start.like(0))[: 1 + (dtype.kind == "c")])


def _reducer(op: Op, source: DType, dtype: DType, in_order: bool) -> Reducer:
    """NumPy sums a row of float32 pairwise, which float64 matches in accuracy."""
    if op.name == "add" and not in_order and dtype in (FLOAT32, np.complex64):
        dtype = np.promote_types(dtype, FLOAT64)
    form = scalars.form_of(op, (dtype, dtype))
    return Reducer(_identity(op, dtype), lambda total, each: form(total, cast(each, source, dtype)), form, dtype)


def _run(
    code: Code,
    reducer_for: Callable[[bool], Reducer],
    maps: Sequence[Map],
    axes: Sequence[int],
    dtype: DType,
    order: Sequence[int],
) -> Number | Array:
    """`order` has the axes that are kept, from the slowest to the fastest."""
    shape, kept = maps[0].shape, sorted(order)
    code.charge_recording(2 * arrays.RECORDING_NS if kept else _READING_NS)
    if not kept:
        total, its = nests.reduce(code, reducer_for, maps, axes, None)
        return scalars.number(code, dtype.type, cast(total, its, dtype), shape[0].example)
    result = arrays.allocate(code, dtype, [shape[axis] for axis in kept], list(map(kept.index, order)))
    target = views.transposed(result, [kept.index(axis) if axis in kept else None for axis in range(len(shape))])
    nests.reduce(code, reducer_for, maps, axes, views.broadcast(target, shape))
    return result


def _is_set(flag: Value | None) -> bool:
    if flag is not None and (not isinstance(flag, Number) or flag.constant is None):
        raise Unsupported("a flag that changes")
    return isinstance(flag, Number) and bool(flag.constant)


def reduced(
    code: Code, op: Op, value: Value, axis: Value | None, keepdims: Value | None, dtype: DType | None = None
) -> Value:
    if isinstance(value, Selected) and views.is_none(axis) and op.name == "add" and keepdims is None:
        value = arrays.where(code, value.mask, value.values, Number.of(value.values.dtype.type(0)))
    source = arrays.as_map(arrays.elements(code, value))
    axes, dtype = views.axis_numbers(code, axis, source.ndim), dtype or _result_dtype(op, source.dtype)
    if not axes:
        raise Unsupported("a reduction over no axes")
    for number in axes if op.reference.identity is None else ():
        code.require_at_least(source.shape[number], 1)
    code.charge(_WRAPPER_NS + source.size.example * (0.4 if len(axes) == source.ndim else 1.5))
    order = [number for number in iteration_order([source.example], source.example.shape) if number not in axes]
    its = dtype
    result = _run(code, lambda in_order: _reducer(op, source.dtype, its, in_order), [source], axes, dtype, order)
    if not _is_set(keepdims):
        return result
    if isinstance(result, Number):
        return arrays.copied(code, arrays.filled(result.register, dtype, [ONE] * source.ndim))
    kept = sorted(order)
    return views.transposed(result, [kept.index(number) if number in kept else None for number in range(source.ndim)])


def _count(code: Code, value: Elements | Selected, axis: Value | None) -> Poly:
    if isinstance(value, Selected):
        return arrays.count(code, value.mask)
    return poly.product(value.shape[number] for number in views.axis_numbers(code, axis, value.ndim)).within(0, LONGEST)


def mean(code: Code, value: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    found = value if isinstance(value, Selected) and views.is_none(axis) else arrays.elements(code, value)
    source = found.values.dtype if isinstance(found, Selected) else found.dtype
    code.require_at_least(count := _count(code, found, axis), 1)
    total = reduced(code, OPS["add"], found, axis, keepdims, source if source.kind in "fc" else FLOAT64)
    code.charge(_WRAPPER_NS)
    return arrays.apply(code, OPS["divide"], total, integer(count))


def _squared_size(code: Code, value: Value) -> Value:
    if arrays.elements(code, value).dtype.kind == "c":
        value = arrays.apply(code, OPS["absolute"], value)
    return arrays.apply(code, OPS["square"], value)


def variance(code: Code, value: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    array = arrays.in_memory(code, value)
    centre = mean(code, array, axis, keepdims=None if views.is_none(axis) else Number.of(True))
    deviations = arrays.apply(code, OPS["subtract"], array, arrays.computed(code, centre))
    return mean(code, _squared_size(code, deviations), axis, keepdims=keepdims)


def deviation(code: Code, value: Value, axis: Value | None = None, *, keepdims: Value | None = None) -> Value:
    return arrays.apply(code, OPS["sqrt"], variance(code, value, axis, keepdims=keepdims))


def norm(
    code: Code, value: Value, ord: Value | None = None, axis: Value | None = None, keepdims: Value | None = None
) -> Value:
    array = arrays.as_map(arrays.elements(code, value))
    count = len(views.axis_numbers(code, axis, array.ndim))
    if not (views.is_none(ord) or (getattr(ord, "constant", None) == 2 and count == 1)) or (
        count > 2 and not views.is_none(axis)
    ):
        raise Unsupported("this norm")
    array = array if array.dtype.kind in "fc" else arrays.converted(array, FLOAT64)
    return arrays.apply(code, OPS["sqrt"], reduced(code, OPS["add"], _squared_size(code, array), axis, keepdims))


def position_of(is_better: Callable[[Any, Any], Expr], code: Code, value: Value) -> Value:
    source = arrays.as_map(arrays.elements(code, value))
    if source.dtype.kind in "bc":
        raise Unsupported(f"the best of {source.dtype}")
    code.require_at_least(source.size, 1)
    code.charge(_WRAPPER_NS + 0.3 * source.size.example)
    if code.offload:  # Its threads run in no order, so they look for the first of those that equal the best.
        best = reduced(code, OPS["minimum" if is_better is operator.lt else "maximum"], source, None, None)
        is_best = arrays.apply(
            code,
            OPS["logical_or"],
            arrays.apply(code, OPS["equal"], source, best),
            arrays.apply(code, OPS["isnan"], source),
        )
        places = arrays.where(
            code, is_best, arrays.positions(source.shape, dense_strides(source.shape)), integer(LONGEST)
        )
        first = scalars.index(code, reduced(code, OPS["minimum"], places, None, None))
        return Number(np.int64, code.atom(first.expr, source.size.example // 2, (0, LONGEST)))
    return Number(np.int64, code.atom(nests.locate(code, source, is_better), source.size.example // 2, (0, LONGEST)))


def matmul(code: Code, left: Value, right: Value) -> Value:
    """Of vectors and matrices."""
    a, b = arrays.elements(code, left), arrays.elements(code, right)
    dtype = np.promote_types(a.dtype, b.dtype)
    if a.ndim > 2 or b.ndim > 2 or dtype.kind == "b":
        raise Unsupported("a product of stacks")
    code.require_equal(a.shape[-1], b.shape[0])
    shape = (*a.shape, *b.shape[1:])
    work, rank = poly.product(shape).example, sum(extent != 1 for extent in shape)
    if dtype.kind in "fc" and rank == 3 and work >= _BLAS_FROM:
        raise Unsupported("a product that BLAS does quicker")
    factors = []
    for each in (a, b):
        is_repeated = sum(extent != 1 for extent in each.shape) < rank and isinstance(each, Map)
        factors.append(
            arrays.converted(
                arrays.as_map(arrays.copied(code, each, make=arrays.scratch) if is_repeated else each), dtype
            )
        )
    factors[0] = views.transposed(factors[0], [*range(a.ndim), *[None] * (b.ndim - 1)])
    add, multiply = (scalars.form_of(OPS[name], (dtype, dtype)) for name in ("add", "multiply"))

    def take(total: Any, x: Any, y: Any) -> Register:
        return fma(x, y, total) if dtype.kind == "f" else add(total, multiply(x, y))

    code.charge(2 * arrays.CALL_NS + 0.25 * work)
    reducer, kept = Reducer(_identity(OPS["add"], dtype), take, add, dtype), set(range(len(shape))) - {a.ndim - 1}
    return _run(
        code, lambda _: reducer, [views.broadcast(x, shape) for x in factors], [a.ndim - 1], dtype, sorted(kept)
    )


def dot(code: Code, left: Value, right: Value) -> Value:
    if scalars.is_number(left) or scalars.is_number(right):
        raise Unsupported("a product with a number")
    return matmul(code, left, right)


IS_BETTER = {"argmin": operator.lt, "argmax": operator.gt}
