"""Decide whether native code pays for one region, and keep its variants."""

from __future__ import annotations

import ast
import sys
import threading
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from fuseline.arrays.costs import reports_float_errors
from fuseline.config import Config, get_config
from fuseline.interop.hot_loops import LEAST_GAIN, TOO_SHORT, work
from fuseline.interop.library_calls import PYTHONS
from fuseline.interop.tiers import tier
from fuseline.loops import places
from fuseline.loops.lowering import Lowered, Options, Start, TooEarly, lower
from fuseline.loops.model.code import Costs, Elsewhere
from fuseline.loops.model.values import MISSING, Unsupported
from fuseline.loops.region import Outcome, Region, result_of
from fuseline.loops.walk.syntax import Source
from fuseline.profiling import history
from fuseline.profiling.counters import counters
from fuseline.profiling.loops import LoopReport, Notes
from fuseline.runtime.device import Device, device_for, host
from fuseline.runtime.log.records import log

_MOST_VARIANTS, _SPECIAL_VARIANTS = 16, 1
_ENTRY_NS, _VARIABLE_NS, _LEAVING_NS = 5000, 200, 60_000
_LOOP_ENTRY_NS = 15_000  # A loop also reads and writes its frame's variables, and its hook is a generator.
_ACCOUNTED_EVERY = 8  # calls of a function
_DEEPEST = 3  # entries inside each other, since each takes ten of the frames that Python allows a recursion
_ITS_LOOPS = "its work is in its loops"
_FOR_PLANS = "its arrays are large enough for plans"
REPLAYED = "its operations are recorded once and replayed, as under jit"
_LINKING_NS, _PLANNING_NS = 15_000_000, 100_000_000
_SHARED_FROM = 0.5  # the work, against the time to compile, from which threads share a loop's iterations
_PAID_FOR = 0.6  # The share of compiling that a run must gain. Later runs find the machine code on disk.
# Elements from which work on arrays of one shape is better left to plans, which fuse statements and merge stencils.
_PLANNED_FROM = 1 << 20

_compiling = threading.Lock()


def may_run_natively(config: Config) -> bool:
    """Native code records nothing, reports no floating-point error, and stops at no breakpoint."""
    return (
        log.tracer is None
        and not log.observers
        and not reports_float_errors()
        and sys.gettrace() is None
        and config.compile_loops
    )


def wants_records(config: Config) -> bool:
    return not config.min_gpu_elements or config.execution_mode != "auto" or config.debug


