"""The functions of Python, `math` and NumPy that native code has forms of. A form may raise Unsupported."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import numpy as np

from fuseline.arrays.array import ndarray
from fuseline.arrays.host import namesakes
from fuseline.graph.ir.orders import concatenation_order
from fuseline.graph.ops.dtypes import BOOL, FLOAT64, DType
from fuseline.graph.ops.scalar import Complex, call, isfinite, isinf, isnan, parts
from fuseline.graph.ops.table import IDENTITIES, OPS, Op
from fuseline.loops import arrays, indexing, objects, poly, reductions, scalars, views
from fuseline.loops.code import Code
from fuseline.loops.poly import LONGEST, ONE, ZERO, Poly
from fuseline.loops.values import (
    DTYPES,
    NONE,
    Array,
    Elements,
    Group,
    Number,
    Object,
    Selected,
    Static,
    Unsupported,
    Value,
    boolean,
    floating,
    integer,
)
from fuseline.loops.variables import choices_of

Form = Callable[..., Value]
FUNCTIONS: dict[Any, Form] = {}
ARRAY_METHODS: dict[str, Form] = {}
OP_OF_UFUNC = {op.reference: op for op in OPS.values() if op.reference is not None}


def _form_of(*functions: Any, method: str = "") -> Callable[[Form], Form]:
    def register(form: Form) -> Form:
        FUNCTIONS.update(dict.fromkeys(functions, form))
        ARRAY_METHODS.update({method: form} if method else {})
        return form

    return register


def dtype_of(value: Value | None, default: DType | None = FLOAT64) -> Any:
    if value is None or views.is_none(value):
        return default
    if not isinstance(value, Static) or not isinstance(value.value, str | type | np.dtype):
        raise Unsupported("a dtype that is not a constant")
    try:
        dtype = np.dtype(value.value)
    except TypeError:
        raise Unsupported("an unknown dtype") from None
    if dtype not in DTYPES or dtype.metadata:
        raise Unsupported(f"the dtype {dtype}")
    return dtype


# Python's own


@_form_of(len)
def length(code: Code, value: Value, /) -> Value:
    if isinstance(value, Group) and value.cls in (tuple, list):
        return integer(len(value.items))
    if isinstance(value, Object) and value.type in (list, tuple):
        return integer(objects.length(code, value))
    if isinstance(value, Group):
        raise Unsupported("this length")
    return integer(
        arrays.count(code, value.mask) if isinstance(value, Selected) else arrays.elements(code, value).shape[0]
    )


def operate(code: Code, name: str, *operands: Value) -> Value:
    """Python's operator that has this ufunc."""
    if all(map(scalars.is_number, operands)):
        return scalars.operate(code, name, *operands)
    if not any(isinstance(operand, Elements | Selected) for operand in operands):
        raise Unsupported("an operator of other objects")
    if name == "matmul":
        return reductions.matmul(code, *operands)
    if name == "power" and getattr(operands[1], "type", None) is int and getattr(operands[1], "constant", None) == 2:
        return arrays.apply(code, OPS["square"], operands[0])
    return arrays.apply(code, OPS[name], *operands)


FUNCTIONS[abs] = lambda code, value, /: operate(code, "absolute", value)
FUNCTIONS[pow] = lambda code, base, exponent, /: operate(code, "power", base, exponent)
FUNCTIONS[divmod] = lambda code, a, b, /: Group(
    tuple, tuple(scalars.operate(code, name, a, b) for name in ("floor_divide", "remainder"))
)
FUNCTIONS[bool] = lambda code, value, /: boolean(scalars.is_true(code, value))
FUNCTIONS[int] = lambda code, value, /: scalars.lifted(code, partial(scalars.to_int, code), value)
FUNCTIONS[float] = lambda code, value, /: floating(parts(scalars.as_dtype(code, value, FLOAT64))[0])
FUNCTIONS[round] = lambda code, value, /: scalars.lifted(code, partial(_rounded, code, "rint"), value)
FUNCTIONS[slice] = lambda code, *given: Group(
    slice, {1: (NONE, *given, NONE), 2: (*given, NONE)}.get(len(given), given[:3])
)
FUNCTIONS[zip] = lambda code, first, /, *others: Group(zip, (first, *others))
FUNCTIONS[enumerate] = lambda code, items, /, start=integer(0): Group(
    enumerate, (items, integer(scalars.index(code, start)))
)  # noqa: B008
FUNCTIONS[reversed] = lambda code, items, /: Group(reversed, (items,))


