"""Pair the true elements of a mask with 0, 1, 2 and so on, with no array of indices.

One launch counts each tile, a scan gives each tile its first number, and the host reads only the total.
"""

from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, on_host, to_numpy, viewed
from fuseline.arrays.costs import target_to_count
from fuseline.arrays.trace_cache import trace_cached
from fuseline.arrays.writing import copied, empty_result
from fuseline.frontend import lang
from fuseline.frontend.internal import bit_field, index, smaller_index, unrolled
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.numpy.primitives.launching import blank, flat, group_of, line, parts, primitive, sum_before
from fuseline.numpy.primitives.scan import scan
from fuseline.runtime.log import reading
from fuseline.runtime.log.facts import facts_of, note
from fuseline.runtime.log.records import lock, log

_ITEMS = 12  # of a GPU's thread
_CHUNK, _RUN = 1 << 16, 128  # of a CPU's thread, which skips a run with nothing in it


@primitive
def _count_tiles(mask: Any, counts: Any) -> None:
    threads = lang.group_size()
    first, count = index(lang.group_id(), threads * _ITEMS) + lang.local_id(), np.int32(0)
    for k in unrolled(_ITEMS):
        at = first + k * threads
        count += np.int32(mask[smaller_index(at, len(mask) - 1)] & (at < len(mask)))
    before = sum_before(count)
    if lang.local_id() == threads - 1:
        counts[lang.group_id()] = before + count


@primitive
def _pair_tiles(fetch: Any, put: Any, mask: Any, ends: Any, source: Any, out: Any) -> None:
    threads, thread, tile = lang.group_size(), lang.local_id(), lang.group_id()
    start, first = index(tile, threads * _ITEMS), index(ends[index(tile - 1)]) if tile > 0 else 0
    count = index(ends[tile]) - first
    places, flags, mine = lang.shared_array(threads * _ITEMS, np.int32), np.uint32(0), np.int32(0)
    for k in unrolled(_ITEMS):
        at = start + thread * _ITEMS + k
        chosen = mask[smaller_index(at, len(mask) - 1)] & (at < len(mask))
        flags, mine = flags | np.uint32(chosen) << k, mine + np.int32(chosen)
    number = sum_before(mine)
    for k in range(_ITEMS):
        if bit_field(flags, k, 1):
            places[index(number)] = thread * _ITEMS + k
            number += 1
    lang.barrier()
    values = lang.local_array(4, out.dtype)
    for done in range(thread, count, 4 * threads):
        for k in unrolled(4):
            turn = smaller_index(done + k * threads, count - 1)
            values[k] = fetch(source, first + turn, start + index(places[turn]))
        for k in unrolled(4):
            turn = index(done + k * threads)
            if turn < count:
                out[put(first + turn, start + index(places[turn]))] = values[k]


def _count(mask: Any, start: int, stop: int) -> int:
    count = np.int32(0)
    for at in range(start, stop):
        count += np.int32(mask[at])
    return index(count)


@primitive
def _count_chunks(mask: Any, counts: Any) -> None:
    start = index(lang.group_id(), _CHUNK)
    counts[lang.group_id()] = _count(mask, start, min(start + _CHUNK, len(mask)))


@primitive
def _pair_chunks(fetch: Any, put: Any, mask: Any, ends: Any, source: Any, out: Any) -> None:
    chunk, places = lang.group_id(), lang.local_array(_RUN, np.int32)
    start, number = index(chunk, _CHUNK), index(ends[index(chunk - 1)]) if chunk > 0 else 0
    for first in range(start, min(start + _CHUNK, len(mask)), _RUN):
        length = index(min(_RUN, len(mask) - first))
        count = _count(mask, first, first + _RUN) if length == _RUN else _count(mask, first, first + length)
        if count == length:
            for k in range(count):
                out[put(number + k, first + k)] = fetch(source, number + k, first + k)
        elif count:
            found = 0
            for k in range(length):
                places[found] = k
                found = index(found + int(mask[first + k]))
            for k in range(count):
                at = first + index(places[k])
                out[put(number + k, at)] = fetch(source, number + k, at)
        number = index(number + count)


