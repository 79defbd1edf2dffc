"""Operators on seeded random calls. The same calls are compared, narrowed, replayed, differentiated and damaged."""

import contextlib
import importlib.util
import warnings

import numpy as np
import onnx
import pytest

import fuseline as fl
import fuseline.numpy as fnp
import fuseline.onnx
from fuseline.nn import _windows
from fuseline.onnx.operators import find, table

from support.onnx_operators import CALLS, F32, HUGE, I64, Call, Draws, assert_same

OF_FLOATS = ["attention", "convolution", "loss", "microsoft", "normalisation", "pool", "product", "recurrent"]
OF_FLOATS += ["resize", "sampling", "signal"]
SMOOTH = ["along_an_axis", "gathering", "pad", "rearranging", "reduction", "scattering", "slicing", *OF_FLOATS]
READ_THEIR_DATA = ("Compress", "NonZero", "RoiAlign", "Unique")  # to find a shape


def drawn(family, seeds):
    with np.errstate(all="ignore"):
        return [CALLS[family](Draws(seed)) for seed in seeds]


def with_floats(call, change):
    return call._replace(inputs=[change(x) if type(x) is np.ndarray and x.dtype == F32 else x for x in call.inputs])


def listed(outputs):
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


@pytest.fixture(autouse=True)
def no_fallback():
    fl.configure(host_fallback="raise")


@pytest.fixture(scope="module")
def onnxruntime(need):
    need(importlib.util.find_spec("onnxruntime"), "ONNX Runtime, which the extra `peers` installs")


@pytest.mark.parametrize("family", CALLS)
def test_small_inputs_and_constants_give_what_onnx_runtime_does(onnxruntime, family):
    pairs = [(call, wanted) for call in drawn(family, range(10)) if (wanted := call.theirs()) is not None]
    assert len(pairs) > 5
    for number, (call, wanted) in enumerate(pairs):
        assert_same(call.ours(constant=number % 2), wanted)


@pytest.mark.parametrize("family", CALLS)
def test_kernels_give_what_onnx_runtime_does(onnxruntime, device, family):
    call, wanted = next((call, y) for call in drawn(family, range(20, 30)) if (y := call.theirs()) is not None)
    assert_same(call.ours(), wanted)


@pytest.mark.parametrize("family", ["unary", "arithmetic", "clip", *SMOOTH])
def test_16_bit_floats_keep_their_dtype(family):
    for call, dtype in zip(drawn(family, range(4)), [np.float16, fnp.bfloat16] * 2, strict=True):
        narrow = with_floats(call, lambda x: x.astype(dtype))
        narrow = narrow._replace(inputs=[x.astype(dtype) if type(x) is F32 else x for x in narrow.inputs])
        wanted, got = with_floats(call, lambda x: x.astype(dtype).astype(F32)).ours(), narrow.ours()
        assert got[0].dtype == (dtype if wanted[0].dtype == F32 else wanted[0].dtype), call.kind
        size = abs(np.nan_to_num(wanted[0].astype(F32), posinf=0, neginf=0)).max(initial=1)
        rounded = wanted[0].astype(got[0].dtype).astype(F32)
        np.testing.assert_allclose(got[0].astype(F32), rounded, 0, size / 20, err_msg=call.kind)


@pytest.mark.parametrize("family", sorted(CALLS.keys() - {"detection"}))
def test_a_replay_reads_the_new_inputs(family):
    call = next(call for call in drawn(family, range(6)) if call.kind not in READ_THEIR_DATA)
    other, jitted = with_floats(call, lambda x: np.array(x * 2)), fl.jit(fuseline.onnx.load(call.model()))
    with warnings.catch_warnings(action="error", category=fl.JitWarning):
        got = [listed(jitted(*map(fnp.array, each.arrays()))) for each in (call, other)]
    assert_same(map(np.array, got[1]), other.ours())


@pytest.mark.parametrize("family", SMOOTH)
def test_gradients_match_central_differences(family):
    check_gradient(next(filter(has_gradient, drawn(family, range(20)))))


