"""Print the templates' loop IR as LLVM assembly, with explicit vectors and, unless asked, no fast-math flag."""

import struct
from dataclasses import dataclass, field
from functools import cache

from fuseline.codegen import ir
from fuseline.codegen.ir import Atomic, Exchange, Function, Kernel, Load, Loop, Memory, Routine, Store, shuffle, spread
from fuseline.codegen.math import approximations
from fuseline.codegen.math import vector as vector_math
from fuseline.codegen.printers.base import Printer
from fuseline.errors import CompileError
from fuseline.graph.ops.scalar import BOOL, F32, F64, I32, U8, Expr, Type

_INTRINSICS = {name: name for name in ("sqrt", "fabs", "floor", "ceil", "trunc", "rint", "copysign")} | {
    "fma": "fmuladd"
}
# By operation: the instruction for floats, for signed and for unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


@cache
def type_name(type: Type, lanes: int = 1) -> str:
    return _vector({F32: "float", F64: "double"}.get(type, f"i{type.bits}"), lanes)


def _suffix(type: Type, lanes: int) -> str:
    return f"v{lanes}" * (lanes > 1) + f"{'f' if type.kind == 'f' else 'i'}{type.bits}"


def _constant(value: float, type: Type) -> str:
    if type.kind == "f":
        return "0x" + struct.pack(">d", value).hex().upper()
    return ("true" if value else "false") if type == BOOL else str(value)


def _list(element: str, values: list[object]) -> str:
    return "<" + ", ".join(f"{element} {value}" for value in values) + ">"


def _conversion(source: Type, target: Type) -> str:
    if source.kind == "f":
        return {"i": "fptosi", "u": "fptoui"}.get(target.kind) or ("fpext" if target == F64 else "fptrunc")
    if target.kind == "f":
        return "sitofp" if source.kind == "i" else "uitofp"
    if source.bits == target.bits:
        return "bitcast"
    return "trunc" if source.bits > target.bits else "sext" if source.kind == "i" else "zext"


@dataclass
class Module:
    kernel: Kernel
    native_half: bool
    declarations: dict[str, None] = field(default_factory=dict)
    routines: dict[Routine, str] = field(default_factory=dict)

    def declare(self, result: str, name: str, parameters: list[str]) -> str:
        self.declarations[f"declare {result} @{name}({', '.join(parameters)})"] = None
        return f"{result} @{name}"

    def libm(self, name: str, type: Type, lanes: int, arity: int) -> str:
        """A function that calls libm on each lane."""
        element, whole = type_name(type), type_name(type, lanes)
        scalar = self.declare(element, name + "f" * (type == F32), [element] * arity)
        if lanes == 1:
            return scalar
        function = f"{whole} @each_{name}_{_suffix(type, lanes)}"
        lines = [
            f"define internal {function}({', '.join(f'{whole} %a{n}' for n in range(arity))}) noinline #0 {{",
            "entry:\n  br label %next\nnext:",
            "  %lane = phi i32 [0, %entry], [%following, %next]",
            f"  %so_far = phi {whole} [zeroinitializer, %entry], [%all, %next]",
            *(f"  %x{n} = extractelement {whole} %a{n}, i32 %lane" for n in range(arity)),
            f"  %y = call {scalar}({', '.join(f'{element} %x{n}' for n in range(arity))}) nobuiltin",
            f"  %all = insertelement {whole} %so_far, {element} %y, i32 %lane",
            f"  %following = add i32 %lane, 1\n  %more = icmp ult i32 %following, {lanes}",
            f"  br i1 %more, label %next, label %done\ndone:\n  ret {whole} %all\n}}",
        ]
        self.declarations["\n".join(lines)] = None
        return function

    def invoker(self, routine: Routine, lanes: int) -> str:
        """A function that runs the routine on each lane that is wanted."""
        name = self.routines.setdefault(routine, f"routine{len(self.routines)}")
        element, whole = type_name(routine.result.type), type_name(routine.result.type, lanes)
        types = [BOOL, *(parameter.type for parameter in routine.parameters)]
        function, args = f"{whole} @{name}_on_{lanes}", [f"{type_name(t, lanes)} %a{n}" for n, t in enumerate(types)]
        picks = [f"extractelement {a}, i32 %lane" if lanes > 1 else f"freeze {a}" for a in args]
        lines = [
            *("entry:", "br label %next", "next:", "%lane = phi i32 [0, %entry], [%following, %join]"),
            f"%so_far = phi {whole} [zeroinitializer, %entry], [%all, %join]",
            *(f"%x{n} = {pick}" for n, pick in enumerate(picks)),
            *("br i1 %x0, label %run, label %join", "run:"),
            f"%y = call {element} @{name}({', '.join(f'{type_name(t)} %x{n}' for n, t in enumerate(types) if n)})",
            *("br label %join", "join:", f"%z = phi {element} [%y, %run], [zeroinitializer, %next]"),
            f"%all = insertelement {whole} %so_far, {element} %z, i32 %lane"
            if lanes > 1
            else f"%all = freeze {whole} %z",
            *("%following = add i32 %lane, 1", f"%more = icmp ult i32 %following, {lanes}"),
            *("br i1 %more, label %next, label %done, !llvm.loop !0", "done:", f"ret {whole} %all"),
        ]
        self.declarations[function_text(f"define internal {function}({', '.join(args)}) noinline #0", lines)] = None
        self.declarations['!0 = distinct !{!0, !{!"llvm.loop.unroll.disable"}}'] = None
        return function


