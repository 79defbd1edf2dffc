"""The tiles on which a stencil kernel can run, and an estimate of each one's time in cycles.

Planning asks whether a chain of kernels is quicker as one, and the templates ask for the same tile again.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from fuseline.graph.ir.target import PACK, UNIT_THREADS, Target
from fuseline.graph.ir.view import Shape
from fuseline.graph.stencils.edges import traffic
from fuseline.graph.stencils.outline import Margins, Outline, widest

LINE = 16  # cells; on a CPU, a tile's rows start at a multiple of this

# A GPU, in the proportions of an H100. They are fitted to the times of 800 tiles on an H200, with a spread of a sixth.
_LAUNCH = 2000
_UNIT_LANES = 128  # instructions that one multiprocessor starts in a cycle
_UNIT_BYTES = 12  # its share of the memory's traffic in a cycle
_UNIT_REGISTERS = 1 << 16
_BARRIER, _LATENCY = 200, 670  # cycles; the second is the memory's
_SET_UP, _EACH_CELL = 40, 4  # instructions in a thread that find its place, and that load and store a cell
_SCATTERED = 4  # more for such a load or store with no packs, times the cells between neighbouring threads
_SHARED = 1.6  # instructions that an access to shared memory is worth
_HELD_BYTES, _CARRIED_BYTES = 320, 416  # of a thread's registers, for the fields of a block and of a walk
_MAX_UNROLLED = 3000  # instructions in a thread, which set the time to compile
_BLOCKS = {
    1: ((1,), (4,), (8,)),
    2: ((1, 1), (2, 2), (2, 4), (4, 4), (8, 4)),
    3: ((1, 1, 1), (2, 2, 1), (2, 2, 2), (4, 4, 1), (2, 2, 4)),
}
_WALKING_BLOCKS = {2: ((2,), (4,), (8,)), 3: ((2, 1), (4, 1), (2, 2), (1, 4), (2, 4))}
_STRIPS = (16, 32, 64, 128, 256)

# One core of a CPU.
_CALL = 15_000
_CORE_BYTES = 5  # from memory in a cycle
_CACHED_BYTES = 24  # from its second-level cache
_CACHE = 256 << 10  # how much of that a tile may take
_VECTOR_BYTES = 100  # that its vector instructions work through in a cycle, if they are wide enough
_STORE = 3  # instructions that a store to the cache is worth
_ROW = 30  # cycles to start a row of a field and finish its last vector
_TASKS_EACH = 4
_THREADED_FROM = 1 << 15  # cycles; less is not worth handing to another thread


class Tile(NamedTuple):
    threads: Shape  # on each axis
    block: Shape  # the cells of one thread
    margins: Margins  # cells at the edges that are computed, and not kept
    strip: int = 0  # If a group walks along the first axis, how many planes it keeps. The above then lack that axis.

    @property
    def cells(self) -> Shape:
        return tuple(threads * block for threads, block in zip(self.threads, self.block, strict=True))

    @property
    def kept(self) -> Shape:
        return tuple(cells - sum(margins) for cells, margins in zip(self.cells, self.margins, strict=True))

    def count(self, grid: Shape) -> int:
        each = (self.strip, *self.kept) if self.strip else self.kept
        return math.prod(-(-extent // kept) for extent, kept in zip(grid, each, strict=True))


def _overlapped(one: float, other: float, lost: float = 0.3) -> float:
    return max(one, other) + lost * min(one, other)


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
    return _LAUNCH + _overlapped(elements * cost / _UNIT_LANES, nbytes / _UNIT_BYTES) / target.units


def _group_shapes(threads: int, rank: int) -> Iterator[Shape]:
    if rank == 1:
        yield (threads,)
    for across in (16, 32) if rank > 1 else ():
        if rest := threads // across:
            depth = 1 << (rest.bit_length() - 1) // 2
            yield (rest, across) if rank == 2 else (depth, rest // depth, across)


def _has_packs(block: Shape, grid: Shape) -> bool:
    return block[-1] % PACK == 0 and grid[-1] % PACK == 0


def _shapes(outline: Outline, block: Shape, grid: Shape, target: Target) -> Iterator[tuple[Tile, int]]:
    """The tiles with this block, each with a thread's accesses to shared memory."""
    if math.prod(block) * sum(field.cost for field in outline.fields) > _MAX_UNROLLED:
        return
    if any(own > extent for own, extent in zip(block, grid[-len(block) :], strict=True)):
        return
    *leading, (before, after) = outline.clobbered[-len(block) :]
    step = PACK if _has_packs(block, grid) else 1
    margins, (accesses, shared) = (*leading, (before + -before % step, after + -after % step)), traffic(outline, block)
    room = target.shared_bytes - target.drivers_bytes
    for threads in target.group_sizes:
        for group_shape in _group_shapes(threads, len(block)) if threads * shared <= room else ():
            if min((tile := Tile(group_shape, block, margins)).kept) > 0:
                yield tile, accesses


