"""Math functions written in scalar primitives, so that they run on whole vectors where libm takes one value a call.

Each is within 4 ULP, special values included. The series are Taylor's, cut where the next term is under a
tenth of an ULP. Rare arguments that a short formula would get wrong are patched by libm.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple

from fuseline.graph.ops.scalar import F32, F64, I32, I64, U16, U32, Expr, Type, call, fabs, fma, isnan, select, smaller
from fuseline.graph.ops.special_forms import polynomial

LN2 = Fraction(Context(prec=60).ln(Decimal(2)))
HALF_PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459") / 2


class _Format(NamedTuple):
    integer: Type
    fraction_bits: int
    bias: int
    exp_degree: int
    log_terms: int
    sine_terms: int
    arctan_terms: int


FORMATS = {F32: _Format(I32, 23, 127, 8, 4, 5, 9), F64: _Format(I64, 52, 1023, 14, 10, 9, 21)}


def pieces(value: Fraction, bits: int, count: int) -> list[float]:
    """Floats that sum to the value. All but the last are short, so their product with a small integer is exact."""
    short = []
    for _ in range(count - 1):
        unit = Fraction(2) ** (math.frexp(value)[1] - bits)
        short.append(float(round(value / unit) * unit))
        value -= Fraction(short[-1])
    return [*short, float(value)]


def patched(rare: Expr, usual: Expr, name: str, *args: Expr) -> Expr:
    return Expr("patch", usual.type, rare, usual, *args, detail=name)


def nearest(x: Expr) -> tuple[Expr, Expr]:
    """The nearest whole number, as a float and as an integer. Adding a large constant leaves it in the low bits."""
    form = FORMATS[x.type]
    shifted = x + (shift := x.like(1.5 * 2**form.fraction_bits))
    return shifted - shift, shifted.bits_as(form.integer) - shift.bits_as(form.integer)


def two_to(n: Expr, type: Type) -> Expr:
    form = FORMATS[type]
    return ((n + form.bias) << form.fraction_bits).bits_as(type)


def _small_expm1(r: Expr) -> Expr:
    degree = FORMATS[r.type].exp_degree
    return fma(r * r, polynomial(r, [1 / math.factorial(k) for k in range(2, degree + 1)]), r)


def _reduced_by_ln2(x: Expr) -> tuple[Expr, Expr]:
    whole, n = nearest(x * (1 / math.log(2)))
    for piece in pieces(LN2, FORMATS[x.type].fraction_bits // 2, 2):
        x = fma(whole, -piece, x)
    return x, n


def _exponential(x: Expr, base: float) -> Expr:
    form, per_bit = FORMATS[x.type], math.log(2, base)
    # Where the result is 0 anyway, stay clear of subnormal arithmetic, which is slow.
    vanishes = x < -(form.bias + form.fraction_bits + 1) * per_bit
    x = select(vanishes, 0, smaller(x, (form.bias + 2) * per_bit))
    if base == 2:
        whole, n = nearest(x)
        r = (x - whole) * math.log(2)
    else:
        r, n = _reduced_by_ln2(x)
    return select(vanishes, 0, (_small_expm1(r) + 1) * two_to(n >> 1, x.type) * two_to(n - (n >> 1), x.type))


def _exp(x: Expr) -> Expr:
    return _exponential(x, math.e)


def exp_of_nonpositive(x: Expr) -> Expr:
    """For a softmax's weights. It gives 0 in place of a subnormal, which is nothing beside the largest."""
    vanishes = x < (2 - FORMATS[x.type].bias) * math.log(2)
    r, n = _reduced_by_ln2(x)
    return select(vanishes, 0, (_small_expm1(r) + 1) * two_to(n, x.type))


def _expm1(x: Expr) -> Expr:
    r, n = _reduced_by_ln2(select(x < -40, -40, smaller(x, (FORMATS[x.type].bias + 1.25) * math.log(2))))
    half = two_to(n - 1, x.type)
    return select(fabs(x) < 2.0**-60, x, fma(half, _small_expm1(r), half - 0.5) * 2)


def _tanh(x: Expr) -> Expr:
    grown = _expm1(smaller(fabs(x), 20) * 2)
    return call("copysign", grown / (grown + 2), x)


def _sinh(x: Expr) -> Expr:
    grown = _expm1(fabs(x))
    return patched(fabs(x) > 80, call("copysign", (grown + grown / (grown + 1)) * 0.5, x), "sinh", x)


def _cosh(x: Expr) -> Expr:
    grown = _exp(fabs(x))
    return patched(fabs(x) > 80, fma(grown, 0.5, 0.5 / grown), "cosh", x)


def split_for_log(x: Expr) -> tuple[Expr, Expr]:
    """e and f, where x = (1 + f) * 2**e and 1 + f is within a factor of sqrt(2) of 1."""
    form = FORMATS[x.type]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = select(subnormal, x * 2.0**60, x).bits_as(form.integer)
    exponent = (bits - x.like(math.sqrt(0.5)).bits_as(form.integer)) >> form.fraction_bits
    whole = exponent.to(I32).to(x.type)
    return select(subnormal, whole - 60, whole), (bits - (exponent << form.fraction_bits)).bits_as(x.type) - 1


def where_log_is_finite(x: Expr, usual: Expr) -> Expr:
    return select((x > 0) & (x < math.inf), usual, select(x.eq(0), -math.inf, select(x < 0, math.nan, x)))


def _logarithm(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """`combine` gets e and log(1 + f)."""
    exponent, f = split_for_log(x)
    s, half_square = f / (f + 2), f * f * 0.5
    series = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(FORMATS[x.type].log_terms)])
    return where_log_is_finite(x, combine(exponent, f - fma(-s, half_square + series, half_square)))


