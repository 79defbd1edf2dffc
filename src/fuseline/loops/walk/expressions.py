"""Expressions. One whose operands are known, but which native code has no form of, is a call-out on those."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from fuseline import trust
from fuseline.arrays.kinds import SCALARS, namesakes
from fuseline.codegen import ir
from fuseline.graph.ops.scalar import BOOL, Expr
from fuseline.guards import Opaque
from fuseline.interop.loop_hooks import COMPREHENSIONS
from fuseline.loops.forms import arrays, functions, indexing, objects, scalars, views
from fuseline.loops.model.code import FALSE, TRUE, Serial, all_hold, any_holds
from fuseline.loops.model.poly import ONE
from fuseline.loops.model.values import (
    MISSING,
    NONE,
    Array,
    Elements,
    Group,
    Method,
    Missing,
    Number,
    Object,
    OneOf,
    Selected,
    Static,
    Unsupported,
    Value,
    boolean,
)
from fuseline.loops.model.variables import choices_of
from fuseline.loops.walk import syntax
from fuseline.loops.walk.attributes import Attributes, programs_class
from fuseline.loops.walk.boxing import example_of
from fuseline.loops.walk.callouts import Reach
from fuseline.loops.walk.context import Local
from fuseline.loops.walk.syntax import operand_name
from fuseline.packages import is_special

# By operator: its ufunc, and the stem of its special methods.
OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("add", "add"),
    ast.Sub: ("subtract", "sub"),
    ast.Mult: ("multiply", "mul"),
    ast.Div: ("divide", "truediv"),
    ast.FloorDiv: ("floor_divide", "floordiv"),
    ast.Mod: ("remainder", "mod"),
    ast.Pow: ("power", "pow"),
    ast.MatMult: ("matmul", "matmul"),
    ast.LShift: ("left_shift", "lshift"),
    ast.RShift: ("right_shift", "rshift"),
    ast.BitAnd: ("bitwise_and", "and"),
    ast.BitOr: ("bitwise_or", "or"),
    ast.BitXor: ("bitwise_xor", "xor"),
    ast.Lt: ("less", "lt"),
    ast.LtE: ("less_equal", "le"),
    ast.Gt: ("greater", "gt"),
    ast.GtE: ("greater_equal", "ge"),
    ast.Eq: ("equal", "eq"),
    ast.NotEq: ("not_equal", "ne"),
    ast.USub: ("negative", "neg"),
    ast.UAdd: ("positive", "pos"),
    ast.Invert: ("invert", "invert"),
}
CONTAINERS = (list, tuple, dict, set, frozenset, str)
_TRANSPARENT = (ast.Starred, ast.keyword, ast.FormattedValue)
_OF_THE_OBJECT = ("__class__", "base", "device", "flags")  # attributes in which a real array and ours differ
_LOOKED_AT = 64  # items of a list that is to be taken for plain data


def operand_nodes(node: ast.AST) -> Iterator[ast.expr]:
    """In the order in which Python evaluates them."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Dict):
        children = [x for pair in zip(node.keys, node.values, strict=True) for x in pair if x is not None]
    is_formatted = isinstance(node, ast.JoinedStr | ast.FormattedValue)
    for child in children:
        is_text = is_formatted and isinstance(child, ast.JoinedStr | ast.Constant)
        if isinstance(child, _TRANSPARENT) or (is_text and child is not getattr(node, "value", None)):
            yield from operand_nodes(child)
        elif isinstance(child, ast.expr):
            yield child


def _is_plain_object(value: Any) -> bool:
    if type(value) in (list, tuple):
        return bool(value) and all(map(_is_plain_object, value[:_LOOKED_AT]))
    return objects.is_native_number(value) or objects.is_native_array(value) or value is None or type(value) is str


