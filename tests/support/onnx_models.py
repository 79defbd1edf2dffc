"""Small ONNX models, written in ONNX's own text syntax, and ONNX Runtime's answers."""

import importlib.util

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import fuseline as fl

from support import assert_same


def proto(text, opset=21, **initializers):
    domains = f'"": {opset}, "ai.onnx.ml": 3, "local": 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]> {text}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in initializers.items())
    return model


def loaded(text, opset=21, **initializers):
    return fl.onnx.load(proto(text, opset, **initializers))


def runtime_session(need, model):
    """As a function that is called as our model is."""
    need(importlib.util.find_spec("onnxruntime"), "ONNX Runtime, which the extra `peers` installs")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def run(*inputs):
        outputs = session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return run


def assert_as_runtime(need, model, *calls, rtol=1e-6):
    """Each call is a tuple of inputs, and all go to one loaded model."""
    ours, theirs = fl.onnx.load(model), runtime_session(need, model)
    for inputs in calls:
        inputs = [x if isinstance(x, list) or x is None else np.asarray(x) for x in inputs]
        assert_same(ours(*inputs), theirs(*inputs), rtol=rtol)
    return ours


def count_runs(monkeypatch):
    """A list that grows whenever a model's nodes are gone through, which a replay does not do."""
    from fuseline.onnx._program import Program

    runs, run = [], Program.run
    monkeypatch.setattr(Program, "run", lambda *args: runs.append(1) or run(*args))
    return runs
