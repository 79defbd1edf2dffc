"""Storages whose memory another library can read and write at any time.

Work that touches such a storage cannot be deferred. It runs at once, or on a copy if it only reads a small one. The
runtime never holds the storage's data, only a fresh description of it, so nothing can spill, move or cache it. If a
plan leaves the new value elsewhere, it is copied into the shared memory. A plan that would overwrite the shared memory
with another array's value gets a copy to work on.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fuseline.config import get_config
from fuseline.graph.ir.view import View
from fuseline.runtime.device import Device
from fuseline.runtime.log.records import lock, log, nobody
from fuseline.runtime.memory.pool import Buffer
from fuseline.runtime.memory.residency import download, to_host
from fuseline.runtime.memory.storage import Data, Storage
from fuseline.runtime.memory.transfers import as_bytes

if TYPE_CHECKING:
    from fuseline.graph.plan import Plan

_COPIED_BELOW = 1 << 18  # bytes; a copy of fewer takes less time than a flush, and lets the work stay lazy
_data_field, _slot_field = vars(Storage)["data"], vars(Storage)["slot"]
pins: weakref.WeakSet[Pin] = weakref.WeakSet()
# The log must not take a dropped one's memory for its own to reuse. With each is what `log.eager` was before.
_in_log: dict[Storage, bool] = {}


class Pin:
    """Keeps a storage's memory where others can reach it."""

    buffer: Buffer | None = None  # the memory, if a device has it
    lead = 0  # bytes at the start that only align it, and are not the array's

    def __init__(self, whole: View, host: NDArray[Any] | None, frozen: bool) -> None:
        self.whole, self.host, self.frozen = whole, host, frozen
        self.written = self.in_job = False  # whether the log has a write to it, and whether a plan is using it
        self.error: Exception | None = None
        self.kind: type[Storage] = Storage  # that the storage has when it is not shared
        pins.add(self)

    @property
    def address(self) -> int:
        raise NotImplementedError

    def overlaps(self, other: Pin) -> bool:
        start, other_start = self.address, other.address
        return start < other_start + other.whole.nbytes and other_start < start + self.whole.nbytes

    def is_held(self) -> bool:
        raise NotImplementedError

    def may_write_in_place(self) -> bool:
        return True

    def private_copy(self, needed: Iterable[Data]) -> Data:
        raise NotImplementedError

    def take(self, data: Data) -> None:
        """Make these the values in the shared memory."""
        raise NotImplementedError

    def follow_peers(self) -> None:
        """Order our next work on it after all that others have queued."""

    def end_job(self) -> None:
        """Order what others queue from now on after our work on it."""


class Lease:
    """Every NumPy array that was lent from one storage holds this, so a weak reference tells when all have gone."""

    __slots__ = ("__weakref__",)


class Foreign:
    """Host memory that came from elsewhere. NumPy keeps this as the base of each of our views of it."""

    def __init__(self, owner: object, interface: dict[str, Any]) -> None:
        self.owner, self.__array_interface__ = owner, interface

    def is_held(self) -> bool:
        """It is ours alone only if an array owns it, and nothing else refers to that array. Each view of it does."""
        if type(self.owner) is not np.ndarray or not self.owner.flags.owndata:
            return True
        return sys.getrefcount(self.owner) > 2 or weakref.getweakrefcount(self.owner) > 0


class HostPin(Pin):
    """The host's memory holds the values, and a device gets a copy for each operation.

    `block` keeps pooled memory alive. If `region` is given, the other elements are not ours to write.
    """

    host: NDArray[Any]

    def __init__(
        self,
        whole: View,
        host: NDArray[Any],
        block: Buffer | None = None,
        foreign: Foreign | None = None,
        region: View | None = None,
    ) -> None:
        super().__init__(whole, host, frozen=not host.flags.writeable)
        self.block, self._foreign, self._region = block, foreign, region
        self.lease: Callable[[], Lease | None] = nobody
        self.uploads = 0
        self.kept: Lease | None = None  # for good, once a bare address has been given out

    @property
    def address(self) -> int:
        return self.host.ctypes.data

    def is_held(self) -> bool:
        return self.lease() is not None or self.frozen or (self._foreign is not None and self._foreign.is_held())

    def may_write_in_place(self) -> bool:
        return self._region is None

    def private_copy(self, needed: Iterable[Data]) -> Data:
        return Data(self.whole, self.host.copy())

    def take(self, data: Data) -> None:
        if self.frozen or type(data) is Described or not (data.host is not None or data.buffer or data.spilled):
            return  # The last is blank.
        if data.host is not None and data.host.ctypes.data == self.address:
            return
        if self._region is not None:
            self._region.on(self.host)[...] = self._region.on(to_host(data, get_config()))
        elif data.host is None:
            download(data, 0, self.host, get_config())
        else:
            as_bytes(self.host)[:] = as_bytes(data.host)


