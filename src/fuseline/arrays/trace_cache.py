"""Cache the operations that a function records, and append them to the log on later calls without running it.

A sort records some forty launches, and a variance a dozen operations. The Python code that records them takes longer
than a GPU takes to run them.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fuseline.arrays.access import DEFERRED
from fuseline.arrays.array import ndarray, wrap
from fuseline.arrays.costs import reports_float_errors
from fuseline.arrays.host import real_on_the_cpu
from fuseline.arrays.kinds import OURS, SCALARS
from fuseline.arrays.memo import memoise
from fuseline.config import Config, get_config
from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.view import View
from fuseline.runtime.log import cached_traces
from fuseline.runtime.log.recorder import record_usual
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.storage import Storage
from fuseline.runtime.stepping import steps

_Function = TypeVar("_Function", bound=Callable[..., Any])
_KEPT, _TRIES = 512, 4
CONSTANTS: set[type] = {int, bool, str, type(None), type, np.ufunc, np.int64}  # that are equal only if they act alike


class _Known(NamedTuple):
    trace: cached_traces.CachedTrace
    results: list[tuple[int, View, bool, bool] | None]  # the storage's place, the view, scalar, writeable
    several: bool
    config: Config  # which keeps its id from being used again

    def is_short(self) -> bool:
        """Whether it takes a few steps that need no room of their own, and gives what the last one makes."""
        (shown, *_), few = self.results, self.trace.few
        if not few or self.several or not shown or shown[2] == shown[3] or not self.trace.ends_in_result:
            return False
        return all(signature.kind in (Kind.MAP, Kind.REDUCE, Kind.JOIN) for signature, *_ in few)

    def repeat(self, operands: list[Storage]) -> Any:
        made, results = self.trace.repeat(operands), []
        for shown in self.results:
            array: Any = shown and wrap(made[shown[0]], shown[1], shown[2])
            if shown:
                array._writeable = shown[3]
            if not self.several:
                return array
            results.append(array)
        return tuple(results)


def _describe(args: Iterable[Any], key: list[Any], operands: list[Storage]) -> int:
    """Add the arguments to the key. Returns the largest size among the arrays, or -1 if an argument has no key."""
    largest = 0
    for arg in args:
        kind = type(arg)
        if kind in CONSTANTS:
            key += kind, arg
        elif kind in OURS:
            storage = arg._its_storage or (None if arg._access is DEFERRED else arg._storage)
            if type(storage) is not Storage or (view := arg._its_view).loop_variant:
                return -1
            if operands and storage in operands:
                key += kind, view, arg._writeable, operands.index(storage)
            elif (data := storage.data) is None:
                key += (
                    kind,
                    view,
                    arg._writeable,
                    log.records[storage.slot][0][0].out,
                    True,
                    storage.device,
                    storage.committed,
                )
                operands.append(storage)
            elif data.error is None:
                key += kind, view, arg._writeable, data.whole, data.host is None, storage.device, storage.committed
                operands.append(storage)
            else:
                return -1  # A repeat would raise that error, though the function may not read the array.
            if view.size > largest:
                largest = view.size
        elif kind is float or kind is np.float64 or kind is np.float32:
            key += kind, arg or str(arg)  # 0.0 is not -0.0
        elif isinstance(arg, np.dtype):
            key += kind, arg
        elif kind is tuple or kind is list:
            key += kind, len(arg)
            if len(arg) > 64 or (size := _describe(arg, key, operands)) < 0:
                return -1
            largest = max(largest, size)
        else:
            return -1
    return largest


def _learn(start: cached_traces.Start, result: Any) -> _Known | None:
    given = result if type(result) is tuple else (result,)
    if not all(x is None or (type(x) in OURS and x._its_storage and not x._view.loop_variant) for x in given):
        return None
    storages = list(dict.fromkeys([array._storage for array in given if array is not None]))
    if len(storages) != sum(array is not None for array in given) or not (
        found := cached_traces.since(start, storages)
    ):
        return None
    shown = [x if x is None else (storages.index(x._storage), x._view, type(x) in SCALARS, x._writeable) for x in given]
    return _Known(found, shown, given is result, get_config())


def _short_key(array: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """For a call of one large array and some constants, which is the commonest kind. None for any other."""
    storage, view, config = array._its_storage, array._its_view, get_config()
    if type(storage) is not Storage or view.loop_variant or log.tracer is not None:
        return None
    if view.size < config.min_gpu_elements or view.size < steps.limit:
        return None
    key = (id(config), view, storage.device, (data := storage.data) and data.host is None, *options)
    for value in (*args[1:], *options.values()) if options else args[1:]:
        if (kind := type(value)) in CONSTANTS or isinstance(value, np.dtype):
            key += (kind, value)
        elif kind is float:
            key += (kind, value or str(value))
        else:
            return None
    return key


class TraceCache:
    """The calls of one function that can be repeated: those that saw no values and gave new arrays."""

    def __init__(self, function: Callable[..., Any], unless_small: bool = False) -> None:
        self._function, self._unless_small = function, unless_small
        self._known: dict[object, _Known | int] = {}  # or how many calls there have been

    def call(self, *args: Any, **options: Any) -> Any:
        parts: list[Any] = [id(config := get_config()), *options]
        operands: list[Storage] = []
        with lock:
            largest = _describe((*args, *options.values()) if options else args, parts, operands)
            small = self._unless_small and (largest < config.min_gpu_elements or largest < steps.limit)
            if largest > 0 and not small and log.tracer is None:
                if type(found := self._known.get(key := tuple(parts), 0)) is _Known:
                    return found.repeat(operands)
                assert type(found) is int
                memoise(self._known, key, found + 1, _KEPT)
                if 0 < found <= _TRIES and not log.eager:  # The first call may be the only one.
                    short = type(args[0]) is ndarray and _short_key(args[0], args, options) if args else None
                    start = cached_traces.begin(operands)
                    if learnt := _learn(start, result := self._function(*args, **options)):
                        self._known |= {key: learnt, short: learnt} if short and learnt.is_short() else {key: learnt}
                    return result
        return self._function(*args, **options)

    def before(self, function: _Function) -> _Function:
        """The function, which leads to `call`, behind a look-up for short calls that takes half the time."""
        find = self._known.get

        @functools.wraps(function, updated=())
        def recorded(*args: Any, **options: Any) -> Any:
            if args and type(array := args[0]) is ndarray and array._access is None:
                found: Any = find(_short_key(array, args, options))
                if found is not None and not reports_float_errors():
                    made: Any = [array._its_storage]
                    for signature, first, second, scalars in found.trace.few:
                        made.append(
                            record_usual(signature, made[first], None if second is None else made[second], scalars)
                        )
                    _, view, scalar, _ = found.results[0]
                    result = wrap(made[-1], view, scalar)
                    return real_on_the_cpu(result) if scalar else result
            return function(*args, **options)

        return cast(_Function, recorded)


def trace_cached(function: _Function) -> _Function:
    """Cache the traces of a function that depends on its arguments alone."""
    return cast(_Function, TraceCache(function).call)
