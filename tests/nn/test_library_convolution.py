"""Convolution through cuDNN against PyTorch's: on a card, and with none on the emulator's mock of the library."""

import gc
import math
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn
from fuseline.backends.installation import installed
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.nn._routines import library_convolution
from fuseline.runtime import device as devices
from fuseline.runtime import routines

from support import assert_same, backend, budget_of, counted

pytestmark = pytest.mark.filterwarnings("error::fuseline.JitWarning")
ALL = {"convolution", "convolution_to_images", "convolution_to_filters"}
TOLERANCES = {"float32": 1e-5, "float64": 1e-13, "float16": 2e-3, "bfloat16": 2e-2}  # TF32 would be 3e-4 out
RULE = library_convolution._pays


@pytest.fixture
def ran(device, need, monkeypatch):
    """The names of the routines that have been launched. The library is asked for every layer."""
    own, names = backend(), []
    if own.info.platform != "cuda" and device != "emulated":
        pytest.skip("it has no library for convolutions")
    need(own.has_convolutions, "cuDNN, which the extra `cudnn` installs")
    if device == "emulated":  # NVRTC would take most of the time, on copies and sums that other tests compile.
        monkeypatch.setattr(own.compiler, "as_cuda", False)
    prepare = own.prepare_routine

    def watched(routine):
        call = prepare(routine)
        return call._replace(launch=lambda *args: names.append(routine.name) or call.launch(*args))

    monkeypatch.setattr(own, "prepare_routine", watched)
    monkeypatch.setattr(library_convolution, "_pays", lambda *_: True)
    devices.opened[str(own.info)]._plans.clear()
    routines._workspace.cache_clear()
    fl.configure(host_fallback="raise")
    return names


@pytest.fixture
def mock(ran, device, monkeypatch):
    """A library of the test's own."""
    if device != "emulated":
        pytest.skip("only the mock's engines are known")
    from support import mock_cudnn

    made = mock_cudnn.Cudnn(backend())
    monkeypatch.setattr(backend(), "_convolutions", made.convolutions)
    return made


def normal(*shape, seed=0, dtype="f4"):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def slopes(y):
    """The gradient that reaches a result."""
    return np.sin(np.arange(math.prod(y.shape)) ** 1.5).reshape(y.shape)


def outcomes(layer, x):
    """The result, and the gradients of the images and the parameters."""

    def loss(model, x):
        y = model(x)
        return (y * slopes(y).astype(y.dtype)).sum(), y

    (of_model, of_x), y = fl.grad(loss, (0, 1), has_aux=True)(layer, x)
    return {"y": y, "x": of_x, **of_model}


def assert_as_in_pytorch(torch, layer, x, got):
    given = {"x": x, **layer.parameters()}
    given = {name: torch.tensor(np.asarray(a).astype("f8"), requires_grad=True) for name, a in given.items()}
    geometry = layer._stride, layer._padding, layer._dilation, layer._groups
    function = getattr(torch.nn.functional, type(layer).__name__.lower().replace("transpose", "_transpose"))
    if "transpose" in function.__name__:
        geometry = layer._stride, layer._padding, layer._extra, layer._groups, layer._dilation
    y = function(given["x"], given["weight"], given.get("bias"), *geometry)
    y.backward(torch.tensor(slopes(y).astype(x.dtype).astype("f8")))
    wanted = {"y": y.detach()} | {name: tensor.grad for name, tensor in given.items()}
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert got[name].dtype == x.dtype
        room = TOLERANCES[x.dtype.name] * tensor.abs().max().item()
        np.testing.assert_allclose(np.asarray(got[name]).astype("f8"), tensor.numpy(), 0, room, strict=True)


LAYERS = {
    "usual": ((8, 16, 3, 1, 1), (2, 8, 6, 5)),
    "uneven": ((3, 5, (3, 2), (2, 1), (0, 2), (1, 2), 1, False), (2, 3, 8, 5)),
    "groups": ((8, 16, 2, 2, 0, 1, 2, False), (2, 8, 5, 4)),
    "depthwise": ((8, 8, 3, 1, 1, 1, 8, False), (1, 8, 4, 4)),
    "skips pixels": ((8, 8, 1, 2, 0, 1, 1, False), (2, 8, 4, 4)),
    "axes of one": ((1, 1, (3, 1), 1, 0, 1, 1, False), (1, 1, 3, 4)),
    # cuDNN gives small layers to its simplest engine.
    "large": ((64, 64, 3, 1, 1), (16, 64, 28, 28)),
    "large stem": ((3, 64, 7, 2, 3, 1, 1, False), (4, 3, 96, 96)),
}
CASES = [(case, dtype) for case in LAYERS for dtype in ("float32", "bfloat16")]
CASES += [("usual", "float16"), ("usual", "float64"), ("groups", "float64")]


def expected(case, dtype):
    """A long sum in float32 is left to the matrix product."""
    return ALL - {"convolution_to_filters"} if case.startswith("large") and dtype == "float32" else ALL


