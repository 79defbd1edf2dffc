"""Every printer names each expression once, in the outermost block that can compute it.

In code that branches, an expression is named where it is first needed, and the name lasts to the end of that block.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from fuseline.codegen import ir
from fuseline.codegen.ir import Compute, Exchange, Load, Loop, Statement, Store
from fuseline.codegen.math.approximations import nearest_bfloat
from fuseline.codegen.printers.atomics import as_loop
from fuseline.graph.ops.scalar import Expr

_FLOW = {ir.Read: "read", ir.Assign: "assign", ir.If: "branch", ir.Repeat: "repeat", ir.Jump: "jump", ir.Line: "mark"}
_FLOW |= {ir.Vote: "vote", ir.WarpBarrier: "meet", ir.Prefetch: "prefetch"}
_FLOW |= {ir.Block: "labelled", ir.Break: "leave", ir.GridBarrier: "meet_all"}


class UnsupportedByDevice(Exception):
    """A device cannot compute a kernel. The message names what it lacks, such as "float64"."""


class Namer(ABC):
    """Prints expressions."""

    rounds_bfloats = False  # whether it has an instruction for that

    def __init__(self) -> None:
        self.blocks: list[list[str]] = [[]]
        self.names: dict[Expr, str] = {}
        self.defined: dict[object, str] = {}  # names, by the text that they stand for
        self.hoists, self._count = True, 0

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def block_of(self, expr: Expr) -> list[str]:
        return self.blocks[expr.depth if self.hoists else -1]

    def name_all(self, wanted: Iterable[Expr]) -> None:
        missing, waiting = set(), list(wanted)
        while waiting:
            expr = waiting.pop()
            if expr not in self.names and expr not in missing:
                missing.add(expr)
                waiting += expr.args
        self.name_in_order(sorted(missing, key=lambda expr: expr.serial))

    def name_in_order(self, exprs: Sequence[Expr]) -> None:
        """Each one's arguments have names, or come before it."""
        for expr in exprs:
            lacks_it = expr.op == "nearest_bfloat" and not self.rounds_bfloats
            other = nearest_bfloat(*expr.args) if lacks_it else self.substitute(expr)
            self.names[expr] = self.define(expr, self.block_of(expr)) if other is None else self.name(other)

    def name(self, expr: Expr) -> str:
        if expr not in self.names:
            self.name_all([expr])
        return self.names[expr]

    def substitute(self, expr: Expr) -> Expr | None:
        """Other primitives to print in place of this one."""
        return None

    @abstractmethod
    def define(self, expr: Expr, lines: list[str]) -> str:
        """Add the lines that compute an expression whose arguments have names, and return its own."""


class Printer(Namer):
    """Prints one function."""

    def statements(self, statements: Sequence[Statement]) -> None:
        for storing, run in itertools.groupby(statements, lambda statement: isinstance(statement, Store)):
            steps = list(run)
            if storing:
                self.name_all(step.value for step in steps if isinstance(step, Store))
            for step in steps:
                if isinstance(step, Load):
                    self.load(step)
                elif isinstance(step, Store):
                    self.store(step)
                elif isinstance(step, Loop):
                    self.loop(step)
                elif isinstance(step, Compute):
                    self.name_all(step.values)
                elif isinstance(step, Exchange | ir.Barrier):
                    self.cooperate(step if isinstance(step, Exchange) else None)
                elif isinstance(step, ir.Atomic):
                    self.atomic(step) if self.has_atomic(step) else self.statements(as_loop(step))
                else:
                    getattr(self, _FLOW[type(step)])(step)

    def nested(self, statements: Sequence[Statement]) -> list[str]:
        """The lines of a branch, or of a Repeat."""
        outside = self.names.copy(), self.defined.copy()
        self.blocks.append([])
        self.statements(statements)
        self.names, self.defined = outside
        return self.blocks.pop()

    def has_atomic(self, atomic: ir.Atomic) -> bool:
        return atomic.value.type.kind != "f"

    def atomic(self, atomic: ir.Atomic) -> None:
        raise NotImplementedError

    @abstractmethod
    def load(self, load: Load) -> None: ...

    @abstractmethod
    def store(self, store: Store) -> None: ...

    @abstractmethod
    def loop(self, loop: Loop) -> None: ...

    @abstractmethod
    def cooperate(self, exchange: Exchange | None) -> None:
        """An exchange, or else a barrier."""


class BracedPrinter(Printer):
    """Branches and loops, which C and WGSL write alike."""

    def __init__(self) -> None:
        super().__init__()
        self.variables: dict[ir.Variable, str] = {}  # for the function to declare at its top

    def _variable(self, variable: ir.Variable) -> str:
        return self.variables.get(variable) or self.variables.setdefault(variable, self.fresh())

    @abstractmethod
    def declare(self, expr: Expr, text: str, lines: list[str]) -> str:
        """Give the value that the text has now to a new name, which is the expression's."""

    def read(self, read: ir.Read) -> None:
        self.declare(read.result, self._variable(read.variable), self.blocks[-1])

    def assign(self, assign: ir.Assign) -> None:
        value = self.name(assign.value)
        self.blocks[-1].append(f"{self._variable(assign.variable)} = {value};")

    def _indented(self, statements: Sequence[Statement]) -> list[str]:
        return [f"    {line}" for line in self.nested(statements)]

    def branch(self, step: ir.If) -> None:
        lines = [f"if ({self.name(step.condition)}) {{", *self._indented(step.then)]
        lines += ["} else {", *self._indented(step.otherwise)] if step.otherwise else []
        self.blocks[-1] += [*lines, "}"]

    def repeat(self, step: ir.Repeat) -> None:
        body = self._indented(step.body)
        self.blocks[-1] += ["while (true) {", *body, "}"]

    def jump(self, jump: ir.Jump) -> None:
        self.blocks[-1].append(f"{jump.kind};")

    def mark(self, line: ir.Line) -> None:
        self.blocks[-1].append(f"// {line}")
