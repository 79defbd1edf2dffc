"""Storages whose memory another library can read and write at any time.

So work that touches one runs at once, and is ordered against all other work on the device. The runtime never holds
such a storage's data, only a fresh description of it, so nothing can spill, move or cache it. A new value that a
plan leaves elsewhere is copied in, and a plan that would leave another value there gets a copy.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.backends.peers import peers_of
from fuseline.config import get_config
from fuseline.errors import DeviceLostError
from fuseline.graph.ir.view import View
from fuseline.graph.plan import Plan
from fuseline.profiling.counters import counters
from fuseline.runtime.device import Device
from fuseline.runtime.log.records import log, nobody
from fuseline.runtime.memory.pool import Buffer, size_class
from fuseline.runtime.memory.residency import download
from fuseline.runtime.memory.storage import Data, Storage, epochs
from fuseline.runtime.memory.transfers import as_bytes

_data_field, _slot_field = vars(Storage)["data"], vars(Storage)["slot"]
pins: weakref.WeakSet[Pin] = weakref.WeakSet()
# The log must not take a dropped one's memory for its own to reuse. With each is what `log.eager` was before.
_in_log: dict[Storage, bool] = {}


class Pin:
    """`producer` keeps imported memory alive. The first `lead` bytes only align it, and are not the array's."""

    def __init__(
        self, device: Device, whole: View, buffer: Buffer, producer: object = None, lead: int = 0, frozen: bool = False
    ) -> None:
        self.device, self.whole, self.buffer = device, whole, buffer
        self.producer, self.lead, self.frozen = producer, lead, frozen
        self.peers = peers_of(device.backend)
        self.host: NDArray[Any] | None = None if buffer.memory.host is None else whole.on(buffer.memory.host)
        self.storage: Callable[[], Storage | None] = nobody
        self.exports = 0  # that have not been ended
        self._holders: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.written = self.in_job = False  # whether the log has a write to it, and whether a plan is using it
        self.error: Exception | None = None
        pins.add(self)

    def overlaps(self, other: Pin) -> bool:
        start, other_start = self.buffer.memory.handle, other.buffer.memory.handle
        return start < other_start + other.whole.nbytes and other_start < start + self.whole.nbytes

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
        if self.host is not None:
            return Data(self.whole, self.host.copy())
        with self.device.backend.active():
            buffer = self.device.residency.obtain(size_class(self.whole.nbytes), list(needed))
        if buffer is not None and self._copy_on_device(self.buffer, buffer, 0):
            return Data.computed(self.whole, buffer)
        host = np.empty(self.whole.shape, self.whole.dtype)
        return Data(self.whole, download(_Described(self), 0, host, get_config()))

    def take(self, data: Data) -> None:
        """Make these the values in the shared memory."""
        memory, residency, source = self.buffer.memory, self.device.residency, data.buffer
        residency.pool.holders.pop(memory, None)
        if self.frozen or type(data) is _Described or (source is not None and source.memory is memory):
            return
        if data.host is None and source is None and data.parked is None:
            return  # It is blank.
        on_device = self.host is None and source is not None and source.pool is residency.pool
        if on_device and source is not None and self._copy_on_device(source, self.buffer, self.lead):
            return
        host = data.host
        if host is None:
            host = download(data, 0, np.empty(data.whole.shape, data.whole.dtype), get_config())
        if self.host is not None:
            as_bytes(self.host)[:] = as_bytes(host)
            return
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
            if storage is not None and self.producer is None:
                data = Data.failed(self.whole, self.error) if self.error else Data.computed(self.whole, self.buffer)
                _data_field.__set__(storage, data)
                storage.__class__ = Storage
        self.exports -= 1
        return True


class _Described(Data):
    __slots__ = ("_pin",)

    def __init__(self, pin: Pin, direct: bool = True) -> None:
        super().__init__(pin.whole, pin.host if direct else None)
        self.buffer, self._pin = pin.buffer, pin

    def fail(self, error: Exception | None) -> None:
        super().fail(error)
        self._pin.error = error or self._pin.error

    def check(self) -> None:
        """Every read from the host begins with this."""
        super().check()
        if not log.busy:
            self._pin.follow_peers()


