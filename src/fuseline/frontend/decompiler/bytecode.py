"""Turn bytecode into a graph of steps that is alike in all versions of Python.

Jumps become edges, and the NULL that goes with a call is left out. CPython copies the test of a `while` and short
endings of a function; the copies are merged again. Only steps with the same whole future are merged.
"""

import ast
import dis
import heapq
import inspect
import itertools
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from fuseline.bytecode import is_literal

NEWEST = (3, 15)  # A later Python may give an old name a new meaning.


class UnsupportedBytecode(Exception):
    def __init__(self, what: str, line: int) -> None:
        self.what, self.line = what, line


@dataclass(eq=False)
class Step:
    """A `branch` leads to true and then false, and a `for` to the body and then the exit. `end` returns None."""

    op: str
    arg: Any
    line: int
    origin: object  # what copies of an instruction have in common
    offset: int
    heading: int = 0  # the line of a `while True` that may stand before it
    next: list["Step"] = field(default_factory=list)
    jump_lines: list[int] = field(default_factory=list)  # where a `break` or the like on each edge was written


def _table(**groups: str) -> dict[str, str]:
    return {name: key for key, names in groups.items() for name in names.split()}


_OPS = _table(
    skip="NOP RESUME EXTENDED_ARG PRECALL PUSH_NULL COPY_FREE_VARS MAKE_CELL END_FOR NOT_TAKEN "
    "JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT",
    load="LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_GLOBAL LOAD_DEREF",
    constant="LOAD_CONST LOAD_SMALL_INT KW_NAMES",
    attribute="LOAD_ATTR LOAD_METHOD",
    subscript="BINARY_SUBSCR",
    truth="TO_BOOL",
    tuple="BUILD_TUPLE",
    store="STORE_FAST",
    store_subscript="STORE_SUBSCR",
    store_attribute="STORE_ATTR",
    unpack="UNPACK_SEQUENCE",
    copy="COPY",
    swap="SWAP",
    pop="POP_TOP",
    **{"for": "FOR_ITER", "return": "RETURN_VALUE"},
)
_UNARY = {
    "UNARY_NOT": ast.Not,
    "UNARY_NEGATIVE": ast.USub,
    "UNARY_INVERT": ast.Invert,
    "UNARY_POSITIVE": ast.UAdd,
    "INTRINSIC_UNARY_POSITIVE": ast.UAdd,
}
_BINARY = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "//": ast.FloorDiv, "%": ast.Mod, "**": ast.Pow}
_BINARY |= {"@": ast.MatMult, "<<": ast.LShift, ">>": ast.RShift, "&": ast.BitAnd, "|": ast.BitOr, "^": ast.BitXor}
_COMPARISONS = {"<": ast.Lt, "<=": ast.LtE, "==": ast.Eq, "!=": ast.NotEq, ">": ast.Gt, ">=": ast.GtE}
_IDENTITIES = {"IS_OP": (ast.Is, ast.IsNot), "CONTAINS_OP": (ast.In, ast.NotIn)}
# By a part of the instruction's name. The first match wins.
_CONSTRUCTS = {
    "a comprehension": "AND_CLEAR COMMON_CONSTANT",
    "yield": "GENERATOR",
    "a nested function, class or comprehension": "MAKE_FUNCTION CLOSURE BUILD_CLASS",
    "assert": "ASSERTION",
    "raise": "RAISE",
    "with": "WITH SPECIAL",
    "import": "IMPORT",
    "del": "DELETE",
    "match": "MATCH",
    "a slice": "SLICE",
    "a starred argument or target": "_EX",
    "a list": "LIST",
    "a dict": "MAP DICT",
    "a set": "SET",
    "a formatted string": "FORMAT STRING CONVERT",
    "an assignment to a global or nonlocal name": "STORE_GLOBAL STORE_DEREF",
    "super()": "SUPER",
}


