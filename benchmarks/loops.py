"""Time small programs with loops under `python` and `fuseline run`, and time the compiler beside Numba.

    python benchmarks/loops.py shapes       the programs of programs/shapes.py, best of ten calls in a process for each
    python benchmarks/loops.py compiling    the first call from an empty cache, less a later call

Each figure for compiling comes from a new process, in which another loop has been compiled first, so that neither
compiler pays for its imports.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import numpy as np

from fuseline.cli.bench.scripts import printed, time_calls

SHAPES = Path(__file__).parent / "programs" / "shapes.py"
LOOPS = {
    "relaxation": """
    for sweep in range(trips):
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                a[i, j] = (a[i - 1, j] + a[i + 1, j] + a[i, j - 1] + a[i, j + 1]) / 4
""",
    "elimination": """
    for sweep in range(trips):
        for k in range(n - 1):
            a[k + 1 :, k] /= a[k, k] + n
            for i in range(k + 1, n):
                a[i, k + 1 :] -= a[i, k] * a[k, k + 1 :]
""",
    "oscillators": """
    x, v = a[0].copy(), a[1].copy()
    for step in range(300 * trips):
        force = -np.sin(x) - 0.1 * v + 0.01 * (x.sum() / n - x)
        v += 0.01 * force
        x += 0.01 * v
        a[step % n] = x
""",
}
COMPILING = """
import json, resource, sys, time
import numpy as np
{decorator}
def another(a):
    for i in range(200_000):
        a[i % 9] = a[i % 7] * 0.5 + i
{decorator}
def work(a, n, trips):{body}
another(np.ones(9))
times = []
for _ in range(3):
    a = np.arange(64.0 * 64).reshape(64, 64) % 7
    start = time.perf_counter()
    work(a, 64, {trips})
    times.append(time.perf_counter() - start)
print(json.dumps([times[0] - times[2], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, a.tolist()]))
"""


def shapes():
    print(f"{'':14}{'NumPy, ms':>10}{'fuseline':>10}{'ratio':>9}")
    for name in (program.__name__ for program in runpy.run_path(str(SHAPES))["PROGRAMS"]):
        (theirs, wanted), (ours, got) = (
            time_calls(SHAPES, name, [], each, "cpu", 10, 0) for each in ("numpy", "fuseline")
        )
        np.testing.assert_allclose(got, wanted, rtol=1e-6)
        print(f"{name:14}{1e3 * min(theirs):10.1f}{1e3 * min(ours):10.1f}{min(theirs) / min(ours):8.1f}x", flush=True)


def first_call(body, trips, ours):
    """Seconds for compiling, the process's peak memory in MiB, and the result."""
    decorator = "" if ours else "import numba\n@numba.njit"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "main.py")).write_text(COMPILING.format(decorator=decorator, body=body, trips=trips))
        return printed(path, [], "cpu" if ours else None)


def compiling():
    print(f"{'':14}{'Numba, s':>10}{'fuseline':>10}{'ratio':>8}{'MiB':>8}{'10x trips, s':>14}{'MiB':>8}")
    for name, body in LOOPS.items():
        theirs, ours, longer = (first_call(body, *how) for how in ((200, False), (200, True), (2000, True)))
        np.testing.assert_allclose(ours[2], theirs[2], rtol=1e-9, atol=1e-12)
        cells = f"{theirs[0]:10.3f}{ours[0]:10.3f}{ours[0] / theirs[0]:8.2f}{ours[1]:8.0f}"
        print(f"{name:14}{cells}{longer[0]:14.3f}{longer[1]:8.0f}", flush=True)


if __name__ == "__main__":
    if (command := {"shapes": shapes, "compiling": compiling}.get(" ".join(sys.argv[1:]))) is None:
        sys.exit(__doc__)
    command()
