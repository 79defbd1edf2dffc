"""A small float32 matrix product in one launch, where a library would split the inner axis and take two.

Such a product waits on memory, not on arithmetic. So tiles are small enough to give every multiprocessor one, and
a group's threads are crews that each compute the whole tile over a share of the inner axis, straight from the
arrays. The crews meet once, in shared memory, where their sums are added in a fixed order.
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import replace
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.arrangement import Arrangement, ceil_div
from fuseline.codegen.body import PACK
from fuseline.codegen.ir import Builder, Memory, State
from fuseline.codegen.product import Factor, factor_of
from fuseline.graph import dtypes, spec
from fuseline.graph.plan import Product
from fuseline.graph.scalar import F32, INDEX32, Expr, constant, fma, select, smaller
from fuseline.graph.target import Target


class Layout(NamedTuple):
    crew: tuple[int, int]  # its threads down and across the tile
    each: tuple[int, int]  # a thread's rows and columns, in whole packs
    threads: int  # in a group
    packs: int  # of the inner axis, that a thread loads in one turn

    @property
    def tile(self) -> tuple[int, int]:
        return self.crew[0] * self.each[0], self.crew[1] * self.each[1]

    @property
    def crews(self) -> int:
        return self.threads // (self.crew[0] * self.crew[1])

    @property
    def depth(self) -> int:
        """Of the inner axis, in one turn."""
        return self.crews * self.packs * PACK


_LAYOUT = Layout((4, 4), (4, 4), 256, 4)
_LEAST_INNER = 128  # a library takes a shorter one in one launch too
_LONGEST_WALK = 2048  # steps of the inner axis, over all the tiles of one multiprocessor


class Schedule(NamedTuple):
    layout: Layout
    factors: tuple[Factor, Factor]
    bias: bool
    relu: bool
    whole: bool  # every turn is, so no load has a mask


def _tiles(product: Product, layout: Layout) -> int:
    (batch, rows, _), columns = product.left.shape, product.right.shape[2]
    return batch * ceil_div(rows, layout.tile[0]) * ceil_div(columns, layout.tile[1])


def suits(product: Product, target: Target) -> bool:
    """Whether this is faster than both a library and the tiled template."""
    inner, multiprocessors = product.left.shape[2], max(target.threads // 2048, 1)
    return (
        target.simt
        and target.unrolls
        and product.left.dtype == dtypes.FLOAT32
        and target.group >= _LAYOUT.threads
        and target.shared_bytes >= 4 * _LAYOUT.crews * _LAYOUT.tile[0] * _LAYOUT.tile[1]
        and _LEAST_INNER <= inner <= _LONGEST_WALK // ceil_div(_tiles(product, _LAYOUT), multiprocessors)
        and max(product.left.span()[1], product.right.span()[1]) <= spec.NARROW
    )


def arrange(product: Product, layout: Layout = _LAYOUT) -> Arrangement:
    (_, rows, inner), columns = product.left.shape, product.right.shape[2]
    (left, left_sizes), (right, right_sizes) = factor_of(product.left, True), factor_of(product.right, False)
    schedule = Schedule(layout, (left, right), product.bias, product.relu, inner % layout.depth == 0)
    return Arrangement(schedule, (_tiles(product, layout),), (rows, columns, inner, *left_sizes, *right_sizes))


class _Group:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.layout, self.builder = schedule, schedule.layout, Builder()
        self.sizes = [Expr("size", INDEX32, detail=number) for number in range(9)]
        self.buffers = [Memory(F32, number) for number in range(3 + schedule.bias)]
        self.thread, number, (down, across) = Expr("thread", INDEX32), Expr("group", INDEX32), self.layout.crew
        self.crew, self.member = self.thread / (down * across), (self.thread / across % down, self.thread % across)
        (height, width), (rows, columns) = self.layout.tile, self.sizes[:2]
        in_column, in_row = (rows + (height - 1)) / height, (columns + (width - 1)) / width
        self.batch = number / in_row / in_column
        self.corner = number / in_row % in_column * height, number % in_row * width

    def fetch(self, which: int, inner: Expr) -> list[list[Expr]]:
        """PACK steps of a factor, by step and by row or column. Its edge repeats, for results that are dropped."""
        factor, extent, each = self.schedule.factors[which], self.sizes[which], self.layout.each[which]
        offset, batch_stride, leading = self.sizes[3 + 3 * which : 6 + 3 * which]
        start, first = offset + self.batch * batch_stride, self.corner[which] + self.member[which] * each

        def load(own: Expr, step: int, lanes: int) -> list[Expr]:
            at = inner + step
            place = start + own * leading + at if factor.along_inner else start + own + at * leading
            inside = None if self.schedule.whole else at < self.sizes[2]
            run = self.builder.load(self.buffers[which], place, inside, lanes)
            return [ir.shuffle([lane], run) for lane in range(lanes)] if lanes > 1 else [run]

        if factor.packed and factor.along_inner:
            lines = [load(smaller(first + n, extent - 1), 0, PACK) for n in range(each)]
            return [[line[step] for line in lines] for step in range(PACK)]
        lanes = PACK if factor.packed else 1
        owns = [smaller(first + n, extent - lanes) for n in range(0, each, lanes)]
        return [[value for own in owns for value in load(own, step, lanes)] for step in range(PACK)]

    def sums(self) -> State:
        """This thread's, row by row, over its crew's share of the inner axis."""
        layout = self.layout

        def turn(done: Expr, sums: State) -> State:
            starts = [done + (self.crew + n * layout.crews) * PACK for n in range(layout.packs)]
            fetched = [(self.fetch(0, start), self.fetch(1, start)) for start in starts]
            for left, right in fetched:
                for column, row in zip(left, right, strict=True):
                    pairs = itertools.product(column, row)
                    sums = tuple(fma(a, b, sum) for (a, b), sum in zip(pairs, sums, strict=True))
            return sums

        zeros = (constant(0, F32),) * (layout.each[0] * layout.each[1])
        return self.builder.loop(self.thread.like(0), self.sizes[2], layout.depth, zeros, turn)

    def function(self) -> ir.Function:
        layout, builder, (rows, columns) = self.layout, self.builder, self.sizes[:2]
        (height, width), down = layout.tile, layout.crew[0]
        # In shared memory a thread's rows lie `down` apart, so that a crew writes to different banks.
        slots = [self.thread + first for first in range(0, height * width, layout.threads)]
        places = [(s / width % down * layout.each[0] + s / width / down, s % width) for s in slots]
        places = [(self.corner[0] + row, self.corner[1] + column) for row, column in places]
        biases = [builder.load(self.buffers[2], at, at < columns) if self.schedule.bias else None for _, at in places]

        sums, shared = self.sums(), builder.shared_array(F32, layout.crews * height * width)
        own = (self.crew * height + self.member[0]) * width + self.member[1] * layout.each[1]
        for place, value in enumerate(sums):
            line, start = divmod(place, layout.each[1])
            builder.store(shared, own + (line * down * width + start), value, None)
        builder.barrier()

        for slot, (row, column), bias in zip(slots, places, biases, strict=True):
            exists = slot < height * width if height * width % layout.threads else None
            parts = [builder.load(shared, slot + crew * height * width, exists) for crew in range(layout.crews)]
            value = functools.reduce(operator.add, parts if bias is None else [*parts, bias])
            value = select(value <= 0, 0, value) if self.schedule.relu else value
            inside = ir.all_of([exists, row < rows, column < columns])
            builder.store(self.buffers[-1], (self.batch * rows + row) * columns + column, value, inside)
        return replace(builder.function("product", layout.threads, exact=False), alone=True)


def build(schedule: Schedule) -> ir.Kernel:
    group = _Group(schedule)
    return ir.Kernel(INDEX32, len(group.sizes), group.buffers, (), [group.function()])
