"""Write a graph of statements as nested `if`, `while` and `for`.

A block follows the graph until it reaches the node chosen to come after it, or a node that a jump can name. Any choice
of that node gives a correct program, and a poor choice only duplicates some statements.
"""

import ast
import copy
from collections.abc import Iterable
from dataclasses import dataclass

from fuseline.frontend.decompiler.bytecode import UnsupportedBytecode
from fuseline.frontend.decompiler.flow import Node, at, fold, negated, reachable

_TANGLE = "control flow that is so tangled"


@dataclass(frozen=True)
class _Loop:
    head: Node
    after: Node | None
    outer: "_Loop | None"


def nested(entry: Node) -> list[ast.stmt]:
    fold(entry)
    writer = _Writer(reachable(entry))
    return writer.block(entry.next[0], entry.line, writer.end, None) or [at(entry.line, ast.Pass())]


class _Writer:
    def __init__(self, nodes: list[Node]) -> None:
        self.end = next((n for n in nodes if isinstance(n.statement, ast.Return) and not n.statement.value), None)
        self._allowance = 4 * len(nodes) + 100
        self._sources: dict[Node, list[Node]] = {node: [] for node in nodes}
        for node in nodes:
            for target in node.next:
                self._sources[target].append(node)
        self._cycles = {node: cycle for node in nodes if (cycle := self._cycle(node))}

    def _cycle(self, head: Node) -> set[Node]:
        """The nodes from which the loop that starts at `head` may go round again."""
        waiting = [source for source in self._sources[head] if source.rank >= head.rank]
        found = {head} if waiting or isinstance(head.statement, ast.For) else set()
        for node in waiting:
            if node not in found:
                found.add(node)
                waiting += self._sources[node]
        return found

    def _exits(self, node: Node) -> list[Node]:
        inside = self._cycles.get(node, {node})
        return [target for each in inside for target in each.next if target not in inside]

    def _jumps(self, loop: _Loop | None) -> dict[Node | None, type[ast.stmt]]:
        return {self.end: ast.Return, **({loop.after: ast.Break, loop.head: ast.Continue} if loop else {})}

    def _meeting(
        self, bound: Iterable[Node], free: Iterable[Node], stop: Node | None, loop: _Loop | None, floor: int = 0
    ) -> Node | None:
        """The first node on all paths from these, from the rank `floor` on. Those from `free` may jump instead."""
        jumps = self._jumps(loop)
        frontier = dict.fromkeys(free, False) | dict.fromkeys(bound, True)
        while True:
            open_ = [node for node, held in frontier.items() if node not in jumps or (held and node is not self.end)]
            movable = [node for node in open_ if node is not stop and node not in jumps]
            if not movable or (len(open_) == 1 and open_[0].rank >= floor):
                return min(open_, key=lambda node: node.rank, default=None)
            first = min(movable, key=lambda node: node.rank)
            held = frontier.pop(first)
            for target in self._exits(first):
                if target.rank > first.rank or target in jumps:
                    frontier[target] = held or frontier.get(target, False)

    def _ends(self, start: Node, stop: Node | None, loop: _Loop | None) -> set[Node]:
        """Where the paths from `start` leave the block."""
        limits, found = {stop, *self._jumps(loop)}, [start]
        for node in found:
            if node not in limits:
                found += [target for target in dict.fromkeys(node.next) if target not in found]
        return {node for node in found if node in limits}

    def _is_private(self, node: Node) -> bool:
        return sum(source.rank < node.rank for source in self._sources[node]) == 1

    def block(
        self, node: Node | None, line: int, stop: Node | None, loop: _Loop | None, entering: bool = False
    ) -> list[ast.stmt]:
        """Statements from `node` on, which run off their end where the graph reaches `stop`."""
        body: list[ast.stmt] = []
        jumps = self._jumps(loop)
        while node and (entering or node is not stop):
            if node in jumps and not entering:
                return [*body, at(line, jumps[node]())]
            self._allowance -= 1
            if self._allowance < 0:
                raise UnsupportedBytecode(_TANGLE, node.line)
            line = node.line
            if node in self._cycles and not entering:
                statement, node = self._loop(node, stop, loop)
            elif node.test:
                statement, node = self._if(node, copy.deepcopy(node.test), stop, loop)
            else:
                assert node.statement
                statement = copy.deepcopy(node.statement)
                node, line = (node.next[0], node.jump_lines[0]) if node.next else (None, line)
            if not isinstance(statement, ast.Pass):
                body.append(statement)
            entering = False
        return body

    def _if(self, node: Node, test: ast.expr, stop: Node | None, loop: _Loop | None) -> tuple[ast.stmt, Node | None]:
        after = self._meeting((), node.next, stop, loop)
        if after is None:
            after = stop
        elif after in node.next and self._is_private(after):
            other = node.next[after is node.next[0]]
            if stop in self._ends(other, stop, loop):  # An `else` reads better than a jump to the same place.
                after = stop
        arms = [self.block(*edge, after, loop) for edge in zip(node.next, node.jump_lines, strict=True)]
        if arms[1] and (not arms[0] or arms[0][0].lineno > arms[1][0].lineno):
            test = negated(test)
            arms.reverse()
        return at(node.line, ast.If(test, arms[0] or [at(node.line, ast.Pass())], arms[1])), after

    def _loop(self, head: Node, stop: Node | None, outer: _Loop | None) -> tuple[ast.stmt, Node | None]:
        enclosing = outer
        while enclosing:
            if enclosing.head is head:
                raise UnsupportedBytecode(_TANGLE, head.line)
            enclosing = enclosing.outer
        cycle, breaks = self._cycles[head], self._exits(head)
        # A way out from within an inner loop cannot be a `break` of this one.
        inner = [each for each in cycle - {head} if each in self._cycles]
        floor = max((node.rank for each in inner for node in self._exits(each) if node in cycle), default=0)
        edges = list(zip(head.next, head.jump_lines, strict=True))
        statement: ast.For | ast.While
        if isinstance(head.statement, ast.For):
            statement = copy.deepcopy(head.statement)
        elif head.test and not cycle.issuperset(head.next):
            test = copy.deepcopy(head.test)
            if head.next[1] in cycle:
                test = negated(test)
                edges.reverse()
            statement = at(head.line, ast.While(test, [], []))
        else:
            after = self._meeting(breaks, (), stop, outer, floor) or stop
            body = self.block(head, head.line, head, _Loop(head, after, outer), entering=True)
            line = head.heading or head.line
            return at(line, ast.While(at(line, ast.Constant(True)), body or [at(line, ast.Pass())], [])), after
        done = edges[1][0]
        breaks.remove(done)
        after = self._meeting(breaks, [done], stop, outer, floor) or done
        if after is not done and self._is_private(after) and done in self._jumps(outer):
            after = done if self._ends(after, stop, outer) <= {done, self.end} else after
        statement.body = self.block(*edges[0], head, _Loop(head, after, outer)) or [at(head.line, ast.Pass())]
        statement.orelse = self.block(*edges[1], after, outer)
        return statement, after
