"""Zero-copy exchange with PyTorch, CuPy and JAX. None is a dependency, so each test skips without its peer."""

import gc
import os

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import DTYPES, assert_same, counted, sample

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
SPIN = 100_000_000  # cycles, which keep a stream busy for about 50 ms
FILL = fl.RawKernel(
    """__global__ void fill(float* out, float value, int n, long long cycles) {
        for (long long start = clock64(); clock64() - start < cycles;) {}
        for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = value;
    }""",
    "fill",
)


@pytest.fixture
def cuda(nvidia_gpu):
    fl.configure(device="cuda:0", min_gpu_elements=0)


@pytest.fixture
def torch(cuda):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    return torch


@pytest.fixture
def cupy(cuda):
    return pytest.importorskip("cupy")


@pytest.fixture
def jax(cuda):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX with CUDA")
    return jax


def address(array):
    return array.__cuda_array_interface__["data"][0]


def slow_fill(array, value):
    """Our work that writes only after about 50 ms, and that has been started."""
    FILL.launch(64, array, value, array.size, SPIN, group=64)
    fl.evaluate(array)


@pytest.mark.parametrize("way", ["dlpack", "interface"])
def test_pytorch_and_we_write_to_one_memory(torch, way):
    host = sample((40, 30))
    ours = fnp.array(host) * 2
    fl.evaluate(ours)
    with counted() as grown:
        theirs = torch.from_dlpack(ours) if way == "dlpack" else torch.as_tensor(ours, device="cuda")
        theirs += 1
        before = ours + 0
        ours[1:] = ours[:-1] * 2
        theirs.neg_()
    wanted = host * 2 + 1
    assert theirs.data_ptr() == address(ours) and not grown["bytes_to_host"] and not grown["bytes_to_device"]
    assert_same(before, wanted)
    wanted[1:] = wanted[:-1] * 2
    assert_same([theirs.cpu().numpy(), ours], [-wanted, -wanted])


@pytest.mark.parametrize("take", [fnp.from_dlpack, fnp.asarray])
def test_a_slice_of_a_tensor_is_taken_in_place(torch, take):
    host = sample((41, 33))
    theirs = torch.as_tensor(host, device="cuda")
    for key in (np.s_[:], np.s_[1:], np.s_[3:, 1::2]):
        ours = take(theirs[key])
        assert address(ours) == theirs[key].data_ptr() and str(ours.device) == "cuda:0"
        assert_same([ours @ ours.T, ours.sum(1)], [host[key] @ host[key].T, host[key].sum(1)])
        ours[...] = ours[::-1] + 1
        host[key] = host[key][::-1] + 1
        assert_same(theirs.cpu().numpy(), host)


def test_every_dtype_goes_to_pytorch_and_back(torch):
    for dtype in DTYPES:
        theirs = torch.from_dlpack(fnp.array(host := sample((5, 4), dtype)).T)
        assert str(theirs.dtype) == f"torch.{dtype.name}"
        assert_same([fnp.from_dlpack(theirs), fnp.asarray(theirs)], [host.T, host.T])
    assert fnp.from_dlpack(torch.from_dlpack(fnp.zeros((0, 3)))).shape == (0, 3)


def test_a_consumers_stream_waits_for_our_slow_kernel(torch):
    side = torch.cuda.Stream()
    for stream in (side, torch.cuda.default_stream(), side):  # The first turn loads kernels, which waits anyway.
        slow_fill(ours := fnp.zeros(4096, "f4"), 3.0)
        with torch.cuda.stream(stream):
            theirs = torch.from_dlpack(ours)
            first = theirs.clone()
            slow_fill(ours, 4.0)
            second = theirs.clone()
        torch.cuda.synchronize()
        assert (first.unique().tolist(), second.unique().tolist()) == ([3], [4])


def test_we_wait_for_a_producers_slow_stream(torch):
    side = torch.cuda.Stream()
    for _ in range(3):
        with torch.cuda.stream(side):
            theirs = torch.zeros(4096, device="cuda")
            torch.cuda._sleep(SPIN)
            theirs += 1
            ours = fnp.from_dlpack(theirs)
            first = ours * 2
            torch.cuda._sleep(SPIN)
            theirs += 1
            second = ours * 2
            torch.cuda._sleep(SPIN)
            theirs += 1
        assert_same([ours, first, second], [np.full(4096, n, "f4") for n in (3, 2, 4)])


def test_exchange_does_not_block_the_host(torch):
    from cuda.bindings import driver

    if driver.cuDriverGetVersion()[1] < 12050:
        pytest.skip("needs a driver with events for a whole context")
    theirs, busy = torch.zeros(4096, device="cuda"), []
    for _ in range(4):
        torch.cuda._sleep(4 * SPIN)
        (done := torch.cuda.Event()).record()
        result = torch.from_dlpack(fnp.from_dlpack(theirs) + 1)
        busy.append(not done.query())
        assert result.sum().item() == 4096
    assert any(busy)


