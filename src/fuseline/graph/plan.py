"""From a log to a plan: the launches, the blocks of memory between them, and where each result ends up.

A plan depends on the entries and on which slots are still reachable, and on nothing else. It names
blocks by number and scalars by place, so it serves every later log that has the same key.

The passes give a draft, which holds no size, and its figures, so that `resizing` can give one draft other figures.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.entries import Entry
from fuseline.graph.ir.numbering import Numbering
from fuseline.graph.ir.signature import Kind, Signature
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.values import COMPUTED, Graph, Value, build_graph
from fuseline.graph.ir.view import View
from fuseline.graph.ops.table import RELU
from fuseline.graph.passes.blocks import Blocks, Lifetimes, find_lifetimes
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


class _DraftProduct(NamedTuple):
    left: int
    right: int
    options: tuple[bool, bool, bool]


class _DraftStep(NamedTuple):
    work: Spec | _DraftProduct | int  # for a call, its entry
    buffers: list[int]
    scalars: tuple[int, ...]
    entries: tuple[int, ...]
    reads: list[int]
    writes: list[int]
    refusals: tuple[tuple[int, str], ...]


class Draft(NamedTuple):
    """A plan that names stored values in place of blocks, and views by their places among the figures."""

    steps: list[_DraftStep]
    lifetimes: Lifetimes
    outputs: list[tuple[int, int]]  # (slot, value)
    kept: list[int]
    remat_inputs: list[tuple[int, int | None]]  # (value, slot)
    carried: list[tuple[int, tuple[int, ...], tuple[int, ...], bool]]  # each `Carried` but for its signature
    values: list[tuple[int, int, int]]  # (entry, the whole, the region that is written)


class Figures(NamedTuple):
    views: Sequence[View]
    sizes: Sequence[tuple[int, ...]]  # by step


class _Drafter:
    def __init__(self, stored: Collection[Value], target: Target, options: Options) -> None:
        self.stored, self.target, self.options = stored, target, options
        self.numbers, self.views = Numbering[Value](), Numbering[View]()
        self.sizes: list[tuple[int, ...]] = []
        self._specs: dict[Spec, Spec] = {}  # Equal ones become one object, which is quick to recognise.

    def step(self, group: Group) -> _DraftStep:
        results, number = [value for value in group.members if value in self.stored], self.numbers.__getitem__
        work: Spec | _DraftProduct | int
        buffers: Sequence[Value]
        scalars = sizes = tuple[int, ...]()
        if (first := next(iter(group.members))).call:
            operands = [operand.value for operand in first.operands]
            work, buffers = first.entry, [value for value in operands if value.kind is not Kind.SCALAR]
            scalars = tuple(value.entry for value in operands if value.kind is Kind.SCALAR)
        elif group.library_call:
            left, right, *bias = results[0].operands
            options = bool(bias), results[0].op is RELU, self.options.fast_math
            work = _DraftProduct(self.views[left.view], self.views[right.view], options)
            buffers = [*(operand.value for operand in results[0].operands), results[0]]
        else:
            spec, (buffers, scalars, sizes) = specify(group, self.stored, self.target)
            work = self._specs.setdefault(spec, spec)
        self.sizes.append(sizes)
        return _DraftStep(
            work,
            list(map(number, buffers)),
            scalars,
            entries=tuple(sorted({entry for member in group.members.values() for entry in member.stage.entries})),
            reads=list(map(number, group.sources)),
            writes=list(map(number, results)),
            refusals=tuple((value.entry, f"{value.staged}, and {why}") for value, why in group.refusals),
        )


def _carry(
    graph: Graph, remats: dict[Value, Rematerialised]
) -> tuple[list[Value], list[tuple[int, tuple[int, ...], tuple[int, ...], bool]]]:
    steps = sorted({step for remat in remats.values() for step in remat.steps}, key=lambda step: step.entry)
    remat_inputs = list({source: None for remat in remats.values() for source in remat.inputs})
    places = {value: place for place, value in enumerate(remat_inputs)}
    carried: list[tuple[int, tuple[int, ...], tuple[int, ...], bool]] = []
    for step in steps:
        operands = graph.recorded[step]
        arrays = tuple(places[value] for value in operands if value.kind not in (Kind.SCALAR, Kind.POSITION))
        scalars = tuple(value.entry for value in operands if value.kind is Kind.SCALAR)
        places.setdefault(step, len(remat_inputs) + len(carried))
        carried.append((step.entry, arrays, scalars, step in remats))
    return remat_inputs, carried


def draft_plan(
    entries: Sequence[Entry], reachable: Collection[int], wanted: Collection[int], target: Target, options: Options
) -> tuple[Draft, Figures]:
    """Every reachable slot is stored or rematerialised. The wanted ones are always stored."""
    graph, fusion = build_graph(entries), options.fusion and options.whole_graph
    slots = {graph.latest[slot]: slot for slot in sorted(reachable)}
    remats = choose_rematerialised(graph, (value for value, slot in slots.items() if fusion and slot not in wanted))
    kept = dict.fromkeys(value for value in slots if value not in remats)
    for remat in remats.values():
        kept.update(remat.inputs)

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

    drafter, (remat_inputs, carried) = _Drafter(stored, target, options), _carry(graph, remats)
    numbers, views = drafter.numbers, drafter.views
    draft = Draft(
        steps=list(map(drafter.step, groups)),
        lifetimes=find_lifetimes(groups, stored, kept, slots, numbers, side_by_side=options.streams > 1),
        outputs=[(slot, numbers[v]) for v, slot in slots.items() if v in kept and v.kind is not Kind.INPUT],
        kept=[numbers[value] for value in kept],
        remat_inputs=[(numbers[value], slots.get(value)) for value in remat_inputs],
        carried=carried,
        values=[(value.entry, views[value.view], views[value.region or value.view]) for value in numbers],
    )
    return draft, Figures([View.flat(v.numbers, v.dtype) if v.loop_variant else v for v in views], drafter.sizes)


def finish_plan(draft: Draft, figures: Figures, entries: Sequence[Entry], places: Sequence[int]) -> Plan:
    """`places` says where in the log each of the draft's entries is."""
    views, nbytes = figures.views, [view.nbytes for view in figures.views]
    blocks = Blocks(draft.lifetimes, [nbytes[whole] for _, whole, _ in draft.values])
    read, written, steps = {}, {}, []
    for value, block in blocks.of.items():
        entry, whole, region = draft.values[value]
        read[value] = own = Stored(places[entry], block, views[whole], nbytes[whole])
        written[value] = own if region == whole else own._replace(nbytes=nbytes[region])
    for step, sizes in zip(draft.steps, figures.sizes, strict=True):
        work: Spec | Product | Call
        if isinstance(step.work, int):
            work = call = entries[places[step.work]][0].call
            sizes = call.sizes
        elif isinstance(step.work, _DraftProduct):
            work = Product(views[step.work.left], views[step.work.right], *step.work.options)
        else:
            work = step.work
        taken = tuple([blocks.of[value] for value in step.buffers])
        reads, writes = tuple([read[value] for value in step.reads]), tuple([written[value] for value in step.writes])
        refusals = tuple([(places[entry], why) for entry, why in step.refusals])
        done = tuple([places[entry] for entry in step.entries])
        steps.append(Step(work, taken, step.scalars, sizes, done, reads, writes, refusals))
    remat_inputs = []
    for value, slot in draft.remat_inputs:
        (entry, whole, _), holder = draft.values[value], None if slot is None else places[slot]
        remat_inputs.append(RematInput(places[entry], holder, blocks.of.get(value), views[whole]))
    return Plan(
        steps=tuple(steps),
        block_sizes=tuple(blocks.sizes),
        inputs=tuple((block, places[slot]) for block, slot in blocks.inputs.items()),
        outputs=tuple(sorted((places[slot], blocks.of[value], read[value].whole) for slot, value in draft.outputs)),
        lasting=frozenset(blocks.of[value] for value in draft.kept if value in blocks.of),
        remat_inputs=tuple(remat_inputs),
        carried=tuple(Carried(places[own[0]], entries[places[own[0]]][0], *own[1:]) for own in draft.carried),
    )


def make_plan(
    entries: Sequence[Entry], reachable: Collection[int], wanted: Collection[int], target: Target, options: Options
) -> Plan:
    return finish_plan(*draft_plan(entries, reachable, wanted, target, options), entries, range(len(entries)))
