"""Which device an operation runs on: the one where its arrays live, or else the one that the settings name.

A storage is committed to its device if the program put it there, and results inherit that from their operands. A
result with no committed operand, such as a temporary of ours, is uncommitted: work on it stays on its device, unless
another operand is committed elsewhere.
"""

from collections.abc import Iterable

from fuseline.config import Config, get_config
from fuseline.errors import MixedDevicesError
from fuseline.profiling.counters import counters
from fuseline.profiling.figures import PEER_COPY
from fuseline.runtime.device import Device, device_for, host
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.pool import Buffer, size_class
from fuseline.runtime.memory.residency import owner_of, to_host
from fuseline.runtime.memory.storage import Data, Storage


def _shared_device(first: Device, second: Device) -> Device:
    if first.backend.host_memory or second.backend.host_memory:
        return second if first.backend.host_memory else first
    raise MixedDevicesError(
        f'this operation takes arrays from {first} and from {second}; move one with .to_device("{first}")'
    )


def common_device(storages: Iterable[Storage]) -> Device | None:
    placed = uncommitted = None
    for storage in storages:
        if storage.device is not None and storage.device is not placed:
            if storage.committed:
                placed = storage.device if placed is None else _shared_device(placed, storage.device)
            else:
                uncommitted = uncommitted or storage.device
    return placed or uncommitted


def device_of(placed: Device | None, config: Config) -> Device:
    """Where work runs. The caller holds the lock."""
    if placed is None:
        return device_for(config)
    return host(config) if config.usage_level == "always_cpu" else placed


def on_device(device: Device, config: Config) -> Config:
    """These settings, but with new arrays made on that device."""
    with lock:
        if device_for(config) is device or (config.usage_level == "always_cpu" and not device.backend.host_memory):
            return config
    return config.replace(
        device=str(device), device_filter=None, usage_level="default", min_gpu_elements=config.min_gpu_elements
    )


def settle(storage: Storage, size: int) -> None:
    """Commit an array that the program has just made to its device, unless it is small or the device is the CPU."""
    config = get_config()
    is_for_cpu = storage.device is None and config.device == "cpu"  # Opening it would import the compiler.
    if not (storage.committed or is_for_cpu) and size >= max(config.min_gpu_elements, 1):
        with lock:
            device = storage.device or (log.default if config is log.config and log.default else device_for(config))
            if not device.backend.host_memory:
                storage.device, storage.committed = device, True


def _from_peer(data: Data, device: Device, config: Config) -> Buffer | None:
    if data.buffer is None or not config.peer_access or (peer := owner_of(data.buffer)) is device.residency:
        return None
    if peer.backend.loss():  # The host may have the values too.
        return None
    with peer.backend.active():
        peer.order.clock.configure(config)  # and the back end, for its timeouts
        peer.order.finish(data.buffer.memory)
    order, nbytes = device.residency.order, data.whole.nbytes
    with device.backend.active():
        if (buffer := device.residency.obtain(size_class(nbytes), ())) is None:
            return None
        order.before(stream := order.for_upload(config), (buffer.memory,))
        timing = order.clock.begin(stream)
        if not device.backend.copy_from_peer(peer.backend, data.buffer.memory, buffer.memory, nbytes, stream):
            return None
        order.after(stream, (buffer.memory,))
        order.clock.after_copy(timing, PEER_COPY, nbytes, stream)
        order.finish(buffer.memory)  # The peer's fences cannot wait for this, and it may reuse the source.
    counters.bytes_to_peers += nbytes
    return buffer


def copied_to(data: Data, device: Device, config: Config) -> Storage:
    """A storage with these values that lives on the device. The caller holds the lock."""
    copy, residency = Data(data.whole, None), device.residency
    with device.backend.active():
        residency.configure(config)
    if data.whole.size and not device.backend.host_memory and (buffer := _from_peer(data, device, config)):
        copy.hold(buffer)
    else:
        kept, copy.host = data.host, to_host(data, config)
        data.host, copy.host = kept, copy.host if kept is None else kept.copy()
        if data.whole.size and not device.backend.host_memory:
            with device.backend.active():
                residency.bring(copy, ())
    return Storage(copy, device=device)
