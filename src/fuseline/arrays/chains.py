"""Macros of the commonest kind, at a third of the cost: a function of one array and constants, in a few steps.

Each step is recorded again as any operation is, so it holds on every device and wherever the log is cut.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fuseline.arrays.array import Scalar, ndarray, wrap
from fuseline.arrays.macros import CONSTANTS
from fuseline.arrays.memo import remember
from fuseline.config import Config, get_config
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ir.view import View
from fuseline.runtime.log.recorder import record_short
from fuseline.runtime.log.records import Record, lock, log
from fuseline.runtime.memory.storage import Storage
from fuseline.runtime.stepping import steps

_Function = TypeVar("_Function", bound=Callable[..., Any])
_KEPT, _LONGEST = 512, 5  # A macro is quicker with more steps than these.
_PURE = (Kind.MAP, Kind.REDUCE, Kind.JOIN)


class _Chain(NamedTuple):
    config: Config  # which keeps its id from being used again
    links: list[tuple[Signature, int, int, tuple[Any, ...]]]  # Operands are places in [None, the array, *results].
    view: View
    scalar: bool


def _learn(config: Config, storage: Storage, records: list[Record], start: int, result: Any) -> _Chain | None:
    """None unless all that was done is a few pure entries that read only the storage, and the last is the result."""
    if type(result) not in (ndarray, Scalar) or result._access is not None or result._base is not None:
        return None
    made, view, scalar = result._its_storage, result._its_view, type(result) is Scalar
    if type(made) is not Storage or made.slot != len(records) - 1 or made.facts is not None or view.drift:
        return None
    if (made.home, made.firm, result._writeable) != (storage.home or log.loose_home, storage.firm, not scalar):
        return None
    start += start == storage.slot
    if not 0 < len(records) - start <= _LONGEST:
        return None
    places, links = {storage.slot: 1}, []
    for slot, ((signature, *slots), _, scalars, _) in enumerate(records[start:], start):
        if signature.kind not in _PURE or not 0 < len(slots) < 3 or not places.keys() >= set(slots):
            return None
        links.append((signature, places[slots[0]], places[slots[1]] if slots[1:] else 0, scalars))
        places[slot] = len(places) + 1
    return _Chain(config, links, view, scalar)


def chained(function: _Function) -> _Function:
    """For a function of its arguments alone."""
    known: dict[object, _Chain | bool] = {}

    @functools.wraps(function, updated=())
    def recorded(*args: Any, **options: Any) -> Any:
        if not args or type(array := args[0]) is not ndarray or array._access is not None:
            return function(*args, **options)
        storage, view, config = array._its_storage, array._its_view or array._view, get_config()
        if view.drift or type(storage) is not Storage or log.tracer is not None:
            return function(*args, **options)
        light = view.size < config.min_gpu_elements or view.size < steps.limit
        if light and (storage.data is not None or steps.worth_fetching(0)):  # NumPy may take it.
            return function(*args, **options)
        key: tuple[Any, ...] = (id(config), view, storage.home, (data := storage.data) and data.host is None, *options)
        for value in (*args[1:], *options.values()) if options else args[1:]:
            if (kind := type(value)) is float:
                key += (kind, value or str(value))  # 0.0 is not -0.0
            elif kind in CONSTANTS or isinstance(value, np.dtype):
                key += (kind, value)
            else:
                return function(*args, **options)
        if type(chain := known.get(key, True)) is _Chain:
            if light:
                steps.add(log.records, config.min_gpu_elements)
            made: list[Any] = [None, storage]
            for signature, first, second, scalars in chain.links:
                made.append(record_short(signature, made[first], made[second], scalars))
            return wrap(made[-1], chain.view, chain.scalar)
        if not chain:
            return function(*args, **options)
        with lock:
            records, start, unrepeatable = log.records, len(log.records), log.unrepeatable
            result = function(*args, **options)
            if log.records is records:
                learnt = log.unrepeatable == unrepeatable and _learn(config, storage, records, start, result)
                remember(known, key, learnt or False, _KEPT)
        return result

    return cast(_Function, recorded)
