"""What is remembered between calls: facts about an array's values, and what a function recorded."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.numpy.core import reductions

from support import assert_same, counted, matches_numpy, pending, sample

pytestmark = pytest.mark.large
SIZE = 20_000


def test_an_index_is_checked_once_and_again_after_a_write(device, threshold):
    size = 70_000  # On the CPU, NumPy takes over a run of smaller calls that are each waited for.
    a, index = pending(fnp, sample(size)), pending(fnp, np.arange(size)[::-1])
    launches = []
    for _ in range(3):
        with counted() as grown:
            assert_same(a[index], sample(size)[::-1])
        launches.append(grown["launches"])
    assert launches[0] > launches[-1] == 1
    with pytest.raises(IndexError):
        np.asarray(a[:-1][index])
    index[5] = size
    with pytest.raises(IndexError):
        np.asarray(a[index])


MAKERS = [
    lambda: fnp.argsort(pending(fnp, sample(SIZE))),
    lambda: fnp.random.default_rng(0).permutation(SIZE),
    lambda: fnp.random.default_rng(0).integers(SIZE - 5, SIZE - 1, SIZE, endpoint=True),
    lambda: fnp.flatnonzero(pending(fnp, np.ones(SIZE))),
    lambda: fnp.unique(pending(fnp, np.arange(SIZE)), return_inverse=True)[1],
]


@pytest.mark.parametrize("make", MAKERS)
def test_an_index_that_was_made_in_range_is_still_too_large_for_a_shorter_array(device, make):
    a, index = pending(fnp, sample(SIZE)), make()
    assert_same(a[index], sample(SIZE)[np.asarray(index)])
    with pytest.raises(IndexError):
        np.asarray(a[1:][make()])
    index = make()
    index += 1
    with pytest.raises(IndexError):
        np.asarray(a[index])


@matches_numpy()
def test_bincount_follows_its_array(xp):
    places = pending(xp, np.arange(SIZE) % 7)
    counts = [xp.bincount(places) for _ in range(2)]
    for top in (20, 3):
        places[places.argmax()] = top
        counts += [xp.bincount(places), xp.bincount(places, minlength=9)]
    return counts


def test_a_function_that_has_been_seen_is_not_run_again(device, monkeypatch):
    arrays = [pending(fnp, sample(SIZE, seed=seed)) for seed in range(4)]
    results = [fnp.var(a) for a in arrays[:3]]
    monkeypatch.setattr(reductions, "_statistic", None)
    assert_same([*results, fnp.var(arrays[3])], [np.var(np.asarray(a)) for a in arrays], rtol=1e-6)


@matches_numpy()
def test_repeats_tell_their_arguments_apart(xp):
    results = []
    for turn in range(4):
        a, b = (pending(xp, sample(SIZE, "i4", turn + other)) for other in range(2))
        results += [xp.where(a > 0, value, b) for value in (0, 0.0, -0.0, False, np.float32(0))]
        results += [xp.where(a > 0, a, b), xp.where(a > 0, a, a), xp.stack([a, a]), xp.stack([a, b], axis=1)]
        results += [xp.sort(a), xp.sort(a[::-1]), xp.quantile(a, pending(xp, np.array(turn / 4)))]
        xp.add.at(b, pending(xp, np.arange(SIZE) % 9), a)
        results.append(b)
    return results


@matches_numpy()
def test_short_functions_tell_their_arguments_apart_and_read_the_array_as_it_is(xp):
    results = []
    for turn in range(3):
        a = pending(xp, sample((100, 200), "i4", turn) // 2**20)
        results += [xp.clip(a, low, None) for low in (0, 0.0, False, 1, 1.0)]
        results += [xp.signbit(xp.clip(a, 0.5, None).clip(None, zero)) for zero in (0.0, -0.0)]
        results += [a.sum(0), a.sum(1), a.sum(axis=1, keepdims=True), a.sum(1, "f8"), a.max(), a[::2].max(0)]
        results += [a.astype("f4"), a.astype(np.int16), a.T.copy(), a.T.copy("K"), xp.roll(a, 1, 0), xp.roll(a, 1)]
        same, copy = a.astype("i4", copy=False), a.copy()
        a[3] = turn
        results += [same, copy, a.mean(axis=0), xp.round(a * 0.125, 1)]
    return results


@matches_numpy()
def test_steps_that_have_been_seen_write_and_multiply_as_the_first_did(xp):
    a, b = (pending(xp, sample((70, 70), "i4", seed) % 5 * 1.0) for seed in range(2))
    row, narrow, results = a[3].copy(), b.astype("f4"), []
    for turn in range(4):
        results += [a @ b, a @ row, row @ b.T, a @ narrow, a.copy()]
        a[1:, 1:] = a[:-1, :-1]
        a[:, 0] = turn
        assert xp.add(a, row, out=b) is b and xp.multiply(b, 0.5, out=narrow) is narrow
        b[b > 6] = np.float64(turn)
    return [*results, b, narrow]


def test_a_short_function_that_has_been_seen_is_not_run_again(device, monkeypatch):
    found = [pending(fnp, sample(SIZE)).max() for _ in range(2)][-1]
    second = pending(fnp, sample(SIZE, seed=1))
    monkeypatch.setattr(reductions, "reduce_anywhere", None)
    assert_same([found, second.max()], [sample(SIZE, seed=seed).max() for seed in range(2)])


def test_a_repeat_still_warns_and_raises(device):
    for turn in range(5):
        a = pending(fnp, sample(SIZE, seed=turn))
        with pytest.warns(RuntimeWarning, match="Degrees of freedom"):
            fnp.var(a, ddof=SIZE)
        with pytest.warns(np.exceptions.ComplexWarning):
            (a * 1j).astype("f4")
    with pytest.raises(ValueError, match="range"):
        for fraction in (0.5, 0.5, 0.5, 0.5, 1.5):
            fl.evaluate(fraction := pending(fnp, np.array([fraction])))
            np.asarray(fnp.quantile(a, fraction))


def test_a_failed_array_that_is_not_read_raises_on_no_call(device, one_graph):
    ones = np.ones(5000)
    for _ in range(3):
        lost = pending(fnp, ones)[pending(fnp, np.arange(5000) + 1)]
        with pytest.raises(IndexError):
            fl.synchronize()
        assert_same(fnp.ones_like(lost), ones)
        assert_same(fnp.clip(pending(fnp, ones), 0, 2, out=lost), ones)
