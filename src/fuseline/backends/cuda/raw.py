"""Load CUDA C and PTX that the user wrote. The driver compiles PTX as it loads it, and keeps its own cache."""

import re
from typing import Any

from cuda.bindings import driver as cuda

from fuseline.backends.cuda.backend import CudaBackend
from fuseline.backends.cuda.compiler import architecture, version
from fuseline.backends.cuda.driver import attribute
from fuseline.backends.cuda_family.raw import MOST_THREADS, STATIC_SHARED_BYTES, Function, symbol_of
from fuseline.backends.raw import Compiled, Dialect, Limits
from fuseline.config import Config
from fuseline.errors import CompileError

_KERNELS = re.compile(rb"(?:\.nv\.constant0\.|\.entry\s+)([\w$]+)")  # in machine code, and in PTX
_LOG_BYTES = 1 << 16


def dialect(backend: CudaBackend, config: Config) -> Dialect:
    macros = dict.fromkeys(("__CUDACC__", "__CUDACC_RTC__", "__NVCC__"), "1")
    macros |= {"__CUDA_ARCH__": str(10 * architecture(backend.info)), "__cplusplus": "201703L"}
    macros |= {f"__CUDACC_VER_{part}__": str(n) for part, n in zip(("MAJOR", "MINOR"), version(), strict=True)}
    return Dialect(("cuda", "ptx"), "cuda", macros)


class _Function(Function):
    def __init__(self, backend: CudaBackend, module: Any, binary: bytes, symbol: bytes) -> None:
        super().__init__(backend, module, binary, symbol)
        threads, static = (
            self.context.check(cuda.cuFuncGetAttribute(cuda.CUfunction_attribute(which), self.handle), "ask a kernel")
            for which in (MOST_THREADS, STATIC_SHARED_BYTES)
        )
        index = backend.info.index
        group, grid = (tuple(attribute(index, f"MAX_{of}_DIM_{axis}") for axis in "XYZ") for of in ("BLOCK", "GRID"))
        unasked, most = (attribute(index, f"MAX_SHARED_MEMORY_PER_BLOCK{ending}") - static for ending in ("", "_OPTIN"))
        self.limits, self._allowed = Limits(threads, group, grid, max(unasked, most)), unasked

    def allow_shared(self, nbytes: int) -> None:
        if nbytes > self._allowed:  # It only grows, since plans may hold launches that need the most so far.
            which = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self.context.check(cuda.cuFuncSetAttribute(self.handle, which, nbytes), "give a kernel shared memory")
            self._allowed = nbytes


def _load_ptx(backend: CudaBackend, text: bytes) -> Any:
    log, known = bytearray(_LOG_BYTES), cuda.CUjit_option
    options = [known.CU_JIT_ERROR_LOG_BUFFER, known.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
    status, module = cuda.cuModuleLoadDataEx(text + b"\0", len(options), options, [log, len(log)])
    if backend.active().failed(status, "load PTX"):
        said = log.partition(b"\0")[0].decode(errors="replace")
        raise CompileError(f"CUDA rejected the PTX with {status.name}:\n{said}")
    return module


def load_raw(backend: CudaBackend, compiled: Compiled, config: Config) -> Function:
    backend.destroy_unused()
    context, binary = backend.active(), compiled.binary
    if compiled.language == "ptx":
        return _Function(backend, _load_ptx(backend, binary), binary, compiled.name.encode())
    symbol = symbol_of(compiled.name, _KERNELS.findall(binary))
    return _Function(backend, context.check(context.driver.load_module(binary), "load a kernel"), binary, symbol)
