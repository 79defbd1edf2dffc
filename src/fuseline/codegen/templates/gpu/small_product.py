"""Compute a small float32 matrix product in one launch, where a library would split the inner axis and need two.

Such a product waits on memory, not on arithmetic, so tiles are small enough to give every multiprocessor one. A group
is divided into subgroups, each of which computes the whole tile over a share of the inner axis, reading straight from
the arrays. The subgroups' sums are then added in shared memory, once and in a fixed order.
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import replace
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.ir import Builder, Memory, State
from fuseline.codegen.templates.arrangement import Arrangement
from fuseline.codegen.templates.gpu.product import Factor, factor_of
from fuseline.graph.ir.target import PACK, Target
from fuseline.graph.ops.scalar import F32, INDEX32, Expr, constant, fma, select, smaller
from fuseline.graph.passes.products import SMALL_TILE, small_tiles
from fuseline.graph.plan import Product

_THREADS = SMALL_TILE**2  # one for each result
_SIDE = SMALL_TILE // PACK  # a subgroup's threads, down and across; each has PACK rows and columns
_SUBGROUPS = _THREADS // _SIDE**2
_PACKS = 4  # of the inner axis, that a thread loads in one iteration
_DEPTH = _SUBGROUPS * _PACKS * PACK  # of the inner axis, in one iteration


class Schedule(NamedTuple):
    factors: tuple[Factor, Factor]
    bias: bool
    relu: bool
    whole: bool  # every iteration is, so no load has a mask


def arrange(product: Product, target: Target) -> Arrangement:
    (_, rows, inner), columns = product.left.shape, product.right.shape[2]
    (left, left_sizes), (right, right_sizes) = factor_of(product.left, True), factor_of(product.right, False)
    schedule = Schedule((left, right), product.bias, product.relu, inner % _DEPTH == 0)
    sizes = rows, columns, inner, *left_sizes, *right_sizes
    return Arrangement(schedule, (small_tiles(product.left, product.right),), sizes)


class _Group:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.builder = schedule, Builder()
        self.sizes = [Expr("size", INDEX32, detail=number) for number in range(9)]
        self.buffers = [Memory(F32, number) for number in range(3 + schedule.bias)]
        self.thread, number = Expr("thread", INDEX32), Expr("group", INDEX32)
        self.subgroup, self.member = self.thread / _SIDE**2, (self.thread / _SIDE % _SIDE, self.thread % _SIDE)
        in_column, in_row = ((extent + (SMALL_TILE - 1)) / SMALL_TILE for extent in self.sizes[:2])
        self.batch = number / in_row / in_column
        self.corner = number / in_row % in_column * SMALL_TILE, number % in_row * SMALL_TILE

    def fetch(self, which: int, inner: Expr) -> list[list[Expr]]:
        """PACK steps of a factor, by step and by row or column. Its edge repeats, for results that are dropped."""
        factor, extent = self.schedule.factors[which], self.sizes[which]
        offset, batch_stride, leading = self.sizes[3 + 3 * which : 6 + 3 * which]
        start, first = offset + self.batch * batch_stride, self.corner[which] + self.member[which] * PACK

        def load(own: Expr, step: int, lanes: int) -> list[Expr]:
            at = inner + step
            place = start + own * leading + at if factor.along_inner else start + own + at * leading
            inside = None if self.schedule.whole else at < self.sizes[2]
            run = self.builder.load(self.buffers[which], place, inside, lanes)
            return [ir.shuffle([lane], run) for lane in range(lanes)] if lanes > 1 else [run]

        if factor.packed and factor.along_inner:
            lines = [load(smaller(first + n, extent - 1), 0, PACK) for n in range(PACK)]
            return [[line[step] for line in lines] for step in range(PACK)]
        lanes = PACK if factor.packed else 1
        owns = [smaller(first + n, extent - lanes) for n in range(0, PACK, lanes)]
        return [[value for own in owns for value in load(own, step, lanes)] for step in range(PACK)]

    def sums(self) -> State:
        """This thread's, row by row, over its subgroup's share of the inner axis."""

        def iteration(done: Expr, sums: State) -> State:
            starts = [done + (self.subgroup + n * _SUBGROUPS) * PACK for n in range(_PACKS)]
            fetched = [(self.fetch(0, start), self.fetch(1, start)) for start in starts]
            for left, right in fetched:
                for column, row in zip(left, right, strict=True):
                    pairs = itertools.product(column, row)
                    sums = tuple(fma(a, b, sum) for (a, b), sum in zip(pairs, sums, strict=True))
            return sums

        return self.builder.loop(self.thread.like(0), self.sizes[2], _DEPTH, (constant(0, F32),) * PACK**2, iteration)

    def function(self) -> ir.Function:
        builder, (rows, columns), line = self.builder, self.sizes[:2], self.thread / SMALL_TILE
        # In shared memory a thread's rows lie _SIDE apart, so that a subgroup writes to different banks.
        row, column = self.corner[0] + line % _SIDE * PACK + line / _SIDE, self.corner[1] + self.thread % SMALL_TILE
        bias = [builder.load(self.buffers[2], column, column < columns)] if self.schedule.bias else []

        sums, shared = self.sums(), builder.shared_array(F32, _SUBGROUPS * _THREADS)
        own = self.subgroup * _THREADS + self.member[0] * SMALL_TILE + self.member[1] * PACK
        for place, value in enumerate(sums):
            builder.store(shared, own + (place // PACK * _SIDE * SMALL_TILE + place % PACK), value, None)
        builder.barrier()

        parts = [builder.load(shared, self.thread + subgroup * _THREADS, None) for subgroup in range(_SUBGROUPS)]
        value = functools.reduce(operator.add, parts + bias)
        value = select(value <= 0, 0, value) if self.schedule.relu else value
        inside = (row < rows) & (column < columns)
        builder.store(self.buffers[-1], (self.batch * rows + row) * columns + column, value, inside)
        return replace(builder.function("product", _THREADS, exact=False), alone=True)


def build(schedule: Schedule) -> ir.Kernel:
    group = _Group(schedule)
    return ir.Kernel(INDEX32, len(group.sizes), group.buffers, (), [group.function()])
