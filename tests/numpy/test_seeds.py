"""By default a seed gives NumPy's numbers, at every size, and leaves the generator in NumPy's state."""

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
@matches_numpy()
def test_the_legacy_functions(xp, n):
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
