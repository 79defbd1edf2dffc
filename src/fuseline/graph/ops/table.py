"""The op table. One row is all that an elementwise function needs.

A row names the NumPy function that is its reference and its type rule, and gives a form in scalar
primitives for each kind of dtype. A kind without a form runs in NumPy on the host.
"""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from fuseline.graph.ops import complex_forms, dtypes, forms, special_forms
from fuseline.graph.ops.casts import truth
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import (
    BOOL,
    Complex,
    Expr,
    Number,
    call,
    constant,
    fabs,
    isfinite,
    isinf,
    isnan,
    select,
    select_number,
)
from fuseline.packages import is_special

Form: TypeAlias = Callable[..., Number]

# Rough instruction counts. They decide what is worth computing twice.
CHEAP, DIVIDES, MATH = 1, 6, 16


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    reference: Any  # the ufunc, or None where the caller states the dtypes
    cost: int
    forms: Mapping[str, Form]  # by the kind letter of the last operand
    exact: bool  # the result is a value of the dtype with no rounding
    loops: bool = False  # It might never end on a lane that is masked off, so its form first takes where it is wanted.
    weight: int = 1  # For how many ordinary operations its code counts, in the limits on a kernel's length.
    halves: bool = True  # False if the form depends on a float's format, which a register hides for 16 bits

    def form(self, loop: tuple[DType, ...]) -> Form | None:
        return self.forms.get(dtypes.kind(loop[-1])) if self.halves or not dtypes.is_half(loop[-1]) else None

    def __repr__(self) -> str:
        return self.name


OPS: dict[str, Op] = {}


def _row(name: str, cost: int = CHEAP, exact: bool = False, halves: bool = True, **by_kinds: Form) -> Op:
    reference: Any = getattr(np, name, None)
    by_kind = {kind: form for kinds, form in by_kinds.items() for kind in kinds}
    OPS[name] = Op(name, reference if isinstance(reference, np.ufunc) else None, cost, by_kind, exact, halves=halves)
    return OPS[name]


def _same(a: Number) -> Number:
    return a


def _each_part(form: Callable[..., Expr]) -> Form:
    return lambda *numbers: Complex(*map(form, *numbers))


def _always(value: bool) -> Form:
    return lambda a: constant(value, BOOL)


def _libm(name: str) -> Form:
    return partial(call, name)


COPY = _row("copy", 0, True, biufc=_same)
WHERE = _row("where", CHEAP, True, biufc=select_number)
REAL = _row("real", 0, True, c=lambda a: a.re)
IMAG = _row("imag", 0, True, c=lambda a: a.im)
WRAP_INDEX = _row("wrap_index", i=forms.wrap_index)
INDEX_RANK = _row("index_rank", i=forms.index_rank)
RELU = _row("relu", CHEAP, True, f=lambda a: select(a <= 0, 0, a))
ADD_BIAS = _row("add_bias", f=lambda a, bias: a + bias)  # A product may take it into its sum, before rounding.
CUBE = _row("cube", iuf=lambda a: a * a * a)
FOURTH_POWER = _row("fourth_power", iuf=lambda a: (square := a * a) * square)
CHAINED = _row(
    "chained",
    f=lambda g, slope: select(g.eq(0), 0, g * slope),
    c=lambda g, slope: select_number(truth(g), forms.complex_multiply(g, slope), g),
)
ERF = _row("error_function", 2 * MATH, f=special_forms.erf)
NORMAL_CDF = _row("normal_cdf", 2 * MATH, f=special_forms.normal_cdf)
NORMAL_CDF_BY_TANH = _row("normal_cdf_by_tanh", MATH + 6, f=special_forms.normal_cdf_by_tanh)
PLAIN_PRODUCT = _row("plain_product", c=forms.plain_complex_multiply)
FRACTION = _row("fraction", CHEAP, True, f=forms.fractional_part)
MANTISSA = _row("mantissa", DIVIDES, True, f=lambda a: forms.split_exponent(a)[0])
EXPONENT = _row("exponent", DIVIDES, f=lambda a: forms.split_exponent(a)[1])

