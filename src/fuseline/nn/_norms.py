"""Normalisation. Statistics are taken in float32 or wider, and the result has the input's dtype."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.tracking import untracked
from fuseline.errors import ArgumentError
from fuseline.nn._arrays import counts, floating, require_extent, widened
from fuseline.nn._module import Module
from fuseline.nn._shards import elements_in_all, pooled
from fuseline.optim._rules import require_range


def scaled(x: Any, weight: Any, bias: Any, dtype: Any) -> Any:
    x = x if weight is None else x * weight.astype(x.dtype, copy=False)
    return (x if bias is None else x + bias.astype(x.dtype, copy=False)).astype(dtype, copy=False)


def standardised(x: Any, axes: tuple[int, ...], eps: Any) -> tuple[Any, Any, Any]:
    """With its mean, and the inverse of its deviation."""
    centred = x - (mean := x.mean(axes, keepdims=True))
    inverse = 1 / xp.sqrt(xp.square(centred).mean(axes, keepdims=True) + eps)
    return centred * inverse, mean, inverse


def over_root_mean_square(x: Any, axes: tuple[int, ...], eps: float) -> Any:
    return x * (1 / xp.sqrt(xp.square(x).mean(axes, keepdims=True) + eps))


def _by_feature(values: Any, x: Any) -> Any:
    return values.reshape(x.shape[1], *[1] * (x.ndim - 2))


def batch_statistics(x: Any) -> tuple[Any, Any]:
    """The mean and the variance of each feature."""
    mean = x.mean(axes := (0, *range(2, x.ndim)))
    return mean, xp.square(x - _by_feature(mean, x)).mean(axes)


def batch_normalised(x: Any, mean: Any, variance: Any, weight: Any, bias: Any, eps: float, dtype: Any) -> Any:
    scale = scaled(1 / xp.sqrt(variance + eps), weight, None, x.dtype)
    bias = None if bias is None else _by_feature(bias, x)
    return scaled(x - _by_feature(mean, x), _by_feature(scale, x), bias, dtype)


class _OverLastAxes(Module):
    def __init__(self, shape: int | Sequence[int], eps: float | None, weight: bool, bias: bool, dtype: Any) -> None:
        self._shape, self.eps = tuple(shape) if isinstance(shape, Sequence) else (shape,), eps
        dtype = floating(dtype)
        for extent in self._shape or [shape]:
            counts(type(self).__name__, normalized_shape=extent)
        self.weight = xp.ones(self._shape, dtype) if weight else None
        self.bias = xp.zeros(self._shape, dtype) if weight and bias else None

    def _axes(self, x: Any) -> tuple[int, ...]:
        for axis, extent in enumerate(self._shape, -len(self._shape)):
            require_extent(type(self).__name__, x, axis, extent)
        return tuple(range(-len(self._shape), 0))


class LayerNorm(_OverLastAxes):
    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        require_range("LayerNorm's eps", eps)
        super().__init__(normalized_shape, eps, elementwise_affine, bias, dtype)

    def forward(self, x: Any) -> Any:
        x, dtype = widened(x, "LayerNorm")
        return scaled(standardised(x, self._axes(x), self.eps)[0], self.weight, self.bias, dtype)


class RMSNorm(_OverLastAxes):
    """With no `eps`, it is the epsilon of float32 or float64."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        if eps is not None:
            require_range("RMSNorm's eps", eps)
        super().__init__(normalized_shape, eps, elementwise_affine, False, dtype)

    def forward(self, x: Any) -> Any:
        x, dtype = widened(x, "RMSNorm")
        eps = float(np.finfo(x.dtype).eps) if self.eps is None else self.eps
        return scaled(over_root_mean_square(x, self._axes(x), eps), self.weight, None, dtype)


class BatchNorm(Module):
    """Over all axes but axis 1, so it stands for PyTorch's of any rank."""

    _not_kept = ("num_batches_tracked",)
    running_mean: Any
    running_var: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        counts("BatchNorm", num_features=num_features)
        require_range("BatchNorm's eps", eps)
        require_range("BatchNorm's momentum", momentum)
        self.eps, self.momentum, dtype = eps, momentum, floating(dtype)
        self.weight = xp.ones(num_features, dtype) if affine else None
        self.bias = xp.zeros(num_features, dtype) if affine else None
        self.register_buffer("running_mean", xp.zeros(num_features, dtype))
        self.register_buffer("running_var", xp.ones(num_features, dtype))

    def forward(self, x: Any) -> Any:
        x, dtype = widened(x, "BatchNorm")
        require_extent("BatchNorm", x, 1, features := len(self.running_mean))
        if self.training:
            if (count := elements_in_all(x.size // features)) < 2:
                raise ArgumentError(f"BatchNorm needs two values of each feature to train on, but has shape {x.shape}")
            mean, variance = pooled(*batch_statistics(x))
            for kept, now in ((self.running_mean, mean), (self.running_var, variance * (count / (count - 1)))):
                kept[...] = kept + self.momentum * (untracked(now) - kept)
        else:
            mean, variance = (kept.astype(x.dtype, copy=False) for kept in (self.running_mean, self.running_var))
        return batch_normalised(x, mean, variance, self.weight, self.bias, self.eps, dtype)
