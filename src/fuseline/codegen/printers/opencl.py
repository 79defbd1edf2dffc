"""Print the loop IR as OpenCL C 1.2.

A kernel takes its buffers and then the block of arguments, which holds an offset in bytes where other platforms
have an address. No pointer is `restrict`, since one buffer may be bound twice.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from fuseline.codegen.ir import Atomic, Exchange, Function, Kernel, Memory, Store, statements_in, types_in
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.codegen.printers.c import AGREEING, CPrinter
from fuseline.graph.ops.scalar import BOOL, F32, F64, U8, U32, U64, Expr, Type, call

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long"}
_SHARED_ALIGNMENT = 32  # four lanes of the widest type

# Each is printed if its name is used. Only NVIDIA's compiler takes PTX, and only there does a Target have shuffles.
_PRELUDE = {
    "double": "#pragma OPENCL EXTENSION cl_khr_fp64 : enable",
    "atom_": "#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable\n"
    "#pragma OPENCL EXTENSION cl_khr_int64_extended_atomics : enable",
    "from_half": "float from_half(ushort x) { return vload_half(0, (const __private half*)&x); }",
    "to_half": "ushort to_half(float x) { ushort y; vstore_half_rte(x, 0, (__private half*)&y); return y; }",
    "exchange": """\
uint exchange(uint x, uint distance) {
    uint y;
    __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 0x1f, 0xffffffff;" : "=r"(y) : "r"(x), "r"(distance));
    return y;
}""",
    "agreeing": AGREEING,
    "exchange_pair": """\
