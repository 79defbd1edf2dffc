"""Limit what a source may ask of the preprocessor, the readers and the translator.

Whatever can grow faster than the source, or recurse, is counted before the work is done. The limits are counts, so a
source that one machine takes is taken by all. docs/raw-kernels.md lists them.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

from fuseline.errors import CompileError


class Place(Protocol):
    @property
    def file(self) -> str: ...

    @property
    def line(self) -> int: ...


class Limit(NamedTuple):
    most: int
    what: str

    def check(self, amount: int, where: Place | None = None) -> None:
        """The error is no `Unreadable`, which the readers would pass over."""
        if amount > self.most:
            place = "" if where is None else f"{where.file}:{where.line}: "
            raise CompileError(f"{place}the source exceeds the limit of {self.most:,} {self.what}")


CHARACTERS = Limit(1 << 24, "characters in one file")
TOKENS = Limit(1_000_000, "tokens and line ends in one file")
# All of CUB, from CUDA 13.0, has 31 million characters, 4 million tokens and 4,362 inclusions, 573 of them of one file.
ALL_CHARACTERS = Limit(1 << 26, "characters in all, counting each inclusion and what macros produce")
ALL_TOKENS = Limit(8_000_000, "tokens and line ends in all, counting each inclusion")
INCLUDES = Limit(16_384, "inclusions in all")
REPEATS = Limit(2048, "inclusions of one file")
INCLUDE_DEPTH = Limit(64, "levels of includes; if a file includes itself, give it `#pragma once`")
# The allowance grows with the source, so a short one that explodes stops soon. <cuda/atomic> needs 1.4 for each token.
EXPANSION = Limit(400_000, "tokens from macros and repeated includes, and two more for each of its own")
ALLOWANCE = 2
USE_OF_A_MACRO, DIRECTIVE = 8, 16  # Each takes about as long as this many tokens.
MACRO_DEPTH = Limit(128, "levels of macros within macros")
CONDITION_DEPTH = Limit(512, "levels of #if")
DEPTH = Limit(512, "levels of nested brackets, operators, statements and calls")
OPERATORS = Limit(10_000, "operators in one chain; split the expression into statements")
# Clang recurses on these, and overflows a stack of 8 MiB before 9,000.
LINKS = Limit(2048, "assignments, conditions, loops and array types in one statement")
NUMBER = Limit(2048, "characters in a number")
TYPE_DEPTH = Limit(128, "levels of pointers, arrays and structs in a type")
MEMBERS = Limit(16_384, "members in a type, counting those of its members")
PARAMETER_BYTES = Limit(32_764, "bytes of parameters")  # CUDA's own
INSTANCES = Limit(32, "combinations of address spaces with which one function is called")
BARRIERS = Limit(4096, "barriers in one function, counting each call of a function that has some")
REREADINGS = Limit(256, "readings of one type or initialiser, which double with each one around it")
COPIED = Limit(1 << 24, "characters of constants, names and types that its translation writes out")

_FRAMES_IN_A_LEVEL = 32  # A call takes 13, and each of the ten levels of precedence may add one.


class Meter:
    """How much of a limit one source has used."""

    def __init__(self, limit: Limit) -> None:
        self._limit, self._used = limit, 0

    def allow(self, more: int) -> None:
        self._used -= more

    def add(self, amount: int, where: Place | None = None) -> None:
        self._used += amount
        self._limit.check(self._used, where)

    @contextmanager
    def level(self, where: Place) -> Iterator[None]:
        self.add(1, where)
        try:
            yield
        finally:
            self._used -= 1


@contextmanager
def room_to_recurse() -> Iterator[None]:
    """So that `DEPTH` is met before Python's own limit, however deep the caller is. The runtime's lock is held."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(min(before + DEPTH.most * _FRAMES_IN_A_LEVEL, (1 << 31) - 1))
    try:
        yield
    finally:
        sys.setrecursionlimit(before)
