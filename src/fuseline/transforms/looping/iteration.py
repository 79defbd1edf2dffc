"""A recorded iteration that leaves the program's variables as it found them, but for their values.

Each storage that it can see has a *place*. The next iteration finds in that place a storage that this one made, or one
from another place, or the same one. A place that keeps its storage and is never written to is *fixed*. Any other is
part of the loop's *state*.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.config import Config
from fuseline.graph.ir.entries import tainted
from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.view import View
from fuseline.runtime.device import device_for, host
from fuseline.runtime.memory.placement import on_device
from fuseline.runtime.stepping import work_of
from fuseline.transforms.gradients.tape import Node
from fuseline.transforms.tracing.snapshot import Snapshot
from fuseline.transforms.tracing.trace import Trace
from fuseline.transforms.tracing.work import Cell

_PART = 4  # A storage of which no operation reads more than one part in so many is not saved whole.
_SMALL = 256  # elements, which are saved whole all the same
# Elements of work in an iteration that take a CPU as long as its few kernels take to start on a GPU.
_WORTH_A_GPU = 100_000

Places = frozenset[int]


class NotRepeatable(Exception):
    """The message says why."""


class Numbers(NamedTuple):
    """What the program's own arithmetic gives in some iterations."""

    iterations: int
    tables: Mapping[int, NDArray[Any]]  # by cell: its value in each iteration
    last: Sequence[Any]  # all the cells of the last iteration


