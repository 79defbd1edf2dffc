"""Differences and integrals of sampled values, with NumPy's order of arithmetic."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array
from fuseline.graph.ir.orders import copy_order
from fuseline.numpy.core.composing import along, sizeable, sliced
from fuseline.numpy.core.elementwise import operand
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.dispatch.sizing import composed

_ABSENT: Any = object()


def _differences(array: Any, axis: int = 0) -> Any:
    later, earlier = sliced(array, axis, 1, None), sliced(array, axis, None, -1)
    return later != earlier if array.dtype == bool else later - earlier


@composed(np.diff)
def diff(a: Any, n: Any = 1, axis: Any = -1, prepend: Any = _ABSENT, append: Any = _ABSENT) -> Any:
    if n == 0:
        return a
    (array,) = sizeable(a)
    if n < 0 or array.ndim == 0:
        raise NeedsHost
    axis = normalize_axis_index(axis, array.ndim)
    if prepend is not _ABSENT or append is not _ABSENT:
        edge = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        parts = [as_array(part) for part in (prepend, array, append) if part is not _ABSENT]
        array = xp.concatenate([part if part.ndim else xp.broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        array = _differences(array, axis)
    return array


@composed(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Any:
    line = sizeable(ary)[0].reshape(-1)
    parts = [as_array(part).reshape(-1) for part in (to_begin, line[1:] - line[:-1], to_end) if part is not None]
    if not all(np.can_cast(part.dtype, line.dtype, "same_kind") for part in parts):
        raise NeedsHost
    return parts[0] if len(parts) == 1 else xp.concatenate(parts, dtype=line.dtype)


def _even_slopes(f: Any, step: Any, order: int) -> list[Any]:
    """At the first sample, the inner ones and the last. `f(start, stop)` is a slice of the samples."""
    inner = (f(2, None) - f(None, -2)) / (2.0 * step)
    if order == 1:
        return [(f(1, 2) - f(0, 1)) / step, inner, (f(-1, None) - f(-2, -1)) / step]
    first = -1.5 / step * f(0, 1) + 2.0 / step * f(1, 2) + -0.5 / step * f(2, 3)
    return [first, inner, 0.5 / step * f(-3, -2) + -2.0 / step * f(-2, -1) + 1.5 / step * f(-1, None)]


def _uneven_slopes(f: Any, steps: Any, order: int) -> list[Any]:
    g, h = steps(None, -1), steps(1, None)
    inner = -h / (g * (g + h)) * f(None, -2) + (h - g) / (g * h) * f(1, -1) + g / (h * (g + h)) * f(2, None)
    if order == 1:
        return [(f(1, 2) - f(0, 1)) / steps(0, 1), inner, (f(-1, None) - f(-2, -1)) / steps(-1, None)]
    g, h = steps(0, 1), steps(1, 2)
    first = -(2.0 * g + h) / (g * (g + h)) * f(0, 1) + (g + h) / (g * h) * f(1, 2) + -g / (h * (g + h)) * f(2, 3)
    g, h = steps(-2, -1), steps(-1, None)
    last = h / (g * (g + h)) * f(-3, -2) + -(h + g) / (g * h) * f(-2, -1) + (2.0 * h + g) / (h * (g + h)) * f(-1, None)
    return [first, inner, last]


def _slopes(array: Any, axis: int, spacing: Any, order: int) -> Any:
    samples, join = partial(sliced, array, axis), partial(xp.concatenate, axis=axis, dtype=array.dtype)
    if not getattr(spacing, "ndim", 0):
        return join(_even_slopes(samples, spacing, order))
    if spacing.shape != (array.shape[axis],):
        raise NeedsHost
    steps = _differences(spacing.astype(float) if spacing.dtype.kind in "iu" else spacing)
    even = (steps == steps[0]).all()  # NumPy then takes the other formula, which rounds otherwise.
    if not isinstance(even, Lazy) and even:
        return join(_even_slopes(samples, steps[0], order))
    uneven = join(_uneven_slopes(samples, partial(sliced, along(steps, axis, array.ndim), axis), order))
    return xp.where(even, join(_even_slopes(samples, steps[0], order)), uneven) if isinstance(even, Lazy) else uneven


@composed(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: Any = 1) -> Any:
    (array,), spacings = sizeable(f), [operand(spacing) for spacing in varargs or [1.0]]
    axes = tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(axis, array.ndim)
    if len(spacings) == 1 and not getattr(spacings[0], "ndim", 0):
        spacings *= len(axes)
    if (
        len(spacings) != len(axes)
        or edge_order not in (1, 2)
        or array.dtype.kind not in "iufc"
        or any(array.shape[axis] <= edge_order for axis in axes)
        or any(np.result_type(getattr(spacing, "dtype", spacing)).kind not in "iuf" for spacing in spacings)
    ):
        raise NeedsHost
    array, order = array.astype(float) if array.dtype.kind in "iu" else array, copy_order(array._view)
    pairs = zip(axes, spacings, strict=True)
    slopes = tuple(laid_out(_slopes(array, axis, spacing, edge_order), order) for axis, spacing in pairs)
    return slopes[0] if len(slopes) == 1 else slopes


@composed(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Any:
    (array,) = sizeable(y)
    if type(axis) is not int or not -array.ndim <= axis < array.ndim:
        raise NeedsHost
    if x is not None:
        x = as_array(x)
        dx = along(_differences(x), axis % array.ndim, array.ndim) if x.ndim == 1 else diff(x, axis=axis)
    sides = sliced(array, axis % array.ndim, 1, None) + sliced(array, axis % array.ndim, None, -1)
    return (operand(dx) * sides / 2.0).sum(axis)


@composed(np.unwrap)
def unwrap(p: Any, discont: Any = None, axis: Any = -1, *, period: Any = 2 * np.pi) -> Any:
    (array,) = sizeable(p)
    if array.ndim == 0 or array.dtype.kind not in "if" or type(period) not in (int, float):
        raise NeedsHost
    axis, dtype = normalize_axis_index(axis, array.ndim), np.result_type(array.dtype, period)
    steps, half = _differences(array, axis), period // 2 if dtype.kind == "i" else period / 2
    wrapped = (steps + half) % period - half
    if dtype.kind != "i" or period % 2 == 0:
        wrapped = xp.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = xp.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    parts = [sliced(array, axis, 0, 1), sliced(array, axis, 1, None) + xp.cumsum(jumps, axis)]
    return laid_out(xp.concatenate(parts, axis, dtype=dtype), copy_order(array._view))


__all__ = ["diff", "ediff1d", "gradient", "trapezoid", "unwrap"]
