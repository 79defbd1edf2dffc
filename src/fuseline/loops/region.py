"""Run a compiled region, and give the program what it leaves."""

from __future__ import annotations

import ast
import ctypes
import itertools
import sys
from collections.abc import Callable, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, TracebackType
from typing import Any, NamedTuple, NoReturn

from fuseline.arrays.host import received
from fuseline.config import Config
from fuseline.interop.hot_loops import SEQUENCES, resumed
from fuseline.loops import resume
from fuseline.loops.forms.objects import stand_in
from fuseline.loops.lowering import Lowered, Start
from fuseline.loops.model.code import FIRST_EXIT, REFUSED, RETURNED
from fuseline.loops.model.values import MISSING
from fuseline.loops.session import Session, for_the_program
from fuseline.loops.walk import syntax
from fuseline.loops.walk.context import Frame, Local
from fuseline.loops.walk.statements import RESULT
from fuseline.profiling.counters import counters
from fuseline.runtime.device import host
from fuseline.runtime.log.records import lock

_KEPT_BYTES = 1 << 20  # of an array that a function's region keeps for its next call
_NATIVE = ctypes.PYFUNCTYPE(None, ctypes.c_int64)
_RELEASE = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


class Outcome(NamedTuple):
    """`changed` has the local variables to store. The number is one of `code`'s, or `resume.GOES_ON`."""

    number: int
    result: Any
    changed: dict[str, Any]
    error: BaseException | None = None
    has_left: bool = False
    surprise: tuple[ast.AST, Any] | None = None  # the call-out that it left after, and an example of its result


class _Ended(int):
    """What a continuation gives, unless the program's own `return` ends it."""


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)) if function else {}


def _raise(error: BaseException) -> NoReturn:
    raise error


def _without_ours(trace: TracebackType | None) -> TracebackType | None:
    """A continuation stands in for the frame of a call-out on the same line."""
    if trace is None:
        return None
    rest, code = _without_ours(trace.tb_next), trace.tb_frame.f_code
    is_ours = str(trace.tb_frame.f_globals.get("__package__")).startswith(str(__package__))
    is_adapter = code.co_varnames[:1] == ("__fuseline_session__",) and code.co_argcount == 1 and rest is not None
    return rest if is_ours or is_adapter else TracebackType(rest, trace.tb_frame, trace.tb_lasti, trace.tb_lineno)


