"""NumPy's ufuncs, and the elementwise functions that are not ufuncs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline.arrays.access import DEFERRED
from fuseline.arrays.array import Lazy, NeedsHost, as_array, checked_dtype, ndarray, on_host, viewed, wrap
from fuseline.arrays.costs import is_small, reports_float_errors, small_limit
from fuseline.arrays.direct import UNBROKEN, hosts_of, opened
from fuseline.arrays.host import is_shared, real_on_the_cpu
from fuseline.arrays.kinds import NUMBERS, OURS, SCALARS, namesakes
from fuseline.arrays.symbolic import TRACED, TracedFloat, pinned, pinned_if_int
from fuseline.arrays.writing import assign, broadcast_shape, copied, deliver, mapped_alone, record_map, shape_text
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.orders import fortran_or_c_order
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import COPY, IDENTITIES, OPS, RELU, WHERE, row_of
from fuseline.numpy.core import products
from fuseline.numpy.core.compound import SEVERAL_STEPS
from fuseline.numpy.core.elementwise import WEAK, apply, binary, operand, unary
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.reductions import reduce_anywhere
from fuseline.numpy.dispatch import registry, selections
from fuseline.numpy.dispatch.fallback import call_numpy, device, host_function, leave_small_work
from fuseline.numpy.dispatch.shortcuts import shortcut_for
from fuseline.runtime.log.records import lock, log
from fuseline.runtime.memory.sharing import Shared

_FIRST_THEN_SECOND = np.array([True, False])
# Older versions of NumPy make an array of a Python number there, and newer ones let it take the other operand's dtype.
_WEAK_IN_OUTER = (*WEAK, *TRACED) if np.add.outer(np.zeros(1, np.float32), 1.0).dtype == np.float32 else ()


def _noticing_relu(maximum: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """A plan does not know its scalars, so a maximum with zero, which a matrix product can absorb, is its own op."""

    def function(array: Any, other: Any) -> Any:
        if type(other) in (int, float) and other == 0 and array._access is None and array._its_storage.data is None:
            view = array._its_view
            if view.dtype.kind == "f" and view.shape:
                return mapped_alone(RELU, array, view.dtype)
        return maximum(array, other)

    return function


class _UfuncType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return type(instance) is cls or isinstance(instance, np.ufunc)

    def __getattr__(cls, name: str) -> Any:
        return getattr(np.ufunc, name)


class ufunc(metaclass=_UfuncType):
    """A NumPy ufunc that records its work where the op table has a row for it."""

    def __init__(self, reference: np.ufunc) -> None:
        self._reference, self._op = reference, row_of(reference)
        self.__name__, self.__doc__ = reference.__name__, reference.__doc__
        self._quick: Callable[..., Any] | None = None
        self._reflected: Callable[[Any, Any], Any] | None = None
        if self._op is not None and reference.nin == 1:
            self._quick = unary(self._op, self._plain)
        elif self._op is not None:
            self._quick = binary(self._op, self._plain)
            self._reflected = binary(self._op, lambda array, number: self._plain(number, array), reflected=True)
        self._shortcut = shortcut_for(reference)
        if reference is np.maximum and self._quick is not None:
            self._quick = _noticing_relu(self._quick)
        self.nin = reference.nin

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__signature__":
            raise AttributeError(name)
        found = getattr(self._reference, name)
        if name not in ("accumulate", "reduceat", "at"):
            return found
        ours = registry.member(f"ufunc.{name}")
        return host_function(found) if ours is None else functools.partial(self._method, ours, found)

    def _method(self, ours: Any, real: Any, /, *args: Any, **options: Any) -> Any:
        if reports_float_errors():
            return call_numpy(real, args, options, fallback=False)
        return ours(self._reference, *args, **options)

    def __repr__(self) -> str:
        return repr(self._reference)

    def __eq__(self, other: object) -> bool:
        """A program's own `__array_ufunc__` is given NumPy's, and compares that with these."""
        return other is self or other is self._reference

    def __hash__(self) -> int:
        return hash(self._reference)

    def __reduce__(self) -> tuple[Any, ...]:
        return ufunc_for, (self._reference,)

    def __call__(self, *args: Any, **options: Any) -> Any:
        if not options and len(args) == self.nin:
            first, last = type(args[0]), type(args[-1])
            if first in NUMBERS and self.nin < 3:
                if last in NUMBERS:
                    return self._reference(*args)
                if self._reflected and last in OURS:
                    return self._reflected(args[1], args[0])
            elif self._quick and first in OURS:
                return self._quick(*args)
        return self._plain(*args, **options)

    def _plain(self, *args: Any, **options: Any) -> Any:
        if reports_float_errors():
            return call_numpy(self._reference, args, options, fallback=False)
        if len(options) == 1 and len(args) == self.nin and type(out := options.get("out")) is ndarray:
            if _directly_into(self._reference, args, out):
                return out
            if type(out._its_storage) is Shared and _is_numpys_to_write(out, *args):
                return call_numpy(self._reference, args, options, fallback=False)
            if self._quick and type(args[0]) is ndarray and type(args[-1]) in (ndarray, float):
                return _into(out, self._quick(*args), True, self.__name__, "same_kind")
        if log.tracer is not None and not options and (others := set(map(type, args)) - NUMBERS) and others <= TRACED:
            return self._reference(*args)  # The numbers' own hook takes it.
        if self._shortcut is not None and (result := self._shortcut(args, options)) is not None:
            return result
        try:
            result = self._record(*args, **options)
            return result if type(result) is ndarray else real_on_the_cpu(result)
        except NeedsHost:
            return call_numpy(self._reference, args, options)

    def _record(self, *args: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
        if self._reference in products.GENERALIZED and where is True:
            return products.generalized(self._reference, args, out, options)
        inputs, outputs = args[: self.nin], args[self.nin :] or (out if type(out) is tuple else (out,))
        if len(inputs) < self.nin or (out is not None and args[self.nin :]) or options.keys() - {"dtype", "casting"}:
            raise NeedsHost
        if where is not True and all(output is None for output in outputs):
            raise NeedsHost  # NumPy warns of this.
        if options.get("casting") in ("no", "equiv"):
            raise NeedsHost  # These also count the order of bytes.
        if where is not True and type(where) is not ndarray and has_own_operators(where):
            raise NeedsHost
        fresh = where is True and all(output is None for output in outputs)
        if self._reference is np.divmod and fresh:
            return apply(OPS["floor_divide"], inputs, **options), apply(OPS["remainder"], inputs, **options)
        steps = SEVERAL_STEPS.get(self._reference)
        if steps and fresh and not options and (result := steps(*inputs)) is not None:
            return result
        out = outputs[0]
        if len(outputs) > 1 or type(out) not in (type(None), ndarray, np.ndarray):
            raise NeedsHost
        if self._reference is np.matmul and not options and where is True:
            product = products.matmul(*inputs)
            if out is None or out.shape == product.shape:
                return deliver(product, out, "matmul")
        if self._op is None or (where is not True and self._reference is np.power):
            raise NeedsHost
        result = apply(self._op, inputs, **options)
        if out is None:
            return result
        if isinstance(where, Lazy | np.ndarray) and where.dtype != bool:
            raise ArgumentTypeError("Cannot cast array data to dtype('bool') according to the rule 'safe'")
        return _into(out, result, where, self.__name__, options.get("casting", "same_kind"))

    def reduce(self, array: Any, axis: Any = 0, *args: Any, **options: Any) -> Any:
        def recorded(dtype: Any = None, out: Any = None, keepdims: Any = False, *more: Any, **others: Any) -> Any:
            if self._op is None or self._op.name not in IDENTITIES or more or type(out) is tuple:
                raise NeedsHost
            if others.keys() - {"initial", "where"}:
                raise NeedsHost
            return reduce_anywhere(self._op, array, axis, dtype, out, keepdims, **others)

        if reports_float_errors():
            return call_numpy(self._reference.reduce, (array, axis, *args), options, fallback=False)
        try:
            return real_on_the_cpu(recorded(*args, **options))
        except NeedsHost:
            return call_numpy(self._reference.reduce, (array, axis, *args), options)

    def outer(self, a: Any, b: Any, /, **options: Any) -> Any:
        try:
            if self._op is None or self.nin != 2:
                raise NeedsHost
            left, right = (x if type(x) in _WEAK_IN_OUTER else as_array(pinned(x)) for x in (a, b))
        except NeedsHost:
            return call_numpy(self._reference.outer, (a, b), options)
        if not (isinstance(left, Lazy) and isinstance(right, Lazy)):
            return self(left, right, **options)
        return self(left[(..., *[None] * right.ndim)], right, **options)


def _directly_into(function: np.ufunc, inputs: Sequence[Any], out: Any) -> bool:
    if function.signature or not (out._writeable and is_small(out.size)):
        return False
    with lock:
        if (hosts := hosts_of(inputs)) is None or (target := opened(out, writing=True)) is None:
            return False
        function(*hosts, out=target)
    return True


def _into(out: Any, result: Any, mask: Any, name: str, casting: Any) -> Any:
    if result.shape != out.shape:
        if broadcast_shape([result.shape, out.shape]) != out.shape:
            shapes = f"{shape_text(out.shape)} doesn't match the broadcast shape {shape_text(result.shape)}"
            raise ArgumentError(f"non-broadcastable output operand with shape {shapes}")
        result = as_array(result)
        result = viewed(result, result._view.broadcast(out.shape))
    if mask is not True and np.can_cast(result.dtype, out.dtype, casting):
        with lock:  # What is masked off is written back, and another thread may be assigning to it.
            return deliver(where(mask, result.astype(out.dtype), out), out, name, casting)
    return deliver(result, out, name, casting)


_ufuncs: dict[np.ufunc, ufunc] = {}


def ufunc_for(reference: np.ufunc) -> ufunc:
    found = _ufuncs.get(reference)
    if found is None:
        found = ufunc(reference)
        if found._op is not None or getattr(np, reference.__name__, None) is reference:  # Others may have no end.
            _ufuncs[reference], namesakes[id(found)] = found, reference
    return found


def has_own_operators(other: Any) -> bool:
    """Whether an operand, such as a sparse matrix, a data frame or a masked array, must meet a real array."""
    if type(other) is np.ndarray or issubclass(type(other), np.generic):
        return other.dtype.kind in "SUOMmT"  # An operator may answer where its ufunc has no loop.
    if isinstance(other, Lazy) or type(other) in (np.memmap, *TRACED, *WEAK):
        return False
    return (
        other is None
        or isinstance(other, str)
        or hasattr(other, "__array_wrap__")
        or hasattr(other, "__array_ufunc__")
        or hasattr(other, "__array_priority__")
    )


def _directly(operate: Callable[[Any, Any], Any], array: Any, other: Any) -> bool:
    if type(other) is ndarray:
        if other._access is None or not other._access.epoch.open:
            return False
        other = other._host
    elif type(other) not in NUMBERS:
        return False
    access, host = array._access, array._host
    if not (host.flags.writeable and is_small(host.size)):
        return False
    if host.size <= UNBROKEN and access.epoch.open:
        operate(host, other)
        return True
    with lock:  # Another thread's flush must not move the values meanwhile.
        if still_open := bool(access.epoch.open):
            operate(host, other)
    return still_open


def _is_numpys_to_write(out: Any, *inputs: Any) -> bool:
    """A kernel's result would have to be copied into shared memory at once, and NumPy writes there in one pass."""
    ready = all(on_host(x) is not None for x in inputs if isinstance(x, Lazy))
    return ready and log.tracer is None and small_limit() > 0 and is_shared(out)


