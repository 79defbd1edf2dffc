"""Find the scope to which each name belongs, by Python's rules."""

import ast
from typing import TypeAlias

COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_WORDS: dict[type, str] = {ast.Name: "id", ast.Attribute: "attr", ast.alias: "name", ast.ImportFrom: "module"}


def words_in(tree: ast.AST) -> set[str]:
    """The names of the variables, attributes and imports."""
    return {getattr(node, _WORDS[type(node)]) for node in ast.walk(tree) if type(node) in _WORDS}


def parameters_of(function: Function) -> list[ast.arg]:
    given = function.args
    return [*given.posonlyargs, *given.args, *given.kwonlyargs, *filter(None, (given.vararg, given.kwarg))]


def bound_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return None if isinstance(node.ctx, ast.Load) else node.id
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0]
    name = getattr(node, "name", None) or getattr(node, "rest", None)  # of a definition, a handler or a pattern
    return name if isinstance(name, str) else None


class Scopes:
    def __init__(self, root: ast.AST) -> None:
        self.root = root
        self.around: dict[ast.AST, ast.AST] = {}  # by node: the scope in which it is evaluated
        self._bound: set[tuple[ast.AST, str]] = set()
        self._declared: dict[tuple[ast.AST, str], type] = {}  # global or nonlocal
        pending = [(root, root)]
        while pending:
            node, scope = pending.pop()
            if self.around.setdefault(node, scope) is scope:
                pending += self._enter(node, scope)
        self._bound |= {(root, name) for (_, name), how in self._declared.items() if how is ast.Global}

    def _enter(self, node: ast.AST, scope: ast.AST) -> list[tuple[ast.AST, ast.AST]]:
        if name := bound_by(node):
            self._bound.add((scope, name))
        inner: list[ast.AST] = []
        if isinstance(node, ast.Global | ast.Nonlocal):
            self._declared |= {(scope, name): type(node) for name in node.names}
        elif isinstance(node, ast.NamedExpr):
            outer = scope
            while isinstance(outer, COMPREHENSIONS):
                outer = self.around[outer]
            return [(node.target, outer), (node.value, scope)]
        elif isinstance(node, COMPREHENSIONS):
            self.around[node.generators[0].iter] = scope
            return [(node.generators[0].iter, scope), *((child, node) for child in ast.iter_child_nodes(node))]
        elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
            inner = [*node.body] if isinstance(node.body, list) else [node.body]
            if not isinstance(node, ast.ClassDef):
                self._bound |= {(node, parameter.arg) for parameter in parameters_of(node)}
        return [(child, node if child in inner else scope) for child in ast.iter_child_nodes(node) if child._fields]

    def owner(self, name: str, scope: ast.AST, is_own: bool = True) -> ast.AST | None:
        """None if the tree does not bind the name. A class's names are seen only from its own body."""
        while scope is not self.root:
            if is_own or not isinstance(scope, ast.ClassDef):
                if (how := self._declared.get((scope, name))) is ast.Global:
                    break
                if how is None and (scope, name) in self._bound:
                    return scope
            scope, is_own = self.around[scope], False
        return self.root if (self.root, name) in self._bound else None
