"""`array.flat`."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, as_array, to_numpy
from fuseline.arrays.host import lend
from fuseline.arrays.writing import assign, require_writeable
from fuseline.errors import BoundsError
from fuseline.numpy.core import creation
from fuseline.numpy.dispatch.fallback import call_numpy


def _assign_flat(array: Any, key: Any, value: Any) -> None:
    array.flat[key] = value


def _read_flat(array: Any, key: Any) -> Any:
    return array.flat[key]


def _is_usual(key: Any) -> bool:
    if isinstance(key, Lazy | np.ndarray | np.integer):
        return key.dtype.kind in "iu" or (key.dtype.kind == "b" and key.ndim == 1)
    return type(key) in (int, slice) or key is Ellipsis or (type(key) is list and set(map(type, key)) == {int})


def _values(array: Lazy) -> Iterator[Any]:
    for index in np.ndindex(array.shape[:-1]):
        yield from array[index] if array.ndim else (array[()],)


class Flat:
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, array: Lazy) -> None:
        self.base, self.index = array, 0
        self._rest = _values(array.reshape(-1) if array._view.contiguous else array)

    @property
    def coords(self) -> tuple[int, ...]:
        shape = self.base.shape
        return tuple(map(int, np.unravel_index(self.index, (shape[0] + 1, *shape[1:])))) if shape else ()

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        value = next(self._rest)
        self.index += 1
        return value

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(lend(self.base).flat, dtype, copy=copy)

    def _element(self, key: Any) -> tuple[int, ...] | None:
        """The index in the array, if the key is an integer."""
        if isinstance(key, bool) or not isinstance(key, int | np.integer):
            return None
        if not -len(self) <= (place := operator.index(key)) < len(self):
            raise BoundsError(f"index {place} is out of bounds for size {len(self)}")
        return tuple(map(int, np.unravel_index(place % len(self), self.base.shape)))

    def __getitem__(self, key: Any) -> Any:
        if not _is_usual(key):
            return call_numpy(_read_flat, (self.base, key), {})
        index = self._element(key)
        return self.base.reshape(-1)[key].copy() if index is None else self.base[index]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Values are repeated or cut to fit, and never broadcast."""
        array = self.base
        require_writeable(array, "underlying array")
        if (index := self._element(key)) is not None:
            array[index] = value
            return
        try:
            if not _is_usual(key):
                raise NeedsHost
            values = as_array(value if isinstance(value, Lazy) else np.array(value, array.dtype)).reshape(-1)
        except NeedsHost:
            return call_numpy(_assign_flat, (array, key, value), {})  # type: ignore[no-any-return]
        line = array.reshape(-1)
        if values.size > 1:
            wanted = line[key]
            values = (
                values[: wanted.size]
                if values.size >= wanted.size
                else values[creation.arange(wanted.size) % values.size]
            )
            values = values.reshape(wanted.shape)
        if values.size:
            line[key] = values[0] if values.shape == (1,) else values
            if line._storage is not array._storage:
                assign(array, line.reshape(array.shape))

    def copy(self) -> Any:
        return self.base.flatten()


def item(array: Lazy, *index: Any) -> Any:
    """`array.item(...)`, which reads one element."""
    index = index[0] if len(index) == 1 and isinstance(index[0], tuple) else index
    if not index or not array.ndim or len(index) not in (1, array.ndim):
        return (to_numpy(array) if array.size == 1 else np.broadcast_to(0, array.shape)).item(*index)
    np.broadcast_to(0, array.shape).item(*index)  # for NumPy's errors
    places = np.unravel_index(operator.index(index[0]) % array.size, array.shape) if len(index) == 1 else index
    return to_numpy(array[(*map(operator.index, places), ...)]).item()


def _comparing(test: Callable[[Any, Any], Any]) -> Callable[[Flat, Any], Any]:
    return lambda self, other: test(self.base.reshape(-1), other)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Flat, f"__{_name}__", _comparing(getattr(operator, _name)))
