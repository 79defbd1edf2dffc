"""Rewrite a script so that whatever may reach a library passes through `boundary`, whose helpers it names."""

import ast
import builtins
from collections.abc import Iterator
from functools import partial
from types import CodeType
from typing import Any

from fuseline.frontend.source import note_rewriting
from fuseline.interop.twins import note_original

_LOOKING_BUILTINS = frozenset(("bytes", "bytearray", "memoryview"))


def _constant(node: ast.AST) -> bool:
    return not any(isinstance(part, ast.Name) for part in ast.walk(node))


def _helper(name: str, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(f"__fuseline_{name}__", ast.Load()), list(args), []), args[0])


def _container(target: ast.expr) -> ast.expr:
    if not isinstance(target, ast.Name):
        return _helper("item", target)
    # A call would cost as much as the subscript.
    test = ast.Compare(_helper("type", target), [ast.In()], [ast.Name("__fuseline_plain__", ast.Load())])
    return ast.copy_location(ast.IfExp(test, target, _helper("item", target)), target)


def _identity(first: ast.expr, second: ast.expr) -> ast.expr:
    same = _helper("same", first, second)
    if not isinstance(first, ast.Name) or not isinstance(second, ast.Name):
        return same
    alike = ast.Compare(_helper("type", first), [ast.Is()], [_helper("type", second)])
    return ast.copy_location(ast.IfExp(alike, ast.Compare(first, [ast.Is()], [second]), same), first)


def _is_class_of(node: ast.AST) -> bool:
    """`type(x)` or `x.__class__`."""
    if isinstance(node, ast.Attribute):
        return node.attr == "__class__" and isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "type" and len(node.args) == 1


def _own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            yield child
            yield from _own_nodes(child)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, module: ast.Module, is_script: bool) -> None:
        defined = {node.name for node in module.body if isinstance(node, ast.FunctionDef) and not node.decorator_list}
        imported = {a.asname or a.name for n in ast.walk(module) if isinstance(n, ast.ImportFrom) for a in n.names}
        self._plain = (defined | set(dir(builtins))) - _LOOKING_BUILTINS - imported
        aliases = [alias for node in ast.walk(module) if isinstance(node, ast.Import) for alias in node.names]
        rebound = {n.id for n in ast.walk(module) if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}
        rebound |= imported | {node.arg for node in ast.walk(module) if isinstance(node, ast.arg)}
        self._modules = {a.asname or a.name: a.name for a in aliases if (a.asname or a.name) not in rebound}
        callees = {id(node.func) for node in ast.walk(module) if isinstance(node, ast.Call)}
        passed = {node.id for node in ast.walk(module) if isinstance(node, ast.Name) and id(node) not in callees}
        # Only the script can call these, so their results need no look.
        private = [f for f in module.body if isinstance(f, ast.FunctionDef) and f.name in defined - passed]
        self._at_home = {id(node) for function in private if is_script for node in _own_nodes(function)}
        self._looked_into: set[int] = set()

    def visit(self, node: ast.AST) -> Any:
        annotations = {name: getattr(node, name) for name in ("annotation", "returns") if getattr(node, name, None)}
        for name in annotations:
            setattr(node, name, None)
        if isinstance(node, ast.Attribute):  # What `type(x).__module__` says stays true.
            self._looked_into.add(id(node.value))
        is_class = _is_class_of(node) and id(node) not in self._looked_into
        result = super().visit(node)
        for name, annotation in annotations.items():
            setattr(node, name, annotation)
        if decorators := getattr(node, "decorator_list", None):
            decorators[:] = [_helper("decorator", decorator) for decorator in decorators]
        return _helper("class", result) if is_class else result

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "id", None) in self._plain:
            return node
        module = self._modules.get(getattr(getattr(node.func, "value", None), "id", ""))
        if isinstance(node.func, ast.Attribute) and module in ("math", "numpy"):
            node.func = node.func if module == "math" else _helper("numpy", node.func)
            return node
        # With nothing to convert, only the result needs a look. An array's own `to_numpy` must stay real.
        if all(map(_constant, [*node.args, *node.keywords])) and getattr(node.func, "attr", None) != "to_numpy":
            return _helper("result", ast.copy_location(ast.List([node], ast.Load()), node))
        inner = ast.Call(ast.Name("__fuseline_call__", ast.Load()), [node.func, *node.args], node.keywords)
        return ast.copy_location(ast.Call(ast.copy_location(inner, node), [], []), node)

    def _handed_over(self, node: ast.AST, field: str, helper: str) -> ast.AST:
        self.generic_visit(node)
        if (value := getattr(node, field)) is not None and not isinstance(value, ast.Constant):
            setattr(node, field, _helper(helper, value))
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return self.generic_visit(node) if id(node) in self._at_home else self._handed_over(node, "value", "return")

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return self._handed_over(node, "body", "return")

    def visit_Yield(self, node: ast.Yield) -> ast.AST:
        return self._handed_over(node, "value", "yield")

    def _stored(self, node: ast.AST, targets: list[ast.expr]) -> ast.AST:
        parts = [part for target in targets for part in getattr(target, "elts", [target])]
        in_object = any(isinstance(part, ast.Attribute) for part in parts)
        return self._handed_over(node, "value", "stored") if in_object else self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return self._stored(node, node.targets)

    def visit_AugAssign(self, node: ast.AugAssign | ast.AnnAssign) -> ast.AST:
        return self._stored(node, [node.target])

    visit_AnnAssign = visit_AugAssign

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store) or (isinstance(node.ctx, ast.Load) and not _constant(node.slice)):
            node.value = _container(node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        operands = [node.left, *node.comparators]
        if len(operands) == 2 and isinstance(node.ops[0], ast.Is | ast.IsNot) and not any(map(_constant, operands)):
            node.left, node.comparators = _identity(*operands), [ast.Constant(True)]
            return node
        asks = isinstance(node.ops[-1], ast.In | ast.NotIn) and not _constant(node.left)
        if asks and isinstance(node.comparators[-1], ast.Name | ast.Attribute):
            node.comparators[-1] = _container(node.comparators[-1])
        return node


def _rewritten(module: ast.Module, is_script: bool) -> ast.Module:
    _Rewriter(module, is_script).visit(module)
    return ast.fix_missing_locations(module)


def compile_rewritten(source: bytes, path: str, is_script: bool = False) -> CodeType:
    """The module's code, which needs `boundary.HELPERS` among its globals."""
    note_rewriting(path, source, rewrite := partial(_rewritten, is_script=is_script))
    code = compile(rewrite(ast.parse(source, path)), path, "exec", dont_inherit=True)
    note_original(code, source)
    return code
