"""Hand installed libraries real NumPy arrays.

Libraries test `isinstance(x, numpy.ndarray)`, and some take anything else for a list and give a wrong
answer in silence. So the script's calls and subscripts are rewritten to pass through here, where the
arguments for a library are converted, and what it writes to them is written back. What the script's functions
return and yield passes through too, in case a library called them.
"""

import ast
import builtins
import sys
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from types import BuiltinMethodType, CodeType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from fuseline.arrays.array import Scalar, ndarray, to_numpy
from fuseline.frontend.source import note_rewriting
from fuseline.numpy.dispatch.fallback import is_installed
from fuseline.numpy.dispatch.images import Images, mapped, ours_in

# Most of the standard library only passes objects along. These parts look at numbers or at bytes.
_LOOKING = "array base64 csv datetime decimal fractions gzip hashlib io json sqlite3 statistics struct time wave zlib"
_LOOKING_MODULES = frozenset(_LOOKING.split())
# These hand the rows of an array back to the script, which may write to them.
_ITERATING_MODULES = frozenset(("alive_progress", "more_itertools", "progressbar", "rich", "tqdm"))
_PLAIN = frozenset((ndarray, Scalar, list, tuple, dict, set, str))
_METHODS = frozenset((MethodType, BuiltinMethodType))
_LOOKING_BUILTINS = frozenset(("bytes", "bytearray", "memoryview"))
_INERT = frozenset((int, float, bool, str, type(None), np.float64, np.ndarray))
_ITERATORS = frozenset((GeneratorType, zip, map, filter, enumerate))


@cache
def _is_library(module: str) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names or package == "fuseline":
        return package.lstrip("_") in _LOOKING_MODULES
    if package in _ITERATING_MODULES:
        return False
    return is_installed(getattr(sys.modules.get(module) or sys.modules.get(package), "__file__", None) or "")


@cache
def _uses_numpy(module: str) -> bool:
    """Other libraries, such as a progress bar or a decorator, only pass arrays along, and views must stay views."""
    package = module.partition(".")[0]
    parts = (found for name, found in list(sys.modules.items()) if name.partition(".")[0] == package)
    scopes = (list(vars(part).values()) for part in parts if type(part) is ModuleType)
    return _is_library(module) and package != "fuseline" and any(x is np for scope in scopes for x in scope)


def _real_scalar(value: Any) -> Any:
    return to_numpy(value)[()] if type(value) is Scalar else value


def with_real_scalars(value: Any) -> Any:
    return mapped(value, _real_scalar)


def _real(value: Any) -> Any:
    return to_numpy(value) if type(value) is ndarray else _real_scalar(value)


def _returned(value: Any) -> Any:
    if type(value) in _INERT:
        return value
    caller = (frame := sys._getframe(1)).f_back
    wanted = frame.f_code.co_name == "__array__" or (caller and _uses_numpy(caller.f_globals.get("__name__") or ""))
    return mapped(value, _real) if wanted else value


def _yielded(value: Any) -> Any:
    """Arrays are left, since a library often hands them back to the script, as the frames of an animation."""
    caller = None if type(value) in _INERT else sys._getframe(1).f_back
    return with_real_scalars(value) if caller and _uses_numpy(caller.f_globals.get("__name__") or "") else value


def _drawn_from(value: Any) -> Any:
    """A generator function's object may be sent values, so it stays itself, and `_yielded` serves it."""
    if type(value) not in _ITERATORS or getattr(value, "__name__", "<genexpr>") != "<genexpr>":
        return value
    return (item if type(item) in _INERT else with_real_scalars(item) for item in value)


def _home(function: Any) -> str:
    if type(function) is BuiltinMethodType and not isinstance(function.__self__, ModuleType | type(None)):
        return type(function.__self__).__module__
    module = getattr(function.__func__ if type(function) is MethodType else function, "__module__", None)
    return module if type(module) is str else type(function).__module__


def _converting(function: Any, args: Any, options: Any) -> Any:
    # A library's object, such as an iterator, may keep its argument and write later, which nothing would see.
    images = Images(writeable=getattr(function, "__name__", "") not in ("nditer", "memoryview"))
    return images.original(images.call(function, args, options))


def _is_foreign(function: Any) -> bool:
    return _is_library(_home(function)) or function is bytes or function is bytearray or function is memoryview


@lru_cache(maxsize=1024)
def _of_numpy(function: Any) -> Any:
    """What to call in place of a member of `numpy`. None of them looks at its caller, so a frame more does no harm."""
    return (lambda *args, **options: prepared(function, *args, **options)()) if _is_foreign(function) else function


