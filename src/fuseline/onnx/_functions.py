"""Put the bodies of a model's own functions in place of their calls.

A small file can call for more nodes than any memory holds, so they are counted first.
"""

import graphlib
from collections.abc import Iterable

import onnx
import onnx.inliner

from fuseline.onnx._protos import nodes_in

_MOST_NODES = 1_000_000
_DEEPEST_CALLS = 100

_Key = tuple[str, str, str]


def _key(node: onnx.NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _calls(nodes: Iterable[onnx.NodeProto]) -> list[_Key]:
    return list(map(_key, nodes_in(nodes)))


def _functions(model: onnx.ModelProto) -> dict[_Key, onnx.FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def check_calls(model: onnx.ModelProto) -> None:
    calls = {key: _calls(function.node) for key, function in _functions(model).items()}
    try:
        order = [key for key in graphlib.TopologicalSorter(calls).static_order() if key in calls]
    except graphlib.CycleError as error:
        raise ValueError(f"its function {error.args[1][0][1]!r} calls itself") from None
    sizes, depths = dict[_Key, int](), dict[_Key, int]()
    for key in order:
        sizes[key] = 1 + sum(sizes.get(callee, 1) for callee in calls[key])
        depths[key] = 1 + max((depths.get(callee, 0) for callee in calls[key]), default=0)
        if depths[key] > _DEEPEST_CALLS:
            raise ValueError(f"the calls in its function {key[1]!r} are nested more than {_DEEPEST_CALLS} deep")
    if calls and sum(sizes.get(callee, 0) for callee in _calls(model.graph.node)) > _MOST_NODES:
        raise ValueError(f"the calls of its functions come to more than {_MOST_NODES:,} nodes")


def _write_defaults(model: onnx.ModelProto) -> None:
    """Into the calls, since ONNX's inliner ignores the defaults of attributes."""
    functions, may_be_absent = _functions(model), set[tuple[_Key, str]]()
    calls: list[tuple[_Key | None, onnx.NodeProto]] = [(None, node) for node in nodes_in(model.graph.node)]
    calls += [(key, node) for key, function in functions.items() for node in nodes_in(function.node)]
    calls = [(caller, call) for caller, call in calls if _key(call) in functions]
    for _, call in calls:
        function, given = functions[_key(call)], {each.name: each.ref_attr_name for each in call.attribute}
        call.attribute.extend(each for each in function.attribute_proto if each.name not in given)
        may_be_absent.update((_key(call), name) for name in function.attribute if given.get(name) != "")
    for caller, call in calls:
        defaults = {each.name for each in functions[_key(call)].attribute_proto}
        if any(each.name in defaults and (caller, each.ref_attr_name) in may_be_absent for each in call.attribute):
            raise ValueError(f"the default of an attribute of {call.op_type!r} depends on its caller's caller")


def _align_opsets(model: onnx.ModelProto) -> None:
    """The inliner passes over a function of another opset, although its operators may be the same in both."""
    wanted = {each.domain: each.version for each in model.opset_import}
    for function in model.functions:
        for opset in (each for each in function.opset_import if wanted.get(each.domain, each.version) != each.version):
            kinds = {node.op_type for node in nodes_in(function.node) if node.domain == opset.domain}
            for kind in (kind for kind in kinds if onnx.defs.has(kind, opset.domain)):
                schemas = (onnx.defs.get_schema(kind, x, opset.domain) for x in (opset.version, wanted[opset.domain]))
                if len({schema.since_version for schema in schemas}) > 1:
                    raise ValueError(f"its function {function.name!r} has a {kind} of another opset than the model's")
            opset.version = wanted[opset.domain]


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    if not model.functions:
        return model
    _write_defaults(model)
    _align_opsets(model)
    return onnx.inliner.inline_local_functions(model)
