"""Every result has NumPy's memory layout, which decides whether a write through `ravel` or `reshape` lands.

A case is an expression in `a` and `b`, which have one shape and each its own layout, and in what `operands` adds.
"""

import itertools

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, quiet

SHAPE = (4, 5, 5)


def stored_as(*order):
    return lambda xp, host: xp.array(np.ascontiguousarray(host.transpose(order))).transpose(np.argsort(order).tolist())


LAYOUTS = {
    "C": stored_as(0, 1, 2),
    "Fortran": stored_as(2, 1, 0),
    "swapped": stored_as(1, 0, 2),
    "rotated": stored_as(2, 0, 1),
    "reversed": lambda xp, host: stored_as(1, 2, 0)(xp, host)[::-1, :, ::-1],
    "sliced": lambda xp, host: stored_as(2, 1, 0)(xp, host.repeat(2, 1))[:, ::2],
    "broadcast": lambda xp, host: xp.broadcast_to(xp.array(host[0]), host.shape),
    "broadcast Fortran": lambda xp, host: xp.broadcast_to(stored_as(2, 1, 0)(xp, host[:, :1]), host.shape),
}
PAIRS = [(name, name) for name in LAYOUTS]
MIXED = [("C", "Fortran"), ("Fortran", "C"), ("swapped", "rotated"), ("Fortran", "broadcast"), ("reversed", "sliced")]


def each(template, *words):
    return [template.format(*chosen) for chosen in itertools.product(*map(str.split, words))]


