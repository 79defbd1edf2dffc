"""NumPy's factorisations, from a device's routines and fused kernels. As in NumPy, they work in double precision.

Each takes the arguments of its namesake, once they have been checked, and may raise UnsupportedByDevice.
"""

import math
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import viewed
from fuseline.arrays.writing import blank, copied
from fuseline.graph.ir.routines import SMALL_SIDE
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.numpy.core.creation import positions
from fuseline.numpy.linalg._matrices import adjoint, depth, hermitian
from fuseline.numpy.linalg._routines import Outcome, on_device
from fuseline.numpy.primitives.launching import seen_as

_EXPONENT_BITS = 0x7FF << 52
_FEW = 8  # matrices; for more, a routine that takes one at a time is slower than a dozen launches for them all


def _double(*arrays: Any) -> DType:
    return dtypes.COMPLEX128 if any(array.dtype.kind == "c" for array in arrays) else dtypes.FLOAT64


def _stacked(a: Any) -> Any:
    """With one axis for the batch, in double precision."""
    return xp.asarray(a, _double(a)).reshape(-1, *a.shape[-2:])


def _by_columns(a: Any, dtype: DType, batch: Shape | None = None) -> Any:
    """A copy as the routines take it."""
    m, n = a.shape[-2:]
    shape = (*(a.shape[:-2] if batch is None else batch), m, n)
    copy = copied(viewed(a, a._view.broadcast(shape)).mT, dtype, tuple(range(len(shape))))
    return seen_as(copy, (math.prod(shape[:-2]), n, m))


def _tamed(a: Any) -> tuple[Any, Any, Any]:
    """Each matrix over a power of two near its largest element, that power, and whether the matrix is not finite.

    Iterations may overflow on large elements, and never end on NaN. A matrix that is not finite becomes zero.
    """
    scale = (abs(a).max((1, 2), keepdims=True).view(np.int64) & _EXPONENT_BITS).view(np.float64)
    wild = scale == math.inf
    scale = xp.where(wild | (scale == 0), 1.0, scale)
    return xp.where(wild, 0, a / scale), scale[:, 0], wild[:, 0, 0]


def _lu(stack: Any) -> tuple[Any, Any]:
    """In place. Returns the pivots and the status."""
    pivots, info = blank([stack], stack.shape[:2], dtypes.INT32), blank([stack], stack.shape[:1], dtypes.INT32)
    on_device("lu", (), (stack, pivots, info))
    return pivots, info


