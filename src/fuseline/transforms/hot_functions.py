"""Replay the calls of a script's hot function on a GPU, as if it were under `jit`.

Nobody has asked for that, so it takes less on trust. The function sees no stand-in for a number, and nothing in it may
raise or warn for some values and not for others. The first call that cannot be replayed ends it all, with no warning.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from fuseline.config import get_config
from fuseline.graph.ir.signature import Kind
from fuseline.graph.ops.table import COPY
from fuseline.interop.hot_loops import Function
from fuseline.loops.region import cells_of
from fuseline.loops.variants import may_run_natively
from fuseline.profiling.loops import LoopReport
from fuseline.runtime.log import recorder
from fuseline.runtime.log.handlers import has_handler
from fuseline.runtime.log.records import log
from fuseline.transforms.jit import Jitted
from fuseline.transforms.tracing.snapshot import Snapshot
from fuseline.transforms.tracing.trace import Refusal, Trace
from fuseline.transforms.tracing.work import Work

_DECLINED = object()
_MOST_DEBT, _MOST_DECLINED = 3, 8  # in recordings, and in calls


def _has_numpys_work(work: Work, snapshot: Snapshot) -> bool:
    """Whether it computes from small arrays alone. NumPy would do that, with its own errors and warnings."""
    least, held = get_config().min_gpu_elements, {slot: snapshot.storages[n].data for slot, n in work.given.items()}
    small = {slot for slot, x in (held | dict(work.constants)).items() if x and x.whole.size < least}
    for slot, ((signature, *operands), _, _) in enumerate(work.operations):
        sources = operands[signature.kind is Kind.WRITE :]
        if sources and small.issuperset(sources) and signature.out.size < least:
            if signature.op is not COPY or any(arg.view.dtype != signature.out.dtype for arg in signature.args):
                return True
            small.add(slot)
    return False


class _Replays(Jitted):
    def __init__(self, function: FunctionType) -> None:
        super().__init__(function)
        self._varying, self.is_given_up = None, False

    def _plainly(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        """The call that is recorded."""
        before, result = log.unrepeatable, super()._plainly(values, names)
        self.is_given_up |= log.unrepeatable != before
        return result

    def _unrecorded(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        return _DECLINED

    def _warn(self, message: str) -> None:
        self.is_given_up = True

    def _may_record(self, change: str) -> bool:
        self.is_given_up |= self._debt > _MOST_DEBT
        return not (self.is_given_up or has_handler())

    def _keep(self, key: object, outcome: Trace | Refusal, snapshot: Snapshot) -> None:
        """A replay would leave its draws to the host."""
        self.is_given_up |= isinstance(outcome, Trace) and (outcome.draws or _has_numpys_work(outcome.work, snapshot))
        super()._keep(key, outcome, snapshot)

    def call(self, values: Sequence[Any]) -> Any:
        result = _DECLINED if np.ndarray in map(type, values) else self._call(values, values, ())
        if self.is_given_up and result is not _DECLINED:
            recorder.raise_deferred_errors()
        return result


def _by_position(code: CodeType, count: int) -> CodeType:
    return code.replace(co_argcount=count, co_kwonlyargcount=0, co_flags=code.co_flags & ~inspect.CO_VARARGS)


class ReplaySite:
    def __init__(self, counted: Function, names: Sequence[str], report: LoopReport) -> None:
        self._counted, self._native, self._names, self._report = counted, counted.compiler, names, report
        self._replays: _Replays | None = None
        self._declined = 0  # calls in a row

    def _start(self, code: CodeType, names: dict[str, Any], closure: Any) -> _Replays:
        self._code, self._places = code, [self._names.index(name) for name in code.co_varnames[: len(self._names)]]
        self._globals, self._cells = names, self._cells_in(closure)
        return _Replays(FunctionType(_by_position(code, len(self._names)), names, None, None, self._cells))

    def _cells_in(self, closure: Any) -> Any:
        return tuple(map(cells_of(closure).get, self._code.co_freevars)) if closure else ()

    def run(self, names: dict[str, Any], closure: Any, args: tuple[Any, ...]) -> list[Any] | None:
        """The result in a list, if the call has been made. The function's own frame is three up."""
        if not may_run_natively(get_config()):
            return None
        replays = self._replays = self._replays or self._start(sys._getframe(3).f_code, names, closure)
        cells = self._cells_in(closure)
        replays.is_given_up |= names is not self._globals or list(map(id, cells)) != list(map(id, self._cells))
        result = _DECLINED if replays.is_given_up else replays.call([args[n] for n in self._places])
        self._declined = self._declined + 1 if result is _DECLINED else 0
        if replays.is_given_up or self._declined > _MOST_DECLINED:
            self._counted.compiler, self._report.reason = self._native, ""
        return None if result is _DECLINED else [result]
