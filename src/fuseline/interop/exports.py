"""Give other libraries an array's own memory, through DLPack or the CUDA array interface."""

import operator
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, to_numpy
from fuseline.arrays.host import lend
from fuseline.arrays.writing import copied
from fuseline.backends.peers import CUDA, DEFAULT_STREAMS, HOST, Peers, peers_of
from fuseline.config import get_config
from fuseline.errors import ArgumentError, ArgumentTypeError, ExchangeError
from fuseline.graph.ops import dtypes
from fuseline.interop.capsules import Holder, Tensor, packed
from fuseline.runtime.device import Device, host
from fuseline.runtime.log import facts, reading
from fuseline.runtime.log.flush import flush, flush_all
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.device_sharing import DevicePin, device_pin
from fuseline.runtime.memory.placement import device_of
from fuseline.runtime.memory.sharing import Shared, host_pin
from fuseline.runtime.memory.storage import Storage

_ON_HOST = (HOST, 0)


def _device_and_peers(array: Lazy) -> tuple[Device, Peers | None]:
    storage = array._storage
    with lock:
        if host_pin(storage) is not None:
            return host(get_config()), None
        device = pin.device if (pin := device_pin(storage)) else device_of(storage.device, get_config())
        return device, peers_of(device.backend)


def dlpack_device(array: Lazy) -> tuple[int, int]:
    """A device that other libraries cannot address counts as the host, where it puts a copy."""
    device, peers = _device_and_peers(array)
    return _ON_HOST if peers is None else (peers.kind, device.backend.info.index)


def _pinned(array: Lazy, device: Device, holder: object, how: str) -> DevicePin:
    """The caller holds the lock."""
    storage, residency = array._storage, device.residency
    if log.tracer is not None and log.tracer.is_mine():
        log.tracer.refuse("it gives an array to another library")
    facts.forget(storage)
    if storage.slot >= 0:
        flush([storage])
    if storage.slot >= 0:  # A rematerialised value reads it.
        flush_all()
    with device.backend.active():
        residency.configure(get_config())
        data = reading.checked_data(storage)
        if (pin := device_pin(storage)) is None:
            if (buffer := residency.bring(data, ())) is None:
                raise residency.out_of_memory(f"exporting {array.dtype}{list(array.shape)}", data.whole.nbytes)
            (pin := DevicePin(device, data.whole, buffer)).attach(storage)
    storage.device, storage.committed = device, True
    pin.lend(holder, how)
    return pin


def _address(array: Lazy, pin: DevicePin | None) -> int:
    return 0 if pin is None else pin.buffer.memory.handle + array._view.offset * array.itemsize


def _private(array: Lazy, device: Device) -> Any:
    copy = copied(array, order=tuple(range(array.ndim)))
    copy._storage.device = device
    return copy


def _consumers_stream(stream: Any, peers: Peers | None) -> int:
    """-1 if nothing is to wait."""
    if stream is None:
        return -1 if peers is None else DEFAULT_STREAMS[peers.kind]
    number = operator.index(stream)
    if peers is None or number < -1 or number in peers.refused_streams:
        raise ArgumentError(f"{number} names no stream of the device that this array is exported to")
    return number


def dlpack(
    array: Lazy, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
) -> Any:
    """A DLPack capsule on the array's own memory, unless `copy` or the device asks for a copy."""
    for name, pair in (("max_version", max_version), ("dl_device", dl_device)):
        if pair is not None and not (isinstance(pair, tuple) and len(pair) == 2):
            raise ArgumentTypeError(f"{name} must be None or a tuple with two elements")
    (device, peers), own, versioned = (
        _device_and_peers(array),
        dlpack_device(array),
        max_version is not None and max_version[0] >= 1,
    )
    wanted = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if wanted not in (own, _ON_HOST):
        raise ExchangeError(f"this array is on {device}, which is not DLPack's device {wanted}; use .to_device first")
    stream = _consumers_stream(stream, peers if wanted == own else None)
    unreachable = wanted == _ON_HOST and not device.backend.host_memory
    movable = type(array._storage) not in (Storage, Shared)  # An accelerator's views decide where its values are.
    if copy is not None and not copy and (unreachable or movable) and array.size:
        raise ExchangeError(f"this array on {device} can be exported to DLPack's device {wanted} only as a copy")
    copies = bool(copy) or unreachable or movable
    # Unless it asked for a copy or a move, the consumer would mean a write for this array.
    writeable = bool(copy) or wanted != own or (not versioned if copies else array._writeable)
    if not writeable and not versioned:
        raise ExchangeError("this array is read-only, which DLPack can say only from version 1.0; pass copy=True")
    source: Any
    holder: object = Holder()
    if unreachable:
        source = holder = to_numpy(array)
        address = source.ctypes.data
    elif device.backend.host_memory:
        source = holder = lend(_private(array, device) if copies else array)
        address = source.ctypes.data
    else:
        source = _private(array, device) if copies else array
        with lock, device.backend.active():
            pin = _pinned(source, device, holder, "DLPack") if array.size else None
            if pin and peers and stream != -1 and (fence := pin.buffer.memory.fence):
                peers.precede(stream, fence.event)
        address = _address(source, pin)
    address *= bool(array.size)  # DLPack wants NULL for an empty tensor.
    strides = [stride // array.itemsize for stride in source.strides]
    return packed(Tensor(address, wanted, array.dtype, array.shape, strides, writeable, copies), holder, versioned)


def cuda_array_interface(array: Lazy) -> dict[str, Any]:
    """The protocol has no deleter. Its consumers keep this array object, so the export lasts as long as that does."""
    device, peers = _device_and_peers(array)
    if (
        peers is None
        or peers.kind != CUDA
        or dtypes.is_bfloat16(array.dtype)
        or type(array._storage) not in (Storage, Shared)
    ):
        raise AttributeError("__cuda_array_interface__ is for arrays of NumPy's dtypes in a CUDA device's own memory")
    order, pin = device.residency.order, None
    with lock, device.backend.active():
        if array.size:
            pin = _pinned(array, device, array, "__cuda_array_interface__")
            order.before(order.main, (pin.buffer.memory,))
            pin.precede_peers()  # PyTorch does not look at the stream.
        stream = peers.number(order.publish())
    return {
        "version": 3,
        "shape": array.shape,
        "typestr": np.dtype(array.dtype).str,
        "strides": None if array._view.contiguous else array.strides,
        "data": (_address(array, pin), not array._writeable),
        "stream": stream,
    }
