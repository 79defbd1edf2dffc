"""The types of kernel languages, with their layout in memory, and the parameters that they make."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from fuseline.backends.raw import Parameter
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.kernels.raw import limits

LANES = "xyzw"
_LARGEST_VALUE = 4096  # bytes; the most that CUDA takes for all of a kernel's parameters


class Space:
    """An address space that may not be known yet. Those that must be the same are joined."""

    def __init__(self, name: str | None = None) -> None:
        self.name, self._parent = name, self

    @property
    def root(self) -> Space:
        space = self
        while space._parent is not space:
            space = space._parent
        return space

    def join(self, other: Space) -> bool:
        """False if they are known to differ."""
        unknown, kept = (self.root, other.root) if self.root.name is None else (other.root, self.root)
        if unknown.name is None:
            unknown._parent = kept
        return unknown.name in (None, kept.name)


class Member(NamedTuple):
    name: str
    offset: int
    type: Type


@dataclass(frozen=True)
class Type:
    kind: str  # void, number, vector, pointer, array, struct, union, image, or opaque for one that we cannot read
    size: int = 0
    alignment: int = 1
    dtype: Any = None  # of a number, or of a vector's lanes
    count: int = 0  # of a vector or an array; 0 if the array's is not given
    of: Any = None  # the Type of an array's elements or a pointer's target
    members: tuple[Member, ...] = ()
    name: str = ""
    const: bool = False
    volatile: bool = False
    qualifier: str = ""  # OpenCL's address space, or an image's access
    space: Any = None  # the Space of a pointer's target
    depth: int = 0  # of the types inside it
    parts: int = 0  # its members and theirs, with one element of each array

    def __post_init__(self) -> None:
        limits.TYPE_DEPTH.check(self.depth)
        limits.MEMBERS.check(self.parts)

    @property
    def element(self) -> Type:
        """Below all of an array's axes."""
        return self.of.element if self.kind == "array" else self

    @property
    def bare(self) -> Type:
        return replace(self, const=False, volatile=False, qualifier="")

    @property
    def is_integer(self) -> bool:
        return self.kind == "number" and self.dtype.kind in "iub"

    def qualified(self, const: bool, qualifier: str = "") -> Type:
        if self.kind == "array":
            return replace(self, of=self.of.qualified(const, qualifier))
        return replace(self, const=self.const or const, qualifier=qualifier or self.qualifier)

    def renewed(self) -> Type:
        """With spaces of its own, as each use of a typedef needs."""
        if self.kind not in ("pointer", "array"):
            return self
        return replace(self, of=self.of.renewed(), space=Space() if self.kind == "pointer" else None)

    def numbers(self, start: int = 0, all_elements: bool = True) -> Iterator[tuple[int, Any]]:
        """Each number's offset and dtype. The dtype is None for what is not plain data."""
        if self.kind == "array":
            for place in range(self.count * bool(self.of.size) if all_elements else 1):
                yield from self.of.numbers(start + place * stride_of(self.of), all_elements)
        elif self.kind in ("struct", "vector"):
            for _, offset, type in self.members:
                yield from type.numbers(start + offset, all_elements)
        else:
            yield start, self.dtype


VOID = Type("void")


def _rounded(nbytes: int, step: int) -> int:
    return -(-nbytes // step) * step


def stride_of(type: Type) -> int:
    return _rounded(type.size, type.alignment)


def number(code: Any) -> Type:
    dtype = np.dtype(code)
    return Type("number", dtype.itemsize, dtype.itemsize, dtype)


def vector(lane: Type, count: int, size: int, alignment: int) -> Type:
    members = tuple(Member(LANES[n] if count <= 4 else f"s{n:x}", n * lane.size, lane) for n in range(count))
    return Type("vector", size, alignment, lane.dtype, count, members=members)


def pointer(target: Type, space: Space | None = None) -> Type:
    return Type("pointer", 8, 8, of=target, space=space or Space(), depth=target.depth + 1)


def array(element: Type, count: int) -> Type:
    size, depth = count * stride_of(element), element.depth + 1
    return Type("array", size, element.alignment, count=count, of=element, depth=depth, parts=element.parts)


def record(kind: str, name: str, fields: Sequence[tuple[str, Type]], alignment: int = 1) -> Type:
    members, end = [], 0
    for field, type in fields:
        members.append(Member(field, _rounded(end, type.alignment) * (kind == "struct"), type))
        end, alignment = max(end, members[-1].offset + type.size), max(alignment, type.alignment)
    depth, parts = max((type.depth + 1 for _, type in fields), default=0), sum(type.parts + 1 for _, type in fields)
    return Type(kind, _rounded(end, alignment), alignment, members=tuple(members), name=name, depth=depth, parts=parts)


def _accepted(element: Type) -> tuple[DType, ...]:
    """The dtypes of arrays that may hold these. Where the numbers are of several types, any may."""
    found = {dtype for _, dtype in element.numbers(all_elements=False)}
    if len(found) != 1 or (dtype := found.pop()) is None:
        return ()
    if dtype.itemsize == 1 and dtype.kind != "b":
        return (dtype, dtypes.BOOL)
    pairs = dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and element.size % (2 * dtype.itemsize) == 0
    return (dtype, np.dtype(f"c{2 * dtype.itemsize}")) if pairs else (dtype,)


def array_parameter(name: str, element: Type, written: bool) -> Parameter:
    return Parameter(name, "array", written, _accepted(element), max(stride_of(element), 1))


def value_parameter(name: str, type: Type, start: int = 0) -> Parameter | None:
    """None if no Python value can stand for it."""
    fields = tuple(islice(type.numbers(start), _LARGEST_VALUE)) if 0 < type.size <= _LARGEST_VALUE else ()
    plain = fields and all(dtype is not None and not dtypes.is_bfloat16(dtype) for _, dtype in fields)
    return Parameter(name, "value", nbytes=type.size, fields=fields) if plain else None


class Declared(NamedTuple):
    """What a source says of its kernel."""

    parameters: Sequence[Parameter]
    group: tuple[int, ...] | None = None  # the only one with which it can run
    threads: int | None = None  # the most in a group
    extern_shared: bool = False
