"""Each layer, activation and loss against PyTorch's: the result, and the gradients of the inputs and parameters."""

import copy
import functools
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn

from support import assert_same
from support.layers import close, compare, normal

pytestmark = pytest.mark.large

IMAGES = (2, 4, 7, 6)
LAYERS = [
    ("Linear", (5, 3), {}, (2, 4, 5)),
    ("Linear", (5, 3, False), {}, (5,)),
    ("Conv2d", (4, 3, 3), {"padding": 1}, IMAGES),
    ("Conv2d", (4, 2, (3, 2), (2, 1), (0, 2), (1, 2)), {"bias": False}, IMAGES),
    ("Conv2d", (4, 6, 2), {"groups": 2, "stride": 2}, IMAGES),
    ("Conv2d", (4, 5, 1), {}, IMAGES),
    ("LayerNorm", (5,), {}, (3, 5)),
    ("LayerNorm", ((4, 5), 1e-3), {"bias": False}, (2, 4, 5)),
    ("RMSNorm", (5,), {}, (2, 3, 5)),
]


@pytest.mark.parametrize(("name", "args", "options", "shape"), LAYERS, ids=lambda x: str(x).replace(" ", ""))
def test_layers(torch, device, name, args, options, shape):
    ours, theirs = getattr(nn, name)(*args, **options, dtype="f8"), getattr(torch.nn, name)(*args, **options)
    compare(torch, ours, theirs, [normal(*shape)])


@pytest.mark.parametrize("name", ["MaxPool2d", "AvgPool2d"])
@pytest.mark.parametrize("args", [(2,), (3, 2, 1)], ids=str)
def test_pooling(torch, device, name, args):
    compare(torch, getattr(nn, name)(*args), getattr(torch.nn, name)(*args), [normal(*IMAGES)])


def test_embedding_with_repeats(torch, device):
    compare(torch, nn.Embedding(6, 3, dtype="f8"), torch.nn.Embedding(6, 3), [np.array([[0, 5, 0], [2, 0, 2]])])


@pytest.mark.parametrize(("name", "shape"), [("BatchNorm1d", (6, 4)), ("BatchNorm2d", IMAGES)])
def test_batch_norm_in_both_modes(torch, device, name, shape):
    ours, theirs = nn.BatchNorm(4, dtype="f8"), getattr(torch.nn, name)(4)
    compare(torch, ours, theirs, [normal(*shape) * 2 + 1])
    close(ours.running_mean, theirs.running_mean)
    close(ours.running_var, theirs.running_var)
    theirs.zero_grad()
    compare(torch, ours.eval(), theirs.eval(), [normal(*shape, seed=1)])


def test_a_sequence_of_layers_has_pytorchs_names(torch, device, threshold):
    def build(nn, relu, **dtype):
        return nn.Sequential(nn.Conv2d(4, 2, 3, **dtype), relu, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8, 3, **dtype))

    compare(torch, build(nn, nn.relu, dtype="f8"), build(torch.nn, torch.nn.ReLU()), [normal(*IMAGES)])


def test_self_attention_and_cross_attention(torch, device):
    ours, theirs = nn.MultiheadAttention(6, 2, dtype="f8"), torch.nn.MultiheadAttention(6, 2, batch_first=True)
    future, seen = torch.ones(4, 4, dtype=bool).triu(1), normal(4, 5) > -0.5
    calls = lambda m, x: m(x, causal=True), lambda m, x: m(x, x, x, attn_mask=future)[0]
    compare(torch, ours, theirs, [normal(2, 4, 6)], *calls)
    theirs.zero_grad()
    calls = lambda m, *x: m(*x, mask=seen), lambda m, *x: m(*x, attn_mask=torch.tensor(~seen))[0]
    compare(torch, ours, theirs, [normal(2, 4, 6), normal(2, 5, 6, seed=1), normal(2, 5, 6, seed=2)], *calls)


