"""Operators that select elements."""

from collections.abc import Sequence
from typing import Any

from fuseline.arrays.array import NeedsHost
from fuseline.onnx.operators.table import either, operator


@operator("Slice", static="starts ends axes steps")
def slice_of(
    data: Any,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Any:
    key = [slice(None)] * data.ndim
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        key[axis] = slice(max(start, -data.shape[axis]), end, step)
    return data[tuple(key)]


@operator("Gather")
def gather(data: Any, indices: Any, *, axis: int = 0) -> Any:
    return either.take(data, indices, axis)


@operator("GatherND")
def gather_nd(data: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    if batch_dims:
        raise NeedsHost
    return data[tuple(indices[..., axis] for axis in range(indices.shape[-1]))]
