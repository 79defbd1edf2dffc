"""What only the Ray engine does. test_ray.py runs these under scripts/loopback-only."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.util.placement_group import placement_group, remove_placement_group

import fuseline as fl
from fuseline.errors import LostValueError
from fuseline.jobs import Service
from fuseline.jobs._engines import ray as ray_engine

pytestmark = pytest.mark.usefixtures("loopback_only")

LOCAL_START = """
import os, threading, psutil, ray
from fuseline.jobs import Service

before, made = dict(os.environ), []
(thread := threading.Thread(target=lambda: made.append(Service("ray")))).start()
thread.join()
with Service("ray") as second:
    made[0].close()
    second.register("job", lambda x: x * 2)
    assert second.submit("job", 21).result() == 42
    started = psutil.Process().children(recursive=True)
    hosts = {each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"}
    assert hosts and hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, hosts
assert not ray.is_initialized() and not psutil.wait_procs(started, 30)[1]
assert all(os.environ.get(name) == before.get(name) for name in ("HOME", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"))
"""


def attempts_to_leave():
    """With only loopback, an outside address has no route, and a name server's port has no listener."""
    lines = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    pairs = zip(lines[::2], lines[1::2], strict=True)
    counts = {names[0] + name: value for names, values in pairs for name, value in zip(names, values, strict=True)}
    if (six := Path("/proc/net/snmp6")).exists():
        counts |= dict(line.split() for line in six.read_text().splitlines())
    return counts["Ip:OutNoRoutes"], counts["Udp:NoPorts"], counts.get("Ip6OutNoRoutes")


def test_a_local_ray_contacts_nothing_and_ends_with_the_last_service(tmp_path):
    """It keeps the script's network, but none of what the script does to quieten Ray. It must precede the cluster."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    variables |= {"HOME": str(tmp_path), "FUSELINE_DEVICE": "cpu", "RAY_ENABLE_AUTO_CONNECT": "0"}
    before, host = attempts_to_leave(), socket.gethostname()
    socket.sethostname("in-no-hosts-file")
    try:
        done = subprocess.run([sys.executable, "-c", LOCAL_START], env=variables, capture_output=True, text=True)
    finally:
        socket.sethostname(host)
    assert done.returncode == 0, done.stderr
    assert attempts_to_leave() == before


def living_actors():
    return {key for key, actor in ray._private.state.actors().items() if actor["State"] != "DEAD"}


def test_a_lost_worker_is_the_same_actor_started_again(service, eventually):
    actors, before = living_actors(), {worker.pid for worker in service.stats().workers}
    ray.kill(next(iter(service._pool.engine.actors.values())), no_restart=False)
    service.register("job", lambda: os.getpid())
    eventually(lambda: {future.result() for future in [service.submit("job") for _ in range(8)]} - before)
    assert living_actors() == actors and len(actors) == 2


def test_each_node_and_each_gpu_has_a_worker(service, make_service, monkeypatch, tmp_path, eventually, caplog):
    def whereabouts(folder):
        context = ray.get_runtime_context()
        Path(folder, f"{os.getpid()}.here").touch()
        while len(list(Path(folder).glob("*.here"))) < 2:
            time.sleep(0.01)
        return context.get_node_id(), (fl.get_config().cache_dir, set(context.get_assigned_resources()) - {"memory"})

    actors, rival = living_actors(), placement_group([{"GPU": 1}])
    assert rival.wait(60)
    monkeypatch.setattr(ray_engine, "_PLACED_IN", 2)
    with (
        fl.settings(preferred_platforms=["cpu"], cache_dir=tmp_path / "absent"),
        pytest.warns(UserWarning, match="gpu: Ray did not start it in 2 s. It needs a GPU, and the cluster has 1"),
    ):
        other = make_service(None, "auto")
    with other:
        monkeypatch.setattr(ray_engine, "_PLACED_IN", 60)
        assert [worker.name for worker in other.stats().workers] == ["gpu", "cpu:0", "cpu:0/2"]
        other.register("job", whereabouts)
        found = dict(future.result() for future in [other.submit("job", str(tmp_path)) for _ in range(2)])
        assert found.pop(ray.get_runtime_context().get_node_id()) == (tmp_path / "absent", set())
        assert [(folder.name, claims) for folder, claims in found.values()] == [("fuseline", set())]
        remove_placement_group(rival)
        eventually(lambda: "Ray gave it a GPU that it cannot use" in caplog.text)
        eventually(lambda: not ray.available_resources().get("GPU"))
    eventually(lambda: living_actors() == actors and ray.available_resources().get("GPU") == 1)


def test_a_resident_that_the_store_has_lost_raises_until_it_is_written(service, eventually):
    class Owner:
        def put(self):
            return [ray.put(np.ones(1 << 16))]

    service.register("job", lambda table: table.sum())
    table = service.put(np.ones(1 << 16))
    owner = ray.remote(num_cpus=0)(Owner).remote()  # Ray has no call that loses an object, but one ends with its owner.
    (table._version.kept,) = ray.get(owner.put.remote())
    ray.kill(owner)
    with pytest.raises(LostValueError, match="has lost a resident array"):
        eventually(lambda: table.read().sum() != 1 << 16)
    with service._pool.lock:
        for member in service._pool.members:  # as after a restart
            member.has.discard(table._version.key)
    with pytest.raises(LostValueError, match="has lost a resident array"):
        service.submit("job", table).result()
    table.write(2)
    assert service.submit("job", table).result() == 2 << 16


def test_another_version_is_refused(service, make_service, monkeypatch, eventually):
    actors, theirs = living_actors(), fl.__version__
    monkeypatch.setattr(fl, "__version__", "99.0")
    with pytest.raises(fl.DeviceError, match=rf"127\.0\.0\.1 has fuseline {theirs}; install fuseline 99\.0"):
        make_service()
    eventually(lambda: living_actors() == actors)


@pytest.mark.parametrize(("options", "error", "words"), [
    ({"address": "127.0.0.1:1"}, ValueError, "already connected to Ray at 127.0.0.1"),
    ({"address": "ray://127.0.0.1:1"}, ValueError, "must be 'host:port' or 'auto'"),
    ({"address": 6379}, TypeError, "must be a string"),
    ({"devices": ["cuda:1"]}, ValueError, "Ray chooses each worker's device"),
])  # fmt: skip
def test_bad_arguments_leave_the_connection_alone(service, options, error, words):
    with pytest.raises(error, match=words):
        Service("ray", **options)
    assert ray.is_initialized()


def test_a_worker_shows_opencl_only_the_amd_card_that_ray_gave_it(monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "2")
    monkeypatch.setenv("GPU_DEVICE_ORDINAL", "0,1,2,3")
    code = "import os; from fuseline.jobs._engines.ray_actor import RayDesk; RayDesk(True, ''); print(os.environ[%r])"
    done = subprocess.run([sys.executable, "-c", code % "GPU_DEVICE_ORDINAL"], capture_output=True, text=True)
    assert done.stdout == "2\n", done.stderr
