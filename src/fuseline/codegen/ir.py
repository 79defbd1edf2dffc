"""The loop IR: a few statements around the pure expressions of `graph.scalar`.

Nothing is assigned twice. A loop carries its state as values, so an expression means the same wherever it
is used, and a printer writes each one once, outside every loop on which it does not depend.

Users' code also branches. What it carries across a branch or round a loop goes through a Variable, and in such
a function an expression is computed where it is first needed.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from operator import and_
from typing import Any, TypeAlias

from fuseline.graph.ops.scalar import U32, Expr, Type

State: TypeAlias = tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Memory:
    type: Type
    number: int
    shared_length: int = 0  # 0 for a buffer among the arguments; else an array that a group of threads shares
    private: bool = False  # each thread has its own copy of that array


@dataclass(frozen=True, eq=False, kw_only=True)
class Pointer(Memory):
    """Memory at an address that is worked out at run time. Only LLVM and CUDA have it, and likewise a Block."""

    address: Expr


@dataclass(frozen=True, eq=False)
class Load:
    """A vector result with a scalar index reads consecutive elements. What is masked off reads as zero."""

    result: Expr
    memory: Memory
    index: Expr
    mask: Expr | None


@dataclass(frozen=True, eq=False)
class Store:
    """A vector value with a scalar index writes consecutive elements. Lanes write in order."""

    memory: Memory
    index: Expr
    value: Expr
    mask: Expr | None
    atomic_maximum: bool = False


@dataclass(frozen=True, eq=False)
class Prefetch:
    """On a CPU, start to bring this element's line into the cache. It need not exist."""

    memory: Memory
    index: Expr


@dataclass(frozen=True, eq=False)
class Loop:
    """`carried` starts as `initial` and becomes `following` after each iteration. `results` is its last value."""

    counter: Expr
    start: Expr
    stop: Expr
    step: int
    carried: State
    initial: State
    following: State
    results: State
    body: Sequence[Statement]


@dataclass(frozen=True, eq=False)
class Exchange:
    """Take the value of the thread in this warp whose number differs by `distance`, as an exclusive or."""

    result: Expr
    value: Expr
    distance: int


class Barrier:
    """Wait for the group's threads, and for their reads and writes so far."""


@dataclass(frozen=True, eq=False)
class GridBarrier:
    """A Barrier among all groups of a cooperative launch. Each adds 1 to the counter, and waits for this sum."""

    counter: Pointer
    until: Expr


@dataclass(frozen=True, eq=False)
class Vote:
    """The result has a bit for each thread of a warp of 32 that agrees with this one on that bit of the word."""

    result: Expr
    word: Expr
    bit: int


class WarpBarrier:
    """A Barrier among the threads of one warp."""


@dataclass(frozen=True, eq=False)
class Compute:
    """Compute these here and not where they are used, so that what they are made from can be dropped."""

    values: State


@dataclass(frozen=True, eq=False)
class Variable:
    """It starts as zero."""

    type: Type


@dataclass(frozen=True, eq=False)
class Read:
    result: Expr
    variable: Variable


@dataclass(frozen=True, eq=False)
class Assign:
    variable: Variable
    value: Expr


@dataclass(frozen=True, eq=False)
class If:
    condition: Expr
    then: Sequence[Statement]
    otherwise: Sequence[Statement] = ()


@dataclass(frozen=True, eq=False)
class Repeat:
    """Until a break. With `once`, every way through the body ends in one."""

    body: Sequence[Statement]
    once: bool = False


@dataclass(frozen=True, eq=False)
class Jump:
    kind: str  # break or continue, in the innermost Repeat


@dataclass(eq=False)
class Block:
    body: list[Any] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Break:
    """Go to the end of a block that is open."""

    block: Block


@dataclass(frozen=True, eq=False)
class Atomic:
    """The result is the old value. compare_exchange works on an element's bits, as an unsigned integer."""

    result: Expr | None
    op: str  # add, min, max, and, or, xor, exchange or compare_exchange
    memory: Memory
    index: Expr
    value: Expr
    expected: Expr | None = None


@dataclass(frozen=True, eq=False)
class Line:
    """Where in the user's source the statements after it come from."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.number} {json.dumps(self.file)}"


_Together: TypeAlias = Exchange | Barrier | GridBarrier | Vote | WarpBarrier
_Flow: TypeAlias = Read | Assign | If | Repeat | Jump | Block | Break | Line
Statement: TypeAlias = Load | Store | Prefetch | Loop | _Together | Compute | _Flow | Atomic


@dataclass(frozen=True, eq=False)
class Routine:
    """A pure function with loops. `Expr("invoke", type, wanted, *args)` runs it, but only where `wanted` holds."""

    parameters: Sequence[Expr]
    arrays: Sequence[Memory]
    body: Sequence[Statement]
    result: Expr


@dataclass(frozen=True)
class Function:
    name: str
    threads: int  # in a group
    shared: Sequence[Memory]
    body: Sequence[Statement]
    exact: bool = True  # otherwise a compiler may contract and rearrange its float arithmetic
    branches: bool = False  # it is a user's, and describes one thread, on a CPU too
    alone: bool = False  # few groups run at once, so a compiler need not save registers by putting loads off


@dataclass(frozen=True)
class Kernel:
    """Functions that run one after another on one block of arguments, each of which takes 8 bytes.

    The block holds the sizes, then the buffers' addresses, then the scalars.
    """

    index: Type
    sizes: int
    buffers: Sequence[Memory]
    scalars: Sequence[Type]
    functions: Sequence[Function]


def statements_in(body: Sequence[Statement]) -> Iterator[Statement]:
    """Those inside loops and branches too."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop | Repeat | Block):
            yield from statements_in(statement.body)
        elif isinstance(statement, If):
            yield from statements_in([*statement.then, *statement.otherwise])


