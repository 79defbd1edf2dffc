"""AMD GPUs, through the system's HIP runtime and hiprtc."""

import os
from functools import cache

from fuseline.backends import clashes
from fuseline.backends.hip import libraries
from fuseline.backends.protocol import Backend, DeviceInfo
from fuseline.config import Config
from fuseline.errors import DeviceError

_KERNEL_DRIVER = "/dev/kfd"
_START = f"import {libraries.__name__} as rocm; rocm.find().compiler.hiprtcCreateProgram(b'', b'', 0, None, None)"


def _driver_present() -> bool:
    """On Windows the runtime comes with the display driver, so finding it is the test."""
    return libraries.WINDOWS or os.path.exists(_KERNEL_DRIVER)


def _install() -> str:
    if libraries.WINDOWS:
        return "install AMD's display driver and HIP SDK, and set HIP_PATH to the SDK's folder"
    return "run `sudo apt install libamdhip64-dev`, or install AMD's ROCm and set ROCM_PATH to its folder"


@cache
def discover() -> list[DeviceInfo]:
    if not _driver_present():
        return []
    clashes.refuse_beside(clashes.CLANG, _START)
    # Most machines with AMD graphics have no ROCm, and are served by other platforms. That is not worth a warning.
    if (rocm := libraries.find()) is None:
        return []
    if rocm.version < (5,):
        raise DeviceError(f"this HIP runtime is older than ROCm 5; {_install()}")
    if not (libraries.WINDOWS or os.access(_KERNEL_DRIVER, os.R_OK | os.W_OK)):
        raise DeviceError(f"this user may not open {_KERNEL_DRIVER}; run `sudo usermod -aG render $USER` and log in")
    if rocm.compiler is None:
        if libraries.WINDOWS:
            return []
        raise DeviceError(f"the HIP runtime is here, but not its compiler, hiprtc; {_install()}")
    from fuseline.backends.hip import driver

    return driver.list_devices(rocm.runtime)


def open_device(info: DeviceInfo, config: Config) -> Backend:
    from fuseline.backends.hip.backend import HipBackend

    rocm = libraries.find()
    assert rocm is not None
    return HipBackend(info, rocm)


def advice() -> str:
    if not _driver_present():
        return (
            f"There is no {_KERNEL_DRIVER}. It needs Linux or Windows, and an AMD GPU. With one, run "
            f"`sudo modprobe amdgpu`, or start the container with `--device {_KERNEL_DRIVER} --device /dev/dri`."
        )
    try:
        discover()
    except DeviceError as error:
        return f"HIP cannot be used: {error}."
    if (rocm := libraries.find()) is None or rocm.compiler is None:
        return f"{'HIP' if rocm is None else 'hiprtc'} is not installed. With an AMD GPU, {_install()}."
    return "HIP shows no GPU. Check HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES, and that ROCm supports the card."
