import asyncio
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.profiling.health import examine
from fuseline.runtime.log.records import lock

from support import backend, run_python
from support.mock_nvml import settle

emulated = pytest.mark.parametrize("device", ["emulated"], indirect=True)
USABLE = ("healthy", "warning")  # The machine that runs the tests may be hot.


@pytest.mark.every_platform
def test_the_probe_runs_a_kernel_whatever_the_settings(accelerator):
    before = fl.stats()
    with fl.settings(min_gpu_elements=1 << 30, usage_level="always_cpu"):
        assert accelerator.health().status in USABLE and fl.stats().launches == before.launches
        health = accelerator.health(probe=True)
    assert health.status in USABLE and "the probe kernel gave the right answer" in health.reasons
    assert health.device == str(accelerator.info) and fl.stats().launches > before.launches
    assert backend().host_memory or fl.stats().bytes_to_device > before.bytes_to_device


def test_the_async_twin_leaves_pending_work_right(accelerator):
    pending = xp.arange(100) * 3
    assert "the probe kernel gave the right answer" in asyncio.run(accelerator.health_async(probe=True)).reasons
    np.testing.assert_array_equal(pending, np.arange(100) * 3)


def test_a_snapshot_does_not_wait_for_the_runtime(accelerator):
    calls = [accelerator.health, accelerator.sensors, lambda: asyncio.run(accelerator.health_async())]
    with ThreadPoolExecutor(1) as pool, lock:
        health, sensors, later = (pool.submit(call).result(30) for call in calls)
    assert health.status in USABLE and later.status in USABLE and sensors.lost is None


@emulated
def test_the_probe_finds_wrong_answers(accelerator, monkeypatch):
    upload = backend().upload
    monkeypatch.setattr(backend(), "upload", lambda host, *rest: upload(np.zeros_like(host), *rest))
    health = accelerator.health(probe=True)
    assert (health.status, health.reasons[0]) == ("critical", "the probe kernel gave a wrong answer")


@emulated
def test_the_probe_does_not_swallow_the_program_s_errors(accelerator, one_graph):
    kept = xp.arange(10)[xp.arange(4) * 5]
    with pytest.raises(IndexError):
        accelerator.health(probe=True)
    del kept
    assert accelerator.health(probe=True).status in USABLE


@emulated
@pytest.mark.parametrize("probe", [False, True])
def test_a_lost_device_is_unavailable_with_its_first_cause(accelerator, monkeypatch, probe):
    def lost():
        raise fl.DeviceLostError("it is lost: an illegal address")

    with monkeypatch.context() as patch:
        patch.setattr(backend(), "active", lost)
        for health in (accelerator.health(probe), asyncio.run(accelerator.health_async(probe))):
            assert (health.status, health.score) == ("unavailable", 0)
            assert health.reasons[0] == accelerator.sensors().lost == "it is lost: an illegal address"


@emulated
def test_a_closed_accelerator_has_no_health(accelerator):
    accelerator.close()
    for call in (accelerator.health, accelerator.sensors, lambda: asyncio.run(accelerator.health_async())):
        with pytest.raises(fl.DeviceError, match="is closed"):
            call()


@pytest.fixture
def card(accelerator):
    if accelerator.info.vendor != "NVIDIA" or not accelerator.info.bus_id or not shutil.which("nvidia-smi"):
        pytest.skip("needs an NVIDIA card and nvidia-smi")
    return accelerator.info


def smi(card, *fields):
    command = ["nvidia-smi", "-i", card.bus_id, f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip().split(", ")


# Each reading, nvidia-smi's name for it, its unit there, and how far it may move between two looks.
SMI = {
    "temperature": ("temperature.gpu", 1, 5),
    "memory_temperature": ("temperature.memory", 1, 5),
    "power": ("power.draw", 1, 40),
    "power_limit": ("enforced.power.limit", 1, 0.01),
    "fan": ("fan.speed", 1, 10),
    "utilization": ("utilization.gpu", 1, 25),
    "clock": ("clocks.sm", 1, 100),
    "memory_clock": ("clocks.mem", 1, 10),
    "memory_used": ("memory.used", 1 << 20, 64),
    "memory_total": ("memory.total", 1 << 20, 1),
    "ecc_corrected": ("ecc.errors.corrected.volatile.total", 1, 0),
    "ecc_uncorrected": ("ecc.errors.uncorrected.volatile.total", 1, 0),
}


def test_readings_agree_with_nvidia_smi(accelerator, card):
    uuid, mig = smi(card, "uuid", "mig.mode.current")
    if mig == "Enabled":
        pytest.skip("nvidia-smi describes the whole card, and this is a part of it")
    assert f"GPU-{card.uuid}" == uuid or (card.platform != "cuda" and card.uuid is None)

    def agrees(name, told, *readings):
        _, unit, slack = SMI[name]
        if "N/A" in told or "Not Supported" in told:
            return not any(readings)
        ours = [reading.value / unit for reading in readings if reading]
        return bool(ours) and min(ours) - slack <= float(told) <= max(ours) + slack

    differing = dict.fromkeys(SMI)
    for _ in range(5):  # The card may still be settling from earlier work.
        before = accelerator.sensors().readings
        told = dict(zip(SMI, smi(card, *(field for field, _, _ in SMI.values())), strict=True))
        after = accelerator.sensors().readings
        looks = {name: (told[name], before.get(name), after.get(name)) for name in differing}
        if not (differing := {name: look for name, look in looks.items() if not agrees(name, *look)}):
            break
    assert differing == {}


def test_a_real_card_is_healthy_and_has_its_slow_sensors_in_time(accelerator, card):
    assert accelerator.health().status == "healthy"
    settle()
    assert {"pcie_sent", "pcie_received"} <= set(accelerator.health().readings)
    assert {"pcie_sent", "temperature"} <= set(examine(card, patient=True).readings)


def test_examining_a_real_card_makes_no_context(card):
    if card.platform != "cuda":
        pytest.skip("needs CUDA")
    code = f"""
        from cuda.bindings import driver
        from fuseline.backends import platforms
        from fuseline.profiling.health import examine
        health = examine(platforms.named("{card}"))
        _, _, active = driver.cuDevicePrimaryCtxGetState(driver.cuDeviceGet({card.index})[1])
        print("temperature" in health.readings, active)
    """
    assert run_python(code=code).stdout.split() == ["True", "0"]
