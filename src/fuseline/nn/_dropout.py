"""Dropout keeps its random state in an array, so a replayed step advances it and a checkpoint holds it."""

import copy
from typing import Any, Self

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.tracking import alias
from fuseline.arrays.writing import record_map
from fuseline.errors import ArgumentError
from fuseline.graph.ir.signature import Arg, Kind
from fuseline.graph.ir.view import View, dense_strides
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.scalar import Expr
from fuseline.nn._arrays import array_of
from fuseline.nn._module import Module
from fuseline.nn._shards import elements_before
from fuseline.numpy.random._bits import KEY_WORDS, Bits, random_op
from fuseline.numpy.random._forms import UNIFORM_COST

_WORD = np.dtype(np.uint32)
_ODD = 0x9E3779B1  # so that a copy of a copy does not get the first state back


def _survives(bits: Bits, threshold: Expr) -> Expr:
    return bits.words()[0] >= threshold


class Dropout(Module):
    """In training, zeroes each element with probability `p`, and scales the others up to make up for it."""

    _may_be_missing = ("random_state",)
    _copies = 0

    def __init__(self, p: float = 0.5) -> None:
        if not 0 <= p <= 1:
            raise ArgumentError(f"Dropout's p is {p!r}, but must be from 0 to 1")
        self.p = p
        self.random_state = xp.asarray(xp.random.randint(0, 1 << 32, KEY_WORDS, _WORD))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Each copy draws masks of its own. Making one changes neither this layer's masks nor NumPy's stream."""
        self._copies += 1
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        mask = np.random.SeedSequence(int(self._copies)).generate_state(KEY_WORDS)
        twin.random_state, twin._copies = (self.random_state ^ xp.array(mask)) * _ODD, 0
        return twin

    def _rule(self) -> tuple[int, float]:
        """The least random word that keeps an element, and the factor for those that are kept."""
        return int(self.p * 2**32), 1 / (1 - self.p) if self.p < 1 else 0

    def _advance(self, key: Any) -> None:
        """After a draw from `key`, which is a copy of the state."""
        if self.p < 1:
            self.random_state[...] = key + 1

    def forward(self, x: Any) -> Any:
        x = array_of(x, "f", "the input of Dropout")
        if not self.training or not self.p:
            return x
        if self.p == 1:
            return xp.where(False, x, 0)
        first = elements_before(x.size)
        key, counter = alias(self.random_state), _WORD if first + x.size <= 1 << 32 else dtypes.UINT64
        place, (threshold, boost) = (
            Arg(Kind.POSITION, View.of(first, x.shape, dense_strides(x.shape), counter)),
            self._rule(),
        )
        operands = [*(key[n, ...] for n in range(KEY_WORDS)), place, threshold]
        loop, op = (*[_WORD] * KEY_WORDS, counter, _WORD), random_op(_survives, UNIFORM_COST, False)
        kept = record_map(op, operands, loop, x.shape, dtypes.BOOL, x._view.memory_order())
        self._advance(key)
        return xp.where(kept, (x.astype(dtypes.widened(x.dtype)) * boost).astype(x.dtype), 0)
