"""Make arrays. Large ones are recorded, so a constant or a range is often never stored."""

import math
import operator
from typing import Any

import numpy as np

from fuseline.arrays.array import (
    Lazy,
    NeedsHost,
    adopt,
    as_array,
    checked_dtype,
    copy_in,
    from_own_class,
    ndarray,
    supported,
    viewed,
    wrap,
)
from fuseline.arrays.containers import mapped, ours_in
from fuseline.arrays.host import is_shared, real_scalar, received, shared
from fuseline.arrays.joins import stacked
from fuseline.arrays.kinds import SCALARS, running
from fuseline.arrays.tracking import holds_tracked
from fuseline.arrays.writing import copied, fitted, in_c_order, record_map
from fuseline.config import get_config
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.orders import copy_order
from fuseline.graph.ir.signature import Arg, require_addressable
from fuseline.graph.ir.view import Shape, View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import COPY, OPS, WHERE
from fuseline.numpy.core.joining import stack
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.shapes import FUNCTIONS, broadcast_arrays, viewable
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import log
from fuseline.runtime.memory.storage import Storage, Zeros

_MAPPED_FROM = 32 << 20  # bytes; for fewer, glibc's calloc may clear memory that it already has


def _shape(shape: Any, dtype: DType) -> Shape:
    """Checked as NumPy checks it, and against the device's memory."""
    found: Shape = np.empty(shape, "V0").shape
    require_addressable(nbytes := math.prod(found) * dtype.itemsize)
    if nbytes > recorder.SURELY_FITS:
        recorder.require_room(f"{dtype}{list(found)}", nbytes)
    return found


def _axis_order(order: Any, ndim: int, model: Lazy | None = None) -> Shape:
    """The axes from slowest to fastest, for one of NumPy's order letters."""
    if order not in (("C", "F", None) if model is None else ("C", "F", "A", "K", None)):
        raise NeedsHost
    if model is not None and model.ndim == ndim and order in ("K", None):
        return copy_order(model._view)
    fortran = order == "F" or (order == "A" and model is not None and model.flags.fnc)
    return tuple(range(ndim)[:: -1 if fortran else 1])


def _filled(shape: Any, value: Any, dtype: Any, order: Any, model: Lazy | None = None) -> Any:
    dtype = checked_dtype(dtype)
    shape = _shape(shape, dtype)
    axes = _axis_order(order, len(shape), model)
    if not isinstance(value, Lazy):
        host = np.full(np.shape(value), value, dtype)
        if math.prod(shape) < get_config().min_gpu_elements and host.ndim == 0:
            return adopt(np.full([shape[axis] for axis in axes], host).transpose(np.argsort(axes)))
        value = host.item() if host.ndim == 0 else adopt(host)
    if isinstance(value, Lazy):
        return copied(viewed(value, fitted(value._view, shape)), dtype, axes)
    return record_map(COPY, [value], (dtype,), shape, dtype, axes)


def _untouched(shape: Any, dtype: Any, order: Any) -> Any:
    """Large zeros as pages that the system has not given yet, so that a sparse use of them takes little memory."""
    shape = _shape(shape, dtype := checked_dtype(dtype))
    if math.prod(shape) * dtype.itemsize < _MAPPED_FROM or log.tracer is not None:
        return None
    axes = _axis_order(order, len(shape))
    whole = View.dense([shape[axis] for axis in axes], dtype)
    try:
        return wrap(Storage(Zeros(whole, np.zeros(whole.shape, dtype))), whole.transposed(axes))
    except MemoryError:  # A GPU may have more room than the host.
        return None


def _constant(reference: Any, value: int) -> Any:
    @device(reference, computes=False)
    def function(shape: Any, dtype: Any = None, order: Any = "C") -> Any:
        untouched = None if value else _untouched(shape, dtype, order)
        return _filled(shape, value, dtype, order) if untouched is None else untouched

    return function


