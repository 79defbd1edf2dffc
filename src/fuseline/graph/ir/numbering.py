"""Number things in the order in which they are first looked up."""

from typing import TypeVar

_T = TypeVar("_T")


class Numbering(dict[_T, int]):
    def __missing__(self, key: _T) -> int:
        number = self[key] = len(self)
        return number
