"""`fl.kernel`: a Python function that runs as many threads. A launch is recorded like any other operation."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from fuseline.arrays.array import Lazy, Scalar, adopt, ndarray
from fuseline.arrays.kinds import SCALARS
from fuseline.arrays.memo import remember
from fuseline.arrays.symbolic import TracedFloat, TracedInt, pinned
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.templates.choice import Given
from fuseline.config import Config, get_config
from fuseline.errors import ArgumentError, ArgumentTypeError, BoundsError
from fuseline.frontend.arrays import ERROR_FLAG_WORDS
from fuseline.frontend.context import IndexCheck
from fuseline.frontend.parameters import kind_of
from fuseline.graph.ir import signature
from fuseline.graph.ir.calls import Call
from fuseline.graph.ir.signature import Signature
from fuseline.graph.ir.view import Shape, View
from fuseline.graph.ops import dtypes
from fuseline.graph.passes import spec
from fuseline.kernels.arguments import checked_group, extents, with_real_arrays
from fuseline.kernels.threads import ArrayKind, Constant, Lowered, Variant, lower
from fuseline.kernels.variants import Variants, is_constant_argument, python_function, reduced
from fuseline.runtime.device import Device
from fuseline.runtime.launch.executable import Prepared
from fuseline.runtime.launch.kernels import KernelCache
from fuseline.runtime.log import recorder
from fuseline.runtime.log.records import SourceLine, lock
from fuseline.runtime.memory.placement import common_device, device_of
from fuseline.runtime.memory.storage import Storage

_GROUP = 256  # threads, unless the caller says


class _Code(NamedTuple):
    given: Given
    groups: int

    def prepare(self, sizes: tuple[int, ...], kernels: KernelCache, config: Config) -> Prepared | UnsupportedByDevice:
        (program,) = kernels.programs([(None, self.given)], config).values()
        return (
            program
            if isinstance(program, UnsupportedByDevice)
            else Prepared(program.prepare([self.groups], sizes), (), 1)
        )

    def source(self, kernels: KernelCache, config: Config) -> str:
        return kernels.printed((None, self.given), config)[1]


class _Ready(NamedTuple):
    lowered: Lowered
    signature: Signature | None  # None if the launch does nothing
    written: tuple[int, ...]


class _Real(Exception):
    """A real NumPy array is among the arguments."""


def _flatten(args: Sequence[Any], key: list[Any], arrays: list[Lazy], scalars: list[Any]) -> None:
    """This is the hot path. The key gets all of each argument but its data."""
    for arg in args:
        kind = type(arg)
        if kind is ndarray:
            view = arg._view
            key.append(View.of(view.offset, view.shape, view.strides, view.dtype) if view.loop_variant else view)
            arrays.append(arg)
        elif kind is float or kind is TracedFloat:
            key.append(float)
            scalars.append(arg if kind is float else arg.placeholder())
        elif kind is TracedInt:
            _flatten([arg.pin()], key, arrays, scalars)
        elif (found := kind_of(arg)) is not None:
            key.append(found)
            scalars.append(arg)
        elif kind in SCALARS:
            key += Scalar, arg._view
            arrays.append(arg)
        elif kind is tuple:
            key += tuple, len(arg)
            _flatten(arg, key, arrays, scalars)
        elif kind is np.ndarray and dtypes.supported(arg.dtype):
            raise _Real
        elif kind is Constant:
            key.append(arg)
        elif is_constant_argument(arg):
            key.append(Constant(arg))
        else:
            what = f"{arg.dtype} {kind.__name__}" if hasattr(arg, "dtype") else kind.__name__
            raise ArgumentTypeError(f"a kernel takes arrays, numbers, tuples, functions and dtypes, and no {what}")


def _kind(arg: Any) -> Any:
    if isinstance(arg, Lazy):
        unit = (stride == 1 or extent == 1 for extent, stride in zip(arg.shape, arg._view.strides, strict=True))
        return ArrayKind(arg.dtype, tuple(unit), type(arg) in SCALARS)
    if type(arg) is Constant:
        return arg
    if type(arg) is tuple:
        return tuple(map(_kind, arg))
    return float if type(arg) is TracedFloat else kind_of(pinned(arg)) or Constant(arg)


def _usual_group(shape: Shape, most: int) -> Shape:
    """The last axes get their share first, so that neighbouring threads take neighbouring elements."""
    group: list[int] = []
    for extent in reversed(shape):
        room = most // math.prod(group)
        group.append(room if len(shape) == 1 else min(room, 1 << max(extent - 1, 0).bit_length()))
    return tuple(group[::-1])


def _error_handler(
    name: str, index_checks: Sequence[IndexCheck], words: list[int], launch: SourceLine
) -> Exception | None:
    if not words[0]:
        return None
    (file, line, array, axis), (index, extent) = index_checks[words[0] - 1], np.array(words[1:], "u4").view("i8")
    return BoundsError(
        f"index {index} is out of bounds for axis {axis} of {array} with size {extent}, in the kernel {name} at "
        f"{SourceLine(file, line)}, launched at {launch}"
    )


class Kernel:
    _follows_debug = True
    _cpus_group: tuple[int, ...] | None = None  # that marks a launch as the form for a CPU

    def __init__(self, function: FunctionType) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._variants = function, Variants(functools.partial(lower, function))
        self._ready: dict[object, _Ready] = {}

    def __reduce__(self) -> str | tuple[Any, ...]:
        return reduced(self, kernel)

    def __call__(self, *args: Any, **options: Any) -> None:
        raise ArgumentTypeError(f"start a kernel with {self._function.__name__}.launch(shape, ...)")

    def launch(self, shape: Any, *args: Any, group: Any = None) -> None:
        """Run one thread for each index of the shape, which has one to three axes."""
        try:
            self._launch(shape, group, args)
        except _Real:
            if any(type(arg) is tuple and np.ndarray in map(type, arg) for arg in args):
                raise ArgumentTypeError("a tuple cannot hold a real NumPy array; convert it with asarray") from None
        else:
            return
        with_real_arrays(args, functools.partial(self._launch, shape, group))

    def _launch(self, shape: Any, group: Any, args: Sequence[Any]) -> list[Storage]:
        config, arrays, scalars = get_config(), list[Lazy](), list[Any]()
        if type(shape) is not int:
            shape = extents(shape, "the launch shape", 0)
        if group is not None and type(group) is not int:
            group = extents(group, "group", 1)
        key_parts = [shape, group, config]
        _flatten(args, key_parts, arrays, scalars)
        storages = [array._storage for array in arrays]
        key = (*key_parts, placed := common_device(storages))
        ready = self._ready.get(key)
        for guard in ready.lowered.guards if ready else ():
            if not guard.holds():
                ready = None
        if ready is None:
            ready = remember(self._ready, key, self._prepare(shape, group, args, arrays, placed, config))
        lowered, found, written = ready
        for place in written:
            if not arrays[place]._writeable:
                raise ArgumentError(f"{self._function.__name__} writes to an array that is read-only")
        if found is None:
            return []
        taken = tuple([slot.convert(scalars[slot.source]) for slot in lowered.slots])
        if not lowered.index_checks:
            recorder.record_call(found, storages, taken)
        else:
            error_flag = adopt(np.zeros(ERROR_FLAG_WORDS, np.uint32))._storage
            recorder.record_call(found, [*storages, error_flag], taken)
            recorder.watch(
                error_flag, functools.partial(_error_handler, self._function.__name__, lowered.index_checks), None
            )
        return [storages[place] for place in written]

    def _prepare(
        self, given: Any, group: Any, args: Sequence[Any], arrays: Sequence[Lazy], placed: Device | None, config: Config
    ) -> _Ready:
        name, shape, views = self._function.__name__, extents(given, "the launch shape", 0), [a._view for a in arrays]
        try:
            inspect.signature(self._function, follow_wrapped=False).bind(*[None] * len(args))
        except TypeError as error:
            raise ArgumentTypeError(f"{name} was launched with {len(args)} arguments: {error}") from None
        with lock:
            device = device_of(placed, config)
        most = device.backend.target.group_limit
        group = _usual_group(shape, min(_GROUP, most)) if group is None else checked_group(group, shape, most, device)
        counts = [-(-extent // each) for extent, each in zip(shape, group, strict=True)]
        if math.prod(counts) >= 1 << 31:
            raise ArgumentError(f"the launch shape {shape} makes {math.prod(counts):,} groups, and 2**31 is too many")
        reach = max(
            [math.prod(counts) * math.prod(group), *(2 * max(v.span()[1], *v.shape, 0) for v in views if v.size)]
        )
        debug = config.debug and self._follows_debug
        variant = Variant(tuple(map(_kind, args)), group, reach >= spec.NARROW, debug, debug)
        lowered = self._variants.get(variant)
        if lowered.cooperates and config.validation and any(n % each for n, each in zip(shape, group, strict=True)):
            lowered = self._variants.get(variant._replace(checked=True))  # Threads beyond the shape run too.
        written = tuple(place for place in lowered.written if place < len(arrays))
        if 0 in shape or not lowered.written:
            return _Ready(lowered, None, written)
        sizes = (*shape, *counts, *(size for view in views for size in (view.offset, *view.shape, *view.strides)))
        code = _Code(lowered.given, math.prod(counts))
        if not (for_cpu := group == self._cpus_group and not device.backend.info.computes("float64")):
            with lock, device.backend.active():
                device.residency.configure(config)
                code.prepare(sizes, device.kernels, config)  # so that a compiler's error is raised here
        views += [View.dense((ERROR_FLAG_WORDS,), np.dtype(np.uint32))] * bool(lowered.index_checks)
        call = Call(name, lowered.written, sizes, code, for_cpu=for_cpu)
        return _Ready(lowered, signature.launch(call, views, [slot.dtype for slot in lowered.slots]), written)


def kernel(function: Callable[..., None]) -> Kernel:
    """Make a Python function a kernel, which `.launch(shape, *args, group=None)` runs once for each thread."""
    return Kernel(python_function(function, "kernel"))
