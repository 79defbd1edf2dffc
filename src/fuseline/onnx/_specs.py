"""What a model declares of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from fuseline.errors import ArgumentError, ArgumentTypeError


class TensorSpec(NamedTuple):
    """An axis is its extent, or else a name or None if it is dynamic. Strings have the dtype `object`.

    The shape is None if the model does not give the rank. The dtype is None too for a sequence or an optional value.
    """

    name: str
    dtype: np.dtype[Any] | None
    shape: tuple[int | str | None, ...] | None

    def __str__(self) -> str:
        axes = "..." if self.shape is None else ", ".join("?" if axis is None else str(axis) for axis in self.shape)
        return f"{self.name}: {self.dtype}[{axes}]"

    def check(self, dtype: np.dtype[Any], shape: Sequence[int]) -> None:
        """Raise unless an array of this dtype and shape fits."""
        if self.dtype is not None and dtype != self.dtype:
            raise ArgumentTypeError(f"input {self.name!r} must be {self.dtype}, and not {dtype}")
        if self.shape is not None and (
            len(shape) != len(self.shape)
            or any(type(axis) is int and axis != extent for axis, extent in zip(self.shape, shape, strict=True))
        ):
            raise ArgumentError(f"input {self.name!r} has shape {tuple(shape)}, but the model takes {self}")


def _axis(axis: onnx.TensorShapeProto.Dimension) -> int | str | None:
    """Some exporters write -1 for a dynamic one."""
    return axis.dim_value if axis.HasField("dim_value") and axis.dim_value >= 0 else axis.dim_param or None


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    if not value.type.HasField("tensor_type") or not (tensor := value.type.tensor_type).elem_type:
        return TensorSpec(value.name, None, None)
    shape = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(value.name, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape)


def specs_of(values: Iterable[onnx.ValueInfoProto]) -> tuple[TensorSpec, ...]:
    return tuple(map(_spec, values))


def signature_of(graph: onnx.GraphProto) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """The inputs and the outputs. Old files list their weights among the inputs, and those are left out."""
    weights = {tensor.name for tensor in graph.initializer}
    return specs_of(value for value in graph.input if value.name not in weights), specs_of(graph.output)
