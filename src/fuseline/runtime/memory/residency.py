"""Decide where data lives, so that a device stays within its memory budget.

A device that is over budget frees idle blocks first, then graph arenas, and then spills live data to host memory.
Spilled data is uploaded again when it is used. Data that the running plan still needs is spilled last, starting with
the data whose next use is furthest away.
"""

from __future__ import annotations

import os
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fuseline.backends import platforms
from fuseline.backends.protocol import Backend, Memory
from fuseline.config import Config
from fuseline.errors import OutOfMemoryError
from fuseline.graph.ir.view import View
from fuseline.profiling.counters import Stats, counters
from fuseline.profiling.figures import DOWNLOAD, SPILL, UPLOAD
from fuseline.profiling.units import readable_size
from fuseline.runtime.launch.streams import StreamOrder
from fuseline.runtime.memory.pool import Buffer, HostMappedBuffer, Pool, size_class
from fuseline.runtime.memory.storage import Data
from fuseline.runtime.memory.transfers import CHUNK, Transfers, as_bytes, view_of
from fuseline.runtime.memory.weights import weights

if TYPE_CHECKING:
    from fuseline.runtime.memory.device_sharing import DevicePin

_ARENA_BYTES = 256 << 20  # over all graphs
_NEVER = 1 << 62
_owners: dict[Pool, Residency] = {}


def _described(view: View) -> str:
    return f"{view.dtype}{list(view.shape)}, {readable_size(view.nbytes)}"


def _nothing_upcoming() -> Mapping[Data, int]:
    return {}


