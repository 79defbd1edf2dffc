"""Loop nests over arrays whose extents are known at run time, with explicit vectors and, if large, with threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from fuseline.backends.cpu import thread_pool
from fuseline.codegen import ir, regions
from fuseline.codegen.ir import State, ramp, shuffle, spread
from fuseline.codegen.regions import STATE, memory_at
from fuseline.graph.ops.casts import cast, from_memory, memory_type, to_memory
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import I64, Expr, constant, from_parts, parts, register_type, select, select_number
from fuseline.graph.ops.scalar import Number as Register
from fuseline.loops.forms import launches
from fuseline.loops.forms.launches import Axis, Reducer
from fuseline.loops.model import poly
from fuseline.loops.model.code import Code, Given
from fuseline.loops.model.poly import LONGEST, ONE, ZERO, Poly
from fuseline.loops.model.values import Array, Map, Unsupported

_UNROLLED = 4  # A fixed extent up to this takes no vectors.
_COSTLY = 12  # From this cost of an element, vectors pay even where they must be gathered.
_SHARED_FROM, _TASK = 6000, 3000  # nanoseconds of work; a hand-off takes one or two thousand
MOST_TASKS, _MOST_GAINED = 64, 4  # The second is how much faster any number of threads is taken to be.
_IN_ORDER = 64  # places of a scatter that one of a GPU's threads may take
_RUN = 32  # elements of a mask that are tested together
_BAND, _BANDED_FROM = 8, 1 << 16  # rows that a sum down columns reads side by side, and the elements from which it does
_APART, _CACHED = 8, 2000  # More elements than the second, at this stride, each miss the cache.
_COMPILING_NS = 400_000  # for each axis, array and operation of a nest


def _twice(mask: Expr) -> Expr:
    return shuffle([n // 2 for n in range(2 * mask.lanes)], mask)


def _reversed(value: Expr) -> Expr:
    return shuffle(range(value.lanes)[::-1], value)


def load(code: Code, array: Array, index: Expr, lanes: int = 1, mask: Expr | None = None) -> Register:
    """Consecutive elements, or with a vector of indices those."""
    code.touch(array)
    memory, builder = memory_at(array.address.expr, memory_type(array.dtype)), code.builder
    if array.dtype.kind != "c":
        return from_memory(builder.load(memory, index, mask, lanes), array.dtype)
    if lanes == 1 or index.lanes > 1:
        return from_parts(tuple(builder.load(memory, index * 2 + part, mask, lanes) for part in (0, 1)))
    both = builder.load(memory, index * 2, None if mask is None else _twice(mask), 2 * lanes)
    return from_parts(tuple(shuffle(range(part, 2 * lanes, 2), both) for part in (0, 1)))


def _interleaved(value: Register, lanes: int) -> Expr:
    return shuffle([n // 2 + n % 2 * lanes for n in range(2 * lanes)], *(spread(part, lanes) for part in parts(value)))


def store(code: Code, array: Array, index: Expr, value: Register, lanes: int = 1, mask: Expr | None = None) -> None:
    code.touch(array, is_written=True)
    memory, words = memory_at(array.address.expr, memory_type(array.dtype)), parts(value)
    if len(words) == 1:
        code.add(ir.Store(memory, index, spread(to_memory(words[0], array.dtype), lanes), mask))
    elif lanes == 1 or index.lanes > 1:
        code.add(*(ir.Store(memory, index * 2 + part, spread(words[part], lanes), mask) for part in (0, 1)))
    else:
        code.add(ir.Store(memory, index * 2, _interleaved(value, lanes), None if mask is None else _twice(mask)))


def get(code: Code, array: Array) -> Register:
    """Its first element."""
    return launches.get(code, array) if code.offload else load(code, array, constant(0, I64))


def put(code: Code, array: Array, value: Register) -> None:
    launches.put(code, array, value) if code.offload else store(code, array, constant(0, I64), value)


@dataclass
class Lanes:
    """Where a nest is: the offset of each of its arrays, and its strides from one lane to the next."""

    code: Code
    arrays: Sequence[Array]
    offsets: Sequence[Poly]
    strides: Sequence[Poly]
    count: int = 1
    mask: Expr | None = None

    def moved(self, axis: Axis, place: Poly) -> Lanes:
        offsets = [offset + place * stride for offset, stride in zip(self.offsets, axis.strides, strict=True)]
        return Lanes(self.code, self.arrays, offsets, self.strides, self.count, self.mask)

    def _spread(self, number: int) -> Expr:
        return self.offsets[number].expr + ramp(I64, self.count) * self.strides[number].expr

    def read(self, number: int) -> Register:
        array, offset, stride, count = self.arrays[number], self.offsets[number], self.strides[number], self.count
        if array.owner is None:
            return array.address.expr + (offset.expr if count == 1 or stride == 0 else self._spread(number))
        if count == 1 or stride == 0:
            return load(self.code, array, offset.expr)
        if stride == -1:
            backward = load(
                self.code, array, (offset - count + 1).expr, count, None if self.mask is None else _reversed(self.mask)
            )
            return from_parts(tuple(map(_reversed, parts(backward))))
        return load(self.code, array, offset.expr if stride == 1 else self._spread(number), count, self.mask)

    def write(self, number: int, value: Register, only: Expr | None = None) -> None:
        index = self.offsets[number].expr if self.count == 1 or self.strides[number] == 1 else self._spread(number)
        mask = ir.all_of([self.mask, None if only is None else spread(only, self.count)])
        store(self.code, self.arrays[number], index, value, self.count, mask)

    def gather(self, array: Array, index: Expr) -> Register:
        return load(self.code, array, index, index.lanes, self.mask if index.lanes > 1 else None)


def _counter(code: Code, value: Expr) -> Poly:
    return code.atom(value, 0, (0, LONGEST))


def _pool_address(threads: int, number: int, session: object) -> int:
    return thread_pool.entry(threads)[number]


def run_tasks(code: Code, task: Expr, tasks: Poly, body: list[ir.Statement]) -> None:
    run, slots = (code.given(("pool", n), Given(partial(_pool_address, code.threads, n))) for n in (0, 1))
    code.add(regions.Parallel(task, tasks.expr, poly.smaller(tasks, Poly.of(code.threads)).expr, (run, slots), body))


class Nest:
    """The arrays have one shape. Those that are written to come first, and the leaves of the maps follow.

    With `in_order`, elements are visited in C order. Otherwise the axis that is dense in most arrays is innermost.
    """

    def __init__(
        self,
        code: Code,
        written: Sequence[Array],
        maps: Sequence[Map],
        reduced: Sequence[int] = (),
        in_order: bool = False,
    ) -> None:
        self.code, self.arrays, self._maps = code, list(written), maps
        self._numbers: dict[object, int] = {}
        for leaf in (leaf for each in maps for leaf in each.leaves):
            if self._numbers.setdefault(leaf.key, len(self.arrays)) == len(self.arrays):
                self.arrays.append(leaf)
        self.gathered = [array for each in maps for array in each.gathered]
        for number, array in enumerate([*self.arrays, *self.gathered]):
            code.touch(array, is_written=number < len(written))
        shape, self.cost = maps[0].shape, sum(each.cost for each in maps)
        self._reduces = bool(reduced)
        self.size, self._writes, self._in_order = poly.product(shape), len(written), in_order
        self.axes = self._arranged(
            [
                Axis(extent, tuple(x.strides[n] for x in self.arrays), n in reduced)
                for n, extent in enumerate(shape)
                if extent != 1
            ]
        )
        code.costs.largest = max(code.costs.largest, self.size.example)
        code.costs.irregular |= bool(self.size.born)
        if code.offload is None:
            self._plan_for_the_cpu()
        elif in_order:
            raise Unsupported("work that takes its elements in order")

    def _plan_for_the_cpu(self) -> None:
        code, self.lanes = self.code, self._lanes()
        strided = sum(stride.constant not in (0, 1, -1) for stride in self.axes[-1].strides)
        far = sum(abs(stride.example) >= _APART for stride in self.axes[-1].strides) * (self.size.example > _CACHED)
        self.picoseconds = (
            100 * len(self.arrays) + 250 * strided + 1000 * far + (40 if self.lanes > 1 else 300) * self.cost
        )
        code.charge(self.size.example * far * 2)
        threads = min(0.75 * code.threads, _MOST_GAINED) if self.is_large() else 1
        code.charge(0, 10 + self.size.example * self.picoseconds / 1000 / threads + _TASK * (threads > 2))
        code.costs.compiling += _COMPILING_NS * (4 + 2 * len(self.axes) + len(self.arrays) + self.cost)
        if not code.dry and self.size.constant is None:
            code.spend(self.size)

    def _arranged(self, axes: list[Axis]) -> list[Axis]:
        if not self._in_order and len(axes) > 1:
            axes.sort(key=lambda axis: [-abs(stride.example) for stride in axis.strides if stride != 0] or [0])
            axes.append(axes.pop(max(range(len(axes)), key=lambda number: (self._density(axes[number]), number))))
        merged: list[Axis] = []
        for axis in axes:
            outer = merged[-1] if merged else None
            if (
                outer
                and outer.is_reduced == axis.is_reduced
                and outer.strides == tuple(x * axis.extent for x in axis.strides)
            ):
                merged[-1] = axis._replace(extent=outer.extent * axis.extent)
            else:
                merged.append(axis)
        return merged or [Axis(ONE, (ZERO,) * len(self.arrays), False)]

    def _density(self, axis: Axis) -> int:
        in_memory = [stride for stride, array in zip(axis.strides, self.arrays, strict=True) if array.owner is not None]
        return sum(
            2 * (stride.constant in (1, -1)) + (number < self._writes and stride == 1)
            for number, stride in enumerate(in_memory)
        )

    def _lanes(self) -> int:
        extent, strides, is_reduced = self.axes[-1]
        pairs = zip(strides, self.arrays, strict=True)
        is_dense = all(stride.constant in (0, 1, -1) or array.owner is None for stride, array in pairs)
        is_dense = is_dense and (is_reduced or all(stride == 1 for stride in strides[: self._writes]))
        if extent.high <= _UNROLLED or not (is_dense or self.cost >= _COSTLY):
            return 1
        widths = [register_type(each.dtype).bits for each in (*self.arrays, *self._maps)]
        return max(self.code.lanes * 32 // max(*widths, 32), 1)

    def values(self, lanes: Lanes, maps: Sequence[Map] = ()) -> list[Register]:
        """An element of each map, or of these."""
        wanted = [[self._numbers[leaf.key] for leaf in each.leaves] for each in maps or self._maps]
        read = {number: lanes.read(number) for number in dict.fromkeys(number for own in wanted for number in own)}
        return [each.form(lanes, [read[n] for n in own]) for each, own in zip(maps or self._maps, wanted, strict=True)]

    def start(self) -> Lanes:
        return Lanes(self.code, self.arrays, [ZERO] * len(self.arrays), self.axes[-1].strides)

    def loops(
        self,
        axes: Sequence[Axis],
        at: Lanes,
        state: State,
        body: Callable[[Lanes, State], State],
        span: tuple[Expr, Expr] | None = None,
    ) -> State:
        """`span` is the part of the first of the axes to visit."""
        if not axes:
            return body(at, state)
        axis, count = axes[0], self.lanes if axes[0] is self.axes[-1] else 1
        start, stop = span or (constant(0, I64), axis.extent.expr)

        def step(masked: bool, place: Expr, carried: State) -> State:
            inner = at.moved(axis, _counter(self.code, place))
            if count > 1:
                inner.count, inner.mask = count, ramp(I64, count) < stop - place if masked else None
            return self.loops(axes[1:], inner, carried, body)

        if count > 1 and not self.code.has_masks:  # Only the last step has a mask, or if it can, no vectors.
            whole = stop - (stop - start) % count
            state, start = self.code.builder.loop(start, whole, count, state, partial(step, False)), whole
            count = count if self.cost >= _COSTLY or self._reduces else 1
        return self.code.builder.loop(start, stop, count, state, partial(step, True))

    def is_large(self) -> bool:
        return (
            self.code.threads > 1 and not self.code.task and self.size.example * self.picoseconds >= 1000 * _SHARED_FROM
        )

    def shared(self, axis: Axis, part: Callable[[Expr, tuple[Expr, Expr]], object], most: int = MOST_TASKS) -> Poly:
        """Split the axis into tasks, whose number depends on the size alone, and return that."""
        code, unit = self.code, 64 if axis is self.axes[-1] else 1
        wanted = poly.quotient(self.size, Poly.of(max(_TASK * 1000 // self.picoseconds, 1)))
        wanted = poly.smaller(poly.larger(wanted, ONE), Poly.of(most))
        chunk = poly.larger(poly.quotient(axis.extent + wanted * unit - 1, wanted * unit), ONE) * unit
        tasks, task = poly.quotient(axis.extent + chunk - 1, chunk), Expr("variable", I64)
        with code.block() as body:
            first = _counter(code, task) * chunk
            part(task, (first.expr, poly.smaller(first + chunk, axis.extent).expr))
        run_tasks(code, task, tasks, body)
        return tasks

    def each(self, axes: Sequence[Axis], body: Callable[[Lanes], None], may_share: bool = True) -> None:
        def step(lanes: Lanes, state: State) -> State:
            body(lanes)
            return state

        if may_share and axes and self.is_large():
            self.shared(axes[0], lambda _, span: self.loops(axes, self.start(), (), step, span))
        else:
            self.loops(axes, self.start(), (), step)


def write(code: Code, target: Array, source: Map, only: Map | None = None) -> None:
    """No element that the source reads is one that the target has elsewhere."""
    nest = Nest(code, [target], [source] if only is None else [source, only])
    if code.offload:
        return launches.write(nest)

    def body(lanes: Lanes) -> None:
        if only is None:
            return lanes.write(0, nest.values(lanes)[0])
        wanted = spread(parts(nest.values(lanes, [only])[0])[0], lanes.count)
        count = wanted.to(I64) if lanes.count == 1 else regions.lanes_set(wanted)
        with code.when(count > 0):  # Most masks have long runs.
            (value,) = nest.values(lanes, [source])
            if code.has_masks or lanes.mask is not None or lanes.count == 1:
                return lanes.write(0, value, wanted if lanes.count > 1 else None)
            code.add(ir.Compute(parts(value)))
            with code.when(count.eq(lanes.count)):
                lanes.write(0, value)
            with code.when(count < lanes.count):
                lanes.write(0, value, wanted)
        return None

    if not code.dry:
        nest.each(nest.axes, body)
    return None


def scatter(code: Code, target: Array, places: Map, source: Map, picked: Sequence[int]) -> None:
    """In order, so that the last write to an element stays. Places repeat only along the picked axes."""
    if code.offload:
        picked = picked if source.leaves else ()  # It is one number, so any write will do.
        if (length := poly.product(places.shape[axis] for axis in picked)).example > _IN_ORDER or len(picked) > 1:
            raise Unsupported("a scatter of many elements")
        code.require_within(length, 0, 64 * _IN_ORDER)
        code.touch(target, is_written=True)
        return launches.scatter(Nest(code, [], [places, source], picked), target)
    nest = Nest(code, [], [places, source], in_order=True)
    code.touch(target, is_written=True)
    nest.lanes = 1

    def body(lanes: Lanes) -> None:
        place, value = nest.values(lanes)
        store(code, target, parts(place)[0], value)

    if not code.dry:
        nest.each(nest.axes, body, may_share=False)
    return None


def compress(code: Code, target: Array, source: Map, mask: Map) -> None:
    """The target is dense, and has room for exactly the elements that the mask picks."""
    nest = Nest(code, [], [source, mask], in_order=True)
    if nest.lanes > 1 and nest.cost < _COSTLY and not code.has_masks:  # Most masks have long runs.
        nest.lanes = _RUN

    def one(lanes: Lanes, state: State) -> State:
        """With no branch: an element that is not wanted is written to a spare word."""
        value, wanted = nest.values(lanes)
        bit, at = parts(wanted)[0], target.address.expr + state[0] * target.dtype.itemsize
        element = replace(target, address=code.atom(select(bit, at, code.address_of(code.slot("spare", 2)))))
        store(code, element, constant(0, I64), value)
        return (state[0] + bit.to(I64),)

    def some(lanes: Lanes, place: Expr, wanted: Expr) -> None:
        memory = memory_at(target.address.expr, memory_type(target.dtype))
        if not code.has_masks:
            single, zero = replace(lanes, count=1, mask=None), constant(0, I64)
            length = zero + lanes.count if lanes.mask is None else regions.lanes_set(lanes.mask)
            code.builder.loop(
                zero, length, 1, (place,), lambda n, state: one(single.moved(nest.axes[-1], _counter(code, n)), state)
            )
        elif len(words := parts(value := nest.values(lanes, [source])[0])) == 1:
            code.add(regions.Compress(memory, place, to_memory(spread(words[0], lanes.count), target.dtype), wanted))
        else:
            code.add(regions.Compress(memory, place * 2, _interleaved(value, lanes.count), _twice(wanted)))

    def body(lanes: Lanes, state: State) -> State:
        if lanes.count == 1:
            return one(lanes, state)
        wanted = spread(parts(nest.values(lanes, [mask])[0])[0], lanes.count)
        count = regions.lanes_set(wanted := wanted if lanes.mask is None else wanted & lanes.mask)
        with code.when(count.eq(lanes.count)):
            store(code, target, state[0], nest.values(lanes, [source])[0], lanes.count)
        with code.when((count > 0) & (count < lanes.count)):
            some(lanes, state[0], wanted)
        return (state[0] + count,)

    if not code.dry:
        nest.loops(nest.axes, nest.start(), (constant(0, I64),), body)


def _across_lanes(reducer: Reducer, state: State) -> Register:
    while (lanes := state[0].lanes) > 1:
        halves = (tuple(shuffle(range(first, first + lanes // 2), part) for part in state) for first in (0, lanes // 2))
        state = parts(reducer.merge(*map(from_parts, halves)))
    return from_parts(state)


def reduce(
    code: Code,
    reducer_for: Callable[[bool], Reducer],
    sources: Sequence[Map],
    axes: Sequence[int],
    target: Array | None,
) -> tuple[Register, DType]:
    """Into the target, which has stride 0 on those axes, or else to one number.

    `reducer_for` is told whether each lane has a result of its own, and so takes its elements in order.
    """
    nest = Nest(code, [] if target is None else [target], sources, axes)
    if code.offload and target is None:
        return launches.reduce_all(nest, reducer := reducer_for(False)), reducer.dtype
    if code.offload and target is not None:
        launches.reduce_along(nest, reducer := reducer_for(False), target)
        return reducer.start, reducer.dtype
    inner, kept = nest.axes[-1], [axis for axis in nest.axes if not axis.is_reduced]
    reducer, summed = reducer_for(not inner.is_reduced), [axis for axis in nest.axes if axis.is_reduced]
    if code.dry:
        return from_parts(tuple(Expr("variable", part.type) for part in parts(reducer.start))), reducer.dtype
    if nest.lanes > 1 and inner.extent.example >= 64:  # More sums hide the latency of each.
        nest.lanes *= 2 if inner.extent.example < 512 or nest.cost > _COSTLY else 4

    def add(lanes: Lanes, state: State) -> State:
        total = reducer.take(from_parts(state), *nest.values(lanes))
        return parts(
            total if lanes.mask is None or not inner.is_reduced else select_number(lanes.mask, total, from_parts(state))
        )

    def total(at: Lanes, span: tuple[Expr, Expr] | None = None) -> Register:
        state = nest.loops(summed, at, tuple(spread(part, nest.lanes) for part in parts(reducer.start)), add, span)
        return _across_lanes(reducer, state) if inner.is_reduced else from_parts(state)

    def in_bands(span: tuple[Expr, Expr] | None) -> None:
        """The totals wait in the target, so that memory is read along a few rows and not down all of them."""
        zero, (rows,) = constant(0, I64), summed

        def band(first: Expr) -> None:
            some = first, select(first + _BAND < rows.extent.expr, first + _BAND, rows.extent.expr)

            def columns(lanes: Lanes, state: State) -> State:
                start = parts(select_number(first > 0, lanes.read(0), reducer.start))
                lanes.write(
                    0, from_parts(nest.loops(summed, lanes, tuple(spread(x, lanes.count) for x in start), add, some))
                )
                return state

            nest.loops(kept, nest.start(), (), columns, span)

        code.builder.each(zero, select(rows.extent.expr > 0, rows.extent.expr, zero + 1), _BAND, band)

    is_long = not inner.is_reduced and len(nest.axes) == 2 and len(summed) == 1 and inner.extent.example >= 16 * _BAND
    if target is not None and is_long and nest.size.example >= _BANDED_FROM and target.dtype == reducer.dtype:
        if nest.is_large():
            nest.shared(inner, lambda _, span: in_bands(span), code.threads)
        else:
            in_bands(None)
        return reducer.start, reducer.dtype
    if target is not None:
        nest.each(kept, lambda lanes: lanes.write(0, cast(total(lanes), reducer.dtype, target.dtype)))
        return reducer.start, reducer.dtype
    if not summed or not nest.is_large():
        return from_parts(tuple(map(code.settled, parts(total(nest.start()))))), reducer.dtype
    partials = Array(reducer.dtype, (), (), code.atom(STATE + 8 * code.slot("partials", 2 * MOST_TASKS)), ZERO)
    tasks = nest.shared(summed[0], lambda task, span: store(code, partials, task, total(nest.start(), span)))

    def merge(task: Expr, state: State) -> State:
        return parts(reducer.merge(from_parts(state), load(code, partials, task)))

    return from_parts(code.builder.loop(constant(0, I64), tasks.expr, 1, parts(reducer.start), merge)), reducer.dtype


def locate(code: Code, source: Map, is_better: Callable[[Expr, Expr], Expr]) -> Expr:
    """The position of the first best element, in C order. There is at least one."""
    nest = Nest(code, [], [source], in_order=True)
    nest.lanes = 1

    def step(lanes: Lanes, state: State) -> State:
        (best, found, place), value = state, parts(nest.values(lanes)[0])[0]
        wins = place.eq(0) | (best.eq(best) & (is_better(value, best) | value.ne(value)))
        return *parts(select_number(wins, value, best)), *parts(select_number(wins, place, found)), place + 1

    start = constant(0, register_type(source.dtype)), constant(0, I64), constant(0, I64)
    return Expr("variable", I64) if code.dry else nest.loops(nest.axes, nest.start(), start, step)[1]
