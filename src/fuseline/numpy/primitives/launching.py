"""What the primitives share: how they are launched, and the arrays that they take and fill."""

import math
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any, NamedTuple, cast

import numpy as np

from fuseline.arrays import writing
from fuseline.arrays.array import Lazy, NeedsHost, viewed, wrap
from fuseline.arrays.writing import in_c_order
from fuseline.frontend import lang
from fuseline.graph.ir import signature
from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import Shape, View
from fuseline.kernels.kernel import Kernel
from fuseline.numpy.dispatch.room import require_room
from fuseline.runtime.launch.executable import Prepared
from fuseline.runtime.log import recorder

TASK = 1 << 16  # elements that are worth handing to another of a CPU's threads


class primitive(Kernel):
    """A kernel of ours, called as `function(groups, threads in each, *args)`."""

    _follows_debug, _cpus_group = False, (1,)

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(cast(FunctionType, function))

    def __call__(self, groups: int, threads: int, *args: Any) -> None:
        require_room(*[arg for arg in args if isinstance(arg, Lazy)])
        self._launch(groups * threads, threads, args)


def group_of(target: Target) -> int:
    """Threads in a group: a power of two, from 32 to 256."""
    if target.group_limit < 32:
        raise NeedsHost
    return min(max(target.group, 32), 256)


def parts(count: int, each: int) -> int:
    return -(-count // each)


def blank(shape: int | Shape, dtype: Any, beside: Lazy) -> Any:
    """An array with no values yet, on the device of another."""
    return writing.blank((beside,), (shape,) if isinstance(shape, int) else shape, np.dtype(dtype))


def seen_as(array: Lazy, shape: Shape, dtype: Any = None) -> Any:
    """A contiguous array under another shape, or another dtype of its width."""
    dense = View.dense(shape, array.dtype if dtype is None else np.dtype(dtype))
    return viewed(array, View.of(array._view.offset, shape, dense.strides, dense.dtype))


def owning(array: Lazy, view: View) -> Any:
    """A result that is this view of a temporary."""
    return wrap(array._storage, view)


def flat(array: Lazy) -> Any:
    """The elements in C order on one axis of stride 1. It may be a copy."""
    return seen_as(array if array._view.contiguous else in_c_order(array), (array.size,))


def line(array: Lazy) -> Any:
    """The same with any stride, which is less often a copy."""
    view = array._view.reshaped((array.size,))
    return flat(array) if view is None else viewed(array, view)


def around(shape: Shape, axis: int) -> tuple[int, int, int]:
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def sum_before(count: Any) -> Any:
    """In a kernel: the sum of an int32 over the threads before this one in its group."""
    threads, thread, total = lang.group_size(), lang.local_id(), count
    sums = lang.shared_array((2, threads), np.int32)
    for step in range(math.ceil(math.log2(threads))):
        sums[step & 1, thread] = total
        lang.barrier()
        other = thread - (1 << step)
        if other >= 0:
            total += sums[step & 1, other]
    return total - count


class _Library(NamedTuple):
    function: Callable[..., None]
    views: tuple[View, ...]
    options: tuple[Any, ...]

    def prepare(self, sizes: tuple[int, ...], *_: Any) -> Prepared:
        def launch(buffers: Any, scalars: Any, stream: Any) -> None:
            self.function(
                *[view.on(block.host) for view, block in zip(self.views, buffers, strict=True)], *self.options
            )

        return Prepared(launch, (), 1)

    def source(self, *_: Any) -> str:
        return f"NumPy's own {self.function.__name__.strip('_')}"


@lru_cache(maxsize=256)
def _library_step(code: _Library) -> signature.Signature:
    return signature.launch(Call(code.function.__name__.strip("_"), (0,), (), code, for_cpu=True), code.views, ())


def record_library_step(function: Callable[..., None], out: Lazy, source: Lazy, *options: Any) -> None:
    """On the CPU: `function(out, source, *options)` with real arrays, in its turn, as a matrix product goes to BLAS."""
    require_room(out, source)
    found, storages = (
        _library_step(_Library(function, (out._view, source._view), options)),
        [out._storage, source._storage],
    )
    recorder.record_call(found, storages)
