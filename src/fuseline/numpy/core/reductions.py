"""Reductions, and the statistics that are made of them."""

import builtins
import math
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuseline.arrays.array import Lazy, NeedsHost, adopt, as_array, as_result, checked_dtype, on_host, viewed, wrap
from fuseline.arrays.costs import Below, cpu_values
from fuseline.arrays.loop_variant import with_scalar_offset
from fuseline.arrays.trace_cache import CONSTANTS, trace_cached
from fuseline.arrays.tracking import is_tracked
from fuseline.arrays.writing import broadcast_shape, copied, deliver, kernel_scalar, record_map, warn
from fuseline.config import get_config
from fuseline.errors import ArgumentTypeError
from fuseline.graph.ir import signature
from fuseline.graph.ir.orders import copy_order
from fuseline.graph.ir.signature import Signature
from fuseline.graph.ir.view import Shape, View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import COPY, OPS, WHERE, Op
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.runtime.log.recorder import record

ADD, MAXIMUM, MINIMUM = OPS["add"], OPS["maximum"], OPS["minimum"]
_LOGICAL = OPS["logical_or"], OPS["logical_and"]
_NOT_GIVEN = np._NoValue  # type: ignore[attr-defined, unused-ignore]
CONSTANTS.update((Op, type(_NOT_GIVEN)))


def _is_integer(axis: Any) -> bool:
    return type(axis) is int or (hasattr(axis, "__index__") and not isinstance(axis, bool | np.bool_))


def reduced_axes(axis: Any, ndim: int) -> Shape:
    if axis is None or (ndim == 0 and _is_integer(axis) and axis in (0, -1)):
        return tuple(range(ndim))
    if isinstance(axis, tuple) and not builtins.all(map(_is_integer, axis)):
        raise ArgumentTypeError("each axis in a tuple must be an integer")
    if not isinstance(axis, tuple) and not _is_integer(axis):
        raise ArgumentTypeError(f"{type(axis).__name__!r} object cannot be interpreted as an axis")
    return (normalize_axis_index(axis, ndim),) if type(axis) is int else tuple(sorted(normalize_axis_tuple(axis, ndim)))


@lru_cache(maxsize=8192)
def _signature(op: Op, view: View, axes: Shape, dtype: DType | None, keepdims: bool, locate: bool) -> Signature:
    dtype = view.dtype if locate else np.asarray(op.reference.reduce(np.zeros(1, view.dtype), dtype=dtype)).dtype
    accumulator = dtypes.widened(dtype)
    if not dtypes.supported(dtype) or op.form((accumulator, accumulator)) is None or (locate and dtype.kind == "c"):
        raise NeedsHost
    return signature.reduction(op, view, axes, accumulator, np.dtype(np.intp) if locate else dtype, keepdims, locate)


def reduce(op: Op, array: Lazy, axis: Any, dtype: Any, keepdims: Any, locate: bool = False) -> Any:
    """Record `op.reduce`, or with `locate` the position of its extreme."""
    array = with_scalar_offset(array) if array._view.loop_variant else array
    view = array._view
    axes, dtype = reduced_axes(axis, len(view.shape)), None if dtype is None else np.dtype(dtype)
    found = _signature(op, view, axes, dtype, bool(keepdims), locate)
    result = found.result
    if view.size == 0:  # NumPy knows the identity, or the error.
        nothing = np.empty(view.shape, view.dtype)
        made = op.reference.reduce(nothing, axes, dtype, None, bool(keepdims))
        return adopt(made) if result.shape else made
    if found.axes:
        return wrap(record(found, (array._storage,)), result, not result.shape)
    source = 0 if locate else viewed(array, view.reshaped(result.shape) or view)
    return as_result(record_map(COPY, [source], (result.dtype,), result.shape, result.dtype))


def _operand(a: Any, axis: Any) -> Any:
    """NumPy reduces a real array to a scalar in the time that a copy takes, and libraries get a real scalar back."""
    if type(a) is np.ndarray and (axis is None or a.ndim == 1) and get_config().min_gpu_elements:
        raise NeedsHost
    return as_array(a)


