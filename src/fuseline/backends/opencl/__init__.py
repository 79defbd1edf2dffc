"""Any device with a driver for OpenCL 1.2 or later, through pyopencl."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

from fuseline.backends import clashes
from fuseline.backends.installation import extra, installed
from fuseline.backends.protocol import Backend, DeviceInfo
from fuseline.config import Config

_NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
_REGISTRY = Path("/etc/OpenCL/vendors")


@cache
def discover() -> list[DeviceInfo]:
    try:
        from fuseline.backends.opencl.devices import find_devices
    except ImportError:  # pyopencl is missing, or the system's OpenCL loader is
        return []
    clashes.refuse_beside(clashes.COMGR, "import pyopencl; [p.get_devices() for p in pyopencl.get_platforms()]")
    return [device.info for device in find_devices()]


def open_device(info: DeviceInfo, config: Config) -> Backend:
    from fuseline.backends.opencl.backend import OpenCLBackend
    from fuseline.backends.opencl.devices import find_devices

    return OpenCLBackend(find_devices()[info.index], config)


def _nvidia_is_unregistered() -> bool:
    """Containers are often given the driver's library without the file by which the loader finds it."""
    try:
        ctypes.CDLL(_NVIDIA_LIBRARY)
        return not any(b"libnvidia-opencl" in file.read_bytes() for file in _REGISTRY.glob("*.icd"))
    except OSError:
        return False


def advice() -> str:
    binding = "" if installed("pyopencl") else f"It needs {extra('opencl')}. "
    if sys.platform == "darwin":
        return f"{binding}The driver comes with macOS."
    if sys.platform == "win32":
        return f"{binding}The driver comes with the GPU vendor's graphics driver; install or update that."
    if chosen := os.environ.get("OCL_ICD_VENDORS"):
        binding += f"OCL_ICD_VENDORS hides every driver that is not in {chosen}. "
    if _nvidia_is_unregistered():
        return (
            f"{binding}NVIDIA's OpenCL driver is here, but no .icd file names it. Run "
            f"`sudo mkdir -p {_REGISTRY} && echo {_NVIDIA_LIBRARY} | sudo tee {_REGISTRY / 'nvidia.icd'}`."
        )
    return (
        f"{binding}It needs a driver: NVIDIA's own, or on Debian and Ubuntu `sudo apt install` with "
        "intel-opencl-icd for Intel, mesa-opencl-icd for AMD, or pocl-opencl-icd for the processor. "
        "Mesa's Rusticl shows a GPU only if RUSTICL_ENABLE names its driver: `export RUSTICL_ENABLE=radeonsi` for AMD."
    )
