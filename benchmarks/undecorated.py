#!/usr/bin/env python3
"""Time the ten programs of `fuseline bench` as a script's own code under `fuseline run`, against `fl.jit`.

    python benchmarks/undecorated.py --scale gpu

A figure is the best call of the second half of those that fit in `--seconds`, not counting the time to compile.
The two results must agree.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from fuseline.cli.bench import _workloads

SCRIPT = """
import statistics, sys, time
import numpy as np
import fuseline as fl
from workloads import CASES


def best(function, inputs, seconds):
    times = []
    while len(times) < 6 or len(times) * statistics.median(times) < seconds:
        start, result = time.perf_counter(), function(np, *inputs)
        fl.evaluate(result)
        fl.synchronize()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times[len(times) // 2 :]), result[0] if type(result) is tuple else result


ratios = []
for name, case in CASES.items():
    inputs = [np.array(each) for each in case.inputs(sys.argv[1])]
    (plain, got), (jitted, wanted) = (best(f, inputs, float(sys.argv[2])) for f in (case.run, fl.jit(case.run)))
    assert np.linalg.norm(1.0 * got - wanted) <= 1e-3 * np.linalg.norm(1.0 * wanted), name
    ratios.append(plain / jitted)
    print(f"{name:20}{plain:9.3f} ms{jitted:9.3f} ms under jit{ratios[-1]:7.2f}x the time", flush=True)
print(f"{statistics.geometric_mean(ratios):.2f}x the time in the mean, and {max(ratios):.2f}x at worst")
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=["tiny", "cpu", "gpu"], default="cpu")
    parser.add_argument("--seconds", default="0.6")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(_workloads.__file__, Path(folder, "workloads.py"))
        (script := Path(folder, "main.py")).write_text(SCRIPT)
        return subprocess.run([sys.executable, "-m", "fuseline", "run", script, args.scale, args.seconds]).returncode


if __name__ == "__main__":
    sys.exit(main())