def _whole_mask(array: Lazy, axis: Any, out: Any, keepdims: Any) -> Any:
    """The values of a mask that is reduced whole, if the CPU has them: NumPy reads words, and stops when it knows."""
    whole = array.dtype.kind == "b" and axis is None and out is None and not keepdims
    return hosts[0] if whole and (hosts := cpu_values(array, below=Below.ANY_SIZE)) else None


def _mask(where: Any, array: Lazy) -> Any:
    """A reduction's `where=` with the array's shape, or None if it takes everything."""
    if where is True:
        return None
    mask = as_array(where)
    if mask.dtype != bool or broadcast_shape([mask.shape, array.shape]) != array.shape:
        raise NeedsHost
    return viewed(mask, mask._view.broadcast(array.shape))


def _kept(array: Any, mask: Any, otherwise: Any = 0) -> Any:
    if mask is None:
        return array
    loop = (dtypes.BOOL, array.dtype, array.dtype)
    return record_map(WHERE, [mask, array, kernel_scalar(otherwise, array.dtype)], loop, array.shape, array.dtype)


@trace_cached
def _reduce_from(op: Op, array: Any, axis: Any, dtype: Any, keepdims: Any, initial: Any, where: Any) -> Any:
    """With `initial=` or `where=`."""
    leave_small_work(array, *[where] * isinstance(where, Lazy))
    if array.size == 0 or initial is None or (initial is _NOT_GIVEN and op.reference.identity is None):
        raise NeedsHost
    if is_tracked(initial):  # The fallback refuses it, and names the line.
        raise NeedsHost
    # NumPy's reduction of nothing is the starting value, in the result's dtype.
    of_nothing = partial(op.reference.reduce, np.empty(0, array.dtype), dtype=dtype)
    start = of_nothing() if initial is _NOT_GIVEN else of_nothing(initial=initial)
    if op is ADD and builtins.any(part == 0 and math.copysign(1, part) < 0 for part in (start.real, start.imag)):
        raise NeedsHost  # A kernel's sum starts from 0.0, so it can never be -0.0.
    if (mask := _mask(where, array)) is not None:
        array = array if array.dtype == start.dtype else copied(array, checked_dtype(start.dtype))
        array, dtype = _kept(array, mask, start if op.reference.identity is None else of_nothing()), start.dtype
    result = reduce(op, array, axis, dtype, keepdims)
    if initial is _NOT_GIVEN:
        return result
    return as_result(record_map(op, [start.item(), result], (result.dtype,) * 2, result.shape, result.dtype))


def reduce_anywhere(
    op: Op, a: Any, axis: Any, dtype: Any, out: Any, keepdims: Any, initial: Any = _NOT_GIVEN, where: Any = True
) -> Any:
    array, plain = _operand(a, axis), initial is _NOT_GIVEN and where is True
    small = plain and array._view.size < get_config().min_gpu_elements
    if small and out is None and (host := on_host(array)) is not None:
        if dtypes.is_bfloat16(host.dtype) and op is ADD and dtype is None:  # NumPy would stall at 256.
            result = op.reference.reduce(host, axis, np.float32, None, bool(keepdims)).astype(host.dtype)
        else:
            result = op.reference.reduce(host, axis, dtype, None, bool(keepdims))
        return adopt(result) if type(result) is np.ndarray else result
    if plain and op in _LOGICAL and (host := _whole_mask(array, axis, out, keepdims)) is not None:
        return op.reference.reduce(host, None, dtype)
    require_plain(out, array.dtype if dtype is None else None)
    if plain:
        return deliver(reduce(op, array, axis, dtype, keepdims), out, op.name, "unsafe")
    return deliver(_reduce_from(op, array, axis, dtype, keepdims, initial, where), out, op.name, "unsafe")


def _accumulating(reference: Any, op: Op) -> Any:
    @device(reference, repeats=True)
    def reduction(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: Any = False,
        initial: Any = _NOT_GIVEN,
        where: Any = True,
    ) -> Any:
        return reduce_anywhere(op, a, axis, dtype, out, keepdims, initial, where)

    return reduction


