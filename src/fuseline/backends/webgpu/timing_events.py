"""Timing events, on timestamp queries. Each joins the open batch, and its time is fetched when it is asked for.

Vulkan waits for each query that it is to resolve, so one that was never written would hang the device. A page of
queries is therefore filled in order, and is used again only when all of its events have gone.
"""

from collections import deque
from functools import cached_property
from typing import Any

import numpy as np
from wgpu.backends.wgpu_native._ffi import lib
from wgpu.backends.wgpu_native.extras import write_timestamp

from fuseline.backends.webgpu.queue import Queue

TIMESTAMPS, INSIDE_PASSES = "timestamp-query", "timestamp-query-inside-passes"
_PAGE = 512  # queries
_SPARE_PAGES = 16


class _Page:
    def __init__(self, queries: Any, spares: deque[Any]) -> None:
        self.queries, self._spares, self.used = queries, spares, 0
        self.ticks: list[int] = []  # of the first few, as last fetched

    def __del__(self) -> None:
        self._spares.append(self.queries)


class TimingEvent(int):
    """Like any event, it is the number of a submit, but that may still be to come."""

    page: _Page
    place: int


class TimestampQueries:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._inside = queue, INSIDE_PASSES in queue.device.features
        self._tick = 1e-9 * float(lib.wgpuQueueGetTimestampPeriod(queue.device.queue._internal))  # wgpu has no wrapper
        self._resolved = queue.device.create_buffer(size=8 * _PAGE, usage="QUERY_RESOLVE|COPY_SRC")
        self._spares: deque[Any] = deque(maxlen=_SPARE_PAGES)
        self._page: _Page | None = None

    @cached_property
    def _idle(self) -> Any:
        """A kernel that does nothing. Metal gives 0 as the time of a pass with no dispatch (wgpu-native issue 625)."""
        module = self._queue.device.create_shader_module(code="@compute @workgroup_size(1) fn idle() {}")
        return self._queue.device.create_compute_pipeline(layout="auto", compute={"module": module})

    def _with_room(self) -> _Page:
        if self._page is not None and self._page.used == _PAGE:
            self._queue.submit()  # so that timing events alone cannot grow a batch without limit
            self._page = None
        if self._page is None:
            spares, create = self._spares, self._queue.device.create_query_set
            self._page = _Page(spares.popleft() if spares else create(type="timestamp", count=_PAGE), spares)
        return self._page

    def record_timed(self) -> TimingEvent:
        queue = self._queue
        with queue.lock:
            page = self._with_room()
            if self._inside:
                write_timestamp(queue.compute_pass(), page.queries, page.used)
            else:
                writes = {"query_set": page.queries, "beginning_of_pass_write_index": page.used}
                idle, timed = self._idle, queue.commands().begin_compute_pass(timestamp_writes=writes)
                timed.set_pipeline(idle)
                timed.dispatch_workgroups(1)
                timed.end()
            event = TimingEvent(queue.submitted + 1)
            event.page, event.place, page.used = page, page.used, page.used + 1
            return event

    def _ticks(self, event: TimingEvent) -> int:
        queue, page = self._queue, event.page
        with queue.lock:
            if event.place >= len(page.ticks):
                fetched = np.empty(page.used, np.uint64)
                queue.finish(queue.submit())  # Metal may resolve a query before it is written (wgpu issue 9414).
                queue.commands().resolve_query_set(page.queries, 0, page.used, self._resolved, 0)
                queue.read(self._resolved, 0, fetched.view(np.uint8))
                page.ticks = fetched.tolist()
            return page.ticks[event.place]

    def elapsed(self, start: TimingEvent, stop: TimingEvent) -> float:
        return (self._ticks(stop) - self._ticks(start)) * self._tick