_row("add", b=operator.or_, iuf=operator.add, c=_each_part(operator.add))
_row("subtract", iuf=operator.sub, c=_each_part(operator.sub))
_row("multiply", b=operator.and_, iuf=operator.mul, c=forms.complex_multiply)
_row("divide", DIVIDES, f=operator.truediv, c=forms.complex_divide)
_row("floor_divide", MATH, iu=forms.integer_floor_divide, f=forms.float_floor_divide)
_row("remainder", MATH, iu=forms.integer_remainder, f=forms.float_remainder)
_row("fmod", MATH, iu=forms.integer_fmod, f=_libm("fmod"))
_row("power", 4 * MATH, iu=forms.integer_power, f=_libm("pow"), c=complex_forms.power)
_row("float_power", 4 * MATH, f=_libm("pow"), c=complex_forms.power)
_row("square", iuf=lambda a: a * a, c=lambda a: forms.complex_multiply(a, a))
_row("reciprocal", DIVIDES, iu=forms.integer_reciprocal, f=lambda a: 1 / a, c=forms.complex_reciprocal)
_row("sqrt", DIVIDES, f=_libm("sqrt"), c=forms.complex_sqrt)
_row("negative", exact=True, iuf=operator.neg, c=_each_part(operator.neg))
_row("positive", exact=True, iufc=_same)
_row("conjugate", exact=True, iuf=_same, c=lambda a: Complex(a.re, -a.im))
_row("absolute", exact=True, bu=_same, i=lambda a: select(a < 0, -a, a), f=fabs, c=lambda a: forms.hypot(*a))
_row("fabs", exact=True, f=fabs)
_row("sign", exact=True, iuf=forms.sign, c=complex_forms.sign)
_row("signbit", f=forms.signbit)
_row("copysign", exact=True, f=_libm("copysign"))
_row("heaviside", exact=True, f=forms.heaviside)
_row("nextafter", exact=True, halves=False, f=forms.next_after)
_row("spacing", halves=False, f=forms.spacing)
_row("ldexp", DIVIDES, i=forms.times_power_of_two)

_row("floor", exact=True, biu=_same, f=_libm("floor"))
_row("ceil", exact=True, biu=_same, f=_libm("ceil"))
_row("trunc", exact=True, biu=_same, f=_libm("trunc"))
_row("rint", exact=True, f=_libm("rint"), c=_each_part(partial(call, "rint")))

_row("exp", MATH, f=_libm("exp"), c=forms.complex_exp)
for _name in ("exp2", "cbrt"):
    _row(_name, MATH, f=_libm(_name))
for _name, _form in complex_forms.FUNCTIONS.items():
    _row(_name, MATH, f=_libm(_name.replace("arc", "a")), c=_form)
_row("hypot", MATH, f=forms.hypot)
_row("arctan2", MATH, f=_libm("atan2"))
_row("logaddexp", 2 * MATH, f=partial(forms.log_of_sum, base=math.e))
_row("logaddexp2", 2 * MATH, f=partial(forms.log_of_sum, base=2))
for _name in ("deg2rad", "radians"):
    _row(_name, f=lambda a: a * (math.pi / 180))
for _name in ("rad2deg", "degrees"):
    _row(_name, f=lambda a: a * (180 / math.pi))

_row(
    "maximum",
    exact=True,
    b=operator.or_,
    iu=lambda a, b: select(a > b, a, b),
    f=lambda a, b: select((a > b) | isnan(a), a, b),
    c=lambda a, b: forms.complex_extreme(a, b, forms.complex_less(b, a, or_equal=True)),
)
_row(
    "minimum",
    exact=True,
    b=operator.and_,
    iu=lambda a, b: select(a < b, a, b),
    f=lambda a, b: select((a < b) | isnan(a), a, b),
    c=lambda a, b: forms.complex_extreme(a, b, forms.complex_less(a, b, or_equal=True)),
)
_row("fmax", exact=True, b=operator.or_, iuf=lambda a, b: select((a > b) | isnan(b), a, b))
_row("fmin", exact=True, b=operator.and_, iuf=lambda a, b: select((a < b) | isnan(b), a, b))

