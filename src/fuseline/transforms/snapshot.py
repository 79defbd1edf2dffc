"""Collect all that a call can see: its arguments, and what the function reaches by closure, global or attribute.

Two calls with equal cache keys record the same operations. The key holds no arrays, only their layouts and which of
them share a storage. An object that cannot be inspected might behave differently on the next call, so a function that
uses one is not traced.
"""

import builtins
import dis
import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterable
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fuseline.arrays.array import OURS, Lazy, ndarray
from fuseline.arrays.symbolic import TracedFloat
from fuseline.runtime.memory.storage import Storage
from fuseline.transforms.outline import OUR_MODELS, ROOT, aliases, has_outline, outline_of

_MAX_WORDS = 100_000
_BY_VALUE = frozenset((int, bool, str, bytes, type(None), type(Ellipsis)))
_BY_TEXT = frozenset((float, complex, slice, range))
_PURE = "abc builtins cmath collections contextlib dataclasses enum functools fuseline itertools math ml_dtypes numbers"
_PURE_PACKAGES = frozenset((*_PURE.split(), "numpy", "operator", "_operator", "_functools", "types", "typing", "copy"))
_IMPURE = frozenset((print, input, open, eval, exec, globals, breakpoint, __import__))
_IMPURE_IN_NUMPY = frozenset(
    ("random", "load", "loadtxt", "genfromtxt", "fromfile", "save", "savez", "savetxt", "memmap")
)
_LOOKED_INTO = (*OUR_MODELS, "fuseline.transforms.grad")  # Their closures hold the program's values.
_OUR_RANDOM = "fuseline.numpy.random"
_ABSENT = object()
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # in type.__flags__


class Opaque(Exception):
    """The message says what the function uses."""


def _harmless_import(module: str, code: CodeType) -> bool:
    return _is_pure(module) and (
        module.partition(".")[0] not in ("numpy", "fuseline") or _mentions_nothing_impure(code)
    )


