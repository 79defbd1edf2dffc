"""A number that is an argument of a function that is being traced.

Arithmetic on it is written to a tape, and an array operation takes it as a kernel argument. A comparison puts its
outcome on the tape, and any other use *pins* the number: a replay must then find the same outcome, or the same value.
"""

from __future__ import annotations

import math
import operator
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np

from fuseline.arrays.containers import mapped
from fuseline.arrays.kinds import OURS
from fuseline.arrays.referrers import replace_everywhere
from fuseline.graph.ir.tape import Mismatch, Tape


def same_number(first: Any, second: Any) -> bool:
    """NaN is the same as NaN, and -0.0 is not the same as 0.0."""
    return bool(first == second != 0) or repr(first) == repr(second)


def _expect(value: Any, found: Any) -> None:
    if not same_number(value, found):
        raise Mismatch


class ScalarTape(Tape):
    def __init__(self, arguments: Sequence[Any]) -> None:
        super().__init__(len(arguments))
        self.handed_out: dict[int, tuple[float, int]] = {}  # by id: a float that an operation took, and its cell
        self.numbers: list[weakref.ref[TracedNumber]] = []
        self.has_checks = False
        self.thread: int | None = threading.get_ident()  # while the function runs
        # If it is set, it makes a lazy scalar of a float64 that NumPy works out from the numbers, which pins none.
        self.as_float64: Callable[[TracedFloat], Any] | None = None
        self._pins: dict[int, int] = {}  # by cell: the step that checks it

    def is_open(self) -> bool:
        return self.thread == threading.get_ident()

    def apply(self, function: Callable[..., Any], *operands: Any) -> int:
        """An operand is a traced number or a constant."""
        return self.add(
            function, [x.cell if type(x) in TRACED and x.tape is self else self.add(None, pinned(x)) for x in operands]
        )

    def require(self, cell: int, value: Any) -> int:
        self.has_checks = True
        return self.add(partial(_expect, value), [cell])

    def pin(self, cell: int, value: Any) -> None:
        if cell not in self._pins:
            self._pins[cell] = self.require(cell, value) - self.arguments

    def forget_pins(self) -> None:
        """What is left says which way the function's branches went."""
        for step in self._pins.values():
            self.steps[step] = None, None

    def release(self) -> None:
        """Put plain numbers in place of the traced ones that the function left in the program's objects."""
        left = [found for reference in self.numbers if (found := reference()) is not None]
        self.numbers = []
        replace_everywhere(left, [number.concrete for number in left])


