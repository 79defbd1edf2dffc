"""Accumulate the gradient of each node, including the contributions that arrive through views.

The gradient of a complex number has that of each part in the same part. So a view of a storage's real parts, or of its
pairs of floats as complex numbers, is the same view of the storage's gradient.
"""

import itertools
import math
from typing import Any

from fuseline import numpy as xp
from fuseline.arrays.array import as_array, viewed
from fuseline.arrays.writing import assign, copied, record_map, zeros
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import REAL
from fuseline.numpy.core.bounds import bounded
from fuseline.numpy.core.creation import positions
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.gradients.tape import Node

_MOST_WINDOWS = 128  # shifted copies that are added one by one, where a view names an element many times


def through(dense: Any, view: View) -> Any:
    """An array that has a whole storage's shape, seen as that storage is through the view."""
    if not dense._view.contiguous or dense._view.offset:
        dense = copied(dense, order=tuple(range(dense.ndim)), recorded=True)
    dtype = dense.dtype if _is_complex(dense.dtype) == _is_complex(view.dtype) else view.dtype
    return viewed(dense, View.of(view.offset, view.shape, view.strides, dtype))


def _is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def in_units_of(dtype: DType, whole: View) -> View:
    """All of a storage, as complex numbers or as their parts if the dtype is the other of the two."""
    if _is_complex(dtype) == _is_complex(whole.dtype):
        return whole
    return View.dense((whole.nbytes // dtype.itemsize,), dtype)


def real_part(gradient: Any) -> Any:
    """Unlike the view `.real`, it fuses with the work before it."""
    if not _is_complex(gradient.dtype):
        return gradient
    return record_map(REAL, [gradient], (gradient.dtype,), gradient.shape, dtypes.component(gradient.dtype))


def places_of(view: View, offsets: Any = 0) -> Any:
    """Where each element lies in its storage."""
    return as_array(positions(view.shape, view.strides) + (offsets + view.offset))


def _repeating_axes(view: View) -> list[int]:
    """The shortest axes without which no two indices share an element."""
    kept = sorted(range(len(view.shape)), key=lambda axis: view.shape[axis])
    dropped: list[int] = []
    while not view.transposed(kept).injective():
        dropped.append(kept.pop(0))
    for axis in list(dropped):
        if view.transposed([*kept, axis]).injective():
            kept.append(dropped.pop(dropped.index(axis)))
    return dropped


class Sums:
    def __init__(self) -> None:
        self._sums: dict[Node, Any] = {}
        self._own: set[Node] = set()  # Nothing else views these sums, so they can be written to.
        self.given_out: set[Storage] = set()

    def pop(self, node: Node | None) -> Any:
        """With the whole storage's shape, or None for zero."""
        return None if node is None else self._sums.pop(node, None)

    def get(self, node: Node | None) -> Any:
        return None if node is None else self._sums.get(node)

    def writable(self, node: Node) -> Any:
        if (total := self._sums.get(node)) is None:
            self._sums[node] = zeros(node.whole.shape, node.whole.dtype)
        elif node not in self._own:
            self._sums[node] = copied(total, order=tuple(range(total.ndim)), recorded=True)
        self._own.add(node)
        return self._sums[node]

    def add_whole(self, node: Node, gradient: Any, own: bool = False) -> None:
        """With `own`, the gradient is dense and is given away."""
        if _is_complex(gradient.dtype) != _is_complex(node.whole.dtype):
            gradient = through(as_array(gradient), node.whole)
        gradient, total = gradient.reshape(node.whole.shape), self._sums.get(node)
        gradient = as_array(gradient if total is None else total + gradient)
        self._sums[node] = viewed(gradient, gradient._view)
        (self._own.add if own and total is None else self._own.discard)(node)

    def as_own(self, node: Node, gradient: Any) -> Any:
        """A node's sum, which has been popped, as a dense array that nothing else views."""
        return gradient if node in self._own else copied(gradient, order=tuple(range(gradient.ndim)), recorded=True)

    def is_own(self, node: Node) -> bool:
        return node in self._own

    def add(self, node: Node, view: View, gradient: Any) -> None:
        """`gradient` broadcasts to the view's shape."""
        gradient, dtype = as_array(gradient), view.dtype
        gradient = xp.broadcast_to(gradient if _is_complex(dtype) else real_part(gradient), view.shape)
        if repeated := tuple(axis for axis, stride in enumerate(view.strides) if not stride and view.shape[axis] > 1):
            gradient = gradient.sum(repeated, dtypes.widened(dtype), keepdims=True)
        moving = [axis for axis in view.memory_order() if view.strides[axis]]
        backward = [axis for axis in moving if view.strides[axis] < 0]
        gradient = as_array(gradient).astype(dtype, copy=False)
        gradient = viewed(gradient, gradient._view.flipped(backward).transposed(moving))
        view = view.flipped(backward).transposed(moving)
        if view.contiguous and view.nbytes == node.whole.nbytes:
            return self.add_whole(node, gradient)
        windows = _repeating_axes(view)
        if math.prod(view.shape[axis] for axis in windows) > _MOST_WINDOWS:
            return self.add_at(node, places_of(view), gradient)
        first, total = node not in self._sums, self.writable(node)
        for corner in itertools.product(*[range(view.shape[axis]) for axis in windows]):
            at = dict(zip(windows, corner, strict=True))
            box = tuple((at[a], at[a] + 1) if a in at else (0, extent) for a, extent in enumerate(view.shape))
            target, part = through(total, view.cropped(box)), viewed(gradient, gradient._view.cropped(box))
            assign(target, part if first else target + part)
            first = False
        return None

    def add_at(self, node: Node, places: Any, gradient: Any) -> None:
        whole = in_units_of(gradient.dtype, node.whole)
        total = zeros((whole.size,), wide := dtypes.widened(whole.dtype))
        xp.add.at(total, bounded(places, 0, whole.size - 1), gradient.astype(wide, copy=False))
        self.add_whole(node, total.astype(whole.dtype, copy=False))
