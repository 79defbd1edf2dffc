"""Record which lines of a program sent work to the host, for the report at the end of `fuseline run`."""

from collections import Counter
from typing import NamedTuple

_KEPT = 1000  # pairs of a cause and a line


class Fallback(NamedTuple):
    cause: str
    file: str
    line: int


class Tally:
    """While it is on, it takes the place of the warnings. The runtime adds to it while it holds its lock."""

    def __init__(self) -> None:
        self.on = False
        self.counts: Counter[Fallback] = Counter()
        self.total = 0  # with those for which there was no room

    def clear(self) -> None:
        self.counts, self.total = Counter(), 0

    def add(self, cause: str, file: str, line: int) -> None:
        self.total += 1
        if (fallback := Fallback(cause, file, line)) in self.counts or len(self.counts) < _KEPT:
            self.counts[fallback] += 1


tally = Tally()
