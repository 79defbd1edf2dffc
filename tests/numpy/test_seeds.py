"""By default a seed gives NumPy's numbers, at every size, and leaves the generator in NumPy's state."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, counted, matches_numpy, pending

sizes = pytest.mark.parametrize("n", [100, 20_000])


@sizes
@matches_numpy()
def test_a_generator(xp, n):
    rng, rows = xp.random.default_rng(3), pending(xp, np.arange(n))
    rng.shuffle(rows)
    draws = [rng.random(n), rng.normal(rows, 2), rng.integers(9, size=n), rng.standard_normal(n + 1, "f4")]
    draws += [rng.choice(rows, n), rng.choice(n, 50, replace=False), rng.permutation(n), rng.poisson(rows)]
    draws += [rng.choice(n, n, p=(rows + 0.0) / rows.sum()), rng.permuted(rows.reshape(10, -1), axis=1)]
    return rows, draws, rng.random(out=xp.zeros(n)), rng.bit_generator.state


@sizes
@matches_numpy(ulp=4)
def test_the_legacy_functions(xp, n):
    """A GPU's logarithm may change the last bits of a normal number. A test below has the CPU's to the bit."""
    xp.random.seed(4)
    rows = pending(xp, np.arange(n))
    xp.random.shuffle(rows)
    draws = [xp.random.rand(n), xp.random.randn(n + 1), xp.random.randint(9, size=n), xp.random.choice(rows, n)]
    return rows, draws, xp.random.uniform(rows, rows + 1), xp.random.randn()


@sizes
@pytest.mark.filterwarnings("error::fuseline.JitWarning")
def test_under_jit(device, n):
    def step(x, rng):
        return x[rng.permutation(n)] + rng.normal(size=n) + rng.integers(5, size=n)

    jitted, ours, theirs = fl.jit(step), fnp.random.default_rng(0), np.random.default_rng(0)
    with counted() as grown:
        for _ in range(3):
            assert_same(jitted(fnp.arange(n), ours), step(np.arange(n), theirs))
    assert grown["graph_replays"] and not grown["host_fallbacks"]


def test_pickles_of_release_0_1_0_open():
    rng, add = pickle.loads((Path(__file__).parents[1] / "samples" / "generator.pickle").read_bytes())
    draws = rng.random(3)
    assert add is fnp.add and type(draws) is fnp.ndarray
    assert_same(draws, np.random.default_rng(5).random(3))


BITS = pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937])
N = 17_001
DRAWS = {
    "random": lambda rng: rng.random((3, N)),
    "random32": lambda rng: rng.random(N, "f4"),
    "uniform": lambda rng: rng.uniform(-2, 3.3, N),
    "normal": lambda rng: rng.normal(1.5, 0.1, N),
    "normal32": lambda rng: rng.standard_normal(N, "f4"),
    "integers": lambda rng: rng.integers(-5, 3_000_000_000, N),
    "long": lambda rng: rng.integers(-(2**62), 2**62 + 2**61, N, endpoint=True),
    "short": lambda rng: rng.integers(-7, 30_000, N, "i2"),
    "bytes": lambda rng: rng.integers(0, 256, N, "u1"),
    "bools": lambda rng: rng.integers(0, 2, N, bool),
}
LEGACY_DRAWS = {
    "rand": lambda rng: rng.rand(N, 2),
    "randn": lambda rng: rng.randn(N),
    "randint": lambda rng: rng.randint(3, 68, N),
    "long": lambda rng: rng.randint(0, 2**40 + 5, N, "i8"),
    "bytes": lambda rng: rng.randint(-100, 70, N, "i1"),
}


def assert_same_stream(draw, ours, theirs, state, device, rounds=2):
    """Between the draws, a spare half of a word and a spare normal number come and go."""
    for _ in range(rounds):
        with counted() as grown:
            found = np.asarray(draw(ours))
        expected = draw(theirs)
        assert grown["launches"] and not grown["host_fallbacks"] and found.dtype == expected.dtype
        if device == "cpu" or expected.dtype.kind != "f":
            np.testing.assert_array_equal(found, expected)
        else:
            np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(found.dtype).eps, atol=1e-15)
        np.testing.assert_equal(state(ours), state(theirs))
        assert ours.bytes(3) == theirs.bytes(3)


@BITS
@pytest.mark.every_platform
@pytest.mark.parametrize("name", DRAWS)
def test_kernels_draw_a_generators_numbers(device, bits, name):
    ours, theirs = fnp.random.Generator(bits(7)), np.random.Generator(bits(7))
    assert_same_stream(DRAWS[name], ours, theirs, lambda rng: rng.bit_generator.state, device)


@BITS
@pytest.mark.parametrize("name", LEGACY_DRAWS)
def test_kernels_draw_the_legacy_numbers(device, bits, name):
    ours, theirs = fnp.random.RandomState(bits(8)), np.random.RandomState(bits(8))
    assert_same_stream(LEGACY_DRAWS[name], ours, theirs, lambda rng: rng.get_state(legacy=False), device)


@pytest.mark.large
@BITS
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_long_draws_cross_batches_and_runs(device, bits, dtype):
    ours, theirs = fnp.random.Generator(bits(9)), np.random.Generator(bits(9))
    draw = lambda rng: rng.standard_normal(9_000_000, dtype)  # noqa: E731
    assert_same_stream(draw, ours, theirs, lambda rng: rng.bit_generator.state, device, rounds=1)


def test_groups_jump_to_their_runs(device, monkeypatch):
    monkeypatch.setattr("fuseline.numpy.random.exact.mt19937._RUN_BITS", 15)
    assert_same(fnp.random.RandomState(1).rand(70_000), np.random.RandomState(1).rand(70_000))


def test_numpy_draws_what_is_in_doubt(device):
    """The 101st word lies on the edge of its layer."""
    from fuseline.numpy.random.exact import ziggurat

    bits = np.random.PCG64(0)
    word = int(ziggurat.table(np.dtype("f8"))[ziggurat.LIMIT, 40]) << 9 | 40
    bits.state = bits.state | {"state": bits.state["state"] | {"state": word}}
    bits.advance(-101)
    ours, theirs = fnp.random.Generator(copy.deepcopy(bits)), np.random.Generator(bits)
    np.testing.assert_array_equal(np.asarray(ours.standard_normal(N)), theirs.standard_normal(N))
    assert ours.bit_generator.state == theirs.bit_generator.state


@pytest.mark.parametrize("make", ["default_rng", "RandomState"])
@pytest.mark.parametrize("scale", [-0.0, np.full(N, -0.0)], ids=["scalar", "array"])
def test_a_scale_of_negative_zero_is_refused_before_a_draw(make, scale):
    ours = getattr(fnp.random, make)(3)
    with pytest.raises(ValueError, match="scale < 0"):
        ours.normal(0, scale, N)
    assert ours.random() == getattr(np.random, make)(3).random()
