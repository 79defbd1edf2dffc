import re

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.transforms import jit

from support import assert_same, backend, counted, sample


def step(u, rate):
    u += rate * u.max()
    return u - u.min()


@pytest.mark.every_platform
def test_replays_and_updates_run_no_python(accelerator, monkeypatch):
    graphs, first, second = accelerator.graphs, sample(300), sample(300, seed=1)
    u, v = xp.array(first), xp.array(second)
    got, wanted = [graphs.capture("step", step, u, rate=0.5)], [step(first, 0.5)]
    monkeypatch.setattr(jit, "record_call", None)
    for _ in range(3):
        got.append(graphs.replay("step"))
        wanted.append(step(first, 0.5))
    graphs.update("step", v, rate=0.25)
    v += 1
    fl.evaluate(v)
    with counted() as grown, accelerator.stream("high"):
        got.append(graphs.replay("step"))
    assert (grown["compiles"], grown["plans"], grown["graph_replays"]) == (0, 0, 1)
    second += 1
    wanted.append(step(second, 0.25))
    assert_same([got, u, v], [wanted, first, second])


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_replay_is_a_graph_of_the_devices(accelerator):
    accelerator.graphs.capture("step", step, xp.array(sample(20_000)), 0.5)
    before = backend().graph_launches
    for _ in range(4):
        accelerator.graphs.replay("step")
    assert backend().graph_launches > before


def test_a_graph_sees_what_the_host_writes(accelerator, kind):
    array = accelerator.allocate(300, "f4", kind=kind)
    array[...] = 0
    accelerator.graphs.capture("step", step, array, 0.5)
    for seed in range(5):
        with accelerator.view(array) as view:
            view[...] = wanted = sample(300, seed=seed)
        result = accelerator.graphs.replay("step")
        with accelerator.view(array) as view:
            assert_same([result, view], [step(wanted, 0.5), wanted])


def test_an_integer_or_an_offset_may_change_too(accelerator):
    rows = xp.array(x := sample((3, 50)))
    accelerator.graphs.capture("scale", lambda row, n: row * n, rows[0], 2)
    accelerator.graphs.update("scale", rows[2], 3)
    assert_same(accelerator.graphs.replay("scale"), x[2] * 3)


def test_names_are_listed_and_removed(accelerator):
    graphs = accelerator.graphs
    for name in "ab":
        graphs.capture(name, lambda: None)
    with pytest.raises(ValueError, match="'a' already"):
        graphs.capture("a", lambda: None)
    graphs.remove("a")
    assert list(graphs) == ["b"] and "b" in graphs and graphs.to_dot("b").startswith("digraph")
    for call in (graphs.replay, graphs.update, graphs.to_dot, graphs.remove):
        with pytest.raises(ValueError, match=r"no graph 'a'.*it has 'b'"):
            call("a")


def test_what_cannot_be_replayed_is_refused(accelerator):
    graphs, x, state = accelerator.graphs, xp.array(sample(50)), {"t": 0}
    for function, why in [
        (lambda x: state.update(t=0.5), "changes the type of .* from int to float"),
        (lambda x: float(x.sum()), r"reads an array's values at test_graphs\.py"),
        (lambda x: print(x), "print"),
        (lambda x: accelerator.synchronize(), "uses an accelerator"),
    ]:
        with pytest.raises(ValueError, match=why):
            graphs.capture("bad", function, x)
    assert not list(graphs)
    graphs.capture("double", lambda x: x * 2, x)
    for args in ([x[1:]], [x.astype("f8")], [], [x, x], [1.0], [np.zeros(3)]):
        with pytest.raises(ValueError, match="of the graph 'double' has"):
            graphs.update("double", *args)
    assert_same(graphs.replay("double"), sample(50) * 2)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_an_array_of_another_device_is_refused(accelerator):
    with pytest.raises(fl.MixedDevicesError):
        accelerator.graphs.capture("step", step, xp.ones(10, device="cpu"), 0.5)


def test_dot_has_the_launches_and_escapes_its_text(accelerator):
    def quoting(x):
        return (x @ x).astype("float64") + len('\\"&')

    accelerator.graphs.capture(name := 'a "b"\\\n}\0', quoting, xp.ones((8, 8), "f4"))
    text = accelerator.graphs.to_dot(name)
    assert text.startswith(r'digraph "a \"b\"\\\n} " {') and r"""len('\\\\\"&amp;')""" in text
    bare = re.sub(r'"(?:[^"\\\n]|\\.)*"', "S", text)
    assert re.fullmatch(r"digraph S \{\n    label=S;\n(    \w+( -> \w+)? \[(shape=box, )?label=S\];\n)+\}\n", bare)
    assert "matmul" in text and "step0 -> step1" in text and "float64[8, 8]" in text
