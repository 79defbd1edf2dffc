"""`Padding` declares how items of different lengths are brought to one length, and their results cut back.

Nothing is guessed from a shape: an axis is padded or cut only if the job has named it.
"""

from __future__ import annotations

import bisect
import itertools
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.jobs._arguments import whole

Axes: TypeAlias = int | tuple[int, ...]


def increasing(name: str, values: Any) -> tuple[int, ...]:
    if not isinstance(values, Iterable):
        raise ArgumentTypeError(f"{name} is {values!r}, but must be a sequence of whole numbers")
    found = tuple([whole(f"one of {name}", value, 1) for value in values])
    if not found or any(first >= second for first, second in itertools.pairwise(found)):
        raise ArgumentError(f"{name} is {found!r}, but must be one or more numbers that increase")
    return found


def _axes(name: str, value: Any) -> Axes:
    if isinstance(value, tuple) and value:
        return tuple([whole(f"an axis of {name}", axis, -64) for axis in value])
    return whole(f"an axis of {name}", value, -64)


def _number(name: str, value: Any) -> Any:
    if not isinstance(value, numbers.Number | np.bool_):
        raise ArgumentTypeError(f"{name} holds {value!r}, but must be a number, or a mapping to numbers")
    return value.item() if isinstance(value, np.generic) else value


def _one_or_each(name: str, given: Any, check: Callable[[str, Any], Any]) -> Any:
    if isinstance(given, Mapping):
        return {key: check(name, value) for key, value in given.items()}
    return check(name, given)


def _as_tuple(axes: Axes | None) -> tuple[int, ...]:
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def axes_of(declared: Any, key: Hashable, array: NDArray[Any], rows: bool, what: str) -> tuple[int, ...]:
    """The axes that vary, of an array that has its rows first. `declared` counts that axis only with `rows`."""
    if isinstance(declared, Mapping):
        declared = declared.get(key)
    elif array.ndim == 1:  # One number for each row has no length.
        return ()
    found = tuple([axis + array.ndim if axis < 0 else axis + (not rows) for axis in _as_tuple(declared)])
    if not all(0 < axis < array.ndim for axis in found):
        shape, apart = array.shape[not rows :], " apart from its rows" * rows
        raise ArgumentError(f"{what} {key!r} has the shape {shape}, and so no axis {declared}{apart}")
    return found


def up_to(length: int, axes: Sequence[int], array: NDArray[Any]) -> tuple[slice, ...]:
    return tuple([slice(length if axis in axes else None) for axis in range(array.ndim)])


@dataclass(frozen=True)
class Padding:
    """Each item is padded to the first of `buckets` that holds it, so that items of a bucket can share a batch.

    `axes` and `values` apply to all the arrays, or map an argument's position or keyword to its own. `result_axes` says
    in the same way which axes of the results are cut back, or is None. The job gets each row's length as the keyword
    that `lengths` names.
    """

    buckets: Sequence[int]
    axes: Axes | Mapping[Any, Axes] = field(default=0, hash=False)
    values: complex | Mapping[Any, complex] = field(default=0, hash=False)
    _: KW_ONLY
    result_axes: Axes | Mapping[Any, Axes] | None = field(hash=False)
    lengths: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "buckets", increasing("buckets", self.buckets))
        object.__setattr__(self, "axes", _one_or_each("axes", self.axes, _axes))
        object.__setattr__(self, "values", _one_or_each("values", self.values, _number))
        if self.result_axes is not None:
            object.__setattr__(self, "result_axes", _one_or_each("result_axes", self.result_axes, _axes))
        if not isinstance(self.lengths, str | None):
            raise ArgumentTypeError(f"lengths is {self.lengths!r}, but must be the name of a keyword")

    def _names(self, key: Hashable) -> bool:
        return isinstance(self.axes, Mapping) and key in self.axes

    def _names_first_axis(self) -> bool:
        both = [each.values() if isinstance(each, Mapping) else [each] for each in (self.axes, self.result_axes)]
        return any(0 in _as_tuple(axes) for axes in itertools.chain(*both))

    def _fill(self, key: Hashable, dtype: np.dtype[Any]) -> NDArray[Any]:
        value = self.values.get(key, 0) if isinstance(self.values, Mapping) else self.values
        try:
            fill = np.array(value, dtype)
            if dtype.kind not in "biuSU" or fill.item() == value:
                return fill
        except (OverflowError, TypeError, ValueError):
            pass
        raise ArgumentError(f"the argument {key!r} is of {dtype}, which cannot be padded with {value!r}")

    def _padded(
        self, keys: Sequence[Hashable], arrays: Sequence[NDArray[Any]], rows: bool, bucket: int | None
    ) -> tuple[list[NDArray[Any]], int, int]:
        """An item's arrays, its length and its bucket. A warm-up gives the bucket, and what does not fit is cut off."""
        found = [axes_of(self.axes, key, x, rows, "the argument") for key, x in zip(keys, arrays, strict=True)]
        lengths = {x.shape[axis]: key for key, x, axes in zip(keys, arrays, found, strict=True) for axis in axes}
        if not lengths:
            raise ArgumentError(
                f"none of the item's arguments is an array that the padding's axes, {self.axes}, apply to"
            )
        if len(lengths) > 1:
            told = " and ".join(f"{key!r} has {length}" for length, key in lengths.items())
            raise ArgumentError(f"the arrays that are padded must have one length, but the argument {told}")
        (length,) = lengths
        if bucket is None:
            if length > self.buckets[-1]:
                raise ArgumentError(f"the item's length is {length}, but the last bucket is {self.buckets[-1]}")
            bucket = self.buckets[bisect.bisect_left(self.buckets, length)]
        length, padded = min(length, bucket), list(arrays)
        for place, (key, array, axes) in enumerate(zip(keys, arrays, found, strict=True)):
            if axes:
                shape = [bucket if axis in axes else size for axis, size in enumerate(array.shape)]
                padded[place], own = np.full(shape, self._fill(key, array.dtype)), up_to(length, axes, array)
                padded[place][own] = array[own]
        return padded, length, bucket
