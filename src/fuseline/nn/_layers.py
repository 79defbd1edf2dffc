"""Dense layers, look-ups and containers."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.writing import record_map
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import ADD_BIAS
from fuseline.nn._arrays import array_of, counts, floating, require_extent, uniform
from fuseline.nn._module import Module
from fuseline.numpy.core.products import product


def affine(module: Module, x: Any, weight: Any, bias: Any) -> Any:
    require_extent(type(module).__name__, x, -1, weight.shape[1])
    weight, bias, x = module._for_product(weight, bias, x)
    result = product(x, weight.T)
    if bias is not None and dtypes.is_half(result.dtype):
        return record_map(ADD_BIAS, [result, bias], (result.dtype,) * 2, result.shape, result.dtype)
    return result if bias is None else result + bias


class Linear(Module):
    """`x @ weight.T + bias`."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, *, dtype: Any = np.float32) -> None:
        counts("Linear", in_features=in_features, out_features=out_features)
        self.weight = uniform((out_features, in_features), in_features, dtype)
        self.bias = uniform((out_features,), in_features, dtype) if bias else None

    def forward(self, x: Any) -> Any:
        return affine(self, array_of(x, "f", "the input of Linear"), self.weight, self.bias)


class Embedding(Module):
    """The rows of `weight` that an array of integers names. A negative one counts from the end, as in NumPy."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *, dtype: Any = np.float32) -> None:
        counts("Embedding", num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        self.weight = xp.asarray(xp.random.standard_normal((num_embeddings, embedding_dim)), floating(dtype))

    def forward(self, indices: Any) -> Any:
        return self.weight[xp.asarray(array_of(indices, "iu", "the input of Embedding"))]


class Flatten(Module):
    """All axes but the first become one."""

    def forward(self, x: Any) -> Any:
        if not (x := xp.asarray(x)).ndim:
            raise ArgumentError("Flatten takes a batch, and not one number")
        return x.reshape(len(x), math.prod(x.shape[1:]))


class Sequential(Module):
    """Modules and plain functions, called in turn. Each one's name is its place."""

    def __init__(self, *layers: Callable[[Any], Any]) -> None:
        for place, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise ArgumentTypeError(f"layer {place} of Sequential is {layer!r}, but must be a module or a function")
            setattr(self, str(place), layer)

    def __iter__(self) -> Iterator[Any]:
        return iter([layer for name, layer in vars(self).items() if name.isdigit()])

    def __len__(self) -> int:
        return len([*iter(self)])

    def __getitem__(self, place: int | slice) -> Any:
        layers = [*iter(self)]
        return Sequential(*layers[place]) if isinstance(place, slice) else layers[place]

    def forward(self, x: Any) -> Any:
        for layer in self:
            x = layer(x)
        return x
