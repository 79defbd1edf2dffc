"""Find a buffer for each block of a plan.

A graph holds addresses, and patching one in costs more than a launch. So a plan that is replayed gets the blocks that
it had before wherever it can: its temporaries from an arena, and its results as they were two runs ago, since a loop
still holds the last run's.
"""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from fuseline.config import Config
from fuseline.runtime.anchors import blocks_in_place
from fuseline.runtime.memory import Buffer
from fuseline.runtime.replay import Replay
from fuseline.runtime.residency import Residency
from fuseline.runtime.storage import Data, Storage

_LARGEST_ARENA = 64 << 20  # a plan with more temporaries than this is not bound by its launches
_address = attrgetter("memory.handle")


def bind(
    replay: Replay,
    inputs: Mapping[int, Data],
    storages: Mapping[int, Storage],
    placed: dict[int, Any],
    residency: Residency,
    config: Config,
) -> list[Buffer] | None:
    """`placed` has the blocks whose buffers are settled already. None if they do not all fit."""
    executable, pool, needed = replay.executable, residency.pool, inputs.values()
    if executable.lacks or (executable.footprint > pool.budget and not residency.backend.host_memory):
        return None
    buffers: list[Any] = [None] * executable.blocks
    given, fresh = executable.plan.inputs, executable.fresh
    if unusual := bool(residency.anchors or placed):
        placed.update(blocks_in_place(executable.plan, dict(fresh), inputs, storages, residency.pinned))
        for block, place in placed.items():
            buffers[block] = place
        given, fresh = tuple(p for p in given if buffers[p[0]] is None), [p for p in fresh if buffers[p[0]] is None]
    for block, slot in given:
        buffer = inputs[slot].buffer
        if (buffer is None or buffer.pool is not pool) and (buffer := residency.bring(inputs[slot], needed)) is None:
            return None
        buffers[block] = buffer

    steady = replay.is_due(residency.backend, config) and config.memory_pool
    keep = steady and executable.temporary_bytes <= _LARGEST_ARENA
    arena = residency.arena(replay) if keep else {}
    for block, buffer in arena.items():
        buffers[block] = buffer
    if steady and not unusual and len(replay.recent) == replay.recent.maxlen:
        pool.reclaim(replay.recent[0], buffers)
    missing: dict[int, list[int]] = {}  # by size
    for block, size in fresh:
        if buffers[block] is None:
            buffers[block] = buffer = residency.obtain(size, needed)
            if buffer is None:
                return None
            if keep and block not in executable.plan.lasting:
                arena[block] = buffer
            else:
                missing.setdefault(size, []).append(block)
    if steady and not unusual:
        for alike in missing.values():  # In order, so that a longer cycle of addresses comes round soon too.
            for block, buffer in zip(alike, sorted([buffers[b] for b in alike], key=_address), strict=True):
                buffers[block] = buffer
        replay.recent.append([(block, buffers[block].memory) for block, _ in fresh if block not in arena])
    return buffers
