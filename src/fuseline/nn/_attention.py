"""Attention, and a cache of keys and values whose shapes never change, so that each step of decoding is one graph."""

import math
from typing import Any, ClassVar
from weakref import WeakSet

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, as_array
from fuseline.arrays.tracking import alias, untracked
from fuseline.arrays.writing import broadcast_shape
from fuseline.errors import ArgumentError, BoundsError
from fuseline.graph.ops import dtypes
from fuseline.nn._arrays import array_of, counts, uniform
from fuseline.nn._dropout import Dropout
from fuseline.nn._layers import Linear, affine
from fuseline.nn._module import Module
from fuseline.nn._routines.cpu_attention import attention_on_cpu
from fuseline.nn._routines.fused_attention import FEW_QUERIES, fused_attention, fused_step
from fuseline.numpy.core.composing import require
from fuseline.numpy.core.creation import positions
from fuseline.numpy.core.products import product
from fuseline.numpy.indexing.selection import write_from
from fuseline.runtime.memory.storage import Storage


def _places(count: int) -> Any:
    return positions((count,), (1,), dtypes.INT32)


def _checked_mask(mask: Any, q: Any, k: Any) -> Any:
    if mask is None:
        return None
    mask = array_of(mask, "bf", "an attention mask, unless it is bools,")
    shape = (*broadcast_shape([q.shape[:-2], k.shape[:-2]]), q.shape[-2], k.shape[-2])
    if mask.ndim > len(shape) or any(m not in (1, n) for m, n in zip(mask.shape[::-1], shape[::-1], strict=False)):
        raise ArgumentError(f"an attention mask of shape {mask.shape} does not broadcast to the scores, {shape}")
    return mask


def _usual_scale(q: Any) -> float:
    return 1 / math.sqrt(max(q.shape[-1], 1))


def attend(
    q: Any, k: Any, v: Any, mask: Any, start: Any, scale: Any, dropout: Dropout | None, nan_if_blind: bool = False
) -> Any:
    """Unless `start` is None, query i sees the keys up to `start + i`. One that sees none gives zeros, or else NaN."""
    if not isinstance(scale, Lazy):
        result = fused_attention(q, k, v, mask, start, float(scale), dropout, nan_if_blind)
        if result is None and dropout is None:
            result = attention_on_cpu(q, k, v, mask, start, float(scale), nan_if_blind)
        if result is not None:
            return result
    scores = product(q, k.mT).astype(dtypes.widened(q.dtype), copy=False) * scale
    if mask is not None:
        scores = xp.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)
    if start is not None:
        scores = xp.where(_places(k.shape[-2]) <= _places(q.shape[-2])[:, None] + start, scores, -math.inf)
    top = untracked(scores.max(-1, keepdims=True)) if k.shape[-2] else scores
    powers = xp.exp(scores - xp.where(top == -math.inf, 0, top))
    total = powers.sum(-1, keepdims=True)
    shares = (powers / (total if nan_if_blind else xp.where(total == 0, 1, total))).astype(v.dtype, copy=False)
    return product(shares if dropout is None else dropout(shares), v)


def attention(query: Any, key: Any, value: Any, mask: Any = None, *, causal: bool = False, scale: Any = None) -> Any:
    """`softmax(query @ key.mT * scale) @ value`, on arrays whose last axes are the positions and the features.

    A bool mask says which keys each query may see, and a float one is added to the scores. With `causal`, query i sees
    the keys up to i. A query that sees none gives zeros.
    """
    q, k, v = (array_of(x, "f", "the input of attention") for x in (query, key, value))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ArgumentError(f"attention's query, key and value do not fit: {q.shape}, {k.shape} and {v.shape}")
    scale = _usual_scale(q) if scale is None else scale
    return attend(q, k, v, _checked_mask(mask, q, k), 0 if causal else None, scale, None)


class CacheFullError(BoundsError):
    """A full cache refuses new positions on the device, so it stays valid when `jit` reports this after the call."""

    unchanged: ClassVar[WeakSet[Storage]] = WeakSet()


