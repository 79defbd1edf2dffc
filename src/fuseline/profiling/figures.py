"""These are a profile's figures.

Times are in seconds. A figure that was not measured is None, never zero or a guess.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

KERNEL, UPLOAD, DOWNLOAD, PEER_COPY, SPILL = "kernel", "upload", "download", "peer copy", "spill"
COMPILE, PLAN, WAIT, FALLBACK = "compile", "plan", "wait", "fallback"
COPIES = (UPLOAD, DOWNLOAD, PEER_COPY, SPILL)
ON_DEVICE = (KERNEL, *COPIES)  # these are timed by the device's clock, and the others by the host's
KINDS = (*ON_DEVICE, FALLBACK, COMPILE, PLAN, WAIT)


class Line(NamedTuple):
    file: str
    number: int
    text: str  # empty where the source is not available

    def __str__(self) -> str:
        return f"{self.file.replace(chr(92), '/').rpartition('/')[2]}:{self.number}"


def described(dtype: object, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


class Layer(NamedTuple):
    """A module, as it was called."""

    model: str  # the class of the outermost module that was running
    path: str  # from that one, such as blocks.2.attention; empty for itself
    kind: str  # its own class
    shapes: tuple[str, ...]  # of its array arguments, such as float32[64, 256]

    def __str__(self) -> str:
        return self.path or self.model


class Code(Protocol):
    def source(self) -> str: ...


@dataclass(frozen=True)
class LineCost:
    """A kernel that fuses several lines is divided among them by their operations' rough costs."""

    line: Line
    seconds: float  # of its kernels, copies, spills and fallbacks; compiling, planning and waiting are not in it
    by_kind: Mapping[str, float]  # seconds of each kind that it had
    counts: Mapping[str, int]  # how many of each kind it took part in
    shared: bool  # some of `seconds` is such a share
    backward: float = 0.0  # of `seconds`, in the kernels of its gradient


@dataclass(frozen=True)
class LayerCost:
    """Of its own kernels, without those of the layers inside it."""

    layer: Layer
    seconds: float
    backward: float  # of `seconds`, in the kernels of its gradient
    shared: bool  # some of `seconds` is a share of a fused kernel


@dataclass(frozen=True)
class KernelStats:
    name: str  # unique in its profile
    device: str
    lines: tuple[Line, ...]  # the costliest first
    count: int
    failures: int
    nbytes: int  # of the arrays that one launch reads and writes, on average
    seconds: float | None  # of all the launches that were timed
    mean: float | None
    min: float | None
    max: float | None
    median: float | None
    p95: float | None
    p99: float | None
    bandwidth: float | None  # nbytes over mean
    _code: Code = field(repr=False, compare=False)

    @cached_property
    def source(self) -> str:
        """The generated code; for a library call, a description."""
        return self._code.source()


@dataclass(frozen=True)
class TransferStats:
    count: int
    nbytes: int
    seconds: float | None  # of those that were timed
    bandwidth: float | None  # of the same, in bytes a second


@dataclass(frozen=True)
class Bottleneck:
    name: str  # transfer-bound, launch-bound, recompiling, spilling or falling back
    evidence: str
    advice: str
    line: Line | None  # the one most at fault


class Span(NamedTuple):
    kind: str
    name: str  # for a kernel, that of its KernelStats
    device: str  # "host" for what is not ON_DEVICE
    track: str  # a stream, such as "compute 0" or "transfer 1", or a thread's name
    start: float  # since the profile began
    seconds: float
    nbytes: int | None
    lines: tuple[Line, ...]  # the costliest first
    layer: Layer | None = None  # that has the largest share of a kernel
    backward: bool = False  # whether that share is a gradient's
    shapes: tuple[str, ...] = ()  # of the arrays that a kernel's costliest operation takes


class MemorySample(NamedTuple):
    device: str
    time: float  # since the profile began
    used: int  # bytes
    pooled: int


class DeviceFigures(NamedTuple):
    name: str  # such as cuda:0
    title: str  # such as NVIDIA H100 80GB HBM3
    bandwidth: int | None  # bytes a second, in theory
    utilization: float | None  # the share of the profile's time in which a kernel of ours was running


class Figures(Protocol):
    """A profile, as its table, trace and report see it."""

    @property
    def seconds(self) -> float: ...
    @property
    def devices(self) -> Sequence[DeviceFigures]: ...
    @property
    def lines(self) -> Sequence[LineCost]:
        """The costliest first."""

    @property
    def layers(self) -> Sequence[LayerCost]:
        """The costliest first."""

    @property
    def kernels(self) -> Sequence[KernelStats]:
        """The costliest first."""

    @property
    def transfers(self) -> Mapping[str, TransferStats]:
        """By kind, for the kinds that there were."""

    @property
    def compiles(self) -> int: ...
    @property
    def compile_seconds(self) -> float | None: ...
    @property
    def trend(self) -> str | None:
        """steady, slowing or quickening: the same kernels' later times against their earlier ones."""

    @property
    def bottlenecks(self) -> Sequence[Bottleneck]: ...
    @property
    def spans(self) -> Sequence[Span]:
        """In the order of their starts. There may be some hundred thousand."""

    @property
    def memory(self) -> Sequence[MemorySample]: ...
    @property
    def notes(self) -> Sequence[str]:
        """Sentences on what is missing, such as work that a device could not time."""
