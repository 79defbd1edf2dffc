"""Whether the program could catch an exception that was raised now.

Every `try` and `with` on the stack counts, whatever it catches, except our own blocks that catch nothing. When in
doubt the answer is yes: that costs a wait for the device, never a result.
"""

import dis
import sys
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any, TypeAlias

from fuseline.config.scope import transparent_blocks
from fuseline.packages import OUR_PACKAGES

_TRY = -1  # in place of the offset that enters a `with` block
_MOST_KNOWN = 1024

_Guarded: TypeAlias = tuple[tuple[range, tuple[int, ...]], ...]
_known: dict[int, tuple[_Guarded, CodeType]] = {}  # by id, since a module's code is slow to hash


def _guarded(code: CodeType) -> _Guarded:
    """The offsets of the instructions inside a `try` or a `with`, and the offset that enters each block around them.

    Comprehensions and generators have handlers too, which catch nothing.
    """
    bytecode: Any = dis.Bytecode(code)
    targets = {range(entry.start, entry.end): entry.target for entry in bytecode.exception_entries}
    pairs = list(pairwise(bytecode))
    before = {second.offset: first.offset for first, second in pairs}
    catching = {first.offset: second.opname for first, second in pairs if first.opname == "PUSH_EXC_INFO"}

    def entered_at(target: int) -> int:
        start = min(offsets.start for offsets, own in targets.items() if own == target)
        return before.get(start, _TRY) if catching[target] == "WITH_EXCEPT_START" else _TRY

    def blocks(target: int | None, depth: int = len(targets)) -> tuple[int, ...]:
        if target is None or not depth:
            return () if target is None else (_TRY,)
        outer = blocks(next((outer for offsets, outer in targets.items() if target in offsets), None), depth - 1)
        return (entered_at(target), *outer) if target in catching else outer

    return tuple((offsets, around) for offsets, target in targets.items() if (around := blocks(target)))


def _catches(frame: FrameType) -> bool:
    if (known := _known.get(id(code := frame.f_code))) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        known = _known[id(code)] = _guarded(code), code
    around = next((blocks for offsets, blocks in known[0] if frame.f_lasti in offsets), ())
    return any((id(frame), id(code), at) not in transparent_blocks for at in around)


def has_handler(below: FrameType | None = None) -> bool:
    """In any caller, or only in those that the frame `below` has called."""
    main = getattr(sys.modules.get("__main__"), "__dict__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not below:
        code = frame.f_code
        if code.co_exceptiontable and not OUR_PACKAGES[frame.f_globals.get("__package__")] and _catches(frame):
            return True
        if frame.f_globals is main and code.co_name == "<module>":
            return False  # What is above the program only reports how it ended.
        frame = frame.f_back
    return False
