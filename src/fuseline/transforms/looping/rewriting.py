"""Rewrite a function so that the body of each of its loops is a function of its own, which can be recorded.

    for k, row in enumerate(rows):      def body(item, source0=None, key0=None, source1=None, key1=None):
        ...                                 nonlocal u, total
    else:                                   k, row = item if key0 is None else (key0, source1[key1])
        ...                                 ...
                                        if not __fuseline_repeat__(body, (), enumerate, rows):
                                            ...

A body returns True for `break` and False for `continue`. A `while` loop has its test at the start of its body.

A test that reads an array cannot be recorded, and nor can printing or appending to a list. So a body is also given in
parts, cut around each statement that may do so. Where the whole body comes to print or append, it returns the number of
that part, and the iteration goes on from there. If it has already made the part's test, it says so in the part's last
parameter.
"""

import ast
import copy
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from fuseline.interop.loop_hooks import (
    COMPREHENSIONS,
    SCOPES,
    SEE_THE_FRAME,
    can_hook,
    is_unwrapped,
    local_names,
    names_in,
    own_nodes,
    parsed_at,
    returns,
    word_of,
)

HOOK = "__fuseline_repeat__"
_OUTPUTS = ("append", "extend", "print")
_ITEM, _SOURCE, _KEY, _BODY = (f"__fuseline_{word}{{}}__" for word in ("next", "source", "key", "body"))
HANDED_OVER = "__fuseline_handed_over__"


def _mentions(node: ast.AST) -> Counter[str]:
    words = (getattr(each, field, None) for each in ast.walk(node) for field in ("id", "arg", "name", "asname"))
    declared = (name for each in ast.walk(node) if isinstance(each, ast.Global | ast.Nonlocal) for name in each.names)
    return Counter([*(word for word in words if isinstance(word, str)), *declared])


def _called(node: ast.AST) -> Counter[str]:
    functions = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
    return Counter(each.id for each in functions if isinstance(each, ast.Name))


def _binds(target: ast.expr, name: str) -> bool:
    return name in names_in(target) and all(
        isinstance(each, ast.Name | ast.Tuple | ast.List | ast.expr_context) for each in ast.walk(target)
    )


def _is_assigned_first(name: str, block: Sequence[ast.stmt]) -> bool:
    """Whether these statements never see a value that it had before them."""
    for statement in (each for each in block if name in names_in(each)):
        if isinstance(statement, ast.Assign):
            uses = [target for target in statement.targets if name in names_in(target)]
            return name not in names_in(statement.value) and all(_binds(target, name) for target in uses)
        if isinstance(statement, ast.If | ast.While):
            head, inner = [statement.test], [statement.body, statement.orelse]
        elif isinstance(statement, ast.For) and _binds(statement.target, name):
            head, inner = [statement.iter], [statement.orelse]
        elif isinstance(statement, ast.For):
            head, inner = [statement.iter, statement.target], [statement.body, statement.orelse]
        else:
            return False
        if any(name in names_in(each) for each in head) or not all(_is_assigned_first(name, each) for each in inner):
            return False
    return True


class _Unannotated(ast.NodeTransformer):
    """A variable that is declared `nonlocal` may have no annotation, and a function never evaluates one."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.AnnAssign) and node.simple and node.value:
            return ast.copy_location(ast.Assign([node.target], node.value), node)
        return node if isinstance(node, ast.ClassDef | ast.expr) else self.generic_visit(node)


class _Jumps(ast.NodeTransformer):
    """Turns those of one loop into returns."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Break | ast.Continue):
            return parsed_at(f"return {isinstance(node, ast.Break)}", node)
        if isinstance(node, ast.For | ast.While):
            node.orelse = list(map(self.visit, node.orelse))
        return node if isinstance(node, (ast.For, ast.While, ast.expr, *SCOPES)) else self.generic_visit(node)


