"""What docs/public.md promises. The files in samples/ are as version 0.1 wrote them: add to them, and change none."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import fuseline as fl
from fuseline import nn, optim
from fuseline.jobs import Hints

SAMPLES = Path(__file__).with_name("samples")
START = {"0.weight": np.arange(6).reshape(3, 2) / 4, "0.bias": -np.arange(3.0), "1.weight": np.full(3, 2.0)}
START |= {"1.bias": np.full(3, 0.5)}
BUFFERS = {"1.running_mean": [1, 2, 3], "1.running_var": [4, 5, 6]}
GRADIENTS = {name: np.float32(values + 0.25) for name, values in START.items()}
OPTIMIZERS = {"sgd": lambda model: optim.SGD(model, 0.1, momentum=0.5), "adam": lambda model: optim.Adam(model, 0.1)}


def network():
    return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm(3), nn.Dropout())


def stepped(name, kind, steps):
    """With one gradient throughout, Adam moves by its rate at each step."""
    gradient = GRADIENTS[name]
    return START[name] - 0.1 * (steps * np.sign(gradient) if kind == "adam" else (1, 2.5)[steps - 1] * gradient)


def layout(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()["fuseline_format"], {
            name: (x.dtype, x.shape) for name, x in nn.read_weights(path).items()
        }


def test_public_names_and_signatures_are_those_listed():
    script = runpy.run_path(str(SAMPLES.parents[1] / "scripts" / "list_public.py"))
    advice = "if this only adds, run: python scripts/list_public.py"
    assert script["page"]().splitlines() == script["PAGE"].read_text("utf-8").splitlines(), advice


def test_the_package_shows_no_private_module():
    submodules = {"distributed", "jobs", "numpy", "onnx", "prometheus"}
    assert {name for name in dir(fl) if name[0] != "_"} - submodules == set(fl.__all__)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_stored_checkpoint_opens_and_training_goes_on(kind, tmp_path):
    """Each holds START and BUFFERS after one step with GRADIENTS."""
    optimizer, sample = OPTIMIZERS[kind](model := network()), SAMPLES / f"{kind}.safetensors"
    nn.load(sample, model, optimizer)
    for steps in (1, 2):
        for name, values in (BUFFERS | {name: stepped(name, kind, steps) for name in START}).items():
            np.testing.assert_allclose(np.asarray(model.state_dict()[name]), values, atol=1e-5, err_msg=name)
        assert optimizer.state_dict()["steps"] == steps
        optimizer.step(GRADIENTS)
    nn.save(tmp_path / "again", model, optimizer)
    assert layout(tmp_path / "again") == layout(sample)


def test_stored_weights_open_without_their_optimiser():
    model = network()
    assert nn.load(SAMPLES / "adam.safetensors", model) == ([], [])
    np.testing.assert_allclose(np.asarray(model[0].weight), stepped("0.weight", "adam", 1), atol=1e-5)


def test_a_stored_settings_file_opens(monkeypatch):
    monkeypatch.delenv("FUSELINE_PREFERRED_PLATFORMS")
    opencl = {"max_queues": 8, "operation_timeout": 120, "build_options": ["-cl-mad-enable", "-DN=4"]}
    wanted = fl.Config(
        device="cpu",
        preferred_platforms=("opencl", "cuda"),
        usage_level="conservative",
        fusion=False,
        memory_fraction=0.5,
        memory_limit=1 << 29,
        disk_cache_limit=10**6,
        include_dirs=[Path("/opt/kernels")],
        defines={"TILE": "16"},
        cuda=fl.CudaConfig(graphs=False),
        opencl=fl.OpenCLConfig(**opencl, vendor_overrides={"amd": {"out_of_order": True}}),
    )
    monkeypatch.setenv("FUSELINE_CONFIG", str(SAMPLES / "settings.toml"))
    assert fl.Config() == wanted


def test_stored_hints_open():
    wanted = Hints.CPU_ONLY.replace(preferred_device="cuda:1", high_priority=True, max_micro_batch=8, timeout=2.5)
    assert Hints.from_dict(json.loads((SAMPLES / "hints.json").read_text("utf-8"))) == wanted
