#!/usr/bin/env python3
"""Time single calls of NumPy's functions, each waited for, against CuPy, or on the CPU against NumPy.

    python benchmarks/functions.py --scale gpu --jobs 12
    python benchmarks/functions.py --scale cpu --only 'sort|median' --dtype float32 --layout strided

The calls are in function_table.py. A figure is the peer's best time over ours, with default settings and the inputs on
the device. Results are checked against the peer's. `--jobs` first fills both disk caches from that many processes.
With float32 the integers are int32. In the strided layout a vector is every other element of a longer one, and a matrix
or a stack is in Fortran's order.
"""

import argparse
import json
import math
import multiprocessing
import re
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy

from function_table import CALLS

SIZES = {"cpu": [30_000, 4_000_000], "gpu": [30_000, 1_000_000, 25_000_000]}
SECONDS, CHECKED = 0.015, 2000  # for the repeats of one call, and the elements at each end of a result
UNORDERED = ("partition", "eig", "svd", "qr")  # Their results are not unique.


class Form(NamedTuple):
    dtype: str
    layout: str


@cache
def inputs(n, dtype):
    rng, m = numpy.random.default_rng(0), math.isqrt(n)
    x, y = rng.uniform(0.1, 0.9, (2, n)).astype(dtype)
    i, j = rng.integers(1, 1000, (2, n)).astype(dtype.replace("float", "int"))
    side = min(m, 1000)
    named = {"x": x, "y": y, "w": y, "i": i, "j": j, "b": x < 0.5, "z": x + 1j * y}
    named |= {name.upper(): array[: m * m].reshape(m, m) for name, array in named.items() if name != "j"}
    corner = named["X"][:side, :side]
    named |= {"p": rng.permutation(n), "s": numpy.linspace(0, 1, n, dtype=dtype), "k": numpy.sort(x[:1000]), "v": y[:m]}
    named |= {
        "V": x[: n // 3 * 3].reshape(-1, 3),
        "S": x[: n // 9 * 9].reshape(-1, 3, 3) + 3 * numpy.eye(3, dtype=dtype),
    }
    named |= {"R": (corner + corner.T) / side + 2 * numpy.eye(side, dtype=dtype), "r": y[:side]}
    return named | {"gaps": numpy.where(numpy.arange(n) % 100 == 7, numpy.nan, x)}


@cache
def system(name, gpu):
    """Its array module, its special functions, a wait, and a copy to the host."""
    warnings.simplefilter("ignore")
    import scipy.special

    if name == "ours":
        import fuseline as fl

        fl.configure(device="cuda" if gpu else "cpu")
        return fl.numpy, scipy.special, lambda arrays: (fl.evaluate(arrays), fl.synchronize()), numpy.array
    if not gpu:
        return numpy, scipy.special, len, numpy.array
    import cupy
    import cupyx.scipy.special

    device = cupy.cuda.Device()
    return cupy, cupyx.scipy.special, lambda arrays: device.synchronize(), cupy.asnumpy


@cache
def namespace(name, gpu, n, form):
    xp, special, wait, _ = system(name, gpu)

    def placed(array):
        return xp.array(array).to_device("cuda") if name == "ours" and gpu else xp.array(array)

    def strided(array):
        return placed(array.repeat(2))[::2] if array.ndim == 1 else placed(array.T.copy()).T

    arrays = {key: (strided if form.layout == "strided" else placed)(x) for key, x in inputs(n, form.dtype).items()}
    wait(list(arrays.values()))
    return arrays | {"np": xp, "special": special, "n": n, "m": math.isqrt(n)}


def measure(name, gpu, n, form, call, repeats=True):
    """The best time, and both ends of each result."""
    (xp, _, wait, get), names = system(name, gpu), namespace(name, gpu, n, form)
    function, written = eval(f"lambda: {call}", names), [names[key] for key in "wW" if re.search(rf"\b{key}\b", call)]
    for array, source in zip(written, [names["y" if array.ndim == 1 else "Y"] for array in written], strict=True):
        array[...] = source
    times, ends = [], None
    while len(times) < 1 + repeats or (repeats and len(times) < 30 and (sum(times[1:]) < SECONDS or len(times) < 6)):
        start, result = time.perf_counter(), function()
        wait(results := written or (list(result) if isinstance(result, tuple | list) else [result]))
        times.append(time.perf_counter() - start)
        if ends is None:
            flat = [xp.ravel(xp.asarray(each)) for each in results]
            ends = [numpy.concatenate([get(each[:CHECKED]), get(each[-CHECKED:])]) for each in flat]
        result = results = flat = None
        if times[-1] > 30 * SECONDS and (len(times) > 1 or times[0] > 3):
            break
    return min(times), ends


def fill_caches(gpu, sizes, form, calls):
    for call in calls:
        for name, n in [("peer", sizes[0]), *(("ours", n) for n in sizes)]:
            try:
                if measure(name, gpu, n, form, call, repeats=False)[0] > 2:
                    break
            except Exception:  # The timed run reports it.
                continue


def agree(got, wanted, dtype):
    tolerance = 1e-7 if dtype == "float64" else 2e-3
    close = partial(numpy.allclose, rtol=tolerance, atol=tolerance, equal_nan=True)
    return len(got) == len(wanted) and all(a.shape == b.shape and close(a, b) for a, b in zip(got, wanted, strict=True))


def compare(gpu, n, form, call):
    """Microseconds for the peer and for us, or what went wrong."""
    try:
        idle = time.perf_counter() - time.process_time()
        theirs, wanted = measure("peer", gpu, n, form, call)
    except Exception:
        return "no peer"
    if not gpu and time.perf_counter() - time.process_time() < idle - 1e-3:
        time.sleep(0.15)  # The threads of BLAS spin for a while, and would take the cores from ours.
    try:
        ours, got = measure("ours", gpu, n, form, call)
    except Exception as error:
        return f"FAILED: {error!r:.100}"
    is_right = any(word in call for word in UNORDERED) or agree(got, wanted, form.dtype)
    return [1e6 * theirs, 1e6 * ours] if is_right else "DIFFERS"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scale", choices=SIZES, default="cpu")
    parser.add_argument("--sizes", type=lambda text: [int(float(word)) for word in text.split(",")])
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--layout", choices=["dense", "strided"], default="dense")
    parser.add_argument("--only", default="", help="a regular expression")
    parser.add_argument("--jobs", type=int, default=0)
    parser.add_argument("--worst", type=int, default=25, help="calls to list for each size")
    parser.add_argument("--json", type=Path, help="a file for all the figures")
    args = parser.parse_args()
    gpu, sizes, figures = args.scale == "gpu", args.sizes or SIZES[args.scale], {}
    calls, form = [call for call in CALLS if re.search(args.only, call)], Form(args.dtype, args.layout)
    if args.jobs:
        with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
            shares = [calls[first :: args.jobs] for first in range(args.jobs)]
            list(pool.map(partial(fill_caches, gpu, sizes[:2], form), shares))
    for n in sizes:
        rows = figures[n] = {call: compare(gpu, n, form, call) for call in calls}
        ratios = {call: row[0] / row[1] for call, row in rows.items() if type(row) is list}
        print(f"{n:,} elements: {statistics.geometric_mean(ratios.values()):.2f}x the peer over {len(ratios)} calls")
        for call in sorted(ratios, key=ratios.get)[: args.worst]:
            print(f"{ratios[call]:8.2f}x {rows[call][0]:10.0f} {rows[call][1]:10.0f} µs  {call}")
        print(
            *(f"  {call}: {row}\n" for call, row in rows.items() if row != "no peer" and call not in ratios), flush=True
        )
        if args.json:
            args.json.write_text(json.dumps(figures, indent=1))
        inputs.cache_clear()
        namespace.cache_clear()
    return int(any(row != "no peer" and type(row) is str for rows in figures.values() for row in rows.values()))


if __name__ == "__main__":
    raise SystemExit(main())
