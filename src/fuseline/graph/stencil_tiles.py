"""The tiles on which a stencil kernel can run, and an estimate of each one's time in cycles.

Planning asks whether a chain of kernels is quicker as one, and the templates ask for the same tile again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from fuseline.graph.stencils import Margins, Outline, Tap, widest
from fuseline.graph.target import Target
from fuseline.graph.view import Shape

PACK = 4  # consecutive elements that one thread moves with one instruction
LINE = 16  # cells; on a CPU, a tile's rows start at a multiple of this

# A GPU, in the proportions of an H100.
_LAUNCH = 3500
_UNIT_THREADS = 2048  # that one multiprocessor holds
_UNIT_LANES = 128  # instructions that it starts in a cycle
_UNIT_BYTES = 13  # its share of the memory's traffic in a cycle
_BARRIER = 80
_SET_UP, _EACH_CELL = 80, 8  # instructions in a thread that find its place, and that load and store a cell
_HELD_BYTES = 320  # of a thread's registers, for fields
_MAX_UNROLLED = 3000  # instructions in a thread, which set the time to compile
_BLOCKS = {
    1: ((1,), (4,), (8,)),
    2: ((1, 1), (2, 2), (2, 4), (4, 4), (8, 4)),
    3: ((1, 1, 1), (2, 2, 1), (2, 2, 2), (4, 4, 1), (2, 2, 4)),
}

# One core of a CPU.
_CALL = 15_000
_CORE_BYTES = 5  # from memory in a cycle
_CACHED_BYTES = 24  # from its second-level cache
_CACHE = 256 << 10  # how much of that a tile may take
_VECTOR_BYTES = 100  # that its vector instructions work through in a cycle, if they are wide enough
_STORE = 3  # instructions that a store to the cache is worth
_ROW = 30  # cycles to start a row of a field and finish its last vector
_TASKS_EACH = 4
_THREADED_FROM = 1 << 17  # cycles; less is not worth waking a thread for


class Tile(NamedTuple):
    threads: Shape  # on each axis
    block: Shape  # the cells of one thread
    margins: Margins  # cells at the edges that are computed, and not kept

    @property
    def cells(self) -> Shape:
        return tuple(threads * block for threads, block in zip(self.threads, self.block, strict=True))

    @property
    def kept(self) -> Shape:
        return tuple(cells - sum(margins) for cells, margins in zip(self.cells, self.margins, strict=True))

    def count(self, grid: Shape) -> int:
        return math.prod(-(-extent // kept) for extent, kept in zip(grid, self.kept, strict=True))


def cells_of(block: Shape) -> Iterator[Shape]:
    return itertools.product(*map(range, block))


@lru_cache(maxsize=1024)
def _outside(shifts: frozenset[Shape], block: Shape) -> tuple[Shape, ...]:
    reached = {tuple(map(sum, zip(cell, shift, strict=True))) for cell in cells_of(block) for shift in shifts}
    return tuple(sorted(reached - set(cells_of(block))))


def borrowed(taps: Iterable[Tap], block: Shape) -> dict[int, tuple[Shape, ...]]:
    """By field, the cells of other threads that these taps read, counted from this thread's first."""
    shifts: dict[int, set[Shape]] = {}
    for field, shift in taps:
        if any(shift):
            shifts.setdefault(field, set()).add(shift)
    return {field: _outside(frozenset(own), block) for field, own in shifts.items()}


def owned(cell: Shape, block: Shape) -> Shape:
    """A borrowed cell, as its own thread counts it."""
    return tuple(at % extent for at, extent in zip(cell, block, strict=True))


@lru_cache(maxsize=1024)
def _lent(cells: tuple[Shape, ...], block: Shape) -> int:
    return len({owned(cell, block) for cell in cells})


def exchanges(outline: Outline, block: Shape) -> tuple[int, int]:
    """A thread's accesses to shared memory, and the bytes of it that the thread needs."""
    accesses, most = 0, dict[object, int]()
    for phase in outline.phases():
        lent: dict[int, int] = {}
        for field, cells in borrowed((tap for n in phase for tap in outline.fields[n].taps), block).items():
            accesses += len(cells) + _lent(cells, block)
            lent[field] = _lent(cells, block)
        for kind in {outline.fields[field].dtype for field in lent}:  # Each has an array of its own.
            own = sum(count * outline.fields[f].width for f, count in lent.items() if outline.fields[f].dtype == kind)
            most[kind] = max(most.get(kind, 0), own)
    return accesses, sum(most.values())


def _overlapped(work: float, traffic: float) -> float:
    return max(work, traffic) + 0.3 * min(work, traffic)


