"""Tell from its source and its variables that hot code is little more than calls of a library's Python functions.

Native code must give Python all its variables around each such call, which costs more than it saves on short work
between them. Only calls that every iteration makes are counted, so a plot at every hundredth step is not. This is an
estimate, which decides only whether the compiler is asked, and it runs none of the program's code.

Native code has to call Python for an element of an array of objects too, and for all that is done with it.
"""

import ast
import inspect
import math
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.kinds import INERT, NUMBERS, known_size
from fuseline.interop.callees import role_of, role_of_class
from fuseline.interop.hooked_source import rewritten_definition, statement_of
from fuseline.interop.loop_hooks import ELEMENTS_A_NODE, NODE_NS, SCOPES, LoopKey, parameters_of

LIBRARYS, PYTHONS = "most of its work is calls of a library", "most of its work would be Python's"
_CALL_NS = 10_000  # that native code takes for a call which may touch any variable
_TRIPS = 8  # that an inner loop is taken to make
_MOST_NODES, _MOST_ITEMS = 5000, 1000
_IDLE = (*SCOPES, ast.Constant, ast.expr_context, ast.operator, ast.cmpop, ast.unaryop)


class _Work(NamedTuple):
    calls: float = 0  # of a library
    own: float = 0  # nanoseconds of all else


class _Names(NamedTuple):
    globals: dict[str, Any]
    locals: dict[str, Any]

    def value_of(self, node: ast.AST) -> Any:
        """None if it is not known."""
        if isinstance(node, ast.Name):
            return self.locals[node.id] if node.id in self.locals else self.globals.get(node.id)
        if isinstance(node, ast.Attribute) and (owner := self.value_of(node.value)) is not None:
            if type(owner) is ModuleType:
                return vars(owner).get(node.attr)
            found = inspect.getattr_static(owner, node.attr, None)
            is_bound = type(found) is FunctionType and inspect.getattr_static(type(owner), node.attr, None) is found
            return MethodType(found, owner) if is_bound else found
        return None


def _is_librarys(callee: Any) -> bool:
    """NumPy's functions and those of the standard library are compiled, or are cheap to call."""
    if type(callee) is FunctionType:
        return bool(role_of(callee)) and not str(callee.__module__).startswith("numpy")
    kind = callee if type(callee) is type else type(callee)
    is_pythons = any(
        type(vars(x).get("__init__" if kind is callee else "__call__")) is FunctionType for x in kind.__mro__
    )
    return is_pythons and bool(role_of_class(kind)) and not kind.__module__.startswith("numpy")


def _selected(shape: tuple[int, ...], key: ast.expr) -> int:
    """The most elements that a subscript may give, but for those of its index arrays."""
    parts = key.elts if isinstance(key, ast.Tuple) else [key]
    if any(isinstance(part, ast.Constant) and type(part.value) is not int for part in parts):
        return math.prod(shape)
    return math.prod(n for axis, n in enumerate(shape) if axis >= len(parts) or isinstance(parts[axis], ast.Slice))


def _holds_objects(array: Any) -> bool:
    """Its first places may be empty."""
    items = array.flat[:_MOST_ITEMS] if type(array) is np.ndarray and array.dtype == object else ()
    return type(next((item for item in items if item is not None), None)) not in INERT


def _is_a_guard(branch: list[ast.stmt]) -> bool:
    """Whether it only rejects a special case."""
    first = branch[0] if branch else None
    is_simple = isinstance(first, ast.Return) and isinstance(first.value, ast.Name | ast.Constant | ast.UnaryOp)
    return is_simple or isinstance(first, ast.Raise)


