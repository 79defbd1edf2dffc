"""Compute a profile's figures from its records.

A snapshot must cover thousands of launches in a millisecond, so the kernels' figures are computed on whole columns.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.profiling import figures
from fuseline.profiling.figures import KernelStats, Layer, LayerCost, Line, LineCost, TransferStats
from fuseline.profiling.history import Command, Kernel, Record, Work

_COSTS = (*figures.ON_DEVICE, figures.FALLBACK)
_NANOSECOND_BITS = 42  # over an hour
_QUANTILES = np.array([[0], [0.5], [0.95], [0.99], [1]])
_TREND_FROM, _TREND = 8, 1.1  # launches of a kernel, and the ratio that counts as a change


def _joined(parts: Iterable[Any], dtype: type) -> NDArray[Any]:
    return np.frombuffer(b"".join(parts), dtype)


class Launches:
    """The kernels among some records."""

    def __init__(self, records: Sequence[Record]) -> None:
        own = [record for record in records if record.work.kind == figures.KERNEL]
        self.kernels: dict[int, Kernel] = {}
        for work in {record.work: None for record in own}:
            self.kernels |= work.columns[2]
        failed = [r.work.commands[r.failed].kernel for r in own if r.failed is not None and r.failed >= 0]
        self._failures = Counter(kernel.number for kernel in failed if kernel)
        ran = [record for record in own if record.failed is None]
        timed = [record for record in ran if record.seconds is not None]
        self._numbers = np.array(sorted(self.kernels), np.int64)
        self._all = self._places(ran)
        self._timed = self._all if len(timed) == len(ran) else self._places(timed)
        self._nbytes = _joined([record.work.columns[1] for record in ran], np.int64)
        self.seconds = _joined([record.seconds for record in timed], np.float64)
        self._starts = _joined([record.offsets for record in timed], np.float64)
        self._starts = self._starts + np.repeat([r.start for r in timed], np.array([r.work.size for r in timed], int))
        self.untimed = len(self._all) - len(self._timed)

    def _places(self, records: Sequence[Record]) -> NDArray[Any]:
        return np.searchsorted(self._numbers, _joined([record.work.columns[0] for record in records], np.int64))

    def _each(self, places: NDArray[Any], weights: NDArray[Any] | None = None) -> NDArray[Any]:
        return np.bincount(places, weights, len(self._numbers))

    @cached_property
    def names(self) -> dict[int, str]:
        names, seen = {}, Counter[str]()
        for number in sorted(self.kernels):
            seen[name := self.kernels[number].name] += 1
            names[number] = name if seen[name] == 1 else f"{name} #{seen[name]}"
        return names

    def stats(self) -> list[KernelStats]:
        counts, timed, totals = self._each(self._all), self._each(self._timed), self._each(self._timed, self.seconds)
        nbytes = self._each(self._all, self._nbytes) // np.maximum(counts, 1)
        # One sort of integers orders each kernel's times. A quantile is the nearest rank, so it was measured.
        mask = (1 << _NANOSECOND_BITS) - 1
        keys = np.sort(self._timed << _NANOSECOND_BITS | np.rint(self.seconds * 1e9).astype(np.int64).clip(0, mask))
        ranks = np.cumsum(timed) - timed + np.maximum(np.ceil(_QUANTILES * timed).astype(int) - 1, 0)
        quantiles = (np.append(keys, 0)[ranks] & mask) / 1e9
        found = []
        columns = (each.tolist() for each in (self._numbers, counts, timed, totals, nbytes, quantiles.T))
        for number, count, measured, total, size, (least, median, p95, p99, most) in zip(*columns, strict=True):
            kernel, failures = self.kernels[number], self._failures[number]
            times: tuple[Any, ...] = (None,) * 8
            if measured:
                mean = total / measured
                times = total, mean, least, most, median, p95, p99, size / mean if mean > 0 else None
            if count or failures:
                facts = self.names[number], kernel.device, kernel.lines, count, failures, int(size)
                found.append(KernelStats(*facts, *times, kernel.code))  # type: ignore[call-arg]
        return sorted(found, key=lambda kernel: (-(kernel.seconds or 0), -kernel.count))

    def busy(self, device: str) -> float | None:
        """Seconds in which at least one ran on the device. None unless all of its launches were timed."""
        here = np.array([self.kernels[number].device == device for number in self._numbers.tolist()], bool)
        own = here[self._timed]
        if not own.any() or np.count_nonzero(own) < np.count_nonzero(here[self._all]):
            return None
        starts = self._starts[own]
        starts, stops = np.sort(starts), np.sort(starts + self.seconds[own])
        return float(stops[-1] - starts[0] - np.maximum(starts[1:] - stops[:-1], 0).sum())

    def trend(self) -> str | None:
        """Only a kernel that ran often in both halves, and on as many bytes, says anything."""
        half = len(self._timed) // 2
        halves = [(self._timed[part], self.seconds[part]) for part in (slice(half), slice(half, None))]
        (early, before), (late, after) = ((self._each(at), self._each(at, seconds)) for at, seconds in halves)
        often = np.minimum(early, late) >= _TREND_FROM
        if not self.untimed:
            first, second = (self._each(self._all[p], self._nbytes[p]) for p in (slice(half), slice(half, None)))
            often &= abs(first * late - second * early) <= (_TREND - 1) / 2 * first * late
        expected = (before[often] / early[often] * late[often]).sum()
        if not expected > 0:
            return None
        ratio = after[often].sum() / expected
        return "slowing" if ratio > _TREND else "quickening" if ratio * _TREND < 1 else "steady"


def transfer_stats(records: Iterable[Record]) -> dict[str, TransferStats]:
    by_kind: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.work.kind in figures.COPIES:
            by_kind[record.work.kind].append(record)
    found = {}
    for kind, own in by_kind.items():
        timed = [(record.seconds[0], record.nbytes) for record in own if record.seconds is not None]
        seconds, moved = map(sum, zip(*timed, strict=True)) if timed else (None, 0)
        found[kind] = TransferStats(len(own), sum(r.nbytes for r in own), seconds, moved / seconds if seconds else None)
    return found


def _timed(records: Iterable[Record]) -> Iterator[tuple[Command, int, float]]:
    """Each command that was timed, with how often, and its seconds in all."""
    by_work: dict[Work, list[Sequence[float]]] = defaultdict(list)
    for record in records:
        if record.seconds is not None:
            by_work[record.work].append(record.seconds)
    for work, runs in by_work.items():
        totals = np.fromiter(chain(*runs), float).reshape(len(runs), -1).sum(0).tolist()
        yield from ((command, len(runs), total) for command, total in zip(work.commands, totals, strict=True))


def line_costs(records: Iterable[Record], earlier: Sequence[LineCost] = ()) -> list[LineCost]:
    """Of the records that were timed, added to some earlier ones."""
    backward = defaultdict(float, {cost.line: cost.backward for cost in earlier})
    seconds: dict[Line, dict[str, float]] = defaultdict(dict, {cost.line: dict(cost.by_kind) for cost in earlier})
    counts: dict[Line, Counter[str]] = defaultdict(Counter, {cost.line: Counter(cost.counts) for cost in earlier})
    shared = {cost.line for cost in earlier if cost.shared}
    for command, runs, total in _timed(records):
        for line, share in command.shares:
            seconds[line][command.kind] = seconds[line].get(command.kind, 0) + total * share
            counts[line][command.kind] += runs
            shared.update([line] * (share < 1 and command.kind in _COSTS))
        for line, origin, share in command.parts:
            backward[line] += total * share * origin.backward
    costs = [
        LineCost(
            line, sum(own.get(kind, 0.0) for kind in _COSTS), own, dict(counts[line]), line in shared, backward[line]
        )
        for line, own in seconds.items()
    ]
    return sorted(costs, key=lambda cost: (-cost.seconds, -sum(cost.by_kind.values())))


def layer_costs(records: Iterable[Record], earlier: Sequence[LayerCost] = ()) -> list[LayerCost]:
    """The same, by layer."""
    seconds: dict[Layer, float] = defaultdict(float, {cost.layer: cost.seconds for cost in earlier})
    backward = defaultdict(float, {cost.layer: cost.backward for cost in earlier})
    shared = {cost.layer for cost in earlier if cost.shared}
    for command, _, total in _timed(records):
        is_shared = len({origin.layer for _, origin, _ in command.parts}) > 1
        for _, (layer, is_backward), share in command.parts:
            if layer is not None:
                seconds[layer] += total * share
                backward[layer] += total * share * is_backward
                shared.update([layer] * is_shared)
    costs = [LayerCost(layer, own, backward[layer], layer in shared) for layer, own in seconds.items()]
    return sorted(costs, key=lambda cost: -cost.seconds)
