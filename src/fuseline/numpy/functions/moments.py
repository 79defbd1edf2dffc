"""Weighted means, covariance and correlation."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array, checked_dtype
from fuseline.errors import ArgumentError, ArgumentTypeError, ZeroWeightError
from fuseline.numpy.core import creation
from fuseline.numpy.core.composing import require, sizeable
from fuseline.numpy.dispatch.sizing import composed

_NO_WEIGHT = "Weights sum to zero, can't be normalized"


def _spread_over(weights: Any, array: Any, axes: tuple[int, ...] | None) -> Any:
    if weights.shape == array.shape:
        return weights
    if axes is None or weights.shape != tuple(array.shape[axis] for axis in axes):
        raise NeedsHost
    key = tuple(slice(None) if axis in axes else None for axis in range(array.ndim))
    return weights.transpose(np.argsort(axes).tolist())[key]


@composed(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: Any = False, *, keepdims: Any = False) -> Any:
    array, *given = sizeable(a, *([] if weights is None else [weights]))
    if array.size == 0:
        raise NeedsHost
    axes = None if axis is None else normalize_axis_tuple(axis, array.ndim, argname="axis")
    if weights is None:
        mean = array.mean(axes, keepdims=keepdims)
        total = mean.dtype.type(array.size / mean.size)
    else:
        weights = _spread_over(given[0], array, axes)
        dtype = np.result_type(array.dtype, weights.dtype, *[np.float64] * (array.dtype.kind in "biu"))
        total = weights.sum(axes, dtype, keepdims=keepdims)
        mean = xp.multiply(array, weights, dtype=dtype).sum(axes, keepdims=keepdims) / total
        require(total != 0, ZeroWeightError, _NO_WEIGHT, mean)
    if not returned:
        return mean
    return mean, total if total.shape == mean.shape else creation.full(mean.shape, total)


def _variables(m: Any, y: Any, rowvar: Any, dtype: Any) -> Any:
    """A row for each variable."""
    arrays = sizeable(m, *([] if y is None else [y]))
    dtype = checked_dtype(np.result_type(*[x.dtype for x in arrays], np.float64) if dtype is None else dtype)
    if dtype.kind not in "fc" or any(x.ndim not in (1, 2) or x.size == 0 for x in arrays):
        raise NeedsHost
    rows = [xp.atleast_2d(x.astype(dtype, copy=False)) for x in arrays]
    if not rowvar:
        rows = [rows[0].T if arrays[0].ndim == 2 else rows[0], *[x.T if len(x) != 1 else x for x in rows[1:]]]
    return rows[0] if y is None else xp.concatenate(rows)


def _products(gaps: Any, weighted: Any, freedom: Any) -> Any:
    return (gaps @ weighted.T.conj() * (1 / freedom)).squeeze()


def _covariance(rows: Any, ddof: Any) -> Any:
    if rows.shape[1] <= ddof:
        raise NeedsHost
    gaps = rows - rows.mean(1, keepdims=True)
    return _products(gaps, gaps, float(rows.shape[1] - ddof))


def _weighted_covariance(rows: Any, ddof: Any, fweights: Any, aweights: Any) -> Any:
    given = {name: as_array(w) for name, w in (("fweights", fweights), ("aweights", aweights)) if w is not None}
    if any(w.shape != rows.shape[1:] or w.dtype.kind == "c" for w in given.values()):
        raise NeedsHost
    given = {name: w.astype(float, copy=False) for name, w in given.items()}
    weights: Any = math.prod(given.values())
    total = weights.sum()
    freedom = total - (ddof if aweights is None or ddof == 0 else ddof * (weights * given["aweights"]).sum() / total)
    gaps = (rows - (rows * weights).sum(1, keepdims=True) / total).astype(rows.dtype, copy=False)
    result = _products(gaps, gaps * weights, xp.maximum(freedom, 0))
    if fweights is not None:
        require(given["fweights"] == xp.rint(given["fweights"]), ArgumentTypeError, "fweights must be integer", result)
    for name, w in given.items():
        require(~(w < 0), ArgumentError, f"{name} cannot be negative", result)
    require(total != 0, ZeroWeightError, _NO_WEIGHT, result)
    return result


@composed(np.cov)
def cov(
    m: Any,
    y: Any = None,
    rowvar: Any = True,
    bias: Any = False,
    ddof: Any = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    rows, ddof = _variables(m, y, rowvar, dtype), int(bias == 0) if ddof is None else ddof
    if ddof != int(ddof):
        raise NeedsHost
    if fweights is None and aweights is None:
        return _covariance(rows, ddof)
    return _weighted_covariance(rows, ddof, fweights, aweights)


@composed(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: Any = True, *, dtype: Any = None) -> Any:
    matrix = _covariance(_variables(x, y, rowvar, dtype), 1)
    if matrix.ndim == 0:
        return matrix / matrix
    deviations = xp.sqrt(matrix.diagonal().real)
    matrix = matrix / deviations[:, None] / deviations
    if matrix.dtype.kind != "c":
        return matrix.clip(-1, 1)
    matrix.real, matrix.imag = matrix.real.clip(-1, 1), matrix.imag.clip(-1, 1)
    return matrix


__all__ = ["average", "corrcoef", "cov"]
