"""Hold the state of one lowering, and record which arrays the function writes and which outer values it reads."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import Lazy
from fuseline.codegen.ir import Builder, If, Memory, Variable
from fuseline.frontend.joins import Junction, Names, origin
from fuseline.frontend.values import Num, UnsupportedPython, is_number
from fuseline.graph.ops import dtypes
from fuseline.graph.ops.scalar import Type

_ABSENT = object()
_UNCHANGING = ("math", "cmath", "numpy", "fuseline", "ml_dtypes")


class Guard(NamedTuple):
    """An outer value that was built into the code, which is right only while it stays the same."""

    fetch: Callable[[], Any]
    value: Any
    text: str | None  # of numbers, sequences and methods, for which an equal one will do
    frozen: bool  # It holds no list, which might change in place.

    def holds(self) -> bool:
        now = self.fetch()
        return (now is self.value and self.frozen) or (self.text is not None and _text(now) == self.text)


def _text(value: Any) -> str | None:
    if type(value) is MethodType:
        return f"method {id(value.__func__)} {id(value.__self__)}"
    if type(value) in (tuple, list):
        return repr([_text(item) or id(item) for item in value])
    return f"{type(value)} {value!r}" if is_number(value) or type(value) is str else None


def _frozen(value: Any) -> bool:
    return all(map(_frozen, value)) if type(value) is tuple else type(value) is not list


class Geometry(NamedTuple):
    """For each axis, an int or a Num."""

    thread: Num
    global_id: tuple[Any, ...]
    global_size: tuple[Any, ...]
    local_id: tuple[Any, ...]
    group_id: tuple[Any, ...]
    group_size: tuple[int, ...]
    group_count: tuple[Any, ...]


class IndexCheck(NamedTuple):
    """A place where an index is checked."""

    file: str
    line: int
    array: str
    axis: int


@dataclass
class Loop:
    again: Junction
    after: Junction
    scattered: bool  # some of a group's threads may have left it
    returns: bool = False
    skipping: bool = False  # some of them may have gone on to the next iteration


@dataclass
class Frame:
    """One call of the kernel's function or of a helper."""

    function: FunctionType
    names: Names | None  # None where no path leads
    returns: Junction
    returned: Variable
    line: int
    loops: list[Loop] = field(default_factory=list)
    scattered: bool = False  # some of a group's threads may have returned


class Context:
    def __init__(self, index: Type, debug: bool) -> None:
        self.builder, self.index, self.debug = Builder(), index, debug
        self.geometry: Geometry | None = None  # None under vectorize
        self.error_flag: Memory | None = None  # where a bad index is reported, if indices are checked
        self.index_checks: list[IndexCheck] = []
        self.frames: list[Frame] = []
        self.guards: dict[object, Guard] = {}
        self.written: set[Memory] = set()
        self.cooperates = False
        self._divided = False

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    @property
    def together(self) -> bool:
        """Whether all of a group's threads get here, if one does."""
        scattered = (
            frame.scattered or any(loop.scattered or loop.skipping for loop in frame.loops) for frame in self.frames
        )
        return not self._divided and not any(scattered)

    @contextmanager
    def given(self, condition: Num, holds: bool) -> Iterator[None]:
        """Lower one side of a branch."""
        before, self._divided = self._divided, self._divided or not condition.uniform
        names = self.frame.names = dict(self.frame.names or {})
        for subject, (low, high) in condition.facts if holds else ():
            for name, value in names.items():
                if isinstance(value, Num) and origin(value) is origin(subject):
                    bounds = max(low, value.bounds[0]), min(high, value.bounds[1])
                    if bounds[0] <= bounds[1]:
                        names[name] = replace(value, bounds=bounds, wider=origin(value))
        try:
            yield
        finally:
            self._divided = before

    def either(self, condition: bool | Num, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """The value of one of two expressions. Only that one is computed."""
        if not isinstance(condition, Num):
            return then() if condition else otherwise()
        junction, names, blocks = Junction(self.builder, {}), self.frame.names, []
        for holds, compute in ((True, then), (False, otherwise)):
            with self.builder.block() as block, self.given(condition, holds):
                junction.arrive({"": compute()}, condition.uniform)
            self.frame.names = names
            blocks.append(block)
        self.builder.add(If(condition.expr, *blocks))
        return (junction.close() or {})[""]

    def outer(self, key: object, fetch: Callable[[], Any], what: str) -> Any:
        """A value from outside the function, as a constant."""
        value = fetch()
        self.guards[key] = Guard(fetch, value, _text(value), _frozen(value))
        return _as_constant(value, what)

    def nonlocal_name(self, name: str) -> Any:
        function = self.frame.function
        if name in function.__code__.co_freevars:
            cell = (function.__closure__ or ())[function.__code__.co_freevars.index(name)]
            value = self.outer(id(cell), lambda: _contents(cell), name)
        else:
            table = function.__globals__
            value = self.outer((id(table), name), lambda: table.get(name, _ABSENT), name)
            value = getattr(builtins, name, _ABSENT) if value is _ABSENT else value
        if value is _ABSENT:
            raise UnsupportedPython(f"the name {name!r} is not defined")
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] in _UNCHANGING:
            value = _as_constant(getattr(owner, name, _ABSENT), name)
        else:
            value = self.outer((id(owner), name), lambda: getattr(owner, name, _ABSENT), name)
        if value is _ABSENT:
            raise UnsupportedPython(f"{getattr(owner, '__name__', type(owner).__name__)} has no attribute {name!r}")
        return value


def _contents(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _as_constant(value: Any, what: str) -> Any:
    if isinstance(value, np.ndarray | Lazy):
        raise UnsupportedPython(f"{what} is an array from outside the function; pass it as an argument")
    if isinstance(value, np.generic) and not dtypes.supported(value.dtype):
        raise UnsupportedPython(f"{what} is a {value.dtype}, which kernels do not have")
    if type(value) in (list, tuple):
        return tuple(_as_constant(item, what) for item in value)
    return int(value) if isinstance(value, int) and not is_number(value) else value  # as for an IntEnum
