"""Sort along an axis, in NumPy's order. Everything here is stable, unless the caller says that it need not be.

On a CPU, NumPy's vectorised sort is used as a library, as BLAS is for products. It took 17 ms for a million float64
values where the radix sort took 120 ms of one core. With few cores it therefore serves `argsort` too, by sorting words
whose low bits hold each element's index.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, adopt, viewed
from fuseline.arrays.costs import Below, cpu_values, target_of
from fuseline.arrays.trace_cache import trace_cached
from fuseline.arrays.tracking import is_tracked, untracked
from fuseline.arrays.writing import copied
from fuseline.config import get_config
from fuseline.frontend import lang
from fuseline.frontend.internal import index, reinterpreted, smaller_index
from fuseline.graph.ir.orders import copy_order
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.kernels.threads import Constant
from fuseline.numpy.core.bounds import bounded
from fuseline.numpy.core.creation import positions
from fuseline.numpy.primitives.gather import picked
from fuseline.numpy.primitives.launching import (
    TASK,
    blank,
    flat,
    owning,
    parts,
    primitive,
    record_library_step,
    seen_as,
)
from fuseline.numpy.primitives.radix import KeyOrder, rank, sorted_rows

_SHORT = 512  # On a CPU, the digits' counters, or the words, would cost more than such a row's keys.


@cache
def _order(dtype: DType) -> KeyOrder:
    sign = 1 << 8 * dtype.itemsize - 1
    if dtype.kind in "bu":
        return KeyOrder(0, 0, 2 * sign - 1)
    infinity = np.array(np.inf, dtype).view(f"u{dtype.itemsize}").item() if dtypes.kind(dtype) == "f" else 0
    return KeyOrder(sign, infinity, sign - 1)


def _last(array: Lazy, axis: int) -> Any:
    """With that axis moved to the end."""
    return viewed(array, array._view.transposed([*range(axis), *range(axis + 1, array.ndim), axis]))


def _back(rows: Lazy, axis: int, dtype: DType, order: Sequence[int]) -> Any:
    """The reverse, as a result with this dtype and layout."""
    view = rows._view.transposed([*range(axis), rows.ndim - 1, *range(axis, rows.ndim - 1)])
    result = owning(rows, view)
    return result if view.transposed(order).contiguous and view.dtype == dtype else copied(result, dtype, tuple(order))


@trace_cached
def _radix(rows: Lazy, tagged: bool, bits: int | None = None) -> tuple[Any, Any]:
    words = seen_as(flat(rows), (rows.size,), f"u{rows.itemsize}")
    bits, target = bits or 8 * rows.itemsize, target_of(rows)
    keys, tags = sorted_rows(words, rows.shape[-1], _order(rows.dtype), bits, tagged, target)
    return owning(keys, View.dense(rows.shape, rows.dtype)), owning(
        tags, View.dense(rows.shape, tags.dtype)
    ) if tagged else None


def _along_rows(rows: Lazy, places: Any) -> Any:
    if rows.size > rows.shape[-1]:
        places = places + positions(rows.shape, (*View.dense(rows.shape, rows.dtype).strides[:-1], 0))
    return picked(flat(rows), places)


def _sort(out: Any, source: Any, axis: int, stable: bool) -> None:
    out[...] = source
    out.sort(axis, stable=stable and out.dtype.kind == "c")
    if stable and out.dtype.kind == "f":  # Only zeros and NaNs can be equal and yet be told apart.
        rows, given = np.moveaxis(out, axis, -1), np.moveaxis(source, axis, -1)
        for alike in (np.logical_not, np.isnan):
            rows[alike(rows)] = given[alike(given)]


def _argsort(out: Any, source: Any, stable: bool) -> None:
    out[...] = source.argsort(stable=stable)


@primitive
def _make_words(keys: Any, out: Any, length: int, places: Any, order: KeyOrder) -> None:
    """The high bits of each key's rank as a float64, and below them its place in its row."""
    start = index(lang.group_id(), TASK)
    place = start % max(length, 1)
    for at in range(start, smaller_index(start + TASK, len(keys))):
        out[at] = rank(reinterpreted(np.float64(keys[at]), out.dtype), order) & ~places | np.uint64(place)
        place = index(place + 1) if place + 1 < length else 0


def _sort_words(words: Any, source: Any, places: int) -> None:
    """Keys that differ only beyond those high bits are left nearly in order, where a merge sort is quick."""
    if (source[..., :-1] <= source[..., 1:]).all():
        words &= places
        return
    words.view(np.uint64).sort()
    words &= places
    keys = source.take(words) if source.ndim == 1 else np.take_along_axis(source, words, -1)
    if (keys[..., 1:] < keys[..., :-1]).any():
        words[...] = np.take_along_axis(words, keys.argsort(stable=True), -1)


