"""Forms of Python's operators and built-in functions, and of `math`."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from fuseline.arrays.array import ndarray
from fuseline.arrays.kinds import namesakes
from fuseline.graph.ops.dtypes import FLOAT64
from fuseline.graph.ops.scalar import Complex, call, isfinite, isinf, isnan, parts
from fuseline.graph.ops.table import OPS
from fuseline.loops.forms import arrays, objects, reductions, scalars, views
from fuseline.loops.forms.table import (
    FIRST,
    FUNCTIONS,
    SECOND,
    form_of,
    refuse,
)
from fuseline.loops.model import poly
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import Poly
from fuseline.loops.model.values import (
    NONE,
    Elements,
    Group,
    Number,
    Object,
    Selected,
    Static,
    Unsupported,
    Value,
    boolean,
    floating,
    integer,
)
from fuseline.loops.model.variables import choices_of


@form_of(len)
def length(code: Code, value: Value, /) -> Value:
    if isinstance(value, Group) and value.cls in (tuple, list):
        return integer(len(value.items))
    if isinstance(value := objects.as_text(code, value) or value, Object) and value.type in (list, tuple, str):
        return integer(objects.length(code, value))
    if isinstance(value, Group):
        raise Unsupported("this length")
    return integer(
        arrays.count(code, value.mask) if isinstance(value, Selected) else arrays.elements(code, value).shape[0]
    )


def operate(code: Code, name: str, *operands: Value) -> Value:
    """Python's operator that has this ufunc."""
    if all(map(scalars.is_number, operands)):
        return scalars.operate(code, name, *operands)
    if not any(isinstance(operand, Elements | Selected) for operand in operands):
        raise Unsupported("an operator of other objects")
    if name == "matmul":
        return reductions.matmul(code, *operands)
    if name == "power" and getattr(operands[1], "type", None) is int and getattr(operands[1], "constant", None) == 2:
        return arrays.apply(code, OPS["square"], operands[0])
    return arrays.apply(code, OPS[name], *operands)


FUNCTIONS[abs] = lambda code, value, /: operate(code, "absolute", value)
FUNCTIONS[pow] = lambda code, base, exponent, /: operate(code, "power", base, exponent)
FUNCTIONS[divmod] = lambda code, a, b, /: Group(
    tuple, tuple(scalars.operate(code, name, a, b) for name in ("floor_divide", "remainder"))
)
FUNCTIONS[bool] = lambda code, value, /: boolean(scalars.is_true(code, value))
FUNCTIONS[int] = lambda code, value, /: scalars.lifted(code, partial(scalars.to_int, code), value)
FUNCTIONS[float] = lambda code, value, /: scalars.lifted(
    code, lambda each: each if each.type is float else _of_a_float(floating, code, each), value
)
FUNCTIONS[round] = lambda code, value, /: scalars.lifted(code, partial(_rounded, code, "rint"), value)
FUNCTIONS[slice] = lambda code, *given: Group(
    slice, {1: (NONE, *given, NONE), 2: (*given, NONE)}.get(len(given), given[:3])
)
FUNCTIONS[zip] = lambda code, first, /, *others: Group(zip, (first, *others))
FUNCTIONS[enumerate] = lambda code, items, /, start=FIRST: Group(
    enumerate, (items, integer(scalars.index(code, start)))
)
FUNCTIONS[reversed] = lambda code, items, /: Group(reversed, (items,))


def _rounded(code: Code, how: str, value: Number) -> Number:
    if value.type is np.bool_:
        raise Unsupported("rounding a bool")
    return scalars.to_int(code, value, how)


@form_of(complex)
def _complex(code: Code, real: Value, imaginary: Value = FIRST, /) -> Value:
    return Number(complex, Complex(*(parts(scalars.as_dtype(code, part, FLOAT64))[0] for part in (real, imaginary))))


@form_of(range)
def range_of(code: Code, first: Value, second: Value | None = None, step: Value = SECOND, /) -> Value:
    start, stop, stride = (
        scalars.index(code, x) for x in ((integer(0), first, step) if second is None else (first, second, step))
    )
    code.require_at_least(stride if stride.example > 0 else -stride, 1)
    return Group(range, tuple(map(integer, (start, stop, stride))))


