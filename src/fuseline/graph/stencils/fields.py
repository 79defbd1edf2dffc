"""Put map stages on one grid, as the fields of a stencil kernel.

A smaller array lies in the middle of the grid. An input that is read at small shifts becomes a field too. Every element
is still computed by the same operations, so the bits are the same.
"""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.values import Value
from fuseline.graph.ir.view import Shape, View, as_box
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.passes.fusion import Group, Member
from fuseline.graph.passes.stages import AffineAccess, Axis, Bounds, Load, Stage, Term, build_stage
from fuseline.graph.stencils.outline import RADIUS, Field, Outline, Tap

_MAX_SLACK = 32  # cells by which a field's array may be shorter than the grid


@dataclass(eq=False, repr=False, kw_only=True)
class Chain(Group):
    """Its members have no terms but those of a store: a tap, and the bounds of their arrays."""

    outline: Outline
    fields: Sequence[Term]


class Unfit(Exception):
    """The chain cannot go on."""


def _shape(value: Value) -> Shape:
    return value.view.squeezed().shape


def width_of(dtype: DType) -> int:
    return dtypes.widened(dtype).itemsize


def terms_of(roots: Sequence[Term]) -> set[Term]:
    seen, waiting = set[Term](), list(roots)
    while waiting:
        if (term := waiting.pop()) not in seen:
            seen.add(term)
            waiting += term.args
    return seen


def cost_of(term: Term) -> int:
    return term.detail.cost if term.kind == "op" else {"scalar": 0, "tap": 0, "choose": 2}.get(term.kind, 1)


@lru_cache(maxsize=256)
def _start(view: View, whole: View) -> Shape | None:
    """Where the view starts in the whole, if it is a box there with the same axes."""
    shape = whole.squeezed().shape
    box = as_box(view, shape) if view.dtype == whole.dtype and len(view.shape) == len(shape) else None
    if box is None or tuple(stop - start for start, stop in box) != view.shape:
        return None
    return tuple(start for start, _ in box)


def _shift(load: Load, rank: int) -> Shape | None:
    """From the loop's index to the index in the value, if that is the same step everywhere."""
    start = _start(load.view, load.value.view) if load.view and len(load.view.shape) == rank else None
    return None if start is None else tuple(own - at for own, at in zip(start, load.corner, strict=True))


def as_whole(stage: Stage) -> Stage | None:
    """The stage as one that makes a whole new array from values at known places, if it can be one."""
    value = stage.value
    if stage.store is None or value.scatters:
        return None
    for term in terms_of(stage.terms):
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


class Link(NamedTuple):
    """A group that may be in a chain."""

    group: Group
    stages: list[Stage]
    cycles: float  # as a kernel of its own


class Grower:
    """A chain, a link at a time. What it has made for the earlier links never changes."""

    def __init__(self, first: Link) -> None:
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
        self.arguments = self.links = 0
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
            address, parts = 1 + len(self.grid), 2 if dtype.kind == "c" else 1
            self.arguments += {"position": address, "load": address, "scalar": parts, "inside": 2}.get(kind, 0)
        return self._interned[key]

    def _access(self, access: AffineAccess, anchor: Shape) -> AffineAccess:
        offset = access.offset - sum(anchor[axis.number] * stride for axis, stride in access.strides)
        return AffineAccess(
            offset, tuple((self.axes[axis.number], stride) for axis, stride in access.strides), access.dtype
        )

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
            self._add(load.value, self._load(Load(load.value, AffineAccess.whole(load.value), (), None), own))
        return self._term("tap", load.access.dtype, detail=Tap(self.numbers[load.value], tuple(map(int, shift))))

    def _moved(self, term: Term, anchor: Shape, seen: dict[Term, Term]) -> Term:
        if term in seen:
            return seen[term]
        kind, detail = term.kind, term.detail
        args = [self._moved(arg, anchor, seen) for arg in term.args]
        if kind == "load":
            found = self._tap(detail, anchor)
            if found is None and detail.value in self.members:
                raise Unfit
            seen[term] = found or self._load(detail, anchor, *args)
        elif kind == "choose" and args[0] is args[1]:  # The pieces of a roll.
            seen[term] = args[0]
        else:
            if kind in ("choose", "position"):
                detail = self._bounds(detail, anchor) if kind == "choose" else self._access(detail, anchor)
            seen[term] = self._term(kind, term.dtype, *args, detail=detail)
        return seen[term]

    def _add(self, value: Value, term: Term) -> None:
        terms, read = terms_of([term]), Counter[Value]()
        for load in [t.detail for t in terms if t.kind == "load" and len(t.detail.access.strides) == len(self.grid)]:
            read[load.value] += load.access.dtype.itemsize
        # Loads that overlap find each other's cells in the cache.
        loaded = sum(min(nbytes, max(round(own.nbytes / math.prod(self.grid)), 1)) for own, nbytes in read.items())
        taps = tuple(sorted(t.detail for t in terms if t.kind == "tap"))
        self.numbers[value] = len(self.fields)
        self.terms.append(term)
        self.fields.append(Field(term.dtype, width_of(term.dtype), sum(map(cost_of, terms)), loaded, taps))

    def extend(self, link: Link) -> None:
        self.sources |= {source: None for source in link.group.sources if source not in self.members}
        for stage in link.stages:
            anchor = self._anchor(stage.shape)
            if anchor is None:
                raise Unfit
            self._add(stage.value, self._moved(stage.terms[0], anchor, {}))
            self.members.add(stage.value)
        self.links += 1

    def outline(self, stored: Sequence[Value]) -> Outline:
        return Outline(tuple(self.fields), tuple(self.numbers[value] for value in stored), tuple(self.periodic))

    def chain(self, links: Sequence[Link], outline: Outline, sources: int) -> Chain:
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
                own = Stage(
                    value, self.grid, store=self._access(AffineAccess.whole(value), anchor), entries=stage.entries
                )
                if self.numbers[value] in outline.stored:
                    extents = tuple((Axis(number, extent), 0, extent) for number, extent in enumerate(stage.shape))
                    tap = self._term("tap", value.view.dtype, detail=Tap(self.numbers[value], (0,) * len(anchor)))
                    own.terms = (
                        tap,
                        *(self._term("inside", dtypes.BOOL, detail=b) for b in self._bounds(extents, anchor)),
                    )
                chain.members[value] = Member(own, tuple(range(len(self.grid))), 0)
        return chain
