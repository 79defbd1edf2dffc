"""One call of a function, recorded so that it can be run again on other arrays with no Python."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fuseline.arrays.symbolic import TRACED, ScalarTape, TracedNumber, traced
from fuseline.config import Config, settings
from fuseline.numpy.dispatch.redraws import Recording
from fuseline.runtime.device import device_for
from fuseline.runtime.launch.streams import chosen_stream_set
from fuseline.runtime.log import facts, recorder
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.flush import flush, flush_all
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory import sharing
from fuseline.runtime.memory.storage import Data, epochs
from fuseline.transforms.tracing.effects import Effects, UnsupportedInTrace, layout, plain
from fuseline.transforms.tracing.error_flags import pack_error_flags
from fuseline.transforms.tracing.moving import Source, with_moving_views
from fuseline.transforms.tracing.snapshot import Leaf, Snapshot
from fuseline.transforms.tracing.work import Cell, Operation, Test, Work

RUNS_A_LOOP = "it differentiates a long loop, which runs faster as a loop"


def _played(tape: ScalarTape, numbers: Sequence[Any]) -> list[Any] | None:
    """None also if the function's arithmetic on these numbers raises, which is for its own Python to handle."""
    try:
        return tape.play(numbers)
    except ArithmeticError:
        return None


class Refusal(NamedTuple):
    """Calls whose branches go the same way run plainly."""

    reason: str
    tape: ScalarTape
    may_pass: bool = False  # whether only a first call is likely to be like this

    def applies_to(self, snapshot: Snapshot) -> bool:
        return _played(self.tape, snapshot.contents.numbers) is not None


def _operations(tracer: Recording) -> list[Operation]:
    """A float that an operation took and did not pass on as it was is pinned."""
    tape, operations = tracer.tape, []
    unused = tape.handed_out.copy()
    for number, (entry, _, given, site) in enumerate(log.records):
        scalars = [Cell(tape.handed_out[id(x)][1]) if id(x) in tape.handed_out else x for x in given]
        for x in given:
            unused.pop(id(x), None)
        cells = tracer.keys.get(number, ())
        operations.append(Operation(entry, (*map(Cell, cells), *scalars[len(cells) :]), site))
    for value, cell in unused.values():
        tape.pin(cell, value)
    return operations


def _sources(before: Snapshot, effects: Effects, tracer: Recording) -> list[Source]:
    watch, first = before.watch, len(before.watch.numbers)
    given = [(before.arrays[number], cell) for cell, number in enumerate(watch.moving, first)]
    sources = [Source(array._storage.slot, array._view, cell) for array, cell in given]
    sources += [Source(each[0] if isinstance(each[0], int) else each[0].slot, *each[1:]) for each in tracer.slices]
    fixed = effects.viewed | {storage.slot for storage in before.storages if not recorder.has_ample_room(storage)}
    return [each._replace(may_move=each.slot not in fixed and not watch.sees_offsets) for each in sources]


