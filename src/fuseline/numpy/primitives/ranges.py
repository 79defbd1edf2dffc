"""Reduce any ranges of an axis, a thread for each result. Totals of whole blocks keep a long range short."""

from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy
from fuseline.arrays.costs import target_of
from fuseline.frontend import lang
from fuseline.frontend.internal import index, smaller_index
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import Op
from fuseline.numpy.core.reductions import reduce
from fuseline.numpy.primitives.launching import around, blank, flat, group_of, owning, parts, primitive, seen_as

_BLOCK = 256


@primitive
def _reduce_ranges(op: Any, x: Any, blocks: Any, stacks: Any, starts: Any, out: Any, wide: Any, each: int) -> None:
    first, length, inner, count = index(lang.global_id(), each), x.shape[1], max(x.shape[2], 1), max(len(starts), 1)
    outer, number, column = first // inner // count, first // inner % count, first % inner
    for result in range(first, min(first + each, len(out))):
        at = index(min(max(int(starts[number]), 0), length - 1))
        stop = index(min(max(int(starts[number + 1]), 0), length)) if number + 1 < count else length
        total, at = wide.type(x[outer, at, column]), at + 1
        while at < stop:
            if stacks is not None and at % _BLOCK**2 == 0 and at + _BLOCK**2 <= stop:
                total, at = op(total, stacks[outer, at // _BLOCK**2, column]), index(at + _BLOCK**2)
            elif blocks is not None and at % _BLOCK == 0 and at + _BLOCK <= stop:
                total, at = op(total, blocks[outer, at // _BLOCK, column]), index(at + _BLOCK)
            else:
                end = smaller_index(at - at % _BLOCK + _BLOCK, stop)
                for place in range(at, end):
                    total = op(total, wide.type(x[outer, place, column]))
                at = end
        out[result], column = total, index(column + 1)
        if column == inner:
            column, number = 0, index(number + 1)
        if number == count:
            number, outer = 0, index(outer + 1)


def _block_totals(op: Op, x: Any, dtype: DType) -> Any:
    if x is None or x.shape[1] < 4 * _BLOCK:
        return None
    outer, length, inner = x.shape
    return reduce(op, x[:, : length - length % _BLOCK].reshape(outer, -1, _BLOCK, inner), 2, dtype, False)


def reduce_ranges(op: Op, array: Lazy, starts: Lazy, axis: int, dtype: DType) -> Any:
    """`reduceat`, for an op with an identity and a dtype that converts safely. A bad start is clamped."""
    x, wide, target = seen_as(flat(array), around(array.shape, axis)), dtypes.widened(dtype), target_of(array, starts)
    shape = (*array.shape[:axis], starts.size, *array.shape[axis + 1 :])
    out, blocks = blank(int(np.prod(shape)), dtype, array), _block_totals(op, x, wide)
    threads, each = (group_of(target), 1) if target.simt else (1, 4096)
    stacks = _block_totals(op, blocks, wide)
    _reduce_ranges(parts(out.size, threads * each), threads, op.reference, x, blocks, stacks, starts, out, wide, each)
    return owning(out, View.dense(shape, dtype))
