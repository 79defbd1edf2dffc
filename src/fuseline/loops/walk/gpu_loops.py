"""Let a GPU run a whole loop: independent iterations side by side, and any others as a persistent kernel."""

from __future__ import annotations

import ast
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from fuseline.codegen import ir
from fuseline.codegen.regions import memory_at
from fuseline.graph.ops.dtypes import INT64, DType
from fuseline.graph.ops.scalar import I64, INDEX32, Expr, Type, constant, select
from fuseline.guards import Place
from fuseline.interop.loop_hooks import jumps_out
from fuseline.loops.forms import arrays, driver, nests
from fuseline.loops.forms.iteration import Items
from fuseline.loops.forms.launches import FUEL_A_STEP, ONE_THREAD_UP_TO, parts_of
from fuseline.loops.forms.team import as_word, from_word
from fuseline.loops.model import poly
from fuseline.loops.model.code import FALSE, FUEL, HANDOVER_NS, Code, Costs, Serial, Task, all_hold
from fuseline.loops.model.offload import STATE_WORDS, Persistent, Word
from fuseline.loops.model.poly import LONGEST, ONE, ZERO, Poly
from fuseline.loops.model.values import MISSING, Array, OneOf, dense_strides
from fuseline.loops.model.variables import Key, choices_of
from fuseline.loops.teams import iterations
from fuseline.loops.teams.translation import HostOnly, Translation
from fuseline.loops.walk.context import Local
from fuseline.loops.walk.entry import Entry
from fuseline.loops.walk.parallel import Iteration, Parallel, Round, cross, dependences

_COMPILING_NS, _STEP_COMPILING_NS = 60_000_000, 6_000_000  # for a team's kernel, and for each step in it
_ROUND_NS = 3 * HANDOVER_NS  # to copy what a round writes, launch it, and read its variables
_WAVES = 4  # times that a round may fill the device
_SCRATCH = 64 << 20  # bytes that the tasks of a round make in all
# Of the words that a round gives back. Those that follow count the iterations up to the last that set each variable.
_FAILED, _FUEL_USED, _FIRST_VARIABLE = range(3)


@dataclass
class _Spread:
    """The values that a round's tasks take from the host, which makes them only once it knows what they need."""

    number: Expr = field(default_factory=lambda: Expr("variable", I64))  # of the task, which the kernel makes
    flags: Expr = field(default_factory=lambda: Expr("variable", I64))
    areas: Expr = field(default_factory=lambda: Expr("variable", I64))  # for the variables of each task
    scratch: list[tuple[DType, Poly, Expr, Expr]] = field(default_factory=list)  # a task's room, the owner and the data
    slots: dict[int, int] = field(default_factory=dict)  # the place of each in an area
    uncertain: list[Key] = field(default_factory=list)  # the variables that only some iterations set


