"""Running totals. A CPU goes along each line in order, and so gives NumPy's bits.

A GPU cuts lines into tiles: it totals each, scans the totals, and scans each tile from the total before it.
"""

import math
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, adopt, viewed
from fuseline.arrays.costs import cpu_values, target_of
from fuseline.arrays.trace_cache import trace_cached
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.frontend import lang
from fuseline.frontend.internal import bit_field, index, smaller_index, unrolled
from fuseline.graph.ir.orders import iteration_order
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import IDENTITIES
from fuseline.kernels.threads import Constant
from fuseline.numpy.primitives.launching import TASK, around, blank, flat, group_of, owning, parts, primitive

ASSOCIATIVE = frozenset((*IDENTITIES, "logaddexp", "logaddexp2"))
_LONGEST_WALK = 1 << 14  # of a GPU's thread; lavapipe ends a loop after 65,535 turns
_ALONE, _TOTALS, _CARRIED = range(3)  # Scan each tile by itself, only total it, or scan it from the total before.
_BAND = 1024  # columns that a CPU's thread takes


@primitive
def _in_order(op: Any, x: Any, out: Any, length: int, each: int) -> None:
    start = index(lang.group_id(), each)
    for first in range(start, min(start + each, len(x)), length):
        total = out.dtype.type(x[index(first)])
        out[index(first)] = total
        for at in range(index(first) + 1, index(first + length)):
            total = op(total, out.dtype.type(x[at]))
            out[at] = total


