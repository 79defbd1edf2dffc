"""Work out a launch's group size and grid from its shape."""

import math
from typing import Any

from fuseline.backends.raw import Limits
from fuseline.errors import ArgumentError
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import Shape
from fuseline.kernels.arguments import checked_group


def padded(shape: Shape) -> Shape:
    return (*shape, 1, 1)[:3]


def _dividing(shape: Shape, limits: Limits, target: Target) -> Shape:
    """Whole warps along x if it can, then as near the usual size as it can. Larger only where the grid demands it."""
    group, room = list[int](), min(target.group, limits.threads)
    for extent, longest, most in zip(shape, limits.group, limits.grid, strict=True):
        allowed = min(longest, limits.threads // math.prod(group))
        sizes = [size for size in range(1, allowed + 1) if extent % size == 0 and extent // size <= most] or [1]
        fitting = [size for size in sizes if size <= room] or sizes[:1]
        group.append(max(fitting, key=lambda size: (not group and size % target.lanes == 0, size)))
        room //= group[-1]
    return tuple(group)


def arrange(
    shape: Shape, given: Any, fixed: Shape | None, limits: Limits, target: Target, where: str
) -> tuple[Shape, Shape]:
    """The grid and the group, each with three axes."""
    group = None if given is None else padded(checked_group(given, shape, limits.threads, where))
    if group and fixed and group != fixed:
        raise ArgumentError(f"group is {given!r}, but the source fixes it at {fixed} for {where}")
    group = group or fixed or _dividing(padded(shape), limits, target)
    if math.prod(group) > limits.threads or any(a > b for a, b in zip(group, limits.group, strict=True)):
        raise ArgumentError(
            f"the group is {group}, but {where} takes {limits.threads} threads and {limits.group} at most"
        )
    grid = tuple(-(-extent // size) for extent, size in zip(padded(shape), group, strict=True))
    if any(a > b for a, b in zip(grid, limits.grid, strict=True)):
        raise ArgumentError(
            f"the shape {shape} in groups of {group} makes a grid of {grid}, but {where} takes at most {limits.grid}"
        )
    return grid, group
