"""What the printers share: each expression is named once, in the outermost block that can compute it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fuseline.codegen.ir import Exchange, Load, Loop, Statement, Store
from fuseline.graph.scalar import Expr


class Printer(ABC):
    """Prints one function."""

    def __init__(self) -> None:
        self.blocks: list[list[str]] = [[]]
        self.names: dict[Expr, str] = {}
        self._substitutes: dict[Expr, Expr | None] = {}
        self._count = 0

    def fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def name(self, wanted: Expr) -> str:
        waiting = [wanted]
        while waiting:
            expr = waiting[-1]
            if expr in self.names:
                waiting.pop()
                continue
            if expr not in self._substitutes:
                self._substitutes[expr] = self.substitute(expr)
            other = self._substitutes[expr]
            missing = [arg for arg in (expr.args if other is None else (other,)) if arg not in self.names]
            if missing:
                waiting += reversed(missing)
            else:
                self.names[expr] = self.define(expr, self.blocks[expr.depth]) if other is None else self.names[other]
        return self.names[wanted]

    def statements(self, statements: Sequence[Statement]) -> None:
        for statement in statements:
            if isinstance(statement, Load):
                self.load(statement)
            elif isinstance(statement, Store):
                self.store(statement)
            elif isinstance(statement, Loop):
                self.loop(statement)
            else:
                self.cooperate(statement if isinstance(statement, Exchange) else None)

    def substitute(self, expr: Expr) -> Expr | None:
        """Other primitives to print in place of this one."""
        return None

    @abstractmethod
    def define(self, expr: Expr, lines: list[str]) -> str:
        """Add the lines that compute an expression whose arguments have names, and return its own."""

    @abstractmethod
    def load(self, load: Load) -> None: ...

    @abstractmethod
    def store(self, store: Store) -> None: ...

    @abstractmethod
    def loop(self, loop: Loop) -> None: ...

    @abstractmethod
    def cooperate(self, exchange: Exchange | None) -> None:
        """An exchange, or else a barrier."""
