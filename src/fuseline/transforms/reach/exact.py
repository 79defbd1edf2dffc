"""Read the attributes, items and variables that a call's code names on values that are known, and no others."""

from __future__ import annotations

import functools
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from fuseline import trust
from fuseline.arrays.kinds import OURS
from fuseline.arrays.symbolic import TracedFloat
from fuseline.guards import CONTAINERS, PLAIN, Opaque, Place, Reads, is_c_attribute, is_leaf, is_written_in_c
from fuseline.interop.originals import as_written
from fuseline.packages import is_installed
from fuseline.transforms.reach import names
from fuseline.transforms.reach.flow import Literal, Method, Value, parameters_of

_UNBOUND = (FunctionType, type(str.join), type(object.__init__))
# Any other class in C may find attributes where no guard looks, as a thread's locals and a weak proxy do.
_ORDINARY = (
    object,
    type,
    ModuleType,
    SimpleNamespace,
    functools.partial,
    defaultdict,
    slice,
    range,
    property,
    np.ndarray,
)
_ORDINARY_LOOKUPS = [kind.__getattribute__ for kind in (*_ORDINARY, *CONTAINERS, *PLAIN, BaseException)]
_ONLY_OF_TRACED_NUMBERS = frozenset(dir(TracedFloat)) - frozenset(dir(float))


@dataclass
class Changes:
    """What the call may change. A value that is read from there is not known."""

    stored: set[Any] = field(default_factory=set)  # names and keys
    escaped: dict[int, Any] = field(default_factory=dict)
    reflective: bool = False

    def may_change(self, owner: Any, name: Any, is_item: bool) -> bool:
        if name in self.stored:
            return True
        if is_item:
            return id(owner) in self.escaped
        escaped = id(owner) in self.escaped or id(type(owner)) in self.escaped
        return escaped and (self.reflective or name in library_names(type(owner)))


@functools.lru_cache(maxsize=256)
def _library_names(kind: Any) -> frozenset[str]:
    bases = (base for base in kind.__mro__ if not is_written_in_c(base) and trust.is_library_class(base))
    return frozenset().union(*map(trust.attributes_used_by, bases))


library_names: Callable[[type], frozenset[str]] = _library_names


def is_wrapper(kind: type) -> bool:
    return kind.__module__ == "fuseline.transforms.jit"


def code_of(function: Place) -> Any:
    return as_written(function.value.__code__) or function.value.__code__


def _keeps_a_dataclass_frozen(code: Any) -> bool:
    """Such a method raises or passes the call on, and its use of `type` cannot tell a traced number from a real one."""
    is_generated = code.co_filename == "<string>" and code.co_name in names.STORING
    return is_generated and "FrozenInstanceError" in (*code.co_names, *code.co_freevars)


def _is_informative(value: Value) -> bool:
    """An array leads nowhere, so calls that differ only in their arrays are read once."""
    return value is not None and not (isinstance(value, Place) and type(value.value) in OURS)


