"""Functions that find, pick, put, drop or add elements by masks and indices."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline.arrays.array import Lazy, NeedsHost, as_array, ndarray, on_host, viewed
from fuseline.arrays.costs import Below
from fuseline.arrays.joins import joined
from fuseline.arrays.writing import assign, assignable, broadcast_shape, copied, deliver, in_c_order
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.orders import fortran_or_c_order
from fuseline.graph.ops import dtypes
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.creation import arange, empty, ones, positions
from fuseline.numpy.core.joining import stack
from fuseline.numpy.core.layouts import as_columns, laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.core.ufuncs import where
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.indexing.masks import compaction, flat_nonzero, unravelled
from fuseline.numpy.indexing.selection import index_array, taken
from fuseline.numpy.primitives.gather import picked
from fuseline.numpy.primitives.sort import order_of
from fuseline.runtime.log import recorder


def _truth(value: Any) -> Any:
    array = as_array(value)
    return (
        array
        if array.dtype == bool
        else copied(array, dtypes.BOOL)
        if array.dtype.kind != "c"
        else as_array(array != 0)
    )


def _on_axis(axis: int, item: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, item


def _with_axis(array: Lazy, axis: Any) -> tuple[Any, int]:
    if not array.size or not array.ndim:
        raise NeedsHost
    return (array.reshape(-1), 0) if axis is None else (array, normalize_axis_index(axis, array.ndim))


def _coordinates(array: Lazy) -> tuple[Any, ...]:
    return unravelled(flat_nonzero(_truth(array)), array.shape)


@composed(np.nonzero, Below.COMPACTION, waits=True)
def nonzero(a: Any) -> Any:
    (array,) = sizeable(a)
    if not array.ndim:
        raise NeedsHost
    return as_columns(_coordinates(array), (0,))


@composed(np.flatnonzero, Below.COMPACTION, waits=True)
def flatnonzero(a: Any) -> Any:
    (array,) = sizeable(a)
    return flat_nonzero(_truth(array))


@composed(np.argwhere, waits=True)
def argwhere(a: Any) -> Any:
    (array,) = sizeable(a)
    if not array.ndim:
        raise NeedsHost
    return stack(_coordinates(array)).T


@composed(np.compress, waits=True)
def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> Any:
    mask, array = sizeable(condition, a)
    array, axis = _with_axis(array, axis)
    require_plain(out, array.dtype)
    if mask.ndim != 1 or mask.size > array.shape[axis]:
        raise NeedsHost
    return deliver(taken(array[_on_axis(axis, slice(mask.size))], axis, _truth(mask)), out, "compress")


@composed(np.extract, waits=True)
def extract(condition: Any, arr: Any) -> Any:
    return compress(as_array(condition).reshape(-1), arr)


def _cycled(values: Any, count: int) -> Any:
    if values.size >= count or values.size == 1:
        return values[:count]
    return picked(values, positions((count,), (1,)) % values.size)


def _filling(arr: Any, given: Any, values: Any) -> tuple[Any, Any]:
    """The places as they were given, and the values on one axis in the array's dtype."""
    if type(arr) is not ndarray or not arr._writeable or not arr.size:
        raise NeedsHost
    places = as_array(given)
    source = as_array(values if isinstance(values, Lazy | np.ndarray) else np.array(values, arr.dtype))
    leave_small_work(arr, places, source)
    if not source.size or not places.size:
        raise NeedsHost
    return places, source.reshape(-1)


def _masked_filling(arr: Any, mask: Any, values: Any) -> tuple[Any, Any]:
    places, source = _filling(arr, mask, values)
    if places.size != arr.size or not np.can_cast(source.dtype, arr.dtype):
        raise NeedsHost
    return _truth(places).reshape(arr.shape), source.astype(arr.dtype, copy=False)


@device(np.place)
def place(arr: Any, mask: Any, vals: Any) -> None:
    chosen, source = _masked_filling(arr, mask, vals)
    arr[chosen] = source if source.size == 1 else _cycled(source, compaction(chosen).count)


@device(np.putmask)
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    chosen, source = _masked_filling(a, mask, values)
    assign(a, where(chosen, source[0] if source.size == 1 else _cycled(source, a.size).reshape(a.shape), a))


@device(np.put)
def put(a: Any, ind: Any, v: Any, mode: Any = "raise") -> None:
    places, source = _filling(a, ind, v)
    places, view = index_array(places.reshape(-1), a.size, mode), a._view.reshaped((a.size,))
    line = in_c_order(a).reshape(-1) if view is None else viewed(a, view)
    line[places] = _cycled(source, places.size)
    if view is None:
        assign(a, line.reshape(a.shape))


def _along_axis(array: Lazy, indices: Any, axis: int) -> tuple[Any, ...]:
    if type(indices) not in (ndarray, np.ndarray) or indices.ndim != array.ndim or indices.dtype.kind not in "iu":
        raise NeedsHost
    lines = (arange(extent).reshape(-1, *[1] * (array.ndim - place - 1)) for place, extent in enumerate(array.shape))
    return tuple(indices if place == axis else line for place, line in enumerate(lines))


