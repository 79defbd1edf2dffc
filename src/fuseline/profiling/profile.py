"""A profile holds records, and computes each figure from them when it is first asked for."""

import os
from collections.abc import Mapping, Sequence
from functools import cached_property

from fuseline.backends.platforms import is_gpu
from fuseline.backends.protocol import DeviceInfo
from fuseline.errors import ArgumentError
from fuseline.profiling import advice, figures, loops
from fuseline.profiling.figures import (
    Bottleneck,
    DeviceFigures,
    KernelStats,
    LayerCost,
    LineCost,
    MemorySample,
    Span,
    TransferStats,
)
from fuseline.profiling.history import Record
from fuseline.profiling.lines import Origin
from fuseline.profiling.loops import LoopReport
from fuseline.profiling.statistics import Launches, layer_costs, line_costs, transfer_stats

_KEPT = 200_000  # commands; when there are more, the older half stays only in the totals of lines and layers


class Profile:
    """What `fl.profile` and `Accelerator.profile` give. Times are in seconds, and what was not measured is None."""

    def __init__(self, began: float) -> None:
        self._began, self._ended = began, None
        self._added: list[Record] = []
        self._infos: Sequence[DeviceInfo] = ()
        self._commands = self._dropped = 0
        self._older: Sequence[LineCost] = ()
        self._older_layers: Sequence[LayerCost] = ()
        self._loops_before = loops.copies()
        self.loops: Sequence[LoopReport] = ()

    _ended: float | None

    def _add(self, record: Record) -> None:
        self._added.append(record)
        self._commands += record.work.size
        if self._commands > _KEPT:
            older, self._added = self._added[: (half := len(self._added) // 2)], self._added[half:]
            count, self._older = sum(record.work.size for record in older), line_costs(older, self._older)
            self._older_layers = layer_costs(older, self._older_layers)
            self._commands, self._dropped, self._began = (
                self._commands - count,
                self._dropped + count,
                self._added[0].start,
            )

    def _close(self, ended: float, infos: Sequence[DeviceInfo], records: Sequence[Record] = ()) -> None:
        self._ended, self._infos, self._added = ended, infos, [*self._added, *records]
        self.loops = loops.since(self._loops_before)

    @property
    def _end(self) -> float:
        if self._ended is None:
            raise ArgumentError("a profile has no figures until its `with` block has ended")
        return self._ended

    @property
    def _records(self) -> Sequence[Record]:
        return self._added if self._end else ()

    @cached_property
    def _launches(self) -> Launches:
        return Launches(self._records)

    @cached_property
    def _compilations(self) -> Sequence[tuple[float, float]]:
        own = (record for record in self._records if record.work.kind == figures.COMPILE)
        return sorted((r.start + r.offsets[0], r.seconds[0]) for r in own if r.offsets and r.seconds)

    @property
    def seconds(self) -> float:
        """How long a time it covers."""
        return self._end - self._began

    @cached_property
    def devices(self) -> Sequence[DeviceFigures]:
        used, found = {work.commands[0].device for work in {r.work: None for r in self._records} if work.size}, []
        for info in [info for info in self._infos if str(info) in used or len(self._infos) == 1]:
            busy = self._launches.busy(str(info))
            share = None if busy is None else min(busy / self.seconds, 1)
            found.append(DeviceFigures(str(info), info.name, info.bandwidth, share))
        return found

    @property
    def utilization(self) -> float | None:
        """The share of its time in which a kernel of ours ran on the busiest device."""
        return max((device.utilization for device in self.devices if device.utilization is not None), default=None)

    @cached_property
    def lines(self) -> Sequence[LineCost]:
        """The costliest first."""
        return line_costs(self._records, self._older)

    @cached_property
    def layers(self) -> Sequence[LayerCost]:
        """The costliest first."""
        return layer_costs(self._records, self._older_layers)

    @cached_property
    def kernels(self) -> Sequence[KernelStats]:
        """The costliest first."""
        return self._launches.stats()

    @cached_property
    def transfers(self) -> Mapping[str, TransferStats]:
        """By kind, for those that there were: upload, download, peer copy and spill."""
        return transfer_stats(self._records)

    @property
    def compiles(self) -> int:
        return sum(record.work.kind == figures.COMPILE for record in self._records)

    @cached_property
    def compile_seconds(self) -> float | None:
        """In which at least one kernel was being compiled."""
        if self.compiles and not self._compilations:
            return None
        total, reached = 0.0, float("-inf")
        for start, seconds in self._compilations:
            total, reached = total + max(start + seconds - max(start, reached), 0), max(reached, start + seconds)
        return total

    @cached_property
    def trend(self) -> str | None:
        """steady, slowing or quickening: the same kernels' later times against their earlier ones."""
        return self._launches.trend()

    @cached_property
    def bottlenecks(self) -> Sequence[Bottleneck]:
        return list(advice.bottlenecks(self, self._records, [str(info) for info in self._infos if is_gpu(info)]))

    @cached_property
    def spans(self) -> Sequence[Span]:
        """Each command that was timed, in the order of their starts."""
        found, names = [], self._launches.names
        for record in self._records:
            timed = zip(record.work.commands, record.offsets or (), record.seconds or (), strict=False)
            for (kind, name, device, track, shares, kernel, nbytes, parts, shapes), offset, seconds in timed:
                start, lines = max(record.start + offset - self._began, 0), tuple([line for line, _ in shares])
                name = names[kernel.number] if kernel else name
                moved, origin = nbytes or record.nbytes or None, parts[0][1] if parts else Origin()
                found.append(Span(kind, name, device, track, start, seconds, moved, lines, *origin, shapes))
        return sorted(found, key=lambda span: span.start)

    @cached_property
    def memory(self) -> Sequence[MemorySample]:
        """As each plan was launched."""
        samples = [
            MemorySample(record.work.commands[0].device, max(record.start - self._began, 0), *record.memory)
            for record in self._records
            if record.memory and record.work.size
        ]
        return sorted(samples, key=lambda sample: sample.time)

    @cached_property
    def notes(self) -> Sequence[str]:
        notes = []
        if self._launches.untimed:
            why = "`profiling` was off, or the device has no clock or stopped answering"
            notes.append(f"{self._launches.untimed:,} launches were not timed: {why}.")
        if untimed := self.compiles - len(self._compilations):
            notes.append(f"{untimed:,} compilations were not timed: the driver does them in a kernel's first launch.")
        if self._dropped:
            notes.append(f"The first {self._dropped:,} commands count only in the lines' totals.")
        return notes + [sentence for report in self.loops for sentence in report.sentences()]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a report (.html), a Chrome trace that Perfetto opens (.json) or the table that `print` shows (.txt)."""
        from fuseline.profiling.reports.files import save

        save(self, path)

    def __str__(self) -> str:
        from fuseline.profiling.reports.table import table

        return table(self)

    def _repr_html_(self) -> str:
        from fuseline.profiling.reports.page import embedded

        return embedded(self)
