"""The outline of a stencil kernel: fields on one grid, each made from earlier ones at small constant shifts.

A kernel computes every field on a tile and keeps only the middle, so tiles overlap and need nothing from each other.
Coordinates wrap round the grid, which makes a roll a shift like any other. What a field holds outside its own array
is arbitrary, and is never chosen.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from fuseline.graph.ir.view import Shape
from fuseline.graph.ops.dtypes import DType

RADIUS = 4  # the longest shift

Margins: TypeAlias = tuple[tuple[int, int], ...]  # cells before and after, on each axis


class Tap(NamedTuple):
    field: int
    shift: Shape


class Field(NamedTuple):
    dtype: DType
    width: int  # bytes of an element in registers
    cost: int  # roughly, instructions for an element
    loaded: int  # bytes that an element reads from memory
    taps: tuple[Tap, ...]


class Pipeline(NamedTuple):
    """For a walk along the first axis, in each iteration of which every field advances by one plane."""

    planes: tuple[int, ...]  # by field: the one that it makes, counted from the iteration's number
    depths: tuple[int, ...]  # by field: how many earlier planes are kept
    first: int  # the first iteration's number, counted from the first plane of results
    extra: int  # iterations beyond one for each such plane


@dataclass(frozen=True)
class Outline:
    fields: tuple[Field, ...]
    stored: tuple[int, ...]  # the field of each output
    periodic: tuple[bool, ...]  # by axis: whether a tap that matters goes round the end

    @cached_property
    def none(self) -> Margins:
        return ((0, 0),) * len(self.periodic)

    @cached_property
    def needs(self) -> list[Margins]:
        """By field: how far beyond a tile's results it must be known."""
        needs = [self.none] * len(self.fields)
        for number in reversed(range(len(self.fields))):
            for source, shift in self.fields[number].taps:
                needs[source] = widest([needs[source], _reached(needs[number], shift)])
        return needs

    @cached_property
    def clobbered(self) -> Margins:
        """If every field is computed on the same tile: the cells at its edges in which some output is wrong."""
        clobbered: list[Margins] = []
        for field in self.fields:
            clobbered.append(widest([self.none, *(_reached(clobbered[source], shift) for source, shift in field.taps)]))
        return widest(clobbered[number] for number in self.stored)

    @cached_property
    def phases(self) -> list[range]:
        """Runs of fields, none of which reads another of its run at a shift."""
        starts = [0]
        for number, field in enumerate(self.fields):
            if any(source >= starts[-1] and any(shift) for source, shift in field.taps):
                starts.append(number)
        return list(map(range, starts, [*starts[1:], len(self.fields)]))

    @cached_property
    def last_reads(self) -> dict[int, int]:
        """For each field that another reads, the last one that does."""
        return {tap.field: number for number, field in enumerate(self.fields) for tap in field.taps}

    def left_by(self, phase: range) -> list[int]:
        """Its fields that a later phase reads."""
        last = self.last_reads
        return [number for number in phase if last.get(number, 0) >= phase.stop]

    @cached_property
    def pipeline(self) -> Pipeline:
        """What is read from other threads, or from memory, is at least an iteration old."""

        def age(tap: Tap) -> int:
            return int(any(tap.shift[1:]) or not self.fields[tap.field].taps)

        planes: list[int] = []
        for field in self.fields:
            planes.append(min((planes[tap.field] - tap.shift[0] - age(tap) for tap in field.taps), default=0))
        reads = [(tap, planes[number] + tap.shift[0]) for number, field in enumerate(self.fields) for tap in field.taps]
        for number in [number for number in self.last_reads if not self.fields[number].taps]:  # as late as can be
            planes[number] = max(plane + 1 for tap, plane in reads if tap.field == number)
        depths = [0] * len(planes)
        for tap, plane in reads:
            depths[tap.field] = max(depths[tap.field], planes[tap.field] - plane)
        first = min(-need[0][0] - plane for need, plane in zip(self.needs, planes, strict=True))
        return Pipeline(tuple(planes), tuple(depths), first, -min(planes[number] for number in self.stored) - first)

    @cached_property
    def most_held(self) -> int:
        """The most bytes for an element that are needed at once."""
        held, most, last = 0, 0, self.last_reads
        for number, field in enumerate(self.fields):
            held += field.width
            most = max(most, held)
            held -= sum(self.fields[source].width for source in {t.field for t in field.taps} if last[source] == number)
            held -= field.width * (number not in last)
        return most


def _reached(margins: Margins, shift: Shape) -> Margins:
    return tuple((before - by, after + by) for (before, after), by in zip(margins, shift, strict=True))


def widest(margins: Iterable[Margins]) -> Margins:
    return tuple((max(axis)[0], max([after for _, after in axis])) for axis in zip(*margins, strict=True))
