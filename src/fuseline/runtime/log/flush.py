"""Run the log, and start the next one with the rematerialised values that it leaves."""

from __future__ import annotations

import gc
import importlib
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import ref

from fuseline.config import Config
from fuseline.graph.ir.entries import Entry
from fuseline.runtime.device import Device
from fuseline.runtime.launch.cpu_fallback import device_to_run
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.records import log, reentered
from fuseline.runtime.memory.storage import Storage
from fuseline.runtime.stepping import steps

if TYPE_CHECKING:
    from fuseline.graph.plan import Plan
    from fuseline.runtime.launch.job import Job

_SHORT = 16  # records
_REMAT_READS = 2  # a rematerialised value that more logs than this have read is stored, if there is ample room


@cache
def _jobs() -> Any:
    """The first flush imports what plans and launches, since many scripts end without one."""
    return importlib.import_module("fuseline.runtime.launch.job")


def flush(wanted: Iterable[Storage] = ()) -> None:
    """Start everything that the program can still reach. The caller holds the lock."""
    if log.busy:
        raise reentered()
    if log.tracer is not None:
        log.tracer.flushed()
    if log.records and log.config is not None and log.device is not None:
        collecting = gc.isenabled()
        try:
            log.busy = True
            gc.disable()  # A finaliser might use an array.
            _flush(log.device, log.config, wanted)
        finally:
            log.busy = False
            if collecting:
                gc.enable()


def flush_all() -> None:
    """Leave no rematerialised values, which would follow the log to another device."""
    while log.records:
        flush(log.reachable().values())


def current_job(wanted: Iterable[int]) -> Job:
    entries, _, tables, sites = zip(*log.records)  # noqa: B905
    scalars = sum(tables, ()) if len(tables) < _SHORT else list(chain.from_iterable(tables))
    job: Job = _jobs().Job(entries, sites, scalars, log.inputs, log.reachable(), frozenset(wanted), log.checks)
    return job


def _remat_reads(entries: Sequence[Entry]) -> dict[int, int]:
    read = set(chain.from_iterable(entries[log.carried :]))
    return {slot: count + (slot in read) for slot, count in log.remat_reads.items()}


def _flush(device: Device, config: Config, wanted: Iterable[Storage]) -> None:
    if pending.batch is not None:
        pending.settle(config)
    job = current_job([storage.slot for storage in wanted if storage.data is None])
    job.stream_set, device = log.stream_set, device_to_run(job.entries, job.sites, device, config)
    if reads := _remat_reads(job.entries) if log.remat_reads else {}:
        room = device.residency.pool.budget // 16
        job.wanted |= {s for s, count in reads.items() if count > _REMAT_READS and job.entries[s][0].out.nbytes < room}
    try:
        plan, remat_inputs = _jobs().run(job, device, config, log.clear)
        if plan.carried:
            _carry(plan, job, remat_inputs, reads)
    except BaseException as cause:
        _jobs().mark_lost(job, cause)  # rematerialised values that were between the two logs
        raise
    if device.backend.host_memory and config.min_gpu_elements:
        steps.note_flush(job.entries)
    if job.checks and device.backend.host_memory:
        pending.settle(config)  # The host can see these results, and would use them with no further wait.


def _carry(plan: Plan, job: Job, known: list[Storage], reads: dict[int, int]) -> None:
    for entry, signature, operands, places, reachable in plan.carried:
        slots = [known[place].slot if known[place].slot >= 0 else log.enter(known[place]) for place in operands]
        storage, slot = job.storages[entry] if reachable else Storage(None), len(log.records)
        scalars = tuple(job.scalars[place] for place in places)
        log.extend([((signature, *slots), ref(storage), scalars, job.sites[entry])], ())
        storage.slot = slot
        known.append(storage)
        if reachable:
            log.remat_reads[slot] = reads.get(entry, 0)
    log.carried = len(log.records)
