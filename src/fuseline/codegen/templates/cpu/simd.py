"""The map, row, column and split templates for a few threads with vector registers.

A "group" here is a task that one thread takes. How work is cut into tasks depends on sizes alone, never
on how many threads there are, so a reduction gives the same bits on every run. Vectors are explicit:
each innermost loop runs on whole vectors and then once, masked, on what is left.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from fuseline.codegen import ir
from fuseline.codegen.ir import Memory, State
from fuseline.codegen.templates.arrangement import (
    Arrangement,
    ceil_div,
    contracted,
    cost,
    extents,
    partials,
    runs_across_rows,
    slides,
    streams_rows,
)
from fuseline.codegen.templates.body import Index, Interface, Point, Visit, Walk, storable
from fuseline.codegen.templates.cpu.costly_rows import RowBody, worth_keeping
from fuseline.codegen.templates.reducers import Pass, choose
from fuseline.graph.ir.target import Target
from fuseline.graph.ops.scalar import Expr, smaller
from fuseline.graph.ops.table import MATH
from fuseline.graph.passes.spec import Output, Spec

# In instructions times elements. This is some 5 microseconds, and handing a task to a waiting thread takes one or two.
_TASK = 1 << 18
_MAX_TASKS = 512
_STRETCH = 16  # float32 terms that a lane adds up before they join a float64 sum; NumPy's lanes add as many
_COLUMN_ROWS = 16  # rows that are added in registers before the sums go back to memory
# Bytes. Down rows of these lengths the prefetcher loses its way, and from memory one row at a time is twice as fast.
_CONFUSING_ROWS = range(320, 4096)
_CACHED = 1 << 22
_INTERLEAVED_ROW, _INTERLEAVED_FROM = 256, 1 << 18  # elements of a row, and in all times the lanes; it compiles longer
_COLUMN_WIDTH = 2048  # so that those sums stay in the first-level cache

_Iteration: TypeAlias = Callable[[Expr, State], State]


class Schedule(NamedTuple):
    form: str  # map, serial, long serial, row, split or column
    lanes: int
    contracted: tuple[int, ...]  # sums that use a multiply-add
    kept: tuple[int, ...]  # values that one pass over a row leaves for the next


class _Tiling(NamedTuple):
    """A task takes `rows` indices of the leading axes and `width` of the last."""

    tasks: int
    rows: int
    width: int


def _tiling(shape: Sequence[int], tasks: int, widest: int | None = None, unit: int = 64) -> _Tiling:
    rows, last = math.prod(shape[:-1]), shape[-1]
    width = min(ceil_div(ceil_div(last, ceil_div(tasks, rows)), unit) * unit, widest or last, last)
    each = ceil_div(rows, tasks)
    return _Tiling(ceil_div(rows, each) * ceil_div(last, width), each, width)


def _tasks(work: int) -> int:
    return min(max(work // _TASK, 1), _MAX_TASKS)


def _only_shifts(spec: Spec, scatter: Output) -> bool:
    """Whether its offset is the same everywhere, so that no two indices meet."""
    return not spec.free_axes()[scatter.args[1]] and len(scatter.address.strides) == spec.outer


def _interleaved_lanes(spec: Spec, sizes: Sequence[int], target: Target) -> int:
    """A long formula waits on its own steps, so it takes several vectors at once. That saves a Zen 3 a quarter."""
    is_long = not spec.reduced and cost(spec, sizes) >= 2 * MATH and sizes[spec.outer - 1] >= _INTERLEAVED_ROW
    if target.lanes < 8 or not is_long or math.prod(sizes[: spec.outer]) * target.lanes < _INTERLEAVED_FROM:
        return target.lanes
    return max(2 * target.lanes, 32 * all(each.dtype.itemsize <= 4 for each in spec.instructions))


def arrange(spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    rows, length = extents(spec, sizes)
    outer, form = sizes[: spec.outer], spec.template
    moved = sum(dtype.itemsize for dtype in spec.buffers)
    in_order = any(output.combine and not _only_shifts(spec, output) for output in spec.outputs)
    tasks = 1 if in_order else _tasks(rows * length * (cost(spec, sizes) + moved))
    if form == "row" and outer[-1] >= target.lanes // 2:
        longest = 1024 if slides(spec) else 32 if runs_across_rows(spec) else 8 if streams_rows(spec) else 256
        form = "serial" if length <= longest else form
    if form == "row" and spec.reduced == 1 and outer[-1] >= 16 * target.lanes and not streams_rows(spec):
        form = "long serial"  # What the rows share is loaded once for all lanes, and need not be consecutive.
    lanes = _interleaved_lanes(spec, sizes, target) if form == "map" and not in_order else target.lanes
    kept = worth_keeping(spec, length) if form == "row" else ()
    schedule = Schedule(form, lanes, contracted(spec, sizes, form.endswith("serial")), kept)
    if form in ("map", "serial", "long serial"):
        tiling = _tiling(outer, tasks, unit=target.lanes) if form == "long serial" else _tiling(outer, tasks)
        return Arrangement(schedule, (tiling.tasks,), tiling[1:])
    if form == "row":
        each = ceil_div(rows, tasks)
        return Arrangement(schedule, (ceil_div(rows, each),), (each,))
    own: tuple[int, ...]
    if form == "split":
        tiling = _tiling(sizes[spec.outer : spec.outer + spec.reduced], ceil_div(tasks, rows))
        chunks, groups, own = tiling.tasks, rows * tiling.tasks, tiling[1:]
    else:
        tiling = _tiling(outer, min(tasks, rows // outer[-1]), _COLUMN_WIDTH)
        chunk = max(ceil_div(length, ceil_div(tasks, tiling.tasks)), 8 * _COLUMN_ROWS)
        chunks = ceil_div(length, chunk)
        line = outer[-1] * max((i.dtype.itemsize for i in spec.instructions if i.kind == "load"), default=0)
        band = 1 if line in _CONFUSING_ROWS and line * length > _CACHED else _COLUMN_ROWS
        groups, own = tiling.tasks * chunks, (*tiling[1:], chunk, band)
    finish = _tiling(outer, _tasks(rows * chunks * 16))
    return Arrangement(schedule, (groups, finish.tasks), (*finish[1:], chunks, *own), partials(spec, rows * chunks))


class _Task:
    """One function."""

    def __init__(self, interface: Interface, lanes: int, kept: Sequence[int] = ()) -> None:
        self.interface, self.lanes, self.body = interface, lanes, RowBody(interface, kept)
        self.builder = self.body.builder
        self.number = Expr("group", interface.index)
        self.outer = range(interface.spec.outer)

    def loop(
        self, sweep: Pass | None, start: Expr, stop: Expr, step: int, state: State, iteration: _Iteration
    ) -> State:
        """In stretches, if the pass has sums to widen."""
        if sweep is None or not sweep.widens:
            return self.builder.loop(start, stop, step, state, iteration, self.lanes)

        def stretch(first: Expr, state: State) -> State:
            last = smaller(first + step * _STRETCH, stop)
            return sweep.in_float32(
                state, lambda sums: self.builder.loop(first, last, step, sums, iteration, self.lanes)
            )

        return self.builder.loop(start, stop, step * _STRETCH, state, stretch, self.lanes)

    def vectors(self, base: Point, axis: int, start: Expr, stop: Expr, sweep: Pass | None = None) -> Walk:
        whole = start + (stop - start) / self.lanes * self.lanes

        def walk(state: State, visit: Visit) -> State:
            def iteration(first: Expr, state: State, masked: bool = False) -> State:
                value = first + ir.ramp(first.type, self.lanes)
                return visit(state, [{**base, axis: Index(value, value < stop if masked else None, first)}])

            state = self.loop(sweep, start, whole, self.lanes, state, iteration)
            return self.builder.loop(whole, stop, self.lanes, state, lambda at, s: iteration(at, s, True), self.lanes)

        return walk

    def tile(self, base: Point, axes: Sequence[int], task: Expr, extra: int, sweep: Pass | None = None) -> Walk:
        """Walk one task of a tiling, whose rows and width are the extra sizes from `extra` on."""
        interface = self.interface
        each, width, last = interface.extra(extra), interface.extra(extra + 1), interface.size(axes[-1])
        across = (last + width - 1) / width
        row, start = task / across * each, task % across * width
        stop = smaller(start + width, last)
        if len(axes) == 1:
            return self.vectors(base, axes[0], start, stop, sweep)

        def walk(state: State, visit: Visit) -> State:
            def iteration(row: Expr, state: State) -> State:
                line = {**base, **interface.unravel(row, axes[:-1])}
                return self.vectors(line, axes[-1], start, stop, sweep)(state, visit)

            return self.builder.loop(
                row, smaller(row + each, interface.count(axes[:-1])), 1, state, iteration, self.lanes
            )

        return walk

    def gather(self, sweep: Pass, state: State) -> State:
        while (half := state[0].lanes // 2) >= 1:
            low, high = (tuple(ir.shuffle(range(at, at + half), value) for value in state) for at in (0, half))
            state = sweep.combine(low, high)
        return state

    def slot(self, point: Point, chunk: Expr) -> tuple[Expr, Expr | None]:
        """Where a vector of rows keeps a chunk's partial results, and which of its lanes exist."""
        for axis in self.outer:
            index = point[axis]
            chunk = chunk * self.interface.size(axis) + (index.value if index.first is None else index.first)
        return chunk, point[self.outer[-1]].valid

    def partial(self, sweep: Pass, scratch: Sequence[Memory], slot: Expr, mask: Expr | None) -> State:
        pairs = zip(scratch, sweep.start, strict=True)
        return tuple(self.builder.load(memory, slot, mask, self.lanes).to(model.type) for memory, model in pairs)


