"""The operations of the op table that take more than a line, written in scalar primitives.

Each gives NumPy's result for every input: zero divisors, the lowest integer, signed zeros, infinities and NaN.
"""

import math
from collections.abc import Callable

import numpy as np

from fuseline.graph.ops.scalar import (
    F32,
    I32,
    I64,
    U8,
    U64,
    Complex,
    Expr,
    Type,
    call,
    fabs,
    fma,
    isfinite,
    isinf,
    isnan,
    larger,
    select,
    select_number,
    smaller,
)


def _safe_divisor(b: Expr) -> Expr:
    return select(b.eq(0) | b.eq(-1) if b.type.kind == "i" else b.eq(0), 1, b)


def integer_fmod(a: Expr, b: Expr) -> Expr:
    return a % _safe_divisor(b)


def _rounds_toward_zero(rest: Expr, b: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def integer_floor_divide(a: Expr, b: Expr) -> Expr:
    divisor = _safe_divisor(b)
    quotient = a / divisor
    if a.type.kind == "i":
        quotient = select(b.eq(-1), -a, quotient - _rounds_toward_zero(a - quotient * divisor, b).to(a.type))
    return select(b.eq(0), 0, quotient)


def integer_remainder(a: Expr, b: Expr) -> Expr:
    rest = integer_fmod(a, b)
    return select(_rounds_toward_zero(rest, b), rest + b, rest)


def float_remainder(a: Expr, b: Expr) -> Expr:
    rest = call("fmod", a, b)
    return select(rest.eq(0), call("copysign", a.like(0), b), select(_rounds_toward_zero(rest, b), rest + b, rest))


def float_floor_divide(a: Expr, b: Expr) -> Expr:
    rest = call("fmod", a, b)
    quotient = (a - rest) / b
    quotient = select(_rounds_toward_zero(rest, b), quotient - 1, quotient)
    whole = call("floor", quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(b.eq(0), a / b, select(quotient.eq(0), call("copysign", a.like(0), a / b), whole))


def integer_power(base: Expr, exponent: Expr) -> Expr:
    result = base.like(1)
    for bit in range(base.type.bits):
        result = select((exponent & (1 << bit)).ne(0), result * base, result)
        base = base * base
    return result


def integer_reciprocal(a: Expr) -> Expr:
    """NumPy divides in floats, so that of 0 is what a cast makes of infinity, which depends on its C compiler."""
    signed = a.type.kind == "i"
    with np.errstate(all="ignore"):
        of_zero = int(np.reciprocal(np.zeros(64, a.type.dtype))[0])  # On Arm a short array gives another.
    return select(a.eq(1) | a.eq(-1) if signed else a.eq(1), a, select(a.eq(0), of_zero, a.like(0)))


def high_product(a: Expr, b: Expr) -> Expr:
    """The upper word of the whole product of unsigned words."""
    half = a.type.bits // 2
    mask = (1 << half) - 1
    middle = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    return (a >> half) * (b >> half) + (middle >> half) + ((a & mask) * (b >> half) + (middle & mask) >> half)


def bit_count(a: Expr) -> Expr:
    """Of the absolute value. Neighbouring fields are added until each byte holds its count."""
    bits = (select(a < 0, -a, a) if a.type.kind == "i" else a).to(Type("u", a.type.bits))
    bytewise = (1 << a.type.bits) // 0xFF
    bits = bits - (bits >> 1 & 0x55 * bytewise)
    bits = (bits & 0x33 * bytewise) + (bits >> 2 & 0x33 * bytewise)
    return (((bits + (bits >> 4)) & 0x0F * bytewise) * bytewise >> a.type.bits - 8).to(U8)


def _shift_fits(count: Expr) -> Expr:
    return count.to(Type("u", count.type.bits)) < count.type.bits


def left_shift(a: Expr, count: Expr) -> Expr:
    return select(_shift_fits(count), a << (count & (a.type.bits - 1)), 0)


def right_shift(a: Expr, count: Expr) -> Expr:
    return select(_shift_fits(count), a >> (count & (a.type.bits - 1)), -(a < 0).to(a.type))


def comparison(test: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Extend a comparison to int64 against uint64, which no common type holds."""

    def compare(a: Expr, b: Expr) -> Expr:
        if a.type == b.type:
            return test(a, b)
        negative = (a if a.type.kind == "i" else b) < 0
        stand_ins = [negative.to(I64).like(-1 if x.type.kind == "i" else 0) for x in (a, b)]
        return select(negative, test(*stand_ins), test(a.to(U64), b.to(U64)))

    return compare


def sign(a: Expr) -> Expr:
    return select(a > 0, 1, select(a < 0, -1, select(a.eq(0), 0, a)))


def signbit(a: Expr) -> Expr:
    return a.bits_as(Type("i", a.type.bits)) < 0


def heaviside(a: Expr, at_zero: Expr) -> Expr:
    return select(a.eq(0), at_zero, select(isnan(a), a, (a > 0).to(a.type)))


def _stepped(a: Expr, outward: Expr) -> Expr:
    bits = a.bits_as(Type("i", a.type.bits))
    return select(outward, bits + 1, bits - 1).bits_as(a.type)


def next_after(a: Expr, toward: Expr) -> Expr:
    start = select(a.eq(0), call("copysign", a, toward), a)
    stepped = _stepped(start, a.eq(0) | ((a < toward) ^ (a < 0)))
    return select(isnan(a) | isnan(toward), math.nan, select(a.eq(toward), toward, stepped))


def spacing(a: Expr) -> Expr:
    a = select(a.eq(0), 0, a)
    return select(isfinite(a), _stepped(a, isfinite(a)) - a, math.nan)


def _layout(type: Type) -> tuple[Type, int, int]:
    """The integer type of a float's bits, how many of them are its fraction, and its exponent's bias."""
    return (I32, 23, 127) if type == F32 else (I64, 52, 1023)


def split_exponent(a: Expr) -> tuple[Expr, Expr]:
    """frexp."""
    (integer, fraction, bias), ordinary = _layout(a.type), isfinite(a) & a.ne(0)
    subnormal = fabs(a) < 2.0 ** (1 - bias)
    bits = select(subnormal, a * 2.0**60, a).bits_as(integer)
    exponent = (bits >> fraction & 2 * bias + 1) - (bias - 1)
    mantissa = (bits - (exponent << fraction)).bits_as(a.type)
    return select(ordinary, mantissa, a), select(ordinary, select(subnormal, exponent - 60, exponent), 0).to(I32)


def times_power_of_two(a: Expr, power: Expr) -> Expr:
    """In two factors, of which only the second can round."""
    (integer, fraction, bias), (mantissa, exponent) = _layout(a.type), split_exponent(a)
    total = smaller(larger(smaller(larger(power, -4 * bias), 4 * bias).to(I32) + exponent, -bias * 3 // 2), bias + 2)
    first, second = (((n + bias).to(integer) << fraction).bits_as(a.type) for n in (total >> 1, total - (total >> 1)))
    return mantissa * first * second


def fractional_part(a: Expr) -> Expr:
    return call("copysign", select(isinf(a), 0, a - call("trunc", a)), a)


def hypot(a: Expr, b: Expr) -> Expr:
    """CUDA's own overflows on the largest float64, however small the other side is."""
    large, small = larger(fabs(a), fabs(b)), select(fabs(a) < fabs(b), fabs(a), fabs(b))
    return select(small < large * 2.0**-30, large, call("hypot", a, b))


def log_of_sum(a: Expr, b: Expr, base: float) -> Expr:
    """log(base**a + base**b) in that base, which is e or 2."""
    gap = a - b
    tail = call("log1p", call("exp2" if base == 2 else "exp", -fabs(gap))) * (1 / math.log(base))
    return select(a.eq(b), a + math.log(2, base), select(gap > 0, a, b) + tail)


def wrap_index(index: Expr, extent: Expr) -> Expr:
    """Count negative indices from the end. One that is out of range becomes 0, so that no access strays."""
    index = select(index < 0, index + extent, index)
    return select(index.to(U64) < extent.to(U64), index, 0)


def index_rank(index: Expr) -> Expr:
    """Twice the least extent that the index exceeds, plus 1 if it is negative."""
    return (select(index < 0, ~index, index).to(U64) << 1) | (index < 0).to(U64)


def complex_multiply(a: Complex, b: Complex) -> Complex:
    # NumPy's own loop fuses these two products where the processor can, so the same bits need the same fusion.
    return Complex(fma(a.re, b.re, -(a.im * b.im)), fma(a.re, b.im, a.im * b.re))


def plain_complex_multiply(a: Complex, b: Complex) -> Complex:
    """Unfused, as the products are in NumPy's powers."""
    return Complex(a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re)


def complex_divide(a: Complex, b: Complex) -> Complex:
    """Smith's method, which does not overflow where the quotient is finite."""
    wide = fabs(b.re) >= fabs(b.im)
    large, small = select(wide, b.re, b.im), select(wide, b.im, b.re)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    re = select(wide, a.re + a.im * ratio, a.re * ratio + a.im) * scale
    im = select(wide, a.im - a.re * ratio, a.im * ratio - a.re) * scale
    zero = wide & large.eq(0)
    return Complex(select(zero, a.re / fabs(b.re), re), select(zero, a.im / fabs(b.im), im))


def complex_reciprocal(a: Complex) -> Complex:
    wide = fabs(a.im) <= fabs(a.re)
    large, small = select(wide, a.re, a.im), select(wide, a.im, a.re)
    ratio = small / large
    scale = large + small * ratio
    return Complex(select(wide, 1, ratio) / scale, select(wide, -ratio, -1) / scale)


def complex_isnan(a: Complex) -> Expr:
    return isnan(a.re) | isnan(a.im)


def complex_less(a: Complex, b: Complex, or_equal: bool = False) -> Expr:
    """Lexicographic order."""
    tie = a.im <= b.im if or_equal else a.im < b.im
    return ((a.re < b.re) & ~isnan(a.im) & ~isnan(b.im)) | (a.re.eq(b.re) & tie)


def complex_exp(a: Complex) -> Complex:
    # In two factors where exp alone would overflow and the product need not.
    large = a.re > (80 if a.re.type == F32 else 700)
    first = call("exp", select(large, a.re * 0.5, a.re))
    second = select(large, first, 1)
    re, im = first * call("cos", a.im) * second, first * call("sin", a.im) * second
    no_angle = isinf(a.re) & ~isfinite(a.im)
    re = select(no_angle, first, re)
    return Complex(re, select(a.im.eq(0), a.im, select(no_angle & (a.re < 0), call("copysign", first, a.im), im)))


def complex_sqrt(a: Complex) -> Complex:
    bound = 2.0 ** (100 if a.re.type == F32 else 1000)
    size = fabs(a.re) + fabs(a.im)
    root_of_scale = select(size > bound, 0.25, select(size < 1 / bound, 2.0**30, size.like(1)))
    re, im = (part * root_of_scale * root_of_scale for part in a)
    large = call("sqrt", (fabs(re) + call("hypot", re, im)) * 0.5) / root_of_scale
    large = select(isinf(a.im), math.inf, large)
    small = select(isinf(a.im), large, select(size.eq(0), 0, fabs(a.im) / (large + large)))
    right = a.re >= 0
    return Complex(select(right, large, small), call("copysign", select(right, small, large), a.im))


def complex_select(condition: Expr, then: Complex, otherwise: Complex) -> Complex:
    chosen = select_number(condition, then, otherwise)
    assert isinstance(chosen, Complex)
    return chosen


def complex_extreme(a: Complex, b: Complex, keep_first: Expr) -> Complex:
    return complex_select(keep_first | complex_isnan(a), a, b)
