"""A table of figures. Each is printed and saved at once, so a run that is cut off keeps it."""

import json
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from fuseline.cli.bench import summary
from fuseline.cli.bench.timing import Timing


class Record:
    """What `--json` holds."""

    def __init__(self, path: Path | None, content: dict[str, Any]) -> None:
        self._path, self.content = path, content

    def save(self) -> None:
        if self._path is not None:
            self._path.write_text(json.dumps(self.content, indent=1) + "\n", "utf-8")


def _lacks_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


class Table:
    """It keeps its figures in `part`, which is the record's content or lies inside it."""

    def __init__(
        self,
        record: Record,
        part: dict[str, Any],
        systems: Collection[str],
        ratios: Callable[[summary.Rows], list[summary.Ratio]],
    ) -> None:
        self._record, self._part, self._systems, self._ratios = record, part, systems, ratios
        self.rows: dict[str, dict[str, Timing]] = {}
        part |= {"cases": {}, "timings": self.rows, "failures": [], "ratios": []}
        self.failed = False

    def start(self, title: str) -> None:
        print(f"\n{title}\n{'ms (first call)':20}" + "".join(f"{name:>20}" for name in self._systems), flush=True)

    def row(self, program: str, sizes: object, measure: Callable[[str], Timing]) -> None:
        self._part["cases"][program], self.rows[program], problems = sizes, {}, []
        print(f"{program:20}", end="", flush=True)
        for name in self._systems:
            try:
                timing = self.rows[program][name] = measure(name)
                cell = f"{timing['ms']:.4g} ({timing['first_ms']:.0f})"
            except Exception as error:  # A peer fails in its own ways.
                cell = "no room" if _lacks_memory(error) else "failed"
                self.failed |= cell == "failed"
                problems.append(f"{program} on {name}: {error!r:.300}")
                self._part["failures"].append(problems[-1])
            print(f"{cell:>20}", end="", flush=True)
            self._part["ratios"] = self._ratios(self.rows)
            self._record.save()
        print(flush=True)
        for problem in problems:
            print(problem, file=sys.stderr)

    def finish(self) -> None:
        print()
        for ratio in self._part["ratios"]:
            print(summary.describe(ratio), flush=True)
