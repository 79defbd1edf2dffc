"""Convolution and pooling of images with the shape (batch, channels, height, width).

Where no library does it, a convolution is a matrix product of the image's windows. Its weight and result have the
channels last in memory, so that product needs no transpose.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array, viewed
from fuseline.errors import ArgumentError
from fuseline.graph.ir.view import View
from fuseline.nn._arrays import array_of, counts, require_extent, uniform
from fuseline.nn._library_convolution import Geometry, library_convolution
from fuseline.nn._module import Module
from fuseline.numpy.core.products import product

_Size: TypeAlias = int | Sequence[int]
_Pair: TypeAlias = tuple[int, ...]


def _pair(layer: str, name: str, value: _Size, least: int = 1) -> _Pair:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2:
        raise ArgumentError(f"{layer}'s {name} is {value!r}, but must be an integer or two")
    for size in pair:
        counts(layer, least, **{name: size})
    return tuple(map(int, pair))


class _Windowed(Module):
    def __init__(self, kernel_size: _Size, stride: _Size, padding: _Size, dilation: _Size) -> None:
        name = type(self).__name__
        self._kernel, self._stride = _pair(name, "kernel_size", kernel_size), _pair(name, "stride", stride)
        self._padding, self._dilation = _pair(name, "padding", padding, 0), _pair(name, "dilation", dilation)

    def _images(self, x: Any) -> Any:
        x = array_of(x, "f", f"the input of {type(self).__name__}")
        if x.ndim != 4:
            raise ArgumentError(f"{type(self).__name__} takes (batch, channels, height, width), and not {x.shape}")
        return x

    def _places(self, x: Any) -> list[int]:
        """The result's height and width."""
        axes = zip(x.shape[2:], self._padding, self._kernel, self._stride, self._dilation, strict=True)
        places = [(extent + 2 * margin - gap * (size - 1) - 1) // step + 1 for extent, margin, size, step, gap in axes]
        if min(places) < 1:
            raise ArgumentError(
                f"{type(self).__name__}'s window of {self._kernel} does not fit images of shape {x.shape}"
            )
        return places

    def _windows(self, x: Any, fill: float) -> Any:
        """A view with the axes batch, row, column, the window's row and column, and channel."""
        places, x = self._places(x), x.transpose(0, 2, 3, 1)
        if any(self._padding):
            x = xp.pad(x, [(0, 0), *((each, each) for each in self._padding), (0, 0)], constant_values=fill)
        view = x._view
        steps = [
            stride * n
            for each in (self._stride, self._dilation)
            for stride, n in zip(view.strides[1:], each, strict=False)
        ]
        extents, strides = (len(x), *places, *self._kernel, x.shape[3]), (view.strides[0], *steps, view.strides[3])
        return viewed(x, View.of(view.offset, extents, strides, x.dtype), writeable=False)


class Conv2d(_Windowed):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: _Size,
        stride: _Size = 1,
        padding: _Size = 0,
        dilation: _Size = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        super().__init__(kernel_size, stride, padding, dilation)
        counts("Conv2d", in_channels=in_channels, out_channels=out_channels, groups=groups)
        if in_channels % groups or out_channels % groups:
            raise ArgumentError(f"Conv2d's {groups} groups must divide its {in_channels} and {out_channels} channels")
        self._groups, window = groups, (*self._kernel, in_channels // groups)
        self.weight = uniform((out_channels, *window), math.prod(window), dtype).transpose(0, 3, 1, 2)
        self.bias = uniform((out_channels,), math.prod(window), dtype) if bias else None

    def _from_windows(self, x: Any, weight: Any, bias: Any = None) -> Any:
        (outputs, inputs, *kernel), groups = weight.shape, self._groups
        windows, inner = self._windows(x, 0), inputs * math.prod(kernel)
        pixels, filters = windows.shape[:3], weight.transpose(0, 2, 3, 1).reshape(groups, outputs // groups, inner)
        if groups == 1:
            result = product(windows.reshape(math.prod(pixels), inner), filters[0].T)
        else:
            rows = windows.reshape(*windows.shape[:5], groups, inputs).transpose(5, 0, 1, 2, 3, 4, 6)
            result = product(rows.reshape(groups, math.prod(pixels), inner), filters.mT).transpose(1, 0, 2)
        result = result.reshape(math.prod(pixels), outputs)
        return (result if bias is None else result + bias).reshape(*pixels, outputs).transpose(0, 3, 1, 2)

    def forward(self, x: Any) -> Any:
        outputs, inputs, *kernel = self.weight.shape
        require_extent("Conv2d", x := self._images(x), 1, self._groups * inputs)
        if tuple(kernel) != self._kernel:
            raise ArgumentError(f"Conv2d's window is {self._kernel}, but its weight has shape {self.weight.shape}")
        weight, bias, x = self._for_product(as_array(self.weight), self.bias, x)
        shape, geometry = (len(x), outputs, *self._places(x)), Geometry(self._stride, self._padding, self._dilation)
        if (result := library_convolution(x, weight, shape, geometry, self._from_windows)) is None:
            return self._from_windows(x, weight, bias)
        return result if bias is None else (result.transpose(0, 2, 3, 1) + bias).transpose(0, 3, 1, 2)


class _Pool(_Windowed):
    def __init__(self, kernel_size: _Size, stride: _Size | None = None, padding: _Size = 0) -> None:
        super().__init__(kernel_size, kernel_size if stride is None else stride, padding, 1)
        if any(2 * margin > size for margin, size in zip(self._padding, self._kernel, strict=True)):
            raise ArgumentError(f"{type(self).__name__}'s padding {padding} is over half its window, {kernel_size}")


class MaxPool2d(_Pool):
    """Equal maxima in a window share its gradient."""

    def forward(self, x: Any) -> Any:
        return self._windows(self._images(x), -math.inf).max((3, 4)).transpose(0, 3, 1, 2)


class AvgPool2d(_Pool):
    """The padding counts as zeros."""

    def forward(self, x: Any) -> Any:
        return self._windows(self._images(x), 0).mean((3, 4)).transpose(0, 3, 1, 2)