def steps_of(code: CodeType) -> list[Step]:
    """Each step comes after all that lead to it, but for the edges that close loops."""
    if sys.implementation.name != "cpython" or sys.version_info[:2] > NEWEST:
        raise UnsupportedBytecode("the bytecode of this version of Python", code.co_firstlineno)
    steps = _linked(code)
    arguments = inspect.getargs(code)
    assigned = {*arguments.args, arguments.varargs, arguments.varkw, *(s.arg for s in steps if s.op == "store")}
    for step in steps:
        if step.op == "load" and step.arg not in assigned and step.arg in code.co_varnames + code.co_cellvars:
            raise UnsupportedBytecode(f"a read of the local variable {step.arg!r}, which is never assigned", step.line)
    _mark_returns(steps, code.co_name == "<lambda>")
    _bypass_jumps(steps)
    return _ordered(*_merged(steps))


def _operations(code: CodeType, instruction: dis.Instruction, before: str, line: int) -> Iterator[tuple[str, Any]]:
    name, value, text = instruction.opname, instruction.argval, instruction.argrepr
    if name == "CALL_INTRINSIC_1":
        name = text
    if instruction.opcode in dis.hasconst:
        value = code.co_consts[instruction.arg or 0]
    if name in _OPS:
        yield _OPS[name], value
    elif is_literal(instruction):
        yield "constant", value
    elif name == "GET_ITER":  # From Python 3.15 a loop keeps an index on the stack, beside its iterator.
        yield "iterate", 1 + dis.stack_effect(instruction.opcode, instruction.arg)
    elif name == "POP_ITER":
        yield from [("pop", None)] * -dis.stack_effect(instruction.opcode)
    elif name.count("FAST") == 2:
        yield from zip([part.lower() for part in name.split("_") if part in ("LOAD", "STORE")], value, strict=True)
    elif name in _UNARY:
        yield "unary", _UNARY[name]
    elif name == "BINARY_OP":
        kind = "augmented" if text.endswith("=") else "binary"
        yield ("subscript", None) if text == "[]" else (kind, _BINARY[text.removesuffix("=")])
    elif name == "COMPARE_OP":
        yield "compare", _COMPARISONS[value]
        if text.startswith("bool"):
            yield "truth", None
    elif name in _IDENTITIES:
        yield "compare", _IDENTITIES[name][value]
    elif name in ("CALL", "CALL_KW"):
        yield "call", (value, name == "CALL_KW" or before == "KW_NAMES")
    elif name == "RETURN_CONST":
        yield from (("constant", value), ("return", None))
    elif name.startswith("POP_JUMP"):
        if name.endswith("NONE"):
            yield from (("constant", None), ("compare", ast.Is))
        yield "branch", (True, True)  # whether the value is popped when true, and when false
    elif name.endswith("_OR_POP"):
        yield "branch", ("FALSE" in name, "TRUE" in name)
    else:
        name = "ASSERTION" if "AssertionError" in text else name
        known = (what for what, parts in _CONSTRUCTS.items() if any(part in name for part in parts.split()))
        raise UnsupportedBytecode(next(known, f"the instruction {name}"), line)


def _linked(code: CodeType) -> list[Step]:
    """All steps in the order of the bytecode, jumps among them."""
    steps: list[Step] = []
    first: dict[int, int] = {}
    ends: list[tuple[int, dis.Instruction]] = []
    line, before, previous = code.co_firstlineno, "", None
    bytecode = dis.Bytecode(code)
    for instruction in bytecode:
        if instruction.opname == "YIELD_VALUE":
            raise UnsupportedBytecode("yield", (instruction.positions and instruction.positions.lineno) or line)
    guarded = {entry.start for entry in bytecode.exception_entries}  # type: ignore[attr-defined]
    for instruction in bytecode:
        name, where = instruction.opname, instruction.positions
        heading, line = line if before == "NOP" else 0, (where and where.lineno) or line
        if instruction.offset in guarded:
            raise UnsupportedBytecode("try", heading or line)
        first[instruction.offset] = len(steps)
        for op, arg in _operations(code, instruction, before, line):
            origin: object = where
            if op == "branch":
                origin = None
            elif op == "pop":
                origin = line
            elif name.endswith("NONE"):  # The jump may have the position of its whole statement.
                origin = previous
            steps.append(Step(op, None if op == "skip" else arg, line, origin, instruction.offset, heading))
        ends.append((len(steps) - 1, instruction))
        if name not in ("PRECALL", "EXTENDED_ARG"):
            before, previous = name, where
    for step, following in itertools.pairwise(steps):
        step.next = [] if step.op == "return" else [following]
    for last, instruction in ends:
        if instruction.opcode in dis.hasjrel:
            step, target = steps[last], steps[first[instruction.argval]]
            on_true = instruction.opname.endswith(("IF_TRUE", "IF_NONE", "TRUE_OR_POP"))
            step.next = [target] if step.op == "skip" else [target, *step.next] if on_true else [*step.next, target]
    return steps


