"""Which device the settings mean, on made-up machines and on this one."""

import dataclasses
import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.backends import installation, platforms

from support import assert_same, run_python

CPU = platforms.host()


def card(place, name="GeForce", vendor="NVIDIA", kind="discrete", bus_id=None):
    platform, index = place.split(":")
    return dataclasses.replace(
        CPU, platform=platform, index=int(index), name=name, vendor=vendor, kind=kind, bus_id=bus_id
    )


WORKSTATION = [
    card("cuda:0", bus_id="0000:01:00.0"),
    card("opencl:0", "pthread", "Intel", "software"),
    card("opencl:1", "Iris Xe", "Intel", "integrated"),
    card("opencl:2", bus_id="0000:01:00.0"),
    card("opencl:3", "Radeon RX 6800", "AMD"),
    card("vulkan:0", "Radeon PRO W6600 (RADV)", "AMD"),
    card("vulkan:1", "Radeon RX 6800 (RADV)", "AMD"),
    card("vulkan:2", "Intel Graphics", "Intel", "integrated"),
    card("vulkan:3"),
]


@pytest.fixture
def machine(monkeypatch):
    """Call it with the devices, and with the error of each broken platform."""
    monkeypatch.setattr(platforms, "problems", {})
    monkeypatch.setattr(platforms, "may_have_gpu", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    platforms._warn_once.cache_clear()
    fl.configure(preferred_platforms="cuda opencl hip d3d12 metal vulkan")

    def have(found, **broken):
        def platform(name):
            def discover():
                if name in broken:
                    raise fl.DeviceError(broken[name])
                return [info for info in (*found, CPU) if info.platform == name]

            return SimpleNamespace(discover=discover, advice=lambda: "Install it.")

        monkeypatch.setattr(platforms, "platform", platform)

    return have


def chosen(open=str, **settings):
    return platforms.choose(fl.get_config().replace(**settings), open)


def test_a_card_is_listed_once_under_its_first_platform(machine):
    machine(WORKSTATION)
    assert " ".join(map(str, fl.devices())) == "cuda:0 opencl:3 opencl:1 vulkan:0 cpu:0 opencl:0"
    assert len(fl.devices(all=True)) == len(WORKSTATION) + 1
    with fl.settings(preferred_platforms="vulkan"):
        assert " ".join(map(str, fl.devices())) == "vulkan:0 vulkan:1 vulkan:3 vulkan:2 cpu:0 opencl:0"


def test_two_cards_of_one_model_are_told_apart_by_their_places(machine):
    machine(
        [
            card("cuda:0", bus_id="b"),
            card("opencl:0", bus_id="a"),
            card("opencl:1", bus_id="b"),
            card("opencl:2", bus_id="a"),
        ]
    )
    assert " ".join(map(str, fl.devices())) == "cuda:0 opencl:0 cpu:0"


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({}, "cuda:0"),
        ({"preferred_platforms": "Vulkan, cuda"}, "vulkan:0"),
        ({"preferred_platforms": ["hip"]}, "cpu:0"),
        ({"device": "opencl"}, "opencl:2"),
        ({"device": "opencl:0"}, "opencl:0"),
        ({"device_filter": lambda info: info.vendor == "AMD"}, "opencl:3"),
        ({"device_filter": lambda info: info.kind == "cpu"}, "cpu:0"),
        ({"device": "vulkan", "device_filter": lambda info: info.vendor == "Intel"}, "vulkan:2"),
        ({"device": "cuda", "usage_level": "always_cpu"}, "cpu:0"),
    ],
)
def test_choosing(machine, settings, wanted):
    machine(WORKSTATION)
    assert chosen(**settings) == wanted