ELEMENTWISE = [
    *("-a", "a + b", "a * 2", "a ** 2", "a ** 3.5", "a > b", "a + b[0]", "a[:, :1] + b[:1]", "a[0] + b[:, :1]"),
    *("a[..., None] * b[0, 0]", "a[:, None] - b", "xp.divmod(a, b)", "xp.add.outer(a[0], b[1])", "(a * 1j) ** 5"),
    *("xp.add(a, b, dtype='f4')", "xp.where(a > 0, b, 0)", "xp.where(a[0] > 0, a, b)", "xp.isclose(a, b)"),
    *("xp.clip(a, 0, 1)", "xp.clip(a, b, 9)", "xp.clip(a[0], a[1].T, b)", "xp.round(a, 1)", "xp.polyval([1, 2], a)"),
    *("xp.select([a > 0, b > 0], [a, b])", "xp.choose(i % 2, [a, b])", "xp.piecewise(a, [b > 0], [1, abs])"),
    *each("xp.{}(a)", "modf frexp sinc fix angle isreal iscomplex isposinf nan_to_num round real imag real_if_close"),
    *each("xp.{}(a * 1j)", "real imag angle isreal iscomplex nan_to_num conj real_if_close"),
]
COPIES = [
    *each("xp.{}(a)", "array copy asarray ascontiguousarray asfortranarray zeros_like ones_like ravel"),
    *each("a.{}('{}')", "copy ravel flatten", "C F A K"),
    *("a.astype('f4')", "xp.full_like(a, 2)", "xp.zeros_like(a, shape=(2, 3, 4))", "xp.array([a, b])"),
    *("a.reshape(20, 5)", "a.reshape(4, 25, order='F')", "xp.resize(a, (3, 50))", "xp.meshgrid(v, v)"),
    *("xp.linspace(a[0], b[0], 4)", "xp.linspace(a[0], b[0], 4, axis=1)", "xp.logspace(a[0], b[0], 4)"),
]
REDUCTIONS = [
    *each("xp.{}(a, {})", "sum max any argmax mean std ptp count_nonzero median nansum nanmax nanargmin", "0 1"),
    *each("xp.{}(a, 2)", "prod argmin var nanmean nanvar nanmedian average"),
    *each("xp.{}(a, 1, keepdims=True)", "sum argmax var median"),
    *each("xp.{}(a, 1, where=b < 9)", "sum mean var"),
    *each("xp.{}(a, {}, {})", "percentile nanpercentile", "30 [30,60]", "0 1 2 (0,2)"),
    *("xp.quantile(a, [0.3, 0.6], 1, method='lower')", "xp.quantile(a, [[0.3, 0.6]] * 2, 1, keepdims=True)"),
    *("xp.quantile(a, 0.3, 1, method='nearest')", "a.sum(())", "a[:, :1].sum(1)", "a[:, :1].argmax(1)"),
    *("a.max(1, initial=0)", "xp.average(a, 1, abs(b) + 1, returned=True)", "xp.average(a, 1, returned=True)"),
    *("xp.trace(a[..., None] * v)", "xp.trapezoid(a, axis=1)", "xp.trapezoid(a, b)", "xp.cov(a[0])"),
    *("xp.corrcoef(a[:, 0], b[:, 1])", "xp.cov(a[0], rowvar=False, aweights=v + 1)"),
]
SCANS_AND_SORTS = [
    *each("xp.{}(a, axis={})", "cumsum nancumsum sort argsort diff gradient unwrap", "0 2"),
    *each("xp.{}(a, 2, 1)", "partition argpartition"),
    *("xp.cumulative_sum(a, axis=1, include_initial=True)", "xp.maximum.accumulate(a, 1)", "xp.lexsort([a, b], 1)"),
    *("xp.add.reduceat(a, [0, 2], 1)", "xp.sort_complex(a)", "xp.sort(i.astype('i2'), 1)", "xp.searchsorted(v, a)"),
    *("xp.digitize(a, v)", "xp.digitize(a, v[::-1])", "xp.interp(a, v, v)", "xp.isin(i, [1, 2])"),
    *("xp.isin(a, b)", "xp.diff(a, axis=1, prepend=0)", "xp.gradient(a, v * v, axis=1)", "xp.gradient(i)"),
    *each("xp.unique(i, True, True, True, {})", "None 0 1 2"),
    *("xp.histogram(a)", "xp.histogram(a, v)", "xp.histogram2d(v, v)", "xp.histogramdd(a[0, :, :2], density=True)"),
    *each("xp.{}(v, v[:3], 'full')", "convolve correlate"),
]
INDEXING = [
    *each("a[{}]", "k :,k ...,k k,:,k k,k :,k,k 1,:,k k,None :,None,k i :,i[0] i,i,i i,1,i i[0],:,i[1] i,i,:1"),
    *each("a[{}]", "b>0 b[...,0]>0 :,b[0]>0 ...,v>1 v[:4]>1 v[:4]>1,:,:2 k[1,...] :,k[1,...] True :,[0,1]"),
    *("v[i]", "v[i.astype('i4')]", "a[0][i[0], k[:1]]", "a[v[:4] > 1] * 2", "a[v[:4] > 1].sum(1)", "a.flat[i]"),
    *each("xp.take(a, {}, {})", "k i[0] 1", "0 1 None"),
    *each("xp.{}(a > 0)", "nonzero where argwhere flatnonzero"),
    *each("xp.compress(v[:4] > 1, a, {})", "0 1 2"),
    *each("xp.delete(a, {}, {})", "1 [1] slice(1,3) slice(0,4,2) [0,2]", "0 1"),
    *each("xp.insert(a, {}, 7, {})", "1 [0,2]", "0 1"),
    *("xp.take_along_axis(a, i, 1)", "xp.extract(b > 0, a)", "xp.unravel_index(i, (2, 2))", "xp.nonzero(v)"),
    *("xp.unravel_index(k, (2, 2), 'F')", "xp.ravel_multi_index((i, i), (4, 4))", "xp.ix_(k, k)"),
]
JOINS = [
    *each("xp.{}([a, b], {})", "concatenate stack", "0 1 -1"),
    *each("xp.{}([a[0], b[0]])", "hstack vstack dstack column_stack block"),
    *each("xp.pad(a, 1, '{}')", "constant edge wrap reflect"),
    *each("xp.roll(a, {})", "1 1,1 0,1 (1,2),(0,2)"),
    *each("xp.tile(a, {})", "1 2 (2,1,1) (1,1,1,1)"),
    *each("xp.repeat(a, {})", "2 1,1 2,0 [1,2,0,1,1],1"),
    *("xp.concatenate([a, b] * 4, 1)", "xp.concatenate([a[:1], b[:1]])", "xp.append(a, b, 1)", "xp.r_[a, b]"),
    *("xp.c_[a[0], v]", "xp.block([[a, b], [b, a]])", "xp.block(a)", "xp.pad(a, 1, constant_values=(1, 2))"),
    *each("xp.{}({})", "tril triu", "a a[0] v"),
    *("xp.diag(a[0])", "xp.diag(v, 1)", "xp.diagflat(a[0])", "xp.vander(v)", "xp.vander(v, 3, True)"),
    *("xp.triu_indices(9)", "xp.tril_indices_from(a[0])", "xp.indices((9, 9))", "xp.mgrid[:9, :9]", "xp.unstack(a)"),
]
PRODUCTS = [
    *each("xp.{}({})", "matmul dot inner", "a,b a,b[0] a[0],b[0] a,v v,a i,i[0] a[...,None]*v,b[0]"),
    *("a[..., None, :] @ b[..., None]", "xp.dot(a, 2)", "xp.inner(a, 2)", "xp.tensordot(a, b, (1, 2))"),
    *("xp.outer(a[0], v)", "xp.kron(a[0], b[0])", "xp.kron(a, v)", "xp.kron(a, b)", "xp.kron(a, 2)"),
    *("xp.vecdot(a, b)", "xp.vecdot(a, b, axis=1, keepdims=True)", "xp.matvec(a[0], b)", "xp.vecmat(b, a[:, None])"),
    *("xp.cross(a[..., :3], b[..., :3])", "xp.cross(a[:3], b[:3], axis=0)"),
    *each("xp.einsum('{}', a)", "ijk->kji ijk->ik ijk->ki ijj->ij"),
    *each("xp.einsum('{}', a, b, optimize={})", "ijk,ikl->ijl ijk,ijk->ij ijk,ljk ijk,ijk->kij ijk,ilm", "False True"),
    "xp.einsum('ijk,kl,lm->mij', a, b[0], b[1], optimize=['einsum_path', (1, 2), (0, 1)])",
    *each("xp.einsum('ijk,kl,lm->mij', a, b[0], b[1], {})", "optimize=False optimize=True order='F' order='C'"),
]
LIBRARIES = [
    *each("xp.fft.{}(a, axis={})", "fft rfft irfft hfft ihfft", "0 2"),
    *each("xp.fft.{}(a)", "fft2 rfftn irfftn ifftn fftshift"),
    *("xp.fft.fft(a, 8, 1)", "xp.fft.fft(a, 1, 1)"),
    *each("xp.linalg.{}({})", "inv det slogdet cholesky qr eigh eigvalsh svd svdvals pinv", "s s[0,0]"),
    *each("xp.linalg.{}(s)", "eig eigvals cond matrix_rank matrix_norm"),
    *each("xp.linalg.matrix_power(s, {})", "0 1 2 3 -1"),
    *each("xp.linalg.qr(s, '{}')", "r raw complete"),
    *each("xp.linalg.{}(a, axis=1)", "norm vector_norm"),
    *("xp.linalg.solve(s, b[0])", "xp.linalg.solve(s, v)", "xp.linalg.lstsq(s[0, 0, :, :3], b[0])"),
    *("xp.linalg.svd(s, hermitian=True)", "xp.linalg.svd(s, False, False, True)", "xp.linalg.norm(s, 2, (2, 3))"),
    *(
        "xp.linalg.norm(s, 1, (0, 2))",
        "xp.linalg.vector_norm(s, axis=(0, 2))",
        "xp.linalg.multi_dot([a[0], b[0], a[1]])",
    ),
]
CASES = [*ELEMENTWISE, *COPIES, *REDUCTIONS, *SCANS_AND_SORTS, *INDEXING, *JOINS, *PRODUCTS, *LIBRARIES]


