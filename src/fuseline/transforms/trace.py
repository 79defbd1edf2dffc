"""One call of a function, recorded so that it can be run again on other arrays with no Python."""

from __future__ import annotations

import gc
import itertools
import sys
import threading
from collections.abc import Callable, Sequence
from types import CellType
from typing import Any

from fuseline.arrays.array import SCALARS, Lazy, wrap
from fuseline.arrays.symbolic import ScalarTape, TracedFloat
from fuseline.arrays.writing import empty_result
from fuseline.config import Config, settings
from fuseline.graph.ir.entries import slots_of
from fuseline.graph.plan import Plan, make_plan
from fuseline.numpy.dispatch.redraws import Recording
from fuseline.runtime.device import device_for
from fuseline.runtime.launch.executable import picker
from fuseline.runtime.launch.job import Job, run
from fuseline.runtime.launch.streams import chosen_stream_set
from fuseline.runtime.log import facts, recorder
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.flush import current_job, flush, flush_all
from fuseline.runtime.log.records import Check, Site, lock, log, reentered
from fuseline.runtime.memory import sharing
from fuseline.runtime.memory.storage import Data, Storage, epochs
from fuseline.transforms.error_flags import pack_error_flags
from fuseline.transforms.snapshot import Opaque, Snapshot

_PLAIN = (int, float, complex, bool, str, bytes, type(None))
# What a replay has: this call's snapshot, its storages by slot, the tape's cells, and the arrays made so far.
_Call = tuple[Snapshot, dict[int, Storage], Sequence[float], dict[int, Any]]
_Maker = Callable[[_Call], Any]


class UnsupportedInTrace(Exception):
    """The call ran, and cannot be replayed. The message says why."""


