"""Whatever changes in a model between calls under `jit` must be seen."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn

from support import assert_same, counted

pytestmark = [pytest.mark.large, pytest.mark.filterwarnings("error::fuseline.JitWarning")]
OFFSETS = [0.0]


class Net(nn.Module):
    def __init__(self):
        self.layers, self.options = [nn.Linear(3, 3), nn.BatchNorm(3, momentum=0.0)], {"scale": 2.0}
        self.activation, self.last = nn.relu, fnp.zeros((2, 3), np.float32)

    def forward(self, x):
        for layer in self.layers:
            x = self.activation(layer(x))
        self.last = x * self.options["scale"] + OFFSETS[0]
        return self.last + 0


CHANGES = [
    lambda net: net.eval(),
    lambda net: net.layers.append(nn.Linear(3, 3)),
    lambda net: net.layers.reverse(),
    lambda net: net.options.update(scale=-3.0),
    lambda net: setattr(net, "activation", nn.tanh),
    lambda net: setattr(net.layers[0], "weight", np.eye(3, dtype="f4")),
    lambda net: vars(net.layers[0]).update(bias=None),
    lambda net: net.layers[0].weight.__imul__(2),
    lambda net: setattr(net.layers[1], "eps", 0.5),
    lambda net: OFFSETS.__setitem__(0, OFFSETS[0] + 1),
]


def test_every_change_is_seen(device):
    net, x = Net(), fnp.array(np.float32([[1, -2, 3], [0.5, 4, 1]]))
    run = fl.jit(lambda net: net(x))
    for change in CHANGES:
        change(net)
        for _ in range(3):
            with counted() as grown:
                got, last = np.asarray(run(net)), net.last
            assert_same([got, last], [np.asarray(net(x))] * 2, rtol=1e-6)
            fl.synchronize()
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), copy.copy(net)):
        twin.last = fnp.ones((2, 3), np.float32)
        assert_same([run(twin), twin.last], [got] * 2, rtol=1e-6)
    assert grown["compiles"] == 0


def test_a_dropped_model_frees_its_weights_with_no_collection(device):
    net, run = Net(), fl.jit(lambda net: net(fnp.ones((2, 3), np.float32)))
    for _ in range(3):
        run(net)
    weight = weakref.ref(net.layers[0].weight._storage)
    gc.collect()
    gc.disable()
    try:
        del net
        assert weight() is None
    finally:
        gc.enable()