def _like(a: Any, value: Any, dtype: Any, order: Any, shape: Any) -> Any:
    model = a if isinstance(a, Lazy) else None
    if model is None:
        if type(a) is not np.ndarray or order is None or (order in "KA" and not a.flags.c_contiguous):
            raise NeedsHost
        order = "C" if order in "KA" else order
    return _filled(a.shape if shape is None else shape, value, a.dtype if dtype is None else dtype, order, model)


def _constant_like(reference: Any, value: int) -> Any:
    @device(reference, repeats=True, computes=False)
    def function(a: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None) -> Any:
        return _like(a, value, dtype, order, shape)

    return function


zeros, ones, empty = _constant(np.zeros, 0), _constant(np.ones, 1), _constant(np.empty, 0)
zeros_like, ones_like = _constant_like(np.zeros_like, 0), _constant_like(np.ones_like, 1)
empty_like = _constant_like(np.empty_like, 0)


@device(np.full, computes=False)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    if dtype is None:
        dtype = fill_value.dtype if isinstance(fill_value, Lazy) else np.asarray(fill_value).dtype
    return _filled(shape, fill_value, dtype, order)


@device(np.full_like, computes=False)
def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None
) -> Any:
    return _like(a, fill_value, dtype, order, shape)


def _pending_arrays(items: Any) -> bool:
    """Whether this is a list of our arrays, of one shape, that are better stacked where they are."""
    if type(items) not in (list, tuple) or not items or type(items[0]) is not ndarray:
        return False
    return all(type(item) is ndarray and (item.shape, item.dtype) == (items[0].shape, items[0].dtype) for item in items)


def _converted(value: Any, dtype: Any, **options: Any) -> Any:
    """NumPy takes a lazy scalar beside numbers for a number, but beside anything else it must be a real one."""
    try:
        host = np.array(value, dtype, **options)
        if host.dtype.kind in "biufc":
            return host
    except (TypeError, ValueError):
        if (own := from_own_class(value)) is not None:
            return np.array(own, dtype, **options)
        if not isinstance(value, list | tuple):
            raise
    else:
        if not isinstance(value, list | tuple) or SCALARS.isdisjoint(map(type, ours_in(value))):
            return host
    return np.array(mapped(value, real_scalar), dtype, **options)


def _from_outside(value: Any, dtype: Any, copy: bool | None, **options: Any) -> Any:
    """An array from anything but one of ours. Unless a copy is asked for, it shares what NumPy's would share."""
    dtype = np.ndarray if dtype is ndarray else dtype
    # A large real array is copied straight to the device.
    direct = copy and type(value) is np.ndarray
    result = received([_converted(value, dtype, copy=None if direct else copy, **options)])
    if type(result) is not np.ndarray:
        return copied(result) if direct and is_shared(result) else result
    if not direct:
        # A script cannot tell the two kinds of array apart, so there the real one can stay the very same object.
        return result if result is value and running.script else shared(result)
    return copy_in(result) if supported(result) else result.copy("K")


