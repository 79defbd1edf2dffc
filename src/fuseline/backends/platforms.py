"""List the devices, and choose the one that a Config asks for. A platform's driver is loaded only when it is tried."""

import importlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Protocol, TypeVar, cast

from fuseline.backends.installation import may_have_gpu
from fuseline.backends.protocol import Backend, DeviceInfo
from fuseline.config import PLATFORMS, Config, get_config
from fuseline.errors import DeviceError

_Opened = TypeVar("_Opened")
_SLOW_TO_ASK = ("opencl", "vulkan")  # They start every driver, software ones too, which takes a second or so.

problems: dict[str, str] = {}  # why a platform or a device was passed over


class Platform(Protocol):
    """A back end's package."""

    def discover(self) -> Sequence[DeviceInfo]:
        """Empty if it has no device here. Raises DeviceError if there is one that cannot be used."""

    def open_device(self, info: DeviceInfo, config: Config) -> Backend: ...

    def advice(self) -> str:
        """When it has no device: what is missing on this machine, and the command that mends it."""


def platform(name: str) -> Platform:
    if name in ("vulkan", "metal", "d3d12"):
        from fuseline.backends.webgpu import Api

        return Api(name)
    return cast(Platform, importlib.import_module(f"fuseline.backends.{name}"))


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _pass_over(what: str, error: DeviceError) -> None:
    problems[what] = str(error)
    _warn_once(f"fuseline cannot use {what}: {error}")


def _discovered(name: str) -> Sequence[DeviceInfo]:
    try:
        return platform(name).discover()
    except DeviceError as error:
        _pass_over(name, error)
        return ()


def is_gpu(info: DeviceInfo) -> bool:
    return info.kind in ("discrete", "integrated")


def _ranked(found: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    return sorted(found, key=lambda info: (info.kind != "discrete", not is_gpu(info)))


def host() -> DeviceInfo:
    return platform("cpu").discover()[0]


def _same_card(known: DeviceInfo, other: DeviceInfo) -> bool:
    """Drivers name a card differently, so without its place on the bus, a vendor's cards of a kind pair off."""
    if known.bus_id and other.bus_id:
        return known.bus_id == other.bus_id
    return (known.vendor, known.kind) == (other.vendor, other.kind)


def _words(info: DeviceInfo) -> set[str]:
    return set(re.findall(r"\w+", info.name.lower()))


def _new_cards(found: Sequence[DeviceInfo], known: Sequence[DeviceInfo]) -> list[DeviceInfo]:
    """Those of one platform's devices that no earlier platform has shown."""
    places = [info.bus_id for info in found]  # One platform may have two drivers for a card.
    new = _ranked([info for n, info in enumerate(found) if not info.bus_id or info.bus_id not in places[:n]])
    for card in known:
        twins = [info for info in new if _same_card(card, info)]
        if twins:
            new.remove(max(twins, key=lambda info: len(_words(info) & _words(card))))
    return new


def _hidden(info: DeviceInfo) -> bool:
    """Whoever hides every card from CUDA does not want one used through a driver that ignores the variable."""
    return info.vendor == "NVIDIA" and os.environ.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1")


def devices(*, all: bool = False) -> list[DeviceInfo]:
    """The GPUs in the order that `auto` tries them, then the CPU, then software drivers.

    A card that several platforms reach is listed under the first of them, or with `all` under each.
    """
    gpus: list[DeviceInfo] = []
    software: list[DeviceInfo] = []
    for name in dict.fromkeys([*get_config().preferred_platforms, *PLATFORMS]):
        found = [info for info in _discovered(name) if name != "cpu" and (all or not _hidden(info))]
        cards = [info for info in found if is_gpu(info)]
        gpus += _ranked(cards) if all else _new_cards(cards, gpus)
        software += [info for info in found if not is_gpu(info)]
    return [*gpus, host(), *software]


def _automatic(config: Config) -> Iterator[DeviceInfo]:
    for name in dict.fromkeys([*config.preferred_platforms, "cpu"]):
        if name in _SLOW_TO_ASK and not may_have_gpu():
            continue
        found = [info for info in _discovered(name) if name == "cpu" or (is_gpu(info) and not _hidden(info))]
        yield from _ranked(found)


def _rejection(found: Sequence[DeviceInfo]) -> DeviceError:
    listed = "; ".join(f"{info} ({info.name})" for info in found)
    return DeviceError(f"device_filter rejects every device that could be used: {listed}")


def named(device: str, allowed: Callable[[DeviceInfo], object] | None = None) -> DeviceInfo:
    """The device that a name such as "cuda" or "opencl:1" means."""
    name, _, index = device.partition(":")
    found = platform(name).discover()
    if not found:
        raise DeviceError(f"device is {device!r}, but there is no {name} device. {platform(name).advice()}")
    exact = [info for info in found if index and info.index == int(index)]
    offered = exact or _ranked(found)
    chosen = next(filter(allowed, offered), None)
    if chosen is None:
        raise _rejection(offered)
    if index and not exact:
        _warn_once(f"there is no device {device}; fuseline uses {chosen}")
    return chosen


def _require_gpu(info: DeviceInfo, config: Config) -> DeviceInfo:
    if config.usage_level == "always_gpu" and not is_gpu(info):
        why = "".join(f" {what}: {problem}." for what, problem in problems.items())
        raise DeviceError(
            f"usage_level is 'always_gpu', but device {config.device!r} gives no GPU.{why} See `fuseline doctor`."
        )
    return info


def choose(config: Config, open: Callable[[DeviceInfo], _Opened]) -> _Opened:
    """Open the device that the settings mean. `auto` goes on to the next if one does not open."""
    device = "cpu" if config.usage_level == "always_cpu" else config.device
    if device != "auto":
        return open(_require_gpu(named(device, config.device_filter), config))
    rejected, failure = [], None
    for info in _automatic(config):
        if config.device_filter is not None and not config.device_filter(info):
            rejected.append(info)
        elif not is_gpu(info):
            if config.usage_level != "always_gpu" or not rejected:
                return open(_require_gpu(info, config))
        else:
            try:
                return open(info)
            except DeviceError as error:
                _pass_over(str(info), failure := error)
    raise failure or _rejection(rejected)
