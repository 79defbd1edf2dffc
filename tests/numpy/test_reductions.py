import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import DTYPES, assert_same, bfloat16, counted, matches_numpy, outcome, sample

NAMES = ["sum", "max", "min", "any", "all", "argmax", "argmin", "count_nonzero"]


@matches_numpy(dtypes=DTYPES)
def test_each_reduction_of_each_dtype(xp, dtype):
    a = xp.array(sample((6, 40), dtype)) + xp.zeros((), dtype)
    return {name: [getattr(xp, name)(a, axis=axis) for axis in (1, None)] for name in NAMES}, (a[:3] + 5).prod(0)


@pytest.mark.parametrize("keepdims", [False, True])
@matches_numpy()
def test_axes(xp, keepdims):
    a = xp.array(sample((3, 1, 4, 5), "int32"))
    axes = [0, 1, -1, (0, 2), (3, 0), (1,), (), None, 4, -5, (0, 0), 1.0, [0]]
    return [[outcome(lambda: f(a, axis, keepdims=keepdims)) for f in (xp.sum, xp.argmax)] for axis in axes]


@matches_numpy(dtypes=["bool", "int16", "float32", "float64", "complex64"], rtol=1e-6)
def test_statistics(xp, dtype):
    a = xp.array(sample((7, 50), dtype))
    return [(a.mean(axis), a.var(axis), xp.std(a, axis, ddof=1, keepdims=True)) for axis in (0, 1, None)]


@matches_numpy()
def test_dtype_out_initial_and_where(xp):
    a, into = xp.array(sample((4, 6), "int8")) * 30, xp.zeros(6, np.int64)
    assert a.sum(0, out=into) is into
    plain = a.sum(dtype=np.int8), a.sum(1, np.float32), (a / 7).sum(dtype=int), a.mean(dtype=np.float32), xp.ptp(a, 0)
    options = (
        a.max(initial=127),
        a.sum(where=a > 0),
        a.max(1, out=xp.zeros(4, "i1")),
        outcome(lambda: a.max(1, out=into)),
    )
    return into, plain, options


@matches_numpy()
def test_ufunc_reduce(xp):
    a = xp.array(sample((5, 40), "int16"))
    names = ["add", "bitwise_and", "bitwise_or", "bitwise_xor", "logical_xor", "fmax", "fmin", "subtract"]
    with_nan = xp.where(a > 2, np.nan, a)
    return [getattr(xp, name).reduce(a, 1) for name in names], xp.add.reduce(a), xp.fmax.reduce(with_nan, None)


@matches_numpy()
def test_empty_and_zero_dimensional(xp):
    empty, point = xp.zeros((3, 0)), xp.array(2.5)
    calls = [(name, a, axis) for name in [*NAMES, "mean", "prod"] for a in (empty, point) for axis in (0, 1, None)]
    return [outcome(lambda: getattr(xp, name)(a, axis=axis)) for name, a, axis in calls]


@pytest.mark.parametrize("count", [9, 700, 70_001])
@matches_numpy()
def test_nan_and_ties(xp, count):
    values = sample((3, count))
    values[1, [count // 2, count - 1]], values[2] = np.nan, -np.inf
    return [
        [f(x, axis) for f in (xp.max, xp.argmax, xp.argmin)]
        for x, axis in ((xp.array(values), 1), (xp.array(values.T.copy()), 0))
    ]


def test_bfloat16_is_summed_in_float32(device, threshold):
    ones = fnp.ones(1024, bfloat16)
    assert_same((ones.sum(), ones.mean()), (bfloat16(1024), bfloat16(1)))


def test_the_cpu_leaves_a_stored_mask_to_numpy():
    fl.configure(device="cpu")
    host = sample((500, 400)).T > 3
    mask, names = fnp.array(host), ("any", "all", "argmax", "argmin", "count_nonzero")
    with counted() as grown:
        assert_same([getattr(fnp, name)(mask) for name in names], [getattr(np, name)(host) for name in names])
    assert not grown["launches"] and not grown["host_fallbacks"]
