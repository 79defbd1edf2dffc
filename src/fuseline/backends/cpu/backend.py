"""Kernels run to their end inside the launch, so there is never work in flight, and streams and events are None."""

from __future__ import annotations

import contextlib
import ctypes
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fuseline.backends.arguments import ArgumentBlock, ArgumentLayout
from fuseline.backends.cpu import routines, system, thread_pool
from fuseline.backends.cpu.compiler import LlvmCompiler
from fuseline.backends.protocol import Backend, DeviceInfo, Launch, LibraryCall, Memory
from fuseline.codegen.ir import Kernel
from fuseline.config import Config
from fuseline.graph.ir.routines import Routine
from fuseline.graph.ir.target import Target
from fuseline.graph.ir.view import View
from fuseline.graph.ops import dtypes

if TYPE_CHECKING:
    from fuseline.graph.plan import Product

_ALIGNMENT = 256  # as a GPU's driver gives
_CHAINED_TASKS = 512  # in one call of native code, between which Ctrl-C gets its turn
_ALWAYS_ACTIVE = contextlib.nullcontext()


def _bytes(memory: Memory) -> NDArray[Any]:
    assert memory.host is not None
    return memory.host


class _Program:
    def __init__(self, kernel: Kernel, library: Any, backend: Backend) -> None:
        self._library, self.layout, self._backend = library, ArgumentLayout(kernel), backend
        self.functions = [library[function.name] for function in kernel.functions]

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch:
        return _KernelLaunch(self, groups, sizes, self._backend.target.threads)  # One program serves any `cpu_threads`.


class _KernelLaunch:
    """It keeps its program's code loaded."""

    def __init__(self, program: _Program, groups: Sequence[int], sizes: Sequence[int], threads: int) -> None:
        self._program, self._groups, self._sizes, self._threads = program, groups, sizes, threads
        self._block, steps = self.new_steps()
        self._run = thread_pool.prepare(steps)

    def new_steps(self) -> tuple[ArgumentBlock, list[thread_pool.Step]]:
        block, pairs = (
            ArgumentBlock(self._program.layout, self._sizes),
            zip(self._program.functions, self._groups, strict=True),
        )
        return block, [thread_pool.step(function, block.address, tasks, self._threads) for function, tasks in pairs]

    def __call__(self, buffers: Sequence[Memory], scalars: Sequence[Any], _: None) -> None:
        self._block.fill(buffers, scalars)
        self._run()


class _Chain:
    def __init__(self, calls: Sequence[tuple[Any, Sequence[Memory], Sequence[Any]]]) -> None:
        self._kept, steps = list[object](), list[thread_pool.Step]()
        for launch, buffers, scalars in calls:
            block, its = launch.new_steps()
            block.fill(buffers, scalars)
            self._kept += launch, block
            steps += its
        self._many = max(_CHAINED_TASKS // sum(step.tasks for step in steps), 1)
        self._run_once, self._run_many = thread_pool.prepare(steps), thread_pool.prepare(steps * self._many)

    def repeat(self, times: int) -> None:
        for run in [self._run_many] * (times // self._many) + [self._run_once] * (times % self._many):
            run()


class CpuBackend(Backend):
    host_memory = True

    def __init__(self, info: DeviceInfo, compiler: LlvmCompiler) -> None:
        self.info, self.compiler, self._link = info, compiler, compiler.link
        # A row of 2**17 float32 values stays in a core's second-level cache between passes.
        threads = info.multiprocessors or 1
        self.target = Target(
            False, compiler.lanes, threads, long_row=1 << 17, many_rows=16, registers=compiler.registers, queues=False
        )

    def configure(self, config: Config) -> None:
        if config.cpu_threads != self.target.threads:
            self.target = replace(self.target, threads=config.cpu_threads)

    def active(self) -> AbstractContextManager[object]:
        return _ALWAYS_ACTIVE

    def allocate(self, nbytes: int) -> Memory | None:
        try:
            raw = np.empty(nbytes + _ALIGNMENT, np.uint8)
        except MemoryError:
            return None
        return self.part(Memory(raw.ctypes.data, raw.nbytes, raw), -raw.ctypes.data % _ALIGNMENT, nbytes)

    allocate_pinned = allocate

    def allocate_visible(self, nbytes: int, kind: str) -> Memory | None:
        return self.allocate(nbytes)

    def free_memory(self) -> int:
        return system.memory().available

    def free(self, memory: Memory) -> None:
        memory.host = None

    def part(self, memory: Memory, start: int, nbytes: int) -> Memory:
        return Memory(memory.handle + start, nbytes, _bytes(memory)[start : start + nbytes])

    def upload(self, host: NDArray[Any], memory: Memory, stream: None) -> None:
        ctypes.memmove(memory.handle, host.ctypes.data, host.nbytes)

    def download(self, memory: Memory, host: NDArray[Any], stream: None) -> None:
        ctypes.memmove(host.ctypes.data, memory.handle, host.nbytes)

    def load(self, kernel: Kernel, binary: bytes) -> _Program:
        library = self._link(binary, [function.name for function in kernel.functions])
        return _Program(kernel, library, self)

    def prepare_product(self, product: Product) -> tuple[Launch, int]:
        left, right = product.left, product.right
        out, wide = View.dense((*left.shape[:2], right.shape[2]), left.dtype), dtypes.widened(left.dtype)

        @np.errstate(all="ignore")
        def launch(buffers: Sequence[Memory], scalars: Sequence[Any], stream: None) -> None:
            a, b, c = left.on(_bytes(buffers[0])), right.on(_bytes(buffers[1])), out.on(_bytes(buffers[-1]))
            if wide == left.dtype:
                np.matmul(a, b, c)
            else:
                c[...] = a.astype(wide) @ b.astype(wide)
            if product.bias:  # in a GPU's plan, whose step the CPU has taken over
                c += View.dense(out.shape[2:], out.dtype).on(_bytes(buffers[2]))
            if product.relu:
                c[c <= 0] = 0

        return launch, 0

    def prepare_routine(self, routine: Routine) -> LibraryCall:
        return LibraryCall(routines.prepare(routine, self.target.threads), 0, capturable=False)

    def chain(self, calls: Sequence[tuple[Launch, Sequence[Memory], Sequence[Any]]]) -> _Chain | None:
        return _Chain(calls) if all(type(launch) is _KernelLaunch for launch, _, _ in calls) else None

    def repeat(self, graph: _Chain, times: int, stream: None) -> None:
        graph.repeat(times)

    def stream(self) -> None:
        return None

    def record(self, stream: None) -> None:
        return None

    def wait(self, stream: None, event: None) -> None:
        return None

    def done(self, event: None) -> bool:
        return True

    def finish(self, event: None) -> None:
        return None

    def record_timed(self, stream: None) -> float:
        return time.perf_counter()

    def elapsed(self, start: float, stop: float) -> float:
        return stop - start