class FunctionPrinter(Printer):
    def __init__(self, module: Module, exact: bool) -> None:
        super().__init__()
        self.module, self.kernel, self._exact = module, module.kernel, exact
        self._strict: set[Expr] = set()  # rounded as written, even where the rest is not
        self.entry: list[str] = []
        self._arguments: dict[int, str] = {}
        self._own: dict[Memory, str] = {}
        self._spreads: dict[tuple[Expr, int], Expr] = {}

    def emit(self, text: str, lines: list[str]) -> str:
        name = f"%{self.fresh()}"
        lines.append(f"{name} = {text}")
        return name

    def _argument(self, slot: int, type: str) -> str:
        if slot not in self._arguments:
            place = self.emit(f"getelementptr i64, ptr %arguments, i32 {slot}", self.entry)
            self._arguments[slot] = self.emit(f"load {type}, ptr {place}", self.entry)
        return self._arguments[slot]

    def _value(self, expr: Expr, lanes: int) -> str:
        return self.name(self._spreads.setdefault((expr, lanes), spread(expr, lanes)))

    def typed(self, expr: Expr, lanes: int = 0) -> str:
        lanes = lanes or expr.lanes
        return f"{type_name(expr.type, lanes)} {self._value(expr, lanes)}"

    def substitute(self, expr: Expr) -> Expr | None:
        if expr.op == "call" and (found := approximations.approximate(expr.detail, expr.args)) is not None:
            return found
        if (found := vector_math.on_vectors(expr)) is not None:
            if not self._exact:
                self._strict |= ir.expressions_in((), found) - ir.expressions_in((), *expr.args)
            return found
        if expr.op in ("from_half", "to_half") and not self.module.native_half:
            return (approximations.from_half if expr.op == "from_half" else approximations.to_half)(expr.args[0])
        if expr.op == "pack":
            pair = (spread(arg, 2) for arg in expr.args)
            return shuffle([0, 2], *pair)
        return None

    def define(self, expr: Expr, lines: list[str]) -> str:
        op, lanes, whole = expr.op, expr.lanes, type_name(expr.type, expr.lanes)
        if op == "constant":
            return _constant(expr.detail, expr.type)
        if op == "ramp":
            return _list(type_name(expr.type), list(range(lanes)))
        if op == "group":
            return "%group"
        if op == "size":
            return self._argument(expr.detail, whole)
        if op == "scalar":
            slot = self.kernel.sizes + len(self.kernel.buffers) + expr.detail
            if expr.type == BOOL:
                return self.emit(f"icmp ne i8 {self._argument(slot, type_name(U8))}, 0", lines)
            return self._argument(slot, whole)
        if op == "spread":
            if expr.args[0].op == "constant":
                return f"splat ({self.typed(expr.args[0])})"
            one = self.emit(f"insertelement {whole} poison, {self.typed(expr.args[0])}, i32 0", lines)
            return self.emit(
                f"shufflevector {whole} {one}, {whole} poison, {type_name(I32, lanes)} zeroinitializer", lines
            )
        if op == "patch":
            return self._patch(expr, lines)
        return self.emit(self._text(expr, lines), lines)

    def _text(self, expr: Expr, lines: list[str]) -> str:
        op, lanes, whole, first = expr.op, expr.lanes, type_name(expr.type, expr.lanes), expr.args[0]
        if op in _BINARY:
            instruction = _BINARY[op]["fiu".find(first.type.kind)]
            if not self._exact and expr.type.kind == "f" and expr not in self._strict:
                instruction += " contract arcp"
            if not first.type.wraps:  # indices never overflow, and those that are divided are not negative
                instruction = {"div": "udiv", "rem": "urem"}.get(op, instruction) + " nsw" * (
                    op in ("add", "sub", "mul")
                )
            return f"{instruction} {self.typed(first, lanes)}, {self._value(expr.args[1], lanes)}"
        if op == "shuffle":
            if lanes == 1:
                return f"extractelement {self.typed(first)}, i32 {expr.detail[0]}"
            picks = f"{type_name(I32, lanes)} {_list('i32', expr.detail)}"
            return f"shufflevector {self.typed(first)}, {self.typed(expr.args[-1])}, {picks}"
        args = ", ".join(self.typed(arg, lanes) for arg in expr.args)
        if op == "invoke":
            return f"call {self.module.invoker(expr.detail, lanes)}({args})"
        if op == "call":
            if expr.detail not in _INTRINSICS:
                return f"call {self.module.libm(expr.detail, expr.type, lanes, len(expr.args))}({args})"
            name = f"llvm.{_INTRINSICS[expr.detail]}.{_suffix(expr.type, lanes)}"
            return f"call {self.module.declare(whole, name, [whole] * len(expr.args))}({args})"
        if op in ("from_half", "to_half"):
            half, steps = _vector("half", lanes), ("bitcast", "fpext") if op == "from_half" else ("fptrunc", "bitcast")
            return f"{steps[1]} {half} {self.emit(f'{steps[0]} {args} to {half}', lines)} to {whole}"
        if op in ("convert", "bitcast"):
            return f"{_conversion(first.type, expr.type) if op == 'convert' else op} {args} to {whole}"
        return {"neg": "fneg", "select": "select"}[op] + f" {args}"

    def _patch(self, expr: Expr, lines: list[str]) -> str:
        lanes, whole, label = expr.lanes, type_name(expr.type, expr.lanes), self.fresh()
        rare, _, *args = (self.typed(arg, lanes) for arg in expr.args)
        usual = self._value(expr.args[1], lanes)
        some = self.emit(f"icmp ne i{lanes} {self.emit(f'bitcast {rare} to i{lanes}', lines)}, 0", lines)
        lines += [f"br label %{label}.ask", f"{label}.ask:", f"br i1 {some}, label %{label}.rare, label %{label}.done"]
        lines.append(f"{label}.rare:")
        if expr.detail in _BINARY:
            slowly = f"{_BINARY[expr.detail]['fiu'.find(expr.type.kind)]} {args[0]}, {self._value(expr.args[3], lanes)}"
        else:
            slowly = f"call {self.module.libm(expr.detail, expr.type, lanes, len(args))}({', '.join(args)}) cold"
        exact = self.emit(slowly, lines)
        mixed = self.emit(f"select {rare}, {whole} {exact}, {whole} {usual}", lines)
        lines += [f"br label %{label}.done", f"{label}.done:"]
        return self.emit(f"phi {whole} [{usual}, %{label}.ask], [{mixed}, %{label}.rare]", lines)

    def base(self, memory: Memory) -> str:
        if memory.shared_length:  # A task is a group of one thread.
            if memory not in self._own:
                array = f"[{memory.shared_length} x {type_name(memory.type)}]"
                self._own[memory] = self.emit(f"alloca {array}, align 64", self.entry)
            return self._own[memory]
        return self._argument(self.kernel.sizes + memory.number, "ptr")

    def pointer(self, access: Load | Store | Atomic | ir.Prefetch) -> str:
        base = self.base(access.memory)
        text = f"getelementptr {type_name(access.memory.type)}, ptr {base}, {self.typed(access.index)}"
        return f"{_vector('ptr', access.index.lanes)} {self.emit(text, self.blocks[-1])}"

    def _masked(self, access: Load | Store, lanes: int) -> tuple[str, str, str]:
        """The vector type, the name's suffix and the mask of a masked intrinsic, which needs a vector even of one."""
        type, masks = access.memory.type, f"<{lanes} x i1>"
        mask = "splat (i1 true)" if access.mask is None else self._value(access.mask, lanes)
        if lanes == 1:
            mask = self.emit(f"bitcast i1 {mask} to {masks}", self.blocks[-1])
        pointer = f"v{lanes}p0" if access.index.lanes > 1 else "p0"
        return f"<{lanes} x {type_name(type)}>", f"v{lanes}{_suffix(type, 1)}.{pointer}", f"{masks} {mask}"

    def load(self, load: Load) -> None:
        result, lines, pointer = load.result, self.blocks[-1], self.pointer(load)
        if load.mask is None and load.index.lanes == 1:
            self.names[result] = self.emit(f"load {type_name(result.type, result.lanes)}, {pointer}, align 1", lines)
            return
        vector, suffix, mask = self._masked(load, result.lanes)
        name = f"llvm.masked.{'gather' if load.index.lanes > 1 else 'load'}.{suffix}"
        parameters = [_vector("ptr", load.index.lanes), "i32", f"<{result.lanes} x i1>", vector]
        text = (
            f"call {self.module.declare(vector, name, parameters)}({pointer}, i32 1, {mask}, {vector} zeroinitializer)"
        )
        if result.lanes == 1:
            text = f"extractelement {vector} {self.emit(text, lines)}, i32 0"
        self.names[result] = self.emit(text, lines)

    def store(self, store: Store) -> None:
        # An atomic maximum needs nothing more. It is a scatter's claim, whose values rise as the writes go in order.
        lanes, lines, pointer = store.value.lanes, self.blocks[-1], self.pointer(store)
        value = self.typed(store.value)
        if store.mask is None and store.index.lanes == 1:
            lines.append(f"store {value}, {pointer}, align 1")
            return
        vector, suffix, mask = self._masked(store, lanes)
        if lanes == 1:
            value = f"{vector} {self.emit(f'bitcast {value} to {vector}', lines)}"
        name = f"llvm.masked.{'scatter' if store.index.lanes > 1 else 'store'}.{suffix}"
        parameters = [vector, _vector("ptr", store.index.lanes), "i32", f"<{lanes} x i1>"]
        lines.append(f"call {self.module.declare('void', name, parameters)}({value}, {pointer}, i32 1, {mask})")

    def prefetch(self, prefetch: ir.Prefetch) -> None:
        """For reading, into the second level."""
        function = self.module.declare("void", "llvm.prefetch.p0", ["ptr", "i32", "i32", "i32"])
        self.blocks[-1].append(f"call {function}({self.pointer(prefetch)}, i32 0, i32 2, i32 1)")

    def loop(self, loop: Loop) -> None:
        lines, label, index = self.blocks[-1], self.fresh(), type_name(loop.counter.type)
        variables = (loop.counter, *loop.carried)
        initial, stop = [self.name(value) for value in (loop.start, *loop.initial)], self.name(loop.stop)
        names = [f"%{self.fresh()}" for _ in variables]
        self.names.update(zip(variables, names, strict=True))
        self.names.update(zip(loop.results, names[1:], strict=True))
        self.blocks.append([])
        self.statements(loop.body)
        following = [f"%{label}.next", *(self.name(value) for value in loop.following)]
        body = self.blocks.pop()
        lines += [f"br label %{label}.before", f"{label}.before:", f"br label %{label}.head", f"{label}.head:"]
        for variable, name, first, later in zip(variables, names, initial, following, strict=True):
            type = type_name(variable.type, variable.lanes)
            lines.append(f"{name} = phi {type} [{first}, %{label}.before], [{later}, %{label}.again]")
        lines.append(f"%{label}.more = icmp slt {index} {names[0]}, {stop}")
        lines += [f"br i1 %{label}.more, label %{label}.body, label %{label}.after", f"{label}.body:", *body]
        lines += [
            f"br label %{label}.again",
            f"{label}.again:",
            f"%{label}.next = add nsw {index} {names[0]}, {loop.step}",
        ]
        lines += [f"br label %{label}.head", f"{label}.after:"]

    def cooperate(self, exchange: Exchange | None) -> None:
        raise CompileError("CPU tasks are independent and cannot exchange values or wait for each other")


def function_text(head: str, lines: list[str]) -> str:
    return "\n".join([head + " {", *(line if line.endswith(":") else f"  {line}" for line in lines), "}"])


def tasks_text(function: Function, module: Module) -> str:
    printer, index = FunctionPrinter(module, function.exact), type_name(module.kernel.index)
    printer.statements(function.body)
    take = [
        "br label %take",
        "take:",
        f"%group = atomicrmw add ptr %counter, {index} 1 monotonic",
        f"%more = icmp slt {index} %group, %tasks",
        "br i1 %more, label %task, label %done",
        "task:",
    ]
    lines = ["entry:", *printer.entry, *take, *printer.blocks[0], "br label %take", "done:", "ret void"]
    return function_text(f"define void @{function.name}(ptr %arguments, ptr %counter, {index} %tasks) #0", lines)
