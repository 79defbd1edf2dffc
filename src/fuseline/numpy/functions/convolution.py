"""Convolution and correlation, as a sum over sliding windows."""

from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array, viewed
from fuseline.arrays.costs import Below
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.numpy.core import creation
from fuseline.numpy.dispatch.fallback import leave_small_work
from fuseline.numpy.dispatch.sizing import composed
from fuseline.numpy.primitives.launching import blank

# A signal this many times as long as the taps is not padded, which would double the time: only its ends are.
_APART = 8


def _lines(a: Any, v: Any, mode: Any) -> tuple[Any, Any]:
    a, v = as_array(a), as_array(v)
    if a.ndim != 1 or v.ndim != 1 or 0 in (a.size, v.size) or mode not in ("full", "same", "valid"):
        raise NeedsHost
    leave_small_work(a, v)
    if dtypes.is_bfloat16(dtype := np.result_type(a.dtype, v.dtype)):
        raise NeedsHost
    return a.astype(dtype, copy=False), v.astype(dtype, copy=False)


def _sums(signal: Any, taps: Any, before: int, after: int) -> Any:
    """The sum of products at each position of the taps, which may overhang the signal by so much."""
    size, width, dtype, wide = signal.size, taps.size, signal.dtype, dtypes.widened(signal.dtype)
    padded = xp.pad(signal, (before, after)) if before or after else signal
    view, shape = padded._view, (padded.size - width + 1, width)
    products = xp.multiply(viewed(padded, View.of(view.offset, shape, view.strides * 2, dtype)), taps, dtype=wide)
    if padded is not signal and dtype.kind in "fc":  # A tap that is not finite must not meet the padding.
        place = creation.positions(shape, (1, 1), creation.index_dtype(padded.size))
        products = xp.where((place >= before) & (place < before + size), products, 0)
    return products.sum(1, wide).astype(dtype, copy=False)


def _slid(signal: Any, taps: Any, mode: str) -> Any:
    """The taps are no longer than the signal."""
    reach, taps = taps.size - 1, creation.ascontiguousarray(taps)
    before, after = {"valid": (0, 0), "same": ((reach + 1) // 2, reach // 2), "full": (reach, reach)}[mode]
    if not before or signal.size < _APART * taps.size:
        return _sums(signal, taps, before, after)
    result = blank(signal.size - reach + before + after, signal.dtype, signal)
    result[before : result.size - after] = _sums(signal, taps, 0, 0)
    result[:before] = _sums(signal[:reach], taps, before, 0)
    if after:
        result[-after:] = _sums(signal[-reach:], taps, 0, after)
    return result


@composed(np.convolve, Below.COMPACTION)
def convolve(a: Any, v: Any, mode: Any = "full") -> Any:
    a, v = _lines(a, v, mode)
    return _slid(a, v[::-1], mode) if a.size >= v.size else _slid(v, a[::-1], mode)


@composed(np.correlate, Below.COMPACTION)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Any:
    a, v = _lines(a, v, mode)
    return _slid(a, v.conj(), mode) if a.size >= v.size else _slid(v.conj(), a, mode)[::-1].copy()


__all__ = ["convolve", "correlate"]
