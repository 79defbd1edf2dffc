"""Views: affine maps from an index to a position in a flat storage.

Views are interned, so equal views are one object and hash by identity. Offsets and strides count
elements of the view's own dtype, and an axis of extent 1 always has stride 0.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from fuseline.graph.ir.sizes import decided
from fuseline.graph.ops.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[tuple[int, int], ...]  # (start, stop) on each axis

_PHANTOM_ADDRESS = 1 << 61


def dense_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step if extent != 1 else 0)
        step *= extent
    return tuple(reversed(strides))


class LoopVariant(enum.IntEnum):
    """How a view differs from those that the same expression took before it."""

    NONE = 0
    MOVING = 1  # in its offset
    CHANGING = 2  # in its shape too


class View:
    """Build one with `View.of` or `View.dense`."""

    __slots__ = (
        "__weakref__",
        "contiguous",
        "dtype",
        "footprint",
        "loop_variant",
        "offset",
        "shape",
        "size",
        "strides",
    )
    offset: int
    shape: Shape
    strides: Shape
    dtype: DType
    size: int
    footprint: int  # elements touched, not counting repeats along broadcast axes
    contiguous: bool
    loop_variant: LoopVariant

    @staticmethod
    def of(offset: int, shape: Sequence[int], strides: Sequence[int], dtype: DType) -> View:
        shape = tuple(shape)
        if 0 in shape:
            offset, strides = 0, (0,) * len(shape)
        elif 1 in shape:
            strides = [stride if extent != 1 else 0 for extent, stride in zip(shape, strides, strict=True)]
        key, interned = (offset, shape, tuple(strides), dtype), _interned.get()
        view = interned.get(key)
        if view is None:
            view = View()
            view.offset, view.shape, view.strides, view.dtype = key
            view.size = view.footprint = math.prod(shape)
            view.loop_variant = LoopVariant.NONE
            view.contiguous = view.size == 0 or view.strides == dense_strides(shape)
            if not view.contiguous:
                view.footprint = math.prod(extent for extent, stride in zip(shape, strides, strict=True) if stride)
            interned[key] = view
        return view

    @staticmethod
    def dense(shape: Sequence[int], dtype: DType) -> View:
        return View.of(0, shape, dense_strides(shape), dtype)

    @staticmethod
    def flat(numbers: Sequence[int], dtype: DType) -> View:
        """The view that has these `numbers`."""
        return View.of(*_parts(numbers), dtype)

    @property
    def numbers(self) -> Shape:
        return self.offset, *self.shape, *self.strides

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"View({self.offset}, {self.shape}, {self.strides}, {self.dtype})"

    def as_loop_variant(self, loop_variant: LoopVariant) -> View:
        """A twin that carries the hint. It is not interned, so no look-up takes it for a view that stays."""
        twin = View()
        twin.offset, twin.shape, twin.strides, twin.dtype = self.offset, self.shape, self.strides, self.dtype
        twin.size, twin.footprint, twin.contiguous, twin.loop_variant = (
            self.size,
            self.footprint,
            self.contiguous,
            loop_variant,
        )
        return twin

    def transposed(self, axes: Sequence[int]) -> View:
        """These axes in this order. Axes that are left out stay at index 0."""
        return View.of(self.offset, [self.shape[a] for a in axes], [self.strides[a] for a in axes], self.dtype)

    def shifted(self, by: int) -> View:
        return View.of(self.offset + by, self.shape, self.strides, self.dtype)

    def squeezed(self) -> View:
        return self.transposed([axis for axis, extent in enumerate(self.shape) if extent != 1])

    def broadcast(self, shape: Shape) -> View:
        """The caller has checked that the shapes broadcast."""
        if shape == self.shape:
            return self
        return View.of(self.offset, shape, (0,) * (len(shape) - len(self.shape)) + self.strides, self.dtype)

    def flipped(self, axes: Iterable[int]) -> View:
        offset, strides = self.offset, list(self.strides)
        for axis in axes:
            offset += (self.shape[axis] - 1) * strides[axis]
            strides[axis] = -strides[axis]
        return View.of(offset, self.shape, strides, self.dtype)

    def cropped(self, box: Box) -> View:
        offset = self.offset + sum(start * stride for (start, _), stride in zip(box, self.strides, strict=True))
        return View.of(offset, [stop - start for start, stop in box], self.strides, self.dtype)

    def coalesced(self) -> View:
        """The same elements in the same order, on as few axes as strides allow."""
        shape: list[int] = []
        strides: list[int] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if shape and strides[-1] == stride * extent and extent != 1:
                shape[-1], strides[-1] = shape[-1] * extent, stride
            elif extent != 1:
                shape.append(extent)
                strides.append(stride)
        return View.of(self.offset, shape, strides, self.dtype)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in C order under another shape, or None if that takes a copy."""
        if self.contiguous:
            return View.of(self.offset, shape, dense_strides(shape), self.dtype)
        return compose(View.dense(shape, self.dtype), self)

    def span(self) -> tuple[int, int]:
        """The lowest position and one past the highest."""
        reaches = [(extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True)]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0) + 1

    def memory_order(self) -> Shape:
        """The axes from slowest to fastest. Axes that do not move keep their place."""
        moving = [axis for axis, stride in enumerate(self.strides) if stride]
        ranked = iter(sorted(moving, key=lambda axis: -abs(self.strides[axis])))
        return tuple(next(ranked) if stride else axis for axis, stride in enumerate(self.strides))

    def injective(self) -> bool:
        """Whether it is certain that no two indices share a position."""
        reach = 0
        for stride, extent in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if extent > 1 and stride <= reach:
                return False
            reach += stride * (extent - 1)
        return True

    def on(self, memory: NDArray[Any], start: int = 0) -> NDArray[Any]:
        """This view as a NumPy array on contiguous memory, whose first element has position `start`."""
        if self.contiguous and memory.shape == self.shape and memory.dtype is self.dtype:
            return memory
        width = self.dtype.itemsize
        strides = None if self.contiguous else [stride * width for stride in self.strides]
        return np.ndarray(self.shape, self.dtype, memory, (self.offset - start) * width, strides)

    def phantom(self) -> NDArray[Any]:
        """A NumPy array with this layout and items of no bytes, so NumPy can do and check the index arithmetic."""
        return _addressless(self.offset, self.shape, self.strides, "|V0")

    def addresses(self) -> NDArray[Any]:
        """An array that has this view's layout in bytes at a made-up address. Reading it would crash the process."""
        return _addresses(self.numbers, self.dtype)

    def like_phantom(self, phantom: NDArray[Any]) -> View:
        """The view that NumPy made from `self.phantom()`."""
        offset = phantom.__array_interface__["data"][0] - _PHANTOM_ADDRESS
        return View.of(offset, phantom.shape, phantom.strides, self.dtype)


