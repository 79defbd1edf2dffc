"""A reduction is defined by a state, a way to combine two states, and a result. States may be combined in any order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from fuseline.codegen.ir import State
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.scalar import (
    F32,
    F64,
    Expr,
    Number,
    Type,
    constant,
    fma,
    from_parts,
    isnan,
    parts,
    register_type,
    select,
)
from fuseline.graph.ops.table import IDENTITIES
from fuseline.graph.passes.spec import UNIT, Spec


def factors(spec: Spec, number: int) -> tuple[int, ...]:
    """If the instruction sums a product that rounds only as a multiplication does, the two that it multiplies."""
    kind, dtype, args, detail = spec.instructions[number]
    if kind != "reduce" or detail[0].name != "add" or dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return ()
    term = spec.instructions[args[0]]
    if term.kind != "op" or any(spec.instructions[n].dtype != dtype for n in (*args, *term.args)):
        return ()
    return {"multiply": term.args, "square": term.args * 2}.get(term.detail.name, ())


class Reducer:
    def __init__(self, spec: Spec, number: int, index: Type, widen: bool = False, contract: bool = False) -> None:
        """With `widen`, a float32 sum is kept in float64. With `contract`, it adds its `factors` in a multiply-add."""
        self.number = number
        _, dtype, self.args, (self._op, axes) = spec.instructions[number]
        element = spec.instructions[self.args[0]].dtype
        self._locates = len(self.args) == 2
        self._contracts, self.args = contract, factors(spec, number) if contract else self.args
        self._result, type = register_type(dtype), register_type(element)
        self.widened = widen and type == F32 and self._op.name == "add"
        type = F64 if self.widened else type
        form = self._op.form((element, element))
        assert form is not None
        self._form = form
        identity = IDENTITIES[self._op.name](element)
        self.start: State = (constant(identity, type),)
        place = spec.instructions[self.args[-1]]
        # Every template adds the elements of one axis to a state in rising order, so a tie never wins there.
        self._rises = self._locates and place.kind == "position" and place.detail.strides == ((*axes, UNIT),)
        if self._rises:  # If nothing beats the identity, the first element is the answer.
            self.start += (Expr("size", index, detail=place.detail.offset),)
        elif self._locates:
            self.start += (constant((1 << index.bits - 1) - 1, index),)
        elif element.kind == "c":
            self.start += (constant(0 if self._op.name == "multiply" else identity, type),)

    def add(self, state: State, operands: Sequence[Number]) -> State:
        """Take in one element, from the values of `args` there."""
        values = [part for operand in operands for part in parts(operand)]
        if self._contracts:
            return (fma(values[0], values[1], state[0]),)
        new = tuple(value.to(old.type) for value, old in zip(values, state, strict=True))
        if not self._rises:
            return self.combine(state, new)
        stays = new[0] <= state[0] if self._op.name == "maximum" else new[0] >= state[0]
        return choose(stays | isnan(state[0]) if new[0].type.kind == "f" else stays, state, new)

    def combine(self, a: State, b: State) -> State:
        if not self._locates:
            return parts(self._form(from_parts(a), from_parts(b)))
        better, tied = (b[0] > a[0] if self._op.name == "maximum" else b[0] < a[0]), b[0].eq(a[0])
        if a[0].type.kind == "f":
            better, tied = better | (isnan(b[0]) & ~isnan(a[0])), tied | (isnan(b[0]) & isnan(a[0]))
        return choose(better | (tied & (b[1] < a[1])), b, a)

    def finish(self, state: State) -> Number:
        return from_parts(tuple(value.to(self._result) for value in (state[1:] if self._locates else state)))


def choose(condition: Expr | None, then: State, otherwise: State) -> State:
    if condition is None:
        return then
    return tuple(select(condition, a, b) for a, b in zip(then, otherwise, strict=True))


class Pass:
    """Reductions that sweep the reduced axes together. Their states lie end to end."""

    def __init__(self, reducers: Sequence[Reducer]) -> None:
        self.reducers = reducers
        self.start: State = tuple(value for reducer in reducers for value in reducer.start)
        self.widens = any(reducer.widened for reducer in reducers)

    def add(self, state: State, operands: Sequence[Number]) -> State:
        """Take in one element, from every reducer's operands in turn."""
        given, pairs = iter(operands), zip(self.reducers, self.split(state), strict=True)
        return tuple(value for reducer, own in pairs for value in reducer.add(own, [next(given) for _ in reducer.args]))

    def in_float32(self, state: State, stretch: Callable[[State], State]) -> State:
        """Take in a few elements. Each widened sum adds them up in float32 first, which saves converting each."""
        widened = [reducer.widened for reducer in self.reducers for _ in reducer.start]
        after = stretch(tuple(constant(0, F32) if wide else old for wide, old in zip(widened, state, strict=True)))
        return tuple(old + new.to(F64) if wide else new for wide, old, new in zip(widened, state, after, strict=True))

    def split(self, state: State) -> Iterator[State]:
        at = 0
        for reducer in self.reducers:
            yield state[at : at + len(reducer.start)]
            at += len(reducer.start)

    def combine(self, a: State, b: State) -> State:
        triples = zip(self.reducers, self.split(a), self.split(b), strict=True)
        return tuple(value for reducer, left, right in triples for value in reducer.combine(left, right))