def test_attention_with_a_bias_and_with_a_query_that_sees_nothing(torch, device):
    inputs = [normal(2, 3, 4), normal(2, 5, 4, seed=1), normal(2, 5, 2, seed=2)]
    for mask in (normal(3, 5), np.tri(3, 5, -1, bool)):
        compare(torch, nn.attention, torch.nn.functional.scaled_dot_product_attention, [*inputs, mask])


def test_a_cache_gives_what_the_whole_sequence_does_and_then_is_full(device):
    layer, x = nn.MultiheadAttention(6, 2, dtype="f8"), fnp.array(normal(2, 7, 6))
    cache = layer.cache(2, 7)
    step = fl.jit(lambda part: layer(part, cache=cache))
    parts = [step(x[:, :3].copy()), *(step(x[:, place : place + 1].copy()) for place in range(3, 7))]
    assert_same(fnp.concatenate(parts, 1), np.asarray(layer(x, causal=True)), rtol=1e-12)
    with pytest.raises(IndexError, match="7"):
        np.asarray(step(x[:, :1].copy()))
    cache.clear()
    assert_same(step(x[:, :3].copy()), np.asarray(parts[0]))


ACTIVATIONS = ["relu", "leaky_relu", "elu", "tanh", "sigmoid", "silu", "softplus", "gelu", "softmax", "log_softmax"]


@pytest.mark.parametrize("name", [*ACTIVATIONS, "gelu-tanh"])
def test_activations(torch, device, name):
    name, _, form = name.partition("-")
    x, options = (
        np.array([[-800, -9, -1.5, -0.2, 0, 0.3], [1, 2.5, 7, 19, 50, 800]]),
        {"approximate": form} if form else {},
    )
    theirs = options | ({"dim": -1} if "softmax" in name else {})
    calls = lambda f, x: f(x, **options), lambda f, x: f(x, **theirs)
    compare(torch, getattr(nn, name), getattr(torch.nn.functional, name), [x], *calls)


@pytest.mark.every_platform
def test_gelu_in_float32(torch, device):
    x = np.linspace(-12, 12, 2001)
    wanted = x * torch.special.ndtr(torch.tensor(x, dtype=torch.float32).double()).numpy()
    np.testing.assert_allclose(np.asarray(nn.gelu(x.astype("f4"))), wanted, rtol=2e-6, atol=1e-9)


@pytest.mark.parametrize("name", ["mse_loss", "l1_loss", "huber_loss", "binary_cross_entropy_with_logits"])
def test_losses(torch, device, name):
    inputs = [3 * normal(3, 4), abs(normal(3, 4, seed=1)) % 1]
    for reduction in ("mean", "none"):
        compare(
            torch,
            getattr(nn, name),
            getattr(torch.nn.functional, name),
            inputs,
            lambda f, *x: f(*x, reduction=reduction),
        )


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"reduction": "sum"}], ids=str)
def test_cross_entropy(torch, device, options):
    for target in (np.array([2, -100, 0, 3, 3]), np.random.dirichlet(np.ones(4), 5)):
        theirs, inputs = torch.nn.functional.cross_entropy, [30 * normal(5, 4), target]
        compare(torch, nn.cross_entropy, theirs, inputs, lambda f, *x: f(*x, **options))


def test_dropout_keeps_the_mean_and_draws_anew_under_jit(device):
    layer, x = nn.Dropout(0.25), fnp.ones((300, 200), np.float32)
    twin, step = copy.deepcopy(layer), fl.jit(fl.value_and_grad(lambda x: (y := layer(x)).sum() + 0 * y[0, 0]))
    twin.load_state_dict(layer.state_dict())
    masks = [np.asarray(step(x)[1]) for _ in range(4)]
    for mask in masks:
        assert_same(twin(x), mask)
        assert set(np.unique(mask)) == {0, np.float32(4 / 3)} and abs(mask.mean() - 1) < 0.01
    assert abs(np.corrcoef([mask.ravel() for mask in masks]) - np.eye(4)).max() < 0.02
    assert layer.eval()(x) is x


