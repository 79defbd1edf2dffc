"""Run a compiled region, and give the program what it leaves."""

from __future__ import annotations

import ast
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from types import CellType, CodeType, FunctionType, TracebackType
from typing import Any, NamedTuple, NoReturn

from fuseline.arrays.host import receive_all, received
from fuseline.arrays.kinds import SEQUENCES
from fuseline.config import Config
from fuseline.interop.hot_loops import resumed
from fuseline.interop.tiers import tier
from fuseline.loops import resume
from fuseline.loops.device_session import DeviceSession
from fuseline.loops.forms.objects import stand_in
from fuseline.loops.kernels import Kernels
from fuseline.loops.lowering import Lowered, Start
from fuseline.loops.model.code import FIRST_EXIT, REFUSED, RETURNED
from fuseline.loops.model.values import MISSING
from fuseline.loops.session import Session
from fuseline.loops.walk import syntax
from fuseline.loops.walk.boxing import SESSION
from fuseline.loops.walk.context import Frame, Local
from fuseline.loops.walk.statements import RESULT
from fuseline.profiling.counters import counters
from fuseline.runtime.device import Device, host
from fuseline.runtime.log.records import lock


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


def result_of(box: list[Outcome]) -> Any:
    """The error's traceback must not lead to a frame that holds the error."""
    if box[0].error is not None:
        raise box.pop().error  # type: ignore[misc]
    return box.pop().result


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ())) if function else {}  # noqa: B905


def _raise(error: BaseException) -> NoReturn:
    raise error


def _without_ours(trace: TracebackType | None) -> TracebackType | None:
    """The frame of a call-out stands in for the continuation that raises its error again."""
    if trace is None:
        return None
    rest, code = _without_ours(trace.tb_next), trace.tb_frame.f_code
    is_ours = str(trace.tb_frame.f_globals.get("__package__")).startswith(str(__package__))
    is_replaced = resume.INNER in code.co_varnames and rest and rest.tb_frame.f_code.co_varnames[:1] == (SESSION,)
    line = trace.tb_lineno or code.co_firstlineno  # Ctrl-C may come at an instruction that has no line.
    return rest if is_ours or is_replaced else TracebackType(rest, trace.tb_frame, trace.tb_lasti, line)


def _read(session: Session, readers: Iterable[int]) -> tuple[list[Any], list[int]]:
    """These variables and then the visible ones that have changed, with the places of those."""
    visible = session.assigned()
    return [*map(session.read, readers), *(value for _, value in visible)], [place for place, _ in visible]


class Region:
    def __init__(self, lowered: Lowered, names: dict[str, Any], config: Config, least: int, gpu: Device | None) -> None:
        """A new array of fewer than `least` elements stays a real one, even in a script that records."""
        self.lowered, self._globals, self._least, device = lowered, names, least, host(config)
        self.kernels = None if gpu is None else Kernels(gpu, lowered.kernels, config)
        self._new_session = Session if self.kernels is None else partial(DeviceSession, self.kernels)
        with lock:
            binary = device.kernels.binaries([lowered.text], config)[lowered.text]
            counters.compiled_loops += 1
        self._library = device.backend.compiler.link(binary, ["region", "release"])  # type: ignore[attr-defined]
        self._idle: list[Session] = []
        self._continuations: dict[tuple[Any, ...], CodeType] = {}
        self._locals = {key: number for key, number in lowered.keys.items() if type(key) is Local}
        self._own = {  # which Python needs when the region has ended
            key: number
            for key, number in self._locals.items()
            if key.scope == () and (key.name == RESULT or (lowered.is_a_loop and not syntax.is_hidden(key.name)))
        }
        self._result = None if lowered.layout.visible or lowered.is_a_loop else self._own.get(Local((), RESULT))
        lowered.text, lowered.kernels = "", ()

    def run(self, start: Start) -> Outcome | list[Any] | None:
        """None if the region is not for these values. A function that has only returned gives its result in a list.

        A solver's callback comes this way, so each step counts.
        """
        lowered, error, (names, variables, cells) = self.lowered, None, start
        if names is not self._globals or type(guarded := lowered.guard(variables, cells)) is int:
            return None
        try:
            session = self._idle.pop()
        except IndexError:
            session = self._new_session(lowered.layout, self._library["region"], self._library["release"])
        session.begin(start, guarded, lowered.given)
        found, guarded = guarded[0], None
        try:
            try:
                session.run()
            except BaseException as raised:
                error = raised
            if (number := session.ints[0]) == REFUSED:
                return _raise(error) if error else None
            if is_plain := number == RETURNED and self._result is not None and error is None:
                values = [session.read(self._result)]
            else:
                values, places = _read(session, (wanted := self._own if number < FIRST_EXIT else self._locals).values())
        finally:
            session.end()
            self._idle.append(session)
        if tier.has_arrays:
            least = self._least if tier.records else tier.least
            if is_plain and type(values[0]) is not tuple:
                return [received(values, least)]
            receive_all(values, least)
        if is_plain:
            return values
        for place, value in zip(places, values[len(wanted) :], strict=True):
            slot, holder, _, _ = lowered.layout.visible[place]
            slot.set(found[holder], value)
        own = {key: value for key, value in zip(wanted, values, strict=False) if value is not MISSING}
        if number >= FIRST_EXIT:
            last, surprise = lowered.exits[number][-1], None
            if last.guessed is not None:
                surprise = last.guessed, stand_in(own[Local(last.scope, dict(last.saved)[last.guessed])])
            return self._resume(lowered.exits[number], own, found, start, error)._replace(surprise=surprise)
        changed = {key.name: value for key, value in own.items()}
        return Outcome(number, changed.pop(RESULT, None), changed, error)  # A signal's handler may have raised.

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
