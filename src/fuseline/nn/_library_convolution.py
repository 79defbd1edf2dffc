"""Convolution and its gradients as routines that store no windows, where the device has a library for them.

The library may refuse any of the three. Each is then done by the caller's own function, or by that one's gradient.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from fuseline.arrays.array import Lazy
from fuseline.arrays.tracking import is_tracked, with_gradient
from fuseline.arrays.writing import blank, copied
from fuseline.codegen.printer import Lacking
from fuseline.config import get_config
from fuseline.graph import dtypes
from fuseline.graph.view import Shape
from fuseline.numpy._routines import on_device
from fuseline.runtime import routines
from fuseline.runtime.log import log
from fuseline.transforms.grad import grad

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 1, 2, 3)
_Composed: TypeAlias = Callable[[Any, Any], Any]


class Geometry(NamedTuple):
    stride: Shape
    padding: Shape
    dilation: Shape


def _pays(x: Lazy, weight: Lazy, geometry: Geometry) -> bool:
    """Whether to ask the library. Where a window is one pixel and none is skipped, the images are the windows."""
    pointwise = weight.shape[1:] == (x.shape[1], 1, 1) and geometry[:2] == ((1, 1), (0, 0))
    return not pointwise and max(x.size, weight.size) >= get_config().min_gpu_elements


def _order(x: Lazy) -> Shape:
    """In memory, as the library sees it. For float64, cuDNN's tuned engines take the channels first."""
    return _CHANNELS_FIRST if x.dtype == dtypes.FLOAT64 else _CHANNELS_LAST


def _dense(x: Lazy, order: Shape) -> Any:
    view = x._view
    if view.transposed(order).contiguous and not view.offset and not view.drift:
        return x
    return copied(x, order=order, recorded=True)


def _routine(name: str, first: Lazy, second: Lazy, shape: Shape, geometry: Geometry) -> Any:
    order = _order(first)
    reads = _dense(first, order), _dense(second, order)
    result = blank(reads, shape, first.dtype, order)
    on_device(name, reads, [result], **geometry._asdict(), order=order, rough=get_config().fast_math)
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
            try:
                return _routine(name, first, second, (x, weight)[place].shape, geometry)
            except Lacking:
                return grad(lambda *given: (composed(*given) * g).sum(), place)(x, weight)

        calls = ("convolution_to_images", g, weight), ("convolution_to_filters", x, g)
        return tuple(gradient(place, *call) if wanted[place] else None for place, call in enumerate(calls))

    args = _dense(x, _order(x)), _dense(weight, _order(x))  # Here, so that the gradients need not copy them again.
    try:
        return with_gradient("convolution", forward, backward, args) if any(wanted) else forward(*args)
    except Lacking:
        return None
