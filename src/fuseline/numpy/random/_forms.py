"""The distributions that kernels draw, each as a form in scalar primitives that takes an element's bits.

A form's other parameters have NumPy's names and defaults, and are float64.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fuseline.graph.ops.dtypes import FLOAT64, INT64, DType
from fuseline.graph.ops.scalar import F64, I64, Expr, call, constant, fabs, larger, select, smaller
from fuseline.graph.ops.table import Op
from fuseline.numpy.random._bits import Bits, random_op

Form = Callable[..., Expr]
# A uniform number is cheap enough to rematerialise. The others are stored if the program keeps them.
UNIFORM_COST, _COST, _LOOP_COST = 60, 140, 400
_SEARCHED_BELOW = 10  # the mean
_SEARCH_STEPS = 48  # beyond which less than 2**-53 of such a distribution lies
_LARGEST_MEAN = 2.0**63 - 10 * 2.0**31.5  # NumPy's, for poisson


@dataclass(frozen=True)
class Distribution:
    form: Form
    bad: Callable[..., Any] | None = None  # of the parameters, as numbers or arrays: where NumPy refuses them
    dtype: DType = FLOAT64
    cost: int = _COST
    # Of parameters that are plain numbers: a quicker form that gives the same values, if there is one.
    shortcut: Callable[..., "Distribution | None"] | None = None

    @cached_property
    def op(self) -> Op:
        return random_op(self.form, self.cost, self.cost == _LOOP_COST)

    @cached_property
    def defaults(self) -> dict[str, Any]:
        return {name: p.default for name, p in list(inspect.signature(self.form).parameters.items())[1:]}


def _log(x: Expr) -> Expr:
    return call("log", x)


def _whole(x: Expr) -> Expr:
    return select(x < 2.0**63, x.to(I64), 2**63 - 1)


def _uniform(bits: Bits, low: Any = 0.0, high: Any = 1.0) -> Any:
    return low + (high - low) * bits.uniform()


def _normal(bits: Bits, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc + scale * bits.normal()


def _lognormal(bits: Bits, mean: Any = 0.0, sigma: Any = 1.0) -> Expr:
    return call("exp", _normal(bits, mean, sigma))


def _exponential(bits: Bits, scale: Any = 1.0) -> Any:
    return scale * bits.exponential()


def _laplace(bits: Bits, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    side = bits.inside() - 0.5
    return loc + scale * call("copysign", _log(1 - 2 * fabs(side)), side)


def _logistic(bits: Bits, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    share = bits.inside()
    return loc + scale * _log(share / (1 - share))


def _gumbel(bits: Bits, loc: Any = 0.0, scale: Any = 1.0) -> Any:
    return loc - scale * _log(bits.exponential())


def _rayleigh(bits: Bits, scale: Any = 1.0) -> Any:
    return scale * call("sqrt", 2 * bits.exponential())


def _weibull(bits: Bits, a: Expr) -> Expr:
    return select(a.eq(0), 0, call("exp", _log(bits.exponential()) / a))


def _pareto(bits: Bits, a: Expr) -> Expr:
    return call("expm1", bits.exponential() / a)


def _power(bits: Bits, a: Expr) -> Expr:
    return call("exp", -bits.exponential() / a)


def _cauchy(bits: Bits) -> Expr:
    """A tangent, with its cosine taken as a sine so that it is accurate near the poles."""
    turn = bits.inside() - 0.5
    return call("sin", turn * math.pi) / call("sin", (0.5 - fabs(turn)) * math.pi)


def _triangular(bits: Bits, left: Expr, mode: Expr, right: Expr) -> Expr:
    share, base = bits.inside(), right - left
    rising = share * base <= mode - left
    distance = call("sqrt", base * select(rising, share * (mode - left), (1 - share) * (right - mode)))
    return select(rising, left + distance, right - distance)


def _geometric(bits: Bits, p: Expr) -> Expr:
    return _whole(larger(call("ceil", bits.exponential() / -call("log1p", -p)), 1))


def _gamma_attempt(bits: Bits, d: Expr, c: Expr) -> tuple[Expr, Expr]:
    """Marsaglia and Tsang's, 2000."""
    x = bits.normal()
    root = 1 + c * x
    v = root * root * root
    return d * v, (root <= 0) | (-bits.exponential() >= 0.5 * x * x + d * (1 - v + _log(v)))


def _gamma_from_one(bits: Bits, shape: Expr) -> Expr:
    d = shape - 1 / 3
    return bits.accepted(_gamma_attempt, d, 1 / call("sqrt", 9 * d))


