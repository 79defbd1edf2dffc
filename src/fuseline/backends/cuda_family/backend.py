"""Manage the memory, modules, streams and events of one GPU, through either the CUDA or the HIP driver."""

import weakref
from collections import deque
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.backends.cuda_family.driver import (
    ATTACH_GLOBAL,
    HIGHEST_PRIORITY,
    MAPPED,
    NO_TIMING,
    NON_BLOCKING,
    NOT_READY,
    OUT_OF_MEMORY,
    PEER_ALREADY_ENABLED,
    Call,
    Context,
    Driver,
)
from fuseline.backends.cuda_family.launching import Program
from fuseline.backends.protocol import Backend, DeviceInfo, Memory
from fuseline.codegen.ir import Kernel
from fuseline.config import Config
from fuseline.errors import DeviceError
from fuseline.graph.ir.target import Target

_UNUSED_KEPT = 32  # dropping one waits for the device, so they go in batches


class _Event:
    """Its handle goes back for reuse when it is dropped. Recording it again does not affect earlier waits."""

    __slots__ = ("_spares", "handle")

    def __init__(self, handle: Any, spares: deque[Any]) -> None:
        self.handle, self._spares = handle, spares

    def __del__(self) -> None:
        self._spares.append(self.handle)


class _Managed(Memory):
    """The host can address it, but it is freed as device memory is."""

    __slots__ = ()


def _bytes_at(address: Any, nbytes: int) -> NDArray[np.uint8]:
    described = {"data": (int(address), False), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=described))


