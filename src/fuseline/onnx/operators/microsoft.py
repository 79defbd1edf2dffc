"""Operators that ONNX Runtime's optimiser writes into transformers. ONNX has no reference for them."""

from typing import Any

from fuseline import nn
from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.nn._arrays import wide
from fuseline.onnx.operators.activations import swish
from fuseline.onnx.operators.norms import layer_normalization, rms_normalization
from fuseline.onnx.operators.operands import check, like
from fuseline.onnx.operators.products import matmul, times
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
