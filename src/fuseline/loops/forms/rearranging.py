"""Forms of the functions that reshape, join and rearrange arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fuseline.graph.ir.orders import concatenation_order
from fuseline.graph.ops.dtypes import BOOL
from fuseline.graph.ops.table import OPS
from fuseline.loops.forms import arrays, scalars, views
from fuseline.loops.forms.table import (
    FIRST,
    FUNCTIONS,
    LAST,
    form_of,
    refuse,
)
from fuseline.loops.forms.ufuncs import ufunc_outer
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import LONGEST, ONE, ZERO, Poly
from fuseline.loops.model.values import (
    NONE,
    Array,
    Elements,
    Group,
    Number,
    Unsupported,
    Value,
    integer,
)


@form_of(method="transpose")
def transpose(code: Code, value: Value, /, *axes: Value) -> Value:
    array = arrays.in_memory(code, value)
    given = Group(tuple, axes) if len(axes) > 1 else axes[0] if axes else None
    order = range(array.ndim)[::-1] if views.is_none(given) else views.axis_numbers(code, given, array.ndim)
    return views.transposed(array, order) if len(order) == array.ndim else refuse()


@form_of(method="reshape")
def _reshape(code: Code, value: Value, first: Value, /, *more: Value) -> Value:
    shape = views.extents_of(code, Group(tuple, (first, *more)) if more else first)
    return views.reshaped(code, arrays.in_memory(code, value), shape) if shape else refuse()


FUNCTIONS[np.transpose] = lambda code, value, /, axes=NONE: transpose(code, value, axes)
FUNCTIONS[np.reshape] = lambda code, value, shape, /: _reshape(code, value, shape)


@form_of(np.ravel, method="ravel")
def _ravel(code: Code, value: Value, /) -> Value:
    array = arrays.in_memory(code, value)
    return views.reshaped(code, array, [array.size]) if views.is_contiguous(array) else refuse()


@form_of(method="flatten")
def _flatten(code: Code, value: Value, /) -> Value:
    found = arrays.elements(code, value)
    copy = arrays.allocate(code, found.dtype, [found.size])
    arrays.assign(code, views.reshaped(code, copy, found.shape), found)
    return copy


@form_of(np.flip)
def _flip(code: Code, value: Value, /, axis: Value | None = None) -> Value:
    array = arrays.in_memory(code, value)
    code.charge(1000)
    return views.flipped(array, views.axis_numbers(code, axis, array.ndim))


@form_of(np.roll)
def _roll(code: Code, value: Value, shift: Value, axis: Value | None = None) -> Value:
    source = arrays.in_memory(code, value)
    if axis is None or views.is_none(axis):
        axis = integer(0) if source.ndim == 1 else refuse()
    shifts, axes = views.extents_of(code, shift), views.axis_numbers(code, axis, source.ndim)
    if len(shifts) != len(axes):
        raise Unsupported("these arguments")
    result = arrays.allocate(code, source.dtype, source.shape, arrays.order_of(source))
    pieces = [(result, source)]
    for by, number in zip(shifts, axes, strict=True):
        code.require_at_least(extent := source.shape[number], 1)
        if by.constant is not None and code.smaller(Poly.of(abs(by.constant)), extent) == abs(by.constant):
            cut = by if by.constant >= 0 else extent + by
        else:
            cut = scalars.index(
                code, scalars.operate(code, "remainder", integer(by), integer(extent.within(1, LONGEST)))
            )
        spans = [(cut, ZERO, (extent - cut).within(0, LONGEST)), (ZERO, extent - cut, cut.within(0, LONGEST))]
        pieces = [
            (views.cropped(to, number, a, n), views.cropped(its, number, b, n))
            for to, its in pieces
            for a, b, n in spans
        ]
    code.charge(4000)
    for to, its in pieces:
        _write(code, to, its)
    return result


def _write(code: Code, part: Array, value: Elements) -> None:
    """To a new array, which the value cannot overlap."""
    arrays.assign(code, replace(part, origins=frozenset()), value)


def _joined(code: Code, pieces: Sequence[Elements], axis: int) -> Value:
    first = pieces[0]
    if any(piece.ndim != first.ndim for piece in pieces):
        raise Unsupported("shapes that do not fit")
    for piece in pieces:
        for number in set(range(first.ndim)) - {axis}:
            code.require_equal(piece.shape[number], first.shape[number])
    shape = [*first.shape[:axis], sum((piece.shape[axis] for piece in pieces), ZERO), *first.shape[axis + 1 :]]
    order = concatenation_order([piece.example for piece in pieces], tuple(1 if extent == 1 else 2 for extent in shape))
    result, start = arrays.allocate(code, arrays.common_dtype(pieces, False), shape, order), ZERO
    for piece in pieces:
        _write(code, views.cropped(result, axis, start, piece.shape[axis]), piece)
        start += piece.shape[axis]
    return result


def _pieces(code: Code, sequence: Value) -> list[Elements]:
    if not isinstance(sequence, Group) or sequence.cls not in (tuple, list) or not sequence.items:
        raise Unsupported("a sequence that is not written out")
    code.charge(1000)
    return [arrays.elements(code, item) for item in sequence.items]


@form_of(np.concatenate)
def _concatenate(code: Code, sequence: Value, /, axis: Value = FIRST) -> Value:
    pieces = _pieces(code, sequence)
    return _joined(code, pieces, views.axis_number(code, axis, pieces[0].ndim))


@form_of(np.stack)
def _stack(code: Code, sequence: Value, /, axis: Value = FIRST) -> Value:
    number = views.axis_number(code, axis, (pieces := _pieces(code, sequence))[0].ndim + 1)
    if any(piece.ndim != pieces[0].ndim for piece in pieces):
        raise Unsupported("shapes that do not fit")
    return _joined(code, [views.transposed(x, [*range(number), None, *range(number, x.ndim)]) for x in pieces], number)


def _stacked(axis: int, of_a_vector: Sequence[int | None], code: Code, sequence: Value, /) -> Value:
    pieces = [views.transposed(x, of_a_vector) if x.ndim == 1 else x for x in _pieces(code, sequence)]
    return _joined(code, pieces, min(axis, pieces[0].ndim - 1))


FUNCTIONS |= {np.hstack: partial(_stacked, 1, [0]), np.vstack: partial(_stacked, 0, [None, 0])}
FUNCTIONS[np.column_stack] = partial(_stacked, 1, [0, None])


@form_of(np.outer)
def _outer(code: Code, a: Value, b: Value, /) -> Value:
    left, right = arrays.elements(code, a), arrays.elements(code, b)
    return ufunc_outer(OPS["multiply"], code, left, right) if left.ndim == right.ndim == 1 else refuse()


def _triangle(name: str, code: Code, value: Value, /, k: Value = FIRST) -> Value:
    if (array := arrays.elements(code, value)).ndim != 2:
        raise Unsupported("a triangle of a stack")
    kept = arrays.apply(
        code, OPS[name], arrays.positions(array.shape, [-ONE, ONE]), Number(np.int64, scalars.index(code, k))
    )
    code.charge(4000)
    return arrays.where(code, kept, array, Number.of(array.dtype.type(0)))


FUNCTIONS |= {np.triu: partial(_triangle, "greater_equal"), np.tril: partial(_triangle, "less_equal")}


@form_of(np.diff)
def _diff(code: Code, value: Value, /, *, axis: Value = LAST) -> Value:
    number = views.axis_number(code, axis, (array := arrays.in_memory(code, value)).ndim)
    code.require_at_least(length := array.shape[number] - 1)
    later, earlier = (views.cropped(array, number, first, length.within(0, LONGEST)) for first in (ONE, ZERO))
    return arrays.apply(code, OPS["not_equal" if array.dtype == BOOL else "subtract"], later, earlier)


@form_of(np.cross)
def _cross(code: Code, a: Value, b: Value, /) -> Value:
    u, v = arrays.in_memory(code, a), arrays.in_memory(code, b)
    if not u.shape == v.shape == (Poly.of(3),) or u.dtype != v.dtype or u.dtype.kind not in "if":
        raise Unsupported("this cross product")
    x, y = ([arrays.item(code, each, Poly.of(n)) for n in range(3)] for each in (u, v))
    terms = [[scalars.operate(code, "multiply", x[(n + i) % 3], y[(n + 3 - i) % 3]) for i in (1, 2)] for n in range(3)]
    code.charge(15_000)
    return arrays.from_sequence(code, Group(tuple, tuple(scalars.operate(code, "subtract", *pair) for pair in terms)))


@form_of(method="fill")
def _fill(code: Code, array: Value, value: Value, /) -> Value:
    if not isinstance(array, Array) or not scalars.is_number(value):
        raise Unsupported("these arguments")
    arrays.assign(code, array, value)
    return NONE


@form_of(np.count_nonzero)
def _count_nonzero(code: Code, value: Value, /) -> Value:
    count = arrays.count(code, arrays.converted(arrays.as_map(arrays.elements(code, value)), BOOL))
    return Number(type(np.count_nonzero(np.ones(1))), count)
