"""A site keeps the traces of one loop's body, finds the one for an iteration, and records the body if none serves."""

from __future__ import annotations

from collections.abc import Sequence
from types import CodeType
from typing import Any

import numpy as np

from fuseline.arrays.array import wrap
from fuseline.arrays.memo import remember
from fuseline.arrays.symbolic import TracedFloat
from fuseline.arrays.tracking import lazy_scalar
from fuseline.arrays.writing import record_map
from fuseline.config import Config, get_config
from fuseline.graph.ops.dtypes import FLOAT64
from fuseline.graph.ops.table import COPY
from fuseline.numpy.dispatch.redraws import recording
from fuseline.profiling.loops import report_for
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory import sharing
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.gradients.tape import Tape
from fuseline.transforms.jit import Jitted
from fuseline.transforms.looping.items import Items
from fuseline.transforms.looping.iteration import Iteration, NotRepeatable
from fuseline.transforms.looping.rehearsal import Rehearsal, tracking
from fuseline.transforms.looping.rules import Marks
from fuseline.transforms.looping.runs import Capture, run
from fuseline.transforms.tracing.snapshot import Snapshot, Watch
from fuseline.transforms.tracing.trace import Refusal, Trace

_PATIENCE = 8  # iterations in a row that Python runs, after which it runs the rest
_KEPT_SITES = 256
_CHANGING = "its variables change from one iteration to the next, other than in their values"
_UNLIKE = "too few iterations in a row are alike, as when a changing number goes to `math` or indexes a list"


def _recorded_scalar(number: TracedFloat) -> Any:
    array = record_map(COPY, [number.placeholder()], (FLOAT64,), (), FLOAT64)
    return wrap(array._storage, array._view, True)


def _make_scalars_lazy(snapshot: Snapshot) -> bool:
    """NumPy's own, as `t` is after `t += np.sqrt(dx)`, if the body assigns to them. Gives whether there were any."""
    watch = snapshot.watch
    slots = [x.slot for x in watch.words if x.kind in (np.float32, np.float64) and x.slot and watch.is_assigned_to(x)]
    for slot in slots:
        slot.set(holder := snapshot.holder(slot), lazy_scalar(slot.get(holder)))
    return bool(slots)


