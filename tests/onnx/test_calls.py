import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, sample
from support.onnx_models import count_runs, loaded, proto

PAIR = "g (float[batch, 3] a, float[batch, 3] b) => (float[batch, 3] y) { y = Sub(a, b) }"
A, B = sample((2, 3)), sample((2, 3), seed=1)


@pytest.mark.parametrize("names", [("a", "b"), ("input:0", "self"), ("class", "a b'\n")])
def test_inputs_go_by_position_or_by_any_name(device, names):
    model = proto(PAIR)
    for place, name in enumerate(names):
        model.graph.input[place].name = model.graph.node[0].input[place] = name
    model = fl.onnx.load(model)
    assert [spec.name for spec in model.inputs] == list(names)
    for call in (model, fl.jit(model)) * 2:
        assert_same([call(A, **{names[1]: B}), call(**{names[1]: B, names[0]: A})], [A - B] * 2)


@pytest.mark.parametrize(
    ("args", "named", "error", "cause"),
    [
        ([A], {"c": B}, ValueError, "no input 'c'; its inputs are a, b"),
        ([A], {}, TypeError, r"needs more inputs: b: float32\[batch, 3\]"),
        ([A, B, B], {}, TypeError, "given 3 inputs"),
        ([A, B], {"a": A}, TypeError, "'a' was given by position and by name"),
        ([A, None], {}, TypeError, "'b' is None"),
        ([A, B.astype(float)], {}, TypeError, "'b' must be float32, and not float64"),
        ([A, B.T], {}, ValueError, r"'b' has shape \(3, 2\)"),
        ([A, B[0]], {}, ValueError, r"'b' has shape \(3,\)"),
        ([A, sample((4, 3))], {}, ValueError, "axis 'batch' is 2 in input 'a' and 4 in input 'b'"),
        ([A, [[1, 2, 3], [4]]], {}, ValueError, "'b' has lists of different lengths"),
    ],
)
def test_a_wrong_call_names_its_cause(args, named, error, cause):
    with pytest.raises(error, match=cause):
        loaded(PAIR)(*args, **named)


@pytest.mark.filterwarnings("error")
def test_axes_of_one_name_may_differ():
    model = loaded("g (float[n] a, float[n] b) => (float[m] y) { y = Concat <axis = 0> (a, b) }")
    assert_same(model([1, 2], [3, 4, 5]), np.float32([1, 2, 3, 4, 5]))
    with pytest.warns(UserWarning, match="axis 'batch' is 1 in input 'b' but not in all inputs"):
        assert_same(loaded(PAIR)(A, B[:1]), A - B[:1])


@pytest.mark.parametrize(
    ("kind", "fitting", "unfitting"),
    [
        ("uint8", [[0, 255], [True], []], [[256], [-1], [1.0], ["1"], [None]]),
        ("int64", [[-(2**63), 2**63 - 1]], [[2**63], [2**64], [0.5]]),
        ("bool", [[True, False], [0, 1]], [[2], [0.0]]),
        ("float16", [[1, 0.1, np.inf]], [[1e5], [70000], [1j]]),
        ("bfloat16", [[1, 0.1, 1e30]], [[1e39], ["a"]]),
    ],
)
def test_a_list_must_fit_the_dtype(kind, fitting, unfitting):
    model = loaded(f"g ({kind}[n] x) => ({kind}[n] y) {{ y = Identity(x) }}")
    for values in fitting:
        assert_same(model(values), np.array(values, model.inputs[0].dtype))
    for values in unfitting:
        with pytest.raises(fl.FuselineError, match=f"'x' must be {kind}"):
            model(values)


def test_an_initializer_that_is_an_input_may_be_replaced_for_a_call(device):
    text = "g (float[2, 3] x, float[3] w, int64[?] shape) => (float[] y) { t = Add(x, w) y = Reshape(t, shape) }"
    model = loaded(text, w=B[0], shape=np.int64([6]))
    assert [spec.name for spec in model.inputs] == ["x"]
    for shape in ([3, 2], [1, 6], [3, 2]):
        assert_same(model(A, shape=shape), (A + B[0]).reshape(shape))
        assert_same([model(A), model(A, w=B[1])], [(A + B[0]).ravel(), (A + B[1]).ravel()])
    with pytest.raises(ValueError, match="'w' has shape"):
        model(A, w=B)


@pytest.mark.parametrize("wrap", [lambda model: model, fl.jit], ids=["plain", "jit"])
@pytest.mark.filterwarnings("error")
def test_inputs_and_outputs_may_have_no_axes(device, threshold, wrap):
    text = """g (float s, float[n] x) => (float m, float t) {
        p = Mul(s, x) m = ReduceMean <keepdims = 0> (p) t = Add(m, s) }"""
    model, x = wrap(loaded(text)), np.float32([1, 3])
    for s in (1.0, 2.0, 3, 4, 5, np.float32(6), np.float32(7), np.array(8, np.float32), fnp.float32(9)):
        assert_same(model(s, x), (np.array(2 * s, np.float32), np.array(3 * s, np.float32)))


@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16), ("bfloat16", bfloat16)])
def test_any_batch_runs_in_the_models_dtype(device, kind, dtype):
    text = f"g ({kind}[n, 3] x) => ({kind}[n, 2] y) {{ t = MatMul(x, w) u = Add(t, b) y = Relu(u) }}"
    model = loaded(text, w=B.T.astype(dtype), b=B[:, 0].astype(dtype))
    assert [x.dtype for x in model.parameters().values()] == [dtype] * 2
    for batch in (2, 0, 0, 5):
        x = sample((batch, 3))
        assert_same(model(x.astype(dtype)), np.maximum(x @ B.T + B[:, 0], 0).astype(dtype))


def test_each_output_is_an_array_of_its_own(device, threshold, monkeypatch):
    text = """g (float[2, 3] x) => (float[2, 3] x, float[2, 3] w, int64[2] k, int64[2] s, float[3, 2] t, float[3, 2] u)
        <int64[2] k = {4, 5}> { s = Shape(x) d = Add(x, x) t = Transpose(d) u = Identity(t) }"""
    model, x, runs = loaded(text, w=B), fnp.array(A), count_runs(monkeypatch)
    for _ in range(3):
        outputs = model(x)
        for output, wanted in zip(outputs, (A, B, np.int64([4, 5]), np.int64([2, 3]), 2 * A.T, 2 * A.T), strict=True):
            assert_same(output, wanted)
            assert output.flags.c_contiguous
            output[...] = 99
        assert not any(itertools.starmap(fnp.may_share_memory, itertools.combinations([x, *outputs], 2)))
    assert len(runs) == 1


def test_an_error_names_its_node():
    model = loaded('g (float[a] x, float[b] z) => (float[a] y) { ["sum"] y = Add(x, z) }')
    with pytest.raises(ValueError, match=r"in node 'sum', a Add of float32\[2\], float32\[3\]"):
        model([1, 2], [1, 2, 3])