def _has_output(statement: ast.stmt) -> bool:
    calls = (each.value for each in ast.walk(statement) if isinstance(each, ast.Expr))
    return any(isinstance(call, ast.Call) and word_of(call.func) in _OUTPUTS for call in calls)


def _is_pythons(statement: ast.stmt) -> bool:
    may_leave = isinstance(statement, ast.If) and isinstance(statement.body[-1], ast.Break | ast.Raise)
    return may_leave or isinstance(statement, ast.Assert) or _has_output(statement)


def _in_parts(block: Sequence[ast.stmt]) -> Iterator[tuple[bool, list[ast.stmt]]]:
    """Each says whether it is left to Python."""
    for is_pythons, group in groupby(block, _is_pythons):
        statements = list(group)
        yield from [(True, [each]) for each in statements] if is_pythons else [(False, statements)]


def _handing_over(statement: ast.stmt, part: int) -> tuple[ast.stmt, ast.stmt]:
    """What the whole body and the part have in place of a statement with output.

    The whole body makes a test that calls nothing, since that is likely to be one of Python's numbers.
    """
    leave: ast.stmt = parsed_at(f"return {part}", statement)
    if not isinstance(statement, ast.If) or statement.orelse or ast.Call in map(type, ast.walk(statement.test)):
        return leave, statement
    rest = parsed_at(f"if {HANDED_OVER} or ...: pass", statement)
    rest.test.values[1], rest.body = statement.test, statement.body
    return ast.copy_location(ast.If(statement.test, [leave], []), statement), rest


def _first_statement(loop: ast.For | ast.While) -> tuple[ast.stmt, list[ast.expr], int]:
    """Of the body. With it come the hook's last arguments, and the number of sequences that an item is made from."""
    if isinstance(loop, ast.While):
        test = parsed_at("if not ...: break", loop.test)
        test.test.operand = loop.test
        return test, [ast.Constant(None)], 0
    call: Any = loop.iter
    given = [call.func, *call.args] if is_unwrapped(call) and call.args else [ast.Constant(None), call]
    name = word_of(given[0])
    count = {"enumerate": 2, "zip": len(given) - 1}.get(name, 1)
    pairs = [(_SOURCE.format(number), _KEY.format(number)) for number in range(count)]
    items = ", ".join(f"{key} if {source} is None else {source}[{key}]" for source, key in pairs)
    item = f"({items}{',' * (name == 'zip')})"
    first = parsed_at(f"_ = {_ITEM.format('')} if {pairs[0][1]} is None else {item}", loop.target)
    first.targets = [loop.target]
    return first, given, count


