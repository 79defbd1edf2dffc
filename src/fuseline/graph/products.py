"""Who does a matrix product: a BLAS, the product's template, or a fused sum.

On a CPU, the BLAS's threads spin for up to a tenth of a second after a call, which halves the speed of our own. So it
gets only products that it does on one thread, those that take longer than that, and dtypes that the template lacks.
"""

from fuseline.graph import dtypes
from fuseline.graph.dtypes import DType
from fuseline.graph.target import Target
from fuseline.graph.view import View

_SUMMED_FROM = 1 << 17  # elements of a matrix that meets a vector
_HUGE = 1 << 32  # multiply-adds for each thread
_VECTORISED = (dtypes.FLOAT32, dtypes.FLOAT64)


def is_summed(elements: int, dtype: DType, target: Target) -> bool:
    """Of a product with a vector, which would leave a tile all but idle."""
    return not target.blas or (not target.simt and elements >= _SUMMED_FROM and dtype in _VECTORISED)


def is_generated(left: View, right: View, target: Target) -> bool:
    if target.simt or not target.blas:
        return not target.blas
    (_, rows, inner), columns = left.shape, right.shape[2]
    if left.dtype not in _VECTORISED or target.lanes < 8 or 1 in (rows, columns):
        return False
    return rows * inner * columns < _HUGE * target.threads


def takes_epilogue(left: View, right: View, target: Target) -> bool:
    """Whether it can add a bias and apply a ReLU."""
    return target.simt or is_generated(left, right, target)
