"""Where the compiler is in the program, and what Python needs in order to go on from there.

A statement is run again from its start when native code leaves, so nothing in it may be done twice. Before each
*effect*, such as a call or a draw, the operands that have been evaluated are saved in hidden variables, and afterwards
so is the result. Python then takes those in place of their expressions.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CellType, FunctionType
from typing import Any, NamedTuple

from fuseline.codegen import ir
from fuseline.graph.ops.scalar import Expr, select
from fuseline.guards import Place, Slot
from fuseline.loops.forms import arrays, objects
from fuseline.loops.model import poly
from fuseline.loops.model.code import FIRST_EXIT, Code, Serial, any_holds
from fuseline.loops.model.values import Array, Group, Method, Missing, Number, Object, OneOf, Static, Unsupported, Value
from fuseline.loops.model.variables import Edge, Item, Key, Variables, choices_of
from fuseline.loops.walk import syntax
from fuseline.loops.walk.boxing import Boxer
from fuseline.loops.walk.entry import Entry
from fuseline.loops.walk.syntax import Source

_CELL = vars(CellType)["cell_contents"]
Fetch = Callable[[], Place | None]


class Local(NamedTuple):
    scope: Hashable
    name: str


class Step(NamedTuple):
    """The place of a statement in a block of its parent, or with no parent in the source's body."""

    parent: Any
    block: str
    number: int


class Frame(NamedTuple):
    """A function at an exit. `saved` has the variable for each expression that is done."""

    source: Source
    scope: Hashable
    function: int | None  # its place in the guard's result, unless the names are those of the frame before
    path: tuple[Step, ...]
    saved: tuple[tuple[ast.AST, str], ...]
    waiting: ast.AST | None  # the expression that is in the next frame, or that has raised
    guessed: ast.AST | None  # the call-out whose result is not like its example


@dataclass
class Target:
    """Where jumps of one kind go, and what holds at each."""

    block: ir.Block = field(default_factory=ir.Block)
    edges: list[Edge] = field(default_factory=list)


@dataclass(eq=False)
class Scope:
    """A function that is being compiled, for one place from which it is called."""

    source: Source
    key: Hashable
    globals: dict[str, Any]
    cells: dict[str, Callable[[], Place | None]]
    outer: Scope | None = None
    function: Static | None = None
    path: list[Step] = field(default_factory=list)
    saved: dict[ast.AST, str] = field(default_factory=dict)
    pending: list[list[Any]] = field(default_factory=list)  # each operand that is evaluated and not used, and its value
    own: int = 0  # where those of the present expression start
    waiting: ast.AST | None = None
    guessed: ast.AST | None = None
    loops: list[tuple[Target, Target]] = field(default_factory=list)  # for break, and for continue
    returns: Target = field(default_factory=Target)
    result: Key = None


