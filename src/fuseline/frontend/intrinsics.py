"""The functions that a kernel may call besides its own helpers: built-ins, `math`, NumPy's scalars, and `fl.lang`."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fuseline.frontend import arrays, internal, lang
from fuseline.frontend.arithmetic import folded, is_weak, operate, ufunc
from fuseline.frontend.context import Context
from fuseline.frontend.values import (
    WHOLE,
    Array,
    Num,
    UnsupportedPython,
    as_int,
    converted,
    described,
    dtype_of,
    is_constant,
    is_uniform,
    lifted,
    python_int,
    truth,
)
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.scalar import Complex, call, parts, select_number
from fuseline.graph.ops.table import OPS

_MATH = "sqrt exp exp2 expm1 log2 log10 log1p cbrt sin cos tan sinh cosh tanh fabs copysign fmod hypot"
_UFUNCS = {name: name for name in (*_MATH.split(), "degrees", "radians", "isnan", "isinf", "isfinite")}
_UFUNCS |= {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")} | {
    "pow": "power"
}


def _float(x: Any = 0.0) -> Num:
    if isinstance(x, Num) and x.weak and x.dtype == dtypes.FLOAT64:
        return x
    single = x.expr if isinstance(x, Num) and x.dtype == dtypes.FLOAT32 else None
    return Num(converted(x, dtypes.FLOAT64), dtypes.FLOAT64, True, is_uniform(x), single=single)


def _int(x: Any) -> Any:
    if dtype_of(x).kind in "biu":
        return as_int(x)
    return python_int(parts(converted(x, dtypes.INT64))[0], WHOLE, is_uniform(x))


def _whole(name: str, x: Any) -> Any:
    return as_int(x) if dtype_of(x).kind in "biu" else _int(ufunc(name, x))


def _complex(real: Any, imag: Any = None) -> Num:
    value = converted(real, dtypes.COMPLEX128) if imag is None else Complex(_float(real).expr, _float(imag).expr)
    return Num(value, dtypes.COMPLEX128, True, is_uniform(real, imag))


def _math(name: str, *args: Any) -> Num:
    """In float64, as Python's."""
    result: Num = replace(ufunc(name, *map(_float, args)), weak=True)
    return result


def _libm(name: str, x: Any) -> Num:
    return Num(call(name, _float(x).expr), dtypes.FLOAT64, True, is_uniform(x))


def _log(x: Any, base: Any = None) -> Any:
    return _math("log", x) if base is None else operate("divide", _math("log", x), _math("log", base))


def _length(x: Any) -> Any:
    if type(x) is not tuple and not (isinstance(x, Array) and x.shape):
        raise UnsupportedPython(f"{described(x)} has no len()")
    return x.shape[0] if isinstance(x, Array) else len(x)


def _fits(weak: Any, dtype: Any) -> bool:
    low, high = lifted(as_int(weak)).bounds
    return dtype.kind != "b" and np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max


def _comparable(a: Any, b: Any) -> tuple[Any, Any]:
    """In a type that holds both, where they have none in common as they are."""
    first, second = dtype_of(a), dtype_of(b)
    if first.kind in "biu" and second.kind in "biu" and is_weak(a) != is_weak(b):
        weak, dtype = (a, second) if is_weak(a) else (b, first)
        if dtype == dtypes.UINT64 and not _fits(weak, dtype):
            raise UnsupportedPython("no type holds both a uint64 and an int that may be negative; convert one")
        return (a, b) if _fits(weak, dtype) else (as_int(a), as_int(b))
    if first != second and not is_weak(a) and not is_weak(b):
        common = folded(np.promote_types, first, second)
        return _cast(common, a), _cast(common, b)
    return a, b


def _clip(x: Any, low: Any, high: Any) -> Any:
    """As NumPy, it ignores a Python int that lies beyond all that the dtype holds."""
    info = np.iinfo(dtype_of(x)) if dtype_of(x).kind in "iu" else None
    if low is not None and not (info and type(low) is int and low <= info.min):
        x = ufunc("maximum", x, low)
    return x if high is None or (info and type(high) is int and high >= info.max) else ufunc("minimum", x, high)


def _of_constants(*args: Any) -> Any:
    raise UnsupportedPython("this function takes only constants")


def _extreme(comparison: str, context: Context, *args: Any) -> Any:
    values = args[0] if len(args) == 1 else args
    if type(values) is not tuple or not values:
        raise UnsupportedPython("min and max take several numbers, or a tuple of them")

    def better(a: Any, b: Any) -> Any:
        a, b = _comparable(a, b)
        found = context.either(truth(operate(comparison, b, a)), lambda: b, lambda: a)
        if isinstance(found, Num) and found.is_int:
            ranges = zip(lifted(as_int(a)).bounds, lifted(as_int(b)).bounds, strict=True)
            low, high = map(min if comparison == "less" else max, ranges)
            return replace(found, bounds=(low, high))
        return found

    return reduce(better, values)


