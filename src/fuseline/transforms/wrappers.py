"""The base of the callable objects that transforms give. A module finds its layers inside one, and can copy it."""

import functools
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any


class Wrapper:
    __wrapped__: Callable[..., Any]
    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], *options: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._options = options

    def __reduce__(self) -> tuple[Any, ...] | str:
        """By name where that finds it, since the name no longer finds its function. What it has learnt stays behind."""
        name, found = getattr(self, "__qualname__", ""), sys.modules.get(self.__module__)
        if self.__module__ != "__main__" and name and getattr(found, name, None) is self:
            return name
        return type(self), (self.__wrapped__, *self._options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)
