"""Make one large draw from NumPy's stream with kernels.

A batch of words is cut into chunks. One launch counts each chunk's numbers, a scan gives each its place in the result,
and another launch makes them. Where tries differ in length, a chunk finds its first try by starting a little early, and
that it meets the end of the chunk before is checked. Batches stop short of the draw's end, and NumPy draws the rest. So
NumPy itself leaves the generator in its final state, with any half word or second normal number that it keeps.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fuseline.arrays import writing
from fuseline.arrays.array import NeedsHost, adopt, to_numpy
from fuseline.config import get_config
from fuseline.frontend import lang
from fuseline.frontend.internal import index
from fuseline.graph.ir.target import Target
from fuseline.graph.ops.dtypes import INT32
from fuseline.numpy.dispatch.room import ample_room, require_room
from fuseline.numpy.primitives.launching import group_of, parts, primitive
from fuseline.numpy.primitives.scan import scan
from fuseline.numpy.random.exact import tries
from fuseline.numpy.random.exact.mt19937 import Mt19937
from fuseline.numpy.random.exact.pcg64 import Pcg64
from fuseline.numpy.random.exact.tries import DOUBT, Method
from fuseline.numpy.random.exact.words import Words
from fuseline.runtime.device import device_for
from fuseline.runtime.log.records import lock

SOURCES: dict[type, type[Words]] = {np.random.PCG64: Pcg64, np.random.MT19937: Mt19937}
_LEAD = 16  # tries by which a chunk starts early
_DEVIATIONS = 6  # by which a batch stops short
_LEAST = 1 << 15  # numbers that are worth a batch
_LEAST_ON_GPU, _LEAST_ON_CPU = 1 << 16, 1 << 20  # numbers in a draw
_CPU_CREDIT = (
    30_000_000  # numbers that NumPy draws in the time that the kernels take to compile. The bits are the same.
)
_drawn_on_cpu = 0


@primitive
def _count(attempt: Any, read: Any, words: Any, values: Any, cuts: Any, counts: Any, seams: Any) -> None:
    """A chunk notes where its first try starts, and where the next chunk's must."""
    (start, span, lead), chunk = cuts, lang.global_id()
    if chunk < len(counts):
        first, total, is_sure = index(start + index(chunk, span)), 0, True
        at = index(max(first - lead, start))
        for _ in range(lead):
            if at >= first:
                break
            at = index(attempt(read, words, at, values)[0])
        entry = at
        for _ in range(span):
            if at >= first + span:
                break
            following, made, _, _ = attempt(read, words, at, values)
            at, total, is_sure = index(following), index(total + made), is_sure & (made != DOUBT)
        counts[chunk], seams[0, chunk], seams[1, chunk] = total if is_sure else 0, entry if is_sure else DOUBT, at
        if not chunk:
            seams[2, 0] = 0


@primitive
def _make(attempt: Any, read: Any, words: Any, values: Any, cuts: Any, ends: Any, seams: Any, out: Any) -> None:
    """The last row of `seams` gets whether anything is in doubt, the count of numbers, and the next place."""
    (start, span, done), chunk = cuts, lang.global_id()
    if chunk < len(ends):
        at, place = seams[0, chunk], done + (int(ends[index(chunk - 1)]) if chunk else 0)
        if at != (seams[1, index(chunk - 1)] if chunk else start) or done + int(ends[chunk]) > len(out):
            seams[2, 0] = 1
            return
        position, stop = index(at), index(seams[1, chunk])
        for _ in range(span):
            if position >= stop:
                break
            following, made, one, other = attempt(read, words, position, values)
            if made > 0:
                out[index(place)] = one
            if made > 1:
                out[index(place + 1)] = other
            position, place = index(following), place + made
        if chunk == len(ends) - 1:
            seams[2, 1], seams[2, 2] = ends[chunk], stop


@primitive
def _make_each(attempt: Any, read: Any, words: Any, values: Any, cuts: Any, out: Any) -> None:
    """Where no try fails."""
    (start, length, done, count, items), threads = cuts, lang.group_size()
    first = index(lang.group_id(), threads * items)
    for at in range(first + lang.local_id(), min(first + threads * items, count), threads):
        out[index(done + at)] = attempt(read, words, index(start + index(at, length)), values)[2]


@primitive
def _put(drawn: Any, count: int, done: int, out: Any) -> None:
    at = lang.global_id()
    if at < count:
        out[index(done + at)] = drawn[at]


