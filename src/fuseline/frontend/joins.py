"""Merge names where control flow joins: each gets one type, and Variables that every incoming path assigns.

A Python number is promoted to a NumPy type that can represent it, as in arithmetic, and an int is promoted to a float.
One NumPy type is never promoted to another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from fuseline.codegen.ir import Assign, Builder, Compute, Statement, Variable
from fuseline.frontend.values import (
    SMALL,
    WHOLE,
    Array,
    Conflict,
    Num,
    as_int,
    converted,
    described,
    holder,
    is_constant,
    is_number,
    lifted,
)
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.scalar import from_parts, parts, register_type

Names: TypeAlias = dict[str, Any]
_RANKS = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


def origin(value: Any) -> Any:
    return value.wider or value if isinstance(value, Num) else value


def identical(a: Any, b: Any) -> bool:
    if is_constant(a) and type(a) is type(b) and (is_number(a) or type(a) in (tuple, str)):
        return repr(a) == repr(b)
    return origin(a) is origin(b)


def _children(value: Any) -> tuple[Any, ...]:
    return (value.offset, value.shape, value.strides) if isinstance(value, Array) else value


def _rebuilt(model: Any, children: Sequence[Any]) -> Any:
    if isinstance(model, Array):
        return replace(model, offset=children[0], shape=children[1], strides=children[2])
    return tuple(children)


def _number(a: Num, b: Num, uniform: bool) -> Num | Conflict:
    low, high = sorted((a, b), key=lambda x: (_RANKS[dtypes.kind(x.dtype)], not x.weak))
    if not (low.weak or high.weak or low.dtype == high.dtype):
        return Conflict(described(a), described(b))
    if not low.weak and high.weak and (low.dtype.kind, high.dtype.kind) == ("f", "c"):
        high = replace(high, dtype=dtypes.COMPLEX64 if low.dtype.itemsize < 8 else dtypes.COMPLEX128)
    weak, bounds = high.weak and (low.weak or low.dtype.kind in "biu"), WHOLE
    if weak and high.is_int:
        ranges = [as_int(x).bounds for x in (a, b)]
        bounds = min(ranges[0][0], ranges[1][0]), max(ranges[0][1], ranges[1][1])
    return Num(high.value, high.dtype, weak, uniform and a.uniform and b.uniform, bounds)


def joined(a: Any, b: Any, uniform: bool) -> Any:
    """A model: a value whose type can hold both. Without `uniform`, threads of a group may come by different paths."""
    if isinstance(a, Conflict) or isinstance(b, Conflict):
        return a if isinstance(a, Conflict) else b
    if is_constant(a) and identical(a, b):
        return a
    if is_number(a) and is_number(b):
        return _number(lifted(a), lifted(b), uniform)
    arrays = isinstance(a, Array) and isinstance(b, Array) and a.memory is b.memory and len(a.shape) == len(b.shape)
    if arrays or (type(a) is type(b) is tuple and len(a) == len(b)):
        children = [joined(*pair, uniform) for pair in zip(_children(a), _children(b), strict=True)]
        return next((child for child in children if isinstance(child, Conflict)), None) or _rebuilt(a, children)
    return Conflict(described(a), described(b))


def _mapped(model: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(model, Array) or type(model) is tuple:
        return _rebuilt(model, [_mapped(child, change) for child in _children(model)])
    return change(model)


def _leaves(model: Any) -> Iterator[Any]:
    if isinstance(model, Array) or type(model) is tuple:
        for child in _children(model):
            yield from _leaves(child)
    else:
        yield model


def changing(value: Any) -> Any:
    """A model for a name that a loop assigns. Its numbers are constants no more."""
    if type(value) is tuple:
        return tuple(map(changing, value))
    return replace(lifted(value), single=None, facts=(), wider=None) if is_number(value) else value


def form(model: Any) -> list[Any]:
    """Equal for models of one type."""
    return [
        (str(x.dtype), x.weak, x.uniform, x.bounds)
        if isinstance(x, Num)
        else type(x)
        if isinstance(x, Conflict)
        else repr(x)
        for x in _leaves(model)
    ]


def widened(old: Any, new: Any) -> Any:
    """Bounds that have moved jump ahead, so that a few passes over a loop find its types."""
    earlier = iter(_leaves(old))

    def widen(leaf: Any) -> Any:
        before = next(earlier, None)
        if not (isinstance(leaf, Num) and leaf.is_int):
            return leaf
        was = before.bounds if isinstance(before, Num) and before.is_int else (None, None)
        low, high = leaf.bounds
        low = low if low == was[0] else next(step for step in (0, -SMALL, WHOLE[0]) if step <= low)
        return replace(leaf, bounds=(low, high if high == was[1] else SMALL if high <= SMALL else WHOLE[1]))

    return _mapped(new, widen)


class Cell:
    """The Variables that hold a value of a model's type."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._variables = [
            [
                Variable(holder(x.bounds) if x.is_int else register_type(x.dtype))
                for _ in range(1 + (x.dtype.kind == "c"))
            ]
            if isinstance(x, Num)
            else []
            for x in _leaves(model)
        ]

    def filled(self, value: Any) -> list[Statement]:
        if isinstance(self._model, Conflict):
            return []
        statements: list[Statement] = []
        for model, leaf, variables in zip(_leaves(self._model), _leaves(value), self._variables, strict=True):
            if variables:
                new = (
                    [lifted(as_int(leaf)).expr.to(variables[0].type)]
                    if model.is_int
                    else parts(converted(leaf, model.dtype))
                )
                statements += map(Assign, variables, new)
        return statements

    def read(self, builder: Builder) -> Any:
        variables = iter(self._variables)

        def read(model: Any) -> Any:
            own = next(variables)
            if not own:
                return model
            return Num(from_parts(tuple(map(builder.read, own))), model.dtype, model.weak, model.uniform, model.bounds)

        return _mapped(self._model, read)


