"""Subscripts with ints that are arguments of a traced function. The tape works out where such a region is."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fuseline.arrays.array import Lazy
from fuseline.arrays.symbolic import TracedInt
from fuseline.graph.ir.tape import Mismatch
from fuseline.graph.ir.view import View
from fuseline.numpy.dispatch.redraws import recording
from fuseline.numpy.indexing.keys import BOUNDS, region_of

_SIMPLE = BOUNDS | {TracedInt, type(Ellipsis)}


def _parts(item: Any) -> tuple[Any, ...]:
    return (item.start, item.stop, item.step) if type(item) is slice else (item,)


def _item(parts: Sequence[Any]) -> Any:
    return slice(*parts) if len(parts) == 3 else parts[0]


def _offset(recorded: range | int, extent: int, stride: int, earlier: int, *parts: Any) -> int:
    """Of the region, given the offset that the earlier items lead to."""
    try:
        found = range(extent)[_item(parts)]
    except (IndexError, ValueError):
        raise Mismatch from None
    if isinstance(recorded, int):
        return int(earlier + (found - recorded) * stride)
    if len(found) != len(recorded) or found.step != recorded.step:
        raise Mismatch
    return int(earlier + (found.start - recorded.start) * stride)


def traced_region(array: Lazy, items: tuple[Any, ...]) -> tuple[View, bool]:
    """`region_of`, for items that may hold traced ints."""
    view, parts = array._view, [part for item in items for part in _parts(item)]
    trace, kinds = recording(), set(map(type, parts))
    if trace is None or TracedInt not in kinds or not kinds <= _SIMPLE:
        return region_of(view, items)
    values = [_item([x.concrete if type(x) is TracedInt else x for x in _parts(item)]) for item in items]
    try:
        region, is_scalar = region_of(view, tuple(values))
    except (IndexError, ValueError):
        return region_of(view, items)  # The function may catch the error, so that pins them.
    tape, storage, axis = trace.tape, array._storage, 0
    cell, tape.has_checks = tape.add(None, region.offset - view.offset), True
    for item, value in zip(items, values, strict=True):
        if TracedInt in map(type, _parts(item)):
            step = partial(_offset, range(view.shape[axis])[value], view.shape[axis], view.strides[axis])
            cell = tape.apply(step, TracedInt(tape, 0, cell), *_parts(item))
        taken = sum(other is not None and other is not Ellipsis for other in items)
        axis += len(view.shape) - taken if item is Ellipsis else item is not None
    if region.size:
        trace.slices.append((storage if storage.slot < 0 else storage.slot, region, cell, view.offset))
    return region, is_scalar
