"""One service with two workers on the CPU serves most tests, since a worker takes a second or so to start.

test_ray.py runs these tests again with JOBS_ENGINE=ray, on a cluster of two nodes.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

import fuseline as fl
from fuseline.jobs import Service

ON_RAY = os.environ.get("JOBS_ENGINE") == "ray"


@pytest.fixture(scope="session")
def loopback_only():
    """Whatever starts Ray takes this, since Ray's defaults contact outside addresses."""
    networks = {name for name, state in psutil.net_if_stats().items() if state.isup}
    if networks != {"lo"} or not (Path.home() / "ray_bootstrap_config.yaml").exists():
        pytest.fail("Ray may start only under scripts/loopback-only", pytrace=False)


@pytest.fixture(scope="session")
def cluster(loopback_only):
    """The head pretends to have a GPU."""
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 200 << 20}
    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}  # to find that a node has gone
    cluster = Cluster()
    try:
        cluster.add_node(**node, num_gpus=1, include_dashboard=False, _system_config=quick)
        cluster.add_node(**node)
        yield cluster
    finally:
        cluster.shutdown()


@pytest.fixture(scope="session")
def engine(request):
    """The arguments that choose it."""
    return {"engine": "ray", "address": request.getfixturevalue("cluster").address} if ON_RAY else {}


@pytest.fixture(scope="session")
def make_service(engine):
    def make_service(devices=("cpu",), device="cpu", **options):
        with fl.settings(device=device):
            return Service(devices=devices, **engine | options)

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


def remove_a_node(cluster, service):
    """Its worker must come back on the node that is left."""
    (node,) = cluster.worker_nodes
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)

    def pids():
        return {worker.pid for worker in service.stats().workers}

    until(lambda: pids() & {child.pid for child in raylet.children(recursive=True)})
    theirs = {child.pid for child in raylet.children(recursive=True)}
    cluster.remove_node(node, allow_graceful=False)
    until(lambda: not pids() & {None, *theirs})


@pytest.fixture
def disturb(request):
    def disturb(service, wave, choice):
        """Kill a worker, and a busy one if there is any. On Ray, one wave loses a whole node."""
        if ON_RAY and wave == 3:
            return remove_a_node(request.getfixturevalue("cluster"), service)
        alive = [worker for worker in service.stats().workers if worker.pid]
        if alive:
            with contextlib.suppress(psutil.NoSuchProcess):  # On Ray, an idle worker's death is not known at once.
                psutil.Process(choice.choice([worker for worker in alive if worker.running] or alive).pid).kill()

    return disturb
