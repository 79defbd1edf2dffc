"""Replay the calls of a script's hot function on a GPU, as if it were under `jit`.

Nobody has asked for that, so it takes less on trust. The function sees no stand-in for a number, a call that could
catch an error runs as it is, and the first call that cannot be replayed ends it all, with no warning.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from fuseline.config import get_config
from fuseline.interop.hot_loops import Function
from fuseline.loops.region import cells_of
from fuseline.loops.variants import may_run_natively
from fuseline.profiling.loops import LoopReport
from fuseline.runtime.log.handlers import has_handler
from fuseline.transforms.jit import Jitted
from fuseline.transforms.snapshot import Snapshot
from fuseline.transforms.trace import Refusal, Trace

_DECLINED = object()
_MOST_DEBT, _MOST_DECLINED = 3, 8  # in recordings, and in calls


class _Replays(Jitted):
    def __init__(self, function: FunctionType) -> None:
        super().__init__(function)
        self._varying, self.has_checks, self.is_given_up = None, True, False

    def _unrecorded(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        return _DECLINED

    def _warn(self, message: str) -> None:
        self.is_given_up = True

    def _may_record(self, change: str) -> bool:
        self.is_given_up |= self._debt > _MOST_DEBT
        return not (self.is_given_up or has_handler())

    def _keep(self, key: object, outcome: Trace | Refusal, snapshot: Snapshot) -> None:
        """A replay would leave its draws to the host."""
        self.is_given_up |= isinstance(outcome, Trace) and outcome.draws
        super()._keep(key, outcome, snapshot)
        self.has_checks = any(isinstance(each, Trace) and each.work.tests for _, each in self._oldest_first)

    def call(self, values: Sequence[Any]) -> Any:
        if np.ndarray in map(type, values) or (self.has_checks and has_handler()):
            return _DECLINED
        return self._call(values, values, ())


def _by_position(code: CodeType, count: int) -> CodeType:
    return code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~inspect.CO_VARARGS)


class ReplaySite:
    def __init__(self, counted: Function, names: Sequence[str], report: LoopReport) -> None:
        self._counted, self._native, self._names, self._report = counted, counted.compiler, names, report
        self._replays: _Replays | None = None
        self._declined = 0  # calls in a row

    def _start(self, code: CodeType, names: dict[str, Any], closure: Any) -> _Replays:
        self._code, self._places = code, [self._names.index(name) for name in code.co_varnames[: len(self._names)]]
        self._globals, self._cells = names, tuple(map(cells_of(closure).get, code.co_freevars))
        cells: Any = self._cells
        return _Replays(FunctionType(_by_position(code, len(self._names)), names, None, None, cells))

    def run(self, names: dict[str, Any], closure: Any, args: tuple[Any, ...]) -> list[Any] | None:
        """The result in a list, if the call has been made. The function's own frame is three up."""
        if not may_run_natively(get_config()):
            return None
        replays = self._replays = self._replays or self._start(sys._getframe(3).f_code, names, closure)
        cells = tuple(map(cells_of(closure).get, self._code.co_freevars)) if closure else ()
        replays.is_given_up |= names is not self._globals or list(map(id, cells)) != list(map(id, self._cells))
        result = _DECLINED if replays.is_given_up else replays.call([args[n] for n in self._places])
        self._declined = self._declined + 1 if result is _DECLINED else 0
        if replays.is_given_up or self._declined > _MOST_DECLINED:
            self._counted.compiler, self._report.reason = self._native, ""
        return None if result is _DECLINED else [result]
