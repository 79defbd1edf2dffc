"""Lower a spec's instructions to the loop IR, at whatever indices a template asks for.

An instruction is lowered once for each combination of the indices on which it depends, so unrolled lanes
and later passes share their work. A kernel may write over its own input: at any index every load comes
before every store, and only the last pass stores.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from fuseline.codegen import ir
from fuseline.codegen.ir import Builder, Memory, State, all_of
from fuseline.codegen.templates.reducers import Pass, Reducer, choose
from fuseline.graph.ir.target import PACK
from fuseline.graph.ops.casts import cast, from_memory, memory_type, rounded, to_memory
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import (
    BOOL,
    INDEX32,
    INDEX64,
    Complex,
    Expr,
    Number,
    Type,
    constant,
    from_parts,
    parts,
    register_type,
    select,
    select_number,
)
from fuseline.graph.ops.table import COPY
from fuseline.graph.passes.spec import UNIT, Address, Output, Spec


@dataclass(frozen=True, eq=False)
class Index:
    """Where on an axis a lane stands."""

    value: Expr
    valid: Expr | None = None
    first: Expr | None = None  # the start of the consecutive run that it is, or is a part of
    lane: int | None = None  # its place in that run, if it is a scalar


Point: TypeAlias = Mapping[int, Index]
Visit: TypeAlias = Callable[[State, Sequence[Point]], State]
Walk: TypeAlias = Callable[[State, Visit], State]


class Interface:
    """What a kernel's functions share: the arguments, and the order of the passes."""

    def __init__(self, spec: Spec, contracted: Collection[int] = (), packed: Collection[int] = ()) -> None:
        """`contracted` are sums that use a multiply-add. Along the unrolled axes in `packed`, memory moves in packs."""
        self.spec, self.contracted, self.packed = spec, contracted, packed
        self.index = INDEX64 if spec.wide else INDEX32
        self.buffers = [Memory(memory_type(dtype), number) for number, dtype in enumerate(spec.buffers)]
        self.scalars: list[Type] = []
        self.scalar_values: list[Number] = []
        for dtype in spec.scalars:
            type, first = register_type(dtype), len(self.scalars)
            self.scalars += [type] * (2 if dtype.kind == "c" else 1)
            values = tuple(Expr("scalar", type, detail=number) for number in range(first, len(self.scalars)))
            self.scalar_values.append(from_parts(values))
        self.free_axes = spec.free_axes()
        _, self.passes = passes_of(spec)
        self.along = _along_rows(spec)
        self.across = [output for output in spec.outputs if output not in self.along]
        self._sizes: dict[int, Expr] = {axis: constant(extent, self.index) for axis, extent in spec.unrolled}

    def size(self, number: int) -> Expr:
        return self._sizes.setdefault(number, Expr("size", self.index, detail=number))

    def extra(self, number: int) -> Expr:
        """A size that the template adds to the spec's."""
        return self.size(self.spec.sizes + number)

    def count(self, axes: Sequence[int]) -> Expr:
        total = constant(1, self.index)
        for axis in axes:
            total = self.size(axis) * total
        return total

    def unravel(self, flat: Expr, axes: Sequence[int], valid: Expr | None = None) -> dict[int, Index]:
        point = {}
        for axis in axes[:0:-1]:
            point[axis], flat = Index(flat % self.size(axis), valid), flat / self.size(axis)
        return point | {axis: Index(flat, valid) for axis in axes[:1]}

    def sweep(self, numbers: Sequence[int], widen: bool = False) -> Pass:
        return Pass([Reducer(self.spec, n, self.index, widen, n in self.contracted) for n in numbers])

    def scratch(self, sweep: Pass) -> list[Memory]:
        """A buffer for each part of a pass's state."""
        first = len(self.buffers)
        self.buffers += [Memory(storable(value).type, first + n) for n, value in enumerate(sweep.start)]
        return self.buffers[first:]

    def kernel(self, extras: int, *functions: ir.Function) -> ir.Kernel:
        return ir.Kernel(self.index, self.spec.sizes + extras, self.buffers, self.scalars, functions)


def storable(value: Expr) -> Expr:
    return value.to(memory_type(value.type.dtype)) if value.type.kind == "b" else value


def below(index: Expr, stop: Expr | int) -> Expr:
    """And not negative."""
    unsigned = Type("u", index.type.bits)
    return index.to(unsigned) < (stop.to(unsigned) if isinstance(stop, Expr) else stop)


