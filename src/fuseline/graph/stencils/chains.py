"""Choose the runs of map kernels that become one stencil kernel.

A run qualifies if its kernels read each other's results at small shifts, and the merged kernel would be faster.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.values import Value
from fuseline.graph.ir.view import Shape
from fuseline.graph.passes.fusion import Group
from fuseline.graph.passes.stages import AffineAccess
from fuseline.graph.stencils.fields import Grower, Link, Unfit, as_whole, cost_of, terms_of, width_of
from fuseline.graph.stencils.outline import Outline, widest
from fuseline.graph.stencils.tiles import plain_cycles, ranked_tiles

SMALLEST_GRID = 1 << 12  # elements
_MAX_FIELDS = 32
_MAX_ARGUMENTS = 360  # sizes and scalars; with the buffers, this keeps a kernel's arguments within 4 KiB
_FIRST_SHIFT = 4  # groups, among which one must read another at a shift
_PATIENCE = 4  # phases that are tried past the best chain so far
_HORIZON = 128  # groups
_COMPILING = 0.005  # A phase must gain this share of the time, since it takes time to compile.
_WORTHWHILE = 0.8  # of the time of separate kernels


class _Candidate(NamedTuple):
    """The first links of a run, as a chain."""

    links: int
    outline: Outline
    sources: int
    cycles: float
    apart: float  # the cycles of its links as they are


def _quickest(candidates: Sequence[_Candidate], run: float) -> _Candidate:
    """For a run that takes so many cycles as it is, if it goes on as it began. What is left at its end counts too."""

    def total(candidate: _Candidate) -> float:
        times = int(run / candidate.apart + 1e-6)
        left = max(run - times * candidate.apart, 0)
        return times * candidate.cycles + min([left, *(own.cycles for own in candidates if own.apart >= left * 0.99)])

    return min(candidates, key=total)


class _Chainer:
    def __init__(self, groups: Sequence[Group], kept: Collection[Value], target: Target) -> None:
        self.groups, self.target = groups, target
        self.last_read = {source: place for place, group in enumerate(groups) for source in group.sources}
        self.last_read.update(dict.fromkeys(kept, len(groups)))
        self._links: dict[int, Link | None] = {}
        self._hopeless = 0  # no chain starts before this group
        self._failures = 0  # searches in a row that found none
        self._last: tuple[_Candidate, Shape] | None = None  # with its grid, if it was chosen far from its run's end

    def _link(self, group: Group) -> Link | None:
        stages = [as_whole(member.stage) for member in group.members.values()] if _is_large_map(group) else [None]
        whole = [stage for stage in stages if stage and len(stage.shape) <= 3]
        if len(whole) < len(stages):
            return None
        elements, terms = math.prod(group.shape), [t for m in group.members.values() for t in terms_of(m.stage.terms)]
        moved = {load.value: min(load.value.view.size, elements) for load in group.loads}
        moved |= {value: elements for value in group.members if value in self.last_read}
        nbytes = sum(size * value.view.dtype.itemsize for value, size in moved.items())
        width = max(width_of(value.view.dtype) for value in group.members)
        return Link(group, whole, plain_cycles(elements, sum(map(cost_of, terms)), width, nbytes, self.target))

    def _run(self, start: int) -> Iterator[Link]:
        for place in range(start, min(start + _HORIZON, len(self.groups))):
            if place not in self._links:
                self._links[place] = self._link(self.groups[place])
            if (link := self._links[place]) is None:
                return
            yield link

    def _fits(self, grower: Grower, outline: Outline, stored: Sequence[Value]) -> bool:
        buffers = [value.nbytes for value in (*grower.sources, *stored)]
        return (
            len(grower.fields) <= _MAX_FIELDS
            and grower.arguments + len(stored) * (1 + 3 * len(grower.grid)) <= _MAX_ARGUMENTS
            and all(max(own) <= extent for own, extent in zip(widest(outline.needs), grower.grid, strict=True))
            and len(buffers) <= self.target.max_buffers
            and self.target.takes(buffers)
        )

    def _candidates(self, grower: Grower, start: int, fewest: int = 1) -> Iterator[_Candidate]:
        values, apart, least, best = list[Value](), 0.0, math.inf, 0
        for count, link in enumerate(self._run(start), start=1):
            try:
                grower.extend(link)
            except Unfit:
                return
            values += [stage.value for stage in link.stages]
            apart += link.cycles
            if count < fewest:
                continue
            stored = [value for value in values if self.last_read.get(value, 0) >= start + count]
            outline, made = grower.outline(stored), {grower.numbers[value] for value in values}
            phases = len(outline.phases)
            if not self._fits(grower, outline, stored) or (fewest == 1 and phases > best + _PATIENCE):
                return
            if any(tap.field in made and any(tap.shift) for field in outline.fields for tap in field.taps):
                for cycles, _ in ranked_tiles(outline, tuple(map(int, grower.grid)), self.target)[:1]:
                    own = _Candidate(count, outline, len(grower.sources), cycles * (1 + _COMPILING * phases), apart)
                    if own.cycles < least * apart:
                        least, best = own.cycles / apart, phases
                    yield own

    def best(self, start: int) -> tuple[Group, int]:
        """The chain from this group on, or the group itself. With how many groups that is."""
        last, self._last = self._last, None
        if last and len(run := list(self._run(start))) == _HORIZON:  # A time loop needs only one search.
            again = next(self._candidates(grower := Grower(run[0]), start, last[0].links), None)
            if again and (again, grower.grid) == last:
                self._last = last
                return grower.chain(run[: again.links], again.outline, again.sources), again.links
        hopeful = start >= self._hopeless and _shifts_soon(self.groups[start : start + _FIRST_SHIFT])
        if hopeful and (first := next(self._run(start), None)):
            grower = Grower(first)
            if candidates := [c for c in self._candidates(grower, start) if c.cycles < _WORTHWHILE * c.apart]:
                run, self._failures = list(self._run(start)), 0
                chosen = _quickest(candidates, sum(link.cycles for link in run))
                self._last = (chosen, grower.grid) if len(run) == _HORIZON else None
                return grower.chain(run[: chosen.links], chosen.outline, chosen.sources), chosen.links
            # A long run that gains nothing is looked at ever more rarely.
            self._hopeless, self._failures = start + (grower.links // 2 << self._failures), self._failures + 1
        elif not _is_large_map(self.groups[start]):
            self._hopeless = self._failures = 0
        return self.groups[start], 1


def _is_large_map(group: Group) -> bool:
    is_map = not group.reduced and not group.library_call
    return is_map and all(value.view.size >= SMALLEST_GRID for value in group.members)


def _shifts_soon(groups: Sequence[Group]) -> bool:
    """A write in place touches too little of its array to start a chain."""
    if any(value.kind is Kind.WRITE for value in groups[0].members):
        return False
    made: set[Value] = set()
    for group in itertools.takewhile(_is_large_map, groups):
        if any(load.value in made and load.access != AffineAccess.whole(load.value) for load in group.loads):
            return True
        if any(value.kind is Kind.WRITE and value.old in made for value in group.members):
            return True
        made.update(group.members)
    return False


def chain_stencils(groups: Sequence[Group], kept: Collection[Value], target: Target) -> list[Group]:
    """The groups, in the same order, with chains in place of some runs."""
    chainer, merged, place = _Chainer(groups, kept, target), list[Group](), 0
    while place < len(groups):
        group, count = chainer.best(place)
        merged.append(group)
        place += count
    return merged