class Residency:
    def __init__(self, backend: Backend, config: Config) -> None:
        backend.configure(config)
        self.backend, self.order = backend, StreamOrder(backend)
        self.transfers = Transfers(self.order)
        self.pool = Pool(self.order, backend.allocate, counters)
        self.pinned = Pool(self.order, backend.allocate_pinned, Stats())
        self.host_capacity = platforms.host().total_memory * 4 // 5
        self.pinned.budget = self.host_capacity // 2  # The system cannot page it out.
        self.upcoming: Callable[[], Mapping[Data, int]] = _nothing_upcoming  # the step that next reads each
        self._arenas: OrderedDict[object, dict[int, Buffer]] = OrderedDict()
        self.mapped_blocks: dict[Memory, bool] = {}  # and whether each is unified memory
        self._dropped_mapped: deque[Memory] = deque()
        self.exported: dict[DevicePin, str] = {}  # and through what
        self.ended_exports: deque[DevicePin] = deque()  # Consumers add to it, from any thread.
        self._unified = 0  # bytes, which are taken off the pool's budget since they cannot be spilled
        _owners[self.pool] = _owners[self.pinned] = self
        self._process = os.getpid()
        self.config = config
        self._apply(config)

    def _apply(self, config: Config) -> None:
        total = self.backend.info.total_memory
        self.pool.budget = min(config.memory_limit or int(total * config.memory_fraction), total)
        self.pool.budget = max(self.pool.budget - self._unified, 0)
        self.pool.idle_limit = config.max_pool_size if config.memory_pool else 0
        self.pool.align_to(config.alignment)
        with self.backend.active():
            if (urgent := self.backend.usually_urgent(config)) != self.order.usually_urgent:
                self.order.usually_urgent = urgent
                self.order.switch(self.order.stream_set)
            self.pool.reserve(min(config.initial_pool_size * config.memory_pool, self.backend.target.largest_block))

    def usable(self, config: Config) -> int:
        """The bytes that one step may need at once: the budget, less a margin for alignment."""
        return self.pool.budget - 16 * config.alignment

    def configure(self, config: Config) -> None:
        """Call it before any work, inside `backend.active()`."""
        self.order.clock.configure(config)
        if config is not self.config:
            self.config = config
            self._apply(config)
        if self._dropped_mapped:
            self._free_mapped()
        if self.ended_exports:
            self.end_exports()
        self.pool.trim()
        while self.pool.used > self.pool.budget and self._give_up(()):
            self.pool.trim()

    def is_as_usual(self, config: Config) -> bool:
        """Whether work can do without `configure`, mapped memory and the program's own streams."""
        return config is self.config and not (self.mapped_blocks or self.ended_exports or self.order.stream_sets)

    def out_of_memory(self, what: str, nbytes: int) -> OutOfMemoryError:
        self.pool.collect()
        held = sorted((data.whole for data in self.resident()), key=lambda whole: -whole.nbytes)[:3]
        holders = "; ".join(map(_described, held))
        lent = sorted((pin for pin in self.exported if pin.producer is None), key=lambda pin: -pin.whole.nbytes)[:3]
        fixed = "; ".join(f"{_described(pin.whole)} (exported through {self.exported[pin]})" for pin in lent)
        return OutOfMemoryError(
            f"{what} needs {readable_size(nbytes)} at once on {self.backend.info}; the budget is "
            f"{readable_size(self.pool.budget)}, and the host can hold {readable_size(self.host_capacity)}. "
            + (f"Largest arrays that cannot be moved: {fixed}. " if fixed else "")
            + f"Largest {'other ' * bool(fixed)}arrays on the device: {holders or 'none'}. "
            "Raise memory_limit, or split the operation."
        )

    def end_exports(self) -> None:
        for _ in range(len(self.ended_exports)):
            if not (pin := self.ended_exports.popleft()).end_export():
                self.ended_exports.append(pin)

    def resident(self) -> list[Data]:
        pairs = [(memory, holder()) for memory, holder in self.pool.holders.items()]
        return [data for memory, data in pairs if data and data.buffer and data.buffer.memory is memory]

    def arena(self, owner: object) -> dict[int, Buffer]:
        """Blocks that a graph keeps between its runs, so that their addresses stay. They may go at any other time."""
        if owner not in self._arenas:
            self._arenas[owner] = {}
            while sum(b.memory.nbytes for blocks in self._arenas.values() for b in blocks.values()) > _ARENA_BYTES:
                self._arenas.popitem(last=False)
        self._arenas.move_to_end(owner)
        return self._arenas[owner]

    def drop_arena(self, owner: object) -> None:
        self._arenas.pop(owner, None)

    def _count_mapped(self, nbytes: int, unified: bool) -> None:
        if unified:
            self._unified += nbytes
            counters.device_bytes += nbytes
            self._apply(self.config)
        else:
            self.pinned.budget -= nbytes

    def _free_mapped(self) -> None:
        while self._dropped_mapped:
            self.order.finish(self._dropped_mapped[0])
            memory = self._dropped_mapped.popleft()
            self._count_mapped(-memory.nbytes, self.mapped_blocks.pop(memory))
            self.backend.free(memory)

    def _room_for_mapped(self, size: int, unified: bool) -> tuple[int, str]:
        """The bytes that are left of the tightest limit, and its name."""
        if not unified:
            self.pinned.collect()
            self.pinned.shrink(max((left := self.pinned.budget - self.pinned.used) - size, 0))
            return left, "the share of the host's memory that may be locked"
        if size > self.pool.budget or (free := self.backend.free_memory()) is None:
            return self.pool.budget, "the budget"
        if size > free - self._unified:  # Pages that nothing has touched yet still count as free.
            self.release()
            free = self.backend.free_memory() or 0
        return free - self._unified, "its free memory"

    def allocate_mapped(self, nbytes: int, kind: str) -> HostMappedBuffer:
        """Pinned, mapped or unified memory. A driver would let the last outgrow the card, and then crawl."""
        size, unified = size_class(nbytes), kind == "unified"
        asked = f"{self.backend.info} cannot give {readable_size(nbytes)} of {kind} memory"
        left, limit = self._room_for_mapped(size, unified)
        if size > left:
            raise OutOfMemoryError(f"{asked}: {readable_size(max(left, 0))} is left of {limit}")
        if (memory := self.backend.allocate_visible(size, kind)) is None:
            raise OutOfMemoryError(f"{asked}: its driver has no room")
        self.mapped_blocks[memory] = unified
        self._count_mapped(size, unified)
        mapped = HostMappedBuffer(
            self.pinned, memory, self._dropped_mapped, direct=kind != "pinned" or self.backend.host_memory
        )
        self.configure(self.config)  # It spills what is now over the budget.
        return mapped

    def private(self, space: Buffer) -> Buffer:
        """Spill space with the same bytes that may be given another value."""
        if type(space) is not HostMappedBuffer:
            return space
        copy = self.spill_space(nbytes := space.memory.nbytes, count_as_spill=False)
        self.order.finish(space.memory)
        self.order.finish(copy.memory)
        self.transfers.copy(view_of(copy.memory, 0, nbytes), view_of(space.memory, 0, nbytes))
        return copy

    def release(self) -> None:
        """Give the driver back everything that no array needs."""
        self._arenas.clear()
        self._free_mapped()
        self.end_exports()
        for pool in (self.pool, self.pinned):
            pool.collect()
            pool.shrink(0)

    def drop_arenas(self) -> None:
        self._arenas.clear()

    def held(self) -> tuple[int, int]:
        """Bytes that it has from the driver: on the device, and page-locked on the host."""
        locked = sum(memory.nbytes for memory, unified in self.mapped_blocks.items() if not unified)
        locked += self.pinned.used + self.pinned.idle + self.transfers.pinned_bytes
        return self.pool.used + self.pool.idle + self._unified, locked

    def abandon(self) -> int:
        """The device is lost. Returns the bytes that were on it."""
        held = self.held()[0]
        counters.device_bytes -= self._unified
        self.pool.abandon()
        self.pinned.abandon()
        return held

    def readable_alone(self, space: Memory) -> bool:
        """Whether the host can read this spill space without the device, which may be lost.

        Unified pages may be on the device, and a forked child does not inherit page-locked memory.
        """
        return self.order.known_idle(space) and not self.mapped_blocks.get(space) and os.getpid() == self._process

    def _give_up(self, needed: Collection[Data]) -> bool:
        if self._arenas:
            self._arenas.popitem(last=False)
            return True
        upcoming, of_models = self.upcoming(), {storage.data for storage in weights}

        def rank(data: Data) -> tuple[int, bool, int]:
            fence = data.buffer.memory.fence if data.buffer else None
            return -upcoming.get(data, _NEVER), data in of_models, fence.number if fence else 0

        victim = min((data for data in self.resident() if data not in needed), key=rank, default=None)
        if victim is not None:
            self.spill(victim)
        return victim is not None

    def spill(self, data: Data) -> None:
        if data.buffer is not None and data.buffer.pool is self.pool and not self.backend.host_memory:
            if data.host is None:
                self.copy_to_spill_space(data)
            data.buffer = None

    def obtain(self, size: int, needed: Collection[Data], for_upload: bool = False) -> Buffer | None:
        """A block of a size class. Nothing in `needed` is spilled for it."""
        if not self.backend.target.takes([size]):
            return None
        while (buffer := self.pool.allocate(size, for_upload)) is None:
            if self.backend.host_memory:  # Its kernels can write to the host's memory just as well.
                return self.spill_space(size) if self.pool.used + size <= self.host_capacity else None
            if size > self.pool.budget or not (self.pool.returns or self._give_up(needed)):
                return None
            self.pool.collect()
        return buffer

    def spill_space(self, nbytes: int, count_as_spill: bool = True) -> Buffer:
        counters.bytes_spilled += nbytes * count_as_spill
        if self.config.pinned_memory and not self.backend.host_memory:
            self.pinned.trim()
            if buffer := self.pinned.allocate(size_class(nbytes)):
                return buffer
        return self._shared(np.empty(nbytes, np.uint8), self.pool if self.backend.host_memory else self.pinned)

    @staticmethod
    def _shared(host: NDArray[Any], pool: Pool) -> Buffer:
        return Buffer(pool, Memory(host.ctypes.data, host.nbytes, host), None)

    def _claim(self, data: Data) -> None:
        """Bring data from another device to the host."""
        elsewhere = data.buffer or data.spilled
        if elsewhere is not None and _owners[elsewhere.pool] is not self:
            data.host, data.buffer, data.spilled = to_host(data, self.config).copy(), None, None

    def copy_to_spill_space(self, data: Data, count_as_spill: bool = True) -> Memory:
        """Give the data a copy in host memory that the device can reach at full speed."""
        self._claim(data)
        if data.spilled is None:
            space = self.spill_space(data.whole.nbytes, count_as_spill)
            if data.buffer is not None:
                self.copy_out(
                    data.buffer.memory, space.memory, data.whole.nbytes, SPILL if count_as_spill else DOWNLOAD
                )
            elif data.host is not None:
                self.order.finish(space.memory)
                self.transfers.copy(view_of(space.memory, 0, data.whole.nbytes), data.host)
            data.spilled = space
            if data.whole.size >= self.config.min_gpu_elements:
                data.host = None
        return data.spilled.memory

    def copy_out(self, memory: Memory, space: Memory, nbytes: int, kind: str = DOWNLOAD) -> None:
        stream = self.order.for_download(self.config)
        self.order.before(stream, (memory, space))
        timing = self.order.clock.begin(stream)
        self.backend.download(memory, view_of(space, 0, nbytes), stream)
        self.order.after(stream, (memory, space))
        self.order.clock.after_copy(timing, kind, nbytes, stream)
        counters.bytes_to_host += nbytes

    def send_to_host(self, data: Data) -> tuple[Memory, ...]:
        """Move a result to pinned memory behind the main stream's work, so that reading it later is only a wait.

        The caller gives a fence to the blocks that this returns. It does nothing if there is no such memory.
        """
        buffer, pinned, stream = data.buffer, self.pinned, self.order.main
        if buffer is None or buffer.pool is not self.pool or data.host is not None or data.spilled is not None:
            return ()
        if not self.config.pinned_memory:
            return ()
        size = size_class(nbytes := data.whole.nbytes)
        taken = pinned.take_idle((size,), {size: 1})
        if (space := Buffer(pinned, taken[0], pinned.returns) if taken else pinned.allocate(size)) is None:
            return ()
        self.order.before(stream, blocks := (buffer.memory, space.memory))
        self.backend.download(buffer.memory, view_of(space.memory, 0, nbytes), stream)
        self.order.clock.after_copy(None, DOWNLOAD, nbytes, stream)
        counters.bytes_to_host += nbytes
        data.spilled, data.buffer = space, None
        return blocks

    def bring(self, data: Data, needed: Collection[Data]) -> Buffer | None:
        """The data's buffer on this device, or None if there is no room."""
        if data.buffer is not None and data.buffer.pool is self.pool:
            return data.buffer
        self._claim(data)
        nbytes = data.whole.nbytes
        if self.backend.host_memory and data.spilled is not None:  # Its buffer and its host array must be one.
            data.host, data.spilled = to_host(data, self.config), None
        if self.backend.host_memory and data.host is not None:
            data.buffer = self._shared(data.host, self.pool)
            return data.buffer
        buffer = self.obtain(size_class(nbytes), needed, for_upload=True)
        if buffer is None:
            return None
        if data.spilled is not None:
            stream, blocks = self.order.for_upload(self.config), (buffer.memory, data.spilled.memory)
            self.order.before(stream, blocks)
            if not data.spilled.pooled:  # The driver reads ordinary memory at the call.
                self.order.finish(data.spilled.memory)
            timing = self.order.clock.begin(stream)
            self.backend.upload(view_of(data.spilled.memory, 0, nbytes), buffer.memory, stream)
            self.order.after(stream, blocks)
            self.order.clock.after_copy(timing, UPLOAD, nbytes, stream, data)
        elif data.host is not None:
            self.transfers.upload(data.host, buffer.memory, self.config, data)
        counters.bytes_to_device += nbytes * (data.spilled is not None or data.host is not None)
        data.hold(buffer)
        if data.whole.size >= self.config.min_gpu_elements:
            data.host = None
        return buffer


