"""Tell a script's own functions from a library's, and remember the answer where the script can test it inline.

A rewritten module has a guard among its globals for each call, which holds the last function that needed no boundary
there. It also has one for the name of each method that it calls. That is the set of classes in which the method needs
none, and so stays empty if the program might set an attribute of that name, which could hide the method on one object.
"""

import builtins
import enum
import sys
from functools import cache, lru_cache, partial
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np

from fuseline.arrays.kinds import ARRAYS, OURS
from fuseline.arrays.memo import remember
from fuseline.frontend.source import is_rewritten
from fuseline.packages import is_installed

# Most of the standard library only passes objects along. These parts look at numbers or at bytes.
_LOOKING = """array base64 binascii blake2 bz2 csv ctypes datetime decimal fractions gzip hashlib hmac io json lzma mmap
    pathlib posix socket sqlite3 statistics struct time wave zipfile zlib"""
_LOOKING_MODULES = frozenset(_LOOKING.split())
_BUFFERS = (bytes, bytearray, memoryview)
# These only hand the rows of an array back to the script, where ours are quicker.
_ITERATING_MODULES = frozenset(("alive_progress", "more_itertools", "progressbar", "rich", "tqdm"))
COMPILERS = frozenset(("numba", "jax", "jaxlib", "dace", "taichi", "warp", "triton", "autograd"))
# Looking one of these up runs none of the program's code.
_PASSIVE = (FunctionType, staticmethod, classmethod, MethodDescriptorType, MemberDescriptorType, WrapperDescriptorType)
NOTHING, VARIABLES, ANYTHING = range(3)  # what may bring our arrays to a call: no argument, a variable, or a call too
_MOST_CLASSES = 256  # in a guard, which keeps them alive

left_out: set[str] = set()  # the program's modules that were imported before it was put on fuseline
_receivers: dict[str, set[type]] = {}  # by a method's name: the classes in which it is known to be the script's own
# By class and name, where instances may differ: what was behind the last method that was the script's own.
_last_own: dict[tuple[type, str], Any] = {}
_replaced: set[str | None] = set()  # the attributes that a rewritten module sets. None stands for any.


class Role(enum.IntEnum):
    SCRIPT = 0  # also fuseline, and whatever only passes objects along
    LIBRARY = 1
    COMPILER = 2  # a library that reads or traces the functions that it is given


@cache
def _role(module: object) -> Role:
    package = module.partition(".")[0] if isinstance(module, str) else "builtins"
    if package in sys.stdlib_module_names or package == "fuseline":
        return Role(package.lstrip("_") in _LOOKING_MODULES)
    file = getattr(sys.modules.get(str(module)) or sys.modules.get(package), "__file__", None)
    if package in _ITERATING_MODULES or not is_installed(file or ""):
        return Role.SCRIPT
    return Role.COMPILER if package in COMPILERS else Role.LIBRARY


@cache
def uses_numpy(module: object) -> bool:
    """Other libraries, such as a progress bar or a decorator, only pass arrays along."""
    package = str(module).partition(".")[0]
    parts = (found for name, found in list(sys.modules.items()) if name.partition(".")[0] == package)
    scopes = (list(vars(part).values()) for part in parts if type(part) is ModuleType)
    return bool(_role(module)) and any(x is np for scope in scopes for x in scope)


@lru_cache(maxsize=1024)
def role_of_class(kind: type) -> Role:
    return Role.LIBRARY if issubclass(kind, _BUFFERS) else max(_role(base.__module__) for base in kind.__mro__)


def _is_scripts(function: Any) -> bool:
    """One that was made from a string, as a dataclass's methods are, has the script's globals but was not rewritten."""
    is_ours = type(function) is FunctionType and "__fuseline_call__" in function.__globals__
    return is_ours and is_rewritten(function.__code__.co_filename)


def _is_left_out(function: FunctionType) -> bool:
    """Whether it is a notebook's own, but was defined while the extension was not loaded."""
    file = function.__code__.co_filename
    return function.__globals__.get("__name__") in left_out and file != "<string>" and not is_rewritten(file)


def role_of(function: Any) -> Role:
    """A wrapper takes the name and module of what it wraps, so its code or its type counts too."""
    kind = type(function)
    if kind is partial:
        return role_of(function.func)
    if kind is MethodWrapperType and function.__name__ == "__call__":
        return role_of(function.__self__)
    if kind is MethodType:
        if _is_scripts(function.__func__):
            return Role.SCRIPT
        return max(role_of(function.__func__), _role(type(function.__self__).__module__))
    if kind is FunctionType:
        if left_out and _is_left_out(function):
            return Role.LIBRARY
        home = function.__globals__.get("__name__")
        return _role(function.__module__) or (_role(home) if uses_numpy(home) else Role.SCRIPT)
    if kind is BuiltinMethodType and not isinstance(function.__self__, ModuleType | None):
        return role_of_class(function.__self__ if isinstance(function.__self__, type) else type(function.__self__))
    if kind is MethodDescriptorType:
        return role_of_class(function.__objclass__)
    if issubclass(kind, type):  # A script's class may inherit its constructor from a library's.
        return max(Role.SCRIPT if _is_scripts(function.__init__) else role_of_class(function), _role(kind.__module__))
    module = getattr(function, "__module__", None)
    return max(_role(module if type(module) is str else None), _role(kind.__module__))


