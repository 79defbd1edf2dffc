"""Run a node that has no kernel in ONNX's reference implementation, on the host, as a counted fallback."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from fuseline.arrays.containers import mapped
from fuseline.numpy.dispatch.fallback import call_numpy, note_fallback
from fuseline.onnx._files import ModelError
from fuseline.onnx._graph import Node
from fuseline.onnx.operators import MOST_ON_HOST

_DRAWING = ("Bernoulli", "Dropout", "Multinomial", "Random")  # how the names of such operators start
_FOR_OTHER_DOMAINS = 18  # the opset of standard operators inside another domain's


def _own(value: Any) -> Any:
    """The reference may write to what it is given, and may give what it keeps. It has two dtypes for strings."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    return np.array(value, object if value.dtype.kind == "U" else None)


def _is_small_constant(value: Any) -> bool:
    """A value on the host comes from constants and shapes, or else the call has lost its replay already."""
    return value is None or (isinstance(value, np.ndarray | np.generic) and value.size <= MOST_ON_HOST)


class Reference:
    def __init__(self, node: Node) -> None:
        assert node.proto is not None
        self._proto, self._draws, self._lock = node.proto, node.kind.startswith(_DRAWING), threading.Lock()
        self.__name__ = f"{node.kind} (node {node.name!r})"
        outputs = [onnx.ValueInfoProto(name=name) for name in node.proto.output if name]
        graph = onnx.helper.make_graph([node.proto], node.name, [], outputs)  # It finds the inputs' types at each run.
        try:
            self._evaluator = ReferenceEvaluator(graph, {"": _FOR_OTHER_DOMAINS, node.proto.domain: node.opset})
        except Exception as error:
            raise ModelError(f"node {node.name!r} is a {node.kind}, which nothing here implements") from error

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        feeds = {name: mapped(x, _own) for name, x in zip(self._proto.input, args, strict=True) if name}
        with self._lock:
            results = iter(self._evaluator.run(None, feeds))
        return tuple(mapped(next(results), _own) if name else None for name in self._proto.output)

    def run(self, args: Sequence[Any]) -> Any:
        if self._draws or not all(map(_is_small_constant, args)):
            return call_numpy(self, args, {}, at_any_size=True)
        note_fallback(self)
        return self(*args)
