"""`jit`: skip the Python of a function whose operations have been recorded before."""

from __future__ import annotations

import functools
import marshal
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from fuseline.config import get_config
from fuseline.errors import JitWarning
from fuseline.numpy._array import as_array, supported, to_numpy
from fuseline.numpy._symbolic import Tape
from fuseline.runtime.flush import flush
from fuseline.runtime.log import lock, log
from fuseline.transforms.snapshot import Opaque, Snapshot
from fuseline.transforms.trace import Trace, record_call

_MAX_TRACES = 32


def _definition(function: Any) -> str:
    while not hasattr(function, "__code__") and hasattr(function, "func"):
        function = function.func
    code = getattr(function, "__code__", None)
    return f"{code.co_name} at {code.co_filename}:{code.co_firstlineno}" if code else repr(function)


class Jitted:
    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._warned = function, False
        self._traces: OrderedDict[object, Trace | str] = OrderedDict()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if log.tracer is not None and log.tracer.is_mine():
            return self._function(*args, **options)
        values = [*args, *options.values()] if options else args
        if np.ndarray not in map(type, values):
            return self._call(values, tuple(options))
        reals = [value for value in values if supported(value)]
        if any(np.may_share_memory(a, b) for n, a in enumerate(reals) for b in reals[:n]):
            return self._function(*args, **options)
        ours = [as_array(value) if supported(value) else value for value in values]
        copies = [(real, copy, copy._storage.data) for real, copy in zip(values, ours, strict=True) if copy is not real]
        for real, copy, _ in copies:
            copy._writeable = real.flags.writeable
        result = self._call(ours, tuple(options))
        for real, copy, data in copies:
            touched = copy._storage.data is not data or data.host is not None  # NumPy does small writes in place
            if touched and (values_now := to_numpy(copy)).tobytes() != real.tobytes():
                real[...] = values_now
        return result

    def _plainly(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        count = len(values) - len(names)
        return self._function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    def _warn(self, refusal: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"jit runs {_definition(self._function)} as plain Python, because {refusal}", JitWarning, 4)

    def _call(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        config = get_config()
        floats = [value for value in values if type(value) is float] if float in map(type, values) else []
        others = tuple([float if type(value) is float else value for value in values] if floats else values)
        try:
            snapshot = Snapshot(others, self._function)
        except Opaque as opaque:
            self._warn(f"it uses {opaque}, which may give another answer next time")
            return self._plainly(values, names)
        with lock:
            if log.records and any(storage.slot >= 0 for storage in snapshot.storages):
                flush(snapshot.storages)
                if any(storage.slot >= 0 for storage in snapshot.storages):  # A recipe reads it.
                    flush(log.reachable().values())
            wholes = [storage.data and storage.data.whole for storage in snapshot.storages]
            key: object = (config, names, *snapshot.key, *wholes)
            found = self._traces.get(key) or (floats and self._traces.get((key, marshal.dumps(floats, 2))))
            if isinstance(found, Trace):
                return found.replay(snapshot, floats, config)
        if found:
            return self._plainly(values, names)

        tape = Tape()
        traced = [tape.argument(value) if type(value) is float else value for value in values]
        look = functools.partial(Snapshot, others, self._function)
        result, outcome = record_call(lambda: self._plainly(traced, names), look, tape, config)
        if isinstance(outcome, str):
            self._warn(outcome)
        if outcome is not None:
            with lock:
                self._traces[(key, marshal.dumps(floats, 2)) if getattr(outcome, "pinned", False) else key] = outcome
                if len(self._traces) > _MAX_TRACES:
                    self._traces.popitem(last=False)
        return result


def jit(function: Callable[..., Any]) -> Any:
    """Record the function's operations once for each layout of its arrays, and replay them on later calls.

    What it cannot capture runs as plain Python, with one warning.
    """
    return Jitted(function)
