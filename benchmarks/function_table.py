"""The calls that functions.py times: one for each function that runs on a device, and common idioms.

Each is an expression in these names, whose arrays have about `n` elements. A statement that writes goes to `w` or `W`.

    x, y, w     floats between 0.1 and 0.9        X, Y, W   the same, square, of side m
    i, j        int64, below 1000                 I         the same, square
    p           a permutation                     b, B      bools, half of them true
    z, Z        complex                           s         sorted floats
    k           1000 sorted floats                v         a vector of m floats
    V           n / 3 vectors of 3                S         a stack of regular 3 x 3 matrices
    R           a positive definite matrix, of side at most 1000, and r a vector for it
    gaps        x with a NaN in every hundredth place
"""

import numpy

_UFUNCS = {getattr(numpy, name) for name in numpy.__all__ if isinstance(getattr(numpy, name), numpy.ufunc)}
_OTHERWISE = {"arccosh": "x + 1", "ldexp": "x, j % 8", "left_shift": "i, j % 8", "right_shift": "i, j % 8"}


def _operands(ufunc):
    takes_floats = any(types[0] in "fd" for types in ufunc.types)
    return _OTHERWISE.get(ufunc.__name__) or ", ".join(("xy" if takes_floats else "ij")[: ufunc.nin])


def _each(names, arguments, module="np"):
    return [f"{module}.{name}({arguments})" for name in names.split()]


def _lines(text):
    return [call.strip() for line in text.strip().splitlines() for call in line.split(";")]


