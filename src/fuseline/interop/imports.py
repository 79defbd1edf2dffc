"""Arrays on another library's memory, which is never pooled, spilled or counted against the budget."""

from typing import Any

import numpy as np

from fuseline.arrays.access import on_foreign_memory
from fuseline.arrays.array import ndarray, viewed, wrap
from fuseline.arrays.writing import empty_result
from fuseline.backends import peers
from fuseline.config import get_config
from fuseline.errors import ExchangeError
from fuseline.graph.ir.view import View, dense_strides
from fuseline.graph.ops import dtypes
from fuseline.interop.capsules import VERSION, Tensor, unpacked
from fuseline.runtime.device import Device, device_for, device_named, host
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.device_sharing import DevicePin
from fuseline.runtime.memory.pool import Buffer
from fuseline.runtime.memory.storage import Storage

_ALIGNMENT = 256  # A GPU's kernels take a storage to start at a multiple of this.


def _device(kind: int, index: int | None, address: int) -> Device:
    config = get_config()
    with lock:
        if kind in peers.HOST_KINDS:
            return host(config)
        device = device_named(name := peers.device_name(kind, index, address), config)
    if str(device) != name:
        raise ExchangeError(f"the array is on {name}, which fuseline cannot find")
    return device


def _on_device_memory(
    address: int, view: View, producer: object, writeable: bool, device: Device
) -> tuple[Storage, View]:
    (low, high), dtype, width = view.span(), view.dtype, view.dtype.itemsize
    lead = (address + low * width) % _ALIGNMENT
    start, length = address + low * width - lead, high - low + lead // width
    view = View.of(lead // width - low, view.shape, view.strides, dtype)
    whole = view if view.contiguous and not view.offset else View.dense((length,), dtype)
    with lock:
        others = peers.peers_of(device.backend)
        assert others is not None
        buffer = Buffer(device.residency.pool, others.memory_at(start, whole.nbytes), None)
        return DevicePin(device, whole, buffer, producer, lead, frozen=not writeable).attach(Storage(None)), view


def _on_memory(tensor: Tensor, producer: object, device: Device) -> Any:
    dtype, width, on_host = tensor.dtype, tensor.dtype.itemsize, device.backend.host_memory
    view = View.of(0, tensor.shape, dense_strides(tensor.shape) if tensor.strides is None else tensor.strides, dtype)
    if not view.size:
        array = empty_result(view.shape, dtype)
        array._storage.device, array._storage.committed = device, True
        return array
    if not tensor.address or min(view.shape, default=1) < 0 or (tensor.address % width and not on_host):
        raise ExchangeError(f"no {dtype} array of shape {view.shape} can be at address {tensor.address:#x} on {device}")
    if log.tracer is not None and log.tracer.is_mine():
        log.tracer.refuse("it takes an array from another library")
    writeable = tensor.writeable and view.injective()
    if on_host:
        storage, view = on_foreign_memory(tensor.address, view, producer, writeable)
    else:
        storage, view = _on_device_memory(tensor.address, view, producer, writeable, device)
    with lock:
        if not (on_host and device is device_for(get_config())):
            storage.device, storage.committed = device, True
    array = wrap(storage, view)
    array._writeable = writeable
    return viewed(array, view)  # It does not own its memory, and cannot be more writeable than its base.


def _capsule(x: Any, kind: int, **wishes: Any) -> Any:
    stream = {"stream": peers.DEFAULT_STREAMS[kind]} if kind in peers.DEFAULT_STREAMS else {}
    try:
        return x.__dlpack__(max_version=VERSION, **stream, **wishes)
    except TypeError:  # The producer is from before version 1.
        if "dl_device" in wishes:
            raise ExchangeError(f"fuseline cannot reach this {type(x).__name__}, and it gives no host copy") from None
        return x.__dlpack__(**stream)


def from_dlpack(x: Any, target: Device | None, copy: bool | None) -> Any:
    """On the producer's memory, or on a host copy if we cannot reach that and the array is to move anyway."""
    if type(x) is ndarray:
        return viewed(x, x._view)
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"{type(x).__name__!r} object has no attribute '__dlpack__'")
    kind = int(x.__dlpack_device__()[0]) if hasattr(x, "__dlpack_device__") else peers.HOST
    wishes: dict[str, Any] = {} if copy is not False else {"copy": False}
    if kind not in peers.HOST_KINDS and not peers.reachable(kind) and target is not None:
        kind, wishes["dl_device"] = peers.HOST, (peers.HOST, 0)
    tensor, producer = unpacked(_capsule(x, kind, **wishes))
    return _on_memory(tensor, producer, _device(*tensor.device, tensor.address))


def from_cuda_interface(x: Any) -> Any:
    """An array on the memory of a CuPy, PyTorch, JAX or Numba array on a GPU. Anything else is returned as it is."""
    if (described := getattr(x, "__cuda_array_interface__", None)) is None:
        return x
    if not peers.reachable(peers.CUDA):
        return x
    dtype, (address, read_only), strides = np.dtype(described["typestr"]), described["data"], described.get("strides")
    if not dtypes.supported(dtype) and hasattr(x, "__dlpack__"):
        return from_dlpack(x, None, None)  # which can name bfloat16
    if (
        not dtypes.supported(dtype)
        or described.get("mask") is not None
        or any(s % dtype.itemsize for s in strides or ())
    ):
        raise ExchangeError(
            f"this {type(x).__name__} has a mask, or a dtype or strides that no fuseline array can have"
        )
    steps = None if strides is None else [stride // dtype.itemsize for stride in strides]
    tensor = Tensor(address or 0, (peers.CUDA, 0), dtype, described["shape"], steps, not read_only)
    return _on_memory(tensor, x, _device(peers.CUDA, None, tensor.address))
