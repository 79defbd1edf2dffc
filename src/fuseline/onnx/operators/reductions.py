"""Operators that reduce, scan or sort along axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuseline import nn
from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.arrays.tracking import untracked
from fuseline.nn._arrays import wide
from fuseline.numpy.core.composing import along, sliced
from fuseline.onnx.operators.elementwise import divide
from fuseline.onnx.operators.operands import check, framed, is_float, like, limits_of, number
from fuseline.onnx.operators.shapes import flatten
from fuseline.onnx.operators.table import either, operator

Axes = tuple[int, ...]


def _real(x: Any) -> Any:
    return x if is_float(x) else x.astype(np.float64)


def _sum(x: Any, axes: Axes) -> Any:
    return x.sum(axes, x.dtype, keepdims=True)


def _mean(x: Any, axes: Axes) -> Any:
    count = math.prod(x.shape[axis] for axis in axes)
    if not is_float(x):
        total = x.sum(axes, keepdims=True)
        return divide(total, total.dtype.type(max(count, 1)))
    return x.mean(axes, keepdims=True) if count else _sum(x, axes) * math.nan


def _largest(x: Any, axes: Axes) -> Any:
    return x.max(axes, keepdims=True) if x.size else like(_sum(x, axes) + limits_of(x.dtype)[0], x)


def _least(x: Any, axes: Axes) -> Any:
    return x.min(axes, keepdims=True) if x.size else like(_sum(x, axes) + limits_of(x.dtype)[1], x)


def _log_sum_exp(x: Any, axes: Axes) -> Any:
    top = _largest(x := _real(x), axes)
    shift = untracked(either.where(np.isfinite(top), top, 0))
    return np.log(_sum(np.exp(x - shift), axes)) + shift


_REDUCTIONS: dict[str, Callable[[Any, Axes], Any]] = {
    "L1": lambda x, axes: _sum(abs(x), axes),
    "L2": lambda x, axes: np.sqrt(_sum(np.square(_real(x)), axes)),
    "LogSum": lambda x, axes: np.log(_sum(_real(x), axes)),
    "LogSumExp": _log_sum_exp,
    "Max": _largest,
    "Mean": _mean,
    "Min": _least,
    "Prod": lambda x, axes: x.prod(axes, x.dtype, keepdims=True),
    "Sum": _sum,
    "SumSquare": lambda x, axes: _sum(np.square(x), axes),
}


def reduce(
    kind: str, data: Any, /, axes: Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    everywhere = axes in (None, []) and not noop_with_empty_axes
    over = normalize_axis_tuple(range(data.ndim) if everywhere else () if axes is None else axes, data.ndim)
    result = like(_REDUCTIONS[kind](wide(data), over), data)
    return result if keepdims else result.reshape([n for axis, n in enumerate(data.shape) if axis not in over])


def _place(method: str, data: Any, /, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    axis = normalize_axis_index(axis, data.ndim)
    given = wide(either.flip(data, axis) if select_last_index else data)
    found = getattr(given, method)(axis, keepdims=bool(keepdims)).astype(np.int64, copy=False)
    return data.shape[axis] - 1 - found if select_last_index else found


def _running(method: str, first: int, x: Any, /, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Any:
    axis = normalize_axis_index(number(axis), x.ndim)
    given = wide(either.flip(x, axis) if reverse else x)
    if not x.size:
        return x
    if exclusive:
        given = framed(given, [(1, -1) if each == axis else (0, 0) for each in range(x.ndim)], first)
    result = like(getattr(given, method)(axis), x)
    return either.flip(result, axis) if reverse else result


def _log_softmax(x: Any, axis: int) -> Any:
    """The largest term, which is 1, is kept out of the sum. So a probability near 1 has all digits of its logarithm."""
    shifted = (given := wide(as_array(x))) - untracked(given.max(axis, keepdims=True))
    tops = like(shifted == 0, shifted)
    return like(shifted - np.log1p(_sum(np.exp(shifted) - tops, (axis,)) + (_sum(tops, (axis,)) - 1)), x)


def _hardmax(x: Any, axis: int) -> Any:
    return like(along(xp.arange(x.shape[axis]), axis, x.ndim) == _place("argmax", x, axis=axis), x)


def _over_rows(function: Callable[[Any, int], Any], x: Any, /, *, axis: int | None = None, opset: int) -> Any:
    """Before opset 13 it is over all the axes from `axis` on."""
    axis = normalize_axis_index((-1 if opset >= 13 else 1) if axis is None else axis, x.ndim)
    if not x.size:
        return x
    if opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(flatten(x, axis=axis), 1).reshape(x.shape)


for _kind in _REDUCTIONS:
    operator(f"Reduce{_kind}", static="axes")(functools.partial(reduce, _kind))
operator("ArgMax")(functools.partial(_place, "argmax"))
operator("ArgMin")(functools.partial(_place, "argmin"))
operator("CumSum", static="axis")(functools.partial(_running, "cumsum", 0))
operator("CumProd", static="axis")(functools.partial(_running, "cumprod", 1))
operator("Softmax")(functools.partial(_over_rows, nn.softmax))
operator("LogSoftmax")(functools.partial(_over_rows, _log_softmax))
operator("Hardmax")(functools.partial(_over_rows, _hardmax))


@operator("TopK", static="k")
def top_k(x: Any, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    """Of equal elements the first comes first. A NaN is the largest."""
    axis, k = normalize_axis_index(axis, x.ndim), number(k)
    check(0 <= k <= x.shape[axis], f"k is {k}, but axis {axis} has {x.shape[axis]} elements")
    if not x.size * k:
        return (none := sliced(x, axis, 0, k)), none.astype(np.int64)
    order = wide(either.flip(x, axis) if largest else x).argsort(axis, kind="stable")
    places = sliced(x.shape[axis] - 1 - either.flip(order, axis) if largest else order, axis, 0, k)
    return either.take_along_axis(x, places, axis), places.astype(np.int64, copy=False)


@operator("Unique")
def unique(x: Any, *, axis: int | None = None, sorted: int = 1) -> Any:
    values, firsts, inverse, counts = either.unique(wide(x), True, True, True, axis)
    if not sorted:
        order = firsts.argsort()
        values, firsts, counts = either.take(values, order, axis or 0), firsts[order], counts[order]
        inverse = order.argsort()[inverse]
    return like(values, x), firsts, inverse.reshape(-1), counts
