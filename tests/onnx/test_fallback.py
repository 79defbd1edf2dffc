"""The operators here are taken out of the table, so that these tests outlive their having no kernels."""

import ml_dtypes
import numpy as np
import pytest

import fuseline as fl
from fuseline.onnx import _program
from fuseline.onnx.operators import table

from support import assert_same, counted, sample
from support.onnx_models import assert_as_runtime, count_runs, loaded, proto

SQUARE = 'g (float[n] x) => (float[n] y) { t = Add(x, x) ["NAME"] u = Mul(t, t) y = Add(u, x) }'
WRAPS = pytest.mark.parametrize("wrap", [lambda model: model, fl.jit], ids=["plain", "jit"])
pytestmark = pytest.mark.filterwarnings("ignore::fuseline.JitWarning")


@pytest.fixture(autouse=True)
def without_kernels(monkeypatch):
    kinds = "Mul Cast Equal LayerNormalization Clip RandomUniform GroupNormalization StringConcat"
    monkeypatch.setattr(_program, "expansion_of", lambda *args: None)
    for kind in kinds.split():
        monkeypatch.setitem(table._table, kind, [])


def test_each_call_is_counted_and_the_first_warns_with_the_node(device, threshold):
    name = f"square_{device}_{threshold}"
    model = loaded(SQUARE.replace("NAME", name))
    with counted() as grown, pytest.warns(fl.HostFallbackWarning, match=f"Mul .node '{name}'") as caught:
        for seed in range(3):
            assert_same(model(x := sample(3, seed=seed)), 4 * x * x + x)
    assert (grown["host_fallbacks"], len(caught)) == (3, 1)
    with fl.settings(host_fallback="raise"), pytest.raises(fl.HostFallbackError, match=name):
        model(x)
    with pytest.raises(fl.GradientError, match=name):
        fl.grad(lambda x: model(x).sum())(x)


def test_a_fallback_on_shapes_replays(device, monkeypatch):
    model = loaded("""g (float[a, b] x) => (float[?, ?] y) <int64[2] k = {-1, 1}> {
        s = Shape(x) t = Mul(s, k) u = Max(t, k) y = Reshape(x, u) }""")
    runs = count_runs(monkeypatch)
    with counted() as grown:
        for seed in range(3):
            assert_same(model(x := sample((2, 3), seed=seed)), x)
    assert (len(runs), grown["host_fallbacks"]) == (1, 1)


@WRAPS
def test_a_draw_is_never_replayed(device, wrap):
    model = wrap(loaded("g (float[8] x) => (float[8] y) { r = RandomUniform <shape = [8]> () y = Add(x, r) }"))
    assert len({np.asarray(model(sample(8))).tobytes() for _ in range(3)}) == 3


@WRAPS
def test_strings_are_never_replayed(device, wrap):
    text = """g (string[2] s, float[2] x) => (float[2] y) <string key = {"é"}, float zero = {0}> {
        c = Equal(s, key) y = Where(c, x, zero) }"""
    model, x, words = wrap(loaded(text)), np.float32([3, 4]), np.array(["", ""], object)
    for given in (["é", "b"], ["é", "b"], ["a", "é"], ["a", "b"]):
        words[:] = given
        for form in (words, np.array(given), given, [word.encode() for word in given]):
            assert_same(model(form, x), np.where(words == "é", x, 0))


def test_strings_come_out_as_objects_and_are_counted():
    model = loaded("g (string[n] s) => (string[n] t) { t = StringConcat(s, s) }")
    assert_same(model(["a", "bc"]), np.array(["aa", "bcbc"], object))
    with fl.settings(host_fallback="raise"), pytest.raises(fl.HostFallbackError, match="StringConcat"):
        model(["a"])
    with pytest.raises(TypeError, match="'s' must be strings, and not int"):
        model(["a", 1])


