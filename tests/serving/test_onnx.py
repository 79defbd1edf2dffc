"""An ONNX file with a masked attention, served with buckets, against NumPy on each request alone."""

import numpy as np
import onnx
import onnx.parser
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

TABLE = np.random.default_rng(0).standard_normal((50, 4), np.float32)
GRAPH = """
<ir_version: 9, opset_import: ["" : 17]>
attend (int64[batch, length] ids, int64[batch, length] mask) => (float[batch, length, 4] hidden, float[batch, 4] first)
<float one = {1}, float low = {-1e30}, int64[1] axis = {1}, int64 zero = {0}> {
    x = Gather(table, ids)
    keys = Transpose<perm = [0, 2, 1]>(x)
    scores = MatMul(x, keys)
    kept = Cast<to = 1>(mask)
    dropped = Sub(one, kept)
    bias = Mul(dropped, low)
    wide = Unsqueeze(bias, axis)
    masked = Add(scores, wide)
    weights = Softmax<axis = -1>(masked)
    hidden = MatMul(weights, x)
    first = Gather<axis = 1>(hidden, zero)
}
"""


def attend(ids, mask):
    x = TABLE[ids]
    scores = x @ x.transpose(0, 2, 1) + np.float32(-1e30) * (1 - mask[:, None].astype("f4"))
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ x


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = onnx.parser.parse_model(GRAPH)
    model.graph.initializer.append(onnx.numpy_helper.from_array(TABLE, "table"))
    onnx.save(model, path := tmp_path_factory.mktemp("model") / "attend.onnx")
    return path


@pytest.fixture(scope="module")
def server(start_server, path):
    with start_server(path, "--buckets", "4,8", "--max-batch", 2) as server:
        yield server.ready()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address, concurrency=16) as client:
        yield client


def inputs(ids, mask):
    """In another order than the model's."""
    arrays = {"mask": mask, "ids": ids}
    return [triton.InferInput(name, x.shape, "INT64").set_data_from_numpy(x) for name, x in arrays.items()]


def test_metadata_comes_from_the_file(client):
    about = client.get_model_metadata("attend")
    assert about["platform"] == "onnx_onnxv1"
    assert [(x["name"], x["datatype"], x["shape"]) for x in about["inputs"] + about["outputs"]] == [
        *[(name, "INT64", [-1, -1]) for name in ("ids", "mask")],
        ("hidden", "FP32", [-1, -1, 4]),
        ("first", "FP32", [-1, 4]),
    ]


def test_each_request_gets_the_answer_that_it_would_alone(client):
    """Also one that is longer than the last bucket, and one with a row that is wholly masked."""
    random = np.random.default_rng(1)
    ids = [random.integers(0, 50, (rows, length)) for rows in (1, 3) for length in (1, 3, 4, 5, 8, 11)]
    requests = [(x, (np.arange(x.shape[1]) % 3 < 2) + 0 * x) for x in ids]
    requests.append((ids[7], np.array([[1, 1, 0], [0, 0, 0], [1, 1, 1]])))
    sent = [client.async_infer("attend", inputs(*request)) for request in requests]
    bad = client.async_infer("attend", inputs(np.array([[1, 50, 2]]), np.ones((1, 3), np.int64)))
    for request, result in zip(requests, [each.get_result() for each in sent], strict=True):
        wanted = attend(*request)
        np.testing.assert_allclose(result.as_numpy("hidden"), wanted, atol=1e-5, strict=True)
        np.testing.assert_allclose(result.as_numpy("first"), wanted[:, 0], atol=1e-5, strict=True)
    with pytest.raises(InferenceServerException, match=r"\[400\] the model refused the input.*50"):
        bad.get_result()


def test_the_command_refuses_padding_that_is_not_masked(start_server, path):
    with start_server(path, "--buckets", "4,8", "--pad-with", "mask=1") as server:
        assert server.process.wait(120) == 1
        assert "fuseline: the model cannot be padded" in server.log and "Traceback" not in server.log
