import itertools

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, backend, budget_of, counted, outcome
from support.libraries import assert_agree, library, noise  # noqa: F401

pytestmark = pytest.mark.usefixtures("library")


def label(value):
    return value.__name__[5:] if callable(value) else str(value).replace(" ", "")


def cases(*rows):
    return pytest.mark.parametrize(("shape", "dtype"), rows, ids=label)


SQUARE = cases(((5, 5), "f8"), ((2, 5, 4, 4), "c16"))
OBLONG = cases(((4, 6), "f8"), ((10, 34, 3), "c16"))


def tolerance(dtype):
    return 1e-5 if dtype in ("f4", "c8") else 1e-11


def adjoint(a):
    return a.mT.conj()


def dominant(shape, dtype):
    """It is not symmetric, and either triangle stands for a matrix that is positive definite."""
    return noise(shape, dtype) + 4 * shape[-1] * np.eye(shape[-1], dtype=dtype)


def assert_close(got, wanted, dtype):
    np.testing.assert_allclose(got, np.broadcast_to(wanted, got.shape), 0, 10 * tolerance(dtype) * abs(wanted).max())


def factors(name, host, **options):
    """Our results on the host, with NumPy's types and shapes, and NumPy's results. The argument must stay as it is."""
    ours, wanted = (
        getattr(fnp.linalg, name)(a := fnp.array(host), **options),
        getattr(np.linalg, name)(host, **options),
    )
    assert type(ours) is type(wanted) and np.array_equal(np.asarray(a), host)
    assert [(x.shape, x.dtype, x.flags.c_contiguous) for x in ours] == [(x.shape, x.dtype, True) for x in wanted]
    return [np.asarray(x) for x in ours], wanted


@SQUARE
def test_solve_and_inv(device, shape, dtype):
    def body(xp):
        a, b = xp.array(dominant(shape, dtype)[..., ::-1].copy()), xp.array(noise((*shape[:-1], 2), dtype))
        return xp.linalg.solve(a, b), xp.linalg.inv(a), a, b

    assert_agree(body, tolerance(dtype))


@pytest.mark.parametrize(
    ("a", "b"), [((4, 4), (4,)), ((4, 4), (3, 4, 2)), ((3, 4, 4), (4,)), ((3, 4, 4), (2, 1, 4, 2))]
)
def test_solve_broadcasts(device, a, b):
    assert_agree(lambda xp: xp.linalg.solve(xp.array(dominant(a, "f8")), xp.array(noise(b))))


@SQUARE
def test_determinants(device, shape, dtype):
    assert_agree(lambda xp: xp.linalg.det(xp.array(noise(shape, dtype))), tolerance(dtype))
    assert_agree(lambda xp: xp.linalg.slogdet(xp.array(noise(shape, dtype))), tolerance(dtype))


@SQUARE
@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle(device, shape, dtype, upper):
    assert_agree(lambda xp: xp.linalg.cholesky(xp.array(dominant(shape, dtype)), upper=upper), tolerance(dtype))


@SQUARE
def test_eigh(device, shape, dtype):
    (values, vectors), wanted = factors("eigh", host := noise(shape, dtype))
    assert_close(values, wanted.eigenvalues, dtype)
    assert_close(adjoint(vectors) @ vectors, np.eye(shape[-1]), dtype)
    assert_close(np.tril((vectors * values[..., None, :]) @ adjoint(vectors), -1), np.tril(host, -1), dtype)


@SQUARE
def test_eigvalsh(device, shape, dtype):
    assert_agree(lambda xp: xp.linalg.eigvalsh(xp.array(noise(shape, dtype)), "U"), tolerance(dtype))


@OBLONG
@pytest.mark.parametrize("mode", ["reduced", "complete"])
def test_qr(device, shape, dtype, mode):
    (q, r), wanted = factors("qr", host := noise(shape, dtype), mode=mode)
    assert_close(q @ r, host, dtype)
    assert_close(adjoint(q) @ q, np.eye(q.shape[-1]), dtype)
    assert_close(abs(r), abs(wanted.R), dtype)


@pytest.mark.parametrize("mode", ["r", "raw"])
def test_qr_without_q(device, mode):
    assert_agree(lambda xp: xp.linalg.qr(xp.array(noise((6, 4))), mode))


def assert_svd(host, dtype, full=True):
    (u, values, vh), wanted = factors("svd", host, full_matrices=full)
    k = values.shape[-1]
    assert_close(values, wanted.S, dtype)
    assert_close((u[..., :k] * values[..., None, :]) @ vh[..., :k, :], host, dtype)
    assert_close(adjoint(u) @ u, np.eye(u.shape[-1]), dtype)
    assert_close(vh @ adjoint(vh), np.eye(vh.shape[-2]), dtype)


