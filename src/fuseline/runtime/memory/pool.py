"""Pools of memory blocks. A freed block can be reused at once, because its fence orders the new work after the old.

A buffer's finaliser only appends to a queue, which is safe from any thread and inside any other call.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fuseline.backends.protocol import Memory
from fuseline.profiling.counters import Stats
from fuseline.runtime.launch.streams import StreamOrder

_SMALLEST = 256  # bytes, and the alignment that every back end gives unasked
_ALWAYS_KEPT = 64 << 20
_LOOKED_AT = 32  # idle blocks of one size


class Buffer:
    """Owns a block until it is dropped."""

    __slots__ = ("__weakref__", "_returns", "memory", "pool")

    def __init__(self, pool: "Pool", memory: Memory, returns: deque[Memory] | None) -> None:
        self.pool, self.memory, self._returns = pool, memory, returns

    @property
    def pooled(self) -> bool:
        return self._returns is not None

    def __del__(self) -> None:
        if self._returns is not None:
            self._returns.append(self.memory)


class HostMappedBuffer(Buffer):
    """The host-visible block of one array. With `direct`, kernels can take it."""

    __slots__ = ("direct",)

    def __init__(self, pool: "Pool", memory: Memory, returns: deque[Memory], direct: bool) -> None:
        super().__init__(pool, memory, returns)
        self.direct = direct

    @property
    def pooled(self) -> bool:
        return not self.direct  # A driver may take shared memory for ordinary memory.


def size_class(nbytes: int) -> int:
    """Sixteen classes between two powers of two, so at most 6% of a block is slack."""
    step = max(1 << max(nbytes.bit_length() - 5, 0), _SMALLEST)
    return max(-(-nbytes // step), 1) * step


class Pool:
    """What is in use and what is idle together never exceed `budget`."""

    def __init__(self, order: StreamOrder, source: Callable[[int], Memory | None], stats: Stats) -> None:
        self.order, self._source, self._stats = order, source, stats
        self.budget = self.used = self.idle = 0
        self.idle_limit: int | None = None  # with None, about as much as was ever in use at once
        self.holders: dict[Memory, Callable[[], Any]] = {}  # weakly, the data that may be spilled to free a block
        self._alignment, self._peak = _SMALLEST, 0
        self.returns: deque[Memory] = deque()
        self._idle: dict[int, list[Memory]] = {}  # by size, least recently used first
        self._padded: dict[Memory, Memory] = {}  # aligned parts of larger allocations
        self._reserve: Memory | None = None
        self._reserve_left, self._carved = 0, set[Memory]()

    def _account(self, used: int, idle: int) -> None:
        self.used += used
        self.idle += idle
        stats = self._stats
        stats.device_bytes += used
        stats.pooled_bytes += idle
        if self.used > self._peak:
            self._peak = self.used
        if used + idle > 0:
            stats.peak_device_bytes = max(stats.peak_device_bytes, stats.device_bytes + stats.pooled_bytes)

    def _cost(self, memory: Memory) -> int:
        return self._padded.get(memory, memory).nbytes

    def collect(self) -> None:
        """Take back the blocks of dropped buffers. It does not call the device."""
        returns, idle, cost = self.returns, self._idle, 0
        try:
            while returns:
                memory = returns.popleft()
                cost += self._padded.get(memory, memory).nbytes
                self.holders.pop(memory, None)
                blocks = idle[memory.nbytes] = idle.pop(memory.nbytes, [])
                blocks.append(memory)
        finally:
            if cost:
                self._account(-cost, cost)

    def _most_idle(self) -> int:
        if self.idle_limit is not None:
            return self.idle_limit
        # Freeing waits for a GPU, and arrays whose sizes follow the data take blocks of many sizes in turn.
        return max(self._peak, _ALWAYS_KEPT, 0 if self.order.backend.host_memory else self.budget // 32)

    def trim(self) -> None:
        if self.returns:
            self.collect()
        if self.idle_limit is None and self.idle <= _ALWAYS_KEPT and self.used + self.idle <= self.budget:
            return
        limit = self._most_idle()
        reserved = self._reserve.nbytes if self._reserve and limit else 0
        if self.idle > (limit := min(max(limit, reserved), self.budget - self.used)):
            self.shrink(limit)

    def shrink(self, limit: int) -> None:
        """Give idle blocks back to the driver. The reserve goes last, and only when none of it is in use."""
        for size, blocks in list(self._idle.items()) if self.idle > limit else ():
            for memory in [block for block in blocks if block not in self._carved]:
                if self.idle <= limit:
                    return
                self._take(size, blocks.index(memory))
                self.order.finish(memory)
                self._account(0, -self._cost(memory))
                self.order.backend.free(self._padded.pop(memory, memory))
        if self._reserve and self.idle > limit and self.idle == self._reserve.nbytes:
            self.order.drain()
            self.order.backend.free(self._reserve)
            self._account(0, -self.idle)
            self._reserve, self._reserve_left, self._carved, self._idle = None, 0, set(), {}

    def abandon(self) -> None:
        """Forget the blocks of a lost device, which go with its context."""
        self._account(-self.used, -self.idle)
        self._reserve, self._idle, self._padded, self._carved, self.holders = None, {}, {}, set(), {}
        self.returns.clear()

    def align_to(self, alignment: int) -> None:
        self._alignment = max(alignment, _SMALLEST)

    def reserve(self, nbytes: int) -> None:
        """Take one allocation from the driver now, from which later blocks are cut."""
        nbytes = min(nbytes, self.budget - self.used - self.idle) // _SMALLEST * _SMALLEST
        if self._reserve is None and nbytes > 0 and (memory := self._source(nbytes)):
            self._stats.allocations += 1
            self._reserve, self._reserve_left = memory, nbytes
            self._account(0, nbytes)

    def _take(self, size: int, place: int) -> Memory:
        blocks = self._idle[size]
        if len(blocks) == 1:
            del self._idle[size]
        return blocks.pop(place)

    def _lend(self, memory: Memory, was_idle: bool) -> Buffer:
        self._account(cost := self._cost(memory), -cost * was_idle)
        return Buffer(self, memory, self.returns)

    def reuse(self, size: int) -> Buffer | None:
        """`allocate`, if it comes to no more than taking the block that was freed last."""
        blocks = self._idle.get(size)
        if (
            not blocks
            or self._padded
            or self.order.stream_sets
            or self._alignment > _SMALLEST
            or self.used + size > self.budget
        ):
            return None
        if len(blocks) == 1:
            del self._idle[size]
        self._account(size, -size)
        return Buffer(self, blocks.pop(), self.returns)

    def _is_plain(self) -> bool:
        """Whether a block that has been given back may go straight out again."""
        is_unpadded = not self._padded and self._alignment == _SMALLEST
        return is_unpadded and self.idle_limit is None and self.used <= self.budget

    def take_idle(self, sizes: Sequence[int], counts: Mapping[int, int]) -> list[Memory] | None:
        """For each size the block that was freed last, which the caller gives to a Buffer. All of them, or none.

        `counts` says how often each size is among them.
        """
        returns, idle = self.returns, self._idle
        if not self._is_plain():
            return None
        if len(sizes) == len(returns) == 1 and returns[0].nbytes == sizes[0]:  # It stays in use.
            self.holders.pop(returns[0], None)
            return [returns.popleft()]
        self.collect()
        if self.idle > _ALWAYS_KEPT and self.idle - sum(sizes) > self._most_idle():
            return None
        for size, count in counts.items():
            if len(idle.get(size, ())) < count or self.used + self.idle > self.budget:
                return None
        self._account(cost := sum(sizes), -cost)
        return [self._take(size, -1) for size in sizes]

    def take_back(self, wanted: Mapping[int, Memory]) -> dict[int, Buffer]:
        """`trim` and `reclaim`. Blocks that have only just been dropped need neither, and simply stay in use."""
        returns, buffers = self.returns, {}
        if len(returns) <= 2 * len(wanted) and self._is_plain():
            for place, memory in wanted.items():
                if memory in returns:
                    returns.remove(memory)
                    buffers[place] = Buffer(self, memory, returns)
        if len(buffers) < len(wanted):
            self.trim()
            self.reclaim(wanted, buffers)
        return buffers

    def reclaim(self, wanted: Mapping[int, Memory], buffers: dict[int, Any]) -> None:
        """Put each of these very blocks at its place among the buffers, if that is empty and the block is idle."""
        if self.order.stream_sets or self._padded or self._alignment > _SMALLEST or self.used + self.idle > self.budget:
            return
        idle, returns, cost = self._idle, self.returns, 0
        try:
            for place, memory in wanted.items():
                if place not in buffers and memory in (blocks := idle.get(size := memory.nbytes, ())):
                    idle[size].remove(memory)
                    cost += size
                    buffers[place] = Buffer(self, memory, returns)
                    if not blocks:
                        del idle[size]
        finally:
            self._account(cost, -cost)

    def _unhindered(self, size: int) -> int | None:
        """The place of an idle block that no other stream set is using. None if a new block is better."""
        order, blocks = self.order, self._idle[size]
        for place in range(-1, -1 - min(len(blocks), _LOOKED_AT), -1):
            if blocks[place].fence is None or blocks[place].fence.stream is order.main or order.idle(blocks[place]):
                return place
        return None if self.idle + size <= min(self._most_idle(), self.budget - self.used) else -1

    def allocate(self, size: int, for_upload: bool = False) -> Buffer | None:
        """A block of a size class, or None if there is no room.

        An upload would rather not wait for the kernel that still reads the block that was freed last.
        """
        blocks, place = self._idle.get(size), 0 if for_upload else -1
        if self.order.stream_sets and blocks and not for_upload:
            found = self._unhindered(size)
            if found is None and (new := self._from_driver(size)):
                return new
            blocks, place = self._idle.get(size), found or -1
        if blocks and not blocks[place].handle % self._alignment and self.used + size <= self.budget:
            ample = self.used + self.idle + size <= self.budget
            behind_the_latest = for_upload and blocks[0].fence is blocks[-1].fence and not self.order.idle(blocks[0])
            if not (ample and behind_the_latest):
                return self._lend(self._take(size, place), was_idle=True)
        if self._reserve and size <= self._reserve_left and self._alignment == _SMALLEST:
            self._reserve_left -= size
            self._carved.add(memory := self.order.backend.part(self._reserve, self._reserve_left, size))
            return self._lend(memory, was_idle=True)
        return self._from_driver(size)

    def _from_driver(self, size: int) -> Buffer | None:
        padded = size + self._alignment - _SMALLEST
        room = self.budget - self.used - padded
        if room >= 0:
            self.shrink(room)
        if self.idle > room:
            return None
        memory = self._source(padded)
        if memory is None:
            self.shrink(0)
            if (memory := self._source(padded)) is None:
                return None
        self._stats.allocations += 1
        if padded > size:
            whole, memory = memory, self.order.backend.part(memory, -memory.handle % self._alignment, size)
            self._padded[memory] = whole
        return self._lend(memory, was_idle=False)
