"""Record arrays side by side. A reader's kernel picks among a few pieces, so nothing is copied."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, as_array, viewed, wrap
from fuseline.arrays.loop_variant import with_scalar_offset
from fuseline.arrays.writing import assign, blank, empty_result
from fuseline.errors import ArgumentError
from fuseline.graph.ir import signature
from fuseline.graph.ir.orders import concatenation_order
from fuseline.graph.ir.signature import Arg, Signature
from fuseline.graph.ir.view import Box, Shape, View
from fuseline.graph.ops.dtypes import DType
from fuseline.runtime.log import recorder

MAX_PIECES = 7  # more are written one by one: each costs every element a test, and a kernel may have only 8 buffers


def slab(shape: Shape, axis: int, start: int, stop: int) -> Box:
    return tuple((start, stop) if place == axis else (0, extent) for place, extent in enumerate(shape))


@lru_cache(maxsize=1024)
def side_by_side(views: tuple[View, ...], shape: Shape, axis: int, dtype: DType, order: Shape) -> Signature:
    edges = itertools.pairwise(itertools.accumulate((view.shape[axis] for view in views), initial=0))
    pieces = [(Arg.array(view), slab(shape, axis, *edge)) for view, edge in zip(views, edges, strict=True)]
    return signature.join(pieces, shape, dtype, order)


_usual_order = lru_cache(maxsize=1024)(concatenation_order)


def joined(arrays: Sequence[Lazy], axis: int, dtype: DType, order: Shape | None = None) -> Any:
    """`order` lists the result's axes from slowest to fastest. By default it is the one that `concatenate` gives."""
    first = arrays[0].shape
    shape = (*first[:axis], sum(array.shape[axis] for array in arrays), *first[axis + 1 :])
    if 0 in shape:
        return empty_result(shape, dtype)
    if order is None:
        order = (0,) if len(shape) == 1 else _usual_order(tuple(dict.fromkeys(a._view for a in arrays)), shape)
    arrays = [with_scalar_offset(array) for array in arrays if array.size]
    if len(arrays) <= MAX_PIECES:
        found = side_by_side(tuple(array._view for array in arrays), shape, axis, dtype, order)
        return wrap(recorder.record(found, [array._storage for array in arrays]), found.result)
    result = blank((), shape, dtype, order)
    whole, start = result._view, 0
    for array in arrays:
        assign(result, array, whole.cropped(slab(shape, axis, start, start := start + array.shape[axis])))
    return result


def stacked(items: Any) -> Any:
    """Nested lists of arrays and numbers as one array, with no value read."""
    if not isinstance(items, list | tuple) or not items:
        return as_array(items)
    parts = list(map(stacked, items))
    if any(part.shape != parts[0].shape for part in parts):
        raise ArgumentError("setting an array element with a sequence. The requested array has an inhomogeneous shape")
    rows = [viewed(part, part._view.broadcast((1, *part.shape))) for part in parts]
    return joined(rows, 0, np.result_type(*{part.dtype for part in parts}), tuple(range(rows[0].ndim)))
