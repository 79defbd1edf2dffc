"""Random bits as a pure function of an element's position and a key, so that a draw is an elementwise operation.

The function is Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It needs only 32-bit sums,
rotations and exclusive ors, which every back end has, and one block is as much as a float64 takes.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

from fuseline.codegen import ir
from fuseline.graph.ops.forms import high_product
from fuseline.graph.ops.scalar import F32, F64, I32, U32, U64, Expr, Type, call, select
from fuseline.graph.ops.table import Op

KEY_WORDS = 3  # two are Threefry's key, and the third is where the counter's high word starts
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = 0x1BD11BDA
# The counter's high word also has the position's bits beyond 32, the block's number, and the attempt's.
_BLOCK, _ATTEMPT, _LAST_ATTEMPT = 1 << 20, 1 << 26, 63


def threefry(key: tuple[Expr, Expr], a: Expr, b: Expr) -> tuple[Expr, Expr]:
    keys = (*key, key[0] ^ key[1] ^ _PARITY)
    a, b = a + keys[0], b + keys[1]
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + keys[group % 3], b + (keys[(group + 1) % 3] + group)
    return a, b


def _top(word: Expr, bits: int, type: Type) -> Expr:
    return (word >> 32 - bits).to(I32).to(type)


class Bits:
    """One element's stream. Each method takes the next blocks of it."""

    def __init__(self, key: tuple[Expr, Expr], low: Expr, high: Expr, wanted: Expr | None = None) -> None:
        self._key, self._low, self._high, self._wanted = key, low, high, wanted

    def again(self) -> Bits:
        """The same blocks, for one of two forms between which an element chooses."""
        return Bits(self._key, self._low, self._high, self._wanted)

    def words(self) -> tuple[Expr, Expr]:
        high, self._high = self._high, self._high + _BLOCK
        return threefry(self._key, self._low, high)

    def long(self) -> Expr:
        a, b = self.words()
        return a.to(U64) << 32 | b.to(U64)

    def uniform(self, type: Type = F64) -> Expr:
        """In [0, 1), with as many bits as the type has digits."""
        a, b = self.words()
        return _top(a, 24, F32) * 2.0**-24 if type == F32 else _top(a, 27, F64) * 2.0**-27 + _top(b, 26, F64) * 2.0**-53

    def inside(self) -> Expr:
        """In (0, 1), and as near to one end as to the other."""
        a, b = self.words()
        return _top(a, 26, F64) * 2.0**-26 + (_top(b, 26, F64) + 0.5) * 2.0**-52

    def exponential(self, type: Type = F64) -> Expr:
        return 0 - call("log", self.inside() if type == F64 else (_top(self.words()[0], 31, F32) + 0.5) * 2.0**-31)

    def normal(self, type: Type = F64) -> Expr:
        """Box and Muller's. Half a turn is enough for one coordinate."""
        if type == F64:
            radius, turn = self.inside(), self.inside() - 0.5
        else:
            a, b = self.words()
            radius, turn = (_top(a, 31, F32) + 0.5) * 2.0**-31, (_top(b, 23, F32) + 0.5) * 2.0**-23 - 0.5
        return call("sqrt", 0 - 2 * call("log", radius)) * call("sin", turn * math.pi)

    def below(self, count: Expr) -> Expr:
        """A fraction of twice the count's width times the count, so no value is favoured by more than 2**-32.

        A count of 0 stands for all that its type holds. One that fits 32 bits gives the same in either type.
        """
        upper, lower = self.words() if count.type == U32 else (self.long(), select(count > 1 << 32, self.long(), 0))
        carried = high_product(lower, count)
        scaled = high_product(upper, count) + (upper * count + carried < carried).to(count.type)
        return select(count.eq(0), upper, scaled)

    def accepted(self, attempt: Attempt, *parameters: Expr) -> Expr:
        """The first value that is not rejected. Most lanes need one attempt, so only the others enter a loop."""
        assert self._wanted is not None, "the operation must be one that loops"
        start = self._high
        value, rejected = attempt(self, *parameters)
        arguments = (*self._key, self._low, start, *parameters)
        retries = _retries(attempt, len(parameters))
        return select(rejected, Expr("invoke", F64, self._wanted & rejected, *arguments, detail=retries), value)


Attempt: TypeAlias = Callable[..., tuple[Expr, Expr]]  # from bits and parameters to a value and whether it is rejected


@cache
def _retries(attempt: Attempt, count: int) -> ir.Routine:
    """No method here rejects a third of its attempts, so only bad parameters reach the last one."""
    words, parameters = [Expr("variable", U32) for _ in range(4)], [Expr("variable", F64) for _ in range(count)]
    builder, turns, result = ir.Builder(), ir.Variable(U32), ir.Variable(F64)
    with builder.block() as body:
        turn = builder.read(turns) + 1
        value, rejected = attempt(Bits((words[0], words[1]), words[2], words[3] + turn * _ATTEMPT), *parameters)
        builder.add(ir.Assign(result, value), ir.Assign(turns, turn))
        builder.add(ir.If(~rejected | turn.eq(_LAST_ATTEMPT), [ir.Jump("break")]))
    builder.add(ir.Repeat(body))
    final = builder.read(result)
    return ir.Routine([*words, *parameters], (), builder.blocks[0], final)


@cache
def random_op(form: Callable[..., Expr], cost: int, loops: bool) -> Op:
    """Its operands are the key's words, an unsigned position, and what the form takes after its bits."""

    def lowered(*args: Expr) -> Expr:
        first, second, high, position, *parameters = args[loops:]
        if position.type == U64:
            high = high + (position >> 32).to(U32)
        return form(Bits((first, second), position.to(U32), high, args[0] if loops else None), *parameters)

    # A loop's draws would otherwise fuse by the dozen, and each normal takes some 50 ms to compile.
    name, weight = f"random_{form.__name__.strip('_')}", cost // 2
    return Op(name, None, cost, dict.fromkeys("biuf", lowered), True, loops, weight)
