"""Guess from the text which operators may broadcast a column against a row. A wrong guess costs only time."""

import ast
from collections.abc import Sequence

from fuseline.interop.loop_hooks import word_of

_SHAPING = frozenset(["T", "newaxis", "reshape", "transpose", "expand_dims", "atleast_2d", "ogrid", "ix_"])
_REDUCING = frozenset(
    ["sum", "mean", "prod", "min", "max", "argmin", "argmax", "any", "all", "norm", "dot", "einsum", "ravel", "flatten"]
)


class Broadcasts:
    def __init__(self, nodes: Sequence[ast.AST]) -> None:
        self._names: set[str] = set()
        for node in nodes:
            if isinstance(node, ast.Assign) and self._is_shaped(node.value):
                self._names.update(word_of(x) for target in node.targets for x in getattr(target, "elts", [target]))

    def _is_shaped(self, node: ast.AST) -> bool:
        match node:
            case ast.Subscript(holder, key):
                parts = getattr(key, "elts", [key])
                adds_an_axis = any(getattr(x, "value", 0) is None or word_of(x) == "newaxis" for x in parts)
                return adds_an_axis or word_of(holder) in _SHAPING
            case ast.Call(function, args, keywords):
                if any(each.arg in ("keepdims", "sparse") for each in keywords) or word_of(function) in _SHAPING:
                    return True
                return word_of(function) not in _REDUCING and len(args) == 1 and self._is_shaped(args[0])
            case ast.BinOp(left, operator, right):
                return not isinstance(operator, ast.MatMult) and (self._is_shaped(left) or self._is_shaped(right))
            case ast.UnaryOp(_, operand):
                return self._is_shaped(operand)
            case ast.Tuple(parts):
                return any(map(self._is_shaped, parts))
        return (word := word_of(node)) in _SHAPING or (bool(word) and word in self._names)

    def may_spread(self, *operands: ast.AST) -> bool:
        return any(map(self._is_shaped, operands))
