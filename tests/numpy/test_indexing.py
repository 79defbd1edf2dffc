import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, counted, matches_numpy, outcome, pending, sample

at = np.s_
BASIC = [
    at[1], at[-1, 2], at[1, 2, 3], at[1, 2, 3, ...], at[::-1], at[..., ::2], at[:, None, 1:3],
    at[5:1:-2, ..., 0], at[2:2],
    at[()], at[...], at[np.int32(1), np.int64(1) :], at[100:], at[-100:2],
    at[9], at[0, 0, 0, 0], at[..., ...], at[1.0], at[:1.0], at[::0], at["a"],
]  # fmt: skip
ROWS, COLUMNS = np.array([3, 0, -1, 3]), np.array([[1], [4]], np.uint8)
ADVANCED = [
    at[ROWS], at[:, ROWS], at[..., ROWS], at[ROWS, ROWS], at[ROWS, :, COLUMNS], at[1, :, ROWS], at[:, 1, ROWS],
    at[ROWS, ..., 2], at[None, ROWS, None, ROWS], at[::-2, COLUMNS, ROWS], at[:, ROWS, ..., ROWS], at[ROWS, ROWS, ROWS],
    at[np.array(2)], at[np.array(1), np.array(2), np.array(3)], at[ROWS[:0]], at[1:1, ROWS], at[[0, 2], [1, 1]], at[[]],
    at[np.array([True, False, True, True])], at[True], at[:, (0, 1)],
    at[ROWS, ROWS[:3]], at[ROWS * 1.0], at[ROWS, ROWS, ROWS, ROWS], at[[0, 4]], at[:, [-6]],
]  # fmt: skip


def on_device(xp, key):
    items = key if isinstance(key, tuple) else (key,)
    return tuple(pending(xp, item) if isinstance(item, np.ndarray) else item for item in items)


@pytest.mark.parametrize("keys", [BASIC, ADVANCED], ids=["basic", "advanced"])
@matches_numpy()
def test_reading(xp, keys):
    a = xp.arange(120).reshape(4, 5, 6)
    return ([outcome(lambda: a[key]) for key in keys],)
    [outcome(lambda: (a * 2)[on_device(xp, key)]) for key in keys]


@pytest.mark.parametrize("keys", [BASIC, ADVANCED], ids=["basic", "advanced"])
@matches_numpy()
def test_writing(xp, keys):
    def written(key):
        a, b = xp.arange(120.0).reshape(4, 5, 6), xp.zeros((4, 5, 6), "i2")
        b[key] = 7.5
        a[on_device(xp, key)] = -a[key] - xp.arange(a[key].size).reshape(a[key].shape)
        return a, b

    return [outcome(lambda: written(key)) for key in keys]


