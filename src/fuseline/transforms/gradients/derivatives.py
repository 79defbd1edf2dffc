"""The derivative of each row of the op table, and of each reduction, in ordinary operations.

A rule takes the result's gradient `g`, the result `y` and the operands. Where a function has a kink, it takes
PyTorch's choice: 0 for `abs` and ReLU, and equal shares for a tie. The gradient of a complex number is that of its
real part plus 1j times that of its imaginary part, so a rule multiplies by the conjugate of a slope.

`scalar_functions` compiles the rules of what a kernel can call, so those keep to the Python that a kernel takes.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from fuseline import numpy as xp
from fuseline.arrays.tracking import chained
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.special_forms import TANH_CUBE, TANH_SCALE
from fuseline.graph.ops.table import OPS, WHERE, Op, row_of

Rule: TypeAlias = Callable[..., Any]
_LOG2, _LOG10 = math.log(2), math.log(10)
_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0
_TAIL = 8  # standard deviations, beyond which the plain slopes of a normal tail lose their digits


def _by_slope(slope: Rule) -> Rule:
    if slope.__code__.co_argcount == 2:
        return lambda g, y, a: chained(g, slope(y, a).conjugate())
    return lambda g, y, a, b: chained(g, slope(y, a, b).conjugate())


def _slopes(*slopes: Rule | None) -> tuple[Rule | None, ...]:
    return tuple(slope and _by_slope(slope) for slope in slopes)


def _passed(g: Any, *_: Any) -> Any:
    return g


def _negated(g: Any, *_: Any) -> Any:
    return -g


def _times(factor: complex) -> tuple[Rule]:
    return (lambda g, *_: g * factor,)


def _share(g: Any, y: Any, own: Any, other: Any) -> Any:
    return xp.where(own == other, g * 0.5, xp.where((own == y) | ((own != own) & (y != y)), g, 0))


def either_chained(a: Any, b: Any) -> Any:
    """`a * b`, but 0 where either is."""
    return xp.where(b == 0, chained(b, a), chained(a, b))


def _over_squares(top: Any, a: Any, b: Any) -> Any:
    length = xp.hypot(a, b)
    return top / length / length


def _four_reciprocals(z: Any) -> Any:
    return 1 / z + 1 / (z + 1) + 1 / (z + 2) + 1 / (z + 3)


def _digamma(a: Any) -> Any:
    """By reflection, twelve steps of its recurrence, and Stirling's series, whose derivatives converge as well."""
    z = xp.where(a < 0, 1 - a, a)
    far = z + 12
    t = 1 / (far * far)
    series = t * (1 / 12 - t * (1 / 120 - t * (1 / 252 - t * (1 / 240 - t * (1 / 132 - t * (691 / 32760))))))
    steps = _four_reciprocals(z + 8) + _four_reciprocals(z + 4) + _four_reciprocals(z)
    turn = (a - xp.rint(a)) * math.pi
    return xp.log(far) - 0.5 / far - series - steps - xp.where(a < 0, math.pi * xp.cos(turn) / xp.sin(turn), 0)


def _hazard_excess(x: Any) -> Any:
    """The normal density over the tail beyond x, less x. Laplace's continued fraction has every digit from _TAIL on."""
    rest = x
    for k in range(16, 1, -1):
        rest = x + k / rest
    return 1 / rest


def _log_ndtr_slope(y: Any, a: Any) -> Any:
    return xp.where(a < -_TAIL, _hazard_excess(-a) - a, xp.exp(-0.5 * a * a - y) * (2 * math.pi) ** -0.5)


def _erfcx_slope(y: Any, a: Any) -> Any:
    x = a * math.sqrt(2)
    return xp.where(x > _TAIL, _hazard_excess(x) * y * -math.sqrt(2), 2 * a * y - _ERF_SLOPE)


# These take no values, but for a condition.
_LINEAR: dict[str, tuple[Rule | None, ...]] = dict.fromkeys(("copy", "positive", "real", "fraction"), (_passed,))
_LINEAR |= {"conjugate": (lambda g, *_: g.conjugate(),), "imag": _times(1j)}
_LINEAR |= {"add": (_passed, _passed), "subtract": (_passed, _negated), "negative": (_negated,)}
_LINEAR |= dict.fromkeys(("deg2rad", "radians"), _times(math.pi / 180))
_LINEAR |= dict.fromkeys(("rad2deg", "degrees"), _times(180 / math.pi))
_LINEAR |= dict.fromkeys(("floor", "ceil", "trunc", "rint", "sign", "spacing", "exponent"), (None,))
_LINEAR |= {"floor_divide": (None, None), "nextafter": (_passed, None), "add_bias": (_passed, _passed)}

