"""What the items of an index are, and the region that a basic index names."""

from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, ndarray
from fuseline.arrays.kinds import SCALARS
from fuseline.graph.ir.view import View

BASIC = (slice, type(Ellipsis))
BOUNDS = frozenset((int, type(None), np.int64))  # of a slice that can be looked up
_NO_ARRAYS = BOUNDS.union(BASIC)


def items_of(key: Any) -> tuple[Any, ...]:
    """NumPy unpacks a subclass of tuple too, such as a named tuple."""
    return tuple(key) if isinstance(key, tuple) else (key,)


def indexes(item: Any) -> bool:
    return hasattr(item, "__index__") and (not isinstance(item, Lazy) or item.dtype.kind in "iu")


def region_of(view: View, items: tuple[Any, ...]) -> tuple[View, bool]:
    has_ellipsis = any(item is Ellipsis for item in items)
    region = view.like_phantom(view.phantom()[items if has_ellipsis else (*items, ...)])
    return region, not has_ellipsis and not region.shape


def is_array(item: Any) -> bool:
    if type(item) is ndarray or type(item) in _NO_ARRAYS:
        return type(item) is ndarray
    if isinstance(item, Lazy):
        return type(item) not in SCALARS or item.dtype == bool
    return isinstance(item, bool | np.bool_ | np.ndarray | list | tuple | range)


def key_word(item: Any) -> Any:
    """Something hashable that stands for an item of a basic index, or None if that would take a closer look."""
    if type(item) is slice:
        bounds = item.start, item.stop, item.step
        return bounds if BOUNDS.issuperset(map(type, bounds)) else None
    return "new axis" if item is None else item if type(item) in BOUNDS or item is Ellipsis else None
