"""NumPy's rules for the memory layout of a new array, which decides whether `ravel` and `reshape` give a view of it.

An order lists the axes from slowest to fastest. Axes of extent 1 keep their place in it, so views in C order
always give the identity.
"""

from collections.abc import Iterable, Sequence

from fuseline.graph.ir.view import Shape, View


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _around_ones(order: Iterable[int], shape: Shape) -> Shape:
    ranked = (axis for axis in order if shape[axis] != 1)
    return tuple(axis if extent == 1 else next(ranked) for axis, extent in enumerate(shape))


def _by_agreement(axes: Iterable[int], operands: Sequence[dict[int, int]]) -> list[int]:
    """Sort the axes by rising keys. An axis passes another only if every operand that has a key for both agrees."""
    order: list[int] = []
    for axis in axes:
        place = len(order)
        for earlier in reversed(range(len(order))):
            other = order[earlier]
            votes = [keys[axis] < keys[other] for keys in operands if axis in keys and other in keys]
            if not all(votes):
                break
            if votes:
                place = earlier
        order.insert(place, axis)
    return order


def iteration_order(views: Sequence[View], shape: Shape) -> Shape:
    """For the result of a ufunc or a reduction. The views have this shape, and have no say about a broadcast axis."""
    if all(view.contiguous for view in views):
        return tuple(range(len(shape)))
    operands = [{axis: abs(stride) for axis, stride in enumerate(view.strides) if stride} for view in views]
    return _around_ones(_by_agreement(reversed(range(len(shape))), operands)[::-1], shape)


def concatenation_order(views: Sequence[View], shape: Shape) -> Shape:
    """For the result of `concatenate`, which has this shape. A broadcast axis counts as the fastest."""
    operands = [{axis: -abs(s) for axis, s in enumerate(view.strides) if view.shape[axis] != 1} for view in views]
    return _around_ones(_by_agreement(range(len(shape)), operands), shape)


def copy_order(view: View) -> Shape:
    """For `order="K"` in a copy, a cast or `empty_like`. A broadcast axis counts as the fastest."""
    return _around_ones(sorted(range(len(view.shape)), key=lambda axis: -abs(view.strides[axis])), view.shape)


def fortran_or_c_order(view: View) -> Shape:
    """For `order="A"`: Fortran order if the view is contiguous in that order only."""
    axes = tuple(range(len(view.shape)))
    return axes[::-1] if not view.contiguous and view.transposed(axes[::-1]).contiguous else axes


def batch_order(operands: Sequence[tuple[View, int]], batch: Shape, ndim: int) -> Shape:
    """For the result of a generalised ufunc, whose core axes are the fastest. Each view comes with its core's rank."""
    loops = [view.transposed(range(len(view.shape) - core)).broadcast(batch) for view, core in operands]
    return (*iteration_order(loops, batch), *range(len(batch), ndim))
