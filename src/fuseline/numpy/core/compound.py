"""Ufunc calls that need several operations from the op table. Each function returns None for any other call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, as_array, checked_dtype, wrap
from fuseline.arrays.writing import record_map
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import EXPONENT, FRACTION, MANTISSA, OPS, PLAIN_PRODUCT, WHERE, Op
from fuseline.numpy.dispatch.fallback import leave_small_work


def _as_ufuncs_give(array: Any) -> Any:
    return array if array.shape else wrap(array._storage, array._view, scalar=True)


def _split(reference: np.ufunc, ops: tuple[Op, Op], value: Any) -> Any:
    array = as_array(value)
    leave_small_work(array)
    loop, *results = map(checked_dtype, reference.resolve_dtypes((array.dtype, None, None)))
    pairs = zip(ops, results, strict=True)
    return tuple(_as_ufuncs_give(record_map(op, [array], (loop,), array.shape, dtype)) for op, dtype in pairs)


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
    return _as_ufuncs_give(record_map(WHERE, chosen, (dtypes.BOOL, dtype, dtype), base.shape, dtype))


SEVERAL_STEPS: dict[np.ufunc, Callable[..., Any]] = {
    np.modf: partial(_split, np.modf, (FRACTION, OPS["trunc"])),
    np.frexp: partial(_split, np.frexp, (MANTISSA, EXPONENT)),
    np.power: _whole_power,
}
