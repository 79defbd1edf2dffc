"""A reset gives back what it says, and nothing that the program holds changes its value or stops working."""

import asyncio
import gc
import threading

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline import lang
from fuseline.accelerator import Accelerator
from fuseline.errors import LostValueError
from fuseline.runtime import device as devices
from fuseline.runtime import reset
from fuseline.runtime.log.records import lock

from support import assert_same, backend, counted, pending, sample

LEVELS = ("soft", "context", "hard")
X = sample(256)
pytestmark = pytest.mark.filterwarnings("error::fuseline.JitWarning")
emulated = pytest.mark.parametrize("device", ["emulated"], indirect=True)
SCALE = fl.RawKernel(
    {
        "cuda": "__global__ void scale(float* x, float by) { x[blockIdx.x * blockDim.x + threadIdx.x] *= by; }",
        "wgsl": """
            @group(0) @binding(0) var<storage, read_write> x: array<f32>;
            @group(0) @binding(1) var<uniform> by: f32;
            @compute @workgroup_size(64) fn scale(@builtin(global_invocation_id) at: vec3u) { x[at.x] *= by; }
        """,
    },
    "scale",
)


@fl.kernel
def shift(x):
    x[lang.global_id()] += 1


def centred(x):
    square = x.reshape(16, 16)
    for _ in range(4):  # enough kernels for a graph
        square = (square - square.sum(0) - square.sum(1)).T % 5
    return square


def computed(host):
    fl.evaluate(array := xp.array(host) + 1)
    return array


@pytest.fixture
def leftovers(accelerator):
    """Bytes that earlier tests have left, and no reset can free."""
    gc.collect()
    return accelerator.reset("hard").kept_bytes


def step(x, has_raw):
    if has_raw:
        SCALE.launch(256, x, 2.0, group=64)
    return centred(x)


class Program:
    """Holds one of everything, and checks it against NumPy each time that it is called."""

    def __init__(self, accelerator):
        self.graphs, self.stream, self.jitted = accelerator.graphs, accelerator.stream(), fl.jit(step)
        self.graphs.capture("centred", centred, xp.array(X))

    def __call__(self):
        scaled = X * (1 + (has_raw := backend().info.platform != "cpu"))
        for _ in range(5):  # By the last, it is a graph where there are any.
            assert_same(self.jitted(xp.array(X), has_raw), centred(scaled))
            assert_same(self.graphs.replay("centred"), centred(X))
        with self.stream:
            step(x := xp.array(X), has_raw)
            shift.launch(256, x)
        self.stream.wait(self.stream.record())
        self.stream.synchronize()
        assert_same(x, scaled + 1)


@pytest.mark.every_platform
def test_what_the_program_holds_works_after_each_level(accelerator):
    program, kept = Program(accelerator), computed(X)
    on_host, has_graphs = backend().host_memory, backend().priorities
    for level in LEVELS:
        program()
        event, recorded = accelerator.record(), kept + 1
        result = accelerator.reset(level)
        assert event.query() and result.level == level and result.seconds > 0
        assert (result.kernels > 0, result.graphs > 0) == (level != "soft", level != "soft" and has_graphs)
        assert (result.streams > 0) == (level == "hard" and backend().target.queues)
        assert (result.saved_arrays >= 2) == (level == "hard" and not on_host)
        assert not (result.lost_arrays or result.reopened)
        accelerator.stream().wait(event)
        assert_same([kept, recorded], [X + 1, X + 2])
    program()


def test_hard_gives_back_what_it_says_and_leaks_nothing(accelerator, leftovers):
    large, results = sample(1 << 19), []
    kept = xp.array(large)
    for _ in range(3):
        with accelerator.stream():
            fl.evaluate(result := kept[:256] + 1)
        with counted() as grown:
            results.append(accelerator.reset("hard"))
        assert results[-1].freed_bytes == -grown["device_bytes"] - grown["pooled_bytes"]
        assert_same([kept, result], [large, large[:256] + 1])
    assert len({(r.kept_bytes, r.streams, r.kernels) for r in results[1:]}) == 1
    if not backend().host_memory:
        assert results[-1].freed_bytes >= large.nbytes and results[-1].kept_bytes == leftovers
    assert accelerator.reset("hard").freed_bytes == 0


def test_host_visible_arrays_keep_their_values_and_addresses(accelerator, kind):
    still, moved = (accelerator.allocate(256, "f4", kind=kind) for _ in range(2))
    still[...] = moved[...] = X
    moved[1:] = moved[:-1]
    with accelerator.view(still) as view:
        address = view.ctypes.data
        accelerator.reset("hard")
        view += 1
    accelerator.reset("hard")
    with accelerator.view(still) as view, accelerator.view(moved) as other:
        assert_same([view, other, view.ctypes.data], [X + 1, np.r_[X[:1], X[:-1]], address])


def test_libraries_work_again(accelerator):
    matrix, images = sample((8, 8), "f8") + 40 * np.eye(8), sample((2, 3, 8, 8))
    layer, first = fl.nn.Conv2d(3, 4, 3), None
    for _ in range(2):
        a = pending(xp, matrix)
        got = [a @ a, xp.fft.fft(a), xp.linalg.inv(a), xp.linalg.eigvalsh(a + a.T)]
        wanted = [matrix @ matrix, np.fft.fft(matrix), np.linalg.inv(matrix), np.linalg.eigvalsh(matrix + matrix.T)]
        assert_same(got, wanted, rtol=1e-10)
        output = np.asarray(layer(xp.array(images)))
        assert_same(xp.array(output), first := output if first is None else first, rtol=1e-5)
        accelerator.reset("hard")


