import contextlib
import sys
import tracemalloc

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.errors import LostValueError
from fuseline.runtime.launch.executable import Executable
from fuseline.runtime.log import recorder

from support import assert_same, counted


def allocations(sizes):
    fl.synchronize()
    with counted() as grown:
        for size in sizes:
            fl.evaluate(xp.ones(size, np.uint8))
    return grown["allocations"]


def test_memory_pool_and_its_size(device):
    assert allocations([123_456] * 10) <= 1
    fl.configure(max_pool_size="200 KiB")
    assert allocations([123_456] * 10) <= 1 and allocations([345_678] * 10) == 10
    fl.configure(max_pool_size=None, memory_pool=False)
    assert allocations([123_456] * 10) == 10


def test_device_bytes_follow_the_arrays(device):
    fl.synchronize()
    fl.release_memory()
    before = fl.stats().device_bytes
    a = xp.ones(1 << 20, np.uint8)
    fl.evaluate(a)
    assert fl.stats().peak_device_bytes >= fl.stats().device_bytes == before + a.nbytes
    del a
    assert fl.stats().device_bytes == before


def test_data_crosses_once_each_way(device):
    fl.synchronize()
    a = xp.array(np.arange(10_000))
    with counted() as grown:
        for _ in range(3):
            fl.evaluate(b := a * 2)
        assert_same(b[100:200].to_numpy(), np.arange(100, 200) * 2)
    assert (grown["bytes_to_device"], grown["bytes_to_host"]) == ((0, 0) if device == "cpu" else (a.nbytes, 800))


def test_a_result_that_cannot_fit_fails_alone(device):
    line, counter = xp.ones(1 << 23, np.uint8), xp.arange(5)
    counter += 1
    square = line[:, None] + line
    with pytest.raises(MemoryError, match=r"uint8\[8388608, 8388608\] at test_memory.py:\d+ needs 64.0 TiB"):
        np.asarray(square)
    assert_same([counter, line[-3:]], [np.arange(1, 6), np.ones(3, np.uint8)])
    with pytest.raises(fl.OutOfMemoryError):
        square + 1


def test_an_interrupted_flush_leaves_each_array_right_or_raising(device, monkeypatch):
    def interrupted(*args):
        raise KeyboardInterrupt

    source = xp.array(np.arange(9))
    for where, survives in (("__init__", True), ("issue", False)):
        with fl.settings(cache_graphs=False):
            result = source * 2
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Executable, where, interrupted)
                fl.evaluate(result)
        if survives:
            assert_same(result, np.arange(9) * 2)
        else:
            with pytest.raises(fl.FuselineError, match="KeyboardInterrupt"):
                np.asarray(result)
        assert_same(source + 1, np.arange(9) + 1)


@pytest.mark.large
def test_host_memory_stays_flat_over_unobserved_operations(device):
    x, held = xp.zeros(8, int), []
    tracemalloc.start()
    try:
        for _ in range(4):
            for _ in range(10 * 2048):
                x = x + 1
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[1] < 1 << 20 and x[0] == 40 * 2048


def test_the_log_does_not_hoard_dropped_inputs(device, monkeypatch):
    monkeypatch.setattr(recorder, "_HELD_BYTES", 1 << 20)
    total, chunk = xp.zeros((), int), np.ones(1 << 15, int)
    for _ in range(40):
        total += xp.array(chunk).sum()
        assert len(recorder.log.inputs) <= 8
    assert total == 40 * chunk.size


def test_ctrl_c_at_any_call_of_a_flush_leaves_each_array_right_or_raising(fresh):
    """One that lands inside the pool may cost it a block, so the pool is this test's own."""

    def program(xp):
        kept, a = xp.array(np.arange(300)), xp.array(np.arange(300))
        rolled, square = xp.roll(a, 1) + kept, kept[:, None] * kept
        a[1:3] += 1
        return a, rolled.sum(), square, kept

    def interrupt(frame, event, argument):
        nonlocal countdown
        if event == "call" and "fuseline" in frame.f_code.co_filename and frame.f_code.co_name != "__del__":
            countdown -= "support" not in frame.f_code.co_filename
            if countdown == 0:
                raise KeyboardInterrupt

    wanted = program(np)
    for _ in range(4):
        fl.evaluate(program(xp)[0])
    for place in range(1, 150):
        arrays, countdown = program(xp), place
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            try:
                fl.evaluate(arrays[0])
            finally:
                sys.setprofile(None)
        assert_same(arrays[3] + 0, wanted[3])
        for got, right in zip(arrays, wanted, strict=True):
            with contextlib.suppress(LostValueError):
                assert_same(got, right)
