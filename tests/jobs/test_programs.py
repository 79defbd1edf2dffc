"""The local engine in whole programs, and what is left when they end."""

import shutil
import sys

import psutil
import pytest

from fuseline.jobs import Service

from support import run_python

PROGRAM = """
import ctypes, os, pathlib, sys, time, numpy as np, psutil, fuseline as fl
from fuseline.jobs import Service

fl.configure(device="cpu")
held = lambda: (psutil.Process().num_fds(), psutil.Process().children())
before, service, file = held(), Service(), pathlib.Path(sys.argv[2])
exec(compile("def double(x): return np.add(x, x)", "<cell 1>", "exec"))
service.register("double", double)
assert (service.submit("double", np.arange(50_000)).result() == np.arange(50_000) * 2).all()

@fl.vectorize
def less(x): return x - 1

@fl.kernel
def fill(x): x[fl.lang.global_id(0)] = 3

service.register("both", lambda x: (fill.launch(2, x), less(x))[1])
assert service.submit("both", np.zeros(2)).result().tolist() == [2, 2]
print(pid := service.stats().workers[0].pid, flush=True)
assert not psutil.Process().net_connections("inet") + psutil.Process(pid).net_connections("inet")
if sys.argv[1] == "close":
    service.close()
    assert held() == before
else:
    service.register("hold", lambda: (file.touch(), ctypes.PyDLL(None).sleep(400)))
    service.submit("hold")
    while not file.exists():
        time.sleep(0.01)
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), 9)
"""


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a worker that holds its interpreter")
@pytest.mark.parametrize(("start", "end"), [([], "close"), (["-c"], "kill"), (["-m", "fuseline", "run"], "exit")])
def test_a_program_needs_no_guard_opens_no_port_and_leaves_nothing(tmp_path, eventually, start, end):
    """Shared memory has no name, so it goes with the descriptors."""
    (script := tmp_path / "main.py").write_text(PROGRAM)
    done = run_python(*start, PROGRAM if start == ["-c"] else script, end, tmp_path / "holding", check=False)
    assert done.returncode == (-9 if end == "kill" else 0), done.stderr
    eventually(lambda: is_gone(int(done.stdout)))


def test_a_worker_that_cannot_start_says_why(monkeypatch, tmp_path):
    for program, words in ((tmp_path / "none", "FileNotFoundError"), (shutil.which("false"), "exited with 1")):
        monkeypatch.setattr(sys, "executable", str(program))
        with pytest.raises(RuntimeError, match=f"workers did not start. cpu:0: .*{words}"):
            Service(devices=["cpu"])
