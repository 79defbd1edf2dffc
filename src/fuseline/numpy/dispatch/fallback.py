"""Send a call to its recorded form or to NumPy, which works on our arrays' own memory (`arrays/host`).

NumPy takes small work, and whatever has no kernel. The second is a fallback, which is counted and reported.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from types import FrameType
from typing import Any, TypeVar, cast

import numpy as np

from fuseline.arrays import host
from fuseline.arrays.array import Lazy, NeedsHost, adopt, ndarray, on_host, to_numpy
from fuseline.arrays.containers import mapped, ours_in
from fuseline.arrays.costs import reports_float_errors, small_limit
from fuseline.arrays.direct import opened
from fuseline.arrays.joins import stacked
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.symbolic import pinned
from fuseline.arrays.trace_cache import TraceCache
from fuseline.arrays.tracking import differentiators, holds_tracked, is_tracked, made_outside_log, untracked
from fuseline.arrays.writing import assign, warn
from fuseline.config import get_config
from fuseline.errors import GradientError, HostFallbackError, HostFallbackWarning
from fuseline.numpy.dispatch.shortcuts import shortcut_for
from fuseline.packages import is_installed
from fuseline.profiling.clock import host_record
from fuseline.profiling.counters import counters
from fuseline.profiling.fallbacks import tally
from fuseline.profiling.figures import FALLBACK
from fuseline.profiling.lines import running_site
from fuseline.runtime.device import device_for
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import SourceLine, caller, lock, log
from fuseline.runtime.memory import placement
from fuseline.runtime.stepping import steps

_Function = TypeVar("_Function", bound=Callable[..., Any])

_NOT_GIVEN = np._NoValue  # type: ignore[attr-defined, unused-ignore]
_WRITERS = {"at", "copyto", "fill_diagonal", "nan_to_num", "partition", "place", "put", "put_along_axis", "putmask"}
_WRITERS |= {"shuffle", "sort"}
_OF_SEQUENCES = {"choose", "column_stack", "concatenate", "dstack", "histogramdd", "hstack", "lexsort", "multi_dot"}
_OF_SEQUENCES |= {"piecewise", "select", "stack", "vstack"}  # To these, a list is several arrays and not one.
_warned: set[str] = set()


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    return f"{owner.__name__}.{function.__name__}" if isinstance(owner, np.ufunc) else _plain_name(function)


def _plain_name(function: Any) -> str:
    return str(getattr(function, "__qualname__", None) or function.__name__)


def _report(function: Any) -> None:
    name, policy = _name(function), get_config().host_fallback
    message = f"fuseline has no kernel for this call of {name}, so NumPy runs it on the host"
    if policy == "raise":
        raise HostFallbackError(f"{message}, but host_fallback is 'raise'")
    if policy == "warn" and name not in _warned and not tally.on:
        _warned.add(name)
        warn(message, HostFallbackWarning)


def _count(function: Any) -> None:
    with lock:
        counters.host_fallbacks += 1
        if tally.on and get_config().host_fallback == "warn":
            frame = sys._getframe()
            while frame.f_back and not _is_users(frame):
                frame = frame.f_back
            tally.add(_name(function), frame.f_code.co_filename, frame.f_lineno)


def note_fallback(function: Any) -> None:
    """Refuse it, or count it and perhaps warn, as `host_fallback` says."""
    _report(function)
    _count(function)


def _is_users(frame: FrameType) -> bool:
    ours = (frame.f_globals.get("__package__") or "").partition(".")[0] == "fuseline"
    return frame.f_globals.get("__name__") == "__main__" or not (ours or is_installed(frame.f_code.co_filename))


def small_and_on_host(array: Lazy, threshold: int) -> bool:
    return array.size < threshold and on_host(array) is not None


def _stays(array: Lazy, limit: int) -> bool:
    """Whether giving it to NumPy is no fallback. Another thread's gradient alone keeps a small array in the log."""
    return type(array) in SCALARS or small_and_on_host(array, limit) or (array.size < limit and is_tracked(array))


def _timed(function: Any, args: Sequence[Any], options: Mapping[str, Any], ours: Sequence[Lazy]) -> Any:
    """The copies from a device are timed apart."""
    for array in ours:
        if type(array) is ndarray and not host.cannot_be_lent(array):
            host.lend(array)
    start, result = perf_counter(), _call(function, args, options, ours)
    record = host_record(FALLBACK, _name(function), running_site(), start, perf_counter())
    with lock:
        device_for(get_config()).residency.order.clock.add(record)
    return result


def _call(function: Any, args: Sequence[Any], options: Mapping[str, Any], ours: Sequence[Lazy]) -> Any:
    """Of an array that cannot be lent, NumPy gets a copy, which is written back."""
    held = {id(array): array for array in ours if host.cannot_be_lent(array)}
    if not held:
        return host.call(function, args, options)
    before = {key: to_numpy(array) for key, array in held.items()}
    copies = {key: adopt(values.copy("K")) for key, values in before.items()}
    args, options = mapped((tuple(args), dict(options)), lambda value: copies.get(id(value), value))
    try:
        result = host.call(function, args, options)
    finally:
        for key, copy in copies.items():
            if to_numpy(copy).tobytes() != before[key].tobytes():
                assign(held[key], copy)
    return next((held[key] for key, copy in copies.items() if copy is result), result)


def _constant_if_empty(value: Any) -> Any:
    return untracked(value) if is_tracked(value) and not value.size else value


