"""The map, row, column and split templates for devices with many threads in groups.

A subgroup is the set of threads that share one row, or one stretch of a map. Its size is chosen for each schedule, from
one thread to a whole group, so it need not be a warp. Where memory runs across the rows, subgroups are interleaved, so
that neighbouring threads still read neighbouring elements.

Every loop has the same bounds in all threads, and a thread past the end is masked and does not leave, so barriers and
exchanges are always reached. Partial results are combined in a fixed order by a second function, so a reduction gives
the same bits on every run.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.ir import State, all_of
from fuseline.codegen.templates.arrangement import (
    Arrangement,
    aligned,
    ceil_div,
    contracted,
    cost,
    extents,
    held_bytes,
    partials,
    runs_across_rows,
    slides,
    streams_rows,
    sweeps,
)
from fuseline.codegen.templates.body import Body, Index, Interface, Point, Visit, Walk, shares, storable
from fuseline.codegen.templates.reducers import Pass, Reducer, choose
from fuseline.graph.ir.target import PACK, Target
from fuseline.graph.ops.scalar import Expr, Type, constant
from fuseline.graph.passes.inlining import SHORT
from fuseline.graph.passes.spec import UNIT, Spec

_TUNED_FROM = 1 << 16  # elements; less is bound by launches, and gets one schedule that serves all sizes
_HELD_ROW = 16384  # the longest row that stays in registers between passes
_HELD_LANES = 32  # of it, in one thread
_MAX_UNROLLED = 1200  # instructions in a thread's unrolled lanes
_RADIX = 8  # partial results that a thread takes from shared memory, in each round of a subgroup with no shuffles
_MAX_SERIAL = 1024  # elements added one after another, so that float32 keeps its digits
_MOST_PACKED_WORK = 160  # instructions for each element of a column, with those that follow its reduction
_SECTOR = 8  # float32 elements that memory delivers at once
# For rows that read the same operands, as in a sum over all pairs.
_SHARING_FROM = 64  # instructions for each thread of the device; less is bound by the launch
_MOST_ROWS = 4  # that one thread takes
_MAX_ITERATION = 400  # instructions in one iteration of its loop, up to which it takes more rows
_HELD_BYTES = 320  # in registers, for all its rows
_WAVES = 0.9  # subgroups grow until there are this many times as many threads as the device holds


class Schedule(NamedTuple):
    form: str  # map, serial, row, split or column
    warp: int  # threads that exchange registers; 1 where none can
    group: int  # threads, unless a subgroup has more
    lanes: int = 1  # elements that a thread takes at once
    packed: bool = False  # each PACK of its lanes is consecutive in memory
    subgroup: int = 1  # threads that share a row, or a stretch of a map
    looped: bool = True  # otherwise the lanes cover the row
    finishers: int = 1  # threads that share a row of partial results
    rows: int = 1  # that a subgroup takes at once
    peeled: bool = False  # whole iterations of the loop have no masks, and a second loop takes what is left
    contracted: tuple[int, ...] = ()  # sums that use a multiply-add
    interleaved: bool = False  # neighbouring threads are in different subgroups, and a subgroup's rows are a pack
    packed_axes: tuple[int, ...] = ()  # unrolled inside a thread, and aligned


def _schedule(form: str, target: Target, lanes: int = 1, packed: bool = False, subgroup: int = 1) -> Schedule:
    return Schedule(form, target.lanes if target.shuffles else 1, target.group, lanes, packed, subgroup)


def _power_of_two(at_least: int, low: int, high: int) -> int:
    return min(max(1 << (at_least - 1).bit_length(), low), high)


def _packable(spec: Spec, sizes: Sequence[int], axis: int, peeled: bool = False) -> bool:
    """Whether every access that is consecutive along the axis is aligned, and none is narrowed."""
    accesses = [(i.dtype, i.detail[1], bool(i.args)) for i in spec.instructions if i.kind == "load"]
    accesses += [(spec.buffers[o.buffer], o.address, False) for o in spec.outputs if o.combine is None]
    consecutive = [access for access in accesses if (axis, UNIT) in access[1].strides]
    return (peeled or sizes[axis] % PACK == 0) and all(
        dtype.kind != "c" and not narrowed and aligned(address, sizes, axis) for dtype, address, narrowed in consecutive
    )


def _row_schedule(spec: Spec, sizes: Sequence[int], target: Target, work: int) -> Schedule:
    rows, length = extents(spec, sizes)
    if rows * length < _TUNED_FROM or not target.unrolls:
        if length > PACK * target.group and target.unrolls and 2 * PACK * work <= _MAX_UNROLLED:
            return _schedule(
                "row", target, 2 * PACK, subgroup=target.largest_group
            )  # Each iteration would wait for memory.
        return _schedule("row", target, subgroup=target.lanes if length <= 256 else target.group)
    packed = _packable(spec, sizes, spec.outer + spec.reduced - 1)
    each = 16 if rows * length >= 8 * target.threads else PACK
    if sweeps(spec) > 1 and length <= _HELD_ROW:
        subgroup = _power_of_two(ceil_div(length, each), 4, target.largest_group)
        step = PACK if packed else 2  # A lane that is masked costs as much as any other.
        lanes = step * ceil_div(length, subgroup * step)
        if lanes * work <= _MAX_UNROLLED and lanes <= _HELD_LANES:
            return _schedule("row", target, lanes, packed, subgroup)._replace(looped=False)
    subgroup = _power_of_two(ceil_div(length, each), 4, target.group)
    return _schedule("row", target, _lanes(length // subgroup, work), packed, subgroup)


def _lanes(available: int, work: int) -> int:
    return 2 * PACK if available >= 2 * PACK and work <= 16 else PACK


def _groups(subgroups: int, subgroup: int, target: Target) -> int:
    return ceil_div(subgroups * subgroup, max(subgroup, target.group))


def _arrange_map(spec: Spec, sizes: Sequence[int], target: Target, work: int) -> Arrangement:
    total, last, warp = extents(spec, sizes)[0], sizes[spec.outer - 1], target.lanes
    lanes = PACK if target.unrolls and total >= 2 * target.threads and PACK * work <= _MAX_UNROLLED else 1
    if lanes > 1 and total >= 16 * target.threads and work <= 32:
        lanes *= 2
    # A warp takes one stretch of a row, unless too much of the row's last stretch would be idle.
    tiled = lanes > 1 and ceil_div(last, lanes * warp) * lanes * warp * 8 <= last * 9
    lanes = lanes if tiled else min(lanes, PACK)
    subgroup = warp if tiled else 1
    # A pack of wider elements is two stores, each of which fills only half of every sector that the warp writes to.
    is_wide = tiled and any(spec.buffers[output.buffer].itemsize > 4 for output in spec.outputs)
    is_packed = lanes > 1 and not is_wide and _packable(spec, sizes, spec.outer - 1)
    schedule = _schedule("map", target, lanes, is_packed, subgroup)
    return Arrangement(schedule, (_groups(total // last * ceil_div(last, lanes * subgroup), subgroup, target),))


def _shares_operands(spec: Spec, sizes: Sequence[int], target: Target, work: int) -> bool:
    """Whether many rows read the same operands, so that instructions bound the kernel and memory does not."""
    rows, length = extents(spec, sizes)
    return (
        target.unrolls
        and not streams_rows(spec)
        and rows * length * work >= _SHARING_FROM * target.threads
        and sizes[spec.outer - 1] >= 8 * _MOST_ROWS
        and (spec.template == "row" or (spec.outer == 1 and rows >= target.many_rows))
        and SHORT // 4 < length <= target.group * _MAX_SERIAL
    )


def _arrange_sharing(spec: Spec, sizes: Sequence[int], target: Target, work: int) -> Arrangement:
    """A thread takes several rows, to load each operand once for all of them, and subgroups are as small as will do."""
    (rows, length), last, each = extents(spec, sizes), sizes[spec.outer - 1], _MOST_ROWS
    lanes = PACK if length > SHORT and spec.reduced == 1 and not spec.unrolled and PACK * work <= _MAX_ITERATION else 1
    # A subgroup would divide to find each element of several axes, where one thread has a loop for each.
    alone = length <= SHORT or (spec.reduced > 1 and length <= 256 and rows >= target.threads // 4)
    widest = 1 if alone else _power_of_two(length // (8 * lanes), 1, target.group)
    copies = length if spec.outer in dict(spec.unrolled) else 1
    registers = 2 if any(i.kind == "op" and i.dtype.itemsize > 4 for i in spec.instructions) else 1  # for a value
    while each > 1 and (
        each * lanes * work * registers * sweeps(spec) > _MAX_ITERATION
        or each * copies * work * sweeps(spec) > 2 * _MAX_UNROLLED
        or each * held_bytes(spec, sizes) > _HELD_BYTES
        or rows // each * widest < target.threads // 4
    ):
        each //= 2
    subgroups = rows // last * ceil_div(last, each)
    subgroup = _power_of_two(
        max(ceil_div(int(_WAVES * target.threads), subgroups), ceil_div(length, _MAX_SERIAL)), 1, widest
    )
    packed = lanes > 1 and _packable(spec, sizes, spec.outer, peeled=True)
    schedule = _schedule("row" if subgroup * lanes > 1 else "serial", target, lanes, packed, subgroup)
    return Arrangement(schedule._replace(rows=each, peeled=lanes > 1), (_groups(subgroups, subgroup, target),))


def arrange(spec: Spec, sizes: Sequence[int], target: Target) -> Arrangement:
    work = cost(spec, sizes)
    sharing = spec.reduced > 0 and _shares_operands(spec, sizes, target, work)
    choose_among = _arrange_sharing if sharing else _arrange_rows if spec.reduced else _arrange_map
    found = choose_among(spec, sizes, target, work)
    schedule = found.schedule
    assert isinstance(schedule, Schedule)
    # A thread visits a reduction's last axis fastest, so only that one has its packs in order.
    lasts = {axis for i in spec.instructions if i.kind == "reduce" for axis in i.detail[1][-1:]}
    packed = tuple(a for a, _ in spec.unrolled if target.unrolls and a in lasts and _packable(spec, sizes, a))
    sums = contracted(spec, sizes, sharing or schedule.form == "serial")
    return found._replace(schedule=schedule._replace(contracted=sums, packed_axes=packed))


def _arrange_rows(spec: Spec, sizes: Sequence[int], target: Target, work: int) -> Arrangement:
    rows, length = extents(spec, sizes)
    filled = rows >= target.threads // 4
    across = spec.template == "column" or runs_across_rows(spec) or (filled and slides(spec))
    longest = (_MAX_SERIAL if filled else SHORT) if across else 256 if filled and not streams_rows(spec) else 12
    if length <= longest:
        return Arrangement(_schedule("serial", target), (_groups(rows, 1, target),))
    if spec.template == "row":
        schedule = _row_schedule(spec, sizes, target, work)
        return Arrangement(schedule, (_groups(rows, schedule.subgroup, target),))
    if spec.template == "column":
        schedule = _column_schedule(spec, sizes, target, work)
    else:
        packed = _packable(spec, sizes, spec.outer + spec.reduced - 1)
        schedule = _schedule("split", target, _lanes(length // target.group // 64, work), packed, target.group)
    subgroup, subgroups = schedule.subgroup, rows // schedule.rows
    chunks = max(ceil_div(2 * target.threads, rows * subgroup), ceil_div(length, subgroup * _MAX_SERIAL))
    chunks = min(chunks, ceil_div(length, subgroup * (4 * PACK if schedule.interleaved else schedule.lanes)))
    if chunks == 1 and schedule.interleaved:
        return Arrangement(schedule._replace(form="row"), (_groups(subgroups, subgroup, target),))
    finishers = 1 if chunks <= 4 or filled else target.lanes if chunks <= 256 else target.group
    groups = _groups(subgroups * chunks, subgroup, target), _groups(rows, finishers, target)
    return Arrangement(schedule._replace(finishers=finishers), groups, (chunks,), partials(spec, rows * chunks))


def _column_schedule(spec: Spec, sizes: Sequence[int], target: Target, work: int) -> Schedule:
    """A small one is bound by its launches, so more threads share a column, and one launch will often do."""
    rows, length = extents(spec, sizes)
    if rows * length < 16 * target.threads:
        schedule = _schedule("column", target, PACK, subgroup=max(target.group // _SECTOR, 1))
    else:
        schedule = _schedule("column", target, _lanes(length // 64, work), subgroup=target.group // target.lanes)
        if target.unrolls and work <= _MOST_PACKED_WORK and _packable(spec, sizes, spec.outer - 1):
            schedule = schedule._replace(rows=PACK, lanes=PACK)
    return schedule._replace(interleaved=True)


def _pack_at(point: Point, axis: int) -> list[Point]:
    first = point[axis]
    return [{**point, axis: Index(first.value + lane, first.valid, first.value, lane)} for lane in range(PACK)]


class _Threads:
    """One function, whose threads work in subgroups."""

    def __init__(self, interface: Interface, schedule: Schedule, subgroup: int, interleaved: bool = False) -> None:
        self.interface, self.schedule, self.subgroup = interface, schedule, subgroup
        self.body, self.group_size = Body(interface), max(subgroup, schedule.group)
        self._exchange: dict[tuple[Type, int], ir.Memory] = {}
        self.thread = Expr("thread", interface.index)
        count, self.interleaved = self.group_size // subgroup, interleaved
        own, member = (
            (self.thread % count, self.thread / count)
            if interleaved
            else (self.thread / subgroup, self.thread % subgroup)
        )
        self._apart = count if interleaved else 1  # from one thread of a subgroup to the next
        self.number = Expr("group", interface.index) * count + own
        self.member = member if subgroup > 1 else constant(0, interface.index)
        self.leader = self.member.eq(0) if subgroup > 1 else None

    def function(self, name: str) -> ir.Function:
        return self.body.builder.function(name, self.group_size)

    def outer(self, row: Expr, valid: Expr) -> Point:
        return self.interface.unravel(row, range(self.interface.spec.outer), valid)

    def neighbours(self, number: Expr, valid: Expr) -> list[Point]:
        """The row of this number, or where a subgroup takes several the pack of rows."""
        if self.schedule.rows == 1:
            return [self.outer(number, valid)]
        return _pack_at(self.outer(number * PACK, valid), self.interface.spec.outer - 1)

    def rows(self) -> list[Point]:
        """This subgroup's rows. Unless they are a pack, they lie far apart, so that neighbours' stores coalesce."""
        interface, last, each = self.interface, self.interface.spec.outer - 1, self.schedule.rows
        if each == 1 or self.interleaved:
            return self.neighbours(self.number, self.number * each < interface.count(range(last + 1)))
        extent = interface.size(last)
        share = (extent + (each - 1)) / each
        line, place = self.number / share, self.number % share
        base = interface.unravel(line, range(last), exists := line < interface.count(range(last)))
        return [{**base, last: Index(at := place + share * n, exists & (at < extent))} for n in range(each)]

    def points(self, base: Point, axes: Sequence[int], first: Expr, apart: Expr, stop: Expr | None) -> list[Point]:
        """This thread's lanes: `first` counts packs or elements over the axes, and so does the distance `apart`."""
        points: list[Point] = []
        width = PACK if self.schedule.packed else 1
        for unit in range(self.schedule.lanes // width):
            flat = (first + apart * unit) * width
            at = {**base, **self.interface.unravel(flat, axes, None if stop is None else flat < stop)}
            points += _pack_at(at, axes[-1]) if width > 1 else [at]
        return points

    def along(self, base: Point, place: Expr, peers: Expr) -> Walk:
        """Walk the reduced axes as number `place` among `peers` threads."""
        schedule, axes = self.schedule, self.interface.spec.reduced_axes
        length = self.interface.count(axes)
        if not schedule.looped:
            points = self.points(base, axes, place, peers, length)
            return lambda state, visit: visit(state, points)
        units = peers * (schedule.lanes // PACK if schedule.packed else schedule.lanes)
        each, stop = peers * schedule.lanes, None if schedule.peeled else length
        iterations = (length if schedule.peeled else length + each - 1) / each

        def walk(state: State, visit: Visit) -> State:
            def iteration(counter: Expr, state: State) -> State:
                return visit(state, self.points(base, axes, counter * units + place, peers, stop))

            def rest(counter: Expr, state: State) -> State:
                flat = counter + place
                return visit(state, [{**base, **self.interface.unravel(flat, axes, flat < length)}])

            state = self.body.builder.loop(iterations.like(0), iterations, 1, state, iteration)
            return (
                self.body.builder.loop(iterations * each, length, self.subgroup, state, rest)
                if schedule.peeled
                else state
            )

        return walk

    def _butterfly(self, sweep: Pass, state: State, width: int) -> State:
        for shift in reversed(range(int(math.log2(width)))):
            state = sweep.combine(state, tuple(self.body.builder.exchange(value, 1 << shift) for value in state))
        return state

    def _through_shared_memory(self, reducer: Reducer, state: State) -> State:
        """In rounds, in each of which a few threads combine what more have left. One reducer's arrays serve all."""
        builder, width, first = self.body.builder, self.subgroup, self.thread - self.member * self._apart
        keys = [(storable(value).type, place) for place, value in enumerate(state)]
        if any(key in self._exchange for key in keys):
            builder.barrier()  # Their last use must be over.
        for key in keys:
            self._exchange[key] = self._exchange.get(key) or builder.shared_array(key[0], self.group_size)
        arrays, working = [self._exchange[key] for key in keys], None
        while width > 1:
            for array, value in zip(arrays, state, strict=True):
                builder.store(array, self.thread, storable(value), working)
            builder.barrier()
            count, width = min(width, _RADIX), max(width // _RADIX, 1)
            start, working = (self.thread, self.member < width) if width > 1 else (first, None)
            loaded = [
                tuple(
                    builder.load(a, start + n * width * self._apart, working).to(v.type)
                    for a, v in zip(arrays, state, strict=True)
                )
                for n in range(count)
            ]
            state = functools.reduce(reducer.combine, loaded)
        return state

    def gather(self, sweep: Pass, state: State) -> State:
        """Give every thread of a subgroup the whole subgroup's state."""
        builder, warp = self.body.builder, self.schedule.warp
        if (warp == 1 or self.interleaved) and self.subgroup > 1:
            states = map(self._through_shared_memory, sweep.reducers, sweep.split(state))
            return tuple(value for own in states for value in own)
        state = self._butterfly(sweep, state, min(self.subgroup, warp))
        warps = self.subgroup // warp
        if warps <= 1:
            return state
        arrays = [builder.shared_array(storable(value).type, self.group_size // warp) for value in state]
        for array, value in zip(arrays, state, strict=True):
            builder.store(array, self.thread / warp, storable(value), (self.thread % warp).eq(0))
        builder.barrier()
        place = self.thread / self.subgroup * warps + self.thread % warps
        loaded = (builder.load(array, place, None).to(value.type) for array, value in zip(arrays, state, strict=True))
        return self._butterfly(sweep, tuple(loaded), warps)


def _map(interface: Interface, schedule: Schedule) -> ir.Kernel:
    threads, last = _Threads(interface, schedule, schedule.subgroup), interface.spec.outer - 1
    extent, place, each = interface.size(last), threads.number, schedule.lanes * schedule.subgroup
    per_row, base, inside = (extent + (each - 1)) / each, {}, None
    if last:
        row, place = place / per_row, place % per_row
        base = interface.unravel(row, range(last), row < interface.count(range(last)))
    if schedule.subgroup > 1:
        first = place * (each // PACK if schedule.packed else each) + threads.member
        points = threads.points(base, [last], first, place.like(schedule.subgroup), extent)
    else:  # A thread's lanes are a share of the row apart.
        points = threads.points(base, [last], place, per_row, extent)
        inside = None if last or schedule.packed else place < per_row
    threads.body.store(interface.spec.outputs, points, inside)
    return interface.kernel(0, threads.function("map"))


def _row(interface: Interface, schedule: Schedule) -> ir.Kernel:
    threads, spec = _Threads(interface, schedule, schedule.subgroup, schedule.interleaved), interface.spec
    if schedule.form == "serial":
        threads.body.rows(threads.rows(), lambda _: threads.body.serially({}, spec.reduced_axes))
    else:
        walk = threads.along({}, threads.member, threads.member.like(schedule.subgroup))
        threads.body.rows(threads.rows(), lambda _: walk, threads.gather, threads.leader)
    return interface.kernel(0, threads.function("row"))


def _in_chunks(interface: Interface, schedule: Schedule) -> ir.Kernel:
    """A subgroup reduces one chunk of a row. Neighbouring subgroups take adjacent rows, so that columns coalesce."""
    (numbers,) = interface.passes
    sweep = interface.sweep(numbers)
    scratch, chunks = interface.scratch(sweep), interface.extra(0)
    rows = interface.count(range(interface.spec.outer))

    first, each = _Threads(interface, schedule, schedule.subgroup, schedule.interleaved), schedule.rows
    across = rows / each
    valid, chunk = first.number < across * chunks, first.number / across
    own = first.neighbours(first.number % across, valid)
    place = first.member * chunks + chunk if first.interleaved else chunk * first.subgroup + first.member
    states = first.body.reduce(sweep, first.along({}, place, chunks * first.subgroup), sweep.start * each, True, own)
    for lane, state in enumerate(shares(states, each)):
        for memory, value in zip(scratch, first.gather(sweep, state), strict=True):
            first.body.builder.store(memory, first.number * each + lane, storable(value), all_of([valid, first.leader]))

    second = _Threads(interface, schedule, schedule.finishers)
    valid, builder = second.number < rows, second.body.builder

    def iteration(counter: Expr, state: State) -> State:
        chunk = counter + second.member
        inside = valid & (chunk < chunks)
        loaded = (builder.load(memory, chunk * rows + second.number, inside) for memory in scratch)
        partial = tuple(value.to(model.type) for value, model in zip(loaded, state, strict=True))
        return choose(inside, sweep.combine(state, partial), state)

    point, state = (
        second.outer(second.number, valid),
        builder.loop(rows.like(0), chunks, second.subgroup, sweep.start, iteration),
    )
    second.body.resolve(sweep, second.gather(sweep, state), point)
    second.body.store(interface.across, [point], second.leader)
    return interface.kernel(1, first.function(schedule.form), second.function("finish"))


_FORMS: dict[str, Callable[[Interface, Schedule], ir.Kernel]] = {
    "map": _map,
    "serial": _row,
    "row": _row,
    "split": _in_chunks,
    "column": _in_chunks,
}


def build(spec: Spec, schedule: Schedule) -> ir.Kernel:
    return _FORMS[schedule.form](Interface(spec, schedule.contracted, schedule.packed_axes), schedule)
