"""When NumPy does the work, and when it is recorded for a device. Only sizes and places count, never a clock.

Work below `min_gpu_elements` on arrays that are on the host is small, and is NumPy's on any device. On the CPU, NumPy
takes more of some kinds, as `Below` says. None of this is a fallback, since nothing moves, and `min_gpu_elements=0`
turns it all off. Whatever its size, work is also NumPy's while the program wants to hear of floating-point errors.
"""

import contextvars
import enum
import warnings
from typing import Any

import numpy as np

from fuseline.arrays.array import Lazy, on_host
from fuseline.arrays.float_errors import listens_for_float_errors
from fuseline.config import get_config
from fuseline.graph.ir.target import Target
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import log
from fuseline.runtime.stepping import steps


class Below(enum.IntEnum):
    """The elements below which NumPy is quicker than the CPU's kernels. These drew level on two cores."""

    STABLE_SORT = 1 << 14
    SEARCH = 1 << 15  # also scatters and selections by a mask
    LIBRARY_CALL = 1 << 16  # a flush takes about 150 microseconds, which an FFT of these hides
    SEVERAL_STEPS = 1 << 17  # most functions that are composed of others, and work on shared memory, which cannot fuse
    SETS = 1 << 18
    COMPACTION = 1 << 19  # also convolutions: on 300,000 samples the kernels ran at 0.4 times NumPy's speed
    ONE_PASS = 1 << 20  # a sum of products over everything, which BLAS does at the memory's speed
    ANY_SIZE = 1 << 62


def is_small(size: int) -> bool:
    """Whether work of this size is small: below `min_gpu_elements`, or a host-execution window's limit."""
    threshold = get_config().min_gpu_elements
    return size < threshold or (size < steps.limit and threshold > 0 and steps.spend(size))


def small_limit() -> int:
    """NumPy takes work on the host that is smaller than this."""
    threshold = get_config().min_gpu_elements
    return threshold and max(threshold, steps.limit)


def is_float64(array: Lazy) -> bool:
    return array.dtype.char in "dD"


def target_of(*arrays: Lazy) -> Target:
    """Of the device that would run work on these, so that each algorithm is chosen for the one that runs it."""
    return recorder.target([array._storage for array in arrays], any(map(is_float64, arrays)))


def target_to_count(marks: Lazy, *arrays: Lazy) -> Target:
    """The same, for a mask or for places, which may come from float64 work."""
    in_float64 = recorder.awaits_the_cpu(marks._storage) or any(map(is_float64, arrays))
    return recorder.target([marks._storage], in_float64)


def cpu_values(*arrays: Lazy, below: int = Below.SEVERAL_STEPS, waits: bool = False) -> list[Any] | None:
    """Their values, to read and not to keep, if the work is the CPU's and NumPy would be quicker at it.

    With `waits` the caller needs the values anyway, so pending work is run.
    """
    if not get_config().min_gpu_elements or log.tracer is not None:
        return None
    if any(x.size >= below or x.dtype.kind == "V" for x in arrays):
        return None
    if target_of(*arrays).simt:
        return None
    if waits:
        recorder.evaluate([array._storage for array in arrays])
    hosts = [on_host(array) for array in arrays]
    return None if any(host is None for host in hosts) else hosts


def _errstate_variable() -> contextvars.ContextVar[Any]:
    """NumPy keeps its error modes in a context variable, which is much quicker to look at than `np.geterr`."""
    context = contextvars.Context()
    context.run(np.seterr, over="ignore")
    (variable,) = context
    return variable


_errstate = _errstate_variable().get
_last: tuple[Any, Any, bool] = (None, None, False)  # the error modes, the warning filters, and what they meant


def reports_float_errors() -> bool:
    """Whether the program has asked to hear of floating-point errors, which kernels do not report.

    It does so through `np.errstate` or `np.seterr`, or with a filter that raises a RuntimeWarning or asks for each one.
    Under `fuseline run`, a filter that asks for each warning of any class counts too, as that of `pytest.warns` does.
    A gradient can be taken only of recorded work, so that is exempt.
    """
    global _last
    state, filters, listens = _last
    if _errstate() is not state or warnings.filters != filters:
        _last = _errstate(), list(warnings.filters), (listens := listens_for_float_errors())
    return listens and not steps.is_quiet_here()
