"""Give each stage one expression, by pushing its views down through the values inlined in it.

If reading a value through the current view would need a division, that value becomes a stage itself. Stages are
therefore built from last to first, so that a newly found stage is always among those still to be built.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.values import Operand, Value
from fuseline.graph.ir.view import Box, Location, Shape, View, compose, disjoint, locate
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import COPY

NESTED = 1000  # axes of reductions inside a thread are numbered from here
UNROLL_FROM = 1024  # results that a short reduction needs before a kernel for its exact extent is worth compiling
_RESHAPED = "it is read through a reshape that no strides describe"
_JOIN_FROM = 0.125  # an overlapping write that covers less of its storage goes through a temporary


class Axis(NamedTuple):
    number: int
    extent: int
    unrolled: bool = False


Bounds: TypeAlias = tuple[tuple[Axis, int, int], ...]  # start <= axis < stop, for the axes that are narrowed
Window: TypeAlias = tuple[tuple[Axis, int], ...]  # for each axis of a view: the loop axis, and where on it 0 lies


class AffineAccess(NamedTuple):
    """A position as an affine function of loop axes."""

    offset: int
    strides: tuple[tuple[Axis, int], ...]
    dtype: DType

    @staticmethod
    def of(view: View, window: Window) -> AffineAccess:
        pairs = [(placed, stride) for placed, stride in zip(window, view.strides, strict=True) if stride]
        offset = view.offset - sum(start * stride for (_, start), stride in pairs)
        return AffineAccess(offset, tuple((axis, stride) for (axis, _), stride in pairs), view.dtype)

    @staticmethod
    def whole(value: Value) -> AffineAccess:
        """In a loop of the value's own shape."""
        view = value.view.squeezed()
        return AffineAccess.of(view, _whole(view.shape))


class Load(NamedTuple):
    value: Value
    access: AffineAccess
    bounds: Bounds
    view: View | None  # None when an offset computed in the kernel is added
    corner: Shape = ()  # the index of the loop at which the view starts


@dataclass(eq=False, slots=True, repr=False)
class Term:
    kind: str  # scalar, position, load, cast, op, choose or reduce
    dtype: DType
    args: tuple[Term, ...]
    detail: Any


@dataclass(eq=False, repr=False)
class Stage:
    value: Value
    shape: Shape = ()  # the loop, without axes of extent 1
    reduced: Shape = ()
    terms: tuple[Term, ...] = ()  # the result; for a scatter, also the offset and the condition
    store: AffineAccess | None = None  # None for a library call or a user's kernel
    loads: list[Load] = field(default_factory=list)
    entries: set[int] = field(default_factory=set)
    weight: int = 0

    @property
    def sources(self) -> list[Value]:
        """The stored values that must exist before it runs."""
        if self.store is None:
            return [operand.value for operand in self.value.operands if operand.value.kind is not Kind.SCALAR]
        return [load.value for load in self.loads] + ([self.value.old] if self.value.kind is Kind.WRITE else [])


def conflicts(load: Load, access: AffineAccess, region: View) -> bool:
    """Whether a load may see a write in place by another thread. Threads run in no order, so in doubt it may."""
    return load.view is None or (load.access != access and not disjoint(load.view, region))


def _bounds(shape: Shape, window: Window) -> Bounds:
    return tuple((axis, at, at + n) for (axis, at), n in zip(window, shape, strict=True) if n != axis.extent)


