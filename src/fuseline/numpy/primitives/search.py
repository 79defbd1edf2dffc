"""Binary search in a sorted array, and what is found by searching running totals."""

from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, adopt
from fuseline.arrays.costs import Below, cpu_values, target_of
from fuseline.arrays.writing import empty_result
from fuseline.errors import ArgumentError
from fuseline.frontend import lang
from fuseline.frontend.internal import index, smaller_index, unrolled
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.kernels.threads import Constant
from fuseline.numpy.core.creation import positions
from fuseline.numpy.primitives.gather import picked
from fuseline.numpy.primitives.launching import TASK, blank, group_of, line, owning, parts, primitive
from fuseline.numpy.primitives.scan import scan

_FEW = 1 << 15  # searches, which NumPy does sooner
_TOGETHER = 8  # searches of a CPU's thread, whose loads overlap


def _below(a: Any, b: Any) -> Any:
    return a < b


def _below_or_not_nan(a: Any, b: Any) -> Any:
    return (a < b) | (np.isnan(b) & ~np.isnan(a))


def _complex_below(a: Any, b: Any) -> Any:
    first, second = 2 * int(np.isnan(a.real)) + int(np.isnan(a.imag)), 2 * int(np.isnan(b.real)) + int(np.isnan(b.imag))
    return first < second if first != second else (a.real < b.real) | (~(b.real < a.real) & (a.imag < b.imag))


def _goes_before(below: Any, right: bool, entry: Any, value: Any) -> int:
    return int(~below(value, entry) if right else below(entry, value))


@primitive
def _search(below: Any, table: Any, values: Any, out: Any, each: int, right: bool, together: int) -> None:
    start = index(lang.global_id(), each)
    own, lows = (
        lang.local_array(together, values.dtype),
        lang.local_array(together, np.int64 if together > 1 else out.dtype),
    )
    for first in range(start, min(start + each, len(values)), together):
        for k in unrolled(together):
            own[k], lows[k] = values[smaller_index(first + k, len(values) - 1)], 0
        left = len(table)
        while left > 1:
            half = left >> 1
            for k in unrolled(together):
                lows[k] += np.where(_goes_before(below, right, table[index(lows[k] + half)], own[k]), half, 0)
            left = index(left - half)
        for k in unrolled(together):
            if first + k < len(values):
                out[index(first + k)] = lows[k] + _goes_before(below, right, table[index(lows[k])], own[k])


def search(table: Lazy, values: Lazy, right: bool) -> Any:
    """`searchsorted`, where both have elements and one dtype."""
    if values.size < _FEW and (hosts := cpu_values(table, values, below=Below.ANY_SIZE)):
        return adopt(np.asarray(hosts[0].searchsorted(hosts[1], "right" if right else "left")))
    below = {"f": _below_or_not_nan, "c": _complex_below}.get(dtypes.kind(table.dtype), _below)
    target, out = target_of(table, values), blank(values.size, np.intp, values if values._storage.committed else table)
    threads, each, together = (group_of(target), 1, 1) if target.simt else (1, TASK // 16, _TOGETHER)
    groups = parts(values.size, threads * each)
    _search(groups, threads, below, table, line(values), out, each, Constant(right), Constant(together))
    return owning(out, View.dense(values.shape, out.dtype))


@primitive
def _fill_runs(ends: Any, out: Any) -> None:
    start = index(lang.group_id(), TASK)
    at = index(ends[index(start - 1)]) if start else 0
    for owner in range(start, min(start + TASK, len(ends))):
        for place in range(at, index(ends[owner])):
            out[place] = owner
        at = index(ends[owner])


def repeated(array: Lazy, counts: Lazy, axis: int) -> Any:
    """`repeat` with a count for each place on the axis. It waits for their sum."""
    if not array.size:
        raise NeedsHost
    if (hosts := cpu_values(array, counts, waits=True)) and hosts[1].sum() * (
        array.size // counts.size
    ) < Below.ONE_PASS:
        return adopt(hosts[0].repeat(hosts[1], axis))
    ends, least = scan(np.add, counts, 0, dtypes.INT64), counts.min()
    total = int(ends[-1])
    if least < 0:
        raise ArgumentError("repeats may not contain negative values.")
    if not total:
        return empty_result((*array.shape[:axis], 0, *array.shape[axis + 1 :]), array.dtype)
    if target_of(array, counts).simt:
        return picked(array, search(ends, positions((total,), (1,)), True), axis)
    owners = blank(total, np.intp, ends)
    _fill_runs(parts(counts.size, TASK), 1, ends, owners)
    return picked(array, owners, axis)
