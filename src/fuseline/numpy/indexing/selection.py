"""Indexing with arrays.

An index array is checked at the call, unless a GPU computes it and no handler could catch the error. Then it is
clamped, so that no access strays, and checked later; a scatter with a bad index writes nothing, as in NumPy.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline.arrays.array import Lazy, NeedsHost, as_array, ndarray, on_host, viewed, wrap
from fuseline.arrays.batchable import is_batched
from fuseline.arrays.costs import is_float64
from fuseline.arrays.loop_variant import with_scalar_offset
from fuseline.arrays.memo import memoise
from fuseline.arrays.trace_cache import CONSTANTS, trace_cached
from fuseline.arrays.tracking import is_tracked
from fuseline.arrays.writing import (
    assignable,
    blank,
    deliver,
    empty_result,
    fitted,
    record_map,
    shape_text,
    warn_if_imaginary_part_is_lost,
)
from fuseline.config import get_config
from fuseline.errors import BoundsError
from fuseline.graph.ir import signature
from fuseline.graph.ir.orders import copy_order, iteration_order
from fuseline.graph.ir.signature import Arg
from fuseline.graph.ir.view import Shape, View, dense_strides
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import COPY, INDEX_RANK, OPS, WRAP_INDEX, Op
from fuseline.numpy.core import bounds
from fuseline.numpy.core.creation import positions
from fuseline.numpy.core.elementwise import host_result
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.core.reductions import reduce
from fuseline.numpy.dispatch.fallback import call_numpy, device, small_and_on_host
from fuseline.numpy.dispatch.room import require_room
from fuseline.numpy.indexing import masks
from fuseline.numpy.indexing.keys import BASIC, items_of, key_word, region_of
from fuseline.runtime.log import reading, recorder
from fuseline.runtime.log.records import SourceLine, lock

_layouts: dict[object, "Layout"] = {}


class Layout(NamedTuple):
    """What integer arrays select. `region` has the result's shape, and does not move along their axes."""

    region: View
    axes: tuple[tuple[int, int, int], ...]  # for each index array: the axis of the array, its extent and its stride
    shape: Shape  # of the index arrays together
    trailing: int  # axes of the result after theirs

    def placed(self, array: Lazy) -> View:
        """A view of something shaped like the index arrays, with the result's shape."""
        view = array._view.broadcast(self.shape)
        ones = (1,) * self.trailing
        return View.of(view.offset, view.shape + ones, view.strides + ones, view.dtype).broadcast(self.region.shape)

    def order(self, indices: Sequence[Lazy]) -> Shape:
        """The result's axes from slowest to fastest. NumPy puts the index arrays' axes first, wherever they stand."""
        stop = len(self.region.shape) - self.trailing
        start = stop - len(self.shape)
        others = [*range(start), *range(stop, len(self.region.shape))]
        subspace, own = self.region.transposed(others), tuple(range(len(self.shape)))
        if subspace.size == 1:
            own = iteration_order([index._view.broadcast(self.shape) for index in indices], self.shape)
        return (*(start + axis for axis in own), *(others[axis] for axis in copy_order(subspace)))

    def offsets(self, indices: Sequence[Lazy], strides: Sequence[int] | None = None) -> Lazy:
        terms = []
        for number, (index, (_, extent, own)) in enumerate(zip(indices, self.axes, strict=True)):
            inside = record_map(WRAP_INDEX, [index, extent], (dtypes.INT64,) * 2, index.shape, dtypes.INT64)
            stride = own if strides is None else strides[number]
            terms.append(inside if stride == 1 else inside * stride)
        total: Lazy = as_array(sum(terms[1:], terms[0]))  # NumPy may have added scalars.
        return total


CONSTANTS.add(Layout)


@trace_cached
def _worst_rank(index: Lazy) -> Lazy:
    ranks = record_map(INDEX_RANK, [index], (dtypes.INT64,), index.shape, dtypes.UINT64)
    worst: Lazy = reduce(OPS["maximum"], ranks, None, None, False)
    return worst


