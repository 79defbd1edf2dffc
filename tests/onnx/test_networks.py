"""Tiny networks of well-known kinds, as PyTorch exports them."""

import functools
import importlib.util
import io

import numpy as np
import onnx
import pytest

import fuseline as fl

from support import assert_same, quiet
from support.onnx_models import assert_as_runtime, count_runs

WIDTH = 8


def _networks(torch):
    nn = torch.nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv, self.norm = nn.Linear(WIDTH, 3 * WIDTH), nn.LayerNorm(WIDTH)
            self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())

        def forward(self, x, mask=None):
            batch, length, _ = x.shape
            heads = self.qkv(x).view(batch, length, 3, 2, WIDTH // 2).permute(2, 0, 3, 1, 4)
            seen = nn.functional.scaled_dot_product_attention(heads[0], heads[1], heads[2], mask)
            x = self.norm(x + seen.transpose(1, 2).reshape(batch, length, WIDTH))
            return x + self.mlp(x)

    class Bert(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places, self.block = nn.Embedding(11, WIDTH), nn.Embedding(9, WIDTH), Block()

        def forward(self, ids, mask):
            x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
            return self.block(x, (1 - mask[:, None, None].float()) * torch.finfo(torch.float32).min)

    class Vit(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.block = nn.Conv2d(3, WIDTH, 4, 4), Block()
            self.token = nn.Parameter(torch.zeros(1, 1, WIDTH))

        def forward(self, images):
            x = self.patches(images).flatten(2).transpose(1, 2)
            return self.block(torch.cat([self.token.expand(x.shape[0], -1, -1), x], 1))[:, 0]

    class Resnet(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
            self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4))
            self.head = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))

        def forward(self, images):
            return self.head((x := self.stem(images)) + self.branch(x))

    return {"bert": Bert, "vit": Vit, "resnet": Resnet}


def inputs_of(name, batch, length=5, seed=0):
    random = np.random.default_rng(seed)
    if name != "bert":
        return (random.standard_normal((batch, 3, 8, 8), np.float32),)
    return random.integers(0, 11, (batch, length)), np.tri(batch, length, 2, np.int64)


@pytest.fixture(scope="module")
def exported(need):
    need(importlib.util.find_spec("torch"), "PyTorch, which the extra `peers` installs")
    import torch

    @functools.cache
    def exported(name):
        """With a function that gives PyTorch's gradients of a weighted sum of its output."""
        torch.manual_seed(0)
        network, file = _networks(torch)[name]().eval(), io.BytesIO()
        for tensor in (x for x in network.state_dict().values() if x.is_floating_point()):
            tensor += torch.rand_like(tensor) / 4
        inputs = tuple(map(torch.from_numpy, inputs_of(name, 2)))
        axes = {f"x{place}": {0: "batch"} | ({1: "length"} if name == "bert" else {}) for place in range(len(inputs))}
        options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 18, "do_constant_folding": False}
        with quiet():
            torch.onnx.export(network, inputs, file, dynamo=False, **options)

        def gradients(inputs, shares):
            names, parameters = zip(*network.named_parameters(), strict=True)
            found = torch.autograd.grad(network(*map(torch.from_numpy, inputs)), parameters, torch.from_numpy(shares))
            return {f"weights.{name}": x.numpy() for name, x in zip(names, found, strict=True)}

        return onnx.load_model_from_string(file.getvalue()), gradients

    return exported


def assert_matches_and_replays(name, need, exported, monkeypatch):
    fl.configure(host_fallback="raise")
    runs, calls = count_runs(monkeypatch), [inputs_of(name, 2), inputs_of(name, 3, 7), inputs_of(name, 2, seed=1)]
    assert_as_runtime(need, exported(name)[0], *calls, rtol=1e-5)
    assert len(runs) == 2


@pytest.mark.every_platform
def test_a_text_encoder_matches_onnx_runtime_and_replays(device, need, exported, monkeypatch):
    assert_matches_and_replays("bert", need, exported, monkeypatch)


@pytest.mark.parametrize("name", ["vit", "resnet"])
def test_an_image_network_matches_onnx_runtime_and_replays(device, need, exported, name, monkeypatch):
    assert_matches_and_replays(name, need, exported, monkeypatch)


@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_its_gradients_are_pytorchs(device, exported, name):
    fl.configure(host_fallback="raise")
    (proto, gradients), inputs = exported(name), inputs_of(name, 2)
    model = fl.onnx.load(proto)
    shares = np.random.default_rng(0).standard_normal(model(*inputs).shape, np.float32)
    assert_same(fl.grad(lambda model: (model(*inputs) * shares).sum())(model), gradients(inputs, shares), rtol=1e-4)
