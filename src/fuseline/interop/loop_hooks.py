"""Rewrite a script's loops so that each takes its items from a hook, which may run the rest of the loop as native code.

    for x in items: ...         for x in __fuseline_loops__[key](items): ...
    for x in zip(a, b): ...     for x in __fuseline_loops__[key](zip, a, b): ...
    while test: ...             for __fuseline_turn__ in __fuseline_loops__[key](None):
                                    if not test: break
                                    ...

The loop's own statements stay as they are. If it uses variables that are cells, the hook first gets a lambda of those.

A function with enough work in it starts by offering the whole call to a hook, which is None once that cannot pay:

    def f(a, b): ...            def f(a, b):
                                    if (hook := __fuseline_loops__[key]) and (hook := hook(lambda or None, a, b)):
                                        return __fuseline_return__(hook.pop())
                                    ...

A statement whose value is a comprehension, or a call of one, offers that value in the same way.
"""

import ast
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

HOOKS, CELLS, TURN = "__fuseline_loops__", "__fuseline_cells__", "__fuseline_turn__"
ONCE = "__fuseline_once__"  # the target of a loop that is not the program's
_OFFER = "__fuseline_offer__"
_LOOPS = (ast.For, ast.While)
_LIGHTEST_FUNCTION, _LIGHTEST_ITEM = 2000, 500  # nanoseconds; entering native code takes several thousand
_TAKING = ("sum", "min", "max", "any", "all", "array", "asarray", "mean")  # functions of a comprehension
_SIMPLE = (ast.Name, ast.Constant, ast.Call, ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop, ast.expr_context)
UNWRAPPED = ("enumerate", "zip", "reversed")
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
SEE_THE_FRAME = frozenset(("locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe", "breakpoint"))
NOT_RESUMABLE = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith, ast.Global, ast.Nonlocal)
# Nanoseconds that Python takes for a node, on numbers or on small arrays.
NODE_NS = {ast.Call: 400, ast.Subscript: 120, ast.BinOp: 100, ast.AugAssign: 100, ast.Compare: 60, ast.Attribute: 20}
ELEMENTS_A_NODE = 300  # that NumPy takes as long for as Python takes for a node


class LoopKey(NamedTuple):
    """All that a hook knows of its loop or function before it reads the source."""

    form: str  # function, value, plain, unwrapped or while, and then + if a loop gets cells
    weight: int  # nanoseconds for an iteration, without its inner loops
    reach: str  # whether it seems to work on elements, on rows or on whole arrays, or is a function of little but loops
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


def word_of(node: ast.AST) -> str:
    """The name of a variable or an attribute."""
    return str(getattr(node, "id", getattr(node, "attr", "")))


