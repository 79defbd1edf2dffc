"""Give a transform, factorisation or contraction straight to NumPy when its arrays are at hand and it is short work.

That is light work on any device. On the CPU it is somewhat more, since a recorded step would call NumPy too.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from fuseline.arrays.array import adopt, ndarray
from fuseline.arrays.direct import NUMBERS, hosts_of, is_light, own
from fuseline.config import get_config
from fuseline.numpy.dispatch.fallback import device
from fuseline.runtime import routines

_Function = TypeVar("_Function", bound=Callable[..., Any])

_SHORT_ON_THE_CPU = 1 << 16  # elements; a flush takes about 150 microseconds, which an FFT of these hides
_ONE_SHORT_PASS = 1 << 20  # the same for a sum of products over everything, which BLAS does at the memory's speed
_ONE_PASS = (np.linalg.norm, np.vdot, np.trace)
_ARRAYS = (ndarray, np.ndarray)
_PLAIN = frozenset((*NUMBERS, str, type(None)))


def _plain(values: Iterable[Any]) -> bool:
    return all(type(value) in _PLAIN or (type(value) in (tuple, list) and _plain(value)) for value in values)


def is_short(arrays: Sequence[Any], size: int, one_pass: bool = False) -> bool:
    if is_light(size):
        return True
    if size >= (_ONE_SHORT_PASS if one_pass else _SHORT_ON_THE_CPU) or not get_config().min_gpu_elements:
        return False
    return routines.backend_of([array._storage for array in arrays if type(array) is ndarray]).host_memory


def _ours(result: Any) -> Any:
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(_ours, result))
    return adopt(result) if type(result) is np.ndarray and result.base is not None else own(result)


def attempt(
    reference: Any, args: Sequence[Any], options: Mapping[str, Any], places: slice, work: Callable[..., Any] | None
) -> Any:
    """NumPy's result, or None. `work` gets the call's arguments and gives its size, or None to leave the call alone."""
    arrays, size = args[places], 0
    for array in arrays:
        if type(array) not in _ARRAYS:
            return None
        size = max(size, array.size)
    rest = (*args[places.stop :], *options.values())
    if not arrays or (rest and not _plain(rest)) or not is_short(arrays, size, not rest and reference in _ONE_PASS):
        return None
    if (hosts := hosts_of(arrays)) is None:
        return None
    args = (*args[: places.start or 0], *hosts, *args[places.stop :])
    try:
        more = size if work is None else work(*args, **options)
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return None  # The long way has the right error.
    if more is None or (more > size and not is_short(arrays, more)):
        return None
    result = reference(*args, **options)
    return None if result is hosts[0] else _ours(result)


def at_hand(reference: Any, count: int = 1, work: Callable[..., Any] | None = None) -> Callable[[_Function], _Function]:
    """Like `device`, for a function whose first arguments are `count` arrays. No result may be a view of one."""

    def decorate(function: _Function) -> _Function:
        recorded, places = device(reference, repeats=True)(function), slice(count)

        @functools.wraps(recorded, updated=())
        def quick(*args: Any, **options: Any) -> Any:
            result = attempt(reference, args, options, places, work)
            return recorded(*args, **options) if result is None else result

        return cast(_Function, quick)

    return decorate
