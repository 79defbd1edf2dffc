"""Add a region's statements to a team's kernel. What they do not make themselves is an argument."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from fuseline.codegen import ir, regions
from fuseline.graph.ops.scalar import I64, INDEX32, Expr, constant, select
from fuseline.loops.forms.hazards import Access
from fuseline.loops.forms.team import Team
from fuseline.loops.model.code import Code
from fuseline.loops.model.offload import Persistent, Twofold
from fuseline.loops.teams.survey import Survey, root_of, sets_a_root

# A program may count on the last bit of such a number, as in `int(log10(1000))`, and only libm is sure to give it.
_LEFT_TO_LIBM = frozenset(("pow", "exp2", "log", "log2", "log10", "cbrt", "hypot", "tgamma", "lgamma"))
_MOST_ARGUMENTS = 500
_COSTS = {"call": 32, "div": 16, "rem": 16}  # in plain instructions, of which eight take a unit of fuel


class HostOnly(Exception):
    """A team cannot run this statement."""


def _is_literal(value: Expr) -> bool:
    return value.op not in ("variable", "call") and all(map(_is_literal, value.args))


class Translation(Team):
    def __init__(self, code: Code, threads: int, survey: Survey) -> None:
        super().__init__(code, threads)
        self.survey, self._cost = survey, 0
        self.goes_round = False  # whether the last loop to end can come to a second iteration
        self.registers: dict[ir.Variable | int, ir.Variable] = {}  # for the host's variables, and its roots by slot
        self._scopes: list[tuple[int, dict[Expr, Expr]]] = [(0, {})]  # each with its depth, and the host's values there
        self._definitions: dict[
            Expr, tuple[list[Any], Any, Expr]
        ] = {}  # the block, the statement before, and the value
        self._cells: dict[Expr, ir.Variable] = {}  # of values that are used outside the block that makes them
        self._targets: dict[ir.Block, tuple[ir.Block, list[list[Access]]]] = {}  # with what is pending at each jump

    @abstractmethod
    def other(self, statement: Any) -> bool:
        """One that has no form here. Like the other methods for statements, it says whether the end can be reached."""

    def define(self, value: Expr, own: Expr) -> None:
        self._scopes[-1][1][value], block = own, self.blocks[-1]
        self._definitions[value] = block, block[-1] if block else None, own

    def _from_cell(self, value: Expr) -> Expr:
        if value not in self._cells:
            self._cells[value] = ir.Variable(value.type)
            if value in self._definitions:  # Otherwise this use cannot be reached either.
                block, before, own = self._definitions[value]
                block.insert(0 if before is None else block.index(before) + 1, ir.Assign(self._cells[value], own))
        found = self._variable(value.type, depth=(depth := self._scopes[-1][0]))
        self.blocks[depth].append(ir.Read(found, self._cells[value]))
        return found

    def taken(self, value: Expr) -> Expr:
        if not self.survey.sources(value):
            return value if _is_literal(value) else self.passed(value)
        if (found := next((known[value] for _, known in self._scopes if value in known), None)) is not None:
            return found
        if value.op == "call" and value.detail in _LEFT_TO_LIBM:
            raise HostOnly
        self._cost += _COSTS.get(value.op, 1)
        args = list(map(self.taken, value.args))
        found = Expr(value.op, value.type, *args, detail=value.detail) if args else self._from_cell(value)
        return self._scopes[-1][1].setdefault(value, found)

    def register(self, key: ir.Variable | int) -> ir.Variable:
        return self.registers.setdefault(key, ir.Variable(I64 if isinstance(key, int) else key.type))

    def assign(self, key: ir.Variable | int, value: Expr) -> None:
        self.add(ir.Assign(self.register(key), value))

    def holds(self, owner: Expr) -> Expr:
        """Whether a root that the statements set has this array."""
        held = [self.read(self.register(root)).eq(owner) for root in self.survey.roots]
        return ~ir.all_of([~each for each in [*held, owner.eq(0)]])  # type: ignore[operator]

    def _spend(self, fuel: Expr) -> None:
        self.assign(self.code.fuel, self.read(self.register(self.code.fuel)) - fuel.to(I64))

    def nested(self, statements: Sequence[Any]) -> tuple[list[Any], bool]:
        with self.block() as body:
            self._scopes.append((self.depth, {}))
            try:
                return body, all(map(self._statement, statements))
            finally:
                self._scopes.pop()

    def _statement(self, statement: Any) -> bool:
        try:
            return self._translated(statement)
        except HostOnly:
            del self.blocks[self._scopes[-1][0] + 1 :]
            return self.other(statement)

    def _translated(self, statement: Any) -> bool:
        if isinstance(statement, ir.If):
            return self._branch(statement)
        if isinstance(statement, ir.Repeat | Persistent):
            return self.repeat(statement.body)
        if isinstance(statement, ir.Block):
            return self._labelled(statement)
        if isinstance(statement, ir.Break) and statement.block in self._targets:
            block, paths = self._targets[statement.block]
            paths.append(self.hazards.pending)
            self.add(ir.Break(block))
            return False
        if isinstance(statement, Twofold):
            self._step(statement)
        elif isinstance(statement, ir.Read):
            self.define(statement.result, self.read(self.register(statement.variable)))
        elif isinstance(statement, ir.Assign):
            self.assign(statement.variable, self.taken(statement.value))
        elif sets_a_root(statement):
            assert isinstance(statement, regions.Call)
            self.assign(root_of(statement.args[0]), self.taken(statement.args[1]))
        else:
            return self.other(statement)
        return True

    def _step(self, step: Twofold) -> None:
        self._rebuilt = {}
        if step.size is not None and step.size != 1:
            passes = self.number(step.size) / self.threads
            self._spend(select(self.groups > 1, passes.to(I64) >> 2, passes.to(I64) << 2))
        for result, own in zip(step.results, step.in_a_team(self), strict=True):
            self.define(result, self.own(own))

    def _branch(self, branch: ir.If) -> bool:
        condition, before, arms, paths = self.taken(branch.condition), self.hazards.pending, [], []
        for statements in (branch.then, branch.otherwise):
            self.hazards.pending = before
            body, is_reached = self.nested(statements)
            arms.append(body)
            paths += [self.hazards.pending] * is_reached
        self.add(ir.If(condition, *arms))
        self.hazards.join(paths)
        return bool(paths)

    def _labelled(self, block: ir.Block) -> bool:
        own, paths = self._targets[block] = ir.Block(), []
        own.body, is_reached = self.nested(block.body)
        self.add(own)
        self.hazards.join(paths := paths + [self.hazards.pending] * is_reached)
        return bool(paths)

    def repeat(self, statements: Sequence[Any]) -> bool:
        """The threads meet between iterations that write. Those that only read leave that to the next write."""
        if self.hazards.pending and Survey(statements).steps:
            self.meet()
        cost, first, jumps = (
            self._cost,
            len(self.hazards.all),
            {x: len(paths) for x, (_, paths) in self._targets.items()},
        )
        body, is_reached = self.nested(statements)
        accesses = self.hazards.all[first:]
        self.blocks.append(body)
        if is_reached:
            self._spend(constant(1 + (self._cost - cost) // 8, INDEX32))
        if is_reached and self.hazards.pending and any(each.writes for each in accesses):
            self.meet()
        elif is_reached and self.hazards.pending:
            for block, count in jumps.items():
                if len(paths := self._targets[block][1]) > count:
                    paths.append([each._replace(spread=None) for each in accesses])
        self.blocks.pop()
        self.add(ir.Repeat(body))
        self.goes_round = is_reached
        return False

    def kernel(self, name: str, threads: int) -> ir.Kernel:
        """Raises HostOnly if it would have more arguments than a launch can take."""
        if len(self.scalars) > _MOST_ARGUMENTS:
            raise HostOnly
        return ir.Kernel(INDEX32, 0, (), [each.type for each in self.scalars], [self.function(name, threads)])
