"""Print the loop IR as CUDA C++. The text includes no header, so the compiler alone can build it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import ClassVar

from fuseline.codegen.ir import Atomic, Block, Break, Exchange, Function, GridBarrier, Kernel, Memory, Pointer
from fuseline.codegen.printers.c import AGREEING, CPrinter
from fuseline.graph.ops.scalar import F32, F64, Expr, Type

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_ATOMICS = {"exchange": "Exch", "compare_exchange": "CAS"}
_ADD_DOUBLE = """\
__device__ inline double atomic_add_double(double* cell, double x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 600
    unsigned long long guess, found = bitcast<unsigned long long>(*cell);
    do {
        guess = found;
        found = atomicCAS((unsigned long long*)cell, guess, bitcast<unsigned long long>(bitcast<double>(guess) + x));
    } while (found != guess);
    return bitcast<double>(found);
#else
    return atomicAdd(cell, x);
#endif
}
"""
# NVIDIA's compiler gives each float32 `/` and `sqrtf` a test and a branch, which double their cost. These take the
# same steps from the same seeds, so they give the same bits, with one branch for a batch. The tests fail for a NaN,
# and wherever a step could have overflowed or underflowed. The steps were compared for sm_75 to sm_121.
SEEDS = """\
__device__ inline float rough_inverse(float x) {
    float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y;
}
__device__ inline float rough_inverse_root(float x) {
    float y; asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y;
}
"""
BATCHES = """\
template <int N> struct Batch { float at[N]; };
template <int N> __device__ inline Batch<N> batch_of_roots(Batch<N> x) {
    Batch<N> y; bool usual = __CUDA_ARCH__ >= 750;
#pragma unroll
    for (int n = 0; n < N; n++) {
        float inverse = rough_inverse_root(fabsf(x.at[n])), root = x.at[n] * inverse;
        y.at[n] = fmaf(fmaf(-root, root, x.at[n]), inverse * 0.5f, root);
        usual &= y.at[n] >= 0x1p-50f;
    }
    if (usual) return y;
#pragma unroll
    for (int n = 0; n < N; n++) y.at[n] = sqrtf(x.at[n]);
    return y;
}
template <int N> __device__ inline Batch<N> batch_of_quotients(Batch<N> a, Batch<N> b) {
    Batch<N> y; bool usual = __CUDA_ARCH__ >= 750;
#pragma unroll
    for (int n = 0; n < N; n++) {
        float rough = rough_inverse(b.at[n]), inverse = fmaf(rough, fmaf(-b.at[n], rough, 1.0f), rough);
        float quotient = a.at[n] * inverse;
        y.at[n] = fmaf(fmaf(-b.at[n], quotient, a.at[n]), inverse, quotient);
        usual &= (fabsf(y.at[n]) >= 0x1p-100f) & (fabsf(a.at[n]) >= 0x1p-100f);
    }
    if (usual) return y;
#pragma unroll
    for (int n = 0; n < N; n++) y.at[n] = a.at[n] / b.at[n];
    return y;
}
"""
# A graph may start such a kernel while those before it end, so it first waits until all their writes can be seen.
# No pointer may be `__restrict__`: loads through one can be moved before the wait.
WAITS_FROM = 90  # the architecture
_WAIT = f"""\
#if __CUDA_ARCH__ >= {WAITS_FROM}0
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
"""
# The acquiring load also drops what the multiprocessor has cached. The wait is bounded, so that no fault hangs a card.
_MEET_ALL = """\
__device__ inline void meet_all(unsigned* counter, unsigned until) {
    __syncthreads();
    if (gridDim.x == 1) return;
    if (threadIdx.x == 0) {
        unsigned seen, looks = 0;
#if __CUDA_ARCH__ >= 700
        asm volatile("red.release.gpu.add.u32 [%0], 1;" :: "l"(counter) : "memory");
        do asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
        while ((int)(seen - until) < 0 && ++looks < 1u << 26);
#else
        __threadfence();
        atomicAdd(counter, 1);
        do seen = *(volatile unsigned*)counter; while ((int)(seen - until) < 0 && ++looks < 1u << 26);
        __threadfence();
#endif
        if ((int)(seen - until) < 0) __trap();
    }
    __syncthreads();
}
"""
# The instruction would give every NaN the same bits.
_NEAREST_BFLOAT = """\
__device__ inline float nearest_bfloat(float x) {
    unsigned bits = bitcast<unsigned>(x), nearest;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(nearest) : "f"(x), "f"(0.0f));
