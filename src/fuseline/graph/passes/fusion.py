"""Merge stages into groups, each of which becomes one kernel.

A stage may join a group when they share a loop and it reads the group's results only at the index where they are made,
so that they pass in registers. Whether a merge is legal and whether it is profitable are decided separately.
"""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.values import Value
from fuseline.graph.ir.view import Shape
from fuseline.graph.passes.inlining import SHORT
from fuseline.graph.passes.stages import NESTED, AffineAccess, Axis, Load, Stage, conflicts

_MAX_WEIGHT = 320
_MAX_LOADS = 48
_MAX_SIZES = 320  # offsets and strides; with the weight, this keeps a kernel's arguments within 4 KiB
_MAX_PASSES = 4  # each pass may compute the earlier ones' elementwise work again
_LONGEST_ROW = 1 << 20  # one group's float32 accumulators would lose digits over more
LARGE_TEMPORARY = 1 << 17  # elements; fusion does not make a larger one live much longer


class Member(NamedTuple):
    stage: Stage
    numbers: Shape  # the group's axis for each of the stage's
    level: int  # how many reductions, one after another, lead to it

    def axis(self, axis: Axis) -> Axis:
        return axis if axis.number >= NESTED else Axis(self.numbers[axis.number], axis.extent)

    def access(self, access: AffineAccess) -> AffineAccess:
        if not self.numbers or self.numbers[-1] == len(self.numbers) - 1:  # They rise, so no axis moves.
            return access
        return AffineAccess(
            access.offset, tuple((self.axis(axis), stride) for axis, stride in access.strides), access.dtype
        )

    def load(self, load: Load) -> Load:
        bounds = load.bounds and tuple((self.axis(axis), start, stop) for axis, start, stop in load.bounds)
        return Load(load.value, self.access(load.access), bounds, load.view)

    @property
    def store(self) -> AffineAccess:
        assert self.stage.store is not None
        return self.access(self.stage.store)


@dataclass(eq=False, repr=False)
class Group:
    number: int
    shape: Shape
    reduced: Shape = ()
    members: dict[Value, Member] = field(default_factory=dict)
    loads: set[Load] = field(default_factory=set)  # from memory
    sources: dict[Value, None] = field(default_factory=dict)  # in the order of first use
    weight: int = 0
    after: set[Group] = field(default_factory=set)
    ancestors: int = 0  # a bit for each group that runs before it
    followed: bool = False
    refusals: list[tuple[Value, str]] = field(default_factory=list)  # sources, and why they were not fused

    @property
    def library_call(self) -> bool:
        return next(iter(self.members)).kind in (Kind.PRODUCT, Kind.CALL)


def template(shape: Shape, reduced: Shape, target: Target) -> str:
    """Only map and row can use a reduction's result for more work along the reduced axes."""
    if not reduced:
        return "map"
    extent = math.prod(shape[axis] for axis in reduced)
    if extent <= SHORT:
        return "row"
    if reduced[-1] != len(shape) - 1:
        return "column"
    many = math.prod(shape) // extent >= target.many_rows
    return "row" if extent <= (_LONGEST_ROW if many else target.long_row) else "split"


def _placed(stage: Stage, group: Group) -> Shape | None:
    if stage.shape == group.shape and (stage.reduced == group.reduced or not stage.reduced or not group.reduced):
        return tuple(range(len(group.shape)))
    kept = tuple(axis for axis in range(len(group.shape)) if axis not in group.reduced)
    return kept if not stage.reduced and stage.shape == tuple(group.shape[axis] for axis in kept) else None


