"""Check a launch's shape, group and arrays, for both Python kernels and raw kernels."""

import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import as_array, supported, to_numpy
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.view import Shape
from fuseline.runtime.memory.storage import Storage


def extents(given: Any, what: str, least: int) -> Shape:
    """A whole number, or one to three of them, as a tuple."""
    try:
        found = tuple(map(operator.index, given if isinstance(given, tuple | list) else (given,)))
    except TypeError:
        raise ArgumentTypeError(f"{what} is {given!r}, but must be one to three whole numbers") from None
    if not 1 <= len(found) <= 3 or min(found) < least:
        raise ArgumentError(f"{what} is {given!r}, but must be one to three numbers, each {least} or more")
    return found


def checked_group(group: Any, shape: Shape, most: int, device: object) -> Shape:
    found = extents(group, "group", 1)
    if len(found) != len(shape):
        raise ArgumentError(f"group is {group!r}, but the launch shape {shape} has {len(shape)} axes")
    if math.prod(found) > most:
        raise ArgumentError(f"group {group!r} has {math.prod(found)} threads, but {device} takes at most {most}")
    return found


def with_real_arrays(args: Sequence[Any], launch: Callable[[Sequence[Any]], Collection[Storage]]) -> None:
    """Launch on copies of the real NumPy arrays among the arguments. `launch` returns what it writes."""
    copies = {id(arg): (arg, as_array(arg)) for arg in args if supported(arg)}
    for real, copy in copies.values():
        copy._writeable = real.flags.writeable
    storages = launch([copies[id(arg)][1] if id(arg) in copies else arg for arg in args])
    written = [(real, copy) for real, copy in copies.values() if copy._storage in storages]
    if any(real is not other and np.shares_memory(real, other) for real, _ in written for other, _ in copies.values()):
        raise ArgumentError(
            "a kernel writes to a real NumPy array that overlaps another argument; use fuseline's arrays"
        )
    for real, copy in written:
        real[...] = to_numpy(copy)
