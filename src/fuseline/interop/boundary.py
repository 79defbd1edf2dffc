"""Where a script meets installed libraries, which get real NumPy arrays on the memory of ours.

Libraries test `isinstance(x, numpy.ndarray)`, and some take anything else for a list and give a wrong answer in
silence. So `rewriting` sends the script's calls and subscripts through here, and what its functions return and yield
too, in case a library called them. What a library gives back is adopted if nothing else holds it.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from itertools import compress
from operator import call, not_
from types import GeneratorType
from typing import Any

import numpy as np

from fuseline.arrays.array import OURS, SCALARS, ndarray
from fuseline.arrays.containers import PLAIN, is_container, items_of, mapped, refilled
from fuseline.arrays.direct import NUMBERS
from fuseline.arrays.host import Lender, namesakes, real_scalar, received, traced_back
from fuseline.arrays.tracking import is_tracked
from fuseline.config import get_config
from fuseline.interop import callees
from fuseline.interop.callees import COMPILERS, Role, role_of, role_of_class, uses_numpy
from fuseline.interop.hot_loops import hooks
from fuseline.interop.twins import for_compilers, give_twins
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.placement import settle

_OWN_SUBSCRIPTS = frozenset(
    (list, tuple, dict, set, str, deque, defaultdict, Counter, OrderedDict, ndarray, np.ndarray)
)
_NUMBERS = PLAIN | NUMBERS
_INERT = _NUMBERS | {np.ndarray}
_ITERATORS = frozenset((GeneratorType, zip, map, filter, enumerate))


def with_real_scalars(value: Any) -> Any:
    return mapped(value, real_scalar)


def _stored(value: Any) -> Any:
    """A scalar that is put in an object may reach a library inside it, where nothing would convert it."""
    if type(value) in PLAIN:
        return value
    if type(value) is tuple and not SCALARS.isdisjoint(map(type, value)):
        return tuple(map(_stored, value))
    if type(value) not in SCALARS or log.tracer is not None or log.tapes or is_tracked(value):
        return value
    return real_scalar(value)


@lru_cache(maxsize=1024)
def _may_hold_ours(kind: type) -> bool:
    return kind in OURS or is_container(kind)


def _returned(value: Any) -> Any:
    kind: Any = type(value)
    if not (_may_hold_ours(kind) or id(value) in namesakes):
        return value
    caller = (frame := sys._getframe(1)).f_back
    wanted = frame.f_code.co_name == "__array__" or (caller and uses_numpy(caller.f_globals.get("__name__")))
    return mapped(value, Lender()) if wanted else value


def _yielded(value: Any) -> Any:
    """Arrays are left, since a library often hands them back to the script, as the frames of an animation."""
    caller = None if type(value) in _INERT else sys._getframe(1).f_back
    return with_real_scalars(value) if caller and uses_numpy(caller.f_globals.get("__name__")) else value


def _drawn_from(value: Any) -> Any:
    """A generator function's object may be sent values, so it stays itself, and `_yielded` serves it."""
    if type(value) not in _ITERATORS or getattr(value, "__name__", "<genexpr>") != "<genexpr>":
        return value
    return (item if type(item) in _INERT else with_real_scalars(item) for item in value)


class _Handover:
    """One call of a library. The script's lists and dicts stay themselves, and hold real arrays meanwhile."""

    def __init__(self, compiles: bool) -> None:
        self._real = for_compilers if compiles else Lender()
        self._changed: list[Any] = []
        self._before: dict[
            int, tuple[Any, Any]
        ] = {}  # by the id of what is in one of those: that, and what it replaced
        self._holders: list[int] = []  # of each changed container, before the call

    def _refill(self, container: Any, items: list[Any]) -> Any:
        old = list(items_of(container))
        if (filled := refilled(container, items)) is container:
            self._changed.append(container)
            self._before |= {id(new): (new, was) for new, was in zip(items, old, strict=True) if new is not was}
        return filled

    def given(self, value: Any) -> Any:
        return value if type(value) in _INERT else mapped(_drawn_from(value), self._real, self._refill)

    def _count_holders(self) -> list[int]:
        return [sys.getrefcount(container) for container in self._changed]

    def _start(self, bound: Any) -> Any:
        self._holders = self._count_holders()
        return bound

    def _restore(self, containers: list[Any]) -> None:
        for container in containers:
            if items := items_of(container):
                refilled(container, [self._before.get(id(item), (item, item))[1] for item in items])
        self._changed, self._before = [], {}

    def __del__(self) -> None:
        """The call has raised, if anything is left."""
        self._restore(self._changed)

    def _finish(self, box: list[Any]) -> Any:
        if self._changed:  # A container that the library has kept goes on holding real arrays.
            counts = zip(self._holders, self._count_holders(), self._changed, strict=True)
            self._restore([container for before, after, container in counts if after <= before])
        return _adopted(box)

    def around(self, bound: Any) -> Any:
        return _then(map(self._start, (bound,)) if self._changed else (bound,), self._finish)


