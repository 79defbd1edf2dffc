"""Work out which cells the threads of a stencil kernel must pass to each other.

A cell's coordinates are relative to the first cell of a thread's block. If threads walk along the first axis, the block
does not have that axis, and a cell's first coordinate is its plane.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import TypeAlias

from fuseline.graph.ir.view import Shape
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.stencils.outline import Outline

Borrowed: TypeAlias = dict[int, list[Shape]]  # by field: the cells that are another thread's


def cells_of(block: Shape, *plane: int) -> Iterator[Shape]:
    return ((*plane, *cell) for cell in itertools.product(*map(range, block)))


@lru_cache(maxsize=4096)
def owner(cell: Shape, block: Shape) -> tuple[Shape, Shape]:
    """How many threads away it is on each axis of the block, and the cell as that thread counts it."""
    pairs = list(map(divmod, cell[-len(block) :], block))
    return tuple(steps for steps, _ in pairs), (*cell[: -len(block)], *(at for _, at in pairs))


@lru_cache(maxsize=4096)
def _beyond(shift: Shape, block: Shape) -> list[Shape]:
    cells = cells_of(block, *[0] * (len(shift) - len(block)))
    reached = (tuple(at + by for at, by in zip(cell, shift, strict=True)) for cell in cells)
    return [cell for cell in reached if any(owner(cell, block)[0])]


def borrowings(outline: Outline, block: Shape) -> list[Borrowed]:
    """Before each phase, or on a walk once in each iteration."""
    walks, rounds, seen = len(block) < len(outline.periodic), list[Borrowed](), set[tuple[int, Shape]]()
    planes = outline.pipeline.planes if walks else [0] * len(outline.fields)
    for fields in [range(len(planes))] if walks else outline.phases:
        rounds.append({})
        for reader in fields:
            for field, (first, *rest) in outline.fields[reader].taps:
                for cell in _beyond((planes[reader] + first, *rest), block):
                    if (field, cell) not in seen:
                        seen.add((field, cell))
                        rounds[-1].setdefault(field, []).append(cell)
    return rounds


def lent(outline: Outline, borrowed: Borrowed, block: Shape) -> Counter[DType]:
    """How many cells of each dtype a thread gives in one round."""
    counts = Counter[DType]()
    for field, cells in borrowed.items():
        counts[outline.fields[field].dtype] += len({owner(cell, block)[1] for cell in cells})
    return counts


def traffic(outline: Outline, block: Shape) -> tuple[int, int]:
    """A thread's accesses to shared memory, and the most bytes of it that the thread can need."""
    accesses, most = 0, Counter[DType]()
    for borrowed in borrowings(outline, block):
        given = lent(outline, borrowed, block)
        accesses, most = accesses + given.total() + sum(map(len, borrowed.values())), most | given
    return accesses, sum(count * max(dtype.itemsize, 4) for dtype, count in most.items())
