"""The gradients of the factorisations. They are made of public functions, so none depends on the forward value's path.

Each rule takes the call's place, the results' gradients, the results, the operands and the options. The gradient of a
result that nothing depends on is None. Where a result has no derivative, any gradient that reaches it is refused.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import as_array
from fuseline.arrays.tracking import SkipsUnused, alias, chained, untracked, with_gradient
from fuseline.errors import GradientError
from fuseline.graph.ops import dtypes
from fuseline.numpy.core.composing import require
from fuseline.numpy.linalg._matrices import adjoint, depth, hermitian
from fuseline.runtime.log.records import SourceLine, caller

linalg: Any = xp.linalg  # Its functions import this module, and it finds them at their first use.

_LARGEST_EXPANSION = 4  # rows; a cofactor of these has six terms, which fuse
_SLACK = 8  # in roundings, for each row


def _refuse(wrong: Any, where: str, why: str, result: Any) -> None:
    require(~as_array(wrong), GradientError, f"{where} has no gradient {why}", result)


def _outside(undefined: Any, g: Any, where: str, why: str) -> Any:
    """The gradient, which must be 0 where a derivative is undefined. It has none of its own if any place is."""

    def forward(g: Any, undefined: Any) -> Any:
        _refuse(undefined & (g != 0), where, why, g := alias(g))
        return g

    def backward(tangent: Any, result: Any, g: Any, undefined: Any) -> Any:
        _refuse(undefined, where, why, tangent)
        return tangent, None

    return with_gradient(where, forward, backward, [as_array(g), as_array(undefined)])


def _row(values: Any) -> Any:
    return values[..., None, :]


def _diagonal(a: Any) -> Any:
    return a.diagonal(0, -2, -1)


def _on_diagonal(values: Any, elsewhere: Any = 0) -> Any:
    return xp.where(depth(values.shape[-1], values.shape[-1]) == 0, _row(values), elsewhere)


def _lower_half(a: Any) -> Any:
    """The lower triangle, with half of the diagonal."""
    below = depth(*a.shape[-2:])
    return xp.where(below > 0, a, xp.where(below == 0, a * 0.5, 0))


def _skew(a: Any) -> Any:
    return a - adjoint(a)


def _or_zeros(gradients: Sequence[Any], results: Sequence[Any]) -> list[Any]:
    return [xp.zeros_like(y) if g is None else g for g, y in zip(gradients, results, strict=True)]


def _times(g: Any, slope: Any) -> Any:
    """`chained`, where either may broadcast."""
    g, slope = xp.broadcast_arrays(g, slope)
    return chained(g.astype(np.result_type(g.dtype, slope.dtype), copy=False), slope)


def _summed_to(g: Any, like: Any) -> Any:
    shape = (1,) * (g.ndim - like.ndim) + like.shape
    axes = tuple(axis for axis, extent in enumerate(shape) if extent != g.shape[axis])
    return (g.sum(axes, keepdims=True) if axes else g).reshape(like.shape)


def _solve(where: str, g: Any, results: Any, a: Any, b: Any) -> Any:
    g, x = (each[0][..., None] if b.ndim == 1 else each[0] for each in (g, results))
    of_b = linalg.solve(adjoint(a), g)
    return _summed_to(-(of_b @ adjoint(x)), a), _summed_to(of_b[..., 0] if b.ndim == 1 else of_b, b)


def _inv(where: str, g: Any, results: Any, a: Any) -> Any:
    inverse = adjoint(results[0])
    return -(inverse @ g[0] @ inverse)


def _expanded_cofactors(a: Any) -> Any:
    """By Leibniz's formula, with the other rows and columns in cyclic order."""
    others, minors = range(1, n := a.shape[-1]), 0
    shifted = {(i, j): xp.roll(a, (-i, -j), (-2, -1)) for i in others for j in others}
    for columns in itertools.permutations(others):
        term = reduce(operator.mul, [shifted[place] for place in zip(others, columns, strict=True)], xp.ones_like(a))
        minors = minors - term if sum(x > y for x, y in itertools.combinations(columns, 2)) % 2 else minors + term
    return minors if n % 2 else xp.where(depth(n, n) % 2 == 0, minors, -as_array(minors))


