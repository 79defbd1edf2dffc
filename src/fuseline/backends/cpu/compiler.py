"""Compile LLVM assembly to an object file, and load that file into this process. No external linker is needed."""

import contextlib
import ctypes
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi
from llvmlite.binding.newpassmanagers import NewPassManager

from fuseline.backends.cpu import windows_symbols
from fuseline.backends.protocol import Compiler
from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.llvm_module import REGION_CODE, SCALAR_CODE, print_llvm
from fuseline.errors import CompileError

# Characters. Shorter kernels from the templates are no faster for LLVM's passes, and llvmlite leaks 1.5 KiB in each run
# of those. The longest of the benchmark programs gains 5%.
_WORTH_TIDYING = 20_000
_SHORT_REGION = 36_000  # The full pipeline can halve a tight loop's time, but doubles the time to compile.
_LINKS_A_SESSION = 64  # Opening one takes as long as two links, and a full one keeps about 0.6 MiB.


class _Linker:
    """A session of LLVM's linker keeps 9 KiB for each library until it ends, even for one that has been unloaded.

    So each session takes only some libraries. They share its ownership, and it ends with the last of them.
    """

    def __init__(self, jit_link: bool) -> None:
        self._open = partial(llvm.create_lljit_compiler, use_jit_link=jit_link)
        self._session, self._links, self._lock = self._open(), 0, threading.Lock()

    def link(self, builder: Any) -> Any:
        with self._lock:
            if self._links >= _LINKS_A_SESSION:
                self._session, self._links = self._open(), 0
            self._links += 1
            return builder.link(self._session, f"kernel{self._links}")


def _object_code(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)`, without the one lock that llvmlite holds during every call into LLVM.

    LLVM lets threads generate code side by side when each has a context and a target machine of its own.
    """
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, True, error)
        if not buffer:
            raise CompileError(f"LLVM could not generate code for a kernel: {error}")
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


class LlvmCompiler(Compiler):
    def __init__(self, processor: str | None = None, features: str | None = None) -> None:
        """For this machine, or for an older processor of its family."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple, reloc, codemodel = llvm.get_process_triple(), "pic", "small"
        self._linker = _Linker(jit_link=not triple.endswith("msvc"))
        self._elf_on_windows = triple == "x86_64-pc-windows-msvc"
        if self._elf_on_windows:
            # LLVM's COFF loader reads a negative addend as unsigned, and aborts. Its ELF loader may put code and
            # constants any distance apart. The calling convention and the stack probes are still those of Windows.
            triple, reloc, codemodel = f"{triple}-elf", "static", "large"
        processor = processor or llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features().flatten() if features is None else features
        present = set(features.split(","))
        self.lanes = 16 if "+avx512f" in present else 8 if "+avx" in present else 4
        self._identity = f"llvm {llvm.llvm_version_info} {triple} {processor} {features}"
        is_arm = triple.startswith(("aarch64", "arm64"))
        self.registers = 32 if is_arm or self.lanes == 16 else 16
        self._native_half = "+f16c" in present or is_arm
        target = llvm.Target.from_triple(triple)
        self._new_machine = partial(target.create_target_machine, processor, features, reloc=reloc, codemodel=codemodel)
        self._idle_machines: dict[int, list[Any]] = defaultdict(list)  # by level

    @property
    def fingerprint(self) -> str:
        return f"{self._identity} level {self.tuning.level}"

    def source(self, kernel: Kernel) -> str:
        return print_llvm(kernel, self._native_half)

    @contextlib.contextmanager
    def _machine(self) -> Iterator[Any]:
        """A target machine serves one module at a time, so there are as many as have been needed at once."""
        idle = self._idle_machines[self.tuning.level]
        try:
            machine = idle.pop()
        except IndexError:
            machine = self._new_machine(opt=self.tuning.level)
        try:
            yield machine
        finally:
            idle.append(machine)

    def compile(self, source: str) -> bytes:
        with self._machine() as machine:
            context = llvm.create_context()  # its own, since a context keeps every constant that it has seen
            try:
                module = llvm.parse_assembly(source, context)
                module.verify()
            except RuntimeError as error:
                raise CompileError(f"LLVM rejected a kernel:\n{error}") from None
            with module:
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                is_region = source.startswith(REGION_CODE)
                is_short = is_region and len(source) < _SHORT_REGION
                thoroughly = self.tuning.level == 3 or source.startswith(SCALAR_CODE) or is_short
                if self.tuning.level and (thoroughly or is_region or len(source) > _WORTH_TIDYING):
                    self._optimise(module, machine, thoroughly, is_region)
                return _object_code(machine, module)

    def _optimise(self, module: Any, machine: Any, thoroughly: bool, is_region: bool) -> None:
        options = llvm.create_pipeline_tuning_options(self.tuning.level)
        options.loop_vectorization = options.slp_vectorization = thoroughly and not is_region and self.tuning.level > 1
        builder = llvm.create_pass_builder(machine, options)
        if thoroughly:
            passes = builder.getModulePassManager()
        else:  # The printer has vectorised and hoisted already, so a full pipeline would only add time.
            passes = llvm.create_new_module_pass_manager()
            if is_region:
                passes.add_sroa_pass()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
        try:
            passes.run(module, builder)
        finally:  # llvmlite's `close` finds a base class's empty `_dispose`, and so leaks up to 90 KiB.
            NewPassManager._dispose(passes)
            passes.detach()

    def link(self, binary: bytes, names: Sequence[str]) -> Any:
        """A mapping from the names to addresses, which are valid for as long as it lives."""
        builder = llvm.JITLibraryBuilder().add_object_img(binary)
        for name in names:
            builder.export_symbol(name)
        try:
            if self._elf_on_windows:
                for name, address in windows_symbols.imports(binary).items():
                    builder.import_symbol(name, address)
            else:
                builder.add_current_process()
            return self._linker.link(builder)
        except RuntimeError as error:
            raise CompileError(f"LLVM could not load a kernel: {error}") from None
