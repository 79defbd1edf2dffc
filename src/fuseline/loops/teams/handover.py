"""The host's side of a persistent kernel: hand it the loop at the start of an iteration, and go on from where it stops.

So the host has the whole loop too, with a launch for each step. It gets to a stop by skipping all that comes before it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

from fuseline.codegen import ir, regions
from fuseline.codegen.printers import llvm_objects as fields
from fuseline.codegen.regions import STATE, memory_at
from fuseline.graph.ops.scalar import I32, I64, Expr, constant, select
from fuseline.loops.forms import driver
from fuseline.loops.forms.launches import FUEL_A_STEP, ONE_GROUP_UP_TO, parts_of
from fuseline.loops.forms.team import as_word, from_word
from fuseline.loops.model import poly
from fuseline.loops.model.code import Code
from fuseline.loops.model.offload import Persistent, Twofold, Word
from fuseline.loops.model.poly import ONE, Poly
from fuseline.loops.teams.grid import ADDRESSES, EXTENTS, OUTCOME, OWNERS, ROOMS, Grid, Table, state_in
from fuseline.loops.teams.survey import Survey, blocks_of, results_of
from fuseline.loops.teams.translation import HostOnly

_ZERO, _NEVER = constant(0, I64), 1 << 60
_WORTH_IT = 8 * FUEL_A_STEP  # A kernel that stops sooner has gained nothing, so the host waits longer before the next.
_FILLING_CACHES = 2  # iterations


def _groups(code: Code, survey: Survey) -> Expr:
    """Of a size that changes, only an example is known."""
    offload = driver.offload_of(code)
    sizes = (Poly.of(2 * size.example) if survey.sources(size.expr) else size for size in survey.sizes)
    size = reduce(poly.larger, sizes, ONE)
    groups = poly.smaller(parts_of(size, offload.target.largest_group), Poly.of(offload.cooperating))
    return select(size.expr <= ONE_GROUP_UP_TO, 1, groups.expr)


class _Handover:
    def __init__(self, code: Code, loop: Persistent, region: Sequence[Any]) -> None:
        self._code, self._loop, self._survey = code, loop, Survey(loop.body)
        self._survey.note_uses_in(region)
        self._resume, self._cells = ir.Variable(I64), {value: ir.Variable(value.type) for value in self._survey.made}

    def _word(self, number: Expr | int) -> Expr:
        return self._code.address_of(driver.exchanged(self._code)) + number * 8

    def _put(self, address: Expr, value: Expr, number: int = 0) -> None:
        self._code.add(ir.Store(memory_at(address, I64), constant(number, I64), value, None))

    def _each_array(self, cache: int, table: Table) -> Iterator[tuple[Expr, Expr]]:
        """The body of a native loop over a cache, with the address of the array's words in the table, and the array."""
        code, counter = self._code, Expr("variable", I64)
        with code.block() as body:
            yield self._word(counter + table.first), code.load(code.address_of(cache) + counter * 8)
        code.add(ir.Loop(counter, _ZERO, _ZERO + fields.CACHED_ARRAYS, 1, (), (), (), (), body))

    def _send(self, grid: Grid) -> None:
        code, roots = self._code, []
        self._put(self._word(0), _ZERO)
        for key, number in grid.words.items():
            if not isinstance(key, Expr):
                word = code.load(STATE, I64, 8 * key) if isinstance(key, int) else as_word(code.read(key))
                roots += [word] if isinstance(key, int) and key < 0 else []
                self._put(self._word(number), word)
        for cache, table in grid.tables.items():
            for words, array in self._each_array(cache, table):
                self._put(words, _ZERO, OWNERS)
                with code.when(array.ne(0)):
                    holders = sum((root.eq(array).to(I32) for root in roots), constant(1, I32))
                    is_ours = code.load(array, I32).eq(holders) & code.load(array, I64, fields.WEAK_REFERENCES).eq(0)
                    self._put(words, select(is_ours, array, 0), OWNERS)
                    self._put(words, code.load(array, I64, fields.DATA), ADDRESSES)
                    self._put(words, code.load(code.load(array, I64, fields.SHAPE)), ROOMS)
                    for axis in range(table.rank):
                        extent = code.load(code.load(array, I64, fields.STRIDES), I64, 8 * axis)
                        self._put(words, extent, EXTENTS + fields.CACHED_ARRAYS * axis)

    def _receive(self, grid: Grid) -> None:
        code = self._code
        for cache, table in grid.tables.items():
            for words, array in self._each_array(cache, table):
                with code.when(array.ne(0)):
                    for axis in range(table.rank):
                        extent = code.load(words, I64, 8 * (EXTENTS + fields.CACHED_ARRAYS * axis))
                        self._put(code.load(array, I64, fields.STRIDES), extent, axis)
        roots: dict[int, Expr] = {}
        for key, number in grid.words.items():
            word = code.load(self._word(number))
            if not isinstance(key, int):
                code.add(ir.Assign(self._cells[key] if isinstance(key, Expr) else key, from_word(word, key.type)))
            elif key >= 0:
                code.put(key, word)
            else:
                code.do("Py_IncRef", roots.setdefault(key, word))
        outcome = code.load(self._word(OUTCOME))
        for root, word in roots.items():  # Only now, since the roots may have swapped their arrays.
            code.do("take", code.address_of(root), word)
        code.add(
            *(regions.Exit(number, outcome.ne(-number)) for number in grid.exits), ir.Assign(self._resume, outcome)
        )

    def _offer(self, grid: Grid, kernel: ir.Kernel, workspace: Expr, groups: Expr) -> None:
        code, waited, patience = self._code, ir.Variable(I64), ir.Variable(I64)
        code.add(ir.Assign(waited, (so_far := code.read(waited)) + 1))
        wanted = code.read(patience) + _FILLING_CACHES * bool(grid.tables)
        with code.when(so_far >= (0 if self._loop.is_eager else wanted)):
            self._send(grid)
            state, fuel = (state_in(workspace, False), grid.length), code.read(code.fuel)
            has_started = driver.launch_on_state(code, kernel, list(grid.scalars), groups, state, cooperates=True)
            code.add(ir.Assign(patience, select(has_started, 2 * code.read(patience) + 1, _NEVER)))
            with code.when(has_started):
                driver.download(code, state_in(workspace, True), constant(8 * grid.length, I64))
                self._receive(grid)
                has_paid = ((used := fuel - code.read(code.fuel)) < 0) | (used >= _WORTH_IT)
                code.add(ir.If(has_paid, [ir.Assign(patience, _ZERO)], [ir.Assign(waited, _ZERO)]))

    def statements(self) -> list[Any]:
        code = self._code
        with code.block() as head:
            code.exit = lambda: self._loop.exit
            workspace, groups = driver.word(code, Word.WORKSPACE), _groups(code, self._survey)
            grid = Grid(code, self._survey, workspace, groups)
            self._offer(grid, grid.built(self._loop.body), workspace, groups)
        self._stops = grid.stops
        return [ir.Repeat([*head, *self._resumable(self._loop.body)[0]])]

    def _kept(self, statement: Any) -> list[Any]:
        own = statement.body if isinstance(statement, Twofold) else [statement]
        return [*own, *(regions.Keep(result, self._cells[result]) for result in results_of(statement))]

    def _resumable(self, statements: Sequence[Any]) -> tuple[list[Any], int]:
        """With the number of the last stop among them, or 0. The stops are numbered in order."""
        done, run, last = list[Any](), list[Any](), 0

        def only_if_past(stop: int, body: list[Any]) -> list[Any]:
            return [ir.Read(now := Expr("variable", I64), self._resume), ir.If(now <= stop, body)] if body else []

        for statement in statements:
            if stop := self._stops.get(statement, 0):
                done += [*only_if_past(0, run), *only_if_past(stop, [ir.Assign(self._resume, _ZERO)])]
                run, last = [], stop
            blocks = list(map(self._resumable, blocks_of(statement)))
            if not blocks:
                run += self._kept(statement)
            elif not (inner := max(stop for _, stop in blocks)):
                run.append(_with_blocks(statement, [block for block, _ in blocks]))
            else:
                body = [rebuilt := _with_blocks(statement, [block for block, _ in blocks])]
                if isinstance(rebuilt, ir.If):
                    taken = select((now := Expr("variable", I64)).eq(0), rebuilt.condition, now <= blocks[0][1])
                    body = [ir.Read(now, self._resume), ir.If(taken, rebuilt.then, rebuilt.otherwise)]
                done += [*only_if_past(0, run), *only_if_past(inner, body)]
                run, last = [], inner
        return [*done, *run], last


def _with_blocks(statement: Any, blocks: Sequence[list[Any]]) -> Any:
    if isinstance(statement, ir.Block):  # Jumps know it by its identity.
        statement.body = blocks[0]
        return statement
    return ir.If(statement.condition, *blocks) if isinstance(statement, ir.If) else ir.Repeat(blocks[0])


def for_the_host(code: Code, statements: Sequence[Any], region: Sequence[Any]) -> list[Any]:
    """Each twofold step becomes the host's form, and each persistent loop gets its kernel."""
    found = []
    for statement in statements:
        if isinstance(statement, Persistent):
            try:
                found += _Handover(code, statement, region).statements()
                continue
            except HostOnly:
                pass
        if blocks := blocks_of(statement):
            found.append(_with_blocks(statement, [for_the_host(code, block, region) for block in blocks]))
        else:
            found += statement.body if isinstance(statement, Twofold) else [statement]
    return found
