"""Rewrite a kernel so that it touches nothing outside its buffers, and says if it tried to.

The kernel takes one more buffer, a table. Its first element is the error flag, and the rest are the lengths of the
other buffers. A stray access is masked off, and sets the flag to its buffer's place in the table.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fuseline.codegen import ir
from fuseline.graph.ops.scalar import I32, I64, Expr, constant, select

_Access = ir.Load | ir.Store | ir.Atomic


def _inside(access: _Access, length: Expr) -> Expr:
    """For each lane if the lanes have their own indices or masks, and otherwise for all at once."""
    type = max(length.type, access.index.type._replace(kind="i", wraps=False), key=lambda each: each.bits)
    first, lanes = access.index.to(type), (access.result if isinstance(access, ir.Load) else access.value).lanes
    if first.lanes == 1 and (mask := getattr(access, "mask", None)) is not None and mask.lanes > 1:
        first = ir.ramp(type, mask.lanes) + first
    return (first >= 0) & (first <= length.to(type) - (lanes if first.lanes == 1 else 1))


def _guarded(access: _Access, length: Expr, table: ir.Memory) -> Iterator[ir.Statement]:
    inside = _inside(access, length)
    strays = ir.all_of([getattr(access, "mask", None), ~inside])
    place, number = constant(0, length.type), constant(access.memory.number + 1, table.type)
    yield ir.Store(table, ir.spread(place, inside.lanes), ir.spread(number, inside.lanes), strays)
    if isinstance(access, ir.Atomic):  # It has no mask.
        yield replace(access, index=select(inside, access.index, 0))
    else:
        yield replace(access, mask=ir.all_of([access.mask, inside]))


def _rewritten(body: Sequence[ir.Statement], lengths: Mapping[ir.Memory, Expr], table: ir.Memory) -> list[ir.Statement]:
    new: list[ir.Statement] = []
    for step in body:
        if isinstance(step, _Access) and step.memory in lengths:
            new += _guarded(step, lengths[step.memory], table)
        elif isinstance(step, ir.Loop | ir.Repeat):
            new.append(replace(step, body=_rewritten(step.body, lengths, table)))
        elif isinstance(step, ir.If):
            new.append(ir.If(step.condition, *(_rewritten(arm, lengths, table) for arm in (step.then, step.otherwise))))
        else:
            new.append(step)
    return new


def with_bounds_checks(kernel: ir.Kernel) -> ir.Kernel:
    table, start = ir.Memory(I32 if kernel.index.bits == 32 else I64, len(kernel.buffers)), ir.Builder()
    lengths = {
        memory: start.load(table, constant(memory.number + 1, kernel.index), None).to(kernel.index)
        for memory in kernel.buffers
    }
    functions = [replace(f, body=[*start.blocks[0], *_rewritten(f.body, lengths, table)]) for f in kernel.functions]
    return replace(kernel, buffers=[*kernel.buffers, table], functions=functions)