class Guard:
    """A function that is pickled with its globals leaves behind what its guards know, which may not pickle."""

    __slots__ = ("known",)

    def __init__(self, known: Any = frozenset()) -> None:
        self.known = known

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, ()


def method_guard(name: str) -> str:
    return f"__fuseline_has_{name}__"


def declare(methods: tuple[str, ...], stored: tuple[str, ...] | None, namespace: dict[str, Any]) -> None:
    """Give a module the guards for its methods, and take note of the attributes that it sets."""
    namespace.update({method_guard(name): Guard(_receivers.setdefault(name, set())) for name in methods})
    _replaced.update((None,) if stored is None else stored)
    for name in list(_receivers) if stored is None else stored:
        _receivers.get(name, set()).clear()


def _is_own(function: Any) -> bool:
    """Whether a call needs no boundary. A dataclass needs it, since no code of the script's stores its arguments."""
    if _is_scripts(function):
        return True
    if (kind := type(function)) is MethodType and (_is_scripts(function.__func__) or type(function.__self__) in OURS):
        return True
    if issubclass(kind, type) and not (_is_scripts(function.__init__) or function.__module__ == "builtins"):
        return False
    return callable(function) and not role_of(function)


def is_own_function(function: Any, guard: Guard | None = None, path: str = "") -> bool:
    """A guard must not keep a closure's arrays alive, so it takes only what a module holds, or what holds nothing."""
    if not _is_own(function):
        return False
    if guard is not None:
        names = sys._getframe(1).f_globals
        is_bare = type(function) is FunctionType and function.__closure__ is function.__defaults__ is None
        if is_bare or "." in path or names.get(path, vars(builtins).get(path)) is function:
            guard.known = function
    return True


@lru_cache(maxsize=4096)
def _is_passive(kind: Any, name: str) -> bool:
    """Whether looking the name up on an instance runs none of the program's code, and may find the script's own."""
    found = [vars(base)[name] for base in kind.__mro__ if name in vars(base)]
    if _role(kind.__module__) and not any(map(_is_scripts, found)):
        return False
    is_usual = type(kind.__getattribute__) is WrapperDescriptorType
    return is_usual and all(isinstance(each, _PASSIVE) or not hasattr(type(each), "__get__") for each in found)


def _holds_for_class(kind: Any, name: str, method: Any) -> bool:
    """Whether every instance has this method, which one of them gave."""
    member = getattr(kind, name, None)
    if type(member) is MethodDescriptorType and not kind.__dictoffset__:
        return kind.__module__ in sys.stdlib_module_names
    is_bound = type(method) is MethodType and type(member) is FunctionType and method.__func__ is member
    return is_bound and member.__name__ == name and _replaced.isdisjoint((name, None))  # type: ignore[union-attr]


def _behind(method: Any) -> Any:
    """What decides whether a call is the script's own: a method's function, or the class of a callable object."""
    return method.__func__ if type(method) is MethodType else type(method)


def is_own_method(receiver: Any, name: str) -> bool:
    """It runs no property and no `__getattr__`, since the call will look the method up again."""
    kind: Any = type(receiver)
    if kind is np.ndarray:
        return False
    if (last := _last_own.get((kind, name))) is not None and _behind(getattr(receiver, name, None)) is last:
        return True
    if kind not in ARRAYS:
        owner: Any = receiver.__self_class__ if kind is super else receiver if issubclass(kind, type) else kind
        if owner is None or not _is_passive(owner, name) or (owner is not kind and not _is_passive(kind, name)):
            return False
        try:
            method = kind.__getattribute__(receiver, name)
        except AttributeError:
            return False
        if not _is_own(method):
            return False
        if owner is not kind or not _holds_for_class(kind, name, method):
            behind = _behind(method)
            is_sure = _is_scripts(behind if type(method) is MethodType else vars(behind).get("__call__"))
            if owner is kind and is_sure and not hasattr(kind, "__getattr__"):
                remember(_last_own, (kind, name), behind, _MOST_CLASSES)
            return True
    if len(known := _receivers.setdefault(name, set())) >= _MOST_CLASSES:
        known.clear()
    known.add(kind)
    return True


@cache
def is_indifferent(module: str) -> bool:
    """Whether it would do nothing with our array that needs a real one, so that ours may pass for one there."""
    return module.partition(".")[0] != "fuseline" and not uses_numpy(module)
