"""A graph of statements and tests, and the folding of its tests into `and`, `or` and conditional expressions.

A fold evaluates the same operands in the same order as the branches that it replaces.
"""

import ast
import copy
import itertools
from collections import Counter
from dataclasses import dataclass, field
from typing import TypeVar

_Tree = TypeVar("_Tree", bound=ast.AST)
_OPPOSITES = {ast.Is: ast.IsNot, ast.IsNot: ast.Is, ast.In: ast.NotIn, ast.NotIn: ast.In}


@dataclass(eq=False)
class Node:
    """A statement, a test that leads to true and then false, the value of an expression, or else a plain edge."""

    line: int
    statement: ast.stmt | None = None
    test: ast.expr | None = None
    value: ast.expr | None = None
    heading: int = 0  # the line of a `while True` that may stand before it
    next: list["Node"] = field(default_factory=list)
    jump_lines: list[int] = field(default_factory=list)
    rank: int = field(default_factory=itertools.count().__next__)  # Only an edge that closes a loop leads lower.


# As the result of an expression, the value that was tested last. Each is reached only by edges of its own truth.
KEPT = {truth: Node(0, value=ast.Constant(truth)) for truth in (True, False)}


def at(line: int, tree: _Tree) -> _Tree:
    vars(tree).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return tree


def negated(test: ast.expr) -> ast.expr:
    """An expression of the opposite truth. `a < b` does not become `a >= b`, which differs for NaN."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in _OPPOSITES:
        return at(test.lineno, ast.Compare(test.left, [_OPPOSITES[type(test.ops[0])]()], test.comparators))
    if isinstance(test, ast.BoolOp) and isinstance(first := test.values[0], ast.UnaryOp) and type(first.op) is ast.Not:
        return _joined(isinstance(test.op, ast.Or), *map(negated, test.values))
    return at(test.lineno, ast.UnaryOp(ast.Not(), test))


def _joined(both: bool, *operands: ast.expr) -> ast.expr:
    op = ast.And() if both else ast.Or()
    parts = [each.values if isinstance(each, ast.BoolOp) and type(each.op) is type(op) else [each] for each in operands]
    return at(operands[0].lineno, ast.BoolOp(op, list(itertools.chain(*parts))))


def reachable(root: Node) -> list[Node]:
    found, seen = [root], {root}
    for node in found:
        fresh = [target for target in dict.fromkeys(node.next) if target not in seen]
        found += fresh
        seen.update(fresh)
    return found


def _is_edge(node: Node) -> bool:
    return not (node.statement or node.test or node.value) and len(node.next) == 1


def fold(root: Node) -> None:
    """Remove the plain edges after `root`, and join tests wherever that copies nothing."""
    shortened = []
    for node in reachable(root):
        if node is root or not _is_edge(node):
            targets, lines = [], []
            for target in node.next:
                line = node.line
                while _is_edge(target):
                    target.next[0].heading = target.heading or target.next[0].heading
                    line, target = target.line if line == node.line else line, target.next[0]
                targets.append(target)
                lines.append(line)
            shortened.append((node, targets, lines))
    for node, targets, lines in shortened:
        node.next, node.jump_lines = targets, lines
    changed = True
    while changed:
        nodes = sorted(reachable(root), key=lambda node: -node.rank)
        sources = Counter(target for node in nodes for target in set(node.next))
        changed = False
        for node in nodes:
            before = set(node.next)
            inner = [target for target in before if target.test and sources[target] == 1 and target.rank > node.rank]
            if node.test and _absorb(node, node.test, inner):
                changed = True
                sources.subtract(before)
                sources.subtract(target for gone in before - set(node.next) for target in set(gone.next))
                sources.update(set(node.next))


def _oriented(node: Node, true: Node, false: Node) -> ast.expr | None:
    """The test of `node`, made true just where it leads to `true`, if it leads nowhere but to these two."""
    assert node.test
    if node.next == [true, false]:
        return node.test
    if true in KEPT.values() or false in KEPT.values():
        return None
    if node.next == [false, true]:
        return negated(node.test)
    if node.next in ([true, true], [false, false]):  # CPython has removed a constant operand.
        return _joined(node.next[0] is false, node.test, at(node.line, ast.Constant(node.next[0] is true)))
    return None


def _absorb(node: Node, test: ast.expr, inner: list[Node]) -> bool:
    """Take in tests that only `node` leads to."""
    for side, second in enumerate(node.next):
        if second not in inner or not second.test:
            continue
        other, (true, false) = node.next[1 - side], second.next
        if other is second:
            node.test = _joined(True, _joined(False, test, at(node.line, ast.Constant(True))), second.test)
        elif other is false:
            node.test = _joined(True, negated(test) if side else test, second.test)
        elif other is true:
            node.test = _joined(False, test if side else negated(test), second.test)
        elif other in inner and (alternative := _oriented(other, true, false)):
            arms = (alternative, second.test) if side else (second.test, alternative)
            node.test = at(min(node.line, arms[0].lineno), ast.IfExp(test, *arms))
        else:
            continue
        node.next, node.jump_lines = second.next, second.jump_lines
        return True
    return False


def expression(node: Node) -> ast.expr:
    """The value of a folded graph in which every path ends at a value."""
    if node.value:
        return copy.deepcopy(node.value)
    assert node.test
    test, (true, false) = copy.deepcopy(node.test), node.next
    if true is KEPT[True]:
        return test if false is KEPT[False] else _joined(False, test, expression(false))
    if false is KEPT[False]:
        return _joined(True, test, expression(true))
    if true.rank > false.rank:
        test, true, false = negated(test), false, true
    body = expression(true)
    return at(min(test.lineno, body.lineno), ast.IfExp(test, body, expression(false)))
