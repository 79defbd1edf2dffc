"""The rest of `numpy.linalg`, made of factorisations and products."""

import math
import operator
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.errors import ArgumentError
from fuseline.numpy.core import creation, products
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.numpy.dispatch.sizing import composed, library_call
from fuseline.numpy.linalg import _gradients, _lapack, _matrices
from fuseline.numpy.linalg._lapack import operands, refuse_infinities, size_if_finite
from fuseline.numpy.linalg._norms import matrix_norm
from fuseline.runtime.log.records import log

SUBMODULE = "linalg"

_NOT_GIVEN: Any = object()


def _for_each_matrix(tolerance: Any) -> Any:
    """As NumPy has it: an array, so that a Python float counts as a float64."""
    return np.float64(tolerance) if type(tolerance) in (int, float) else as_array(tolerance)[..., None]


def _usual_tolerance(a: Any) -> Any:
    return max(a.shape[-2:]) * np.finfo(_lapack.result_dtype(a)).eps


@library_call(np.linalg.pinv, work=size_if_finite)
def pinv(a: Any, rcond: Any = None, hermitian: Any = False, *, rtol: Any = _NOT_GIVEN) -> Any:
    if rcond is not None and rtol is not _NOT_GIVEN:
        raise ArgumentError("`rtol` and `rcond` can't be both set.")
    if not hermitian:
        refuse_infinities(a)
    (a,) = operands(a)
    if rcond is None:
        rcond = 1e-15 if rtol is _NOT_GIVEN else _usual_tolerance(a) if rtol is None else rtol
    if is_tracked(a) and _cuts_only_zeros(rcond, a):
        whole = _matrices.hermitian(a, lower=True) if hermitian else a
        return with_gradient("pinv", partial(_inverted, rcond, hermitian), _gradients.of_pinv, [whole])
    return _inverted(rcond, hermitian, a)


def _cuts_only_zeros(rcond: Any, a: Any) -> bool:
    is_number = isinstance(rcond, int | float | np.floating) and not isinstance(rcond, Lazy)
    return is_number and bool(rcond <= max(_usual_tolerance(a), 1e-15))


def _inverted(rcond: Any, hermitian: Any, a: Any) -> Any:
    if hermitian:
        values, v = _lapack.eigh(a)
        u = v
    else:
        u, values, v = _lapack.svd(a, full_matrices=False)
        v = v.mT.conj()
    kept = abs(values) > _for_each_matrix(rcond) * abs(values).max(-1, keepdims=True)
    return (v * xp.where(kept, 1 / xp.where(kept, values, 1), 0)[..., None, :]) @ u.mT.conj()


@library_call(np.linalg.matrix_rank)
def matrix_rank(A: Any, tol: Any = None, hermitian: Any = False, *, rtol: Any = None) -> Any:
    if tol is not None and rtol is not None:
        raise ArgumentError("`tol` and `rtol` can't be both set.")
    if (A := as_array(A)).ndim < 2:
        leave_small_work(A)
        return int((A != 0).any())
    (a,) = operands(A)
    values = abs(_lapack.eigvalsh(a)) if hermitian else _lapack.svdvals(a)
    if tol is not None:
        return xp.count_nonzero(values > _for_each_matrix(tol), axis=-1)
    relative = _usual_tolerance(a) if rtol is None else _for_each_matrix(rtol)
    return xp.count_nonzero(values > values.max(-1, keepdims=True) * relative, axis=-1)


@library_call(np.linalg.cond)
def cond(x: Any, p: Any = None) -> Any:
    (a,) = operands(x, square=p not in (None, 2, -2))
    if p in (None, 2, -2):
        values = _lapack.svdvals(a)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        dtype = _lapack.result_dtype(a)
        if log.tracer is not None and log.tracer.is_mine():
            raise NeedsHost  # A singular matrix must give infinity, and no deferred error.
        try:
            inverse = _lapack.inv(a.astype(np.result_type(dtype, float)))
        except LinAlgError:
            raise NeedsHost from None
        ratio = (matrix_norm(a, ord=p) * matrix_norm(inverse, ord=p)).astype(dtype.char.lower())
    return xp.where(xp.isnan(ratio) & ~xp.isnan(a).any((-2, -1)), math.inf, ratio)[()]


@library_call(np.linalg.matrix_power)
def matrix_power(a: Any, n: Any) -> Any:
    (a,), n = operands(a, square=True), operator.index(n)
    if n == 0:
        return creation.full_like(a, creation.positions(a.shape[-2:], (1, -1)) == 0)
    power, n, result = _lapack.inv(a) if n < 0 else a, abs(n), None
    while n:
        if n & 1:
            result = power if result is None else result @ power
        n >>= 1
        power = power @ power if n else power
    return result