class DriverBackend(Backend):
    priorities = True

    def __init__(self, info: DeviceInfo, driver: Driver, lanes: int, threads_each: int, blas: bool) -> None:
        """A warp has `lanes` threads, and a multiprocessor holds `threads_each`."""
        assert info.multiprocessors is not None
        self.info, self._driver, self._context = info, driver, Context(driver, info.index)
        self._check = self._context.check
        self._spare_events: deque[Any] = deque()
        self._spare_timing_events: deque[Any] = deque()
        self._unused: deque[tuple[Call, Any, object]] = deque()
        self._reaches = {info.index: True}  # by a peer's index
        self.target = Target(
            simt=True,
            lanes=lanes,
            threads=info.multiprocessors * threads_each,
            long_row=1 << 14,
            many_rows=2 * info.multiprocessors,
            blas=blas,
        )

    def active(self) -> Context:
        return self._context

    def allocate(self, nbytes: int) -> Memory | None:
        returned = self._driver.allocate(nbytes)
        if returned[0] == OUT_OF_MEMORY:
            return None
        return Memory(int(self._check(returned, "allocate memory")), nbytes)

    def allocate_pinned(self, nbytes: int, flags: int = 0) -> Memory | None:
        status, address = self._driver.allocate_pinned(nbytes, flags)
        if self._context.failed(status, "pin memory"):
            return None
        return Memory(int(address), nbytes, _bytes_at(address, nbytes))

    def _allocate_managed(self, nbytes: int) -> Memory | None:
        if not self.info.unified_memory:
            raise DeviceError(f"{self.info} has no unified memory that the host may use while kernels run; use mapped")
        returned = self._driver.allocate_managed(nbytes, ATTACH_GLOBAL)
        if returned[0] == OUT_OF_MEMORY:
            return None
        address = int(self._check(returned, "allocate unified memory"))
        return _Managed(address, nbytes, _bytes_at(address, nbytes))

    def allocate_visible(self, nbytes: int, kind: str) -> Memory | None:
        if kind == "unified":
            return self._allocate_managed(nbytes)
        memory = self.allocate_pinned(nbytes, MAPPED * (kind == "mapped"))
        if memory is not None and kind == "mapped":
            returned = self._driver.mapped_address(memory.handle, 0)
            if returned[0]:
                self.free(memory)
            memory.handle = int(self._check(returned, "map the host's memory"))
        return memory

    def free_memory(self) -> int:
        return int(self._check(self._driver.memory_info(), "read its free memory"))

    def free(self, memory: Memory) -> None:
        if memory.host is None or isinstance(memory, _Managed):
            self._check(self._driver.free(memory.handle), "free memory")
        else:
            self._check(self._driver.free_pinned(memory.host.ctypes.data), "free memory")

    def part(self, memory: Memory, start: int, nbytes: int) -> Memory:
        return Memory(memory.handle + start, nbytes)

    def upload(self, host: NDArray[Any], memory: Memory, stream: Any) -> None:
        self._check(self._driver.upload(memory.handle, host.ctypes.data, host.nbytes, stream), "upload an array")

    def download(self, memory: Memory, host: NDArray[Any], stream: Any) -> None:
        self._check(self._driver.download(host.ctypes.data, memory.handle, host.nbytes, stream), "download an array")

    def _connect(self, peer: Context) -> bool:
        status, allowed = self._driver.can_access_peer(self._context.device, peer.device)
        if self._context.failed(status, "ask about a peer") or not allowed:
            return False
        (status,) = self._driver.enable_peer(peer.handle, 0)
        return status == PEER_ALREADY_ENABLED or not self._context.failed(status, "connect to a peer")

    def copy_from_peer(self, peer: Backend, source: Memory, memory: Memory, nbytes: int, stream: Any) -> bool:
        if not isinstance(peer, DriverBackend) or peer._driver is not self._driver:
            return False
        if peer.info.index not in self._reaches:
            self._reaches[peer.info.index] = self._connect(peer._context)
        if self._reaches[peer.info.index]:
            ends = memory.handle, self._context.handle, source.handle, peer._context.handle
            self._check(self._driver.copy_from_peer(*ends, nbytes, stream), f"copy an array from {peer.info}")
        return self._reaches[peer.info.index]

    def destroy_after(self, owner: object, destroy: Call, handle: Any, needed: object = None) -> None:
        """Some time after the owner goes, when no work can use the handle. Until then `needed` is kept too."""
        weakref.finalize(owner, self._unused.append, (destroy, handle, needed))

    def synchronize(self) -> None:
        """Wait for all work on the device, other libraries' too."""
        self._check(self._driver.synchronize(), "finish its work")

    def destroy_unused(self) -> None:
        if len(self._unused) >= _UNUSED_KEPT:
            self.synchronize()
            self._destroy_all_unused()

    def _destroy_all_unused(self) -> None:
        while self._unused:
            destroy, handle, _needed = self._unused.popleft()
            self._check(destroy(handle), "drop a kernel or a graph")

    def release_kernels(self) -> None:
        self._destroy_all_unused()

    def release_streams(self, streams: Sequence[Any]) -> None:
        for stream in streams:
            self._check(self._driver.destroy_stream(stream), "destroy a stream")
        for spares in (self._spare_events, self._spare_timing_events):
            while spares:
                self._check(self._driver.destroy_event(spares.pop()), "destroy an event")

    def load(self, kernel: Kernel, binary: bytes) -> Program:
        self.destroy_unused()
        module = self._check(self._driver.load_module(binary), "load a kernel")
        program = Program(kernel, module, self._context)
        self.destroy_after(program, self._driver.unload_module, module, binary)  # HIP does not copy the binary.
        return program

    def stream(self) -> Any:
        return self._check(self._driver.create_stream(NON_BLOCKING), "create a stream")

    def urgent_stream(self) -> Any:
        return self._check(self._driver.create_stream_with_priority(NON_BLOCKING, HIGHEST_PRIORITY), "create a stream")

    def usually_urgent(self, config: Config) -> bool:
        return config.cuda.stream_priority == "high"

    def record(self, stream: Any) -> _Event:
        try:
            handle = self._spare_events.pop()
        except IndexError:
            handle = self._check(self._driver.create_event(NO_TIMING), "create an event")
        if (returned := self._driver.record(handle, stream))[0]:
            self._check(returned, "record an event")
        return _Event(handle, self._spare_events)

    def _timed_event(self) -> _Event:
        try:
            return _Event(self._spare_timing_events.pop(), self._spare_timing_events)
        except IndexError:
            return _Event(self._check(self._driver.create_event(0), "create an event"), self._spare_timing_events)

    def record_timed(self, stream: Any) -> _Event:
        self._check(self._driver.record((event := self._timed_event()).handle, stream), "record an event")
        return event

    def elapsed(self, start: _Event, stop: _Event) -> float:
        return float(self._check(self._driver.elapsed(start.handle, stop.handle), "time two events")) / 1000

    def elapsed_to_each(self, start: _Event, stops: Sequence[_Event]) -> list[float]:
        elapsed, first = self._driver.elapsed, start.handle
        found = [elapsed(first, stop.handle) for stop in stops]
        return [(self._check(each, "time two events") if each[0] else each[1]) / 1000 for each in found]

    def wait(self, stream: Any, event: _Event) -> None:
        self._check(self._driver.wait(stream, event.handle, 0), "order two streams")

    def done(self, event: _Event) -> bool:
        returned = self._driver.query(event.handle)
        if returned[0] and returned[0] != NOT_READY:
            self._check(returned, "finish its work")
        return not returned[0]

    def finish(self, event: _Event) -> None:
        if (returned := self._driver.finish(event.handle))[0]:
            self._check(returned, "finish its work")
