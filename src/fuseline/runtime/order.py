"""Order between streams. Each block of memory knows the last work on it, and the next waits for that.

A plan forks from the main stream and joins it again, so between plans that one stream stands for all compute.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from fuseline.backends.protocol import Backend, Event, Memory, Stream
from fuseline.config import Config


class Fence(NamedTuple):
    stream: Stream
    event: Event
    number: int  # later fences have larger numbers


class Order:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._numbers, self._turns = itertools.count(), itertools.count()
        self._streams: dict[tuple[str, int], Stream] = {}
        with backend.active():
            self.main = self.compute(0)

    def _stream(self, purpose: str, number: int) -> Stream:
        if (purpose, number) not in self._streams:
            self._streams[purpose, number] = self.backend.stream()
        return self._streams[purpose, number]

    def compute(self, number: int) -> Stream:
        return self._stream("compute", number)

    def for_download(self, config: Config) -> Stream:
        return self._stream("transfer", 0) if config.overlap_transfers else self.main

    def for_upload(self, config: Config) -> Stream:
        if config.transfer_streams == 1 or not config.overlap_transfers:
            return self.for_download(config)
        return self._stream("transfer", 1 + next(self._turns) % (config.transfer_streams - 1))

    def before(self, stream: Stream, blocks: Iterable[Memory]) -> None:
        """Make the stream wait for the last work on these blocks."""
        for block in blocks:
            fence = block.fence
            if fence is not None and fence.stream is not stream:
                self.backend.wait(stream, fence.event)

    def after(self, stream: Stream, blocks: Iterable[Memory]) -> Fence:
        """What the stream has been given so far is the last work on these blocks."""
        fence = Fence(stream, self.backend.record(stream), next(self._numbers))
        for block in blocks:
            block.fence = fence
        return fence

    def idle(self, block: Memory) -> bool:
        return block.fence is None or self.backend.done(block.fence.event)

    def finish(self, block: Memory) -> None:
        if block.fence is not None:
            self.backend.finish(block.fence.event)

    def drain(self) -> None:
        for stream in list(self._streams.values()):
            self.backend.finish(self.backend.record(stream))
