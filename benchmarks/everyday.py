#!/usr/bin/env python3
"""Time the twenty programs in programs/ on this project and a peer, in one run.

    python benchmarks/everyday.py --scale cpu
    python benchmarks/everyday.py --scale cpu --systems numpy,fuseline-run
    python benchmarks/everyday.py --scale gpu
    python benchmarks/everyday.py --scale large

A figure is the wall-clock time of one call with default settings, inputs already on the device, ended by
evaluating the results and synchronising: the median of the later half of three to sixteen calls, so that loops
which are compiled only once they have run for a while are done with that. The first call's time is kept beside it.
Ratios are against the first system named. Results are checked against NumPy's,
from the first call and from the last. CuPy takes many seconds over an element loop, so it is timed on its first call
there. `fuseline` is the import, and `fuseline-run` is a process of `fuseline run` for each program.

At the gpu scale, worker processes compute NumPy's answers and fill CuPy's disk cache from the tiny scale, before
anything is timed. So CuPy's first calls compile little, and NumPy's time in the workers is only a guide.

The large scale has the sixteen programs that work on whole arrays, with 4 to 16 times the data, which keeps a GPU
busy. NumPy would take minutes there, so the systems are checked against the first one's results.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from programs import PROGRAMS, placed, require_close

COUNTERS = ("host_fallbacks", "compiles", "plans", "launches")
CUPYS_ERROR = 1e-4  # Its spectrogram was 4e-6 from NumPy's, though all of it is in float64.


@dataclass
class System:
    xp: object
    get: Callable
    wait: Callable  # blocks until the values that it is given are computed
    counters: Callable = dict
    release: Callable = lambda: None  # gives idle memory back, so that two pools do not fill a card


def _numpy(gpu):
    return System(np, np.asarray, lambda values: None)


def _cupy(gpu):
    import cupy

    return System(
        cupy,
        cupy.asnumpy,
        lambda values: cupy.cuda.Device().synchronize(),
        dict,
        cupy.get_default_memory_pool().free_all_blocks,
    )


def _fuseline(gpu):
    import fuseline
    import fuseline.numpy as xp

    fuseline.configure(device="cuda" if gpu else "cpu")
    warnings.simplefilter("ignore", fuseline.HostFallbackWarning)

    def wait(values):
        fuseline.evaluate(*values)
        fuseline.synchronize()

    return System(
        xp,
        np.asarray,
        wait,
        lambda: {name: getattr(fuseline.stats(), name) for name in COUNTERS},
        fuseline.release_memory,
    )


SYSTEMS = {"numpy": _numpy, "cupy": _cupy, "fuseline": _fuseline, "fuseline-run": _numpy}


def reference(name, scale):
    """NumPy's results, and its time in ms."""
    inputs = PROGRAMS[name].inputs(scale)
    start = time.perf_counter()
    return PROGRAMS[name].run(np, *inputs), 1e3 * (time.perf_counter() - start)


def fill_cupys_cache(name):
    with contextlib.suppress(Exception):  # The timed run reports it.
        cupy = _cupy(True).xp
        PROGRAMS[name].run(cupy, *placed(cupy.array, PROGRAMS[name].inputs("tiny")))


def references_in_parallel(names, scale, with_cupy):
    threads = os.environ.get("OPENBLAS_NUM_THREADS")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(min(16, os.cpu_count()), multiprocessing.get_context("spawn")) as pool:
        for name in names if with_cupy else ():
            pool.submit(fill_cupys_cache, name)
        answers = {name: pool.submit(reference, name, scale) for name in names}
    os.environ.pop("OPENBLAS_NUM_THREADS")
    os.environ.update({"OPENBLAS_NUM_THREADS": threads} if threads else {})
    return {name: answer.result() for name, answer in answers.items()}


