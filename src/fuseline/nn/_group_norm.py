"""Normalisation over groups of channels.

Sums are taken for each channel first and for each group afterwards, so that passes over the images run along whole rows
of channels, and the gradient needs one pass of sums.
"""

from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.tracking import untracked
from fuseline.errors import ArgumentError
from fuseline.nn._arrays import counts, floating, require_extent, widened
from fuseline.nn._module import Module
from fuseline.optim._rules import require_range


class GroupNorm(Module):
    """Statistics are taken in float32 or wider, and the result has the input's dtype."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, dtype: Any = np.float32
    ) -> None:
        counts("GroupNorm", num_groups=num_groups, num_channels=num_channels)
        require_range("GroupNorm's eps", eps)
        if num_channels % num_groups:
            raise ArgumentError(f"GroupNorm's {num_groups} groups must divide its {num_channels} channels")
        self._groups, self._channels, self.eps, dtype = num_groups, num_channels, eps, floating(dtype)
        self.weight = xp.ones(num_channels, dtype) if affine else None
        self.bias = xp.zeros(num_channels, dtype) if affine else None

    def _mean(self, x: Any) -> Any:
        """Of each channel's group, with the shape (batch, groups, 1)."""
        means = x.mean(tuple(range(2, x.ndim)))
        return means.reshape(len(x), self._groups, self._channels // self._groups).mean(2, keepdims=True)

    def forward(self, x: Any) -> Any:
        x, dtype = widened(x, "GroupNorm")
        require_extent("GroupNorm", x, 1, self._channels)
        grouped = (self._groups, self._channels // self._groups)

        def by_channel(values: Any) -> Any:
            return xp.broadcast_to(values, (len(x), *grouped)).reshape(*x.shape[:2], *[1] * (x.ndim - 2))

        # Any shift gives the same result, so this one needs no gradient. What is left of the mean carries that.
        shifted = x - by_channel(self._mean(untracked(x)))
        mean = self._mean(shifted)
        scale = 1 / xp.sqrt(xp.maximum(self._mean(xp.square(shifted)) - mean * mean, 0) + self.eps)
        scale = scale if self.weight is None else scale * self.weight.astype(x.dtype, copy=False).reshape(grouped)
        bias = 0 if self.bias is None else self.bias.astype(x.dtype, copy=False).reshape(grouped)
        return (shifted * by_channel(scale) + by_channel(bias - mean * scale)).astype(dtype, copy=False)
