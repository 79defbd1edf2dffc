"""Streams on a bounded pool of queues, with a bound on work in flight and on every wait.

A stream is a chain of commands, and needs a queue only while some are in flight. Recording and waiting enqueue
nothing: an event is the commands that it stands for, and they become the next command's wait list.

OpenCL's own waits have no time limit, so ours poll. pyopencl waits when a copy's event is destroyed, and some
drivers do when a queue is, so a command holds both until it is seen to be done.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fuseline.backends.opencl.driver import Guard, cl, status_name
from fuseline.config import OpenCLConfig
from fuseline.errors import DeviceError, DeviceTimeoutError

STATUS = cl.event_info.COMMAND_EXECUTION_STATUS  # 0 when complete, and negative after a failure
_PROPERTIES, _PRIORITY, _HIGH = 0x1093, 0x1096, 1  # the last two of cl_khr_priority_hints
_SPIN, _LONGEST_SLEEP = 1e-3, 2e-3  # seconds

# It lets other threads have the interpreter. On Linux even sleep(0) takes a timer's slack, some 50 microseconds.
_give_way: Callable[[], object] = ctypes.CDLL(None).sched_yield if os.name == "posix" else lambda: time.sleep(0)


@dataclass(eq=False, slots=True)
class Command:
    stream: Stream
    number: int  # later commands have larger numbers
    name: str
    queue: Any
    event: Any  # None once it is done


Event: TypeAlias = tuple[Command, ...]
Enqueue: TypeAlias = Callable[[Any, list[Any]], Any]
"""Takes a queue and a wait list, and returns the driver's event."""


class TimingEvent(tuple[Command, ...]):
    """An event with a command of its own, which tells the time."""

    marker: Any


class Stream:
    def __init__(self) -> None:
        self.queue: Any = None
        self.flushed = True
        self.in_flight: deque[Command] = deque()
        self.after: dict[Stream, Command] = {}  # the last of each stream that its next command must follow


def queue_properties(settings: OpenCLConfig) -> int | list[int]:
    """Plain flags where they suffice, since a list takes OpenCL 2."""
    known = cl.command_queue_properties
    flags: int = known.OUT_OF_ORDER_EXEC_MODE_ENABLE * settings.out_of_order
    flags |= known.PROFILING_ENABLE * bool(settings.profiling)
    return [_PROPERTIES, flags, _PRIORITY, _HIGH] if settings.queue_priority == "high" else flags


def _pool_shape(settings: OpenCLConfig) -> object:
    return queue_properties(settings), settings.min_queues, settings.max_queues