@lru_cache(maxsize=256)
def _bracketing(sides: tuple[int, ...]) -> Any:
    """Nested pairs of the matrices' numbers, for the fewest multiplications."""

    @cache
    def best(first: int, stop: int) -> tuple[int, Any]:
        if stop == first + 1:
            return 0, first
        ways = [(best(first, cut), best(cut, stop), sides[cut]) for cut in range(first + 1, stop)]
        costed = [(a[0] + b[0] + sides[first] * inner * sides[stop], (a[1], b[1])) for a, b, inner in ways]
        return min(costed, key=operator.itemgetter(0))

    for length in range(1, len(sides)):  # short chains first, so that it never recurses far
        for first in range(len(sides) - length):
            best(first, first + length)
    return best(0, len(sides) - 1)[1]


@composed(np.linalg.multi_dot)
def multi_dot(arrays: Any, *, out: Any = None) -> Any:
    factors = [as_array(array) for array in arrays]
    if len(factors) == 2:
        return products.dot(factors[0], factors[1], out)
    leave_small_work(*factors)
    if len(factors) < 2 or any(f.ndim != 2 for f in factors[1:-1]) or {factors[0].ndim, factors[-1].ndim} - {1, 2}:
        raise NeedsHost
    if out is not None and 1 in (factors[0].ndim, factors[-1].ndim):
        raise NeedsHost

    def product(part: Any, out: Any = None) -> Any:
        return factors[part] if type(part) is int else products.dot(product(part[0]), product(part[1]), out)

    ends = [factor.shape[-1] if factor.ndim == 2 else 1 for factor in (factors[0].T, factors[-1])]
    return product(_bracketing((ends[0], *map(len, factors[1:]), ends[1])), out)


@library_call(np.linalg.tensorsolve)
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a, b = sizeable(a, b)
    if axes is not None:
        a = a.transpose([*(axis for axis in range(a.ndim) if axis not in axes), *axes])
    shape = a.shape[b.ndim - a.ndim :]
    if a.size != (n := math.prod(shape)) ** 2:
        raise LinAlgError("Input arrays must satisfy prod(a.shape[b.ndim:]) == prod(a.shape[:b.ndim])")
    return _lapack.solve(a.reshape(n, n), b.reshape(-1)).reshape(shape)


@library_call(np.linalg.tensorinv)
def tensorinv(a: Any, ind: Any = 2) -> Any:
    (a,) = sizeable(a)
    if ind <= 0:
        raise ArgumentError("Invalid ind argument.")
    return _lapack.inv(a.reshape(math.prod(a.shape[ind:]), -1)).reshape(a.shape[ind:] + a.shape[:ind])


@device(np.linalg.cross)
def cross(x1: Any, x2: Any, /, *, axis: Any = -1) -> Any:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.shape[axis] != 3 or x2.shape[axis] != 3:
        lengths = f"{x1.shape[axis]} and {x2.shape[axis]}"
        raise ArgumentError(f"Both input arrays must be (arrays of) 3-dimensional vectors, but they are {lengths} long")
    return xp.cross(x1, x2, axis=axis)


@device(np.linalg.outer)
def outer(x1: Any, x2: Any, /) -> Any:
    x1, x2 = as_array(x1), as_array(x2)
    if x1.ndim != 1 or x2.ndim != 1:
        raise ArgumentError(f"Input arrays must be one-dimensional, but they have {x1.ndim} and {x2.ndim} dimensions.")
    return products.outer(x1, x2)


diagonal = device(np.linalg.diagonal)(lambda x, /, *, offset=0: xp.diagonal(x, offset, -2, -1))
matmul = device(np.linalg.matmul)(lambda x1, x2, /: xp.matmul(x1, x2))
matrix_transpose = device(np.linalg.matrix_transpose)(lambda x, /: xp.matrix_transpose(x))
tensordot = device(np.linalg.tensordot)(lambda x1, x2, /, *, axes=2: xp.tensordot(x1, x2, axes))
trace = device(np.linalg.trace)(lambda x, /, *, offset=0, dtype=None: xp.trace(x, offset, -2, -1, dtype))
vecdot = device(np.linalg.vecdot)(lambda x1, x2, /, *, axis=-1: xp.vecdot(x1, x2, axis=axis))

__all__ = ["cond", "cross", "diagonal", "matmul", "matrix_power", "matrix_rank", "matrix_transpose", "multi_dot"]
__all__ += ["outer", "pinv", "tensordot", "tensorinv", "tensorsolve", "trace", "vecdot"]