def operands(xp, first, second):
    """`i` has indices, `s` is a batch of positive definite matrices, and `k` and `v` are vectors."""
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, *SHAPE))
    roots = rng.standard_normal((2, 3, 5, 5))
    order = (0, 1, 2, 3) if first == "C" else (1, 0, 2, 3) if first == "swapped" else (3, 2, 1, 0)
    return {
        "xp": xp,
        "a": LAYOUTS[first](xp, a),
        "b": LAYOUTS[second](xp, b),
        "i": LAYOUTS[second](xp, rng.integers(0, 4, SHAPE)),
        "s": stored_as(*order)(xp, roots @ roots.mT + np.eye(5)),
        "k": xp.array([2, 0, 1]),
        "v": xp.array(np.arange(5.0)),
    }


def layout(xp, result, given):
    """The order of the strides, the flags, and which of the operands the result is a view of."""
    if isinstance(result, tuple | list):
        return [layout(xp, part, given) for part in result]
    if np.ndim(result) == 0 or result.size == 0:
        return None
    long_axes = [axis for axis, extent in enumerate(result.shape) if extent > 1]
    order = sorted(long_axes, key=lambda axis: -abs(result.strides[axis]))
    views = [name for name in "abiskv" if name in given and xp.shares_memory(result, given[name])]
    return result.shape, order, result.flags.c_contiguous, result.flags.f_contiguous, views


