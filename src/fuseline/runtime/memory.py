"""A device's memory pool.

A device runs its work in order, so a block may be handed out again as soon as its last array has gone.
A buffer's finaliser only appends to a queue, which is safe from any thread and inside any other call.
"""

from collections import deque
from typing import Any

from numpy.typing import NDArray

from fuseline.backends.protocol import Backend, Memory
from fuseline.config import Config
from fuseline.observe.counters import counters

_SMALLEST = 512
_ALWAYS_KEPT = 64 << 20


class Buffer:
    """Owns a block until it is dropped."""

    __slots__ = ("_returns", "memory", "pool")

    def __init__(self, pool: "Pool", memory: Memory, returns: deque[Memory] | None) -> None:
        self.pool, self.memory, self._returns = pool, memory, returns

    def __del__(self) -> None:
        if self._returns is not None:
            self._returns.append(self.memory)


def size_class(nbytes: int) -> int:
    """Sixteen classes between two powers of two, so at most 6% of a block is slack."""
    step = max(1 << max(nbytes.bit_length() - 5, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


class Pool:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.used = 0
        self._returns: deque[Memory] = deque()
        self._idle: dict[int, list[Memory]] = {}  # by size, least recently used first
        self._idle_bytes = self._peak = 0

    def _account(self, used: int, idle: int) -> None:
        self.used += used
        self._idle_bytes += idle
        counters.device_bytes += used
        counters.pooled_bytes += idle
        if used > 0:
            self._peak = max(self._peak, self.used)
            counters.peak_device_bytes = max(counters.peak_device_bytes, counters.device_bytes)

    def collect(self) -> None:
        """Take back the blocks of dropped buffers. It does not call the device."""
        while self._returns:
            memory = self._returns.popleft()
            blocks = self._idle[memory.nbytes] = self._idle.pop(memory.nbytes, [])
            blocks.append(memory)
            self._account(-memory.nbytes, memory.nbytes)

    def trim(self, config: Config) -> None:
        """Unless the settings say otherwise, keep as much idle as was ever in use at once."""
        self.collect()
        limit = max(self._peak, _ALWAYS_KEPT) if config.max_pool_size is None else config.max_pool_size
        self._shrink(limit if config.memory_pool else 0)

    def _shrink(self, limit: int) -> None:
        while self._idle_bytes > limit:
            size = next(iter(self._idle))
            self.backend.free(self._take(size))
            self._account(0, -size)

    def _take(self, size: int) -> Memory:
        blocks = self._idle[size]
        if len(blocks) == 1:
            del self._idle[size]
        return blocks.pop()

    def allocate(self, size: int) -> Buffer | None:
        """A block of a size class, or None if the device has no room."""
        if size in self._idle:
            self._account(size, -size)
            return Buffer(self, self._take(size), self._returns)
        # An operating system may grant more than it has, and kill the process once it is used.
        room = self.backend.info.total_memory - self.used - size
        if room < 0:
            return None
        self._shrink(room // 2)
        memory = self.backend.allocate(size)
        if memory is None:
            self.collect()
            self._shrink(0)
            memory = self.backend.allocate(size)
            if memory is None:
                return None
        counters.allocations += 1
        self._account(size, 0)
        return Buffer(self, memory, self._returns)

    def receive(self, host: NDArray[Any]) -> Buffer | None:
        """A contiguous array's values on the device: the array itself if the device can address it, else a copy."""
        if shared := self.backend.share(host):
            return Buffer(self, shared, None)
        buffer = self.allocate(size_class(host.nbytes))
        if buffer is not None:
            self.backend.upload(host, buffer.memory)
            counters.bytes_to_device += host.nbytes
        return buffer
