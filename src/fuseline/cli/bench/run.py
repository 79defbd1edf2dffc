"""Run the programs on the systems. Each figure is printed and saved at once, so a run that is cut off keeps it."""

import dataclasses
import json
import math
import sys
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import fuseline as fl
from fuseline.backends import platforms
from fuseline.cli.bench import summary, timing, workloads
from fuseline.cli.bench.cases import Case
from fuseline.cli.bench.systems import OURS, PEERS, SYSTEMS, Setup, System, empty_caches
from fuseline.errors import ArgumentError

# The largest error as a share of the largest value: against NumPy in float64, and ten times that between two systems.
_TOLERANCES = {"float32": 1e-4, "float64": 1e-10}
_FAST_MATH_TOLERANCE = 1e-2  # TF32 keeps ten bits


@dataclasses.dataclass(frozen=True)
class Options:
    """The command's flags. None leaves the choice to the device, and to what is installed."""

    device: str | None
    scale: str | None
    systems: str | None
    cases: str | None
    work: float
    awkward: bool
    dtype: str
    cold: bool
    seconds: float | None


def _names(flag: str, text: str, known: Collection[str]) -> list[str]:
    names = list(dict.fromkeys(name.strip() for name in text.split(",")))
    for name in names:
        if name not in known:
            raise ArgumentError(f"{flag} has {name!r}, but takes {', '.join(known)}")
    return names


def _device(options: Options) -> fl.DeviceInfo:
    config = fl.get_config()
    if options.device or options.scale == "cpu":
        config = config.replace(device=options.device or "cpu")
    device = platforms.choose(config, lambda info: info)
    if options.scale == "gpu" and not options.device and not platforms.is_gpu(device):
        raise ArgumentError("--scale is gpu, but there is no GPU. See `fuseline doctor`")
    return device


def _named_systems(names: list[str], setup: Setup) -> dict[str, System]:
    systems = {}
    for name in names:
        try:
            systems[name] = SYSTEMS[name](setup)
        except Exception as error:  # A peer fails in its own ways.
            raise ArgumentError(f"--systems has {name}, which cannot run on {setup.device}: {error}") from None
    return systems


def _installed_systems(setup: Setup) -> dict[str, System]:
    """On a GPU, NumPy is the peer only where no other can use one."""
    systems = {}
    for name in PEERS:
        try:
            systems[name] = PEERS[name](setup)
        except Exception as error:
            print(f"{name:20}left out: {error!s:.100}")
    if platforms.is_gpu(setup.device) and len(systems) > 1:
        del systems["numpy"]
    return systems | _named_systems(["fuseline", "fuseline-jit"], setup)


def _lacks_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or "out of memory" in str(error).lower()


