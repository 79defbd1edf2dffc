"""Decide whether a matrix product runs in a BLAS or in one of our templates.

On a CPU, the BLAS's threads spin for up to a tenth of a second after a call, which halves the speed of our own threads.
So the BLAS gets only products that take longer than that, and those that the templates do not cover: other dtypes, and
x86-64 processors without AVX. Apple's BLAS keeps every product on Arm, since it has a matrix unit that we cannot use.

On a GPU the BLAS gets all products but the small ones. It would split their inner axis over groups, at the cost of a
second launch.
"""

import sys

from fuseline.graph.ir.target import PACK, Target
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.passes.spec import NARROW

_HUGE = 1 << 32  # multiply-adds for each thread

SMALL_TILE = 16  # results on each side, and a thread for each
_LEAST_INNER = 128  # a library takes a shorter one in one launch too
_LONGEST_WALK = 768  # steps of the inner axis, over all tiles of one multiprocessor; at 1,024 cuBLAS draws level


def small_tiles(left: View, right: View) -> int:
    (batch, rows, _), columns = left.shape, right.shape[2]
    return batch * -(-rows // SMALL_TILE) * -(-columns // SMALL_TILE)


def is_small(left: View, right: View, target: Target) -> bool:
    """Whether a GPU's template for small products is faster than both a library and the tiled one."""
    tiles_each = -(-small_tiles(left, right) // target.units)
    return (
        target.simt
        and left.dtype == dtypes.FLOAT32
        and min(left.shape[1], right.shape[2]) > 1
        and target.group >= SMALL_TILE**2
        and target.shared_bytes - target.drivers_bytes >= 4 * (PACK * SMALL_TILE) ** 2
        and _LEAST_INNER <= left.shape[2] <= _LONGEST_WALK // tiles_each
        and max(left.span()[1], right.span()[1]) <= NARROW
    )


def suits_templates(target: Target) -> bool:
    """Whether a CPU's vectors are wide enough, as with AVX, or many enough, as with NEON."""
    return target.lanes >= 8 or (target.registers >= 32 and sys.platform != "darwin")


def is_generated(left: View, right: View, target: Target) -> bool:
    if target.simt or not target.blas:
        return not target.blas or is_small(left, right, target)
    (_, rows, inner), columns = left.shape, right.shape[2]
    suits = left.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and suits_templates(target)
    return suits and rows * inner * columns < _HUGE * target.threads


def takes_epilogue(left: View, right: View, target: Target) -> bool:
    """Whether it can add a bias and apply a ReLU."""
    return target.simt or is_generated(left, right, target)
