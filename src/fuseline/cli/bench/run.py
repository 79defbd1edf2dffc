"""Run the array programs and then the loop programs, each kind in a table of its own."""

import contextlib
import dataclasses
import math
import statistics
import sys
import tempfile
from collections.abc import Collection, Mapping
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import fuseline as fl
from fuseline.backends import platforms
from fuseline.cli.bench import scripts, summary, timing, workloads
from fuseline.cli.bench.cases import Case, scaled_size
from fuseline.cli.bench.systems import OURS, PEERS, SYSTEMS, Setup, System, empty_caches
from fuseline.cli.bench.table import Record, Table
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


def _config(options: Options) -> fl.Config:
    config = fl.get_config()
    return config.replace(device=options.device or "cpu") if options.device or options.scale == "cpu" else config


def _device(options: Options) -> fl.DeviceInfo:
    device = platforms.choose(_config(options), lambda info: info)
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


class _ArrayPrograms:
    def __init__(self, options: Options, systems: Mapping[str, System], setup: Setup, record: Record) -> None:
        self._scale = options.scale or ("gpu" if platforms.is_gpu(setup.device) and "numpy" not in systems else "cpu")
        self._options, self._systems, self._record = options, systems, record
        self._least_bytes: dict[str, int] = {}
        record.content |= {"scale": self._scale, "systems": {name: system.about for name, system in systems.items()}}
        self._table = Table(record, record.content, systems, lambda rows: summary.ratios(rows, options.cold))

    def run(self, programs: list[str], seconds: float) -> bool:
        options = self._options
        for name, system in self._systems.items():
            print(f"{name:20}{system.about}", flush=True)
            if options.cold:
                with contextlib.suppress(Exception):  # A failure shows again in the rows.
                    self._cell(workloads.WARM_UP, workloads.WARM_UP.inputs("cpu", dtype=options.dtype), [], 0, name)
        notes = [f"{self._scale} sizes", options.dtype, *_work_note(options)]
        notes += ["prime extents at odd offsets"] * options.awkward + ["cold caches"] * options.cold
        self._table.start(", ".join(notes))
        for program in programs:
            self._row(program, seconds)
        self._table.finish()
        if "cupy" in self._systems and self._scale == "gpu" and any(self._least_bytes.values()):
            self._print_shares_of_bandwidth()
        return not self._table.failed

    def _cell(
        self, case: Case, inputs: timing.Outputs, reference: timing.Outputs, seconds: float, name: str
    ) -> timing.Timing:
        """The first system that gives outputs is checked against NumPy, and its outputs become the reference."""
        system, dtype, exact = self._systems[name], self._options.dtype, name != "fuseline-fast-math"
        tolerance = _TOLERANCES[dtype] if exact else _FAST_MATH_TOLERANCE
        with system.scope():
            measured, outputs = timing.measure(system, case, inputs, seconds)
            if case is not workloads.WARM_UP and (name in OURS or not reference):
                timing.check(system, case, dtype, tolerance)
        if reference:
            timing.require_close(outputs, reference, 10 * tolerance if exact else tolerance)
        elif exact:
            reference += outputs
        return measured

    def _row(self, program: str, seconds: float) -> None:
        case, options = workloads.CASES[program], self._options
        inputs = case.inputs(self._scale, work=options.work, awkward=options.awkward, dtype=options.dtype)
        self._least_bytes[program] = case.passes * inputs[0].nbytes
        self._table.row(program, [host.shape for host in inputs], partial(self._cell, case, inputs, [], seconds))

    def _print_shares_of_bandwidth(self) -> None:
        limit = self._record.content["copy_bytes_per_second"] = timing.copy_bandwidth(sys.modules["cupy"])
        print(f"copy bandwidth: {limit / 1e12:.2f} TB/s")
        for program, nbytes in self._least_bytes.items():
            shares = [f"{name} {1e3 * nbytes / t['ms'] / limit:.0%}" for name, t in self._table.rows[program].items()]
            if nbytes:
                print(f"{program}, share of that: {', '.join(shares)}")
        self._record.save()


def _work_note(options: Options) -> list[str]:
    return [f"{options.work:g}x the work"] * (options.work != 1)