class Queues:
    """Any thread may call it. None waits while it holds the lock."""

    def __init__(self, context: Any, guard: Guard, settings: OpenCLConfig) -> None:
        self._context, self._guard, self.settings = context, guard, settings
        self._lock = threading.Lock()
        self._streams: list[Stream] = []
        self._submitted = 0
        self._free = self._create(settings, settings.min_queues)
        atexit.register(self._leave)

    @property
    def size(self) -> int:
        return len(self._free) + sum(stream.queue is not None for stream in self._streams)

    @property
    def in_flight(self) -> int:
        return sum([len(stream.in_flight) for stream in self._streams])

    def _create(self, settings: OpenCLConfig, count: int) -> list[Any]:
        with self._guard.doing("create a queue"):
            return [cl.CommandQueue(self._context, None, queue_properties(settings)) for _ in range(count)]

    def configure(self, settings: OpenCLConfig) -> None:
        """Work in flight stays on its old queues, and what follows it waits for its events."""
        with self._lock:
            if _pool_shape(settings) != _pool_shape(self.settings):
                self._retire_all()
                self._free = self._create(settings, settings.min_queues)
                for stream in self._streams:
                    stream.queue = None
            self.settings = settings

    def stream(self) -> Stream:
        with self._lock:
            self._streams.append(stream := Stream())
        return stream

    def release(self, streams: Sequence[Stream]) -> None:
        """Forget streams that have finished, and start the pool afresh."""
        with self._lock:
            self._retire_all()
            self._free = self._create(self.settings, self.settings.min_queues)
            for stream in self._streams:
                stream.queue = None
            self._streams = [stream for stream in self._streams if stream not in streams]

    def _flush(self, stream: Stream) -> None:
        if not stream.flushed:
            try:
                stream.queue.flush()
            except cl.Error as error:
                raise self._guard.failure(error, "start its work") from None
            stream.flushed = True

    def _retire(self, stream: Stream) -> None:
        self._guard.check()
        try:
            while stream.in_flight:
                command = stream.in_flight[0]
                if (event := command.event) is not None:
                    if (status := event.get_info(STATUS)) > 0:
                        return
                    if status < 0:
                        raise self._guard.lose(f"{command.name!r} failed with {status_name(status)}")
                    command.event = command.queue = None
                stream.in_flight.popleft()
        except cl.Error as error:
            raise self._guard.lose(f"it cannot tell how its work ended ({error})") from None

    def _retire_all(self) -> None:
        for stream in self._streams:
            self._flush(stream)
            self._retire(stream)

    def _has_room(self) -> bool:
        if self.in_flight < self.settings.max_pending_events:
            return True
        self._retire_all()
        return self.in_flight < self.settings.max_pending_events

    def _lease(self, stream: Stream) -> bool:
        if stream.queue is None and not self._free:
            self._retire_all()
            if idle := next((s for s in self._streams if s.queue is not None and not s.in_flight), None):
                idle.queue, stream.queue = None, idle.queue
            elif self.size < self.settings.max_queues:
                self._free = self._create(self.settings, 1)
        if stream.queue is None and self._free:
            stream.queue = self._free.pop()
        return stream.queue is not None

    def wait_until(self, ready: Callable[[], bool], what: str, setting: str = "operation_timeout") -> None:
        start, limit = time.monotonic(), getattr(self.settings, setting)
        while not ready():
            if (waited := time.monotonic() - start) > limit:
                raise DeviceTimeoutError(
                    f"{self._guard.device} waited {limit:g} s for {what}. The work may still finish; "
                    f"if it is only slow, raise the OpenCL setting {setting}"
                )
            if waited < _SPIN:
                _give_way()
            else:
                time.sleep(min(waited / 32, _LONGEST_SLEEP))

    def _locked(self, test: Callable[..., bool], *args: Any) -> bool:
        with self._lock:
            return test(*args)

    def submit(self, stream: Stream, name: str, enqueue: Enqueue) -> None:
        self._guard.check()
        while True:
            with self._lock:
                if (room := self._has_room()) and self._lease(stream):
                    return self._enqueue(stream, name, enqueue)
            if room:
                what = f"a queue, with all busy and max_queues at {self.settings.max_queues}"
                self.wait_until(lambda: self._locked(self._lease, stream), what, "queue_timeout")
            else:
                what = f"a command to finish, with max_pending_events ({self.settings.max_pending_events}) in flight"
                self.wait_until(lambda: self._locked(self._has_room), what)

    def _enqueue(self, stream: Stream, name: str, enqueue: Enqueue) -> None:
        queue, unordered = stream.queue, self.settings.out_of_order
        after = [c.event for c in stream.after.values() if c.event is not None and (unordered or c.queue is not queue)]
        try:
            self._append(stream, name, enqueue(queue, after))
        except cl.Error as error:
            self._retire_all()  # An earlier command's failure is the better explanation.
            raise self._guard.failure(error, f"start {name!r}") from None
        except KeyboardInterrupt:  # The command may be in the queue without a record, and a marker follows all there.
            with contextlib.suppress(cl.Error):
                self._append(stream, name, cl.enqueue_marker(queue))
                self._append(stream, name, cl.enqueue_marker(queue, [*after, stream.in_flight[-1].event]))
            raise

    def _append(self, stream: Stream, name: str, event: Any) -> None:
        self._submitted += 1
        stream.flushed = False
        stream.in_flight.append(command := Command(stream, self._submitted, name, stream.queue, event))
        stream.after = {stream: command}

    def record(self, stream: Stream) -> Event:
        self._guard.check()
        with self._lock:
            self._flush(stream)
            return tuple(stream.after.values())

    def record_timed(self, stream: Stream) -> Event:
        if not self.settings.profiling:
            return self.record(stream)
        markers: list[Any] = []

        def enqueue(queue: Any, after: list[Any]) -> Any:
            markers.append(cl.enqueue_marker(queue, after))
            return markers[0]

        self.submit(stream, "an event", enqueue)
        event = TimingEvent(self.record(stream))
        (event.marker,) = markers
        return event

    def wait(self, stream: Stream, event: Event) -> None:
        with self._lock:
            for command in event:
                if command.number >= stream.after.get(command.stream, command).number:
                    stream.after[command.stream] = command

    def done(self, event: Event) -> bool:
        with self._lock:
            for command in event:
                if command.event is not None:
                    self._retire(command.stream)
                    if command.event is not None:
                        return False
        return True

    def finish(self, event: Event) -> None:
        if not self.done(event):
            names = dict.fromkeys(repr(command.name) for command in event if command.event is not None)
            self.wait_until(lambda: self.done(event), f"{' and '.join(names)} to finish")

    def drain(self, stream: Stream) -> None:
        self.finish(self.record(stream))

    def _leave(self) -> None:
        """A driver may crash if it is unloaded while it works. What does not finish must never be destroyed."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        with contextlib.suppress(DeviceError):
            self.finish(tuple(command for stream in self._streams for command in self.record(stream)))
