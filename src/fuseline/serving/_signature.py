"""What a served model takes and gives, and how its requests may be batched."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.jobs._arguments import whole
from fuseline.serving._datatypes import DATATYPES, is_string

Arrays: TypeAlias = Sequence[NDArray[Any]]  # one for each input or output, in the signature's order


class Tensor(NamedTuple):
    """An axis is a size, or else a name or None if it may have any."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]
    any_rank: bool = False  # The protocol cannot say so, and clients are told of one axis.


@dataclass(frozen=True)
class Batching:
    """Requests are joined along their first axis. With buckets, one named axis is padded first."""

    buckets: tuple[int, ...]
    axis: str | None
    values: Mapping[str, float]  # by input, where the padding is not 0

    @classmethod
    def asked_for(
        cls, batched: bool, buckets: Sequence[int], axis: str | None, values: Mapping[str, float]
    ) -> Self | None:
        if not buckets and (axis is not None or values):
            raise ArgumentError("an axis to pad or a value to pad with needs buckets too")
        sizes = tuple(sorted({whole("a bucket", size, 1) for size in buckets}))
        return cls(sizes, axis, dict(values)) if batched or buckets else None


@dataclass(frozen=True)
class Signature:
    platform: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    batching: Batching | None = None
    examples: Sequence[Arrays] = ()

    def __post_init__(self) -> None:
        for spec in (*self.inputs, *self.outputs):
            if spec.dtype not in DATATYPES:
                raise ArgumentTypeError(f"{spec.name!r} has the dtype {spec.dtype}, which the protocol cannot carry")
        if self.batching is not None:
            self._check_batching(self.batching)

    @cached_property
    def inputs_by_name(self) -> dict[str, Tensor]:
        return {spec.name: spec for spec in self.inputs}

    @cached_property
    def outputs_by_name(self) -> dict[str, Tensor]:
        return {spec.name: spec for spec in self.outputs}

    @cached_property
    def padded_axis(self) -> str | None:
        if self.batching is None or not self.batching.buckets:
            return None
        names = list(dict.fromkeys(axis for spec in self.inputs for axis in spec.shape[1:] if isinstance(axis, str)))
        if self.batching.axis in names or (self.batching.axis is None and len(names) == 1):
            return self.batching.axis or names[0]
        if not names:
            raise ArgumentError("there is nothing to pad to buckets, since no input has a named axis after its first")
        raise ArgumentError(f"say which axis to pad, with --pad-axis or pad_axis; the inputs have {', '.join(names)}")

    def padded(self, specs: Sequence[Tensor]) -> dict[int, int]:
        """From the position of each tensor that has the padded axis to the place of that axis."""
        axis = self.padded_axis
        return {place: spec.shape.index(axis) for place, spec in enumerate(specs) if axis and axis in spec.shape}

    def pad_value(self, place: int) -> float:
        return self.batching.values.get(self.inputs[place].name, 0) if self.batching else 0

    def _check_batching(self, batching: Batching) -> None:
        if not self.inputs:
            raise ArgumentError("a model with no inputs cannot be batched")
        for spec in (*self.inputs, *self.outputs):
            if not spec.shape or isinstance(spec.shape[0], int):
                told = f"{spec.name!r} has the shape {list(spec.shape)}"
                raise ArgumentError(f"batching needs every tensor's first axis to be of any size, but {told}")
            if self.padded_axis and spec.shape.count(self.padded_axis) > 1:
                raise ArgumentError(f"{spec.name!r} has the axis {self.padded_axis!r} twice, so it cannot be padded")
            if is_string(spec.dtype) and len(spec.shape) != 1:
                raise ArgumentError(f"the strings {spec.name!r} must have only one axis to be batched")
        padded = [self.inputs[place].name for place in self.padded(self.inputs)]
        if unknown := [name for name in batching.values if name not in padded]:
            raise ArgumentError(f"a padding value was given for {unknown[0]!r}, which is no input with a padded axis")


def check_shape(spec: Tensor, shape: Sequence[int], axes: dict[str, int]) -> None:
    """`axes` gathers the sizes of named axes, which must be the same in all the tensors of one call."""
    if spec.any_rank:
        return
    if len(shape) != len(spec.shape):
        raise ArgumentError(f"has the shape {list(shape)}, but must have {list(spec.shape)}")
    for size, axis in zip(shape, spec.shape, strict=True):
        if isinstance(axis, str) and axes.setdefault(axis, size) != size:
            raise ArgumentError(f"has the shape {list(shape)}, but its axis {axis!r} is {axes[axis]} elsewhere")
        if isinstance(axis, int) and axis != size:
            raise ArgumentError(f"has the shape {list(shape)}, but must have {list(spec.shape)}")
