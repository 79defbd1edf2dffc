"""What every back end provides. Work on one stream runs in order; only events order one stream after another."""

from __future__ import annotations

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self, TypeAlias

from numpy.typing import NDArray

from fuseline.codegen.tuning import Tuning
from fuseline.config import Config
from fuseline.errors import DeviceError, DeviceLostError
from fuseline.graph.ir.routines import Routine
from fuseline.graph.ir.target import Target

if TYPE_CHECKING:
    from fuseline.codegen.ir import Kernel
    from fuseline.graph.plan import Product

Stream: TypeAlias = Any
Event: TypeAlias = Any


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """What a platform does not tell is None."""

    platform: str
    index: int
    name: str
    vendor: str  # NVIDIA, AMD, Intel, Apple, or else what the driver says
    kind: str  # discrete, integrated, software or cpu
    total_memory: int  # bytes
    multiprocessors: int | None  # on a CPU, the cores that this process may use
    compute_capability: tuple[int, int] | None = None
    bus_id: str | None = None  # its place on the PCI bus, as in 0000:3b:00.0
    uuid: str | None = None  # of the card, or under MIG of its part
    architecture: str | None = None
    estimated_cores: int | None = None
    bandwidth: int | None = None  # bytes a second, in theory
    l2_size: int | None = None
    threads_per_block: int | None = None
    shared_memory_per_block: int | None = None
    warp_size: int | None = None
    unified_memory: bool = False  # whether it can be allocated
    concurrent_kernels: bool | None = None
    ecc: bool | None = None
    # These may be known only once the device is open, and do not make it another device.
    free_memory: int | None = field(default=None, compare=False)
    dtypes: tuple[str, ...] | None = field(default=None, compare=False)

    def computes(self, dtype: str) -> bool:
        """True too while that is not known."""
        return self.dtypes is None or dtype in self.dtypes

    def __eq__(self, other: object) -> bool:
        """NumPy's `.device` is "cpu", so a device also equals its name."""
        if isinstance(other, str):
            return other == str(self) or (other == self.platform and not self.index)
        if type(other) is not DeviceInfo:
            return NotImplemented
        return all(getattr(self, part.name) == getattr(other, part.name) for part in fields(self) if part.compare)

    def __str__(self) -> str:
        return f"{self.platform}:{self.index}"


@dataclass(eq=False, slots=True)
class Memory:
    handle: int  # its address; where the platform has none, a number that behaves as one and is never used again
    nbytes: int
    host: NDArray[Any] | None = None  # the same bytes, if the host can address them
    fence: Any = None  # the runtime's record of the last work on it


Launch: TypeAlias = Callable[[Sequence[Memory], Sequence[Any], Stream], None]
"""Takes the buffers, the scalars and the stream. Everything else was fixed when it was prepared."""


class LibraryCall(NamedTuple):
    launch: Launch  # It takes a routine's operands, and then a workspace if its size is not 0.
    workspace: int
    capturable: bool  # it neither waits nor allocates, so a graph can hold it


