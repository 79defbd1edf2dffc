"""Bad requests, limits and scheduling, against one server that has one worker and no token."""

import contextlib
import gzip
import json
import re
import socket
import struct
import time
import zlib
from pathlib import Path

import pytest

LIMIT, QUEUE = 1 << 20, 3
LENGTH = "Inference-Header-Content-Length"


@pytest.fixture(scope="module")
def server(start_server):
    with start_server(
        "functions:obey", "--max-body", "1MiB", "--max-buffered", "2MiB", "--max-queued", QUEUE
    ) as server:
        yield server.ready()


def message(order=("add", ""), x=(), y=(), **fields):
    inputs = [
        {"name": "order", "datatype": "BYTES", "shape": [2], "data": list(map(str, order))},
        {"name": "x", "datatype": "FP32", "shape": [2], "data": [0.5, 2], **dict(x)},
        {"name": "y", "datatype": "INT8", "shape": [2], "data": [1, -3], **dict(y)},
    ]
    return {"inputs": inputs, **fields}


def binary(size, data, shape=2):
    text = json.dumps(message(x={"data": None, "shape": [shape], "parameters": {"binary_data_size": size}})).encode()
    return text + data, {LENGTH: str(len(text))}


def binary_strings(data):
    request = message()
    request["inputs"][0] |= {"data": None, "parameters": {"binary_data_size": len(data)}}
    return (text := json.dumps(request).encode()) + data, {LENGTH: str(len(text))}


def assert_adds(reply):
    assert (reply[0], reply[1].get("outputs")) == (
        200,
        [{"name": "sum", "datatype": "FP32", "shape": [2], "data": [1.5, -1]}],
    )


def begun(server, headers, start=b""):
    """A request whose body stops after `start`."""
    connection = server.connect()
    connection.putrequest("POST", server.path)
    for name, value in headers.items():
        connection.putheader(name, value)
    connection.endheaders(start)
    return connection


@pytest.fixture
def busy(server, tmp_path, eventually):
    """The worker is held until this is called."""
    submitted = server.metric("jobs_submitted_total")
    held = server.send(message(["wait for", tmp_path / "open"]))
    eventually(lambda: server.metric("jobs_submitted_total") > submitted and server.metric("jobs_running") == 1)
    time.sleep(0.01)  # The service sends a second batch ahead only behind one that has just begun.
    yield (tmp_path / "open").touch
    (tmp_path / "open").touch()
    assert_adds(server.reply(held))
    eventually(lambda: server.metric("http_buffered_bytes") == 0)


