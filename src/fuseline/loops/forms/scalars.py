"""Arithmetic on single numbers, with the meaning of Python's own types and of NumPy's.

Where Python would raise an error or need more bits, a check fails and native code leaves.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fuseline.graph.ops import forms
from fuseline.graph.ops.casts import cast, truth
from fuseline.graph.ops.dtypes import FLOAT64, INT64, DType
from fuseline.graph.ops.scalar import F64, I64, Complex, Expr, call, constant, fabs, isfinite, parts, select
from fuseline.graph.ops.scalar import Number as Register
from fuseline.graph.ops.table import CUBE, FOURTH_POWER, OPS, Op
from fuseline.loops.model import poly
from fuseline.loops.model.code import TRUE, Code, all_hold
from fuseline.loops.model.poly import ANY, LARGEST, Poly
from fuseline.loops.model.values import DTYPES, NUMBERS, Number, OneOf, Unsupported, Value, boolean, floating, integer
from fuseline.loops.model.variables import choices_of

# By ufunc: Python's operator.
OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "negative": operator.neg,
    "positive": operator.pos,
    "invert": operator.invert,
    "absolute": abs,
}
COMPARISONS = frozenset(("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"))
_POLYNOMIAL = frozenset(("add", "subtract", "multiply", "negative", "positive"))
_EXACT_IN_A_FLOAT = 1 << 53
_SMALL_POWERS = {1: OPS["positive"], 2: OPS["square"], 3: CUBE, 4: FOURTH_POWER}
PYTHON_NS, NUMPY_NS = 30, 90  # for an operation on Python's numbers, and on NumPy's


def is_number(value: Value) -> bool:
    return all(isinstance(choice, Number) for choice in choices_of(value))


def chosen(code: Code, options: Sequence[tuple[Expr, Value]]) -> Value:
    """The number whose condition holds, or else the last."""
    flat: list[tuple[Expr, Any]] = [
        (condition & code.is_kind(value.tag, choice) if isinstance(value, OneOf) else condition, choice)
        for condition, value in options
        for choice in choices_of(value)
    ]
    merged: dict[Any, Any] = {}
    tag = constant(code.tag_of(flat[-1][1]), I64)
    for condition, choice in reversed(flat):
        tag, later = select(condition, tag.like(code.tag_of(choice)), tag), merged.get(choice.kind)
        pairs = zip(choice.parts, later.parts, strict=True) if later else ()
        if later is not None:
            is_named, both = choice.is_named or later.is_named, [_selected(code, condition, *pair) for pair in pairs]
            choice = replace(choice.with_parts(both), is_named=is_named)
        merged[choice.kind] = choice
    return next(iter(merged.values())) if len(merged) == 1 else OneOf(tag, list(merged.values())[::-1])


def _selected(code: Code, condition: Expr, then: Any, otherwise: Any) -> Any:
    if not isinstance(then, Poly):
        return then if then is otherwise else select(condition, then, otherwise)
    bounds = min(then.low, otherwise.low), max(then.high, otherwise.high)
    if then == otherwise:
        return Poly(then.terms, *bounds)
    return code.atom(select(condition, then.expr, otherwise.expr), max(then.example, otherwise.example), bounds)


def lifted(code: Code, function: Callable[..., Value], *values: Value) -> Value:
    """Apply a function of numbers, which has no effect, to values that may be of several types."""
    if not all(map(is_number, values)):
        raise Unsupported("something that is not a number")
    if not any(isinstance(value, OneOf) for value in values):
        return function(*values)
    options, weight = [], code.weight
    for choices in itertools.product(*map(choices_of, values)):
        pairs = zip(values, choices, strict=True)
        condition = all_hold([code.is_kind(x.tag, choice) for x, choice in pairs if isinstance(x, OneOf)])
        with code.assuming(condition):
            try:
                options.append((condition, function(*choices)))
            except Unsupported:
                code.check(~TRUE)
        code.weight = 0
    code.weight = weight
    if not options:
        raise Unsupported("an operation on these types")
    return chosen(code, options)


def number(code: Code, kind: type, register: Register, example: int = 1) -> Number:
    if kind is not int and kind is not np.int64:
        return Number(kind, register)
    assert isinstance(register, Expr)
    return Number(kind, code.atom(register, example))


def as_poly(code: Code, value: Number) -> Poly:
    """Of a bool or an integer."""
    if isinstance(value.value, Poly):
        return value.value
    if value.dtype.kind not in "biu":
        raise Unsupported(f"a {value.type.__name__} in place of an integer")
    if value.constant is not None:
        return Poly.of(int(value.constant))
    low, high = (0, 1) if value.dtype.kind == "b" else (int(np.iinfo(value.dtype).min), int(np.iinfo(value.dtype).max))
    if high > ANY[1]:
        code.check(value.real <= LARGEST)
    return code.atom(value.real.to(I64), 1, (low, min(high, LARGEST)))


def index(code: Code, value: Value) -> Poly:
    """What `operator.index` gives, as a Python int."""

    def one(each: Number) -> Number:
        if each.type is np.bool_:
            raise Unsupported("a bool in place of an integer")
        return integer(code.require_within(as_poly(code, each), -LARGEST, LARGEST))

    found = lifted(code, one, value)
    assert isinstance(found, Number) and isinstance(found.value, Poly)
    return found.value


def is_true(code: Code, value: Value) -> Expr:
    def one(each: Number) -> Number:
        return boolean(truth(each.register) if each.constant is None else bool(each.constant))

    found = lifted(code, one, value)
    assert isinstance(found, Number)
    return found.real


def _limits(dtype: DType) -> tuple[int, int]:
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), ANY[1])


def as_dtype(code: Code, value: Value, dtype: DType, is_stored: bool = False) -> Register:
    """As an operand, or as an element that is assigned to. An integer must fit, unless it is NumPy's and an operand."""

    def one(each: Number) -> Number:
        source = each.dtype
        if source.kind == "c" and dtype.kind != "c":
            raise Unsupported("a complex number in place of a real one")
        if dtype.kind in "iu" and source != dtype and source.kind != "b" and (is_stored or each.is_weak):
            low, high = _limits(dtype)
            if source.kind == "f":
                code.check((each.real.to(F64) > low - 1.0) & (each.real.to(F64) < float(high)))
            else:
                code.require_within(as_poly(code, each), low, high)
        if each.constant is not None and dtype.kind == "f":
            with np.errstate(over="ignore"):
                return Number.of(dtype.type(float(each.constant) if each.type is int else each.constant))
        if each.type is int and dtype.kind in "fc":
            return number(code, dtype.type, cast(cast(each.register, source, FLOAT64), FLOAT64, dtype))
        return (
            Number(dtype.type, each.value)
            if source == dtype
            else number(code, dtype.type, cast(each.register, source, dtype))
        )

    found = lifted(code, one, value)
    assert isinstance(found, Number)
    return found.register