def _cast(dtype: Any, x: Any) -> Num:
    return Num(converted(x, dtype), dtype, uniform=is_uniform(x))


def _where(context: Context, condition: Any, a: Any, b: Any) -> Any:
    dtype = ufunc("maximum", lifted(a), lifted(b)).dtype
    chosen = select_number(lifted(truth(condition)).expr, converted(a, dtype), converted(b, dtype))
    return Num(chosen, dtype, uniform=is_uniform(condition, a, b))


def _geometry(name: str, context: Context, axis: Any = 0) -> Any:
    values = getattr(arrays.geometry(context, name), name)
    if not is_constant(axis) or not -len(values) <= as_int(axis) < len(values):
        raise UnsupportedPython(f"{name} takes a constant axis, and the launch shape has {len(values)}")
    return values[axis]


# These take values alone, and Python itself computes them for constants.
_PURE: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): partial(_math, own) for name, own in _UFUNCS.items()},
    **{getattr(math, name): partial(_libm, name) for name in ("erf", "erfc", "lgamma")},
    math.gamma: partial(_libm, "tgamma"),
    **{getattr(math, name): partial(_whole, name) for name in ("floor", "ceil", "trunc")},
    math.log: _log,
    round: partial(_whole, "rint"),
    int: _int,
    float: _float,
    bool: truth,
    complex: _complex,
    len: _length,
    abs: partial(operate, "absolute"),
    pow: lambda base, exponent: operate("power", base, exponent),
    divmod: lambda a, b: (operate("floor_divide", a, b), operate("remainder", a, b)),
    np.clip: _clip,
    **dict.fromkeys((np.finfo, np.iinfo, np.dtype), _of_constants),
}
_WITH_CONTEXT: dict[Any, Callable[..., Any]] = {
    min: partial(_extreme, "less"),
    max: partial(_extreme, "greater"),
    np.where: _where,
    **{
        getattr(lang, name): partial(_geometry, name)
        for name in lang.__all__
        if name.endswith(("_id", "_size", "_count"))
    },
    **{
        getattr(lang, f"atomic_{op}"): partial(arrays.atomic, op)
        for op in ("add", "min", "max", "and", "or", "xor", "exchange")
    },
    lang.atomic_compare_exchange: lambda context, array, index, expected, value: arrays.atomic(
        "compare_exchange", context, array, index, value, expected
    ),
    lang.barrier: lambda context: arrays.barrier(context),
    lang.shared_array: partial(arrays.new_array, private=False),
    lang.local_array: partial(arrays.new_array, private=True),
    lang.group_sum: partial(arrays.over_group, "group_sum", "add"),
    lang.group_min: partial(arrays.over_group, "group_min", "minimum"),
    lang.group_max: partial(arrays.over_group, "group_max", "maximum"),
    **internal.LOWERINGS,
}


def attribute_of_number(x: Any, name: str) -> Any:
    number = lifted(x)
    if name not in ("real", "imag", "dtype") or (name == "dtype" and number.weak):
        raise UnsupportedPython(f"{described(x)} has no attribute {name!r} in a kernel")
    if name == "dtype":
        return number.dtype
    if number.dtype.kind != "c":
        return x if name == "real" else number.dtype.type(0).item() if number.weak else number.dtype.type(0)
    return Num(parts(number.value)[name == "imag"], dtypes.component(number.dtype), number.weak, number.uniform)


def conjugate(x: Any) -> Any:
    number = lifted(x)
    return replace(number, value=Complex(number.expr, -parts(number.value)[1])) if number.dtype.kind == "c" else x


def implementation(context: Context, function: Any) -> Callable[..., Any] | None:
    """What lowers a call of this function, if it is one of those known here."""
    name = getattr(function, "__name__", "")
    if any(str(getattr(x, "__module__", "")).startswith("fuseline.numpy") for x in (function, type(function))):
        function = getattr(np, name, function)
    if isinstance(function, np.ufunc) and name in OPS and getattr(np, name) is function:
        return partial(ufunc, name)
    if found := next((own for known, own in _WITH_CONTEXT.items() if known is function), None):
        return partial(found, context)
    pure = next((own for known, own in _PURE.items() if known is function), None)
    if isinstance(function, type) and issubclass(function, np.generic) and dtypes.supported(folded(np.dtype, function)):
        pure = partial(_cast, np.dtype(function))
    if pure is None:
        return None
    return lambda *args: folded(function, *args) if is_constant(args) else pure(*args)