class _Selection(NamedTuple):
    layout: Layout
    indices: list[Lazy]
    unchecked: list[bool]  # for each index array, whether it came from the program and not from a mask

    def verdicts(self) -> Sequence[tuple[Lazy, int, Callable[[int, SourceLine], Exception | None]]]:
        """For each index array that the device must check: the rank of its worst index, the extent, and the handler."""
        later = []
        for index, (axis, extent, _) in compress(zip(self.indices, self.layout.axes, strict=True), self.unchecked):
            if bounds.within(index, -extent, extent - 1):
                continue
            if on_host(index) is not None or not (recorder.may_raise_later([index._storage]) or is_batched(index)):
                recorder.evaluate([index._storage])
                bounds.check_whole_in_time(index)
                for value in bounds.extremes(index)[::-1]:
                    if not -extent <= value < extent:
                        raise BoundsError(f"index {value} is out of bounds for axis {axis} with size {extent}")
            else:
                handler = partial(_error_handler, axis, extent, bounds.learning(index))
                later.append((_worst_rank(with_scalar_offset(index)), extent, handler))
        return later

    def write(self, target: Lazy, record: Callable[[Any], None]) -> None:
        """`record` gets whether it may go ahead. If an index turns out to be bad it may not, and the target raises."""
        enabled, verdicts = True, self.verdicts()
        for rank, extent, _ in verdicts:
            enabled = (rank < 2 * extent) & enabled
        record(enabled)
        for rank, _, handler in verdicts:
            recorder.watch(rank._storage, handler, target._storage)


def _error_handler(
    axis: int, extent: int, learn: Callable[[int, int], object], rank: int, line: SourceLine
) -> Exception | None:
    if rank >> 1 < extent:
        learn(~(rank >> 1), rank >> 1)
        return None
    index = ~(rank >> 1) if rank & 1 else rank >> 1
    return BoundsError(f"index {index} is out of bounds for axis {axis} with size {extent}, at {line}")


def select(view: View, items: tuple[Any, ...]) -> _Selection:
    """`items` comes from `key_items`."""
    view, items, from_masks = masks.as_indices(view, items)
    arrays = {place: item for place, item in enumerate(items) if type(item) is ndarray}
    if None in (words := [(item.shape,) if type(item) is ndarray else key_word(item) for item in items]):
        layout = _lay_out(view, items, arrays)
    else:
        layout = _layouts.get(key := (view, *words)) or memoise(_layouts, key, _lay_out(view, items, arrays))
    return _Selection(layout, list(arrays.values()), [place not in from_masks for place in arrays])


def _lay_out(view: View, items: tuple[Any, ...], arrays: Mapping[int, Lazy]) -> Layout:
    items = tuple(slice(None) if place in arrays else item for place, item in enumerate(items))
    sliced, _ = region_of(view, items)
    skipped = len(view.shape) - sum(item is not None and item is not Ellipsis for item in items)
    axis = place = 0  # in the array, and in `sliced`
    axes, taken, advanced = [], [], []
    for number, item in enumerate(items):
        integer = item is not None and not isinstance(item, BASIC)
        if number in arrays or integer:
            advanced.append((number, place))
        if number in arrays:
            axes.append((axis, sliced.shape[place], sliced.strides[place]))
            taken.append(place)
        axis += skipped if item is Ellipsis else item is not None
        place += skipped if item is Ellipsis else not integer
    try:
        shape = np.broadcast_shapes(*(index.shape for index in arrays.values()))
    except ValueError:
        shapes = " ".join(shape_text(index.shape) for index in arrays.values())
        raise BoundsError(
            f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
        ) from None
    if 0 not in shape and any(extent == 0 for _, extent, _ in axes):
        raise NeedsHost
    rest = sliced.transposed([place for place in range(len(sliced.shape)) if place not in taken])
    at = advanced[0][1] if advanced[-1][0] - advanced[0][0] == len(advanced) - 1 else 0
    strides = rest.strides[:at] + (0,) * len(shape) + rest.strides[at:]
    region = View.of(rest.offset, rest.shape[:at] + shape + rest.shape[at:], strides, view.dtype)
    return Layout(region, tuple(axes), shape, len(rest.shape) - at)


