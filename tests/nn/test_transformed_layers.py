"""The recurrent, convolutional and Transformer layers under `vmap`, `jvp` and `checkpoint`.

Other tests compare their plain gradients with PyTorch's, and those are the answers here.
"""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn, optim

from support import assert_same
from support.layers import normal

pytestmark = pytest.mark.filterwarnings("error::fuseline.VmapWarning", "error::fuseline.JitWarning")

MODELS = {
    "LSTM": (lambda: [nn.LSTM(2, 3, bidirectional=True, dtype="f8"), lambda result: result[0]], (3, 2)),
    "GRU": (lambda: [nn.GRU(2, 3, batch_first=True, dtype="f8"), lambda result: result[1]], (2, 3, 2)),
    "Conv1d": (
        lambda: [nn.Conv1d(2, 4, 3, padding=1, groups=2, dtype="f8"), nn.GroupNorm(2, 4, dtype="f8")],
        (1, 2, 4),
    ),
    "ConvTranspose2d": (
        lambda: [nn.ConvTranspose2d(2, 2, 2, stride=2, dtype="f8"), nn.Upsample(3, mode="bilinear")],
        (1, 2, 2, 2),
    ),
}


@pytest.fixture(params=MODELS)
def case(request, device):
    """A model, and three examples for it."""
    np.random.seed(0)
    layers, shape = MODELS[request.param]
    return nn.Sequential(*layers()), fnp.array(normal(3, *shape))


def loss(model, x):
    return fnp.sin(model(x)).sum()


def flat(gradients):
    return np.concatenate([np.asarray(x).ravel() for x in (*gradients[0].values(), gradients[1])])


def close(got, wanted, tolerance=1e-11):
    np.testing.assert_allclose(np.asarray(got), np.asarray(wanted), rtol=tolerance, atol=tolerance)


@pytest.mark.large
@pytest.mark.parametrize("wrap", [lambda model: model, fl.checkpoint], ids=["plain", "checkpoint"])
def test_a_batch_has_the_gradients_of_its_examples(case, wrap):
    (model, batch), gradient = case, fl.grad(loss, (0, 1))
    each = [gradient(model, x) for x in batch]
    stacked = {name: np.stack([own[name] for own, _ in each]) for name in each[0][0]}
    of_inputs = np.stack([own for _, own in each])
    close(flat(fl.jit(fl.vmap(gradient, (None, 0)))(wrap(model), batch)), flat((stacked, of_inputs)))
    total = fl.grad(lambda model, batch: fl.vmap(loss, (None, 0))(model, batch).sum(), (0, 1))(wrap(model), batch)
    close(flat(total), flat(({name: x.sum(0) for name, x in stacked.items()}, of_inputs)))


@pytest.mark.large
def test_tangents_are_central_differences(case):
    (model, (x, tangent, _)), step = case, 1e-5
    for function in (model, fl.grad(lambda x: loss(fl.checkpoint(model), x))):
        wanted = (function(x + step * tangent) - function(x - step * tangent)) / (2 * step)
        close(fl.jvp(function, (x,), (tangent,))[1], wanted, 1e-6)


def test_a_checkpoint_in_a_vmap_may_compute_with_shared_weights_alone(device):
    batch, weight = normal(3, 2), normal(2, seed=1)

    def total(weight):
        return fl.vmap(fl.checkpoint(lambda x: fnp.sin(fnp.exp(weight * 2)) @ fnp.sin(x * weight)))(batch).sum()

    shared = np.exp(weight * 2)
    wanted = 2 * shared * np.cos(shared) * np.sin(batch * weight) + np.sin(shared) * np.cos(batch * weight) * batch
    close(fl.grad(total)(weight), wanted.sum(0))


@pytest.mark.parametrize("wrap", [fl.checkpoint, fl.jit])
def test_a_wrapped_module_is_trained_and_saved_as_the_module_is(wrap, tmp_path):
    def trained(wrap):
        np.random.seed(0)
        stack = nn.TransformerEncoder(wrap(nn.TransformerEncoderLayer(2, 1, 2, 0.0)), 1, nn.LayerNorm(2))
        groups = [{"params": stack.layers[0], "lr": 0.2}, {"params": stack.norm.parameters().values(), "lr": 0.0}]
        optimizer = optim.SGD(model := wrap(stack), 0.1, groups=groups)
        nn.fit(model, loss, optimizer, (normal(3, 2),), progress=False)
        nn.save(tmp_path / "model", model, optimizer)
        assert nn.load(tmp_path / "model", model, optimizer) == ([], [])
        return stack.parameters()

    got, wanted = trained(wrap), trained(lambda module: module)
    assert got.keys() == wanted.keys()
    assert_same(got["norm.bias"], np.zeros(2, "f4"))
    for name in wanted:
        close(got[name], wanted[name], 1e-5)


def test_fit_names_arguments_that_are_out_of_order():
    model = nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"a module, a loss function and an optimiser, .* not Linear, SGD, function"):
        nn.fit(model, optim.SGD(model, 0.1), loss, (normal(3, 2),))
