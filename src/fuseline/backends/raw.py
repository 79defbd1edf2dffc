"""Each platform's `raw` module implements this interface, so that it can run kernel source that the user wrote.

Anything that a driver could reject must be rejected by `load` or `prepare`, or be stated in `Limits`. The launch itself
happens later, during a flush, where an error would also lose the values of other arrays.
"""

import importlib
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from fuseline.backends.protocol import Backend, Launch
from fuseline.config import Config
from fuseline.graph.ir.view import Shape, View
from fuseline.graph.ops.dtypes import DType

LOCAL_ALIGNMENT = 32  # of what a local parameter points to: four lanes of the widest type

_PACKAGES = {"cuda": "cuda", "hip": "hip", "opencl": "opencl"} | dict.fromkeys(("vulkan", "metal", "d3d12"), "webgpu")
_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q"}
_CODES |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}

Fields = Sequence[tuple[int, DType]]
"""The numbers in a value, each with its offset in bytes, in rising order."""


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # array, image, value, or local for a pointer to dynamic shared memory
    written: bool = False
    dtypes: tuple[DType, ...] = ()  # that an array may have; with none, any
    nbytes: int = 1  # of a value, or of an array's element
    fields: Fields = ()
    least: int = 0  # bytes without which an array cannot be bound
    binding: tuple[int, int] = (0, 0)  # WGSL's group and number. Values that share one lie in one buffer.
    untyped: str = ""  # PTX's "u" for any integer or pointer of its size, or "b" for a float too


@dataclass(frozen=True)
class Dialect:
    languages: tuple[str, ...]  # its own
    stand_in: str | None = None  # the language into which others are translated for it
    macros: Mapping[str, str] = field(default_factory=dict)  # that its compiler defines
    prelude: str = ""  # for the C family
    aliases: bool = True  # one buffer can be both written and bound a second time
    validate: Callable[[str], object] = field(
        default=lambda source: None
    )  # raises for bad source, where compiling does not


class Limits(NamedTuple):
    threads: int  # in a group
    group: Shape  # along each axis
    grid: Shape  # groups along each axis
    shared_bytes: int  # of dynamic shared memory


class Compiled(NamedTuple):
    name: str
    language: str
    source: str
    binary: bytes
    parameters: Sequence[Parameter]


class Request(NamedTuple):
    """All of a launch but its buffers and scalars, which come in the order of the parameters and of their fields."""

    parameters: Sequence[Parameter]
    views: Sequence[View]  # dense, one for each buffer
    grid: Shape
    group: Shape
    shared_bytes: int  # in all, or else for each local parameter


class Function(Protocol):
    limits: Limits

    def prepare(self, request: Request) -> Launch: ...


class RawPlatform(Protocol):
    """Its functions are called inside `backend.active()`, once the back end is configured."""

    def dialect(self, backend: Backend, config: Config) -> Dialect: ...

    def load_raw(self, backend: Backend, compiled: Compiled, config: Config) -> Function: ...


def raw_platform(backend: Backend) -> RawPlatform | None:
    package = _PACKAGES.get(backend.info.platform)
    return cast(RawPlatform, importlib.import_module(f"fuseline.backends.{package}.raw")) if package else None


class Packing:
    """Lays numbers out at their offsets."""

    def __init__(self, fields: Fields, nbytes: int) -> None:
        self._dtypes, codes, end = [dtype for _, dtype in fields], "=", 0
        for offset, dtype in fields:
            codes += f"{offset - end}x{_CODES[dtype.str[1:]]}"
            end = offset + dtype.itemsize
        self._pack = struct.Struct(f"{codes}{nbytes - end}x").pack

    def pack(self, numbers: Sequence[Any]) -> bytes:
        try:
            return self._pack(*numbers)
        except OverflowError:  # struct refuses to round a large float to infinity
            with np.errstate(over="ignore"):
                return self._pack(*[dtype.type(x).item() for x, dtype in zip(numbers, self._dtypes, strict=True)])
