"""Write docs/functions.md from the namespace itself: python scripts/list_functions.py"""

import textwrap
from pathlib import Path

import numpy as np

import fuseline.numpy as fnp
from fuseline.numpy.core import products, ufuncs
from fuseline.numpy.dispatch import registry
from fuseline.numpy.random import _generators

PAGE = Path(__file__).resolve().parent.parent / "docs" / "functions.md"
OWNERS = {
    "numpy": (np, fnp),
    "numpy.ndarray": (np.ndarray, fnp.ndarray),
    "numpy.ufunc": (np.add, fnp.add),
    "numpy.linalg": (np.linalg, fnp.linalg),
    "numpy.fft": (np.fft, fnp.fft),
    "numpy.random": (np.random, fnp.random),
    "numpy.random.Generator": (np.random.Generator, fnp.random.Generator),
    "numpy.lib.stride_tricks": (np.lib.stride_tricks, fnp.lib.stride_tricks),
}
READING = ("dump", "dumps", "item", "tobytes", "tofile", "tolist")
NO_VALUES = ("default_rng", "get_state", "seed", "set_state", "spawn")
INTRODUCTION = """# Functions

This page lists where each NumPy function runs, so that you can tell whether fuseline accelerates it.
`python scripts/list_functions.py` generates the page from the code.

| Runs on | Meaning |
| --- | --- |
| device | It runs on the GPU or in compiled CPU code, or returns a view |
| host | NumPy runs it, and the call counts as a [host fallback](laziness.md#host-fallback) |
| input and output | NumPy reads or writes the values. This does not count as a fallback |
| no values | It deals with dtypes, shapes, state or settings, and not with an array's values |

A function marked "device" still falls back for a call that has no kernel, such as one with strings or a rare
option. So do `fft` and the factorisations of `linalg` on GPUs other than NVIDIA's.

For `numpy.random`, the lists apply with `random_stream="fuseline"`. By default
[fewer functions have kernels](random.md#numpys-stream). A draw that NumPy makes does not count as a fallback.
"""


def _ufunc_is_recorded(real, ours):
    special = (np.divmod, np.matmul, *ufuncs.SEVERAL_STEPS, *getattr(products, "GENERALIZED", ()))
    return ours._op is not None or real in special


def place_of(owner, name):
    """None for what is no function, or is not in this version of NumPy."""
    real = getattr(OWNERS[owner][0], name, None)
    if not callable(real) or isinstance(real, type):
        return None
    ours = getattr(OWNERS[owner][1], name)
    if ours is real or (owner.startswith("numpy.random") and name in NO_VALUES) or name == "resolve_dtypes":
        return "no values"
    if isinstance(real, np.ufunc):
        return "device" if _ufunc_is_recorded(real, ours) else "host"
    if owner.startswith("numpy.random"):
        draws = _generators._METHODS if owner.endswith("Generator") else _generators._LEGACY_METHODS
        return "device" if name in draws or name in ("ranf", "sample") else "host"
    if owner == "numpy.ndarray" and name in READING:
        return "input and output"
    if owner == "numpy.ndarray" and (ours := vars(fnp.ndarray)[name]).__code__.co_name == "from_a_topic":
        return "device" if registry.member(f"ndarray.{name}") else "host"
    return getattr(ours, "runs_on", "device")


def places(owner):
    real = OWNERS[owner][0]
    names = getattr(real, "__all__", None) or dir(real)
    found = {name: place_of(owner, name) for name in sorted(names) if not name.startswith("_")}
    return {name: place for name, place in found.items() if place}


def page():
    parts = [INTRODUCTION]
    for owner in OWNERS:
        found, rows = places(owner), [f"## `{owner}`", "", "| Runs on | Functions |", "| --- | --- |"]
        for place in ("device", "host", "input and output", "no values"):
            listed = " ".join(f"`{name}`" for name in found if found[name] == place)
            rows += [f"| {place} | {line} |" for line in textwrap.wrap(listed, 100)]
        parts.append("\n".join(rows) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