@primitive
def _in_bands(op: Any, x: Any, out: Any, length: int, inner: int, bands: int, each: int) -> None:
    first, column = index(lang.group_id() // bands, each), index(lang.group_id() % bands, _BAND)
    width = min(_BAND, inner - column)
    for block in range(first, min(first + each, len(x)), index(length, inner)):
        start = index(block + column)
        for at in range(start, start + width):
            out[at] = x[at]
        for row in range(1, length):
            here = index(start + index(row, inner))
            for at in range(here, here + width):
                out[at] = op(out[index(at - inner)], out.dtype.type(x[at]))


def _marks(heads: Any, period: int, first: int, items: int) -> Any:
    """A bit for each of a thread's elements that starts a line: every `period`, or if that is 0 where `heads` says."""
    marks = np.uint32(first == 0)
    if period > 0:
        for ahead in range(period - 1 - index(first + period - 1) % period, items, period):
            marks |= np.uint32(1) << np.uint32(ahead)
    else:
        for k in range(min(items, len(heads) - first)):
            marks |= np.uint32(heads[first + k]) << np.uint32(k)
    return marks


@primitive
def _tiles(ops: Any, x: Any, heads: Any, carries: Any, out: Any, cuts: Any, sizes: Any, stage: int, items: int) -> None:
    """The stage is an argument so that all of them are one compilation. `cuts` says in which tiles a line starts."""
    (op, join), (period, span), wide = ops, sizes, carries.dtype
    threads, thread, tile = lang.group_size(), lang.local_id(), lang.group_id()
    start, first = index(tile, span), thread * items
    count = index(min(span, len(x) - start))
    own, cells = lang.local_array(items, wide), lang.shared_array(threads * items, wide)
    sums, closed = lang.shared_array((2, threads), wide), lang.shared_array((2, threads), np.bool_)
    for k in unrolled(items):
        own[k] = x[smaller_index(start + k * threads + thread, len(x) - 1)]
    for k in unrolled(items):
        cells[k * threads + thread] = own[k]
    marks = _marks(heads, period, index(start + first), items)
    lang.barrier()
    total = running = cells[first]
    for k in range(1, items):
        value = cells[first + k]
        total = np.where(bit_field(marks, k, 1), value, join(total, value))
    cut = marks != 0
    if stage == _CARRIED and thread == 0 and tile > 0:
        running = carries[index(tile - 1)]
        total = np.where(cut, total, join(running, total))
    steps = math.ceil(math.log2(threads))
    for step in range(steps + 1):
        sums[step & 1, thread], closed[step & 1, thread] = total, cut
        lang.barrier()
        other = thread - (1 << step)
        if other >= 0 and not cut:
            total, cut = join(sums[step & 1, other], total), closed[step & 1, other]
    if stage == _TOTALS and thread == threads - 1:
        out[tile], cuts[tile] = total, cut
    if stage != _TOTALS:
        if thread > 0:
            running = sums[steps & 1, thread - 1]
        for k in range(items):
            value = cells[first + k]
            running = np.where(bit_field(marks, k, 1), value, op(running, value))
            cells[first + k] = running
    lang.barrier()
    if stage != _TOTALS:
        for slot in range(thread, count, threads):
            out[start + slot] = cells[slot]


@primitive
def _columns(op: Any, x: Any, carries: Any, out: Any, sizes: Any, wide: Any, only_totals: bool) -> None:
    """A thread goes down a chunk of one column."""
    (length, inner, chunk, chunks, count), thread = sizes, lang.global_id()
    if thread < count:
        piece, column = thread // max(inner, 1), thread % max(inner, 1)
        row = index(piece % max(chunks, 1), chunk)
        at = index(index(index(piece // max(chunks, 1), length) + row, inner) + column)
        total, rows = wide.type(x[at]), min(chunk, length - row)
        if carries is not None and row > 0:
            total = op(carries[index(thread - inner)], total)
        if not only_totals:
            out[at] = total
        own = lang.local_array(4, wide)
        for done in range(1, rows, 4):
            for k in unrolled(4):
                own[k] = x[index(at + index(smaller_index(done + k, rows - 1), inner))]
            for k in unrolled(4):
                if done + k < rows:
                    total = op(total, own[k])
                    if not only_totals:
                        out[index(at + index(done + k, inner))] = total
        if only_totals:
            out[thread] = total


def _product_of_products(a: Any, b: Any) -> Any:
    """A part's product may overflow where the running one is 0 already, or the reverse. Then the running one stays."""
    product = a * b
    return a * np.copysign(1, b) if np.isnan(product) and not np.isnan(b) else product


def _along(op: Any, join: Any, x: Lazy, dtype: DType, period: int, heads: Lazy | None, target: Target) -> Any:
    wide, threads = dtypes.widened(dtype), group_of(target)
    room = (min(target.shared_bytes, 40 << 10) // threads - 8) // max(wide.itemsize, 4) - 2
    items = min(room - 1 | 1, 15 if wide.itemsize <= 8 else 7)  # An odd count spreads a warp over the banks.
    tile = threads * items
    span = tile // period * period if 0 < period <= tile else tile
    tiles, sizes, stage = parts(x.size, span), (period, span), _ALONE
    carries, cuts = blank(1, wide, x), blank(tiles, bool, x)  # A stage that does not use them still takes them.
    heads = blank(1, bool, x) if heads is None else heads
    if tiles > 1 and not 0 < period <= tile:
        totals = blank(tiles, wide, x)
        _tiles(tiles, threads, (join, join), x, heads, carries, totals, cuts, sizes, _TOTALS, Constant(items))
        carries, stage = _along(join, join, totals, wide, 0, cuts, target), _CARRIED
    out = blank(x.size, dtype, x)
    _tiles(tiles, threads, (op, join), x, heads, carries, out, cuts, sizes, stage, Constant(items))
    return out


def _down(op: Any, join: Any, x: Lazy, dtype: DType, length: int, inner: int, target: Target) -> Any:
    """With no `join`, a column is one thread's."""
    wide, threads, columns, carries = dtypes.widened(dtype), group_of(target), x.size // length, None
    chunk = length if join is None else min(max(x.size // (target.threads // 2), 32), length, _LONGEST_WALK)
    chunks = parts(length, chunk)
    sizes, groups = (length, inner, chunk, chunks, columns * chunks), parts(columns * chunks, threads)
    if chunks > 1:
        totals = blank(columns * chunks, wide, x)
        _columns(groups, threads, join, x, None, totals, sizes, wide, Constant(True))
        carries = _down(join, join, totals, wide, chunks, inner, target)
    out = blank(x.size, dtype, x)
    _columns(groups, threads, op, x, carries, out, sizes, wide, Constant(False))
    return out


def joinable(op: np.ufunc, dtype: DType) -> bool:
    """Whether a GPU may combine the totals of parts."""
    return op.__name__ in ASSOCIATIVE and (op, dtype.kind) != (np.multiply, "c")


def _scanned(op: np.ufunc, x: Lazy, dtype: DType, length: int, inner: int, heads: Lazy | None = None) -> Any:
    target = target_of(x)
    if not target.simt:
        out, each = blank(x.size, dtype, x), parts(TASK, length * inner) * length * inner
        if inner == 1:
            _in_order(parts(x.size, each), 1, op, x, out, length, each)
        else:
            bands = parts(inner, _BAND)
            _in_bands(parts(x.size, each) * bands, 1, op, x, out, length, inner, bands, each)
        return out
    if not joinable(op, dtype):
        if length > _LONGEST_WALK:
            raise NeedsHost
        return _down(op, None, x, dtype, length, inner, target)
    join = _product_of_products if op is np.multiply and dtypes.kind(dtype) == "f" else op
    if inner == 1:
        out = _along(op, join, x, dtype, length, heads, target)
    else:
        out = _down(op, join, x, dtype, length, inner, target)
    if join is not op:  # Where a true 0 meets a true infinity, only that thread has seen the NaN.
        out[_scanned(np.logical_or, out != out, dtypes.BOOL, length, inner, heads)] = np.nan
    return out


def _of_a_running_sum(g: Lazy, y: Lazy, op: np.ufunc, array: Lazy, axis: int, dtype: DType) -> tuple[Any, ...]:
    backward = scan(op, viewed(g, g._view.flipped([axis])), axis, dtypes.widened(dtype))
    return None, viewed(backward, backward._view.flipped([axis])), None, None


def scan(op: np.ufunc, array: Lazy, axis: int, dtype: DType) -> Any:
    """`op.accumulate` of an array that has elements, and whose dtype converts safely. It keeps the layout."""
    if op is np.add and is_tracked(array):
        return with_gradient("cumsum", scan, _of_a_running_sum, (op, array, axis, dtype))
    if hosts := cpu_values(array):
        with np.errstate(all="ignore"):
            return adopt(op.accumulate(hosts[0], axis, dtype))
    return _record_scan(op, array, axis, dtype)


@trace_cached
def _record_scan(op: np.ufunc, array: Lazy, axis: int, dtype: DType) -> Any:
    order = iteration_order([array._view], array.shape)
    view = array._view.transposed(order)
    out = _scanned(op, flat(viewed(array, view)), dtype, *around(view.shape, order.index(axis))[1:])
    return owning(out, View.dense(view.shape, dtype).transposed([order.index(n) for n in range(len(order))]))


def scan_segments(op: np.ufunc, x: Lazy, heads: Lazy) -> Any:
    """On a GPU: running totals that start again wherever `heads` is true. The op must be joinable."""
    return _scanned(op, flat(x), x.dtype, 0, 1, flat(heads))
