"""Logarithms, hyperbolic and circular functions of complex numbers, in scalar primitives.

Infinities, NaN and the signs of zeros on the branch cuts are C99's. The error is bounded in the result's magnitude,
so a part that is far smaller than the other may have few right digits.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from operator import or_

from fuseline.graph.ops.forms import complex_divide, complex_exp, complex_select, hypot, plain_complex_multiply
from fuseline.graph.ops.scalar import F32, I32, Complex, Expr, call, fabs, fma, isfinite, isinf, isnan, select


def _signed(size: Expr, model: Expr) -> Expr:
    return call("copysign", size, model)


def _huge(a: Complex) -> Expr:
    """Whether 1 is lost beside the square of its magnitude."""
    bound = 2.0 ** (14 if a.re.type == F32 else 29)
    return (fabs(a.re) > bound) | (fabs(a.im) > bound)


def _sides(a: Complex) -> tuple[Expr, Expr]:
    """The size of the larger part, and the other's share of it. Neither overflows, as the magnitude might."""
    x, y = fabs(a.re), fabs(a.im)
    large, small = select(x < y, y, x), select(x < y, x, y)
    endless = isinf(x) | isinf(y)
    return select(endless, math.inf, large), select(endless | small.eq(0), 0, small / large)


def _log_of_magnitude(a: Complex) -> Expr:
    large, share = _sides(a)
    return call("log", large) + call("log1p", share * share) * 0.5


def log(a: Complex, base: float = math.e) -> Complex:
    re, im = _log_of_magnitude(a), call("atan2", a.im, a.re)
    return Complex(re, im) if base == math.e else Complex(re * (1 / math.log(base)), im * (1 / math.log(base)))


def _product_with_infinities(a: Complex, b: Complex) -> Complex:
    """C99's: where both parts would be NaN, an infinite factor or term still gives an infinite product."""

    def direction(z: Complex) -> Complex:
        is_endless = isinf(z.re) | isinf(z.im)
        return Complex(
            *(select(is_endless | isnan(x), _signed(select(isinf(x), 1, x.like(0)), x), x) for x in (z.re, z.im))
        )

    plain, other = plain_complex_multiply(a, b), plain_complex_multiply(direction(a), direction(b))
    terms = [a.re, a.im, b.re, b.im, *(x * y for x in a for y in b)]
    is_lost = isnan(plain.re) & isnan(plain.im) & reduce(or_, map(isinf, terms))
    return complex_select(is_lost, Complex(other.re * math.inf, other.im * math.inf), plain)


def power(a: Complex, b: Complex) -> Complex:
    """As NumPy has it: a whole exponent under 100 takes a chain of products."""
    is_whole = b.im.eq(0) & (fabs(b.re) < 100) & call("rint", b.re).eq(b.re)
    count, one, times = (
        select(is_whole, fabs(b.re), 0).to(I32),
        Complex(a.re.like(1), a.re.like(0)),
        plain_complex_multiply,
    )
    chain, square = one, a
    for bit in range(7):
        chain, square = complex_select((count & 1 << bit).ne(0), times(chain, square), chain), times(square, square)
    chain = complex_select(b.re < 0, complex_divide(one, chain), chain)
    for exponent, value in enumerate((a, times(a, a), times(a, times(a, a))), 1):
        chain = complex_select(b.re.eq(exponent), value, chain)
    of_zero = select(b.re > 0, 0, a.re.like(math.nan))
    result = complex_select(is_whole, chain, complex_exp(_product_with_infinities(b, log(a))))
    return complex_select(
        b.re.eq(0) & b.im.eq(0), one, complex_select(a.re.eq(0) & a.im.eq(0), Complex(of_zero, of_zero), result)
    )


def log1p(a: Complex) -> Complex:
    x = a.re + 1
    lost = select((fabs(a.re) < 0.5) & (fabs(a.im) < 1), (a.re - (x - 1)) * x / (x * x + a.im * a.im), 0)
    re, im = log(Complex(x, a.im))
    return Complex(re + lost, im)


def expm1(a: Complex) -> Complex:
    half = call("sin", a.im * 0.5)
    return Complex(call("expm1", a.re) * call("cos", a.im) - half * half * 2, call("exp", a.re) * call("sin", a.im))


def sign(a: Complex) -> Complex:
    scale = select(_huge(a), 0.5, a.re.like(1))
    size, one_endless = hypot(a.re * scale, a.im * scale), isinf(a.re) ^ isinf(a.im)

    def share(part: Expr) -> Expr:
        of_endless = select(isinf(part), _signed(part.like(1), part), 0)
        return select(size.eq(0), 0, select(one_endless, of_endless, part * scale / size))

    return Complex(share(a.re), share(a.im))


