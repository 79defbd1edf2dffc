"""Whether the program could catch an exception that was raised now.

Every `try` and `with` on the stack counts, whatever it catches. When in doubt the answer is yes: that costs a wait
for the device, never a result.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from fuseline.packages import OUR_PACKAGES


@lru_cache(maxsize=1024)
def _guarded(code: CodeType) -> tuple[range, ...]:
    """The offsets of the instructions inside a `try` or a `with`. Comprehensions and generators have handlers too."""
    bytecode: Any = dis.Bytecode(code)
    catching = {step.offset for step in bytecode if step.opname == "PUSH_EXC_INFO"}
    targets = {range(entry.start, entry.end): entry.target for entry in bytecode.exception_entries}

    def catches(target: int | None, depth: int = len(targets)) -> bool:
        if target is None or target in catching or not depth:
            return target is not None
        return catches(next((outer for offsets, outer in targets.items() if target in offsets), None), depth - 1)

    return tuple(offsets for offsets, target in targets.items() if catches(target))


def has_handler(below: FrameType | None = None) -> bool:
    """In any caller, or only in those that the frame `below` has called."""
    main = getattr(sys.modules.get("__main__"), "__dict__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not below:
        code, ours = frame.f_code, OUR_PACKAGES[frame.f_globals.get("__package__")]
        if not ours and any(frame.f_lasti in offsets for offsets in _guarded(code)):
            return True
        if frame.f_globals is main and code.co_name == "<module>":
            return False  # What is above the program only reports how it ended.
        frame = frame.f_back
    return False
