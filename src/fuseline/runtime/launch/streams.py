"""Order work across streams. Each block of memory records the last work that used it, and later work waits for that.

A plan forks from the main stream and joins it again. Between plans, waiting for the main stream therefore waits for its
whole stream set.
"""

import itertools
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass

from fuseline.backends.protocol import Backend, Event, Memory, Stream
from fuseline.config import Config
from fuseline.profiling.clock import Clock


@dataclass(eq=False, slots=True)
class Fence:
    stream: Stream
    event: Event
    number: int  # later fences have larger numbers


class StreamSet:
    """Compute streams that one of the program's streams has to itself. When it is dropped, they go to the next."""

    def __init__(self, order: "StreamOrder", urgent: bool) -> None:
        self.order, self.urgent = order, urgent
        spares = order.spare_stream_sets[urgent]
        if not spares:
            order.stream_sets += 1
        self.number = spares.pop() if spares else order.stream_sets

    def __del__(self) -> None:
        self.order.spare_stream_sets[self.urgent].append(self.number)


chosen_stream_set: ContextVar[StreamSet | None] = ContextVar("fuseline.stream_set", default=None)


class StreamOrder:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._numbers, self._turns = itertools.count(), itertools.count()
        self._streams: dict[tuple[object, int], Stream] = {}
        self.stream_sets, self.spare_stream_sets = 0, (list[int](), list[int]())  # by urgency
        self.stream_set: StreamSet | None = None
        self.usually_urgent = False
        self.clock = Clock(backend, lambda: self._stream("clock", 0), self._track_of)
        self._reached = 0  # Fences with smaller numbers are known to be done.
        self.latest: dict[int, Fence] = {}  # by the id of each stream that may have work left
        self._published: list[Stream] = []
        with backend.active():
            self.main = self.compute(0)

    def _stream(self, purpose: object, number: int, urgent: bool = False) -> Stream:
        if (purpose, number) not in self._streams:
            self._streams[purpose, number] = self.backend.urgent_stream() if urgent else self.backend.stream()
        return self._streams[purpose, number]

    def _track_of(self, stream: Stream) -> str:
        """A name for people."""
        purpose, number = next(key for key, own in list(self._streams.items()) if own is stream)
        if not isinstance(purpose, tuple):
            return f"{purpose} {number}"
        return f"{f'stream {purpose[0]}, ' * bool(purpose[0])}compute {number}"

    def of_stream_set(self, stream_set: StreamSet | None, number: int = 0) -> Stream:
        """Work with no stream set, or with another device's, gets the default set."""
        purpose = (
            (stream_set.number, stream_set.urgent)
            if stream_set and stream_set.order is self
            else (0, self.usually_urgent)
        )
        return self._stream(purpose, number, urgent=purpose[1])

    def compute(self, number: int) -> Stream:
        return self.of_stream_set(self.stream_set, number)

    def switch(self, stream_set: StreamSet | None) -> None:
        self.main, self.stream_set = self.of_stream_set(stream_set), stream_set

    def for_download(self, config: Config) -> Stream:
        return self._stream("transfer", 0) if config.overlap_transfers else self.main

    def for_upload(self, config: Config) -> Stream:
        if config.transfer_streams == 1 or not config.overlap_transfers:
            return self.for_download(config)
        return self._stream("transfer", 1 + next(self._turns) % (config.transfer_streams - 1))

    def before(self, stream: Stream, blocks: Iterable[Memory]) -> None:
        """Make the stream wait for the last work on these blocks."""
        awaited = []
        for block in blocks:
            fence = block.fence
            if fence is not None and fence.stream is not stream and fence not in awaited:
                awaited.append(fence)
                self.backend.wait(stream, fence.event)

    def after(self, stream: Stream, blocks: Iterable[Memory]) -> Fence:
        """What the stream has been given so far is the last work on these blocks."""
        self.latest[id(stream)] = fence = Fence(stream, self.backend.record(stream), next(self._numbers))
        for block in blocks:
            block.fence = fence
        return fence

    def idle(self, block: Memory) -> bool:
        return block.fence is None or self.backend.done(block.fence.event)

    def finish(self, block: Memory) -> None:
        if block.fence is not None:
            self.clock.wait((block.fence.event,))

    def ends(self) -> list[Event]:
        """Events that together follow all work so far."""
        return [self.backend.record(stream) for stream in list(self._streams.values())]

    def drain(self) -> None:
        ticket = self.ticket()
        self.clock.wait(self.ends())
        self.passed(ticket)

    def catch_up(self) -> None:
        """`drain`, for the runtime's own work alone. It asks the device for no new event."""
        ticket = next(self._numbers)
        for key, fence in self.latest.copy().items():
            self.clock.wait((fence.event,)) if self.clock.on else self.backend.finish(fence.event)
            if self.latest.get(key) is fence:
                del self.latest[key]
        if ticket > self._reached:
            self._reached = ticket

    def ticket(self) -> int:
        """Take it before `ends`, and give it to `passed` once those are done."""
        return next(self._numbers)

    def passed(self, ticket: int) -> None:
        self._reached = max(self._reached, ticket)

    def known_idle(self, block: Memory) -> bool:
        """It does not ask the device."""
        return (fence := block.fence) is None or fence.number < self._reached

    def publish(self) -> Stream:
        """The main stream, for another library to remember. It is never destroyed."""
        self._published += [self.main] * all(stream is not self.main for stream in self._published)
        return self.main

    def release(self) -> int:
        """Destroy the streams, and tell how many. Stream sets get new ones as they need them."""
        self.drain()
        self.latest.clear()
        self.clock.read_all()
        self.clock.forget_timing_events()
        old, published = self._streams, set(map(id, self._published))
        self._streams = {key: stream for key, stream in old.items() if id(stream) in published}
        gone = [stream for key, stream in old.items() if key not in self._streams and stream is not None]
        self.switch(self.stream_set)
        self.backend.release_streams(gone)
        return len(gone)
