"""Lower expressions, in Python's order of evaluation."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from types import FunctionType
from typing import Any

from fuseline.frontend import arrays, intrinsics
from fuseline.frontend.arithmetic import all_true, folded, operate
from fuseline.frontend.context import Context
from fuseline.frontend.values import (
    Array,
    Conflict,
    Num,
    UnsupportedPython,
    as_int,
    described,
    is_constant,
    is_number,
    truth,
)
from fuseline.graph.ops import dtypes

OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}
OPERATORS |= {ast.FloorDiv: "floor_divide", ast.Mod: "remainder", ast.Pow: "power", ast.LShift: "left_shift"}
OPERATORS |= {ast.RShift: "right_shift", ast.BitAnd: "bitwise_and", ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor"}
OPERATORS |= {ast.USub: "negative", ast.UAdd: "positive", ast.Invert: "invert"}
OPERATORS |= {ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal"}
OPERATORS |= {ast.Eq: "equal", ast.NotEq: "not_equal"}
_NAMES = {"ListComp": "a comprehension", "GeneratorExp": "a generator", "JoinedStr": "an f-string", "MatMult": "@"}
_NAMES |= {"Slice": "a slice", "List": "a list", "Dict": "a dict", "Set": "a set", "Starred": "unpacking with *"}
_NAMES |= {"NamedExpr": ":=", "FunctionDef": "def", "ClassDef": "class", "ImportFrom": "import", "Delete": "del"}
_LIBRARIES = ("numpy", "fuseline.")  # whose functions a user's kernel cannot take as helpers
_OF_ARRAYS: dict[str, Callable[[Array], Any]] = {
    "shape": lambda array: array.shape,
    "ndim": lambda array: len(array.shape),
    "size": lambda array: reduce(partial(operate, "multiply"), array.shape, 1),
    "dtype": lambda array: array.dtype,
    "T": lambda array: replace(array, shape=array.shape[::-1], strides=array.strides[::-1]),
}


def unsupported(node: ast.AST) -> UnsupportedPython:
    kind = type(node).__name__
    return UnsupportedPython(f"{_NAMES.get(kind, kind.lower())} cannot be used in a kernel")


def usable(value: Any, what: str) -> Any:
    if isinstance(value, Conflict):
        advice = "use one array with an axis for the choice" if "array" in value.first else "give it one type"
        raise UnsupportedPython(f"{what} is {value.first} on one path to here and {value.second} on another; {advice}")
    return value


def negated(condition: bool | Num) -> bool | Num:
    return Num(~condition.expr, dtypes.BOOL, True, condition.uniform) if isinstance(condition, Num) else not condition


class Expressions:
    def __init__(self, context: Context, inline: Callable[[FunctionType, Sequence[Any], dict[str, Any]], Any]) -> None:
        self.context, self._inline = context, inline

    def value(self, node: ast.expr) -> Any:
        frame = self.context.frame
        outer, frame.line = frame.line, getattr(node, "lineno", frame.line)
        lower = getattr(self, f"_{type(node).__name__}", None)
        if lower is None:
            raise unsupported(node)
        result, frame.line = usable(lower(node), "this value"), outer
        return result

    def condition(self, node: ast.expr) -> bool | Num:
        """Its truth. The operands of `and` and `or` need no common type for that."""
        if isinstance(node, ast.BoolOp):
            tests = [partial(self.condition, value) for value in node.values]
            found: bool | Num = self._chain(tests, isinstance(node.op, ast.And))
            return found
        if isinstance(node, ast.IfExp):
            sides = (partial(self.condition, side) for side in (node.body, node.orelse))
            return truth(self.context.either(self.condition(node.test), *sides))
        return truth(self.value(node))

    def _chain(self, operands: Sequence[Callable[[], Any]], conjunction: bool) -> Any:
        first, rest = operands[0](), list[Any]()
        if len(operands) == 1:
            return first

        def others() -> Any:
            rest.append(self._chain(operands[1:], conjunction))
            return rest[0]

        sides = (others, lambda: first) if conjunction else (lambda: first, others)
        result = self.context.either(truth(first), *sides)
        if conjunction and isinstance(result, Num):
            return replace(result, facts=tuple(fact for x in (first, *rest) if isinstance(x, Num) for fact in x.facts))
        return result

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        frame = self.context.frame
        if frame.names is not None and node.id in frame.names:
            return usable(frame.names[node.id], node.id)
        if node.id in (*frame.function.__code__.co_varnames, *frame.function.__code__.co_cellvars):
            raise UnsupportedPython(f"{node.id} is used before anything is assigned to it; give it a value first")
        return self.context.nonlocal_name(node.id)

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(map(self.value, node.elts))

    def operator(self, op: ast.AST, *operands: Any) -> Any:
        if type(op) not in OPERATORS:
            raise unsupported(op)
        return operate(OPERATORS[type(op)], *operands)

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.operator(node.op, self.value(node.left), self.value(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return negated(self.condition(node.operand))
        return self.operator(node.op, self.value(node.operand))

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self._chain([partial(self.value, value) for value in node.values], isinstance(node.op, ast.And))

    def _IfExp(self, node: ast.IfExp) -> Any:
        sides = (partial(self.value, side) for side in (node.body, node.orelse))
        return self.context.either(self.condition(node.test), *sides)

    def _compared(self, op: ast.cmpop, left: Any, right: Any) -> Any:
        if isinstance(op, ast.Is | ast.IsNot):
            if left is not None and right is not None and (is_number(left) or not is_constant((left, right))):
                raise UnsupportedPython("`is` can only compare with None; use ==")
            return (left is right) == isinstance(op, ast.Is)
        if isinstance(op, ast.In | ast.NotIn):
            if type(right) not in (tuple, frozenset):
                raise UnsupportedPython(f"`in` takes a tuple, and this is {described(right)}")
            absent = all_true([operate("not_equal", left, item) for item in right])
            return negated(absent) if isinstance(op, ast.In) else absent
        return self.operator(op, left, right)

    def _Compare(self, node: ast.Compare) -> Any:
        operands = [self.value(node.left)]

        def link(op: ast.cmpop, right: ast.expr) -> Any:
            operands.append(self.value(right))
            return self._compared(op, *operands[-2:])

        return self._chain([partial(link, *pair) for pair in zip(node.ops, node.comparators, strict=True)], True)

    def _Attribute(self, node: ast.Attribute) -> Any:
        owner = self.value(node.value)
        if isinstance(owner, Array):
            if node.attr not in _OF_ARRAYS:
                raise UnsupportedPython(f"in a kernel an array has only {', '.join(_OF_ARRAYS)}, and no {node.attr}")
            return _OF_ARRAYS[node.attr](owner)
        if is_number(owner) and node.attr == "conjugate":
            return _Bound(partial(intrinsics.conjugate, owner))
        if is_number(owner):
            return intrinsics.attribute_of_number(owner, node.attr)
        if not is_constant(owner):
            raise UnsupportedPython(f"{described(owner)} has no attribute {node.attr!r}")
        return self.context.attribute(owner, node.attr)

    def item(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Array):
            return arrays.item(self.context, owner, key)
        if isinstance(owner, dict) and is_constant(key):
            folded(owner.__getitem__, key)
            return self.context.outer((id(owner), key), lambda: owner.get(key), repr(key))
        if not isinstance(owner, tuple) or not owner:
            raise UnsupportedPython(f"{described(owner)} cannot be indexed")
        if is_constant(index := as_int(key, "an integer index")):
            return folded(owner.__getitem__, index)

        place = operate("remainder", index, len(owner))

        def among(start: int, stop: int) -> Any:
            if (middle := (start + stop) // 2) == start:
                return owner[start]
            halves = partial(among, start, middle), partial(among, middle, stop)
            return self.context.either(operate("less", place, middle), *halves)

        return among(0, len(owner))

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.item(self.value(node.value), self.value(node.slice))

    def _Call(self, node: ast.Call) -> Any:
        function, args = self.value(node.func), [self.value(arg) for arg in node.args]
        if any(keyword.arg is None for keyword in node.keywords):
            raise UnsupportedPython("unpacking with ** cannot be used in a kernel")
        options = {str(keyword.arg): self.value(keyword.value) for keyword in node.keywords}
        name = getattr(function, "__qualname__", described(function))
        known = function.call if isinstance(function, _Bound) else intrinsics.implementation(self.context, function)
        if known is not None:
            try:
                return known(*args, **options)
            except TypeError as error:
                if "argument" not in str(error):
                    raise
                raise UnsupportedPython(f"in a kernel, {name}() does not take these arguments") from None
        if type(function).__module__.startswith("fuseline.") and hasattr(function, "__wrapped__"):
            function = function.__wrapped__  # another kernel, or a function under vectorize or jit
        if inspect.ismethod(function):
            args, function = [function.__self__, *args], function.__func__
        closed = "numpy" if str(self.context.frame.function.__module__).startswith("fuseline.") else _LIBRARIES
        if not isinstance(function, FunctionType) or str(function.__module__).startswith(closed):
            hint = "; it can only be looped over" if function is range else ""
            raise UnsupportedPython(f"{name}() cannot be called in a kernel{hint}")
        return self._inline(function, args, options)


class _Bound:
    """A number's method."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self.call = call
