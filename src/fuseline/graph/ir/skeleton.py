"""A log's skeleton is all that the planner reads of it, except for its sizes, strides and offsets.

Each of those is replaced by its place among the log's distinct numbers, which begin with 0 and 1. So a skeleton still
says which numbers are 0 or 1, and which are equal. Its inputs come first, since a cached trace brings them into
the log earlier than the function that it stands for.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import count
from typing import Any, NamedTuple

from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.entries import Entry, inputs_first
from fuseline.graph.ir.numbering import Numbering
from fuseline.graph.ir.signature import Arg, Signature
from fuseline.graph.ir.sizes import Size, SizeTape
from fuseline.graph.ir.view import View


class Skeleton(NamedTuple):
    views: tuple[tuple[Any, ...], ...]
    signatures: tuple[tuple[Any, ...], ...]  # which name views by their places
    operations: tuple[int, ...]  # the place of each entry's signature
    slots: tuple[tuple[int, ...], ...]
    reachable: tuple[int, ...]
    wanted: frozenset[int]

    @staticmethod
    def of(
        entries: Sequence[Entry], reachable: Collection[int], wanted: Collection[int]
    ) -> tuple[Skeleton, list[int], list[int]]:
        """With the numbers after 0 and 1, and the place in the log of each of the skeleton's entries."""
        order = inputs_first(entries)
        entries, moved = [entries[place] for place in order], dict(zip(order, count())).__getitem__
        numbers, views, forms = Numbering({0: 0, 1: 1}), Numbering[View](), Numbering[tuple[Any, ...]]()
        at, places = numbers.__getitem__, {}
        for own in dict.fromkeys([entry[0] for entry in entries]):
            args = tuple([(source, views[view]) for source, view in own.args])
            boxes = own.boxes and tuple(tuple((at(start), at(stop)) for start, stop in box) for box in own.boxes)
            written = own.call and own.call.written
            places[own] = forms[own.kind, views[own.out], args, own.op, own.loop, own.axes, boxes, written, own.apart]
        layouts = [
            (at(v.offset), tuple(map(at, v.shape)), tuple(map(at, v.strides)), v.dtype, v.loop_variant) for v in views
        ]
        operations = tuple([places[entry[0]] for entry in entries])
        slots = tuple([tuple(map(moved, entry[1:])) for entry in entries])
        held = tuple(sorted(map(moved, reachable))), frozenset(map(moved, wanted))
        return Skeleton(tuple(layouts), tuple(forms), operations, slots, *held), list(numbers)[2:], order

    def entries(self, tape: SizeTape) -> list[Entry]:
        """The log, with the tape's sizes for its numbers. Views are being kept apart."""
        numbers = [0, 1, *tape.sizes]
        # Positions are added up, and a sum of plain ones would be a key that the tape does not know.
        positions = [0, Size(tape, 1, tape.cell_of(1)), *tape.sizes]
        views, signatures = [], []
        for offset, shape, strides, dtype, loop_variant in self.views:
            view = View.of(positions[offset], [numbers[n] for n in shape], [numbers[n] for n in strides], dtype)
            views.append(view.as_loop_variant(loop_variant) if loop_variant else view)
        for kind, out, args, op, loop, axes, boxes, written, apart in self.signatures:
            args = tuple(Arg(source, views[view]) for source, view in args)
            boxes = tuple(tuple((positions[start], positions[stop]) for start, stop in box) for box in boxes)
            call = None if written is None else Call("", written, (), None)
            signatures.append(Signature(kind, views[out], views[out], args, op, loop, axes, boxes, call, apart))
        return [(signatures[place], *slots) for place, slots in zip(self.operations, self.slots, strict=True)]
