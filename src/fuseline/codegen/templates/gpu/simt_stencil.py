"""The stencil template for devices with many threads in groups.

A group takes a tile, and each thread holds a block of every live field in registers. Between phases, threads pass the
edges of their blocks through shared memory. A thread at the tile's edge gets those of a thread at another edge, which
clobbers only the margins.

A group may instead walk along the first axis, with each field a few planes behind those that it reads. That axis then
needs no margins in registers, and an iteration needs one exchange, of planes from earlier iterations.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.templates.arrangement import Arrangement, aligned
from fuseline.codegen.templates.body import Body, Index, Interface, Point, below, held_type, storable, wrapped_once
from fuseline.graph.ir.target import PACK, Target
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import Expr, Number, Type, constant, from_parts, parts, register_type, select
from fuseline.graph.passes.spec import UNIT, Address, Output, Spec
from fuseline.graph.stencils.edges import Borrowed, borrowings, cells_of, lent, owner, traffic
from fuseline.graph.stencils.tiles import Tile, ranked_tiles


class Schedule(NamedTuple):
    tile: Tile  # the length of its strip is an extra size
    packed: frozenset[Address]  # those at which PACK cells move at once
    sets: int  # of shared arrays; with two that alternate, a phase needs one barrier


def _packed(spec: Spec, sizes: Sequence[int], tile: Tile) -> frozenset[Address]:
    last = spec.outer - 1
    if tile.block[-1] % PACK or sizes[last] % PACK:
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
        and aligned(address, sizes, last)
    )


def arrange_on(tile: Tile, spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    assert spec.outline is not None
    shared = traffic(spec.outline, tile.block)[1] * math.prod(tile.threads)
    schedule = Schedule(
        tile._replace(strip=min(tile.strip, 1)),
        _packed(spec, sizes, tile),
        2 if 2 * shared <= target.shared_bytes - target.drivers_bytes else 1,
    )
    return Arrangement(schedule, (tile.count(tuple(sizes[: spec.outer])),), (tile.strip,) * bool(tile.strip))


def arrange(spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    _, tile = ranked_tiles(spec.outline, tuple(sizes[: spec.outer]), target)[0]
    return arrange_on(tile, spec, sizes, target)


def _wrapped(index: Expr, extent: Expr) -> Expr:
    """For an index from `-extent` on. Past the end of the longest grid, the sum would overflow a signed type."""
    unsigned = Type("u", index.type.bits)
    return ((index.to(unsigned) + extent.to(unsigned)) % extent.to(unsigned)).to(index.type)


class _Thread(Body):
    def __init__(self, interface: Interface, schedule: Schedule) -> None:
        super().__init__(interface)
        assert self.spec.outline is not None
        self.outline, self.schedule, self.block = self.spec.outline, schedule, schedule.tile.block
        self.thread, self.threads = Expr("thread", interface.index), math.prod(schedule.tile.threads)
        self.cells: list[dict[Shape, Number]] = [{} for _ in self.outline.fields]  # with those that it has borrowed
        self.rounds = borrowings(self.outline, self.block)
        self._places: dict[Index, int] = {}  # as a cell counts them
        self._in_packs: dict[Index, Index] = {}
        self._neighbours: dict[Shape, Expr] = {}
        self._computed: dict[int, list[Index]] = {}  # by axis: the block's indices, wrapped round the grid
        self._stored: dict[int, list[Index]] = {}  # the same, not wrapped, and valid where the tile keeps them
        thread, self.strip = self.thread, Expr("group", interface.index)  # which one, if it walks
        for place in reversed(range(len(self.block))):
            threads = schedule.tile.threads[place]
            self.strip, thread = self._place_on(place, self.strip, thread % threads), thread / threads
        slots = functools.reduce(operator.or_, map(self._slots, self.rounds))
        self._lengths = {type: count * self.threads for type, count in slots.items()}
        self._arrays = {type: self.builder.shared_array(type, n * schedule.sets) for type, n in self._lengths.items()}

    def _place_on(self, place: int, group: Expr, thread: Expr) -> Expr:
        """On one axis of the block. Returns what is left of the group's number."""
        tile, axis = self.schedule.tile, place + self.spec.outer - len(self.block)
        extent, kept, before = self.interface.size(axis), tile.kept[place], tile.margins[place][0]
        tiles, local = (extent + (kept - 1)) / kept, thread * self.block[place] + -before
        start = (group % tiles if axis else group) * kept + local
        wrapped, length = _wrapped(start, extent), PACK if self.schedule.packed and axis == self.spec.outer - 1 else 1
        self._computed[axis], self._stored[axis] = [], []
        for at in range(0, self.block[place], length):
            first = select(wrapped + at < extent, wrapped + at, wrapped + at - extent) if at else wrapped
            self._computed[axis] += self.run(first, None, at, length)
            self._stored[axis] += self.run(start + at, below(local + at, kept) & (start + at < extent), at, length)
        return group / tiles

    def run(self, first: Expr, valid: Expr | None, place: int, length: int = 1) -> list[Index]:
        run = [Index(first + lane, valid) for lane in range(length)]
        for lane, index in enumerate(run):
            self._in_packs[index] = Index(index.value, valid, first, lane)
            self._places[index] = self._places[self._in_packs[index]] = place + lane
        return run

    def _at(self, address: Address, point: Point) -> Point:
        last = self.spec.outer - 1
        return {**point, last: self._in_packs[point[last]]} if address in self.schedule.packed else point

    def _cell(self, point: Point, shift: Sequence[int]) -> Shape:
        return tuple(self._places[point[axis]] + by for axis, by in enumerate(shift))

    def _lower(self, number: int, args: list[Number], point: Point) -> Number:
        kind, _, _, detail = self.spec.instructions[number]
        if kind == "tap":
            return self.cells[int(detail.field)][self._cell(point, detail.shift)]
        return super()._lower(number, args, self._at(detail[1], point) if kind == "load" else point)

    def compute(self, field: int, plane: Sequence[Index] = (), kept: Sequence[Index] = ()) -> None:
        """And store it, if it is an output. On a walk, the plane is given as it is computed and as it is stored."""
        points = _points(self._computed, plane)
        values = [value for (value,) in self.values([self.spec.fields[field]], points)]
        self.builder.compute([part for value in values for part in parts(value)])
        self.cells[field].update(zip((self._cell(p, [0] * self.spec.outer) for p in points), values, strict=True))
        for output, own in zip(self.spec.outputs, self.outline.stored, strict=True):
            if own == field:
                self._store(output, _points(self._stored, kept))

    def _store(self, output: Output, points: Sequence[Point]) -> None:
        each = PACK if output.address in self.schedule.packed else 1
        for start in range(0, len(points), each):
            self.store_inside(output, [self._at(output.address, point) for point in points[start : start + each]])

    def _slots(self, borrowed: Borrowed) -> Counter[Type]:
        slots = Counter[Type]()
        for dtype, count in lent(self.outline, borrowed, self.block).items():
            slots[held_type(dtype)] += count * (2 if dtype.kind == "c" else 1)
        return slots

    def _neighbour(self, steps: Shape) -> Expr:
        if steps not in self._neighbours:
            distance = sum(step * math.prod(self.schedule.tile.threads[axis + 1 :]) for axis, step in enumerate(steps))
            self._neighbours[steps] = (self.thread + distance % self.threads) % self.threads
        return self._neighbours[steps]

    def exchange(self, borrowed: Borrowed, which_set: Expr) -> None:
        if self.schedule.sets == 1:
            self.builder.barrier()  # The arrays' last use must be over.
        starts = {type: which_set * length for type, length in self._lengths.items()}
        slots = dict[tuple[int, Shape], list[tuple[ir.Memory, Expr]]]()
        for field, cells in borrowed.items():
            for cell in dict.fromkeys(owner(cell, self.block)[1] for cell in cells):
                for part in map(storable, parts(self.cells[field][cell])):
                    self.builder.store(self._arrays[part.type], self.thread + starts[part.type], part, None)
                    slots.setdefault((field, cell), []).append((self._arrays[part.type], starts[part.type]))
                    starts[part.type] += self.threads
        self.builder.barrier()
        for field, cells in borrowed.items():
            type = register_type(self.outline.fields[field].dtype)
            for cell in cells:
                steps, own = owner(cell, self.block)
                loaded = (
                    self.builder.load(array, self._neighbour(steps) + at, None) for array, at in slots[field, own]
                )
                self.cells[field][cell] = from_parts(tuple(part.to(type) for part in loaded))