class _Scope(ast.NodeTransformer):
    """Hooks the outermost loops of one function."""

    def __init__(self, function: ast.FunctionDef) -> None:
        nodes = list(own_nodes(function))
        self._mentions, self._own = _mentions(function), local_names(function)
        self._globals = {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
        self._captured = {
            name for each in nodes if isinstance(each, SCOPES + COMPREHENSIONS) for name in names_in(each)
        }
        loops = [each for each in nodes if isinstance(each, ast.For | ast.While)]
        fresh = {x: Counter({n: k for n, k in _mentions(x).items() if _is_assigned_first(n, [x])}) for x in loops}
        inner = {loop: set(ast.walk(loop)) for loop in loops}
        self._apart: dict[ast.AST, Counter[str]] = {}  # by loop: the mentions in other loops that cannot see its values
        for loop in loops:
            others = [each for each in loops if loop not in inner[each] and each not in inner[loop]]
            outermost = [each for each in others if not any(each in inner[x] for x in others if x is not each)]
            self._apart[loop] = sum((fresh[each] for each in outermost), Counter[str]())
        # A body that reads an unbound variable raises only a NameError.
        self._needs_its_frame = any(word_of(each) in (*SEE_THE_FRAME, "UnboundLocalError") for each in nodes)
        self._called, self._name = _called(function), function.name

    def _is_only_called(self, function: ast.FunctionDef) -> bool:
        """Any other may outlive the gradient, or go to a compiler, which must get its code as it is written."""
        return not function.decorator_list and self._mentions[function.name] == self._called[function.name] + 1

    def _may_hook(self, loop: ast.For | ast.While) -> bool:
        """A recursion through a hooked loop would take four times as many frames."""
        return can_hook(loop) and not (self._needs_its_frame or returns(loop) or self._name in _called(loop))

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef) and self._is_only_called(node):
            return _hooked(node)
        if isinstance(node, (ast.expr, *SCOPES)):
            return node
        if not isinstance(node, ast.For | ast.While) or not self._may_hook(node):
            return self.generic_visit(node)
        return list(self._statements(node))

    def _body(self, number: int, block: list[ast.stmt], sequences: int, at: ast.stmt, shared: set[str]) -> Any:
        """It adds to the variables that are shared. Any other holds nothing from one iteration to the next."""
        parameters = [each.format(n) for n in range(sequences) for each in (_SOURCE, _KEY)]
        optional = "".join(f", {name}=None" for name in parameters + [HANDED_OVER] * _has_output(block[0]))
        body = parsed_at(f"def {_BODY.format(number)}({_ITEM.format('')}{optional}): pass", at)
        inside, given = _mentions(ast.Module(block, [])) + self._apart[at], local_names(body)
        body.body = [_Jumps().visit(statement) for statement in copy.deepcopy(block)]
        shared.update(
            name
            for name in local_names(body) - given
            if name in self._captured or inside[name] < self._mentions[name] or not _is_assigned_first(name, block)
        )
        declared = sorted(shared & local_names(body))
        body.body[:0] = [parsed_at(f"{'global' if x in self._globals else 'nonlocal'} {x}", at) for x in declared]
        return _hooked(body)

    def _statements(self, loop: ast.For | ast.While) -> Iterator[ast.stmt]:
        first, given, sequences = _first_statement(loop)
        parts, shared, whole = list(_in_parts([first, *loop.body])), set[str](), list[ast.stmt]()
        for number, (_, block) in enumerate(parts):
            whole += block
            if _has_output(block[0]):
                whole[-1], block[0] = _handing_over(block[0], number)
        parts = parts if any(is_pythons for is_pythons, _ in parts) else []
        for number, (_, block) in enumerate(parts, 1):
            yield self._body(number, block, sequences, loop, shared)
        own = shared if any(map(_has_output, loop.body)) else set()  # It may hand over to a part.
        yield self._body(0, whole, sequences, loop, own)
        shared |= own
        for name in sorted(shared & self._own):  # It stays a variable of this function.
            yield parsed_at(f"if False: {name} = None", loop)
        listed = "".join(f"({_BODY.format(n)}, {is_pythons}), " for n, (is_pythons, _) in enumerate(parts, 1))
        call = parsed_at(f"if not {HOOK}({_BODY.format(0)}, ({listed})): pass", getattr(loop, "iter", loop))
        call.test.operand.args += given
        call.body = self.generic_visit(ast.Module(loop.orelse, [])).body or call.body  # type: ignore[attr-defined]
        yield call


def _hooked(function: ast.FunctionDef) -> ast.FunctionDef:
    function.body = _Scope(function).generic_visit(ast.Module(function.body, [])).body  # type: ignore[attr-defined]
    return function


def with_hooked_loops(definition: ast.FunctionDef) -> ast.FunctionDef | None:
    """A copy. None if no loop can be hooked, or if it has private names, which only its class could mangle."""
    words = map(word_of, ast.walk(definition))
    if any(word.startswith("__") and not word.endswith("__") for word in words):
        return None
    hooked = ast.fix_missing_locations(_hooked(_Unannotated().visit(copy.deepcopy(definition))))
    return hooked if HOOK in names_in(hooked) else None


def is_body(name: str) -> bool:
    return name.startswith(_BODY.partition("{")[0])
