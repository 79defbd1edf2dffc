"""Operators of our own, each of which stands for a group of nodes that `_patterns` has found."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

from fuseline.arrays.array import Lazy, NeedsHost, as_array
from fuseline.graph.ops import dtypes
from fuseline.nn._attention import attend
from fuseline.onnx.operators.table import beside_device, either, operator

Body = Callable[[], tuple[Any, ...]]
_MASKS_ALL = -1e30  # A score that is so low has no share, whatever is added to it.


def _number(value: Any, rank: int) -> float | None:
    """If it is one number on the host, which adds no axes."""
    is_one = not isinstance(value, Lazy) and value.size == 1 and value.ndim <= rank
    return float(value.item()) if is_one else None


def _factor(x: Any, other: Any) -> tuple[Any, float]:
    """Their product, as an array and a number."""
    if other is None:
        return as_array(x), 1.0
    for array, scale in ((x, other), (other, x)):
        if (number := _number(scale, array.ndim)) is not None:
            return as_array(array), number
    return as_array(beside_device(x) * beside_device(other)), 1.0


def _scale_and_mask(steps: Sequence[str], operands: Sequence[Any], rank: int) -> tuple[float, Any]:
    """The steps on the scores as one product and one sum."""
    scale, mask, rest = 1.0, None, iter(operands)
    for step in steps:
        operand = next(rest)
        if step in ("Mul", "Div"):
            if mask is not None or not (number := _number(operand, rank)):
                raise NeedsHost
            scale = scale * number if step == "Mul" else scale / number
        elif step == "Add":
            mask = beside_device(operand) if mask is None else mask + beside_device(operand)
        else:
            if (low := _number(fill := next(rest), rank)) is None or not low <= _MASKS_ALL:
                raise NeedsHost
            choices = fill.dtype.type(0) if mask is None else mask, fill.dtype.type(low)
            mask = either.where(as_array(operand), *(choices if step == "Where" else choices[::-1]))
    return scale, None if mask is None else as_array(mask)


@operator("fuseline.Attention", as_given=True)
def attention(
    value: Any, *operands: Any, steps: Sequence[str], axis: int, casts: Sequence[int], guarded: bool, written_out: Body
) -> Any:
    """Four operands are the factors of the queries and of the transposed keys, and the rest are the steps'."""
    (q, of_queries), (k, of_keys), v = _factor(*operands[:2]), _factor(*operands[2:4]), as_array(value)
    if not (q.ndim == k.ndim == v.ndim > 1 and axis in (-1, q.ndim - 1) and dtypes.kind(q.dtype) == "f"):
        return written_out()
    exact = map(onnx.helper.np_dtype_to_tensor_dtype, (q.dtype, dtypes.widened(q.dtype)))
    if v.dtype != q.dtype or not set(casts).issubset(exact):
        return written_out()
    try:
        scale, mask = _scale_and_mask(steps, operands[4:], q.ndim)
        scores = (*np.broadcast_shapes(q.shape[:-2], k.shape[:-2]), q.shape[-2], k.shape[-1])
        fits = mask is None or np.broadcast_shapes(mask.shape, scores) == scores
    except (NeedsHost, ValueError):
        return written_out()
    if not fits or q.shape[-1] != k.shape[-2] or k.shape[-1] != v.shape[-2] or not math.prod(scores):
        return written_out()
    return attend(q, k.mT, v, mask, None, scale * of_queries * of_keys, None, nan_if_blind=not guarded)


@operator("fuseline.SwapLastAxes", static="first second")
def swap_last_axes(x: Any, first: Sequence[int], second: Sequence[int], *, written_out: Body) -> Any:
    swaps = x.ndim > 1 and x.size and first[1:] == list(x.shape[-2:]) and first[0] in (-1, math.prod(x.shape[:-2]))
    return x.mT if swaps and second == list(x.mT.shape) else written_out()
