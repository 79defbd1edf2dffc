"""A profile gives a gradient's work to its forward line and layer. The emulator's clock makes the times exact."""

import inspect
import json

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn
from fuseline.backends.cpu.backend import CpuBackend
from fuseline.profiling import attribution, profile
from fuseline.runtime.log.records import log

from support import sample

pytestmark = pytest.mark.parametrize("device", ["emulated"], indirect=True)


class Block(nn.Module):
    def __init__(self):
        self.up, self.down = nn.Linear(8, 24), nn.Linear(24, 8)

    def forward(self, x):
        x = self.up(x)  # up
        return self.down(xp.tanh(x))


class Model(nn.Module):
    def __init__(self):
        self.blocks = [Block(), Block()]

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def gradients(model, x):
    return fl.grad(lambda model: xp.square(model(x)).sum())(model)


def profiled(step, *args):
    with fl.profile() as found:
        fl.evaluate(step(*args))
    return found


@pytest.fixture
def batch(device):
    return xp.array(sample((5, 8), np.float32))


@pytest.mark.parametrize("wrap", [lambda f: f, fl.jit], ids=["plain", "jit"])
def test_backward_work_goes_to_its_forward_line_and_layer(batch, wrap):
    model, step = Model(), wrap(gradients)
    for _ in range(4):
        fl.evaluate(step(model, batch))
    found = profiled(step, model, batch)
    (up,) = [cost for cost in found.lines if cost.line.text.endswith("# up")]
    layers = {cost.layer.path: cost for cost in found.layers}
    assert 0 < up.backward < up.seconds
    assert up.backward == pytest.approx(layers["blocks.0.up"].backward + layers["blocks.1.up"].backward)
    assert layers["blocks.1.down"].layer == ("Model", "blocks.1.down", "Linear", ("float32[5, 24]",))
    assert 0 < layers["blocks.0"].backward < layers["blocks.0"].seconds  # its tanh
    products = [span for span in found.spans if "matmul" in span.name and str(span.layer) == "blocks.1.up"]
    assert [span.backward for span in products] == [False, True, True]
    assert products[0].shapes == ("float32[1, 5, 8]", "float32[1, 8, 24]")
    assert products[1].name.startswith(f"backward matmul in blocks.1.up at {up.line}")


def test_the_reports_name_the_layers(batch, tmp_path):
    found = profiled(gradients, Model(), batch)
    for suffix in ("txt", "html", "json"):
        found.save(path := tmp_path / f"profile.{suffix}")
        assert all(word in path.read_text("utf-8") for word in ("blocks.1.up", "Linear(float32[5, 8])", "backward"))
    details = [event["args"] for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert any(each.get("layer") == "blocks.0.down" and each.get("backward") and each["shapes"] for each in details)


def test_two_models_are_told_apart(batch):
    first, second = Block(), nn.Sequential(nn.Linear(8, 3))
    text = str(profiled(lambda x: second(first(x)), batch))
    assert "Block.up" in text and "Sequential.0" in text


def test_a_gradient_function_of_the_programs_keeps_its_line(batch):
    def backward(g, y, x):
        return g @ xp.ones((8, 8), np.float32)

    class Doubling(nn.Module):
        def forward(self, x):
            return fl.custom_gradient(backward)(lambda x: x * 2)(x)

    found = profiled(fl.grad(lambda x: Doubling()(x).sum()), batch)
    (span,) = [span for span in found.spans if "matmul" in span.name]
    assert span.lines[0].number == inspect.getsourcelines(backward)[1] + 1
    assert (str(span.layer), span.backward) == ("Doubling", True)


def test_a_long_loops_gradient_goes_to_the_lines_inside_it(batch):
    def simulated(x):
        for _ in range(200):
            x = x * 0.5
            x = xp.sin(x)  # inside
        return x.sum()

    fl.evaluate((step := fl.grad(simulated))(batch))
    (inside,) = [cost for cost in profiled(step, batch).lines if cost.line.text.endswith("# inside")]
    assert 0 < inside.backward < inside.seconds


def test_work_that_is_not_profiled_has_plain_sites_also_after_an_error(batch):
    model = Model()
    with fl.profile(), pytest.raises(fl.FuselineError, match="Linear"):
        model(batch[:, :3])
    with fl.deferred():
        kept = gradients(model, batch)
        assert kept and {len(site) for *_, site in log.records if site} == {2}


def test_old_commands_stay_in_the_layers_totals(batch, monkeypatch):
    model = Model()

    def seconds():
        with fl.profile() as found:
            for _ in range(6):
                fl.evaluate(gradients(model, batch))
        return {cost.layer: cost.backward for cost in found.layers}

    fl.configure(compute_streams=1)  # Kernels that run side by side take a part of each other's time.
    whole = seconds()
    monkeypatch.setattr(profile, "_KEPT", 60)
    assert seconds() == pytest.approx(whole)


def test_finding_the_lines_of_a_plan_counts_for_no_kernel(device, monkeypatch):
    """On the CPU, whose timing events are the host's time."""
    fl.configure(device="cpu")
    now, template_of = [0.0], attribution.template_of

    def slowly(step):
        now[0] += 1
        return template_of(step)

    monkeypatch.setattr(CpuBackend, "record_timed", lambda self, stream: now[0])
    monkeypatch.setattr(attribution, "template_of", slowly)
    with fl.profile() as p:
        fl.evaluate(nn.Linear(3, 2)(xp.ones((4, 3), "f4")))
    assert now[0] and p.kernels and not any(kernel.seconds for kernel in p.kernels)
