"""Calls. The program's own functions are inlined, those that have forms take them, and the rest are call-outs."""

from __future__ import annotations

import ast
import random
import sys
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np

from fuseline.arrays.kinds import namesakes
from fuseline.config import get_config
from fuseline.graph.ops.scalar import I32, I64
from fuseline.guards import Opaque
from fuseline.interop.boundary import HELPERS
from fuseline.interop.loop_hooks import HOOKS, names_in
from fuseline.loops.forms import draws, functions, objects
from fuseline.loops.model.values import (
    MISSING,
    NONE,
    Elements,
    Group,
    Method,
    Number,
    Object,
    Selected,
    Static,
    Unsupported,
    Value,
)
from fuseline.loops.model.variables import choices_of
from fuseline.loops.walk import syntax
from fuseline.loops.walk.boxing import example_of
from fuseline.loops.walk.callouts import Reach
from fuseline.loops.walk.context import Local, Scope
from fuseline.loops.walk.entry import is_global_draw, is_programs
from fuseline.loops.walk.expressions import CONTAINERS, Expressions, is_data, operand_nodes
from fuseline.loops.walk.syntax import Source, operand_name

_NUMPY_CALL_NS = 1500  # to reach one of NumPy's functions through ours
_DEEPEST = 12  # of functions inside each other
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CHANGE_AN_ARRAY = frozenset(("resize", "setflags", "tofile", "dump"))
_LOOK_AT_ITEMS = frozenset(("sort", "index", "count", "remove"))
_KNOWN_RESULTS: dict[Any, Any] = {len: 1, int: 1, float: 1.0, bool: True, isinstance: True, str: "", print: None}
# For a comprehension and for what takes one: the start, the step for each `item`, and the end.
_FOLDS = {
    "list": ("{result} = []", "{result}.append({item})", "return {result}"),
    "sum": ("{result} = 0", "{result} = {result} + {item}", "return {result}"),
    "any": ("pass", "if {item}: return True", "return False"),
    "all": ("pass", "if not {item}: return False", "return True"),
    **{
        name: (
            "{seen} = 0",
            f"if not {{seen}} or {{item}} {sign} {{result}}: {{result}}, {{seen}} = {{item}}, 1",
            f"return {{result}} if {{seen}} else {name}(())",
        )
        for name, sign in (("min", "<"), ("max", ">"))
    },
}
_FOLDING: dict[Any, str] = {function: function.__name__ for function in (sum, any, all, min, max)}


def _real(value: Value) -> Any:
    """NumPy's own function in place of ours, if it is a constant."""
    found = (
        value.value
        if isinstance(value, Static)
        else value.example
        if isinstance(value, Object) and value.place
        else None
    )
    return namesakes.get(id(found), found)


def _called(form: Any, first: Any, args: Sequence[Value], options: Mapping[str, Value]) -> Value:
    try:
        return form(first, *args, **options)  # type: ignore[no-any-return]
    except TypeError as error:
        if error.__traceback__ is None or error.__traceback__.tb_next is not None:
            raise
        raise Unsupported("a call with these arguments") from None