UFUNCS = sorted(f"np.{f.__name__}({_operands(f)})" for f in _UFUNCS if not f.signature and f.__name__ != "isnat")
FUNCTIONS = [
    *_each("amax amin argmax argmin argsort around array average copy cumsum cumulative_sum diff ediff1d", "x"),
    *_each("fix gradient isneginf isposinf max mean median min nan_to_num ones_like ptp round sinc sort", "x"),
    *_each("std sum trapezoid unwrap var zeros_like iscomplex isreal", "x"),
    *_each("cumprod cumulative_prod prod nancumprod nanprod", "1 + x * 1e-9"),
    *_each("nanargmax nanargmin nancumsum nanmax nanmean nanmedian nanmin nanstd nansum nanvar", "gaps"),
    *_each("all any argwhere count_nonzero flatnonzero nonzero packbits", "b"),
    *_each("bincount unique unique_all unique_counts unique_inverse", "i"),
    *_each("angle real_if_close sort_complex", "z"),
    *_each("asfortranarray corrcoef cov diag trace tril triu tril_indices_from triu_indices_from", "X"),
    *_each("allclose append array_equal array_equiv dot inner isclose vdot vecdot", "x, y"),
    *_each("intersect1d isin setdiff1d setxor1d union1d", "p, i"),
    *_each("block column_stack concat concatenate dstack hstack stack vstack lexsort", "[x, y]"),
    *_each("arange bartlett blackman hamming hanning ones zeros", "n"),
    *_each("diag_indices eye identity tri tril_indices triu_indices", "m"),
    *_each("geomspace linspace logspace", "1, 2, n"),
    *_each("kron meshgrid outer", "v, v"),
    *_each("argpartition partition", "x, n // 2"),
    *_each("convolve correlate", "x, k[:15], 'same'"),
    *_each("digitize", "x, k"),
    *_each("histogram histogram_bin_edges", "x, 100"),
    *_each("percentile nanpercentile", "x, 30"),
    *_each("quantile nanquantile", "x, 0.3"),
    *_each("compress extract", "b, x"),
    *_each("matmul tensordot", "X[:2000, :2000], Y[:2000, :2000]"),
    *_each("cholesky cond det eigh eigvalsh inv matrix_rank pinv qr slogdet svd svdvals", "R", "np.linalg"),
    *_each("eig eigvals", "R[:200, :200]", "np.linalg"),
    *_each("matrix_norm norm vector_norm", "X", "np.linalg"),
    *_each("fft ifft hfft irfft fftshift ifftshift", "z", "np.fft"),
    *_each("rfft ihfft", "x", "np.fft"),
    *_each("fft2 ifft2 fftn ifftn irfft2 irfftn", "Z", "np.fft"),
    *_each("rfft2 rfftn", "X", "np.fft"),
    *_each("fftfreq rfftfreq", "n", "np.fft"),
    *_each("erf erfc gammaln expit logit ndtr", "x", "special"),
    *_lines("""
        special.xlogy(x, y); np.ascontiguousarray(X.T); np.astype(x, np.float32); np.choose(b * 1, [x, y])
        np.clip(x, 0.2, 0.7); np.copyto(w, x); np.cross(V, V[::-1]); np.delete(X, 3, 1); np.diagflat(v)
        np.einsum('ij,ij->i', X, Y); np.fill_diagonal(W, 1); np.fromfunction(np.add, (m, m)); np.full(n, 2.0)
        np.full_like(x, 2); np.histogram2d(x, y, 50); np.histogramdd(V, 10); np.indices((m, m)); np.insert(x, 5, 0.0)
        np.interp(x, k, k * k); np.matvec(X, v); np.vecmat(v, X); np.pad(X, 2); np.place(w, b, k); np.polyval(k[:6], x)
        np.piecewise(x, [x < 0.5], [0.0, 1.0]); np.put(w, p, x); np.put_along_axis(W, I[:, :1] % m, 1.0, 1)
        np.putmask(w, b, x); np.ravel(X.T); np.ravel_multi_index((i, j), (1000, 1000)); np.repeat(x[: n // 2], 2)
        np.resize(k, n); np.roll(x, 5); np.searchsorted(s, y); np.select([x < 0.3, x > 0.6], [x, y]); np.take(x, p)
        np.take_along_axis(X, I % m, 1); np.tile(v, m); np.unravel_index(p, (n, 1)); np.vander(x[: n // 4], 4)
        np.where(b, x, y); np.unpackbits(i[: n // 8].astype(np.uint8)); np.sort(np.unique_values(i))
        np.linalg.lstsq(R, r, rcond=None); np.linalg.matrix_power(R, 3); np.linalg.multi_dot([X, Y, v])
        np.linalg.solve(R, r); np.linalg.tensorinv(R, 1); np.linalg.tensorsolve(R, r)
        np.add.accumulate(x); np.add.at(w, i, x); np.add.outer(v, v); np.add.reduce(X)
        np.add.reduceat(x, np.arange(0, n, 100))
    """),
]
IDIOMS = _lines("""
        x * y + x; x ** y; x ** 2; x[::-1].copy(); X.T.copy(); X + X.T; X[:, ::2] * 2; X - X.mean(axis=0)
        X / X.sum(axis=1)[:, None]
        X.sum(axis=0); X.sum(axis=1); X.max(axis=0); X.argmax(axis=1); X.std(axis=0); V.sum(axis=1)
        np.linalg.norm(V, axis=1)
    np.cumsum(X, axis=0); np.cumsum(X, axis=1); np.sort(X, axis=1); np.median(X, axis=0); np.roll(X, (1, 1), (0, 1))
    np.pad(X, 2, mode='reflect'); X @ v; v @ X; I[:1000, :1000] @ I[:1000, :1000]; S @ S; x[b]; x[p]; k[i]; X[p[:m] % m]
        x[x > 0.5].sum(); w.__setitem__(b, 0.0); w.__setitem__(p, x)
        W.__setitem__((slice(1, -1),) * 2, X[2:, 2:] + X[:-2, :-2])
        np.linalg.inv(S); np.linalg.det(S); np.linalg.solve(S, S); np.bincount(i, x); i // 7; i % 7; i * j; np.sort(i)
        i.sum()
    z * z; z / z[::-1]; abs(z); np.exp(z); np.log(z); np.sqrt(z); z ** 3; z ** z; np.tanh(z); z.sum(); np.log10(z)
""")
# These give views, or read no values.
FREE = [
    "array_split",
    "asanyarray",
    "asarray",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "broadcast_arrays",
    "broadcast_to",
    "can_cast",
    "common_type",
    "diag_indices_from",
    "diagonal",
    "dsplit",
    "empty",
    "empty_like",
    "expand_dims",
    "flip",
    "fliplr",
    "flipud",
    "from_dlpack",
    "hsplit",
    "imag",
    "iscomplexobj",
    "isrealobj",
    "isscalar",
    "ix_",
    "matrix_transpose",
    "may_share_memory",
    "moveaxis",
    "ndim",
    "permute_dims",
    "real",
    "reshape",
    "result_type",
    "rollaxis",
    "rot90",
    "shape",
    "shares_memory",
    "size",
    "split",
    "squeeze",
    "swapaxes",
    "transpose",
    "unstack",
    "vsplit",
]
CALLS = [*UFUNCS, *FUNCTIONS, *IDIOMS]