class Trace:
    """Built from the log, straight after the call."""

    def __init__(self, before: Snapshot, effects: Effects, tracer: Recording) -> None:
        if log.device is not None and not log.device.backend.host_memory:
            pack_error_flags()
            if tracer.refusal:  # That filled the log, which has run.
                raise UnsupportedInTrace(tracer.refusal)
        given = {storage.slot: number for number, storage in enumerate(before.storages) if storage.slot >= 0}
        constants = {storage.slot: storage.data for storage in tracer.constants if storage.slot >= 0}
        tests = [Test(check.error_flag.slot, check.handler, check.poisoned, check.place) for check in log.checks]
        made = dict.fromkeys([*effects.made, *(test.error_flag for test in tests)])
        if log.inputs.keys() - given.keys() - constants.keys():
            raise UnsupportedInTrace("it reads an array that it reaches in a way that cannot be followed")
        known = {*given, *constants, *made}
        known.update(slot for slot, storage in log.reachable().items() for tape in log.tapes if tape.has_saved(storage))
        if log.reachable().keys() - known and (gc.collect(), escaped := log.reachable().keys() - known)[1]:
            raise UnsupportedInTrace(
                f"the array made at {log.line(min(escaped))} outlives the call without being returned"
            )
        reachable = log.reachable()
        placements = {slot: (reachable[slot].device, reachable[slot].committed) for slot in made}
        stopped = dict.fromkeys(tracer.stopped)
        self.work = Work(log.device, _operations(tracer), given, constants, tracer.arrays, placements, tests, stopped)
        self.effects, self._tape, self._sources = effects, tracer.tape, _sources(before, effects, tracer)
        self._keep_draws(tracer, before)

    def _keep_draws(self, tracer: Recording, before: Snapshot) -> None:
        if tracer.has_floats and (self._tape.has_checks or before.watch.sees_types):
            raise UnsupportedInTrace("it draws a Python float, and uses a number for more than arithmetic")
        places = {id(container): number for number, container in enumerate(before.containers)}
        self._redraws = []
        for generator, draw, cells in tracer.redraws:
            place, cell = places.get(id(generator)), tracer.generators.get(id(generator))
            if generator is not None and place is None and cell is None:
                raise UnsupportedInTrace("it draws from a generator that it reaches in a way that cannot be followed")
            self._redraws.append((place, cell, draw, cells))

    @property
    def draws(self) -> bool:
        return bool(self._redraws)

    def let_views_move(self, earlier: Trace, snapshot: Snapshot) -> bool:
        """If only the offsets of its slices kept the earlier trace from this call, serve any offsets from now on."""
        if not (self._sources and earlier._sources) or _played(earlier._tape, snapshot.contents.numbers) is None:
            return False
        if work := with_moving_views(earlier.work, earlier._sources, self.work, self._sources, self._tape):
            self.work, self._sources = work, []
        return work is not None

    @property
    def has_arithmetic(self) -> bool:
        return bool(self._tape.steps)

    @property
    def has_numbers_at_large(self) -> bool:
        """Whether something still holds a traced number, which now stands for the value of that one call."""
        return any(number() is not None for number in self._tape.numbers)

    def played(self, numbers: Sequence[Any]) -> list[Any] | None:
        """The cells for a call with these numbers, without its draws. None if the trace does not serve it."""
        if (cells := _played(self._tape, numbers)) is None:
            return None
        return None if self._sources and any(cells[each.cell] != each.offset for each in self._sources) else cells

    def applies_to(self, snapshot: Snapshot) -> bool:
        return self.played(snapshot.contents.numbers) is not None

    def cells(self, snapshot: Snapshot) -> Sequence[Any] | None:
        """None if the trace does not serve this call. That is tried before any generator advances."""
        tape, numbers = self._tape, snapshot.contents.numbers
        if (cells := self.played(numbers)) is None:
            return None
        for place, cell, draw, drawn in self._redraws:
            generator = snapshot.containers[place] if place is not None else None if cell is None else cells[cell]
            for own, value in zip(drawn, draw(generator), strict=True):
                cells[own], tape.steps[own - tape.arguments] = value, (None, value)
        return _played(tape, numbers) if self._redraws else cells

    def replay(self, snapshot: Snapshot, cells: Sequence[Any], config: Config) -> Any:
        """The caller holds the lock, and none of the snapshot's storages is in the log."""
        return self.effects.apply(snapshot, self.work.run(snapshot.storages, cells, config), cells)

    def raise_errors(self, snapshot: Snapshot) -> None:
        """Raise what the call's checks found, unless that may wait. It has made later writes too, so those raise."""
        work = self.work
        if not work.tests or work.device is None or recorder.may_wait_on(work.device):
            return
        try:
            recorder.raise_deferred_errors()
        except Exception as error:
            for storage in (snapshot.storages[number] for slot, number in work.given.items() if slot in work.written):
                if storage not in getattr(error, "unchanged", ()):
                    storage.data = Data.failed(log.whole(storage), error)
            epochs.end()
            raise


def _with_traced_numbers(before: Snapshot, tracer: Recording, values: Sequence[Any]) -> list[Any]:
    """The arguments. Those that are kept in objects are replaced there."""
    arguments, tape = list(values), tracer.tape
    for cell, (leaf, value) in enumerate(zip(before.watch.numbers, before.contents.numbers, strict=False)):
        if leaf.slot is None:
            arguments[(leaf.root or 0) - 1] = traced(tape, value, cell)
        elif leaf.slot.get(holder := before.holder(leaf.slot)) is value:
            leaf.slot.set(holder, traced(tape, value, cell))
        else:
            tracer.disturbed = True
    return arguments


