"""Compile a region's source to LLVM assembly, for the values that its variables have now."""

from __future__ import annotations

import ast
import ctypes
import gc
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import CellType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fuseline.codegen import ir, regions
from fuseline.codegen.printers.llvm_region import print_region
from fuseline.graph.ir.target import Target
from fuseline.graph.ops.scalar import I64, constant
from fuseline.guards import Opaque, Slot
from fuseline.interop.tiers import tier
from fuseline.loops import resume
from fuseline.loops.forms.arrays import overlaps
from fuseline.loops.forms.objects import as_real, stand_in
from fuseline.loops.model.code import FUEL, Code, Costs, Elsewhere, Given
from fuseline.loops.model.offload import REQUEST, Offload
from fuseline.loops.model.values import ANYWHERE, MISSING, Group, Unsupported
from fuseline.loops.model.variables import Item, Key
from fuseline.loops.session import Layout, Readers, Visible
from fuseline.loops.teams.handover import for_the_host
from fuseline.loops.walk.boxing import SESSION
from fuseline.loops.walk.callouts import Adapter
from fuseline.loops.walk.context import Fetch, Frame, Local, Scope
from fuseline.loops.walk.entry import Entry
from fuseline.loops.walk.gpu_loops import GpuLoops
from fuseline.loops.walk.repetition import Loops
from fuseline.loops.walk.statements import RESULT
from fuseline.loops.walk.syntax import Source
from fuseline.profiling.loops import Notes

_MOST_PASSES = 24
_MOST_STATEMENTS = 60_000  # of the loop IR, which LLVM takes some seconds for


@dataclass
class Lowered:
    """It refers to none of the program's arrays."""

    text: str
    guard: Callable[..., Any]  # from the variables and the cells, to what it found and to all that it read
    layout: Layout
    given: Sequence[tuple[int, Given]]  # by slot
    objects: Sequence[Any]  # that native code has the addresses of
    keys: dict[Key, int]  # the number of each variable's reader
    exits: dict[int, tuple[Frame, ...]]
    costs: Costs
    arrays: int  # how many it takes from Python
    notes: Notes
    is_a_loop: bool
    kernels: Sequence[tuple[ir.Kernel, list[int]]]  # for a GPU


# What a region finds when it is entered: the globals, its own variables and its cells.
Start: TypeAlias = tuple[dict[str, Any], dict[str, Any], dict[str, CellType]]


class TooEarly(Exception):
    """Its argument is the number of iterations that would pay for compiling."""


class Options(NamedTuple):
    target: Target
    is_general: bool  # whether to take less for granted
    learnt: dict[ast.AST, Any]  # by call-out or target: an example of its value
    types: dict[str, set[type]]  # by name: those of the numbers that it has held on entry
    approve: Callable[[Costs, Notes], bool]  # After each pass it says whether threads pay, or raises to end the work.
    is_eager: bool
    offload: Offload | None = None


def lower(source: Source, start: Start, options: Options) -> Lowered:
    """The compiler's own objects hold the program's, so they are collected at once."""
    collects = gc.isenabled()
    gc.disable()
    try:
        return _lower(source, start, options)
    except (Opaque, RecursionError) as error:
        refusal: Exception = Unsupported(str(error))
    except (Unsupported, TooEarly, Elsewhere) as error:
        refusal = type(error)(*error.args)  # Its traceback would hold them too.
    finally:
        gc.collect(0)
        if collects:
            gc.enable()
    try:
        raise refusal
    finally:
        del refusal


def _leave_float64_to_the_cpu(code: Code, entry: Entry) -> None:
    """If the GPU lacks it. Plans would go to the CPU too, so the CPU's own costs are to decide."""
    if code.offload and code.offload.lacks_float64(example for _, _, example in entry.arrays):
        raise Elsewhere(code.costs)


def _lower(source: Source, start: Start, options: Options) -> Lowered:
    code = Code(options.target.lanes, 1 if options.offload else options.target.threads, options.offload)
    entry = Entry(code, options.is_general, options.types)
    names, variables, own_cells = start
    frame, closure = entry.reads.root(variables, "the variables"), entry.reads.root(own_cells, "the cells")
    code.takes_ours = tier.records
    lowering, dry = GpuLoops(code, entry, frame), True
    lowering.learnt, lowering.is_eager = options.learnt, options.is_eager
    lowering.shares = bool(options.offload and options.offload.is_native and options.offload.may_spread)
    for _ in range(_MOST_PASSES):
        cells: dict[str, Fetch] = {name: partial(entry.reads.item, closure, name, name) for name in own_cells}
        lowering.begin(Scope(source, (), names, cells, result=Local((), RESULT)), dry)
        code.costs.bytes_on_host = entry.nbytes[0]
        try:
            lowering.region()
        except Unsupported:
            _leave_float64_to_the_cpu(code, entry)
            raise
        _leave_float64_to_the_cpu(code, entry)
        code.costs.bytes_on_host, code.costs.bytes_on_device = entry.nbytes
        if offload := code.offload:
            stale = set(offload.on_host) if ANYWHERE in code.written else code.written & offload.on_host.keys()
            lowering.variables.is_settled &= stale.isdisjoint(offload.read_on_host)
            offload.on_host = {origin: x for origin, x in offload.on_host.items() if origin not in stale}
        if lowering.completes:
            given = [example.size for _, _, example in entry.arrays]
            is_made_here = code.costs.largest >= max(tier.least, 4 * max(given, default=0))
            code.costs.stays_real = not (code.takes_ours or is_made_here)
            may_lack = dry and offload is not None and not offload.has_float64  # Only its kernels will show that.
            if (
                not may_lack
                and options.approve(code.costs, lowering.notes)
                and not lowering.shares
                and code.threads > 1
            ):
                lowering.shares, lowering.variables.is_settled = True, False
        elif lowering.variables.is_settled:
            left = (f"line {line} {text}" for (_, line), text in lowering.notes.items() if "left" in text)
            raise Unsupported(next(left, "it never repeats"))
        if lowering.variables.is_settled and not dry:
            return _finished(lowering, code.blocks[0])
        dry = not lowering.variables.is_settled
    raise Unsupported("variables whose types do not settle")