def test_memory_is_not_reused_while_a_consumers_kernel_reads_it(torch):
    side = torch.cuda.Stream()
    for _ in range(3):
        with torch.cuda.stream(side):
            theirs = torch.from_dlpack(fnp.full(4096, 5.0, "f4"))
            torch.cuda._sleep(SPIN)
            copy = theirs.clone()
        del theirs
        fl.evaluate([fnp.full(4096, -n, "f4") for n in range(4)])
        torch.cuda.synchronize()
        assert copy.unique().tolist() == [5]


def test_a_tensor_is_kept_until_our_array_goes(torch):
    gc.collect()
    before = torch.cuda.memory_allocated()
    ours = fnp.from_dlpack(torch.ones(4096, device="cuda"))
    assert torch.cuda.memory_allocated() > before and float(ours.sum()) == 4096
    del ours
    assert torch.cuda.memory_allocated() == before


def test_replayed_graphs_work_on_tensors(torch):
    @fl.jit
    def step(x, out):
        out[...] = (x - x.mean(0)) @ x.T

    for seed in range(6):
        host = sample((32, 32), seed=seed)
        out = torch.empty(32, 32, device="cuda")
        step(fnp.from_dlpack(torch.as_tensor(host, device="cuda")), fnp.from_dlpack(out))
        assert_same(out.cpu().numpy(), (host - host.mean(0)) @ host.T, rtol=1e-6)


@pytest.mark.parametrize("way", ["from_dlpack", "asarray"])
def test_cupy_both_ways_on_a_stream_that_is_then_destroyed(cupy, way):
    for _ in range(2):
        slow_fill(ours := fnp.zeros(4096, "f4"), 3.0)
        with cupy.cuda.Stream(non_blocking=True):
            theirs = getattr(cupy, way)(ours)
            theirs += 1
            made = cupy.arange(4096, dtype="f4")[::-1]
            taken = getattr(fnp, way)(made)
        gc.collect()
        taken += ours
        assert (theirs.data.ptr, made.data.ptr) == (address(ours), address(taken))
        assert_same(made.get(), np.arange(4096, dtype="f4")[::-1] + 4)


def test_jax_both_ways(jax):
    host = sample((40, 30))
    theirs = jax.numpy.from_dlpack(ours := fnp.array(host) * 2)
    assert theirs.unsafe_buffer_pointer() == address(ours)
    for take in (fnp.from_dlpack, fnp.asarray):
        taken = take(made := theirs + 1)
        assert address(taken) == made.unsafe_buffer_pointer()
        assert_same(taken * 2, (host * 2 + 1) * 2)
    assert not taken.flags.writeable


def test_numpy_gets_a_host_copy_only_when_it_asks(cuda):
    ours = fnp.arange(9.0)
    assert ours.__dlpack_device__() == (2, 0)
    assert_same(np.from_dlpack(ours, device="cpu"), np.arange(9.0))
    with pytest.raises(BufferError):
        np.from_dlpack(ours, device="cpu", copy=False)
    with pytest.raises((BufferError, RuntimeError)):
        np.from_dlpack(ours)
    with pytest.raises(ValueError, match="stream"):
        ours.__dlpack__(stream=0)


def test_pytorch_on_the_cpu():
    torch = pytest.importorskip("torch")
    fl.configure(device="cpu")
    theirs = torch.from_dlpack(ours := fnp.arange(5000.0) * 2)
    theirs += 1
    fnp.from_dlpack(theirs[::2])[...] *= -1
    assert_same(ours, (np.arange(5000.0) * 2 + 1) * np.tile([-1, 1], 2500))


def test_a_hard_reset_leaves_pytorch_and_shared_arrays_alone(torch):
    x = sample(1 << 20)
    own, theirs = torch.from_numpy(x).cuda(), torch.from_numpy(x).cuda()
    imported, exported, private = fnp.from_dlpack(theirs), fnp.array(x) + 1, fnp.array(x) + 2
    view, described = torch.from_dlpack(exported), fnp.array(x) + 3
    stream = torch.cuda.ExternalStream(described.__cuda_array_interface__["stream"])
    with fl.Accelerator("cuda:0") as accelerator:
        result = accelerator.reset("hard")
    assert result.kept_bytes >= 2 * x.nbytes and result.freed_bytes >= x.nbytes
    stream.synchronize()
    imported += 1
    view += 1
    assert_same([imported, exported, private, described], [x + 1, x + 2, x + 2, x + 3])
    assert all(np.array_equal(tensor.cpu().numpy(), x + n) for n, tensor in enumerate([own * 1, theirs, view]))
