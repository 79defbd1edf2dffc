"""Streams say where work runs, and events say when it has finished.

Correct values do not depend on either, because the fences on each block of memory order the work that uses it.
"""

from __future__ import annotations

from typing import Self

from fuseline.accelerator import scopes, waits
from fuseline.accelerator.lease import Lease
from fuseline.accelerator.waits import Steps, Wait
from fuseline.config import get_config
from fuseline.errors import ArgumentError, ArgumentTypeError, DeviceError, MixedDevicesError
from fuseline.runtime.launch.streams import StreamSet
from fuseline.runtime.log.flush import flush
from fuseline.runtime.log.records import lock


class Event:
    """The point that a stream had been given work up to."""

    def __init__(self, lease: Lease, stream_set: StreamSet | None) -> None:
        with lock:
            device, self._lease = lease.device(), lease
            flush()
            with device.backend.active():
                device.residency.configure(get_config())
                self._backend = device.backend
                self._timing_event = device.backend.record_timed(device.residency.order.of_stream_set(stream_set))

    def _beside(self, lease: Lease) -> Wait:
        backend = self._lease.device().backend
        if lease.device().backend is not backend:
            raise MixedDevicesError(f"this event is of {self._lease.name}, and {lease.name} cannot use it")
        if backend is not self._backend:
            raise DeviceError(f"this event is from before {lease.name} was lost and opened again; record another")
        return Wait(backend, [self._timing_event])

    def _reached(self) -> Steps[None]:
        yield self._beside(self._lease)

    def query(self) -> bool:
        """Whether the work before it is done. It does not wait."""
        with lock:
            wait = self._beside(self._lease)
        return wait.done()

    def synchronize(self) -> None:
        """Wait for the work before it."""
        waits.run(self._reached())

    async def synchronize_async(self) -> None:
        await waits.run_async(self._reached())

    def _elapsed(self, start: Event) -> Steps[float]:
        yield _event(start)._beside(self._lease)
        yield from self._reached()
        backend = self._lease.device().backend
        with backend.active():
            return backend.elapsed(start._timing_event, self._timing_event)

    def elapsed_since(self, start: Event) -> float:
        """Seconds from that event to this one, by the device's clock. It waits for both."""
        return waits.run(self._elapsed(start))

    async def elapsed_since_async(self, start: Event) -> float:
        return await waits.run_async(self._elapsed(start))


def _event(given: object) -> Event:
    if not isinstance(given, Event):
        raise ArgumentTypeError(f"expected an event from record(), but got {type(given).__name__}")
    return given


class Stream:
    """Work that is recorded inside `with stream:` runs on it, and starts when the block ends."""

    def __init__(self, lease: Lease, priority: str) -> None:
        if priority not in ("normal", "high"):
            raise ArgumentError(f"priority is {priority!r}, but must be 'normal' or 'high'")
        with lock:
            device, self._lease = lease.device(), lease
            self._stream_set = StreamSet(
                device.residency.order, urgent=priority == "high" and device.backend.priorities
            )
            self._usable_stream_set()

    def _usable_stream_set(self) -> StreamSet:
        """It raises if the device is lost, and follows one that has been opened again. The caller holds the lock."""
        device = self._lease.device()
        with device.backend.active():
            if self._stream_set.order is not device.residency.order:
                self._stream_set = StreamSet(device.residency.order, self._stream_set.urgent)
        return self._stream_set

    def __repr__(self) -> str:
        return f"<Stream on {self._lease.name}, {self.priority} priority>"

    @property
    def priority(self) -> str:
        """What it has, which is normal on a platform with no priorities."""
        return "high" if self._stream_set.urgent else "normal"

    def __enter__(self) -> Self:
        with lock:
            scopes.enter(self._lease.device(), self._usable_stream_set())
        return self

    def __exit__(self, kind: object, *rest: object) -> None:
        scopes.leave()
        if kind is None:
            with lock:
                flush()

    def record(self) -> Event:
        """An event after the stream's work so far."""
        with lock:
            return Event(self._lease, self._usable_stream_set())

    def wait(self, event: Event) -> None:
        """Hold the stream's later work back until the event. The host does not wait."""
        with lock:
            backend, (recorded,) = _event(event)._beside(self._lease)
            stream_set = self._usable_stream_set()
            flush()
            with backend.active():
                backend.wait(stream_set.order.of_stream_set(stream_set), recorded)

    def _drained(self) -> Steps[None]:
        self._usable_stream_set()
        yield from waits.started()
        stream_set = self._usable_stream_set()
        with (backend := stream_set.order.backend).active():
            end = backend.record(stream_set.order.of_stream_set(stream_set))
        yield Wait(backend, [end])

    def synchronize(self) -> None:
        """Wait for the stream's work, and for no other."""
        waits.run(self._drained())

    async def synchronize_async(self) -> None:
        await waits.run_async(self._drained())
