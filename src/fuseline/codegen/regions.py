"""The statements that a compiled loop needs beyond those of `ir`: exits, calls and threads.

An address, of memory or of a Python object, is an I64. A region is one function of the address of its state block.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fuseline.codegen.ir import Memory, Pointer, Variable
from fuseline.graph.ops.scalar import I64, Expr, Type

STATE = Expr("variable", I64)


def memory_at(address: Expr, type: Type) -> Pointer:
    return Pointer(type, 0, address=address)


@dataclass(frozen=True, eq=False)
class Exit:
    """Unless the condition holds, put the number in the first word of the state block, and return."""

    number: int
    unless: Expr | None = None


@dataclass(frozen=True, eq=False)
class Keep:
    """Put a value that has just been made in the variable. Outside this block it is read from there."""

    value: Expr
    variable: Variable


@dataclass(frozen=True, eq=False)
class Call:
    """Of a function of the process or of `llvm_objects` by its name, or of any by its address."""

    result: Expr | None
    function: str | Expr
    args: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Compress:
    """Store the lanes that the mask picks at consecutive places."""

    memory: Memory
    index: Expr
    value: Expr
    mask: Expr


@dataclass(frozen=True, eq=False)
class Parallel:
    """Run the body once for each task. It may read any value from outside, and no Variable."""

    task: Expr
    tasks: Expr
    threads: Expr
    pool: tuple[Expr, Expr]  # the addresses of the thread pool's function, and of its slots
    body: list[Any]


def lanes_set(mask: Expr) -> Expr:
    """How many lanes of a vector of bools are true."""
    return Expr("count", I64, mask, lanes=1)
