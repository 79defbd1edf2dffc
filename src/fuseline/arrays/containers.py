"""Find and replace arrays inside lists, tuples, dicts, deques and slices, and inside subclasses of those."""

import copy
from collections import deque
from collections.abc import Callable, Iterator
from operator import is_
from typing import TYPE_CHECKING, Any

from fuseline.arrays.kinds import OURS, PLAIN

if TYPE_CHECKING:
    from fuseline.arrays.array import Lazy

_PAIRS: type = type({}.items())
_DICT_VIEWS = frozenset((type({}.keys()), type({}.values()), _PAIRS))
_DEEPEST = 32


def is_container(kind: type) -> bool:
    return issubclass(kind, (list, tuple, deque, dict, slice)) or kind in _DICT_VIEWS


def items_of(value: Any) -> Any:
    """What a container holds. A long one that has only plain values counts as empty."""
    kind = type(value)
    if issubclass(kind, (list, tuple, deque)) or kind in _DICT_VIEWS:
        return () if len(value) > 32 and PLAIN.issuperset(map(type, value)) else value
    if issubclass(kind, dict):
        return [*dict.keys(value), *dict.values(value)]
    return (value.start, value.stop, value.step) if kind is slice else ()


def rebuilt(value: Any, items: list[Any]) -> Any:
    """A container of the same type and with the same attributes, but with these items."""
    kind: Any = type(value)
    if kind is list or kind in _DICT_VIEWS:
        return items
    if kind is slice:
        return slice(*items)
    if isinstance(value, tuple):
        twin = tuple.__new__(kind, items)
        if hasattr(value, "__dict__"):
            vars(twin).update(vars(value))
        return twin
    return refilled(copy.copy(value), items)


def refilled(value: Any, items: list[Any]) -> Any:
    """The container itself with these items, if it is one that can be changed. Else a new one."""
    if isinstance(value, dict):
        keys, values = items[: len(value)], items[len(value) :]
        if not all(map(is_, keys, value)):
            value.clear()
        for key, item in zip(keys, values, strict=True):
            value[key] = item
    elif isinstance(value, list | deque):
        for place, item in enumerate(items):
            value[place] = item
    else:
        return rebuilt(value, items)
    return value


def ours_in(values: Any, depth: int = _DEEPEST) -> Iterator["Lazy"]:
    for item in values:
        if (kind := type(item)) in OURS:
            yield item
        elif depth and kind not in PLAIN and (inner := items_of(item)):
            yield from ours_in(inner, depth - 1)


def mapped(
    value: Any, convert: Callable[[Any], Any], rebuild: Callable[..., Any] = rebuilt, depth: int = _DEEPEST
) -> Any:
    """A container in which nothing changes is returned itself, so that what a callee does to it is seen."""
    items = items_of(value) if depth else ()
    if not items:
        return convert(value)
    if type(value) is _PAIRS:  # Each pass over it makes new tuples.
        items = list(items)
    new = [item if type(item) in PLAIN else mapped(item, convert, rebuild, depth - 1) for item in items]
    return value if all(map(is_, items, new)) else rebuild(value, new)
