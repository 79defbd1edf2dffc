"""Bits packed into bytes. On a CPU, NumPy's own loops are several times quicker than a fused kernel."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost
from fuseline.arrays.costs import target_of
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.creation import positions
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.primitives.launching import blank, record_library_step

_UINT8 = np.dtype(np.uint8)


def _along(a: Any, axis: Any, bitorder: Any) -> tuple[Any, int, list[int]]:
    """The array, the axis, and how far up its byte each of eight bits lies."""
    (array,) = sizeable(a)
    if not array.size or not array.ndim or bitorder not in ("big", "little") or (axis is not None and array.flags.fnc):
        raise NeedsHost
    array, axis = (array.reshape(-1), 0) if axis is None else (array, normalize_axis_index(axis, array.ndim))
    return array, axis, list(range(8) if bitorder == "little" else range(8)[::-1])


def _bit_loop(out: Any, source: Any, function: Any, axis: int, bitorder: str) -> None:
    out[...] = function(source, axis, bitorder=bitorder)


def _by_library(function: Any, array: Any, axis: int, length: int, bitorder: str) -> Any:
    out = blank((*array.shape[:axis], length, *array.shape[axis + 1 :]), _UINT8, array)
    record_library_step(_bit_loop, out, array, function, axis, bitorder)
    return out


@composed(np.packbits)
def packbits(a: Any, /, axis: Any = None, bitorder: Any = "big") -> Any:
    array, axis, shifts = _along(a, axis, bitorder)
    if array.dtype.kind not in "biu":
        raise NeedsHost
    if not target_of(array).simt:
        return _by_library(np.packbits, array, axis, -(-array.shape[axis] // 8), bitorder)
    bits = (array != 0).astype(_UINT8)
    if spare := -array.shape[axis] % 8:
        bits = xp.pad(bits, [(0, spare * (other == axis)) for other in range(array.ndim)])
    first, *others = (bits[(*[slice(None)] * axis, slice(k, None, 8))] * (1 << shift) for k, shift in enumerate(shifts))
    return xp.ascontiguousarray(sum(others, first))


@composed(np.unpackbits)
def unpackbits(a: Any, /, axis: Any = None, count: Any = None, bitorder: Any = "big") -> Any:
    array, axis, shifts = _along(a, axis, bitorder)
    if array.dtype != _UINT8 or count is not None:
        raise NeedsHost
    if not target_of(array).simt:
        return _by_library(np.unpackbits, array, axis, 8 * array.shape[axis], bitorder)
    before, length, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
    places = positions((8, *[1] * len(after)), (1, *[0] * len(after))).astype(_UINT8)
    bits = xp.expand_dims(array, axis + 1) >> (7 - places if shifts[0] else places) & 1
    return xp.ascontiguousarray(bits).reshape(*before, 8 * length, *after)


__all__ = ["packbits", "unpackbits"]
