"""Resize and Upsample. The host works out from the shapes where each new place reads."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.nn._resampling import Taps, along_axes, cubic_weights, resampled
from fuseline.numpy.core.composing import along
from fuseline.onnx.operators.operands import check, check_choice, check_room, is_float, saturated
from fuseline.onnx.operators.table import operator

_TIE = 1e-6  # A position so near to half-way is taken to be there, since the scale was rounded.


class _Axis(NamedTuple):
    old: int
    new: int
    scale: float
    start: float = 0.0  # of the part that `tf_crop_and_resize` reads
    end: float = 1.0

    def is_kept(self) -> bool:
        return self == (self.old, self.old, 1, 0, 1)


def _half_pixel(x: Any, axis: _Axis) -> Any:
    return (x + 0.5) / axis.scale - 0.5


def _cropped(x: Any, axis: _Axis) -> Any:
    start, end, last = x.dtype.type(axis.start), x.dtype.type(axis.end), axis.old - 1
    return start * last + x * (end - start) * last / (axis.new - 1) if axis.new > 1 else x + (start + end) / 2 * last


_POSITIONS: dict[str, Callable[[Any, _Axis], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda x, axis: (axis.old - axis.new / axis.scale) / 2 + _half_pixel(x, axis),
    "pytorch_half_pixel": lambda x, axis: _half_pixel(x, axis) if axis.new > 1 else x,
    "align_corners": lambda x, axis: x * (axis.old - 1) / max(axis.new - 1, 1),
    "asymmetric": lambda x, axis: x / axis.scale,
    "tf_half_pixel_for_nn": lambda x, axis: (x + 0.5) / axis.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Any], Any]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Method(NamedTuple):
    mode: str
    positions: str = "asymmetric"
    rounding: str | None = None  # Before opset 11 it is down, but up on an axis that shrinks.
    slope: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False

    def at(self, axis: _Axis) -> Any:
        """ONNX Runtime works in float32, which decides some of the nearest places."""
        return _POSITIONS[self.positions](np.arange(axis.new, dtype="f" if self.mode == "nearest" else "d"), axis)


@functools.lru_cache(maxsize=256)
def _taps(method: _Method, axis: _Axis) -> Taps:
    if axis.is_kept():
        return Taps(np.arange(axis.old)[:, None], np.ones((axis.old, 1)), axis.old)
    at = method.at(axis)[:, None].astype(float)
    if method.mode == "nearest":
        places = _ROUNDINGS[method.rounding or ("ceil" if axis.scale < 1 else "floor")](at)
        return Taps(places.clip(0, axis.old - 1).astype(int), np.ones(at.shape), axis.old)
    squeeze, radius = min(axis.scale, 1) if method.antialias else 1, 1 if method.mode == "linear" else 2
    reach = math.ceil(radius / squeeze)
    places = np.floor(at) + np.arange(1 - reach, 1 + reach)
    distances = np.minimum(abs(places - at) * squeeze, radius)
    weights = 1 - distances if method.mode == "linear" else cubic_weights(distances, method.slope)
    if method.exclude_outside:
        weights = np.where((places < 0) | (places >= axis.old), 0, weights)
    totals = weights.sum(1, keepdims=True)
    return Taps(places.clip(0, axis.old - 1).astype(int), weights / np.where(totals, totals, 1), axis.old)


def _nearest(x: Any, axis: int, taps: Taps) -> Any:
    return taps.taken(x, axis).squeeze(axis + 1)


def _resized(x: Any, axes: Sequence[_Axis], method: _Method) -> Any:
    check_choice("mode", method.mode, ("nearest", "linear", "cubic"))
    check_room(shape := [axis.new for axis in axes], x.dtype)
    if not all(shape):
        return xp.zeros(shape, x.dtype)
    check(x.size, f"nothing can be read from shape {x.shape}")
    images, tables = as_array(x)[None, None], [_taps(method, axis) for axis in axes]  # `nn` leaves two axes alone.
    if method.mode == "nearest":
        return along_axes(_nearest, images, tables)[0, 0]
    if is_float(x):
        return resampled(images, tables)[0, 0]
    real = images.astype(np.promote_types(x.dtype, np.float32))
    return saturated(np.rint(resampled(real, tables)[0, 0]), x.dtype)


def _by_scales(extents: Sequence[int], scales: Sequence[float]) -> list[_Axis]:
    """The product is rounded to float32, so that 0.7 of 10 places are 7."""
    fit = len(scales) == len(extents) and all(0 < scale < math.inf for scale in scales)
    check(fit, f"the scales are {scales}, but must be {len(extents)} numbers over 0")
    return [_Axis(old, int(np.float32(old * scale)), scale) for old, scale in zip(extents, scales, strict=True)]


def _by_sizes(extents: Sequence[int], sizes: Sequence[int], policy: str) -> list[_Axis]:
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    check(len(sizes) == len(extents) and min(sizes) >= 0, f"the sizes are {sizes}, but must be {len(extents)} extents")
    scales = [new / old if old else 1 for old, new in zip(extents, sizes, strict=True)]
    if policy == "stretch":
        return list(map(_Axis, extents, sizes, scales))
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [_Axis(old, int(scale * old + 0.5), scale) for old in extents]


@operator("Upsample", since=7, static="scales")
@operator("Resize", since=10, static="scales")
def upsample(x: Any, scales: Sequence[float], *, mode: str = "nearest") -> Any:
    return _resized(x, _by_scales(x.shape, scales), _Method(mode))


@operator("Resize", since=11, static="roi scales sizes")
def resize(
    x: Any,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    check_choice("coordinate_transformation_mode", positions := coordinate_transformation_mode, _POSITIONS)
    check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    check(bool(scales) != bool(sizes), "either the scales or the sizes must be given")
    axes = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    extents = [x.shape[axis] for axis in axes]
    changed = _by_sizes(extents, sizes, keep_aspect_ratio_policy) if sizes else _by_scales(extents, scales or ())
    if crops := positions == "tf_crop_and_resize":
        roi = roi or [0.0] * len(axes) + [1.0] * len(axes)
        check(
            len(roi) == 2 * len(axes) and all(map(math.isfinite, roi)), f"the roi {roi} is no box of {len(axes)} axes"
        )
        changed = [axis._replace(start=roi[n], end=roi[len(axes) + n]) for n, axis in enumerate(changed)]
    found = dict(zip(axes, changed, strict=True))
    method = _Method(mode, positions, nearest_mode, cubic_coeff_a, bool(antialias), bool(exclude_outside))
    result = _resized(x, [found.get(axis, _Axis(n, n, 1)) for axis, n in enumerate(x.shape)], method)
    for place, axis in found.items() if crops and result.size else ():
        if (outside := ((at := method.at(axis)) < 0) | (at > axis.old - 1)).any():
            result = xp.where(along(as_array(outside), place, x.ndim), x.dtype.type(extrapolation_value), result)
    return result
