"""Send a script's call of one of NumPy's own functions to our namesake, if its work is large."""

import importlib
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial, reduce
from types import BuiltinFunctionType, MethodType
from typing import Any

import numpy as np

from fuseline.arrays.containers import ours_in
from fuseline.arrays.kinds import NUMBERS, OURS, SUBMODULES, known_size
from fuseline.interop.tiers import tier
from fuseline.packages import is_special

_Size = Callable[[Sequence[Any], Mapping[str, Any]], int]
_DISPATCHER, _METHODS = type(np.sum), (BuiltinFunctionType, MethodType)
_DRAW_COST = 4  # elements of other work
LOOKED_AT = 16  # items of a list
# These have no protocol by which to hand our arrays to us, but take them as they take any other array.
_OF_DTYPES = ("issubdtype", "isdtype", "promote_types")
_CONVERTING = frozenset(["array", "zeros", "ones", "empty", "full", "arange", "eye", "identity"])

# These only reserve memory, as for the frames of a film, which says nothing of the size of the work that will fill it.
_RESERVING = frozenset(["empty", "zeros", "empty_like", "zeros_like"])


def _size_of(value: Any) -> int:
    if type(value) is np.ndarray:
        return value.size
    if type(value) not in (list, tuple) or not value:
        return 1
    return len(value) if type(value[0]) in NUMBERS else sum(map(_size_of, value[:LOOKED_AT]))


def _largest(args: Sequence[Any], options: Mapping[str, Any]) -> int:
    return max(map(_size_of, args), default=1)


def _product(args: Sequence[Any], options: Mapping[str, Any]) -> int:
    return math.prod(map(_size_of, args))


def broadcast_size(args: Sequence[Any], options: Mapping[str, Any] | None = None) -> int:
    arrays = [arg for arg in args if type(arg) is np.ndarray]
    return int(np.broadcast(*arrays).size) if len(arrays) > 1 else _largest(args, {})


def _counted(place: int, name: str, power: int = 1) -> _Size:
    """For a function that takes a count or a shape."""

    def size(args: Sequence[Any], options: Mapping[str, Any]) -> int:
        given = args[place] if place < len(args) else options.get(name, 1)
        extents = given if type(given) in (tuple, list) else (given,)
        count = math.prod([int(extent) for extent in extents if type(extent) in NUMBERS])
        return int(count**power * (_size_of(args[0]) if place and args else 1))

    return size


def _ranged(args: Sequence[Any], options: Mapping[str, Any]) -> int:
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    return int((float(stop) - float(start)) / float(step)) if NUMBERS.issuperset(map(type, args)) else 0


# Small arguments give these a large result, which we need not store. Any other such result is adopted afterwards.
_SIZES: dict[str, _Size] = dict.fromkeys(("zeros", "ones", "empty", "full", "indices"), _counted(0, "shape"))
_SIZES |= dict.fromkeys(("eye", "identity", "tri"), _counted(0, "N", 2)) | {"arange": _ranged, "where": broadcast_size}
_SIZES |= {"linspace": _counted(2, "num"), "tile": _counted(1, "reps")}
_SIZES |= dict.fromkeys(("outer", "kron", "meshgrid"), _product)
_DRAWS: dict[str, _Size] = dict.fromkeys(("random", "random_sample", "standard_normal"), _counted(0, "size"))
_DRAWS |= dict.fromkeys(
    ("uniform", "normal", "integers", "randint"), lambda args, options: _DRAWS["random"](args[2:], options)
)
_DRAWS |= dict.fromkeys(("rand", "randn"), lambda args, options: _DRAWS["random"]([tuple(args)], {}))


@lru_cache(maxsize=1024)
def _path(function: Any) -> tuple[str, ...]:
    """The names that lead to it from `numpy`, if fuseline stands in for it."""
    name, owner = getattr(function, "__name__", ""), getattr(function, "__self__", None)
    if type(owner) is np.ufunc:
        return (*path, name) if (path := _path(owner)) else ()
    for place in ("", *SUBMODULES):
        if vars(sys.modules.get(f"numpy.{place}".rstrip("."), sys)).get(name) is function:
            return (*filter(None, place.split(".")), name)
    return ()


