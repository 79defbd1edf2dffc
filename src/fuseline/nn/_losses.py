"""Losses. Each is in float32 or wider, and `reduction` is "mean", "sum" or "none"."""

from typing import Any

from fuseline import numpy as xp
from fuseline.errors import ArgumentError, BoundsError
from fuseline.graph.ops import dtypes
from fuseline.nn._activations import log_softmax
from fuseline.nn._arrays import array_of, widened
from fuseline.nn._shards import divisor
from fuseline.numpy.core.composing import require
from fuseline.numpy.core.creation import positions


def _reduced(losses: Any, reduction: str, count: Any = None) -> Any:
    if reduction not in ("mean", "sum", "none"):
        raise ArgumentError(f"reduction is {reduction!r}, but must be 'mean', 'sum' or 'none'")
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if count is None else losses.sum() / divisor(count, losses.size)


def _pair(name: str, given: Any, target: Any) -> tuple[Any, Any]:
    """Shapes that only broadcast are nearly always a mistake."""
    x, target = widened(given, name)[0], array_of(target, "biuf", f"the target of {name}")
    if x.shape != target.shape:
        raise ArgumentError(f"{name} needs equal shapes, but has an input of {x.shape} and a target of {target.shape}")
    return x, target.astype(x.dtype, copy=False)


def cross_entropy(
    logits: Any, target: Any, *, label_smoothing: float = 0.0, ignore_index: int = -100, reduction: str = "mean"
) -> Any:
    """The classes are on the last axis. `target` has their numbers, or with the logits' shape their probabilities."""
    x, target = widened(logits, "cross_entropy")[0], array_of(target, "iuf", "the target of cross_entropy")
    soft = dtypes.kind(target.dtype) == "f"
    if not x.ndim or target.shape != (x.shape if soft else x.shape[:-1]):
        raise ArgumentError(
            f"cross_entropy has logits of shape {x.shape}, so its target must be integers of shape {x.shape[:-1]} or "
            f"probabilities of shape {x.shape}, and not {target.dtype} of shape {target.shape}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing is {label_smoothing}, but must be from 0 to 1")
    logs, classes, count = log_softmax(x), x.shape[-1], None
    if soft:
        losses = -xp.where((target == 0) & xp.isinf(logs), 0, target.astype(x.dtype, copy=False) * logs).sum(-1)
    else:
        losses = -xp.where(positions((classes,), (1,), dtypes.INT32) == target[..., None], logs, 0).sum(-1)
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * logs.mean(-1)
    if soft:
        return _reduced(losses, reduction)
    counted = xp.asarray(target != ignore_index)
    losses, count = xp.where(counted, losses, 0), counted.sum(dtype=dtypes.INT32).astype(x.dtype)
    loss, valid = _reduced(losses, reduction, count), ~counted | ((target >= 0) & (target < classes))
    require(valid, BoundsError, f"a target of cross_entropy is no class from 0 to {classes - 1}", losses, loss)
    return loss


def binary_cross_entropy_with_logits(logits: Any, target: Any, *, reduction: str = "mean") -> Any:
    x, target = _pair("binary_cross_entropy_with_logits", logits, target)
    return _reduced((1 - target) * xp.logaddexp(x, 0) + target * xp.logaddexp(-x, 0), reduction)


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Any:
    x, target = _pair("mse_loss", prediction, target)
    return _reduced(xp.square(x - target), reduction)


def l1_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Any:
    x, target = _pair("l1_loss", prediction, target)
    return _reduced(abs(x - target), reduction)


def huber_loss(prediction: Any, target: Any, *, delta: float = 1.0, reduction: str = "mean") -> Any:
    x, target = _pair("huber_loss", prediction, target)
    if not delta > 0:
        raise ArgumentError(f"huber_loss's delta is {delta}, but must be over 0")
    gap = x - target
    losses = xp.where(abs(gap) < delta, 0.5 * gap * gap, delta * (abs(gap) - 0.5 * delta))
    return _reduced(losses.astype(x.dtype, copy=False), reduction)
