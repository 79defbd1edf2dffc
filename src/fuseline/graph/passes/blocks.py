"""Assign a block of memory to each stored value, which turns the pure graph back into writes in place.

A kernel writes over one of its own inputs only when nothing later needs that input and each element is read by the
thread that writes it. When in doubt the answer is no: that costs a block, never a result.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from fuseline.graph.ir.signature import Kind
from fuseline.graph.ir.values import Value
from fuseline.graph.passes.fusion import Group
from fuseline.graph.stencils.fields import Chain

_SMALL = 4 << 20  # bytes; a kernel that writes more fills the device alone
_CANDIDATES = 16  # free blocks looked at, most recently freed first


@dataclass
class Blocks:
    of: dict[Value, int] = field(default_factory=dict)
    sizes: list[int] = field(default_factory=list)  # bytes
    inputs: dict[int, int] = field(default_factory=dict)  # block -> slot, for those that exist already
    users: dict[int, int] = field(default_factory=dict)  # a bit for each group that has touched a block
    _free: list[int] = field(default_factory=list)

    def add(self, value: Value, kept: bool, after: int = -1) -> None:
        """A kept value's block may not be much larger than it is. `after` has the groups that run first anyway."""
        need = value.nbytes
        recent = self._free[: -_CANDIDATES - 1 : -1] if value.kind is not Kind.INPUT else []
        if after >= 0 and need <= _SMALL and len(self._free) < _CANDIDATES:
            # Reuse would make independent kernels wait, and put a result's new address in every node of a graph.
            recent = [] if kept else [block for block in recent if not self.users[block] & ~after]
        # A block that the plan allocates itself can still grow.
        fitting = [
            block
            for block in recent
            if (self.sizes[block] >= need or block not in self.inputs)
            and (self.sizes[block] * 4 >= need and self.sizes[block] <= (need * 9 // 8 if kept else need * 4))
        ]
        if fitting:
            block = min(fitting, key=lambda block: abs(self.sizes[block] - need))
            self._free.remove(block)
            self.sizes[block] = max(self.sizes[block], need)
        else:
            block = len(self.sizes)
            self.sizes.append(need)
            if value.kind is Kind.INPUT:
                self.inputs[block] = value.entry
        self.of[value] = block

    def release(self, value: Value) -> None:
        self._free.append(self.of[value])


def _donor(value: Value, group: Group, dying: Collection[Value]) -> Value | None:
    store = group.members[value].store
    for source in dying:
        if source.nbytes == value.nbytes and source.view.dtype == value.view.dtype:
            reads = [load for load in group.loads if load.value is source]
            if all(load.view is not None and load.access == store for load in reads):
                return source
    return None


def _own_first(dying: Sequence[Value], own: int | None, taken: Collection[int | None]) -> list[Value]:
    """An array that is updated keeps its address, and leaves the others theirs, so a graph needs no patch."""
    offered = (v for v in dying if v.kind is not Kind.INPUT or v.entry == own or v.entry not in taken)
    return sorted(offered, key=lambda v: v.kind is not Kind.INPUT or v.entry != own)


def assign_blocks(
    groups: Sequence[Group],
    stored: Collection[Value],
    kept: Collection[Value],
    slots: Mapping[Value, int],
    side_by_side: bool,
) -> Blocks:
    blocks = Blocks()
    last_reader = {source: group for group in groups for source in group.sources}
    writes = [value for group in groups for value in group.members if value.kind is Kind.WRITE]
    outliving, updated = set(kept), {slot for value, slot in slots.items() if value.kind is not Kind.INPUT}
    for write in reversed(writes):
        if write in outliving:
            outliving.add(write.old)
    for group in groups:
        for source in group.sources:
            if source not in blocks.of:
                blocks.add(source, source in outliving)
        dying = [source for source in group.sources if last_reader[source] is group and source not in kept]
        results = [value for value in group.members if value in stored]
        for value in sorted(results, key=lambda value: value.kind is not Kind.WRITE):
            if value.kind is Kind.WRITE:
                donor: Value | None = value.old
            else:
                offered = _own_first(dying, slots.get(value), list(map(slots.get, results)))
                donor = None if group.library_call or isinstance(group, Chain) else _donor(value, group, offered)
                if donor and value in outliving and blocks.sizes[blocks.of[donor]] > value.nbytes * 9 // 8:
                    donor = None
            if donor is None:
                blocks.add(value, value in outliving, group.ancestors if side_by_side else -1)
            else:
                dying.remove(donor)
                blocks.of[value] = blocks.of[donor]
        for value in (*group.sources, *results):
            blocks.users[blocks.of[value]] = blocks.users.get(blocks.of[value], 0) | 1 << group.number
        for value in dying + [value for value in results if value not in last_reader and value not in kept]:
            # If other arrays took the old blocks of updated ones, a loop's addresses would rotate and never repeat.
            if blocks.inputs.get(blocks.of[value]) not in updated or value.nbytes > _SMALL:
                blocks.release(value)
    for value in kept:
        if value.kind is Kind.BLANK and value not in blocks.of:
            blocks.add(value, kept=True)
    return blocks
