"""Boolean masks in an index. What a mask selects has a shape that depends on it, so reading waits for its count."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, adopt, as_array, ndarray, on_host, viewed
from fuseline.arrays.costs import Below, cpu_values, small_limit, target_of
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.tracking import is_tracked
from fuseline.arrays.writing import assign, empty_result, fitted, warn_if_imaginary_part_is_lost
from fuseline.config import get_config
from fuseline.errors import ArgumentError, ArgumentTypeError, BoundsError
from fuseline.graph.ir.view import Shape, View
from fuseline.numpy.core import reductions
from fuseline.numpy.core.bounds import bounded
from fuseline.numpy.core.ufuncs import where
from fuseline.numpy.dispatch import selections
from fuseline.numpy.dispatch.fallback import small_and_on_host
from fuseline.numpy.indexing.keys import BASIC, indexes, is_array, items_of, region_of
from fuseline.runtime.log import reading
from fuseline.runtime.log.facts import facts_of, note

if TYPE_CHECKING:
    from fuseline.numpy.primitives.compaction import Compaction

_SPARSE = 64  # NumPy skips the gaps between so few elements faster than two passes of ours read them.
_THIN = 16  # A CPU that knows that it wants fewer than one element in so many picks them out first.
_ROW = 8  # Rows of more elements are worth skipping,
_IN_A_WAIT = 1 << 27  # unless a GPU reads all of their bytes in the time that a wait takes.


def compaction(mask: Lazy, *arrays: Lazy) -> "Compaction":
    from fuseline.numpy.primitives.compaction import Compaction

    return Compaction(mask, *arrays)


def count_true(mask: Lazy) -> int:
    """It waits for the device, unless the count is known."""
    if (host := on_host(mask)) is None:
        try:
            return compaction(mask).count
        except NeedsHost:
            return int(reductions.count_nonzero(mask))
    known = {} if mask._view.loop_variant else facts_of(mask._storage)
    count = known.get(key := ("count", mask._view))
    return note(known, key, int(np.count_nonzero(host) if count is None else count))


def flat_nonzero(mask: Lazy) -> Any:
    if small_and_on_host(mask, get_config().min_gpu_elements):
        return adopt(np.flatnonzero(np.asarray(on_host(mask))))
    if hosts := cpu_values(mask, below=Below.COMPACTION, waits=True):
        return adopt(np.flatnonzero(hosts[0]))
    if not mask.size:
        return empty_result((0,), np.dtype(np.intp))
    return bounded(compaction(mask).positions(), 0, mask.size - 1)


def unravelled(places: Any, shape: Shape) -> tuple[Any, ...]:
    found = []
    for extent in shape[:0:-1]:
        rest = places // max(extent, 1)
        found.append(places - rest * extent)
        places = rest
    return places, *found[::-1]


def key_items(key: Any) -> tuple[Any, ...]:
    """The items of an index that holds arrays, with each of those as one of ours. NumPy checks anything else."""
    items = []
    for item in items_of(key):
        if is_array(item) or (type(item) in SCALARS and item.dtype == bool):
            array = as_array(np.empty(0, np.intp) if type(item) is list and not item else item)
            if array.dtype.kind not in "biu":
                raise NeedsHost
            item = array if type(array) is ndarray else viewed(array, array._view)
        elif not (item is None or isinstance(item, BASIC) or indexes(item)):
            raise NeedsHost
        items.append(item)
    if ndarray not in map(type, items):
        raise NeedsHost
    return tuple(items)


def _is_mask(item: Any) -> bool:
    return type(item) is ndarray and item.dtype.kind == "b"


def covers(items: tuple[Any, ...], array: Lazy) -> bool:
    """Whether the index is one mask with the array's shape."""
    return len(items) == 1 and _is_mask(items[0]) and items[0].shape == array.shape and array.size > 0


def put_off(array: Lazy, mask: Any, pick: Callable[[Lazy, Lazy], Any]) -> Any:
    """`array[mask]` with no wait, or None if that does not apply or is not worth it."""
    if not _is_mask(mask) or not mask.ndim or mask.shape != array.shape[: mask.ndim]:
        return None
    threshold, simt = get_config().min_gpu_elements, target_of(array, mask).simt
    if not array.size or (array.size > _ROW * mask.size and array.nbytes > simt * _IN_A_WAIT):
        return None
    if threshold and (host := on_host(mask)) is not None:
        few = array.size < max(small_limit(), 0 if simt else Below.SEARCH) and on_host(array) is not None
        if few or (not simt and count_true(mask) * _THIN < host.size):
            return None
    return selections.deferred(array, mask, selections.Picker(count_true, pick, simt))


def host_items(array: Lazy, items: tuple[Any, ...], *values: Lazy, waits: bool) -> tuple[Any, ...] | None:
    """The index for NumPy, if it has one mask, and on the CPU the array is of medium size or the mask sparse."""
    masks = [item for item in items if type(item) is ndarray]
    if (
        len(masks) != 1
        or not _is_mask(masks[0])
        or not (hosts := cpu_values(masks[0], below=Below.ANY_SIZE, waits=waits))
    ):
        return None
    few = array.size < Below.SEVERAL_STEPS or count_true(masks[0]) * _SPARSE < hosts[0].size
    if not (few and cpu_values(array, *values, below=Below.ANY_SIZE, waits=waits)):
        return None
    return tuple(hosts[0] if type(item) is ndarray else item for item in items)