class Described(Data):
    __slots__ = ("_pin",)

    def __init__(self, pin: Pin) -> None:
        super().__init__(pin.whole, pin.host)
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
        if not isinstance(pin, Pin):  # Another thread is ending the last export.
            return pin  # type: ignore[no-any-return]
        if pin.error is not None and not pin.written:
            size = pin.whole.size - pin.lead // pin.whole.dtype.itemsize  # A write of so many elements mends it.
            return Data.failed(View.dense((size,), pin.whole.dtype), pin.error)
        return None if pin.written else Described(pin)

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

    def snapshot_for_log(self, only_read: bool) -> Data | None:
        pin = host_pin(self)
        if pin is None or not only_read or pin.whole.nbytes >= _COPIED_BELOW or pin.error is not None:
            return None
        return pin.private_copy(())


def share(storage: Storage, pin: Pin) -> Shared:
    """The caller holds the lock, and the storage is not in the log."""
    pin.kind, storage.__class__ = type(storage), Shared
    _data_field.__set__(storage, pin)
    assert type(storage) is Shared
    return storage


def unshare(storage: Shared, data: Data) -> None:
    pin = storage.pin
    _data_field.__set__(storage, Data.failed(pin.whole, pin.error) if pin.error else data)
    storage.__class__ = pin.kind  # type: ignore[assignment]


def change_kind(storage: Storage, old: type[Storage], new: type[Storage]) -> None:
    """If it has the old class. A shared storage changes when the others let go. The caller holds the lock."""
    if type(storage) is old:
        storage.__class__ = new
    elif type(storage) is Shared and storage.pin.kind is old:
        storage.pin.kind = new


def host_pin(storage: Storage | None) -> HostPin | None:
    """If others hold the storage's host memory. Once they have let go, asking this makes it an ordinary storage."""
    if type(storage) is not Shared:
        return None
    with lock:
        if type(storage) is not Shared or type(pin := storage.pin) is not HostPin:
            return None
        if pin.is_held() or pin.in_job or pin.written or storage.slot >= 0:
            return pin
        data = Data(pin.whole, pin.host)
        data.buffer = pin.block
        unshare(storage, data)
        return None


def in_log() -> bool:
    return bool(_in_log)


def among(storages: Mapping[int, Storage]) -> dict[int, Pin]:
    return {slot: storage.pin for slot, storage in storages.items() if type(storage) is Shared}


def alias(storages: Collection[Storage], reals: Iterable[NDArray[Any]]) -> bool:
    """Whether two of the storages, or one and a real array, have memory in common, which no plan can know."""
    for storage in storages:
        host_pin(storage)  # Others may have let go.
    found = [storage.pin for storage in storages if type(storage) is Shared]
    hosts = [pin.host for pin in found if pin.host is not None]
    return any(a.overlaps(b) for a, b in combinations(found, 2)) or any(
        np.may_share_memory(real, host) for real in (reals if hosts else ()) for host in hosts
    )


def protect(plan: Plan, shared: Mapping[int, Pin], inputs: dict[int, Data], device: Device) -> dict[int, Buffer]:
    """Replace the inputs that this plan must not have. Returns the new blocks that can be shared memory itself."""
    written = {write.block for step in plan.steps for write in step.writes}
    results = {slot: block for slot, block, _ in plan.outputs if slot in shared}
    read = {slot: block for block, slot in plan.inputs if slot in shared}
    for slot, block in read.items():
        aliased = any(other != slot and shared[other].overlaps(shared[slot]) for other in results)
        its_own = results.get(slot) == block and shared[slot].may_write_in_place()
        if type(inputs[slot]) is Described and (aliased or (block in written and not its_own)):
            inputs[slot] = shared[slot].private_copy(inputs.values())
    given = dict(plan.inputs)
    return {
        block: pin.buffer
        for slot, block in results.items()
        if (pin := shared[slot]).buffer is not None
        and pin.buffer.pool is device.residency.pool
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
        pin.end_job()
