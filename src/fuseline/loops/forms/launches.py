"""Loop nests for a GPU. Each has two forms: a kernel that the host launches, and a step of a team's kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from fuseline.codegen.ir import State, all_of
from fuseline.graph.ops.casts import cast, from_memory, memory_type
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import I64, INDEX32, Expr, constant, from_parts, parts, select_number
from fuseline.graph.ops.scalar import Number as Register
from fuseline.loops.forms import driver
from fuseline.loops.forms.driver import offload_of
from fuseline.loops.forms.hazards import Access
from fuseline.loops.forms.team import Team
from fuseline.loops.forms.threads import ZERO_INDEX, Launch, Threads
from fuseline.loops.model import poly
from fuseline.loops.model.code import Code
from fuseline.loops.model.offload import PARTIALS, Word
from fuseline.loops.model.poly import ONE, ZERO, Poly
from fuseline.loops.model.values import Array

_MOST = (1 << 31) - (1 << 20)  # elements of a nest, so that indices take 32 bits
FUEL_A_STEP = 120  # and as much for each million elements, so that other threads run ten times a second
_CHEAP = 12  # the cost of an element
_PLANNING_NS = 300_000  # for plans, where a shape changes
_STEP_NS = 60  # for a thread to take one more element of a reduction
_MEMORY_NS, _MEETING_NS = 300, 1000  # for a team's step to read and write, and for all groups to wait for each other
ONE_THREAD_UP_TO, ONE_GROUP_UP_TO = 32, 1024  # elements of the largest step of a team


class Axis(NamedTuple):
    extent: Poly
    strides: tuple[Poly, ...]  # of each array
    is_reduced: bool


class Reducer(NamedTuple):
    """`take` adds an element of each map to the total, and `merge` adds another total."""

    start: Register
    take: Callable[..., Register]
    merge: Callable[[Register, Register], Register]
    dtype: DType  # of the total


class _Nest(Protocol):
    code: Code
    arrays: list[Array]
    gathered: list[Array]
    axes: list[Axis]
    size: Poly
    cost: int

    def values(self, lanes: Any) -> list[Register]: ...


def _host_element(code: Code, address: Expr, dtype: DType) -> Register:
    element = memory_type(dtype)
    offsets = range(0, dtype.itemsize, element.dtype.itemsize)
    return from_parts(tuple(from_memory(code.load(address, element, offset), dtype) for offset in offsets))


class _Thread(NamedTuple):
    """Where one thread is in a nest. It stands in for the CPU's lanes."""

    kernel: Threads
    arrays: Sequence[Array]
    steps: Sequence[tuple[Axis, Expr]]
    mask: Expr | None

    def along(self, axes: Sequence[Axis], place: Expr) -> _Thread:
        """`place` counts the elements of these axes in order."""
        steps = list(self.steps)
        for axis in axes[:0:-1]:
            extent = self.kernel.number(poly.larger(axis.extent, ONE))
            steps.append((axis, place % extent))
            place = place / extent
        return self._replace(steps=[*steps, *((axis, place) for axis in axes[:1])])

    def offset(self, number: int) -> Expr:
        return sum((place * self.kernel.number(axis.strides[number]) for axis, place in self.steps), ZERO_INDEX)

    def read(self, number: int) -> Register:
        if (array := self.arrays[number]).owner is None:
            return sum((place.to(I64) * axis.strides[number].expr for axis, place in self.steps), array.address.expr)
        return self.kernel.fetch(array, self.offset(number), self.mask)

    def gather(self, array: Array, index: Expr) -> Register:
        return self.kernel.fetch(array, index.to(INDEX32), self.mask)


def parts_of(count: Poly, each: int) -> Poly:
    return poly.quotient(count + (each - 1), Poly.of(each))


def _charge(code: Code, on_host: float, persistent: float, in_a_task: float, fuel: Poly) -> None:
    """A task's team is one thread or one group, and all that counts there is how long it takes over a step."""
    code.charge_step(in_a_task if code.task else on_host, persistent)
    if not code.dry and not code.task:
        code.spend(fuel)


