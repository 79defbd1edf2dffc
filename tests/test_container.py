"""Control groups are simulated by files in a folder, on a machine that seems to have 64 cores."""

import json
import os

import pytest

from fuseline.config import container

from support import run_python

MIB = 1 << 20
LIMITED = {
    "v1": {
        "proc/self/cgroup": "5:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n0::/\n",
        "cpu/cpu.cfs_quota_us": 200_000,
        "cpu/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 500 * MIB,
        "memory/memory.usage_in_bytes": 300 * MIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {100 * MIB}",
    },
    "v2": {
        "proc/self/cgroup": "0::/\n",
        "cpu.max": "200000 100000",
        "memory.max": 500 * MIB,
        "memory.current": 300 * MIB,
        "memory.stat": f"anon 5\ninactive_file {100 * MIB}",
    },
    "v2, by a group above": {
        "proc/self/cgroup": "0::/pod/a:b\n",
        "pod/cpu.max": "75000 50000",
        "pod/memory.max": 500 * MIB,
        "pod/memory.current": 200 * MIB,
        "pod/a:b/cpu.max": "800000 100000",
        "pod/a:b/memory.max": "max",
    },
}
UNLIMITED = {
    "no groups": {},
    "v1": LIMITED["v1"] | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": (1 << 63) - 4096},
    "v2": LIMITED["v2"] | {"cpu.max": "max 100000", "memory.max": "max"},
    "damaged": LIMITED["v2"] | {"cpu.max": "1 0", "memory.max": ""},
}
PROGRAM = """
    import json, os, pathlib, sys
    from fuseline.config import container

    container.ROOT, os.sched_getaffinity = pathlib.Path(sys.argv[1]), lambda process: range(64)
    import fuseline as fl, fuseline.numpy as np
    from fuseline.backends.cpu import thread_pool

    def threads_used(**settings):
        with fl.settings(**settings):
            assert float(np.sqrt(np.arange(4e6) ** 2).max()) == 4e6 - 1
        return thread_pool._pool()._filled

    with fl.Accelerator("cpu") as cpu:
        threads = [threads_used(cpu_threads=1), threads_used(), threads_used(cpu_threads=5)]
        memory = cpu.info.total_memory, cpu.info.free_memory, cpu.metrics()["budget_bytes"]
        memory += tuple(cpu.sensors().readings[f"memory_{name}"].value for name in ("total", "used"))
        print(json.dumps([threads, fl.get_config().max_concurrent_compilations, memory]))
"""


def simulate(root, files):
    for name, text in files.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")


@pytest.mark.parametrize("name", LIMITED)
def test_threads_and_the_budget_follow_the_container(tmp_path, name):
    simulate(tmp_path, LIMITED[name])
    threads, compilers, memory = json.loads(run_python(tmp_path, code=PROGRAM).stdout)
    assert (threads, compilers) == ([1, 2, 5], 2)
    assert memory == [500 * MIB, 300 * MIB, 400 * MIB, 500 * MIB, 200 * MIB]


@pytest.mark.parametrize("name", UNLIMITED)
def test_without_limits_the_whole_machine_counts(tmp_path, monkeypatch, name):
    simulate(tmp_path, UNLIMITED[name])
    monkeypatch.setattr(container, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    assert container.allowed_cores.__wrapped__() == 64
    assert container.limited_memory(9000 * MIB, 7000 * MIB) == (9000 * MIB, 7000 * MIB)
