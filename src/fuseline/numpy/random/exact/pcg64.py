"""PCG64's words. A step of its 128-bit state is an affine map, so a thread gets to its place by repeated squaring."""

from typing import Any

import numpy as np

from fuseline.arrays import writing
from fuseline.frontend import lang
from fuseline.frontend.internal import high_word, index
from fuseline.graph.ops.dtypes import FLOAT64, UINT64
from fuseline.numpy.primitives.launching import TASK, group_of, parts, primitive
from fuseline.numpy.random.exact.words import Readers, Words

_MULTIPLIER, _MODULUS, _WORD = 0x2360ED051FC65DA44385DF649FCCF645, 1 << 128, 1 << 64


def _affine(factor: Any, x: Any, term: Any) -> Any:
    """Each is a pair of its high and low words."""
    low = factor[1] * x[1] + term[1]
    high = high_word(factor[1], x[1]) + factor[0] * x[1] + factor[1] * x[0] + term[0]
    return high + np.uint64(low < term[1]), low


def _word(state: Any) -> Any:
    mixed, turn = state[0] ^ state[1], state[0] >> 58
    return mixed >> turn | mixed << (-turn & 63)


def _fraction(word: Any) -> Any:
    return np.float64(np.int64(word >> 11)) * 2.0**-53


def _double(state: Any) -> Any:
    return _fraction(_word(state))


@primitive
def _generate(convert: Any, out: Any, state: Any, step: Any, stride: Any, items: int, first: Any) -> None:
    """Element k comes of the state k steps on. `step` is the map of one, and `stride` that of one for each thread."""
    threads, zero = lang.group_size(), (np.uint64(0), np.uint64(0))
    start = index(lang.group_id(), threads * items)
    stop, factor, term, ahead = min(start + threads * items, len(out)), step[0], step[1], start + lang.local_id()
    for _ in range(63):
        if not ahead:
            break
        if ahead & 1:
            state = _affine(factor, state, term)
        factor, term, ahead = _affine(factor, factor, zero), _affine(factor, term, term), ahead >> 1
    for at in range(start + lang.local_id(), stop, threads):
        out[index(at)] = convert(state)
        state = _affine(stride[0], state, stride[1])
    if first is not None and lang.global_id() == 0:
        out[0] = first


def _pair(value: int) -> tuple[Any, Any]:
    return np.uint64(value >> 64), np.uint64(value % _WORD)


def _half_at(words: Any, at: int) -> Any:
    return np.uint32(words[index(at >> 1)] >> np.uint64(32 * (at & 1)))


def _whole_at(words: Any, at: int) -> Any:
    return words[index(at >> 1)]


def _double_at(words: Any, at: int) -> Any:
    return _fraction(_whole_at(words, at))


class Pcg64(Words):
    """It makes 64 bits at a time, and keeps the upper half of them for the next draw of 32. That has place 1."""

    readers = Readers(_half_at, _whole_at, _double_at)

    @property
    def start(self) -> int:
        return 2 - (self.takes_halves and self.state["has_uint32"])

    def _map(self, steps: int) -> tuple[int, int]:
        power = pow(_MULTIPLIER, steps, (_MULTIPLIER - 1) * _MODULUS)
        return power % _MODULUS, (power - 1) // (_MULTIPLIER - 1) * self.state["state"]["inc"] % _MODULUS

    def _after(self, steps: int) -> int:
        factor, term = self._map(steps)
        return int((factor * self.state["state"]["state"] + term) % _MODULUS)

    def _fill(self, convert: Any, out: Any, steps: int, first: Any) -> Any:
        threads = group_of(self.target) if self.target.simt else 1
        items = min(max(parts(out.size, self.target.threads), 16), 256) if self.target.simt else TASK
        maps = [tuple(map(_pair, self._map(count))) for count in (1, threads)]
        _generate(
            parts(out.size, threads * items), threads, convert, out, _pair(self._after(steps)), *maps, items, first
        )
        return out

    def generate(self, stop: int) -> Any:
        return self._fill(
            _word, writing.blank((), (parts(stop, 2),), UINT64), 0, np.uint64(self.state["uinteger"] << 32)
        )

    def doubles(self, count: int) -> Any:
        """A whole draw of uniform numbers, for which the host need not wait."""
        out = self._fill(_double, writing.blank((), (count,), FLOAT64), 1, None)
        self.skip(None, 2 * count + 2)
        return out

    def skip(self, words: Any, place: int) -> None:
        state = self._after((place - 1) // 2)
        changed = self.state | {"state": self.state["state"] | {"state": state}}
        if self.takes_halves and place > 2:
            mixed, turn = (state >> 64) ^ (state % _WORD), state >> 122
            changed |= {"has_uint32": place & 1, "uinteger": (mixed * (_WORD + 1) >> turn) % _WORD >> 32}
        elif self.takes_halves and place == 2:
            changed["has_uint32"] = 0
        self.bit_generator.state = changed