#else
    nearest = bits + 0x7fff + (bits >> 16 & 1) & 0xffff0000;
#endif
    return bitcast<float>(x != x ? (bits | 0x400000) & 0xffff0000 : nearest);
}
"""
_LEAST_BATCH = 4
_PRELUDE = """\
template <typename T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
template <typename To, typename From> __device__ To bitcast(From x) { union { From a; To b; } u; u.a = x; return u.b; }
"""


def _batch_of(expr: Expr) -> tuple[str, int] | None:
    """What a batch that holds it would compute, and how deep. Only in a loop is the longer code worth compiling."""
    if expr.type != F32 or not expr.depth or any(arg.op == "constant" for arg in expr.args):
        return None
    name = "quotients" if expr.op == "div" else "roots" if (expr.op, expr.detail) == ("call", "sqrt") else None
    return None if name is None else (name, expr.depth)


class CudaPrinter(CPrinter):
    batches = True  # of roots and quotients
    opening, rounds_bfloats = _WAIT, True
    forms: ClassVar[Mapping[str, str]] = {
        **CPrinter.forms,
        "bitcast": "bitcast<{type}>({0})",
        "from_half": "from_half({0})",
        "to_half": "to_half({0})",
        "nearest_bfloat": "nearest_bfloat({0})",
        "pack": "{{{{{all}}}}}",
        "shuffle": "{0}.at[{lane}]",
        "count_bits": "__popc({0})",
        "thread": "threadIdx.x",
        "group": "blockIdx.x",
    }
    widest, atomic_maximum = "ull", "atomicMax(&{element}, {value})"
    exchange = "__shfl_xor_sync(0xffffffffu, {value}, {distance})"
    agreeing, warp_barrier = AGREEING.replace("__asm__", "asm"), "__syncwarp();"
    support = """\
