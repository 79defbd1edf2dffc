"""Choose where a region's arrays are worked on: in native code, by kernels that native code launches, or by plans.

Every figure is an estimate in nanoseconds, from sizes and counts alone.
"""

import math

from fuseline.config import Config
from fuseline.interop.tiers import tier
from fuseline.loops.model.code import Costs
from fuseline.loops.model.offload import PARTIALS, Offload
from fuseline.runtime.device import Device, device_for, opened
from fuseline.runtime.launch.streams import chosen_stream_set
from fuseline.runtime.log.records import log

ON_A_GPU_FROM = 1 << 15  # elements of the largest operation
_PERSISTENT_FROM, _LEFT_THERE_FROM = 1 << 13, 1 << 12  # the same, for a loop that has run long, and for arrays on a GPU
_LONG_NS, _LONG_ENTRY_NS = 300_000_000, 300_000  # of smaller work, in all and for each entry
_REPLAY_NS, _MOST_REPLAYED_NS = 50_000, 8_000_000  # for a replay to start, and for Python to record what one may hold
_OPENING_NS = 1_500_000_000  # to open a GPU and compile for it
_BUS = 6  # bytes a nanosecond, between ordinary memory and a GPU
_ENTRY_NS, _ARRAY_NS = 80_000, 25_000
_USUAL_BANDWIDTH = 300
_FUSED = 0.6  # the share of the kernels' time that is left when a plan fuses statements and merges stencils


def _is_open() -> bool:
    return any(not device.backend.host_memory for device in opened.values())


def iterations_to_open(costs: Costs) -> float:
    """From which a region with these costs on the CPU is worth opening a GPU for."""
    return 0 if _is_open() or not (costs.stays_real or tier.defers_the_gpu) else 2 * _OPENING_NS / max(costs.native, 1)


def iterations_for_a_gpu(costs: Costs, trips: float) -> float:
    """From which it is worth seeing what such a region would cost on one. An entry has so many."""
    if costs.largest >= (_LEFT_THERE_FROM if costs.bytes_on_device else ON_A_GPU_FROM):
        return iterations_to_open(costs)
    if costs.native * trips < _LONG_ENTRY_NS or not (
        costs.is_shared or costs.largest >= _PERSISTENT_FROM or _is_open()
    ):
        return math.inf
    return max(_LONG_NS, 3 * costs.compiling, 2 * _OPENING_NS * (not _is_open())) / max(costs.native, 1)


def gpu_for(config: Config) -> Device | None:
    """The one that may serve a region."""
    device = device_for(tier.use_the_gpu() or config)
    return None if device.backend.host_memory or chosen_stream_set.get() is not None else device


def offload_to(device: Device, config: Config, threads: int, trips: float, may_spread: bool) -> Offload:
    backend, compilers = device.backend, min(threads, config.max_concurrent_compilations, 4)
    bandwidth = (backend.info.bandwidth or 0) * 0.8e-9 or _USUAL_BANDWIDTH
    is_native = bool(backend.native_calls())
    cooperating = min(backend.cooperating_groups, backend.target.largest_group, PARTIALS // 4) * is_native
    facts = compilers, bandwidth, is_native, trips, may_spread, cooperating, backend.info.computes("float64")
    return Offload(str(device), backend.target, *facts)


def entry_ns(costs: Costs, arrays: int = 4) -> float:
    """On a GPU. A mirror is copied, sent, fetched and compared."""
    return _ENTRY_NS + _ARRAY_NS * arrays + 4 * costs.bytes_on_host / _BUS


def on_the_cpu(costs: Costs, trips: float) -> float:
    """For an iteration, if an entry has so many. Large work that Python does would lose the GPU too."""
    if not costs.stays_real and costs.largest_outside >= ON_A_GPU_FROM:
        return math.inf
    return costs.native + 2 * costs.bytes_on_device / _BUS / trips


def by_plans(costs: Costs) -> float:
    """For an iteration, from the costs on a GPU."""
    if costs.stays_real and not costs.bytes_on_device:
        return costs.python
    return max(costs.recording, costs.on_device * (1 if costs.irregular else _FUSED))


def by_replays(costs: Costs) -> float:
    """For a call of a function, from the costs on a GPU. It is infinite unless one trace is likely to serve each call.

    A plan would fuse the work of several calls, so unless Python is the slower, the program must be waiting for each.
    """
    is_regular = not costs.irregular and costs.bytes_on_device > 64 * costs.bytes_on_host
    loses_nothing = costs.recording > costs.on_device or not log.records
    if not (is_regular and loses_nothing and 2 * _REPLAY_NS < costs.recording < _MOST_REPLAYED_NS):
        return math.inf
    return _REPLAY_NS + costs.recording / 10
