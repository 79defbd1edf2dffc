"""Run a NumPy function on the host: for small work, and for whatever has no kernel.

NumPy gets read-only copies. If it refuses them because it wants to write, it gets writeable ones, and what
it changed is written back. A result that views an argument becomes a view of that array.
"""

from __future__ import annotations

import functools
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from types import FrameType
from typing import Any, TypeVar, cast

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, Scalar, ndarray, on_host
from fuseline.arrays.chains import chained
from fuseline.arrays.direct import light_limit, opened
from fuseline.arrays.joins import stacked
from fuseline.arrays.macros import macro
from fuseline.arrays.symbolic import pinned
from fuseline.arrays.tracking import holds_tracked, is_tracked, untracked
from fuseline.arrays.writing import warn
from fuseline.config import get_config
from fuseline.errors import GradientError, HostFallbackError, HostFallbackWarning
from fuseline.numpy.dispatch.images import Compacted, Images, mapped, ours_in
from fuseline.numpy.dispatch.shortcuts import shortcut_for
from fuseline.numpy.dispatch.small import LONG_WAY, call_directly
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


def _is_users(frame: FrameType) -> bool:
    ours = (frame.f_globals.get("__package__") or "").partition(".")[0] == "fuseline"
    return frame.f_globals.get("__name__") == "__main__" or not (ours or is_installed(frame.f_code.co_filename))


def small_and_on_host(array: Lazy, threshold: int) -> bool:
    return array.size < threshold and on_host(array) is not None


def _timed(function: Any, /, *args: Any, **options: Any) -> Any:
    """The copies before and after it are timed apart. A try that refuses read-only arrays is not a second call."""
    start, result = perf_counter(), function(*args, **options)
    record = host_record(FALLBACK, _name(function), running_site(), start, perf_counter())
    with lock:
        device_for(get_config()).kernels.clock.add(record)
    return result


def _run(
    function: Any, args: Sequence[Any], options: Mapping[str, Any], writeable: bool, whole: bool, timed: bool = False
) -> Any:
    images = Images(writeable, whole)
    try:
        result = images.call(functools.partial(_timed, function) if timed else function, args, options)
    except ValueError as error:
        if writeable or not any(word in str(error) for word in ("read-only", "writeable", "writable")):
            raise
        return _run(function, args, options, True, whole, timed)
    try:
        return mapped(result, images.adopted)
    except Compacted:
        return _run(function, args, options, writeable, True, timed)


def _constant_if_empty(value: Any) -> Any:
    return untracked(value) if is_tracked(value) and not value.size else value


def stacked_if_tracked(value: Any, several: bool = False) -> Any:
    """A list that holds differentiated values as an array, or as `several`. NumPy would have to read them."""
    if type(value) not in (list, tuple) or not log.tapes or not holds_tracked(value):
        return value
    return type(value)(map(stacked_if_tracked, value)) if several else stacked(value)


