"""Symbolic sizes, with which the planner runs as it does with integers, and leaves a tape of all that it relied on.

A `Size` carries its value, so each comparison and each look-up has the outcome that it has with that value. It is no
`int`, so nothing can read the value unseen. Arithmetic goes on the tape, a comparison becomes a guard, and a conversion
to a plain number *pins* the value by a guard. The sizes that have been hashed must stay equal or unequal to each other,
and to 0 and 1, since a look-up that misses compares nothing.

A size is equal to its value, so it must not reach a cache that outlasts the tape. Pin it first.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

from fuseline.graph.ir.tape import Mismatch, Tape

_T = TypeVar("_T")


def _check(function: Callable[..., Any], outcome: Any, *operands: Any) -> None:
    if function(*operands) != outcome:
        raise Mismatch


def _all_differ(*numbers: Any) -> bool:
    return len(set(numbers)) == len(numbers)


class SizeTape(Tape):
    """Each step is on it once."""

    def __init__(self, numbers: Sequence[int]) -> None:
        """No two numbers are equal, and none is 0 or 1. That also holds of any numbers that it is played with."""
        super().__init__(len(numbers))
        self.sizes: list[Any] = [Size(self, number, cell) for cell, number in enumerate(numbers)]
        self.results: dict[tuple[Any, ...], Any] = {}  # by a function and its operands' cells
        self._constants: dict[tuple[type, Any], int] = {}
        self._guards: list[int] = []
        self.hashed: dict[Any, int] = {0: self.cell_of(0), 1: self.cell_of(1)}  # by value: the first cell that had it
        for size in self.sizes:
            hash(size)

    def cell_of(self, number: Any) -> int:
        if type(number) is Size:
            return number.cell
        if (key := (type(number), number)) not in self._constants:
            self._constants[key] = self.add(None, number)
        return self._constants[key]

    def guard(self, function: Callable[..., Any], cells: Sequence[int], outcome: _T) -> _T:
        if (key := (function, *cells)) not in self.results:
            self.results[key] = outcome
            self._guards.append(self.add(partial(_check, function, outcome), cells))
        return outcome

    def finished(self, wanted: Iterable[Sequence[Any]]) -> tuple[Tape, list[list[int]]]:
        """A tape of the guards and the wanted numbers alone, with the cells of those numbers."""
        rows = [list(map(self.cell_of, row)) for row in wanted]
        self.guard(_all_differ, list(self.hashed.values()), True)
        steps, needed = list(enumerate(self.steps, self.arguments)), set(self._guards).union(*rows)
        for cell, (function, detail) in reversed(steps):
            if function is not None and cell in needed:
                needed.update(detail)
        tape, moved = Tape(self.arguments), {cell: cell for cell in range(self.arguments)}
        for cell, (function, detail) in steps:
            if cell in needed:
                moved[cell] = tape.add(function, detail if function is None else [moved[own] for own in detail])
        return tape, [[moved[cell] for cell in row] for row in rows]


class Size:
    """An integer, or a float that an estimate has made of some."""

    __slots__ = ("cell", "is_hashed", "tape", "value")

    def __init__(self, tape: SizeTape, value: Any, cell: int) -> None:
        self.tape, self.value, self.cell, self.is_hashed = tape, value, cell, False

    def __hash__(self) -> int:
        if not self.is_hashed:
            self.is_hashed, first = True, self.tape.hashed.setdefault(self.value, self.cell)
            if first != self.cell:
                self.tape.guard(operator.eq, (self.cell, first), True)
        return hash(self.value)

    def __eq__(self, other: Any) -> bool:
        if self.is_hashed and (other.is_hashed if type(other) is Size else other in (0, 1)):
            return self.value == _plain(other)  # type: ignore[no-any-return]
        return _equal(self, other)  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1  # type: ignore[operator]

    def __abs__(self) -> Any:
        return -self if self < 0 else self  # type: ignore[operator]

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __index__(self) -> int:
        return decided(operator.index, self)

    def __int__(self) -> int:
        return decided(int, self)

    def __float__(self) -> float:
        return decided(float, self)

    def __round__(self) -> int:
        return int(decided(round, self))


def _plain(number: Any) -> Any:
    return number.value if type(number) is Size else number


def decided(function: Callable[..., _T], *numbers: Any) -> _T:
    """What a pure function gives for plain numbers. If any of these is a size, a guard calls the function again."""
    for number in numbers:
        if type(number) is Size:
            return number.tape.guard(function, list(map(number.tape.cell_of, numbers)), function(*map(_plain, numbers)))
    return function(*numbers)


def _comparison(function: Callable[[Any, Any], bool]) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if type(other) is Size:
            return self.tape.guard(function, (self.cell, other.cell), function(self.value, other.value))
        return self.tape.guard(function, (self.cell, self.tape.cell_of(other)), function(self.value, other))

    return method


def _arithmetic(function: Callable[[Any, Any], Any], neutral: int | None, reflected: bool) -> Callable[..., Any]:
    def method(self: Size, other: Any) -> Any:
        if type(other) is int and other == neutral:
            return self
        if type(other) is int and other == 0 and function is operator.mul:
            return 0
        tape, operands = self.tape, (other, self) if reflected else (self, other)
        key = function, tape.cell_of(operands[0]), tape.cell_of(operands[1])
        if (result := tape.results.get(key)) is None:
            result = tape.results[key] = Size(tape, function(*map(_plain, operands)), tape.add(function, key[1:]))
        return result

    return method


_equal = _comparison(operator.eq)
for _name in ("lt", "le", "gt", "ge"):
    setattr(Size, f"__{_name}__", _comparison(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or"):
    _function, _neutral = getattr(operator, f"__{_name}__"), {"add": 0, "mul": 1}.get(_name)
    setattr(Size, f"__{_name}__", _arithmetic(_function, 0 if _name == "sub" else _neutral, False))
    setattr(Size, f"__r{_name}__", _arithmetic(_function, _neutral, True))