@device(np.array, computes=False)
def array(
    object: Any, dtype: Any = None, *, copy: bool | None = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Any:
    if isinstance(copy, str):
        raise NeedsHost
    copy = None if copy is None or getattr(copy, "name", None) == "IF_NEEDED" else bool(copy)
    if log.observers and isinstance(object, list | tuple) and holds_tracked(object):
        object, copy = stacked(object), None
    elif _pending_arrays(object) and copy is not False:
        object, copy = laid_out(stack(object)), None
    if not isinstance(object, Lazy):
        return _from_outside(object, dtype, copy, order=order, subok=subok, ndmin=ndmin)
    dtype = object.dtype if dtype is None else checked_dtype(dtype)
    axes = _axis_order(order, object.ndim, object)
    in_order = order in ("K", "A", None) or object._view.transposed(axes).contiguous
    if copy or dtype != object.dtype or not in_order or type(object) in SCALARS:
        if copy is False:
            raise ArgumentError("Unable to avoid copy while creating an array as requested.")
        object = copied(object, dtype, axes)
    return object[(None,) * (ndmin - object.ndim)] if ndmin > object.ndim else object


@device(np.asarray, computes=False)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    return a if type(a) is ndarray and dtype is order is copy is None else array(a, dtype, copy=copy, order=order)


@device(np.asanyarray, computes=False)
def asanyarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    return array(a, dtype, copy=copy, order=order, subok=True)


@device(np.ascontiguousarray, computes=False)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@device(np.asfortranarray, computes=False)
def asfortranarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@device(np.copy, computes=False)
def copy(a: Any, order: Any = "K", subok: bool = False) -> Any:
    return array(a, order=order, subok=subok)


def cast(a: Lazy, dtype: Any, order: Any = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True) -> Any:
    """`a.astype(...)`."""
    dtype = checked_dtype(dtype)
    if casting == "same_value":
        raise NeedsHost
    if casting != "unsafe" and not np.can_cast(a.dtype, dtype, casting):
        raise ArgumentTypeError(
            f"Cannot cast array data from {a.dtype!r} to {dtype!r} according to the rule {casting!r}"
        )
    result = array(a, dtype, copy=copy or None, order=order)
    return result[()] if type(a) in SCALARS else result


@device(np.astype, computes=False)
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    if not isinstance(x, Lazy):
        raise NeedsHost
    return cast(x, dtype, copy=copy)


def positions(shape: Shape, strides: Shape, dtype: DType = dtypes.INT64) -> Any:
    """The array whose element is its index times the strides."""
    return record_map(COPY, [Arg.position(shape, strides)], (dtype,), _shape(shape, dtype), dtype)


def index_dtype(count: int) -> DType:
    """The narrower of the two that can count so far, since some devices have no 64-bit integers."""
    return dtypes.INT32 if count < 1 << 31 else dtypes.INT64


def _replace_at(values: Lazy, index: int, value: Any) -> Any:
    dtype, shape = values.dtype, values.shape
    return record_map(
        WHERE, [positions(shape, (1,)) == index, value, values], (dtypes.BOOL, dtype, dtype), shape, dtype
    )


def _plain_numbers(*values: Any) -> bool:
    return all(type(value) in (int, float, np.int64, np.float64) and math.isfinite(value) for value in values)


@device(np.arange)
def arange(*bounds: Any, start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    if len(bounds) == 4 and dtype is None:
        bounds, dtype = bounds[:3], bounds[-1]
    if (start is not None and (bounds or stop is None)) or (stop is not None and len(bounds) > 1):
        raise NeedsHost
    bounds += tuple(bound for bound in (start, stop) if bound is not None)
    numbers = [x.item() if type(x) in SCALARS and x.itemsize == 8 else x for x in bounds]
    if not 1 <= len(numbers) <= (3 if step is None else 2):
        raise NeedsHost
    start, stop, step = (*([0] if len(numbers) == 1 else []), *numbers, 1 if step is None else step)[:3]
    if not _plain_numbers(start, stop, step) or step == 0 or max(abs(start), abs(stop)) >= 2**53:
        raise NeedsHost
    count = math.ceil((stop - start) / step)
    leave_small_work(result_size=count)
    dtype = checked_dtype(np.result_type(np.int64, start, stop, step) if dtype is None else dtype)
    if count < 2:  # No fallback, which `jit` would have to refuse.
        return adopt(np.arange(start, stop, step, dtype=dtype))
    if dtype.kind not in "iuf" or dtypes.is_half(dtype):
        raise NeedsHost
    # NumPy sets two elements and continues with their difference, all in the result's dtype.
    first, second = pair = np.array([start, start + step], dtype)
    values = positions((count,), (1,), dtype)
    if (first, second) != (0, 1) or np.signbit(first):
        gap = np.diff(pair)[0]
        values = values * gap + first
        for index in (0, 1) if dtype.kind == "f" else ():
            if (dtype.type(index) * gap + first).tobytes() != pair[index].tobytes():
                values = _replace_at(values, index, pair[index].item())
    return values


def spaced(start: Any, stop: Any, count: int, endpoint: bool = True) -> tuple[Any, Any]:
    """At least two values along a new first axis, and their step. The ends are NumPy's scalars or ours, or arrays."""
    delta, steps = stop - start, count - bool(endpoint)
    dtype, step, column = delta.dtype, delta / steps, (count, *[1] * delta.ndim)
    shape, whole = (count, *delta.shape), positions((count,), (1,), dtype).reshape(column)
    vanishes, choice = (step == 0).any(), (dtypes.BOOL, dtype, dtype)
    if isinstance(vanishes, Lazy):
        values = record_map(WHERE, [vanishes, whole / steps * delta, whole * step], choice, shape, dtype) + start
    else:
        values = (whole / steps * delta if vanishes else whole * step) + start
    if endpoint:
        last = positions((count,), (1,), index_dtype(count)).reshape(column) == count - 1
        values = record_map(
            WHERE, [last, stop if isinstance(stop, Lazy) else stop.item(), values], choice, shape, dtype
        )
    return values, step


@device(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: Any = 0,
) -> Any:
    count = operator.index(num)
    ends = [x if isinstance(x, int | float | complex | np.generic) else as_array(x) for x in (start, stop)]
    arrays = [x for x in ends if type(x) is ndarray]
    leave_small_work(*arrays, result_size=count * max([x.size for x in arrays], default=1))
    common = checked_dtype(np.result_type(*[getattr(x, "dtype", x) for x in ends], 1.0))
    if count < 2 or dtypes.is_half(common) or not all(x.size for x in arrays):
        raise NeedsHost
    first, last = (x.astype(common, copy=False) if isinstance(x, Lazy) else common.type(x) for x in ends)
    values, step = spaced(first, last, count, endpoint)
    if dtype is not None and checked_dtype(dtype).kind in "iu":
        if common.kind == "c":
            raise NeedsHost
        values = record_map(OPS["floor"], [values], (common,), values.shape, common)
    values = asarray(values if axis == 0 else FUNCTIONS["moveaxis"](values, 0, axis), dtype)
    return (values, step) if retstep else values


@device(np.eye, computes=False)
def eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = float, order: Any = "C") -> Any:
    dtype = checked_dtype(dtype)
    shape = _shape((N, N if M is None else M), dtype)
    leave_small_work(result_size=math.prod(shape))
    operands, axes = [Arg.position(shape, (-1, 1)), operator.index(k)], _axis_order(order, 2)
    return asarray(record_map(OPS["equal"], operands, (dtypes.INT64,) * 2, shape, dtypes.BOOL, axes), dtype)


@device(np.identity, computes=False)
def identity(n: Any, dtype: Any = None) -> Any:
    return eye(n, dtype=dtype)


@device(np.meshgrid, computes=False)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise NeedsHost
    lines, places = [(as_array if copy else viewable)(x).reshape(-1) for x in xi], list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        places[:2] = 1, 0
    grids = [
        line[tuple(slice(None) if axis == place else None for axis in range(len(xi)))]
        for line, place in zip(lines, places, strict=True)
    ]
    grids = grids if sparse else broadcast_arrays(*grids)
    return tuple(map(in_c_order, grids) if copy else grids)


__all__ = ["arange", "array", "asanyarray", "asarray", "ascontiguousarray", "asfortranarray", "astype", "copy", "empty"]
__all__ += ["empty_like", "eye", "full", "full_like", "identity", "linspace", "meshgrid", "ones", "ones_like", "zeros"]
__all__ += ["zeros_like"]