@WRAPS
@pytest.mark.parametrize(("kind", "dtype"), [("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("int4", ml_dtypes.int4)])
def test_narrow_types_are_never_replayed(device, wrap, kind, dtype):
    text = f"""g ({kind}[3] q) => (float[3] y, {kind}[3] same) <float scale = {{2}}> {{
        a = DequantizeLinear(q, scale) b = DequantizeLinear(w, scale) y = Add(a, b) same = Identity(q) }}"""
    model = wrap(loaded(text, w=np.float32([1, 2, -3]).astype(dtype)))
    for seed in range(3):
        y, same = model((x := sample(3, seed=seed)).astype(dtype))
        assert_same([y, same.astype(np.float32)], [2 * x + np.float32([2, 4, -6]), x])


@pytest.mark.parametrize(("kind", "dtype"), [("float8e4m3fn", ml_dtypes.float8_e4m3fn), ("int4", ml_dtypes.int4)])
def test_narrow_codes_are_a_fallback_unless_they_are_stored(device, kind, dtype):
    codes, x = np.arange(40) % 7 - 3, sample(40)
    stored = {"w": codes.astype(dtype), "zero": np.zeros((), dtype), "scale": np.array(2, np.float32)}
    body = "{ a = DequantizeLinear(w, scale, zero) y = Add(a, x) }"
    fixed, replaceable = (
        loaded(f"g (float[40] x{w}) => (float[40] y) {body}", **stored) for w in ("", f", {kind}[40] w")
    )
    assert (len(fixed.buffers), len(fixed.weights)) == (1, 0)
    with fl.settings(host_fallback="raise"):
        assert_same(fixed(x), x + np.float32(2 * codes))
        with pytest.raises(fl.HostFallbackError, match="DequantizeLinear"):
            replaceable(x, w=stored["w"])
    with fl.settings(host_fallback="allow"):
        assert_same(replaceable(x, w=(-codes).astype(dtype)), x - np.float32(2 * codes))


def test_inputs_and_outputs_may_be_left_out(device, need):
    text = """g (float[2, 4] x) => (float[2, 4] y, float[2, 1] inverse) <float top = {1}> {
        c = Clip(x, "", top) y, "", inverse = LayerNormalization(c, w) }"""
    assert_as_runtime(need, proto(text, w=sample(4)), [sample((2, 4))], rtol=1e-5)


def test_an_operator_that_is_defined_by_its_inputs_types(device, need):
    text = "g (float[1, 4, 3] x) => (float[1, 4, 3] y) { y = GroupNormalization <num_groups = 2> (x, w, w) }"
    assert_as_runtime(need, proto(text, w=sample(4)), [sample((1, 4, 3))], rtol=1e-5)


def test_a_classifier_as_scikit_learn_exports_it(device, need):
    text = """g (float[n, 2] x) => (string[n] label, seq(map(string, float)) shares) {
        s = ai.onnx.ml.Scaler <offset = [1.0, 2.0], scale = [0.5, 0.25]> (x)
        label, p = ai.onnx.ml.LinearClassifier <classlabels_strings = ["a", "b", "c"], intercepts = [0.0, 1.0, 0.5],
            coefficients = [1.0, 0.0, 0.0, 1.0, -1.0, -1.0], post_transform = "NONE"> (s)
        shares = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b", "c"]> (p) }"""
    assert_as_runtime(need, proto(text), *[[sample((3, 2), seed=seed)] for seed in range(3)])


@WRAPS
def test_a_map_is_an_input(device, wrap):
    text = """g (map(string, float) m) => (float[1, 2] y) {
        v = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (m) y = Add(v, v) }"""
    model = wrap(loaded(text))
    for value in (1.0, 2.0, 3.0):
        assert_same(model({"b": value}), np.float32([[0, 2 * value]]))
    assert_same(model({}), np.float32([[0, 0]]))


def test_an_operator_that_nothing_implements_is_refused_at_load():
    body = 'a () => (float[2] t) { ["deep"] t = local.Mystery(x) }'
    with pytest.raises(fl.onnx.ModelError, match=r"'deep' is a local\.Mystery, which nothing here implements"):
        loaded(f"g (bool c, float[2] x) => (float[2] y) {{ y = If <then_branch = {body}, else_branch = {body}> (c) }}")