def _gamma_parts(bits: Bits, shape: Expr) -> tuple[Expr, Expr]:
    """A factor, and the logarithm of another, which for a shape near 0 would underflow."""
    return _gamma_from_one(bits, select(shape < 1, shape + 1, shape)), select(shape < 1, -bits.exponential() / shape, 0)


def _gamma(bits: Bits, shape: Expr, scale: Any = 1.0) -> Any:
    factor, exponent = _gamma_parts(bits, shape)
    return scale * select(shape.eq(0), 0, factor * call("exp", exponent))


def _large_gamma(bits: Bits, shape: Expr, scale: Expr) -> Expr:
    return scale * _gamma_from_one(bits, shape)


def _beta(bits: Bits, a: Expr, b: Expr) -> Expr:
    (x, x_exponent), (y, y_exponent) = _gamma_parts(bits, a), _gamma_parts(bits, b)
    return x / (x + y * call("exp", y_exponent - x_exponent))


def _chisquare(bits: Bits, df: Expr) -> Any:
    return _gamma(bits, df * 0.5, 2)


def _t(bits: Bits, df: Expr) -> Expr:
    return bits.normal() / call("sqrt", _chisquare(bits, df) / df)


def _f(bits: Bits, dfnum: Expr, dfden: Expr) -> Any:
    return _chisquare(bits, dfnum) * dfden / (_chisquare(bits, dfden) * dfnum)


def _searched(bits: Bits, first: Expr, ratio: Callable[[int], Expr]) -> Expr:
    """Inversion, from the chance of 0 and that of k + 1 over that of k. With one mean, the sums leave the loop."""
    share, chance, total, count = bits.uniform(), first, first, constant(0, F64)
    for k in range(_SEARCH_STEPS):
        count = select(share >= total, k + 1, count)
        chance = chance * ratio(k)
        total = total + chance
    return count


def _stirling_error(k: Expr) -> Expr:
    """log(k!) less (k + 1/2) log(k + 1) - (k + 1) + log(2 pi) / 2."""
    inverse = 1 / (k + 1)
    square = inverse * inverse
    error = inverse * (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680))))
    for m in range(1, 8):
        error = select(k.eq(m - 1), math.lgamma(m) - (m - 0.5) * math.log(m) + m - math.log(2 * math.pi) / 2, error)
    return error


def _transformed(bits: Bits, a: Expr, b: Expr, centre: Expr, height: Expr) -> tuple[Expr, Expr]:
    """Hörmann's transformed rejection, 1993: a candidate, and a logarithm that its own must reach."""
    u = bits.inside() - 0.5
    inverse = 1 / (0.5 - fabs(u))
    return call("floor", (2 * a * inverse + b) * u + centre), _log(bits.inside() * height / (a * inverse * inverse + b))


def _poisson_attempt(bits: Bits, lam: Expr, b: Expr, height: Expr) -> tuple[Expr, Expr]:
    k, level = _transformed(bits, 0.02483 * b - 0.059, b, lam + 0.43, height)
    gap = k + 1 - lam
    chance = gap - k * call("log1p", gap / lam) - 0.5 * _log(2 * math.pi * (k + 1)) - _stirling_error(k)
    return k, (k < 0) | (level > chance)


def _poisson_of_large_mean(bits: Bits, lam: Expr) -> Expr:
    b = 0.931 + 2.53 * call("sqrt", lam)
    return _whole(bits.accepted(_poisson_attempt, lam, b, 1.1239 + 1.1328 / (b - 3.4)))


def _poisson_of_small_mean(bits: Bits, lam: Expr) -> Expr:
    return _whole(_searched(bits, call("exp", -lam), lambda k: lam * (1 / (k + 1))))


def _poisson(bits: Bits, lam: Any = 1.0) -> Expr:
    small = _poisson_of_small_mean(bits.again(), smaller(lam, _SEARCHED_BELOW))
    return select(lam < _SEARCHED_BELOW, small, _poisson_of_large_mean(bits, larger(lam, _SEARCHED_BELOW)))


def _binomial_attempt(bits: Bits, n: Expr, p: Expr, b: Expr, height: Expr) -> tuple[Expr, Expr]:
    k, level = _transformed(bits, 0.0248 * b - 0.0873 + 0.01 * p, b, n * p + 0.5, height)
    mode = call("floor", (n + 1) * p)
    gap, rest = k - mode, n - k + 1
    chance = (n - mode + 0.5) * call("log1p", gap / rest) - (mode + 0.5) * call("log1p", gap / (mode + 1))
    chance = chance + gap * _log(p / (1 - p) * rest / (k + 1))
    chance = chance + (_stirling_error(mode) + _stirling_error(n - mode)) - _stirling_error(k) - _stirling_error(n - k)
    return k, (k < 0) | (k > n) | (level > chance)


