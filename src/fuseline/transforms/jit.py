"""`jit`: skip the Python of a function whose operations have been recorded before."""

from __future__ import annotations

import contextlib
import functools
import marshal
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from fuseline.arrays.containers import mapped
from fuseline.arrays.costs import reports_float_errors
from fuseline.arrays.host import shared
from fuseline.arrays.symbolic import ScalarTape
from fuseline.config import get_config, settings
from fuseline.errors import JitWarning
from fuseline.runtime.log import facts, recorder
from fuseline.runtime.log.checks import pending
from fuseline.runtime.log.flush import flush
from fuseline.runtime.log.reading import nothing_to_raise
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory import sharing
from fuseline.runtime.memory.placement import on_device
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

    def __reduce__(self) -> tuple[Any, ...] | str:
        """By name where that finds it, since the name no longer finds its function. The traces stay behind."""
        name, found = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and name and getattr(found, name, None) is self:
            return name
        return type(self), (self._function,)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if log.tapes or (log.tracer is not None and log.tracer.is_mine()) or reports_float_errors():
            return self._function(*args, **options)
        values = [*args, *options.values()] if options else args
        kinds = set(map(type, values))
        if np.ndarray not in kinds:
            return self._call(values, values, tuple(options), float in kinds)
        ours = [shared(value) if type(value) is np.ndarray else value for value in values]
        reals = {id(array): real for array, real in zip(ours, values, strict=True) if array is not real}
        result = self._call(ours, values, tuple(options), float in kinds)
        return mapped(result, lambda item: reals.get(id(item), item))

    def _plainly(self, values: Sequence[Any], names: tuple[str, ...]) -> Any:
        count = len(values) - len(names)
        return self._function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    def _warn(self, refusal: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"jit runs {_definition(self._function)} as plain Python, because {refusal}", JitWarning, 4)

    def _call(self, values: Sequence[Any], given: Sequence[Any], names: tuple[str, ...], has_floats: bool) -> Any:
        """`values` is `given` with our arrays on the memory of its real ones."""
        config = get_config()
        floats = [value for value in values if type(value) is float] if has_floats else []
        others = tuple([float if type(value) is float else value for value in values] if floats else values)
        try:
            snapshot = Snapshot(others, self._function)
        except Opaque as opaque:
            self._warn(f"it uses {opaque}, which may give another answer next time")
            return self._plainly(given, names)
        if sharing.pins and sharing.alias(snapshot.storages, (x for x in snapshot.containers if type(x) is np.ndarray)):
            return self._plainly(given, names)
        with lock:
            if facts.readers:  # The function may write to what they read.
                facts.resolve_readers()
            if log.records and any(storage.slot >= 0 for storage in snapshot.storages):
                flush(snapshot.storages)
                if any(storage.slot >= 0 for storage in snapshot.storages):  # A rematerialised value reads it.
                    flush(log.reachable().values())
            if sharing.pins and sharing.Shared in map(type, snapshot.storages):  # Others would see a poisoned write.
                pending.settle(config)
            words = [config, names, *snapshot.key]
            for storage in snapshot.storages:
                data = storage.data
                words += data and data.whole, data and data.error, storage.device, storage.committed
            key: object = tuple(words)
            found = self._traces.get(key) or (floats and self._traces.get((key, marshal.dumps(floats, 2))))
            if isinstance(found, Trace) and (cells := found.cells(floats, snapshot)) is not None:
                result = found.replay(snapshot, cells, config)
                found.raise_errors(snapshot)
                return result
        devices = {storage.device for storage in snapshot.storages if storage.device is not None}
        if len(devices) == 1:  # A trace is for one device, so its temporaries must be made where its arrays live.
            config = on_device(devices.pop(), config)
        if found:
            with contextlib.nullcontext() if config is get_config() else settings(config):
                return self._plainly(given, names)

        tape = ScalarTape()
        tape.pinned = bool(floats) and "type" in snapshot.builtins  # It could tell a traced float from a real one.
        traced = [tape.argument(value) if type(value) is float and not tape.pinned else value for value in values]
        look = functools.partial(Snapshot, others, self._function)
        result, outcome = record_call(lambda: self._plainly(traced, names), snapshot, look, tape, config)
        if not isinstance(outcome, Trace):
            tape.release()
        if isinstance(outcome, str):
            self._warn(outcome)
        if outcome is not None:
            with lock:
                self._traces[(key, marshal.dumps(floats, 2)) if getattr(outcome, "pinned", False) else key] = outcome
                if len(self._traces) > _MAX_TRACES:
                    self._traces.popitem(last=False)
                if isinstance(outcome, Trace):
                    outcome.raise_errors(snapshot)
        if not nothing_to_raise() and not recorder.may_raise_later(snapshot.storages):
            recorder.raise_deferred_errors()
        return result


def jit(function: Callable[..., Any]) -> Any:
    """Record the function's operations once for each layout of its arrays, and replay them on later calls.

    What it cannot capture runs as plain Python, with one warning.
    """
    return Jitted(function)
