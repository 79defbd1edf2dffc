"""One server from its start to its end, and the commands that do not start one."""

import signal
import socket
import sys
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from fuseline.cli.commands import app
from fuseline.errors import ArgumentError
from fuseline.serving._access import read_token

from support import is_gone

SLOW = """
import os, time
from fuseline.serving import tensors

def wait_for(name):
    while not os.path.exists(os.path.join(os.path.dirname(__file__), name)):
        time.sleep(0.005)

wait_for("loaded")

@tensors({"x": ("int64", [1])}, {"y": ("int64", [1])}, examples=[{"x": [0]}])
def slow(x):
    wait_for(f"open {int(x[0])}")
    return x + 1
"""


def message(number):
    return {"inputs": [{"name": "x", "datatype": "INT64", "shape": [1], "data": [number]}]}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to send")
def test_it_is_ready_after_its_warm_up_survives_a_worker_and_drains(start_server, tmp_path, eventually):
    def probes():
        return [server.ask(path=f"/v2/{path}")[0] for path in ("health/live", "health/ready", "models/slow/ready")]

    (tmp_path / "slow.py").write_text(SLOW)
    with start_server(f"{tmp_path / 'slow.py'}:slow") as server:
        server.listening()
        (tmp_path / "loaded").touch()
        eventually(lambda: server.metric("jobs_ended_total"))
        assert probes() == [200, 503, 503]
        assert server.ask(message(0)) == (503, {"error": "the server is starting"})
        (tmp_path / "open 0").touch()
        server.ready()
        assert probes() == [200, 200, 200]

        accepted = [server.send(message(1))]
        eventually(lambda: server.metric("jobs_running"))
        (first,) = server.workers()
        first.kill()
        eventually(lambda: probes() == [200, 503, 503])
        accepted.append(server.send(message(0)))
        eventually(lambda: probes() == [200, 200, 200])

        (second,) = server.workers()
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: probes() == [200, 503, 503])
        assert server.ask(message(0)) == (503, {"error": "the server is stopping"})
        (tmp_path / "open 1").touch()
        assert [server.reply(each)[1]["outputs"][0]["data"] for each in accepted] == [[2], [1]]
        assert server.process.wait(120) == 0 and is_gone(second.pid) and "Traceback" not in server.log


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to send")
def test_a_second_signal_does_not_wait(start_server, tmp_path, eventually):
    (tmp_path / "slow.py").write_text(SLOW)
    for name in ("loaded", "open 0"):
        (tmp_path / name).touch()
    with start_server(f"{tmp_path / 'slow.py'}:slow") as server:
        accepted = server.ready().send(message(1))
        eventually(lambda: server.metric("jobs_running"))
        (worker,) = server.workers()
        server.process.terminate()
        server.wait_for("stopping")
        server.process.terminate()
        assert server.reply(accepted) == (503, {"error": "the server is stopping"})
        assert server.process.wait(120) == 0 and is_gone(worker.pid)


@pytest.fixture
def refusal(monkeypatch):
    """The command runs in this process, and is refused before it listens."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)

    def refusal(*arguments):
        error = CliRunner().invoke(app, ["serve", *map(str, arguments)]).exception
        assert isinstance(error, ArgumentError), error
        return str(error)

    return refusal


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.onnx"], "missing.onnx is no ONNX file"),
        (["missing.py:f"], "there is no file missing.py"),
        (["m:f", "--address", ""], "--address is empty"),
        (["m:f", "--name", "a/b"], "cannot be part of a path"),
        (["m:f", "--buckets", "0,4"], "a bucket is 0"),
        (["m:f", "--pad-with", "x=1"], "needs buckets too"),
        (["m:f", "--max-body", "0"], "--max-body is 0"),
        (["m:f", "--timeout", "0"], "--timeout is 0"),
        (["m:f", "--max-body", "1GiB"], "at least twice --max-body"),
        (["m:f", "--token-file", "missing"], "cannot read the token"),
    ],
)
def test_a_bad_command_names_its_cause(refusal, arguments, cause):
    assert cause in refusal(*arguments)


@pytest.mark.parametrize("address", ["0.0.0.0", "::", "0"])
def test_listening_beyond_loopback_needs_a_token_or_the_flag(refusal, monkeypatch, tmp_path, address):
    def create_server(*_, **__):
        raise OSError("it would have listened")

    monkeypatch.setattr(socket, "create_server", create_server)
    (token := tmp_path / "token").write_text("word\n")
    assert "there is no token" in refusal("m:f", "--address", address)
    assert "would have listened" in refusal("m:f", "--address", address, "--no-token")
    assert "would have listened" in refusal("m:f", "--address", address, "--token-file", token)


def test_an_empty_token_is_refused(refusal, monkeypatch):
    monkeypatch.setenv("FUSELINE_SERVE_TOKEN", " ")
    assert "FUSELINE_SERVE_TOKEN is empty" in refusal("m:f")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["", "\r\n", "\n\n"])
def test_a_token_file_is_read_as_editors_and_shells_save_it(tmp_path, encoding, end):
    (tmp_path / "token").write_bytes(f"s3-cr_t{end}".encode(encoding))
    assert read_token(tmp_path / "token") == b"s3-cr_t"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"secret\r\nother\r\n", "more than one line"),
        (b"Bearer secret", "' ' as its character 7"),
        (b"secret\xe9", "not text in UTF-8 or UTF-16"),
    ],
)
def test_a_bad_token_file_names_its_fault_and_not_its_token(refusal, tmp_path, data, cause):
    (tmp_path / "token").write_bytes(data)
    assert cause in (told := refusal("m:f", "--token-file", tmp_path / "token")) and "secret" not in told


def test_a_port_that_is_taken(refusal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen on port" in refusal("m:f", "--port", taken.getsockname()[1])


def test_the_cluster_and_the_timeout_come_from_the_flags(monkeypatch):
    monkeypatch.setattr("fuseline.jobs.Service", service := Mock())
    monkeypatch.setattr("fuseline.serving._server.serve", serve := Mock())
    flags = ["--engine", "ray", "--ray-address", "127.0.0.1:6379", "--timeout", "7"]
    assert CliRunner().invoke(app, ["serve", "m:f", *flags], catch_exceptions=False).exit_code == 0
    _, open_service, _, limits = serve.call_args.args
    open_service()
    assert (service.call_args.args, service.call_args.kwargs["address"]) == (("ray",), "127.0.0.1:6379")
    assert limits.timeout == 7