def _rounded(code: Code, how: str, value: Number) -> Number:
    if value.type is np.bool_:
        raise Unsupported("rounding a bool")
    return scalars.to_int(code, value, how)


@_form_of(complex)
def _complex(code: Code, real: Value, imaginary: Value = integer(0), /) -> Value:  # noqa: B008
    return Number(complex, Complex(*(parts(scalars.as_dtype(code, part, FLOAT64))[0] for part in (real, imaginary))))


@_form_of(range)
def _range(code: Code, first: Value, second: Value | None = None, step: Value = integer(1), /) -> Value:  # noqa: B008
    start, stop, stride = (
        scalars.index(code, x) for x in ((integer(0), first, step) if second is None else (first, second, step))
    )
    code.require_at_least(stride if stride.example > 0 else -stride, 1)
    return Group(range, tuple(map(integer, (start, stop, stride))))


def _extreme(name: str, code: Code, *given: Value) -> Value:
    items = (
        given[0].items if len(given) == 1 and isinstance(given[0], Group) and given[0].cls in (tuple, list) else given
    )
    if not items or (len(given) == 1 and items is given):
        raise Unsupported("the extreme of a sequence")

    def better(best: Value, other: Value) -> Value:
        if isinstance(best, Number) and isinstance(other, Number) and best.type is other.type is int:
            pair = scalars.as_poly(code, best), scalars.as_poly(code, other)
            return integer(poly.smaller(*pair) if name == "less" else poly.larger(*pair))
        wins = scalars.is_true(code, scalars.operate(code, name, other, best))
        return scalars.chosen(code, [(wins, other), (~wins, best)])

    code.charge(100)
    return reduce(better, items)


FUNCTIONS |= {min: partial(_extreme, "less"), max: partial(_extreme, "greater")}


@_form_of(isinstance)
def _isinstance(code: Code, value: Value, cls: Value, /) -> Value:
    classes = cls.items if isinstance(cls, Group) and cls.cls is tuple else (cls,)
    if not all(isinstance(each, Static) and type(each.value) in (type, type(ndarray)) for each in classes):
        raise Unsupported("a class that is not a constant")
    wanted = tuple(namesakes.get(id(each.value), each.value) for each in classes if isinstance(each, Static))
    if len(outcomes := {issubclass(_class_of(choice), wanted) for choice in choices_of(value)}) > 1:
        return scalars.lifted(code, lambda each: boolean(issubclass(each.type, wanted)), value)
    return boolean(outcomes.pop())


def _class_of(value: Value) -> type:
    if isinstance(value, Static):
        return type(value.value)
    found = (
        np.ndarray if isinstance(value, Elements | Selected) else getattr(value, "type", getattr(value, "cls", None))
    )
    if not isinstance(found, type):
        raise Unsupported("an object of an unknown class")
    return found


def _of_floats(name: str, code: Code, *args: Value) -> Value:
    if len(args) != 1 + (name in ("atan2", "pow", "hypot", "copysign", "fmod")):
        raise Unsupported(f"{name} with these arguments")
    code.charge(60, 0 if name in ("sqrt", "fabs", "copysign") else 10)
    return scalars.finite(code, call(name, *(parts(scalars.as_dtype(code, arg, FLOAT64))[0] for arg in args)))


def _of_a_float(function: Callable[[Any], Value], code: Code, value: Value, /) -> Value:
    return function(scalars.as_dtype(code, value, FLOAT64))


_LIBM = """sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf
    erfc fabs atan2 pow hypot copysign fmod"""
FUNCTIONS |= {getattr(math, name): partial(_of_floats, name) for name in _LIBM.split()}
FUNCTIONS |= {
    getattr(math, test.__name__): partial(_of_a_float, lambda x, test=test: boolean(test(x)))
    for test in (isnan, isinf, isfinite)
}  # type: ignore[misc]
FUNCTIONS[math.radians] = partial(_of_a_float, lambda x: floating(x * (math.pi / 180)))
FUNCTIONS[math.degrees] = partial(_of_a_float, lambda x: floating(x * (180 / math.pi)))
for _how in ("floor", "ceil"):
    FUNCTIONS[getattr(math, _how)] = lambda code, value, /, how=_how: scalars.lifted(
        code, partial(_via_float, code, how), value
    )


