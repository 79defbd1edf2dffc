"""The operators of arrays and lazy scalars."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, ndarray, to_numpy
from fuseline.arrays.costs import reports_float_errors
from fuseline.arrays.direct import attempt
from fuseline.arrays.host import real_on_the_cpu
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.symbolic import pinned_if_int
from fuseline.graph.ops.table import OPS
from fuseline.numpy.core import products
from fuseline.numpy.core.elementwise import binary, unary
from fuseline.numpy.core.ufuncs import has_own_operators, in_place, ufunc_for
from fuseline.numpy.dispatch.fallback import call_numpy
from fuseline.numpy.dispatch.shortcuts import small_host_product

_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"}
_ARITHMETIC |= {"mod": "remainder", "pow": "power", "lshift": "left_shift", "rshift": "right_shift"}
_ARITHMETIC |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "matmul": "matmul", "divmod": "divmod"}
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
}
_UNARY = {"neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert"}


def _operator(special: str, name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    function = ufunc_for(getattr(np, name))
    reference = operator.pow if special == "pow" else None  # NumPy's operator has short cuts that its ufunc lacks.
    plain = getattr(operator, f"__{special}__", divmod)
    square = ufunc_for(np.square) if special == "pow" and not reflected else None

    def general(self: Any, other: Any) -> Any:
        other = pinned_if_int(other) if square else other
        if square and type(other) is int and other == 2 and type(self) is ndarray:
            return square(self)  # NumPy's operator does, which shows in the dtype for bool.
        if type(self) in SCALARS and isinstance(other, list | tuple | str | bytes) and special == "mul":
            return other * to_numpy(self)[()]  # An integer repeats a sequence.
        if reports_float_errors():
            return call_numpy(plain, (other, self) if reflected else (self, other), {}, fallback=False)
        if reference and (result := attempt(reference, (other, self) if reflected else (self, other))) is not None:
            return result
        if has_own_operators(other):
            return call_numpy(plain, (other, self) if reflected else (self, other), {})
        return function._plain(other, self) if reflected else function._plain(self, other)

    def product(self: Any, other: Any) -> Any:
        if type(self) is not ndarray or type(other) is not ndarray or reports_float_errors():
            return general(self, other)
        if (heavy := products.heavy_product(self, other)) is not None:
            return heavy
        if (small := small_host_product(np.matmul, (self, other), {})) is not None:
            return small
        try:
            return real_on_the_cpu(products.matmul(self, other))
        except NeedsHost:
            return call_numpy(np.matmul, (self, other), {})

    if special == "matmul" and not reflected:
        return product
    return binary(OPS[name], general, reflected, reference) if name in OPS else general


def array_ufunc(self: Lazy, function: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    if method == "__call__":
        return ufunc_for(function)(*inputs, **options)
    return getattr(ufunc_for(function), method)(*inputs, **options)


def operators() -> dict[str, Any]:
    members: dict[str, Any] = {"__array_ufunc__": array_ufunc}
    for special, name in _UNARY.items():
        members[f"__{special}__"] = unary(OPS[name], ufunc_for(getattr(np, name))._plain)
    for special, name in (_ARITHMETIC | _COMPARISONS).items():
        members[f"__{special}__"] = _operator(special, name)
    for special, name in _ARITHMETIC.items():
        members[f"__r{special}__"] = _operator(special, name, reflected=True)
        if special != "divmod":
            members[f"__i{special}__"] = in_place(ufunc_for(getattr(np, name)), getattr(operator, f"__i{special}__"))
    return members