def _products_of_others(values: Any) -> Any:
    ones = xp.ones_like(values[..., :1])
    before, after = (xp.concatenate([ones, x[..., :-1]], -1).cumprod(-1) for x in (values, values[..., ::-1]))
    return before * after[..., ::-1]


def _oriented_svd(a: Any) -> tuple[Any, Any, Any, Any]:
    """With the determinant of the two unitary factors, for each matrix."""
    u, values, vh = linalg.svd(a)
    return u, values, vh, linalg.slogdet(u @ vh)[0][..., None, None]


def _svd_cofactors(a: Any) -> Any:
    u, values, vh, turn = _oriented_svd(a)
    return turn * ((u * _row(_products_of_others(values))) @ vh).conj()


def _of_svd_cofactors(g: Any, cofactors: Any, a: Any) -> Any:
    """It divides by no singular value and no gap between two, as the gradient of the SVD would."""
    u, values, vh, turn = _oriented_svd(a)
    inner = adjoint(u) @ g.conj() @ adjoint(vh)
    of_pairs = _on_diagonal(
        xp.zeros_like(values), _products_of_others(_on_diagonal(xp.ones_like(values), _row(values)))
    )
    changes = _on_diagonal((of_pairs * _row(_diagonal(inner))).sum(-1), -of_pairs * inner.mT)
    return turn.conj() * (u @ changes.conj() @ vh)


def _scales(a: Any, axis: int) -> Any:
    """Constants whose product is 1, and that bring the rows or columns to one size."""
    largest = abs(untracked(a)).max(axis, keepdims=True)
    logs = xp.log(xp.where(largest == 0, 1, largest))
    return xp.exp(logs - logs.mean((-2, -1), keepdims=True))


def _cofactors(a: Any) -> Any:
    """The determinant times the inverse would fail at a singular matrix, and its own gradient near one."""
    if a.shape[-1] <= _LARGEST_EXPANSION:
        return _expanded_cofactors(a)
    scales = _scales(a := a.astype(np.result_type(a.dtype, np.float64)), -1)
    scales = scales * _scales(a / scales, -2)
    balanced = as_array(xp.where(xp.isfinite(scales), a / scales, 0))
    return with_gradient("det", _svd_cofactors, _of_svd_cofactors, [balanced]) / scales


def _det(where: str, g: Any, results: Any, a: Any) -> Any:
    return _times(g[0][..., None, None], _cofactors(a).conj())


def _slogdet(where: str, g: Any, results: Any, a: Any) -> Any:
    (of_sign, total), sign = _or_zeros(g, results), results[0]
    if a.dtype.kind == "c":
        total = total + 1j * (sign.conj() * of_sign).imag
    total = _outside(is_singular := sign == 0, total, where, "at a singular matrix")
    regular = xp.where(is_singular[..., None, None], depth(*a.shape[-2:]) == 0, a)
    return _times(total[..., None, None], adjoint(linalg.inv(regular)))


def _cholesky(where: str, g: Any, results: Any, a: Any, upper: bool) -> Any:
    g, factor = (adjoint(g[0]), results[0]) if upper else (g[0], adjoint(results[0]))
    inner = _lower_half(factor @ xp.where(depth(*a.shape[-2:]) >= 0, g, 0))
    return linalg.solve(factor, adjoint(linalg.solve(factor, inner)))


def _leading_columns(g: Any, count: int, where: str, option: str) -> Any:
    """The others are any basis of what these leave out."""
    if g.shape[-1] == count:
        return g
    extra = depth(1, g.shape[-1])[0] <= -count
    return _outside(extra, g, where, f"in the vectors that only complete a basis; pass {option}")[..., :count]


