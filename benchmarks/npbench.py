#!/usr/bin/env python3
"""Time NPBench's programs on fuseline and on the suite's own ports for other systems, in one run.

    python benchmarks/npbench.py CHECKOUT --preset M --systems numpy,numba,fuseline --json OUT

CHECKOUT is a clone of spcl/npbench. fuseline gets the NumPy text unchanged, through `fuseline run`; the peers get
the versions that were ported to them by hand, and the best variant counts. Every result is checked against NumPy's.
A figure is the best call after the first, with inputs on the device. Each runs in a process of its own;
with --jobs the processes start side by side and take turns to call.

The exit code is 0 if fuseline gives NumPy's result for every program and meets --mean and --worst.
"""

import argparse
import json
import os
import pickle
import signal
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

# Half of the suite. The other half is a check on generality: leave it unread and untimed.
DEVELOPMENT = """
arc_distance atax azimint_naive cavity_flow cholesky contour_integral conv2d_bias covariance crc16 durbin
floyd_warshall gemm gemver go_fast heat_3d jacobi_2d k2mm lu mandelbrot1 mlp resnet seidel_2d softmax spmv symm syrk
vadv
"""
HARNESS = """
import copy, fcntl, pickle, signal, sys, time
{setup}
import program
data, info = pickle.load(open("../inputs", "rb"))
function = wrap(getattr(program, info["func_name"]))
wait([put(pickle.load(open("../../probe", "rb")))])
turn = open("../../turn", "w")
fcntl.flock(turn, fcntl.LOCK_EX)
times = []
while len(times) < 2 or (len(times) < 20 and time.perf_counter() < enough):
    signal.alarm({limit} * (1 if times else {patience}))
    args = [put(data[a]) if a in info["array_args"] else copy.copy(data[a]) for a in info["input_args"]]
    wait(args)
    start = time.perf_counter()
    out = function(*args)
    out = [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
    out += [args[info["input_args"].index(a)] for a in info["output_args"] if a in info["input_args"]]
    wait(out)
    times.append(time.perf_counter() - start)
    if len(times) == 1:
        enough = time.perf_counter() + 1.5
    if times[0] > {limit} / 2 and {patience} == 1:
        break
signal.alarm(0)
out = [get(a) for a in out]
turn.close()
pickle.dump((times, out), open("result", "wb"))
"""
HOST = "import numpy as np\nput = np.array\nget = np.asarray\nwait = wrap = lambda x: x\n"
OURS = HOST + "import fuseline as fl\nwait = lambda arrays: fl.synchronize()\n"
SETUPS = {  # system: the files that it may run, and how it moves and awaits arrays
    "numpy": ("numpy", HOST),
    "fuseline": ("numpy", OURS),
    "fuseline-jit": ("numpy", OURS + "wrap = fl.jit\n"),
    "numba": ("numba_n*", HOST),
    "dace": (
        "dace",
        HOST + "from dace.transformation.auto.auto_optimize import auto_optimize\nimport dace\n"
        "def wrap(f):\n"
        "    built = auto_optimize(f.to_sdfg(simplify=True), dace.DeviceType.CPU).compile()\n"
        "    sizes = {k: data[k] for k in map(str, built.sdfg.free_symbols) if k in data}\n"
        "    given = lambda args: [a for name, a in zip(info['input_args'], args) if name not in sizes]\n"
        "    return lambda *args: built(**(sizes | dict(zip(f.argnames, given(args)))))\n",
    ),
    "cupy": (
        "cupy",
        "import cupy\nput = cupy.array\nget = cupy.asnumpy\nwrap = lambda f: f\n"
        "wait = lambda arrays: cupy.cuda.Device().synchronize()\n",
    ),
    "jax": (
        "jax",
        "import jax, numpy\njax.config.update('jax_enable_x64', True)\n"
        "jax.config.update('jax_default_matmul_precision', 'highest')\n"
        "put = jax.numpy.array\nget = numpy.asarray\nwait = jax.block_until_ready\nwrap = lambda f: f\n",
    ),
}
COMPILERS = {"numba", "dace", "jax", "fuseline", "fuseline-jit"}  # a first call may be slow


def prepare(root, preset, name, folder):
    """Write a program's inputs to `folder`, and return the path that its variants' names start with."""
    info = json.loads((root / "bench_info" / f"{name}.json").read_text())["benchmark"]
    stem = root / "npbench/benchmarks" / info["relative_path"] / info["module_name"]
    data = dict(info["parameters"][preset])
    if init := info.get("init"):
        scope = {}
        exec(Path(f"{stem}.py").read_text(), scope)
        made = scope[init["func_name"]](*(data[a] for a in init["input_args"]))
        data |= dict(zip(init["output_args"], made if len(init["output_args"]) > 1 else [made], strict=True))
    folder.mkdir()
    (folder / "inputs").write_bytes(pickle.dumps((data, info)))
    return stem


def attempt(folder, source, system, limit):
    """Return the times and outputs of one variant, or why there are none."""
    place = folder / f"{system}-{source.stem}"
    place.mkdir()
    (place / "program.py").write_text(source.read_text())
    patience = 3 if system in COMPILERS else 1
    (place / "main.py").write_text(HARNESS.format(setup=SETUPS[system][1], limit=limit, patience=patience))
    launcher = ["-m", "fuseline", "run"] if system.startswith("fuseline") else []
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    try:
        command = [sys.executable, *launcher, "main.py"]
        done = subprocess.run(command, cwd=place, env=env, capture_output=True, text=True, timeout=max(120, 30 * limit))
    except subprocess.TimeoutExpired:
        return "too slow"
    if done.returncode == -signal.SIGALRM:
        return "too slow"
    if done.returncode:
        return (done.stderr.strip().splitlines() or ["crashed"])[-1][:160]
    result = pickle.loads((place / "result").read_bytes())
    (place / "result").unlink()
    return result


