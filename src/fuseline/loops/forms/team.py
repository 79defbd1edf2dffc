"""A team is the threads that run a stretch of a region together: one thread, one group, or all groups of a launch.

Every thread works out all the numbers and takes the same branches, and they share the elements of each loop nest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuseline.codegen import ir
from fuseline.codegen.ir import State
from fuseline.codegen.regions import memory_at
from fuseline.graph.ops.casts import memory_type
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import F32, F64, I64, INDEX32, U32, Expr, Type, constant, parts
from fuseline.graph.ops.scalar import Number as Register
from fuseline.loops.forms.driver import offload_of
from fuseline.loops.forms.hazards import Access, Hazards
from fuseline.loops.forms.threads import ZERO_INDEX, Threads
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import Poly
from fuseline.loops.model.values import Array


def as_word(value: Expr) -> Expr:
    """Its bits, in an I64."""
    return value.bits_as(I64) if value.type == F64 else (value.bits_as(U32) if value.type == F32 else value).to(I64)


def from_word(word: Expr, type: Type) -> Expr:
    return word.bits_as(F64) if type == F64 else word.to(U32).bits_as(F32) if type == F32 else word.to(type)


class Team(Threads):
    """As it is here, a team lies within one group."""

    def __init__(self, code: Code, threads: int) -> None:
        super().__init__(code, threads)
        self.thread, self.filling = self.thread if threads > 1 else ZERO_INDEX, threads
        self.rank, self.groups = ZERO_INDEX, constant(1, INDEX32)  # this group's number in the team, and their count
        self.hazards, self.is_first = Hazards(offload_of(code).beginnings), self.thread.eq(0)
        self._pairs: list[ir.Memory] = []

    def _memory(self, array: Array) -> tuple[ir.Memory, Expr]:
        return memory_at(self.own(array.address.expr), memory_type(array.dtype)), ZERO_INDEX

    def over(self, groups: Poly, body: Callable[..., None], at_once: int = 1) -> None:
        def stateless(group: Expr, state: State) -> State:
            body(*(group + self.groups * turn for turn in range(at_once)))
            return state

        self.fold(self.rank, self.number(groups), self.groups * at_once, (), stateless)

    def meet(self) -> None:
        """Wait for all the team's threads, and for their reads and writes so far."""
        if self.threads > 1:
            self.barrier()
        self.hazards.pending = []

    def prepare_for(self, accesses: Sequence[Access]) -> None:
        if self.hazards.must_wait_for(accesses):
            self.meet()
        self.hazards.note(accesses)

    def passed_round(self, values: State, giver: tuple[Expr, Expr], taker: tuple[Expr, Expr | None]) -> State:
        """All steps use the same shared memory, so each first waits for the last."""
        self._pairs += [self.shared_array(I64, self.threads) for _ in values[len(self._pairs) :]]
        self.barrier()
        for memory, value in zip(self._pairs, values, strict=False):
            self.store(memory, giver[0], as_word(value), giver[1])
        self.barrier()
        return tuple(
            from_word(self.load(memory, *taker), x.type) for memory, x in zip(self._pairs, values, strict=False)
        )

    def total(self, own: Register, dtype: DType, merge: Callable[[Expr, Register], Register]) -> State:
        """For every thread, from what each group's first thread has. `merge` totals what some threads hold."""
        self.hazards.pending = []
        if self.threads == 1:
            return parts(own)
        return self.passed_round(self.owned(own), (ZERO_INDEX, self.is_first), (ZERO_INDEX, None))
