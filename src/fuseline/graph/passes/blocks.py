"""Assign a block of memory to each stored value, which turns the pure graph back into writes in place.

A kernel writes over one of its own inputs only when nothing later needs that input and each element is read by the
thread that writes it. When in doubt the answer is no: that costs a block, never a result.

Which free block fits best changes with nearly every size, so that choice is made apart from the lifetimes, which
name values by number and hold no size.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.values import Value
from fuseline.graph.passes.fusion import Group
from fuseline.graph.stencils.fields import Chain

_SMALL = 4 << 20  # bytes; a kernel that writes more fills the device alone
_CANDIDATES = 16  # free blocks looked at, most recently freed first


class _Result(NamedTuple):
    value: int
    donors: list[int]  # the sources that it may go over, the best first
    in_place: bool  # It must go over the first.


class _Accesses(NamedTuple):
    """Of one group."""

    number: int
    after: int  # a bit for each group that runs first anyway; -1 if there is one stream
    sources: list[int]
    results: list[_Result]
    dying: list[int]  # sources that nothing needs afterwards, and then such results


class Lifetimes(NamedTuple):
    groups: list[_Accesses]
    inputs: dict[int, int]  # value -> slot
    outliving: set[int]  # values whose blocks outlast the plan
    updated: set[int]  # slots
    blanks: list[int]  # kept values that may never be touched


def _may_donate(source: Value, value: Value, group: Group) -> bool:
    if source.view.dtype != value.view.dtype or source.view.size != value.view.size:
        return False
    store = group.members[value].store
    return all(load.view is not None and load.access == store for load in group.loads if load.value is source)


def _own_first(dying: Sequence[Value], own: int | None, taken: Collection[int | None]) -> list[Value]:
    """An array that is updated keeps its address, and leaves the others theirs, so a graph needs no patch."""
    offered = (v for v in dying if v.kind is not Kind.INPUT or v.entry == own or v.entry not in taken)
    return sorted(offered, key=lambda v: v.kind is not Kind.INPUT or v.entry != own)


def find_lifetimes(
    groups: Sequence[Group],
    stored: Collection[Value],
    kept: Collection[Value],
    slots: Mapping[Value, int],
    numbers: Mapping[Value, int],
    side_by_side: bool,
) -> Lifetimes:
    last_reader = {source: group for group in groups for source in group.sources}
    writes = [value for group in groups for value in group.members if value.kind is Kind.WRITE]
    outliving, found, number = set(kept), [], numbers.__getitem__
    for write in reversed(writes):
        if write in outliving:
            outliving.add(write.old)
    for group in groups:
        dying = [source for source in group.sources if last_reader[source] is group and source not in kept]
        made, results = [value for value in group.members if value in stored], []
        for value in sorted(made, key=lambda value: value.kind is not Kind.WRITE):
            if value.kind is Kind.WRITE:
                donors = [value.old]
            elif group.library_call or isinstance(group, Chain):
                donors = []
            else:
                offered = _own_first(dying, slots.get(value), list(map(slots.get, made)))
                donors = [source for source in offered if _may_donate(source, value, group)]
            results.append(_Result(number(value), list(map(number, donors)), value.kind is Kind.WRITE))
        dying += [value for value in made if value not in last_reader and value not in kept]
        after = group.ancestors if side_by_side else -1
        found.append(_Accesses(group.number, after, [*map(number, group.sources)], results, [*map(number, dying)]))
    return Lifetimes(
        found,
        {number(value): value.entry for value in last_reader if value.kind is Kind.INPUT},
        set(map(number, outliving)),
        {slot for value, slot in slots.items() if value.kind is not Kind.INPUT},
        [number(value) for value in kept if value.kind is Kind.BLANK],
    )


class Blocks:
    def __init__(self, lifetimes: Lifetimes, nbytes: Sequence[int]) -> None:
        """`nbytes` is by value."""
        self.of: dict[int, int] = {}  # by value
        self.sizes: list[int] = []  # bytes
        self.inputs: dict[int, int] = {}  # block -> slot, for those that exist already
        self._lifetimes, self._nbytes = lifetimes, nbytes
        self._users: dict[int, int] = {}  # a bit for each group that has touched a block
        self._free: list[int] = []
        for group in lifetimes.groups:
            self._serve(group)
        for value in lifetimes.blanks:
            if value not in self.of:
                self._add(value)

    def _serve(self, group: _Accesses) -> None:
        for source in group.sources:
            if source not in self.of:
                self._add(source)
        dying = list(group.dying)
        for value, donors, in_place in group.results:
            donor = donors[0] if in_place else next((donor for donor in donors if donor in dying), None)
            snug = in_place or value not in self._lifetimes.outliving
            if donor is not None and (snug or self.sizes[self.of[donor]] <= self._nbytes[value] * 9 // 8):
                dying.remove(donor)
                self.of[value] = self.of[donor]
            else:
                self._add(value, group.after)
        for value in (*group.sources, *(result.value for result in group.results)) if group.after >= 0 else ():
            self._users[self.of[value]] = self._users.get(self.of[value], 0) | 1 << group.number
        for value in dying:
            # If other arrays took the old blocks of updated ones, a loop's addresses would rotate and never repeat.
            if self.inputs.get(self.of[value]) not in self._lifetimes.updated or self._nbytes[value] > _SMALL:
                self._free.append(self.of[value])

    def _add(self, value: int, after: int = -1) -> None:
        slot = self._lifetimes.inputs.get(value)
        block = self._reusable(value, after) if slot is None else None
        if block is None:
            block = len(self.sizes)
            self.sizes.append(self._nbytes[value])
            if slot is not None:
                self.inputs[block] = slot
        else:
            self._free.remove(block)
            self.sizes[block] = max(self.sizes[block], self._nbytes[value])
        self.of[value] = block

    def _reusable(self, value: int, after: int) -> int | None:
        """A kept value's block may not be much larger than it is."""
        need, kept, sizes = self._nbytes[value], value in self._lifetimes.outliving, self.sizes
        recent, most = self._free[: -_CANDIDATES - 1 : -1], need * 9 // 8 if kept else need * 4
        if after >= 0 and need <= _SMALL and len(self._free) < _CANDIDATES:
            # Reuse would make independent kernels wait, and put a result's new address in every node of a graph.
            recent = [] if kept else [block for block in recent if not self._users[block] & ~after]
        # A block that the plan allocates itself can still grow.
        fitting = [b for b in recent if need <= sizes[b] * (1 if b in self.inputs else 4) and sizes[b] <= most]
        return min(fitting, key=lambda block: abs(sizes[block] - need), default=None)
