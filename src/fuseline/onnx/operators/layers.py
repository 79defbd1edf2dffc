"""Products, convolutions, pools and norms."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline.arrays.array import NeedsHost, as_array
from fuseline.nn._arrays import widened
from fuseline.nn._convolution import _biased
from fuseline.nn._convolving import convolution
from fuseline.nn._norms import _scaled
from fuseline.nn._windows import Geometry, channels_first, windows
from fuseline.numpy.core.products import product
from fuseline.onnx.operators.table import operator


@operator("MatMul")
def matmul(a: Any, b: Any) -> Any:
    return product(as_array(a), as_array(b))


@operator("Gemm")
def gemm(a: Any, b: Any, c: Any = None, *, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0) -> Any:
    result = matmul(a.T if transA else a, b.T if transB else b)
    result = result if alpha == 1 else result * alpha
    return result if c is None else result + (c if beta == 1 else c * beta)


def _geometry(axes: int, auto_pad: str, strides: Any, pads: Any, dilations: Any) -> Geometry:
    pads = pads or [0] * 2 * axes
    if auto_pad != "NOTSET" or pads[:axes] != pads[axes:]:
        raise NeedsHost
    return Geometry(tuple(strides or [1] * axes), tuple(pads[:axes]), tuple(dilations or [1] * axes))


@operator("Conv")
def conv(
    x: Any,
    w: Any,
    b: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Any:
    return _biased(convolution(as_array(x), as_array(w), _geometry(x.ndim - 2, auto_pad, strides, pads, dilations)), b)


@operator("MaxPool")
def max_pool(
    x: Any,
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
    outputs: int,
) -> Any:
    if ceil_mode or outputs > 1:
        raise NeedsHost
    axes = x.ndim - 2
    seen = windows(as_array(x), kernel_shape, _geometry(axes, auto_pad, strides, pads, dilations), -math.inf)
    return channels_first(seen.max(tuple(range(1 + axes, 1 + 2 * axes))))


@operator("GlobalAveragePool")
def global_average_pool(x: Any) -> Any:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("LayerNormalization")
def layer_normalization(
    x: Any, scale: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    x, dtype = widened(x, "LayerNormalization")
    mean = x.mean(axes := tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    centred = x - mean
    inverse = 1 / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)
    return _scaled(centred * inverse, scale, bias, dtype), mean, inverse
