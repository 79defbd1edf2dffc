"""Release the memory and kernels that a device holds. The Device stays the same object, since storages point at it.

Nothing is freed while it is in use: a block or a kernel is freed only when the last reference to it is dropped. Memory
that another library shares therefore stays valid, and the reported figures are what was actually freed. The caller
holds the lock.
"""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass

from fuseline.backends.cpu import system
from fuseline.config import Config
from fuseline.errors import DeviceError, DeviceLostError, LostValueError
from fuseline.runtime.device import Device
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.residency import Residency, to_host
from fuseline.runtime.memory.storage import Data, epochs


@dataclass(frozen=True, kw_only=True)
class ResetResult:
    """What a reset did."""

    level: str
    seconds: float = 0.0
    kernels: int = 0  # unloaded
    graphs: int = 0  # captured on the device, and now destroyed
    streams: int = 0  # destroyed
    freed_bytes: int = 0  # of the device's memory, given back to the driver
    freed_pinned_bytes: int = 0  # the same, of the host's page-locked memory
    kept_bytes: int = 0  # of the device's memory, still held afterwards
    saved_arrays: int = 0  # that left the device with their values
    lost_arrays: int = 0  # that now raise when they are read
    reopened: bool = False  # the device had been lost


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    collecting = gc.isenabled()
    try:
        log.busy = True
        epochs.end()
        gc.disable()  # A finaliser might use an array.
        yield
    finally:
        log.busy = False
        if collecting:
            gc.enable()


def _evacuate(residency: Residency, config: Config) -> int:
    """Move arrays to the host. One that the host has no room for stays where it is."""
    room, saved = min(residency.host_capacity, system.memory().available * 4 // 5), 0
    for data in residency.resident():
        if data.host is None and data.spilled is None:
            if data.whole.nbytes > room:
                continue
            try:
                room -= to_host(data, config).nbytes
            except MemoryError:
                continue
        data.buffer, saved = None, saved + 1
    return saved


def release(device: Device, level: str, config: Config) -> ResetResult:
    """For the level context or hard, on a device that has finished its work."""
    backend, residency, saved, streams = device.backend, device.residency, 0, 0
    with _undisturbed(), backend.active():
        pending.settle(config)  # Values on the host are read with no further test.
        residency.order.clock.read_all()
        held, pinned = residency.held()
        kernels, graphs = device.drop_plans()
        backend.release_kernels()
        if level == "hard":
            residency.release()  # Exports that have ended leave ordinary arrays.
            saved = _evacuate(residency, config)
            residency.release()
            with residency.transfers.released():
                streams = residency.order.release()
            residency.config = residency.config.replace()  # The next work takes `initial_pool_size` again.
        kept, still_pinned = residency.held()
    return ResetResult(
        level=level,
        kernels=kernels,
        graphs=graphs,
        streams=streams,
        freed_bytes=held - kept,
        freed_pinned_bytes=pinned - still_pinned,
        kept_bytes=kept,
        saved_arrays=saved,
    )


def _rescue(data: Data, config: Config) -> bool:
    """Leave it on the host alone, or else with an error."""
    try:
        to_host(data, config)
    except DeviceLostError as loss:
        data.fail(LostValueError(f"this array could not be saved, so compute it again: {loss}"))
    data.buffer = data.spilled = None
    return data.error is None


def reopen(device: Device, host_mapped: list[Data], config: Config) -> ResetResult:
    """Give a lost device a new back end. `host_mapped` is the data in its host-mapped buffers."""
    old, loss = device.residency, device.backend.loss()
    with _undisturbed():
        pending.settle(config)
        try:
            new = Residency(device.backend.reopened(config), config)
        except DeviceError as error:
            raise DeviceLostError(f"{loss}. It could not be opened again: {error}") from None
        rescued = [_rescue(data, config) for data in {*old.resident(), *host_mapped}]
        kernels, graphs = device.drop_plans()
        device.backend = device.kernels.backend = new.backend
        old.order.clock.forget_timing_events()
        new.order.clock.history = old.order.clock.history
        device.residency, device.kernels.clock = new, new.order.clock
        freed = old.abandon()
        old.backend.abandon()
    return ResetResult(
        level="hard",
        kernels=kernels,
        graphs=graphs,
        freed_bytes=freed,
        kept_bytes=new.held()[0],
        saved_arrays=sum(rescued),
        lost_arrays=rescued.count(False),
        reopened=True,
    )