def test_bfloat16_compute_has_float32_weights_and_gradients(device):
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.MultiheadAttention(16, 2), nn.gelu, nn.Linear(16, 4))
    x, labels = normal(4, 8, 16).astype("f4"), np.arange(32).reshape(4, 8) % 4
    gradient = fl.grad(lambda model: nn.cross_entropy(model(x), labels))
    wanted, got = gradient(model), gradient(model.compute_in(bfloat16))
    assert model(x).dtype == bfloat16 and model[0].weight.dtype == np.float32
    assert_same(got, {name: np.asarray(g) for name, g in wanted.items()}, rtol=0.05)
    assert not np.array_equal(np.asarray(got["0.weight"]), np.asarray(wanted["0.weight"]))


class Tied(nn.Module):
    def __init__(self):
        self.layers = [nn.Linear(3, 3), {"last": nn.Linear(3, 3, False)}]
        self.layers[1]["last"].weight = self.layers[0].weight
        self.scale, self.counts, self._scratch = np.ones(3, "f4"), np.zeros(2, int), fnp.ones(3)
        self.register_buffer("shift", fnp.ones(3, "f4"))

    def forward(self, x):
        return self.layers[1]["last"](self.layers[0](x)) * self.scale + self.shift


def test_names_ties_freezing_and_copies(device):
    model = Tied()
    assert list(model.parameters()) == ["scale", "layers.0.weight", "layers.0.bias"]
    assert model.state_dict().keys() - model.parameters().keys() == {"layers.1.last.weight", "counts", "shift"}
    before, (w, b) = model.state_dict(), map(np.array, model.layers[0].parameters().values())
    gradient = fl.grad(lambda model: model(fnp.ones(3, "f4")).sum())
    assert_same(gradient(model)["layers.0.weight"], w.sum(0)[:, None] + (w.sum(1) + b), rtol=1e-6)
    with pytest.raises(ZeroDivisionError):
        fl.grad(lambda model: 1 / 0)(model)
    assert all(array is before[name] for name, array in model.state_dict().items())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same(twin.parameters(), {name: np.asarray(x) for name, x in model.parameters().items()})
    model.layers[0].freeze()
    with pytest.raises(ValueError, match=r"layers.0.weight and layers.1.last.weight are one array"):
        gradient(model)
    model.layers[1]["last"].freeze()
    assert list(gradient(model)) == ["scale"] and "layers.0: Linear(\n    weight: float32[3, 3]" in repr(model)


