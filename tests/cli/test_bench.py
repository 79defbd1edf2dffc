import dataclasses
import importlib.util
import json
import math
import os
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import fuseline as fl
from fuseline.backends import platforms
from fuseline.cli.bench import _loop_programs, run, scripts, summary, systems, timing, workloads
from fuseline.cli.bench.cases import scaled_size
from fuseline.cli.commands import app
from fuseline.errors import ArgumentError
from fuseline.transforms.reach.escaped import Reach

import chart
from support import run_python

QUICK = ["--device", "cpu", "--cases", "softmax", "--work", "0.002", "--seconds", "0.001"]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def bench(*flags):
        path = tmp_path / "figures.json"
        done = CliRunner().invoke(app, ["bench", *QUICK, "--json", str(path), *flags], catch_exceptions=False)
        return done, json.loads(path.read_text())

    return bench


def test_it_runs_with_no_peer_installed(bench, monkeypatch):
    for peer in ("cupy", "torch", "jax"):
        monkeypatch.setitem(sys.modules, peer, None)
    done, record = bench("--awkward", "--dtype", "float64")
    assert done.exit_code == 0 and record["cases"] == {"softmax": [[5, 4099]]}
    row = record["timings"]["softmax"]
    assert list(row) == ["numpy", "fuseline", "fuseline-jit"] and "left out" in done.stdout
    assert f"fuseline-jit against numpy: {row['numpy']['ms'] / row['fuseline-jit']['ms']:.2f}x" in done.stdout
    assert "geometric mean" in "".join(ElementTree.fromstring(chart.chart(record)).itertext())


def test_pytorch_gives_the_same_answers(bench, need):
    need(importlib.util.find_spec("torch"), "PyTorch")
    done, record = bench("--systems", "numpy,torch,fuseline-fast-math", "--awkward")
    assert done.exit_code == 0 and len(record["timings"]["softmax"]) == 3


def test_cold_calls_compile_again(bench):
    counts = []
    for names, flags in (
        ("fuseline", []),
        ("fuseline", []),
        ("fuseline", ["--cold"]),
        ("fuseline,fuseline-jit", ["--cold"]),
    ):
        before = fl.stats().compiles
        bench("--systems", names, *flags)
        counts.append(fl.stats().compiles - before)
    assert counts[1] == 0 < counts[2] == counts[3] / 2


@pytest.mark.parametrize(("order", "fault"), [("numpy,torch", "wrong"), ("torch,numpy", "wrong"), ("torch", "stale")])
def test_a_wrong_answer_gets_no_figure(bench, monkeypatch, order, fault):
    def wrap(run, arrays):
        return (lambda x: run(np, x) * 1.01) if fault == "wrong" else (lambda x: run(np, *arrays))

    honest = systems.PEERS["numpy"]
    monkeypatch.setitem(systems.SYSTEMS, "torch", lambda setup: dataclasses.replace(honest(setup), wrap=wrap))
    done, record = bench("--systems", order)
    assert done.exit_code == 1 and "torch" not in record["timings"]["softmax"]
    assert len(record["failures"]) == 1 and "relative error" in record["failures"][0]


@pytest.mark.parametrize("name", ["fuseline", "fuseline-jit"])
def test_each_timed_call_is_computed_though_its_result_is_dropped(name):
    system, case = systems.OURS[name](systems.Setup(platforms.host())), workloads.CASES["softmax"]
    with fl.settings(min_gpu_elements=0):
        arrays = [system.put(host) for host in case.inputs("tiny")]
        call, launches = system.wrap(case.run, arrays), []
        for count in (1, 1, 5):
            before = fl.stats().launches
            for _ in range(count):
                out = call(*arrays)
            system.wait(out)
            launches.append(fl.stats().launches - before)
    assert launches[2] == 5 * launches[1] > 0


def test_jit_inspects_the_programs_as_it_does_a_users():
    assert workloads._normal_cdf in [place.value for place in Reach.of(workloads.option_prices, (), ()).reads.places]


def test_a_large_output_is_sampled_up_to_its_last_element(monkeypatch):
    monkeypatch.setattr(timing, "_SAMPLE", 100)
    sample = timing._sample(systems.PEERS["numpy"](None), np.arange(1024).reshape(32, 32))
    assert sample[-1] == 1023 and len(sample) <= 100 and set(sample % 32) == set(range(32))


def test_an_awkward_input_keeps_its_offset():
    (host,) = workloads.CASES["heat_small"].inputs("tiny", awkward=True)
    placed = timing._put(systems.PEERS["numpy"](None), host)
    assert placed.ctypes.data - placed.base.ctypes.data == 4 and np.array_equal(placed, host)


