"""A whole kernel in LLVM assembly.

Each function is `void name(arguments, counter, tasks)`. It takes task numbers from the counter until
they run out, so any number of threads may call it at once.
"""

from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.llvm import Module, tasks_text
from fuseline.codegen.printers.llvm_flow import groups_text, routine_text

SCALAR_CODE = "; scalar code, for the optimiser to vectorise"
REGION_CODE = "; a compiled loop, whose vectors are explicit and whose variables are in memory"
ATTRIBUTES = 'attributes #0 = { nounwind "min-legal-vector-width"="512" }'


def print_llvm(kernel: Kernel, native_half: bool) -> str:
    module, exact = Module(kernel, native_half), all(function.exact for function in kernel.functions)
    functions = [(groups_text if function.branches else tasks_text)(function, module) for function in kernel.functions]
    functions += [routine_text(routine, name, module, exact) for routine, name in module.routines.items()]
    scalar = [SCALAR_CODE] if module.routines or any(function.branches for function in kernel.functions) else []
    return "\n\n".join([*scalar, *functions, *module.declarations, ATTRIBUTES]) + "\n"
