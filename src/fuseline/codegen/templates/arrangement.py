"""An arrangement says how a spec is launched at given sizes. Templates choose one by the measures defined here."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from fuseline.codegen.templates.body import passes_of, scratch_buffers, stores_in_a_pass_of_its_own
from fuseline.codegen.templates.reducers import factors
from fuseline.graph.ir.target import PACK
from fuseline.graph.passes.spec import UNIT, Address, Spec

_CONTRACTED_FROM = 8  # terms; NumPy adds fewer in order, as a thread does, so those sums keep its bits
LINE_BITS = 512  # of a CPU's cache


class Arrangement(NamedTuple):
    schedule: Hashable  # with the spec, this decides the code; sizes enter it only as a few classes
    groups: tuple[int, ...]  # for each of the kernel's functions
    extras: tuple[int, ...] = ()  # sizes that follow the spec's
    scratch: tuple[int, ...] = ()  # bytes of each buffer that follows the spec's


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def cut(length: int, pieces: int, unit: int) -> tuple[int, int]:
    """The length of a chunk, in whole units, and how many there are: at least one, and at most `pieces`."""
    chunk = ceil_div(length, max(pieces, 1) * unit) * unit
    return chunk, ceil_div(length, chunk)


def partials(spec: Spec, count: int) -> tuple[int, ...]:
    """The scratch for this many partial results of a spec's reductions."""
    return (8 * count,) * scratch_buffers(spec)


def aligned(address: Address, sizes: Sequence[int], axis: int) -> bool:
    """Whether each of its runs along the axis starts at a multiple of PACK."""
    others = (stride for other, stride in address.strides if other != axis)
    return sizes[address.offset] % PACK == 0 and all(stride != UNIT and sizes[stride] % PACK == 0 for stride in others)


def extents(spec: Spec, sizes: Sequence[int]) -> tuple[int, int]:
    """How many rows there are, and how many elements are reduced in each."""
    return math.prod(sizes[: spec.outer]), math.prod(sizes[spec.outer : spec.outer + spec.reduced])


def cost(spec: Spec, sizes: Sequence[int]) -> int:
    """Roughly, the instructions for each element of the loop."""
    nested = spec.outer + spec.reduced
    return sum(
        (instruction.detail.cost if instruction.kind == "op" else 1) * math.prod(sizes[a] for a in axes if a >= nested)
        for instruction, axes in zip(spec.instructions, spec.free_axes(), strict=True)
        if axes
    ) + len(spec.outputs)


def contracted(spec: Spec, sizes: Sequence[int], rows_too: bool) -> tuple[int, ...]:
    """The sums of products that use a multiply-add: those nested in a thread, and perhaps those along the rows."""
    sums = [(n, spec.instructions[n].detail[1]) for n in range(len(spec.instructions)) if factors(spec, n)]
    return tuple(
        number
        for number, axes in sums
        if (rows_too or axes != spec.reduced_axes) and math.prod(sizes[axis] for axis in axes) >= _CONTRACTED_FROM
    )


def held_bytes(spec: Spec, sizes: Sequence[int]) -> int:
    """What a row keeps in registers while it is walked: its own operands, and its results so far."""
    nested = spec.outer + spec.reduced
    return sum(
        max(instruction.dtype.itemsize, 4) * math.prod(sizes[axis] for axis in axes if axis >= nested)
        for instruction, axes in zip(spec.instructions, spec.free_axes(), strict=True)
        if instruction.kind in ("load", "gather", "reduce")
        and spec.outer - 1 in axes
        and not set(axes) & set(spec.reduced_axes)
    )


def sweeps(spec: Spec) -> int:
    """How often a row is walked."""
    return len(passes_of(spec)[1]) + stores_in_a_pass_of_its_own(spec)


def streams_rows(spec: Spec) -> bool:
    """Whether each row has data of its own along the reduced axes, which neighbouring lanes should then share."""
    loads = (axes for i, axes in zip(spec.instructions, spec.free_axes(), strict=True) if i.kind in ("load", "gather"))
    stores = ([axis for axis, _ in output.address.strides] for output in spec.outputs)
    return any(spec.outer - 1 in axes and set(axes) & set(spec.reduced_axes) for axes in (*loads, *stores))


def runs_across_rows(spec: Spec) -> bool:
    """Whether memory is consecutive from one row to the next, and not along a row."""
    addresses = [i.detail[1] for i in spec.instructions if i.kind == "load"]
    units = {axis for a in addresses if len(a.strides) > 1 for axis, stride in a.strides if stride < 0}
    return units == {spec.outer - 1}


def slides(spec: Spec) -> bool:
    """Whether its rows are windows that overlap, each one element on from the last, as in a convolution."""
    steps = [dict(i.detail[1].strides) for i in spec.instructions if i.kind == "load"]
    along = [step for step in steps if spec.outer - 1 in step and step.keys() & set(spec.reduced_axes)]
    return bool(along) and all(step[spec.outer - 1] == step.get(spec.reduced_axes[-1]) == UNIT for step in along)
