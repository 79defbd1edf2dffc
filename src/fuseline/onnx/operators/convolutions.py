"""Convolutions and transposed convolutions."""

import math
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.nn._arrays import wide
from fuseline.nn._convolution import biased
from fuseline.nn._routines.convolving import convolution, transposed_convolution
from fuseline.nn._windows import Geometry, sizes
from fuseline.onnx.operators.operands import check, check_room, check_shape, framed, like
from fuseline.onnx.operators.sliding import Sizes, Sliding
from fuseline.onnx.operators.table import operator


def _check_filters(x: Any, w: Any, group: int, kernel_shape: Sizes, transposed: bool) -> None:
    fits = x.ndim == w.ndim > 2 and w.size and group > 0 and not len(w) % group and x.dtype == w.dtype
    check(
        fits and x.shape[1] == (len(w) if transposed else group * w.shape[1]),
        f"{w.dtype} filters of shape {w.shape} in {group} groups do not fit {x.dtype} images of shape {x.shape}",
    )
    check(not kernel_shape or tuple(kernel_shape) == w.shape[2:], f"kernel_shape {kernel_shape} is not the filters'")


def sliding_filters(
    x: Any,
    w: Any,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Sliding:
    _check_filters(x, w, group, kernel_shape, transposed=False)
    return Sliding.of(x.ndim - 2, w.shape[2:], strides, dilations, pads, auto_pad).over(x.shape[2:], auto_pad)


@operator("Conv")
def conv(x: Any, w: Any, b: Any = None, **options: Any) -> Any:
    x, geometry = sliding_filters(x, w, **options).padded(x)
    check_shape("the bias", b, len(w))
    return biased(convolution(x, as_array(w), geometry), b)


@operator("ConvTranspose")
def conv_transpose(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Any:
    _check_filters(x, w, group, kernel_shape, transposed=True)
    check_shape("the bias", b, channels := group * w.shape[1])
    check(all(x.shape[2:]), f"images of shape {x.shape} have an empty axis")
    sliding = Sliding.of(axes := x.ndim - 2, w.shape[2:], strides, dilations, pads, auto_pad)
    extra = np.array(sizes("the node", "output_padding", output_padding or 0, axes, 0), object)
    old = np.array(x.shape[2:], object)  # Python's integers do not overflow.
    whole = (old - 1) * sliding.stride + sliding.spans()
    if output_shape or auto_pad.startswith("SAME"):
        wanted = sizes("the node", "output_shape", output_shape[-axes:], axes) if output_shape else old * sliding.stride
        sliding = sliding.sharing((whole + extra - wanted).tolist(), auto_pad)
    before, after = np.array(sliding.before, object), sliding.after - extra
    check(min(whole - before - after) > 0, f"the margins leave nothing of images of shape {x.shape}")
    shared = np.maximum(np.minimum(before, after), 0)
    check_room([len(x), channels, *whole], x.dtype)
    geometry = Geometry(tuple(map(min, sliding.stride, whole)), tuple(shared), tuple(map(min, sliding.dilation, whole)))
    result = transposed_convolution(as_array(x), as_array(w), (len(x), channels, *(whole - 2 * shared)), geometry)
    return biased(framed(result, [(0, 0), (0, 0), *zip(shared - before, shared - after, strict=True)]), b)


@operator("Col2Im", static="image_shape block_shape")
def col2im(
    x: Any, image_shape: Any, block_shape: Any, *, dilations: Sizes = None, pads: Sizes = None, strides: Sizes = None
) -> Any:
    extents = sizes("the node", "image_shape", image_shape, len(image_shape))
    sliding = Sliding.of(len(extents), block_shape, strides, dilations, pads, "NOTSET").over(extents, "NOTSET")
    size, block = math.prod(extents), math.prod(block_shape)
    # What falls in a margin goes to one more place, which is cut off.
    places = sliding.windows(xp.arange(size).reshape(1, 1, *extents), size)[0].reshape(-1, block).T
    check(x.ndim == 3 and not x.shape[1] % block and x.shape[2] == places.shape[1], f"{x.shape} are not such blocks")
    images = len(x), x.shape[1] // block
    parts = wide(as_array(x)).reshape(*images, *places.shape)
    xp.add.at(result := xp.zeros((*images, size + 1), parts.dtype), (slice(None), slice(None), places), parts)
    return like(result[..., :size], x).reshape(*images, *extents)
