"""How NumPy's methods turn a bit generator's words into numbers, one try at a time.

A try is a function for kernels. It takes the readers, the words, a place and its method's own values. It returns the
next try's place, how many numbers it made, and two numbers. Where the rounding of `exp` or `log` could tip its
decision, it made DOUBT, and NumPy draws the rest.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import adopt
from fuseline.frontend.internal import by_libm, high_word, index
from fuseline.graph.ops.dtypes import FLOAT32, FLOAT64, DType
from fuseline.numpy.random.exact import ziggurat
from fuseline.numpy.random.exact.ziggurat import HEIGHT, LIMIT, TAIL, WIDTH

DOUBT = -1
_TAIL_TRIES = 8  # One in seventeen fails.


class Method(NamedTuple):
    attempt: Callable[..., Any]
    values: tuple[Any, ...]
    dtype: DType
    pieces: int  # into which it cuts 32 bits. Its places count those.
    length: int  # of the shortest try, in places
    takes_halves: bool
    mean: float = 1.0  # of the numbers that it makes from that length
    deviation: float = 0.0
    longest: int = 0  # the longest try, if they differ


def _on_the_cpu(name: str, x: Any) -> Any:
    """The logarithm that NumPy's generators call."""
    return by_libm(name, x)


def _on_a_gpu(name: str, x: Any) -> Any:
    return np.log(x) if name == "log" else np.log1p(x)


def uniform_double(read: Any, words: Any, at: int, values: Any) -> Any:
    value = read[2](words, at)
    return at + 2, 1, value, value


def _single_at(read: Any, words: Any, at: int) -> Any:
    return np.float32(np.int32(read[0](words, at) >> 8)) * 2.0**-24


def _single(read: Any, words: Any, at: int, values: Any) -> Any:
    value = _single_at(read, words, at)
    return at + 1, 1, value, value


def uniform(dtype: DType) -> Method:
    return (
        Method(_single, (), dtype, 1, 1, True) if dtype == FLOAT32 else Method(uniform_double, (), dtype, 1, 2, False)
    )


def _polar(read: Any, words: Any, at: int, values: Any) -> Any:
    x, y = 2.0 * read[2](words, at) - 1.0, 2.0 * read[2](words, at + 2) - 1.0
    square = x * x + y * y
    made, scale = DOUBT if abs(square - 1) < 1e-15 else 2 * int((square < 1) & (square > 0)), square
    if made > 0:
        scale = np.sqrt(-2.0 * values[0]("log", square) / square)
    return at + 4, made, scale * y, scale * x


def polar(simt: bool) -> Method:
    """The legacy normal numbers."""
    return Method(_polar, (_on_a_gpu if simt else _on_the_cpu,), FLOAT64, 1, 4, False, math.pi / 2, 0.83)


def _verdict(smaller: Any, larger: Any, doubt: float) -> int:
    return DOUBT if abs(larger - smaller) <= doubt * larger else int(smaller < larger)


def _ziggurat(read: Any, words: Any, at: int, values: Any) -> Any:
    table, logarithm, fraction, length, (slack, near_curve, near_tail) = values
    units: Any
    if table.dtype == FLOAT32:
        word = read[0](words, at)
        units = np.float32(np.int32(word >> 9))
    else:
        word = read[1](words, at)
        units = np.float64(np.int64(word >> 9 & (1 << 52) - 1))
    layer, made = index(word & 0xFF), 1
    value, inside = units * table[WIDTH, layer], table[LIMIT, layer] - units
    value, at = -value if word & 0x100 else value, at + length
    if inside <= slack:
        if inside > -slack:
            made = DOUBT
        elif layer:
            low = table[HEIGHT, layer]
            height = (table[HEIGHT, index(layer - 1)] - low) * fraction(read, words, at) + low
            made, at = _verdict(np.float64(height), np.exp(-0.5 * np.float64(value) * value), near_curve), at + length
        else:
            for _ in range(_TAIL_TRIES):
                x = -(1 / TAIL) * logarithm("log1p", -fraction(read, words, at))
                y = -logarithm("log1p", -fraction(read, words, at + length))
                value, at = -(TAIL + x) if word & 1 << 17 else TAIL + x, at + 2 * length
                made = _verdict(x * x, y + y, near_tail)
                if made:
                    break
            made = made or DOUBT
    return at, made, value, value


def _double_at(read: Any, words: Any, at: int) -> Any:
    return read[2](words, at)


def normal(dtype: DType, simt: bool) -> Method:
    """In float32 the whole table is NumPy's to the bit, so less is in doubt."""
    fraction, length, doubts = (
        (_single_at, 1, (np.float32(0), 1e-14, np.float32(2e-6)))
        if dtype == FLOAT32
        else (_double_at, 2, (64.0, 1e-13, 1e-14))
    )
    values = adopt(ziggurat.table(dtype).copy()), _on_a_gpu if simt else _on_the_cpu, fraction, length, doubts
    return Method(_ziggurat, values, dtype, 1, length, dtype == FLOAT32, 0.9786, 0.2, length * (1 + 2 * _TAIL_TRIES))


def _piece(read: Any, words: Any, at: int, width: Any) -> Any:
    """`width` has the base-2 logarithm of the pieces in a word."""
    bits = 32 >> width
    return read[0](words, at >> width) >> np.uint32(bits * (at & (1 << width) - 1)) & np.uint32((1 << bits) - 1)


def _masked(read: Any, words: Any, at: int, values: Any) -> Any:
    low, largest, mask, width = values
    offset = np.uint64(_piece(read, words, at, width)) & mask
    return at + 1, int(offset <= largest), low + offset, low


def _masked_long(read: Any, words: Any, at: int, values: Any) -> Any:
    low, largest, mask, _ = values
    offset = read[1](words, at) & mask
    return at + 2, int(offset <= largest), low + offset, low


def _scaled(read: Any, words: Any, at: int, values: Any) -> Any:
    """Lemire's method."""
    low, count, threshold, width = values
    product, bits = np.uint64(_piece(read, words, at, width)) * count, np.uint64(32 >> width)
    return at + 1, int(product - (product >> bits << bits) >= threshold), low + (product >> bits), low


def _scaled_long(read: Any, words: Any, at: int, values: Any) -> Any:
    low, count, threshold, _ = values
    word = read[1](words, at)
    return at + 2, int(word * count >= threshold), low + high_word(word, count), low


def integers(low: int, count: int, dtype: DType, legacy: bool) -> Method:
    """Of `count` values, which are at least two."""
    bits = 1 if dtype.kind == "b" else 64 if count > 1 << 32 else min(8 * dtype.itemsize, 32)
    is_long, pieces = bits == 64, max(32 // bits, 1)
    if legacy or count == 1 << bits:
        span = 1 << (count - 1).bit_length()
        attempt, own, lost = _masked_long if is_long else _masked, (count - 1, span - 1), (span - count) / span
    else:
        threshold = (1 << bits) % count
        attempt, own, lost = _scaled_long if is_long else _scaled, (count, threshold), threshold / (1 << bits)
    values = (*map(np.uint64, (low % (1 << 64), *own)), pieces.bit_length() - 1)
    return Method(attempt, values, dtype, pieces, 1 + is_long, not is_long, 1 - lost, math.sqrt(lost * (1 - lost)))
