"""Recompute a large elementwise value after a library call, if its inputs take about as much memory or less.

A backward pass reads what the forward pass made long before. On a GPU the loads hide the cost of the arithmetic, so an
activation should keep its input and none of its intermediates.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.values import Graph, Operand, Value
from fuseline.graph.passes.fusion import LARGE_TEMPORARY

_BARRIERS = (Kind.PRODUCT, Kind.CALL)  # no kernel reaches across one
_MAX_COST = 48  # enough for a GELU
_MAX_STEPS = 24
_SLACK = 1.125  # for a bias, or a figure for each row


class _Chain(NamedTuple):
    steps: frozenset[Value]
    reads: frozenset[Value]


def _chains(values: list[Value], kept: Collection[Value]) -> dict[Value, _Chain]:
    """The values that are cheap to make again, from others that nothing overwrites."""
    replaced = {value.old for value in values if value.kind is Kind.WRITE}
    stored = {
        operand.value for value in values if value.kind in (*_BARRIERS, Kind.GATHER) for operand in value.operands
    }
    chains: dict[Value, _Chain] = {}
    for value in values:
        if value.kind is not Kind.MAP or value.view.size <= LARGE_TEMPORARY or value.op.loops:
            continue
        steps, reads = {value}, set[Value]()
        for operand, _ in value.operands:
            if operand in chains:
                steps |= chains[operand].steps
                reads |= chains[operand].reads
            elif operand.kind not in (Kind.SCALAR, Kind.POSITION):
                reads.add(operand)
        cheap = len(steps) <= _MAX_STEPS and sum(step.op.cost for step in steps) <= _MAX_COST
        lighter = sum(read.nbytes for read in reads) <= _SLACK * value.nbytes and replaced.isdisjoint(reads)
        if cheap and lighter and not (value in kept or value in stored or value in replaced):
            chains[value] = _Chain(frozenset(steps), frozenset(reads))
    return chains


def recompute_late(graph: Graph, kept: Collection[Value]) -> None:
    values = graph.needed_by(kept)
    if not any(value.kind in _BARRIERS for value in values) or not (chains := _chains(values, kept)):
        return
    ordered: list[Value] = []
    made: dict[Value, Value] = {}  # since the last barrier: each chain's value, or its twin
    read: set[Value] = set()

    def local(operands: list[Operand], entry: int) -> list[Operand]:
        """A twin stands where its reader does, so that what it reads is known to be needed until then."""
        for value, _ in operands:
            if value in chains and value in read and value not in made:
                made[value] = replace(value, entry=entry, operands=local(recorded[value], entry))
                ordered.append(made[value])
        return [Operand(made.get(value, value), view) for value, view in operands]

    needed, recorded = set(values), {value: value.operands for value in chains}
    for value in graph.values:
        if value in needed:
            if value.kind in _BARRIERS:
                made.clear()
            value.operands = local(value.operands, value.entry)
            read.update(operand.value for operand in value.operands)
            if value in chains:
                made[value] = value
        ordered.append(value)
    graph.values = ordered
