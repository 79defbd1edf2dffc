"""Quantisation, and exact products of 8-bit integers."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, as_array
from fuseline.nn._arrays import wide
from fuseline.nn._convolution import biased
from fuseline.nn._windows import channels_first, channels_last
from fuseline.numpy.core.composing import along, sliced
from fuseline.numpy.core.products import product
from fuseline.onnx.operators.convolutions import sliding_filters
from fuseline.onnx.operators.operands import check, check_broadcasts, check_shape, dtype_of, like, saturated
from fuseline.onnx.operators.table import operator

_EXACT_TERMS = 256  # So many products of numbers under 256 add up to less than 2 ** 24, which float32 holds exactly.


def spread(values: Any, x: Any, axis: int, block_size: int = 0) -> Any:
    """Scales or zero points, for the whole of `x`, for each place along an axis, or for each block along it."""
    if values.size == 1:
        return values.reshape(())
    extent = x.shape[axis := normalize_axis_index(axis, x.ndim)]
    if not block_size:
        check_shape("a scale or a zero point", values, extent)
        return along(values, axis, x.ndim)
    check(block_size > 0, f"block_size is {block_size}, but must not be negative")
    check_shape("a scale or a zero point", values, *x.shape[:axis], -(-extent // block_size), *x.shape[axis + 1 :])
    return sliced(values.repeat(min(block_size, extent), axis), axis, 0, extent)


def _rounded(x: Any, zero: Any, dtype: Any) -> Any:
    check(dtype.kind in "iu" and dtype.itemsize <= 2, f"nothing is quantised to {dtype}")
    return saturated(np.rint(x) if zero is None else np.rint(x) + like(zero, x), dtype)


@operator("QuantizeLinear")
def quantize(
    x: Any,
    scale: Any,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    dtype = dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8) if zero is None else zero.dtype
    working = dtype_of(precision) if precision else scale.dtype if scale.dtype.kind != "i" else np.float64
    quotient = x.astype(working, copy=False) / spread(scale, x, axis, block_size).astype(working, copy=False)
    return _rounded(wide(quotient), None if zero is None else spread(zero, x, axis, block_size), dtype)


@operator("DequantizeLinear")
def dequantize(
    x: Any, scale: Any, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    dtype, values = dtype_of(output_dtype) if output_dtype else scale.dtype, x.astype(np.float32)
    values = values if zero is None else values - like(spread(zero, x, axis, block_size), values)
    return (values * like(spread(scale, x, axis, block_size), values)).astype(dtype, copy=False)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Any) -> Any:
    """An input of zeros has the scale 1."""
    low, high = (np.minimum(x.min(), 0), np.maximum(x.max(), 0)) if x.size else (np.float32(0),) * 2
    scale = (xp if isinstance(x, Lazy) else np).where(high == low, 1, (high - low) / 255)
    zero = _rounded(-low / scale, None, np.dtype(np.uint8))
    return quantize(x, scale, zero), scale, zero


def _centred(x: Any, zero: Any) -> Any:
    check(x.dtype.kind in "iu" and x.dtype.itemsize == 1, f"a factor must be of 8-bit integers, and not of {x.dtype}")
    check_broadcasts("a zero point", zero, x.shape)
    values = as_array(x).astype(np.float32)
    return values if zero is None else values - like(zero, values)


def _exact_product(a: Any, b: Any) -> Any:
    """In int32, from products in float32, which are much faster than those of integers."""
    inner = max(b.ndim - 2, 0)
    check(a.ndim and b.ndim and a.shape[-1] == b.shape[inner], f"shapes {a.shape} and {b.shape} are not aligned")
    parts = [(start, start + _EXACT_TERMS) for start in range(0, a.shape[-1] or 1, _EXACT_TERMS)]
    terms = (product(sliced(a, a.ndim - 1, *part), sliced(b, inner, *part)).astype(np.int32) for part in parts)
    return functools.reduce(np.add, terms)


def _by_rows(values: Any) -> Any:
    return values if values is None or values.ndim != 1 else values.reshape(() if values.size == 1 else (-1, 1))


@operator("MatMulInteger")
def matmul_integer(a: Any, b: Any, a_zero: Any = None, b_zero: Any = None) -> Any:
    return _exact_product(_centred(a, _by_rows(a_zero)), _centred(b, b_zero))


def _requantised(sums: Any, first: Any, second: Any, scale: Any, zero: Any) -> Any:
    factor = wide(first) * wide(second) / wide(_by_rows(scale))
    return _rounded(sums.astype(np.float32) * factor, _by_rows(zero), zero.dtype)


@operator("QLinearMatMul")
def quantised_matmul(
    a: Any, a_scale: Any, a_zero: Any, b: Any, b_scale: Any, b_zero: Any, scale: Any, zero: Any
) -> Any:
    b_scale = b_scale.reshape(()) if b_scale.size == 1 else b_scale
    return _requantised(matmul_integer(a, b, a_zero, b_zero), _by_rows(a_scale), b_scale, scale, zero)


@operator("ConvInteger")
def conv_integer(x: Any, w: Any, x_zero: Any = None, w_zero: Any = None, *, group: int = 1, **options: Any) -> Any:
    """A library's convolution may not be exact, so this is a product of windows."""
    x = _centred(x, None if x_zero is None else x_zero.reshape(()))
    w = _centred(w, None if w_zero is None else spread(w_zero, w, 0))
    seen = sliding_filters(x, w, group=group, **options).windows(x)[0]
    places, inner = seen.shape[: x.ndim - 1], w.size // len(w)
    rows = xp.moveaxis(seen.reshape(*seen.shape[:-1], group, w.shape[1]), -2, 0).reshape(
        group, math.prod(places), inner
    )
    sums = _exact_product(rows, channels_last(w).reshape(group, -1, inner).mT)
    return channels_first(sums.transpose(1, 0, 2).reshape(*places, len(w)))


@operator("QLinearConv")
def quantised_conv(
    x: Any,
    x_scale: Any,
    x_zero: Any,
    w: Any,
    w_scale: Any,
    w_zero: Any,
    scale: Any,
    zero: Any,
    b: Any = None,
    **options: Any,
) -> Any:
    check_shape("the bias", b, len(w))
    sums = biased(conv_integer(x, w, x_zero, w_zero, **options), b)
    return _requantised(sums, x_scale.reshape(()), spread(w_scale, sums, 1), scale.reshape(()), zero.reshape(()))
