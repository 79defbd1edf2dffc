"""The iterables whose items native code can find by their number."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

from fuseline.loops.forms import arrays, builtins, objects, scalars
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import LARGEST, LONGEST, ONE, Poly
from fuseline.loops.model.values import Array, Group, Object, Unsupported, Value, integer

_OF_SEQUENCES = frozenset(map(type, (iter([0]), iter((0,)), iter(range(1)))))


class Items(NamedTuple):
    """A list's length may change, so `length` is called in each iteration. An empty range's may be negative."""

    length: Callable[[], Poly]
    item: Callable[[Poly], Value]
    is_a_range: bool = False


def runs_no_code(iterator: object) -> bool:
    """Whether it only takes the items of lists, tuples and ranges."""
    if type(iterator) not in (zip, enumerate):
        return type(iterator) in _OF_SEQUENCES
    inner = iterator.__reduce__()[1]
    return all(map(runs_no_code, inner if type(iterator) is zip else inner[:1]))


def _of_range(code: Code, numbers: Group) -> Items:
    start, stop, step = (scalars.index(code, each) for each in numbers.items)
    if not step.born and abs(step.example) == 1:
        step = Poly.of(code.fixed(step))
    count = (stop - start) * step if step.constant in (1, -1) else builtins.counted(code, numbers)[1]
    low, high = (start.low, stop.high - 1) if step.example > 0 else (stop.low + 1, start.high)
    return Items(lambda: count, lambda place: integer((start + place * step).within(low, high)), True)


def items_of(code: Code, value: Value) -> Items:
    if isinstance(value, Array):
        return Items(lambda: value.shape[0], lambda place: arrays.item(code, value, place))
    if isinstance(value, Object) and value.type in (list, tuple):
        return Items(
            lambda: objects.length(code, value), lambda place: objects.unboxed(code, objects.item(code, value, place))
        )
    if not isinstance(value, Group) or not value.items or value.cls is slice:
        raise Unsupported("this iterable")
    if value.cls is range:
        return _of_range(code, value)
    if value.cls in (tuple, list):
        objects.picked(code, value.items, ONE)
        return Items(lambda: Poly.of(len(value.items)), lambda place: objects.picked(code, value.items, place))
    inner = [items_of(code, each) for each in (value.items if value.cls is zip else value.items[:1])]
    if value.cls is zip:
        return Items(
            lambda: reduce(code.smaller, [x.length() for x in inner]),
            lambda place: Group(tuple, tuple(x.item(place) for x in inner)),
        )
    if value.cls is enumerate:
        start = code.require_within(scalars.index(code, value.items[1]), -LARGEST, LARGEST - LONGEST)
        return Items(inner[0].length, lambda place: Group(tuple, (integer(start + place), inner[0].item(place))))
    if isinstance(first := value.items[0], Object) or (
        isinstance(first, Group) and first.cls not in (range, tuple, list)
    ):
        raise Unsupported("reversing this")
    return Items(inner[0].length, lambda place: inner[0].item((inner[0].length() - 1 - place).within(0, LONGEST)))
