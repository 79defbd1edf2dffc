"""The HTTP server in this process, with a model whose jobs the tests end themselves."""

import contextlib
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import Future
from http.client import HTTPConnection

import numpy as np
import pytest

from fuseline.serving import _protocol, _server
from fuseline.serving._access import Access
from fuseline.serving._app import Application, Limits
from fuseline.serving._body import Nesting
from fuseline.serving._errors import RequestError
from fuseline.serving._signature import Signature, Tensor

TIMEOUT = 100


class Model:
    signature = Signature("python", *[(Tensor(name, np.dtype("f4"), (None,)),) for name in "xy"])

    def __init__(self):
        self.jobs, self.echoes = [], False

    def submit(self, arrays, high_priority, timeout):
        (future := Future()).set_running_or_notify_cancel()
        self.jobs.append((future, timeout))
        if self.echoes:
            future.set_result(arrays[0])
        return future

    def results(self, future):
        return {"y": future.result()}


@pytest.fixture
def served(monkeypatch):
    monkeypatch.setattr(_server, "_KEEP_ALIVE", 0.3)
    application = Application("m", Access(None, "127.0.0.1", False), Limits(1 << 22, 1 << 24, TIMEOUT))
    application.model = Model()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = listener.getsockname()
        with _server._serving(application, listener):
            yield application.model, address


def send(address, count=None, **parameters):
    """With no count, it asks whether the server is live."""
    connection = HTTPConnection(*address, timeout=20)
    if count is None:
        connection.request("GET", "/v2/health/live")
    else:
        inputs = [{"name": "x", "datatype": "FP32", "shape": [count], "data": [1] * count}]
        connection.request("POST", "/v2/models/m/infer", json.dumps({"inputs": inputs, "parameters": parameters}))
    return connection


def status(connection):
    with contextlib.closing(connection):
        (reply := connection.getresponse()).read()
        return reply.status


def test_a_client_s_timeout_ends_its_wait_and_is_not_the_job_s(served, caplog):
    model, address = served
    assert status(send(address, 1, timeout=1000)) == 504
    ((future, timeout),) = model.jobs
    future.set_result(np.ones(1, "f4"))
    assert timeout == 2 * TIMEOUT and status(send(address)) == 200 and not caplog.records


def test_connections_with_no_request_are_closed_and_one_that_waits_for_its_reply_is_not(served, eventually):
    model, address = served
    waiting = send(address, 1)
    eventually(lambda: model.jobs)
    refused = b"POST /nowhere HTTP/1.1\r\nContent-Length: 9\r\n\r\n"
    with contextlib.ExitStack() as stack:
        silent, begun, again = [stack.enter_context(socket.create_connection(address, 20)) for _ in range(3)]
        begun.sendall(b"GET /v2 HTTP/1.1\r\nX: ")
        again.sendall(refused)
        assert again.recv(1, socket.MSG_PEEK) == b"H"
        again.sendall(b"x")
        for connection in (silent, begun, again):
            with contextlib.suppress(ConnectionError):
                while connection.recv(1000):
                    pass
    model.jobs[0][0].set_result(np.ones(1, "f4"))
    assert status(waiting) == 200


@pytest.mark.parametrize("stage", ["parse", "take_arrays", "inference_reply"])
def test_it_is_live_while_it_converts_a_large_tensor(served, monkeypatch, stage):
    (model, address), convert = served, getattr(_protocol, stage)
    began, go_on, model.echoes = threading.Event(), threading.Event(), True

    def slowly(*arguments):
        began.set()
        go_on.wait(60)
        return convert(*arguments)

    monkeypatch.setattr(_protocol, stage, slowly)
    large = send(address, 100_000)
    try:
        assert began.wait(60) and status(send(address)) == 200
    finally:
        go_on.set()
    assert status(large) == 200


def test_json_has_a_limit_on_its_values_and_commas_in_strings_do_not_count():
    (nesting := Nesting()).feed(b'["' + b"," * (1 << 22) + b'"' + b",0" * ((1 << 22) - 1))
    with pytest.raises(RequestError, match="more than 4,194,304 values; send the tensors as binary data"):
        nesting.feed(b",0")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such limit")
def test_the_limit_on_open_files_is_raised_as_far_as_it_may_be():
    program = (
        "from resource import *; setrlimit(RLIMIT_NOFILE, (100, 200)); from fuseline.serving import _server; "
        "_server._allow_open_files(); print(*getrlimit(RLIMIT_NOFILE))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120).split() == ["200", "200"]
