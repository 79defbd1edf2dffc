#!/usr/bin/env python3
"""Run public NumPy scripts under `python` and under `fuseline run`, compare their arrays, and time the whole process.

    python benchmarks/public_scripts.py FOLDER [--only NAME,...] [--json OUT] [--mean X --worst Y]
    python benchmarks/public_scripts.py FOLDER --check        one run of each, and no times
    python benchmarks/public_scripts.py FOLDER --reference    NumPy against itself, to check the table
    python benchmarks/public_scripts.py --list                the scripts, and the checkouts that they need

FOLDER holds a checkout of each repository of public_table.py, named OWNER+NAME. A script is run as published, but for
the changes in that table, a fixed seed, no window and a line that saves arrays. The scripts import Matplotlib,
NetworkX, Numba, pandas, scikit-learn, SciPy and tqdm. A cold run starts with no kernels on disk; a warm run follows it.

Arrays must have NumPy's dtype and shape. Integers must be equal, and so must NaNs and infinities. Other floats may
differ by rounding. The frames of an animation are compared too. The exit code is 0 if every script is right and the
warm runs meet --mean and --worst.
"""

import argparse
import ast
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image, ImageSequence
from public_table import COMMITS, SCRIPTS

FUSELINE = ("-m", "fuseline", "run")
ARRAYS, FRAMES = "saved_arrays.npz", "saved_frames.tiff"
# By bytes in a float. Each leaves a script's thousands of steps room to gather rounding errors.
TOLERANCES = {2: 1e-2, 4: 1e-4, 8: 1e-10}
# Rounding can move a pixel to the next colour of a map, or move an edge. A stale or blank picture changes far more.
COLOUR_LEVELS, CHANGED_PIXELS = 8, 1e-4


class RunError(Exception):
    """A script did not run to its end."""


def statements(text):
    return ast.parse(text).body


class Edit(ast.NodeTransformer):
    """Applies a script's `skip`, `settings`, `frames` and `within`, and keeps what found no place to apply."""

    def __init__(self, script):
        self.script, self.settings = script, dict(script.settings)
        self.frames = script.frames
        self.save = statements(f"import numpy\nnumpy.savez({ARRAYS!r}, {script.saved})")

    def visit(self, node):
        if isinstance(node, ast.Expr | ast.Assign | ast.Import | ast.ImportFrom):
            text = ast.unparse(node)
            if any(part in text for part in (*self.script.skip, "plt.pause(")):
                return ast.Pass()
            if isinstance(node, ast.Assign) and self.frames and "FuncAnimation(" in text:
                return self.play(node)
        constant = isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant | ast.Tuple | ast.List)
        if constant and (name := ast.unparse(node.targets[0])) in self.settings:
            node.value = ast.parse(repr(self.settings.pop(name)), mode="eval").body
        self.generic_visit(node)
        if isinstance(node, ast.FunctionDef) and node.name == self.script.within:
            end = len(node.body) - isinstance(node.body[-1], ast.Return)
            node.body[end:end], self.save = self.save, []
        return node

    def play(self, node):
        """Gives the animation a length, and has Matplotlib draw it into a file that loses no colours."""
        length, self.frames = ast.keyword("frames", ast.Constant(self.frames)), 0
        node.value.keywords = [*(keyword for keyword in node.value.keywords if keyword.arg != "frames"), length]
        return [node, *statements(f"{ast.unparse(node.targets[0])}.save({FRAMES!r}, writer='pillow', dpi=60)")]


