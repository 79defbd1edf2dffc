"""Record one elementwise operation. NumPy resolves the dtypes, once for each combination of views."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fuseline.arrays.access import DEFERRED, SOLE
from fuseline.arrays.array import (
    Lazy,
    NeedsHost,
    adopt,
    as_array,
    ndarray,
    on_host,
    scalar_types,
    storage_of,
    view_of,
    wrap,
)
from fuseline.arrays.costs import is_small, reports_float_errors
from fuseline.arrays.direct import attempt, own
from fuseline.arrays.host import real_on_the_cpu
from fuseline.arrays.kinds import NUMBERS, SCALARS
from fuseline.arrays.loop_variant import with_scalar_offset
from fuseline.arrays.memo import memoise
from fuseline.arrays.symbolic import TracedFloat, TracedInt
from fuseline.arrays.writing import broadcast_shape, empty_result, record_map
from fuseline.config import TINY, get_config
from fuseline.errors import ArgumentError, ScalarOverflowError
from fuseline.graph.ir import signature
from fuseline.graph.ir.signature import Arg, Signature
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import COPY, CUBE, FOURTH_POWER, OPS, Op
from fuseline.numpy.core.reductions import reduce
from fuseline.numpy.dispatch.fallback import stacked_if_tracked
from fuseline.numpy.dispatch.redraws import recording
from fuseline.numpy.dispatch.selections import combined, selection_of
from fuseline.runtime.log import recorder
from fuseline.runtime.log.recorder import record, record_usual
from fuseline.runtime.memory.storage import Data, Storage
from fuseline.runtime.stepping import steps

WEAK = (int, float, complex)
_COMPARISONS = {OPS[name] for name in ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")}
_POWER = OPS["power"]
_SMALL_POWERS = {
    2: OPS["square"],
    3: CUBE,
    4: FOURTH_POWER,
    1: OPS["positive"],
    0.5: OPS["sqrt"],
    -1: OPS["reciprocal"],
}
_HEAVY = 1 << 62
_new, _real = object.__new__, np.ndarray


@dataclass(frozen=True, slots=True)
class Call:
    signature: Signature
    converters: tuple[Callable[[Any], Any], ...]  # for the scalars
    cls: type
    size: int
    direct: bool  # it needs nothing but its entry in the log
    result: View
    writeable: bool


_calls = defaultdict[Op, dict[object, Call]](dict)


def converter(source: type, dtype: DType) -> Callable[[Any], Any]:
    """From a scalar of this type to the Python number that the kernel takes."""
    if source in (int, float, np.float64, np.float32) and dtype in (dtypes.FLOAT32, dtypes.FLOAT64):
        return float  # Packing the arguments rounds it to float32.
    if source is int and dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max

        def in_range(value: int) -> int:
            if not low <= value <= high:
                raise ScalarOverflowError(f"Python integer {value} out of bounds for {dtype}")
            return value

        return in_range
    return lambda value: np.array(value).astype(dtype).item()


def _resolve(op: Op, kinds: Sequence[Any], options: dict[str, Any]) -> Call:
    """`kinds` has a view for each array and a type for each scalar."""
    given = [k.dtype if isinstance(k, View) else k if k in WEAK else np.dtype(k) for k in kinds]
    if options.get("dtype") is not None:
        options = options | {"signature": (*[None] * len(given), np.dtype(options["dtype"]))}
    *loop, dtype = op.reference.resolve_dtypes((*given, None), **{k: v for k, v in options.items() if k != "dtype"})
    if not all(map(dtypes.supported, [*loop, dtype])) or op.form(tuple(loop)) is None:
        raise NeedsHost
    shape = broadcast_shape([kind.shape if isinstance(kind, View) else () for kind in kinds])
    pairs = list(zip(kinds, loop, strict=True))
    args = [Arg.array(kind) if isinstance(kind, View) else Arg.scalar(to) for kind, to in pairs]
    converters = tuple(converter(kind, to) for kind, to in pairs if not isinstance(kind, View))
    size = math.prod(shape)
    found = signature.elementwise(op, args, loop, shape, dtype)
    cls = ndarray if shape else scalar_types[dtype.type]
    return Call(found, converters, cls, size, size > 0 and op is not _POWER, found.result, bool(shape))


def operand(value: Any) -> Any:
    """One of our arrays, or a scalar of one of Python's or NumPy's own types."""
    if isinstance(value, Lazy) or type(value) in WEAK:
        return value
    if type(value) is TracedFloat:
        return value.placeholder()
    if type(value) is TracedInt:
        return value.pin()
    if type(value) is bool or (
        isinstance(value, np.generic) and dtypes.supported(value.dtype) and type(value) is value.dtype.type
    ):
        return value
    return as_array(stacked_if_tracked(value))


def as_argument(number: TracedInt, dtype: DType) -> Any:
    """As an array of one element, whose value each replay works out. If it does not fit, it is pinned."""
    if (trace := recording()) is None or trace.tape is not number.tape or dtype.kind not in "iuf" or dtype.itemsize < 4:
        return number.pin()
    try:
        value = (convert := converter(int, dtype))(number.concrete)
    except OverflowError:
        return number.pin()
    array = record_map(COPY, [value], (dtype,), (), dtype)
    trace.keys[array._storage.slot] = [trace.tape.apply(convert, number)]
    return array


def _with_ints_as_arguments(op: Op, values: Sequence[Any]) -> Sequence[Any]:
    kinds = [x._view if isinstance(x, Lazy) else int if type(x) is TracedInt else None for x in values]
    if op is _POWER or len(values) != 2 or None in kinds or View not in map(type, kinds):
        return values
    loop = _resolve(op, kinds, {}).signature.loop
    return [as_argument(x, to) if type(x) is TracedInt else x for x, to in zip(values, loop, strict=True)]


def host_result(result: Any) -> Any:
    return adopt(result) if type(result) is np.ndarray else result


def _eagerly(op: Op, call: Call, operands: Sequence[Any], options: dict[str, Any]) -> Any:
    hosts = [on_host(x) if isinstance(x, Lazy) else x for x in operands]
    if any(host is None for host in hosts):
        return None
    result, view = op.reference(*hosts, **options), call.signature.result
    if call.cls is ndarray and view.contiguous and result.flags.c_contiguous:
        return wrap(Storage(Data(view, result)), view)
    return host_result(result)


def _power(call: Call, base: Any, exponent: Any) -> Any:
    """The cases that need no general power, and the check that NumPy makes on integers."""
    loop, out = call.signature.loop, call.signature.result
    if loop[1].kind == "i":
        refusal = ArgumentError("Integers to negative integer powers are not allowed.")
        known = on_host(exponent) if isinstance(exponent, Lazy) else exponent
        if known is None:
            scalars = tuple(convert(base) for convert in call.converters)
            result = record(call.signature, [x._storage for x in (base, exponent) if isinstance(x, Lazy)], scalars)
            lowest = reduce(OPS["minimum"], exponent, None, None, False)
            recorder.watch(lowest._storage, lambda n, at: ArgumentError(f"{refusal} ({at})") if n < 0 else None, result)
            return wrap(result, out, call.cls is not ndarray)
        if np.any(known < 0):
            raise refusal
    special = None if isinstance(exponent, Lazy | complex) else _SMALL_POWERS.get(exponent)
    # NumPy's scalars take no short cut for 0.5, which shows at -inf and -0.0.
    if special is None or special.form(loop[:1]) is None or (type(base) in SCALARS and exponent == 0.5):
        return None
    result = record_map(special, [base], loop[:1], out.shape, out.dtype)
    return wrap(result._storage, result._view, call.cls is not ndarray)


def apply(op: Op, values: Sequence[Any], **options: Any) -> Any:
    """`options` may hold NumPy's `dtype` and `casting`. Raises NeedsHost."""
    if not options and (result := attempt(op.reference, values)) is not None:
        return result
    if TracedInt in map(type, values) and not options:
        values = _with_ints_as_arguments(op, values)
    operands = [operand(value) for value in values]
    operands = [with_scalar_offset(x) if isinstance(x, Lazy) and x._view.loop_variant else x for x in operands]
    arrays = [x._storage for x in operands if isinstance(x, Lazy)]
    if not arrays:
        return op.reference(*operands, **options)
    kinds = tuple([x._view if isinstance(x, Lazy) else type(x) for x in operands])
    key = (
        (*kinds, options.get("casting"), options.get("dtype") and np.dtype(options["dtype"]).name) if options else kinds
    )
    call = _calls[op].get(key)
    if call is None:
        call = memoise(_calls[op], key, _resolve(op, kinds, options))
    if call.size < get_config().min_gpu_elements and (result := _eagerly(op, call, operands, options)) is not None:
        return result
    given = [x for x in operands if not isinstance(x, Lazy)]
    try:
        scalars = tuple([convert(x) for convert, x in zip(call.converters, given, strict=True)])
    except ScalarOverflowError:
        if op not in _COMPARISONS:
            raise
        # The integer is beyond all that the array can hold, and so is an infinity.
        return apply(op, [x if isinstance(x, Lazy) else np.float64(math.inf if x > 0 else -math.inf) for x in operands])
    if call.size == 0:
        return empty_result(call.signature.result.shape, call.signature.result.dtype)
    if op is _POWER and (result := _power(call, *operands)) is not None:
        return result
    return wrap(record(call.signature, arrays, scalars), call.result, call.cls is not ndarray)


