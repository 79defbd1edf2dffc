"""Convert Python and NumPy values to a parameter's type. Only a float's precision may be narrowed."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, ndarray, to_numpy
from fuseline.arrays.symbolic import TracedFloat, TracedInt
from fuseline.backends.raw import Parameter
from fuseline.errors import ArgumentError, ArgumentTypeError, ScalarOverflowError
from fuseline.graph.ops.dtypes import DType, is_bfloat16

Converter = Callable[[Any], Any]
_INTEGERS = (int, np.integer, np.bool_)


def is_number(value: Any) -> bool:
    if isinstance(value, Lazy | bytes | str | complex | np.complexfloating):
        return False
    return isinstance(value, (float, np.floating, *_INTEGERS)) or (
        isinstance(value, np.generic) and is_bfloat16(value.dtype)
    )


def numbers_in(value: Any, what: str) -> Iterator[Any]:
    """The plain numbers in a number, a sequence, a small array or a structured scalar, in order."""
    if isinstance(value, Lazy):
        value = to_numpy(value)
    if is_number(value):
        yield value
    elif isinstance(value, complex | np.complexfloating):
        yield from (value.real, value.imag)
    elif isinstance(value, tuple | list | np.ndarray | np.void) and not isinstance(items := _items(value), bytes):
        for item in items:
            yield from numbers_in(item, what)
    else:
        raise ArgumentTypeError(f"{what} takes numbers, but was given {type(value).__name__}")


def _items(value: Any) -> Any:
    return value.flat if isinstance(value, np.ndarray) else value.item() if isinstance(value, np.void) else value


def typed(parameter: Parameter, value: Any) -> Parameter:
    """Where a parameter's type is left open, its argument decides."""
    if parameter.untyped and parameter.nbytes == 8 and type(value) in (ndarray, np.ndarray):
        return Parameter(parameter.name, "array", written=True)
    if parameter.untyped == "b" and parameter.nbytes > 1 and isinstance(value, float | np.floating):
        return replace(parameter, fields=((0, np.dtype(f"f{parameter.nbytes}")),))
    return parameter


def _to_integer(dtype: DType, either_sign: bool, what: str) -> Converter:
    low, high = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    least = -(high + 1) // 2 if either_sign else low

    def convert(value: Any) -> int:
        if least <= (found := int(value)) <= high:
            return found if found >= low else found + high + 1
        raise ScalarOverflowError(f"{what} is {dtype}, which cannot hold {found}")

    return convert


def converter(kind: type, dtype: DType, either_sign: bool, what: str) -> Converter:
    """For numbers of this Python type."""
    if dtype.kind != "f":
        if not issubclass(kind, _INTEGERS) and kind is not TracedInt:
            name = "float" if kind is TracedFloat else kind.__name__
            raise ArgumentTypeError(f"{what} is {dtype}, but was given a {name}")
        return _to_integer(dtype, either_sign, what)
    if kind is TracedFloat:
        return operator.methodcaller("placeholder")

    def to_float(value: Any) -> float:
        try:
            return float(value)
        except OverflowError:
            raise ScalarOverflowError(f"{what} is {dtype}, which cannot hold an integer this large") from None

    return to_float if issubclass(kind, int) else float


def flattened(parameter: Parameter, value: Any, what: str) -> list[Any]:
    count = len(parameter.fields)
    if isinstance(value, Lazy | np.ndarray) and (value.size > count or (count == 1 and value.ndim)):
        raise ArgumentTypeError(f"{what} is passed by value, but was given an array of shape {value.shape}")
    found = list(numbers_in(value, what))
    if len(found) != count:
        raise ArgumentError(f"{what} holds {count} number{'s' * (count > 1)}, but was given {len(found)}")
    return found