class GpuLoops(Parallel):
    def __init__(self, code: Code, entry: Entry, frame: Place) -> None:
        super().__init__(code, entry, frame)
        self._spread: dict[Hashable, tuple[float, float]] = {}  # by loop: the time for all iterations, and their count

    def on_a_gpu(self, name: Hashable, body: list[Any], leaving: int, before: Costs, is_region: bool) -> Any:
        code, costs, offload = self.code, self.code.costs, driver.offload_of(self.code)
        if name in self._spread:
            whole, trips = self._spread.pop(name)
            costs.native = before.native + (own := code.weight * whole / (trips if is_region else 1))
            costs.persistent = before.persistent + own + HANDOVER_NS * code.weight
            return ir.Repeat(body)
        own = costs.persistent - before.persistent + HANDOVER_NS * code.weight / (offload.trips if is_region else 1)
        if not offload.cooperating or not (own < 0.8 * (costs.native - before.native) or self.is_eager):
            return ir.Repeat(body)
        costs.native = before.native + own
        costs.compiling += _COMPILING_NS + (costs.compiling - before.compiling) * _STEP_COMPILING_NS / 45_000_000
        return Persistent(body, leaving, self.is_eager)

    def share(self, loop: ast.For, items: Items, place: Poly, counter: ir.Variable, position: Local) -> bool:
        code, name, spread = self.code, (self.scope.key, loop, *self.copies), _Spread()
        if (offload := code.offload) is None:
            return super().share(loop, items, place, counter, position)
        if not self.shares or code.task or name in self._serial or jumps_out(loop):
            return False
        try:
            steps, found = code.steps, self.round(name, loop, items, partial(self._task, spread, place))
            written, apart = dependences(found.task, may_cross=True)
            threads = 1 if found.costs.largest <= ONE_THREAD_UP_TO else offload.group
            at_once, left = max(offload.target.threads // max(2 * threads, 8), 1), items.length() - place
            room = sum(
                (room * dtype.itemsize for dtype, room, _, _ in spread.scratch), Poly.of(8 * len(spread.slots) + 1)
            )
            most = poly.smaller(poly.larger(poly.quotient(Poly.of(_SCRATCH), room), ONE), Poly.of(2 * _WAVES * at_once))
            count, trips = poly.smaller(most, left).within(1, LONGEST), max(items.length().example, 1)
            waves, rounds = (-(-trips // each) for each in (min(at_once, most.example), most.example))
            whole = rounds * _ROUND_NS + max(waves * found.nanoseconds, trips * found.costs.on_device)
            pays = self.is_eager or whole < trips * found.costs.persistent
            if not (pays and written and self._fits_the_loop(found.results)) or len(spread.slots) > STATE_WORDS // 2:
                return False
            kernel = None if code.dry else iterations.kernel_for(code, found.body, threads, spread.number, count.expr)
        except (Serial, HostOnly):
            self._serial.add(name)
            self.variables.is_settled &= code.dry
            return False
        parts = [self._part(slab, found.task.counter, place, count) for slab in written]
        crossed = {slab.array.key: slab.array for slab in written if any(cross(slab, other) for other in written)}
        saved = [part for slab, (part, _) in zip(written, parts, strict=True) if slab.array.key not in crossed]
        least = 0 if self.is_eager else int((_ROUND_NS + found.nanoseconds) / max(found.costs.persistent, 1))
        conditions = [
            left.expr > least,
            *(inside for _, inside in parts),
            *(~arrays.overlaps(a, [b]) for a, b in apart),
        ]
        groups, costs = count if threads > 1 else parts_of(count, iterations.ALONE), replace(code.costs)

        def attempt() -> None:
            first = len(code.temporaries)
            copies = [(part, arrays.copied(code, part)) for part in (*saved, *crossed.values())]
            with code.when(self._launch(spread, kernel, count, groups)):
                fuel = self._merge_areas(spread, found, count)
                code.release_temporaries(first)
                self._allow_for_views(found)
                self.go_on_from(place + count, counter, position, fuel)
            for part, copy in copies:
                nests.write(code, part, arrays.as_map(copy))
            code.do("Py_DecRef", driver.ask(code, "note_failed_round"))
            code.check(FALSE)

        bindings, weight, code.weight = self.variables.bindings.copy(), code.weight, 0
        with code.when(all_hold(conditions)):
            self._between_iterations(loop, attempt)
        self.variables.bindings, code.weight, code.costs.largest = bindings, weight, costs.largest
        code.costs.compiling += _COMPILING_NS + _STEP_COMPILING_NS * (code.steps - steps)
        code.costs.is_shared, self._spread[name] = True, (whole, trips)
        return True

    def _allocate(
        self, spread: _Spread, task: Task, dtype: DType, shape: Sequence[Poly], order: Sequence[int]
    ) -> Array:
        """A task's part of an array that the host makes. In an inner loop there are two, as one may be in use."""
        code, size = self.code, poly.product(shape)
        room = size if size.born < task.moment else Poly.of(2 << max(size.example, 8).bit_length())
        code.require_at_least(room - size)
        spread.scratch += [
            (dtype, room, Expr("variable", I64), Expr("variable", I64)) for _ in range(1 + bool(task.loops))
        ]
        (*_, owner, data), (*_, other, others) = spread.scratch[-1 - bool(task.loops)], spread.scratch[-1]

        def in_use(team: Translation) -> ir.State:
            team.hazards.note_new(array)
            return team.holds(team.own(owner)), team.holds(team.own(other))

        code.do("take", root := code.temporary(), constant(0, I64))
        first, second = code.twofold(lambda: (FALSE, FALSE), in_use)
        code.check(~(first & second) if task.loops else ~FALSE)
        own, start = (select(first, b, a) if task.loops else a for a, b in ((owner, other), (data, others)))
        code.do("hold", root, own)
        address, origin = code.atom(start + spread.number * (room * dtype.itemsize).expr), ("task", code.site)
        array = Array(dtype, tuple(shape), dense_strides(shape, order), address, code.atom(own), frozenset([origin]))
        driver.offload_of(code).beginnings.add(address)
        task.made[array.owner] = origin
        return array

    def _task(self, spread: _Spread, place: Poly, task: Task, iteration: Iteration) -> None:
        code, variables, done = self.code, self.variables, ir.Block()
        task.allocate = partial(self._allocate, spread, task)

        def note(team: Translation, word: int, value: Expr, only: Expr) -> ir.State:
            """Most tasks find that another has put as much there already."""
            flags, index = memory_at(team.own(spread.flags), I64), constant(word, INDEX32)
            with team.when(team.is_first & team.own(only) & (team.load(flags, index, None) < team.own(value))):
                team.add(ir.Atomic(None, "max", flags, index, team.own(value)))
            return ()

        def give(team: Translation) -> ir.State:
            area = memory_at(team.own(spread.areas + spread.number * (8 * len(words))), I64)
            for slot, word in words.items():
                team.store(area, constant(spread.slots[slot], INDEX32), as_word(team.own(word)), team.is_first)
            for number, key in enumerate(spread.uncertain, _FIRST_VARIABLE):
                note(team, number, spread.number + 1, words[variables.tag_slot(key)].ne(0))
            return note(team, _FUEL_USED, used, ~FALSE)

        with code.block(done.body):
            with code.block(task.failed.body):
                code.add(ir.Assign(code.fuel, constant(FUEL, I64)))
                iteration(place.expr + spread.number)
                results, used = self.results_of(task), FUEL - code.read(code.fuel)
                words = {
                    slot: x for key, value in results.items() for slot, x in variables.words_of(key, value).items()
                }
                spread.slots = {slot: number for number, slot in enumerate(words)}
                spread.uncertain = [key for key, value in results.items() if MISSING in choices_of(value)]
                code.twofold(tuple, give)
                code.add(ir.Break(done))
            code.add(task.failed)
            code.twofold(tuple, lambda team: note(team, _FAILED, constant(1, I64), ~FALSE))
        code.add(done)

    def _launch(self, spread: _Spread, kernel: tuple[ir.Kernel, list[Expr]] | None, count: Poly, groups: Poly) -> Expr:
        """Whether every task has succeeded."""
        code, length, works = self.code, _FIRST_VARIABLE + len(spread.uncertain), ir.Variable(FALSE.type)
        made = [(spread.flags, driver.word(code, Word.WORKSPACE))]
        made += [(spread.areas, arrays.allocate(code, INT64, [count * len(spread.slots)]).address.expr)]
        for dtype, room, owner, data in spread.scratch:
            array = arrays.allocate(code, dtype, [count * room + 1])
            made += [(owner, (array.owner or ZERO).expr), (data, array.address.expr)]
        for wanted, value in made:
            code.add(ir.Assign(cell := ir.Variable(I64), value), ir.Read(wanted, cell))
        for word in range(length):
            code.put(driver.exchanged(code) + word, constant(0, I64))
        code.add(ir.Assign(works, FALSE))
        if kernel is not None:
            with code.when(driver.launch_on_state(code, *kernel, groups.expr, (spread.flags, length), False)):
                found = driver.download(code, spread.flags, constant(8 * length, I64))
                code.add(ir.Assign(works, code.load(found, I64, 8 * _FAILED).eq(0)))
        return code.read(works)

    def _merge_areas(self, spread: _Spread, found: Round, count: Poly) -> Expr:
        """Each variable comes from the last iteration that set it. Gives the fuel that the round has used."""
        code, at_hand, nbytes = self.code, ir.Variable(I64), 8 * len(spread.slots)
        words = code.address_of(driver.exchanged(code))
        fuel = 2 * code.load(words, I64, 8 * _FUEL_USED) + 8 * FUEL_A_STEP
        counts = {key: code.load(words, I64, 8 * word) for word, key in enumerate(spread.uncertain, _FIRST_VARIABLE)}

        def word(slot: int, type: Type) -> Expr:
            return from_word(code.load(words, I64, 8 * spread.slots[slot]), type)

        code.add(ir.Assign(at_hand, constant(0, I64)))
        for key, value in sorted(found.results.items(), key=lambda item: item[0] in counts):
            with code.when((upto := counts.get(key, count.expr)) > 0):
                with code.when(code.read(at_hand).ne(upto)):
                    driver.download(code, spread.areas + (upto - 1) * nbytes, constant(nbytes, I64))
                    code.add(ir.Assign(at_hand, upto))
                self.variables.take_from(word, {key: value})
        return fuel

    def _allow_for_views(self, found: Round) -> None:
        """An array that a task has made is a view of what the host made for all of them."""
        made, variables = set(found.task.made.values()), self.variables
        for key, value in found.results.items():
            if any(isinstance(choice, Array) and choice.origins & made for choice in choices_of(value)):
                now = variables.get(key)
                choices = [variables.as_any_view(key, each) for each in choices_of(now)]
                variables.bindings[key] = OneOf(now.tag, choices) if isinstance(now, OneOf) else choices[0]
