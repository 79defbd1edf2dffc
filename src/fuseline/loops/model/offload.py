"""What a region that keeps its arrays on a GPU needs beyond one on the CPU.

Its control flow, scalars and checks are still native code on the host, and each loop nest is a kernel that this code
launches. It knows an array by a *phantom*: a real array whose address is the device's, which no Python code may see.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np

from fuseline.codegen import ir
from fuseline.config import TINY
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View
from fuseline.graph.ops.scalar import F64
from fuseline.loops.model.poly import Poly

REQUEST = "request", 3  # the name and the number of the words in which native code asks its session for something
PARTIALS = 1024  # of a reduction to one number, which the host adds up
STATE_WORDS = 2048  # that a persistent kernel takes from the host, and as many that it gives back
WORKSPACE = 16 * PARTIALS + 16 * STATE_WORDS  # bytes that a session has on the device for these


class Word(IntEnum):
    """Of a session's table, which goes on with each kernel's function. The first seven are the driver's functions."""

    PUSH, POP, LAUNCH, COOPERATE, UPLOAD, DOWNLOAD, WAIT, CONTEXT, STREAM, WORKSPACE, LAUNCHES, FUNCTIONS = range(12)


@dataclass(eq=False)
class Twofold:
    """One step in two forms: as the host's statements, and as a function that adds it to a team's kernel."""

    body: list[Any]
    results: ir.State  # of either
    in_a_team: Callable[[Any], ir.State]
    size: Poly | None = None  # the elements that the threads share


@dataclass(eq=False)
class Persistent:
    """A loop that a persistent kernel may take over at the start of any iteration."""

    body: list[Any]  # of each iteration
    exit: int  # for between two iterations
    is_eager: bool  # whether to hand it over however little that gains


@dataclass
class Offload:
    device: str
    target: Target
    compilers: int  # threads that compile kernels
    bandwidth: float  # bytes a nanosecond
    is_native: bool  # whether native code can call the driver. Otherwise it asks its session to.
    trips: float  # that an entry of the region is expected to have
    may_spread: bool  # whether independent iterations may be one kernel
    cooperating: int  # groups of a persistent kernel at most, or 0 if the device runs none
    has_float64: bool
    # Those of this pass, each with the scalars that say where each buffer's address lies in its block of memory.
    kernels: list[tuple[ir.Kernel, list[int]]] = field(default_factory=list)
    # By origin: how far an array that the host has too lies from its phantom. Its elements can be read with no wait.
    on_host: dict[Hashable, Poly] = field(default_factory=dict)
    read_on_host: set[Hashable] = field(default_factory=set)
    beginnings: set[Poly] = field(default_factory=set)  # addresses at which a whole array starts, and not a view of one

    def lacks_float64(self, arrays: Iterable[Any]) -> bool:
        """Whether the device has none, and a large array or a kernel of this pass needs it."""
        return not self.has_float64 and (
            any(array.size >= TINY and array.dtype.char in "dD" for array in arrays)
            or any(F64 in ir.types_in(kernel) for kernel, _ in self.kernels)
        )

    @property
    def group(self) -> int:
        """Threads in a group of each kernel."""
        return min(self.target.group, 256)

    @property
    def launch_ns(self) -> int:
        return 4000 if self.is_native else 30_000

    @property
    def compiling_ns(self) -> float:
        return 45_000_000 / self.compilers

    @property
    def wait_ns(self) -> int:
        return 12_000 if self.is_native else 80_000


def phantom(holder: Any, start: int, view: View, writeable: bool = True) -> Any:
    """For a view of the memory at this address. The holder becomes its base."""
    width = view.dtype.itemsize
    layout = {
        "shape": view.shape,
        "strides": tuple([stride * width for stride in view.strides]),
        "typestr": view.dtype.str,
    }
    holder.__array_interface__ = layout | {"data": (start + view.offset * width, not writeable), "version": 3}
    return np.asarray(holder)