@OBLONG
@pytest.mark.parametrize("full", [False, True])
def test_svd(device, shape, dtype, full):
    assert_svd(noise(shape, dtype), dtype, full)


@OBLONG
def test_svdvals(device, shape, dtype):
    assert_agree(lambda xp: xp.linalg.svdvals(xp.array(noise(shape, dtype))), tolerance(dtype))


def test_eigh_of_several_medium_matrices(device):
    test_eigh(device, (3, 33, 33), "f8")


SQUARES = [((1, 1), "f8"), ((5, 5), "c8"), ((3, 40, 40), "c16"), ((2, 130, 130), "f8"), ((17_000, 3, 3), "f8")]
OBLONGS = [((5, 1), "f8"), ((1, 5), "c8"), ((10, 3, 5), "f4"), ((90, 40), "c16"), ((2, 50, 40), "f8")]
OBLONGS += [((17_000, 3, 2), "f8")]
CHECKS = [(test_solve_and_inv,), (test_determinants,), (test_cholesky_reads_one_triangle, False), (test_eigh,)]
CHECKS = [*itertools.product([*CHECKS, (test_eigvalsh,)], SQUARES)]
CHECKS += itertools.product([(test_qr, "complete"), (test_svd, False), (test_svdvals,)], OBLONGS)


@pytest.mark.large
@pytest.mark.parametrize(("test", "options", "case"), [(c[0], c[1:], case) for c, case in CHECKS], ids=label)
def test_sizes_at_which_a_library_changes_its_ways(device, test, options, case):
    test(device, *case, *options)


@pytest.mark.parametrize("batch", [(), (10,)], ids=str)
@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
def test_degenerate_matrices_of_any_scale(device, batch, scale):
    host = np.ones((*batch, 4, 4)) * scale
    assert_svd(host, "f8")
    assert_close(factors("eigh", host)[0][0], np.linalg.eigvalsh(host), "f8")


@pytest.mark.parametrize("batch", [(), (10,)], ids=str)
def test_qr_of_zero_columns(device, batch):
    (q, r), _ = factors("qr", host := noise((*batch, 5, 3)) * [0, 1, 0])
    assert_close(q @ r, host, "f8")
    assert_close(adjoint(q) @ q, np.eye(3), "f8")


def test_hermitian_svd(device):
    fl.configure(host_fallback="allow")
    host = (x := noise((4, 4))) + x.T
    u, values, vh = map(np.asarray, fnp.linalg.svd(fnp.array(host), hermitian=True))
    assert_close(values, np.linalg.svdvals(host), "f8")
    assert_close(u * values @ vh, host, "f8")


@pytest.mark.parametrize("shape", [(3, 3), (10, 3, 3)], ids=str)
@pytest.mark.parametrize("name", ["inv", "solve", "cholesky"])
def test_a_failure_is_raised_at_the_call(device, name, shape):
    host = dominant(shape, "f8")
    host.reshape(-1, 3, 3)[-1, 1] = 0
    a = fnp.array(host)
    with pytest.raises(np.linalg.LinAlgError, match=r"Singular|not positive definite") as caught:
        getattr(fnp.linalg, name)(*[a] * (1 + (name == "solve")))
    assert caught.type is fnp.linalg.LinAlgError is np.linalg.LinAlgError
    assert_same(fnp.linalg.slogdet(a), np.linalg.slogdet(host), rtol=1e-12)


def test_under_jit_a_failure_is_raised_at_the_next_read(device, one_graph):
    host = dominant((4, 4), "f8")

    @fl.jit
    def step(a):
        return fnp.linalg.solve(a, a.T) + fnp.linalg.cholesky(a) + fnp.linalg.det(a)

    with counted() as grown:
        for scale in range(1, 7):
            a = host * scale
            assert_same(
                step(fnp.array(a)), np.linalg.solve(a, a.T) + np.linalg.cholesky(a) + np.linalg.det(a), rtol=1e-12
            )
    assert grown["plans"] <= 2
    result = step(fnp.array(-host))
    for _ in range(2):
        with pytest.raises(np.linalg.LinAlgError, match=r"positive definite, at test_linalg\.py"):
            np.asarray(result)


@pytest.mark.parametrize("batch", [(), (10,)], ids=str)
@pytest.mark.parametrize("name", ["svdvals", "eigvalsh", "cholesky", "inv", "det"])
def test_nan(device, name, batch):
    fl.configure(host_fallback="allow")
    host = dominant((*batch, 3, 3), "f8")
    host.reshape(-1, 3, 3)[0] = np.nan
    assert_agree(lambda xp: getattr(xp.linalg, name)(xp.array(host) * 1))


