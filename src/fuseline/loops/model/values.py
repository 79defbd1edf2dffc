"""What the compiler knows of a Python value: its kind, which is fixed, and its parts, which are known at run time."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fuseline.graph.ir.orders import copy_order
from fuseline.graph.ir.view import View
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.scalar import BOOL, F64, Complex, Expr, constant, from_parts, parts, register_type
from fuseline.graph.ops.scalar import Number as Register
from fuseline.guards import Place
from fuseline.loops.model.poly import ONE, ZERO, Poly, product

Part: TypeAlias = Poly | Expr
PYTHON_NUMBERS: dict[type, DType] = {kind: np.dtype(kind) for kind in (bool, int, float, complex)}
DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"]))
NUMBERS = PYTHON_NUMBERS | {dtype.type: dtype for dtype in DTYPES}
ANYWHERE = "anywhere"  # as an origin: memory that any other array may share


class Unsupported(Exception):
    """Native code cannot do this, so Python must. The message says what."""


class Value:
    """Values of one kind can take each other's place in a variable. If it `owns`, its first part is an object."""

    owns = False

    @property
    def kind(self) -> Hashable:
        raise Unsupported(f"keeping a {type(self).__name__} in a variable")

    @property
    def parts(self) -> Sequence[Part]:
        return ()

    def with_parts(self, parts: Sequence[Any]) -> Value:
        return self


@dataclass(eq=False)
class Number(Value):
    """An int or an int64 is a Poly. `known` is the value of a constant. It `is_named` if a variable holds it."""

    type: type
    value: Poly | Register
    known: Any = None
    is_named: bool = False

    @staticmethod
    def of(value: Any) -> Number:
        kind = type(value)
        if kind is int or kind is np.int64:
            return Number(kind, Poly.of(int(value)), value)
        register = register_type(NUMBERS[kind])
        if NUMBERS[kind].kind == "c":
            return Number(kind, Complex(constant(value.real, register), constant(value.imag, register)), value)
        return Number(kind, constant(value, register), value)

    @property
    def dtype(self) -> DType:
        return NUMBERS[self.type]

    @property
    def is_weak(self) -> bool:
        return self.type in PYTHON_NUMBERS

    @property
    def register(self) -> Register:
        return self.value.expr if isinstance(self.value, Poly) else self.value

    @property
    def real(self) -> Expr:
        return parts(self.register)[0]

    @property
    def constant(self) -> Any:
        """None unless it is one."""
        if isinstance(self.value, Poly) and (value := self.value.constant) is not None:
            return self.type(value)
        return self.known

    @property
    def kind(self) -> Hashable:
        return self.type

    @property
    def parts(self) -> Sequence[Part]:
        return (self.value,) if isinstance(self.value, Poly) else parts(self.value)

    def with_parts(self, parts: Sequence[Any]) -> Number:
        return Number(self.type, from_parts(tuple(parts)))


@dataclass(eq=False)
class Boxed(Number):
    """A number that keeps the object that it came from, since `in`, `count` and dicts find a NaN by its identity."""

    address: Poly = ZERO
    owns = True

    @property
    def kind(self) -> Hashable:
        return Boxed, self.type

    @property
    def parts(self) -> Sequence[Part]:
        return self.address, *super().parts

    def with_parts(self, parts: Sequence[Any]) -> Number:
        return Boxed(self.type, from_parts(tuple(parts[1:])), address=parts[0])


def integer(value: Poly | int) -> Number:
    return Number(int, Poly.of(value))


def boolean(value: Expr | bool) -> Number:
    return Number.of(value) if isinstance(value, bool) else Number(bool, value.to(BOOL))


def floating(value: Expr) -> Number:
    return Number(float, value.to(F64))


@dataclass(eq=False)
class OneOf(Value):
    """The tag, which `Code.tag_of` gives for a kind, says which of them it is. The most recent kind comes last."""

    tag: Expr
    choices: Sequence[Value]


@dataclass(eq=False)
class Missing(Value):
    """In a variable that native code has not set. It is unbound, or has what Python left in it."""

    @property
    def kind(self) -> Hashable:
        return None


MISSING = Missing()


@dataclass(eq=False)
class Static(Value):
    """The same object at every entry, or with a place the one that the guard finds there."""

    value: Any
    place: Place | None = None

    @property
    def kind(self) -> Hashable:
        return Static, self.place or (self.value if type(self.value) is str else id(self.value))


NONE = Static(None)


@dataclass(eq=False)
class Object(Value):
    """A reference. It has exactly this `type`, if that is known. The example says what to expect of it."""

    address: Poly
    type: type | None = None
    example: Any = field(default=MISSING, repr=False)
    place: Place | None = None
    owns = True

    @property
    def kind(self) -> Hashable:
        return Object, self.type

    @property
    def parts(self) -> Sequence[Part]:
        return (self.address,)

    def with_parts(self, parts: Sequence[Any]) -> Object:
        return replace(self, address=parts[0], place=self.place if parts[0] == self.address else None)


