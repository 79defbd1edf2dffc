"""Fast paths that hand small work to NumPy, at little more than NumPy's own cost.

A fast path returns None where it does not apply. Each computes a bound on its result's size, because small arguments
can give a large result, which is work for a kernel.
"""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fuseline.arrays.access import DEFERRED
from fuseline.arrays.array import ndarray
from fuseline.arrays.costs import is_small, small_limit
from fuseline.arrays.direct import from_one, hosts_of, is_open, may_be_small, opened, own
from fuseline.arrays.host import received
from fuseline.arrays.kinds import NUMBER_CODES, NUMBERS, OURS
from fuseline.config import get_config
from fuseline.graph.ir.view import Shape
from fuseline.numpy.dispatch.selections import selection_of
from fuseline.runtime.log.records import log
from fuseline.runtime.stepping import PRODUCT_DISCOUNT, steps

Shortcut: TypeAlias = Callable[[Sequence[Any], Mapping[str, Any]], Any]
_PLAIN = frozenset((int, float, bool, type(None), np.int64))
_ARRAYS = (ndarray, np.ndarray)
_OPTIONS = frozenset(("axis", "keepdims", "ddof", "ord", "decimals", "shift", "k"))
_DTYPES = frozenset((None, *NUMBERS))
_REFUSED = frozenset(("out", "where", "like", "device", "copy", "subok", "shape", "descending"))
_INTEGERS = frozenset((int, *(np.dtype(code).type for code in np.typecodes["AllInteger"])))
_SIMPLE = NUMBERS | {str, type, type(None)} | {type(np.dtype(code)) for code in NUMBER_CODES}
_FEW, _DEEPEST, _TOO_LARGE = 16, 4, 1 << 62


