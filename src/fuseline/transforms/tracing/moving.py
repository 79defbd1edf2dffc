"""Make the offsets of a trace's slices into arguments.

Two recordings that took the same path through a function differ only in the offsets of views. Each view is either
fixed or follows one *source*, which is an array of the snapshot or a subscript with a traced int, so its change between
the two tells which. Sources that changed alike cannot be told apart, and the tape checks that they go on doing so.
A view that follows a source is then read by a gather and written by a scatter.
"""

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from fuseline.arrays.symbolic import ScalarTape, same_number
from fuseline.graph.ir import signature as signatures
from fuseline.graph.ir.entries import slots_of
from fuseline.graph.ir.signature import Arg, Kind, Signature
from fuseline.graph.ir.view import View, dense_strides
from fuseline.transforms.tracing.work import Cell, Operation, Work


class Source(NamedTuple):
    slot: int  # of its storage, or -1 if no operation uses that
    view: View
    cell: int  # with its offset from its parent's
    parent: int = 0  # the offset of the array that was subscripted
    may_move: bool = True

    @property
    def offset(self) -> int:
        return self.view.offset - self.parent


class _Fixed(Exception):
    """The offsets must stay in the plan."""


def core_of(view: View) -> tuple[View, View]:
    """The elements that a view reads, once each and in the order of memory, and the same view of a copy of those."""
    forward = view.flipped(backward := [axis for axis, stride in enumerate(view.strides) if stride < 0])
    axes = [axis for axis in forward.memory_order() if forward.strides[axis]]
    core = forward.transposed(axes)
    strides = dict(zip(axes, dense_strides(core.shape), strict=True))
    copy = View.of(0, view.shape, [strides.get(axis, 0) for axis in range(len(view.shape))], view.dtype)
    return core.coalesced(), copy.flipped(backward)


class _Rewriting:
    def __init__(self, tape: ScalarTape) -> None:
        self.operations, self.slots, self._tape = list[Operation](), list[int](), tape
        self._changes: dict[tuple[int, int, object], int] = {}  # by slot, change seen and dtype: the cell of the change
        self._copies: dict[tuple[int, View, int], int] = {}  # by slot, view and cell: the slot of the gather

    def follow(self, old: Source, new: Source) -> None:
        tape, seen = self._tape, new.view.offset - old.view.offset
        change = tape.add(operator.sub, [new.cell, tape.add(None, new.offset)])
        if new.parent != old.parent:
            change = tape.add(operator.add, [change, self._change(new.slot, new.parent - old.parent, new.view)])
        if not seen:
            tape.require(change, 0)
        elif not new.may_move or old.slot != new.slot:
            raise _Fixed
        elif (first := self._changes.setdefault((new.slot, seen, new.view.dtype), change)) != change:
            tape.require(tape.add(operator.sub, [first, change]), 0)

    def _change(self, slot: int, seen: int, view: View) -> int:
        if (cell := self._changes.get((slot, seen, view.dtype))) is None:
            raise _Fixed
        return cell

    def _cell(self, slot: int, old: View, new: View) -> int | None:
        """With how far the view is from where it was recorded. None if it is fixed."""
        if (old.shape, old.strides, old.dtype) != (new.shape, new.strides, new.dtype):
            raise _Fixed
        return None if new.offset == old.offset else self._change(slot, new.offset - old.offset, new)

    def _at_the_start(self, view: View, cell: int) -> tuple[View, Cell]:
        shift = view.span()[0]
        return view.shifted(-shift), Cell(self._tape.add(operator.add, [cell, self._tape.add(None, shift)]))

    def _gathered(self, operation: Operation, slot: int, view: View, cell: int) -> tuple[int, View]:
        core, copy = core_of(view)
        if (slot, core, cell) not in self._copies:
            start, shift = self._at_the_start(core, cell)
            self._copies[slot, core, cell] = len(self.operations)
            self.operations.append(Operation((signatures.moved(start), self.slots[slot]), (shift,), operation.site))
        return self._copies[slot, core, cell], copy

    def add(self, old: Operation, new: Operation, written: Sequence[int]) -> None:
        was: Signature = old.entry[0]
        signature: Signature = new.entry[0]
        if _structure(old) != _structure(new):
            raise _Fixed
        if not all(
            a == b or same_number(a, b) or type(b) is Cell for a, b in zip(old.scalars, new.scalars, strict=True)
        ):
            raise _Fixed
        operands, args, scalars = [self.slots[slot] for slot in new.entry[1:]], list(signature.args), new.scalars
        arrays = [number for number, arg in enumerate(args) if arg.source is Kind.INPUT]
        for place, number in enumerate(arrays, signature.kind is Kind.WRITE):
            slot, view = new.entry[1 + place], args[number].view
            if (cell := self._cell(slot, was.args[number].view, view)) is not None:
                reaches_beyond = signature.kind is Kind.GATHER and not number
                if reaches_beyond or (signature.call and (slot in written or not view.contiguous)):
                    raise _Fixed
                operands[place], copy = self._gathered(new, slot, view, cell)
                args[number] = Arg.array(copy)
        signature = signature if args == list(signature.args) else replace(signature, args=tuple(args))
        if signature.kind is Kind.WRITE and (cell := self._cell(written[0], was.out, signature.out)) is not None:
            if len(args) > 1:
                raise _Fixed
            start, shift = self._at_the_start(signature.out, cell)
            signature, scalars = signatures.moved_write(start, args[0]), (*scalars, shift, True)
        self._copies = {key: copy for key, copy in self._copies.items() if key[0] not in written}
        self.slots.append(len(self.operations))
        self.operations.append(Operation((signature, *operands), scalars, new.site))


def _structure(operation: Operation) -> tuple[object, ...]:
    each, *slots = operation.entry
    return each.kind, each.op, each.loop, each.axes, each.boxes, each.call, len(each.args), slots


def with_moving_views(
    old: Work, old_sources: Sequence[Source], new: Work, new_sources: Sequence[Source], tape: ScalarTape
) -> Work | None:
    """The later work, whose tape this is, for any offsets. None if it has a view that cannot move."""
    if len(old.operations) != len(new.operations) or len(old_sources) != len(new_sources):
        return None
    rewriting, length, entries = _Rewriting(tape), len(tape.steps), [operation.entry for operation in new.operations]
    try:
        for pair in zip(old_sources, new_sources, strict=True):
            rewriting.follow(*pair)
        for number, (was, now) in enumerate(zip(old.operations, new.operations, strict=True)):
            rewriting.add(was, now, slots_of(entries, number))
    except _Fixed:
        del tape.steps[length:]
        return None
    return new.renumbered(rewriting.operations, rewriting.slots)
