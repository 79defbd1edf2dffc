"""Stable sorts of rows of unsigned words, which stand for the bits of numbers of a `kind`: u, i, or a float's infinity.

A long row takes a pass for each digit, from the lowest: count each tile's digits, scan the counts, and move the keys.
On a GPU a short row is sorted in shared memory. Keys move as they are, so zeros keep their signs and NaNs their bits.
"""

from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import Lazy
from fuseline.frontend import lang
from fuseline.frontend.internal import bit_field, index, unrolled, warp_barrier, warp_count, warp_peers
from fuseline.graph.ir.target import Target
from fuseline.kernels.threads import Constant
from fuseline.numpy.primitives.launching import TASK, blank, group_of, parts, primitive, sum_before
from fuseline.numpy.primitives.scan import scan

_TEAM = 32  # threads that rank their keys together: a warp, where there are warps


class KeyOrder(NamedTuple):
    sign: int  # the sign bit, or 0 for unsigned numbers
    infinity: int  # its bits, or 0 for integers
    last: int  # the bits of a key that no other comes after


class Tuning(NamedTuple):
    threads: int
    items: int  # keys of each thread
    bits: int  # of a digit
    run: int  # tiles that one group counts
    votes: bool


def rank(key: Any, order: KeyOrder) -> Any:
    """A word whose order is the number's. The zeros get the same one, and every NaN the highest."""
    if not order.infinity:
        return key ^ order.sign
    size = key & (order.sign - 1)
    return np.where(
        size > order.infinity, key | ~key, np.where(key >= order.sign, order.sign - size, order.sign + size)
    )


def _digit(key: Any, order: KeyOrder, shift: int, bits: int) -> int:
    return bit_field(rank(key, order), shift, bits)


