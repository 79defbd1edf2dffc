"""Operators that read shapes, make arrays of a shape, or rearrange, join and pad axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy
from fuseline.graph.ops import dtypes
from fuseline.numpy.core.composing import sliced
from fuseline.onnx.operators.operands import (
    check,
    check_choice,
    check_room,
    dtype_of,
    framed,
    is_float,
    like,
    number,
    placed_for,
)
from fuseline.onnx.operators.table import either, maker_of, operator


@operator("Shape", as_given=True)
def shape_of(data: Any, *, start: int = 0, end: int | None = None) -> Any:
    return np.array(data.shape[start:end], np.int64)


@operator("Size", as_given=True)
def size_of(data: Any) -> Any:
    return np.array(data.size, np.int64)


@operator("Reshape", static="shape")
def reshape(data: Any, shape: Sequence[int], *, allowzero: int = 0) -> Any:
    check(min(shape, default=0) >= -1, f"the shape {shape} has an extent under -1")
    check(allowzero or 0 not in shape[data.ndim :], f"the shape {shape} copies an axis that {data.shape} lacks")
    return data.reshape([extent if extent or allowzero else data.shape[axis] for axis, extent in enumerate(shape)])


@operator("Flatten")
def flatten(data: Any, *, axis: int = 1) -> Any:
    check(abs(axis) <= data.ndim, f"axis {axis} is out of range for shape {data.shape}")
    return data.reshape(math.prod(data.shape[:axis]), math.prod(data.shape[axis:]))


@operator("Transpose")
def transpose(data: Any, *, perm: Sequence[int] | None = None) -> Any:
    return data.transpose(perm)


@operator("Squeeze", static="axes")
def squeeze(data: Any, axes: Sequence[int] | int | None = None) -> Any:
    return either.squeeze(data, None if axes is None else normalize_axis_tuple(axes, data.ndim))


@operator("Unsqueeze", static="axes")
def unsqueeze(data: Any, axes: Sequence[int] | int) -> Any:
    return either.expand_dims(data, axes)


@operator("Concat")
def concat(*parts: Any, axis: int = 1) -> Any:
    return either.concatenate(parts, axis)


@operator("Split", since=2, static="split")
def split_up(
    data: Any, split: Sequence[int] | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> Any:
    extent = data.shape[axis := normalize_axis_index(axis, data.ndim)]
    if not split:
        check(num_outputs == outputs or (num_outputs is None and not extent % outputs), f"{extent} is not split evenly")
        size = -(-extent // outputs)
        split = [max(min(size, extent - size * part), 0) for part in range(outputs)]
    check(
        len(split) == outputs and min(split) >= 0 and sum(split) == extent,
        f"{split} does not split {extent} elements into {outputs} outputs",
    )
    return tuple(sliced(data, axis, *ends) for ends in itertools.pairwise(itertools.accumulate(split, initial=0)))


@operator("Expand", static="shape")
def expand(data: Any, shape: Sequence[int]) -> Any:
    check_room(shape := np.broadcast_shapes(data.shape, shape), data.dtype)
    return either.broadcast_to(placed_for(data, shape), shape)


@operator("Tile", since=6, static="repeats")
def tile(data: Any, repeats: Sequence[int]) -> Any:
    check(len(repeats) == data.ndim and min(repeats, default=0) >= 0, f"{repeats} are no repeats for {data.shape}")
    shape = [extent * count for extent, count in zip(data.shape, repeats, strict=True)]
    check_room(shape, data.dtype)
    return either.tile(placed_for(data, shape), repeats) if all(shape) else np.zeros(shape, data.dtype)


def _continued(data: Any, margins: Sequence[tuple[int, int]], mode: Any, shape: Sequence[int]) -> Any:
    check_room(shape, data.dtype)
    data = placed_for(data, shape)
    if all(max(pair) < extent for pair, extent in zip(margins, data.shape, strict=True)):
        return either.pad(data, margins, mode)
    for axis, pair in enumerate(margins):  # Our `pad` has no kernel for a margin that goes round more than once.
        data = either.take(data, np.pad(np.arange(data.shape[axis]), pair, mode), axis, mode="clip")
    return data


@operator("Pad", since=2, static="pads axes")
def pad(
    data: Any, pads: Sequence[int], value: Any = 0.0, axes: Sequence[int] | None = None, *, mode: str = "constant"
) -> Any:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    axes = normalize_axis_tuple(range(data.ndim) if axes is None else axes, data.ndim)
    check(len(pads) == 2 * len(axes), f"pads is {pads}, but must have two numbers for each of {len(axes)} axes")
    given = dict(zip(axes, zip(pads, pads[len(axes) :], strict=False), strict=True))
    margins = [given.get(axis, (0, 0)) for axis in range(data.ndim)]
    if mode != "constant":
        data = framed(data, [(min(before, 0), min(after, 0)) for before, after in margins])
        margins = [(max(before, 0), max(after, 0)) for before, after in margins]
        shape = [extent + sum(pair) for extent, pair in zip(data.shape, margins, strict=True)]
        if all(shape) and any(map(any, margins)):
            check(data.size, f"mode {mode!r} has nothing to repeat in shape {data.shape}")
            return _continued(data, margins, mode, shape)
    if not isinstance(value, Lazy):
        return framed(data, margins, np.asarray(0 if value is None or not np.size(value) else value).item())
    inside = framed(xp.ones(data.shape, bool), margins, False)
    return xp.where(inside, framed(data, margins), value.reshape(()) if value.size else data.dtype.type(0))


def _check_blocks(x: Any, blocksize: int, mode: str) -> None:
    check_choice("mode", mode, ("DCR", "CRD"))
    check(x.ndim == 4 and blocksize > 0, f"there are no blocks of size {blocksize} in shape {x.shape}")


@operator("DepthToSpace")
def depth_to_space(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    _check_blocks(x, blocksize, mode)
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        x = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * blocksize, width * blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Any, *, blocksize: int, mode: str = "DCR") -> Any:
    _check_blocks(x, blocksize, mode)
    (batch, channels), height, width = x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    x = x.reshape(batch, channels, height, blocksize, width, blocksize)
    x = x.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape(batch, channels * blocksize**2, height, width)


@operator("ConstantOfShape", static="shape")
def constant_of_shape(shape: Sequence[int], *, value: Any = None) -> Any:
    fill = np.float32(0) if value is None else value.reshape(())[()]
    return (maker_of(shape) if dtypes.supported(fill.dtype) else np).full(shape, fill)


@operator("Range", as_given=True)
def arange(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Any:
    first, last, step = start.item(), limit.item(), delta.item()
    check(step, "the step of a range is 0")
    count = max(math.ceil((last - first) / step) if is_float(start) else -((first - last) // step), 0)
    maker = xp if isinstance(start, Lazy) else maker_of([count])
    dtype = dtype_of(stash_type) if dtypes.is_half(start.dtype) else start.dtype
    return like(maker.arange(count, dtype=dtype) * step + first, start)


def _diagonals(x: Any, k: int) -> tuple[Any, int]:
    """The number of each element's diagonal, and `k` brought near to those."""
    rows, columns = x.shape[-2:]
    maker = xp if isinstance(x, Lazy) else np
    return maker.arange(columns) - maker.arange(rows)[:, None], max(-rows, min(k, columns))


@operator("EyeLike")
def eye_like(x: Any, *, dtype: int | None = None, k: int = 0) -> Any:
    check(x.ndim == 2, f"shape {x.shape} is not that of a matrix")
    return np.equal(*_diagonals(x, k)).astype(x.dtype if dtype is None else dtype_of(dtype))


@operator("Trilu", static="k")
def trilu(x: Any, k: Any = None, *, upper: int = 1) -> Any:
    check(x.ndim >= 2, f"shape {x.shape} is not that of matrices")
    kept = (np.greater_equal if upper else np.less_equal)(*_diagonals(x, number(k or 0)))
    return either.where(kept, x, x.dtype.type(0))