def test_auto_starts_no_portable_driver_where_no_gpu_has_a_node(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(installation.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(os.path, "exists", lambda path: False)
    monkeypatch.setattr(platforms, "may_have_gpu", lambda: installation.may_have_gpu(tmp_path))
    machine([card("vulkan:0")])
    (tmp_path / "null").touch()
    assert (chosen(), chosen(device="vulkan"), str(fl.devices()[0])) == ("cpu:0", "vulkan:0", "vulkan:0")
    for node in ("dri", "dxg", "kfd", "nvidia0"):
        (tmp_path / node).touch()
        assert chosen() == "vulkan:0"
        (tmp_path / node).unlink()
    monkeypatch.setattr(installation.platform, "machine", lambda: "aarch64")
    assert chosen() == "vulkan:0"


def test_auto_takes_no_software_driver_and_no_card_that_is_hidden(machine, monkeypatch):
    machine([card("opencl:0", kind="software"), card("vulkan:0")])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert chosen() == "cpu:0"


def test_a_missing_index_warns_and_takes_the_first(machine):
    machine(WORKSTATION)
    with pytest.warns(RuntimeWarning, match="no device cuda:7"):
        assert chosen(device="cuda:7") == "cuda:0"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "hip"}, "no hip device. Install it."),
        ({"device_filter": lambda info: False}, r"device_filter rejects.*cuda:0 \(GeForce\)"),
        ({"device": "opencl:1", "device_filter": lambda info: info.index == 2}, "device_filter rejects.*opencl:1"),
        ({"usage_level": "always_gpu", "device_filter": lambda info: info.kind == "cpu"}, "device_filter rejects"),
        ({"usage_level": "always_gpu", "device": "cpu"}, "always_gpu"),
        ({"usage_level": "always_gpu", "device": "opencl:0"}, "always_gpu"),
    ],
)
def test_refusals(machine, settings, message):
    machine(WORKSTATION)
    with pytest.raises(fl.DeviceError, match=message):
        chosen(**settings)


def test_auto_passes_over_broken_drivers_and_keeps_the_reasons(machine):
    def open(info):
        if info.platform == "opencl":
            raise fl.DeviceError("no context")
        return str(info)

    machine([card("opencl:0")], cuda="driver mismatch")
    with pytest.warns(RuntimeWarning) as caught:
        assert [chosen(open) for _ in range(2)] == ["cpu:0"] * 2
    assert len(caught) == 2
    with pytest.raises(fl.DeviceError, match=r"cuda: driver mismatch.*opencl:0: no context"):
        chosen(open, usage_level="always_gpu")
    with pytest.raises(fl.DeviceError, match="driver mismatch"):
        chosen(device="cuda")


def test_a_missing_platform_is_an_error_at_the_call_and_nothing_is_lost():
    name, earlier = "d3d12" if sys.platform == "darwin" else "metal", xp.ones(5000) + 1
    with fl.settings(device=name), pytest.raises(fl.DeviceError, match=f"no {name} device. It exists only on"):
        xp.ones(5000)
    assert_same(earlier * 2, np.full(5000, 4.0))


def test_importing_touches_no_device_and_starts_no_thread():
    code = """
        import sys, threading, fuseline, fuseline.numpy as xp
        assert float((xp.arange(5) * 2).sum()) == 20
        drivers = "llvmlite", "cuda.bindings", "pyopencl", "wgpu", "ml_dtypes"
        print(threading.active_count(), [module for module in drivers if module in sys.modules])
    """
    assert run_python(code=code).stdout.strip() == "1 []"


def test_doctor_runs_a_kernel_on_each_device_and_says_what_is_missing():
    report, found = run_python("-m", "fuseline", "doctor").stdout, fl.devices(all=True)
    assert all(f"{info}: {info.name}" in report for info in found)
    assert report.count("ran a kernel") == len(found)
    assert "no device. It exists only on" in report


def test_doctor_outlives_a_driver_that_ends_its_process(tmp_path, monkeypatch):
    from fuseline.cli import doctor

    (tmp_path / "wgpu.py").write_text("import os, sys; print('bad driver', file=sys.stderr); os._exit(9)")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    ((well, text),) = doctor._findings("vulkan")
    assert not well and "status 9" in text and "bad driver" in text
