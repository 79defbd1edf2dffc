"""HIP C++ to a code object with hiprtc. It needs no GPU."""

import ctypes
import threading
from typing import Any

from fuseline.backends.hip.libraries import Rocm
from fuseline.backends.protocol import Compiler
from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.hip import print_hip
from fuseline.errors import CompileError

_lock = threading.Lock()  # The compiler keeps its options in globals, which not every version guards.


class HiprtcCompiler(Compiler):
    def __init__(self, rocm: Rocm, architecture: str, lanes: int) -> None:
        assert rocm.compiler is not None
        self._hiprtc = rocm.compiler
        # Division is correctly rounded by default. From gfx10 on, wavefronts are 32 wide by default.
        self._fixed = [
            *(f"--offload-arch={architecture}", "-std=c++17", "-fno-gpu-flush-denormals-to-zero"),
            *["-mwavefrontsize64"] * (lanes == 64 and architecture.startswith("gfx1")),
        ]
        self._version = rocm.version

    @property
    def _options(self) -> list[str]:
        level, fast_math, debug = self.tuning
        fast = ["-ffp-contract=fast", "-fno-hip-fp32-correctly-rounded-divide-sqrt"]
        options = [*self._fixed, f"-O{max(level, 1) + (level == 2)}", *(fast if fast_math else ["-ffp-contract=off"])]
        return options + ["-gline-tables-only"] * debug

    @property
    def fingerprint(self) -> str:
        return f"hiprtc {self._version} {self._options}"

    def _check(self, returned: tuple[Any, ...]) -> Any:
        if returned[0]:
            raise CompileError(f"hiprtc failed: {self._hiprtc.describe('hiprtcGetErrorString', returned[0])}")
        return returned[-1]

    def _fetch(self, program: int, what: str) -> bytes:
        content = ctypes.create_string_buffer(self._check(getattr(self._hiprtc, f"hiprtcGet{what}Size")(program)) + 1)
        self._check(getattr(self._hiprtc, f"hiprtcGet{what}")(program, content))
        return content.raw[:-1]

    def source(self, kernel: Kernel) -> str:
        return print_hip(kernel)

    def compile(self, source: str) -> bytes:
        options = (ctypes.c_char_p * len(self._options))(*map(str.encode, self._options))
        with _lock:
            program = self._check(self._hiprtc.hiprtcCreateProgram(source.encode(), b"kernel.hip", 0, None, None))
            try:
                failed = self._hiprtc.hiprtcCompileProgram(program, len(options), options)[0]
                if failed or self.tuning.debug:
                    log = self._fetch(program, "ProgramLog").decode(errors="replace").rstrip("\0")
                    if failed:
                        raise CompileError(f"hiprtc rejected a kernel with {self._options[0]}:\n{log}")
                    self.remark(log)
                return self._fetch(program, "Code")
            finally:
                self._hiprtc.hiprtcDestroyProgram(ctypes.c_void_p(program))
