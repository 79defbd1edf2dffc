"""On a CPU, multiply a view of many axes as a matrix, without first copying it into one."""

import math
from functools import lru_cache
from typing import Any

from fuseline.arrays.array import Lazy, viewed
from fuseline.arrays.writing import blank, in_c_order
from fuseline.codegen.templates.cpu import simd_indexed_product, simd_product
from fuseline.config import get_config
from fuseline.graph.ir.view import View, matrix_layout
from fuseline.graph.ops import dtypes
from fuseline.graph.passes.products import suits_templates
from fuseline.graph.plan import Product
from fuseline.numpy.core.creation import positions
from fuseline.numpy.core.templates import record_template
from fuseline.runtime.log import recorder

_arranged = lru_cache(maxsize=1024)(simd_product.arrange)


def _as_matrix(view: View, rows: int, columns: int) -> View | None:
    found = view.reshaped((1, rows, columns))
    return found if found is not None and matrix_layout(found) else None


def product_in_place(left: Lazy, leading: int, right: Lazy) -> Any:
    """`left.reshape(rows, -1) @ right`, where so many leading axes are the rows. It has no gradient.

    None where the plain product is to be used: it needs no copy, is small, or is not on such a CPU.
    """
    view, (inner, columns), dtype = left._view, right.shape, left.dtype
    rows, target = math.prod(view.shape[:leading]), recorder.target([left._storage, right._storage])
    if target.simt or not suits_templates(target) or dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    if view.size < max(get_config().min_gpu_elements, 1) or _as_matrix(view, rows, inner):
        return None
    if _as_matrix(right._view, inner, columns) is None:
        right = in_c_order(right)
    factor, result = _as_matrix(right._view, inner, columns), blank([left, right], (rows, columns), dtype)
    if factor is None or not all(recorder.has_ample_room(x._storage) for x in (left, right, result)):
        return None  # A launch cannot be cut into tiles.
    arranged = _arranged(Product(View.of(view.offset, (1, rows, inner), (0, 0, 0), dtype), factor), target)
    operands = [viewed(left, View.of(view.offset, (), (), dtype)), viewed(right, factor), result]
    operands += [blank([result], (nbytes // dtype.itemsize,), dtype) for nbytes in arranged.scratch]
    operands += [positions(view.shape[axes], view.strides[axes]) for axes in (slice(leading), slice(leading, None))]
    record_template("product", simd_indexed_product.build, arranged, operands, range(2, 3 + len(arranged.scratch)))
    return result
