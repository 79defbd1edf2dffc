"""Combine values into places that may repeat, with the same bits on every run.

A CPU takes them in order, as NumPy does. A GPU has no order, so it uses only integer atomics: floats are added as
fixed-point numbers, scaled to the largest in their place. For any other op it sorts by place and scans each run.
"""

from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost
from fuseline.arrays.costs import target_of, target_to_count
from fuseline.arrays.trace_cache import trace_cached
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.arrays.writing import assign, copied, zeros
from fuseline.frontend import lang
from fuseline.frontend.internal import index, reinterpreted
from fuseline.graph.ir.target import Target
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.kernels.threads import Constant
from fuseline.numpy.core.joining import concatenate
from fuseline.numpy.primitives.gather import picked
from fuseline.numpy.primitives.launching import TASK, group_of, line, parts, primitive
from fuseline.numpy.primitives.scan import joinable, scan_segments
from fuseline.numpy.primitives.sort import sorted_with_order

_ATOMICS: dict[np.ufunc, Any] = {np.add: lang.atomic_add, np.minimum: lang.atomic_min, np.maximum: lang.atomic_max}
_ATOMICS |= {np.bitwise_and: lang.atomic_and, np.bitwise_or: lang.atomic_or, np.bitwise_xor: lang.atomic_xor}
_SHARED_BINS = 4096  # 16 KiB, which every GPU has
_SPREAD = 1 << 14  # Fewer places than this get several copies, so that atomics seldom meet.


class _Format(NamedTuple):
    word: DType
    fraction: int  # bits
    special: int  # the exponent of infinities and NaNs


_FORMATS = {4: _Format(np.dtype(np.uint32), 23, 0xFF), 8: _Format(np.dtype(np.uint64), 52, 0x7FF)}


@primitive
def _in_order(op: Any, out: Any, places: Any, values: Any, enabled: Any) -> None:
    if enabled:
        for turn in range(len(places)):
            place = index(places[turn])
            out[place] = op(out[place], values[turn])


@primitive
def _atomically(atomic: Any, out: Any, places: Any, values: Any, enabled: Any) -> None:
    if enabled and lang.global_id() < len(places):
        atomic(out, index(places[lang.global_id()]), 1 if values is None else values[lang.global_id()])


def _exponent(value: Any, form: _Format) -> Any:
    return max(np.uint32(reinterpreted(value, form.word) >> form.fraction) & form.special, np.uint32(1))


@primitive
def _find_peaks(peaks: Any, places: Any, values: Any, form: _Format) -> None:
    turn = lang.global_id()
    if turn < len(places):
        place, exponent = index(places[turn]), _exponent(values[turn], form)
        if peaks[place] < exponent:  # It only rises, so a stale value costs an atomic and no more.
            lang.atomic_max(peaks, place, exponent)


@primitive
def _add_limbs(limbs: Any, peaks: Any, places: Any, values: Any, width: int, form: _Format) -> None:
    """Two limbs of `width` bits start at the peak's highest bit. At a special peak they count +inf and -inf."""
    turn = lang.global_id()
    if turn < len(places):
        place, value = index(places[turn]), values[turn]
        word, exponent, peak = np.uint64(reinterpreted(value, form.word)), _exponent(value, form), peaks[place]
        fraction, negative = word & (1 << form.fraction) - 1, word >> 8 * form.word.itemsize - 1 != 0
        if peak == form.special:
            special, nan = exponent == form.special, fraction != 0
            high, low = np.int64(special & (nan | ~negative)), np.int64(special & (nan | negative))
        else:
            normal = word >> form.fraction & form.special != 0
            digits, drop = (
                (fraction | np.uint64(normal) << form.fraction) << 63 - form.fraction,
                np.uint64(peak - exponent),
            )
            size = np.uint64(width)
            high = np.int64(digits >> drop + 64 - size)
            below = digits << size - drop if drop < size else digits >> drop - size
            low = np.int64(below >> 64 - size)
            high, low = (-high, -low) if negative else (high, low)
        cell = limbs[turn % max(len(limbs), 1), place]
        if high:
            lang.atomic_add(cell, 0, high)
        if low:
            lang.atomic_add(cell, 1, low)


@primitive
def _add_totals(op: Any, out: Any, limbs: Any, peaks: Any, width: int, unit: Any, enabled: Any, form: _Format) -> None:
    place = lang.global_id()
    if enabled and place < len(out) and peaks[place]:
        high, low, real = limbs[place, 0], limbs[place, 1], unit.dtype
        if peaks[place] == form.special:
            total = real.type(np.nan) if high and low else real.type(np.inf) if high else real.type(-np.inf)
        else:
            carry = (low + (np.int64(1) << width - 1)) >> width
            total = (real.type(high + carry) + real.type(low - (carry << width)) * unit) * (unit + unit)
            total *= reinterpreted(form.word.type(peaks[place]) << form.fraction, real)
        out[place] = op(out[place], total)


