"""Windows that slide over images of the shape (batch, channels, *axes), for any number of axes.

Convolutions and pools give their results with the channels last in memory, so that a window's rows are consecutive.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from fuseline import numpy as xp
from fuseline.arrays.array import viewed
from fuseline.errors import ArgumentError
from fuseline.graph.ir.view import Shape, View
from fuseline.nn._arrays import array_of, counts
from fuseline.nn._module import Module

Size: TypeAlias = int | Sequence[int]
_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


class Geometry(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape

    def spans(self, kernel: Sequence[int]) -> list[int]:
        """How far a window reaches along each axis."""
        return [gap * (size - 1) + 1 for gap, size in zip(self.dilation, kernel, strict=True)]

    def padded(self, extents: Sequence[int]) -> list[int]:
        return [extent + 2 * margin for extent, margin in zip(extents, self.padding, strict=True)]

    def places(self, extents: Sequence[int], kernel: Sequence[int]) -> Shape:
        """How many windows fit along each axis."""
        axes = zip(self.padded(extents), self.spans(kernel), self.stride, strict=True)
        return tuple((extent - span) // step + 1 for extent, span, step in axes)

    def sliding(self, images: View, places: Shape, kernel: Sequence[int]) -> View:
        """The windows of padded images whose channels are the last axis."""
        batch, *strides, channel = images.strides
        steps = [stride * n for each in (self.stride, self.dilation) for stride, n in zip(strides, each, strict=True)]
        shape = (images.shape[0], *places, *kernel, images.shape[-1])
        return View.of(images.offset, shape, (batch, *steps, channel), images.dtype)


def per_axis(layer: str, name: str, value: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, tuple | list) else (value,) * axes
    if len(values) != axes:
        raise ArgumentError(f"{layer}'s {name} is {value!r}, but must be one number, or one for each of {axes} axes")
    return values


def sizes(layer: str, name: str, value: Any, axes: int, least: int = 1) -> Shape:
    for size in (values := per_axis(layer, name, value, axes)):
        counts(layer, least, **{name: size})
    return tuple(map(int, values))


def channels_last(x: Any) -> Any:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Any) -> Any:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def windows(x: Any, kernel: Sequence[int], geometry: Geometry, fill: float = 0) -> Any:
    """A view whose axes are the batch, the places, those of a window, and the channel."""
    places, x = geometry.places(x.shape[2:], kernel), channels_last(x)
    if any(geometry.padding):
        x = xp.pad(x, [(0, 0), *((each, each) for each in geometry.padding), (0, 0)], constant_values=fill)
    return viewed(x, geometry.sliding(x._view, places, kernel), writeable=False)


class Spatial(Module):
    """A layer that takes a batch of images, or one image."""

    _axes: ClassVar[int]

    def _of_batch(self, x: Any, **options: Any) -> Any:
        raise NotImplementedError

    def _applied(self, x: Any, **options: Any) -> Any:
        x = array_of(x, "f", f"the input of {type(self).__name__}")
        if x.ndim - self._axes not in (1, 2) or 0 in x.shape[-self._axes :]:
            raise ArgumentError(
                f"{type(self).__name__} takes (batch, channels, {_AXES[self._axes]}) or one such image, "
                f"with no empty axis after the channels, and not {x.shape}"
            )
        return self._of_batch(x, **options) if x.ndim == self._axes + 2 else self._of_batch(x[None], **options)[0]

    def forward(self, x: Any) -> Any:
        return self._applied(x)


class Windowed(Spatial):
    def __init__(self, kernel_size: Size, stride: Size, padding: Size, dilation: Size) -> None:
        self._kernel, self._stride = self._sizes("kernel_size", kernel_size), self._sizes("stride", stride)
        self._padding, self._dilation = self._sizes("padding", padding, 0), self._sizes("dilation", dilation)

    def _sizes(self, name: str, value: Any, least: int = 1) -> Shape:
        return sizes(type(self).__name__, name, value, self._axes, least)

    def _geometry(self) -> Geometry:
        return Geometry(self._stride, self._padding, self._dilation)

    def _require_a_window(self, x: Any) -> None:
        if min(self._geometry().places(x.shape[2:], self._kernel)) < 1:
            raise ArgumentError(
                f"{type(self).__name__}'s window of {self._kernel} does not fit images of shape {x.shape}"
            )
