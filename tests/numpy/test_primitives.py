"""Scans, sorts, compaction and scatters, at sizes of several tiles. test_generated_calls.py varies the rest."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, backend, counted, matches_numpy, outcome, pending, sample

TILES = 20_011  # several on every GPU, and the last is not full
CHUNKS = 300_007  # the same on a CPU, and too many for NumPy to be given


@pytest.fixture(autouse=True)
def on_kernels():
    fl.configure(host_fallback="raise")


def size():
    return TILES if backend().target.simt else CHUNKS


def awkward(count, dtype="float32"):
    rng = np.random.default_rng(1)
    values = (100 * rng.normal(size=count)).astype(dtype)
    values[rng.integers(count, size=count // 8)] = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0], count // 8)
    return values


@pytest.mark.every_platform
def test_scans(device):
    a = sample(size(), "int32")
    table = a[:20_000].reshape(100, 200)
    for values, axis in [(a, 0), (table, 1), (table, 0)]:
        assert_same(pending(fnp, values).cumsum(axis, np.int32), values.cumsum(axis, np.int32))


@pytest.mark.every_platform
def test_a_stable_order_of_long_and_short_rows(device):
    a = awkward(size())
    for values in (a, a[:20_000].reshape(-1, 50)):
        assert_same(fnp.argsort(pending(fnp, values), stable=True), np.argsort(values, stable=True))


@pytest.mark.every_platform
def test_selection(device):
    a = sample(size(), "int32")
    a[5000:15_000] = 1
    assert_same(pending(fnp, a)[pending(fnp, a > 0)], a[a > 0])


@pytest.mark.every_platform
def test_adding_at_repeated_places(device):
    places, values = np.random.default_rng(0).integers(-300, 300, TILES), sample(TILES)
    got, wanted = fnp.ones(300, np.float32), np.ones(300, np.float32)
    with fl.settings(host_fallback="allow"):  # It needs 64-bit atomics.
        fnp.add.at(got, pending(fnp, places), pending(fnp, values))
        np.add.at(wanted, places, values)
        assert_same(got, wanted)


@matches_numpy()
def test_a_sort_keeps_the_order_of_zeros_and_puts_nan_last(xp):
    return xp.sort(pending(xp, awkward(5003)), stable=True)


@matches_numpy()
def test_sets_and_searches(xp):
    a, b = pending(xp, sample(5003, "int32") * 7), pending(xp, sample(20, "int32", 1) * 2)
    return xp.unique(a, True, True, True), xp.isin(a, b), xp.searchsorted(xp.sort(b), a, "right"), xp.bincount(abs(a))


@matches_numpy()
def test_writing_through_a_mask(xp):
    a = pending(xp, sample((70, 90), "int32"))
    mask = a > 1
    a[mask] = a[mask][::-1]
    mask[0] = False  # What was counted no longer holds.
    a[mask] += 1
    return a, a[mask], xp.nonzero(mask), a[mask[:, 3]], a[:, mask[1]]


@pytest.mark.large
def test_sums_at_places_are_accurate_and_the_same_on_every_run(device):
    rng = np.random.default_rng(0)
    places, weights = rng.integers(0, 50, TILES), rng.normal(size=TILES) * 10.0 ** rng.integers(-8, 8, TILES)
    weights[places == 7] *= 1e-200
    first, *others = (np.asarray(fnp.bincount(pending(fnp, places), pending(fnp, weights))) for _ in range(3))
    assert (abs(first - np.bincount(places, weights)) <= 1e-13 * np.bincount(places, abs(weights))).all()
    assert all(other.tobytes() == first.tobytes() for other in others)


@pytest.mark.large
@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_keys_that_differ_only_in_their_last_bits(device, threshold, dtype):
    keys = (2**52 + np.random.default_rng(0).integers(0, 1000, CHUNKS)).astype(dtype)
    keys *= 512
    assert_same(fnp.argsort(pending(fnp, keys), stable=True), np.argsort(keys, stable=True))


@pytest.mark.large
def test_another_size_compiles_nothing(device):
    def work(count):
        a = pending(fnp, sample(count, "int32"))
        fl.evaluate(a.cumsum(), fnp.argsort(a), a[a > 0])

    work(size())
    with counted() as grown:
        work(size() + 1000)
    assert grown["compiles"] == 0 < grown["launches"]


@pytest.mark.large
def test_what_has_a_known_shape_replays_under_jit(device):
    def ranks(xp, a):
        return xp.cumsum(xp.sort(a)) + xp.argsort(a, stable=True)

    quick = fl.jit(lambda a: ranks(fnp, a))
    for seed in range(4):
        a = sample(TILES, "int32", seed)
        assert_same(quick(fnp.array(a)), ranks(np, a))


BAD_CALLS = [
    lambda xp, a: xp.sort(a, 2),
    lambda xp, a: xp.sort(a, kind="bogo"),
    lambda xp, a: xp.cumsum(a, 2),
    lambda xp, a: xp.partition(a, 90),
    lambda xp, a: xp.searchsorted(a, 1),
    lambda xp, a: xp.bincount(a.ravel()),
    lambda xp, a: a[xp.ones(71, bool)],
    lambda xp, a: a.__setitem__(a > 0, xp.ones(3, int)),
    lambda xp, a: xp.add.at(a, xp.array([0, 70]), 1),
    lambda xp, a: xp.repeat(a, xp.arange(70) - 1, 0),
]


@pytest.mark.large
@matches_numpy()
def test_bad_calls_raise_numpys_errors_and_change_nothing(xp):
    a = pending(xp, sample((70, 90), "int64"))
    with fl.settings(host_fallback="allow"):
        kinds = [outcome(lambda call=call: call(xp, a)) for call in BAD_CALLS]
    assert all(type(kind) is str for kind in kinds)
    return kinds, a
