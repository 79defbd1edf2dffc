"""Read what a call may use of the objects that have escaped.

That is any attribute whose name some code applies to an unknown value, the special methods, and every item. Code that
looks attributes up by computed names may use them all. Whatever is read there escapes in turn.
"""

from __future__ import annotations

import dataclasses
import functools
import pathlib
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fuseline import trust
from fuseline.arrays.array import ndarray
from fuseline.guards import CONTAINERS, PLAIN, Opaque, Place, is_c_attribute, is_leaf, is_written_in_c
from fuseline.transforms.containers import HasParameters, is_dataclass, searched
from fuseline.transforms.reach import names
from fuseline.transforms.reach.exact import Changes, ExactReads, code_of, library_names
from fuseline.transforms.reach.flow import Flow, Value
from fuseline.transforms.wrappers import Wrapper

_MAX_STEPS = 200_000
_VALUES = (int, float, complex, str, bytes, np.generic, np.ndarray)  # whose subclasses `snapshot` takes by value
_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    deque: ("maxlen",),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
    BuiltinFunctionType: ("__name__", "__self__"),
}
_UNDERSTOOD = (*CONTAINERS, *_VALUES, *_PARTS, type, ModuleType, FunctionType, SimpleNamespace)
_STATELESS = ("object", "Generic", "defaultdict")  # apart from members, which are read by name
_FILE_METHODS = frozenset(dir(pathlib.Path)) - frozenset(dir(pathlib.PurePath)) - {"__enter__", "__exit__"}


def has_members(value: Any) -> bool:
    """Whether a module that holds this would find an array or another module in it."""
    kind = type(value)
    if issubclass(kind, dict | list | tuple):
        items = dict.values(value) if isinstance(value, dict) else value
        return any(kind is ndarray or not is_leaf(kind) for kind in set(map(type, items))) and any(
            map(has_members, items)
        )
    inside = {functools.partial: "func", MethodType: "__self__"}.get(kind, "__wrapped__" * issubclass(kind, Wrapper))
    return has_members(getattr(value, inside)) if inside else kind in (ndarray, np.ndarray) or _is_model(kind)


def _is_model(kind: type) -> bool:
    return HasParameters in kind.__mro__