class _Estimate:
    def __init__(self) -> None:
        self._nodes = 0
        self.largest = 0  # the elements of the largest operand
        self.subscripts = self.of_objects = 0  # in any branch: all, and those of arrays of objects
        # By a definition and the ids of its arguments, which are kept so that no other object gets one of those.
        self._functions: dict[tuple[Any, ...], tuple[_Work, list[Any]]] = {}

    def of_all(self, nodes: Any, names: _Names) -> _Work:
        calls, own, is_sure = 0.0, 0.0, True
        for node in nodes:
            part = self._of(node, names)
            calls, own = calls + part.calls * is_sure, own + part.own
            is_sure = is_sure and not _may_skip_the_rest(node)
        return _Work(calls, own)

    def _of(self, node: ast.AST, names: _Names) -> _Work:
        if isinstance(node, _IDLE):
            return _Work()
        self._nodes += 1
        if self._nodes > _MOST_NODES:
            return _Work(0, float("inf"))
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
            self.largest = max(self.largest, known_size(names.value_of(node)))
        if isinstance(node, ast.Name):
            return _Work()
        if isinstance(node, ast.AugAssign) and not isinstance(node.target, ast.Subscript):
            self.largest = max(self.largest, known_size(names.value_of(node.target)))
        if isinstance(node, ast.Subscript) and not isinstance(node.value, ast.Subscript):
            is_of_objects = _holds_objects(names.value_of(node.value))
            self.subscripts += is_of_objects or not isinstance(node.slice, ast.Constant)  # which only names a field
            self.of_objects += is_of_objects
        if isinstance(node, ast.Subscript) and known_size(array := names.value_of(node.value)):
            self.largest = max(self.largest, _selected(array.shape, node.slice))
            calls, own = self._of(node.slice, names)
            return _Work(calls, own + NODE_NS[ast.Subscript])
        if isinstance(node, ast.If):
            test = self._of(node.test, names)
            arms = [self.of_all(arm, names) for arm in (node.body, node.orelse) if not _is_a_guard(arm)] or [_Work()]
            best = max(arms, key=lambda arm: arm.own - arm.calls * _CALL_NS)  # for native code
            return _Work(test.calls + best.calls, test.own + best.own)
        calls, own = self.of_all(ast.iter_child_nodes(node), names)
        if isinstance(node, ast.For):  # What it iterates over is evaluated once.
            once = self._of(node.iter, names)
            return _Work(once.calls + _TRIPS * (calls - once.calls), _TRIPS * own)
        if isinstance(node, ast.While):
            return _Work(_TRIPS * calls, _TRIPS * own)
        if isinstance(node, ast.IfExp | ast.BoolOp | ast.ExceptHandler | ast.Match | ast.Assert):
            calls = 0
        inside = self._of_callee(node, names) if isinstance(node, ast.Call) else _Work()
        return _Work(calls + inside.calls, own + inside.own + NODE_NS.get(type(node), 0))

    def _of_callee(self, call: ast.Call, names: _Names) -> _Work:
        callee, args = names.value_of(call.func), [*map(names.value_of, call.args)]
        if type(callee) is MethodType:
            args, callee = [callee.__self__, *args], callee.__func__
        if _is_librarys(callee):
            return _Work(1)
        if type(callee) is not FunctionType or not (found := rewritten_definition(callee)):
            return _Work()
        node, code, args = found[0], callee.__code__, [None if type(arg) in NUMBERS else arg for arg in args]
        if (key := (node, *map(id, args))) not in self._functions:
            given = dict.fromkeys(code.co_varnames + code.co_cellvars + code.co_freevars)
            given |= zip(parameters_of(node.args), args, strict=False)
            self._functions[key] = _Work(), args  # for a call of itself
            self._functions[key] = self.of_all(node.body, _Names(callee.__globals__, given)), args
        return self._functions[key][0]


def _may_skip_the_rest(node: ast.AST) -> bool:
    if not isinstance(node, ast.If):
        return False
    arms = [arm for arm in (node.body, node.orelse) if arm and not _is_a_guard(arm)]
    return any(isinstance(arm[-1], ast.Continue | ast.Return) for arm in arms)


def reason_to_refuse(key: LoopKey, names: dict[str, Any], variables: dict[str, Any]) -> str | None:
    """Of a hooked loop, function or statement, with its globals and its own variables."""
    if (found := statement_of(key)) is None:
        return None
    node, estimate = found[1][-1], _Estimate()
    parts = [node.test, *node.body] if isinstance(node, ast.While) else getattr(node, "body", [node])
    try:
        work = estimate.of_all(parts, _Names(names, variables))
    except RecursionError:
        return None
    if 2 * estimate.of_objects >= estimate.subscripts > 0:
        return PYTHONS
    return LIBRARYS if work.calls * _CALL_NS > work.own * (1 + estimate.largest // ELEMENTS_A_NODE) else None
