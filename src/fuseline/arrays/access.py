"""Let NumPy work directly on a host-resident array, with no lock, log or view.

Such an array holds `_host`, a NumPy view of its present values, which is read-only if a write must go through the
runtime. The view is valid while the epoch of the array's `HostAccess` is open. A result that is made this way gets a
storage and a view only when something asks for them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.graph.ir.view import LoopVariant, View
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import lock, nobody
from fuseline.runtime.memory.sharing import Foreign, HostPin, Lease, share
from fuseline.runtime.memory.storage import Data, Epoch, Storage, epochs


class HostAccess:
    """Shared by an array and the views that were sliced from it directly.

    Until there is a storage, it also knows whether others can reach the memory: through a lease, or because it
    is `foreign`, and came from them.
    """

    __slots__ = ("epoch", "foreign", "lease", "memory", "owner", "storage")

    def __init__(self, epoch: Epoch, memory: Any, storage: Storage | None, foreign: Foreign | None = None) -> None:
        self.epoch, self.memory, self.storage, self.foreign = epoch, memory, storage, foreign
        self.lease: Callable[[], Lease | None] = nobody
        base = getattr(memory, "base", None)
        self.owner = base if type(base) is np.ndarray else memory  # what NumPy gives each view as its base

    def is_shared(self) -> bool:
        return self.lease() is not None or (self.foreign is not None and self.foreign.is_held())


SOLE = HostAccess(epochs.private, None, None)  # of a result that nothing else views
# The access of a result whose length is not known yet. `_host` holds what will make it.
DEFERRED = HostAccess(Epoch(), None, None)
DEFERRED.epoch.open = False


def address_of(host: NDArray[Any]) -> int:
    address: int = host.__array_interface__["data"][0]
    return address


def view_in(memory: NDArray[Any], host: NDArray[Any]) -> View:
    """Where a NumPy array lies in contiguous memory. Its offset and strides must be whole elements."""
    start, width = 0 if host is memory else address_of(host) - address_of(memory), host.itemsize
    return View.of(start // width, host.shape, [step // width for step in host.strides], host.dtype)


def on_foreign_memory(address: int, view: View, owner: object, writeable: bool) -> tuple[Storage, View]:
    """A storage on just the memory that a view spans, whose first element is at the address."""
    (low, high), width = view.span(), view.dtype.itemsize
    view = View.of(-low, view.shape, view.strides, view.dtype)
    whole = view if view.contiguous else View.dense((high - low,), view.dtype)
    start = address + low * width
    foreign = Foreign(owner, {"data": (start, not writeable), "shape": (whole.nbytes,), "typestr": "|u1", "version": 3})
    pin = HostPin(whole, whole.on(np.asarray(foreign)), None, foreign, view if view.footprint < whole.size else None)
    with lock:
        return share(Storage(None), pin), view


def owner_of(real: NDArray[Any]) -> NDArray[Any]:
    """Every view of the memory refers to this array, so its count of references tells whether any is left."""
    while isinstance(real.base, np.ndarray):
        real = real.base
    return real


def _give_storage(access: HostAccess) -> Storage:
    memory = access.memory
    if not memory.flags.c_contiguous:  # NumPy's results are dense in some order of their axes.
        memory = access.memory = memory.transpose(np.argsort([-step for step in memory.strides], kind="stable"))
    assert memory.flags.c_contiguous
    storage = Storage(Data(whole := View.dense(memory.shape, memory.dtype), memory))
    access.epoch, access.storage = epochs.current, storage
    if access.is_shared():
        share(storage, pin := HostPin(whole, memory, None, access.foreign))
        pin.lease = access.lease
    recorder.bound_held_inputs(memory.nbytes)
    return storage


def located(access: HostAccess, host: NDArray[Any]) -> tuple[Storage, View]:
    storage, view = access.storage or _give_storage(access), view_in(access.memory, host)
    return storage, view.as_loop_variant(LoopVariant.MOVING) if view.offset else view  # Nothing saw whether it moves.
