"""For `--compare`: run a program, save the arrays among its globals when it ends, and compare those of two runs.

    python -m fuseline.cli.final_arrays FOLDER PACKAGES ARGUMENTS...

PACKAGES is a JSON list of those to accelerate, or `null` to run the program on NumPy.
"""

import atexit
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from fuseline.arrays.kinds import ARRAYS
from fuseline.interop.programs import Program

_INDEX = "index.json"


def _save(folder: Path, process: int) -> None:
    if os.getpid() == process:
        ended, variables = time.time(), vars(sys.modules["__main__"]).items()
        arrays = {name: x for name, x in variables if type(x) in ARRAYS and not x.dtype.hasobject and name[:2] != "__"}
        for number, array in enumerate(arrays.values()):
            np.save(folder / f"{number}.npy", np.asarray(array))
        (folder / _INDEX).write_text(json.dumps([ended, list(arrays)]))


def saved(folder: Path) -> tuple[float | None, dict[str, Path]]:
    """When the program ended, and the file of each array in the order in which they were made."""
    ended, names = json.loads(index.read_text()) if (index := folder / _INDEX).exists() else (None, [])
    return ended, {name: folder / f"{number}.npy" for number, name in enumerate(names)}


def _difference(wanted: Any, got: Any) -> tuple[bool, str] | None:
    """Whether it is more than rounding, and its description."""
    if (wanted.dtype, wanted.shape) != (got.dtype, got.shape):
        return True, f"is {got.dtype}{list(got.shape)}, and NumPy's is {wanted.dtype}{list(wanted.shape)}"
    if wanted.tobytes() == got.tobytes():
        return None
    differs = (wanted != got) & ((wanted == wanted) | (got == got))
    if not (count := np.count_nonzero(differs)):
        return None
    text = f"differs in {count:,} of {wanted.size:,} elements"
    if wanted.dtype.kind not in "iufc":
        return True, text
    with np.errstate(all="ignore"):
        ours, theirs = (np.asarray(x, np.result_type(x, float)) for x in (got, wanted))
        gap, scale = np.abs(ours - theirs)[differs].max(), np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    if not np.isfinite(gap):
        return True, f"{text}, and has other NaNs or infinities"
    is_rounding = wanted.dtype.kind in "fc" and gap <= scale * np.finfo(wanted.dtype).eps ** 0.5
    return not is_rounding, f"{text}, by up to {gap:.3g} where its largest is {scale:.3g}"


def verdict(theirs: dict[str, Path], ours: dict[str, Path]) -> str:
    rounded = ""
    for name in theirs | ours:
        if name not in theirs or name not in ours:
            return f"`{name}` is an array only on {'NumPy' if name in theirs else 'fuseline'}."
        if found := _difference(np.load(theirs[name], "r"), np.load(ours[name], "r")):
            if found[0]:
                return f"The first array that differs is `{name}`. It {found[1]}."
            rounded = rounded or f"Its arrays agree but for rounding. The first is `{name}`, which {found[1]}."
    same = f"Its {len(theirs)} global arrays are the same." if len(theirs) > 1 else "Its global array is the same."
    return rounded or (same if theirs else "It leaves no arrays among its globals to compare.")


def _main(folder: str, packages: str, *argv: str) -> int | str:
    atexit.register(_save, Path(folder), os.getpid())
    if (accelerate := json.loads(packages)) is not None:
        from fuseline.interop.running import run_script

        return run_script(argv, accelerate)
    (program := Program.named_by(argv)).put_on_the_path()
    program.run(program.text(), lambda text, path: compile(text, path, "exec", dont_inherit=True))
    return 0


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
