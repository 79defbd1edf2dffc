"""Run many iterations at once, and put them on the tape as one step.

What the backward pass needs is stacked as the loop goes, while there is room. Otherwise only the state is kept, at the
start of each segment, and the backward pass runs each segment again to fill its stacks. Segments have about the root of
the number of iterations, so the memory for both grows as that root.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.array import wrap
from fuseline.arrays.memo import remember
from fuseline.arrays.tracking import unobserved
from fuseline.arrays.writing import assign, copied
from fuseline.config import Config
from fuseline.profiling.counters import counters
from fuseline.runtime.log import facts, recorder
from fuseline.runtime.log.checks import verdict_on
from fuseline.runtime.log.flush import flush_all
from fuseline.runtime.log.records import caller, lock
from fuseline.runtime.memory.residency import to_host
from fuseline.runtime.memory.storage import Data, Storage, Tracked
from fuseline.transforms.gradients.sums import Sums
from fuseline.transforms.gradients.tape import Node, Repeated, Tape
from fuseline.transforms.looping.items import Items
from fuseline.transforms.looping.iteration import Iteration, NotRepeatable, Numbers, Places
from fuseline.transforms.looping.programs import (
    COUNTER,
    Name,
    Program,
    backward_program,
    dense_storage,
    forward_program,
)
from fuseline.transforms.observer import Saved, whole_of
from fuseline.transforms.tracing.snapshot import Snapshot

_LONGEST_RUN, _SHORTEST_SEGMENT, _SHORTEST_TABLE = 1 << 20, 16, 256  # iterations
_STACKS_SHARE = 4  # Stacks may take one part in so many of the budget.
_COPIED_FOR_EACH = 1 << 20  # bytes of large arrays that one iteration saves enough time to copy
_FEWEST_OPERATIONS = 4  # in a run. Python differentiates three small ones in the time that it takes to start one.
_KEPT_PROGRAMS = 32

Tables = Mapping[int, NDArray[Any]]  # by cell


@dataclass(eq=False)
class _Segment:
    iteration: Iteration
    fixed: Mapping[int, Saved]  # by place
    rows: int  # of its stacks
    checkpoint: dict[Name, Storage] | None = None
    stacks: dict[Name, Storage] | None = None
    tables: list[Tables] = field(default_factory=list)
    length: int = 0


@dataclass
class Capture:
    """What the loops of one gradient share."""

    tape: Tape
    stacked: int = 0  # bytes
    iterations: int = 0  # that have checkpoints
    last: _Segment | None = None
    left: Sequence[object] = ()  # what tells that each place still has the values with which that segment ended


class _Piece(NamedTuple):
    segment: _Segment
    start: int
    length: int


def _rows_for(count: int) -> int:
    """Few lengths, since each has a plan of its own. At most a fifth is wasted."""
    step = 1 << max(count.bit_length() - 3, 0)
    return -(-count // step) * step


def _program(iteration: Iteration, kind: str, count: int, rows: int = 0, idle: Places = frozenset()) -> Program:
    """One that goes `backward`, but not from the `idle` places, or forward while it `saves` and while it `checks`."""
    if not (iteration.cells or iteration.work.tests):
        count = 0
    length = max(1 << (count - 1).bit_length(), _SHORTEST_TABLE)
    if (key := (kind, length, rows, idle)) not in iteration.programs:
        lengths = {"table": length, "saved": rows} | ({"flags": length} if "checks" in kind else {})
        if kind == "backward":
            program = backward_program(iteration, lengths | {"flags": rows}, idle)
        else:
            wanted = _program(iteration, "backward", count, rows).inputs if "saves" in kind else ()
            program = forward_program(iteration, lengths, wanted)
        remember(iteration.programs, key, program, _KEPT_PROGRAMS)
    return iteration.programs[key]  # type: ignore[no-any-return]


def _launch(
    program: Program, given: Mapping[Name, Storage], tables: Tables, start: int, count: int, on: Iteration
) -> Any:
    """An input that is not given has no values yet."""
    inputs = dict(given)
    for name in program.inputs.keys() - given.keys():
        whole, host = program.shapes[name], None
        if name == COUNTER:
            host = np.array(start, np.int64)
        elif name[0] == "table":
            host, values = np.zeros(whole.shape, whole.dtype), tables[name[1][0]]
            with np.errstate(over="ignore"):
                host[: len(values), 0] = values
        inputs[name] = Storage(Data(whole, host))
    return program.run(inputs, count, on.config)


def _copies(storages: Mapping[Name, Storage]) -> dict[Name, Storage]:
    with unobserved():
        found = {name: copied(whole_of(each), recorded=True)._storage for name, each in storages.items()}
    _settle(found.values())
    return found


def _settle(storages: Iterable[Storage]) -> None:
    """Give them data, and leave nothing in the log that may still read it."""
    recorder.evaluate(storages)
    flush_all()


def _first_error(program: Program, results: Mapping[Name, Storage], rows: slice, config: Config) -> Exception | None:
    for test in program.tests:
        data = results["flags", test.error_flag].data
        assert data is not None
        for row in np.unique(to_host(data, config).reshape(data.whole.shape)[rows], axis=0):
            if (error := verdict_on(row, test.handler, test.place)) is not None:
                return error
    return None


def _only(kind: str, storages: Mapping[Name, Storage]) -> dict[Name, Storage]:
    return {name: storage for name, storage in storages.items() if name[0] == kind}


def _marks(snapshot: Snapshot) -> list[object]:
    return [facts.watched(each) if type(each) in (Storage, Tracked) else object() for each in snapshot.storages]


def _is_continued(current: Capture, iteration: Iteration, snapshot: Snapshot) -> bool:
    last, marks = current.last, _marks(snapshot)
    return last is not None and last.iteration is iteration and all(map(operator.is_, marks, current.left))


def _forward(
    current: Capture, iteration: Iteration, snapshot: Snapshot, tables: Tables, count: int
) -> tuple[dict[Name, Storage], list[tuple[_Piece, Tables]]] | None:
    """The state after so many iterations, and the pieces for the backward pass. None if one of their checks fails."""
    given = {("place", place): storage for place, storage in enumerate(snapshot.storages)}
    state = _copies({("place", place): given["place", place] for place in iteration.state})
    fixed, segment, pieces = None, None, list[tuple[_Piece, Tables]]()
    is_stacked, rows = False, _rows_for(count)
    if any(iteration.is_tracked[place] for place in iteration.state):
        backward = _program(iteration, "backward", count, rows if count >= _SHORTEST_SEGMENT else _SHORTEST_SEGMENT)
        fixed = {n: current.tape.save(x) for n, x in enumerate(snapshot.storages) if n not in iteration.state}
        _settle(each.storage for each in fixed.values())
        nbytes = sum(whole.nbytes for name, whole in backward.shapes.items() if name[0] == "saved")
        room = backward.device.residency.pool.budget // _STACKS_SHARE - current.stacked
        if is_stacked := count >= _SHORTEST_SEGMENT and nbytes <= room:
            segment, current.stacked = _Segment(iteration, fixed, rows), current.stacked + nbytes
        else:
            segment = current.last if _is_continued(current, iteration, snapshot) else None
            rows = _rows_for(max(math.isqrt(current.iterations + count), _SHORTEST_SEGMENT))
    done, start = 0, segment.length if segment else 0
    while done < count:
        if fixed is not None and (segment is None or start == segment.rows):
            kept = _copies({name: each for name, each in state.items() if name[1] not in iteration.unread})
            segment, start = _Segment(iteration, fixed, rows, kept), 0
        length = min(count - done, segment.rows - start if segment else count)
        own = {cell: values[done : done + length] for cell, values in tables.items()}
        program = _program(iteration, "checks saves" if is_stacked else "checks", length, rows * is_stacked)
        results = _launch(program, given | state, own, 0, length, iteration)
        if _first_error(program, results, slice(length), iteration.config):
            return None
        if segment is not None:
            pieces.append((_Piece(segment, start, length), own))
            segment.stacks = _only("saved", results) if is_stacked else None
        state, done, start = _only("place", results), done + length, start + length
    return state, pieces


def _backward(pieces: list[_Piece], starts: Mapping[int, Node], ends: Mapping[int, Node], sums: Sums) -> None:
    iteration = pieces[0].segment.iteration
    if all(sums.get(node) is None for place, node in ends.items() if place in iteration.state):
        return
    with lock:
        taken, live = set[Storage](), frozenset(place for place, node in ends.items() if sums.get(node) is not None)
        gradients = {("gradient", n): dense_storage(sums.writable(x), x.whole, taken) for n, x in ends.items()}
        for node in ends.values():
            sums.pop(node)
        while pieces:
            segment, start, length = pieces.pop()
            earlier = iteration.origins(live)
            if length > 1 and (iteration.idle(earlier) != iteration.idle(live | earlier)):
                pieces.append(_Piece(segment, start, length - 1))  # Only the last of some result counts.
                start, length = start + length - 1, 1
            idle, live = iteration.idle(live | earlier), earlier
            fixed = {("place", place): saved.current() for place, saved in segment.fixed.items()}
            _settle([*gradients.values(), *fixed.values()])
            if len(segment.tables) > 1:
                segment.tables = [{n: np.concatenate([x[n] for x in segment.tables]) for n in iteration.cells}]
            if segment.stacks is None:
                again, state = _program(iteration, "saves", segment.length, segment.rows), segment.checkpoint or {}
                results = _launch(again, fixed | state, segment.tables[0], 0, segment.length, iteration)
                segment.checkpoint, segment.stacks = None, _only("saved", results)
                del results, state
            program, given = _program(iteration, "backward", segment.length, segment.rows, idle), fixed | segment.stacks
            results = _launch(program, given | gradients, segment.tables[0], start + length - 1, length, iteration)
            if error := _first_error(program, results, slice(start, start + length), iteration.config):
                raise error
            gradients = _only("gradient", results)
            segment.stacks, given = segment.stacks if start else None, {}
        for place, node in starts.items():
            if place in live:
                sums.add_whole(node, wrap(gradients["gradient", place], node.whole), own=True)


def _advance(iteration: Iteration, body: Any, snapshot: Snapshot, values: Sequence[Any], numbers: Numbers) -> Snapshot:
    """Leave the program's variables as those iterations would. Storages that they make have no data yet."""
    count, least = numbers.iterations, iteration.depth
    for _ in range(min(count, least + (count - least) % iteration.period)):
        iteration.effects.apply(snapshot, list(iteration.work.new_storages().values()), numbers.last)
        found = snapshot.watch.look(body, values)
        assert not isinstance(found, str), found
        snapshot = found
    return snapshot


