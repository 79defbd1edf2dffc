"""Run a plan many times in a row, with the results of each run as inputs of the next.

Nothing is copied in between. The blocks exchange their buffers, and that comes round after a few runs, so a whole
number of rounds can be one graph.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from fuseline.backends.protocol import Graph, Memory
from fuseline.graph.plan import Plan
from fuseline.profiling.counters import counters
from fuseline.profiling.lines import Site
from fuseline.runtime.launch.graphs import exact_bytes
from fuseline.runtime.launch.replay import Replay
from fuseline.runtime.memory.pool import Buffer
from fuseline.runtime.memory.residency import Residency

_LAUNCHES = 32  # in a graph, at least. Starting one takes a GPU as long as two or three small kernels.
_LONGEST_ROUND, _KEPT_GRAPHS = 24, 4
_graphs = WeakKeyDictionary[Replay, dict[object, Graph | None]]()  # by addresses and scalars: loops may share a plan


@dataclass(slots=True)
class Repetition:
    feedback: Sequence[tuple[int, int]]  # the slot of each input that changes, and the slot of its next value
    wanted: int
    done: int = 1  # It is never more than one if the buffers cannot go round.

    def _cycles(self, plan: Plan) -> list[list[int]] | None:
        """Each block of a cycle gets the buffer of the next. None if some value is in no block."""
        inputs = {slot: block for block, slot in plan.inputs}
        results = inputs | {slot: block for slot, block, _ in plan.outputs}
        if not all(slot in results for _, slot in self.feedback):
            return None
        sources = {inputs[target]: results[source] for target, source in self.feedback if target in inputs}
        cycles = []
        for first in sorted(sources, key=set(sources.values()).__contains__):  # The last of a chain gets a free buffer.
            if first in sources:
                cycles.append(cycle := [first])
                while (block := sources.pop(cycle[-1], first)) != first:
                    cycle.append(block)
        return [cycle for cycle in cycles if len(cycle) > 1]

    def run_ahead(
        self,
        replay: Replay,
        buffers: Sequence[Buffer],
        scalars: Sequence[Any],
        sites: Sequence[Site | None],
        on: Residency,
    ) -> Sequence[Buffer]:
        """Make every run but the last, and give the buffers for that one."""
        plan = replay.executable.plan
        if self.wanted == 1 or (cycles := self._cycles(plan)) is None:
            return buffers
        if any(buffers[a].memory.nbytes < plan.block_sizes[b] for cycle in cycles for a in cycle for b in cycle):
            return buffers
        if (period := math.lcm(*map(len, cycles))) > _LONGEST_ROUND:
            return buffers
        rounds = [list(buffers) for _ in range(period)]
        for number, blocks in enumerate(rounds):
            for cycle in cycles:
                for place, block in enumerate(cycle):
                    blocks[block] = buffers[cycle[(place + number) % len(cycle)]]
        memories, ahead = [[buffer.memory for buffer in blocks] for blocks in rounds], self.wanted - 1
        in_graphs = _launch_graphs(replay, memories, scalars, sites, on, ahead)
        for number in range(in_graphs, ahead):
            replay.launch(memories[number % period], scalars, sites, on)
        counters.launches += ahead * replay.executable.launches
        self.done = self.wanted
        return rounds[ahead % period]


def _launch_graphs(
    replay: Replay,
    rounds: Sequence[Sequence[Memory]],
    scalars: Sequence[Any],
    sites: Sequence[Site | None],
    on: Residency,
    most: int,
) -> int:
    """Make as many of the runs as graphs can, and give their number. A profile needs each launch by itself."""
    executable, order, backend = replay.executable, on.order, on.backend
    runs = [*rounds] * -(-_LAUNCHES // (len(rounds) * executable.launches))
    if order.clock.on or most < len(rounds) + 2 * len(runs) or not executable.capturable:
        return 0
    known, done = _graphs.setdefault(replay, {}), 0
    key = tuple(block.handle for blocks in rounds for block in blocks), exact_bytes(scalars)
    if key not in known:
        for blocks in rounds:  # A library sets itself up in its first call, which a capture does not allow.
            replay.launch(blocks, scalars, sites, on)
        calls = [(launch, pick(blocks), its(scalars)) for blocks in runs for launch, pick, its in executable.calls]
        issue = partial(_issue, replay, runs, scalars, on)
        graph = backend.chain(calls) or (backend.capture(order.main, issue) if on.config.cuda.graphs else None)
        known[key], done = graph, len(rounds)
        if len(known) > _KEPT_GRAPHS:
            del known[next(iter(known))]
    if (graph := known[key]) is None:
        return done
    order.before(order.main, rounds[0])
    try:
        backend.repeat(graph, times := (most - done) // len(runs), order.main)
    finally:
        order.after(order.main, rounds[0])
    return done + times * len(runs)


def _issue(replay: Replay, runs: Sequence[Sequence[Memory]], scalars: Sequence[Any], on: Residency) -> None:
    for blocks in runs:
        replay.executable.issue(blocks, scalars, on.order, spread=True)
