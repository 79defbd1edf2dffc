"""Keep a live value as the operations that make it, when those read far less than it would take to store.

Such a rematerialised value ("remat") is carried into the next log, so a named N x N intermediate costs no memory
unless something reads it whole. Its inputs are stored, and no write in place may replace them.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.values import Graph, Value

EXPANSION = 8  # a value expands if it is this many times larger than what it reads
LARGE = 1 << 16  # elements; storing less is cheaper than carrying it
_MAX_STEPS = 64  # over all rematerialised values, since each flush records them again
_MAX_COST = 128


@dataclass
class Rematerialised:
    steps: set[Value]
    inputs: dict[Value, None]


def _rematerialised(graph: Graph, root: Value, room: int) -> Rematerialised | None:
    remat, waiting = Rematerialised(set(), {}), [root]
    while waiting and len(remat.steps) <= room:
        value = waiting.pop()
        if value in graph.recorded and value.view.size * EXPANSION > root.view.size:
            if value not in remat.steps:
                remat.steps.add(value)
                waiting += graph.recorded[value]
        elif value.kind not in (Kind.SCALAR, Kind.POSITION):
            remat.inputs[value] = None
            if sum(source.view.size for source in remat.inputs) * EXPANSION > root.view.size:
                return None
    return remat if len(remat.steps) <= room and sum(step.op.cost for step in remat.steps) <= _MAX_COST else None


def choose_rematerialised(graph: Graph, candidates: Iterable[Value]) -> dict[Value, Rematerialised]:
    replacing = {value.old: value for value in graph.values if value.kind is Kind.WRITE}
    remats: dict[Value, Rematerialised] = {}
    steps: set[Value] = set()
    for value in candidates:
        remat = (
            _rematerialised(graph, value, _MAX_STEPS) if value in graph.recorded and value.view.size >= LARGE else None
        )
        if remat is None or len(steps | remat.steps) > _MAX_STEPS:
            continue
        writes = [replacing[source] for source in remat.inputs if source in replacing]
        if all(write.kind is Kind.JOIN or write.rewrite_as_join() for write in writes):
            remats[value] = remat
            steps |= remat.steps
    return remats
