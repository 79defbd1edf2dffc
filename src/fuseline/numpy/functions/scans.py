"""Running totals, and reductions of ranges."""

from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline.arrays.array import Lazy, NeedsHost, as_array, checked_dtype, on_host
from fuseline.arrays.costs import Below, cpu_values
from fuseline.arrays.joins import joined, slab
from fuseline.arrays.writing import copied, deliver
from fuseline.errors import BoundsError
from fuseline.graph.ir.orders import copy_order, iteration_order
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import IDENTITIES, OPS, Op
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.creation import full
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.dispatch.fallback import call_numpy, device, leave_small_work
from fuseline.numpy.primitives.ranges import reduce_ranges
from fuseline.numpy.primitives.scan import scan
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import SourceLine


@lru_cache(maxsize=256)
def _resolved(ufunc: np.ufunc, source: DType, dtype: DType | None) -> tuple[Op, DType]:
    """The op, and the dtype that it both takes and gives. Integer powers are left out, since NumPy checks each."""
    op = OPS.get(ufunc.__name__)
    if op is None or op.reference is not ufunc or ufunc.nin != 2:
        raise NeedsHost
    result = checked_dtype(ufunc.accumulate(np.ones(1, source), 0, dtype).dtype)
    if op.form((result, result)) is None or (ufunc is np.power and result.kind == "i"):
        raise NeedsHost
    return op, result


def _operand(ufunc: np.ufunc, array: Lazy, axis: Any, dtype: Any, out: Any) -> tuple[Op, Lazy, int, DType]:
    if not array.size or not array.ndim or type(axis) is bool or not isinstance(axis, int | np.integer):
        raise NeedsHost
    op, result = _resolved(ufunc, array.dtype, None if dtype is None else np.dtype(dtype))
    require_plain(out, result)
    axis = normalize_axis_index(int(axis), array.ndim)
    exact = np.can_cast(array.dtype, result) and not dtypes.is_half(result)
    return op, array if exact or array.dtype == result else copied(array, result), axis, result


def _accumulated(ufunc: np.ufunc, array: Lazy, axis: Any, dtype: Any, out: Any) -> Any:
    leave_small_work(array)
    _, array, axis, dtype = _operand(ufunc, array, axis, dtype, out)
    return scan(ufunc, array, axis, dtype)


def _cumulative(reference: Any, ufunc: np.ufunc) -> Any:
    @device(reference)
    def function(a: Any, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        array = as_array(a)
        array, axis = (array.reshape(-1), 0) if axis is None else (array, axis)
        return deliver(_accumulated(ufunc, array, axis, dtype, out), out, reference.__name__)

    return function


def _with_initial(reference: Any, ufunc: np.ufunc) -> Any:
    @device(reference)
    def function(
        x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: Any = False
    ) -> Any:
        array = as_array(x)
        if axis is None and array.ndim > 1:
            raise NeedsHost
        axis = 0 if axis is None else axis
        result = _accumulated(ufunc, array if array.ndim else array.reshape(1), axis, dtype, out)
        if include_initial:
            shape = [1 if place == axis % result.ndim else extent for place, extent in enumerate(result.shape)]
            parts = [full(shape, ufunc.identity, result.dtype), result]
            result = joined(parts, axis % result.ndim, result.dtype, copy_order(result._view))
        return deliver(result, out, reference.__name__)

    return function


cumsum, cumprod = _cumulative(np.cumsum, np.add), _cumulative(np.cumprod, np.multiply)
cumulative_sum = _with_initial(np.cumulative_sum, np.add)
cumulative_prod = _with_initial(np.cumulative_prod, np.multiply)


def _method(name: str, recorded: Any) -> Any:
    def method(ufunc: np.ufunc, *args: Any, **options: Any) -> Any:
        try:
            return recorded(ufunc, *args, **options)
        except NeedsHost:
            return call_numpy(getattr(ufunc, name), args, options)

    return method


def _only(out: Any) -> Any:
    return out[0] if type(out) is tuple and len(out) == 1 else out


def _accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    return deliver(_accumulated(ufunc, as_array(array), axis, dtype, _only(out)), _only(out), "accumulate")


def _error_handler(name: str, extent: int, start: int, line: SourceLine | None) -> Exception | None:
    message = f"index {start} out-of-bounds in {name}.reduceat [0, {extent})" + (f", at {line}" if line else "")
    return None if 0 <= start < extent else BoundsError(message)


def _reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    given, starts = sizeable(array, indices)
    op, source, axis, dtype = _operand(ufunc, given, axis, dtype, _only(out))
    if op.name not in IDENTITIES or starts.ndim != 1 or not starts.size or not np.can_cast(starts.dtype, np.intp):
        raise NeedsHost
    if hosts := cpu_values(source, starts, below=Below.COMPACTION):
        return deliver(as_array(ufunc.reduceat(hosts[0], hosts[1], axis, dtype)), _only(out), "reduceat")
    handler, host = partial(_error_handler, op.name, source.shape[axis]), on_host(starts)
    for start in () if host is None else (host.min(), host.max()):
        if error := handler(int(start), None):
            raise error
    result = reduce_ranges(op, source, starts, axis, dtype)
    others = given._view.cropped(slab(given.shape, axis, 0, 1)).broadcast(result.shape)
    result = laid_out(result, iteration_order([others], result.shape))
    for extreme in (starts.min(), starts.max()) if host is None else ():
        recorder.watch(extreme._storage, handler, result._storage)
    return deliver(result, _only(out), "reduceat")


METHODS = {"cumsum": cumsum, "cumprod": cumprod}
UFUNC_METHODS = {"accumulate": _method("accumulate", _accumulate), "reduceat": _method("reduceat", _reduceat)}

__all__ = ["cumprod", "cumsum", "cumulative_prod", "cumulative_sum"]
