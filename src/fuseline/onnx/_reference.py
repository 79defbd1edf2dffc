"""Run a node that has no kernel in ONNX's reference implementation, on the host, as a counted fallback."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from fuseline.numpy.dispatch.fallback import call_numpy
from fuseline.onnx._files import ModelError
from fuseline.onnx._graph import Node


class Reference:
    def __init__(self, node: Node) -> None:
        self._node, self.__name__ = node, f"ONNX's {node.kind}"
        self._evaluator: Any = None

    def require(self) -> Any:
        node, proto = self._node, self._node.proto
        assert proto is not None
        if self._evaluator is None:
            inputs, outputs = (
                [onnx.ValueInfoProto(name=x) for x in dict.fromkeys(names) if x]
                for names in (proto.input, proto.output)
            )
            graph = onnx.helper.make_graph([proto], node.name, inputs, outputs)
            try:
                self._evaluator = ReferenceEvaluator(graph, opsets={"": 18, proto.domain: node.opset})
            except (NotImplementedError, RuntimeError) as error:
                raise ModelError(f"node {node.name!r} is a {node.kind}, which nothing here implements") from error
        return self._evaluator

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        assert self._node.proto is not None
        given = zip(self._node.proto.input, args, strict=True)
        feeds = {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in given if name}
        results = iter(self.require().run(None, feeds))
        return tuple(next(results) if name else None for name in self._node.outputs)

    def run(self, args: Sequence[Any]) -> Any:
        return call_numpy(self, args, {})
