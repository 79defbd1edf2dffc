"""Who does a matrix product: a BLAS, or a template.

On a CPU, the BLAS's threads spin for up to a tenth of a second after a call, which halves the speed of our own. So it
gets only products that take longer than that, and what the templates lack: other dtypes, and processors without AVX.
"""

from fuseline.graph import dtypes
from fuseline.graph.target import Target
from fuseline.graph.view import View

_HUGE = 1 << 32  # multiply-adds for each thread


def is_generated(left: View, right: View, target: Target) -> bool:
    if target.simt or not target.blas:
        return not target.blas
    (_, rows, inner), columns = left.shape, right.shape[2]
    suits = left.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and target.lanes >= 8
    return suits and rows * inner * columns < _HUGE * target.threads


def takes_epilogue(left: View, right: View, target: Target) -> bool:
    """Whether it can add a bias and apply a ReLU."""
    return target.simt or is_generated(left, right, target)
