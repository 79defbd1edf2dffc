"""A profile as one HTML file that fetches nothing.

Only the timeline needs the script. Every string becomes text unless `_tag` made it, so no name can become markup.
"""

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template

from fuseline.profiling.figures import COPIES, FALLBACK, KERNEL, KINDS, Figures, KernelStats, Line, LineCost
from fuseline.profiling.reports.lanes import lanes, nanoseconds
from fuseline.profiling.reports.table import table
from fuseline.profiling.reports.wording import (
    ABSENT,
    caption,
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

_ROWS = 6  # the others are folded away


class _Markup(str):
    """Safe to put in the page as it is."""


def _joined(parts: Iterable[str]) -> _Markup:
    return _Markup("".join(part if isinstance(part, _Markup) else html.escape(printable(part)) for part in parts))


def _tag(selector: str, *children: str, **attributes: str) -> _Markup:
    """The selector is a name and its classes, as in `div.row`."""
    name, *classes = selector.split(".")
    pairs = ({"class": " ".join(classes)} if classes else {}) | attributes
    opening = "".join(f' {key.replace("_", "-")}="{html.escape(printable(value))}"' for key, value in pairs.items())
    return _Markup(f"<{name}{opening}>{_joined(children)}</{name}>")


def _preformatted(text: str) -> _Markup:
    rows = text.replace("\r\n", "\n").expandtabs(4).split("\n")
    return _tag("pre", _Markup("\n".join(_joined([row]) for row in rows)))


def _section(title: str, hint: str, *content: str) -> str:
    heading = _tag("div.heading", _tag("h2", title), _tag("p", hint))
    return _tag("section", heading, *content, id=title.split()[-1].lower()) if any(content) else ""


def _listing(layout: str, heading: Sequence[str], rows: Sequence[str], noun: str) -> str:
    if not rows:
        return ""
    shown, rest = [*rows[:_ROWS]], rows[_ROWS:]
    if rest:
        shown.append(_tag("details.more", _tag("summary", counted(len(rest), f"more {noun}")), *rest))
    return _tag(f"div.card.listing.{layout}", _tag("div.row.head", *(_tag("span", name) for name in heading)), *shown)


def _colour(kind: str) -> str:
    return kind.replace(" ", "-")


def _bar(parts: Iterable[tuple[str, float | None]]) -> _Markup:
    """From kinds, and their fractions of its length."""
    known = [(kind, min(part, 1)) for kind, part in parts if part is not None]
    fills = [_tag("i", style=f"width:{part:.2%};background:var(--{_colour(kind)})") for kind, part in known]
    return _tag("span.bar", *fills) if fills else _tag("span")


def _place(line: Line) -> _Markup:
    return _tag("span.place", str(line), title=f"{line.file}:{line.number}")


def _quoted(line: Line) -> _Markup:
    return _tag("div.quoted", _place(line), _tag("code", line.text))


def _summary(figures: Figures) -> _Markup:
    def tile(label: str, value: str, detail: str) -> _Markup:
        return _tag("div.card.tile", _tag("span", label), _tag("strong", value), _tag("small", detail))

    kernels, moved = figures.kernels, figures.transfers.values()
    timed = [kernel.seconds for kernel in kernels if kernel.seconds is not None]
    launches = counted(sum(kernel.count for kernel in kernels), "launch")
    copies = counted(sum(one.count for one in moved), "copy")
    fullest = max(figures.memory, key=lambda sample: sample.used, default=None)
    return _tag(
        "div.tiles",
        tile("Elapsed", duration(figures.seconds), f"kernel times {figures.trend}" if figures.trend else ""),
        tile("In kernels", duration(sum(timed) if timed else None), launches),
        *(tile("Busy", percent(one.utilization), f"of the time on {one.name}") for one in figures.devices),
        tile("Transferred", size(sum(one.nbytes for one in moved)), copies),
        tile("Compiling", duration(figures.compile_seconds), counted(figures.compiles, "compile")),
        tile("Peak memory", size(fullest.used if fullest else None), f"used on {fullest.device}" if fullest else ""),
    )


def _devices(figures: Figures) -> _Markup:
    return _joined(
        _tag("span.device", _tag("b", one.name), one.title, f", {rate(one.bandwidth)} peak" if one.bandwidth else "")
        for one in figures.devices
    )


def _advice(figures: Figures) -> str:
    cards = [
        _tag(
            "div.card.finding",
            _tag("h3", found.name.capitalize()),
            _tag("div", _tag("p", found.evidence), _tag("p", found.advice), _quoted(found.line) if found.line else ""),
        )
        for found in figures.bottlenecks
    ]
    return _section("Advice", "", *cards)


def _lines(costs: Sequence[LineCost]) -> str:
    total, most = sum(cost.seconds for cost in costs), max((cost.seconds for cost in costs), default=None)
    rows = [
        _tag(
            "div.row",
            _place(cost.line),
            _tag("span", _tag("code", cost.line.text, title=cost.line.text), _tag("small", line_work(cost))),
            _bar((kind, share(cost.by_kind.get(kind), most)) for kind in (KERNEL, *COPIES, FALLBACK)),
            _tag("span", line_time(cost)),
            _tag("span", percent(share(cost.seconds, total))),
            data_line=str(number),
            title=", ".join(f"{kind} {duration(seconds)}" for kind, seconds in cost.by_kind.items()),
        )
        for number, cost in enumerate(costs)
    ]
    hint = "Time in kernels, copies and fallbacks."
    if any(cost.shared for cost in costs):
        hint += " ~ includes an estimated share of a kernel that fuses several lines."
    return _section("Costliest lines", hint, _listing("lines", ("Line", "Source", "", "Time", "Share"), rows, "line"))


def _layers(figures: Figures) -> str:
    costs, total = figures.layers, sum(kernel.seconds or 0 for kernel in figures.kernels)
    rows = [
        _tag(
            "div.row",
            _tag("span.place", name, title=name),
            _tag("code", layer_call(cost.layer), title=layer_call(cost.layer)),
            _bar([(KERNEL, share(cost.seconds, costs[0].seconds))]),
            *(_tag("span", cell) for cell in (*layer_times(cost), percent(share(cost.seconds, total)))),
        )
        for name, cost in zip(layer_names(costs), costs, strict=True)
    ]
    hint = "Time in each layer's own kernels, without those of the layers inside it."
    heading = ("Layer", "Call", "", "Time", "Backward", "Share")
    return _section("Costliest layers", hint, _listing("layers", heading, rows, "layer"))


def _kernel(kernel: KernelStats, peak: int | None) -> _Markup:
    reached = share(kernel.bandwidth, peak)
    times = {"Mean": kernel.mean, "Min": kernel.min, "Median": kernel.median}
    times |= {"P95": kernel.p95, "P99": kernel.p99, "Max": kernel.max}
    facts = {name: duration(seconds) for name, seconds in times.items()}
    facts |= {"Data per launch": size(kernel.nbytes), "Failures": f"{kernel.failures:,}", "Device": kernel.device}
    failed = _tag("em", f"{kernel.failures:,} failed") if kernel.failures else ""
    summary = _tag(
        "summary.row",
        _tag("span", _tag("code", kernel.name, title=kernel.name), failed),
        _place(kernel.lines[0]) if kernel.lines else _tag("span", ABSENT),
        _tag("span", f"{kernel.count:,}"),
        *(_tag("span", cell) for cell in (duration(kernel.seconds), duration(kernel.median), rate(kernel.bandwidth))),
        _bar([(KERNEL, reached)]),
        _tag("span", percent(reached)),
    )
    statistics = _tag("dl", *(_tag("div", _tag("dt", name), _tag("dd", value)) for name, value in facts.items()))
    inside = _tag("div.inside", statistics, *map(_quoted, kernel.lines), _preformatted(kernel.source))
    return _tag("details.kernel", summary, inside)


def _kernels(figures: Figures) -> str:
    peaks = {device.name: device.bandwidth for device in figures.devices}
    rows = [_kernel(kernel, peaks.get(kernel.device)) for kernel in figures.kernels]
    heading = ("Kernel", "Line", "Launches", "Time", "Median", "Bandwidth", "", "Of peak")
    hint = "Open one for its statistics and source. Bandwidth is the size of its arrays over its mean time."
    return _section("Kernels", hint, _listing("kernels", heading, rows, "kernel"))


def _transfers(figures: Figures) -> str:
    cells = [
        (kind.capitalize(), f"{moved.count:,}", size(moved.nbytes), duration(moved.seconds), rate(moved.bandwidth))
        for kind, moved in figures.transfers.items()
    ]
    rows = [_tag("div.row", *(_tag("span", cell) for cell in row)) for row in cells]
    return _section(
        "Transfers", "", _listing("transfers", ("Kind", "Count", "Size", "Time", "Bandwidth"), rows, "kind")
    )


def _notes(figures: Figures) -> str:
    notes = [_tag("li", note) for note in figures.notes]
    return _section("Notes", "", _tag("ul.card", *notes) if notes else "")


def _timeline(figures: Figures) -> str:
    if not figures.spans and not figures.memory:
        nothing = "Nothing was timed." if figures.kernels or figures.transfers else "No work was recorded."
        return _tag("p.card.empty", nothing)
    kinds = {span.kind for span in figures.spans}
    keys = [kind for kind in KINDS if kind in kinds] + ["memory used", "memory pooled"] * bool(figures.memory)
    legend = [_tag("span", _tag("i", style=f"background:var(--{_colour(key)})"), key) for key in keys]
    return _Markup(Template(_asset("timeline.html")).substitute(legend=_joined(legend)))


def _timeline_data(figures: Figures, costs: Sequence[LineCost]) -> str:
    """Spans that differ only in their times share a label. Starts are given as steps, which are shorter."""
    lines = {cost.line: number for number, cost in enumerate(costs)}
    labels: dict[tuple[str, str, int | None, tuple[Line, ...], tuple[str, ...]], int] = {}
    rows = []
    for lane in lanes(figures):
        numbers: list[int] = []
        before = 0
        for start, length, span in lane.spans:
            label = labels.setdefault((span.kind, span.name, span.nbytes, span.lines, span.shapes), len(labels))
            numbers += start - before, length, label
            before = start
        rows.append([printable(lane.device), printable(lane.track), lane.depth, numbers])
    memory: dict[str, list[int]] = {}
    for sample in sorted(figures.memory, key=lambda sample: sample.time):
        memory.setdefault(printable(sample.device), []).extend((nanoseconds(sample.time), sample.used, sample.pooled))
    data = {
        "elapsed": nanoseconds(figures.seconds),
        "lanes": rows,
        "memory": [*memory.items()],
        "labels": [
            [
                kind,
                caption(kind, name),
                nbytes,
                [lines.setdefault(line, len(lines)) for line in cited],
                [*map(printable, shapes)],
            ]
            for kind, name, nbytes, cited, shapes in labels
        ],
        "lines": [[printable(str(line)), printable(line.text)] for line in lines],
    }
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


def _asset(name: str) -> str:
    return resources.files("fuseline.profiling.reports").joinpath(name).read_text("utf-8")


def page(figures: Figures) -> str:
    script, costs = _asset("timeline.js"), figures.lines
    sections = [_timeline(figures), _lines(costs), *(each(figures) for each in (_layers, _kernels, _transfers, _notes))]
    return Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=_timeline_data(figures, costs),
        devices=_devices(figures),
        content=_joined([_summary(figures), _advice(figures), *sections]),
    )


def embedded(figures: Figures) -> str:
    """For a notebook: the page in a frame that cannot reach it, and the table for viewers that remove frames."""
    frame = (
        '<iframe title="fuseline profile" sandbox="allow-scripts" style="width:100%;height:760px;border:0" '
        f'srcdoc="{html.escape(page(figures))}"></iframe>'
    )
    return _tag("div", _Markup(frame), _tag("details", _tag("summary", "As text"), _preformatted(table(figures))))