@lru_cache(maxsize=1024)
def loop_of(op: Op, kinds: tuple[Any, ...]) -> tuple[tuple[DType, ...], DType]:
    """The dtypes of a ufunc's operands and result. A kind is a dtype's type, or Python's type of number."""
    weak = all(kind in (bool, int, float, complex) for kind in kinds)
    given = [kind if kind in (int, float, complex) and not weak else np.dtype(kind) for kind in kinds]
    try:
        *loop, dtype = op.reference.resolve_dtypes((*given, None))
    except TypeError:
        raise Unsupported(f"{op.name} of these types") from None
    if op.name in COMPARISONS and int in kinds and loop[0].kind in "iu" and loop[0] != np.uint64:
        loop = [INT64, INT64]  # A Python int need not fit.
    if not DTYPES.issuperset([*loop, dtype]):
        raise Unsupported(f"{op.name} in {dtype}")
    # Two C types may have one size, as `intc` and `int32` do on Windows, and only the sized one is in NUMBERS.
    return tuple(np.dtype(each.str) for each in loop), np.dtype(dtype.str)


def form_of(op: Op, loop: tuple[DType, ...]) -> Callable[..., Register]:
    if (form := op.form(loop)) is None:
        raise Unsupported(f"{op.name} of {loop[-1]}")
    return form


def small_power(exponent: Value, dtype: DType) -> Op | None:
    op = _SMALL_POWERS.get(exponent.constant) if isinstance(exponent, Number) else None
    return op if op is not None and op.form((dtype,)) else None


