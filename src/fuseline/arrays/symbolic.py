"""A float argument of a function that is being traced.

Arithmetic on it is written to a tape, and an array operation takes it as a kernel argument. Any other use
depends on its value, and pins the trace to that value.
"""

from __future__ import annotations

import gc
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class ScalarTape:
    """Its first cells are the arguments. Each later one is a constant, or a function of earlier cells."""

    def __init__(self) -> None:
        self.steps: list[tuple[Callable[..., float] | None, Any]] = []
        self.handed_out: dict[int, tuple[float, int]] = {}  # by id: a float that an operation took, and its cell
        self.floats: list[weakref.ref[TracedFloat]] = []
        self.arguments, self.pinned = 0, False

    def argument(self, value: float) -> TracedFloat:
        self.arguments += 1
        return TracedFloat(self, value, self.arguments - 1)

    def add(self, function: Callable[..., float] | None, detail: Any) -> int:
        self.steps.append((function, detail))
        return self.arguments + len(self.steps) - 1

    def release(self) -> None:
        """Put plain floats in place of the traced ones that the function left in lists, dicts and objects."""
        left = tuple(filter(lambda found: found is not None, (reference() for reference in self.floats)))
        self.floats = []
        for holder in gc.get_referrers(*left) if left else ():
            places = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", {})
            if isinstance(places, dict | list):
                for place in list(places) if isinstance(places, dict) else range(len(places)):
                    if type(places[place]) is TracedFloat and places[place].tape is self:
                        places[place] = places[place].value

    def play(self, arguments: Sequence[float]) -> list[float]:
        cells = list(arguments)
        for function, detail in self.steps:
            cells.append(detail if function is None else function(*[cells[cell] for cell in detail]))
        return cells


class TracedFloat:
    __slots__ = ("__weakref__", "cell", "tape", "value")

    def __init__(self, tape: ScalarTape, value: float, cell: int) -> None:
        self.tape, self.value, self.cell = tape, value, cell
        tape.floats.append(weakref.ref(self))

    def placeholder(self) -> float:
        """A new object with the value. If that very object reaches the log, it stands for this cell."""
        fresh = self.value * 1.0
        self.tape.handed_out[id(fresh)] = fresh, self.cell
        return fresh

    def pin(self) -> float:
        self.tape.pinned = True
        return self.value

    @property  # type: ignore[misc, unused-ignore]
    def __class__(self) -> type:  # type: ignore[override, unused-ignore]
        return float

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pin(), name) if hasattr(float, name) else object.__getattribute__(self, name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pin(), dtype)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(function, method)(*map(pinned, inputs), **options)


def pinned(value: Any) -> Any:
    return value.pin() if type(value) is TracedFloat else value


def _taped(function: Callable[..., Any], reflected: bool) -> Callable[..., Any]:
    def method(self: TracedFloat, *other: Any) -> Any:
        operands, tape = (*other, self) if reflected else (self, *other), self.tape
        if other and hasattr(other[0], "_storage"):
            return NotImplemented  # one of our arrays, which will ask for a placeholder
        if not all(type(x) in (int, float) or (type(x) is TracedFloat and x.tape is tape) for x in operands):
            return function(*map(pinned, operands))
        try:
            value = function(*[x.value if type(x) is TracedFloat else x for x in operands])
        except ArithmeticError:
            tape.pinned = True  # The function may catch it and take another path.
            raise
        cells = [x.cell if type(x) is TracedFloat else tape.add(None, x) for x in operands]
        return TracedFloat(tape, value, tape.add(function, cells))

    return method


def _pinning(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedFloat, *other: Any) -> Any:
        if other and hasattr(other[0], "_storage"):
            return NotImplemented
        return function(*map(pinned, (*other, self) if reflected else (self, *other)))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs"):
    _make = _pinning if _name == "pow" else _taped  # A power may turn out complex.
    setattr(TracedFloat, f"__{_name}__", _make(getattr(operator, _name), False))
    if hasattr(float, f"__r{_name}__"):
        setattr(TracedFloat, f"__r{_name}__", _make(getattr(operator, _name), True))
for _function in (float, int, bool, complex, hash, repr, str, format, round, divmod, math.floor, math.ceil, math.trunc):
    setattr(TracedFloat, f"__{_function.__name__}__", _pinning(_function))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(TracedFloat, f"__{_name}__", _pinning(getattr(operator, _name)))
