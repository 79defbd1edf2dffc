"""Arrays put together from blocks, ranges and repeats, and taken apart again."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, checked_dtype
from fuseline.numpy.core import creation
from fuseline.numpy.core.elementwise import operand
from fuseline.numpy.core.joining import expanded
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.shapes import viewable
from fuseline.numpy.dispatch.fallback import call_numpy, device, leave_small_work
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.indexing.keys import items_of
from fuseline.numpy.primitives.search import repeated

_LARGE_BLOCKS = 1 << 19  # Above this, NumPy fills an array in C or Fortran order and does not concatenate.


def _nested(blocks: Any, depth: int, leaves: list[Any]) -> Any:
    """The lists with our arrays in them, which are also added to `leaves`."""
    if isinstance(blocks, tuple) or isinstance(blocks, list) != (depth > 0) or (depth and not blocks):
        raise NeedsHost
    if depth:
        return [_nested(block, depth - 1, leaves) for block in blocks]
    leaves.append(as_array(blocks))
    return leaves[-1]


@composed(np.block)
def block(arrays: Any) -> Any:
    depth, first = 0, arrays
    while isinstance(first, list) and first:
        depth, first = depth + 1, first[0]
    leaves: list[Any] = []
    nest = _nested(arrays, depth, leaves)
    leave_small_work(*leaves)
    ndim, dtype = max(depth, *[leaf.ndim for leaf in leaves]), np.result_type(*{leaf.dtype for leaf in leaves})

    def joined(blocks: Any, depth: int) -> Any:
        if depth:
            return xp.concatenate([joined(block, depth - 1) for block in blocks], -depth, dtype=dtype)
        return creation.array(blocks, copy=None, ndmin=ndim)

    if not depth:
        return creation.array(nest, order="C")
    if depth * sum(leaf.size for leaf in leaves) <= _LARGE_BLOCKS:
        return joined(nest, depth)
    fortran = all(leaf.flags.f_contiguous for leaf in leaves) and not all(leaf.flags.c_contiguous for leaf in leaves)
    return laid_out(joined(nest, depth), range(ndim)[::-1] if fortran else None)


def _range(key: Any) -> Any:
    start = 0 if key.start is None else key.start
    if isinstance(key.step, complex | np.complexfloating):
        return creation.linspace(start, key.stop, int(np.abs(key.step)))
    return creation.arange(start, key.stop, step=key.step)


class _Joiner:
    """`r_` and `c_`. A directive in a string is left to NumPy."""

    def __init__(self, real: Any, columns: bool) -> None:
        self._real, self._columns = real, columns

    def _recorded(self, items: Any) -> Any:
        if not any(isinstance(item, Lazy) for item in items):
            raise NeedsHost
        parts = [operand(_range(item) if type(item) is slice else item) for item in items]
        leave_small_work(*[part for part in parts if isinstance(part, Lazy)])
        dtype = checked_dtype(np.result_type(*[getattr(part, "dtype", part) for part in parts]))
        arrays = [creation.array(part, dtype, copy=None, ndmin=1) for part in parts]
        return (
            xp.concatenate([a[:, None] if a.ndim == 1 else a for a in arrays], -1)
            if self._columns
            else xp.concatenate(arrays)
        )

    def __getitem__(self, key: Any) -> Any:
        try:
            return self._recorded(items_of(key))
        except NeedsHost:
            return call_numpy(self._real.__getitem__, (key,), {})


r_, c_ = _Joiner(np.r_, columns=False), _Joiner(np.c_, columns=True)


@device(np.unstack)
def unstack(x: Any, /, *, axis: Any = 0) -> Any:
    if not isinstance(x, Lazy) or x.ndim == 0:
        raise NeedsHost
    return tuple(xp.moveaxis(viewable(x), axis, 0))


@composed(np.resize)
def resize(a: Any, new_shape: Any) -> Any:
    line, shape = as_array(a).reshape(-1), [new_shape] if isinstance(new_shape, int | np.integer) else list(new_shape)
    size = int(math.prod(shape))
    leave_small_work(line, result_size=size)
    if line.size == 0 or min(shape, default=1) <= 0:
        raise NeedsHost
    return xp.tile(line, -(-size // line.size))[:size].reshape(shape).copy()


@device(np.repeat)
def repeat(a: Any, repeats: Any, axis: Any = None) -> Any:
    array = as_array(a)
    if array.ndim == 0:
        raise NeedsHost
    array, axis = (array.reshape(-1), 0) if axis is None else (array, normalize_axis_index(axis, array.ndim))
    if not isinstance(repeats, int | np.integer):
        counts = as_array(repeats)
        if counts.ndim > 1 or not np.can_cast(counts.dtype, np.intp) or counts.size not in (1, array.shape[axis]):
            raise NeedsHost
        leave_small_work(array, counts)
        if counts.size != 1:
            return repeated(array, counts, axis)
        repeats = counts.item()
    return expanded(array, [int(repeats) if place == axis else 1 for place in range(array.ndim)], inner=True)


METHODS = {"repeat": repeat}

__all__ = ["block", "c_", "r_", "repeat", "resize", "unstack"]