def _via_float(code: Code, how: str, value: Number) -> Number:
    if value.dtype.kind in "iu" and not value.is_weak:  # It depends on NumPy's version whether that is exact.
        code.require_within(scalars.as_poly(code, value), -(1 << 53), 1 << 53)
    return scalars.to_int(code, value, how)


# NumPy's scalars and ufuncs


def _scalar(dtype: DType, code: Code, value: Value, /) -> Value:
    return scalars.number(code, dtype.type, scalars.as_dtype(code, value, dtype, is_stored=True))


FUNCTIONS |= {dtype.type: partial(_scalar, dtype) for dtype in DTYPES}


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
    only = None if where is None else views.fitted(code, arrays.as_map(arrays.elements(code, where)), target.shape)
    if only is not None and only.dtype != BOOL:
        raise Unsupported("a mask that is not of bools")
    arrays.deliver(code, target, result, only)
    return target


FUNCTIONS |= {ufunc: partial(_ufunc, op) for ufunc, op in OP_OF_UFUNC.items()}
FUNCTIONS[np.matmul] = lambda code, a, b, /: reductions.matmul(code, a, b)
_form_of(np.dot, method="dot")(lambda code, a, b, /: reductions.dot(code, a, b))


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
    if scalars.is_number(a) and axis is keepdims is dtype is None and all(x.dtype.kind in "fc" for x in choices_of(a)):  # type: ignore[attr-defined]
        return (
            arrays.apply(code, OPS["positive"], a)
            if op.name in ("maximum", "minimum")
            else arrays.apply(code, op, a, integer(op.reference.identity))
            if op.name in ("add", "multiply")
            else _refuse()
        )
    return reductions.reduced(code, op, a, axis, keepdims, dtype_of(dtype, None))


def _refuse() -> Value:
    raise Unsupported("this call")


def ufunc_method(function: Any, name: str) -> Form | None:
    if (op := OP_OF_UFUNC.get(function)) is None or function.nin != 2:
        return None
    if name == "reduce" and op.name in IDENTITIES:
        return lambda code, array, axis=integer(0), **options: _reduction(op, code, array, axis, **options)  # noqa: B008
    return partial(ufunc_outer, op) if name == "outer" else None


for _name, _op in {
    "sum": "add",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "any": "logical_or",
    "all": "logical_and",
}.items():
    _form_of(
        getattr(np, _name), *[getattr(np, f"a{_name}")] * (_name[0] == "m") if _name[0] == "m" else (), method=_name
    )(partial(_reduction, OPS[_op]))
for _name, _better in reductions.IS_BETTER.items():
    _form_of(getattr(np, _name), method=_name)(partial(reductions.position_of, _better))
_form_of(np.mean, method="mean")(reductions.mean)
_form_of(np.var, method="var")(reductions.variance)
_form_of(np.std, method="std")(reductions.deviation)
FUNCTIONS[np.linalg.norm] = reductions.norm
_form_of(np.nonzero, method="nonzero")(indexing.nonzero)


@_form_of(np.where)
def _where(code: Code, condition: Value, /, *choices: Value) -> Value:
    if len(choices) not in (0, 2):
        raise Unsupported("these arguments")
    return arrays.where(code, condition, *choices) if choices else indexing.nonzero(code, condition)


@_form_of(np.clip, method="clip")
def _clip(code: Code, a: Value, low: Value, high: Value, /) -> Value:
    if views.is_none(low) and views.is_none(high):
        raise Unsupported("these arguments")
    if isinstance(a, Number) and a.is_weak:
        a = _scalar(a.dtype, code, a)
    bounds = [(name, bound) for name, bound in (("maximum", low), ("minimum", high)) if not views.is_none(bound)]
    code.charge(2000)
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
        return array if not imaginary else _refuse()
    return views.component(array, imaginary)


FUNCTIONS |= {np.real: partial(part_of, False), np.imag: partial(part_of, True)}


# New arrays


def _new(
    code: Code, shape: Sequence[Poly], dtype: DType, fill: Value | None, order: Sequence[int] | None = None
) -> Value:
    arrays.charge_numpy(code, poly.product(shape), 0)
    array = arrays.allocate(code, dtype, shape, order)
    if fill is not None:
        code.charge(-arrays.CALL_NS)
        arrays.assign(code, array, fill)
    return array