def same(got, wanted, exactly_typed):
    """The tolerances follow NPBench's own check, since its programs include float32 and long recurrences."""

    def close(g, w):
        if g.shape != w.shape or (exactly_typed and g.dtype != w.dtype):
            return False
        return np.allclose(g, w, 1e-5, 1e-8, True) or np.linalg.norm(g - w) < 1e-4 * np.linalg.norm(w)

    got, wanted = [np.asarray(a) for a in got], [np.asarray(a) for a in wanted]
    if exactly_typed:
        return len(got) == len(wanted) and all(map(close, got, wanted))
    return any(close(g, w) for g in got for w in wanted)  # ports return what NumPy's text writes in place


def row(args, work, name):
    """Time one program on every system, and print its line of the table."""
    stem, figures, wanted = prepare(args.root, args.preset, name, work / name), {}, None
    for system in ["numpy", *(s for s in args.systems if s != "numpy")]:
        figures[system] = {"failed": "no port"}
        for source in sorted(stem.parent.glob(f"{stem.name}_{SETUPS[system][0]}.py")):
            result = attempt(work / name, source, system, max(args.limit, 30) if system == "numpy" else args.limit)
            if system == "numpy" and not isinstance(result, str):
                wanted = result[1]
            elif not isinstance(result, str) and wanted and not same(result[1], wanted, system.startswith("fuseline")):
                result = "wrong"
            if isinstance(result, str):
                figures[system] = figures[system] if "ms" in figures[system] else {"failed": result}
            elif (ms := 1e3 * min(result[0][1:] or result[0])) < figures[system].get("ms", float("inf")):
                figures[system] = {"ms": ms, "first_ms": 1e3 * result[0][0]}
    (work / name / "inputs").unlink()
    cells = (f"{f['ms']:.2f} ({f['first_ms']:.0f})" if "ms" in f else f["failed"][:17] for f in figures.values())
    print(f"{name:26}" + "".join(f"{cell:>19}" for cell in cells), flush=True)
    return figures


def ratios(rows, system, peers):
    """Return each program's speed on `system` against its fastest peer, where both have a figure."""
    best = {name: min((r[p]["ms"] for p in peers if "ms" in r.get(p, {})), default=None) for name, r in rows.items()}
    return {name: best[name] / r[system]["ms"] for name, r in rows.items() if best[name] and "ms" in r[system]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", type=lambda text: Path(text).resolve(), help="a checkout of spcl/npbench")
    parser.add_argument("--preset", default="M", choices=["S", "M", "L", "paper"], help="NPBench's size of the inputs")
    parser.add_argument("--systems", type=lambda text: text.split(","), default=["fuseline"], help=", ".join(SETUPS))
    parser.add_argument("--only", type=lambda text: text.split(","), default=DEVELOPMENT.split(), help="programs")
    parser.add_argument("--limit", type=int, default=20, help="seconds for a call")
    parser.add_argument("--jobs", type=int, default=1, help="programs to prepare at once")
    parser.add_argument("--json", help="a file for the figures")
    parser.add_argument("--mean", type=float, default=0, help="least mean ratio to each program's fastest peer")
    parser.add_argument("--worst", type=float, default=0, help="least ratio to NumPy")
    args = parser.parse_args()
    if not (args.root / "bench_info").is_dir():
        parser.error(f"{args.root} is not a checkout of https://github.com/spcl/npbench")
    if unknown := [name for name in args.only if not (args.root / "bench_info" / f"{name}.json").exists()]:
        parser.error(f"NPBench has no program named {', '.join(unknown)}")
    if unknown := [system for system in args.systems if system not in SETUPS]:
        parser.error(f"there is no system named {', '.join(unknown)}; choose from {', '.join(SETUPS)}")
    rows = {}
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(args.jobs) as pool:
        Path(work, "probe").write_bytes(pickle.dumps(np.ones(1 << 20)))
        print(f"{'ms (first call)':26}" + "".join(f"{s:>19}" for s in dict.fromkeys(["numpy", *args.systems])))

        def keep(name):
            rows[name] = row(args, Path(work), name)
            if args.json:
                Path(args.json).write_text(json.dumps(dict(sorted(rows.items())), indent=1))

        list(pool.map(keep, args.only))
    ours = next((system for system in ("fuseline", "fuseline-jit") if system in args.systems), None)
    if ours is None:
        return 0
    peers = list(dict.fromkeys(["numpy", *(s for s in args.systems if not s.startswith("fuseline"))]))
    to_numpy, to_best = ratios(rows, ours, ["numpy"]), ratios(rows, ours, peers)
    if not to_numpy:
        print(f"0 of {len(rows)} right")
        return 1
    mean, worst = statistics.geometric_mean(to_best.values()), min(to_numpy.values())
    print(
        f"{len(to_numpy)} of {len(rows)} right; {statistics.geometric_mean(to_numpy.values()):.2f}x NumPy, "
        f"worst {worst:.2f}x (goal {args.worst}); {mean:.2f}x the fastest of {'/'.join(peers)} (goal {args.mean})"
    )
    return int(len(to_numpy) < len(rows) or mean < args.mean or worst < args.worst)


if __name__ == "__main__":
    sys.exit(main())