@pytest.mark.parametrize("count", [12, 5000])
@matches_numpy()
def test_overlapping_assignments(xp, count):
    square = xp.arange(count // 4 * 4).reshape(-1, 4)[:4]
    square[:3, :3] += square[:3, :3].T
    pairs = [
        (at[1:], at[:-1]),
        (at[:-1], at[1:]),
        (at[::-1], at[:]),
        (at[:3], at[1:4]),
        (at[:6:2], at[2:8:2]),
        (at[:], at[3]),
    ]
    results = [square]
    for target, source in pairs:
        a = xp.arange(count) * 3
        a[target] = a[source]
        a[target] += a[source]
        results.append(a)
    b = xp.arange(count)[::-1].copy()
    b[b] = b + 1
    return results, b


@matches_numpy()
def test_what_may_be_assigned(xp):
    def assigned(key, value, dtype="u1"):
        a = xp.zeros((2, 3), dtype)
        a[key] = value
        return a

    values = [
        1.9,
        True,
        "7",
        [1, 2, 3],
        [[1], [2]],
        np.ones((1, 1, 3)),
        xp.array([4, 5, 6.5]),
        np.float64(2),
        range(3),
    ]
    values += [300, -1, 1j, [1, 2], np.ones((2, 2, 3)), None, float("nan"), "x"]
    return [[outcome(lambda: assigned(key, value)) for key in (at[:], at[[1, 0]], at[0, 0])] for value in values]


@matches_numpy()
def test_masks(xp):
    a = xp.array(sample((70, 80)))
    picked = a[a > 2]
    a[a < 0] = 0.5
    a[a > 3] = a.mean().round()
    a[a == 1] *= 9
    return picked, a


@matches_numpy()
def test_read_only_views(xp):
    a = xp.arange(4)
    wide = xp.broadcast_to(a, (2, 4))
    a.flags.writeable = False
    writes = [
        lambda: wide.__setitem__(0, 1),
        lambda: a[1:].__iadd__(1),
        lambda: a.__setitem__([0], 1),
        lambda: a.fill(0),
    ]
    return [outcome(write) for write in writes], a, a.copy().flags.writeable, wide[0].flags["W"]


@matches_numpy()
def test_take(xp):
    a = xp.array(sample((5, 6)))
    return xp.take(a, [7, -1]), a.take([[1], [2]], axis=1), a.take(3), xp.take(a, [99], mode="wrap")


def test_duplicate_indices_keep_the_last_row(device):
    index, rows = np.random.default_rng(0).integers(-50, 50, 20_000), np.arange(60_000).reshape(-1, 3)
    got, wanted = fnp.zeros((50, 3), int), np.zeros((50, 3), int)
    got[pending(fnp, index)], wanted[index] = rows, rows
    assert_same(got, wanted)


def test_gather_and_scatter_stay_on_the_device(device):
    a, index = fnp.arange(100.0), fnp.arange(10) * 3
    with counted() as grown:
        a[index] = a[index + 1] * 2
        fl.evaluate(a)
    assert grown["launches"] and not grown["host_fallbacks"]


@pytest.mark.parametrize("bad", [5, -6, 2**32 + 1, -(2**63)])
def test_a_bad_index_on_the_device_names_its_line_and_spares_the_rest(device, bad, one_graph):
    a = fnp.arange(10, 15)
    picked = a[pending(fnp, np.array([0, bad]))]
    derived, unrelated = picked + 1, a * 2
    with pytest.raises(
        IndexError, match=rf"index {bad} is out of bounds for axis 0 with size 5, at test_indexing.py:\d+"
    ):
        np.asarray(unrelated)
    assert_same(unrelated, np.arange(10, 15) * 2)
    for use in (lambda: np.asarray(picked), lambda: np.asarray(derived), lambda: picked * 2):
        with pytest.raises(IndexError):
            use()


def test_work_recorded_after_a_bad_gather_was_started_is_not_wrong(device, one_graph):
    picked = fnp.arange(5)[pending(fnp, np.array([9]))]
    with pytest.raises(IndexError):
        fl.evaluate(picked)
        later = picked + 1
        del picked
        np.asarray(later)
    outcome(fl.synchronize)
    if "later" in locals():
        with pytest.raises(IndexError):
            np.asarray(later)


def test_a_scatter_with_a_bad_index_writes_nothing(device):
    a = fnp.arange(5)
    with pytest.raises(IndexError, match="index 7"):
        a[pending(fnp, np.array([1, 7]))] = fnp.array([-1, -2])
    assert_same(a, np.arange(5))


def test_an_array_whose_write_was_dropped_raises_in_every_thread(device, one_graph):
    a = fnp.arange(5)
    before = a + 1
    a[pending(fnp, np.array([1, 7]))] = fnp.array([-1, -2])
    with ThreadPoolExecutor(1) as pool, pytest.raises(IndexError, match="index 7"):
        pool.submit(a.tolist).result()
    for use in (fl.synchronize, a.tolist, a.tolist):
        with pytest.raises(IndexError, match="index 7"):
            use()
    assert_same(before, np.arange(5) + 1)


def test_a_bad_gather_spares_other_rematerialised_values_and_is_raised_once(device, one_graph):
    x, y = fnp.arange(5000.0), fnp.array(np.arange(300.0))
    good, picked = y[:, None] * y, x[fnp.arange(5000)[-300:] + 1]
    bad = picked[:, None] - picked
    with pytest.raises(IndexError):
        float(x.sum())
    assert (x.max(), good[3, 4]) == (4999, 12)
    with pytest.raises(IndexError):
        float(bad[0, 0])


def test_a_poisoned_array_can_be_overwritten(device, one_graph):
    total = fnp.ones(5)
    total += fnp.ones(5)[fnp.arange(5) + 1]
    with pytest.raises(IndexError):
        fl.synchronize()
    total[:] = 2
    assert_same(total, np.full(5, 2.0))


def test_a_bad_index_is_raised_in_the_thread_that_gave_it(device, one_graph):
    a, b = fnp.arange(10), fnp.arange(10)
    a[fnp.arange(10) + 1] = 5
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: int(b.sum())).result() == 45
    for use in (fl.synchronize, a.tolist):
        with pytest.raises(IndexError):
            use()


def test_a_loop_over_elements_goes_back_to_numpy():
    def program(xp):
        a = xp.zeros(10_000)
        for i in range(1, 3000):
            a[i] = a[i - 1] * 0.5 + 1
        return a

    fl.configure(device="cpu")
    with counted() as grown:
        assert_same(program(fnp), program(np))
    assert grown["launches"] < 50


@matches_numpy()
def test_indices_with_no_axes_while_warnings_are_errors(xp):
    values, places = xp.arange(18).reshape(3, 3, 2), xp.asarray([1, 2])
    with warnings.catch_warnings(action="error"):
        values[places[..., 1], places[..., 0]] = -1
        return values[places[..., 0], places[..., 1]], values


@pytest.mark.parametrize("mode", ["raise", "wrap", "clip"])
def test_taking_nothing_from_an_empty_axis_is_no_fallback(device, mode):
    x, index = np.zeros((2, 0, 3)), np.zeros((0, 4), int)
    with fl.settings(host_fallback="raise", min_gpu_elements=0):
        assert_same(fnp.take(fnp.array(x), fnp.array(index), 1, mode=mode), np.take(x, index, 1, mode=mode))
