import copy
import pickle
import warnings

import numpy as np
import pytest
from PIL import Image

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.numpy.dispatch import fallback

from support import assert_same, counted, matches_numpy, outcome, sample


@matches_numpy()
def test_functions_with_no_kernel_give_numpys_answers(xp):
    a = xp.array(sample((70, 70), "f8")) + xp.eye(70) * 50
    plain = xp.sort(a), a.cumsum(0), xp.unique(a, return_counts=True), xp.median(a), xp.nonzero(a > 3), xp.modf(a / 3)
    nested = (
        xp.block([[a, a]]),
        xp.linalg.eig(a).eigenvalues,
        xp.r_[a[0], 1],
        xp.add.accumulate(a),
        xp.log(a + 0j),
    )
    return plain, nested, xp.allclose(a, a), xp.apply_along_axis(lambda row: xp.max(row), 1, a), xp.vectorize(abs)(a[0])


@matches_numpy()
def test_functions_that_write_to_an_argument(xp):
    arrays = [xp.array(sample((80, 80), "f8", seed)) + 0 for seed in range(10)]
    xp.fill_diagonal(arrays[0], 9)
    xp.copyto(arrays[1][::2], 5, where=arrays[1][::2] > 0)
    arrays[2][:, 3].sort()
    xp.add.at(arrays[3], ([0, 0], [1, 1]), 1)
    assert xp.cumsum(arrays[0], 0, out=arrays[4]) is arrays[4]
    xp.put(arrays[5], [1, 2], 7)
    xp.nan_to_num(xp.divide(arrays[6], 0, out=arrays[6]), copy=False)
    xp.random.default_rng(0).shuffle(arrays[7])
    xp.modf(arrays[0] / 4, arrays[8], arrays[9])
    return arrays


@matches_numpy()
def test_an_output_passed_by_position_and_options_that_allow_a_write(xp):
    a, b, c = (xp.array(sample(5000, "f8", seed)) + 0 for seed in range(3))
    xp.cumsum(a, 0, None, b)
    xp.nan_to_num(xp.divide(c, 0, out=c), False)
    return b, c, xp.median(a, overwrite_input=True)


@matches_numpy()
def test_random_numbers_are_numpys_on_request(xp):
    xp.random.seed(3)
    generator = xp.random.default_rng(5)
    assert isinstance(generator, xp.random.Generator) and type(generator.random(3)) is xp.ndarray
    return xp.random.rand(5000) * 2, generator.normal(xp.arange(4.0)), generator.integers(9), xp.random.permutation(5)


