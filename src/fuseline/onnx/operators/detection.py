"""Non-maximum suppression. Each round picks one box for every image and class at once."""

from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.arrays.tracking import untracked
from fuseline.onnx.operators.operands import check, check_shape, number
from fuseline.onnx.operators.table import operator


def _corners(boxes: Any, centred: int) -> tuple[Any, Any]:
    """The lowest and the highest."""
    first, second = boxes[..., :2], boxes[..., 2:]
    return (
        (first - second / 2, first + second / 2) if centred else (xp.minimum(first, second), xp.maximum(first, second))
    )


def _area(low: Any, high: Any) -> Any:
    sides = xp.maximum(high - low, 0)
    return sides[..., 0] * sides[..., 1]


@operator("NonMaxSuppression", static="most overlap least_score")
def non_max_suppression(
    boxes: Any,
    scores: Any,
    most: Any = None,
    overlap: Any = None,
    least_score: Any = None,
    *,
    center_point_box: int = 0,
) -> Any:
    """A row for each box that is kept, with its image, its class and its number."""
    check(scores.ndim == 3, f"the scores must have the shape (batch, classes, boxes), and not {scores.shape}")
    check_shape("boxes", boxes, len(scores), count := scores.shape[2], 4)
    check(0 <= (overlap := number(overlap or 0)) <= 1, f"iou_threshold is {overlap}, but must be from 0 to 1")
    scores, (low, high) = untracked(as_array(scores)), _corners(untracked(as_array(boxes))[:, None], center_point_box)
    left, picks = scores >= -np.inf if least_score is None else scores > number(least_score), list[Any]()
    while len(picks) < number(most or 0) and left.any():
        top = xp.where(left, scores, -np.inf).max(2, keepdims=True)
        best = (left & (scores == top)).argmax(2, keepdims=True)
        picks.append(xp.where(left.any(2, keepdims=True), best, -1))
        start, end = (xp.take_along_axis(corner, best[..., None], 2) for corner in (low, high))
        shared = _area(xp.maximum(low, start), xp.minimum(high, end))
        is_near = (shared > 0) & (shared / (_area(low, high) + _area(start, end) - shared) > overlap)
        left = left & ~is_near & (xp.arange(count) != best)
    if not picks:
        return np.zeros((0, 3), np.int64)
    images, classes, rounds = xp.nonzero((picked := xp.concatenate(picks, 2)) >= 0)
    return xp.stack([images, classes, picked[images, classes, rounds]], 1)
