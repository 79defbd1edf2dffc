"""A model's graph as plain Python values.

Each value has one name in the whole model, also inside the bodies of loops, and all stored tensors are in one table.
"""

from __future__ import annotations

import itertools
from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from fuseline.graph.ops import dtypes
from fuseline.onnx._functions import inlined
from fuseline.onnx._protos import tensors_in
from fuseline.onnx._specs import TensorSpec, specs_of
from fuseline.onnx._stored import Stored


class Node(NamedTuple):
    kind: str  # the operator, after its domain and a dot unless that is the standard one
    inputs: tuple[str, ...]  # An empty name stands for one that is left out.
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    name: str
    opset: int
    proto: onnx.NodeProto | None = None  # for the reference implementation, if that can run it

    def bodies(self) -> Iterator[Graph]:
        return (value for value in self.attributes.values() if isinstance(value, Graph))

    def reads(self) -> list[str]:
        """Its inputs, and what its bodies take from around them."""
        return [name for name in itertools.chain(self.inputs, *(body.captured() for body in self.bodies())) if name]


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    declared: tuple[TensorSpec, ...] = ()  # of its outputs

    def captured(self) -> list[str]:
        own = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = [*(name for node in self.nodes for name in node.reads()), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def every_node(self) -> Iterator[Node]:
        """Those of bodies too, each body before the node that has it."""
        for node in self.nodes:
            for body in node.bodies():
                yield from body.every_node()
            yield node

    def pruned(self) -> Graph:
        """Without the nodes that no output needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.reads())
                kept.append(node)
        return self._replace(nodes=tuple(reversed(kept)))


_NEVER_IN_REFERENCE = ("Constant", "If", "Loop", "Scan", "SequenceMap")  # and may hold weights
_DTYPES_OF_CONSTANTS = {"float": np.float32, "int": np.int64, "string": object}


def _domain(name: str) -> str:
    """The standard one has two names."""
    return "" if name == "ai.onnx" else name


class _Reader:
    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self.opsets = {_domain(each.domain): each.version for each in model.opset_import}
        self.stored, self.names = Stored(path), set[str]()
        self.tensors: dict[str, NDArray[Any]] = {}
        self.initializers: set[str] = set()
        self.replaceable = {value.name for value in model.graph.input}
        self.wide_names = ChainMap[str, str]()
        self.numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(2))  # for names that are taken

    def _new_names(self, names: Iterable[str], scope: ChainMap[str, str]) -> tuple[str, ...]:
        found = []
        for name in names:
            if name:
                candidates = itertools.chain([name], (f"{name}#{number}" for number in self.numbers[name]))
                scope[name] = next(each for each in candidates if each not in self.names)
                self.names.add(scope[name])
            found.append(scope[name])
        return tuple(found)

    def _value(self, value: Any, scope: ChainMap[str, str]) -> Any:
        if isinstance(value, list):
            return [self._value(item, scope) for item in value]
        if isinstance(value, onnx.GraphProto):
            return self.graph(value, scope.new_child())
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.stored.read(value)
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value

    def _widened(self, name: str) -> str:
        """A stored tensor that only the host could hold gets a twin, in a dtype that has each of its numbers."""
        if name in self.tensors and name not in self.wide_names and not dtypes.supported(self.tensors[name].dtype):
            values, (twin,) = self.tensors[name], self._new_names([name], self.wide_names)
            self.tensors[twin] = values.astype(np.int8 if "int" in values.dtype.name else np.float32)
        return self.wide_names.get(name, name)

    def _node(self, node: onnx.NodeProto, number: int, scope: ChainMap[str, str]) -> Node:
        domain = _domain(node.domain)
        attributes = {each.name: self._value(onnx.helper.get_attribute_value(each), scope) for each in node.attribute}
        inputs, outputs = tuple(scope[name] for name in node.input), self._new_names(node.output, scope)
        kind, name = f"{domain}.{node.op_type}".lstrip("."), node.name or f"{node.op_type}_{number}"
        if kind == "DequantizeLinear" and inputs[0] in self.tensors and self.replaceable.isdisjoint(inputs):
            inputs = tuple(map(self._widened, inputs))
        proto = None if kind in _NEVER_IN_REFERENCE else self._copy(node, domain)
        return Node(kind, inputs, outputs, attributes, name, self.opsets[domain], proto)

    def _copy(self, node: onnx.NodeProto, domain: str) -> onnx.NodeProto:
        """It needs no file. A part of the model would keep all its weights in memory."""
        (copy := onnx.NodeProto()).CopyFrom(node)
        copy.domain = domain
        for tensor in filter(onnx.external_data_helper.uses_external_data, tensors_in([copy])):
            tensor.CopyFrom(numpy_helper.from_array(self.stored.read(tensor), tensor.name))
        return copy

    def graph(self, graph: onnx.GraphProto, scope: ChainMap[str, str]) -> Graph:
        stored: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        stored |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        inputs = self._new_names((value.name for value in graph.input if value.name not in stored), scope)
        for name, tensor in zip(self._new_names(stored, scope), stored.values(), strict=True):
            self.tensors[name] = self.stored.read(tensor)
            self.initializers.add(name)
        nodes = []
        for number, proto in enumerate(graph.node):
            if (node := self._node(proto, number, scope)).kind == "Constant":
                if len(node.attributes) != 1:
                    raise ValueError(f"the Constant {node.name!r} must have one value")
                ((form, value),) = node.attributes.items()
                dtype = _DTYPES_OF_CONSTANTS.get(form.removeprefix("value_").removesuffix("s"))
                self.tensors[node.outputs[0]] = np.asarray(value, dtype)
            else:
                nodes.append(node)
        outputs = tuple(scope[value.name] for value in graph.output)
        return Graph(tuple(nodes), inputs, outputs, specs_of(graph.output)).pruned()


class Parsed(NamedTuple):
    graph: Graph
    tensors: dict[str, NDArray[Any]]  # the initializers and the values of Constant nodes
    initializers: set[str]


def parsed(model: onnx.ModelProto, path: Path | None) -> Parsed:
    reader = _Reader(model := inlined(model), path)
    return Parsed(reader.graph(model.graph, ChainMap({"": ""})), reader.tensors, reader.initializers)
