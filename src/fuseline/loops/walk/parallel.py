"""Run the iterations of a `for` loop side by side, where each writes only to its own row, column or element.

The threads take a *round* of iterations at a time, each task with variables of its own, which are merged in order
afterwards. If any check fails, what the round wrote is put back, and the loop goes on one iteration at a time.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from fuseline.codegen import ir
from fuseline.graph.ops.scalar import F64, I64, Expr, Type, constant, select
from fuseline.guards import Place
from fuseline.interop.loop_hooks import jumps_out
from fuseline.loops.forms import arrays, nests, views
from fuseline.loops.forms.iteration import Items
from fuseline.loops.forms.nests import MOST_TASKS
from fuseline.loops.model import poly
from fuseline.loops.model.code import FUEL, Code, Costs, Given, Serial, Task, all_hold
from fuseline.loops.model.poly import LONGEST, ONE, Poly
from fuseline.loops.model.values import MISSING, Array, Slab, integer
from fuseline.loops.model.variables import Bindings, Key, choices_of
from fuseline.loops.walk.context import Local, Target
from fuseline.loops.walk.entry import Entry
from fuseline.loops.walk.repetition import Loops

_TASKS_A_THREAD = 4
_TASK_NS, _ROUND_NS = 50_000, 20_000  # the first size of a task, and the least work that is shared
_TASK_FUEL = 8 * FUEL  # A task that takes more has failed, since nothing can interrupt it.
_WORK_A_BYTE = 0.3  # nanoseconds, below which saving a copy of what is written costs more than threads gain


class Round(NamedTuple):
    body: list[ir.Statement]
    task: Task
    results: Bindings
    costs: Costs  # of an iteration

    @property
    def nanoseconds(self) -> float:
        return max(self.costs.native, 0.5)


Iteration: TypeAlias = Callable[[Expr], None]


def _is_invariant(array: Array, moment: int) -> bool:
    return all(part.born < moment for part in (array.address, *array.shape, *array.strides))


def _is_a_tasks_own(array: Array, task: Task) -> bool:
    """The parts that a join writes have no origin."""
    return array.owner in task.made or (bool(array.origins) and array.origins <= set(task.made.values()))


def cross(a: Slab, b: Slab) -> bool:
    """Whether they are a row and a column from one place on the diagonal, both towards the same corner."""
    is_same = (a.array.key, a.array.shape, a.place, a.side) == (b.array.key, b.array.shape, b.place, b.side)
    return is_same and a.side != 0 and a.axis != b.axis


def dependences(task: Task, may_cross: bool = False) -> tuple[list[Slab], list[tuple[Array, Array]]]:
    """What is written, and the pairs of arrays that must not overlap."""
    slabs: dict[Hashable, tuple[Slab, bool]] = {}
    for array, is_written in (x for x in task.accesses if not _is_a_tasks_own(x[0], task)):
        slab = array.slab or Slab(array, None, ONE)
        if not _is_invariant(slab.array, task.moment) or (is_written and slab.axis is None):
            raise Serial
        key = slab.array.key, slab.array.shape, slab.axis, slab.place
        known, was_written = slabs.get(key, (slab, False))
        slabs[key] = slab._replace(side=slab.side * (slab.side == known.side)), is_written or was_written
    written = [slab for slab, is_written in slabs.values() if is_written]
    pairs = [
        (a.array, b.array) for a in written for b, _ in slabs.values() if b is not a and not (may_cross and cross(a, b))
    ]
    if any(a.address == b.address for a, b in pairs):
        raise Serial
    return written, [(a, b) for a, b in pairs if a.may_share(b)]


class Parallel(Loops):
    def __init__(self, code: Code, entry: Entry, frame: Place) -> None:
        super().__init__(code, entry, frame)
        self.is_eager = False  # whether to share any loop that can be, however short
        self._private: dict[Hashable, dict[Key, None]] = {}  # by loop: the variables that it assigns
        self._serial: set[Hashable] = set()
        self._sizes: dict[Hashable, ir.Variable] = {}  # of a loop's tasks, or -1 once a round has failed

    def share(self, loop: ast.For, items: Items, place: Poly, counter: ir.Variable, position: Local) -> bool:
        code, name = self.code, (self.scope.key, loop, *self.copies)
        if not self.shares or code.task or name in self._serial or jumps_out(loop):
            return False
        number, size = Expr("variable", I64), Expr("variable", I64)
        try:
            found = self.round(name, loop, items, partial(self._some, items, place.expr + number * size, size, number))
            written, apart = dependences(found.task)
        except Serial:
            self._serial.add(name)
            return False
        each = sum(x.array.size.example // max(x.array.shape[x.axis or 0].example, 1) * 8 for x in written)
        left = items.length() - place
        pays = found.nanoseconds >= _WORK_A_BYTE * each and found.nanoseconds * left.example >= _ROUND_NS
        if not (pays or self.is_eager) or not self._fits_the_loop(found.results):
            return False
        nanoseconds = _ROUND_NS if self.is_eager else found.nanoseconds
        tasks, sizes = min(_TASKS_A_THREAD * code.threads, MOST_TASKS), self._sizes.setdefault(name, ir.Variable(I64))
        wanted = poly.larger(last := code.atom(code.read(sizes)), Poly.of(int(_TASK_NS / nanoseconds) + 1))
        chunk = poly.smaller(wanted, poly.quotient(left + tasks - 1, Poly.of(tasks))).within(1, LONGEST)
        count = poly.smaller(chunk * tasks, left).within(1, LONGEST)
        parts = [self._part(slab, found.task.counter, place, count) for slab in written]
        conditions = [last.expr >= 0, left.expr > int(_ROUND_NS / nanoseconds), *(inside for _, inside in parts)]

        def attempt() -> bool:
            weight, code.weight, costs = code.weight, 0, replace(code.costs)
            copies = [(part, arrays.copied(code, part, make=arrays.scratch)) for part, _ in parts]
            code.add(ir.Assign(sizes, chunk.expr), ir.Read(size, sizes))
            nests.run_tasks(code, number, Poly.of(tasks), found.body)
            with code.when(~self._any_failed(tasks)):
                used = self._merge(found.results, tasks)
                code.add(ir.Assign(sizes, select(used < FUEL // 8, 2 * chunk.expr, chunk.expr)))
                self.go_on_from(place + count, counter, position, used * 4)
            for part, copy in copies:
                nests.write(code, part, arrays.as_map(copy))
            code.add(ir.Assign(sizes, constant(-1, I64)))
            code.weight, code.costs.largest = weight, costs.largest
            return True

        with code.when(all_hold([*conditions, *(~arrays.overlaps(a, [b]) for a, b in apart)])):
            self._between_iterations(loop, attempt)
        code.costs.is_shared = True
        return True

    def go_on_from(self, place: Poly, counter: ir.Variable, position: Local, fuel: Expr) -> None:
        """After a round that has used so much."""
        code, bindings = self.code, self.variables.bindings.copy()
        code.add(ir.Assign(counter, place.expr), ir.Assign(code.fuel, code.read(code.fuel) - fuel))
        self.assign(position, integer(place.within(0, LONGEST)))
        self.jump(self.scope.loops[-1][1])
        self.variables.bindings = bindings

    def _fits_the_loop(self, results: Bindings) -> bool:
        """Whether the start of an iteration allows for each kind of value that a task may leave."""
        kinds = {key: {choice.kind for choice in choices_of(self.variables.get(key))} for key in results}
        return all(x is MISSING or x.kind in kinds[key] for key, value in results.items() for x in choices_of(value))

    def _part(self, slab: Slab, counter: Poly, first: Poly, count: Poly) -> tuple[Array, Expr]:
        """What a round writes to, and whether that lies inside the array."""
        assert slab.axis is not None
        step = slab.place.factor_of(counter)
        low = slab.place + ((first if step > 0 else first + count - 1) - counter) * step
        length = ((count - 1) * abs(step) + 1).within(1, LONGEST)
        inside = (low.expr >= 0) & ((low + length).expr <= slab.array.shape[slab.axis].expr)
        return views.cropped(slab.array, slab.axis, low, length), inside

    def _area(self, number: Expr) -> Expr:
        """The address of a task's own state block."""
        first = self.code.given("areas", Given(lambda session: session.areas(MOST_TASKS)))
        return first + number * self.code.given("area", Given(lambda session: session.area_bytes))

    def _some(self, items: Items, first: Expr, size: Expr, number: Expr, task: Task, iteration: Iteration) -> None:
        """A task's code."""
        code, length, task.state = self.code, items.length().expr, self._area(number)
        with code.block(task.failed.body):
            code.add(ir.Assign(code.fuel, constant(_TASK_FUEL, I64)))
            code.builder.each(first, select(first + size < length, first + size, length), 1, iteration)
            code.put(0, _TASK_FUEL - code.read(code.fuel))
        code.put(0, constant(-1, I64))
        self.variables.clear_homes(self.results_of(task))
        code.add(task.failed)

    def results_of(self, task: Task) -> Bindings:
        return {key: value for key in task.assigned if (value := self.variables.get(key)) is not MISSING}

    def round(self, name: Hashable, loop: ast.For, items: Items, build: Callable[[Task, Iteration], None]) -> Round:
        """`build` adds a task's code, with a function that adds the iteration at some place."""
        code, variables, scope = self.code, self.variables, self.scope
        private, length = self._private.setdefault(name, {}), items.length()
        outside = variables.bindings, replace(code.costs), code.weight, len(scope.path), len(scope.loops)
        open_statements, copies, following = len(self._first_temporary), len(self.copies), Target()
        temporaries = len(code.temporaries)

        def iteration(counter: Expr) -> None:
            task.counter = place = code.atom(counter, length.example // 2, (0, LONGEST))
            code.learn(length - 1 - place)
            variables.unbind(private)
            self._between_iterations(loop, lambda: self._bind(loop, items.item(place.within(0, length.high - 1))))
            if not self.towards(following, partial(self.block, loop, "body")):
                raise Serial
            code.spend(Poly.of(len(loop.body)))

        try:
            scope.loops.append((Target(), following))
            self.copies.append(-1)
            with code.block() as body:
                task = code.task = Task(ir.Block(), next(poly.serials), private)
                code.weight, code.costs, known = 1, Costs(), len(private)
                build(task, iteration)
            variables.is_settled &= len(private) == known
            return Round(body, task, self.results_of(task), code.costs)
        finally:
            self.scope, code.task, compiling = scope, None, code.costs.compiling
            variables.bindings, code.costs, code.weight = outside[:3]
            code.costs.compiling += compiling * (code.offload is None)
            scope.saved, scope.pending, scope.own, scope.waiting = {}, [], 0, None
            del scope.path[outside[3] :], scope.loops[outside[4] :], self.copies[copies:]
            del self._first_temporary[open_statements:], code.temporaries[temporaries:]

    def _any_failed(self, tasks: int) -> Expr:
        """The first word of a task's block has the fuel that it used, or -1."""
        code, zero = self.code, constant(0, I64)
        (words,) = code.builder.loop(zero, zero + tasks, 1, (zero,), lambda n, seen: (seen[0] | self._first_word(n),))
        return words < 0

    def _first_word(self, number: Expr) -> Expr:
        return self.code.load(self._area(number))

    def _merge(self, results: Bindings, tasks: int) -> Expr:
        """Gives the fuel that the first task used."""
        zero = constant(0, I64)

        def word(number: Expr, slot: int, type: Type) -> Expr:
            return self.code.load(self._area(number), F64 if type.kind == "f" else I64, 8 * slot).to(type)

        self.code.builder.each(zero, zero + tasks, 1, lambda n: self.variables.take_from(partial(word, n), results))
        return self._first_word(zero)