class Compiler(ABC):
    """Needs no device, and may be called from several threads."""

    tuning = Tuning()

    def tuned(self, tuning: Tuning) -> Self:
        twin = copy.copy(self)
        twin.tuning = tuning
        return twin

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Everything but the source that decides the binary: version, options and architecture."""

    @abstractmethod
    def source(self, kernel: Kernel) -> str:
        """Raises `UnsupportedByDevice` if the device cannot compute the kernel."""

    @abstractmethod
    def compile(self, source: str) -> bytes: ...

    def remark(self, log: str) -> None:
        """Under `debug`, pass on what the compiler said of a kernel that it accepted."""
        if self.tuning.debug and log.strip():
            logging.getLogger("fuseline").warning("the kernel compiler says:\n%s", log.strip())


class Program(Protocol):
    """A kernel on the device. It is unloaded some time after the last reference goes."""

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch: ...


class Graph(Protocol):
    def launch(self, stream: Stream) -> None: ...

    def update(self, launch: Launch, buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
        """Give a captured kernel, but not a library call, new arguments for the launches to come."""


class Backend(ABC):
    info: DeviceInfo
    target: Target
    compiler: Compiler
    has_binaries = True  # else its driver compiles at the first launch, so there is nothing to keep or to time
    host_memory = False  # kernels work on the host's memory, and are done when their launch returns
    has_routines = False  # it has libraries for the routines on dense views that `graph.routines` lists
    has_convolutions = False  # it has one for the convolutions there
    priorities = False  # a stream can be urgent
    timing_in_graphs = False
    cooperating_groups = 0  # with `native_calls`: how many of the largest groups may wait for each other in a launch
    watched = False  # The runtime sets it before `configure`, to have commands timed whatever `profiling` says.

    def configure(self, config: Config) -> None:  # noqa: B027
        """Called before any work, so it must be quick if nothing has changed. It may replace `target` and `compiler`.

        If it raises, the earlier settings still hold.
        """

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """All the methods below are called inside this. Copies and events may come from a second thread."""

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory | None:
        """None if the device has no room."""

    def allocate_pinned(self, nbytes: int) -> Memory | None:
        """Host memory that copies can use with no staging, if there is any."""
        return None

    def allocate_visible(self, nbytes: int, kind: str) -> Memory | None:
        """Memory that the host can address: pinned, or mapped or unified, which kernels can take too.

        None if there is no room. Raises DeviceError if there is no such kind.
        """
        raise DeviceError(f"{self.info} has no {kind} memory; allocate device memory, and assign to the array")

    def free_memory(self) -> int | None:
        """Bytes that no program has taken."""
        return None

    @abstractmethod
    def free(self, memory: Memory) -> None:
        """Of any kind. No work uses it any more."""

    @abstractmethod
    def part(self, memory: Memory, start: int, nbytes: int) -> Memory:
        """A part that a kernel will take starts at a multiple of 256 bytes. One for a copy starts anywhere."""

    @abstractmethod
    def upload(self, host: NDArray[Any], memory: Memory, stream: Stream) -> None:
        """Unless the array is pinned, it may change once this returns."""

    @abstractmethod
    def download(self, memory: Memory, host: NDArray[Any], stream: Stream) -> None:
        """The contiguous array is filled when the stream gets there."""

    def copy_from_peer(self, peer: Backend, source: Memory, memory: Memory, nbytes: int, stream: Stream) -> bool:
        """Copy straight from another device, whose work on the source is done. False if these two cannot."""
        return False

    @abstractmethod
    def load(self, kernel: Kernel, binary: bytes) -> Program: ...

    def compile_for(self, launch: Launch, blocks: Sequence[int], nbytes: Sequence[int]) -> None:  # noqa: B027
        """If the code depends on which of a launch's buffers are one block, and on their sizes. Raises CompileError."""

    def native_calls(self) -> Sequence[int] | None:
        """For native code that launches kernels itself, if it can, with the arguments that CUDA's functions take.

        The addresses of the functions that push and pop a context, launch, launch cooperatively, upload, download and
        wait for a stream, and then the context.
        """
        return None

    def native_handle(self, stream_or_program: Any) -> int:
        """With `native_calls`. A program has one function."""
        raise NotImplementedError

    def prepare_product(self, product: Product) -> tuple[Launch, int]:
        """With `target.blas`. It takes the factors, any bias, the result, and a workspace if its size is not 0."""
        raise NotImplementedError

    def prepare_routine(self, routine: Routine) -> LibraryCall:
        """With `has_routines` or `host_memory`. Raises `UnsupportedByDevice` if no installed library can do it."""
        raise NotImplementedError

    def source_of(self, routine: Routine) -> str | None:
        """For a routine that its own compiler makes. The first operand and the options decide."""
        return None

    def load_routine(self, routine: Routine, binary: bytes) -> tuple[Launch, int]:
        """From that source, compiled: the launch, which a graph can change, and how many kernels it starts."""
        raise NotImplementedError

    @abstractmethod
    def stream(self) -> Stream: ...

    def urgent_stream(self) -> Stream:
        """With `priorities`. Its kernels start ahead of those that wait in other streams."""
        raise NotImplementedError

    def usually_urgent(self, config: Config) -> bool:
        """Whether these settings put ordinary work on urgent streams."""
        return False

    @abstractmethod
    def record(self, stream: Stream) -> Event:
        """An event after the stream's work so far. That work starts now, if it has not yet."""

    @abstractmethod
    def wait(self, stream: Stream, event: Event) -> None: ...

    @abstractmethod
    def done(self, event: Event) -> bool: ...

    @abstractmethod
    def finish(self, event: Event) -> None:
        """Block until it is done."""

    def wait_limit(self) -> float | None:
        """Seconds after which `finish` gives up."""
        return None

    def poll(self, event: Event) -> bool:
        """Like `done`, but it is sure to become true even if nothing waits."""
        return self.done(event)

    def is_timing(self, config: Config) -> bool:
        """Whether its commands are to be timed. It has been configured."""
        return self.watched or config.profiling

    def record_timed(self, stream: Stream) -> Event:
        """Like `record`, but with the time, where the device can tell it."""
        return self.record(stream)

    def elapsed(self, start: Event, stop: Event) -> float:
        """Seconds between two timing events that are done."""
        raise DeviceError(f"{self.info} cannot time events")

    def timing_is_readable(self) -> bool:
        """Whether timing events that are done can be read now with no wait for later work."""
        return True

    def elapsed_to_each(self, start: Event, stops: Sequence[Event]) -> Sequence[float]:
        return [self.elapsed(start, stop) for stop in stops]

    def capture(self, stream: Stream, issue: Callable[[], None]) -> Graph | None:
        """What `issue` puts on the stream, and on those that fork from it, as a graph. None if that fails."""
        return None

    def chain(self, calls: Sequence[tuple[Launch, Sequence[Memory], Sequence[Any]]]) -> Any:
        """For `repeat`: these launches in order, with their buffers and scalars. None where that takes a capture."""
        return None

    def repeat(self, graph: Any, times: int, stream: Stream) -> None:
        """Launch a graph or a chain so many times."""
        for _ in range(times):
            graph.launch(stream)

    def record_timed_in_graph(self, stream: Stream) -> Event:
        """With `timing_in_graphs`, during a capture. Each launch of the graph sets its time."""
        raise NotImplementedError

    def labelled(self, name: str) -> AbstractContextManager[object]:
        """Name the launches inside it for the vendor's own profiler."""
        return nullcontext()

    def release_kernels(self) -> None:  # noqa: B027
        """All work is done, and no launch that was prepared will run again. Destroy what only those needed."""

    def release_streams(self, streams: Sequence[Stream]) -> None:  # noqa: B027
        """All work is done. Destroy these, and whatever it keeps for reuse. Their events stay valid."""

    def loss(self) -> DeviceLostError | None:
        """What every use raises, if the device is known to be lost. This and the next three need no `active`."""
        try:
            with self.active():
                return None
        except DeviceLostError as error:
            return error

    def can_reopen(self) -> bool:
        """Whether a loss may end with this back end, and not only with the process."""
        return False

    def reopened(self, config: Config) -> Backend:
        """With `can_reopen`: a new back end on the same device."""
        raise NotImplementedError

    def abandon(self) -> None:  # noqa: B027
        """It is lost, and another has taken its place."""
