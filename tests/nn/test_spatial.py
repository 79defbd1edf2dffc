"""Convolution, pooling, resizing and GroupNorm over one to three axes, against PyTorch's."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn

from support import assert_same, budget_of, counted
from support.layers import close, compare, normal

pytestmark = [pytest.mark.filterwarnings("error::fuseline.JitWarning"), pytest.mark.filterwarnings("ignore:Using pad")]
LINES, IMAGES, VOLUMES = (2, 4, 9), (2, 4, 7, 6), (2, 4, 3, 5, 4)


def named(value):
    return str(value).replace(" ", "")


WEIGHTED = [
    ("Conv1d", (4, 3, 3, 2, 1), {}, LINES),
    ("Conv1d", (4, 6, 4), {"padding": "same", "groups": 2}, LINES[1:]),
    ("Conv1d", (4, 3, 2), {"padding": 3, "padding_mode": "circular"}, LINES),
    ("Conv1d", (4, 3, 2), {"padding": 3}, LINES),
    ("Conv1d", (4, 8, 3), {"padding": 1, "dilation": 2, "groups": 4}, LINES),
    ("Conv2d", (4, 3, 3), {"padding": (2, 1), "padding_mode": "reflect", "dilation": 2}, IMAGES),
    ("Conv2d", (4, 3, (3, 2)), {"padding": "same", "padding_mode": "replicate"}, IMAGES),
    ("Conv3d", (4, 3, (2, 3, 2), (1, 2, 1), (1, 0, 1)), {}, VOLUMES),
    ("Conv3d", (4, 2, 2), {"padding": "valid", "bias": False}, VOLUMES),
    ("ConvTranspose1d", (4, 3, 3), {"padding": 1}, LINES),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2), {}, LINES[1:]),
    ("ConvTranspose1d", (4, 3, 2), {"dilation": 3, "output_padding": 2}, LINES),
    ("ConvTranspose2d", (4, 3, 2, 2), {}, IMAGES),
    ("ConvTranspose2d", (4, 2, (4, 1), (2, 3), (1, 0), (0, 2)), {"bias": False}, IMAGES),
    ("ConvTranspose3d", (4, 2, 2, (2, 1, 2), (0, 1, 0)), {"dilation": (1, 2, 1)}, VOLUMES),
    ("GroupNorm", (2, 4), {}, IMAGES),
    ("GroupNorm", (4, 4, 1e-3, False), {}, LINES),
    ("GroupNorm", (1, 4), {}, (3, 4)),
]


@pytest.mark.large
@pytest.mark.parametrize(("name", "args", "options", "shape"), WEIGHTED, ids=named)
def test_layers_with_weights(torch, device, name, args, options, shape):
    ours, theirs = getattr(nn, name)(*args, **options, dtype="f8"), getattr(torch.nn, name)(*args, **options)
    compare(torch, ours, theirs, [normal(*shape)])


WEIGHTLESS = [
    ("MaxPool1d", (3, 2, 1), LINES),
    ("AvgPool1d", (2,), LINES[1:]),
    ("MaxPool3d", (2,), VOLUMES),
    ("AvgPool3d", ((2, 3, 2), 1, 1), VOLUMES),
    ("AdaptiveAvgPool1d", (4,), LINES),
    ("AdaptiveAvgPool2d", (1,), IMAGES),
    ("AdaptiveAvgPool3d", ((None, 7, 3),), VOLUMES),
    ("AdaptiveMaxPool1d", (11,), LINES),
    ("AdaptiveMaxPool2d", ((3, 4),), IMAGES[1:]),
    ("AdaptiveMaxPool3d", ((1, None, 2),), VOLUMES),
    ("Upsample", (None, 2), IMAGES),
    ("Upsample", ((4, 9), None, "bilinear", True), IMAGES),
]


@pytest.mark.large
@pytest.mark.parametrize(("name", "args", "shape"), WEIGHTLESS, ids=named)
def test_layers_without_weights(torch, device, name, args, shape):
    compare(torch, getattr(nn, name)(*args), getattr(torch.nn, name)(*args), [normal(*shape)])


RESIZES = [("nearest", LINES), ("nearest-exact", IMAGES), ("area", IMAGES), ("nearest", VOLUMES)]
RESIZES += [("linear", LINES), ("bilinear", IMAGES), ("bicubic", IMAGES), ("trilinear", VOLUMES)]


@pytest.mark.large
@pytest.mark.parametrize(("mode", "shape"), RESIZES, ids=named)
def test_interpolate(torch, device, mode, shape):
    targets = [{"size": (13, 4, 1)[: len(shape) - 2]}, {"scale_factor": 1.7}, {"scale_factor": 0.6}]
    targets += [{"scale_factor": 1.7, "recompute_scale_factor": True}]
    for target in targets:
        for align_corners in (None,) if mode.startswith(("near", "area")) else (False, True):
            options = target | {"mode": mode, "align_corners": align_corners}
            theirs = torch.nn.functional.interpolate
            compare(torch, nn.interpolate, theirs, [normal(*shape)], lambda f, x: f(x, **options))


def test_nearest_picks_pytorchs_places_at_every_size(torch):
    for old in range(1, 48, 3):
        for new in range(1, 96, 2):
            x = np.arange(old, dtype="f4")[None, None]
            wanted = torch.nn.functional.interpolate(torch.tensor(x), new).numpy()
            assert_same(nn.interpolate(x, new), wanted, label=f"from {old} to {new}")


def test_a_size_or_a_factor_may_change_between_jitted_calls():
    x, resize = fnp.array(normal(*LINES)), fl.jit(lambda x, size, factor: nn.interpolate(x, size, factor, "linear"))
    for target in [(3, None), (4, None), (5, None), (None, 1.5), (None, 2.5)]:
        assert_same(resize(x, *target), np.asarray(nn.interpolate(x, *target, "linear")), rtol=1e-14)


def test_a_result_is_a_new_array_and_an_infinity_stays_in_its_windows(device):
    x = fnp.arange(5, dtype="f4").reshape(1, 1, 5)
    nn.interpolate(x, 5)[...] = 0
    x[..., 4] = np.inf
    assert_same(nn.AdaptiveAvgPool1d(3)(x), np.float32([[[0.5, 2, np.inf]]]))


@pytest.mark.large
def test_output_size_picks_the_size_of_a_transposed_convolution(torch, device):
    ours, theirs = nn.ConvTranspose2d(4, 2, 3, 2, 1, dtype="f8"), torch.nn.ConvTranspose2d(4, 2, 3, 2, 1)
    compare(torch, ours, theirs, [normal(*IMAGES)], lambda layer, x: layer(x, output_size=(2, 2, 14, 11)))


def small_network(nn, relu, **dtype):
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, **dtype),
        nn.GroupNorm(2, 4, **dtype),
        relu,
        nn.AdaptiveMaxPool2d(3),
        nn.ConvTranspose2d(4, 2, 3, 2, **dtype),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.AdaptiveAvgPool2d(2),
    )


def test_a_network_on_a_gpu_and_at_any_threshold(torch, device, threshold):
    ours, theirs = small_network(nn, nn.relu, dtype="f8"), small_network(torch.nn, torch.nn.ReLU())
    compare(torch, ours, theirs, [normal(1, 2, 4, 5)])


def test_a_jitted_gradient_replays(device):
    model = small_network(nn, nn.relu)
    gradient = fl.grad(lambda model, x: fnp.square(model(x)).sum())
    quick = fl.jit(gradient)
    for seed in range(3):
        x = fnp.array(normal(1, 2, 4, 5, seed=seed), "f4")
        with counted() as grown:
            got = quick(model, x)
    assert grown["plans"] == 0
    with fl.settings(device="cpu"):
        wanted = gradient(model.to("cpu"), np.array(x))
    assert_same(got, {name: np.asarray(g) for name, g in wanted.items()}, rtol=1e-4)


@pytest.mark.large
def test_a_second_derivative(torch, device):
    ours, theirs = small_network(nn, nn.tanh, dtype="f8"), small_network(torch.nn, torch.nn.Tanh())

    def their_slope(model, x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0]

    slope = lambda model, x: fl.grad(lambda x: fnp.square(model(x)).sum())(x)  # noqa: E731
    compare(torch, ours, theirs, [normal(1, 2, 4, 5)], slope, their_slope)


@pytest.mark.large
@pytest.mark.every_processor
@pytest.mark.parametrize("shape", [(3, 5, 45, 67), (1, 40, 9, 7)], ids=named)
def test_a_cpu_reads_windows_where_they_lie(torch, device, shape):
    """These have tiles, stretches and chunks of the inner axis that are not whole. The images are a reversed view."""
    ours, theirs = nn.Conv2d(shape[1], 19, 3, dtype="f8"), torch.nn.Conv2d(shape[1], 19, 3)
    calls = lambda layer, x: layer(x[:, :, ::-1, 1:]), lambda layer, x: layer(x.flip(2)[..., 1:])
    with fl.settings(debug=True):  # which checks the bounds of each load
        compare(torch, ours, theirs, [normal(*shape)], *calls)


def test_the_windows_are_not_stored_on_a_cpu_unless_the_budget_cuts_the_work(torch):
    ours, x = nn.Conv2d(8, 8, 3, bias=False, dtype="f8"), normal(4, 8, 64, 64)
    wanted = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(np.array(ours.weight)))
    with fl.settings(device="cpu"):
        with budget_of(1 << 20):
            close(ours(x), wanted)
        y = ours(x)
        assert sum(kernel.bytes_written for kernel in fl.explain(y).kernels) < 2 * x.nbytes
        close(y, wanted)


@pytest.mark.large
def test_16_bits_and_an_empty_batch(device):
    model, x = small_network(nn, nn.relu), normal(2, 2, 4, 5).astype("f4")
    wanted = np.asarray(model(x))
    gradients = fl.grad(lambda model: model(x[:0]).sum())(model)
    assert model(x[:0]).shape == (0, 2, 2, 2) and not any(g.any() for g in gradients.values())
    got = model.compute_in(bfloat16)(x)
    assert got.dtype == bfloat16
    assert_same(got.astype("f4"), wanted, rtol=0.03)


def test_group_norm_keeps_its_digits_far_from_zero(torch, device):
    x = (normal(2, 4, 50) + 3000).astype("f4")
    wanted = torch.nn.functional.group_norm(torch.tensor(x).double(), 2).numpy()
    np.testing.assert_allclose(np.asarray(nn.GroupNorm(2, 4)(x)), wanted, atol=1e-5)


@pytest.mark.parametrize("name", ["Conv1d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d"])
def test_first_weights_have_pytorchs_range(torch, name):
    ours, theirs = (getattr(each, name)(40, 200, 3, groups=2) for each in (nn, torch.nn))
    for key, tensor in theirs.state_dict().items():
        assert float(abs(ours.state_dict()[key]).max()) == pytest.approx(tensor.abs().max().item(), rel=0.06)


ONES = np.ones((1, 2, 4))
BAD = {
    r"Conv1d takes \(batch, channels, length\)": lambda: nn.Conv1d(2, 2, 1)(np.ones((1, 2, 3, 4))),
    "no empty axis": lambda: nn.AdaptiveAvgPool1d(1)(np.ones((1, 2, 0))),
    "one for each of 3 axes": lambda: nn.Conv3d(2, 2, (3, 3)),
    "with a stride of 1 'same'": lambda: nn.Conv1d(2, 2, 3, 2, "same"),
    "padding_mode is 'edge'": lambda: nn.Conv1d(2, 2, 3, padding_mode="edge"),
    "reflect padding .* is too wide": lambda: nn.Conv1d(2, 2, 3, padding=4, padding_mode="reflect")(ONES),
    "ConvTranspose1d takes 3 features": lambda: nn.ConvTranspose1d(3, 2, 1)(ONES),
    "must be under its stride": lambda: nn.ConvTranspose2d(2, 2, 3, 2, output_padding=2),
    "leaves nothing": lambda: nn.ConvTranspose1d(2, 2, 1, padding=2)(ONES),
    r"must be from \(9,\) to \(10,\)": lambda: nn.ConvTranspose1d(2, 2, 3, 2)(ONES, output_size=[11]),
    "output_size is 0": lambda: nn.AdaptiveMaxPool2d((1, 0)),
    "groups must divide its 4 channels": lambda: nn.GroupNorm(3, 4),
    "GroupNorm takes 4 features": lambda: nn.GroupNorm(2, 4)(ONES),
    "mode is 'cubic'": lambda: nn.Upsample(2, mode="cubic"),
    "either a size or a scale_factor": lambda: nn.interpolate(ONES),
    "align_corners is for the modes": lambda: nn.interpolate(ONES, 2, align_corners=False),
    "'bilinear' takes a batch, channels and 2 axes": lambda: nn.interpolate(ONES, 2, mode="bilinear"),
    "scale_factor is 0.1": lambda: nn.interpolate(ONES, scale_factor=0.1),
    "size is 2.5": lambda: nn.interpolate(ONES, 2.5),
}


@pytest.mark.parametrize("words", BAD)
def test_bad_input(words):
    with pytest.raises(fl.FuselineError, match=words):
        BAD[words]()
