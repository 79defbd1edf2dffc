"""Whether the program could catch an exception that was raised now.

Every `try` and `with` on the stack counts, whatever it catches, except our own blocks that catch nothing. When in
doubt the answer is yes: that costs a wait for the device, never a result.
"""

import dis
import sys
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FrameType
from typing import Any

from fuseline.config.scope import transparent_blocks
from fuseline.packages import OUR_PACKAGES

_TRY = -1  # in place of the offset that enters a `with` block


@lru_cache(maxsize=1024)
def _guarded(code: CodeType) -> tuple[tuple[range, tuple[int, ...]], ...]:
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


def has_handler(below: FrameType | None = None) -> bool:
    """In any caller, or only in those that the frame `below` has called."""
    main = getattr(sys.modules.get("__main__"), "__dict__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not below:
        code, ours = frame.f_code, OUR_PACKAGES[frame.f_globals.get("__package__")]
        for offsets, blocks in () if ours else _guarded(code):
            if frame.f_lasti in offsets and any((id(frame), id(code), at) not in transparent_blocks for at in blocks):
                return True
        if frame.f_globals is main and code.co_name == "<module>":
            return False  # What is above the program only reports how it ended.
        frame = frame.f_back
    return False
