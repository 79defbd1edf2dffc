"""One kernel for iterations that are independent. Each has a team of its own, which is a thread or a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuseline.codegen import ir
from fuseline.graph.ops.scalar import I64, INDEX32, Expr
from fuseline.loops.model.code import Code
from fuseline.loops.teams.survey import Survey
from fuseline.loops.teams.translation import HostOnly, Translation

ALONE = 64  # teams of one thread in a group, which is small so that few iterations still reach many multiprocessors


class Iterations(Translation):
    def other(self, statement: Any) -> bool:
        raise HostOnly


def kernel_for(
    code: Code, body: Sequence[Any], threads: int, number: Expr, count: Expr
) -> tuple[ir.Kernel, list[Expr]]:
    """With its arguments. The statements are those of the iteration with this number, of so many."""
    team = Iterations(code, threads, Survey([ir.Read(number, ir.Variable(I64)), *body]))
    own = team.group if threads > 1 else team.group * ALONE + Expr("thread", INDEX32)
    team.define(number, team.marked(own.to(I64)))
    team.add(ir.If(own.to(I64) < team.taken(count), team.nested(body)[0]))
    return team.kernel("iterations", threads if threads > 1 else ALONE), list(team.scalars)
