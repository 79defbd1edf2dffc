"""Join items into a batch, choose the sizes of its launches, and deal out its results.

Between `submit` and the result, every array of a batched job has its rows on its first axis, and an item that was given
with no such axis has one row. No item may be given what belongs to another.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.array import ndarray
from fuseline.arrays.containers import is_container, items_of
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.jobs._packing import ARRAY, listed, owners, put_together, taken_apart, without_rows
from fuseline.jobs._padding import Padding, axes_of, increasing, up_to
from fuseline.jobs._residents import Version

# Those that are warmed up, and the only ones of a padded job, unless it gives its own. A CPU's time for a row of a
# model stops falling at a few rows, and each further size costs a recording for each bucket.
_CPU_SIZES, _GPU_SIZES = (1, 2, 4, 8), (1, 2, 4, 8, 16, 32)


class Misfit(ArgumentError):
    """A batch's result cannot be dealt out. The batch is not halved, since a smaller size may fit by chance."""


class Item(NamedTuple):
    """One call's arguments, taken apart."""

    form: Hashable
    arrays: Sequence[Any]
    residents: Sequence[Version] = ()
    rows: int = 1
    length: int = 0  # its own, if it has been padded
    bucket: int = 0


def _texts(key: Hashable, value: Any, rows: bool) -> list[str | bytes]:
    if rows and isinstance(value, np.ndarray):
        value = value.tolist()
    texts = value if rows else [value]
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str | bytes) for text in texts):
        wanted = "a list with a string for each row" if rows else "a string"
        raise ArgumentTypeError(f"the argument {key!r} is gathered into a list, and must be {wanted}: {value!r:.80}")
    return list(texts)


def _first_axes(value: Any) -> set[tuple[int, ...]]:
    """Of all the arrays in it."""
    if is_container(type(value)):
        return set().union(*map(_first_axes, items_of(value)))
    return {value.shape[:1]} if isinstance(value, ndarray | np.ndarray) else set()


def doubling_to(most: int) -> list[int]:
    """The powers of two below it, and then itself."""
    return [*(1 << power for power in range((most - 1).bit_length())), most]


@lru_cache(maxsize=1024)
def _launches(rows: int, most: int, sizes: tuple[int, ...] | None, splits: bool) -> tuple[int, ...]:
    allowed = doubling_to(most) if sizes is None else [size for size in sizes if size <= most] or [most]
    found = []
    while rows > 0:
        below = next((size for size in reversed(allowed) if size <= rows), allowed[0])
        found.append(below if splits else next((size for size in allowed if size >= rows), below))
        rows -= found[-1]
    return tuple(found)


