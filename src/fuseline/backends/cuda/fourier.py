"""Fourier transforms on cuFFT. A plan owns no workspace, so it serves any stream, and its calls can be captured."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

from fuseline.backends.protocol import LibraryCall, Memory
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.errors import DeviceError
from fuseline.graph.ir.routines import Routine

# The numbers are those of cufft.h. A kind is named by NumPy's letters for its source and its result.
_KINDS = {"FF": ("C2C", 0x29), "fF": ("R2C", 0x2A), "Ff": ("C2R", 0x2C)}
_KINDS |= {"DD": ("Z2Z", 0x69), "dD": ("D2Z", 0x6A), "Dd": ("Z2D", 0x6C)}
_FORWARD, _INVERSE = -1, 1
_PLANS_KEPT = 64  # each has tables in the device's memory


class _Layout(NamedTuple):
    kind: int
    lengths: tuple[int, ...]
    batch: int
    interleaved: bool  # the batch is the fastest axis, and not the slowest


@dataclass(eq=False)
class _Plan:
    handle: int
    workspace: int


class Fourier:
    def __init__(
        self, library: Any, retire: Callable[[object, Callable[[], object]], None], capturing: Callable[[], bool]
    ) -> None:
        """`retire` has a function called some time after an object goes, when no work can be using it."""
        self._library, self._retire, self._capturing = library, retire, capturing
        self._plans: OrderedDict[_Layout, _Plan] = OrderedDict()

    def _check(self, status: int) -> None:
        if status:
            raise DeviceError(f"cuFFT failed with status {status}")

    def _make(self, layout: _Layout) -> _Plan:
        library, handle, workspace = self._library, c_int(), c_size_t()
        self._check(library.cufftCreate(byref(handle)))
        self._retire(plan := _Plan(handle.value, 0), lambda: library.cufftDestroy(handle.value))
        self._check(library.cufftSetAutoAllocation(plan.handle, 0))
        lengths = (c_int64 * len(layout.lengths))(*layout.lengths)
        # With no embedding, both sides are dense, and the stride and the distance are ignored.
        side = (lengths, c_int64(layout.batch), c_int64(1)) if layout.interleaved else (None, c_int64(1), c_int64(1))
        rest = layout.kind, c_int64(layout.batch), byref(workspace)
        self._check(library.cufftMakePlanMany64(plan.handle, len(lengths), lengths, *side, *side, *rest))
        plan.workspace = workspace.value
        return plan

    def _plan(self, layout: _Layout) -> _Plan:
        if layout not in self._plans:
            if self._capturing():
                raise DeviceError("cuFFT cannot make a plan while a graph is being captured")
            self._plans[layout] = self._make(layout)
            if len(self._plans) > _PLANS_KEPT:
                self._plans.popitem(last=False)
        self._plans.move_to_end(layout)
        return self._plans[layout]

    def drop_plans(self) -> None:
        self._plans.clear()

    def prepare(self, routine: Routine) -> LibraryCall:
        (source, result), library = routine.views, self._library
        name, kind = _KINDS[source.dtype.char + result.dtype.char]
        outer, *lengths, inner = (source if result.dtype.kind == "c" else result).shape
        layout = _Layout(kind, tuple(lengths), outer * inner, inner > 1)
        try:
            workspace = self._plan(layout).workspace
        except DeviceError as error:
            raise UnsupportedByDevice(f"a plan for transforms of {math.prod(lengths):,} points ({error})") from None
        execute, start = getattr(library, f"cufftExec{name}"), source.offset * source.dtype.itemsize
        direction = [_INVERSE if dict(routine.options)["inverse"] else _FORWARD] * (source.dtype == result.dtype)
        captured: set[_Plan] = set()  # A graph reads its plan's tables, and lives no longer than this launch.

        def launch(buffers: Sequence[Memory], scalars: Sequence[Any], stream: Any) -> None:
            plan = self._plan(layout)
            if self._capturing():
                captured.add(plan)
            if plan.workspace > workspace:
                raise DeviceError("cuFFT wants more workspace for a plan than it did before")
            self._check(library.cufftSetStream(plan.handle, c_void_p(int(stream))))
            if workspace:
                self._check(library.cufftSetWorkArea(plan.handle, c_void_p(buffers[2].handle)))
            self._check(
                execute(plan.handle, c_void_p(buffers[0].handle + start), c_void_p(buffers[1].handle), *direction)
            )

        return LibraryCall(launch, workspace, capturable=True)
