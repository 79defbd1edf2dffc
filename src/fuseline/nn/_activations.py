"""Activations. Those of several steps are computed in float32 for 16-bit floats, and rounded once."""

from typing import Any

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.arrays.tracking import untracked
from fuseline.arrays.writing import record_map
from fuseline.errors import ArgumentError
from fuseline.graph.ops.table import NORMAL_CDF, NORMAL_CDF_BY_TANH, RELU
from fuseline.nn._arrays import array_of, widened


def _as(result: Any, dtype: Any) -> Any:
    return as_array(result).astype(dtype, copy=False)


def relu(x: Any) -> Any:
    x = array_of(x, "f", "the input of relu")
    return record_map(RELU, [x], (x.dtype,), x.shape, x.dtype)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Any:
    x = array_of(x, "f", "the input of leaky_relu")
    return _as(xp.where(x > 0, x, x * negative_slope), x.dtype)


def elu(x: Any, alpha: float = 1.0) -> Any:
    x, dtype = widened(x, "elu")
    return _as(xp.where(x > 0, x, alpha * xp.expm1(xp.where(x > 0, 0, x))), dtype)


def tanh(x: Any) -> Any:
    return xp.tanh(array_of(x, "f", "the input of tanh"))


def _logistic(x: Any) -> Any:
    """No exponential overflows, and the slope at 0 is right, as it would not be through `abs`."""
    small = xp.exp(xp.where(x < 0, x, -x))
    return xp.where(x < 0, small, 1) / (1 + small)


def sigmoid(x: Any) -> Any:
    x, dtype = widened(x, "sigmoid")
    return _as(_logistic(x), dtype)


def silu(x: Any) -> Any:
    x, dtype = widened(x, "silu")
    return _as(x * _logistic(x), dtype)


def softplus(x: Any) -> Any:
    x, dtype = widened(x, "softplus")
    return _as(xp.logaddexp(x, 0), dtype)


def gelu(x: Any, approximate: str = "none") -> Any:
    """`approximate="tanh"` is GPT-2's form."""
    x, dtype = widened(x, "gelu")
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu's approximate is {approximate!r}, but must be 'none' or 'tanh'")
    cdf = NORMAL_CDF if approximate == "none" else NORMAL_CDF_BY_TANH
    return _as(x * record_map(cdf, [x], (x.dtype,), x.shape, x.dtype), dtype)


def _shifted(x: Any, axis: int) -> Any:
    """The shift changes nothing, so it needs no gradient."""
    return x - untracked(x.max(axis, keepdims=True)) if x.size else x


def softmax(x: Any, axis: int = -1) -> Any:
    x, dtype = widened(x, "softmax")
    powers = xp.exp(_shifted(x, axis))
    return _as(powers / powers.sum(axis, keepdims=True), dtype)


def log_softmax(x: Any, axis: int = -1) -> Any:
    x, dtype = widened(x, "log_softmax")
    x = _shifted(x, axis)
    return _as(x - xp.log(xp.exp(x).sum(axis, keepdims=True)), dtype)
