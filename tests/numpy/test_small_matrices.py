"""Stacks of small matrices are elementwise operations."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import counted, matches_numpy, pending

rng = np.random.default_rng(0)
sides = pytest.mark.parametrize("n", [2, 3, 4])


@sides
@pytest.mark.every_platform
@matches_numpy(rtol=1e-10)
def test_stacks(xp, n):
    rng = np.random.default_rng(n)
    a, b = pending(xp, rng.normal(size=(4, 5, n, n))), pending(xp, rng.normal(size=(5, n, 2)))
    solutions = xp.linalg.solve(a, b), xp.linalg.solve(a.mT, b[0, :, 0])
    return xp.linalg.inv(a), xp.linalg.det(a[:, ::-1]), tuple(xp.linalg.slogdet(a)), solutions


@matches_numpy(rtol=1e-6)
def test_other_dtypes_and_extreme_values(xp):
    a = np.random.default_rng(1).integers(-9, 9, (20, 3, 3)) + 40 * np.eye(3, dtype=int)
    extreme = a * np.array([1e200, 1e200, 1e-300])
    extreme[0], extreme[1, :, 0] = 0, 0
    return (
        xp.linalg.inv(pending(xp, a.astype("f4"))),
        xp.linalg.det(pending(xp, a)),
        xp.linalg.det(pending(xp, extreme)),
    )


def test_a_determinant_fuses(device):
    a = fnp.array(host := rng.normal(size=(50, 3, 3)))
    with counted() as grown:
        found = np.asarray(abs(fnp.linalg.det(a)) / 6)
    assert grown["launches"] == 1
    np.testing.assert_allclose(found, abs(np.linalg.det(host)) / 6, rtol=1e-12)


@pytest.mark.parametrize("wrap", [lambda function: function, fl.jit])
def test_a_singular_matrix_raises(device, wrap):
    (host := rng.normal(size=(20, 3, 3)))[7] = [[1, 2, 3], [2, 4, 6], [1, 0, 1]]
    with fl.settings(host_fallback="allow"), pytest.raises(np.linalg.LinAlgError, match="Singular"):
        np.asarray(wrap(lambda a: fnp.linalg.inv(a))(fnp.array(host)))
