"""Bring the program's own NumPy data in. It is copied at the call, and a large array goes straight to the device."""

from typing import Any

from numpy.typing import NDArray

from fuseline.config import get_config
from fuseline.graph.ir.view import View
from fuseline.profiling.counters import counters
from fuseline.runtime.device import device_for
from fuseline.runtime.log.recorder import bound_held_inputs
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.placement import device_of, settle
from fuseline.runtime.memory.pool import size_class
from fuseline.runtime.memory.storage import Data, Storage
from fuseline.runtime.memory.transfers import view_of

DIRECT_FROM = 1 << 20  # bytes


def upload(host: NDArray[Any], whole: View) -> Storage | None:
    """A storage with a contiguous array's values, or None where a plain copy on the host is the better place."""
    config = get_config()
    if whole.size < max(config.min_gpu_elements, 1) or log.tracer is not None:
        return None
    bound_held_inputs(whole.nbytes)
    with lock:
        residency = (device := device_for(config)).residency
        if residency.backend.host_memory or log.busy or not residency.backend.info.computes(whole.dtype.name):
            return None
        with residency.backend.active():
            residency.configure(config)
            size = size_class(whole.nbytes)
            buffer = residency.pool.allocate(size, for_upload=True) if residency.backend.target.takes([size]) else None
            space = buffer or residency.spill_space(whole.nbytes)
    data = Data(whole, None)
    with residency.backend.active():  # Outside the lock, so that another thread can record meanwhile.
        if buffer is not None:
            residency.transfers.upload(host, buffer.memory, config)
        else:
            residency.order.finish(space.memory)
            residency.transfers.copy(view_of(space.memory, 0, whole.nbytes), host)
    with lock:
        if buffer is not None:
            data.hold(buffer)
            counters.bytes_to_device += whole.nbytes
        else:
            data.spilled = space
    storage = Storage(data)
    storage.device = device
    return storage


def bring_in(storage: Storage) -> None:
    """Start moving data to the device, if it is large enough to be worked on there."""
    config = get_config()
    with lock:
        data, residency = storage.data, device_of(storage.device, config).residency
        if data is not None and data.error is None and data.whole.size >= max(config.min_gpu_elements, 1):
            with residency.backend.active():
                residency.configure(config)
                residency.bring(data, ())
            settle(storage, data.whole.size)
