"""Spread a plan's steps over streams. Two steps that touch one block keep their order, unless both only read it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple


class Placement(NamedTuple):
    stream: int
    after: tuple[int, ...]  # steps on other streams that it waits for


def place_steps(accesses: Sequence[tuple[Collection[int], Collection[int]]], streams: int) -> list[Placement]:
    """`accesses` has the blocks that each step reads and those that it writes."""
    if streams == 1:
        return [Placement(0, ())] * len(accesses)
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = {}
    tails, placed = [-1] * streams, list[Placement]()
    # For each stream, and for each step once it is done: the last step of every stream known to be done.
    known, clocks = [[-1] * streams for _ in range(streams)], list[list[int]]()
    for step, (reads, writes) in enumerate(accesses):
        before = {writer[block] for block in (*reads, *writes) if block in writer}
        before.update(reader for block in writes for reader in readers.pop(block, ()))
        continued = [tail for tail in tails if tail in before]
        stream = tails.index(max(continued) if continued else min(tails))
        after = []
        for other in sorted(before, reverse=True):
            if known[stream][placed[other].stream] < other:
                after.append(other)
                known[stream] = list(map(max, known[stream], clocks[other]))
        tails[stream] = known[stream][stream] = step
        placed.append(Placement(stream, tuple(after)))
        clocks.append(list(known[stream]))
        writer.update(dict.fromkeys(writes, step))
        for block in reads:
            readers.setdefault(block, []).append(step)
    return placed