def _at_place(source: Any, number: int, place: int) -> Any:
    return source[place]


def _at_number(source: Any, number: int, place: int) -> Any:
    return source[number]


def _own_place(source: None, number: int, place: int) -> int:
    return place


def _to_number(number: int, place: int) -> int:
    return number


def _to_place(number: int, place: int) -> int:
    return place


def _tiling(mask: Lazy, target: Target) -> tuple[int, int, bool]:
    """The tiles, the threads of each, and whether it is for a GPU."""
    threads = group_of(target) if target.simt else 1
    return parts(mask.size, threads * _ITEMS if target.simt else _CHUNK), threads, target.simt


@trace_cached
def _tile_ends(mask: Lazy, tiles: int, threads: int, simt: bool) -> Any:
    """How many are true up to the end of each tile."""
    counts = blank(tiles, np.int32 if mask.size < 1 << 31 else np.int64, mask)
    (_count_tiles if simt else _count_chunks)(tiles, threads, mask, counts)
    return counts if tiles == 1 else scan(np.add, counts, 0, counts.dtype)


class Compaction:
    """Of a mask that has elements, in C order. Making one waits for the count, unless that is known."""

    def __init__(self, mask: Lazy, *arrays: Lazy) -> None:
        """`arrays` are those whose elements it will move."""
        self._mask, self._tiling = flat(mask), _tiling(mask, target_to_count(mask, *arrays))
        if not self._tiling[2] and log.tracer is None:
            with lock:
                reading.checked_data(mask._storage)
        self._known, self._view = {} if mask._view.loop_variant else facts_of(mask._storage), mask._view
        if (count := self._known.get(key := ("count", mask._view))) is None:
            if (host := on_host(mask)) is not None:
                count = np.count_nonzero(host)
            else:
                count = to_numpy(viewed(ends := self._ends(), View.of(self._tiling[0] - 1, (), (), ends.dtype)))
        self.count = note(self._known, key, int(count))

    def _ends(self) -> Any:
        found = self._known.get(key := ("ends", self._view, self._tiling, self._mask._storage.device))
        return note(self._known, key, _tile_ends(self._mask, *self._tiling)) if found is None else found

    def _pair(self, fetch: Any, put: Any, source: Lazy | None, out: Lazy) -> Any:
        if self.count:
            tiles, threads, simt = self._tiling
            pair = _pair_tiles if simt else _pair_chunks
            pair(tiles, threads, fetch, put, self._mask, self._ends(), _bits(source), _bits(out))
        return out

    def _result(self, dtype: Any, beside: Lazy) -> Any:
        return blank(self.count, dtype, beside) if self.count else empty_result((0,), dtype)

    def positions(self) -> Any:
        return self._pair(_own_place, _to_number, None, self._result(dtypes.INT64, self._mask))

    def taken(self, array: Lazy) -> Any:
        """`array[mask]`, for an array of the mask's size."""
        return self._pair(_at_place, _to_number, line(array), self._result(array.dtype, array))

    def put(self, array: Lazy, values: Lazy) -> None:
        """`array[mask] = values`, where both have one axis."""
        if array._storage is self._mask._storage:
            self._mask = copied(self._mask)
        if values.dtype != array.dtype or values._storage is array._storage:
            values = copied(values, array.dtype)
        self._pair(_at_number, _to_place, values, array)


def _bits(array: Lazy | None) -> Any:
    """As integers, so that dtypes of one width share a kernel, and no float is changed on the way."""
    if array is None or array.itemsize > 8:
        return array
    view = array._view
    return viewed(array, View.of(view.offset, view.shape, view.strides, np.dtype(f"u{array.itemsize}")))
