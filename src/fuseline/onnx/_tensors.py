"""Sort a model's stored tensors into weights, buffers and constants.

ONNX does not say which are trained. A constant stays on the host, where shape arithmetic needs no wait for a device.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fuseline.arrays.array import as_array
from fuseline.graph.ops import dtypes
from fuseline.nn._windows import channels_first, channels_last
from fuseline.onnx._graph import Graph, Parsed
from fuseline.onnx.operators import MOST_ON_HOST, find

_OF_SHAPES = ("Shape", "Size")
_LAYERS = ("Conv", "Gemm", "MatMul", "Normalization", "PRelu")  # parts of the names of operators that have weights
_STATISTICS = {"BatchNormalization": slice(3, 5)}
_CHANNELS_LAST = ("Conv", "ConvTranspose")


class Tensors(NamedTuple):
    weights: dict[str, Any]
    buffers: dict[str, Any]
    constants: dict[str, NDArray[Any]]


def _needed_on_host(graph: Graph) -> set[str]:
    """The names from which an operator's static inputs are worked out, unless an input's values go into those too."""
    nodes, varying = list(graph.every_node()), set(graph.inputs)
    for node in nodes:
        varying.update(name for body in node.bodies() for name in body.inputs)
    for node in nodes:
        if node.kind not in _OF_SHAPES and varying.intersection(node.reads()):
            varying.update(node.outputs)
    needed = set[str]()
    for node in reversed(nodes):
        if node.kind not in _OF_SHAPES and needed.intersection(node.outputs):
            needed.update(set(node.reads()) - varying)
        if operator := find(node.kind, node.opset):
            needed.update({name for place, name in enumerate(node.inputs) if place in operator.static} - varying)
    return needed


def _of_layers(graph: Graph) -> Iterator[str]:
    """What a layer reads, and what is added to a matrix product."""
    products = set[str]()
    for node in graph.every_node():
        products.update(node.outputs if node.kind == "MatMul" else ())
        if any(part in node.kind for part in _LAYERS) or (node.kind == "Add" and products.intersection(node.inputs)):
            yield from node.inputs


def _on_device(values: NDArray[Any], is_filter: bool) -> Any:
    """Filters have their channels last in memory, as a convolution reads them."""
    if not is_filter or values.ndim < 3:
        return as_array(values)
    return channels_first(as_array(np.ascontiguousarray(channels_last(values))))


def sort_tensors(model: Parsed) -> Tensors:
    """It takes them out of the model one by one, so that there are never two copies of all."""
    graph, found = model.graph, Tensors({}, {}, {})
    static, of_layers, read = _needed_on_host(graph), set(_of_layers(graph)), set(graph.captured())
    nodes = list(graph.every_node())
    statistics = {name for node in nodes for name in node.inputs[_STATISTICS.get(node.kind, slice(0))]}
    filters = {node.inputs[1] for node in nodes if node.kind in _CHANNELS_LAST}
    for name in list(model.tensors):
        values = model.tensors.pop(name)
        if name not in read:
            continue
        is_float = dtypes.supported(values.dtype) and dtypes.kind(values.dtype) == "f"
        is_learnt = is_float and name in model.initializers and values.ndim and (values.size > 1 or name in of_layers)
        if name in static or not dtypes.supported(values.dtype) or (values.size <= MOST_ON_HOST and not is_learnt):
            found.constants[name] = values
        else:
            is_weight = is_learnt and name not in statistics and np.isfinite(values).all()
            (found.weights if is_weight else found.buffers)[name] = _on_device(values, name in filters)
    return found
