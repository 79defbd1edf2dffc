"""Gradients of `numpy.linalg` and `numpy.fft`."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import counted
from support.gradients import against_differences, against_jax, assert_close, jax  # noqa: F401
from support.libraries import library, noise  # noqa: F401


def dominant(shape, dtype="f8"):
    """It is not symmetric, and either triangle stands for a matrix that is positive definite."""
    return noise(shape, dtype) / shape[-1] ** 0.5 + 3 * np.eye(shape[-1])


def with_values(values, rows=None):
    """A matrix with these singular values, which is symmetric unless it has another count of rows."""
    n = len(values)
    left, right = (np.linalg.qr(noise((side, n)))[0] for side in (rows or n, n))
    return left * values @ right.T


def from_triangle(xp, a, lower=True):
    """JAX's rules hold only for changes that keep a matrix Hermitian."""
    half = xp.tril(a, -1) if lower else xp.triu(a, 1)
    return half + half.mT.conj() + (a * np.eye(a.shape[-1])).real


def eigenpairs(xp, a, **options):
    """Nothing here depends on a vector's sign or phase."""
    values, vectors = xp.linalg.eigh(a, **options)
    return values, (vectors * xp.sin(values)[..., None, :]) @ vectors.mT.conj()


def triplets(xp, a, **options):
    (u, values, vh), k = xp.linalg.svd(a, **options), min(a.shape[-2:])
    return values, (u[..., :k] * xp.sin(values)[..., None, :]) @ vh[..., :k, :], abs(vh[..., 0, :]) ** 2


def case(body, *arrays, theirs=None):
    return body, arrays, theirs


def of(name, *args, **options):
    return lambda xp, *arrays: getattr(xp.linalg, name)(*arrays, *args, **options)


def on_triangle(body, array, lower=True):
    return case(body, array, theirs=lambda xp, a: body(xp, from_triangle(xp, a, lower)))


CASES = {
    "solve": case(of("solve"), dominant((2, 3, 3)), noise((3,))),
    "solve, broadcast": case(of("solve"), dominant((2, 1, 3, 3), "c16"), noise((2, 3, 2))),
    "inv": case(of("inv"), dominant((3, 3), "c16")),
    "det": case(of("det"), noise((2, 5, 5), "c16")),
    "det of 4 rows": case(of("det"), noise((4, 4))),
    "slogdet": case(of("slogdet"), noise((2, 3, 3), "c16")),
    "cholesky": on_triangle(of("cholesky"), dominant((2, 3, 3))),
    "cholesky, upper": on_triangle(of("cholesky", upper=True), dominant((3, 3), "c16"), lower=False),
    "eigh": on_triangle(eigenpairs, noise((2, 3, 3), "c16")),
    "eigvalsh, upper": on_triangle(of("eigvalsh", "U"), noise((3, 3)), lower=False),
    "qr, tall": case(of("qr"), noise((2, 4, 3))),
    "qr, wide": case(of("qr", "complete"), noise((2, 3), "c16")),
    "qr, r": case(of("qr", "r"), noise((4, 3))),
    "svd, tall": case(lambda xp, a: triplets(xp, a, full_matrices=False), noise((2, 4, 3), "c16")),
    "svd, wide": case(lambda xp, a: triplets(xp, a, full_matrices=False), noise((2, 3))),
    "norms": case(lambda xp, a: xp.linalg.norm(a, "nuc") * xp.linalg.norm(a, 2) + xp.linalg.cond(a), noise((3, 3))),
    "pinv": case(of("pinv"), noise((2, 3), "c16")),
    "lstsq": case(lambda xp, a, b: xp.linalg.lstsq(a, b)[:2], noise((4, 2)), noise((4,), seed=1)),
}


def transforms(*calls):
    return lambda xp, x: tuple(getattr(xp.fft, name)(x, **options) for name, options in calls)


