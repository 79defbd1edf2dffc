"""Kernels run to their end inside the launch, so there is never work in flight."""

import contextlib
import ctypes
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fuseline.backends.arguments import ArgumentBlock, ArgumentLayout
from fuseline.backends.cpu.compiler import LlvmCompiler
from fuseline.backends.cpu.threads import Helpers
from fuseline.backends.protocol import DeviceInfo, Launch, Memory
from fuseline.codegen.ir import Kernel
from fuseline.graph import dtypes
from fuseline.graph.target import Target
from fuseline.graph.view import View

_CACHE_LINE = 64
_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
_helpers = Helpers()


def _bytes(memory: Memory) -> NDArray[Any]:
    assert memory.host is not None
    return memory.host


class _Program:
    def __init__(self, kernel: Kernel, library: Any, threads: int) -> None:
        self._library, self._layout, self._threads = library, ArgumentLayout(kernel), threads
        self._functions = [_Function(library[function.name]) for function in kernel.functions]

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch:
        block, counter = ArgumentBlock(self._layout, sizes), ctypes.c_int64()
        counter_address = ctypes.addressof(counter)

        def launch(buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
            block.fill(buffers, scalars)
            for function, tasks in zip(self._functions, groups, strict=True):
                counter.value = 0
                if tasks == 1:
                    function(block.address, counter_address, 1)
                else:
                    _helpers.run(min(tasks, self._threads) - 1, function, block.address, counter_address, tasks)

        return launch


class CpuBackend:
    def __init__(self, info: DeviceInfo, compiler: LlvmCompiler) -> None:
        self.info, self.compiler = info, compiler
        # A row of 2**17 float32 values stays in a core's second-level cache between passes.
        self.target = Target(
            simt=False, lanes=compiler.lanes, threads=info.multiprocessors, long_row=1 << 17, many_rows=16
        )

    def active(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def allocate(self, nbytes: int) -> Memory | None:
        try:
            raw = np.empty(nbytes + _CACHE_LINE, np.uint8)
        except MemoryError:
            return None
        return self.share(raw[-raw.ctypes.data % _CACHE_LINE :][:nbytes])

    def free(self, memory: Memory) -> None:
        memory.host = None

    def share(self, host: NDArray[Any]) -> Memory:
        return Memory(host.ctypes.data, host.nbytes, host)

    def upload(self, host: NDArray[Any], memory: Memory) -> None:
        ctypes.memmove(memory.handle, host.ctypes.data, host.nbytes)

    def download(self, memory: Memory, start: int, host: NDArray[Any]) -> None:
        ctypes.memmove(host.ctypes.data, memory.handle + start, host.nbytes)

    def load(self, kernel: Kernel, binary: bytes) -> _Program:
        library = self.compiler.link(binary, [function.name for function in kernel.functions])
        return _Program(kernel, library, self.target.threads)

    def prepare_product(self, left: View, right: View) -> Launch:
        out, wide = View.dense((*left.shape[:2], right.shape[2]), left.dtype), dtypes.widened(left.dtype)

        @np.errstate(all="ignore")
        def launch(buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
            a, b, c = left.on(_bytes(buffers[0])), right.on(_bytes(buffers[1])), out.on(_bytes(buffers[2]))
            if wide == left.dtype:
                np.matmul(a, b, c)
            else:
                c[...] = a.astype(wide) @ b.astype(wide)

        return launch

    def synchronize(self) -> None:
        pass
