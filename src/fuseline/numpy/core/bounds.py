"""Remember the range of an integer array, so that an index is checked, or its maximum read, only once."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, on_host, to_numpy, wrap
from fuseline.arrays.trace_cache import trace_cached
from fuseline.config import TINY
from fuseline.graph.ops.table import OPS
from fuseline.numpy.core.reductions import reduce
from fuseline.runtime.log.facts import facts_of, note
from fuseline.runtime.log.records import log

_CHECK_COST = 1 << 14  # elements that a pass over an array covers in about the time of one check, however short


def bounded(array: Any, low: int, high: int) -> Any:
    """Note that a new result's values are between these two, or equal to them."""
    if isinstance(array, Lazy) and array.size >= TINY and array.nbytes == log.whole(array._storage).nbytes:
        facts_of(array._storage)["bounds", array.dtype] = low, high
    return array


def learning(array: Lazy) -> Callable[[int, int], object]:
    """A call that notes bounds of the values that the array has now, whenever they are found."""
    known, view = facts_of(array._storage), array._view
    return lambda low, high: None if view.loop_variant else note(known, ("bounds", view), (low, high))


def within(array: Lazy, low: int, high: int) -> bool:
    if array._storage.facts is None:
        return False
    known = facts_of(array._storage)
    keys = ("bounds", array.dtype), ("bounds", array._view), ("extremes", array._view)
    return any(low <= known[key][0] and known[key][1] <= high for key in keys if key in known)


@trace_cached
def _extremes(array: Lazy) -> tuple[Lazy, Lazy]:
    return reduce(OPS["minimum"], array, None, None, False), reduce(OPS["maximum"], array, None, None, False)


def extremes(array: Lazy) -> tuple[int, int]:
    """The least and the greatest, as indices: a uint64 wraps. It waits for them, unless they are known."""
    known = facts_of(array._storage) if array.size >= TINY and not array._view.loop_variant else {}
    if (found := known.get(key := ("extremes", array._view))) is None:
        pair = map(to_numpy, _extremes(array)) if (host := on_host(array)) is None else (host.min(), host.max())
        low, high = (int(extreme.astype(np.int64)) for extreme in pair)
        if low > high:
            low, high = (int(extreme(np.asarray(array).astype(np.int64))) for extreme in (np.min, np.max))
        found = note(known, key, (low, high))
    return found[0], found[1]


def check_whole_in_time(part: Lazy) -> None:
    """Find the bounds of the whole storage, once checks of its parts have cost as much. Minibatches gain by this."""
    whole = log.whole(storage := part._storage)
    if part.size >= whole.size or whole.size < TINY or whole.dtype != part.dtype or part.dtype == np.uint64:
        return
    known = facts_of(storage)
    if ("bounds", whole.dtype) not in known:
        spent = known.pop("checked", 0)
        note(known, "checked", spent + part.size + _CHECK_COST)
        if spent >= whole.size:
            note(known, ("bounds", whole.dtype), extremes(wrap(storage, whole)))