def _busy(outline: Outline, grid: Shape, tile: Tile, each: float, planes: int, target: Target) -> tuple[float, float]:
    """Cycles of work and of traffic, if a thread takes `each` instructions and reads so many planes."""
    count, units = tile.count(grid), target.units
    work = -(-count // units) * math.prod(tile.threads) * each / _UNIT_LANES
    cells = (count * math.prod(tile.cells) * planes + math.prod(grid)) / 2  # Half of the overlap comes from the cache.
    moved = cells * sum(field.loaded for field in outline.fields)
    moved += math.prod(grid) * sum(outline.fields[field].width for field in outline.stored)
    return work, moved / _UNIT_BYTES / units


def _together(tile: Tile, registers: int) -> int:
    """How many groups a multiprocessor holds, if a thread would like so many registers."""
    return max(min(_UNIT_REGISTERS // registers, UNIT_THREADS) // math.prod(tile.threads), 1)


def _cell_cost(outline: Outline) -> float:
    return sum(field.cost * (1.5 if field.width > 4 else 1) for field in outline.fields)


def _block_tiles(outline: Outline, grid: Shape, target: Target) -> Iterator[tuple[float, Tile]]:
    """A group loads, computes and stores in turn, so only other groups overlap its work with traffic."""
    held, moves = outline.most_held, len(outline.stored) + sum(field.loaded > 0 for field in outline.fields)
    for block in [block for block in _BLOCKS[len(grid)] if math.prod(block) * held <= _HELD_BYTES]:
        cost = _cell_cost(outline) + _EACH_CELL + (0 if _has_packs(block, grid) else _SCATTERED * block[-1] * moves)
        for tile, accesses in _shapes(outline, block, grid, target):
            instructions = math.prod(block) * cost + _SHARED * accesses + _SET_UP
            together = _together(tile, math.prod(block) * (held // 4 + 2) + 8)
            busy = _overlapped(*_busy(outline, grid, tile, instructions, 1, target), 1.1 / together)
            yield _LAUNCH + len(outline.phases) * _BARRIER + instructions + busy, tile


def _walking_tiles(outline: Outline, grid: Shape, target: Target) -> Iterator[tuple[float, Tile]]:
    planes, depths, _, extra = outline.pipeline
    carried = sum(depth * field.width for depth, field in zip(depths, outline.fields, strict=True))
    held, cost = carried + outline.most_held, _cell_cost(outline) + carried / 4
    strips = {-(-grid[0] // -(-grid[0] // longest)) for longest in _STRIPS}
    for block in [block for block in _WALKING_BLOCKS[len(grid)] if math.prod(block) * held <= _CARRIED_BYTES]:
        for flat, accesses in _shapes(outline, block, grid, target):
            each = math.prod(block) * cost + _SHARED * accesses + 3 * len(set(planes))
            together = _together(flat, math.prod(block) * held // 4 + 26)
            for tile in [flat._replace(strip=strip) for strip in strips]:
                iterations, waves = tile.strip + extra, -(-tile.count(grid) // (together * target.units))
                busy = _overlapped(*_busy(outline, grid, tile, iterations * each + _SET_UP, iterations, target))
                yield _LAUNCH + _overlapped(busy, waves * iterations * max(_LATENCY, each)), tile


def _group_tiles(outline: Outline, grid: Shape, target: Target) -> Iterator[tuple[float, Tile]]:
    yield from _block_tiles(outline, grid, target)
    yield from _walking_tiles(outline, grid, target) if len(grid) > 1 else ()


def _core_cycles(outline: Outline, grid: Shape, tile: Tile, target: Target) -> float:
    """If one core did it all."""
    work, needs = 0.0, outline.needs
    for phase in outline.phases:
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
    for tile in set(_even_tiles(widest(outline.needs), grid, _CACHE // outline.most_held, target.threads)):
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