class Site(Jitted):
    """The body of one loop, or a part of it."""

    _debt_to_move_views, _keys_places = 0, False

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        del self.__wrapped__, self._function  # They would keep the program's variables alive.
        self.report = report_for(body.__code__.co_filename, body.__code__.co_firstlineno, -2)
        self._iterations = dict[object, Iteration]()
        self._entries = self._in_python = self._alike = 0  # The last are those that Python ran with one trace.
        self.has_run, self._marks, self._reason = False, Marks(), _UNLIKE

    def enter(self) -> None:
        """A loop that has never gained is tried again ever more seldom."""
        self._entries += 1
        self._alike = 0
        if self.has_run or not self._entries & (self._entries - 1):
            self._in_python, self._debt = 0, 0

    @property
    def is_live(self) -> bool:
        return self._in_python < _PATIENCE

    @property
    def is_busy(self) -> bool:
        return "_function" in vars(self)

    def _plainly(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        """A number that is pinned would serve one iteration, so a lazy scalar loses nothing."""
        if (tracer := recording()) is not None:
            tracer.tape.as_float64 = _recorded_scalar
        return self._function(*values)

    def _warn(self, message: str) -> None:
        return None

    def _refuse(self, reason: str) -> None:
        self._reason, self.report.reason = reason, "" if self.has_run else reason

    def _start_watching(self, watch: Watch, values: Sequence[Any]) -> Snapshot | None:
        assert self._varying is not None
        self._varying = self._varying.union(watch.numbers_that_it_changes()) - {leaf.path for leaf in watch.arrays}
        return super()._start_watching(watch.with_varying(self._varying), values)

    def _key_of(self, snapshot: Snapshot, config: Config) -> Any:
        """What a function records may depend on which of its arrays have a gradient."""
        key, nodes = super()._key_of(snapshot, config), map(log.observers[0].node_of, snapshot.storages)
        return key, tuple([node and bool(node.refusal) for node in nodes])  # type: ignore[attr-defined]

    def _keep(self, key: object, outcome: Trace | Refusal, snapshot: Snapshot) -> None:
        if isinstance(outcome, Trace):
            outcome.work.marks = self._marks
        super()._keep(key, outcome, snapshot)

    def _known_for(self, snapshot: Snapshot, config: Config) -> Trace | Refusal | None:
        """A state often starts as a constant, which need not cost an iteration in Python on every call."""
        key, refusals = whole = self._key_of(snapshot, config)
        is_tracked = [each is not None for each in refusals]
        recorded: Any = self._oldest_first if True not in refusals else ()
        for (other, its), known in recorded:
            iteration = self._iterations.get(known) if other == key and its != refusals else None
            if iteration is not None and known.applies_to(snapshot) and iteration.serves(is_tracked):
                return known  # type: ignore[no-any-return]
        return next((each for each in self._traces.get(whole, ()) if each.applies_to(snapshot)), None)

    def take(self, current: Capture, body: Any, items: Items, position: int, most: int) -> tuple[int, Any]:
        """Run at least one iteration. Gives their number, and what the last returned."""
        self._function = body
        self._in_python += 1
        try:
            return self._take(current, items, position, most, may_learn=True)
        finally:
            del self._function  # which holds the program's variables

    def _take(self, current: Capture, items: Items, position: int, most: int, may_learn: bool) -> tuple[int, Any]:
        body, values, config = self._function, items.arguments(position), get_config()
        if (snapshot := self._usable_snapshot(values)) is None:
            self._in_python = _PATIENCE
            return 1, body(*values)
        with lock:
            found = self._known_for(snapshot, config)
            iteration = self._iterations.get(found)
            self._alike, self._latest = self._alike * (found is self._latest), found if iteration else None  # type: ignore[assignment]
            is_ready = iteration and self._alike >= iteration.lead
            try:
                done = iteration and is_ready and run(current, iteration, body, snapshot, items, position, most)
            except NotRepeatable as reason:
                done, self._iterations = 0, {x: each for x, each in self._iterations.items() if x is not found}
                self._refuse(str(reason))
        if done:
            self._in_python, self._debt, self.has_run = 0, 0, True
            self.report.entries, self.report.reason = self.report.entries + 1, ""
            self.report.variants, self.report.device = len(self._iterations), iteration.gpu if iteration else ""
            return done, iteration and iteration.result
        self._alike += 1
        if not self.is_live and most > 1:
            self._refuse(self._reason)
        if found is not None or not may_learn or (to_record := self._for_recording(snapshot, values)) is None:
            return 1, body(*values)
        taken = self._learn(current.tape, to_record, values, config, rehearses=most > 1)
        return taken or self._take(current, items, position, most, may_learn=False)

    def _usable_snapshot(self, values: Sequence[Any]) -> Snapshot | None:
        if (
            (snapshot := self._look(values, ())) is not None
            and not snapshot.watch.opaque
            and _make_scalars_lazy(snapshot)
        ):
            snapshot = self._look(values, ())
        if snapshot is not None and (opaque := snapshot.watch.opaque):
            self._refuse(f"it uses {opaque}, which may give another answer next time")
            return None
        if snapshot is None or not sharing.pins:
            return snapshot
        reals = (each for each in snapshot.containers if type(each) is np.ndarray)
        return None if sharing.alias(snapshot.storages, reals) else snapshot

    def _learn(
        self, tape: Tape, before: Snapshot, values: Sequence[Any], config: Config, rehearses: bool
    ) -> tuple[int, Any] | None:
        """Record one iteration. Unless that is taken back, which gives None, it goes on the tape as any work does."""
        self._latest, self._marks, rehearsal = None, Marks(), Rehearsal(tape, before)
        with lock:
            key = self._key_of(before, config)
            wholes = [log.whole(storage) for storage in before.storages]
        try:
            tape.on_custom = self._marks.add
            result = self._record(before, values, (), config, rehearsal.take_back if rehearses else None)
        finally:
            tape.on_custom = None
        taken, gaining = None if rehearsal.after else (1, result), list[Storage]()
        if (trace := self._latest) is None:
            self._in_python += _PATIENCE // 4
        if trace is None or (result is not None and result is not False):
            return taken  # It may have left the loop, or handed over to a part.
        try:
            with lock:
                after = rehearsal.after or before.watch.look(self._function, values)
                if isinstance(after, str) or (its := self._key_of(after, config))[0] != key[0]:
                    raise NotRepeatable(_CHANGING)
                if its != key:
                    pairs = zip(before.storages, key[1], its[1], strict=True)
                    gaining = [storage for storage, was, now in pairs if was is None and now is False]
                    raise NotRepeatable(_CHANGING)
                if not self._marks.are_complete or (self._marks and trace.has_numbers_at_large):
                    raise NotRepeatable("it calls a function that has a gradient of its own")
                nodes = list(map(tape.node_of, after.storages))
                self._iterations = {x: self._iterations[x] for _, x in self._oldest_first if x in self._iterations}
                self._iterations[trace] = Iteration(trace, before, wholes, nodes, result, config)
                self._alike, self._reason = 1, _UNLIKE
        except NotRepeatable as reason:
            self._refuse(str(reason))
        if taken or not gaining:
            return taken
        with tracking(tape, gaining):  # The gradient spreads through the state, so rehearse a later iteration.
            return self._learn(tape, before, values, config, rehearses)


_sites: dict[tuple[CodeType, int], Site] = {}  # A site's guards refer to its code, so a weak key would never go.


def site_of(body: Any, depth: int = 0) -> Site:
    """A loop that runs inside itself, as in a double integral, has a site for each depth."""
    site = _sites.get(key := (body.__code__, depth)) or remember(_sites, key, Site(body), _KEPT_SITES)
    return site_of(body, depth + 1) if site.is_busy else site
