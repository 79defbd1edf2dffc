"""Recurrent layers, Transformer layers and the functional dropout, against PyTorch's."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn

from support import assert_same, backend, counted
from support.layers import compare, normal

pytestmark = [
    pytest.mark.filterwarnings("error::fuseline.JitWarning"),
    pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:Support for mismatched"),
]


def flat(result):
    """All that a layer gives, of either library, as one vector."""
    parts = [flat(part) for part in result] if isinstance(result, tuple) else [result.reshape(-1)]
    if isinstance(parts[0], fnp.ndarray):
        return fnp.concatenate(parts)
    import torch

    return torch.cat(parts)


def with_state(layer, x, *state):
    return flat(layer(x, state if len(state) > 1 else state[0] if state else None))


RECURRENT = [
    ("LSTM", {}, (4, 2, 3), []),
    ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 3, 3), [(4, 2, 5)] * 2),
    ("LSTM", {"bias": False}, (20, 3), [(1, 5)] * 2),
    ("LSTM", {"num_layers": 2, "proj_size": 2}, (3, 2, 3), [(2, 2, 2), (2, 2, 5)]),
    ("GRU", {}, (20, 2, 3), []),
    ("GRU", {"num_layers": 2, "bidirectional": True, "batch_first": True}, (2, 3, 3), [(4, 2, 5)]),
    ("GRU", {"bias": False}, (1, 2, 3), [(1, 2, 5)]),
    ("LSTMCell", {}, (2, 3), [(2, 5)] * 2),
    ("LSTMCell", {"bias": False}, (3,), []),
    ("GRUCell", {}, (2, 3), [(2, 5)]),
]


def compare_recurrent(torch, name, options, shape, states, *calls):
    ours, theirs = getattr(nn, name)(3, 5, **options, dtype="f8"), getattr(torch.nn, name)(3, 5, **options)
    assert list(ours.parameters()) == list(theirs.state_dict())
    inputs = [normal(*each, seed=seed) for seed, each in enumerate([shape, *states])]
    compare(torch, ours, theirs, inputs, *calls or [with_state])


@pytest.mark.large
@pytest.mark.parametrize(("name", "options", "shape", "states"), RECURRENT, ids=lambda x: str(x).replace(" ", ""))
def test_recurrent_layers(torch, device, threshold, name, options, shape, states):
    compare_recurrent(torch, name, options, shape, states)


@pytest.mark.large
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_second_derivative(torch, device, name):
    def their_slope(layer, x):
        return torch.autograd.grad(flat(layer(x)).square().sum(), x, create_graph=True)[0]

    slope = lambda layer, x: fl.grad(lambda x: fnp.square(flat(layer(x))).sum())(x)  # noqa: E731
    compare_recurrent(torch, name, {"bidirectional": True}, (3, 2, 3), [], slope, their_slope)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_a_step_is_a_product_and_a_kernel_in_each_direction(torch, device, name):
    ours, theirs, launches = getattr(nn, name)(3, 8), getattr(torch.nn, name)(3, 8), []
    step = fl.jit(fl.grad(lambda layer, x: fnp.square(layer(x)[0]).sum()))
    for steps in (4, 20):
        fl.evaluate(step(ours, x := fnp.array(normal(steps, 2, 3), "f4")))
        ours.load_state_dict({key: tensor.numpy() for key, tensor in theirs.state_dict().items()})
        ours.weight_hh_l0 = ours.weight_hh_l0.copy()
        fl.evaluate(step(ours, x), ours.parameters())
        with counted() as grown:
            got = step(ours, x)
        launches.append(grown["launches"])
    assert not grown["plans"]
    if backend().target.max_buffers > 16:  # WebGPU binds too few arrays for all the gates at once.
        assert launches[1] - launches[0] <= 4 * 16 + 2
    theirs(torch.tensor(np.array(x)))[0].square().sum().backward()
    assert_same(got, {key: tensor.grad.numpy() for key, tensor in theirs.named_parameters()}, rtol=1e-5)


@pytest.mark.large
def test_a_cell_in_a_long_loop(torch, device):
    def last_output(cell, x):
        state = cell(x[0])
        for time in range(1, len(x)):
            state = cell(x[time], state)
        return state[0]

    compare_recurrent(torch, "LSTMCell", {}, (40, 2, 3), [], last_output)


@pytest.mark.large
def test_dropout_comes_between_layers_and_only_in_training(device):
    layer, x = nn.GRU(3, 4, 2, dropout=1.0), normal(3, 2, 3).astype("f4")
    (outputs, last), (others, other_last) = layer(x), layer(2 * x)
    assert_same(outputs, np.asarray(others))
    assert outputs.all() and (last[0] != other_last[0]).all()
    assert (layer.eval()(x)[0] != layer(2 * x)[0]).all()


@pytest.mark.large
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_16_bits_an_empty_batch_and_the_first_weights(device, name):
    layer, x = getattr(nn, name)(3, 16), normal(6, 2, 3).astype("f4")
    assert all(0.2 < abs(array).max() <= 0.25 for array in layer.parameters().values())
    gradient = fl.grad(lambda layer, x: fnp.square(layer(x)[0].astype("f4")).sum())
    assert layer(x[:, :0])[0].shape == (6, 0, 16) and not any(g.any() for g in gradient(layer, x[:, :0]).values())
    wanted = {key: np.asarray(g) for key, g in gradient(layer, x).items()}
    assert_same(gradient(layer.compute_in(bfloat16), x), wanted, rtol=0.05)
    assert flat(layer(x)).dtype == bfloat16


def hidden(*shape, seed=0):
    """A mask that leaves each query the first key."""
    return (normal(*shape, seed=seed) > 0.5) & (np.arange(shape[-1]) > 0)


ENCODERS = [
    ({}, (4, 2, 6), {}),
    ({"norm_first": True, "batch_first": True, "activation": "gelu"}, (2, 4, 6), {"mask": hidden(4, 4)}),
    ({"bias": False}, (4, 2, 6), {"mask": normal(4, 4, 4), "src_key_padding_mask": hidden(2, 4)}),
    ({"layer_norm_eps": 0.1}, (4, 6), {"mask": hidden(2, 4, 4), "src_key_padding_mask": hidden(4, seed=3)}),
]


def stacks(torch, kind, options):
    def build(nn, **dtype):
        layer = getattr(nn, f"Transformer{kind}Layer")(6, 2, 8, 0.0, **options, **dtype)
        return getattr(nn, f"Transformer{kind}")(layer, 2, nn.LayerNorm(6, **dtype))

    return build(nn, dtype="f8"), build(torch.nn)


def with_masks(torch, masks, **their_own):
    tensors = {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in (masks | their_own).items()}
    return lambda stack, *x: stack(*x, **masks), lambda stack, *x: stack(*x, **tensors)


@pytest.mark.large
@pytest.mark.parametrize(("options", "shape", "masks"), ENCODERS, ids=range(len(ENCODERS)))
def test_encoders(torch, device, options, shape, masks):
    compare(torch, *stacks(torch, "Encoder", options), [normal(*shape)], *with_masks(torch, masks))


@pytest.mark.large
@pytest.mark.parametrize("first", [False, True])
def test_decoders(torch, device, first):
    masks = {"tgt_is_causal": True, "tgt_key_padding_mask": hidden(2, 4), "memory_mask": normal(4, 5)}
    masks["memory_key_padding_mask"] = normal(2, 5, seed=1)
    inputs = [normal(*((2, length) if first else (length, 2)), 6, seed=length) for length in (4, 5)]
    calls = with_masks(torch, masks, tgt_mask=~np.tri(4, dtype=bool))
    compare(torch, *stacks(torch, "Decoder", {"norm_first": first, "batch_first": first}), inputs, *calls)


@pytest.mark.large
def test_a_stack_takes_pytorchs_state_and_each_layer_drops_its_own_elements(torch, device):
    ours = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8), 2)
    theirs = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(6, 2, 8), 2).eval()
    ours.load_state_dict({name: tensor.numpy() for name, tensor in theirs.state_dict().items()})
    states = {tuple(x.tolist()) for name, x in ours.state_dict().items() if name.endswith("random_state")}
    run, x = fl.jit(lambda x: ours(x)), fnp.array(normal(4, 2, 6), "f4")
    assert len(states) == 8 and len({np.asarray(run(x)).tobytes() for _ in range(3)}) == 3
    ours.eval()
    assert_same(run(x), theirs(torch.tensor(np.array(x))).detach().numpy(), rtol=1e-5)


def test_the_function_dropout_follows_the_seed_and_draws_anew_under_jit(device):
    x, slope = fnp.ones((40, 50), np.float32), fl.grad(lambda x, p: nn.dropout(x, p).sum())

    def masks(function):
        np.random.seed(1)
        return np.array([np.asarray(function(x, 0.25)) for _ in range(4)])

    wanted = masks(nn.dropout)
    np.testing.assert_array_equal(masks(fl.jit(slope)), wanted)
    assert set(np.unique(wanted)) == {0, np.float32(4 / 3)} and abs(wanted.mean() - 1) < 0.03
    assert abs(np.corrcoef(wanted.reshape(4, -1)) - np.eye(4)).max() < 0.08
    assert nn.dropout(x, training=False) is x and not nn.dropout(x, 1).any()


X = np.ones((4, 2, 6))
BAD = {
    r"LSTM takes \(steps, batch, 3\)": lambda: nn.LSTM(3, 5)(X),
    r"GRUCell takes \(batch, 6\)": lambda: nn.GRUCell(6, 5)(X),
    "at least one step": lambda: nn.GRU(6, 5, batch_first=True)(X[:, :0]),
    r"must be a pair \(h, c\)": lambda: nn.LSTM(6, 5)(X, np.ones((1, 2, 5))),
    r"must have shape \(2, 2, 5\) for this input": lambda: nn.GRU(6, 5, 2)(X, np.ones((1, 2, 5))),
    "num_layers is 0": lambda: nn.LSTM(3, 5, 0),
    "proj_size 5 must be under": lambda: nn.LSTM(3, 5, proj_size=5),
    "GRU's dropout is -1": lambda: nn.GRU(3, 5, dropout=-1),
    "dropout's p is 'half'": lambda: nn.dropout(X, "half"),
    "activation is 'tanh'": lambda: nn.TransformerEncoderLayer(6, 2, activation="tanh"),
    r"takes src as \(positions, batch, 4\)": lambda: nn.TransformerEncoderLayer(4, 2, 2)(X),
    r"src_mask must have shape \(4, 4\) or \(4, 4, 4\)": lambda: nn.TransformerEncoderLayer(6, 2, 2)(X, X),
    r"padding_mask must have shape \(2, 4\)": lambda: nn.TransformerEncoderLayer(6, 2, 2)(X, None, X[..., 0]),
    "must have the same batch": lambda: nn.TransformerDecoderLayer(6, 2, 2)(X, X[:, :1]),
    "takes a layer to copy": lambda: nn.TransformerEncoder(nn.TransformerEncoderLayer, 2),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input(words):
    with pytest.raises(fl.FuselineError, match=words):
        BAD[words]()