def _qr(where: str, g: Any, results: Any, a: Any, mode: str) -> Any:
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    if mode == "r":
        g, results = (None, *g), linalg.qr(a)
    of_q, of_r = _or_zeros(g, results)
    of_q = of_q[..., :k] if g[0] is None else _leading_columns(of_q, k, where, "mode='reduced'")
    q, r, of_r = results[0][..., :k], results[1][..., :k, :], xp.where(depth(k, n) <= 0, of_r[..., :k, :], 0)
    sizes = abs(untracked(r)[..., :k])
    is_deficient = (_diagonal(sizes) <= _rounding(a) * sizes.max(-2)).any(-1)[..., None, None]
    of_q, of_r = (_outside(is_deficient, x, where, "where its leading columns are dependent") for x in (of_q, of_r))
    turn = adjoint(q) @ of_q
    part = q @ _lower_half(_skew(turn - of_r @ adjoint(r)))
    part = part + (of_q - q @ turn) if m > n else part
    part = adjoint(linalg.solve(xp.where(is_deficient, depth(k, k) == 0, r[..., :k]), adjoint(part)))
    return q @ of_r + xp.pad(part, [(0, 0)] * (a.ndim - 1) + [(0, n - k)])


def _rounding(a: Any) -> float:
    """A factorisation's error, as a share of the largest value. It works in double precision whatever the dtype."""
    return _SLACK * int(max(a.shape[-2:])) * 2.0**-52


def _ties(values: Any, a: Any) -> tuple[Any, Any]:
    """Which pairs of values only rounding may have parted, and which values it may have parted from 0."""
    sizes = abs(values := untracked(values))
    least = _rounding(a) * sizes.max(-1, keepdims=True)
    own = _SLACK * float(np.finfo(values.dtype).eps) * xp.maximum(_row(sizes), sizes[..., None])
    return abs(_row(values) - values[..., None]) <= least[..., None] + own, sizes <= least


def _shared(g: Any, ties: Any) -> Any:
    """Equally among tied values, as for `max`, so that it does not depend on which vectors were chosen for them."""
    return xp.where(ties, _row(g), 0).sum(-1) / ties.sum(-1, dtypes.INT32).astype(g.dtype)


def _over_gaps(turn: Any, values: Any, ties: Any) -> Any:
    return _skew(turn) * xp.where(ties, 0, 1 / (_row(values) - values[..., None]))


def _require_any_phase(turns: Sequence[Any], where: str, result: Any) -> None:
    """Each library gives a complex vector another phase. The sign of a real one is constant nearby."""
    if result.dtype.kind == "c":
        turns, eps = list(map(untracked, turns)), float(np.finfo(result.dtype).eps)
        size = sum(abs(turn).max((-2, -1))[..., None] for turn in turns)
        drift = abs(sum(_diagonal(turn).imag for turn in turns))
        why = "in the phases of complex vectors, which are arbitrary, and the result depends on them"
        _refuse(drift > math.sqrt(eps) * size + _SLACK * eps, where, why, result)


def _eigh(where: str, g: Any, results: Any, a: Any, UPLO: str) -> Any:
    (values, vectors), (of_values, of_vectors) = (results, g) if len(g) == 2 else (linalg.eigh(a), (*g, None))
    ties = _ties(values, a)[0]
    if of_vectors is None:
        return (vectors * _row(_shared(of_values, ties))) @ adjoint(vectors)
    is_repeated, why = ties.sum(-1, dtypes.INT32) > 1, "in the vectors of repeated eigenvalues"
    of_values = xp.zeros_like(values) if of_values is None else _outside(is_repeated, of_values, where, why)
    turn = adjoint(vectors) @ _outside(_row(is_repeated), of_vectors, where, why)
    found = vectors @ _on_diagonal(of_values, _over_gaps(turn, values, ties) * 0.5) @ adjoint(vectors)
    _require_any_phase([turn], where, found)
    return found


