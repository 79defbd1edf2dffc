"""The twenty programs of benchmarks/programs give NumPy's answers, and the table of single calls is whole."""

import re
from pathlib import Path

import numpy as np
import pytest

import fuseline.numpy as fnp

import function_table
from programs import PROGRAMS, placed, require_close
from support import quiet


@pytest.mark.large
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_matches_numpy(device, threshold, name):
    program = PROGRAMS[name]
    inputs = program.inputs("tiny")
    with quiet():
        got = program.run(fnp, *placed(fnp.array, inputs))
        require_close(got, program.run(np, *inputs), 1e-10)


def test_every_function_that_runs_on_the_device_is_timed():
    text, missing = " ".join(function_table.CALLS), []
    for line in (Path(__file__).parent.parent / "docs" / "functions.md").read_text().splitlines():
        if line.startswith("## "):
            is_timed = line.strip("# `") in ("numpy", "numpy.linalg", "numpy.fft")
        elif line.startswith("| device | `") and is_timed:
            names = (name for name in re.findall(r"`(\w+)`", line) if name not in function_table.FREE)
            names = (x.__name__ if isinstance(x := getattr(np, name, None), np.ufunc) else name for name in names)
            missing += [name for name in names if f".{name}(" not in text]
    assert not missing
