"""`repr` and `str`. Of an array that NumPy summarises, only the edges are read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.array import Lazy, to_numpy
from fuseline.graph.ir.view import View
from fuseline.runtime.log import reading

_ONE_READ = 256  # elements; so many take no longer to fetch than one


def _edges(array: Lazy, view: View, count: int) -> NDArray[Any]:
    """What is printed, with one more item in place of each axis's middle, so that it is summarised just the same."""
    places = [[*range(count + 1), *range(n - count, n)] if n > 2 * count else range(n) for n in view.shape]
    start, stop = view.span()
    if stop - start <= _ONE_READ:
        return reading.read(array._storage, view)[np.ix_(*places)]
    axis = max(range(len(places)), key=lambda axis: abs(view.strides[axis]) * (view.shape[axis] > 1))
    extent, narrow = view.shape[axis], abs(view.strides[axis]) * (count + 1) <= _ONE_READ
    cuts = [(0, count + 1), (extent - count, extent)] if narrow and extent > 2 * count + 1 else None
    whole = [(0, n) for n in view.shape]
    boxes = [(*whole[:axis], cut, *whole[axis + 1 :]) for cut in cuts or [(at, at + 1) for at in places[axis]]]
    return np.concatenate([_edges(array, view.cropped(box), count) for box in boxes], axis)


def _summary(array: Lazy) -> NDArray[Any] | None:
    options: Any = np.get_printoptions()
    usual = not options["legacy"] and options.get("override_repr") is None and options["edgeitems"] > 0
    if not usual or array.size <= max(options["threshold"], _ONE_READ):
        return None
    return _edges(array, array._view, options["edgeitems"])


def as_str(array: Lazy) -> str:
    edges = _summary(array)
    return str(to_numpy(array)) if edges is None else np.array2string(edges, threshold=0)


def as_repr(array: Lazy) -> str:
    if (edges := _summary(array)) is None:
        return repr(to_numpy(array))
    body = f"array({np.array2string(edges, separator=', ', prefix='array(', suffix=')', threshold=0)},"
    extras = repr(np.broadcast_to(np.zeros((), array.dtype), array.shape)).rpartition("],")[2].lstrip()
    fits = len(body.rpartition("\n")[2]) + 1 + len(extras) <= np.get_printoptions()["linewidth"]
    return f"{body} {extras}" if fits else f"{body}\n      {extras}"