def _units(target: Target) -> int:
    return max(target.threads // _UNIT_THREADS, 1)


def _on_cores(cycles: float, target: Target) -> float:
    return _CALL + (cycles if cycles < _THREADED_FROM else _THREADED_FROM / 2 + cycles / target.threads)


def _vector_bytes(target: Target) -> int:
    return min(_VECTOR_BYTES, 12 * target.lanes)


def _core_traffic(nbytes: float, target: Target) -> float:
    return nbytes / (_CACHED_BYTES if nbytes <= 4 * _CACHE * target.threads else _CORE_BYTES)


def plain_cycles(elements: int, cost: int, width: int, nbytes: int, target: Target) -> float:
    """Of a map, with `cost` instructions for each element, that moves this many bytes."""
    if not target.simt:
        work = elements * cost * width / _vector_bytes(target)
        return _on_cores(_overlapped(work, _core_traffic(nbytes, target)), target)
    return _LAUNCH + _overlapped(elements * cost / _UNIT_LANES, nbytes / _UNIT_BYTES) / _units(target)


def _teams(threads: int, rank: int) -> Iterator[Shape]:
    if rank == 1:
        yield (threads,)
    for across in (16, 32) if rank > 1 else ():
        rest = threads // across
        depth = 1 << (rest.bit_length() - 1) // 2
        if rest:
            yield (rest, across) if rank == 2 else (depth, rest // depth, across)


def _group_tiles(outline: Outline, grid: Shape, target: Target) -> Iterator[tuple[float, Tile]]:
    spoiled, held, phases = outline.spoiled(), outline.most_held(), len(outline.phases())
    cost, loaded = sum(field.cost for field in outline.fields), sum(field.loaded for field in outline.fields)
    written = math.prod(grid) * sum(outline.fields[field].width for field in outline.stored)
    for block in _BLOCKS[len(grid)]:
        size = math.prod(block)
        if size * held > _HELD_BYTES or size * cost > _MAX_UNROLLED or any(map(int.__gt__, block, grid)):
            continue
        accesses, shared = exchanges(outline, block)
        instructions = size * (cost + _EACH_CELL) + 2 * accesses + _SET_UP
        step = PACK if block[-1] % PACK == 0 and grid[-1] % PACK == 0 else 1
        margins = (*spoiled[:-1], (spoiled[-1][0] + -spoiled[-1][0] % step, spoiled[-1][1] + -spoiled[-1][1] % step))
        for threads in {target.group, target.largest_group}:
            for team in _teams(threads, len(grid)) if threads * shared <= target.shared_bytes else ():
                tile = Tile(team, block, margins)
                if min(tile.kept) > 0:
                    count = tile.count(grid)
                    work = -(-count // _units(target)) * threads * instructions / _UNIT_LANES
                    # About half of what tiles read twice comes from the cache.
                    read = loaded * (count * math.prod(tile.cells) + math.prod(grid)) / 2
                    traffic = (read + written) / _UNIT_BYTES / _units(target)
                    yield _LAUNCH + phases * _BARRIER + instructions + _overlapped(work, traffic), tile


def _core_cycles(outline: Outline, grid: Shape, tile: Tile, target: Target) -> float:
    """If one core did it all."""
    work, needs = 0.0, outline.needs()
    for phase in outline.phases():
        cells = [kept + sum(own) for kept, own in zip(tile.kept, widest(needs[n] for n in phase), strict=True)]
        fields = [outline.fields[number] for number in phase]
        each = sum((field.cost + len(field.taps)) * field.width for field in fields)
        each += sum(_STORE * outline.fields[number].width for number in outline.left_by(phase))
        work += math.prod(cells[:-1]) * ((cells[-1] + LINE) * each / _vector_bytes(target) + _ROW)
    moved = sum(field.loaded for field in outline.fields) + sum(outline.fields[n].width for n in outline.stored)
    return tile.count(grid) * work + _core_traffic(math.prod(grid) * moved, target)


def tasks_for(outline: Outline, grid: Shape, tile: Tile, target: Target) -> int:
    """On a CPU. Each has its own scratch."""
    threaded = _core_cycles(outline, grid, tile, target) >= _THREADED_FROM
    return min(tile.count(grid), _TASKS_EACH * target.threads) if threaded else 1


def _core_tiles(outline: Outline, grid: Shape, target: Target) -> Iterator[tuple[float, Tile]]:
    for tile in set(_even_tiles(widest(outline.needs()), grid, _CACHE // outline.most_held(), target.threads)):
        cycles, count = _core_cycles(outline, grid, tile, target), tile.count(grid)
        idle = -count % target.threads / count if cycles >= _THREADED_FROM else 0
        yield _on_cores(cycles * (1 + idle), target), tile


def _even_tiles(margins: Margins, grid: Shape, room: int, cores: int) -> Iterator[Tile]:
    """Of up to about `room` cells, cut evenly from the grid."""
    for share, longest in itertools.product({1, 2, cores}, (256, 1024) if len(grid) > 1 else (room,)):
        left, kept = room // share, list[int]()
        for axis in reversed(range(len(grid))):
            most = min(longest, left) if not kept else round(left ** (1 / (axis + 1)))
            pieces = -(-grid[axis] // max(most - sum(margins[axis]), 1))
            kept.insert(0, -(-grid[axis] // max(pieces, share if axis == 0 else 1)))
            kept[-1] += -kept[-1] % LINE
            left = max(left // (kept[0] + sum(margins[axis])), 1)
        yield Tile((1,) * len(grid), tuple(map(sum, zip(kept, map(sum, margins), strict=True))), margins)


@lru_cache(maxsize=256)
def ranked_tiles(outline: Outline, grid: Shape, target: Target) -> list[tuple[float, Tile]]:
    """The quickest first. There may be none."""
    return sorted(set((_group_tiles if target.simt else _core_tiles)(outline, grid, target)))
