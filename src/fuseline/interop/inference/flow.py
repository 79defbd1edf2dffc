"""Follow a module's objects through its variables, containers, attributes and calls, in no particular order.

Each rule lists a case that it is sure of. In all others the operands escape and the result is foreign, which costs a
test at run time and never a result. Other modules may use a module's globals, but a script's are its own.
"""

import ast
import builtins
import math
from collections import defaultdict
from collections.abc import Iterable
from types import GeneratorType
from typing import Any

from fuseline.arrays.kinds import SUBMODULES
from fuseline.interop.inference.heap import (
    BASES,
    FOREIGN,
    ITEMS,
    NOTHING,
    PLAIN,
    RESULT,
    Heap,
    Kind,
    Object,
    Objects,
    of_instances,
)
from fuseline.interop.inference.scopes import FUNCTIONS, Function, Scopes, bound_by, parameters_of, words_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


HELPER_PREFIX = "__fuseline_"
SEEING_LOCALS = _names("locals vars dir eval exec f_locals")
# With one of these, a script may get at its globals in a way that its text does not show.
_SEEING_GLOBALS = SEEING_LOCALS | _names("* globals __globals__ f_globals modules __main__ import_module __import__")
_SEEING_GLOBALS |= _names("timeit cProfile doctest fire pdb breakpoint interact inspect IPython get_objects")
_BUILTINS = frozenset(dir(builtins)) - {"bytes", "bytearray", "memoryview"}  # Those three look at an array's memory.
_GIVING_PLAIN = _names("len int float bool str repr ord chr hash id range isinstance print any all format")
_OF_NUMBERS = _names("abs min max sum round pow divmod")
_COLLECTING = _names("list tuple set frozenset sorted reversed iter")
# Numbers, and functions that give numbers for numbers. Those count as plain too.
_PLAIN_MEMBERS: dict[object, frozenset[str]] = {
    "math": frozenset(name for name in dir(math) if name[0] != "_"),
    "random": _names("random uniform gauss randint randrange expovariate"),
    "time": _names("time perf_counter process_time monotonic"),
}
_PLAIN_FIELDS = _names("real imag start stop step")
_PLAIN_ATTRIBUTES = frozenset(name for kind in (int, float, complex, str, bytes, range) for name in dir(kind))
_TEXT_METHODS = _names("upper lower strip lstrip rstrip replace join startswith endswith find count format")
_PUTTING = _names("append add insert setdefault")
_TAKING = _names("get pop setdefault")
_LOOKING = _names("clear remove discard index count sort reverse")
_CONTAINERS: tuple[type, ...] = (list, dict, set, GeneratorType, type({}.keys()))
_CONTAINER_ATTRIBUTES = frozenset(name for kind in _CONTAINERS for name in dir(kind))
# Python calls any other special method with operands that the text does not show, so its class escapes.
_HARMLESS_SPECIALS = frozenset(f"__{name}__" for name in ("init", "slots", "repr", "str", "len", "bool"))
_UNKNOWN = (Kind.FOREIGN, Kind.MODULE, Kind.BUILTIN)


