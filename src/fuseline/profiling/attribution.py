"""Attribute each step of a plan to the program's lines. The plan itself is the same whichever lines recorded it."""

from __future__ import annotations

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.entries import Entry
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.plan import Plan, Product, Step
from fuseline.profiling import figures
from fuseline.profiling.figures import Line, described
from fuseline.profiling.history import HOST, Command, Work, kernel_for
from fuseline.profiling.lines import Origin, Site, line_at, origin_of


def template_of(step: Step) -> str:
    work = step.work
    return "matmul" if isinstance(work, Product) else work.name if isinstance(work, Call) else work.template


def _cost(signature: Signature) -> int:
    """Roughly, its instructions."""
    if signature.kind is Kind.PRODUCT:
        return math.prod(signature.args[0].view.shape) * signature.out.shape[-1]
    size = signature.args[0].view.size if signature.kind is Kind.REDUCE else signature.out.size
    return max(size, 1) * max(signature.op.cost, 1)


def _traffic(step: Step) -> int:
    """A write in place reads no more of its old value than it writes."""
    in_place = {write.block: write.nbytes for write in step.writes if write.nbytes < write.whole.nbytes}
    return sum(in_place.get(each.block, each.nbytes) for each in (*step.reads, *step.writes))


def _by_line(parts: Sequence[tuple[Line, Origin, float]]) -> tuple[tuple[Line, float], ...]:
    sums: dict[Line, float] = defaultdict(float)
    for line, _, share in parts:
        sums[line] += share
    total = sum(sums.values())  # so that a line which has it all has exactly 1
    return tuple((line, sums[line] / total) for line in sorted(sums, key=lambda line: -sums[line]))


class PlanWork(Work):
    """Some steps of a plan, as recorded at these sites, each on its stream."""

    kind = figures.KERNEL

    def __init__(
        self,
        plan: Plan,
        entries: Sequence[Entry],
        sites: Sequence[Site | None],
        tracks: Mapping[int, str],
        device: str,
        code_of: Callable[[Step], figures.Code],
    ) -> None:
        """`tracks` is by step."""
        self.plan, self.sites, self.tracks, self.size = plan, sites, tracks, len(tracks)
        self._entries, self._device, self._code_of = entries, device, code_of
        self._alone: dict[int, PlanWork] = {}

    def like(self, sites: Sequence[Site | None], tracks: Mapping[int, str]) -> PlanWork:
        return PlanWork(self.plan, self._entries, sites, tracks, self._device, self._code_of)

    def part(self, step: int) -> PlanWork:
        if step not in self._alone:
            self._alone[step] = self.like(self.sites, {step: self.tracks[step]})
        return self._alone[step]

    @cached_property
    def main_site(self) -> Site | None:
        """Of the step that makes the most."""
        sizes = [sum(write.nbytes for write in step.writes) for step in self.plan.steps]
        return self.site_of(sizes.index(max(sizes))) if sizes else None

    def _parts(self, step: Step) -> tuple[tuple[Line, Origin, float], ...]:
        weights = Counter[tuple[Line, Origin]]()
        for entry in step.entries:
            if (site := self.sites[entry]) is not None:
                weights[line_at(site), origin_of(site)] += _cost(self._entries[entry][0])
        return tuple((line, origin, weight / weights.total()) for (line, origin), weight in weights.most_common())

    def _costliest(self, step: Step) -> int | None:
        entries = (entry for entry in step.entries if self.sites[entry])
        return max(entries, key=lambda entry: _cost(self._entries[entry][0]), default=None)

    def _shapes(self, step: Step) -> tuple[str, ...]:
        args = () if (entry := self._costliest(step)) is None else self._entries[entry][0].args
        return tuple(described(view.dtype, view.shape) for source, view in args if source is Kind.INPUT)

    @cached_property
    def label(self) -> str:
        return "plan" if self.main_site is None else f"plan at {line_at(self.main_site)}"

    def site_of(self, step: int) -> Site | None:
        return None if (entry := self._costliest(self.plan.steps[step])) is None else self.sites[entry]

    def site_that_reads(self, slot: int) -> Site | None:
        return next((site for entry, site in zip(self._entries, self.sites, strict=True) if slot in entry[1:]), None)

    def command_of(self, entry: int | None) -> int:
        steps = self.plan.steps
        return next((place for place, step in enumerate(self.tracks) if entry in steps[step].entries), -1)

    @cached_property
    def commands(self) -> Sequence[Command]:
        found, device = [], self._device
        for number, track in self.tracks.items():
            parts = self._parts(step := self.plan.steps[number])
            shares = _by_line(parts)
            lines, (layer, backward) = tuple(line for line, _ in shares), parts[0][1] if parts else Origin()
            name = "backward " * backward + template_of(step) + (f" in {layer}" if layer else "")
            name += "".join(f" at {line}" for line in lines[:1])
            identity = None if isinstance(step.work, Call) else step.work
            kernel = kernel_for(identity, name, device, lines, self._code_of(step))
            facts = kernel, _traffic(step), parts, self._shapes(step)
            found.append(Command(figures.KERNEL, name, device, track, shares, *facts))
        return found


class Planning(Work):
    """The making of a plan. It takes about as long for each operation, so all the lines have a share."""

    kind = figures.PLAN

    def __init__(self, made: PlanWork, device: str) -> None:
        self._made, self._thread = made, threading.current_thread().name
        self._name = f"{made.size} step{'s' * (made.size > 1)} on {device}"

    @cached_property
    def commands(self) -> Sequence[Command]:
        entries = {entry for step in self._made.plan.steps for entry in step.entries}
        lines = Counter(line_at(site) for entry, site in enumerate(self._made.sites) if site and entry in entries)
        shares = tuple((line, count / lines.total()) for line, count in lines.most_common())
        return [Command(self.kind, self._name, HOST, self._thread, shares)]
