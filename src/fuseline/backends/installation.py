"""Detect the GPUs and packages that this machine may have, and say how to install a missing extra."""

import importlib.util
import os
import platform
import sys

_VENDORS = {0x10DE: "NVIDIA", 0x1002: "AMD", 0x1022: "AMD", 0x8086: "Intel", 0x106B: "Apple"}
_NAMES = {"nvidia": "NVIDIA", "advanced micro": "AMD", "amd": "AMD", "intel": "Intel", "apple": "Apple"}
_GPU_NODES = ("dri", "dxg", "kfd", "nvidia")  # how their names in /dev begin


def may_have_gpu(folder: str = "/dev") -> bool:
    """False only where no driver could reach one. Other processors have GPUs whose nodes go by many names."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return True
    try:
        if any(name.startswith(_GPU_NODES) for name in os.listdir(folder)):
            return True
    except OSError:
        return True
    return os.path.exists("/proc/driver/nvidia")  # This driver makes its nodes when it is first used.


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def extra(name: str) -> str:
    return f'fuseline\'s `{name}` extra: run `pip install ".[{name}]"` in its source folder'


def vendor_name(pci_id: int, described: str) -> str:
    """One spelling for each vendor, whichever driver is asked."""
    spelled = (name for word, name in _NAMES.items() if word in described.lower())
    return _VENDORS.get(pci_id) or next(spelled, described)
