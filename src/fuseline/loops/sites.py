"""Decide, for one hot loop of a script, whether native code pays, and keep its variants."""

from __future__ import annotations

import ast
import ctypes
import sys
import threading
from types import CellType, FrameType
from typing import Any

from fuseline.arrays.costs import reports_float_errors
from fuseline.config import Config, get_config
from fuseline.interop.hot_loops import Loop, hooks, read_locals, work
from fuseline.interop.loop_hooks import has_ending, names_in
from fuseline.loops.lowering import Lowered, lower
from fuseline.loops.model.code import BROKE, FINISHED, RETURNED, Costs
from fuseline.loops.model.values import Unsupported
from fuseline.loops.region import Outcome, Region
from fuseline.loops.walk import syntax
from fuseline.loops.walk.statements import TOP
from fuseline.loops.walk.syntax import Source
from fuseline.profiling.counters import counters
from fuseline.profiling.loops import LoopReport, reports
from fuseline.runtime.device import device_for, host
from fuseline.runtime.log.records import log

_MOST_VARIANTS, _SPECIAL_VARIANTS = 6, 2
_ENTRY_NS, _VARIABLE_NS, _LEAVING_NS = 8000, 700, 60_000
_COMPILING_NS, _CHARACTER_NS = 10_000_000, 900  # and for each character of LLVM assembly
# Elements from which work on arrays of one shape is better left to plans, which fuse statements and merge stencils.
_PLANNED_FROM, _ON_A_GPU_FROM = 1 << 20, 1 << 15


def may_run_natively(config: Config) -> bool:
    """Native code records nothing, reports no floating-point error, and stops at no breakpoint."""
    return (
        log.tracer is None
        and not log.observers
        and not reports_float_errors()
        and sys.gettrace() is None
        and config.compile_loops
    )


def _why_not(costs: Costs, config: Config) -> str | None:
    if not work.hot:
        return None
    if not config.min_gpu_elements or config.execution_mode != "auto" or config.debug:
        return "the settings ask for every operation to be recorded"
    if costs.largest >= _ON_A_GPU_FROM and not device_for(config).backend.host_memory:
        return "its arrays are large enough for the GPU"
    if costs.largest >= _PLANNED_FROM and not costs.irregular:
        return "its arrays are large enough for plans"
    return "most of its work would be Python's" if costs.native > 0.85 * costs.python else None


