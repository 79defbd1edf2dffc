"""Sorting, and searching in what is sorted."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline.arrays.array import Lazy, NeedsHost, adopt, as_array, checked_dtype, ndarray, to_numpy
from fuseline.arrays.costs import Below, cpu_values
from fuseline.arrays.writing import assign, require_writeable
from fuseline.errors import ArgumentError
from fuseline.graph.ops import dtypes
from fuseline.numpy.core.composing import declare, require, sizeable
from fuseline.numpy.dispatch.fallback import device
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.primitives.search import search
from fuseline.numpy.primitives.sort import order_of, partitioned, sorted_values

_STABLE = {None: False, "quicksort": False, "heapsort": False, "mergesort": True, "stable": True}


def _along(a: Any, axis: Any, order: Any) -> tuple[Any, int]:
    (array,) = sizeable(a)
    if order is not None or not array.size or not array.ndim or type(axis) is bool:
        raise NeedsHost
    return (array.reshape(-1), 0) if axis is None else (array, normalize_axis_index(axis, array.ndim))


def _is_stable(kind: Any, stable: Any) -> bool:
    if kind is not None and (stable is not None or type(kind) is not str or kind not in _STABLE):
        raise NeedsHost
    return bool(stable) or _STABLE[kind]


def _mirrored(array: Any) -> Any:
    """Values in the opposite order, from which the same step leads back. NaNs stay last."""
    return ~array if array.dtype.kind in "biu" else -array


@composed(np.sort)
def sort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> Any:
    if descending:
        return _mirrored(sort(_mirrored(as_array(a)), axis, kind, order, stable=stable))
    if descending is not None:
        return sort(a, axis, kind, order, stable=stable)
    return sorted_values(*_along(a, axis, order), _is_stable(kind, stable))


@composed(np.argsort, Below.STABLE_SORT)
def argsort(
    a: Any, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> Any:
    if descending is not None:  # Only the array API's callers give it, and their default is stable.
        stable = kind is None or None if stable is None else stable
        return argsort(_mirrored(as_array(a)) if descending else a, axis, kind, order, stable=stable)
    array, axis = _along(a, axis, order)
    return order_of([array], axis, _is_stable(kind, stable))


@device(np.ndarray.sort)
def _sort_in_place(
    self: Lazy, /, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None, descending: Any = None
) -> None:
    if axis is None or type(self) is not ndarray:
        raise NeedsHost
    require_writeable(self, "sort array")
    assign(
        self, sort(self, axis, kind, order, stable=stable, **{} if descending is None else {"descending": descending})
    )


@device(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Any:
    if type(keys) not in (list, tuple, ndarray, np.ndarray) or (type(keys) not in (list, tuple) and keys.ndim < 2):
        raise NeedsHost
    arrays = sizeable(*keys)
    if len({array.shape for array in arrays}) != 1 or not arrays[0].size or not arrays[0].ndim:
        raise NeedsHost
    if hosts := cpu_values(*arrays, below=Below.STABLE_SORT):
        return adopt(np.lexsort(hosts, axis))
    return order_of(arrays, normalize_axis_index(axis, arrays[0].ndim))


@device(np.sort_complex)
def sort_complex(a: Any) -> Any:
    array, axis = _along(a, -1, None)
    return sorted_values(array, axis).astype(np.sort_complex(np.zeros(1, array.dtype)).dtype, copy=False)


def _partitioning(reference: Any, values: bool) -> Any:
    @composed(reference)
    def function(a: Any, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> Any:
        (array, axis), ranks = _along(a, axis, order), np.asarray(kth)
        extent = array.shape[axis]
        if kind != "introselect" or ranks.dtype.kind not in "iu" or ranks.ndim > 1 or not ranks.size:
            raise NeedsHost
        for rank in (int(ranks.min()), int(ranks.max())):
            if not -extent <= rank < extent:
                raise ArgumentError(f"kth(={rank + extent * (rank < 0)}) out of bounds ({extent})")
        return partitioned(array, axis, tuple(ranks.reshape(-1).tolist()), values)

    return function


partition, argpartition = _partitioning(np.partition, True), _partitioning(np.argpartition, False)


@device(np.ndarray.partition)
def _partition_in_place(self: Lazy, /, kth: Any, axis: Any = -1, kind: Any = "introselect", order: Any = None) -> None:
    if axis is None or type(self) is not ndarray:
        raise NeedsHost
    require_writeable(self, "partition array")
    assign(self, partition(self, kth, axis, kind, order))


def _found(table: Any, values: Any, right: bool) -> Any:
    dtype = checked_dtype(np.promote_types(table.dtype, values.dtype))
    result = search(table.astype(dtype, copy=False), as_array(values.astype(dtype, copy=False)), right)
    return result if result.ndim else result[()]


@composed(np.searchsorted, Below.SEARCH, sized_by=1)
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Any:
    table, values = sizeable(a, v)
    if table.ndim != 1 or not table.size or not values.size or side not in ("left", "right"):
        raise NeedsHost
    if sorter is not None:
        order = as_array(sorter)
        if order.shape != table.shape or order.dtype.kind not in "iu":
            raise NeedsHost
        inside = (order >= 0) & (order < table.size)
        require(inside, ArgumentError, "Sorter index out of range.", table := table.take(order, mode="clip"))
    return _found(table, values, side == "right")


@composed(np.digitize)
def digitize(x: Any, bins: Any, right: Any = False) -> Any:
    values, edges = sizeable(x, bins)
    if edges.ndim != 1 or not edges.size or not values.size or "c" in (values.dtype.kind, edges.dtype.kind):
        raise NeedsHost
    known = np.asarray(bins) if not isinstance(bins, Lazy) else to_numpy(edges)
    np.digitize(known[:0], known)  # It refuses bins that neither rise nor fall.
    if dtypes.kind(known.dtype) == "f" and np.isnan(known).any():
        raise NeedsHost
    if known[0] <= known[-1]:
        return _found(edges, values, not right)
    return len(edges) - _found(edges[::-1], values, not right)


declare(sort, descending=False)
declare(argsort, descending=False)

METHODS = {"sort": _sort_in_place, "partition": _partition_in_place}
METHODS |= {"argsort": argsort, "argpartition": argpartition, "searchsorted": searchsorted}

__all__ = ["argpartition", "argsort", "digitize", "lexsort", "partition", "searchsorted", "sort", "sort_complex"]
