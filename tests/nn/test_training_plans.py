"""What the steps of training launch and store."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn, optim

from support import assert_same, backend, emulator, sample


def templates(*arrays):
    return [kernel.template for kernel in fl.explain(*arrays).kernels]


@pytest.mark.every_platform
@pytest.mark.parametrize("dtype", ["float16", bfloat16], ids=["float16", "bfloat16"])
def test_a_layers_product_of_halves_takes_its_bias(device, dtype):
    if not backend().info.computes(np.dtype(dtype).name):
        pytest.skip("it lacks the dtype")
    layer, x = nn.Linear(6, 9, dtype=dtype), sample((2, 5, 6), dtype)
    layer.load_state_dict({"weight": (weight := sample((9, 6), dtype, 1)), "bias": (bias := sample(9, dtype, 2))})
    fl.synchronize()
    result = layer(xp.array(x))
    assert not backend().target.simt or templates(result) == ["matmul"]
    assert_same(np.asarray(result, "f4"), x.astype("f4") @ weight.astype("f4").T + bias.astype("f4"), rtol=1e-2)
    assert_same(fl.grad(lambda layer: layer(x).astype("f4").sum())(layer)["bias"], np.full(9, 10, dtype))


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_steps_addresses_repeat_so_that_its_graphs_need_no_patches(device, monkeypatch):
    """A norm's weight is still read after its new value has been made, so that cannot take its place."""
    model = nn.Sequential(*[layer for _ in range(4) for layer in (nn.Linear(36, 36), nn.LayerNorm(36))])
    optimizer, x = optim.Adam(model.compute_in(bfloat16)), xp.array(sample((40, 36), np.float32))
    step = fl.jit(lambda: optimizer.step(fl.grad(lambda model: xp.sin(model(x)).astype("f4").sum())(model)))
    for _ in range(6):
        step()
    monkeypatch.delattr(emulator.Graph, "update")
    monkeypatch.setattr(backend(), "can_capture", False)
    before = backend().graph_launches
    for _ in range(3):
        step()
    assert backend().graph_launches == before + 3
