"""Give a result the memory layout that NumPy's has. `graph.ir.orders` has the rules that say which that is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.array import Lazy
from fuseline.arrays.joins import joined
from fuseline.arrays.writing import copied
from fuseline.graph.ir.view import Shape, View


def laid_out(result: Any, order: Sequence[int] | None = None) -> Any:
    """A new result with its axes in this order, from slowest to fastest, or else in C order.

    That is the result itself if it has the layout. Otherwise it is a copy, which fuses with the work before it.
    """
    if not isinstance(result, Lazy) or result.ndim < 2:
        return result
    view = result._view
    if (view if order is None else view.transposed(order)).contiguous:
        return result
    return copied(result, order=tuple(range(result.ndim) if order is None else order))


def as_columns(arrays: Sequence[Lazy], order: Shape) -> tuple[Any, ...]:
    """Arrays of one shape as views of one whose fastest axis numbers them, which is how NumPy gives coordinates."""
    if len(arrays) == 1 or not arrays[0].ndim:
        return tuple(laid_out(array, order) for array in arrays)
    ndim = arrays[0].ndim
    table = joined([array[..., None] for array in arrays], ndim, arrays[0].dtype, (*order, ndim))
    return tuple(table[..., column] for column in range(len(arrays)))


def miniature(view: View, shape: Sequence[int]) -> NDArray[Any]:
    """Real zeros of a small shape, on which NumPy shows what layout a function gives for this view.

    The strides have the same order and signs as the view's, and the same axes can be merged.
    """
    strides = [0] * len(shape)
    reach = step = 1
    for axis in reversed(view.memory_order()):
        if stride := view.strides[axis]:
            step += abs(stride) != reach
            strides[axis] = step if stride > 0 else -step
            reach, step = abs(stride) * view.shape[axis], step * shape[axis]
    low, high = (small := View.of(0, shape, strides, view.dtype)).span()
    return small.on(np.zeros(high - low, view.dtype), low)
