"""A function's instructions, in one form for every version of Python that fuseline runs on."""

import dis
import re
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

_RENAMED = {
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_NAME": "LOAD_GLOBAL",
    "LOAD_CLASSDEREF": "LOAD_DEREF",
}


class Step(NamedTuple):
    name: str
    argument: Any  # the constant, name, count, operator or jump target
    effect: int | None  # on the depth of the stack, or None for a jump
    offset: int


def is_literal(instruction: dis.Instruction) -> bool:
    """From Python 3.15 None, True, False, -1 and "" are loaded in the way that some built-in classes are."""
    value = instruction.argval
    return instruction.opname == "LOAD_COMMON_CONSTANT" and instruction.argrepr == repr(value) and not callable(value)


def inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


@lru_cache(maxsize=1024)
def steps_of(code: CodeType) -> tuple[Step, ...]:
    """An instruction that moves two locals gives two steps. A prefix, which may be a target, gives a NOP."""
    steps = []
    for each in dis.get_instructions(code):
        name, argument = "LOAD_CONST" if is_literal(each) else _RENAMED.get(each.opname, each.opname), each.argval
        if moves := re.findall("LOAD_FAST|STORE_FAST", name):
            pairs = zip(moves, argument if isinstance(argument, tuple) else (argument,), strict=True)
            steps += [Step(move, local, 1 if move == "LOAD_FAST" else -1, each.offset) for move, local in pairs]
            continue
        if name == "BINARY_OP":
            name, argument = ("BINARY_SUBSCR", None) if each.argrepr == "[]" else (name, each.argrepr)
        elif name == "KW_NAMES":
            argument = code.co_consts[each.arg or 0]
        effect = None if each.opcode in dis.hasjrel else dis.stack_effect(each.opcode, each.arg)
        steps.append(Step("NOP" if name == "EXTENDED_ARG" else name, argument, effect, each.offset))
    return tuple(steps)


def jumps_back(code: CodeType) -> bool:
    return any("BACKWARD" in step.opname for step in dis.get_instructions(code))


def has_loops(function: FunctionType, depth: int = 3) -> bool:
    """Whether it has one, or a function of its module that it names has."""
    codes = [function.__code__, *inner_code(function.__code__)]
    if any(map(jumps_back, codes)):
        return True
    named = [function.__globals__.get(name) for code in codes for name in code.co_names] if depth else []
    return any(
        has_loops(x, depth - 1) for x in named if type(x) is FunctionType and x.__globals__ is function.__globals__
    )