def owner_of(buffer: Buffer) -> Residency:
    return _owners[buffer.pool]


def _filled(space: Buffer, config: Config) -> NDArray[Any]:
    """The bytes of some spill space, once they have arrived."""
    owner, memory = _owners[space.pool], space.memory
    if not owner.readable_alone(memory):
        with owner.backend.active():
            owner.order.clock.configure(config)  # and the back end, for its timeouts
            owner.order.finish(memory)
    assert memory.host is not None
    return memory.host


def download(data: Data, start: int, host: NDArray[Any], config: Config) -> NDArray[Any]:
    """Fill a contiguous array from the byte `start` on, from wherever the data is."""
    source = data.spilled or data.buffer
    assert source is not None
    owner = _owners[source.pool]
    if source is data.spilled:
        owner.transfers.copy(as_bytes(host), _filled(source, config)[start : start + host.nbytes])
        return host
    with owner.backend.active():
        owner.order.clock.configure(config)  # and the back end, for its timeouts
        owner.transfers.download(source.memory, start, host, config)
        counters.bytes_to_host += host.nbytes
    return host


def fetch_small(wanted: Collection[Data], config: Config) -> None:
    """`to_host` for those of them that only one device's own memory holds."""
    away = {data: data.buffer for data in wanted if data.buffer and data.host is None and data.spilled is None}
    if len(pools := {buffer.pool for buffer in away.values()}) == 1:
        owner, hosts = _owners[pools.pop()], {data: np.empty(data.whole.shape, data.whole.dtype) for data in away}
        with owner.backend.active():
            owner.order.clock.configure(config)  # and the back end, for its timeouts
            owner.transfers.download_small([(away[data].memory, host) for data, host in hosts.items()], config)
        for data, host in hosts.items():
            data.host = host
            counters.bytes_to_host += host.nbytes


def to_host(data: Data, config: Config) -> NDArray[Any]:
    if data.host is None:
        if (space := data.spilled) is not None and space.memory.nbytes <= CHUNK:  # too little to share among threads
            data.host = data.whole.on(_filled(space, config)).copy()
        else:
            data.host = download(data, 0, np.empty(data.whole.shape, data.whole.dtype), config)
    return data.host