uint2 exchange_pair(uint2 x, uint distance) { return (uint2)(exchange(x.s0, distance), exchange(x.s1, distance)); }""",
}


@dataclass(frozen=True, kw_only=True)
class Features:
    """What differs between devices in the language."""

    float64: bool
    int64: bool
    atomics64: bool
    exact_division: bool  # float32 quotients and square roots can be correctly rounded
    shared_bytes: int
    parameter_bytes: int

    def by_value(self, kernel: Kernel) -> bool:
        """Whether the block of arguments fits beside the buffers. Otherwise it comes in one more."""
        return 8 * (2 * len(kernel.buffers) + kernel.sizes + len(kernel.scalars)) <= self.parameter_bytes


class OpenCLPrinter(CPrinter):
    forms: ClassVar[Mapping[str, str]] = {
        **CPrinter.forms,
        "bitcast": "as_{type}({0})",
        "from_half": "from_half({0})",
        "to_half": "to_half({0})",
        "pack": "({type})({all})",
        "shuffle": "{0}.s{lane}",
        "count_bits": "popcount({0})",
        "thread": "({type})get_local_id(0)",
        "group": "({type})get_group_id(0)",
    }
    widest, atomic_maximum = "UL", "atomic_max(&{element}, {value})"
    warp_barrier = '__asm__ volatile("bar.warp.sync 0xffffffff;" ::: "memory");'

    def __init__(self, features: Features) -> None:
        super().__init__()
        self._features = features

    @staticmethod
    def type(type: Type, lanes: int = 1) -> str:
        if type.kind in "iu":
            name = "u" * (type.kind == "u") + _INTEGERS[type.bits]
        else:
            name = "bool" if type.kind == "b" else "float" if type == F32 else "double"
        return f"{name}{lanes}" if lanes > 1 else name

    def pointer(self, memory: Memory, lanes: int = 1) -> str:
        return f"{_space(memory)} {self.type(memory.type, lanes)}*"

    def memory(self, memory: Memory) -> str:
        return f"{'shared' if memory.shared_length else 'buffer'}{memory.number}"

    def zero(self, type: Type, lanes: int) -> str:
        return f"({self.type(type, lanes)})(0)"

    def substitute(self, expr: Expr) -> Expr | None:
        """A quotient or root in float64 has enough digits that rounding it again gives the nearest float32.

        The exact scaling keeps a compiler from narrowing it back to the rough instruction.
        """
        if expr.type != F32 or self._features.exact_division or not self._features.float64:
            return None
        if expr.op == "div":
            return (expr.args[0].to(F64) * 2 / (expr.args[1].to(F64) * 2)).to(F32)
        if (expr.op, expr.detail) == ("call", "sqrt"):
            return (call("sqrt", expr.args[0].to(F64) * 4) * 0.5).to(F32)
        return None

    def define(self, expr: Expr, lines: list[str]) -> str:
        name = super().define(expr, lines)
        return name.replace(self.widest, "U") if expr.type.bits < 64 else name  # The device may have no `long`.

    def store(self, store: Store) -> None:
        super().store(store)
        if _is_wide_atomic(store):
            self.blocks[-1][-1] = self.blocks[-1][-1].replace("atomic_max", "atom_max")

    def cooperate(self, exchange: Exchange | None) -> None:
        if exchange is None:
            self.blocks[-1].append("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            return
        forms = {32: "as_{0}(exchange(as_uint({1}), {2}))", 64: "as_{0}(exchange_pair(as_uint2({1}), {2}))"}
        form = forms.get(exchange.value.type.bits, "({0})exchange((uint){1}, {2})")
        text = form.format(self.type(exchange.value.type), self.name(exchange.value), exchange.distance)
        self.declare(exchange.result, text, self.blocks[-1])

    def atomic_call(self, atomic: Atomic, address: str, operands: list[str]) -> str:
        name = {"exchange": "xchg", "compare_exchange": "cmpxchg"}.get(atomic.op, atomic.op)
        cell = f"(volatile {_space(atomic.memory)} {self.type(atomic.value.type)}*){address}"
        return f"{'atom' if atomic.value.type.bits == 64 else 'atomic'}_{name}({cell}, {', '.join(operands)})"

    def print(self, kernel: Kernel, function: Function) -> str:
        by_value = self._features.by_value(kernel)
        parameters = [f"__global uchar* base{buffer.number}" for buffer in kernel.buffers]
        parameters.append("const Arguments args" if by_value else "__global const Arguments* given")
        head = f"__kernel __attribute__((reqd_work_group_size({function.threads}, 1, 1)))\n"
        lines = [f"{head}void {function.name}({', '.join(parameters)}) {{"]
        lines += [
            f"__local {self.type(a.type)} {self.memory(a)}[{a.shared_length}] "
            f"__attribute__((aligned({_SHARED_ALIGNMENT})));"
            for a in function.shared
            if not a.private
        ]
        lines += [] if by_value else ["const Arguments args = *given;"]
        lines += [
            f"{self.pointer(b)} {self.memory(b)} = ({self.pointer(b)})(base{b.number} + args.offset{b.number});"
            for b in kernel.buffers
        ]
        return "\n    ".join(lines + self.body(function)) + "\n}\n"


def _space(memory: Memory) -> str:
    return "__private" if memory.private else "__local" if memory.shared_length else "__global"


def _is_wide_atomic(statement: object) -> bool:
    if isinstance(statement, Atomic):
        return statement.memory.type.bits == 64
    return isinstance(statement, Store) and statement.atomic_maximum and statement.memory.type.bits == 64


def _shared_bytes(function: Function) -> int:
    sizes = (array.shared_length * array.type.dtype.itemsize for array in function.shared if not array.private)
    return sum(size + -size % _SHARED_ALIGNMENT for size in sizes)


def _check(kernel: Kernel, features: Features) -> None:
    types = set[Type]() if features.float64 and features.int64 else types_in(kernel)
    statements = (statement for function in kernel.functions for statement in statements_in(function.body))
    lacks = {
        "float64": not features.float64 and F64 in types,
        "int64": not features.int64 and any(type.kind in "iu" and type.bits == 64 for type in types),
        "64-bit atomics": not features.atomics64 and any(map(_is_wide_atomic, statements)),
        "local memory for this kernel": max(map(_shared_bytes, kernel.functions)) > features.shared_bytes,
        "room for this many arrays in one kernel": 8 * (len(kernel.buffers) + 1) > features.parameter_bytes,
    }
    for what, lacking in lacks.items():
        if lacking:
            raise UnsupportedByDevice(what)


def print_opencl(kernel: Kernel, features: Features) -> str:
    _check(kernel, features)
    fields = [(kernel.index, f"size{number}") for number in range(kernel.sizes)]
    fields += [(U64 if features.int64 else U32, f"offset{buffer.number}") for buffer in kernel.buffers]
    fields += [(U8 if type == BOOL else type, f"scalar{number}") for number, type in enumerate(kernel.scalars)]
    members = "".join(f"    {OpenCLPrinter.type(type)} {name} __attribute__((aligned(8)));\n" for type, name in fields)
    printers = [OpenCLPrinter(features) for _ in kernel.functions]
    for printer in printers:
        printer.routines = printers[0].routines
    functions = [printer.print(kernel, function) for printer, function in zip(printers, kernel.functions, strict=True)]
    routines = [OpenCLPrinter(features).routine(*named) for named in printers[0].routines.items()]
    text = "\n".join([f"typedef struct {{\n{members}}} Arguments;\n", *routines, *functions])
    contraction = f"#pragma OPENCL FP_CONTRACT {'OFF' if all(f.exact for f in kernel.functions) else 'ON'}"
    return "\n".join([contraction, *(p for name, p in _PRELUDE.items() if name in text), text])