class Variants:
    """There are only so many, and the later ones take less for granted."""

    def __init__(self, source: Source, report: LoopReport, gives_real_arrays: bool = False) -> None:
        """Small real arrays are quicker to make, and a library that called a function wants them anyway."""
        self.source, self.report, self._gives_real_arrays = source, report, gives_real_arrays
        self._regions: list[Region] = []
        self._running: list[int] = []  # the thread of each entry that has not ended
        self._attempts, self._gained, self._iterations = 0, 0.0, 0  # The last are native code's.
        self._paid = self._price = 0.0  # in iterations: for the variants so far, and for the next
        self._examples = 0  # how many had been learnt when it was last compiled
        self._unaccounted = 0  # calls
        self._failures = 0  # times that no variant was for the values
        self._learnt: dict[ast.AST, Any] = {}
        self._types: dict[str, set[type]] = {}
        self.next_attempt = 0.0  # in iterations
        self.awaited = 0.0  # nanoseconds of Python's work, if the last attempt found too little of it
        self._bare_entry_ns = _ENTRY_NS if source.loop is None else _LOOP_ENTRY_NS
        self.costs, self.entry_ns = Costs(), self._bare_entry_ns
        self.mean_trips = 1.0  # the iterations of an entry, on average
        self.is_retired = False
        self.trips = 1.0  # the iterations that one entry is expected to have
        self._is_for_cpu = False  # whether a GPU has turned out to lack what it needs
        self.may_replay = False  # whether it is a function that its site can have replayed
        self.only_replays = False  # whether native code would gain nothing over that of the loops in it
        self._next_look, self._is_for_a_gpu = float("inf"), False  # when to see if a GPU is better, and whether now
        self._may_spread = True  # whether a GPU may run independent iterations side by side
        self.is_at_the_start = False  # of a long loop
        self._is_outgrown = self._is_for_threads = False  # whether to compile again, and whether only for threads

    @property
    def is_compiled(self) -> bool:
        return bool(self._regions)

    def retire(self, reason: str) -> None:
        self.is_retired, self.report.reason, self._regions, self.next_attempt = True, reason, [], float("inf")

    def run(self, start: Start, iterations: int) -> Outcome | list[Any] | None:
        """`iterations` is how many Python has run, and is expected to run."""
        running, thread = self._running, threading.get_ident()
        if running and running.count(thread) >= _DEEPEST:
            return None
        running.append(thread)
        try:
            return self._run(start, iterations)
        finally:
            running.remove(thread)

    def _run(self, start: Start, iterations: int) -> Outcome | list[Any] | None:
        if self._may_spread and self._regions and (its := self._regions[0].kernels) and its.has_failed_a_round:
            self._may_spread, self._regions, self._paid, self.next_attempt = False, [], 0, 0
        if self._is_outgrown:
            self._is_outgrown, made = False, self._compiled(start, iterations)
            self._regions, self._is_for_threads = [made, *self._regions[1:]] if made else self._regions, False
            self._is_for_a_gpu = False
        for region in (regions := self._regions):  # Another thread may replace the list meanwhile.
            if (outcome := self._timed(region, start) if history.listeners else region.run(start)) is not None:
                if region is not regions[0] and regions is self._regions:
                    self._regions = [region, *(other for other in regions if other is not region)]
                return outcome
        if iterations < self.next_attempt or (made := self._compiled(start, iterations)) is None:
            return None
        self._failures += bool(self._regions)
        self._regions = [made, *self._regions]
        return self._timed(made, start) if history.listeners else made.run(start)

    def _timed(self, region: Region, start: Start) -> Outcome | list[Any] | None:
        began, outcome = perf_counter(), region.run(start)
        self.report.seconds += perf_counter() - began
        return outcome

    def _require_payment(self, iterations: int, compiling: float, gain: float) -> None:
        self._price = compiling / max(gain, 1)
        if max(iterations, self._iterations) < self._paid + self._price:
            raise TooEarly(self._paid + self._price)

    def _approve(self, config: Config, iterations: int, may_move: bool, costs: Costs, notes: Notes) -> bool:
        least = places.iterations_for_a_gpu(costs, self.trips) if work.hot else 0
        if may_move and max(iterations, self._iterations) >= least and places.gpu_for(config):
            raise Elsewhere(replace(costs))
        self._next_look = least if may_move and least > max(iterations, self._iterations) else float("inf")
        if self._is_for_a_gpu:
            raise TooEarly(0)
        if self.only_replays:
            raise Unsupported(_ITS_LOOPS)
        if not work.hot:
            return costs.shareable > 0
        recorded = 0 if costs.stays_real else costs.largest
        if recorded >= _PLANNED_FROM and not costs.irregular:
            if tier.defers_the_gpu:
                raise TooEarly(places.iterations_to_open(costs))
            raise Unsupported(_FOR_PLANS)
        if (gain := costs.python - costs.native) < LEAST_GAIN * costs.python:
            self.report.notes = self.report.notes | notes
            raise Unsupported(PYTHONS)
        if (gain := gain - self._bare_entry_ns / self.mean_trips) < LEAST_GAIN * (costs.python + costs.outside):
            self.report.notes = self.report.notes | notes
            raise Unsupported(PYTHONS if costs.outside else TOO_SHORT)
        share = _PAID_FOR / (1 if recorded < config.min_gpu_elements else 2)  # Plans would take their time too.
        compiling = share * (_LINKING_NS + costs.compiling)
        try:
            self._require_payment(iterations, compiling, gain)
        except TooEarly:
            self.awaited = compiling / max(gain, 1) * costs.python
            raise
        return self._threads_pay(costs, max(iterations, self._iterations))

    def _approve_on_gpu(self, iterations: int, on_cpu: Costs, costs: Costs, notes: Notes) -> bool:
        if work.hot and self.may_replay and (replay := places.by_replays(costs)) < costs.recording:
            self._require_payment(
                iterations, _PAID_FOR / 2 * (_PLANNING_NS + 40 * costs.recording), costs.recording - replay
            )
            raise Unsupported(REPLAYED)
        if self.only_replays:
            raise Unsupported(_ITS_LOOPS)
        if work.hot:
            own = costs.native + places.entry_ns(costs) / self.trips
            cpus, plans = places.on_the_cpu(on_cpu, self.trips), places.by_plans(costs)
            if cpus <= min(own, plans):
                raise Elsewhere(costs)
            if plans <= own:
                raise Unsupported(_FOR_PLANS)
            is_cpu_enough = (cpus - own) * max(iterations, self._iterations) < costs.compiling - on_cpu.compiling
            if costs.stays_real and is_cpu_enough:
                raise Elsewhere(costs)
            self._require_payment(iterations, _PAID_FOR / 2 * (_LINKING_NS + costs.compiling), plans - own)
            costs.python = plans
        return False

    @staticmethod
    def _threads_pay(costs: Costs, iterations: int) -> bool:
        return costs.shareable * iterations > _SHARED_FROM * costs.compiling

    def _compiled(self, start: Start, iterations: int) -> Region | None:
        if work.hot and wants_records(get_config()):
            self.retire("the settings ask for every operation to be recorded")
        elif self._attempts >= _MOST_VARIANTS:
            self.next_attempt = float("inf")
        elif _compiling.acquire(blocking=False):  # Else this thread goes on in Python.
            try:
                self.awaited = 0
                return self._attempt(start, iterations)
            except TooEarly as early:  # A later pass may find a little more to compile.
                self.next_attempt = 1.3 * early.args[0]
                self._next_look = (early.args[0] and self.next_attempt) or self._next_look
            except Unsupported as reason:
                self._give_up(str(reason), iterations)
            except Exception as error:
                if not work.hot:
                    raise
                self.retire(f"the compiler failed with {error!r:.200}")
            finally:
                self._examples = len(self._learnt)
                _compiling.release()
        return None

    def _lowered(self, start: Start, iterations: int, config: Config) -> tuple[Lowered, Device | None]:
        """For the CPU at first, since that shows the sizes of its work."""
        approve, target = partial(self._approve, config, iterations), host(config).backend.target
        is_general = self._failures >= _SPECIAL_VARIANTS
        options = Options(
            target, is_general, self._learnt, self._types, partial(approve, not self._is_for_cpu), not work.hot
        )
        try:
            return lower(self.source, start, options), None
        except Elsewhere as elsewhere:
            (on_cpu,), gpu = elsewhere.args, device_for(config := get_config())
        try:
            on_gpu = partial(self._approve_on_gpu, iterations, on_cpu)
            return lower(
                self.source,
                start,
                options._replace(
                    approve=on_gpu, offload=places.offload_to(gpu, config, target.threads, self.trips, self._may_spread)
                ),
            ), gpu
        except Elsewhere:
            pass
        except Unsupported:
            if work.hot and not on_cpu.stays_real and on_cpu.bytes_on_device:
                self._next_look = float("inf")
                raise
        return lower(self.source, start, options._replace(approve=partial(approve, False))), None

    def _attempt(self, start: Start, iterations: int) -> Region | None:
        (lowered, gpu), config = self._lowered(start, iterations, get_config()), get_config()
        variables = (
            len(lowered.keys) // 2 * (self.source.loop is not None) + (8 if tier.records else 1) * lowered.arrays
        )
        self.costs, self.entry_ns = lowered.costs, self._bare_entry_ns + _VARIABLE_NS * variables
        self.entry_ns += int(places.entry_ns(lowered.costs, lowered.arrays)) if gpu else 0
        self._attempts += 1
        if self._is_for_threads and not lowered.costs.is_shared:
            return None
        least = config.min_gpu_elements * self._gives_real_arrays
        if gpu is not None:
            tier.load()
        try:
            region, report = Region(lowered, start[0], config, least, gpu), self.report
        except Unsupported:  # The GPU lacks something.
            if lowered.costs.bytes_on_device and work.hot:
                raise
            self._is_for_cpu = True
            return self._attempt(start, iterations)
        report.device = "" if gpu is None else str(gpu)
        report.notes, report.is_parallel, report.reason = lowered.notes, lowered.costs.is_shared, ""
        report.variants, self._paid = report.variants + 1, self._paid + self._price
        return region

    def _give_up(self, reason: str, iterations: int) -> None:
        """A later iteration may find its variables bound and of their final types, and items in its containers."""
        self._attempts += 1
        is_too_soon = self.is_at_the_start and self._attempts == 1 and reason == PYTHONS
        self.next_attempt = 2 * iterations + 1 if work.hot and not is_too_soon else 0
        self.report.reason = "" if self._regions else reason
        if not self._regions and (self._attempts > 1 or not (is_too_soon or reason.startswith("line"))):
            self.retire(reason)

    def _learn(self, node: ast.AST, example: Any) -> None:
        """Compile again if a call-out's results are mostly of another kind. After that they stay objects."""
        if self._attempts < _MOST_VARIANTS and self._gained < 0:
            self._learnt[node] = MISSING if node in self._learnt else example
            self._regions, self._gained, self._examples = [], 0, len(self._learnt)

    def call(self, start: Start, calls: int) -> list[Any] | None:
        """Of a function: its result in a list, if native code has made the call."""
        box: list[Any] = [self.run(start, calls)]
        if type(box[0]) is list:
            counters.loop_entries += 1
            self.report.entries += 1
            self._unaccounted += 1
            if self._unaccounted >= _ACCOUNTED_EVERY or self._learnt:
                self._weigh(None, self._unaccounted, self._unaccounted)
            return box[0]
        if box[0] is None:
            return None
        self.account(box[0], 1)
        return [result_of(box)]

    def account(self, outcome: Outcome, iterations: int) -> None:
        """After an entry."""
        counters.loop_entries += 1
        self.report.entries += 1
        self._weigh(outcome, iterations, 1)

    def _weigh(self, outcome: Outcome | None, iterations: int, entries: int) -> None:
        """A region that is too short, or that leaves too often, is given up."""
        work.done += self.entry_ns * entries
        self._unaccounted *= outcome is not None
        if has_left := outcome and outcome.has_left:
            counters.loop_exits += 1
            self.report.exits += 1
            iterations, self._gained = max(iterations - 1, 0), self._gained - _LEAVING_NS
        self._gained += iterations * (self.costs.python - self.costs.native) - self.entry_ns * entries
        self._iterations += iterations
        if self.costs.shareable and self._threads_pay(self.costs, self._iterations) and self._attempts < _MOST_VARIANTS:
            self._is_outgrown, self._is_for_threads, self.costs.shareable = True, not self._is_outgrown, 0
        if self._iterations >= self._next_look and not self._is_outgrown and self._attempts < _MOST_VARIANTS:
            self._is_outgrown, self._is_for_a_gpu, self._next_look = True, True, float("inf")
        if len(self._learnt) > self._examples:
            self._is_outgrown, self._is_for_threads, self._examples = True, False, len(self._learnt)
            self._is_for_a_gpu = False
        if outcome and outcome.surprise:
            self._learn(*outcome.surprise)
        if self._gained < 0 < work.hot < -10 * self._gained:
            self.retire("native code keeps leaving it" if has_left else TOO_SHORT)
