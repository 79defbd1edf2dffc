"""Pick elements by indices that need no check."""

from typing import Any

from fuseline.arrays.array import Lazy, as_array, wrap
from fuseline.arrays.trace_cache import trace_cached
from fuseline.arrays.writing import copied
from fuseline.graph.ir import signature
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.numpy.dispatch.room import require_room
from fuseline.runtime.log import recorder


@trace_cached
def picked(array: Lazy, index: Lazy, axis: int = 0) -> Any:
    """`take`, of indices that are known to be in range and not negative. The result has elements."""
    view, stride = array._view, array._view.strides[axis]
    shape = (*view.shape[:axis], *index.shape, *view.shape[axis + 1 :])
    region = View.of(
        view.offset, shape, (*view.strides[:axis], *[0] * index.ndim, *view.strides[axis + 1 :]), view.dtype
    )
    require_room(array, more=region.nbytes + 8 * index.size)
    offsets = index if index.dtype == dtypes.INT64 else copied(index, dtypes.INT64)
    offsets = offsets if stride == 1 else as_array(offsets * stride)
    ones, steps = (1,) * (array.ndim - axis - 1), offsets._view
    placed = View.of(steps.offset, steps.shape + ones, steps.strides + ones, steps.dtype).broadcast(shape)
    found = signature.gather(region, placed)
    return wrap(recorder.record(found, (array._storage, offsets._storage)), found.result)