def call_numpy(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call a real NumPy function with our arrays among the arguments."""
    name, given = function.__name__, [*args, *options.values()]
    log.unrepeatable += 1
    if log.tracer is not None and log.tracer.is_mine():
        log.tracer.refuse(f"it calls {_name(function)}, which has no kernel,")
        args, options = mapped(tuple(args), pinned), mapped(dict(options), pinned)
    if name == "shuffle" and any(type(value) is list for value in given):
        return function(*args, **options)
    if log.tapes and name != "as_strided":
        args, options = mapped(tuple(args), _constant_if_empty), mapped(dict(options), _constant_if_empty)
        given = [*args, *options.values()]
    ours = list(ours_in(given))
    if is_tracked(*ours):
        raise GradientError(
            f"this call of {_name(function)} at {SourceLine.at(caller())} runs in NumPy, and has no gradient. "
            "Wrap it with custom_gradient, or pass its arguments through stop_gradient"
        )
    moves = not all(type(array) is Scalar or small_and_on_host(array, light_limit()) for array in ours)
    if moves:
        _report(function)
        _count(function)
    home = placement.home_of(array._storage for array in ours)
    recorder.evaluate(array._storage for array in ours)
    # `ufunc.at` does not look at the flag, and a function that calls the program back must not be run twice.
    writes = name in ("at", "__setitem__") or options.get("out") is not None or any(map(callable, given)) or not ours
    result = _run(function, args, options, writes, whole=name == "as_strided", timed=moves)
    for made in ours_in([result]):
        if made._storage.home is None and not any(made._storage is array._storage for array in ours):
            made._storage.home, made._storage.firm = home, any(array._storage.firm for array in ours)
            placement.settle(made._storage, made._view.size)
    if type(result) is ndarray:
        if name in ("diag", "diagonal") and result._base is not None:
            result._writeable = False
        if not moves and result.size >= max(light_limit(), 1):
            _count(function)
    return result


def host_function(function: _Function) -> _Function:
    @functools.wraps(function)
    def on_the_host(*args: Any, **options: Any) -> Any:
        return call_numpy(function, args, options)

    on_the_host.__module__, on_the_host.runs_on = "fuseline.numpy", "host"  # type: ignore[attr-defined]
    return cast(_Function, on_the_host)


@functools.cache
def _installed_folders() -> tuple[str, ...]:
    return tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})


def is_installed(file: str) -> bool:
    """Whether a module's file belongs to a library, and not to the user's program."""
    return file.startswith(_installed_folders()) or "site-packages" in file or "dist-packages" in file


class SmallWork(NeedsHost):
    """Its arrays and its result are small, and on the host."""


def device(reference: Any, repeats: bool = False, short: bool = False) -> Callable[[_Function], _Function]:
    """Make a function NumPy's namesake. It may raise NeedsHost, and options that it lacks mean the same.

    One that `repeats` takes long enough over its Python to be worth making a macro. One that is `short` is worth
    a chain: as a rule it takes one array, and records a few steps.
    """

    def decorate(function: _Function) -> _Function:
        code = function.__code__
        names = frozenset(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        open_ended, most = code.co_flags & 0x08, sys.maxsize if code.co_flags & 0x04 else code.co_argcount
        shortcut, pure = shortcut_for(reference), reference.__name__ not in _WRITERS
        takes_lists, several = pure and reference not in (np.array, np.block), reference.__name__ in _OF_SEQUENCES
        record = macro(function, unless_light=True) if repeats else function

        @functools.wraps(reference, assigned=("__name__", "__qualname__", "__doc__"), updated=())
        def on_the_device(*args: Any, **options: Any) -> Any:
            if shortcut is not None and (result := shortcut(args, options)) is not None:
                return result
            if log.tracer is not None and reference is not np.clip:
                args, options = mapped(args, pinned), mapped(options, pinned)
            if log.tapes and takes_lists:
                args = tuple([stacked_if_tracked(arg, several) for arg in args])
            if options:
                options = {name: value for name, value in options.items() if value is not _NOT_GIVEN}
            if len(args) <= most and (not options or open_ended or names.issuperset(options)):
                try:
                    return record(*args, **options)
                except SmallWork:
                    if (
                        pure
                        and "out" not in options
                        and (result := call_directly(reference, args, options)) is not LONG_WAY
                    ):
                        return result
                except NeedsHost:
                    pass
            return call_numpy(reference, args, options)

        on_the_device.__module__ = "fuseline.numpy"
        return cast(_Function, chained(on_the_device) if short else on_the_device)

    return decorate


def leave_small_work(*arrays: Lazy, result_size: int = 0) -> None:
    """Raise NeedsHost if NumPy would be quicker than a kernel."""
    limit = light_limit()
    if result_size >= limit or any(array.size >= limit for array in arrays):
        return
    if all(opened(array) is not None or on_host(array) is not None for array in arrays):
        raise SmallWork
    steps.add(log.records, get_config().min_gpu_elements)
