"""What a recorded call gives and leaves behind in Python: its result, and new arrays and numbers in old places."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import Lazy, wrap
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.symbolic import TRACED, TracedNumber, same_number
from fuseline.arrays.writing import empty_result
from fuseline.guards import PLAIN, Slot
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.containers import fields_of, is_dataclass, other_attributes, record_of
from fuseline.transforms.snapshot import Leaf, Snapshot

# What a replay has: this call's snapshot, the storages that it made, the tape's cells, and the arrays made so far.
_Call = tuple[Snapshot, Sequence[Storage], Sequence[Any], dict[int, Any]]
_Maker = Callable[[_Call], Any]


class UnsupportedInTrace(Exception):
    """The call ran, and cannot be replayed. The message says why."""


def plain(value: Any) -> Any:
    """A result without traced numbers in it."""
    if type(value) in TRACED:
        return value.concrete
    if type(value) not in (list, dict) and not isinstance(value, tuple) and not _is_only_fields(value):
        return value
    if type(value) is dict and not TRACED.isdisjoint(map(type, value)):
        return {plain(name): plain(item) for name, item in value.items()}
    old = _contents(value)
    new = [plain(item) for item in old]
    return value if all(a is b for a, b in zip(old, new, strict=True)) else _like(value)(new)


def _is_only_fields(value: Any) -> bool:
    """Whether it is a dataclass that its fields make up, so that one with the same fields is as good."""
    return is_dataclass(type(value)) and not other_attributes(value)


def _contents(container: Any) -> Sequence[Any]:
    if isinstance(container, list | tuple):
        return container
    return list((container if type(container) is dict else fields_of(container)).values())


def _like(container: Any) -> Callable[[list[Any]], Any]:
    if _is_only_fields(container):
        record, fields = type(container), tuple(fields_of(container))
        return lambda items: record_of(record, dict(zip(fields, items, strict=True)))
    kind, names = type(container), tuple(container) if type(container) is dict else ()
    if kind is dict:
        return lambda items: dict(zip(names, items, strict=True))
    return kind._make if hasattr(kind, "_make") else kind


def layout(array: Lazy) -> object:
    return array._view, array._writeable, id(array._storage)


def _flagged(array: Any, writeable: bool) -> Any:
    array._writeable = writeable
    return array


class Successor(NamedTuple):
    """A storage that a call leaves: one of those that it made, or one of its snapshot's."""

    is_made: bool
    number: int


