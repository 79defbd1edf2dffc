"""`einsum`, two operands at a time: as a matrix product where that pays, and else as a fused multiply and sum."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuseline import numpy as xp
from fuseline.arrays.array import NeedsHost, as_array, checked_dtype, viewed
from fuseline.arrays.writing import copied, deliver
from fuseline.errors import ArgumentError, ArgumentTypeError
from fuseline.graph.ir.view import Shape, View
from fuseline.graph.ops import dtypes
from fuseline.numpy.core import products
from fuseline.numpy.core.composing import sizeable
from fuseline.numpy.core.layouts import laid_out
from fuseline.numpy.core.outputs import require_plain
from fuseline.numpy.core.reductions import ADD, reduce
from fuseline.numpy.core.shapes import viewable
from fuseline.numpy.dispatch import sizing
from fuseline.numpy.dispatch.fallback import device
from fuseline.numpy.linalg import _subscripts
from fuseline.numpy.linalg._subscripts import Equation, Labels
from fuseline.runtime.log import recorder

_SMALL_PRODUCT = 512  # multiplications; a GPU's tile would be all but idle on each such product of a batch


class _Term(NamedTuple):
    array: Any
    labels: Labels

    def seen(self, labels: Sequence[int]) -> Any:
        """A view with these axes. A repeated label is a diagonal, and one that the term lacks has extent 1."""
        view = self.array._view
        axes = [[axis for axis, own in enumerate(self.labels) if own == label] for label in labels]
        shape = [view.shape[same[0]] if same else 1 for same in axes]
        strides = [sum(view.strides[axis] for axis in same) for same in axes]
        return viewed(self.array, View.of(view.offset, shape, strides, view.dtype))

    def in_memory_order(self) -> list[int]:
        return [self.labels[axis] for axis in self.array._view.memory_order()]


def _summed(term: _Term, kept: Collection[int]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    array = reduce(ADD, term.array, axes, term.array.dtype, False) if axes else term.array
    return _Term(array, tuple(label for label in term.labels if label in kept))


def _contracted(a: _Term, b: _Term, kept: Collection[int], equation: Equation, fastest: int | None) -> _Term:
    """A matrix product has the label `fastest` among its columns if it can, so that the result needs no copy."""
    if fastest in a.labels and fastest not in b.labels:
        a, b = b, a
    a, b = _summed(a, {*kept, *b.labels}), _summed(b, {*kept, *a.labels})
    larger, smaller = (x.in_memory_order() for x in sorted((a, b), key=lambda term: -term.array.size))
    shared = [label for label in larger if label in smaller]
    batch, inner = [n for n in shared if n in kept], [n for n in shared if n not in kept]
    rows, columns = ([n for n in term.in_memory_order() if n not in shared] for term in (a, b))
    count, m, k, n = (math.prod(equation.extents[n] for n in group) for group in (batch, rows, inner, columns))
    tiny = count > 1 and m * k * n <= _SMALL_PRODUCT and recorder.target([a.array._storage, b.array._storage]).simt
    if a.array.dtype.kind in "fc" and min(m, k, n) > 1 and not tiny:
        left, right = a.seen(batch + rows + inner), b.seen(batch + inner + columns)
        product, labels = (
            products.matmul(left.reshape(count, m, k), right.reshape(count, k, n)),
            batch + rows + columns,
        )
        return _Term(product.reshape([equation.extents[label] for label in labels]), tuple(labels))
    labels = [*(n for n in smaller if n not in larger), *larger] if inner else [*dict.fromkeys(larger + smaller)]
    if not inner and set(labels) <= set(equation.result):
        labels.sort(key=equation.result.index)
    return _summed(_Term(as_array(a.seen(labels) * b.seen(labels)), tuple(labels)), kept)


def _evaluated(equation: Equation, arrays: Sequence[Any], dtype: Any, order: Shape) -> Any:
    terms, wide = [], dtypes.widened(dtype)
    for array, labels in zip(arrays, equation.terms, strict=True):
        moving = tuple(dict.fromkeys(label for label, n in zip(labels, array.shape, strict=True) if n != 1))
        terms.append(_Term(xp.asarray(xp.asarray(_Term(array, labels).seen(moving), dtype), wide), moving))
    given = tuple(term.labels for term in terms), tuple(term.array.shape for term in terms)
    in_order = [label for axis in order if equation.extents[label := equation.result[axis]] != 1]
    for first, second in _subscripts.order(*given, equation.result):
        b, a = terms.pop(second), terms.pop(first)
        kept = set(equation.result).union(*(term.labels for term in terms))
        terms.append(_contracted(a, b, kept, equation, in_order[-1] if in_order else None))
    result = _summed(terms[0], equation.result).seen(equation.result)
    if wide != dtype or not result._writeable or any(result._storage is array._storage for array in arrays):
        return copied(result, dtype, order)
    result._base = None
    return laid_out(result, order)


def _split(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    if arguments and isinstance(first := arguments[0], str | bytes):
        return first if isinstance(first, str) else first.decode("ascii"), arguments[1:]
    if len(arguments) < 2:
        raise ArgumentError(
            "einsum takes subscripts and at least one operand, or operands and their lists of subscripts"
        )
    pairs = arguments[: len(arguments) // 2 * 2]
    return _subscripts.spelled(pairs[1::2], arguments[-1] if len(arguments) % 2 else None), pairs[::2]


def _is_view(equation: Equation) -> bool:
    return len(equation.terms) == 1 and len(equation.result) == len(equation.extents)


def _work(subscripts: str, *hosts: Any, optimize: bool = False) -> int | None:
    equation = _subscripts.parse(subscripts, tuple([host.shape for host in hosts]))
    return None if _is_view(equation) else math.prod(equation.extents.values())


def _hashable(step: Any) -> Any:
    return tuple(step) if isinstance(step, list) else step


@device(np.einsum)
def einsum(
    *operands: Any, out: Any = None, optimize: Any = False, dtype: Any = None, order: Any = "K", casting: Any = "safe"
) -> Any:
    """Whatever `optimize` says, it takes a good order of steps. The option only decides the result's layout."""
    require_plain(out)
    subscripts, given = _split(operands)
    if out is dtype is None and (optimize is False or optimize is True) and (order, casting) == ("K", "safe"):
        options = {"optimize": True} if optimize else {}
        result = sizing.attempt(np.einsum, (subscripts, *given), options, sizing.library_sizing(_work))
        if result is not None:
            return result
    strategy = optimize[0] if isinstance(optimize, list | tuple) and optimize else optimize
    if strategy not in (False, True, None, "greedy", "optimal", "einsum_path") or order not in ("K", "C", "F"):
        raise NeedsHost
    equation = _subscripts.parse(subscripts, tuple(xp.shape(operand) for operand in given))
    if out is None and _is_view(equation):
        if dtype is not None or casting != "safe":
            raise NeedsHost
        view = _Term(viewable(given[0]), equation.terms[0]).seen(equation.result)
        return view if view.ndim else view[()]
    arrays = sizeable(*given, result_size=math.prod(equation.extents.values()))
    if any(array.size == 0 or dtypes.is_bfloat16(array.dtype) for array in arrays):
        raise NeedsHost
    shape, outs = tuple(equation.extents[label] for label in equation.result), [] if out is None else [out]
    dtype = checked_dtype(np.result_type(*(array.dtype for array in arrays + outs)) if dtype is None else dtype)
    if out is not None and (out.shape, out.dtype) != (shape, dtype):
        raise NeedsHost
    for array in arrays:
        if not np.can_cast(array.dtype, dtype, casting):
            raise ArgumentTypeError(
                f"einsum cannot cast {array.dtype!r} to {dtype!r} according to the rule {casting!r}"
            )
    steps = tuple(map(_hashable, optimize)) if isinstance(optimize, list | tuple) else optimize
    axes = _subscripts.layout(subscripts, tuple([array._view for array in arrays]), steps, order) if shape else ()
    result = _evaluated(equation, arrays, dtype, axes)
    return result[()] if out is None and not shape else deliver(result, out, "einsum")


__all__ = ["einsum"]