def _points(indices: dict[int, list[Index]], plane: Sequence[Index]) -> list[Point]:
    return [dict(enumerate((*plane, *own))) for own in itertools.product(*(indices[axis] for axis in sorted(indices)))]


def _in_phases(thread: _Thread) -> None:
    sets = itertools.cycle(range(thread.schedule.sets))
    for phase, borrowed in zip(thread.outline.phases, thread.rounds, strict=True):
        if borrowed:
            thread.exchange(borrowed, thread.thread.like(next(sets)))
        for field in phase:
            thread.compute(field)


def _walk(thread: _Thread) -> None:
    outline, interface, block = thread.outline, thread.interface, thread.block
    (planes, depths, first, extra), extent, length = outline.pipeline, interface.size(0), interface.extra(0)
    start, (borrowed,) = thread.strip * length, thread.rounds
    carried = [
        (field, cell)
        for field, (plane, depth) in enumerate(zip(planes, depths, strict=True))
        for earlier in range(plane - depth, plane)
        for cell in cells_of(block, earlier)
    ]
    counts = [2 if outline.fields[field].dtype.kind == "c" else 1 for field, _ in carried]

    def indices(counter: Expr, plane: int) -> tuple[list[Index], list[Index]]:
        at = wrapped = start + counter + (first + plane)
        if outline.periodic[0]:  # No margin is longer than the grid.
            wrapped = wrapped_once(at, extent)
        kept = below(counter + (first + plane), length) & (at < extent)
        return thread.run(wrapped, below(wrapped, extent), plane), thread.run(at, kept, plane)

    def iteration(counter: Expr, state: ir.State) -> ir.State:
        given, at = iter(state), {plane: indices(counter, plane) for plane in sorted(set(planes))}
        for (field, cell), count in zip(carried, counts, strict=True):
            thread.cells[field][cell] = from_parts(tuple(itertools.islice(given, count)))
        inputs = [field for field, own in enumerate(outline.fields) if not own.taps]
        for field in inputs:  # first, so that the whole iteration hides the wait for memory
            thread.compute(field, *at[planes[field]])
        if borrowed:
            thread.exchange(borrowed, counter & 1 if thread.schedule.sets == 2 else counter.like(0))
        for field in sorted(set(range(len(planes))) - set(inputs)):
            thread.compute(field, *at[planes[field]])
        return tuple(part for field, (plane, *rest) in carried for part in parts(thread.cells[field][plane + 1, *rest]))

    types = (register_type(outline.fields[field].dtype) for field, _ in carried)
    initial = tuple(constant(1, type) for type, count in zip(types, counts, strict=True) for _ in range(count))
    thread.builder.loop(length.like(0), length + extra, 1, initial, iteration)


def build(spec: Spec, schedule: Schedule) -> ir.Kernel:
    thread, walks = _Thread(Interface(spec), schedule), schedule.tile.strip
    (_walk if walks else _in_phases)(thread)
    return thread.interface.kernel(walks, thread.builder.function("stencil", thread.threads))
