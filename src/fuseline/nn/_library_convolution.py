"""Run a convolution and its two gradients in the device's library, if it has one, so that no windows are stored.

The library may reject any of the three. The caller's own function, or its gradient, then computes that one.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

from fuseline.arrays.array import Lazy
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.arrays.writing import blank, copied
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.config import get_config
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops import dtypes
from fuseline.numpy.linalg._routines import on_device
from fuseline.runtime import routines
from fuseline.runtime.log.records import log
from fuseline.transforms.grad import grad

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 1, 2, 3)
_LARGEST_WINDOWS = 1 << 30  # bytes
_TENSOR_CHANNELS, _LONGEST_SUM = 8, 4096
_Composed: TypeAlias = Callable[[Any, Any], Any]


class Geometry(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape


def _pays(x: Lazy, weight: Lazy, geometry: Geometry) -> bool:
    """Whether to ask the library. Where a window is one pixel, the windows are no larger than the images.

    On an H100, ResNet-18 in exact float32 took 18% longer with cuDNN at batch 64, and 140% longer at batch 1. On tensor
    cores its 3 x 3 layers trained up to four times faster, unless they had as few channels as a photo.
    """
    (_, inputs, *window), config = weight.shape, get_config()
    grouped, pointwise = inputs != x.shape[1], window == [1, 1]
    if max(x.size, weight.size) < config.min_gpu_elements or (pointwise and not grouped):
        return False
    tensor_cores = x.itemsize == 2 or (config.fast_math and x.dtype == dtypes.FLOAT32)
    stored = x.nbytes * math.prod(window) // math.prod(geometry.stride)
    return grouped or stored > _LARGEST_WINDOWS or (tensor_cores and inputs % _TENSOR_CHANNELS == 0)


def _keeps_its_digits(g: Lazy) -> bool:
    """cuDNN's deterministic engines add the pixels of a filter's gradient one after another, which float32 shows."""
    return g.dtype != dtypes.FLOAT32 or g.size <= _LONGEST_SUM * g.shape[1] or get_config().fast_math


def _order(x: Lazy) -> Shape:
    """In memory, as the library sees it. For float64, cuDNN's tuned engines take the channels first."""
    return _CHANNELS_FIRST if x.dtype == dtypes.FLOAT64 else _CHANNELS_LAST


def _dense(x: Lazy, order: Shape) -> Any:
    view = x._view
    if view.transposed(order).contiguous and not view.offset and not view.loop_variant:
        return x
    return copied(x, order=order, recorded=True)


def _routine(name: str, first: Lazy, second: Lazy, shape: Shape, geometry: Geometry) -> Any:
    order = _order(first)
    reads = _dense(first, order), _dense(second, order)
    result = blank(reads, shape, first.dtype, order)
    on_device(name, reads, [result], **geometry._asdict(), order=order, fast_math=get_config().fast_math)
    return _dense(result, _CHANNELS_LAST)


def library_convolution(x: Any, weight: Any, shape: Shape, geometry: Geometry, composed: _Composed) -> Any:
    """`composed(x, weight)`, which has this shape. None where it does not apply, as for a second derivative."""
    if not x.size or len(log.tapes) > 1 or not _pays(x, weight, geometry):
        return None
    if not routines.backend_of([x._storage, weight._storage]).has_convolutions:
        return None
    wanted = is_tracked(x), is_tracked(weight)

    def forward(x: Lazy, weight: Lazy) -> Any:
        return _routine("convolution", x, weight, shape, geometry)

    def backward(g: Lazy, _: Lazy, x: Lazy, weight: Lazy) -> tuple[Any, ...]:
        g = _dense(g, _order(g))

        def gradient(place: int, name: str, first: Lazy, second: Lazy) -> Any:
            if place == 0 or _keeps_its_digits(g):
                with suppress(UnsupportedByDevice):
                    return _routine(name, first, second, (x, weight)[place].shape, geometry)
            return grad(lambda *given: (composed(*given) * g).sum(), place)(x, weight)

        calls = ("convolution_to_images", g, weight), ("convolution_to_filters", x, g)
        return tuple(gradient(place, *call) if wanted[place] else None for place, call in enumerate(calls))

    args = _dense(x, _order(x)), _dense(weight, _order(x))  # Here, so that the gradients need not copy them again.
    try:
        return with_gradient("convolution", forward, backward, args) if any(wanted) else forward(*args)
    except UnsupportedByDevice:
        return None
