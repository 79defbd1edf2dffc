"""What became of each hot loop and function of the program."""

import os
from dataclasses import dataclass, field, replace

Notes = dict[tuple[str, int], str]  # by file and line: what Python does there


@dataclass
class LoopReport:
    file: str
    line: int
    variants: int = 0  # that were compiled
    entries: int = 0
    exits: int = 0  # times that native code left an iteration to Python
    seconds: float = 0  # from entry to exit, call-outs included, while a profile was being taken
    is_parallel: bool = False  # whether threads share the iterations of a loop in it
    device: str = ""  # the GPU that has its arrays
    reason: str = "it has not done enough work yet"  # why it runs as Python, if it does
    notes: Notes = field(default_factory=dict)

    def sentences(self) -> list[str]:
        place = f"{os.path.basename(self.file)}:{self.line}"
        notes = [f"{os.path.basename(file)}:{line} {text}." for (file, line), text in sorted(self.notes.items())]
        if not self.variants:
            return [f"{place} runs as Python, because {self.reason}.", *notes]
        took = f" It took {self.seconds:.3g} s." * bool(self.seconds)
        ended = f" It runs as Python again, because {self.reason}." * bool(self.reason)
        counts = f"entries: {self.entries:,}, early exits: {self.exits:,}"
        target = f" for {self.device or 'threads'}" * bool(self.device or self.is_parallel)
        head = f"{place} is compiled{target} ({counts}).{took}{ended}"
        return [head, *notes]

    def __str__(self) -> str:
        return "\n    ".join(self.sentences())


Reports = dict[tuple[str, int, int], LoopReport]  # by file, line and column
reports: Reports = {}


def report_for(file: str, line: int, column: int) -> LoopReport:
    return reports.setdefault((file, line, column), LoopReport(file, line))


def copies() -> Reports:
    return {key: replace(report) for key, report in list(reports.items())}


def since(before: Reports) -> list[LoopReport]:
    """Those that have changed, with the counts of that time alone."""
    found = []
    for key, report in copies().items():
        if (old := before.get(key)) is not None:
            if old == report:
                continue
            report.entries, report.exits = report.entries - old.entries, report.exits - old.exits
            report.seconds -= old.seconds
        found.append(report)
    return found