def _each(action: Callable[[Point], None]) -> Visit:
    def visit(state: State, points: Sequence[Point]) -> State:
        for point in points:
            action(point)
        return state

    return visit


def _map(interface: Interface, lanes: int) -> ir.Kernel:
    task, spec = _Task(interface, lanes), interface.spec

    def element(point: Point) -> None:
        if spec.reduced:
            task.body.rows([point], lambda _: task.body.serially(point, spec.reduced_axes, lanes))
        else:
            task.body.store(spec.outputs, [point])

    task.tile({}, task.outer, task.number, 0)((), _each(element))
    return interface.kernel(2, task.builder.function(spec.template, 1))


def _long_serial(interface: Interface, lanes: int) -> ir.Kernel:
    task, (axis,) = _Task(interface, lanes), interface.spec.reduced_axes
    length = interface.size(axis)

    def walk(sweep: Pass, state: State, visit: Visit) -> State:
        return task.loop(sweep, length.like(0), length, 1, state, lambda at, old: visit(old, [{axis: Index(at)}]))

    def rows(point: Point) -> None:
        task.body.rows([point], lambda sweep: partial(walk, sweep), widen=True)

    task.tile({}, task.outer, task.number, 0)((), _each(rows))
    return interface.kernel(2, task.builder.function("row", 1))


