"""Time small programs with loops under `python` and `fuseline run`, and time the compiler beside Numba.

    python benchmarks/loops.py shapes       the programs of programs/shapes.py, best of ten calls in one process
    python benchmarks/loops.py compiling    the first call from an empty cache, less a later call

Each of Numba's and fuseline's figures comes from a new process, in which another loop has been compiled first, so that
neither pays for its imports.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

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


def printed(path, ours, cache):
    command = [sys.executable, *["-m", "fuseline", "run"] * ours, path]
    environment = os.environ | {"FUSELINE_CACHE_DIR": cache, "FUSELINE_DEVICE": "cpu"}
    return json.loads(subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE).stdout)


def shapes():
    with tempfile.TemporaryDirectory() as cache:
        theirs, ours = (printed(SHAPES, each, cache) for each in (False, True))
    print(f"{'':14}{'NumPy, ms':>10}{'fuseline':>10}{'ratio':>9}")
    for name, (seconds, wanted) in theirs.items():
        np.testing.assert_allclose(ours[name][1], wanted, rtol=1e-6)
        print(f"{name:14}{1e3 * seconds:10.1f}{1e3 * ours[name][0]:10.1f}{seconds / ours[name][0]:8.1f}x")


def first_call(body, trips, ours):
    """Seconds for compiling, the process's peak memory in MiB, and the result."""
    decorator = "" if ours else "import numba\n@numba.njit"
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "main.py")).write_text(COMPILING.format(decorator=decorator, body=body, trips=trips))
        return printed(path, ours, folder)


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