def wrapped_once(index: Expr, extent: Expr) -> Expr:
    """Round a grid, from at most its length beyond either end."""
    return select(index < 0, index + extent, select(index < extent, index, index - extent))


def held_type(dtype: DType) -> Type:
    """What `storable` makes of each part of an element."""
    return memory_type(dtype) if dtype.kind == "b" else register_type(dtype)


def passes_of(spec: Spec) -> tuple[list[int], list[list[int]]]:
    """How many reductions in a row lead to each instruction, and the reductions of each pass."""
    levels: list[int] = []
    passes: dict[int, list[int]] = {}
    for number, (kind, _, args, detail) in enumerate(spec.instructions):
        level = max((levels[arg] for arg in args), default=0)
        if kind == "reduce" and detail[1] == spec.reduced_axes:
            passes.setdefault(level, []).append(number)
            level += 1
        levels.append(level)
    return levels, [passes[level] for level in sorted(passes)]


def _along_rows(spec: Spec) -> list[Output]:
    return [output for output in spec.outputs if any(a in spec.reduced_axes for a, _ in output.address.strides)]


def stores_in_a_pass_of_its_own(spec: Spec) -> bool:
    """Whether something that needs a row's last reductions is written along the row."""
    levels, passes = passes_of(spec)
    return any(levels[output.args[0]] == len(passes) for output in _along_rows(spec))


