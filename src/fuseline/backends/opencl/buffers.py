"""Device memory, pinned memory, and copies between host and device.

A block is a range of a buffer, and kernels take the buffer and an offset. A sub-buffer would not do: the runtime
cuts blocks at multiples of 256 bytes, and a driver may ask for a coarser alignment.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fuseline.backends.opencl.driver import NO_ROOM, Guard, cl, status_name
from fuseline.backends.opencl.queues import STATUS, Queues, Stream
from fuseline.backends.protocol import Memory
from fuseline.errors import ArgumentError

_PAGE = 2 << 20  # the largest `alignment`
_COPIED_UNDER = 1 << 20  # bytes; an upload of ordinary memory waits for the device unless it takes a copy


@dataclass(eq=False, slots=True)
class Allocation:
    context: Any
    buffer: Any  # None once it is freed
    nbytes: int


@dataclass(eq=False, slots=True, kw_only=True)
class Block(Memory):
    allocation: Allocation
    within: Memory  # the same bytes, with their offset in the buffer as the address


def fault(memory: Memory, context: Any) -> str | None:
    """Why the device cannot use this memory."""
    if not isinstance(memory, Block) or memory.allocation.context is not context:
        return "is not this device's memory"
    if memory.allocation.buffer is None:
        return "has been freed"
    start, size = memory.within.handle, memory.allocation.nbytes
    if not 0 <= start <= size - memory.nbytes:
        return f"takes bytes {start} to {start + memory.nbytes} of a buffer of {size}"
    return None


def part(memory: Memory, start: int, nbytes: int) -> Block:
    block = cast(Block, memory)
    within = Memory(block.within.handle + start, nbytes)
    return Block(block.handle + start, nbytes, allocation=block.allocation, within=within)


def _is_pinned(host: NDArray[Any]) -> bool:
    owner: Any = host
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, cl.MemoryMap)


class Buffers:
    def __init__(self, context: Any, guard: Guard, queues: Queues) -> None:
        self._context, self._guard, self._queues = context, guard, queues
        self._address = _PAGE
        with guard.doing("create a queue"):
            self._queue = cl.CommandQueue(context)  # outside the pool, so that an allocation waits for no stream

    def _commit(self, nbytes: int, on_host: bool, touch: Callable[[Any], tuple[Any, Any]]) -> Any:
        """Drivers find memory for a buffer when it is first used, so `touch` uses it. None if there is no room."""
        with self._guard.doing("allocate memory"):
            try:
                flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR * on_host
                made, event = touch(cl.Buffer(self._context, flags, max(nbytes, 1)))
                self._queue.flush()
            except cl.Error as error:
                if error.code in (*NO_ROOM, cl.status_code.INVALID_BUFFER_SIZE, cl.status_code.MAP_FAILURE):
                    return None
                raise
            self._queues.wait_until(lambda: event.get_info(STATUS) <= 0, "an allocation")
            if (status := event.get_info(STATUS)) and status not in NO_ROOM:
                raise self._guard.lose(f"an allocation failed with {status_name(status)}")
            return None if status else made

    def allocate(self, nbytes: int) -> Memory | None:
        def migrate(buffer: Any) -> tuple[Any, Any]:
            flags = cl.mem_migration_flags.CONTENT_UNDEFINED
            return buffer, cl.enqueue_migrate_mem_objects(self._queue, [buffer], flags)

        buffer = self._commit(nbytes, self._queues.settings.zero_copy, migrate)
        return None if buffer is None else self._block(buffer, nbytes, None)

    def _block(self, buffer: Any, nbytes: int, host: NDArray[Any] | None) -> Block:
        address, self._address = self._address, self._address + (nbytes // _PAGE + 1) * _PAGE
        allocation = Allocation(self._context, buffer, nbytes)
        return Block(address, nbytes, host, allocation=allocation, within=Memory(0, nbytes))

    def allocate_shared(self, nbytes: int) -> Memory | None:
        """Fine-grained shared virtual memory. A buffer that is made on it has those very bytes."""
        with self._guard.doing("allocate shared memory"):
            try:
                host = cl.fsvm_empty(self._context, nbytes, np.uint8, alignment=0)
                buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=host)
            except cl.Error as error:
                if error.code in NO_ROOM:
                    return None
                raise
        return self._block(buffer, nbytes, host)

    def allocate_pinned(self, nbytes: int) -> Memory | None:
        def map_whole(buffer: Any) -> Any:
            flags = cl.map_flags.READ | cl.map_flags.WRITE
            return cl.enqueue_map_buffer(self._queue, buffer, flags, 0, (nbytes,), np.uint8, is_blocking=False)

        host = self._commit(nbytes, True, map_whole)
        return None if host is None else Memory(host.ctypes.data, nbytes, host)

    def free(self, memory: Memory) -> None:
        with self._guard.doing("free memory"):
            if isinstance(memory, Block):
                buffer, memory.allocation.buffer = memory.allocation.buffer, None
                buffer.release()
                memory.host = None
            else:
                memory.host = None  # Its last view unmaps it.
                self._queue.flush()

    def _range(self, memory: Memory, nbytes: int) -> tuple[Any, int]:
        if self._queues.settings.validation:
            short = f"has only {memory.nbytes}" if nbytes > memory.nbytes else None
            if wrong := fault(memory, self._context) or short:
                raise ArgumentError(f"a copy of {nbytes} bytes on {self._guard.device} was given a block that {wrong}")
        block = cast(Block, memory)
        return block.allocation.buffer, block.within.handle

    def _through_mapping(self, kind: str, buffer: Any, offset: int, host: NDArray[Any], stream: Stream) -> None:
        queues, uploading, mapped = self._queues, kind == "upload", list[Any]()
        flags = cl.map_flags.WRITE_INVALIDATE_REGION if uploading else cl.map_flags.READ

        def map_range(queue: Any, after: list[Any]) -> Any:
            mapped[:] = cl.enqueue_map_buffer(
                queue, buffer, flags, offset, host.shape, np.uint8, "C", None, after, False
            )
            return mapped[1]

        queues.drain(stream)  # so that a timeout leaves nothing mapped
        queues.submit(stream, kind, map_range)
        try:
            queues.drain(stream)
            np.copyto(*((mapped[0], host) if uploading else (host, mapped[0])))
        finally:
            queues.submit(stream, kind, mapped[0].base.release)

    def copy(self, kind: str, memory: Memory, host: NDArray[Any], stream: Stream) -> None:
        """An upload or a download."""
        (buffer, offset), queues = self._range(memory, host.nbytes), self._queues
        if not host.nbytes:
            return
        detached, flat = _is_pinned(host), np.ndarray(host.nbytes, np.uint8, host)
        if queues.settings.zero_copy and not detached:
            return self._through_mapping(kind, buffer, offset, flat, stream)
        if kind == "upload" and not detached and flat.size < _COPIED_UNDER:
            detached, flat = True, flat.copy()
        if not detached:  # With ordinary memory a driver may block in the call, where no time limit reaches.
            queues.drain(stream)
        enqueue = cl._cl._enqueue_write_buffer if kind == "upload" else cl._cl._enqueue_read_buffer
        queues.submit(stream, kind, lambda queue, after: enqueue(queue, buffer, flat, offset, after, False))
        if kind == "upload" and not detached:
            queues.drain(stream)
