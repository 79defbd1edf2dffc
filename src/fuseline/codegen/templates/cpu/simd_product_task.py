"""The CPU's two product templates share these buffers, the epilogue, and the function that adds up chunks."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.ir import Builder, Memory, State
from fuseline.codegen.templates.arrangement import Arrangement, ceil_div
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import INDEX32, INDEX64, Expr, constant, register_type, select, smaller

TASKS_EACH = 8  # for a thread
ENOUGH = 64  # pieces of the result. With fewer, a long inner axis is cut into chunks.
_FINISHED = 24  # rows for each task


def lanes_before(first: Expr, stop: Expr, lanes: int) -> Expr:
    """The mask of a vector that starts at `first`."""
    return ir.ramp(INDEX32, lanes) < smaller(stop - first, first.like(lanes)).to(INDEX32)


class Results(NamedTuple):
    dtype: DType
    lanes: int
    split: bool  # the sums of each chunk go to scratch
    bias: bool
    relu: bool


class Extents(NamedTuple):
    """A kernel's first sizes."""

    batch: int
    rows: int
    columns: int
    inner: int
    chunk: int
    chunks: int
    tasks: int

    def arrangement(self, schedule: object, results: Results, *sizes: int, scratch: int = 0) -> Arrangement:
        groups = (self.tasks, ceil_div(self.batch * self.rows, _FINISHED))[: 1 + results.split]
        partials = self.chunks * self.batch * self.rows * self.columns * results.dtype.itemsize
        return Arrangement(schedule, groups, (*self, *sizes), (partials,) * results.split + (scratch,) * bool(scratch))


class ProductTask:
    """One function."""

    def __init__(self, results: Results, sizes: int, scratch: bool) -> None:
        self.results, self.lanes = results, results.lanes
        self.builder, self.type = Builder(), register_type(results.dtype)
        common, count = len(Extents._fields), 3 + results.bias
        self._sizes = [Expr("size", INDEX64, detail=number) for number in range(common + sizes)]
        self.batch, self.rows, self.columns, self.inner, self.chunk, self.chunks, self.tasks = self._sizes[:common]
        self.own_sizes, self._scratch = self._sizes[common:], scratch
        self.buffers = [Memory(self.type, number) for number in range(count + results.split + scratch)]
        self.result, self.sums = self.buffers[count - 1], self.buffers[count - 1 + results.split]
        self.number, self.zero, self.nothing = Expr("group", INDEX64), constant(0, INDEX64), constant(0, self.type)

    def share(self, count: Expr, body: Callable[[Expr], None]) -> None:
        """This task's part of the pieces."""
        self.builder.each(count * self.number / self.tasks, count * (self.number + 1) / self.tasks, 1, body)

    def within(self, first: Expr, stop: Expr) -> Expr:
        return lanes_before(first, stop, self.lanes)

    def epilogue(self, column: Expr, mask: Expr, whole: Expr | None = None) -> Callable[[Expr], Expr]:
        """For a vector of sums. With `whole`, they stay as they are unless that holds."""
        results, mask = self.results, mask if whole is None else mask & whole
        bias = self.builder.load(self.buffers[2], column, mask, self.lanes) if results.bias else None

        def finished(value: Expr) -> Expr:
            value = value if bias is None else value + bias
            return select(mask & (value <= 0), 0, value) if results.relu else value

        return finished

    def early_epilogue(self, column: Expr, mask: Expr, whole: Expr | None = None) -> Callable[[Expr], Expr]:
        return (lambda value: value) if self.results.split else self.epilogue(column, mask, whole)

    def _finish(self) -> ir.Function:
        builder, lanes, rows, first = self.builder, self.lanes, self.batch * self.rows, self.number * _FINISHED

        def vector(row: Expr, column: Expr) -> None:
            mask = self.within(column, self.columns)

            def iteration(chunk: Expr, state: State) -> State:
                return (state[0] + builder.load(self.sums, (chunk * rows + row) * self.columns + column, mask, lanes),)

            (value,) = builder.loop(self.zero, self.chunks, 1, (self.nothing,), iteration, lanes)
            builder.store(self.result, row * self.columns + column, self.epilogue(column, mask)(value), mask)

        stop = smaller(first + _FINISHED, rows)
        builder.each(first, stop, 1, lambda row: builder.each(self.zero, self.columns, lanes, partial(vector, row)))
        return builder.function("finish", 1)

    def kernel(self) -> ir.Kernel:
        """Once the product's statements are in the builder."""
        functions = [self.builder.function("product", 1)]
        if self.results.split:
            functions.append(ProductTask(self.results, len(self.own_sizes), self._scratch)._finish())
        return ir.Kernel(INDEX64, len(self._sizes), self.buffers, (), functions)
