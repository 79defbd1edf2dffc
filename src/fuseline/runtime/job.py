"""Run a list of entries on a device: a log that is being flushed, or a trace that is being replayed.

Planning, compiling and finding memory all come before the first launch, so a failure in any of them
changes nothing. An array that cannot be computed gets an error in place of data, and takes with it only
the arrays that depend on it.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import ref

from fuseline.config import Config
from fuseline.errors import LostValueError
from fuseline.graph.entries import Entry, slot_of, tainted, without
from fuseline.graph.plan import Plan
from fuseline.observe.counters import counters
from fuseline.runtime.checks import pending
from fuseline.runtime.device import Device
from fuseline.runtime.log import Check, Site, SourceLine, nobody
from fuseline.runtime.memory import Buffer
from fuseline.runtime.paging import Paging, footprint
from fuseline.runtime.replay import Replay
from fuseline.runtime.storage import Data, Storage

_LARGEST_ARENA = 64 << 20  # a plan with more memory than this is not bound by its launches


@dataclass(slots=True)
class Job:
    entries: tuple[Entry, ...]
    sites: Sequence[Site | None]
    scalars: Sequence[Any]
    inputs: dict[int, Data]
    storages: dict[int, Storage]  # those that the program can reach
    wanted: frozenset[int]
    checks: Sequence[Check]
    replay: Replay | None = None  # the plan, if the caller knows it already


def _as_graph(replay: Replay, device: Device, config: Config) -> bool:
    return replay.due and config.cuda.graphs and not device.backend.host_memory


def _bind(job: Job, replay: Replay, device: Device, config: Config) -> list[Buffer] | None:
    """A buffer for every block, or None if they do not all fit."""
    executable, residency = replay.executable, device.residency
    if executable.footprint > residency.pool.budget and not device.backend.host_memory:
        return None
    buffers: list[Any] = [None] * executable.blocks
    inputs, needed, pool = job.inputs, job.inputs.values(), residency.pool
    for block, slot in executable.plan.inputs:
        buffer = inputs[slot].buffer
        if (buffer is None or buffer.pool is not pool) and (buffer := residency.bring(inputs[slot], needed)) is None:
            return None
        buffers[block] = buffer
    keep = _as_graph(replay, device, config) and executable.footprint <= _LARGEST_ARENA and config.memory_pool
    arena = residency.arena(replay) if keep else {}
    for block, size in executable.fresh:
        buffers[block] = buffer = arena.get(block) or residency.obtain(size, needed)
        if buffer is None:
            return None
        if keep and block not in executable.plan.lasting:
            arena[block] = buffer
    return buffers


def _launch(replay: Replay, buffers: Sequence[Buffer], scalars: Sequence[Any], device: Device, config: Config) -> None:
    order, memories = device.residency.order, [buffer.memory for buffer in buffers]
    counters.launches += replay.executable.launches
    order.before(order.main, memories)
    try:
        if not (_as_graph(replay, device, config) and replay.launch_graph(memories, scalars, order)):
            # Events cost more than they gain in a plan that runs once, or that is about to become a graph.
            spread = replay.runs > 0 and not (replay.capturable and config.cuda.graphs)
            replay.executable.issue(memories, scalars, order, spread)
    finally:
        order.after(order.main, memories)


def _give_up(job: Job, replay: Replay, misfit: int | None, device: Device) -> dict[int, Exception]:
    """Fail the step that does not fit, or else the one that makes the most."""
    steps = replay.executable.plan.steps
    if misfit is None:
        misfit = max(range(len(steps)), key=lambda number: max(write.whole.nbytes for write in steps[number].writes))
    entry = max(steps[misfit].writes, key=lambda write: write.whole.nbytes).entry
    out, site = job.entries[entry][0].result, job.sites[entry]
    what = f"{out.dtype}{list(out.shape)} at {site and SourceLine.at(site)}"
    error = device.residency.out_of_memory(what, footprint(steps[misfit], replay.executable.prepared[misfit]))
    job.entries, lost, skipped = without(job.entries, entry)
    if skipped:  # No array will show that a write is missing.
        pending.errors.setdefault(threading.current_thread(), error)
    return dict.fromkeys(lost, error)


def mark_lost(job: Job, cause: BaseException) -> None:
    """Give an error to each storage that has neither data nor a place in the log."""
    error = LostValueError(f"this array was being computed when {cause!r} stopped the work; compute it again")
    for slot, storage in job.storages.items():
        if storage.data is None and storage.slot < 0:
            storage.data = Data.failed(job.entries[slot][0].out, error)


def run(job: Job, device: Device, config: Config, commit: Callable[[], None]) -> tuple[Plan, list[Storage]]:
    """Returns the plan and its recipes' ingredients. `commit` is called once there is no going back."""
    entries, storages = job.entries, job.storages
    failed: dict[int, Exception] = {}
    for slot, data in job.inputs.items():
        if data.error is not None:
            failed |= dict.fromkeys(tainted(entries, [slot]), data.error)
    if failed:
        config = config.replace(graph_compilation=True)
    with device.backend.active():
        replay, paging = None if failed else job.replay, None
        while True:
            replay = replay or device.plan(entries, tuple(s for s in storages if s not in failed), job.wanted, config)
            device.residency.configure(config)
            buffers = _bind(job, replay, device, config)
            if buffers is None and not device.backend.host_memory:
                paging = Paging(replay.executable, device.residency, device.kernels)
            if buffers is not None or (paging and paging.misfit is None):
                break
            lost = _give_up(job, replay, paging.misfit if paging else None, device)
            if config.graph_compilation and lost.keys() <= failed.keys():
                raise next(iter(lost.values()))
            # Only a plan of the whole graph leaves out the work that nothing can use any more.
            failed, replay, config = lost | failed, None, config.replace(graph_compilation=True)
            entries = job.entries
        plan, job.replay = replay.executable.plan, None if failed else replay
        try:
            commit()
            counters.graph_replays += replay.runs > 0
            if buffers is not None:
                _launch(replay, buffers, job.scalars, device, config)
                pages = {block: Data.computed(whole, buffers[block]) for _, block, whole in plan.outputs}
            elif paging is not None:
                paging.run(pages := {block: job.inputs[slot] for block, slot in plan.inputs}, job.scalars)
            replay.runs += 1
            for storage in storages.values():
                storage.slot = -1
            for slot in storages.keys() - {output[0] for output in plan.outputs} if failed else ():
                storage = storages[slot]  # An input whose writes were all left out is as it was.
                storage.data = (
                    Data.failed(entries[slot][0].out, failed[slot]) if slot in failed else job.inputs.get(slot)
                )
            for slot, block, whole in plan.outputs:
                storages[slot].data = pages.get(block) or Data(whole, None)
            ingredients = []
            for entry, holder, place, whole in plan.ingredients:
                kept = job.inputs.get(entry)
                if holder is None and kept is None and place is not None:
                    kept = pages[place] if buffers is None else Data.computed(whole, buffers[place])
                ingredients.append(Storage(kept) if holder is None else storages[holder])
        except BaseException as cause:
            commit()
            for storage in storages.values():
                storage.slot = -1
            mark_lost(job, cause)
            device.residency.order.drain()
            raise
    if job.checks:
        results = [(slot, storage.data) for slot, storage in storages.items()]
        results += [(slot_of(entries, i.entry), s.data) for i, s in zip(plan.ingredients, ingredients, strict=True)]
        pending.watch(job.checks, entries, [(slot, ref(data) if data else nobody) for slot, data in results])
    return plan, ingredients
