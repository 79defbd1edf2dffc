"""What every back end provides. Work on one stream runs in order; only events order one stream after another."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from fuseline.codegen.ir import Kernel
from fuseline.graph.plan import Product
from fuseline.graph.target import Target

Stream: TypeAlias = Any
Event: TypeAlias = Any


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
    fence: Any = None  # the runtime's record of the last work on it


Launch: TypeAlias = Callable[[Sequence[Memory], Sequence[Any], Stream], None]
"""Takes the buffers, the scalars and the stream. Everything else was fixed when it was prepared."""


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


class Graph(Protocol):
    def launch(self, stream: Stream) -> None: ...

    def update(self, launch: Launch, buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
        """Give a captured kernel, but not a library call, new arguments for the launches to come."""


class Backend(Protocol):
    @property
    def info(self) -> DeviceInfo: ...

    @property
    def target(self) -> Target: ...

    @property
    def compiler(self) -> Compiler: ...

    @property
    def host_memory(self) -> bool:
        """Whether kernels work on the host's memory, and are done when their launch returns."""

    def active(self) -> AbstractContextManager[object]:
        """All the methods below are called inside this. Copies and events may come from a second thread."""

    def allocate(self, nbytes: int) -> Memory | None:
        """None if the device has no room."""

    def allocate_pinned(self, nbytes: int) -> Memory | None:
        """Host memory that copies can use with no staging."""

    def free(self, memory: Memory) -> None:
        """Of either kind. No work uses it any more."""

    def part(self, memory: Memory, start: int, nbytes: int) -> Memory: ...

    def upload(self, host: NDArray[Any], memory: Memory, stream: Stream) -> None:
        """Unless the array is pinned, it may change once this returns."""

    def download(self, memory: Memory, host: NDArray[Any], stream: Stream) -> None:
        """The contiguous array is filled when the stream gets there."""

    def load(self, kernel: Kernel, binary: bytes) -> Program: ...

    def prepare_product(self, product: Product) -> tuple[Launch, int]:
        """It takes the factors, any bias, the dense result, and then a workspace if its size is not 0."""

    def stream(self) -> Stream: ...

    def record(self, stream: Stream) -> Event: ...

    def wait(self, stream: Stream, event: Event) -> None: ...

    def done(self, event: Event) -> bool: ...

    def finish(self, event: Event) -> None:
        """Block until it is done."""

    def capture(self, stream: Stream, issue: Callable[[], None]) -> Graph | None:
        """What `issue` puts on the stream, and on those that fork from it, as a graph. None if that fails."""