@composed(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> Any:
    array = as_array(arr)
    leave_small_work(array, as_array(indices))
    array, axis = _with_axis(array, axis)
    return array[_along_axis(array, indices, axis)]


@device(np.put_along_axis)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    if type(arr) is not ndarray or (axis is None and not arr._view.contiguous):
        raise NeedsHost
    array, axis = _with_axis(arr, axis)
    array[_along_axis(array, indices, axis)] = values


def _bad_choice(bad: bool, line: Any = None) -> Exception | None:
    return ArgumentError("invalid entry in choice array" + (f", at {line}" if line else "")) if bad else None


@device(np.choose)
def choose(a: Any, choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    if type(choices) not in (list, tuple, ndarray, np.ndarray) or not 0 < len(choices) < 64 or out is not None:
        raise NeedsHost
    given, options = as_array(a), [as_array(choice) for choice in choices]
    shape = broadcast_shape([x.shape for x in (given, *options)])
    leave_small_work(given, *options)
    if 0 in shape or not shape or not np.can_cast(given.dtype, np.intp):
        raise NeedsHost
    samples = [
        c if type(c) in (int, float, complex) else np.zeros((), x.dtype) for c, x in zip(choices, options, strict=True)
    ]
    dtype, index = np.choose(0, samples).dtype, index_array(given, len(options), mode)
    options = [as_array(option.astype(dtype, copy=False)) for option in options]
    bad = ((index < 0) | (index >= len(options))).any() if mode == "raise" else False
    if on_host(index) is not None and (error := _bad_choice(bool(bad))):
        raise error
    result = viewed(options[0], options[0]._view.broadcast(shape))
    for number, option in enumerate(options):
        result = where(index == number, option, result)
    result = laid_out(result)
    if isinstance(bad, Lazy) and on_host(index) is None:
        recorder.watch(bad._storage, _bad_choice, result._storage)
    return result


def _choose_method(self: Lazy, *choices: Any, out: Any = None, mode: Any = "raise") -> Any:
    """Unlike the function, it takes the choices one by one too, so `out` and `mode` have to be named."""
    if not choices:
        raise ArgumentTypeError("choose() takes at least 1 argument (0 given)")
    return choose(self, choices[0] if len(choices) == 1 else choices, out=out, mode=mode)


@composed(np.delete, Below.ANY_SIZE, waits=True)
def delete(arr: Any, obj: Any, axis: Any = None) -> Any:
    array = as_array(arr)
    leave_small_work(array, *[obj] * isinstance(obj, Lazy))
    array, axis = _with_axis(array, axis)
    extent, order = array.shape[axis], fortran_or_c_order(array._view)
    if isinstance(obj, int | np.integer) and not isinstance(obj, bool):
        if not -extent <= obj < extent:
            raise NeedsHost
        obj = slice(int(obj) % extent, int(obj) % extent + 1)
    if type(obj) is slice and (gone := range(extent)[obj]).step == 1:
        kept = slice(gone.start), slice(max(gone.start, gone.stop), None)
        return joined([array[_on_axis(axis, part)] for part in kept], axis, array.dtype, order)
    places = obj if type(obj) is slice else as_array(np.empty(0, np.intp) if type(obj) is list and not obj else obj)
    if type(places) is slice or places.dtype.kind in "iu":
        keep = ones(extent, bool)
        keep[places] = False
    elif places.dtype == bool and places.shape == (extent,):
        keep = ~places
    else:
        raise NeedsHost
    if type(places) is slice or (places.size == 1 and places.dtype.kind in "iu"):
        return laid_out(taken(array, axis, keep), order)
    return array[_on_axis(axis, keep)]


@composed(np.insert, Below.ANY_SIZE, waits=True)
def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    array = as_array(arr)
    leave_small_work(array, *[x for x in (obj, values) if isinstance(x, Lazy)])
    array, axis = _with_axis(array, axis)
    extent, new, order = array.shape[axis], assignable(values, array.dtype), fortran_or_c_order(array._view)
    places = as_array(np.arange(*obj.indices(extent)) if type(obj) is slice else obj)
    if places.dtype.kind != "i" or places.ndim > 1 or not places.size:
        raise NeedsHost
    if not -extent <= operator.index(places.min()) <= operator.index(places.max()) <= extent:
        raise NeedsHost
    if places.size == 1:
        new = as_array(new if isinstance(new, Lazy) else np.array(new, array.dtype))
        new = new[(*[None] * (array.ndim - new.ndim), ...)]
        if new.ndim > array.ndim:
            raise NeedsHost
        new = new if places.ndim else new.transpose(*range(1, axis + 1), 0, *range(axis + 1, new.ndim))
        middle, at = empty((*array.shape[:axis], new.shape[axis], *array.shape[axis + 1 :]), array.dtype), places.item()
        middle[...] = new
        parts = [array[_on_axis(axis, slice(at))], middle, array[_on_axis(axis, slice(at, None))]]
        return joined(parts, axis, array.dtype, order)
    places = places.astype(np.intp)
    places = where(places < 0, places + extent, places)
    places[order_of([places], 0)] += arange(places.size)
    result = empty((*array.shape[:axis], extent + places.size, *array.shape[axis + 1 :]), array.dtype)
    old = ones(extent + places.size, bool)
    old[places] = False
    result[_on_axis(axis, places)], result[_on_axis(axis, old)] = new, array
    return laid_out(result, order)


METHODS = {
    "nonzero": nonzero,
    "choose": _choose_method,
    "compress": lambda self, condition, axis=None, out=None: compress(condition, self, axis, out),
    "put": lambda self, indices, values, mode="raise": put(self, indices, values, mode),
}

__all__ = ["argwhere", "choose", "compress", "delete", "extract", "flatnonzero", "insert", "nonzero", "place", "put"]
__all__ += ["put_along_axis", "putmask", "take_along_axis"]
