"""A convolution and its two gradients, over any number of axes.

Each of the three gives one of the images, the filters and the result from the other two, and the gradients of each are
the other two. A transposed convolution is the one that gives the images. The device's library gets the first try at
each. Otherwise it is a matrix product of windows, which a CPU reads where they lie and a GPU stores.

On arrays that a tape follows, as for a second derivative, the three use only operations that have gradients.
"""

import math
from functools import partial
from typing import Any

from fuseline.arrays.array import Lazy, viewed
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.arrays.writing import zeros
from fuseline.graph.ir.view import Shape, View
from fuseline.nn import _library_convolution as library
from fuseline.nn._windows import Geometry, channels_first, channels_last, windows
from fuseline.numpy.core.indexed_products import product_in_place
from fuseline.numpy.core.products import product
from fuseline.transforms.sums import Sums
from fuseline.transforms.tape import Node


def _by_group(x: Any, groups: int, leading: int) -> Any:
    """With the channels last. Its axes become the group, these leading ones as one, and all the rest as one."""
    parts = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    parts = parts.transpose(x.ndim - 1, *range(x.ndim - 1), x.ndim)
    return parts.reshape(groups, math.prod(x.shape[:leading]), math.prod(parts.shape[1 + leading :]))


def _filter_rows(filters: Any, groups: int) -> Any:
    return channels_last(filters).reshape(groups, len(filters) // groups, math.prod(filters.shape[1:]))


def _result(x: Any, filters: Any, geometry: Geometry) -> Any:
    groups, leading = x.shape[1] // filters.shape[1], x.ndim - 1
    shape = (len(x), len(filters), *geometry.places(x.shape[2:], filters.shape[2:]))
    if (result := library.result(x, filters, shape, geometry)) is not None:
        return result
    seen, rows = windows(x, filters.shape[2:], geometry), _filter_rows(filters, groups)
    if groups > 1 or (result := product_in_place(seen, leading, rows[0].T)) is None:
        result = product(_by_group(seen, groups, leading), rows.mT).transpose(1, 0, 2)
    return channels_first(result.reshape(len(x), *shape[2:], len(filters)))


def _to_filters(x: Any, g: Any, shape: Shape, geometry: Geometry) -> Any:
    if (result := library.to_filters(x, g, shape, geometry)) is not None:
        return result
    groups, leading = x.shape[1] // shape[1], x.ndim - 1
    # With `output_padding`, the images may have room for more windows than the result has places.
    seen = windows(x, shape[2:], geometry)[:, *map(slice, g.shape[2:])]
    rows, turned = _by_group(channels_last(g), groups, leading), (*range(leading, seen.ndim), *range(leading))
    if groups == 1 and (result := product_in_place(seen.transpose(turned), leading, rows[0])) is not None:
        result = result.T
    else:
        result = product(rows.mT, _by_group(seen, groups, leading))
    return channels_first(result.reshape(shape[0], *shape[2:], shape[1]))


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


def _to_images(g: Any, filters: Any, shape: Shape, geometry: Geometry) -> Any:
    if not g.size:
        return zeros(shape, g.dtype)
    if (result := library.to_images(g, filters, shape, geometry)) is not None:
        return result
    groups, kernel = shape[1] // filters.shape[1], filters.shape[2:]
    margins = tuple(span - 1 - margin for span, margin in zip(geometry.spans(kernel), geometry.padding, strict=True))
    if max(geometry.stride) == 1 and min(margins) >= 0 and geometry.places(shape[2:], kernel) == g.shape[2:]:
        # A convolution takes one pass over the images, where adding up windows takes one for each tap.
        return _result(g, _mirrored(filters, groups), geometry._replace(padding=margins))
    parts = product(_by_group(channels_last(g), groups, g.ndim - 1), _filter_rows(filters, groups))
    parts = parts.reshape(groups, -1, filters.shape[1]).transpose(1, 0, 2)
    return _overlapped(parts.reshape(len(g), *g.shape[2:], *kernel, shape[1]), shape, geometry)


def convolution(x: Any, filters: Any, geometry: Geometry) -> Any:
    wanted = is_tracked(x), is_tracked(filters)

    def backward(g: Lazy, _: Lazy, x: Lazy, filters: Lazy) -> tuple[Any, Any]:
        return (
            _to_images(g, filters, x.shape, geometry) if wanted[0] else None,
            _to_filters(x, g, filters.shape, geometry) if wanted[1] else None,
        )

    forward = partial(_result, geometry=geometry)
    return with_gradient("convolution", forward, backward, (x, filters)) if any(wanted) else forward(x, filters)


def transposed_convolution(x: Any, filters: Any, shape: Shape, geometry: Geometry) -> Any:
    """The result has this shape."""
    wanted = is_tracked(x), is_tracked(filters)

    def backward(g: Lazy, _: Lazy, x: Lazy, filters: Lazy) -> tuple[Any, Any]:
        return (
            _result(g, filters, geometry)[:, :, *map(slice, x.shape[2:])] if wanted[0] else None,
            _to_filters(g, x, filters.shape, geometry) if wanted[1] else None,
        )

    forward = partial(_to_images, shape=shape, geometry=geometry)
    return with_gradient("convolution", forward, backward, (x, filters)) if any(wanted) else forward(x, filters)
