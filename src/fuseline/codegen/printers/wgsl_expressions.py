"""Print expressions as WGSL.

WGSL lets a compiler contract and reorder float arithmetic, and assume that there is no NaN. To prevent that, we hide
constants from the compiler: a sum is a multiply-add with a 1 that arrives as an argument, and a product is a
multiply-add with a -0. Small integers are held in 32 bits, and the math library is our own.
"""

from __future__ import annotations

import math
import struct
from abc import ABC, abstractmethod
from typing import NamedTuple

from fuseline.codegen.ir import Routine
from fuseline.codegen.math import approximations, portable
from fuseline.codegen.printers.base import Namer, UnsupportedByDevice
from fuseline.codegen.printers.wgsl_memory import narrowed, register
from fuseline.graph.ops.scalar import F32, I64, U32, Expr, Type, call

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "=="}
_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu", "f32": "f", "f64": "lf"}
_BUILT_IN = {"fma": "fma", "fabs": "abs", "rough_inverse_root": "inverseSqrt", "rough_root": "sqrt"}
_BUILT_IN |= {"rough_floor": "floor", "rough_ceil": "ceil", "rough_trunc": "trunc", "rough_rint": "round"}
# Long division of the digits, a few bits at a time. {T} is the float's type and {U} that of its bits.
_FMOD = """\
fn fmod_{T}(a: {T}, b: {T}) -> {T} {{
    let sign = {U}(1) << {top}u; let unit = {U}(1) << {fraction}u; let endless = sign - unit;
    let x = bitcast<{U}>(a) & ~sign; let y = bitcast<{U}>(b) & ~sign;
    if (x >= endless || y > endless || y == 0) {{ return bitcast<{T}>(endless | (unit >> 1u) | {U}(args.zero)); }}
    if (x < y) {{ return a; }}
    var place = max(u32(y >> {fraction}u), 1u); var gap = max(u32(x >> {fraction}u), 1u) - place;
    let divisor = y - ({U}(place - 1u) << {fraction}u);
    var rest = (x - ({U}(place + gap - 1u) << {fraction}u)) % divisor;
    while (gap > 0u) {{ let shift = min(gap, {top}u - {fraction}u); rest = (rest << shift) % divisor; gap -= shift; }}
    while (rest != 0 && rest < unit && place > 1u) {{ rest <<= 1u; place -= 1u; }}
    if (rest != 0) {{ rest += {U}(place - 1u) << {fraction}u; }}
    return bitcast<{T}>(rest | (bitcast<{U}>(a) & sign));
}}"""


class Abilities(NamedTuple):
    """What an adapter computes correctly."""

    int64: bool
    float64: bool
    refined: frozenset[tuple[str, Type]]  # "divide" and "sqrt", where its own are rough and ours are right
    shared_bytes: int
    fused: bool = False  # its multiply-add rounds once
    tires: bool = False  # as lavapipe, it may leave every loop early once a thread has made 65,535 iterations


def _bits(type: Type) -> Type:
    return Type("u", type.bits)


def _with_sign(size: Expr, sign: Expr) -> Expr:
    bits, top = size.bits_as(_bits(size.type)), 1 << size.type.bits - 1
    return (bits & top - 1 | sign.bits_as(bits.type) & top).bits_as(size.type)


def _compared(condition: Expr) -> list[Expr]:
    """The values that a condition puts in order."""
    if condition.op in ("and", "or", "xor"):
        return [value for arg in condition.args for value in _compared(arg)]
    return list(condition.args) if condition.op in ("lt", "le") else []


class Library(ABC):
    """The functions that a kernel calls, each printed once."""

    def __init__(self, abilities: Abilities) -> None:
        self.abilities, self.functions = abilities, dict[str, str]()

    @abstractmethod
    def routine(self, routine: Routine, exact: bool) -> str: ...

    def function(self, name: str, type: Type, count: int, rare: bool = False) -> str:
        if name != "fmod" and name not in portable.FUNCTIONS:
            raise UnsupportedByDevice(f"the function {name}")
        full = f"{'rare_' * rare}{name}_{register(type)}"
        if full not in self.functions and name == "fmod":
            fraction = approximations.FORMATS[type].fraction_bits
            self.functions[full] = _FMOD.format(
                T=register(type), U=f"u{type.bits}", top=type.bits - 1, fraction=fraction
            )
        elif full not in self.functions:
            printer, args = Expressions(self, exact=True), [Expr("variable", type) for _ in range(count)]
            printer.names.update({arg: f"a{number}" for number, arg in enumerate(args)})
            result = printer.name((portable.RARE if rare else portable.FUNCTIONS)[name](*args))
            parameters = ", ".join(f"a{number}: {register(type)}" for number in range(count))
            lines = [f"fn {full}({parameters}) -> {register(type)} {{", *printer.blocks[0], f"return {result};"]
            self.functions[full] = "\n    ".join(lines) + "\n}"
        return full