def _of_a_shape(fill: Value | None, code: Code, shape: Value, dtype: Value | None = None) -> Value:
    return _new(code, views.extents_of(code, shape), dtype_of(dtype), fill)


def _like(fill: Value | None, code: Code, model: Value, /, dtype: Value | None = None) -> Value:
    found = arrays.elements(code, model)
    return _new(code, found.shape, dtype_of(dtype, found.dtype), fill, arrays.order_of(found))


for _name, _fill in (("empty", None), ("zeros", integer(0)), ("ones", integer(1))):
    FUNCTIONS |= {getattr(np, _name): partial(_of_a_shape, _fill), getattr(np, f"{_name}_like"): partial(_like, _fill)}
FUNCTIONS[np.full_like] = lambda code, model, fill, /, dtype=None: _like(fill, code, model, dtype)


@_form_of(np.full)
def _full(code: Code, shape: Value, fill_value: Value, dtype: Value | None = None) -> Value:
    return _new(
        code,
        views.extents_of(code, shape),
        dtype_of(dtype, None) or arrays.common_dtype([fill_value], False),
        fill_value,
    )


def _fresh(code: Code, value: Value, dtype: DType | None, order: Sequence[int] | None) -> Value:
    """A copy that is not made until it is needed."""
    source = arrays.as_map(arrays.elements(code, value))
    arrays.charge_numpy(code, source.size, 0)
    strides = arrays.dense_strides(source.shape, arrays.order_of(source) if order is None else order or None)
    return replace(arrays.converted(source, dtype or source.dtype), strides=strides)


@_form_of(np.array)
def _array(code: Code, value: Value, /, dtype: Value | None = None) -> Value:
    if isinstance(value, Group):
        return arrays.from_sequence(code, value, dtype_of(dtype, None))
    return _fresh(code, value, dtype_of(dtype, None), None)


@_form_of(np.asarray)
def _asarray(code: Code, value: Value, /, dtype: Value | None = None) -> Value:
    return (
        value
        if isinstance(value, Elements) and dtype_of(dtype, value.dtype) == value.dtype
        else _array(code, value, dtype)
    )


FUNCTIONS[np.copy] = lambda code, value, /: _array(code, value)
ARRAY_METHODS["copy"] = lambda code, value, /: _fresh(code, value, None, ())
ARRAY_METHODS["astype"] = lambda code, value, dtype, /: _fresh(code, value, dtype_of(dtype), None)
ARRAY_METHODS["conj"] = ARRAY_METHODS["conjugate"] = lambda code, value, /: (
    arrays.apply(code, OPS["conjugate"], value) if arrays.elements(code, value).dtype.kind == "c" else value
)


@_form_of(np.arange)
def _arange(code: Code, *given: Value) -> Value:
    if not 0 < len(given) < 4 or any(getattr(each, "type", None) not in (int, np.int64) for each in given):
        raise Unsupported("a range of floats")
    start, count, step = counted(code, _range(code, *given))
    arrays.charge_numpy(code, count)
    return arrays.positions([code.require_within(count, 0, LONGEST)], [step], start)


def counted(code: Code, numbers: Value) -> tuple[Poly, Poly, Poly]:
    """The start, the length and the step of a range."""
    assert isinstance(numbers, Group)
    start, stop, step = (scalars.index(code, each) for each in numbers.items)
    sign = 1 if step.example > 0 else -1
    code.require_at_least(step * sign, 1)
    return start, views.steps_in(code, (stop - start) * sign, (step * sign).within(1, poly.LARGEST)), step


# Rearranging


@_form_of(np.transpose, method="transpose")
def transpose(code: Code, value: Value, /, *axes: Value) -> Value:
    array = arrays.in_memory(code, value)
    given = Group(tuple, axes) if len(axes) > 1 else axes[0] if axes else None
    order = range(array.ndim)[::-1] if views.is_none(given) else views.axis_numbers(code, given, array.ndim)
    return views.transposed(array, order) if len(order) == array.ndim else _refuse()