LENGTHS = [{}, {"n": 7, "norm": "ortho"}, {"n": 2, "axis": 0, "norm": "forward"}]
SHAPES = [{}, {"s": (5, 2), "axes": (1, 0), "norm": "ortho"}, {"s": (2, 5), "axes": (0, 1), "norm": "forward"}]
for names, dtype, options in [
    (("fft", "ifft"), "c16", LENGTHS),
    (("irfft", "hfft"), "c16", LENGTHS),
    (("rfft", "ihfft", "fft"), "f8", LENGTHS),
    (("fftn", "ifft2", "irfftn"), "c16", SHAPES),
    (("rfft2",), "f8", SHAPES),
]:
    CASES[", ".join(names)] = case(
        transforms(*[(name, own) for name in names for own in options]), noise((3, 4), dtype)
    )


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_against_differences(device, name):
    body, arrays, _ = CASES[name]
    against_differences(body, *arrays)


@pytest.mark.large
@pytest.mark.parametrize("name", CASES)
def test_against_jax(device, jax, name):  # noqa: F811
    body, arrays, theirs = CASES[name]
    against_jax(jax, body, *arrays, theirs=theirs)


RANK_2 = with_values([3.0, 2, 0, 0, 0])
AT_THE_EDGE = {
    "det, one row short": (of("det"), np.diag([1.0, 2, 3, 4, 0])),
    "det, two rows short": (lambda xp, a: xp.linalg.det(a) + a.sum(), with_values([1.0, 1, 2, 0, 0])),
    "det, small and singular": (of("det"), np.arange(9.0).reshape(3, 3)),
    "det of one row": (of("det"), np.zeros((2, 1, 1))),
    "pinv of the identity": (of("pinv"), np.eye(3)),
}
FIRST_ORDER = {
    "a simple eigenvalue beside repeated ones": (lambda xp, a: xp.linalg.eigh(a)[1][:, -1] ** 2, RANK_2),
    "a symmetric function of repeated ones": (lambda xp, a: xp.exp(xp.linalg.eigh(a)[0]).sum(), np.eye(3)),
    "a null vector": (lambda xp, a: xp.linalg.svd(a)[2][-1] ** 2, with_values([3.0, 2, 0], rows=4)),
    "the leading vectors of full matrices": (triplets, noise((2, 3))),
    "the leading columns of a complete q": (lambda xp, a: xp.linalg.qr(a, "complete")[0][:, :2], noise((3, 2))),
    "pinv that cuts values off": (of("pinv", 0.3), with_values([3.0, 2, 0.5], rows=4)),
    "pinv of a lower rank": (lambda xp, a: xp.linalg.pinv(a @ a.T, hermitian=True, rtol=None), noise((3, 2))),
    "hermitian svd": (lambda xp, a: triplets(xp, a, hermitian=True), noise((3, 3))),
    "an axis twice": (transforms(("ifftn", {"axes": (1, 1), "s": (3, 5)})), noise((2, 4), "c16")),
    "stacks of small matrices": (
        lambda xp, a: (xp.linalg.inv(a), xp.linalg.solve(a, a[0, 0]), xp.linalg.det(a), xp.linalg.slogdet(a)[1]),
        dominant((16, 2, 2)),
    ),
}


@pytest.mark.large
@pytest.mark.parametrize("name", AT_THE_EDGE | FIRST_ORDER)
def test_special_cases(device, name):
    against_differences(*(AT_THE_EDGE | FIRST_ORDER)[name], second=name in AT_THE_EDGE)


@pytest.mark.large
def test_tied_values_share_their_gradient_and_a_zero_has_none(device):
    turn = np.linalg.qr(noise((3, 3)))[0]
    assert_close([fl.grad(lambda a: fnp.linalg.norm(a, 2))(turn)], [turn / 3], 1e-12)
    assert_close([fl.grad(lambda a: fnp.linalg.norm(a, "nuc"))(RANK_2)], [with_values([1.0, 1, 0, 0, 0])], 1e-12)


@pytest.mark.large
def test_the_cofactors_of_rows_and_columns_of_very_different_sizes(device):
    a, scales = dominant((5, 5)), 10.0 ** np.arange(-16, 17, 8)
    got = fl.grad(fnp.linalg.det)(a * scales * scales[:, None]) * scales * scales[:, None]
    assert_close([got], [np.linalg.det(a) * np.linalg.inv(a).T], 1e-12)


@pytest.mark.large
def test_a_singular_matrix_that_the_result_leaves_out(device):
    stack = np.stack([np.zeros((2, 2)), 2 * np.eye(2)])
    assert_close([fl.grad(lambda a: fnp.linalg.slogdet(a)[1][1])(stack)], [stack / 4], 1e-15)