@pytest.mark.parametrize(
    "call", [lambda a: fnp.linalg.svd(a), lambda a: fnp.linalg.lstsq(a, a[1])], ids=["svd", "lstsq"]
)
def test_an_infinity_on_which_lapack_never_returns(device, threshold, call):
    fl.configure(host_fallback="allow")
    with pytest.raises(np.linalg.LinAlgError, match="SVD did not converge"):
        call(fnp.array(np.diag([np.inf, 3, 3])) + 1)


def test_bad_arguments(device):
    def body(xp):
        la, square, oblong = xp.linalg, xp.ones((3, 3)), xp.ones((2, 3))
        calls = [lambda: la.inv(oblong), lambda: la.svd(square[0]), lambda: la.solve(square, oblong)]
        calls += [lambda: la.det(square.astype("f2")), lambda: la.eigh(square, "X"), lambda: la.lstsq(square, oblong)]
        calls += [lambda: la.norm(square, 3), lambda: la.norm(square[0], "fro"), lambda: la.norm(square, axis=(0, 0))]
        return [outcome(call) for call in calls]

    assert_agree(body)


@pytest.mark.parametrize(("a", "b"), [((6, 4), (6,)), ((4, 6), (4, 2)), ((70, 4), (70, 2))], ids=str)
def test_lstsq(device, a, b):
    assert_agree(lambda xp: xp.linalg.lstsq(xp.array(noise(a)), xp.array(noise(b, seed=1))))


COMPOSED = {
    "rank_deficient": lambda la, a: (la.pinv(b := a[:, :2] @ a[:2], 1e-9), la.matrix_rank(b), la.lstsq(b, a[0])[:3]),
    "hermitian": lambda la, a: (la.pinv(a, hermitian=True), la.matrix_rank(a, 16.0, hermitian=True)),
    "matrix_power": lambda la, a: [la.matrix_power(a, n) for n in (0, 1, 5, -2)],
    "cond": lambda la, a: [la.cond(a), la.cond(a, 1)],
    "multi_dot": lambda la, a: [la.multi_dot([a[0], a, a[:, :2], a[:2]]), la.multi_dot([a[0], a, a[1]])],
    "tensors": lambda la, a: [la.tensorsolve(a.reshape(4, 2, 2), a[0]), la.tensorinv(a.reshape(2, 2, 4))],
    "vector_norms": lambda la, a: [la.norm(a), la.norm(a, 3, 0), la.vector_norm(a, ord=-np.inf, keepdims=True)],
    "matrix_norms": lambda la, a: [la.norm(a, 1), la.norm(a, "nuc", keepdims=True), la.matrix_norm(a, ord=np.inf)],
    "array_api": lambda la, a: [
        la.trace(a),
        la.diagonal(a),
        la.outer(a[0], a[1]),
        la.matmul(a, la.matrix_transpose(a)),
    ],
}


@pytest.mark.parametrize("name", COMPOSED)
def test_composed(device, name):
    assert_agree(lambda xp: COMPOSED[name](xp.linalg, xp.array(dominant((4, 4), "f8"))))


def test_a_norm_fuses_with_its_argument(device):
    x, y = fnp.array(noise((50, 40))), fnp.array(noise((40,)))
    assert len(fl.explain(fnp.linalg.norm(x - y, axis=1)).kernels) == 1


def test_eig_is_a_fallback_only_on_a_gpu(device):
    with fl.settings(host_fallback="allow"), counted() as grown:
        assert_agree(lambda xp: xp.linalg.eig(xp.array(noise((4, 4)))))
    assert grown["host_fallbacks"] == (not backend().host_memory)


def test_a_loop_is_not_captured_in_a_graph(device):
    a, b = (fnp.array(noise((5, 5), seed=seed)) for seed in (0, 1))
    for _ in range(6):
        wanted = np.linalg.det(np.asarray(a) + 1) * np.linalg.det(np.asarray(b) + 1)
        assert_same(fnp.linalg.det(a + 1) * fnp.linalg.det(b + 1), wanted, rtol=1e-11)


def test_the_host_takes_what_a_device_cannot_hold(device):
    host = dominant((200, 200), "f8")
    with budget_of(host.nbytes * 3 // 2), fl.settings(host_fallback="allow"), counted() as grown:
        assert_same(fnp.linalg.inv(fnp.array(host)), np.linalg.inv(host), rtol=1e-11)
    assert grown["host_fallbacks"] == (not backend().host_memory)