def edited_source(root, script):
    text = (root / script.path).read_text(encoding="utf-8")
    if script.cells:
        cells = ["".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
        text = "\n".join(line for n in script.cells for line in cells[n].splitlines() if not line.startswith("%"))
    unused = [old for old in script.replace if old not in text]
    for old, new in script.replace.items():
        text = text.replace(old, new)
    edit = Edit(script)
    tree = edit.visit(ast.parse(text))
    unused += [*edit.settings, *["FuncAnimation"] * bool(edit.frames)]
    unused += [script.within] * bool(script.within and edit.save)
    if unused:
        raise RunError(f"{script.path} has no {', '.join(unused)}; check out commit {COMMITS[script.checkout]}")
    future = [node for node in tree.body if isinstance(node, ast.ImportFrom) and node.module == "__future__"]
    body = [node for node in tree.body if node not in future]
    ending = statements("if __name__ == '__main__': pass")  # A spawned worker imports the script again.
    ending[0].body += statements(script.then) + edit.save
    tree.body = future + statements(f"import numpy\nnumpy.random.seed(1)\n{script.first}") + body + ending
    return ast.unparse(ast.fix_missing_locations(tree))


def lay_out(root, script, place):
    (place / "script.py").write_text(edited_source(root, script), encoding="utf-8")
    for source in (root / script.checkout / path for path in script.beside):
        (shutil.copytree if source.is_dir() else shutil.copy)(source, place / source.name)


def end_with_workers(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def run(place, launcher, script, limit):
    """Returns the seconds that the process took, and what it saved, by name."""
    # Both sides get what a user has: BLAS with all its threads, and bytecode on disk.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("OPENBLAS_NUM_THREADS", "PYTHONDONTWRITE"))}
    env |= {"MPLBACKEND": "Agg", "FUSELINE_CACHE_DIR": str(place / "cache")}
    for name in ARRAYS, FRAMES:
        (place / name).unlink(missing_ok=True)
    who, errors = "fuseline" if launcher else "NumPy", place / "errors.txt"
    command = [sys.executable, *launcher, "script.py", *script.arguments]
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    start = time.perf_counter()
    with errors.open("w") as file, subprocess.Popen(command, cwd=place, env=env, stderr=file, **quiet) as process:
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            end_with_workers(process)
            raise RunError(f"{who} took more than {limit} s") from None
    seconds = time.perf_counter() - start
    if process.returncode or not (place / ARRAYS).exists():
        raise RunError(f"{who} exited with {process.returncode}: {first_error(errors.read_text(errors='replace'))}")
    with np.load(place / ARRAYS) as file:
        saved = dict(zip(script.names, file.values(), strict=True))
    if script.frames:
        with Image.open(place / FRAMES) as film:
            saved[FRAMES] = np.stack([frame.convert("RGB") for frame in ImageSequence.Iterator(film)])
    return seconds, saved


def first_error(text):
    """Returns the line that names the first exception, which is the cause of any later one, or else the last line."""
    _, traceback, rest = text.partition("Traceback (most recent call last):")
    lines = rest.splitlines() if traceback else reversed(text.splitlines())
    return next((line for line in lines if line and not line.startswith(" ")), "no message")[:200]


def difference(got, wanted, tolerance=None):
    """Says how an array differs from NumPy's, or returns None if it does not."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return f"is {got.dtype}{list(got.shape)}, and NumPy's is {wanted.dtype}{list(wanted.shape)}"
    if wanted.dtype.kind not in "fc":
        return f"differs in {count} of {wanted.size} elements" if (count := np.count_nonzero(got != wanted)) else None
    finite = np.isfinite(wanted)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return "has other NaNs or infinities"
    if np.array_equal(got[finite], wanted[finite]):
        return None
    tolerance = tolerance or TOLERANCES[wanted.real.itemsize]
    got, wanted = (array[finite].astype(np.result_type(array, np.float64)) for array in (got, wanted))
    # An element near zero comes from cancellation, so its error is measured against the array's mean size as well.
    with np.errstate(all="ignore"):
        error = np.max(np.abs(got - wanted) / (np.abs(wanted) + np.abs(wanted).mean()))
    return None if error <= tolerance else f"is off by {error:.1e}, where {tolerance:.0e} is allowed"


def frames_difference(got, wanted):
    if got.shape != wanted.shape:
        return f"have the shape {got.shape}, and NumPy's have {wanted.shape}"
    changed = (np.abs(got.astype(np.int16) - wanted).max(axis=-1) > COLOUR_LEVELS).mean(axis=(1, 2)).max()
    return f"differ in up to {changed:.2%} of their pixels" if changed > CHANGED_PIXELS else None


def differences(got, wanted, script):
    found = {name: difference(got[name], wanted[name], script.tolerance) for name in script.names}
    if script.frames:
        found["the frames"] = frames_difference(got[FRAMES], wanted[FRAMES])
    return [f"{name} {how}" for name, how in found.items() if how]


def measure(args, script, place):
    """Returns a script's row of results. Every run is compared with NumPy's, the cold one too."""
    try:
        lay_out(args.root, script, place)
        base, wanted = run(place, (), script, args.limit)
        launchers = [()] if args.reference else [FUSELINE] * (1 if args.check else 2)
        runs = [run(place, launcher, script, args.limit) for launcher in launchers]
    except (RunError, OSError) as error:
        return {"right": False, "problem": f"FAILED: {error}"}
    wrong = next(filter(None, (differences(got, wanted, script) for _, got in runs)), None)
    row = {"right": False, "problem": f"WRONG: {'; '.join(wrong)}"} if wrong else {"right": True}
    return row if len(runs) == 1 else row | {"numpy_s": base, "cold_s": runs[0][0], "warm_s": runs[1][0]}


def describe(row):
    verdict = row.get("problem", "right")
    if "numpy_s" not in row:
        return verdict
    base = row["numpy_s"]
    return f"{base:5.1f} s  cold {base / row['cold_s']:5.2f}x  warm {base / row['warm_s']:5.2f}x  {verdict}"


def summarise(rows, args):
    """Prints the last line, and returns whether the goals are met. Only right results count towards a speed."""
    right = [row for row in rows.values() if row["right"]]
    line, met = f"{len(right)} of {len(rows)} right", len(right) == len(rows)
    if timed := [row for row in right if "numpy_s" in row]:
        cold, warm = ([row["numpy_s"] / row[key] for row in timed] for key in ("cold_s", "warm_s"))
        mean = statistics.geometric_mean(warm)
        line += f"; warm {mean:.2f}x NumPy (goal {args.mean}), worst {min(warm):.2f}x (goal {args.worst})"
        line += f"; cold {statistics.geometric_mean(cold):.2f}x, worst {min(cold):.2f}x"
        met = met and mean >= args.mean and min(warm) >= args.worst
    print(line)
    return met


def source_of(checkout):
    return f"{checkout}: https://github.com/{checkout.replace('+', '/')} at {COMMITS[checkout]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("root", nargs="?", type=lambda text: Path(text).resolve(), help="the folder of checkouts")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="compare one run with NumPy's, and give no times")
    mode.add_argument("--reference", action="store_true", help="compare two runs on NumPy")
    mode.add_argument("--list", action="store_true", help="print the scripts and their sources")
    parser.add_argument("--only", type=lambda text: text.split(","), default=list(SCRIPTS), help="scripts")
    parser.add_argument("--limit", type=int, default=120, help="seconds for a run")
    parser.add_argument("--json", type=Path, help="a file for the results")
    parser.add_argument("--keep", type=Path, help="a folder that keeps each edited script and its last run's errors")
    parser.add_argument("--mean", type=float, default=0, help="least mean ratio of a warm run to NumPy")
    parser.add_argument("--worst", type=float, default=0, help="least ratio of any warm run to NumPy")
    args = parser.parse_args()
    if unknown := [name for name in args.only if name not in SCRIPTS]:
        parser.error(f"there is no script named {', '.join(unknown)}; --list shows the names")
    checkouts = sorted({SCRIPTS[name].checkout for name in args.only}, key=str.lower)
    if args.list:
        print(*(f"{name:20}{SCRIPTS[name].about}" for name in args.only), "", *map(source_of, checkouts), sep="\n")
        return 0
    if args.root is None:
        parser.error("give the folder of checkouts; --list shows which it needs")
    if missing := [source_of(checkout) for checkout in checkouts if not (args.root / checkout).is_dir()]:
        parser.error("\n".join([f"{args.root} lacks these checkouts:", *missing]))
    if (args.check or args.reference) and (args.mean or args.worst):
        parser.error("--mean and --worst need times, which --check and --reference do not take")

    rows = {}
    for name in args.only:
        with tempfile.TemporaryDirectory() as place:
            rows[name] = measure(args, SCRIPTS[name], Path(place))
            if args.keep:
                shutil.copytree(place, args.keep / name, ignore=shutil.ignore_patterns("cache"), dirs_exist_ok=True)
        print(f"{name:20}{describe(rows[name])}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    return 0 if summarise(rows, args) else 1


if __name__ == "__main__":
    sys.exit(main())
