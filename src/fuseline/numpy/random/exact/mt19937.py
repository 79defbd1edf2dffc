"""The Mersenne Twister's words.

Each word follows from three of the 624 before it, so a group of threads can make 454 between barriers. For more groups,
the stream is cut into runs. The recurrence is linear over GF(2): the words that lie n places on are sums of the next
19,937, and x**n modulo its characteristic polynomial says of which (Haramoto and others, 2008).
"""

from functools import cache
from typing import Any

import numpy as np

from fuseline.arrays import writing
from fuseline.arrays.array import adopt, to_numpy
from fuseline.frontend import lang
from fuseline.frontend.internal import index
from fuseline.numpy.primitives.launching import group_of, parts, primitive
from fuseline.numpy.random.exact.words import Readers, Words

_STATE, _MIDDLE, _DEGREE, _TWIST = 624, 397, 19937, 0x9908B0DF
_WIDTH = _STATE - _MIDDLE
_RING = 2048  # the latest words, which a group keeps in shared memory
_RUN_BITS = 22
_UINT32 = np.dtype(np.uint32)


@cache
def _characteristic() -> int:
    """Bit k is the coefficient of x**k. The formula is in the appendix of Matsumoto and Nishimura's paper."""
    polynomial = 1
    for bit in range(32):
        polynomial = (polynomial << _STATE ^ polynomial << _MIDDLE) >> (bit < 31) ^ _TWIST >> bit & 1
    return polynomial


def _exponents(polynomial: int) -> Any:
    octets = np.frombuffer(polynomial.to_bytes(_DEGREE // 8 + 1, "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(octets, bitorder="little")).astype(np.int32)


@cache
def _power(bits: int) -> int:
    """x**(2**bits), modulo the characteristic polynomial."""
    if 1 << bits < _DEGREE:
        return 1 << (1 << bits)
    square, lower = int("0".join(f"{_power(bits - 1):b}"), 2), _exponents(_characteristic())[:-1].tolist()
    while excess := square >> _DEGREE:
        square ^= excess << _DEGREE
        for exponent in lower:
            square ^= excess << exponent
    return square


@cache
def _terms(bits: int) -> Any:
    """The places of the words that sum to the one at 2**bits. None is 0, as that word is partly unused."""
    power = _power(bits)
    return _exponents((power ^ _characteristic() * (power & 1)) >> 1) + np.int32(1)


def _twisted(word: Any, following: Any) -> Any:
    joined = word & 0x80000000 | following & 0x7FFFFFFF
    return joined >> 1 ^ (joined & 1) * _TWIST


@primitive
def _run_alone(states: Any, out: Any, length: int) -> None:
    for at in range(_STATE):
        out[at] = states[0, at]
    for at in range(length - _STATE):
        out[index(at + _STATE)] = out[index(at + _MIDDLE)] ^ _twisted(out[index(at)], out[index(at + 1)])


@primitive
def _run_together(states: Any, out: Any, length: int) -> None:
    """Each group makes `length` words, of which its state is the first."""
    threads, thread, ring = lang.group_size(), lang.local_id(), lang.shared_array(_RING, np.uint32)
    first = index(lang.group_id(), length)
    count = min(length, len(out) - first)
    for at in range(thread, _STATE, threads):
        ring[at] = word = states[lang.group_id(), at]
        if at < count:
            out[index(first + at)] = word
    for done in range(0, count - _STATE, 2 * _WIDTH):
        lang.barrier()
        for lane in range(thread, _WIDTH, threads):
            word = ring[(done + lane + _MIDDLE) & _RING - 1]
            for turn in range(2):
                at = index(done + lane + turn * _WIDTH)
                word ^= _twisted(ring[at & _RING - 1], ring[(at + 1) & _RING - 1])
                ring[(at + _STATE) & _RING - 1] = word
                if at + _STATE < count:
                    out[index(first + at + _STATE)] = word


@primitive
def _jump(runs: Any, terms: Any, states: Any, known: int, count: int) -> None:
    state, at = divmod(lang.global_id(), _STATE)
    if state < count:
        first, word = index(state, _DEGREE + _STATE) + at, np.uint32(0)
        for term in terms:
            word ^= runs[index(first + index(term))]
        states[index(known + state), at] = word


def _half_at(words: Any, at: int) -> Any:
    word = words[index(at)]
    word ^= word >> 11
    word ^= word << 7 & 0x9D2C5680
    word ^= word << 15 & 0xEFC60000
    return word ^ word >> 18


def _whole_at(words: Any, at: int) -> Any:
    return np.uint64(_half_at(words, at)) << 32 | np.uint64(_half_at(words, at + 1))


def _double_at(words: Any, at: int) -> Any:
    high, low = np.int32(_half_at(words, at) >> 5), np.int32(_half_at(words, at + 1) >> 6)
    return np.float64(high) * 2.0**-27 + np.float64(low) * 2.0**-53


class Mt19937(Words):
    """The array holds words that are not yet tempered, so any 624 of them are a state."""

    readers = Readers(_half_at, _whole_at, _double_at)

    @property
    def start(self) -> int:
        return int(self.state["state"]["pos"])

    def generate(self, stop: int) -> Any:
        out = writing.blank((), (length := parts(stop, _STATE) * _STATE,), _UINT32)
        runs = parts(length, 1 << _RUN_BITS) if self.target.simt else 1
        states = adopt(np.tile(self.state["state"]["key"], (runs, 1)))
        if not self.target.simt:
            _run_alone(1, 1, states, out, length)
            return out
        threads = group_of(self.target)
        for level in range((runs - 1).bit_length()):
            count = min(1 << level, runs - (1 << level))
            starts = writing.blank((), (count * (_DEGREE + _STATE),), _UINT32)
            _run_together(count, threads, states, starts, _DEGREE + _STATE)
            terms = adopt(_terms(_RUN_BITS + level).copy())
            _jump(parts(count * _STATE, 32), 32, starts, terms, states, 1 << level, count)
        _run_together(runs, threads, states, out, 1 << _RUN_BITS)
        return out

    def skip(self, words: Any, place: int) -> None:
        first = max(place - 1, 0) // _STATE * _STATE
        key = to_numpy(words[first : first + _STATE])
        self.bit_generator.state = self.state | {"state": {"key": key, "pos": place - first}}
