"""A scalar parameter has a kind, which decides the generated code, and a value that stands for it in that code."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fuseline.errors import ScalarOverflowError
from fuseline.frontend.values import SMALL, WEAK, WHOLE, Num, python_int
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import Expr, from_parts, register_type


class SmallInt:
    """The kind of a Python int from 0 to SMALL, which needs no 64-bit arithmetic."""


ScalarKind: TypeAlias = type


class Slot(NamedTuple):
    """One number that a kernel takes."""

    expr: Expr
    dtype: DType
    source: int  # which of the caller's scalars
    convert: Callable[[Any], Any]


def kind_of(value: Any) -> ScalarKind | None:
    """None if it is no scalar."""
    kind = type(value)
    if kind is int:
        if not WHOLE[0] <= value <= WHOLE[1]:
            raise ScalarOverflowError(f"Python integer {value} does not fit 64 bits")
        return SmallInt if 0 <= value <= SMALL else int
    return kind if kind in WEAK or (issubclass(kind, np.generic) and dtypes.supported(value.dtype)) else None


def scalar_parameter(kind: ScalarKind, source: int, slots: list[Slot]) -> Num:
    def slot(dtype: DType, convert: Callable[[Any], Any]) -> Expr:
        slots.append(Slot(Expr("scalar", register_type(dtype)), dtype, source, convert))
        return slots[-1].expr

    if kind is SmallInt or kind is int:
        small = kind is SmallInt
        return python_int(slot(dtypes.INT32 if small else dtypes.INT64, int), (0, SMALL) if small else WHOLE)
    dtype = WEAK.get(kind) or np.dtype(kind)
    if dtype.kind == "c":
        converters: Sequence[Callable[[Any], Any]] = (lambda x: float(x.real), lambda x: float(x.imag))
    else:
        converters = [{"b": bool, "f": float}.get(dtypes.kind(dtype), int)]
    value = from_parts(tuple(slot(dtypes.component(dtype), convert) for convert in converters))
    return Num(value, dtype, kind in WEAK, single=slot(dtypes.FLOAT32, float) if kind is float else None)
