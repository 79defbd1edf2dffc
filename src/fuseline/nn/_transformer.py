"""Transformer layers and their stacks, with PyTorch's weights, order of axes and masks.

Here a bool mask is true where a query may not look. That is PyTorch's meaning, and the opposite of `attention`'s.
"""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fuseline import numpy as xp
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.nn._activations import gelu, relu
from fuseline.nn._arrays import array_of, counts
from fuseline.nn._attention import MultiheadAttention
from fuseline.nn._dropout import Dropout
from fuseline.nn._layers import Linear
from fuseline.nn._module import Module
from fuseline.nn._norms import LayerNorm
from fuseline.nn._shards import by_rows
from fuseline.transforms.containers import model_in

_Function: TypeAlias = Callable[[Any], Any]
_ACTIVATIONS: dict[str, _Function] = {"relu": relu, "gelu": gelu}


def _mask(name: str, mask: Any, shapes: Mapping[Any, tuple[int, ...]]) -> Any:
    """As `attention` takes it. `shapes` has the four axes for each shape that it may have."""
    if (mask := array_of(mask, "bf", f"{name}, unless it is bools,")).shape not in shapes:
        raise ArgumentError(f"{name} must have shape {' or '.join(map(str, shapes))}, and not {mask.shape}")
    return (~mask if mask.dtype == bool else mask).reshape(shapes[mask.shape])


def _both(first: Any, second: Any) -> Any:
    if first.dtype == second.dtype == bool:
        return first & second
    allowed, added = (first, second) if first.dtype == bool else (second, first)
    return xp.where(allowed, added, -math.inf) if allowed.dtype == bool else first + second


class _Layer(Module):
    _attentions: tuple[str, ...]
    self_attn: MultiheadAttention

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | _Function = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        *,
        dtype: Any = np.float32,
    ) -> None:
        counts(name := type(self).__name__, d_model=d_model, nhead=nhead, dim_feedforward=dim_feedforward)
        function = _ACTIVATIONS.get(activation) if isinstance(activation, str) else activation
        if not callable(function):
            raise ArgumentError(f"{name}'s activation is {activation!r}, but must be 'relu', 'gelu' or a function")
        for attention in self._attentions:
            setattr(self, attention, MultiheadAttention(d_model, nhead, dropout, bias, dtype=dtype))
        self.linear1, self.dropout = Linear(d_model, dim_feedforward, bias, dtype=dtype), Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, dtype=dtype)
        for number in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, bias=bias, dtype=dtype))
            setattr(self, f"dropout{number}", Dropout(dropout))
        self.activation, self.batch_first, self.norm_first = function, bool(batch_first), bool(norm_first)
        self._features, self._heads = d_model, nhead

    def _sequences(self, name: str, x: Any) -> Any:
        if (x := array_of(x, "f", name)).ndim not in (2, 3) or x.shape[-1] != self._features:
            axes = "batch, positions" if self.batch_first else "positions, batch"
            raise ArgumentError(
                f"{type(self).__name__} takes {name} as ({axes}, {self._features}), with or without the batch, "
                f"and not {x.shape}"
            )
        return x

    def _batch_first(self, x: Any) -> Any:
        return x[None] if x.ndim == 2 else x if self.batch_first else x.swapaxes(0, 1)

    def _dropped(self, dropout: _Function, x: Any) -> Any:
        return dropout(x) if self.batch_first or x.ndim == 2 else by_rows(dropout, x)

    def _attending(
        self, attention: MultiheadAttention, memory: Any, name: str, mask: Any, padding: Any, causal: bool | None
    ) -> _Function:
        """With no memory, a sequence attends to itself. `name` starts the names of the masks."""

        def attend(x: Any) -> Any:
            query, keys = self._batch_first(x), None if memory is None else self._batch_first(memory)
            (batch, queries, _), length = query.shape, (query if keys is None else keys).shape[1]
            scores, masks = (queries, length), []
            if mask is not None:
                shapes = {scores: (1, 1, *scores), (batch * self._heads, *scores): (batch, self._heads, *scores)}
                masks.append(_mask(f"{name}_mask", mask, shapes))
            if padding is not None:
                shape = (batch, length)[3 - x.ndim :]
                masks.append(_mask(f"{name}_key_padding_mask", padding, {shape: (batch, 1, 1, length)}))
            allowed = _both(*masks) if masks[1:] else masks[0] if masks else None
            result = attention(query, keys, mask=allowed, causal=bool(causal))
            return result[0] if x.ndim == 2 else self._batch_first(result)

        return attend

    def _feed_forward(self, x: Any) -> Any:
        return self.linear2(self._dropped(self.dropout, self.activation(self.linear1(x))))

    def _through(self, x: Any, *attentions: _Function) -> Any:
        for number, block in enumerate((*attentions, self._feed_forward), 1):
            norm, dropout = vars(self)[f"norm{number}"], partial(self._dropped, vars(self)[f"dropout{number}"])
            x = x + dropout(block(norm(x))) if self.norm_first else norm(x + dropout(block(x)))
        return x


class TransformerEncoderLayer(_Layer):
    _attentions = ("self_attn",)

    def forward(
        self, src: Any, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = False
    ) -> Any:
        """With `is_causal`, a position sees none after it, whether or not there is a mask."""
        attend = self._attending(self.self_attn, None, "src", src_mask, src_key_padding_mask, is_causal)
        return self._through(self._sequences("src", src), attend)


class TransformerDecoderLayer(_Layer):
    _attentions = ("self_attn", "multihead_attn")
    multihead_attn: MultiheadAttention

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = False,
        memory_is_causal: bool | None = False,
    ) -> Any:
        tgt, memory = self._sequences("tgt", tgt), self._sequences("memory", memory)
        if tgt.ndim != memory.ndim or len(self._batch_first(tgt)) != len(self._batch_first(memory)):
            raise ArgumentError(
                f"tgt and memory must have the same batch, but have shapes {tgt.shape} and {memory.shape}"
            )
        return self._through(
            tgt,
            self._attending(self.self_attn, None, "tgt", tgt_mask, tgt_key_padding_mask, tgt_is_causal),
            self._attending(
                self.multihead_attn, memory, "memory", memory_mask, memory_key_padding_mask, memory_is_causal
            ),
        )


class _Stack(Module):
    """Its layers are copies of the given one, so they all start with its weights."""

    def __init__(self, layer: Module, num_layers: int, norm: _Function | None) -> None:
        counts(name := type(self).__name__, num_layers=num_layers)
        if not isinstance(model_in(layer), Module):
            raise ArgumentTypeError(f"{name} takes a layer to copy, and not {layer!r}")
        self.layers, self.norm = [copy.deepcopy(layer) for _ in range(num_layers)], norm

    def _through(self, x: Any, *rest: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *rest)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_Stack):
    def __init__(self, encoder_layer: Module, num_layers: int, norm: _Function | None = None) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool | None = False
    ) -> Any:
        return self._through(src, mask, src_key_padding_mask, is_causal)


class TransformerDecoder(_Stack):
    def __init__(self, decoder_layer: Module, num_layers: int, norm: _Function | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Any,
        memory: Any,
        tgt_mask: Any = None,
        memory_mask: Any = None,
        tgt_key_padding_mask: Any = None,
        memory_key_padding_mask: Any = None,
        tgt_is_causal: bool | None = False,
        memory_is_causal: bool | None = False,
    ) -> Any:
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self._through(tgt, memory, *masks, tgt_is_causal, memory_is_causal)
