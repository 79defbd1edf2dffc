"""Lower operators and ufuncs. Two Python numbers follow Python's rules; if either is NumPy's, NumPy's rules apply."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fuseline.frontend.values import (
    WEAK,
    WHOLE,
    Bounds,
    Num,
    UnsupportedPython,
    as_int,
    converted,
    described,
    dtype_of,
    holder,
    is_constant,
    is_number,
    is_uniform,
    lifted,
    python_int,
    truth,
)
from fuseline.graph.ops import casts, dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import I32, I64, INDEX32, Complex, Expr, Number, Origin, larger, parts, select
from fuseline.graph.ops.table import CUBE, FOURTH_POWER, OPS

_PYTHON: dict[str, Callable[..., Any]] = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}
_PYTHON |= {"divide": operator.truediv, "floor_divide": operator.floordiv, "remainder": operator.mod}
_PYTHON |= {"power": operator.pow, "left_shift": operator.lshift, "right_shift": operator.rshift}
_PYTHON |= {"bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor}
_PYTHON |= {"negative": operator.neg, "positive": operator.pos, "invert": operator.invert, "absolute": abs}
_COMPARISONS: dict[str, Callable[..., Any]] = {"less": operator.lt, "less_equal": operator.le, "greater": operator.gt}
_COMPARISONS |= {"greater_equal": operator.ge, "equal": operator.eq, "not_equal": operator.ne}
_SMALL_POWERS = {2: OPS["square"], 3: CUBE, 4: FOURTH_POWER}
_STEP = 1 << 16
_KINDS = {dtype: kind for kind, dtype in WEAK.items() if kind is not bool}


def folded(function: Callable[..., Any], *constants: Any, **options: Any) -> Any:
    try:
        with np.errstate(all="ignore"):
            return function(*constants, **options)
    except (ArithmeticError, ValueError, TypeError, LookupError) as error:
        raise UnsupportedPython(f"{type(error).__name__}: {error}") from None


def is_weak(value: Any) -> bool:
    return value.weak if isinstance(value, Num) else type(value) in WEAK


def _complex_product(a: Number, b: Number) -> Number:
    """Scalars multiply with no fused step, unlike arrays."""
    assert isinstance(a, Complex) and isinstance(b, Complex)
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def _noted(name: str, args: Sequence[Number], result: Number) -> Number:
    given = [part for arg in args for part in parts(arg)]
    for part in parts(result):
        if part.type.kind == "f" and part not in given:
            part.origin = Origin(name, tuple(args), result)
    return result


def computed(name: str, operands: Sequence[Any], loop: Sequence[DType], dtype: DType) -> Number:
    """A row of the op table, on operands that are converted to the loop's dtypes."""
    args, op = [converted(x, to) for x, to in zip(operands, loop, strict=True)], OPS[name]
    if name == "power" and is_constant(operands[1]) and operands[1] in _SMALL_POWERS:
        if dtype.kind == "c":
            square = _complex_product(args[0], args[0])
            return square if operands[1] == 2 else _complex_product(square, args[0] if operands[1] == 3 else square)
        op, args, loop = _SMALL_POWERS[operands[1]], args[:1], loop[:1]
    form = _complex_product if (name, dtype.kind) == ("multiply", "c") else op.form(tuple(loop))
    if form is None:
        raise UnsupportedPython(f"a kernel has no {name} of {loop[-1]}")
    return _noted(op.name, args, casts.rounded(form(*args), dtype))


def ufunc(name: str, *operands: Any) -> Any:
    """`numpy.<name>` of scalars."""
    function = getattr(np, name)
    if len(operands) != function.nin or not all(map(is_number, operands)):
        raise UnsupportedPython(
            f"{name} takes {function.nin} numbers, and was given {' and '.join(map(described, operands))}"
        )
    if is_constant(operands):
        return folded(function, *operands)
    kinds = [_KINDS.get(dtype_of(x), dtype_of(x)) if is_weak(x) else dtype_of(x) for x in operands]
    *loop, dtype = folded(function.resolve_dtypes, (*kinds, None))
    if not all(map(dtypes.supported, loop)):
        raise UnsupportedPython(f"a kernel has no {name} of {' and '.join(map(described, operands))}")
    if name in _COMPARISONS and loop[0].kind in "iu" and any(kind is int for kind in kinds):
        if dtypes.UINT64 not in map(dtype_of, operands):  # A Python int is compared by its value, whatever its size.
            return replace(lifted(_on_ints(name, *map(as_int, operands))), weak=False)
        loop = [dtypes.UINT64 if type(x) is int and x >= 0 else dtype_of(x) for x in operands]
    return Num(computed(name, operands, loop, dtype), dtype, False, is_uniform(*operands))


def _clamped(low: int, high: int) -> Bounds:
    return max(low, WHOLE[0]), min(high, WHOLE[1])