def stacked_if_tracked(value: Any, several: bool = False) -> Any:
    """A list that holds differentiated values as an array, or as `several`. NumPy would have to read them."""
    if not log.observers or not isinstance(value, list | tuple) or not holds_tracked(value):
        return value
    return list(map(stacked_if_tracked, value)) if several else stacked(value)


def call_numpy(
    function: Any, args: Sequence[Any], options: Mapping[str, Any], fallback: bool = True, at_any_size: bool = False
) -> Any:
    """Call a real NumPy function with our arrays among the arguments. Without `fallback`, NumPy is meant to do it.

    Small work on the host is no fallback, unless it is one `at_any_size`.
    """
    name = function.__name__
    log.unrepeatable += 1
    if log.tracer is not None and log.tracer.is_mine():
        why = "which has no kernel" if fallback else "which is NumPy's to do here"
        log.tracer.refuse(f"it calls {_name(function)}, {why},")
        args, options = mapped((tuple(args), dict(options)), pinned)
    if name == "shuffle" and any(isinstance(value, list) for value in (*args, *options.values())):
        return function(*args, **options)
    if log.observers and name != "as_strided":
        args, options = mapped((tuple(args), dict(options)), _constant_if_empty)
    ours = list(ours_in([*args, *options.values()]))
    if log.observers and differentiators(*ours):
        raise GradientError(
            f"this call of {_name(function)} at {SourceLine.at(caller())} runs in NumPy, and has no gradient. "
            "Wrap it with custom_gradient, or pass its arguments through stop_gradient"
        )
    # A call with no kernel is reported from the start, since it would still be a fallback after the warm-up.
    limit = get_config().min_gpu_elements if steps.is_warming_up else small_limit()
    moves = at_any_size or (fallback and not all(_stays(array, limit) for array in ours))
    if moves:
        note_fallback(function)
    storages = [array._its_storage or array._storage for array in ours if moves or array._access is None]
    placed, committed = placement.common_device(storages), any(storage.committed for storage in storages)
    if storages:
        recorder.evaluate(storages)
    result = (_timed if moves else _call)(function, args, options, ours)
    for made in ours_in([result]):
        if (
            (placed is not None or made._access is None)
            and made._storage.device is None
            and made._storage not in storages
        ):
            made._storage.device, made._storage.committed = placed, committed
            placement.settle(made._storage, made._view.size)
    if fallback and not moves and type(result) is ndarray and result.size >= max(limit, 1):
        _count(function)
    return made_outside_log(result, ours, args[:1] if name in _WRITERS else ()) if log.observers else result


def host_function(function: _Function) -> _Function:
    shortcut = shortcut_for(function)

    @functools.wraps(function)
    def on_the_host(*args: Any, **options: Any) -> Any:
        if shortcut is not None and (result := shortcut(args, options)) is not None:
            return result
        return call_numpy(function, args, options)

    on_the_host.__module__, on_the_host.runs_on = "fuseline.numpy", "host"  # type: ignore[attr-defined]
    return cast(_Function, on_the_host)


class SmallWork(NeedsHost):
    """Its arrays and its result are small, and on the host."""


def device(reference: Any, repeats: bool = False, computes: bool = True) -> Callable[[_Function], _Function]:
    """Make a function NumPy's namesake. It may raise NeedsHost, and options that it lacks mean the same.

    One that `repeats` takes long enough over its Python to be worth a cached trace. Unless it `computes`, it can
    meet no floating-point error.
    """

    def decorate(function: _Function) -> _Function:
        code = function.__code__
        names = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        open_ended, most = code.co_flags & 0x08, sys.maxsize if code.co_flags & 0x04 else code.co_argcount
        shortcut, pure = shortcut_for(reference), reference.__name__ not in _WRITERS
        takes_lists, several = pure and reference not in (np.array, np.block), reference.__name__ in _OF_SEQUENCES
        cache = TraceCache(function, unless_small=True)
        record = cache.call if repeats else function

        @functools.wraps(reference, assigned=("__name__", "__qualname__", "__doc__"), updated=())
        def on_the_device(*args: Any, **options: Any) -> Any:
            if shortcut is not None and (result := shortcut(args, options)) is not None:
                return result
            if computes and reports_float_errors() and "descending" not in options:
                return call_numpy(reference, args, options, fallback=False)
            if log.tracer is not None and reference is not np.clip:
                args, options = mapped(args, pinned), mapped(options, pinned)
            if log.observers and takes_lists:
                args = tuple([stacked_if_tracked(arg, several) for arg in args])
            if options:
                options = {name: value for name, value in options.items() if value is not _NOT_GIVEN}
            if len(args) <= most and (not options or open_ended or names.issuperset(options)):
                try:
                    result = record(*args, **options)
                    return result if type(result) is ndarray else host.real_on_the_cpu(result)
                except SmallWork:
                    followed = log.observers and (log.tapes or is_tracked(*ours_in([args, options])))
                    if log.tracer is None and not followed:
                        return host.call(reference, args, options)
                except NeedsHost:
                    pass
            return call_numpy(reference, args, options)

        on_the_device.__module__ = "fuseline.numpy"
        return cast(_Function, cache.before(on_the_device) if repeats else on_the_device)

    return decorate


def leave_small_work(*arrays: Lazy, result_size: int = 0) -> None:
    """Raise NeedsHost if NumPy would be quicker than a kernel."""
    limit = small_limit()
    if result_size >= limit or any(array.size >= limit for array in arrays):
        return
    if all(opened(array) is not None or on_host(array) is not None for array in arrays):
        raise SmallWork
    steps.add(log.records, get_config().min_gpu_elements)