def _loop_systems(names: list[str] | None, device: fl.DeviceInfo) -> dict[str, str]:
    """Each with its version and where it runs. NumPy is always the first, since the others must give its answers."""
    systems = {"numpy": f"NumPy {version('numpy')} on the CPU"}
    if names is None or "numba" in names:
        try:
            systems["numba"] = f"Numba {version('numba')} on the CPU"
        except PackageNotFoundError:
            if names:
                raise ArgumentError("--systems has numba, which is not installed") from None
    if names is None or "fuseline" in names:
        systems["fuseline"] = f"`fuseline run` with {device}, {device.name}"
    return systems


def _loop_cell(
    program: str, size: int, device: str, reference: timing.Outputs, seconds: float, name: str
) -> timing.Timing:
    """A second call may still compile, so a compiler's median is of at least three later calls."""
    calls = 2 if name == "numpy" else 4
    times, outputs = scripts.time_calls(scripts.PROGRAMS, program, [size], name, device, calls, seconds)
    if name == "numpy":
        reference += outputs
    elif not reference:
        raise timing.WrongAnswer("NumPy gave no answer to check it against")
    timing.require_close(outputs, reference, _TOLERANCES["float64"])
    return timing.Timing(ms=1e3 * statistics.median(times[1:]), first_ms=1e3 * times[0])


def _run_loops(options: Options, programs: list[str], systems: dict[str, str], record: Record) -> bool:
    seconds = options.seconds or 0.2
    record.content["loops"] = {"systems": systems, "seconds": seconds}
    table, device = Table(record, record.content["loops"], systems, summary.loop_ratios), _config(options).device
    print("".join(f"\n{name:20}{about}" for name, about in systems.items()))
    table.start(", ".join(["loops in unchanged scripts", "float64", *_work_note(options), "cold caches"]))
    for program in programs:
        size = scaled_size(*scripts.SIZES[program], options.work)
        table.row(program, size, partial(_loop_cell, program, size, device, [], seconds))
    table.finish()
    return not table.failed


def _programs(options: Options, names: list[str] | None) -> tuple[list[str], list[str]]:
    """The array programs and the loop programs that are asked for, and that one of the systems can run."""
    known = [*workloads.CASES, *scripts.SIZES]
    asked = _names("--cases", options.cases, known) if options.cases else known
    arrays, loops = (
        [program for program in asked if program in kind and (names is None or set(names) & set(systems))]
        for kind, systems in ((workloads.CASES, SYSTEMS), (scripts.SIZES, scripts.SYSTEMS))
    )
    if options.cases and (left := [program for program in asked if program not in arrays + loops]):
        raise ArgumentError(f"--systems has {options.systems}, but none of those runs {left[0]}")
    return arrays, loops


def bench(options: Options, path: Path | None) -> bool:
    """Whether every system ran every program that fitted, and gave the right answer."""
    known = dict.fromkeys([*SYSTEMS, *scripts.SYSTEMS])
    names = _names("--systems", options.systems, known) if options.systems else None
    arrays, loops = _programs(options, names)
    for flag, word, words in ("--dtype", options.dtype, _TOLERANCES), ("--scale", options.scale, (None, "cpu", "gpu")):
        if word not in words:
            raise ArgumentError(f"{flag} is {word!r}, but must be {' or '.join(filter(None, words))}")
    for flag, number in ("--work", options.work), ("--seconds", options.seconds):
        if number is not None and not 0 < number < math.inf:
            raise ArgumentError(f"{flag} is {number:g}, but must be more than 0")
    with tempfile.TemporaryDirectory(prefix="fuseline-bench-", ignore_cleanup_errors=True) as folder:
        if options.cold:
            empty_caches(folder)  # before any driver is loaded
        setup = Setup(_device(options), options.dtype, folder if options.cold else None)
        seconds = options.seconds or (0.2 if platforms.is_gpu(setup.device) else 1.0)
        loop_systems = _loop_systems(names, setup.device) if loops else {}
        record = Record(path, dataclasses.asdict(options) | {"device": str(setup.device), "seconds": seconds})
        try:
            record.save()
        except OSError as error:
            raise ArgumentError(f"--json cannot be written: {error}") from None
        passed = True
        if arrays:
            named = [name for name in names or () if name in SYSTEMS]
            systems = _named_systems(named, setup) if named else _installed_systems(setup)
            passed &= _ArrayPrograms(options, systems, setup, record).run(arrays, seconds)
        if loops:
            passed &= _run_loops(options, loops, loop_systems, record)
    return passed