def measure(system, program, inputs, check, seconds, once):
    """Calls after the first stop at sixteen, or from three when they have taken `seconds`, not counting compiling."""
    inputs = placed(system.xp.array, inputs)
    system.wait([value for value in inputs if isinstance(value, system.xp.ndarray)])

    def call():
        before, start = system.counters(), time.perf_counter()
        results = program.run(system.xp, *inputs)
        system.wait(results)
        ms = 1e3 * (time.perf_counter() - start)
        return ms, results, {name: count - before[name] for name, count in system.counters().items()}

    first, results, counts = call()
    check(list(map(system.get, results)))
    times = []
    while not once and len(times) < 16 and (len(times) < 3 or len(times) * min(times) < 1e3 * seconds):
        del results
        ms, results, counts = call()
        times.append(ms)
    check(list(map(system.get, results)))
    return {"ms": statistics.median(times[len(times) // 2 :] or [first]), "first_ms": first, **counts}


def compare(wanted, tolerance, results):
    """The first results fill an empty `wanted`."""
    wanted += [] if wanted else results
    require_close(results, wanted, tolerance)


def measure_in_a_script(name, inputs, check, seconds, gpu):
    """The results are checked here, where `numpy` is the real one."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "exchange")).write_bytes(pickle.dumps((name, inputs, seconds, gpu)))
        subprocess.run([sys.executable, "-m", "fuseline", "run", __file__, "--exchange", path], check=True)
        figures, calls = pickle.loads(path.read_bytes())
    for results in calls:
        check(results)
    return figures


def be_the_script(path):
    (name, inputs, seconds, gpu), calls = pickle.loads(path.read_bytes()), []
    system = _fuseline(gpu)
    system.get = lambda value: np.array(value).to_numpy()
    figures = measure(system, PROGRAMS[name], inputs, calls.append, seconds, once=False)
    path.write_bytes(pickle.dumps((figures, calls)))


def summarise(results, labels):
    peer, *others = labels
    for label in others:
        ratios = {name: row[peer]["ms"] / row[label]["ms"] for name, row in results.items() if {peer, label} <= {*row}}
        if ratios:
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
            print(f"{label}: {mean:.2f}x {peer}, geometric mean of {len(ratios)} programs", end="; ")
            print(f"the least is {ratios[worst]:.2f}x, on {worst}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=["cpu", "gpu", "large"], default="cpu")
    parser.add_argument("--systems", help="by default numpy,fuseline at the cpu scale and cupy,fuseline at the others")
    parser.add_argument("--cases", help="by default all that have this scale")
    parser.add_argument("--json", help="also write the figures to this file")
    parser.add_argument("--exchange", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.exchange:
        return be_the_script(args.exchange)

    known = [name for name, program in PROGRAMS.items() if args.scale in program.sizes]
    gpu, names = args.scale != "cpu", args.cases.split(",") if args.cases else known
    labels = (args.systems or ("cupy,fuseline" if gpu else "numpy,fuseline")).split(",")
    if unknown := [name for name in names if name not in known] + [name for name in labels if name not in SYSTEMS]:
        parser.error(f"no such program or system: {', '.join(unknown)}")
    in_workers = args.scale == "gpu"
    answers = dict.fromkeys(names if gpu else (), ((), None))
    answers |= references_in_parallel(names, args.scale, "cupy" in labels) if in_workers else {}
    systems = {label: SYSTEMS[label](gpu) for label in labels}

    results, failed = {}, False
    print(f"{'ms (first call)':20}" + "".join(f"{label:>18}" for label in labels) + f"{'ratio':>9}", end="")
    print(
        "".join(f"{name.removeprefix('host_'):>10}" for name in COUNTERS)
        + ("  numpy, in a worker" if in_workers else "")
    )
    for name in names:
        program, row = PROGRAMS[name], results.setdefault(name, {})
        inputs, (wanted, numpy_ms) = program.inputs(args.scale), answers.get(name) or reference(name, args.scale)
        wanted = list(wanted)
        for label, system in systems.items():
            try:
                once = program.by_element and label == "cupy"
                rough = label == "cupy" or args.scale == "large"
                tolerance = max(program.tolerance, CUPYS_ERROR * (rough and name == "spectrogram"))
                check, seconds = partial(compare, wanted, tolerance), 2.0
                if label == "fuseline-run":
                    row[label] = measure_in_a_script(name, inputs, check, seconds, gpu)
                else:
                    row[label] = measure(system, program, inputs, check, seconds, once)
            except Exception as error:
                print(f"{name} on {label}: {error!r:.300}", file=sys.stderr)
                failed = True
            system.release()
        cells = [
            f"{row[label]['ms']:.1f} ({row[label]['first_ms']:.0f})" if label in row else "failed" for label in labels
        ]
        peer, last = row.get(labels[0]), row.get(labels[-1])
        ratio = f"{peer['ms'] / last['ms']:.2f}x" if peer and last else ""
        counts = "".join(f"{row.get(labels[-1], {}).get(counter, ''):>10}" for counter in COUNTERS)
        print(f"{name:20}" + "".join(f"{cell:>18}" for cell in cells) + f"{ratio:>9}{counts}", end="")
        print(f"{numpy_ms:>10.0f}" if in_workers else "", flush=True)
        if args.json:
            with open(args.json, "w") as file:
                json.dump(results, file, indent=1)
    summarise(results, labels)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