def _host_key(key: Any) -> Any:
    """The key with real arrays in it, if it is small work that needs no wait."""
    items, threshold = items_of(key), get_config().min_gpu_elements
    if not all(small_and_on_host(item, threshold) for item in items if isinstance(item, Lazy)):
        return None
    return tuple(on_host(item) if isinstance(item, Lazy) else item for item in items)


def _host_copy(host: Any, key: Any) -> Any:
    result = host[key]
    return host_result(result.copy("K") if np.may_share_memory(result, host) else result)


@trace_cached
def _record_gather(array: Lazy, layout: Layout, c_order: bool, *indices: Lazy) -> Any:
    require_room(array, more=layout.region.nbytes + 8 * math.prod(layout.shape))
    offsets = layout.offsets(indices)
    found = signature.gather(layout.region, layout.placed(offsets), None if c_order else layout.order(indices))
    return wrap(recorder.record(found, (array._storage, offsets._storage)), found.result, not found.result.shape)


def gathered(array: Lazy, key: Any, may_defer: bool = True, c_order: bool = False) -> Any:
    """`array[key]`. With `c_order`, a kernel writes the result in C order and not in the one that indexing gives."""
    host, threshold = on_host(array), get_config().min_gpu_elements
    if array.size < threshold and host is not None and (host_key := _host_key(key)) is not None:
        return _host_copy(host, host_key)
    items = masks.key_items(key)
    if may_defer and len(items) == 1 and (result := masks.put_off(array, items[0], selected_now)) is not None:
        return result
    if host_key := masks.host_items(array, items, waits=True):
        return _host_copy(on_host(array), host_key)
    if masks.covers(items, array) and not is_tracked(array):
        return masks.compaction(items[0], array).taken(array)
    selection = select(array._view, items)
    region = selection.layout.region
    if region.size < threshold and host is not None and (host_key := _host_key(key)) is not None:
        return _host_copy(host, host_key)
    if region.size == 0:
        return empty_result(region.shape, array.dtype)
    verdicts = selection.verdicts()
    result = _record_gather(array, selection.layout, c_order, *map(with_scalar_offset, selection.indices))
    for rank, _, handler in verdicts:
        recorder.watch(rank._storage, handler, result._storage)
    return result


def selected_now(array: Lazy, mask: Lazy) -> Any:
    try:
        return gathered(array, mask, may_defer=False)
    except NeedsHost:
        return call_numpy(np.ndarray.__getitem__, (array, mask), {})


def _record_scatter(target: Lazy, region: View, value: Any, placed: Sequence[tuple[Lazy, View]], combine: Op) -> None:
    """`placed` holds the offsets and the condition, each with its view."""
    lazy = isinstance(value, Lazy)
    source = Arg.array(fitted(value._view, region.shape)) if lazy else Arg.scalar(region.dtype)
    storages = [target._storage, *([value._storage] if lazy else []), *(array._storage for array, _ in placed)]
    found = signature.scatter(region, source, placed[0][1], placed[1][1], combine)
    recorder.record_write(found, storages, () if lazy else (value,))


def write_from(array: Lazy, axis: int, start: Any, value: Lazy, enabled: Lazy) -> None:
    """Assign to the slice that starts on this axis at an int64 on the device. If enabled, it must fit."""
    offset = as_array(start * array._view.strides[axis])
    region = array._view.cropped(tuple((0, extent) for extent in value.shape))
    _record_scatter(array, region, value, [(offset, offset._view), (enabled, enabled._view)], COPY)


