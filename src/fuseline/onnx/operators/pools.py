"""Pools, with a window or over whole images."""

import functools
import math
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.nn._arrays import wide
from fuseline.nn._windows import channels_first
from fuseline.numpy.core.composing import along
from fuseline.onnx.operators.operands import check, check_shape, like, limits_of
from fuseline.onnx.operators.reductions import reduce
from fuseline.onnx.operators.sliding import Sizes, Sliding
from fuseline.onnx.operators.table import operator


def _sliding(
    x: Any,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    kernel_shape: list[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Sliding:
    return Sliding.of(x.ndim - 2, kernel_shape, strides, dilations, pads, auto_pad).over(
        x.shape[2:], auto_pad, ceil_mode
    )


@operator("MaxPool")
def max_pool(x: Any, *, storage_order: int = 0, outputs: int, **options: Any) -> Any:
    """The second output has the place in all of `x` of each window's first maximum."""
    sliding = _sliding(x, **options)
    seen, axes = sliding.windows(x, limits_of(x.dtype)[0])
    result = channels_first(seen.max(axes))
    if outputs < 2:
        return result
    places = xp.arange(x.size).reshape(x.shape)
    is_top = (seen == seen.max(axes, keepdims=True)) | (seen != seen)
    found = channels_first(xp.where(is_top, sliding.windows(places, x.size)[0], x.size).min(axes))
    if storage_order:
        by_columns = places.reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))
        found = xp.take(by_columns.reshape(-1), found, mode="clip")
    return result, found


@operator("AveragePool")
def average_pool(x: Any, *, count_include_pad: int = 0, **options: Any) -> Any:
    sliding = _sliding(x, **options)
    seen, axes = sliding.windows(x)
    extents = enumerate(zip(x.shape[2:], seen.shape[1:], strict=False))
    counts = [sliding.counts(axis, extent, places, bool(count_include_pad)) for axis, (extent, places) in extents]
    if all((each == size).all() for each, size in zip(counts, sliding.kernel, strict=True)):
        return channels_first(like(seen.mean(axes), x))
    sums = wide(seen).sum(axes)
    lines = [along(as_array(each.astype(sums.dtype)), axis, x.ndim) for axis, each in enumerate(counts, 1)]
    return channels_first(like(sums / functools.reduce(np.multiply, lines), x))


def _norm(x: Any, axes: tuple[int, ...], p: int) -> Any:
    check(p > 0, f"p is {p}, but must be over 0")
    return like((abs(wide(x)) ** p).sum(axes) ** (1 / p), x)


@operator("LpPool")
def lp_pool(x: Any, *, p: int = 2, **options: Any) -> Any:
    return channels_first(_norm(*_sliding(x, **options).windows(x), p))


@operator("GlobalAveragePool")
def global_average_pool(x: Any) -> Any:
    return reduce("Mean", x, range(2, x.ndim))


@operator("GlobalMaxPool")
def global_max_pool(x: Any) -> Any:
    return reduce("Max", x, range(2, x.ndim))


@operator("GlobalLpPool")
def global_lp_pool(x: Any, *, p: int = 2) -> Any:
    return _norm(x, tuple(range(2, x.ndim)), p).reshape(*x.shape[:2], *[1] * (x.ndim - 2))


@operator("MaxUnpool", static="shape")
def max_unpool(
    x: Any, places: Any, shape: Sizes = None, *, kernel_shape: list[int], pads: Sizes = None, strides: Sizes = None
) -> Any:
    check_shape("the indices", places, *x.shape)
    sliding = Sliding.of(x.ndim - 2, kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], sliding.stride, sliding.kernel, sliding.before, sliding.after, strict=True)
    shape = shape or [*x.shape[:2], *((n - 1) * step + size - before - after for n, step, size, before, after in axes)]
    check(len(shape) == x.ndim and min(shape) >= 0, f"{shape} is no shape for the result")
    (result := xp.zeros(math.prod(shape), x.dtype))[places] = x
    return result.reshape(shape)