RULES = _LINEAR | {
    "where": (None, lambda g, y, c, a, b: xp.where(c, g, 0), lambda g, y, c, a, b: xp.where(c, 0, g)),
    "chained": (*_slopes(lambda y, a, b: b), lambda g, y, a, b: either_chained(g, a.conjugate())),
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
    "arctan2": _slopes(lambda y, a, b: _over_squares(b, a, b), lambda y, a, b: _over_squares(-a, a, b)),
    "logaddexp": _slopes(lambda y, a, b: 1 / (1 + xp.exp(b - a)), lambda y, a, b: 1 / (1 + xp.exp(a - b))),
    "logaddexp2": _slopes(lambda y, a, b: 1 / (1 + xp.exp2(b - a)), lambda y, a, b: 1 / (1 + xp.exp2(a - b))),
    "normal_cdf": _slopes(lambda y, a: xp.exp(-0.5 * a * a) * (2 * math.pi) ** -0.5),
    "normal_cdf_by_tanh": _slopes(
        lambda y, a: chained(y * (1 - y), 2 * TANH_SCALE + 6 * TANH_SCALE * TANH_CUBE * a * a)
    ),
}
RULES |= {  # of `scipy.special`
    "ndtr": RULES["normal_cdf"],
    **dict.fromkeys(("erf", "error_function"), _slopes(lambda y, a: xp.exp(-a * a) * _ERF_SLOPE)),
    "erfc": _slopes(lambda y, a: xp.exp(-a * a) * -_ERF_SLOPE),
    "erfcx": _slopes(_erfcx_slope),
    "log_ndtr": _slopes(_log_ndtr_slope),
    "erfinv": _slopes(lambda y, a: xp.exp(y * y) / _ERF_SLOPE),
    "erfcinv": _slopes(lambda y, a: xp.exp(y * y) / -_ERF_SLOPE),
    "ndtri": _slopes(lambda y, a: xp.exp(0.5 * y * y) * (2 * math.pi) ** 0.5),
    "expit": _slopes(lambda y, a: y / (1 + xp.exp(a))),
    "log_expit": _slopes(lambda y, a: 1 / (1 + xp.exp(a))),
    "logit": _slopes(lambda y, a: 1 / (a * (1 - a))),
    "xlogy": _slopes(lambda y, a, b: xp.log(b), lambda y, a, b: chained(a, 1 / b)),
    "xlog1py": _slopes(lambda y, a, b: xp.log1p(b), lambda y, a, b: chained(a, 1 / (1 + b))),
    "entr": _slopes(lambda y, a: -1 - xp.log(a)),
    "gammaln": _slopes(lambda y, a: _digamma(a)),
    "gamma": _slopes(lambda y, a: y * _digamma(a)),
}
RULES |= dict.fromkeys(("multiply", "plain_product"), _slopes(lambda y, a, b: b, lambda y, a, b: a))
RULES |= dict.fromkeys(("absolute", "fabs"), _slopes(lambda y, a: xp.sign(a)))
RULES |= dict.fromkeys(
    ("power", "float_power"),
    _slopes(lambda y, a, b: chained(b, a ** (b - 1)), lambda y, a, b: chained(y, xp.log(a))),
)
RULES |= dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), (_share, lambda g, y, a, b: _share(g, y, b, a)))

_OF_COMPLEX = RULES | {
    "absolute": (lambda g, y, a: chained(g + 0j, xp.sign(a)),),
    "sign": (lambda g, y, a: chained(g - y * y * g.conjugate(), xp.where(a == 0, 0, 0.5 / abs(a))),),
    "arcsinh": _slopes(lambda y, a: 1 / xp.cosh(y)),
}


def _of_an_extreme(g: Any, y: Any, a: Any, axes: tuple[int, ...]) -> Any:
    chosen = (a == y) | ((a != a) & (y != y))
    return xp.where(chosen, g / chosen.sum(axes, xp.int32, keepdims=True).astype(g.dtype), 0)


def _of_a_product(g: Any, y: Any, a: Any, axes: tuple[int, ...]) -> Any:
    """The product of the others. A zero among them stays a factor, so that this has the right derivative too."""
    is_zero = a == 0
    zeros, rest = xp.where(is_zero, a, 0), xp.where(is_zero, 1, a)
    others = is_zero.sum(axes, xp.int32, keepdims=True) - is_zero
    factor = xp.where(others == 0, 1, xp.where(others == 1, zeros.sum(axes, keepdims=True) - zeros, 0))
    return chained(xp.broadcast_to(g, a.shape), (rest.prod(axes, keepdims=True) / rest * factor).conjugate())


REDUCTIONS: dict[str, Rule] = dict.fromkeys(("maximum", "minimum", "fmax", "fmin"), _of_an_extreme)
REDUCTIONS |= {"add": _passed, "multiply": _of_a_product}


def rules_named(name: str, is_complex: bool) -> tuple[Rule | None, ...] | None:
    return (_OF_COMPLEX if is_complex else RULES).get(name)


def rules_of(op: Op, loop: Sequence[DType]) -> tuple[Rule | None, ...] | None:
    """For each operand of an elementwise operation. A user's function may have the name of one of the table's."""
    is_listed = OPS.get(op.name) is op or row_of(op.reference) is op
    return rules_named(op.name, loop[-1].kind == "c") if is_listed else None


def needs_values(signature: Signature, operands: int) -> Sequence[bool]:
    """For each array operand, and then the result: whether the gradient may read it."""
    kind, name = signature.kind, signature.op.name
    if kind is Kind.MAP and signature.op is WHERE:
        return [place == 0 and signature.args[0].source is Kind.INPUT for place in range(operands + 1)]
    if kind is Kind.MAP or kind is Kind.REDUCE:
        is_linear = name in _LINEAR and rules_of(signature.op, signature.loop) is _LINEAR[name]
        return [not is_linear] * (operands + 1)
    if kind is Kind.PRODUCT:
        return True, True, False
    first = 1 if kind is Kind.GATHER else 1 + (signature.args[0].source is Kind.INPUT)  # of the indices
    return [kind is not Kind.JOIN and first <= place < operands for place in range(operands + 1)]
