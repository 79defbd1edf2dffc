"""The stencil template for a few threads with vector registers.

A task takes one tile after another. Each field is a loop over the part of the tile that later fields need, and lies in
the task's own scratch, which stays in the core's cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.arrangement import Arrangement
from fuseline.codegen.body import Body, Index, Interface, Point, held_type, storable
from fuseline.graph.scalar import Expr, Number, Type, from_parts, larger, parts, register_type, smaller
from fuseline.graph.spec import Output, Spec
from fuseline.graph.stencil_tiles import Tile, ranked_tiles, tasks_for
from fuseline.graph.stencils import Margins, Outline, widest
from fuseline.graph.target import Target

_LINE = 16  # cells; a row of scratch has a multiple of this, and so has its margin before the results


class Schedule(NamedTuple):
    lanes: int


def _slots(outline: Outline) -> tuple[dict[int, list[int]], dict[Type, int]]:
    """Where each field that another reads has its parts, among the slots of their type. With how many those are."""
    last, places = outline.last_reads(), dict[int, list[int]]()
    counts, free = dict[Type, int](), dict[Type, list[int]]()
    for number, field in enumerate(outline.fields):
        type = held_type(field.dtype)
        for _ in range((2 if field.dtype.kind == "c" else 1) * (number in last)):
            if not free.setdefault(type, []):
                free[type].append(counts.get(type, 0))
                counts[type] = counts.get(type, 0) + 1
            places.setdefault(number, []).append(free[type].pop())
        for source in sorted({tap.field for tap in field.taps if last[tap.field] == number}):
            free[held_type(outline.fields[source].dtype)] += places[source]
    return places, counts


def _margins(outline: Outline) -> Margins:
    *leading, (before, after) = widest(outline.needs())
    return *leading, (before + -before % _LINE, after)


def arrange_on(tile: Tile, spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    """The extra sizes are a tile's results on each axis, its scratch on each axis, and the number of tasks."""
    assert spec.outline is not None
    grid = tuple(sizes[: spec.outer])
    cells = [kept + sum(margins) for kept, margins in zip(tile.kept, _margins(spec.outline), strict=True)]
    cells[-1] += -cells[-1] % _LINE
    tasks = tasks_for(spec.outline, grid, tile, target)
    scratch = tuple(
        tasks * count * math.prod(cells) * type.bits // 8 for type, count in _slots(spec.outline)[1].items()
    )
    return Arrangement(Schedule(target.lanes), (tasks,), (*tile.kept, *cells, tasks), scratch)


