"""Functions that give another view of the same storage, and those that only ask about a shape.

NumPy works out each view, on a phantom array that has no memory, so its rules and errors hold exactly.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, as_array, checked_dtype, ndarray, resolve_shape, viewed
from fuseline.arrays.direct import from_one, is_open
from fuseline.arrays.host import is_shared
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.memo import memoise
from fuseline.arrays.writing import broadcast_shape, copied, in_c_order
from fuseline.errors import ArgumentError
from fuseline.graph.ir.orders import iteration_order
from fuseline.graph.ir.view import View
from fuseline.numpy.dispatch.fallback import call_numpy, device
from fuseline.runtime.stepping import steps

_reshapes: dict[object, tuple[View | None, tuple[int, ...]]] = {}


def viewable(a: Any) -> Any:
    """Our array. Whatever has memory of its own is left to NumPy, so that its views still write through to it."""
    if type(a) is ndarray:
        return a
    if type(a) in SCALARS:
        return copied(a)
    if not isinstance(a, list | tuple | int | float | complex | np.generic):
        raise NeedsHost
    return as_array(a)


def viewing(reference: Callable[..., Any]) -> Any:
    """Our version of a NumPy function that returns one or several views of its first argument."""

    @device(reference, computes=False)
    def function(*args: Any, **options: Any) -> Any:
        if not args or (args[1:] and reference.__name__.startswith("atleast")):
            raise NeedsHost
        array = viewable(args[0])
        found = reference(array._view.phantom(), *args[1:], **options)
        phantoms = found if isinstance(found, list | tuple) else [found]
        if not all(type(phantom) is np.ndarray for phantom in phantoms):
            raise NeedsHost
        views = [viewed(array, array._view.like_phantom(phantom), phantom.flags.writeable) for phantom in phantoms]
        return type(found)(views) if phantoms is found else views[0]

    return function


@lru_cache(maxsize=1024)
def _reversed(view: View) -> View:
    return view.transposed(range(len(view.shape))[::-1])


def reversed_axes(array: Lazy) -> Any:
    if array.size < max(steps.limit, steps.unwatched) and is_open(array):
        return from_one(array, array._host.T)
    return viewed(array, _reversed(array._view))


def is_fortran(array: Lazy, order: Any) -> bool:
    """Whether "C", "F" or "A" means Fortran order for this array."""
    if order not in ("C", "F", "A", None):
        raise NeedsHost
    return bool(order == "F" or (order == "A" and array.flags.fnc))


def _plain_shape(shape: Any) -> bool:
    return type(shape) is int or (type(shape) is tuple and all(type(extent) is int for extent in shape))


@device(np.reshape, computes=False)
def reshape(a: Any, /, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    array = viewable(a)
    if is_fortran(array, order):
        return reversed_axes(reshape(reversed_axes(array), resolve_shape(shape, array.size)[::-1], copy=copy))
    key = (array._view, shape if _plain_shape(shape) else resolve_shape(shape, array.size))
    found = _reshapes.get(key)
    if found is None:
        resolved = resolve_shape(key[1], array.size)
        found = memoise(_reshapes, key, (array._view.reshaped(resolved), resolved))
    if found[0] is not None and not copy:
        return viewed(array, found[0])
    if copy is False:
        raise ArgumentError("Unable to avoid creating a copy while reshaping.")
    result = in_c_order(array)
    result._view = View.dense(found[1], array.dtype)
    return result


@device(np.ravel, computes=False)
def ravel(a: Any, order: Any = "C") -> Any:
    array = viewable(a)
    if order == "K":
        array = viewed(array, array._view.transposed(iteration_order([array._view], array.shape)))
    elif is_fortran(array, order):
        array = reversed_axes(array)
    return reshape(array, -1, copy=None if array._view.contiguous else True)


@device(np.broadcast_arrays, computes=False)
def broadcast_arrays(*args: Any) -> Any:
    arrays = [viewable(a) for a in args]
    shape = broadcast_shape([array.shape for array in arrays])
    return tuple(a if a.shape == shape else viewed(a, a._view.broadcast(shape), writeable=False) for a in arrays)


def reinterpreted(array: Lazy, dtype: Any) -> Any:
    """`array.view(dtype)`."""
    view, dtype = array._view, checked_dtype(dtype)
    old, new = view.dtype.itemsize, dtype.itemsize
    if old == new:
        return viewed(array, View.of(view.offset, view.shape, view.strides, dtype))
    leading = [stride * old for stride in (view.offset, *view.strides[:-1])]
    if (
        not view.shape
        or view.strides[-1] != (view.shape[-1] > 1)
        or any(n % new for n in (*leading, view.shape[-1] * old))
    ):
        raise NeedsHost
    offset, *strides = (n // new for n in leading)
    return viewed(array, View.of(offset, (*view.shape[:-1], view.shape[-1] * old // new), (*strides, 1), dtype))


def _asking(reference: Callable[..., Any]) -> Any:
    """Our version of a function that looks at shapes and dtypes but at no values."""

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Lazy):
            return value
        return (
            value.dtype.type(0) if type(value) in SCALARS else np.broadcast_to(np.zeros((), value.dtype), value.shape)
        )

    return device(reference, computes=False)(lambda *args, **options: reference(*map(stand_in, args), **options))


def _sharing(reference: Callable[..., Any]) -> Any:
    @device(reference, computes=False)
    def function(a: Any, b: Any, /, **options: Any) -> bool:
        if all(type(x) is not ndarray or is_shared(x) for x in (a, b)):
            return bool(call_numpy(reference, (a, b), options, fallback=False))
        if not (type(a) is type(b) is ndarray and a._storage is b._storage):
            return False
        return bool(reference(a._view.addresses(), b._view.addresses()))

    return function


_VIEWING = "transpose permute_dims matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims flip fliplr flipud"
_VIEWING += " rot90 broadcast_to diagonal split array_split hsplit vsplit dsplit atleast_1d atleast_2d atleast_3d"
_ASKING = "shape ndim size result_type can_cast iscomplexobj isrealobj isscalar common_type"

FUNCTIONS = {name: viewing(getattr(np, name)) for name in _VIEWING.split()}
FUNCTIONS |= {name: _asking(getattr(np, name)) for name in _ASKING.split()}
FUNCTIONS |= {name: _sharing(getattr(np, name)) for name in ("shares_memory", "may_share_memory")}

__all__ = ["broadcast_arrays", "ravel", "reshape"]