def is_data(value: Value) -> bool:
    """Whether it leads to none of the program's code."""
    if isinstance(value, Group):
        return all(map(is_data, value.items))
    if isinstance(value, Object):
        return value.type is not None and _is_plain_object(value.example)
    if isinstance(value, Static):
        real = namesakes.get(id(value.value), value.value)
        is_librarys = trust.is_fixed(real) or (isinstance(real, type) and trust.is_library_class(real))
        is_pure = is_librarys and (trust.is_pure(*trust.origin(real)) or (type(real) is np.ufunc and is_special(real)))
        return value.place is None and (type(real) in (str, type(None), type(...)) or is_pure)
    return is_data(value.receiver) if isinstance(value, Method) else True


def reach_of(values: Sequence[Value], holders: int = 0) -> Reach:
    """Of an operator or a subscript. It does not look at the items of its first so many operands, if they have any."""
    if all(is_data(value) and not isinstance(value, Object) for value in values):
        return Reach.OPERANDS
    others = [x for x in values[:holders] if not (isinstance(x, Object) and x.type in CONTAINERS)]
    return Reach.CONTAINERS if all(map(is_data, [*others, *values[holders:]])) else Reach.ANYTHING


def _reach_of_comparison(operator: ast.cmpop, values: Sequence[Value]) -> Reach:
    if isinstance(operator, ast.Is | ast.IsNot):
        return Reach.ANYTHING
    is_hashed = isinstance(operator, ast.In | ast.NotIn) and getattr(values[1], "type", None) in (dict, set, frozenset)
    return reach_of(values[::-1], int(is_hashed))


