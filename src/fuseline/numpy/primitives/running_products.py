"""The gradient of a running product. It never divides, so it is right at zeros, and so are its own gradients."""

from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, as_array
from fuseline.arrays.joins import joined
from fuseline.arrays.tracking import chained
from fuseline.arrays.writing import zeros
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType


def _end_to_end(*pieces: Any) -> Any:
    ndim = pieces[0].ndim
    return joined([as_array(piece) for piece in pieces], ndim - 1, pieces[0].dtype, tuple(range(ndim)))


def _carried_back(factors: Any, g: Any) -> Any:
    """The totals for which `totals[i] = g[i] + factors[i] * totals[i + 1]` on the last axis, found by halving it."""
    if (length := g.shape[-1]) == 1:
        return g
    zero = zeros((*g.shape[:-1], 1), g.dtype)
    if length % 2:
        factors, g = _end_to_end(factors, zero), _end_to_end(g, zero)
    first, second = factors[..., ::2], factors[..., 1::2]
    even = _carried_back(first * second, g[..., ::2] + chained(g[..., 1::2], first))
    odd = g[..., 1::2] + chained(_end_to_end(even[..., 1:], zero), second)
    return _end_to_end(even[..., None], odd[..., None]).reshape(g.shape)[..., :length]


def of_a_running_product(g: Lazy, y: Lazy, op: np.ufunc, array: Lazy, axis: int, dtype: DType) -> tuple[Any, ...]:
    wide = dtypes.widened(dtype)
    g, y, x = (each.swapaxes(axis, -1).astype(wide, copy=False) for each in (g, y, array))
    zero = zeros((*g.shape[:-1], 1), wide)
    totals = _carried_back(_end_to_end(x[..., 1:].conj(), zero), g)
    return None, chained(totals, _end_to_end(zero + 1, y[..., :-1].conj())).swapaxes(axis, -1), None, None
