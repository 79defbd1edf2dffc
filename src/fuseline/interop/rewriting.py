"""Rewrite a script so that whatever may reach a library passes through `boundary`, whose helpers it names.

Plain Python must not pay for that. So an expression stays as it is where `inference` shows that it needs no help, and
elsewhere an inline test comes before the helper. A call becomes two, of which `callees` chooses one. The direct call is
the script's own bytecode, so it takes no C stack.
"""

import ast
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType
from typing import Any

import numpy as np

from fuseline.arrays.kinds import SUBMODULES
from fuseline.frontend.source import note_rewriting
from fuseline.interop import callees
from fuseline.interop.boundary import HELPERS
from fuseline.interop.callees import method_guard
from fuseline.interop.clocks import calls_of_clocks
from fuseline.interop.code_cache import cached_code
from fuseline.interop.inference.broadcasts import Broadcasts
from fuseline.interop.inference.flow import HELPER_PREFIX, SEEING_LOCALS, Flow
from fuseline.interop.inference.scopes import COMPREHENSIONS, FUNCTIONS, words_in
from fuseline.interop.loop_hooks import checksum_of, hook_loops, hooks_for, names_in, word_of
from fuseline.interop.originals import note_original

Rewrite = Callable[[ast.Module, bytes, str], object]  # It changes the tree of this text and path.
_TEMPORARY = f"{HELPER_PREFIX}value__"
_INNER_TEMPORARY = f"{HELPER_PREFIX}inner__"  # of comprehensions, which make it a cell on Python 3.11
_SETTING_ATTRIBUTES = frozenset(("setattr", "__setattr__", "__dict__", "vars", "patch"))
_NAMING = ("__name__", "__qualname__", "__module__")
_GRIDS = ("mgrid", "ogrid", "r_", "c_")
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow", ast.Mod: "mod"}
_OPERATORS |= {ast.BitAnd: "and_", ast.BitOr: "or_", ast.BitXor: "xor", ast.FloorDiv: "floordiv"}
_COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne"}
_MOST_NESTED = 4  # calls that are written twice, each of which doubles its arguments' code


def _load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _helper(name: str, *args: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Call(_load(f"{HELPER_PREFIX}{name}__"), list(args), []), args[0])


def _field(holder: str, name: str) -> ast.expr:
    return ast.Attribute(_load(holder), name, ast.Load())


def _has_arrays() -> ast.expr:
    return _field(f"{HELPER_PREFIX}tier__", "has_arrays")


def _has_type_in(value: ast.expr, types: ast.expr) -> ast.expr:
    return ast.Compare(_helper("type", value), [ast.In()], [types])


def _choice(test: ast.expr, usual: ast.expr, other: ast.expr, at: ast.expr) -> ast.expr:
    """The usual branch comes last, where no jump follows it."""
    return ast.copy_location(ast.IfExp(ast.UnaryOp(ast.Not(), test), other, usual), at)


def _identity(first: ast.expr, second: ast.expr) -> ast.expr:
    same = _helper("same", first, second)
    if not isinstance(first, ast.Name) or not isinstance(second, ast.Name):
        return same
    alike = ast.Compare(_helper("type", first), [ast.Is()], [_helper("type", second)])
    return _choice(alike, ast.Compare(first, [ast.Is()], [second]), same, first)


def _is_class_of(node: ast.AST) -> bool:
    """`type(x)` or `x.__class__`."""
    if isinstance(node, ast.Attribute):
        return node.attr == "__class__" and isinstance(node.ctx, ast.Load)
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "type" and len(node.args) == 1


