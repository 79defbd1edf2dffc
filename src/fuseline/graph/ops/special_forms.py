"""The error function, its relatives and the logistic functions, in scalar primitives, with SciPy's special values."""

import math
from collections.abc import Sequence

from fuseline.graph.ops.scalar import F32, Expr, call, fabs, fma, isinf, isnan, select, smaller

# Half of erfcx(z) (1 + 2z), in powers of (z - 3) / (z + 3). These fits are within 3e-7 and 2e-16 of it.
_TAIL_32 = (
    0.626503938, -0.0678101195, -0.0237765597, 0.0648137524, -0.0596737881, 0.0342047908, -0.0117805669,
    0.00114325685, 0.000821858103, -0.000256925256,
)  # fmt: skip
_TAIL_64 = (
    0.6265040291348648, -0.06781055306229058, -0.023781147176725435, 0.0648225793513803,
    -0.05963683170765349, 0.03415401367198924, -0.011885257459322944, 0.0012646959080331195,
    0.0009443451795780776, -0.00038991613605419956, -5.257989990750589e-05, 6.254967617781554e-05,
    2.4747424962852974e-06, -1.0050283965644614e-05, -3.657552582079531e-07, 1.736207301437843e-06,
    1.7841919576996102e-07, -3.0832480388021764e-07, -7.080032470132994e-08, 5.0935003000364426e-08,
    2.090392349422791e-08, -6.663182406501917e-09, -4.250198964886308e-09, 4.942899415569683e-10,
    4.432109508213546e-10,
)  # fmt: skip
TANH_SCALE, TANH_CUBE = math.sqrt(2 / math.pi), 0.044715  # of GELU's approximation
_ROOT_HALF, _ROOT_PI = math.sqrt(0.5), math.sqrt(math.pi)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(x, total, coefficient)
    return total


def _half_erfcx(z: Expr) -> Expr:
    """Of a number that is not negative."""
    near = smaller(z, 1e18)
    return polynomial((near - 3) / (near + 3), _TAIL_32 if z.type == F32 else _TAIL_64) * 0.5 / (0.5 + z)


def _half_erfc(z: Expr) -> Expr:
    return call("exp", -(z * z)) * _half_erfcx(z)


def _small_erf(x: Expr) -> Expr:
    """Taylor's series, up to 1."""
    terms = range(11 if x.type == F32 else 18)
    return x * polynomial(x * x, [(-1) ** k * 2 / (_ROOT_PI * math.factorial(k) * (2 * k + 1)) for k in terms])


def erf(x: Expr) -> Expr:
    return select(fabs(x) < 1, _small_erf(x), call("copysign", 1 - 2 * _half_erfc(fabs(x)), x))


def erfc(x: Expr) -> Expr:
    tail = 2 * _half_erfc(fabs(x))
    return select(x.eq(0), 1, select(x < 0, 2 - tail, tail))


def erfcx(x: Expr) -> Expr:
    half = _half_erfcx(fabs(x))
    return select(x.eq(0), 1, 2 * select(x < 0, call("exp", x * x) - half, half))


def normal_cdf(x: Expr) -> Expr:
    tail = _half_erfc(fabs(x) * _ROOT_HALF)
    return select(x.eq(0), 0.5, select(x < 0, tail, 1 - tail))


def normal_cdf_by_tanh(x: Expr) -> Expr:
    return (call("tanh", (x + x * x * x * TANH_CUBE) * TANH_SCALE) + 1) * 0.5


def log_of_normal_cdf(x: Expr) -> Expr:
    z = fabs(x) * _ROOT_HALF
    half = _half_erfcx(z)
    return select(x < 0, call("log", half) - z * z, call("log1p", -(call("exp", -(z * z)) * half)))


def _inverse_erf(y: Expr, rest: Expr) -> Expr:
    """`rest` is 1 - |y|, to its own precision. A rough start takes two steps of Halley's method.

    In the tail, the start is formula 26.2.23 of Abramowitz and Stegun.
    """
    size, log_rest = fabs(y), call("log", rest)
    t, is_near = call("sqrt", 2 * (math.log(2) - log_rest)), size < 0.5
    far = t - polynomial(t, (2.515517, 0.802853, 0.010328)) / polynomial(t, (1, 1.432788, 0.189269, 0.001308))
    x = select(is_near, size * polynomial(size * size, (_ROOT_PI / 2, _ROOT_PI**3 / 24)), far * _ROOT_HALF)
    for _ in range(2):
        grown = call("exp", x * x + select(is_near, 0, log_rest))
        step = select(is_near, (_small_erf(x) - size) * grown, grown - 2 * _half_erfcx(x)) * (_ROOT_PI / 2)
        x = x - step / (1 + x * step)
    return call("copysign", select(rest.eq(0), math.inf, select(rest < 0, math.nan, x)), y)


def erfinv(y: Expr) -> Expr:
    return _inverse_erf(y, 1 - fabs(y))


def erfcinv(q: Expr) -> Expr:
    return _inverse_erf(1 - q, smaller(q, 2 - q))


def normal_quantile(p: Expr) -> Expr:
    return _inverse_erf(2 * p - 1, 2 * smaller(p, 1 - p)) * math.sqrt(2)


def expit(x: Expr) -> Expr:
    return 1 / (1 + call("exp", -x))


def log_expit(x: Expr) -> Expr:
    return select(x < 0, x, -0.0) - call("log1p", call("exp", -fabs(x)))


def logit(p: Expr) -> Expr:
    return select(p < 0.3, call("log", p / (1 - p)), select(p > 1, math.nan, call("log1p", (2 * p - 1) / (1 - p))))


def times_log(name: str, x: Expr, y: Expr) -> Expr:
    return select(x.eq(0) & ~isnan(y), 0, x * call(name, y))


def entropy(x: Expr) -> Expr:
    return select(x < 0, -math.inf, select(x.eq(0), 0, -x * call("log", x)))


def log_gamma(at_minus_infinity: float, x: Expr) -> Expr:
    return select(isinf(x) & (x < 0), at_minus_infinity, call("lgamma", x))


def gamma(at_poles: float, at_minus_infinity: float, x: Expr) -> Expr:
    at_whole_numbers = select(isinf(x), at_minus_infinity, x.like(at_poles))
    return select((x < 0) & call("floor", x).eq(x), at_whole_numbers, call("tgamma", x))