def extreme(reference: Any, op: Op, skips_nan: bool = False) -> Any:
    @device(reference, repeats=True)
    def reduction(
        a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, initial: Any = _NOT_GIVEN, where: Any = True
    ) -> Any:
        if skips_nan:  # NumPy's function warns of a slice that is all NaN, and its ufunc does not.
            leave_small_work(a := _operand(a, axis))
        return reduce_anywhere(op, a, axis, None, out, keepdims, initial, where)

    return reduction


def _logical(reference: Any, op: Op) -> Any:
    @device(reference, repeats=True)
    def reduction(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True) -> Any:
        return reduce_anywhere(op, a, axis, None, out, keepdims, where=where)

    return reduction


def _locating(reference: Any, op: Op) -> Any:
    @device(reference, repeats=True)
    def reduction(a: Any, axis: Any = None, out: Any = None, *, keepdims: Any = False) -> Any:
        array = _operand(a, axis)
        leave_small_work(array)
        if array.size == 0 or isinstance(axis, tuple):
            raise NeedsHost
        require_plain(out, np.dtype(np.intp))
        if (host := _whole_mask(array, axis, out, keepdims)) is not None:
            return reference(host)
        return deliver(laid_out(reduce(op, array, axis, None, keepdims, locate=True)), out, reference.__name__)

    return reduction


sum, prod = _accumulating(np.sum, ADD), _accumulating(np.prod, OPS["multiply"])
max, amax = extreme(np.max, MAXIMUM), extreme(np.amax, MAXIMUM)
min, amin = extreme(np.min, MINIMUM), extreme(np.amin, MINIMUM)
any, all = _logical(np.any, OPS["logical_or"]), _logical(np.all, OPS["logical_and"])
argmax, argmin = _locating(np.argmax, MAXIMUM), _locating(np.argmin, MINIMUM)


def _statistic(a: Any, axis: Any, dtype: Any, where: Any, skips_nan: bool) -> tuple[Any, Any, DType]:
    """The array, which of its elements count, and the result's dtype."""
    array = _operand(a, axis)
    if not dtypes.is_bfloat16(array.dtype):
        leave_small_work(array, *[where] * isinstance(where, Lazy))
    result = np.dtype(dtype) if dtype is not None else dtypes.FLOAT64 if array.dtype.kind in "biu" else array.dtype
    if (
        array.size == 0
        or (array.ndim == 0 and not is_tracked(array))
        or not dtypes.supported(result)
        or result.kind == "b"
    ):
        raise NeedsHost
    mask = _mask(where, array)
    if skips_nan and array.dtype.kind in "fc":
        if result.kind in "iu":
            raise NeedsHost
        mask = array == array if mask is None else mask & (array == array)
    return array, mask, result


def _count(array: Lazy, mask: Any, axis: Any, keepdims: Any, dtype: DType) -> Any:
    """How many elements go into each result: a Python int, or else an array of the real dtype that goes with this."""
    if mask is None:
        return math.prod([array.shape[a] for a in reduced_axes(axis, array.ndim)])
    count = reduce(ADD, mask, axis, dtypes.INT32 if array.size < 1 << 31 else dtypes.INT64, keepdims)
    return _rounded(count, dtypes.FLOAT64 if dtype.kind in "iu" else dtypes.component(dtype))


def _rounded(result: Any, dtype: DType) -> Any:
    return result if result.dtype == dtype else as_result(copied(result, dtype))


def _as_if_copied(result: Any, array: Lazy, axis: Any, keepdims: Any, skips_nan: bool) -> Any:
    """To skip NaN, NumPy reduces a copy. That changes the result's layout if the array is broadcast."""
    view = array._view
    if not skips_nan or view.footprint == view.size or view.dtype.kind not in "fc":
        return result
    axes = reduced_axes(axis, array.ndim)
    return laid_out(result, copy_order(view.transposed([n for n in range(array.ndim) if keepdims or n not in axes])))


