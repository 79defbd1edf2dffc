"""A persistent kernel: all groups of a launch run a loop together, until they come to what only the host can do.

The kernel takes the loop's variables in *words*, and gives them back with an *outcome*. That is the number of a *stop*,
which is a statement from which the host goes on, or it says which of the region's exits a failed check has taken.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from fuseline.codegen import ir, regions
from fuseline.codegen.ir import State
from fuseline.codegen.printers.llvm_objects import CACHED_ARRAYS
from fuseline.codegen.regions import STATE, memory_at
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import I64, INDEX32, U32, Expr, constant, from_parts, select
from fuseline.graph.ops.scalar import Number as Register
from fuseline.loops.forms.driver import offload_of
from fuseline.loops.forms.team import as_word, from_word
from fuseline.loops.model.code import TRUE, Code
from fuseline.loops.model.offload import PARTIALS, STATE_WORDS
from fuseline.loops.model.poly import ZERO
from fuseline.loops.model.values import Array
from fuseline.loops.teams.survey import Survey, root_of
from fuseline.loops.teams.translation import HostOnly, Translation

OUTCOME, _FIRST_FREE = 1, 2  # The first word is the counter of the barriers.
# The fields of a cache's table, each with a word for every array. The last has as many rows as the arrays have axes.
OWNERS, ADDRESSES, ROOMS, EXTENTS = range(0, 4 * CACHED_ARRAYS, CACHED_ARRAYS)
# A variable, a slot of the state block, or a value that the host will need at a stop
Key: TypeAlias = ir.Variable | int | Expr


class Table(NamedTuple):
    """The arrays of one of the host's caches. One that anything but the loop's own roots holds has 0 for its owner."""

    first: int
    rank: int


def state_in(workspace: Expr, is_given_back: bool) -> Expr:
    return workspace + (16 * PARTIALS + 8 * STATE_WORDS * is_given_back)


class Grid(Translation):
    def __init__(self, code: Code, survey: Survey, workspace: Expr, groups: Expr) -> None:
        super().__init__(code, offload_of(code).target.largest_group, survey)
        self.rank, self.groups = self.group, self.passed(groups.to(INDEX32))
        self.filling *= offload_of(code).cooperating
        self.words: dict[Key, int] = {}
        self.tables: dict[int, Table] = {}  # by the cache's first slot
        self.stops: dict[Any, int] = {}
        self.exits: dict[int, None] = {}
        self.length, self._workspace = _FIRST_FREE, workspace
        self._state, self._end = self.shared_array(I64, STATE_WORDS), ir.Block()
        self._outcome, self._meetings, self._turn = ir.Variable(I64), ir.Variable(U32), ir.Variable(INDEX32)
        self._present: Any = None

    def _reserve(self, count: int) -> int:
        self.length += count
        return self.length - count

    def _place(self, key: Key) -> Expr:
        return constant(self.words[key] if key in self.words else self.words.setdefault(key, self._reserve(1)), INDEX32)

    def _put(self, key: Key, value: Expr) -> None:
        self.store(self._state, self._place(key), as_word(value), self.is_first)

    def assign(self, key: ir.Variable | int, value: Expr) -> None:
        """What the loop never reads needs no register."""
        if isinstance(key, int) or key in self.survey.read:
            return super().assign(key, value)
        return self._put(key, value)

    def _leave(self, outcome: int) -> None:
        self.add(ir.Assign(self._outcome, constant(outcome, I64)), ir.Break(self._end))

    def _stop(self, statement: Any) -> None:
        for value in self.survey.live_at(statement):
            self._put(value, self.taken(value))
        self._leave(self.stops.setdefault(statement, len(self.stops) + 1))

    def other(self, statement: Any) -> bool:
        memory = statement.memory if isinstance(statement, ir.Store) else None
        try:
            if isinstance(statement, regions.Exit):
                with self.when(TRUE if statement.unless is None else ~self.taken(statement.unless)):
                    self._leave(-statement.number)
                self.exits[statement.number] = None
                return statement.unless is not None
            if isinstance(memory, ir.Pointer) and memory.address is STATE and statement.index.detail >= 0:
                self._put(statement.index.detail, self.taken(statement.value))
                return True
        except HostOnly:
            pass
        self._stop(statement)
        return False

    def _translated(self, statement: Any) -> bool:
        self._present = statement
        return super()._translated(statement)

    def meet(self) -> None:
        self.add(ir.Assign(self._meetings, until := self.read(self._meetings) + self.groups.to(U32)))
        self.add(ir.GridBarrier(memory_at(state_in(self.passed(self._workspace), False), U32), until))
        self.hazards.pending = []

    def total(self, own: Register, dtype: DType, merge: Callable[[Expr, Register], Register]) -> State:
        """Two places for the parts take turns, so that no group writes its next part while another reads the last."""
        cells, partials = [ir.Variable(x.type) for x in self.owned(own)], self.code.atom(self._workspace)
        self.add(*map(ir.Assign, cells, self.owned(own)))
        with self.when(self.groups > 1):
            self.add(ir.Assign(self._turn, first := PARTIALS // 2 - self.read(self._turn)))
            self.put(array := Array(dtype, (), (), partials, ZERO), first + self.rank, own, self.is_first)
            self.meet()
            is_there = self.thread < self.groups
            self.add(
                *map(ir.Assign, cells, self.owned(merge(is_there, self.fetch(array, first + self.thread, is_there))))
            )
        return super().total(from_parts(tuple(map(self.read, cells))), dtype, merge)

    def allocate(self, address: Expr, cache: int, array: Array) -> State:
        """Each thread looks at one array of the cache. If none is free, the host makes another."""
        if cache not in self.tables:
            self.tables[cache] = Table(self._reserve(EXTENTS + CACHED_ARRAYS * array.ndim), array.ndim)
        size, extents = self.own(array.size.expr), [self.own(extent.expr) for extent in array.shape]
        self.survey.roots[root := root_of(address)], first = None, self.tables[cache].first
        self.assign(root, constant(0, I64))
        owner, room = (self.load(self._state, self.thread % CACHED_ARRAYS + (first + x), None) for x in (OWNERS, ROOMS))
        is_free = ~self.holds(owner) & (room >= size)
        agreeing = self.vote(is_free.to(U32), 0)
        with self.when((free := select(is_free, agreeing, agreeing ^ 0xFFFFFFFF)).eq(0)):
            self._scopes.append((self.depth, {}))
            self._stop(self._present)
            self._scopes.pop()
        entry = Expr("count_bits", U32, (free & (0 - free)) - 1).to(INDEX32) + first
        for axis, extent in enumerate(extents):
            self.store(self._state, entry + (EXTENTS + CACHED_ARRAYS * axis), extent, self.is_first)
        owner, data = (self.load(self._state, entry + field, None) for field in (OWNERS, ADDRESSES))
        self.assign(root, owner)
        self.hazards.note_new(array)
        return owner, data

    def _copy(self, source: ir.Memory, target: ir.Memory) -> None:
        def some(first: Expr) -> None:
            inside = (place := first + self.thread) < self.length
            self.store(target, place, self.load(source, place, inside), inside)

        self.each(constant(OUTCOME, INDEX32), constant(self.length, INDEX32), self.threads, some)

    def built(self, body: Sequence[Any]) -> ir.Kernel:
        self._end.body, _ = self.nested([ir.Repeat(body)])
        places = {key: self._place(key) for key in self.registers}
        if self.length > STATE_WORDS or not self.goes_round:  # The loops inside it may still have kernels.
            raise HostOnly
        given, back = (memory_at(state_in(self.passed(self._workspace), each), I64) for each in (False, True))
        self._copy(given, self._state)
        self.barrier()
        for key, register in self.registers.items():
            self.add(ir.Assign(register, from_word(self.load(self._state, places[key], None), register.type)))
        self.add(self._end)
        self.barrier()
        for key, register in self.registers.items():
            self._put(key, self.read(register))
        self.store(self._state, constant(OUTCOME, INDEX32), self.read(self._outcome), self.is_first)
        self.barrier()
        with self.when(self.rank.eq(0)):
            self._copy(self._state, back)
        kernel = self.kernel("persistent", self.threads)
        return replace(kernel, functions=[replace(kernel.functions[0], alone=True)])
