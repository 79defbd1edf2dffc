"""Several devices in one process, and a device that lacks a dtype."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.runtime.launch import cpu_fallback

from support import assert_same, backend, counted, sample

HOST = sample((70, 90))


@pytest.fixture
def pair(device_name):
    """Two emulated GPUs, of which the first is selected."""
    first, second = device_name("emulated"), device_name("wave64")
    fl.configure(device=first)
    return first, second


@pytest.mark.every_platform
@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a.T, lambda a: a[::-2, 3:], lambda a: a[:0], lambda a: a[1, 2]]
)
def test_an_array_goes_to_another_device_and_back(device, device_name, view, one_graph):
    here, other = xp.array(HOST).device, device_name("wave64")
    original = xp.array(HOST) + 0
    moved = view(original).to_device(other)
    original += 1
    doubled = moved * 2
    assert str(moved.device) == other and (str(doubled.device) == other or not moved.size)
    assert doubled.to_device(here).device == here
    assert_same([doubled.to_device(here), original], [view(HOST) * 2, HOST + 1])


@pytest.mark.parametrize("peer_access", [True, False])
def test_peer_access(pair, peer_access):
    fl.configure(peer_access=peer_access)
    fl.evaluate(a := xp.array(HOST) * 2)
    with counted() as grown:
        b = a.to_device(pair[1])
    direct, through_host = HOST.nbytes * peer_access, HOST.nbytes * (not peer_access)
    assert [grown[f"bytes_to_{end}"] for end in ("peers", "host", "device")] == [direct, through_host, through_host]
    assert b.to_device(pair[1]) is b
    assert_same(b, HOST * 2)


MIXES = [
    lambda a, b: a + b,
    lambda a, b: a @ b.T,
    lambda a, b: a.__setitem__(..., b),
    lambda a, b: a.__iadd__(b),
    lambda a, b: xp.concatenate([a, b]),
    lambda a, b: a[(b > 0).astype(int)],
    lambda a, b: xp.kron(a[:2], b[:2]),
    lambda a, b: fl.jit(lambda x, y: x + y)(a, b),
]


@pytest.mark.parametrize("mix", MIXES)
def test_mixing_two_gpus_is_an_error_that_poisons_nothing(pair, mix):
    a = xp.array(HOST) + 1
    with fl.settings(device=pair[1]):
        b = xp.ones(HOST.shape, "f4") * 2
    with pytest.raises(fl.MixedDevicesError, match=r"from cpu:10\d and from cpu:10\d.*to_device"):
        mix(a, b)
    assert_same(a + b.to_device(a.device), HOST + 3)


@pytest.mark.parametrize("usual", ["emulated", "cpu"])
@pytest.mark.parametrize("jit", [False, True])
def test_work_follows_its_arrays_whatever_the_settings_name(pair, device_name, usual, jit):
    def program(xp, x, index):
        y = xp.roll(x, 1) + np.ones(x.shape, "f4") + xp.zeros_like(x)
        y[index] = x[:40]
        return y - y.mean(0).round()

    fl.configure(device=device_name(usual), min_gpu_elements=0)
    index, run = np.arange(40) % 7, (fl.jit if jit else lambda f: f)(lambda *arrays: program(xp, *arrays))
    for place in (pair[1], pair[0], pair[1], pair[1], "cpu:0"):
        result = run(xp.array(HOST, device=place), xp.array(index, device=place))
        assert str(result.device) == str(xp.sort(result).device) == place
        assert_same(result, program(np, HOST, index))


def test_the_device_argument(pair):
    a = xp.arange(5000, device=pair[1])
    assert {str(x.device) for x in (a, xp.zeros(3, device=a.device), xp.asarray(a), xp.ones_like(a))} == {pair[1]}
    assert str(xp.asarray(a, device=pair[0]).device) == str(xp.ones_like(a, device=pair[0]).device) == pair[0]
    assert str(a.device) == pair[1]
    with pytest.raises(ValueError, match="device is 'gpu'"):
        a.to_device("gpu")
    assert_same(a.to_device("cpu") + a, np.arange(5000) * 2)


def test_always_cpu_takes_work_from_a_gpu(pair):
    a = xp.array(HOST) + 1
    fl.synchronize()
    with fl.settings(usage_level="always_cpu"), counted() as grown:
        a[0] = 5
        assert_same(a * 2, np.vstack([np.full((1, 90), 5, "f4"), HOST[1:] + 1]) * 2)
    assert not grown["bytes_to_device"]


@pytest.fixture
def no_float64(device_name, monkeypatch):
    fl.configure(device=device_name("modest"), min_gpu_elements=0)
    monkeypatch.setattr(cpu_fallback, "_warned", set())


def test_the_cpu_takes_over_the_work_that_needs_a_missing_dtype(no_float64):
    def program(xp, x):
        wide = xp.maximum(x.astype("f8") @ x.T.astype("f8") + x[:, 0].astype("f8"), 0)
        wide[[3, 5, 3]] = wide[:3]
        return wide, wide.sum(), xp.roll(wide.astype("f4"), 1) @ x + 0

    with pytest.warns(fl.HostFallbackWarning, match=r"cpu:104 lacks float64.* at test_devices.py:\d+") as caught:
        for _ in range(3):
            with counted() as grown:
                assert_same(program(xp, xp.array(HOST)), program(np, HOST))
            assert 0 < grown["host_fallbacks"] < grown["launches"] and not grown["bytes_spilled"]
    assert len(caught) == 1
    assert "lacks float64" in fl.explain(xp.array(HOST).astype("f8")).kernels[0].source


def test_a_cpu_fallback_can_be_refused_and_the_rest_still_runs(no_float64):
    fl.configure(host_fallback="raise")
    x = xp.array(HOST)
    narrow, wide = x + 1, x.astype("f8") * 2
    with pytest.raises(fl.HostFallbackError, match="lacks float64"):
        np.asarray(wide)
    assert_same([narrow, x], [HOST + 1, HOST])


def test_what_was_computed_on_a_device_stays_there(pair):
    with fl.settings(device=pair[1]):
        (fetched,), small = fl.prefetch([HOST]), xp.arange(90.0)
        fl.evaluate(grown_large := small[:, None] * small)
    results = [fetched + 1, grown_large + 1, xp.meshgrid(np.ones(5000), fetched[0])[0], xp.zeros_like(a=fetched)]
    with counted() as grown:
        fl.evaluate(results[:2])
    assert {str(x.device) for x in results} == {pair[1]} and not grown["bytes_to_host"] + grown["bytes_to_peers"]
    with pytest.raises(fl.MixedDevicesError):
        fetched + xp.ones(HOST.shape)
    assert_same(grown_large + xp.ones((90, 90)), np.arange(90.0)[:, None] * np.arange(90.0) + 1)


def test_a_jitted_function_that_runs_as_python_makes_its_arrays_in_the_same_place(pair):
    @fl.jit
    def function(x):
        y = x + xp.ones(HOST.shape, "f4")
        return y if y.sum() > 0 else -y

    with pytest.warns(fl.JitWarning):
        assert_same([function(xp.array(HOST, device=pair[1])) for _ in range(2)], [HOST + 1] * 2)


def test_a_kernel_that_a_driver_refuses_runs_on_the_cpu(no_float64, monkeypatch, no_kernel_is_refused):
    def compile(self, source):
        if "cbrtf(" in source:
            raise fl.CompileError("internal error 7")
        return source.encode()

    monkeypatch.setattr(type(backend().compiler), "compile", compile)
    x = xp.array(HOST)
    with pytest.warns(fl.HostFallbackWarning, match="internal error 7"), counted() as grown:
        assert_same([xp.cbrt(x), x[0] * 3 - 1], [np.cbrt(HOST), HOST[0] * 3 - 1], ulp=4)
    assert (grown["host_fallbacks"], grown["launches"]) == (1, 2)
    no_kernel_is_refused.clear()
