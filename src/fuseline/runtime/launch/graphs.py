"""Run a repeated plan as a device's graph.

A graph holds addresses and scalars, so before each launch it is compared with those of this run. Kernels
are patched where they differ. A library call cannot be, so a few graphs are kept, one for each set of addresses.
"""

import marshal
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress, count
from operator import ne
from typing import Any

from fuseline.backends.protocol import Graph, Memory
from fuseline.profiling.attribution import PlanWork
from fuseline.profiling.clock import TimingEvents
from fuseline.runtime.launch.executable import Executable
from fuseline.runtime.launch.stopwatch import with_timing_events
from fuseline.runtime.launch.streams import StreamOrder

_VARIANTS = 4
_PATCHES = 3  # of each step, which cost about as much as a capture


def exact_bytes(scalars: Any) -> bytes:
    """Equal only for equal bits: 0.0 is not -0.0. A flush has them in a list, and a replay in a tuple."""
    return marshal.dumps(tuple(scalars), 2)


@dataclass(slots=True)
class _Variant:
    graph: Graph
    scalars: Sequence[Any]
    exact: bytes
    timing: TimingEvents


class Graphs:
    """Of one plan."""

    def __init__(self, executable: Executable) -> None:
        self.executable, self.failed = executable, False
        self._variants: dict[tuple[int, ...], _Variant] = {}  # least recently used first
        self._launches = self._captures = self._patched = 0  # the last in steps, since the last capture
        self._seen = deque[int](maxlen=_VARIANTS * _PATCHES)

    def __len__(self) -> int:
        return len(self._variants)

    def _nearest(self, addresses: tuple[int, ...]) -> tuple[tuple[int, ...], Sequence[int]]:
        """The graph that takes the fewest patches, and the blocks that differ. Or the addresses, for a new graph.

        They earn one by coming again and again, or once patches have cost as much as it would.
        """
        self._seen.append(key := hash(addresses))
        regular = self._seen.count(key) >= _PATCHES
        earned = regular or self._patched >= _PATCHES * len(self.executable.calls)
        if earned and len(self._variants) < _VARIANTS:
            return addresses, ()
        gaps = [(known, list(compress(count(), map(ne, known, addresses)))) for known in self._variants]
        usable = [gap for gap in gaps if self.executable.library_blocks.isdisjoint(gap[1])]
        # With no room for another, the stalest becomes theirs. The nearest would be taken back at the next launch.
        return min(usable[:1] if regular else usable, key=lambda gap: len(gap[1]), default=(addresses, ()))

    def launch(
        self, blocks: Sequence[Memory], scalars: Sequence[Any], order: StreamOrder, timed: PlanWork | None = None
    ) -> TimingEvents | None:
        """The graph's timing events, which it has if it is timed. None if the steps must be launched one by one."""
        self._launches += 1
        addresses, calls = tuple([block.handle for block in blocks]), self.executable.calls
        # While it is out of the table, an interrupted update cannot leave a graph that differs from its record.
        variant = self._variants.pop(addresses, None)
        stale: set[int] = set()
        if variant is None:
            old, moved = self._nearest(addresses)
            variant, users = self._variants.pop(old, None), self.executable.users
            stale.update(*[users.get(block, ()) for block in moved])
            self._patched += len(stale)
        if variant is None:
            if self._captures > 2 * _VARIANTS + self._launches // 64:
                return None  # The addresses never repeat.
            self._captures, self._patched = self._captures + 1, 0
            issued, timing = (
                with_timing_events(self.executable, timed, order.backend, True) if timed else (calls, TimingEvents())
            )
            issue = partial(self.executable.issue, blocks, scalars, order, True, issued)
            if (graph := order.backend.capture(order.main, issue)) is None:
                self.failed = True
                return None
            if len(self._variants) >= _VARIANTS:
                del self._variants[next(iter(self._variants))]
            variant = _Variant(graph, scalars, exact_bytes(scalars), timing)
        elif scalars is not (was := variant.scalars):
            if (exact := exact_bytes(scalars)) != variant.exact:
                picks = enumerate(pick for _, _, pick in calls)
                stale.update([n for n, pick in picks if exact_bytes(pick(scalars)) != exact_bytes(pick(was))])
            variant.scalars, variant.exact = scalars, exact
        for step in stale:
            launch, pick_blocks, pick_scalars = calls[step]
            variant.graph.update(launch, pick_blocks(blocks), pick_scalars(scalars))
        self._variants[addresses] = variant
        variant.graph.launch(order.main)
        return variant.timing