class Calls(Expressions):
    @abstractmethod
    def block(self, parent: Any, field: str) -> bool: ...

    def _callee(self, node: ast.expr) -> Value:
        if not isinstance(node, ast.Attribute):
            return self.operands([node])[0]
        scope = self.scope
        outside, scope.own = scope.own, len(scope.pending)
        (receiver,) = self.operands([node.value])
        try:
            with self.attempt():
                found = self.member(node, receiver)
        except Unsupported:
            found = Method(scope.pending[-1][1], node.attr)
        scope.pending[scope.own :], scope.own = [[node, found]], outside
        return found

    def is_errstate(self, node: ast.expr) -> bool:
        is_a_name = isinstance(node.value if isinstance(node, ast.Attribute) else node, ast.Name)
        return is_a_name and isinstance(found := self.value(node), Static) and _real(found) is np.errstate

    def _Call(self, node: ast.Call) -> Value:
        first, rest = len(self.scope.pending), list(operand_nodes(node))[1:]
        callee = self._callee(node.func)
        is_plain = rest == [*node.args, *(each.value for each in node.keywords if each.arg)]
        folding = (
            _FOLDING.get(_real(callee))
            if isinstance(callee, Static) and type(callee.value) is BuiltinFunctionType
            else None
        )
        if folding and is_plain and len(node.args) == 1 == len(rest) and _is_folded(node.args[0]):
            return self.natively(
                node, partial(self.comprehension, node, node.args[0], folding), partial(self.as_a_whole, node)
            )
        if any(isinstance(each, ast.GeneratorExp) for each in node.args):
            return self.as_a_whole(node)
        self.operands(rest)
        callee, *values = [value for _, value in self.scope.pending[first:]]

        def native() -> Value:
            if not is_plain:
                raise Unsupported("a call that unpacks its arguments")
            options = {
                str(each.arg): value for each, value in zip(node.keywords, values[len(node.args) :], strict=True)
            }
            return self._call(node, callee, values[: len(node.args)], options)

        return self.natively(node, native, partial(self._call_in_python, node, callee, values))

    def _call(self, node: ast.Call, callee: Value, args: Sequence[Value], options: Mapping[str, Value]) -> Value:
        code, real = self.code, _real(callee)
        if isinstance(callee, Method):
            return self._call_method(node, callee, args, options)
        if method := self.special(callee, "__call__"):
            return self.inline(node, method, [callee, *args], options)
        if isinstance(callee, Static) and type(real) is FunctionType and is_programs(real):
            return self.inline(node, callee, args, options)
        if isinstance(callee, Static) and isinstance(real, type) and is_programs(real):
            return self._construct(node, real, args, options)
        if isinstance(callee, Static) and is_global_draw(real):
            bits = draws.Bits(code, "legacy", lambda _: np.random.mtrand.get_bit_generator())
            return self._effect(node, draws.form_of(real.__name__, True), bits, args, options)
        if real is len and len(args) == 1 and (method := self.special(args[0], "__len__")):
            raise Unsupported("the length of the program's object")
        if (form := functions.FUNCTIONS.get(real) if isinstance(callee, Static) and real.__hash__ else None) is None:
            raise Unsupported(f"a call of {getattr(real, '__name__', 'an object')}")
        if functions.writes_its_output(real, len(args), options):
            return self._effect(node, form, code, args, options)
        code.charge(50)
        code.charge_ours(_NUMPY_CALL_NS * (getattr(real, "__module__", "") not in ("builtins", "math")))
        return _called(form, code, args, options)

    def _construct(self, node: ast.Call, cls: type, args: Sequence[Value], options: Mapping[str, Value]) -> Value:
        code, reads, scope = self.code, self.entry.reads, self.scope
        new, start, end = (reads.class_attribute(cls, name) for name in ("__new__", "__init__", "__del__"))
        if type(cls) is not type or end or not new or new.value is not object.__new__ or not start:
            raise Unsupported("making this object")
        if type(start.value) is not FunctionType or not syntax.returns_nothing(syntax.function_source(start.value)):
            raise Unsupported("making this object")
        address = code.call("PyObject_CallOneArg", I64, code.object(object.__new__), code.object(cls))
        example = self.examples.setdefault((scope.key, node), object.__new__(cls))
        made, source = Object(objects.owned(code, address), cls, example), syntax.constructor(node, scope.source)
        code.charge(200, 80)
        bound = {operand_name(n, node).id: value for n, value in enumerate((made, *args, *options.values()))}
        return self._enter(node, Scope(source, (scope.key, node), scope.globals, {}, scope, scope.function), bound)

    def _effect(
        self, node: ast.AST, form: Any, first: Any, args: Sequence[Value], options: Mapping[str, Value]
    ) -> Value:
        self.before_effect()
        return self.save(node, _called(form, first, args, options))

    def _call_method(
        self, node: ast.Call, method: Method, args: Sequence[Value], options: Mapping[str, Value]
    ) -> Value:
        code, receiver, name = self.code, method.receiver, method.name
        if method.function is not None:
            return self.inline(node, method.function, [receiver, *args], options)
        if isinstance(receiver, Elements | Selected) and (form := functions.ARRAY_METHODS.get(name)):
            return (partial(self._effect, node) if name == "fill" else _called)(form, code, [receiver, *args], options)
        if isinstance(real := _real(receiver), np.ufunc) and (form := functions.ufunc_method(real, name)):
            return _called(form, code, args, options)
        if (
            isinstance(receiver, Object)
            and receiver.type is list
            and name == "append"
            and len(args) == 1
            and not options
        ):
            return self._append(node, receiver, args[0])
        if isinstance(receiver, Object) and receiver.place and _is_numpys(receiver.type, np.random.Generator):
            number = self.entry.index_of(receiver.place.variable)
            bits = draws.Bits(code, number, lambda session: session.found[number].bit_generator)
            return self._effect(node, draws.form_of(name, False), bits, args, options)
        raise Unsupported(f"the method {name}")

    def _append(self, node: ast.Call, items: Object, value: Value) -> Value:
        code, value = self.code, self.kept(node.args[0], value)
        if any(items.example is made for made in self.examples.values()) and len(items.example) < 2:
            with suppress(Unsupported):
                items.example.extend([example_of(value)] * 2)
                self.variables.is_settled = False
        self.before_effect()
        code.charge(30, 10)
        objects.succeeded(
            code, code.call("PyList_Append", I32, items.address.expr, self.boxed(node, value).address.expr).eq(0)
        )
        return self.save(node, NONE)

    def _call_in_python(self, node: ast.Call, callee: Value, values: Sequence[Value]) -> Value:
        real, are_data = _real(callee), all(map(is_data, values))
        receiver, name = (callee.receiver, callee.name) if isinstance(callee, Method) else (None, "")
        generator = (
            getattr(real, "__self__", None)
            if type(real) in (MethodType, BuiltinFunctionType)
            else getattr(receiver, "example", None)
        )
        reach, example = (
            Reach.ANYTHING,
            next((found for known, found in _KNOWN_RESULTS.items() if known is real), MISSING),
        )
        if isinstance(generator, _GENERATORS) and not is_programs(type(generator)) and are_data:
            reach, example = Reach.CONTAINERS, _example_draw(generator, name or real.__name__, node, values)
            if isinstance(callee, Static) and get_config().random_stream == "numpy":
                reach, callee = Reach.OPERANDS if example is not MISSING else reach, Static(real)
        elif real is id and not all(isinstance(value, Object | Static) for value in values):
            raise Opaque("it asks for the id of a value, which native code does not keep")
        elif real is type and len(values) == 1 and HOOKS in self.scope.globals:
            callee = Static(_scripts_type)
        elif (
            real is not type
            and are_data
            and is_data(callee)
            and name not in _CHANGE_AN_ARRAY
            and not isinstance(receiver, Object)
        ):
            reach, callee = Reach.OPERANDS, Static(real) if isinstance(callee, Static) else callee
        elif name in _CHANGE_AN_ARRAY and isinstance(receiver, Elements):
            raise Unsupported("a change to an array's layout")
        elif are_data and real is print:
            reach = Reach.CONTAINERS
        elif (
            isinstance(receiver, Object)
            and receiver.type in (*CONTAINERS, deque)
            and (are_data or name in ("append", "get"))
            and (name not in _LOOK_AT_ITEMS or is_data(receiver))
        ):
            reach, example = Reach.CONTAINERS, _example_item(receiver.example, name)
        elif real is len and values and isinstance(values[0], Object) and values[0].type in (*CONTAINERS, deque):
            reach = Reach.CONTAINERS
        return self.on_operands(node, [callee, *values], reach, example)

    def _bound(
        self, function: Static, source: Source, args: Sequence[Value], options: Mapping[str, Value]
    ) -> dict[str, Value]:
        arguments, reads = source.arguments, self.entry.reads
        assert arguments is not None and function.place is not None
        names = list(function.value.__code__.co_varnames)
        count = len(arguments.posonlyargs) + len(arguments.args)
        positional, named = names[:count], names[len(arguments.posonlyargs) : count + len(arguments.kwonlyargs)]
        bound = dict(zip(positional, args, strict=False))
        if (len(args) > count and not arguments.vararg) or any(name not in named or name in bound for name in options):
            raise Unsupported("a call with these arguments")
        bound |= options
        for number, name in enumerate(names[: count + len(arguments.kwonlyargs)]):
            if name not in bound:
                holder = reads.field(function.place, "__defaults__" if number < count else "__kwdefaults__")
                if (
                    holder.value is None
                    or (default := reads.item(holder, number - count if number < count else name, name)) is None
                ):
                    raise Unsupported("a call with these arguments")
                bound[name] = self.entry.value(default)
        if arguments.vararg:
            bound[names[count + len(arguments.kwonlyargs)]] = Group(tuple, tuple(args[count:]))
        return bound

    def inline(self, node: ast.AST, function: Static, args: Sequence[Value], options: Mapping[str, Value]) -> Value:
        place, reads = function.place, self.entry.reads
        if place is None or not is_programs(function.value):
            raise Unsupported("a library's function")
        source, names = syntax.function_source(function.value), function.value.__code__.co_freevars
        cells = {
            name: partial(reads.item, reads.field(place, "__closure__"), number, name)
            for number, name in enumerate(names)
        }
        scope = Scope(
            source, (self.scope.key, node, place), function.value.__globals__, dict(cells), self.scope, function
        )
        self.code.charge(30 + 10 * len(args))
        return self._enter(node, scope, self._bound(function, source, args, options))

    def _enter(self, node: ast.AST, scope: Scope, bound: Mapping[str, Value]) -> Value:
        outer, depth = self.scope, 0
        around: Scope | None = outer
        while around is not None:
            if around.source is scope.source or (depth := depth + 1) > _DEEPEST:
                raise Unsupported("a function that calls itself")
            around = around.outer
        values = {name: self.kept(node, x) if name in scope.source.locals else x for name, x in bound.items()}
        self.before_effect()
        for name, value in values.items():
            self.assign(Local(scope.key, name), value)
        scope.result, outer.waiting, self.scope = Local(outer.key, self.name_for(node)), node, scope

        def body() -> bool:
            if is_reached := self.block(None, "body"):
                self.assign(scope.result, NONE)
            return is_reached

        is_reached = self.towards(scope.returns, body)
        outer.waiting, self.scope = None, outer
        if not is_reached:
            raise Unsupported("a function that native code never completes")
        for key in [key for key in self.variables.bindings if isinstance(key, Local) and key.scope == scope.key]:
            self.variables.forget(key)
        outer.saved[node] = self.name_for(node)
        return self.read(scope.result, is_named=False)

    def comprehension(self, node: ast.AST, source: Any, how: str) -> Value:
        """As a function of its first iterable and of the variables that it uses."""
        if syntax.may_outlive(ast.List([getattr(source, "elt", source)])) or any(
            isinstance(x, ast.NamedExpr) for x in ast.walk(source)
        ):
            raise Unsupported("a comprehension that makes functions or assigns")
        needs_no_list = how == "sum" and _only_computes(source)
        scope, is_written = self.scope, how == "list" or isinstance(source, ast.GeneratorExp) or needs_no_list
        own = (*scope.cells, *scope.source.locals)
        (items,) = self.operands([source.generators[0].iter if is_written else source])
        if isinstance(items, Group) and not is_written and how in ("min", "max"):
            return _called(functions.FUNCTIONS[min if how == "min" else max], self.code, [items], {})
        used = [name for name in syntax.free_names(source) if is_written and name in own]
        if any(name in scope.cells for name in used) and any(isinstance(each, ast.Call) for each in ast.walk(source)):
            used, cells = [name for name in used if name not in scope.cells], scope.cells
        else:
            cells = {}
        made = syntax.folded(source, is_written, _FOLDS[how], scope.source, tuple(used))
        bound = {name: self.read(*self.locate(name)) for name in used} | {syntax.hidden("source", source): items}
        cells = {name: cell for name, cell in cells.items() if name not in made.locals}
        found = self._enter(node, Scope(made, (scope.key, node), scope.globals, cells, scope, scope.function), bound)
        if (
            how == "sum"
            and sys.version_info >= (3, 12)
            and any(getattr(x, "type", None) in (float, complex) for x in choices_of(found))
        ):
            raise Unsupported("Python's compensated sum")
        if needs_no_list and not all(isinstance(each, Number) for each in choices_of(found)):
            raise Unsupported("a sum of items that may change before their list is complete")
        return found


