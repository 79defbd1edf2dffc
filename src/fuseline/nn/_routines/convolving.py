"""A convolution and its two gradients, over any number of axes.

Each of the three gives one of the images, the filters and the result from the other two, and the gradients of each are
the other two. A transposed convolution is the one that gives the images. The device's library gets the first try at
each. Otherwise it is a matrix product of windows, which a CPU reads where they lie and a GPU stores.

On arrays that a tape follows, as for a second derivative, the three use only operations that have gradients.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from fuseline import numpy as xp
from fuseline.arrays.array import Lazy, viewed
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.arrays.writing import zeros
from fuseline.graph.ir.view import Shape, View
from fuseline.nn._routines import library_convolution as library
from fuseline.nn._windows import Geometry, channels_first, channels_last, windows
from fuseline.numpy.core.indexed_products import product_in_place
from fuseline.numpy.core.products import product
from fuseline.runtime.log.records import log
from fuseline.transforms.gradients.sums import Sums
from fuseline.transforms.gradients.tape import Node


def _may_launch(*arrays: Lazy) -> bool:
    """A library's routine or the product in place has no gradient, and no form for a nest of transforms."""
    return len(log.tapes) < 2 and not is_tracked(*arrays)


def _from_library(routine: Callable[..., Any], first: Lazy, second: Lazy, shape: Shape, geometry: Geometry) -> Any:
    return routine(first, second, shape, geometry) if _may_launch(first, second) else None


def _by_group(x: Any, groups: int, leading: int) -> Any:
    """With the channels last. Its axes become the group, these leading ones as one, and all the rest as one."""
    parts = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    parts = parts.transpose(x.ndim - 1, *range(x.ndim - 1), x.ndim)
    return parts.reshape(groups, math.prod(x.shape[:leading]), math.prod(parts.shape[1 + leading :]))


