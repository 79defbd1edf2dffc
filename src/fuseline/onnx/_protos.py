"""Walk the parts of a model's file. Its parser limits how deeply they nest."""

from collections.abc import Iterable, Iterator

import onnx


def _bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [body for each in node.attribute for body in ([each.g] if each.HasField("g") else each.graphs)]


def nodes_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """With those of their bodies."""
    for node in nodes:
        yield node
        for body in _bodies(node):
            yield from nodes_in(body.node)


def tensors_in(nodes: Iterable[onnx.NodeProto], *graphs: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """The attributes of these nodes, and the initializers of these graphs and of the nodes' bodies."""
    nodes = list(nodes_in(nodes))
    graphs += tuple(body for node in nodes for body in _bodies(node))
    attributes = [each for node in nodes for each in node.attribute]
    yield from (tensor for each in attributes for tensor in ([each.t] if each.HasField("t") else each.tensors))
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    yield from (each.sparse_tensor.values for each in attributes if each.HasField("sparse_tensor"))
    yield from (tensor.values for graph in graphs for tensor in graph.sparse_initializer)
