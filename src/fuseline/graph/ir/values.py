"""Turn a log into a pure graph: each write gives its storage a new value, and no value ever changes.

Values stay in program order, so an operand always comes before its readers, and every direct reader
of a value comes no later than the write that replaces it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.entries import Entry
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ir.view import Box, Shape, View, as_box, frame_of
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import COPY, IMAG, REAL, Op

COMPUTED = frozenset(Kind) - {Kind.INPUT, Kind.BLANK, Kind.SCALAR, Kind.POSITION}
_value_of = attrgetter("value")


class Operand(NamedTuple):
    value: Value
    view: View


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A dense array. The fields after `operands` mean what they do in a Signature."""

    kind: Kind
    view: View
    entry: int  # where it stands in the log; for SCALAR, in the side table
    operands: list[Operand] = field(default_factory=list)  # WRITE: source, [offsets, enabled,] old value
    op: Op = COPY
    loop: tuple[DType, ...] = ()
    axes: Shape = ()
    boxes: tuple[Box, ...] = ()
    region: View | None = None  # None for a WRITE by a CALL, whose operands are that and the old value
    call: Call | None = None
    apart: bool = False
    results: Sequence[Value] = ()  # of a CALL: its writes
    absorbed: tuple[int, ...] = ()  # of a PRODUCT with an epilogue: the earlier entries whose work it does
    staged: str = ""  # why it is computed as a step of its own and not inside each reader

    @property
    def nbytes(self) -> int:
        return self.view.nbytes

    @property
    def inlined(self) -> bool:
        return not self.staged and self.kind in COMPUTED

    @property
    def old(self) -> Value:
        """The value that a WRITE replaces."""
        return self.operands[-1].value

    @property
    def scatters(self) -> bool:
        return self.kind is Kind.WRITE and len(self.operands) > 2

    def stage(self, reason: str) -> None:
        if self.inlined:
            self.staged = reason

    def coverage(self) -> float:
        return 0 if self.region is None else self.region.size / self.view.size

    def rewrite_as_join(self) -> bool:
        """Make this WRITE a JOIN of its source and the old value, which needs no write in place, if it is a box."""
        region, old = self.region, self.old
        if region is None or self.scatters or region.dtype != old.view.dtype:
            return False
        for shape in (old.view.shape, frame_of(region, old.view.size)):
            box = None if shape is None else as_box(region, shape)
            if shape is not None and box is not None:
                self.kind, self.region, self.view = Kind.JOIN, None, View.dense(shape, region.dtype)
                piece = View.dense(self.view.cropped(box).shape, region.dtype)
                self.operands = [Operand(self.operands[0].value, piece), Operand(old, self.view)]
                self.boxes, self.loop = (box, tuple((0, extent) for extent in shape)), (region.dtype,) * 2
                return True
        return False


@dataclass
class Graph:
    values: list[Value] = field(default_factory=list)
    latest: dict[int, Value] = field(default_factory=dict)  # by slot
    recorded: dict[Value, list[Value]] = field(default_factory=dict)  # a fresh MAP's operands as the log names them

    def add(self, value: Value) -> Value:
        self.values.append(value)
        return value

    def needed_by(self, roots: Iterable[Value]) -> list[Value]:
        needed = set(roots)
        for value in reversed(self.values):
            if value in needed:
                needed.update(map(_value_of, value.operands), value.results)
        return [value for value in self.values if value in needed]


def _complex_part(graph: Graph, operand: Operand, entry: int) -> Operand:
    """Read `.real` or `.imag` of a complex value through an operation, so that it fuses."""
    value, view = operand
    whole = value.view.dtype
    if view.dtype == whole or view.dtype != dtypes.component(whole) or any(stride % 2 for stride in view.strides):
        return operand
    shape = [extent if stride else 1 for extent, stride in zip(view.shape, view.strides, strict=True)]
    pairs = View.of(view.offset // 2, shape, [stride // 2 for stride in view.strides], whole)
    op = IMAG if view.offset % 2 else REAL
    part = graph.add(Value(Kind.MAP, View.dense(shape, view.dtype), entry, [Operand(value, pairs)], op, (whole,)))
    return Operand(part, part.view.broadcast(view.shape))


def _written(graph: Graph, signature: Signature, old: Value, operands: list[Operand], entry: int) -> Value:
    region = signature.out
    source = Value(Kind.MAP, View.dense(region.shape, region.dtype), entry, operands[:1], COPY, (region.dtype,))
    if len(operands) == 1 and region.contiguous and source.nbytes == old.nbytes:
        return source
    operands = [Operand(graph.add(source), source.view), *operands[1:], Operand(old, old.view)]
    return Value(Kind.WRITE, old.view, entry, operands, signature.op, region=region)


def _called(graph: Graph, call: Call, slots: Sequence[int], operands: list[Operand], entry: int) -> None:
    value, results = graph.add(Value(Kind.CALL, View.dense((), dtypes.BOOL), entry, operands, call=call)), []
    for slot in dict.fromkeys(slots[place] for place in call.written):
        old = graph.latest[slot]
        sources = [Operand(value, value.view), Operand(old, old.view)]
        results.append(graph.add(Value(Kind.WRITE, old.view, entry, sources)))
        graph.latest[slot] = results[-1]
    value.results = results


def build_graph(entries: Sequence[Entry]) -> Graph:
    graph, scalars = Graph(), 0
    for entry, (signature, *slots) in enumerate(entries):
        kind = signature.kind
        slot = slots.pop(0) if kind is Kind.WRITE else entry
        arrays, operands = iter(slots), []
        for source, view in signature.args:
            if source is Kind.INPUT:
                value = graph.latest[next(arrays)]
            else:
                value = graph.add(Value(source, View.dense((), view.dtype), scalars))
                scalars += source is Kind.SCALAR
            operands.append(Operand(value, view))
        recorded = [operand.value for operand in operands]
        if kind is Kind.CALL:
            _called(graph, signature.call, slots, operands, entry)
            continue
        if kind not in (Kind.GATHER, Kind.PRODUCT):
            operands = [_complex_part(graph, operand, entry) for operand in operands]
        if kind is Kind.WRITE:
            value = _written(graph, signature, graph.latest[slot], operands, entry)
        else:
            details = signature.op, signature.loop, signature.axes, signature.boxes
            value = Value(kind, signature.out, entry, operands, *details, apart=signature.apart)
            if kind is Kind.MAP:
                graph.recorded[value] = recorded
        graph.latest[slot] = graph.add(value)
    return graph