def solve(a: Any, b: Any) -> Outcome:
    b, dtype = b[:, None] if b.ndim == 1 else b, _double(a, b)
    batch, alone = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), math.prod(a.shape[:-2]) == 1
    factors, x = _by_columns(a, dtype, None if alone else batch), _by_columns(b, dtype, batch)
    pivots, info = _lu(factors)
    on_device("lu_solve", (factors, pivots), [seen_as(x, (1, x.size // x.shape[2], x.shape[2])) if alone else x])
    return [x.mT], info


def inv(a: Any) -> Outcome:
    return solve(a, (depth(*a.shape[-2:]) == 0)[(None,) * (a.ndim - 2)])


def slogdet(a: Any) -> Outcome:
    factors = _by_columns(a, _double(a))
    pivots, diagonal = _lu(factors)[0], factors.diagonal(0, 1, 2)
    swapped = pivots != positions(pivots.shape, (0, 1), dtypes.INT32) + 1
    size, singular = abs(diagonal), (diagonal == 0).any(1)
    turns = diagonal / size if a.dtype.kind == "c" else xp.where(diagonal < 0, -1.0, 1.0)
    sign, logarithm = xp.where(swapped, -turns, turns).prod(1), xp.log(size).sum(1)
    has_nan = (a != a).any((-2, -1)).reshape(-1)  # cuSOLVER may take a column of NaN for one of zeros.
    logarithm = xp.where(has_nan, math.nan, xp.where(singular, -math.inf, logarithm))
    return [xp.where(singular, 0, sign), logarithm], None


def det(a: Any) -> Outcome:
    sign, logarithm = slogdet(a)[0]
    return [sign * xp.exp(logarithm)], None


def cholesky(a: Any, upper: bool) -> Outcome:
    stack = _by_columns(hermitian(a, not upper), _double(a))
    on_device("cholesky", (), (stack, info := blank([stack], stack.shape[:1], dtypes.INT32)))
    below = depth(*a.shape[-2:])
    return [xp.where(below <= 0, stack.conj(), 0) if upper else xp.where(below >= 0, stack.mT, 0)], info


def _reflected(stack: Any, tau: Any, columns: int) -> Any:
    """The first columns of the product of the reflections that the routine `qr` leaves."""
    (count, k), m = tau.shape, stack.shape[2]
    if count <= _FEW:
        q = _by_columns(xp.pad(stack[:, :k], ((0, 0), (0, columns - k), (0, 0))).mT, stack.dtype)
        on_device("form_q", [tau], [q])
        return q.mT
    # The product is I - V T V*, where the inverse of T is 1 / tau on the diagonal and V* V above it.
    below, inner, tau = depth(m, k), depth(k, k), tau[:, :, None]
    v = xp.where(below > 0, stack[:, :k].mT, below == 0)
    (weighted,), _ = solve(xp.where(inner < 0, tau * (adjoint(v) @ v), inner == 0), tau * adjoint(v[:, :columns]))
    return (depth(m, columns) == 0) - v @ weighted


def qr(a: Any, mode: str) -> Outcome:
    (m, n), stack = a.shape[-2:], _by_columns(a, _double(a))
    on_device("qr", (), (stack, tau := blank([stack], (len(stack), min(m, n)), stack.dtype)))
    if mode == "raw":
        return [stack, tau], None
    rows = m if mode == "complete" else min(m, n)
    r = xp.where(depth(rows, n) <= 0, stack.mT[:, :rows], 0)
    return [r] if mode == "r" else [_reflected(stack, tau, rows), r], None


def _eigh(a: Any, lower: bool, vectors: bool) -> Outcome:
    tame, scale, wild = _tamed(hermitian(_stacked(a), lower))
    stack = _by_columns(tame, tame.dtype)
    values, info = blank([stack], stack.shape[:2], dtypes.FLOAT64), blank([stack], stack.shape[:1], dtypes.INT32)
    on_device("eigh", (), (stack, values, info), vectors=vectors)
    return [values * scale, stack.mT][: 1 + vectors], wild | (info != 0)


def eigh(a: Any, UPLO: str) -> Outcome:
    return _eigh(a, UPLO == "L", True)


def eigvalsh(a: Any, UPLO: str) -> Outcome:
    return _eigh(a, UPLO == "L", False)


def _tall_svd(a: Any, full: bool, vectors: bool) -> tuple[Any, Any, Any, Any]:
    """U, the values, Vh and the status. Without `vectors`, U and Vh mean nothing."""
    count, m, n = a.shape
    many_small = count > 1 and n <= SMALL_SIDE
    if m > SMALL_SIDE and (many_small or m >= 2 * n):
        *q, r = qr(a, "r" if not vectors else "complete" if full else "reduced")[0]
        u, values, vh, info = _tall_svd(r[:, :n], False, vectors)
        if vectors:
            u = xp.concatenate([q[0][:, :, :n] @ u, q[0][:, :, n:]], 2) if full else q[0] @ u
        return u, values, vh, info
    stack = _by_columns(a, a.dtype)
    values, info = blank([stack], (count, n), dtypes.FLOAT64), blank([stack], (count,), dtypes.INT32)
    if not (vectors or many_small):
        on_device("svd", (), (stack, values, info))
        return None, values, None, info
    u, v = blank([stack], (count, m if full or many_small else n, m), a.dtype), blank([stack], (count, n, n), a.dtype)
    on_device("small_svd" if many_small else "svd", (), (stack, values, info, u, v))
    return u.mT[:, :, : m if full else n], values, v.conj() if many_small else v.mT, info


def svd(a: Any, full_matrices: bool, compute_uv: bool) -> Outcome:
    wide = a.shape[-2] < a.shape[-1]
    tame, scale, wild = _tamed(_stacked(a.mT if wide else a))
    u, values, vh, info = _tall_svd(tame, full_matrices, compute_uv)
    values, failed = values * scale, wild | (info != 0)
    return [values] if not compute_uv else [vh.mT, values, u.mT] if wide else [u, values, vh], failed


def cutoff(rcond: float) -> float:
    """As LAPACK reads that option of `lstsq`."""
    return rcond if 0 < rcond < 1 else 2.0**-53


def lstsq(a: Any, b: Any, rcond: float) -> Outcome:
    factors, failed = svd(a, False, True)
    (u, values, vh), b = (factor[0] for factor in factors), xp.asarray(b, _double(a, b))
    kept = values > values[0] * cutoff(rcond)
    parts = adjoint(u) @ b
    x, gap = adjoint(vh) @ xp.where(kept[:, None], parts / values[:, None], 0), b - u @ parts
    return [x, (gap * gap.conj()).real.sum(0), kept.sum(), values], failed
