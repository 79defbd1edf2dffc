"""Attributes and items of Python's objects.

An attribute of one of the program's objects that the guard can reach is a variable like any other. That of an object
which is found only at run time, as in a list, is read and written through Python's API.
"""

from __future__ import annotations

import ast
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType
from typing import Any

from fuseline import trust
from fuseline.graph.ops.scalar import I32, I64
from fuseline.guards import Place, Slot, is_c_attribute
from fuseline.loops.forms import objects, text_arrays, views
from fuseline.loops.model.code import Code
from fuseline.loops.model.poly import Poly
from fuseline.loops.model.values import MISSING, Group, Method, Missing, Number, Object, Static, Unsupported, Value
from fuseline.loops.model.variables import Key, choices_of
from fuseline.loops.walk.boxing import example_of
from fuseline.loops.walk.callouts import CallOuts
from fuseline.loops.walk.context import Fetch
from fuseline.loops.walk.entry import Entry, is_programs


def programs_class(value: Value) -> type | None:
    """If the value is an instance of one."""
    kind = type(value.value) if isinstance(value, Static) else value.type if isinstance(value, Object) else None
    return kind if kind is not None and not issubclass(kind, type | ModuleType) and is_programs(kind) else None


def _function_holding(owner: Value, name: str) -> Place | None:
    """If the owner is a known function, and the attribute is one that the program gives it."""
    if isinstance(owner, Static) and type(owner.value) is FunctionType and not hasattr(FunctionType, name):
        return owner.place
    return None