def _row(interface: Interface, lanes: int, kept: Sequence[int]) -> ir.Kernel:
    task, (*leading, last) = _Task(interface, lanes, kept), interface.spec.reduced_axes
    length, first, stop = interface.size(last), task.number * interface.extra(0), interface.count(task.outer)

    def row(number: Expr) -> None:
        point, following = (interface.unravel(at, task.outer) for at in (number, smaller(number + 1, stop + -1)))

        def walk(sweep: Pass, state: State, plainly: Visit) -> State:
            def visit(state: State, points: Sequence[Point]) -> State:
                task.body.look_ahead(points[0], following)
                return plainly(state, points)

            def lines(state: State, points: Sequence[Point]) -> State:
                for line in points:
                    state = task.vectors(line, last, length.like(0), length, sweep)(state, visit)
                task.body.end_pass()
                return state

            return task.body.serially(point, leading, lanes)(state, lines)

        task.body.rows([point], lambda sweep: partial(walk, sweep), task.gather, widen=True)

    task.builder.each(first, smaller(first + interface.extra(0), stop), 1, row)
    return interface.kernel(1, task.builder.function("row", 1))


def _finish(interface: Interface, lanes: int, sweep: Pass, scratch: Sequence[Memory]) -> ir.Function:
    task, chunks = _Task(interface, lanes), interface.extra(2)

    def rows(point: Point) -> None:
        def iteration(chunk: Expr, state: State) -> State:
            return sweep.combine(state, task.partial(sweep, scratch, *task.slot(point, chunk)))

        task.body.resolve(sweep, task.builder.loop(chunks.like(0), chunks, 1, sweep.start, iteration, lanes), point)
        task.body.store(interface.across, [point])

    task.tile({}, task.outer, task.number, 0)((), _each(rows))
    return task.builder.function("finish", 1)


