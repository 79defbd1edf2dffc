"""Distinct values, and arrays as sets. These functions sort, and then wait to read the number of values."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline.arrays.array import Lazy, NeedsHost, adopt, checked_dtype
from fuseline.arrays.costs import Below, cpu_values
from fuseline.graph.ops import dtypes
from fuseline.numpy.core.bounds import bounded
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.creation import empty, full
from fuseline.numpy.core.joining import concatenate
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.dispatch.fallback import device
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.indexing.masks import compaction
from fuseline.numpy.primitives.gather import picked
from fuseline.numpy.primitives.scan import scan
from fuseline.numpy.primitives.search import search
from fuseline.numpy.primitives.sort import order_of, sorted_values, sorted_with_order

_FEW = 8  # Comparing with so many values fuses, and beats a search.
_WIDEST_ROW = 64  # elements, each of which costs a sort


def _operands(*given: Any) -> list[Any]:
    arrays = sizeable(*given)
    if not all(array.size for array in arrays):
        raise NeedsHost
    return arrays


def _heads(differs: Any) -> Any:
    return concatenate([np.ones(1, bool), differs])


def _differences(values: Any, equal_nan: bool) -> Any:
    """Between the neighbours of a sorted line, whose NaNs are at its end."""
    before, after = values[:-1], values[1:]
    return (
        (before != after) & (before == before) if equal_nan and dtypes.kind(values.dtype) in "fc" else before != after
    )


def _distinct(array: Lazy, equal_nan: bool = True) -> Any:
    values = sorted_values(array.reshape(-1), 0)
    return values[_heads(_differences(values, equal_nan))]


@composed(np.unique, Below.SETS, waits=True)
def unique(
    ar: Any,
    return_index: Any = False,
    return_inverse: Any = False,
    return_counts: Any = False,
    axis: Any = None,
    *,
    equal_nan: Any = True,
    sorted: Any = True,
) -> Any:
    (array,) = _operands(ar)
    order: Any
    axis = None if axis is None else normalize_axis_index(axis, array.ndim)
    if axis is None or array.ndim == 1:
        if not (return_index or return_inverse or return_counts):
            return _distinct(array, equal_nan)
        line, ordered = array.reshape(-1), return_index or return_inverse
        values, order = sorted_with_order(line) if ordered else (sorted_values(line, 0), None)
        heads, shape = _heads(_differences(values, equal_nan)), array.shape
        starts = compaction(heads).positions()
        results = [picked(values, starts)]
    else:
        rows, shape = array.swapaxes(0, axis).reshape(array.shape[axis], -1), (array.shape[axis],)
        if rows.shape[1] > _WIDEST_ROW or array.dtype.kind not in "biuf":
            raise NeedsHost
        first = (axis, *range(axis), *range(axis + 1, array.ndim))
        rows = array.transpose(first).reshape(rows.shape)
        order = order_of([rows[:, column] for column in reversed(range(rows.shape[1]))], 0)
        values = picked(rows, order)
        heads = _heads((values[1:] != values[:-1]).any(1))
        starts = compaction(heads).positions()
        results = [laid_out(picked(array, picked(order, starts), axis), first)]
    if return_index:
        results.append(picked(order, starts).astype(np.intp, copy=False))
    if return_inverse:
        inverse = empty(heads.size, np.intp)
        inverse[order] = scan(np.add, heads, 0, dtypes.INT64) - 1
        results.append(bounded(inverse, 0, starts.size - 1).reshape(shape))
    if return_counts:
        results.append(concatenate([starts[1:], full(1, heads.size)]) - starts)
    return tuple(results) if len(results) > 1 else results[0]


def _named(reference: Any, **wanted: bool) -> Any:
    @composed(reference, Below.SETS, waits=True)
    def function(x: Any) -> Any:
        found = unique(*_operands(x), equal_nan=False, **wanted)
        return type(reference(np.zeros(1)))(*found) if wanted else found

    return function


@device(np.unique_values)
def unique_values(x: Any, /) -> Any:
    """Sorted on the host too, where NumPy's own is not. scikit-learn counts on that."""
    return unique(x, equal_nan=False)


