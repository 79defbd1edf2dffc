import gc
import os
import random

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.runtime.memory import uploads

from support import FLOATS, assert_same, backend, budget_of, counted, sample


def filled(accelerator, kind, values):
    with accelerator.view(array := accelerator.allocate(values.shape, values.dtype, kind=kind)) as view:
        view[...] = values
    return array


def seen(accelerator, array):
    with accelerator.view(array) as view:
        return view.copy()


@pytest.mark.every_platform
def test_device_memory_is_taken_at_once_and_is_an_ordinary_array(accelerator):
    fl.synchronize()
    gc.collect()
    with counted() as grown:
        array = accelerator.allocate((64, 32), "f4")
    assert grown["device_bytes"] == array.nbytes and array.device == accelerator.info
    array[...] = sample((64, 32))
    assert_same(array * 2, sample((64, 32)) * 2)


@pytest.mark.every_platform
def test_the_host_and_the_device_take_turns_in_one_block(accelerator, kind):
    array, addresses = filled(accelerator, kind, wanted := sample(3000)), set()
    for turn in range(4):
        before = array * 2
        array += 1
        with accelerator.view(array) as view:
            assert_same(view, wanted + 1)
            view[::2] = turn
            addresses.add(view.ctypes.data)
        assert_same(before, wanted * 2)
        wanted += 1
        wanted[::2] = turn
    assert_same(array, wanted)
    assert len(addresses) == 1


@pytest.mark.every_platform
@pytest.mark.parametrize("kind", ["mapped", "unified"], indirect=True)
def test_kernels_work_in_the_memory_with_no_copy(accelerator, kind):
    x, out = filled(accelerator, kind, sample(3000)), accelerator.allocate(3000, "f4", kind=kind)
    for _ in range(4):
        with counted() as grown:
            x += 1
            out[...] = x * 2
            fl.evaluate(x, out)
            assert out._storage.data.spilled is out._storage.mapped and x._storage.data.spilled is x._storage.mapped
            got = seen(accelerator, out)
        assert grown["bytes_to_device"] == grown["bytes_to_host"] == 0
    assert_same(got, (sample(3000) + 4) * 2)


def test_a_matrix_product_reads_and_writes_it(accelerator, kind):
    a, out = filled(accelerator, kind, x := sample((64, 64))), accelerator.allocate((64, 64), "f4", kind=kind)
    out[...] = a @ a.T
    assert_same(seen(accelerator, out), x @ x.T)


def test_a_view_outlives_its_array_and_never_shows_another(accelerator, kind):
    with accelerator.view(array := filled(accelerator, kind, sample(3000))) as view:
        escaped = view[:]
    result = array + 1  # The plan would put this in the dead input's block.
    del array
    fl.evaluate(result)
    accelerator.close()
    assert_same(escaped, sample(3000))
    escaped[:] = 9
    assert_same(result, sample(3000) + 1)
    assert not view.flags.writeable


def test_the_old_value_does_not_take_the_block_with_it(accelerator, kind):
    array = filled(accelerator, kind, sample(3000))
    result = array + 1
    array[...] = 7
    with accelerator.view(array) as view:
        assert_same(view, np.full(3000, 7, "f4"))
        view[:] = 0
    assert_same(result, sample(3000) + 1)


@pytest.mark.parametrize("overwrite", ["view", "array", "jit"])
def test_a_rematerialised_value_keeps_the_values_that_it_was_made_from(accelerator, kind, overwrite):
    @fl.jit
    def clear(x):
        x[...] = 0

    clear(filled(accelerator, kind, sample(256)))
    array = filled(accelerator, kind, x := sample(256))
    outer = array[:, None] * array
    fl.synchronize()
    assert outer._storage.data is None
    if overwrite != "view":
        array[...] = 5
        fl.evaluate(array)
    if overwrite == "jit":  # It runs beside the log, which still has the first values.
        clear(array)
    with accelerator.view(array) as view:
        view[:] = 1
    assert_same(outer, x[:, None] * x)


def test_a_write_by_numpy_to_a_prefetched_copy_reaches_the_view(accelerator, kind):
    array = filled(accelerator, kind, wanted := sample(100))
    with fl.settings(min_gpu_elements=4096):
        assert_same(array, wanted)
        with fl.settings(min_gpu_elements=0):
            uploads.bring_in(array._storage)
        array[0] = wanted[0] = 9
    assert_same(seen(accelerator, array), wanted)


def test_while_the_host_has_a_view_the_array_refuses_work(accelerator, kind):
    @fl.jit
    def bump(x):
        x += 1

    bump(array := filled(accelerator, kind, sample(100)))
    uses = [lambda: array + 1, lambda: array.fill(0), lambda: np.asarray(array), lambda: bump(array), array.sum]
    with accelerator.view(array[10:]) as view:
        for use in [*uses, lambda: seen(accelerator, array)]:
            with pytest.raises(ValueError, match="the host has a view"):
                use()
        view[:] = 5
    assert_same(array, np.concatenate([sample(100)[:10] + 1, np.full(90, 5, "f4")]))


