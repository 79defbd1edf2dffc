import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import DTYPES, assert_same, counted, matches_numpy, sample


@matches_numpy(dtypes=DTYPES)
def test_constants(xp, dtype):
    like = xp.full((70, 80), 3, dtype)
    return xp.zeros(5, dtype), xp.ones((70, 80), dtype), like, xp.full_like(like, 2.5), xp.eye(70, 65, -2, dtype)


@matches_numpy()
def test_options(xp):
    model = np.ones((90, 60), "i2")
    made = [xp.zeros((90, 60), order="F"), xp.ones_like(model), xp.zeros_like(model.T), xp.ones_like([1.5, 2])]
    made += [xp.full((90, 60), np.arange(60)), xp.full((), True), xp.full(5000, xp.ones(3).sum()), xp.identity(70)]
    made += [xp.zeros_like(xp.array(model), "f4", shape=7), xp.asfortranarray(xp.array(model)), xp.zeros((4, 0))]
    return made, [x.strides for x in made], xp.empty((3, 2), "u1").shape


@matches_numpy()
def test_arange(xp):
    cases = [
        (5000,),
        (3, 9000, 2),
        (9000, -5, -2),
        (0.1, 600, 0.1),
        (-0.0, 5000),
        (5,),
        (0,),
        (1,),
        (2**40, 2**40 + 5000),
    ]
    typed = [xp.arange(0.1, 600, 0.1, dtype="f4"), xp.arange(5000, dtype="i2"), xp.arange(0.5, 8000, 1.5, dtype=int)]
    return (
        [xp.arange(*case) for case in cases],
        typed,
        xp.arange(2, stop=9),
        xp.arange(9000, step=2),
        xp.arange(3, 9, 2, "f4"),
    )


@matches_numpy()
def test_linspace_and_meshgrid(xp):
    lines = [xp.linspace(0.3, 7.1, 5001), xp.linspace(1, -1, 4999, False), xp.linspace(0, 1, 5000, dtype="f4")]
    lines += [xp.linspace(2, 2, 5000), xp.linspace(0, 1, 1), *xp.linspace(0, 3, 5000, retstep=True)]
    x, y, z = xp.arange(70), xp.arange(80.0), xp.arange(2)
    return (
        lines,
        xp.meshgrid(x, y),
        xp.meshgrid(x, y, z, indexing="ij"),
        xp.meshgrid(x, y, z, sparse=True),
        xp.mgrid[:3, :2],
    )


def test_host_data_is_copied_at_the_call(device, threshold):
    host = sample(5000)
    wanted, array, total, into = host.copy(), fnp.array(host), fnp.zeros(5000, "f4") + host, fnp.zeros(5000, "f4")
    into[:] = host
    host[:] = 99
    assert_same([array, total, into], [wanted] * 3)
    np.array(array)[:] = 0
    assert_same(array, wanted)


def test_other_dtypes_stay_real_arrays(device):
    made = [
        fnp.array(["a", "bc"]),
        fnp.zeros(3, object),
        fnp.zeros(2, "i4,f8"),
        fnp.arange(3).astype(str),
        fnp.ones(2, ">f4"),
    ]
    assert all(type(array) is np.ndarray and isinstance(array, fnp.ndarray) for array in made)


@pytest.mark.parametrize("make", [fnp.zeros, fnp.ones, fnp.empty, fnp.arange, lambda n: fnp.linspace(0, 1, n)])
def test_an_impossible_array_is_refused_at_the_call(device, make):
    with pytest.raises(MemoryError, match=r"test_creation.py:\d+ needs 8.0 PiB"):
        make(2**50)


def test_a_range_that_is_only_summed_is_never_stored(device, one_graph):
    fl.synchronize()
    with counted() as grown:
        total = (fnp.arange(1_000_000) * fnp.ones(1_000_000, int)).sum()
        (kernel,) = fl.explain(total).kernels
    assert (kernel.bytes_read, kernel.bytes_written, grown["bytes_to_device"]) == (0, 8, 0)
    assert total == np.arange(1_000_000).sum()
