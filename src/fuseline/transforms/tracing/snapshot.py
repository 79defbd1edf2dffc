"""What a call can see: the arrays, numbers and objects at the places that `reach` found for it.

Two calls that pass one guard and have equal keys record the same operations, unless a check on the tape says otherwise.
The key holds no arrays, only their layouts and which of them share a storage. A number or an offset that has been seen
to change is left out of the key, and is an argument of the trace.
"""

from __future__ import annotations

import hashlib
import inspect
import marshal
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import Lazy
from fuseline.arrays.kinds import OURS
from fuseline.arrays.symbolic import same_number
from fuseline.graph.ir.view import View
from fuseline.guards import PLAIN, Place, Slot, is_leaf
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.containers import searched
from fuseline.transforms.reach.escaped import Reach

_SEE_OFFSETS = frozenset(("shares_memory", "may_share_memory", "byte_bounds"))


class Leaf(NamedTuple):
    """A place, without its value."""

    variable: str
    path: str
    kind: type
    root: int | None
    slot: Slot | None
    outer: Slot | None

    @staticmethod
    def at(place: Place) -> Leaf:
        return Leaf(place.variable, place.path, type(place.value), place.root, place.slot, place.outer)

    @property
    def is_argument(self) -> bool:
        return self.variable[0] == "r"


def _word(value: Any) -> object:
    """Of a value that is neither plain nor one of our arrays."""
    kind = type(value)
    if issubclass(kind, np.ndarray):
        array = np.ndarray.view(value, np.ndarray)
        digest = hashlib.sha1(b"" if array.dtype.hasobject else array.tobytes(), usedforsecurity=False).digest()
        return array.dtype, array.shape, array.strides, array.flags.writeable, digest
    if issubclass(kind, np.generic):
        return value.dtype, value.tobytes()
    if kind in (list, tuple):
        return marshal.dumps(value, 2)
    base: Any = next((base for base in kind.__mro__ if base in PLAIN), None)
    return str(value) if base is None else marshal.dumps(base.__getnewargs__(value), 2)


def _unplaced(view: View) -> object:
    return view.shape, view.strides, view.dtype


def _listed(items: Iterator[str]) -> str:
    return f"({''.join(item + ', ' for item in items)})"


class Contents(NamedTuple):
    """All of a snapshot that refers to no array."""

    values: tuple[Any, ...]  # plain ones
    words: tuple[Any, ...]
    views: tuple[Any, ...]  # of each array, without the offset if that varies
    flags: tuple[bool, ...]
    numbers: tuple[Any, ...]  # those that vary, and then the offsets that do


class Snapshot:
    __slots__ = ("arrays", "containers", "contents", "storages", "watch")

    def __init__(
        self, watch: Watch, containers: Sequence[Any], arrays: Sequence[Lazy], storages: Sequence[Storage], *rest: Any
    ) -> None:
        self.watch, self.containers, self.arrays, self.contents = watch, containers, arrays, Contents(*rest)
        self.storages = list(dict.fromkeys(storages))

    def key(self, by_place: bool = True) -> list[Any]:
        """Without `by_place`, it does not say which storage is on which device."""
        values, words, views, flags, _ = self.contents
        key, arrays = [self.watch, marshal.dumps(values, 2), words, views, flags], self.arrays
        if len(self.storages) < len(arrays):  # A function can tell one array from two equal views.
            twins = dict(zip(ids := list(map(id, arrays)), count()))
            key.append(tuple(map(twins.get, ids)))
            if len(self.storages) < len(twins):
                numbers = dict(zip(self.storages, count()))
                key.append(tuple([numbers[array._storage] for array in arrays]))
        if self.watch.sees_ids:
            key += *map(id, arrays), *map(id, self.containers)
        elif self.watch.sees_hashes:
            key += [id(each) for each in self.containers if getattr(type(each), "__hash__", None) is object.__hash__]
        for storage in self.storages:
            data = storage.data
            key += data and data.whole, data and data.error, by_place and storage.device, by_place and storage.committed
        return key if by_place else [*key, frozenset(storage.device for storage in self.storages if storage.committed)]

    def holder(self, slot: Slot) -> Any:
        return self.containers[self.watch.container_numbers[slot.holder]]


