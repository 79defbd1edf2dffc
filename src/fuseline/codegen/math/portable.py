"""A whole math library in scalar primitives, for devices whose own has no bound on its error.

A float32 function uses no 64-bit type, and none needs a fused multiply-add or subnormal arithmetic. Where
one float is not precise enough, a value is a pair whose low part holds what the high part's rounding lost.
"""

import math
from collections.abc import Callable
from decimal import Context, Decimal
from fractions import Fraction
from functools import cache, partial
from typing import NamedTuple

from fuseline.codegen.math import approximations as series
from fuseline.codegen.math.approximations import FORMATS, HALF_PI, LN2, patched, pieces, two_to
from fuseline.graph.ops.forms import high_product
from fuseline.graph.ops.scalar import F32, I32, Expr, Type, call, fabs, fma, isinf, isnan, larger, select, smaller
from fuseline.graph.ops.special_forms import polynomial

_LN10 = Fraction(Context(prec=60).ln(Decimal(10)))


class _Pair(NamedTuple):
    high: Expr
    low: Expr


def _pair(model: Expr, value: Fraction) -> _Pair:
    return _Pair(*map(model.like, pieces(value, FORMATS[model.type].fraction_bits + 1, 2)))


def _exact_sum(a: Expr, b: Expr) -> _Pair:
    total = a + b
    taken = total - a
    return _Pair(total, (a - (total - taken)) + (b - taken))