def _add_floats(op: np.ufunc, out: Lazy, places: Lazy, values: Lazy, enabled: Any, threads: int) -> None:
    form, width = Constant(_FORMATS[values.itemsize]), min(62 - places.size.bit_length(), 48)
    copies = max(min(_SPREAD, places.size // 16) // out.size, 1)
    peaks, limbs = zeros((out.size,), np.uint32), zeros((copies, out.size, 2), np.int64)
    _find_peaks(parts(places.size, threads), threads, peaks, places, values, form)
    _add_limbs(parts(places.size, threads), threads, limbs, peaks, places, values, width, form)
    limbs, unit = limbs[0] if copies == 1 else limbs.sum(0), values.dtype.type(2.0**-width)
    _add_totals(parts(out.size, threads), threads, op, out, limbs, peaks, width, unit, enabled, form)


@primitive
def _apply_runs(op: Any, out: Any, places: Any, totals: Any, enabled: Any) -> None:
    turn = lang.global_id()
    if enabled and turn < len(places) and (turn == len(places) - 1 or places[turn + 1] != places[turn]):
        out[index(places[turn])] = op(out[index(places[turn])], totals[turn])


def _on_a_gpu(op: np.ufunc, out: Lazy, places: Lazy, values: Any, enabled: Any, target: Target) -> None:
    threads, kind, dtype = group_of(target), dtypes.kind(out.dtype), values.dtype
    among = np.add if op is np.subtract else op  # what the values do to each other
    if not joinable(among, dtype) or (kind in "biu" and dtype != out.dtype and among not in (np.add, np.multiply)):
        raise NeedsHost
    if kind in "biu" and dtypes.kind(dtype) != kind and (kind == "b" or dtype.kind not in "iu"):
        raise NeedsHost  # Each step would be cut to an integer.
    if kind in "iu" and among in _ATOMICS and out.itemsize in ((4, 8) if among is np.add else (4,)):
        values = values if values.dtype == out.dtype else copied(values, out.dtype)
        values = values if among is op else -values
        return _atomically(parts(places.size, threads), threads, _ATOMICS[among], out, places, values, enabled)
    values = copied(values, dtypes.FLOAT32) if dtypes.is_half(dtype) else values
    if among is np.add and kind == "f" and out.size <= 4 * places.size < 1 << 32:
        return _add_floats(op, out, places, values, enabled, threads)
    keys = copied(places, np.dtype(np.uint32 if out.size <= 1 << 32 else np.uint64))
    keys, order = sorted_with_order(keys, out.size.bit_length())
    heads = concatenate([np.ones(1, bool), keys[1:] != keys[:-1]])
    totals = scan_segments(among, picked(values, order), heads)
    return _apply_runs(parts(places.size, threads), threads, op, out, keys, totals, enabled)


def _totals(places: Lazy, values: Lazy, count: int, enabled: Any) -> Any:
    combine_at(np.add, totals := zeros((count,), values.dtype), places, values, enabled)
    return totals


def _of_totals(g: Lazy, totals: Lazy, places: Lazy, *_: Any) -> tuple[Any, ...]:
    return None, picked(g, places), None, None


def combine_at(op: np.ufunc, out: Lazy, places: Lazy, values: Lazy, enabled: Any = True) -> None:
    """`op.at` on arrays of one axis, where every place is in range. The values have the dtype that op computes in."""
    places, values = (copied(x) if x._storage is out._storage else x for x in (places, values))
    if op in (np.add, np.subtract) and is_tracked(out, values):
        totals = with_gradient("add.at", _totals, _of_totals, (places, values, out.size, enabled))
        assign(out, op(out, totals))
    elif (target := target_of(out, places, values)).simt:
        _on_a_gpu(op, out, places, values, enabled, target)
    else:
        _in_order(1, 1, op, out, places, values, enabled)


@primitive
def _count_in_groups(counts: Any, places: Any, each: int) -> None:
    threads, thread, start = lang.group_size(), lang.local_id(), index(lang.group_id(), each)
    own = lang.shared_array(_SHARED_BINS, np.int32)
    for place in range(thread, len(counts), threads):
        own[place] = 0
    lang.barrier()
    for turn in range(start + thread, min(start + each, len(places)), threads):
        lang.atomic_add(own, index(places[turn]), 1)
    lang.barrier()
    for place in range(thread, len(counts), threads):
        if own[place]:
            lang.atomic_add(counts, place, own[place])


@primitive
def _count_in_chunks(counts: Any, places: Any, each: int) -> None:
    own, start = counts[lang.group_id()], index(lang.group_id(), each)
    for turn in range(start, min(start + each, len(places))):
        own[index(places[turn])] += 1


def count_at(places: Lazy, bins: int) -> Any:
    """How often each place occurs. All of them are in range."""
    target = target_to_count(places)
    return _counted(places, bins, target.threads, group_of(target) if target.simt else 1)


@trace_cached
def _counted(places: Lazy, bins: int, at_once: int, threads: int) -> Any:
    """On a device that runs so many threads at once, in groups of so many. A CPU's groups have one."""
    places = line(places)
    if threads == 1:
        chunks = max(min(places.size // max(TASK, 8 * bins), at_once), 1)
        counts = zeros((chunks, bins + 8), np.intp)[:, :bins] if chunks > 1 else zeros((bins,), np.intp)
        _count_in_chunks(chunks, 1, counts if chunks > 1 else counts[None], places, parts(places.size, chunks))
        return counts.sum(0) if chunks > 1 else counts
    counts = zeros((bins,), np.intp)
    if bins <= _SHARED_BINS:
        each = threads * min(max(places.size // at_once, 16), 1024)
        _count_in_groups(parts(places.size, each), threads, counts, places, each)
    else:
        _atomically(parts(places.size, threads), threads, lang.atomic_add, counts, places, None, True)
    return counts


@trace_cached
def sum_at(places: Lazy, weights: Lazy, bins: int) -> Any:
    """The sum of the float64 weights at each place. All of them are in range."""
    totals = zeros((bins,), weights.dtype)
    combine_at(np.add, totals, line(places), line(weights))
    return totals
