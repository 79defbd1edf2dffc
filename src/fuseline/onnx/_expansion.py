"""Run an operator that ONNX defines as a function of others by that function's body.

A body may depend on the inputs' dtypes and shapes, so it is made when the node runs.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from fuseline.onnx._graph import Graph, Node, parsed
from fuseline.onnx._reference import Reference

_DOMAIN = "fuseline.function"
_MOST_BODIES = 16  # that one node keeps

MakeProgram = Callable[[Graph, Mapping[str, Any]], Any]


def _type_of(value: Any) -> bytes:
    if value is None:
        return b""
    tensor = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
    return bytes(tensor.SerializeToString())


def _call_of(proto: onnx.NodeProto, schema: Any) -> onnx.NodeProto:
    """With each default written out, and a name of its own for each input."""
    inputs = [name and f"input {place}" for place, name in enumerate(proto.input)]
    outputs = [name and f"output {place}" for place, name in enumerate(proto.output)]
    call = helper.make_node(proto.op_type, inputs, outputs, domain=schema.domain)
    defaults = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.name}
    call.attribute.extend((defaults | {each.name: each for each in proto.attribute}).values())
    return call


class Expansion:
    def __init__(self, node: Node, schema: Any, version: int, make_program: MakeProgram) -> None:
        self._node = node
        assert node.proto is not None
        self._schema, self._version, self._make_program = schema, version, make_program
        self._call = _call_of(node.proto, schema)
        self._program = functools.lru_cache(_MOST_BODIES)(self._program_for)

    def _program_for(self, *types: bytes) -> Any:
        schema, version = self._schema, self._version
        if version in schema.function_opset_versions:
            body = schema.get_function_with_opset_version(version)
        else:
            body = schema.get_context_dependent_function_with_opset_version(
                version, self._call.SerializeToString(), list(types)
            )
        if not (function := onnx.FunctionProto.FromString(body)).node:
            return None
        call = onnx.NodeProto.FromString(self._call.SerializeToString())
        call.domain = function.domain = _DOMAIN
        inputs, outputs = ([onnx.ValueInfoProto(name=x) for x in names if x] for names in (call.input, call.output))
        versions = {"": onnx.defs.onnx_opset_version(), _DOMAIN: 1}  # A body of another domain may not name the first.
        versions |= {each.domain: each.version for each in function.opset_import}
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        graph = helper.make_graph([call], call.op_type, inputs, outputs)
        model = parsed(helper.make_model(graph, opset_imports=opsets, functions=[function]), None)
        return self._make_program(model.graph, model.tensors)

    def run(self, args: Sequence[Any]) -> Any:
        if (program := self._program(*map(_type_of, args))) is None:
            return Reference(self._node).run(args)
        results = iter(program.run({}, [arg for arg in args if arg is not None]))
        return tuple(next(results) if name else None for name in self._node.outputs)


def expansion_of(node: Node, make_program: MakeProgram) -> Expansion | None:
    domain, _, name = node.kind.rpartition(".")
    if not onnx.defs.has(name, node.opset, domain):
        return None
    schema: Any = onnx.defs.get_schema(name, node.opset, domain)
    versions = sorted([*schema.function_opset_versions, *schema.context_dependent_function_opset_versions])
    if not versions:
        return None
    version = max((each for each in versions if each <= node.opset), default=versions[0])
    return Expansion(node, schema, version, make_program)
