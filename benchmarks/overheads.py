"""What fuseline costs apart from its kernels: recording, importing, compiling again, and the log's memory.

python benchmarks/overheads.py
"""

import gc
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import psutil

import fuseline as fl
import fuseline.numpy as xp

SECOND_PROCESS = """
import fuseline as fl, fuseline.numpy as xp, workloads
for case in workloads.CASES.values():
    fl.evaluate(case.run(xp, *map(xp.array, case.inputs("tiny"))))
print(fl.stats().compiles)
"""
IMPORT = "import time, numpy; t = time.perf_counter(); import fuseline.numpy; print(time.perf_counter() - t)"


def python(code, **variables):
    options = {"cwd": os.path.dirname(os.path.abspath(__file__)), "env": os.environ | variables}
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True, **options).stdout


def microseconds(operation, *operands):
    """The best of many batches, each short enough that the log is not flushed inside it."""
    best = float("inf")
    for _ in range(60):
        fl.synchronize()
        start = time.perf_counter()
        for _ in range(500):
            operation(*operands)
        best = min(best, (time.perf_counter() - start) / 500)
    return best * 1e6


def recording():
    operations = {
        "a + b": lambda xp, a, b: a + b,
        "a * 2.0": lambda xp, a, b: a * 2.0,
        "exp(a)": lambda xp, a, b: xp.exp(a),
        "a[1:-1, 2:]": lambda xp, a, b: a[1:-1, 2:],
        "a.sum(1)": lambda xp, a, b: a.sum(1),
        "a += b": lambda xp, a, b: a.__iadd__(b),
    }
    ours, theirs = [xp.array(np.ones((128, 128))) for _ in "ab"], [np.ones((2, 2)) for _ in "ab"]
    runs = {"recording": (xp, *ours), "on 2 x 2": (xp, *map(xp.array, theirs)), "NumPy on 2 x 2": (np, *theirs)}
    print(f"{'microseconds':14}" + "".join(f"{label:>16}" for label in runs))
    for name, operation in operations.items():
        print(f"{name:14}" + "".join(f"{microseconds(operation, *run):16.2f}" for run in runs.values()))


def unobserved():
    x, resident = xp.zeros(8192, np.int32), []
    for _ in range(10):
        for _ in range(100_000):
            x = x + 1
        gc.collect()
        resident.append(psutil.Process().memory_info().rss / 2**20)
    assert (np.asarray(x) == 1_000_000).all()
    print(
        f"resident memory after 100,000 and 1,000,000 unobserved operations: {resident[0]:.1f}, {resident[-1]:.1f} MiB"
    )


def main():
    print(f"device: {fl.devices()[0].name if fl.get_config().device == 'auto' else fl.get_config().device}")
    recording()
    print(f"import beyond NumPy's: {min(float(python(IMPORT)) for _ in range(5)):.3f} s")
    with tempfile.TemporaryDirectory() as folder:
        counts = [
            int(python(SECOND_PROCESS, FUSELINE_CACHE_DIR=folder, FUSELINE_MIN_GPU_ELEMENTS="0")) for _ in range(2)
        ]
    print(f"kernels compiled for the ten programs by a first and a second process: {counts[0]}, {counts[1]}")
    unobserved()


if __name__ == "__main__":
    main()