def layer_and_images(case="usual", dtype="float32"):
    if case.startswith("large") and backend().info.platform != "cuda":
        pytest.skip("too much work for the emulator")
    (args, shape), dtype = LAYERS[case], np.dtype(bfloat16 if dtype == "bfloat16" else dtype)
    return nn.Conv2d(*args, dtype=dtype), fnp.array(normal(*shape, dtype=dtype))


@pytest.mark.parametrize(("case", "dtype"), CASES)
def test_values_and_gradients(torch, ran, case, dtype):
    layer, x = layer_and_images(case, dtype)
    got = outcomes(layer, x)
    assert_as_in_pytorch(torch, layer, x, got)
    assert set(ran) == expected(case, dtype)
    assert got["y"].transpose(0, 2, 3, 1).flags.c_contiguous and got["weight"].transpose(0, 2, 3, 1).flags.c_contiguous


OTHER_LAYERS = {
    "Conv1d": ((4, 6, 3, 2, 1, 2), (2, 4, 9)),
    "Conv3d": ((2, 4, (2, 3, 2), (1, 2, 1), (0, 1, 1), 1, 2), (1, 2, 3, 4, 2)),
    "ConvTranspose1d": ((4, 6, 3, 2, 1, 1, 2), (2, 4, 5)),
    "ConvTranspose2d": ((3, 2, (4, 2), 2, (1, 0)), (2, 3, 3, 2)),
    "ConvTranspose3d": ((2, 3, 2, (2, 1, 2), 0, (1, 0, 0)), (1, 2, 2, 3, 2)),
}


@pytest.mark.parametrize(("name", "dtype"), [*((name, "f4") for name in OTHER_LAYERS), ("Conv1d", "f8")])
def test_other_numbers_of_axes_and_transposed_layers(torch, ran, name, dtype):
    args, shape = OTHER_LAYERS[name]
    layer, x = getattr(nn, name)(*args, dtype=dtype), fnp.array(normal(*shape, dtype=dtype))
    assert_as_in_pytorch(torch, layer, x, outcomes(layer, x))
    assert set(ran) == ALL


def test_views_of_images_and_weights(torch, ran):
    layer, _ = layer_and_images()
    layer.weight = fnp.array(normal(16, 8, 3, 3))
    last = fnp.array(normal(3, 6, 5, 8)).transpose(0, 3, 1, 2)
    for x in (last[1:], last[:2], last[:2, :, ::-1], fnp.broadcast_to(last[0], (2, 8, 6, 5))):
        assert_as_in_pytorch(torch, layer, x, outcomes(layer, x) | {"y": layer(x)})
    assert set(ran) == ALL
    assert nn.Conv2d(8, 16, 3)(last[:0]).shape == (0, 16, 4, 3)


