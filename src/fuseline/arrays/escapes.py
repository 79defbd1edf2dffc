"""Find the results that a function with a loop uses only in arithmetic, so that it cannot tell if they are lazy.

A solver's step size is one. To give it as NumPy's own scalar would run the log twice in each iteration, which made
conjugate gradients on 65,536 elements 2.6 times slower. When in doubt a value escapes, which costs only time.
"""

from bisect import bisect_left
from collections.abc import Sequence
from operator import attrgetter
from types import CodeType, FrameType

from fuseline.arrays.memo import remember
from fuseline.bytecode import Step, steps_of

_ARITHMETIC = frozenset(sign + suffix for sign in ("+", "-", "*", "/", "**") for suffix in ("", "="))
_PRODUCERS = ("CALL", "CALL_KW", "BINARY_OP", "BINARY_SUBSCR")
_PUSHES = ("LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "LOAD_DEREF", "PUSH_NULL")
_SHUFFLES = ("COPY", "SWAP", "UNPACK_SEQUENCE", "UNPACK_EX")
_INDIRECT = frozenset(("locals", "vars", "eval", "exec", "map"))  # They get at values in ways that bytecode hides.
_MOST_CODES = 1024  # Each keeps its code alive, and a job that is not persistent brings new code at every call.
_known: dict[int, tuple[frozenset[int], CodeType]] = {}  # by the id of the code, which is quicker than its hash


def _use(steps: Sequence[Step], place: int) -> str | bool:
    """What becomes of the value that this step pushes: a local's name, True for arithmetic, or False."""
    above = 0  # values on the stack
    while (place := place + 1) < len(steps):
        name, argument, effect, _ = steps[place]
        if name == "BINARY_OP" and above < 2:
            return argument in _ARITHMETIC
        if name == "STORE_FAST" and not above:
            return str(argument)
        # Either branch of a conditional expression leaves what is below it alone, so one of them will do.
        if name == "JUMP_FORWARD":
            place = bisect_left(steps, argument, key=attrgetter("offset")) - 1
            continue
        if name.startswith("POP_JUMP") and "BACKWARD" not in name and above:
            above -= 1
            continue
        if name == "COPY" and argument <= above:
            above += 1
            continue
        if effect is None or name in _SHUFFLES:
            return False
        if name not in _PUSHES and name != "STORE_FAST" and min(above, above + effect) < 1:
            return False
        above += effect
    return False


def _offsets(code: CodeType) -> frozenset[int]:
    steps = [step for step in steps_of(code) if step.name != "NOP"]
    if not _INDIRECT.isdisjoint(code.co_names) or not any("BACKWARD" in step.name for step in steps):
        return frozenset()
    loads = [(step.argument, _use(steps, place)) for place, step in enumerate(steps) if step.name == "LOAD_FAST"]
    escaping: set[str | bool] = {False}
    while more := {name for name, use in loads if use in escaping} - escaping:
        escaping |= more
    kept = [place for place, step in enumerate(steps) if step.name in _PRODUCERS and _use(steps, place) not in escaping]
    # During a call, `f_lasti` may be anywhere in the instruction's inline cache.
    return frozenset(offset for place in kept for offset in range(steps[place].offset, steps[place + 1].offset, 2))


def stays_in_arithmetic(frame: FrameType) -> bool:
    """Of the result of the call, operator or subscript that the frame is running."""
    if (found := _known.get(id(code := frame.f_code))) is None:
        found = remember(_known, id(code), (_offsets(code), code), _MOST_CODES)
    return frame.f_lasti in found[0]
