"""Every name that NumPy has and fuseline does not: functions run on the host, and the rest is NumPy's own."""

import importlib
import sys
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from fuseline.numpy.core.shapes import viewing
from fuseline.numpy.core.ufuncs import ufunc_for
from fuseline.numpy.dispatch import registry
from fuseline.numpy.dispatch.fallback import call_numpy, host_function

# Submodules whose functions take and give arrays. The others, such as `ma` and `testing`, stay as they are.
SUBMODULES = ("linalg", "fft", "random", "lib", "lib.stride_tricks")
_PACKAGES = ("linalg", "random")  # those that also hold our code for them
_INDEXERS = ("mgrid", "ogrid", "r_", "c_")
# These keep or describe their argument, or hand it to the caller's own code.
_UNWRAPPED = frozenset(("errstate", "printoptions", "info", "test", "show_config"))
# These read no values and give no array.
_VALUELESS = """isdtype issubdtype promote_types broadcast_shapes typename mintypecode datetime_data isfortran iterable
    get_printoptions set_printoptions geterr seterr geterrcall seterrcall getbufsize setbufsize get_include
    show_runtime"""
_UNWRAPPED |= frozenset(_VALUELESS.split())


class _Indexer:
    """`mgrid`, `ogrid`, `r_` and `c_`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        return call_numpy(self._real.__getitem__, (key,), {})


def translated(module: ModuleType, name: str) -> Any:
    """Our stand-in for an attribute of NumPy or of one of its submodules."""
    if module is np and name == "bfloat16":
        import ml_dtypes

        return ml_dtypes.bfloat16
    real, path = getattr(module, name), f"{module.__name__}.{name}".removeprefix("numpy.")
    if path in SUBMODULES:
        return sys.modules[f"fuseline.numpy.{path}"]
    if isinstance(real, np.ufunc):
        return ufunc_for(real)
    is_constant = not (callable(real) or path in _INDEXERS) or (module is np and isinstance(real, type))
    if not is_constant and (ours := registry.member(path)) is not None:
        if type(ours) is FunctionType and module is not np:
            ours.__module__, ours.__qualname__ = f"fuseline.{module.__name__}", name  # where pickle finds it
        return ours
    if path in _INDEXERS:
        return _Indexer(real)
    if path == "lib.stride_tricks.sliding_window_view":
        return viewing(real)
    plain_function = callable(real) and hasattr(real, "__name__") and not isinstance(real, type)
    if not plain_function or name in _UNWRAPPED:
        return real
    function = host_function(real)
    function.__module__, function.__qualname__ = f"fuseline.{module.__name__}", name  # where pickle finds it
    return function


def reduce_module(module: ModuleType) -> tuple[Any, ...]:
    """cloudpickle, by which joblib and Dask send a function with the modules that it uses, knows only plain ones."""
    return importlib.import_module, (module.__name__,)


class _Submodule(ModuleType):
    """It imports NumPy's own on first use."""

    __reduce__ = reduce_module

    def _real(self) -> Any:
        real: Any = np
        for part in self.__name__.split(".")[2:]:
            real = getattr(real, part)
        return real

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__all__":
            raise AttributeError(name)
        found = translated(self._real(), name)
        setattr(self, name, found)
        return found

    def __dir__(self) -> list[str]:
        return dir(self._real())


def register_submodules() -> None:
    for path in SUBMODULES:
        name = f"fuseline.numpy.{path}"
        if path in _PACKAGES:
            importlib.import_module(name).__class__ = _Submodule
        else:
            sys.modules[name] = _Submodule(name)
            sys.modules[name].__path__ = []