def _then(calls: Iterable[Any], finish: Callable[[list[Any]], Any]) -> Any:
    """One call, with no Python frame around it, so a library that looks at its caller finds the script."""
    box: list[Any] = []
    return partial(next, map(finish, compress((box,), map(not_, map(box.append, map(call, calls))))))


def _adopted(box: list[Any]) -> Any:
    """The result of a call, which is the one item of the list."""
    if type(box[0]) in _NUMBERS:
        return box[0]
    result = received(box, get_config().min_gpu_elements)
    if type(result) is ndarray and result._access is None and result._base is None and result is not box[0]:
        settle(result._storage, result.size)
    return result


def prepared(function: Any, /, *args: Any, **options: Any) -> Any:
    """The call, still to be made."""
    if not (role := role_of(function)):
        if issubclass(kind := type(function), type):  # A dataclass stores its arguments with no code of the script's.
            args, options = _stored(args), {name: _stored(value) for name, value in options.items()}
        elif not callable(function):
            raise TypeError(f"{kind.__name__!r} object is not callable")
        return partial(function, *args, **options)
    if _INERT.issuperset(map(type, args)) and _INERT.issuperset(map(type, options.values())):
        return _then((partial(function, *args, **options),), _adopted)
    compiles = role is Role.COMPILER or (type(engine := options.get("engine")) is str and engine in COMPILERS)
    if compiles and args and isinstance(args[0], type):
        give_twins(args[0])
    given = (handover := _Handover(compiles)).given
    bound = partial(function, *map(given, args), **{name: given(value) for name, value in options.items()})
    return handover.around(bound)


def _through_here(function: Any) -> Any:
    return lambda *args, **options: prepared(function, *args, **options)()


def _decorator(function: Any) -> Any:
    return _through_here(function) if role_of(function) is Role.COMPILER else function


class _Subscripted:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __getitem__(self, key: Any) -> Any:
        handover = _Handover(compiles=False)
        return handover.around(partial(self._target.__getitem__, handover.given(key)))()

    def __setitem__(self, key: Any, value: Any) -> None:
        handover = _Handover(compiles=False)
        handover.around(partial(self._target.__setitem__, handover.given(key), handover.given(value)))()

    def __contains__(self, key: Any) -> bool:
        return with_real_scalars(key) in self._target


def subscripted(target: Any) -> Any:
    kind: Any = type(target)
    if kind in _OWN_SUBSCRIPTS or not role_of_class(kind):
        return target
    return _Subscripted(target) if hasattr(kind, "__getitem__") else target


def _scripts_class(kind: Any) -> Any:
    """For `type(x)`. The script has one name for both kinds of array, and NumPy's names for scalars."""
    if kind is np.ndarray:
        return ndarray
    return np.dtype(kind).type if type(kind) is type and kind in SCALARS else kind


def _same(first: Any, second: Any) -> bool:
    """`first is second`, where our functions are NumPy's, and our array is the real one that it was lent as."""
    if first is second or type(first) is type(second):
        return first is second
    if type(first) is np.ndarray or type(second) is np.ndarray:
        real, other = (first, second) if type(first) is np.ndarray else (second, first)
        return type(other) is ndarray and traced_back(real) is other
    return namesakes.get(id(first), first) is namesakes.get(id(second), second)


HELPERS: dict[str, Any] = {
    "__fuseline_call__": prepared,
    "__fuseline_class__": _scripts_class,
    "__fuseline_result__": _adopted,
    "__fuseline_decorator__": _decorator,
    "__fuseline_item__": subscripted,
    "__fuseline_declare__": callees.declare,
    "__fuseline_function__": callees.is_own_function,
    "__fuseline_loops__": hooks,
    "__fuseline_method__": callees.is_own_method,
    "__fuseline_numbers__": _NUMBERS,
    "__fuseline_plain__": _OWN_SUBSCRIPTS,
    "__fuseline_return__": _returned,
    "__fuseline_same__": _same,
    "__fuseline_stored__": _stored,
    "__fuseline_type__": type,
    "__fuseline_yield__": _yielded,
}
