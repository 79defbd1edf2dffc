"""Clip gradients. The results are new arrays, in containers of the same structure."""

import functools
import operator
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.arrays.tracking import alias
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ops import dtypes
from fuseline.runtime.stepping import steps
from fuseline.transforms.containers import leaves, map_leaves


def _require_limit(limit: Any) -> None:
    if (type(limit) in (int, float) or issubclass(type(limit), np.number)) and not limit >= 0:
        raise ArgumentError(f"gradients cannot be clipped to {limit!r}; the limit must be 0 or more")


def _array(gradient: Any) -> Any:
    try:
        return as_array(gradient)
    except NeedsHost:
        raise ArgumentTypeError(f"clipping takes what fl.grad gave, and not a {type(gradient).__name__}") from None


def _wide(gradient: Any) -> Any:
    return alias(array := _array(gradient)).astype(dtypes.widened(array.dtype), copy=False)


def clip_by_norm(gradients: Any, max_norm: Any) -> tuple[Any, Any]:
    """The gradients, scaled so that together their Euclidean norm is at most this, and the norm that they had."""
    _require_limit(max_norm)
    if not (found := leaves(gradients)):
        raise ArgumentError("there are no gradients to clip")
    with steps.held():
        norm = xp.sqrt(functools.reduce(operator.add, [xp.square(_wide(g)).sum() for g in found.values()]))
        scale = xp.minimum(max_norm / (norm + 1e-6), 1)
        return map_leaves(
            lambda _, g: ((x := _wide(g)) * scale.astype(x.dtype)).astype(xp.result_type(g)), gradients
        ), norm


def clip_by_value(gradients: Any, limit: Any) -> Any:
    _require_limit(limit)
    with steps.held():
        return map_leaves(lambda _, g: xp.clip(x := _array(g), -limit, limit).astype(x.dtype, copy=False), gradients)
