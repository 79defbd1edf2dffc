"""A storage is the memory that arrays view. Its `Data` is the value that it had when the log last ran.

At most one storage holds a given `Data`, and the log also holds it while an entry reads it. Once the storage has been
dropped or written to, a plan may therefore overwrite that `Data`.
"""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING, Any
from weakref import ref

from numpy.typing import NDArray

from fuseline.graph.ir.view import View
from fuseline.runtime.memory.pool import Buffer, HostMappedBuffer

if TYPE_CHECKING:
    from fuseline.runtime.device import Device


class Epoch:
    """A time in which no storage has gone into the log, been written by it, or been copied to a device."""

    __slots__ = ("open",)

    def __init__(self) -> None:
        self.open = True


class Epochs:
    __slots__ = ("current", "private")

    def __init__(self) -> None:
        self.current = Epoch()
        self.private = Epoch()  # of arrays that have no storage yet; closed only while a function is traced

    def opened(self) -> Epoch:
        if not self.current.open:
            self.current = Epoch()
        return self.current

    def end(self) -> None:
        """End all direct access. Call it whenever values move, or something comes to depend on what they are."""
        self.current.open = False


epochs = Epochs()
_new = object.__new__
error_of = attrgetter("error")


class Data:
    """The same values in up to three places. With none, `error` says why.

    `spilled` is host memory that a copy may still be filling, so only its device's residency reads it.
    """

    __slots__ = ("__weakref__", "buffer", "error", "host", "spilled", "whole")

    def __init__(self, whole: View, host: NDArray[Any] | None) -> None:
        self.whole, self.host = whole, host
        self.buffer: Buffer | None = None
        self.spilled: Buffer | None = None
        self.error: Exception | None = None

    @staticmethod
    def computed(whole: View, buffer: Buffer) -> Data:
        shared = buffer.memory.host
        if shared is None:  # Inlined, for the many results of a training step
            data = _new(Data)
            data.whole, data.buffer = whole, buffer
            data.host = data.spilled = data.error = None
            buffer.pool.holders[buffer.memory] = ref(data)
            epochs.current.open = False
            return data
        if type(buffer) is HostMappedBuffer:
            return Data.in_mapped(whole, buffer)
        data = Data(whole, whole.on(shared))
        data.hold(buffer)
        return data

    @staticmethod
    def in_mapped(whole: View, mapped: HostMappedBuffer) -> Data:
        data = Data(whole, None)
        data.spilled = mapped
        return data

    @staticmethod
    def failed(whole: View, error: Exception) -> Data:
        data = Data(whole, None)
        data.error = error
        return data

    def hold(self, buffer: Buffer) -> None:
        self.buffer = buffer
        epochs.end()
        if buffer.memory.host is None:
            buffer.pool.holders[buffer.memory] = ref(self)

    def fail(self, error: Exception | None) -> None:
        self.host, self.buffer, self.spilled, self.error = None, None, None, error
        epochs.end()

    def check(self) -> None:
        if self.error is not None:
            raise type(self.error)(*self.error.args)


class Lent(Data):
    """Stands for values that the program is using through a NumPy view. Nothing may read or replace them."""

    __slots__ = ()


class Zeros(Data):
    """Pages of zeros that nothing has touched, which take no memory. The log takes a fill in their place."""

    __slots__ = ()


class Storage:
    """`data` is None while the log has a write to it. `slot` is its number in the log, or -1."""

    __slots__ = ("__weakref__", "committed", "data", "device", "facts", "mapped", "slot")

    def __init__(self, data: Data | None, slot: int = -1, device: Device | None = None) -> None:
        self.data, self.slot, self.device, self.committed = data, slot, device, device is not None
        self.facts: dict[Any, Any] | None = None

    def snapshot_for_log(self, only_read: bool) -> Data | None:
        """Values that the log can take in place of this storage, if others might change its own."""
        return None


class Tracked(Storage):
    """A gradient is being taken through it, so its values must not leave the log. A storage becomes one for a time."""

    __slots__ = ()


class HostMappedStorage(Storage):
    """Its values may be anywhere, but they return to `mapped` when the host wants a view of them."""

    __slots__ = ()
    mapped: HostMappedBuffer | None  # None once its accelerator has closed
