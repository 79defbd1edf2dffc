"""Turn a log into a plan that is bound to a device.

This brings in the planner and the templates. A program whose work is all NumPy's, or native code's, never imports it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

from fuseline.codegen.tuning import Tuning
from fuseline.config import Config
from fuseline.errors import DeviceError
from fuseline.graph.plan import Options, Plan, make_plan
from fuseline.graph.resizing import Planner
from fuseline.profiling.attribution import Planning, PlanWork
from fuseline.profiling.counters import counters
from fuseline.profiling.history import Record
from fuseline.profiling.lines import Site
from fuseline.runtime.launch.executable import Executable
from fuseline.runtime.launch.replay import Replay
from fuseline.runtime.launch.step_code import StepCode
from fuseline.runtime.launch.tuner import tune

if TYPE_CHECKING:
    from fuseline.runtime.device import Device, PlanKey


class Builder:
    def __init__(self, device: Device, host: Callable[[Config], Device]) -> None:
        """`host` gives the device that takes the steps which this one cannot run."""
        self._device, self._host, self._planner = device, host, Planner()

    def options(self, config: Config) -> Options:
        streams = config.compute_streams if config.graph_compilation and self._device.backend.target.queues else 1
        return Options(config.graph_compilation, config.fusion, streams, config.fast_math, Tuning.of(config).level > 1)

    def _planned(self, key: PlanKey, options: Options, config: Config) -> Plan:
        request = *key[:3], self._device.backend.target, options
        if not config.cache_graphs:
            return make_plan(*request)
        plan, resized = self._planner.plan(*request)
        counters.resized_plans += resized
        if resized and config.debug and plan != make_plan(*request):
            raise DeviceError("a resized plan differs from the planner's, which is a fault of fuseline's")
        return plan

    def replay(self, key: PlanKey, sites: Sequence[Site | None], config: Config) -> Replay:
        entries, *_, stencils = key
        kernels, name = self._device.kernels, str(self._device)
        counters.plans += 1
        options = self.options(config) if stencils else self.options(config)._replace(stencils=False)
        start, plan = perf_counter(), self._planned(key, options, config)
        if Tuning.of(config).level == 3:
            tune(plan, kernels, self._device.residency, config)
        tracks, code_of = dict.fromkeys(range(len(plan.steps)), ""), partial(StepCode, kernels=kernels, config=config)
        work = PlanWork(plan, entries, sites, tracks, name, code_of)
        built = Executable(plan, kernels, lambda: self._host(config).kernels, config, options.streams, work.site_of)
        found, began = Replay(built, work), kernels.began_compiling
        if plan.steps:
            stop = began if began > start else perf_counter()
            kernels.clock.add(Record(Planning(work, name), start, (0.0,), (stop - start,)))
        return found
