"""Ufunc calls that need several operations from the op table. Each function returns None for any other call."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, as_array, as_result, checked_dtype
from fuseline.arrays.writing import record_map
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import EXPONENT, FRACTION, MANTISSA, OPS, PLAIN_PRODUCT, WHERE, Op
from fuseline.numpy.dispatch.fallback import leave_small_work

_EUCLIDS_STEPS = 96  # Neighbours among Fibonacci's numbers take the most.


def _split(reference: np.ufunc, ops: tuple[Op, Op], value: Any) -> Any:
    array = as_array(value)
    leave_small_work(array)
    loop, *results = map(checked_dtype, reference.resolve_dtypes((array.dtype, None, None)))
    pairs = zip(ops, results, strict=True)
    return tuple(as_result(record_map(op, [array], (loop,), array.shape, dtype)) for op, dtype in pairs)


def _whole_power(base: Any, exponent: Any) -> Any:
    """Of complex numbers, by NumPy's own chain of products. Beyond 99 it goes by a logarithm instead."""
    if not isinstance(base, Lazy) or base.dtype.kind != "c" or type(exponent) not in (int, float):
        return None
    if exponent in (-1, 0, 2) or not abs(exponent) < 100 or exponent % 1:
        return None
    leave_small_work(base)
    dtype, count = base.dtype, int(abs(exponent))

    def times(a: Any, b: Any) -> Any:
        return record_map(PLAIN_PRODUCT, [a, b], (dtype, dtype), base.shape, dtype)

    power: Any = base if exponent == 1 else times(base, times(base, base)) if exponent == 3 else 1
    square = base
    for bit in range(0 if exponent in (1, 3) else count.bit_length()):
        square = times(square, square) if bit else base
        power = times(power, square) if count >> bit & 1 else power
    chosen = [base == 0, 0, power] if exponent > 0 else [base == 0, complex(np.nan, np.nan), 1 / power]
    return as_result(record_map(WHERE, chosen, (dtypes.BOOL, dtype, dtype), base.shape, dtype))


def _size(a: Any, unsigned: Any) -> Any:
    return unsigned.type(-a if a < 0 else a)


def _euclid(a: Any, b: Any, unsigned: Any, is_multiple: Any) -> Any:
    x, y = _size(a, unsigned), _size(b, unsigned)
    for _ in range(_EUCLIDS_STEPS):
        if not y:
            break
        x, y = y, x % y
    return a.dtype.type(x if is_multiple is None or not x else _size(a, unsigned) // x * _size(b, unsigned))


@cache
def _divisors() -> Any:
    from fuseline.kernels.vectorize import vectorize  # It brings in the whole front end.

    return vectorize(_euclid)


def _common(reference: np.ufunc, *values: Any) -> Any:
    """The greatest divisor, or the least multiple."""
    if not all(isinstance(value, Lazy) or type(value) is int for value in values) or not (
        arrays := [value for value in values if isinstance(value, Lazy)]
    ):
        return None
    leave_small_work(*arrays)
    dtype = reference.resolve_dtypes((*[getattr(value, "dtype", int) for value in values], None))[-1]
    operands = [value.astype(dtype, copy=False) if isinstance(value, Lazy) else dtype.type(value) for value in values]
    return _divisors()(*operands, np.dtype(f"u{dtype.itemsize}"), "multiple" if reference is np.lcm else None)


SEVERAL_STEPS: dict[np.ufunc, Callable[..., Any]] = {
    np.modf: partial(_split, np.modf, (FRACTION, OPS["trunc"])),
    np.frexp: partial(_split, np.frexp, (MANTISSA, EXPONENT)),
    np.gcd: partial(_common, np.gcd),
    np.lcm: partial(_common, np.lcm),
    np.power: _whole_power,
}
