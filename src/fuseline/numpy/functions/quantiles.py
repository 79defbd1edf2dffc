"""Medians and quantiles. The ranks and the interpolation are rounded as NumPy rounds them.

NaN sorts last, so skipping it only changes the count. The ranks are worked out by NumPy where the host knows the
count and the fractions, and else on the device, by the same code.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, on_host
from fuseline.arrays.writing import deliver
from fuseline.errors import ArgumentError
from fuseline.graph.ir.orders import copy_order, iteration_order
from fuseline.graph.ir.view import Shape, View
from fuseline.numpy.core.composing import looked_up, require, sizeable
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.dispatch.sizing import composed

_LONG_ROW = 600  # From this length NumPy's nanmedian goes row by row, which gives a result in C order.


def _plotting_position(alpha: float, beta: float) -> Callable[[Any, Any], Any]:
    return lambda n, q: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _closest_observation(n: Any, q: Any) -> Any:
    rank = n * q - 1 - 0.5
    return np.floor(rank) + (rank % 2 != 1)


# From a count and a fraction to a rank. NumPy's ufuncs take our arrays too.
_BETWEEN_TWO: dict[str, Callable[[Any, Any], Any]] = {
    "linear": lambda n, q: (n - 1) * q,
    "midpoint": lambda n, q: 0.5 * (np.floor((n - 1) * q) + np.ceil((n - 1) * q)),
    "averaged_inverted_cdf": lambda n, q: n * q - 1,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(0.5, 0.5),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
}
_AT_ONE: dict[str, Callable[[Any, Any], Any]] = {
    "lower": lambda n, q: np.floor((n - 1) * q),
    "higher": lambda n, q: np.ceil((n - 1) * q),
    "nearest": lambda n, q: np.rint((n - 1) * q),
    "inverted_cdf": lambda n, q: np.ceil(n * q - 1),
    "closest_observation": _closest_observation,
}


def _rows(a: Any, axis: Any) -> tuple[Any, tuple[int, ...]]:
    """The reduced axes as one last axis, and the result's shape under `keepdims`."""
    (array,) = sizeable(a)
    if array.size == 0 or array.ndim == 0 or array.dtype.kind not in "iuf":
        raise NeedsHost
    axes = tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(axis, array.ndim)
    kept = [place for place in range(array.ndim) if place not in axes]
    rows = array.transpose([*kept, *sorted(axes)]).reshape(*[array.shape[place] for place in kept], -1)
    return rows, tuple(1 if place in axes else extent for place, extent in enumerate(array.shape))


def _count(rows: Any, skips_nan: bool) -> Any:
    return xp.count_nonzero(rows == rows, -1) if skips_nan and rows.dtype.kind == "f" else rows.shape[-1]


def _ranked(rows: Any, low: Any, high: Any, keeps_nan: bool) -> tuple[Any, Any]:
    """The elements at two ranks that are equal or neighbours."""
    if isinstance(low, Lazy) or np.ndim(low):
        rows = xp.sort(rows)
        first, last = looked_up(rows, low), rows[..., -1]
        second = first if high is low else looked_up(rows, high)
    else:  # One partition is several times as quick as a sort, and a minimum finds the next element or any NaN.
        rows = xp.partition(rows, int(low))
        first, last = rows[..., int(low)], rows[..., min(int(low) + 1, rows.shape[-1] - 1) :].min(-1)
        second = first if high == low else last
    if keeps_nan and rows.dtype.kind == "f":
        first, second = (xp.where(xp.isnan(last), last, element) for element in (first, second))
    return first, second


def _finished(result: Any, shape: Any, out: Any) -> Any:
    require_plain(out, result.dtype)
    if out is not None and out.shape != shape:
        raise NeedsHost
    result = as_array(result).reshape(shape)
    return deliver(result if result.ndim else result[()], out, "quantile")


def _order_of_medians(rows: View, skips_nan: bool) -> Shape | None:
    if skips_nan and rows.shape[-1] >= _LONG_ROW:
        return None
    order = iteration_order([rows], rows.shape) if skips_nan else copy_order(rows)
    return tuple(axis for axis in order if axis != len(order) - 1)