def names_in(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def local_names(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    body = ast.Module(function.body, [])
    names = {*parameters_of(function.args), *([function.args.kwarg.arg] if function.args.kwarg else [])}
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


def returns(loop: ast.For | ast.While) -> bool:
    return any(isinstance(node, ast.Return) for node in own_nodes(ast.Module(loop.body, [])))


def jumps_out(loop: ast.For | ast.While) -> bool:
    return returns(loop) or _breaks(loop)


def has_ending(loop: ast.For | ast.While) -> bool:
    """Whether the code after the loop may be told how native code ended it. A hook cannot raise StopIteration."""
    may_stop = any(isinstance(node, ast.Call | ast.Raise | ast.Attribute) for node in own_nodes(loop))
    return may_stop or returns(loop) or (bool(loop.orelse) and _breaks(loop))


def parsed_at(text: str, at: ast.AST) -> Any:
    statement = ast.parse(text).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, at)
    return statement


class Hook(NamedTuple):
    """How a loop or a function is rewritten."""

    key: LoopKey
    cells: list[str]
    returns: bool = False
    has_ending: bool = False
    sizes: tuple[str, ...] = ()  # of a comprehension: the names and constants that its length may come from


Hooks: TypeAlias = dict[tuple[int, int], Hook]  # by line and column


class _Survey:
    def __init__(self, module: ast.Module, path: str, checksum: int) -> None:
        self._path, self._checksum = path, checksum
        self._functions = {node.name: node for node in ast.walk(module) if isinstance(node, ast.FunctionDef)}
        self._weights: dict[ast.AST, tuple[int, bool]] = {}
        self.hooks: Hooks = {}

    def _weighed(self, node: ast.AST) -> tuple[int, bool]:
        """With the functions that it seems to call. The second says whether it has no loop inside."""
        if node not in self._weights:
            self._weights[node], weight, is_leaf = (0, True), 20, True
            for each in own_nodes(node, (*_LOOPS, ast.FunctionDef, ast.ClassDef)):
                weight, is_leaf = weight + NODE_NS.get(type(each), 0), is_leaf and not isinstance(each, _LOOPS)
                if isinstance(each, ast.Call) and (function := self._functions.get(word_of(each.func))):
                    more, its = self._weighed(function)
                    weight, is_leaf = weight + more, is_leaf and its
            self._weights[node] = weight, is_leaf
        return self._weights[node]

    def _function(self, node: ast.FunctionDef, is_nested: bool) -> None:
        (weight, is_leaf), place = self._weighed(node), (node.lineno, node.col_offset)
        is_heavy = (weight := weight + _LIGHTEST_FUNCTION // 2 * (not is_leaf)) >= _LIGHTEST_FUNCTION
        if is_heavy or not is_leaf:
            key = LoopKey(
                "function", weight, "arrays" if is_heavy else "loops", int(is_leaf), *place, self._checksum, self._path
            )
            free = names_in(ast.Module(node.body, [])) - local_names(node) if is_nested else ()
            self.hooks[place] = Hook(key, sorted(free))

    def _value(self, statement: Any, own: set[str], captured: set[str], is_nested: bool) -> None:
        """Its lambda must turn no variable into a cell that the loops take for a plain one."""
        place, found = (statement.lineno, statement.col_offset), comprehension_in(statement)
        key = LoopKey("value", self._weighed(statement)[0], "elements", 1, *place, self._checksum, self._path)
        cells = {name for name in names_in(statement.value) if name in own or is_nested}
        if found and captured.issuperset(cells & own) and key.weight >= _LIGHTEST_ITEM:
            nodes = list(ast.walk(found.generators[0].iter))
            called = {node.func for node in nodes if isinstance(node, ast.Call)}
            sizes = [ast.unparse(x) for x in nodes if isinstance(x, ast.Name | ast.Constant) and x not in called]
            self.hooks[place] = Hook(key, sorted(cells), sizes=tuple(sizes))

    def scope(self, node: Any, is_nested: bool) -> None:
        nodes = list(own_nodes(node))
        for each in nodes:
            if isinstance(each, SCOPES) and not isinstance(each, ast.Lambda):
                self.scope(each, is_nested or not isinstance(node, ast.Module | ast.ClassDef))
        if isinstance(node, ast.FunctionDef) and _can_hook_function(node, nodes):
            self._function(node, is_nested)
        loops = [each for each in nodes if isinstance(each, _LOOPS) and can_hook(each)]
        stored = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        if isinstance(node, ast.FunctionDef):  # A handler unbinds its name, which nothing can do to a frame.
            stored |= {*parameters_of(node.args)}
            loops = [x for x in loops if not any(getattr(y, "name", "") in stored for y in own_nodes(x))]
        own, captured = set[str](), set[str]()
        values = [each for each in nodes if comprehension_in(each)]
        if (loops or values) and not isinstance(node, ast.Module):
            if not isinstance(node, ast.FunctionDef) or any(word_of(each) in SEE_THE_FRAME for each in nodes):
                return
            own = local_names(node)
            captured.update(*(names_in(each) for each in nodes if isinstance(each, SCOPES + COMPREHENSIONS)))
        for statement in values:
            self._value(statement, own, captured, is_nested)
        for loop in loops:
            cells = sorted(name for name in names_in(loop) if (name in captured if name in own else is_nested))
            (weight, is_leaf), place = self._weighed(loop), (loop.lineno, loop.col_offset)
            key = LoopKey("", weight, _reach(loop), int(is_leaf), *place, self._checksum, self._path)
            self.hooks[place] = Hook(key, cells, returns(loop), has_ending(loop))


def _can_hook_function(function: ast.FunctionDef, nodes: list[ast.AST]) -> bool:
    for node in nodes:
        if isinstance(node, (*SCOPES, ast.Yield, ast.YieldFrom)) or word_of(node) in (*SEE_THE_FRAME, "super"):
            return False
    return not function.args.kwarg and any(isinstance(node, ast.BinOp | ast.AugAssign) for node in nodes)


def comprehension_in(statement: ast.AST) -> ast.ListComp | ast.GeneratorExp | None:
    """The one that is the statement's value, or the argument of that, if it iterates over something simple."""
    value = statement.value if isinstance(statement, ast.Assign | ast.Return) else None
    is_called = isinstance(value, ast.Call) and len(value.args) == 1 and not value.keywords
    found = value.args[0] if isinstance(value, ast.Call) and is_called and word_of(value.func) in _TAKING else value
    if not isinstance(found, ast.ListComp | ast.GeneratorExp) or (found is value and type(found) is ast.GeneratorExp):
        return None
    is_simple = all(isinstance(node, _SIMPLE) for node in ast.walk(found.generators[0].iter))
    refused = (ast.NamedExpr, ast.Lambda, *NOT_RESUMABLE)
    is_plain = not any(isinstance(x, refused) or word_of(x) in (*SEE_THE_FRAME, "super") for x in ast.walk(found))
    return found if is_simple and is_plain and not any(part.is_async for part in found.generators) else None


def parameters_of(arguments: ast.arguments) -> list[str]:
    found = *arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs, arguments.vararg
    return [each.arg for each in found if each is not None]


def can_hook(loop: ast.For | ast.While) -> bool:
    for node in own_nodes(loop):
        if isinstance(node, NOT_RESUMABLE) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Del)):
            return False
        if (word_of(node) or getattr(node, "name", "")) in (*SEE_THE_FRAME, "super", "globals", "*"):
            return False
    return isinstance(loop, ast.For) or not loop.orelse