def _rare_by_rejection(bits: Bits, n: Expr, p: Expr) -> Expr:
    spread = call("sqrt", n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    return bits.accepted(_binomial_attempt, n, p, b, (2.83 + 5.1 / b) * spread)


def _rare_by_search(bits: Bits, n: Expr, p: Expr) -> Expr:
    odds = p / (1 - p)
    return smaller(_searched(bits, call("exp", n * call("log1p", -p)), lambda k: (n - k) * odds * (1 / (k + 1))), n)


def _rare(bits: Bits, n: Expr, p: Expr) -> Expr:
    few = n * p < _SEARCHED_BELOW
    searched = _rare_by_search(bits.again(), select(few, n, 0), p)
    return select(few, searched, _rare_by_rejection(bits, select(few, 100, n), select(few, 0.5, p)))


def _binomial(rare: Form) -> Form:
    """From a form that counts the rarer outcome."""

    def binomial(bits: Bits, n: Expr, p: Expr) -> Expr:
        count = rare(bits, n, smaller(p, 1 - p))
        return _whole(select(p > 0.5, n - count, count))

    return binomial


def _outside(x: Any, low: float, high: float) -> Any:
    return (x < low) | (x > high) | (x != x)


def _negative_scale(*parameters: Any) -> Any:
    """To NumPy, a zero with a sign is negative."""
    return (parameters[-1] < 0) | ((parameters[-1] == 0) & (np.copysign(1.0, parameters[-1]) < 0))


def _not_positive(a: Any, b: Any = 1) -> Any:
    return (a <= 0) | (b <= 0)


_LARGEST = float(np.finfo(np.float64).max)
_LARGE_GAMMA = Distribution(_large_gamma, cost=_LOOP_COST)
_POISSONS = (
    Distribution(_poisson_of_large_mean, None, INT64, _LOOP_COST),
    Distribution(_poisson_of_small_mean, None, INT64),
)
_BINOMIALS = (
    Distribution(_binomial(_rare_by_rejection), None, INT64, _LOOP_COST),
    Distribution(_binomial(_rare_by_search), None, INT64),
)

DISTRIBUTIONS = {
    "uniform": Distribution(_uniform, lambda low, high: _outside(high - low, 0, _LARGEST), cost=UNIFORM_COST),
    "normal": Distribution(_normal, _negative_scale),
    "lognormal": Distribution(_lognormal, _negative_scale),
    "exponential": Distribution(_exponential, _negative_scale),
    "laplace": Distribution(_laplace, _negative_scale),
    "logistic": Distribution(_logistic, _negative_scale),
    "gumbel": Distribution(_gumbel, _negative_scale),
    "rayleigh": Distribution(_rayleigh, _negative_scale),
    "weibull": Distribution(_weibull, _negative_scale),
    "pareto": Distribution(_pareto, _not_positive),
    "power": Distribution(_power, _not_positive),
    "standard_cauchy": Distribution(_cauchy),
    "triangular": Distribution(_triangular, lambda left, mode, right: (left > mode) | (mode > right) | (left == right)),
    "geometric": Distribution(_geometric, lambda p: _outside(p, 0, 1) | (p == 0), INT64),
    "gamma": Distribution(
        _gamma,
        lambda shape, scale: _negative_scale(shape) | _negative_scale(scale),
        cost=_LOOP_COST,
        shortcut=lambda shape, scale: _LARGE_GAMMA if shape >= 1 else None,
    ),
    "beta": Distribution(_beta, _not_positive, cost=_LOOP_COST),
    "chisquare": Distribution(_chisquare, _not_positive, cost=_LOOP_COST),
    "standard_t": Distribution(_t, _not_positive, cost=_LOOP_COST),
    "f": Distribution(_f, _not_positive, cost=_LOOP_COST),
    "poisson": Distribution(
        _poisson,
        lambda lam: _outside(lam, 0, _LARGEST_MEAN),
        INT64,
        _LOOP_COST,
        lambda lam: _POISSONS[lam < _SEARCHED_BELOW],
    ),
    "binomial": Distribution(
        _binomial(_rare),
        lambda n, p: (n < 0) | _outside(p, 0, 1),
        INT64,
        _LOOP_COST,
        lambda n, p: _BINOMIALS[n * min(p, 1 - p) < _SEARCHED_BELOW],
    ),
}
# The legacy function takes its bounds in either order.
LEGACY_UNIFORM = Distribution(_uniform, lambda low, high: _outside(high - low, -_LARGEST, _LARGEST), cost=UNIFORM_COST)
