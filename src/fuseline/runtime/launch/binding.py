"""Find a buffer for each block of a plan.

A device graph holds addresses, and patching one costs more than a launch. A replayed plan therefore gets the same
blocks as before wherever it can. Its temporaries come from an arena. Its results reuse the blocks of two runs ago,
because a loop still holds the results of the last run.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

from fuseline.config import Config
from fuseline.runtime.launch.replay import Replay
from fuseline.runtime.memory.mapped import blocks_in_place
from fuseline.runtime.memory.pool import Buffer
from fuseline.runtime.memory.residency import Residency
from fuseline.runtime.memory.storage import Data, Storage

_address = attrgetter("memory.handle")


def bind(
    replay: Replay,
    inputs: Mapping[int, Data],
    storages: Mapping[int, Storage],
    placed: dict[int, Any],
    residency: Residency,
    config: Config,
) -> Sequence[Buffer] | None:
    """`placed` has the blocks whose buffers are settled already. None if they do not all fit."""
    executable, pool, needed = replay.executable, residency.pool, inputs.values()
    if executable.lacks or (executable.footprint > pool.budget and not residency.backend.host_memory):
        return None
    plan, unusual = executable.plan, bool(residency.mapped_blocks or placed)
    if unusual:
        placed.update(blocks_in_place(plan, dict(executable.fresh), inputs, storages, residency.pinned))
    buffers: dict[int, Any] = {}
    for block, slot in plan.inputs:
        buffer = inputs[slot].buffer
        if buffer is not None and buffer.pool is pool:
            buffers[block] = buffer
    if unusual or len(buffers) < len(plan.inputs):
        buffers |= placed
        for block, slot in plan.inputs:
            if block not in buffers and not buffers.setdefault(block, residency.bring(inputs[slot], needed)):
                return None

    steady = replay.capturable and replay.is_due(residency.backend, config) and config.memory_pool
    arena = residency.arena(replay) if steady and executable.in_arena else {}
    buffers |= arena
    if steady and not unusual and len(replay.recent) == replay.recent.maxlen:
        pool.reclaim(replay.recent[0], buffers)
        if len(buffers) == executable.blocks:
            replay.recent.rotate()
            return executable.in_order(buffers)
    missing: dict[int, list[int]] = {}  # by size
    for block, size in executable.fresh:
        if block not in buffers:
            buffers[block] = buffer = pool.reuse(size) or residency.obtain(size, needed)
            if buffer is None:
                return None
            if steady and block in executable.in_arena:
                arena[block] = buffer
            elif steady:
                missing.setdefault(size, []).append(block)
    if steady and not unusual:
        for alike in missing.values():  # In order, so that a longer cycle of addresses comes round soon too.
            buffers.update(zip(alike, sorted([buffers[block] for block in alike], key=_address), strict=True))
        replay.recent.append({block: buffers[block].memory for block, _ in executable.fresh if block not in arena})
    return executable.in_order(buffers)
