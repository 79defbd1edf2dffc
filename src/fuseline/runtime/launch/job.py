"""Run a list of entries on a device: a log that is being flushed, or a trace that is being replayed.

Planning, compiling and finding memory all come before the first launch, so a failure in any of them
changes nothing. An array that cannot be computed gets an error in place of data, and takes with it only
the arrays that depend on it.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, TypeAlias
from weakref import ref

from fuseline.config import Config
from fuseline.errors import DeviceError, DeviceLostError, LostValueError
from fuseline.graph.ir.entries import Entry, slots_of, tainted, without
from fuseline.graph.plan import Plan, Step
from fuseline.profiling.clock import blamed
from fuseline.profiling.counters import counters
from fuseline.profiling.fallbacks import tally
from fuseline.runtime.device import Device
from fuseline.runtime.launch import cpu_fallback
from fuseline.runtime.launch.binding import bind
from fuseline.runtime.launch.paging import Paging, footprint
from fuseline.runtime.launch.repetition import Repetition
from fuseline.runtime.launch.replay import Replay
from fuseline.runtime.launch.streams import StreamSet
from fuseline.runtime.log.checks import Batch, pending
from fuseline.runtime.log.records import Check, Site, SourceLine
from fuseline.runtime.memory import sharing
from fuseline.runtime.memory.pool import Buffer
from fuseline.runtime.memory.storage import Data, Lent, Storage, Tracked, epochs
from fuseline.runtime.memory.weights import weights

_memory = attrgetter("memory")
_FEW_UPLOADS = 2  # of one array that the host shares, which are not worth a line in the report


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
    stream_set: StreamSet | None = None
    shared: dict[int, sharing.Pin] | None = None  # by slot
    logged: bool = True  # its storages have slots in the log
    repetition: Repetition | None = None
    committed: bool = False  # by its steady function


def _blame(job: Job, replay: Replay, device: Device, data: object) -> Site | None:
    """An input is uploaded for the line that first reads it, and room is made for the largest result."""
    work = replay.work_at(job.sites, device.residency.order)
    slot = next((slot for slot, given in job.inputs.items() if given is data), None)
    return work.main_site if slot is None else work.site_that_reads(slot)


def _leave_out(job: Job, replay: Replay, number: int, error: Exception, device: Device) -> dict[int, Exception]:
    device.kernels.clock.failed(replay.work, number)
    job.entries, lost, skipped = without(job.entries, _main_write(replay.executable.plan.steps[number]))
    if skipped:  # No array will show that a write is missing.
        pending.errors.setdefault(threading.current_thread(), error)
    return dict.fromkeys(lost, error)


def _main_write(step: Step) -> int:
    return max(step.writes, key=lambda write: write.whole.nbytes).entry


def _give_up(job: Job, replay: Replay, misfit: int | None, device: Device) -> dict[int, Exception]:
    """Fail the step that does not fit, or else the one that makes the most."""
    steps = replay.executable.plan.steps
    if misfit is None:
        misfit = max(range(len(steps)), key=lambda number: max(write.whole.nbytes for write in steps[number].writes))
    entry = _main_write(steps[misfit])
    out, site = job.entries[entry][0].result, job.sites[entry]
    what = f"{out.dtype}{list(out.shape)} at {site and SourceLine.at(site)}"
    error = device.residency.out_of_memory(what, footprint(steps[misfit], replay.executable.prepared[misfit]))
    return _leave_out(job, replay, misfit, error, device)


def _refuse_cpu_fallback(job: Job, replay: Replay, device: Device, config: Config) -> dict[int, Exception] | None:
    """Report the steps that will fall back to the CPU, and fail the first that the settings do not allow."""
    for number, lack in replay.executable.lacks.items():
        step = replay.executable.plan.steps[number]
        if error := cpu_fallback.report(str(device), lack, [job.sites[entry] for entry in step.entries], config):
            return _leave_out(job, replay, number, error, device)
    return None


def mark_lost(job: Job, cause: BaseException) -> None:
    """Give an error to each storage that has neither data nor a place in the log."""
    error = LostValueError(f"this array was being computed when {cause!r} stopped the work; compute it again")
    for slot, storage in job.storages.items():
        if storage.data is None and storage.slot < 0:
            storage.data = Data.failed(job.entries[slot][0].out, error)


_Ready: TypeAlias = tuple[Replay, Sequence[Buffer] | Paging, dict[int, Exception]]  # with what has failed, by slot


def _prepare(job: Job, device: Device, config: Config) -> _Ready:
    """Find a plan that can run, leaving out as little as it must."""
    failed: dict[int, Exception] = {}
    for slot, data in job.inputs.items():
        if data.error is not None:
            if type(data) is Lent:
                data.check()
            failed |= dict.fromkeys(tainted(job.entries, [slot]), data.error)
    replay, residency = None if failed else job.replay, device.residency
    residency.configure(config)
    if job.stream_set is not residency.order.stream_set:
        residency.order.switch(job.stream_set)
    stencils = True
    while True:
        if failed:  # Only a plan of the whole graph leaves out the work that nothing can use any more.
            config = config.replace(graph_compilation=True)
        if replay is None:
            reachable = tuple([slot for slot in job.storages if slot not in failed] if failed else job.storages)
            replay = device.plan(job.entries, job.sites, reachable, job.wanted, config, stencils)
        if stencils and replay.executable.lacks and replay.executable.plan.has_stencils:
            stencils, replay = False, None  # Apart, the steps that the device can run stay on it.
            continue
        lost = _refuse_cpu_fallback(job, replay, device, config) if replay.executable.lacks else None
        if lost is None:
            if device.kernels.clock.on:
                blamed.set(partial(_blame, job, replay, device))
            placed = sharing.protect(replay.executable.plan, job.shared, job.inputs, device) if job.shared else {}
            if (buffers := bind(replay, job.inputs, job.storages, placed, residency, config)) is not None:
                return replay, buffers, failed
            paging = None if device.backend.host_memory else Paging(replay.executable, device.residency, device.kernels)
            if paging and paging.misfit is None:
                return replay, paging, failed
            if stencils and replay.executable.plan.has_stencils:  # Their steps need less memory apart, and can be cut.
                stencils, replay = False, None
                device.residency.configure(device.residency.config)
                continue
            lost = _give_up(job, replay, paging.misfit if paging else None, device)
        if config.graph_compilation and lost.keys() <= failed.keys():
            raise next(iter(lost.values()))
        failed, replay = lost | failed, None
        device.residency.configure(device.residency.config)  # It takes back the blocks of that try.


def _execute(job: Job, ready: _Ready, device: Device, config: Config) -> list[Storage]:
    """Launch, and give each storage its data. Returns the inputs of the rematerialised values."""
    (replay, memory, failed), storages = ready, job.storages
    plan = replay.executable.plan
    counters.graph_replays += replay.runs > 0
    if isinstance(memory, Paging):
        pages = {block: job.inputs[slot] for block, slot in plan.inputs}
        order = device.residency.order
        memory.run(pages, job.scalars, replay.work_at(job.sites, order) if order.clock.on else replay.work)
    else:
        if job.repetition and not failed:
            memory = job.repetition.run_ahead(replay, memory, job.scalars, job.sites, device.residency)
        counters.launches += replay.executable.launches
        replay.launch(list(map(_memory, memory)), job.scalars, job.sites, device.residency)
        pages = {}
        for _, block, whole in plan.outputs:
            pages[block] = Data.computed(whole, memory[block])
    replay.runs += 1
    for storage in storages.values() if job.logged else ():
        storage.slot = -1
    for slot in storages.keys() - {output[0] for output in plan.outputs} if failed else ():
        whole = job.entries[slot][0].out  # An input whose writes were all left out is as it was.
        storages[slot].data = Data.failed(whole, failed[slot]) if slot in failed else job.inputs.get(slot)
    for slot, block, _ in plan.outputs:
        storages[slot].data = pages[block]
    if job.repetition:
        _pass_on_inputs(job, plan, memory)
    remat_inputs = []
    for entry, holder, place, whole in plan.remat_inputs:
        kept = job.inputs.get(entry)
        if holder is None and kept is None and place is not None:
            kept = pages[place] if isinstance(memory, Paging) else Data.computed(whole, memory[place])
        remat_inputs.append(Storage(kept) if holder is None else storages[holder])
    return remat_inputs


def _pass_on_inputs(job: Job, plan: Plan, memory: Any) -> None:
    """An input that is itself the next value of another has moved to another buffer, if the plan ran more than once."""
    assert job.repetition is not None
    blocks = {slot: block for block, slot in plan.inputs} if job.repetition.done > 1 else {}
    for _, slot in job.repetition.feedback:
        if (storage := job.storages[slot]).data is None:
            given = job.inputs[slot]
            storage.data = Data.computed(given.whole, memory[blocks[slot]]) if blocks else given


def _abandon(job: Job, cause: BaseException, commit: Callable[[], None]) -> None:
    commit()
    for storage in job.storages.values():
        storage.slot = -1
    mark_lost(job, cause)


def _stop(job: Job, replay: Replay, cause: BaseException, commit: Callable[[], None], device: Device) -> None:
    """Abandon a job that may have launched some work, and left its blocks without a fence."""
    for slot, _, _ in replay.executable.plan.outputs if job.checks or pending.batch else ():
        job.storages[slot].data = None  # It may be wrong, and no check would say so.
    _abandon(job, cause, commit)
    if not isinstance(cause, DeviceError):  # A device that has failed or timed out would do so again.
        with device.backend.active():
            device.residency.order.drain()


def _tally_uploads(job: Job, shared: Mapping[int, sharing.Pin]) -> None:
    for slot, pin in shared.items():
        if type(pin) is sharing.HostPin:
            pin.uploads += 1
            sites = (site for entry, site in zip(job.entries, job.sites, strict=True) if site and slot in entry[1:])
            if pin.uploads > _FEW_UPLOADS and (site := next(sites, None)):
                tally.add("upload of shared memory", *SourceLine.at(site))


def _ran_steadily(job: Job, replay: Replay, device: Device, config: Config, commit: Callable[[], None]) -> bool:
    if not config.persistent_weights or (steady := replay.steady or replay.make_steady(device.residency)) is None:
        return False
    try:
        if not steady(job, config, commit):
            return False
        for storage in job.storages.values() if job.logged else ():
            storage.slot = -1
        if job.checks or pending.batch:
            _keep_checks(job, replay, (), device)
    except BaseException as cause:
        if job.committed or isinstance(cause, DeviceLostError):
            _stop(job, replay, cause, commit, device)
        raise
    if pending.batch:
        pending.catch_up(config)
    return True


def run(job: Job, device: Device, config: Config, commit: Callable[[], None]) -> tuple[Plan, list[Storage]]:
    """Returns the plan and its rematerialised values' inputs. `commit` is called once there is no going back."""
    epochs.end()
    job.shared = shared = sharing.among(job.storages) if sharing.pins else None
    if not shared:
        job.replay = replay = job.replay or device.known_plan(job.entries, tuple(job.storages), job.wanted, config)
        if replay and not job.repetition and _ran_steadily(job, replay, device, config, commit):
            return replay.executable.plan, []
        return _run(job, device, config, commit)
    if tally.on and not device.backend.host_memory and config.host_fallback == "warn":
        _tally_uploads(job, shared)
    if job.replay is None:  # Shared memory may have changed by the time a value is rematerialised.
        job.wanted |= tainted(job.entries, shared) & job.storages.keys()
    try:
        sharing.begin_job(shared.values())
        return _run(job, device, config, commit)
    finally:
        sharing.end_job(shared.values())


