"""Forms of NumPy's scalar types, ufuncs and reductions."""

from __future__ import annotations

from functools import partial, reduce
from typing import Any

import numpy as np

from fuseline.graph.ops.dtypes import BOOL, DType
from fuseline.graph.ops.scalar import parts
from fuseline.graph.ops.table import IDENTITIES, OPS, Op
from fuseline.loops.forms import arrays, indexing, reductions, scalars, views
from fuseline.loops.forms.table import (
    FIRST,
    FUNCTIONS,
    OP_OF_UFUNC,
    Form,
    dtype_of,
    form_of,
    refuse,
)
from fuseline.loops.model.code import Code
from fuseline.loops.model.values import (
    DTYPES,
    Array,
    Number,
    Unsupported,
    Value,
    integer,
)
from fuseline.loops.model.variables import choices_of


def scalar_of(dtype: DType, code: Code, value: Value, /) -> Value:
    return scalars.number(code, dtype.type, scalars.as_dtype(code, value, dtype, is_stored=True))


FUNCTIONS |= {dtype.type: partial(scalar_of, dtype) for dtype in DTYPES}


def writes_its_output(function: Any, count: int, options: Any) -> bool:
    return function in OP_OF_UFUNC and (count > function.nin or "out" in options)


def _ufunc(op: Op, code: Code, *args: Value, out: Value | None = None, where: Value | None = None) -> Value:
    inputs, outputs = args[: op.reference.nin], [x for x in (*args[op.reference.nin :], out) if not views.is_none(x)]
    if len(inputs) < op.reference.nin or len(outputs) > 1 or (where is not None and not outputs):
        raise Unsupported("these arguments")
    result = arrays.apply(code, op, *inputs)
    if not outputs:
        return result
    if not isinstance(target := outputs[0], Array):
        raise Unsupported("an output that is not an array")
    if getattr(where, "ndim", 0) > target.ndim:
        refuse()
    only = None if where is None else views.fitted(code, arrays.as_map(arrays.elements(code, where)), target.shape)
    if only is not None and only.dtype != BOOL:
        raise Unsupported("a mask that is not of bools")
    arrays.deliver(code, target, result, only)
    return target


FUNCTIONS |= {ufunc: partial(_ufunc, op) for ufunc, op in OP_OF_UFUNC.items()}
FUNCTIONS[np.matmul] = lambda code, a, b, /: reductions.matmul(code, a, b)
form_of(np.dot, method="dot")(lambda code, a, b, /: reductions.dot(code, a, b))


def ufunc_outer(op: Op, code: Code, a: Value, b: Value, /) -> Value:
    left, right = arrays.elements(code, a), arrays.elements(code, b)
    return arrays.apply(code, op, views.transposed(left, [*range(left.ndim), *[None] * right.ndim]), right)


def _reduction(
    op: Op,
    code: Code,
    a: Value,
    axis: Value | None = None,
    *,
    dtype: Value | None = None,
    keepdims: Value | None = None,
) -> Value:
    if dtype is not None and op.name not in ("add", "multiply"):
        refuse()
    is_one_float = all(isinstance(each, Number) and each.dtype.kind in "fc" for each in choices_of(a))
    if is_one_float and axis is keepdims is dtype is None and op.name in ("maximum", "minimum"):
        return arrays.apply(code, OPS["positive"], a)
    if is_one_float and axis is keepdims is dtype is None and op.name in ("add", "multiply"):
        return arrays.apply(code, op, a, integer(op.reference.identity))
    return reductions.reduced(code, op, a, axis, keepdims, dtype_of(dtype, None))


def ufunc_method(function: Any, name: str) -> Form | None:
    if (op := OP_OF_UFUNC.get(function)) is None or function.nin != 2:
        return None
    if name == "reduce" and op.name in IDENTITIES:
        return lambda code, array, axis=FIRST, **options: _reduction(op, code, array, axis, **options)
    return partial(ufunc_outer, op) if name == "outer" else None


_REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
for _name, _op in (_REDUCTIONS | {"any": "logical_or", "all": "logical_and"}).items():
    form_of(getattr(np, _name), method=_name)(partial(_reduction, OPS[_op]))
FUNCTIONS |= {np.amax: FUNCTIONS[np.max], np.amin: FUNCTIONS[np.min]}
for _name, _better in reductions.IS_BETTER.items():
    form_of(getattr(np, _name), method=_name)(partial(reductions.position_of, _better))
form_of(np.mean, method="mean")(reductions.mean)
form_of(np.var, method="var")(reductions.variance)
form_of(np.std, method="std")(reductions.deviation)
FUNCTIONS[np.linalg.norm] = reductions.norm
form_of(np.nonzero, method="nonzero")(indexing.nonzero)


@form_of(np.where)
def _where(code: Code, condition: Value, /, *choices: Value) -> Value:
    if len(choices) not in (0, 2):
        raise Unsupported("these arguments")
    return arrays.where(code, condition, *choices) if choices else indexing.nonzero(code, condition)


@form_of(np.clip, method="clip")
def _clip(code: Code, a: Value, low: Value, high: Value, /) -> Value:
    if views.is_none(low) and views.is_none(high):
        raise Unsupported("these arguments")
    if isinstance(a, Number) and a.is_weak:
        a = scalar_of(a.dtype, code, a)
    bounds = [(name, bound) for name, bound in (("maximum", low), ("minimum", high)) if not views.is_none(bound)]
    code.charge(2000)
    dtype = arrays.common_dtype([a, *(bound for _, bound in bounds)], weak=True)
    a = (
        scalar_of(dtype, code, a)
        if scalars.is_number(a)
        else arrays.converted(arrays.as_map(arrays.elements(code, a)), dtype)
    )
    return reduce(lambda value, pair: arrays.apply(code, OPS[pair[0]], value, pair[1]), bounds, a)


def part_of(imaginary: bool, code: Code, value: Value, /) -> Value:
    def of_a_number(each: Number) -> Number:
        if each.dtype.kind != "c":
            kind = int if each.type is bool else each.type
            return Number.of(kind(0)) if imaginary else scalars.to_int(code, each) if each.type is bool else each
        return Number(float if each.is_weak else type(each.type(0).real), parts(each.register)[imaginary])

    if scalars.is_number(value):
        return scalars.lifted(code, of_a_number, value)
    if (array := arrays.in_memory(code, value)).dtype.kind != "c":
        return array if not imaginary else refuse()
    return views.component(array, imaginary)


FUNCTIONS |= {np.real: partial(part_of, False), np.imag: partial(part_of, True)}
