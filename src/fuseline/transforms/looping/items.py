"""The items of a loop, as numbers that a recorded iteration can take as arguments."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from fuseline.arrays.array import ndarray


class Column(NamedTuple):
    """One sequence of the loop. Its items are `source[key]` for each key, or the keys themselves."""

    source: ndarray | None
    keys: Sequence[Any]


def _column(items: Any) -> Column | None:
    if type(items) is ndarray:
        return Column(items, range(len(items))) if items.ndim else None
    if type(items) is range:
        return Column(None, items) if abs(items.stop - items.start) < sys.maxsize else None
    is_numbers = type(items) in (list, tuple) and {int, float}.issuperset(map(type, items))
    return Column(None, items) if is_numbers else None


class Items(NamedTuple):
    """A `while` loop has no columns."""

    columns: Sequence[Column]

    @staticmethod
    def of(function: Any, args: Sequence[Any]) -> Items | None:
        """For `function(*args)`, or with no function for the one argument. None if only its iterator knows."""
        if function is enumerate and len(args) < 3 and type(start := (*args, 0)[1]) is int:
            args = range(start, start + sys.maxsize - 1), args[0]
        elif function is reversed and type(args[0]) is not list and (column := _column(args[0])):
            return Items([column._replace(keys=column.keys[::-1])])
        elif function is not None and function is not zip:
            return None
        columns = [column for column in map(_column, args) if column is not None]
        return Items(columns) if len(columns) == len(args) else None

    def count(self) -> int:  # type: ignore[override]
        """A list may grow or shrink meanwhile."""
        return min((len(column.keys) for column in self.columns), default=sys.maxsize)

    def lists(self) -> list[Any]:
        return [keys for _, keys in self.columns if type(keys) is list]

    def arguments(self, position: int) -> list[Any]:
        """Of the loop's body."""
        return [None, *(each for source, keys in self.columns for each in (source, keys[position]))]

    def keys_from(self, position: int, count: int) -> dict[int, Sequence[Any]]:
        """By the place of each among the arguments."""
        return {2 + 2 * number: keys[position : position + count] for number, (_, keys) in enumerate(self.columns)}
