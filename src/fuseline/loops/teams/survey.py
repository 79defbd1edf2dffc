"""What some of a region's statements make, use and hold."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fuseline.codegen import ir, regions
from fuseline.graph.ops.scalar import Expr
from fuseline.loops.model.offload import Persistent, Twofold
from fuseline.loops.model.poly import Poly


def blocks_of(statement: Any) -> list[Sequence[Any]]:
    """Those of control flow."""
    if isinstance(statement, ir.If):
        return [statement.then, statement.otherwise]
    return [statement.body] if isinstance(statement, ir.Repeat | ir.Block | Persistent) else []


def results_of(statement: Any) -> Sequence[Expr]:
    result = getattr(statement, "result", None)
    return getattr(statement, "results", ()) if result is None else (result,)


def root_of(address: Expr) -> int:
    """The slot that `Code.address_of` was given."""
    return int(address.args[1].detail // 8)


def sets_a_root(statement: Any) -> bool:
    """To a reference that something else holds already, or to none."""
    if not isinstance(statement, regions.Call):
        return False
    return statement.function == "hold" or (statement.function == "take" and statement.args[1].op == "constant")


def _operands(statement: Any) -> Iterator[Expr]:
    results = results_of(statement)
    for part in vars(statement).values():
        for each in part if isinstance(part, tuple) else (getattr(part, "address", part),):
            if isinstance(each, Expr) and not any(each is result for result in results):
                yield each


def _within(statements: Sequence[Any], skipped: Sequence[Any] | None) -> Iterator[Any]:
    """Those inside loop nests and the host's form of each step too."""
    for statement in statements if statements is not skipped else ():
        yield statement
        for block in blocks_of(statement) or [getattr(statement, "body", ())]:
            yield from _within(block, skipped)


class Survey:
    def __init__(self, body: Sequence[Any]) -> None:
        self.places: dict[Any, int] = {}  # of each statement, in order
        self.made: dict[Expr, int] = {}  # with the place
        self.read: set[ir.Variable] = set()
        self.roots: dict[int, None] = {}
        self.sizes: list[Poly] = []  # of its loop nests
        self.steps = 0  # that are twofold
        self._body, self._last_uses = body, dict[Expr, float]()
        self._sources: dict[Expr, frozenset[Expr]] = {}
        self._walk(body)

    def sources(self, value: Expr) -> frozenset[Expr]:
        """Those of the values that the statements make on which this one depends."""
        if value in self.made:
            return frozenset([value])
        if value not in self._sources:
            self._sources[value] = frozenset[Expr]().union(*map(self.sources, value.args))
        return self._sources[value]

    def _use(self, statements: Iterator[Any], place: float) -> None:
        for operand in (operand for statement in statements for operand in _operands(statement)):
            self._last_uses.update(dict.fromkeys(self.sources(operand), place))

    def _walk(self, statements: Sequence[Any]) -> None:
        for statement in statements:
            place = self.places[statement] = len(self.places)
            self._use(iter([statement]) if blocks_of(statement) else _within([statement], None), place)
            self.made.update(dict.fromkeys(results_of(statement), place))
            if isinstance(statement, ir.Read):
                self.read.add(statement.variable)
            elif sets_a_root(statement):
                self.roots[root_of(statement.args[0])] = None
            elif isinstance(statement, Twofold):
                self.steps += 1
                self.sizes += [] if statement.size is None else [statement.size]
            for block in blocks_of(statement):
                self._walk(block)
            if isinstance(statement, ir.Repeat | Persistent):  # The next iteration uses them again.
                earlier = [value for value, use in self._last_uses.items() if self.made[value] < place < use]
                self._last_uses.update(dict.fromkeys(earlier, len(self.places)))

    def note_uses_in(self, region: Sequence[Any]) -> None:
        self._use(_within(region, self._body), float("inf"))

    def live_at(self, statement: Any) -> list[Expr]:
        """The values that have been made before it, and that it or a later statement may use."""
        place = self.places[statement]
        return [value for value, made in self.made.items() if made < place <= self._last_uses.get(value, -1)]