class Effects:
    def __init__(
        self,
        result: Any,
        before: Snapshot,
        after: Snapshot,
        layouts: Sequence[object],
        left: Mapping[Leaf, TracedNumber],
    ) -> None:
        """`left` has the traced numbers that the call left in its places."""
        watch, old, new = before.watch, before.contents, after.contents
        leaves = [*watch.containers, *watch.words]
        pairs = zip([*map(id, before.containers), *old.words], [*map(id, after.containers), *new.words], strict=True)
        if changed := next((leaf for leaf, (was, now) in zip(leaves, pairs, strict=True) if was != now), None):
            raise UnsupportedInTrace(f"it changes a Python object that outlives the call ({changed.path})")
        self.made: dict[int, int] = {}  # by slot: its place among the storages that a replay makes
        self.viewed: set[int] = set()  # the slots of the storages that it gives views of
        self._returned: set[int] = set()
        self._result = self._maker(result, before)
        updates: list[tuple[Leaf, Any]] = []
        for leaf, was, now, earlier in zip(watch.arrays, before.arrays, after.arrays, layouts, strict=True):
            if now is not was:
                updates.append((leaf, now))
            elif layout(now) != earlier:
                raise UnsupportedInTrace(f"it changes the shape or flags of {leaf.path}")
        for leaf, was, now in zip(watch.values, old.values, new.values, strict=True):
            if leaf in left or not same_number(was, now):
                updates.append((leaf, left.get(leaf, now)))
        for cell, (leaf, now) in enumerate(zip(watch.numbers, new.numbers, strict=False)):
            if leaf.slot is not None and (leaf not in left or left[leaf].cell != cell):
                updates.append((leaf, left.get(leaf, now)))
        makers: dict[Slot | None, _Maker] = {}
        for leaf, value in updates:
            if (slot := leaf.slot or (None if leaf.kind in PLAIN else leaf.outer)) is None:
                raise UnsupportedInTrace(f"it replaces {leaf.path}, which is inside a tuple or a class")
            if leaf.kind in PLAIN and not watch.is_assigned_to(leaf):
                raise UnsupportedInTrace(f"it changes a Python object that outlives the call ({leaf.path})")
            if slot not in makers:
                makers[slot] = self._maker(value if leaf.slot else slot.get(before.holder(slot)), before)
        self._updates = [(slot, make) for slot, make in makers.items() if slot]
        self.slots = [slot for slot, _ in self._updates]
        self._numbers = [makers.get(leaf.slot) for leaf in watch.numbers]
        places = {storage: Successor(False, number) for number, storage in enumerate(before.storages)}
        self.successors = [places.get(x) or Successor(True, self.made.get(x.slot, -1)) for x in after.storages]
        self.can_be_repeated = left.keys().isdisjoint(watch.values) and Successor(True, -1) not in self.successors

    def next_numbers(self, cells: Sequence[Any]) -> list[Any]:
        """Those that vary, as a call with these cells leaves them."""
        call: Any = None, None, cells, None
        return [cells[cell] if make is None else make(call) for cell, make in enumerate(self._numbers)]

    def _maker(self, value: Any, before: Snapshot) -> _Maker:
        if isinstance(value, Lazy):
            return self._array_maker(value, before)
        if type(value) in TRACED and value.tape.is_open():
            cell = value.cell
            return lambda call: call[2][cell]
        if type(value) in PLAIN or (issubclass(type(value), np.generic) and type(value) is not np.void):
            return lambda call: value
        place = next((number for number, container in enumerate(before.containers) if container is value), None)
        if place is not None:
            return lambda call: call[0].containers[place]
        is_named = (isinstance(value, tuple) and hasattr(value, "_make")) or _is_only_fields(value)
        if type(value) not in (list, dict, tuple) and not is_named:
            raise UnsupportedInTrace(
                f"it returns a {type(value).__name__}, and only arrays, numbers and plain containers can be"
            )
        if id(value) in self._returned or (type(value) is dict and not PLAIN.issuperset(map(type, value))):
            raise UnsupportedInTrace("it returns one container twice, or a dict whose keys are not constants")
        self._returned.update([id(value)] * (not isinstance(value, tuple)))
        build, makers = _like(value), [self._maker(item, before) for item in _contents(value)]
        return lambda call: build([make(call) for make in makers])

    def _array_maker(self, array: Lazy, before: Snapshot) -> _Maker:
        view, slot, scalar, writeable = array._view, array._storage.slot, type(array) in SCALARS, array._writeable
        same = [number for number, other in enumerate(before.arrays) if other._storage is array._storage]
        if (given := next((number for number in same if before.arrays[number] is array), None)) is not None:
            return lambda call: call[0].arrays[given]
        self.viewed.add(slot)
        if same:
            return lambda call: _flagged(wrap(call[0].arrays[same[0]]._storage, view, scalar), writeable)
        if view.size == 0:
            return lambda call: empty_result(view.shape, view.dtype)
        if slot < 0:
            raise UnsupportedInTrace("it returns an array that it reaches in a way that cannot be followed")
        place = self.made.setdefault(slot, len(self.made))
        token = id(array)  # so that an array which is returned twice is one object again
        return lambda call: call[3].setdefault(token, _flagged(wrap(call[1][place], view, scalar), writeable))

    def apply(self, snapshot: Snapshot, made: Sequence[Storage], cells: Sequence[Any]) -> Any:
        """Returns the result."""
        call: _Call = (snapshot, made, cells, {})
        for slot, make in self._updates:
            slot.set(snapshot.holder(slot), make(call))
        return self._result(call)
