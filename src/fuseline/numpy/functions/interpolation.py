"""`interp`, with NumPy's order of arithmetic.

Points are often in rising order, so a thread first tries the interval in which it found its last point.
"""

from typing import Any

import numpy as np

from fuseline import numpy as ours
from fuseline.arrays.array import NeedsHost, as_array, wrap
from fuseline.arrays.costs import target_of
from fuseline.frontend import lang
from fuseline.frontend.internal import index
from fuseline.graph.ir.view import View
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.primitives.launching import TASK, blank, group_of, line, parts, primitive

_NEAR = 8  # intervals after the last one that are searched before all are


def _interval(knots: Any, x: Any, low: int, left: int) -> int:
    """Of `left` knots from `low`, the last that is not above x."""
    while left > 1:
        half = left >> 1
        low = index(low + half if knots[index(low + half)] <= x else low)
        left = index(left - half)
    return low


def _between(x: Any, x0: Any, x1: Any, y0: Any, y1: Any) -> Any:
    slope = (y1 - y0) / (x1 - x0)
    y = slope * (x - x0) + y0
    if np.isnan(y):  # An infinity at one end may not have been met from the other.
        y = slope * (x - x1) + y1
        y = y0 if np.isnan(y) and y0 == y1 and not np.isnan(x) else y
    return y1 if x == x1 else y0 if x == x0 else y


@primitive
def _interpolate(points: Any, knots: Any, values: Any, left: Any, right: Any, out: Any, each: int) -> None:
    start, last, at = index(lang.global_id(), each), index(len(knots) - 1), 0
    for turn in range(start, min(start + each, len(points))):
        x = points[turn]
        if x > knots[last]:
            out[turn] = right[0]
        elif x < knots[0]:
            out[turn] = left[0]
        else:
            if not (knots[at] <= x) & (x < knots[index(at + 1)]):
                ahead = index(min(at + _NEAR, last))
                if (knots[at] <= x) & (x < knots[ahead]):
                    at = _interval(knots, x, at, index(ahead - at))
                else:
                    at = _interval(knots, x, 0, last)
            out[turn] = _between(x, knots[at], knots[index(at + 1)], values[at], values[index(at + 1)])


def _periodic(knots: Any, values: Any, period: Any) -> tuple[Any, Any]:
    order = ours.argsort(knots := knots % period)
    knots, values = knots[order], values[order]
    return ours.concatenate([knots[-1:] - period, knots, knots[:1] + period]), ours.pad(values, 1, "wrap")


@composed(np.interp, sized_by=0)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Any:
    arrays, ends = sizeable(x, xp, fp), [None if end is None else as_array(end) for end in (left, right)]
    if (
        any(array.dtype.kind == "c" or array.size == 0 for array in arrays)
        or any(end is not None and (end.ndim or end.dtype.kind == "c") for end in ends)
        or not (arrays[1].shape == arrays[2].shape == (arrays[1].size,) != (1,))
        or period == 0
    ):
        raise NeedsHost
    x, knots, values = (as_array(array.astype(float, copy=False)) for array in arrays)
    if period is not None:
        x, (knots, values), ends = as_array(x % abs(period)), _periodic(knots, values, abs(period)), [None, None]
    left = values[:1] if ends[0] is None else ends[0][None].astype(float)
    right = values[-1:] if ends[1] is None else ends[1][None].astype(float)
    target, out = (
        target_of(x, knots, values),
        blank(x.size, float, next((a for a in (knots, values) if a._storage.committed), x)),
    )
    threads, each = (group_of(target), 1) if target.simt else (1, TASK // 4)
    _interpolate(parts(x.size, threads * each), threads, line(x), knots, values, left, right, out, each)
    return wrap(out._storage, View.dense(x.shape, out.dtype), scalar=not x.shape)


__all__ = ["interp"]