class TracedNumber:
    """Once its function has returned, and in other threads, it acts as its value.

    No attribute is called `value`, since programs ask a number for that to see whether it is an enum's member.
    """

    __slots__ = ("__weakref__", "cell", "concrete", "tape")

    def __init__(self, tape: ScalarTape, value: Any, cell: int) -> None:
        self.tape, self.concrete, self.cell = tape, value, cell
        tape.numbers.append(weakref.ref(self))

    def pin(self) -> Any:
        if self.tape.is_open():
            self.tape.pin(self.cell, self.concrete)
        return self.concrete

    @property  # type: ignore[misc, unused-ignore]
    def __class__(self) -> type:  # type: ignore[override, unused-ignore]
        return type(self.concrete)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.pin(), name) if hasattr(self.concrete, name) else object.__getattribute__(self, name)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(self.concrete), (self.pin(),)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.pin(), dtype)

    def __array_ufunc__(self, function: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and not options and (result := _lazily(self.tape, function, inputs)) is not None:
            return result
        return getattr(function, method)(*map(pinned, inputs), **options)

    def __array_function__(self, function: Any, types: Collection[type], args: Any, options: Any) -> Any:
        """NumPy lets only an exact int or float take the dtype of the other operands."""
        if not OURS.isdisjoint(types):
            return NotImplemented  # Our array takes the call, and knows these numbers.
        given = args, options
        args, options = plain = mapped(given, pinned)
        # A number inside some other kind of sequence is still there, and would bring the call back here.
        return (function._implementation if plain is given else function)(*args, **options)


class TracedFloat(TracedNumber):
    __slots__ = ()

    def placeholder(self) -> float:
        """A new object with the value. If that very object reaches the log, it stands for this cell."""
        fresh: float = self.concrete * 1.0
        if self.tape.is_open():
            self.tape.handed_out[id(fresh)] = fresh, self.cell
        return fresh


class TracedInt(TracedNumber):
    __slots__ = ()


TRACED = frozenset((TracedFloat, TracedInt))
_TRACED_AS: dict[type, type[TracedNumber]] = {float: TracedFloat, int: TracedInt}


def traced(tape: ScalarTape, value: Any, cell: int) -> TracedNumber:
    return _TRACED_AS[type(value)](tape, value, cell)


def pinned(value: Any) -> Any:
    return value.pin() if type(value) in TRACED else value


def pinned_if_int(value: Any) -> Any:
    return value.pin() if type(value) is TracedInt else value


def _power(kind: type, base: Any, exponent: Any) -> Any:
    if type(result := base**exponent) is not kind:
        raise Mismatch
    return result


def _strictly(function: Callable[..., Any], *operands: Any) -> Any:
    with np.errstate(all="raise", under="ignore"):  # The function's own Python is to give the warning.
        return function(*operands)


def _lazily(tape: ScalarTape, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """NumPy's result, with no number pinned. None unless the tape makes lazy scalars, and it is a float64 or a bool."""
    numbers = (type(x) in (int, float, np.float64) or (type(x) in TRACED and x.tape is tape) for x in operands)
    if tape.as_float64 is None or not tape.is_open() or not all(numbers):
        return None
    try:
        value = _strictly(function, *[x.concrete if type(x) in TRACED else x for x in operands])
    except (ArithmeticError, TypeError, ValueError):
        return None
    if type(value) not in (np.float64, np.bool_):
        return None
    cell = tape.apply(partial(_strictly, function), *operands)
    if type(value) is np.float64:
        return tape.as_float64(TracedFloat(tape, float(value), tape.add(float, [cell])))
    tape.require(cell, value)
    return value


def _method(function: Callable[..., Any], on_tape: bool, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TracedNumber, *other: Any) -> Any:
        operands, tape = (*other, self) if reflected else (self, *other), self.tape
        if other and hasattr(other[0], "_storage"):
            return NotImplemented  # one of our arrays, which will ask for a placeholder
        numbers = (type(x) in (int, float) or (type(x) in TRACED and x.tape is tape) for x in operands)
        if not (on_tape and len(operands) < 3 and tape.is_open() and all(numbers)):
            result = _lazily(tape, function, operands) if on_tape else None
            return function(*map(pinned, operands)) if result is None else result
        try:
            value = function(*[x.concrete if type(x) in TRACED else x for x in operands])
        except (ArithmeticError, TypeError):
            return function(*map(pinned, operands))  # The function may catch it and take another path.
        cell = tape.apply(partial(_power, type(value)) if function is pow else function, *operands)
        if type(value) in _TRACED_AS:
            return traced(tape, value, cell)
        tape.require(cell, value)
        return value

    return method


def _install(cls: type, plain: type) -> None:
    taped = "add sub mul truediv floordiv mod pow neg pos abs and or xor invert lt le gt ge eq ne"
    functions: dict[str, Any] = {
        name: getattr(operator, f"__{name}__") for name in f"{taped} lshift rshift index".split()
    }
    others = (float, int, bool, complex, hash, repr, str, format, round, divmod, pow, math.floor, math.ceil, math.trunc)
    for name, function in (functions | {function.__name__: function for function in others}).items():
        on_tape = name in taped.split() or function is bool
        if hasattr(plain, f"__{name}__") or function is complex:
            setattr(cls, f"__{name}__", _method(function, on_tape))
        if hasattr(plain, f"__r{name}__"):
            setattr(cls, f"__r{name}__", _method(function, on_tape, reflected=True))


for _plain, _cls in _TRACED_AS.items():
    _install(_cls, _plain)
