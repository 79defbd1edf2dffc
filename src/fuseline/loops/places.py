"""Choose where a region's arrays are worked on: in native code, by kernels that native code launches, or by plans.

Every figure is an estimate in nanoseconds, from sizes and counts alone.
"""

from fuseline.config import Config
from fuseline.interop.tiers import tier
from fuseline.loops.model.code import Costs
from fuseline.loops.model.offload import PARTIALS, Offload
from fuseline.runtime.device import Device, device_for, opened
from fuseline.runtime.launch.streams import chosen_stream_set

ON_A_GPU_FROM = 1 << 15  # elements of the largest operation
_LEFT_THERE_FROM = 1 << 20  # bytes on a GPU, which small work may not be worth fetching
_OPENING_NS = 1_500_000_000  # to open a GPU and compile for it
_BUS = 6  # bytes a nanosecond, between ordinary memory and a GPU
_ENTRY_NS, _ARRAY_NS = 80_000, 25_000
_USUAL_BANDWIDTH = 300
_FUSED = 0.6  # the share of the kernels' time that is left when a plan fuses statements and merges stencils


def iterations_to_open(costs: Costs) -> float:
    """From which a region with these costs on the CPU is worth opening a GPU for."""
    is_open = any(not device.backend.host_memory for device in opened.values())
    return 0 if is_open or not (costs.stays_real or tier.defers_the_gpu) else 2 * _OPENING_NS / max(costs.native, 1)


def gpu_for(config: Config, costs: Costs | None, iterations: float) -> Device | None:
    """The one that may serve a region with these costs on the CPU."""
    if costs is not None:
        is_small = costs.largest < ON_A_GPU_FROM and costs.bytes_on_device < _LEFT_THERE_FROM
        if is_small or iterations < iterations_to_open(costs):
            return None
    device = device_for(tier.use_the_gpu() or config)
    return None if device.backend.host_memory or chosen_stream_set.get() is not None else device


def offload_to(device: Device, config: Config, threads: int, trips: float, may_spread: bool) -> Offload:
    backend, compilers = device.backend, min(threads, config.max_concurrent_compilations, 4)
    bandwidth = (backend.info.bandwidth or 0) * 0.8e-9 or _USUAL_BANDWIDTH
    is_native = bool(backend.native_calls())
    cooperating = min(backend.cooperating_groups, backend.target.largest_group, PARTIALS // 4) * is_native
    return Offload(str(device), backend.target, compilers, bandwidth, is_native, trips, may_spread, cooperating)


def entry_ns(costs: Costs, arrays: int = 4) -> float:
    """On a GPU. A mirror is copied, sent, fetched and compared."""
    return _ENTRY_NS + _ARRAY_NS * arrays + 4 * costs.bytes_on_host / _BUS


def on_the_cpu(costs: Costs, trips: float) -> float:
    """For an iteration, if an entry has so many. Large work that Python does would lose the GPU too."""
    if not costs.stays_real and costs.largest_outside >= ON_A_GPU_FROM:
        return float("inf")
    return costs.native + 2 * costs.bytes_on_device / _BUS / trips


def by_plans(costs: Costs) -> float:
    """For an iteration, from the costs on a GPU."""
    if costs.stays_real and not costs.bytes_on_device:
        return costs.python
    return max(costs.recording, costs.on_device * (1 if costs.irregular else _FUSED))