def _power_cost(exponent: Any) -> int:
    """On a selection that is put off. An element that is masked off must not be refused for its exponent."""
    if type(exponent) is float or (type(exponent) is int and exponent >= 0):
        return _SMALL_POWERS.get(exponent, _POWER).cost
    return _HEAVY


# The two functions below are `apply` again for the common cases, written out flat: recording has a budget of 3 µs.


def unary(op: Op, otherwise: Callable[[Any], Any]) -> Callable[[Any], Any]:
    find, reference = _calls[op].get, op.reference

    def method(self: Any) -> Any:
        access = self._access
        if access is not None and access.epoch.open and is_small(self._host.size):
            return own(reference(self._host))
        if reports_float_errors():
            return otherwise(self)
        if access is DEFERRED and (result := combined(method, op.cost, self)) is not None:
            return result
        call, storage = find((self._its_view or self._view,)), self._its_storage
        if call is None or not call.direct:
            return otherwise(self)
        may_be_small = call.size < TINY or steps.limit or (storage.data is not None and storage.data.host is not None)
        if may_be_small and (result := attempt(reference, (self,), call.size)) is not None:
            return result
        made: Any = _new(call.cls)
        made._its_storage, made._access = record_usual(call.signature, storage, None, ()), None
        made._its_view, made._base, made._writeable = call.result, None, call.writeable
        return made

    return method