@_form_of(np.reshape, method="reshape")
def _reshape(code: Code, value: Value, first: Value, /, *more: Value) -> Value:
    shape = views.extents_of(code, Group(tuple, (first, *more)) if more else first)
    return views.reshaped(code, arrays.in_memory(code, value), shape) if shape else _refuse()


@_form_of(np.ravel, method="ravel")
def _ravel(code: Code, value: Value, /) -> Value:
    array = arrays.in_memory(code, value)
    return views.reshaped(code, array, [array.size]) if views.is_contiguous(array) else _refuse()


@_form_of(method="flatten")
def _flatten(code: Code, value: Value, /) -> Value:
    found = arrays.elements(code, value)
    copy = arrays.allocate(code, found.dtype, [found.size])
    arrays.assign(code, views.reshaped(code, copy, found.shape), found)
    return copy


@_form_of(np.flip)
def _flip(code: Code, value: Value, /, axis: Value | None = None) -> Value:
    array = arrays.in_memory(code, value)
    code.charge(1000)
    return views.flipped(array, views.axis_numbers(code, axis, array.ndim))


@_form_of(np.roll)
def _roll(code: Code, value: Value, shift: Value, axis: Value | None = None) -> Value:
    source = arrays.in_memory(code, value)
    if axis is None or views.is_none(axis):
        axis = integer(0) if source.ndim == 1 else _refuse()
    shifts, axes = views.extents_of(code, shift), views.axis_numbers(code, axis, source.ndim)
    if len(shifts) != len(axes):
        raise Unsupported("these arguments")
    result = arrays.allocate(code, source.dtype, source.shape, arrays.order_of(source))
    pieces = [(result, source)]
    for by, number in zip(shifts, axes, strict=True):
        code.require_at_least(extent := source.shape[number], 1)
        if by.constant is not None and code.smaller(Poly.of(abs(by.constant)), extent) == abs(by.constant):
            cut = by if by.constant >= 0 else extent + by
        else:
            cut = scalars.index(
                code, scalars.operate(code, "remainder", integer(by), integer(extent.within(1, LONGEST)))
            )
        spans = [(cut, ZERO, (extent - cut).within(0, LONGEST)), (ZERO, extent - cut, cut.within(0, LONGEST))]
        pieces = [
            (views.cropped(to, number, a, n), views.cropped(its, number, b, n))
            for to, its in pieces
            for a, b, n in spans
        ]
    code.charge(4000)
    for to, its in pieces:
        _write(code, to, its)
    return result


def _write(code: Code, part: Array, value: Elements) -> None:
    """To a new array, which the value cannot overlap."""
    arrays.assign(code, replace(part, origins=frozenset()), value)


def _joined(code: Code, pieces: Sequence[Elements], axis: int) -> Value:
    first = pieces[0]
    if any(piece.ndim != first.ndim for piece in pieces):
        raise Unsupported("shapes that do not fit")
    for piece in pieces:
        for number in set(range(first.ndim)) - {axis}:
            code.require_equal(piece.shape[number], first.shape[number])
    shape = [*first.shape[:axis], sum((piece.shape[axis] for piece in pieces), ZERO), *first.shape[axis + 1 :]]
    order = concatenation_order([piece.example for piece in pieces], tuple(1 if extent == 1 else 2 for extent in shape))
    result, start = arrays.allocate(code, arrays.common_dtype(pieces, False), shape, order), ZERO
    for piece in pieces:
        _write(code, views.cropped(result, axis, start, piece.shape[axis]), piece)
        start += piece.shape[axis]
    return result


def _pieces(code: Code, sequence: Value) -> list[Elements]:
    if not isinstance(sequence, Group) or sequence.cls not in (tuple, list) or not sequence.items:
        raise Unsupported("a sequence that is not written out")
    code.charge(1000)
    return [arrays.elements(code, item) for item in sequence.items]


@_form_of(np.concatenate)
def _concatenate(code: Code, sequence: Value, /, axis: Value = integer(0)) -> Value:  # noqa: B008
    pieces = _pieces(code, sequence)
    return _joined(code, pieces, views.axis_number(code, axis, pieces[0].ndim))


@_form_of(np.stack)
def _stack(code: Code, sequence: Value, /, axis: Value = integer(0)) -> Value:  # noqa: B008
    number = views.axis_number(code, axis, (pieces := _pieces(code, sequence))[0].ndim + 1)
    if any(piece.ndim != pieces[0].ndim for piece in pieces):
        raise Unsupported("shapes that do not fit")
    return _joined(code, [views.transposed(x, [*range(number), None, *range(number, x.ndim)]) for x in pieces], number)