REFUSED = {
    "eigh at test_grad_linalg.* repeated": (lambda a: eigenpairs(fnp, a)[1][0, 1], with_values([1.0, 1, 2])),
    "eigh at .* phases": (lambda a: fnp.linalg.eigh(a)[1][1, 0].real, noise((3, 3), "c16")),
    "eigh at .* repeated": (lambda a: fl.grad(lambda a: (fnp.linalg.eigvalsh(a) ** 2).sum())(a)[1, 0], np.eye(2)),
    "svd at .* repeated or 0": (lambda a: triplets(fnp, a)[1][0, 1], np.eye(3)),
    "svd at .* or 0": (lambda a: fnp.linalg.svd(a)[0][0, 2], with_values([3.0, 2, 0], rows=4)),
    "svd at .* second order": (
        lambda a: fl.grad(lambda a: (fnp.linalg.svdvals(a) ** 2).sum())(a)[1, 1],
        np.diag([1.0, 0]),
    ),
    "svd at .* phases": (lambda a: fnp.linalg.svd(a)[0][1, 0].real, noise((3, 3), "c16")),
    "svd at .* full_matrices=False": (lambda a: fnp.linalg.svd(a)[2][2, 0], noise((2, 3))),
    "qr at .* mode='reduced'": (lambda a: fnp.linalg.qr(a, "complete")[0][0, 2], noise((3, 2))),
    "qr at .* dependent": (lambda a: fnp.linalg.qr(a)[1].sum(), with_values([3.0, 2, 0], rows=4)),
    "qr at .* has no gradient": (lambda a: fnp.linalg.qr(a, "raw")[1].sum(), noise((3, 2))),
    "slogdet at .* singular": (lambda a: fnp.linalg.slogdet(a)[1], np.ones((2, 2))),
    "eigvals at .* has no gradient": (lambda a: abs(fnp.linalg.eigvals(a)).sum(), noise((2, 2))),
}


@pytest.mark.large
@pytest.mark.parametrize("words", REFUSED)
def test_where_there_is_no_derivative_it_is_refused(device, words):
    function, a = REFUSED[words]
    with pytest.raises(fl.GradientError, match=words):
        fl.grad(function)(a)


def mixture(xp, a):
    spectrum = xp.fft.irfft2(xp.fft.rfft2(xp.linalg.solve(xp.linalg.cholesky(a @ a.T), a)) ** 2, a.shape)
    matrices = spectrum + eigenpairs(xp, a)[1] + xp.linalg.qr(a)[0] ** 2
    return (matrices * a).sum() + xp.linalg.svdvals(a)[0] + xp.linalg.det(a / 3)


@pytest.mark.large
@pytest.mark.parametrize(("side", "dtype", "tolerance"), [(5, "f4", 1e-4), (260, "f8", 1e-6)])
def test_the_same_at_any_size_and_under_jit(device, traces, side, dtype, tolerance):
    fl.configure(min_gpu_elements=None)
    a, way = dominant((side, side)), noise((side, side), seed=1) * 1e-7
    quick, slope = fl.jit(fl.grad(lambda a: mixture(fnp, a))), mixture(np, a + way) - mixture(np, a - way)
    for _ in range(2):
        with counted() as grown:
            got = np.asarray(quick(fnp.array(a, dtype)))
        np.testing.assert_allclose(2 * (got * way).sum(), slope, tolerance)
    assert got.dtype == dtype and len(traces) == 1 and not grown["plans"]


@pytest.mark.large
def test_a_replay_refuses_too(device, traces):
    quick = fl.jit(fl.grad(lambda a: fnp.linalg.eigh(a)[1][0, 0]))
    for _ in range(2):
        np.asarray(quick(fnp.array(noise((2, 2)))))
    with pytest.raises(fl.GradientError, match="repeated"):
        np.asarray(quick(fnp.eye(2)))
    assert len(traces) == 1


def test_through_a_gpus_library(library):  # noqa: F811
    def body(xp, a):
        return xp.fft.irfft(xp.linalg.solve(xp.linalg.cholesky(a), a[0])), abs(xp.linalg.eigh(a)[1])

    against_differences(body, dominant((2, 2)), second=False)
