"""Say which code need not be read, because its results depend only on its arguments.

All other Python code is read as the program's own. Other code in C is opaque.
"""

import sys
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fuseline.bytecode import inner_code
from fuseline.graph.ops.table import row_of
from fuseline.guards import is_written_in_c
from fuseline.packages import OUR_PACKAGES, is_installed

_PURE = """abc builtins cmath collections collections_abc contextlib copy dataclasses enum functools itertools math
    ml_dtypes numbers numpy operator reprlib types typing"""
_PURE_PACKAGES = frozenset(_PURE.split())
_RECORDS = frozenset((("argparse", "Namespace"), ("argparse", "_AttributeHolder")))
# These tell the tracer when they run, and it then refuses the call and names the line.
_REFUSE_BY_THEMSELVES = frozenset((("fuseline.runtime.profiling", "profile"),))
_CONSTANT = frozenset((("fuseline.distributed._group", "rank"), ("fuseline.distributed._group", "size")))
# Our random draws are recorded, so a replay makes them again.
_OUR_PURE_PARTS = ("arrays", "config", "errors", "frontend", "interop", "jobs._callables", "kernels", "nn", "numpy")
_OUR_PURE_PARTS += ("serving._signature", "serving._target", "onnx", "optim", "transforms", "distributed._joining")  # type: ignore[assignment]
_IMPURE_PARTS = ("numpy.random", "numpy.testing", "numpy.ctypeslib", "numpy.matlib", "fuseline.numpy._prefetch")
_IMPURE_PARTS += ("fuseline.nn._files", "fuseline.onnx._files")  # type: ignore[assignment]
_IMPURE_FUNCTIONS = frozenset((("fuseline.nn._training", "fit"), ("fuseline.nn._training", "batches")))
_IMPURE_BUILTINS = frozenset(
    ("print", "input", "open", "eval", "exec", "globals", "locals", "breakpoint", "__import__")
)
_IMPURE = """DataSource configure datetime64 explain fromfile fromregex genfromtxt get_printoptions getbufsize geterr
    geterrcall info load loadtxt memmap open_memmap save savetxt savez savez_compressed set_printoptions setbufsize
    seterr seterrcall show_config show_runtime"""
_IMPURE_IN_ARRAY_LIBRARIES = frozenset(_IMPURE.split())
OUR_MODELS = ("fuseline.nn.", "fuseline.onnx._model", "fuseline.optim.")
# These wrap the program's functions.
OUR_WRAPPERS = ("fuseline.transforms.", "fuseline.kernels.", "fuseline.jobs.", "fuseline.serving._target")
OUR_RANDOM = "fuseline.numpy.random"
_ROUTINES = (BuiltinFunctionType, type(str.join), type(object.__init__), type(vars(dict)["fromkeys"]), type(np.sum))


def _within(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)


@lru_cache(maxsize=1024)
def is_library(module: str) -> bool:
    """A program's own `numbers.py` is not."""
    package = module.partition(".")[0]
    if package == "fuseline":
        return OUR_PACKAGES[module]
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return package.lstrip("_") in _PURE_PACKAGES and (file is None or package == "numpy" or is_installed(file))


def is_pure(module: str, name: str = "") -> bool:
    """Of a function or class, or with no name of a module."""
    package, _, rest = module.partition(".")
    if (module, name) in _RECORDS or (module, name) in _REFUSE_BY_THEMSELVES or (module, name) in _CONSTANT:
        return True
    if not is_library(module) or _within(module, _IMPURE_PARTS) or (module, name) in _IMPURE_FUNCTIONS:
        return False
    if package == "fuseline" and rest and not _within(rest, _OUR_PURE_PARTS):
        return False
    if package in ("fuseline", "numpy"):
        return name not in _IMPURE_IN_ARRAY_LIBRARIES
    return package != "builtins" or name not in _IMPURE_BUILTINS


def home_of(function: FunctionType) -> str:
    """A wrapper takes the `__module__` of what it wraps, and keeps its own globals."""
    return str(function.__globals__.get("__name__"))


def is_library_function(function: FunctionType) -> bool:
    module = sys.modules.get(home := home_of(function))
    return is_library(home) and (
        home.startswith("fuseline.") or getattr(module, "__dict__", None) is function.__globals__
    )


def is_library_class(cls: type) -> bool:
    """A class that a library makes for the program may carry that library's name."""
    module = str(cls.__module__)
    if is_written_in_c(cls) or module.partition(".")[0] == "fuseline":
        return is_library(module)
    listed = is_library(module) or (module, cls.__name__) in _RECORDS
    return listed and getattr(sys.modules.get(module), cls.__name__, None) is cls


def has_programs_values(function: FunctionType) -> bool:
    """Whether a library's function may have closed over some."""
    home = home_of(function)
    return bool(function.__closure__) and (home.startswith(OUR_MODELS + OUR_WRAPPERS) or "fuseline" not in home)


def is_routine(value: Any) -> bool:
    """A function or an unbound method in C."""
    owner = value.__self__ if type(value) is BuiltinFunctionType else None
    return type(value) in _ROUTINES and issubclass(type(owner), ModuleType | type | None)


def is_fixed(value: Any) -> bool:
    """Whether it is a library's own, and nothing in it changes, so that its identity says it all."""
    kind = type(value)
    if kind is FunctionType:
        return is_library_function(value) and not has_programs_values(value)
    if is_routine(value) or issubclass(kind, np.dtype | np.ufunc) or value is NotImplemented or value is np._NoValue:  # type: ignore[attr-defined, unused-ignore]
        return True
    module = str(kind.__module__)
    if not is_library_class(kind) or module.startswith((*OUR_MODELS, "fuseline.transforms.", OUR_RANDOM)):
        return False
    return module.partition(".")[0] in ("fuseline", "typing") or kind.__name__ in ("GenericAlias", "UnionType")


def origin(value: Any) -> tuple[str, str]:
    """The module and name of a function, a class or a library's fixed object, for `is_pure`."""
    kind = type(value)
    if kind is FunctionType:
        return home_of(value), value.__name__
    if issubclass(kind, type):
        return str(value.__module__), value.__name__
    if is_routine(value):
        owner = getattr(value, "__objclass__", None) or getattr(value, "__self__", None)
        return str(owner.__module__ if isinstance(owner, type) else value.__module__ or "builtins"), value.__name__
    name = str(getattr(value, "__name__", kind.__name__))
    if isinstance(value, np.ufunc) or kind.__name__ == "ufunc":
        is_known = getattr(np, name, None) == value or row_of(value) is not None  # Another may call anything.
        return "numpy" if is_known else "ufunc", name
    return str(kind.__module__), name


def _mentioned_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*map(_mentioned_in, inner_code(code)))


@lru_cache(maxsize=256)
def attributes_used_by(cls: type) -> frozenset[str]:
    """The attributes of an instance that the methods of a library's class may use."""
    module = cls.__module__
    if module.partition(".")[0] == "fuseline" and not module.startswith(OUR_MODELS):
        return frozenset(("__wrapped__", "_options") if module.startswith(OUR_WRAPPERS) else ())
    names = set(vars(cls)) if module.startswith("fuseline.") else set()
    for member in vars(cls).values():
        for part in (member, *(getattr(member, name, None) for name in ("fget", "__func__", "__wrapped__"))):
            names |= _mentioned_in(part.__code__) if type(part) is FunctionType else set()
    return frozenset(name for name in names if not name.startswith(("__", "_abc_")))