def _only_computes(source: ast.AST) -> bool:
    """Whether it is a list comprehension that calls nothing for an item, so that its numbers may be added at once."""
    if not isinstance(source, ast.ListComp) or len(source.generators) > 1:
        return False
    return not any(isinstance(x, ast.Call) for part in (source.elt, *source.generators[0].ifs) for x in ast.walk(part))


def _is_folded(argument: ast.expr) -> bool:
    """A generator turns StopIteration into another error."""
    return not isinstance(argument, ast.GeneratorExp) or "next" not in names_in(argument)


def _scripts_type(value: Any) -> Any:
    return HELPERS["__fuseline_class__"](type(value))


def _is_numpys(kind: type | None, base: type) -> bool:
    return kind is not None and issubclass(kind, base) and kind.__module__.startswith(("numpy", "fuseline"))


def _example_draw(generator: Any, name: str, node: ast.Call, values: Sequence[Value]) -> Any:
    """From a generator of its own, so that the program's is not disturbed."""
    kind: Any = next(kind for kind in _GENERATORS if isinstance(generator, kind))
    spare = np.random.default_rng(0) if kind is np.random.Generator else kind(0)
    names = {each: operand_name(number, each) for number, each in enumerate(operand_nodes(node))}
    try:
        scope = {operand_name(number, node).id: example_of(value) for number, value in enumerate(values, 1)}
        expression = ast.fix_missing_locations(ast.Expression(syntax.substituted(node, names)))
        return eval(compile(expression, "<example>", "eval"), scope | {operand_name(0, node).id: getattr(spare, name)})
    except Exception:
        return MISSING


def _example_item(container: Any, method: str) -> Any:
    if container is MISSING or method not in ("pop", "popleft", "get", "index", "count"):
        return MISSING
    items = list(container.values() if isinstance(container, dict) else container) if len(container) < 100_000 else []
    return 1 if method in ("index", "count") else objects.typical(items)
