"""Open the engine that a program names, with a slot for each worker that it wants."""

from collections.abc import Sequence

from fuseline.backends import platforms
from fuseline.config import Config
from fuseline.errors import ArgumentError, DeviceError
from fuseline.jobs._engines.engine import Choice, Engine, WorkerSlot
from fuseline.jobs._engines.local import LocalEngine


def _slots(names: Sequence[str]) -> list[WorkerSlot]:
    infos = [platforms.named(name) for name in names]
    for name, info in zip(names, infos, strict=True):
        if ":" in name and str(info) != name:
            raise DeviceError(f"there is no device {name}")
    twins = [infos[:place].count(info) for place, info in enumerate(infos)]
    return [
        WorkerSlot(f"{info}{f'/{n + 1}' * bool(n)}", str(info), info.platform != "cpu")
        for info, n in zip(infos, twins, strict=True)
    ]


def _usual_devices(config: Config) -> list[str]:
    first = platforms.choose(config, lambda info: info)
    if config.device != "auto" or not platforms.is_gpu(first):
        return [str(first)]
    allowed = config.device_filter or (lambda info: True)
    found = [info for info in platforms.devices() if platforms.is_gpu(info) and allowed(info)]
    return [str(info) for info in found if info.platform in config.preferred_platforms]


def open_engine(engine: str, address: str | None, devices: Sequence[str] | Choice, config: Config) -> Engine:
    """`devices` has a name for each worker, or makes those from the devices that the settings allow, GPUs first."""
    if engine == "ray":
        from fuseline.jobs._engines.ray import RayEngine

        return RayEngine(address, devices, config)
    if engine != "local":
        raise ArgumentError(f"engine is {engine!r}, but must be 'local' or 'ray'")
    if address is not None:
        raise ArgumentError('an address is for a cluster; give engine="ray" too')
    return LocalEngine(_slots(devices(_usual_devices(config)) if callable(devices) else devices))