class Batching(NamedTuple):
    """What a batched job has declared."""

    rows: bool = False
    padding: Padding | None = None
    gather: frozenset[int | str] = frozenset()
    sizes: tuple[int, ...] | None = None
    limit: int | None = None  # on the rows of a batch, if its launches have only the usual sizes

    @staticmethod
    def declared(batched: bool, rows: bool, padding: Any, gather: Any, sizes: Any) -> Batching | None:
        if not isinstance(padding, Padding | None):
            raise ArgumentTypeError(f"padding is {padding!r}, but must be a Padding")
        keys: list[Any] = list(gather) if isinstance(gather, Iterable) and not isinstance(gather, str) else [None]
        if not all(type(key) in (int, str) for key in keys):
            raise ArgumentTypeError(f"gather is {gather!r}, but must be a list of arguments' positions or keywords")
        sizes = None if sizes is None else increasing("batch_sizes", sizes)
        limit = sizes[-1] if sizes else _GPU_SIZES[-1] if padding else None
        found = Batching(bool(rows), padding, frozenset(keys), sizes, limit)
        if not batched and found != STACKED:
            raise ArgumentError("rows, padding, gather and batch_sizes are for a job with batched=True")
        if rows and padding is not None and padding._names_first_axis():
            raise ArgumentError(
                "with rows=True axis 0 holds the rows, so the padding's axes and result_axes begin at 1"
            )
        return found if batched else None

    def usual_sizes(self, gpu: bool) -> tuple[int, ...]:
        return self.sizes or (_GPU_SIZES if gpu else _CPU_SIZES)

    def most_rows(self, hinted: int) -> int:
        """Of a batch, which may take several launches."""
        return min(hinted, self.limit) if self.limit else hinted

    def launches(self, rows: int, most: int, gpu: bool) -> Sequence[int]:
        """The sizes in which to run that many rows. The last may have rows to spare.

        A GPU computes spare rows for nothing, and a CPU does not. So a CPU splits instead, unless the job has declared
        nothing: its rows are then taken to cost less than a launch.
        """
        if self.gather and not gpu and not self.sizes:  # It is not replayed, so any size will do.
            return [min(most, rows - first) for first in range(0, rows, most)]
        return _launches(rows, most, self.usual_sizes(gpu) if self.limit else None, not gpu and self != STACKED)

    def item(self, args: Sequence[Any], options: Mapping[str, Any], bucket: int | None = None) -> Item:
        padding, forms, keys, arrays, residents = self.padding, [], [], list[Any](), list[Version]()
        for key, value in (*enumerate(args), *options.items()):
            own: list[Any] = []
            if key in self.gather:
                forms.append(listed(_texts(key, value, self.rows), own))
            else:
                stacked = type(key) is int or (padding is not None and padding._names(key))
                forms.append(taken_apart(value, own, residents, stacked))
                own = own if self.rows else [array[None] for array in own]
            keys += [key] * len(own)
            arrays += own
        if not arrays:
            raise ArgumentError("a batched job needs an array or a number to stack, or a string that it gathers")
        counts = {len(array) if array.ndim else 0: key for key, array in zip(keys, arrays, strict=True)}
        if len(counts) > 1 or 0 in counts:
            told = " and ".join(f"{key!r} has {count}" for count, key in counts.items())
            raise ArgumentError(f"an item's arrays need one number of rows, at least 1, but the argument {told}")
        (rows,), names, length = counts, tuple(options), 0
        if padding is not None:
            arrays, length, bucket = padding._padded(keys, arrays, self.rows, bucket)
            if padding.lengths in names:
                raise ArgumentError(f"the keyword {padding.lengths!r} is the padding's, and cannot be given")
            if padding.lengths is not None:
                names, forms, arrays = (*names, padding.lengths), [*forms, ARRAY], [*arrays, np.full(rows, length)]
        form = ("tuple", tuple(forms[: len(args)])), ("dict", tuple(forms[len(args) :]), names)
        return Item(form, arrays, residents, rows, length, bucket or 0)

    def result(self, value: Any, size: int, alone: bool) -> tuple[Hashable, list[Any]]:
        """Take apart what a launch of that size has returned. It was `alone` if all its rows were one item's."""

        def is_listed(entries: list[Any], of_numbers: bool) -> bool:
            if not alone and 1 < size == len(entries) and _first_axes(entries) == {(size,)}:
                raise ArgumentError("the list may hold a result for each row, or several results")  # Halving will tell.
            return bool(self.gather) or not of_numbers

        form = taken_apart(value, arrays := list[Any](), [], True, is_listed)
        if kind := without_rows(form):
            found = f"it holds an object of type {kind}; stack the rows, and put several arrays in a tuple or dict"
        elif wrong := [array.shape for array in arrays if array.shape[:1] != (size,)]:
            found = f"one has the shape {wrong[0]}"
        else:
            return form, arrays
        raise Misfit(f"it was given {size} rows, and must return arrays or lists with a row for each, but {found}")

    def cuts(self, form: Hashable, arrays: Sequence[Any], bucket: int) -> list[tuple[int, ...]]:
        """For each array of a result, the axes that are cut back to an item's length. It is empty if none is."""
        if self.padding is None or (declared := self.padding.result_axes) is None:
            return []
        keys, found = owners(form), []
        if isinstance(declared, Mapping) and (unknown := [key for key in declared if key not in keys]):
            raise Misfit(f"result_axes names {unknown[0]!r}, but the result has arrays at {list(dict.fromkeys(keys))}")
        for key, array in zip(keys, arrays, strict=True):
            if array.dtype.hasobject and (not isinstance(declared, Mapping) or key in declared):
                raise Misfit(f"the result {key!r} is a list, which cannot be cut, so result_axes must leave it out")
            found.append(axes := axes_of(declared, key, array[:1], self.rows, "the result"))
            if wrong := [array.shape[axis] for axis in axes if array.shape[axis] != bucket]:
                raise Misfit(f"result_axes cuts the result {key!r}, but its length is {wrong[0]} and not {bucket}")
        return found

    def share(self, form: Hashable, arrays: Sequence[Any], cuts: Sequence[Any], first: int, item: Item) -> Any:
        """The result of the item that begins at that row. It is a copy, so that it does not hold its whole batch."""
        if cuts:
            arrays = [array[up_to(item.length, axes, array)] for array, axes in zip(arrays, cuts, strict=True)]
        rows = slice(first, first + item.rows) if self.rows else first
        if form == ARRAY:
            return arrays[0][rows].copy()
        return put_together(form, (array[rows] if array.dtype.hasobject else array[rows].copy() for array in arrays))


STACKED = Batching()


def joined(pieces: Sequence[Sequence[NDArray[Any]]]) -> Sequence[NDArray[Any]]:
    """The arrays of several items or launches, each joined along its rows."""
    if len(pieces) == 1:
        return pieces[0]
    return [np.concatenate(column, dtype=column[0].dtype) for column in zip(*pieces, strict=True)]


def filled(array: NDArray[Any], size: int) -> NDArray[Any]:
    """Its first rows, or all of them and copies of the last, since zeros may be no valid input."""
    if len(array) >= size:
        return array[:size]
    return np.concatenate([array, np.repeat(array[-1:], size - len(array), 0)], dtype=array.dtype)
