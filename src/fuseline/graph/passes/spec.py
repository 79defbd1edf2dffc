"""A kernel's spec: a group's work as a list of instructions, with every size, offset and scalar taken out.

The spec is the kernel cache's key, so it may hold only what is worth a compilation: structure, dtypes,
which strides are 0 or 1, the index width, a stencil's shifts, and the extents of short reductions that run many times.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from fuseline.graph.ir.target import Target
from fuseline.graph.ir.values import Value
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import Op
from fuseline.graph.passes.fusion import Group, Member, template
from fuseline.graph.passes.inlining import SHORT
from fuseline.graph.passes.stages import NESTED, UNROLL_FROM, AffineAccess, Axis, Bounds, Term
from fuseline.graph.stencils.fields import Chain
from fuseline.graph.stencils.outline import Outline

UNIT = -1  # in place of a size: a stride of 1
NARROW = 1 << 30  # leaves 32-bit indices room for a last, partly filled group of threads
# A longer row fills a vector or a subgroup, so it gains less from a kernel for its exact length. Attention would
# otherwise compile one for each length of a sequence.
_SHORTEST, _MANY_ROWS = 12, 1 << 15


class Address(NamedTuple):
    """`sizes[offset] + sum(axis * sizes[stride])`."""

    offset: int
    strides: tuple[tuple[int, int], ...]  # (axis, size or UNIT)


class Instruction(NamedTuple):
    """`args` are earlier instructions.

    kind      args                    detail
    scalar                            its number among the scalars
    position                          Address
    inside                            (axis, s): sizes[s] <= axis < sizes[s] + sizes[s + 1]
    load      conditions              (buffer, Address)
    gather    offset, conditions      (buffer, Address)
    tap                               Tap, in a stencil
    cast      value
    op        operands                Op
    choose    then, else, conditions
    reduce    value, [position]       (Op, axes)
    """

    kind: str
    dtype: DType
    args: tuple[int, ...]
    detail: Any


class Output(NamedTuple):
    buffer: int
    address: Address
    args: tuple[int, ...]  # the value; for a scatter, also the offset and the condition; for a stencil, conditions
    combine: Op | None  # for a scatter: copy, or maximum


class Spec(NamedTuple):
    """Axis k runs up to `sizes[k]`. The outer axes come first, then the reduced ones, then those nested in a thread."""

    template: str
    outer: int
    reduced: int
    unrolled: tuple[tuple[int, int], ...]  # (axis, extent)
    wide: bool
    buffers: tuple[DType, ...]
    scalars: tuple[DType, ...]
    sizes: int
    instructions: tuple[Instruction, ...]
    outputs: tuple[Output, ...]
    outline: Outline | None = None  # of a stencil
    fields: tuple[int, ...] = ()  # the instruction for each of its fields

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return tuple(range(self.outer, self.outer + self.reduced))

    def free_axes(self) -> Sequence[tuple[int, ...]]:
        """For each instruction, the axes on which its value depends."""
        return _free_axes(self.instructions, self.outer)


@lru_cache(maxsize=256)
def _free_axes(instructions: tuple[Instruction, ...], outer: int) -> Sequence[tuple[int, ...]]:
    found: list[tuple[int, ...]] = []
    for kind, _, args, detail in instructions:
        axes = {axis for arg in args for axis in found[arg]}
        if kind == "inside":
            axes.add(detail[0])
        elif kind == "tap":
            axes.update(range(outer))
        elif kind == "reduce":
            axes -= set(detail[1])
        elif kind in ("position", "load", "gather"):
            axes.update(axis for axis, _ in (detail if kind == "position" else detail[1]).strides)
        found.append(tuple(sorted(axes)))
    return tuple(found)


class Arguments(NamedTuple):
    """What was taken out of a spec."""

    buffers: tuple[Value, ...]
    scalars: tuple[int, ...]  # places in the log's side table
    sizes: tuple[int, ...]


class _Lister:
    """Lists a group's terms once each, with their accesses still in plain numbers."""

    def __init__(self, group: Group) -> None:
        self.numbers: dict[Instruction, int] = {}
        self.results: dict[Value, tuple[int, ...]] = {}
        fields, first = group.fields if isinstance(group, Chain) else (), next(iter(group.members.values()))
        self.fields = tuple(self._term(term, first, {}) for term in fields)
        for value, member in group.members.items():
            seen: dict[Term, int] = {}
            self.results[value] = tuple(self._term(term, member, seen) for term in member.stage.terms)

    def _add(self, kind: str, dtype: DType, args: tuple[int, ...], detail: Any) -> int:
        return self.numbers.setdefault(Instruction(kind, dtype, args, detail), len(self.numbers))

    def _conditions(self, bounds: Bounds, member: Member) -> tuple[int, ...]:
        return tuple(self._add("inside", dtypes.BOOL, (), (member.axis(axis), *rest)) for axis, *rest in bounds)

    def _term(self, term: Term, member: Member, seen: dict[Term, int]) -> int:
        if term in seen:
            return seen[term]
        kind, detail = term.kind, term.detail
        if kind == "load" and detail.value in self.results:
            return self.results[detail.value][0]
        args = tuple([self._term(arg, member, seen) for arg in term.args])
        if kind == "load":
            kind = "gather" if args else kind
            args += self._conditions(detail.bounds, member) if detail.bounds else ()
            detail = (detail.value, member.access(detail.access))
        elif kind == "choose":
            args, detail = args + self._conditions(detail, member), None
        elif kind == "position":
            detail = member.access(detail)
        elif kind == "reduce":
            detail = (detail[0], tuple(map(member.axis, detail[1])))
        seen[term] = self._add(kind, term.dtype, args, detail)
        return seen[term]


