"""One array has one memory: whatever NumPy would share is shared, in both directions and at every size."""

import array
import ctypes
import gc
import mmap
import pickle
import sys
import threading
import weakref

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.arrays.host import is_shared

from support import DTYPES, assert_same, backend, counted, matches_numpy, outcome, pending, run_python, sample

pytestmark = pytest.mark.every_platform
sizes = pytest.mark.parametrize("size", [12, 4200])


def computed(xp, size, dtype="f8"):
    return pending(xp, sample(size, dtype))


@sizes
@matches_numpy()
def test_a_real_view_and_its_array_see_each_others_writes_in_order(xp, size):
    a = computed(xp, size)
    earlier, real, odd = a * 2, np.asarray(a), np.asarray(a[1::2])
    seen = [real.copy()]
    a += 1
    seen.append(odd.copy())
    between = a - 1
    odd[:] = 7
    a[a > 6] -= 2
    xp.add.at(a, [0, 0], 1)
    a[xp.arange(size)[::-3]] = 9
    return earlier, between, seen, real, a * 3, a.sum()


@sizes
@matches_numpy()
def test_asarray_of_a_real_array_shares_it(xp, size):
    real = sample((size // 6, 6), "f8")
    a, column = xp.asarray(real), xp.asarray(real[:, 2])
    earlier = a + 1
    a *= 2
    real[0] = -1
    column[...] = column[::-1] + 1
    return earlier, real, a + 0, xp.shares_memory(a, real), xp.shares_memory(a, column), xp.shares_memory(a + 0, real)


@matches_numpy(dtypes=DTYPES)
def test_every_dtype_is_lent_and_comes_back_as_the_same_array(xp, dtype):
    a = computed(xp, 4200, dtype)
    real = np.asarray(a)
    real[0] = 1
    return real.dtype == dtype, xp.asarray(real) is a, xp.asarray(real[::-2]), a


@sizes
@matches_numpy()
def test_the_other_ways_out_share_too(xp, size):
    a = computed(xp, size)
    records, masked, raw = a.view([("x", "f8"), ("y", "f8")]), xp.ma.array(a, mask=a < 0), a.data
    subclass = a.view(type("Tagged", (xp.ndarray,), {}))
    records["x"] += 1
    masked[1] = 50
    raw[2] = 60.0
    subclass[3] = 70
    with xp.nditer(a[4:8], op_flags=["readwrite"]) as elements:
        for element in elements:
            element[...] = 80
    a -= 1
    return a, records["y"], masked.data, raw[0], np.asarray(subclass)


@sizes
@matches_numpy()
def test_an_address_stays_good(xp, size):
    a, b = computed(xp, size), computed(xp, size)
    first, second = a.ctypes.data, b.__array_interface__["data"][0]
    gc.collect()
    earlier = a + b
    a += 1
    b[...] = a * 2
    ctypes.memset(first, 0, 16)
    return earlier, a + 1, ctypes.c_double.from_address(second + 8).value


@pytest.mark.parametrize("make", [bytearray, lambda n: array.array("B", bytes(n)), lambda n: mmap.mmap(-1, n)])
@matches_numpy()
def test_asarray_of_a_buffer_shares_it(xp, make):
    a = xp.asarray(buffer := make(5000))
    a += 7
    buffer[1] = 9
    return buffer[0], a * 2


@sizes
@matches_numpy()
def test_a_read_only_array_stays_so(xp, size):
    a, real = computed(xp, size), sample(size)
    a.flags.writeable = real.flags.writeable = False
    frozen = [np.asarray(a), xp.asarray(real), xp.asarray(np.frombuffer(bytes(8 * size)))]
    return [outcome(lambda: x.__setitem__(0, 1)) for x in frozen], [x + 1 for x in frozen]


@matches_numpy()
def test_a_write_lands_though_the_call_raises_or_calls_back(xp):
    a, calls = computed(xp, (70, 60)), xp.zeros(4200)

    def visit(row):
        calls[...] += 1
        row[0] = a[0, 1] + 100
        if calls[0] == 3:
            raise ValueError
        return 0

    return outcome(lambda: xp.apply_along_axis(visit, 1, a)), a, calls


@pytest.mark.skipif(sys.version_info < (3, 12), reason="a Python class can be a buffer from 3.12")
@matches_numpy()
def test_an_array_is_a_buffer(xp):
    a = computed(xp, 4200, "i4")
    memoryview(a)[0] = 5
    return bytes(bytearray(a)), a + 1


def test_bytearray_never_takes_elements_for_bytes():
    a = fnp.arange(3, dtype="i4")
    assert outcome(lambda: bytearray(a)) in ("TypeError", a.tobytes()) and bytearray(a.data) == a.tobytes()


@pytest.mark.parametrize("way", ["out", "in"])
def test_once_the_others_let_go_the_array_is_lazy_again(device, way):
    if way == "out":
        held = np.asarray(a := computed(fnp, 40_000))[5:]
    else:
        a = fnp.asarray(held := sample(40_000, "f8"))
    assert is_shared(a) and not fl.explain(a * 2).kernels
    del held
    doubled = a * 2
    assert len(fl.explain(doubled).kernels) == 1 and not is_shared(a)
    assert_same(doubled, sample(40_000, "f8") * 2)


def test_a_weak_reference_to_a_real_array_keeps_it_shared(device):
    a, weak = fnp.asarray(real := sample(40_000, "f8")), weakref.ref(real)
    del real
    earlier = a * 2
    weak()[:] = 0
    assert_same([earlier, a + 0], [sample(40_000, "f8") * 2, np.zeros(40_000)])


def test_nothing_is_copied_on_the_cpu(device):
    if not backend().host_memory:
        pytest.skip("a GPU's values have to come to the host")
    a, real = computed(fnp, 100_000), sample(100_000)
    address = np.asarray(a).ctypes.data
    assert np.asarray(a).ctypes.data == address and np.asarray(fnp.asarray(real)).ctypes.data == real.ctypes.data


def test_a_write_leaves_alone_what_others_write_beside_it(device):
    real = np.zeros((3000, 2))
    ours, stop = fnp.asarray(real)[:, 0], threading.Event()
    step = fl.jit(lambda column: column.__iadd__(1))

    def count():
        while not stop.is_set():
            real[:, 1] += 1
            rounds[0] += 1

    rounds, other = [0], threading.Thread(target=count)
    other.start()
    try:
        for _ in range(5):
            ours += 1
            ours[ours > 0] += 1
            step(real[:, 0])
    finally:
        stop.set()
        other.join()
    assert_same(real, np.tile([15.0, rounds[0]], (3000, 1)))


@sizes
def test_jit_works_on_a_real_arguments_own_memory(device, threshold, size):
    def step(a, b):
        a += b
        return a, a[::2]

    ours, theirs, jitted = sample(size), sample(size), fl.jit(step)
    for _ in range(3):
        (same, half), (_, wanted) = jitted(ours, np.ones(size, "f4")), step(theirs, np.ones(size, "f4"))
        half *= 2
        wanted *= 2
        assert same is ours
    assert_same(ours, theirs)


def test_jit_sees_that_a_real_array_is_one_of_its_arguments(device):
    a = computed(fnp, 4200)
    real = np.asarray(a)

    @fl.jit
    def step(x):
        x += 1
        return x + real

    assert_same([step(a) for _ in range(2)], [(sample(4200, "f8") + n) * 2 for n in (1, 2)])


@matches_numpy()
def test_resize_leaves_no_view_behind(xp):
    a, b = computed(xp, 4200), computed(xp, 4200)
    view, real = a[:5], np.asarray(b)
    refused = [outcome(lambda: x.resize(4300)) for x in (a, b)]
    del view, real
    c = computed(xp, 4200)
    c.resize(4300, refcheck=False)
    return refused, c


@matches_numpy()
def test_overlapping_vectors_are_copied_in_numpys_order(xp):
    a, b = computed(xp, (70, 70)), xp.arange(9000)
    a[1] = a[:, 10]
    b[::2] = b[:4500]
    return a, b


@matches_numpy()
def test_an_unpickled_array_and_a_field_are_shared(xp):
    a, particles = pickle.loads(pickle.dumps(computed(xp, 4200))), xp.zeros(4200, [("x", "f8"), ("n", "i1")])
    xp.asarray(a)[0] = 100
    xp.asarray(particles["x"])[...] += 1
    return a, particles["x"]


def test_large_zeros_are_a_fill_until_the_host_writes_to_them(device):
    with counted() as grown:
        zeros = fnp.zeros(1 << 22)
        assert fl.explain(zeros + 1).kernels[0].bytes_read == 0
    assert not grown["bytes_to_device"]
    del zeros
    for write in (lambda a: a.__setitem__(5, 1), lambda a: np.asarray(a).put(5, 1)):
        write(sparse := fnp.zeros(1 << 22))
        assert_same(sparse[:9000] + 1, np.arange(9000).__eq__(5) + 1.0)


def test_zeros_that_are_never_touched_take_no_memory():
    code = """
        import psutil, fuseline as fl, fuseline.numpy as np
        before, a = psutil.Process().memory_info().rss, np.zeros((10_000, 10_000))
        a[5, 5] = 1
        fl.synchronize()
        assert a[5, 5] == 1 and psutil.Process().memory_info().rss - before < 200 << 20
    """
    run_python(code=code, FUSELINE_DEVICE="cpu")


def test_a_small_temporary_is_adopted_and_can_be_a_parameter(device, threshold):
    model = fl.nn.Linear(3, 1, bias=False)
    model.weight = fnp.asarray(np.ones((1, 3), "f4"))
    gradient, real = fl.grad(lambda model: model(fnp.ones((2, 3), "f4")).sum()), np.asarray(model.weight)
    with pytest.raises(fl.GradientError, match="shares its memory"):
        gradient(model)
    del real
    assert_same(gradient(model), {"weight": np.full((1, 3), 2, "f4")})


@pytest.mark.parametrize("dtype", [np.dtype("u2").newbyteorder("="), np.longlong])
def test_numpy_gives_back_the_very_array_that_was_its_output(dtype):
    with fl.settings(min_gpu_elements=0, host_fallback="allow"):
        x, out = fnp.ones(77, dtype), fnp.zeros(77, dtype)
        assert x.clip(None, None, out=out) is out and out.all()


def test_a_pickle_with_outside_buffers_refers_to_the_memory_of_pending_work():
    x, buffers = fnp.arange(100_000) * 2, []
    loaded = pickle.loads(pickle.dumps(x, 5, buffer_callback=buffers.append), buffers=buffers)
    x[0] = -1
    assert loaded[0] == -1