def test_a_cubic_sample_has_a_gradient_in_its_position():
    check_gradient(
        Call("GridSample", [Draws(0).floats(1, 1, 4, 4), Draws(1).floats(1, 1, 2, 2) / 2], {"mode": "cubic"})
    )


def has_gradient(call):
    combines = call.kind.startswith("Scatter") and call.attributes["reduction"] in ("mul", "max", "min")
    has_floats = any(x.dtype == F32 and x.size for x in call.arrays())
    return has_floats and not combines and call.kind not in ("ArgMax", "ArgMin", "Hardmax", "NonZero", "Unique")


def check_gradient(call):
    rng = np.random.default_rng(0)
    call = with_floats(call, lambda x: np.array(x + rng.uniform(0.01, 0.1, x.shape)))  # This parts the ties.
    call = call._replace(inputs=[np.float64(x) if type(x) is F32 else x for x in call.inputs])
    model, arrays = fuseline.onnx.load(call.model()), call.arrays()
    ways = [rng.normal(size=x.shape) if x.dtype.kind == "f" else None for x in arrays]

    def loss(step):
        moved = (x if way is None else fnp.asarray(x + step * way) for x, way in zip(arrays, ways, strict=True))
        return fnp.sin(fnp.nan_to_num(listed(model(*moved))[0])).sum()

    slope = (float(loss(fnp.array(1e-7))) - float(loss(fnp.array(-1e-7)))) / 2e-7
    assert float(fl.grad(loss)(fnp.array(0.0))) == pytest.approx(slope, 1e-4, 1e-5), call.kind


def damaged(call, r):
    """With one number of an attribute or of a constant list changed, or with one too few."""
    places = [key for key, x in [*call.attributes.items(), *enumerate(call.inputs)] if type(x) in (int, list, I64)]
    if not places:
        return call
    place, wrong = r.one(*places), r.one(-1, 0, -7, 11, 1 << 44, 1 << 62, HUGE, -HUGE)
    old = (call.attributes if type(place) is str else call.inputs)[place]
    if type(old) is list and old and type(old[0]) is int:
        at = r.number(0, len(old) - 1)
        new = r.one(*[[*old[:at], wrong, *old[at + 1 :]]] * 4, old[1:] or old * 2)
    else:
        new = old if type(old) is list else type(old)(wrong)
    if type(place) is str:
        return call._replace(attributes=call.attributes | {place: new})
    return call._replace(inputs=[new if each == place else x for each, x in enumerate(call.inputs)])


@pytest.mark.parametrize("family", ["convolution", "integer_product", "pool"])
def test_damaged_attributes_make_no_view_outside_an_array(monkeypatch, family):
    spans, viewed = [], _windows.viewed
    monkeypatch.setattr(_windows, "viewed", lambda x, view, **how: spans.append((x, view)) or viewed(x, view, **how))
    for seed, call in enumerate(drawn(family, range(30))):
        with contextlib.suppress(ValueError, MemoryError):
            damaged(call, Draws(seed)).ours()
    assert spans
    for x, view in spans:
        assert min(view.shape) > 0 and x._view.span()[0] <= view.span()[0] < view.span()[1] <= x._view.span()[1]