def _finished(lowering: Loops, body: list[Any]) -> Lowered:
    code, entry, variables = lowering.code, lowering.entry, lowering.variables
    with code.entering():
        variables.fill_homes()
        arrays_at = {place: array for place, array, _ in entry.arrays}
        for first, second in entry.pairs_to_keep_apart() if code.offload else ():
            code.check(~overlaps(arrays_at[first], [arrays_at[second]]))
        code.add(ir.Assign(code.fuel, constant(FUEL, I64)))
    entry.written |= code.written
    whole = [*code.prologue, *body, regions.Exit(0)]
    whole = for_the_host(code, whole, whole) if code.offload else whole
    if (size := _size(whole)) > _MOST_STATEMENTS:
        raise Unsupported(f"{size:,} steps, which is too long to compile")
    keys = {key: number for number, key in enumerate(variables.assigned)}
    readers = [Readers(variables.tag_slot(key), _texts(lowering, key, keys)) for key in keys]
    visible = [
        Visible(x, entry.index_of(x.holder), n, variables.dirty_slot(x)) for x, n in keys.items() if type(x) is Slot
    ]
    slots = {name: code.slot(name) for name in ("found", "session", "stale", "adapters")}
    slots |= {"request": code.slot(*REQUEST)} if code.offload else {}
    adapters: list[Any] = []
    syncs = lowering.has_items_as_variables or any(each.slot.holder in entry.objects for each in visible)
    adapters += [partial(_first_call, adapters, syncs, lowering.learnt, *pair) for pair in enumerate(lowering.adapters)]
    objects, words = code.initial | {slots["adapters"]: adapters}, (ctypes.c_int64 * code.slots)()
    for slot, value in objects.items():
        words[slot] = id(value)
    guard, probe = _guards(entry, {each.slot for each in visible})
    layout = Layout(code.roots, words, slots, lowering.boxer.constants, readers, visible, probe)
    given = [(slot, value) for slot, value in objects.items() if type(value) is Given]
    exits = {number: frames for frames, number in lowering.exits.items()}
    return Lowered(
        print_region(whole),
        guard,
        layout,
        given,
        [*objects.values(), *adapters],
        keys,
        exits,
        replace(code.costs, shareable=0 if lowering.shares or code.threads == 1 else code.costs.shareable),
        len(entry.arrays),
        lowering.notes,
        lowering.scope.source.loop is not None,
        code.offload.kernels if code.offload else (),
    )


def _first_call(adapters: list[Any], syncs: bool, learnt: Any, number: int, adapter: Adapter, session: Any) -> Any:
    """A result that native code could have used, had it known, makes it leave so that it can be compiled again."""
    adapters[number] = function = resume.adapter_for(adapter, syncs)
    result = function(session)
    if adapter.is_watched and result is not None and (example := stand_in(result)) is not MISSING:
        learnt[adapter.at] = example
        session.ints[session.layout.slots["stale"]] = 1
    return result


def _size(body: Sequence[Any]) -> int:
    inner = (getattr(each, field, ()) for each in body for field in ("body", "then", "otherwise"))
    return len(body) + sum(map(_size, filter(None, inner)))


def _texts(lowering: Loops, key: Key, keys: dict[Key, int]) -> dict[int, str]:
    """By tag, the expression for a variable's value."""
    texts = {}
    for value in lowering.variables.assigned[key].values():
        items = [
            f"{SESSION}.read({keys[Item(key, n)]})" for n in range(len(value.items) if isinstance(value, Group) else 0)
        ]
        if tag := lowering.code.tag_of(value):
            texts[tag] = lowering.boxer.from_slots(value, lowering.variables.homes(key, value), items)
    return texts


def _guards(entry: Entry, assigned: set[Slot]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The guard, and a probe that only reads. A session watches the variables that native code assigns."""
    absences, guard = entry.reads.absences(assigned), entry.reads.guard()
    fetches = [line for line in guard.lines if re.match(r"v\d+ = ", line)]
    read = "(" + "".join(f"{line.partition(' ')[0]}, " for line in fetches) + "".join(f"{x}, " for x in absences) + ")"
    found = "(" + "".join(f"{expression}, " for expression in entry.found) + ")"
    lines = [*guard.lines, f"found = {found}"]
    apart = () if entry.code.offload else entry.pairs_to_keep_apart()  # There the prologue has the addresses.
    lines += [f"if may_share(found[{first}], found[{second}]): FAIL" for first, second in apart]
    whole = guard._replace(lines=lines).compiled(f"found, {read}", as_real=as_real, may_share=np.may_share_memory)
    return whole, guard._replace(lines=fetches or ["pass"]).compiled(read)
