"""Grids of coordinates, and conversions between flat and nested indices."""

import math
import operator
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, checked_dtype, ndarray
from fuseline.arrays.kinds import SCALARS
from fuseline.errors import ArgumentError
from fuseline.graph.ir.orders import iteration_order
from fuseline.graph.ir.view import Shape, dense_strides
from fuseline.numpy.core import creation
from fuseline.numpy.core.composing import along, require, sizeable
from fuseline.numpy.core.layouts import as_columns
from fuseline.numpy.dispatch.fallback import call_numpy, device, leave_small_work
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.indexing.keys import items_of
from fuseline.runtime.log.records import log


def _extents(shape: Any) -> Shape:
    extents = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    if min(extents, default=0) <= 0 or math.prod(extents) >= 1 << 63:
        raise NeedsHost
    return extents


def _counting(shape: Shape, dtype: Any, sparse: Any) -> list[Any]:
    """For each axis, the index along it."""
    leave_small_work(result_size=max(shape) if sparse else math.prod(shape))
    if (dtype := checked_dtype(dtype)).kind not in "iuf" or dtype.itemsize < 4:
        raise NeedsHost
    axes = range(len(shape))
    shapes = [tuple(shape[other] if other == axis or not sparse else 1 for other in axes) for axis in axes]
    return [creation.positions(shapes[axis], tuple(int(other == axis) for other in axes), dtype) for axis in axes]


@device(np.indices)
def indices(dimensions: Any, dtype: Any = int, sparse: Any = False) -> Any:
    grids = _counting(_extents(tuple(dimensions)), dtype, sparse)
    return tuple(grids) if sparse else xp.stack(grids)


@device(np.fromfunction)
def fromfunction(function: Any, shape: Any, *, dtype: Any = float, like: Any = None, **options: Any) -> Any:
    if like is not None:
        raise NeedsHost
    return function(*_counting(_extents(tuple(shape)), dtype, False), **options)


def _steps(key: Any) -> tuple[int, Any, Any, Any]:
    """A slice's count, start and step, and the dtype of its numbers. An imaginary step is a count."""
    if type(key) is not slice or key.stop is None:
        raise NeedsHost
    given = (0 if key.start is None else key.start, key.stop, 1 if key.step is None else key.step)
    start, stop, step = (np.asarray(n)[()] if type(n) in SCALARS else n for n in given)
    if not all(isinstance(n, int | float | np.integer | np.floating) for n in (start, stop, abs(step))) or step == 0:
        raise NeedsHost
    numbers = (start, stop, abs(step))
    if isinstance(step, complex | np.complexfloating):
        count = int(np.abs(step))
        return count, start, (stop - start) / float(count - 1) if count != 1 else 1, numbers
    return math.ceil((stop - start) / step), start, step, numbers


class _Grid:
    """`mgrid` and `ogrid`."""

    def __init__(self, real: Any) -> None:
        self._real, self.sparse = real, real.sparse

    def _recorded(self, key: Any) -> Any:
        if type(key) is slice and not isinstance(key.step, complex | np.complexfloating):
            return creation.arange(0 if key.start is None else key.start, key.stop, step=key.step)
        axes = [_steps(item) for item in items_of(key)]
        dtype = np.result_type(0, *[number for *_, numbers in axes for number in numbers])
        whole = _counting(_extents([count for count, *_ in axes]), dtype, self.sparse)
        grids = [
            (n * step + start).astype(dtype, copy=False) for n, (_, start, step, _) in zip(whole, axes, strict=True)
        ]
        return grids[0] if type(key) is slice else tuple(grids) if self.sparse else xp.stack(grids)

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._recorded(key)
        except NeedsHost:
            return call_numpy(self._real.__getitem__, (key,), {})


mgrid, ogrid = _Grid(np.mgrid), _Grid(np.ogrid)


@device(np.logspace)
def logspace(
    start: Any, stop: Any, num: Any = 50, endpoint: Any = True, base: Any = 10.0, dtype: Any = None, axis: Any = 0
) -> Any:
    leave_small_work(result_size=operator.index(num))
    if not isinstance(base, int | float) or (dtype is not None and checked_dtype(dtype).kind in "biu"):
        raise NeedsHost  # The last bit of a power would decide a whole number.
    return creation.asarray(xp.power(base, creation.linspace(start, stop, num, endpoint, axis=axis)), dtype)


@device(np.geomspace)
def geomspace(start: Any, stop: Any, num: Any = 50, endpoint: Any = True, dtype: Any = None) -> Any:
    leave_small_work(result_size=operator.index(num))
    if not all(type(end) in (int, float, np.float64) for end in (start, stop)) or not start * stop > 0 or num < 2:
        raise NeedsHost
    if checked_dtype(dtype).kind != "f":
        raise NeedsHost
    values = logspace(np.log10(abs(float(start))), np.log10(abs(float(stop))), num, endpoint)
    values[0] = abs(start)
    if endpoint:
        values[-1] = abs(stop)
    return creation.asarray(values if start > 0 else -values, dtype)


@device(np.ix_)
def ix_(*args: Any) -> Any:
    if not any(type(line) is ndarray for line in args):
        raise NeedsHost
    lines = [as_array(line) for line in args]
    if any(line.ndim != 1 or line.size == 0 for line in lines):
        raise NeedsHost
    lines = [xp.nonzero(line)[0] if line.dtype == bool else line for line in lines]
    return tuple(along(line, axis, len(lines)) for axis, line in enumerate(lines))


def _whole_numbers(values: Any, order: Any) -> list[Any]:
    arrays = sizeable(*values)
    if order not in ("C", "F") or any(array.dtype.kind not in "iu" or array.size == 0 for array in arrays):
        raise NeedsHost
    if log.tracer is None and all(type(array) in SCALARS for array in arrays):
        raise NeedsHost  # These are about to be used as Python's integers, and reading them costs less than a kernel.
    return [array.astype(np.intp, copy=False) for array in arrays]


def _strides(shape: Shape, order: str) -> Shape:
    return dense_strides(shape) if order == "C" else dense_strides(shape[::-1])[::-1]


@composed(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise", order: Any = "C") -> Any:
    shape = _extents(dims)
    if not isinstance(multi_index, Lazy | list | tuple) or len(multi_index) != len(shape):
        raise NeedsHost
    if mode not in ("raise", "wrap", "clip"):
        raise NeedsHost
    flat: Any = 0
    valid: Any = True
    for index, extent, stride in zip(_whole_numbers(multi_index, order), shape, _strides(shape, order), strict=True):
        index = index % extent if mode == "wrap" else index.clip(0, extent - 1) if mode == "clip" else index
        flat, valid = index * stride + flat, (index >= 0) & (index < extent) & valid
    if mode == "raise":
        require(valid, ArgumentError, "invalid entry in coordinates array", flat)
    return flat


@composed(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: Any = "C") -> Any:
    (flat,), shape = _whole_numbers([indices], order), _extents(shape)
    size = math.prod(shape)
    narrow = flat.astype(creation.index_dtype(size), copy=False)
    pairs = zip(_strides(shape, order), shape, strict=True)
    coordinates = [(narrow // max(stride, 1) % extent).astype(np.intp) for stride, extent in pairs]
    places = as_columns(coordinates, iteration_order([flat._view], flat.shape))
    require((flat >= 0) & (flat < size), ArgumentError, f"index is out of bounds for array with size {size}", *places)
    return places


__all__ = ["fromfunction", "geomspace", "indices", "ix_", "logspace", "mgrid", "ogrid", "ravel_multi_index"]
__all__ += ["unravel_index"]
