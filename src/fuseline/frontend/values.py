"""While a function is lowered, a name holds a Num, an Array, a tuple of such values, or a Python constant."""

from __future__ import annotations

from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np

from fuseline.codegen.ir import Memory
from fuseline.graph.ops import casts, dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import I32, I64, INDEX32, Expr, Number, Type, constant, from_parts, parts, register_type

Bounds: TypeAlias = tuple[int, int]  # both included

SMALL = (1 << 30) - 1  # the sum of two such integers still fits 32 bits
WHOLE: Bounds = (-(1 << 63), (1 << 63) - 1)
WEAK: dict[type, DType] = {bool: dtypes.BOOL, int: dtypes.INT64, float: dtypes.FLOAT64, complex: dtypes.COMPLEX128}


class UnsupportedPython(Exception):
    """Why a piece of Python cannot be lowered. Its file and line are added on the way out."""


@dataclass(frozen=True, eq=False)
class Num:
    """A number that is known only when the kernel runs."""

    value: Number
    dtype: DType
    weak: bool = False  # It is one of Python's own, which takes the type of a NumPy operand.
    uniform: bool = True  # All threads of a group have the same.
    bounds: Bounds = WHOLE  # of a Python int, which is kept in 32 bits where they allow
    single: Expr | None = None  # a Python float as float32, for devices with no float64
    facts: tuple[tuple[Num, Bounds], ...] = ()  # what holds of other values where this one is true
    wider: Num | None = None  # the same value, before a fact narrowed its bounds

    @property
    def expr(self) -> Expr:
        return parts(self.value)[0]

    @property
    def is_int(self) -> bool:
        return self.weak and self.dtype.kind == "i"


@dataclass(frozen=True, eq=False)
class Array:
    """The offset, extents and strides count elements. Each is an int or a Num."""

    name: str
    memory: Memory
    dtype: DType
    offset: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]


@dataclass(frozen=True)
class Conflict:
    """A name that has no one type where two paths meet. That is an error only if it is used."""

    first: str
    second: str


def is_number(value: Any) -> bool:
    return (
        isinstance(value, Num)
        or type(value) in WEAK
        or (isinstance(value, np.generic) and dtypes.supported(value.dtype))
    )


def is_constant(value: Any) -> bool:
    return all(map(is_constant, value)) if type(value) is tuple else not isinstance(value, Num | Array | Conflict)


def described(value: Any) -> str:
    if isinstance(value, Num):
        return (
            next(kind.__name__ for kind, dtype in WEAK.items() if dtype == value.dtype)
            if value.weak
            else str(value.dtype)
        )
    if isinstance(value, Array):
        return f"the {len(value.shape)}-dimensional array {value.name}"
    return f"a tuple of {len(value)}" if type(value) is tuple else "None" if value is None else type(value).__name__


def holder(*bounds: Bounds) -> Type:
    return INDEX32 if all(-(1 << 31) < low <= high < 1 << 31 for low, high in bounds) else I64


def python_int(value: Expr, bounds: Bounds, uniform: bool = True) -> Num:
    return Num(value.to(holder(bounds)), dtypes.INT64, True, uniform, bounds)


def _literal(value: Any, dtype: DType) -> Number:
    cell = np.zeros((), dtype)
    try:
        with np.errstate(all="ignore"):
            cell[()] = value
    except (OverflowError, ValueError) as error:
        raise UnsupportedPython(f"{value!r} does not fit {dtype}: {error}") from None
    item = cell.item()
    return from_parts(
        tuple(constant(x, register_type(dtype)) for x in ((item.real, item.imag) if dtype.kind == "c" else (item,)))
    )


def lifted(value: Any) -> Num:
    if isinstance(value, Num):
        return value
    if not is_number(value):
        raise UnsupportedPython(f"a number is needed here, and this is {described(value)}")
    if type(value) is int:
        return python_int(
            constant(parts(_literal(value, dtypes.INT64))[0].detail, holder((value, value))), (value, value)
        )
    dtype = WEAK.get(type(value)) or value.dtype
    single = parts(_literal(value, dtypes.FLOAT32))[0] if type(value) is float else None
    return Num(_literal(value, dtype), dtype, type(value) in WEAK, single=single)


def dtype_of(value: Any) -> DType:
    return WEAK.get(type(value)) or lifted(value).dtype


def converted(value: Any, dtype: DType) -> Number:
    """As assignment to an element of the dtype would."""
    if dtype_of(value).kind == "c" and dtype.kind not in "cb":
        raise UnsupportedPython(f"a complex number cannot become {dtype}; take .real, .imag or abs()")
    if not isinstance(value, Num):
        return _literal(value, dtype)
    if value.is_int:
        narrow = holder(value.bounds) is INDEX32
        return casts.cast(value.expr.to(I32 if narrow else I64), dtypes.INT32 if narrow else dtypes.INT64, dtype)
    if value.single is not None and dtype in (dtypes.FLOAT32, dtypes.COMPLEX64):
        return casts.cast(value.single, dtypes.FLOAT32, dtype)
    return casts.cast(value.value, value.dtype, dtype)


def as_int(value: Any, what: str = "an integer") -> Any:
    """An integer of any type as a Python int, constant or not."""
    if not is_number(value) or dtype_of(value).kind not in "biu":
        raise UnsupportedPython(f"{what} is needed here, and this is {described(value)}")
    if not isinstance(value, Num):
        return int(value)
    if value.is_int:
        return value
    info = None if value.dtype.kind == "b" else np.iinfo(value.dtype)
    low, high = (0, 1) if info is None else (int(info.min), int(info.max))
    return python_int(value.expr, WHOLE if high > WHOLE[1] else (low, high), value.uniform)


def is_uniform(*values: Any) -> bool:
    return all(value.uniform for value in values if isinstance(value, Num))


def truth(value: Any) -> bool | Num:
    if isinstance(value, Num):
        return Num(casts.truth(value.value), dtypes.BOOL, True, value.uniform, facts=value.facts)
    if not (value is None or is_number(value) or isinstance(value, str | tuple | type | FunctionType | np.ufunc)):
        raise UnsupportedPython(f"{described(value)} has no truth value in a kernel; compare it with None")
    return bool(value)
