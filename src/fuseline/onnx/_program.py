"""Run a graph's nodes in order, as ordinary operations.

A value is one of our arrays, or else a real NumPy array on the host: a constant, or what is worked out from constants
and shapes. Each is dropped after its last reader, so that the planner need not store it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import Lazy, NeedsHost
from fuseline.config import get_config
from fuseline.onnx._expansion import Expansion, expansion_of
from fuseline.onnx._files import ModelError
from fuseline.onnx._graph import Graph, Node
from fuseline.onnx._precision import PRODUCTS, computed_in
from fuseline.onnx._reference import Reference
from fuseline.onnx._specs import TensorSpec
from fuseline.onnx.operators import Operator, beside_device, find
from fuseline.profiling.figures import Layer, described
from fuseline.profiling.lines import scope
from fuseline.runtime.log.scopes import call_in, may_be_profiled


def place_of_model() -> tuple[str, str]:
    """For a profile: the outermost module's class, and the path from there to what runs now."""
    return (layer.model, layer.path) if (layer := scope.get().origin.layer) else ("Model", "")


class _Frame(NamedTuple):
    values: Mapping[str, Any]
    dtype: Any  # of products, or None for their own


class _Step:
    def __init__(self, node: Node, dropped: Sequence[str]) -> None:
        self.node, self.dropped = node, dropped
        self.bodies = {name: _Body.of(each) for name, each in node.attributes.items() if isinstance(each, Graph)}
        operator = find(node.kind, node.opset)
        self.operator = operator if operator and operator.takes(len(node.inputs), node.attributes) else None
        self.options = self.operator.options(node.attributes, node.opset, node.outputs) if self.operator else {}
        self._substitute = None if self.operator else self._found_substitute()

    def _found_substitute(self) -> Expansion | Reference:
        return expansion_of(self.node, Program) or Reference(self.node)

    def _by_operator(self, operator: Operator, frame: _Frame, given: list[Any]) -> Any:
        args = given.copy()
        for place in operator.static:
            if place < len(args) and args[place] is not None:
                args[place] = args[place].tolist()
        if not operator.as_given and any(isinstance(arg, Lazy) for arg in args):
            args = list(map(beside_device, args))
        bodies = {name: _Closure(body, frame) for name, body in self.bodies.items()}
        return operator.function(*args, **self.options | bodies)

    def run(self, args: list[Any], frame: _Frame) -> Any:
        if self.operator is not None:
            with contextlib.suppress(NeedsHost):
                if frame.dtype is None or (places := PRODUCTS.get(self.node.kind)) is None:
                    return self._by_operator(self.operator, frame, args)
                return computed_in(
                    frame.dtype, places, functools.partial(self._by_operator, self.operator, frame), args
                )
        self._substitute = self._substitute or self._found_substitute()
        return self._substitute.run(args)

    def run_in_scope(self, args: list[Any], frame: _Frame) -> Any:
        """A profile shows the node as a layer of the model."""
        around, node = scope.get(), self.node
        shapes = tuple(described(x.dtype, x.shape) for x in args if isinstance(x, Lazy))
        model, path = place_of_model()
        layer = Layer(model, f"{path}.{node.name}" if path else node.name, node.kind, shapes)
        return call_in(around.inside(layer), self.run, args, frame)


def _described(value: Any) -> str:
    return described(value.dtype, value.shape) if hasattr(value, "dtype") else type(value).__name__


class _Body(NamedTuple):
    graph: Graph
    captured: Sequence[str]
    steps: Sequence[_Step]

    @staticmethod
    def of(graph: Graph) -> _Body:
        later, steps = set(graph.outputs), []
        for node in reversed(graph.nodes):
            dropped = [name for name in dict.fromkeys((*node.reads(), *node.outputs)) if name and name not in later]
            later.update(dropped)
            steps.append(_Step(node, dropped))
        return _Body(graph, graph.captured(), steps[::-1])

    def run(self, around: _Frame, *inputs: Any) -> tuple[Any, ...]:
        if len(inputs) != len(self.graph.inputs):
            raise ModelError(f"a body that takes {len(self.graph.inputs)} inputs is given {len(inputs)}")
        values = {name: around.values[name] for name in self.captured}
        values.update(zip(self.graph.inputs, inputs, strict=True))
        frame = _Frame(values, around.dtype)
        run: Callable[..., Any] = _Step.run_in_scope if may_be_profiled(get_config()) else _Step.run
        for step in self.steps:
            node = step.node
            args = [values[name] if name else None for name in node.inputs]
            try:
                results = run(step, args, frame)
            except Exception as error:
                error.add_note(f"in node {node.name!r}, a {node.kind} of {', '.join(map(_described, args))}")
                raise
            values.update(zip(node.outputs, results if type(results) is tuple else (results,), strict=False))
            for name in step.dropped:
                values.pop(name, None)
        return tuple(values[name] for name in self.graph.outputs)


class _Closure(NamedTuple):
    """A body as an operator gets it."""

    body: _Body
    around: _Frame

    @property
    def outputs(self) -> Sequence[TensorSpec]:
        return self.body.graph.declared

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self.body.run(self.around, *inputs)


class Program:
    """A graph with its constants. It never changes, so `jit` need not look inside it."""

    def __init__(self, graph: Graph, constants: Mapping[str, Any]) -> None:
        self._body, self._constants = _Body.of(graph), constants

    def __reduce__(self) -> tuple[Any, ...]:
        return Program, (self._body.graph, self._constants)

    def run(self, tensors: Mapping[str, Any], inputs: Sequence[Any], dtype: Any = None) -> tuple[Any, ...]:
        with np.errstate(all="ignore"):
            return self._body.run(_Frame({**self._constants, **tensors}, dtype), *inputs)