class Expressions(Attributes):
    @abstractmethod
    def _Call(self, node: ast.Call) -> Value: ...

    @abstractmethod
    def comprehension(self, node: ast.AST, source: Any, how: str) -> Value: ...

    def value(self, node: ast.expr) -> Value:
        scope = self.scope
        outside, scope.own = scope.own, len(scope.pending)
        found: Value = getattr(self, f"_{type(node).__name__}", self._other)(node)
        del scope.pending[scope.own :]
        scope.own = outside
        return found

    def operands(self, nodes: Sequence[ast.expr]) -> list[Value]:
        first = len(self.scope.pending)
        for node in nodes:
            value = self.value(node)
            self.scope.pending.append([node, value])
        return [value for _, value in self.scope.pending[first:]]

    def natively(self, node: Any, form: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
        self.code.site = self.scope.key, node
        try:
            with self.attempt():
                return form()
        except Unsupported as reason:
            self.note(node, f"calls out for {reason}")
        self.code.site = self.scope.key, node
        return otherwise()

    def on_operands(
        self, node: ast.expr, values: Sequence[Value], reach: Reach | None = None, example: Any = MISSING
    ) -> Value:
        names = {each: operand_name(number, each) for number, each in enumerate(operand_nodes(node))}
        reach = reach or reach_of(values, isinstance(node, ast.Subscript))
        if example is MISSING and reach is not Reach.OPERANDS:
            example = self._example_for(node, values)
        return self.call_out(node, syntax.as_load(syntax.substituted(node, names)), values, reach, example)

    def _example_for(self, node: ast.expr, values: Sequence[Value]) -> Any:
        """What the variable that takes the result has now, unless more is known."""
        holder: Any = values[0].example if values and isinstance(values[0], Object) else None
        if isinstance(node, ast.Subscript) and type(holder) is dict and holder:
            return next(reversed(holder.values()))
        if isinstance(node, ast.Subscript) and type(holder) in (list, tuple) and views.is_slice(values[1]):
            return holder[:_LOOKED_AT]
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn | ast.Is | ast.IsNot):
            return True
        return self.hint(node)

    def hint(self, node: ast.AST) -> Any:
        step = self.scope.path[-1]
        block = getattr(step.parent or self.scope.source, step.block)
        statement = block[step.number] if step.number < len(block) else None
        if not isinstance(statement, ast.Assign) or statement.value is not node:
            return MISSING
        return self.current(statement.targets[0])

    def current(self, target: ast.expr) -> Any:
        """What Python has left in the region's own variables, now or when an earlier variant was compiled."""
        if self.scope.outer is not None:
            return MISSING
        if (found := self._left_in(getattr(target, "pattern", target))) is MISSING:
            return self.learnt.get(target, MISSING)
        self.learnt[target] = objects.stand_in(found)
        return found

    def _left_in(self, target: ast.expr) -> Any:
        if isinstance(target, ast.Name):
            names = self._frame.value if target.id in self.scope.source.locals else self.scope.globals
            return names.get(target.id, MISSING)
        found = tuple(map(self._left_in, getattr(target, "elts", ())))
        return found if found and all(each is not MISSING for each in found) else MISSING

    def _other(self, node: ast.expr) -> Value:
        if isinstance(node, (*COMPREHENSIONS, ast.Lambda)):
            return self.as_a_whole(node)
        if isinstance(node, ast.Yield | ast.YieldFrom | ast.Await | ast.Starred):
            raise Unsupported("this kind of expression")
        values = self.operands(list(operand_nodes(node)))
        self.code.site = self.scope.key, node
        reach = (
            reach_of(values)
            if isinstance(node, ast.JoinedStr) or any(isinstance(x, ast.Starred) for x in ast.walk(node))
            else Reach.CONTAINERS
        )
        example: Any = "" if isinstance(node, ast.JoinedStr) else {} if isinstance(node, ast.Dict) else MISSING
        return self.on_operands(node, values, reach, example)

    def as_a_whole(self, node: ast.expr) -> Value:
        """Python evaluates all of it, and gets the variables by value."""
        if syntax.may_outlive(node) or any(isinstance(each, ast.NamedExpr) for each in ast.walk(node)):
            raise Unsupported("a function or a generator that is made in the loop")
        own = (*self.scope.cells, *self.scope.source.locals)
        values = {
            name: self.read(*self.locate(name))
            for name in syntax.free_names(node)
            if name in own or syntax.is_hidden(name)
        }
        self.code.site = self.scope.key, node
        self.note(node, "calls out for a comprehension")
        return self.call_out(node, syntax.substituted(node, {}), values, Reach.ANYTHING, self.hint(node))

    def _Constant(self, node: ast.Constant) -> Value:
        if objects.is_native_number(node.value):
            return Number.of(node.value)
        return NONE if node.value is None else Static(node.value)

    def _Name(self, node: ast.Name) -> Value:
        return self.read(*self.locate(node.id))

    def _Tuple(self, node: ast.Tuple | ast.List) -> Value:
        if any(isinstance(each, ast.Starred) for each in node.elts):
            return self._other(node)
        return Group(tuple if isinstance(node, ast.Tuple) else list, tuple(self.operands(node.elts)))

    _List = _Tuple

    def _ListComp(self, node: ast.ListComp) -> Value:
        return self.natively(node, partial(self.comprehension, node, node, "list"), partial(self.as_a_whole, node))

    def _Slice(self, node: ast.Slice) -> Value:
        parts = node.lower, node.upper, node.step
        values = iter(self.operands([part for part in parts if part is not None]))
        return Group(slice, tuple(NONE if part is None else next(values) for part in parts))

    def kept(self, at: ast.AST, value: Value) -> Value:
        """As a variable of the program can hold it. A list and an iterator can change, so they become objects."""
        self.code.site, value = (self.scope.key, at), objects.shared(self.code, value)
        if isinstance(value, Group) and value.cls in (tuple, slice, range):
            return Group(value.cls, tuple(self.kept(at, item) for item in value.items))
        if isinstance(value, Group) and value.cls is list:
            computed = arrays.computed(self.code, value)
            return self.boxed(at, computed, self.examples.setdefault((self.scope.key, at), _example_list(computed)))
        return self.boxed(at, value) if isinstance(value, Group | Method) else arrays.computed(self.code, value)

    def _NamedExpr(self, node: ast.NamedExpr) -> Value:
        value = self.kept(node, objects.named(self.value(node.value)))
        self.before_effect()
        self.assign(self.locate(node.target.id)[0], value)
        return self.save(node, value)

    def operate(self, node: ast.AST, operator: ast.AST, values: Sequence[Value]) -> Value:
        name, stem = OPERATORS[type(operator)]
        if (method := self.special(values[0], f"__{stem}__")) and not self._is_overridden(values):
            return self._overloaded(node, method, values)
        declines = len(values) == 2 and all(isinstance(x, Number) and x.is_weak for x in choices_of(values[0]))
        if declines and name not in scalars.COMPARISONS and (method := self.special(values[1], f"__r{stem}__")):
            return self._overloaded(node, method, values[::-1])
        if name in ("equal", "not_equal") and all(isinstance(x, Static) and type(x.value) is str for x in values):
            return boolean(scalars.OPERATORS[name](*(x.value for x in values)))  # type: ignore[attr-defined]
        if (
            name in ("equal", "not_equal")
            and len(texts := [y for x in values if (y := objects.as_text(self.code, x))]) > 1
        ):
            agree = objects.texts_agree(self.code, *texts)
            return boolean(agree if name == "equal" else ~agree)
        return functions.operate(self.code, name, *values)

    def _is_overridden(self, values: Sequence[Value]) -> bool:
        """Python asks a subclass on the right first."""
        first, last = programs_class(values[0]), programs_class(values[-1])
        return first is not None and last is not None and first is not last and issubclass(last, first)

    def _overloaded(self, node: ast.AST, method: Static, values: Sequence[Value]) -> Value:
        if "NotImplemented" in method.value.__code__.co_names:
            raise Unsupported("an operator that may decline")
        return self.inline(node, method, values, {})

    def _BinOp(self, node: ast.BinOp) -> Value:
        values = self.operands([node.left, node.right])
        return self.natively(
            node, partial(self.operate, node, node.op, values), partial(self.on_operands, node, values)
        )

    def _UnaryOp(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            truth = self.condition(node.operand)
            return boolean(not truth.detail if truth.op == "constant" else ~truth)
        values = self.operands([node.operand])
        return self.natively(
            node, partial(self.operate, node, node.op, values), partial(self.on_operands, node, values)
        )

    def _is(self, node: ast.AST, first: Value, second: Value) -> Expr:
        if isinstance(first, OneOf):
            known = [choice for choice in first.choices if not isinstance(choice, Missing)]
            self.code.check(any_holds([self.code.is_kind(first.tag, choice) for choice in known]))
            return any_holds(
                [self.code.is_kind(first.tag, choice) & self._is(node, choice, second) for choice in known]
            )
        first, second = (
            x if not isinstance(x, Static) or x.place is None else self.entry.as_object(x.place)
            for x in (first, second)
        )
        if isinstance(first, Static) and isinstance(second, Static) and type(first.value) is not str:
            return (
                TRUE
                if namesakes.get(id(first.value), first.value) is namesakes.get(id(second.value), second.value)
                else FALSE
            )
        if isinstance(second, Number) and second.type is bool and isinstance(first, Number):
            same = (
                first.real.eq(second.real)
                if first.constant is None or second.constant is None
                else boolean(first.constant is second.constant).real
            )
            return same if first.type is bool else FALSE
        if views.is_none(second) and not isinstance(first, Missing):
            return (
                first.address.expr.eq(self.code.object(None))
                if isinstance(first, Object) and first.type is None
                else FALSE
            )
        if isinstance(first, Object) and isinstance(second, Object) and first.type is not None:
            return first.address.expr.eq(second.address.expr)
        if isinstance(first, Array) and isinstance(second, Array):
            return self._is_same_array(node, first, second)
        classes = [functions.class_of(each) for each in (first, second)]
        if None not in classes and classes[0] is not classes[1]:
            return FALSE
        if any(isinstance(each, Number | Group) for each in (first, second)):
            raise Opaque("it tests the identity of a number or a tuple, which native code does not keep")
        raise Unsupported("this test of identity")

    def _is_same_array(self, node: ast.AST, first: Array, second: Array) -> Expr:
        """Two real arrays on one address may both have been lent by one of ours."""
        code, same = self.code, ir.Variable(BOOL)
        code.add(ir.Assign(same, FALSE))
        with code.when(first.address.expr.eq(second.address.expr)):
            test = ast.Compare(operand_name(0, node), [ast.Is()], [operand_name(1, node)])
            weight, code.weight = code.weight, code.weight / 10
            code.add(ir.Assign(same, scalars.is_true(code, self.quietly(node, test, [first, second], True))))
            code.weight = weight
        return code.read(same)

    def _compared(self, node: ast.AST, operator: ast.cmpop, values: Sequence[Value]) -> Value:
        code, (left, right) = self.code, values
        if isinstance(operator, ast.Is | ast.IsNot):
            truth = self._is(node, *(arrays.computed(code, each) for each in (left, right)))
        elif not isinstance(operator, ast.In | ast.NotIn):
            return self.operate(node, operator, values)
        elif (
            isinstance(right, Group) and right.cls in (tuple, list) and all(_is_whole(x) for x in (left, *right.items))
        ):
            truth = ~all_hold([~scalars.is_true(code, scalars.operate(code, "equal", left, x)) for x in right.items])
        elif objects.has_whole_key(right, left):
            truth = objects.looked_up(code, right, left).ne(0)
        else:
            raise Unsupported("a search")
        if isinstance(operator, ast.IsNot | ast.NotIn):
            return boolean(not truth.detail if truth.op == "constant" else ~truth)
        return boolean(bool(truth.detail) if truth.op == "constant" else truth)

    def _Compare(self, node: ast.Compare) -> Value:
        right = node.comparators[0]
        is_none = isinstance(node.ops[0], ast.Is | ast.IsNot) and getattr(right, "value", ...) is None
        if is_none and isinstance(node.left, ast.Name) and len(node.ops) == 1:  # The variable may be of either kind.
            return self._compared(node, node.ops[0], [self.unnarrowed(*self.locate(node.left.id)), NONE])
        if len(node.ops) == 1:
            values = self.operands([node.left, right])
            otherwise = partial(self.on_operands, node, values, _reach_of_comparison(node.ops[0], values))
            return self.natively(node, partial(self._compared, node, node.ops[0], values), otherwise)
        return self.natively(node, partial(self._chain, node, 0), partial(self.as_a_whole, node))

    def _chain(self, node: ast.Compare, number: int) -> Value:
        if not number:
            self.operands([node.left])
        self.operands([node.comparators[number]])
        values = [value for _, value in self.scope.pending[-2:]]
        if not all(map(scalars.is_number, values)):
            raise Unsupported("a chain of comparisons of objects")
        found = self._compared(node, node.ops[number], values)
        if number + 1 == len(node.ops):
            return found
        later = partial(self._chain, node, number + 1)
        return self._either(node, scalars.is_true(self.code, found), [later, lambda: found])

    def _either(self, node: ast.AST, condition: Expr, arms: Sequence[Callable[[], Value]]) -> Value:
        """The value of whichever arm runs. What has been evaluated so far is the same for both."""
        scope = self.scope
        if condition.op == "constant":
            return arms[not condition.detail]()
        for pair in scope.pending:
            pair[1] = self.save(*pair)
        key, saved, pending = Local(scope.key, self.name_for(node)), scope.saved, scope.pending

        def arm(compute: Callable[[], Value]) -> bool:
            scope.saved, scope.pending = saved.copy(), [list(pair) for pair in pending]
            try:
                with self.attempt():
                    self.assign(key, self.kept(node, compute()))
            except Unsupported as reason:
                self.leave(node, reason)
                return False
            for each, name in scope.saved.items():
                if each not in saved and name != key.name:
                    self.variables.forget(Local(scope.key, name))
            return True

        is_reached = self.fork(condition, [partial(arm, each) for each in arms])
        scope.saved, scope.pending = saved, pending
        if not is_reached:
            raise Unsupported("an expression that native code never completes")
        scope.saved[node] = key.name
        return self.read(key, is_named=False)

    def leave(self, node: Any, reason: object) -> None:
        if self.code.task:
            raise Serial
        self.note(node, f"is left to Python, for {reason}")
        self.code.charge(0, 100_000)
        self.code.check(FALSE)

    def truth(self, node: ast.AST, value: Value) -> Expr:
        code = self.code
        if scalars.is_number(value):
            return scalars.is_true(code, value)
        if isinstance(value, Static) and (
            value.place is None or not (self.special(value, "__bool__") or self.special(value, "__len__"))
        ):
            return TRUE if value.value else FALSE
        if isinstance(value, Group) and value.cls in (tuple, list):
            return TRUE if value.items else FALSE
        if isinstance(value, Object) and value.type in (list, tuple):
            return objects.length(code, value).expr > 0
        if programs_class(value):
            raise Unsupported("the truth of the program's object")
        self.code.site = self.scope.key, node
        if isinstance(value, Elements | Selected):
            code.require_equal((array := arrays.in_memory(code, value)).size, ONE)
            return scalars.is_true(code, arrays.element(code, array))
        call = ast.Call(operand_name(0, node), [operand_name(1, node)], [])
        return scalars.is_true(code, self.quietly(node, call, [Static(_plain_truth), value], True))

    def condition(self, node: ast.expr) -> Expr:
        if isinstance(node, ast.BoolOp):
            outside, self.scope.own = self.scope.own, len(self.scope.pending)
            found = self._short_circuit(node, 0, as_truth=True)
            del self.scope.pending[self.scope.own :]
            self.scope.own = outside
            return scalars.is_true(self.code, found)
        return self.truth(node, self.value(node))

    def _short_circuit(self, node: ast.BoolOp, number: int, as_truth: bool = False) -> Value:
        operand = node.values[number]
        found = _as_value(self.condition(operand)) if as_truth else self.value(operand)
        if number + 1 == len(node.values):
            return found
        truth, goes_on = self.truth(operand, found := arrays.computed(self.code, found)), isinstance(node.op, ast.And)

        def rest() -> Value:
            self.scope.pending.append([operand, boolean(goes_on)])
            return self._short_circuit(node, number + 1, as_truth)

        return self._either(node, truth, [rest, lambda: found][:: 1 if goes_on else -1])

    def _BoolOp(self, node: ast.BoolOp) -> Value:
        return self._short_circuit(node, 0)

    def _IfExp(self, node: ast.IfExp) -> Value:
        def arm(outcome: bool) -> Value:
            self.scope.pending.append([node.test, boolean(outcome)])
            return self.value(node.body if outcome else node.orelse)

        return self._either(node, self.condition(node.test), [partial(arm, True), partial(arm, False)])

    def _Attribute(self, node: ast.Attribute) -> Value:
        values = self.operands([node.value])
        reach = Reach.ANYTHING if node.attr in _OF_THE_OBJECT else None
        return self.natively(node, partial(self.member, node, *values), partial(self.on_operands, node, values, reach))

    def member(self, node: ast.Attribute, owner: Value) -> Value:
        if isinstance(owner, Elements | Selected) or (scalars.is_number(owner) and node.attr in ("real", "imag")):
            return functions.attribute(self.code, owner, node.attr)
        return self.attribute(node, owner, node.attr)

    def subscript(self, node: ast.AST, holder: Value, key: Value) -> Value:
        if isinstance(holder, Elements | Selected):
            return indexing.read(self.code, holder, key)
        if method := self.special(holder, "__getitem__"):
            return self.inline(node, method, [holder, key], {})
        if isinstance(holder, Object) and holder.example is np.s_:
            return key
        return self.item(holder, key)

    def _Subscript(self, node: ast.Subscript) -> Value:
        values = self.operands([node.value, node.slice])
        return self.natively(node, partial(self.subscript, node, *values), partial(self.on_operands, node, values))


def _plain_truth(value: Any) -> bool:
    """It raises, so that native code leaves, if the program's code would decide, or elements that a GPU may have."""
    methods = [type(getattr(type(value), name, None)) for name in ("__bool__", "__len__")]
    if (FunctionType in methods and type(value) not in SCALARS) or isinstance(value, np.ndarray):
        raise TypeError
    return bool(value)


def _as_value(truth: Expr) -> Value:
    return boolean(bool(truth.detail) if truth.op == "constant" else truth)


def _is_whole(value: Value) -> bool:
    """A NaN is in a tuple that holds that very object."""
    return all(isinstance(choice, Number) and choice.dtype.kind in "biu" for choice in choices_of(value))


def _example_list(value: Value) -> list[Any]:
    try:
        return list(example_of(value))
    except Unsupported:
        return [MISSING]
