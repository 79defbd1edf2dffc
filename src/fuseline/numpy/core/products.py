"""Matrix products. Floats go to BLAS or the tiled template; an inner product, or one of integers, is a fused sum."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fuseline.arrays.array import Lazy, NeedsHost, as_array, on_host, viewed, wrap
from fuseline.arrays.loop_variant import with_scalar_offset
from fuseline.arrays.trace_cache import trace_cached
from fuseline.arrays.writing import broadcast_shape, copied, deliver, in_c_order, shape_text
from fuseline.config import get_config
from fuseline.errors import ArgumentError
from fuseline.graph.ir import signature
from fuseline.graph.ir.orders import batch_order
from fuseline.graph.ir.signature import Signature
from fuseline.graph.ir.view import Shape, View, matrix_layout
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.numpy.core.elementwise import host_result
from fuseline.numpy.core.joining import stack
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.core.reductions import ADD, reduce
from fuseline.numpy.dispatch import sizing
from fuseline.numpy.dispatch.fallback import device, leave_small_work
from fuseline.runtime.log.recorder import record, record_usual, target
from fuseline.runtime.stepping import steps

_FEW_COLUMNS = 8  # So few leave a CPU's vectors idle: one at a time, they took from a half to a fifth as long.
_WORTH_SPLITTING = 4096  # rows
_PLAIN_FLOATS = (np.dtype(np.float16), dtypes.FLOAT32, dtypes.FLOAT64)


def _as_matrix(view: View, left: bool) -> View:
    if len(view.shape) > 1:
        return view
    axes = ((1, *view.shape), (0, *view.strides)) if left else ((*view.shape, 1), (*view.strides, 0))
    return View.of(view.offset, *axes, view.dtype)


@lru_cache(maxsize=4096)
def _outcome(a: View, b: View) -> tuple[Shape, Shape, DType]:
    """The batch's shape, and the result's shape and dtype."""
    if not a.shape or not b.shape:
        raise ArgumentError("matmul: an operand does not have enough dimensions (has 0, requires 1)")
    left, right = _as_matrix(a, True).shape, _as_matrix(b, False).shape
    if left[-1] != right[-2]:
        shapes = f"{shape_text(a.shape)} and {shape_text(b.shape)}"
        raise ArgumentError(
            f"matmul: mismatch in the core dimension of {shapes} ({right[-2]} is different from {left[-1]})"
        )
    batch = broadcast_shape([left[:-2], right[:-2]])
    dtype = np.matmul.resolve_dtypes((a.dtype, b.dtype, None))[-1]
    return batch, batch + a.shape[-2:-1] + (b.shape[-1:] if len(b.shape) > 1 else ()), dtype


def _order(a: View, b: View) -> Shape:
    batch, shape, _ = _outcome(a, b)
    return batch_order([(a, min(len(a.shape), 2)), (b, min(len(b.shape), 2))], batch, len(shape))


def _for_blas(view: View, batch: Shape, left: bool, fold: bool) -> View | None:
    """As (batch, rows, columns) in a layout that BLAS takes. With `fold`, the batch becomes more rows."""
    view = _as_matrix(view, left)
    (rows, columns), count = view.shape[-2:], math.prod(batch)
    view = view.broadcast((*batch, rows, columns))
    found = view.reshaped((1, count * rows, columns) if fold else (count, rows, columns))
    return found if found is not None and matrix_layout(found) else None


@lru_cache(maxsize=4096)
def _signature(a: View, b: View) -> Signature | int:
    """The product, or which operand must first be copied."""
    batch, shape, _ = _outcome(a, b)
    folded = _for_blas(a, batch, True, True) if len(b.shape) <= 2 else None
    left, right = folded or _for_blas(a, batch, True, False), _for_blas(b, () if folded else batch, False, False)
    return 0 if left is None else 1 if right is None else signature.product(left, right, shape)


def summed_product(a: Lazy, b: Lazy, axis: Any, keepdims: bool = False) -> Any:
    """`(a * b).sum(axis)` in the product's dtype. 16-bit floats are rounded only at the end."""
    return _summed_as(np.multiply.resolve_dtypes((a.dtype, b.dtype, None))[-1], a, b, axis, keepdims)


def _summed_as(dtype: DType, a: Lazy, b: Lazy, axis: Any, keepdims: bool = False) -> Any:
    wide = dtypes.widened(dtype)
    left, right = (x if x.dtype == wide else copied(x, wide) for x in (a, b))
    total = reduce(ADD, as_array(left * right), axis, wide, keepdims)
    return total if wide == dtype else total.astype(dtype)


