"""Real NumPy copies of our arrays, for one call. They keep the layout, so a view of one can be traced back."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.array import Lazy, Scalar, adopt, ndarray, supported, to_numpy, viewed
from fuseline.arrays.writing import assign
from fuseline.graph.ir.view import View
from fuseline.runtime.log import reading

_PLAIN = frozenset((float, int, str, bool, type(None)))
_MAPPINGS: frozenset[type] = frozenset((dict, defaultdict, OrderedDict))
_PAIRS: type = type({}.items())
_OTHER_SEQUENCES = frozenset((deque, type({}.keys()), type({}.values()), _PAIRS))


def _items(value: Any) -> Any:
    """What a container holds. A long one that has only plain values counts as empty."""
    if (kind := type(value)) is list or isinstance(value, tuple) or kind in _OTHER_SEQUENCES:
        return () if len(value) > 32 and _PLAIN.issuperset(map(type, value)) else value
    if kind in _MAPPINGS:
        return [*value, *value.values()]
    return (value.start, value.stop, value.step) if kind is slice else ()


def _rebuilt(value: Any, items: list[Any]) -> Any:
    kind: Any = type(value)
    if kind in _MAPPINGS:
        pairs = zip(items[: len(value)], items[len(value) :], strict=True)
        return defaultdict(value.default_factory, pairs) if kind is defaultdict else kind(pairs)
    if kind in _OTHER_SEQUENCES:
        return deque(items, value.maxlen) if kind is deque else items
    return kind(*items) if kind is slice or hasattr(value, "_fields") else kind(items)


def ours_in(values: Any, depth: int = 32) -> Iterator[Lazy]:
    for item in values:
        if isinstance(item, Lazy):
            yield item
        elif depth and type(item) not in _PLAIN:
            yield from ours_in(_items(item), depth - 1)


def mapped(value: Any, convert: Callable[[Any], Any], depth: int = 32) -> Any:
    """A container in which nothing changes is returned itself, so that what a callee does to it is seen."""
    items = _items(value) if depth else ()
    if not items:
        return convert(value)
    if type(value) is _PAIRS:  # Each pass over it makes new tuples.
        items = list(items)
    new = [item if type(item) in _PLAIN else mapped(item, convert, depth - 1) for item in items]
    if all(a is b for a, b in zip(new, items, strict=True)):
        return value
    return _rebuilt(value, new)


class _Copy(NamedTuple):
    array: Lazy
    start: int | None  # the position in the storage at which `memory` begins; None if it is compacted
    memory: NDArray[Any]
    image: NDArray[Any]


class Compacted(Exception):
    """A result views a copy that has lost its array's layout."""


class Images:
    def __init__(self, writeable: bool, whole: bool = False) -> None:
        """With `whole`, each image lies in a copy of its entire storage."""
        self.writeable, self._whole = writeable, whole
        self._copies: dict[int, _Copy] = {}
        self._foreign: list[NDArray[Any]] = []

    def _copy(self, array: Lazy) -> _Copy:
        view = array._view
        start, stop = view.span() if view.size else (0, 0)
        if self._whole:
            start, stop = 0, reading.storage_bytes(array._storage) // view.dtype.itemsize
        elif stop - start > 2 * view.footprint + 4096:
            return _Copy(array, None, host := to_numpy(array), host.view())
        memory = reading.read(array._storage, View.of(start, (stop - start,), (1,), view.dtype))
        return _Copy(array, start, memory, view.on(memory, start).view())

    def _image(self, value: Any) -> Any:
        if type(value) is Scalar:
            return to_numpy(value)[()]
        if type(value) is not ndarray:
            if isinstance(value, np.ndarray):
                self._foreign.append(value)
            return np.ndarray if value is ndarray else value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy(value)
            self._copies[id(value)].image.flags.writeable = value._writeable and self.writeable
        return self._copies[id(value)].image

    def call(self, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """What the function changes in an image is written back to its array."""
        args, options = mapped(tuple(args), self._image), mapped(dict(options), self._image)
        before = [(copy, copy.image.tobytes()) for copy in self._copies.values() if copy.image.flags.writeable]
        result = function(*args, **options)
        for copy, old in before:
            if copy.image.tobytes() != old:
                assign(copy.array, adopt(copy.image.copy()))
        return result

    def original(self, value: Any) -> Any:
        """The array whose image this is, or else the value."""
        return next((copy.array for copy in self._copies.values() if copy.image is value), value)

    def adopted(self, value: Any) -> Any:
        """A NumPy function's result as one of our arrays, where it can be one."""
        value = self.original(value)
        if not supported(value):
            return value
        for copy in self._copies.values():
            if np.may_share_memory(value, copy.memory):
                return _traced(value, copy)
        owner = value
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        if not isinstance(owner, np.ndarray) or any(np.may_share_memory(value, other) for other in self._foreign):
            return value  # It views memory that is not ours, and must go on doing so.
        # Several results may be parts of one block, and a storage must have its memory to itself.
        return adopt(value if value.nbytes == owner.nbytes and value.flags.writeable else value.copy("K"))


def call_on_copies(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """For a caller that wants real arrays back. A result that views a copy is read-only, so that no write is lost."""
    images = Images(writeable=options.get("out") is not None)
    try:
        result = images.call(function, args, options)
        return images.original(result) if images.writeable else result
    except ValueError as error:
        if images.writeable or not any(word in str(error) for word in ("read-only", "writeable", "writable")):
            raise
    images = Images(writeable=True)
    return images.original(images.call(function, args, options))


def _traced(result: NDArray[Any], copy: _Copy) -> Any:
    if copy.start is None:
        raise Compacted
    width = result.itemsize
    offset = result.ctypes.data - copy.memory.ctypes.data + copy.start * copy.array.itemsize
    if not any(step % width for step in (offset, *result.strides)):
        view = View.of(offset // width, result.shape, [stride // width for stride in result.strides], result.dtype)
        low, high = view.span()
        if low >= 0 and high * width <= reading.storage_bytes(copy.array._storage):
            return viewed(copy.array, view, writeable=view.injective())
    return result  # read-only, since a write could not reach the array that it came from
