"""Run a plan again through one generated function, when nothing is unusual.

Finding blocks, ordering streams and keeping counts take several times as long as a launch, or as a graph's. For one
plan nearly all of that is known, so it is written out with no loop. If anything is not as usual, the function says so
before it commits the job.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias

from fuseline.errors import DeviceError
from fuseline.profiling import history
from fuseline.profiling.counters import counters
from fuseline.runtime.generated import generated
from fuseline.runtime.launch.executable import Executable
from fuseline.runtime.memory.pool import Buffer
from fuseline.runtime.memory.residency import Residency
from fuseline.runtime.memory.storage import Data

if TYPE_CHECKING:
    from fuseline.runtime.launch.replay import Replay

# From the job, the settings and the call that commits the job, to whether it ran and its storages have their data
Steady: TypeAlias = Callable[..., bool]


def _any_blocks(executable: Executable) -> Iterator[str]:
    yield "if (taken := pool.take_idle(sizes, counts)) is None: return False"
    yield f"[{', '.join(f'm{block}' for block, _ in executable.fresh)}] = taken"
    yield from (f"b{block} = Buffer(pool, m{block}, returns)" for block, _ in executable.fresh)


def _blocks_of_a_graph(executable: Executable) -> Iterator[str]:
    """Those that `bind` would choose."""
    yield "if not (config.memory_pool and replay.is_due(backend, config) and len(recent) == 2): return False"
    if executable.in_arena:
        yield f"if len(arena := residency.arena(replay)) < {len(executable.in_arena)}: return False"
    yield "if len(taken := pool.take_back(wanted := recent[0])) < len(wanted): return False"
    yield "recent.rotate()"
    for block, _ in executable.fresh:
        yield f"m{block} = (b{block} := {'arena' if block in executable.in_arena else 'taken'}[{block}]).memory"


def _each_launch(executable: Executable) -> Iterator[str]:
    yield "try:"
    for number, (_, pick_blocks, _) in enumerate(executable.calls):
        own = "".join(f"m{block}, " for block in pick_blocks(range(executable.blocks)))
        yield f"    step = {number}; launch{number}(({own}), pick{number}(scalars), stream)"
    yield "except DeviceError:"
    yield "    clock.failed(work, step)"
    yield "    raise"
    yield "clock.history.add(Record(work, perf_counter()))"


def _lines(executable: Executable, as_graph: bool) -> Iterator[str]:
    plan, blocks = executable.plan, range(executable.blocks)
    yield "if config is not clock.untimed_under or listeners or not residency.is_as_usual(config): return False"
    yield "replay, inputs, scalars, storages, stream = job.replay, job.inputs, job.scalars, job.storages, order.main"
    for block, slot in plan.inputs:
        yield f"if (b{block} := inputs[{slot}].buffer) is None or b{block}.pool is not pool: return False"
        yield f"m{block} = b{block}.memory"
    yield "with backend.active():"
    yield from (f"    {line}" for line in (_blocks_of_a_graph if as_graph else _any_blocks)(executable))
    yield f"    blocks = ({''.join(f'm{block}, ' for block in blocks)})"
    elsewhere = " or ".join(f"((f := m{block}.fence) and f.stream is not stream)" for block in blocks)
    yield f"    if {elsewhere}: order.before(stream, blocks)"
    yield "    job.committed, spaces = True, ()"
    yield "    commit()"
    yield "    try:"
    launches = _each_launch(executable) if executable.is_short else ["replay.issue(blocks, scalars, order, config)"]
    yield from (f"        {line}" for line in launches)
    for block in sorted({block for _, block, _ in plan.outputs}):
        yield f"        d{block} = computed(whole{block}, b{block})"
    yield from (f"        storages[{slot}].data = d{block}" for slot, block, _ in plan.outputs)
    yield "        for check in job.checks: spaces += residency.send_to_host(check.error_flag.data)"
    yield "    finally:"
    yield f"        {''.join(f'm{block}.fence = ' for block in blocks)}order.after(stream, spaces)"
    yield f"counters.launches += {executable.launches}"
    yield "counters.graph_replays += 1"
    yield "return True"


def steady_run(replay: Replay, residency: Residency) -> Steady:
    """It does not hold the replay, which therefore goes as soon as it is dropped."""
    executable, order, pool = replay.executable, residency.order, residency.pool
    names: dict[str, Any] = {
        "residency": residency,
        "order": order,
        "pool": pool,
        "clock": order.clock,
        "returns": pool.returns,
        "backend": residency.backend,
        "work": replay.work,
        "recent": replay.recent,
        "sizes": (sizes := [size for _, size in executable.fresh]),
        "counts": Counter(sizes),
        "listeners": history.listeners,
        "Record": history.Record,
        "counters": counters,
        "Buffer": Buffer,
        "computed": Data.computed,
        "perf_counter": perf_counter,
        "DeviceError": DeviceError,
        **{f"whole{block}": whole for _, block, whole in executable.plan.outputs},
    }
    for number, (launch, _, pick_scalars) in enumerate(executable.calls):
        names |= {f"launch{number}": launch, f"pick{number}": pick_scalars}
    lines = _lines(executable, as_graph=replay.capturable and not residency.backend.host_memory)
    return generated("steady_run", "job, config, commit", lines, names)
