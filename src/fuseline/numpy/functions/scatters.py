"""`ufunc.at` and `bincount`: many values go into places that may repeat."""

import operator
from functools import partial
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, as_array, ndarray, on_host, viewed
from fuseline.arrays.costs import Below, cpu_values
from fuseline.arrays.trace_cache import trace_cached
from fuseline.arrays.writing import broadcast_shape, copied
from fuseline.config import get_config
from fuseline.errors import ArgumentError
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import OPS
from fuseline.numpy.core.bounds import extremes, within
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.creation import positions
from fuseline.numpy.dispatch.fallback import call_numpy, leave_small_work
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.indexing.keys import items_of
from fuseline.numpy.indexing.masks import key_items
from fuseline.numpy.indexing.selection import Layout, select
from fuseline.numpy.primitives.launching import line
from fuseline.numpy.primitives.scatter import combine_at, count_at, sum_at
from fuseline.runtime.log import reading, recorder
from fuseline.runtime.log.records import lock


def _at_once(ufunc: np.ufunc, array: Lazy, key: Any, values: Lazy) -> bool:
    """A few values into an array on the host are NumPy's work, however large the array is."""
    items, threshold = items_of(key), get_config().min_gpu_elements
    ours = [x for x in (*items, values) if isinstance(x, Lazy)]
    if not all(isinstance(x, Lazy | int | np.integer) for x in items) or any(
        x._storage is array._storage for x in ours
    ):
        return False
    few = len(items) == array.ndim and all(x.size < threshold and on_host(x) is not None for x in ours)
    if not (few or cpu_values(array, *ours, below=Below.SEARCH, waits=True)):
        return False
    with lock:
        if (memory := reading.writable_host_memory(array._storage, Below.SEVERAL_STEPS)) is None:
            return False
        host_key: Any = tuple(on_host(x) if isinstance(x, Lazy) else x for x in items)
        ufunc.at(array._view.on(memory), host_key, on_host(values))
    return True


def _record_at(ufunc: np.ufunc, array: Any, key: Any, b: Any) -> None:
    op, values = OPS.get(ufunc.__name__), as_array(b)
    if type(array) is not ndarray or not array._writeable or op is None or op.reference is not ufunc or ufunc.nin != 2:
        raise NeedsHost
    try:
        items = key_items(key)
    except NeedsHost:
        if _at_once(ufunc, array, key, values):
            return
        raise
    if _at_once(ufunc, array, items, values):
        return
    leave_small_work(array, values, *[item for item in items if isinstance(item, Lazy)])
    first, dtype, result = ufunc.resolve_dtypes((array.dtype, values.dtype, None))
    loses_a_part = dtype.kind == "c" and array.dtype.kind != "c"
    if not first == dtype == result or not dtypes.supported(dtype) or op.form((dtype, dtype)) is None or loses_a_part:
        raise NeedsHost
    if ufunc is np.power or not array._view.injective():
        raise NeedsHost
    selection = select(array._view, items)
    region = selection.layout.region
    if broadcast_shape([values.shape, region.shape]) != region.shape:
        raise ArgumentError("array is not broadcastable to correct shape")
    if region.size:
        combine = partial(_combine, ufunc, array, selection.layout, values, dtype)
        selection.write(array, lambda enabled: combine(enabled, *selection.indices))


@trace_cached
def _combine(
    ufunc: np.ufunc, array: Lazy, layout: Layout, values: Lazy, dtype: Any, enabled: Any, *indices: Lazy
) -> None:
    region, (low, high), offsets = layout.region, array._view.span(), layout.offsets(indices)
    places = viewed(offsets, layout.placed(offsets))
    places = places + positions(region.shape, region.strides) if any(region.strides) else places
    places = places + (region.offset - low) if region.offset != low else places
    values = values if values.dtype == dtype else copied(values, dtype)
    span, spread = View.of(low, (high - low,), (1,), array.dtype), viewed(values, values._view.broadcast(region.shape))
    combine_at(ufunc, viewed(array, span), line(as_array(places)), line(spread), enabled)


def _at(ufunc: np.ufunc, *args: Any) -> Any:
    try:
        if len(args) != 3:
            raise NeedsHost
        _record_at(ufunc, *args)
    except NeedsHost:
        return call_numpy(ufunc.at, args, {})  # An object's own `__array_ufunc__` may give something.


@composed(np.bincount, waits=True)
def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Any:
    arrays = sizeable(x, *([] if weights is None else [weights]))
    places, *given = arrays
    if places.ndim != 1 or not places.size or places.dtype.kind not in "biu" or places.dtype == np.uint64:
        raise NeedsHost
    if minlength is None or operator.index(minlength) < 0:
        raise NeedsHost
    if given and (given[0].shape != places.shape or not np.can_cast(given[0].dtype, np.float64)):
        raise NeedsHost
    bins = operator.index(minlength)
    if not within(places, 0, bins - 1):
        low, high = extremes(places)
        if low < 0:
            raise ArgumentError("'list' argument must have no negative elements")
        bins = max(high + 1, bins)
    recorder.require_room("bincount", 8 * bins)
    return sum_at(places, given[0].astype(np.float64, copy=False), bins) if given else count_at(places, bins)


UFUNC_METHODS = {"at": _at}

__all__ = ["bincount"]