def test_random_turns(accelerator, kind, threshold):
    def overwrite(a, b):
        a[...] = b * 0.5

    def shift(a, b):
        a[1:] = a[:-1] + b[1:]

    def poke(a, b):
        a[3] = 2

    def swap(a, b):
        a[...], b[...] = b.copy(), a.copy()

    for seed in range(int(os.environ.get("RANDOM_PROGRAMS", "6"))):
        pick, wanted = random.Random(seed).choice, [sample(200, seed=n) for n in range(3)]
        arrays, results, streams = [filled(accelerator, kind, x) for x in wanted], [], [accelerator.stream()] * 2
        streams[1] = accelerator.stream("high")
        for _ in range(25):
            a, b = pick([(0, 1), (1, 2), (2, 0), (1, 0)])
            step = pick([overwrite, shift, poke, swap, "read", "view", "prefetch", "flush"])
            if callable(step):
                with pick(streams) if pick([0, 0, 1]) else fl.settings():
                    step(arrays[a], arrays[b])
                step(wanted[a], wanted[b])
            elif step == "view":
                with accelerator.view(arrays[a]) as view:
                    assert_same(view, wanted[a], label=str(seed))
                    view[b::3] = wanted[a][b::3] = seed
            elif step == "read":
                assert_same(arrays[a], wanted[a], label=str(seed))
            elif step == "prefetch":
                with fl.settings(prefetch=False, min_gpu_elements=0):
                    results.append((*fl.prefetch([arrays[a]]), wanted[a].copy()))
            else:
                results.append((arrays[a] * 0.5, wanted[a] * 0.5))
                fl.evaluate(results[-1][0])
        assert_same([seen(accelerator, array) for array in arrays], wanted, label=str(seed))
        assert_same(*zip(*results, ((), ()), strict=True), label=str(seed))


@pytest.mark.parametrize("kind", ["pinned", "mapped"], indirect=True)
def test_an_array_over_the_budget_runs_in_tiles_and_keeps_its_block_to_itself(accelerator, kind):
    array = filled(accelerator, kind, x := sample(40_000))
    with budget_of(100_000):
        result = array + 1
        array[...] = 3
        with accelerator.view(array) as view:
            assert_same(view, np.full_like(x, 3))
            view[:] = 0
        assert_same(result, x + 1)


@pytest.mark.parametrize("device", ["modest"], indirect=True)
def test_work_that_the_cpu_takes_over_keeps_out_of_the_block(accelerator, kind):
    array = filled(accelerator, kind, x := sample(300, "f8"))
    result = array + 1
    array[...] = 3
    assert_same([seen(accelerator, array), result], [np.full_like(x, 3), x + 1])


@pytest.mark.parametrize(("shape", "dtype"), [((), "i4"), ((0, 3), "f4"), ((3, 5), FLOATS[1]), (7, bool)], ids=str)
def test_odd_shapes_and_dtypes(accelerator, kind, shape, dtype):
    array = filled(accelerator, kind, wanted := np.ones(shape, dtype))
    assert_same([array, seen(accelerator, array.T), array.copy()], [wanted, wanted.T, wanted])
    assert accelerator.allocate(shape, dtype).shape == wanted.shape


def test_a_bad_index_is_raised_before_a_view_is_given(accelerator, kind, one_graph):
    array = filled(accelerator, kind, sample(100))
    array[...] = array[xp.arange(100) + 1]
    with pytest.raises(IndexError, match="index 100"):
        seen(accelerator, array)


@pytest.mark.parametrize("kind", ["unified"], indirect=True)
def test_unified_memory_comes_out_of_the_budget_and_goes_back(accelerator, kind, monkeypatch):
    gc.collect()
    with fl.settings(memory_limit=3 << 20):
        first = accelerator.allocate(2 << 20, "u1", kind=kind)
        for other in (kind, "device")[: 2 - backend().host_memory]:
            with pytest.raises(fl.OutOfMemoryError, match="budget"):
                accelerator.allocate(2 << 20, "u1", kind=other)
        del first
        accelerator.allocate(2 << 20, "u1", kind=kind)
    monkeypatch.setattr(backend(), "free_memory", lambda: 1 << 20)
    with pytest.raises(fl.OutOfMemoryError, match=r"1\.0 MiB is left of its free memory"):
        accelerator.allocate(2 << 20, "u1", kind=kind)


def test_closing_frees_the_memory_and_keeps_the_values(accelerator, kind):
    gc.collect()
    array, written = filled(accelerator, kind, sample(100)), filled(accelerator, kind, sample(100))
    written += 1
    mapped_blocks = array._storage.device.residency.mapped_blocks
    accelerator.close()
    assert not mapped_blocks
    assert_same([array + 1, written], [sample(100) + 1] * 2)


def test_bad_arguments(accelerator):
    for error, call in [
        (ValueError, lambda: accelerator.allocate(4, kind="managed")),
        (ValueError, lambda: accelerator.allocate(-1)),
        (TypeError, lambda: accelerator.allocate(4, object)),
        (TypeError, lambda: accelerator.allocate(1.5)),
        (MemoryError, lambda: accelerator.allocate(1 << 50)),
        (MemoryError, lambda: accelerator.allocate(1 << 50, kind="pinned")),
        (ValueError, lambda: seen(accelerator, accelerator.allocate(4))),
        (TypeError, lambda: seen(accelerator, np.zeros(4))),
    ]:
        with pytest.raises(error):
            call()
