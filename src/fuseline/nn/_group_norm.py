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


def group_normalised(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    grouped = (groups, x.shape[1] // groups)

    def by_group(values: Any) -> Any:
        """The means, with the shape (batch, groups, 1)."""
        return values.mean(tuple(range(2, x.ndim))).reshape(len(x), *grouped).mean(2, keepdims=True)

    def by_channel(values: Any) -> Any:
        return xp.broadcast_to(values, (len(x), *grouped)).reshape(*x.shape[:2], *[1] * (x.ndim - 2))

    # Any shift gives the same result, so this one needs no gradient. What is left of the mean carries that.
    shifted = x - by_channel(by_group(untracked(x)))
    mean = by_group(shifted)
    scale = 1 / xp.sqrt(xp.maximum(by_group(xp.square(shifted)) - mean * mean, 0) + eps)
    scale = scale if weight is None else scale * weight.astype(x.dtype, copy=False).reshape(grouped)
    bias = 0 if bias is None else bias.astype(x.dtype, copy=False).reshape(grouped)
    return shifted * by_channel(scale) + by_channel(bias - mean * scale)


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

    def forward(self, x: Any) -> Any:
        x, dtype = widened(x, "GroupNorm")
        require_extent("GroupNorm", x, 1, self._channels)
        return group_normalised(x, self._groups, self.weight, self.bias, self.eps).astype(dtype, copy=False)
