"""Run a short plan again through one generated function, when nothing is unusual.

Finding blocks, ordering streams and keeping counts take several times as long as a launch. For one plan nearly all of
that is known, so it is written out with no loop. If anything is not as usual, it changes nothing and says so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import lru_cache
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeAlias

from fuseline.errors import DeviceError
from fuseline.profiling import history
from fuseline.profiling.counters import counters
from fuseline.runtime.launch.executable import Executable
from fuseline.runtime.memory.pool import Buffer
from fuseline.runtime.memory.residency import Residency
from fuseline.runtime.memory.storage import Data

if TYPE_CHECKING:
    from fuseline.runtime.launch.replay import Replay

# From the inputs' data, the scalars, the settings and the call that commits the job, to the data of each output
Steady: TypeAlias = Callable[..., list[Data] | None]
MOST_BLOCKS = 12


def _lines(executable: Executable) -> Iterator[str]:
    plan, blocks, fresh = executable.plan, range(executable.blocks), executable.fresh
    kept, memories = {block for _, block, _ in plan.outputs}, "".join(f"m{block}, " for block in blocks)
    yield "if config is not clock.untimed_under or listeners or not residency.is_as_usual(config): return None"
    for block, slot in plan.inputs:
        yield f"if (b{block} := inputs[{slot}].buffer) is None or b{block}.pool is not pool: return None"
        yield f"m{block} = b{block}.memory"
    yield "if (taken := pool.take_idle(sizes)) is None: return None"
    yield f"[{', '.join(f'm{block}' for block, _ in fresh)}], stream = taken, order.main"
    yield from (f"b{block} = Buffer(pool, m{block}, returns)" for block, _ in fresh)
    yield f"blocks = ({memories})"
    yield "with backend.active():"
    elsewhere = " or ".join(f"(m{block}.fence and m{block}.fence.stream is not stream)" for block in blocks)
    yield f"    if {elsewhere}: order.before(stream, blocks)"
    yield "    commit()"
    yield "    try:"
    for number, (_, pick_blocks, _) in enumerate(executable.calls):
        own = "".join(f"m{block}, " for block in pick_blocks(blocks))
        yield f"        step = {number}; launch{number}(({own}), pick{number}(scalars), stream)"
    yield "    except DeviceError:"
    yield "        clock.failed(work, step)"
    yield "        raise"
    yield "    finally:"
    yield "        order.after(stream, blocks)"
    yield f"counters.launches += {executable.launches}"
    yield "clock.history.add(Record(work, perf_counter()))"
    yield from (f"d{block} = computed(whole{block}, b{block})" for block in kept)
    yield f"return [{', '.join(f'd{block}' for _, block, _ in plan.outputs)}]"


@lru_cache(maxsize=256)
def _compiled(lines: tuple[str, ...]) -> Any:
    return compile("\n    ".join(["def run(inputs, scalars, config, commit):", *lines]), "<a steady run>", "exec")


def steady_run(replay: Replay, residency: Residency) -> Steady:
    executable, order, pool = replay.executable, residency.order, residency.pool
    names: dict[str, Any] = {
        "__package__": __package__,
        "residency": residency,
        "order": order,
        "pool": pool,
        "clock": order.clock,
        "returns": pool.returns,
        "backend": residency.backend,
        "work": replay.work,
        "sizes": [size for _, size in executable.fresh],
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
    exec(_compiled(tuple(_lines(executable))), names)
    return names.pop("run")  # type: ignore[no-any-return]
