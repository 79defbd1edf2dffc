"""Where a script meets installed libraries, which get real NumPy arrays on the memory of ours.

Libraries test `isinstance(x, numpy.ndarray)`, and some take anything else for a list and give a wrong answer in
silence. So `rewriting` sends the script's calls and subscripts through here, and what its functions return and yield
too, in case a library called them. What a library gives back is adopted if it is large and nothing else holds it.

Nothing here imports the runtime before the script has an array of ours.
"""

import builtins
import importlib
import operator
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np

from fuseline.arrays.containers import is_container
from fuseline.arrays.kinds import ARRAYS, INERT, NUMBERS, OURS, PLAIN, SCALARS, namesakes
from fuseline.errors import (
    ArgumentError,
    ArgumentTypeError,
    BoundsError,
    OutputCastError,
    ScalarOverflowError,
    ZeroWeightError,
)
from fuseline.interop import callees, routing
from fuseline.interop.callees import COMPILERS, Role, role_of, role_of_class, uses_numpy
from fuseline.interop.clocks import TIMEIT_FILE, finished
from fuseline.interop.frameless import then
from fuseline.interop.hot_loops import hooks
from fuseline.interop.tiers import tier

_OWN_SUBSCRIPTS = {list, tuple, dict, set, str, deque, defaultdict, Counter, OrderedDict, np.ndarray}
_NUMBERS = PLAIN | NUMBERS
_NUMPYS_ERRORS = (ArgumentError, ArgumentTypeError, BoundsError, OutputCastError, ScalarOverflowError, ZeroWeightError)
_PATIENCE = 32  # calls of small work at one site, after which it may do without the boundary
_MOST_REVIEWS = 16  # times that large work has such sites looked at again


@cache
def handover() -> Any:
    return importlib.import_module("fuseline.interop.handover")


def _stored(value: Any) -> Any:
    """A scalar that is put in an object may reach a library inside it, where nothing would convert it."""
    if type(value) is tuple and not SCALARS.isdisjoint(map(type, value)):
        return tuple(map(_stored, value))
    return handover().stored(value) if type(value) in SCALARS else value


@lru_cache(maxsize=1024)
def _may_hold_ours(kind: type) -> bool:
    return kind in OURS or is_container(kind)


def _returned(value: Any) -> Any:
    if not tier.has_arrays:
        return value
    kind: Any = type(value)
    if not (_may_hold_ours(kind) or id(value) in namesakes):
        return value
    items = (value.start, value.stop, value.step) if kind is slice else value
    if (kind is list or kind is tuple or kind is slice) and INERT.issuperset(map(type, items)):
        return value
    caller = (frame := sys._getframe(1)).f_back
    if caller and caller.f_code.co_filename == TIMEIT_FILE:
        return finished(value)
    wanted = frame.f_code.co_name == "__array__" or (caller and uses_numpy(caller.f_globals.get("__name__")))
    return handover().lent(value) if wanted else value


def _yielded(value: Any) -> Any:
    """Arrays are left, since a library often hands them back to the script, as the frames of an animation."""
    caller = None if type(value) in INERT or not tier.has_arrays else sys._getframe(1).f_back
    return handover().with_real_scalars(value) if caller and uses_numpy(caller.f_globals.get("__name__")) else value


def _largest_in(result: Any) -> int:
    if type(result) is np.ndarray:
        return result.size
    return (
        max(map(_largest_in, result[: routing.LOOKED_AT]), default=0)
        if isinstance(result, tuple | list) and result
        else 0
    )


def _adopted(box: list[Any]) -> Any:
    """The result of a call, which is the one item of the list."""
    if type(box[0]) in _NUMBERS:
        return box[0]
    if tier.takes(_largest_in(box[0])) or tier.has_arrays:
        return handover().adopted(box)
    return box[0]