class Expressions(Namer):
    def __init__(self, module: Library, exact: bool) -> None:
        super().__init__()
        self.module, self.exact = module, exact
        self.lanes: dict[Expr, list[str]] = {}  # of vectors, which exist only as their lanes
        self._literal: set[str] = set()

    def once(self, text: str, lines: list[str]) -> str:
        """A name for a pure expression. Equal text has equal operands, and so belongs in the same block."""
        if text not in self.defined:
            self.defined[text] = self.fresh()
            lines.append(f"let {self.defined[text]} = {text};")
        return self.defined[text]

    def _hidden(self, text: str, type: Type) -> str:
        """The same value, about which the compiler can know nothing."""
        if type.kind == "b":
            return f"({text} != (args.zero != 0u))"
        if type.kind != "f":
            return f"({text} + {register(type)}(args.zero))"
        return f"bitcast<{register(type)}>(bitcast<u{type.bits}>({text}) + u{type.bits}(args.zero))"

    def _unknown(self, value: float, type: Type) -> str:
        bits = int.from_bytes(struct.pack(">f" if type == F32 else ">d", value))
        literal = f"{bits:#x}{_SUFFIXES[f'u{type.bits}']}"
        return self.once(f"bitcast<{register(type)}>({self._hidden(literal, _bits(type))})", self.blocks[0])

    def _arithmetic(self, expr: Expr, args: list[str]) -> str:
        """A float's sum, difference, product or multiply-add."""
        if expr.op == "call":  # A negation costs nothing here, and no zero's sign depends on it.
            args[:2] = [f"-{self.name(x.args[0])}" if x.op == "neg" else args[n] for n, x in enumerate(expr.args[:2])]
        elif expr.op == "mul":
            args = [*sorted(args), self._unknown(-0.0, expr.type)]
        elif expr.op == "add":
            args = [min(args), self._unknown(1.0, expr.type), max(args)]
        else:
            args = [args[1], self._unknown(-1.0, expr.type), args[0]]
        text = f"fma({', '.join(args)})"
        return text if self.module.abilities.fused else self._hidden(text, expr.type)

    def _constant(self, value: float, type: Type) -> str:
        if type.kind == "f" and not (math.isfinite(value) and (value != 0 or math.copysign(1, value) > 0)):
            return self._unknown(value, type)
        if type.kind == "b":
            text = "true" if value else "false"
        else:
            suffix = _SUFFIXES[register(type)]
            text = f"({value + 1}{suffix} - 1{suffix})" if value < 0 and type.kind == "i" else f"({value!r}{suffix})"
        self._literal.add(text)
        return text

    def substitute(self, expr: Expr) -> Expr | None:
        op, args, type = expr.op, expr.args, expr.type
        name = expr.detail if op == "call" else "divide" if op == "div" and type.kind == "f" else None
        if op in ("from_half", "to_half"):
            return (approximations.from_half if op == "from_half" else approximations.to_half)(*args)
        if op == "ne" and args[0] is args[1] and args[0].type.kind == "f":
            bits = _bits(args[0].type)
            return args[0].bits_as(bits) << 1 > args[0].like(math.inf).bits_as(bits) << 1
        if op == "neg" and self.exact:
            return (args[0].bits_as(_bits(type)) ^ 1 << type.bits - 1).bits_as(type)
        if op == "rem":  # Vulkan leaves the remainder of a negative number undefined.
            return args[0] - args[0] / args[1] * args[1]
        if name == "copysign":
            return _with_sign(*args)
        if name in ("floor", "ceil", "trunc", "rint"):
            return _with_sign(call(f"rough_{name}", args[0]), args[0])
        if name in ("divide", "sqrt") and not (self.exact and (name, type) in self.module.abilities.refined):
            return call("rough_divide" if name == "divide" else "rough_root", *args)
        return call("divide", *args) if name == "divide" and op == "div" else None

    def _converted(self, text: str, source: Type, type: Type) -> str:
        if source.kind == "b":
            return f"select({register(type)}(0), {register(type)}(1), {text})"
        if "f" in (source.kind, type.kind):
            return narrowed(f"{register(type)}({text})", type)
        resized = register(Type(source.kind, type.bits))
        text = text if resized == register(source) else f"{resized}({text})"
        if source.kind == "i" and source.bits < type.bits == 64:  # Mesa 22 takes such a value never to be negative.
            text = self._hidden(text, I64)
        return narrowed(text if resized == register(type) else f"bitcast<{register(type)}>({text})", type)

    def _text(self, expr: Expr, args: list[str]) -> str:
        op, type = expr.op, expr.type
        if op == "convert" or (op == "bitcast" and "f" not in (type.kind, expr.args[0].type.kind)):
            return self._converted(args[0], expr.args[0].type, type)
        if op == "bitcast":
            return f"bitcast<{register(type)}>({args[0]})"
        if op == "select":
            return f"select({args[2]}, {args[1]}, {args[0]})"
        if op == "call" and expr.detail == "rough_divide":
            return f"{args[0]} / {args[1]}"
        if op == "call":
            name = _BUILT_IN.get(expr.detail) or self.module.function(expr.detail, type, len(args))
            return f"{name}({', '.join(args)})"
        if op == "neg":
            return f"-{args[0]}"
        if op == "ne" or (op == "xor" and type.kind == "b"):  # WGSL's own != may be false for NaN.
            return f"!({args[0]} == {args[1]})"
        if op in ("lt", "le") and expr.args[0].type.kind == "b":
            args = [f"u32({arg})" for arg in args]
        if op == "div" and not type.wraps:  # indices that are divided are never negative
            return f"{register(type)}(u{type.bits}({args[0]}) / u{type.bits}({args[1]}))"
        if op in ("shl", "shr"):
            count = expr.args[1]
            args[1] = f"{count.detail}u" if count.op == "constant" else self._converted(args[1], type, U32)
        text = f"({args[0]} {_INFIX[op]} {args[1]})"
        return narrowed(text, type) if op in ("add", "sub", "mul", "shl") else text

    def define(self, expr: Expr, lines: list[str]) -> str:
        op, type, args = expr.op, expr.type, [self.names[arg] for arg in expr.args]
        if op == "constant":
            return self._constant(expr.detail, type)
        if op in ("thread", "group"):
            return self.once(f"{register(type)}({op})", lines)
        if op in ("size", "scalar"):
            field = f"args.{op}{expr.detail}"
            return self.once(f"({field} != 0u)" if type.kind == "b" else narrowed(field, type), lines)
        if op == "pack":
            self.lanes[expr] = args
            return ""
        if op == "shuffle":
            return self.lanes[expr.args[0]][int(expr.detail[0])]
        if op == "invoke":
            return self.once(f"{self.module.routine(expr.detail, self.exact)}({', '.join(args)})", lines)
        if op == "patch":
            name, rare = self.fresh(), self.module.function(expr.detail, type, len(args) - 2, rare=True)
            lines.append(f"var {name} = {args[1]}; if ({args[0]}) {{ {name} = {rare}({', '.join(args[2:])}); }}")
            return name
        # WGSL computes with literals as it compiles, and refuses what overflows. A driver divides by one's inverse.
        if self._literal.issuperset(args):
            args[0] = self._hidden(args[0], expr.args[0].type)
        if expr.args[-1].type.kind == "f":
            self._hide_operands(expr, args)
        if type.kind == "f" and self.exact and (op in ("add", "sub", "mul") or expr.detail == "fma"):
            return self.once(self._arithmetic(expr, args), lines)
        rounds = type.kind == "f" and (op == "convert" or expr.detail in ("rough_divide", "rough_root"))
        text = self._text(expr, args)
        return self.once(self._hidden(text, type) if rounds and self.exact else text, lines)

    def _hide_operands(self, expr: Expr, args: list[str]) -> None:
        """Where a compiler would see x / x, x == x, x * 0, a constant divisor, or a maximum that may drop a NaN."""
        if expr.op == "select":
            compared = {self.names.get(value) for value in _compared(expr.args[0])} - self._literal
            places = [place for place in (1, 2) if args[place] in compared][:1]
        elif expr.detail == "rough_divide" or expr.op in ("lt", "le", "eq", "ne"):
            places = [1] * (args[0] == args[1] or (expr.op == "call" and args[1] in self._literal))
        else:
            places = [place for place, x in enumerate(expr.args) if x.op == "constant" and x.detail == 0 and self.exact]
        for place in places:
            args[place] = self._hidden(args[place], expr.args[place].type)
