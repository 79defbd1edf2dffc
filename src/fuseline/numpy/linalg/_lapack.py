"""The functions of `numpy.linalg` that stand on LAPACK. Those that can fail wait, and raise at the call."""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, adopt, on_host
from fuseline.arrays.tracking import is_tracked
from fuseline.arrays.writing import broadcast_shape
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.orders import copy_order, inverse, iteration_order
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.dispatch.fallback import call_numpy
from fuseline.numpy.dispatch.sizing import library_call
from fuseline.numpy.linalg import _factoring, _gradients
from fuseline.numpy.linalg._routines import factored
from fuseline.runtime import routines

SUBMODULE = "linalg"

# NumPy gives these classes no public name.
_Eigh, _QR, _Slogdet, _SVD = (
    type(getattr(np.linalg, name)(np.empty((0, 0)))) for name in ("eigh", "qr", "slogdet", "svd")
)
_SINGULAR, _NO_EIGENVALUES, _NO_SVD = "Singular matrix", "Eigenvalues did not converge", "SVD did not converge"


def operands(*given: Any, square: bool = False) -> list[Any]:
    """The first is a matrix or a stack of them."""
    arrays = sizeable(*given)
    if (ndim := arrays[0].ndim) < 2:
        raise LinAlgError(f"{ndim}-dimensional array given. Array must be at least two-dimensional")
    if square and arrays[0].shape[-1] != arrays[0].shape[-2]:
        raise LinAlgError("Last 2 dimensions of the array must be square")
    if any(array.size == 0 or dtypes.is_bfloat16(array.dtype) for array in arrays):
        raise NeedsHost
    return arrays


def result_dtype(*arrays: Lazy) -> DType:
    if any(array.dtype == dtypes.FLOAT16 for array in arrays):
        raise ArgumentTypeError("array type float16 is unsupported in linalg")
    return np.result_type(*(array.dtype if array.dtype.kind in "fc" else dtypes.FLOAT64 for array in arrays))


def size_if_finite(a: Any, *args: Any, **options: Any) -> int | None:
    return a.size if np.isfinite(a).all() else None


def refuse_infinities(a: Any, message: str = _NO_SVD) -> None:
    """NumPy may never return from an SVD of an infinity, so small work is looked at before it gets that."""
    host = on_host(a) if isinstance(a, Lazy) else np.asarray(a)
    if host is not None and host.ndim > 1 and host.dtype.char in "fdFD" and np.isinf(host).any():
        raise LinAlgError(message)


@library_call(np.linalg.solve)
def solve(a: Any, b: Any) -> Any:
    a, b = operands(a, b, square=True)
    core = b.shape[-2:]
    if core[:1] != a.shape[-1:]:
        raise ArgumentError(f"solve: mismatch in the core dimension of the shapes {a.shape} and {b.shape}")
    layout = (*broadcast_shape([a.shape[:-2], b.shape[:-2]]), *core), result_dtype(a, b)
    return factored("solve", [a, b], [layout], _factoring.solve, _SINGULAR)[0]


@library_call(np.linalg.inv)
def inv(a: Any) -> Any:
    (a,) = operands(a, square=True)
    return factored("inv", [a], [(a.shape, result_dtype(a))], _factoring.inv, _SINGULAR)[0]


def _plain(result: Any) -> Any:
    return result if result.ndim else result[()]


@library_call(np.linalg.det)
def det(a: Any) -> Any:
    (a,) = operands(a, square=True)
    return _plain(factored("det", [a], [(a.shape[:-2], result_dtype(a))], _factoring.det)[0])


@library_call(np.linalg.slogdet)
def slogdet(a: Any) -> Any:
    (a,) = operands(a, square=True)
    layouts = [(a.shape[:-2], dtype := result_dtype(a)), (a.shape[:-2], dtypes.component(dtype))]
    return _Slogdet(*map(_plain, factored("slogdet", [a], layouts, _factoring.slogdet)))


@library_call(np.linalg.cholesky)
def cholesky(a: Any, /, *, upper: Any = False) -> Any:
    (a,) = operands(a, square=True)
    layouts, failure = [(a.shape, result_dtype(a))], "Matrix is not positive definite"
    return factored("cholesky", [a], layouts, _factoring.cholesky, failure, upper=bool(upper))[0]


