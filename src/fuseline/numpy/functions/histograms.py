"""Histograms. The edges have NumPy's bits, and they alone decide which bin a value is in."""

import math
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, ndarray
from fuseline.arrays.costs import target_of
from fuseline.errors import ArgumentError
from fuseline.graph.ir.view import dense_strides
from fuseline.numpy.core import creation
from fuseline.numpy.core.composing import along, looked_up, require, sizeable
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.primitives.scatter import count_at, sum_at


def _samples(*values: Any) -> list[Any]:
    arrays = sizeable(*values)
    if any(a.size == 0 or not (a.dtype.kind in "iu" or a.dtype.name in ("float32", "float64")) for a in arrays):
        raise NeedsHost
    return arrays


def _is_count(bins: Any) -> bool:
    if isinstance(bins, int | np.integer) and bins >= 1:
        return True
    if not isinstance(bins, ndarray | list | tuple | range):
        raise NeedsHost  # the name of an estimator, whose answer decides the result's shape
    return False


def _given_edges(bins: Any) -> Any:
    edges = creation.asarray(bins)
    if type(edges) is not ndarray or edges.ndim != 1 or edges.size < 2 or edges.dtype.kind not in "iuf":
        raise NeedsHost
    require(~(edges[:-1] > edges[1:]), ArgumentError, "`bins` must increase monotonically, when an array", None)
    return edges


def _found_edges(values: Any, count: int) -> Any:
    dtype = values.dtype if values.dtype.kind == "f" else np.dtype(float)
    low, high = values.min().astype(dtype), values.max().astype(dtype)
    margin = (low == high).astype(dtype) / 2
    edges, _ = creation.spaced(low - margin, high + margin, int(count) + 1)
    require(np.isfinite(low) & np.isfinite(high), ArgumentError, "autodetected range is not finite", edges)
    return edges


def _limits(range: Any) -> Any:
    return [np.asarray(end)[()] if isinstance(end, Lazy) else end for end in range]


def _edges(values: Any, bins: Any, range: Any) -> Any:
    if not _is_count(bins):
        return _given_edges(bins)
    if range is not None:
        edges = np.histogram_bin_edges(np.empty(0, values.dtype), bins, _limits(range))
        if values.dtype.kind != "f" and abs(edges).max() >= 2**53:
            raise NeedsHost  # NumPy compares integers with the range, and floats with the edges.
        return as_array(edges)
    edges = _found_edges(values, bins)
    message = f"Too many bins for data range. Cannot create {bins} finite-sized bins."
    require(~(edges[:-1] >= edges[1:]), ArgumentError, message, edges)
    return edges


def _bins(values: Any, edges: Any, even: bool) -> tuple[Any, Any]:
    """The bin of each value, and whether it has one. The last bin includes its right edge."""
    count, low, high = edges.size - 1, edges[0, ...], edges[-1, ...]
    inside = (values >= low) & (values <= high)
    if not even:
        return xp.searchsorted(edges[1:-1], values, side="right"), inside
    guess = xp.where(inside, (values - low) / (high - low) * count, 0).astype(creation.index_dtype(count + 1))
    guess = guess.clip(0, count - 1)
    above = (values >= looked_up(edges[1:], guess)) & (guess < count - 1)
    return guess + above - (values < looked_up(edges, guess)), inside


def _totals(bins: Any, inside: Any, count: int, weights: Any) -> Any:
    places = as_array(xp.where(inside, bins, count))
    return (count_at(places, count + 1) if weights is None else sum_at(places, weights.astype(float), count + 1))[
        :count
    ]


def _counts_by_sorting(values: Any, edges: Any) -> Any:
    """A CPU sorts in a quarter of the time that it takes to look for each value among a thousand edges."""
    values = xp.sort(values, axis=None)
    return xp.diff(xp.concatenate([xp.searchsorted(values, edges[:-1]), xp.searchsorted(values, edges[-1:], "right")]))


def _weights(weights: Any, shape: tuple[int, ...]) -> Any:
    if weights is None:
        return None
    array = as_array(weights)
    if array.shape != shape or not (array.dtype.kind in "iu" or array.dtype.name in ("float32", "float64")):
        raise NeedsHost
    return array.reshape(-1)


@composed(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    (values,) = _samples(a)
    _weights(weights, values.shape)
    return _edges(values, bins, range)


@composed(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    (values,) = _samples(a)
    weights = _weights(weights, values.shape)
    if weights is not None and weights.dtype.kind != "f" and (weights.itemsize < 8 or not _is_count(bins)):
        raise NeedsHost  # NumPy sums these in integers, which may wrap.
    edges = _edges(values, bins, range)
    if weights is None and not _is_count(bins) and not target_of(values).simt:
        totals = _counts_by_sorting(values, edges)
    else:
        totals = _totals(*_bins(values.reshape(-1), edges, _is_count(bins)), edges.size - 1, weights)
    totals = totals.astype(np.intp if weights is None else weights.dtype)
    return totals / (edges[1:] - edges[:-1]).astype(float) / totals.sum() if density else totals, edges


def _axis_edges(column: Any, bins: Any, range: Any) -> Any:
    if not _is_count(bins):
        return _given_edges(bins)
    if range is None:
        return _found_edges(column, bins)
    return as_array(np.histogramdd(np.empty((0, 1)), bins, [_limits(range)])[1][0])


def _joint(columns: list[Any], bins: Any, ranges: Any, density: Any, weights: Any) -> tuple[Any, list[Any]]:
    bins = bins if np.iterable(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if ranges is None else ranges
    if not len(bins) == len(ranges) == len(columns) or any(column.shape != (columns[0].size,) for column in columns):
        raise NeedsHost
    weights, dtype = _weights(weights, columns[0].shape), np.result_type(*[column.dtype for column in columns])
    columns = [column.astype(dtype, copy=False) for column in columns]
    edges = list(map(_axis_edges, columns, bins, ranges))
    shape = tuple(edge.size - 1 for edge in edges)
    cell: Any = 0
    inside: Any = True
    for column, edge, stride in zip(columns, edges, dense_strides(shape), strict=True):
        place, within = _bins(column, edge, even=False)  # These edges may repeat, so a guess could be far off.
        cell, inside = place * stride + cell, within & inside
    totals = _totals(cell, inside, math.prod(shape), weights).reshape(shape).astype(float)
    if not density:  # NumPy's is the inside of an array that also has bins for what is out of range.
        return xp.pad(totals, 1)[(slice(1, -1),) * len(shape)], edges
    whole = totals.sum()
    for axis, edge in enumerate(edges):
        totals = totals / along(edge[1:] - edge[:-1], axis, len(shape))
    return totals / whole, edges


@composed(np.histogramdd)
def histogramdd(sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    if isinstance(sample, list | tuple) and sample and all(isinstance(column, ndarray) for column in sample):
        return _joint(_samples(*sample), bins, range, density, weights)
    if not isinstance(sample, ndarray) or sample.ndim not in (1, 2):
        raise NeedsHost
    (points,) = _samples(sample)
    return _joint([points] if points.ndim == 1 else list(points.T), bins, range, density, weights)


@composed(np.histogram2d)
def histogram2d(x: Any, y: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None) -> Any:
    shared = hasattr(bins, "__len__") and len(bins) not in (1, 2)
    totals, edges = _joint(_samples(x, y), [bins, bins] if shared else bins, range, density, weights)
    return totals, *edges


__all__ = ["histogram", "histogram2d", "histogram_bin_edges", "histogramdd"]
