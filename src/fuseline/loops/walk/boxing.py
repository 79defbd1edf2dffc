"""Python expressions that make objects of the parts of native values, which lie in a session's state block."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fuseline.arrays.kinds import namesakes
from fuseline.graph.ops.scalar import I64, Expr
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import Poly
from fuseline.loops.model.values import (
    MISSING,
    Array,
    Group,
    Method,
    Number,
    Object,
    OneOf,
    Part,
    Static,
    Unsupported,
    Value,
)
from fuseline.loops.walk.entry import Entry

SESSION = "__fuseline_session__"
_LARGEST_EXAMPLE = 1 << 23  # elements


class Boxer:
    def __init__(self, code: Code, entry: Entry) -> None:
        self._code, self._entry = code, entry
        self.constants: list[Any] = []

    def constant(self, value: Any) -> str:
        place = next((n for n, other in enumerate(self.constants) if other is value), len(self.constants))
        self.constants[place : place + 1] = [value]
        return f"{SESSION}.constants[{place}]"

    def from_slots(
        self, value: Value, slots: Sequence[int], items: Sequence[str] = (), finish: str | None = "None"
    ) -> str:
        """`items` are the expressions for a group's. `finish` is that for a function of an array, or None for NumPy."""
        words = [
            _word(part, slot, value.owns and not n)
            for n, (part, slot) in enumerate(zip(value.parts, slots, strict=True))
        ]
        if type(value) is Number:
            if value.dtype.kind == "c":
                words = [f"{self.constant(complex)}({words[0]}, {words[1]})"]
            if value.type is np.uint64:
                words = [f"{words[0]} % {1 << 64}"]
            return words[0] if value.type in (int, float, complex) else f"{self.constant(value.type)}({words[0]})"
        if isinstance(value, Array):
            layout = ", ".join(f"({', '.join(each)},)" for each in (words[3 : 3 + value.ndim], words[3 + value.ndim :]))
            view = f"({words[1]}, {layout}, {self.constant(value.dtype)})"
            if finish is None and self._code.offload is None:
                return f"({SESSION}.view({words[0]}, *{view}) if {words[2]} else {words[0]})"
            return f"{SESSION}.array({words[0]}, {view} if {words[2]} else None, {finish})"
        if isinstance(value, Group):
            listed = "".join(f"{item}, " for item in items)
            maker = "" if value.cls is tuple else self.constant(value.cls)
            return f"[{listed}]" if value.cls is list else f"{maker}({listed})"
        if place := getattr(value, "place", None) if not isinstance(value, Object) else None:
            return f"{SESSION}.found[{self._entry.index_of(place.variable)}]"
        return self.constant(value.value) if isinstance(value, Static) else words[0]

    def spilled(self, value: Value, numbers: Iterator[int], finish: Callable[[Array], str | None]) -> str:
        """Put its parts in slots, from where the expression takes them."""
        code = self._code
        if isinstance(value, OneOf):
            code.put(tag := code.slot(("argument", next(numbers))), value.tag)
            texts = [(self.spilled(choice, numbers, finish), code.tag_of(choice)) for choice in value.choices]
            return (
                "("
                + "".join(f"{text} if {SESSION}.ints[{tag}] == {n} else " for text, n in texts[:-1])
                + f"{texts[-1][0]})"
            )
        if isinstance(value, Method) and value.place is None:
            return f"{self.spilled(value.receiver, numbers, finish)}.{value.name}"
        if isinstance(value, Number) and value.constant is not None:
            return self.constant(value.constant)
        slots = [code.slot(("argument", next(numbers))) for _ in value.parts]
        for slot, part in zip(slots, value.parts, strict=True):
            code.put(slot, part.expr if isinstance(part, Poly) else part)
        items = [self.spilled(item, numbers, finish) for item in getattr(value, "items", ())]
        return self.from_slots(value, slots, items, finish(value) if isinstance(value, Array) else None)


def _word(part: Part, slot: int, is_object: bool) -> str:
    is_float = isinstance(part, Expr) and part.type != I64 and part.type.kind == "f"
    return f"{SESSION}.{'roots' if slot < 0 else 'objects' if is_object else 'floats' if is_float else 'ints'}[{slot}]"


def example_of(value: Value) -> Any:
    """An object that the value might be, on which most functions work."""
    if isinstance(value, OneOf):
        return example_of(value.choices[-1])
    if isinstance(value, Number):
        if value.constant is not None:
            return value.constant
        return value.type(
            value.value.example if isinstance(value.value, Poly) else 1 if value.dtype.kind in "biu" else 0.75
        )
    if isinstance(value, Array):
        return _example_array(value)
    if isinstance(value, Group):
        items = list(map(example_of, value.items))
        return value.cls(items) if value.cls in (tuple, list) else value.cls(*items)
    if isinstance(value, Method):
        return getattr(example_of(value.receiver), value.name)
    if isinstance(value, Static) or (isinstance(value, Object) and value.example is not MISSING):
        found = namesakes.get(id(value.value), value.value) if isinstance(value, Static) else value.example
        return list(found) if type(found) is list else found
    raise Unsupported("an object that nothing is known of")


def _example_array(array: Array) -> Any:
    layout = array.example
    if layout.size > _LARGEST_EXAMPLE:
        raise Unsupported("an array that is too large to try")
    example = np.empty_like(layout.phantom(), array.dtype)
    if array.dtype.kind in "fc":  # A matrix is then regular, and positive definite.
        example[...] = np.random.default_rng(0).uniform(0.25, 0.75, layout.shape)
        if array.ndim == 2:
            np.einsum("ii->i", example[: min(layout.shape), : min(layout.shape)])[...] += max(layout.shape)
    else:
        example[...] = np.fromiter(itertools.cycle((1, 0)), array.dtype, min(layout.shape[-1], 2))[
            np.arange(layout.shape[-1]) % 2 % layout.shape[-1]
        ]
    return example