@primitive
def _count_tiles(keys: Any, within: Any, totals: Any, length: int, shift: int, order: KeyOrder, tuning: Tuning) -> None:
    """`within` gets the counts of the tiles before each in its run, and `totals` those of each run, digit by digit."""
    threads, thread, radix = lang.group_size(), lang.local_id(), 1 << tuning.bits
    tiles = (length + threads * tuning.items - 1) // (threads * tuning.items)
    runs = max((tiles + tuning.run - 1) // tuning.run, 1)
    row, run = lang.group_id() // runs, lang.group_id() % runs
    counts, own = lang.shared_array(radix, np.int32), lang.local_array(tuning.items, keys.dtype)
    if thread < radix:
        counts[thread] = 0
    for tile in range(run * tuning.run, min(run * tuning.run + tuning.run, tiles)):
        start = index(tile, threads * tuning.items) + thread
        first, left = index(index(row, length) + start), length - start
        for k in unrolled(tuning.items):
            own[k] = keys[first + k * threads] if k * threads < left else order.last
        if thread < radix:
            within[index(index(row, tiles) + tile, radix) + thread] = counts[thread]
        lang.barrier()
        for k in unrolled(tuning.items):
            lang.atomic_add(counts, _digit(own[k], order, shift, tuning.bits), 1)
        lang.barrier()
    if thread < radix:
        padding = index(tiles, threads * tuning.items) - length if run == runs - 1 else 0
        padded = thread == _digit(keys.dtype.type(order.last), order, shift, tuning.bits)
        totals[index(index(row, radix) + thread, runs) + run] = counts[thread] - np.int32(padding if padded else 0)


def _ones(word: Any) -> int:
    word -= word >> 1 & 0x5555_5555
    word = (word & 0x3333_3333) + (word >> 2 & 0x3333_3333)
    return index((word + (word >> 4) & 0x0F0F_0F0F) * 0x0101_0101 >> 24)


def _next_slot(slots: Any, seen: Any, digit: int, bits: int) -> int:
    """Where a key goes in its tile. The threads of a team that have one digit take its next slots in order."""
    lane = np.uint32(1) << np.uint32(lang.local_id() % _TEAM)
    if seen is None:
        peers = warp_peers(digit, bits)
        slot = slots[digit] + warp_count(peers & lane - 1)
        warp_barrier()
        if peers >> 1 < lane:
            slots[digit] = slot + 1
        warp_barrier()
    else:
        lang.atomic_or(seen, digit, lane)
        lang.barrier()
        peers = seen[digit]
        slot = slots[digit] + _ones(peers & lane - 1)
        lang.barrier()
        if peers >> 1 < lane:
            slots[digit], seen[digit] = slot + 1, 0
        lang.barrier()
    return index(slot)


def _write(
    slot: int, keys: Any, tags: Any, bases: Any, out: Any, moved: Any, order: KeyOrder, shift: int, bits: int
) -> None:
    key = keys[slot]
    to = index(bases[_digit(key, order, shift, bits)] + slot)
    out[to] = key
    if tags is not None:
        moved[to] = tags[slot]


@primitive
def _move_tiles(
    keys: Any,
    tags: Any,
    within: Any,
    ends: Any,
    out: Any,
    moved: Any,
    length: int,
    shift: int,
    order: KeyOrder,
    tuning: Tuning,
) -> None:
    """A tile is put in order in shared memory, so that the keys with one digit are written side by side."""
    threads, thread, items, bits = lang.group_size(), lang.local_id(), tuning.items, tuning.bits
    teams, team, radix, turns = threads // _TEAM, thread // _TEAM, 1 << bits, unrolled if tuning.votes else range
    tiles = max((length + threads * items - 1) // (threads * items), 1)
    row, tile = lang.group_id() // tiles, lang.group_id() % tiles
    start = index(tile, threads * items)
    place = index(start + team * _TEAM * items + thread % _TEAM)
    first, left, count = index(index(row, length) + place), length - place, length - start
    own, ordered = lang.local_array(items, keys.dtype), lang.shared_array(threads * items, keys.dtype)
    slots, bases = lang.shared_array((teams, radix), np.int32), lang.shared_array(radix, ends.dtype)
    seen = None if tuning.votes else lang.shared_array((teams, radix), np.uint32)[team]
    for k in turns(items):
        own[k] = keys[first + k * _TEAM] if k * _TEAM < left else order.last
    ordered_tags: Any = None if tags is None else lang.shared_array(threads * items, tags.dtype)
    if tags is not None:
        own_tags = lang.local_array(items, tags.dtype)
        for k in turns(items):
            own_tags[k] = tags[first + k * _TEAM] if shift > 0 and k * _TEAM < left else place + k * _TEAM
    base = ends.dtype.type(0)
    if thread < radix:
        run = index(index(row, radix) + thread, (tiles + tuning.run - 1) // tuning.run) + tile // tuning.run
        base = (ends[run - 1] if run > 0 else base) + within[index(lang.group_id(), radix) + thread]
    for k in unrolled(radix // _TEAM):
        slots[team, k * _TEAM + thread % _TEAM] = 0
        if seen is not None:
            seen[k * _TEAM + thread % _TEAM] = 0
    lang.barrier()
    for k in turns(items):
        lang.atomic_add(slots[team], _digit(own[k], order, shift, bits), 1)
    lang.barrier()
    counts, total = lang.local_array(teams, np.int32), np.int32(0)
    if thread < radix:
        for other in unrolled(teams):
            counts[other] = total
            total += slots[other, thread]
    before = sum_before(total)
    if thread < radix:
        bases[thread] = base - before
        for other in unrolled(teams):
            slots[other, thread] = before + counts[other]
    lang.barrier()
    for k in turns(items):
        slot = _next_slot(slots[team], seen, _digit(own[k], order, shift, bits), bits)
        ordered[slot] = own[k]
        if tags is not None:
            ordered_tags[slot] = own_tags[k]
    lang.barrier()
    if count >= threads * items:  # With no test for each key, their loads overlap.
        for k in turns(items):
            _write(k * threads + thread, ordered, ordered_tags, bases, out, moved, order, shift, bits)
    else:
        for slot in range(thread, count, threads):
            _write(slot, ordered, ordered_tags, bases, out, moved, order, shift, bits)


@primitive
def _count_chunks(keys: Any, totals: Any, length: int, shift: int, order: KeyOrder, chunks: int) -> None:
    row, chunk, each = lang.group_id() // chunks, lang.group_id() % chunks, (length + chunks - 1) // chunks
    start, counts = index(row, length), lang.local_array((4, 256), totals.dtype)  # Four, so that a run does not stall.
    for at in range(index(chunk, each), index(min(index(chunk + 1, each), length))):
        counts[at & 3, _digit(keys[start + at], order, shift, 8)] += 1
    for digit in range(256):
        total = counts[0, digit] + counts[1, digit] + counts[2, digit] + counts[3, digit]
        totals[index(index(row, 256) + digit, chunks) + index(chunk)] = total


@primitive
def _move_chunks(
    keys: Any, tags: Any, ends: Any, out: Any, moved: Any, length: int, shift: int, order: KeyOrder, chunks: int
) -> None:
    row, chunk, each = lang.group_id() // chunks, lang.group_id() % chunks, (length + chunks - 1) // chunks
    start, slots = index(row, length), lang.local_array(256, ends.dtype)
    for digit in range(256):
        run = index(index(row, 256) + digit, chunks) + index(chunk)
        slots[digit] = ends[run - 1] if run > 0 else 0
    for at in range(index(chunk, each), index(min(index(chunk + 1, each), length))):
        key = keys[start + at]
        digit = _digit(key, order, shift, 8)
        to = index(slots[digit])
        slots[digit], out[to] = to + 1, key
        if tags is not None:
            moved[to] = tags[start + at] if shift > 0 else at


@primitive
def _short_rows(keys: Any, out: Any, moved: Any, length: int, levels: int, order: KeyOrder, items: int) -> None:
    """A bitonic network on ranks and places, for rows that are padded to 2**levels."""
    threads, thread, width = lang.group_size(), lang.local_id(), index(np.int32(1) << np.int32(levels))
    ranks, places = lang.shared_array(threads * items, keys.dtype), lang.shared_array(threads * items, np.int32)
    rows, padded = len(keys) // max(length, 1), max(width, 1)
    first = index(lang.group_id(), threads * items // padded)
    for slot in range(thread, threads * items, threads):
        row, place = first + slot // padded, slot & width - 1
        key = keys[index(row, length) + place] if row < rows and place < length else keys.dtype.type(order.last)
        ranks[slot], places[slot] = rank(key, order), place
    lang.barrier()
    half = gap = 1
    while half < width:
        for pair in range(thread, threads * items // 2, threads):
            low = index(2 * pair - (pair & gap - 1))
            high = index(low ^ (2 * gap - 1 if gap == half else gap))
            a, b, i, j = ranks[low], ranks[high], places[low], places[high]
            if (a > b) | ((a == b) & (i > j)):
                ranks[low], ranks[high], places[low], places[high] = b, a, j, i
        lang.barrier()
        half, gap = (half, gap >> 1) if gap > 1 else (index(half, 2), index(half, 2))
    for slot in range(thread, threads * items, threads):
        row, place = first + slot // padded, slot & width - 1
        if row < rows and place < length:
            out[index(row, length) + place] = keys[index(row, length) + index(places[slot])]
            if moved is not None:
                moved[index(row, length) + place] = places[slot]


def tuning_for(target: Target, size: int, pair_bytes: int) -> Tuning:
    votes = target.shuffles and target.lanes == _TEAM
    threads = min(group_of(target), 256 if target.shared_bytes >= 32 << 10 else 128)
    tables = threads * (threads // _TEAM * (4 if votes else 8) + 16)
    items = min((min(target.shared_bytes, 48 << 10) - tables) // (threads * pair_bytes), 32 if votes else 12)
    items = items if size // items >= target.threads // 4 else min(items, 8)  # Small tiles keep the device busy.
    return Tuning(threads, items, threads.bit_length() - 1, 1 if size // items < 4 * target.threads else 2, votes)


def _passes(
    keys: Lazy, length: int, order: KeyOrder, bits: int, tagged: bool, target: Target, tuning: Tuning | None
) -> tuple[Any, Any]:
    """With no tuning, on a CPU."""
    rows, counter, tags = keys.size // length, np.dtype(np.int32 if keys.size < 1 << 30 else np.int64), None
    for shift in range(0, bits, tuning.bits if tuning else 8):
        out, moved = blank(keys.size, keys.dtype, keys), blank(keys.size, counter, keys) if tagged else None
        tags, given = moved if tags is None else tags, (length, shift, Constant(order))  # The first pass reads no tags.
        if tuning is None:
            chunks = min(parts(length, TASK), parts(4 * target.threads, rows))
            totals = blank(rows * 256 * chunks, counter, keys)
            _count_chunks(rows * chunks, 1, keys, totals, *given, chunks)
            _move_chunks(rows * chunks, 1, keys, tags, scan(np.add, totals, 0, counter), out, moved, *given, chunks)
        else:
            tiles, threads = parts(length, tuning.threads * tuning.items), tuning.threads
            runs = rows * parts(tiles, tuning.run)
            within, totals = (
                blank(rows * tiles << tuning.bits, np.int32, keys),
                blank(runs << tuning.bits, counter, keys),
            )
            _count_tiles(runs, threads, keys, within, totals, *given, Constant(tuning))
            ends = scan(np.add, totals, 0, counter)
            _move_tiles(rows * tiles, threads, keys, tags, within, ends, out, moved, *given, Constant(tuning))
        keys, tags = out, moved
    return keys, tags


def sorted_rows(keys: Lazy, length: int, order: KeyOrder, bits: int, tagged: bool, target: Target) -> tuple[Any, Any]:
    """The flat keys, in order of their low bits within each row, and if `tagged` where in its row each one was."""
    width = max(keys.itemsize, 4)
    if not target.simt:
        return _passes(keys, length, order, bits, tagged, target, None)
    threads = group_of(target)
    tile = min(8 * threads, 1 << (target.shared_bytes // (width + 4)).bit_length() - 1)
    if length > tile:
        pair_bytes = width + tagged * (4 if keys.size < 1 << 30 else 8)
        return _passes(keys, length, order, bits, tagged, target, tuning_for(target, keys.size, pair_bytes))
    out, moved = blank(keys.size, keys.dtype, keys), blank(keys.size, np.int32, keys) if tagged else None
    levels = (length - 1).bit_length()
    groups = parts(keys.size // length, tile >> levels)
    _short_rows(groups, threads, keys, out, moved, length, levels, Constant(order), Constant(tile // threads))
    return out, moved