class Site(callees.Guard):
    """One call in the script. Once it has made only small arrays for a while, it needs the boundary only for ours."""

    __slots__ = ("_calls", "_converts", "is_open", "receiver")
    _settled: list["Site"] = []  # noqa: RUF012
    _reviews = 0

    def __init__(self, converts: int = callees.ANYTHING) -> None:
        self.known, self.is_open, self._calls, self._converts = None, False, 0, converts
        self.receiver: type | None = None  # the class, if the call is of a method

    def __reduce__(self) -> tuple[Any, ...]:
        return Site, (self._converts,)

    @staticmethod
    def review() -> None:
        while Site._settled:
            (site := Site._settled.pop()).is_open, site._calls = False, 0
            site.known = site.receiver = None

    def _note_large_work(self) -> None:
        """The sites that this array goes on to may see large ones too."""
        self._calls = 0
        if Site._settled and Site._reviews < _MOST_REVIEWS:
            Site._reviews += 1
            self.review()

    def _ending(self, box: list[Any]) -> Any:
        if type(box[0]) not in _NUMBERS and tier.is_watched(_largest_in(box[0])):
            self._note_large_work()
        return _adopted(box)

    def _settle(self, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._calls = 0
        if self._converts == callees.NOTHING or (self._converts == callees.VARIABLES and not tier.has_arrays):
            self.is_open = True
        elif routing.takes_ours(function, args, options):
            self.known, self.receiver = function, type(getattr(function, "__self__", None))
            if self.receiver is np.ndarray:  # The method would keep its array alive.
                self.known = None
        else:
            return
        Site._settled.append(self)

    def call(self, function: Any, /, *args: Any, **options: Any) -> Any:
        """The call, still to be made."""
        if not (role := role_of(function)):
            if issubclass(kind := type(function), type):  # A dataclass stores its arguments with no script's code.
                args, options = _stored(args), {name: _stored(value) for name, value in options.items()}
            elif not callable(function):
                raise TypeError(f"{kind.__name__!r} object is not callable")
            return partial(function, *args, **options)
        ours, is_small = routing.routed(function, args, options)
        compiles = role is Role.COMPILER or (type(engine := options.get("engine")) is str and engine in COMPILERS)
        if not is_small:
            self._note_large_work()
        elif not compiles:
            self._calls += 1
            if self._calls > _PATIENCE:
                self._settle(function, args, options)
        if ours is not None:
            return partial(ours, *args, **options)
        if not (tier.has_arrays or compiles) or INERT.issuperset(map(type, (*args, *options.values()))):
            return then((partial(function, *args, **options),), self._ending)
        return handover().prepared(function, args, options, compiles, self._ending)


tier.once_loaded(Site.review)


def prepared(function: Any, /, *args: Any, **options: Any) -> Any:
    """For a call that has no site of its own."""
    return Site().call(function, *args, **options)


def _declare(*declarations: Any, namespace: dict[str, Any] | None = None) -> None:
    """Give a module the helpers, and the guards for what it calls."""
    (sites, *others), names = declarations, sys._getframe(1).f_globals if namespace is None else namespace
    names.update(HELPERS)
    names.update({name: Site(converts) for name, converts in sites if name not in names})
    callees.declare(*others, names)  # type: ignore[call-arg]


def _through_here(function: Any) -> Any:
    return lambda *args, **options: prepared(function, *args, **options)()


def _decorator(function: Any) -> Any:
    return _through_here(function) if role_of(function) is Role.COMPILER else function


def subscripted(target: Any, key: Any = None) -> Any:
    kind: Any = type(target)
    if kind in ARRAYS:
        _OWN_SUBSCRIPTS.add(kind)
        return routing.gathered(target, key)
    if not tier.has_arrays or kind in _OWN_SUBSCRIPTS or not role_of_class(kind):
        return target
    return handover().Subscripted(target) if hasattr(kind, "__getitem__") else target


def _key(had_arrays: bool, key: Any) -> Any:
    """If evaluating it made the first array of ours, its container has already passed with no help."""
    return key if had_arrays or not tier.has_arrays else handover().lent(key)


def _scripts_class(kind: Any) -> Any:
    """For `type(x)`. The script has one name for both kinds of array, and NumPy's names for scalars."""
    if kind is np.ndarray or id(kind) in namesakes:
        return _array_class(np.ndarray) if tier.records else np.ndarray
    if type(kind) is not type:
        return kind
    if kind in _NUMPYS_ERRORS and not tier.records:
        return _numpys_error(kind)
    return np.dtype(kind).type if kind in SCALARS else kind


def _named_class(kind: Any) -> Any:
    """For `type(x).__module__` and its like. A script that knows of us is told what its arrays are."""
    if type(kind) is type and kind in _NUMPYS_ERRORS:
        return _numpys_error(kind)
    return kind if tier.records else _scripts_class(kind)


def _numpys_error(kind: type) -> type:
    if kind is OutputCastError:
        try:
            np.positive(np.empty(0), np.empty(0, int))
        except TypeError as error:  # Its class has no public name.
            return type(error)
    return kind.__bases__[-1]


def _array_class(kind: Any) -> Any:
    """Ours for NumPy's, since its methods take both kinds of array."""
    return importlib.import_module("fuseline.numpy").ndarray if kind is np.ndarray else kind


def _same(first: Any, second: Any) -> bool:
    """`first is second`, where our functions are NumPy's, and our array is the real one that it was lent as."""
    if first is second or type(first) is type(second):
        return first is second
    if type(first) is np.ndarray or type(second) is np.ndarray:
        real, other = (first, second) if type(first) is np.ndarray else (second, first)
        return type(other) in ARRAYS and handover().is_lent_as(other, real)
    return namesakes.get(id(first), first) is namesakes.get(id(second), second)


HELPERS: dict[str, Any] = {
    "__fuseline_array_class__": _array_class,
    "__fuseline_call__": prepared,
    "__fuseline_class__": _scripts_class,
    "__fuseline_result__": _adopted,
    "__fuseline_decorator__": _decorator,
    "__fuseline_item__": subscripted,
    "__fuseline_declare__": _declare,
    "__fuseline_finished__": finished,
    "__fuseline_function__": callees.is_own_function,
    "__fuseline_key__": _key,
    "__fuseline_loops__": hooks,
    "__fuseline_method__": callees.is_own_method,
    "__fuseline_name__": _named_class,
    "__fuseline_numbers__": _NUMBERS,
    "__fuseline_operator__": operator,
    "__fuseline_ours__": OURS,
    "__fuseline_plain__": _OWN_SUBSCRIPTS,
    "__fuseline_return__": _returned,
    "__fuseline_same__": _same,
    "__fuseline_spread__": routing.spread,
    "__fuseline_stored__": _stored,
    "__fuseline_tier__": tier,
    "__fuseline_type__": type,
    "__fuseline_yield__": _yielded,
}
vars(builtins)["__fuseline_declare__"] = _declare  # So rewritten code can run in any namespace, whoever made that.