def _as_sum(a: Lazy, b: Lazy, dtype: DType) -> Any:
    if b.ndim == 1:
        return _summed_as(dtype, a, b, -1)
    few = 1 < b.shape[-1] <= _FEW_COLUMNS and a.ndim > 1 and a.size >= _WORTH_SPLITTING * a.shape[-1]
    if few and not target([a._storage, b._storage]).simt:
        return stack([_summed_as(dtype, a, b[..., None, :, column], -1) for column in range(b.shape[-1])], -1)
    return _summed_as(dtype, a[..., None], b[..., None, :, :] if a.ndim > 1 else b, -2)


def _is_thin(a: View, b: View) -> bool:
    """A tile would be all but idle. Against one matrix, a batch counts as rows."""
    rows = _as_matrix(a, True).shape[-2] if len(b.shape) > 2 else math.prod(a.shape[:-1])
    return 1 in (rows, _as_matrix(b, False).shape[-1])


@lru_cache(maxsize=4096)
def _as_they_are(a: View, b: View) -> tuple[Signature, bool] | None:
    """The product of two float arrays that need no cast or copy, and whether it is thin."""
    if a.dtype != b.dtype or a.dtype not in _PLAIN_FLOATS or not (a.size and b.size and _outcome(a, b)[1]):
        return None
    if list(order := _order(a, b)) != sorted(order):
        return None
    return None if isinstance(found := _signature(a, b), int) else (found, _is_thin(a, b))


def heavy_product(first: Lazy, second: Lazy) -> Any:
    """`matmul` in its usual case, with little Python. None in any other."""
    a, b = first._its_view, second._its_view
    if a is None or b is None or a.loop_variant or b.loop_variant or steps.limit:
        return None
    if max(a.size, b.size) < get_config().min_gpu_elements or (known := _as_they_are(a, b)) is None:
        return None
    (found, thin), left, right = known, first._its_storage or first._storage, second._its_storage or second._storage
    if thin and not target((left, right)).blas:
        return None
    return wrap(record_usual(found, left, right, ()), found.result)


def matmul(first: Any, second: Any) -> Any:
    a, b = as_array(first), as_array(second)
    return (
        _matmul(False, with_scalar_offset(a), with_scalar_offset(b)) if (made := heavy_product(a, b)) is None else made
    )


def product(first: Lazy, second: Lazy) -> Any:
    """`matmul`, but of two bfloat16 arrays it is bfloat16, where NumPy, which lacks that loop, gives float32."""
    return _matmul(
        first.dtype == second.dtype and dtypes.is_bfloat16(first.dtype),
        with_scalar_offset(first),
        with_scalar_offset(second),
    )


@trace_cached
def _matmul(narrow: bool, *given: Lazy) -> Any:
    operands = list(given)
    a, b = operands[0]._view, operands[1]._view
    batch, shape, dtype = _outcome(a, b)
    dtype = a.dtype if narrow else dtype
    if a.size == 0 or b.size == 0:
        return host_result(np.zeros(shape, dtype)[()])
    if max(a.size, b.size, math.prod(shape)) < get_config().min_gpu_elements:
        hosts = on_host(operands[0]), on_host(operands[1])
        if hosts[0] is not None and hosts[1] is not None:
            return host_result(np.matmul(hosts[0], hosts[1]).astype(dtype, copy=False))
    if dtype.kind in "biu" or not shape or (_is_thin(a, b) and not target([x._storage for x in operands]).blas):
        return laid_out(_as_sum(operands[0], operands[1], dtype), _order(a, b))
    operands = [x if x._view.dtype == dtype else copied(x, dtype) for x in operands]
    while isinstance(found := _signature(operands[0]._view, operands[1]._view), int):
        view = operands[found]._view
        spread = len(view.shape) > 2 and view.shape[:-2] != batch
        operands[found] = in_c_order(
            viewed(operands[found], view.broadcast(batch + view.shape[-2:]) if spread else view)
        )
    return laid_out(wrap(record(found, (operands[0]._storage, operands[1]._storage)), found.result), _order(a, b))


def factors(a: Any, b: Any) -> tuple[Any, Any]:
    left, right = as_array(a), as_array(b)
    if dtypes.is_bfloat16(left.dtype) or dtypes.is_bfloat16(right.dtype):
        raise NeedsHost
    return left, right


