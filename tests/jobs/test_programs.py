"""The local engine in whole programs, and what is left when they end."""

import subprocess
import sys

import numpy as np
import psutil
import pytest

from fuseline.jobs import Hints, Service, WorkerLostError
from fuseline.jobs._engines import local

from support import is_gone, run_python

PROGRAM = """
import ctypes, os, pathlib, sys, time, numpy as np, psutil, fuseline as fl
from fuseline.jobs import Service

fl.configure(device="cpu")
on_windows = sys.platform == "win32"  # where a count of handles would include every lock
held = lambda: (on_windows or psutil.Process().num_fds(), psutil.Process().children())
sleep = lambda: ctypes.PyDLL("kernel32").Sleep(400_000) if on_windows else ctypes.PyDLL(None).sleep(400)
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
    service.register("hold", lambda: (file.touch(), sleep()))
    service.submit("hold")
    while not file.exists():
        time.sleep(0.01)
    if sys.argv[1] == "kill":
        os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS does not end a worker that holds its interpreter")
@pytest.mark.parametrize(("start", "end"), [([], "close"), (["-c"], "kill"), (["-m", "fuseline", "run"], "exit")])
def test_a_program_needs_no_guard_opens_no_port_and_leaves_nothing(tmp_path, eventually, start, end):
    """Shared memory has no name, so it goes with the descriptors."""
    (script := tmp_path / "main.py").write_text(PROGRAM)
    done = run_python(*start, PROGRAM if start == ["-c"] else script, end, tmp_path / "holding", check=False)
    assert done.returncode == (0 if end != "kill" else 9 if sys.platform == "win32" else -9), done.stderr
    eventually(lambda: is_gone(int(done.stdout)))


def test_a_worker_that_cannot_start_says_why(monkeypatch, tmp_path):
    monkeypatch.setattr(local, "_START", "raise SystemExit(1)")
    for program, words in ((sys.executable, "exited with 1"), (tmp_path / "none", "FileNotFoundError")):
        monkeypatch.setattr(sys, "executable", str(program))
        with pytest.raises(RuntimeError, match=f"workers did not start. cpu:0: .*{words}"):
            Service(devices=["cpu"])


@pytest.mark.parametrize("end", ["closed", "lost"])
def test_a_jobs_child_ends_with_its_worker(make_service, eventually, end):
    with make_service() as service:
        service.register("start", lambda: subprocess.Popen([sys.executable, "-c", "import time; time.sleep(400)"]).pid)
        child = service.submit("start").result()
        assert not is_gone(child)
        if end == "lost":
            service.register("die", lambda: psutil.Process().kill())
            with pytest.raises(WorkerLostError):
                service.submit("die", hints=Hints(max_retries=0)).result()
    eventually(lambda: is_gone(child))


def test_a_send_does_not_wait_for_the_worker_and_keeps_the_values_of_that_moment():
    """The scheduler sends under its lock, to a worker that may be in a job that never ends."""
    channel, theirs = local.system.pair()
    code = """if True:
        import sys
        from fuseline.jobs._engines.local import system
        channel = system.attach(*sys.argv[1:])
        channel.send([channel.receive() for _ in range(3)])
    """
    values = np.arange(300_001)
    for _ in range(3):
        channel.send(values)
        values += 1
    with theirs:
        process = local.system.spawn([sys.executable, "-c", code], theirs)
    np.testing.assert_array_equal(channel.receive(), np.arange(300_001) + np.arange(3)[:, None])
    with pytest.raises((EOFError, ConnectionError)):
        channel.receive()
    channel.close()
    assert process.wait() == 0