def _membership(stage: Stage, group: Group, target: Target) -> Member | str:
    """The stage as a member of the group, or why it cannot be one."""
    value = stage.value
    if group.library_call or stage.store is None:
        return "a matrix product, or a kernel of the program's, runs alone"
    if value.scatters or any(other.scatters for other in group.members):
        return "a scatter is a kernel of its own"
    numbers = _placed(stage, group)
    if numbers is None:
        return "their loops differ in shape or in the axes reduced"
    member, level = Member(stage, numbers, 0), 0
    loads = dict.fromkeys(map(member.load, stage.loads))
    for load in loads:
        if maker := group.members.get(load.value):
            if load.value.kind is Kind.WRITE:
                return "it is written in place"
            if load.view is None or load.access != maker.store:
                return "it is read at other positions than the one being computed"
            level = max(level, maker.level)
    reduced = group.reduced or stage.reduced
    if level and len(numbers) == len(group.shape):
        if template(group.shape, reduced, target) != "row":
            return "the reduction is spread over many threads and must finish first"
        if level >= _MAX_PASSES:
            return "the kernel would take too many passes"
    if value.region is not None:
        if value.old in group.members:
            return "it is written in place"
        reads = [load for load in group.loads if load.value is value.old]
        if any(conflicts(load, member.store, value.region) for load in reads):
            return "it is written in place while other threads read it"
    buffers = len(group.members) + 1 + len(group.sources.keys() | set(stage.sources) - group.members.keys())
    if target.pieces and template(group.shape, reduced, target) in ("split", "column"):  # Partials take bindings too.
        buffers += 2 * sum(bool(other.reduced) for other in (stage, *(m.stage for m in group.members.values())))
    new_loads = sum(load.value not in group.members and load not in group.loads for load in loads)
    most_loads = min(_MAX_LOADS, _MAX_SIZES // (1 + len(group.shape)))
    too_many = buffers > target.max_buffers or len(group.loads) + new_loads > most_loads
    if too_many or group.weight + stage.weight > _MAX_WEIGHT:
        return "the kernel would be too large"
    return Member(stage, numbers, level + bool(stage.reduced))


class _Fuser:
    def __init__(self, outputs: Collection[Value], target: Target, enabled: bool) -> None:
        self.outputs, self.target, self.enabled = outputs, target, enabled
        self.groups: list[Group] = []
        self.makers: dict[Value, Group] = {}
        self.readers: dict[Value, list[Group]] = defaultdict(list)

    def place(self, stage: Stage) -> None:
        sources = dict.fromkeys(stage.sources)
        after = {self.makers[source] for source in sources if source in self.makers}
        if stage.value.kind is Kind.WRITE:
            after.update(self.readers[stage.value.old])
        for result in stage.value.results:
            after.update(self.readers[result.old])
        siblings = {group for source in sources for group in self.readers[source][-2:]} - after
        reasons = {}
        for group in (*_latest_first(after), *_latest_first(siblings)):
            verdict = self._verdict(stage, group, after)
            if isinstance(verdict, Member):
                break
            reasons[group] = verdict
        else:
            group, verdict = Group(len(self.groups), stage.shape), None
            self.groups.append(group)
        member = verdict or Member(stage, tuple(range(len(stage.shape))), int(bool(stage.reduced)))
        for source in sources:
            maker = self.makers.get(source)
            if maker is not group and source not in group.sources:
                group.sources[source] = None
                self.readers[source].append(group)
                if maker is not None:
                    group.refusals.append((source, reasons.get(maker, "its reader joined a later kernel")))
        self._add(member, group, after - {group})
        for result in stage.value.results:
            self._add(Member(Stage(result), (), 0), group, set())

    def _verdict(self, stage: Stage, group: Group, after: set[Group]) -> Member | str:
        if not self.enabled:
            return "fusion is off"
        verdict = _membership(stage, group, self.target)
        if isinstance(verdict, str):
            return verdict
        if any(other.ancestors >> group.number & 1 for other in after):
            return "another kernel must run between them"
        value = stage.value
        if group.followed and value.view.size > LARGE_TEMPORARY and value not in self.outputs:
            return "computing it early would hold too much memory"
        if any(other.number > group.number for other in after):
            held = [source for source in group.sources if source.staged and source.view.size > LARGE_TEMPORARY]
            if len(held) > 2:
                return "delaying that kernel would hold too much memory"
        return verdict

    def _add(self, member: Member, group: Group, after: set[Group]) -> None:
        stage = member.stage
        group.loads.update(member.load(load) for load in stage.loads if load.value not in group.members)
        group.members[stage.value] = member
        group.reduced = group.reduced or stage.reduced
        group.weight += stage.weight
        group.after |= after
        self.makers[stage.value] = group
        ancestors = group.ancestors
        for other in after:
            ancestors |= other.ancestors | 1 << other.number
            other.followed = True
        if group.followed and ancestors != group.ancestors:
            for other in self.groups:
                if other.ancestors >> group.number & 1:
                    other.ancestors |= ancestors
        group.ancestors = ancestors


def _latest_first(groups: Collection[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -group.number)[:8]


def _in_running_order(groups: Sequence[Group]) -> list[Group]:
    waiting = [len(group.after) for group in groups]
    followers = defaultdict(list)
    for group in groups:
        for other in group.after:
            followers[other].append(group.number)
    ready, order = [group.number for group in groups if not group.after], []
    while ready:
        order.append(groups[heapq.heappop(ready)])
        for number in followers[order[-1]]:
            waiting[number] -= 1
            if not waiting[number]:
                heapq.heappush(ready, number)
    assert len(order) == len(groups), "fusion made a cycle"
    return order


def fuse(stages: Sequence[Stage], outputs: Collection[Value], target: Target, enabled: bool) -> list[Group]:
    """The groups, in an order in which they can run."""
    fuser = _Fuser(outputs, target, enabled)
    for stage in stages:
        fuser.place(stage)
    return _in_running_order(fuser.groups)
