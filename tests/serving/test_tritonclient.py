"""NVIDIA's client, unchanged, against a server that has a token."""

import functools

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, triton_to_np_dtype

import fuseline as fl

TOKEN = "correct-horse"
VALUES = {
    "BOOL": [True, False, False, True],
    "INT8": [-128, 127, 0, 1],
    "INT64": [-(2**63), 2**63 - 1, 2**53 + 1, 0],
    "UINT64": [2**64 - 1, 2**63, 0, 1],
    "FP16": [65504, 6e-8, 0.1, -np.inf],
    "FP32": [0.1, 3.4e38, 1e-45, -0.0],
    "FP64": [0.1, np.nan, np.inf, 5e-324],
    "BF16": [1.5, -3e38, 0.1, 0],
}
ARRAYS = {name: np.array(values, triton_to_np_dtype(name)).reshape(2, 2) for name, values in VALUES.items()}
ARRAYS["text"] = np.array([[b"", "naïve 猫".encode()], [b'"[[\\', b"a\0"]], object)
ARRAYS["raw"] = np.array([[b"\0", b"NaN"]], object)


@pytest.fixture(scope="module")
def server(start_server):
    with start_server("functions.py:echo", token=TOKEN) as server:
        yield server.ready()


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server.address) as client:
        yield client


@pytest.fixture
def infer(server, client):
    """The client adds its own headers to those that it is given."""
    return functools.partial(client.infer, "echo", headers=dict(server.headers))


def inputs(binary=True, **changes):
    """The client sends BF16 only as binary data, so a request in JSON is a mixed one."""
    return [
        triton.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x, binary or name == "BF16")
        for name, x in (ARRAYS | changes).items()
    ]


def assert_same(result, arrays):
    for name, wanted in arrays.items():
        got = result.as_numpy(name)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype == object:
            assert [x if isinstance(x, bytes) else x.encode() for x in got.flat] == list(wanted.flat)
        else:
            assert got.tobytes() == wanted.tobytes(), name


def test_health_needs_no_token(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("echo") and client.is_model_ready("echo", "1")
    assert not client.is_model_ready("other") and not client.is_model_ready("echo", "2")


def test_metadata(server, client):
    about = client.get_server_metadata(server.headers)
    assert (about["name"], about["version"]) == ("fuseline", fl.__version__)
    assert "binary_tensor_data" in about["extensions"]
    tensors = [{"name": name, "datatype": np_to_triton_dtype(x.dtype), "shape": [-1, 2]} for name, x in ARRAYS.items()]
    wanted = {"name": "echo", "versions": ["1"], "platform": "python", "inputs": tensors, "outputs": tensors}
    assert [client.get_model_metadata("echo", version, server.headers) for version in ("", "1")] == [wanted] * 2


@pytest.mark.parametrize("binary_out", [True, False])
@pytest.mark.parametrize("binary_in", [True, False])
def test_every_datatype_keeps_its_bits(infer, binary_in, binary_out):
    outputs = [triton.InferRequestedOutput(name, binary_out) for name in ARRAYS]
    assert_same(infer(inputs(binary_in), outputs=outputs), ARRAYS)


def test_only_the_requested_outputs_come_in_their_order_with_the_id(infer):
    outputs = [triton.InferRequestedOutput(*each) for each in (("text", True), ("FP32", False), ("INT8", True))]
    result = infer(inputs(), "1", outputs, request_id="a\r\nX-Injected: 猫", priority=1, timeout=60_000_000)
    reply = result.get_response()
    assert [output["name"] for output in reply["outputs"]] == ["text", "FP32", "INT8"]
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ("a\r\nX-Injected: 猫", "echo", "1")
    assert_same(result, {name: ARRAYS[name] for name in ("text", "FP32", "INT8")})


@pytest.mark.parametrize("algorithm", [None, "gzip", "deflate"])
def test_large_tensors_with_each_compression(infer, algorithm):
    large = {"FP32": np.arange(800_000, dtype="f4").reshape(-1, 2) % 1000, "raw": np.array([[b"\xff", b""]], object)}
    options = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    assert_same(infer(inputs(**large), **options), ARRAYS | large)


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"FP32": np.zeros((2, 2))}, {}, "'FP32' has the datatype 'FP64', but must have FP32"),
        ({"text": np.array([[b"\xff", b""]], object)}, {}, "'text' holds a string that is not UTF-8"),
        ({"BOOL": np.array([[0, 2]], "u1").view(bool)}, {}, "'BOOL' holds 2, which does not fit BOOL"),
        (
            {"raw": np.array([[b"\xff", b""]], object)},
            {"outputs": [triton.InferRequestedOutput("raw", False)]},
            "UTF-8",
        ),
        ({}, {"sequence_id": 7}, "'sequence_id', which this server does not support"),
        ({}, {"outputs": [triton.InferRequestedOutput("FP32", class_count=2)]}, "'classification'"),
    ],
)
def test_the_client_is_told_the_cause(infer, changes, options, cause):
    with pytest.raises(InferenceServerException, match=rf"\[400\].*{cause}"):
        infer(inputs(**changes), **options)


@pytest.mark.parametrize(
    "given", ["", "Bearer", f"Bearer {TOKEN}x", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é"]
)
def test_all_but_the_probes_need_the_token(server, given):
    for body, path in ((b"{}", None), (None, "/v2"), (None, "/v2/models/echo"), (None, "/metrics"), (None, "/other")):
        assert server.ask(body, path, {"Authorization": given})[0] == 401
    assert TOKEN not in server.log


def test_with_the_token_any_host_will_do_and_workers_do_not_have_it(server):
    assert server.ask(path="/v2", headers={"Host": "models.example", "Origin": "https://app.example"})[0] == 200
    assert [TOKEN in worker.environ().values() for worker in server.workers()] == [False]
