"""Variables. Each has a *home* in the state block, where every assignment puts its tag and its parts.

So Python can read them all wherever native code leaves, and an exit needs no code of its own. Where paths meet, the
parts that differ are read back. What a loop changes is found by compiling it again until nothing new turns up.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from fuseline.codegen import ir
from fuseline.graph.ops.scalar import I64, Expr, Type, constant, select
from fuseline.guards import Slot
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import ANY, LARGEST, LONGEST, Poly
from fuseline.loops.model.values import MISSING, Array, Group, Number, OneOf, Part, Value

Key: TypeAlias = Hashable
Bindings: TypeAlias = dict[Key, Value]
_STEPS = (-ANY[1] - 1, -LARGEST, 0, LONGEST, LARGEST, ANY[1])  # to which bounds are widened


class Item(NamedTuple):
    """The key of an item of the group that a variable holds."""

    of: Key
    number: int


class Edge(NamedTuple):
    bindings: Bindings
    facts: dict[Hashable, int]


class _Varying(NamedTuple):
    low: int = 0
    high: int = 0
    example: int = 0


@dataclass
class _Seen:
    """The values of one kind that a variable has had. A part is None while a loop has left it as it was."""

    sample: Value
    parts: list[Part | _Varying | None]


def choices_of(value: Value) -> Sequence[Value]:
    return value.choices if isinstance(value, OneOf) else (value,)


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Poly) and isinstance(b, Poly):
        return a == b
    both_constant = isinstance(a, Expr) and isinstance(b, Expr) and a.op == b.op == "constant"
    return a is b or (both_constant and repr(a.detail) == repr(b.detail))


def _is_older(part: Part, moment: int) -> bool:
    return part.born < moment if isinstance(part, Poly) else part.op == "constant"


def _hull(*parts: Any) -> _Varying:
    numbers = [part for part in parts if not isinstance(part, Expr)]
    if not numbers:
        return _Varying()
    example = max((part.example for part in numbers), key=abs)
    return _Varying(min(part.low for part in numbers), max(part.high for part in numbers), example)


def _widened(old: Any, new: Any, is_a_number: bool) -> _Varying:
    """A number that has grown by a little is taken to be a counter, since each further step would cost a pass."""
    low, high, example = _hull(old, new)
    if not isinstance(old, Expr):
        high = max(high, LARGEST) if is_a_number and 0 < high - old.high < LONGEST // 2 else high
        low = low if low == old.low else max([step for step in _STEPS if step <= low], default=ANY[0])
        high = high if high == old.high else min([step for step in _STEPS if step >= high], default=ANY[1])
    return _Varying(low, high, old.example if isinstance(old, _Varying) else example)


def _with_origins(value: Value, other: Value) -> Value:
    if isinstance(value, Array) and isinstance(other, Array) and not other.origins <= value.origins:
        return replace(value, origins=value.origins | other.origins)
    return value


class Variables:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.on_entry: Bindings = {}  # of those that have been read from Python
        self.assigned: dict[Key, dict[Hashable, Value]] = {}  # with a value of each kind that it gets
        self.is_settled = False  # whether this pass has found nothing new
        self._cells: dict[Hashable, ir.Variable] = {}
        self._loops: dict[Hashable, dict[Key, dict[Hashable, _Seen]]] = {}
        self.bindings: Bindings = {}
        # By slot: the one value, known on entry, that a home gets in this pass and got in the last, or else None.
        self._only: dict[int, Part | None] = {}
        self._was_only: dict[int, Part | None] = {}

    def begin(self) -> None:
        self.bindings, self.assigned, self.is_settled = {}, {}, True
        self._was_only, self._only = self._only, {}

    def _note_home(self, slot: int, part: Part) -> None:
        is_fixed = slot > 0 and _is_older(part, 1) and _same(self._only.get(slot, part), part)
        self._only[slot] = part if is_fixed else None

    def end(self) -> None:
        """Of a pass, which has left out the stores to homes that only ever got one value."""
        for key in filter(self.on_entry.__contains__, self.assigned):
            for value in choices_of(self.on_entry[key]):
                for slot, part in zip(self.homes(key, value), value.parts, strict=True):
                    self._note_home(slot, part)
        if not self.code.dry:
            self.is_settled &= all(
                was is None or _same(was, self._only.get(slot, was)) for slot, was in self._was_only.items()
            )

    def fill_homes(self) -> None:
        """On entry."""
        for slot, part in self._was_only.items():
            if part is not None:
                self._set(slot, _word(part))
        for key in [key for key in self.assigned if key in self.on_entry and not isinstance(key, Item)]:
            self.bindings = {}
            self.assign(key, self.on_entry[key])

    def get(self, key: Key, bindings: Bindings | None = None) -> Value:
        return (self.bindings if bindings is None else bindings).get(key) or self.on_entry.get(key) or MISSING

    def tag_slot(self, key: Key) -> int:
        return self.code.slot((key, "tag"))

    def homes(self, key: Key, value: Value) -> list[int]:
        """The slot of each part. Kinds share those of one type."""
        return [
            self.code.root(key) if value.owns and not number else self.code.slot((key, number, _type_of(part)))
            for number, part in enumerate(value.parts)
        ]

    def _set(self, slot: int, value: Expr) -> None:
        self.code.add(ir.Assign(self._cells.setdefault(slot, ir.Variable(value.type)), value))
        if slot < 0 and self.code.keeps_roots:
            self.code.do("hold", self.code.address_of(slot), value)
        else:
            self.code.put(slot, value)

    def _read(self, slot: int, type: Type) -> Expr:
        return self.code.read(self._cells.setdefault(slot, ir.Variable(type)))

    def assign(self, key: Key, value: Value) -> None:
        """The value is in memory, if it is an array."""
        code, old = self.code, self.get(key)
        if code.task is not None:
            code.task.assigned[key] = None
        self.assigned.setdefault(key, {}).update({choice.kind: choice for choice in choices_of(value)})
        for number, item in enumerate(value.items if isinstance(value, Group) else ()):
            self.assign(Item(key, number), item)
        tag = value.tag if isinstance(value, OneOf) else constant(code.tag_of(value), I64)
        self.bindings[key] = replace(value, items=(MISSING,) * len(value.items)) if isinstance(value, Group) else value
        words: dict[int, Expr] = {}
        if not code.dry and not value.owns and any(x.owns for x in (*choices_of(old), *choices_of(value))):
            words[code.root(key)] = constant(0, I64)
        for choice in choices_of(value):
            for slot, part in zip(self.homes(key, choice), choice.parts, strict=True):
                self._note_home(slot, part)
                if not code.dry and self._was_only.get(slot) is None:
                    word = _word(part)
                    words[slot] = select(code.is_kind(tag, choice), word, words[slot]) if slot in words else word
        if code.dry:
            return
        if isinstance(old, OneOf) or isinstance(value, OneOf) or old.kind != value.kind or code.on_entry:
            words[self.tag_slot(key)] = tag
        for slot, word in words.items():
            self._set(slot, word)
        self._mark(key)

    def dirty_slot(self, key: Key) -> int:
        """It says whether the variable has been assigned since other code last saw it."""
        return self.code.slot((key, "dirty"))

    def _mark(self, key: Key) -> None:
        if type(key) is Slot and not self.code.on_entry:
            self.code.put(self.dirty_slot(key), constant(1, I64))

    def _changing_homes(self, key: Key, value: Value) -> dict[int, Type]:
        homes = [pair for x in choices_of(value) for pair in zip(self.homes(key, x), x.parts, strict=True)]
        found = {slot: _type_of(part) for slot, part in homes if self._was_only.get(slot) is None}
        return found | {self.tag_slot(key): I64}

    def clear_homes(self, results: Bindings) -> None:
        """Of a task, before it starts."""
        for key, value in results.items():
            for slot in [self.tag_slot(key), *(slot for slot in self._changing_homes(key, value) if slot < 0)]:
                self.code.put(slot, constant(0, I64))

    def unbind(self, keys: Collection[Key]) -> None:
        """At the start of one of a task's iterations, which must not read what an earlier one has left."""
        self.bindings = self.bindings | dict.fromkeys(keys, MISSING)
        for slot in map(self.tag_slot, keys):
            self.code.add(ir.Assign(self._cells.setdefault(slot, ir.Variable(I64)), constant(0, I64)))

    def as_any_view(self, key: Key, value: Value) -> Value:
        """An array that is a view if its home says so."""
        if not isinstance(value, Array):
            return value
        return replace(value, is_view=self.code.atom(self._read(self.homes(key, value)[2], I64), 1, (0, 1)))

    def words_of(self, key: Key, value: Value) -> dict[int, Expr]:
        """By slot, what the variable's home would have."""
        return {slot: self._read(slot, type) for slot, type in self._changing_homes(key, value).items()}

    def take_from(self, word: Callable[[int, Type], Expr], results: Bindings) -> None:
        """The variables that a task has set, from its word for each slot. The bindings are out of date afterwards."""
        for key, value in results.items():
            with self.code.when(word(self.tag_slot(key), I64).ne(0)):
                for slot, type in self._changing_homes(key, value).items():
                    self._set(slot, word(slot, type))
                self._mark(key)

    def forget(self, key: Key) -> None:
        for choice in choices_of(self.get(key)):
            for number in range(len(choice.items) if isinstance(choice, Group) else 0):
                self.forget(Item(key, number))
        if self.get(key) is not MISSING:
            self.assign(key, MISSING)
        self.bindings.pop(key, None)

    def edge(self) -> Edge:
        return Edge(self.bindings.copy(), self.code.facts.copy())

    def _from_home(self, key: Key, kinds: Sequence[_Seen]) -> Value:
        choices = []
        for seen in kinds:
            parts: list[Any] = list(seen.parts)
            for number, slot in enumerate(self.homes(key, seen.sample)):
                if isinstance(part := parts[number], _Varying):
                    word = self._read(slot, _type_of(model := seen.sample.parts[number]))
                    parts[number] = self.code.atom(word, part.example, part[:2]) if isinstance(model, Poly) else word
            unchanged = all(a is b for a, b in zip(parts, seen.sample.parts, strict=True))
            choices.append(seen.sample if unchanged else seen.sample.with_parts(parts))
        return choices[0] if len(choices) == 1 else OneOf(self._read(self.tag_slot(key), I64), choices)

    def join(self, edges: Sequence[Edge], moment: int) -> None:
        """Go on from where these paths meet. They parted at that moment."""
        first, *others = edges
        facts = {
            key: min(edge.facts[key] for edge in edges) for key in first.facts if all(key in x.facts for x in others)
        }
        self.code.facts, self.bindings = facts, {}
        for key in {key: None for edge in edges for key in edge.bindings}:
            values = [self.get(key, edge.bindings) for edge in edges]
            if all(value is values[0] for value in values):
                self.bindings[key] = values[0]
                continue
            kinds: dict[Hashable, list[Value]] = {}
            for choice in (choice for value in values for choice in choices_of(value)):
                kinds.setdefault(choice.kind, []).append(choice)
            self.bindings[key] = self._from_home(
                key, [_met(each, len(each) == len(edges), moment) for each in kinds.values()]
            )

    def enter_loop(self, loop: Hashable) -> Bindings:
        """At the start of an iteration, whichever it is."""
        for key, changes in self._loops.setdefault(loop, {}).items():
            kinds = {choice.kind: _Seen(choice, list(choice.parts)) for choice in choices_of(self.get(key))}
            for kind, seen in changes.items():
                before = kinds.pop(kind, None)
                parts: list[Any] = [
                    _or_varying(part, sample) for part, sample in zip(seen.parts, seen.sample.parts, strict=True)
                ]
                if before is not None:
                    pairs = zip(before.parts, seen.parts, strict=True)
                    parts = [old if new is None or _same(old, new) else _hull(old, new) for old, new in pairs]
                kinds[kind] = _Seen(_with_origins(before.sample, seen.sample) if before else seen.sample, parts)
            self.bindings[key] = self._from_home(key, list(kinds.values()))
        return self.bindings.copy()

    def repeat_loop(self, loop: Hashable, header: Bindings) -> None:
        """At the end of an iteration: take note of what the start did not allow for."""
        for key in {**header, **self.bindings}:
            if (value := self.get(key)) is (start := self.get(key, header)):
                continue
            expected = {choice.kind: choice for choice in choices_of(start)}
            changes = self._loops[loop].setdefault(key, {})
            for choice in choices_of(value):
                if (old := expected.get(choice.kind)) is None:
                    parts: list[Any] = [part if _is_older(part, 1) else _hull(part) for part in choice.parts]
                    changes[choice.kind], self.is_settled = _Seen(choice, parts), False
                elif old is not choice:
                    self._note(changes.setdefault(choice.kind, _Seen(old, [None] * len(old.parts))), old, choice)

    def _note(self, seen: _Seen, old: Value, new: Value) -> None:
        if _with_origins(old, new) is not old:
            seen.sample, self.is_settled = _with_origins(_with_origins(seen.sample, old), new), False
        for number, (was, now) in enumerate(zip(old.parts, new.parts, strict=True)):
            part = seen.parts[number]
            is_varying = isinstance(part, _Varying)
            if not _same(was, now) and not (is_varying and _hull(was, now)[:2] == _hull(was)[:2]):
                wider = _widened(_hull(part, was) if is_varying and isinstance(was, Poly) else was, now, not old.owns)
                seen.parts[number], self.is_settled = wider, self.is_settled and wider == part


def _word(part: Part) -> Expr:
    return part.expr if isinstance(part, Poly) else part


def _type_of(part: Part) -> Type:
    return I64 if isinstance(part, Poly) else part.type


def _or_varying(part: Part | _Varying | None, sample: Part) -> Part | _Varying:
    return _Varying(*ANY, _hull(sample).example) if part is None else part


def _met(values: Sequence[Value], on_every_path: bool, moment: int) -> _Seen:
    sample, parts = values[0], list[Any]()
    for value in values:
        sample = _with_origins(sample, value)
    for column in zip(*(value.parts for value in values), strict=True):
        agrees = all(_same(column[0], part) for part in column) and (on_every_path or _is_older(column[0], moment))
        hull = _hull(*column)
        parts.append(
            hull if not agrees else Poly(column[0].terms, *hull[:2]) if isinstance(column[0], Poly) else column[0]
        )
    return _Seen(replace(sample, known=None) if isinstance(sample, Number) else sample, parts)
