"""Sharing memory with other libraries: NumPy on the CPU, and a stand-in with a stream of its own on the emulator."""

import functools
import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.backends import peers
from fuseline.graph.ir.view import View
from fuseline.interop import capsules
from fuseline.runtime import device as devices
from fuseline.runtime.memory.storage import Storage

from support import DTYPES, assert_same, budget_of, counted, outcome, run_python, sample
from support.emulator import Emulator


class Neighbour(peers.Peers):
    """Another library on the emulator. Its stream is number 1, and runs no sooner than it must."""

    kind, refused_streams = peers.CUDA, (0,)

    def __init__(self, backend):
        super().__init__(backend)
        self.stream, self.blocks, allocate = backend.stream(), [], backend.allocate
        backend.allocate = lambda nbytes: self.blocks.append(allocate(nbytes)) or self.blocks[-1]

    def follow_all(self, stream):
        for other in list(self.backend.streams):
            self.backend.wait(stream, self.backend.record(other))

    def precede_all(self, event):
        self.backend.wait(self.stream, event)

    def precede(self, stream, event):
        self.precede_all(event)

    def number(self, stream):
        return 7

    def memory_at(self, address, nbytes):
        (block,) = [b for b in self.blocks if b.handle <= address < b.handle + b.nbytes]
        return self.backend.part(
            block, start := address - block.handle, min(nbytes + -nbytes % 16, block.nbytes - start)
        )

    def take(self, array):
        tensor, holder = capsules.unpacked(array.__dlpack__(stream=1, max_version=(1, 0)))
        view = View.of(0, tensor.shape, tensor.strides, tensor.dtype)
        low, high = (end * tensor.dtype.itemsize for end in view.span())
        return Held(self, view.on(self.memory_at(tensor.address + low, high - low).hidden, view.span()[0]), holder)

    def make(self, host, skip=0):
        block, width = self.backend.allocate(-(-(host.nbytes + skip * host.itemsize) // 256) * 256), host.itemsize
        held = Held(self, block.hidden[skip * width :][: host.nbytes].view(host.dtype).reshape(host.shape), None)
        held.write(lambda values: np.copyto(values, host))
        steps = [stride // width for stride in host.strides]
        tensor = capsules.Tensor(block.handle + skip * width, (peers.CUDA, 0), host.dtype, host.shape, steps, True)
        held.__dlpack_device__ = lambda: tensor.device
        held.__dlpack__ = lambda stream, max_version: capsules.packed(tensor, held, True)
        return held


class Held:
    """An array of the other library. On the CPU it has no stream."""

    def __init__(self, library, values, holder):
        self.library, self.values, self.holder = library, values, holder

    def write(self, change):
        change(self.values) if self.library is None else self.library.stream.append(
            functools.partial(change, self.values)
        )

    def read(self):
        seen = []
        self.write(lambda values: seen.append(values.copy()))
        if self.library is not None:
            self.library.backend.finish(self.library.backend.record(self.library.stream))
        return seen[0]


def made_by_numpy(host, skip=0):
    held = Held(None, np.concatenate([np.zeros(skip, host.dtype), host.ravel()])[skip:].reshape(host.shape), None)
    held.__dlpack__, held.__dlpack_device__ = held.values.__dlpack__, held.values.__dlpack_device__
    return held


@pytest.fixture(params=["cpu-default", "cpu-compiled", "emulated"])
def other(request, monkeypatch):
    if request.param != "emulated":
        fl.configure(device="cpu", min_gpu_elements=0 if request.param == "cpu-compiled" else None)
        return SimpleNamespace(take=lambda a: Held(None, np.from_dlpack(a), None), make=made_by_numpy)
    if "cpu:110" not in devices.opened:
        backend = Emulator(110, blas=True)
        peers.known[backend] = Neighbour(backend)
        devices.opened["cpu:110"] = devices.Device(backend, fl.get_config())
    monkeypatch.setattr(peers, "reachable", lambda kind: True)
    monkeypatch.setattr(peers, "device_name", lambda *_: "cpu:110")
    fl.configure(device="cpu:110", min_gpu_elements=0)
    return peers.known[devices.opened["cpu:110"].backend]


@pytest.fixture(params=["exported", "imported", "imported unaligned"])
def pair(request, other):
    """Our array and theirs on one memory, and its values."""
    host = sample((8, 6))
    if request.param == "exported":
        return (ours := fnp.array(host) + 0), other.take(ours), host
    theirs = other.make(host.copy(), skip=3 * ("unaligned" in request.param))
    return fnp.from_dlpack(theirs), theirs, host


WRITES = """a += 1; a[2] = 7; a[...] = a[::-1]; a[1:] = a[:-1] * 2; a[...] = 3; a[[0, 5]] = xp.arange(6, dtype='f4')
    a[a > 2] = -1; a.T[:, 1] += a[0]; xp.multiply(a[0], a[:, :1] + 1, out=a); a.sort(0); a[0, 0] = a.sum()"""


def test_our_writes_land_in_the_shared_memory(pair):
    ours, theirs, host = pair
    for text in WRITES.replace("\n", ";").split(";"):
        exec(text.strip(), {"a": ours, "xp": fnp})
        exec(text.strip(), {"a": host, "xp": np})
        assert_same([theirs.read(), ours], [host, host], label=text)


def test_each_side_sees_the_others_writes_in_program_order(pair):
    ours, theirs, host = pair
    results, wanted = [], []
    for step in range(4):
        results += [ours * 2, ours[0, 0], float(ours[1, 1]), list(ours[2])]
        wanted += [host * 2, host[0, 0], float(host[1, 1]), list(host[2])]
        theirs.write(lambda values, step=step: np.add(values, step + 1, out=values))
        host += step + 1
    assert_same(results, wanted)


def test_jit_fuses_work_on_shared_memory_and_never_reuses_it(pair):
    def step(a, reset):
        doubled = a * 2 + 1
        a[...] = reset
        return doubled

    (ours, theirs, host), jitted = pair, fl.jit(step)
    results = []
    for turn in range(4):
        results.append((jitted(ours, float(turn)), step(host, float(turn))))
        assert_same(theirs.read(), host)
        theirs.write(lambda values: np.negative(values, out=values))
        np.negative(host, out=host)
    assert_same(*zip(*results, strict=True))


def test_a_refused_trace_still_writes_at_once(pair):
    def step(a):
        a += 1
        return object()

    with pytest.warns(fl.JitWarning):
        fl.jit(step)(pair[0])
    assert_same(pair[1].read(), pair[2] + 1)


def test_shared_memory_cannot_be_resized_or_hide_a_bad_index(pair):
    ours, theirs, _ = pair
    fl.configure(min_gpu_elements=0)
    before = np.array(ours)
    assert outcome(lambda: ours.resize(3)) == "ValueError"
    with pytest.raises(IndexError):
        ours[...] = fnp.ones((8, 6), "f4")[fnp.arange(8) * 2]
    assert_same(ours, before)
    ours[...] = 1
    assert_same(theirs.read(), np.ones((8, 6), "f4"))


def test_other_work_stays_lazy_and_fused(pair):
    ours, _, host = pair
    first = ours + 1
    with counted() as grown:
        result = fnp.sqrt(abs(first) * 2) - 1
    assert not grown["launches"]
    assert_same(result, np.sqrt(abs(host + 1) * 2) - 1)


def test_two_imports_of_one_memory_may_overlap(other):
    def shift(a, b):
        a[...] = b[::-1] + 1
        return b * 1

    theirs = other.make(host := sample(600))
    first, second, host = fnp.from_dlpack(theirs), fnp.from_dlpack(theirs), host.copy()
    for function in (shift, *[fl.jit(shift)] * 3):
        assert_same([function(first, second), theirs.read()], [shift(host, host), host])


def test_an_export_outlives_our_array_and_is_not_given_to_another(other):
    host = sample(5000)
    ours = fnp.array(host) + 0
    theirs = other.take(ours[::2])
    ours = ours + 1
    for _ in range(3):
        fl.evaluate(ours := ours * 2)
    fl.release_memory()
    assert_same([theirs.read(), ours], [host[::2], (host + 1) * 8])


def test_after_the_last_export_the_array_is_lazy_again_and_its_memory_is_freed(other):
    fl.configure(min_gpu_elements=0)
    gc.collect()
    fl.synchronize()
    fl.release_memory()
    before, ours = fl.stats().device_bytes, fnp.arange(5000.0)
    held = [other.take(ours), other.take(ours[1:]), ours.__dlpack__()]
    held[0].write(lambda values: values.fill(4))
    (thread := threading.Thread(target=held.clear)).start()
    thread.join()
    fl.release_memory()
    doubled = ours * 2
    assert type(ours._storage) is Storage and fl.explain(doubled).kernels and float(doubled.sum()) == 40000
    del doubled
    del ours
    fl.synchronize()
    assert fl.stats().device_bytes == before


def test_an_import_keeps_its_producer_for_as_long_as_a_view_lives():
    host = np.arange(10.0)
    alive, ours = weakref.ref(host), fnp.from_dlpack(host)[2:]
    del host
    result = ours + 1
    assert alive() is not None
    del ours
    assert alive() is None
    assert_same(result, np.arange(3.0, 11))


@pytest.mark.parametrize("other", ["emulated"], indirect=True)
def test_an_export_is_not_spilled_and_the_error_names_it(other):
    host = sample(4096)
    with budget_of(56 << 10):
        theirs = other.take(ours := fnp.array(host) + 0)
        with counted() as grown:
            fl.evaluate(*(rest := [fnp.arange(4096, dtype="f4") + n for n in range(6)]))
            ours += rest[5]
        assert grown["bytes_spilled"] > 0
        assert_same(theirs.read(), host + np.arange(4096, dtype="f4") + 5)
        named = r"cannot be moved: float32\[4096\], 16.0 KiB \(exported through DLPack\)"
        with pytest.raises(fl.OutOfMemoryError, match=named):
            other.take(fnp.ones(11 << 10, "f4"))


@pytest.mark.parametrize("other", ["emulated"], indirect=True)
def test_work_crosses_between_shared_host_memory_and_a_gpu(other):
    host, there = sample(300), fnp.arange(300, dtype="f4")
    wanted, ours = host + np.arange(300, dtype="f4"), fnp.from_dlpack(host)
    ours += there
    assert (str(ours.device), str(fnp.from_dlpack(host, device="cpu:110").device)) == ("cpu:0", "cpu:110")
    assert_same(host, wanted)
    theirs = other.take(there)
    with fl.settings(usage_level="always_cpu"):
        there -= ours
    assert_same(theirs.read(), np.arange(300, dtype="f4") - wanted)


@pytest.mark.parametrize("other", ["emulated"], indirect=True)
def test_the_cuda_array_interface_describes_the_memory_in_place(other):
    view = (fnp.arange(12.0).reshape(3, 4) + 1)[1:, ::2]
    described = view.__cuda_array_interface__
    assert described == view.__cuda_array_interface__ and view._storage.pin.exports == 1
    assert [described[key] for key in ("version", "shape", "strides", "typestr")] == [3, (2, 2), (32, 16), "<f8"]
    twin = fnp.asarray(SimpleNamespace(__cuda_array_interface__=described))
    snapshot = fnp.array(SimpleNamespace(__cuda_array_interface__=described))
    twin *= -1
    assert_same([view, snapshot], [-np.array([[5.0, 7], [9, 11]]), np.array([[5.0, 7], [9, 11]])])
    assert not hasattr(view.to_device("cpu"), "__cuda_array_interface__")


LAYOUTS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: a[::-1, 1::2],
    lambda a: a[1, 2, ...],
    lambda a: a[:0],
    lambda a: a[:1],
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_and_layout_goes_both_ways(dtype):
    fl.configure(device="cpu")
    for layout in LAYOUTS:
        ours, host = layout(fnp.array(sample((4, 6), dtype))), layout(sample((4, 6), dtype))
        assert_same(fnp.from_dlpack(SimpleNamespace(__dlpack__=ours.__dlpack__)), host)
        if dtype != bfloat16:
            assert_same([np.from_dlpack(ours), fnp.from_dlpack(host)], [host, host])


class Legacy:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_flags_copies_and_refusals_are_numpys():
    def outcomes(xp):
        a, frozen = xp.arange(4.0), xp.arange(4.0)
        frozen.flags.writeable = False
        names = {"np": np, "xp": xp, "a": a, "frozen": frozen, "Legacy": Legacy, "real": np.from_dlpack(a)}
        calls = """np.from_dlpack(frozen).flags.writeable; np.from_dlpack(frozen, copy=True).flags.writeable
            frozen.__dlpack__(); xp.from_dlpack(Legacy(a)).flags.writeable; np.from_dlpack(Legacy(a)).tolist()
            np.shares_memory(real, np.from_dlpack(a, copy=True)); np.shares_memory(real, np.from_dlpack(a, copy=False))
            xp.from_dlpack(np.from_dlpack(frozen)).__setitem__(0, 1); xp.from_dlpack([1]); a.__dlpack_device__()
            a.__dlpack__(dl_device=(2, 0)); a.__dlpack__(max_version=1); xp.from_dlpack(np.zeros(2, 'M8[s]'))
            xp.from_dlpack(real, copy=True).fill(9); real.tolist(); xp.from_dlpack(a).fill(2); real.tolist()
            xp.from_dlpack(a, copy=True).fill(3); xp.from_dlpack(real, device='cpu', copy=False).tolist()
            np.from_dlpack(xp.broadcast_to(a, (2, 4))).strides"""

        def result(text):
            try:
                return outcome(lambda: eval(text, names))
            except (BufferError, AttributeError) as error:
                return isinstance(error, BufferError)

        return [(text, result(text.strip())) for text in calls.replace("\n", ";").split(";")]

    fl.configure(device="cpu")
    assert outcomes(fnp) == outcomes(np)
    for stream in -1, 5:  # The standard allows only None on the CPU.
        with pytest.raises(ValueError, match="stream"):
            fnp.ones(3).__dlpack__(stream=stream)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_device_that_dlpack_cannot_name_gives_a_host_copy(device):
    ours = fnp.arange(5) * 2
    assert ours.__dlpack_device__() == (1, 0) and not np.from_dlpack(ours).flags.writeable
    assert_same(np.from_dlpack(ours, copy=True).__iadd__(1), np.arange(5) * 2 + 1)
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(ours, copy=False)


def test_exports_and_imports_may_last_until_shutdown():
    code = """
        import numpy, fuseline.numpy as np
        cycle = [numpy.from_dlpack(np.ones(9)), np.ones(9).__dlpack__(), np.from_dlpack(numpy.ones(9))]
        cycle.append(cycle)
        numpy.kept = np.from_dlpack(numpy.from_dlpack(np.ones(9)))
    """
    assert not run_python(code=code, FUSELINE_DEVICE="cpu").stderr


def test_an_empty_tensor_has_a_null_address():
    empty = fnp.ones((4, 3), device="cpu")[:0]
    assert capsules.unpacked(empty.__dlpack__(max_version=(1, 0)))[0].address == 0
    assert_same(np.from_dlpack(empty), np.ones((0, 3)))
