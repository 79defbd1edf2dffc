"""Write down what some code reads of Python's state, as a function that reads it all again.

Each read gives a `Place`, and adds a line to that function, the guard. The guard checks the structure that the reads
relied on: each type, the identity of each class, module and piece of code, each length, which names are absent, and
which objects are one and the same. It checks nothing else, and runs none of the program's own code. What to make of the
numbers and arrays that it finds is up to its user.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable, Sequence
from functools import lru_cache
from pathlib import PurePath
from types import (
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.kinds import OURS

PLAIN = frozenset((int, float, complex, bool, str, bytes, type(None), type(Ellipsis)))
CONTAINERS = (OrderedDict, dict, MappingProxyType, list, tuple, deque, set, frozenset)
_MAX_PLACES = 50_000
_LISTED_SINGLY = 16  # items; a longer sequence of plain values is one place, which keeps the guard short
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # in type.__flags__
_ABSENT = object()
_IN_C = (MemberDescriptorType, MethodDescriptorType, WrapperDescriptorType)
_mro, _class_dict = (vars(type)[name].__get__ for name in ("__mro__", "__dict__"))


class Opaque(Exception):
    """The code uses something that no guard can check. The message says what."""


@lru_cache(maxsize=256)
def _is_written_in_c(cls: Any) -> bool:
    if not cls.__flags__ & _HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE:
        return True
    # Some such classes have the flags of Python's, and show by their methods or by the size of their instances.
    own = [type(each) for each in _class_dict(cls).values() if type(each) in _IN_C and each.__objclass__ is cls]
    pointers = (cls.__basicsize__ - cls.__base__.__basicsize__) // np.dtype(np.intp).itemsize
    return any(kind is not MemberDescriptorType for kind in own) or pointers > len(own) + 2


is_written_in_c: Callable[[type], bool] = _is_written_in_c


def is_leaf(kind: type) -> bool:
    """Whether a value of this type leads to no other, and has no attribute that a program could set."""
    if kind in PLAIN or kind in OURS:
        return True
    if issubclass(kind, PurePath):
        return kind.__module__.startswith("pathlib")
    return issubclass(kind, np.generic) and kind.__module__ in ("numpy", "ml_dtypes") and kind is not np.void


def _member(descriptor: Any, owner: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):  # An empty slot, or an empty cell.
        return _ABSENT


class Slot(NamedTuple):
    """Where a value is kept, if another can be put there."""

    holder: str  # the guard's variable
    key: Any  # of a dict or list
    descriptor: Any = None  # of a cell or a slot

    def get(self, holder: Any) -> Any:
        """None if it has gone."""
        if self.descriptor is not None:
            return None if (value := _member(self.descriptor, holder)) is _ABSENT else value
        if isinstance(holder, dict):
            return dict.get(holder, self.key)
        return list.__getitem__(holder, self.key) if self.key < list.__len__(holder) else None

    def set(self, holder: Any, value: Any) -> None:
        if self.descriptor is not None:
            self.descriptor.__set__(holder, value)
        else:
            (dict if isinstance(holder, dict) else list).__setitem__(holder, self.key, value)


class Place:
    """One value that was read. Two reads that find the same mutable object give the same place."""

    __slots__ = ("outer", "path", "root", "slot", "value", "variable")

    def __init__(self, variable: str, path: str, value: Any, root: int | None, slot: Slot | None) -> None:
        self.variable, self.path, self.value, self.root, self.slot = variable, path, value, root, slot
        self.outer: Slot | None = None  # of the tuple that it is in, if that can be replaced whole


class Guard(NamedTuple):
    """It refers to classes, modules and code, and to none of the objects that were read."""

    roots: Sequence[str]
    lines: Sequence[str]
    paths: Sequence[str]  # of what each line reads
    constants: dict[str, Any]

    def compiled(self, result: str, **names: Any) -> Callable[..., Any]:
        """A function of the roots that gives this expression, or else the number of the line whose check failed."""
        body = "".join(f"  {line.replace('FAIL', f'return {number}')}\n" for number, line in enumerate(self.lines))
        failure = " except (LookupError, AttributeError, ValueError) as error: return error.__traceback__.tb_lineno - 3"
        source = f"def guard({', '.join(self.roots)}):\n try:\n{body}{failure}\n return {result}"
        exec(compile(source, "<fuseline guard>", "exec"), scope := self.constants | names)
        guard: Callable[..., Any] = scope.pop("guard")
        return guard


class Reads:
    """`is_fixed` picks more objects to check by identity, besides classes, modules and code."""

    def __init__(self, is_fixed: Callable[[Any], bool]) -> None:
        self.places: list[Place] = []
        self.plain_sequences: list[Place] = []  # whose items have no places
        self._is_fixed = is_fixed
        self._roots: list[str] = []
        self._lines: list[tuple[str, str]] = []
        self._constants: dict[int, tuple[str, Any]] = {}
        self._by_identity: dict[int, Place] = {}
        self._mutable: dict[type, list[Place]] = {}
        self._known: dict[tuple[Any, ...], Any] = {}  # by the holder's variable, and what was asked of it
        self._absent: dict[Place, set[Any]] = {}

    def name_of(self, constant: Any) -> str:
        return self._constants.setdefault(id(constant), (f"c{len(self._constants)}", constant))[0]

    def require(self, condition: str, place: Place) -> None:
        if (condition,) not in self._known:
            self._known[condition,] = None
            self._lines.append((f"if not ({condition}): FAIL", place.path))

    def constant(self, value: Any, path: str) -> Place:
        """An object that is known to be the same whenever the lines so far have passed."""
        if (place := self._by_identity.get(id(value))) is None:
            self.places.append(place := Place(self.name_of(value), path, value, None, None))
            self._by_identity[id(value)] = place
        elif place.variable[0] != "c":
            self.require(f"{place.variable} is {self.name_of(value)}", place)
        return place

    def root(self, value: Any, path: str) -> Place:
        """An argument of the guard."""
        self._roots.append(variable := f"r{len(self._roots)}")
        return self._found(Place(variable, path, value, len(self._roots) - 1, None))

    def _fetched(self, expression: str, value: Any, path: str, holder: Place, slot: Slot | None = None) -> Place:
        if len(self.places) > _MAX_PLACES:
            raise Opaque(f"more than {_MAX_PLACES:,} objects, such as {path}")
        variable = f"v{len(self._lines)}"
        self._lines.append((f"{variable} = {expression}", path))
        place = Place(variable, path, value, holder.root, slot)
        place.outer = holder.slot or holder.outer if type(holder.value) is tuple else None
        return self._found(place)

    def _found(self, place: Place) -> Place:
        value, variable, kind = place.value, place.variable, type(place.value)
        by_value = kind is tuple or is_leaf(kind)
        if not by_value and (first := self._by_identity.get(id(value))) is not None:
            self.require(f"{variable} is {first.variable}", place)
            return first
        self.places.append(place)
        if not by_value:
            self._by_identity[id(value)] = place
        if not by_value and (issubclass(kind, type | ModuleType | CodeType) or self._is_fixed(value)):
            self.require(f"{variable} is {self.name_of(value)}", place)
            place.variable = self.name_of(value)
            return place
        self.require(f"type({variable}) is {self.name_of(kind)}", place)
        if not by_value:
            self._mutable.setdefault(kind, []).append(place)
        if kind is FunctionType:
            code, scope = self.name_of(value.__code__), self.name_of(value.__globals__)
            self.require(f"{variable}.__code__ is {code} and {variable}.__globals__ is {scope}", place)
        return place

    def absent(self, mapping: Place, keys: Iterable[Any]) -> None:
        self._absent.setdefault(mapping, set()).update(keys)

    def item(self, holder: Place, key: Any, path: str) -> Place | None:
        """Of a dict, list or tuple, or of a subclass as its base class would give it. None if there is none."""
        if (word := (holder.variable, key)) in self._known:
            return self._known[word]  # type: ignore[no-any-return]
        container, base = holder.value, _base(holder.value)
        if base in (list, tuple):
            length = self.length(holder)
            if -length <= key < 0:
                return self.item(holder, key + length, path)
            present = 0 <= key < length
        elif not (present := base.__contains__(container, key)):
            self.absent(holder, [key])
        found = None
        if present:
            text = repr(key) if type(key) is int else self.name_of(key)
            direct = type(container) is base
            fetch = f"{holder.variable}[{text}]" if direct else f"{self.name_of(_own_item)}({holder.variable}, {text})"
            slot = Slot(holder.variable, key) if issubclass(base, dict | list) else None
            found = self._fetched(fetch, _own_item(container, key), path, holder, slot)
        self._known[word] = found
        return found

    def _as_base(self, holder: Place, method: str) -> tuple[str, Any]:
        """An expression that calls the built-in container's method, and its value now."""
        function = getattr(_base(holder.value), method)
        return f"{self.name_of(function)}({holder.variable})", function(holder.value)

    def length(self, holder: Place) -> int:
        expression, length = self._as_base(holder, "__len__")
        self.require(
            f"{f'len({holder.variable})' if type(holder.value) in CONTAINERS else expression} == {length}", holder
        )
        return int(length)

    def keys(self, mapping: Place) -> tuple[Any, ...] | None:
        """All of them, in order. None, and no check, unless they are strings and ints."""
        if (word := (mapping.variable, Reads.keys)) not in self._known:
            expression, keys = self._as_base(mapping, "__iter__")
            expression, keys = mapping.variable if type(mapping.value) in CONTAINERS else expression, tuple(keys)
            if not {str, int}.issuperset(kinds := tuple(map(type, keys))):
                return None
            self.require(f"tuple({expression}) == {self.name_of(keys)}", mapping)
            if int in kinds:
                self.require(f"tuple(map(type, {expression})) == {self.name_of(kinds)}", mapping)
            self._known[word] = keys
        return self._known[word]  # type: ignore[no-any-return]

    def contents(self, holder: Place) -> list[Place]:
        """Every key and item of a built-in container, or of an instance of a subclass."""
        base, path = _base(holder.value), holder.path
        if base in (list, tuple):
            if type(holder.value) is base and len(holder.value) > _LISTED_SINGLY and _all_plain(holder.value):
                self.require(f"{self.name_of(_all_plain)}({holder.variable})", holder)
                self.plain_sequences.append(holder)
                return []
            keys: Iterable[Any] | None = range(self.length(holder))
        else:
            keys = self.keys(holder) if hasattr(base, "values") else None
        if keys is not None:
            return [place for key in keys if (place := self.item(holder, key, f"{path}[{key!r}]"))]
        parts = [self._as_base(holder, name) for name in ("__iter__", "values") if hasattr(base, name)]
        return [self._fetched(f"tuple({text})", tuple(items), f"list({path})", holder) for text, items in parts]

    def member(self, owner: Place, descriptor: Any, path: str, settable: bool = False) -> Place | None:
        """Through a descriptor that is written in C, such as a slot's. None if that is empty."""
        if (word := (owner.variable, id(descriptor), None)) not in self._known:
            if (value := _member(descriptor, owner.value)) is _ABSENT:
                fetch = f"{self.name_of(_member)}({self.name_of(descriptor)}, {owner.variable})"
                self.require(f"{fetch} is {self.name_of(_ABSENT)}", Place("", path, None, None, None))
                self._known[word] = None
            else:
                slot = Slot(owner.variable, None, descriptor) if settable else None
                fetch = f"{self.name_of(descriptor.__get__)}({owner.variable})"
                self._known[word] = self._fetched(fetch, value, path, owner, slot)
        return self._known[word]  # type: ignore[no-any-return]

    def field(self, owner: Place, name: str, path: str | None = None) -> Place:
        """Of a function, a method or a like object, which always has it."""
        descriptor = next(vars(base)[name] for base in _mro(type(owner.value)) if name in vars(base))
        found = self.member(owner, descriptor, path or owner.path)
        assert found is not None
        return found

    def free_variable(self, function: Place, name: str) -> Place | None:
        cell = self.item(self.field(function, "__closure__"), function.value.__code__.co_freevars.index(name), name)
        return cell and self.member(cell, vars(CellType)["cell_contents"], name, settable=True)

    def global_variable(self, function: Place, name: str) -> Place | None:
        """It may be a built-in."""
        scope = self.constant(function.value.__globals__, "the globals")
        return self.item(scope, name, name) or self.item(self.constant(function.value.__builtins__, ""), name, name)

    def own_dict(self, owner: Place) -> Place | None:
        """Where an object that is not a class keeps its attributes."""
        kind = type(owner.value)
        if issubclass(kind, ModuleType):
            return self.constant(vars(ModuleType)["__dict__"].__get__(owner.value), owner.path)
        if not kind.__dictoffset__:
            return None
        descriptors = (_class_dict(base).get("__dict__") for base in _mro(kind))
        if (descriptor := next((each for each in descriptors if is_c_attribute(each)), None)) is None:
            raise Opaque(f"{owner.path}, whose class hides its attributes")
        return self.member(owner, descriptor, owner.path)

    def class_dicts(self, cls: type) -> list[tuple[type, Place]]:
        """In the order in which Python searches them."""
        if (word := (id(cls), Reads.class_dicts)) not in self._known:
            place = self.constant(cls, cls.__qualname__)
            if not is_written_in_c(cls):
                self.require(f"{self.name_of(_mro)}({place.variable}) is {self.name_of(_mro(cls))}", place)
            self._known[word] = [(base, self._dict_of(base)) for base in _mro(cls)]
        return self._known[word]  # type: ignore[no-any-return]

    def _dict_of(self, cls: type) -> Place:
        if (word := (id(cls), _class_dict)) not in self._known:
            self._known[word] = self.constant(_class_dict(cls), cls.__qualname__)
        return self._known[word]  # type: ignore[no-any-return]

    def defined_in(self, cls: type, members: Place, name: str) -> Place | None:
        """The attribute of this very class, which `class_dicts` paired with these members."""
        path = f"{cls.__qualname__}.{name}"
        if not is_written_in_c(cls):
            return self.item(members, name, path)
        return self.constant(members.value[name], path) if name in members.value else None

    def class_attribute(self, cls: type, name: str) -> Place | None:
        return next(filter(None, (self.defined_in(*pair, name) for pair in self.class_dicts(cls))), None)

    def _lacks(self, mapping: Place, keys: Iterable[Any]) -> str:
        is_plain = type(mapping.value) in CONTAINERS
        listed = f"{mapping.variable}.keys()" if is_plain else self._as_base(mapping, "keys")[0]
        return f"{listed}.isdisjoint({self.name_of(frozenset(keys))})"

    def absences(self, but_for: Container[Slot]) -> list[str]:
        """An expression for each mapping, which says whether it still lacks the keys that it did."""
        kept = {x: [key for key in keys if Slot(x.variable, key) not in but_for] for x, keys in self._absent.items()}
        return [self._lacks(mapping, keys) for mapping, keys in kept.items() if keys]

    def guard(self) -> Guard:
        for mapping, keys in self._absent.items():
            if keys and (mapping.variable, Reads.keys) not in self._known:
                self.require(self._lacks(mapping, keys), mapping)
        for places in self._mutable.values():
            if len(places) > 1:
                identities = ", ".join(f"id({place.variable})" for place in places)
                self.require(f"len({{{identities}}}) == {len(places)}", places[0])
        lines, paths = zip(*self._lines, strict=True)
        return Guard(self._roots, lines, paths, dict(self._constants.values()))


def is_c_attribute(descriptor: Any) -> bool:
    return type(descriptor).__name__ in ("member_descriptor", "getset_descriptor", "_tuplegetter")


def _base(container: Any) -> Any:
    return next(base for base in CONTAINERS if issubclass(type(container), base))


def _own_item(container: Any, key: Any) -> Any:
    """It raises where `dict` would call `__missing__`."""
    if issubclass(type(container), dict) and not dict.__contains__(container, key):
        raise KeyError(key)
    return _base(container).__getitem__(container, key)


def _all_plain(items: Iterable[Any]) -> bool:
    return PLAIN.issuperset(map(type, items))
