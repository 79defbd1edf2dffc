"""One NVIDIA GPU. It uses the primary context, so its addresses are valid for PyTorch and CuPy too."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from fuseline.backends.cuda import attention, graphs, libraries
from fuseline.backends.cuda.compiler import NvrtcCompiler, architecture
from fuseline.backends.cuda.driver import CUDA, attribute, driver_version, native_functions
from fuseline.backends.cuda_family.backend import DriverBackend
from fuseline.backends.cuda_family.launching import Dispatch, KernelLaunch, Program
from fuseline.backends.protocol import DeviceInfo, Launch, LibraryCall, Memory
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.errors import DeviceError
from fuseline.graph.ir.routines import Routine
from fuseline.graph.ir.view import View
from fuseline.graph.plan import Product

if TYPE_CHECKING:
    from fuseline.backends.cuda.blas import Blas
    from fuseline.backends.cuda.convolution import Convolutions
    from fuseline.backends.cuda.fourier import Fourier
    from fuseline.backends.cuda.solver import Solver

_BFLOAT16_FROM = 80  # the first architecture on which cuBLAS multiplies it
_EARLY_STARTS_FROM = 12030  # the first driver whose graphs can start a kernel before the previous one ends
_PROBED_SIDE = 64


@dataclass(eq=False)
class _Module:
    handle: Any


class CudaBackend(DriverBackend):
    has_routines = timing_in_graphs = True

    def __init__(self, info: DeviceInfo) -> None:
        CUDA.forks.check()
        lanes, threads = (attribute(info.index, name) for name in ("WARP_SIZE", "MAX_THREADS_PER_MULTIPROCESSOR"))
        super().__init__(info, CUDA, lanes, threads, blas=True)
        self.cooperating_groups = (info.multiprocessors or 0) * attribute(info.index, "COOPERATIVE_LAUNCH")
        self.compiler = compiler = NvrtcCompiler(architecture(info))
        self._starts_early = compiler.waits and driver_version() >= _EARLY_STARTS_FROM
        self._modules: WeakValueDictionary[bytes, _Module] = WeakValueDictionary()
        self._keeps_nan: dict[Product, bool] = {}  # by the product that was tried

    def allocate(self, nbytes: int) -> Memory | None:
        """On Windows a full card does not refuse. Its driver gives out the host's memory, on which kernels crawl."""
        if sys.platform == "win32" and nbytes > self.free_memory():
            return None
        return super().allocate(nbytes)

    @cached_property
    def _blas(self) -> "Blas":
        from fuseline.backends.cuda.blas import Blas

        return Blas()

    def prepare_product(self, product: Product) -> tuple[Launch, int]:
        if architecture(self.info) < _BFLOAT16_FROM and product.left.dtype.name == "bfloat16":
            raise UnsupportedByDevice("bfloat16 in cuBLAS")
        if product.relu and not self._relu_keeps_nan(product):
            raise UnsupportedByDevice("a ReLU in cuBLAS that keeps NaN")
        return self._blas.prepare(product)

    def _relu_keeps_nan(self, product: Product) -> bool:
        """cuBLASLt does not promise it, so each kind of product is tried once, on small matrices full of NaN."""
        square = View.dense((1, _PROBED_SIDE, _PROBED_SIDE), product.left.dtype)
        if (probe := product._replace(left=square, right=square)) not in self._keeps_nan:
            (launch, workspace), size = self._blas.prepare(probe), square.nbytes
            if (memory := self.allocate(2 * size + max(workspace, 256))) is None:
                return False
            host, stream = np.zeros((2, square.size), square.dtype), self.stream()
            host[0] = np.nan
            nans, result, scratch = (self.part(memory, place * size, size) for place in range(3))
            try:
                self.upload(host, memory, stream)
                launch([*[nans] * (2 + probe.bias), result, scratch], (), stream)
                self.download(result, host[1], stream)
                self.finish(self.record(stream))
            finally:
                self.free(memory)
                self.release_streams([stream])
            self._keeps_nan[probe] = bool(np.isnan(host[1]).all())
        return self._keeps_nan[probe]

    def native_calls(self) -> Sequence[int] | None:
        functions = native_functions()
        return functions and (*functions, int(self._context.handle))

    def native_handle(self, stream_or_program: Any) -> int:
        return int(stream_or_program.functions[0][0] if type(stream_or_program) is Program else stream_or_program)

    def _retire(self, plan: object, destroy: Callable[[], object]) -> None:
        self.destroy_unused()
        self.destroy_after(plan, lambda _: (0, destroy()), None)

    @cached_property
    def _fourier(self) -> "Fourier":
        from fuseline.backends.cuda.fourier import Fourier

        return Fourier(libraries.optional("cuFFT"), self._retire, lambda: self._context.capture is not None)

    @cached_property
    def _solver(self) -> "Solver":
        from fuseline.backends.cuda.solver import Solver

        try:
            return Solver(self, libraries.optional("cuSOLVER"), libraries.optional("cuBLAS"))
        except DeviceError as error:
            raise UnsupportedByDevice(f"a cuSOLVER that starts ({error})") from None

    @cached_property
    def has_convolutions(self) -> bool:  # type: ignore[override]
        return libraries.cudnn() is not None

    @cached_property
    def _convolutions(self) -> "Convolutions":
        from fuseline.backends.cuda.convolution import Convolutions

        return Convolutions(libraries.cudnn(), self._retire)

    def prepare_routine(self, routine: Routine) -> LibraryCall:
        if routine.name.startswith("convolution"):
            return self._convolutions.prepare(routine)
        return (self._fourier if routine.name == "fourier" else self._solver).prepare(routine)

    def source_of(self, routine: Routine) -> str | None:
        return attention.source(routine, architecture(self.info)) if routine.name.startswith("attention") else None

    def load_routine(self, routine: Routine, binary: bytes) -> tuple[Launch, int]:
        if (module := self._modules.get(binary)) is None:
            self.destroy_unused()
            module = self._modules[binary] = _Module(self._check(CUDA.load_module(binary), "load a kernel"))
            self.destroy_after(module, CUDA.unload_module, module.handle, binary)
        calls, arguments = [], attention.Arguments(routine)
        for name, blocks, threads in attention.launches(routine):
            function = self._check(CUDA.find_function(module.handle, name.encode()), "find a kernel")
            calls.append(Dispatch(function, (blocks, 1, 1), (threads, 1, 1)))
        return KernelLaunch(module, self._context, calls, arguments, [arguments.address]), len(calls)

    def release_kernels(self) -> None:
        """Libraries' handles go too: they hold memory, and remember a stream that may be about to go."""
        fourier, solver, convolutions = (vars(self).pop(n, None) for n in ("_fourier", "_solver", "_convolutions"))
        for library in filter(None, (fourier, convolutions)):
            library.drop_plans()
        super().release_kernels()
        for library in filter(None, (solver, convolutions)):
            library.close()

    def capture(self, stream: Any, issue: Callable[[], None]) -> graphs.Graph | None:
        return graphs.capture(self, stream, issue, self._starts_early)

    def record_timed_in_graph(self, stream: Any) -> Any:
        graphs.record_as_node(self.active(), (event := self._timed_event()).handle, stream)
        return event

    def labelled(self, name: str) -> AbstractContextManager[object]:
        return libraries.nvtx_range(name)
