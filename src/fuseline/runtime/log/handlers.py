"""Whether the program could catch an exception that was raised now.

Every `try` and `with` on the stack counts, whatever it catches. When in doubt the answer is yes: that costs a wait
for the device, never a result.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

from fuseline.profiling.lines import OUR_PACKAGES


@lru_cache(maxsize=1024)
def _guarded(code: CodeType) -> tuple[range, ...]:
    """The offsets of the instructions that have a handler."""
    return tuple(range(entry.start, entry.end) for entry in dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined, unused-ignore]


def has_handler() -> bool:
    main = getattr(sys.modules.get("__main__"), "__dict__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        code, ours = frame.f_code, OUR_PACKAGES[frame.f_globals.get("__package__")]
        if not ours and any(frame.f_lasti in offsets for offsets in _guarded(code)):
            return True
        if frame.f_globals is main and code.co_name == "<module>":
            return False  # What is above the program only reports how it ended.
        frame = frame.f_back
    return False
