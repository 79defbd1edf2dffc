"""Arithmetic, comparisons and casts of each element alone."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost, as_array
from fuseline.arrays.writing import record_map
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.table import ERF
from fuseline.nn._arrays import wide
from fuseline.onnx.operators.operands import check, check_choice, dtype_of, is_float, like
from fuseline.onnx.operators.table import either, operator

_EXACT_IN_FLOAT32 = 1 << 24


def divide(a: Any, b: Any) -> Any:
    """A quotient of integers is rounded towards zero."""
    return a / b if is_float(a) else (a - np.fmod(a, b)) // b


def _power(x: Any, y: Any) -> Any:
    if not is_float(x) and not is_float(y):  # A negative power is rounded towards zero, where NumPy raises.
        y = y.astype(np.int64, copy=False)
        whole = np.power(x, either.where(y < 0, y & 1, y))
        return like(either.where((y < 0) & (abs(x) != 1), 0, whole), x)
    if x.dtype == y.dtype:
        return np.power(x, y)
    if is_float(x) and not isinstance(y, Lazy) and not is_float(y) and (abs(y) < _EXACT_IN_FLOAT32).all():
        y = y.astype(np.float32)  # With an int64 the work would be in float64.
    return like(np.power(wide(x), wide(y)), x)


_NAMESAKES = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p Reciprocal Sign Sin"
_UNARY = {kind: getattr(np, kind.lower()) for kind in f"{_NAMESAKES} Sinh Sqrt Tan Tanh".split()}
_UNARY |= {"BitwiseNot": np.invert, "Neg": np.negative, "Not": np.logical_not, "Round": np.rint}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Div": divide,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Pow": _power,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}


def _unary(function: Callable[[Any], Any], x: Any, /) -> Any:
    return function(x)


def _binary(function: Callable[[Any, Any], Any], a: Any, b: Any, /, *, axis: Any = None, broadcast: int = 0) -> Any:
    """Before opset 7, `axis` says where in the axes of `a` those of `b` start."""
    if broadcast and axis is not None:
        b = b.reshape(b.shape + (1,) * (len(a.shape[axis:]) - b.ndim))
    return function(a, b)


for _kind, _function in _UNARY.items():
    operator(_kind)(functools.partial(_unary, _function))
for _kind, _function in _BINARY.items():
    operator(_kind)(functools.partial(_binary, _function))


@operator("Identity", as_given=True)
def identity(x: Any) -> Any:
    return x


@operator("Max")
def maximum(*values: Any) -> Any:
    return functools.reduce(np.maximum, values)


@operator("Min")
def minimum(*values: Any) -> Any:
    return functools.reduce(np.minimum, values)


@operator("Sum")
def total(*values: Any) -> Any:
    return like(functools.reduce(np.add, map(wide, values)), values[0])


@operator("Mean")
def mean(*values: Any) -> Any:
    return like(total(*map(wide, values)) / len(values), values[0])


@operator("Mod")
def mod(a: Any, b: Any, *, fmod: int = 0) -> Any:
    check_choice("fmod", fmod, (0, 1))
    return like((np.fmod if fmod else np.remainder)(wide(a), wide(b)), a)


@operator("BitShift")
def bit_shift(x: Any, y: Any, *, direction: str) -> Any:
    check_choice("direction", direction, ("LEFT", "RIGHT"))
    return x << y if direction == "LEFT" else x >> y


@operator("Clip")
def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    for bound, function in ((min, np.maximum), (max, np.minimum)):
        if bound is not None:
            x = function(x, x.dtype.type(bound) if type(bound) is float else bound.reshape(()))
    return x


@operator("Where")
def where(condition: Any, x: Any, y: Any) -> Any:
    return either.where(condition, x, y)


@operator("IsInf")
def is_inf(x: Any, *, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return np.isinf(x) & either.where(wide(x) < 0, bool(detect_negative), bool(detect_positive))


@operator("Erf")
def erf(x: Any) -> Any:
    given = as_array(x if is_float(x) else x.astype(np.float32))
    return like(record_map(ERF, [given], (given.dtype,), x.shape, given.dtype), x)


@operator("Cast", since=6)
def cast(x: Any, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    """The options are for floats of 8 bits, which only the host has."""
    return x.astype(dtype_of(to), copy=False)


@operator("CastLike", as_given=True)
def cast_like(x: Any, target: Any, *, saturate: int = 1, round_mode: str = "up") -> Any:
    if not (dtypes.supported(x.dtype) and dtypes.supported(target.dtype)):
        raise NeedsHost
    return like(x, target)


@operator("BitCast")
def bit_cast(x: Any, *, to: int) -> Any:
    dtype = dtype_of(to)
    check(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} do not have the same number of bits")
    return x.reshape(x.shape or 1).view(dtype).reshape(x.shape)
