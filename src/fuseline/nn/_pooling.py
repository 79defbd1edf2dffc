"""Pooling over any number of axes: with a window of a given size, or adaptively to a result of a given size."""

import math
from typing import Any

from fuseline.errors import ArgumentError
from fuseline.nn._arrays import counts
from fuseline.nn._resampling import Taps, along_axes, area_taps, resampled
from fuseline.nn._windows import Size, Spatial, Windowed, channels_first, per_axis, windows


class _Pool(Windowed):
    def __init__(self, kernel_size: Size, stride: Size | None = None, padding: Size = 0) -> None:
        super().__init__(kernel_size, kernel_size if stride is None else stride, padding, 1)
        if any(2 * margin > size for margin, size in zip(self._padding, self._kernel, strict=True)):
            raise ArgumentError(f"{type(self).__name__}'s padding {padding} is over half its window, {kernel_size}")

    def _windows(self, x: Any, fill: float) -> tuple[Any, tuple[int, ...]]:
        """With the axes of one window."""
        self._require_a_window(x)
        return windows(x, self._kernel, self._geometry(), fill), tuple(range(1 + self._axes, 1 + 2 * self._axes))


class _MaxPool(_Pool):
    """Equal maxima in a window share its gradient."""

    def _of_batch(self, x: Any, **options: Any) -> Any:
        seen, axes = self._windows(x, -math.inf)
        return channels_first(seen.max(axes))


class _AvgPool(_Pool):
    """The padding counts as zeros."""

    def _of_batch(self, x: Any, **options: Any) -> Any:
        seen, axes = self._windows(x, 0)
        return channels_first(seen.mean(axes))


class _Adaptive(Spatial):
    def __init__(self, output_size: int | tuple[int | None, ...] | None) -> None:
        self._extents = per_axis(name := type(self).__name__, "output_size", output_size, self._axes)
        for extent in self._extents:
            counts(name, output_size=1 if extent is None else extent)

    def _taps(self, x: Any) -> list[Taps]:
        return [area_taps(old, new or old) for old, new in zip(x.shape[2:], self._extents, strict=True)]


class _AdaptiveAvgPool(_Adaptive):
    def _of_batch(self, x: Any, **options: Any) -> Any:
        return resampled(x, self._taps(x))


def _largest(x: Any, axis: int, taps: Taps) -> Any:
    return taps.taken(x, axis).max(axis + 1)


class _AdaptiveMaxPool(_Adaptive):
    def _of_batch(self, x: Any, **options: Any) -> Any:
        return along_axes(_largest, x, self._taps(x))


class MaxPool1d(_MaxPool):
    _axes = 1


class MaxPool2d(_MaxPool):
    _axes = 2


class MaxPool3d(_MaxPool):
    _axes = 3


class AvgPool1d(_AvgPool):
    _axes = 1


class AvgPool2d(_AvgPool):
    _axes = 2


class AvgPool3d(_AvgPool):
    _axes = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    _axes = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    _axes = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    _axes = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    _axes = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    _axes = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    _axes = 3
