"""A profile as plain text for a terminal. Names and source reach it with no control characters."""

import textwrap
from collections.abc import Sequence

from rich.cells import cell_len, chop_cells, set_cell_size

from fuseline.profiling.figures import Figures
from fuseline.profiling.reports.wording import (
    ABSENT,
    counted,
    duration,
    layer_call,
    layer_names,
    layer_times,
    line_time,
    line_work,
    percent,
    printable,
    rate,
    share,
    size,
)

_WIDTH, _ROWS, _NARROWEST = 120, 10, 12


def _fitted(cell: str, width: int, side: str) -> str:
    if cell_len(cell) > width:
        head, colon, number = cell.rpartition(":")
        tail = f"...{colon}{number}" if head and number.isdecimal() and len(number) < 8 else "..."  # A line's number.
        return set_cell_size(cell, width - cell_len(tail)) + tail
    padding = " " * (width - cell_len(cell))
    return cell + padding if side == "<" else padding + cell


def _columns(sides: str, heading: Sequence[str], body: Sequence[Sequence[str]]) -> list[str]:
    """The widest columns of text give way until the rows fit."""
    if not body:
        return []
    rows = [heading, *([printable(cell) for cell in row] for row in body)]
    widths = [min(max(map(cell_len, column)), _WIDTH) for column in zip(*rows, strict=True)]
    while sum(widths) + 2 * (len(widths) - 1) > _WIDTH:
        widest = max(range(len(widths)), key=lambda i: (sides[i] == "<" and widths[i] > _NARROWEST, widths[i]))
        widths[widest] -= 1
    return ["  ".join(map(_fitted, row, widths, sides)).rstrip() for row in rows]


def _paragraph(text: str, indent: int = 0) -> list[str]:
    rows = textwrap.wrap(printable(text), _WIDTH - indent)
    return [" " * indent + part for row in rows for part in chop_cells(row, _WIDTH - indent)]


def _rest(total: int, noun: str) -> list[str]:
    return [f"and {counted(total - _ROWS, f'more {noun}')}"] if total > _ROWS else []


def _summary(figures: Figures) -> list[str]:
    facts = [duration(figures.seconds), counted(sum(kernel.count for kernel in figures.kernels), "kernel launch")]
    if figures.compiles:
        took = "" if figures.compile_seconds is None else f" in {duration(figures.compile_seconds)}"
        facts.append(counted(figures.compiles, "compile") + took)
    if figures.trend:
        facts.append(f"kernel times {figures.trend}")
    rows = _paragraph(f"Profile: {', '.join(facts)}")
    for device in figures.devices:
        facts = [device.title]
        if device.utilization is not None:
            facts.append(f"running kernels {percent(device.utilization)} of the time")
        if device.bandwidth is not None:
            facts.append(f"peak bandwidth {rate(device.bandwidth)}")
        if used := [sample.used for sample in figures.memory if sample.device == device.name]:
            facts.append(f"peak memory {size(max(used))}")
        rows += _paragraph(f"{device.name}: {', '.join(facts)}")
    return rows


def _lines(figures: Figures) -> list[str]:
    costs = figures.lines
    total, shown = sum(cost.seconds for cost in costs), costs[:_ROWS]
    body = [
        (str(cost.line), line_time(cost), percent(share(cost.seconds, total)), cost.line.text, line_work(cost))
        for cost in shown
    ]
    rows = _columns("<>><<", ("Line", "Time", "Share", "Source", "Work"), body) + _rest(len(costs), "line")
    if any(cost.shared for cost in shown):
        rows.append("~ includes an estimated share of a kernel that fuses several lines")
    return rows


def _layers(figures: Figures) -> list[str]:
    costs, total = figures.layers, sum(kernel.seconds or 0 for kernel in figures.kernels)
    body = [
        (name, *layer_times(cost), percent(share(cost.seconds, total)), layer_call(cost.layer))
        for name, cost in zip(layer_names(costs), costs[:_ROWS], strict=False)
    ]
    return _columns("<>>><", ("Layer", "Time", "Backward", "Share", "Call"), body) + _rest(len(costs), "layer")


def _kernels(figures: Figures) -> list[str]:
    kernels, peaks = figures.kernels, {device.name: device.bandwidth for device in figures.devices}
    body = [
        (
            f"{kernel.name} on {kernel.device}" if len(peaks) > 1 else kernel.name,
            f"{kernel.count:,}" + (f" ({kernel.failures:,} failed)" if kernel.failures else ""),
            *map(duration, (kernel.seconds, kernel.median, kernel.p95)),
            rate(kernel.bandwidth),
            percent(share(kernel.bandwidth, peaks.get(kernel.device))),
            str(kernel.lines[0]) if kernel.lines else ABSENT,
        )
        for kernel in kernels[:_ROWS]
    ]
    heading = ("Kernel", "Launches", "Time", "Median", "P95", "Bandwidth", "Of peak", "Line")
    return _columns("<>>>>>><", heading, body) + _rest(len(kernels), "kernel")


def _transfers(figures: Figures) -> list[str]:
    body = [
        (kind, f"{moved.count:,}", size(moved.nbytes), duration(moved.seconds), rate(moved.bandwidth))
        for kind, moved in figures.transfers.items()
    ]
    return _columns("<>>>>", ("Transfer", "Count", "Size", "Time", "Bandwidth"), body)


def _advice(figures: Figures) -> list[str]:
    rows = []
    for found in figures.bottlenecks:
        rows += _paragraph(f"{found.name}{f' at {found.line}' if found.line else ''}: {found.evidence}", 2)
        rows += _paragraph(found.advice, 4)
    return rows and ["Advice", *rows]


def _notes(figures: Figures) -> list[str]:
    rows = [row for note in figures.notes for row in _paragraph(note, 2)]
    return rows and ["Notes", *rows]


def table(figures: Figures) -> str:
    """It fits 120 columns, and has no newline at its end."""
    work = [rows for section in (_lines, _layers, _kernels, _transfers) if (rows := section(figures))]
    sections = [_summary(figures), *(work or [["No work was recorded."]]), _advice(figures), _notes(figures)]
    return "\n\n".join("\n".join(rows) for rows in sections if rows)
