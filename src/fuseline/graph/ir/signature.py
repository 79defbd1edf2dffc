"""Signatures: everything about an operation except which storages and scalar values it takes.

The NumPy layer memoises them, so they hash by identity and a log's key costs almost nothing. The
constructors here put axes in memory order, which is how a result keeps its operands' layout.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from fuseline.errors import ArgumentError
from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.orders import inverse, iteration_order
from fuseline.graph.ir.view import Box, Shape, View, dense_strides
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.graph.ops.table import COPY, Op


class Kind(enum.Enum):
    INPUT = enum.auto()  # data that exists before the log runs
    BLANK = enum.auto()  # memory with no contents yet
    SCALAR = enum.auto()  # the next entry of the log's side table
    POSITION = enum.auto()  # an integer: the position that a view computes
    MAP = enum.auto()
    REDUCE = enum.auto()
    JOIN = enum.auto()  # each element comes from the first operand whose box holds it
    GATHER = enum.auto()
    PRODUCT = enum.auto()
    WRITE = enum.auto()  # the storage's old value with a region replaced
    CALL = enum.auto()  # a user's kernel; it makes no storage, and writes some of its operands in place

    __hash__ = object.__hash__


class Arg(NamedTuple):
    """Where an operand comes from: INPUT stands for any storage, or else SCALAR or POSITION."""

    source: Kind
    view: View

    @staticmethod
    def array(view: View) -> Arg:
        return Arg(Kind.INPUT, view)

    @staticmethod
    def scalar(dtype: DType) -> Arg:
        return Arg(Kind.SCALAR, View.dense((), dtype))

    @staticmethod
    def position(shape: Shape, strides: Shape) -> Arg:
        return Arg(Kind.POSITION, View.of(0, shape, strides, dtypes.INT64))

    def seen(self, view: View) -> Arg:
        return Arg(self.source, view)


def require_addressable(nbytes: int) -> None:
    """A kernel could not even be given a larger size, so such an entry would stop every plan of its log."""
    if nbytes >= 1 << 63:
        raise ArgumentError(
            "array is too big; `arr.size * arr.dtype.itemsize` is larger than the maximum possible size."
        )


@dataclass(eq=False, slots=True)
class Signature:
    kind: Kind
    out: View  # all of the new storage; for WRITE, the region
    result: View  # the new storage as the caller sees it
    args: tuple[Arg, ...] = ()
    op: Op = COPY
    loop: tuple[DType, ...] = ()  # the dtype to which each operand is cast
    axes: Shape = ()  # REDUCE: the operand's reduced axes
    boxes: tuple[Box, ...] = ()  # JOIN
    call: Call | None = None
    apart: bool = False  # A plan must compute it, even where it has computed the same before.

    def __post_init__(self) -> None:
        require_addressable(self.out.nbytes)

    def views(self) -> list[View]:
        """Of each storage that it takes. The first of a WRITE's is its target."""
        views = [arg.view for arg in self.args if arg.source is Kind.INPUT]
        return [self.out, *views] if self.kind is Kind.WRITE else views


@lru_cache(maxsize=4096)
def existing(whole: View) -> Signature:
    return Signature(Kind.INPUT, whole, whole)


@lru_cache(maxsize=256)
def blank(whole: View) -> Signature:
    return Signature(Kind.BLANK, whole, whole)


def elementwise(
    op: Op, args: Sequence[Arg], loop: Sequence[DType], shape: Shape, dtype: DType, order: Shape | None = None
) -> Signature:
    """`order` lists the result's axes from slowest to fastest. By default it is the one that a ufunc gives."""
    views = [arg.view.broadcast(shape) for arg in args]
    if order is None:
        arrays = [view for arg, view in zip(args, views, strict=True) if arg.source is Kind.INPUT]
        order = iteration_order(arrays, shape)
    out = View.dense([shape[axis] for axis in order], dtype)
    ordered = tuple(arg.seen(view.transposed(order)) for arg, view in zip(args, views, strict=True))
    return Signature(Kind.MAP, out, out.transposed(inverse(order)), ordered, op, tuple(loop))


