"""Run the steps on a stack of expressions, which leaves a graph of statements and tests.

Order is kept because a statement is written only when no other value waits on the stack, and a value is used only
once. Where paths meet with different values on top, the tests between are folded into one expression.
"""

import ast
import itertools
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from fuseline.frontend.decompiler.bytecode import Step, UnsupportedBytecode
from fuseline.frontend.decompiler.flow import KEPT, Node, at, expression, fold, reachable

_REUSE = "an assignment expression or match"
_TANGLE = "an expression whose branches are so tangled"
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), type(...))


@dataclass(eq=False)
class _Value:
    tree: ast.expr
    role: str = "value"  # or "augmented", or "chain" for the start of a chained comparison
    order: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class _Element:
    """What a `for` or an unpacking gives. It can only be stored, and its target goes in `targets[index]`."""

    targets: Any
    index: int | str


# A value that was tested and left on the stack is known by its truth. The iterator of a `for` is None.
_Item = _Value | _Element | bool | None


@dataclass
class _Path:
    tail: Node
    stack: tuple[_Item, ...] = ()
    stores: tuple[tuple[_Value, ast.expr], ...] = ()  # of the assignment that is under way

    @property
    def idle(self) -> bool:
        return not self.stores and all(item is None for item in self.stack)


def graph_of(steps: list[Step], one_expression: bool) -> Node:
    return _Machine(steps, one_expression).run()


def _constant(value: object, line: int) -> ast.expr:
    if type(value) is tuple:
        return at(line, ast.Tuple([_constant(each, line) for each in value], ast.Load()))
    if not isinstance(value, _CONSTANTS):
        names = {"code": "nested function, class or comprehension", "frozenset": "set"}
        raise UnsupportedBytecode(f"a {names.get(type(value).__name__, type(value).__name__)}", line)
    return at(line, ast.Constant(value))


def _fill_discarded(targets: list[ast.expr]) -> None:
    """CPython drops the first store of `_, _ = pair`, so a name that is missing is that of the next target."""

    def flattened(targets: list[ast.expr]) -> list[ast.expr]:
        return [leaf for t in targets for leaf in (flattened(t.elts) if isinstance(t, ast.Tuple) else [t])]

    for following, target in itertools.pairwise([None, *reversed(flattened(targets))]):
        if isinstance(target, ast.Name) and not target.id:
            if not isinstance(following, ast.Name):
                raise UnsupportedBytecode(_REUSE, target.lineno)
            target.id = following.id


