"""The report of fallbacks that ends `fuseline run`."""

import linecache
import os

from fuseline.profiling.fallbacks import Tally

_ROWS, _TEXT = 10, 60


def _times(count: int, what: str) -> str:
    return f"{count:,} {what}{'s' * (count != 1)}"


def fallback_report(tally: Tally) -> str:
    """The most frequent first. Empty if there were none."""
    if not tally.total:
        return ""
    shown, rows = tally.counts.most_common(_ROWS), []
    for (cause, file, number), count in shown:
        text = linecache.getline(file, number).strip()
        text = text if len(text) <= _TEXT else f"{text[: _TEXT - 3]}..."
        rows.append((f"{count:,}x", cause, f"{os.path.basename(file)}:{number}", text))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"fuseline: {_times(tally.total, 'fallback')} to the host"]
    lines += [
        f"  {n:>{widths[0]}}  {cause:{widths[1]}}  {at:{widths[2]}}  {text}".rstrip() for n, cause, at, text in rows
    ]
    if rest := tally.total - sum(count for _, count in shown):
        lines.append(f"  and {rest:,} more, from other lines")
    return "\n".join(lines) + "\n"