def _log(x: Expr) -> Expr:
    high, low = pieces(LN2, FORMATS[x.type].fraction_bits // 2, 2)
    return _logarithm(x, lambda e, rest: fma(e, high, fma(e, low, rest)))


def _log1p(x: Expr) -> Expr:
    sum = x + 1
    lost = select((sum > 0) & (sum < math.inf), (x - (sum - 1)) / sum, 0)
    return select(sum.eq(1), x, _log(sum) + lost)


def _sine(x: Expr, quarter_turns: int) -> Expr:
    r = x.to(F64)
    whole, n = nearest(r * (2 / math.pi))
    for piece in pieces(HALF_PI, 32, 2 if x.type == F32 else 4):
        r = fma(whole, -piece, r)
    return sine_in_quadrant(r.to(x.type), n.to(FORMATS[x.type].integer) + quarter_turns)


def sine_in_quadrant(r: Expr, n: Expr) -> Expr:
    """Of r + n * pi / 2, where r is at most pi / 4 in size."""
    square, terms = r * r, FORMATS[r.type].sine_terms
    sine = fma(r * square, polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, terms)]), r)
    cosine = polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 1)])
    result = select((n & 1).ne(0), cosine, sine)
    return select((n & 2).ne(0), -result, result)


def _circular(name: str, x: Expr, usual: Expr) -> Expr:
    return patched(fabs(x) > 1e6, usual if name == "cos" else select(x.eq(0), x, usual), name, x)


def angle(y: Expr, x: Expr) -> Expr:
    """Of a point that is not the origin, and whose coordinates have a finite sum."""
    steep = fabs(y) > fabs(x)
    low, high = select(steep, fabs(x), fabs(y)), select(steep, fabs(y), fabs(x))
    wide = low > high * math.tan(math.pi / 8)
    t = select(wide, low - high, low) / select(wide, low + high, high)
    series = polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(1, FORMATS[x.type].arctan_terms)])
    result = fma(t * t * t, series, t)
    quarter, rest = pieces(HALF_PI / 2, FORMATS[x.type].fraction_bits + 1, 2)
    result = select(wide, result + rest + quarter, result)
    result = select(steep, math.pi / 2 - result, result)
    return call("copysign", select(x < 0, math.pi - result, result), y)


def _arctan2(y: Expr, x: Expr) -> Expr:
    high = select(fabs(y) > fabs(x), fabs(y), fabs(x))
    return patched((high < 1e-30) | (high > 1e37), angle(y, x), "atan2", y, x)


def _hypot(x: Expr, y: Expr) -> Expr:
    wide_x, wide_y = x.to(F64), y.to(F64)
    square = fma(wide_x, wide_x, wide_y * wide_y)
    in_range = (square < 1e300) & ((square > 1e-290) | (x.eq(0) & y.eq(0)))
    return patched(~in_range, call("sqrt", square).to(x.type), "hypot", x, y)


def _float32_power(x: Expr, y: Expr) -> Expr:
    usual = _exp(y.to(F64) * _log(x.to(F64))).to(F32)
    return patched(isnan(usual) | (x <= 0), usual, "pow", x, y)


IN_ONE_TYPE: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "exp2": lambda x: _exponential(x, 2),
    "expm1": _expm1,
    "tanh": _tanh,
    "sinh": _sinh,
    "cosh": _cosh,
    "log": _log,
    "log2": lambda x: _logarithm(x, lambda e, rest: fma(rest, 1 / math.log(2), e)),
    "log1p": _log1p,
    "atan": lambda x: _arctan2(x, x.like(1)),
    "atan2": _arctan2,
}
_ANY_FLOAT: dict[str, Callable[..., Expr]] = IN_ONE_TYPE | {
    "sin": lambda x: _circular("sin", x, _sine(x, 0)),
    "cos": lambda x: _circular("cos", x, _sine(x, 1)),
    "hypot": _hypot,
}
# Computed in float64, where a few ULP of error vanish in the rounding.
_FLOAT32: dict[str, Callable[..., Expr]] = {
    "log10": lambda x: (_log(x.to(F64)) * (1 / math.log(10))).to(F32),
    "tan": lambda x: _circular("tan", x, (_sine(x.to(F64), 0) / _sine(x.to(F64), 1)).to(F32)),
    "pow": _float32_power,
}


def approximate(name: str, args: Sequence[Expr]) -> Expr | None:
    form = _ANY_FLOAT.get(name) or (_FLOAT32.get(name) if args[0].type == F32 else None)
    return form(*args) if form else None


def from_half(half: Expr) -> Expr:
    """For processors with no instruction for it."""
    bits = half.to(U32)
    size = bits & 0x7FFF
    normal = (size << 13) + select(size >= 0x7C00, 224 << 23, bits.like(112 << 23))
    return (
        select(size < 0x400, (size.to(I32).to(F32) * 2.0**-24).bits_as(U32), normal) | (bits & 0x8000) << 16
    ).bits_as(F32)


def nearest_bfloat(x: Expr) -> Expr:
    """A NaN keeps its sign and the top of its payload."""
    bits = x.bits_as(U32)
    return (select(isnan(x), bits | 0x40_0000, bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF_0000).bits_as(F32)


def to_half(x: Expr) -> Expr:
    """For processors with no instruction for it."""
    size = fabs(x)
    bits = size.bits_as(U32)
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    subnormal = (size + 0.5).bits_as(U32) - 0x3F00_0000
    finite = select(size < 2.0**-14, subnormal, select(size < 65536, normal, 0x7C00))
    return (select(isnan(x), 0x7E00, finite) | (x.bits_as(U32) >> 16) & 0x8000).to(U16)
