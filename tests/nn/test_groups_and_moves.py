"""Parameter groups against PyTorch's and through a checkpoint, and models that move between devices."""

import copy

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn, optim

from support import assert_same, counted
from support.layers import normal

pytestmark = pytest.mark.filterwarnings("error::fuseline.JitWarning")
X = normal(5, 3)


def network(nn=nn, **dtype):
    np.random.seed(0)
    return nn.Sequential(nn.Linear(3, 4, **dtype), nn.LayerNorm(4, **dtype), nn.Linear(4, 2, **dtype))


def stepper(model, optimizer, wrap=fl.jit):
    return wrap(lambda x: optimizer.step(fl.grad(lambda model: fnp.square(model(x)).sum())(model)))


def on_host(arrays):
    return {name: np.array(x) for name, x in arrays.items()}


GROUPS = {
    "SGD": ({"momentum": 0.9, "nesterov": True}, {"weight_decay": 0.1}),
    "AdamW": ({"betas": (0.5, 0.9), "weight_decay": 0}, {"eps": 0.1}),
}


def grouped(name, model):
    first, second = GROUPS[name]
    groups = [{"params": ["*.bias", model[1].weight], **first}]
    groups += [{"params": model[2].weight, "lr": optim.exponential_decay(0.05, 0.5), **second}]
    return getattr(optim, name)(model, 0.01, groups=groups)


@pytest.mark.large
@pytest.mark.parametrize("name", GROUPS)
def test_groups_have_their_own_options_and_schedules(torch, device, name):
    ours, theirs, (first, second) = network(dtype="f8"), network(torch.nn).double(), GROUPS[name]
    theirs.load_state_dict({key: torch.tensor(x) for key, x in on_host(ours.state_dict()).items()})
    groups = [{"params": [*(layer.bias for layer in theirs), theirs[1].weight], **first}]
    groups += [{"params": theirs[2].weight, "lr": 0.05, **second}, {"params": theirs[0].weight}]
    reference, step = getattr(torch.optim, name)(groups, 0.01), stepper(ours, optimizer := grouped(name, ours))
    for turn in range(6):
        if turn == 4:
            optimizer.rates[0] = reference.param_groups[0]["lr"] = 0.002
        step(fnp.array(X))
        reference.zero_grad()
        theirs(torch.tensor(X)).square().sum().backward()
        reference.step()
        reference.param_groups[1]["lr"] /= 2
    assert_same(ours.state_dict(), {key: x.numpy() for key, x in theirs.state_dict().items()}, rtol=1e-10)


@pytest.mark.large
@pytest.mark.parametrize("name", GROUPS)
def test_one_checkpoint_resumes_all_groups(device, tmp_path, name):
    models = network(), network()
    first, second = optimizers = [grouped(name, model) for model in models]
    steps = [stepper(*pair, wrap=lambda step: step) for pair in zip(models, optimizers, strict=True)]
    steps[0](X)
    nn.save(tmp_path / "checkpoint", models[0], first)
    nn.load(tmp_path / "checkpoint", models[1], second)
    for step in steps:
        step(X)
    assert_same(models[1].state_dict() | second.state_dict(), on_host(models[0].state_dict() | first.state_dict()))


def test_a_rate_for_one_step_leaves_a_groups_own_rate():
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    model.load_state_dict({name: np.zeros(x.shape) for name, x in model.state_dict().items()})
    optimizer = optim.SGD(model, 1, groups=[{"params": model[1], "lr": 2}, {"params": iter([model[0].bias])}])
    optimizer.step({name: np.ones(x.shape) for name, x in model.parameters().items()}, 4.0)
    assert [x.item() for x in model.parameters().values()] == [-4, -4, -2, -2]


BAD = {
    "'0.bias' is in group 0 and in group 1": lambda m: optim.Adam(m, groups=[{"params": m[0]}, {"params": "*.bias"}]),
    "fits the name of no parameter": lambda m: optim.Adam(m, groups=[{"params": "bias"}]),
    "at 'weight' that is none of": lambda m: optim.Adam(m, groups=[{"params": nn.Linear(1, 1)}]),
    "the option 'momentum', but may have only lr, betas": lambda m: optim.Adam(
        m, groups=[{"params": m, "momentum": 1}]
    ),
    "must be a list of dicts": lambda m: optim.Adam(m, groups={"params": m}),
    "lr is -1": lambda m: optim.Adam(m, groups=[{"params": m, "lr": -1}]),
    "must be a pair": lambda m: optim.Adam(m, groups=[{"params": m, "betas": 0.9}]),
    "these dicts as `groups`": lambda m: optim.Adam([{"params": m, "lr": 0.1}]),
    "compute_in takes a dtype": lambda m: m.to(np.float16),
    "'gpu0'": lambda m: m.to("gpu0"),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input(words):
    with pytest.raises(fl.FuselineError, match=words):
        BAD[words](network())


def homes(*holders):
    return {str(array.device) for holder in holders for array in holder.state_dict().values()}


@pytest.mark.parametrize("wrap", [lambda step: step, fl.jit], ids=["plain", "jit"])
def test_training_goes_on_across_moves(device_name, wrap):
    """From the CPU, which stays the default, to a GPU, to another, and back."""
    fl.configure(device="cpu")
    model, twin = network(), network()
    optimizer, arrays = optim.Adam(model, 0.1), model.state_dict()
    step, twins_step, row = stepper(model, optimizer, wrap), stepper(twin, optim.Adam(twin, 0.1)), model[0].weight[1]
    for name in map(device_name, ("cpu", "emulated", "wave64", "cpu")):
        assert model.to(name) is model
        x = fnp.array(X, "f4", device=name)
        for _ in range(3):
            with counted() as grown:
                step(x)
                fl.synchronize()
            twins_step(fnp.array(X, "f4"))
        assert homes(model, optimizer) == {str(x.device)} == {str(row.device)}
        assert grown["bytes_to_device"] < 100 and grown["bytes_to_host"] == 0  # The weights alone have 136 bytes.
    assert all(array is arrays[name] for name, array in model.state_dict().items())
    assert_same(model.state_dict(), on_host(twin.state_dict()), rtol=1e-4)
    assert_same(row, np.array(model[0].weight)[1])


def test_copies_later_optimisers_and_shared_buffers_move_too(device_name):
    fl.configure(device="cpu")
    name, model = device_name("emulated"), network()
    twin, twins_optimizer = copy.deepcopy((model, optimizer := optim.Adam(model)))
    twin.register_buffer("table", fnp.asarray(table := np.zeros(3)))
    assert homes(twin.to(name), twins_optimizer, optim.Adam(twin)) == {name} != homes(model, optimizer)
    table[1] = 5
    assert (twin.table + 1).tolist() == [1, 6, 1]


def test_a_model_does_not_move_inside_a_gradient(device_name):
    name, before = device_name("wave64"), homes(model := network())
    with pytest.raises(ValueError, match="while a gradient is being taken"):
        fl.grad(lambda model: model.to(name)(X).sum())(model)
    assert homes(model) == before
