"""Functions that put pieces side by side: concatenation, rolls, padding and tiling."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline.arrays.array import Lazy, NeedsHost, as_array, checked_dtype, viewed, wrap
from fuseline.arrays.joins import joined, side_by_side, slab
from fuseline.arrays.writing import copied, deliver, in_c_order, kernel_scalar
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir import signature
from fuseline.graph.ir.orders import copy_order, fortran_or_c_order
from fuseline.graph.ir.signature import Arg, Signature
from fuseline.graph.ir.view import View
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.core.shapes import FUNCTIONS
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.runtime.log import recorder


def _all_arrays(items: Any) -> list[Any]:
    if (
        not hasattr(items, "__getitem__")
        or not len(items)
        or any(type(item) in (int, float, complex) for item in items)
    ):
        raise NeedsHost
    arrays = [as_array(item) for item in items]
    leave_small_work(*arrays)
    return arrays


@device(np.concatenate, repeats=True)
def concatenate(
    arrays: Any, /, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    require_plain(out)
    parts = _all_arrays(arrays)
    if axis is None:
        parts, axis = [part.reshape(-1) for part in parts], 0
    if parts[0].ndim == 0:
        raise ArgumentError("zero-dimensional arrays cannot be concatenated")
    if out is not None and dtype is not None:
        raise ArgumentTypeError("concatenate() only takes `out` or `dtype` as an argument, but both were provided.")
    axis, first = normalize_axis_index(axis, parts[0].ndim), parts[0].shape
    for number, part in enumerate(parts):
        if part.ndim != len(first):
            raise ArgumentError(
                "all the input arrays must have same number of dimensions, but the array at index 0 has "
                f"{len(first)} dimension(s) and the array at index {number} has {part.ndim} dimension(s)"
            )
        for place, (wanted, extent) in enumerate(zip(first, part.shape, strict=True)):
            if extent != wanted and place != axis:
                raise ArgumentError(
                    "all the input array dimensions except for the concatenation axis must match exactly, but along "
                    f"dimension {place}, the array at index 0 has size {wanted} and the array at index {number} has "
                    f"size {extent}"
                )
    given = {part.dtype for part in parts}
    dtype = checked_dtype(out.dtype if out is not None else np.result_type(*given) if dtype is None else dtype)
    for source in given:
        if not np.can_cast(source, dtype, casting):
            raise ArgumentTypeError(
                f"Cannot cast array data from {source!r} to {dtype!r} according to the rule {casting!r}"
            )
    return deliver(joined(parts, axis, dtype), out, "concatenate")


@device(np.stack, repeats=True)
def stack(arrays: Any, axis: Any = 0, out: Any = None, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = _all_arrays(arrays)
    if any(part.shape != parts[0].shape for part in parts):
        raise ArgumentError("all input arrays must have the same shape")
    axis = normalize_axis_index(axis, parts[0].ndim + 1)
    key = (*[slice(None)] * axis, None)
    return concatenate([part[key] for part in parts], axis, out, dtype=dtype, casting=casting)


def _stacking(reference: Any, lift: Any, axis: int) -> Any:
    @device(reference)
    def function(tup: Any, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
        parts = [lift(part) for part in _all_arrays(tup)]
        return concatenate(parts, min(axis, parts[0].ndim - 1), dtype=dtype, casting=casting)

    return function


hstack = _stacking(np.hstack, FUNCTIONS["atleast_1d"], 1)
vstack = _stacking(np.vstack, FUNCTIONS["atleast_2d"], 0)
dstack = _stacking(np.dstack, FUNCTIONS["atleast_3d"], 2)
column_stack = _stacking(np.column_stack, lambda part: part.reshape(-1, 1) if part.ndim < 2 else part, 1)


@device(np.append)
def append(arr: Any, values: Any, axis: Any = None) -> Any:
    return concatenate(_all_arrays((arr, values)), axis)


@lru_cache(maxsize=1024)
def _rolled(view: View, axis: int, shift: int) -> Signature:
    extent = view.shape[axis]
    halves = (slab(view.shape, axis, extent - shift, extent), slab(view.shape, axis, 0, extent - shift))
    return side_by_side(tuple(map(view.cropped, halves)), view.shape, axis, view.dtype, copy_order(view))


@device(np.roll, repeats=True)
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    array = given = as_array(a)
    leave_small_work(array)
    if array.size == 0:
        raise NeedsHost
    if axis is None:
        if array.ndim != 1:
            return roll(array.reshape(-1), shift, 0).reshape(array.shape)
        axis = 0
    pairs: Any = [(shift, axis)] if type(shift) is type(axis) is int else np.broadcast(shift, axis)
    if getattr(pairs, "ndim", 0) > 1:
        raise ArgumentError("'shift' and 'axis' should be scalars or 1D sequences")
    for steps, along in pairs:
        along = normalize_axis_index(along, array.ndim)
        if steps := int(steps) % array.shape[along]:
            found = _rolled(array._view, along, steps)
            array = wrap(recorder.record(found, (array._storage, array._storage)), found.result)
    return copied(array, order=copy_order(array._view)) if array is given else array


def _margins(array: Lazy, axis: int, widths: Sequence[int], mode: str, values: Any) -> list[Any]:
    """What goes before and after the array on one axis."""
    view, extent = array._view, array.shape[axis]
    skip, margins = int(mode == "reflect"), []
    for after, width in enumerate(widths):
        shape = (*view.shape[:axis], width, *view.shape[axis + 1 :])
        if mode == "constant":
            filler = as_array(np.array(kernel_scalar(values[after], view.dtype), view.dtype))
            margins.append(viewed(filler, filler._view.broadcast(shape)))
            continue
        if mode != "edge" and width > extent - skip:
            raise NeedsHost
        taken = 1 if mode == "edge" else width
        start = extent - skip - taken if bool(after) != (mode == "wrap") else skip
        part = view.cropped(slab(view.shape, axis, start, start + taken))
        margins.append(viewed(array, part.broadcast(shape) if mode in ("edge", "wrap") else part.flipped([axis])))
    return margins


@lru_cache(maxsize=256)
def _framed(view: View, widths: tuple[tuple[int, int], ...]) -> Signature:
    shape = tuple(extent + before + after for extent, (before, after) in zip(view.shape, widths, strict=True))
    inside = tuple((before, before + extent) for extent, (before, _) in zip(view.shape, widths, strict=True))
    everywhere = tuple((0, extent) for extent in shape)
    pieces = [(Arg.array(view), inside), (Arg.scalar(view.dtype), everywhere)]
    return signature.join(pieces, shape, view.dtype, fortran_or_c_order(view))


@device(np.pad, repeats=True)
def pad(array: Any, pad_width: Any, mode: Any = "constant", *, constant_values: Any = None) -> Any:
    source, given = as_array(array), np.asarray(pad_width)
    modes = ("constant", "edge", "wrap", "reflect", "symmetric") if constant_values is None else ("constant",)
    if (
        mode not in modes
        or given.dtype.kind != "i"
        or given.ndim > 2
        or (given < 0).any()
        or not source.ndim * source.size
    ):
        raise NeedsHost
    widths = tuple(map(tuple, np.broadcast_to(given, (source.ndim, 2)).tolist()))
    leave_small_work(source, result_size=math.prod(map(operator.add, source.shape, map(sum, widths))))
    values = np.asarray(0 if constant_values is None else constant_values)
    if mode == "constant" and values.size == 1:
        found, scalars = _framed(source._view, widths), (kernel_scalar(values.flat[0], source.dtype),)
        return wrap(recorder.record(found, (source._storage,), scalars), found.result)
    order = fortran_or_c_order(source._view)
    for axis, (width, value) in enumerate(zip(widths, np.broadcast_to(values, (source.ndim, 2)), strict=True)):
        before, after = _margins(source, axis, width, mode, value)
        source = joined([before, source, after], axis, source.dtype, order)
    return source


def _repeated(view: View, counts: Sequence[int], inner: bool) -> View:
    """Each axis paired with a broadcast one, which comes after it if `inner`."""
    pairs = [[(n, 0), (e, s)][:: -1 if inner else 1] for n, e, s in zip(counts, view.shape, view.strides, strict=True)]
    axes = list(itertools.chain.from_iterable(pairs))
    return View.of(view.offset, [extent for extent, _ in axes], [stride for _, stride in axes], view.dtype)


def expanded(array: Lazy, counts: Sequence[int], inner: bool) -> Any:
    shape = tuple(map(operator.mul, array.shape, counts))
    leave_small_work(array, result_size=math.prod(shape))
    if min(counts, default=0) < 1:
        raise NeedsHost
    result = in_c_order(viewed(array, _repeated(array._view, counts, inner)))
    result._view = View.dense(shape, array.dtype)
    return result


@device(np.tile, repeats=True)
def tile(A: Any, reps: Any) -> Any:
    array, counts = as_array(A), [operator.index(count) for count in (reps if np.ndim(reps) else [reps])]
    array = array[(*[None] * (len(counts) - array.ndim), ...)]
    if all(count == 1 for count in counts):
        return copied(array, order=copy_order(array._view))
    return expanded(array, [1] * (array.ndim - len(counts)) + counts, inner=False)


concat = concatenate

__all__ = [
    "append",
    "column_stack",
    "concat",
    "concatenate",
    "dstack",
    "hstack",
    "pad",
    "roll",
    "stack",
    "tile",
]
__all__ += ["vstack"]
