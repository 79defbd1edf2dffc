"""Which devices exist, and which one a Config means."""

import importlib
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Protocol, cast

from fuseline.backends.protocol import Backend, DeviceInfo
from fuseline.errors import DeviceError

_GPU_PLATFORMS = ("cuda",)  # in the order that "auto" tries them


class Platform(Protocol):
    """A back end's package."""

    def discover(self) -> Sequence[DeviceInfo]:
        """Empty if there is no such hardware. Raises DeviceError if there is some that cannot be used."""

    def open_device(self, info: DeviceInfo) -> Backend: ...

    @property
    def REQUIREMENTS(self) -> str: ...


def _platform(name: str) -> Platform:
    if name not in ("cpu", *_GPU_PLATFORMS):
        raise DeviceError(
            f"this version of fuseline has no {name} back end; it has cpu and {', '.join(_GPU_PLATFORMS)}"
        )
    return cast(Platform, importlib.import_module(f"fuseline.backends.{name}"))


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _usable_gpus() -> list[DeviceInfo]:
    found: list[DeviceInfo] = []
    for name in _GPU_PLATFORMS:
        try:
            found += _platform(name).discover()
        except DeviceError as error:
            _warn_once(f"fuseline cannot use the GPU: {error}")
    return found


def host() -> DeviceInfo:
    return _platform("cpu").discover()[0]


def devices() -> list[DeviceInfo]:
    """The devices that fuseline can use, GPUs first. The CPU is always there."""
    return [*_usable_gpus(), host()]


def choose_device(device: str, usage_level: str) -> DeviceInfo:
    name, _, index = ("cpu" if usage_level == "always_cpu" else device).partition(":")
    found = devices() if name == "auto" else _platform(name).discover()
    if not found:
        raise DeviceError(
            f"device is {device!r}, but there is no {name} device. It needs {_platform(name).REQUIREMENTS}"
        )
    chosen = next((info for info in found if not index or info.index == int(index)), None)
    if chosen is None:
        chosen = found[0]
        _warn_once(f"there is no device {device}; fuseline uses {chosen}")
    if usage_level == "always_gpu" and chosen.kind == "cpu":
        raise DeviceError(f"usage_level is 'always_gpu', but device {device!r} gives no GPU; see `fuseline devices`")
    return chosen


def open_device(info: DeviceInfo) -> Backend:
    return _platform(info.platform).open_device(info)