def averaging(reference: Any, skips_nan: bool = False) -> Any:
    @device(reference, repeats=True)
    def function(
        a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: Any = False, *, where: Any = True
    ) -> Any:
        array, mask, dtype = _statistic(a, axis, dtype, where, skips_nan)
        require_plain(out, dtype)
        if out is not None and dtype.kind in "iu":
            raise NeedsHost
        wide = dtypes.widened(dtype)
        average = reduce(ADD, _kept(array, mask), axis, wide, keepdims) / _count(array, mask, axis, keepdims, wide)
        return deliver(_as_if_copied(_rounded(average, dtype), array, axis, keepdims, skips_nan), out, "mean", "unsafe")

    return function


def _per_degree_of_freedom(total: Any, count: Any, ddof: Any, skips_nan: bool) -> Any:
    if isinstance(count, Lazy):
        freedom = count - ddof
        return total / _kept(freedom, freedom > 0, math.nan if skips_nan else 0)
    if count <= ddof:
        warn("Degrees of freedom <= 0 for slice", RuntimeWarning)
    return total / (count - ddof if count > ddof else 0.0)


def spreading(reference: Any, root: bool, skips_nan: bool = False) -> Any:
    """A variance, or its root."""

    @device(reference, repeats=True)
    def function(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: Any = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: Any = None,
    ) -> Any:
        array, mask, result = _statistic(a, axis, dtype, where, skips_nan)
        if (dtype is not None and (result.kind in "iuc" or array.dtype.kind == "c")) or (
            correction is not None and ddof != 0
        ):
            raise NeedsHost
        require_plain(out, dtypes.component(result))
        wide = dtypes.widened(result)
        if mean is None:
            mean = reduce(ADD, _kept(array, mask), axis, wide, True) / _count(array, mask, axis, True, wide)
        gap = array - mean
        if gap.shape != array.shape or gap.dtype.kind != ("c" if array.dtype.kind == "c" else dtypes.kind(wide)):
            raise NeedsHost
        if dtype is None and gap.dtype != wide and array.dtype.kind in "fc":  # The caller's mean is of another dtype.
            if dtypes.is_half(result) or skips_nan:
                raise NeedsHost
            wide = result = gap.dtype
        squares = gap.real * gap.real + gap.imag * gap.imag if gap.dtype.kind == "c" else gap * gap
        total = reduce(ADD, _kept(squares, mask), axis, dtypes.component(wide), keepdims)
        count, ddof = _count(array, mask, axis, keepdims, wide), float(ddof if correction is None else correction)
        spread = _per_degree_of_freedom(total, count, ddof, skips_nan)
        if root:
            if is_tracked(spread):  # The root's slope is infinite at 0, where the gradient is to be 0.
                spread = _kept(spread, spread != 0)
            spread = as_result(record_map(OPS["sqrt"], [spread], (spread.dtype,), spread.shape, spread.dtype))
        spread = _as_if_copied(_rounded(spread, dtypes.component(result)), array, axis, keepdims, skips_nan)
        return deliver(spread, out, reference.__name__, "unsafe")

    return function


mean, var, std = averaging(np.mean), spreading(np.var, root=False), spreading(np.std, root=True)


@device(np.ptp, repeats=True)
def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: Any = False) -> Any:
    array = _operand(a, axis)
    leave_small_work(array)
    require_plain(out, array.dtype)
    return deliver(max(array, axis, keepdims=keepdims) - min(array, axis, keepdims=keepdims), out, "ptp")


@device(np.count_nonzero)
def count_nonzero(a: Any, axis: Any = None, *, keepdims: Any = False) -> Any:
    array = _operand(a, axis)
    leave_small_work(array)
    if (host := _whole_mask(array, axis, None, keepdims)) is not None:
        return np.intp(np.count_nonzero(host))
    mask = array if array.dtype == bool else copied(array, dtypes.BOOL, copy_order(array._view))
    return reduce(ADD, mask, axis, np.intp, keepdims)


__all__ = ["all", "amax", "amin", "any", "argmax", "argmin", "count_nonzero", "max", "mean", "min", "prod", "ptp"]
__all__ += ["std", "sum", "var"]