def _split(interface: Interface, lanes: int) -> ir.Kernel:
    task, sweep = _Task(interface, lanes), interface.sweep(interface.passes[0], widen=True)
    scratch, rows = interface.scratch(sweep), interface.count(task.outer)
    walk = task.tile(
        interface.unravel(task.number % rows, task.outer), interface.spec.reduced_axes, task.number / rows, 3, sweep
    )
    state = task.gather(sweep, task.body.reduce(sweep, walk, sweep.start, storing=True))
    for memory, value in zip(scratch, state, strict=True):
        task.builder.store(memory, task.number, storable(value), None)
    return interface.kernel(5, task.builder.function("split", 1), _finish(interface, lanes, sweep, scratch))


def _column(interface: Interface, lanes: int) -> ir.Kernel:
    task, sweep = _Task(interface, lanes), interface.sweep(interface.passes[0], widen=True)
    scratch, axes, builder = interface.scratch(sweep), interface.spec.reduced_axes, task.builder
    chunk = task.number % interface.extra(2)
    start, height = chunk * interface.extra(5), interface.extra(6)
    stop = smaller(start + interface.extra(5), interface.count(axes))

    def band(number: Expr) -> None:
        top = start + number * height

        def rows(point: Point) -> None:
            def down(state: State, visit: Visit) -> State:
                def iteration(at: Expr, state: State) -> State:
                    return visit(state, [{**point, **interface.unravel(at, axes)}])

                bottom = smaller(top + height, stop)
                return sweep.in_float32(state, lambda sums: builder.loop(top, bottom, 1, sums, iteration, lanes))

            slot, mask = task.slot(point, chunk)
            so_far = choose(top > start, task.partial(sweep, scratch, slot, mask), sweep.start)
            for memory, value in zip(scratch, task.body.reduce(sweep, down, so_far, storing=True), strict=True):
                builder.store(memory, slot, storable(value), mask)

        task.tile({}, task.outer, task.number / interface.extra(2), 3)((), _each(rows))

    builder.each(start.like(0), (stop - start + height - 1) / height, 1, band)
    return interface.kernel(7, builder.function("column", 1), _finish(interface, lanes, sweep, scratch))


_FORMS = {"map": _map, "serial": _map, "long serial": _long_serial, "split": _split, "column": _column}


def build(spec: Spec, schedule: Schedule) -> ir.Kernel:
    interface = Interface(spec, schedule.contracted)
    if schedule.form == "row":
        return _row(interface, schedule.lanes, schedule.kept)
    return _FORMS[schedule.form](interface, schedule.lanes)