@emulated
def test_spilled_arrays_rematerialised_values_and_the_reserve_survive(accelerator, leftovers):
    with fl.settings(memory_limit=1 << 20, initial_pool_size=1 << 19), counted() as grown:
        arrays, large = [computed(X), computed(X + 1)], sample(100_000)
        copies = [xp.array(large + n).to_device(fl.get_config().device) for n in range(4)]
        fl.evaluate([copy[:256] + 1 for copy in copies])
        outer = arrays[0][:40, None] * arrays[1][:40]
        fl.evaluate(outer.sum())
        assert accelerator.reset("hard").kept_bytes == leftovers
        assert_same([*copies, outer], [*(large + n for n in range(4)), np.outer(X[:40] + 1, X[:40] + 2)])
    assert grown["bytes_spilled"]


@emulated
def test_an_array_that_the_host_has_no_room_for_stays(accelerator, leftovers, monkeypatch):
    def full(data, config):
        raise MemoryError

    kept = computed(X)
    monkeypatch.setattr(reset, "to_host", full)
    assert accelerator.reset("hard").kept_bytes == leftovers + X.nbytes
    assert_same(kept * 2, (X + 1) * 2)


@pytest.mark.parametrize("level", LEVELS)
def test_a_bad_index_is_still_raised_at_the_next_read(accelerator, level, one_graph):
    wrong = xp.arange(100)[xp.arange(100) + 1]
    accelerator.reset(level)
    for _ in range(2):
        with pytest.raises(IndexError, match="index 100"):
            np.asarray(wrong)


@emulated
@pytest.mark.parametrize("level", LEVELS)
def test_a_timeout_or_a_cancellation_takes_nothing_away(accelerator, level, monkeypatch):
    async def cancelled():
        await asyncio.wait_for(accelerator.reset_async(level, timeout=None), 0.01)

    kept = computed(X)
    gc.collect()  # An earlier test's arrays must not go meanwhile.
    with monkeypatch.context() as patch, counted() as grown:
        patch.setattr(backend(), "poll", lambda event: False)
        with pytest.raises(fl.DeviceTimeoutError, match="nothing was reset"):
            accelerator.reset(level, timeout=0.01)
        with pytest.raises(fl.DeviceTimeoutError, match="nothing was reset"):
            asyncio.run(accelerator.reset_async(level, timeout=0.01))
        with pytest.raises(TimeoutError):
            asyncio.run(cancelled())
    assert not any(grown.values())
    assert asyncio.run(accelerator.reset_async(level)).level == level
    assert_same(kept, X + 1)


@emulated
def test_the_timeout_covers_a_thread_that_waits_with_the_lock(accelerator):
    held, over = threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            over.wait(60)

    (thread := threading.Thread(target=hold)).start()
    held.wait(60)
    try:
        with pytest.raises(fl.DeviceTimeoutError):
            accelerator.reset("hard", timeout=0.01)
    finally:
        over.set()
        thread.join()


@emulated
def test_bad_arguments(accelerator):
    with pytest.raises(ValueError, match="soft, context, hard"):
        accelerator.reset("full")
    for timeout, error in [(0, ValueError), (float("nan"), ValueError), ("1", TypeError), (True, TypeError)]:
        with pytest.raises(error, match="timeout is"):
            accelerator.reset(timeout=timeout)
    accelerator.close()
    with pytest.raises(fl.DeviceError, match="is closed"):
        accelerator.reset()


@pytest.mark.parametrize("platform", ["opencl", "vulkan"])
def test_hard_opens_a_lost_device_again(platform, device_name, monkeypatch, one_graph):
    info = devices.platforms.named(device_name(platform), None)
    monkeypatch.delitem(devices.opened, str(info), raising=False)  # Other tests keep their own.
    monkeypatch.setattr(devices, "_chosen", {})
    fl.configure(device=str(info), min_gpu_elements=0)
    with Accelerator() as accelerator:
        (program := Program(accelerator))()
        gone, event, on_host = computed(X), accelerator.record(), xp.array(X)
        pinned = accelerator.allocate(256, "f4", kind="pinned") if platform == "opencl" else xp.empty(256, "f4")
        if platform == "opencl":
            with accelerator.view(pinned) as view:
                view[...] = X
        unchecked, recorded = gone[pending(xp, np.arange(256))], on_host * 2
        fl.evaluate(unchecked)
        backend().active().lose("a test says so") if platform == "opencl" else backend().active().device.destroy()
        with pytest.raises(fl.DeviceLostError):
            np.asarray(gone)
        with pytest.raises(fl.DeviceLostError, match="context reset cannot mend"):
            Accelerator().reset("context")
        result = accelerator.reset("hard")
        assert result.reopened and result.lost_arrays >= 2
        for array in (gone, recorded):
            with pytest.raises(LostValueError, match=r"could not be saved.*lost"):
                np.asarray(array + 1)
        with pytest.raises(fl.DeviceLostError):
            np.asarray(unchecked)
        with pytest.raises(fl.DeviceError, match="record another"):
            event.query()
        assert platform != "opencl" or np.array_equal(pinned + 1, X + 1)
        program.graphs.update("centred", xp.array(X))
        program()
        accelerator.close()
    devices.opened.pop(str(info))
