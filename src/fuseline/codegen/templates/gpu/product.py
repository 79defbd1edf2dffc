"""The matrix product for devices with no BLAS: a group computes one tile, a thread a few elements of it.

Each factor's tile lies in shared memory as it does in the array, so every move is of four consecutive
elements, and the next tile is on its way while this one is used. With too few tiles to fill the device the
inner axis is split too, and a second function adds the parts in a fixed order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.ir import Builder, Memory, State
from fuseline.codegen.templates.arrangement import Arrangement, ceil_div, cut
from fuseline.graph.ir.target import PACK, Target
from fuseline.graph.ir.view import View, matrix_layout
from fuseline.graph.ops.casts import from_memory, memory_type, to_memory
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import INDEX32, INDEX64, Expr, constant, fma, parts, register_type, select
from fuseline.graph.passes import spec
from fuseline.graph.plan import Product

_LEAST_CHUNK = 64  # of the inner axis, for one group
_LONGEST_CHUNK = 1 << 14  # so that float32 keeps its digits
_MOST_PARTIALS = 1 << 24


class Factor(NamedTuple):
    along_inner: bool  # memory is consecutive along the inner axis, and not along the factor's own
    packed: bool  # its runs are aligned and whole


class Schedule(NamedTuple):
    dtype: DType
    left: Factor
    right: Factor
    bias: bool
    relu: bool
    side: int  # a group has side * side threads
    each: int  # a thread has each * each results
    depth: int  # of the inner axis, in one iteration
    split: bool
    wide: bool


def factor_of(view: View, left: bool) -> tuple[Factor, tuple[int, ...]]:
    """With its offset, its batch stride and its leading dimension."""
    layout = matrix_layout(view)
    assert layout is not None
    transposed, leading = layout
    sizes = view.offset, view.strides[0], leading
    packed = view.dtype.kind != "c" and not any(size % PACK for size in (*sizes, view.shape[2 - transposed]))
    return Factor(left != transposed, packed), sizes


def _tile_length(schedule: Schedule, factor: Factor) -> int:
    """Rows along the inner axis are padded, so that the threads that read them use different banks."""
    return schedule.side * schedule.each * (schedule.depth + PACK * factor.along_inner)


def arrange(product: Product, target: Target) -> Arrangement:
    (batch, rows, inner), columns, dtype = product.left.shape, product.right.shape[2], product.left.dtype
    (left, left_sizes), (right, right_sizes) = factor_of(product.left, True), factor_of(product.right, False)
    side, width = 16 if target.group >= 256 else 8 if target.group >= 64 else 4, max(dtype.itemsize, 4)
    results, enough = batch * rows * columns, target.units  # a group for each

    def tiles(each: int) -> int:
        return batch * ceil_div(rows, side * each) * ceil_div(columns, side * each)

    each = 8 if width == 4 and min(rows, columns) > side * 4 and tiles(8) >= enough else 4
    depth = 16 if 2 * side * each * (16 + PACK) * width <= target.shared_bytes else 8 if width <= 8 else 4
    chunks = max(min(2 * enough // tiles(each), inner // _LEAST_CHUNK), ceil_div(inner, _LONGEST_CHUNK))
    chunk, chunks = cut(inner, min(chunks, _MOST_PARTIALS // results), depth)
    reach = max(product.left.span()[1], product.right.span()[1], results * chunks, inner + chunk)
    wide = reach * (2 if dtype.kind == "c" else 1) > spec.NARROW
    schedule = Schedule(dtype, left, right, product.bias, product.relu, side, each, depth, chunks > 1, wide)
    groups = (tiles(each) * chunks, ceil_div(results, side * side))[: 1 + schedule.split]
    sizes = (batch, rows, columns, inner, chunk, chunks, *left_sizes, *right_sizes)
    return Arrangement(schedule, groups, sizes, (results * chunks * width,) * schedule.split)


class _Product:
    """What the two functions share."""

    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.index = schedule, INDEX64 if schedule.wide else INDEX32
        self.type, self.planes = register_type(schedule.dtype), 2 if schedule.dtype.kind == "c" else 1
        self.sizes = [Expr("size", self.index, detail=number) for number in range(12)]
        self.batch, self.rows, self.columns, self.inner, self.chunk, self.chunks = self.sizes[:6]
        self.buffers = [Memory(memory_type(schedule.dtype), number) for number in range(3 + schedule.bias)]
        self.result = self.buffers[-1]
        self.buffers += [Memory(self.type, len(self.buffers))] * schedule.split
        self.thread, self.group = Expr("thread", self.index), Expr("group", self.index)

    def deliver(self, builder: Builder, values: Sequence[Expr], place: Expr, bias: Expr | None, mask: Expr) -> None:
        """Apply the epilogue to one element, and store it."""
        for plane, value in enumerate(values):
            value = value if bias is None else value + bias
            value = select(value <= 0, 0, value) if self.schedule.relu else value
            builder.store(self.result, place * self.planes + plane, to_memory(value, self.schedule.dtype), mask)

    def bias(self, builder: Builder, column: Expr) -> Expr | None:
        if not self.schedule.bias:
            return None
        return parts(from_memory(builder.load(self.buffers[2], column, column < self.columns), self.schedule.dtype))[0]

    def finish(self) -> ir.Function:
        builder, threads, total = Builder(), self.schedule.side**2, self.batch * self.rows * self.columns
        place = self.group * threads + self.thread
        valid, zero = place < total, constant(0, self.type)

        def iteration(chunk: Expr, state: State) -> State:
            first = (chunk * total + place) * self.planes
            return tuple(sum + builder.load(self.buffers[-1], first + n, valid) for n, sum in enumerate(state))

        sums = builder.loop(place.like(0), self.chunks, 1, (zero,) * self.planes, iteration)
        self.deliver(builder, sums, place, self.bias(builder, place % self.columns), valid)
        return builder.function("finish", threads)


class _Tile:
    """One factor's way from the array, through shared memory, to a thread's registers."""

    def __init__(self, product: _Product, builder: Builder, which: int, batch: Expr, first: Expr, member: Expr) -> None:
        self.product, self.builder, self.first, self.member = product, builder, first, member
        self.schedule = schedule = product.schedule
        self.factor, self.extent = (schedule.left, schedule.right)[which], (product.rows, product.columns)[which]
        offset, batch_stride, self.leading = product.sizes[6 + 3 * which : 9 + 3 * which]
        self.memory, self.offset = product.buffers[which], offset + batch * batch_stride
        length, self.span = _tile_length(schedule, self.factor), schedule.side * schedule.each
        self.shared = [builder.shared_array(product.type, length) for _ in range(product.planes)]
        self.pitch = schedule.depth + PACK if self.factor.along_inner else self.span
        # The runs of PACK elements that this thread moves: each one's line, its start in that, and whether it exists.
        runs, threads = self.span * schedule.depth // PACK, schedule.side**2
        per_line = (schedule.depth if self.factor.along_inner else self.span) // PACK
        exists = product.thread < runs if runs < threads else None
        line, start = product.thread / per_line, product.thread % per_line * PACK
        self.runs = [(line + unit * (threads // per_line), start, exists) for unit in range(ceil_div(runs, threads))]

    def places(self) -> list[Expr]:
        """The rows or columns of this thread's results."""
        side, each = self.schedule.side, self.schedule.each
        if self.factor.along_inner:
            return [self.first + self.member + n * side for n in range(each)]
        return [self.first + self.member * PACK + (n // PACK * side * PACK + n % PACK) for n in range(each)]

    def fetch(self, inner: Expr, stop: Expr) -> list[Expr]:
        """This thread's share of the tile that starts at `inner`. What lies outside the factor is 0."""
        planes, values = self.product.planes, list[Expr]()
        for line, start, exists in self.runs:
            outer, along = (self.first + line, inner + start)
            limits = self.extent, stop
            if not self.factor.along_inner:
                outer, along, limits = inner + line, self.first + start, limits[::-1]
            place, inside = self.offset + outer * self.leading + along, ir.all_of([exists, outer < limits[0]])
            assert inside is not None
            if self.factor.packed:
                run = self.builder.load(self.memory, place, inside & (along < limits[1]), PACK)
                values += [ir.shuffle([lane], run) for lane in range(PACK)]
                continue
            masks = [inside & (along + lane < limits[1]) for lane in range(PACK)]
            for plane, (lane, mask) in itertools.product(range(planes), enumerate(masks)):
                values.append(self.builder.load(self.memory, (place + lane) * planes + plane, mask))
        return values

    def stage(self, values: Sequence[Expr]) -> None:
        wide = [from_memory(value, self.schedule.dtype) for value in values]
        for number, ((line, start, exists), shared) in enumerate(itertools.product(self.runs, self.shared)):
            self.builder.store(shared, line * self.pitch + start, ir.pack(wide[number * PACK :][:PACK]), exists)

    def read(self, inner: int) -> list[list[list[Expr]]]:
        """PACK steps of the inner axis: by step, by result, by plane."""
        side, each = self.schedule.side, self.schedule.each

        def runs(place: Expr) -> list[Expr]:
            return [self.builder.load(shared, place, None, PACK) for shared in self.shared]

        if self.factor.along_inner:
            lines = [runs(self.member * self.pitch + (n * side * self.pitch + inner)) for n in range(each)]
            return [[[ir.shuffle([step], run) for run in line] for line in lines] for step in range(PACK)]
        steps = [
            [runs(self.member * PACK + ((inner + step) * self.pitch + n * side)) for n in range(0, each, PACK)]
            for step in range(PACK)
        ]
        return [[[ir.shuffle([n % PACK], run) for run in step[n // PACK]] for n in range(each)] for step in steps]


def _accumulate(sums: Sequence[Expr], a: Sequence[Expr], b: Sequence[Expr]) -> list[Expr]:
    if len(sums) == 1:
        return [fma(a[0], b[0], sums[0])]
    return [fma(-a[1], b[1], fma(a[0], b[0], sums[0])), fma(a[1], b[0], fma(a[0], b[1], sums[1]))]


def _tiles(product: _Product) -> ir.Function:
    schedule, builder, planes = product.schedule, Builder(), product.planes
    side, span = schedule.side, schedule.side * schedule.each
    across, down = ((extent + (span - 1)) / span for extent in (product.columns, product.rows))
    rest = product.group / across
    batch, chunk = rest / down % product.batch, rest / down / product.batch
    left = _Tile(product, builder, 0, batch, rest % down * span, product.thread / side)
    right = _Tile(product, builder, 1, batch, product.group % across * span, product.thread % side)
    start = chunk * product.chunk
    stop = select(start + product.chunk < product.inner, start + product.chunk, product.inner)
    fetched = left.fetch(start, stop)
    mine, count = len(fetched), schedule.each**2 * planes

    def iteration(done: Expr, state: State) -> State:
        left.stage(state[count : count + mine])
        right.stage(state[count + mine :])
        builder.barrier()
        following = [x for tile in (left, right) for x in tile.fetch(start + done + schedule.depth, stop)]
        sums = [list(state[n : n + planes]) for n in range(0, count, planes)]
        for inner in range(0, schedule.depth, PACK):
            for column, row in zip(left.read(inner), right.read(inner), strict=True):
                pairs = itertools.product(column, row)
                sums = [_accumulate(own, a, b) for own, (a, b) in zip(sums, pairs, strict=True)]
            builder.compute([value for own in sums for value in own])
        builder.barrier()
        return (*(value for own in sums for value in own), *following)

    initial = (*[constant(0, product.type)] * count, *fetched, *right.fetch(start, stop))
    sums = builder.loop(start.like(0), product.chunk, schedule.depth, initial, iteration)
    columns = [(column, None if schedule.split else product.bias(builder, column)) for column in right.places()]
    for number, (row, (column, bias)) in enumerate(itertools.product(left.places(), columns)):
        values, inside = sums[number * planes :][:planes], (row < product.rows) & (column < product.columns)
        place = ((chunk * product.batch + batch) * product.rows + row) * product.columns + column
        if not schedule.split:
            product.deliver(builder, values, place, bias, inside)
        for plane, value in enumerate(values) if schedule.split else ():
            builder.store(product.buffers[-1], place * planes + plane, value, inside)
    return builder.function("product", side * side, exact=False)


def build(schedule: Schedule) -> ir.Kernel:
    product = _Product(schedule)
    functions = [_tiles(product), *([product.finish()] if schedule.split else [])]
    return ir.Kernel(product.index, len(product.sizes), product.buffers, (), functions)
