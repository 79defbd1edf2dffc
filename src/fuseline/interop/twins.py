"""Rebuild a script's function on the real NumPy, for a library that compiles or traces it.

This copy, the twin, has the bytecode from before `rewriting`. Its globals are the script's, looked up at each use, but
with NumPy's own modules, functions and arrays in place of ours, and twins in place of the script's other functions.
"""

import dis
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

from fuseline.arrays.containers import mapped, refilled
from fuseline.arrays.host import Lender
from fuseline.bytecode import inner_code
from fuseline.interop.originals import as_written

_twins: WeakKeyDictionary[FunctionType, FunctionType] = WeakKeyDictionary()


def _sets_a_global(code: CodeType) -> bool:
    own = (step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for step in dis.get_instructions(code))
    return any(own) or any(map(_sets_a_global, inner_code(code)))


class _Globals(dict[str, Any]):
    """It leaves out `__file__`, by which an import inside the twin would be given fuseline."""

    def __init__(self, script: dict[str, Any]) -> None:
        super().__init__({name: script[name] for name in ("__name__", "__package__", "__builtins__") if name in script})
        self._script = script

    def __missing__(self, name: str) -> Any:
        return for_compilers(self._script[name])

    def __contains__(self, name: object) -> bool:
        return name in self._script and name != "__file__"

    def __iter__(self) -> Iterator[str]:
        return (name for name in list(self._script) if name in self)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def keys(self) -> Any:
        return list(self)

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def copy(self) -> dict[str, Any]:
        return dict(self.items())


def _cell(cell: CellType) -> CellType:
    try:
        contents = cell.cell_contents
    except ValueError:
        return cell
    return cell if isinstance(contents, type) or (real := for_compilers(contents)) is contents else CellType(real)


def _twin(function: FunctionType) -> FunctionType:
    """One that sets a global stays as it is, since its stores would not reach the script. Numba refuses those."""
    if function in _twins:
        return _twins[function]
    if (code := as_written(function.__code__)) is None or _sets_a_global(code):
        return function
    make = partial(FunctionType, code, _Globals(function.__globals__), function.__name__)
    _twins[function] = make(None, function.__closure__)  # for a closure that leads back to this function
    cells = tuple(map(_cell, function.__closure__ or ()))
    is_lasting = all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True))
    twin = _twins[function] if is_lasting else make(None, cells)
    twin.__defaults__, twin.__kwdefaults__ = for_compilers((function.__defaults__, function.__kwdefaults__))
    for name in ("__qualname__", "__module__", "__doc__", "__annotations__", "__dict__"):
        setattr(twin, name, getattr(function, name))
    if not is_lasting:  # Its own cells would not follow the function's.
        del _twins[function]
    return twin


def _real(value: Any) -> Any:
    if (real := Lender()(value)) is not value:
        return real
    if type(value) is FunctionType:
        return _twin(value)
    if type(value) is MethodType and (twin := _real(value.__func__)) is not value.__func__:
        return MethodType(twin, value.__self__)
    if type(value) is partial:
        function, args, options = for_compilers((value.func, value.args, dict(value.keywords)))
        return partial(function, *args, **options)
    return value


def for_compilers(value: Any) -> Any:
    return mapped(value, _real, refilled)


def give_twins(cls: type) -> None:
    """Replace the methods of a script's class that a compiler is given."""
    for name, member in list(vars(cls).items()):
        if type(member) is FunctionType and (twin := _twin(member)) is not member:
            setattr(cls, name, twin)
        elif type(member) is staticmethod and (twin := _real(member.__func__)) is not member.__func__:
            setattr(cls, name, staticmethod(twin))
        elif type(member) is property and _real(member.fget) is not member.fget:
            setattr(cls, name, property(_real(member.fget), _real(member.fset), _real(member.fdel), member.__doc__))