def _plain(args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    for value in (*args, *options.values()) if options else args:
        if type(value) not in _PLAIN and not (type(value) is tuple and _plain(value, {})):
            return False
    return not options or _OPTIONS.issuperset(options)


def _of_one(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """The result is no larger than the first argument, and may view it."""
    if not args or type(args[0]) is not ndarray:
        is_real = args and type(args[0]) is np.ndarray and _plain(args[1:], options)
        return _by_numpy(_total, 2, function, args, options) if is_real else None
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


class _Arguments:
    """What NumPy takes for the arguments of a call, and measures of them from which its result's size is bounded."""

    __slots__ = ("arrays", "counts", "product", "total")

    def __init__(self) -> None:
        self.arrays: list[Any] = []
        self.total = 0  # of the elements of arrays and lists
        self.product = 1  # of their sizes
        self.counts = 1  # the product of the integers, which may be extents or numbers of repeats

    def on_host(self, values: Any, depth: int = 0) -> list[Any] | None:
        """None if one of them is something else, or out of reach."""
        found = []
        for value in values:
            if (kind := type(value)) in _INTEGERS:
                self.counts *= abs(int(value)) or 1
            elif kind is list or kind is tuple:
                self.total += len(value)
                self.product *= len(value) or 1
                if depth == _DEEPEST or (self.total > _FEW and self.total >= small_limit()):
                    return None
                if kind is tuple or not NUMBERS.issuperset(map(type, value)):
                    if (inner := self.on_host(value, depth + 1)) is None:
                        return None
                    value = kind(inner)
                elif len(value) <= _FEW:
                    self.on_host(value)
            elif kind not in _SIMPLE:
                if kind is ndarray and (access := value._access) is not None and access.epoch.open:
                    value = value._host
                elif log.tracer is not None:
                    return None
                elif kind is np.ndarray:
                    if value.dtype.type not in NUMBERS or value.dtype.isbuiltin != 1:
                        return None
                elif kind not in OURS or not may_be_small(values) or (value := opened(value)) is None:
                    return None
                self.arrays.append(value)
                self.total += value.size
                self.product *= value.size or 1
            found.append(value)
        return found

    def made(self, box: list[Any]) -> Any:
        """The result, which is the list's one item, as ours. None if it views an argument, or cannot be ours."""
        if (kind := type(box[0])) in NUMBERS:
            return box[0]
        if kind is np.ndarray and box[0].base is None and box[0].dtype.type in NUMBERS and box[0].dtype.isbuiltin == 1:
            for array in self.arrays:
                if array is box[0]:
                    return None
            if box[0].flags.forc:
                return own(box[0])
        result = received(box)
        return None if np.ndarray in map(type, result if isinstance(result, tuple | list) else (result,)) else result


_Bound: TypeAlias = Callable[[_Arguments, list[Any]], int]


def _by_numpy(bound: _Bound, most: int, function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """A function that changes nothing, unless it has more than `most` positional arguments or one of `_REFUSED`."""
    if not 0 < len(args) <= most or (hosts := (given := _Arguments()).on_host(args)) is None:
        return None
    if options:
        if not _REFUSED.isdisjoint(options) or (named := given.on_host(options.values())) is None:
            return None
        options = dict(zip(options, named, strict=True))
    return given.made([function(*hosts, **options)]) if is_small(bound(given, hosts)) else None


def _cast(args: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Our scalars have this method too, and NumPy's method of arrays takes no scalar."""
    return _by_numpy(_total, 2, np.ndarray.astype, args, options) if args and type(args[0]) in _ARRAYS else None


def _total(given: _Arguments, hosts: list[Any]) -> int:
    return given.total


def _product(given: _Arguments, hosts: list[Any]) -> int:
    return given.product


def _counted(given: _Arguments, hosts: list[Any]) -> int:
    return given.product * given.counts


def _squared(given: _Arguments, hosts: list[Any]) -> int:
    return _counted(given, hosts) ** 2


def _broadcast(given: _Arguments, hosts: list[Any]) -> int:
    if given.product < _FEW * _FEW:
        return given.product
    try:
        return int(np.broadcast(*hosts).size)
    except (ValueError, RuntimeError):  # The long way has the right error, or knows this form of the call.
        return _TOO_LARGE


def _ranged(given: _Arguments, hosts: list[Any]) -> int:
    if not {int, float, np.int64, np.float64}.issuperset(map(type, hosts)) or max(map(abs, hosts)) > _TOO_LARGE:
        return _TOO_LARGE
    start, stop, step = map(float, (0, *hosts, 1) if len(hosts) == 1 else (*hosts, 1)[:3])
    return int(count) if step and (count := abs((stop - start) / step)) < _TOO_LARGE else _TOO_LARGE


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
    return own(function(*args, **options)) if size is not None and size > 0 and is_small(size) else None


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


_METHODS = "sum prod min max argmin argmax any all mean std var cumsum cumprod argsort ravel"
_OF_ONE = "amin amax ptp count_nonzero sort round flatnonzero median nansum nanmean roll flip copy det inv trace"
_OF_ONE += " zeros_like ones_like transpose reshape"
# By how the result grows, and by the positional arguments that come before one such as `out` or `overwrite_input`.
_PURE: dict[tuple[_Bound, int], str] = {
    (_total, 1): "cholesky eigh eigvalsh slogdet pinv unique nonzero argwhere iscomplex isreal isneginf isposinf fix "
    "ascontiguousarray asfortranarray real_if_close multi_dot block vector_norm matrix_norm ediff1d sinc angle",
    (_total, 2): "concatenate stack hstack vstack dstack column_stack astype solve convolve correlate searchsorted "
    "array_equal isin triu tril fftshift ifftshift gradient trapezoid polyval digitize nanmin nanmax array_equiv "
    "packbits unpackbits matvec vecmat vecdot extract nanargmin nanargmax nanstd nanvar nancumsum nanprod",
    (_total, 3): "norm diff append delete interp full_like average insert compress take take_along_axis bincount "
    "histogram_bin_edges",
    (_broadcast, 2): "isclose allclose cross",
    (_broadcast, 3): "where clip",
    (_product, 2): "outer kron",
    (_product, 4): "meshgrid",
    (_product, 8): "einsum",
    (_counted, 3): "linspace",
    (_counted, 2): "full tile repeat resize pad fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 fftn ifftn",
    (_squared, 2): "eye identity tri diagflat",
    (_ranged, 3): "arange",
}
_SHORTCUTS: dict[str, Callable[..., Any]] = dict.fromkeys(f"{_METHODS} {_OF_ONE}".split(), _of_one)
_SHORTCUTS |= dict.fromkeys(("dot", "vdot", "matmul", "inner", "tensordot"), small_host_product)
_SHORTCUTS |= dict.fromkeys(("zeros", "ones"), _shaped) | dict.fromkeys(("array", "asarray"), _listed)
_SHORTCUTS |= {name: partial(_by_numpy, *rule) for rule, names in _PURE.items() for name in names.split()}


def shortcut_for(reference: Any) -> Shortcut | None:
    name, owners = reference.__name__, (np, np.ndarray, np.linalg, sys.modules.get("numpy.fft"))
    if not any(getattr(owner, name, None) is reference for owner in owners):
        return None
    if isinstance(reference, np.ufunc) and reference.signature is None:
        return partial(_by_numpy, _broadcast, reference.nin, reference)
    if reference is np.ndarray.astype:
        return _cast
    if name in ("empty", "empty_like"):
        reference = getattr(np, name := name.replace("empty", "zeros"))
    if name in _METHODS.split() and reference is getattr(np, name):
        reference = getattr(np.ndarray, name)  # which NumPy's function takes a microsecond to reach
    return partial(_SHORTCUTS[name], reference) if name in _SHORTCUTS and reference is not np.ndarray.sort else None


def copy_of(array: Any, method: Any = np.ndarray.copy) -> Any:
    """`array.copy()`, or another method that copies and takes no argument."""
    return _of_one(method, (array,), {})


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