@dataclass(eq=False)
class Group(Value):
    """A tuple, slice, range or the like that exists only as its items. An object's are its attributes, by name."""

    cls: type
    items: tuple[Value, ...]
    names: tuple[str, ...] = ()

    @property
    def kind(self) -> Hashable:
        return self.cls, len(self.items), self.names


@dataclass(eq=False)
class Method(Value):
    """With no function, it is a built-in method that is known by its name."""

    receiver: Value
    name: str
    function: Static | None = None
    place: Place | None = None  # of the bound method, if that was read as a whole


@dataclass(eq=False)
class Elements(Value):
    """An array, whether it is in memory or not. Strides count elements."""

    dtype: DType
    shape: tuple[Poly, ...]
    strides: tuple[Poly, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Poly:
        return product(self.shape)

    @property
    def example(self) -> View:
        """It has the layout that the array has at run time. Only an extent that is always 1 is 1."""
        shape = [1 if extent == 1 else max(extent.example, 2) for extent in self.shape]
        ranks = sorted(range(self.ndim), key=lambda axis: (abs(_example(self.strides[axis])), -axis))
        strides, step = [0] * self.ndim, 1
        for axis in ranks:
            if self.strides[axis] != 0:
                strides[axis], step = step, step * shape[axis]
        return View.of(0, shape, strides, self.dtype)

    def rearranged(self, shape: Sequence[Poly], strides: Callable[[Sequence[Poly]], Sequence[Poly]]) -> Any:
        """The same first element, under this shape, with the strides that the function makes of the present ones."""
        return replace(self, shape=tuple(shape), strides=tuple(strides(self.strides)))


def _example(stride: Poly) -> int:
    """As if no extent were under 2."""
    return sum(factor * math.prod([max(abs(x.example), 2) for x in atoms]) for atoms, factor in stride.terms.items())


class Slab(NamedTuple):
    """A view lies within this array. With an axis, it lies at this place on it, which each iteration has to itself."""

    array: Array
    axis: int | None
    place: Poly
    side: int = 0  # in a matrix: 1 if no index on the other axis is below the place, and -1 if none is above it


@dataclass(eq=False)
class Array(Elements):
    """Two arrays share no memory unless they have an origin in common. One with no owner holds its own positions."""

    address: Poly
    owner: Poly | None  # a real array that keeps the memory alive
    origins: frozenset[Hashable] = frozenset()
    is_view: Poly = ONE  # 0 if it is the owner itself
    writeable: bool = True
    slab: Slab | None = None
    owns = True

    @property
    def kind(self) -> Hashable:
        return Array, self.dtype, self.ndim, copy_order(self.example), self.writeable

    @property
    def parts(self) -> Sequence[Part]:
        assert self.owner is not None
        return self.owner, self.address, self.is_view, *self.shape, *self.strides

    def with_parts(self, parts: Sequence[Any]) -> Array:
        owner, address, is_view, *rest = parts
        shape, strides = tuple(rest[: self.ndim]), tuple(rest[self.ndim :])
        return replace(self, owner=owner, address=address, is_view=is_view, shape=shape, strides=strides, slab=None)

    @property
    def key(self) -> Hashable:
        """Equal for two that read the same elements in the same places."""
        steps = [stride for stride, extent in zip(self.strides, self.shape, strict=True) if extent != 1]
        return self.owner is None, self.dtype, self.address, *steps

    def rearranged(self, shape: Sequence[Poly], strides: Callable[[Sequence[Poly]], Sequence[Poly]]) -> Array:
        return replace(self, shape=tuple(shape), strides=tuple(strides(self.strides)), is_view=ONE)

    def shifted(self, elements: Poly) -> Array:
        return replace(self, address=self.address + elements * (1 if self.owner is None else self.dtype.itemsize))

    def may_share(self, other: Array) -> bool:
        both = self.origins, other.origins
        return all(both) and (ANYWHERE in self.origins or ANYWHERE in other.origins or bool(both[0] & both[1]))


@dataclass(eq=False)
class Map(Elements):
    """Elementwise work that has not been done yet. Its strides are those that NumPy would give the result.

    The form takes the lanes of a loop nest and an element of each leaf, all of which have the map's shape.
    """

    leaves: tuple[Array, ...]
    form: Callable[[Any, Sequence[Register]], Register]
    name: Hashable  # equal for two forms that give the same
    cost: int = 0
    gathered: tuple[Array, ...] = ()  # read at other places than the element's own

    @property
    def key(self) -> Hashable:
        return self.name, *(leaf.key for leaf in self.leaves)

    def rearranged(self, shape: Sequence[Poly], strides: Callable[[Sequence[Poly]], Sequence[Poly]]) -> Map:
        leaves = tuple(leaf.rearranged(shape, strides) for leaf in self.leaves)
        return replace(self, shape=tuple(shape), strides=tuple(strides(self.strides)), leaves=leaves)


@dataclass(eq=False)
class Selected(Value):
    """`values[mask]` for a mask of the same shape, before anything has needed its length."""

    mask: Map
    values: Map


def dense_strides(shape: Sequence[Poly], order: Sequence[int] | None = None) -> tuple[Poly, ...]:
    """`order` has the axes from slowest to fastest."""
    strides, step = [ZERO] * len(shape), ONE
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)
