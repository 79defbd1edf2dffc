"""A group of nodes that becomes one operator gives what ONNX's reference gives for the group."""

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

import fuseline as fl
import fuseline.numpy as xp
import fuseline.onnx
from fuseline.onnx.operators import fused

CONSTANTS = """float half = {0.5}, float one = {1}, float zero = {0}, float root = {1.4142135}, float low = {-3e38},
    float mild = {-2}, float[1] scale = {0.3}, int64[3] flat = {-1, 9, 16}, int64[4] back = {2, 3, 16, 9},
    int64[4] other = {3, 2, 16, 9}"""
SHAPES = {"q": (2, 3, 7, 16), "k": (2, 3, 16, 9), "keys": (2, 3, 9, 16), "v": (2, 3, 9, 16), "mask": (2, 1, 1, 9)}
SHAPES |= {"seen": (7, 9), "wide": (4, 1, 1, 1, 9), "each": (16,)}


def compared(body, opset=20, **given):
    random = np.random.default_rng(0)
    inputs = {name: random.normal(size=shape).astype(np.float32) for name, shape in SHAPES.items()} | given
    inputs["seen"] = inputs["seen"] > -0.5
    declared = ", ".join(f"{'bool' if x.dtype == bool else 'float'}{list(x.shape)} {n}" for n, x in inputs.items())
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    proto = onnx.parser.parse_model(f"{header} g ({declared}) => (float[?] y) <{CONSTANTS}> {{ {body} }}")
    model = fuseline.onnx.load(proto)
    with fl.settings(min_gpu_elements=0, host_fallback="raise"):
        result = model(**{name: xp.array(x) for name, x in inputs.items()})
    np.testing.assert_allclose(result, ReferenceEvaluator(proto).run(None, inputs)[0], atol=1e-5)
    return [node.kind for node in model._program._body.graph.nodes]


@pytest.fixture
def attended(device, monkeypatch):
    calls, attend = [], fused.attend
    monkeypatch.setattr(fused, "attend", lambda *args, **options: calls.append(1) or attend(*args, **options))
    return calls


END = "p = Softmax<axis = -1>(s) y = MatMul(p, v)"
GUARDED = "p = Softmax(s) n = IsNaN(p) g = Where(n, zero, p) y = MatMul(g, v)"


@pytest.mark.parametrize(
    ("body", "is_fused"),
    [
        (f"s = MatMul(q, k) {END}", True),
        (f"a = MatMul(q, k) b = Div(a, root) s = Add(mask, b) {END}", True),
        (f"a = Mul(q, scale) b = Mul(scale, k) c = MatMul(a, b) s = Add(c, mask) {GUARDED}", True),
        (f"a = Mul(q, each) b = MatMul(a, k) s = Where(seen, b, low) {END}", True),
        (f"a = MatMul(q, k) b = Add(a, mask) n = Not(seen) s = Where(n, low, b) {END}", True),
        ("a = MatMul(q, k) s = Cast<to = 1>(a) p = Softmax(s) c = Cast<to = 1>(p) y = MatMul(c, v)", True),
        ("s = MatMul(q, k) p = Softmax(s) b = Cast<to = 10>(p) c = Cast<to = 1>(b) y = MatMul(c, v)", False),
        (f"a = MatMul(q, k) b = Cast<to = 6>(a) s = Cast<to = 1>(b) {END}", False),
        (f"a = MatMul(q, k) s = Where(seen, a, mild) {END}", False),
        (f"a = MatMul(q, k) b = Add(a, mask) s = Mul(b, half) {END}", False),
        (f"a = MatMul(q, k) s = Mul(a, mask) {END}", False),
        (f"a = MatMul(q, k) s = Add(a, wide) {END}", False),
        ("s = MatMul(q, k) p = Softmax<axis = 2>(s) y = MatMul(p, v)", False),
        ("s = MatMul(q, k) p = Softmax(s) n = IsNaN(p) g = Where(n, one, p) y = MatMul(g, v)", False),
    ],
)
def test_attention(attended, body, is_fused):
    compared(body)
    assert bool(attended) == is_fused


@pytest.mark.parametrize("end", [END, GUARDED])
def test_a_query_that_sees_no_key(attended, end):
    mask = np.zeros((2, 1, 1, 9), np.float32)
    mask[0] = -np.inf
    compared(f"a = MatMul(q, k) s = Add(a, mask) {end}", mask=mask)
    assert attended


def test_shares_that_something_else_reads(attended):
    compared("s = MatMul(q, k) p = Softmax(s) a = MatMul(p, v) b = ReduceMean(p) y = Add(a, b)")
    assert attended


@pytest.mark.parametrize("shape", ["back", "other"])
def test_a_transpose_between_reshapes(device, shape):
    kinds = compared(f"a = Reshape(keys, flat) b = Transpose<perm = [0, 2, 1]>(a) y = Reshape(b, {shape})")
    assert kinds == ["fuseline.SwapLastAxes"]


@pytest.mark.parametrize(
    ("end", "is_gelu"),
    [
        ("d = Mul(q, c) y = Mul(d, half)", True),
        ("d = Mul(q, half) y = Mul(d, c)", True),
        ("d = Mul(half, c) y = Mul(q, d)", True),
        ("d = Mul(q, c) y = Mul(d, mild)", False),
        ("d = Mul(a, c) y = Mul(d, half)", False),
    ],
)
def test_gelu(device, end, is_gelu):
    assert (compared(f"a = Div(q, root) b = Erf(a) c = Add(b, one) {end}") == ["Gelu"]) == is_gelu
