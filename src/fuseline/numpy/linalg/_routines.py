"""Choose whether an FFT or a factorisation runs in the device's library, or in NumPy as a recorded step."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost
from fuseline.arrays.batchable import batchable
from fuseline.arrays.tracking import is_tracked
from fuseline.arrays.writing import blank, broadcast_shape
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.graph.ir.orders import batch_order
from fuseline.graph.ir.routines import Routine
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.linalg import _gradients, _small
from fuseline.runtime import routines
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import SourceLine, log

Outcome: TypeAlias = tuple[Sequence[Any], Any]
"""Results, and an array that is not all zero if they are void, or None if they cannot be."""

NO_LIBRARY = "a library for FFTs and linear algebra"


def _routine(name: str, reads: Sequence[Lazy], writes: Sequence[Lazy], options: dict[str, Any]) -> Routine:
    return Routine(name, tuple([array._view for array in (*reads, *writes)]), len(reads), tuple(options.items()))


def on_device(name: str, reads: Sequence[Lazy], writes: Sequence[Lazy], **options: Any) -> None:
    """Record one of the routines that `graph.routines` lists. Raises UnsupportedByDevice."""
    routines.record_on_device(_routine(name, reads, writes, options), [array._storage for array in (*reads, *writes)])


def on_host(name: str, reads: Sequence[Lazy], results: Sequence[Lazy], lack: str, **options: Any) -> Any:
    """Record one of NumPy's functions, and return its status."""
    writes = [*results, status := blank(reads, (1,), dtypes.INT32)]
    storages = [array._storage for array in (*reads, *writes)]
    routines.record_on_host(_routine(name, reads, writes, options), storages, lack)
    return status


def has_library(arrays: Sequence[Lazy]) -> bool:
    return routines.backend_of([array._storage for array in arrays]).has_routines


def _failed(results: Sequence[Lazy], status: Lazy, message: str) -> bool:
    """It waits, so that the caller can raise where the program expects it. Under `jit` the error comes later."""
    if log.tracer is None or not log.tracer.is_mine():
        return bool(status)

    def handler(failed: Any, line: SourceLine) -> Exception | None:
        return np.linalg.LinAlgError(f"{message}, at {line}") if failed else None

    for result in results:
        recorder.watch(status._storage, handler, result._storage)
    return False


def _in_batch_order(results: Sequence[Lazy], arrays: Sequence[Lazy]) -> list[Any]:
    """The axes of a batch are laid out as the operands' are, and each matrix is in C order."""
    if all(array.ndim < 4 for array in arrays):
        return list(results)
    batch = broadcast_shape([array.shape[:-2] for array in arrays])
    operands = [(array._view, min(array.ndim, 2)) for array in arrays]
    return [laid_out(result, batch_order(operands, batch, result.ndim)) for result in results]


def _of_a_batch(factored: Any, name: str, arrays: Sequence[Any], layouts: Any, *rest: Any, **options: Any) -> Any:
    layouts = [((len(arrays[0]), *shape), dtype) for shape, dtype in layouts]
    if name == "lstsq":  # It takes no stack.
        raise NeedsHost
    if name != "solve":
        return factored(name, arrays, layouts, *rest, **options)
    (a, b), ((shape, dtype),) = arrays, layouts
    b = b[..., None] if b.ndim == 2 else b
    if a.ndim == b.ndim == 3 and not a.strides[0]:  # One matrix is factored once, for all the examples' columns.
        columns = b.transpose(1, 0, 2).reshape(b.shape[1], -1)
        (found,) = factored(name, [a[0], columns], [(columns.shape, dtype)], *rest)
        return [found.reshape(len(found), len(b), -1).transpose(1, 0, 2).reshape(shape)]
    a, b = (x[(slice(None), *[None] * (max(a.ndim, b.ndim) - x.ndim))] for x in (a, b))
    layout = (*broadcast_shape([a.shape[:-2], b.shape[:-2]]), *b.shape[-2:]), dtype
    return [factored(name, [a, b], [layout], *rest)[0].reshape(shape)]


@batchable(_of_a_batch)
def factored(
    name: str,
    arrays: Sequence[Lazy],
    layouts: Sequence[tuple[Shape, DType]],
    compose: Callable[..., Outcome],
    failure: str = "",
    **options: Any,
) -> list[Any]:
    """The results of `numpy.linalg`'s function, which have these shapes and dtypes.

    `compose` makes them from a device's routines, in any precision and layout. `failure` is LinAlgError's message.
    """
    if is_tracked(*arrays) and _gradients.has_rule(name, options):
        return _gradients.with_rule(
            name, lambda given: factored(name, given, layouts, compose, failure, **options), arrays, options
        )
    if _small.takes(name, arrays):
        is_traced = log.tracer is not None and log.tracer.is_mine()
        if is_traced or not (failure and _small.status(arrays[0], can_ask_again=True)):
            results = _small.results(name, arrays, *layouts[0])
            if is_traced and failure:
                _failed(results, _small.status(arrays[0], can_ask_again=False), failure)
            return _in_batch_order(results, arrays)
    lack = NO_LIBRARY
    if has_library(arrays):
        try:
            found, flags = compose(*arrays, **options)
        except UnsupportedByDevice as why:
            lack = str(why)
        else:
            pairs = zip(found, layouts, strict=True)
            results = [xp.asarray(result, dtype, "C").reshape(shape) for result, (shape, dtype) in pairs]
            status = None if flags is None else flags.any()
            found = flags = pairs = None  # type: ignore[assignment]  # A flush stores whatever has a name.
            if status is None or not _failed(results, status, failure):
                return _in_batch_order(results, arrays)
            if "converge" not in failure and xp.isfinite(arrays[0]).all():
                raise np.linalg.LinAlgError(failure)
            lack = "routines for matrices that hold infinities or NaN, or on which its own do not converge"
    results = [blank(arrays, *layout) for layout in layouts]
    status = on_host(f"linalg.{name}", arrays, results, lack, **options)
    if failure and _failed(results, status, failure):
        raise np.linalg.LinAlgError(failure)
    return _in_batch_order(results, arrays)
