"""Enter native code from the hook of one of a script's hot loops or functions."""

from __future__ import annotations

import ast
import ctypes
import threading
from types import FrameType
from typing import Any, cast

from fuseline.config import get_config
from fuseline.interop.hot_loops import Counted, Function, Loop, hooks, read_locals, work
from fuseline.interop.loop_hooks import has_ending, names_in, parameters_of
from fuseline.loops.model.code import BROKE, FINISHED, RETURNED
from fuseline.loops.model.values import Unsupported
from fuseline.loops.region import Outcome, cells_of, result_of
from fuseline.loops.variants import REPLAYED, Variants, may_run_natively
from fuseline.loops.walk import syntax
from fuseline.loops.walk.repetition import TOP
from fuseline.profiling.loops import report_for

_LONG = 100  # iterations
_LIKELY = 3  # What has run some number of times, and gives no count, is taken to run this many times that in all.


def _variants_of(counted: Counted) -> Variants | None:
    key = counted.key
    report = report_for(key.path, key.line, key.column)
    try:
        return Variants(syntax.hooked_source(key), report, gives_real_arrays=isinstance(counted, Function))
    except Unsupported as reason:
        counted.retire(str(reason))
        return None


class FunctionSite:
    def __init__(self, function: Function) -> None:
        self._function, self._refusals = function, 0
        self._variants = variants = _variants_of(function)
        self._names = parameters_of(variants.source.arguments) if variants and variants.source.arguments else []
        if variants is not None:
            variants.may_replay, variants.only_replays = type(function) is Function, function.key.reach == "loops"

    def run(self, names: dict[str, Any], closure: Any, args: tuple[Any, ...]) -> list[Any] | None:
        variants, function = self._variants, self._function
        if variants is None or not may_run_natively(get_config()):
            return None
        start = names, dict(zip(self._names, args)), cells_of(closure) if closure else {}  # noqa: B905
        try:
            result = variants.call(start, _LIKELY * function.iterations)
        finally:
            if variants.is_retired and variants.report.reason == REPLAYED:
                variants.is_retired, variants.may_replay, variants.next_attempt = False, False, 0
                function.replay_instead(self._names, variants.report)
            elif variants.is_retired:
                function.retire()
        if result is None:
            self._refusals = min(2 * self._refusals + 1, 1000) * bool(work.hot)
            waits = 0 if variants.is_compiled else variants.next_attempt / _LIKELY
            function.next_try = max(function.iterations + self._refusals // 4, waits)
        else:
            self._refusals = 0
        return result


def _write_locals(frame: FrameType, values: dict[str, Any]) -> None:
    snapshot = frame.f_locals
    for name, value in values.items():
        snapshot[name] = value
    if type(snapshot) is dict and snapshot is not frame.f_globals:  # Before Python 3.13 it is a copy.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        snapshot.clear()


class LoopSite:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._variants, self._refusals = loop, _variants_of(loop), 0
        if self._variants is not None:
            source, node = self._variants.source, self._variants.source.loop
            assert node is not None
            self._used, self._has_ending = names_in(node) & source.locals, has_ending(node)
            test = getattr(node, "test", None)
            self._sides = [test.left, test.comparators[0]] if isinstance(test, ast.Compare) else []
            self._gap = -1, 0.0  # an iteration, and how far apart the sides of that test were then
            self._position = syntax.hidden("position", node) if isinstance(node, ast.For) else None

    def is_worth_entering(self, count: int) -> bool:
        variants = self._variants
        return variants is not None and (
            not work.hot or not variants.costs.python or count * variants.costs.python > variants.entry_ns
        )

    @property
    def awaited(self) -> float:
        """The nanoseconds of Python's work that will pay for compiling it, if that is all it waits for."""
        variants = self._variants
        return 0 if variants is None or variants.is_compiled or variants.is_retired else variants.awaited

    def next_try(self, position: int) -> int:
        """After native code has refused or left."""
        return position + 1 + self._refusals * bool(work.hot)

    def run(
        self, frame: FrameType, closure: Any, function: Any, args: tuple[Any, ...], position: int, count: int | None
    ) -> int | None:
        """Run as much of the loop as native code can. Gives the number of items taken, or None if it has ended."""
        variants, loop = self._variants, self._loop
        if variants is None or not may_run_natively(get_config()):
            self._refusals = 2 * self._refusals + 1
            return position
        cells = cells_of(closure)
        own = self._used - cells.keys()
        while True:
            if (expected := self._expected(frame, position, count)) is None:
                return position
            if expected < variants.next_attempt and not variants.is_compiled:
                outcome = None
            else:
                variables = {name: value for name, value in read_locals(frame).items() if name in own}
                variants.trips = max(count - position if count else expected - loop.iterations, 1)
                if not variants.costs.python:  # Once it is compiled, Python does not count all the iterations.
                    seen = expected if count or loop.runs <= _LIKELY else loop.iterations
                    variants.mean_trips = max(seen / loop.runs, 1)
                variants.is_at_the_start = not position and (count or 0) > _LONG
                variables |= zip(TOP, (function, args, position), strict=True)
                outcome = cast(Outcome | None, variants.run((frame.f_globals, variables, cells), expected))
                del variables
            if outcome is not None:
                before, self._refusals = position, 0
                position = int(outcome.changed.get(self._position or "", position))
                _write_locals(frame, {name: value for name, value in outcome.changed.items() if name in own})
                variants.account(outcome, self._iterations(outcome, position, count) - before)
            if variants.is_retired:
                loop.retire(variants.report.reason)
            if outcome is None:
                self._refusals = min(2 * self._refusals + 1, 1000)
                return position
            number, box, outcome = outcome.number, [outcome], None
            if isinstance(box[0].error, StopIteration) and self._has_ending:
                hooks.endings[threading.get_ident()] = box[0].error
                return None
            result = result_of(box)
            if number == RETURNED or (number == BROKE and self._has_ending):
                hooks.endings[threading.get_ident()] = (result,) * (number == RETURNED)
            if number in (FINISHED, BROKE, RETURNED):
                return None
            if loop.is_retired or (self._position and position == before) or not may_run_natively(get_config()):
                return position

    def _expected(self, frame: FrameType, position: int, count: int | None) -> int | None:
        """How many iterations there will be in all. None asks Python for another first."""
        done = self._loop.iterations
        if not (count or position) and work.hot and self._variants and not self._variants.is_compiled:
            return None  # Its variables show what its items are.
        if count or self._variants is None or self._variants.is_compiled or not self._sides or not work.hot:
            return done + count - position if count else _LIKELY * done
        names = frame.f_globals | read_locals(frame)
        sides = [names.get(x.id) if isinstance(x, ast.Name) else getattr(x, "value", None) for x in self._sides]
        if not all(isinstance(side, float) or (type(side) is int and abs(side) < 1 << 62) for side in sides):
            return _LIKELY * done
        (then, was), gap = self._gap, abs(sides[0] - sides[1])  # type: ignore[operator]
        self._gap = done, gap
        left = gap * (done - then) / (was - gap) if was > gap else 0
        return None if then < 0 else max(_LIKELY * done, done + int(min(left, 1e12)))

    def _iterations(self, outcome: Outcome, position: int, count: int | None) -> int:
        """About how many there have been by now. Nothing counts those of a while loop."""
        if self._position:
            return position if outcome.has_left else count or position + 8
        assert self._variants is not None
        return position + 1 + 100 * (not outcome.has_left or self._variants.report.exits < 50)