def _run(job: Job, device: Device, config: Config, commit: Callable[[], None]) -> tuple[Plan, list[Storage]]:
    try:
        with device.backend.active():
            replay, _, failed = ready = _prepare(job, device, config)
            plan, job.replay = replay.executable.plan, None if failed else replay
            try:
                commit()
                remat_inputs = _execute(job, ready, device, config)
                for storage in () if config.persistent_weights else job.storages.values():
                    if storage in weights and type(storage) in (Storage, Tracked) and storage.data is not None:
                        device.residency.spill(storage.data)
                if job.checks and not (job.logged or job.shared or device.kernels.clock.on):
                    _send_error_flags(job, device)
                if job.checks or pending.batch:
                    _keep_checks(job, replay, remat_inputs, device)
            except BaseException as cause:
                _stop(job, replay, cause, commit, device)
                raise
    except DeviceLostError as cause:  # Work that waited for it would keep all other devices waiting too.
        _abandon(job, cause, commit)
        raise
    finally:
        if blamed.get():
            blamed.set(None)
    if job.shared:
        pending.settle(config)
    pending.catch_up(config)
    return plan, remat_inputs


def _send_error_flags(job: Job, device: Device) -> None:
    """The next replay will read them, and should not have to start their copy and wait for it."""
    residency, flags = device.residency, [check.error_flag.data for check in job.checks]
    if blocks := [block for data in flags if data for block in residency.send_to_host(data)]:
        residency.order.after(residency.order.main, blocks)


def _strongly(data: Data) -> Callable[[], Data]:
    return lambda: data


def _keep_checks(job: Job, replay: Replay, remat_inputs: Sequence[Storage], device: Device) -> None:
    """Leave the job's checks pending, with the data that can turn out wrong: what it made, and what they poison."""
    plan, storages = replay.executable.plan, job.storages
    hold: Any = _strongly if job.shared else ref  # A shared storage keeps no data, and its checks are made at once.
    results: dict[Any, Any] = {slot: hold(storages[slot].data) for slot, _, _ in plan.outputs}
    for check in job.checks:
        if check.poisoned in storages and (data := storages[check.poisoned].data):
            results[check.poisoned] = hold(data)
    for each, storage in zip(plan.remat_inputs, remat_inputs, strict=True) if remat_inputs else ():
        if data := storage.data:
            results[slots_of(job.entries, each.entry)[0]] = hold(data)
    pending.keep(Batch(job.checks, job.entries, results, replay.work, device.kernels.clock), job.inputs)