class Variants:
    """Of one region. There are only so many, and the later ones take less for granted."""

    def __init__(self, source: Source, report: LoopReport, is_a_callback: bool = False) -> None:
        self.source, self.report, self._is_a_callback = source, report, is_a_callback
        self._regions: list[Region] = []
        self._waiting: Lowered | None = None  # until there has been enough work to pay for LLVM
        self._attempts, self._next_attempt = 0, 0.0
        self.costs, self.entry_ns = Costs(), _ENTRY_NS
        self.is_retired = False

    def retire(self, reason: str) -> None:
        self.is_retired, self.report.reason, self._regions, self._waiting = True, reason, [], None

    def run(
        self, names: dict[str, Any], variables: dict[str, Any], cells: dict[str, CellType], iterations: int
    ) -> Outcome | None:
        """`iterations` is how many Python has run, and has still to run of this loop."""
        for region in self._regions:
            if (outcome := region.run(names, variables, cells)) is not None:
                if region is not self._regions[0]:
                    self._regions = [region, *(other for other in self._regions if other is not region)]
                return outcome
        if iterations < self._next_attempt or (made := self._compiled(names, variables, cells, iterations)) is None:
            return None
        self._regions = [made, *self._regions]
        return made.run(names, variables, cells)

    def _compiled(
        self, names: dict[str, Any], variables: dict[str, Any], cells: dict[str, CellType], iterations: int
    ) -> Region | None:
        config = get_config()
        if (lowered := self._waiting) is None:
            if (attempts := self._attempts) >= _MOST_VARIANTS:
                self._next_attempt = float("inf")
                return None
            self._attempts += 1
            try:
                lowered = lower(
                    self.source, names, variables, cells, host(config).backend.target, attempts >= _SPECIAL_VARIANTS
                )
                if reason := _why_not(lowered.costs, config):
                    raise Unsupported(reason)
            except Unsupported as reason:
                self._give_up(str(reason), iterations)
                return None
            self.costs, self.entry_ns = (
                lowered.costs,
                _ENTRY_NS + _VARIABLE_NS * (len(lowered.keys) // 2 + 3 * len(lowered.layout.arrays)),
            )
        gain = max(lowered.costs.python - lowered.costs.native, 1)
        if work.hot and iterations < (enough := (_COMPILING_NS + _CHARACTER_NS * len(lowered.text)) / gain / 2):
            self._waiting, self._next_attempt = lowered, enough
            return None
        self._waiting, self.report.notes, self.report.variants = None, lowered.notes, self.report.variants + 1
        return Region(lowered, config, self._is_a_callback)

    def _give_up(self, reason: str, iterations: int) -> None:
        """A later iteration may find its variables bound, and of their final types."""
        self._next_attempt, self.report.reason = 2 * iterations + 1 if work.hot else 0, reason
        if not self._regions and (self._attempts > 1 or not reason.startswith("line")):
            self.retire(reason)


def _write_locals(frame: FrameType, values: dict[str, Any]) -> None:
    snapshot = frame.f_locals
    for name, value in values.items():
        snapshot[name] = value
    if type(snapshot) is dict and snapshot is not frame.f_globals:  # Before Python 3.13 it is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        snapshot.clear()


class LoopSite:
    def __init__(self, loop: Loop, frame: FrameType) -> None:
        self._loop, key = loop, loop.key
        report = reports.setdefault((key.path, key.line, key.column), LoopReport(key.path, key.line))
        self._variants: Variants | None = None
        self._gained = self._refusals = 0.0
        try:
            source = syntax.loop_source(key)
        except Unsupported as reason:
            report.reason = str(reason)
            loop.retire()
            return
        self._variants, self._used = Variants(source, report), names_in(source.body[0]) & source.locals
        self._position = syntax.hidden("position", source.body[0]) if isinstance(source.body[0], ast.For) else None

    def is_worth_entering(self, count: int) -> bool:
        variants = self._variants
        return variants is not None and (
            not work.hot or not variants.costs.python or count * variants.costs.python > variants.entry_ns
        )

    def next_try(self, position: int) -> int:
        """After native code has refused or left."""
        return position + 1 + int(self._refusals) * bool(work.hot)

    def run(
        self, frame: FrameType, closure: Any, function: Any, args: tuple[Any, ...], position: int, count: int | None
    ) -> int | None:
        """Run as much of the loop as native code can. Gives the number of items taken, or None if it has ended."""
        variants, loop = self._variants, self._loop
        if variants is None or not may_run_natively(get_config()):
            self._refusals = 2 * self._refusals + 1
            return position
        cells = dict(zip(closure.__code__.co_freevars, closure.__closure__ or (), strict=True)) if closure else {}
        while True:
            variables = {
                name: value for name, value in read_locals(frame).items() if name in self._used and name not in cells
            }
            variables |= zip(TOP, (function, args, position), strict=True)
            outcome = variants.run(
                frame.f_globals, variables, cells, loop.iterations + (count - position if count else 0)
            )
            del variables
            if outcome is None:
                self._refusals = min(2 * self._refusals + 1, 1000)
                if variants.is_retired:
                    loop.retire()
                return position
            before, changed, self._refusals = position, outcome.changed, 0
            position = int(changed.get(self._position or "", position))
            _write_locals(
                frame, {name: value for name, value in changed.items() if name in self._used and name not in cells}
            )
            self._account(
                variants, outcome, position - before if outcome.has_left else (count or position + 8) - before
            )
            if outcome.error is not None:
                try:
                    raise outcome.error
                finally:
                    del outcome
            if outcome.number in (BROKE, RETURNED) and self._reports_ending(outcome.number):
                hooks.endings[threading.get_ident()] = (outcome.result,) * (outcome.number == RETURNED)
            if outcome.number in (FINISHED, BROKE, RETURNED):
                return None
            if loop.is_retired or (self._position and position == before) or not may_run_natively(get_config()):
                return position

    def _reports_ending(self, number: int) -> bool:
        assert self._variants is not None
        return number == RETURNED or has_ending(self._variants.source.body[0])  # type: ignore[arg-type]

    def _account(self, variants: Variants, outcome: Outcome, iterations: int) -> None:
        """A region that leaves too often to pay is given up."""
        counters.loop_entries += 1
        counters.loop_exits += outcome.has_left
        variants.report.entries += 1
        variants.report.exits += outcome.has_left
        work.done += variants.entry_ns
        if not self._position:  # Nothing counts the iterations of a while loop.
            iterations = 1 + 100 * (not outcome.has_left or variants.report.exits < 50)
        gain = max(iterations - outcome.has_left, 0) * (variants.costs.python - variants.costs.native)
        self._gained += gain - variants.entry_ns - _LEAVING_NS * outcome.has_left
        if work.hot and self._gained < -work.hot / 10:
            variants.retire("native code keeps leaving it" if outcome.has_left else "it is too short")
            self._loop.retire()
