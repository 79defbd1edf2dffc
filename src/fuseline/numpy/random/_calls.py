"""Dispatch a call of a generator's method.

A loop that draws a few numbers at a time goes straight to NumPy. So does a library that was handed the generator,
because it expects real arrays.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import FrameType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import NeedsHost, ndarray
from fuseline.arrays.containers import ours_in
from fuseline.arrays.direct import own
from fuseline.numpy.dispatch.redraws import refuse
from fuseline.numpy.random._draws import LARGE, LEFT, Draw, directly
from fuseline.packages import is_installed
from fuseline.runtime.log.records import lock, log


class Method(NamedTuple):
    function: Callable[..., Any]  # takes a Draw, and the arguments by name
    parameters: str  # NumPy's


# Written out for each list of parameters, since sorting *args and **options takes longer than NumPy takes to draw.
_TEMPLATE = """
def make(real, general):
    def drawing({self}{parameters}):
        if {plain}:
            if {scalar}:
                return real({self}{arguments})
            if size < LARGE if type(size) is int else is_small(size):
                host = real({self}{arguments})
                return host if {for_a_library} else own(host)
        return general({generator}, {positional}, {{{named}}})
    return drawing
"""
_SCALARS = frozenset((int, float, bool, str, type, type(None), np.float64, np.float32, np.int64, np.int32))


def _is_numpy(caller: FrameType) -> bool:
    """NumPy's methods have no frames, so what they call sees the code of ours that called them."""
    return str(caller.f_globals.get("__name__")).startswith("fuseline.numpy.")


class _Outsiders(dict[str, bool]):
    """By file, whether the code that calls a method wants real arrays. A library does, unless it uses fuseline."""

    def __missing__(self, file: str) -> bool:
        caller = sys._getframe(1)
        while caller.f_code.co_filename != file and caller.f_back:
            caller = caller.f_back
        modules = [x.__name__ for x in list(caller.f_globals.values()) if type(x) is ModuleType]
        ours = "fuseline.numpy" in modules or str(caller.f_globals.get("__name__")).startswith("fuseline.")
        return self.setdefault(file, _is_numpy(caller) or (is_installed(file) and not ours))


_outsiders = _Outsiders()


def _is_small(size: Any) -> bool:
    try:
        return type(size) is tuple and type(count := math.prod(size)) is int and count < LARGE
    except TypeError:
        return False


@cache
def _maker(parameters: str, is_method: bool) -> Any:
    items = [item.partition("=")[0] for item in parameters.split(", ")]
    names, in_parts = [item for item in items if item[0] != "*"], items == ["*size"]
    last = items.index("*") if "*" in items else len(items)
    checks = ["log.tracer is None and not log.transcripts"]
    checks += [f"type({name}) in SCALARS" for name in names if name != "size"]
    source = _TEMPLATE.format(
        self="self, " * is_method,
        parameters=parameters,
        plain=" and ".join(checks) if "size" in parameters else False,
        scalar="not size" if in_parts else "size is None",
        arguments=", ".join([*items[:last], *(f"{name}={name}" for name in items[last + 1 :])]),
        for_a_library=is_method and "outsiders[frame(1).f_code.co_filename]",
        generator="self" if is_method else None,
        positional="size" if in_parts else (),
        named=", ".join(f"{name!r}: {name}" for name in names),
    )
    scope = {"__name__": __name__, "__package__": __package__, "float64": np.float64, "int64": np.int64}
    scope |= {"log": log, "SCALARS": _SCALARS, "LARGE": LARGE, "is_small": _is_small, "own": own}
    scope |= {"outsiders": _outsiders, "frame": sys._getframe}
    exec(compile(source, "<fuseline.numpy.random>", "exec"), scope)
    return scope["make"]


def _is_surely_small(name: str, options: Mapping[str, Any]) -> bool:
    """A quick answer, which spares the loops that draw with small arrays a look at their shapes."""
    size, count = options.get("size"), 1
    if size is not None and not (size < LARGE if type(size) is int else _is_small(size)):
        return False
    if name == "choice" or (name == "shuffle" and type(options["x"]) is list):
        return True
    for key, value in options.items():
        if (kind := type(value)) is ndarray or kind is np.ndarray:
            count *= value.size
        elif kind is list and value and type(value[0]) in _SCALARS:
            count *= len(value)
        elif key == "x" and kind is int:
            count *= value
        elif key != "size" and (key == "x" or kind not in _SCALARS):
            return False
    return count < LARGE and (size is None or name != "multivariate_normal")


def drawing(owner: Any, name: str, method: Method | None) -> Any:
    """A method if the owner is a class, and a function if it is a generator. With no `method`, NumPy always draws."""
    is_method = isinstance(owner, type)
    unbound = getattr(owner if is_method else type(owner), name)

    def general(generator: Any, args: Sequence[Any], options: dict[str, Any]) -> Any:
        for transcript in log.transcripts:
            with lock:
                transcript.note_draw([array._storage for array in ours_in([args, options])])
        if not is_method:
            generator = owner
        elif _outsiders[(caller := sys._getframe(2)).f_code.co_filename]:
            if log.tracer is not None and not _is_numpy(caller):
                refuse("a library draws from its generator")
            return unbound(generator, *args, **options)
        quick = log.tracer is None and (method is None or (not args and _is_surely_small(name, options)))
        if quick and (result := directly(unbound, generator, args, options)) is not LEFT:
            return result
        draw = Draw(generator, name)
        if method is not None:
            try:
                return draw.checked(method.function(draw, *[args] * bool(args), **options))
            except NeedsHost:
                pass
        return draw.by_numpy(name, *args, **options)

    def always_numpys(*args: Any, **options: Any) -> Any:
        return general(args[0], args[1:], options) if is_method else general(None, args, options)

    function: Any = _maker(method.parameters, is_method)(getattr(owner, name), general) if method else always_numpys
    function.__name__, function.__doc__ = name, unbound.__doc__
    function.__qualname__ = f"{owner.__name__}.{name}" if is_method else name  # where pickle finds it
    function.__module__, function.runs_on = "fuseline.numpy.random", "device" if method else "host"
    return function