def arrange(spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    _, tile = ranked_tiles(spec.outline, tuple(sizes[: spec.outer]), target)[0]
    return arrange_on(tile, spec, sizes, target)


class _Task(Body):
    def __init__(self, interface: Interface, lanes: int) -> None:
        super().__init__(interface)
        assert self.spec.outline is not None
        self.outline, self.lanes, self.axes = self.spec.outline, lanes, range(self.spec.outer)
        self.number, rank = Expr("group", interface.index), self.spec.outer
        self.kept = [interface.extra(axis) for axis in self.axes]
        cells = [interface.extra(rank + axis) for axis in self.axes]
        self._margins = _margins(self.outline)
        self._strides = [functools.reduce(Expr.__mul__, cells[axis + 1 :], self.number.like(1)) for axis in self.axes]
        self._slot = self._strides[0] * cells[0]
        self._places, self._counts = _slots(self.outline)
        self._scratch = {type: ir.Memory(type, len(interface.buffers) + n) for n, type in enumerate(self._counts)}
        interface.buffers += self._scratch.values()
        self._cells: dict[Index, Expr] = {}  # for an index on the last axis, where in a slot its first lane lies

    def _element(self, field: int, part: int, point: Point, shift: Sequence[int]) -> tuple[ir.Memory, Expr]:
        type = held_type(self.outline.fields[field].dtype)
        start = (self.number * self._counts[type] + self._places[field][part]) * self._slot
        for stride, by in zip(self._strides, shift, strict=True):
            start += stride * by
        return self._scratch[type], start + self._cells[point[self.axes[-1]]]

    def _lower(self, number: int, args: list[Number], point: Point) -> Number:
        kind, dtype, _, detail = self.spec.instructions[number]
        if kind != "tap":
            return super()._lower(number, args, point)
        field, shift = detail
        if field not in self._places:  # Only its store reads it.
            return self.values([self.spec.fields[field]], [point])[0][0]
        elements = (self._element(field, part, point, shift) for part in range(len(self._places[field])))
        loaded = (self.builder.load(*element, point[self.axes[-1]].valid, self.lanes) for element in elements)
        return from_parts(tuple(value.to(register_type(dtype)) for value in loaded))

    def _loop(self, start: Expr, stop: Expr, step: int, turn: Callable[[Expr], None]) -> None:
        def stateless(counter: Expr, state: ir.State) -> ir.State:
            turn(counter)
            return state

        self.builder.loop(start, stop, step, (), stateless)

    def _stretch(self, point: Point, cell: Expr, start: Expr, stop: Expr, action: Callable[[Point], None]) -> None:
        """Indices of the grid on one axis, and all those after it. `cell` is where index 0 would lie in a slot."""
        axis = len(point)
        if axis != self.axes[-1]:
            stride = self._strides[axis]
            return self._loop(
                start, stop, 1, lambda at: self._walk({**point, axis: Index(at)}, cell + at * stride, action)
            )

        def vector(first: Expr, masked: bool) -> None:
            value = first + ir.ramp(first.type, self.lanes)
            index = Index(value, value < stop if masked else None, first)
            self._cells[index] = cell + first
            action({**point, axis: index})

        whole = start + larger(stop - start, 0) / self.lanes * self.lanes
        self._loop(start, whole, self.lanes, functools.partial(vector, masked=False))
        return self._loop(whole, stop, self.lanes, functools.partial(vector, masked=True))

    def _walk(self, point: Point, cell: Expr, action: Callable[[Point], None]) -> None:
        axis = len(point)
        extent, origin, (before, after) = self.interface.size(axis), self._origin[axis], self._need[axis]
        start, stop = origin + -before, smaller(origin + self.kept[axis], extent) + after
        cell += (self._margins[axis][0] - origin) * self._strides[axis]

        def lap(base: Expr) -> None:
            """One time round the grid, which starts at `base`."""
            low, high = larger(start - base, 0), smaller(stop - base, extent)
            self._stretch(point, cell + base * self._strides[axis], low, high, action)

        if self.outline.periodic[axis] and (before or after):
            first = (start + extent * before) / extent + -before
            self._loop(first, (stop + extent + -1) / extent, 1, lambda number: lap(number * extent))
        else:
            lap(extent.like(0))

    def _fill(self, field: int, point: Point) -> None:
        ((value,),), valid = self.values([self.spec.fields[field]], [point]), point[self.axes[-1]].valid
        for number, part in enumerate(parts(value)):
            element = self._element(field, number, point, [0] * len(self.axes))
            self.builder.store(*element, ir.spread(storable(part), self.lanes), valid)

    def _store(self, output: Output, point: Point) -> None:
        inside = ir.all_of([parts(condition)[0] for condition in self.values(output.args[1:], [point])[0]])
        self.store([output._replace(args=output.args[:1])], [point], inside)

    def tile(self, origin: Sequence[Expr]) -> None:
        self._origin, zero = origin, self.number.like(0)
        for field, need in enumerate(self.outline.needs()):
            if field in self._places:
                self._need = need
                self._walk({}, zero, functools.partial(self._fill, field))
            for output, own in zip(self.spec.outputs, self.outline.stored, strict=True):
                if own == field:
                    self._need = self.outline.none()
                    self._walk({}, zero, functools.partial(self._store, output))


def build(spec: Spec, schedule: Schedule) -> ir.Kernel:
    interface = Interface(spec)
    task, tasks = _Task(interface, schedule.lanes), interface.extra(2 * spec.outer)
    counts = [(interface.size(axis) + kept + -1) / kept for axis, kept in enumerate(task.kept)]
    total = functools.reduce(Expr.__mul__, counts)
    each = (total + tasks + -1) / tasks

    def turn(number: Expr, state: ir.State) -> ir.State:
        origin = list[Expr]()
        for count, kept in reversed(list(zip(counts, task.kept, strict=True))):
            origin.insert(0, number % count * kept)
            number /= count
        task.tile(origin)
        return state

    task.builder.loop(task.number * each, smaller(task.number * each + each, total), 1, (), turn)
    return interface.kernel(2 * spec.outer + 1, task.builder.function("stencil", 1))