BAD = {
    "takes 5 features on axis -1, but its input has shape": lambda: nn.Linear(5, 3)(np.ones((2, 4))),
    "must be floats, and not int64": lambda: nn.Linear(5, 3)(np.ones(5, int)),
    "must be integers, and not float64": lambda: nn.Embedding(5, 3)(np.ones(5)),
    "out_features is 0": lambda: nn.Linear(5, 0),
    "does not fit images": lambda: nn.Conv2d(1, 1, 5)(np.ones((1, 1, 4, 9))),
    "batch, channels, height, width": lambda: nn.MaxPool2d(2)(np.ones((4, 4))),
    "groups must divide": lambda: nn.Conv2d(3, 4, 1, groups=2),
    "heads must divide": lambda: nn.MultiheadAttention(5, 2),
    "does not broadcast to the scores": lambda: nn.attention(*[np.ones((3, 2))] * 3, np.ones((2, 3, 3))),
    "two values of each feature": lambda: nn.BatchNorm(3)(np.ones((1, 3))),
    "equal shapes": lambda: nn.mse_loss(np.ones((3, 1)), np.ones(3)),
    "no class from 0 to 2": lambda: float(nn.cross_entropy(np.ones((2, 3)), np.array([0, 3]))),
    "must be a module or a function": lambda: nn.Sequential(nn.Flatten),
    "must be from 0 to 1": lambda: nn.Dropout(2),
    "dtype, and not in int64": lambda: nn.Linear(2, 2, dtype="i8"),
    "dtype, and not in None": lambda: nn.Embedding(2, 2, dtype=None),
    "dtype, and not in bool": lambda: nn.RMSNorm(2, dtype=bool),
    "momentum is None": lambda: nn.BatchNorm(2, momentum=None),
    "eps is -1": lambda: nn.LayerNorm(2, -1),
    r"normalized_shape is \(\)": lambda: nn.LayerNorm(()),
    "delta is -1": lambda: nn.huber_loss(np.ones(2), np.ones(2), delta=-1),
    "a buffer is an array": lambda: nn.Module().register_buffer("scale", 2.0),
    "nn.load takes a path": lambda: nn.Linear(2, 2).load_state_dict("weights.safetensors", strict=False),
    "not a str": lambda: nn.save(nn.Linear(2, 2), "weights.safetensors"),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input(device, threshold, words):
    with pytest.raises(fl.FuselineError, match=words):
        BAD[words]()


def test_a_slice_of_a_sequential_shares_its_layers():
    model = nn.Sequential(nn.Linear(2, 3), nn.relu, nn.Linear(3, 1))
    assert model[:2].parameters()["0.weight"] is model[0].weight
    assert model[:2](np.ones((4, 2))).shape == (4, 3)


def test_a_parameter_is_followed_however_it_is_reached(device, threshold):
    model = nn.Linear(3, 2, dtype="f8")
    model._view, outside, before = model.weight.T, model.parameters(), np.array(model.weight)
    first = model.weight[0]

    def loss(model):
        return (np.ones(3) @ model._view).sum() + fnp.square(outside["weight"]).sum() + first[1] * 5

    wanted = 1 + 2 * before + 5 * np.eye(2, 3, 1) * [[1], [0]]
    for gradient in (fl.grad(loss), *[fl.jit(fl.grad(loss))] * 3):
        assert_same(gradient(model), {"weight": wanted, "bias": np.zeros(2)}, ulp=2)
    assert model.weight[0, 1] == before[0, 1]


class Wrapped(nn.Module):
    def __init__(self):
        self._stem, self._dropouts, self.scales = nn.Linear(2, 2, False), [nn.Dropout()], []
        self.scales.append(np.ones(2, "f4"))
        self.attend = functools.partial(nn.MultiheadAttention(2, 1, bias=False), causal=True)
        self.head, self.again = fl.jit(nn.Linear(2, 1, False)), self.forward
        self.register_buffer("_shift", np.ones(2, "f4"))

    def forward(self, x):
        return self.head(self.attend(self._dropouts[0](self._stem(x)) * self.scales[0] + self._shift))


@pytest.mark.filterwarnings("error::fuseline.JitWarning")
def test_no_layer_is_left_untrained_unsaved_or_in_another_mode(device):
    model, x = Wrapped().eval(), fnp.array(normal(1, 3, 2), "f4")
    names = {"_stem.weight", "scales.0", "attend.in_proj_weight", "attend.out_proj.weight", "head.weight"}
    assert model.state_dict().keys() == names | {"_shift", "_dropouts.0.random_state"}
    assert not model._dropouts[0].training and "again: ..." in repr(model)
    gradient = fl.grad(lambda model: model(x).sum())
    wanted, quick = {name: np.asarray(g) for name, g in gradient(model).items()}, fl.jit(gradient)
    assert wanted.keys() == names and all(g.all() for g in wanted.values())
    for _ in range(3):
        assert_same(quick(model), wanted, rtol=1e-5)


def test_numpy_scalars_as_options_widen_nothing_and_softmax_takes_no_classes():
    x, half = np.ones(2, "f4"), np.float64(0.5)
    results = nn.leaky_relu(x, half), nn.huber_loss(x, -x, delta=half), fl.optim.clip_by_value(x, half)
    assert [result.dtype for result in results] == [np.float32] * 3
    assert nn.softmax(np.ones((2, 0))).shape == (2, 0)


def test_attention_to_no_keys_gives_zeros(device):
    arrays = np.ones((2, 3), "f4"), np.ones((0, 3), "f4"), np.ones((0, 4), "f4")
    assert_same(nn.attention(*arrays, causal=True), np.zeros((2, 4), "f4"))
