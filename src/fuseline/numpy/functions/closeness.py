"""Comparisons of whole arrays, and tests of what kind of number an element is."""

from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost
from fuseline.arrays.kinds import SCALARS
from fuseline.graph.ir.orders import fortran_or_c_order
from fuseline.numpy.core import creation
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.elementwise import operand
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.numpy.dispatch.sizing import composed


def _ours(*values: Any) -> None:
    """NumPy compares real arrays in the time that copies of them take."""
    if not any(isinstance(value, Lazy) for value in values):
        raise NeedsHost


def _close(a: Any, b: Any, rtol: Any, atol: Any, equal_nan: Any) -> Any:
    x, y, rtol, atol = operands = [operand(value) for value in (a, b, rtol, atol)]
    _ours(*operands)
    leave_small_work(*[value for value in operands if isinstance(value, Lazy)])
    if hasattr(y, "dtype"):
        y = y.astype(np.result_type(y.dtype, 1.0), copy=False)
    elif isinstance(y, int):
        y = float(y)
    with np.errstate(invalid="ignore"):
        close = (abs(x - y) <= atol + rtol * abs(y)) & xp.isfinite(y) | (x == y)
    return close | xp.isnan(x) & xp.isnan(y) if equal_nan else close


@composed(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Any:
    return _close(a, b, rtol, atol, equal_nan)


@composed(np.allclose)
def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> bool:
    return bool(_close(a, b, rtol, atol, equal_nan).all())


def _pair(a1: Any, a2: Any) -> list[Any]:
    _ours(a1, a2)
    try:
        return sizeable(a1, a2)
    except ValueError:  # a ragged list
        raise NeedsHost from None


@composed(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: Any = False) -> bool:
    a, b = _pair(a1, a2)
    return a.shape == b.shape and bool(((a == b) | (a != a) & (b != b) if equal_nan else a == b).all())


@composed(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> bool:
    a, b = _pair(a1, a2)
    fit = all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1], strict=False))
    return fit and bool((a == b).all())


def _infinity(reference: Any, value: float) -> Any:
    @device(reference)
    def function(x: Any, out: Any = None) -> Any:
        (array,) = sizeable(x)
        if array.dtype.kind == "c":
            raise NeedsHost
        return xp.equal(array, value, out=out)

    return function


isposinf, isneginf = _infinity(np.isposinf, np.inf), _infinity(np.isneginf, -np.inf)


@device(np.isreal)
def isreal(x: Any) -> Any:
    (array,) = sizeable(x)
    return array.imag == 0 if array.dtype.kind == "c" else laid_out(array.imag == 0, fortran_or_c_order(array._view))


@device(np.iscomplex)
def iscomplex(x: Any) -> Any:
    (array,) = sizeable(x)
    return array.imag != 0 if array.dtype.kind == "c" else laid_out(array.imag != 0)


@device(np.real_if_close)
def real_if_close(a: Any, tol: Any = 100) -> Any:
    _ours(a)
    (array,) = sizeable(creation.asarray(a))
    if array.dtype.kind != "c":
        return array
    return array.real if (abs(array.imag) < (np.finfo(array.dtype).eps * tol if tol > 1 else tol)).all() else array


@composed(np.nan_to_num)
def nan_to_num(x: Any, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if not copy and (type(x) in SCALARS or not isinstance(x, Lazy)):
        raise NeedsHost
    array = creation.array(sizeable(x)[0], copy=copy)
    if array.dtype.kind in "fc":
        limits = np.finfo(array.dtype)
        values = nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
        if not all(isinstance(value, int | float | np.integer | np.floating) for value in values):
            raise NeedsHost
        nan, high, low = map(limits.dtype.type, values)
        for part in (array.real, array.imag) if array.dtype.kind == "c" else (array,):
            part[...] = xp.where(
                part != part, nan, xp.where(part == np.inf, high, xp.where(part == -np.inf, low, part))
            )
    return array if array.ndim else array[()]


__all__ = ["allclose", "array_equal", "array_equiv", "isclose", "iscomplex", "isneginf", "isposinf", "isreal"]
__all__ += ["nan_to_num", "real_if_close"]
