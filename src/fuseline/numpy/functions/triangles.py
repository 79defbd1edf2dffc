"""Diagonals and triangles of matrices."""

import operator
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, checked_dtype, ndarray
from fuseline.arrays.writing import assign
from fuseline.graph.ir.view import View
from fuseline.numpy.core import creation
from fuseline.numpy.core.composing import looked_up, sizeable
from fuseline.numpy.core.shapes import viewable
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.numpy.dispatch.sizing import composed


def _whole(*numbers: Any) -> list[int]:
    if not all(isinstance(number, int | np.integer) for number in numbers):
        raise NeedsHost
    return list(map(operator.index, numbers))


def _diagonals(rows: int, columns: int) -> Any:
    """The matrix whose element is the number of its diagonal."""
    if min(rows, columns) <= 0:
        raise NeedsHost
    return creation.positions((rows, columns), (-1, 1), creation.index_dtype(rows + columns))


def _extents(rows: Any, columns: Any, k: Any) -> list[int]:
    rows, columns, k = _whole(rows, rows if columns is None else columns, k)
    leave_small_work(result_size=rows * columns)
    if min(rows, columns) <= 0:
        raise NeedsHost
    return [rows, columns, min(max(k, -rows), columns)]


@device(np.tri)
def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = float) -> Any:
    rows, columns, k = _extents(N, M, k)
    return (_diagonals(rows, columns) <= k).astype(checked_dtype(dtype), copy=False)


def _runs(starts: Any, stops: Any) -> tuple[Any, Any]:
    """The row and the column of each element, where each row has a run of columns."""
    counts = stops - starts
    if not counts.any():
        raise NeedsHost
    rows = xp.repeat(creation.positions(counts.shape, (1,)), counts)
    return rows, creation.positions(rows.shape, (1,)) + looked_up(as_array(stops - counts.cumsum()), rows)


def _of_one_side(name: str, side: Any) -> tuple[Any, Any, Any]:
    @composed(getattr(np, name))
    def kept(m: Any, k: Any = 0) -> Any:
        (array,) = sizeable(m)
        if array.ndim == 0:
            raise NeedsHost
        return xp.where(side(_diagonals(*(array.shape * 2)[-2:]), *_whole(k)), array, array.dtype.type(0))

    @device(getattr(np, f"{name}_indices"))
    def indices(n: Any, k: Any = 0, m: Any = None) -> Any:
        rows, columns, k = _extents(n, m, k)
        edge = (np.arange(rows) + k + (name == "tril")).clip(0, columns)
        return _runs(0, edge) if name == "tril" else _runs(edge, columns)

    @device(getattr(np, f"{name}_indices_from"))
    def indices_from(arr: Any, k: Any = 0) -> Any:
        if not isinstance(arr, Lazy) or arr.ndim != 2:
            raise NeedsHost
        return indices(arr.shape[0], k, arr.shape[1])

    return kept, indices, indices_from


tril, tril_indices, tril_indices_from = _of_one_side("tril", operator.le)
triu, triu_indices, triu_indices_from = _of_one_side("triu", operator.ge)


@device(np.diagflat)
def diagflat(v: Any, k: Any = 0) -> Any:
    line, (k,) = as_array(v).reshape(-1), _whole(k)
    extent = line.size + abs(k)
    leave_small_work(line, result_size=extent * extent)
    line = xp.pad(line, (0, abs(k))) if k else line
    return xp.where(_diagonals(extent, extent) == k, line[:, None] if k > 0 else line, line.dtype.type(0))


@device(np.diag)
def diag(v: Any, k: Any = 0) -> Any:
    if (ndim := xp.ndim(v)) not in (1, 2):
        raise NeedsHost
    return viewable(v).diagonal(k) if ndim == 2 else diagflat(as_array(v), k)


@device(np.fill_diagonal)
def fill_diagonal(a: Any, val: Any, wrap: Any = False) -> None:
    if type(a) is not ndarray or a.ndim < 2 or a.size == 0:
        raise NeedsHost
    if len(set(a.shape)) > 1 and (a.ndim > 2 or (wrap and a.shape[0] > a.shape[1])):
        raise NeedsHost
    view = a._view
    region = View.of(view.offset, (min(view.shape),), (sum(view.strides),), view.dtype)
    if xp.ndim(val):
        val = creation.asarray(val, a.dtype).reshape(-1)
        if val.size == 0:
            return
        val = val if val.size in (1, region.size) else xp.resize(val, region.size)
    assign(a, val, region)


@device(np.diag_indices)
def diag_indices(n: Any, ndim: Any = 2) -> Any:
    return (creation.arange(n),) * ndim


@device(np.diag_indices_from)
def diag_indices_from(arr: Any) -> Any:
    if not isinstance(arr, Lazy) or arr.ndim < 2 or len(set(arr.shape)) > 1:
        raise NeedsHost
    return diag_indices(len(arr), arr.ndim)


__all__ = ["diag", "diag_indices", "diag_indices_from", "diagflat", "fill_diagonal", "tri", "tril", "tril_indices"]
__all__ += ["tril_indices_from", "triu", "triu_indices", "triu_indices_from"]