class _Operand:
    """An expression that is tested and then used, but evaluated once.

    A temporary is cleared as soon as it has been read, since laziness and adoption depend on what holds an object.
    """

    def __init__(self, value: ast.expr, temporary: str | None) -> None:
        self.tested = self.used = value
        self._cleared: ast.expr | None = None
        if temporary and not isinstance(value, ast.Name):
            target = ast.Name(temporary, ast.Store())
            self.tested = ast.copy_location(ast.NamedExpr(target, value), value)
            self.used = ast.copy_location(_load(temporary), value)
            self._cleared = ast.NamedExpr(target, ast.Constant(None))

    def clearing_before(self, later: ast.expr) -> ast.expr:
        return later if self._cleared is None else ast.BoolOp(ast.Or(), [self._cleared, later])

    def last_use(self) -> ast.expr:
        if self._cleared is None:
            return self.used
        pair = ast.Tuple([self.used, self._cleared], ast.Load())
        return ast.copy_location(ast.Subscript(pair, ast.Constant(0), ast.Load()), self.used)

    def before(self, later: ast.expr | None) -> tuple[ast.expr, Any]:
        """The use, and the expression that is evaluated next."""
        match later:
            case _ if self._cleared is None:
                return self.used, later
            case None | ast.Starred() | ast.Tuple([]):
                return self.last_use(), later
            case ast.Tuple([first, *others]):
                used, first = self.before(first)
                return used, ast.copy_location(ast.Tuple([first, *others], ast.Load()), later)
            case ast.Slice(lower, upper, step):
                lower = self.clearing_before(lower) if lower else self._cleared
                return self.used, ast.copy_location(ast.Slice(lower, upper, step), later)
        return self.used, self.clearing_before(later)

    def needs_no_helper(self, test: ast.expr) -> ast.expr:
        """No value needs one before the first array of ours, which evaluating the operand may make."""
        is_early = ast.UnaryOp(ast.Not(), _has_arrays())
        return ast.BoolOp(ast.Or(), [is_early, test] if self._cleared is None else [test, is_early])


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module | ast.Interactive, is_script: bool, cell: str = "") -> None:
        """`cell` tells a notebook's cell from the others, with which it shares its globals."""
        self._known, nodes = Flow(tree, is_script), list(ast.walk(tree))
        self._cell, self._clocks = cell, calls_of_clocks(nodes, bool(cell))
        classes = [node for node in nodes if isinstance(node, ast.ClassDef)]
        self._methods = {part.name for each in classes for part in each.body if isinstance(part, ast.FunctionDef)}
        self._discarded = {node.value for node in nodes if isinstance(node, ast.Expr)}
        self._looked_into: dict[ast.AST, str] = {
            node.value: node.attr for node in nodes if isinstance(node, ast.Attribute)
        }
        self._callees = {node.func for node in nodes if isinstance(node, ast.Call)}
        stored = {node.attr for node in nodes if isinstance(node, ast.Attribute) and type(node.ctx) is not ast.Load}
        self._stored = tuple(sorted(stored)) if self._known.words.isdisjoint(_SETTING_ATTRIBUTES) else None
        self._broadcasts, self._has_arrays = Broadcasts(nodes), bool(cell) or "numpy" in self._known.words
        self._counters = {x for node in nodes if isinstance(node, ast.For) for x in names_in(node.target)}
        self._beside_own_class: set[ast.AST] = set()  # in a comparison, which NumPy's classes and ours fail alike
        self._sites: dict[str, int] = {}
        self._called: set[str] = set()
        self._temporary: str | None = _TEMPORARY
        self._in_iterable = False  # of a comprehension, where Python allows no assignment
        self._nested = 0
        self._makers = 0  # operators and subscripts so far that may make one of our arrays from real ones

    def declarations(self) -> tuple[Any, ...]:
        return tuple(self._sites.items()), tuple(sorted(self._called)), self._stored

    @contextmanager
    def _scope_of(self, node: ast.AST) -> Iterator[None]:
        outer = self._temporary
        if isinstance(node, FUNCTIONS):
            hidden = self._known.words.isdisjoint(SEEING_LOCALS) or words_in(node).isdisjoint(SEEING_LOCALS)
            self._temporary = _TEMPORARY if hidden else None
        else:  # Another thread may run a generator, and a class would get an attribute.
            self._temporary = None if isinstance(node, ast.GeneratorExp | ast.ClassDef) else outer and _INNER_TEMPORARY
        yield
        self._temporary = outer

    def _operand(self, value: ast.expr) -> _Operand | None:
        temporary = None if self._in_iterable else self._temporary
        return _Operand(value, temporary) if temporary or isinstance(value, ast.Name) else None

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Name | ast.Constant | ast.expr_context):
            return node
        aside = {name: value for name in ("annotation", "returns", "type_params") if (value := getattr(node, name, 0))}
        for name in aside:
            setattr(node, name, None)
        is_class = _is_class_of(node) and self._looked_into.get(node, "__name__") in _NAMING
        is_class &= node not in self._beside_own_class
        if isinstance(node, (*FUNCTIONS, *COMPREHENSIONS, ast.ClassDef)):
            result = self._visit_scope(node)
        else:
            result = super().visit(node)
        for name, value in aside.items():
            setattr(node, name, value)
        return _helper("name" if node in self._looked_into else "class", result) if is_class else result

    def _visit_scope(self, node: Any) -> Any:
        decorators = [_helper("decorator", self.visit(each)) for each in getattr(node, "decorator_list", ())]
        if decorators:
            node.decorator_list = []
        with self._scope_of(node):
            result = super().visit(node)
        if decorators:
            node.decorator_list = decorators
        return result

    def _visit_without_temporaries(self, node: ast.AST) -> Any:
        outer, self._in_iterable = self._in_iterable, True
        result = self.generic_visit(node)
        self._in_iterable = outer
        return result

    visit_arguments = visit_TypeAlias = _visit_without_temporaries  # Defaults belong to the scope outside.

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.iter = self._visit_without_temporaries(ast.Expr(node.iter)).value
        node.target = self._visit_without_temporaries(ast.Expr(node.target)).value
        node.ifs = list(map(self.visit, node.ifs))
        return node

    def _needs_no_boundary(self, node: ast.Call, has_plain_arguments: bool) -> bool:
        # If such a method is a library's namesake after all, its result is only not adopted.
        is_method = getattr(node.func, "attr", None) in self._methods and not self._path_of(node.func)
        return self._known.calls_own(node) or (has_plain_arguments and (is_method or node in self._discarded))

    def _path_of(self, node: ast.expr, is_holder: bool = False) -> str | None:
        """The dotted name of a variable or of a module's member, either of which may be evaluated twice."""
        if isinstance(node, ast.Attribute):
            path = self._path_of(node.value, is_holder=True)
            return path and f"{path}.{node.attr}"
        return node.id if isinstance(node, ast.Name) and (not is_holder or self._known.is_module(node)) else None

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if node in self._clocks:
            node.func = _helper("finished", self.visit(node.func))
            return node
        plain = self._known.is_plain(*node.args, *node.keywords)  # Then only the result needs a look.
        if self._needs_no_boundary(node, plain):
            return self.generic_visit(node)
        path = self._path_of(node.func)
        if path and path.count(".") > 1 and path.partition(".")[2].rpartition(".")[0] not in SUBMODULES:
            path = None  # A part of it may be an object with properties.
        place = f"{node.lineno}_{node.col_offset}_{node.end_lineno}_{node.end_col_offset}{self._cell}"
        site, parts = f"{HELPER_PREFIX}{path or word_of(node.func)}_{place}__", [*node.args, *node.keywords]
        has_calls = any(isinstance(x, ast.Call) for each in parts for x in ast.walk(each))
        outer, self._nested, makers = self._nested, 0, self._makers
        self.generic_visit(node)
        has_calls |= self._makers > makers
        self._sites[site] = callees.NOTHING if plain else callees.ANYTHING if has_calls else callees.VARIABLES
        inner, self._nested = self._nested, max(outer, self._nested + 1)
        if inner >= _MOST_NESTED or (found := self._guarded(node, site, path)) is None:
            return self._through_boundary(node, site)
        tests, direct = found
        return _choice(ast.BoolOp(ast.Or(), tests), direct, self._through_boundary(direct, site), node)

    def _guarded(self, node: ast.Call, site: str, path: str | None) -> tuple[list[ast.expr], ast.Call] | None:
        """The tests of which one shows that the call needs no boundary, and the call to make after them."""
        call, function, is_open = copy.copy(node), node.func, _field(site, "is_open")
        if path:
            known: ast.expr = ast.Compare(function, [ast.Is()], [_field(site, "known")])
            tests = [is_open, known] if "." in path else [known, is_open]  # A module's member is slow to look up.
            return [*tests, _helper("function", function, _load(site), ast.Constant(path))], call
        if (operand := self._operand(function.value if isinstance(function, ast.Attribute) else function)) is None:
            return None
        used, first = operand.before(node.args[0] if node.args else None)
        call.args = [first, *node.args[1:]] if node.args else []
        if not isinstance(function, ast.Attribute):
            call.func = used
            return [_helper("function", operand.tested), is_open], call
        self._called.add(name := function.attr)
        call.func = ast.copy_location(ast.Attribute(used, name, ast.Load()), function)
        known = _has_type_in(operand.tested, _field(method_guard(name), "known"))
        is_numpys = ast.Compare(_helper("type", operand.used), [ast.Is()], [_field(site, "receiver")])
        return [known, is_open, is_numpys, _helper("method", operand.used, ast.Constant(name))], call

    @staticmethod
    def _through_boundary(node: ast.Call, site: str) -> ast.expr:
        inner = ast.Call(_field(site, "call"), [node.func, *node.args], node.keywords)
        return ast.copy_location(ast.Call(ast.copy_location(inner, node), [], []), node)

    def _handed_over(self, node: ast.AST, field: str, helper: str) -> ast.AST:
        needs_look = not self._known.is_plain(getattr(node, field))
        self.generic_visit(node)
        if needs_look:
            if (operand := self._operand(value := getattr(node, field))) is None:
                setattr(node, field, _helper(helper, value))
            else:
                is_plain = operand.needs_no_helper(_has_type_in(operand.tested, _load(f"{HELPER_PREFIX}numbers__")))
                setattr(node, field, _choice(is_plain, operand.used, _helper(helper, operand.last_use()), value))
        return node

    def visit_Return(self, node: ast.Return | ast.Lambda) -> ast.AST:
        if self._known.returns_home(node):
            return self.generic_visit(node)
        return self._handed_over(node, "value" if isinstance(node, ast.Return) else "body", "return")

    visit_Lambda = visit_Return

    def visit_Yield(self, node: ast.Yield) -> ast.AST:
        return self._handed_over(node, "value", "yield")

    def _assignment(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign, targets: list[ast.expr]) -> ast.AST:
        parts = [part for target in targets for part in getattr(target, "elts", [target])]
        if any(isinstance(part, ast.Attribute) for part in parts):
            return self._handed_over(node, "value", "stored")
        if self._known.is_plain(node.value) and not isinstance(node, ast.AugAssign):
            self._discarded.update(targets)  # Like a result that is dropped, this needs no look.
        return self.generic_visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        return self._assignment(node, node.targets)

    def visit_AugAssign(self, node: ast.AugAssign | ast.AnnAssign) -> ast.AST:
        return self._assignment(node, [node.target])

    visit_AnnAssign = visit_AugAssign

    def _container(self, target: ast.expr, key: Any, may_gather: bool = False) -> tuple[ast.expr, Any]:
        """With `may_gather` the key is a name."""
        keys = [key] * may_gather
        if (operand := self._operand(target)) is None:
            return _helper("item", target, *keys), key
        is_own = _has_type_in(operand.tested, _load(f"{HELPER_PREFIX}plain__"))
        if may_gather:
            is_ours = _has_type_in(key, _load(f"{HELPER_PREFIX}ours__"))
            is_own = ast.BoolOp(ast.And(), [is_own, ast.UnaryOp(ast.Not(), is_ours)])
        used, key = operand.before(key)
        return _choice(operand.needs_no_helper(is_own), used, _helper("item", used, *keys), target), key

    def _runs_code(self, node: ast.AST) -> bool:
        """Whether it is a call, or may be a property of this module's, whose result may be an array."""
        is_call = isinstance(node, ast.Call) or (isinstance(node, ast.Attribute) and node.attr in self._methods)
        return is_call and not self._known.is_plain(node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        is_store = isinstance(node.ctx, ast.Store) and node not in self._discarded
        converts = not isinstance(node.ctx, ast.Del) and (is_store or not self._known.is_plain(node.slice))
        is_own, is_load = self._known.is_own(node.value), isinstance(node.ctx, ast.Load)
        is_grid = is_load and word_of(node.value) in _GRIDS
        self._makers += is_grid
        may_gather = self._has_arrays and is_load and getattr(node.slice, "id", None) not in (None, *self._counters)
        runs_code = not self._known.is_plain(node.slice) and any(map(self._runs_code, ast.walk(node.slice)))
        makers = self._makers
        self.generic_visit(node)
        if converts and not is_own:
            if runs_code or self._makers > makers:
                node.slice = _helper("key", ast.copy_location(_has_arrays(), node.slice), node.slice)
            node.value, node.slice = self._container(node.value, node.slice, may_gather)
        return _helper("result", ast.copy_location(ast.List([node], ast.Load()), node)) if is_grid else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_of_class = word_of(node.value) == "ndarray" and isinstance(node.ctx, ast.Load)
        is_of_class &= callable(vars(np.ndarray).get(node.attr)) and (node.attr[0] != "_" or node in self._callees)
        self.generic_visit(node)
        node.value = _helper("array_class", node.value) if is_of_class else node.value
        return node

    def _operation(self, node: Any, name: str | None, *operands: ast.expr) -> ast.AST:
        """An operator that may broadcast becomes a call, of a function that has no frame."""
        if not name or any(map(self._known.is_own, operands)) or not self._broadcasts.may_spread(*operands):
            return self.generic_visit(node)
        self._makers += 1
        pair = ast.Starred(_helper("spread", *map(self.visit, operands)), ast.Load())
        return ast.copy_location(ast.Call(_field(f"{HELPER_PREFIX}operator__", name), [pair], []), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        return self._operation(node, _OPERATORS.get(type(node.op)), node.left, node.right)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        operands = [node.left, *node.comparators]
        is_match = len(operands) == 2 and isinstance(node.ops[0], ast.Is | ast.IsNot | ast.Eq | ast.NotEq)
        if is_match and self._known.is_class(operands[1]):
            self._beside_own_class.add(node.left)
        if len(operands) == 2 and type(node.ops[0]) in _COMPARISONS:
            return self._operation(node, _COMPARISONS[type(node.ops[0])], *operands)
        is_own = list(map(self._known.is_own, operands))
        asks = isinstance(node.ops[-1], ast.In | ast.NotIn) and isinstance(operands[-1], ast.Name | ast.Attribute)
        self.generic_visit(node)
        if len(operands) == 2 and isinstance(node.ops[0], ast.Is | ast.IsNot) and not any(is_own):
            node.left, node.comparators = _identity(node.left, node.comparators[0]), [ast.Constant(True)]
        elif asks and not is_own[-1] and not self._known.is_plain(operands[-2]):
            node.comparators[-1], _ = self._container(node.comparators[-1], None)
        return node


def _is_preamble(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or (isinstance(statement, ast.ImportFrom) and statement.module == "__future__")


def _rewritten(module: ast.Module, source: bytes, path: str, is_script: bool, first: Rewrite | None) -> ast.Module:
    hooks = hooks_for(module, path, source)
    if first is not None:
        first(module, source, path)
    (rewriter := _Rewriter(module, is_script)).visit(module)
    hook_loops(module, hooks)
    if (start := next((each for each in module.body if not _is_preamble(each)), None)) is not None:
        names: tuple[Any, ...] = rewriter.declarations()
        call = ast.Call(_load(f"{HELPER_PREFIX}declare__"), [ast.Constant(part) for part in names], [])
        module.body.insert(
            module.body.index(start), ast.fix_missing_locations(ast.copy_location(ast.Expr(call), start))
        )
    return module


def note_module(source: bytes, path: str, is_script: bool = False, first: Rewrite | None = None) -> Any:
    """Keep the text for the compilers, and give the function that rewrites its tree."""
    note_rewriting(
        path, source, rewrite := partial(_rewritten, source=source, path=path, is_script=is_script, first=first)
    )
    return rewrite


def compile_rewritten(source: bytes, path: str, is_script: bool = False, first: Rewrite | None = None) -> CodeType:
    """`first` is another tool's rewriting. Its `repr` tells the disk cache all that it depends on."""
    code = cached_code(source, path, note_module(source, path, is_script, first), variant=(is_script, first))
    note_original(code, source)
    return code


def _rewritten_cell(module: ast.Module, source: str, path: str, with_loops: bool) -> tuple[Any, ...]:
    """Earlier cells may have bound any name, even a builtin's."""
    hooks, tree = hooks_for(module, path, source) if with_loops else {}, ast.Interactive(module.body)
    (rewriter := _Rewriter(tree, is_script=False, cell=f"_{checksum_of(source)}")).visit(tree)
    hook_loops(module, hooks)
    return rewriter.declarations()


def rewrite_cell(module: ast.Module, source: str, path: str, namespace: dict[str, Any], with_loops: bool) -> None:
    """In place. Loops can be compiled only if the cell's variables are globals."""
    note_rewriting(path, source, rewrite := partial(_rewritten_cell, source=source, path=path, with_loops=with_loops))
    HELPERS[f"{HELPER_PREFIX}declare__"](*rewrite(module), namespace=namespace)


def rewrite_function(definition: ast.FunctionDef, namespace: dict[str, Any]) -> ast.FunctionDef:
    """A rewritten copy of a function that is made at run time, to be run with a rewritten module's globals.

    The definition is left as it is, so it may share nodes with other trees. Its guards are added to the namespace.
    """
    holder = ast.Interactive([ast.fix_missing_locations(_copied(definition))])
    (rewriter := _Rewriter(holder, is_script=False)).visit(holder)
    HELPERS[f"{HELPER_PREFIX}declare__"](*rewriter.declarations(), namespace=namespace)
    (rewritten,) = ast.fix_missing_locations(holder).body
    assert isinstance(rewritten, ast.FunctionDef)
    return rewritten


def _copied(node: Any) -> Any:
    """Unlike `copy.deepcopy`, this gives a node that appears twice two copies."""
    if not isinstance(node, ast.AST):
        return list(map(_copied, node)) if isinstance(node, list) else node
    return ast.copy_location(type(node)(**{name: _copied(value) for name, value in ast.iter_fields(node)}), node)