@library_call(np.linalg.qr)
def qr(a: Any, mode: Any = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r", "raw"):
        raise NeedsHost
    (a,) = operands(a)
    (*batch, m, n), dtype = a.shape, result_dtype(a)
    k = m if mode == "complete" else min(m, n)
    cores: Any = [(n, m), (k,)] if mode == "raw" else [(k, n)] if mode == "r" else [(m, k), (k, n)]
    results = factored("qr", [a], [((*batch, *core), dtype) for core in cores], _factoring.qr, mode=mode)
    order = copy_order(a._view)  # NumPy factors a copy in place, and then transposes it or takes its upper triangle.
    if mode == "raw":
        return laid_out(results[0].mT, order).mT, results[1]
    r, copy = results[-1], View.dense([a.shape[axis] for axis in order], dtype).transposed(inverse(order))
    r = laid_out(r, iteration_order([copy, View.dense((m, n), dtype).broadcast(a.shape)], a.shape))
    return r if mode == "r" else _QR(results[0], r)


def _eigh(name: str, a: Any, triangle: Any) -> list[Any]:
    if triangle.upper() not in ("L", "U"):
        raise ArgumentError("UPLO argument must be 'L' or 'U'")
    (a,) = operands(a, square=True)
    dtype = result_dtype(a)
    layouts = [(a.shape[:-1], dtypes.component(dtype)), (a.shape, dtype)][: 1 + (name == "eigh")]
    return factored(name, [a], layouts, getattr(_factoring, name), _NO_EIGENVALUES, UPLO=triangle.upper())


@library_call(np.linalg.eigh)
def eigh(a: Any, UPLO: Any = "L") -> Any:
    return _Eigh(*_eigh("eigh", a, UPLO))


@library_call(np.linalg.eigvalsh)
def eigvalsh(a: Any, UPLO: Any = "L") -> Any:
    return _eigh("eigvalsh", a, UPLO)[0]


def _hermitian_svd(a: Any, vectors: bool) -> Any:
    if not vectors:
        return xp.sort(abs(eigvalsh(a)))[..., ::-1]
    values, u = eigh(a)
    order = xp.argsort(abs(values))[..., ::-1]
    values, u = xp.take_along_axis(values, order, -1), xp.take_along_axis(u, order[..., None, :], -1)
    return _SVD(u, abs(values), (u * xp.copysign(1.0, values)[..., None, :]).mT.conj())


@library_call(np.linalg.svd, work=size_if_finite)
def svd(a: Any, full_matrices: Any = True, compute_uv: Any = True, hermitian: Any = False) -> Any:
    if compute_uv and not hermitian:
        refuse_infinities(a)
    (a,) = operands(a)
    if hermitian:
        return _hermitian_svd(a, compute_uv)
    (*batch, m, n), dtype = a.shape, result_dtype(a)
    layouts = [((*batch, k := min(m, n)), dtypes.component(dtype))]
    if compute_uv:
        layouts = [
            ((*batch, m, m if full_matrices else k), dtype),
            *layouts,
            ((*batch, n if full_matrices else k, n), dtype),
        ]
    options = {"full_matrices": bool(full_matrices), "compute_uv": bool(compute_uv)}
    results = factored("svd", [a], layouts, _factoring.svd, _NO_SVD, **options)
    return _SVD(*results) if compute_uv else results[0]


@library_call(np.linalg.svdvals)
def svdvals(x: Any, /) -> Any:
    return svd(operands(x)[0], compute_uv=False)


@library_call(np.linalg.lstsq, size_if_finite)
def lstsq(a: Any, b: Any, rcond: Any = None) -> Any:
    refuse_infinities(a, failure := f"{_NO_SVD} in Linear Least Squares")
    a, b = operands(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise LinAlgError(f"{b.ndim if a.ndim == 2 else a.ndim}-dimensional array given. Array must be two-dimensional")
    if len(a) != len(b):
        raise LinAlgError("Incompatible dimensions")
    (m, n), columns, dtype = a.shape, b.reshape(len(b), -1), result_dtype(a, b)
    k, real = columns.shape[1], dtypes.component(dtype)
    layouts = [((n, k), dtype), ((k,), real), ((), dtypes.INT32), ((min(m, n),), real)]
    rcond = 2.0**-52 * max(m, n) if rcond is None else float(rcond)
    if is_tracked(a, b):
        found = _gradients.lstsq(a, columns, _factoring.cutoff(rcond))
        x, residuals, rank, values = (xp.asarray(each, layout[1]) for each, layout in zip(found, layouts, strict=True))
    else:
        x, residuals, rank, values = factored("lstsq", [a, columns], layouts, _factoring.lstsq, failure, rcond=rcond)
    has_residuals = m > n and int(rank) == n
    return x[:, 0] if b.ndim == 1 else x, residuals if has_residuals else adopt(np.empty(0, real)), rank[()], values


def _unsymmetric(reference: Any) -> Any:
    """The dtype may depend on the values, so it cannot be a recorded step. On a GPU it is a host fallback."""

    @library_call(reference)
    def function(a: Any) -> Any:
        (a,) = operands(a, square=True)
        if not routines.backend_of([a._storage]).host_memory:
            raise NeedsHost
        return call_numpy(reference, (a,), {}, fallback=False)

    return function


eig, eigvals = _unsymmetric(np.linalg.eig), _unsymmetric(np.linalg.eigvals)

__all__ = ["cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "lstsq", "qr", "slogdet", "solve", "svd"]
__all__ += ["svdvals"]