def _svd(where: str, g: Any, results: Any, a: Any, full_matrices: bool, compute_uv: bool) -> Any:
    (m, n), k, is_complex = a.shape[-2:], min(a.shape[-2:]), a.dtype.kind == "c"
    if not compute_uv:
        g, results = (None, *g, None), linalg.svd(a, full_matrices=False)
    u, values, v = results[0][..., :k], results[1], adjoint(results[2][..., :k, :])
    ties, is_zero = _ties(values, a)
    if g[0] is None and g[2] is None:
        shares = xp.where(is_zero, 0, _shared(g[1], ties))
        return (u * _row(_outside(is_zero, shares, where, "of the second order at a singular value of 0"))) @ adjoint(v)
    is_repeated, why = ties.sum(-1, dtypes.INT32) > 1, "in the vectors of singular values that are repeated or 0"

    def defined(g: Any, vectors: Any, is_free_at_zero: bool) -> Any:
        if g is None:
            return xp.zeros_like(vectors)
        g = _leading_columns(g, k, where, "full_matrices=False")
        return _outside(_row(is_repeated | is_zero if is_free_at_zero else is_repeated), g, where, why)

    of_u, of_v = defined(g[0], u, m > n or is_complex), defined(g[2] if g[2] is None else adjoint(g[2]), v, n > m)
    of_values = xp.zeros_like(values) if g[1] is None else _outside(is_repeated | is_zero, g[1], where, why)
    left, right, inverse = adjoint(u) @ of_u, adjoint(v) @ of_v, xp.where(is_zero, 0, 1 / values)
    share = xp.where(ties, 0, _row(values) / (_row(values) + values[..., None]))
    turns = _over_gaps(left, values, ties) * share + _over_gaps(right, values, ties) * share.mT
    inner = _on_diagonal(of_values + 1j * _diagonal(left).imag * inverse if is_complex else of_values, turns)
    found = (u @ inner + (of_u - u @ left) * _row(inverse) if m > n else u @ inner) @ adjoint(v)
    found = found + (u * _row(inverse)) @ adjoint(of_v - v @ right) if n > m else found
    _require_any_phase([left, right], where, found)
    return found


def of_pinv(g: Any, inverse: Any, a: Any) -> Any:
    """Where only zeros were cut off. Unlike the gradient of the SVD, it holds at repeated singular values."""
    back, flipped = adjoint(inverse), adjoint(g)
    left, right = flipped @ inverse @ back, back @ inverse @ flipped
    return (left - a @ (inverse @ left)) + (right - right @ inverse @ a) - back @ g @ back


def lstsq(a: Any, b: Any, cutoff: float) -> tuple[Any, ...]:
    """Its results in double precision, from functions that have gradients."""
    a = a.astype(np.result_type(a.dtype, float), copy=False)
    x, values = linalg.pinv(a, cutoff) @ b, linalg.svdvals(a)
    gap = b - a @ x
    return x, (gap * gap.conj()).real.sum(0), (values > values[0] * cutoff).sum(), values


_RULES: dict[str, Callable[..., Any]] = {"solve": _solve, "inv": _inv, "det": _det, "slogdet": _slogdet, "qr": _qr}
_RULES |= {"cholesky": _cholesky, "eigh": _eigh, "eigvalsh": _eigh, "svd": _svd}


def has_rule(name: str, options: dict[str, Any]) -> bool:
    return name in _RULES and options.get("mode") != "raw"


def with_rule(name: str, forward: Callable[..., Any], arrays: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    """A function that reads one triangle gets the matrix that it stands for, and so the other triangle gets 0."""
    if "UPLO" in options or "upper" in options:
        arrays = [hermitian(arrays[0], options.get("UPLO") != "U" and not options.get("upper"))]
    rule = SkipsUnused(_RULES[name], f"{name} at {SourceLine.at(caller())}", **options)
    return list(with_gradient(name, lambda *given: tuple(forward(list(given))), rule, arrays))