class _Machine:
    def __init__(self, steps: list[Step], one_expression: bool) -> None:
        self._steps, self._one_expression = steps, one_expression
        self._arrivals: dict[Step, list[_Path]] = {}
        self._started: dict[Step, _Path] = {}
        self._dominators: dict[Node, Node] = {}
        self._under: dict[Node, _Path] = {}  # what waits while a test is made
        self._iterables: dict[Step, ast.expr] = {}

    def run(self) -> Node:
        entry = Node(self._steps[0].line)
        self._arrive(self._steps[0], _Path(entry))
        for step in self._steps:
            if paths := self._arrivals.pop(step, None):
                self._start(step, paths)
        for node in reachable(entry):
            if node.test and (self._one_expression or not self._under[node].idle):
                raise UnsupportedBytecode(_REUSE, node.line)
        return entry

    def _append(self, path: _Path, node: Node) -> _Path:
        path.tail.next.append(node)
        self._dominators[node] = path.tail
        return replace(path, tail=node)

    def _leave(self, step: Step, path: _Path, edge: int = 0) -> None:
        self._arrive(step.next[edge], self._append(path, Node(step.jump_lines[edge])))

    def _arrive(self, step: Step, path: _Path) -> None:
        """Each path tests and pops for itself, as if CPython had threaded every jump that it could."""
        if step.op == "branch":
            self._branch(step, path)
        elif step.op == "pop":
            self._leave(step, self._pop(step, path))
        elif step not in self._started:
            self._arrivals.setdefault(step, []).append(path)
        elif path.idle and path.stack == self._started[step].stack:
            path.tail.next.append(self._started[step].tail)
        else:
            raise UnsupportedBytecode(_TANGLE, step.line)

    def _branch(self, step: Step, path: _Path) -> None:
        known, truths = path.stack[-1], [True, False]
        if isinstance(known, bool):
            path, truths = replace(path, stack=path.stack[:-1]), [known]
        else:
            path, (test,) = self._take(step, path, 1)
            path = self._append(path, Node(test.lineno, test=test))
            self._under[path.tail] = path
        for truth in truths:
            kept = () if step.arg[not truth] else (truth,)
            self._leave(step, replace(path, stack=path.stack + kept), not truth)

    def _pop(self, step: Step, path: _Path) -> _Path:
        top, rest = path.stack[-1], replace(path, stack=path.stack[:-1])
        if top is None or isinstance(top, bool):
            return rest
        if isinstance(top, _Value) and rest.idle:
            return self._write(rest, at(top.tree.lineno, ast.Expr(top.tree)))
        return self._store(step, path, at(step.line, ast.Name("", ast.Store())))

    def _start(self, step: Step, paths: list[_Path]) -> None:
        path = paths[0]
        root = self._common_dominator([each.tail for each in paths])
        if step.op == "end":
            if not all(each.idle for each in paths):
                raise UnsupportedBytecode(_REUSE, step.line)
        elif any((each.stack[:-1], each.stores) != (path.stack[:-1], path.stores) for each in paths):
            raise UnsupportedBytecode(_TANGLE, step.line)
        elif any(each.stack != path.stack or isinstance((None, *each.stack)[-1], bool) for each in paths):
            paths = [path := self._collapse(step, root, paths)]
            root = path.tail
        joint = Node(step.line, heading=step.heading)
        self._dominators[joint] = root
        for each in paths:
            each.tail.next.append(joint)
        self._started[step] = path = replace(path, tail=joint)
        if step.op == "for":
            loop = at(step.line, ast.For(ast.Name(""), self._iterables[step], [], []))
            path = self._append(path, Node(step.line, loop))
            self._leave(step, replace(path, stack=(*path.stack, _Element(vars(loop), "target"))))
            self._leave(step, path if sys.version_info >= (3, 13) else replace(path, stack=path.stack[:-1]), 1)
            return
        after = self._execute(step, path)
        # Tests that decide nothing, as in `f(x, (p and 0) or y)`, become part of the operand that follows them.
        inside = len(paths) > 1 and (self._one_expression or not path.idle) and after.stack[:-1] == path.stack
        if inside and all(node.next or node is joint for node in reachable(root)):
            after = self._collapse(step, root, [after])
        if step.next:
            self._leave(step, after)

    def _common_dominator(self, nodes: list[Node]) -> Node:
        remaining = set(nodes)
        while len(remaining) > 1:
            latest = max(remaining, key=lambda node: node.rank)
            remaining = (remaining - {latest}) | {self._dominators[latest]}
        return remaining.pop()

    def _collapse(self, step: Step, root: Node, paths: list[_Path]) -> _Path:
        """One path for `paths`, with the tests from `root` on made into the value on top of its stack."""
        for path in paths:
            top = path.stack[-1]
            if isinstance(top, bool):
                path.tail.next.append(KEPT[top])
            else:
                path.tail.next.append(Node(step.line, value=self._take(step, path, 1)[1][0], rank=path.tail.rank))
        under = paths[0].stack[:-1]
        for node in reachable(root):
            if node.statement or not (node.next or node.value) or (node.test and self._under[node].stack != under):
                raise UnsupportedBytecode(_TANGLE, step.line)
        if not root.test:
            raise UnsupportedBytecode(_TANGLE, step.line)
        fold(root)
        value = _Value(expression(root))
        root.test, root.next = None, []
        return _Path(root, (*under, value), paths[0].stores)

    def _take(self, step: Step, path: _Path, count: int, copied: bool = False) -> tuple[_Path, list[ast.expr]]:
        """Pop operands. With `copied`, they may be copies of the next ones down, as in `a[i] += 1`."""
        split = len(path.stack) - count
        under, items = path.stack[:split], path.stack[split:]
        elsewhere = () if copied and under[-count:] == items else (*under, *(value for value, _ in path.stores))
        trees = [item.tree for item in items if type(item) is _Value and item.role == "value" and item not in elsewhere]
        if len(trees) < count or len(set(items)) < count:
            raise UnsupportedBytecode(_REUSE, step.line)
        return replace(path, stack=under), trees

    def _write(self, path: _Path, statement: ast.stmt) -> _Path:
        if not path.idle:
            raise UnsupportedBytecode(_REUSE, statement.lineno)
        return self._append(path, Node(statement.lineno, statement))

    def _execute(self, step: Step, path: _Path) -> _Path:
        stack, arg, line = path.stack, step.arg, step.line
        match step.op:
            case "skip":  # the entry, or all that there is to an empty loop
                return self._write(path, at(line, ast.Pass()))
            case "copy":
                return replace(path, stack=(*stack, stack[-arg]))
            case "swap":
                return replace(path, stack=(*stack[:-arg], stack[-1], *stack[1 - arg : -1], stack[-arg]))
            case "end":
                return self._write(path, at(line, ast.Return(None)))
            case "return":
                path, (value,) = self._take(step, path, 1)
                return self._write(path, at(min(line, value.lineno), ast.Return(value)))
            case "iterate":
                path, (self._iterables[step.next[0]],) = self._take(step, path, 1)
                # The statement keeps this loop apart from a `while True` that starts with it.
                return replace(self._write(path, at(line, ast.Pass())), stack=path.stack + (None,) * arg)
            case "store":
                return self._store(step, path, at(line, ast.Name(arg, ast.Store())))
            case "store_subscript":
                path, (owner, key) = self._take(step, path, 2)
                return self._store(step, path, at(line, ast.Subscript(owner, key, ast.Store())))
            case "store_attribute":
                path, (owner,) = self._take(step, path, 1)
                return self._store(step, path, at(owner.lineno, ast.Attribute(owner, arg, ast.Store())))
            case "unpack":
                target = at(line, ast.Tuple([ast.Name("")] * arg, ast.Store()))
                return self._store(step, path, target, [_Element(target.elts, i) for i in reversed(range(arg))])
            case "compare":
                return self._compare(step, path)
        path, tree = self._compute(step, path)
        return replace(path, stack=(*path.stack, _Value(tree, "augmented" if step.op == "augmented" else "value")))

    def _compute(self, step: Step, path: _Path) -> tuple[_Path, ast.expr]:
        op, arg = step.op, step.arg
        count = {"load": 0, "constant": 0, "attribute": 1, "unary": 1, "truth": 1, "tuple": arg}.get(op, 2)
        path, taken = self._take(step, path, 1 + sum(arg) if op == "call" else count, op in ("attribute", "subscript"))
        line = min([step.line, *(each.lineno for each in taken)])
        tree: ast.expr
        match op:
            case "load":
                tree = ast.Name(arg, ast.Load())
            case "constant":
                tree = _constant(arg, line)
            case "attribute":
                tree = ast.Attribute(taken[0], arg, ast.Load())
            case "subscript":
                tree = ast.Subscript(taken[0], taken[1], ast.Load())
            case "unary":
                tree = ast.UnaryOp(arg(), taken[0])
            case "truth":
                tree = ast.UnaryOp(ast.Not(), at(line, ast.UnaryOp(ast.Not(), taken[0])))
            case "tuple":
                tree = ast.Tuple(taken, ast.Load())
            case "call":
                names = ast.literal_eval(taken.pop()) if arg[1] else ()
                split = len(taken) - len(names)
                named = [at(value.lineno, ast.keyword(k, value)) for k, value in zip(names, taken[split:], strict=True)]
                tree = ast.Call(taken[0], taken[1:split], named)
            case _:
                tree = ast.BinOp(taken[0], arg(), taken[1])
        return path, at(line, tree)

    def _compare(self, step: Step, path: _Path) -> _Path:
        """A link of `a < b < c` is followed only where it holds: where it fails, it goes where the whole does."""
        *under, left, right = path.stack
        linked = under[-1:] == [right] and step.next[0].op == "branch"
        path, (last,) = self._take(step, replace(path, stack=(*(under[:-1] if linked else under), left, right)), 1)
        if isinstance(left, _Value) and left.role == "chain" and isinstance(start := left.tree, ast.Compare):
            path = replace(path, stack=path.stack[:-1])
            tree = at(start.lineno, ast.Compare(start.left, [*start.ops, step.arg()], [*start.comparators, last]))
        else:
            path, (first,) = self._take(step, path, 1)
            tree = at(first.lineno, ast.Compare(first, [step.arg()], [last]))
        return replace(path, stack=(*path.stack, *((_Value(tree, "chain"), True) if linked else (_Value(tree),))))

    def _store(self, step: Step, path: _Path, target: ast.expr, elements: list[_Element] | None = None) -> _Path:
        top, path = path.stack[-1], replace(path, stack=(*path.stack[:-1], *(elements or ())))
        if isinstance(top, _Element):
            top.targets[top.index] = target
        elif isinstance(top, _Value):
            path = replace(path, stores=(*path.stores, (top, target)))
        else:
            raise UnsupportedBytecode(_REUSE, step.line)
        if any(item is not None for item in path.stack):
            return path
        if not path.stores:  # These were the targets of a `for`.
            node = path.tail
            while not isinstance(node.statement, ast.For):
                node = self._dominators[node]
            _fill_discarded([node.statement.target])
            return path
        return self._write(replace(path, stores=()), _assignment(path.stores))


def _assignment(stores: tuple[tuple[_Value, ast.expr], ...]) -> ast.stmt:
    """CPython may have exchanged the stores of `a, b = x, y`, but only those to different local names."""
    ordered = sorted(stores, key=lambda store: store[0].order)
    values, targets = list(dict.fromkeys(value for value, _ in ordered)), [target for _, target in ordered]
    line, value, target = targets[0].lineno, values[0].tree, targets[0]
    _fill_discarded(targets)
    if values[0].role == "augmented":
        assert isinstance(value, ast.BinOp) and isinstance(target, ast.Name | ast.Attribute | ast.Subscript)
        return at(line, ast.AugAssign(target, value.op, value.right))
    if len(values) == 1:
        return at(line, ast.Assign(targets, value))
    if len(values) < len(targets):
        raise UnsupportedBytecode(_REUSE, line)
    sources = at(value.lineno, ast.Tuple([each.tree for each in values], ast.Load()))
    return at(line, ast.Assign([at(line, ast.Tuple(targets, ast.Store()))], sources))
