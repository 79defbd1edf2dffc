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
from fuseline.runtime.generated import generated
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.containers import fields_of, is_dataclass, other_attributes, record_of
from fuseline.transforms.tracing.snapshot import Leaf, Snapshot

_Apply = Callable[[Snapshot, Sequence[Storage], Sequence[Any]], Any]  # from what a replay has, to its result
_NextNumbers = Callable[[Sequence[Any]], list[Any]]  # from a call's cells, to the numbers that vary as it leaves them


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
        # The generated code sees the snapshot's `arrays` and `containers`, what was `made`, and the tape's `cells`.
        self._lines: list[str] = []
        self._names: dict[str, Any] = {"wrap": wrap, "flagged": _flagged, "empty_result": empty_result}
        self._arrays: dict[int, str] = {}  # by id, so that an array which is returned twice is one object again
        returned = self._expression(result, before)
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
        stored: dict[Any, str] = {}  # by slot
        for leaf, value in updates:
            if (slot := leaf.slot or (None if leaf.kind in PLAIN else leaf.outer)) is None:
                raise UnsupportedInTrace(f"it replaces {leaf.path}, which is inside a tuple or a class")
            if leaf.kind in PLAIN and not watch.is_assigned_to(leaf):
                raise UnsupportedInTrace(f"it changes a Python object that outlives the call ({leaf.path})")
            if slot not in stored:
                stored[slot] = self._expression(value if leaf.slot else slot.get(before.holder(slot)), before)
                holder = watch.container_numbers[slot.holder]
                self._lines.append(f"{self._named(slot.set)}(containers[{holder}], {stored[slot]})")
        self.slots: list[Slot] = list(stored)
        lines = ["arrays, containers = snapshot.arrays, snapshot.containers", *self._lines, f"return {returned}"]
        self.apply: _Apply = generated("effects", "snapshot, made, cells", lines, self._names)
        numbers = [stored.get(leaf.slot, f"cells[{cell}]") for cell, leaf in enumerate(watch.numbers)]
        self.next_numbers: _NextNumbers = generated("numbers", "cells", [f"return [{', '.join(numbers)}]"], self._names)
        places = {storage: Successor(False, number) for number, storage in enumerate(before.storages)}
        self.successors = [places.get(x) or Successor(True, self.made.get(x.slot, -1)) for x in after.storages]
        self.can_be_repeated = left.keys().isdisjoint(watch.values) and Successor(True, -1) not in self.successors

    def _named(self, constant: Any) -> str:
        self._names[name := f"c{len(self._names)}"] = constant
        return name

    def _variable(self, expression: str) -> str:
        self._lines.append(f"{(name := f'v{len(self._lines)}')} = {expression}")
        return name

    def _expression(self, value: Any, before: Snapshot) -> str:
        """That gives its counterpart in a replay."""
        if isinstance(value, Lazy):
            return self._array_expression(value, before)
        if type(value) in TRACED and value.tape.is_open():
            return f"cells[{value.cell}]"
        if type(value) in PLAIN or (issubclass(type(value), np.generic) and type(value) is not np.void):
            return self._named(value)
        place = next((number for number, container in enumerate(before.containers) if container is value), None)
        if place is not None:
            return f"containers[{place}]"
        is_named = (isinstance(value, tuple) and hasattr(value, "_make")) or _is_only_fields(value)
        if type(value) not in (list, dict, tuple) and not is_named:
            raise UnsupportedInTrace(
                f"it returns a {type(value).__name__}, and only arrays, numbers and plain containers can be"
            )
        if id(value) in self._returned or (type(value) is dict and not PLAIN.issuperset(map(type, value))):
            raise UnsupportedInTrace("it returns one container twice, or a dict whose keys are not constants")
        self._returned.update([id(value)] * (not isinstance(value, tuple)))
        items = "".join(f"{self._expression(item, before)}, " for item in _contents(value))
        if type(value) is tuple:
            return self._variable(f"({items})")
        return self._variable(f"[{items}]" if type(value) is list else f"{self._named(_like(value))}([{items}])")

    def _array_expression(self, array: Lazy, before: Snapshot) -> str:
        view, slot, scalar, writeable = array._view, array._storage.slot, type(array) in SCALARS, array._writeable

        def wrapped(storage: str) -> str:
            made = f"wrap({storage}, {self._named(view)}, {scalar})"
            return made if writeable != scalar else f"flagged({made}, {writeable})"

        same = [number for number, other in enumerate(before.arrays) if other._storage is array._storage]
        if (given := next((number for number in same if before.arrays[number] is array), None)) is not None:
            return f"arrays[{given}]"
        self.viewed.add(slot)
        if same:
            return wrapped(f"arrays[{same[0]}]._storage")
        if view.size == 0 and slot < 0:
            return f"empty_result({self._named(view.shape)}, {self._named(view.dtype)})"
        if slot < 0:
            raise UnsupportedInTrace("it returns an array that it reaches in a way that cannot be followed")
        if id(array) not in self._arrays:
            self._arrays[id(array)] = self._variable(wrapped(f"made[{self.made.setdefault(slot, len(self.made))}]"))
        return self._arrays[id(array)]