def _is_numpys(function: Any) -> bool:
    """Only these are looked up, since a cache would keep any other object alive."""
    if type(function) in (np.ufunc, _DISPATCHER):
        return True
    if type(function) in _METHODS and type(function.__self__) is np.ufunc:
        return True
    module = getattr(function, "__module__", None)
    return type(module) is str and vars(sys.modules.get(module, sys)).get(getattr(function, "__name__", "")) is function


def _generators() -> tuple[type, ...]:
    module = sys.modules.get("numpy.random")
    return () if module is None else (module.Generator, module.RandomState)


def _routed_draw(name: str, generator: Any, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, bool]:
    """The methods of our generators work on NumPy's too."""
    try:
        size = _DRAWS[name](args, options) if name in _DRAWS and not tier.records else 0
    except (ArithmeticError, ValueError):
        size = 0
    if size < max(tier.least, 1):
        return None, size < tier.watched
    tier.load()
    tier.note_call(size * _DRAW_COST)
    return partial(getattr(getattr(_ours().random, type(generator).__name__), name), generator), False


def _routed_special(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, bool]:
    """It hands our arrays to us itself. Those for which we have no row cross to SciPy as to any library."""
    if not (tier.has_arrays and any(True for _ in ours_in(args))):
        return None, not tier.is_watched(_largest(args, options))
    return function if importlib.import_module("fuseline.graph.ops.table").row_of(function) else None, False


@cache
def _ours() -> Any:
    return importlib.import_module("fuseline.numpy")


def routed(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> tuple[Any, bool]:
    """Our function if the call is for us, or else None. The second says whether its work is small."""
    if type(owner := getattr(function, "__self__", None) if type(function) in _METHODS else None) in _generators():
        return _routed_draw(function.__name__, owner, args, options)
    if type(function) is np.ufunc and is_special(function):
        return _routed_special(function, args, options)
    if (
        isinstance(function, type)
        or not _is_numpys(function)
        or not (path := _path(function))
        or path[-1] == "default_rng"
    ):
        return None, True
    if tier.has_arrays and (ours := list(ours_in((*args, *options.values())))):
        size = max(map(known_size, ours))
    else:
        if tier.records:
            return None, True
        try:
            size = _SIZES.get(path[-1], broadcast_size if type(function) is np.ufunc else _largest)(args, options)
        except (ArithmeticError, TypeError, ValueError):  # NumPy has the right error.
            return None, True
        if size < tier.least:
            return None, size < tier.watched
        tier.load()
    if path[-1] not in _RESERVING:
        tier.note_call(size)
    return reduce(getattr, path, _ours()), False


def takes_ours(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    """Whether it is a function of NumPy's that would do right by our arrays in the places of these arguments."""
    if type(function) in (np.ufunc, _DISPATCHER) or (type(function) is type and function in NUMBERS):
        return True
    if (name := getattr(function, "__name__", "")) in _OF_DTYPES and getattr(np, name) is function:
        return True
    owner: Any = type(getattr(function, "__self__", None))
    if owner is np.ufunc or (name in _CONVERTING and getattr(np, name) is function and "copy" not in options):
        return True
    is_method = owner in NUMBERS or owner is np.ndarray or owner.__module__.startswith("numpy.random")
    writes = name == "shuffle" or "out" in options or np.ndarray in map(type, args[1:])
    return is_method and not writes


def spread(first: Any, second: Any) -> tuple[Any, Any]:
    """The operands of an operator that may broadcast small real arrays to a large one."""
    are_real = type(first) is np.ndarray is type(second)
    if are_real and first.size * second.size >= tier.watched and first.shape != second.shape:
        try:
            size = broadcast_size((first, second))
        except ValueError:
            return first, second
        repeats = any(not stride and extent > 1 for stride, extent in zip(first.strides, first.shape, strict=True))
        if size > max(first.size, second.size) and not repeats and tier.takes(size):  # A copy has another layout.
            return _copied_in(first), second
    return first, second


def gathered(table: Any, key: Any) -> Any:
    """A small real array, as ours if our large array of indices picks from it."""
    is_gather = type(table) is np.ndarray and type(key) in OURS and key.dtype.kind in "iu" and key.size > table.size
    return _copied_in(table) if is_gather else table


def _copied_in(real: Any) -> Any:
    return sys.modules["fuseline.numpy"].array(real)
