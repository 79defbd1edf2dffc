"""A profile in Chrome's trace format, which Perfetto opens."""

import json
import math

from fuseline.profiling.figures import Figures, Line, Span
from fuseline.profiling.reports.lanes import lanes, nanoseconds
from fuseline.profiling.reports.wording import caption, layer_call, printable


def _microseconds(whole: int) -> float:
    """From nanoseconds. Perfetto multiplies back and may truncate, which would make neighbours overlap."""
    value = whole / 1000
    return value if value * 1000 >= whole else math.nextafter(value, math.inf)


def _cited(line: Line) -> str:
    return printable(f"{line.file}:{line.number}  {line.text}".rstrip())


def _details(span: Span) -> dict[str, object]:
    """Those that it has."""
    details: dict[str, object] = {} if span.nbytes is None else {"bytes": span.nbytes}
    if span.layer is not None:
        details |= {"layer": printable(str(span.layer)), "call": printable(layer_call(span.layer))}
    return details | {
        key: value for key, value in (("backward", span.backward), ("shapes", [*map(printable, span.shapes)])) if value
    }


def chrome_trace(figures: Figures) -> str:
    """A process for each device and the host, and a thread for each track: more than one where its spans overlap."""
    laid, memory = lanes(figures), figures.memory
    titles = {device.name: f"{device.name} ({device.title})" for device in figures.devices}
    names = [*titles, *(sample.device for sample in memory), *(lane.device for lane in laid)]
    processes = {name: pid for pid, name in enumerate(dict.fromkeys(names), 1)}
    events: list[dict[str, object]] = []

    def describe(what: str, pid: int, tid: int, name: str) -> None:
        for key, args in ("name", {"name": printable(name)}), ("sort_index", {"sort_index": tid}):
            events.append({"ph": "M", "name": f"{what}_{key}", "pid": pid, "tid": tid, "args": args})

    for name, pid in processes.items():
        describe("process", pid, pid, titles.get(name, name))
    cited: dict[tuple[Line, ...], list[str]] = {}
    for tid, lane in enumerate(laid, len(processes) + 1):  # A thread with a process's number is its main one.
        pid = processes[lane.device]
        describe("thread", pid, tid, f"{lane.track} ({lane.depth + 1})" if lane.depth else lane.track)
        for start, length, span in lane.spans:
            if span.lines not in cited:
                cited[span.lines] = [_cited(line) for line in span.lines]
            events.append(
                {
                    "ph": "X",
                    "name": caption(span.kind, span.name),
                    "cat": span.kind,
                    "pid": pid,
                    "tid": tid,
                    "ts": _microseconds(start),
                    "dur": _microseconds(length),
                    "args": {"lines": cited[span.lines]} | _details(span),
                }
            )
    events += (
        {
            "ph": "C",
            "name": "memory",
            "pid": processes[sample.device],
            "ts": _microseconds(nanoseconds(sample.time)),
            "args": {"used": sample.used, "pooled": sample.pooled},
        }
        for sample in memory
    )
    trace = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": {"notes": [*map(printable, figures.notes)]}}
    return json.dumps(trace, allow_nan=False, separators=(",", ":"))
