"""Dropout keeps its random state in an array, so a replayed step advances it and a checkpoint holds it."""

import copy
from typing import Any, Self

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.symbolic import pinned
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


def _require_probability(name: str, p: Any) -> None:
    if not isinstance(p, int | float | np.integer | np.floating) or not 0 <= p <= 1:
        raise ArgumentError(f"{name}'s p is {p!r}, but must be from 0 to 1")


def _new_state() -> Any:
    return xp.asarray(xp.random.randint(0, 1 << 32, KEY_WORDS, _WORD))


def _rule(p: float) -> tuple[int, float]:
    """The least random word that keeps an element, and the factor for those that are kept."""
    return int(p * 2**32), 1 / (1 - p) if p < 1 else 0


def _dropped(x: Any, p: float, key: Any) -> Any:
    if p == 1:
        return xp.where(False, x, 0)
    first, (threshold, boost) = elements_before(x.size), _rule(p)
    counter = _WORD if first + x.size <= 1 << 32 else dtypes.UINT64
    place = Arg(Kind.POSITION, View.of(first, x.shape, dense_strides(x.shape), counter))
    operands = [*(key[n, ...] for n in range(KEY_WORDS)), place, threshold]
    loop, op = (*[_WORD] * KEY_WORDS, counter, _WORD), random_op(_survives, UNIFORM_COST, False)
    kept = record_map(op, operands, loop, x.shape, dtypes.BOOL, x._view.memory_order())
    return xp.where(kept, (x.astype(dtypes.widened(x.dtype)) * boost).astype(x.dtype), 0)


def dropout(x: Any, p: float = 0.5, training: bool = True) -> Any:
    """What `Dropout` does, with a mask from the stream that `np.random.seed` seeds, which no checkpoint holds."""
    _require_probability("dropout", p := pinned(p))
    x = array_of(x, "f", "the input of dropout")
    return _dropped(x, p, _new_state()) if training and p else x


class Dropout(Module):
    """In training, zeroes each element with probability `p`, and scales the others up to make up for it."""

    _may_be_missing = ("random_state",)
    _copies = 0

    def __init__(self, p: float = 0.5) -> None:
        _require_probability("Dropout", p)
        self.p, self.random_state = p, _new_state()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Each copy draws masks of its own. Making one changes neither this layer's masks nor NumPy's stream."""
        self._copies += 1
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        mask = np.random.SeedSequence(int(self._copies)).generate_state(KEY_WORDS)
        twin.random_state, twin._copies = (self.random_state ^ xp.array(mask)) * _ODD, 0
        return twin

    def _rule(self) -> tuple[int, float]:
        return _rule(self.p)

    def _advance(self, key: Any) -> None:
        """After a draw from `key`, which is a copy of the state."""
        if self.p < 1:
            self.random_state[...] = key + 1

    def forward(self, x: Any) -> Any:
        x = array_of(x, "f", "the input of Dropout")
        if not self.training or not self.p:
            return x
        result = _dropped(x, self.p, key := alias(self.random_state))
        self._advance(key)
        return result