_row("equal", biuf=forms.comparison(Expr.eq), c=lambda a, b: a.re.eq(b.re) & a.im.eq(b.im))
_row("not_equal", biuf=forms.comparison(Expr.ne), c=lambda a, b: a.re.ne(b.re) | a.im.ne(b.im))
_row("less", biuf=forms.comparison(operator.lt), c=forms.complex_less)
_row("less_equal", biuf=forms.comparison(operator.le), c=partial(forms.complex_less, or_equal=True))
_row("greater", biuf=forms.comparison(operator.gt), c=lambda a, b: forms.complex_less(b, a))
_row("greater_equal", biuf=forms.comparison(operator.ge), c=lambda a, b: forms.complex_less(b, a, or_equal=True))
_row("isnan", biu=_always(False), f=isnan, c=forms.complex_isnan)
_row("isinf", biu=_always(False), f=isinf, c=lambda a: isinf(a.re) | isinf(a.im))
_row("isfinite", biu=_always(True), f=isfinite, c=lambda a: isfinite(a.re) & isfinite(a.im))

_row("logical_and", biufc=lambda a, b: truth(a) & truth(b))
_row("logical_or", biufc=lambda a, b: truth(a) | truth(b))
_row("logical_xor", biufc=lambda a, b: truth(a) ^ truth(b))
_row("logical_not", biufc=lambda a: ~truth(a))
_row("bitwise_and", biu=operator.and_)
_row("bitwise_or", biu=operator.or_)
_row("bitwise_xor", biu=operator.xor)
_row("invert", biu=operator.invert)
_row("bitwise_count", DIVIDES, iu=forms.bit_count)
_row("left_shift", iu=forms.left_shift)
_row("right_shift", iu=forms.right_shift)

_BY_REFERENCE = {op.reference: op for op in OPS.values()}

# Of `scipy.special`, by name: the cost, and the form for real numbers.
SPECIAL: dict[str, tuple[int, Form]] = {
    **{name: (2 * MATH, getattr(special_forms, name)) for name in ("erf", "erfc", "erfcx", "log_expit", "logit")},
    **{name: (MATH, _libm(name)) for name in ("expm1", "log1p", "exp2", "cbrt")},
    "ndtr": (2 * MATH, special_forms.normal_cdf),
    "log_ndtr": (4 * MATH, special_forms.log_of_normal_cdf),
    "erfinv": (8 * MATH, special_forms.erfinv),
    "erfcinv": (8 * MATH, special_forms.erfcinv),
    "ndtri": (8 * MATH, special_forms.normal_quantile),
    "expit": (MATH, special_forms.expit),
    "xlogy": (MATH, partial(special_forms.times_log, "log")),
    "xlog1py": (MATH, partial(special_forms.times_log, "log1p")),
    "entr": (MATH, special_forms.entropy),
    "gammaln": (4 * MATH, special_forms.log_gamma),
    "gamma": (4 * MATH, special_forms.gamma),
}
_ASKED = {"gammaln": (-math.inf,), "gamma": (-1.0, -math.inf)}  # values that have changed between SciPy's versions


@cache
def _special_row(reference: Any) -> Op:
    cost, form = SPECIAL[name := reference.__name__]
    form = partial(form, *[float(reference(x)) for x in _ASKED.get(name, ())])
    return Op(name, reference, cost, {"f": form}, exact=False, weight=cost // 4)


def row_of(function: Any) -> Op | None:
    """For one of NumPy's ufuncs, or of SciPy's. It never imports SciPy."""
    if type(function) is not np.ufunc:
        return None
    return (
        _special_row(function) if is_special(function) and function.__name__ in SPECIAL else _BY_REFERENCE.get(function)
    )


def _lowest(dtype: DType) -> float:
    return 0 if dtype.kind == "b" else np.iinfo(dtype).min if dtype.kind in "iu" else -math.inf


def _highest(dtype: DType) -> float:
    return 1 if dtype.kind == "b" else np.iinfo(dtype).max if dtype.kind in "iu" else math.inf


# The operations that may reduce in any order, each with the value that changes no result.
IDENTITIES: dict[str, Callable[[DType], float]] = {
    "add": lambda dtype: 0,
    "multiply": lambda dtype: 1,
    "maximum": _lowest,
    "minimum": _highest,
    "fmax": lambda dtype: math.nan if dtypes.kind(dtype) == "f" else _lowest(dtype),
    "fmin": lambda dtype: math.nan if dtypes.kind(dtype) == "f" else _highest(dtype),
    "logical_and": lambda dtype: 1,
    "logical_or": lambda dtype: 0,
    "logical_xor": lambda dtype: 0,
    "bitwise_and": lambda dtype: -1,
    "bitwise_or": lambda dtype: 0,
    "bitwise_xor": lambda dtype: 0,
}
