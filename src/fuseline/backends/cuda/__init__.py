"""NVIDIA GPUs, through the driver, NVRTC and cuBLAS."""

import ctypes
import importlib.util
import sys
from functools import cache

from fuseline.backends.protocol import Backend, DeviceInfo
from fuseline.errors import DeviceError

_EXTRA = 'fuseline\'s `cuda` extra: run `pip install ".[cuda]"` in its source folder'
REQUIREMENTS = f"an NVIDIA GPU, NVIDIA's driver 580 or later, and {_EXTRA}"


def _driver_present() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


@cache
def discover() -> list[DeviceInfo]:
    if not _driver_present():
        return []
    if not (_installed("cuda.bindings") and _installed("cuda.pathfinder")):
        raise DeviceError(f"NVIDIA's driver is here, but not {_EXTRA}")
    from fuseline.backends.cuda import compiler, driver

    found = driver.list_devices()
    if not found:
        return []
    try:
        oldest = min(compiler.architectures())
    except RuntimeError:
        raise DeviceError(f"NVRTC is missing. It comes with {_EXTRA}") from None
    usable = [info for info in found if compiler.architecture(info) >= oldest]
    if not usable:
        raise DeviceError(f"{found[0].name} is older than compute capability {oldest / 10}, where this NVRTC starts")
    return usable


def open_device(info: DeviceInfo) -> Backend:
    from fuseline.backends.cuda.backend import CudaBackend

    return CudaBackend(info)
