"""What a model declares of its inputs and outputs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx

from fuseline.errors import ArgumentError, ArgumentTypeError


class TensorSpec(NamedTuple):
    """An axis is its extent, or else a name or None if it is dynamic. Strings have the dtype `object`.

    The shape is None if the model does not give the rank. The dtype is None too for any value that is no tensor.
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


def _tensor(name: str, declared: onnx.TypeProto) -> TensorSpec:
    if not (tensor := declared.tensor_type).elem_type:
        return TensorSpec(name, None, None)
    if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"{name!r} has the unknown element type {tensor.elem_type}")
    shape = tuple(map(_axis, tensor.shape.dim)) if tensor.HasField("shape") else None
    return TensorSpec(name, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape)


def specs_of(values: Iterable[onnx.ValueInfoProto]) -> tuple[TensorSpec, ...]:
    return tuple(_tensor(value.name, value.type) for value in values)


class Map(dict[Any, Any]):
    """An input that is a map. It has the dtype of its values also when it has none."""

    dtype: np.dtype[Any]


class Input(NamedTuple):
    spec: TensorSpec
    nesting: tuple[str, ...]  # "optional", "sequence" and "map", from the outside in
    tensor: TensorSpec  # of what is inside those


def _input(value: onnx.ValueInfoProto) -> Input:
    """ONNX Runtime does not hold the items of a sequence to their declared shape, and exporters rely on that."""
    inner, nesting = value.type, []
    while (kind := inner.WhichOneof("value")) in ("optional_type", "sequence_type", "map_type"):
        inner = inner.map_type.value_type if kind == "map_type" else getattr(inner, kind).elem_type
        nesting.append(kind.removesuffix("_type"))
    tensor = _tensor(value.name, inner)
    tensor = tensor._replace(shape=None) if set(nesting) - {"optional"} else tensor
    return Input(_tensor(value.name, value.type), tuple(nesting), tensor)


@dataclass(frozen=True)
class Signature:
    """It never changes, so `jit` need not look inside it."""

    inputs: tuple[Input, ...]
    defaults: Mapping[str, Input]  # the inputs that have initializers, as all weights do in old files
    outputs: tuple[TensorSpec, ...]

    def input_specs(self) -> tuple[TensorSpec, ...]:
        return tuple(each.spec for each in self.inputs)


def signature_of(graph: onnx.GraphProto) -> Signature:
    stored = {tensor.name for tensor in (*graph.initializer, *(each.values for each in graph.sparse_initializer))}
    inputs = tuple(_input(value) for value in graph.input if value.name not in stored)
    defaults = {value.name: _input(value) for value in graph.input if value.name in stored}
    return Signature(inputs, defaults, specs_of(graph.output))