class _Run:
    def __init__(self, options: Options, systems: Mapping[str, System], setup: Setup, path: Path | None) -> None:
        gpu = platforms.is_gpu(setup.device)
        self._scale = options.scale or ("gpu" if gpu and "numpy" not in systems else "cpu")
        self._seconds = options.seconds or (0.2 if gpu else 1.0)
        self._options, self._systems, self._path = options, systems, path
        self._rows: dict[str, dict[str, timing.Timing]] = {}
        self._least_bytes: dict[str, int] = {}
        chosen = {"device": str(setup.device), "scale": self._scale, "seconds": self._seconds}
        self._record: dict[str, Any] = {**dataclasses.asdict(options), **chosen}
        self._record |= {"systems": {name: system.about for name, system in systems.items()}}
        self._record |= {"cases": {}, "timings": self._rows, "failures": [], "ratios": []}
        self.failed = False

    def save(self) -> None:
        if self._path is not None:
            self._record["ratios"] = summary.ratios(self._rows, self._options.cold)
            self._path.write_text(json.dumps(self._record, indent=1) + "\n", "utf-8")

    def _print(self, first: str, *cells: str) -> None:
        print(f"{first:20}" + "".join(f"{cell:>20}" for cell in cells), end="", flush=True)

    def start(self) -> None:
        options = self._options
        for name, system in self._systems.items():
            print(f"{name:20}{system.about}", flush=True)
            if options.cold:  # A failure shows again in the rows.
                self._cell(name, workloads.WARM_UP, workloads.WARM_UP.inputs("cpu", dtype=options.dtype), [], 0)
        notes = [f"{self._scale} sizes", options.dtype] + [f"{options.work:g}x the work"] * (options.work != 1)
        notes += ["prime extents at odd offsets"] * options.awkward + ["cold caches"] * options.cold
        print(f"\n{', '.join(notes)}")
        self._print("ms (first call)", *self._systems)
        print(flush=True)

    def _cell(
        self, name: str, case: Case, inputs: timing.Outputs, reference: timing.Outputs, seconds: float
    ) -> timing.Timing | Exception:
        """The first system that gives outputs is checked against NumPy, and its outputs become the reference."""
        system, dtype, exact = self._systems[name], self._options.dtype, name != "fuseline-fast-math"
        tolerance = _TOLERANCES[dtype] if exact else _FAST_MATH_TOLERANCE
        try:
            with system.scope():
                measured, outputs = timing.measure(system, case, inputs, seconds)
                if case is not workloads.WARM_UP and (name in OURS or not reference):
                    timing.check(system, case, dtype, tolerance)
            if reference:
                timing.require_close(outputs, reference, 10 * tolerance if exact else tolerance)
            elif exact:
                reference += outputs
        except Exception as error:
            return error.with_traceback(None)  # Its frames hold the arrays.
        return measured

    def row(self, program: str) -> None:
        case, options, problems = workloads.CASES[program], self._options, []
        inputs = case.inputs(self._scale, work=options.work, awkward=options.awkward, dtype=options.dtype)
        self._record["cases"][program] = [host.shape for host in inputs]
        self._least_bytes[program], self._rows[program] = case.passes * inputs[0].nbytes, {}
        reference: timing.Outputs = []
        self._print(program)
        for name in self._systems:
            outcome = self._cell(name, case, inputs, reference, self._seconds)
            if isinstance(outcome, Exception):
                cell = "no room" if _lacks_memory(outcome) else "failed"
                self.failed |= cell == "failed"
                problems.append(f"{program} on {name}: {outcome!r:.300}")
                self._record["failures"].append(problems[-1])
            else:
                self._rows[program][name] = outcome
                cell = f"{outcome['ms']:.4g} ({outcome['first_ms']:.0f})"
            del outcome
            print(f"{cell:>20}", end="", flush=True)
            self.save()
        print(flush=True)
        for problem in problems:
            print(problem, file=sys.stderr)

    def finish(self) -> None:
        print()
        for ratio in summary.ratios(self._rows, self._options.cold):
            print(summary.describe(ratio), flush=True)
        if "cupy" in self._systems and self._scale == "gpu" and any(self._least_bytes.values()):
            limit = self._record["copy_bytes_per_second"] = timing.copy_bandwidth(sys.modules["cupy"])
            print(f"copy bandwidth: {limit / 1e12:.2f} TB/s")
            for program, nbytes in self._least_bytes.items():
                shares = [f"{name} {1e3 * nbytes / t['ms'] / limit:.0%}" for name, t in self._rows[program].items()]
                if nbytes:
                    print(f"{program}, share of that: {', '.join(shares)}")
            self.save()


def bench(options: Options, path: Path | None) -> bool:
    """Whether every system ran every program that fitted, and gave the right answer."""
    programs = _names("--cases", options.cases, workloads.CASES) if options.cases else list(workloads.CASES)
    names = _names("--systems", options.systems, SYSTEMS) if options.systems else None
    for flag, word, known in ("--dtype", options.dtype, _TOLERANCES), ("--scale", options.scale, (None, "cpu", "gpu")):
        if word not in known:
            raise ArgumentError(f"{flag} is {word!r}, but must be {' or '.join(filter(None, known))}")
    for flag, number in ("--work", options.work), ("--seconds", options.seconds):
        if number is not None and not 0 < number < math.inf:
            raise ArgumentError(f"{flag} is {number:g}, but must be more than 0")
    with tempfile.TemporaryDirectory(prefix="fuseline-bench-", ignore_cleanup_errors=True) as folder:
        if options.cold:
            empty_caches(folder)  # before any driver is loaded
        setup = Setup(_device(options), options.dtype, folder if options.cold else None)
        run = _Run(options, _named_systems(names, setup) if names else _installed_systems(setup), setup, path)
        try:
            run.save()
        except OSError as error:
            raise ArgumentError(f"--json cannot be written: {error}") from None
        run.start()
        for program in programs:
            run.row(program)
        run.finish()
    return not run.failed