def binary(
    op: Op, otherwise: Callable[[Any, Any], Any], reflected: bool = False, reference: Any = None
) -> Callable[[Any, Any], Any]:
    find, reference = _calls[op].get, reference or op.reference

    def put_off(self: Any, other: Any) -> Any:
        cost = _power_cost(self if reflected else other) if op is _POWER else op.cost
        return None if reports_float_errors() else combined(method, cost, self, other)

    def method(self: Any, other: Any) -> Any:
        kind = type(other)
        result: Any
        if type(self) is not ndarray:
            view, storage = view_of(self), storage_of(self)
        elif (access := self._access) is None:
            view, storage = self._its_view, self._its_storage
        elif access is DEFERRED:
            if (result := put_off(self, other)) is not None:
                return result
            view, storage = self._view, self._its_storage
        else:
            if access.epoch.open:
                left = self._host
                if kind is ndarray and (theirs := other._access) is not None and theirs.epoch.open:
                    right = other._host
                    size = left.size if left.shape == right.shape else left.size * right.size
                else:
                    right, size = other, left.size if kind in NUMBERS else _HEAVY
                if size < get_config().min_gpu_elements or (size < steps.limit and is_small(size)):
                    host = reference(right, left) if reflected else reference(left, right)
                    if type(host) is not _real:
                        return host
                    result = _new(ndarray)
                    result._host, result._access, result._base, result._writeable = host, SOLE, None, True
                    result._its_storage = result._its_view = None
                    return result
                operands = (other, self) if reflected else (self, other)
                if selection_of(other) is None and (result := attempt(reference, operands)) is not None:
                    return result
            view, storage = self._its_view or self._view, self._its_storage
        if kind is ndarray:
            if (second := other._its_view) is None:
                if other._access is DEFERRED and (result := put_off(self, other)) is not None:
                    return result
                second = other._view
            theirs = other._its_storage
        elif kind in SCALARS:
            second, theirs = view_of(other), storage_of(other)
        else:
            second = kind
        call = find((second, view) if reflected else (view, second))
        if call is None or not call.direct or reports_float_errors():
            return otherwise(self, other)
        # Arithmetic on scalars that are still to be computed is a solver's, and no sign of a loop over elements.
        if (
            (call.size < TINY and (call.writeable or steps.count))
            or steps.limit
            or (storage.data is not None and storage.data.host is not None)
        ):
            result = attempt(reference, (other, self) if reflected else (self, other), call.size)
            if result is not None:
                return result
        result = _new(call.cls)
        if second is kind:
            try:
                scalar = call.converters[0](other)
            except ScalarOverflowError:
                return otherwise(self, other)
            result._its_storage = record_usual(call.signature, storage, None, (scalar,))
        elif reflected:
            result._its_storage = record_usual(call.signature, theirs, storage, ())
        else:
            result._its_storage = record_usual(call.signature, storage, theirs, ())
        result._its_view, result._writeable = call.result, call.writeable
        result._access = result._base = None
        return result if call.writeable else real_on_the_cpu(result)

    return method