def differences(case, pairs):
    code, found = compile(case, "<case>", "eval"), {}
    for pair in pairs:
        ours, real = operands(fnp, *pair), operands(np, *pair)
        with quiet():
            got, wanted = layout(fnp, eval(code, ours), ours), layout(np, eval(code, real), real)
        if got != wanted:
            found[pair] = got, wanted
    return found


# With a threshold of 1, NumPy takes the calls that it takes at medium sizes under default settings.
@pytest.mark.parametrize("threshold", [0, 1, None], ids=["compiled", "medium", "default"])
@pytest.mark.parametrize("case", CASES)
def test_result_has_numpys_layout(case, threshold):
    fl.configure(device="cpu", min_gpu_elements=threshold)
    names = compile(case, "<case>", "eval").co_names
    assert not differences(case, PAIRS + MIXED if {"b", "i"} & set(names) else PAIRS)


def random_view(xp, rng, shape, dtype=float):
    """Permuted, and on some axes reversed, sliced or broadcast."""
    order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 1, -1, 2], len(shape)).tolist()
    own = [1 if rng.random() < 0.15 else extent for extent in shape]
    whole = xp.zeros([own[axis] * abs(steps[axis]) for axis in order], dtype).transpose(np.argsort(order).tolist())
    return xp.broadcast_to(whole[tuple(slice(None, None, step) for step in steps)], shape)


@pytest.mark.parametrize(
    "case",
    [
        *("a + b", "xp.where(i, a, b[0])", "a.sum(axis)", "a.argmin(axis)", "a.cumsum(axis)", "xp.sort(a, axis)"),
        *("xp.concatenate([a, b], axis)", "xp.stack([a, b], axis)", "xp.roll(a, 1, axis)", "xp.pad(a, 1)"),
        *("a[:, i[0, 0]]", "a[i[0], :, i[0]]", "a[i, i, i, i]", "a @ b.mT", "xp.vecdot(a, b, axis=axis)"),
        *("xp.einsum('abcd,abed->ecba', a, b)", "xp.einsum('abcd,abed,afed->fca', a, b, b, optimize=True)"),
        *("xp.median(a, axis)", "xp.fft.fft(a, axis=axis)", "xp.gradient(a[..., None] * [1, 2], axis=-1)"),
    ],
)
def test_random_layouts_with_axes_of_extent_one(case):
    def computed(xp, seed):
        rng = np.random.default_rng(seed)
        shape, axis = rng.integers(1, 5, 4).tolist(), int(rng.integers(4))
        given = {name: random_view(xp, rng, shape, int if name == "i" else float) for name in "abi"}
        return layout(xp, eval(case, {"xp": xp, "axis": axis, **given}), given)

    fl.configure(device="cpu", min_gpu_elements=0)
    assert not [seed for seed in range(100) if computed(fnp, seed) != computed(np, seed)]


@pytest.mark.parametrize(
    "case",
    [
        "xp.block([[a, b], [b, a]])",
        "xp.block([[a, b[::-1]], [b, a]])",
        "xp.nanmedian(a.reshape(2, 2, -1, order='F'), 2)",
    ],
)
def test_layout_changes_with_size_where_numpys_does(case):
    def computed(xp):
        return layout(xp, eval(case, {"xp": xp, "a": xp.zeros((300, 300)).T, "b": xp.ones((300, 300)).T}), {})

    fl.configure(device="cpu", min_gpu_elements=0)
    assert computed(fnp) == computed(np)


@pytest.mark.parametrize(
    "case",
    [
        *("a[0] + b[:, :1]", "xp.concatenate([a, b], 1)", "xp.concatenate([a, b] * 4, 1)", "xp.stack([a, b], 1)"),
        *("xp.pad(a, 1)", "xp.pad(a, 1, 'reflect')", "xp.roll(a, 1, 1)", "a[:, i[0]]", "a[i, i, i]", "a.argmax(1)"),
        *("xp.take(a, k, 1)", "xp.nonzero(a > 0)", "xp.argwhere(a > 0)", "xp.unravel_index(i, (2, 2))"),
        *("xp.gradient(a, axis=1)", "xp.percentile(a, [30, 60], 1)", "xp.einsum('ijk,kl,lm->mij', a, b[0], b[1])"),
    ],
)
def test_values_are_right_in_another_layout(device, case):
    for pair in [("Fortran", "Fortran"), ("reversed", "rotated")]:
        assert_same(eval(case, operands(fnp, *pair)), eval(case, operands(np, *pair)), rtol=1e-12)