def _filter_rows(filters: Any, groups: int) -> Any:
    return channels_last(filters).reshape(groups, len(filters) // groups, math.prod(filters.shape[1:]))


class _Windows:
    """Of some images. They are padded and stored only if a product needs that, and then once for all products."""

    def __init__(self, x: Any, filters: Shape, geometry: Geometry) -> None:
        self._x, self._filters, self._geometry = x, filters, geometry
        self._groups, self._leading = x.shape[1] // filters[1], x.ndim - 1
        self._seen = self._stored = None

    def _view(self) -> Any:
        if self._seen is None:
            self._seen = windows(self._x, self._filters[2:], self._geometry)
        return self._seen

    def _matrices(self) -> Any:
        if self._stored is None:
            self._stored = _by_group(self._view(), self._groups, self._leading)
        return self._stored

    def _in_place(self, axes: Sequence[int], right: Any) -> Any:
        """The product whose rows are the first half of these axes, or None."""
        if self._groups > 1 or not _may_launch(self._x, right):
            return None
        return product_in_place(self._view().transpose(axes), self._leading, right[0])

    def result(self, filters: Any) -> Any:
        x, (outputs, _, *kernel) = self._x, self._filters
        shape = (len(x), outputs, *self._geometry.places(x.shape[2:], kernel))
        if (result := _from_library(library.result, x, filters, shape, self._geometry)) is not None:
            return result
        columns = _filter_rows(filters, self._groups).mT
        if (result := self._in_place(range(2 * self._leading), columns)) is None:
            result = product(self._matrices(), columns).transpose(1, 0, 2)
        return channels_first(result.reshape(len(x), *shape[2:], outputs))

    def to_filters(self, g: Any) -> Any:
        (outputs, inputs, *kernel), leading = self._filters, self._leading
        rows = _by_group(channels_last(g), self._groups, leading)
        found = self._in_place([*range(leading, 2 * leading), *range(leading)], rows)
        result = product(rows.mT, self._matrices()) if found is None else found.T
        return channels_first(result.reshape(outputs, *kernel, inputs))


def _mirrored(filters: Any, groups: int) -> Any:
    """Those that take the result's channels to the images', with each window reversed."""
    outputs, inputs, *kernel = filters.shape
    parts = viewed(filters, filters._view.flipped(range(2, filters.ndim))).reshape(groups, -1, inputs, *kernel)
    return parts.swapaxes(1, 2).reshape(groups * inputs, outputs // groups, *kernel)


def _overlapped(parts: Any, shape: Shape, geometry: Geometry) -> Any:
    """The images that get each element of these windows added at its place."""
    axes = len(shape) - 2
    places, kernel = parts.shape[1 : 1 + axes], parts.shape[1 + axes : -1]
    whole = Node(View.dense((shape[0], *geometry.padded(shape[2:]), shape[1]), parts.dtype))
    (sums := Sums()).add(whole, geometry.sliding(whole.whole, places, kernel), parts)
    inside = [slice(margin, margin + extent) for margin, extent in zip(geometry.padding, shape[2:], strict=True)]
    return channels_first(sums.pop(whole)[:, *inside])


def _to_images(g: Any, filters: Any, shape: Shape, geometry: Geometry) -> tuple[Any, _Windows | None]:
    """With the windows of `g`, if it was a convolution of those with the mirrored filters.

    That takes one pass over the images, where adding up windows takes one for each tap.
    """
    if not g.size:
        return zeros(shape, g.dtype), None
    if (result := _from_library(library.to_images, g, filters, shape, geometry)) is not None:
        return result, None
    groups, kernel = shape[1] // filters.shape[1], filters.shape[2:]
    margins = tuple(span - 1 - margin for span, margin in zip(geometry.spans(kernel), geometry.padding, strict=True))
    if max(geometry.stride) == 1 and min(margins) >= 0 and max(kernel) > 1:
        mirrored = _mirrored(filters, groups)
        seen = _Windows(g, mirrored.shape, geometry._replace(padding=margins))
        return seen.result(mirrored), seen
    parts = product(_by_group(channels_last(g), groups, g.ndim - 1), _filter_rows(filters, groups))
    parts = parts.reshape(groups, -1, filters.shape[1]).transpose(1, 0, 2)
    return _overlapped(parts.reshape(len(g), *g.shape[2:], *kernel, shape[1]), shape, geometry), None


def convolution(x: Any, filters: Any, geometry: Geometry) -> Any:
    wanted, shape, groups = (is_tracked(x), is_tracked(filters)), filters.shape, x.shape[1] // filters.shape[1]

    def forward(x: Lazy, filters: Lazy) -> Any:
        return _Windows(x, shape, geometry).result(filters)

    def backward(g: Lazy, _: Lazy, x: Lazy, filters: Lazy) -> tuple[Any, Any]:
        of_images, seen = _to_images(g, filters, x.shape, geometry) if wanted[0] else (None, None)
        if not wanted[1]:
            return of_images, None
        if (found := _from_library(library.to_filters, x, g, shape, geometry)) is None:
            found = _mirrored(seen.to_filters(x), groups) if seen else _Windows(x, shape, geometry).to_filters(g)
        return of_images, found

    return with_gradient("convolution", forward, backward, (x, filters)) if any(wanted) else forward(x, filters)


def transposed_convolution(x: Any, filters: Any, shape: Shape, geometry: Geometry) -> Any:
    """The result has this shape."""
    places = geometry.places(shape[2:], filters.shape[2:])
    if places != x.shape[2:]:  # Under a dilation, `output_padding` may make room for more windows.
        margins = [(0, room - extent) for room, extent in zip(places, x.shape[2:], strict=True)]
        x = xp.pad(x, [(0, 0), (0, 0), *margins])
    wanted = is_tracked(x), is_tracked(filters)

    def forward(x: Lazy, filters: Lazy) -> Any:
        return _to_images(x, filters, shape, geometry)[0]

    def backward(g: Lazy, _: Lazy, x: Lazy, filters: Lazy) -> tuple[Any, Any]:
        seen = _Windows(g, filters.shape, geometry)
        of_input = seen.result(filters) if wanted[0] else None
        if not wanted[1]:
            return of_input, None
        found = _from_library(library.to_filters, g, x, filters.shape, geometry)
        return of_input, seen.to_filters(x) if found is None else found

    return with_gradient("convolution", forward, backward, (x, filters)) if any(wanted) else forward(x, filters)
