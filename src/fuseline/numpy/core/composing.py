"""Code shared by the functions that are composed of other functions."""

import inspect
from collections.abc import Callable
from typing import Any

from fuseline.arrays.array import Lazy, as_array, on_host, wrap
from fuseline.arrays.writing import record_map
from fuseline.graph.ir import signature
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import WRAP_INDEX
from fuseline.numpy.core import reductions
from fuseline.numpy.dispatch.fallback import leave_small_work
from fuseline.runtime.log import recorder


def sizeable(*values: Any, result_size: int = 0) -> list[Any]:
    """The values as our arrays. Raises NeedsHost if they are NumPy's to work on."""
    arrays = [as_array(value) for value in values]
    leave_small_work(*arrays, result_size=result_size)
    return arrays


def sliced(array: Any, axis: int, start: int | None, stop: int | None) -> Any:
    return array[(*[slice(None)] * axis, slice(start, stop))]


def along(line: Any, axis: int, ndim: int) -> Any:
    """A vector that broadcasts along one axis of an array."""
    return line[tuple(slice(None) if place == axis else None for place in range(ndim))]


def looked_up(table: Lazy, index: Any) -> Any:
    """`table[..., index]`, where the index broadcasts against the other axes. One out of range gives the first."""
    view, index = table._view, as_array(index)
    inside = record_map(WRAP_INDEX, [index, view.shape[-1]], (dtypes.INT64,) * 2, index.shape, dtypes.INT64)
    offsets = inside if view.strides[-1] == 1 else inside * view.strides[-1]
    rows = View.of(view.offset, view.shape[:-1], view.strides[:-1], view.dtype)
    shape = (*index.shape[: index.ndim - len(rows.shape)], *rows.shape)
    found = signature.gather(rows.broadcast(shape), offsets._view.broadcast(shape))
    return wrap(recorder.record(found, (table._storage, offsets._storage)), found.result)


def require(condition: Any, error: Callable[[str], Exception], message: str, *results: Any) -> None:
    """Raise unless it holds everywhere: now if that is known, else at the next read and wherever a result is used."""
    holds = reductions.all(condition) if condition.ndim else condition
    if not isinstance(holds, Lazy) or on_host(holds) is not None:
        if not holds:
            raise error(message)
        return
    for result in results:
        poisoned = result._storage if isinstance(result, Lazy) else None
        recorder.watch(holds._storage, lambda good, line: None if good else error(f"{message} ({line})"), poisoned)


def declare(function: Any, **options: Any) -> None:
    """Show in a function's signature, which is NumPy's, the standard's options that only ours has."""
    signature = inspect.signature(function)
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=value)
        for name, value in options.items()
        if name not in signature.parameters
    ]
    function.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])