class Watch:
    """Takes snapshots of the calls whose objects have the structure that one call's had."""

    def __init__(
        self, function: Any, values: Sequence[Any], keywords: tuple[str, ...], varying: Collection[str] | None
    ) -> None:
        """With None for `varying`, every number and offset is part of the key."""
        reach = Reach.of(function, values, keywords)
        self.signature, self.opaque, self._guard = (len(values), keywords), reach.opaque, reach.reads.guard()
        self.sees_ids, self.sees_hashes = "id" in reach.functions, "hash" in reach.functions
        self.sees_types = reach.sees_types or inspect.isgeneratorfunction(function)  # Its frame outlives the call.
        self.sees_offsets = not reach.functions.isdisjoint(_SEE_OFFSETS)
        leaves = list(map(Leaf.at, reach.reads.places))
        self.arrays = [leaf for leaf in leaves if leaf.kind in OURS]
        self.containers = [leaf for leaf in leaves if leaf.kind is not tuple and not is_leaf(leaf.kind)]
        self.container_numbers = {leaf.variable: number for number, leaf in enumerate(self.containers)}
        self._plain = [leaf for leaf in leaves if leaf.kind in PLAIN]
        by_value: Any = (*PLAIN, np.ndarray, np.generic)
        others = (leaf for leaf in leaves if leaf.kind not in PLAIN and leaf.kind not in OURS)
        self.words = [leaf for leaf in others if is_leaf(leaf.kind) or issubclass(leaf.kind, by_value)]
        self.words += map(Leaf.at, reach.reads.plain_sequences)
        self._stored, self._unsearched = reach.changes.stored, reach.unsearched
        self.last: Contents | None = None  # of the last call that was not replayed
        self._compile(varying)

    def serves(self, values: Sequence[Any], keywords: tuple[str, ...]) -> bool:
        """Whether it is for such a call, and no transform has since read fields that it passes over."""
        is_whole = not self._unsearched or searched.isdisjoint(self._unsearched)
        return is_whole and self.signature == (len(values), keywords)

    def is_assigned_to(self, leaf: Leaf) -> bool:
        """Whether the code has a statement that could do so. Otherwise a change may be another thread's."""
        return leaf.slot is not None and (leaf.slot.key in self._stored or leaf.path.rpartition(".")[2] in self._stored)

    def numbers_that_it_changes(self) -> list[str]:
        """The paths of its numeric arguments, and of the numbers that it may assign to."""
        return [x.path for x in self._plain if self._may_vary(x) and (x.is_argument or self.is_assigned_to(x))]

    def _may_vary(self, leaf: Leaf) -> bool:
        if leaf.kind in OURS:
            return not self.sees_offsets
        return leaf.kind in (int, float) and (leaf.is_argument or leaf.slot is not None) and not self.sees_types

    def _compile(self, varying: Collection[str] | None) -> None:
        def varies(leaf: Leaf) -> bool:
            if varying is None:
                return False
            return self._may_vary(leaf) and (leaf.path in varying or (leaf.is_argument and leaf.kind is float))

        self.values = [leaf for leaf in self._plain if not varies(leaf)]
        self.numbers = [leaf for leaf in self._plain if varies(leaf)]
        self.moving = [number for number, leaf in enumerate(self.arrays) if varies(leaf)]
        arrays = [leaf.variable for leaf in self.arrays]
        views = [f"({name}._its_view or {name}._view)" for name in arrays]
        parts = (
            (leaf.variable for leaf in self.containers),
            iter(arrays),
            (f"{name}._its_storage or {name}._storage" for name in arrays),
            (leaf.variable for leaf in self.values),
            (f"word({leaf.variable})" for leaf in self.words),
            (f"unplaced{view}" if varies(leaf) else view for leaf, view in zip(self.arrays, views, strict=True)),
            (f"{name}._writeable, {name}._base is None" for name in arrays),
            iter([*(leaf.variable for leaf in self.numbers), *(f"{views[number]}.offset" for number in self.moving)]),
        )
        result = "()" if self.opaque else _listed(map(_listed, parts))
        self._look: Callable[..., Any] = self._guard.compiled(result, word=_word, unplaced=_unplaced)

    def with_varying(self, varying: Collection[str]) -> Watch:
        twin = object.__new__(Watch)
        vars(twin).update(vars(self), last=None)
        twin._compile(varying)
        return twin

    def look(self, function: Any, values: Sequence[Any]) -> Snapshot | str:
        """If the structure differs, it gives the path of what does."""
        found = self._look(function, *values)
        if type(found) is int:
            return self._guard.paths[found]
        return Snapshot(self, *(found or [()] * 8))

    def changes(self, old: Contents, new: Contents) -> Iterator[tuple[str, bool]]:
        """What differs, and whether it could become an argument and is not one yet."""
        for leaf, was, now in zip(self.values, old.values, new.values, strict=True):
            if not same_number(was, now):
                yield leaf.path, self._may_vary(leaf)
        for leaf, was, now in zip(self.arrays, old.views, new.views, strict=True):
            if was != now:
                moved = type(was) is View and _unplaced(was) == _unplaced(now)
                yield leaf.path if moved else f"the layout of {leaf.path}", moved and self._may_vary(leaf)
        rest = [*self.words, *self.numbers, *(self.arrays[number] for number in self.moving)]
        for leaf, was, now in zip(rest, old.words + old.numbers, new.words + new.numbers, strict=True):
            if was != now:
                yield f"the offset of {leaf.path}" if leaf.kind in OURS else leaf.path, False
