"""Attention and rotary embeddings."""

import functools
import math
from typing import Any

import numpy as np
import onnx

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.errors import ArgumentError
from fuseline.nn._arrays import wide
from fuseline.nn._attention import attend
from fuseline.onnx.operators.operands import check, check_broadcasts, check_shape, framed, like
from fuseline.onnx.operators.table import operator


def in_heads(x: Any, heads: int | None) -> Any:
    """With the axes batch, head, position and feature."""
    if x.ndim == 4:
        return as_array(x)
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise ArgumentError(f"shape {x.shape} cannot be split into {heads} heads")
    return as_array(x).reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def side_by_side(heads: Any) -> Any:
    """With the axes batch, position and feature."""
    batch, count, positions, width = heads.shape
    return heads.swapaxes(1, 2).reshape(batch, positions, count * width)


def attend_in_groups(q: Any, k: Any, v: Any, mask: Any, start: int | None, scale: float | None) -> Any:
    """Several heads of queries may share one of keys and values."""
    (batch, heads, queries, width), (_, groups, keys, _) = q.shape, k.shape
    fit = groups and not heads % groups and k.shape == (batch, groups, keys, width) and k.shape[:3] == v.shape[:3]
    check(fit and q.dtype == k.dtype, f"the query, key and value do not fit: {q.shape}, {k.shape} and {v.shape}")
    check_broadcasts("the mask", mask, (batch, heads, queries, keys))
    if groups != heads:
        k, v = (each.repeat(heads // groups, 1) for each in (k, v))
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale
    return attend(q, k, like(v, q), None if mask is None else as_array(mask), start, scale, None)


@operator("Attention")
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    lengths: Any = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    outputs: int,
) -> Any:
    """What needs the scores themselves is left to ONNX's function."""
    if outputs > 3 or softcap or (softmax_precision == onnx.TensorProto.DOUBLE and query.dtype != np.float64):
        raise NeedsHost
    check((past_key is None) == (past_value is None), "past_key and past_value must be given together")
    check(past_key is None or lengths is None, "nonpad_kv_seqlen cannot be given with past_key")
    check(min(left_window_size, right_window_size) >= -1, "a window's size must be at least -1")
    q, k, v = in_heads(query, q_num_heads), in_heads(key, kv_num_heads), in_heads(value, kv_num_heads)
    if past_key is not None:
        k, v = xp.concatenate([past_key, k], 2), xp.concatenate([past_value, v], 2)
    queries, keys, start, seen = q.shape[2], k.shape[2], 0 if past_key is None else past_key.shape[2], []
    if mask is not None and mask.ndim and mask.shape[-1] < keys:
        margins = [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])]
        mask = (
            framed(mask, margins, False) if mask.dtype == bool else framed(mask.astype(wide(q).dtype), margins, -np.inf)
        )
    if lengths is not None:
        check_shape("nonpad_kv_seqlen", lengths, len(q))
        start = (lengths := as_array(lengths).reshape(-1, 1, 1, 1)) - queries
        seen.append(xp.arange(keys) < lengths)
    reach = 0 if is_causal and lengths is not None else right_window_size
    for size, sign in ((left_window_size, -1), (reach, 1)):
        if size >= 0:
            seen.append(sign * (xp.arange(keys) - xp.arange(queries)[:, None] - start) <= size)
    if seen:
        allowed = functools.reduce(np.logical_and, seen)
        hidden = False if mask is None or mask.dtype == bool else -np.inf
        mask = allowed if mask is None else xp.where(allowed, wide(mask), hidden)
    heads = attend_in_groups(q, k, v, mask, start if is_causal and lengths is None else None, scale)
    return heads if query.ndim == 4 else side_by_side(heads), k, v


@operator("RotaryEmbedding")
def rotary_embedding(
    x: Any,
    cosines: Any,
    sines: Any,
    positions: Any = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Any:
    heads = wide(in_heads(x, num_heads))
    half, odd = divmod(turned := rotary_embedding_dim or heads.shape[3], 2)
    check(not odd and 0 <= turned <= heads.shape[3], f"{turned} of {heads.shape[3]} features cannot be turned in pairs")
    cos, sin = (wide(as_array(each) if positions is None else xp.take(each, positions, 0)) for each in (cosines, sines))
    for each in (cos, sin):
        check(each.ndim == 3 and each.shape[2] == half, f"a cache must have {half} angles for each position")
        check_broadcasts("a cache", each, (len(heads), heads.shape[2], half))
    cos, sin = cos[:, None], sin[:, None]
    parts = (slice(0, turned, 2), slice(1, turned, 2)) if interleaved else (slice(half), slice(half, turned))
    a, b = (heads[..., part] for part in parts)
    pairs = xp.stack([cos * a - sin * b, sin * a + cos * b], -1 if interleaved else -2).reshape(*a.shape[:3], turned)
    result = like(pairs if turned == heads.shape[3] else xp.concatenate([pairs, heads[..., turned:]], -1), x)
    return result if x.ndim == 4 else side_by_side(result)
