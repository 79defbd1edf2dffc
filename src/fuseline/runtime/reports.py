"""What the runtime has done and would do, for people to read. Nothing here runs a kernel."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fuseline.config import Config
from fuseline.graph.ir.entries import slots_of
from fuseline.graph.plan import Step, make_plan
from fuseline.profiling import loops
from fuseline.profiling.attribution import template_of
from fuseline.profiling.counters import Stats, counters
from fuseline.profiling.loops import LoopReport
from fuseline.profiling.units import readable_size
from fuseline.runtime.device import opened
from fuseline.runtime.launch.kernels import KernelCache
from fuseline.runtime.launch.step_code import StepCode
from fuseline.runtime.log.records import SourceLine, lock, log
from fuseline.runtime.memory.storage import Storage


def stats() -> Stats:
    """A snapshot of the counters."""
    with lock:
        for device in opened.values():
            device.residency.pool.collect()
        return dataclasses.replace(counters)


@dataclass(frozen=True)
class KernelReport:
    template: str  # map, row, column, split, stencil, matmul, or the name of a kernel of the program's
    source: str = field(repr=False)  # the generated code; for a library call, a description
    lines: tuple[SourceLine, ...]  # the program's lines whose work it does
    bytes_read: int  # the sizes of the arrays that it reads from
    bytes_written: int
    stops: tuple[str, ...]  # why earlier kernels were not fused into it


@dataclass(frozen=True, repr=False)
class Explanation:
    kernels: Sequence[KernelReport]
    loops: Sequence[LoopReport] = ()  # the program's hot loops and functions so far

    def __repr__(self) -> str:
        text = [] if self.kernels else ["No kernels: nothing is waiting to be computed."]
        for number, kernel in enumerate(self.kernels, start=1):
            moved = f"reads {readable_size(kernel.bytes_read)}, writes {readable_size(kernel.bytes_written)}"
            text.append(f"kernel {number} ({kernel.template}): {moved}")
            text += [f"    {line}  {line.text}".rstrip() for line in kernel.lines]
            text += [f"    fusion stopped at {stop}" for stop in kernel.stops]
        return "\n".join([*text, *map(str, self.loops)])


def _report(step: Step, kernels: KernelCache, config: Config) -> KernelReport:
    return KernelReport(
        template_of(step),
        StepCode(step, kernels, config).source(),
        lines=tuple(dict.fromkeys(filter(None, map(log.line, step.entries)))),
        bytes_read=sum(read.nbytes for read in step.reads),
        bytes_written=sum(write.nbytes for write in step.writes),
        stops=tuple(dict.fromkeys(f"{log.line(entry)}: {reason}" for entry, reason in step.refusals)),
    )


def explain(storages: Iterable[Storage] | None) -> Explanation:
    """The kernels of the next flush that these storages wait for, or all of them."""
    hot = list(loops.copies().values()) if storages is None else []
    with lock:
        wanted = {storage.slot for storage in storages or () if storage.data is None}
        if log.config is None or log.device is None or (storages is not None and not wanted):
            return Explanation([], hot)
        device, entries = log.device, [record[0] for record in log.records]
        with device.backend.active():
            device.residency.configure(log.config)
        plan = make_plan(entries, log.reachable(), wanted, device.backend.target, device.builder.options(log.config))
        steps = list(plan.steps)
        if storages is not None:
            needed = {entry for entry in range(len(entries)) if wanted.intersection(slots_of(entries, entry))}
            steps = []
            for step in reversed(plan.steps):
                if any(write.entry in needed for write in step.writes):
                    steps.insert(0, step)
                    needed.update(read.entry for read in step.reads)
        return Explanation([_report(step, device.kernels, log.config) for step in steps], hot)
