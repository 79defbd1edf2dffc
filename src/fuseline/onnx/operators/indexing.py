"""Operators that select or replace elements. An index that is out of range is an error."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, as_array
from fuseline.errors import ArgumentError, BoundsError
from fuseline.nn._arrays import wide
from fuseline.numpy.core.composing import along, require
from fuseline.onnx.operators.operands import check, check_choice, check_room, check_shape, is_float, like, number
from fuseline.onnx.operators.table import either, operator

_COMBINATIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum, "mean": np.add}


@operator("Slice", static="starts ends axes steps")
def slice_of(
    data: Any,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Any:
    key = [slice(None)] * data.ndim
    axes, steps = normalize_axis_tuple(axes or range(len(starts)), data.ndim), steps or [1] * len(starts)
    check(len(starts) == len(ends) == len(axes) == len(steps), "the starts, ends, axes and steps differ in number")
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        reach = max(data.shape[axis], 1)
        key[axis] = slice(max(start, -reach), end, max(-reach, min(step, reach)))
    return data[tuple(key)]


@operator("Gather")
def gather(data: Any, indices: Any, *, axis: int = 0) -> Any:
    return either.take(data, indices, normalize_axis_index(axis, data.ndim))


def _places(x: Any, axis: int, ndim: int) -> Any:
    """Those along an axis of `x`, to broadcast against so many axes."""
    return along((xp if isinstance(x, Lazy) else np).arange(x.shape[axis]), axis, ndim)


def _key_of_elements(data: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    check(data.ndim == indices.ndim, f"indices of shape {indices.shape} lack the rank of shape {data.shape}")
    axis = normalize_axis_index(axis, data.ndim)
    return tuple(indices if each == axis else _places(indices, each, data.ndim) for each in range(data.ndim))


@operator("GatherElements")
def gather_elements(data: Any, indices: Any, *, axis: int = 0) -> Any:
    return data[_key_of_elements(data, indices, axis)]


def _key_of_tuples(data: Any, indices: Any, batch_dims: int = 0) -> tuple[Any, ...]:
    fits = 0 <= batch_dims < indices.ndim and indices.shape[-1] <= data.ndim - batch_dims
    check(
        fits and data.shape[:batch_dims] == indices.shape[:batch_dims],
        f"indices of shape {indices.shape}, with {batch_dims} batch axes, do not fit shape {data.shape}",
    )
    batches = [_places(indices, axis, indices.ndim - 1) for axis in range(batch_dims)]
    return *batches, *(indices[..., axis] for axis in range(indices.shape[-1]))


@operator("GatherND")
def gather_nd(data: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    key = _key_of_tuples(data, indices, batch_dims)
    check(indices.shape[-1], "the indices name no axis")
    return data[key]


def _scattered(data: Any, key: tuple[Any, ...], updates: Any, reduction: str) -> Any:
    check_choice("reduction", reduction, ("none", *_COMBINATIONS))
    if not updates.size:
        return data
    if reduction == "none":
        (result := data.copy())[key] = updates
        return result
    result = data.astype(np.int64) if reduction == "mean" and data.dtype.itemsize < 8 and not is_float(data) else data
    _COMBINATIONS[reduction].at(result := wide(result).copy(), key, like(updates, result))
    if reduction == "mean":
        np.add.at(counts := either.ones_like(result), key, 1)
        result = result / counts if is_float(data) else result // counts
    return like(result, data)


@operator("Scatter", "ScatterElements")
def scatter_elements(data: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: str = "none") -> Any:
    check_shape("updates", updates, *indices.shape)
    return _scattered(data, _key_of_elements(data, indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_nd(data: Any, indices: Any, updates: Any, *, reduction: str = "none") -> Any:
    key = _key_of_tuples(data, indices)
    check_shape("updates", updates, *indices.shape[:-1], *data.shape[len(key) :])
    if key:
        return _scattered(data, key, updates, reduction)
    return _scattered(data[None], (either.zeros_like(indices, shape=indices.shape[:-1]),), updates, reduction)[0]


@operator("TensorScatter")
def tensor_scatter(past: Any, update: Any, starts: Any = None, *, axis: int = -2, mode: str = "linear") -> Any:
    check_choice("mode", mode, ("linear", "circular"))
    room = past.shape[axis := normalize_axis_index(axis, past.ndim)]
    check(axis and update.ndim == past.ndim and update.shape[axis] <= room, f"the update does not fit on axis {axis}")
    check_shape("the update", update, *past.shape[:axis], update.shape[axis], *past.shape[axis + 1 :])
    check_shape("write_indices", starts, len(past))
    places = _places(update, axis, axis + 1) + (0 if starts is None else along(starts, 0, axis + 1))
    key = *(_places(update, each, axis + 1) for each in range(axis)), places % room if mode == "circular" else places
    result = _scattered(past, key, update, "none")
    require(key[-1] >= 0, BoundsError, "a write index is negative", result)
    return result


def check_lengths(lengths: Any, batch: int, steps: int, *results: Any) -> None:
    check_shape("sequence_lens", lengths, batch)
    require((lengths >= 0) & (lengths <= steps), ArgumentError, f"a sequence's length is not 0 to {steps}", *results)


@operator("ReverseSequence")
def reverse_sequence(x: Any, lengths: Any, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    check(x.ndim > 1 and {batch_axis, time_axis} == {0, 1}, "the batch and the time must be the first two axes")
    times, ends = _places(x, time_axis, 2), along(lengths, batch_axis, 2)
    key = _places(x, batch_axis, 2), either.where(times < ends, ends - 1 - times, times)
    check_lengths(lengths, x.shape[batch_axis], x.shape[time_axis], result := x[key[::-1] if batch_axis else key])
    return result


@operator("OneHot", static="depth")
def one_hot(indices: Any, depth: Any, values: Any, *, axis: int = -1) -> Any:
    depth, axis = int(number(depth)), normalize_axis_index(axis, indices.ndim + 1)
    check(depth > 0, f"the depth is {depth}, but must be over 0")
    check_shape("values", values, 2)
    check_room([*indices.shape, depth], values.dtype)
    places = xp.expand_dims(as_array(indices).astype(np.int64, copy=False), axis)
    is_hot = xp.where(places < 0, places + depth, places) == along(xp.arange(depth), axis, places.ndim)
    return xp.where(is_hot, values[1:], values[:1])


@operator("NonZero")
def nonzero(x: Any) -> Any:
    found = either.stack(either.nonzero(wide(x).reshape(x.shape or 1)))
    return found[: x.ndim].astype(np.int64, copy=False)


@operator("Compress")
def compress(x: Any, condition: Any, *, axis: int | None = None) -> Any:
    return either.compress(condition, x, axis)
