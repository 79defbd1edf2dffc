"""Subscripts with ints that are arguments of a traced function. The tape works out where such a region is."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fuseline.arrays.array import Lazy
from fuseline.arrays.symbolic import Mismatch, TracedInt, pinned
from fuseline.graph.ir.view import View
from fuseline.numpy.dispatch.redraws import recording
from fuseline.numpy.indexing.keys import region_of


def _parts(item: Any) -> tuple[Any, ...]:
    return (item.start, item.stop, item.step) if type(item) is slice else (item,)


def _region(view: View, sliced: Sequence[bool], parts: Sequence[Any]) -> tuple[View, bool]:
    rest = iter(parts)
    return region_of(
        view, tuple([slice(next(rest), next(rest), next(rest)) if is_slice else next(rest) for is_slice in sliced])
    )


def _offset(view: View, sliced: Sequence[bool], recorded: View, *parts: Any) -> int:
    try:
        region = _region(view, sliced, parts)[0]
    except (IndexError, ValueError):
        raise Mismatch from None
    if region.shape != recorded.shape or region.strides != recorded.strides:
        raise Mismatch
    return region.offset - view.offset if region.size else 0


def traced_region(array: Lazy, items: tuple[Any, ...]) -> tuple[View, bool]:
    """`region_of`, for items that may hold traced ints."""
    view, parts = array._view, [part for item in items for part in _parts(item)]
    if (trace := recording()) is None or TracedInt not in map(type, parts):
        return region_of(view, items)
    parts = [x if type(x) is TracedInt and x.tape is trace.tape else pinned(x) for x in parts]
    if any(isinstance(part, Lazy) for part in parts):
        return region_of(view, items)
    sliced = [type(item) is slice for item in items]
    try:
        region, is_scalar = _region(view, sliced, [x.value if type(x) is TracedInt else x for x in parts])
    except (IndexError, ValueError, TypeError):
        return region_of(view, items)  # The function may catch the error, so that pins them.
    cell, storage = trace.tape.apply(partial(_offset, view, sliced, region), *parts), array._storage
    trace.tape.has_checks = True
    if region.size:
        trace.slices.append((storage if storage.slot < 0 else storage.slot, region, cell, view.offset))
    return region, is_scalar