def reduction(
    op: Op, view: View, axes: Shape, accumulator: DType, dtype: DType, keepdims: bool, locate: bool = False
) -> Signature:
    """With `locate`, the result is the flat position over `axes` of the first extreme."""
    order = [axis for axis in iteration_order([view], view.shape) if view.shape[axis] != 1]
    kept = [axis for axis in order if axis not in axes]
    out = View.dense([view.shape[axis] for axis in kept], dtype)
    stride_of = dict(zip(kept, out.strides, strict=True))
    shown = [axis for axis in range(len(view.shape)) if keepdims or axis not in axes]
    shape = [1 if axis in axes else view.shape[axis] for axis in shown]
    result = View.of(0, shape, [stride_of.get(axis, 0) for axis in shown], dtype)
    args, loop = [Arg.array(view.transposed(order))], [accumulator]
    if locate:
        step_of = dict(zip(axes, dense_strides([view.shape[axis] for axis in axes]), strict=True))
        args.append(Arg.position(args[0].view.shape, tuple(step_of.get(axis, 0) for axis in order)))
        loop.append(dtypes.INT64)
    reduced = tuple(place for place, axis in enumerate(order) if axis in axes)
    return Signature(Kind.REDUCE, out, result, tuple(args), op, tuple(loop), reduced)


def join(pieces: Sequence[tuple[Arg, Box]], shape: Shape, dtype: DType, order: Shape) -> Signature:
    """The boxes cover the result between them. Where they overlap, the first wins."""
    out = View.dense([shape[axis] for axis in order], dtype)
    result = out.transposed(inverse(order))
    args = tuple(arg.seen(arg.view.broadcast(result.cropped(box).shape).transposed(order)) for arg, box in pieces)
    boxes = tuple(tuple(box[axis] for axis in order) for _, box in pieces)
    return Signature(Kind.JOIN, out, result, args, loop=(dtype,) * len(args), boxes=boxes)


@lru_cache(maxsize=1024)
def gather(source: View, offsets: View, order: Shape | None = None) -> Signature:
    """Each element is read at its position in `source` plus its offset. Both views have the result's shape."""
    order = order or tuple(range(len(source.shape)))
    source, offsets = source.transposed(order), offsets.transposed(order)
    out = View.dense(source.shape, source.dtype)
    return Signature(Kind.GATHER, out, out.transposed(inverse(order)), (Arg.array(source), Arg.array(offsets)))


def product(left: View, right: View, shape: Shape) -> Signature:
    """A batch of matrix products. Both views have three axes, and `shape` is the result as the caller sees it."""
    out = View.dense((*left.shape[:2], right.shape[2]), left.dtype)
    return Signature(Kind.PRODUCT, out, View.dense(shape, left.dtype), (Arg.array(left), Arg.array(right)))


def write(region: View, source: Arg) -> Signature:
    """Assignment to a region in which no two indices share a position."""
    order = [axis for axis in region.memory_order() if region.shape[axis] != 1]
    backward = [axis for axis, stride in enumerate(region.strides) if stride < 0]
    region, view = (v.flipped(backward).transposed(order) for v in (region, source.view.broadcast(region.shape)))
    return Signature(Kind.WRITE, region, region, (source.seen(view),))


@lru_cache(maxsize=1024)
def scatter(region: View, source: Arg, offsets: View, enabled: View, combine: Op = COPY) -> Signature:
    """Assignment at each position of `region` plus its offset, where enabled. `combine` is copy or maximum."""
    order = [axis for axis, extent in enumerate(region.shape) if extent != 1]
    args = (source, Arg.array(offsets), Arg.array(enabled))
    args_in_order = tuple(arg.seen(arg.view.broadcast(region.shape).transposed(order)) for arg in args)
    return Signature(Kind.WRITE, region.transposed(order), region, args_in_order, combine)


def moved(view: View) -> Signature:
    """A copy of the view, shifted by a scalar."""
    order = view.memory_order()
    source, shift = view.transposed(order), Arg.scalar(dtypes.INT64)
    out = View.dense(source.shape, source.dtype)
    args = Arg.array(source), shift.seen(shift.view.broadcast(source.shape))
    return Signature(Kind.GATHER, out, out.transposed(inverse(order)), args)


def moved_write(region: View, source: Arg) -> Signature:
    """Assignment to the region, shifted by a scalar. A last scalar enables it."""
    plain = write(region, source)
    more = (Arg.scalar(dtype) for dtype in (dtypes.INT64, dtypes.BOOL))
    args = (*plain.args, *(arg.seen(arg.view.broadcast(plain.out.shape)) for arg in more))
    return Signature(Kind.WRITE, plain.out, plain.out, args)


def launch(call: Call, arrays: Sequence[View], scalars: Sequence[DType]) -> Signature:
    args = (*map(Arg.array, arrays), *map(Arg.scalar, scalars))
    return Signature(Kind.CALL, arrays[call.written[0]], arrays[call.written[0]], args, call=call)
