"""Drive the CUDA back end against mock_cuda.c. It needs a process of its own: `python -m support.mock_cuda`."""

import contextlib
import ctypes
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.accelerator import Accelerator
from fuseline.backends import cuda
from fuseline.codegen import ir
from fuseline.codegen.printers.base import UnsupportedByDevice
from fuseline.graph.ir.view import View
from fuseline.graph.ops.scalar import F32, INDEX32, constant
from fuseline.graph.plan import Product
from fuseline.profiling.health import examine

from support import FLOATS, sample


def copy_between(first, second):
    """Whether the second back end copies straight from the first. If so, the values must arrive."""
    wanted, got = sample(1000), np.zeros(1000, np.float32)
    with first.active():
        first.upload(wanted, source := first.allocate(4096), stream := first.stream())
        first.finish(first.record(stream))
    with second.active():
        copied = second.copy_from_peer(first, source, target := second.allocate(4096), 4000, stream := second.stream())
        second.download(target, got, stream)
        second.finish(second.record(stream))
        second.free(target)
    with first.active():
        first.free(source)
    assert not copied or np.array_equal(got, wanted)
    return copied


def _load_mock():
    with tempfile.TemporaryDirectory() as folder:
        built, source = f"{folder}/libcuda.so.1", Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-w", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", built, source], check=True)
        return ctypes.CDLL(built)


def _check_graphs(backend, variable, early):
    """With `early`, the graph leaves it to the kernel to wait for those before it."""
    for name in ("launches", "early_launches", "graph_launches"):
        variable(name).value = 0
    variable("last_node", ctypes.c_uint64).value = 100
    builder, buffer = ir.Builder(), ir.Memory(F32, 0)
    builder.store(buffer, constant(0, INDEX32), constant(1, F32), None)
    kernel = ir.Kernel(INDEX32, 0, [buffer], [], [builder.function("fill", 32)])
    with backend.active():
        launch = backend.load(kernel, backend.compiler.compile(backend.compiler.source(kernel))).prepare([1], [])
        stream, first, second = backend.stream(), backend.allocate(256), backend.allocate_pinned(256)
        launch([first], [], stream)
        graph = backend.capture(stream, lambda: launch([first], [], stream))
        graph.update(launch, [second], [])
        graph.launch(stream)
        assert backend.allocate(1 << 40) is None
    assert [variable(name).value for name in ("launches", "early_launches", "graph_launches")] == [2, early, 1]
    updated = [variable(name, ctypes.c_uint64).value for name in ("updated_node", "updated_argument")]
    assert updated == [102, second.handle]


def _check_full_card(backend):
    """The mock has 16 MiB free, and gives more without complaint, as the driver does on Windows."""
    with backend.active():
        backend.free(backend.allocate(17 << 20))
        with mock.patch.object(sys, "platform", "win32"):
            assert backend.allocate(17 << 20) is None
            backend.free(backend.allocate(16 << 20))


def _check_relu(backend, variable, maximum):
    """cuBLAS is replaced by one whose ReLU is `maximum`, and is given a ReLU only if that keeps NaN."""
    launched = []

    def prepare(product):
        def launch(buffers, scalars, stream):
            row = ctypes.c_float * product.left.size
            left, right, bias, out = (np.asarray(row.from_address(x.handle)).reshape(64, 64) for x in buffers[:-1])
            out[...] = maximum(left @ right + bias[0], 0)
            launched.append(product)

        return launch, 1024

    factor, backend._blas = View.dense((1, 8, 8), np.dtype("f4")), SimpleNamespace(prepare=prepare)
    blocks = variable("blocks").value
    with backend.active():
        assert backend.prepare_product(Product(factor, factor, True, False)) and not launched
        for _ in range(2):
            with pytest.raises(UnsupportedByDevice, match="NaN") if maximum is np.fmax else contextlib.nullcontext():
                backend.prepare_product(Product(factor, factor, True, True))
    assert len(launched) == 1 and variable("blocks").value == blocks


def _check_description(info, variable):
    assert examine(info).device == "cuda:0" and info.uuid == "00102030-4050-6070-8090-a0b0c0d0e0f0"
    assert not variable("contexts").value
    assert (info.architecture, info.estimated_cores, info.bandwidth) == ("Hopper", 256, 3_352_320_000_000)
    assert (info.l2_size, info.shared_memory_per_block, info.threads_per_block) == (50 << 20, 227 << 10, 1024)
    assert (info.warp_size, info.ecc, info.concurrent_kernels, info.unified_memory) == (32, True, True, True)


def _check_accelerator(variable):
    with fl.settings(disk_cache=False), Accelerator("cuda:1") as card:
        assert card.info.free_memory == 16 << 20
        for kind, counter in (("pinned", "host_frees"), ("mapped", "host_frees"), ("unified", "frees")):
            with card.view(array := card.allocate(1000, "f4", kind=kind)) as view:
                view[...] = sample(1000)
            assert np.array_equal(np.asarray(array), sample(1000))
            before = variable(counter).value
            del array, view
            fl.release_memory()
            assert variable(counter).value == before + 1
        kept = card.allocate(10 << 20, "u1", kind="unified")
        with pytest.raises(fl.OutOfMemoryError, match=r"6\.0 MiB is left of its free memory"):
            card.allocate(kept.shape, "u1", kind="unified")
        with card.stream("high") as stream:
            start, result = stream.record(), xp.arange(5000) + 1
        assert variable("priority").value < 0 and result._storage.data is not None
        assert stream.record().elapsed_since(start) == 0.25


