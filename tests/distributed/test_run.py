"""How a run on the local engine fails. tests/jobs/test_training.py has what both engines must do."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import fuseline as fl
from fuseline import distributed
from fuseline.distributed import WorkerMismatchError, _supervisor, mean, rank
from fuseline.jobs import WorkerLostError
from fuseline.jobs._engines import local

from support import is_gone

TWO = ["cpu", "cpu"]


@pytest.mark.parametrize(("train", "words"), [
    (
        lambda: mean({"b": 1.0, "w": np.ones((2, 3) if rank() else (3, 2))}),
        r"in mean: worker 0 at test_run.py:\d+ has float64\[3, 2\] at 'w', but worker 1 .* has float64\[2, 3\] at 'w'",
    ),
    (
        lambda: [mean(1.0) for _ in range(2 + rank())],
        r"worker 0 has returned, but worker 1 waits in mean at test_run.py:\d+",
    ),
], ids=["shapes", "calls"])  # fmt: skip
def test_workers_that_disagree_get_a_named_error(train, words):
    with pytest.raises(WorkerMismatchError, match=words):
        distributed.run(train, TWO)


def test_a_workers_own_exception_is_raised_with_no_restart(tmp_path):
    def train():
        (tmp_path / str(os.getpid())).touch()
        mean(1.0)
        return mean(1 / rank())

    with pytest.raises(ZeroDivisionError) as caught:
        distributed.run(train, TWO)
    assert "In worker 0" in caught.value.__notes__[0] and "mean(1 / rank())" in caught.value.__notes__[0]
    assert [is_gone(int(pid)) for pid in os.listdir(tmp_path)] == [True, True]


def test_a_lost_device_is_a_restart_and_so_is_a_worker_that_keeps_the_others_waiting(tmp_path, caplog):
    def train():
        if rank() == 1 and not (tmp_path / "faulted").exists():
            (tmp_path / "faulted").touch()
            raise fl.DeviceLostError("the card has gone")
        mean(1.0) if rank() else threading.Event().wait()

    with pytest.raises(WorkerLostError, match=r"worker 0 on cpu:0 was lost: it kept the others waiting for 0.1 s"):
        distributed.run(train, TWO, max_restarts=1, timeout=0.1)
    assert "worker 1 on cpu:0 was lost: the card has gone" in caplog.text


def test_workers_that_cannot_start_are_not_tried_again(monkeypatch, caplog):
    monkeypatch.setattr(local, "_START", "raise SystemExit(7)")
    with pytest.raises(fl.DeviceError, match=r"did not start.*exited with 7"):
        distributed.run(rank, TWO)
    assert not caplog.text


INTERRUPTED = """
import ctypes, os, psutil, numpy as np
from fuseline import distributed

def train():
    assert distributed.mean(np.ones(3) * distributed.rank()).sum() == 1.5
    os.write(1, b"ready\\n")
    ctypes.PyDLL(None).sleep(400) if distributed.rank() else distributed.mean(1.0)

try:
    distributed.run(train, ["cpu", "cpu"])
except KeyboardInterrupt:
    print("left", psutil.Process().children(recursive=True))
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a signal")
def test_ctrl_c_leaves_no_process(tmp_path):
    """The script has no guard, and `fuseline run` has rewritten its function."""
    (script := tmp_path / "main.py").write_text(INTERRUPTED)
    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen([sys.executable, "-m", "fuseline", "run", script], **options) as program:
        ready = [program.stdout.readline() for _ in TWO]
        program.send_signal(signal.SIGINT)
        assert (ready, program.stdout.read()) == (["ready\n"] * 2, "left []\n")


@pytest.mark.parametrize(("count", "offered", "wanted"), [
    (None, ["cuda:0", "cuda:1", "opencl:0", "cpu"], ["cuda:0", "cuda:1"]),
    (1, ["cuda:0", "cuda:1"], ["cuda:0"]),
    (3, ["cuda:0", "cuda:1", "cpu"], ["cuda:0", "cuda:1", "cuda:0"]),
    (None, ["cpu", "cpu"], ["cpu", "cpu"]),
])  # fmt: skip
def test_workers_take_the_devices_of_the_first_platform_in_turn(count, offered, wanted):
    assert _supervisor._devices(count)(offered) == wanted


@pytest.mark.parametrize(("options", "error", "words"), [
    ({"train": 3}, TypeError, "takes a function"),
    ({"train": threading.Lock().acquire}, TypeError, "cannot be sent"),
    ({"workers": 0}, ValueError, "at least 1"),
    ({"workers": "cpu"}, TypeError, "whole number"),
    ({"workers": []}, ValueError, "is empty"),
    ({"workers": ["card"]}, ValueError, "must name a device"),
    ({"workers": ["cpu:9"]}, fl.DeviceError, "no device cpu:9"),
    ({"engine": "mpi"}, ValueError, "'local' or 'ray'"),
    ({"address": "auto"}, ValueError, "is for a cluster"),
    ({"max_restarts": -1}, ValueError, "at least 0"),
    ({"timeout": 0}, ValueError, "over 0 seconds"),
])  # fmt: skip
@pytest.mark.filterwarnings("ignore:there is no device")
def test_bad_arguments(options, error, words):
    with pytest.raises(error, match=words):
        distributed.run(**{"train": rank} | options)
