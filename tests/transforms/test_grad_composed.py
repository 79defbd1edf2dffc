"""The rules of functions that launch kernels or call libraries, under `vmap` and `jvp`."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support.gradients import assert_close
from support.libraries import noise

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error::fuseline.VmapWarning")]


@fl.vectorize
def halved(x):
    while abs(x) > 0.5:
        x = np.sin(x) * 0.7
    return x


FUNCTIONS = {
    "solve": lambda a: fnp.linalg.solve(fnp.linalg.cholesky(a @ a.T), a[0]),
    "det": lambda a: fnp.linalg.det(a) + fnp.linalg.slogdet(a)[1],
    "eigh": lambda a: fnp.linalg.eigh(a)[1] ** 2,
    "svd": lambda a: fnp.linalg.svd(a[:2], full_matrices=False)[2] ** 2,
    "qr": lambda a: fnp.linalg.qr(a)[1] + fnp.linalg.pinv(a),
    "fft": lambda a: abs(fnp.fft.rfft2(a)),
    "cumprod": lambda a: a.cumprod(1),
    "interp": lambda a: fnp.interp(a[0], fnp.sort(a[1]), a[2]),
    "vectorize": halved,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_batches_and_tangents(device, name):
    def loss(a):
        return fnp.sin(FUNCTIONS[name](a)).sum()

    stack, way = noise((2, 5, 5)), noise((5, 5), seed=1)
    wanted = np.stack([np.asarray(fl.grad(loss)(a)) for a in stack])
    got = fl.vmap(fl.grad(loss))(stack), fl.grad(lambda stack: fl.vmap(loss)(stack).sum())(stack)
    assert_close(got, [wanted, wanted], 1e-11)
    assert_close([fl.jvp(loss, [stack[0]], [way])[1]], [(wanted[0] * way).sum()], 1e-11)


def test_each_example_is_checked_and_so_is_a_tangent(device):
    def first(a):
        return fnp.linalg.eigh(a)[1][0, 0]

    stack = np.stack([noise((2, 2)), np.eye(2)])
    for call in (
        lambda: fl.vmap(fl.grad(first))(stack),
        lambda: fl.grad(lambda stack: fl.vmap(first)(stack).sum())(stack),
        lambda: fl.jvp(first, [stack[1]], [stack[0]])[1],
    ):
        with pytest.raises(fl.GradientError, match=r"eigh at test_grad_composed.* repeated"):
            np.asarray(call())