def plain(value: Any) -> Any:
    """A result without traced floats in it."""
    if type(value) is TracedFloat:
        return value.value
    if type(value) not in (list, dict) and not isinstance(value, tuple):
        return value
    if type(value) is dict and TracedFloat in map(type, value):
        return {plain(name): plain(item) for name, item in value.items()}
    old = list(value.values()) if type(value) is dict else value
    new = [plain(item) for item in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else _like(value)(new)


def _like(container: Any) -> Callable[[list[Any]], Any]:
    kind, names = type(container), tuple(container) if type(container) is dict else ()
    if kind is dict:
        return lambda items: dict(zip(names, items, strict=True))
    return kind._make if hasattr(kind, "_make") else kind


class Trace:
    """Built from the log, straight after the call."""

    def __init__(
        self, result: Any, before: Snapshot, after: Snapshot, layouts: Sequence[object], tracer: Recording
    ) -> None:
        if before.key != after.key and _structure(before) != _structure(after):
            raise UnsupportedInTrace("it changes a Python object that outlives the call, or leaves an array in one")
        if any(a is not b for a, b in zip(before.containers, after.containers, strict=True)):
            raise UnsupportedInTrace("it replaces a container that outlives the call")
        if any(
            new is old and _layout(new) != was
            for new, old, was in zip(after.arrays, before.arrays, layouts, strict=True)
        ):
            raise UnsupportedInTrace("it changes an array's shape or flags")
        self._made: set[int] = set()
        self._returned: set[int] = set()
        self._before: Snapshot | None = before
        self._result = self._maker(result)
        self._updates = [(n, self._maker(new)) for n, new in enumerate(after.arrays) if new is not before.arrays[n]]
        self._before = None
        if any(before.parents[number][0] is None for number, _ in self._updates):
            raise UnsupportedInTrace("it replaces an array inside a tuple or a class")

        if log.device is not None and not log.device.backend.host_memory:
            pack_error_flags()
            if tracer.refusal:  # That filled the log, which has run.
                raise UnsupportedInTrace(tracer.refusal)
        numbers = {storage.slot: number for storage, number in before.storages.items() if storage.slot >= 0}
        self._given = list(numbers.items())
        self._constants = {storage.slot: storage.data for storage in tracer.constants if storage.slot >= 0}
        self._checks = [(check.error_flag.slot, check.handler, check.poisoned, check.place) for check in log.checks]
        self._made.update(slot for slot, *_ in self._checks)
        given = numbers.keys() | self._constants.keys()
        if log.inputs.keys() - given:
            raise UnsupportedInTrace("it reads an array that it reaches in a way that cannot be followed")
        if (
            log.reachable().keys() - given - self._made
            and (gc.collect(), log.reachable().keys() - given - self._made)[1]
        ):
            escaped = min(log.reachable().keys() - given - self._made)
            raise UnsupportedInTrace(f"the array made at {log.line(escaped)} outlives the call without being returned")

        job = current_job(()) if log.records else Job((), (), [], {}, {}, frozenset(), ())
        self._entries, self._sites, self._scalars, self._slots = job.entries, job.sites, job.scalars, list(job.storages)
        written = given & {
            slot for n, entry in enumerate(job.entries) if len(entry) > 1 for slot in slots_of(job.entries, n)
        }
        self._device, self._placements = (
            log.device,
            {slot: (job.storages[slot].device, job.storages[slot].committed) for slot in self._made},
        )
        self._blank = dict.fromkeys(self._slots, _NO_STORAGE)
        self._wanted, self._pick_written = frozenset(self._made | written), picker(list(written))
        tape = tracer.tape
        self._floats = [(at, tape.handed_out[id(x)][1]) for at, x in enumerate(job.scalars) if id(x) in tape.handed_out]
        self.pinned = tape.pinned or bool(tape.handed_out.keys() - set(map(id, job.scalars)))
        self._tape = tape
        self._keep_draws(tracer, before)

    def _keep_draws(self, tracer: Recording, before: Snapshot) -> None:
        if tracer.has_floats and (self.pinned or "type" in before.builtins):
            raise UnsupportedInTrace("it draws a Python float, and uses a float for more than arithmetic")
        places = {id(container): number for number, container in enumerate(before.containers)}
        self._redraws = []
        for generator, draw, cells in tracer.redraws:
            place, cell = places.get(id(generator)), tracer.generators.get(id(generator))
            if generator is not None and place is None and cell is None:
                raise UnsupportedInTrace("it draws from a generator that it reaches in a way that cannot be followed")
            self._redraws.append((place, cell, draw, cells))
        starts = [0, *itertools.accumulate(len(record[2]) for record in log.records)]
        self._floats += [pair for entry, cells in tracer.keys.items() for pair in enumerate(cells, starts[entry])]
        self._drawn = tracer.arrays

    def _maker(self, value: Any) -> _Maker:
        before = self._before
        assert before is not None
        if isinstance(value, Lazy):
            return self._array_maker(value, before)
        if type(value) is TracedFloat:
            cell = value.cell
            return lambda call: call[2][cell]
        if type(value) in _PLAIN or (hasattr(value, "dtype") and hasattr(value, "item") and value.__hash__):
            return lambda call: value
        for number, container in enumerate(before.containers):
            if container is value:
                return lambda call: call[0].containers[number]
        if type(value) not in (list, dict) and not isinstance(value, tuple):
            raise UnsupportedInTrace(
                f"it returns a {type(value).__name__}, and only arrays, numbers and plain containers can be"
            )
        if id(value) in self._returned or (type(value) is dict and TracedFloat in map(type, value)):
            raise UnsupportedInTrace("it returns one container twice, or a dict with a float for a key")
        self._returned.update([id(value)] * isinstance(value, list | dict))
        build, makers = _like(value), [self._maker(item) for item in (value.values() if type(value) is dict else value)]
        return lambda call: build([make(call) for make in makers])

    def _array_maker(self, array: Lazy, before: Snapshot) -> _Maker:
        view, slot, scalar, writeable = array._view, array._storage.slot, type(array) in SCALARS, array._writeable
        same = [number for number, other in enumerate(before.arrays) if other._storage is array._storage]
        for number in same:
            if before.arrays[number] is array:
                return lambda call: call[0].arrays[number]
        if same:
            return lambda call: _flagged(wrap(call[0].arrays[same[0]]._storage, view, scalar), writeable)
        if view.size == 0:
            return lambda call: empty_result(view.shape, view.dtype)
        if slot < 0:
            raise UnsupportedInTrace("it returns an array that it reaches in a way that cannot be followed")
        self._made.add(slot)
        token = id(array)  # so that an array which is returned twice is one object again
        return lambda call: call[3].setdefault(token, _flagged(wrap(call[1][slot], view, scalar), writeable))

    def plan(self, config: Config) -> tuple[Plan, Sequence[Site | None]]:
        """What a replay runs, and where in the program each entry was recorded."""
        assert self._device is not None
        target, options = self._device.backend.target, self._device.options(config)
        return make_plan(self._entries, self._slots, self._wanted, target, options), self._sites

    def cells(self, floats: Sequence[float], snapshot: Snapshot) -> Sequence[Any] | None:
        """None if the function's arithmetic on these floats raises, which is for its own Python to handle.

        That is tried before any generator advances, with the last call's draws.
        """
        tape = self._tape
        try:
            cells: list[Any] = tape.play(floats)
            for place, cell, draw, drawn in self._redraws:
                generator = snapshot.containers[place] if place is not None else None if cell is None else cells[cell]
                for own, value in zip(drawn, draw(generator), strict=True):
                    cells[own], tape.steps[own - tape.arguments] = value, (None, value)
            return tape.play(floats) if self._redraws else cells
        except ArithmeticError:
            return None

    def replay(self, snapshot: Snapshot, cells: Sequence[Any], config: Config) -> Any:
        """The caller holds the lock, and none of the snapshot's storages is in the log."""
        scalars, given = self._scalars, list(snapshot.storages)
        if self._floats:
            scalars = list(scalars)
            for place, cell in self._floats:
                scalars[place] = cells[cell]
        storages = self._blank.copy()
        inputs: dict[int, Any] = {}
        for slot, number in self._given:
            storages[slot] = storage = given[number]
            inputs[slot] = storage.data
        for slot, data in self._constants.items():
            if data is not None and slot in self._drawn:
                data = Data(data.whole, cells[self._drawn[slot]])
            storages[slot], inputs[slot] = Storage(data), data
        for slot in self._made:
            made = storages[slot] = Storage(None)
            made.device, made.committed = self._placements[slot]
        if self._entries:
            checks = self._checks_on(storages) if self._checks else ()
            self._run(Job(self._entries, self._sites, scalars, inputs, storages, self._wanted, checks), config)
        call: _Call = (snapshot, storages, cells, {})
        for number, make in self._updates:
            parent, name = snapshot.parents[number]
            if type(parent) is CellType:
                parent.cell_contents = make(call)
            else:
                parent[name] = make(call)
        return self._result(call)

    def raise_errors(self, snapshot: Snapshot) -> None:
        """Raise what the call's checks found, unless that may wait. It has made later writes too, so those raise."""
        if not self._checks or self._device is None or recorder.may_wait_on(self._device):
            return
        try:
            recorder.raise_deferred_errors()
        except Exception as error:
            given = list(snapshot.storages)
            for storage in (given[number] for slot, number in self._given if slot in self._wanted):
                if storage not in getattr(error, "unchanged", ()):
                    storage.data = Data.failed(log.whole(storage), error)
            epochs.end()
            raise

    def _checks_on(self, storages: dict[int, Storage]) -> list[Check]:
        thread = threading.current_thread()
        return [
            Check(storages[slot], handler, poisoned, thread, place) for slot, handler, poisoned, place in self._checks
        ]

    def _run(self, job: Job, config: Config) -> None:
        def commit() -> None:
            for storage in self._pick_written(job.storages):
                storage.data = storage.facts = None

        if log.busy:
            raise reentered()
        device, job.stream_set, job.logged = self._device, chosen_stream_set.get(), False
        assert device is not None
        job.replay = known = device.replays.get(self)
        try:
            log.busy = True
            run(job, device, config, commit)
            if job.checks and device.backend.host_memory:
                pending.settle(config)
        finally:
            log.busy = False
        if job.replay is None or not config.cache_graphs:
            device.replays.pop(self, None)
        elif job.replay is not known:
            device.replays[self] = job.replay


_NO_STORAGE = Storage(None)


def _flagged(array: Any, writeable: bool) -> Any:
    array._writeable = writeable
    return array


def _layout(array: Lazy) -> object:
    return array._view, array._writeable, id(array._storage)


def _structure(snapshot: Snapshot) -> list[Any]:
    """The key without its arrays' layouts, which may differ where an array was replaced."""
    words, skip = [], 0
    for word in snapshot.key:
        if skip:
            skip -= 1
        else:
            words.append(word)
            skip = 3 * (isinstance(word, type) and issubclass(word, Lazy))
    return words


def record_call(
    call: Callable[[], Any], before: Snapshot, look: Callable[[], Snapshot], tape: ScalarTape, config: Config
) -> tuple[Any, Trace | str | None]:
    """Make the call. With its result comes its trace, or why there can be none, or None if it was only disturbed."""
    layouts = [_layout(array) for array in before.arrays]
    with settings(config, min_gpu_elements=0, execution_mode="deferred") as tracing:
        with lock:
            if log.tracer is None:
                device = device_for(tracing)
                flush_all()
                pending.settle(config)  # An input that failed later would poison the shared error flags too.
                log.trace(tracer := Recording(tracing, tape))
                log.config, log.eager, log.default, log.device = tracing, False, device, device
                log.uncommitted_device = None if device.backend.host_memory else device
                log.stream_set = chosen_stream_set.get()
            else:
                tracer = Recording(tracing, tape)
                tracer.disturbed = True
        try:
            tracer.frame = sys._getframe()
            result = call()
            with lock:
                facts.resolve_readers()  # That reads a count, so a selection that is left refuses the trace.
                if tracer.refusal or tracer.disturbed:
                    return plain(result), tracer.refusal
                try:
                    trace = Trace(result, before, look(), layouts, tracer)
                except (UnsupportedInTrace, Opaque) as refusal:
                    return plain(result), f"it uses {refusal}" if isinstance(refusal, Opaque) else str(refusal)
                log.trace(None)
                flush(log.reachable().values())
                return plain(result), trace
        finally:
            tracer.frame = None
            if log.tracer is tracer:
                log.trace(None)
                with lock:
                    if sharing.in_log():  # Another library may look at once.
                        flush_all()