def _mentions_nothing_impure(code: CodeType) -> bool:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return _IMPURE_IN_NUMPY.isdisjoint(code.co_names) and all(map(_mentions_nothing_impure, inner))


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that the code and the code inside it use, and every name that they mention."""
    found, every = dict[str, None](), dict.fromkeys(code.co_names)
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME" and not _harmless_import(instruction.argval, code):
            found["__import__"] = None
        elif instruction.opname in ("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"):
            found[instruction.argval] = None
    for inner in code.co_consts:
        if isinstance(inner, str):  # for getattr
            every[inner] = None
        elif isinstance(inner, CodeType):
            found |= dict.fromkeys(_names(inner)[0])
            every |= dict.fromkeys(_names(inner)[1])
    own = tuple(name for name in found if not name.startswith("__fuseline_"))  # `fuseline run` adds the others.
    return own, tuple(every)


@functools.lru_cache(maxsize=1024)
def _is_pure(module: object) -> bool:
    """Our own random draws are recorded, so a replay makes them again."""
    package = module.partition(".")[0] if isinstance(module, str) else ""
    return package == "fuseline" or (package in _PURE_PACKAGES and "random" not in str(module))


class Snapshot:
    def __init__(self, *roots: Any) -> None:
        self.key: list[Any] = []
        self.arrays: list[Lazy] = []
        self.parents: list[tuple[Any, Any]] = []  # for each array: its container, and its key in that
        self.storages: dict[Storage, int] = {}
        self.containers: list[Any] = []
        self.builtins: set[str] = set()  # those that some function uses
        self._seen: dict[int, int] = {}
        self._known_twins = 0  # arrays that share a storage inside one outline
        self._modules: list[ModuleType] = []
        self._mentioned: list[tuple[str, ...]] = []
        try:
            for root in roots:
                self._walk(root, None, None)
            if self._modules:
                self._walk_modules()
            if len(self.storages) + self._known_twins < len(self.arrays):
                self.key += aliases(self.arrays)
        except RecursionError:
            raise Opaque("objects that are nested too deeply") from None

    def _walk_all(self, items: Iterable[tuple[Any, Any]], parent: Any) -> None:
        """Arrays are taken here and not in a call each, since every replay pays for this loop."""
        key, storages, arrays, parents = self.key, self.storages, self.arrays, self.parents
        for name, value in items:
            kind = type(value)
            if kind in OURS:
                number = storages.setdefault(value._its_storage or value._storage, len(storages))
                arrays.append(value)
                parents.append((parent, name))
                key += kind, value._its_view, value._writeable if value._base is None else (value._writeable,), number
            else:
                self._walk(value, parent, name)

    def _walk(self, value: Any, parent: Any, name: Any) -> None:
        kind, key = type(value), self.key
        if kind is tuple:
            key += kind, len(value)
            self._walk_all(enumerate(value), None)
        elif kind in OURS:
            self._walk_all(((name, value),), parent)
        elif kind is ModuleType:
            key.append(value)
            if (value is np or not _is_pure(value.__name__)) and value not in self._modules:
                self._modules.append(value)
        elif kind in _BY_VALUE:
            key += kind, value
        elif kind is TracedFloat:
            raise Opaque("a float that another traced call left behind")
        elif kind in _BY_TEXT or isinstance(value, np.generic):
            key += kind, repr(value)
        elif id(value) in self._seen:
            key += _ABSENT, self._seen[id(value)]
        else:
            if len(key) > _MAX_WORDS:
                raise Opaque(f"more than {_MAX_WORDS:,} objects")
            self._seen[id(value)] = len(self.containers)
            self.containers.append(value)
            if kind is FunctionType and not _is_pure(value.__globals__.get("__name__")):
                self._function(value)
            elif has_outline(kind):
                self._outlined(value)
            else:
                self._open(value, kind)

    def _items(self, mapping: Any) -> None:
        if _BY_VALUE.issuperset(kinds := tuple(map(type, mapping))):
            self.key += tuple(mapping), kinds
        else:
            self._walk(tuple(mapping), None, None)
        self._walk_all(mapping.items(), mapping)

    def _open(self, value: Any, kind: type) -> None:
        key = self.key
        if kind is list:
            key += kind, len(value)
            self._walk_all(enumerate(value), value)
        elif isinstance(value, dict):
            key.append(kind)
            self._items(value)
            if kind is not dict:
                self._walk((kind, getattr(value, "default_factory", None)), None, None)
                self._items(getattr(value, "__dict__", {}))
        elif kind is functools.partial:
            key.append(kind)
            key.append(len(value.args))
            self._walk(value.func, None, None)
            self._walk_all(enumerate(value.args), None)
            if value.keywords:
                self._items(value.keywords)
        elif isinstance(value, ModuleType):
            if kind.__module__ != "fuseline.numpy._namespace":
                raise Opaque(f"the module {value.__name__}")
            key.append(value)
        elif kind in (MethodType, staticmethod, classmethod, property):
            parts = ("fget", "fset") if kind is property else ("__func__", "__self__")
            self._walk(tuple(getattr(value, part, None) for part in parts), None, None)
        elif kind is np.ndarray and value.dtype.kind != "O":
            key += (
                value.dtype,
                value.shape,
                value.strides,
                hashlib.sha1(value.tobytes(), usedforsecurity=False).digest(),
            )
        elif kind in (set, frozenset):
            self._walk((kind, *value), None, None)
        elif isinstance(value, type):
            self._class(value)
        else:
            self._object(value, kind)

    def _outlined(self, root: Any) -> None:
        outline, attributes, storages = outline_of(root), vars(root), self.storages
        numbers: tuple[int, ...] = ()
        if storages.keys().isdisjoint(outline.storages):
            storages.update(zip(outline.storages, itertools.count(len(storages))))
        else:
            new = list(itertools.filterfalse(storages.__contains__, outline.storages))
            storages.update(zip(new, itertools.count(len(storages))))
            numbers = tuple(map(storages.__getitem__, outline.storages))
        self._known_twins += len(outline.arrays) - len(outline.storages)
        self.key += outline.token, ndarray, outline.layout, None, numbers  # The last four are as for one array.
        self.containers += outline.containers
        self.parents += outline.parents
        for number, name in outline.own:
            self.parents[len(self.arrays) + number] = attributes, name
        self.arrays += outline.arrays
        for value, parent, name in outline.others:
            self._walk(value, attributes if parent is ROOT else parent, name)

    def _function(self, function: FunctionType) -> None:
        used, mentioned = _names(function.__code__)
        self.key.append(function.__code__)
        self._mentioned.append(mentioned)
        for name in used:
            found = function.__globals__.get(name, _ABSENT)
            if found is not _ABSENT:
                self._walk(found, function.__globals__, name)
            elif getattr(builtins, name, None) in _IMPURE or name == "__import__":
                raise Opaque(f"{name}()")
            else:
                self.builtins.add(name)
        for cell in function.__closure__ or ():
            try:
                contents = cell.cell_contents
            except ValueError:
                contents = None
            self._walk(contents, cell, None)
        if function.__defaults__ or function.__kwdefaults__ or function.__dict__:
            self._walk((function.__defaults__, function.__kwdefaults__, function.__dict__), None, None)

    def _class(self, cls: type) -> None:
        self.key.append(cls)
        for base in cls.__mro__:
            if not _is_pure(base.__module__):
                written_in_c = not base.__flags__ & _HEAP_TYPE or base.__flags__ & _IMMUTABLE_TYPE
                if written_in_c or base.__module__.lstrip("_").startswith(("random", "numpy")):
                    raise Opaque(f"the class {base.__qualname__}")
                for name, member in vars(base).items():
                    machinery = name.startswith("__") or (name[0] == name[-1] == "_" and issubclass(base, Enum))
                    descriptor = type(member).__name__ in ("member_descriptor", "_tuplegetter", "_abc_data")
                    if not descriptor and (not machinery or type(member) is FunctionType):
                        self._walk(member, None, None)

    def _object(self, value: Any, kind: type) -> None:
        owner = value.__self__ if kind is BuiltinFunctionType else None
        wrapped = getattr(value, "__wrapped__", None) if kind is FunctionType or _is_pure(kind.__module__) else None
        if kind.__module__ == "fuseline.transforms.jit":
            self._walk(wrapped, None, None)
        elif kind is FunctionType and value.__closure__ and value.__globals__["__name__"].startswith(_LOOKED_INTO):
            self.key.append(value.__code__)
            self._walk(tuple([cell.cell_contents for cell in value.__closure__]), None, None)
        elif kind.__module__.startswith("fuseline.kernels") and wrapped is not None:
            self.key.append(value)
            self._walk(wrapped, None, None)
        elif kind is FunctionType and wrapped is not None and not _is_pure(wrapped.__module__):
            self._walk((wrapped, *getattr(value, "registry", {}).values()), None, None)  # a decorator of Python's own
        elif isinstance(value, Enum):
            self._walk((kind, value._name_, value._value_), None, None)
        elif isinstance(value, np.ufunc) and getattr(np, value.__name__, None) is not value:
            raise Opaque(f"the ufunc {value.__name__}")
        elif kind.__module__ == _OUR_RANDOM:
            self.key.append(kind)
        elif isinstance(value, np.dtype | np.ufunc) or kind.__module__.startswith(("fuseline", "typing")):
            self.key.append(value if isinstance(value, Hashable) else id(value))
        elif kind is BuiltinFunctionType and not isinstance(owner, ModuleType | type | None):
            self.key.append(value.__name__)
            self._walk(owner, None, None)
        elif kind in (FunctionType, BuiltinFunctionType) or kind.__name__ == "_ArrayFunctionDispatcher":
            impure = value in _IMPURE or (value.__name__ in _IMPURE_IN_NUMPY and value.__module__ != _OUR_RANDOM)
            if impure or not _is_pure(value.__module__):
                raise Opaque(f"{value.__module__}.{value.__name__}()")
            self.key.append(value)
        elif isinstance(value, tuple):
            self._walk((kind, tuple(value)), None, None)
        elif kind.__name__ == "SimpleNamespace" or (not _is_pure(kind.__module__) and "random" not in kind.__module__):
            slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ()) if name[:2] != "__"]
            self._walk((kind, *(getattr(value, name, None) for name in slots)), None, None)
            self._items(getattr(value, "__dict__", {}))
        else:
            raise Opaque(f"a {kind.__name__} object")

    def _walk_modules(self) -> None:
        """Of a module, only the attributes whose names some code mentions. They may lead to more of both."""
        done: set[tuple[int, int]] = set()
        while len(done) < len(self._modules) * len(self._mentioned):
            for place, module in enumerate(self._modules):
                pure, members = _is_pure(module.__name__), vars(module)
                for other, names in enumerate(list(self._mentioned)):
                    if (place, other) in done:
                        continue
                    done.add((place, other))
                    if not pure and ("__getattr__" in members or self.builtins & {"getattr", "vars", "dir"}):
                        raise Opaque(f"attributes of {module.__name__} that are looked up by name")
                    if not pure:
                        for name in names:
                            if name in members:
                                self._walk(getattr(module, name), members, name)
                    elif module is np and not _IMPURE_IN_NUMPY.isdisjoint(names):
                        raise Opaque(f"numpy.{min(_IMPURE_IN_NUMPY.intersection(names))}")
