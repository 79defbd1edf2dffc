"""Run several iterations for each read, on a GPU that has no persistent kernels.

A *round* is the launches that native code asks for up to a read. Once the same rounds have come again and again, as in
a loop with a test for convergence, the next ones are launched before they are asked for, and all that they would read
comes back together. They count only if native code then does ask for just those. Otherwise copies of what they wrote
are put back, and the launches that it did ask for run again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.loops.kernels import Kernels
from fuseline.loops.residents import Block, Residents

_LONGEST_PERIOD, _LONGEST_ROUND = 6, 64  # in rounds, and in launches
_FEWEST, _MOST = 4, 48  # rounds ahead
_PROOF = 4  # rounds that have come as foreseen, for each one ahead. So at most a fifth of the work is for nothing.
_MOST_BYTES = 512 << 20  # that the rounds ahead work on. With more, a read costs little beside the kernels.


class Launched(NamedTuple):
    number: int
    groups: int
    words: bytes


class Read(NamedTuple):
    address: int
    nbytes: int

    @property
    def words(self) -> tuple[int, int]:
        """The address and the length of the whole words that hold it."""
        return self.address & ~3, (self.address % 4 + self.nbytes + 3) & ~3


Round = tuple[Launched | Read, ...]


class Requests:
    """Its user has the back end active, and calls `settle` before anything else can see the arrays."""

    def __init__(self, kernels: Kernels, residents: Residents) -> None:
        self._kernels, self._residents = kernels, residents
        self._round: list[Launched] = []
        self._rounds: deque[Round] = deque(maxlen=_LONGEST_PERIOD)  # the last is first
        self._streaks = [0] * _LONGEST_PERIOD  # for each period less one, the rounds in a row that have kept to it
        self._ahead: list[tuple[Launched | Read, Any]] = []  # with the bytes that each read has found
        self._asked = 0  # of those
        self._copies: list[tuple[Block, Block]] = []  # each block that they write to, and its copy

    def forget(self) -> None:
        """Something other than a launch or a read is to come, so a loop that has it cannot run ahead."""
        self.settle()
        self._round, self._streaks = [], [0] * _LONGEST_PERIOD
        self._rounds.clear()

    def settle(self) -> None:
        """Leave the device with only the work that has been asked for. If Ctrl-C stops it, it can start again."""
        if self._copies:
            for block, copy in self._copies:
                self._kernels.copy(self._residents, copy.start, block.start, block.nbytes)
            for request, _ in self._ahead[: self._asked]:
                if isinstance(request, Launched):
                    self._launch(request)
        self._copies, self._ahead, self._asked = [], [], 0

    def launch(self, request: Launched) -> None:
        if not self._has_run(request):
            self._launch(request)
        self._round.append(request)
        if len(self._round) > _LONGEST_ROUND:
            self.forget()

    def read(self, request: Read, host: NDArray[np.uint8]) -> None:
        if self._has_run(request):
            host[:] = self._ahead[self._asked - 1][1]
            if self._asked == len(self._ahead):
                self._copies = []
                self.settle()
        else:
            self._download(request.address, host)
        latest: Round = (*self._round, request)
        self._round = []
        for place, earlier in enumerate(self._rounds):
            self._streaks[place] = self._streaks[place] + 1 if earlier == latest else 0
        self._rounds.appendleft(latest)
        if not self._ahead and (streak := max(self._streaks)) >= _FEWEST * _PROOF:
            period = list(islice(self._rounds, self._streaks.index(streak) + 1))[::-1]
            self._run_ahead(period, min(streak // _PROOF, _MOST))

    def _has_run(self, request: Launched | Read) -> bool:
        if self._ahead and self._ahead[self._asked][0] == request:
            self._asked += 1
            return True
        self.settle()
        return False

    def _values(self, request: Launched) -> tuple[int, ...]:
        return self._kernels.loaded[request.number].words.unpack(request.words)

    def _launch(self, request: Launched) -> None:
        self._kernels.loaded[request.number].launch(self._residents, request.groups, self._values(request))

    def _download(self, address: int, host: NDArray[np.uint8]) -> None:
        backend, stream = self._kernels.backend, self._residents.stream
        backend.download(backend.part(*self._residents.locate(address), host.nbytes), host, stream)
        backend.finish(backend.record(stream))

    def _blocks(self, period: Sequence[Round]) -> dict[Block, bool] | None:
        """Whether each is written to. None if the rounds might fault: an index is unchecked, or an array has gone."""
        found: dict[Block, bool] = {}
        for request in (request for each in period for request in each):
            addresses, written = [request[0]], set[int]()
            if isinstance(request, Launched):
                if (kernel := self._kernels.loaded[request.number]).written is None:
                    return None
                addresses, written = list(self._values(request)[: len(kernel.offsets)]), kernel.written
            for number, address in enumerate(addresses):
                if (block := self._residents.block_at(address)) is None:
                    return None
                found[block] = found.get(block, False) or number in written
        return found

    def _run_ahead(self, period: Sequence[Round], rounds: int) -> None:
        residents, blocks = self._residents, self._blocks(period)
        rounds = min(rounds, _MOST_BYTES // sum(block.nbytes for block in blocks)) if blocks else 0
        if blocks is None or rounds < _FEWEST:
            return self.forget()
        requests = [request for each in islice(cycle(period), rounds) for request in each]
        host = np.empty(sum(each.words[1] for each in requests if isinstance(each, Read)), np.uint8)
        try:
            results = residents.new_block(host.nbytes)
            copies = [(block, residents.new_block(block.nbytes)) for block, is_written in blocks.items() if is_written]
        except MemoryError:
            return self.forget()
        for block, copy in copies:
            self._kernels.copy(residents, block.start, copy.start, block.nbytes)
        self._copies, ahead, end = copies, list[tuple[Launched | Read, Any]](), 0
        for request in requests:
            if isinstance(request, Launched):
                self._launch(request)
                ahead.append((request, blocks))  # It keeps them alive, in case the launch has to run again.
            else:
                self._kernels.copy(residents, request.words[0], results.start + end, request.words[1])
                ahead.append((request, host[end + request.address % 4 :][: request.nbytes]))
                end += request.words[1]
        self._download(results.start, host)
        self._ahead = ahead
