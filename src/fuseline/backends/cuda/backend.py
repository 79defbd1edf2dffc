"""One GPU, one stream. It uses the primary context, so its addresses are valid for PyTorch and CuPy too."""

import ctypes
import weakref
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cuda
from numpy.typing import NDArray

from fuseline.backends.arguments import ArgumentBlock, ArgumentLayout
from fuseline.backends.cuda import driver
from fuseline.backends.cuda.compiler import NvrtcCompiler, architecture
from fuseline.backends.cuda.driver import check
from fuseline.backends.protocol import DeviceInfo, Launch, Memory
from fuseline.codegen.ir import Kernel
from fuseline.graph.target import Target
from fuseline.graph.view import View

if TYPE_CHECKING:
    from fuseline.backends.cuda.blas import Blas


class _Context:
    """Current only inside the block, so that another library's choice of device is left as it was."""

    def __init__(self, index: int) -> None:
        driver.require_same_process()
        self._context = check(cuda.cuDevicePrimaryCtxRetain(driver.handle(index)), f"open device {index}")

    def __enter__(self) -> None:
        driver.require_same_process()
        check(cuda.cuCtxPushCurrent(self._context), "enter its context")

    def __exit__(self, *exception: object) -> None:
        cuda.cuCtxPopCurrent()


class _Program:
    def __init__(self, kernel: Kernel, module: Any, stream: Any) -> None:
        self._layout, self._stream = ArgumentLayout(kernel), stream
        self._functions = [
            (check(cuda.cuModuleGetFunction(module, function.name.encode()), "find a kernel"), function.threads)
            for function in kernel.functions
        ]

    def prepare(self, groups: Sequence[int], sizes: Sequence[int]) -> Launch:
        block = ArgumentBlock(self._layout, sizes)
        parameters = (ctypes.c_void_p * 1)(block.address)
        calls = [(*function, count) for function, count in zip(self._functions, groups, strict=True)]

        def launch(buffers: Sequence[Memory], scalars: Sequence[Any]) -> None:
            block.fill(buffers, scalars)
            address = ctypes.addressof(parameters)
            for function, threads, count in calls:
                status = cuda.cuLaunchKernel(function, count, 1, 1, threads, 1, 1, 0, self._stream, address, 0)
                if status[0]:
                    check(status, "launch a kernel")

        return launch


class CudaBackend:
    def __init__(self, info: DeviceInfo) -> None:
        self.info, self.compiler = info, NvrtcCompiler(architecture(info))
        self._context = _Context(info.index)
        self._unused_modules: deque[Any] = deque()
        with self._context:
            self._stream = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING), "create a stream")
        self.target = Target(
            simt=True,
            lanes=driver.attribute(info.index, "WARP_SIZE"),
            threads=info.multiprocessors * driver.attribute(info.index, "MAX_THREADS_PER_MULTIPROCESSOR"),
            long_row=1 << 14,
            many_rows=2 * info.multiprocessors,
        )

    @cached_property
    def _blas(self) -> "Blas":
        from fuseline.backends.cuda.blas import Blas

        return Blas(int(self._stream))

    def active(self) -> _Context:
        return self._context

    def allocate(self, nbytes: int) -> Memory | None:
        returned = cuda.cuMemAlloc(nbytes)
        if returned[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        return Memory(int(check(returned, "allocate memory")), nbytes)

    def free(self, memory: Memory) -> None:
        self.synchronize()
        check(cuda.cuMemFree(memory.handle), "free memory")

    def share(self, host: NDArray[Any]) -> None:
        return None

    def upload(self, host: NDArray[Any], memory: Memory) -> None:
        # From pageable memory, the driver has staged the bytes by the time this returns.
        check(cuda.cuMemcpyHtoDAsync(memory.handle, host.ctypes.data, host.nbytes, self._stream), "upload an array")

    def download(self, memory: Memory, start: int, host: NDArray[Any]) -> None:
        returned = cuda.cuMemcpyDtoHAsync(host.ctypes.data, memory.handle + start, host.nbytes, self._stream)
        check(returned, "download an array")
        self.synchronize()

    def load(self, kernel: Kernel, binary: bytes) -> _Program:
        while self._unused_modules:
            self.synchronize()
            check(cuda.cuModuleUnload(self._unused_modules.pop()), "unload a kernel")
        module = check(cuda.cuModuleLoadData(binary), "load a kernel")
        program = _Program(kernel, module, self._stream)
        weakref.finalize(program, self._unused_modules.append, module)
        return program

    def prepare_product(self, left: View, right: View) -> Launch:
        return self._blas.prepare(left, right)

    def synchronize(self) -> None:
        check(cuda.cuStreamSynchronize(self._stream), "finish its work")
