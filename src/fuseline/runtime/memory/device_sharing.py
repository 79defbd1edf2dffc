"""A GPU's memory that another library can reach. Work on it is ordered against all other work on the device."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable

import numpy as np

from fuseline.backends.peers import peers_of
from fuseline.config import get_config
from fuseline.errors import DeviceLostError
from fuseline.graph.ir.view import View
from fuseline.profiling.counters import counters
from fuseline.runtime.device import Device
from fuseline.runtime.log.records import nobody
from fuseline.runtime.memory.pool import Buffer, size_class
from fuseline.runtime.memory.residency import download
from fuseline.runtime.memory.sharing import Described, Pin, Shared, share, unshare
from fuseline.runtime.memory.storage import Data, Storage, epochs
from fuseline.runtime.memory.transfers import as_bytes


class DevicePin(Pin):
    """`producer` keeps imported memory alive."""

    buffer: Buffer

    def __init__(
        self, device: Device, whole: View, buffer: Buffer, producer: object = None, lead: int = 0, frozen: bool = False
    ) -> None:
        super().__init__(whole, None, frozen)
        self.device, self.buffer, self.producer, self.lead = device, buffer, producer, lead
        self.peers = peers_of(device.backend)
        self.storage: Callable[[], Storage | None] = nobody
        self.exports = 0  # that have not been ended
        self._holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()

    def attach(self, storage: Storage) -> Shared:
        """The caller holds the lock, and the storage is not in the log."""
        epochs.end()
        self.device.residency.pool.holders.pop(self.buffer.memory, None)
        self.storage = weakref.ref(storage)
        return share(storage, self)

    @property
    def address(self) -> int:
        address: int = self.buffer.memory.handle
        return address

    def follow_peers(self) -> None:
        if self.peers is not None:
            order, blocks = self.device.residency.order, (self.buffer.memory,)
            with self.device.backend.active():
                self.peers.follow_all(order.main)
                order.before(order.main, blocks)
                order.after(order.main, blocks)

    def precede_peers(self) -> None:
        if self.peers is not None and (fence := self.buffer.memory.fence) is not None:
            with self.device.backend.active():
                self.peers.precede_all(fence.event)

    def end_job(self) -> None:
        with contextlib.suppress(DeviceLostError):  # Its arrays say so when they are read.
            self.precede_peers()
            self.device.residency.end_exports()

    def _copy_on_device(self, source: Buffer, target: Buffer, start: int) -> bool:
        backend, order, nbytes = self.device.backend, self.device.residency.order, self.whole.nbytes - start
        blocks = source.memory, target.memory
        with backend.active():
            order.before(order.main, blocks)
            first, second = (backend.part(block, start, nbytes) for block in blocks)
            copied = backend.copy_from_peer(backend, first, second, nbytes, order.main)
            order.after(order.main, blocks)
        return copied

    def private_copy(self, needed: Iterable[Data]) -> Data:
        with self.device.backend.active():
            buffer = self.device.residency.obtain(size_class(self.whole.nbytes), list(needed))
        if buffer is not None and self._copy_on_device(self.buffer, buffer, 0):
            return Data.computed(self.whole, buffer)
        host = np.empty(self.whole.shape, self.whole.dtype)
        return Data(self.whole, download(Described(self), 0, host, get_config()))

    def take(self, data: Data) -> None:
        memory, residency, source = self.buffer.memory, self.device.residency, data.buffer
        residency.pool.holders.pop(memory, None)
        if self.frozen or type(data) is Described or (source is not None and source.memory is memory):
            return
        if data.host is None and source is None and data.spilled is None:
            return  # It is blank.
        on_device = source is not None and source.pool is residency.pool
        if on_device and source is not None and self._copy_on_device(source, self.buffer, self.lead):
            return
        host = data.host
        if host is None:
            host = download(data, 0, np.empty(data.whole.shape, data.whole.dtype), get_config())
        with self.device.backend.active():
            residency.order.finish(memory)
            part = self.device.backend.part(memory, self.lead, self.whole.nbytes - self.lead)
            residency.transfers.upload(as_bytes(host)[self.lead :], part, get_config())
            residency.order.finish(part)
        counters.bytes_to_device += part.nbytes

    def lend(self, holder: object, how: str) -> None:
        """The memory stays where it is for as long as the holder is alive."""
        residency = self.device.residency
        if id(holder) in self._holders:
            return
        self._holders[id(holder)] = holder
        self.exports += 1
        residency.exported[self] = how
        weakref.finalize(holder, residency.ended_exports.append, self).atexit = False

    def is_held(self) -> bool:
        return bool(self._holders)

    def end_export(self) -> bool:
        """After the last, it is an ordinary array again. False if this must wait until it is out of use."""
        storage = self.storage()
        if self.in_job or (storage is not None and (storage.slot >= 0 or self.written)):
            return False
        if self.exports == 1:
            self.follow_peers()  # A consumer may let go while its kernels still run.
            del self.device.residency.exported[self]
            if type(storage) is Shared and self.producer is None:
                unshare(storage, Data.computed(self.whole, self.buffer))
        self.exports -= 1
        return True


def device_pin(storage: Storage) -> DevicePin | None:
    return storage.pin if type(storage) is Shared and type(storage.pin) is DevicePin else None
