"""What became of each hot loop and callback of the program."""

import os
from dataclasses import dataclass, field


@dataclass
class LoopReport:
    file: str
    line: int
    variants: int = 0  # that were compiled
    entries: int = 0
    exits: int = 0  # times that native code left an iteration to Python
    reason: str = "it has not done enough work yet"  # why it runs as Python, if it does
    notes: dict[tuple[str, int], str] = field(default_factory=dict)  # by file and line: what Python does there

    def __str__(self) -> str:
        place = f"{os.path.basename(self.file)}:{self.line}"
        if not self.entries:
            return f"{place} runs as Python, because {self.reason}"
        head = f"{place} is compiled, and was entered {self.entries:,} times and left early {self.exits:,} times"
        lines = [f"  {os.path.basename(file)}:{line} {text}" for (file, line), text in sorted(self.notes.items())]
        return "\n".join([head, *lines])


reports: dict[tuple[str, int, int], LoopReport] = {}  # by file, line and column