def _extreme(name: str, code: Code, *given: Value) -> Value:
    items = (
        given[0].items if len(given) == 1 and isinstance(given[0], Group) and given[0].cls in (tuple, list) else given
    )
    if not items or (len(given) == 1 and items is given):
        raise Unsupported("the extreme of a sequence")

    def better(best: Value, other: Value) -> Value:
        if isinstance(best, Number) and isinstance(other, Number) and best.type is other.type is int:
            pair = scalars.as_poly(code, best), scalars.as_poly(code, other)
            return integer(poly.smaller(*pair) if name == "less" else poly.larger(*pair))
        wins = scalars.is_true(code, scalars.operate(code, name, other, best))
        return scalars.chosen(code, [(wins, other), (~wins, best)])

    code.charge(100)
    return reduce(better, items)


FUNCTIONS |= {min: partial(_extreme, "less"), max: partial(_extreme, "greater")}


@form_of(isinstance)
def _isinstance(code: Code, value: Value, cls: Value, /) -> Value:
    classes = cls.items if isinstance(cls, Group) and cls.cls is tuple else (cls,)
    if not all(isinstance(each, Static) and type(each.value) in (type, type(ndarray)) for each in classes):
        raise Unsupported("a class that is not a constant")
    wanted = tuple(namesakes.get(id(each.value), each.value) for each in classes if isinstance(each, Static))
    if len(outcomes := {issubclass(class_of(choice) or refuse(), wanted) for choice in choices_of(value)}) > 1:
        return scalars.lifted(code, lambda each: boolean(issubclass(each.type, wanted)), value)
    return boolean(outcomes.pop())


def class_of(value: Value) -> type | None:
    """None if it is not known."""
    if isinstance(value, Static):
        return type(value.value)
    return np.ndarray if isinstance(value, Elements | Selected) else getattr(value, "type", getattr(value, "cls", None))


def _of_floats(name: str, code: Code, *args: Value) -> Value:
    if len(args) != 1 + (name in ("atan2", "pow", "hypot", "copysign", "fmod")):
        raise Unsupported(f"{name} with these arguments")
    code.charge(60, 0 if name in ("sqrt", "fabs", "copysign") else 10)
    return scalars.finite(code, call(name, *(parts(scalars.as_dtype(code, arg, FLOAT64))[0] for arg in args)))


def _of_a_float(function: Callable[[Any], Value], code: Code, value: Value, /) -> Value:
    return function(scalars.as_dtype(code, value, FLOAT64))


_LIBM = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf
    erfc fabs atan2 pow hypot copysign fmod"""
FUNCTIONS |= {getattr(math, name): partial(_of_floats, name) for name in _LIBM.split()}
FUNCTIONS[math.isnan] = partial(_of_a_float, lambda x: boolean(isnan(x)))
FUNCTIONS[math.isinf] = partial(_of_a_float, lambda x: boolean(isinf(x)))
FUNCTIONS[math.isfinite] = partial(_of_a_float, lambda x: boolean(isfinite(x)))
FUNCTIONS[math.radians] = partial(_of_a_float, lambda x: floating(x * (math.pi / 180)))
FUNCTIONS[math.degrees] = partial(_of_a_float, lambda x: floating(x * (180 / math.pi)))
for _how in ("floor", "ceil"):
    FUNCTIONS[getattr(math, _how)] = lambda code, value, /, how=_how: scalars.lifted(
        code, partial(_via_float, code, how), value
    )


def _via_float(code: Code, how: str, value: Number) -> Number:
    if value.dtype.kind in "iu" and not value.is_weak:  # It depends on NumPy's version whether that is exact.
        code.require_within(scalars.as_poly(code, value), -(1 << 53), 1 << 53)
    return scalars.to_int(code, value, how)


def counted(code: Code, numbers: Value) -> tuple[Poly, Poly, Poly]:
    """The start, the length and the step of a range."""
    assert isinstance(numbers, Group)
    start, stop, step = (scalars.index(code, each) for each in numbers.items)
    sign = 1 if step.example > 0 else -1
    code.require_at_least(step * sign, 1)
    return start, views.steps_in(code, (stop - start) * sign, (step * sign).within(1, poly.LARGEST)), step
