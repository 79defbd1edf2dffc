"""Time a function as a script's own code, under `python` or `fuseline run`.

Each figure comes from a new process with an empty cache, so its first call loads the compiler and compiles.
The files are copied to a folder of their own, since `fuseline run` leaves the modules of this package as they are.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fuseline.cli.bench.timing import Outputs

SYSTEMS = ("numpy", "numba", "fuseline")
PROGRAMS = Path(__file__).with_name("_loop_programs.py")


class Size(NamedTuple):
    usual: int
    power: int  # the work grows as this power of the size


# Each is chosen so that NumPy takes about half a second.
SIZES = {
    "potential": Size(112, 2),
    "shortest_paths": Size(512, 3),
    "shallow_water": Size(7000, 1),
    "epidemic": Size(40_000, 1),
    "neutrons": Size(120_000, 1),
    "time_warping": Size(800, 2),
}


class ScriptFailed(Exception):
    pass


def printed(script: Path, arguments: Sequence[str], device: str | None) -> Any:
    """The JSON that a script prints under `fuseline run`, or under `python` if the device is None."""
    runner = [] if device is None else ["-m", "fuseline", "run", "--device", device]
    command = [sys.executable, *runner, str(script), *arguments]
    environment = os.environ | {"FUSELINE_CACHE_DIR": str(script.with_name("cache"))}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise ScriptFailed(f"exit status {done.returncode}: {last_line}")
    return json.loads(done.stdout)


def time_calls(
    programs: Path, name: str, arguments: Sequence[int], system: str, device: str, fewest_calls: int, seconds: float
) -> tuple[list[float], Outputs]:
    """The seconds of each call, and the results of the first and the last. The later calls take at least `seconds`."""
    with tempfile.TemporaryDirectory(prefix="fuseline-bench-") as folder:
        shutil.copyfile(programs, Path(folder, "programs.py"))
        script = shutil.copyfile(Path(__file__).with_name("_loop_timer.py"), Path(folder, "main.py"))
        request = json.dumps([name, arguments, system == "numba", fewest_calls, seconds])
        times = printed(script, [request], device if system == "fuseline" else None)
        return times, [np.load(Path(folder, f"{call}.npy")) for call in ("first", "last")]
