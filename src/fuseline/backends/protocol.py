"""What every back end provides. Work on one back end runs in the order in which it was issued."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from fuseline.codegen.ir import Kernel
from fuseline.graph.target import Target
from fuseline.graph.view import View


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    platform: str
    index: int
    name: str
    vendor: str
    kind: str  # discrete, integrated, software or cpu
    total_memory: int  # bytes
    multiprocessors: int  # on a CPU, the cores that this process may use
    compute_capability: tuple[int, int] | None = None

    def __str__(self) -> str:
        return f"{self.platform}:{self.index}"


@dataclass(eq=False, slots=True)
class Memory:
    handle: int  # what a kernel takes as an argument
    nbytes: int
    host: NDArray[Any] | None = None  # the same bytes, if the host can address them


Launch: TypeAlias = Callable[[Sequence[Memory], Sequence[Any]], None]
"""Takes the buffers and the scalars. Everything else was fixed when it was prepared."""


class Compiler(Protocol):
    """Needs no device, and may be called from several threads."""

    @property
    def fingerprint(self) -> str:
        """Everything but the source that decides the binary: version, options and architecture."""

    def source(self, kernel: Kernel) -> str: ...

    def compile(self, source: str) -> bytes: ...


class Program(Protocol):
    """A kernel on the device. It is unloaded some time after the last reference goes."""

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch: ...


class Backend(Protocol):
    @property
    def info(self) -> DeviceInfo: ...

    @property
    def target(self) -> Target: ...

    @property
    def compiler(self) -> Compiler: ...

    def active(self) -> AbstractContextManager[object]:
        """All the methods below are called inside this, by one thread at a time."""

    def allocate(self, nbytes: int) -> Memory | None:
        """None if the device has no room."""

    def free(self, memory: Memory) -> None:
        """Work that is still running may use the memory."""

    def share(self, host: NDArray[Any]) -> Memory | None:
        """A contiguous array as device memory with no copy, if kernels can address it."""

    def upload(self, host: NDArray[Any], memory: Memory) -> None:
        """The array may change once this returns."""

    def download(self, memory: Memory, start: int, host: NDArray[Any]) -> None:
        """Fill a contiguous array from the byte `start` on, once earlier work is done."""

    def load(self, kernel: Kernel, binary: bytes) -> Program: ...

    def prepare_product(self, left: View, right: View) -> Launch:
        """A batch of matrix products from the first two buffers into the third, which is dense."""

    def synchronize(self) -> None: ...