def _halves(x: Expr) -> tuple[Expr, Expr]:
    spread = x * float((1 << FORMATS[x.type].fraction_bits // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high


def exact_product(a: Expr, b: Expr) -> _Pair:
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    return _Pair(product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low)


def _plus(a: _Pair, b: _Pair) -> _Pair:
    total = _exact_sum(a.high, b.high)
    return _exact_sum(total.high, total.low + (a.low + b.low))


def _times(a: _Pair, b: _Pair) -> _Pair:
    product = exact_product(a.high, b.high)
    return _exact_sum(product.high, product.low + fma(a.high, b.low, a.low * b.high))


def _long_log(x: Expr) -> _Pair:
    """Of a positive, finite number, as twice the inverse hyperbolic tangent of s."""
    form = FORMATS[x.type]
    exponent, f = series.split_for_log(x)
    divisor = _exact_sum(f, f.like(2))
    high = f / divisor.high
    back = exact_product(high, divisor.high)
    s = _Pair(high, (f - back.high - back.low - high * divisor.low) / divisor.high)
    square = _times(s, s)
    tail = square.high * polynomial(square.high, [2 / (2 * k + 5) for k in range(form.log_terms + 1)])
    rest = _times(_times(square, s), _plus(_pair(x, Fraction(2, 3)), _Pair(tail, x.like(0))))
    whole = _times(_Pair(exponent, x.like(0)), _pair(x, LN2))
    return _plus(whole, _plus(_Pair(s.high * 2, s.low * 2), rest))


def _long_exp(power: _Pair, shift: int = 0) -> Expr:
    """Times 2**shift."""
    type, form = power.high.type, FORMATS[power.high.type]
    limit = (form.bias + form.fraction_bits + 4) * math.log(2)
    x = smaller(larger(power.high, -limit), limit)
    whole, n = series.nearest(x * (1 / math.log(2)))
    first, second, third = pieces(LN2, form.fraction_bits // 2, 3)
    low = select(x.eq(power.high), power.low, 0) - whole * third
    r = _plus(_exact_sum(x - whole * first, whole * -second), _Pair(low, x.like(0)))
    curve = r.high * r.high * polynomial(r.high, [1 / math.factorial(k) for k in range(2, form.exp_degree + 1)])
    total, n = _exact_sum(x.like(1), r.high), n + shift
    return (
        (total.high + (total.low + fma(r.low, total.high, curve))) * two_to(n >> 1, type) * two_to(n - (n >> 1), type)
    )


def _ordinary(x: Expr) -> Expr:
    return (fabs(x) > 0) & (fabs(x) < math.inf)


def _power(x: Expr, y: Expr) -> Expr:
    huge, size = 2.0 ** (FORMATS[x.type].fraction_bits + 14), fabs(x)
    result = _long_exp(_times(_long_log(size), _Pair(smaller(larger(y, -huge), huge), x.like(0))))
    result = select(_ordinary(x), result, select(size.eq(0) ^ (y > 0), math.inf, x.like(0)))
    whole = call("floor", y).eq(y)
    odd = whole & call("floor", y * 0.5).ne(y * 0.5)
    result = select(odd, call("copysign", result, x), result)
    undefined = isnan(x) | isnan(y) | ((x < 0) & _ordinary(x) & ~whole)
    return select(x.eq(1) | y.eq(0), 1, select(undefined, math.nan, result))


def _cube_root(x: Expr) -> Expr:
    root = _long_exp(_times(_long_log(fabs(x)), _pair(x, Fraction(1, 3))))
    return select(_ordinary(x), call("copysign", root, x), x)


def _log10(x: Expr) -> Expr:
    return series.where_log_is_finite(x, _times(_long_log(x), _pair(x, 1 / _LN10)).high)


def _hypot(x: Expr, y: Expr) -> Expr:
    bias, size = FORMATS[x.type].bias, larger(fabs(x), fabs(y))
    bound, step = 2.0 ** (bias // 3), 2.0 ** (bias * 2 // 3)
    scale, back = (select(size > bound, a, select(size < 1 / bound, 1 / a, x.like(1))) for a in (1 / step, step))
    a, b = x * scale, y * scale
    return select(isinf(x) | isinf(y), math.inf, call("sqrt", fma(a, a, b * b)) * back)


def _extreme_arctan2(y: Expr, x: Expr) -> Expr:
    endless, nothing = isinf(x) | isinf(y), x.eq(0) & y.eq(0)
    scale = select(larger(fabs(x), fabs(y)) > 1, 0.25, x.like(2.0**40))
    rise, run = (call("copysign", select(endless, isinf(side).to(x.type), side * scale), side) for side in (y, x))
    angle = series.angle(rise, select(nothing, call("copysign", x.like(1), x), run))
    return select(isnan(x) | isnan(y), math.nan, angle)


def _large_cosh(x: Expr) -> Expr:
    return _long_exp(_Pair(fabs(x), x.like(0)), shift=-1)


def _cosine_of_arcsine(x: Expr) -> Expr:
    square = exact_product(x, x)
    return select(fabs(x) > 1, math.nan, call("sqrt", 1 - square.high - square.low))


def _beyond_squares(a: Expr, usual: Expr) -> Expr:
    """log(2a) where a * a would swamp 1, and else the usual value."""
    large = a > 2.0 ** (FORMATS[a.type].fraction_bits // 2 + 2)
    return call("log1p", select(large, a - 1, usual)) + select(large, math.log(2), a.like(0))


def _arcsinh(x: Expr) -> Expr:
    a = fabs(x)
    return call("copysign", _beyond_squares(a, a + a * a / (call("sqrt", fma(a, a, 1)) + 1)), x)


def _arccosh(x: Expr) -> Expr:
    above = x - 1
    return select(x < 1, math.nan, _beyond_squares(x, above + call("sqrt", fma(above, above, above * 2))))


def _arctanh(x: Expr) -> Expr:
    a = fabs(x)
    return select(a > 1, math.nan, call("copysign", call("log1p", a * 2 / (1 - a)) * 0.5, x))


@cache
def _two_over_pi(bits: int) -> int:
    """Times 2**bits, from Machin's formula."""
    one = 1 << bits + 32

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(bits // 4))

    return (one << bits + 1) // (16 * arctan_of_inverse(5) - 4 * arctan_of_inverse(239))


def _far_quadrant(size: Expr) -> tuple[Expr, Expr]:
    """Payne and Hanek's reduction of a large positive angle: only three words of 2 / pi bear on the remainder."""
    form, width = FORMATS[size.type], size.type.bits
    bits, count = size.bits_as(Type("u", width)), form.bias // width + 5
    digits = (bits & (1 << form.fraction_bits) - 1) | (1 << form.fraction_bits)
    place = (bits >> form.fraction_bits) + (width - form.bias - form.fraction_bits - 2)
    word, shift, table = place >> int(math.log2(width)), place & (width - 1), _two_over_pi(count * width)
    words = [bits.like(0)] * 4
    for number in range(count - 3):
        words = [select(word.eq(number), table >> (count - number - n) * width, old) for n, old in enumerate(words)]
    first, second, third = (words[n] << shift | words[n + 1] >> 1 >> (width - 1 - shift) for n in range(3))
    low = digits * second + (carried := high_product(digits, third))
    high = digits * first + high_product(digits, second) + (low < carried).to(bits.type)
    top, bottom, half = high << 2 | low >> (width - 2), low << 2, width // 2
    chunks = [top.to(form.integer) >> half, top & (1 << half) - 1, bottom >> half, bottom & (1 << half) - 1]
    turns = _Pair(size.like(0), size.like(0))
    for number, chunk in enumerate(chunks, start=1):
        turns = _plus(turns, _Pair(chunk.to(size.type) * 2.0 ** (-half * number), size.like(0)))
    return _times(turns, _pair(size, HALF_PI)).high, ((high + (1 << width - 3)) >> (width - 2)).to(I32)


def _near_quadrant(size: Expr) -> tuple[Expr, Expr]:
    whole, n = series.nearest(size * (2 / math.pi))
    for piece in pieces(HALF_PI, 12, 5) if size.type == F32 else pieces(HALF_PI, 32, 4):
        size = fma(whole, -piece, size)
    return size, n.to(I32)


def _tangent(r: Expr, n: Expr) -> Expr:
    """r + (sin r - r cos r) / cos r, so that the division's error falls on the smaller term."""
    terms = range(1, FORMATS[r.type].sine_terms + 1)
    excess = r * r * r * polynomial(r * r, [(-1) ** (k + 1) * 2 * k / math.factorial(2 * k + 1) for k in terms])
    tangent = _exact_sum(r, excess / series.sine_in_quadrant(r, n.like(1)))
    inverse = -1 / tangent.high
    return select((n & 1).ne(0), fma(inverse * inverse, tangent.low, inverse), tangent.high)


def _circular(name: str, reduce: Callable[[Expr], tuple[Expr, Expr]], x: Expr) -> Expr:
    r, n = reduce(fabs(x))
    result = _tangent(r, n) if name == "tan" else series.sine_in_quadrant(r, n + (name == "cos"))
    result = result if name == "cos" else select(x.eq(0), x, select(x < 0, -result, result))
    if reduce is _far_quadrant:
        return select(isinf(x), math.nan, result)
    return patched(fabs(x) > (6e3 if x.type == F32 else 1e6), result, name, x)


def _moderate(*values: Expr) -> Expr:
    """Whether all are so near to 1 that no step of a refinement leaves the normal range."""
    form = FORMATS[values[0].type]
    bound = 2.0 ** (form.bias // 3)
    inside = [(fabs(value) > 1 / bound) & (fabs(value) < bound) for value in values]
    return inside[0] & inside[-1]


def _refined_quotient(a: Expr, b: Expr) -> Expr:
    inverse = call("rough_divide", b.like(1), b)
    inverse = fma(fma(-b, inverse, 1), inverse, inverse)
    quotient = a * inverse
    return fma(fma(-b, quotient, a), inverse, quotient)


def _mantissa(x: Expr) -> tuple[Expr, Expr]:
    """m and e, where x = m * 2**e and m is between 1 and 2 in size. Zero, infinity and NaN stay as they are."""
    form = FORMATS[x.type]
    tiny = fabs(x) < 2.0 ** (1 - form.bias)
    bits = select(tiny, x * 2.0**60, x).bits_as(form.integer)
    exponent = select(_ordinary(x), (bits >> form.fraction_bits & 2 * form.bias + 1) - form.bias, 0)
    mantissa = (bits - (exponent << form.fraction_bits)).bits_as(x.type)
    return mantissa, select(tiny & _ordinary(x), exponent - 60, exponent)


def _extreme_quotient(a: Expr, b: Expr) -> Expr:
    (top, up), (bottom, down), bias = _mantissa(a), _mantissa(b), FORMATS[a.type].bias
    n = smaller(larger(up - down, 4 - 2 * bias), 2 * bias - 4)
    scaled = _refined_quotient(top, bottom) * two_to(n >> 1, a.type) * two_to(n - (n >> 1), a.type)
    inverse = call("copysign", select(b.eq(0), math.inf, select(isinf(b), 0, b.like(1))), b)
    return select(_ordinary(a) & _ordinary(b), scaled, select(isnan(b), b, top * inverse))


def _refined_root(x: Expr) -> Expr:
    inverse = call("rough_inverse_root", x)
    root, half = x * inverse, inverse * 0.5
    for _ in range(0 if x.type == F32 else 2):
        error = fma(-root, half, 0.5)
        root, half = fma(root, error, root), fma(half, error, half)
    return fma(fma(-root, root, x), half, root)


def _extreme_root(x: Expr) -> Expr:
    mantissa, exponent = _mantissa(x)
    root = _refined_root(select((exponent & 1).ne(0), mantissa * 2, mantissa)) * two_to(exponent >> 1, x.type)
    return select(x < 0, math.nan, select(_ordinary(x), root, x))


_CIRCULAR = ("sin", "cos", "tan")
FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **series.IN_ONE_TYPE,
    **{name: partial(_circular, name, _near_quadrant) for name in _CIRCULAR},
    "pow": _power,
    "cbrt": _cube_root,
    "log10": _log10,
    "hypot": _hypot,
    "asin": lambda x: call("atan2", x, _cosine_of_arcsine(x)),
    "acos": lambda x: call("atan2", _cosine_of_arcsine(x), x),
    "asinh": _arcsinh,
    "acosh": _arccosh,
    "atanh": _arctanh,
    # Correctly rounded, from a device's rough ones. These two alone need a fused multiply-add.
    "divide": lambda a, b: patched(~_moderate(a, b), _refined_quotient(a, b), "divide", a, b),
    "sqrt": lambda x: patched(~_moderate(x) | (x < 0), _refined_root(x), "sqrt", x),
}
# For the arguments that a function above patches.
RARE: dict[str, Callable[..., Expr]] = {
    **{name: partial(_circular, name, _far_quadrant) for name in _CIRCULAR},
    "sinh": lambda x: call("copysign", _large_cosh(x), x),
    "cosh": _large_cosh,
    "atan2": _extreme_arctan2,
    "divide": _extreme_quotient,
    "sqrt": _extreme_root,
}
