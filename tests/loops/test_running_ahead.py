"""With no persistent kernels, a loop runs several iterations for each read, and takes back those that were too many."""

import textwrap

import pytest

import fuseline as fl
from fuseline.loops.running_ahead import Requests
from fuseline.runtime.device import device_named

from support.loop_outcomes import difference

pytestmark = pytest.mark.every_platform
START = """
import numpy as np
v, w = np.arange(5000) % 13 - 4.0, np.zeros(5000)
flags, places = np.zeros(5003, bool), np.arange(5000)
"""
AHEAD = {
    "a test for convergence": """
        steps = 0
        while v.max() < 309:
            v += 1
            steps += 1
    """,
    "arrays that swap, and a break halfway": """
        for k in range(1000):
            w[:] = v[::-1] + 1
            if w.sum() > 5000 * 300:
                break
            w[7] = 0
            v, w = w, v
    """,
    "new arrays, and a range that ends": """
        total = 0
        for k in range(301):
            v = (v * 3 + 1) % 1009
            total += v.sum() * k
    """,
    "a branch that is seldom taken": """
        for k in range(600):
            v += 1
            if v.min() % 250 == 0:
                w += v
    """,
    "bytes between words": """
        seen = 0
        for k in range(300):
            v += 1
            flags[3:] = v % 5 == 0
            seen += 2 * k if flags[5] else 1
    """,
    "Python that looks in between": """
        kept = []
        for k in range(600):
            v += 1
            if v.max() == 280:
                kept.append(sorted(v[:20].tolist()))
    """,
    "an error": """
        for k in range(600):
            v += 1
            share = 1 / (300 - int(v.max()))
            w += 1
    """,
}


@pytest.fixture
def waits(gpu, monkeypatch):
    backend, found, download = device_named(gpu, fl.get_config()).backend, [], Requests._download
    monkeypatch.setattr(backend, "native_calls", lambda: None)
    monkeypatch.setattr(Requests, "_download", lambda *args: found.append(download(*args)))
    return found


@pytest.mark.parametrize("adopted", [0, 1 << 20], ids=["ours", "real"])
@pytest.mark.parametrize("name", AHEAD)
def test_few_reads_give_the_same_answers(gpu, waits, name, adopted):
    assert difference(START + textwrap.dedent(AHEAD[name]), device=gpu, adopted=adopted, functions=False) is None
    assert 0 < len(waits) < 120


def test_a_pause_takes_back_what_is_ahead(gpu, waits, monkeypatch):
    for module in "model.code", "walk.repetition", "lowering":
        monkeypatch.setattr(f"fuseline.loops.{module}.FUEL", 50_000)
    source = START + textwrap.dedent(AHEAD["a test for convergence"])
    assert difference(source, device=gpu, adopted=1 << 20, functions=False) is None
    assert 0 < len(waits) < 120


def test_no_index_is_used_before_it_is_checked(gpu, waits):
    source = """
        places //= 100
        for k in range(200):
            places += 40
            w += v[places]
    """
    assert difference(START + textwrap.dedent(source), device=gpu, adopted=0, functions=False) is None
    assert len(waits) > 120