def _first_axes(shape: Shape, items: tuple[Any, ...]) -> list[int]:
    """Where each item starts among the array's axes. It checks the masks' shapes."""
    widths = [item.ndim if _is_mask(item) else item is not None and item is not Ellipsis for item in items]
    if sum(widths) > len(shape) or sum(item is Ellipsis for item in items) > 1:
        raise NeedsHost
    starts = [0]
    for item, width in zip(items, widths, strict=True):
        for axis, extent in enumerate(item.shape if _is_mask(item) else (), starts[-1]):
            if extent not in (shape[axis], 0):
                raise BoundsError(
                    f"boolean index did not match indexed array along axis {axis}; size of axis is {shape[axis]} "
                    f"but size of corresponding boolean axis is {extent}"
                )
        starts.append(starts[-1] + (len(shape) - sum(widths) if item is Ellipsis else width))
    return starts[:-1]


def as_indices(view: View, items: tuple[Any, ...]) -> tuple[View, tuple[Any, ...], set[int]]:
    """The same index with integer arrays for its masks, and their places. A mask's axes become one if they can."""
    if not any(map(_is_mask, items)):
        return view, items, set()
    found: list[Any] = []
    places, gained = set[int](), 0
    for item, start in zip(items, _first_axes(view.shape, items), strict=True):
        own: tuple[Any, ...] = (item,)
        if _is_mask(item):
            axis, own = start + gained, (flat_nonzero(item),)
            extent = int(np.prod(view.shape[axis : axis + item.ndim]))
            if merged := view.reshaped((*view.shape[:axis], extent, *view.shape[axis + item.ndim :])):
                view, gained = merged, gained + 1 - item.ndim
            else:
                own = unravelled(own[0], item.shape)
            places.update(range(len(found), len(found) + len(own)))
        found += own
    return view, tuple(found), places


def _injective(view: View) -> bool:
    return view.contiguous or view.injective()


def _masked_region(array: Lazy, items: tuple[Any, ...], place: int) -> tuple[View, int]:
    """All that the index could select, and how many of its axes come after those of the mask in that place."""
    mask, view = items[place], array._view
    if len(items) == 1 and mask.shape == view.shape and not view.loop_variant:
        return view, 0
    _first_axes(view.shape, items)
    earlier, later = items[:place], items[place + 1 :]
    region, _ = region_of(view, (*earlier, *[slice(None)] * mask.ndim, *later))
    if any(item is Ellipsis for item in earlier):
        return region, sum(item is None or type(item) is slice for item in later)
    return region, max(len(region.shape) - mask.ndim - sum(x is None or type(x) is slice for x in earlier), 0)


def _blended(array: Lazy, items: tuple[Any, ...], value: Any) -> bool:
    """A value that is the same wherever the one mask holds is chosen element by element, which needs no count."""
    (place, mask), *others = [(place, item) for place, item in enumerate(items) if type(item) is ndarray]
    if others or not _is_mask(mask) or not mask.size:
        return False
    region, trailing = _masked_region(array, items, place)
    if not region.size or not _injective(region) or (region.size > 8 * mask.size and on_host(mask) is not None):
        return False
    if isinstance(value, Lazy):
        if value.size != 1 and (value.ndim > trailing or any(map(indexes, items[:place]))):
            return False
        warn_if_imaginary_part_is_lost(value.dtype, array.dtype)
        value = value.real if array.dtype.kind not in "cb" else value
        value = viewed(value, fitted(value._view, region.shape[len(region.shape) - trailing :])).astype(array.dtype)
    chosen = mask[(..., *[None] * trailing)] if trailing else mask
    assign(
        array,
        where(chosen, value if isinstance(value, Lazy) else array.dtype.type(value), viewed(array, region)),
        region,
    )
    return True


def _blended_selection(array: Lazy, mask: Lazy, value: Any) -> bool:
    selection = selections.selection_by(mask, value)
    if selection is None or selection.values.shape != array.shape or not _injective(array._view):
        return False
    if value.dtype.kind == "c" and array.dtype.kind != "c":
        return False  # It warns.
    values = selection.values if value.dtype == array.dtype else selection.values.astype(array.dtype)
    assign(array, where(selection.spread_mask, values, array))
    return True


def written(array: Lazy, items: tuple[Any, ...], value: Any) -> bool:
    """Do `array[items] = value`, if that needs no indices. The value comes from `assignable`."""
    if len(items) == 1 and _is_mask(items[0]) and _blended_selection(array, items[0], value):
        return True
    whole, values = covers(items, array), [value] if isinstance(value, Lazy) else []
    apart = all(x._storage is not array._storage for x in (*items, *values) if isinstance(x, Lazy))
    key = apart and host_items(array, items, *values, waits=any(x.size > 1 for x in values))
    if key and (memory := reading.writable_host_memory(array._storage, Below.SEVERAL_STEPS)) is not None:
        array._view.on(memory)[key] = on_host(value) if values else value
        return True
    if whole and isinstance(value, Lazy) and value.ndim > 1:
        raise ArgumentTypeError(
            "NumPy boolean array indexing assignment requires a 0 or 1-dimensional input, "
            f"input has {value.ndim} dimensions"
        )
    if _blended(array, items, value):
        return True
    if not whole or not isinstance(value, Lazy) or (view := array._view.reshaped((array.size,))) is None:
        return False
    if is_tracked(array, value):
        return False
    found = compaction(items[0], array)
    if found.count != value.size:
        raise ArgumentError(
            f"NumPy boolean array indexing assignment cannot assign {value.size} input values to the {found.count} "
            "output values where the mask is true"
        )
    found.put(viewed(array, view), value)
    return True
