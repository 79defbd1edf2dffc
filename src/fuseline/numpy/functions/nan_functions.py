"""Reductions that skip NaN. On a device an all-NaN slice gives no warning, because the result is not read back."""

from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost
from fuseline.arrays.writing import deliver
from fuseline.errors import ArgumentError
from fuseline.graph.ir.orders import copy_order
from fuseline.graph.ops.table import OPS
from fuseline.numpy.core import reductions
from fuseline.numpy.core.composing import require, sizeable
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.dispatch.sizing import composed


def _without_nan(a: Any, value: float) -> Any:
    (array,) = sizeable(a)
    if array.dtype.kind not in "fc":
        return array
    return laid_out(xp.where(xp.isnan(array), value, array), copy_order(array._view))


def _replacing(reference: Any, value: int) -> Any:
    @composed(reference)
    def function(a: Any, *args: Any, **options: Any) -> Any:
        return getattr(xp, reference.__name__.removeprefix("nan"))(_without_nan(a, value), *args, **options)

    return function


def _locating(reference: Any, worst: float) -> Any:
    @composed(reference)
    def function(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        (array,) = sizeable(a)
        if array.size == 0:
            raise NeedsHost
        require_plain(out, np.dtype(np.intp))
        place = getattr(xp, reference.__name__.removeprefix("nan"))(_without_nan(array, worst), axis, keepdims=keepdims)
        if array.dtype.kind in "fc":
            require(xp.any(array == array, axis), ArgumentError, "All-NaN slice encountered", place)
        return deliver(place, out, reference.__name__)

    return function


nansum, nanprod = _replacing(np.nansum, 0), _replacing(np.nanprod, 1)
nancumsum, nancumprod = _replacing(np.nancumsum, 0), _replacing(np.nancumprod, 1)
nanmax = reductions.extreme(np.nanmax, OPS["fmax"], skips_nan=True)
nanmin = reductions.extreme(np.nanmin, OPS["fmin"], skips_nan=True)
nanargmax, nanargmin = _locating(np.nanargmax, -np.inf), _locating(np.nanargmin, np.inf)
nanmean = reductions.averaging(np.nanmean, skips_nan=True)
nanvar = reductions.spreading(np.nanvar, root=False, skips_nan=True)
nanstd = reductions.spreading(np.nanstd, root=True, skips_nan=True)

__all__ = ["nanargmax", "nanargmin", "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd"]
__all__ += ["nansum", "nanvar"]
