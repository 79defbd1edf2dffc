"""Checks of attributes and steps on operands that several operators share."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx

from fuseline.arrays.array import Lazy, NeedsHost, as_array
from fuseline.errors import ArgumentError
from fuseline.graph.ops import dtypes
from fuseline.onnx.operators.table import either, maker_of
from fuseline.runtime.log.recorder import require_room


def check(holds: Any, message: str) -> None:
    if not holds:
        raise ArgumentError(message)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    check(value in choices, f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_shape(name: str, x: Any, *shape: int) -> None:
    """An input that is left out fits."""
    if x is not None:
        check(x.shape == shape, f"{name} has shape {x.shape}, but must have {shape}")


def check_broadcasts(name: str, x: Any, shape: Sequence[int]) -> None:
    if x is not None:
        fits = x.ndim <= len(shape) and all(m in (1, n) for m, n in zip(x.shape[::-1], shape[::-1], strict=False))
        check(fits, f"{name} has shape {x.shape}, which does not broadcast to {tuple(shape)}")


def number(value: Any) -> Any:
    """A static input that should be a scalar. Exporters also write a list of one."""
    while isinstance(value, list):
        check(len(value) == 1, f"{value} must be one number")
        (value,) = value
    return value


def dtype_of(code: int) -> np.dtype[Any]:
    """Raises NeedsHost for one that only the host has."""
    check(code in onnx.helper.get_all_tensor_dtypes(), f"{code} is not one of ONNX's data types")
    if not dtypes.supported(dtype := np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))):
        raise NeedsHost
    return dtype


def is_float(x: Any) -> bool:
    return dtypes.kind(x.dtype) == "f"


def like(result: Any, x: Any) -> Any:
    """In the dtype of `x`."""
    return result.astype(x.dtype, copy=False)


def limits_of(dtype: np.dtype[Any]) -> tuple[Any, Any]:
    """The lowest and the highest value."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def saturated(x: Any, dtype: np.dtype[Any]) -> Any:
    """Whole numbers in a float dtype, as the nearest that an integer dtype has."""
    low, high = limits_of(dtype)
    return np.minimum(np.maximum(x, low), high).astype(dtype)


def check_room(shape: Sequence[int], dtype: np.dtype[Any]) -> None:
    """A size that a model gives is refused before any work on it is recorded."""
    require_room("a node's result", math.prod(max(extent, 1) for extent in shape) * dtype.itemsize)


def placed_for(x: Any, shape: Sequence[int]) -> Any:
    """On the device, unless it is on the host and a result of this shape may stay there."""
    return x if isinstance(x, Lazy) or maker_of(shape) is np else as_array(x)


def framed(x: Any, margins: Sequence[tuple[int, int]], fill: Any = 0) -> Any:
    """With a margin before and after each axis. A negative one cuts."""
    shape = [extent + before + after for extent, (before, after) in zip(x.shape, margins, strict=True)]
    check(min(shape, default=0) >= 0, f"margins of {list(margins)} take more than all of shape {x.shape}")
    check_room(shape, x.dtype)
    if any(min(pair) < 0 for pair in margins):
        x = x[tuple(slice(max(-a, 0), max(n + min(b, 0), 0)) for n, (a, b) in zip(x.shape, margins, strict=True))]
    if not x.size:
        return maker_of(shape).full(shape, fill, x.dtype)
    if list(x.shape) == shape:
        return x
    return either.pad(placed_for(x, shape), [(max(a, 0), max(b, 0)) for a, b in margins], constant_values=fill)
