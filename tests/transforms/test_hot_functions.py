"""On a GPU a script's hot function is replayed with no decorator, and no program can tell."""

import linecache
import sys
import textwrap
import types

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.interop.boundary import HELPERS
from fuseline.interop.hot_loops import hooks, work
from fuseline.interop.rewriting import compile_rewritten
from fuseline.loops import sites, variants
from fuseline.profiling.loops import reports

STEPS = "".join(f"\n    u = (u * 3 + {n}) % 7 - u[::-1] % 2" for n in range(8))
START = f"""
u, gain, seen, rng = np.arange(6000.0) % 5, 2.0, [], np.random.default_rng(1)
def churn(u):{STEPS}
    return u
"""
REPLAYED = {
    "a global that changes": """
        def step(u):
            return churn(u) * gain
        for k in range(40):
            u, gain = step(u), 2.0 + (k > 30)
    """,
    "writes, keywords and stars": """
        def step(u, *more, shift=1):
            for each in more:
                each[shift:] += churn(u)[:-shift]
            return u, more[0][2:]
        a, b = u * 2, u * 3
        for k in range(40):
            same, view = step(u, a, b, shift=2)
            view[0] = k + (same is u)
    """,
    "a closure": """
        def maker(table):
            def step(u):
                return churn(u) + table
            return step
        steps = maker(u + 1), maker(u + 2)
        for k in range(40):
            u = steps[k > 30](u)
        del steps
    """,
}
DECLINED = {
    "a list that grows": "def step(u):\n    seen.append(1)\n    return churn(u) + 1",
    "a draw": "def step(u):\n    return churn(u) + np.floor(rng.random(6000) * 4)",
    "a number that changes": "def step(u):\n    return churn(u) + k",
    "work on a small array": "c = np.ones(2)\ndef step(u):\n    return churn(u) + (1 / c)[0]",
    "a matrix that may be singular": "def step(u):\n    return churn(u) + np.linalg.inv(np.eye(2) * (u[0] + 9)).ndim",
    "a number that may not fit": "c = np.zeros(2, np.int8)\ndef step(u):\n    c[0] = u[0]\n    return churn(u) + 1",
    "a finaliser": "class A:\n    def __del__(self): seen.append(1)\ndef step(u):\n    A()\n    return churn(u) + 1",
    "a value that is read": "def step(u):\n    return churn(u) + len(str(u[3]))",
}


@pytest.fixture
def run(device, device_name, monkeypatch):
    """It compares a script's arrays with NumPy's. Nothing has to pay for itself, and loops stay Python."""
    if device == "cpu":
        pytest.skip("it is for a GPU")
    fl.configure(min_gpu_elements=None, device=device_name(device))
    monkeypatch.setattr(variants.Variants, "_require_payment", lambda *_: None)
    monkeypatch.setattr(sites.LoopSite, "run", lambda self, frame, closure, function, args, position, count: position)
    monkeypatch.setattr(work, "hot", 1)
    monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
    hooks.clear()
    reports.clear()

    def run(program):
        source, path = START + textwrap.dedent(program), f"hot_{abs(hash(program))}.py"
        linecache.cache[path] = (len(source), None, source.splitlines(keepends=True), path)
        vars(main).update(HELPERS, np=fnp)
        exec(compile_rewritten(source.encode(), path, is_script=True), vars(main))
        exec(source, theirs := {"np": np})
        for name, value in theirs.items():
            if isinstance(value, np.ndarray | list):
                assert np.array_equal(np.asarray(vars(main)[name]), value), name

    return run


@pytest.fixture
def replays(monkeypatch):
    from fuseline.transforms.tracing.trace import Trace

    calls, replay = [], Trace.replay
    monkeypatch.setattr(Trace, "replay", lambda self, *args: calls.append(self) or replay(self, *args))
    return calls


@pytest.mark.parametrize("name", REPLAYED)
def test_calls_are_replayed(run, replays, name):
    run(REPLAYED[name])
    assert len(replays) > 15


@pytest.mark.parametrize("name", DECLINED)
def test_others_run_as_they_are(run, name):
    run(DECLINED[name] + "\nfor k in range(40):\n    u = step(u)")
    line = (START + DECLINED[name]).partition("def step")[0].count("\n") + 1
    (step,) = [report for report in reports.values() if report.line == line]
    assert step.reason != variants.REPLAYED


def test_an_error_that_is_caught_leaves_the_later_writes_undone(run):
    run("""
        def step(u, places):
            u += np.take(churn(u), places)
            u += 1
        places = np.arange(6000)
        for k in range(20):
            step(u, places)
        places[5] = 7000
        try:
            step(u, places)
        except IndexError:
            seen.append(1)
    """)


@pytest.mark.parametrize("store", [lambda a, x: a.__setitem__(0, x), lambda a, x: a.fill(x)], ids=["item", "fill"])
@pytest.mark.parametrize(("number", "error"), [(300, OverflowError), (np.nan, ValueError)])
def test_a_number_that_does_not_fit_raises_in_a_replay(device, store, number, error):
    function, out = fl.jit(lambda a, x: store(a, x.max())), fnp.zeros(3, np.int8)
    function(out, fnp.array([1, 2], type(number)))
    assert out[0] == 2
    with pytest.raises(error):
        function(out, fnp.array([1, number]))
        out.tolist()
