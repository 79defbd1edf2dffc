"""Merge runs of map kernels that read each other's results at small shifts, such as the steps of a stencil.

Each member becomes a field on one grid, where a smaller array lies in the middle. So does an input that is read at
small shifts. Every element is still computed by the same operations, so the bits are the same.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fuseline.graph import dtypes
from fuseline.graph.dtypes import DType
from fuseline.graph.fusion import Group, Member
from fuseline.graph.signature import Kind
from fuseline.graph.stages import Access, Axis, Bounds, Load, Stage, Term, build_stage
from fuseline.graph.stencil_tiles import plain_cycles, ranked_tiles
from fuseline.graph.stencils import RADIUS, Field, Outline, Tap, widest
from fuseline.graph.target import Target
from fuseline.graph.values import Value
from fuseline.graph.view import Shape, locate

SMALLEST_GRID = 1 << 12  # elements
_MAX_SLACK = 32  # cells by which a field's array may be shorter than the grid
_MAX_FIELDS = 32
_MAX_ARGUMENTS = 360  # sizes and scalars; with the buffers, this keeps a kernel's arguments within 4 KiB
_PATIENCE = 6  # phases that are tried past the best chain so far
_BETTER = 0.96  # of a shorter chain's share, since a longer one takes longer to compile
_WORTHWHILE = 0.8  # of the time of separate kernels


@dataclass(eq=False, repr=False)
class Chain(Group):
    """Its members have no terms but those of a store: a tap, and the bounds of their arrays."""

    outline: Outline = Outline((), (), ())
    fields: Sequence[Term] = field(default_factory=tuple)


class _Unfit(Exception):
    """The chain cannot go on."""


def _shape(value: Value) -> Shape:
    return value.view.squeezed().shape


def _width(dtype: DType) -> int:
    return dtypes.widened(dtype).itemsize


def _terms(stage: Stage) -> set[Term]:
    seen, waiting = set[Term](), list(stage.terms)
    while waiting:
        if (term := waiting.pop()) not in seen:
            seen.add(term)
            waiting += term.args
    return seen


def _cost(term: Term) -> int:
    return term.detail.cost if term.kind == "op" else {"scalar": 0, "tap": 0, "choose": 2}.get(term.kind, 1)


def _shift(load: Load, rank: int) -> Shape | None:
    """From the loop's index to the index in the value, if that is the same step everywhere."""
    view, shape = load.view, _shape(load.value)
    if view is None or view.dtype != load.value.view.dtype or len(shape) != rank:
        return None
    location = locate(view, shape)
    if location is None or any(
        extent > 1 and step != tuple(int(other == axis) for other in range(rank))
        for axis, (extent, step) in enumerate(zip(view.shape, location.steps, strict=True))
    ):
        return None
    return tuple(start - at for start, at in zip(location.start, load.corner, strict=True))


def _whole(stage: Stage) -> Stage | None:
    """The stage as one that makes a whole new array from values at known places, if it can be one."""
    value = stage.value
    if stage.store is None or value.scatters:
        return None
    for term in _terms(stage):
        if term.kind == "reduce" or (term.kind == "op" and term.detail.loops):
            return None
        if term.kind == "load" and any(arg.kind != "scalar" for arg in term.args):
            return None  # An index that is computed on arbitrary values could point anywhere.
    if value.kind is not Kind.WRITE:
        return stage
    twin = copy.copy(value)
    if not twin.rewrite_as_join() or twin.view is not value.view:
        return None
    joined = build_stage(twin)
    joined.value = value
    return joined if set(joined.sources) <= set(stage.sources) else None


class _Link(NamedTuple):
    """A group that may be in a chain."""

    group: Group
    stages: list[Stage]
    cycles: float  # as a kernel of its own