IMAGES, ROW = np.ones((1, 2, 4, 4), F32), np.ones(4, F32)
BAD_CALLS = {
    "does not fit images": Call("MaxPool", [IMAGES], {"kernel_shape": [2, 5]}),
    "strides is -1": Call("AveragePool", [IMAGES], {"kernel_shape": [2, 2], "strides": [1, -1]}),
    "pads is -1": Call("Conv", [IMAGES, IMAGES], {"pads": [0, 0, 0, -1]}),
    "in 2 groups do not fit": Call("Conv", [IMAGES, IMAGES], {"group": 2}),
    "margins leave nothing": Call("ConvTranspose", [IMAGES, IMAGES.swapaxes(0, 1)], {"pads": [4] * 4}),
    "take more than all": Call("Pad", [ROW, [-3, -2]]),
    "repeated axis": Call("Slice", [ROW, [0, 1], [2, 2], [0, -1]]),
    "does not split 4 elements": Call("Split", [ROW, [1, 2]], outputs=2),
    "k is 5": Call("TopK", [ROW, [5]], outputs=2),
    "extent under -1": Call("Reshape", [ROW, [-2, 2]]),
    "out of bounds": Call("ScatterND", [ROW, np.array([[4]]), ROW[:1]]),
    "mode is 'area'": Call("Resize", [ROW, None, None, [2]], {"mode": "area"}),
    "must be 1 numbers over 0": Call("Resize", [ROW, None, np.ma.array([np.nan], F32)]),
    "no frames of 9": Call("STFT", [ROW.reshape(1, 4, 1), I64(1), None, I64(9)]),
    "length is not 0 to 1": Call("RNN", [*[np.ones((1, 1, 1), F32)] * 3, None, np.int32([2])]),
    "a node's result": Call("DFT", [ROW.reshape(1, 4, 1), I64(1 << 62)]),
    "step of a range is 0": Call("Range", [I64(0), I64(3), I64(0)]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_gets_an_error_that_names_the_cause(message):
    with pytest.raises((ValueError, IndexError, MemoryError), match=message):
        BAD_CALLS[message].ours()


@pytest.mark.parametrize(
    "family", ["arithmetic", "cast", "clip", "gathering", "pad", "power", "reduction", "scattering", "slicing"]
)
def test_arithmetic_on_shapes_stays_on_the_host_and_writes_to_no_input(family):
    fl.configure(min_gpu_elements=0)
    for call in drawn(family, range(30)):
        operator, args = find(call.kind, call.opset), [x if x is None else np.array(x) for x in call.inputs]
        for place, x in enumerate(args):
            if x is not None:
                x.flags.writeable, args[place] = False, x.tolist() if place in operator.static else x
        attributes = {name: value for name, value in call.attributes.items() if value is not None}
        with np.errstate(all="ignore"):
            result = operator.function(*args, **operator.options(attributes, call.opset, ["y"]))
        assert isinstance(result, np.ndarray | np.generic) or result.size > table.MOST_ON_HOST, call.kind


def test_an_operator_that_a_newer_opset_changes_is_left_to_onnx(monkeypatch):
    monkeypatch.setitem(table._CHECKED, "", 18)
    assert find("Resize", 18) and find("Add", 19) and not find("Resize", 19)
    with pytest.raises(fl.HostFallbackError, match="Resize"):
        Call("Resize", [ROW, None, None, [2]], opset=19).ours()


def test_an_opset_that_nothing_knows_is_refused():
    with pytest.raises(fuseline.onnx.ModelError, match="opset"):
        Call("Relu", [ROW], opset=max(onnx.defs.onnx_opset_version(), table._CHECKED[""]) + 1).ours()


def test_before_opset_7_an_axis_says_how_to_broadcast():
    a, b = Draws(0).floats(2, 3, 3), Draws(1).floats(3)
    assert_same(Call("Add", [a, b], {"broadcast": 1, "axis": 1}, 6).ours(), [a + b[:, None]])


def test_a_long_product_of_integers_is_exact():
    a = np.full((2, 1501), 255, np.uint8)
    assert_same(Call("MatMulInteger", [a, a.T]).ours(), [np.full((2, 2), 1501 * 255 * 255, np.int32)])


def test_the_logarithm_of_a_probability_near_1_keeps_its_digits():
    np.testing.assert_allclose(Call("LogSoftmax", [F32([0, -20])]).ours()[0], [-np.exp(-20), -20], 1e-6)


def test_each_call_draws_new_numbers():
    model = fuseline.onnx.load(Call("RandomNormalLike", [x := np.zeros(4000, F32)], {"mean": 3.0}).model())
    draws = np.array([model(x) for _ in range(3)])
    assert draws.dtype == F32 and len(np.unique(draws[:, 0])) == 3 and abs(draws.mean(1) - 3).max() < 0.1
