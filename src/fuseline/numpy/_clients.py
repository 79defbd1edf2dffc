"""Support libraries that work through the array API, which need every scalar to be one of ours.

Small work returns NumPy's own scalars. Their namespace is NumPy's, so such a library refuses to mix them with our
arrays. Checking for this in every operation would slow loops down, so the checks are installed only when a library
first asks for the namespace.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, adopt, ndarray, wrap
from fuseline.graph.ops import dtypes
from fuseline.numpy._namespace import Namesake, reduce_module
from fuseline.numpy.core.ufuncs import ufunc
from fuseline.packages import is_installed

_MODULES = ("fuseline.numpy", "fuseline.numpy.linalg")
_OPERATORS = "add sub mul truediv floordiv mod pow matmul lshift rshift and or xor lt le gt ge eq ne neg pos abs invert"
_clients: set[str] = set()


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _ours(value: Any) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*map(_ours, value))
    if not issubclass(type(value), np.generic) or not dtypes.supported(value.dtype):
        return value
    array = adopt(np.array(value))
    return wrap(array._storage, array._view, scalar=True)


class _Function:
    def __init__(self, function: Any) -> None:
        self.__wrapped__, self.__name__ = function, function.__name__

    def __call__(self, *args: Any, **options: Any) -> Any:
        return _ours(self.__wrapped__(*args, **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)


_for_clients = functools.lru_cache(1024)(_Function)


def _attribute(module: ModuleType, name: str) -> Any:
    found = _plain_attribute(module, name)
    return (
        _for_clients(found)
        if type(found) in (FunctionType, ufunc, Namesake) and _package(sys._getframe(1)) in _clients
        else found
    )


def _plain_attribute(module: ModuleType, name: str) -> Any:
    try:
        return ModuleType.__getattribute__(module, name)
    except AttributeError:
        if not hasattr(type(module), "__getattr__"):
            raise
        return type(module).__getattr__(module, name)


def _operator(plain: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(plain)
    def method(self: Lazy, *other: Any) -> Any:
        result = plain(self, *other)
        return (
            _ours(result) if issubclass(type(result), np.generic) and _package(sys._getframe(1)) in _clients else result
        )

    return method


def note_client(frame: FrameType) -> None:
    """The frame is the one that asked for the namespace."""
    while _package(frame) == "array_api_compat" and frame.f_back:
        frame = frame.f_back
    if _package(frame) in _clients or not is_installed(frame.f_code.co_filename):
        return
    first = not _clients
    _clients.add(_package(frame))
    if first:
        for module in map(sys.modules.__getitem__, _MODULES):
            members = {"__getattribute__": _attribute, "__reduce__": reduce_module}
            module.__class__ = type(type(module).__name__, (type(module),), members)
        for name in ("getitem", *_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split())):
            if (plain := vars(ndarray).get(f"__{name}__")) is not None:
                setattr(ndarray, f"__{name}__", _operator(plain))
