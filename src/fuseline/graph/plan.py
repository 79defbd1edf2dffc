"""From a log to a plan: the launches, the blocks of memory between them, and where each result ends up.

A plan depends on the entries and on which slots are still reachable, and on nothing else. It names
blocks by number and scalars by place, so it serves every later log that has the same key.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.entries import Entry
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.values import COMPUTED, Graph, Value, build_graph
from fuseline.graph.ir.view import View
from fuseline.graph.ops.table import RELU
from fuseline.graph.passes.blocks import Blocks, assign_blocks
from fuseline.graph.passes.fusion import Group, fuse
from fuseline.graph.passes.inlining import choose_stages
from fuseline.graph.passes.parts import lift_parts
from fuseline.graph.passes.recomputation import recompute_late
from fuseline.graph.passes.rematerialisation import Rematerialised, choose_rematerialised
from fuseline.graph.passes.rewrites import absorb_epilogues, share_repeats, skip_copies
from fuseline.graph.passes.spec import Spec, specify
from fuseline.graph.passes.stages import build_stages
from fuseline.graph.stencils.chains import chain_stencils


class Options(NamedTuple):
    whole_graph: bool = True  # otherwise every operation runs, alone and in program order
    fusion: bool = True
    streams: int = 1
    fast_math: bool = False
    stencils: bool = False  # steps of a stencil may become one kernel


class Product(NamedTuple):
    """A batch of matrix products. A bias is one dense row."""

    left: View
    right: View
    bias: bool = False
    relu: bool = False
    allow_tf32: bool = False  # a library may round float32 factors to TF32


class Stored(NamedTuple):
    """A value in memory that a step reads or writes."""

    entry: int
    block: int
    whole: View
    nbytes: int  # of a write in place, the region's


@dataclass(frozen=True)
class Step:
    work: Spec | Product | Call
    blocks: tuple[int, ...]  # in the order of the kernel's buffers
    scalars: tuple[int, ...]
    sizes: tuple[int, ...]
    entries: tuple[int, ...]  # the operations that it carries out
    reads: tuple[Stored, ...]  # with the old value, for a write in place
    writes: tuple[Stored, ...]
    refusals: tuple[tuple[int, str], ...]  # (entry, why that value was not fused into this step)


class RematInput(NamedTuple):
    """A stored value that a carried operation reads."""

    entry: int  # the entry that made it
    slot: int | None  # a reachable storage that holds it
    block: int | None  # None for an input that no step touches
    whole: View


class Carried(NamedTuple):
    """An operation of a rematerialised value, to be recorded again in the next log."""

    entry: int
    signature: Signature
    operands: tuple[int, ...]  # places among `remat_inputs`, followed by the earlier carried operations
    scalars: tuple[int, ...]
    reachable: bool  # the storage of slot `entry` gets this value


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    block_sizes: tuple[int, ...]
    inputs: tuple[tuple[int, int], ...]  # (block, slot)
    outputs: tuple[tuple[int, int, View], ...]  # (slot, block, the whole value)
    lasting: frozenset[int]  # blocks whose contents outlive the plan
    remat_inputs: tuple[RematInput, ...]
    carried: tuple[Carried, ...]

    @property
    def has_stencils(self) -> bool:
        return any(isinstance(step.work, Spec) and step.work.outline for step in self.steps)


def _step(group: Group, stored: Collection[Value], blocks: Blocks, target: Target, options: Options) -> Step:
    results = [value for value in group.members if value in stored]
    work: Spec | Product | Call
    if call := (first := next(iter(group.members))).call:
        operands = [operand.value for operand in first.operands]
        numbers = tuple(blocks.of[value] for value in operands if value.kind is not Kind.SCALAR)
        work, sizes, scalars = call, call.sizes, tuple(value.entry for value in operands if value.kind is Kind.SCALAR)
    elif group.library_call:
        left, right, *bias = results[0].operands
        work = Product(left.view, right.view, bool(bias), results[0].op is RELU, options.fast_math)
        numbers = (*(blocks.of[operand.value] for operand in results[0].operands), blocks.of[results[0]])
        scalars = sizes = ()
    else:
        work, arguments = specify(group, stored, target)
        numbers = tuple(blocks.of[value] for value in arguments.buffers)
        scalars, sizes = arguments.scalars, arguments.sizes
    return Step(
        work,
        numbers,
        scalars,
        sizes,
        entries=tuple(sorted({entry for member in group.members.values() for entry in member.stage.entries})),
        reads=tuple(Stored(v.entry, blocks.of[v], v.view, v.nbytes) for v in group.sources),
        writes=tuple(Stored(v.entry, blocks.of[v], v.view, (v.region or v.view).nbytes) for v in results),
        refusals=tuple((value.entry, f"{value.staged}, and {why}") for value, why in group.refusals),
    )


def _carry(
    graph: Graph, entries: Sequence[Entry], remats: dict[Value, Rematerialised], slots: dict[Value, int], blocks: Blocks
) -> tuple[tuple[RematInput, ...], tuple[Carried, ...]]:
    steps = sorted({step for remat in remats.values() for step in remat.steps}, key=lambda step: step.entry)
    stored = {source for remat in remats.values() for source in remat.inputs}
    remat_inputs = sorted(stored, key=lambda value: value.entry)
    places = {value: place for place, value in enumerate(remat_inputs)}
    carried: list[Carried] = []
    for step in steps:
        operands = graph.recorded[step]
        arrays = tuple(places[value] for value in operands if value.kind not in (Kind.SCALAR, Kind.POSITION))
        scalars = tuple(value.entry for value in operands if value.kind is Kind.SCALAR)
        places.setdefault(step, len(remat_inputs) + len(carried))
        carried.append(Carried(step.entry, entries[step.entry][0], arrays, scalars, step in remats))
    return tuple(RematInput(v.entry, slots.get(v), blocks.of.get(v), v.view) for v in remat_inputs), tuple(carried)


def make_plan(
    entries: Sequence[Entry], reachable: Collection[int], wanted: Collection[int], target: Target, options: Options
) -> Plan:
    """Every reachable slot is stored or rematerialised. The wanted ones are always stored."""
    graph, fusion = build_graph(entries), options.fusion and options.whole_graph
    slots = {graph.latest[slot]: slot for slot in reachable}
    remats = choose_rematerialised(graph, (value for value, slot in slots.items() if fusion and slot not in wanted))
    kept = dict.fromkeys(value for value in slots if value not in remats)
    for remat in remats.values():
        kept.update(dict.fromkeys(sorted(remat.inputs, key=lambda value: value.entry)))

    if options.whole_graph:
        if fusion:
            skip_copies(graph.needed_by(kept), kept)
        share_repeats(graph.needed_by(kept))
        if fusion:
            absorb_epilogues(graph.needed_by(kept), kept, target)
        if fusion and options.stencils:
            lift_parts(graph, kept)
        if fusion and target.simt:
            recompute_late(graph, kept)
    roots = [*kept] if options.whole_graph else [*kept, *(v for v in graph.latest.values() if v.kind in COMPUTED)]
    values = graph.needed_by(roots)
    for value in roots:
        value.stage("the program still holds it")
    if not fusion:
        for value in values:
            if value.inlined and entries[value.entry][0].kind is value.kind:
                value.stage("it is an operation of its own")
    choose_stages(values, target)
    groups = fuse(build_stages(values, roots), kept, target, fusion)
    if fusion and options.stencils:
        groups = chain_stencils(groups, kept, target)
    stored = {*roots} | {source for group in groups for source in group.sources}
    stored.update(result for group in groups for value in group.members for result in value.results)
    for value in [value for value in remats if value in stored]:
        del remats[value]
        kept[value] = None

    blocks = assign_blocks(groups, stored, kept, slots, side_by_side=options.streams > 1)
    remat_inputs, carried = _carry(graph, entries, remats, slots, blocks)
    return Plan(
        steps=tuple(_step(group, stored, blocks, target, options) for group in groups),
        block_sizes=tuple(blocks.sizes),
        inputs=tuple(blocks.inputs.items()),
        outputs=tuple((s, blocks.of[v], v.view) for v, s in slots.items() if v in kept and v.kind is not Kind.INPUT),
        lasting=frozenset(blocks.of[value] for value in kept if value in blocks.of),
        remat_inputs=remat_inputs,
        carried=tuple(carried),
    )
