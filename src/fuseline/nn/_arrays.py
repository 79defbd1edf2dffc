"""Convert the inputs of layers to arrays, and create their parameters."""

import math
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ops import dtypes


def array_of(value: Any, kinds: str, what: str) -> Any:
    try:
        array = as_array(value)
    except NeedsHost:
        array = None
    if array is None or dtypes.kind(array.dtype) not in kinds:
        given = getattr(value if array is None else array, "dtype", type(value).__name__)
        raise ArgumentTypeError(f"{what} must be {'floats' if 'f' in kinds else 'integers'}, and not {given}")
    return array


def wide(x: Any) -> Any:
    """In float32 if it is of 16-bit floats."""
    return x.astype(dtypes.widened(x.dtype), copy=False)


def widened(value: Any, what: str) -> tuple[Any, Any]:
    """In float32 if it has 16 bits, and the dtype that it had."""
    array = array_of(value, "f", f"the input of {what}")
    return wide(array), array.dtype


def counts(layer: str, least: int = 1, **sizes: Any) -> None:
    for name, size in sizes.items():
        if not isinstance(size, int | np.integer) or type(size) is bool or size < least:
            raise ArgumentError(f"{layer}'s {name} is {size!r}, but must be an integer of at least {least}")


def floating(dtype: Any) -> Any:
    if dtype is None or dtypes.kind(dtype := np.dtype(dtype)) != "f":
        raise ArgumentTypeError(f"a module computes in a floating-point dtype, and not in {dtype}")
    return dtype


def require_extent(layer: str, x: Any, axis: int, extent: int) -> None:
    if not -x.ndim <= axis < x.ndim or x.shape[axis] != extent:
        raise ArgumentError(f"{layer} takes {extent} features on axis {axis}, but its input has shape {x.shape}")


def uniform(shape: tuple[int, ...], fan_in: float, dtype: Any) -> Any:
    """From NumPy's global stream, which `np.random.seed` seeds. It is the same on every device."""
    bound = 1 / math.sqrt(fan_in)
    return xp.asarray(xp.random.uniform(-bound, bound, shape), floating(dtype))
