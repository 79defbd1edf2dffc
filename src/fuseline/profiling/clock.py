"""Record a device's work in its history, timed by the device's own events while a profile is open.

A timing event is read only once its work is known to be done, so timing makes nothing wait. Any thread may call a
clock, inside `backend.active()`.
"""

from __future__ import annotations

import os
import threading
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from operator import sub
from time import perf_counter
from typing import NamedTuple
from weakref import WeakSet

from fuseline.backends.protocol import Backend, Event, Stream
from fuseline.config import Config
from fuseline.errors import DeviceError, DeviceLostError, DeviceTimeoutError
from fuseline.profiling import figures, history, verbose
from fuseline.profiling.counters import counters
from fuseline.profiling.history import HOST, History, Record, Work, single
from fuseline.profiling.lines import Site, line_at, running_site

_UNREAD = 2048  # timing events; with more, the host waits
_ORIGIN_LASTS = 4.0  # seconds; CUDA tells an interval in float32, which is then good to a microsecond

blamed: ContextVar[Callable[[object], Site | None] | None] = ContextVar("fuseline.blamed", default=None)
"""While a plan runs: the line for which some data, or None, is moved. The line that is running only flushed it."""


class _Origin(NamedTuple):
    event: Event
    time: float


class TimingEvents:
    """For each command of some work, the places of its two timing events."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.starts: list[int] = []
        self.stops: list[int] = []


@dataclass(eq=False, slots=True)
class Reading:
    record: Record
    timing: TimingEvents
    end: Event
    origin: _Origin
    verbose: bool


def host_record(kind: str, name: str, site: Site | None, start: float, stop: float, thread: str = "") -> Record:
    work = single(kind, name, HOST, thread or threading.current_thread().name, site and line_at(site))
    return Record(work, start, (0.0,), (stop - start,))


class Clock:
    def __init__(self, backend: Backend, own_stream: Callable[[], Stream], track_of: Callable[[Stream], str]) -> None:
        self.backend, self.history, self.track_of = backend, History(), track_of
        self.on = self.verbose = False
        self._own_stream, self._name, self._lock = own_stream, str(backend.info), threading.RLock()
        self._unread: deque[Reading] = deque()
        self._unread_events, self._able = 0, True
        self._origin: _Origin | None = None
        self.untimed_under: Config | None = None  # the settings in force, unless they have work timed
        self._untimed = {kind: single(kind, kind, self._name, "", None) for kind in figures.COPIES}
        _clocks.add(self)

    def configure(self, config: Config) -> None:
        """It configures the back end too."""
        if config is self.untimed_under and not (history.listeners or self._unread):
            return
        backend, self.verbose, self.untimed_under = self.backend, config.verbose, None
        backend.watched = config.verbose or bool(history.listeners)
        backend.configure(config)
        self.on = backend.is_timing(config) and self._able and self._has_origin()
        self.untimed_under = None if backend.is_timing(config) or backend.watched else config
        if self._unread:
            self.read_if_free()

    def _has_origin(self) -> bool:
        """Pair a timing event with the host's time, on a stream that has no other work."""
        if self._origin is None or perf_counter() - self._origin.time > _ORIGIN_LASTS:
            try:
                self.backend.finish(event := self.backend.record_timed(self._own_stream()))
                self._origin = _Origin(event, perf_counter())
                self.backend.elapsed(event, event)
            except (DeviceLostError, DeviceTimeoutError):
                raise
            except DeviceError:
                self._able = False
        return self._able

    def add(self, record: Record) -> None:
        self.history.add(record)
        if self.verbose and record.failed is None:
            verbose.say(verbose.described(record))

    def expect(self, record: Record, timing: TimingEvents, end: Event) -> Reading:
        """Add the record, with its times, once the event is done."""
        assert self._origin is not None
        with self._lock:
            self._unread.append(reading := Reading(record, timing, end, self._origin, self.verbose))
            self._unread_events += len(timing.events)
            while self._unread_events > _UNREAD and len(self._unread) > 1:
                self.read(through=self._unread[0])
            if self.verbose:
                self.read()
        return reading

    def read(self, through: Reading | None = None) -> None:
        """What is done, in order. It waits for all up to `through`."""
        backend = self.backend
        with self._lock:
            waiting = through is not None and through in self._unread
            while self._unread and (waiting or backend.done(self._unread[0].end)):
                record, timing = (reading := self._unread[0]).record, reading.timing
                backend.finish(reading.end)
                times = backend.elapsed_to_each(timing.events[0], timing.events)
                record.start = reading.origin.time + backend.elapsed(reading.origin.event, timing.events[0])
                record.offsets = array("d", map(times.__getitem__, timing.starts))
                record.seconds = array("d", map(abs, map(sub, map(times.__getitem__, timing.stops), record.offsets)))
                self._unread.popleft()
                self._unread_events -= len(timing.events)
                waiting = waiting and reading is not through
                counters.timed_commands += len(record.seconds)
                counters.timed_seconds += sum(record.seconds)
                self.history.add(record)
                if reading.verbose:
                    verbose.say(verbose.described(record))

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def read_if_free(self) -> None:
        """It waits for nothing. Another thread may be waiting for its timing events."""
        if self._unread and self.backend.timing_is_readable() and self._lock.acquire(blocking=False):
            try:
                self.read()
            finally:
                self._lock.release()

    def read_all(self) -> None:
        with self._lock:
            self.read(through=self._unread[-1] if self._unread else None)

    def forget_timing_events(self) -> None:
        """Of a device that is lost or is being reset. Their work counts as not timed."""
        with self._lock:
            while self._unread:
                self.history.add(self._unread.popleft().record)
            self._unread_events, self._origin, self.on = 0, None, False

    def begin(self, stream: Stream) -> TimingEvents | None:
        """Before one command. Give what it returns to `end` or `after_copy`."""
        if not self.on:
            return None
        timing = TimingEvents()
        timing.events, timing.starts, timing.stops = [self.backend.record_timed(stream)], [0], [1]
        return timing

    def end(self, timing: TimingEvents | None, record: Record, stream: Stream) -> None:
        with self._lock if timing else nullcontext():
            if timing is None or self._origin is None:  # Another thread has dropped the timing events.
                return self.add(record)
            timing.events.append(self.backend.record_timed(stream))
            self.expect(record, timing, self.backend.record(stream))

    def after_copy(
        self, timing: TimingEvents | None, kind: str, nbytes: int, stream: Stream, data: object = None
    ) -> None:
        work = self._untimed[kind]
        if timing is not None:
            site = blame(data) if (blame := blamed.get()) else running_site()
            work = single(kind, kind, self._name, self.track_of(stream), site and line_at(site))
        record = Record(work, perf_counter(), None, None, nbytes)
        self.add(record) if timing is None else self.end(timing, record, stream)

    def wait(self, events: Sequence[Event]) -> None:
        """Block until they are done."""
        start = perf_counter() if self.on and not all(map(self.backend.done, events)) else None
        for event in events:
            self.backend.finish(event)
        if start is not None and (site := running_site()):
            self.add(host_record(figures.WAIT, self._name, site, start, perf_counter()))

    def failed(self, work: Work, command: int) -> None:
        """-1 stands for a command that is not known."""
        self.history.add(Record(work, perf_counter(), failed=command))


_clocks: WeakSet[Clock] = WeakSet()


def _unlock_in_child() -> None:
    """A thread that was taking a snapshot is not there to let go."""
    history.unlock()
    for clock in _clocks:
        clock._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
