import collections
import threading

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.runtime.memory.transfers import CHUNK
from fuseline.transforms.tracing import trace

from support import assert_same, backend, counted, sample


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize("nbytes", [1 << 20, CHUNK + 1, 19 * CHUNK - 3])
def test_large_copies_arrive_whole(device, nbytes, pinned):
    fl.configure(pinned_memory=pinned)
    host = np.random.default_rng(0).integers(0, 256, nbytes, np.uint8)
    source = host.copy()
    array = xp.array(source)
    source[:] = 0
    assert_same([array, array[5:-7]], [host, host[5:-7]])


def test_a_large_fortran_array_keeps_its_layout(device):
    host = np.asfortranarray(sample((700, 500)))
    assert_same([xp.array(host) + 1, xp.array(host).strides], [host + 1, host.strides])


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
@pytest.mark.parametrize(("settings", "up", "shared", "with_compute", "pinned"), [
    ({}, 1, False, False, True), ({"transfer_streams": 1}, 1, True, False, True),
    ({"transfer_streams": 4}, 3, False, False, True), ({"overlap_transfers": False}, 1, True, True, True),
    ({"pinned_memory": False}, 1, False, False, False),
], ids=str)  # fmt: skip
def test_which_streams_copies_take(device, settings, up, shared, with_compute, pinned):
    fl.synchronize()
    fl.configure(**settings)
    host = sample(1 << 18)
    backend().history.clear()
    for _ in range(3):
        assert_same(xp.array(host) + 1, host + 1)
    used = {kind: {s for k, s, _ in backend().history if k == kind} for kind in ("upload", "download", "launch")}
    assert (len(used["upload"]), used["upload"] == used["download"], used["upload"] == used["launch"]) == (
        up,
        shared,
        with_compute,
    )
    assert {was for kind, _, was in backend().history if kind != "launch"} == {pinned}


def test_a_chain_does_not_bounce(device):
    fl.configure(min_gpu_elements=None)
    x = xp.array(sample(10_000))
    fl.evaluate(x := x + 1)
    with counted() as grown:
        for _ in range(5):
            head = x[:10] * x.max() + 1
            fl.evaluate(head)
            x[:10] = head / head.max()
            fl.evaluate(x)
    assert grown["bytes_to_host"] == grown["bytes_to_device"] == 0


@pytest.mark.parametrize("ahead", [True, False])
def test_prefetch_yields_device_arrays_in_order(device, ahead):
    fl.configure(prefetch=ahead)
    reused, threads, second_made = np.zeros(300_000, "f4"), set(), threading.Event()

    def batches():
        for number in range(6):
            threads.add(threading.get_ident())
            reused[:] = number
            yield {"x": reused, "rest": (np.arange(3) + number, "label")}
            second_made.set()

    for number, batch in enumerate(fl.prefetch(batches())):
        assert second_made.wait(60) if ahead else second_made.is_set() == (number > 0)
        assert type(batch["x"]) is xp.ndarray and batch["rest"][1] == "label"
        assert device == "cpu" or batch["rest"][0]._storage.data.buffer is not None
        assert_same(batch["x"].max() + batch["rest"][0], np.arange(3.0) + 2 * number)
    assert number == 5 and (threads != {threading.get_ident()}) == ahead


def test_prefetch_passes_errors_on_and_stops_with_its_loop(device):
    def failing():
        yield np.ones(3)
        raise OSError("disk gone")

    with pytest.raises(OSError, match="disk gone"):
        list(fl.prefetch(failing()))
    pulled = []
    for _ in fl.prefetch(pulled.append(n) or n for n in range(1000)):
        break
    for thread in [t for t in threading.enumerate() if t.name == "fuseline-prefetch"]:
        thread.join(60)
        assert not thread.is_alive()
    assert len(pulled) <= 4


def test_prefetch_holds_back_an_iterable_whose_work_disturbs_a_recording(device, monkeypatch):
    data, tracers, start = xp.arange(24.0).reshape(12, 2), [], trace.start_recording
    allowed, made = threading.Event(), threading.Event()

    def start_and_let_the_thread_work(*args):
        tracers.append(start(*args))
        made.clear()
        allowed.set()
        made.wait(0.2)
        return tracers[-1]

    def batches():
        for number in range(12):
            allowed.wait(60)
            item = data[number] * 2
            made.set()
            yield item

    monkeypatch.setattr(trace, "start_recording", start_and_let_the_thread_work)
    step, results = fl.jit(lambda x: x.sum()), []
    allowed.set()
    with fl.settings(min_gpu_elements=0):
        for batch in fl.prefetch(batches()):
            allowed.clear()
            results.append(step(batch))
            allowed.set()
    assert len(tracers) <= 3
    assert_same(xp.stack(results), np.arange(2.0, 92, 8))


def test_prefetch_copies_what_the_iterable_reuses(device):
    def batches():
        item = collections.OrderedDict(ours=xp.zeros(4), real=np.zeros(4))
        for number in range(4):
            item["ours"][:] = item["real"][:] = item["step"] = number
            yield item

    items = list(fl.prefetch(batches()))
    assert [(b["ours"][0], b["real"][0], b["step"], type(b["real"])) for b in items] == [
        (n, n, n, xp.ndarray) for n in range(4)
    ]