def hooks_for(module: ast.Module, path: str, source: str | bytes) -> Hooks:
    """From the tree as it is written."""
    (survey := _Survey(module, path, checksum_of(source))).scope(module, False)
    return survey.hooks


class _Hooker(ast.NodeTransformer):
    def __init__(self, hooks: Hooks, offers: bool) -> None:
        self._hooks, self._offers = hooks, offers

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.expr):
            return node
        self.generic_visit(node)
        hook = self._hooks.get((node.lineno, node.col_offset)) if isinstance(node, ast.stmt) else None
        if hook is None or getattr(getattr(node, "target", None), "id", "") == ONCE:
            return node
        if isinstance(node, ast.FunctionDef) and hook.key.form == "function" and self._offers:
            return _offering_call(node, hook)
        if isinstance(node, ast.Assign | ast.Return) and hook.key.form == "value" and self._offers:
            return _offering_value(node, hook)
        return _hooked(node, hook) if isinstance(node, _LOOPS) and not hook.key.form else node


def _closure(hook: Hook) -> str:
    return f"(lambda {CELLS}: ({', '.join(hook.cells)},))" if hook.cells else ""


def _offer(hook: Hook, args: Sequence[str]) -> str:
    given = ", ".join([_closure(hook) or "None", *args])
    return f"({_OFFER} := {HOOKS}[{str(hook.key)!r}]) and ({_OFFER} := {_OFFER}({given}))"


def _offering_call(function: ast.FunctionDef, hook: Hook) -> ast.FunctionDef:
    body, first = function.body, int(ast.get_docstring(function, clean=False) is not None)
    test = _offer(hook, parameters_of(function.args))
    body.insert(first, parsed_at(f"if {test}: return __fuseline_return__({_OFFER}.pop())", body[first]))
    return function


def _offering_value(statement: Any, hook: Hook) -> Any:
    result = f"{'__fuseline_return__' * isinstance(statement, ast.Return)}({_OFFER}.pop())"
    choice = parsed_at(f"{result} if {_offer(hook, hook.sizes)} else None", statement.value).value
    choice.orelse, statement.value = statement.value, choice
    return statement


def _hooked(loop: Any, hook: Hook) -> ast.For:
    at: Any = loop.iter if isinstance(loop, ast.For) else loop.test
    if isinstance(loop, ast.While):
        test, form = ast.copy_location(ast.If(loop.test, [ast.Pass()], [ast.Break()]), at), "while"
        loop = ast.copy_location(ast.For(ast.Name(TURN, ast.Store()), ast.Constant(None), [test, *loop.body], []), loop)
    else:
        form = "unwrapped" if is_unwrapped(at) else "plain"
    key, closure = hook.key._replace(form=form + "+" * bool(hook.cells)), _closure(hook)
    args = [at.func, *at.args] if form == "unwrapped" else [loop.iter]
    loop.iter = ast.copy_location(ast.Call(parsed_at(f"{HOOKS}[{str(key)!r}]{closure}", at).value, args, []), at)
    if hook.has_ending:
        ending = parsed_at(f"if {HOOKS}.endings and {HOOKS}.has_ended(): {HOOKS}.ending()", at)
        ending.body[:0] = [parsed_at(f"if {HOOKS}.returns(): return {HOOKS}.ending()", at)] * hook.returns
        ending.orelse, loop.orelse = loop.orelse, [ending]
    return loop  # type: ignore[no-any-return]


def is_unwrapped(call: ast.expr) -> bool:
    if not isinstance(call, ast.Call):
        return False
    plain = not call.keywords and not any(isinstance(arg, ast.Starred) for arg in call.args)
    return getattr(call.func, "id", "") in UNWRAPPED and plain


def _reach(loop: ast.For | ast.While) -> str:
    moving = names_in(loop.target) if isinstance(loop, ast.For) else set[str]()
    keys = [node.slice for node in own_nodes(loop, (ast.For, ast.While)) if isinstance(node, ast.Subscript)]
    sliced = {bool(names_in(key) & moving) for key in keys if any(isinstance(x, ast.Slice) for x in ast.walk(key))}
    if sliced:
        return "rows" if sliced == {True} else "arrays"
    return "elements" if any(names_in(key) & moving for key in keys) else "arrays"


def checksum_of(text: str | bytes) -> int:
    return zlib.crc32(text.encode() if isinstance(text, str) else text)


def hook_loops(tree: ast.AST, hooks: Hooks, offers: bool = True) -> None:
    """Code that goes on with a statement that is partly done must not offer it again."""
    _Hooker(hooks, offers).visit(tree)
    ast.fix_missing_locations(tree)
