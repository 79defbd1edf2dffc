"""`for` and `while` loops, among them the one that is the region. Each says whether its end can be reached."""

from __future__ import annotations

import ast
import itertools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from fuseline.arrays.kinds import SEQUENCES
from fuseline.codegen import ir, regions
from fuseline.graph.ops.scalar import I64, Expr, constant, select
from fuseline.guards import Place
from fuseline.loops.forms import arrays, functions, iteration, objects, scalars
from fuseline.loops.model.code import BROKE, FALSE, FINISHED, FUEL, Code, Costs
from fuseline.loops.model.poly import LONGEST, ZERO, Poly
from fuseline.loops.model.values import MISSING, Group, Object, Static, Unsupported, Value, integer
from fuseline.loops.walk import syntax
from fuseline.loops.walk.callouts import Reach
from fuseline.loops.walk.context import Local, Step, Target
from fuseline.loops.walk.entry import Entry
from fuseline.loops.walk.expressions import reach_of
from fuseline.loops.walk.statements import Statements
from fuseline.loops.walk.syntax import operand_name

TOP = ("__fuseline_top_function__", "__fuseline_top_arguments__", "__fuseline_top_position__")
# These have taken all their items already, so they run no code of the program's.
_COMBINATORS = (itertools.product, itertools.combinations, itertools.permutations)
_WHILE_TRIPS = 10  # a guess
_LONGEST_UNROLLED = 16


