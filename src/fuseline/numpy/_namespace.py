"""Every name that NumPy has and fuseline does not: functions run on the host, and the rest is NumPy's own."""

import dis
import importlib
import sys
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from fuseline.arrays.array import ndarray
from fuseline.arrays.kinds import SUBMODULES, namesakes
from fuseline.numpy.core.shapes import viewing
from fuseline.numpy.core.ufuncs import ufunc_for
from fuseline.numpy.dispatch import registry
from fuseline.numpy.dispatch.fallback import call_numpy, host_function

_PACKAGES = ("linalg", "random")  # those that also hold our code for them
_INDEXERS = ("mgrid", "ogrid", "r_", "c_")
# These keep or describe their argument, or hand it to the caller's own code.
_UNWRAPPED = frozenset(("errstate", "printoptions", "info", "test", "show_config"))
# These read no values and give no array.
_VALUELESS = """isdtype issubdtype promote_types broadcast_shapes typename mintypecode datetime_data isfortran iterable
    get_printoptions set_printoptions geterr seterr geterrcall seterrcall getbufsize setbufsize get_include
    show_runtime"""
_UNWRAPPED |= frozenset(_VALUELESS.split())


_DISPATCHER = type(np.sum)
_made: dict[Any, Any] = {}
_exposed: list[Any] = []  # kept alive, since `namesakes` knows them by their ids


class _Indexer:
    """`mgrid`, `ogrid`, `r_` and `c_`."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def __getitem__(self, key: Any) -> Any:
        return call_numpy(self._real.__getitem__, (key,), {})


class Namesake(staticmethod):  # type: ignore[type-arg]
    """Stands for a function that NumPy has in C, and equals it, since `__array_function__` is given NumPy's own."""

    def __new__(cls, function: Any, real: Any) -> "Namesake":
        return super().__new__(cls, function)  # type: ignore[call-arg]  # From Python 3.15 it takes the function.

    def __init__(self, function: Any, real: Any) -> None:
        super().__init__(function)
        self._real = real

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """A built-in function that is kept in a class does not become a method."""
        return self if instance is None or type(self._real) is not _DISPATCHER else MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__ if hasattr(self.__func__, name) else self._real, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._real

    def __hash__(self) -> int:
        return hash(self._real)

    def __repr__(self) -> str:
        return repr(self._real)

    def __reduce__(self) -> str:
        return str(self.__qualname__)


def standing_for(real: Any, ours: Any) -> Any:
    """Ours, as programs get it. Where a library is handed it, the library gets NumPy's own."""
    if type(ours) is FunctionType and type(real) in (BuiltinFunctionType, MethodType, _DISPATCHER):
        ours = _made.setdefault(ours, Namesake(ours, real))  # One function may have two names.
    if ours is not real:
        _exposed.append(ours)
        namesakes[id(ours)] = real
    return ours


def translated(module: ModuleType, name: str) -> Any:
    """Our stand-in for an attribute of NumPy or of one of its submodules."""
    if module is np and name == "bfloat16":
        import ml_dtypes

        return ml_dtypes.bfloat16
    return standing_for(getattr(module, name), _stand_in(module, name))


def _stand_in(module: ModuleType, name: str) -> Any:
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


@lru_cache(maxsize=1024)
def _is_given_to_view(code: CodeType, offset: int) -> bool:
    """Whether what the instruction loads is the last argument of a call of a method named `view`."""
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("KW_NAMES", "PRECALL", "LOAD_CONST")]
    call = next((step for step in steps if step.offset > offset), None)
    if call is None or not call.opname.startswith("CALL") or call.positions is None:
        return False
    start = call.positions.lineno, call.positions.col_offset
    methods = [step for step in steps if step.offset < offset and step.opname in ("LOAD_METHOD", "LOAD_ATTR")]
    return next((m.argval == "view" for m in methods[::-1] if m.positions and m.positions[::2] == start), False)


def array_class(caller: FrameType) -> type:
    """`np.ndarray`. NumPy's C code takes only its own class in `real.view(np.ndarray)`, and ours is no subclass."""
    code = caller.f_code
    return np.ndarray if "view" in code.co_names and _is_given_to_view(code, caller.f_lasti) else ndarray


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
    # Pickles that 0.1.0 wrote of generators and ufuncs name these modules.
    sys.modules["fuseline.numpy._topics"] = sys.modules["fuseline.numpy.lib"]
    for name, member in (("_topics.random_generators", _rebuild), ("_ufuncs", ufunc_for)):
        vars(sys.modules.setdefault(f"fuseline.numpy.{name}", ModuleType(name)))[member.__name__] = member


def _rebuild(name: str, bit_generator: Any) -> Any:
    return getattr(sys.modules["fuseline.numpy.random"], name)(bit_generator)