def test_a_fallback_is_counted_and_warns_once_at_the_users_line(device, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    with counted() as grown, pytest.warns(fl.HostFallbackWarning, match="trim_zeros") as caught:
        results = [fnp.trim_zeros(fnp.arange(5)[::-1]) for _ in range(3)]
    assert (grown["host_fallbacks"], len(caught), caught[0].filename) == (3, 1, __file__)
    assert type(results[0]) is fnp.ndarray


def test_host_fallback_setting(device, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    a = fnp.arange(5)
    with fl.settings(host_fallback="raise"), pytest.raises(fl.HostFallbackError, match="byteswap"):
        a.byteswap()
    with fl.settings(host_fallback="allow"), warnings.catch_warnings(action="error"):
        assert_same(a.byteswap(), np.arange(5).byteswap())


def test_small_work_is_done_by_numpy_and_is_no_fallback(device):
    fl.configure(min_gpu_elements=None, host_fallback="raise")
    fl.synchronize()
    with counted() as grown:
        a = fnp.sort(fnp.linspace(0, 1, 50) * 2 + fnp.ones(50))
        a[3:9] += a.std() + fnp.roll(a, 1)[[1]] @ a[:1]
        assert a.argmax() >= 0
    assert not any(grown.values())


def test_other_libraries_take_our_arrays(device, threshold):
    host = sample((70, 80, 3), "u1")
    a = fnp.array(host) + 0
    assert_same(np.asarray(Image.fromarray(a[::-1])), host[::-1])
    assert_same(fnp.array(Image.fromarray(host)), host)
    assert_same(
        [np.concatenate([a, a]), np.sum(a), np.from_dlpack(a, device="cpu"), host[a[0, :, 0] % 9]],
        [np.concatenate([host, host]), host.sum(), host, host[host[0, :, 0] % 9]],
    )
    for twin in (pickle.loads(pickle.dumps(a)), copy.copy(a), copy.deepcopy([a])[0]):
        twin += 1
        assert_same([twin, a], [host + 1, host])


def test_views_of_memory_that_is_not_ours_still_write_through(device):
    raw, real = bytearray(4), np.zeros((2, 2))
    fnp.frombuffer(raw, "u1")[1] = 7
    fnp.reshape(real, 4)[1] = 7
    fnp.split(real, 2)[1][:] = 3
    assert (list(raw), real.tolist()) == ([0, 7, 0, 0], [[0, 7], [3, 3]])


def test_a_scripts_subclass_is_a_numpy_subclass(device):
    class Tagged(fnp.ndarray):
        tag = "mine"

    assert (fnp.arange(3).view(Tagged) + 1).tag == "mine"


def test_every_name_of_numpy_is_there():
    assert [name for name in np.__all__ if not hasattr(fnp, name)] == []
    with pytest.raises(AttributeError, match="no_such_thing"):
        fnp.no_such_thing  # noqa: B018


@matches_numpy()
def test_shuffles_and_generators_of_every_kind(xp):
    twin = pickle.loads(pickle.dumps(copy.deepcopy(xp.random.default_rng(0))))
    makers = [xp.random.RandomState(0), xp.random.Generator(xp.random.PCG64(0)), twin, twin.spawn(1)[0]]
    results = []
    for maker in [*makers, copy.deepcopy(makers[0])]:
        rows, numbers, arrays = xp.arange(10).reshape(5, 2), list(range(8)), [xp.full(2, k) for k in range(5)]
        for items in (rows, numbers, arrays):
            maker.shuffle(items)
        results.append((rows, numbers, arrays, maker.choice(rows[:, 0], 3, replace=False), maker.permutation(rows)))
    return results


@matches_numpy()
def test_views_that_a_fallback_makes_of_a_sparse_view(xp):
    m = xp.arange(10000.0).reshape(100, 100)
    windows = xp.lib.stride_tricks.as_strided(m[:, 0], (98, 3), m[:, 0].strides * 2)
    turned, diagonal = xp.einsum("ij->ji", m[:, :3]), xp.diag(m)
    m *= 2
    turned[1] = -1
    return windows, turned, m, diagonal, diagonal.flags.writeable


@matches_numpy()
def test_a_callback_runs_once_and_may_write(xp):
    calls, m = [], xp.ones((4, 3))

    def bump(row, seen):
        seen.append(len(seen))
        row += len(seen)
        return row

    return xp.apply_along_axis(bump, 1, m, calls), calls, m


@matches_numpy()
def test_odd_arguments(xp):
    a, whole = xp.arange(5000, dtype="f4") + 1, xp.arange(5000) + 2**60
    names = {"xp": xp, "np": np, "a": a, "whole": whole, "pickle": pickle, "big": np.arange(3, dtype=">i4")}
    calls = """xp.array([whole, a], dtype='i8'); (a > 2) ** 2; xp.concatenate([a, 1.0], axis=None); bytes(a[:2])
        (-np.inf * a).max() ** 0.5; xp.sum(a, keepdims=np._NoValue); xp.array(big).tobytes(); a.copy().fill(a)
        xp.round(a, 1.5); a.sum(axis=True); xp.zeros_like(a=a); xp.add(a, 1, out=a.copy(), where=1); bytes(a.data)
        xp.power(2, xp.array([-1, 2]), out=xp.zeros(2, int), where=xp.array([False, True])); a.max()[None].__iadd__(1)
        xp.take(a * np.float64(1), [1], out=a[:1].copy()); xp.matmul(xp.eye(2), xp.eye(2), out=xp.zeros((2, 2, 2)))
        pickle.loads(pickle.dumps((xp.median, xp.linalg.norm, xp.exp)))[0](a); b'fuseline' in pickle.dumps(a)"""
    return {text: outcome(lambda: eval(text.strip(), names)) for text in calls.replace("\n", ";").split(";")}
