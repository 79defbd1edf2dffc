"""Views: basic subscripts, broadcasting, transposes and reshapes. None of them touches an element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from fuseline.graph.ops.scalar import select
from fuseline.loops.forms import scalars
from fuseline.loops.model import poly
from fuseline.loops.model.code import Code, Task
from fuseline.loops.model.poly import LARGEST, LONGEST, ONE, ZERO, Poly
from fuseline.loops.model.values import Array, Elements, Group, Slab, Static, Unsupported, Value, dense_strides
from fuseline.loops.model.variables import choices_of

_Elements = TypeVar("_Elements", bound=Elements)
_MOVING_NS = 25_000  # to record a view whose offset changes
_SHORT = 4  # A window of a fixed length up to this is taken to lie inside its array.


def is_none(value: Value | None) -> bool:
    return value is None or (isinstance(value, Static) and value.value is None)


def is_ellipsis(value: Value) -> bool:
    return isinstance(value, Static) and value.value is Ellipsis


def is_slice(value: Value) -> bool:
    return isinstance(value, Group) and value.cls is slice


def _from_the_end(code: Code, place: Poly, extent: Poly) -> Poly:
    if code.is_at_least(place) or place.high < 0:
        return place + extent if place.high < 0 else place.within(0, LARGEST)
    expr = select(place.expr < 0, place.expr + extent.expr, place.expr)
    example = place.example + extent.example * (place.example < 0)
    return poly.derived("wrap", (place, extent), expr, (place.low, max(place.high, extent.high)), example)


def position(code: Code, index: Value, extent: Poly) -> Poly:
    """Of an integer subscript, which is checked."""
    place = _from_the_end(code, scalars.index(code, index), extent)
    code.require_at_least(place)
    code.require_at_least(extent - 1 - place)
    return place.within(0, LONGEST)


def steps_in(code: Code, distance: Poly, step: Poly) -> Poly:
    """How many steps start within the distance."""
    return poly.quotient(code.larger(distance, ZERO).within(0, 2 * LARGEST) + step - 1, step)


def sliced(code: Code, key: Value, extent: Poly) -> tuple[Poly, Poly, int]:
    """The first place, the length and the step. The first place of an empty slice means nothing."""
    assert isinstance(key, Group)
    start, stop, given = (None if is_none(part) else scalars.index(code, part) for part in key.items)
    if not (step := 1 if given is None else code.fixed(given)):
        raise Unsupported("a step of 0")
    if (
        start is not None
        and stop is not None
        and step == 1
        and 0 < ((stop - start).constant or 0) <= _SHORT
        and start.born
    ):
        code.require_at_least(start)
        code.require_at_least(extent - stop)
        return start, stop - start, 1
    low, high = (ZERO, extent) if step > 0 else (-ONE, extent - 1)

    def bound(place: Poly, is_upper: bool) -> Poly:
        """The other limit would only make an empty slice empty."""
        if is_upper:
            return code.smaller(_from_the_end(code, place, extent), high)
        return code.larger(_from_the_end(code, place, extent), low)

    first = (low if step > 0 else high) if start is None else bound(start, step < 0)
    last = (high if step > 0 else low) if stop is None else bound(stop, step > 0)
    length = steps_in(code, last - first if step > 0 else first - last, Poly.of(abs(step)))
    return first, length.within(0, extent.high), step


def spelled_out(items: Sequence[Value], taken: int, ndim: int) -> list[Value]:
    """With whole slices for the ellipsis and for the last axes. `taken` axes have an item of their own."""
    dots = [place for place, item in enumerate(items) if is_ellipsis(item)]
    if taken > ndim or len(dots) > 1:
        raise Unsupported("too many indices")
    place, whole = dots[0] if dots else len(items), Group(slice, (Static(None),) * 3)
    return [*items[:place], *[whole] * (ndim - taken), *items[place + 1 :]]


def subscripted(code: Code, array: Array, items: Sequence[Value]) -> Array:
    """By integers, slices and new axes, with an item for each axis."""
    offset, shape, strides, axes = ZERO, [], [], iter(zip(array.shape, array.strides, strict=True))
    for item in items:
        if is_none(item):
            shape.append(ONE)
            strides.append(ZERO)
            continue
        extent, stride = next(axes)
        if is_slice(item):
            first, length, step = sliced(code, item, extent)
            shape.append(length)
            strides.append(stride * step)
        else:
            first = position(code, item, extent)
        offset += first * stride
    code.costs.irregular |= bool(offset.born)
    code.charge_recording(_MOVING_NS * bool(offset.born))
    view = array.shifted(offset).rearranged(shape, lambda _: strides)
    return replace(view, slab=_slab(code, code.task, array, items)) if code.task and not array.slab else view


def _slab(code: Code, task: Task, array: Array, items: Sequence[Value]) -> Slab:
    for axis, item in enumerate(own := [item for item in items if not is_none(item)]):
        index = ZERO if is_slice(item) else scalars.index(code, item)
        if (step := index.factor_of(task.counter)) and (index - task.counter * step).born < task.moment:
            return Slab(array, axis, index, _side(code, own[1 - axis], index) if len(own) == 2 else 0)
    return Slab(array, None, ONE)


def _side(code: Code, item: Value, place: Poly) -> int:
    start, stop, step = item.items if isinstance(item, Group) else (item, item, None)
    if not is_none(step):
        return 0
    if not is_none(start) and code.is_at_least(scalars.index(code, start) - place):
        return 1
    end = None if is_none(stop) else scalars.index(code, stop)
    return -int(end is not None and code.is_at_least(end) and code.is_at_least(place + is_slice(item) - end))


def cropped(array: Array, axis: int, first: Poly, length: Poly) -> Array:
    shape = (*array.shape[:axis], length, *array.shape[axis + 1 :])
    return array.shifted(first * array.strides[axis]).rearranged(shape, lambda strides: strides)


def common_shape(code: Code, shapes: Sequence[Sequence[Poly]]) -> tuple[Poly, ...]:
    """Only an extent that is always 1 is broadcast. Native code leaves if another would be."""
    found = []
    for axis in range(-max(map(len, shapes)), 0):
        extents = [shape[axis] for shape in shapes if len(shape) >= -axis and shape[axis] != 1]
        found.append(min(extents, key=lambda extent: (extent.constant is None, extent.born), default=ONE))
        for extent in extents:
            code.require_equal(extent, found[-1])
    return tuple(found)


def broadcast(array: _Elements, shape: Sequence[Poly]) -> _Elements:
    """The shapes have been checked."""
    extra, extents = len(shape) - array.ndim, array.shape

    def strides(old: Sequence[Poly]) -> list[Poly]:
        return [ZERO] * extra + [ZERO if extent == 1 else stride for extent, stride in zip(extents, old, strict=True)]

    return array.rearranged(shape, strides)  # type: ignore[no-any-return]


def fitted(code: Code, source: _Elements, shape: Sequence[Poly]) -> _Elements:
    """The right side of an assignment to a region of this shape."""
    while source.ndim > len(shape) and source.shape[0] == 1:
        source = transposed(source, range(1, source.ndim))
    if source.ndim > len(shape):
        raise Unsupported("shapes that do not fit")
    for have, want in zip(source.shape[::-1], shape[::-1], strict=False):
        if have != 1:
            code.require_equal(have, want)
    return broadcast(source, shape)


def transposed(array: _Elements, axes: Sequence[int | None]) -> _Elements:
    """None is a new axis, and an axis that is left out stays at index 0."""
    shape = [ONE if axis is None else array.shape[axis] for axis in axes]
    return array.rearranged(shape, lambda old: [ZERO if axis is None else old[axis] for axis in axes])  # type: ignore[no-any-return]


def flipped(array: Array, axes: Sequence[int]) -> Array:
    for axis in axes:
        array = array.shifted((array.shape[axis] - 1) * array.strides[axis])
    return array.rearranged(array.shape, lambda old: [-step if axis in axes else step for axis, step in enumerate(old)])


def is_contiguous(array: Elements) -> bool:
    """Whether it is certain to be in C order, with no gaps."""
    pairs = zip(array.shape, array.strides, dense_strides(array.shape), strict=True)
    return all(extent == 1 or stride == dense for extent, stride, dense in pairs)


def reshaped(code: Code, array: Array, shape: Sequence[Poly]) -> Array:
    """Only where NumPy is certain to give a view."""
    known = poly.product(extent for extent in shape if extent != -1)
    if sum(extent == -1 for extent in shape) > 1:
        raise Unsupported("two unknown extents")
    shape = [extent if extent == -1 else code.require_within(extent, 0, LONGEST) for extent in shape]
    if any(extent == -1 for extent in shape):
        code.require_at_least(known, 1)
        rest = next((x for x in (array.size, *array.shape) if x * known == array.size), None) or poly.quotient(
            array.size, known
        )
        shape = [rest if extent == -1 else extent for extent in shape]
    code.require_equal(poly.product(shape), array.size)
    moving = [stride for extent, stride in zip(array.shape, array.strides, strict=True) if extent != 1]
    if not is_contiguous(array) and len(moving) > 1:
        raise Unsupported("reshaping an array with gaps")
    step = ONE if is_contiguous(array) else moving[0]
    return array.rearranged(shape, lambda _: [stride * step for stride in dense_strides(shape)])


def component(array: Array, imaginary: bool) -> Array:
    """Of a complex array."""
    real = replace(array, dtype=array.dtype.type(0).real.dtype)
    return real.shifted(Poly.of(int(imaginary))).rearranged(real.shape, lambda old: [stride * 2 for stride in old])


def _count(code: Code, value: Value) -> Poly:
    if any(getattr(choice, "type", None) is bool for choice in choices_of(value)):
        raise Unsupported("a bool in place of an integer")
    return scalars.index(code, value)


def axis_number(code: Code, axis: Value, ndim: int) -> int:
    if not -ndim <= (number := code.fixed(_count(code, axis))) < ndim:
        raise Unsupported("an axis that is out of range")
    return number % ndim


def axis_numbers(code: Code, axes: Value | None, ndim: int) -> tuple[int, ...]:
    if axes is None or is_none(axes):
        return tuple(range(ndim))
    if isinstance(axes, Group) and axes.cls is not tuple:
        raise Unsupported("axes that are not in a tuple")
    numbers = tuple(axis_number(code, axis, ndim) for axis in (axes.items if isinstance(axes, Group) else [axes]))
    if len(set(numbers)) < len(numbers):
        raise Unsupported("an axis that is named twice")
    return numbers


def extents_of(code: Code, shape: Value) -> list[Poly]:
    is_sequence = isinstance(shape, Group) and shape.cls in (tuple, list)
    return [_count(code, extent) for extent in (shape.items if isinstance(shape, Group) and is_sequence else [shape])]