def ufunc(code: Code, op: Op, *operands: Number) -> Number:
    code.charge(NUMPY_NS, op.cost / 2)
    loop, dtype = loop_of(op, tuple(operand.type for operand in operands))
    if op.name == "power":
        if (special := small_power(operands[1], dtype)) is not None and (dtype.kind != "f" or special.name == "square"):
            op, operands, loop = special, operands[:1], loop[:1]
        elif dtype.kind == "i":
            code.require_at_least(as_poly(code, operands[1]))
    if op.name in _POLYNOMIAL and dtype == INT64:
        exact = OPERATORS[op.name](*(as_poly(code, operand) for operand in operands))
        fits = ANY[0] <= exact.low and exact.high <= ANY[1]
        return Number(np.int64, exact if fits else code.atom(exact.expr, exact.example))
    form = form_of(op, loop)
    return number(code, dtype.type, form(*map(partial(as_dtype, code), operands, loop)))


@lru_cache(maxsize=1024)
def _result_type(name: str, kinds: tuple[type, ...]) -> type:
    try:
        with np.errstate(all="ignore"):
            return type(OPERATORS[name](*(kind(1) for kind in kinds)))
    except TypeError:
        raise Unsupported(f"{name} of these types") from None


def operate(code: Code, name: str, *operands: Value) -> Value:
    """Python's operator that has this ufunc."""
    return lifted(code, partial(_operate, code, name), *operands)


def _operate(code: Code, name: str, *operands: Number) -> Number:
    kind = _result_type(name, tuple(operand.type for operand in operands))
    if kind not in (bool, int, float, complex):
        return ufunc(code, OPS[name], *operands)
    code.charge(PYTHON_NS, 0.5)
    if name == "positive" and kind is operands[0].type:
        return operands[0]  # It is the same object.
    known = [operand.constant for operand in operands]
    if None not in known and not (name in ("power", "left_shift") and abs(known[1]) > 1024):
        return constant_number(partial(OPERATORS[name], *known))
    widest = max((operand.dtype.kind for operand in operands), key="biufc".index)
    if widest == "c":
        return _of_complex(code, name, [Complex(*parts(as_dtype(code, x, np.dtype(complex)))) for x in operands], known)
    if widest == "f" or name == "divide" or (name == "power" and (known[1] or 0) < 0):
        for operand in operands if widest != "f" or name in COMPARISONS else ():
            if operand.type is int:
                code.require_within(as_poly(code, operand), -_EXACT_IN_A_FLOAT, _EXACT_IN_A_FLOAT)
        return _of_floats(code, name, [parts(as_dtype(code, operand, FLOAT64))[0] for operand in operands], known)
    if kind is bool and name not in COMPARISONS:
        return boolean(OPERATORS[name](*(operand.real for operand in operands)))
    return _of_ints(code, name, *(as_poly(code, operand) for operand in operands))


def constant_number(compute: Callable[[], Any]) -> Number:
    try:
        value = compute()
    except (ArithmeticError, ValueError, TypeError):
        raise Unsupported("an operation that fails") from None
    if type(value) not in NUMBERS or (type(value) is int and abs(value) > LARGEST):
        raise Unsupported("an int of more than 62 bits")
    return Number.of(value)


def finite(code: Code, value: Expr) -> Number:
    """Python raises an error in place of most results that are not."""
    code.check(isfinite(value))
    return floating(value)


def _of_floats(code: Code, name: str, operands: Sequence[Expr], known: Sequence[Any]) -> Number:
    if name == "power":
        return finite(code, operands[0] * operands[0] if known[1] == 2 else call("pow", *operands))
    if name in ("divide", "floor_divide", "remainder") and not known[1]:
        code.check(operands[1].ne(0))
    result = parts(form_of(OPS[name], (FLOAT64,))(*operands))[0]
    return boolean(result) if name in COMPARISONS else floating(result)


def _of_complex(code: Code, name: str, operands: Sequence[Complex], known: Sequence[Any]) -> Number:
    if name == "absolute":
        return finite(code, call("hypot", *operands[0]))
    if name == "power" and known[1] == 2:
        name, operands = "multiply", (operands[0], operands[0])
    if name == "divide":
        code.check(truth(operands[1]))
    form = forms.plain_complex_multiply if name == "multiply" else form_of(OPS[name], (np.dtype(complex),))
    if not isinstance(result := form(*operands), Complex):
        return boolean(result)
    code.check(isfinite(result.re) & isfinite(result.im))  # Versions of Python differ on the others.
    return Number(complex, result)


