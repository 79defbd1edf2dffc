"""What a run's figures come to. `fast_math` is never counted with the rest."""

import statistics
from collections.abc import Collection, Mapping
from typing import TypedDict

from fuseline.cli.bench.systems import PEERS
from fuseline.cli.bench.timing import Timing

Rows = Mapping[str, Mapping[str, Timing]]  # by program, then by system


class Ratio(TypedDict):
    system: str
    against: str
    mean: float  # geometric
    programs: dict[str, float]  # the peer's time over ours


def _ratio(rows: Rows, system: str, against: str, peers: Collection[str], first: bool = False) -> list[Ratio]:
    programs = {}
    for program, row in rows.items():
        times = {name: timing["first_ms" if first else "ms"] for name, timing in row.items()}
        if system in times and (theirs := [times[peer] for peer in peers if peer in times]):
            programs[program] = min(theirs) / times[system]
    if not programs:
        return []
    return [Ratio(system=system, against=against, mean=statistics.geometric_mean(programs.values()), programs=programs)]


def ratios(rows: Rows, cold: bool) -> list[Ratio]:
    ran = {name for row in rows.values() for name in row}
    plain = "cupy" if "cupy" in ran else "numpy"
    found = _ratio(rows, "fuseline", plain, [plain]) + _ratio(rows, "fuseline-jit", plain, [plain])
    if ran.intersection(PEERS) != {plain}:
        found += _ratio(rows, "fuseline-jit", "the fastest peer of each row", PEERS)
    found += _ratio(rows, "fuseline-fast-math", "fuseline-jit", ["fuseline-jit"])
    if cold and (compiler := next((name for name in ("torch-compile", "torch-graphs") if name in ran), None)):
        for system in ("fuseline", "fuseline-jit"):
            found += _ratio(rows, system, f"{compiler}, first calls", [compiler], first=True)
    return found


def loop_ratios(rows: Rows) -> list[Ratio]:
    found = []
    for peer in ("numpy", "numba"):
        found += _ratio(rows, "fuseline", peer, [peer])
        found += _ratio(rows, "fuseline", f"{peer}, first calls", [peer], first=True)
    return found


def describe(ratio: Ratio) -> str:
    programs = ratio["programs"]
    worst = min(programs, key=programs.__getitem__)
    return (
        f"{ratio['system']} against {ratio['against']}: {ratio['mean']:.2f}x "
        f"(geometric mean of {len(programs)}; lowest {programs[worst]:.2f}x, {worst})"
    )
