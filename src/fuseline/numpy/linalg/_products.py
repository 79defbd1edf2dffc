"""Products of vectors and tensors, and the trace."""

import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.errors import ArgumentError
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.products import contracted, factors, summed_product
from fuseline.numpy.dispatch.fallback import leave_small_work
from fuseline.numpy.dispatch.sizing import composed, library_call


@library_call(np.inner, lambda a, b: a.size * b.size // a.shape[-1] ** 2)
def inner(a: Any, b: Any, /) -> Any:
    a, b = factors(a, b)
    return contracted(a, b, (a.ndim - 1,), (b.ndim - 1,)) if a.ndim and b.ndim else a * b


@library_call(np.vdot)
def vdot(a: Any, b: Any, /) -> Any:
    a, b = factors(a, b)
    leave_small_work(a, b)
    if a.size != b.size:
        raise ArgumentError(f"vdot takes arrays of one size, and not of {a.size} and {b.size} elements")
    return summed_product(a.conj(), b.reshape(a.shape), None)


def _tensordot_size(a: Any, b: Any, axes: Any = 2) -> int:
    summed = b.shape[:axes] if type(axes) is int else [b.shape[n] for n in normalize_axis_tuple(axes[1], b.ndim)]
    return int(a.size * b.size // math.prod(summed) ** 2)


@library_call(np.tensordot, _tensordot_size)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = factors(a, b)
    if not np.iterable(axes):
        axes = range(-operator.index(axes), 0), range(axes)
    left, right = (normalize_axis_tuple(given, array.ndim) for given, array in zip(axes, (a, b), strict=True))
    return xp.asarray(contracted(a, b, left, right))


@library_call(np.kron, lambda a, b: a.size * b.size)
def kron(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    leave_small_work(a, b, result_size=a.size * b.size)
    if not a.ndim or not b.ndim:
        return a * b
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape, strict=True))
    left, right = [n for m, _ in pairs for n in (m, 1)], [n for _, m in pairs for n in (1, m)]
    return (a.reshape(left) * b.reshape(right)).reshape([math.prod(pair) for pair in pairs])


@composed(np.cross)
def cross(a: Any, b: Any, axisa: Any = -1, axisb: Any = -1, axisc: Any = -1, axis: Any = None) -> Any:
    a, b = sizeable(a, b)
    if not a.ndim or not b.ndim:
        raise ArgumentError("At least one array has zero dimension")
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = (xp.moveaxis(x, normalize_axis_index(along, x.ndim), -1) for x, along in ((a, axisa), (b, axisb)))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise NeedsHost  # NumPy has deprecated vectors of two components.
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return xp.moveaxis(laid_out(xp.stack(parts, -1)), -1, axisc)


def _trace(a: Any, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None) -> Any:
    return as_array(a).diagonal(offset, axis1, axis2).sum(-1, dtype, out)


trace = library_call(np.trace)(_trace)

METHODS = {"trace": trace}
__all__ = ["cross", "inner", "kron", "tensordot", "trace", "vdot"]