def _times(code: Code, a: Poly, b: Poly) -> Poly:
    product = a * b
    if product.low < -LARGEST or product.high > LARGEST:
        code.check(fabs(a.expr.to(F64) * b.expr.to(F64)) < 0.99 * LARGEST)
    return product.within(-LARGEST, LARGEST)


def _compared(code: Code, name: str, a: Poly, b: Poly) -> Number:
    gap = a - b
    outcomes = {OPERATORS[name](sign, 0) for sign in (-1, 0, 1) if gap.low <= sign <= gap.high or _beyond(gap, sign)}
    return boolean(outcomes.pop() if len(outcomes) == 1 else parts(form_of(OPS[name], (INT64,))(a.expr, b.expr))[0])


def _beyond(gap: Poly, sign: int) -> bool:
    return (sign < 0 and gap.low < 0) or (sign > 0 and gap.high > 0)


def _of_ints(code: Code, name: str, a: Poly, b: Poly = poly.ZERO) -> Number:
    if name in COMPARISONS:
        return _compared(code, name, a, b)
    if name in ("add", "subtract"):
        return integer(code.require_within(OPERATORS[name](a, b), -LARGEST, LARGEST))
    if name in ("negative", "positive", "invert", "absolute"):
        whole = {"negative": -a, "positive": a, "invert": -a - 1}.get(name) or poly.larger(a, -a).within(0, LARGEST)
        return integer(code.require_within(whole, -LARGEST, LARGEST))
    if name == "multiply":
        return integer(_times(code, a, b))
    if name == "left_shift" or (name == "power" and a == 2):
        b = code.require_within(b, 0, 61)
        factor = poly.derived(
            "shl", (b,), b.expr.like(1) << (b.expr & 63), (1, 1 << max(b.high, 0)), 1 << b.example % 62
        )
        return integer(factor if name == "power" else _times(code, a, factor))
    if name == "power":
        if not 0 <= (count := code.fixed(b)) <= 16:
            raise Unsupported("a large power of an int")
        total = poly.ONE
        for _ in range(count):
            total = _times(code, total, a)
        return integer(total)
    return integer(_by_table(code, name, a, b))


def _by_table(code: Code, name: str, a: Poly, b: Poly) -> Poly:
    """An operation whose result is no larger than its operands."""
    most = max(-a.low, a.high, 1)
    if name == "right_shift":
        b, bounds = code.require_within(b, 0, LARGEST), (min(a.low, 0), max(a.high, 0))
    elif name in ("floor_divide", "remainder"):
        if b.low <= 0 <= b.high:
            code.check(b.expr.ne(0))
        if name == "floor_divide" and a.low >= 0 and b.low >= 0:
            return poly.quotient(a, b)
        bounds = (min(b.low + 1, 0), max(b.high - 1, 0)) if name == "remainder" else (-most, most)
    else:
        reach = 1 << max(most, -b.low, b.high).bit_length()
        positive = [each.high for each in (a, b) if each.low >= 0]
        bounds = (
            (0, min(positive))
            if name == "bitwise_and" and positive
            else (0 if len(positive) == 2 else -reach, reach - 1)
        )
    expr = parts(form_of(OPS[name], (INT64,))(a.expr, b.expr))[0]
    example = OPERATORS[name](
        a.example, min(max(b.example, 0), 63) if name == "right_shift" else b.example or int(name[0] != "b")
    )
    return code.require_within(poly.derived(name, (a, b), expr, bounds, example), -LARGEST, LARGEST)


def to_int(code: Code, value: Number, rounding: str = "trunc") -> Number:
    if value.dtype.kind == "c":
        raise Unsupported("a complex number in place of a real one")
    if value.dtype.kind != "f":
        return integer(code.require_within(as_poly(code, value), -LARGEST, LARGEST))
    code.check(fabs(real := value.real.to(F64)) < 0.99 * LARGEST)
    whole = real if rounding == "trunc" else call(rounding, real)
    return integer(code.atom(select(fabs(real) < float(LARGEST), whole.to(I64), 0), 16, (-LARGEST, LARGEST)))
