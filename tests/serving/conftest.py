"""Servers are real processes on the loopback address. Each takes seconds to start, so the tests share a few."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families


def until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end
        time.sleep(0.01)
    return found


class Server:
    def __init__(self, folder, arguments, token):
        self._log, self.headers = folder / "log", {"Authorization": f"Bearer {token}"} if token else {}
        command = [sys.executable, "-m", "fuseline", "serve", *map(str, arguments), "--port", "0", "--device", "cpu"]
        variables = os.environ | ({"FUSELINE_SERVE_TOKEN": token} if token else {})
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, cwd=Path(__file__).parent, env=variables, stderr=log)

    @property
    def log(self):
        return self._log.read_text("utf-8")

    def wait_for(self, pattern):
        def found():
            assert self.process.poll() is None, self.log
            return re.search(pattern, self.log)

        return until(found)

    def listening(self):
        self.port, self.name = self.wait_for(r"listening on http://127.0.0.1:(\d+), and loading (.*)\n").groups()
        self.address, self.path = f"127.0.0.1:{self.port}", f"/v2/models/{self.name}/infer"
        return self

    def ready(self):
        self.listening().wait_for("is ready at")
        return self

    def connect(self):
        return HTTPConnection(self.address, timeout=120)

    def send(self, body=None, path=None, headers=()):
        """Gives the connection, for `reply`. With no body it is a GET."""
        connection, data = self.connect(), json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path or self.path, data, self.headers | dict(headers))
        return connection

    @staticmethod
    def reply(connection):
        with contextlib.closing(connection):
            reply = connection.getresponse()
            is_json = reply.getheader("Content-Type") == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read()

    def ask(self, body=None, path=None, headers=()):
        return self.reply(self.send(body, path, headers))

    def samples(self, name):
        families = text_string_to_metric_families(self.ask(path="/metrics")[1].decode())
        return [sample for family in families for sample in family.samples if sample.name == f"fuseline_{name}"]

    def metric(self, name, **labels):
        return sum(sample.value for sample in self.samples(name) if labels.items() <= sample.labels.items())

    def workers(self):
        return psutil.Process(self.process.pid).children()


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    @contextlib.contextmanager
    def start_server(*arguments, token=None):
        server = Server(tmp_path_factory.mktemp("server"), arguments, token)
        try:
            yield server
        finally:
            server.process.kill()
            server.process.wait()

    return start_server


@pytest.fixture
def eventually():
    return until
