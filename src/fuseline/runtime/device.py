"""An opened device, with its memory and its caches. Each is opened on first use and stays open."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakKeyDictionary

from fuseline.backends import platforms
from fuseline.backends.protocol import Backend, Compiler, DeviceInfo
from fuseline.codegen.tuning import Tuning
from fuseline.config import Config
from fuseline.graph.ir.entries import Entry
from fuseline.graph.ir.target import Target
from fuseline.profiling import compiling, verbose
from fuseline.profiling.lines import Site
from fuseline.runtime.memory.residency import Residency

if TYPE_CHECKING:
    from fuseline.graph.plan import Options
    from fuseline.runtime.launch.building import Builder
    from fuseline.runtime.launch.kernels import KernelCache
    from fuseline.runtime.launch.replay import Replay

_MAX_PLANS = 512
_MAX_PLANNED_ENTRIES = 1 << 16  # over all cached plans
_MAX_CHOICES = 64

PlanKey: TypeAlias = tuple[tuple[Entry, ...], tuple[int, ...], frozenset[int], int, bool]


class Device:
    def __init__(self, backend: Backend, config: Config) -> None:
        self.backend, self.residency = backend, Residency(backend, config)
        self._plans: dict[PlanKey, Replay] = {}
        self._keys: OrderedDict[Replay, PlanKey] = OrderedDict()  # least recently used first; a key is slow to hash
        self._entries = 0
        self._numbers: dict[tuple[Options, Target, str, Tuning], int] = {}
        self._last: tuple[Config, Target, Compiler, int] | None = None
        self.replays: WeakKeyDictionary[object, Replay] = WeakKeyDictionary()  # of traces, which outlast the cache

    def __str__(self) -> str:
        return str(self.backend.info)

    @cached_property
    def kernels(self) -> KernelCache:
        from fuseline.runtime.launch.kernels import KernelCache

        return KernelCache(self.backend, self.residency.order.clock)

    @cached_property
    def builder(self) -> Builder:
        from fuseline.runtime.launch.building import Builder

        return Builder(self, host)

    def _number_of(self, config: Config) -> int:
        """Equal for settings that give the same plans and kernels."""
        backend, last = self.backend, self._last
        if last is None or config is not last[0] or backend.target is not last[1] or backend.compiler is not last[2]:
            choices = self.builder.options(config), backend.target, backend.compiler.fingerprint, Tuning.of(config)
            number = self._numbers.setdefault(choices, len(self._numbers))
            last = self._last = config, backend.target, backend.compiler, number
        return last[3]

    def known_plan(
        self, entries: tuple[Entry, ...], reachable: tuple[int, ...], wanted: frozenset[int], config: Config
    ) -> Replay | None:
        """What `plan` would find in the cache, if the settings are those of the last plan."""
        if (last := self._last) is None or last[0] is not config or config is not self.residency.config:
            return None
        if (found := self._plans.get((entries, reachable, wanted, last[3], True))) is not None:
            self._keys.move_to_end(found)
        return found if config.cache_graphs else None

    def plan(
        self,
        entries: tuple[Entry, ...],
        sites: Sequence[Site | None],
        reachable: tuple[int, ...],
        wanted: frozenset[int],
        config: Config,
        stencils: bool = True,
    ) -> Replay:
        """The device has been configured."""
        key = (entries, reachable, wanted, self._number_of(config), stencils)
        found = self._plans.get(key) if config.cache_graphs else None
        if found is not None:
            self._keys.move_to_end(found)
            return found
        # Planning that is not kept is a part of every run, so it would hide a job that loops for ever.
        with compiling.counted() if config.cache_graphs else nullcontext():
            return self._new_plan(key, sites, config)

    def _new_plan(self, key: PlanKey, sites: Sequence[Site | None], config: Config) -> Replay:
        found = self.builder.replay(key, sites, config)
        if config.cache_graphs:
            self._keys[found], self._plans[key] = key, found
            self._entries += len(key[0])
            while len(self._keys) > _MAX_PLANS or self._entries > _MAX_PLANNED_ENTRIES:
                replay, dropped = next(iter(self._keys.items()))
                self._plans.pop(dropped, None)
                del self._keys[replay]
                self._entries -= len(dropped[0])
                self.residency.drop_arena(replay)
        return found

    def drop_plans(self) -> tuple[int, int]:
        """With their kernels and graphs. Returns how many of each have gone."""
        graphs = sum(replay.graphs for replay in {*self._plans.values(), *self.replays.values()})
        kernels, self._entries = self.kernels.drop(), 0
        vars(self).pop("builder", None)
        self._plans.clear()
        self._keys.clear()
        self.replays.clear()
        self.residency.drop_arenas()
        return sum(kernel() is None for kernel in kernels), graphs


# The callers of what follows hold the runtime's lock.
opened: dict[str, Device] = {}  # by name, such as "cuda:0"
_chosen: dict[object, Device] = {}


def _open(info: DeviceInfo, config: Config) -> Device:
    if str(info) not in opened:
        opened[str(info)] = Device(platforms.platform(info.platform).open_device(info, config), config)
    return opened[str(info)]


def host(config: Config) -> Device:
    """Its target follows these settings, since loops and a GPU's fallbacks use the CPU without planning for it."""
    device = _open(platforms.host(), config)
    device.residency.order.clock.configure(config)
    return device


def device_named(name: str, config: Config) -> Device:
    """A name with an index is taken at its word, and `device_filter` chooses for the others."""
    if name == "auto":
        return device_for(config)
    return opened.get(name) or _open(platforms.named(name, None if ":" in name else config.device_filter), config)


def device_for(config: Config) -> Device:
    """Where these settings put new arrays."""
    choice = (config.device, config.usage_level, config.preferred_platforms, config.device_filter, config.verbose)
    if choice not in _chosen:
        if len(_chosen) >= _MAX_CHOICES:
            _chosen.clear()
        plain = config.device_filter is None and not config.usage_level.startswith("always")
        found = opened.get(config.device) if plain else None
        _chosen[choice] = found or platforms.choose(config, lambda info: _open(info, config))
        if config.verbose:
            info = _chosen[choice].backend.info
            small = f"; work under {config.min_gpu_elements:,} elements stays in NumPy" * bool(config.min_gpu_elements)
            verbose.say(f"device={config.device!r} is {info} ({info.name}){small}")
    return _chosen[choice]
