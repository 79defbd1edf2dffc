"""Fast paths that hand small work to NumPy, at little more than NumPy's own cost.

A fast path returns None where it does not apply. Each computes a bound on its result's size, because small arguments
can give a large result, which is work for a kernel.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fuseline.arrays.access import DEFERRED
from fuseline.arrays.array import ndarray
from fuseline.arrays.costs import is_small, small_limit
from fuseline.arrays.direct import NUMBERS, from_one, hosts_of, is_open, may_be_small, opened, own
from fuseline.config import get_config
from fuseline.graph.ir.view import Shape
from fuseline.numpy.dispatch.selections import selection_of
from fuseline.runtime.stepping import PRODUCT_DISCOUNT, steps

Shortcut: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], Any]
_PLAIN = frozenset((int, float, bool, type(None), np.int64))
_ARRAYS = (ndarray, np.ndarray)
_OPTIONS = frozenset(("axis", "keepdims", "ddof", "ord", "decimals", "shift", "k"))
_DTYPES = frozenset((None, *NUMBERS))


def _plain(args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    for value in (*args, *options.values()) if options else args:
        if type(value) not in _PLAIN and not (type(value) is tuple and _plain(value, {})):
            return False
    return not options or _OPTIONS.issuperset(options)


def _of_one(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The result is no larger than the first argument, and may view it."""
    if not args or type(args[0]) is not ndarray:
        return None
    array: Any = args[0]
    if array._access is None and array._its_storage.data is None and not steps.count:
        return None  # It is still to be computed, and no loop asks for it on the host.
    selection = array._access is DEFERRED and selection_of(array)
    if selection and (result := selection.reduced(function.__name__, args[1:], options)) is not None:
        return result
    if not is_small(array.size):
        return None
    if (len(args) > 1 or options) and not (len(args) < 4 and _plain(args[1:], options)):
        return None
    if not is_open(array):
        return None
    result = function(host := array._host, *args[1:], **options)
    return array if result is host else from_one(array, result)


