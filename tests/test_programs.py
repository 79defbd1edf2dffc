"""The twenty programs of benchmarks/programs give NumPy's answers."""

import numpy as np
import pytest

import fuseline.numpy as fnp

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
