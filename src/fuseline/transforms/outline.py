"""Cache what a model or an optimiser holds between calls under `jit`, since walking it costs more than a step.

The outline is kept on that object, its root. It stays valid while every dict and list in it holds the very same items.
It has no reference to the root, because that cycle would keep the weights alive until a garbage collection.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, count
from operator import attrgetter, is_
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from fuseline.arrays.array import OURS
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.containers import HasParameters

OUR_MODELS = ("fuseline.nn", "fuseline.optim")
ROOT = object()  # as a parent: the root's own attributes
_KEPT_AS = "_outline"
_BY_VALUE = frozenset((int, bool, str, bytes, type(None)))
_placement = attrgetter("_its_storage", "_its_view", "_writeable")


class _Token:
    """Stands for a structure in a key, where hashing the structure would be slow."""


_tokens: WeakValueDictionary[tuple[Any, ...], _Token] = WeakValueDictionary()


def token_for(words: tuple[Any, ...]) -> object:
    return _tokens.setdefault(words, _Token())


def aliases(arrays: Sequence[Any]) -> Iterator[int | None]:
    """Equal where the arrays are one object, which a function can tell from two equal views."""
    identities = list(map(id, arrays))
    return map(dict(zip(identities, count())).get, identities)


def _has_outline(kind: type) -> bool:
    if issubclass(kind, dict | type | ModuleType):
        return False
    if issubclass(kind, HasParameters):
        return not any(vars(base).get("__slots__") for base in kind.__mro__)
    return kind.__module__.startswith(OUR_MODELS)


has_outline: Callable[[type], bool] = lru_cache(maxsize=1024)(_has_outline)


def _is_our_function(value: Any) -> bool:
    return type(value) is FunctionType and value.__module__.startswith(OUR_MODELS) and not value.__closure__


class Outline:
    def __init__(self, root: Any) -> None:
        self.arrays: list[Any] = []
        self.parents: list[tuple[Any, Any]] = []
        self.others: list[tuple[Any, Any, Any]] = []  # to be looked at every time, each with its parent and name
        self.containers: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._lists: list[list[Any]] = []
        self._objects: list[Any] = []
        words, seen = list[Any](), {id(root): -1}
        self._attributes(root, ROOT, words, seen)
        self.token = token_for(tuple(words))
        self.own = [(number, name) for number, (parent, name) in enumerate(self.parents) if parent is ROOT]
        dicts = [*map(vars, self._objects), *self._dicts]
        self._sized: list[Any] = [*dicts, *self._lists]
        self._watched: list[Any] = [*self._sized, *(each.values() for each in dicts)]
        vars(root)[_KEPT_AS] = None  # Its place among the attributes is fixed before they are listed.
        self._lengths, self._items = self._lengths_now(root), list(self._items_now(root))
        self._place()

    def _place(self) -> None:
        numbers: dict[Storage, int] = {}
        twins = aliases(self.arrays)
        layout = [
            (x._view, x._writeable, x._base is None, numbers.setdefault(x._storage, len(numbers))) for x in self.arrays
        ]
        self.storages, self.layout = list(numbers), token_for((*layout, *twins))
        self._placements = list(map(_placement, self.arrays))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def _attributes(self, owner: Any, parent: Any, words: list[Any], seen: dict[int, int]) -> None:
        words.append(kind := type(owner))
        if id(kind) not in seen and not kind.__module__.startswith(OUR_MODELS):
            seen[id(kind)] = -2
            self.others.append((kind, None, None))
        for name, value in [pair for pair in vars(owner).items() if pair[0] != _KEPT_AS]:
            words.append(name)
            self._take(value, parent, name, words, seen)
        words.append(ROOT)

    def _take(self, value: Any, parent: Any, name: Any, words: list[Any], seen: dict[int, int]) -> None:
        words.append(kind := type(value))
        if kind in OURS:
            self.arrays.append(value)
            self.parents.append((parent, name))
        elif kind in _BY_VALUE or isinstance(value, np.dtype) or _is_our_function(value):
            words.append(value)
        elif kind is float:
            words.append(repr(value))
        elif kind is frozenset and all(type(item) is str for item in value):
            words.append(value)
        elif kind is not tuple and id(value) in seen and not isinstance(value, type):
            words += ROOT, seen[id(value)]
        elif kind in (tuple, list) or (kind is dict and all(type(key) is str for key in value)):
            if kind is not tuple:
                self._enter(value, seen)
                (self._dicts if kind is dict else self._lists).append(value)
            words.append(tuple(value) if kind is dict else len(value))
            for key, item in value.items() if kind is dict else enumerate(value):
                self._take(item, None if kind is tuple else value, key, words, seen)
        elif has_outline(kind):
            self._enter(value, seen)
            self._objects.append(value)
            self._attributes(value, vars(value), words, seen)
        else:
            self.others.append((value, parent, name))

    def _enter(self, container: Any, seen: dict[int, int]) -> None:
        seen[id(container)] = len(self.containers)
        self.containers.append(container)

    def _lengths_now(self, root: Any) -> list[int]:
        return [len(vars(root)), *map(len, self._sized)]

    def _items_now(self, root: Any) -> Iterator[Any]:
        own = vars(root).copy()
        own[_KEPT_AS] = type(root)
        return chain(own, own.values(), *self._watched, map(vars, self._objects), map(type, self._objects))

    def holds(self, root: Any) -> bool:
        """If it does, its arrays' layouts are brought up to date."""
        if self._lengths_now(root) != self._lengths or not all(map(is_, self._items_now(root), self._items)):
            return False
        if list(map(_placement, self.arrays)) != self._placements:
            self._place()
        return True


def outline_of(root: Any) -> Outline:
    outline: Outline | None = vars(root).get(_KEPT_AS)
    if outline is None or not outline.holds(root):
        outline = vars(root)[_KEPT_AS] = Outline(root)
    return outline
