#!/usr/bin/env python3
"""Draw the figures of `fuseline bench --json` as an SVG chart: each system's speed against one peer.

python benchmarks/chart.py h100.json docs/h100.svg
"""

import argparse
import json
import math
import statistics
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, BAR, GAP = 760, 140, 60, 64, 12, 10
FASTEST = "fastest peer"
COLOURS = {FASTEST: "#8c959f", "fuseline": "#56b4e9", "fuseline-jit": "#0b5cad"}
LABELS = {FASTEST: "the fastest peer of the row", "fuseline": "fuseline", "fuseline-jit": "fuseline with jit"}


def speeds(row, base):
    """For each bar: how many times the base's speed it has, and its note."""
    times = {name: timing["ms"] for name, timing in row.items()}
    peers = {name: ms for name, ms in times.items() if not name.startswith("fuseline")}
    fastest = min(peers, key=peers.get)
    bars = {FASTEST: (times[base] / times[fastest], fastest)}
    return bars | {name: (times[base] / times[name], "") for name in COLOURS if name in times}


def text(x, y, words, extra=""):
    return f'<text x="{x:.0f}" y="{y:.0f}"{extra}>{escape(words)}</text>'


def chart(record):
    if "timings" not in record:
        raise SystemExit("the chart needs figures of the array programs")
    base = next((name for name in ("cupy", "numpy") if name in record["systems"]), None)
    rows = {program: speeds(row, base) for program, row in record["timings"].items() if base in row}
    names = [name for name in COLOURS if all(name in bars for bars in rows.values())]
    if not rows or len(names) < 2:
        raise SystemExit("the chart needs figures of fuseline, and of cupy or numpy")
    if not any(bars[FASTEST][1] != base for bars in rows.values()):
        names.remove(FASTEST)
    rows["geometric mean"] = {n: (statistics.geometric_mean(bars[n][0] for bars in rows.values()), "") for n in names}
    values = [bars[name][0] for bars in rows.values() for name in names]
    low, high = min(1, *values) / 1.05, max(2, *values) * 1.6
    pitch = BAR * len(names) + GAP
    bottom = TOP + pitch * len(rows)

    def place(speed):
        return LEFT + (WIDTH - LEFT - RIGHT) * math.log(speed / low) / math.log(high / low)

    parts = [text(12, 22, f"Speed against {record['systems'][base]}, {record['dtype']}", ' class="title"')]
    for number, name in enumerate(names):
        x = LEFT + 190 * number
        parts += [
            f'<rect x="{x}" y="35" width="10" height="10" fill="{COLOURS[name]}"/>',
            text(x + 15, 44, LABELS[name]),
        ]
    for tick in (step * 10.0**power for power in range(-2, 5) for step in (1, 2, 5)):
        if low <= tick <= high:
            stroke = "#57606a" if tick == 1 else "#e4e7eb"
            parts.append(f'<path d="M{place(tick):.1f} {TOP - 6}V{bottom}" stroke="{stroke}"/>')
            parts.append(text(place(tick), bottom + 14, f"{tick:g}x", ' text-anchor="middle"'))
    for number, (program, bars) in enumerate(rows.items()):
        y = TOP + pitch * number
        weight = ' style="font-weight:bold"' * (number == len(rows) - 1)
        parts.append(text(LEFT - 8, y + (pitch - GAP) / 2 + 4, program, f' text-anchor="end"{weight}'))
        for name in names:
            speed, note = bars[name]
            start, end = sorted((place(1), place(speed)))
            parts.append(f'<path d="M{start:.1f} {y}H{end:.1f}v{BAR - 1}H{start:.1f}" fill="{COLOURS[name]}"/>')
            parts.append(text(end + 4, y + BAR - 3, f"{speed:.3g}x {note}".strip(), ' class="figure"'))
            y += BAR
    style = "text{font:12px sans-serif;fill:#24292f}.title{font-size:14px;font-weight:bold}.figure{font-size:10px}"
    size = f'width="{WIDTH}" height="{bottom + 24}"'
    opening = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size}>',
        f"<style>{style}</style>",
        f'<rect {size} fill="#fff"/>',
    ]
    return "\n".join([*opening, *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    args = parser.parse_args()
    args.picture.write_text(chart(json.loads(args.figures.read_text("utf-8"))), "utf-8")


if __name__ == "__main__":
    main()
