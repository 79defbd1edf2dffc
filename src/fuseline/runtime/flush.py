"""Run the log.

Planning, compiling, uploading and allocating all come before the first launch, so a failure in any of
them leaves the log as it was. An array that cannot be computed gets an error in place of data, and
takes with it only the arrays that depend on it.
"""

import gc
from collections.abc import Iterable, Sequence
from itertools import chain
from weakref import ref

from fuseline.config import Config
from fuseline.errors import LostValueError, OutOfMemoryError
from fuseline.graph.entries import Entry, slot_of, tainted
from fuseline.graph.plan import Plan
from fuseline.graph.signature import Kind
from fuseline.runtime.checks import pending
from fuseline.runtime.device import Device, device_for
from fuseline.runtime.executable import Executable
from fuseline.runtime.log import Record, log, nobody, reentered
from fuseline.runtime.memory import Buffer
from fuseline.runtime.storage import Data, Storage

_RECIPE_READS = 2  # a recipe that more logs than this have read is stored, if there is ample room


def readable_size(nbytes: float) -> str:
    power = min(max(int(nbytes).bit_length() - 1, 0) // 10, 6)
    return f"{nbytes / 1024**power:.1f} {'KMGTPE'[power - 1]}iB" if power else f"{nbytes} B"


def out_of_memory(what: str, nbytes: int, device: Device) -> OutOfMemoryError:
    info = device.backend.info
    return OutOfMemoryError(
        f"{what} needs {readable_size(nbytes)} on {info}, which has {readable_size(info.total_memory)} in all; "
        f"fuseline's other arrays hold {readable_size(device.pool.used)}. Drop some, or split the operation."
    )


def _resident(data: Data, device: Device, config: Config) -> Buffer | None:
    if data.buffer is None or data.buffer.pool is not device.pool:
        host = data.to_host()
        if data.buffer is not None and data.buffer.memory.host is not None:
            host = data.host = host.copy()  # its memory is about to go back to another device's pool
        buffer = device.pool.receive(host)
        if buffer is None:
            return None
        data.buffer = buffer
        if buffer.memory.host is None and host.size >= config.min_gpu_elements:
            data.host = None
    return data.buffer


def _bind(executable: Executable, device: Device, config: Config) -> list[Buffer] | None:
    """A buffer for every block, or None if they do not all fit."""
    buffers: list[Buffer | None] = [None] * executable.blocks
    for block, slot in executable.plan.inputs:
        buffers[block] = _resident(log.inputs[slot], device, config)
    for block, size in executable.fresh:
        buffers[block] = device.pool.allocate(size)
        if buffers[block] is None:
            return None
    bound = [buffer for buffer in buffers if buffer is not None]
    return bound if len(bound) == len(buffers) else None


def _give_up_largest(plan: Plan, entries: Sequence[Entry], device: Device) -> dict[int, Exception]:
    device.pool.collect()
    made = [write for step in plan.steps for write in step.writes]
    made += [(slot, plan.block_sizes[block]) for slot, block, _ in plan.outputs if entries[slot][0].kind is Kind.BLANK]
    entry, nbytes = max(made, key=lambda write: write[1])
    out = entries[entry][0].result
    error = out_of_memory(f"{out.dtype}{list(out.shape)} at {log.line(entry)}", nbytes, device)
    return dict.fromkeys(tainted(entries, [entry]), error)


def _carry(
    plan: Plan, records: Sequence[Record], scalars: Sequence[object], storages: dict[int, Storage], known: list[Storage]
) -> None:
    for entry, signature, operands, places, reachable in plan.carried:
        slots = [known[place].slot if known[place].slot >= 0 else log.enter(known[place]) for place in operands]
        storage = storages[entry] if reachable else Storage(None)
        storage.data, storage.slot = None, len(log.records)
        log.records.append(((signature, *slots), ref(storage), tuple(scalars[p] for p in places), records[entry][3]))
        known.append(storage)


def flush(wanted: Iterable[Storage] = ()) -> None:
    """Start everything that the program can still reach. The caller holds the lock."""
    if log.busy:
        raise reentered()
    if log.records and log.config is not None:
        collecting = gc.isenabled()
        try:
            log.busy = True
            gc.disable()  # A finaliser might use an array.
            _flush(log.records, log.config, wanted)
        finally:
            log.busy = False
            if collecting:
                gc.enable()


def _recipe_reads(entries: Sequence[Entry]) -> dict[int, int]:
    read = {slot for entry in entries[log.carried :] for slot in entry[1:]} if log.recipe_reads else ()
    return {slot: count + (slot in read) for slot, count in log.recipe_reads.items()}


def _flush(records: Sequence[Record], config: Config, wanted: Iterable[Storage]) -> None:
    pending.settle()
    device, storages = device_for(config), log.reachable()
    entries, _, tables, _ = zip(*records, strict=True)
    reads, room = _recipe_reads(entries), device.backend.info.total_memory // 16
    worth_storing = [
        slot for slot, count in reads.items() if count > _RECIPE_READS and entries[slot][0].out.nbytes < room
    ]
    slots = frozenset([storage.slot for storage in wanted if storage.data is None] + worth_storing)
    failed: dict[int, Exception] = {}
    for slot, data in log.inputs.items():
        if data.error is not None:
            failed |= dict.fromkeys(tainted(entries, [slot]), data.error)

    with device.backend.active():
        while True:
            reachable = tuple(slot for slot in storages if slot not in failed) if failed else tuple(storages)
            executable = device.executable(entries, reachable, slots, config)
            device.pool.trim(config)
            buffers = _bind(executable, device, config)
            if buffers is not None:
                break
            failed = _give_up_largest(executable.plan, entries, device) | failed
        _run(executable, buffers, entries, list(chain.from_iterable(tables)), storages, failed, reads)


def _run(
    executable: Executable,
    buffers: Sequence[Buffer],
    entries: Sequence[Entry],
    scalars: Sequence[object],
    storages: dict[int, Storage],
    failed: dict[int, Exception],
    reads: dict[int, int],
) -> None:
    plan, records, inputs, checks = executable.plan, log.records, log.inputs, log.checks
    try:
        log.clear()
        executable.run([buffer.memory for buffer in buffers], scalars)
        for slot, storage in storages.items():
            storage.slot, storage.data = (
                -1,
                Data.failed(entries[slot][0].out, failed[slot]) if slot in failed else storage.data,
            )
        for slot, block, whole in plan.outputs:
            storages[slot].data = Data.computed(whole, buffers[block])
        ingredients = []
        for entry, holder, place, whole in plan.ingredients:
            if holder is not None:
                ingredients.append(storages[holder])
            else:
                ingredients.append(Storage(inputs.get(entry) or Data.computed(whole, buffers[place or 0])))
        if checks:
            results = [(slot, storage.data) for slot, storage in storages.items()]
            results += [(slot_of(entries, i.entry), s.data) for i, s in zip(plan.ingredients, ingredients, strict=True)]
            pending.watch(checks, entries, [(slot, ref(data) if data else nobody) for slot, data in results])
        _carry(plan, records, scalars, storages, ingredients)
        log.carried = len(log.records)
        log.recipe_reads = {storages[c.entry].slot: reads.get(c.entry, 0) for c in plan.carried if c.reachable}
    except BaseException as cause:
        log.clear()
        error = LostValueError(f"this array was being computed when {cause!r} stopped the work; compute it again")
        for slot, storage in storages.items():
            storage.slot, storage.data = -1, storage.data or Data.failed(entries[slot][0].out, error)
        raise
    if checks and any(buffer.memory.host is not None for buffer in buffers):
        pending.settle()  # The host can see these results, and would use them with no further wait.