def in_place(function: ufunc, plain: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    compute = function._quick or function

    def method(self: Any, other: Any) -> Any:
        if not self._writeable:
            raise ArgumentError("output array is read-only")
        if (access := self._access) is not None and access.epoch.open and _directly(plain, self, other):
            return self
        if type(other) not in (ndarray, float) and has_own_operators(other):
            return call_numpy(plain, (self, other), {})
        if reports_float_errors() or (type(self._its_storage) is Shared and _is_numpys_to_write(self, other)):
            return call_numpy(plain, (self, other), {}, fallback=False)
        result = compute(self, other)
        if self._access is DEFERRED and selections.replace(self, result):
            return self
        view = self._its_view or self._view
        made = type(result) is ndarray and (result._its_view or result._view)
        if made and made.dtype is view.dtype and made.shape == view.shape:
            assign(self, result, view)
            return self
        if function._reference is np.matmul:
            return deliver(result, self, "matmul")
        return _into(self, result, True, function.__name__, "same_kind")

    return method


@device(np.where, repeats=True)
def where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return registry.member("nonzero")(condition)
    if len(choices) != 2:
        raise NeedsHost
    mask, operands = as_array(condition), [operand(choice) for choice in choices]
    arrays = [mask, *(x for x in operands if isinstance(x, Lazy))]
    shape = mask.shape if all(x.shape == mask.shape for x in arrays) else broadcast_shape([x.shape for x in arrays])
    leave_small_work(*arrays, result_size=math.prod(shape))
    # NumPy's own answers for one element give the dtype, and what becomes of a scalar in it.
    probe = np.where(_FIRST_THEN_SECOND, *[np.zeros((), x.dtype) if isinstance(x, Lazy) else x for x in operands])
    dtype = checked_dtype(probe.dtype)
    values = [x if isinstance(x, Lazy) else number for x, number in zip(operands, probe.tolist(), strict=True)]
    return record_map(WHERE, [mask, *values], (dtypes.BOOL, dtype, dtype), shape, dtype)


@device(np.clip, repeats=True)
def clip(a: Any, a_min: Any = ..., a_max: Any = ..., out: Any = None, *, min: Any = ..., max: Any = ...) -> Any:
    if (a_min is ...) != (a_max is ...) or (a_min is not ... and not (min is max is ...)):
        raise NeedsHost  # NumPy has the error.
    low, high = (None if bound is ... else bound for bound in ((min, max) if a_min is ... else (a_min, a_max)))
    array, low, high = as_array(a), pinned_if_int(low), pinned_if_int(high)
    dtype = array._view.dtype
    if dtype.kind in "iu":  # A Python integer beyond the dtype's range clips nothing.
        low = None if type(low) is int and low <= np.iinfo(dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(dtype).max else high
    if (low is None and high is None) or dtype.kind == "c":
        raise NeedsHost
    if low is not None and high is not None:
        low, high = (n if type(n) is TracedFloat else operand(n) for n in (low, high))
        common = np.result_type(
            dtype, *[0.0 if type(n) is TracedFloat else getattr(n, "dtype", n) for n in (low, high)]
        )
        array = array if common == dtype else copied(array, checked_dtype(common))
    array = array if low is None else ufunc_for(np.maximum)(array, low)
    array = array if high is None else ufunc_for(np.minimum)(array, high)
    return array if out is None else _into(out, array, True, "clip", "same_kind")


@device(np.round, repeats=True)
def round(a: Any, decimals: int = 0, out: Any = None) -> Any:
    array = as_array(a)
    leave_small_work(array)
    if array.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) or type(decimals) is not int or abs(decimals) > 22:
        raise NeedsHost
    if out is not None and getattr(out, "dtype", None) != array.dtype:
        raise NeedsHost  # NumPy works in `out`, and so in its dtype.
    rint, scale = ufunc_for(np.rint), 10.0 ** abs(int(decimals))
    result = (
        rint(array) if decimals == 0 else rint(array * scale) / scale if decimals > 0 else rint(array / scale) * scale
    )
    return deliver(laid_out(result, fortran_or_c_order(array._view)) if decimals else result, out, "round")


def _part(array: Lazy, number: int) -> Any:
    view = array._view
    part = View.of(2 * view.offset + number, view.shape, [2 * s for s in view.strides], dtypes.component(view.dtype))
    return wrap(array._storage, part, scalar=True) if type(array) in SCALARS else viewed(array, part)


@device(np.real, computes=False)
def real(val: Any) -> Any:
    if not isinstance(val, Lazy):
        raise NeedsHost
    return _part(val, 0) if val.dtype.kind == "c" else val


@device(np.imag, computes=False)
def imag(val: Any) -> Any:
    if not isinstance(val, Lazy):
        raise NeedsHost
    if val.dtype.kind == "c":
        return _part(val, 1)
    if type(val) in SCALARS:
        return val.dtype.type(0)
    zeros = record_map(COPY, [0], (val.dtype,), val.shape, val.dtype, fortran_or_c_order(val._view))
    zeros._writeable = False
    return zeros


@device(np.angle)
def angle(z: Any, deg: bool = False) -> Any:
    array = as_array(z)
    leave_small_work(array)
    radians = ufunc_for(np.arctan2)(imag(array) if array.dtype.kind == "c" else 0, real(array))
    return radians * (180 / np.pi) if deg else radians


around = round

__all__ = ["angle", "around", "clip", "imag", "real", "round", "ufunc", "where"]
