"""Multiply a matrix and a vector on a CPU, in either order. The matrix is read once, a few lines at a time.

The results are treated as one row. If each result comes from one line of the matrix, they are dot products. If each
line adds a term to every result, a band of the running sums stays in the first-level cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.ir import State
from fuseline.codegen.templates.arrangement import Arrangement, ceil_div, cut
from fuseline.codegen.templates.cpu.simd_product_task import ENOUGH, TASKS_EACH, Extents, ProductTask, Results
from fuseline.graph.ir.target import Target
from fuseline.graph.ops.scalar import INDEX64, Expr, fma, select, smaller
from fuseline.graph.plan import Product

_LINES = 4
_TASK = 1 << 15  # elements of the matrix
_BAND = 4096
_MAX_SERIAL = 1 << 14  # terms that one lane adds, so that float32 keeps its digits


@dataclass(frozen=True)  # As a tuple it could equal a matrix product's.
class Schedule:
    results: Results
    matrix_first: bool
    dots: bool
    gathered: bool  # the vector has gaps
    narrow: bool  # a band fits one register


def arrange(product: Product, target: Target) -> Arrangement:
    left, right = product.left, product.right
    assert not product.bias or left.shape[1] == 1  # A bias has several columns.
    (batch, rows, inner), lanes = left.shape, target.lanes * 4 // left.dtype.itemsize
    matrix, vector = (right.transposed((0, 2, 1)), left) if rows == 1 else (left, right.transposed((0, 2, 1)))
    count, (apart, down, across) = matrix.shape[1], matrix.strides
    dots = across == 1 or inner == 1
    band = ceil_div(max(ceil_div(_TASK, inner), 1 if dots else min(count, _BAND)), lanes) * lanes
    pieces = batch * ceil_div(count, band)
    chunks = min(ENOUGH // pieces, inner * min(band, count) // (4 * _TASK))
    chunk, chunks = cut(inner, max(chunks, ceil_div(inner, _MAX_SERIAL * (lanes if dots else 1))), lanes)
    tasks = min(pieces * chunks, max(matrix.size // _TASK, 1), TASKS_EACH * target.threads)
    results = Results(left.dtype, lanes, chunks > 1, product.bias, product.relu)
    schedule = Schedule(
        results, rows > 1, dots, dots and inner > 1 and vector.strides[2] != 1, not dots and count <= lanes
    )
    factors = (matrix.offset, apart, down if dots else across, vector.offset, vector.strides[0], vector.strides[2])
    extents = Extents(batch, 1, count, inner, chunk, chunks, tasks)
    return extents.arrangement(schedule, results, band, *factors)


class _Piece(NamedTuple):
    matrix: Expr  # where its batch's begins
    vector: Expr
    place: Expr
    left: Expr  # the band
    right: Expr
    first: Expr  # on the inner axis
    stop: Expr


def _totals(vectors: Sequence[Expr]) -> Expr:
    """Of as many vectors as there are lanes, each in its lane."""
    evens, odds = (range(start, 2 * len(vectors), 2) for start in (0, 1))
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [ir.shuffle(evens, *pair) + ir.shuffle(odds, *pair) for pair in pairs]
    return vectors[0]


class _Task(ProductTask):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.results, 7, scratch=False)
        self.schedule, (self.band, _, _, self.leading, _, _, self.step) = schedule, self.own_sizes
        self.matrix, self.vector = self.buffers[:2] if schedule.matrix_first else self.buffers[1::-1]

    def _some_dots(self, piece: _Piece, column: Expr) -> State:
        """A line past the last repeats the last. If all are past it, the loop is skipped."""
        load, lanes = self.builder.load, self.lanes
        count = min(_LINES, lanes)
        lines = [piece.matrix + smaller(column + n, self.columns + -1) * self.leading for n in range(count)]

        def iteration(is_whole: bool, at: Expr, sums: State) -> State:
            mask = None if is_whole else self.within(at, piece.stop)
            along = (at + ir.ramp(INDEX64, lanes)) * self.step if self.schedule.gathered else at
            factor = load(self.vector, piece.vector + along, mask, lanes)
            terms = [load(self.matrix, line + at, mask, lanes) for line in lines]
            return tuple(fma(term, factor, old) for term, old in zip(terms, sums, strict=True))

        stop = select(column < self.columns, piece.stop, piece.first)
        whole = self._whole(piece.first, stop)
        sums = self.builder.loop(piece.first, whole, lanes, (self.nothing,) * count, partial(iteration, True), lanes)
        return self.builder.loop(whole, stop, lanes, sums, partial(iteration, False), lanes)

    def _whole(self, first: Expr, stop: Expr) -> Expr:
        """Where the last whole vector ends. Masks are slow without AVX-512, so only what follows has them."""
        return first + (stop - first) / self.lanes * self.lanes

    def _dots(self, piece: _Piece) -> None:
        def some(column: Expr) -> None:
            sums = [dot for n in range(0, self.lanes, _LINES) for dot in self._some_dots(piece, column + n)]
            mask = self.within(column, self.columns)
            self.builder.store(self.sums, piece.place + column, self.early_epilogue(column, mask)(_totals(sums)), mask)

        self.builder.each(piece.left, piece.right, self.lanes, some)

    def _terms(self, piece: _Piece, at: Expr) -> Callable[[Expr, Expr | None], Expr]:
        """The sum over a few lines, for any column and its mask. With no mask, all the lines exist."""
        load, steps = self.builder.load, [(at + n, at + n < piece.stop) for n in range(_LINES)]
        factors = [load(self.vector, piece.vector + step * self.step, exists) for step, exists in steps]

        def summed(column: Expr, mask: Expr | None) -> Expr:
            terms = self.nothing
            for (step, exists), factor in zip(steps, factors, strict=True):
                wanted = None if mask is None else mask & exists
                line = load(self.matrix, piece.matrix + step * self.leading + column, wanted, self.lanes)
                terms = fma(line, factor, terms)
            return terms

        return summed

    def _band(self, piece: _Piece) -> None:
        def lines(at: Expr) -> None:
            terms = self._terms(piece, at)

            def some(column: Expr) -> None:
                mask, place = self.within(column, self.columns), piece.place + column
                sums = self.builder.load(self.sums, place, mask & (at > piece.first), self.lanes) + terms(column, mask)
                finished = self.early_epilogue(column, mask, at + _LINES >= piece.stop)
                self.builder.store(self.sums, place, finished(sums), mask)

            def unmasked(column: Expr) -> None:
                sums = load(self.sums, piece.place + column, None, self.lanes) + terms(column, None)
                self.builder.store(self.sums, piece.place + column, sums, None)

            load, is_between = self.builder.load, (at > piece.first) & (at + _LINES < piece.stop)
            whole = select(is_between, self._whole(piece.left, smaller(piece.right, self.columns)), piece.left)
            self.builder.each(piece.left, whole, self.lanes, unmasked)
            self.builder.each(whole, piece.right, self.lanes, some)

        self.builder.each(piece.first, piece.stop, _LINES, lines)

    def _narrow_band(self, piece: _Piece) -> None:
        mask = self.within(self.zero, self.columns)

        def iteration(at: Expr, state: State) -> State:
            return (state[0] + self._terms(piece, at)(self.zero, mask),)

        (sums,) = self.builder.loop(piece.first, piece.stop, _LINES, (self.nothing,), iteration, self.lanes)
        self.builder.store(self.sums, piece.place, self.early_epilogue(self.zero, mask)(sums), mask)

    def product(self) -> None:
        bands, (_, matrix, apart, _, vector, between, _) = (self.columns + self.band + -1) / self.band, self.own_sizes

        def piece(number: Expr) -> None:
            row, left = number / bands, number % bands * self.band
            batch, first = row % self.batch, row / self.batch * self.chunk
            places = (matrix + batch * apart, vector + batch * between, row * self.columns)
            ends = (left, smaller(left + self.band, self.columns), first, smaller(first + self.chunk, self.inner))
            form = self._dots if self.schedule.dots else self._narrow_band if self.schedule.narrow else self._band
            form(_Piece(*places, *ends))

        self.share(self.chunks * self.batch * bands, piece)


def build(schedule: Schedule) -> ir.Kernel:
    (task := _Task(schedule)).product()
    return task.kernel()