def run(
    current: Capture, iteration: Iteration, body: Any, before: Snapshot, items: Items, position: int, most: int
) -> int:
    """Gives the number of iterations, which is 0 if Python is to run the next. The caller holds the lock."""
    most, tape = min(most, _LONGEST_RUN), current.tape
    if any(before.holder(slot) is each for each in items.lists() for slot in iteration.effects.slots):
        raise NotRepeatable("it changes the list that it goes over")
    numbers = iteration.numbers(before.contents.numbers, items.keys_from(position, most), most)
    if numbers.iterations == 1 and iteration.is_the_recorded_one(before.contents.numbers):
        return 0
    if numbers.iterations * max(len(iteration.work.operations) - len(iteration.work.given), 1) < _FEWEST_OPERATIONS:
        return 0
    if sum(iteration.wholes[place].nbytes for place in iteration.large) >= _COPIED_FOR_EACH * numbers.iterations:
        return 0
    nodes = list(map(tape.node_of, before.storages))
    if numbers.iterations < len(iteration.state) and list(map(bool, nodes)) != iteration.is_tracked:
        return 0
    _settle(before.storages)
    if (found := _forward(current, iteration, before, numbers.tables, numbers.iterations)) is None:
        return 0
    state, pieces = found
    after = _advance(iteration, body, before, items.arguments(position), numbers)
    for place in iteration.state:
        storage, result, whole = after.storages[place], state["place", place], iteration.wholes[place]
        if storage not in before.storages:
            storage.data = result.data
        elif iteration.is_written(place, numbers.iterations):
            with unobserved():
                assign(wrap(storage, whole), wrap(result, whole))
        else:
            continue
        if iteration.is_tracked[place]:
            tape.track(storage)
    if pieces:
        for (segment, _, length), tables in pieces:
            segment.tables.append(tables)
            segment.length, current.iterations = segment.length + length, current.iterations + length
        starts = {place: node for place, node in enumerate(nodes) if node}
        ends = {
            place: tape.node_of(after.storages[place]) or Node(whole)
            for place, whole in enumerate(iteration.wholes)
            if iteration.is_tracked[place]
        }
        tape.steps.append(Repeated(partial(_backward, [piece for piece, _ in pieces], starts, ends), caller()))
        current.last, current.left = segment if segment.checkpoint is not None else None, _marks(after)
    counters.loop_entries += 1
    return numbers.iterations