def expressions_in(body: Sequence[Statement], *more: Expr) -> set[Expr]:
    """Those of the routines that it invokes too."""
    parts = [part for statement in statements_in(body) for part in vars(statement).values()]
    waiting = [x for part in parts for x in (part if isinstance(part, tuple) else [part]) if isinstance(x, Expr)]
    waiting += more
    seen: set[Expr] = set()
    while waiting:
        if (expr := waiting.pop()) not in seen:
            seen.add(expr)
            waiting += expr.args
            if expr.op == "invoke":
                seen |= expressions_in(expr.detail.body, expr.detail.result)
    return seen


def types_in(kernel: Kernel) -> set[Type]:
    """Every type that the kernel takes or computes with."""
    exprs = expressions_in([statement for function in kernel.functions for statement in function.body])
    return {kernel.index, *kernel.scalars, *(memory.type for memory in kernel.buffers), *(expr.type for expr in exprs)}


def ramp(type: Type, lanes: int) -> Expr:
    """0, 1, 2 and so on."""
    return Expr("ramp", type, lanes=lanes)


def shuffle(picks: Sequence[int], *vectors: Expr) -> Expr:
    """These lanes of one vector, or of two laid end to end."""
    return Expr("shuffle", vectors[0].type, *vectors, detail=tuple(picks), lanes=len(picks))


def pack(values: Sequence[Expr]) -> Expr:
    return Expr("pack", values[0].type, *values, lanes=len(values))


def spread(value: Expr, lanes: int) -> Expr:
    """The value in every lane."""
    return value if value.lanes == lanes else Expr("spread", value.type, value, lanes=lanes)


def all_of(conditions: Sequence[Expr | None]) -> Expr | None:
    present = dict.fromkeys(condition for condition in conditions if condition is not None)
    return reduce(and_, present) if present else None


class Builder:
    """Collects one function's statements."""

    def __init__(self) -> None:
        self.blocks: list[list[Statement]] = [[]]
        self.shared: list[Memory] = []

    @property
    def depth(self) -> int:
        return len(self.blocks) - 1

    def _variable(self, type: Type, lanes: int = 1, depth: int | None = None) -> Expr:
        return Expr("variable", type, lanes=lanes, depth=self.depth if depth is None else depth)

    def load(self, memory: Memory, index: Expr, mask: Expr | None, lanes: int = 1, invariant: bool = False) -> Expr:
        """An invariant load reads nothing that the open loops write, so it moves out of those that it can."""
        depth = max(index.depth, 0 if mask is None else mask.depth) if invariant else self.depth
        result = self._variable(memory.type, max(lanes, index.lanes), depth)
        self.blocks[depth].append(Load(result, memory, index, mask))
        return result

    def store(self, memory: Memory, index: Expr, value: Expr, mask: Expr | None, atomic_maximum: bool = False) -> None:
        self.blocks[-1].append(Store(memory, index, value, mask, atomic_maximum))

    def loop(
        self,
        start: Expr,
        stop: Expr,
        step: int,
        initial: State,
        iteration: Callable[[Expr, State], State],
        lanes: int = 1,
    ) -> State:
        self.blocks.append([])
        counter = self._variable(start.type)
        initial = tuple(spread(value, max(lanes, value.lanes)) for value in initial)
        carried = tuple(self._variable(value.type, value.lanes) for value in initial)
        following = tuple(spread(new, old.lanes) for new, old in zip(iteration(counter, carried), carried, strict=True))
        body = self.blocks.pop()
        results = tuple(self._variable(value.type, value.lanes) for value in initial)
        self.blocks[-1].append(Loop(counter, start, stop, step, carried, initial, following, results, body))
        return results

    def each(self, start: Expr, stop: Expr, step: int, iteration: Callable[[Expr], None]) -> None:
        """A loop that carries nothing."""

        def stateless(counter: Expr, state: State) -> State:
            iteration(counter)
            return state

        self.loop(start, stop, step, (), stateless)

    def exchange(self, value: Expr, distance: int) -> Expr:
        result = self._variable(value.type)
        self.blocks[-1].append(Exchange(result, value, distance))
        return result

    def vote(self, word: Expr, bit: int) -> Expr:
        self.add(Vote(result := self._variable(U32), word, bit))
        return result

    def add(self, *statements: Statement) -> None:
        self.blocks[-1] += statements

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Collect the statements for an If or a Repeat."""
        self.blocks.append([])
        try:
            yield self.blocks[-1]
        finally:
            self.blocks.pop()

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        self.add(If(condition, body))

    def read(self, variable: Variable, into: Expr | None = None) -> Expr:
        result = self._variable(variable.type) if into is None else into
        self.add(Read(result, variable))
        return result

    def atomic(self, op: str, memory: Memory, index: Expr, value: Expr, expected: Expr | None = None) -> Expr:
        self.add(Atomic(result := self._variable(value.type), op, memory, index, value, expected))
        return result

    def compute(self, values: Sequence[Expr]) -> None:
        self.blocks[-1].append(Compute(tuple(values)))

    def barrier(self) -> None:
        self.blocks[-1].append(Barrier())

    def shared_array(self, type: Type, length: int, private: bool = False) -> Memory:
        self.shared.append(Memory(type, len(self.shared), length, private))
        return self.shared[-1]

    def function(self, name: str, threads: int, exact: bool = True) -> Function:
        return Function(name, threads, self.shared, self.blocks[0], exact)
