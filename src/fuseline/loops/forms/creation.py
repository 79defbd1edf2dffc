"""Forms of the functions that make and copy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import OPS
from fuseline.loops.forms import arrays, views
from fuseline.loops.forms.builtins import counted, range_of
from fuseline.loops.forms.table import (
    ARRAY_METHODS,
    FUNCTIONS,
    dtype_of,
    form_of,
)
from fuseline.loops.model import poly
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import LONGEST, Poly
from fuseline.loops.model.values import (
    Elements,
    Group,
    Unsupported,
    Value,
    dense_strides,
    integer,
)


def _new(
    code: Code, shape: Sequence[Poly], dtype: DType, fill: Value | None, order: Sequence[int] | None = None
) -> Value:
    arrays.charge_numpy(code, poly.product(shape), 0)
    array = arrays.allocate(code, dtype, shape, order)
    if fill is not None:
        code.charge(-arrays.CALL_NS)
        arrays.assign(code, array, fill)
    return array


def _of_a_shape(fill: Value | None, code: Code, shape: Value, dtype: Value | None = None) -> Value:
    return _new(code, views.extents_of(code, shape), dtype_of(dtype), fill)


def _like(fill: Value | None, code: Code, model: Value, /, dtype: Value | None = None) -> Value:
    found = arrays.elements(code, model)
    return _new(code, found.shape, dtype_of(dtype, found.dtype), fill, arrays.order_of(found))


for _name, _fill in (("empty", None), ("zeros", integer(0)), ("ones", integer(1))):
    FUNCTIONS |= {getattr(np, _name): partial(_of_a_shape, _fill), getattr(np, f"{_name}_like"): partial(_like, _fill)}
FUNCTIONS[np.ndarray] = FUNCTIONS[np.empty]
FUNCTIONS[np.full_like] = lambda code, model, fill, /, dtype=None: _like(fill, code, model, dtype)


@form_of(np.full)
def _full(code: Code, shape: Value, fill_value: Value, dtype: Value | None = None) -> Value:
    return _new(
        code,
        views.extents_of(code, shape),
        dtype_of(dtype, None) or arrays.common_dtype([fill_value], False),
        fill_value,
    )


def _fresh(code: Code, value: Value, dtype: DType | None, order: Sequence[int] | None) -> Value:
    """A copy that is not made until it is needed."""
    source = arrays.as_map(arrays.elements(code, value))
    arrays.charge_numpy(code, source.size, 0)
    strides = dense_strides(source.shape, arrays.order_of(source) if order is None else order or None)
    return replace(arrays.converted(source, dtype or source.dtype), strides=strides)


@form_of(np.array)
def _array(code: Code, value: Value, /, dtype: Value | None = None) -> Value:
    if isinstance(value, Group):
        return arrays.from_sequence(code, value, dtype_of(dtype, None))
    return _fresh(code, value, dtype_of(dtype, None), None)


@form_of(np.asarray)
def _asarray(code: Code, value: Value, /, dtype: Value | None = None) -> Value:
    return (
        value
        if isinstance(value, Elements) and dtype_of(dtype, value.dtype) == value.dtype
        else _array(code, value, dtype)
    )


FUNCTIONS[np.copy] = lambda code, value, /: _array(code, value)
ARRAY_METHODS["copy"] = lambda code, value, /: _fresh(code, value, None, ())
ARRAY_METHODS["astype"] = lambda code, value, dtype, /: _fresh(code, value, dtype_of(dtype), None)
ARRAY_METHODS["conj"] = ARRAY_METHODS["conjugate"] = lambda code, value, /: (
    arrays.apply(code, OPS["conjugate"], value) if arrays.elements(code, value).dtype.kind == "c" else value
)


@form_of(np.arange)
def _arange(code: Code, *given: Value) -> Value:
    if not 0 < len(given) < 4 or any(getattr(each, "type", None) not in (int, np.int64) for each in given):
        raise Unsupported("a range of floats")
    start, count, step = counted(code, range_of(code, *given))
    arrays.charge_numpy(code, count)
    return arrays.positions([code.require_within(count, 0, LONGEST)], [step], start)