def _preimage(location: Location, shape: Shape, box: Box, frame: Shape) -> Box | None:
    """The indices of a located view that land in a box. None if they are no box; some start >= stop if none do."""
    ranges = [(0, extent) for extent in shape]
    for axis, (low, high) in enumerate(box):
        if (low, high) == (0, frame[axis]):
            continue
        start = location.start[axis]
        drivers = [(place, step[axis]) for place, step in enumerate(location.steps) if step[axis]]
        if len(drivers) > 1:
            return None
        if not drivers:
            if not low <= start < high:
                return ((0, 0),)
            continue
        place, step = drivers[0]
        near, far = (low - start, high - 1 - start) if step > 0 else (start - high + 1, start - low)
        ranges[place] = max(ranges[place][0], -(-near // abs(step))), min(ranges[place][1], far // abs(step) + 1)
    return tuple(ranges)


class _Builder:
    def __init__(self, value: Value) -> None:
        self.stage = Stage(value, entries={value.entry, *value.absorbed})
        self.terms: dict[tuple[Value, View, Window], Term] = {}

    def term(self, kind: str, dtype: DType, *args: Term, detail: Any = None) -> Term:
        self.stage.weight += detail.weight if kind == "op" else 1
        return Term(kind, dtype, args, detail)

    def read(self, value: Value, view: View, window: Window, dtype: DType | None = None) -> Term:
        key = (value, view, window)
        term = self.terms.get(key)
        if term is None:
            term = self.terms[key] = self._read(value, view, window)
        return term if dtype is None or dtype == term.dtype else self.term("cast", dtype, term)

    def _read(self, value: Value, view: View, window: Window) -> Term:
        if value.kind is Kind.SCALAR:
            return self.term("scalar", view.dtype, detail=value.entry)
        if value.kind is Kind.POSITION:
            return self.term("position", view.dtype, detail=AffineAccess.of(view, window))
        if value.inlined:
            term = self.expand(value, view, window)
            if term is not None:
                self.stage.entries.add(value.entry)
                return term
            value.stage("it loops, and is only a part of its reader" if value.op.loops else _RESHAPED)
        return self.load(value, view, window)

    def load(self, value: Value, view: View, window: Window, *offset: Term) -> Term:
        access = AffineAccess.of(view, window)
        # An axis that is narrowed to one index has no stride left, and any index on it gives a valid address.
        moving = {axis for axis, _ in access.strides}
        bounds = tuple(bound for bound in _bounds(view.shape, window) if bound[0] in moving)
        load = Load(value, access, bounds, None if offset else view, tuple(at for _, at in window))
        self.stage.loads.append(load)
        return self.term("load", view.dtype, *offset, detail=load)

    def expand(self, value: Value, view: View, window: Window) -> Term | None:
        """The value's own operation, at the positions that the view reads."""
        if value.kind is Kind.JOIN:
            return self._join(value, view, window)
        if value.kind is Kind.REDUCE:
            return self._nested_reduction(value, view, window)
        if value.op.loops and _bounds(view.shape, window):
            return None  # It would also run outside those bounds, on values that are not the program's.
        operands = []
        for operand, inner in value.operands:
            composed = compose(view, inner)
            if composed is None:
                return None
            operands.append(Operand(operand, composed))
        if value.kind is Kind.GATHER:
            return self.load(*operands[0], window, self.read(*operands[1], window))
        args = [self.read(*operand, window, dtype) for operand, dtype in zip(operands, value.loop, strict=True)]
        return args[0] if value.op is COPY else self.term("op", value.view.dtype, *args, detail=value.op)

    def reduction(self, value: Value, views: Sequence[View], window: Window, axes: Sequence[Axis]) -> Term:
        operands = zip(value.operands, views, value.loop, strict=True)
        args = [self.read(operand.value, view, window, dtype) for operand, view, dtype in operands]
        term = self.term("reduce", args[-1].dtype, *args, detail=(value.op, tuple(axes)))
        return term if term.dtype == value.view.dtype else self.term("cast", value.view.dtype, term)

    def _nested_reduction(self, value: Value, view: View, window: Window) -> Term | None:
        views = []
        for _, inner in value.operands:
            kept = compose(view, inner.transposed([a for a in range(len(inner.shape)) if a not in value.axes]))
            if kept is None:
                return None
            rest = inner.transposed(value.axes)
            views.append(View.of(kept.offset, kept.shape + rest.shape, kept.strides + rest.strides, inner.dtype))
        first = NESTED + sum(axis.number >= NESTED for axis, _ in window)
        extents = views[0].shape[len(window) :]
        axes = [Axis(first + place, extent, view.size >= UNROLL_FROM) for place, extent in enumerate(extents)]
        return self.reduction(value, views, window + tuple((axis, 0) for axis in axes), axes)

    def _join(self, value: Value, view: View, window: Window) -> Term | None:
        location = locate(view, value.view.shape)
        if location is None:
            return None
        pieces = []
        for (operand, inner), box in zip(value.operands, value.boxes, strict=True):
            hit = _preimage(location, view.shape, box, value.view.shape)
            if hit is None:
                return None
            if all(start < stop for start, stop in hit):
                start = tuple(at - low for at, (low, _) in zip(location.start, box, strict=True))
                piece = Location(start, location.steps).through(inner, view.shape).cropped(hit)
                moved = tuple((axis, at + low) for (axis, at), (low, _) in zip(window, hit, strict=True))
                pieces.append((operand, piece, moved))
                if piece.shape == view.shape:
                    break
        dtype = value.view.dtype
        term = self.read(*pieces.pop(), dtype)
        for operand, piece, moved in reversed(pieces):
            then = self.read(operand, piece, moved, dtype)
            term = self.term("choose", dtype, then, term, detail=_bounds(piece.shape, moved))
        return term


def _whole(shape: Shape) -> Window:
    return tuple((Axis(number, extent), 0) for number, extent in enumerate(shape))


def build_stage(value: Value) -> Stage:
    builder = _Builder(value)
    stage = builder.stage
    if value.kind in (Kind.PRODUCT, Kind.CALL):
        return stage
    out = value.region or value.view.squeezed()
    stage.shape = value.operands[0].view.shape if value.kind is Kind.REDUCE else out.shape
    window = _whole(stage.shape)
    if value.kind is Kind.REDUCE:
        stage.reduced = value.axes
        views = [operand.view for operand in value.operands]
        stage.terms = (builder.reduction(value, views, window, [window[axis][0] for axis in value.axes]),)
        window = tuple(placed for axis, placed in enumerate(window) if axis not in value.axes)
    elif value.kind is Kind.WRITE:
        wanted = (out.dtype, dtypes.INT64, dtypes.BOOL)
        stage.terms = tuple(builder.read(*o, window, d) for o, d in zip(value.operands[:-1], wanted, strict=False))
    else:
        term = builder.expand(value, out, window)
        assert term is not None, "a value can always be read in its own order"
        stage.terms = (term,)
    stage.store = AffineAccess.of(out, window)
    return stage


def _races(stage: Stage) -> bool:
    write = stage.value
    if write.region is None or stage.store is None:
        return False
    reads = (load for load in stage.loads if load.value is write.old)
    return any(write.scatters or conflicts(load, stage.store, write.region) for load in reads)


def build_stages(values: Sequence[Value], kept: Iterable[Value]) -> list[Stage]:
    """The stages that the kept values need, in program order."""
    stages, needed = [], set(kept)
    for value in reversed(values):
        if not value.staged or value not in needed:
            continue
        if value.kind is Kind.WRITE and value.region is None:
            needed.add(value.operands[0].value)  # Its call is the stage.
            continue
        stage = build_stage(value)
        if _races(stage):
            if not (value.coverage() >= _JOIN_FROM and value.rewrite_as_join()):
                for operand in value.operands[:-1]:
                    operand.value.stage("it overlaps the region that it is written to")
            stage = build_stage(value)
        stages.append(stage)
        needed.update(stage.sources)
    return stages[::-1]
