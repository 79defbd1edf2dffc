"""Decide which values are stages, computed once, and which are computed inside each of their readers.

Inlining is always legal, except past a write in place to something that the value reads. Otherwise the choice depends
only on cost. When in doubt a value becomes a stage, which costs little, because fusion may still keep it in a register.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.values import COMPUTED, Value
from fuseline.graph.ir.view import View
from fuseline.graph.passes.rematerialisation import EXPANSION, LARGE

SHORT = 32  # a reduction of this many elements or fewer is a loop inside a thread
_MAX_WEIGHT = 96  # also bounds the depth to which stages.py recurses
_MAX_LOADS = 16
_MAX_HELD = 4  # temporaries that an inlined value may keep alive
_MAX_PIECES = 6
_MAX_REPEATED_COST = 128  # of a value that is made from scalars alone, as a random one is, for each reader to make it
_MOSTLY = 0.75  # a write that covers this much of its storage makes a whole new one


@dataclass(slots=True)
class _Summary:
    """What it takes to compute a value inside a reader."""

    weight: int = 0  # instructions in the kernel
    cost: int = 0  # work for each element
    loads: int = 0
    pieces: int = 0
    traffic: float = 0  # elements read from memory for the whole value
    held: frozenset[Value] = frozenset()  # staged values, about as large, that it reads
    replaced_by: frozenset[Value] = frozenset()  # writes in place to what it reads


class _Inliner:
    def __init__(self, values: Sequence[Value], target: Target) -> None:
        self.max_loads = min(_MAX_LOADS, target.max_buffers - 3)  # The rest are for a result and its partials.
        self.summaries: dict[Value, _Summary] = {}
        self.uses: dict[Value, set[tuple[Value, View]]] = defaultdict(set)
        self.replacing: dict[Value, Value] = {}
        for value in values:
            if value.kind is Kind.WRITE and not (value.coverage() >= _MOSTLY and value.rewrite_as_join()):
                self.replacing[value.old] = value
            for place, (operand, view) in enumerate(value.operands):
                self.uses[operand].add((value, view))
                if value.kind is Kind.PRODUCT:
                    operand.stage("a matrix product reads it")
                elif value.kind is Kind.CALL:
                    operand.stage("a kernel of the program's takes it")
                elif value.kind is Kind.GATHER and place == 0:
                    operand.stage("an index array reads it")
                elif view.dtype != operand.view.dtype:
                    operand.stage("it is viewed as another dtype")
            if value.kind is Kind.PRODUCT:
                value.stage("a matrix product is a library call")
            elif value.kind is Kind.CALL or (value.kind is Kind.WRITE and value.region is None):
                value.stage("a kernel of the program's writes it")

    def visit(self, value: Value) -> None:
        if value.kind is Kind.WRITE:
            self._settle_write(value)
        summary = self._summarise(value)
        while summary.weight > _MAX_WEIGHT or summary.loads > self.max_loads:
            inlined = [operand for operand, _ in value.operands if operand.inlined]
            if not inlined:
                break
            max(inlined, key=lambda operand: self.summaries[operand].weight).stage("its expression is too long")
            summary = self._summarise(value)
        self.summaries[value] = summary
        if value.inlined:
            value.stage(self._illegal(value, summary) or self._unprofitable(value, summary))

    def _settle_write(self, write: Value) -> None:
        """A simple write on top of a value that is not stored yet, such as a boundary condition, joins it."""
        old, source = write.old, self.summaries[write.operands[0].value]
        if old.inlined and self.summaries[old].pieces < _MAX_PIECES and source.cost <= 2 and write.rewrite_as_join():
            return
        old.stage("it is written in place")
        write.stage("it is a write in place")

    def _summarise(self, value: Value) -> _Summary:
        total = _Summary(weight=value.op.weight, cost=value.op.cost, pieces=max(len(value.boxes) - 1, 0))
        for operand, view in dict.fromkeys(value.operands[:-1] if value.kind is Kind.WRITE else value.operands):
            if operand.inlined:
                part = self.summaries[operand]
                total.weight += part.weight
                total.cost += part.cost
                total.loads += part.loads
                total.pieces += part.pieces
                total.traffic += part.traffic * view.footprint / operand.view.size
                total.held |= part.held
                total.replaced_by |= part.replaced_by
                continue
            total.weight += 1
            if operand.kind not in (Kind.SCALAR, Kind.POSITION):
                total.loads += 1
                total.traffic += view.footprint
                if operand.staged and operand.view.size * 2 > value.operands[0].view.size:
                    total.held |= {operand}
                if operand in self.replacing:
                    total.replaced_by |= {self.replacing[operand]}
        if value.kind is Kind.REDUCE:
            total.cost *= _extent(value)
        elif value.kind is Kind.GATHER:
            total.traffic += value.view.size
        return total

    def _illegal(self, value: Value, summary: _Summary) -> str:
        uses = self.uses[value]
        if value in self.replacing and len(uses) > 1:
            return "it is written in place"
        last_read = max(reader.entry for reader, _ in uses)
        for write in summary.replaced_by:
            if write.kind is Kind.WRITE and write.entry < last_read:
                cheaper_to_copy = write.view.size * EXPANSION <= value.view.size
                if not (cheaper_to_copy and write.rewrite_as_join()):
                    return "what it reads is overwritten before it is used"
        return ""

    def _unprofitable(self, value: Value, summary: _Summary) -> str:
        uses, size = self.uses[value], value.view.size
        reads = sum(view.size for _, view in uses)
        if len(summary.held) > _MAX_HELD:
            return "it would keep too many temporaries alive"
        if value.kind is Kind.REDUCE:
            extent = _extent(value)
            if extent > SHORT or reads > size or len(uses) > 1 or summary.held or summary.weight * extent > 320:
                return "it is a reduction"
            summary.weight += summary.weight * extent // 8
            return ""
        if (summary.weight <= 2 and summary.loads == 0) or (reads <= size and (len(uses) == 1 or summary.weight <= 24)):
            return ""
        if len(uses) == 1 or size == 1:
            cheap = summary.cost <= 1 or (reads - size) * summary.cost <= LARGE or (size == 1 and summary.weight <= 8)
            return "" if cheap and (len(uses) == 1 or summary.weight <= 8) else "it is broadcast"
        if any(view.size > size for _, view in uses):
            return "it is read several times"
        if summary.cost <= 2 and summary.weight <= 8 and summary.traffic <= 1.25 * size and len(uses) <= 4:
            return ""
        expands = len(uses) <= 8 and summary.traffic * EXPANSION <= size and size >= LARGE
        is_cheap = summary.cost <= _MAX_REPEATED_COST or summary.traffic > summary.loads
        return "" if expands and is_cheap else "it is read several times"


def _extent(reduction: Value) -> int:
    return math.prod(reduction.operands[0].view.shape[axis] for axis in reduction.axes)


def choose_stages(values: Sequence[Value], target: Target) -> None:
    """Set `staged` on the values that need it. Those that the caller wants stored are staged already."""
    inliner = _Inliner(values, target)
    for value in values:
        if value.kind in COMPUTED:
            inliner.visit(value)
