"""An opened device, with its pool and its caches. Each is opened on first use and stays open."""

from collections import OrderedDict
from typing import TypeAlias

from fuseline.backends import platforms
from fuseline.backends.protocol import Backend, DeviceInfo
from fuseline.config import Config
from fuseline.graph.entries import Entry
from fuseline.graph.plan import make_plan
from fuseline.observe.counters import counters
from fuseline.runtime.executable import Executable
from fuseline.runtime.kernels import KernelCache
from fuseline.runtime.memory import Pool

_MAX_PLANS = 512
_MAX_PLANNED_ENTRIES = 1 << 16  # over all cached plans

_PlanKey: TypeAlias = tuple[tuple[Entry, ...], tuple[int, ...], frozenset[int], bool]


class Device:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.pool, self.kernels = backend, Pool(backend), KernelCache(backend)
        self._plans: OrderedDict[_PlanKey, Executable] = OrderedDict()
        self._entries = 0

    def executable(
        self, entries: tuple[Entry, ...], reachable: tuple[int, ...], wanted: frozenset[int], config: Config
    ) -> Executable:
        key = (entries, reachable, wanted, config.fusion)
        found = self._plans.get(key) if config.cache_graphs else None
        if found is not None:
            counters.plan_cache_hits += 1
            self._plans.move_to_end(key)
            return found
        counters.plans += 1
        plan = make_plan(entries, reachable, wanted, self.backend.target, config.fusion)
        found = Executable(plan, self.backend, self.kernels, config)
        if config.cache_graphs:
            self._plans[key] = found
            self._entries += len(entries)
            while len(self._plans) > _MAX_PLANS or self._entries > _MAX_PLANNED_ENTRIES:
                self._entries -= len(self._plans.popitem(last=False)[0][0])
        return found


opened: dict[DeviceInfo, Device] = {}
_chosen: dict[tuple[str, str], Device] = {}


def device_for(config: Config) -> Device:
    """The caller holds the runtime's lock."""
    choice = (config.device, config.usage_level)
    if choice not in _chosen:
        info = platforms.choose_device(*choice)
        if info not in opened:
            opened[info] = Device(platforms.open_device(info))
        _chosen[choice] = opened[info]
    return _chosen[choice]
