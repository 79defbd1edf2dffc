"""An error is raised where NumPy raises it, and floating-point errors are reported when the program asks."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.numpy.core import bounds

from support import assert_same, backend, counted, matches_numpy, outcome, pending, run_python

pytestmark = pytest.mark.every_platform
N = 4200

BAD_DATA = """a[i + 1]; a.__setitem__(i + 1, 0); xp.add.at(a, i + 1, 1); a.take(-i - 2); i ** (i - 1)
    xp.choose(i, [0, 1]); xp.add.reduceat(a, i + 1); xp.nanargmax(nans.reshape(-1, 4), axis=1); xp.histogram(nans)
    xp.quantile(a, a[:2] + 2); xp.ravel_multi_index((i, i), (3, 3)); i.__setitem__(0, nans.max()); xp.repeat(a, i - 1)
    xp.random.default_rng(0).normal(0, a - 1); xp.bincount(i - 1); xp.linalg.cholesky(-xp.eye(70))"""
BAD_FLOATS = """1 / a; a / 0; xp.log(a); xp.sqrt(a - 1); xp.exp(a + 800); i // 0; (a + 1e308).sum(); xp.cumprod(a + 2)
    a.__itruediv__(0); xp.divide(1, a, out=a); (a + 1e200) @ (a + 1e200); nans.astype(int); (a + 1e300).astype("f4")
    i.__setitem__(..., nans); xp.multiply.reduce(a + 2); xp.multiply.accumulate(a + 2); 1 / a[a < 9]
    xp.divide.at(a, i, 0); a.min() / a.min(); xp.linalg.norm(a + 1e200); a[a < 0].mean(); xp.where(a > 0, 1 / a, 0)"""


def each(calls):
    return pytest.mark.parametrize("text", [text.strip() for text in calls.replace("\n", ";").split(";")])


def operands(xp):
    hosts = {"a": np.arange(float(N)), "i": np.arange(N), "nans": np.full(N, np.nan)}
    return {"xp": xp} | {name: pending(xp, host) for name, host in hosts.items()}


@each(BAD_DATA)
@matches_numpy()
def test_an_error_about_data_is_raised_in_the_try_and_changes_nothing(xp, text):
    names = operands(xp)
    found = outcome(lambda: eval(text, names) is None)
    assert isinstance(found, str)
    return found, names["a"], names["i"]


@matches_numpy()
def test_a_worker_thread_raises_its_own_error(xp):
    names = operands(xp)
    with ThreadPoolExecutor(1) as pool:
        return outcome(pool.submit(eval, "a.__setitem__(i + 1, 0)", names).result), names["a"]


@pytest.mark.parametrize("calls", [1, 3])
def test_a_jitted_function_raises_in_the_try_around_its_call(device, calls):
    look_up, table = fl.jit(lambda table, index: table[index + 1]), fnp.arange(N)
    for _ in range(calls - 1):
        look_up(table, fnp.zeros(N, int))
    with pytest.raises(IndexError):
        look_up(table, fnp.arange(N))


UNHANDLED = """
    import fuseline as fl, fuseline.numpy as np
    a = np.arange(5000.0)
    a[np.arange(5000) * 2] = 1
    print("went on", flush=True)
    for _ in range(2):
        try:
            print(a.sum())
        except IndexError as error:
            print(error)
"""


def test_with_no_handler_only_a_gpu_goes_on(device):
    if device == "emulated" or ":" in fl.get_config().device:
        pytest.skip("another process does not have this device")
    done = run_python(code=UNHANDLED, check=False, FUSELINE_DEVICE=fl.get_config().device)
    if backend().host_memory:
        assert not done.stdout and "out of bounds" in done.stderr
    else:
        assert done.stdout.startswith("went on") and done.stdout.count("out of bounds") == 2


def caught(text, names):
    try:
        eval(text, names)
    except (FloatingPointError, RuntimeWarning) as error:
        return type(error).__name__, str(error)
    return None


@each(BAD_FLOATS)
@pytest.mark.parametrize("how", ["errstate", "filter"])
@matches_numpy()
def test_a_floating_point_error_is_raised_when_the_program_asks(xp, text, how):
    names = operands(xp)
    with xp.errstate(all="raise") if how == "errstate" else warnings.catch_warnings(action="error"):
        found = caught(text, names)
    assert found is not None
    return found, names["a"]


@matches_numpy()
def test_seterr_calls_back(xp):
    heard, a = [], operands(xp)["a"]
    before, callback = xp.seterr(divide="call"), xp.seterrcall(lambda kind, _: heard.append(kind))
    try:
        return heard, 1 / a, fl.jit(xp.reciprocal)(a), fl.jit(xp.reciprocal)(a)
    finally:
        xp.seterr(**before)
        xp.seterrcall(callback)


def test_ignoring_errors_keeps_the_kernels(device):
    a = operands(fnp)["a"]
    with counted() as grown, np.errstate(all="ignore"):
        result = 1 / a + 1
        assert len(fl.explain(result).kernels) == 1
        assert_same(result, 1 / np.arange(float(N)) + 1)
    assert not grown["host_fallbacks"]


@pytest.mark.parametrize("good_calls", [0, 2])
def test_what_a_jitted_function_wrote_after_its_error_cannot_be_read(device, good_calls):
    @fl.jit
    def step(a, index, count):
        a[index] = 5
        count += 1

    a, count = fnp.zeros(N), fnp.zeros(N)
    for _ in range(good_calls):
        step(a, fnp.arange(N), count)
    with pytest.raises(IndexError):
        step(a, fnp.arange(N) + 1, count)
    assert outcome(count.tolist) == "IndexError"


def test_a_jitted_function_that_catches_an_error_runs_as_python(device):
    @fl.jit
    def look_up(a, index):
        try:
            return a[index]
        except IndexError:
            return a * 0

    with pytest.warns(fl.JitWarning, match="could catch an error"):
        found = [look_up(fnp.ones(N), fnp.arange(N) + shift) for shift in (0, 0, 1)]
    assert_same(found, [np.ones(N), np.ones(N), np.zeros(N)])


def test_slices_of_one_index_array_are_checked_together_until_it_changes(device):
    x, order = fnp.arange(40_000.0) * 2, fnp.arange(40_000)[::-1] + 0
    with fl.settings(min_gpu_elements=0):
        for start in range(0, 4000, 500):
            assert np.array_equal(x[order[start : start + 500]], 2.0 * (39_999 - np.arange(start, start + 500)))
        assert bounds.within(order[7:9], 0, 39_999)
        order[4100] = 40_000
        for start in range(0, 4000, 500):
            x[order[start : start + 500]]
        with pytest.raises(IndexError, match="index 40000"):
            x[order[4000:4500]]
