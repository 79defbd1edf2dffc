"""Nothing here starts Ray in this process: the tests that do run in a child, where only 127.0.0.1 exists."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LOOPBACK_ONLY = ["sh", ROOT / "scripts" / "loopback-only"]
BATCHING = (
    "items_with_rows_get_their_own_back_and_a_bad_one_fails_alone",
    "strings_are_gathered_only_where_declared_and_a_list_is_dealt_out",
    "every_worker_warms_up_and_so_does_a_replacement",
)


def test_the_service_on_ray(need):
    need(importlib.util.find_spec("ray"), "Ray")
    alone = shutil.which("unshare") and not subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode
    need(alone, "Linux, root, unshare and iproute2, to start Ray with no network")
    names = "on_ray", "test_training", "test_service", "test_scheduling"  # The last of these removes a node.
    files = [f"tests/jobs/{name}.py" for name in names]
    files[-1:-1] = [f"tests/jobs/test_batching.py::test_{name}" for name in BATCHING]
    command = [*LOOPBACK_ONLY, sys.executable, "-m", "pytest", "--quiet", "-p", "no:cacheprovider", *files]
    variables = os.environ | {"JOBS_ENGINE": "ray", "RAY_ENABLE_AUTO_CONNECT": "0"}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], done.stdout + done.stderr


def test_without_ray_the_error_names_the_extra():
    code = "import sys; sys.modules['ray'] = None; from fuseline.jobs import Service; Service('ray')"
    told = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "DeviceError" in told and 'pip install ".[ray]"' in told


def test_the_fixtures_refuse_to_start_ray_beside_a_network(request, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(pytest.fail.Exception, match="only under scripts/loopback-only"):
        request.getfixturevalue("loopback_only")
