"""Draws that are composed from others: permutations, choices and correlated normals."""

import math
import operator
from typing import Any

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, NeedsHost, as_array, ndarray
from fuseline.arrays.containers import ours_in
from fuseline.arrays.writing import assign
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops.dtypes import FLOAT64, INT64, UINT64
from fuseline.graph.ops.scalar import I64, Expr
from fuseline.numpy.core.bounds import bounded
from fuseline.numpy.core.creation import positions
from fuseline.numpy.dispatch.fallback import call_numpy, leave_small_work
from fuseline.numpy.random import _draws
from fuseline.numpy.random._bits import Bits, random_op
from fuseline.numpy.random._draws import Draw, shape_of
from fuseline.numpy.random._forms import UNIFORM_COST

_SPARSE = 32  # NumPy's Generator takes a sample this much smaller than its population with no pass over the rest.


def _tagged(bits: Bits, index: Expr, width: Expr) -> Expr:
    """Random high bits over an index. The index is scrambled by them, so that a tie falls either way."""
    word, mask = bits.long(), (width.like(1) << width) - 1
    return (word & ~mask | (index ^ word >> width) & mask).to(I64)


def _orders(draw: Draw, shape: Shape, axis: int = 0) -> Any:
    """A permutation of each line along the axis. The keys differ and hold their indices, so any plain sort will do."""
    width = (shape[axis] - 1).bit_length()
    if width > 32:
        raise NeedsHost
    indices = positions(shape, tuple(int(other == axis) for other in range(len(shape))), UINT64)
    keys = draw.by_kernel(random_op(_tagged, UNIFORM_COST, False), shape, INT64, [indices, width], UINT64)
    keys = xp.sort(keys, axis)
    return bounded((keys ^ keys >> width) & (1 << width) - 1, 0, shape[axis] - 1)


def _axis(array: Lazy, axis: Any) -> int:
    if not isinstance(axis, int | np.integer) or not -array.ndim <= axis < array.ndim:
        raise NeedsHost
    return int(axis) % array.ndim


def _array(value: Any) -> Any:
    try:
        return as_array(value)
    except ValueError:
        raise NeedsHost from None


def _reordered(draw: Draw, array: Lazy, axis: Any) -> Any:
    axis = _axis(array, axis)
    if draw.is_large(count := array.shape[axis]):
        return xp.take(array, _orders(draw, (count,)), axis)
    leave_small_work(array)
    return xp.take(array, draw.by_numpy("permutation", count), axis)


def permutation(draw: Draw, x: Any, axis: Any = 0) -> Any:
    if not isinstance(x, int | np.integer):
        return _reordered(draw, _array(x), axis)
    if not draw.is_large(count := int(x)) or count > np.iinfo(draw.integer).max:
        raise NeedsHost
    return xp.asarray(_orders(draw, (count,)), draw.integer)


def shuffle(draw: Draw, x: Any, axis: Any = 0) -> None:
    if type(x) is not ndarray or not x._writeable or not x.size:
        raise NeedsHost
    assign(x, _reordered(draw, x, axis))


def permuted(draw: Draw, x: Any, axis: Any = None, out: Any = None) -> Any:
    array = _array(x)
    fits = type(out) is ndarray and out._writeable and (out.shape, out.dtype) == (array.shape, array.dtype)
    if not array.size or not (out is None or fits):
        raise NeedsHost
    if not (large := draw.is_large(array.size)):
        leave_small_work(array)
    if axis is None:
        if not large and array.flags.fnc:  # NumPy shuffles it in the order of its memory.
            raise NeedsHost
        result = _reordered(draw, array.reshape(-1), 0).reshape(array.shape)
    else:
        axis = _axis(array, axis)
        if large:
            orders = _orders(draw, array.shape, axis)
        else:
            orders = draw.by_numpy("permuted", np.indices(array.shape)[axis], axis=axis)
        result = xp.take_along_axis(array, orders, axis)
    if out is not None:
        assign(out, result)
    return result if out is None else out