def prepared(function: Any, /, *args: Any, **options: Any) -> Any:
    """The call, still to be made. Most add no frame, so a callee that looks at its caller finds the script."""
    if type(function) in _METHODS and type(function.__self__) in _PLAIN:
        return partial(function, *args, **options)
    if _is_foreign(function):
        if not _ITERATORS.isdisjoint(map(type, given := [*args, *options.values()])):
            args, options = tuple(map(_drawn_from, args)), {name: _drawn_from(x) for name, x in options.items()}
        if next(ours_in(given), None) is not None:
            return partial(_converting, function, args, options)
    if not callable(function):
        raise TypeError(f"{type(function).__name__!r} object is not callable")
    return partial(function, *args, **options)


class _Subscripted:
    def __init__(self, target: Any) -> None:
        self._target = target

    def __getitem__(self, key: Any) -> Any:
        return prepared(self._target.__getitem__, key)()

    def __setitem__(self, key: Any, value: Any) -> None:
        prepared(self._target.__setitem__, key, value)()

    def __contains__(self, key: Any) -> bool:
        return with_real_scalars(key) in self._target


def subscripted(target: Any) -> Any:
    if (kind := type(target)) in _PLAIN:
        return target
    foreign = _is_library(kind.__module__) and hasattr(kind, "__getitem__") and kind.__module__ != "numpy"
    return _Subscripted(target) if foreign else target


HELPERS: dict[str, Any] = {
    "__fuseline_call__": prepared,
    "__fuseline_item__": subscripted,
    "__fuseline_numpy__": _of_numpy,
    "__fuseline_return__": _returned,
    "__fuseline_yield__": _yielded,
}
HELPERS |= {"__fuseline_type__": type, "__fuseline_plain__": _PLAIN}


def _constant(node: ast.AST) -> bool:
    return not any(isinstance(part, ast.Name) for part in ast.walk(node))


def _helper(name: str, argument: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(ast.Name(f"__fuseline_{name}__", ast.Load()), [argument], []), argument)


def _container(target: ast.expr) -> ast.expr:
    if not isinstance(target, ast.Name):
        return _helper("item", target)
    # A call would cost as much as the subscript.
    test = ast.Compare(_helper("type", target), [ast.In()], [ast.Name("__fuseline_plain__", ast.Load())])
    return ast.copy_location(ast.IfExp(test, target, _helper("item", target)), target)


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
        sources = [node.module or "" for node in ast.walk(module) if isinstance(node, ast.ImportFrom)]
        # Any function there may be compiled without a decorator.
        self._has_numba = any(name.startswith("numba") for name in [*sources, *(a.name for a in aliases)])

    def visit(self, node: ast.AST) -> Any:
        # A compiler for Python functions, such as Numba, must see them as they were written.
        if any("jit" in ast.unparse(d) or "vectorize" in ast.unparse(d) for d in getattr(node, "decorator_list", ())):
            return node
        annotations = {name: getattr(node, name) for name in ("annotation", "returns") if getattr(node, name, None)}
        for name in annotations:
            setattr(node, name, None)
        result = super().visit(node)
        for name, annotation in annotations.items():
            setattr(node, name, annotation)
        return result

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "id", None) in self._plain or all(map(_constant, [*node.args, *node.keywords])):
            return node
        module = self._modules.get(getattr(getattr(node.func, "value", None), "id", ""))
        if isinstance(node.func, ast.Attribute) and module in ("math", "numpy"):
            node.func = node.func if module == "math" else _helper("numpy", node.func)
            return node
        inner = ast.Call(ast.Name("__fuseline_call__", ast.Load()), [node.func, *node.args], node.keywords)
        return ast.copy_location(ast.Call(ast.copy_location(inner, node), [], []), node)

    def _handed_over(self, node: ast.AST, field: str, helper: str) -> ast.AST:
        self.generic_visit(node)
        if (value := getattr(node, field)) is not None and not isinstance(value, ast.Constant) and not self._has_numba:
            setattr(node, field, _helper(helper, value))
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        return self.generic_visit(node) if id(node) in self._at_home else self._handed_over(node, "value", "return")

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        return self._handed_over(node, "body", "return")

    def visit_Yield(self, node: ast.Yield) -> ast.AST:
        return self._handed_over(node, "value", "yield")

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Store) or (isinstance(node.ctx, ast.Load) and not _constant(node.slice)):
            node.value = _container(node.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        asks = isinstance(node.ops[-1], ast.In | ast.NotIn) and not _constant(node.left)
        if asks and isinstance(node.comparators[-1], ast.Name | ast.Attribute) and not self._has_numba:
            node.comparators[-1] = _container(node.comparators[-1])
        return node


def _rewritten(module: ast.Module, is_script: bool) -> ast.Module:
    _Rewriter(module, is_script).visit(module)
    return ast.fix_missing_locations(module)


def compile_rewritten(source: bytes, path: str, is_script: bool = False) -> CodeType:
    """The module's code, which needs `HELPERS` among its globals."""
    note_rewriting(path, source, rewrite := partial(_rewritten, is_script=is_script))
    return compile(rewrite(ast.parse(source, path)), path, "exec", dont_inherit=True)
