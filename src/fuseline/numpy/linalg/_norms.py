"""Norms, as reductions that fuse with the work before them."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost
from fuseline.arrays.tracking import is_tracked
from fuseline.config import get_config
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops import dtypes
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.dispatch.sizing import library_call
from fuseline.numpy.linalg._lapack import svd

SUBMODULE = "linalg"


def _operand(x: Any, whole: bool) -> Any:
    if whole and type(x) is np.ndarray and get_config().min_gpu_elements:
        raise NeedsHost  # NumPy has the answer in the time that a copy takes.
    (array,) = sizeable(x)
    if array.size == 0 or array.ndim == 0 or dtypes.is_bfloat16(array.dtype):
        raise NeedsHost
    return array if array.dtype.kind in "fc" else array.astype(float)


def _level_at_zero(total: Any) -> Any:
    """A root's slope is infinite there, and a norm's gradient is to be 0."""
    return xp.where(total == 0, 0, total) if is_tracked(total) else total


def _length(x: Any, axes: Shape, keepdims: bool) -> Any:
    squares = x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
    return xp.sqrt(_level_at_zero(squares.sum(axes, keepdims=keepdims)))


def _of_vectors(x: Any, ord: Any, axes: Shape, keepdims: bool) -> Any:
    if isinstance(ord, str):
        raise ArgumentError(f"Invalid norm order '{ord}' for vectors")
    if ord is None or ord == 2:
        return _length(x, axes, keepdims)
    if ord in (math.inf, -math.inf):
        return (xp.max if ord > 0 else xp.min)(abs(x), axes, keepdims=keepdims)
    if ord in (0, 1):
        return (abs(x) if ord else x != 0).sum(axes, dtypes.component(x.dtype), keepdims=keepdims)
    inverse = np.reciprocal(ord, dtype=dtypes.component(x.dtype))
    return _level_at_zero((abs(x) ** float(ord)).sum(axes, keepdims=keepdims)) ** inverse


def _of_matrices(x: Any, ord: Any, axes: Shape, keepdims: bool) -> Any:
    if ord in (None, "fro", "f"):
        return _length(x, axes, keepdims)
    if ord in (1, -1, math.inf, -math.inf):
        sums = abs(x).sum(axes[abs(ord) != 1], keepdims=True)
        return (xp.max if ord > 0 else xp.min)(sums, axes, keepdims=keepdims)
    if ord not in (2, -2, "nuc"):
        raise ArgumentError("Invalid norm order for matrices.")
    values = svd(xp.moveaxis(x, axes, (-2, -1)), compute_uv=False)
    result = {2: xp.max, -2: xp.min, "nuc": xp.sum}[ord](values, -1)
    return xp.expand_dims(result, axes) if keepdims else result


@library_call(np.linalg.norm)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Any:
    array = _operand(x, axis is None)
    if axis is None and ord is None:
        return _length(array, tuple(range(array.ndim)), keepdims)
    if not isinstance(axis, int | np.integer | tuple | None):
        raise ArgumentTypeError("'axis' must be None, an integer or a tuple of integers")
    if (count := array.ndim if axis is None else len(axis) if isinstance(axis, tuple) else 1) not in (1, 2):
        raise ArgumentError("Improper number of dimensions to norm.")
    axes = normalize_axis_tuple(
        range(count) if axis is None else axis if isinstance(axis, tuple) else int(axis), array.ndim
    )
    return (_of_vectors if count == 1 else _of_matrices)(array, ord, axes, keepdims)


@library_call(np.linalg.vector_norm)
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: Any = False, ord: Any = 2) -> Any:
    array = _operand(x, axis is None)
    axes = tuple(range(array.ndim)) if axis is None else normalize_axis_tuple(axis, array.ndim)
    result = _of_vectors(array, ord, axes, keepdims)
    # NumPy merges the axes into one, by a copy in C order if their strides do not allow a view.
    return result if len(array._view.transposed(axes).coalesced().shape) < 2 else laid_out(result)


@library_call(np.linalg.matrix_norm)
def matrix_norm(x: Any, /, *, keepdims: Any = False, ord: Any = "fro") -> Any:
    array = _operand(x, False)
    return _of_matrices(array, ord, normalize_axis_tuple((-2, -1), array.ndim), keepdims)


__all__ = ["matrix_norm", "norm", "vector_norm"]
