import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import DTYPES, assert_same, matches_numpy, outcome, sample

SHAPES = [
    ((7,), (7,)), ((5, 7), (7,)), ((7,), (7, 3)), ((5, 7), (7, 3)), ((1, 7), (7, 1)),
    ((5, 1), (1, 3)), ((2, 5, 7), (7, 3)),
    ((5, 7), (2, 7, 3)), ((2, 1, 5, 7), (3, 7, 4)), ((7,), (2, 7, 3)), ((2, 5, 7), (7,)),
    ((3, 0), (0, 2)), ((0, 7), (7, 2)),
    ((0,), (0,)), ((5, 7), (6, 3)), ((), (3,)), ((2, 5, 7), (3, 7, 4)),
]  # fmt: skip


def plus_zero(result):
    """BLAS libraries differ on the sign of a sum of zeros."""
    return result + result.dtype.type(0)


@matches_numpy(dtypes=["int32", "float32"])
def test_shapes(xp, dtype):
    pairs = [(xp.array(sample(a, dtype)), xp.array(sample(b, dtype, seed=1))) for a, b in SHAPES]
    return [[outcome(lambda: plus_zero(f(a, b))) for f in (xp.matmul, xp.dot)] for a, b in pairs]


@matches_numpy(dtypes=["int32", "float32"])
def test_a_batch_of_products_with_a_vector_is_in_c_order(xp, dtype):
    result = xp.array(sample((60, 50, 4), dtype)).transpose(1, 0, 2) @ xp.array(sample(4, dtype, seed=1))
    result.reshape(-1)[1] = 777
    return plus_zero(result)


@matches_numpy(dtypes=["float32", "float64"])
def test_a_batch_of_single_rows(xp, dtype):
    rows, weight = xp.array(sample((30, 2, 70), dtype)), xp.array(sample((70, 90), dtype, seed=1))
    return [plus_zero(x @ weight) for x in (rows[:, :1], rows.reshape(60, 1, 70), rows[::-1, None, 1])]


@matches_numpy(dtypes=DTYPES)
def test_dtypes(xp, dtype):
    a, b = xp.array(sample((70, 65), dtype)), xp.array(sample((65, 9), dtype, seed=1))
    return [
        plus_zero(x)
        for x in (a @ b, a[0] @ a[1], a[1:, 1:] @ b[1:], a @ b.astype("f8" if dtype.kind != "c" else "c16"))
    ]


@matches_numpy()
def test_layouts(xp):
    a = xp.array(sample((3, 80, 80))) + 1
    views = [a[0], a[1].T, a[0, 1:41, 3:43], a[0, ::2, ::2], a[2, ::-1], a.transpose(1, 0, 2)[:3, :, :3], a[::-1].mT]
    views += [xp.broadcast_to(a[0, 0], (80, 80)), a[:, :1, :1]]
    products = [(v @ v, v.mT @ v, v @ v[(0,) * (v.ndim - 2)][:, 0]) for v in views]
    b = a[0].copy()
    b @= a[1]
    return [[plus_zero(x) for x in group] for group in products], plus_zero(b), xp.outer(a[0, 0], a[1, :2])


@pytest.mark.parametrize(
    ("shape", "turned", "skip"),
    [((20, 256, 12), (), 0), ((12, 132, 20), (0, 1), 0), ((17, 131, 3), (), 1), ((5, 128, 19), (0, 1), 1)],
    ids=str,
)
def test_a_small_product_with_a_long_inner_axis_is_one_launch(device, shape, turned, skip):
    def layer(xp, bias, *given):
        a, b = (x.mT[..., skip:, skip:] if n in turned else x[..., skip:, skip:] for n, x in enumerate(given))
        return xp.maximum(a[0] @ b[0] + bias, 0), a @ b

    rows, inner, columns = (extent + skip for extent in shape)
    hosts = [sample((2, rows, inner)), sample((2, inner, columns), seed=1)]
    hosts = [sample(shape[2]), *(x.mT.copy() if n in turned else x for n, x in enumerate(hosts))]
    got = layer(fnp, *map(fnp.array, hosts))
    if device in ("emulated", "cuda"):
        for result in got:
            (kernel,) = [kernel for kernel in fl.explain(result).kernels if kernel.template == "matmul"]
            assert kernel.source.count("__global__") == 1
    assert_same([plus_zero(x) for x in got], [plus_zero(x) for x in layer(np, *hosts)])


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_many_long_products_with_a_vector_keep_their_digits(device, turned):
    inner = 1 << 21
    matrix, vector = fnp.full((inner, 2) if turned else (2, inner), 0.1, "f4"), fnp.ones((inner, 1), "f4")
    got = fnp.broadcast_to(matrix.T if turned else matrix, (64, 2, inner)) @ fnp.broadcast_to(vector, (64, inner, 1))
    np.testing.assert_allclose(got, np.full((64, 2, 1), 0.1 * inner), rtol=5e-4)


