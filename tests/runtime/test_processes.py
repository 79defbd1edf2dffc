import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.runtime.launch.executable import Executable

from support import assert_same, run_python


def test_threads_share_arrays(device, threshold):
    shared, results = xp.arange(5000) * 2, xp.zeros((6, 5000), int)

    def work(number):
        with fl.settings(fusion=number != 3):
            for _ in range(20):
                results[number] += shared + number
                assert results[number, 1] % (2 + number) == 0

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            list(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert_same(results, 20 * (np.arange(5000) * 2 + np.arange(6)[:, None]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.parametrize("platform", sorted({info.platform for info in fl.devices()}))
def test_a_forked_child_works_or_names_spawn(platform):
    code = """
        import multiprocessing, threading, fuseline as fl, fuseline.numpy as xp
        usual = fl.get_config().device
        def work(k):
            try:
                return int((xp.arange(3_000_000) % k + waiting[:1]).max())
            except fl.DeviceError as error:
                fl.configure(device="cpu")
                assert (xp.ones(9999) + 1).sum() == 19998
                fl.synchronize()
                fl.configure(device=usual)
                return "spawn" in str(error) and "spawn"
        def busy():
            while running:
                work(3)
        waiting, running = xp.ones(5000, int), True
        work(2)
        thread = threading.Thread(target=busy)
        thread.start()
        waiting = waiting + 1
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map_async(work, [4, 5]).get(120), work(6))
        running = False
    """
    expected = "[5, 6] 7" if platform == "cpu" else "['spawn', 'spawn'] 7"
    assert run_python(code=code, FUSELINE_DEVICE=platform).stdout.strip() == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_fork_waits_for_a_thread_that_compiles():
    code = """
        import faulthandler, os, threading, time, fuseline.numpy as xp
        from fuseline.runtime.log.records import lock
        faulthandler.dump_traceback_later(120, exit=True)
        def several_kernels(dtype):
            a = xp.arange(1_000_000, dtype=dtype)
            print((a % 7).max() + (a % 5).reshape(-1, 8).min(0).max())
        def during_the_fork():
            with lock:
                held.set()
                time.sleep(0.3)
                several_kernels("i4")
        several_kernels("i8")
        held = threading.Event()
        threading.Thread(target=during_the_fork).start()
        held.wait()
        if not os.fork():
            os._exit(0)
    """
    assert run_python(code=code, FUSELINE_DEVICE="cpu", FUSELINE_DISK_CACHE=0).stdout.split() == ["6", "6"]


def test_the_first_import_can_be_while_the_interpreter_shuts_down():
    code = """
        import atexit, threading
        @atexit.register
        def late():
            import fuseline.numpy as xp
            print((xp.arange(4_000_000) % 7).max())
    """
    assert run_python(code=code, FUSELINE_DEVICE="cpu").stdout.strip() == "6"


def test_arrays_can_be_read_while_the_interpreter_shuts_down():
    code = """
        import atexit, fuseline.numpy as xp
        a = xp.arange(4_000_000)
        atexit.register(lambda: print((a % 7).max() + (a % 5).reshape(-1, 8).min(0).max()))
    """
    assert run_python(code=code, FUSELINE_DISK_CACHE=0).stdout.strip() == "6"


def test_a_signal_handler_during_a_flush_gets_an_error_and_poisons_nothing(device, monkeypatch):
    prepare, k = Executable.__init__, xp.array(np.full(9, 7))

    def with_handler(*args):
        for use in (lambda: k * 2, lambda: k.fill(0), fl.synchronize):
            with pytest.raises(fl.FuselineError, match="signal handler"):
                use()
        prepare(*args)

    monkeypatch.setattr(Executable, "__init__", with_handler)
    fl.configure(cache_graphs=False)
    assert_same([xp.arange(9) + 1, k + 0], [np.arange(9) + 1, np.full(9, 7)])
