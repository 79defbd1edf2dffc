"""The matrix product on a CPU, with its epilogue.

A task takes a panel of the result, a few vectors wide. For each stretch of the inner axis it lays that part of the
right factor out in the first-level cache, and passes over it with a few rows of the left at a time, whose sums are in
registers. The left factor is read where it lies. A result's terms are added in one order, whatever its place and the
other extents, so `a @ a.T` is symmetric and a row does not depend on its batch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.arrangement import Arrangement, ceil_div
from fuseline.codegen.ir import Builder, Memory, State
from fuseline.graph.dtypes import DType
from fuseline.graph.plan import Product
from fuseline.graph.scalar import INDEX32, INDEX64, Expr, constant, fma, register_type, select, smaller
from fuseline.graph.target import Target
from fuseline.graph.view import matrix_layout

_DEPTH = 128  # of a stretch
_ROWS = 6
_TALLEST = 48 * _ROWS  # of a panel, so that its sums and its part of the left factor stay in the second-level cache
_LOWEST = 4 * _ROWS  # that is cut off for the sake of a thread, which must lay the right factor out again
_TASK = 1 << 13  # multiply-adds of vectors
_MAX_TASKS = 4096


class Schedule(NamedTuple):
    dtype: DType
    lanes: int
    vectors: int  # across a panel
    turned: bool  # the right factor is consecutive along the inner axis
    bias: bool
    relu: bool


def arrange(product: Product, target: Target) -> Arrangement:
    left, right = product.left, product.right
    (batch, rows, inner), columns, layout = left.shape, right.shape[2], matrix_layout(right)
    assert layout is not None
    lanes = target.lanes * 4 // left.dtype.itemsize
    widest = 4 if target.lanes == 16 else 2  # by the registers there are
    vectors = next(n for n in (1, 2, widest) if n * lanes >= columns or n == widest)
    across = batch * ceil_div(columns, vectors * lanes)
    down = max(ceil_div(rows, _TALLEST), min(ceil_div(2 * target.threads, across), rows // _LOWEST))
    height = ceil_div(rows, down * _ROWS) * _ROWS
    panels = across * ceil_div(rows, height)
    each = max(ceil_div(_TASK, height * vectors * inner), ceil_div(panels, _MAX_TASKS))
    schedule = Schedule(left.dtype, lanes, vectors, layout[0], product.bias, product.relu)
    factors = (left.offset, *left.strides, right.offset, right.strides[0], layout[1])
    return Arrangement(schedule, (ceil_div(panels, each),), (batch, rows, columns, inner, height, each, *factors))


def _transposed(square: Sequence[Expr]) -> list[Expr]:
    count, lines = len(square), list(square)
    picks = [[lane // 2 + half * count // 2 + lane % 2 * count for lane in range(count)] for half in (0, 1)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(lines[: count // 2], lines[count // 2 :], strict=True)
        lines = [ir.shuffle(half, *pair) for pair in pairs for half in picks]
    return lines


class _Task:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.builder, self.type = schedule, Builder(), register_type(schedule.dtype)
        self.sizes = [Expr("size", INDEX64, detail=number) for number in range(13)]
        self.batch, self.rows, self.columns, self.inner, self.height, self.each = self.sizes[:6]
        self.buffers = [Memory(self.type, number) for number in range(3 + schedule.bias)]
        self.width, self.zero = schedule.vectors * schedule.lanes, constant(0, INDEX64)
        self.laid_out = self.builder.shared_array(self.type, _DEPTH * self.width, private=True)

    def _within(self, first: Expr, stop: Expr) -> Expr:
        return ir.ramp(INDEX32, self.schedule.lanes) < smaller(stop - first, first.like(self.width)).to(INDEX32)

    def _lay_out(self, batch: Expr, column: Expr, start: Expr, depth: Expr) -> None:
        builder, lanes, (offset, apart, leading) = self.builder, self.schedule.lanes, self.sizes[10:]
        origin, right = offset + batch * apart, self.buffers[1]

        def copy(at: Expr, state: State) -> State:
            for n in range(0, self.width, lanes):
                place, mask = origin + (start + at) * leading + (column + n), self._within(column + n, self.columns)
                builder.store(self.laid_out, at * self.width + n, builder.load(right, place, mask, lanes), None)
            return state

        def turn(n: Expr, state: State) -> State:
            lines = [origin + smaller(column + n + lane, self.columns + -1) * leading + start for lane in range(lanes)]

            def square(at: Expr, state: State) -> State:
                mask = self._within(at, depth)
                for step, line in enumerate(_transposed([builder.load(right, x + at, mask, lanes) for x in lines])):
                    builder.store(self.laid_out, at * self.width + n + step * self.width, line, None)
                return state

            return builder.loop(self.zero, depth, lanes, state, square)

        if self.schedule.turned:
            builder.loop(self.zero, self.zero.like(self.width), lanes, (), turn)
        else:
            builder.loop(self.zero, depth, 1, (), copy)

    def _block(self, batch: Expr, row: Expr, column: Expr, start: Expr, depth: Expr) -> None:
        """Rows beyond the last repeat it."""
        builder, schedule, (offset, apart, down, across) = self.builder, self.schedule, self.sizes[6:10]
        lanes, starts, result = schedule.lanes, range(0, self.width, schedule.lanes), self.buffers[-1]
        rows = [smaller(row + n, self.rows + -1) for n in range(_ROWS)]
        lines = [offset + batch * apart + start * across + own * down for own in rows]

        def turn(at: Expr, sums: State) -> State:
            rights, along = [builder.load(self.laid_out, at * self.width + n, None, lanes) for n in starts], at * across
            following = list[Expr]()
            for line in lines:
                left = builder.load(self.buffers[0], line + along, None)
                following += [fma(left, right, sums[len(following) + n]) for n, right in enumerate(rights)]
                builder.compute(following)
            return tuple(following)

        places = [[(batch * self.rows + own) * self.columns + column + n for own in rows] for n in starts]
        builder.add(*[ir.Prefetch(result, place) for column in places for place in column])
        sums = builder.loop(self.zero, depth, 1, (constant(0, self.type),) * (_ROWS * len(starts)), turn, lanes)
        last = start + depth >= self.inner
        for vector, n in enumerate(starts):
            mask = self._within(column + n, self.columns)
            bias = builder.load(self.buffers[2], column + n, mask & last, lanes) if schedule.bias else None
            earlier = [builder.load(result, place, mask & (start > 0), lanes) for place in places[vector]]
            for place, old, new in zip(places[vector], earlier, sums[vector :: len(starts)], strict=True):
                value = old + new if bias is None else old + new + bias
                builder.store(result, place, select(last & (value <= 0), 0, value) if schedule.relu else value, mask)

    def _panel(self, batch: Expr, top: Expr, column: Expr) -> None:
        def stretch(start: Expr, state: State) -> State:
            depth = smaller(self.inner - start, start.like(_DEPTH))

            def block(row: Expr, state: State) -> State:
                self._block(batch, row, column, start, depth)
                return state

            self._lay_out(batch, column, start, depth)
            return self.builder.loop(top, smaller(top + self.height, self.rows), _ROWS, state, block)

        self.builder.loop(self.zero, self.inner, _DEPTH, (), stretch)

    def function(self) -> ir.Function:
        across, down = (self.columns + (self.width - 1)) / self.width, (self.rows + self.height + -1) / self.height
        first = Expr("group", INDEX64) * self.each

        def panel(number: Expr, state: State) -> State:
            self._panel(number / across / down, number / across % down * self.height, number % across * self.width)
            return state

        self.builder.loop(first, smaller(first + self.each, self.batch * down * across), 1, (), panel)
        return self.builder.function("product", 1)


def build(schedule: Schedule) -> ir.Kernel:
    task = _Task(schedule)
    return ir.Kernel(INDEX64, len(task.sizes), task.buffers, (), [task.function()])