def _hyperbolic(a: Complex, odd: bool) -> Complex:
    """sinh, or cosh. In two factors where the real function would overflow and the product need not."""
    x, y = a
    large = fabs(x) > (80 if x.type == F32 else 700)
    reduced = select(large, x * 0.5, x)
    even_part, odd_part = call("cosh", reduced), call("sinh", reduced)
    rest = select(large, even_part * 2, 1)
    re, im = (odd_part, even_part) if odd else (even_part, odd_part)
    re, im = re * call("cos", y) * rest, im * call("sin", y) * rest
    re = select(isinf(x) & ~isfinite(y), math.inf, re)
    if odd:
        return Complex(select(x.eq(0) & ~isfinite(y), x, re), select(y.eq(0), y, im))
    on_an_axis = select(isnan(x), y, y * _signed(x.like(1), x))
    return Complex(re, select(y.eq(0), on_an_axis, select(x.eq(0) & ~isfinite(y), 0, im)))


def sinh(a: Complex) -> Complex:
    return _hyperbolic(a, odd=True)


def cosh(a: Complex) -> Complex:
    return _hyperbolic(a, odd=False)


def tanh(a: Complex) -> Complex:
    """After Kahan, in a form with no tangent."""
    x, y = a
    is_far, sine, cosine = fabs(x) > (12 if x.type == F32 else 22), call("sin", y), call("cos", y)
    odd, even = call("sinh", near := select(is_far, 0, x)), call("cosh", near)
    below, decay = fma(odd, odd, cosine * cosine), call("exp", -fabs(x))
    re = select(is_far, _signed(x.like(1), x), odd * even / below)
    im = select(is_far, sine * cosine * 4 * decay * decay, sine * cosine / below)
    re = select(isfinite(y) | isinf(x), re, select(x.eq(0), x, math.nan))
    return Complex(re, select(y.eq(0), y, select(isinf(x) & ~isfinite(y), _signed(x.like(0), y), im)))


def _arcsine_parts(a: Complex) -> tuple[Expr, Expr]:
    """After Hull, Fairgrieve and Tang: the real part's cosine, scaled as its sine is `a.re`, and the other's size."""
    x, y = fabs(a.re), fabs(a.im)
    r, s = (call("sqrt", fma(side, side, y * y)) for side in (x + 1, x - 1))
    s = select(x.eq(1), y, s)
    p, q, mean = r + (x + 1), s + fabs(x - 1), (r + s) * 0.5
    # Of mean - 1 and mean - x, one is `far` and the other `near * y * y`, whose root must not underflow.
    far, near, huge = (y * y / p + q) * 0.5, (1 / p + 1 / q) * 0.5, _huge(a)
    scale, excess = select(x < 1, y, 1), select(x < 1, near, far)
    size = call("log1p", fma(scale, call("sqrt", fma(excess, mean, excess)), scale * scale * excess))
    cosine = select(x > 1, y, 1) * call("sqrt", select(x > 1, near, far) * (mean + x))
    return select(huge, y, cosine), select(huge, _log_of_magnitude(a) + math.log(2), size)


def arcsin(a: Complex) -> Complex:
    cosine, size = _arcsine_parts(a)
    return Complex(select(a.re.eq(0), a.re, call("atan2", a.re, cosine)), _signed(size, a.im))


def arccos(a: Complex) -> Complex:
    cosine, size = _arcsine_parts(a)
    return Complex(select(a.re.eq(0), math.pi / 2, call("atan2", cosine, a.re)), -_signed(size, a.im))


def arccosh(a: Complex) -> Complex:
    angle, size = arccos(a)
    return Complex(fabs(size), _signed(angle, a.im))


def arctanh(a: Complex) -> Complex:
    x, y, huge = fabs(a.re), fabs(a.im), _huge(a)
    large, share = _sides(a)
    re = call("log1p", x * 4 / ((1 - x) * (1 - x) + y * y)) * 0.25
    re = select(x.eq(1) & (y < 2.0**-30), (math.log(2) - call("log", y)) * 0.5, re)
    re = select(huge, select(isinf(large), 0, x / large / large / (share * share + 1)), select(x.eq(0), 0, re))
    im = call("atan2", y * 2, (1 - x) * (1 + x) - y * y) * 0.5
    im = select(isinf(y) | (huge & ~isnan(x) & ~isnan(y) & ~isfinite(x * x + y * y)), math.pi / 2, im)
    return Complex(_signed(re, a.re), _signed(im, a.im))


def mirrored(form: Callable[[Complex], Complex]) -> Callable[[Complex], Complex]:
    """From sinh to sin, and so on for each odd function and back: both sides are reflected in the line re = im."""

    def other(a: Complex) -> Complex:
        im, re = form(Complex(a.im, a.re))
        return Complex(re, im)

    return other


FUNCTIONS: dict[str, Callable[[Complex], Complex]] = {
    "expm1": expm1,
    "log": log,
    "log2": partial(log, base=2),
    "log10": partial(log, base=10),
    "log1p": log1p,
    "sin": mirrored(sinh),
    "cos": lambda a: cosh(Complex(-a.im, a.re)),
    "sinh": sinh,
    "cosh": cosh,
    "tan": mirrored(tanh),
    "tanh": tanh,
    "arcsin": arcsin,
    "arccos": arccos,
    "arctan": mirrored(arctanh),
    "arcsinh": mirrored(arcsin),
    "arccosh": arccosh,
    "arctanh": arctanh,
}
