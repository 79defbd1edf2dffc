"""What a worker loads is replayed by the service's own `jit`, which keeps a recording for every declared shape."""

import sys
import warnings

import numpy as np
import onnx.parser
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.serving import _target

FUNCTION = """
from fuseline.serving import tensors

SCALE = 2.0

@tensors(inputs={"x": ("float32", ["n"])}, outputs={"y": ("float32", ["n"])})
def scaled(x):
    return x * SCALE
"""
X = np.arange(5, dtype=np.float32)


@pytest.fixture(autouse=True)
def no_plain_calls(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    with warnings.catch_warnings(action="error", category=fl.JitWarning), fl.settings(device="cpu"):
        yield


def test_a_function_replays_and_sees_its_modules_state(tmp_path):
    (path := tmp_path / "served.py").write_text(FUNCTION)
    call = fl.jit(_target._function(_target.Target(path, None, "scaled"))[0])
    for scale in (2.0, 2.0, 3.0, 4.0):
        sys.modules["__served__"].SCALE = scale
        np.testing.assert_array_equal(call(xp.array(X))[0], X * scale)


def test_an_onnx_file_replays(tmp_path):
    text = '<ir_version: 10, opset_import: ["": 21]> g (float[n] x) => (float[n] y) { y = Mul(x, x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "square.onnx")
    call = fl.jit(_target._onnx(_target.Target(path, None, None))[0])
    for x in (X, X + 1):
        np.testing.assert_array_equal(call(xp.array(x))[0], x * x)