class Body:
    """One function under construction."""

    def __init__(self, interface: Interface) -> None:
        self.interface, self.spec, self.builder = interface, interface.spec, Builder()
        self._known: dict[object, tuple[Number, int, object]] = {}  # with the depth and block in which it is defined
        self._reduced: dict[Index | None, dict[int, Number]] = {}  # by the row's index on the last outer axis
        self._constants: dict[tuple[int, int], Index] = {}

    def _recall(self, key: object) -> Number | None:
        value, depth, block = self._known.get(key, (None, 0, None))
        blocks = self.builder.blocks
        return value if depth < len(blocks) and blocks[depth] is block else None

    def _remember(self, key: object, value: Number) -> Number:
        depth = max(part.depth for part in parts(value))
        self._known[key] = value, depth, self.builder.blocks[depth]
        return value

    def values(self, wanted: Sequence[int], points: Sequence[Point]) -> list[list[Number]]:
        """By point. Each instruction is lowered for all points before the next, so they share the fetch of a scalar."""
        needed = set(wanted)
        for number in range(max(needed, default=0), -1, -1):
            if number in needed and self.spec.instructions[number].kind != "reduce":
                needed.update(self.spec.instructions[number].args)
        found = [dict(self._reduced.get(point.get(self.spec.outer - 1), {})) for point in points]
        for number in sorted(needed.difference(*found)):
            kind, _, args, _ = self.spec.instructions[number]
            for point, known in zip(points, found, strict=True):
                key = number, *(point[axis] for axis in self.interface.free_axes[number])
                value = self._recall(key)
                if value is None:
                    operands = [] if kind == "reduce" else [known[arg] for arg in args]
                    value = self._remember(key, self._lower(number, operands, point))
                known[number] = value
        return [[known[number] for number in wanted] for known in found]

    def _lower(self, number: int, args: list[Number], point: Point) -> Number:
        interface = self.interface
        kind, dtype, sources, detail = self.spec.instructions[number]
        loop = tuple(self.spec.instructions[source].dtype for source in sources)
        if kind == "op":
            if detail.loops:
                wanted = all_of([point[axis].valid for axis in interface.free_axes[number]])
                args = [constant(True, BOOL) if wanted is None else wanted, *args]
            result: Number = detail.form(loop)(*args)
            return result if detail.exact and dtype == loop[-1] else rounded(result, dtype)
        if kind == "cast":
            return cast(args[0], loop[0], dtype)
        if kind == "scalar":
            return interface.scalar_values[int(detail)]
        if kind == "position":
            return self._position(detail, point, consecutive=False).to(register_type(dtype))
        if kind == "inside":
            axis, size = detail
            return below(point[axis].value - interface.size(size), interface.size(size + 1))
        if kind == "reduce":
            sweep = interface.sweep([number])
            lanes = max((point[axis].value.lanes for axis in interface.free_axes[number]), default=1)
            state = self.serially(point, detail[1], lanes)(sweep.start, lambda s, at: self.accumulate(sweep, s, at, ()))
            return sweep.reducers[0].finish(state)
        reals = [parts(arg)[0] for arg in args]
        if kind == "choose":
            inside = all_of(reals[2:])
            assert inside is not None
            return select_number(inside, args[0], args[1])
        return self._load(number, point, reals.pop(0) if kind == "gather" else None, reals)

    def _position(self, address: Address, point: Point, consecutive: bool) -> Expr:
        total = self.interface.size(address.offset)
        for axis, stride in address.strides:
            index = point[axis]
            if stride == UNIT:
                total += index.first if consecutive and index.first is not None else index.value
            else:
                total += index.value * self.interface.size(stride)
        return total

    def _place(self, address: Address, point: Point, offset: Expr | None) -> tuple[Expr, Index | None]:
        """The position, and the index along which consecutive elements are moved at once, if there is one."""
        run = next((point[a] for a, stride in address.strides if stride == UNIT and point[a].first is not None), None)
        if run and offset is not None and (offset.lanes > 1 or run.lane is not None):
            run = None
        position = self._position(address, point, run is not None)
        return position if offset is None else position + offset.to(position.type), run

    def _load(self, number: int, point: Point, offset: Expr | None, conditions: list[Expr]) -> Number:
        _, dtype, _, (buffer, address) = self.spec.instructions[number]
        memory, axes = self.interface.buffers[buffer], self.interface.free_axes[number]
        position, run = self._place(address, point, offset)
        mask = all_of([*(point[axis].valid for axis in axes), *conditions])
        if run and run.lane is not None:
            key = number, run.first, *(point[axis] for axis in axes if point[axis] is not run)
            whole = self._recall(key)
            if whole is None:
                whole = self._remember(key, self.builder.load(memory, position, mask, PACK, invariant=True))
            return from_memory(ir.shuffle([run.lane], parts(whole)[0]), dtype)
        lanes = run.value.lanes if run else position.lanes
        if mask is not None and mask.lanes > lanes:
            position, lanes = ir.spread(position, mask.lanes), mask.lanes
        if dtype.kind != "c":
            return from_memory(self.builder.load(memory, position, mask, lanes, invariant=True), dtype)
        if position.lanes > 1:
            return Complex(*(self.builder.load(memory, position * 2 + n, mask, invariant=True) for n in (0, 1)))
        pairs = self.builder.load(memory, position * 2, _doubled(mask), 2 * lanes, invariant=True)
        return Complex(*(ir.shuffle(range(n, 2 * lanes, 2), pairs) for n in (0, 1)))

    def store(self, outputs: Sequence[Output], points: Sequence[Point], only_if: Expr | None = None) -> None:
        self.values([arg for output in outputs for arg in output.args], points)
        values = [self.values(output.args, points) for output in outputs]
        for output, of_output in zip(outputs, values, strict=True):
            dtype, memory = self.spec.buffers[output.buffer], self.interface.buffers[output.buffer]
            packed: list[Expr] = []
            for point, (value, *scatter) in zip(points, of_output, strict=True):
                offset, enabled = (parts(arg)[0] for arg in scatter) if scatter else (None, None)
                position, run = self._place(output.address, point, offset)
                mask = all_of([*(index.valid for index in point.values()), enabled, only_if])
                bits = [to_memory(part, dtype) for part in parts(value)]
                if run and run.lane is not None:
                    packed += bits
                    if run.lane == PACK - 1:
                        self.builder.store(memory, position, ir.pack(packed[-PACK:]), mask)
                    continue
                lanes = max(index.value.lanes for index in point.values())
                bits, position = [ir.spread(b, lanes) for b in bits], position if run else ir.spread(position, lanes)
                if len(bits) == 1:
                    self.builder.store(memory, position, bits[0], mask, output.combine not in (None, COPY))
                elif position.lanes > 1:
                    for n, part in enumerate(bits):
                        self.builder.store(memory, position * 2 + n, part, mask)
                else:
                    picks = [lane + n * lanes for lane in range(lanes) for n in (0, 1)]
                    pairs = ir.shuffle(picks, *bits) if lanes > 1 else ir.pack(bits)
                    self.builder.store(memory, position * 2, pairs, _doubled(mask))

    def store_inside(self, output: Output, points: Sequence[Point]) -> None:
        """A stencil's output, whose further arguments bound its array. The points are all inside or all outside."""
        inside = all_of([parts(condition)[0] for condition in self.values(output.args[1:], points[:1])[0]])
        self.store([output._replace(args=output.args[:1])], points, inside)

    def serially(self, point: Point, axes: Sequence[int], lanes: int = 1) -> Walk:
        """Visit every index of the axes in order, inside this thread."""
        extents = dict(self.spec.unrolled)
        if all(axis in extents for axis in axes):
            ranges = [[self._constant(axis, n) for n in range(extents[axis])] for axis in axes]
            points = [{**point, **dict(zip(axes, at, strict=True))} for at in itertools.product(*ranges)]
            return lambda state, visit: visit(state, points)

        def walk(state: State, visit: Visit) -> State:
            def iteration(counter: Expr, state: State) -> State:
                return self.serially({**point, axes[0]: Index(counter)}, axes[1:], lanes)(state, visit)

            stop = self.interface.size(axes[0])
            return self.builder.loop(stop.like(0), stop, 1, state, iteration, lanes)

        return walk

    def _constant(self, axis: int, value: int) -> Index:
        """Each axis has its own, since a pack's axis is told from the others by its index."""
        if (axis, value) not in self._constants:
            index, lane = Index(constant(value, self.interface.index)), value % PACK
            if axis in self.interface.packed:
                index = Index(index.value, None, (self._constant(axis, value - lane) if lane else index).value, lane)
            self._constants[axis, value] = index
        return self._constants[axis, value]

    def accumulate(
        self, sweep: Pass, state: State, points: Sequence[Point], axes: Sequence[int], rows: int = 1
    ) -> State:
        """Add the points to the state, except where their index on one of `axes` is out of range.

        Several rows have their states end to end, and their points too.
        """
        operands = self.values([arg for reducer in sweep.reducers for arg in reducer.args], points)
        states = shares(state, rows)
        for place, (point, numbers) in enumerate(zip(points, operands, strict=True)):
            row, valid = place * rows // len(points), all_of([point[axis].valid for axis in axes])
            states[row] = choose(valid, sweep.add(states[row], numbers), states[row])
        return tuple(value for own in states for value in own)

    def reduce(self, sweep: Pass, walk: Walk, state: State, storing: bool, rows: Sequence[Point] = ({},)) -> State:
        """One pass along the reduced axes, which may also store the outputs that lie along them."""

        def visit(state: State, places: Sequence[Point]) -> State:
            points = [{**place, **row} for row in rows for place in places]
            state = self.accumulate(sweep, state, points, self.spec.reduced_axes, len(rows))
            if any(index.lane is not None for index in rows[0].values()):  # A pack's lanes are stored together.
                points = [{**place, **row} for place in places for row in rows]
            self.store(self.interface.along if storing else (), points)
            return state

        return walk(state, visit)

    def resolve(self, sweep: Pass, state: State, row: Point) -> None:
        results = self._reduced.setdefault(row[self.spec.outer - 1], {})
        for reducer, own in zip(sweep.reducers, sweep.split(state), strict=True):
            results[reducer.number] = reducer.finish(own)

    def rows(
        self,
        rows: Sequence[Point],
        walk: Callable[[Pass], Walk],
        gather: Callable[[Pass, State], State] | None = None,
        leader: Expr | None = None,
        widen: bool = False,
    ) -> None:
        """All passes over some rows, which differ on the last outer axis, and their stores.

        Each pass has one walk for them all, so what they have in common is loaded and computed once.
        `gather` combines the lanes or threads that shared the walk.
        """
        interface = self.interface
        self._reduced = {}
        # Before any thread can be done, since the leader may store over what these read.
        for number, instruction in enumerate(self.spec.instructions):
            if instruction.kind == "load" and all(axis in rows[0] for axis in interface.free_axes[number]):
                self.values([number], rows)
        passes = list(interface.passes)
        if stores_in_a_pass_of_its_own(self.spec):
            passes.append([])
        for numbers in passes:
            sweep = interface.sweep(numbers, widen)
            states = self.reduce(sweep, walk(sweep), sweep.start * len(rows), numbers is passes[-1], rows)
            for row, state in zip(rows, shares(states, len(rows)), strict=True):
                self.resolve(sweep, gather(sweep, state) if gather and numbers else state, row)
        self.store(interface.across, rows, leader)


def shares(state: State, count: int) -> list[State]:
    each = len(state) // count
    return [state[n * each : (n + 1) * each] for n in range(count)]


def _doubled(mask: Expr | None) -> Expr | None:
    """A mask for complex elements, as one for their parts."""
    if mask is None or mask.lanes == 1:
        return mask
    return ir.shuffle([lane // 2 for lane in range(2 * mask.lanes)], mask)


def scratch_buffers(spec: Spec) -> int:
    """How many buffers of partial results follow the spec's own, in a kernel that has any."""
    (numbers,) = passes_of(spec)[1]
    return sum(len(Reducer(spec, number, INDEX64).start) for number in numbers)
