"""Operators that reduce along axes."""

from collections.abc import Sequence
from typing import Any

from fuseline import nn
from fuseline.onnx.operators.shapes import flatten
from fuseline.onnx.operators.table import operator


@operator("ReduceMean", static="axes")
def reduce_mean(
    data: Any, axes: Sequence[int] | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Any:
    over = tuple(axes) if axes else () if noop_with_empty_axes else None
    return data.mean(over, keepdims=bool(keepdims)).astype(data.dtype, copy=False)


@operator("Softmax")
def softmax(x: Any, *, axis: int | None = None, opset: int) -> Any:
    """Before opset 13 it is over all the axes from `axis` on."""
    if opset >= 13:
        return nn.softmax(x, -1 if axis is None else axis)
    return nn.softmax(flatten(x, axis=1 if axis is None else axis)).reshape(x.shape)
