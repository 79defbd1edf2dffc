"""The derivative of each row of the op table, and of each reduction, in ordinary operations.

A rule takes the result's gradient `g`, the result `y` and the operands. Where a function has a kink, it takes
PyTorch's choice: 0 for `abs` and ReLU, and equal shares for a tie.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fuseline import numpy as xp
from fuseline.arrays.writing import record_map
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ops.special_forms import TANH_CUBE, TANH_SCALE
from fuseline.graph.ops.table import CHAINED, OPS, row_of

Rule: TypeAlias = Callable[..., Any]
_LOG2, _LOG10 = math.log(2), math.log(10)
_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0


def chained(g: Any, slope: Any) -> Any:
    """`g * slope`, but 0 where `g` is. So a branch that `where` did not take may have any slope, even NaN."""
    return record_map(CHAINED, [g, slope], (g.dtype,) * 2, g.shape, g.dtype)


def _slopes(*slopes: Rule | None) -> tuple[Rule | None, ...]:
    return tuple(slope and (lambda g, y, *x, slope=slope: chained(g, slope(y, *x))) for slope in slopes)


def _passed(g: Any, *_: Any) -> Any:
    return g


def _negated(g: Any, *_: Any) -> Any:
    return -g


def _times(factor: float) -> tuple[Rule]:
    return (lambda g, *_: g * factor,)


def _share(g: Any, y: Any, own: Any, other: Any) -> Any:
    return xp.where(own == other, g * 0.5, xp.where((own == y) | ((own != own) & (y != y)), g, 0))


# These take no values, but for a condition.
_LINEAR: dict[str, tuple[Rule | None, ...]] = dict.fromkeys(("copy", "positive", "conjugate", "fraction"), (_passed,))
_LINEAR |= {"add": (_passed, _passed), "subtract": (_passed, _negated), "negative": (_negated,)}
_LINEAR |= dict.fromkeys(("deg2rad", "radians"), _times(math.pi / 180))
_LINEAR |= dict.fromkeys(("rad2deg", "degrees"), _times(180 / math.pi))
_LINEAR |= dict.fromkeys(("floor", "ceil", "trunc", "rint", "sign", "spacing", "exponent"), (None,))
_LINEAR |= {"floor_divide": (None, None), "nextafter": (_passed, None), "add_bias": (_passed, _passed)}

RULES = _LINEAR | {
    "where": (None, lambda g, y, c, a, b: xp.where(c, g, 0), lambda g, y, c, a, b: xp.where(c, 0, g)),
    "multiply": _slopes(lambda y, a, b: b, lambda y, a, b: a),
    "chained": (*_slopes(lambda y, a, b: b), lambda g, y, a, b: xp.where(a == 0, chained(a, g), chained(g, a))),
    "divide": _slopes(lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    "remainder": (_passed, *_slopes(lambda y, a, b: -(a // b))),
    "fmod": (_passed, *_slopes(lambda y, a, b: -xp.rint((a - y) / b))),
    "square": _slopes(lambda y, a: 2 * a),
    "cube": _slopes(lambda y, a: 3 * a * a),
    "fourth_power": _slopes(lambda y, a: 4 * a * a * a),
    "reciprocal": _slopes(lambda y, a: -y * y),
    "sqrt": _slopes(lambda y, a: 0.5 / y),
    "cbrt": _slopes(lambda y, a: 1 / (3 * y * y)),
    "relu": (lambda g, y, a: xp.where(y <= 0, 0, g),),
    "copysign": _slopes(lambda y, a, b: xp.sign(a) * xp.sign(y), None),
    "heaviside": (None, lambda g, y, a, b: xp.where(a == 0, g, 0)),
    "ldexp": (lambda g, y, a, n: xp.ldexp(g, n), None),
    "mantissa": (lambda g, y, a: xp.ldexp(g, -xp.frexp(a)[1]),),
    "exp": _slopes(lambda y, a: y),
    "exp2": _slopes(lambda y, a: y * _LOG2),
    "expm1": _slopes(lambda y, a: xp.exp(a)),
    "log": _slopes(lambda y, a: 1 / a),
    "log2": _slopes(lambda y, a: 1 / (a * _LOG2)),
    "log10": _slopes(lambda y, a: 1 / (a * _LOG10)),
    "log1p": _slopes(lambda y, a: 1 / (1 + a)),
    "sin": _slopes(lambda y, a: xp.cos(a)),
    "cos": _slopes(lambda y, a: -xp.sin(a)),
    "tan": _slopes(lambda y, a: 1 + y * y),
    "sinh": _slopes(lambda y, a: xp.cosh(a)),
    "cosh": _slopes(lambda y, a: xp.sinh(a)),
    "tanh": _slopes(lambda y, a: 1 - y * y),
    "arcsin": _slopes(lambda y, a: 1 / xp.sqrt((1 - a) * (1 + a))),
    "arccos": _slopes(lambda y, a: -1 / xp.sqrt((1 - a) * (1 + a))),
    "arctan": _slopes(lambda y, a: 1 / (1 + a * a)),
    "arcsinh": _slopes(lambda y, a: 1 / xp.hypot(a, 1)),
    "arccosh": _slopes(lambda y, a: 1 / (xp.sqrt(a - 1) * xp.sqrt(a + 1))),
    "arctanh": _slopes(lambda y, a: 1 / ((1 - a) * (1 + a))),
    "hypot": _slopes(lambda y, a, b: chained(a, 1 / y), lambda y, a, b: chained(b, 1 / y)),
    "arctan2": _slopes(lambda y, a, b: b / (r := xp.hypot(a, b)) / r, lambda y, a, b: -a / (r := xp.hypot(a, b)) / r),
    "logaddexp": _slopes(lambda y, a, b: 1 / (1 + xp.exp(b - a)), lambda y, a, b: 1 / (1 + xp.exp(a - b))),
    "logaddexp2": _slopes(lambda y, a, b: 1 / (1 + xp.exp2(b - a)), lambda y, a, b: 1 / (1 + xp.exp2(a - b))),
    "normal_cdf": _slopes(lambda y, a: xp.exp(-0.5 * a * a) * (2 * math.pi) ** -0.5),
    "normal_cdf_by_tanh": _slopes(
        lambda y, a: chained(y * (1 - y), 2 * TANH_SCALE + 6 * TANH_SCALE * TANH_CUBE * a * a)
    ),
}
RULES |= {  # of `scipy.special`
    "ndtr": RULES["normal_cdf"],
    "erf": _slopes(lambda y, a: xp.exp(-a * a) * _ERF_SLOPE),
    "erfc": _slopes(lambda y, a: xp.exp(-a * a) * -_ERF_SLOPE),
    "erfcx": _slopes(lambda y, a: 2 * a * y - _ERF_SLOPE),
    "log_ndtr": _slopes(lambda y, a: xp.exp(-0.5 * a * a - y) * (2 * math.pi) ** -0.5),
    "erfinv": _slopes(lambda y, a: xp.exp(y * y) / _ERF_SLOPE),
    "erfcinv": _slopes(lambda y, a: xp.exp(y * y) / -_ERF_SLOPE),
    "ndtri": _slopes(lambda y, a: xp.exp(0.5 * y * y) * (2 * math.pi) ** 0.5),
    "expit": _slopes(lambda y, a: y / (1 + xp.exp(a))),
    "log_expit": _slopes(lambda y, a: 1 / (1 + xp.exp(a))),
    "logit": _slopes(lambda y, a: 1 / (a * (1 - a))),
    "xlogy": _slopes(lambda y, a, b: xp.log(b), lambda y, a, b: chained(a, 1 / b)),
    "xlog1py": _slopes(lambda y, a, b: xp.log1p(b), lambda y, a, b: chained(a, 1 / (1 + b))),
    "entr": _slopes(lambda y, a: -1 - xp.log(a)),
}
RULES |= dict.fromkeys(("absolute", "fabs"), _slopes(lambda y, a: xp.sign(a)))
RULES |= dict.fromkeys(
    ("power", "float_power"),
    _slopes(lambda y, a, b: chained(b, a ** (b - 1)), lambda y, a, b: chained(y, xp.log(a))),
)
RULES |= dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), (_share, lambda g, y, a, b: _share(g, y, b, a)))


def _of_an_extreme(g: Any, y: Any, a: Any, axes: tuple[int, ...]) -> Any:
    chosen = (a == y) | ((a != a) & (y != y))
    return xp.where(chosen, g / chosen.sum(axes, xp.int32, keepdims=True).astype(g.dtype), 0)


def _of_a_product(g: Any, y: Any, a: Any, axes: tuple[int, ...]) -> Any:
    """The product of the others. A zero among them stays a factor, so that this has the right derivative too."""
    is_zero = a == 0
    zeros, rest = xp.where(is_zero, a, 0), xp.where(is_zero, 1, a)
    others = is_zero.sum(axes, xp.int32, keepdims=True) - is_zero
    factor = xp.where(others == 0, 1, xp.where(others == 1, zeros.sum(axes, keepdims=True) - zeros, 0))
    return chained(xp.broadcast_to(g, a.shape), rest.prod(axes, keepdims=True) / rest * factor)


REDUCTIONS: dict[str, Rule] = dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _of_an_extreme)
REDUCTIONS |= {"add": _passed, "multiply": _of_a_product}


def rules_of(signature: Signature) -> tuple[Rule | None, ...] | None:
    """For each operand of an elementwise operation. A user's function may have the name of one of the table's."""
    op = signature.op
    return RULES.get(op.name) if OPS.get(op.name) is op or row_of(op.reference) is op else None


def needs_values(signature: Signature, operands: int) -> Sequence[bool]:
    """For each array operand, and then the result: whether the gradient may read it."""
    kind, name = signature.kind, signature.op.name
    if kind is Kind.MAP and name == "where":
        return [place == 0 and signature.args[0].source is Kind.INPUT for place in range(operands + 1)]
    if kind is Kind.MAP or kind is Kind.REDUCE:
        return [name not in _LINEAR] * (operands + 1)
    if kind is Kind.PRODUCT:
        return True, True, False
    first = 1 if kind is Kind.GATHER else 1 + (signature.args[0].source is Kind.INPUT)  # of the indices
    return [kind is not Kind.JOIN and first <= place < operands for place in range(operands + 1)]
