import shutil
import subprocess
import sys
from pathlib import Path

LOOPBACK_ONLY = ["sh", Path(__file__).parents[2] / "scripts" / "loopback-only"]


def test_the_server_on_ray(need):
    alone = shutil.which("unshare") and not subprocess.run([*LOOPBACK_ONLY, "true"], capture_output=True).returncode
    need(alone, "Linux, root, unshare and iproute2, to start Ray with no network")
    tests = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", Path(__file__).with_name("on_ray.py")]
    done = subprocess.run([*LOOPBACK_ONLY, *tests], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
