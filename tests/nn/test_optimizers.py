"""Optimisers, clipping and schedules against PyTorch's, with and without `jit`."""

import pickle

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import optim

from support import assert_same, counted

pytestmark = pytest.mark.large
SHAPES = {"w": (4, 3), "b": (3,)}


def draws(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape) for name, shape in SHAPES.items()}


def follow(torch, make_ours, make_theirs, clip=None, their_clip=None, jitted=True):
    ours, theirs = {n: fnp.array(x) for n, x in draws(0).items()}, {n: torch.tensor(x) for n, x in draws(0).items()}
    optimizer, (reference, scheduler) = make_ours(ours), make_theirs(list(theirs.values()))

    def step(gradients):
        optimizer.step(clip(gradients) if clip else gradients)

    step = fl.jit(step) if jitted else step
    for seed in range(1, 9):
        with counted() as grown:
            step({name: fnp.array(x) for name, x in draws(seed).items()})
        for name, gradient in draws(seed).items():
            theirs[name].grad = torch.tensor(gradient)
        if their_clip:
            their_clip(theirs.values())
        for stepper in filter(None, (reference, scheduler)):
            stepper.step()
    assert grown["plans"] == 0
    assert_same(ours, {name: tensor.numpy() for name, tensor in theirs.items()}, rtol=1e-11)


OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.0, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1}),
]


@pytest.mark.filterwarnings("error::fuseline.JitWarning")
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)
def test_optimizers(torch, device, name, options, jitted):
    ours, theirs = getattr(optim, name), getattr(torch.optim, name)
    follow(torch, lambda p: ours(p, **options), lambda p: (theirs(p, **options), None), jitted=jitted)


SCHEDULES = {
    "cosine": (optim.cosine_decay(0.1, 8, 0.01), lambda s, o: s.CosineAnnealingLR(o, 8, 0.01)),
    "linear": (optim.linear_schedule(0.1, 0.02, 5), lambda s, o: s.LinearLR(o, 1, 0.2, 5)),
    "exponential": (optim.exponential_decay(0.1, 0.8), lambda s, o: s.ExponentialLR(o, 0.8)),
    "step": (optim.step_decay(0.1, 0.5, 3), lambda s, o: s.StepLR(o, 3, 0.5)),
    "warm-up": (
        optim.with_warmup(optim.exponential_decay(0.1, 0.5), 4),
        lambda s, o: s.LambdaLR(o, lambda n: (n + 1) / 4 if n < 4 else 0.5 ** (n - 4)),
    ),
}


@pytest.mark.filterwarnings("error::fuseline.JitWarning")
@pytest.mark.parametrize("name", SCHEDULES)
def test_schedules(torch, device, name):
    ours, theirs = SCHEDULES[name]
    make = lambda p: (o := torch.optim.AdamW(p, 0.1), theirs(torch.optim.lr_scheduler, o))  # noqa: E731
    follow(torch, lambda p: optim.AdamW(p, ours), make)


@pytest.mark.filterwarnings("error::fuseline.JitWarning")
def test_clipping(torch, device):
    by_norm = lambda g: optim.clip_by_norm(g, 3.5)[0], lambda p: torch.nn.utils.clip_grad_norm_(p, 3.5)
    by_value = lambda g: optim.clip_by_value(g, 0.5), lambda p: torch.nn.utils.clip_grad_value_(p, 0.5)
    for clip in (by_norm, by_value):
        follow(torch, lambda p: optim.SGD(p, 0.1), lambda p: (torch.optim.SGD(p, 0.1), None), *clip)


def test_a_rate_for_each_step_records_once(device):
    weight = fnp.zeros(3, np.float32)
    optimizer = optim.SGD(weight, 1.0)
    step = fl.jit(lambda rate: optimizer.step(fnp.ones(3, np.float32), rate))
    for rate in (0.5, 0.25, 2.0):
        with counted() as grown:
            step(rate)
    assert grown["plans"] == 0
    optimizer.lr = 8.0
    fl.jit(lambda: optimizer.step(fnp.ones(3, np.float32)))()
    assert_same(weight, np.full(3, -10.75, np.float32))


def test_gradients_that_do_not_fit_change_nothing(device):
    parameters = {name: fnp.array(x) for name, x in draws(0).items()}
    optimizer = optim.Adam(parameters)
    with pytest.raises(ValueError, match=r"'w' has none; 'b' has shape \(3,\), and its gradient \(1,\); 'c' is no"):
        optimizer.step({"b": np.ones(1), "c": np.ones(1)})
    for rate in (-1.0, np.nan, np.ones(3), lambda count: None):
        with pytest.raises(ValueError, match="lr is"):
            optimizer.step(draws(1), rate)
    assert_same(parameters, draws(0))
    assert optimizer.state_dict()["steps"] == 0
    for words, make in {
        "lr is -1": lambda: optim.SGD(parameters, -1),
        "under 1": lambda: optim.Adam(parameters, betas=(0.9, 1)),
        "fuseline array": lambda: optim.Adam(draws(0)),
        "twice": lambda: optim.Adam([parameters["w"]] * 2),
        "'0' and '1' share elements": lambda: optim.Adam([parameters["w"], parameters["w"].T]),
        "start is -1": lambda: optim.cosine_decay(-1, 10),
        "0 or more": lambda: optim.clip_by_norm(parameters, np.float32(-1)),
        "not a Linear": lambda: optim.clip_by_norm(fl.nn.Linear(1, 1), 1.0),
        "the path 'a.b'": lambda: optim.Adam({"a.b": parameters["w"], "a": {"b": parameters["b"]}}),
        "no parameters": lambda: optim.Adam({}),
    }.items():
        with pytest.raises(fl.FuselineError, match=words):
            make()


def test_a_parameter_that_was_replaced_is_not_left_untrained():
    model = fl.nn.Linear(2, 1)
    optimizer = optim.SGD(model, 0.1)
    model.bias = fnp.zeros(1, "f4")
    gradients = fl.grad(lambda model: model(np.ones(2)).sum())(model)
    with pytest.raises(ValueError, match="'bias' got another array"):
        optimizer.step(gradients)
    with pytest.raises(ValueError, match=r"nn\.save"):
        pickle.loads(pickle.dumps(optimizer)).step(gradients)


def test_parameters_may_be_separate_parts_of_one_array(device):
    flat = fnp.arange(6.0)
    parts = [flat[::2], flat[1::2]]
    optim.SGD(parts, 0.5).step(fl.grad(lambda parts: (parts[0] * parts[1]).sum())(parts))
    assert_same(flat, np.arange(6.0) - 0.5 * np.array([1, 0, 3, 2, 5, 4]))
