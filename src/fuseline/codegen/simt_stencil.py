"""The stencil template for devices with many threads in groups.

A group takes a tile, and each thread holds a block of every live field in registers. Between phases, threads pass the
edges of their blocks through shared memory. A thread at the tile's edge gets those of a thread at another edge, which
spoils only the margins.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.arrangement import Arrangement
from fuseline.codegen.body import PACK, Body, Index, Interface, Point, held_type, storable
from fuseline.graph.dtypes import DType
from fuseline.graph.scalar import Expr, Number, Type, from_parts, parts, select
from fuseline.graph.spec import UNIT, Address, Output, Spec
from fuseline.graph.stencil_tiles import Tile, borrowed, cells_of, exchanges, owned, ranked_tiles
from fuseline.graph.stencils import Outline
from fuseline.graph.target import Target
from fuseline.graph.view import Shape


class Schedule(NamedTuple):
    tile: Tile
    packed: frozenset[Address]  # those at which PACK cells move at once
    sets: int  # of shared arrays; with two that take turns, a phase needs one barrier


def _packed(spec: Spec, sizes: Sequence[int], tile: Tile) -> frozenset[Address]:
    last = spec.outer - 1
    if tile.block[last] % PACK or sizes[last] % PACK:
        return frozenset()
    accesses: list[tuple[DType, Address, Sequence[int]]]
    accesses = [(i.dtype, i.detail[1], i.args) for i in spec.instructions if i.kind == "load"]
    accesses += [(spec.buffers[output.buffer], output.address, output.args[1:]) for output in spec.outputs]
    return frozenset(
        address
        for dtype, address, conditions in accesses
        if dtype.kind != "c"
        and (last, UNIT) in address.strides
        and all(spec.instructions[condition].detail[0] != last for condition in conditions)
        and sizes[address.offset] % PACK == 0
        and all(stride != UNIT and sizes[stride] % PACK == 0 for axis, stride in address.strides if axis != last)
    )


def arrange_on(tile: Tile, spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    assert spec.outline is not None
    shared = exchanges(spec.outline, tile.block)[1] * math.prod(tile.threads)
    schedule = Schedule(tile, _packed(spec, sizes, tile), 2 if 2 * shared <= target.shared_bytes else 1)
    return Arrangement(schedule, (tile.count(tuple(sizes[: spec.outer])),))


def arrange(spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    _, tile = ranked_tiles(spec.outline, tuple(sizes[: spec.outer]), target)[0]
    return arrange_on(tile, spec, sizes, target)


class _Thread(Body):
    def __init__(self, interface: Interface, schedule: Schedule) -> None:
        super().__init__(interface)
        assert self.spec.outline is not None
        self.outline, self.schedule, self.block = self.spec.outline, schedule, schedule.tile.block
        self.thread, self.threads = Expr("thread", interface.index), math.prod(schedule.tile.threads)
        self.cells: list[dict[Shape, Number]] = []  # by field: its own, and those that it has borrowed
        self._places: dict[Index, int] = {}  # in the block
        self._in_packs: dict[Index, Index] = {}
        self._neighbours: dict[Shape, Expr] = {}
        axes = self._axes()
        self.computed: list[Point] = [{a: axes[a][0][at] for a, at in enumerate(cell)} for cell in cells_of(self.block)]
        self.stored: list[Point] = [{a: axes[a][1][at] for a, at in enumerate(cell)} for cell in cells_of(self.block)]

    def _axes(self) -> list[tuple[list[Index], list[Index]]]:
        """On each axis: the block's indices wrapped round the grid, and as they are stored."""
        tile, axes = self.schedule.tile, list[tuple[list[Index], list[Index]]]()
        thread, group = self.thread, Expr("group", self.interface.index)
        unsigned = Type("u", self.interface.index.bits)
        for axis in reversed(range(len(self.block))):
            extent, kept, before = self.interface.size(axis), tile.kept[axis], tile.margins[axis][0]
            tiles, packs = (extent + (kept - 1)) / kept, bool(self.schedule.packed) and not axes
            local = (thread % tile.threads[axis] if axis else thread) * self.block[axis] + -before
            start = (group % tiles if axis else group) * kept + local
            thread, group = thread / tile.threads[axis], group / tiles
            wrapped = (start + extent * -(-before // self.block[axis])) % extent
            computed, stored = list[Index](), list[Index]()
            for at in range(0, self.block[axis], PACK if packs else 1):
                first = select(wrapped + at < extent, wrapped + at, wrapped + at - extent) if at else wrapped
                valid = ((local + at).to(unsigned) < kept) & (start + at < extent)
                computed += self._run(first, None, at, PACK if packs else 1)
                stored += self._run(start + at, valid, at, PACK if packs else 1)
            axes.insert(0, (computed, stored))
        return axes

    def _run(self, first: Expr, valid: Expr | None, place: int, length: int) -> list[Index]:
        run = [Index(first + lane, valid) for lane in range(length)]
        for lane, index in enumerate(run):
            self._in_packs[index] = Index(index.value, valid, first, lane)
            self._places[index] = self._places[self._in_packs[index]] = place + lane
        return run

    def _at(self, address: Address, point: Point) -> Point:
        last = len(self.block) - 1
        return {**point, last: self._in_packs[point[last]]} if address in self.schedule.packed else point

    def _lower(self, number: int, args: list[Number], point: Point) -> Number:
        kind, _, _, detail = self.spec.instructions[number]
        if kind == "tap":
            field, shift = detail
            return self.cells[int(field)][tuple(self._places[point[axis]] + by for axis, by in enumerate(shift))]
        return super()._lower(number, args, self._at(detail[1], point) if kind == "load" else point)

    def compute(self, field: int) -> None:
        values = [value for (value,) in self.values([self.spec.fields[field]], self.computed)]
        self.builder.compute([part for value in values for part in parts(value)])
        self.cells.append(dict(zip(cells_of(self.block), values, strict=True)))
        for output, own in zip(self.spec.outputs, self.outline.stored, strict=True):
            if own == field:
                self._store(output)

    def _store(self, output: Output) -> None:
        each, plain = PACK if output.address in self.schedule.packed else 1, output._replace(args=output.args[:1])
        for start in range(0, len(self.stored), each):
            points = self.stored[start : start + each]
            inside = ir.all_of([parts(condition)[0] for condition in self.values(output.args[1:], points[:1])[0]])
            self.store([plain], [self._at(output.address, point) for point in points], inside)

    def _neighbour(self, cell: Shape) -> Expr:
        """The thread that holds a borrowed cell."""
        steps = tuple(at // extent for at, extent in zip(cell, self.block, strict=True))
        if steps not in self._neighbours:
            distance = sum(step * math.prod(self.schedule.tile.threads[axis + 1 :]) for axis, step in enumerate(steps))
            self._neighbours[steps] = (self.thread + distance % self.threads) % self.threads
        return self._neighbours[steps]

    def exchange(self, wanted: dict[int, list[Shape]], arrays: dict[Type, ir.Memory]) -> None:
        slots, used = dict[tuple[int, Shape], list[tuple[ir.Memory, int]]](), Counter[Type]()
        for field, cells in wanted.items():
            for cell in dict.fromkeys(owned(cell, self.block) for cell in cells):
                for part in map(storable, parts(self.cells[field][cell])):
                    array, start = arrays[part.type], used[part.type] * self.threads
                    used[part.type] += 1
                    self.builder.store(array, self.thread + start, part, None)
                    slots.setdefault((field, cell), []).append((array, start))
        self.builder.barrier()
        for field, cells in wanted.items():
            for cell in cells:
                own = owned(cell, self.block)
                loaded = (self.builder.load(array, self._neighbour(cell) + at, None) for array, at in slots[field, own])
                models = parts(self.cells[field][own])
                self.cells[field][cell] = from_parts(tuple(x.to(m.type) for x, m in zip(loaded, models, strict=True)))


def _wanted(outline: Outline, block: Shape) -> list[dict[int, list[Shape]]]:
    """For each phase, by field, the cells to borrow that no earlier phase has."""
    phases, seen = [], set[tuple[int, Shape]]()
    for phase in outline.phases():
        cells = borrowed((tap for field in phase for tap in outline.fields[field].taps), block)
        new = {field: [cell for cell in own if (field, cell) not in seen] for field, own in cells.items()}
        seen.update((field, cell) for field, own in cells.items() for cell in own)
        phases.append({field: own for field, own in new.items() if own})
    return phases


def _slots(outline: Outline, wanted: dict[int, list[Shape]], block: Shape) -> Counter[Type]:
    slots = Counter[Type]()
    for field, cells in wanted.items():
        dtype = outline.fields[field].dtype
        slots[held_type(dtype)] += len({owned(cell, block) for cell in cells}) * (2 if dtype.kind == "c" else 1)
    return slots


def build(spec: Spec, schedule: Schedule) -> ir.Kernel:
    interface = Interface(spec)
    thread = _Thread(interface, schedule)
    outline, builder, exchanged = thread.outline, thread.builder, 0
    wanted = _wanted(outline, thread.block)
    slots = functools.reduce(operator.or_, (_slots(outline, own, thread.block) for own in wanted))
    sets = [
        {type: builder.shared_array(type, count * thread.threads) for type, count in slots.items()}
        for _ in range(schedule.sets)
    ]
    for phase, cells in zip(outline.phases(), wanted, strict=True):
        if cells:
            if exchanged and len(sets) == 1:
                builder.barrier()  # The arrays' last use must be over.
            thread.exchange(cells, sets[exchanged % len(sets)])
            exchanged += 1
        for field in phase:
            thread.compute(field)
    return interface.kernel(0, builder.function("stencil", thread.threads))