def _stacked(axis: int, of_a_vector: Sequence[int | None], code: Code, sequence: Value, /) -> Value:
    pieces = [views.transposed(x, of_a_vector) if x.ndim == 1 else x for x in _pieces(code, sequence)]
    return _joined(code, pieces, min(axis, pieces[0].ndim - 1))


FUNCTIONS |= {np.hstack: partial(_stacked, 1, [0]), np.vstack: partial(_stacked, 0, [None, 0])}
FUNCTIONS[np.column_stack] = partial(_stacked, 1, [0, None])


@_form_of(np.outer)
def _outer(code: Code, a: Value, b: Value, /) -> Value:
    left, right = arrays.elements(code, a), arrays.elements(code, b)
    return ufunc_outer(OPS["multiply"], code, left, right) if left.ndim == right.ndim == 1 else _refuse()


def _triangle(name: str, code: Code, value: Value, /, k: Value = integer(0)) -> Value:  # noqa: B008
    if (array := arrays.elements(code, value)).ndim != 2:
        raise Unsupported("a triangle of a stack")
    kept = arrays.apply(
        code, OPS[name], arrays.positions(array.shape, [-ONE, ONE]), Number(np.int64, scalars.index(code, k))
    )
    code.charge(4000)
    return arrays.where(code, kept, array, Number.of(array.dtype.type(0)))


FUNCTIONS |= {np.triu: partial(_triangle, "greater_equal"), np.tril: partial(_triangle, "less_equal")}


@_form_of(np.diff)
def _diff(code: Code, value: Value, /, *, axis: Value = integer(-1)) -> Value:  # noqa: B008
    number = views.axis_number(code, axis, (array := arrays.in_memory(code, value)).ndim)
    code.require_at_least(length := array.shape[number] - 1)
    later, earlier = (views.cropped(array, number, first, length.within(0, LONGEST)) for first in (ONE, ZERO))
    return arrays.apply(code, OPS["not_equal" if array.dtype == BOOL else "subtract"], later, earlier)


@_form_of(np.cross)
def _cross(code: Code, a: Value, b: Value, /) -> Value:
    u, v = arrays.in_memory(code, a), arrays.in_memory(code, b)
    if u.shape != (3,) or v.shape != (3,) or u.dtype != v.dtype or u.dtype.kind not in "if":
        raise Unsupported("this cross product")
    x, y = ([arrays.item(code, each, Poly.of(n)) for n in range(3)] for each in (u, v))
    terms = [[scalars.operate(code, "multiply", x[(n + i) % 3], y[(n + 3 - i) % 3]) for i in (1, 2)] for n in range(3)]
    code.charge(15_000)
    return arrays.from_sequence(code, Group(tuple, tuple(scalars.operate(code, "subtract", *pair) for pair in terms)))


@_form_of(method="fill")
def _fill(code: Code, array: Value, value: Value, /) -> Value:
    if not isinstance(array, Array) or not scalars.is_number(value):
        raise Unsupported("these arguments")
    arrays.assign(code, array, value)
    return NONE


@_form_of(np.count_nonzero)
def _count_nonzero(code: Code, value: Value, /) -> Value:
    count = arrays.count(code, arrays.converted(arrays.as_map(arrays.elements(code, value)), BOOL))
    return Number(type(np.count_nonzero(np.ones(1))), count)


def attribute(code: Code, value: Value, name: str) -> Value:
    """Of an array or a number."""
    if name in ("real", "imag"):
        return part_of(name == "imag", code, value)
    if name == "T":
        return transpose(code, value)
    if name == "size" and isinstance(value, Selected):
        return length(code, value)
    array = arrays.elements(code, value)
    found: dict[str, Value] = {
        "shape": Group(tuple, tuple(map(integer, array.shape))),
        "size": integer(array.size.within(0, LONGEST)),
        "ndim": integer(array.ndim),
        "dtype": Static(np.dtype(array.dtype.type)),
    }
    return found.get(name) or _refuse()


FUNCTIONS |= {
    getattr(np, name): lambda code, value, /, name=name: attribute(code, value, name)
    for name in ("shape", "size", "ndim")
}