class Context:
    def __init__(self, code: Code, entry: Entry, frame: Place) -> None:
        """`frame` is a dict of the region's local variables."""
        self.code, self.entry, self._frame = code, entry, frame
        self.variables, self.boxer = Variables(code), Boxer(code, entry)
        self.exits: dict[tuple[Frame, ...], int] = {}
        self.notes: dict[tuple[str, int], str] = {}  # by file and line: what is left to Python there, and why
        self.scope: Scope

    def begin(self, scope: Scope, dry: bool) -> None:
        self.code.begin(dry)
        self.scope, self.code.exit, self.exits, self.notes = scope, self.exit_number, {}, {}
        self.variables.begin()

    def note(self, node: Any, text: str) -> None:
        self.notes.setdefault((self.scope.source.path, node.lineno), text)

    def exit_number(self) -> int:
        if self.code.dry:
            return FIRST_EXIT
        frames, scope = list[Frame](), self.scope
        while True:
            place = None if scope.function is None else scope.function.place
            function = None if place is None else self.entry.index_of(place.variable)
            where = tuple(scope.path), tuple(scope.saved.items()), scope.waiting, scope.guessed
            frames.append(Frame(scope.source, scope.key, function, *where))
            if scope.outer is None:
                return self.exits.setdefault(tuple(frames[::-1]), FIRST_EXIT + len(self.exits))
            scope = scope.outer

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If that turns out to be unsupported, all is as it was before."""
        scope = self.scope
        state = (
            self.variables.bindings.copy(),
            scope.saved.copy(),
            [list(pair) for pair in scope.pending],
            len(scope.path),
        )
        weight, own = self.code.weight, scope.own
        try:
            with self.code.attempt():
                yield
        except Unsupported:
            self.scope, self.code.weight, scope.own, scope.waiting, scope.guessed = scope, weight, own, None, None
            self.variables.bindings, scope.saved, scope.pending = state[:3]
            del scope.path[state[3] :]
            raise

    # Variables

    def locate(self, name: str) -> tuple[Key, Fetch | None]:
        """The variable's key, and how to read what it has on entry."""
        scope, reads = self.scope, self.entry.reads
        if name in scope.cells and (cell := scope.cells[name]()) is not None:
            return Slot(cell.variable, None, _CELL), lambda: reads.member(cell, _CELL, name, settable=True)
        if name in scope.source.locals or syntax.is_hidden(name):
            return Local(scope.key, name), None if scope.outer else lambda: reads.item(self._frame, name, name)
        names = reads.constant(scope.globals, "the globals")
        builtins = scope.globals.get("__builtins__", {})
        fallback = reads.constant(builtins if isinstance(builtins, dict) else vars(builtins), "the built-ins")
        return Slot(names.variable, name), lambda: reads.item(names, name, name) or reads.item(fallback, name, name)

    def _take_from_python(self, key: Key, value: Value) -> None:
        for number, item in enumerate(value.items if isinstance(value, Group) else ()):
            self._take_from_python(Item(key, number), item)
        self.variables.on_entry[key] = value

    def unnarrowed(self, key: Key, fetch: Fetch | None = None) -> Value:
        variables = self.variables
        is_missing = any(isinstance(choice, Missing) for choice in choices_of(variables.get(key)))
        if is_missing and fetch is not None and key not in variables.on_entry and (place := fetch()) is not None:
            self._take_from_python(key, self.entry.value(place))
            variables.is_settled &= key not in variables.bindings and key not in variables.assigned
        return variables.get(key)

    def read(self, key: Key, fetch: Fetch | None = None, is_named: bool = True) -> Value:
        """Of several kinds that are not all numbers, it takes the latest, and native code leaves on the others.

        A variable that only passes on the result of an expression does not count as a name for it.
        """
        value = self.unnarrowed(key, fetch)
        choices = [choice for choice in choices_of(value) if not isinstance(choice, Missing)]
        if not choices:
            raise Unsupported("a variable that may have no value")
        if len(choices) > 1 and (merged := self._as_one_object(value, choices)):
            return merged
        numbers: list[Value] = [choice for choice in choices if isinstance(choice, Number)]
        kept = numbers or [
            next((x for x in choices[::-1] if not (isinstance(x, Static) and x.value is None)), choices[-1])
        ]
        if isinstance(value, OneOf) and len(kept) < len(value.choices):
            if self.code.task and key not in self.code.task.assigned:  # A task has no copy of it to read back.
                raise Serial
            self.code.check(any_holds([self.code.is_kind(value.tag, choice) for choice in kept]))
            value = self.variables.bindings[key] = kept[0] if len(kept) == 1 else OneOf(value.tag, kept)
        if isinstance(value, Array) and value.is_view == 0 and self.code.offload:
            self.code.offload.beginnings.add(value.address)
        if isinstance(value, Group):
            items = (self.read(Item(key, n), is_named=is_named) for n in range(len(value.items)))
            return Group(value.cls, tuple(items), value.names)
        return objects.named(value) if is_named else value

    def _as_one_object(self, value: Value, choices: Sequence[Value]) -> Object | None:
        """If they are all instances of one of the program's classes."""
        found = [self.entry.as_object(x.place) if isinstance(x, Static) and x.place else x for x in choices]
        first, *others = found
        if not all(isinstance(x, Object) and x.type is getattr(first, "type", None) for x in found):
            return None
        if not isinstance(first, Object) or first.type is FunctionType or not isinstance(value, OneOf):
            return None
        self.code.check(any_holds([self.code.is_kind(value.tag, choice) for choice in choices]))
        address = first.address.expr
        for choice, other in zip(choices[1:], others, strict=True):
            assert isinstance(other, Object)
            address = select(self.code.is_kind(value.tag, choice), other.address.expr, address)
        return Object(self.code.atom(address), first.type, first.example)

    def assign(self, key: Key, value: Value) -> None:
        self.variables.assign(key, arrays.computed(self.code, value))

    # Effects

    def save(self, node: ast.AST, value: Value) -> Value:
        """From here on, Python takes this value in place of the expression."""
        if isinstance(value, Method) and value.place is None and isinstance(node, ast.Attribute):
            return Method(self.save(node.value, value.receiver), value.name, value.function)
        value = arrays.computed(self.code, value)
        if node not in self.scope.saved and not isinstance(node, ast.Constant):
            value = objects.shared(self.code, value)
            self.variables.assign(Local(self.scope.key, name := self.name_for(node)), value)
            self.scope.saved[node] = name
        return value

    def name_for(self, node: ast.AST) -> str:
        return syntax.hidden(type(node).__name__, node)

    def before_effect(self) -> None:
        """The present expression's own operands need no saving, since it is replaced as a whole."""
        for pair in self.scope.pending[: self.scope.own]:
            pair[1] = self.save(*pair)

    def end_statement(self, temporaries: int) -> None:
        for name in self.scope.saved.values():
            self.variables.forget(Local(self.scope.key, name))
        self.scope.saved, self.scope.pending, self.scope.own = {}, [], 0
        self.code.release_temporaries(temporaries)
        del self.code.temporaries[temporaries:]

    # Control flow

    def fork(self, condition: Expr, arms: Sequence[Callable[[], bool]], likelihood: float = 0.5) -> bool:
        """Each arm says whether its end can be reached, and so does this."""
        code, variables = self.code, self.variables
        if condition.op == "constant":
            return arms[not condition.detail]()
        moment, start, weight, edges, bodies = next(poly.serials), variables.bindings, code.weight, [], []
        for arm, share in zip(arms, (likelihood, 1 - likelihood), strict=True):
            variables.bindings, code.weight = start.copy(), weight * share
            with code.block() as body:
                if arm():
                    edges.append(variables.edge())
            bodies.append(body)
        code.add(ir.If(condition, *bodies))
        code.weight = weight
        if edges:
            variables.join(edges, moment)
        return bool(edges)

    def jump(self, target: Target) -> bool:
        target.edges.append(self.variables.edge())
        self.code.add(ir.Break(target.block))
        return False

    def towards(self, target: Target, body: Callable[[], bool]) -> bool:
        """Compile code that may jump to the target, which comes after it."""
        moment = next(poly.serials)
        with self.code.block(target.block.body):
            if body():
                target.edges.append(self.variables.edge())
        self.code.add(target.block)
        if target.edges:
            self.variables.join(target.edges, moment)
        return bool(target.edges)