def _take_back_numbers(before: Snapshot) -> dict[Leaf, TracedNumber]:
    left = {}
    for leaf in (*before.watch.numbers, *before.watch.values):
        if leaf.slot is not None and type(found := leaf.slot.get(before.holder(leaf.slot))) in TRACED:
            leaf.slot.set(before.holder(leaf.slot), found.concrete)
            left[leaf] = found
    return left


def _change_of_type(before: Snapshot) -> str | None:
    """As from `self.t = 0` to `self.t += 0.5`. The next call finds the new type, and has a guard of its own."""
    for leaf in (*before.watch.numbers, *before.watch.values):
        found = leaf.slot and leaf.slot.get(before.holder(leaf.slot))
        if found is not None and type(found) is not leaf.kind:
            return f"it changes the type of {leaf.path} from {leaf.kind.__name__} to {type(found).__name__}"
    return None


def start_recording(tracing: Config, tape: ScalarTape, config: Config) -> Recording:
    tracer = Recording(tracing, tape, config)
    with lock:
        if log.tracer is not None:
            tracer.disturbed = True
            return tracer
        device = device_for(tracing)
        flush_all()
        pending.settle(config)  # An input that failed later would poison the shared error flags too.
        log.trace(tracer)
        log.config, log.eager, log.default, log.device = tracing, False, device, device
        log.uncommitted_device = None if device.backend.host_memory else device
        log.stream_set = chosen_stream_set.get()
    return tracer


def abandon(tracer: Recording) -> None:
    """Let the rest of a call that is being recorded run as usual. A later call may be recorded again."""
    with lock:
        tracer.disturbed, tracer.tape.thread = True, None
        tracer.tape.release()
        log.trace(None)


# It gets a call's trace, result and last snapshot before the work runs, and says whether it has undone the call.
TakeBack = Callable[[Trace, Any, Snapshot], bool]


def record_call(
    function: Any,
    call: Callable[[Sequence[Any]], Any],
    values: Sequence[Any],
    before: Snapshot,
    config: Config,
    take_back: TakeBack | None = None,
) -> tuple[Any, Trace | Refusal | None]:
    """Make the call. With its result comes its trace, or why there can be none, or None if it was only disturbed."""
    layouts, tape = list(map(layout, before.arrays)), ScalarTape(before.contents.numbers)
    outcome: Trace | Refusal | None = None
    with settings(config, min_gpu_elements=0, execution_mode="deferred") as tracing:
        tracer = start_recording(tracing, tape, config)
        try:
            tracer.frame = sys._getframe()
            try:
                result = call(values if tracer.disturbed else _with_traced_numbers(before, tracer, values))
            finally:
                left = {} if tracer.disturbed and not tape.numbers else _take_back_numbers(before)
            with lock:
                facts.resolve_readers()  # That reads a count, so a selection that is left refuses the trace.
                try:
                    if tracer.refusal:
                        raise UnsupportedInTrace(tracer.refusal)
                    if tracer.disturbed:
                        return plain(result), None
                    if isinstance(after := before.watch.look(function, values), str):
                        if change := _change_of_type(before):
                            tape.forget_pins()
                            return plain(result), Refusal(change, tape, may_pass=True)
                        raise UnsupportedInTrace(f"it changes a Python object that outlives the call ({after})")
                    outcome = Trace(before, Effects(result, before, after, layouts, left), tracer)
                except UnsupportedInTrace as refusal:
                    tape.forget_pins()
                    return plain(result), Refusal(str(refusal), tape)
                log.trace(None)
                if take_back is None or not take_back(outcome, result, after):
                    flush(log.reachable().values())
                return plain(result), outcome
        finally:
            tracer.frame = tape.thread = None
            if outcome is None:
                tape.release()
            if log.tracer is tracer:
                log.trace(None)
                with lock:
                    if sharing.in_log():  # Another library may look at once.
                        flush_all()