def test_float32_is_not_computed_in_tf32(device):
    a, b = np.random.default_rng(0).random((2, 512, 512), np.float32)
    np.testing.assert_allclose(fnp.array(a) @ fnp.array(b), a.astype("f8") @ b, rtol=3e-6)


@pytest.mark.parametrize("product", [lambda a: a.T @ a, lambda a: a[1:, 2:] @ a[2:].T[:-2], lambda a: a[0] @ a])
def test_transposes_and_slices_reach_blas_with_no_copy(device, product):
    a = fnp.array(sample((64, 64)))
    fl.synchronize()
    assert len(fl.explain(product(a)).kernels) == 1


def whole(xp, *shapes, dtype="float32"):
    return [xp.array(sample(shape, dtype, seed)) for seed, shape in enumerate(shapes)]


def in_kernels(body):
    """Like `matches_numpy`, for a body that returns a list of thunks and may not fall back on the host."""

    def test(device):
        fl.configure(host_fallback="raise")
        got, wanted = ([outcome(lambda: plus_zero(thunk())) for thunk in body(xp)] for xp in (fnp, np))
        assert_same(got, wanted)

    return test


@in_kernels
def test_tensor_products(xp):
    a, b, c = whole(xp, (2, 3, 4), (3, 4, 2), (5, 4))
    return [
        lambda: xp.dot(a, b),
        lambda: xp.dot(c[0], b),
        lambda: xp.dot(c, c.T, out=xp.zeros((5, 5), "f8")),
        lambda: xp.inner(a, c),
        lambda: xp.inner(a, b),
        lambda: xp.tensordot(a, b),
        lambda: xp.tensordot(a, b, ([2, 0, 1], [1, 2, 0])),
        lambda: xp.kron(a[0], c),
        lambda: xp.cross(a[..., :3], b[:, :3, 0]),
        lambda: xp.trace(a, 1, 1, 2),
        lambda: c.trace(),
    ]


@in_kernels
def test_products_that_conjugate(xp):
    a, v = whole(xp, (2, 3, 4), (2, 4), dtype="complex64")
    return [
        lambda: xp.vdot(a, a.T),
        lambda: xp.vecdot(a, v[0]),
        lambda: xp.vecdot(a[:, 0], v, axis=0, keepdims=True),
        lambda: xp.vecdot(a, v[:, :1]),
        lambda: xp.matvec(a, v),
        lambda: xp.vecmat(v, a[0].T),
    ]


EQUATIONS = [
    ("ij,jk", (5, 7), (7, 3)), ("bij,bkj->kbi", (2, 9, 9), (2, 9, 9)), ("...ij,...j", (2, 1, 3, 4), (5, 4)),
    ("ii", (4, 4)), ("iij->j", (3, 3, 4)), ("i,j->ji", (3,), (4,)), ("ij,ij->i", (5, 7), (1, 7)),
    ("ab,bc,cd,d->a", (3, 4), (4, 5), (5, 2), (2,)), ("bA,A", (3, 4), (4,)), (",i", (), (3,)),
    ("ij,jk", (5, 7), (6, 3)), ("ii", (3, 4)), ("i->ii", (3,)), ("i->j", (3,)), ("...i->i", (2, 3)), ("i,j", (3,)),
    ("i.j", (2, 3)), ("ijk", (2, 3)),
]  # fmt: skip


@in_kernels
def test_einsum(xp):
    return [lambda row=row: xp.einsum(row[0], *whole(xp, *row[1:])) for row in EQUATIONS]


@in_kernels
def test_einsum_options(xp):
    a, b = whole(xp, (5, 7), (7, 3), dtype="int8")
    return [
        lambda: xp.einsum(a, [0, 27], b, [27, ...], [..., 0], optimize="greedy"),
        lambda: xp.einsum("ij,jk", a, b, dtype="f4"),
        lambda: xp.einsum("ij,jk", a, b, out=xp.zeros((5, 3), "f4")),
        lambda: xp.einsum("ij,jk", a, b, dtype="u1"),
    ]


@matches_numpy()
def test_einsum_gives_views_that_write_through(xp):
    a = xp.zeros((3, 3))
    xp.einsum("ii->i", a)[:] = 1
    xp.einsum("ij->ji", a)[0] += 2
    xp.einsum("ij,->ij", a, 1.0)[:] = 7
    return a


def test_einsum_makes_no_large_intermediate_and_uses_the_library(device):
    a, v = whole(fnp, (64, 64), (64,))
    fl.synchronize()
    assert max(k.bytes_written for k in fl.explain(fnp.einsum("ij,jk,kl,l", a, a, a, v)).kernels) <= v.nbytes
    assert [k.template for k in fl.explain(fnp.einsum("ji,kj->ki", a, a)).kernels] == ["matmul"]


@pytest.mark.large
@matches_numpy()
def test_integer_products_with_many_rows_and_few_columns(xp):
    a, b = xp.array(sample((2000, 3, 2), "int32")), xp.array(sample((2000, 2, 3), "int32", seed=1))
    return a @ b, a @ b[0]
