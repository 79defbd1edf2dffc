"""Operators that read shapes, make arrays of a shape, or rearrange axes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, as_array
from fuseline.onnx.operators.table import either, maker_of, operator


@operator("Shape")
def shape_of(data: Any, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(data.shape[start:end], np.int64)


@operator("Reshape", static="shape")
def reshape(data: Any, shape: Sequence[int], *, allowzero: int = 0) -> Any:
    return data.reshape([extent if extent or allowzero else data.shape[axis] for axis, extent in enumerate(shape)])


@operator("Flatten")
def flatten(data: Any, *, axis: int = 1) -> Any:
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


@operator("Transpose")
def transpose(data: Any, *, perm: Sequence[int] | None = None) -> Any:
    return data.transpose(perm)


@operator("Squeeze", static="axes")
def squeeze(data: Any, axes: Sequence[int] | None = None) -> Any:
    return either.squeeze(data, None if axes is None else tuple(axes))


@operator("Unsqueeze", static="axes")
def unsqueeze(data: Any, axes: Sequence[int] | int) -> Any:
    return either.expand_dims(data, axes)


@operator("Concat")
def concat(*parts: Any, axis: int) -> Any:
    return either.concatenate(parts, axis)


@operator("Expand", static="shape")
def expand(data: Any, shape: Sequence[int]) -> Any:
    shape = np.broadcast_shapes(data.shape, tuple(shape))
    return either.broadcast_to(data if isinstance(data, Lazy) or maker_of(shape) is np else as_array(data), shape)


@operator("ConstantOfShape", static="shape")
def constant_of_shape(shape: Sequence[int], *, value: Any = None) -> Any:
    return maker_of(shape).full(shape, np.float32(0) if value is None else value.flat[0])


@operator("Range", as_given=True)
def arange(start: Any, limit: Any, delta: Any) -> Any:
    first, step = start.item(), delta.item()
    count = max(-int((first - limit.item()) // step), 0)
    return maker_of([count]).arange(count, dtype=start.dtype) * step + first