def _bounds(name: str, a: Bounds, b: Bounds) -> Bounds:
    """Of the result. A small step is taken not to leave 64 bits, since counting would never get there."""
    size = max(-a[0], a[1])
    if name in ("add", "subtract"):
        found = (a[0] + b[0], a[1] + b[1]) if name == "add" else (a[0] - b[1], a[1] - b[0])
        counting = any(low >= -_STEP and high <= _STEP for low, high in (a, b))
        return _clamped(*found) if counting or found == _clamped(*found) else WHOLE
    if name == "multiply" or (name == "left_shift" and 0 <= b[0] <= b[1] < 63):
        corners = [_PYTHON[name](x, y) for x in a for y in b]
        return found if (found := (min(corners), max(corners))) == _clamped(*found) else WHOLE
    if name == "floor_divide":
        return (0, a[1] // max(b[0], 1)) if min(a[0], b[0]) >= 0 else _clamped(-size, size)
    if name == "remainder":
        return min(b[0] + 1, 0), max(b[1] - 1, 0)
    if name == "right_shift":
        return min(a[0], 0), max(a[1], 0) >> max(min(b[0], 63), 0)
    if name == "bitwise_and" and max(a[0], b[0]) >= 0:
        return 0, min(high for low, high in (a, b) if low >= 0)
    if name.startswith("bitwise"):
        reach = 1 << max(size, -b[0], b[1]).bit_length()
        return _clamped(0 if min(a[0], b[0]) >= 0 else -reach, reach - 1)
    return WHOLE


def _facts(name: str, a: Num, b: Num) -> tuple[tuple[Num, Bounds], ...]:
    if "equal" in (name, name.removeprefix("not_")):
        return ()
    low, high, gap = *((a, b) if name.startswith("less") else (b, a)), not name.endswith("equal")
    return (low, (WHOLE[0], high.bounds[1] - gap)), (high, (low.bounds[0] + gap, WHOLE[1]))


def _on_ints(name: str, first: Any, second: Any) -> Any:
    if name in _COMPARISONS and any(type(x) is int and not WHOLE[0] <= x <= WHOLE[1] for x in (first, second)):
        return _COMPARISONS[name](*(x if type(x) is int else 0 for x in (first, second)))
    if name == "power" and type(second) is int and 0 <= second <= 8:
        return 1 if second == 0 else _on_ints("multiply", lifted(_on_ints("power", first, second - 1)), first)
    a, b, uniform = lifted(first), lifted(second), is_uniform(first, second)
    bounds = (0, 1) if name in _COMPARISONS else _bounds(name, a.bounds, b.bounds)
    type_ = holder(a.bounds, b.bounds, bounds)
    x, y = a.expr.to(type_), b.expr.to(type_)
    if name in ("floor_divide", "remainder") and a.bounds[0] >= 0 and b.bounds[0] > 0:
        y = y if y.op == "constant" else larger(y, 1)  # The bounds may hold only on the path that is taken.
        return python_int(x / y if name == "floor_divide" else x % y, bounds, uniform)
    if name not in ("add", "subtract", "multiply") and type_ is INDEX32:
        x, y = x.to(I32), y.to(I32)
    value = parts(OPS[name].forms["i"](x, y))[0]
    if name in _COMPARISONS:
        return Num(value, dtypes.BOOL, True, uniform, facts=_facts(name, a, b))
    if name == "power" and b.bounds[0] < 0:
        value = select((y < 0) & x.ne(1) & x.ne(-1), 0, value)
    return python_int(value, bounds, uniform)


def _on_python_numbers(name: str, operands: Sequence[Any]) -> Any:
    kinds = {dtype_of(x).kind for x in operands}
    if kinds == {"b"} and name.startswith("bitwise"):
        return replace(ufunc(name, *operands), weak=True)
    fractional = name == "divide" or (name == "power" and type(operands[1]) is int and operands[1] < 0)
    if kinds <= {"b", "i"} and not fractional:
        ints = list(map(as_int, operands))
        if name == "absolute":
            size = max(-ints[0].bounds[0], ints[0].bounds[1])
            x: Expr = ints[0].expr.to(I32 if holder(ints[0].bounds) is INDEX32 else I64)
            return python_int(select(x < 0, -x, x), _clamped(0, size), ints[0].uniform)
        if len(ints) == 1:
            return ints[0] if name == "positive" else _on_ints("subtract", -(name == "invert"), ints[0])
        return _on_ints(name, *ints)
    wide = dtypes.COMPLEX128 if "c" in kinds else dtypes.FLOAT64
    if wide.kind == "c" and name in _COMPARISONS and "equal" not in (name, name.removeprefix("not_")):
        raise UnsupportedPython("complex numbers have no order")
    dtype = dtypes.BOOL if name in _COMPARISONS else dtypes.FLOAT64 if name == "absolute" else wide
    return Num(computed(name, operands, [wide] * len(operands), dtype), dtype, True, is_uniform(*operands))


def all_true(conditions: Sequence[Any]) -> Any:
    """With no branch."""
    return reduce(partial(operate, "bitwise_and"), map(truth, conditions), True)


def operate(name: str, *operands: Any) -> Any:
    """The Python operator whose ufunc has this name."""
    if is_constant(operands):
        return folded((_PYTHON | _COMPARISONS)[name], *operands)
    if name == "add" and all(type(x) is tuple for x in operands):
        return operands[0] + operands[1]
    if name in ("equal", "not_equal") and all(type(x) is tuple for x in operands):
        pairs = zip(*operands, strict=False)
        same = all_true([len(operands[0]) == len(operands[1]), *(operate("equal", *pair) for pair in pairs)])
        return same if name == "equal" else operate("bitwise_xor", same, True)
    for operand in operands:
        if not is_number(operand):
            raise UnsupportedPython(f"operators take numbers, and this is {described(operand)}; index an array first")
    return _on_python_numbers(name, operands) if all(map(is_weak, operands)) else ufunc(name, *operands)
