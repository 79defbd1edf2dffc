"""Operators that work on each element alone."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from fuseline import nn
from fuseline.arrays.array import NeedsHost, as_array
from fuseline.arrays.writing import record_map
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import ERF
from fuseline.onnx.operators.table import either, operator

_UNARY: dict[str, Callable[[Any], Any]] = {"IsNaN": np.isnan, "Not": np.logical_not, "Sqrt": np.sqrt, "Tanh": np.tanh}
_UNARY |= {"Relu": nn.relu, "Sigmoid": nn.sigmoid, "Identity": lambda x: x}
_BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "And": np.logical_and, "Equal": np.equal}
_BINARY |= {"GreaterOrEqual": np.greater_equal}

for _kind, _function in _UNARY.items():
    operator(_kind)(functools.partial(lambda function, x, /: function(x), _function))
for _kind, _ufunc in _BINARY.items():
    operator(_kind)(functools.partial(lambda function, a, b, /: function(a, b), _ufunc))


@operator("Max")
def maximum(*values: Any) -> Any:
    return functools.reduce(np.maximum, values)


@operator("Div")
def divide(a: Any, b: Any) -> Any:
    """A quotient of integers is rounded towards zero."""
    return a / b if dtypes.kind(a.dtype) == "f" else (a - np.fmod(a, b)) // b


@operator("Pow")
def power(x: Any, y: Any) -> Any:
    return np.power(x, y).astype(x.dtype, copy=False)


@operator("Where")
def where(condition: Any, x: Any, y: Any) -> Any:
    return either.where(condition, x, y)


@operator("Erf")
def erf(x: Any) -> Any:
    return record_map(ERF, [as_array(x)], (x.dtype,), x.shape, x.dtype)


@operator("Gelu")
def gelu(x: Any, *, approximate: str = "none") -> Any:
    return nn.gelu(x, approximate)


@operator("Cast", since=6)
def cast(x: Any, *, to: int, saturate: int = 1) -> Any:
    if not dtypes.supported(dtype := np.dtype(onnx.helper.tensor_dtype_to_np_dtype(to))) or not dtypes.supported(
        x.dtype
    ):
        raise NeedsHost
    return x.astype(dtype, copy=False)
