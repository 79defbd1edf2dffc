"""Resize images one axis at a time. Each new place is a weighted sum of a few old ones, which the host works out.

The gradient is such a sum too, with the table turned round, so nothing is scattered. Positions are PyTorch's.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.errors import ArgumentError
from fuseline.nn._arrays import array_of, wide
from fuseline.nn._module import Module
from fuseline.nn._windows import per_axis, sizes

_CUBIC = -0.75  # the slope of the cubic kernel at a distance of 1
_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}  # The other modes take any number of axes.
_MODES = ("nearest", "nearest-exact", "area", *_RANKS)


class Taps(NamedTuple):
    """Both arrays have a row for each new place. A row that needs fewer taps repeats one, with the weight 0."""

    places: NDArray[Any]
    weights: NDArray[Any]
    extent: int  # of the old axis

    def changes_nothing(self) -> bool:
        same = self.places == np.arange(len(self.places))[:, None]
        return len(self.places) == self.extent and bool((same | (self.weights == 0)).all())

    def turned(self) -> "Taps":
        """For each old place, the new ones that read it."""
        rows, columns = np.nonzero(self.weights)
        order = np.argsort(self.places[rows, columns], kind="stable")
        rows, old, weights = rows[order], self.places[rows, columns][order], self.weights[rows, columns][order]
        ranks = np.arange(len(old)) - np.searchsorted(old, old)
        turned = Taps(np.zeros(shape := (self.extent, ranks.max() + 1), int), np.zeros(shape), len(self.places))
        turned.places[old, ranks], turned.weights[old, ranks] = rows, weights
        return turned

    def taken(self, x: Any, axis: int) -> Any:
        """The axis becomes two: the new places, and the taps of each."""
        return xp.take(x, self.places.astype(np.int32), axis, mode="clip")


def area_taps(old: int, new: int) -> Taps:
    places = np.arange(new)[:, None]
    starts, stops = places * old // new, -(-(places + 1) * old // new)
    taps = starts + np.arange((stops - starts).max())
    return Taps(np.minimum(taps, stops - 1), (taps < stops) / (stops - starts), old)


def cubic_weights(distances: Any, slope: float = _CUBIC) -> Any:
    """For distances from 0 to 2, in real arrays or in ours."""
    near = ((slope + 2) * distances - (slope + 3)) * distances**2 + 1
    return (distances <= 1) * near + (distances > 1) * (slope * (distances - 1) * (distances - 2) ** 2)


@lru_cache(maxsize=256)
def _taps(mode: str, old: int, new: int, step: float, align_corners: bool) -> Taps:
    """`step` is the distance between two new places, in old ones."""
    places = np.arange(new)[:, None]
    if mode == "area" or (new == old and mode != "bicubic" and mode in _RANKS):
        return area_taps(old, new)
    if mode not in _RANKS:  # PyTorch rounds these positions to float32, which decides some of them.
        found = (places + 0.5 * (mode == "nearest-exact")).astype(np.float32) * np.float32(step)
        return Taps(np.minimum(found.astype(int), old - 1), np.ones((new, 1)), old)
    at = places * ((old - 1) / max(new - 1, 1)) if align_corners else (places + 0.5) * step - 0.5
    if mode == "bicubic":
        taps = np.floor(at) + np.arange(-1, 3)
        return Taps(taps.clip(0, old - 1).astype(int), cubic_weights(abs(taps - at)), old)
    taps = np.floor(at := at.clip(0, old - 1)) + np.arange(2)
    return Taps(taps.clip(0, old - 1).astype(int), 1 - abs(taps - at), old)


def _weighted(x: Any, axis: int, taps: Taps) -> Any:
    def backward(g: Any, *_: Any) -> Any:
        return _weighted(g, axis, taps.turned())

    if is_tracked(x):
        return with_gradient("interpolate", partial(_weighted, axis=axis, taps=taps), backward, (x,))
    weights = xp.array(taps.weights.reshape(*taps.weights.shape, *[1] * (x.ndim - axis - 1)), x.dtype)
    return as_array(xp.where(weights == 0, 0, taps.taken(x, axis) * weights).sum(axis + 1))


def along_axes(function: Callable[[Any, int, Taps], Any], x: Any, tables: Sequence[Taps]) -> Any:
    """Apply `function(x, axis, taps)` to each axis after the channels. The result is laid out as `x` is."""
    order = x._view.memory_order()
    result = given = x.transpose(order)
    for axis, taps in enumerate(tables, 2):
        if not taps.changes_nothing():
            result = function(result, order.index(axis), taps)
    return (result.copy() if result is given else result).transpose(np.argsort(order).tolist())


def resampled(x: Any, tables: Sequence[Taps]) -> Any:
    return along_axes(_weighted, wide(x), tables).astype(x.dtype, copy=False)


def _check_options(name: str, size: Any, scale_factor: Any, mode: str, align_corners: bool | None) -> None:
    if mode not in _MODES:
        raise ArgumentError(f"{name}'s mode is {mode!r}, but must be one of {', '.join(map(repr, _MODES))}")
    if align_corners is not None and mode not in _RANKS:
        raise ArgumentError(f"{name}'s align_corners is for the modes {', '.join(_RANKS)}, and not for {mode!r}")
    if (size is None) == (scale_factor is None):
        raise ArgumentError(f"{name} takes either a size or a scale_factor, and was given {size} and {scale_factor}")


def _scaled_extent(extent: int, factor: Any) -> int:
    if not isinstance(factor, int | float | np.integer | np.floating) or not 1 <= extent * factor < math.inf:
        raise ArgumentError(
            f"interpolate's scale_factor is {factor!r}, but must be a number that leaves something of {extent} places"
        )
    return math.floor(extent * float(factor))


def interpolate(
    x: Any,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Any:
    """Resize the axes after the batch and the channels, to a size or by a factor."""
    _check_options("interpolate", size, scale_factor, mode, align_corners)
    old = (x := array_of(x, "f", "the input of interpolate")).shape[2:]
    if len(old) != _RANKS.get(mode, len(old)) or not min(old, default=0):
        axes = _RANKS.get(mode, "one or more")
        raise ArgumentError(
            f"interpolate's mode {mode!r} takes a batch, channels and {axes} axes that are not empty, and not {x.shape}"
        )
    factors = () if scale_factor is None else per_axis("interpolate", "scale_factor", scale_factor, len(old))
    new = tuple(map(_scaled_extent, old, factors)) or sizes("interpolate", "size", size, len(old))
    steps = [1 / float(factor) for factor in factors if not recompute_scale_factor] or np.divide(old, new).tolist()
    return resampled(x, [_taps(mode, *axis, bool(align_corners)) for axis in zip(old, new, steps, strict=True)])


class Upsample(Module):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        _check_options("Upsample", size, scale_factor, mode, align_corners)
        self._options = size, scale_factor, mode, align_corners, recompute_scale_factor

    def forward(self, x: Any) -> Any:
        return interpolate(x, *self._options)
