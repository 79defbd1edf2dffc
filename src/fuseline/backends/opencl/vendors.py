"""Work out one device's settings and Target.

The user's overrides take precedence over the user's settings, which take precedence over the vendor's defaults.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fuseline.backends.opencl.devices import Device
from fuseline.config import Config, OpenCLConfig
from fuseline.errors import ConfigError
from fuseline.graph.ir.target import Target


@dataclass(frozen=True)
class _Vendor:
    lanes: int = 32  # unless the driver tells
    threads: int = 2048  # that one compute unit holds
    group: int = 256
    largest_group: int = 256
    settings: Mapping[str, Any] = field(default_factory=dict)


# Each stream is a chain with a queue to itself, so an in-order queue loses nothing and spares a wait list a launch.
_IN_ORDER = {"out_of_order": False}
_GPUS = {
    "NVIDIA": _Vendor(largest_group=512, settings=_IN_ORDER),
    "AMD": _Vendor(lanes=64, settings=_IN_ORDER),
    "Intel": _Vendor(lanes=16, threads=128),  # Its compute unit is one vector engine.
    "Apple": _Vendor(threads=1024, settings=_IN_ORDER),
}


def _vendor(device: Device) -> _Vendor:
    return _Vendor() if device.info.kind == "software" else _GPUS.get(device.info.vendor, _Vendor())


def settings_for(device: Device, config: Config) -> OpenCLConfig:
    """Every switch is on or off, and off where the device has no such thing."""
    asked = config.opencl._for_vendor(device.info.vendor.lower())
    own = OpenCLConfig(**{**_vendor(device).settings, **vars(asked)["_given"]})
    return own.replace(
        profiling=config.profiling if own.profiling is None else own.profiling,
        validation=config.validation if own.validation is None else own.validation,
        out_of_order=own.out_of_order and device.out_of_order,
        queue_priority=own.queue_priority if device.priorities else "normal",
        zero_copy=own.zero_copy and device.shares_memory,
    )


def target_for(device: Device, settings: OpenCLConfig) -> Target:
    vendor, size, units = _vendor(device), settings.work_group_size, device.info.multiprocessors or 1
    if size and size > device.largest_group:
        raise ConfigError(f"work_group_size is {size}, but {device.info} takes at most {device.largest_group}")
    most = 1 << device.largest_group.bit_length() - 1
    group, warp = size or min(vendor.group, most), device.warp or vendor.lanes
    return Target(
        simt=True,
        lanes=min(warp, group),
        threads=units * vendor.threads,
        long_row=1 << 14,
        many_rows=2 * units,
        max_buffers=min(Target.max_buffers, device.features.parameter_bytes // 16),
        blas=False,
        shuffles=device.takes_ptx and group >= warp,
        group=group,
        largest_group=size or min(vendor.largest_group, most),
        group_limit=min(device.largest_group, Target.group_limit),
        shared_bytes=device.features.shared_bytes,
        drivers_bytes=64,
        largest_block=device.largest_block,
    )