class _Grower:
    """A chain, a link at a time. What it has made for the earlier links never changes."""

    def __init__(self, first: _Link) -> None:
        shape = first.stages[0].shape
        near = [_shape(load.value) for s in first.stages for load in s.loads if _shift(load, len(shape)) is not None]
        near = [other for other in near if all(abs(a - b) <= 2 * RADIUS for a, b in zip(other, shape, strict=True))]
        self.grid: Shape = tuple(map(max, zip(shape, *near, strict=True)))
        self.axes = [Axis(number, extent) for number, extent in enumerate(self.grid)]
        self.numbers: dict[Value, int] = {}  # of fields
        self.members: set[Value] = set()
        self.terms: list[Term] = []
        self.fields: list[Field] = []
        self.sources: dict[Value, None] = {}
        self.periodic = [False] * len(self.grid)
        self.arguments = 0
        self._interned: dict[object, Term] = {}

    def _anchor(self, shape: Shape) -> Shape | None:
        """Where an array's first element lies on the grid."""
        if len(shape) != len(self.grid):
            return None
        slack = [extent - own for extent, own in zip(self.grid, shape, strict=True)]
        return tuple(cells // 2 for cells in slack) if all(0 <= cells <= _MAX_SLACK for cells in slack) else None

    def _term(self, kind: str, dtype: DType, *args: Term, detail: Any = None) -> Term:
        key = (kind, dtype, args, detail)
        if key not in self._interned:
            self._interned[key] = Term(kind, dtype, args, detail)
            for bound in detail if kind == "choose" else detail.bounds if kind == "load" else ():
                self._term("inside", dtypes.BOOL, detail=bound)
            self.arguments += (
                1 + len(self.grid) if kind in ("position", "load") else {"scalar": 1, "inside": 2}.get(kind, 0)
            )
        return self._interned[key]

    def _access(self, access: Access, anchor: Shape) -> Access:
        offset = access.offset - sum(anchor[axis.number] * stride for axis, stride in access.strides)
        return Access(offset, tuple((self.axes[axis.number], stride) for axis, stride in access.strides), access.dtype)

    def _bounds(self, bounds: Bounds, anchor: Shape) -> Bounds:
        moved = ((self.axes[a.number], start + anchor[a.number], stop + anchor[a.number]) for a, start, stop in bounds)
        return tuple((axis, start, stop) for axis, start, stop in moved if stop - start != axis.extent)

    def _load(self, load: Load, anchor: Shape, *offset: Term) -> Term:
        bounds = {axis: (axis, 0, axis.extent) for axis, _ in load.access.strides} | {b[0]: b for b in load.bounds}
        moved = Load(load.value, self._access(load.access, anchor), self._bounds(tuple(bounds.values()), anchor), None)
        return self._term("load", load.access.dtype, *offset, detail=moved)

    def _tap(self, load: Load, anchor: Shape) -> Term | None:
        raw, own = _shift(load, len(self.grid)), self._anchor(_shape(load.value))
        if raw is None or own is None:
            return None
        direct = [by + there - here for by, there, here in zip(raw, own, anchor, strict=True)]
        shift = tuple((by + n // 2) % n - n // 2 for by, n in zip(direct, self.grid, strict=True))
        if max(map(abs, shift)) > RADIUS:
            return None
        self.periodic = [was or a != b for was, a, b in zip(self.periodic, direct, shift, strict=True)]
        if load.value not in self.numbers:
            self._add(load.value, self._load(Load(load.value, Access.whole(load.value), (), None), own))
        return self._term("tap", load.access.dtype, detail=Tap(self.numbers[load.value], shift))

    def _moved(self, term: Term, anchor: Shape, seen: dict[Term, Term]) -> Term:
        if term in seen:
            return seen[term]
        kind, detail = term.kind, term.detail
        args = [self._moved(arg, anchor, seen) for arg in term.args]
        if kind == "load":
            found = self._tap(detail, anchor)
            if found is None and detail.value in self.members:
                raise _Unfit
            seen[term] = found or self._load(detail, anchor, *args)
        elif kind == "choose" and args[0] is args[1]:  # The pieces of a roll.
            seen[term] = args[0]
        else:
            if kind in ("choose", "position"):
                detail = self._bounds(detail, anchor) if kind == "choose" else self._access(detail, anchor)
            seen[term] = self._term(kind, term.dtype, *args, detail=detail)
        return seen[term]

    def _add(self, value: Value, term: Term) -> None:
        terms, rank = _terms(Stage(value, terms=(term,))), len(self.grid)
        loaded = sum(t.dtype.itemsize for t in terms if t.kind == "load" and len(t.detail.access.strides) == rank)
        taps = tuple(sorted(t.detail for t in terms if t.kind == "tap"))
        self.numbers[value] = len(self.fields)
        self.terms.append(term)
        self.fields.append(Field(term.dtype, _width(term.dtype), sum(map(_cost, terms)), loaded, taps))

    def extend(self, link: _Link) -> None:
        self.sources |= {source: None for source in link.group.sources if source not in self.members}
        for stage in link.stages:
            anchor = self._anchor(stage.shape)
            if anchor is None:
                raise _Unfit
            self._add(stage.value, self._moved(stage.terms[0], anchor, {}))
            self.members.add(stage.value)

    def chain(self, links: Sequence[_Link], outline: Outline, sources: int) -> Chain:
        """Of the first links, which had so many sources."""
        chain = Chain(links[-1].group.number, self.grid, outline=outline, fields=self.terms[: len(outline.fields)])
        chain.sources = dict.fromkeys(list(self.sources)[:sources])
        for group, stages, _ in links:
            chain.ancestors |= group.ancestors
            chain.refusals += [refusal for refusal in group.refusals if refusal[0] in chain.sources]
            for stage in stages:
                value, anchor = stage.value, self._anchor(stage.shape)
                assert anchor is not None
                if value.kind is Kind.WRITE:
                    value.rewrite_as_join()
                own = Stage(value, self.grid, store=self._access(Access.whole(value), anchor), entries=stage.entries)
                if self.numbers[value] in outline.stored:
                    extents = tuple((Axis(number, extent), 0, extent) for number, extent in enumerate(stage.shape))
                    tap = self._term("tap", value.view.dtype, detail=Tap(self.numbers[value], (0,) * len(anchor)))
                    own.terms = (
                        tap,
                        *(self._term("inside", dtypes.BOOL, detail=b) for b in self._bounds(extents, anchor)),
                    )
                chain.members[value] = Member(own, tuple(range(len(self.grid))), 0)
        return chain


class _Chainer:
    def __init__(self, groups: Sequence[Group], kept: Collection[Value], target: Target) -> None:
        self.groups, self.target = groups, target
        self.last_read = {source: place for place, group in enumerate(groups) for source in group.sources}
        self.last_read.update(dict.fromkeys(kept, len(groups)))
        self._links: dict[int, _Link | None] = {}

    def _link(self, place: int) -> _Link | None:
        group = self.groups[place]
        stages = [_whole(member.stage) for member in group.members.values()] if not group.reduced else [None]
        whole = [
            stage for stage in stages if stage and len(stage.shape) <= 3 and stage.value.view.size >= SMALLEST_GRID
        ]
        if len(whole) < len(stages):
            return None
        elements, terms = math.prod(group.shape), [t for m in group.members.values() for t in _terms(m.stage)]
        read = {load.value: min(load.value.view.size, elements) for load in group.loads}
        read |= {value: elements for value in group.members if value in self.last_read}
        nbytes = sum(size * value.view.dtype.itemsize for value, size in read.items())
        width = max(_width(value.view.dtype) for value in group.members)
        return _Link(group, whole, plain_cycles(elements, sum(map(_cost, terms)), width, nbytes, self.target))

    def links(self, start: int) -> Iterator[_Link]:
        for place in range(start, len(self.groups)):
            if place not in self._links:
                self._links[place] = self._link(place)
            if (link := self._links[place]) is None:
                return
            yield link

    def _fits(self, grower: _Grower, outline: Outline, stored: Sequence[Value]) -> bool:
        buffers = [value.nbytes for value in (*grower.sources, *stored)]
        arguments = grower.arguments + len(stored) * (1 + 3 * len(grower.grid))
        small = len(grower.fields) <= _MAX_FIELDS and arguments <= _MAX_ARGUMENTS
        small &= all(max(own) <= extent for own, extent in zip(widest(outline.needs()), grower.grid, strict=True))
        return small and len(buffers) <= self.target.max_buffers and self.target.takes(buffers)

    def best(self, start: int) -> tuple[Group, int]:
        """The chain from this group on that saves the greatest share, or the group itself. With how many it is."""
        links, grower = list[_Link](), None
        best, least, phases = None, _WORTHWHILE, 0
        for link in self.links(start):
            grower = grower or _Grower(link)
            try:
                grower.extend(link)
            except _Unfit:
                break
            links.append(link)
            values = [stage.value for own in links for stage in own.stages]
            stored = [value for value in values if self.last_read.get(value, 0) >= start + len(links)]
            outline = Outline(
                tuple(grower.fields), tuple(map(grower.numbers.__getitem__, stored)), tuple(grower.periodic)
            )
            if not self._fits(grower, outline, stored) or len(outline.phases()) > phases + _PATIENCE:
                break
            made = set(map(grower.numbers.__getitem__, values))
            if any(tap.field in made and any(tap.shift) for own in grower.fields for tap in own.taps):
                for cycles, _ in ranked_tiles(outline, grower.grid, self.target)[:1]:
                    if (share := cycles / sum(own.cycles for own in links)) < least:
                        best, least, phases = (
                            (len(links), outline, len(grower.sources)),
                            share * _BETTER,
                            len(outline.phases()),
                        )
        if best is None or grower is None:
            return self.groups[start], 1
        return grower.chain(links[: best[0]], *best[1:]), best[0]


def _may_follow(first: Group, second: Group) -> bool:
    sizes = (next(iter(group.members)).view.size for group in (first, second))
    return (
        not (first.reduced or second.reduced or first.library_call or second.library_call)
        and min(sizes) >= SMALLEST_GRID
    )


def chain_stencils(groups: Sequence[Group], kept: Collection[Value], target: Target) -> list[Group]:
    """The groups, in the same order, with chains in place of the runs that are quicker as one kernel."""
    chainer, merged, place = _Chainer(groups, kept, target), list[Group](), 0
    while place < len(groups):
        hopeful = place + 1 < len(groups) and _may_follow(groups[place], groups[place + 1])
        group, count = chainer.best(place) if hopeful else (groups[place], 1)
        merged.append(group)
        place += count
    return merged
