"""Compile OpenCL C to the driver's binary, and load a binary as a program. If the driver rejects it, compile again.

This calls the layer beneath `pyopencl.Program`, because that class adds options and turns a compiler's remarks into
warnings.
"""

import contextlib
import re
from collections.abc import Callable, Sequence
from typing import Any

from fuseline.backends.opencl.devices import Device
from fuseline.backends.opencl.driver import Guard, cl
from fuseline.backends.protocol import Compiler
from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.opencl import print_opencl
from fuseline.errors import CompileError, ConfigError

_PROBE = "__kernel void probe(__global int* out) { *out = 0; }"
_REJECTED = (cl.status_code.BUILD_PROGRAM_FAILURE, cl.status_code.INVALID_BUILD_OPTIONS)
_MOST_WAITING = 256


def _with_true_lines(log: str, source: str) -> str:
    """NVIDIA's compiler counts the lines of the whole text, whatever #line says."""
    lines = enumerate(source.split("\n"), start=1)
    marks = [(at, mark) for at, line in lines if (mark := re.match(r'\s*#line (\d+) "(.*)"', line))]

    def place(found: re.Match[str]) -> str:
        earlier = [(at, mark) for at, mark in marks if at < int(found[1])]
        if not earlier:
            return found[0]
        at, mark = earlier[-1]
        return f"{mark[2]}:{int(mark[1]) + int(found[1]) - at - 1}"

    return re.sub(r"<kernel>:(\d+)", place, log)


class OpenCLCompiler(Compiler):
    def __init__(self, device: Device, context: Any, guard: Guard, options: Sequence[str]) -> None:
        self._device, self._context, self._guard = device, context, guard
        self._given = given = " ".join(f'"{option}"' if " " in option else option for option in options)
        self._waiting: dict[bytes, Any] = {}  # programs that are compiled and not yet loaded, by binary
        if options:
            try:
                self._from_source(_PROBE)
            except CompileError as error:
                raise ConfigError(f"build_options is {given!r}, and {error}") from None

    @property
    def _options(self) -> str:
        level, fast_math, debug = self.tuning
        exact = " -cl-fp32-correctly-rounded-divide-sqrt" * self._device.features.exact_division
        own = "-cl-std=CL1.2" + " -w" * (not debug) + " -cl-opt-disable" * (level == 0)
        return f"{own}{' -cl-mad-enable' if fast_math else exact} {self._given}".strip()

    @property
    def fingerprint(self) -> str:
        return f"opencl {self._device.identity} {self._options}"

    def source(self, kernel: Kernel) -> str:
        return print_opencl(kernel, self._device.features)

    def _from_source(self, source: str) -> Any:
        with self._guard.doing("compile a kernel"):
            program = cl._cl._Program(self._context, source)
            try:
                program._build(self._options.encode())
            except cl.Error as error:
                if error.code not in _REJECTED:
                    raise
                log = _with_true_lines(program.get_build_info(self._device.handle, cl.program_build_info.LOG), source)
                raise CompileError(f"the compiler of {self._device.info} refused: {error}\n{log}".strip()) from None
            if self.tuning.debug:
                self.remark(program.get_build_info(self._device.handle, cl.program_build_info.LOG))
            return program

    def compile(self, source: str) -> bytes:
        program = self._from_source(source)
        with self._guard.doing("read a kernel's binary"):
            # A driver may have none to give, and kernels must still be told apart.
            binary = bytes(program.get_info(cl.program_info.BINARIES)[0]) or source.encode()
        if len(self._waiting) >= _MOST_WAITING:
            self._waiting.clear()
        self._waiting[binary] = program
        return binary

    def load(self, kernel: Kernel, binary: bytes) -> list[Any]:
        """The driver's object for each of the kernel's functions."""
        return self.functions([function.name for function in kernel.functions], binary, lambda: self.source(kernel))

    def functions(self, names: Sequence[str], binary: bytes, source: Callable[[], str]) -> list[Any]:
        def functions(program: Any) -> list[Any]:
            return [cl.Kernel(program, name) for name in names]

        with self._guard.doing("load a kernel"):
            with contextlib.suppress(cl.Error):
                if (program := self._waiting.pop(binary, None)) is None:
                    program = cl._cl._Program(self._context, [self._device.handle], [binary])
                    program._build(self._options.encode())
                return functions(program)
            return functions(self._from_source(source()))
