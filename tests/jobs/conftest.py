"""One service with two workers on the CPU serves most tests, since a worker takes a second or so to start."""

import os
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import pytest

import fuseline as fl
from fuseline.jobs import Service


@pytest.fixture(scope="session")
def make_service():
    def make_service(devices=("cpu",), **options):
        with fl.settings(device="cpu"):
            return Service(devices=devices, **options)

    return make_service


@pytest.fixture(autouse=True, scope="module")
def jobs_go_by_value(request):
    """A worker cannot import a module of tests."""
    cloudpickle.register_pickle_by_value(sys.modules[request.module.__name__])


@pytest.fixture(scope="session")
def shared_service(make_service):
    with make_service(["cpu", "cpu"]) as service:
        yield service


def until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


@pytest.fixture
def service(shared_service):
    until(lambda: all(worker.state == "idle" for worker in shared_service.stats().workers))
    return shared_service


@pytest.fixture
def eventually():
    return until


class Gate:
    """Keeps every worker busy until it is opened, so that what is submitted meanwhile waits in the queue."""

    def __init__(self, folder):
        self._file = folder / "open"

    def close(self, service, workers=None):
        def hold(file):
            while not os.path.exists(file):
                time.sleep(0.002)

        self._file.unlink(missing_ok=True)
        service.register("hold", hold)
        self.held = [service.submit("hold", str(self._file)) for _ in range(workers or len(service.stats().workers))]
        until(lambda: all(future.running() for future in self.held))

    def open(self):
        Path(self._file).touch()


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path))
    gate.open()


@pytest.fixture
def disturb():
    def disturb(service, wave, choice):
        """Kill a worker, and a busy one if there is any."""
        alive = [worker for worker in service.stats().workers if worker.pid]
        if alive:
            os.kill(choice.choice([worker for worker in alive if worker.running] or alive).pid, signal.SIGKILL)

    return disturb