def _weighted(draw: Draw, p: Any, count: int, shape: Shape, replace: bool) -> Any:
    """With replacement this is NumPy's own method, so a small draw has its numbers."""
    weights, wanted = _array(p), math.prod(shape)
    if weights.shape != (count,) or weights.dtype.kind not in "biuf" or not (replace or draw.is_large(wanted)):
        raise NeedsHost
    if not draw.is_large(wanted):
        leave_small_work(weights)
    tolerance = math.sqrt(np.finfo(weights.dtype if weights.dtype.kind == "f" else FLOAT64).eps)

    def bad(p: Any) -> Any:
        found = (p < 0).any() | ~(abs(p.sum(dtype=FLOAT64) - 1) <= tolerance)
        return found if replace else found | ((p > 0).sum() < wanted)

    draw.require(bad, [weights], "probabilities")
    weights = xp.asarray(weights, FLOAT64)
    if not replace:  # The first to arrive, of processes with these rates.
        arrivals = _draws.standard_exponential(draw, count) / weights
        return xp.argsort(arrivals, kind="stable")[:wanted].reshape(shape)
    totals = xp.cumsum(weights)
    shares = _draws.random(draw, shape) if draw.is_large(wanted) else draw.by_numpy("random", shape)
    return xp.minimum(xp.searchsorted(totals / totals[-1], shares, side="right"), count - 1)


def choice(
    draw: Draw, a: Any, size: Any = None, replace: Any = True, p: Any = None, axis: Any = 0, shuffle: Any = True
) -> Any:
    shape = shape_of(size)
    wanted = math.prod(shape)
    if size is not None and not (shape and wanted):
        raise NeedsHost
    if not draw.is_large(wanted) and not isinstance(a, Lazy) and not isinstance(p, Lazy):
        raise NeedsHost
    population = None if isinstance(a, int | np.integer) else _array(a)
    if population is not None and draw.legacy and population.ndim != 1:
        raise NeedsHost
    count = operator.index(a) if population is None else population.shape[axis := _axis(population, axis)]
    if not 0 < count <= np.iinfo(draw.integer).max or (not replace and wanted > count):
        raise NeedsHost
    if p is not None:
        indices = _weighted(draw, p, count, shape, bool(replace))
    elif not draw.is_large(wanted):
        leave_small_work(*([] if population is None else [population]))
        others = {} if draw.legacy else {"shuffle": shuffle}
        indices = draw.by_numpy("choice", count, shape or 1, replace, **others).reshape(shape)
    elif replace:
        indices = _draws.integers(draw, count, size=shape)
    elif wanted * _SPARSE < count and not draw.legacy:
        indices = draw.by_numpy("choice", count, shape, False)
    else:
        indices = _orders(draw, (count,))[:wanted].reshape(shape).copy()
    indices = draw.checked(indices)
    if population is None:
        return xp.asarray(indices, draw.integer) if shape else int(indices)
    return xp.take(population, indices if shape else indices[()], axis)


def covariance_factor(cov: Any, **options: Any) -> Any:
    """NumPy checks the matrix and the options, and warns of one that is not positive semidefinite."""
    cov = np.asarray(cov, FLOAT64)
    np.random.default_rng(0).multivariate_normal(np.zeros(len(cov)), cov, **options)
    if options.get("method") == "cholesky":
        return np.linalg.cholesky(cov)
    values, vectors = np.linalg.eigh(cov)
    return vectors * np.sqrt(np.abs(values)) @ vectors.T  # The symmetric root has no signs for LAPACK to choose.


def multivariate_normal(draw: Draw, mean: Any, cov: Any, size: Any = None, **options: Any) -> Any:
    centre, shape = _array(mean), shape_of(size)
    if centre.ndim != 1 or not draw.is_large(math.prod(shape) * centre.size):
        raise NeedsHost
    if (matrix := _array(cov)).shape != centre.shape * 2 or "c" in (centre.dtype.kind, matrix.dtype.kind):
        raise NeedsHost
    ours = next(ours_in([cov]), None) is not None
    factor = call_numpy(covariance_factor, [cov], options) if ours else covariance_factor(cov, **options)
    normals = _draws.standard_normal(draw, (math.prod(shape), centre.size))
    return (normals @ as_array(factor).T + centre).reshape(*shape, centre.size)
