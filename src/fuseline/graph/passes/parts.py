"""Give separate values to a grid that is part of a larger storage, such as one field of a stack, while it is updated.

Otherwise each stencil step on such a part would go through a temporary and be copied back, and steps could not merge.
The part is read once before its first write, and is written back in place of the storage's last write.
"""

from __future__ import annotations

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.values import Graph, Operand, Value
from fuseline.graph.ir.view import View, as_box, locate
from fuseline.graph.ops.table import COPY
from fuseline.graph.stencils.outline import RADIUS

_LEAST_STEPS = 3
_LEAST_SIZE = 1 << 12  # elements
_MOSTLY = 0.75  # of the part, that a step writes
_MAX_PARTS = 8


class _Read(NamedTuple):
    reader: Value
    place: int  # among its operands

    @property
    def view(self) -> View:
        return self.reader.operands[self.place].view


def _moved(view: View, part: View) -> View:
    return view.shifted(-part.offset)


def _meets(view: View, low: int, high: int) -> bool:
    return view.span()[0] < high and low < view.span()[1]


def _grid(step: View, views: Collection[View], whole: View) -> View | None:
    """A dense part with the step's strides, which holds all of each view that it meets."""
    if not step.shape or step.strides[-1] != 1 or any(b <= 0 or a % b for a, b in itertools.pairwise(step.strides)):
        return None
    (low, high), inner = step.span(), [a // b for a, b in itertools.pairwise(step.strides)]
    for _ in range(2):  # the step's neighbours, then the boundaries that they touch
        spans = [view.span() for view in views if _meets(view, low, high)]
        low, high = min(start for start, _ in spans), max(stop for _, stop in spans)
    for margins in itertools.product(range(RADIUS + 1), repeat=len(inner)) if len(inner) < 3 else ():
        start = low - sum(margin * stride for margin, stride in zip(margins, step.strides[1:], strict=True))
        shape = (-((start - high) // max(step.strides[0], 1)), *inner)
        stop = start + math.prod(shape)
        if 0 <= start < stop <= whole.size and step.size >= _MOSTLY * (stop - start) and 1 not in shape:
            part, met = View.of(start, shape, step.strides, step.dtype), [v for v in views if _meets(v, start, stop)]
            if all(start <= v.span()[0] and v.span()[1] <= stop and locate(_moved(v, part), shape) for v in met):
                return part
    return None


def _runs(values: Sequence[Value], reads: dict[Value, list[_Read]], kept: Collection[Value]) -> Iterator[list[Value]]:
    """Writes that follow each other, where nothing takes the values between them but through a view."""

    def is_plain(read: _Read, dtype: object) -> bool:
        return read.reader.kind in (Kind.MAP, Kind.JOIN, Kind.REDUCE) and read.view.dtype == dtype

    open_runs: dict[Value, list[Value]] = {}
    for value in values:
        region = value.region
        if region and not value.scatters and region.dtype == value.view.dtype and value.view.size >= _LEAST_SIZE:
            old = value.old
            hidden = old not in kept and all(r.reader is value or is_plain(r, region.dtype) for r in reads[old])
            open_runs[value] = run = open_runs.pop(old, []) if hidden else []
            run.append(value)
    return (run for run in open_runs.values() if len(run) >= _LEAST_STEPS)


def _part_of(run: Sequence[Value], reads: dict[Value, list[_Read]]) -> View | None:
    whole, regions = run[0].view, [write.region for write in run if write.region]
    read = {own.view for write in run[:-1] for own in reads[write] if own.reader.kind is not Kind.WRITE}
    for step in [region for region in dict.fromkeys(regions) if region.size >= _MOSTLY * _LEAST_SIZE][:_MAX_PARTS]:
        if regions.count(step) < _LEAST_STEPS or (step.size >= _MOSTLY * whole.size and as_box(step, whole.shape)):
            continue
        shifted = any(view is not step and _meets(view, *step.span()) for view in read)
        part = _grid(step, read.union(regions), whole) if shifted else None
        # All of a storage in another shape merges as it is, unless its boundaries are written too.
        if part and (part.size < whole.size or (part.shape != whole.squeezed().shape and len(set(regions)) > 1)):
            return part
    return None


def _lift(run: Sequence[Value], part: View, reads: dict[Value, list[_Read]]) -> dict[Value, list[Value]]:
    """Returns the values that take each write's place. The last write keeps its own, since others know it."""
    dense, (low, high), last = View.dense(part.shape, part.dtype), part.span(), run[-1]
    outer, inner, placed = run[0].old, None, dict[Value, list[Value]]()
    for known in run:
        write, region = copy.copy(known) if known is last else known, known.region
        assert region is not None
        placed[known] = [write]
        if _meets(region, low, high):
            if inner is None:
                inner = Value(Kind.MAP, dense, write.entry, [Operand(outer, part)], COPY, (part.dtype,))
                placed[known].insert(0, inner)
            write.operands = [write.operands[0], Operand(inner, dense)]
            inner, write.view, write.region = write, dense, _moved(region, part)
        else:
            outer, write.operands = write, [write.operands[0], Operand(outer, outer.view)]
        for read in [read for read in reads[known] if read.reader.kind is not Kind.WRITE and known is not last]:
            own = Operand(inner, _moved(read.view, part)) if inner and _meets(read.view, low, high) else None
            read.reader.operands[read.place] = own or Operand(outer, read.view)
    assert inner is not None
    inner.stage("it is written back to its storage")  # Inlined there, it might read what an earlier write has replaced.
    source = Value(Kind.MAP, dense, last.entry, [Operand(inner, dense)], COPY, (part.dtype,))
    last.operands, last.region = [Operand(source, dense), Operand(outer, outer.view)], part
    placed[last] += [source, last]
    return placed


def lift_parts(graph: Graph, kept: Collection[Value]) -> None:
    for _ in range(_MAX_PARTS if sum(value.kind is Kind.WRITE for value in graph.values) >= _LEAST_STEPS else 0):
        values, reads = graph.needed_by(kept), defaultdict[Value, list[_Read]](list)
        for value in values:
            for place, operand in enumerate(value.operands):
                reads[operand.value].append(_Read(value, place))
        found = next(((run, part) for run in _runs(values, reads, kept) if (part := _part_of(run, reads))), None)
        if found is None:
            return
        placed = _lift(*found, reads)
        graph.values = [own for value in graph.values for own in placed.get(value, [value])]