def _of_several(size: Callable[..., int], function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if options or not may_be_small(args) or (hosts := hosts_of(args)) is None:
        return None
    try:
        small = is_small(size(*hosts))
    except (AttributeError, IndexError, TypeError, ValueError, ZeroDivisionError):
        return None  # The long way has the right error, or knows this form of the call.
    return own(function(*hosts)) if small else None


def small_host_product(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if options or len(args) != 2 or type(args[0]) not in _ARRAYS or type(args[1]) not in _ARRAYS:
        return None
    (a, b), first, second = args, args[0].size, args[1].size
    if not (first and second and a.ndim and b.ndim):
        return None
    inner = a.shape[-1]
    work = max(first, second, first * second // inner**2)
    if steps.limit:
        work = min(work, max(first * second // inner**2, first * second // inner // PRODUCT_DISCOUNT))
    return own(function(*hosts)) if is_small(work) and (hosts := hosts_of(args)) is not None else None


def _joining(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if not args or type(args[0]) not in (list, tuple) or not _plain(args[1:], options) or not may_be_small(args[0]):
        return None
    if (hosts := hosts_of(args[0])) is None or not is_small(sum(getattr(host, "size", 1) for host in hosts)):
        return None
    return own(function(hosts, *args[1:], **options))


def _takes_dtype(args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    if len(args) + len(options) != 2:
        return len(args) == 1 and not options
    dtype = args[1] if len(args) == 2 else options.get("dtype", "")
    return bool(args) and (dtype.type in NUMBERS and dtype.isnative if isinstance(dtype, np.dtype) else _known(dtype))


def _known(dtype: Any) -> bool:
    return (dtype is None or type(dtype) is type) and dtype in _DTYPES


def _shaped(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if not _takes_dtype(args, options):
        return None
    shape = args[0]
    size = shape if type(shape) is int else math.prod(shape) if type(shape) is tuple and _ints(shape) else None
    return own(function(*args, **options)) if size is not None and 0 < size < get_config().min_gpu_elements else None


def _ints(values: Sequence[Any]) -> bool:
    return all(type(value) is int for value in values)


def _listed(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if not args or type(items := args[0]) not in (list, tuple) or not _takes_dtype(args, options):
        return None
    if not 0 < len(items) < (threshold := get_config().min_gpu_elements):
        return None
    if not NUMBERS.issuperset(map(type, items)):
        if type(items[0]) in (list, tuple):
            items = [hosts_of(row) if type(row) in (list, tuple) and may_be_small(row) else None for row in items]
        else:
            items = may_be_small(items) and hosts_of(items)
        if not items or any(row is None for row in items) or len(items) * np.size(items[0]) >= threshold:
            return None
    made = function(items, *args[1:], **options)
    return own(made) if made.dtype.type in NUMBERS else made  # An int may be too large for any of them.


def _cast(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if len(args) != 2 or type(args[0]) is not ndarray or not is_small(args[0].size) or not _takes_dtype(args, options):
        return None
    return None if (host := opened(args[0])) is None else own(function(host, args[1]))


_METHODS = "sum prod min max argmin argmax any all mean std var cumsum cumprod argsort ravel"
_OF_ONE = "amin amax ptp count_nonzero sort round flatnonzero median nansum nanmean roll flip copy norm det inv trace"
_OF_ONE += " zeros_like ones_like transpose reshape"
_SHORTCUTS: dict[str, Callable[..., Any]] = dict.fromkeys(f"{_METHODS} {_OF_ONE}".split(), _of_one)
_SHORTCUTS |= dict.fromkeys(("where", "clip"), partial(_of_several, lambda a, b, c: np.broadcast(a, b, c).size))
_SHORTCUTS |= dict.fromkeys(("isclose", "cross"), partial(_of_several, lambda a, b: np.broadcast(a, b).size))
_SHORTCUTS |= dict.fromkeys(("dot", "vdot", "matmul"), small_host_product)
_SHORTCUTS["astype"] = _cast
_SHORTCUTS["outer"] = partial(_of_several, lambda a, b: int(a.size * b.size))
_SHORTCUTS["searchsorted"] = partial(_of_several, lambda a, v: int(np.size(v)))
_SHORTCUTS |= dict.fromkeys(("concatenate", "stack", "hstack", "vstack", "column_stack"), _joining)
_SHORTCUTS |= dict.fromkeys(("zeros", "ones"), _shaped) | dict.fromkeys(("array", "asarray"), _listed)


def shortcut_for(reference: Any) -> Shortcut | None:
    name = reference.__name__
    if name in ("empty", "empty_like"):
        reference = getattr(np, name := name.replace("empty", "zeros"))
    if name in _METHODS.split() and reference is getattr(np, name):
        reference = getattr(np.ndarray, name)  # which NumPy's function takes a microsecond to reach
    return partial(_SHORTCUTS[name], reference) if name in _SHORTCUTS and reference is not np.ndarray.sort else None


def copy_of(array: Any) -> Any:
    """`array.copy()`."""
    return _of_one(np.ndarray.copy, (array,), {})


def index_hosts(array: Any, items: Sequence[Any]) -> tuple[Any, ...] | None:
    """A key with arrays in it as NumPy takes it, if they are host-resident and what they select is small."""
    limit, shape = small_limit(), array.shape
    key, shapes, rest = [], set[Shape](), math.prod(shape[len(items) :])
    for axis, item in enumerate(items):
        if type(item) is list and len(item) < limit and _PLAIN.issuperset(map(type, item)):
            shapes.add((len(item),))
        elif type(item) is ndarray or type(item) is np.ndarray:
            if item.size >= limit or (type(item) is ndarray and (item := opened(item)) is None):
                return None
            shapes.add(item.shape)
        elif type(item) is slice and axis < len(shape):
            rest *= shape[axis]
        elif type(item) not in (int, np.int64):
            return None
        key.append(item)
    return tuple(key) if is_small(min(array.size, rest) * math.prod(map(math.prod, shapes))) else None