class _Filling:
    def __init__(self, generator: Any, method: Method, count: int, target: Target) -> None:
        self._bit_generator, self._method, self._target = generator._bit_generator, method, target
        self._threads = group_of(target) if target.simt else 1
        self._span = 32 if target.simt else 4096  # tries in a chunk, which take a whole number of words
        words = min(ample_room() // 4, 1 << 28 if target.simt else 1 << 21)  # A CPU keeps them in its cache.
        self._most: int = min(words * method.pieces, 1 << 29) // method.length
        require_room(more=count * method.dtype.itemsize + 6 * min(words, 6 * count + (1 << 16)))
        self.out, self.done = writing.blank((), (count,), method.dtype), 0

    def put(self, drawn: Any) -> None:
        """Its size is rounded up, so that draws share a plan."""
        padded = np.zeros(1 << max(drawn.size - 1, 255).bit_length(), drawn.dtype)
        padded[: drawn.size] = drawn
        threads = group_of(self._target)
        _put(parts(padded.size, threads), threads, adopt(padded), drawn.size, self.done, self.out)
        self.done += drawn.size

    def chunks(self) -> int:
        """Those of the next batch."""
        method, left = self._method, self.out.size - self.done - 2
        short = _DEVIATIONS * method.deviation * math.sqrt(max(left, 0) / method.mean)
        worth = left >= min(_LEAST, max(get_config().min_gpu_elements * 8, self._span * 2))
        return max(min(int((left - short) / method.mean), self._most), 0) // self._span if worth else 0

    def batch(self, chunks: int) -> bool:
        """False if it is in doubt. Then the generator has not moved."""
        method, threads = self._method, self._threads
        source = SOURCES[type(self._bit_generator)](self._bit_generator, self._target, method.takes_halves)
        start, span, made = source.start * method.pieces, self._span * method.length, chunks * self._span
        words = source.generate(_most_words(chunks * span + method.longest, method.pieces))
        common, place = (method.attempt, tuple(source.readers), words, method.values), start + chunks * span
        if method.deviation:
            counts, seams = (writing.blank((), shape, INT32) for shape in ((chunks,), (3, max(chunks, 3))))
            groups, lead = parts(chunks, threads), _LEAD * method.length * bool(method.longest)
            _count(groups, threads, *common, (start, span, lead), counts, seams)
            _make(groups, threads, *common, (start, span, self.done), scan(np.add, counts, 0, INT32), seams, self.out)
            in_doubt, made, place = to_numpy(seams[2, :3]).tolist()
            if in_doubt:
                return False
        else:
            items = 4 if self._target.simt else 1 << 14
            cuts = start, method.length, self.done, made, items
            _make_each(parts(made, threads * items), threads, *common, cuts, self.out)
        source.skip(words, place // method.pieces)
        self.done += made
        return True


def _most_words(places: int, pieces: int) -> int:
    """With room for any start, so that draws of one size share a plan."""
    return parts(places, pieces) + 624


def target_for(generator: Any, count: int) -> Target:
    """Raises NeedsHost unless kernels can make this draw, and are worth it."""
    global _drawn_on_cpu
    config = get_config()
    if type(generator._bit_generator) not in SOURCES or (config.min_gpu_elements and count < _LEAST_ON_GPU):
        raise NeedsHost
    with lock:
        backend = device_for(config).backend
    if not {"uint64", "float64"}.issubset(backend.info.dtypes or ()):
        raise NeedsHost
    if config.min_gpu_elements and not backend.target.simt:
        _drawn_on_cpu += count
        if count < _LEAST_ON_CPU or _drawn_on_cpu < _CPU_CREDIT:
            raise NeedsHost
    return backend.target


def drawn(generator: Any, method: Method, count: int, target: Target, by_numpy: Callable[[int], Any]) -> Any:
    """`by_numpy` draws so many of the same numbers. NeedsHost is raised only before any is drawn."""
    bit_generator = generator._bit_generator
    if method.attempt is tries.uniform_double and type(bit_generator) is np.random.PCG64:
        require_room(more=8 * count)
        with lock, bit_generator.lock:
            return Pcg64(bit_generator, target, False).doubles(count)
    filling = _Filling(generator, method, count, target)
    if not filling.chunks():
        raise NeedsHost
    if method.mean > 1 and np.random.RandomState.get_state(generator, legacy=False)["has_gauss"]:
        filling.put(by_numpy(1))
    while chunks := filling.chunks():
        with lock, bit_generator.lock:
            if not filling.batch(chunks):
                break
    filling.put(by_numpy(count - filling.done))
    return filling.out
