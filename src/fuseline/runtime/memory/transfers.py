"""Copies between the host's ordinary memory and a device.

A driver moves ordinary memory on one thread, at a sixth of the bus's speed. Here several threads copy
chunks into a ring of pinned blocks, and the device takes each as it is ready.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fuseline.backends.protocol import Memory, Stream
from fuseline.config import Config
from fuseline.config.container import allowed_cores
from fuseline.profiling.clock import TimingEvents
from fuseline.profiling.figures import DOWNLOAD, UPLOAD
from fuseline.runtime.launch.streams import StreamOrder

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

CHUNK = 4 << 20
_THREADS = min(8, allowed_cores())
_STAGED_FROM = 1 << 20  # less is quicker through the driver's own staging


def as_bytes(host: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ndarray(host.nbytes, np.uint8, host)


def _pieces(host: NDArray[Any]) -> Iterator[tuple[int, NDArray[np.uint8]]]:
    flat = as_bytes(host)
    return ((start, flat[start : start + CHUNK]) for start in range(0, flat.size, CHUNK))


def _move(target: NDArray[Any], source: NDArray[Any], nbytes: int) -> None:
    ctypes.memmove(target.ctypes.data, source.ctypes.data, nbytes)


def view_of(block: Memory, start: int, nbytes: int) -> NDArray[np.uint8]:
    assert block.host is not None
    return block.host[start : start + nbytes]


class Transfers:
    """Its methods need only the back end to be active, and not the runtime's lock."""

    def __init__(self, order: StreamOrder) -> None:
        self._order, self._backend = order, order.backend
        self._ring: deque[Memory] = deque()
        self._lock = threading.Lock()

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        from concurrent.futures import ThreadPoolExecutor

        return ThreadPoolExecutor(_THREADS, "fuseline-copy")

    def _start(self, work: Callable[..., None], *args: Any) -> Callable[[], None]:
        """Returns the call that waits for it."""
        try:
            return self._threads.submit(work, *args).result
        except RuntimeError:  # No thread starts while the interpreter shuts down.
            work(*args)
            return lambda: None

    def copy(self, target: NDArray[Any], source: NDArray[Any]) -> None:
        """Between two contiguous arrays on the host."""
        flat = as_bytes(target)
        waits = [self._start(_move, flat[start:], piece, piece.size) for start, piece in _pieces(source)]
        for wait in waits:
            wait()

    def _staged(self, nbytes: int, config: Config) -> bool:
        while (
            config.pinned_memory and nbytes >= _STAGED_FROM and len(self._ring) < min(2 * _THREADS, 2 + nbytes // CHUNK)
        ):
            if (block := self._backend.allocate_pinned(CHUNK)) is None:
                break
            self._ring.append(block)
        return config.pinned_memory and nbytes >= _STAGED_FROM and bool(self._ring)

    @property
    def pinned_bytes(self) -> int:
        return CHUNK * len(self._ring)

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Free the ring, and keep other threads' copies out for the block."""
        with self._lock:
            while self._ring:
                self._order.finish(self._ring[-1])
                self._backend.free(self._ring.pop())
            yield

    def _pipeline(self, host: NDArray[Any], begin: Callable[..., Callable[[], None]], end: Callable[..., None]) -> None:
        """Each piece gets a pinned block. Half the ring is between `begin` and `end`, while the device has the rest."""
        started: deque[tuple[Callable[[], None], Memory, int, int]] = deque()

        def retire() -> None:
            wait, *piece = started[0]
            wait()
            started.popleft()
            end(*piece)

        try:
            for start, piece in _pieces(host):
                if len(started) >= max(len(self._ring) // 2, 1):
                    retire()
                self._ring.rotate(-1)
                started.append((begin(self._ring[-1], start, piece), self._ring[-1], start, piece.size))
            while started:
                retire()
        finally:
            for wait, *_ in started:
                wait()

    def _reusable(self, block: Memory) -> None:
        """This wait is part of the copy, so a profile does not show it."""
        if block.fence is not None:
            self._backend.finish(block.fence.event)

    def upload(self, host: NDArray[Any], memory: Memory, config: Config, data: object = None) -> None:
        """The array may change once this returns. `data` is what it holds, for a profile."""
        order, backend = self._order, self._backend

        def begin(block: Memory, start: int, piece: NDArray[np.uint8]) -> Callable[[], None]:
            self._reusable(block)
            return self._start(_move, block.host, piece, piece.size)

        def end(block: Memory, start: int, nbytes: int) -> None:
            backend.upload(view_of(block, 0, nbytes), backend.part(memory, start, nbytes), stream)
            order.after(stream, (block, memory))

        with self._lock:
            stream = order.for_upload(config)
            order.before(stream, (memory,))
            staged, timing = self._staged(host.nbytes, config), order.clock.begin(stream)
            if staged:
                self._pipeline(host, begin, end)
            else:
                backend.upload(host, memory, stream)
                order.after(stream, (memory,))
            order.clock.after_copy(timing, UPLOAD, host.nbytes, stream, data)

    def download_small(self, pairs: Sequence[tuple[Memory, NDArray[Any]]], config: Config) -> None:
        """Fill each array from the start of its block, with one wait for all of them."""
        order, backend, nbytes = self._order, self._backend, 0
        with self._lock:
            timing = self._before_download([memory for memory, _ in pairs], stream := order.for_download(config))
            for memory, host in pairs:
                backend.download(backend.part(memory, 0, host.nbytes), host, stream)
                nbytes += host.nbytes
            order.clock.after_copy(timing, DOWNLOAD, nbytes, stream)
            backend.finish(backend.record(stream))

    def _before_download(self, blocks: Sequence[Memory], stream: Stream) -> TimingEvents | None:
        """A profile tells the wait for the values from their copy."""
        for block in blocks if self._order.clock.on else ():
            self._order.finish(block)
        self._order.before(stream, blocks)
        return self._order.clock.begin(stream)

    def download(self, memory: Memory, first: int, host: NDArray[Any], config: Config) -> None:
        """Fill a contiguous array from the byte `first` on, and wait for that."""
        order, backend = self._order, self._backend

        def drain(block: Memory, piece: NDArray[np.uint8]) -> None:
            with backend.active():
                self._reusable(block)
            _move(piece, view_of(block, 0, piece.size), piece.size)

        def begin(block: Memory, start: int, piece: NDArray[np.uint8]) -> Callable[[], None]:
            order.before(stream, (block,))
            backend.download(backend.part(memory, first + start, piece.size), view_of(block, 0, piece.size), stream)
            order.after(stream, (block, memory))
            return self._start(drain, block, piece)

        with self._lock:
            # If the main stream has nothing after this block's work, another stream would overlap nothing.
            is_last = host.nbytes < _STAGED_FROM and memory.fence is order.latest.get(id(order.main), False)
            stream = order.main if is_last and not order.clock.on else order.for_download(config)
            staged = not is_last and self._staged(host.nbytes, config)
            timing = self._before_download((memory,), stream)
            if staged:
                self._pipeline(host, begin, lambda *piece: None)
            else:
                backend.download(backend.part(memory, first, host.nbytes), host, stream)
                backend.finish(backend.record(stream))
            order.clock.after_copy(timing, DOWNLOAD, host.nbytes, stream)
