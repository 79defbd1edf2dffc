"""Check an open device's health: read its sensors, see whether this process has lost it, and probe its arithmetic.

Only the probe takes the runtime's lock, so a snapshot returns even while another thread is in a flush or a wait.
"""

from dataclasses import replace

import numpy as np

import fuseline.numpy as xp
from fuseline.backends import sensors as sensing
from fuseline.backends.protocol import DeviceInfo
from fuseline.backends.sensors.readings import Sensors
from fuseline.config import settings
from fuseline.errors import CompileError, DeviceError, DeviceLostError, HostFallbackError, OutOfMemoryError
from fuseline.profiling.health import CRITICAL, HEALTHY, UNAVAILABLE, WARNING, Finding, Health, assess
from fuseline.runtime.device import Device


def _loss(device: Device) -> str | None:
    try:
        with device.backend.active():
            return None
    except DeviceError as error:
        return str(error)


def sensors(device: Device, patient: bool = False) -> Sensors:
    found = sensing.read(device.backend.info, patient)
    return replace(found, lost=_loss(device) or found.lost)


def _computes_correctly(info: DeviceInfo) -> bool:
    """The numbers are new each time, so that what an earlier probe left in memory cannot pass. Their sums are exact."""
    host = np.random.default_rng().integers(-100, 100, (64, 256), np.int32)
    with settings(device=info, device_filter=None, usage_level="default", min_gpu_elements=0, host_fallback="raise"):
        found = np.asarray(((ours := xp.asarray(host)) * ours + 3).astype(np.float32).sum(1))
    return np.array_equal(found, (host * host + 3).sum(1))


def _probe(info: DeviceInfo) -> Finding:
    try:
        if _computes_correctly(info):
            return Finding(HEALTHY, "the probe kernel gave the right answer")
        return Finding(CRITICAL, "the probe kernel gave a wrong answer")
    except DeviceLostError as error:
        return Finding(UNAVAILABLE, str(error))
    except OutOfMemoryError as error:
        return Finding(WARNING, f"the probe kernel had no room: {error}")
    except (CompileError, DeviceError, HostFallbackError) as error:
        return Finding(CRITICAL, f"the probe kernel failed: {error}")


def health(device: Device, probe: bool = False, patient: bool = False) -> Health:
    info = device.backend.info
    found = sensors(device, patient)
    return assess(str(info), info.name, found, [_probe(info)] if probe and not found.lost else [])
