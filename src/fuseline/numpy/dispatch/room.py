"""Work that cannot be tiled needs all its arrays on the device at once. If they do not fit, it runs on the host."""

from fuseline.arrays.array import Lazy, NeedsHost
from fuseline.config import get_config
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.placement import common_device, device_of
from fuseline.runtime.memory.pool import size_class


def require_room(*arrays: Lazy, more: int = 0) -> None:
    """For the whole of each array's storage, and `more` bytes."""
    config, storages = get_config(), dict.fromkeys([array._storage for array in arrays])
    with lock:
        device = device_of(common_device(storages), config)
        if device.residency.config is not config:
            with device.backend.active():
                device.residency.configure(config)
        wholes = map(log.whole, storages)
        blocks = [size_class(nbytes) for nbytes in (*[whole.nbytes for whole in wholes], more) if nbytes]
        if sum(blocks) > device.residency.usable(config) or not device.backend.target.takes(blocks):
            raise NeedsHost


def ample_room() -> int:
    """The bytes that a temporary can take on the default device, and be a small part of its memory."""
    with lock:
        device = device_of(None, get_config())
        return min(device.residency.pool.budget // 16, device.backend.target.largest_block // 2)