def contracted(a: Any, b: Any, left: Sequence[int], right: Sequence[int]) -> Any:
    """The sum of products over these axes of each array. The result has the other axes of `a`, and then of `b`."""
    inner = [a.shape[axis] for axis in left]
    if inner != [b.shape[axis] for axis in right]:
        raise ArgumentError(f"shapes {shape_text(a.shape)} and {shape_text(b.shape)} not aligned")
    rows, columns = ([axis for axis in range(x.ndim) if axis not in axes] for x, axes in ((a, left), (b, right)))
    a, b, k = a.transpose([*rows, *left]), b.transpose([*right, *columns]), math.prod(inner)
    tall, wide = a.shape[: len(rows)], b.shape[len(right) :]
    if not rows and not columns and k:
        return summed_product(a, b, None)
    return matmul(a.reshape(math.prod(tall), k), b.reshape(k, math.prod(wide))).reshape(tall + wide)[()]


@device(np.dot)
def dot(a: Any, b: Any, out: Any = None) -> Any:
    require_plain(out)
    left, right = factors(a, b)
    if not left.ndim or not right.ndim:
        result = left * right
    elif right.ndim <= 2:
        result = laid_out(matmul(left, right))
    else:
        result = contracted(left, right, (left.ndim - 1,), (right.ndim - 2,))
    if out is not None and (out.dtype != result.dtype or not out.flags.c_contiguous):
        raise ArgumentError("output array is not acceptable (must have the right datatype, and be a C-Array)")
    return deliver(result, out, "dot")


def _vecdot(a: Any, b: Any, axis: Any = -1, keepdims: Any = False) -> Any:
    first, second = (normalize_axis_index(axis, x.ndim) for x in (a, b))
    if a.shape[first] != b.shape[second]:
        raise ArgumentError(
            f"vecdot: mismatch in the core dimension of {shape_text(a.shape)} and {shape_text(b.shape)}"
        )
    a, b = (x.transpose([*range(n), *range(n + 1, x.ndim), n]) for x, n in ((a, first), (b, second)))
    total = summed_product(a.conj(), b, -1, bool(keepdims))
    batch = total.shape[:-1] if keepdims else total.shape
    total = laid_out(total, batch_order([(a._view, 1), (b._view, 1)], batch, total.ndim))
    if not keepdims:
        return total
    place, last = normalize_axis_index(axis, total.ndim), total.ndim - 1
    return total.transpose([*range(place), last, *range(place, last)])


def _matvec(a: Any, v: Any) -> Any:
    if v.shape[-1] != a.shape[-1]:
        raise ArgumentError(f"mismatch in the core dimension: {v.shape[-1]} is different from {a.shape[-1]}")
    total = matmul(v, a.mT) if a.ndim == 2 else summed_product(a, v[..., None, :], -1)
    return laid_out(total, batch_order([(a._view, 2), (v._view, 1)], total.shape[:-1], total.ndim))


# Each with the least ranks of its operands, and its options.
GENERALIZED: dict[Any, tuple[Callable[..., Any], Shape, set[str]]] = {
    np.vecdot: (_vecdot, (1, 1), {"axis", "keepdims"}),
    np.matvec: (_matvec, (2, 1), set()),
    np.vecmat: (lambda v, a: _matvec(a.mT, v.conj()), (1, 2), set()),
}


def _broadcast_size(a: Any, b: Any, **options: Any) -> int:
    return int(a.size if a.shape == b.shape else a.size * b.size // min(a.shape[-1], b.shape[-1]))


def generalized(reference: Any, args: Sequence[Any], out: Any, options: dict[str, Any]) -> Any:
    """A call of one of the ufuncs in GENERALIZED."""
    compute, ranks, known = GENERALIZED[reference]
    if (
        out is None
        and (result := sizing.attempt(reference, args, options, sizing.library_sizing(_broadcast_size))) is not None
    ):
        return result
    if len(args) == 3 and out is None:
        *args, out = args
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    require_plain(out)
    if len(args) != 2 or options.keys() - known:
        raise NeedsHost
    a, b = factors(*args)
    leave_small_work(a, b)
    if a.ndim < ranks[0] or b.ndim < ranks[1]:
        raise ArgumentError(f"{reference.__name__}: an operand does not have enough dimensions")
    result = compute(a, b, **options)
    if out is not None and out.shape != result.shape:
        raise NeedsHost
    return deliver(result, out, reference.__name__)


@device(np.outer)
def outer(a: Any, b: Any, out: Any = None) -> Any:
    require_plain(out)
    return deliver(as_array(a).reshape(-1, 1) * as_array(b).reshape(1, -1), out, "outer")


__all__ = ["dot", "outer"]
