"""Who does a matrix product: a BLAS, or a template."""

from fuseline.graph import dtypes
from fuseline.graph.target import Target
from fuseline.graph.view import View

_CACHED = 1 << 20  # bytes
_LONG = 256


def is_generated(left: View, right: View, target: Target) -> bool:
    """On a CPU the template saves the BLAS's copy of the left factor, its threads, and a pass for the epilogue."""
    if target.simt or not target.blas:
        return not target.blas
    (_, rows, inner), columns = left.shape, right.shape[2]
    if left.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) or target.lanes < 8 or 1 in (rows, columns):
        return False
    if inner < _LONG:
        return True
    nbytes, turned = rows * inner * left.dtype.itemsize, left.strides[2] != 1
    worth_a_copy = nbytes > _CACHED and rows >= _LONG if turned else nbytes > 4 * _CACHED and columns >= _LONG
    return not worth_a_copy and inner <= 16 * max(rows, columns, _LONG)  # Else it has too few results to share out.


def takes_epilogue(left: View, right: View, target: Target) -> bool:
    """Whether it can add a bias and apply a ReLU."""
    return target.simt or is_generated(left, right, target)
