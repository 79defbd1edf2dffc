"""Allocate arrays in a chosen kind of memory, and give NumPy views of those that the host can address.

Either the runtime or the view owns the memory, never both. A view is given out once no work uses the array, and the
array rejects all work until the view is given back. So neither side can see the other's values half written.
"""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.accelerator import waits
from fuseline.accelerator.lease import Lease
from fuseline.accelerator.waits import Steps
from fuseline.arrays.array import ndarray, wrap
from fuseline.arrays.host import is_shared
from fuseline.config import get_config
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.runtime.device import Device
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.flush import flush, flush_all
from fuseline.runtime.memory.mapped import host_bytes, in_log
from fuseline.runtime.memory.pool import HostMappedBuffer, size_class
from fuseline.runtime.memory.residency import download, owner_of, to_host
from fuseline.runtime.memory.storage import Data, HostMappedStorage, Lent, Storage
from fuseline.runtime.memory.transfers import view_of

KINDS = ("device", "pinned", "mapped", "unified")


def _data_in(whole: View, mapped: HostMappedBuffer) -> Data:
    return Data.in_mapped(whole, mapped) if whole.size else Data(whole, np.empty(whole.shape, whole.dtype))


def allocate(device: Device, shape: Any, dtype: Any, kind: str) -> Any:
    """The caller holds the lock."""
    if kind not in KINDS:
        raise ArgumentError(f"kind is {kind!r}, but must be one of {', '.join(KINDS)}")
    if not dtypes.supported(dtype := np.dtype(dtype)):
        raise ArgumentTypeError(f"dtype is {dtype}, but a device holds only booleans and numbers in native byte order")
    shape, residency = np.empty(shape, "V0").shape, device.residency
    whole, nbytes = View.dense(shape, dtype), math.prod(shape) * dtype.itemsize
    with device.backend.active():
        residency.configure(get_config())
        if kind != "device":
            mapped = residency.allocate_mapped(nbytes, kind)
            storage = HostMappedStorage(_data_in(whole, mapped), device=device)
            storage.mapped = mapped
            return wrap(storage, whole)
        if not nbytes:
            return wrap(Storage(Data(whole, np.empty(shape, dtype)), device=device), whole)
        if (buffer := residency.obtain(size_class(nbytes), ())) is None:
            raise residency.out_of_memory(f"allocating {dtype}{list(shape)}", nbytes)
    return wrap(Storage(Data.computed(whole, buffer), device=device), whole)


def _used_by_log(storage: Storage, mapped: HostMappedBuffer) -> bool:
    return storage.slot >= 0 or in_log(mapped)


def _leave_log(storage: Storage, mapped: HostMappedBuffer) -> None:
    flush([storage])
    if _used_by_log(storage, mapped):  # A rematerialised value reads it.
        flush_all()


def _bring_back(storage: Storage, mapped: HostMappedBuffer) -> None:
    data, residency, config = storage.data, owner_of(mapped), get_config()
    if data is None or data.error or data.spilled is mapped or _used_by_log(storage, mapped):
        return  # Another thread came between.
    target = view_of(mapped.memory, 0, data.whole.nbytes)
    with residency.backend.active():
        if data.buffer is not None and data.buffer.pool is residency.pool and data.host is None:
            residency.copy_out(data.buffer.memory, mapped.memory, target.size)
        else:
            residency.order.finish(mapped.memory)
            if data.host is not None:
                residency.transfers.copy(target, data.host)
            elif data.buffer or data.spilled:
                download(data, 0, target, config)
    storage.data = Data.in_mapped(data.whole, mapped)


class Loan(NamedTuple):
    storage: Storage
    mapped: HostMappedBuffer
    whole: View
    view: NDArray[Any]


def borrow(lease: Lease, array: Any) -> Steps[Loan]:
    """Other threads and tasks may use the array at any step, so it goes on until nothing is left to wait for."""
    if type(array) is not ndarray:
        raise ArgumentTypeError(f"view takes an array from allocate(), but got {type(array).__name__}")
    storage, over, tested = array._storage, None, False
    while True:
        if is_shared(array):
            raise ArgumentError("a real NumPy array shares this array's memory; drop that one before taking a view")
        device, data = lease.device(), storage.data
        if type(storage) is not HostMappedStorage or (mapped := storage.mapped) is None or storage.device is not device:
            raise ArgumentError(
                f"this array is not in pinned, mapped or unified memory of the accelerator on {lease.name}; "
                "numpy.asarray takes any array"
            )
        if data is None or _used_by_log(storage, mapped):
            tested = False
            yield from waits.started(partial(_leave_log, storage, mapped))
        elif not tested:
            tested = True
            yield from waits.checked()
        else:
            pending.raise_known()
            data.check()
            if data.spilled is not mapped and data.whole.size:
                yield from waits.finished(mapped, data.buffer, data.spilled)
                yield waits.locked(partial(_bring_back, storage, mapped))
            elif mapped.memory.fence is not over:
                over, tested = mapped.memory.fence, False
                yield from waits.finished(mapped)
            else:
                view = array._view.on(host_bytes(mapped)) if array.size else np.empty(array.shape, array.dtype)
                view.flags.writeable = array._writeable
                lent = Lent(data.whole, None)
                lent.error = ArgumentError("the host has a view of this array; use the array after that `with` block")
                storage.data, mapped.memory.fence = lent, None
                return Loan(storage, mapped, data.whole, view)


@contextlib.contextmanager
def returning(loan: Loan) -> Iterator[NDArray[Any]]:
    try:
        yield loan.view
    finally:
        loan.storage.data = _data_in(loan.whole, loan.mapped)
        loan.view.flags.writeable = False


def release_mapped(storage: HostMappedStorage) -> None:
    """Make it an ordinary array. The caller holds the lock."""
    data, mapped, storage.mapped = storage.data, storage.mapped, None
    if data is not None and data.spilled is mapped is not None:
        if data.buffer is None:
            to_host(data, get_config())
        data.spilled = None