def test_the_work_follows_its_factor():
    for case in workloads.CASES.values():
        for work in (0.1, 10):
            assert (case._size("gpu", work) / case._size("gpu", 1)) ** case.power == pytest.approx(work, rel=0.08)


def test_ratios_take_the_fastest_peer_of_each_row_and_leave_fast_math_apart():
    times = {"a": {"cupy": 8, "jax": 2, "torch-compile": 4}, "b": {"cupy": 32, "jax": 16, "torch-compile": 8}}
    ours = {"fuseline": 2, "fuseline-jit": 1, "fuseline-fast-math": 0.5}
    rows = {
        key: {name: {"ms": ms, "first_ms": ms + 4} for name, ms in (row | ours).items()} for key, row in times.items()
    }
    assert {
        (ratio["system"], ratio["against"]): ratio["mean"] for ratio in summary.ratios(rows, True)
    } == pytest.approx(
        {
            ("fuseline", "cupy"): 8,
            ("fuseline-jit", "cupy"): 16,
            ("fuseline-jit", "the fastest peer of each row"): 4,
            ("fuseline-fast-math", "fuseline-jit"): 2,
            ("fuseline", "torch-compile, first calls"): math.sqrt(8 * 12) / 6,
            ("fuseline-jit", "torch-compile, first calls"): math.sqrt(8 * 12) / 5,
        }
    )


def test_loop_programs_have_a_table_of_their_own(bench):
    done, record = bench("--cases", "softmax,neutrons", "--systems", "fuseline")
    assert done.exit_code == 0 and list(record["timings"]) == ["softmax"]
    ((program, row),) = record["loops"]["timings"].items()
    assert program == "neutrons" and list(row) == ["numpy", "fuseline"]
    for against, key in ("numpy", "ms"), ("numpy, first calls", "first_ms"):
        assert f"fuseline against {against}: {row['numpy'][key] / row['fuseline'][key]:.2f}x" in done.stdout


def test_both_kinds_of_program_run_unless_the_systems_suit_only_one():
    options = run.Options(None, None, None, None, 1, False, "float32", False, None)
    assert run._programs(options, None) == (list(workloads.CASES), list(scripts.SIZES))
    assert run._programs(options, ["numba"]) == ([], list(scripts.SIZES))
    assert run._programs(options, ["jax", "fuseline-jit"]) == (list(workloads.CASES), [])


@pytest.mark.parametrize(
    ("answer", "cause"), [("np.ones(1) + len(calls)", "relative error"), ("np.ones(1 // (not calls))", "ZeroDivision")]
)
def test_a_loop_program_that_goes_wrong_under_fuseline_run_gets_no_figure(bench, monkeypatch, write, answer, cause):
    """Its first call is right."""
    text = f"""
        import sys
        import numpy as np
        calls = []
        def neutrons(count):
            result = {answer}
            calls.extend(["fuseline.interop.running"] & sys.modules.keys())
            return result
    """
    monkeypatch.setattr(scripts, "PROGRAMS", write("faulty.py", text))
    done, record = bench("--cases", "neutrons", "--systems", "fuseline")
    assert done.exit_code == 1 and list(record["loops"]["timings"]["neutrons"]) == ["numpy"]
    assert cause in record["loops"]["failures"][0]


def test_each_loop_program_is_compiled_and_gives_numpys_answer(write, tmp_path):
    sizes = {name: scaled_size(*size, 0.3) for name, size in scripts.SIZES.items()}
    write("programs.py", scripts.PROGRAMS.read_text("utf-8"))
    text = f"""
        import numpy as np
        import fuseline as fl
        import programs
        for name, size in {sizes}.items():
            before = fl.stats().loop_entries
            np.save(name, getattr(programs, name)(size))
            assert fl.stats().loop_entries > before, name
    """
    run_python("-m", "fuseline", "run", "--device", "cpu", write("main.py", text), cwd=tmp_path)
    for name, size in sizes.items():
        timing.require_close([np.load(tmp_path / f"{name}.npy")], [getattr(_loop_programs, name)(size)], 1e-10)


@pytest.mark.parametrize(
    "flags",
    ["--cases sort", "--systems numba", "--systems cupy", "--work 0", "--seconds nan", "--dtype int8", "--json ."],
)
def test_a_bad_flag_is_named(bench, flags):
    with pytest.raises(ArgumentError, match=flags.split()[0]):
        bench("--systems", "numpy", *flags.split())