@trace_cached
def _last_claims(layout: Layout, always: Lazy, *indices: Lazy) -> Lazy:
    """Which indices are the last to name their element. It takes an atomic maximum, but no order among threads."""
    extents, shape = [extent for _, extent, _ in layout.axes], layout.shape
    dtype = dtypes.INT32 if math.prod(shape) < 1 << 31 else dtypes.INT64
    cells, turn = layout.offsets(indices, dense_strides(extents)), positions(shape, dense_strides(shape), dtype)
    claims, anywhere = blank((), (math.prod(extents),), dtype), View.of(0, shape, (0,) * len(shape), dtype)
    placed = [(cells, cells._view.broadcast(shape)), (always, always._view)]
    _record_scatter(claims, anywhere, 0, placed, COPY)
    _record_scatter(claims, anywhere, turn, placed, OPS["maximum"])
    found = signature.gather(anywhere, placed[0][1])
    last: Lazy = wrap(recorder.record(found, (claims._storage, cells._storage)), found.result) == turn
    return last


def _written_on_host(array: Lazy, key: Any, value: Any, threshold: int) -> bool:
    lazy = isinstance(value, Lazy)
    with lock:
        host_key, source = _host_key(key), on_host(value) if lazy else value
        ready = host_key is not None and (source is not None or not lazy)
        if ready and (memory := reading.writable_host_memory(array._storage, threshold)) is not None:
            array._view.on(memory)[host_key] = source
            return True
    return False


def scattered(array: Lazy, key: Any, value: Any) -> None:
    threshold = get_config().min_gpu_elements
    if array.size < threshold and _written_on_host(array, key, value, threshold):
        return
    items, given, value = masks.key_items(key), value, assignable(value, array.dtype)
    with lock:  # A blend writes back what is masked off, which another thread may be assigning to.
        if masks.written(array, items, value):
            return
    layout, indices, unchecked = selection = select(array._view, items)
    if layout.region.size < threshold and _written_on_host(array, key, given, threshold):
        return
    if lazy := isinstance(value, Lazy):
        warn_if_imaginary_part_is_lost(value.dtype, array.dtype)
        fitted(value._view, layout.region.shape)
    if layout.region.size == 0:
        return
    require_room(array, *[value] * lazy, more=12 * math.prod(layout.shape))
    may_repeat = lazy and math.prod(layout.shape) > 1 and any(unchecked)  # Masks name no element twice.

    def record(allowed: Any) -> None:
        enabled = as_array(allowed)
        storages = (x._storage for x in (array, value, *indices))
        if may_repeat and not recorder.target(storages, is_float64(array)).ordered_stores:
            enabled = enabled & _last_claims(layout, as_array(True), *indices)
        placed = [(x, layout.placed(x)) for x in (layout.offsets(indices), enabled)]
        _record_scatter(array, layout.region, value, placed, COPY)

    selection.write(array, record)


def index_array(indices: Any, extent: int = 1, mode: Any = "raise") -> Any:
    """Integers for an axis, with one of `take`'s modes applied."""
    index = as_array(indices)
    if index.dtype.kind not in "biu" or mode not in ("raise", "wrap", "clip") or not extent:
        raise NeedsHost
    if mode != "raise" or index.dtype == bool:
        index = as_array(index.astype(np.intp))
        index = as_array(index % extent if mode == "wrap" else index.clip(0, extent - 1) if mode == "clip" else index)
    return viewed(index, index._view)


def taken(array: Lazy, axis: int, index: Lazy) -> Any:
    """What an index array or a mask selects along one axis, in C order."""
    key = (*[slice(None)] * axis, index)
    as_it_comes = axis == 0 and array._view.contiguous and index._view.contiguous
    return array[key] if as_it_comes else laid_out(gathered(array, key, may_defer=False, c_order=True))


@device(np.take)
def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> Any:
    array = as_array(a)
    require_plain(out, array.dtype)
    if array.ndim == 0:
        raise NeedsHost
    array, axis = (array.reshape(-1), 0) if axis is None else (array, normalize_axis_index(axis, array.ndim))
    extent = array.shape[axis] if (index := as_array(indices)).size else 1  # An empty index fits an empty axis too.
    return deliver(taken(array, axis, index_array(index, extent, mode)), out, "take", "safe")


__all__ = ["take"]
