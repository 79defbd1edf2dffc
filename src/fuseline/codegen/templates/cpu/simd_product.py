"""The matrix product on a CPU, with its epilogue.

A tile of the result is a few panels, each a few vectors wide. For each stretch of the inner axis and each panel, a task
lays that part of the right factor out in the first-level cache, and passes over it with a few rows of the left at a
time, whose sums are in registers. The left factor is read where it lies, unless it is large and transposed. A long
inner axis with few results is cut into chunks, whose sums a second function adds.

All of a product's results add their terms in one order, so `a @ a.T` is symmetric. Unless the inner axis is cut, that
order depends on no other extent, so a row is the same in any batch of two or more.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuseline.codegen import ir
from fuseline.codegen.ir import Memory, State
from fuseline.codegen.templates.arrangement import LINE_BITS, Arrangement, ceil_div, cut
from fuseline.codegen.templates.cpu.simd_product_task import ENOUGH, TASKS_EACH, Extents, ProductTask, Results
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import matrix_layout
from fuseline.graph.ops.scalar import INDEX32, Expr, fma, select, smaller
from fuseline.graph.plan import Product

_PANEL_BYTES, _DEEPEST = 32 << 10, 256  # that a stretch lays out, and its steps; more would round worse
_ROWS = 6
_TALLEST = 48 * _ROWS  # of a tile, so that its sums and its part of the left factor stay in the second-level cache
_BROADEST = 1 << 10  # bytes of a tile's row, likewise
_PAGE_OF_PANELS = 64  # for few rows, whose time goes to reading the right factor
_LOWEST = 4 * _ROWS  # that is cut off for the sake of a thread, which must lay the right factor out again
_TASK = 1 << 13  # multiply-adds of vectors
_PACKED_FROM = 1 << 19  # bytes of a left factor
_STREAMED_FROM = {16: 1 << 19, _LOWEST: 1 << 24}  # bytes of a right one, for up to so many rows
_SLOT = 8  # elements for each step of a packed block, of which _ROWS are used
_LEAST_CHUNK = 4096
_UNEVEN = 1.04  # the busiest thread's work, over the mean


class Schedule(NamedTuple):
    results: Results
    vectors: int  # across a panel
    turned: bool  # the right factor is consecutive along the inner axis
    dense: bool  # so is the left one, which saves its loop a multiplication and a Zen 3 some 3% of the time
    packed: bool  # the left is consecutive down its rows, and each task lays it out in scratch of its own
    depth: int  # of a stretch
    rows: int  # of a block
    streams: bool  # the right factor comes from memory and meets few rows, so it is fetched while they are multiplied


def _group(panels: int, most: int, others: int, threads: int, each: int) -> int:
    """The panels of a tile, where the other axes give so many tiles.

    Broad ones are quicker, since a tile's first panel is not fetched ahead. So this is the broadest that gives each
    thread two and shares the work evenly, or else one that gives a thread `each`.
    """
    least = ceil_div(panels, most)
    for count in range(least, max(least, min(ceil_div(each * threads, others), panels)) + 1):
        tiles = others * ceil_div(panels, group := ceil_div(panels, count))
        if tiles >= 2 * threads and ceil_div(tiles, threads) * threads * group <= _UNEVEN * others * panels:
            break
    return group


def arrange(product: Product, target: Target) -> Arrangement:
    left, right, itemsize = product.left, product.right, product.left.dtype.itemsize
    (batch, rows, inner), columns, layout = left.shape, right.shape[2], matrix_layout(right)
    assert layout is not None
    lanes, widest = target.lanes * 4 // itemsize, target.registers // 8  # The sums take 6 registers in 8.
    vectors = next(n for n in (1, 2, widest) if n * lanes >= columns or n == widest)
    panel_bytes = widest * target.lanes * 4  # for each step, whatever the columns, on which no order may depend
    depth = min(_PANEL_BYTES // panel_bytes, _DEEPEST)
    panels, down = ceil_div(columns, vectors * lanes), ceil_div(rows, _TALLEST)
    chunk, chunks = cut(inner, min(ENOUGH // (batch * panels * down), inner // _LEAST_CHUNK), depth)
    packed = left.strides[1] == 1 and min(rows, inner) > _LOWEST and rows * inner * itemsize >= _PACKED_FROM
    most = _BROADEST // panel_bytes if rows > _LOWEST else _PAGE_OF_PANELS
    group = _group(panels, most, batch * chunks * down, target.threads, 2 if packed else TASKS_EACH)
    across = batch * chunks * ceil_div(panels, group)
    down = max(down, min(ceil_div(2 * target.threads, across), rows // _LOWEST))
    height = ceil_div(rows, down * _ROWS) * _ROWS
    tiles = across * ceil_div(rows, height)
    work = height * group * vectors * min(chunk, inner)
    tasks = min(tiles, max(tiles * work // _TASK, 1), TASKS_EACH * target.threads)
    results = Results(left.dtype, lanes, chunks > 1, product.bias, product.relu)
    nbytes = inner * columns * itemsize
    streams = not layout[0] and any(rows <= few and nbytes >= least for few, least in _STREAMED_FROM.items())
    block = min((_ROWS, 4), key=lambda count: -rows % count) if streams else _ROWS
    schedule = Schedule(results, vectors, layout[0], left.strides[2] == 1, packed, depth, block, streams)
    extents = Extents(batch, rows, columns, inner, chunk, chunks, tasks)
    factors = (left.offset, *left.strides, right.offset, right.strides[0], layout[1])
    blocks = tasks * height // _ROWS * _SLOT * depth * itemsize
    return extents.arrangement(schedule, results, height, group, *factors, scratch=blocks * packed)


def transposed(square: Sequence[Expr]) -> list[Expr]:
    count, lines = len(square), list(square)
    picks = [[lane // 2 + half * count // 2 + lane % 2 * count for lane in range(count)] for half in (0, 1)]
    for _ in range(count.bit_length() - 1):
        pairs = zip(lines[: count // 2], lines[count // 2 :], strict=True)
        lines = [ir.shuffle(half, *pair) for pair in pairs for half in picks]
    return lines


class _Tile(NamedTuple):
    batch: Expr
    top: Expr
    first: Expr  # on the inner axis
    stop: Expr
    place: Expr  # of its matrix among the sums


class Task(ProductTask):
    def __init__(self, schedule: Schedule) -> None:
        super().__init__(schedule.results, 9, scratch=schedule.packed)
        self.schedule, self.width = schedule, schedule.vectors * self.lanes
        self.height, self.group = self.own_sizes[:2]
        self.left, self.right = self.own_sizes[2:6], self.own_sizes[6:]  # an offset and strides

    def _fetch_ahead(self, batch: Expr, column: Expr, line: Expr) -> None:
        (offset, apart, leading), ahead = self.right, smaller(column + 2 * self.width, self.columns + -1)
        self.builder.add(ir.Prefetch(self.buffers[1], offset + batch * apart + line * leading + ahead))

    def _lay_out(self, laid_out: Memory, batch: Expr, column: Expr, start: Expr, depth: Expr) -> None:
        builder, lanes, (offset, apart, leading) = self.builder, self.lanes, self.right
        origin, right = offset + batch * apart, self.buffers[1]

        def copy(at: Expr) -> None:
            for n in range(0, self.width, lanes):
                place, mask = origin + (start + at) * leading + (column + n), self.within(column + n, self.columns)
                builder.store(laid_out, at * self.width + n, builder.load(right, place, mask, lanes), None)

        def iteration(n: Expr) -> None:
            lines = [origin + smaller(column + n + lane, self.columns + -1) * leading + start for lane in range(lanes)]

            def square(at: Expr) -> None:
                mask = self.within(at, depth)
                for step, line in enumerate(transposed([builder.load(right, x + at, mask, lanes) for x in lines])):
                    builder.store(laid_out, at * self.width + n + step * self.width, line, None)

            self.builder.each(self.zero, depth, lanes, square)

        if self.schedule.turned:
            self.builder.each(self.zero, self.zero.like(self.width), lanes, iteration)
        else:
            self.builder.each(self.zero, depth, 1, copy)

    def _fetch_panel(self, batch: Expr, column: Expr, start: Expr, first: Expr, stop: Expr) -> None:
        """Of the panel with this corner, some pieces. It has a piece for each step, as long as it is wide."""
        (offset, apart, leading), line = self.right, LINE_BITS // self.type.bits
        turned, in_line = self.schedule.turned, self.schedule.depth // self.width

        def fetch(at: Expr) -> None:
            down, along = (column + at / in_line, start + at % in_line * self.width) if turned else (start + at, column)
            place = offset + batch * apart + down * leading + along
            ends = [min(n + line, self.width) - 1 for n in range(0, self.width, line)]
            self.builder.add(*[ir.Prefetch(self.buffers[1], place + end) for end in ends])

        self.builder.each(first, stop, 1, fetch)

    def _packed_at(self, tile: _Tile, row: Expr) -> Expr:
        return (self.number * self.height + row - tile.top) / _ROWS * (_SLOT * self.schedule.depth)

    def _pack(self, tile: _Tile, bottom: Expr, start: Expr, depth: Expr) -> None:
        """It reads a few lines of the factor side by side."""
        builder, (offset, apart, _, across) = self.builder, self.left

        def lines(at: Expr) -> None:
            steps = [smaller(at + n, depth + -1) for n in range(8)]

            def block(row: Expr) -> None:
                mask = ir.ramp(INDEX32, _SLOT) < smaller(bottom - row, row.like(_ROWS)).to(INDEX32)
                for n, step in enumerate(steps):
                    place = offset + tile.batch * apart + (start + step) * across + row
                    values = builder.load(self.buffers[0], place, mask, _SLOT)
                    builder.store(self.buffers[-1], self._packed_at(tile, row) + at * _SLOT + n * _SLOT, values, None)

            self.builder.each(tile.top, bottom, _ROWS, block)

        self.builder.each(self.zero, depth, 8, lines)

    def _lines(self, batch: Expr, rows: Sequence[Expr], start: Expr) -> list[Expr]:
        """Where a stretch of these rows lies in the left factor. `_along` gives the way from there to one step."""
        offset, apart, down, across = self.left
        return [offset + batch * apart + start * across + row * down for row in rows]

    def _along(self, start: Expr, at: Expr, across: Expr) -> Expr:
        return at * across

    def _block(self, laid_out: Memory, tile: _Tile, row: Expr, column: Expr, start: Expr, depth: Expr) -> None:
        """Rows beyond the last are stored over it, before it is."""
        builder, schedule = self.builder, self.schedule
        across = self.zero.like(1) if schedule.dense else self.left[3]
        lanes, starts, factor = self.lanes, range(0, self.width, self.lanes), self.buffers[0]
        rows = [smaller(row + n, self.rows + -1) for n in reversed(range(schedule.rows))]
        lines = self._lines(tile.batch, rows, start)
        if schedule.packed:
            first, factor, across = self._packed_at(tile, row), self.buffers[-1], across.like(_SLOT)
            lines = [first + n for n in reversed(range(_ROWS))]

        def iteration(at: Expr, sums: State) -> State:
            rights = [builder.load(laid_out, at * self.width + n, None, lanes) for n in starts]
            along, following = self._along(start, at, across), list[Expr]()
            if schedule.streams:
                self._fetch_ahead(tile.batch, column, start + at)
            for line in lines:
                left = builder.load(factor, line + along, None)
                following += [fma(left, right, sums[len(following) + n]) for n, right in enumerate(rights)]
                builder.compute(following)
            return tuple(following)

        places = [[tile.place + own * self.columns + column + n for own in rows] for n in starts]
        builder.add(*[ir.Prefetch(self.sums, place) for column in places for place in column])
        sums = builder.loop(self.zero, depth, 1, (self.nothing,) * (schedule.rows * len(starts)), iteration, lanes)
        for vector, n in enumerate(starts):
            mask = self.within(column + n, self.columns)
            finished = self.early_epilogue(column + n, mask, start + depth >= self.inner)
            earlier = [builder.load(self.sums, place, mask & (start > tile.first), lanes) for place in places[vector]]
            values = [finished(old + new) for old, new in zip(earlier, sums[vector :: len(starts)], strict=True)]
            builder.compute(values)
            is_whole = column + (n + lanes) <= self.columns  # Masks on all stores cost a Zen 3 an eighth of its speed.
            self._store_if(is_whole, places[vector], values, None)
            self._store_if(~is_whole, places[vector], values, mask)

    def _store_if(self, condition: Expr, places: Sequence[Expr], values: Sequence[Expr], mask: Expr | None) -> None:
        """A task has no branches, so this is a loop that runs once or never."""

        def store(_: Expr) -> None:
            for place, value in zip(places, values, strict=True):
                self.builder.store(self.sums, place, value, mask)

        self.builder.each(self.zero, condition.to(self.zero.type), 1, store)

    def _tile(self, laid_out: Memory, tile: _Tile, left_edge: Expr) -> None:
        """Each block of rows fetches its share of the next panel, so that memory works while the multipliers do."""
        bottom = smaller(tile.top + self.height, self.rows)
        right_edge = smaller(left_edge + self.group * self.width, self.columns)
        each = self.schedule.depth * self.schedule.rows / (bottom - tile.top + (self.schedule.rows - 1)) + 1

        def stretch(start: Expr) -> None:
            depth = smaller(tile.stop - start, start.like(self.schedule.depth))

            def panel(column: Expr) -> None:
                self._lay_out(laid_out, tile.batch, column, start, depth)
                is_last = column + self.width >= right_edge
                goes_down = is_last & (start + depth < tile.stop)  # Or else the next tile starts at the top.
                ahead = (
                    select(goes_down, left_edge, column + self.width),
                    select(goes_down, start + depth, select(is_last, tile.first, start)),
                )

                def block(row: Expr) -> None:
                    if not self.schedule.streams:
                        first = (row - tile.top) / self.schedule.rows * each
                        self._fetch_panel(tile.batch, *ahead, first, smaller(first + each, self.schedule.depth))
                    self._block(laid_out, tile, row, column, start, depth)

                self.builder.each(tile.top, bottom, self.schedule.rows, block)

            if self.schedule.packed:
                self._pack(tile, bottom, start, depth)
            self.builder.each(left_edge, right_edge, self.width, panel)

        self.builder.each(tile.first, tile.stop, self.schedule.depth, stretch)

    def product(self) -> None:
        laid_out = self.builder.shared_array(self.type, self.schedule.depth * self.width, True)
        breadth = self.group * self.width
        across, down = (self.columns + breadth + -1) / breadth, (self.rows + self.height + -1) / self.height

        def tile(number: Expr) -> None:
            matrix, top = number / across / down, number / across % down * self.height
            first, place = matrix / self.batch * self.chunk, matrix * self.rows * self.columns
            found = _Tile(matrix % self.batch, top, first, smaller(first + self.chunk, self.inner), place)
            self._tile(laid_out, found, number % across * breadth)

        self.share(self.chunks * self.batch * down * across, tile)


def build(schedule: Schedule) -> ir.Kernel:
    (task := Task(schedule)).product()
    return task.kernel()
