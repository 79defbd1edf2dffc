"""Operators that read images at positions which are data themselves."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.errors import BoundsError
from fuseline.nn._arrays import wide
from fuseline.nn._convolution import biased
from fuseline.nn._resampling import cubic_weights
from fuseline.nn._windows import Geometry, channels_first, channels_last
from fuseline.numpy.core.composing import along, require
from fuseline.numpy.core.products import product
from fuseline.onnx.operators.convolutions import sliding_filters
from fuseline.onnx.operators.operands import check, check_choice, check_room, check_shape, like
from fuseline.onnx.operators.table import operator


def _taps(at: Any, mode: str) -> tuple[Any, Any]:
    """The places that each position reads, along a new last axis, and their weights."""
    at = at[..., None]
    if mode == "nearest":
        return xp.rint(at), xp.ones_like(at)
    if mode == "cubic":
        places = xp.floor(at) + xp.arange(-1, 3, dtype=at.dtype)
        return places, cubic_weights(abs(places - at))
    steps, part = xp.arange(2, dtype=at.dtype), at - xp.floor(at)
    return xp.floor(at) + steps, xp.where(steps == 0, 1 - part, part)


def _reflected(places: Any, extent: int, about_centres: bool) -> Any:
    period = max(2 * (extent - about_centres), 1)
    return xp.minimum(places % period, period - (not about_centres) - places % period)


def _sampled(
    x: Any, images: Any, positions: Sequence[Any], mode: str = "linear", padding: str = "zeros", corners: bool = False
) -> Any:
    """The numbers of the images and the positions along each axis broadcast together. The channels come last."""
    check(x.size, f"nothing can be read from shape {x.shape}")
    check_room([*np.broadcast_shapes(*(at.shape for at in positions)), x.shape[1]], x.dtype)
    count = len(positions)
    rows, weights, inside = images[(..., *[None] * count)], [], []
    for axis, (at, extent) in enumerate(zip(positions, x.shape[2:], strict=True)):
        own = (..., *(slice(None) if each == axis else None for each in range(count)), None)
        places, shares = (each[own] for each in _taps(at, mode))
        places = _reflected(places, extent, corners) if padding == "reflection" else places
        rows = rows * extent + xp.clip(places, 0, extent - 1)[..., 0].astype(np.int64)
        weights.append(shares)
        inside.append(~((places < 0) | (places >= extent)))
    table = channels_last(as_array(x)).reshape(-1, x.shape[1])
    terms = xp.take(table, rows, 0, mode="clip")
    terms = terms if mode == "nearest" else wide(terms) * functools.reduce(np.multiply, weights)
    if padding == "zeros":
        terms = xp.where(functools.reduce(np.logical_and, inside), terms, terms.dtype.type(0))
    return terms.sum(tuple(range(-1 - count, -1)), terms.dtype)


@operator("GridSample")
def grid_sample(x: Any, grid: Any, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros") -> Any:
    """Before opset 20 the modes' names start with "bi"."""
    check_choice("mode", mode := mode.removeprefix("bi"), ("nearest", "linear", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    check(x.ndim == grid.ndim > 2, f"a grid of shape {grid.shape} does not fit images of shape {x.shape}")
    check_shape("the grid", grid, len(x), *grid.shape[1:-1], x.ndim - 2)
    if not grid.size * x.shape[1]:
        return xp.zeros((*x.shape[:2], *grid.shape[1:-1]), x.dtype)
    lines = zip(xp.unstack(wide(as_array(grid)) + 1, axis=-1)[::-1], x.shape[2:], strict=True)
    positions = [at / 2 * (extent - 1) if align_corners else (at * extent - 1) / 2 for at, extent in lines]
    images = along(xp.arange(len(x)), 0, x.ndim - 1)
    return channels_first(like(_sampled(x, images, positions, mode, padding_mode, bool(align_corners)), x))


def _bins(start: Any, size: Any, bins: int, samples: int, extent: int) -> tuple[Any, Any]:
    """Along one axis, the position and the weight of each sample, by box, bin and sample.

    With no number of `samples`, each box has its own, and the largest is read from the device.
    """
    start, step = start[:, None, None], (size / bins)[:, None, None]
    count = samples or xp.ceil(step)
    check_room([len(start), bins, most := samples or max(int(xp.max(count)), 1)], start.dtype)
    numbers = xp.arange(most, dtype=start.dtype)
    at = start + xp.arange(bins, dtype=start.dtype)[:, None] * step + (numbers + 0.5) * step / xp.maximum(count, 1)
    weights = like((numbers < count) & (at >= -1) & (at <= extent), start) / xp.maximum(count, 1)
    return like(at, start), like(weights, start)


@operator("RoiAlign")
def roi_align(
    x: Any,
    rois: Any,
    images: Any,
    *,
    coordinate_transformation_mode: str | None = None,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Any:
    if mode != "avg":
        raise NeedsHost
    positions = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    check_choice("coordinate_transformation_mode", positions, ("half_pixel", "output_half_pixel"))
    check(x.ndim == 4 and min(output_height, output_width, sampling_ratio + 1) > 0, "there are no such bins")
    check_shape("rois", rois, images.size, 4)
    if not images.size:
        return xp.zeros((0, x.shape[1], output_height, output_width), x.dtype)
    boxes, images = wide(as_array(rois)) * spatial_scale - (positions == "half_pixel") / 2, as_array(images)
    sizes = boxes[:, 2:] - boxes[:, :2] if positions == "half_pixel" else xp.maximum(boxes[:, 2:] - boxes[:, :2], 1)
    down = [
        each[:, :, None, :, None] for each in _bins(boxes[:, 1], sizes[:, 1], output_height, sampling_ratio, x.shape[2])
    ]
    across = [
        each[:, None, :, None] for each in _bins(boxes[:, 0], sizes[:, 0], output_width, sampling_ratio, x.shape[3])
    ]
    samples = _sampled(x, images.reshape(-1, 1, 1, 1, 1), [down[0], across[0]], padding="border")
    weights = (down[1] * across[1])[..., None]
    result = like(xp.where(weights == 0, 0, samples * weights).sum((3, 4)), x)
    require((images >= 0) & (images < len(x)), BoundsError, f"a batch index is not 0 to {len(x) - 1}", result)
    return channels_first(result)


@operator("DeformConv")
def deform_conv(
    x: Any,
    w: Any,
    offsets: Any,
    b: Any = None,
    mask: Any = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **options: Any,
) -> Any:
    sliding = sliding_filters(x, w, group=group, **options)
    check(offset_group > 0 and not x.shape[1] % offset_group, f"{x.shape} has no {offset_group} equal groups")
    padded = [sum(each) for each in zip(x.shape[2:], sliding.before, sliding.after, strict=True)]
    axes, taps, count = x.ndim - 2, math.prod(sliding.kernel), len(x) * offset_group
    places = Geometry(sliding.stride, (0,) * axes, sliding.dilation).places(padded, sliding.kernel)
    check_shape("the offsets", offsets, len(x), offset_group * taps * axes, *places)
    check_shape("the mask", mask, len(x), offset_group * taps, *places)
    check_shape("the bias", b, len(w))
    moves, positions = wide(as_array(offsets)).reshape(count, *sliding.kernel, axes, *places), []
    for axis in range(axes):
        tap = along(xp.arange(sliding.kernel[axis]) * sliding.dilation[axis], axis, 2 * axes)
        place = along(xp.arange(places[axis]) * sliding.stride[axis] - sliding.before[axis], axes + axis, 2 * axes)
        positions.append(moves[(slice(None),) * (1 + axes) + (axis,)] + like(tap + place, moves))
    parts = x.reshape(count, x.shape[1] // offset_group, *x.shape[2:])
    seen = _sampled(parts, along(xp.arange(count), 0, 1 + 2 * axes), positions)
    seen = like(seen if mask is None else seen * wide(mask).reshape(*seen.shape[:-1], 1), x)
    columns = channels_first(seen).reshape(len(x), group, w.size // len(w), math.prod(places))
    return biased(product(as_array(w).reshape(group, len(w) // group, -1), columns).reshape(len(x), len(w), *places), b)
