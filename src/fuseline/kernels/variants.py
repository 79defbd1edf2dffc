"""Cache a function's lowerings: one for each kind of arguments, and each set of outer values that it has read."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from types import FunctionType
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from fuseline.errors import ArgumentTypeError
from fuseline.frontend.context import Guard
from fuseline.runtime.log.records import lock

_KINDS, _EACH = 64, 8


class _Guarded(Protocol):
    @property
    def guards(self) -> Sequence[Guard]: ...


_Lowered = TypeVar("_Lowered", bound=_Guarded)


class Variants(Generic[_Lowered]):
    def __init__(self, lower: Callable[[Any], _Lowered]) -> None:
        self._lower, self._known = lower, OrderedDict[Hashable, list[_Lowered]]()

    def get(self, kinds: Hashable) -> _Lowered:
        for lowered in self._known.get(kinds, ()):
            if all(guard.holds() for guard in lowered.guards):
                return lowered
        lowered = self._lower(kinds)
        with lock:
            self._known[kinds] = [lowered, *self._known.pop(kinds, ())][:_EACH]
            if len(self._known) > _KINDS:
                self._known.popitem(last=False)
        return lowered


def python_function(function: Any, decorator: str) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise ArgumentTypeError(f"fl.{decorator} takes a def or a lambda, and this is a {type(function).__name__}")
    return function


def reduced(wrapper: Any, decorator: Callable[..., Any]) -> str | tuple[Any, ...]:
    """For pickle: by name where it has taken its function's place in a module that can be imported."""
    function = wrapper.__wrapped__
    named = getattr(sys.modules.get(function.__module__), function.__qualname__, None) is wrapper
    return function.__qualname__ if named else (decorator, (function,))


def is_constant_argument(value: Any) -> bool:
    return (
        value is None
        or type(value) is str
        or isinstance(value, np.dtype)
        or (callable(value) and isinstance(value, Hashable))
    )
