"""CUDA C++ to machine code with NVRTC. It needs no GPU, and lets other threads run meanwhile."""

from typing import Any

from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from fuseline.backends.cuda.libraries import match_bindings
from fuseline.backends.protocol import Compiler, DeviceInfo
from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.cuda import WAITS_FROM, print_cuda
from fuseline.errors import CompileError

_EXACT = ["--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true"]
_LEVELS: tuple[list[str], ...] = (
    ["--ptxas-options=-O0"],
    ["--ptxas-options=-O1"],
    [],
    ["--extra-device-vectorization"],
)


def _check(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise CompileError(f"NVRTC failed: {returned[0].name}")
    return returned[1] if len(returned) == 2 else returned[1:]


def _fetch(program: Any, what: str) -> bytes:
    content = bytearray(_check(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))  # Python shares short `bytes`.
    _check(getattr(nvrtc, f"nvrtcGet{what}")(program, content))
    return bytes(content)


def version() -> tuple[int, ...]:
    match_bindings("nvrtc")
    return tuple(_check(nvrtc.nvrtcVersion()))


def architectures() -> list[int]:
    match_bindings("nvrtc")
    return list(_check(nvrtc.nvrtcGetSupportedArchs()))


def architecture(info: DeviceInfo) -> int:
    assert info.compute_capability is not None
    return info.compute_capability[0] * 10 + info.compute_capability[1]


class NvrtcCompiler(Compiler):
    def __init__(self, wanted: int) -> None:
        # For a card that is newer than this NVRTC, the driver finishes the job from PTX.
        nearest = max(known for known in architectures() if known <= wanted)
        self._output = "CUBIN" if nearest == wanted else "PTX"
        self._architecture = f"--gpu-architecture={'sm' if nearest == wanted else 'compute'}_{nearest}"
        self._version = version()
        self.waits = nearest >= WAITS_FROM  # whether generated kernels open with a wait for those before them

    @property
    def _options(self) -> list[str]:
        level, fast_math, debug = self.tuning
        options = [self._architecture, "--std=c++17", *(["--use_fast_math"] if fast_math else _EXACT)]
        return options + _LEVELS[level] + ["--generate-line-info"] * debug

    @property
    def fingerprint(self) -> str:
        return f"nvrtc {self._version} {self._options}"

    def source(self, kernel: Kernel) -> str:
        return print_cuda(kernel)

    def compile(self, source: str) -> bytes:
        program = _check(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
        try:
            options = [option.encode() for option in self._options]
            if "#include" in source and (headers := find_nvidia_header_directory("cudart")):  # cuda_fp16.h and others
                options.append(f"--include-path={headers}".encode())
            (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            log = _fetch(program, "ProgramLog").decode(errors="replace").rstrip("\0")
            if failed:
                raise CompileError(f"NVRTC rejected a kernel:\n{log}")
            self.remark(log)
            return _fetch(program, self._output)
        finally:
            nvrtc.nvrtcDestroyProgram(program)
