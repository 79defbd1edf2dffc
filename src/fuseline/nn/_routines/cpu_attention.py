"""Attention on a CPU as one kernel that stores no scores, where no gradient is wanted."""

from typing import Any

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy
from fuseline.arrays.costs import is_small, target_of
from fuseline.arrays.loop_variant import with_scalar_offset
from fuseline.arrays.tracking import is_tracked
from fuseline.arrays.writing import blank, copied, in_c_order
from fuseline.codegen.templates.cpu import simd_attention
from fuseline.graph.ops import dtypes
from fuseline.graph.passes.products import suits_templates
from fuseline.nn._routines.fused_attention import BY_POSITION, FEW_QUERIES, as_bias, in_four_axes
from fuseline.numpy.core.templates import record_template
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import log


def _at_fixed_offset(x: Lazy) -> Any:
    """A launch holds its offsets, so a trace copies a slice of an array from outside, which may move between calls."""
    is_traced = log.tracer is not None and log.tracer.is_mine()
    if is_traced and x._storage.data is not None and x.size < log.whole(x._storage).size:
        return copied(x, order=tuple(range(x.ndim)), recorded=True)
    return with_scalar_offset(x)


def _with_dense_features(x: Lazy, dtype: Any) -> Any:
    x = _at_fixed_offset(x).astype(dtype, copy=False)
    return x if x._view.strides[-1] == 1 or x.shape[-1] == 1 else in_c_order(x)


def _with_dense_queries(mask: Any, dtype: Any) -> Any:
    bias = xp.atleast_2d(as_bias(_at_fixed_offset(mask), dtype))
    if bias._view.strides[-2] in (0, 1):
        return bias
    return copied(bias, order=(*range(bias.ndim - 2), bias.ndim - 1, bias.ndim - 2))


def attention_on_cpu(q: Any, k: Any, v: Any, mask: Any, start: Any, scale: float, nan_if_blind: bool) -> Any:
    """None where it does not apply. Under `vmap` the plain operations take a whole batch, and this would not."""
    arrays, dtype = [q, k, v], dtypes.widened(q.dtype)
    if log.transcripts or is_tracked(*arrays, mask) or isinstance(start, Lazy) or q.shape[-2] <= FEW_QUERIES:
        return None
    if any(x.dtype != q.dtype or not x.size or x.shape[-1] > simd_attention.WIDEST for x in arrays):
        return None
    if (target := target_of(*arrays)).simt or not suits_templates(target) or is_small(q.size * k.shape[-2]):
        return None
    batch = xp.broadcast_shapes(*(x.shape[:-2] for x in arrays))
    operands = [in_four_axes(_with_dense_features(x, dtype), batch, x.shape[-2:]) for x in arrays]
    if mask is not None:
        operands.append(in_four_axes(_with_dense_queries(mask, dtype), batch, (q.shape[-2], k.shape[-2])))
    operands.append(out := blank(operands, (*operands[0].shape[:3], v.shape[-1]), dtype, BY_POSITION))
    views = [x._view for x in operands]
    if any(view.shape[3] > 1 and view.strides[3] != 1 for view in views[:3]) or (
        mask is not None and views[3].strides[2] not in (0, 1)
    ):
        return None  # Joining the axes of a batch has copied one into another layout.
    if not all(recorder.has_ample_room(x._storage) for x in operands):
        return None  # A launch cannot be cut into tiles.
    arranged = simd_attention.arrange(views, start, nan_if_blind, target)
    record_template("attention", simd_attention.build, arranged, operands, [len(views) - 1], [dtype.type(scale)])
    return out.reshape(*batch, *out.shape[2:]).astype(q.dtype, copy=False)
