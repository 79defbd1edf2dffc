"""Compute math functions and divisions on whole CPU vectors, where libm and the divider take one value at a time."""

import math
from collections.abc import Callable

from fuseline.codegen.math import portable
from fuseline.codegen.math.approximations import patched
from fuseline.graph.ops.scalar import F64, Expr, call, fabs, select


def _fmod(a: Expr, b: Expr) -> Expr:
    """Exact. The rounded quotient is right or one too large, and what it leaves is a float either way."""
    x, y = fabs(a).to(F64), fabs(b).to(F64)
    quotient = call("trunc", x / y)
    product = portable.exact_product(quotient, y)
    rest = x - product.high - product.low
    usual = call("copysign", select(rest < 0, rest + y, rest).to(a.type), a)
    return patched(~((quotient < 2.0**50) & (y < 1e270) & (y > 1e-270)), usual, "fmod", a, b)


def _log10(x: Expr) -> Expr:
    """Programs count digits with it, so libm has the last word near a whole number."""
    usual = call("log", x) * (1 / math.log(10))
    whole = call("rint", usual)
    return patched(fabs(usual - whole) < fabs(whole) * 1e-14, usual, "log10", x)


_PORTABLE = ("pow", "cbrt", "tan", "asin", "acos", "asinh", "acosh", "atanh")
_FORMS: dict[str, Callable[..., Expr]] = {name: portable.FUNCTIONS[name] for name in _PORTABLE} | {
    "fmod": _fmod,
    "log10": _log10,
}


def on_vectors(expr: Expr) -> Expr | None:
    """Each operation of the result must be rounded as it is written, under `fast_math` too."""
    if expr.lanes > 1 and expr.op == "call" and expr.detail in _FORMS:
        return _FORMS[expr.detail](*expr.args)
    if expr.lanes > 1 and expr.op in ("div", "rem") and expr.type.kind != "f":
        return _integer_division(expr.op, *expr.args)
    return None


def _integer_division(op: str, a: Expr, b: Expr) -> Expr:
    """No processor divides vectors of integers, but float64 holds most of them exactly."""
    x, y = a.to(F64), b.to(F64)
    quotient = (x / y).to(a.type)
    usual = quotient if op == "div" else a - quotient * b
    return usual if a.type.bits <= 32 else patched(~(fabs(x) < 2.0**52), usual, op, a, b)
