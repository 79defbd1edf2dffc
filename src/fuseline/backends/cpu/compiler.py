"""Compile LLVM assembly to an object file, and load that file into this process. No external linker is needed."""

import itertools
import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm

from fuseline.backends.protocol import Compiler
from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.llvm_module import SCALAR_CODE, print_llvm
from fuseline.errors import CompileError

_library_numbers = itertools.count()


class LlvmCompiler(Compiler):
    def __init__(self, processor: str | None = None, features: str | None = None) -> None:
        """For this machine, or for an older processor of its family."""
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        processor = processor or llvm.get_host_cpu_name()
        features = llvm.get_host_cpu_features().flatten() if features is None else features
        present = set(features.split(","))
        self.lanes = 16 if "+avx512f" in present else 8 if "+avx" in present else 4
        self._identity = f"llvm {llvm.llvm_version_info} {triple} {processor} {features}"
        self._native_half = "+f16c" in present or triple.startswith(("aarch64", "arm64"))
        target = llvm.Target.from_triple(triple)
        self._machine = cache(
            partial(target.create_target_machine, processor, features, reloc="pic", codemodel="small")
        )
        self._lock = threading.Lock()  # a target machine serves one module at a time
        self._jit = llvm.create_lljit_compiler(use_jit_link=not triple.endswith("msvc"))

    @property
    def fingerprint(self) -> str:
        return f"{self._identity} level {self.tuning.level}"

    def source(self, kernel: Kernel) -> str:
        return print_llvm(kernel, self._native_half)

    def compile(self, source: str) -> bytes:
        with self._lock:
            context = llvm.create_context()  # its own, since a context keeps every constant that it has seen
            try:
                module = llvm.parse_assembly(source, context)
                module.verify()
            except RuntimeError as error:
                raise CompileError(f"LLVM rejected a kernel:\n{error}") from None
            with module:
                machine = self._machine(opt=self.tuning.level)
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
                if self.tuning.level:
                    self._optimise(module, machine, thoroughly=self.tuning.level == 3 or SCALAR_CODE in source)
                return bytes(machine.emit_object(module))

    def _optimise(self, module: Any, machine: Any, thoroughly: bool) -> None:
        options = llvm.create_pipeline_tuning_options(self.tuning.level)
        options.loop_vectorization = options.slp_vectorization = thoroughly and self.tuning.level > 1
        builder = llvm.create_pass_builder(machine, options)
        if thoroughly:
            passes = builder.getModulePassManager()
        else:  # The printer has vectorised and hoisted already, so a full pipeline would only add time.
            passes = llvm.create_new_module_pass_manager()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            passes.add_loop_rotate_pass()
        passes.run(module, builder)

    def link(self, binary: bytes, names: Sequence[str]) -> Any:
        """A mapping from the names to addresses, which are valid for as long as it lives."""
        builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
        for name in names:
            builder.export_symbol(name)
        try:
            return builder.link(self._jit, f"kernel{next(_library_numbers)}")
        except RuntimeError as error:
            raise CompileError(f"LLVM could not load a kernel: {error}") from None
