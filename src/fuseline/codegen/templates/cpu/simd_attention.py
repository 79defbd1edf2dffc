"""Attention on a CPU, with no scores in memory (Dao, 2023: FlashAttention-2).

Each lane of a vector has one query, so a softmax needs no reduction across lanes, and keys and values are read where
they lie, one number for all lanes. A task takes a few panels of one head's queries, and passes each stretch of keys
over them while it is in the cache. A query's result depends on no other query.

The buffers are the queries, keys and values, perhaps a bias, and the result. Each is (batch, heads, positions,
features) with dense features. The bias is (batch, heads, queries, keys), and its queries have a stride of 0 or 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from fuseline.codegen import ir
from fuseline.codegen.ir import Builder, Memory, State
from fuseline.codegen.math.approximations import exp_of_nonpositive
from fuseline.codegen.templates.arrangement import Arrangement, ceil_div
from fuseline.codegen.templates.cpu.simd_product import transposed
from fuseline.codegen.templates.cpu.simd_product_task import TASKS_EACH, lanes_before
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import INDEX64, Expr, constant, fma, larger, register_type, select, smaller

WIDEST = 256  # features
_VECTORS = 2  # across a panel
_STRETCH = 96  # keys
_QUERY_BYTES = 16 << 10  # that a task lays out at once
_TASK = 1 << 16  # multiply-adds
_SIZES = 6  # before those of the arrays
_Visit: TypeAlias = Callable[[Expr, list[Expr], Expr | None], None]


class Schedule(NamedTuple):
    dtype: DType
    lanes: int
    rows: int  # keys or features whose sums are in registers at once
    features: tuple[int, int]  # of the keys and of the values
    bias: str  # none, of keys or of both
    causal: bool
    nan_if_blind: bool

    @property
    def panels(self) -> int:
        return max(_QUERY_BYTES // (max(*self.features, 64) * self.dtype.itemsize * _VECTORS * self.lanes), 1)


def arrange(views: Sequence[View], start: int | None, nan_if_blind: bool, target: Target) -> Arrangement:
    q, k, v, *bias, _ = views
    (batch, heads, queries, _), keys, features = q.shape, k.shape[2], (k.shape[3], v.shape[3])
    form = "none" if not bias else "of both" if bias[0].strides[2] else "of keys"
    lanes, rows = target.lanes * 4 // q.dtype.itemsize, target.registers * 3 // (4 * _VECTORS)
    schedule = Schedule(q.dtype, lanes, rows, features, form, start is not None, nan_if_blind)
    pieces = batch * heads * ceil_div(queries, schedule.panels * _VECTORS * lanes)
    tasks = min(pieces, ceil_div(q.size * keys, _TASK), TASKS_EACH * target.threads)
    layouts = [n for view in views for n in (view.offset, *view.strides)]
    return Arrangement(schedule, (tasks,), (batch, heads, queries, keys, tasks, start or 0, *layouts))


class _Rows(NamedTuple):
    """One head of an array."""

    memory: Memory
    origin: Expr
    stride: Expr
    last_stride: Expr


class _Task:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.lanes, self.builder = schedule, schedule.lanes, Builder()
        self.type, self.width = register_type(schedule.dtype), _VECTORS * schedule.lanes
        self.buffers = [Memory(self.type, number) for number in range(4 + (schedule.bias != "none"))]
        self.sizes = [Expr("size", INDEX64, detail=number) for number in range(_SIZES + 5 * len(self.buffers))]
        self.batch, self.heads, self.queries, self.keys, self.tasks, self.start = self.sizes[:_SIZES]
        self.scale, self.zero = Expr("scalar", self.type, detail=0), constant(0, INDEX64)
        self.nothing, self.starts = constant(0, self.type), range(0, self.width, self.lanes)
        # Each has, for each panel, lines with a lane for each query.
        self.depths = [ceil_div(count, self.lanes) * self.lanes for count in schedule.features]
        self.laid_out, self.sums = (self._lines(schedule.panels * depth) for depth in self.depths)
        self.tops, self.totals, self.scores = map(self._lines, (schedule.panels, schedule.panels, _STRETCH))

    def _lines(self, count: int) -> Memory:
        return self.builder.shared_array(self.type, count * self.width, True)

    def _line(self, memory: Memory, line: Expr) -> State:
        return tuple(self.builder.load(memory, line * self.width + n, None, self.lanes) for n in self.starts)

    def _set_line(self, memory: Memory, line: Expr, vectors: Sequence[Expr]) -> None:
        for n, vector in zip(self.starts, vectors, strict=True):
            self.builder.store(memory, line * self.width + n, ir.spread(vector, self.lanes), None)

    def _products(
        self, steps: Expr, panel: Memory, first: Expr, factors: Callable[[Expr], list[Callable[[], Expr]]], count: int
    ) -> list[State]:
        """For each of `count` rows, the sum over the steps of its factor times that line of the panel."""

        def iteration(at: Expr, sums: State) -> State:
            line, following = self._line(panel, first + at), list[Expr]()
            for load in factors(at):
                factor = load()
                following += [fma(factor, vector, sums[len(following) + n]) for n, vector in enumerate(line)]
                self.builder.compute(following)
            return tuple(following)

        sums = self.builder.loop(self.zero, steps, 1, (self.nothing,) * (count * _VECTORS), iteration, self.lanes)
        return [sums[n : n + _VECTORS] for n in range(0, len(sums), _VECTORS)]

    def _squares(self, features: int, top: Expr, rows: _Rows, visit: _Visit) -> None:
        """Visit a panel's squares. Each has a corner among the lines, the places of its rows, and a mask for those."""

        def queries(n: Expr) -> None:
            own = [rows.origin + smaller(top + n + lane, self.queries + -1) * rows.stride for lane in range(self.lanes)]

            def square(at: Expr) -> None:
                mask = lanes_before(at, at.like(features), self.lanes) if features % self.lanes else None
                visit(at * self.width + n, [place + at for place in own], mask)

            self.builder.each(self.zero, self.zero.like(features), self.lanes, square)

        self.builder.each(self.zero, smaller(self.queries - top, self.width), self.lanes, queries)

    def _begin(self, q: _Rows, panel: Expr, top: Expr) -> None:
        first, nothing = panel * (self.depths[0] * self.width), (self.nothing,) * _VECTORS

        def lay_out(corner: Expr, places: list[Expr], mask: Expr | None) -> None:
            for n, line in enumerate(transposed([self.builder.load(q.memory, x, mask, self.lanes) for x in places])):
                self.builder.store(self.laid_out, first + corner + n * self.width, line, None)

        for memory, depth in zip((self.laid_out, self.sums), self.depths, strict=True):
            self.builder.each(panel * depth, (panel + 1) * depth, 1, partial(self._set_line, memory, vectors=nothing))
        self._squares(self.schedule.features[0], top, q, lay_out)
        self._set_line(self.totals, panel, nothing)
        self._set_line(self.tops, panel, (self.nothing.like(-math.inf),) * _VECTORS)

    def _score(self, product: Expr, bias: _Rows | None, query: Expr, key: Expr) -> Expr:
        score = product * self.scale
        if bias is not None:
            place, mask = bias.origin + key * bias.last_stride, lanes_before(query, self.queries, self.lanes)
            own = (place, None, 1) if self.schedule.bias == "of keys" else (place + query, mask, self.lanes)
            added = self.builder.load(bias.memory, *own)
            score = select(added.eq(-math.inf), -math.inf, score + added)  # A hidden key may hold anything.
        if self.schedule.causal:
            score = select(lanes_before(query, larger(key - self.start, query), self.lanes), -math.inf, score)
        return score

    def _compare(self, k: _Rows, bias: _Rows | None, panel: Expr, top: Expr, first: Expr, stop: Expr) -> State:
        """Store the stretch's scores, and give each query's largest so far. The last key fills the last block."""
        builder, rows = self.builder, self.schedule.rows

        def block(key: Expr, peaks: State) -> State:
            keys = [smaller(key + n, stop + -1) for n in range(rows)]
            lines = [k.origin + own * k.stride for own in keys]

            def factors(at: Expr) -> list[Callable[[], Expr]]:
                return [partial(builder.load, k.memory, line + at, None) for line in lines]

            steps = self.zero.like(self.schedule.features[0])
            for n, sums in enumerate(self._products(steps, self.laid_out, panel * self.depths[0], factors, rows)):
                scores = [self._score(x, bias, top + lane, keys[n]) for lane, x in zip(self.starts, sums, strict=True)]
                self._set_line(self.scores, key - first + n, scores)
                peaks = tuple(map(larger, peaks, scores))
            return peaks

        return builder.loop(first, stop, rows, self._line(self.tops, panel), block, self.lanes)

    def _weigh(self, panel: Expr, count: Expr, peaks: State) -> list[Expr]:
        """Turn the scores into weights, of which the largest is 1. It gives the factor for earlier weights."""
        shifts = [select(peak.eq(-math.inf), 0, peak) for peak in peaks]
        shrinks = [exp_of_nonpositive(old - new) for old, new in zip(self._line(self.tops, panel), shifts, strict=True)]

        def key(at: Expr, totals: State) -> State:
            weights = [exp_of_nonpositive(x - y) for x, y in zip(self._line(self.scores, at), shifts, strict=True)]
            self._set_line(self.scores, at, weights)
            return tuple(total + weight for total, weight in zip(totals, weights, strict=True))

        totals = self.builder.loop(self.zero, count, 1, (self.nothing,) * _VECTORS, key, self.lanes)
        self._set_line(self.totals, panel, [*map(fma, self._line(self.totals, panel), shrinks, totals)])
        self._set_line(self.tops, panel, peaks)
        return shrinks

    def _mix(self, v: _Rows, panel: Expr, first: Expr, stop: Expr, shrinks: Sequence[Expr]) -> None:
        def block(count: int, feature: Expr) -> None:
            def factors(at: Expr) -> list[Callable[[], Expr]]:
                place = v.origin + first * v.stride + feature + at * v.stride
                return [partial(self.builder.load, v.memory, place + n, None) for n in range(count)]

            for n, sums in enumerate(self._products(stop - first, self.scores, self.zero, factors, count)):
                line = panel * self.depths[1] + feature + n
                self._set_line(self.sums, line, [*map(fma, self._line(self.sums, line), shrinks, sums)])

        features, rows = self.schedule.features[1], self.schedule.rows
        whole = self.zero.like(features - features % rows)
        self.builder.each(self.zero, whole, rows, partial(block, rows))
        if features % rows:
            block(features % rows, whole)

    def _end(self, out: _Rows, panel: Expr, top: Expr) -> None:
        """Queries beyond the last are stored over it, before it is."""
        builder, first = self.builder, panel * (self.depths[1] * self.width)

        def store(corner: Expr, places: list[Expr], mask: Expr | None) -> None:
            total = builder.load(self.totals, panel * self.width + corner % self.width, None, self.lanes)
            factor = 1 / total if self.schedule.nan_if_blind else select(total.eq(0), 0, 1 / total)
            lines = [
                builder.load(self.sums, first + corner + n * self.width, None, self.lanes) for n in range(self.lanes)
            ]
            for place, row in [*zip(places, transposed([line * factor for line in lines]), strict=True)][::-1]:
                builder.store(out.memory, place, row, mask)

        self._squares(self.schedule.features[1], top, out, store)

    def _piece(self, head: Expr, top: Expr) -> None:
        arrays, builder = [], self.builder
        for memory in self.buffers:
            offset, of_batch, of_head, *strides = self.sizes[_SIZES + 5 * memory.number :][:5]
            arrays.append(_Rows(memory, offset + head / self.heads * of_batch + head % self.heads * of_head, *strides))
        q, k, v, *bias, out = arrays
        panels = smaller((self.queries - top + (self.width - 1)) / self.width, self.schedule.panels)
        seen = smaller(top + panels * self.width + self.start, self.keys) if self.schedule.causal else self.keys

        def stretch(first: Expr) -> None:
            stop = smaller(first + _STRETCH, seen)

            def attend(panel: Expr) -> None:
                peaks = self._compare(k, bias[0] if bias else None, panel, top + panel * self.width, first, stop)
                self._mix(v, panel, first, stop, self._weigh(panel, stop - first, peaks))

            builder.each(self.zero, panels, 1, attend)

        builder.each(self.zero, panels, 1, lambda panel: self._begin(q, panel, top + panel * self.width))
        builder.each(self.zero, seen, _STRETCH, stretch)
        builder.each(self.zero, panels, 1, lambda panel: self._end(out, panel, top + panel * self.width))

    def kernel(self) -> ir.Kernel:
        height, number = self.schedule.panels * self.width, Expr("group", INDEX64)
        down = (self.queries + (height - 1)) / height
        first, stop = (self.batch * self.heads * down * n / self.tasks for n in (number, number + 1))
        self.builder.each(first, stop, 1, lambda piece: self._piece(piece / down, piece % down * height))
        return ir.Kernel(INDEX64, len(self.sizes), self.buffers, (self.type,), [self.builder.function("attention", 1)])


def build(schedule: Schedule) -> ir.Kernel:
    return _Task(schedule).kernel()