class KeyValueCache:
    """What one layer has seen of a batch of sequences. `length` is how many positions, as a 0-d array."""

    def __init__(self, shape: tuple[int, int, int, int], dtype: Any) -> None:
        self._keys, self._values = xp.zeros(shape, dtype), xp.zeros(shape, dtype)
        self.length = xp.zeros((), np.int32)
        self._tickets = xp.zeros(shape[0] * shape[1] * FEW_QUERIES + 1, np.int32)
        CacheFullError.unchanged.update(array._storage for array in self._arrays())

    def _arrays(self) -> tuple[Any, Any, Any, Any]:
        return self._tickets, self._keys, self._values, self.length

    def clear(self) -> None:
        for array in self._arrays():
            array[...] = 0

    def _attended(self, q: Any, k: Any, v: Any, mask: Any, dropout: Dropout | None) -> Any:
        """Take these keys and values, and attend to all. If they do not fit, the cache is not changed."""
        if k.shape[:2] + k.shape[3:] != (own := self._keys.shape)[:2] + own[3:]:
            raise ArgumentError(f"this cache has the shape {own}, and cannot take keys of shape {k.shape}")
        if k.shape[2] > own[2]:
            raise BoundsError(f"a cache for {own[2]} positions cannot take {k.shape[2]}")
        mask, scale = _checked_mask(mask, q, self._keys), _usual_scale(q)
        if dropout is None and (step := fused_step(q, k, v, mask, scale, self._arrays())):
            heads, fits = step
        else:
            start, fits = self._extend(k, v)
            heads = attend(q, self._keys, self._values, mask, start, scale, dropout)
        require(fits, CacheFullError, f"the cache is full: it has room for {own[2]} positions", heads)
        return heads

    def _extend(self, keys: Any, values: Any) -> tuple[Any, Any]:
        """Where these start, and whether they fitted."""
        start, count, capacity = alias(self.length), keys.shape[2], self._keys.shape[2]
        fits = (start >= 0) & (start <= capacity - count)
        self.length[...] = xp.where(fits, start + count, start)
        shift = xp.where(fits, start, 0).astype(np.int64)
        for kept, new in ((self._keys, keys), (self._values, values)):
            write_from(kept, 2, shift, new, as_array(fits))
        return start, as_array(fits)


class MultiheadAttention(Module):
    """On arrays of the shape (batch, positions, embed_dim). Its weights are those of PyTorch's layer."""

    def __init__(
        self, embed_dim: int, num_heads: int, dropout: float = 0.0, bias: bool = True, *, dtype: Any = np.float32
    ) -> None:
        counts("MultiheadAttention", embed_dim=embed_dim, num_heads=num_heads)
        if embed_dim % num_heads:
            raise ArgumentError(f"MultiheadAttention's {num_heads} heads must divide its {embed_dim} features")
        self._heads = num_heads
        self.in_proj_weight = uniform((3 * embed_dim, embed_dim), 4 * embed_dim / 6, dtype)
        self.in_proj_bias = xp.zeros(3 * embed_dim, dtype) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, dtype=dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias[...] = 0
        self.dropout = Dropout(dropout) if dropout else None

    def cache(self, batch: int, capacity: int) -> KeyValueCache:
        """An empty cache for so many sequences, of up to so many positions."""
        counts("a cache", batch=batch, capacity=capacity)
        dtype = self.in_proj_weight.dtype if self._compute_dtype is None else self._compute_dtype
        return KeyValueCache((batch, self._heads, capacity, self.in_proj_weight.shape[1] // self._heads), dtype)

    def _projected(self, x: Any, first: int, count: int) -> list[Any]:
        """Some of the queries, keys and values, each with the axes batch, head, position and feature."""
        x, width = array_of(x, "f", "the input of MultiheadAttention"), self.in_proj_weight.shape[1]
        if x.ndim != 3:
            raise ArgumentError(f"MultiheadAttention takes (batch, positions, {width}), and not {x.shape}")
        rows = slice(first * width, (first + count) * width)
        bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
        parts = affine(self, x, self.in_proj_weight[rows], bias)
        parts = parts.reshape(*x.shape[:2], count, self._heads, width // self._heads)
        return [parts[:, :, part].transpose(0, 2, 1, 3) for part in range(count)]

    def forward(
        self,
        query: Any,
        key: Any = None,
        value: Any = None,
        *,
        mask: Any = None,
        causal: bool = False,
        cache: KeyValueCache | None = None,
    ) -> Any:
        """With no key it attends to the query itself, and with no value to the key.

        The mask is as in `attention`, and broadcasts to (batch, heads, queries, keys). With a cache, the positions come
        after those that it holds, attention is causal, and the keys are its whole capacity.
        """
        if key is None and value is None:
            q, k, v = self._projected(query, 0, 3)
        else:
            key = query if key is None else key
            given = (query, key, key if value is None else value)
            q, k, v = (self._projected(x, part, 1)[0] for part, x in enumerate(given))
            if k.shape != v.shape or len(q) != len(k):
                raise ArgumentError(f"the query, key and value do not fit: {', '.join(str(x.shape) for x in given)}")
        dropout = self.dropout if self.dropout is not None and self.dropout.training and self.dropout.p else None
        if cache is None:
            heads = attend(q, k, v, _checked_mask(mask, q, k), 0 if causal else None, _usual_scale(q), dropout)
        else:
            heads = cache._attended(q, k, v, mask, dropout)
        return self.out_proj(heads.transpose(0, 2, 1, 3).reshape(len(q), q.shape[2], self.in_proj_weight.shape[1]))
