"""Inverses, determinants and solutions for stacks of small real matrices, as elementwise operations that fuse.

Each element of a result factors its own matrix in registers. The steps and their order are those of the LAPACK that
NumPy ships, so that a singular matrix mostly gives the same zero.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import add, or_
from typing import Any

import numpy as np

from fuseline.arrays.array import viewed
from fuseline.arrays.writing import record_map
from fuseline.graph.ir.signature import Arg, Kind
from fuseline.graph.ir.view import Shape, View
from fuseline.graph.ops.dtypes import BOOL, FLOAT64, INT32, DType
from fuseline.graph.ops.scalar import Expr, call, fabs, isfinite, larger, select
from fuseline.graph.ops.table import Op

_LARGEST, _FEWEST = 4, 16  # rows, and matrices
_DOUBT = 1e-13  # a pivot's share of the largest element, below which rounding may decide whether it is zero
_Rows = list[list[Expr]]


def _less_products(value: Expr, pairs: Sequence[tuple[Expr, Expr]]) -> Expr:
    return value - reduce(add, [a * b for a, b in pairs]) if pairs else value


def _factored(rows: _Rows) -> tuple[_Rows, Expr]:
    """L and U in one matrix, and the sign of the swaps. Any further columns are swapped and solved with L."""
    n, sign = len(rows), rows[0][0].like(1)
    for j in range(len(rows[0])):
        for i in range(1, n):
            rows[i][j] = _less_products(rows[i][j], [(rows[i][k], rows[k][j]) for k in range(min(i, j))])
        if j >= n - 1:
            continue
        largest, chosen = fabs(rows[j][j]), sign.like(j)
        for i in range(j + 1, n):
            is_larger = fabs(rows[i][j]) > largest
            largest, chosen = select(is_larger, fabs(rows[i][j]), largest), select(is_larger, i, chosen)
        for i in range(j + 1, n):
            pairs = list(zip(rows[i], rows[j], strict=True))
            rows[i], rows[j] = ([select(chosen.eq(i), x[1 - side], x[side]) for x in pairs] for side in (0, 1))
        sign, is_tiny = select(chosen.eq(j), sign, -sign), largest < 1e-300  # Its inverse would overflow.
        scale = select(is_tiny, 2.0**100, sign.like(1))
        inverse = select(largest.eq(0), 1, 1 / (rows[j][j] * scale))
        for i in range(j + 1, n):
            rows[i][j] = rows[i][j] * scale * inverse
    return rows, sign


def _pivots(rows: _Rows) -> list[Expr]:
    return [row[place] for place, row in enumerate(_factored(rows)[0])]


def _is_singular(rows: _Rows) -> Expr:
    return reduce(or_, [pivot.eq(0) for pivot in _pivots(rows)])


def _is_in_doubt(rows: _Rows) -> Expr:
    least = reduce(larger, [fabs(x) for row in rows for x in row]) * _DOUBT
    return reduce(or_, [~((fabs(pivot) > least) & isfinite(pivot)) for pivot in _pivots(rows)])


def _sign_and_logarithm(rows: _Rows) -> tuple[Expr, Expr]:
    rows, sign = _factored(rows)
    pivots = [row[place] for place, row in enumerate(rows)]
    for pivot in pivots:
        sign = select(pivot < 0, -sign, sign)
    is_zero, logarithm = reduce(or_, [x.eq(0) for x in pivots]), reduce(add, [call("log", fabs(x)) for x in pivots])
    return select(is_zero, 0, sign), select(is_zero, -math.inf, logarithm)


def _sign(rows: _Rows) -> Expr:
    return _sign_and_logarithm(rows)[0]


def _logarithm(rows: _Rows) -> Expr:
    return _sign_and_logarithm(rows)[1]


def _determinant(rows: _Rows) -> Expr:
    sign, logarithm = _sign_and_logarithm(rows)
    return sign * call("exp", logarithm)


def _solution(rows: _Rows, place: Expr, *side: Expr) -> Expr:
    n = len(rows)
    rows, _ = _factored([[*row, value] for row, value in zip(rows, side, strict=True)])
    x = [row[n] for row in rows]
    for i in reversed(range(n)):
        x[i] = _less_products(x[i], [(rows[i][k], x[k]) for k in range(i + 1, n)]) / rows[i][i]
    return reduce(lambda found, i: select(place.eq(i), x[i], found), range(1, n), x[0])


def _inverse(rows: _Rows, place: Expr, column: Expr) -> Expr:
    return _solution(rows, place, *[column.eq(i).to(rows[0][0].type) for i in range(len(rows))])


@cache
def _op(form: Callable[..., Expr], n: int) -> Op:
    def lowered(*args: Expr) -> Expr:
        return form([list(args[i * n : i * n + n]) for i in range(n)], *args[n * n :])

    return Op(f"matrix{form.__name__}", None, 4 * n**3, dict.fromkeys("if", lowered), False, weight=n**3)


def _entries(a: Any, axes: int) -> list[Any]:
    """Each element of the matrices, with this many further axes of length 1."""
    view, n = a._view, a.shape[-1]
    shape, strides, (down, across) = (
        (*view.shape[:-2], *[1] * axes),
        (*view.strides[:-2], *[0] * axes),
        view.strides[-2:],
    )
    places = [view.offset + i * down + j * across for i in range(n) for j in range(n)]
    return [viewed(a, View.of(place, shape, strides, view.dtype)) for place in places]


def _mapped(form: Callable[..., Expr], a: Any, shape: Shape, dtype: DType, *others: Any, core: int = 0) -> Any:
    operands = [*_entries(a, core), *others]
    loop = tuple(INT32 if type(x) is Arg else FLOAT64 for x in operands)
    return record_map(_op(form, a.shape[-1]), operands, loop, shape, dtype, tuple(range(len(shape))))


def _position(shape: Shape, axis: int) -> Arg:
    return Arg(Kind.POSITION, View.of(0, shape, [int(k == axis % len(shape)) for k in range(len(shape))], INT32))


def takes(name: str, arrays: Sequence[Any]) -> bool:
    a = arrays[0]
    is_stack = 1 < a.shape[-1] <= _LARGEST and math.prod(a.shape[:-2]) >= _FEWEST
    return name in ("inv", "solve", "det", "slogdet") and is_stack and all(x.dtype.kind != "c" for x in arrays)


def status(a: Any, can_ask_again: bool) -> Any:
    """Whether a matrix is singular or, if another routine can have the last word, whether one may be."""
    return _mapped(_is_in_doubt if can_ask_again else _is_singular, a, a.shape[:-2], BOOL).any()


def results(name: str, arrays: Sequence[Any], shape: Shape, dtype: DType) -> list[Any]:
    a, b = arrays[0], arrays[-1]
    if name == "inv":
        return [_mapped(_inverse, a, shape, dtype, _position(shape, -2), _position(shape, -1), core=2)]
    if name == "solve":
        side = [b[i, np.newaxis] if b.ndim == 1 else b[..., i : i + 1, :] for i in range(a.shape[-1])]
        return [_mapped(_solution, a, shape, dtype, _position(shape, -min(b.ndim, 2)), *side, core=min(b.ndim, 2))]
    return [_mapped(form, a, shape, dtype) for form in ([_determinant] if name == "det" else [_sign, _logarithm])]
