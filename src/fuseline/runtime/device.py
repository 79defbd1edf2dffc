"""An opened device, with its memory and its caches. Each is opened on first use and stays open."""

from collections import OrderedDict
from typing import TypeAlias

from fuseline.backends import platforms
from fuseline.backends.protocol import Backend, DeviceInfo
from fuseline.config import Config
from fuseline.graph.entries import Entry
from fuseline.graph.plan import Options, make_plan
from fuseline.observe.counters import counters
from fuseline.runtime.executable import Executable
from fuseline.runtime.kernels import KernelCache
from fuseline.runtime.replay import Replay
from fuseline.runtime.residency import Residency

_MAX_PLANS = 512
_MAX_PLANNED_ENTRIES = 1 << 16  # over all cached plans

_PlanKey: TypeAlias = tuple[tuple[Entry, ...], tuple[int, ...], frozenset[int], Options]


class Device:
    def __init__(self, backend: Backend, config: Config) -> None:
        self.backend, self.residency, self.kernels = backend, Residency(backend, config), KernelCache(backend)
        self._plans: OrderedDict[_PlanKey, Replay] = OrderedDict()
        self._entries = 0

    def options(self, config: Config) -> Options:
        streams = config.compute_streams if config.graph_compilation and not self.backend.host_memory else 1
        return Options(config.graph_compilation, config.fusion, streams)

    def plan(
        self, entries: tuple[Entry, ...], reachable: tuple[int, ...], wanted: frozenset[int], config: Config
    ) -> Replay:
        options = self.options(config)
        key = (entries, reachable, wanted, options)
        found = self._plans.get(key) if config.cache_graphs else None
        if found is not None:
            self._plans.move_to_end(key)
            return found
        counters.plans += 1
        plan = make_plan(entries, reachable, wanted, self.backend.target, options)
        found = Replay(Executable(plan, self.backend, self.kernels, config, options.streams))
        if config.cache_graphs:
            self._plans[key] = found
            self._entries += len(entries)
            while len(self._plans) > _MAX_PLANS or self._entries > _MAX_PLANNED_ENTRIES:
                dropped, replay = self._plans.popitem(last=False)
                self._entries -= len(dropped[0])
                self.residency.drop_arena(replay)
        return found


opened: dict[DeviceInfo, Device] = {}
_chosen: dict[tuple[str, str], Device] = {}


def device_for(config: Config) -> Device:
    """The caller holds the runtime's lock."""
    choice = (config.device, config.usage_level)
    if choice not in _chosen:
        info = platforms.choose_device(*choice)
        if info not in opened:
            opened[info] = Device(platforms.open_device(info), config)
        _chosen[choice] = opened[info]
    return _chosen[choice]
