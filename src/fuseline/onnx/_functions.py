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


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX's inliner ignores the defaults of attributes, so they are first written into the calls."""
    if not (functions := _functions(model)):
        return model
    for call in nodes_in([node for each in (model.graph, *model.functions) for node in each.node]):
        if (function := functions.get(_key(call))) is not None:
            given = {each.name for each in call.attribute}
            call.attribute.extend(each for each in function.attribute_proto if each.name not in given)
    return onnx.inliner.inline_local_functions(model)