unique_counts = _named(np.unique_counts, return_counts=True)
unique_inverse = _named(np.unique_inverse, return_inverse=True)
unique_all = _named(np.unique_all, return_index=True, return_inverse=True, return_counts=True)


def _common_dtype(values: Lazy, tests: Lazy) -> Any:
    """If integers meet only in a float, NumPy's answer depends on the algorithm that it picks for their number."""
    dtype = checked_dtype(np.promote_types(values.dtype, tests.dtype))
    if values.dtype.kind in "iu" and tests.dtype.kind in "iu" and dtype.kind == "f":
        raise NeedsHost
    return dtype


@composed(np.isin)
def isin(element: Any, test_elements: Any, assume_unique: Any = False, invert: Any = False, *, kind: Any = None) -> Any:
    values, tests = _operands(element, test_elements)
    tests, dtype = tests.reshape(-1), _common_dtype(values, tests)
    if kind not in (None, "sort") or not values.ndim:
        raise NeedsHost
    hosts = (
        cpu_values(values, tests, below=Below.ANY_SIZE, waits=True)
        if tests.size > _FEW and dtype.kind in "iu"
        else None
    )
    if hosts and int(hosts[1].max()) - int(hosts[1].min()) < values.size + tests.size:  # NumPy uses a table.
        return adopt(np.isin(hosts[0], hosts[1], invert=invert))
    values, tests = values.astype(dtype, copy=False), tests.astype(dtype, copy=False)
    if tests.size <= _FEW:
        found = (values[..., None] == tests).any(-1)
    else:
        table = sorted_values(tests, 0)
        found = picked(table, search(table[:-1], values, False)) == values
    return laid_out(~found if invert else found)


@composed(np.intersect1d, Below.SETS, waits=True)
def intersect1d(ar1: Any, ar2: Any, assume_unique: Any = False, return_indices: Any = False) -> Any:
    lines = [array.reshape(-1) for array in _operands(ar1, ar2)]
    if not return_indices:
        values = sorted_values(concatenate(lines if assume_unique else [_distinct(line) for line in lines]), 0)
        return values[:-1][values[1:] == values[:-1]]
    pairs = [(line, None) if assume_unique else unique(line, return_index=True) for line in lines]
    values, order = sorted_with_order(concatenate([line for line, _ in pairs]))
    twice, order = values[1:] == values[:-1], order.astype(np.intp)
    places = order[:-1][twice], order[1:][twice] - pairs[0][0].size
    return values[:-1][twice], *(
        own if first is None else first[own] for own, (_, first) in zip(places, pairs, strict=True)
    )


@composed(np.union1d, Below.SETS, waits=True)
def union1d(ar1: Any, ar2: Any) -> Any:
    return _distinct(concatenate(_operands(ar1, ar2), axis=None))


@composed(np.setdiff1d, Below.SETS, waits=True)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    first, second = _operands(ar1, ar2)
    _common_dtype(first, second)
    values = first.reshape(-1) if assume_unique else _distinct(first)
    return values[isin(values, second, invert=True)]


@composed(np.setxor1d, Below.SETS, waits=True)
def setxor1d(ar1: Any, ar2: Any, assume_unique: Any = False) -> Any:
    arrays = _operands(ar1, ar2)
    values = sorted_values(concatenate(arrays if assume_unique else [_distinct(x) for x in arrays], axis=None), 0)
    edges = concatenate([np.ones(1, bool), values[1:] != values[:-1], np.ones(1, bool)])
    return values[edges[1:] & edges[:-1]]


__all__ = ["intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all", "unique_counts"]
__all__ += ["unique_inverse", "unique_values"]
