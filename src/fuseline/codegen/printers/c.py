"""Print the parts of the loop IR that are the same in every dialect of C.

C leaves signed overflow undefined and promotes small integers, so data integers are computed unsigned and cast back. A
dialect must keep its compiler from contracting a product and a sum.
"""

import math
import struct
from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from fuseline.codegen.ir import Atomic, Function, Line, Load, Loop, Memory, Routine, Store, Vote, WarpBarrier
from fuseline.codegen.printers.base import BracedPrinter
from fuseline.graph.ops.scalar import F32, Expr, Type

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}

# A Vote in PTX. The same in C takes five instructions where this takes three.
AGREEING = """\
unsigned agreeing(unsigned word, unsigned bit) {
    unsigned y;
    __asm__ volatile("{ .reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0;"
                     " vote.sync.ballot.b32 %0, p, 0xffffffff; @!p not.b32 %0, %0; }" : "=r"(y) : "r"(word), "r"(bit));
    return y;
}
"""


class CPrinter(BracedPrinter):
    # By primitive. {0} is the first operand, {all} is all of them, {type} the result's, and {lane} a shuffle's pick.
    forms: ClassVar[Mapping[str, str]] = {"neg": "-{0}", "select": "{0} ? {1} : {2}", "convert": "({type}){0}"}
    widest: ClassVar[str]  # the suffix of a 64-bit unsigned constant
    atomic_maximum: ClassVar[str]  # of {element} and {value}
    warp_barrier: ClassVar[str]

    def __init__(self) -> None:
        super().__init__()
        self.routines: dict[Routine, str] = {}  # those that it invokes, with their names

    @staticmethod
    @abstractmethod
    def type(type: Type, lanes: int = 1) -> str: ...

    @abstractmethod
    def pointer(self, memory: Memory, lanes: int = 1) -> str:
        """The type of a pointer into this memory."""

    @abstractmethod
    def memory(self, memory: Memory) -> str: ...

    @abstractmethod
    def zero(self, type: Type, lanes: int) -> str: ...

    def function(self, name: str, type: Type) -> str:
        """The name of a function of the math library."""
        return name

    def _once(self, type: str, text: str, lines: list[str]) -> str:
        """A variable for a pure expression. Equal text has equal operands, and so belongs in the same block."""
        if (type, text) not in self.defined:
            self.defined[type, text] = self.fresh()
            lines.append(f"{type} {self.defined[type, text]} = {text};")
        return self.defined[type, text]

    def _constant(self, value: float, type: Type) -> str:
        if type.kind == "b":
            return "true" if value else "false"
        if type.kind != "f":
            plain = type.kind == "i" and type.bits == 32 and value >= 0
            return str(value) if plain else f"({self.type(type)}){int(value) % (1 << type.bits):#x}{self.widest}"
        if math.isfinite(value):
            return f"({value!r}{'f' if type == F32 else ''})"
        bits = int.from_bytes(struct.pack(">f" if type == F32 else ">d", value))
        return self.forms["bitcast"].format(f"{bits:#x}{'u' if type == F32 else self.widest}", type=self.type(type))

    def text(self, expr: Expr) -> str:
        op, type, args = expr.op, self.type(expr.type, expr.lanes), [self.names[arg] for arg in expr.args]
        if op in ("add", "sub", "mul", "shl") and expr.type.kind in "iu" and expr.type.wraps:
            unsigned = self.type(Type("u", max(expr.type.bits, 32)))
            return f"({type})(({unsigned}){args[0]} {_INFIX[op]} ({unsigned}){args[1]})"
        if op in ("div", "rem") and not expr.type.wraps:  # indices that are divided are never negative
            unsigned = self.type(Type("u", expr.type.bits))
            return f"({unsigned}){args[0]} {_INFIX[op]} ({unsigned}){args[1]}"
        if op in _INFIX:
            return f" {_INFIX[op]} ".join(args)
        if op == "invoke":
            name = self.routines.setdefault(expr.detail, f"routine{len(self.routines)}")
            return f"{args[0]} ? {name}({', '.join(args[1:])}) : ({type})0"
        if op == "call":
            return f"{self.function(expr.detail, expr.type)}({', '.join(args)})"
        return self.forms[op].format(*args, type=type, all=", ".join(args), lane=op == "shuffle" and expr.detail[0])

    def declare(self, expr: Expr, text: str, lines: list[str]) -> str:
        self.names[expr] = name = self.fresh()
        lines.append(f"{self.type(expr.type, expr.lanes)} {name} = {text};")
        return name

    def define(self, expr: Expr, lines: list[str]) -> str:
        if expr.op == "constant":
            return self._constant(expr.detail, expr.type)
        if expr.op in ("size", "scalar"):
            return f"args.{expr.op}{expr.detail}"
        return self._once(self.type(expr.type, expr.lanes), self.text(expr), lines)

    def _element(self, access: Load | Store | Atomic, lanes: int) -> str:
        base, shift = access.index.split_constant()
        text = f"{self.memory(access.memory)} + {self.name(base)}"
        latest = max(base, getattr(access.memory, "address", base), key=lambda expr: expr.depth)
        element = f"{self._once(self.pointer(access.memory), text, self.block_of(latest))}[{shift}]"
        return element if lanes == 1 else f"*({self.pointer(access.memory, lanes)})&{element}"

    def load(self, load: Load) -> None:
        element, lines = self._element(load, load.result.lanes), self.blocks[-1]
        if load.mask is None:
            self.declare(load.result, element, lines)
        else:
            mask = self.name(load.mask)
            name = self.declare(load.result, self.zero(load.result.type, load.result.lanes), lines)
            lines[-1] += f" if ({mask}) {name} = {element};"

    def store(self, store: Store) -> None:
        element, value = self._element(store, store.value.lanes), self.name(store.value)
        action = (self.atomic_maximum if store.atomic_maximum else "{element} = {value}") + ";"
        action = action.format(element=element, value=value)
        self.blocks[-1].append(action if store.mask is None else f"if ({self.name(store.mask)}) {action}")

    @abstractmethod
    def atomic_call(self, atomic: Atomic, address: str, operands: list[str]) -> str: ...

    def atomic(self, atomic: Atomic) -> None:
        operands = [self.name(x) for x in (atomic.expected, atomic.value) if x is not None]
        text = self.atomic_call(atomic, f"&{self._element(atomic, 1)}", operands)
        if atomic.result is None:
            self.blocks[-1].append(f"{text};")
        else:
            self.declare(atomic.result, text, self.blocks[-1])

    def vote(self, vote: Vote) -> None:
        self.declare(vote.result, f"agreeing({self.name(vote.word)}, {1 << vote.bit})", self.blocks[-1])

    def meet(self, barrier: WarpBarrier) -> None:
        self.blocks[-1].append(self.warp_barrier)

    def mark(self, line: Line) -> None:
        self.blocks[-1].append(f"#line {line}")

    def body(self, function: Function | Routine) -> list[str]:
        """Its lines, after its variables and the arrays that are a thread's own."""
        self.hoists = isinstance(function, Function) and not function.branches
        self.statements(function.body)
        last = [f"return {self.name(function.result)};"] if isinstance(function, Routine) else []
        own = [a for a in (function.arrays if isinstance(function, Routine) else function.shared) if a.private]
        lines = [f"{self.type(array.type)} {self.memory(array)}[{array.shared_length}];" for array in own]
        lines += [f"{self.type(variable.type)} {name} = 0;" for variable, name in self.variables.items()]
        return lines + self.blocks[0] + last

    def routine(self, routine: Routine, name: str) -> str:
        self.names.update({parameter: f"a{number}" for number, parameter in enumerate(routine.parameters)})
        parameters = ", ".join(
            f"{self.type(parameter.type)} {self.names[parameter]}" for parameter in routine.parameters
        )
        return (
            "\n    ".join([f"{self.type(routine.result.type)} {name}({parameters}) {{", *self.body(routine)]) + "\n}\n"
        )

    def loop(self, loop: Loop) -> None:
        start, stop, lines = self.name(loop.start), self.name(loop.stop), self.blocks[-1]
        state = [self.declare(r, self.name(value), lines) for r, value in zip(loop.results, loop.initial, strict=True)]
        self.names[loop.counter] = counter = self.fresh()
        self.blocks.append([])
        for carried, name in zip(loop.carried, state, strict=True):
            self.declare(carried, name, self.blocks[-1])
        self.statements(loop.body)
        self.name_all(loop.following)
        following = [self.name(value) for value in loop.following]
        body = self.blocks.pop() + [f"{name} = {value};" for name, value in zip(state, following, strict=True)]
        head = f"{self.type(loop.counter.type)} {counter} = {start}; {counter} < {stop}; {counter} += {loop.step}"
        lines += [f"for ({head}) {{", *(f"    {line}" for line in body), "}"]
