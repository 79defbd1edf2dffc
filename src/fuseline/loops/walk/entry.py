"""What a region takes from Python when it starts: the reads of its guard, and the prologue that unpacks them."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fuseline.arrays.array import known_storage, ndarray
from fuseline.arrays.host import is_shared
from fuseline.arrays.kinds import SCALARS
from fuseline.codegen.printers.llvm_objects import DATA
from fuseline.codegen.regions import STATE
from fuseline.config import TINY
from fuseline.graph.ops.scalar import I64, constant
from fuseline.guards import Place, Reads, Slot, is_written_in_c
from fuseline.loops.forms import driver, objects, scalars, text_arrays
from fuseline.loops.forms.objects import LONGEST_GROUP, Expectation, layout_of
from fuseline.loops.model.code import Code, Elsewhere, Given
from fuseline.loops.model.poly import Poly
from fuseline.loops.model.values import ANYWHERE, Array, Group, Method, Number, Object, Static, Value
from fuseline.packages import OUR_PACKAGES, is_installed
from fuseline.runtime.log.records import log
from fuseline.trust import is_fixed

_ARRAYS = (np.ndarray, ndarray)
_REALS, _EXACT = (int, float, np.float64), 1 << 53
_LONGEST_WORD = 16  # A longer string is data, and not an option.
_FIXED_EXTENTS = 4  # Such an axis holds the parts of a vector more often than it grows.


def is_programs(value: Any) -> bool:
    """Of a function or a class: whether the program itself defines it."""
    if type(value) is FunctionType:
        return (
            not is_installed(value.__code__.co_filename)
            and not OUR_PACKAGES[value.__globals__.get("__package__")]
            and not value.__code__.co_filename.startswith("<frozen")
        )
    bases = [base for base in value.__mro__ if base.__module__ not in ("builtins", "abc", "typing") or base is value]
    modules = [sys.modules.get(base.__module__) for base in bases]
    files = [getattr(module, "__file__", None) or "" for module in modules]
    ours = any(base.__module__.partition(".")[0] == "fuseline" for base in bases)
    solid = all(base is object or not is_written_in_c(base) for base in value.__mro__)
    return solid and not ours and not any(map(is_installed, files)) and type(value).__module__ in ("builtins", "abc")


def is_global_draw(function: Any) -> bool:
    """Whether it is one of the functions of `numpy.random` that draw from its own generator."""
    is_legacy = type(getattr(function, "__self__", None)) is np.random.RandomState
    return is_legacy and getattr(np.random, function.__name__, None) is function


def _belongs_on_a_gpu(array: Any) -> bool:
    """If there is one. It may have been fetched for a while, but other work on it goes there."""
    storage = known_storage(array)
    is_placed = (
        storage is not None and storage.committed and storage.device is not None and storage.device.backend.host_memory
    )
    return _whole_size(array) >= max(TINY, 1) and not is_placed and not is_shared(array)


def _whole_size(array: Any) -> int:
    return array.size if (storage := known_storage(array)) is None else log.whole(storage).size


class _Reads(Reads):
    """An array may be real at one entry and ours at the next, and the prologue looks at its layout.

    `types` has those that each name has had in any variant. A parameter that is given as 0, 0.1 and from an array is
    *mixed*, and may be of any of the three types, since there would be a variant for each combination.
    """

    def __init__(self, types: dict[str, set[type]], mixes: bool) -> None:
        super().__init__(is_fixed)
        self._types, self._mixes = types, mixes
        self.mixed: set[Place] = set()

    def _found(self, place: Place) -> Place:
        if (kind := type(place.value)) in _REALS:
            (seen := self._types.setdefault(place.path, set())).add(kind)
            if self._mixes and len(seen) > 1 and isinstance(place.slot, Slot) and abs(place.value) <= _EXACT:
                self.mixed.add(place)
        if (kinds := _REALS if place in self.mixed else _ARRAYS if kind in _ARRAYS else None) is None:
            return super()._found(place)
        self.require(f"type({place.variable}) in {self.name_of(kinds)}", place)
        return place


class Entry:
    """A `general` one takes less for granted."""

    def __init__(self, code: Code, general: bool, types: dict[str, set[type]]) -> None:
        self.code, self.reads, self.is_general = code, _Reads(types, general), general
        self.found: dict[str, int] = {}  # by expression: its place in the guard's result
        self.arrays: list[tuple[int, Array, Any]] = []  # each with its place there, and its example
        self.objects: set[str] = set()  # the guard's variables that native code has references to
        self.nbytes = [0, 0]  # of those on the host, and of those on a GPU
        self.written: set[Hashable] = set()  # the origins that the finished region writes to
        self._storages: list[Any] = []
        self._values: dict[Place, Value] = {}
        self._shared: dict[Hashable, Poly] | None = None if general else {}

    def index_of(self, expression: str) -> int:
        return self.found.setdefault(expression, len(self.found))

    def address(self, expression: str) -> Poly:
        with self.code.entering():
            found = self.code.load(STATE, I64, 8 * self.code.slot("found"))
            return self.code.atom(
                self.code.call("PyTuple_GetItem", I64, found, constant(self.index_of(expression), I64))
            )

    def as_object(self, place: Place) -> Object:
        self.objects.add(place.variable)
        return Object(self.address(place.variable), type(place.value), place.value, place)

    def value(self, place: Place) -> Value:
        if place not in self._values:
            self._values[place] = self._value(place)
        return self._values[place]

    def _value(self, place: Place) -> Value:
        value, kind, reads = place.value, type(place.value), self.reads
        if not self.is_general and (kind is bool or (kind is str and len(value) <= _LONGEST_WORD)):
            reads.require(f"{place.variable} == {reads.name_of(value)}", place)
            return Number.of(value) if kind is bool else Static(value)
        if value is None or value is Ellipsis or place.variable[0] == "c":
            return Static(value)
        if place in reads.mixed:
            return self._mixed(place)
        if kind in SCALARS or objects.is_native_number(value) or objects.is_native_array(value):
            return self._unboxed(place)
        if kind is tuple and len(value) <= (4 if self.is_general else LONGEST_GROUP):
            items = [reads.item(place, number, place.path) for number in range(reads.length(place))]
            return Group(tuple, tuple(self.value(item) for item in items if item))
        if kind in (slice, range):
            return Group(kind, tuple(self.value(reads.field(place, name)) for name in ("start", "stop", "step")))
        if kind in (MethodType, BuiltinFunctionType) and is_global_draw(value):
            return Static(reads.constant(value, place.path).value)
        if kind is MethodType and not (type(value.__func__) is FunctionType and is_programs(value.__func__)):
            reads.constant(reads.field(place, "__func__").value, place.path)  # What a call-out may touch depends on it.
            return self.as_object(place)
        if kind is MethodType:
            function, receiver = (reads.field(place, name) for name in ("__func__", "__self__"))
            return Method(self.value(receiver), value.__name__, Static(function.value, function), place)
        if kind is FunctionType or (kind not in (BuiltinFunctionType, ModuleType) and is_programs(kind)):
            return Static(value, place)
        if kind in _ARRAYS:
            return Object(self.address(place.variable), None, text_arrays.stand_in(value))
        return self.as_object(place)

    def _mixed(self, place: Place) -> Value:
        name, code, whole = place.variable, self.code, self.reads.name_of(int)
        self.reads.require(f"-{_EXACT} <= {name} <= {_EXACT}", place)
        own, real, integer = map(self.address, (name, f"float({name})", f"{name} if type({name}) is {whole} else 0"))
        with code.entering():
            number = objects.unboxed(code, Object(real, None, 1.0))
            assert isinstance(number, Number)
            choices = (
                objects.unboxed(code, Object(integer, None, int(place.value))),
                number,
                Number(np.float64, number.value),
            )
            tests = [objects.type_of(code, own.expr).eq(code.object(kind)) for kind in _REALS]
            return scalars.chosen(code, list(zip(tests, choices, strict=True)))

    def _unboxed(self, place: Place) -> Value:
        code, value, expression = self.code, place.value, place.variable
        example = layout_of(value, self._storages)
        code.takes_ours |= type(value) is ndarray
        is_array, is_away = type(example) is np.ndarray, type(value) is ndarray and _belongs_on_a_gpu(value)
        storage = known_storage(value) if code.offload and type(value) is ndarray else None
        if code.offload and storage and storage.committed and str(storage.device) != code.offload.device:
            raise Elsewhere(code.costs)
        is_lent = code.offload is None or type(value) is not ndarray or _whole_size(value) < TINY
        if is_lent and (example is not value or is_array):
            expression = (
                f"{expression} if type({expression}) is {self.reads.name_of(np.ndarray)} else as_real({expression})"
            )
        expected = Expectation(1 if self.is_general else _FIXED_EXTENTS, not self.is_general, shared=self._shared)
        address, origin = self.address(expression), ("given", len(self.arrays))
        if is_array:
            overlapping = [array.origins for _, array, other in self.arrays if np.may_share_memory(example, other)]
            expected.origins = frozenset([origin]).union(*overlapping)
            self.nbytes[is_away] += example.nbytes
        with code.entering():
            taken = self._taken(address, origin) if is_array and code.offload else address
            found = objects.unboxed(code, Object(taken, None, example), expected)
            if isinstance(found, Array) and code.offload and is_lent:
                code.check(objects.type_of(code, address.expr).eq(code.object(np.ndarray)))
                code.offload.on_host[origin] = code.atom(code.load(address.expr, I64, DATA)) - found.address
        if isinstance(found, Array):
            self.arrays.append((self.index_of(expression), found, example))
        return found

    def _taken(self, address: Poly, origin: Hashable) -> Poly:
        """The array's phantom, which lasts as long as the run."""
        code, written = self.code, self.written
        is_written = code.given(("written", origin), Given(lambda _: origin in written or ANYWHERE in written))
        code.do("take", code.address_of(code.root(origin)), found := driver.ask(code, "take", address.expr, is_written))
        objects.succeeded(code, found.ne(0))
        return code.atom(found)

    def pairs_to_keep_apart(self) -> list[tuple[int, int]]:
        """Of the arrays that the code takes to share no memory."""
        written = self.code.written
        return [
            (first, second)
            for number, (first, a, _) in enumerate(self.arrays)
            for second, b, _ in self.arrays[:number]
            if not a.may_share(b) and ((a.origins | b.origins) & written or "anywhere" in written)
        ]
