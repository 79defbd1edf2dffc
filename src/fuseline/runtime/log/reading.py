"""Get a storage's values on the host: at once where they are there already, or else by running the log."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.config import get_config
from fuseline.errors import DeviceLostError, GradientError
from fuseline.graph.ir.view import View
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.facts import forget
from fuseline.runtime.log.flush import flush, flush_all
from fuseline.runtime.log.records import SourceLine, caller, lock, log
from fuseline.runtime.memory.placement import device_of
from fuseline.runtime.memory.residency import download, to_host
from fuseline.runtime.memory.sharing import HostPin, Shared, share
from fuseline.runtime.memory.storage import Data, Storage, Zeros, epochs
from fuseline.runtime.memory.weights import weights
from fuseline.runtime.stepping import steps


def host_memory(storage: Storage) -> NDArray[Any] | None:
    """The storage's values, to read and not to keep, if they are on the host with no work to do first."""
    data = storage.data
    if data is None or data.host is None or (log.observers and log.followers(storage)):
        return None
    if log.tracer is not None and log.tracer.is_mine():
        return None
    log.unrepeatable += 1
    return data.host


def writable_host_memory(storage: Storage, copy_below: int) -> NDArray[Any] | None:
    """The same, to write to at once. A small storage that the log still reads parts from its old data."""
    host = host_memory(storage)
    if host is None:
        return None
    with lock:
        if storage.facts is not None:
            forget(storage)
        data = storage.data
        if data is None or data.host is not host or log.busy:
            return None
        if type(data) is Zeros:
            data.__class__ = Data  # type: ignore[assignment]
        if storage.slot >= 0:
            if host.size >= copy_below or type(storage) is Shared:
                return None
            storage.slot, storage.data = -1, Data(data.whole, host := host.copy())
            epochs.end()
        elif data.buffer is None or data.buffer.memory.host is None:
            data.buffer = data.spilled = None
    return host


def is_plain(storage: Storage) -> bool:
    """Whether its values on the host stay where they are until the runtime ends direct access."""
    return type(storage) is Storage or (type(storage) is Shared and type(storage.pin) is HostPin)


def is_alone(storage: Storage) -> bool:
    """Whether its host memory is the only copy of its values, and nothing depends on what they are."""
    data = storage.data
    assert data is not None
    if storage.slot >= 0 or storage.facts is not None or type(data) is Zeros:
        return False
    return data.spilled is None and (data.buffer is None or data.buffer.memory.host is not None)


def fetch(storage: Storage) -> bool:
    """Bring its values to the host, if a loop's steps have earned that."""
    if not steps.worth_fetching(0) or log.tracer is not None or not is_plain(storage) or storage in weights:
        return False
    with lock:
        steps.look_at(log.records)
        in_place = device_of(storage.device, config := get_config()).backend.host_memory
        if log.busy or not steps.worth_fetching(0 if in_place else log.whole(storage).nbytes):
            return False
        if storage.data is not None and storage.data.error is not None:
            return False
        to_host(checked_data(storage), config)
    return True


def memory_to_write(storage: Storage, copy_below: int) -> NDArray[Any] | None:
    """Like `writable_host_memory`, but in a loop of small steps it first runs the work that still reads the storage."""
    memory = writable_host_memory(storage, copy_below)
    if memory is None and steps.worth_fetching(0) and log.tracer is None:
        with lock:
            steps.look_at(log.records)
            if steps.worth_fetching(0) and not log.busy:
                flush()
                memory = writable_host_memory(storage, copy_below)
    return memory


def nothing_to_raise() -> bool:
    return not (log.checks or pending.batch or pending.errors)


def checked_data(storage: Storage) -> Data:
    """Its data, once every test on the way to it has been made. The caller holds the lock."""
    log.unrepeatable += 1
    for tape in log.followers(storage):
        if tape.differentiates(storage):
            raise GradientError(
                f"a value that is being differentiated leaves fuseline at {SourceLine.at(caller())}, so its gradient "
                "would be lost. If that is meant, pass it through stop_gradient first"
            )
        tape.note_read(storage)
    if storage.data is None:
        flush([storage])
    elif log.checks:
        with contextlib.suppress(DeviceLostError):  # These values do not come from that work.
            flush([storage])
    pending.raise_first()
    assert storage.data is not None
    storage.data.check()
    return storage.data


def read(storage: Storage, view: View) -> NDArray[Any]:
    """The view's values, in memory that the caller may keep. It waits for them."""
    config = get_config()
    with lock:
        if log.tracer is not None and log.tracer.is_mine():
            log.tracer.refuse("it reads an array's values")
        data = checked_data(storage)
        if data.host is not None or data.whole.size < config.min_gpu_elements or view.size == 0:
            return view.on(to_host(data, config)).copy("K") if view.size else np.empty(view.shape, view.dtype)
        start, stop = view.span()
        values = view.on(download(data, start * view.dtype.itemsize, np.empty(stop - start, view.dtype), config), start)
        return values if values.flags.forc else values.copy("K")


def is_computed(storage: Storage) -> bool:
    """Whether a read needs no work of the log's, and hides nothing from a trace or an observer."""
    return storage.data is not None and log.tracer is None and not log.observers


def pinned_on_host(storage: Storage) -> HostPin:
    """Make the host's memory the only copy of its values, for others to read and write. The caller holds the lock.

    The storage is ordinary again as soon as the runtime sees that nothing holds the pin's lease.
    """
    if log.tracer is not None and log.tracer.is_mine():
        log.tracer.refuse("it gives an array to another library")
    if storage.facts is not None:
        forget(storage)
    config = get_config()
    if storage.slot >= 0 and writable_host_memory(storage, config.min_gpu_elements) is None:
        flush([storage])
    data = checked_data(storage)
    if type(storage) is Shared:
        assert type(storage.pin) is HostPin
        if storage.slot >= 0:
            flush_all()
        return storage.pin
    host, block = to_host(data, config), data.buffer
    if storage.slot >= 0:  # A value that the log will compute again reads it, and keeps the old memory.
        storage.slot, host, block = -1, host.copy(), None
        epochs.end()
    pin = HostPin(data.whole, host, block if block is not None and block.memory.host is not None else None)
    share(storage, pin)
    return pin


def storage_bytes(storage: Storage) -> int:
    """Of a storage that has been evaluated."""
    assert storage.data is not None
    return storage.data.whole.nbytes
