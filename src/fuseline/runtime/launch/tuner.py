"""At optimization level 3, time a large step's launch shapes on spare memory, and keep the fastest on disk.

Only shapes that give bitwise equal results compete, so a stale or poor choice can cost time but not correctness.
"""

import math
from collections.abc import Sequence
from time import perf_counter

from fuseline.backends.disk_cache import DiskCache
from fuseline.backends.protocol import Launch, Memory
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.templates import choice as templates
from fuseline.codegen.templates.arrangement import Arrangement
from fuseline.config import Config
from fuseline.graph.passes.spec import Spec
from fuseline.graph.plan import Plan, Step
from fuseline.profiling import verbose
from fuseline.runtime.launch.kernels import KernelCache
from fuseline.runtime.launch.streams import StreamOrder
from fuseline.runtime.memory.pool import size_class
from fuseline.runtime.memory.residency import Residency

_TUNED_FROM = 1 << 20  # elements; a smaller step takes about as long as its launch
_ROUNDS, _LAUNCHES = 3, 4
_CLEARLY = 0.97  # of the usual shape's time, which a smaller gain does not displace


def _seconds(launch: Launch, memories: Sequence[Memory], scalars: Sequence[int], order: StreamOrder) -> float:
    order.before(order.main, memories)
    start = perf_counter()
    try:
        for _ in range(_LAUNCHES):
            launch(memories, scalars, order.main)
    finally:
        order.after(order.main, memories)
    order.backend.finish(order.backend.record(order.main))
    return (perf_counter() - start) / _LAUNCHES


def _times(
    spec: Spec, step: Step, rivals: Sequence[Arrangement], kernels: KernelCache, residency: Residency, config: Config
) -> list[float] | None:
    """None if there is no room, or no kernel."""
    nbytes = {stored.block: stored.whole.nbytes for stored in (*step.reads, *step.writes)}
    scratch = list(map(max, zip(*(rival.scratch for rival in rivals), strict=True)))
    sizes = [size_class(size) for size in (*nbytes.values(), *scratch)]
    if residency.pool.used + sum(sizes) > residency.pool.budget or not kernels.backend.target.takes(sizes):
        return None
    buffers = [residency.pool.allocate(size, False) for size in sizes]
    spare = [buffer.memory for buffer in buffers if buffer]
    if len(spare) < len(sizes):
        return None
    memories = [spare[list(nbytes).index(block)] for block in step.blocks] + spare[len(nbytes) :]
    programs, launches = kernels.programs([(spec, rival.schedule) for rival in rivals], config), []
    for schedule, groups, extras, _ in rivals:
        if isinstance(program := programs[spec, schedule], UnsupportedByDevice):
            return None
        launches.append(program.prepare(groups, step.sizes + extras))
    ones = [1] * sum(2 if dtype.kind == "c" else 1 for dtype in spec.scalars)
    rounds = [[_seconds(launch, memories, ones, residency.order) for launch in launches] for _ in range(_ROUNDS)]
    return list(map(min, zip(*rounds, strict=True)))


def tune(plan: Plan, kernels: KernelCache, residency: Residency, config: Config) -> None:
    """Leaves the choices with the kernel cache. One serves all sizes within a factor of two."""
    for step in plan.steps:
        spec = step.work
        if not isinstance(spec, Spec) or math.prod(grid := step.sizes[: spec.outer]) < _TUNED_FROM:
            continue
        rivals = templates.rivals(spec, step.sizes, kernels.target(config))
        if len(rivals) < 2:
            continue
        facts = kernels.backend.info.name, spec, [own.schedule for own in rivals], [n.bit_length() for n in grid]
        name = DiskCache.name(kernels.backend.compiler.fingerprint, f"launch shape {config.fast_math} {facts}")
        choice = kernels.recall(name, config)
        if choice is None or choice >= len(rivals):
            if (times := _times(spec, step, rivals, kernels, residency, config)) is None:
                continue
            choice = times.index(min(times)) if min(times) < _CLEARLY * times[0] else 0
            kernels.keep(name, choice, config)
            if config.verbose:
                took = ", ".join(f"{1e3 * time:.3g}" for time in times)
                verbose.say(f"launch shapes of a {spec.template} over {list(grid)} took {took} ms")
        kernels.choose(spec, step.sizes, rivals[choice])
