"""Replace groups of nodes that exporters write out with one operator of our own (`operators/fused`).

Such a node keeps the group as a body, which it runs if the shapes turn out not to suit it.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from fuseline.onnx._graph import Graph, Node


class _Search:
    """Walks from a node towards its inputs, and remembers the nodes that it has passed."""

    def __init__(self, makers: Mapping[str, Node], tensors: Mapping[str, NDArray[Any]], last: Node) -> None:
        self._makers, self._tensors, self._passed = makers, tensors, [last]

    def peek(self, name: str, *kinds: str) -> Node | None:
        node = self._makers.get(name)
        return node if node is not None and node.kind in kinds and name == node.outputs[0] else None

    def take(self, name: str, *kinds: str) -> Node | None:
        if node := self.peek(name, *kinds):
            self._passed.append(node)
        return node

    def before_casts(self, name: str, types: list[int]) -> str:
        """The value that this one is a cast of, or itself. The list gets the types that were passed."""
        while cast := self.take(name, "Cast"):
            name = cast.inputs[0]
            types.append(cast.attributes["to"])
        return name

    def is_number(self, name: str, number: float) -> bool:
        """Whether it is a constant with no axes, and this number in its dtype."""
        value = self._tensors.get(name)
        return value is not None and not value.ndim and value.dtype.kind in "fV" and value == value.dtype.type(number)

    def beside(self, node: Node | None, number: float) -> str:
        """The other operand of a sum or product with this number, or the dividend. Empty if it is no such node."""
        if node is None:
            return ""
        pairs = [node.inputs] if node.kind == "Div" else [node.inputs, node.inputs[::-1]]
        return next((other for other, constant in pairs if self.is_number(constant, number)), "")

    def leads_to(self, name: str, kind: str, through: Sequence[str], most: int) -> bool:
        """Whether such a node is among the first so many on some way back from this value."""
        if not most or (node := self.peek(name, kind, *through)) is None:
            return False
        return node.kind == kind or any(self.leads_to(x, kind, through, most - 1) for x in node.inputs)

    def as_one(self, kind: str, inputs: Sequence[str], name: str, **attributes: Any) -> Node:
        last = self._passed[0]
        written_out = Graph(tuple(reversed(self._passed)), (), last.outputs)
        return Node(f"fuseline.{kind}", tuple(inputs), last.outputs, attributes | {"written_out": written_out}, name, 1)


_ON_SCORES = ("Add", "Mul", "Div", "Where")
_MOST_STEPS = 4  # between the product and the softmax


def _attention(search: _Search, last: Node) -> Node | None:
    """`softmax(steps(q @ k)) @ v`, where a step scales or masks the scores. A guard may replace NaN shares by 0.

    The softmax may lie between casts, as it does where a model of 16 bits takes it in float32.
    """
    (shares, value), casts = last.inputs, list[int]()
    if guard := search.take(shares, "Where"):
        test, shares = search.take(guard.inputs[0], "IsNaN"), guard.inputs[2]
        if not test or test.inputs[0] != shares or not search.is_number(guard.inputs[1], 0):
            return None
    if not (softmax := search.take(search.before_casts(shares, casts), "Softmax")):
        return None
    scores, steps, operands = search.before_casts(softmax.inputs[0], casts), list[str](), list[str]()
    while len(steps) < _MOST_STEPS and (step := search.take(scores, *_ON_SCORES)):
        places = {"Div": (0,), "Where": (1, 2)}.get(step.kind, (0, 1))
        place = next((n for n in places if search.leads_to(step.inputs[n], "MatMul", _ON_SCORES, _MOST_STEPS)), None)
        if place is None:
            return None
        steps.insert(0, "WhereNot" if place == 2 else step.kind)
        scores, operands[:0] = step.inputs[place], step.inputs[:place] + step.inputs[place + 1 :]
    if not (product := search.take(scores, "MatMul")):
        return None
    factors = list[str]()
    for name in product.inputs:
        scaling = search.take(name, "Mul")
        factors += scaling.inputs if scaling else (name, "")
    axis = softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1)
    options = {"steps": steps, "axis": axis, "casts": casts, "guarded": guard is not None}
    return search.as_one("Attention", [value, *factors, *operands], softmax.name, **options)


def _swap_of_last_axes(search: _Search, last: Node) -> Node | None:
    """PyTorch writes `x.mT` as a transpose between two reshapes, the first of which would copy."""
    if not (swap := search.take(last.inputs[0], "Transpose")) or swap.attributes.get("perm") != [0, 2, 1]:
        return None
    if not (first := search.take(swap.inputs[0], "Reshape")) or len(first.inputs) != 2:
        return None
    return search.as_one("SwapLastAxes", [*first.inputs, last.inputs[1]], swap.name)


def _gelu(search: _Search, last: Node) -> Node | None:
    """`x * (erf(x / sqrt(2)) + 1) * 0.5`, with its factors in any order. Before opset 20 it had no operator."""
    factors = list(last.inputs)
    place = next((n for n in (0, 1) if search.leads_to(factors[n], "Erf", ("Mul", "Add"), 3)), None)
    if place is None:
        return None
    if not (inner := search.take(factors[place], "Mul") or search.take(factors[place := 1 - place], "Mul")):
        return None
    factors[place : place + 1] = inner.inputs
    for half, total, x in itertools.permutations(factors):
        if search.is_number(half, 0.5) and (erf := search.peek(search.beside(search.peek(total, "Add"), 1), "Erf")):
            scaled = search.peek(erf.inputs[0], "Div", "Mul")
            if scaled and search.beside(scaled, 2 ** (0.5 if scaled.kind == "Div" else -0.5)) == x:
                return Node("Gelu", (x,), last.outputs, {}, erf.name, 20)
    return None


_PATTERNS = {"MatMul": _attention, "Mul": _gelu, "Reshape": _swap_of_last_axes}  # by their last nodes


def with_patterns(graph: Graph, tensors: Mapping[str, NDArray[Any]]) -> Graph:
    makers, nodes = dict[str, Node](), []
    for node in graph.nodes:
        bodies = {name: with_patterns(x, tensors) for name, x in node.attributes.items() if isinstance(x, Graph)}
        node = node._replace(attributes={**node.attributes, **bodies})
        if pattern := _PATTERNS.get(node.kind):
            node = pattern(_Search(makers, tensors, node), node) or node
        makers.update(dict.fromkeys(node.outputs, node))
        nodes.append(node)
    return graph._replace(nodes=tuple(nodes)).pruned()