class _Arrival(NamedTuple):
    block: list[Statement]
    mark: Statement
    names: Names
    uniform: bool


class Junction:
    """A place that several paths lead to."""

    def __init__(self, builder: Builder, outside: Mapping[str, Any], in_step: bool = True) -> None:
        """`outside` has the values already in scope there. Without `in_step`, paths arrive in different iterations."""
        self._builder, self._outside, self._in_step = builder, dict(outside), in_step
        self.arrivals: list[_Arrival] = []

    def arrive(self, names: Names, uniform: bool) -> None:
        self._builder.add(mark := Compute(()))
        self.arrivals.append(_Arrival(self._builder.blocks[-1], mark, dict(names), uniform))

    def model(self, name: str, *first: Any) -> Any:
        """A path on which the name has no value leaves it zero."""
        brought = [arrival.names.get(name, arrival) for arrival in self.arrivals]
        uniform = all(arrival.uniform for arrival in self.arrivals)
        uniform |= self._in_step and all(identical(brought[0], value) for value in brought)
        values = [*first, *(arrival.names[name] for arrival in self.arrivals if name in arrival.names)]
        model = values[0]
        for value in values:
            model = joined(model, value, uniform)
        if len(values) < len(first) + len(self.arrivals):
            model = _mapped(model, lambda x: joined(x, 0, uniform) if isinstance(x, Num) and x.is_int else x)
        return model

    def fill(self, cells: Mapping[str, Cell]) -> None:
        for block, mark, names, _ in self.arrivals:
            at = block.index(mark)
            block[at : at + 1] = [
                step for name, cell in cells.items() if name in names for step in cell.filled(names[name])
            ]

    def close(self) -> Names | None:
        """The names from here on, or None if no path gets here."""
        if not self.arrivals:
            return None
        names, cells = Names(), dict[str, Cell]()
        for name in dict.fromkeys(name for arrival in self.arrivals for name in arrival.names):
            outside = self._outside.get(name, self)
            if all(identical(outside, arrival.names.get(name, arrival)) for arrival in self.arrivals):
                names[name] = outside
            else:
                cells[name] = Cell(self.model(name))
        self.fill(cells)
        return names | {name: cell.read(self._builder) for name, cell in cells.items()}
