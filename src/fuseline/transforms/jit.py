"""`jit`: skip the Python of a function whose operations have been recorded before."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np

from fuseline.arrays.array import ndarray
from fuseline.arrays.containers import mapped
from fuseline.arrays.costs import reports_float_errors
from fuseline.arrays.host import shared
from fuseline.arrays.writing import warn
from fuseline.bytecode import has_loops
from fuseline.config import Config, get_config, settings
from fuseline.errors import JitWarning
from fuseline.runtime.device import device_for
from fuseline.runtime.log import facts, recorder
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.flush import flush
from fuseline.runtime.log.reading import nothing_to_raise
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory import sharing
from fuseline.runtime.memory.placement import on_device
from fuseline.transforms.tracing.snapshot import Snapshot, Watch
from fuseline.transforms.tracing.trace import RUNS_A_LOOP, Refusal, TakeBack, Trace, record_call
from fuseline.transforms.wrappers import Wrapper

if TYPE_CHECKING:
    from fuseline.loops.jitted import JittedSite

_KEPT = 32  # traces, and guards
# A recording costs about as much as twenty replays. It adds 1 to a debt, of which each later call pays back a part.
_PAID_BACK = 1 / 20
_DEBT_TO_WARN = 10
_DEBT_TO_WAIT = _KEPT
_OTHER_CHANGES = "the `id` of an object, the memory that an array is a view of, or a setting"


def _definition(function: Any) -> str:
    while not hasattr(function, "__code__") and (hasattr(function, "func") or isinstance(function, Wrapper)):
        function = function.__wrapped__ if isinstance(function, Wrapper) else function.func
    code = getattr(function, "__code__", None)
    return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}" if code else repr(function)


class Jitted(Wrapper):
    _debt_to_move_views = 2.5  # A program that takes turns with two slices is best served by a trace for each.
    _keys_places, _compiles_loops, _kept = True, True, _KEPT

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._function, self._warned = function, False
        self._watches: tuple[Watch, ...] = ()  # the latest first
        self._varying: set[str] | None = set()  # the paths of numbers and slices that have been seen to change
        self._traces: dict[object, list[Trace | Refusal]] = {}
        self._oldest_first: deque[tuple[object, Trace | Refusal]] = deque()
        self._debt = 0.0
        self._latest: Trace | None = None
        self._site: JittedSite | None = None
        self._may_compile = self._compiles_loops and type(function) is FunctionType  # as one region

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if log.tapes or (log.tracer is not None and log.tracer.is_mine()) or reports_float_errors():
            return self._function(*args, **options)
        if self._may_compile and (box := self._compiled(args, options)):
            return box.pop()
        values = [*args, *options.values()] if options else args
        if np.ndarray not in map(type, values):
            return self._call(values, values, tuple(options))
        ours = [shared(value) if type(value) is np.ndarray else value for value in values]
        reals = {id(array): real for array, real in zip(ours, values, strict=True) if array is not real}
        result = self._call(ours, values, tuple(options))
        return mapped(result, lambda item: reals.get(id(item), item))

    def _compiled(self, args: Sequence[Any], options: dict[str, Any]) -> list[Any] | None:
        """A function with loops becomes native code on the CPU, where that pays. Any other is recorded."""
        arrays = [value for value in (*args, *options.values()) if type(value) is ndarray]
        if self._site is None:
            function: Any = self._function
            backend = device_for(get_config()).backend
            is_left_to_cpu = any(not backend.info.computes(x.dtype.name) for x in arrays)
            if not (backend.host_memory or is_left_to_cpu) or not has_loops(function):
                self._may_compile = False
                return None
            from fuseline.loops.jitted import JittedSite

            self._site = JittedSite(function)
        placed = [(own.device, x.dtype) for x in arrays if (own := x._its_storage) is not None and own.committed]
        if any(device is None or device.backend.info.computes(dtype.name) for device, dtype in placed):
            return None  # The program has chosen their device.
        found, self._may_compile = self._site.run(args, options), not self._site.is_retired
        return found

    def _plainly(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        count = len(values) - len(names)
        return self._function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    _unrecorded = _plainly  # for a call that is neither recorded nor replayed

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(f"jit {message}", JitWarning)

    def _refuse(self, reason: str) -> None:
        if reason != RUNS_A_LOOP:
            self._warn(f"runs {_definition(self._function)} as plain Python, because {reason}")

    def _refuse_recording(self, refusal: Refusal) -> None:
        """One that may pass is reported only when it applies to another call."""
        if not refusal.may_pass:
            self._refuse(refusal.reason)

    def _expect_recording(self) -> None:
        """Make room for one more trace, of a layout that is known to come again. Recording it adds no debt."""
        self._kept, self._debt = self._kept + 1, self._debt - 1

    def _may_record(self, change: str) -> bool:
        if self._debt >= _DEBT_TO_WARN:
            self._warn(
                f"keeps recording {_definition(self._function)}, because {change} changes from call to call. Keep it "
                "fixed, work out a float from it outside the function, or remove jit"
            )
        return self._debt < _DEBT_TO_WAIT

    def _look(self, values: Sequence[Any], names: tuple[str, ...]) -> Snapshot | None:
        """None if reading the function again is not worth its time."""
        change = None
        for watch in self._watches:
            if watch.serves(values, names):
                if not isinstance(found := watch.look(self._function, values), str):
                    if watch is not self._watches[0]:
                        self._watches = (watch, *(other for other in self._watches if other is not watch))
                    return found
                change = change or found
        if not self._may_record(change or "the number of its arguments"):
            return None
        watch = Watch(self._function, values, names, self._varying)
        self._debt += bool(watch.opaque)
        return self._start_watching(watch, values)

    def _start_watching(self, watch: Watch, values: Sequence[Any]) -> Snapshot | None:
        self._watches = (watch, *self._watches[: _KEPT - 1])
        found = watch.look(self._function, values)
        return None if isinstance(found, str) else found  # Another thread has changed something.

    def _call(self, values: Sequence[Any], given: Sequence[Any], names: tuple[str, ...]) -> Any:
        """`values` is `given` with our arrays on the memory of its real ones."""
        if self._debt > 0:
            self._debt -= _PAID_BACK
        if (snapshot := self._look(values, names)) is None:
            return self._unrecorded(given, names)
        if opaque := snapshot.watch.opaque:
            self._refuse(f"it uses {opaque}, which may give another answer next time")
            return self._unrecorded(given, names)
        if sharing.pins and sharing.alias(snapshot.storages, (x for x in snapshot.containers if type(x) is np.ndarray)):
            return self._unrecorded(given, names)
        config, refusal = get_config(), None
        with lock:
            key = self._key_of(snapshot, config)
            refused = bool(log.observers) and log.observes(snapshot.storages)  # Another thread is taking a gradient.
            for found in () if refused else self._traces.get(key, ()):
                if isinstance(found, Refusal):
                    refusal = refusal or (found if found.applies_to(snapshot) else None)
                elif (cells := found.cells(snapshot)) is not None:
                    self._latest = found
                    result = found.replay(snapshot, cells, config)
                    found.raise_errors(snapshot)
                    return result
        if refusal is not None:
            self._refuse(refusal.reason)
        elif not refused and (to_record := self._for_recording(snapshot, values)) is not None:
            return self._record(to_record, values, names, config)
        with contextlib.nullcontext() if (placed := _beside(snapshot, config)) is config else settings(placed):
            return self._unrecorded(given, names)

    def _for_recording(self, snapshot: Snapshot, values: Sequence[Any]) -> Snapshot | None:
        """What has changed since the last recording becomes an argument, where it can."""
        watch = snapshot.watch
        changes = list(watch.changes(watch.last, snapshot.contents)) if watch.last else []
        paths = [path for path, _ in sorted(changes, key=operator.itemgetter(1))]
        is_first, watch.last = watch.last is None, snapshot.contents
        if not is_first and not self._may_record(paths[0] if paths else _OTHER_CHANGES):
            return None
        if self._varying is None or not any(can for _, can in changes):
            return snapshot
        self._varying.update(path for path, can in changes if can)
        self._watches = tuple(other for other in self._watches if other is not watch)
        if found := self._start_watching(watch.with_varying(self._varying), values):
            found.watch.last = found.contents
        return found

    def _record(
        self,
        snapshot: Snapshot,
        values: Sequence[Any],
        names: tuple[str, ...],
        config: Config,
        take_back: TakeBack | None = None,
    ) -> Any:
        with lock:
            key = self._key_of(snapshot, config)
        self._debt += 1
        call = functools.partial(self._plainly, names=names)
        result, outcome = record_call(self._function, call, values, snapshot, _beside(snapshot, config), take_back)
        if isinstance(outcome, Refusal):
            self._refuse_recording(outcome)
        if outcome is not None:
            with lock:
                self._keep(key, outcome, snapshot)
                if isinstance(outcome, Trace):
                    self._latest = outcome
                    outcome.raise_errors(snapshot)
        if not nothing_to_raise() and not recorder.may_raise_later(snapshot.storages):
            recorder.raise_deferred_errors()
        return result

    def _keep(self, key: object, outcome: Trace | Refusal, snapshot: Snapshot) -> None:
        others = self._traces.setdefault(key, [])
        if isinstance(outcome, Trace) and self._debt > self._debt_to_move_views:
            any(isinstance(other, Trace) and outcome.let_views_move(other, snapshot) for other in others[:2])
        others.insert(0, outcome)
        self._oldest_first.append((key, outcome))
        if len(self._oldest_first) > self._kept:
            key, oldest = self._oldest_first.popleft()
            if not (rest := [other for other in self._traces.pop(key) if other is not oldest]):
                return
            self._traces[key] = rest

    def _key_of(self, snapshot: Snapshot, config: Config) -> object:
        """The caller holds the lock. Afterwards none of the snapshot's storages is in the log."""
        if facts.readers:  # The function may write to what they read.
            facts.resolve_readers()
        if log.records and any(storage.slot >= 0 for storage in snapshot.storages):
            flush(snapshot.storages)
            if any(storage.slot >= 0 for storage in snapshot.storages):  # A rematerialised value reads it.
                flush(log.reachable().values())
        if sharing.pins and sharing.Shared in map(type, snapshot.storages):  # Others would see a poisoned write.
            pending.settle(config)
        return config, *snapshot.key(self._keys_places)


class Quiet(Jitted):
    """The program did not ask for `jit`, so what it cannot capture is no surprise."""

    def _warn(self, message: str) -> None:
        pass


def _beside(snapshot: Snapshot, config: Config) -> Config:
    """A function under `jit` makes its new arrays where the others live."""
    devices = {storage.device for storage in snapshot.storages if storage.device is not None}
    return on_device(devices.pop(), config) if len(devices) == 1 else config


def jit(function: Callable[..., Any]) -> Any:
    """Record the function's operations once for each layout of its arrays, and replay them on later calls.

    What it cannot capture runs as plain Python, with one warning.
    """
    return Jitted(function)