class Reach(ExactReads):
    def __init__(self, changes: Changes) -> None:
        super().__init__(changes)
        self.functions: set[str] = set()  # the names of those in libraries that the call may use
        self.opaque: str | None = None
        self._objects: dict[Place, set[str]] = {}  # that have escaped, with the names that have been read
        self._steps = 0
        self.unsearched: set[type] = set()  # dataclasses whose fields are read only where the code names them

    @staticmethod
    def of(function: Any, values: Sequence[Any], keywords: Sequence[str]) -> Reach:
        """The last of the values are for the keywords. The guard's roots are the function and the values."""
        changes = Changes()
        while True:
            reach = Reach(changes)
            try:
                reach._explore(function, values, keywords)
            except Opaque as opaque:
                reach.opaque = f"{reach._via}(), and through that {opaque}" if reach._via else str(opaque)
            except RecursionError:
                reach.opaque = "objects that are nested too deeply"
            if reach.opaque or not any(changes.may_change(*read) for read in reach._relied):
                return reach

    def _explore(self, function: Any, values: Sequence[Any], keywords: Sequence[str]) -> None:
        count = len(values) - len(keywords)
        paths = ["the function", *(f"argument {number}" for number in range(count)), *keywords]
        callee, *args = map(self.reads.root, (function, *values), paths)
        self._unnamed = {callee, *args[:count]}
        self.call(callee, args[:count], dict(zip(keywords, args[count:], strict=True)))
        while self._runs or self._unopened or self._read_by_name():
            while self._unopened:
                self._via, place = self._unopened.popleft()
                self._open(place)
            if self._runs:
                self._via, function, arguments = self._runs.popleft()
                self._steps += Flow(self, function, code_of(function)).run(arguments)
            if self._steps > _MAX_STEPS:
                raise Opaque(f"more than {_MAX_STEPS:,} instructions")
        for place in self._escaped:
            if issubclass(type(place.value), pathlib.PurePath) and (used := self._loose & _FILE_METHODS):
                raise Opaque(f"{place.path}.{min(used)}()")

    def _escape_all(self, values: Iterable[Value]) -> None:
        for value in values:
            self.escape(value)

    def _require_pure(self, place: Place, value: Any) -> None:
        module, name = trust.origin(value)
        if not trust.is_pure(module, name):
            if module.startswith("fuseline.accelerator."):  # Some of its methods only look, and tell no tracer.
                raise Opaque(f"an accelerator, a stream or an event ({place.path})")
            full = name if module == "builtins" else f"{module}.{name}"
            raise Opaque(f"{place.path}()" if place.path.endswith(name) else f"{place.path}, which is {full}()")
        self.functions.add(name)
        self.sees_types |= f"{module}.{name}" in names.TAKE_REAL_NUMBERS
        if (package := module.partition(".")[0].lstrip("_")) in ("numpy", "fuseline"):
            self._loose.update([name] * (hasattr(np.ndarray, name) or type(value) is np.ufunc))  # NumPy may delegate.
        elif package in names.REFLECTIVE_PACKAGES or name in names.REFLECTIVE_FUNCTIONS:
            self.reflects()
        elif name in names.FORMATTING_FUNCTIONS:
            self.formats()

    def _open(self, place: Place) -> None:
        """Read what an escaped object holds other than by name."""
        value, kind, reads = place.value, type(place.value), self.reads
        if kind is MethodType:
            return self.escape(self._unbound(place))
        if kind is FunctionType:
            return self._open_function(place)
        if trust.is_fixed(value):
            self._require_pure(place, value)
            if not str(kind.__module__).startswith(trust.OUR_WRAPPERS):
                return None
        elif str(kind.__module__).startswith(trust.OUR_RANDOM) or is_c_attribute(value):
            return None
        elif issubclass(kind, type):
            is_librarys = trust.is_library_class(value)
            for base in (value,) if is_librarys else value.__mro__:
                if not _is_programs(base):
                    self._require_pure(place, base)
            if is_librarys and not value.__module__.startswith(trust.OUR_MODELS):
                return None
        elif issubclass(kind, np.ndarray) and value.dtype.hasobject:
            raise Opaque(f"{place.path}, an array of objects")
        else:
            for base in kind.__mro__:
                is_understood = base.__name__ in _STATELESS or issubclass(base, _UNDERSTOOD)
                if is_written_in_c(base) and not (is_understood and trust.is_library_class(base)):
                    raise Opaque(f"{place.path}, a {kind.__name__} object")
                self._escape_all(reads.field(place, part) for part in _PARTS.get(base, ()))
            if issubclass(kind, CONTAINERS):
                self._escape_all(reads.contents(place))
        if kind not in (dict, list, tuple):
            self._objects[place] = set()
        return None

    def _open_function(self, place: Place) -> None:
        function, reads = place.value, self.reads
        if not trust.is_library_function(function):
            self._enter(place, [], {}, complete=False)
            self._objects[place] = set()
            return
        if not trust.has_programs_values(function):
            return self._require_pure(place, function)
        self._objects[place] = set()
        if "__wrapped__" in vars(function) and "fuseline" not in trust.home_of(function):  # It may close over a cache.
            self._escape_all(self._looked_up(place, name) for name in ("__wrapped__", "registry"))
        else:
            self._require_pure(place, function)
            self._escape_all(reads.free_variable(place, name) for name in function.__code__.co_freevars)

    def _read_by_name(self) -> bool:
        """Returns whether that found more to do."""
        self._via, methods = None, len(self._methods)
        if "type" in self.functions or self._mentioned & names.GIVE_CLASSES or self.changes.reflective:
            for kind in {type(place.value) for place in self._objects}:
                self.escape(None if is_written_in_c(kind) else self.reads.constant(kind, kind.__qualname__))
        for method in list(self._methods):
            self._objects.setdefault(method.function, set())  # A method has its function's attributes.
            if self.changes.reflective or self._loose & {"__func__", "__self__"}:
                self._escape_all(method)
        counts = Counter(type(place.value) for place in self._objects)
        for place, done in list(self._objects.items()):
            kind = type(place.value)
            compared = counts[kind] > 1 or id(kind) in self.changes.escaped
            if wanted := self._usable(place, compared) - done:
                done |= wanted
                self._read(place, wanted)
        return bool(self._runs or self._unopened or len(self._methods) > methods) or any(
            not self._loose <= done for done in self._objects.values()
        )

    def _usable(self, place: Place, compared: bool) -> set[str]:
        """The names of an escaped object that the call may use."""
        value, kind, reads = place.value, type(place.value), self.reads
        is_class, reflective = issubclass(kind, type), self.changes.reflective
        if issubclass(kind, ModuleType):
            if trust.is_library(value.__name__):
                is_open = reflective and value.__name__.partition(".")[0] in ("numpy", "fuseline", "builtins")
            else:
                is_open = reflective or "__getattr__" in vars(value)
            if is_open:
                raise Opaque(f"attributes of {place.path} that are looked up by name")
            return set(self._loose)
        usable = self._loose | names.SPECIAL | library_names(kind) | (library_names(value) if is_class else set())
        usable |= names.STORING if place in self._hooked or reflective else set()
        usable |= names.TEXT if self._formats or reflective else set()
        usable |= names.CONSTRUCTION if is_class or reflective or issubclass(kind, CONTAINERS) else set()
        # The comparisons of a dataclass look at its fields only when they are given another of its kind.
        usable |= names.COMPARISON if compared or reflective or not _compares_as_a_record(kind) else set()
        if kind in searched:
            usable |= {field.name for field in dataclasses.fields(kind)}
        elif is_dataclass(kind):
            self.unsearched.add(kind)
        own = None if is_class else reads.own_dict(place)
        is_record = any(base is SimpleNamespace or base.__module__ == "argparse" for base in kind.__mro__)
        if reflective or (is_record and (compared or self._formats)):
            dicts = [members for base, members in reads.class_dicts(value if is_class else kind) if _is_programs(base)]
            usable |= {name for each in dicts for name in reads.keys(each) or () if not names.is_machinery(name)}
            usable |= set((own and reads.keys(own)) or ())
        elif is_record and own:
            reads.keys(own)
        elif _is_model(kind) and own:
            usable |= {name for name in reads.keys(own) or () if self._is_member(own, name)}
        return usable

    def _is_member(self, attributes: Place, name: str) -> bool:
        """A module searches its attributes for arrays and modules, and a Sequential calls those with numbers."""
        if name.isdigit() or has_members(dict.get(attributes.value, name)):
            return True
        reads = self.reads
        item = f"{attributes.variable}[{reads.name_of(name)}]"
        reads.require(f"type({item}) in {reads.name_of(PLAIN)} or not {reads.name_of(has_members)}({item})", attributes)
        return False

    def _read(self, place: Place, wanted: set[str]) -> None:
        """Every definition of a name counts, since `super` can reach it."""
        value, kind, reads = place.value, type(place.value), self.reads
        wanted = wanted - names.NOT_STATE
        if issubclass(kind, ModuleType) and trust.is_library(value.__name__):
            return self._escape_all(self._looked_up(place, name) for name in sorted(wanted.intersection(dir(value))))
        if issubclass(kind, type):
            for base, members in reads.class_dicts(value):
                if _is_programs(base) or base.__module__.startswith(trust.OUR_MODELS):
                    self._escape_all(found for _, found in self._present(members, wanted, base.__qualname__))
        elif own := reads.own_dict(place):
            self._escape_all(found for _, found in self._present(own, wanted, place.path))
        for base, members in reads.class_dicts(kind):
            if is_written_in_c(base):
                fields = sorted(name for name in wanted & members.value.keys() if is_c_attribute(members.value[name]))
                found = [(name, reads.constant(members.value[name], name)) for name in fields]
            elif _is_programs(base) or base.__module__.startswith(trust.OUR_MODELS):
                found = self._present(members, wanted, base.__qualname__)
            else:
                continue
            self._escape_all(self._bound(member, place, name) for name, member in found)
        return None

    def _present(self, attributes: Place, wanted: set[str], path: str) -> list[tuple[str, Place]]:
        present = wanted.intersection(attributes.value)
        self.reads.absent(attributes, wanted - present)
        return [
            (name, found) for name in sorted(present) if (found := self.reads.item(attributes, name, f"{path}.{name}"))
        ]


def _is_programs(cls: type) -> bool:
    return not is_written_in_c(cls) and not trust.is_library_class(cls)


def _compares_as_a_record(kind: type) -> bool:
    methods = (vars(base).get(name) for base in kind.__mro__ if _is_programs(base) for name in names.COMPARISON)
    return all(
        each is None or getattr(getattr(each, "__code__", None), "co_filename", "") == "<string>" for each in methods
    )