def _mark_returns(steps: list[Step], is_lambda: bool) -> None:
    """Make `return None` an `end`, unless it is one arm of an expression that is returned."""
    entries = Counter(target for step in steps for target in step.next)
    empty = {s.next[0]: s for s in steps if (s.op, s.arg) == ("constant", None) and entries[s.next[0]] == 1}
    returns = [step for step in steps if step.op == "return"]
    valued = {step.origin for step in returns if step not in empty}
    for step in returns:
        if is_lambda:
            step.origin = None
        elif step.origin not in valued:
            empty[step].op, empty[step].next = "skip", [Step("end", None, step.line, None, step.offset)]
            steps += empty[step].next


def _bypass_jumps(steps: list[Step]) -> None:
    def follow(step: Step, target: Step) -> tuple[Step, int]:
        passed: dict[Step, None] = {}
        while target.op == "skip" and target not in passed:  # An empty loop keeps one step.
            passed[target] = None
            target = target.next[0]
        return target, next((each.line for each in passed if each.line > step.line), step.line)

    def is_test(step: Step) -> bool:
        return step.op == "branch" or (step.op, step.arg) == ("unary", ast.Not)

    for step in steps:
        if step.op == "truth" and is_test(follow(step, step.next[0])[0]):
            step.op = "skip"
    for step, edges in [(step, [follow(step, target) for target in step.next]) for step in steps]:
        step.next, step.jump_lines = [target for target, _ in edges], [line for _, line in edges]
    for step in steps:
        if (step.op, step.arg) == ("copy", 1) and (test := step.next[0]).op == "branch" and all(test.arg):
            step.op, step.arg, step.origin = "branch", (False, False), None
            step.next, step.jump_lines = test.next, test.jump_lines


def _merged(steps: list[Step]) -> tuple[Step, dict[Step, int]]:
    """The entry, and the place of each step in the text. Copies are found as in minimising an automaton."""
    for step in steps:  # A load may be joined to the instruction before it in one copy only, and lose its columns.
        if sys.version_info >= (3, 13) and step.op == "load" and step.next[0].op != "branch":
            step.origin = step.line
    kinds: dict[Step, object] = {step: (step.op, repr(step.arg), step.origin) for step in steps}
    count = 0
    while True:
        numbers: dict[object, int] = {}
        kinds = {s: numbers.setdefault((kinds[s], *(kinds[t] for t in s.next)), len(numbers)) for s in steps}
        if count == len(numbers):
            break
        count = len(numbers)
    first = {kinds[step]: step for step in reversed(steps)}
    last = {kinds[step]: step for step in steps}
    ending: set[Step] = set()
    for step in reversed(steps):
        if not step.next or (len(step.next) == 1 and step.next[0] in ending):
            ending.add(step)
        step.next = [first[kinds[target]] for target in step.next]
        if step in ending:
            ending.add(first[kinds[step]])
    # A test is copied to a later place, and an ending to an earlier one.
    return steps[0], {step: (last[kind] if step in ending else step).offset for kind, step in first.items()}


def _ordered(entry: Step, places: dict[Step, int]) -> list[Step]:
    forward: dict[Step, list[Step]] = {entry: []}
    path = {entry: iter(entry.next)}
    while path:
        step = next(reversed(path))
        target = next(path[step], None)
        if target is None:
            del path[step]
        elif target not in path:
            forward[step].append(target)
            if target not in forward:
                forward[target], path[target] = [], iter(target.next)
    waiting = Counter(target for targets in forward.values() for target in targets)
    numbers = {step: number for number, step in enumerate(forward)}
    ready, order = [(0, 0, entry)], []
    while ready:
        order.append(heapq.heappop(ready)[2])
        for target in forward[order[-1]]:
            waiting[target] -= 1
            if not waiting[target]:
                heapq.heappush(ready, (places[target], numbers[target], target))
    return order
