"""Print the loop IR as HIP, which differs from CUDA C++ only in shuffles, 16-bit floats and the float32 square root."""

from fuseline.codegen.ir import Kernel
from fuseline.codegen.printers.cuda import CudaPrinter, print_cuda
from fuseline.graph.ops.scalar import F32, Type

# The empty asm keeps the compiler from doing the arithmetic before it in half precision, which rounds otherwise.
_HALVES = """\
__device__ inline float from_half(unsigned short x) { return bitcast<_Float16>(x); }
__device__ inline unsigned short to_half(float x) { asm("" : "+v"(x)); return bitcast<unsigned short>((_Float16)x); }
"""

# ROCm 5's sqrtf is the bare instruction, whatever the options: it can be one place off, and takes no denormals.
# The sign of an exact residual tells whether a neighbour is nearer.
ROUNDED_ROOT = """\
__device__ inline float rounded_root(float given) {
    bool tiny = given < 0x1p-96f;
    float x = tiny ? given * 0x1p32f : given, root = sqrtf(x);
    float below = bitcast<float>(bitcast<unsigned>(root) - 1), above = bitcast<float>(bitcast<unsigned>(root) + 1);
    root = fmaf(-above, root, x) > 0 ? above : fmaf(-below, root, x) <= 0 ? below : root;
    return tiny ? root * 0x1p-16f : root;
}
"""


class HipPrinter(CudaPrinter):
    batches, opening, rounds_bfloats = False, "", False
    exchange = "__shfl_xor({value}, {distance})"
    agreeing = "unsigned agreeing(unsigned x, unsigned bit) { return __ballot(x & bit) ^ (x & bit ? 0 : ~0u); }\n"
    warp_barrier = '__builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront"); __builtin_amdgcn_wave_barrier();'
    support = _HALVES + ROUNDED_ROOT

    def function(self, name: str, type: Type) -> str:
        return "rounded_root" if (name, type) == ("sqrt", F32) else super().function(name, type)


def print_hip(kernel: Kernel) -> str:
    exact = all(function.exact for function in kernel.functions)
    return "#pragma clang fp contract(off)\n" * exact + print_cuda(kernel, HipPrinter)
