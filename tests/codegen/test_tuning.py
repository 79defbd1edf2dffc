"""optimization_level, fast_math and debug, on each back end."""

import logging

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.codegen.templates import choice
from fuseline.codegen.tuning import Tuning
from fuseline.graph.stencils import chains
from fuseline.runtime.device import device_for
from fuseline.runtime.launch import tuner

from support import assert_same, backend, counted, sample

pytestmark = pytest.mark.every_platform
A, B = np.random.default_rng(0).normal(size=(2, 400_000)).astype("f4")


def built(a, b):
    """What decides the binary of a product and a sum."""
    (kernel,) = fl.explain(result := a * b + a).kernels
    return result, (kernel.source, backend().compiler.tuned(Tuning.of(fl.get_config())).fingerprint)


def test_every_level_gives_the_same_bits(device):
    codes = []
    for settings in [{"optimization_level": level} for level in range(4)] + [{"optimize": False}]:
        with fl.settings(**settings):
            result, code = built(xp.array(A), xp.array(B))
            assert_same(result, A * B + A)
            codes.append(code)
    assert codes[0] != codes[2] and codes[4] == codes[0]


def test_fast_math_is_its_own_kernel_and_leaves_the_exact_one_alone(device):
    codes = []
    for fast_math in (False, True, False):
        with fl.settings(fast_math=fast_math):
            result, code = built(xp.array(A), xp.array(B))
            assert_same(result, A * B + A, rtol=1e-6 * fast_math)
            codes.append(code)
    assert codes[0] == codes[2] != codes[1]


def test_fast_math_keeps_functions_and_products_close(device):
    fl.configure(fast_math=True)
    x, m = np.linspace(0.1, 3, 999, dtype="f4"), A[:4096].reshape(64, 64)
    assert_same(xp.exp(xp.array(x)) / xp.sqrt(x) + xp.sin(x), np.exp(x) / np.sqrt(x) + np.sin(x), rtol=1e-5)
    assert_same(xp.array(m) @ m, m @ m, rtol=3e-3)


def test_debug_runs_at_once_and_marks_a_kernels_lines(device):
    @fl.kernel
    def double(x):
        x[fl.lang.global_id()] *= 2

    x = xp.array(sample(50))
    with fl.settings(debug=True):
        with counted() as grown:
            y = x + 1
        with fl.deferred():
            double.launch(50, y)
            (kernel,) = fl.explain(y).kernels
    assert grown["launches"] == 1 and f"{double.__wrapped__.__code__.co_firstlineno + 2} " in kernel.source
    assert "test_tuning.py" in kernel.source
    assert_same(y, (sample(50) + 1) * 2)


@pytest.mark.parametrize("preset", [fl.Config.development, fl.Config.high_performance])
def test_a_program_under_each_preset(device, preset):
    with fl.settings(preset(device=fl.get_config().device, min_gpu_elements=0)):
        x = xp.array(sample((40, 300)))
        assert_same(
            (x - x.max(1, keepdims=True)).sum(0), (sample((40, 300)) - sample((40, 300)).max(1, keepdims=True)).sum(0)
        )
    fl.release_memory()


def test_debug_passes_on_what_the_compiler_says(caplog):
    compiler = pytest.importorskip("fuseline.backends.cuda.compiler").NvrtcCompiler(90)
    for debug in (False, True):
        with caplog.at_level(logging.WARNING, "fuseline"):
            compiler.tuned(Tuning(debug=debug)).compile("__global__ void f() { int unused; }")
        assert ("unused" in caplog.text) == debug
    compiler.compile("")
    assert b" "[0] == 32  # An empty log has one byte, and must not be written into Python's own.


def smoothed(xp, a):
    for _ in range(4):
        a = a * 0.5 + (xp.roll(a, 1, 0) + xp.roll(a, -1, 1)) * 0.25
    return a


@pytest.mark.parametrize("device", ["emulated", "cpu"], indirect=True)
def test_level_3_keeps_its_launch_shape_on_disk(device, monkeypatch, tmp_path):
    timed, seconds = [], tuner._seconds
    monkeypatch.setattr(tuner, "_TUNED_FROM", 1)
    monkeypatch.setattr(tuner, "_ROUNDS", 1)
    monkeypatch.setattr(tuner, "_LAUNCHES", 1)
    monkeypatch.setattr(chains, "_WORTHWHILE", 9)
    monkeypatch.setattr(tuner, "_seconds", lambda *args: timed.append(seconds(*args)) or 1 / len(timed))
    fl.configure(optimization_level=3, cache_dir=tmp_path, cache_graphs=False)
    host = A[:40_000].reshape(100, -1)

    def run():
        timed.clear()
        device_for(fl.get_config()).drop_plans()
        assert_same(smoothed(xp, xp.array(host)), smoothed(np, host))
        assert_same(xp.array(host) * 3 + 1, host * 3 + 1)
        return len(timed), dict(device_for(fl.get_config()).kernels._chosen)

    (first, chosen), (second, recalled) = run(), run()
    assert first > 1 and second == 0 and recalled == chosen
    assert all(own != choice.arrange(*work)[1] for work, own in chosen.items())
    for file in (tmp_path / "kernels").iterdir():
        file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    assert run() == (first, chosen)
    with fl.settings(optimization_level=2):
        assert run() == (0, {})