def _runs(axes: list[Axis], accesses: list[dict[Axis, int]], bounded: Collection[Axis]) -> list[list[Axis]]:
    """Split axes into runs that every access walks as if they were one axis."""
    runs: list[list[Axis]] = []
    for axis in axes:
        last = runs[-1][-1] if runs and axis not in bounded else None
        if last and last not in bounded and all(a.get(last, 0) == a.get(axis, 0) * axis.extent for a in accesses):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


class _Parameters:
    """Replaces numbers by places in the kernel's arguments."""

    def __init__(self, runs: list[list[Axis]]) -> None:
        self.sizes = [math.prod(axis.extent for axis in run) for run in runs]
        self.axes = {run[-1]: number for number, run in enumerate(runs) if run}
        self.buffers: dict[tuple[Value, DType], int] = {}
        self.scalars: dict[int, DType] = {}
        self.wide = False
        self._strides: dict[tuple[tuple[Axis, int], ...], tuple[tuple[int, int], ...]] = {}

    def size(self, *values: int) -> int:
        self.sizes += values
        return len(self.sizes) - len(values)

    def buffer(self, value: Value, dtype: DType) -> int:
        self.wide |= value.nbytes // dtypes.component(dtype).itemsize > NARROW
        return self.buffers.setdefault((value, dtype), len(self.buffers))

    def address(self, access: AffineAccess) -> Address:
        if access.strides not in self._strides:
            moving = sorted((self.axes[axis], stride) for axis, stride in access.strides if axis in self.axes)
            self._strides[access.strides] = tuple((a, UNIT if s == 1 else self.size(s)) for a, s in moving)
        reach = abs(access.offset) + sum(abs(stride) * (axis.extent - 1) for axis, stride in access.strides)
        self.wide |= reach * (2 if access.dtype.kind == "c" else 1) > NARROW
        return Address(self.size(access.offset), self._strides[access.strides])

    def instruction(self, instruction: Instruction) -> Instruction:
        kind, dtype, args, detail = instruction
        if kind == "scalar":
            self.scalars[detail] = dtype
            detail = len(self.scalars) - 1
        elif kind == "position":
            detail = self.address(detail)
        elif kind == "inside":
            detail = (self.axes[detail[0]], self.size(detail[1], detail[2] - detail[1]))
        elif kind in ("load", "gather"):
            detail = (self.buffer(detail[0], dtype), self.address(detail[1]))
        elif kind == "reduce":
            detail = (detail[0], tuple(self.axes[axis] for axis in detail[1] if axis in self.axes))
        return Instruction(kind, dtype, args, detail)


def _accesses(instructions: Collection[Instruction]) -> Iterator[AffineAccess]:
    for kind, _, _, detail in instructions:
        if kind in ("position", "load", "gather"):
            yield detail if kind == "position" else detail[1]


def _is_worth_unrolling(rows: int, extent: int, weight: int) -> bool:
    is_short = rows >= UNROLL_FROM and extent <= SHORT and extent * weight <= 1024
    return is_short and (extent <= _SHORTEST or rows >= _MANY_ROWS)


def specify(group: Group, stored: Collection[Value], target: Target) -> tuple[Spec, Arguments]:
    lister = _Lister(group)
    listed = lister.numbers
    stores = {value: member.store for value, member in group.members.items() if value in stored}
    accesses = [dict(access.strides) for access in (*_accesses(listed), *stores.values())]
    bounded = {detail[0] for kind, _, _, detail in listed if kind == "inside"}
    axes = [Axis(number, extent) for number, extent in enumerate(group.shape)]
    outline = group.outline if isinstance(group, Chain) else None
    bounded.update(axes if outline else ())
    outer = _runs([axis for axis in axes if axis.number not in group.reduced], accesses, bounded) or [[]]
    reduced = _runs([axis for axis in axes if axis.number in group.reduced], accesses, bounded)
    nested = dict.fromkeys(a for i in listed if i.kind == "reduce" for a in i.detail[1] if a.number >= NESTED)
    parameters = _Parameters([*outer, *reduced, *([axis] for axis in nested)])

    unrolled = [parameters.axes[axis] for axis in nested if axis.unrolled]
    extent = math.prod(group.shape[axis] for axis in group.reduced)
    rows = math.prod(axis.extent for run in outer for axis in run)
    if reduced and _is_worth_unrolling(rows, extent, group.weight):
        unrolled += range(len(outer), len(outer) + len(reduced))
    instructions = tuple(map(parameters.instruction, listed))
    outputs = tuple(
        Output(
            parameters.buffer(value, access.dtype), parameters.address(access), lister.results[value], _combine(value)
        )
        for value, access in stores.items()
    )
    spec = Spec(
        template="stencil" if outline else template(group.shape, group.reduced, target),
        outer=len(outer),
        reduced=len(reduced),
        unrolled=tuple((axis, int(parameters.sizes[axis])) for axis in unrolled),
        wide=parameters.wide or math.prod(group.shape) > NARROW,
        buffers=tuple(dtype for _, dtype in parameters.buffers),
        scalars=tuple(parameters.scalars.values()),
        sizes=len(parameters.sizes),
        instructions=instructions,
        outputs=outputs,
        outline=outline,
        fields=lister.fields,
    )
    buffers = tuple(value for value, _ in parameters.buffers)
    return spec, Arguments(buffers, tuple(parameters.scalars), tuple(parameters.sizes))


def _combine(value: Value) -> Op | None:
    return value.op if value.scatters else None