GOOD = json.dumps(message()).encode()
BAD = {
    "not valid JSON": [b"", b"{", b"]]", b"\x80\x04K\x01.", b'{"a": NaN, "id": "\\ud800"}', b"[NaN, 1e999]"],
    "the request is \\[\\], but must be an object": [b"[]"],
    "the request has no 'inputs'": [{}],
    "an input is 3, but must be an object": [{"inputs": [3]}],
    "no input 'z'; it has 'order', 'x', 'y'": [message(x={"name": "z"})],
    "'x' is named twice": [message(y={"name": "x"})],
    "lacks the input 'x', 'y'": [{"inputs": message()["inputs"][:1]}],
    "'x' has the datatype 'INT64', but must have FP32": [message(x={"datatype": "INT64"})],
    r"'x' has the shape \[1, 2\], but must have \['n'\]": [message(x={"shape": [1, 2]})],
    "'y' has the shape .* its axis 'n' is 2 elsewhere": [message(y={"shape": [1], "data": [1]})],
    "'x' has the shape .* whole numbers": [message(x={"shape": shape}) for shape in ([-1], [2.0], [True], [1] * 99)],
    r"'x' has 3 elements, but its shape \[2\] holds 2": [message(x={"data": [1, 2, 3]})],
    "'x' has no 'data'": [message(x={"data": None})],
    "'y' holds .* does not fit INT8": [
        message(y={"data": [1, v]}) for v in (1.5, 300, -129, True, "1", None, [1], 2**70)
    ],
    "'x' holds .* does not fit FP32": [message(x={"data": [1, v]}) for v in (1e39, False, "1", None, {})],
    "'id' of the request is 7, but must be a string": [message(id=7)],
    "no output 'total'; it has 'sum'": [message(outputs=[{"name": "total"}])],
    "'priority' of the request is": [message(parameters={"priority": value}) for value in (-1, "high")],
    "'shared_memory_region'": [message(x={"parameters": {"shared_memory_region": "r"}})],
    "both data and a binary_data_size": [message(x={"parameters": {"binary_data_size": 8}})],
    r"binary_data_size of 4, but its shape \[2\] takes 8": [binary(4, bytes(4))],
    "add up to 8 bytes, but only 7": [binary(8, bytes(7))],
    "add up to 8 bytes, but more": [binary(8, bytes(9))],
    f"{LENGTH} is needed": [binary(8, b"")[0]],
    "'order' has binary data that is not 2 strings": list(map(binary_strings, (bytes(4), bytes(9), b"\xff" * 8))),
    f"{LENGTH} is .* no length": [(GOOD, {LENGTH: value}) for value in ("-1", "x", "", "9" * 5000)],
    f"{LENGTH} is 9999, but the body has": [(GOOD, {LENGTH: "9999"})],
    "cannot be decompressed": [(GOOD, {"Content-Encoding": "gzip"})],
    "ends before its compressed data": [(gzip.compress(GOOD)[:-4], {"Content-Encoding": "gzip"})],
    "goes on after": [(zlib.compress(GOOD) + b"x", {"Content-Encoding": "deflate"})],
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_request_gets_400_and_its_cause(server, cause):
    for case in BAD[cause]:
        body, headers = case if isinstance(case, tuple) else (case, {})
        status, reply = server.ask(body, headers=headers)
        assert status == 400 and re.search(cause, reply["error"]), (case, reply)


def test_a_connection_goes_on_after_a_bad_request(server):
    connection = server.send(b"[" * 100 + bytes(200_000))
    assert connection.getresponse().read().startswith(b'{"error"')
    connection.request("POST", server.path, iter([GOOD[:9], GOOD[9:]]))
    assert_adds(server.reply(connection))
    body, headers = binary(8, struct.pack("<2f", 0.5, 2))
    assert_adds(server.ask(body, headers=headers))


@pytest.mark.parametrize(
    ("body", "path", "headers", "status"),
    [
        (GOOD, "/v2/models/obey/versions/1/infer", {"Host": "LOCALHOST:1"}, 200),
        (None, "/v2/", {"Host": "[::1]:80", "Sec-Fetch-Site": "none"}, 200),
        (GOOD, "/v2/models/obey/versions/2/infer", {}, 404),
        (GOOD, "/v2/models/a%0Ab/infer", {}, 404),
        (None, None, {}, 405),
        (GOOD, None, {"Content-Encoding": "br"}, 415),
        (GOOD, None, {"Origin": "https://site.example", "Content-Type": "text/plain"}, 403),
        (None, "/metrics", {"Sec-Fetch-Site": "cross-site"}, 403),
        (None, "/metrics", {"Host": "rebound.example:8000"}, 403),
        (None, "/v2", {"Host": "127.0.0.1.rebound.example"}, 403),
    ],
)
def test_statuses(server, body, path, headers, status):
    found, reply = server.ask(body, path, headers)
    assert found == status and ("error" in reply) == (status != 200)


@pytest.mark.parametrize(
    ("headers", "start", "status", "cause"),
    [
        ({"Content-Length": LIMIT + 1}, b"", 413, "larger than the limit of 1,048,576"),
        ({"Transfer-Encoding": "chunked"}, b"%x\r\n" % (9 * LIMIT) + b" " * (LIMIT + 1), 413, "larger than"),
        (
            {"Content-Length": LIMIT, "Content-Encoding": "gzip"},
            gzip.compress(bytes(9 * LIMIT))[:-9],
            413,
            "larger than",
        ),
        ({"Content-Length": LIMIT}, b'{"inputs":' + b"[" * 64, 400, "nested more than 64 deep"),
        ({"Content-Length": LIMIT, **binary(2**62, b"", 2**60)[1]}, binary(2**62, b"", 2**60)[0], 413, "has the shape"),
    ],
    ids=["declared", "chunked", "compressed", "nested", "shape"],
)
def test_what_passes_a_limit_is_refused_before_the_body_ends(server, headers, start, status, cause):
    found, reply = server.reply(begun(server, headers, start))
    assert found == status and cause in reply["error"]


@pytest.mark.parametrize("connection", ["Upgrade", "close, Upgrade"])
def test_an_offer_of_http2_is_declined_and_the_body_is_read(server, connection):
    headers = {"Connection": connection, "Upgrade": "h2c", "Content-Length": len(GOOD)}
    assert_adds(server.reply(begun(server, headers, GOOD)))
    later = begun(server, headers, GOOD[:9])
    assert server.ask(path="/v2", headers={"Connection": connection, "Upgrade": "websocket"})[0] == 200
    later.send(GOOD[9:])
    assert_adds(server.reply(later))


def test_headers_that_do_not_end_are_refused(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=120) as connection:
        connection.sendall(b"GET /v2 HTTP/1.1\r\nX: ".ljust(65_537, b"x"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_a_connection_that_sends_too_far_ahead_is_closed(server):
    def replies(count):
        with socket.create_connection(("127.0.0.1", server.port), timeout=120) as connection:
            connection.sendall(b"GET /v2 HTTP/1.1\r\n\r\n" * (count - 1) + b"GET /v2 HTTP/1.0\r\n\r\n")
            with contextlib.suppress(ConnectionResetError), connection.makefile("rb") as stream:
                return stream.read().count(b" 200 OK")

    assert replies(64) == 64 and not replies(200)


def test_all_requests_together_hold_only_so_many_bytes(server, eventually):
    with contextlib.ExitStack() as stack:
        for _ in range(2):
            stack.callback(begun(server, {"Content-Length": LIMIT}, b" " * (LIMIT - 1)).close)
        eventually(lambda: server.metric("http_buffered_bytes") == 2 * LIMIT - 2)
        assert server.ask(GOOD)[0] == 429 and server.ask(path="/v2/health/ready")[0] == 200
    eventually(lambda: server.metric("http_buffered_bytes") == 0)
    assert_adds(server.ask(GOOD))


def test_an_error_of_the_model_tells_no_path_and_a_client_cannot_write_a_line_of_the_log(server):
    assert server.ask(message(["refuse", "cats"])) == (
        400,
        {"error": "the model refused the input: no use for cats in ... or ..."},
    )
    status, reply = server.ask(message(["fail", "a\nfuseline: forged\x1b[2J\r"]))
    assert (status, reply) == (500, {"error": "the request failed with RuntimeError; the server's log has the cause"})
    assert str(Path(__file__).with_name("functions.py")) in server.log and "forged" in server.log
    assert "\nfuseline: forged" not in server.log and "\x1b" not in server.log


def test_a_result_that_breaks_the_declaration_is_not_sent(server):
    assert server.ask(message(["misbehave", ""]))[0] == 500
    assert "'sum' has the dtype float64, but is declared as float32" in server.log


def test_priority_timeout_overload_and_leaving(server, busy, tmp_path, eventually):
    def queue(number, count, **parameters):
        sent = server.send(message(["note", tmp_path / "notes"], y={"data": [number, 0]}, parameters=parameters))
        eventually(lambda: server.metric("jobs_queued") == count)
        return sent

    late = message(["note", tmp_path / "notes"], parameters={"timeout": 1000})
    assert server.ask(late) == (504, {"error": "the request passed its timeout"})
    first, leaves, third = queue(10, 1), queue(20, 2), queue(30, 3, priority=2)
    refused = server.send(GOOD).getresponse()
    assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
    urgent = queue(40, 4, priority=1)
    leaves.close()
    eventually(lambda: server.metric("jobs_queued") == 3)
    busy()
    assert [server.reply(each)[0] for each in (first, third, urgent)] == [200] * 3
    assert (tmp_path / "notes").read_text().split() == ["40", "10", "30"]
    assert server.metric("http_requests_total", route="infer", status="499") >= 1


def test_flags_say_how_to_batch_a_function_and_what_to_call_it(start_server):
    flags = "--batched", "--buckets", 4, "--pad-axis", "length", "--size", "width=5", "--max-batch", 1, "--name", "dot"
    with start_server("functions:five_wide", *flags) as server:
        x = {"name": "x", "datatype": "FP32", "shape": [1, 2, 5], "data": list(range(10))}
        status, reply = server.ready().ask({"inputs": [x]})
        assert (status, reply["model_name"], reply["outputs"][0]["data"]) == (200, "dot", [30, 80])


def test_labels_of_metrics_hold_nothing_from_a_client(server):
    before = server.metric("http_request_seconds_count")
    assert [server.ask(path=path)[0] for path in ("/secret", "/v2/models/secret", "/v2/models/secret/ready")] == [
        404
    ] * 3
    assert server.metric("http_request_seconds_count") == before + 4
    assert server.metric("http_requests_total", route="unknown", status="404") >= 1
    assert b"secret" not in server.ask(path="/metrics")[1]