def _order_by_words(rows: Lazy) -> Any:
    words, places = blank(rows.shape, np.int64, rows), (1 << rows.shape[-1].bit_length()) - 1
    keys, order = flat(rows), Constant(_order(dtypes.FLOAT64))
    out = seen_as(words, (rows.size,), np.uint64)
    _make_words(parts(rows.size, TASK), 1, keys, out, rows.shape[-1], np.uint64(places), order)
    record_library_step(_sort_words, words, seen_as(keys, rows.shape), places)
    return words


def _partition(out: Any, source: Any, axis: int, kth: tuple[int, ...]) -> None:
    out[...] = source
    out.partition(kth, axis)


def _argpartition(out: Any, source: Any, axis: int, kth: tuple[int, ...]) -> None:
    out[...] = source.argpartition(kth, axis)


def _has_library(array: Lazy) -> bool:
    return not dtypes.is_bfloat16(array.dtype) and not target_of(array).simt


def _by_library(function: Any, array: Lazy, *options: Any) -> Any:
    values = function in (_sort, _partition)
    if hosts := cpu_values(array):
        out = np.empty_like(hosts[0]) if values else np.empty(array.shape, np.intp)
        function(out, hosts[0], *options)
        return adopt(out)
    order = copy_order(array._view) if values else tuple(range(array.ndim))
    dense = blank(array._view.transposed(order).shape, array.dtype if values else np.intp, array)
    result = owning(dense, dense._view.transposed([order.index(axis) for axis in range(array.ndim)]))
    record_library_step(function, result, array, *options)
    return result


def _real_keys(key: Any) -> list[Any]:
    """Least significant first. A complex number with a NaN comes after all without."""
    if key.dtype.kind != "c":
        return [key]
    real, imag = key.real, key.imag
    return [imag, real, (real != real).astype(np.uint8) * 2 + (imag != imag)]


def _is_for_radix(array: Lazy, length: int) -> bool:
    """For the order of real keys. A pass took 16 ns a key on one core, and sorting words 25 ns."""
    if not _has_library(array):
        return True
    quicker = 2 * array.itemsize <= 3 * target_of(array).threads and length >= Below.SEVERAL_STEPS * array.itemsize
    return length >= _SHORT and (quicker or not get_config().min_gpu_elements)


def _key_order(rows: Lazy, stable: bool) -> Any:
    length = rows.shape[-1]
    if _is_for_radix(rows, length):
        return _radix(rows, True)[1]
    by_numpy = length < _SHORT or (rows.itemsize <= 2 and stable and rows.dtype.kind != "f")
    if by_numpy or (not stable and length < Below.STABLE_SORT):
        return _by_library(_argsort, rows, stable)
    return _order_by_words(rows)


def _row_order(keys: Sequence[Lazy], stable: bool = True) -> Any:
    order, real_keys = None, [part for key in keys for part in _real_keys(key)]
    for key in real_keys:
        found = _key_order(key if order is None else _along_rows(key, order), stable or len(real_keys) > 1)
        order = found if order is None else _along_rows(order, found)
    return order


def order_of(keys: Sequence[Lazy], axis: int, stable: bool = True) -> Any:
    """`lexsort` of arrays that have one shape and some elements, so `argsort` of one."""
    order = _row_order([_last(untracked(key), axis) for key in keys], stable)
    return bounded(_back(order, axis, dtypes.INT64, range(order.ndim)), 0, keys[0].shape[axis] - 1)


def sorted_values(array: Lazy, axis: int, stable: bool = False) -> Any:
    if is_tracked(array):
        rows = _last(array, axis)
        return _back(_along_rows(rows, _row_order([untracked(rows)])), axis, array.dtype, copy_order(array._view))
    if _has_library(array) and not (array.itemsize <= 2 and _is_for_radix(array, array.shape[axis])):
        return _by_library(_sort, array, axis, stable)
    rows = _last(array, axis)
    values = _along_rows(rows, _row_order([rows])) if array.dtype.kind == "c" else _radix(rows, False)[0]
    return _back(values, axis, array.dtype, copy_order(array._view))


def sorted_with_order(line: Lazy, bits: int | None = None) -> tuple[Any, Any]:
    """Of one axis. The order has any dtype that holds it. Of unsigned keys, only the low `bits` may be set."""
    if line.dtype.kind != "c" and _is_for_radix(line, line.size):
        return _radix(line, True, bits)
    order = _row_order([line])
    return picked(line, order), order


def partitioned(array: Lazy, axis: int, kth: tuple[int, ...], values: bool) -> Any:
    """`partition`, or else `argpartition`. A GPU sorts."""
    if _has_library(array) and not is_tracked(array):
        return _by_library(_partition if values else _argpartition, array, axis, kth)
    return sorted_values(array, axis) if values else order_of([array], axis)