def _is_special(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _one(kind: Kind, origin: object) -> Objects:
    return frozenset((Object(kind, origin),))


def _union(sets: Iterable[Objects]) -> Objects:
    return NOTHING.union(*sets)


class Flow:
    """Of a module, or of any other tree, whose globals are then unknown. Its questions are about the tree as it was."""

    def __init__(self, tree: ast.Module | ast.Interactive, is_script: bool) -> None:
        self.words, self._scopes, self._heap = words_in(tree), Scopes(tree), Heap(tree)
        self._sees_builtins = isinstance(tree, ast.Module) and "*" not in self.words
        self._shares_globals = not (is_script and self.words.isdisjoint(_SEEING_GLOBALS))
        self._shares_locals = not self.words.isdisjoint(SEEING_LOCALS)
        self._values: dict[ast.AST, Objects] = {}
        self._foreign_calls: set[ast.AST] = set()
        self._started: set[ast.AST] = set()
        self._by_member: dict[str, list[Object]] = defaultdict(list)  # the classes that define a name
        self._functions: list[Function] = []
        self._suspending: set[ast.AST] = set()  # generators and coroutines
        for node, scope in self._scopes.around.items():
            if isinstance(node, FUNCTIONS):
                self._functions.append(node)
            if isinstance(node, ast.Yield | ast.YieldFrom | ast.AsyncFunctionDef):
                self._suspending.add(node if isinstance(node, ast.AsyncFunctionDef) else scope)
            if isinstance(scope, ast.ClassDef) and (name := bound_by(node)) and name != "__init__":
                self._by_member[name].append(Object(Kind.CLASS, scope))
        self._solve()
        # What the text never calls is there for others to call. Its callees may then turn out to be called.
        for function in sorted(self._functions, key=lambda node: -getattr(node, "lineno", 0)):
            if function not in self._started:
                self._heap.escape(_one(Kind.FUNCTION, function))
                self._start(function)
                self._solve()

    def is_plain(self, *nodes: ast.AST | None) -> bool:
        """Whether the boundary would leave each as it is."""
        pending, seen = [self._values.get(node, FOREIGN) or FOREIGN for node in nodes if node], set[Object]()
        while pending:
            for each in pending.pop() - seen:
                seen.add(each)
                if each.kind is Kind.CONTAINER:
                    pending.append(self._heap.read((each.origin, ITEMS)))
                elif each.kind not in (Kind.PLAIN, Kind.INSTANCE):
                    return False
        return True

    def is_own(self, node: ast.AST) -> bool:
        """Whether it is no array and no library's object, whatever it may hold."""
        return all(each.kind not in _UNKNOWN for each in self._values.get(node) or FOREIGN)

    def is_module(self, node: ast.AST) -> bool:
        return all(each.kind is Kind.MODULE for each in self._values.get(node) or FOREIGN)

    def is_class(self, node: ast.AST) -> bool:
        """Whether it is one that the text defines."""
        return all(each.kind is Kind.CLASS for each in self._values.get(node) or FOREIGN)

    def calls_own(self, node: ast.Call) -> bool:
        return bool(self._values.get(node.func)) and node not in self._foreign_calls

    def returns_home(self, node: ast.Return | ast.Lambda) -> bool:
        """Whether only the text itself calls the function."""
        return not self._heap.has_escaped(node if isinstance(node, ast.Lambda) else self._scopes.around[node])

    def _solve(self) -> None:
        heap = self._heap
        heap.settle()
        while heap.stale:
            heap.reader = unit = next(iter(heap.stale))
            del heap.stale[unit]
            if isinstance(unit, ast.Lambda):
                heap.add((unit, RESULT), self._value(unit.body))
            else:
                self._run(unit.body)  # type: ignore[attr-defined]
            heap.settle()

    def _start(self, function: Function) -> None:
        if function not in self._started:
            self._started.add(function)
            self._heap.stale[function] = None
            if not isinstance(function, ast.Lambda):
                self._heap.add((function, RESULT), PLAIN)  # It may fall off its end.

    def _lost(self, *operands: Objects) -> Objects:
        for objects in operands:
            self._heap.escape(objects)
        return FOREIGN

    def _is_unknown(self, each: Object) -> bool:
        """Whether an operator on it may run code that we cannot see."""
        return each.kind in _UNKNOWN or (each.kind >= Kind.CLASS and self._heap.has_escaped(each.origin))

    def _container(self, origin: object, items: Objects) -> Objects:
        self._heap.add((origin, ITEMS), items)
        return _one(Kind.CONTAINER, origin)

    def _items(self, objects: Objects) -> Objects:
        found = objects & PLAIN
        for each in objects:
            if each.kind is Kind.CONTAINER:
                found |= self._heap.read((each.origin, ITEMS))
            elif self._is_unknown(each):
                found |= FOREIGN
        return found

    def _put(self, holders: Objects, items: Objects) -> None:
        for each in holders:
            if each.kind is Kind.CONTAINER:
                self._heap.add((each.origin, ITEMS), items)
            elif self._is_unknown(each):
                self._lost(items)

    def _variable(self, name: str, scope: ast.AST, is_own: bool = True) -> Objects:
        if (owner := self._scopes.owner(name, scope, is_own)) is None:
            is_known = name.startswith(HELPER_PREFIX) or (self._sees_builtins and name in _BUILTINS)
            return _one(Kind.BUILTIN, name) if is_known and not (_is_special(name) and name in _BUILTINS) else FOREIGN
        found = self._heap.read((owner, name))
        self._share(owner, name, found)
        if isinstance(owner, ast.ClassDef):  # Its body reads the global for as long as its own name is unbound.
            return found | self._variable(name, self._scopes.root)
        return found

    def _share(self, owner: ast.AST | None, name: str, objects: Objects) -> None:
        """Others are trusted not to replace a module that has been imported."""
        is_shared = self._shares_globals if owner in (self._scopes.root, None) else self._shares_locals
        if is_shared and any(each.kind is not Kind.MODULE for each in objects or FOREIGN):
            self._heap.open((owner, name))

    def _set_variable(self, name: str, scope: ast.AST, objects: Objects) -> None:
        owner = self._scopes.owner(name, scope)
        self._heap.add((owner, name), objects)
        self._share(owner, name, objects)
        if isinstance(owner, ast.ClassDef):
            self._set_member(owner, name, objects)

    def _set_member(self, cls: object, name: str, objects: Objects) -> None:
        self._heap.add((cls, name), objects)
        if _is_special(name) and name not in _HARMLESS_SPECIALS:
            self._lost(_one(Kind.CLASS, cls))
        elif _is_special(name) and name != "__init__":
            self._member(Object(Kind.INSTANCE, cls), name)

    def _lineage(self, cls: object) -> list[object]:
        found = [cls]
        for each in found:
            found += [x.origin for x in self._heap.read((each, BASES)) if x.origin and x.origin not in found]
        return found

    def _member(self, holder: Object, name: str) -> Objects:
        """What the classes of an object have by that name. A descriptor that we cannot see gets the object."""
        found: set[Object] = set()
        for each in _union(self._heap.read((cls, name)) for cls in self._lineage(holder.origin)):
            if self._is_unknown(each):
                found |= self._lost(frozenset((holder,)))
            if each.kind is Kind.FUNCTION and holder.kind is Kind.INSTANCE:
                function: Any = each.origin
                for parameter in parameters_of(function)[:1]:
                    self._give(function, parameter, frozenset((holder,)))
                each = Object(Kind.METHOD, function)
            found.add(each)
        return frozenset(found)

    def _attribute(self, holders: Objects, name: str) -> Objects:
        found = NOTHING
        for each in holders:
            if each.kind >= Kind.CLASS and (name == "__init__" or not _is_special(name)) and name != "mro":
                found |= self._member(each, name) | self._heap.read((each.origin, of_instances(name)))
            elif name in (_PLAIN_FIELDS if each.kind is Kind.PLAIN else _PLAIN_MEMBERS.get(each.origin, ())):
                found |= PLAIN
            elif each.kind is not Kind.PLAIN or name in _PLAIN_ATTRIBUTES or _is_special(name):
                if each.kind is not Kind.CONTAINER or name in _CONTAINER_ATTRIBUTES or _is_special(name):
                    found |= self._lost(frozenset((each,)))
                if each.kind is Kind.FOREIGN:  # A pickle may hold an instance of a class that never escaped.
                    self._heap.escape(self._by_member.get(name, ()))
        return found

    def _assign(self, target: ast.AST, objects: Objects) -> None:
        match target:
            case ast.Name(name):
                self._set_variable(name, self._scopes.around[target], objects)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, self._items(objects))
            case ast.Starred(inner):
                self._assign(inner, self._container(target, objects))
            case ast.Subscript(holder, key):
                keys = self._value(key)
                may_be_slice = isinstance(key, ast.Slice) or any(each.kind in _UNKNOWN for each in keys)
                self._put(self._value(holder), keys | objects | (self._items(objects) if may_be_slice else NOTHING))
            case ast.Attribute(holder, name):
                for each in self._value(holder):
                    if each.kind is Kind.CLASS:
                        self._set_member(each.origin, name, objects)
                    elif each.kind is Kind.INSTANCE and not _is_special(name):
                        self._heap.add((each.origin, of_instances(name)), objects)
                        self._member(each, name)
                    else:
                        self._lost(objects, frozenset((each,)))

    def _run(self, statements: Iterable[ast.AST]) -> None:
        for node in statements:
            self._execute(node)

    def _execute(self, node: ast.AST) -> None:
        scope = self._scopes.around.get(node, self._scopes.root)
        match node:
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values) and not any(
                isinstance(part, ast.Starred) for part in (*targets, *values)
            ):
                self._value(node.value)
                for target, value in zip(targets, values, strict=True):
                    self._assign(target, self._values[value])
            case ast.Assign(targets, value):
                objects = self._value(value)
                for target in targets:
                    self._assign(target, objects)
            case ast.AnnAssign(target, _, optional):
                self._assign(target, self._value(optional))
            case ast.AugAssign(target, _, value):
                left, right = self._value(target), self._value(value)
                self._put(left, (items := self._items(right)) | self._items(items) if left - PLAIN else NOTHING)
                self._assign(target, self._operation(left, right))
            case ast.For(target, iterable) | ast.comprehension(target, iterable):
                self._assign(target, self._items(self._value(iterable)))
                self._run(node.ifs if isinstance(node, ast.comprehension) else [*node.body, *node.orelse])
            case ast.If() | ast.While() | ast.Expr() | ast.Try() | ast.Delete():
                self._run(ast.iter_child_nodes(node))
            case ast.Assert(test, message):
                self._value(test)
                self._lost(self._value(message))
            case ast.Return(optional):
                self._heap.add((scope, RESULT), self._value(optional))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                made = self._class(node) if isinstance(node, ast.ClassDef) else self._function(node)
                decorators = list(map(self._value, node.decorator_list))
                self._set_variable(name, scope, self._lost(made, *decorators) if decorators else made)
            case ast.Import(aliases):
                for alias in aliases:
                    self._set_variable(str(bound_by(alias)), scope, _one(Kind.MODULE, alias.name))
            case ast.ImportFrom(module, aliases, level):
                for alias in aliases:
                    found = FOREIGN if level else self._attribute(_one(Kind.MODULE, module), alias.name)
                    if not level and module == "numpy" and alias.name in SUBMODULES:
                        found = _one(Kind.MODULE, f"numpy.{alias.name}")
                    self._set_variable(str(bound_by(alias)), scope, found)
            case ast.expr():
                self._value(node)
            case _:
                self._unknown(node)

    def _unknown(self, node: ast.AST) -> Objects:
        if not isinstance(node, ast.expr) and (name := bound_by(node)):
            self._set_variable(name, self._scopes.around[node], FOREIGN)
        for child in ast.iter_child_nodes(node):
            if isinstance(getattr(child, "ctx", None), ast.Store):
                self._assign(child, FOREIGN)
            elif isinstance(child, ast.expr):
                self._lost(self._value(child))
            else:
                self._execute(child)
        return FOREIGN

    def _function(self, node: Function) -> Objects:
        given, made = node.args, _one(Kind.FUNCTION, node)
        positional = [*given.posonlyargs, *given.args][::-1]
        defaults = [*zip(positional, given.defaults[::-1], strict=False)]
        for parameter, default in (*defaults, *zip(given.kwonlyargs, given.kw_defaults, strict=True)):
            self._give(node, parameter, self._value(default))
        if node in self._suspending or self._shares_locals:
            self._lost(made)
        # Python calls a special method, such as `__repr__`, with no call in the text.
        if self._heap.has_escaped(node) or (_is_special(name := getattr(node, "name", "")) and name != "__init__"):
            self._start(node)
        return made

    def _class(self, node: ast.ClassDef) -> Objects:
        made, bases = _one(Kind.CLASS, node), _union(map(self._value, node.bases)) - _one(Kind.BUILTIN, "object")
        known = frozenset(base for base in bases if base.kind is Kind.CLASS)
        self._heap.add((node, BASES), known)
        self._run(node.body)
        if node.keywords or bases != known:
            return self._lost(made, bases, *map(self._value, node.keywords))
        if any(map(self._is_unknown, known)):
            self._lost(made)
        for name in _HARMLESS_SPECIALS - {"__init__"}:
            self._member(Object(Kind.INSTANCE, node), name)
        return made

    def _operation(self, *operands: Objects) -> Objects:
        """A container that an operator makes counts as each of those that it was made from."""
        if any(map(self._is_unknown, both := _union(operands))):
            return self._lost(both)
        containers = frozenset(each for each in both if each.kind is Kind.CONTAINER)
        return containers | PLAIN if not containers or operands[0] & PLAIN else containers

    def _computed(self, operands: Objects) -> Objects:
        """What a function of numbers gives for these."""
        return self._lost(operands) if any(map(self._is_unknown, operands | self._items(operands))) else PLAIN

    def _value(self, node: ast.AST | None) -> Objects:
        if node is None:
            return NOTHING
        found = self._values[node] = self._evaluate(node) | self._values.get(node, NOTHING)
        return found

    def _evaluate(self, node: ast.AST) -> Objects:
        match node:
            case ast.Name(name):
                return self._variable(name, self._scopes.around[node])
            case ast.Constant():
                return PLAIN
            case ast.Attribute(holder, name):
                return self._attribute(self._value(holder), name)
            case ast.Call():
                return self._call(node)
            case ast.BinOp(left, _, right):
                return self._operation(self._value(left), self._value(right))
            case ast.JoinedStr() | ast.FormattedValue() | ast.UnaryOp(ast.Not()):
                self._run(ast.iter_child_nodes(node))
                return PLAIN
            case ast.UnaryOp(_, operand):
                return self._operation(self._value(operand))
            case ast.Compare(left, operators, others):
                operands = _union(map(self._value, (left, *others)))
                asks = all(isinstance(each, ast.Is | ast.IsNot) for each in operators)
                return PLAIN if asks or not any(map(self._is_unknown, operands)) else self._lost(operands)
            case ast.Subscript(holder, key):
                holders, keys = self._value(holder), self._value(key)
                if any(map(self._is_unknown, holders)):
                    self._lost(keys)
                may_be_slice = isinstance(key, ast.Slice) or any(each.kind in _UNKNOWN for each in keys)
                return self._items(holders) | (holders if may_be_slice else NOTHING)
            case ast.Slice(lower, upper, step):
                bounds = _union(map(self._value, (lower, upper, step)))
                return PLAIN if bounds <= PLAIN else self._lost(bounds)
            case ast.BoolOp(_, values):
                return _union(map(self._value, values))
            case ast.IfExp(test, first, second):
                self._value(test)
                return self._value(first) | self._value(second)
            case ast.NamedExpr(target, value):
                self._assign(target, objects := self._value(value))
                return objects
            case ast.Starred(value):
                return self._items(self._value(value))
            case ast.keyword(label, value):
                return self._value(value) if label else self._items(self._value(value))
            case ast.List(parts) | ast.Tuple(parts) | ast.Set(parts):
                return self._container(node, _union(map(self._value, parts)))
            case ast.Dict(labels, values) if None not in labels:
                return self._container(node, _union(map(self._value, (*labels, *values))))
            case ast.ListComp(item, loops) | ast.SetComp(item, loops) | ast.GeneratorExp(item, loops):
                self._run(loops)
                return self._container(node, self._value(item))
            case ast.DictComp(key, item, loops):
                self._run(loops)
                return self._container(node, self._value(key) | self._value(item))
            case ast.Lambda():
                return self._function(node)
        return self._unknown(node)

    def _call(self, node: ast.Call) -> Objects:
        given, found = list(map(self._value, (*node.args, *node.keywords))), NOTHING
        if isinstance(function := node.func, ast.Attribute):
            holders = self._value(function.value)
            results = {each: self._builtin_method(node, each, function.attr, given) for each in holders}
            found = _union(filter(None, results.values()))
            callees = self._attribute(frozenset(each for each in holders if results[each] is None), function.attr)
            self._values[function] = callees | holders
        else:
            callees = self._value(function)
        for each in callees:
            if each.kind in (Kind.FUNCTION, Kind.METHOD):
                found |= self._enter(each, node, given)
            elif each.kind is Kind.CLASS and not self._is_unknown(each):
                found |= (made := _one(Kind.INSTANCE, each.origin))
                for constructor in self._attribute(made, "__init__"):
                    self._enter(constructor, node, given)
            elif each.kind is Kind.BUILTIN:
                found |= self._builtin(node, str(each.origin), given)
            elif each.kind is Kind.PLAIN:
                found |= self._computed(_union(given))
            elif self._is_unknown(each):
                self._foreign_calls.add(node)
                found |= self._lost(*given)
        return found

    def _give(self, function: Function, parameter: ast.arg, objects: Objects) -> None:
        if parameter is function.args.vararg or parameter is function.args.kwarg:
            objects = self._container(parameter, objects | PLAIN)
        self._heap.add((function, parameter.arg), objects)

    def _enter(self, callee: Object, node: ast.Call, given: list[Objects]) -> Objects:
        if not isinstance(function := callee.origin, FUNCTIONS) or callee.kind is Kind.CONTAINER:
            self._foreign_calls.add(node)
            return self._lost(*given)
        self._start(function)
        parameters, declared = parameters_of(function), function.args
        positional = [*declared.posonlyargs, *declared.args][callee.kind is Kind.METHOD :]
        rest = list(filter(None, (declared.vararg, declared.kwarg)))
        for parameter in rest:
            self._give(function, parameter, NOTHING)
        is_spread = any(isinstance(argument, ast.Starred) for argument in node.args)
        for place, argument in enumerate((*node.args, *node.keywords)):
            if not isinstance(argument, ast.keyword):
                takers = positional + rest if is_spread else positional[place : place + 1] or rest
            else:
                takers = [each for each in parameters if argument.arg in (each.arg, None)] + rest
            for parameter in takers:
                self._give(function, parameter, given[place])
        return FOREIGN if function in self._suspending else self._heap.read((function, RESULT))

    def _builtin(self, node: ast.Call, name: str, given: list[Objects]) -> Objects:
        together = _union(given)
        if name.startswith(HELPER_PREFIX):  # One that wraps a loop's iterable gives the same items.
            return together
        if name == "super" and not given and isinstance(function := self._scopes.around[node], FUNCTIONS):
            first = [*function.args.posonlyargs, *function.args.args][:1]  # It has the members of all its classes.
            return _union(self._heap.read((function, parameter.arg)) for parameter in first)
        if name in _GIVING_PLAIN and not any(keyword.arg in ("file", None) for keyword in node.keywords):
            return PLAIN
        if not node.keywords:
            if name in _COLLECTING and len(given) < 2:
                return self._container(node, self._items(together))
            if name in ("zip", "enumerate"):
                return self._container(node, self._container((node, name), self._items(together) | PLAIN))
            if name in _OF_NUMBERS:  # The result may be an argument, or an item of the only one.
                items = self._items(together)
                return self._computed(together) | items | (together if len(given) > 1 else NOTHING)
        return self._lost(together)

    def _builtin_method(self, node: ast.Call, holder: Object, name: str, given: list[Objects]) -> Objects | None:
        """None if there is no rule for it."""
        holders, together = frozenset((holder,)), _union(given)
        if holder.kind is Kind.PLAIN and name in _TEXT_METHODS:
            return PLAIN
        if holder.kind is not Kind.CONTAINER or name not in _CONTAINER_ATTRIBUTES:
            return None
        if node.keywords:
            return self._lost(holders, together)
        if name in _PUTTING or name == "extend":
            self._put(holders, self._items(together) if name == "extend" else together)
        elif name in ("copy", "keys", "values"):
            return holders
        elif name == "items":
            return self._container(node, self._container((node, name), self._items(holders)))
        elif name not in _TAKING and name not in _LOOKING:
            return self._lost(holders, together)
        return PLAIN | (self._items(holders) | together if name in _TAKING else NOTHING)