def test_only_the_gradients_that_are_wanted(ran):
    layer, x = layer_and_images()
    with fl.settings(execution_mode="eager"):
        fl.grad(lambda model: model(x).sum())(layer)
        fl.grad(lambda x: layer(x).sum())(x)
    assert ran == ["convolution", "convolution_to_filters", "convolution", "convolution_to_images"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("case", ["usual", "large"])
def test_a_nan_reaches_just_the_windows_that_hold_it(ran, case, dtype):
    layer, x = layer_and_images(case, dtype)
    x[1, 2, 3, 4] = np.nan
    wanted = np.zeros((y := layer(x)).shape, bool)
    wanted[1, :, 2:5, 3:6] = True
    assert_same(fnp.isnan(y), wanted)
    assert ran == ["convolution"]


@pytest.mark.parametrize(("case", "dtype"), [("usual", "float32"), ("large", "float32"), ("large", "bfloat16")])
def test_a_step_replays_as_a_graph_with_the_same_bits(torch, ran, case, dtype):
    layer, x = layer_and_images(case, dtype)
    step, batches = fl.jit(lambda x: outcomes(layer, x)), [x, fnp.array(normal(*x.shape, seed=2, dtype=x.dtype))]
    with counted() as grown:
        got = [{name: np.array(a) for name, a in step(batches[turn % 2]).items()} for turn in range(10)]
    assert grown["graph_replays"] and set(ran) == expected(case, dtype)
    for turn, found in enumerate(got):
        for name, array in found.items():
            assert array.tobytes() == got[turn % 2][name].tobytes()
    assert_as_in_pytorch(torch, layer, batches[1], got[-1])


@pytest.mark.parametrize("refused", sorted(ALL))
def test_windows_do_what_the_library_refuses(torch, ran, monkeypatch, refused):
    prepare = backend().prepare_routine

    def choosy(routine):
        if routine.name == refused:
            raise UnsupportedByDevice("an engine")
        return prepare(routine)

    monkeypatch.setattr(backend(), "prepare_routine", choosy)
    layer, x = layer_and_images("groups")
    assert_as_in_pytorch(torch, layer, x, outcomes(layer, x))
    assert set(ran) == ALL - {refused}


@pytest.mark.parametrize("wrap", [lambda f: f, fl.jit], ids=["plain", "jit"])
def test_a_second_derivative(torch, ran, wrap):
    layer, x = nn.Conv2d(2, 2, 2, bias=False), normal(1, 2, 3, 3)
    slope = wrap(fl.grad(lambda x: fnp.square(layer(x)).sum()))
    fl.evaluate(slope(fnp.array(x)))
    assert set(ran) == ALL - {"convolution_to_filters"}
    got, weight = fl.grad(lambda x: fnp.square(slope(x)).sum())(x), torch.tensor(np.array(layer.weight))
    y = torch.nn.functional.conv2d(given := torch.tensor(x, requires_grad=True), weight)
    torch.autograd.grad(y.square().sum(), given, create_graph=True)[0].square().sum().backward()
    np.testing.assert_allclose(np.asarray(got), given.grad.numpy(), 1e-4, 1e-5)


@pytest.mark.parametrize("case", ["usual", "large"])
def test_fast_math(torch, ran, monkeypatch, case):
    layer, x = layer_and_images(case)
    monkeypatch.setitem(TOLERANCES, "float32", 1e-2)
    with fl.settings(fast_math=True):
        assert_as_in_pytorch(torch, layer, x, outcomes(layer, x))
    assert set(ran) == ALL


def test_the_library_is_asked_only_where_it_pays(ran, monkeypatch):
    def asked(*args, dtype=bfloat16, **settings):
        ran.clear()
        with fl.settings(**settings):
            fl.evaluate(nn.Conv2d(*args, dtype=dtype)(fnp.zeros((1, args[0], 4, 4), dtype)))
        return ran == ["convolution"]

    monkeypatch.setattr(library_convolution, "_pays", RULE)
    assert asked(8, 8, 3) and asked(8, 8, 3, dtype="f4", fast_math=True) and asked(8, 8, 3, 1, 0, 1, 2, dtype="f4")
    assert not (asked(8, 4, 1) or asked(3, 8, 3) or asked(8, 8, 3, dtype="f4") or asked(8, 8, 3, min_gpu_elements=4096))
    monkeypatch.setattr(library_convolution, "_LARGEST_WINDOWS", 4096)
    assert asked(8, 8, 3, dtype="f4")


def test_a_long_sum_in_float32_is_not_the_librarys(torch, ran, monkeypatch):
    monkeypatch.setattr(library_convolution, "_LONGEST_SUM", 59)
    layer, x = layer_and_images()
    assert_as_in_pytorch(torch, layer, x, outcomes(layer, x))
    assert set(ran) == ALL - {"convolution_to_filters"}


def test_the_engine_is_the_first_that_the_rules_allow(mock):
    from support.mock_cudnn import NEVER, USUAL

    def chosen(dtype, case="usual", **settings):
        layer, x = layer_and_images(case, dtype)
        with fl.settings(**settings):
            fl.evaluate(layer(x))
        return mock.used.pop()

    assert [chosen("float32"), chosen("bfloat16")] == ["plain", "tensor cores"]
    assert chosen("float32", fast_math=True) == "Winograd"
    mock.engines = {0: NEVER, 2: USUAL}
    assert [chosen("float32", "groups"), chosen("float32", "groups", fast_math=True)] == ["plain", "tensor cores"]


def test_with_no_engine_or_no_room_for_the_workspace(torch, ran, mock):
    from support.mock_cudnn import NEVER, engine

    for case, engines in (("groups", NEVER), ("skips pixels", [engine("large", workspace=16 << 20)])):
        mock.engines, (layer, x) = {0: engines, 2: []}, layer_and_images(case)
        with budget_of(8 << 20):
            assert_as_in_pytorch(torch, layer, x, outcomes(layer, x))
        assert not ran and bool(mock.descriptors) == (case != "groups")
    mock.convolutions._plan.cache_clear()
    gc.collect()
    assert not mock.descriptors


def test_a_weight_of_another_window_is_refused():
    layer, x = layer_and_images()
    layer.weight = layer.weight[:, :, :2]
    with pytest.raises(ValueError, match=r"window is \(3, 3\), but its weight has shape \(16, 8, 2, 3\)"):
        layer(x)


@pytest.mark.parametrize(("version", "newer", "taken"), [(91900, 0, True), (8907, 0, False), (91900, -1, False)])
def test_only_version_9_for_our_cuda_is_taken(need, monkeypatch, version, newer, taken):
    need(installed("cuda.bindings"), "cuda-bindings")
    from fuseline.backends.cuda import libraries

    cudart = 1000 * (libraries.MAJOR + newer) + 10
    found = SimpleNamespace(cudnnGetVersion=lambda: version, cudnnGetCudartVersion=lambda: cudart)
    monkeypatch.setattr(libraries, "_loaded", {"cudnn": found}.get)
    assert libraries.cudnn.__wrapped__() is (found if taken else None)
