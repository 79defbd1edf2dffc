"""Refuse a loss that is no mean over rows, since workers that share a batch would silently minimise another one.

It is tried on a few rows, together and in two parts. That is a test on examples, and no proof.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.errors import ArgumentError
from fuseline.graph.ops import dtypes
from fuseline.nn._arrays import array_of
from fuseline.nn._module import Module
from fuseline.nn._shards import Shard, assuming_all_count

_ROWS = 12
_TOLERANCE, _IN_16_BITS = 1e-3, 3e-2  # The first leaves room for TF32.


def _losses(loss: Callable[..., Any], columns: Sequence[Any], parts: Sequence[slice]) -> list[float] | None:
    """None if `cross_entropy` ignores some targets, which the workers count together."""
    found = []
    for part in parts:
        rows = [xp.array(x[part]) for x in columns]
        with Shard(len(rows[0]), 0, 1).in_force():
            value, uncounted = assuming_all_count(loss, *rows)
        if any(uncounted):
            return None
        found.append(float(array_of(value, "f", "the result of fit's loss").item()))
    return found


def require_row_mean(module: Module, loss: Callable[..., Any], columns: Sequence[Any], batch_size: int) -> None:
    """`loss` takes only the rows. The module is evaluated, so that dropout and `BatchNorm` treat each row alone."""
    if (count := min(len(columns[0]), batch_size, _ROWS)) < 2:
        return
    cut, state = (count + 1) // 3, np.random.get_state()
    buffers = [(x, x.copy()) for x in module._writable_buffers()]
    try:
        with module._in_mode(training=False):
            found = _losses(loss, columns, [slice(count), slice(count), slice(cut), slice(cut, count)])
    finally:
        np.random.set_state(state)
        for buffer, before in buffers:
            buffer[...] = before
    if found is None or found[0] != found[1]:  # It draws random numbers, so nothing can be told.
        return
    whole, _, first, second = found
    is_rough = any(each._compute_dtype is not None for each in module.modules())
    is_rough |= any(dtypes.is_half(x.dtype) for x in module.parameters().values())
    joined = (cut * first + (count - cut) * second) / count
    if abs(joined - whole) > (_IN_16_BITS if is_rough else _TOLERANCE) * max(map(abs, found)):
        raise ArgumentError(
            f"with several workers, fit's loss must be a mean over the rows. It is {whole:.6g} for the first {count} "
            f"rows, but the mean of its values for two parts of them is {joined:.6g}. Use one worker, or write your "
            "own loop with fuseline.distributed.mean"
        )
