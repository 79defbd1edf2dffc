"""A tape is arithmetic and checks on numbers, written down so that they can be done again on other numbers."""

from collections.abc import Callable, Sequence
from typing import Any


class Mismatch(ArithmeticError):
    """With these numbers the function may do something else than was recorded."""


class Tape:
    """Its first cells are the arguments. Each later one is a constant, or a function of earlier cells."""

    def __init__(self, arguments: int) -> None:
        self.arguments = arguments
        self.steps: list[tuple[Callable[..., Any] | None, Any]] = []

    def add(self, function: Callable[..., Any] | None, detail: Any) -> int:
        self.steps.append((function, detail))
        return self.arguments + len(self.steps) - 1

    def play(self, arguments: Sequence[Any]) -> list[Any]:
        """It raises an ArithmeticError if a check fails, or if the function's own arithmetic would."""
        cells = list(arguments)
        at = cells.__getitem__
        for function, detail in self.steps:
            cells.append(detail if function is None else function(*map(at, detail)))
        return cells
