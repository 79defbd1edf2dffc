"""Lay a profile's spans out in lanes, within which none overlap.

Perfetto drops a span that straddles the end of another on its thread, and a timeline would draw one over the other.
Times are whole nanoseconds from here on, so that rounding cannot bring an overlap back.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from fuseline.profiling.figures import Figures, Span

HOST = "host"
Placed = tuple[int, int, Span]  # its start and its length


class Lane(NamedTuple):
    device: str
    track: str
    depth: int  # 0 for a track's first lane
    spans: list[Placed]


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _packed(spans: Iterable[Span]) -> list[list[Placed]]:
    """Each span goes in the first lane that is free when it starts."""
    packed: list[list[Placed]] = []
    free: list[int] = []
    busy: list[tuple[int, int]] = []
    for span in spans:
        start, end = nanoseconds(span.start), nanoseconds(span.start + span.seconds)
        while busy and busy[0][0] <= start:
            heapq.heappush(free, heapq.heappop(busy)[1])
        depth = heapq.heappop(free) if free else len(packed)
        if depth == len(packed):
            packed.append([])
        packed[depth].append((start, end - start, span))
        heapq.heappush(busy, (end, depth))
    return packed


def lanes(figures: Figures) -> list[Lane]:
    """By device and then by track, with the host last. "compute 2" comes before "compute 10"."""
    tracks: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
    for span in figures.spans:
        tracks[span.device, span.track].append(span)
    order = sorted(tracks, key=lambda key: (key[0] == HOST, key[0], key[1].rstrip("0123456789"), len(key[1]), key[1]))
    return [Lane(*key, depth, spans) for key in order for depth, spans in enumerate(_packed(tracks[key]))]