def _charge_nest(nest: _Nest, depth: int = 0, waits: bool = False) -> None:
    """`depth` is how many elements one thread takes."""
    code, offload, size = nest.code, offload_of(nest.code), nest.size.example
    extents = [[axis.extent.example for axis in nest.axes if axis.strides[n] != 0] for n in range(len(nest.arrays))]
    sizes = {
        (x.owner, x.dtype): poly.product(map(Poly.of, own)).example * x.dtype.itemsize
        for x, own in zip(nest.arrays, extents, strict=True)
        if x.owner is not None
    }
    busy = max(sum(sizes.values()) / offload.bandwidth, size * nest.cost / offload.target.threads * 30)
    on_host = max(offload.launch_ns, 2000 + busy, depth * _STEP_NS) + waits * offload.wait_ns
    passes = size // (offload.target.largest_group * (1 if size <= ONE_GROUP_UP_TO else max(offload.cooperating, 1)))
    persistent = _MEMORY_NS * (1 + waits) + max(busy, (passes + depth) * 2 * _STEP_NS)
    persistent += _MEETING_NS * (size > ONE_GROUP_UP_TO) * (0.6 + waits)
    in_a_task = min(size, ONE_THREAD_UP_TO // 4 + size // offload.group * 2) * (_STEP_NS + 2 * nest.cost)
    fuel = parts_of(nest.size * FUEL_A_STEP, 1 << 20) + FUEL_A_STEP * (offload.launch_ns // 4000 + 3 * waits)
    code.require_within(nest.size, 0, _MOST)
    _charge(code, on_host, persistent, in_a_task, fuel)
    code.charge_recording(_PLANNING_NS * bool(nest.size.born))
    code.costs.on_device += busy * code.weight
    code.costs.compiling += offload.compiling_ns


def _accesses(nest: _Nest, writes: bool, is_in_order: bool) -> list[Access]:
    """If it `is_in_order`, the threads take the nest's elements in turn."""
    spread = [[(axis.extent, axis.strides[n]) for axis in nest.axes] for n in range(len(nest.arrays))]
    own = [Access(x, writes and not n, spread[n] if is_in_order else None) for n, x in enumerate(nest.arrays)]
    return [*own, *(Access(array, False, None) for array in nest.gathered)]


def _step(code: Code, name: str, build: Callable[[Threads], None], accesses: list[Access], size: Poly) -> None:
    """Work that gives no value."""

    def on_host() -> State:
        if is_launched:
            build(Launch(code, name))
        return ()

    def in_a_team(team: Team) -> State:
        team.prepare_for(accesses)
        build(team)
        return ()

    is_launched = not code.dry and not code.task
    code.twofold(on_host, in_a_team, size)


def _in_turn(nest: _Nest, kernel: Threads, group: Expr) -> _Thread:
    place = group * kernel.threads + kernel.thread
    return _Thread(kernel, nest.arrays, (), place < kernel.number(nest.size)).along(nest.axes, place)


def _at_once(nest: _Nest, kernel: Threads) -> int:
    """Elements that a thread of a team loads together, so that it waits for memory only once."""
    passes = -(-nest.size.example // kernel.filling)
    if kernel.threads == 1 or passes < 2 or nest.cost > 4 * _CHEAP:
        return 1
    return 2 if passes < 3 or nest.cost > _CHEAP else 4


def write(nest: _Nest) -> None:
    """The nest's first array is the target. Its maps are the source, and perhaps where that is wanted."""

    def elements(kernel: Threads, *groups: Expr) -> None:
        places = [_in_turn(nest, kernel, group) for group in groups]
        for at, (value, *only) in zip(places, list(map(nest.values, places)), strict=True):
            kernel.put(nest.arrays[0], at.offset(0), value, all_of([at.mask, *(parts(each)[0] for each in only)]))

    def build(kernel: Threads) -> None:
        kernel.over(parts_of(nest.size, kernel.threads), partial(elements, kernel), _at_once(nest, kernel))

    _charge_nest(nest)
    _step(nest.code, "assign", build, _accesses(nest, True, True), nest.size)


def scatter(nest: _Nest, target: Array) -> None:
    """The nest's maps are places in the target, and values. One thread takes the axes that it reduces, in order."""
    kept, ordered = ([axis for axis in nest.axes if axis.is_reduced == side] for side in (False, True))
    lines, length = (poly.product(axis.extent for axis in axes) for axes in (kept, ordered))

    def elements(kernel: Threads, group: Expr) -> None:
        line = group * kernel.threads + kernel.thread
        at = _Thread(kernel, nest.arrays, (), line < kernel.number(lines)).along(kept, line)

        def one(step: Expr) -> None:
            place, value = nest.values(at.along(ordered, step))
            kernel.put(target, parts(place)[0].to(INDEX32), value, at.mask)

        kernel.each(ZERO_INDEX, kernel.number(length), 1, one)

    def build(kernel: Threads) -> None:
        kernel.over(parts_of(lines, kernel.threads), partial(elements, kernel))

    _charge_nest(nest, length.example)
    _step(nest.code, "scatter", build, [Access(target, True, None), *_accesses(nest, False, False)], nest.size)


def put(code: Code, array: Array, value: Register) -> None:
    """The array's first element."""

    def build(kernel: Threads) -> None:
        kernel.over(ONE, lambda _: kernel.put(array, ZERO_INDEX, value, kernel.thread.eq(0)))

    code.touch(array, is_written=True)
    _charge(code, offload_of(code).launch_ns, _MEMORY_NS, _STEP_NS / 4, Poly.of(FUEL_A_STEP))
    code.costs.compiling += offload_of(code).compiling_ns
    _step(code, "put", build, [Access(array, True, [])], ONE)


def get(code: Code, array: Array) -> Register:
    """The array's first element."""
    offload, origin = offload_of(code), next(iter(array.origins), None)
    distance = offload.on_host.get(origin) if len(array.origins) == 1 else None

    def on_host() -> State:
        if distance is not None:
            offload.read_on_host.add(origin)
            return parts(_host_element(code, (array.address + distance).expr, array.dtype))
        found = driver.download(code, array.address.expr, constant(array.dtype.itemsize, I64))
        return parts(_host_element(code, found, array.dtype))

    def in_a_team(team: Team) -> State:
        team.prepare_for([Access(array, False, None)])
        return parts(team.fetch(array, ZERO_INDEX, None))

    code.touch(array)
    waits = distance is None
    _charge(code, waits * offload.wait_ns, _MEMORY_NS, _STEP_NS, Poly.of(FUEL_A_STEP * 3 * waits))
    return from_parts(code.twofold(on_host, in_a_team))


def _in_a_warp(kernel: Threads, reducer: Reducer, total: Register, lanes: int) -> Register:
    while (lanes := lanes // 2) >= 1:
        theirs = tuple(kernel.exchange(part, lanes) for part in kernel.owned(total))
        total = reducer.merge(from_parts(kernel.owned(total)), from_parts(theirs))
    return from_parts(kernel.owned(total))


def _together(kernel: Threads, reducer: Reducer, total: Register, lane: Expr, lanes: int, apart: int) -> Register:
    """Merge the totals of some threads, whose numbers are so far apart. The first of them gets the result."""
    thread, warp = kernel.thread, kernel.warp
    if apart == 1 and lanes <= warp * warp:
        total = _in_a_warp(kernel, reducer, total, min(lanes, warp))
        if lanes <= warp:
            return total
        giver, is_taken = (thread / warp, (thread % warp).eq(0)), lane < lanes // warp
        theirs = from_parts(kernel.passed_round(parts(total), giver, (thread / warp + lane, is_taken)))
        return _in_a_warp(kernel, reducer, theirs, lanes // warp)
    while (lanes := lanes // 2) >= 1:
        giver, taker = (thread, (lane >= lanes) & (lane < 2 * lanes)), (thread + lanes * apart, lane < lanes)
        total = reducer.merge(total, from_parts(kernel.passed_round(kernel.owned(total), giver, taker)))
        total = from_parts(kernel.owned(total))
    return from_parts(kernel.owned(total))


def _taken(nest: _Nest, reducer: Reducer, at: _Thread, state: State) -> State:
    assert at.mask is not None
    total = reducer.take(from_parts(state), *nest.values(at))
    return at.kernel.owned(select_number(at.mask, total, from_parts(state)))


def _lanes_for(nest: _Nest, outputs: Poly, length: Poly, threads: int, filling: int) -> int:
    """The threads that share each result."""
    wanted, is_by_rows = length.example // 4, nest.axes[-1].is_reduced
    wanted = wanted if is_by_rows else min(filling // max(outputs.example, 1), wanted)
    if is_by_rows and outputs.example * 32 >= filling:
        wanted = min(wanted, 32)
    return min(1 << max(wanted - 1, 0).bit_length(), threads if is_by_rows else max(threads // 8, 1))


def reduce_along(nest: _Nest, reducer: Reducer, target: Array) -> None:
    code, is_by_rows = nest.code, nest.axes[-1].is_reduced
    kept, summed = ([axis for axis in nest.axes if axis.is_reduced == side] for side in (False, True))
    outputs, length = (poly.product(axis.extent for axis in axes) for axes in (kept, summed))

    def results(kernel: Threads, lanes: int, group: Expr) -> None:
        each, thread = kernel.threads // lanes, kernel.thread
        lane, row = (thread % lanes, thread / lanes) if is_by_rows else (thread / each, thread % each)
        inside = (row := group * each + row) < kernel.number(outputs)
        at, count = _Thread(kernel, nest.arrays, (), None).along(kept, row), kernel.number(length)

        def add(step: Expr, state: State) -> State:
            mask = inside & (lane + step < count)
            return _taken(nest, reducer, at._replace(mask=mask).along(summed, lane + step), state)

        total = from_parts(kernel.loop(ZERO_INDEX, count, lanes, kernel.owned(reducer.start), add))
        total = _together(kernel, reducer, total, lane, lanes, 1 if is_by_rows else each)
        kernel.put(target, at.offset(0), cast(total, reducer.dtype, target.dtype), inside & lane.eq(0))

    def build(kernel: Threads) -> None:
        lanes = _lanes_for(nest, outputs, length, kernel.threads, kernel.filling)
        kernel.over(parts_of(outputs, kernel.threads // lanes), partial(results, kernel, lanes))

    _charge_nest(nest, length.example // _lanes_for(nest, outputs, length, offload_of(code).group, Launch.filling))
    code.require_within(outputs, 0, _MOST)
    _step(code, "reduce", build, _accesses(nest, True, False), nest.size)


def _fold(nest: _Nest, reducer: Reducer, kernel: Threads, first: Expr, groups: Expr) -> Register:
    """The total of one group, which takes its share of the elements in turn with so many others."""
    count, start = kernel.number(parts_of(nest.size, kernel.threads)), kernel.owned(reducer.start)

    def some(group: Expr, state: State) -> State:
        for turn in range(at_once):
            state = _taken(nest, reducer, _in_turn(nest, kernel, group + groups * turn), state)
        return state

    state = kernel.fold(first, count, groups * (at_once := _at_once(nest, kernel)), start, some)
    return _together(kernel, reducer, from_parts(state), kernel.thread, kernel.threads, 1)


def reduce_all(nest: _Nest, reducer: Reducer) -> Register:
    """To one number. Each group has a part, and the host merges those, or else every group of the team does."""
    code, width, threads = nest.code, reducer.dtype.itemsize, offload_of(nest.code).group
    groups, is_launched = poly.smaller(parts_of(nest.size, 8 * threads), Poly.of(PARTIALS)), not (code.dry or code.task)

    def on_host() -> State:
        partials = Array(reducer.dtype, (), (), code.atom(driver.word(code, Word.WORKSPACE)), ZERO)

        def part(group: Expr) -> None:
            total = _fold(nest, reducer, kernel, group, kernel.number(groups))
            kernel.put(partials, group, total, kernel.thread.eq(0))

        def merge(number: Expr, state: State) -> State:
            return parts(reducer.merge(from_parts(state), _host_element(code, found + number * width, reducer.dtype)))

        if is_launched:
            (kernel := Launch(code, "reduce")).over(groups, part)
        found = driver.download(code, partials.address.expr, (poly.larger(groups, ONE) * width).expr)
        return code.builder.loop(constant(0, I64), groups.expr, 1, parts(reducer.start), merge)

    def in_a_team(team: Team) -> State:
        def merge(is_there: Expr, theirs: Register) -> Register:
            total = select_number(is_there, theirs, reducer.start)
            return _together(team, reducer, total, team.thread, team.threads, 1)

        team.prepare_for(_accesses(nest, False, True))
        return team.total(_fold(nest, reducer, team, team.rank, team.groups), reducer.dtype, merge)

    _charge_nest(nest, nest.size.example // (max(groups.example, 1) * threads), waits=True)
    return from_parts(code.twofold(on_host, in_a_team, nest.size))