class Iteration:
    def __init__(
        self,
        trace: Trace,
        before: Snapshot,
        wholes: Sequence[View],
        nodes: Sequence[Node | None],
        result: bool | None,
        config: Config,
    ) -> None:
        self.work, self.effects, self._played = trace.work, trace.effects, trace.played
        self.wholes, self.result, self.is_tracked = wholes, result, [node is not None for node in nodes]
        self._numbers, self._recorded = before.watch.numbers, repr(before.contents.numbers)
        self._known: tuple[object, Numbers] = None, Numbers(0, {}, ())  # the last question, and its answer
        self._counts = trace.has_arithmetic or any(leaf.slot for leaf in self._numbers)
        operations = self.work.operations
        self.cells = sorted({x.number for each in operations for x in each.scalars if type(x) is Cell})
        if trace.draws:
            raise NotRepeatable("it draws random numbers")
        if not self.effects.can_be_repeated:
            raise NotRepeatable("it leaves a number or an empty array that cannot be followed")
        if any(node.refusal for node in nodes if node):
            raise NotRepeatable("one of its arrays has no gradient")
        if any(each.entry[0].call and Cell in map(type, each.scalars) for each in operations):
            raise NotRepeatable("it gives a kernel a number that changes")
        self._find_places()
        self.config = self._settings(config)
        self.gpu = "" if (device := device_for(self.config)) is host(config) else str(device)
        self.programs: dict[object, Any] = {}

    def _find_places(self) -> None:
        work, successors = self.work, self.effects.successors
        self.written = {work.given[slot] for slot in work.written if slot in work.given}
        self.state = [place for place, each in enumerate(successors) if each != (False, place) or place in self.written]
        # A chain of places either comes round, or ends in a new storage. That takes `depth` iterations at most.
        self.period, self.depth, self.lasting = 1, 1, set[int]()
        for place in self.state:
            at, length = successors[place], 1
            while not at.is_made and at.number != place:
                at, length = successors[at.number], length + 1
            if at.is_made:
                self.depth = max(self.depth, length)
            else:
                self.period = int(np.lcm(self.period, length))
                self.lasting.add(place)
        # The program may hold an array that the loop writes to and then drops, so Python runs those iterations.
        self.lead = self.depth if self.written - self.lasting else 0
        reads = dict.fromkeys(self.state, 0)  # the most elements that one operation takes
        for (signature, *slots), _, _ in work.operations:
            views = [arg.view for arg in signature.args if arg.source is Kind.INPUT]
            read = () if signature.kind is Kind.BLANK else slots[signature.kind is Kind.WRITE :]
            for slot, view in zip(read, views, strict=True):
                if (place := work.given.get(slot, -1)) in reads:
                    reads[place] = max(reads[place], self.wholes[place].size if signature.call else view.footprint)
                    reads[place] = max(reads[place], signature.out.size * (signature.kind is Kind.GATHER))
        self.large = {place for place in self.lasting if max(_PART * reads[place], _SMALL) < self.wholes[place].size}
        self.unread = {place for place in self.lasting if not reads[place] and successors[place].number == place}

    def _settings(self, config: Config) -> Config:
        signatures = [each.entry[0] for each in self.work.operations]
        device = self.work.device or device_for(config)
        is_small = sum(map(work_of, signatures)) < _WORTH_A_GPU and not any(each.call for each in signatures)
        placed = on_device(host(config) if is_small and config.min_gpu_elements else device, config)
        return placed.replace(min_gpu_elements=0, execution_mode="deferred")

    def numbers(self, first: Sequence[Any], keys: Mapping[int, Sequence[Any]], most: int) -> Numbers:
        """Of as many iterations as take the recorded way. `keys` has the numbers among their arguments."""
        if not (self.cells or self._counts):
            return Numbers(most, {}, first)
        if self._known[0] == (question := (repr(first), keys, most)):
            return self._known[1]
        given = [(cell, keys[(x.root or 0) - 1], x.kind) for cell, x in enumerate(self._numbers) if not x.slot]
        numbers, rows, last, cells = list(first), [], first, self.cells
        for position in range(most):
            for cell, column, _ in given:
                numbers[cell] = column[position]
            if any(type(numbers[cell]) is not kind for cell, _, kind in given):
                break
            if (played := self._played(numbers)) is None:
                break
            rows.append([played[cell] for cell in cells])
            numbers, last = self.effects.next_numbers(played), played
        tables = {cell: np.array(column) for cell, column in zip(cells, zip(*rows, strict=True), strict=False)}
        found = Numbers(len(rows), tables, last)
        if all(type(column) is range for column in keys.values()):  # In a list, 1 would equal 1.0.
            self._known = question, found
        return found

    def is_the_recorded_one(self, numbers: Sequence[Any]) -> bool:
        """Whether these numbers change in the loop, and are those that it was recorded with. It may serve no others."""
        return self._counts and repr(numbers) == self._recorded

    def is_written(self, place: int, iterations: int) -> bool:
        """Whether they have written to the storage that they leave in this place, which existed before them."""
        for _ in range(min(iterations, len(self.state))):
            if (place := self.effects.successors[place].number) in self.written:
                return True
        return False

    @cached_property
    def _flows(self) -> dict[int, Places]:
        """For each place with a gradient, those whose next values depend on it."""
        work, flows, tracked = self.work, {}, [place for place, each in enumerate(self.is_tracked) if each]
        entries, made = [each.entry for each in work.operations], list(work.made)
        following = [(place, *self.effects.successors[place]) for place in tracked]
        for source in tracked:
            slots = tainted(entries, [slot for slot, place in work.given.items() if place == source])
            kept = {source, *(place for slot, place in work.given.items() if slot in slots)}
            flows[source] = frozenset(n for n, is_made, x in following if (made[x] in slots if is_made else x in kept))
        return flows

    def serves(self, is_tracked: Sequence[bool]) -> bool:
        """Whether it is right where only these places have a gradient yet, since that spreads to all of its own."""
        reached, flows = {place for place, each in enumerate(is_tracked) if each}, self._flows
        for _ in self.state if reached <= flows.keys() else ():
            reached = {each for place in reached for each in flows[place]}
        return reached == flows.keys()

    def origins(self, places: Places) -> Places:
        """Those on which these depend, one or more iterations later."""
        found = frozenset[int]()
        while more := {n for n, its in self._flows.items() if n not in found and not its.isdisjoint(places | found)}:
            found |= more
        return found

    def idle(self, live: Places) -> Places:
        """The other places that an iteration computes. A zero gradient would cost time there, and may give NaN."""
        successors = ((place, *self.effects.successors[place]) for place in self._flows.keys() - live)
        return frozenset(place for place, is_made, number in successors if is_made or number in self.written)
