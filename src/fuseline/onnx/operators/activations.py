"""Activations. Those of several steps are computed in float32 for 16-bit floats, and rounded once."""

from typing import Any

import numpy as np

from fuseline import nn
from fuseline.nn._arrays import wide
from fuseline.numpy.core.composing import along
from fuseline.onnx.operators.elementwise import clip
from fuseline.onnx.operators.operands import check_broadcasts, is_float, like
from fuseline.onnx.operators.table import either, operator


@operator("Relu")
def relu(x: Any) -> Any:
    return nn.relu(x) if is_float(x) else np.maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Any, *, alpha: float = 0.01) -> Any:
    return like(nn.leaky_relu(wide(x), alpha), x)


@operator("PRelu")
def prelu(x: Any, slope: Any, *, opset: int) -> Any:
    """Before opset 7 a vector has a slope for each channel."""
    slope = along(slope, 1, x.ndim) if opset < 7 and slope.ndim == 1 and x.ndim > 1 else slope
    check_broadcasts("the slope", slope, x.shape)
    return either.where(wide(x) > 0, x, x * slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Any, *, alpha: float = 1.0) -> Any:
    return either.where(wide(x) > alpha, x, x.dtype.type(0))


@operator("Elu")
def elu(x: Any, *, alpha: float = 1.0) -> Any:
    return nn.elu(x, alpha)


@operator("Selu", since=6)
def selu(x: Any, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Any:
    return like(gamma * nn.elu(wide(x), alpha), x)


@operator("Celu")
def celu(x: Any, *, alpha: float = 1.0) -> Any:
    given = wide(x)
    return like(either.where(given > 0, given, alpha * np.expm1(given / alpha)), x)


@operator("Gelu", "com.microsoft.Gelu")
def gelu(x: Any, *, approximate: str = "none") -> Any:
    return nn.gelu(x, approximate)


@operator("Sigmoid")
def sigmoid(x: Any) -> Any:
    return nn.sigmoid(x)


@operator("Swish")
def swish(x: Any, *, alpha: float = 1.0) -> Any:
    return like(wide(x) * nn.sigmoid(alpha * wide(x)), x)


@operator("HardSigmoid")
def hard_sigmoid(x: Any, *, alpha: float = 0.2, beta: float = 0.5) -> Any:
    return like(clip(alpha * wide(x) + beta, 0.0, 1.0), x)


@operator("HardSwish")
def hard_swish(x: Any) -> Any:
    return like(wide(x) * hard_sigmoid(wide(x), alpha=1 / 6), x)


@operator("Softplus")
def softplus(x: Any) -> Any:
    return nn.softplus(x)


@operator("Softsign")
def softsign(x: Any) -> Any:
    return like(wide(x) / (1 + abs(wide(x))), x)


@operator("Mish")
def mish(x: Any) -> Any:
    return like(wide(x) * np.tanh(nn.softplus(wide(x))), x)


@operator("Shrink")
def shrink(x: Any, *, bias: float = 0.0, lambd: float = 0.5) -> Any:
    given = wide(x)
    return like(either.where(given < -lambd, given + bias, either.where(given > lambd, given - bias, 0)), x)
