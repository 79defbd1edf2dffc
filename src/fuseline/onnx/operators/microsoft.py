"""Operators that ONNX Runtime's optimiser writes into transformers. ONNX has no reference for them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fuseline import nn
from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.nn._arrays import wide
from fuseline.onnx.operators.activations import swish
from fuseline.onnx.operators.attention import attend_in_groups, in_heads, side_by_side
from fuseline.onnx.operators.norms import layer_normalization, rms_normalization
from fuseline.onnx.operators.operands import check, check_choice, check_shape, like
from fuseline.onnx.operators.products import matmul, times
from fuseline.onnx.operators.quantised import dynamic_quantize, matmul_integer, spread
from fuseline.onnx.operators.table import operator


def _plus(x: Any, *terms: Any) -> Any:
    return sum((wide(term) for term in terms if term is not None), wide(x))


@operator("com.microsoft.BiasGelu")
def bias_gelu(x: Any, bias: Any) -> Any:
    return like(nn.gelu(_plus(x, bias)), x)


@operator("com.microsoft.FastGelu")
def fast_gelu(x: Any, bias: Any = None) -> Any:
    return like(nn.gelu(_plus(x, bias), "tanh"), x)


@operator("com.microsoft.QuickGelu")
def quick_gelu(x: Any, *, alpha: float = 1.702) -> Any:
    return swish(x, alpha=alpha)


@operator("com.microsoft.FusedMatMul")
def fused_matmul(
    a: Any, b: Any, *, alpha: float = 1, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0
) -> Any:
    def turned(x: Any, batch: int, last: int) -> Any:
        x = xp.moveaxis(x, 0, -2) if batch else x
        return x.mT if last and x.ndim > 1 else x

    return like(times(matmul(turned(a, transBatchA, transA), turned(b, transBatchB, transB)), alpha), a)


@operator("com.microsoft.SkipLayerNormalization")
def skip_layer_normalization(
    x: Any, skip: Any, scale: Any, shift: Any = None, bias: Any = None, *, epsilon: float = 1e-12
) -> Any:
    result, *statistics = layer_normalization(total := _plus(x, skip, bias), scale, shift, epsilon=epsilon)
    return like(result, x), *statistics, like(total, x)


@operator("com.microsoft.SkipSimplifiedLayerNormalization")
def skip_rms_normalization(x: Any, skip: Any, scale: Any, bias: Any = None, *, epsilon: float = 1e-12) -> Any:
    """The second and third outputs are for training, and ONNX Runtime does not give them either."""
    return rms_normalization(total := _plus(x, skip, bias), scale, epsilon=epsilon), None, None, like(total, x)


@operator("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalization(
    ids: Any,
    segments: Any,
    of_words: Any,
    of_positions: Any,
    of_segments: Any,
    scale: Any,
    shift: Any,
    mask: Any = None,
    positions: Any = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Any:
    """The second output is the length of each sequence."""
    check(ids.ndim == 2, f"the ids must have the shape (batch, positions), and not {ids.shape}")
    tables = (of_words, ids), (of_positions, xp.arange(ids.shape[1]) if positions is None else positions)
    total = _plus(*(xp.take(*pair, 0) for pair in (*tables, (of_segments, segments)) if pair[1] is not None))
    lengths = xp.zeros(len(ids), "int32") if mask is None else (as_array(mask) == 1).sum(1, "int32")
    return like(layer_normalization(total, scale, shift, epsilon=epsilon)[0], scale), lengths, like(total, scale)


def _attended(
    parts: Sequence[Any],
    padding: Any,
    bias: Any,
    *,
    mask_filter_value: float = -10000.0,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    outputs: int,
) -> Any:
    """`padding` has each sequence's length, or else is 0 for each key that is hidden."""
    check(outputs == 1, "attention of com.microsoft gives no cache here")
    q, k, v = (in_heads(part, num_heads) for part in parts)
    check(not unidirectional or q.shape[2] == k.shape[2], "causal attention needs as many queries as keys")
    if padding is not None:
        shapes = (len(q),), (len(q), k.shape[2]), (len(q), q.shape[2], k.shape[2])
        check_choice("the mask's shape", padding.shape, shapes)
        seen = xp.arange(k.shape[2]) < padding[:, None] if padding.ndim == 1 else padding > 0
        seen = seen[:, None, None] if seen.ndim == 2 else seen[:, None]
        bias = _plus(xp.where(seen, np.float32(0), np.float32(mask_filter_value)), bias)
    return side_by_side(attend_in_groups(q, k, v, bias, 0 if unidirectional else None, scale or None))


