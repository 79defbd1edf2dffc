import http.client
import json
import re
import signal
import subprocess
import sys
from unittest.mock import Mock

import pynvml as nvml
import pytest
from typer.testing import CliRunner

import fuseline as fl
from fuseline.backends import cuda, platforms
from fuseline.cli import health as command
from fuseline.cli.commands import app
from fuseline.runtime.device import opened

from support import mock_nvml

library = mock_nvml.library


def health(*arguments):
    return CliRunner().invoke(app, ["health", *arguments], catch_exceptions=False)


@pytest.fixture
def cards(library, monkeypatch):
    found = [card.info for card in library.cards]
    monkeypatch.setattr(cuda, "discover", lambda: found)
    monkeypatch.setattr(platforms, "devices", lambda: found)
    monkeypatch.setattr(platforms, "problems", {})
    return library.cards


@pytest.mark.parametrize(
    ("temperature", "status", "code"), [(40, "healthy", 0), (88, "warning", 1), (95, "critical", 2)]
)
def test_the_exit_status_is_the_worst_device_s(cards, temperature, status, code):
    cards[1]["temperature"], before = temperature, set(opened)
    done = health("--json")
    assert done.exit_code == code and [one["status"] for one in json.loads(done.stdout)] == ["healthy", status]
    assert f"cuda:1 (H100): {status}" in health("cuda:1").stdout
    assert (done := health("CUDA:0")).exit_code == 0 and "pcie_sent" in done.stdout
    assert set(opened) == before


def test_a_lost_or_missing_device_is_unavailable(cards):
    done = health("cuda:2")
    assert done.exit_code == 3 and "there is no device cuda:2. This platform has cuda:0, cuda:1" in done.stdout
    cards[0].error = nvml.NVML_ERROR_GPU_IS_LOST
    assert (done := health()).exit_code == 3 and "GPU is lost" in done.stdout


def test_a_broken_driver_is_not_passed_over(cards):
    fl.configure(preferred_platforms=["cuda"])
    platforms.problems["cuda"] = "CUDA could not start"
    assert (done := health()).exit_code == 3 and "CUDA could not start" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["nonsense"], "nonsense"), (["--interval", "0"], "more than 0"), (["cpu", "--serve", "70000"], "65535")],
)
def test_bad_input_is_no_mere_warning(arguments, message):
    done = health(*arguments)
    assert done.exit_code == 3 and message in done.output


def test_the_probe_runs_on_the_named_device():
    (found,) = json.loads(health("cpu", "--probe", "--json").stdout)
    assert found["device"] == "cpu:0" and "the probe kernel gave the right answer" in found["reasons"]


@pytest.mark.parametrize("shown", ["json", "text", "terminal"])
def test_watching_follows_the_card_until_interrupted(cards, monkeypatch, shown):
    heat = [88, 95]

    def sleep(seconds):
        if not heat:
            raise KeyboardInterrupt
        cards[0]["temperature"] = heat.pop(0)

    monkeypatch.setattr(command.time, "sleep", sleep)
    monkeypatch.setattr(command.Console, "is_terminal", shown == "terminal")
    done = health("cuda:0", "--watch", *["--json"] * (shown == "json"))
    assert done.exit_code == 2 and "critical" in done.stdout
    if shown == "json":
        assert [json.loads(line)[0]["status"] for line in done.stdout.splitlines()] == [
            "healthy",
            "warning",
            "critical",
        ]


def test_a_round_waits_out_the_rest_of_its_interval(cards, monkeypatch):
    clock = Mock(monotonic=Mock(side_effect=[100, 102]), sleep=Mock(side_effect=KeyboardInterrupt), strftime=str)
    monkeypatch.setattr(command, "time", clock)
    assert health("cuda:0", "--watch", "--interval", "7").exit_code == 0
    clock.sleep.assert_called_once_with(5)


def test_serving_takes_its_port_and_address_from_the_flags(cards, monkeypatch):
    monkeypatch.setattr("fuseline.prometheus.serve", serve := Mock())
    monkeypatch.setattr(command.time, "sleep", Mock(side_effect=KeyboardInterrupt))
    assert health("cuda:0", "--serve", "9100", "--address", "::1").exit_code == 0
    assert serve.call_args.args == (9100, "::1")


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_serving_goes_on_until_interrupted():
    line = [sys.executable, "-m", "fuseline", "health", "cpu", "--serve", "0"]
    options = {"text": True, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        try:
            port = int(re.search(r"http://127\.0\.0\.1:(\d+)/metrics", process.stderr.readline())[1])
            assert process.stdout.readline().startswith("cpu:0")
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
            connection.request("GET", "/metrics")
            assert 'fuseline_health_score{device="cpu:0"' in connection.getresponse().read().decode()
            connection.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(30) in (0, 1)  # The machine that runs the tests may be hot.
        finally:
            process.kill()