def _check_reset(variable):
    """Its kernels do nothing, so this counts what the driver still has."""
    step, alive = fl.jit(lambda x: (x[::-1] * 2 - x.sum()).cumsum() / x.std()), []
    with fl.settings(min_gpu_elements=0), Accelerator("cuda:1") as card:
        card.reset("hard")
        alive.append((variable("handles").value, variable("blocks").value))
        kept, stream = xp.array(sample(1 << 19)), card.stream("high")
        for _ in range(2):
            with stream:
                fl.evaluate([step(kept) for _ in range(5)][-1])
            stream.record()
            variable("query_status").value = 600
            with pytest.raises(fl.DeviceTimeoutError):
                card.reset("hard", timeout=0.01)
            variable("query_status").value = 0
            result = card.reset("hard")
            assert result.graphs and result.kernels and result.freed_pinned_bytes and not result.kept_bytes
            alive.append((variable("handles").value, variable("blocks").value))
        assert np.array_equal(np.asarray(kept), sample(1 << 19))
    assert len(set(alive)) == 1 and not variable("context_resets").value, alive


def check_permanent_fault(name, fault):
    """`fault` makes an illegal access on the named card, which the process can then never use again."""
    fl.configure(device=name, min_gpu_elements=0)
    card, x = Accelerator(name), sample(1000)
    stream, pinned, on_host = card.stream(), card.allocate(1000, "f4", kind="pinned"), xp.array(x)
    with card.view(pinned) as view:
        view[...] = x
    with fl.settings(min_gpu_elements=2000):  # A small array keeps its copy on the host.
        in_both = xp.array(x).to_device(name)
    fl.evaluate(gone := xp.arange(1000) + 1)
    event = card.record()
    card.synchronize()
    with contextlib.suppress(fl.DeviceLostError):  # A real driver may report it at any call.
        fault()
        fl.evaluate(_unchecked := gone[xp.arange(1000) // 2])
    uses = [partial(card.reset, level) for level in ("hard", "context", "soft")]
    uses += [card.synchronize, card.stream, card.record, stream.synchronize, stream.__enter__, event.query]
    uses += [partial(card.allocate, 4), lambda: card.info, partial(Accelerator, name), fl.synchronize]
    for use in [*uses, lambda: np.asarray(gone), lambda: np.asarray(xp.arange(9) * 2)]:
        with pytest.raises(fl.DeviceLostError, match=f"{name} is lost.*ILLEGAL_ADDRESS.*start a new process") as caught:
            use()
        assert ("No reset can mend" in str(caught.value)) == (use in uses[:3])
    for array in (pinned, on_host, in_both):
        assert np.array_equal(np.asarray(array), x) and np.array_equal(np.asarray(array.to_device("cpu")), x)
    with Accelerator("cpu"):
        assert int(xp.arange(5).sum()) == 10
    with pytest.raises(fl.DeviceLostError):
        card.close()
    assert "closed" in repr(card)


def _check_fault(variable):
    def fault():
        variable("fault").value = 700

    fl.configure(disk_cache=False)
    check_permanent_fault("cuda:1", fault)
    variable("fault").value = 0


def _check_loss(backend, variable):
    with backend.active():
        event = backend.record(backend.stream())
        assert backend.done(event)
        variable("query_status").value = 600
        assert not backend.done(event)
        for status in (700, 719):
            variable("query_status").value = status
            with pytest.raises(fl.DeviceLostError, match=r"cuda:0 is lost.*ILLEGAL_ADDRESS"):
                backend.done(event)
    with pytest.raises(fl.DeviceLostError, match="ILLEGAL_ADDRESS"), backend.active():
        pass


def main():
    library = _load_mock()

    def variable(name, type=ctypes.c_int):
        return type.in_dll(library, name)

    def opened():
        cuda.discover.cache_clear()
        return [cuda.open_device(info, fl.get_config()) for info in cuda.discover()]

    from fuseline.backends.cuda.driver import MAJOR

    _check_description(cuda.discover()[0], variable)
    first, second = opened()
    assert [backend.info.bus_id for backend in (first, second)] == ["0000:3b:00.0", "0000:3c:00.0"]
    assert copy_between(first, second) and variable("peer_copies").value == 1
    variable("peers").value = 0
    assert not copy_between(*opened()) and copy_between(first, opened()[0])
    _check_graphs(first, variable, early=True)
    variable("major").value = 8
    _check_graphs(opened()[0], variable, early=False)
    variable("major").value = 9
    _check_full_card(first)
    for maximum in (np.maximum, np.fmax):
        _check_relu(opened()[0], variable, maximum)
    _check_accelerator(variable)
    with fl.settings(disk_cache=False):
        _check_reset(variable)
    _check_fault(variable)
    variable("concurrent_access").value = 0
    with pytest.raises(fl.DeviceError, match="no unified memory"):
        opened()[0].allocate_visible(256, "unified")
    _check_loss(first, variable)

    if MAJOR == 12:
        variable("version").value = 12020
        _check_graphs(opened()[0], variable, early=False)
        variable("version").value, variable("major").value = 12000, 5
        factor = View.dense((1, 8, 8), FLOATS[1])
        with pytest.raises(UnsupportedByDevice, match="bfloat16"):
            opened()[0].prepare_product(Product(factor, factor, False, False))
    old = [(12080, 9, "supports CUDA 12.*cuda12"), (13000, 6, "older than compute capability 7.5.*cuda12")]
    for version, major, advice in [*old * (MAJOR == 13), (11080, 9, "525 or later"), (13000, 3, "older than.*opencl")]:
        variable("version").value, variable("major").value = version, major
        with pytest.raises(fl.DeviceError, match=advice) as caught:
            opened()
        assert str(caught.value) in cuda.advice()


if __name__ == "__main__":
    main()
