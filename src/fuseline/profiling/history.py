"""Keep records of finished work: the latest for each device, and all of those made inside a profile's `with` block.

The runtime pays only for adding a record. Names, lines and statistics are worked out when someone asks for them.
"""

from __future__ import annotations

import itertools
import threading
from array import array
from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple
from weakref import WeakValueDictionary

from fuseline.profiling import figures
from fuseline.profiling.figures import Code, Line
from fuseline.profiling.lines import Origin

HOST = "host"
WINDOW = 128  # records that a device keeps


@dataclass(eq=False)
class Kernel:
    """The same code, for the same lines on the same device."""

    name: str
    device: str
    lines: tuple[Line, ...]
    code: Code
    number: int = field(default_factory=itertools.count().__next__)


_kernels: WeakValueDictionary[Hashable, Kernel] = WeakValueDictionary()


def kernel_for(identity: Hashable, name: str, device: str, lines: tuple[Line, ...], code: Code) -> Kernel:
    return _kernels.setdefault((identity, name, device, lines), Kernel(name, device, lines, code))


class Command(NamedTuple):
    kind: str
    name: str
    device: str
    track: str
    shares: tuple[tuple[Line, float], ...]  # the largest first; they add up to 1
    kernel: Kernel | None = None
    nbytes: int = 0  # of a kernel
    parts: tuple[tuple[Line, Origin, float], ...] = ()  # a kernel's shares in more detail, also the largest first
    shapes: tuple[str, ...] = ()


class Work:
    """Commands that go together, and may again: a plan's kernels, or any other one command."""

    size = 1
    kind: str

    @cached_property
    def commands(self) -> Sequence[Command]:
        raise NotImplementedError

    @cached_property
    def columns(self) -> tuple[bytes, bytes, dict[int, Kernel]]:
        """Its kernels' numbers and bytes as int64, to be joined quickly, and each number's kernel."""
        kernels = [command.kernel for command in self.commands if command.kernel]
        numbers, sizes = [kernel.number for kernel in kernels], [command.nbytes for command in self.commands]
        return array("q", numbers).tobytes(), array("q", sizes).tobytes(), dict(zip(numbers, kernels, strict=True))


@lru_cache(maxsize=4096)
def single(kind: str, name: str, device: str, track: str, line: Line | None) -> Work:
    work = Work()
    work.kind, work.commands = kind, [Command(kind, name, device, track, ((line, 1.0),) if line else ())]
    return work


@dataclass(slots=True)
class Record:
    work: Work
    start: float  # by `time.perf_counter`
    offsets: Sequence[float] | None = None  # from that to each command's start; None if they were not timed
    seconds: Sequence[float] | None = None
    nbytes: int = 0  # of a copy
    memory: tuple[int, int] | None = None  # the device's bytes in use and idle
    failed: int | None = None  # With this, it says only that this command of an earlier record failed.


listeners: list[Callable[[Record], None]] = []  # the profiles whose blocks are running
_lock = threading.RLock()


def unlock() -> None:
    """In a forked child."""
    global _lock
    _lock = threading.RLock()


def unsubscribe(listener: Callable[[Record], None]) -> None:
    with _lock:
        listeners.remove(listener)


class History:
    """Of one device. Any thread may add to it."""

    def __init__(self) -> None:
        self.window: deque[Record] = deque(maxlen=WINDOW)
        self._totals: Counter[tuple[str, str]] = Counter()  # by kind and unit
        self.kernels = 0  # Only the holder of the runtime's lock launches any.

    def add(self, record: Record) -> None:
        self.window.append(record)
        work = record.work
        if work.kind == figures.KERNEL and record.failed is None:
            self.kernels += work.size
            if record.seconds is None and not listeners:
                return
        with _lock:
            if record.failed is not None:
                self._totals[work.kind, "failures"] += 1
            elif work.kind != figures.KERNEL:
                self._totals[work.kind, "count"] += 1
            if record.nbytes:
                self._totals[work.kind, "bytes"] += record.nbytes
            if record.seconds is not None:
                self._totals[work.kind, "seconds"] += sum(record.seconds)  # type: ignore[assignment]
            for listener in listeners:
                listener(record)

    def totals(self) -> dict[tuple[str, str], float]:
        with _lock:
            return {(figures.KERNEL, "count"): self.kernels, (figures.KERNEL, "failures"): 0, **self._totals}
