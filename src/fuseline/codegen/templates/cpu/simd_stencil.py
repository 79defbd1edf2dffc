"""The stencil template for a few threads with vector registers.

A task takes one tile after another. Each phase is a loop over the part of the tile that later phases need, and leaves
its fields in the task's own scratch, which stays in the core's cache. A phase that reads only scratch runs on whole,
aligned vectors. What it computes beyond its part is arbitrary, and the scratch has room for that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.templates.arrangement import Arrangement
from fuseline.codegen.templates.body import Body, Index, Interface, Point, held_type, storable, wrapped_once
from fuseline.graph.ir.target import Target
from fuseline.graph.ops.scalar import Expr, Number, Type, from_parts, larger, parts, register_type, select, smaller
from fuseline.graph.passes.spec import Output, Spec
from fuseline.graph.stencils.outline import RADIUS, Margins, Outline, widest
from fuseline.graph.stencils.tiles import LINE, Tile, ranked_tiles, tasks_for


class Schedule(NamedTuple):
    lanes: int


class _Slots(NamedTuple):
    places: dict[int, list[int]]  # for each field that a later phase reads: its parts, among the slots of their type
    counts: dict[Type, int]


def _slots(outline: Outline) -> _Slots:
    last, slots, free = outline.last_reads, _Slots({}, {}), dict[Type, list[int]]()
    for phase in outline.phases:
        for number in outline.left_by(phase):
            dtype = outline.fields[number].dtype
            type = held_type(dtype)
            for _ in range(2 if dtype.kind == "c" else 1):
                if not free.setdefault(type, []):
                    free[type].append(slots.counts.get(type, 0))
                    slots.counts[type] = slots.counts.get(type, 0) + 1
                slots.places.setdefault(number, []).append(free[type].pop())
        for number, places in slots.places.items():
            if last[number] in phase:
                free[held_type(outline.fields[number].dtype)] += places
    return slots


def _margins(outline: Outline) -> Margins:
    *leading, (before, after) = widest(outline.needs)
    return *leading, (before + -before % LINE, after)


def arrange_on(tile: Tile, spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    """The extra sizes: a tile's results on each axis, its scratch on each axis, the tasks, and the scratch's border."""
    assert spec.outline is not None
    cells = [kept + sum(margins) for kept, margins in zip(tile.kept, _margins(spec.outline), strict=True)]
    cells[-1] += -cells[-1] % LINE
    tasks = tasks_for(spec.outline, tuple(sizes[: spec.outer]), tile, target)
    border = LINE + RADIUS * sum(math.prod(cells[axis:]) for axis in range(1, len(cells)))
    counts = _slots(spec.outline).counts
    scratch = tuple((tasks * count * math.prod(cells) + 2 * border) * type.bits // 8 for type, count in counts.items())
    return Arrangement(Schedule(target.lanes), (tasks,), (*tile.kept, *cells, tasks, border), scratch)


def arrange(spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    _, tile = ranked_tiles(spec.outline, tuple(sizes[: spec.outer]), target)[0]
    return arrange_on(tile, spec, sizes, target)


class _Sweep(NamedTuple):
    """A loop over a part of a tile."""

    origin: Sequence[Expr]
    need: Margins
    exact: bool  # it touches arrays, so it may not stray
    action: Callable[[Point], None]


class _Task(Body):
    def __init__(self, interface: Interface, lanes: int) -> None:
        super().__init__(interface)
        assert self.spec.outline is not None
        self.outline, self.lanes, self.last = self.spec.outline, lanes, self.spec.outer - 1
        self.number, axes = Expr("group", interface.index), range(self.spec.outer)
        self.kept = [interface.extra(axis) for axis in axes]
        cells = [interface.extra(len(axes) + axis) for axis in axes]
        self._strides = [functools.reduce(Expr.__mul__, cells[axis + 1 :], self.number.like(1)) for axis in axes]
        self._slot, self._border = self._strides[0] * cells[0], interface.extra(2 * len(axes) + 1)
        self._margins, (self._places, self._counts) = _margins(self.outline), _slots(self.outline)
        self._scratch = {type: ir.Memory(type, len(interface.buffers) + n) for n, type in enumerate(self._counts)}
        interface.buffers += self._scratch.values()
        self._filled: set[int] = set()
        self._cells: dict[Index, tuple[Expr, Expr]] = {}  # by index on the last axis: its row's place, and its own

    def _element(self, field: int, part: int, point: Point, shift: Sequence[int]) -> tuple[ir.Memory, Expr]:
        type, (row, first) = held_type(self.outline.fields[field].dtype), self._cells[point[self.last]]
        start = (self.number * self._counts[type] + self._places[field][part]) * self._slot + self._border
        for stride, by in zip(self._strides, shift, strict=False):
            start += stride * by
        return self._scratch[type], start + row + first

    def _lower(self, number: int, args: list[Number], point: Point) -> Number:
        kind, dtype, _, detail = self.spec.instructions[number]
        if kind != "tap":
            return super()._lower(number, args, point)
        field, shift = detail
        if field not in self._filled:  # It is of this phase, and so has no shift.
            return self.values([self.spec.fields[field]], [point])[0][0]
        elements = (self._element(field, part, point, shift) for part in range(len(self._places[field])))
        loaded = (self.builder.load(*element, point[self.last].valid, self.lanes) for element in elements)
        return from_parts(tuple(value.to(register_type(dtype)) for value in loaded))

    def _wrapped(self, sweep: _Sweep, axis: int, index: Expr) -> Expr:
        """No margin is longer than the grid."""
        if not self.outline.periodic[axis] or not any(sweep.need[axis]):
            return index
        return wrapped_once(index, self.interface.size(axis))

    def _vector(self, sweep: _Sweep, point: Point, row: Expr, stop: Expr | None, first: Expr) -> None:
        value = first + ir.ramp(first.type, self.lanes)
        if sweep.exact:
            index = Index(value, None if stop is None else value < stop, first)
        else:
            index = Index(self._wrapped(sweep, self.last, value))
        self._cells[index] = row, first
        sweep.action({**point, self.last: index})

    def _lap(self, sweep: _Sweep, point: Point, row: Expr, start: Expr, stop: Expr, base: Expr) -> None:
        """The part of a row that is one time round the grid, which then starts at `base`."""
        start, stop = larger(start - base, 0), smaller(stop - base, self.interface.size(self.last))
        whole = start + larger(stop - start, 0) / self.lanes * self.lanes
        self.builder.each(start, whole, self.lanes, functools.partial(self._vector, sweep, point, row + base, None))
        self.builder.each(whole, stop, self.lanes, functools.partial(self._vector, sweep, point, row + base, stop))

    def _walk(self, sweep: _Sweep, point: Point, row: Expr) -> None:
        """The axes that the point lacks. `row` is where in a slot their index 0 would lie."""
        axis = len(point)
        extent, origin, (before, after) = self.interface.size(axis), sweep.origin[axis], sweep.need[axis]
        start, stop = origin + -before, smaller(origin + self.kept[axis], extent) + after
        row += (self._margins[axis][0] - origin) * self._strides[axis]
        wraps = self.outline.periodic[axis] and bool(before or after)

        def line(at: Expr) -> None:
            self._walk(sweep, {**point, axis: Index(self._wrapped(sweep, axis, at))}, row + at * self._strides[axis])

        def lap(number: Expr) -> None:
            self._lap(sweep, point, row, start, stop, number * extent)

        if axis != self.last:
            self.builder.each(*((start, stop) if wraps else (larger(start, 0), smaller(stop, extent))), 1, line)
        elif not sweep.exact:
            iteration = functools.partial(self._vector, sweep, point, row, None)
            self.builder.each(start + -(-before % self.lanes), stop, self.lanes, iteration)
        elif wraps:
            self.builder.each(select(start < 0, start.like(-1), 0), select(stop > extent, stop.like(2), 1), 1, lap)
        else:
            lap(extent.like(0))

    def _fill(self, fields: Sequence[int], point: Point) -> None:
        (values,) = self.values([self.spec.fields[field] for field in fields], [point])
        for field, value in zip(fields, values, strict=True):
            for number, part in enumerate(parts(value)):
                element = self._element(field, number, point, ())
                self.builder.store(*element, ir.spread(storable(part), self.lanes), point[self.last].valid)

    def _store(self, outputs: Sequence[Output], point: Point) -> None:
        for output in outputs:
            self.store_inside(output, [point])

    def _touches_arrays(self, fields: Collection[int]) -> bool:
        needed = {self.spec.fields[field] for field in fields}
        for number in range(max(needed), -1, -1):
            if number in needed:
                kind, _, args, _ = self.spec.instructions[number]
                if kind in ("load", "gather"):
                    return True
                needed.update(args)
        return False

    def tile(self, origin: Sequence[Expr]) -> None:
        outline, needs, zero = self.outline, self.outline.needs, self.number.like(0)
        for phase in outline.phases:
            if left := outline.left_by(phase):
                need, fill = widest(needs[field] for field in left), functools.partial(self._fill, left)
                self._walk(_Sweep(origin, need, self._touches_arrays(phase), fill), {}, zero)
                self._filled.update(left)
            if outputs := [o for o, field in zip(self.spec.outputs, outline.stored, strict=True) if field in phase]:
                self._walk(_Sweep(origin, outline.none, True, functools.partial(self._store, outputs)), {}, zero)


def build(spec: Spec, schedule: Schedule) -> ir.Kernel:
    interface = Interface(spec)
    task, tasks = _Task(interface, schedule.lanes), interface.extra(2 * spec.outer)
    counts = [(interface.size(axis) + kept + -1) / kept for axis, kept in enumerate(task.kept)]
    total = functools.reduce(Expr.__mul__, counts)

    def iteration(number: Expr) -> None:
        origin = list[Expr]()
        for count, kept in reversed(list(zip(counts, task.kept, strict=True))):
            origin.insert(0, number % count * kept)
            number /= count
        task.tile(origin)

    start, stop = (total / tasks * n + smaller(n, total % tasks) for n in (task.number, task.number + 1))
    task.builder.each(start, stop, 1, iteration)
    return interface.kernel(2 * spec.outer + 2, task.builder.function("stencil", 1))
