"""What the steps of training launch and store."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn

from support import assert_same, backend, sample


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