_everyones: MutableMapping[tuple[int, Shape, Shape, DType], View] = WeakValueDictionary()
_interned = ContextVar("interned", default=_everyones)


@contextmanager
def views_apart() -> Iterator[None]:
    """Meanwhile this thread's views are interned only with each other, so they may have symbolic sizes."""
    token = _interned.set({})
    try:
        yield
    finally:
        _interned.reset(token)


def _addressless(offset: int, shape: Shape, strides: Shape, item: str) -> NDArray[Any]:
    interface = {"data": (_PHANTOM_ADDRESS + offset, False), "shape": shape, "strides": strides, "typestr": item}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}))


def _parts(numbers: Sequence[int]) -> tuple[int, Shape, Shape]:
    middle = 1 + len(numbers) // 2
    return numbers[0], tuple(numbers[1:middle]), tuple(numbers[middle:])


def _addresses(numbers: Sequence[int], dtype: DType) -> NDArray[Any]:
    (offset, shape, strides), width = _parts(numbers), dtype.itemsize
    return _addressless(offset * width, shape, tuple(stride * width for stride in strides), f"|V{width}")


def disjoint(a: View, b: View) -> bool:
    """Whether it is certain that two views of one storage share no element."""
    if a.dtype != b.dtype:
        return False
    (a_low, a_high), (b_low, b_high) = a.span(), b.span()
    if a_high <= b_low or b_high <= a_low:
        return True
    return decided(_interleave, a.dtype, len(a.numbers), *a.numbers, *b.numbers)