__device__ inline float from_half(unsigned short x) {
    float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
__device__ inline unsigned short to_half(float x) {
    unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
"""

    @staticmethod
    def type(type: Type, lanes: int = 1) -> str:
        if lanes > 1:
            return f"Pack<{CudaPrinter.type(type)}, {lanes}>"
        if type.kind in "iu":
            sign = "unsigned " if type.kind == "u" else "signed " if type.bits == 8 else ""
            return sign + _INTEGERS[type.bits]
        return "bool" if type.kind == "b" else "float" if type == F32 else "double"

    def pointer(self, memory: Memory, lanes: int = 1) -> str:
        return self.type(memory.type, lanes) + "*"

    def memory(self, memory: Memory) -> str:
        if isinstance(memory, Pointer):
            return f"({self.pointer(memory)})__cvta_global_to_generic({self.name(memory.address)})"
        return f"shared{memory.number}" if memory.shared_length else f"args.buffer{memory.number}"

    def zero(self, type: Type, lanes: int) -> str:
        return "{}"

    def function(self, name: str, type: Type) -> str:
        return f"{name}f" if type == F32 else name

    def name_in_order(self, exprs: Sequence[Expr]) -> None:
        for batch, group in itertools.groupby(exprs, _batch_of if self.batches and self.hoists else lambda _: None):
            run = list(group)
            if batch is None or len(run) < _LEAST_BATCH or any(a not in self.names for x in run for a in x.args):
                super().name_in_order(run)
                continue
            type, operands = f"Batch<{len(run)}>", zip(*(expr.args for expr in run), strict=True)
            listed = (type + "{{" + ", ".join(self.names[arg] for arg in args) + "}}" for args in operands)
            name = self._once(type, f"batch_of_{batch[0]}({', '.join(listed)})", self.block_of(run[0]))
            self.names.update((expr, f"{name}.at[{place}]") for place, expr in enumerate(run))

    def cooperate(self, exchange: Exchange | None) -> None:
        if exchange is None:
            self.blocks[-1].append("__syncthreads();")
            return
        value = ("(int)" if exchange.value.type.bits < 32 else "") + self.name(exchange.value)
        self.declare(exchange.result, self.exchange.format(value=value, distance=exchange.distance), self.blocks[-1])

    def meet_all(self, barrier: GridBarrier) -> None:
        text = f"meet_all({self.memory(barrier.counter)}, {self.name(barrier.until)});"
        self.blocks[-1].append(text)

    def labelled(self, block: Block) -> None:
        label, body = self.defined.setdefault(block, self.fresh()), self._indented(block.body)
        self.blocks[-1] += ["{", *body, f"}} {label}:;"]

    def leave(self, jump: Break) -> None:
        self.blocks[-1].append(f"goto {self.defined[jump.block]};")

    def has_atomic(self, atomic: Atomic) -> bool:
        return atomic.value.type.kind != "f" or atomic.op == "add"

    def atomic_call(self, atomic: Atomic, address: str, operands: list[str]) -> str:
        type = atomic.value.type  # Only minimum and maximum take a signed 64-bit integer.
        type = type if type.kind == "f" or atomic.op in ("min", "max") else Type("u", type.bits)
        name = "atomic_add_double" if type == F64 else f"atomic{_ATOMICS.get(atomic.op) or atomic.op.title()}"
        return f"{name}(({self.type(type)}*){address}, {', '.join(f'({self.type(type)}){x}' for x in operands)})"

    def print(self, function: Function) -> str:
        shared = [
            f"__shared__ __attribute__((aligned(32))) {self.type(a.type)} {self.memory(a)}[{a.shared_length}];"
            for a in function.shared
            if not a.private
        ]
        self.batches &= function.exact
        bounds = f"{function.threads}, 1" if function.alone else function.threads
        head = f'extern "C" __global__ void __launch_bounds__({bounds}) {function.name}(const Arguments args)'
        return f"{head} {{\n{self.opening}    " + "\n    ".join([*shared, *self.body(function)]) + "\n}\n"


def print_cuda(kernel: Kernel, dialect: type[CudaPrinter] = CudaPrinter) -> str:
    fields = [f"{dialect.type(kernel.index)} size{number}" for number in range(kernel.sizes)]
    fields += [f"{dialect.type(buffer.type)}* buffer{buffer.number}" for buffer in kernel.buffers]
    fields += [f"{dialect.type(type)} scalar{number}" for number, type in enumerate(kernel.scalars)]
    arguments = "struct Arguments {\n" + "".join(f"    alignas(8) {field};\n" for field in fields) + "};\n"
    printers = [dialect() for _ in kernel.functions]
    for printer in printers:
        printer.routines = printers[0].routines
    text = "\n".join(map(dialect.print, printers, kernel.functions))
    routines = [f"__device__ inline {dialect().routine(*named)}" for named in printers[0].routines.items()]
    support = _PRELUDE + dialect.support + _ADD_DOUBLE * ("atomic_add_double" in text)
    support += f"__device__ inline {dialect.agreeing}" * ("agreeing" in text)
    support += _NEAREST_BFLOAT * ("nearest_bfloat" in "".join([text, *routines]))
    support += (SEEDS + BATCHES) * ("batch_of_" in text) + _MEET_ALL * ("meet_all" in text)
    return "\n".join([support, arguments, *routines, text])
