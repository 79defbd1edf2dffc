"""Record again what a function recorded before, without running it.

A sort is some forty launches, and a variance a dozen operations. Their Python takes longer than a GPU does over them.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fuseline.arrays.access import DEFERRED
from fuseline.arrays.array import OURS, SCALARS, wrap
from fuseline.arrays.memo import remember
from fuseline.config import Config, get_config
from fuseline.graph.ir.view import View
from fuseline.runtime.log import excerpts
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.storage import Storage
from fuseline.runtime.stepping import steps

_Function = TypeVar("_Function", bound=Callable[..., Any])
_KEPT, _TRIES = 512, 4
CONSTANTS: set[type] = {int, bool, str, type(None), type, np.ufunc, np.int64}  # that are equal only if they act alike


class _Known(NamedTuple):
    excerpt: excerpts.Excerpt
    results: list[tuple[int, View, bool, bool] | None]  # the storage's place, the view, scalar, writeable
    several: bool
    config: Config  # which keeps its id from being used again

    def repeat(self, operands: list[Storage]) -> Any:
        made, results = self.excerpt.repeat(operands), []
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
            if type(storage) is not Storage or (view := arg._its_view).drift:
                return -1
            if operands and storage in operands:
                key += kind, view, arg._writeable, operands.index(storage)
            elif (data := storage.data) is None:
                key += kind, view, arg._writeable, log.records[storage.slot][0][0].out, True, storage.home, storage.firm
                operands.append(storage)
            elif data.error is None:
                key += kind, view, arg._writeable, data.whole, data.host is None, storage.home, storage.firm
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


def _learn(start: excerpts.Start, result: Any) -> _Known | None:
    given = result if type(result) is tuple else (result,)
    if not all(x is None or (type(x) in OURS and x._its_storage and not x._view.drift) for x in given):
        return None
    storages = list(dict.fromkeys([array._storage for array in given if array is not None]))
    if len(storages) != sum(array is not None for array in given) or not (found := excerpts.since(start, storages)):
        return None
    shown = [x if x is None else (storages.index(x._storage), x._view, type(x) in SCALARS, x._writeable) for x in given]
    return _Known(found, shown, given is result, get_config())


def macro(function: _Function, unless_light: bool = False) -> _Function:
    """For a function of its arguments alone. A call is repeated only if it saw no values and gave new arrays."""
    known: dict[object, _Known | int] = {}  # or how many calls there have been

    @functools.wraps(function)
    def recorded(*args: Any, **options: Any) -> Any:
        parts: list[Any] = [id(config := get_config()), *options]
        operands: list[Storage] = []
        with lock:
            largest = _describe((*args, *options.values()) if options else args, parts, operands)
            small = unless_light and (largest < config.min_gpu_elements or largest < steps.limit)
            if largest > 0 and not small and log.tracer is None:
                if type(found := known.get(key := tuple(parts), 0)) is _Known:
                    return found.repeat(operands)
                assert type(found) is int
                remember(known, key, found + 1, _KEPT)
                if 0 < found <= _TRIES and not log.eager:  # The first call may be the only one.
                    start = excerpts.begin(operands)
                    known[key] = _learn(start, result := function(*args, **options)) or found + 1
                    return result
        return function(*args, **options)

    return cast(_Function, recorded)