def _interleave(dtype: DType, count: int, *numbers: int) -> bool:
    """`disjoint` for views whose spans meet. The first `count` numbers are one view's."""
    a, b = _addresses(numbers[:count], dtype), _addresses(numbers[count:], dtype)
    try:  # NumPy solves this from addresses alone and reads no memory.
        return not np.shares_memory(a, b, max_work=1000)  # type: ignore[arg-type, unused-ignore]
    except np.exceptions.TooHardError:
        return False


class Location(NamedTuple):
    """A view's index, mapped to an index into a dense array: `start + sum(index[axis] * steps[axis])`."""

    start: Shape
    steps: tuple[Shape, ...]

    def through(self, view: View, shape: Shape) -> View:
        """Where the located view, whose shape is given, lands when the dense array's index goes on through `view`."""
        strides = [_dot(step, view.strides) for step in self.steps]
        return View.of(view.offset + _dot(self.start, view.strides), shape, strides, view.dtype)


def _dot(a: Sequence[int], b: Sequence[int]) -> int:
    return sum(x * y for x, y in zip(a, b, strict=True))


def _unravel(position: int, shape: Shape) -> list[int]:
    index = []
    for extent in reversed(shape):
        position, rest = divmod(position, extent)
        index.append(rest)
    return index[::-1]


def locate(view: View, shape: Shape) -> Location | None:
    """Express a view of a dense array in that array's axes. None if a step carries from one axis into the next."""
    start = _unravel(view.offset, shape)
    low, high, steps = list(start), list(start), []
    for extent, stride in zip(view.shape, view.strides, strict=True):
        step = tuple(b - a for a, b in zip(start, _unravel(view.offset + stride, shape), strict=True))
        for axis, change in enumerate(step):
            (high if change > 0 else low)[axis] += change * (extent - 1)
        steps.append(step)
    if any(a < 0 or b >= extent for a, b, extent in zip(low, high, shape, strict=True)):
        return None
    return Location(tuple(start), tuple(steps))


@lru_cache(maxsize=1024)
def compose(outer: View, inner: View) -> View | None:
    """What `outer` reads of a dense copy of `inner`, as a view of what `inner` reads. None if that is not affine."""
    if inner.contiguous:
        return View.of(inner.offset + outer.offset, outer.shape, outer.strides, inner.dtype)
    if outer.contiguous and outer.shape == inner.shape:
        return inner
    inner = inner.coalesced()
    location = locate(outer, inner.shape)
    return None if location is None else location.through(inner, outer.shape)


def as_box(region: View, shape: Shape) -> Box | None:
    """The region as a box in a dense array of this shape, if its axes step by one along that array's, in order."""
    location = locate(region, shape)
    if location is None:
        return None
    extents, previous = [1] * len(shape), -1
    for extent, step in zip(region.shape, location.steps, strict=True):
        if extent != 1:
            if sum(map(abs, step)) != 1 or 1 not in step or step.index(1) <= previous:
                return None
            previous = step.index(1)
            extents[previous] = extent
    return tuple((start, start + extent) for start, extent in zip(location.start, extents, strict=True))


def matrix_layout(view: View) -> tuple[bool, int] | None:
    """For a batch of matrices: whether BLAS must transpose them, and their leading dimension. None if it cannot."""
    (_, rows, columns), (batch, down, across) = view.shape, view.strides
    if batch < 0:
        return None
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return False, max(down, columns)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return True, max(across, rows)
    return None


def frame_of(region: View, size: int) -> Shape | None:
    """The shape that a storage of this size seems to have, going by the falling strides of a region in it."""
    shape, outer = [], size
    for stride in (*(stride for stride in region.strides if stride > 1), 1):
        if outer % stride:
            return None
        shape.append(outer // stride)
        outer = stride
    return tuple(shape)
