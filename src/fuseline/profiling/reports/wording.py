"""How the reports write figures and names. A figure that was not measured is a dash, never a zero."""

from collections.abc import Sequence

from fuseline.profiling.figures import KERNEL, KINDS, Layer, LayerCost, LineCost
from fuseline.profiling.units import readable_size

ABSENT = "-"


def printable(text: str) -> str:
    """With Python's escapes for control characters, marks of direction and lone surrogates."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _scaled(value: float, units: dict[str, float]) -> str:
    """Three digits, in the largest unit that leaves one before the point."""
    rounded = float(f"{value:.3g}")
    unit = next((unit for unit, size in units.items() if rounded >= size), [*units][-1])
    scaled = value / units[unit]
    return f"{scaled:,.{0 if scaled >= 99.95 or not scaled else 1 if scaled >= 9.995 else 2}f} {unit}"


def duration(seconds: float | None) -> str:
    return ABSENT if seconds is None else _scaled(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def rate(bandwidth: float | None) -> str:
    units = {"TB/s": 1e12, "GB/s": 1e9, "MB/s": 1e6, "kB/s": 1e3, "B/s": 1}
    return ABSENT if bandwidth is None else _scaled(bandwidth, units)


def size(nbytes: int | None) -> str:
    return ABSENT if nbytes is None else readable_size(nbytes)


def share(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def percent(fraction: float | None) -> str:
    return ABSENT if fraction is None else "<1%" if 0 < fraction < 0.01 else f"{fraction:.0%}"


def counted(count: int, noun: str) -> str:
    if count != 1:
        noun = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{count:,} {noun}"


def caption(kind: str, name: str) -> str:
    """What a span is called. The name of one that is no kernel follows its kind, as in "plan of 3 steps"."""
    return printable(name if kind == KERNEL or name.startswith(kind) else f"{kind} {name}".rstrip())


def line_time(cost: LineCost) -> str:
    """A tilde marks a share of a fused kernel."""
    return "~" * cost.shared + duration(cost.seconds if cost.by_kind else None)


def line_work(cost: LineCost) -> str:
    work = [counted(cost.counts[kind], kind) for kind in KINDS if cost.counts.get(kind)]
    return ", ".join([f"{percent(share(cost.backward, cost.seconds))} backward"] * bool(cost.backward) + work)


def layer_times(cost: LayerCost) -> tuple[str, str]:
    """In all, and in its gradient."""
    return "~" * cost.shared + duration(cost.seconds), duration(cost.backward or None)


def layer_names(costs: Sequence[LayerCost]) -> list[str]:
    """A path starts with its model's class if there are several."""
    several = len({cost.layer.model for cost in costs}) > 1
    return [f"{cost.layer.model}." * bool(several and cost.layer.path) + str(cost.layer) for cost in costs]


def layer_call(layer: Layer) -> str:
    return f"{layer.kind}({', '.join(layer.shapes)})"
