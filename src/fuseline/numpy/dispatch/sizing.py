"""Give a call straight to NumPy where `arrays/costs` says that it is quicker than the recorded form."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fuseline.arrays import host
from fuseline.arrays.array import Lazy, ndarray, on_host
from fuseline.arrays.containers import ours_in
from fuseline.arrays.costs import Below, cpu_values, is_small
from fuseline.arrays.direct import opened
from fuseline.config import get_config
from fuseline.numpy.dispatch.fallback import device
from fuseline.numpy.dispatch.shortcuts import shortcut_for
from fuseline.runtime.log.records import log

_Function = TypeVar("_Function", bound=Callable[..., Any])
_ONE_PASS = (np.linalg.norm, np.vdot, np.trace)


class Sizing(NamedTuple):
    """How to tell the size of a call, which by default is that of its largest array."""

    below: int = Below.SEVERAL_STEPS
    waits: bool = False  # the function needs the values anyway, so pending work is run first
    sized_by: int | None = None  # only the argument in this place counts, since the others are tables to look into
    work: Callable[..., Any] | None = None  # from the call's arguments, a larger size, or None to record the call
    bounded: bool = False  # the size bounds the result's too, so small work need not ask the function itself


def numpy_is_quicker(ours: Sequence[Lazy], size: int, sizing: Sizing) -> bool:
    if sizing.bounded and is_small(size):
        return all(
            array.dtype.kind != "V" and (opened(array) is not None or on_host(array) is not None) for array in ours
        )
    return size < sizing.below and cpu_values(*ours, below=Below.ANY_SIZE, waits=sizing.waits) is not None


def attempt(reference: Any, args: Sequence[Any], options: Mapping[str, Any], sizing: Sizing) -> Any:
    """NumPy's result, or None if the call is to be recorded."""
    given = [*args, *options.values()] if options else args
    ours = list(ours_in(given))
    sizes = [array.size for array in ours] + [value.size for value in given if type(value) is np.ndarray]
    if not sizes or log.tracer is not None or "descending" in options:
        return None
    if (size := max(sizes)) < get_config().min_gpu_elements and not sizing.bounded:
        return None
    if sizing.sized_by is not None and sizing.sized_by < len(args):
        size = getattr(args[sizing.sized_by], "size", 1)
    if reference in _ONE_PASS and len(given) == len(sizes):
        sizing = sizing._replace(below=Below.ONE_PASS)
    if not numpy_is_quicker(ours, size, sizing):
        return None
    if sizing.work is not None:
        try:
            more = sizing.work(*[on_host(x) if type(x) is ndarray else x for x in args], **options)
        except (ArithmeticError, AttributeError, IndexError, TypeError, ValueError):
            return None  # The recorded form has the right error, or knows this form of the call.
        if more is None or (more > size and not numpy_is_quicker(ours, more, sizing)):
            return None
    return host.call(reference, args, options)


def _by_size(reference: Any, sizing: Sizing) -> Callable[[_Function], _Function]:
    def decorate(function: _Function) -> _Function:
        recorded = device(reference, repeats=not sizing.waits)(function)
        shortcut = shortcut_for(reference)

        @functools.wraps(recorded, updated=())
        def by_size(*args: Any, **options: Any) -> Any:
            if shortcut is not None and (result := shortcut(args, options)) is not None:
                return result
            result = attempt(reference, args, options, sizing)
            return recorded(*args, **options) if result is None else result

        return cast(_Function, by_size)

    return decorate


def composed(
    reference: Any, below: int = Below.SEVERAL_STEPS, waits: bool = False, sized_by: int | None = None
) -> Callable[[_Function], _Function]:
    """`device`, for a function of several steps, which take the CPU longer to plan than NumPy to do on short arrays."""
    return _by_size(reference, Sizing(below, waits, sized_by))


def library_sizing(work: Callable[..., Any] | None = None) -> Sizing:
    return Sizing(Below.LIBRARY_CALL, work=work, bounded=True)


def library_call(reference: Any, work: Callable[..., Any] | None = None) -> Callable[[_Function], _Function]:
    """`device`, for a transform, factorisation or contraction, whose recorded step would call NumPy too on the CPU."""
    return _by_size(reference, library_sizing(work))
