"""Rewrite a script's loops so that each takes its items from a hook, which may run the rest of the loop as native code.

    for x in items: ...         for x in __fuseline_loops__[key](items): ...
    for x in zip(a, b): ...     for x in __fuseline_loops__[key](zip, a, b): ...
    while test: ...             for __fuseline_turn__ in __fuseline_loops__[key](None):
                                    if not test: break
                                    ...

The loop's own statements stay as they are. If it uses variables that are cells, the hook first gets a lambda with those.
"""

import ast
import zlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

HOOKS, CELLS, TURN = "__fuseline_loops__", "__fuseline_cells__", "__fuseline_turn__"
UNWRAPPED = ("enumerate", "zip", "reversed")
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SEE_THE_FRAME = frozenset(("locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "breakpoint"))
NOT_RESUMABLE = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith, ast.Global, ast.Nonlocal)
# Nanoseconds that Python takes for a node, on numbers or on small arrays.
_NODE_NS = {ast.Call: 400, ast.Subscript: 120, ast.BinOp: 100, ast.AugAssign: 100, ast.Compare: 60, ast.Attribute: 20}


class LoopKey(NamedTuple):
    """All that a hook knows of its loop before it reads the source."""

    form: str  # plain, unwrapped or while, and then + if it gets cells
    weight: int  # nanoseconds for an iteration, without its inner loops
    reach: str  # whether it seems to work on elements, on rows or on whole arrays
    is_leaf: int  # 0 if it has an inner loop, or calls a function that has one
    line: int
    column: int
    checksum: int  # of the file's text
    path: str

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @staticmethod
    def parsed(text: str) -> "LoopKey":
        parts: list[Any] = [int(part) if part.isdigit() else part for part in text.split(":", 7)[:7]]
        return LoopKey(*parts, text.split(":", 7)[7])  # type: ignore[call-arg]


def own_nodes(node: ast.AST, stop: tuple[type, ...] = SCOPES) -> Iterator[ast.AST]:
    """Those below it, without what is inside nodes of these types."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, stop):
            yield from own_nodes(child, stop)


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    body = ast.Module(function.body, [])
    names = {arg.arg for arg in ast.walk(function.args) if isinstance(arg, ast.arg)}
    for node in own_nodes(body, SCOPES + COMPREHENSIONS):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        else:
            names.update(name for field in ("name", "rest") if isinstance(name := getattr(node, field, None), str))
    names |= {node.target.id for node in own_nodes(body) if isinstance(node, ast.NamedExpr)}
    return names.difference(*(node.names for node in own_nodes(body) if isinstance(node, ast.Global | ast.Nonlocal)))


def _breaks(loop: ast.For | ast.While) -> bool:
    def inside(statements: list[ast.stmt]) -> Iterator[ast.AST]:
        for node in own_nodes(ast.Module(statements, []), (*SCOPES, ast.For, ast.While)):
            yield from inside(node.orelse) if isinstance(node, ast.For | ast.While) else (node,)

    return any(isinstance(node, ast.Break) for node in inside(loop.body))


def _returns(loop: ast.For | ast.While) -> bool:
    return any(isinstance(node, ast.Return) for node in own_nodes(ast.Module(loop.body, [])))


def has_ending(loop: ast.For | ast.While) -> bool:
    """Whether the code after the loop must be told how native code ended it."""
    return _returns(loop) or (bool(loop.orelse) and _breaks(loop))


def _parsed(text: str, at: ast.AST) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


class _Hooker(ast.NodeTransformer):
    def __init__(self, module: ast.Module, path: str, checksum: int, skipped: Collection[ast.AST]) -> None:
        self._path, self._checksum = path, checksum
        self._scopes: list[Any] = []
        self._functions = {node.name: node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
        self._weights: dict[ast.AST, tuple[int, bool]] = {}
        loops = [node for node in ast.walk(module) if isinstance(node, ast.For | ast.While) and node not in skipped]
        self._keys = {loop: self._weighed(loop) for loop in loops}

    def _weighed(self, node: ast.AST) -> tuple[int, bool]:
        """With the functions that it seems to call. The second says whether it has no loop inside."""
        if node not in self._weights:
            self._weights[node], weight, is_leaf = (0, True), 20, True
            for each in own_nodes(node, (ast.For, ast.While, ast.FunctionDef, ast.ClassDef)):
                weight, is_leaf = (
                    weight + _NODE_NS.get(type(each), 0),
                    is_leaf and not isinstance(each, ast.For | ast.While),
                )
                name = getattr(each.func, "id", getattr(each.func, "attr", "")) if isinstance(each, ast.Call) else ""
                if name in self._functions:
                    more, its = self._weighed(self._functions[name])
                    weight, is_leaf = weight + more, is_leaf and its
            self._weights[node] = weight, is_leaf
        return self._weights[node]

    def _visit_scope(self, node: Any) -> Any:
        facts = None
        if isinstance(node, ast.FunctionDef) and any(isinstance(each, ast.For | ast.While) for each in own_nodes(node)):
            inner = [each for each in own_nodes(node) if isinstance(each, SCOPES + COMPREHENSIONS)]
            sees = any(getattr(each, "id", getattr(each, "attr", "")) in SEE_THE_FRAME for each in own_nodes(node))
            is_nested = any(kind is not ast.ClassDef for kind, _ in self._scopes)
            facts = None if sees else (local_names(node), set[str]().union(*map(names_in, inner)), is_nested)
        self._scopes.append((type(node), facts))
        self.generic_visit(node)
        self._scopes.pop()
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = _visit_scope

    def _can_hook(self, loop: ast.For | ast.While) -> bool:
        if loop not in self._keys or (self._scopes and self._scopes[-1][1] is None):
            return False
        for node in own_nodes(loop):
            if isinstance(node, NOT_RESUMABLE) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)):
                return False
            if getattr(node, "id", getattr(node, "name", "")) in (*SEE_THE_FRAME, "super", "globals", "*"):
                return False
        return isinstance(loop, ast.For) or not loop.orelse

    def _cells(self, loop: ast.AST) -> list[str]:
        if not self._scopes:
            return []
        own, captured, is_nested = self._scopes[-1][1]
        return sorted(name for name in names_in(loop) if (name in captured if name in own else is_nested))

    def _hook(self, loop: ast.For | ast.While, form: str, cells: list[str], reach: str, *args: ast.expr) -> ast.expr:
        weight, is_leaf = self._keys[loop]
        place = loop.lineno, loop.col_offset, self._checksum, self._path
        key = LoopKey(form + "+" * bool(cells), weight, reach, int(is_leaf), *place)
        closure = f"(lambda {CELLS}: ({', '.join(cells)},))" if cells else ""
        at = loop.iter if isinstance(loop, ast.For) else loop.test
        return ast.copy_location(ast.Call(_parsed(f"{HOOKS}[{str(key)!r}]{closure}", at).value, list(args), []), at)

    def _visit_loop(self, loop: ast.For | ast.While) -> ast.AST:
        if not self._can_hook(loop):
            return self.generic_visit(loop)
        cells, reach = self._cells(loop), _reach(loop)
        returns, is_told = _returns(loop), has_ending(loop)
        self.generic_visit(loop)
        orelse = loop.orelse
        if isinstance(loop, ast.While):
            test = ast.copy_location(ast.If(loop.test, [ast.Pass()], [ast.Break()]), loop.test)
            items = self._hook(loop, "while", cells, reach, ast.Constant(None))
            loop = ast.copy_location(ast.For(ast.Name(TURN, ast.Store()), items, [test, *loop.body], []), loop)
        elif isinstance(call := loop.iter, ast.Call) and _can_unwrap(call):
            loop.iter = self._hook(loop, "unwrapped", cells, reach, call.func, *call.args)
        else:
            loop.iter = self._hook(loop, "plain", cells, reach, loop.iter)
        if is_told:
            ending = _parsed(f"if {HOOKS}.endings and {HOOKS}.has_ended(): {HOOKS}.ending()", loop.iter)
            if returns:
                ending.body = [_parsed(f"if {HOOKS}.returns(): return {HOOKS}.ending()", loop.iter), *ending.body]
            ending.orelse, loop.orelse = orelse, [ending]
        return loop

    visit_For = visit_While = _visit_loop


def _can_unwrap(call: ast.Call) -> bool:
    plain = not call.keywords and not any(isinstance(arg, ast.Starred) for arg in call.args)
    return getattr(call.func, "id", "") in UNWRAPPED and plain


def _reach(loop: ast.For | ast.While) -> str:
    moving = names_in(loop.target) if isinstance(loop, ast.For) else set[str]()
    keys = [node.slice for node in own_nodes(loop, (ast.For, ast.While)) if isinstance(node, ast.Subscript)]
    sliced = {bool(names_in(key) & moving) for key in keys if any(isinstance(x, ast.Slice) for x in ast.walk(key))}
    if sliced:
        return "rows" if sliced == {True} else "arrays"
    return "elements" if any(names_in(key) & moving for key in keys) else "arrays"


def is_hook(node: ast.AST) -> bool:
    """Whether the expression is one of ours, which is no crossing to a library."""
    while isinstance(node, ast.Call | ast.Subscript | ast.Attribute):
        node = node.func if isinstance(node, ast.Call) else node.value
    return isinstance(node, ast.Name) and node.id in (
        HOOKS,
        "__fuseline_keep__",
        "__fuseline_inner__",
        "__fuseline_resumed__",
    )


def checksum_of(text: str | bytes) -> int:
    return zlib.crc32(text.encode() if isinstance(text, str) else text)


def hook_loops(module: ast.Module, path: str, checksum: int, skipped: Collection[ast.AST] = ()) -> ast.Module:
    _Hooker(module, path, checksum, skipped).visit(module)
    return ast.fix_missing_locations(module)
