"""Print the loop IR as CUDA C++. The text includes no header, so the compiler alone can build it.

C leaves signed overflow undefined and promotes small integers, so data integers are computed unsigned and
cast back. The compiler must be told not to contract a product and a sum.
"""

import math
import struct

from fuseline.codegen.ir import Exchange, Function, Kernel, Load, Loop, Memory, Store
from fuseline.codegen.printer import Printer
from fuseline.graph.scalar import F32, Expr, Type

_INTEGERS = {8: "char", 16: "short", 32: "int", 64: "long long"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_PRELUDE = """\
template <typename T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };
template <typename To, typename From> __device__ To bitcast(From x) { union { From a; To b; } u; u.a = x; return u.b; }
__device__ inline float from_half(unsigned short x) {
    float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
__device__ inline unsigned short to_half(float x) {
    unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
"""


def _type(type: Type, lanes: int = 1) -> str:
    if lanes > 1:
        return f"Pack<{_type(type)}, {lanes}>"
    if type.kind in "iu":
        sign = "unsigned " if type.kind == "u" else "signed " if type.bits == 8 else ""
        return sign + _INTEGERS[type.bits]
    return "bool" if type.kind == "b" else "float" if type == F32 else "double"


def _constant(value: float, type: Type) -> str:
    if type.kind == "b":
        return "true" if value else "false"
    if type.kind != "f":
        plain = type.kind == "i" and type.bits == 32 and value >= 0
        return str(value) if plain else f"({_type(type)}){int(value) % (1 << type.bits):#x}ull"
    if math.isfinite(value):
        return f"({value!r}{'f' if type == F32 else ''})"
    bits = int.from_bytes(struct.pack(">f" if type == F32 else ">d", value))
    return f"bitcast<{_type(type)}>({bits:#x}{'u' if type == F32 else 'ull'})"


def _memory(memory: Memory) -> str:
    return f"shared{memory.number}" if memory.shared_length else f"args.buffer{memory.number}"


class _FunctionPrinter(Printer):
    def __init__(self) -> None:
        super().__init__()
        self._defined: dict[tuple[str, str], str] = {}

    def _once(self, type: str, text: str, lines: list[str]) -> str:
        """A variable for a pure expression. Equal text has equal operands, and so belongs in the same block."""
        if (type, text) not in self._defined:
            self._defined[type, text] = self.fresh()
            lines.append(f"{type} {self._defined[type, text]} = {text};")
        return self._defined[type, text]

    def _text(self, expr: Expr) -> str:
        op, type, args = expr.op, _type(expr.type), [self.names[arg] for arg in expr.args]
        if op in ("add", "sub", "mul", "shl") and expr.type.kind in "iu" and expr.type.wraps:
            unsigned = _type(Type("u", max(expr.type.bits, 32)))
            return f"({type})(({unsigned}){args[0]} {_INFIX[op]} ({unsigned}){args[1]})"
        if op in ("div", "rem") and not expr.type.wraps:  # indices that are divided are never negative
            unsigned = _type(Type("u", expr.type.bits))
            return f"({unsigned}){args[0]} {_INFIX[op]} ({unsigned}){args[1]}"
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        if op == "call":
            return f"{expr.detail}{'f' if expr.type == F32 else ''}({', '.join(args)})"
        if op == "shuffle":
            return f"{args[0]}.at[{expr.detail[0]}]"
        forms = {
            "neg": "-{0}",
            "select": "{0} ? {1} : {2}",
            "convert": "({type}){0}",
            "bitcast": "bitcast<{type}>({0})",
            "from_half": "from_half({0})",
            "to_half": "to_half({0})",
            "pack": "{{{{{all}}}}}",
            "thread": "threadIdx.x",
            "group": "blockIdx.x",
        }
        return forms[op].format(*args, type=type, all=", ".join(args))

    def _declare(self, expr: Expr, text: str, lines: list[str]) -> str:
        self.names[expr] = name = self.fresh()
        lines.append(f"{_type(expr.type, expr.lanes)} {name} = {text};")
        return name

    def define(self, expr: Expr, lines: list[str]) -> str:
        if expr.op == "constant":
            return _constant(expr.detail, expr.type)
        if expr.op in ("size", "scalar"):
            return f"args.{expr.op}{expr.detail}"
        return self._once(_type(expr.type, expr.lanes), self._text(expr), lines)

    def _element(self, access: Load | Store, lanes: int) -> str:
        base, shift = access.index.split_constant()
        text = f"{_memory(access.memory)} + {self.name(base)}"
        element = f"{self._once(_type(access.memory.type) + '*', text, self.blocks[base.depth])}[{shift}]"
        return element if lanes == 1 else f"*({_type(access.memory.type, lanes)}*)&{element}"

    def load(self, load: Load) -> None:
        element, lines = self._element(load, load.result.lanes), self.blocks[-1]
        if load.mask is None:
            self._declare(load.result, element, lines)
        else:
            mask = self.name(load.mask)
            name = self._declare(load.result, "{}", lines)
            lines[-1] += f" if ({mask}) {name} = {element};"

    def store(self, store: Store) -> None:
        element, value = self._element(store, store.value.lanes), self.name(store.value)
        action = f"atomicMax(&{element}, {value});" if store.atomic_maximum else f"{element} = {value};"
        self.blocks[-1].append(action if store.mask is None else f"if ({self.name(store.mask)}) {action}")

    def loop(self, loop: Loop) -> None:
        start, stop, lines = self.name(loop.start), self.name(loop.stop), self.blocks[-1]
        state = [self._declare(r, self.name(value), lines) for r, value in zip(loop.results, loop.initial, strict=True)]
        self.names[loop.counter] = counter = self.fresh()
        self.blocks.append([])
        for carried, name in zip(loop.carried, state, strict=True):
            self._declare(carried, name, self.blocks[-1])
        self.statements(loop.body)
        self.name_all(loop.following)
        following = [self.name(value) for value in loop.following]
        body = self.blocks.pop() + [f"{name} = {value};" for name, value in zip(state, following, strict=True)]
        lines.append(
            f"for ({_type(loop.counter.type)} {counter} = {start}; {counter} < {stop}; {counter} += {loop.step}) {{"
        )
        lines += [f"    {line}" for line in body] + ["}"]

    def cooperate(self, exchange: Exchange | None) -> None:
        if exchange is None:
            self.blocks[-1].append("__syncthreads();")
            return
        value = ("(int)" if exchange.value.type.bits < 32 else "") + self.name(exchange.value)
        self._declare(exchange.result, f"__shfl_xor_sync(0xffffffffu, {value}, {exchange.distance})", self.blocks[-1])


def _function(function: Function) -> str:
    printer = _FunctionPrinter()
    printer.statements(function.body)
    shared = [f"__shared__ {_type(array.type)} {_memory(array)}[{array.shared_length}];" for array in function.shared]
    head = f'extern "C" __global__ void __launch_bounds__({function.threads}) {function.name}(const Arguments args) {{'
    return "\n    ".join([head, *shared, *printer.blocks[0]]) + "\n}\n"


def print_cuda(kernel: Kernel) -> str:
    fields = [f"{_type(kernel.index)} size{number}" for number in range(kernel.sizes)]
    fields += [f"{_type(buffer.type)}* buffer{buffer.number}" for buffer in kernel.buffers]
    fields += [f"{_type(type)} scalar{number}" for number, type in enumerate(kernel.scalars)]
    arguments = "struct Arguments {\n" + "".join(f"    alignas(8) {field};\n" for field in fields) + "};\n"
    return "\n".join([_PRELUDE, arguments, *map(_function, kernel.functions)])
