"""Run a convolution and its two gradients in the device's library, if it has one, so that no windows are stored.

Each function gives None where the library is not asked, or rejects the work.
"""

import math
from typing import Any

from fuseline.arrays.array import Lazy
from fuseline.arrays.writing import blank, copied
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.config import get_config
from fuseline.graph.ir.view import Shape
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.dtypes import DType
from fuseline.nn._windows import Geometry
from fuseline.numpy.linalg._routines import on_device
from fuseline.runtime import routines

_LARGEST_WINDOWS = 1 << 30  # bytes
_TENSOR_CHANNELS, _LONGEST_SUM = 8, 4096


def _pays(images: Shape, filters: Shape, dtype: DType, geometry: Geometry) -> bool:
    """Whether to ask the library. Where a window is one pixel, the windows are no larger than the images.

    On an H100, ResNet-18 in exact float32 took 18% longer with cuDNN at batch 64, and 140% longer at batch 1. On tensor
    cores its 3 x 3 layers trained up to four times faster, unless they had as few channels as a photo.
    """
    (_, inputs, *window), config = filters, get_config()
    grouped, pointwise = inputs != images[1], max(window) == 1
    if max(math.prod(images), math.prod(filters)) < config.min_gpu_elements or (pointwise and not grouped):
        return False
    tensor_cores = dtype.itemsize == 2 or (config.fast_math and dtype == dtypes.FLOAT32)
    stored = math.prod(images) * dtype.itemsize * math.prod(window) // math.prod(geometry.stride)
    return grouped or stored > _LARGEST_WINDOWS or (tensor_cores and inputs % _TENSOR_CHANNELS == 0)


def _keeps_its_digits(g: Lazy) -> bool:
    """cuDNN's deterministic engines add the pixels of a filter's gradient one after another, which float32 shows."""
    return g.dtype != dtypes.FLOAT32 or g.size <= _LONGEST_SUM * g.shape[1] or get_config().fast_math


def _dense(x: Lazy, order: Shape) -> Any:
    view = x._view
    if view.transposed(order).contiguous and not view.offset and not view.loop_variant:
        return x
    return copied(x, order=order, recorded=True)


def _routine(name: str, first: Lazy, second: Lazy, made: int, shape: Shape, geometry: Geometry) -> Any:
    """`made` is which of the images, the filters and the result it gives. The operands are the others, in any order."""
    given = (second, first) if made == 0 else (first, second)
    (shapes := [x.shape for x in given]).insert(made, shape)
    if not first.size or not _pays(shapes[0], shapes[1], first.dtype, geometry):
        return None
    if not routines.backend_of([first._storage, second._storage]).has_convolutions:
        return None
    # For float64, cuDNN's tuned engines take the channels first.
    channels_last = (0, *range(2, len(shape)), 1)
    order = tuple(range(len(shape))) if first.dtype == dtypes.FLOAT64 else channels_last
    reads = _dense(first, order), _dense(second, order)
    found = blank(reads, shape, first.dtype, order)
    try:
        on_device(name, reads, [found], **geometry._asdict(), order=order, fast_math=get_config().fast_math)
    except UnsupportedByDevice:
        return None
    return _dense(found, channels_last)


def to_images(g: Lazy, filters: Lazy, shape: Shape, geometry: Geometry) -> Any:
    return _routine("convolution_to_images", g, filters, 0, shape, geometry)


def to_filters(x: Lazy, g: Lazy, shape: Shape, geometry: Geometry) -> Any:
    return _routine("convolution_to_filters", x, g, 1, shape, geometry) if _keeps_its_digits(g) else None


def result(x: Lazy, filters: Lazy, shape: Shape, geometry: Geometry) -> Any:
    return _routine("convolution", x, filters, 2, shape, geometry)