def _median(reference: Any, skips_nan: bool) -> Any:
    @composed(reference)
    def function(a: Any, axis: Any = None, out: Any = None, overwrite_input: Any = False, keepdims: Any = False) -> Any:
        rows, shape = _rows(a, axis)
        count, dtype = _count(rows, skips_nan), rows.dtype if rows.dtype.kind == "f" else np.dtype(float)
        wide = np.promote_types(dtype, np.float32)
        low, high = (x.astype(wide) for x in _ranked(rows, (count - 1) // 2, count // 2, not skips_nan))
        # As a sum that starts from 0 would, this turns -0.0 into 0.0.
        middle = xp.where(count % 2 == 1, low + 0, (low + 0 + high) / 2).astype(dtype)
        middle = laid_out(middle, _order_of_medians(rows._view, skips_nan))
        return _finished(middle, shape if keepdims else rows.shape[:-1], out)

    return function


def _interpolated(rows: Any, count: Any, q: Any, method: str, weak: bool, keeps_nan: bool) -> Any:
    where = xp.where if isinstance(count, Lazy) or isinstance(q, Lazy) else np.where
    n = count.astype(q.dtype) if isinstance(count, Lazy) else count
    if method in _AT_ONE:
        place = np.minimum(np.maximum(_AT_ONE[method](n, q), 0).astype(np.intp), count - 1)
        return _ranked(rows, place, place, keeps_nan)[0]
    rank = _BETWEEN_TWO[method](n, q)
    below = where(rank >= n - 1, -1, np.maximum(np.floor(rank), 0)).astype(np.intp)
    share, at_an_end = (rank - below).astype(q.dtype), (below < 0) | (rank < 0)
    if method == "midpoint":
        share = where(rank % 1 == 0, 0, q.dtype.type(0.5))
    elif method == "averaged_inverted_cdf":
        share = where(share == 0, 0.5, q.dtype.type(1))
    below = where(below < 0, count - 1, below)
    low, high = _ranked(rows, below, below + ~at_an_end, keeps_nan)
    shares = [x.astype(rows.dtype) if weak and rows.dtype.kind == "f" else x for x in (share, 1 - share)]
    return xp.where(share >= 0.5, high - (high - low) * shares[1], low + (high - low) * shares[0])


def _quantile(reference: Any, whole: int, skips_nan: bool) -> Any:
    @composed(reference)
    def function(
        a: Any,
        q: Any,
        axis: Any = None,
        out: Any = None,
        overwrite_input: Any = False,
        method: Any = "linear",
        keepdims: Any = False,
    ) -> Any:
        (rows, shape), known = _rows(a, axis), on_host(q) if isinstance(q, Lazy) else np.asarray(q)
        given = q if known is None else known.copy()
        fractions = given if whole == 1 else given / whole
        ends = fractions.dtype.kind in "iu" and method == "linear"  # NumPy takes these as they are, with no arithmetic.
        fractions = fractions.astype(float) if ends else fractions
        if fractions.dtype.name not in ("float32", "float64") or given.ndim > 2 or given.size == 0:
            raise NeedsHost
        # The dtype has changed between NumPy's releases. This also checks the method, and the fractions if it can.
        trial = q if type(q) in (int, float) else np.zeros(given.shape, given.dtype) if known is None else known
        dtype = reference(np.zeros(1, rows.dtype), trial, method=method).dtype
        column = fractions.reshape(-1, *[1] * (rows.ndim - 1)) if given.ndim else fractions
        count, weak = _count(rows, skips_nan), type(q) in (int, float)
        result = _interpolated(rows, count, column, "lower" if ends else method, weak, not skips_nan).astype(dtype)
        # To skip NaN, NumPy goes row by row, which makes the axis of the fractions the fastest.
        result = laid_out(result, (*range(1, result.ndim), 0) if skips_nan and given.ndim else None)
        if known is None:
            message = f"{'Quantiles' if whole == 1 else 'Percentiles'} must be in the range [0, {whole}]"
            require((fractions >= 0) & (fractions <= 1), ArgumentError, message, result)
        return _finished(result, given.shape + (shape if keepdims else rows.shape[:-1]), out)

    return function


median, nanmedian = _median(np.median, False), _median(np.nanmedian, True)
quantile, nanquantile = _quantile(np.quantile, 1, False), _quantile(np.nanquantile, 1, True)
percentile, nanpercentile = _quantile(np.percentile, 100, False), _quantile(np.nanpercentile, 100, True)

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]