@operator("com.microsoft.Attention")
def attention(
    x: Any,
    weight: Any,
    bias: Any = None,
    padding: Any = None,
    past: Any = None,
    score_bias: Any = None,
    *,
    do_rotary: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    outputs: int,
    **options: Any,
) -> Any:
    check(past is None and not do_rotary, "attention of com.microsoft takes no cache and no rotation here")
    joined, sizes = matmul(x, weight), qkv_hidden_sizes or [weight.shape[-1] // 3] * 3
    check(len(sizes) == 3 and min(sizes) > 0 and sum(sizes) == weight.shape[-1], f"{sizes} do not split the weight")
    parts = xp.split(joined if bias is None else joined + bias, [sizes[0], sizes[0] + sizes[1]], -1)
    return _attended(parts, padding, score_bias, outputs=outputs, **options)


@operator("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    q: Any,
    k: Any,
    v: Any,
    bias: Any = None,
    padding: Any = None,
    score_bias: Any = None,
    *,
    outputs: int,
    **options: Any,
) -> Any:
    parts = [q, k, v]
    check(all(x is not None and x.ndim == 3 for x in parts), "the query, key and value must each have three axes")
    if bias is not None:
        check_shape("the bias", bias, sum(x.shape[2] for x in parts))
        parts = list(map(np.add, parts, xp.split(bias, [q.shape[2], q.shape[2] + k.shape[2]])))
    return _attended(parts, padding, score_bias, outputs=outputs, **options)


@operator("com.microsoft.MatMulIntegerToFloat")
def integers_to_float(
    a: Any, b: Any, a_scale: Any, b_scale: Any, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Any:
    check(a_scale.size == 1 or a_scale.ndim > 1, "the scale of A must be one number")
    sums = matmul_integer(a, b, a_zero, b_zero).astype(np.float32)
    return like(_plus(sums * (wide(a_scale) * wide(b_scale)), bias), b_scale)


@operator("com.microsoft.DynamicQuantizeMatMul")
def dynamic_quantize_matmul(a: Any, b: Any, b_scale: Any, b_zero: Any = None, bias: Any = None) -> Any:
    a, a_scale, a_zero = dynamic_quantize(a)
    return integers_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _unpacked(x: Any, rows: int, count: int, bits: int) -> Any:
    """So many numbers from the bytes of each row, lowest bits first."""
    parts = as_array(x).reshape(rows, -1, 1) >> xp.arange(0, 8, bits, dtype=np.uint8) & ((1 << bits) - 1)
    check(parts.size >= rows * count, f"shape {x.shape} has too few bytes for {rows} rows of {count} numbers")
    return parts.reshape(rows, -1)[:, :count].astype(np.float32)


@operator("com.microsoft.MatMulNBits")
def matmul_n_bits(
    a: Any,
    b: Any,
    scales: Any,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: int = 4,
    block_size: int,
) -> Any:
    """`accuracy_level` permits a coarser product, and this one is never coarser."""
    check_choice("bits", bits, (2, 4, 8))
    check(groups is None, "MatMulNBits takes no g_idx here")
    check(min(K, N, block_size) > 0 and scales.size == N * -(-K // block_size), f"{N} by {K} do not fit the scales")
    values, scales = _unpacked(b, N, K, bits), wide(scales).reshape(N, -1)
    if zeros is None:
        zeros = np.float32(1 << (bits - 1))
    else:
        zeros = (
            _unpacked(zeros, N, scales.shape[1], bits) if zeros.dtype == np.uint8 else wide(zeros).reshape(scales.shape)
        )
    weight = (values - spread(zeros, values, 1, block_size)) * spread(scales, values, 1, block_size)
    result = matmul(a, like(weight, a).T)
    return result if bias is None else result + bias
