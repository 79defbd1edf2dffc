"""A gradient is the same with `checkpoint` as without, and takes less memory."""

import copy

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn

from support import backend, counted

pytestmark = [
    pytest.mark.large,
    pytest.mark.filterwarnings("error::fuseline.VmapWarning", "error::fuseline.JitWarning"),
]


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.2, 0.9, shape)


def close(got, wanted):
    np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol=1e-9, atol=1e-12)


def in_place(x, w):
    x *= fnp.sin(x * w)
    x[1:] += fnp.exp(x[:-1])
    w += 1
    return x * w


def reading(x, w):
    y = fnp.exp(x * w)
    constant = fl.stop_gradient(y)
    np.asarray(constant)[0] = 3
    return fnp.sin(y * constant) if y.sum() > 0 else y


@fl.kernel
def square(x, out):
    out[fl.lang.global_id()] += x[fl.lang.global_id()] ** 2


@fl.custom_gradient(lambda g, y, x: g * y * x)
def custom(x):
    square.launch(len(x), x, out := fnp.ones(len(x)))
    return out


BODIES = {
    "in place": in_place,
    "reading": reading,
    "launches": lambda x, w: fnp.cumsum(fnp.sort(x * w) ** 2) ** 2 * x[fnp.argsort(w * x)] * fnp.cumsum(x),
    "libraries": lambda x, w: fnp.linalg.solve(fnp.outer(x, w) + fnp.eye(4), x) * abs(fnp.fft.fft(x * w)),
    "custom": lambda x, w: fnp.sin(custom(x * w) * w),
    "nested": lambda x, w: fnp.sin(fl.checkpoint(in_place)(fnp.cos(x), w * x)),
}


@pytest.mark.parametrize("name", BODIES)
def test_the_gradient_is_the_same(device, name):
    def gradients(function):
        def loss(x, w):
            before = fnp.tanh(x) * x
            y = function(x, w)
            x += 1
            return (fnp.sin(y * before) * w).sum()

        first = fl.grad(loss, (0, 1))
        return *first(x, w), fl.grad(lambda x: first(x, w)[0].prod())(x)

    x, w = values(4), values(4, seed=1)
    for got, wanted in zip(gradients(fl.checkpoint(BODIES[name])), gradients(BODIES[name]), strict=True):
        close(got, wanted)


def test_launches_are_repeated_for_a_batch(device):
    def loss(x, w):
        return BODIES["launches"](x, w).sum()

    x, w = values(3, 4), fnp.array(values(4, seed=1))
    close(fl.vmap(fl.grad(fl.checkpoint(loss)), (0, None))(x, w), [fl.grad(loss)(each, w) for each in x])


class Block(nn.Module):
    def __init__(self):
        self.linear, self.norm, self.drop = nn.Linear(4, 4, dtype=float), nn.BatchNorm(4, dtype=float), nn.Dropout()

    def forward(self, x):
        return nn.tanh(self.drop(nn.gelu(self.norm(self.linear(x)))))


class Decorated(Block):
    @fl.checkpoint
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("wrap", [lambda function: function, fl.jit], ids=["plain", "jit"])
def test_layers_keep_their_masks_and_update_their_statistics_once(device, wrap):
    plain, ours = nn.Sequential(Block(), Block()), copy.deepcopy(nn.Sequential(fl.checkpoint(Block()), Decorated()))
    ours.load_state_dict(plain.state_dict())
    gradient = fl.grad(lambda model, x: (model(x) ** 2).sum())
    step = wrap(gradient)
    for seed in range(3):
        got, wanted = step(ours, x := fnp.array(values(6, 4, seed=seed))), gradient(plain, x)
        for name, array in (wanted | plain.state_dict()).items():
            close(ours.state_dict()[name], array)
        for name, array in wanted.items():
            close(got[name], array)


@pytest.mark.parametrize("stream", ["numpy", "fuseline"])
def test_random_numbers_are_drawn_once(device, stream):
    fl.configure(random_stream=stream)
    generator = fnp.random.default_rng(0)

    @fl.checkpoint
    def noisy(x):
        return fnp.exp(x * generator.normal(0, fl.stop_gradient(x), x.shape)) * 2

    step = fl.jit(fl.grad(lambda x: ((y := noisy(x)).sum(), y), has_aux=True))
    for _ in range(3):
        gradient, y = step(fnp.ones(1 << 17))
        close(gradient, y * fnp.log(y / 2))


@pytest.mark.parametrize("outer", ["plain", "jit", "vmap"])
def test_only_one_layer_has_its_values_in_memory(device, outer):
    def layer(x, w):
        for _ in range(6):
            x = fnp.tanh(x @ w)
        return x

    def peak(layer):
        def network(x, w):
            for _ in range(6):
                x = layer(x, w)
            return x

        whole = fl.vmap(network, (0, None)) if outer == "vmap" else network
        gradient = fl.grad(lambda w, x: whole(x, w).sum())
        fl.release_memory()
        with counted() as grown:
            fl.evaluate((fl.jit(gradient) if outer == "jit" else gradient)(w, x))
        return grown["device_bytes"] + grown["pooled_bytes"]

    rows = 4096 if backend().host_memory else 80_000  # On a GPU, a result under 4 MiB may get a block of its own.
    x, w = fnp.array(values(rows, 16)), fnp.array(values(16, 16) / 8)
    assert peak(fl.checkpoint(layer)) < peak(layer) / 2