class Shared(Storage):
    """It has no fields of its own, so that a storage which arrays already view can become one."""

    __slots__ = ()

    @property
    def pin(self) -> Pin:
        pin: Pin = _data_field.__get__(self)
        return pin

    @property
    def data(self) -> Data | None:
        pin = _data_field.__get__(self)
        if type(pin) is not Pin:  # Another thread is ending the last export.
            return pin  # type: ignore[no-any-return]
        if pin.error is not None and not pin.written:
            size = pin.whole.size - pin.lead // pin.whole.dtype.itemsize  # A write of so many elements mends it.
            return Data.failed(View.dense((size,), pin.whole.dtype), pin.error)
        # While the log reads it, the host must not write to it directly.
        return None if pin.written else _Described(pin, direct=self.slot < 0)

    @data.setter
    def data(self, data: Data | None) -> None:
        pin = self.pin
        if data is not None and data.error is None:
            pin.take(data)
        pin.written, pin.error = data is None, None if data is None else data.error

    @property
    def slot(self) -> int:
        slot: int = _slot_field.__get__(self)
        return slot

    @slot.setter
    def slot(self, slot: int) -> None:
        _slot_field.__set__(self, slot)
        if slot >= 0:
            _in_log.setdefault(self, next(iter(_in_log.values()), log.eager))
            tracer = log.tracer  # A trace runs when its function returns.
            log.eager = log.eager or tracer is None or not tracer.is_mine() or tracer.refusal is not None
        elif self in _in_log:
            log.eager = _in_log.pop(self)


def share(storage: Storage, pin: Pin) -> Shared:
    """The caller holds the lock, and the storage is not in the log."""
    epochs.current.open = False
    pin.device.residency.pool.holders.pop(pin.buffer.memory, None)
    pin.storage, storage.__class__ = weakref.ref(storage), Shared
    _data_field.__set__(storage, pin)
    assert type(storage) is Shared
    return storage


def in_log() -> bool:
    return bool(_in_log)


def among(storages: Mapping[int, Storage]) -> dict[int, Pin]:
    return {slot: storage.pin for slot, storage in storages.items() if type(storage) is Shared}


def alias(storages: Iterable[Storage]) -> bool:
    """Whether two of them have memory in common, which no plan can know."""
    return any(a.overlaps(b) for a, b in combinations([s.pin for s in storages if type(s) is Shared], 2))


def protect(plan: Plan, shared: Mapping[int, Pin], inputs: dict[int, Data], device: Device) -> dict[int, Buffer]:
    """Replace the inputs that this plan must not have. Returns the new blocks that can be shared memory itself."""
    written = {write.block for step in plan.steps for write in step.writes}
    results = {slot: block for slot, block, _ in plan.outputs if slot in shared}
    read = {slot: block for block, slot in plan.inputs if slot in shared}
    for slot, block in read.items():
        aliased = any(other != slot and shared[other].overlaps(shared[slot]) for other in results)
        if type(inputs[slot]) is _Described and (aliased or (block in written and results.get(slot) != block)):
            inputs[slot] = shared[slot].private_copy(inputs.values())
    given = dict(plan.inputs)
    return {
        block: pin.buffer
        for slot, block in results.items()
        if (pin := shared[slot]).device is device
        and not (slot in read or block in given or pin.lead)
        and plan.block_sizes[block] <= pin.whole.nbytes
    }


def begin_job(shared: Iterable[Pin]) -> None:
    for pin in shared:
        pin.in_job = True
        pin.follow_peers()


def end_job(shared: Iterable[Pin]) -> None:
    for pin in shared:
        pin.in_job = False
    for pin in shared:
        try:
            pin.precede_peers()
            pin.device.residency.end_exports()
        except DeviceLostError:  # Its arrays say so when they are read.
            continue