class ExactReads:
    """The `World` of `flow`."""

    def __init__(self, changes: Changes) -> None:
        self.reads = Reads(trust.is_fixed)
        self._mentioned: set[str] = set()  # the names of attributes
        self.changes, self._relied = changes, list[tuple[Any, Any, bool]]()
        self._loose = set(names.USED_BY_LIBRARIES)
        self._escaped: set[Place] = set()
        self._via: str | None = None  # what the program calls, while an installed package's code is being read
        self._unopened: deque[tuple[str | None, Place]] = deque()
        self._runs: deque[tuple[str | None, Place, dict[str, Value]]] = deque()
        self._methods: dict[Method, None] = {}  # that have escaped without their parts
        self._started: set[object] = set()
        self._unnamed: set[Place] = set()
        self._hooked: set[Place] = set()  # whose classes have a say in a store
        self._formats = False
        self.sees_types = False  # whether it could tell a traced number from a real one

    def formats(self) -> None:
        self._formats = True

    def reflects(self) -> None:
        self.changes.reflective = True

    def imports(self, module: str) -> None:
        if not trust.is_pure(module):
            raise Opaque(f"an import of {module}")
        for name in (module, module.partition(".")[0]):
            self.escape(self.reads.constant(sys.modules.get(name) or __import__(name), name))

    def _notice(self, name: str) -> None:
        self._mentioned.add(name)
        self.sees_types |= name in names.METHODS_OF_REAL_NUMBERS
        if name in names.HIDDEN_STATE:
            raise Opaque(f"the attribute {name}")
        if name in names.REFLECTIVE_ATTRIBUTES:
            self.reflects()

    def _settled(self, found: Value, owner: Any, name: Any, stores: bool, is_item: bool = False) -> Value:
        """What a read gives, given that the call may have put something else there."""
        if stores:
            self.changes.stored.add(name)
        if self.changes.may_change(owner, name, is_item):
            self.escape(found)
            return None
        self._relied.append((owner, name, is_item))
        return found

    def variable(self, function: Place, name: str, free: bool, stores: bool) -> Value:
        found = (self.reads.free_variable if free else self.reads.global_variable)(function, name)
        return self._settled(found, None, name, stores)

    def item(self, holder: Value, key: Value, stores: bool = False) -> Value:
        if isinstance(holder, Place) and not isinstance(key, Method | None) and self._is_direct(holder, key, stores):
            return self._item(holder, self._fixed(key), stores)
        self.changes.stored.update(
            [key.value] * stores if isinstance(key, Literal) and type(key.value) in PLAIN else ()
        )
        self.escape(holder)
        self.escape(key)
        return None

    def _item(self, holder: Place, key: Any, stores: bool = False) -> Value:
        found = self.reads.item(holder, key, f"{holder.path}[{key!r}]")
        if type(key) is int and key < 0 and not issubclass(type(holder.value), dict):
            key += len(holder.value)
        return self._settled(found, holder.value, key, stores, is_item=True)

    def _is_direct(self, holder: Place, key: Place | Literal, stores: bool) -> bool:
        kind, method = type(holder.value), "__setitem__" if stores else "__getitem__"
        base = next((base for base in (dict, list, tuple) if issubclass(kind, base)), None)
        if base is None or not (type(key.value) is str or (type(key.value) is int and isinstance(key, Literal))):
            return False
        found, missing = (self.reads.class_attribute(kind, name) for name in (method, "__missing__"))
        inherited = found is not None and found.value is vars(base).get(method)
        return inherited and missing is None and (base is dict or type(key.value) is int)

    def _fixed(self, known: Place | Literal) -> Any:
        if isinstance(known, Place):
            self.reads.require(f"{known.variable} == {self.reads.name_of(known.value)}", known)
        return known.value

    def test(self, value: Value, for_none: bool) -> bool | None:
        """Whether it is None, or whether it is true."""
        if isinstance(value, Place | Literal) and for_none:
            return value.value is None
        if isinstance(value, Literal):
            return bool(value.value)
        if isinstance(value, Place) and type(value.value) in PLAIN:
            self.reads.require(f"{'' if value.value else 'not '}{value.variable}", value)
            return bool(value.value)
        self.escape(value)
        return None

    def attribute(self, owner: Value, name: str, stores: bool = False) -> Value:
        self._notice(name)
        if isinstance(owner, Place) and type(owner.value) in OURS:
            return None
        if not isinstance(owner, Place) or is_leaf(type(owner.value)) or name in names.REFLECTIVE_ATTRIBUTES:
            self.escape(owner)
            self._loose.add(name)
            self._loose |= names.STORING if stores else set()
            return self._settled(None, None, name, stores) if stores else None
        if stores:
            self.changes.stored.add(name)
            if any(self._overrides(owner, hook) for hook in names.STORING):
                self.escape(owner)
                self._hooked.add(owner)
        return self._settled(self._looked_up(owner, name), owner.value, name, stores)

    def _overrides(self, owner: Place, special: str) -> bool:
        method = self.reads.class_attribute(type(owner.value), special)
        return method is not None and not trust.is_routine(method.value)

    def _looked_up(self, owner: Place, name: str) -> Value:
        """As Python does it."""
        kind, reads = type(owner.value), self.reads
        if trust.is_fixed(owner.value) and not str(kind.__module__).startswith(trust.OUR_WRAPPERS):
            self.escape(owner)
            return None
        if (lookup := reads.class_attribute(kind, "__getattribute__")) and lookup.value not in _ORDINARY_LOOKUPS:
            self.escape(owner)
            self._loose.add(name)
            return None
        if (found := self._stored_under(owner, name)) is None and (hook := reads.class_attribute(kind, "__getattr__")):
            found = self.call(self._bound(hook, owner, "__getattr__"), [Literal(name)], {})
            if issubclass(kind, type) or reads.class_attribute(kind, name):  # A slot may or may not be empty.
                self.escape(found)
                return None
        return found

    def _stored_under(self, owner: Place, name: str) -> Value:
        kind, reads, path = type(owner.value), self.reads, f"{owner.path}.{name}"
        inherited = reads.class_attribute(kind, name)
        if inherited and any(hasattr(type(inherited.value), method) for method in ("__set__", "__delete__")):
            return self._bound(inherited, owner, name)
        if issubclass(kind, type):
            if own := reads.class_attribute(owner.value, name):
                return self._bound(own, None, name, owner)
        elif attributes := reads.own_dict(owner):
            if issubclass(kind, ModuleType) and trust.is_library(owner.value.__name__):
                return self._of_library(owner, attributes, name)
            if own := reads.item(attributes, name, path):
                own.path = path if own is inherited else own.path  # A dataclass keeps its defaults on the class too.
                return own
            if issubclass(kind, ModuleType):
                self.call(reads.item(attributes, "__getattr__", path), [Literal(name)], {})
        return inherited and self._bound(inherited, owner, name)

    def _of_library(self, module: Place, members: Place, name: str) -> Value:
        """A library's module may make a member when it is first asked for, or each time."""
        found, path = None, f"{module.path}.{name}"
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            found = getattr(module.value, name)
        if name in members.value or found is None:
            return self.reads.item(members, name, path)
        self.reads.absent(members, [name])
        return self.reads.constant(found, path)

    def _bound(self, member: Place, instance: Place | None, name: str, cls: Place | None = None) -> Value:
        """What a class's attribute gives, through an instance or through the class itself."""
        kind, reads = type(member.value), self.reads
        if kind in _UNBOUND or is_wrapper(kind):
            return Method(member, instance) if instance else member
        if instance is not None:
            cls = reads.constant(type(instance.value), type(instance.value).__qualname__)
        if kind in (staticmethod, classmethod) and cls is not None:
            function = reads.field(member, "__func__")
            return function if kind is staticmethod else Method(function, cls)
        if kind is property and instance is not None:
            self._relied += [(None, name, False)] * (name not in self.changes.stored)
            for part in ("fget", "fset", "fdel") if name in self.changes.stored else ("fget",):
                if (function := reads.field(member, part)).value is not None:
                    self.escape(Method(function, instance))
            return None
        if kind is functools.cached_property and instance is not None:
            return self.call(self.attribute(member, "func"), [instance], {})
        if is_c_attribute(member.value) and instance is not None:
            if name == "__class__":
                return cls
            is_slot = kind.__name__ == "member_descriptor" and not is_written_in_c(member.value.__objclass__)
            if kind.__name__ != "getset_descriptor" or issubclass(type(instance.value), type | FunctionType):
                return reads.member(instance, member.value, f"{instance.path}.{name}", is_slot)
        elif reads.class_attribute(kind, "__get__") is None:
            return member
        else:
            self.escape(member)
            self._loose.add(name)
        self.escape(instance or cls)
        return None

    def call(self, callee: Value, args: Sequence[Value], options: Mapping[str, Value]) -> Value:
        if isinstance(callee, Method):
            return self.call(callee.function, [callee.receiver, *args], options)
        if isinstance(callee, Place):
            function, kind, reads = callee.value, type(callee.value), self.reads
            if kind is MethodType:
                return self.call(self._unbound(callee), args, options)
            if kind is FunctionType and not trust.is_library_function(function):
                self._enter(callee, args, options, complete=True)
                return None
            if kind is functools.partial and not function.keywords:
                first = reads.contents(given := reads.field(callee, "args"))
                if len(first) == len(given.value):
                    self._unnamed.update(first)
                    return self.call(reads.field(callee, "func"), [*first, *args], options)
            if is_wrapper(kind):
                return self.call(self.attribute(callee, "__wrapped__"), args, options)
            if (
                (function is type or trust.is_routine(function))
                and not options
                and (result := self._builtin(function, args))
            ):
                return result[0]
            if not is_written_in_c(kind) and not issubclass(kind, type) and not trust.is_fixed(function):
                method = reads.class_attribute(kind, "__call__")
                if method and type(method.value) is FunctionType:
                    return self.call(self._settled(Method(method, callee), function, "__call__", False), args, options)
        for value in (*args, *options.values(), callee):  # A warning then names the object, and not its method.
            self.escape(value)
        return None

    def _unbound(self, method: Place) -> Method:
        function, receiver = (self.reads.field(method, name) for name in ("__func__", "__self__"))
        self._unnamed.update([receiver] * (method in self._unnamed))
        return Method(function, receiver)

    def _builtin(self, function: Any, args: Sequence[Value]) -> tuple[Value] | None:
        """The result of a call that is an exact read, if it is one."""
        if function is pow and len(args) == 2:  # That is the operator.
            self.escape(args[0])
            self.escape(args[1])
            return (None,)
        if function is type and len(args) == 1 and isinstance(args[0], Place):
            kind = type(args[0].value)
            return None if kind in (int, float) else (self.reads.constant(kind, kind.__qualname__),)
        if function in (getattr, hasattr) and len(args) > 1 and isinstance(args[1], Literal):
            self.sees_types |= args[1].value in _ONLY_OF_TRACED_NUMBERS
        if len(args) < 2 or not isinstance(first := args[0], Place) or isinstance(key := args[1], Method | None):
            return None
        if function is isinstance and type(key.value) is type:
            self.attribute(first, "__class__")
            return (None,)
        if type(key.value) is not str:
            return None
        if function is getattr or function is hasattr:
            found = self.attribute(first, self._fixed(key))
        elif function in (dict.get, dict.__getitem__) and issubclass(type(first.value), dict):
            if function is not dict.get and self.reads.class_attribute(type(first.value), "__missing__"):
                return None
            found = self._item(first, self._fixed(key))
        else:
            return None
        if len(args) == 2 or function is hasattr:
            return (None if function is hasattr else found,)
        if found is None:
            self.escape(args[2])
        return (found,)

    def _enter(self, function: Place, args: Sequence[Value], options: Mapping[str, Value], complete: bool) -> None:
        """Unless the call is `complete`, it may have more arguments than these."""
        if _keeps_a_dataclass_frozen(code := code_of(function)):
            return
        self.sees_types |= code.co_name in names.GIVE_REAL_NUMBERS and code.co_name.strip("_") not in code.co_names
        positional = code.co_varnames[: code.co_argcount]
        named = parameters_of(code)[: code.co_argcount + code.co_kwonlyargcount]
        arguments = dict(zip(positional, args, strict=False))
        by_name = {name: value for name, value in options.items() if name in named[code.co_posonlyargcount :]}
        for value in (*args[len(positional) :], *(options[name] for name in options.keys() - by_name.keys())):
            self.escape(value)
        arguments |= by_name
        if len(arguments) < len(named):
            defaults, by_keyword = (self.reads.field(function, name) for name in ("__defaults__", "__kwdefaults__"))
            for number, name in enumerate(named):
                holder, key = (defaults, number - len(positional)) if number < len(positional) else (by_keyword, name)
                if name not in arguments and holder.value is not None:
                    arguments[name] = self.reads.item(holder, key, name)
                    if not complete:
                        self.escape(arguments.pop(name))
        for name, value in arguments.items():
            if isinstance(value, Place) and value in self._unnamed:
                self._unnamed.remove(value)
                value.path = name
        arguments = {name: value for name, value in arguments.items() if _is_informative(value)}
        words = [(name, repr(x.value) if isinstance(x, Literal) else x) for name, x in arguments.items()]
        if (word := (function, *words)) not in self._started:
            self._started.add(word)
            owner = args[0] if args and "." in code.co_qualname else None
            path = f"{owner.path}.{code.co_name}" if isinstance(owner, Place) else function.path
            self._runs.append((self._via or (path if is_installed(code.co_filename) else None), function, arguments))

    def escape(self, value: Value) -> None:
        if isinstance(value, Method):
            function = value.function.value
            if type(function) is FunctionType and not trust.is_library_function(function):
                self._methods[value] = None
                self._enter(value.function, [value.receiver], {}, complete=False)
            else:
                self.escape(value.function)
                self.escape(value.receiver)
        elif isinstance(value, Place) and value not in self._escaped:
            self._escaped.add(value)
            if not is_leaf(type(value.value)):
                self.changes.escaped[id(value.value)] = value.value
                self._unopened.append((self._via, value))
