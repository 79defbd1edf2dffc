"""Normalisation. Statistics are taken in float32 or wider, and the result has the input's dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.graph.ops import dtypes
from fuseline.nn._arrays import wide, widened
from fuseline.nn._group_norm import group_normalised
from fuseline.nn._norms import batch_normalised, batch_statistics, over_root_mean_square, scaled, standardised
from fuseline.onnx.operators.operands import check, check_broadcasts, check_choice, check_shape, dtype_of, framed, like
from fuseline.onnx.operators.table import operator


def _stashed(x: Any, stash_type: int = 1) -> Any:
    x = widened(x, "a normalisation")[0]
    return x.astype(np.promote_types(x.dtype, dtypes.widened(dtype_of(stash_type))), copy=False)


def _last_axes(x: Any, axis: int, *factors: Any) -> tuple[int, ...]:
    for factor in factors:
        check_broadcasts("a scale or a bias", factor, x.shape)
    return tuple(range(normalize_axis_index(axis, x.ndim), x.ndim))


def _check_channels(x: Any, *vectors: Any) -> None:
    check(x.ndim > 1, f"shape {x.shape} has no channels")
    for vector in vectors:
        check_shape("a vector for the channels", vector, x.shape[1])


@operator("LayerNormalization")
def layer_normalization(
    x: Any, scale: Any, bias: Any = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    result, *statistics = standardised(_stashed(x, stash_type), _last_axes(x, axis, scale, bias), epsilon)
    return scaled(result, scale, bias, x.dtype), *(each.astype(dtype_of(stash_type), copy=False) for each in statistics)


@operator("RMSNormalization")
def rms_normalization(x: Any, scale: Any, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    result = over_root_mean_square(_stashed(x, stash_type), _last_axes(x, axis, scale), epsilon)
    return scaled(result, scale, None, scale.dtype)


@operator("GroupNormalization")
def group_normalization(
    x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5, num_groups: int, stash_type: int = 1, opset: int
) -> Any:
    """Before opset 21 there is a scale and a bias for each group."""
    check(x.ndim > 1 and num_groups > 0 and not x.shape[1] % num_groups, f"{x.shape} has no {num_groups} equal groups")
    if opset < 21:
        scale, bias = (each.repeat(x.shape[1] // num_groups) for each in (scale, bias))
    _check_channels(x, scale, bias)
    return like(group_normalised(_stashed(x, stash_type), num_groups, scale, bias, epsilon), x) if x.size else x


@operator("InstanceNormalization")
def instance_normalization(x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    _check_channels(x, scale, bias)
    return like(group_normalised(_stashed(x), x.shape[1], scale, bias, epsilon), x) if x.size else x


@operator("BatchNormalization")
def batch_normalization(
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    *,
    epsilon: float = 1e-5,
    is_test: int = 1,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
    outputs: int,
) -> Any:
    """Before opset 14, more outputs than one mean training."""
    if outputs > 3:
        raise NeedsHost
    given = _stashed(x if spatial and x.ndim > 1 else x.reshape(len(x), -1))
    if not spatial:
        scale, bias, mean, variance = (each.reshape(-1) for each in (scale, bias, mean, variance))
    _check_channels(given, scale, bias, mean, variance)
    kept = like(mean, given), like(variance, given)
    now = batch_statistics(given) if training_mode or outputs > 1 else kept
    result = batch_normalised(given, *now, scale, bias, epsilon, x.dtype).reshape(x.shape)
    running = (like(old * momentum + new * (1 - momentum), mean) for old, new in zip(kept, now, strict=True))
    return (result, *running) if outputs > 1 else result


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Any, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Any:
    over, given = normalize_axis_tuple(axes or range(x.ndim), x.ndim), _stashed(x)
    centred = given - given.mean(over, keepdims=True)
    return like(centred / (xp.sqrt(xp.square(centred).mean(over, keepdims=True)) + epsilon), x)


@operator("LpNormalization")
def lp_normalization(x: Any, *, axis: int = -1, p: int = 2) -> Any:
    """The largest element is divided out first, so that no square overflows."""
    check_choice("p", p, (1, 2))
    axis, given = normalize_axis_index(axis, x.ndim), _stashed(x)
    if not x.size:
        return x
    top = abs(given).max(axis, keepdims=True)
    given = given / xp.where((top == 0) | xp.isinf(top), 1, top)
    norm = abs(given).sum(axis, keepdims=True) if p == 1 else xp.sqrt(xp.square(given).sum(axis, keepdims=True))
    return like(given / xp.where(top == 0, 1, norm), x)


@operator("LRN")
def local_response(x: Any, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int) -> Any:
    check(x.ndim > 1 and size > 0, f"shape {x.shape} has no windows of {size} channels")
    if not x.size:
        return x
    given, margins = wide(as_array(x)), (min((size - 1) // 2, x.shape[1]), min(size // 2, x.shape[1]))
    squares = framed(xp.square(given), [(0, 0), margins, *[(0, 0)] * (x.ndim - 2)])
    sums = xp.lib.stride_tricks.sliding_window_view(squares, sum(margins) + 1, 1).sum(-1)
    return like(given / (bias + alpha / size * sums) ** beta, x)
