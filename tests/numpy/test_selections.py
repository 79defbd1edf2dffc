"""`a[mask]` is put off until its length is needed. The random programs mix that with views and writes."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, counted, matches_numpy, outcome, pending, sample

pytestmark = pytest.mark.large
SHAPE = (300, 200)


def arrays(xp, shape=SHAPE):
    return pending(xp, sample(shape, "f8")), pending(xp, sample(shape, "f8", 1))


def test_masked_updates_and_sums_are_one_plan_with_no_wait(device, one_graph):
    def work(xp):
        a, b = arrays(xp)
        for _ in range(3):
            mask = a < b
            a[mask] = a[mask] ** 2 + b[mask]
            b[~mask] += 1
        return a, b, a[a > 0].sum(), abs(b[b > 0] - 2).mean(), a[:, :3][b[:, 0] > 0].sum(axis=0)

    with counted() as grown:
        results = work(fnp)
    assert grown["launches"] == 0
    assert_same(results, work(np), ulp=1)


def test_they_replay_under_jit_whatever_the_count(device):
    def step(a):
        a[a > 1] *= 2
        return a[a < 0].sum()

    quick = fl.jit(step)
    for seed in range(4):
        ours, theirs = fnp.array(host := sample(SHAPE, seed=seed)), host.copy()
        assert_same((quick(ours), ours), (step(theirs), theirs))


def test_jit_refuses_to_return_one(device):
    quick = fl.jit(lambda a: a[a > 0] + 1)
    with pytest.warns(fl.JitWarning, match="reads an array's values"):
        for seed in range(3):
            assert_same(quick(fnp.array(host := sample(SHAPE, seed=seed))), host[host > 0] + 1)


WRITES = {
    "recorded": lambda xp, x: x.__imul__(False),
    "an element": lambda xp, x: [x.__setitem__((0, j), not x[0, j]) for j in range(200)],
    "by a view": lambda xp, x: x.T[::2].fill(1),
    "by a function": lambda xp, x: xp.copyto(x, x[::-1]),
    "by a fallback": lambda xp, x: np.putmask(x, np.ones(SHAPE, bool), [True, False, False]),
    "under jit": lambda xp, x: [(_cleared if xp is np else _jitted)(x) for _ in range(2)],
    "by another library": lambda xp, x: _shared(xp, x).fill(1),
}


def _shared(xp, x):
    return np.from_dlpack(x) if xp is np or x.device.platform == "cpu" else x


def _cleared(x):
    x[:100] = 0


_jitted = fl.jit(_cleared)


@pytest.mark.parametrize("evaluated", [False, True])
@pytest.mark.parametrize("way", WRITES)
@matches_numpy()
def test_it_is_a_copy_whatever_writes_to_the_array_or_the_mask(xp, way, evaluated):
    results = []
    for target in range(2):
        pair = a, mask = pending(xp, sample(SHAPE)), pending(xp, sample(SHAPE, seed=1) > 0)
        fl.evaluate(pair if evaluated else ())
        counted_before, chosen = len(a[mask]), a[mask]
        WRITES[way](xp, pair[target])
        results += [counted_before, len(a[mask]), chosen + 0, chosen, a[mask]]
    return results


@matches_numpy(rtol=1e-13)
def test_forms_that_need_the_length(xp):
    a, b = arrays(xp)
    mask, rows = a > 1, b[:, 0] > 0
    uses = [len, xp.sort, xp.max, xp.median, str, lambda s: s[3], lambda s: s.shape, lambda s: s * xp.ones(len(s))]
    uses += [lambda s: pickle.loads(pickle.dumps(s)), lambda s: s.sum(keepdims=True), lambda s: s + b[b > 99].sum()]
    uses += [lambda s: s + b[mask][::-1], lambda s: outcome(lambda: s + b[b > 3]), lambda s: s.astype(int), xp.std]
    more = [a[rows] - b[0], a[rows].sum(1), a[rows] * b[rows][:, :1], outcome(lambda: a[rows].sum(2))]
    return [use(a[mask] * 2) for use in uses], more, a[mask].ndim, a[rows].dtype


@matches_numpy()
def test_what_is_masked_off_has_no_say(xp):
    a, n = arrays(xp)[0], pending(xp, sample(SHAPE, "i8"))
    nothing, fine = a > 99, n > 0
    a[0] = np.nan
    results = [xp.sqrt(a[a > 0]).sum().round(6), 2 ** n[fine], (n[fine] ** n[fine]).sum(), (6 // n[fine]).sum()]
    return results, a[nothing].sum(), a[nothing].mean(), a[nothing].all(), outcome(lambda: a[nothing].max())


@matches_numpy()
def test_assigning_one_through_another_mask_or_to_another_dtype(xp):
    a, b = arrays(xp)
    mask, whole = a > 0, xp.zeros(SHAPE, "i2")
    whole[mask] = a[mask] * 1.5
    b[mask[::-1]] = a[mask]
    chosen = whole[mask]
    return whole, b, outcome(lambda: b.__setitem__(~mask, a[mask])), outcome(lambda: chosen.__iadd__(0.5)), chosen


def test_few_wait_at_once_and_one_in_much_use_is_made(device):
    a = arrays(fnp)[0]
    kept = [a[a == value % 5] for value in range(40)]
    assert sum(x._its_storage is None for x in kept) <= 16
    totals = [(kept[-1] * turn).sum() for turn in range(20)]
    assert kept[-1]._its_storage is not None
    assert_same(totals[-1], 19 * np.asarray(a)[np.asarray(a) == 4].sum())


def test_a_cpu_makes_the_many_that_a_program_keeps_by_one_mask_before_it_works_on_them(device):
    def work(xp):
        a, b = arrays(xp)
        mask = a < b
        kept = [(a + part)[mask] for part in range(6)]
        return [*kept, kept[0] * kept[1]]

    results = work(fnp)
    assert [x._its_storage is None for x in results] == [device != "cpu"] * 7
    assert_same(results, work(np))


def test_one_from_a_failed_array_raises_only_when_it_is_used(device, one_graph):
    a = pending(fnp, sample(5000))
    lost = a[pending(fnp, np.arange(5000) + 1)]
    chosen = lost[lost > 0]
    for use in (fl.synchronize, lambda: len(chosen), chosen.tolist):
        with pytest.raises(IndexError, match="5000"):
            use()
    lost[...] = 1
    fl.synchronize()
    assert lost.sum() == 5000


@pytest.mark.parametrize("name", ["sum", "var", "any"])
def test_a_small_array_and_a_pending_mask_are_no_fallback(device, name):
    def work(xp):
        small = xp.array(sample(100, "f8"))
        return getattr(small[small > arrays(xp)[0].min()], name)()

    with fl.settings(min_gpu_elements=None, host_fallback="raise"):
        assert_same(work(fnp), work(np), rtol=1e-13)


@matches_numpy()
@pytest.mark.parametrize("way", ["masks", "rows"])
def test_threads_may_update_parts_of_one_array_that_do_not_meet(xp, way):
    a, owner = xp.zeros((4, 1 << 15)), xp.arange(4 << 15).reshape(4, -1) % 4

    def masks(thread):
        mine = owner == thread
        for _ in range(10):
            a[mine] += 1
            xp.add(a, 1, out=a, where=mine)

    def rows(thread):
        for _ in range(200 if thread else 40):
            if thread:
                a[thread, :2000] += 1
            else:
                a[0] = a[0, ::-1] + 1
                float(a[0, 0])

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(masks if way == "masks" else rows, range(4)))
    finally:
        sys.setswitchinterval(interval)
    return a