class Region:
    def __init__(self, lowered: Lowered, names: dict[str, Any], config: Config, keeps_arrays: bool) -> None:
        """With `keeps_arrays`, the small arrays that it makes serve later entries too, so results stay real."""
        self.lowered, self._globals, device = lowered, names, host(config)
        self._idle: list[Session] = []
        with lock:
            binary = device.kernels.binaries([lowered.text], config)[lowered.text]
            counters.compiled_loops += 1
        self._library = device.backend.compiler.link(binary, ["region", "release"])  # type: ignore[attr-defined]
        self._native, self._release = _NATIVE(self._library["region"]), _RELEASE(self._library["release"])
        self._continuations: dict[tuple[Any, ...], CodeType] = {}
        self._keeps_arrays, roots = keeps_arrays and lowered.cached_bytes <= _KEPT_BYTES, lowered.layout.roots
        self._spans = [(-roots, roots)]  # of the roots to empty at the end
        if self._keeps_arrays:
            starts = [-roots, *(first + count for first, count in lowered.caches)]
            stops = [*(first for first, _ in lowered.caches), 0]
            self._spans = [(start, stop - start) for start, stop in zip(starts, stops, strict=True) if stop > start]
        own = [(key, n) for key, n in lowered.keys.items() if type(key) is Local and key.scope == ()]
        self._own = [(x, n) for x, n in own if x.name == RESULT or (lowered.is_a_loop and not syntax.is_hidden(x.name))]
        self._locals = [(key, number) for key, number in lowered.keys.items() if type(key) is Local]
        self._gives_only_a_result = self._keeps_arrays and not lowered.layout.visible
        lowered.text = ""

    def __del__(self) -> None:
        for session in self._idle:
            self._release(session.address - 8 * self.lowered.layout.roots, self.lowered.layout.roots)

    def run(self, start: Start) -> Outcome | None:
        """None if the region is not for these values. A solver's callback comes this way, so each step counts."""
        lowered, error, (names, variables, cells) = self.lowered, None, start
        if names is not self._globals or type(guarded := lowered.guard(variables, cells)) is int:
            return None
        session = self._idle.pop() if self._idle else Session(lowered.layout)
        session.begin((variables, cells), *guarded)
        found, guarded = guarded[0], None
        for word, given in lowered.given:
            session.ints[word] = given.number(session)
        try:
            try:
                self._native(session.address)
            except BaseException as raised:
                error = raised
            if (number := session.ints[0]) == REFUSED:
                return _raise(error) if error else None
            if number == RETURNED and self._gives_only_a_result:
                return Outcome(number, for_the_program(session.read(self._own[0][1])), {}, error)
            box = [self._read(session, number)]
        finally:
            for first, count in self._spans:
                self._release(session.address + 8 * first, count)
            session.end()
            self._idle.append(session)
        values = list(map(for_the_program, box[0])) if self._keeps_arrays else received(box)
        wanted = self._own if number < FIRST_EXIT else self._locals
        for (_, slot, holder), value in zip(lowered.layout.visible, values[len(wanted) :], strict=False):
            if value is not MISSING:
                slot.set(found[holder], value)
        own = {key: value for (key, _), value in zip(wanted, values, strict=False) if value is not MISSING}
        if number >= FIRST_EXIT:
            last, surprise = lowered.exits[number][-1], None
            if last.guessed is not None:
                surprise = last.guessed, stand_in(own[Local(last.scope, dict(last.saved)[last.guessed])])
            return self._resume(lowered.exits[number], own, found, start, error)._replace(surprise=surprise)
        changed = {key.name: value for key, value in own.items()}
        return Outcome(number, changed.pop(RESULT, None), changed, error)  # A signal's handler may have raised.

    def _read(self, session: Session, number: int) -> list[Any]:
        """The local variables that Python needs, and then those that other code can see."""
        wanted = [reader for _, reader in (self._own if number < FIRST_EXIT else self._locals)]
        wanted += [] if session.is_stale else [reader for reader, _, _ in self.lowered.layout.visible]
        return list(map(session.read, wanted))

    def _resume(
        self,
        frames: Sequence[Frame],
        values: dict[Local, Any],
        found: Sequence[Any],
        start: Start,
        error: BaseException | None,
    ) -> Outcome:
        names, variables, cells = start
        changed = {key.name: value for key, value in values.items() if key.scope == ()}
        scopes = [(names, cells)]
        for frame in frames[1:]:
            function = None if frame.function is None else found[frame.function]
            scopes.append(scopes[-1] if function is None else (function.__globals__, cells_of(function)))
        inner: Callable[[], Any] = partial(_raise, error or RuntimeError())
        for frame, (its_names, its_cells) in reversed(list(zip(frames, scopes, strict=True))):
            own = {key.name: value for key, value in values.items() if key.scope == frame.scope}
            is_region, usable = (
                frame is frames[0],
                {n: cell for n, cell in its_cells.items() if n not in frame.source.locals or frame is frames[0]},
            )
            own = {n: x for n, x in variables.items() if n in frame.source.locals} | own if is_region else own
            parameters = sorted((own.keys() | frame.source.locals) - usable.keys())
            key = frame, *parameters, None, *usable
            if key not in self._continuations:
                self._continuations[key] = resume.continuation_code(
                    frame, is_region, parameters, list(usable), its_names
                )
            code = self._continuations[key]
            function = FunctionType(code, its_names, None, None, tuple(usable[name] for name in code.co_freevars))
            inner = partial(
                function,
                *(own.get(name, MISSING) for name in parameters),
                inner,
                _resumed,
                MISSING,
                partial(_keep, changed),
                _Ended,
            )
        try:
            if error is not None and frames[-1].waiting is None:  # A signal's handler has raised as native code left.
                raise error
            result = inner()
        except BaseException as raised:
            return Outcome(FIRST_EXIT, None, changed, raised.with_traceback(_without_ours(raised.__traceback__)), True)
        number, result = (int(result), None) if type(result) is _Ended else (RETURNED, result)
        return Outcome(number, result, changed, None, True)


def _resumed(items: Any, position: int) -> Any:
    """A negative position says that the items are an iterator, which has kept its own place."""
    if type(items) in SEQUENCES and position >= 0:
        return resumed(iter, (items,), position)
    return itertools.islice(items, max(position, 0), None)


def _keep(changed: dict[str, Any]) -> None:
    """The variables of the continuation that calls it."""
    frame = sys._getframe(1)
    changed.update(
        {
            name: value
            for name, value in frame.f_locals.items()
            if name not in frame.f_code.co_freevars and value is not MISSING
        }
    )