class Loops(Statements):
    def __init__(self, code: Code, entry: Entry, frame: Place) -> None:
        super().__init__(code, entry, frame)
        self.copies: list[int] = []  # which iteration of each unrolled loop this is
        self._is_harmless = False  # whether the region is a loop over an iterator that runs none of the program's code
        self.shares = False  # whether to look for iterations that threads can share

    def _is_the_region(self, loop: ast.stmt) -> bool:
        return self.scope.source.loop is loop

    def _between_iterations(self, loop: ast.For | ast.While, action: Callable[[], Any]) -> Any:
        """If native code leaves meanwhile, Python goes on with the next iteration."""
        self.scope.path.append(Step(loop, "body", len(loop.body)))
        first = len(self.code.temporaries)
        self._first_temporary.append(first)
        found = action()
        del self.code.temporaries[first:]
        self._first_temporary.pop()
        self.scope.path.pop()
        return found

    def _repeat(self, loop: ast.For | ast.While, start: Callable[[Target], bool], trips: float) -> bool:
        """`start` begins an iteration, or jumps to the target if there is none."""
        code, scope, variables = self.code, self.scope, self.variables
        ends, exhausted, is_region = Target(), Target(), self._is_the_region(loop)

        def iterations() -> bool:
            weight, code.weight = code.weight, code.weight * (1 if is_region else max(trips, 1))
            before, steps, task = replace(code.costs), code.steps, code.task
            leaving = self._between_iterations(loop, self.exit_number) if code.offload and not task else 0
            if task:
                task.loops += 1
            with code.block() as body:
                code.has_handed_over = False  # This loop may have a kernel of its own.
                header, following = variables.enter_loop(name := (scope.key, loop, *self.copies)), Target()
                scope.loops.append((ends, following))
                try:
                    is_reached = self.towards(following, lambda: start(exhausted) and self.block(loop, "body"))
                finally:
                    scope.loops.pop()
                if is_reached:
                    code.charge(15, 0.5)
                    variables.repeat_loop(name, header)
                    self._between_iterations(loop, partial(self._refuel, len(loop.body)))
                self.completes |= is_reached and is_region
            code.weight = weight
            if task:
                task.loops -= 1
            is_plain = task or code.steps == steps
            code.add(ir.Repeat(body) if is_plain else self.on_a_gpu(name, body, leaving, before, is_region))
            return False

        def whole() -> bool:
            if not self.towards(exhausted, iterations):
                return False
            if is_region:
                code.add(regions.Exit(FINISHED))
            return not is_region and self.block(loop, "orelse")

        if (is_reached := self.towards(ends, whole)) and is_region:
            code.add(regions.Exit(BROKE))
        return is_reached and not is_region

    @abstractmethod
    def on_a_gpu(self, name: Hashable, body: list[Any], leaving: int, before: Costs, is_region: bool) -> Any:
        """The statement for a loop that has steps there. `leaving` is the exit between two of its iterations."""

    def _refuel(self, statements: int) -> None:
        code = self.code
        if not code.dry:
            code.spend(Poly.of(statements))
            if code.task:
                code.check(code.read(code.fuel) >= 0)
                return
            with code.when(code.read(code.fuel) < 0):
                code.add(ir.Assign(code.fuel, constant(FUEL, I64)))
                self.poll()

    def _While(self, node: ast.While) -> bool:
        def start(exhausted: Target) -> bool:
            condition = self.condition(node.test)
            self._end_header()
            return self.fork(condition, [lambda: True, partial(self.jump, exhausted)])

        self.code.costs.irregular |= not self._is_the_region(node)
        return self._repeat(node, start, _WHILE_TRIPS)

    def _For(self, node: ast.For) -> bool:
        scope, code = self.scope, self.code
        sequence, position = (Local(scope.key, syntax.hidden(word, node)) for word in ("items", "position"))
        if self._is_the_region(node):
            value, first = self.top_items(node)
        else:
            value, first = arrays.computed(code, self.value(node.iter)), ZERO
        try:
            with self.attempt():
                items: iteration.Items | None = iteration.items_of(code, value)
        except Unsupported:
            items = None
        is_short = isinstance(value, Group) and value.cls in (tuple, list) and len(value.items) <= _LONGEST_UNROLLED
        if items is None and self._is_the_region(node) and not self._is_over_an_iterator():
            raise Unsupported("a loop over these items")
        if items is None and not is_short and not self._is_the_region(node):
            value = self._iterator(node, value)
        self.assign(sequence, value)
        self.assign(position, integer(first if items or is_short or self._is_the_region(node) else -1))
        self._end_header()
        if items is None and is_short and isinstance(value, Group):
            is_reached = self._unrolled(node, value.items, position)
        elif items is None:
            is_reached = self._repeat(node, partial(self._next, node, value, position), _WHILE_TRIPS)
        else:
            counter = ir.Variable(I64)
            code.add(ir.Assign(counter, first.expr))
            trips = items.length().example - first.example
            shares, calls, before = self.shares, code.calls, replace(code.costs)
            try:
                is_reached = self._repeat(node, partial(self._take, node, items, counter, position), trips)
            finally:
                self.shares = shares
            if items.is_a_range and code.calls == calls:
                code.costs.shareable = before.shareable + code.costs.native - before.native
        if is_reached:
            self.variables.forget(sequence)
            self.variables.forget(position)
        return is_reached

    def _take(
        self,
        loop: ast.For,
        items: iteration.Items,
        counter: ir.Variable,
        position: Local,
        exhausted: Target,
    ) -> bool:
        code = self.code
        length = items.length()
        place = code.atom(code.read(counter), max(length.example, 0) // 2, (0, LONGEST))
        if not self.fork(
            FALSE if length.high <= 0 else place.expr < length.expr, [lambda: True, partial(self.jump, exhausted)]
        ):
            return False
        code.learn(length - 1 - place)
        if items.is_a_range and self.share(loop, items, place, counter, position):
            self.shares = False  # Nor are the loops inside it.
        self._between_iterations(loop, lambda: self._bind(loop, items.item(place.within(0, length.high - 1))))
        code.add(ir.Assign(counter, (place + 1).expr))
        self.assign(position, integer((place + 1).within(0, LONGEST)))
        return True

    @abstractmethod
    def share(self, loop: ast.For, items: iteration.Items, place: Poly, counter: ir.Variable, position: Local) -> bool:
        """Offer the next iterations to several threads, and say whether that has added any code."""

    def _bind(self, loop: ast.For, item: Value) -> None:
        assert isinstance(loop.target, ast.Name)
        self.assign(self.locate(loop.target.id)[0], self.kept(loop.target, item))

    def _iterator(self, loop: ast.For, value: Value) -> Value:
        """Of an iterable that has to be asked for each item."""
        if loop.iter not in self.scope.saved:
            value = self.save(loop.iter, value)
        if isinstance(value, Object) and value.type in _COMBINATORS:
            return value
        example: Any = value.example if isinstance(value, Object) else MISSING
        call = ast.Call(operand_name(0, loop), [operand_name(1, loop)], [])
        reach = reach_of([value], 1)
        found = self.call_out(loop.iter, call, [Static(iter), value], reach)
        assert isinstance(found, Object)
        items = list(example)[:64] if type(example) in (dict, set, frozenset, str) else MISSING
        return Object(found.address, None, items if reach is not Reach.ANYTHING else MISSING)

    def _next(self, loop: ast.For, iterator: Value, position: Local, exhausted: Target) -> bool:
        code, key = self.code, self.locate(loop.target.id)[0]  # type: ignore[attr-defined]
        assert isinstance(iterator, Object)
        is_plain = iterator.example is not MISSING and type(iterator.example) is list
        call = ast.Call(operand_name(0, loop), [operand_name(1, loop), operand_name(2, loop)], [])
        last = ast.copy_location(ast.Return(call), loop.iter)
        reach = Reach.CONTAINERS if is_plain or (self._is_harmless and self._is_the_region(loop)) else Reach.ANYTHING

        def fetch() -> Expr:
            if iterator.type in _COMBINATORS:
                code.charge(40, 30)
                result = code.call("PyIter_Next", I64, iterator.address.expr)
                code.do("take", code.temporary(), result)
                objects.succeeded(code, code.call("PyErr_Occurred", I64).eq(0))
                return select(result.eq(0), code.object(MISSING), result)
            operands = self._operands([Static(next), iterator, Static(MISSING)], loop.iter)
            result = self._invoke(loop.iter, last, operands, reach)
            self._require_success(None, result)
            return result

        def finish() -> bool:
            self._between_iterations(loop, self.require_same_state)
            return self.jump(exhausted)

        result = self._between_iterations(loop, fetch)
        self.fork(result.ne(code.object(MISSING)), [lambda: True, finish])
        example = objects.typical(iterator.example) if is_plain else self.current(loop.target)
        self.assign(key, item := Object(code.atom(result), None, example))
        if self._is_the_region(loop):
            self.assign(
                position, integer(code.atom(scalars.index(code, self.read(position)).expr + 1, 1, (0, LONGEST)))
            )
        self.scope.path.append(Step(loop, "body", -1))
        self.require_same_state()
        self.assign(key, objects.unboxed(code, item))
        self.scope.path.pop()
        return True

    def _unrolled(self, loop: ast.For, items: Sequence[Value], position: Local) -> bool:
        scope, ends = self.scope, Target()

        def whole() -> bool:
            for number, item in enumerate(items, 1):
                following = Target()
                self._between_iterations(loop, partial(self._bind, loop, item))
                self.assign(position, integer(number))
                scope.loops.append((ends, following))
                self.copies.append(number)
                try:
                    is_reached = self.towards(following, partial(self.block, loop, "body"))
                finally:
                    scope.loops.pop()
                    self.copies.pop()
                if not is_reached:
                    return False
            return self.block(loop, "orelse")

        return self.towards(ends, whole)

    def _is_over_an_iterator(self) -> bool:
        return type(self._frame.value[TOP[1]][0]) not in SEQUENCES

    def top_items(self, loop: ast.For) -> tuple[Value, Poly]:
        """What the hook was given, and how many items Python has taken."""
        reads, entry = self.entry.reads, self.entry
        function, args, position = (reads.item(self._frame, name, name) for name in TOP)
        assert function and args and position
        places = [reads.item(args, number, "the iterable") for number in range(reads.length(args))]
        values = [entry.as_object(x) if type(x.value) is tuple else entry.value(x) for x in places if x]
        start = entry.address(position.variable)
        with self.code.entering():
            first = objects.unboxed(self.code, Object(start, None, 0))
            first_poly = self.code.require_within(scalars.index(self.code, first), 0, LONGEST)
        if function.value is not iter:
            return functions.FUNCTIONS[function.value](self.code, *values), first_poly
        if places[0] and iteration.runs_no_code(places[0].value):
            reads.require(f"{reads.name_of(iteration.runs_no_code)}({places[0].variable})", places[0])
            self._is_harmless = True
        return values[0] if not isinstance(values[0], Static) else entry.as_object(places[0]), first_poly  # type: ignore[arg-type]
