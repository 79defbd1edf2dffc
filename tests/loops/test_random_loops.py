"""Random loops mean what they do in plain Python with NumPy. `RANDOM_LOOPS=50000` runs that many, with new seeds."""

import os
import random

import pytest

import fuseline as fl

from support import loop_outcomes
from support.loop_programs import difference, outcome, program, report, shrink

PARTS = 5
COUNT = int(os.environ.get("RANDOM_LOOPS", "150"))
FIRST = random.SystemRandom().randrange(1 << 40) if "RANDOM_LOOPS" in os.environ else 0


@pytest.mark.parametrize("part", range(PARTS))
def test_random_loops_match_numpy(part):
    for seed in range(FIRST + part, FIRST + COUNT, PARTS):
        if found := difference(source := program(seed)):
            pytest.fail(report(seed, source, found), pytrace=False)


@pytest.mark.every_platform
@pytest.mark.parametrize("part", range(PARTS))
def test_random_loops_match_numpy_on_a_gpu(device, device_name, part):
    """Software drivers are slow to compile, so they get few."""
    if device == "cpu":
        pytest.skip("the test above is the CPU's")
    is_real = device in {info.platform for info in fl.devices() if info.kind != "software"}
    for seed in range(
        FIRST + part, FIRST + (COUNT if is_real else COUNT // 5 if device == "emulated" else PARTS), PARTS
    ):
        with fl.settings(min_gpu_elements=None):
            found = difference(source := program(seed), device=device_name(device))
        if found:
            pytest.fail(report(seed, source, found), pytrace=False)


def test_most_programs_run_to_their_end():
    raised = [outcome(program(seed), compiled=False)["exception"] is not None for seed in range(100)]
    assert 5 < sum(raised) < 40


@pytest.mark.parametrize(
    ("right", "wrong", "path"),
    [
        ("x = 0.0", "x = -0.0", "x"),
        ("x = 1.0", "x = np.float64(1)", "x.type"),
        ("x = np.ones((2, 2))", "x = np.ones((2, 2)).T", "x.contiguity"),
        ("x = a[:]", "x = a.copy()", "shared memory"),
        ("x = a[3]", "x = 1 / 0", "exception"),
        ("np.random.rand()", "np.random.rand(2)", "state of np.random"),
        ("approx = 1.0", "approx = 1.001", "approx"),
    ],
)
def test_a_planted_fault_is_found_and_shrunk(monkeypatch, right, wrong, path):
    def faulty(source, compiled):
        return outcome(source.replace(right, wrong) if compiled else source, compiled)

    monkeypatch.setattr(loop_outcomes, "outcome", faulty)
    source = f"import numpy as np\na = np.ones(3)\nfor i in range(2):\n    unused = i\n    {right}\n"
    assert difference(source)[0] == path
    assert "unused" not in shrink(source)
