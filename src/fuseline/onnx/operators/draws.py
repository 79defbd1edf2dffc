"""Random numbers, from NumPy's global stream. A node with a seed of its own is left to ONNX's reference."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost
from fuseline.nn._arrays import wide
from fuseline.onnx.operators.operands import check, dtype_of, like, number
from fuseline.onnx.operators.table import operator


def _code_of(x: Any, dtype: int | None) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(x.dtype) if dtype is None else dtype


@operator("RandomNormal")
def normal(*, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0) -> Any:
    return xp.random.normal(mean, scale, tuple(shape)).astype(dtype_of(dtype), copy=False)


@operator("RandomNormalLike")
def normal_like(x: Any, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0) -> Any:
    return normal(shape=x.shape, dtype=_code_of(x, dtype), mean=mean, scale=scale)


@operator("RandomUniform")
def uniform(*, shape: Sequence[int], dtype: int = 1, high: float = 1.0, low: float = 0.0) -> Any:
    return xp.random.uniform(low, high, tuple(shape)).astype(dtype_of(dtype), copy=False)


@operator("RandomUniformLike")
def uniform_like(x: Any, *, dtype: int | None = None, high: float = 1.0, low: float = 0.0) -> Any:
    return uniform(shape=x.shape, dtype=_code_of(x, dtype), high=high, low=low)


@operator("Dropout", static="ratio training")
def dropout(
    x: Any, ratio: Any = None, training: Any = False, *, is_test: int = 1, seed: Any = None, opset: int, outputs: int
) -> Any:
    """Before opset 10 the mask has the dtype of `x`."""
    if not number(training) or not (ratio := 0.5 if ratio is None else number(ratio)):
        return (x, xp.ones(x.shape, bool if opset >= 10 else x.dtype)) if outputs > 1 else x
    check(0 < ratio < 1, f"the ratio is {ratio}, but must be at least 0 and under 1")
    if seed is not None:
        raise NeedsHost
    kept = np.greater_equal(xp.random.random(x.shape), ratio)
    return like(wide(x) * kept / (1 - ratio), x), kept