class Attributes(CallOuts, ABC):
    def __init__(self, code: Code, entry: Entry, frame: Place) -> None:
        super().__init__(code, entry, frame)
        self._at_run_time: set[str] = set()  # the attributes that are read from some object that is found then
        self._as_variables: set[str] = set()
        self._stored: set[str] = set()
        self._numbers: dict[tuple[type, str], dict[type, Any]] = {}  # by class and attribute: one of each type seen
        self.has_items_as_variables = False

    @abstractmethod
    def inline(self, node: ast.AST, function: Static, args: Sequence[Value], options: Mapping[str, Value]) -> Value: ...

    @abstractmethod
    def kept(self, at: ast.AST, value: Value) -> Value: ...

    def special(self, value: Value, name: str) -> Static | None:
        """A method of the program's class."""
        kind = programs_class(value)
        member = kind and self.entry.reads.class_attribute(kind, name)
        return Static(member.value, member) if member and type(member.value) is FunctionType else None

    def _is_plain(self, kind: type, hook: str) -> bool:
        member = self.entry.reads.class_attribute(kind, hook)
        return member is not None and trust.is_routine(member.value)

    def _variable(self, owner: Place, name: str, member: Place | None) -> tuple[Key, Fetch]:
        reads = self.entry.reads
        if member is not None and is_c_attribute(member.value):
            return Slot(owner.variable, None, member.value), lambda: reads.member(
                owner, member.value, name, settable=True
            )
        if (attributes := reads.own_dict(owner)) is None:
            raise Unsupported("an attribute that does not exist")
        return Slot(attributes.variable, name), lambda: reads.item(attributes, name, name)

    def _is_a_variable(self, owner: Value, name: str) -> bool:
        """It cannot be one if the loop may also write to it, or read it, through another reference."""
        is_known = isinstance(owner, Static)
        was_shared = self._is_shared(name)
        (self._as_variables if is_known else self._at_run_time).add(name)
        self.variables.is_settled &= was_shared == self._is_shared(name)
        return is_known and not self._is_shared(name)

    def _is_shared(self, name: str) -> bool:
        return name in self._at_run_time and name in self._as_variables and name in self._stored

    def _reference(self, owner: Value) -> Object:
        return owner if isinstance(owner, Object) else self.entry.as_object(_place(owner))

    def _of_module(self, module: Any, name: str) -> Value:
        reads = self.entry.reads
        members = reads.constant(vars(module), module.__name__)
        if name not in members.value and trust.is_library(module.__name__):  # It may make a member when asked.
            with suppress(AttributeError):
                if (found := getattr(module, name)) is not members.value.get(name):
                    return self.entry.value(reads.constant(found, name))
        return self.read(Slot(members.variable, name), lambda: reads.item(members, name, name))

    def attribute(self, node: ast.AST, owner: Value, name: str) -> Value:
        reads, code = self.entry.reads, self.code
        code.charge(15)
        if isinstance(owner, Static) and isinstance(owner.value, ModuleType):
            return self._of_module(owner.value, name)
        if isinstance(owner, Static) and isinstance(owner.value, type) and is_programs(owner.value):
            return self._of_class(node, reads.class_attribute(owner.value, name), None, owner.value, name)
        if function := _function_holding(owner, name):
            return self.read(*self._variable(function, name, None))
        if (kind := programs_class(owner)) is None or not self._is_plain(kind, "__getattribute__"):
            raise Unsupported(f"the attribute {name} of a library's object")
        member = reads.class_attribute(kind, name)
        is_slot = member is not None and type(member.value).__name__ == "member_descriptor"
        if member is not None and not is_slot and hasattr(type(member.value), "__set__"):
            return self._of_class(node, member, owner, kind, name)
        example = owner.value if isinstance(owner, Static) else owner.example  # type: ignore[attr-defined]
        if self._is_a_variable(owner, name):
            key, fetch = self._variable(_place(owner), name, member if is_slot else None)
            if not isinstance(self.unnarrowed(key, fetch), Missing):
                return self.read(key)
            return self._of_class(node, None if is_slot else member, owner, kind, name)
        own = _own_attribute(example, name) if is_slot or name in getattr(example, "__dict__", ()) else MISSING
        if own is MISSING and member is not None and not is_slot:
            if hasattr(type(member.value), "__get__"):
                return self._method(node, member, owner, kind, name)
            own = member.value
        address = self._looked_up(owner, name)
        if objects.is_native_number(own) and own == own and len(seen := self._note_number(kind, name, own)) > 1:
            return objects.one_of_numbers(code, address.expr, seen)
        return objects.unboxed(code, Object(address, None, own))

    def _note_number(self, kind: type, name: str, example: Any) -> list[Any]:
        """An attribute often starts as one of Python's numbers and becomes one of NumPy's, so a read allows for all."""
        seen = self._numbers.setdefault((kind, name), {})
        if type(example) not in seen:
            seen[type(example)] = example
            self.variables.is_settled &= len(seen) == 1 or name not in self._at_run_time
        return list(seen.values())

    def _looked_up(self, owner: Value, name: str) -> Poly:
        code = self.code
        code.charge(0, 25)
        found = code.call("PyObject_GenericGetAttr", I64, self._reference(owner).address.expr, code.object(name))
        return objects.owned(code, found)

    def _method(self, node: ast.AST, member: Place, owner: Value, kind: type, name: str) -> Value:
        """Of an object that is found at run time, and that may have an attribute of its own by this name."""
        code, method = self.code, self._of_class(node, member, owner, kind, name)
        function = method.function if isinstance(method, Method) else method
        if kind.__dictoffset__ and name != "__init__":
            found = self._looked_up(owner, name).expr
            code.charge(0, 40)
            if isinstance(method, Method):
                receiver = method.receiver
                code.check(objects.type_of(code, found).eq(code.object(MethodType)))
                wanted = self._reference(owner).address.expr if receiver is owner else code.object(kind)
                code.check(code.call("PyMethod_Self", I64, found).eq(wanted))
                found = code.call("PyMethod_Function", I64, found)
            code.check(found.eq(self._reference(function or MISSING).address.expr))
        return method

    def _of_class(self, node: ast.AST, member: Place | None, instance: Value | None, cls: type, name: str) -> Value:
        if member is None:
            raise Unsupported("an attribute that may not exist")
        kind, reads = type(member.value), self.entry.reads
        if kind is FunctionType:
            function = Static(member.value, member)
            return function if instance is None else Method(instance, name, function)
        if kind in (staticmethod, classmethod) or (kind is property and instance is not None):
            inner = reads.field(member, "fget" if kind is property else "__func__")
            if type(inner.value) is FunctionType:
                function = Static(inner.value, inner)
                if kind is property and instance is not None:
                    return self.inline(node, function, [instance], {})
                return function if kind is staticmethod else Method(Static(cls), name, function)
        if hasattr(kind, "__get__"):
            raise Unsupported(f"the descriptor {name}")
        return self.entry.value(member)

    def takes_attribute(self, owner: Value, name: str) -> bool:
        """Whether setting it would only store the value."""
        if (kind := programs_class(owner)) is None or not self._is_plain(kind, "__setattr__"):
            return False
        member = self.entry.reads.class_attribute(kind, name)
        return member is None or is_c_attribute(member.value) or not hasattr(type(member.value), "__set__")

    def set_attribute(self, node: ast.AST, owner: Value, name: str, value: Value) -> None:
        reads, code = self.entry.reads, self.code
        code.needs_python()  # An attribute that a task has not set yet would look like the class's.
        if function := _function_holding(owner, name):
            return self.assign(self._variable(function, name, None)[0], self.kept(node, value))
        if (kind := programs_class(owner)) is None or not self.takes_attribute(owner, name):
            raise Unsupported(f"setting {name} on this object")
        member = reads.class_attribute(kind, name)
        is_slot = member is not None and type(member.value).__name__ == "member_descriptor"
        was_shared = self._is_shared(name)
        self._stored.add(name)
        self.variables.is_settled &= was_shared == self._is_shared(name)
        code.charge(20)
        if self._is_a_variable(owner, name):
            return self.assign(
                self._variable(_place(owner), name, member if is_slot else None)[0], self.kept(node, value)
            )
        value = self.kept(node, value)
        for choice in choices_of(value):
            if isinstance(choice, Number) and (example := example_of(choice)) == example:
                self._note_number(kind, name, example)
        if isinstance(owner, Object) and any(owner.example is made for made in self.examples.values()):
            self._show(owner.example, name, value)
        args = self._reference(owner).address.expr, code.object(name), self.boxed(node, value).address.expr
        code.charge(0, 25)
        return objects.succeeded(code, code.call("PyObject_GenericSetAttr", I32, *args).eq(0))

    def _show(self, example: Any, name: str, value: Value) -> None:
        """Give the example of an object that the loop makes this attribute."""
        if _own_attribute(example, name) is MISSING:
            with suppress(Unsupported, AttributeError):
                object.__setattr__(example, name, example_of(value))
                self.variables.is_settled = False

    def _dict_item(self, holder: Value, key: Value) -> tuple[Key, Fetch] | None:
        if not (
            isinstance(holder, Object) and holder.type is dict and isinstance(key, Static) and type(key.value) is str
        ):
            return None
        if (place := holder.place) is None or key.value not in place.value:
            return None
        self.has_items_as_variables = True
        return Slot(place.variable, key.value), lambda: self.entry.reads.item(place, key.value, key.value)

    def item(self, holder: Value, key: Value) -> Value:
        code = self.code
        code.charge(25)
        if variable := self._dict_item(holder, key):
            return self.read(*variable)
        if isinstance(holder, Object) and objects.has_whole_key(holder, key):
            return objects.dict_item(code, holder, key)
        if text_arrays.is_element(code, holder, key):
            return text_arrays.read(code, holder, key)
        if isinstance(holder, Group) and holder.cls in (tuple, list):
            return objects.group_item(code, holder, key)
        if (text := objects.as_text(code, holder)) and not views.is_slice(key):
            return objects.character(code, text, key)
        if not isinstance(holder, Object) or holder.type not in (list, tuple) or views.is_slice(key):
            raise Unsupported("a subscript of this object")
        return objects.unboxed(
            code, objects.item(code, holder, views.position(code, key, objects.length(code, holder)))
        )

    def set_item(self, node: ast.AST, holder: Value, key: Value, value: Value) -> None:
        code = self.code
        code.charge(30, 5)
        if variable := self._dict_item(holder, key):
            return self.assign(variable[0], self.kept(node, value))
        if isinstance(holder, Object) and objects.has_whole_key(holder, key):
            pair = (self.boxed(node, each).address.expr for each in (key, value))
            return objects.succeeded(code, code.call("PyDict_SetItem", I32, holder.address.expr, *pair).eq(0))
        if text_arrays.is_element(code, holder, key):
            return text_arrays.write(code, holder, key, value)
        if not isinstance(holder, Object) or holder.type is not list or views.is_slice(key):
            raise Unsupported("a store in this object")
        place, new = views.position(code, key, objects.length(code, holder)), self.boxed(node, value).address.expr
        code.do("Py_IncRef", new)
        code.call("PyList_SetItem", I32, holder.address.expr, place.expr, new)
        return None


def _place(owner: Value) -> Place:
    if not isinstance(owner, Static) or owner.place is None:
        raise Unsupported("an object that the guard cannot reach")
    return owner.place


def _own_attribute(example: Any, name: str) -> Any:
    try:
        return object.__getattribute__(example, name)
    except AttributeError:
        return MISSING
