"""Data larger than the budget gets slower and stays right."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.runtime import device as devices

from support import assert_same, budget_of, counted, sample

MIB = 1 << 20


@pytest.fixture
def watched(device, monkeypatch):
    """A budget of 4 MiB, and a check at every allocation that the pool holds no more."""
    fl.synchronize()
    fl.configure(memory_limit="4 MiB")
    fl.evaluate(xp.ones(1))
    pool = devices.device_for(fl.get_config()).residency.pool
    account = pool._account

    def checked(used, idle):
        account(used, idle)
        assert used + idle <= 0 or pool.used + pool.idle <= 4 * MIB

    monkeypatch.setattr(pool, "_account", checked)
    with counted() as grown:
        yield
    assert grown["bytes_spilled"] or device == "cpu"  # which reads the host's arrays where they are


@pytest.mark.parametrize("settings", [{}, {"prefetch": 0}, {"pinned_memory": 0}, {"overlap_transfers": 0}], ids=str)
@pytest.mark.parametrize("each_alone", [False, True])
def test_a_cyclic_pass_over_more_than_fits(watched, settings, each_alone):
    fl.configure(**settings)
    hosts = [sample(MIB // 4 + 7 * n, seed=n) for n in range(10)]
    arrays = [xp.array(host) for host in hosts]
    for turn in range(4):
        for array, host in zip(arrays, hosts, strict=True):
            array[1:] += array[:-1] * 2 if turn % 2 else 1
            host[1:] += host[:-1] * 2 if turn % 2 else 1
            fl.evaluate(*[array] * each_alone)
        fl.evaluate(arrays)
    assert_same(arrays, hosts)


def in_place(xp, a):
    a *= 2
    a[1:-1:2, 5:9] += 1
    a[7] = a[3]
    return a


def stencil(xp, a):
    a[1:-1, 1:-1] = a[2:, 1:-1] - a[:-2, 1:-1] + a[1:-1, 2:]
    return a


PROGRAMS = {
    "map": lambda xp, a: xp.where(a > 0, a * a[0], xp.arange(a.shape[1], dtype="f4"))[::-1] + 1,
    "in place": in_place,
    "stencil": stencil,
    "steps of a stencil": lambda xp, a: stencil(xp, stencil(xp, stencil(xp, a))),
    "whole": lambda xp, a: (a.sum(), a.argmax(), a[3:, ::2].min(), (a > 9).any(), a.T.argmin()),
    "rows": lambda xp, a: (a - a.max(1, keepdims=True), a.sum(1)),
    "columns": lambda xp, a: (a.sum(0) + a[0], a.argmin(0), a * 3),
    "few long rows": lambda xp, a: (a.reshape(2, -1) * a[:2, :1], a.reshape(2, -1).sum(1)),
    "made on the device": lambda xp, a: xp.roll(xp.arange(a.size).reshape(a.shape) % 7 * (a > 0), 1, 0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_array_larger_than_the_budget(watched, name):
    host = sample((1500, 1002))
    host[1200, 17], host[[900, 1400], 5] = 50, -50
    assert_same(PROGRAMS[name](xp, xp.array(host)), PROGRAMS[name](np, host))


def test_a_graph_survives_the_spilling_of_its_inputs(watched):
    step = fl.jit(lambda a, b: xp.roll(a + b, 1) * (a + b).max())
    hosts = [sample(MIB // 16, seed=n) for n in range(2)]
    arrays = [xp.array(host) for host in hosts]
    for turn in range(8):
        assert_same(step(*arrays), np.roll(sum(hosts), 1) * sum(hosts).max())
        if turn % 3 == 2:
            fl.evaluate([xp.ones(MIB // 4, "f4") for _ in range(6)])


def test_what_cannot_fit_even_alone_says_why_and_poisons_nothing(device, fresh):
    if device == "cpu":
        pytest.skip("the CPU can work on what it has spilled")
    fl.configure(memory_limit="4 MiB")
    host, small = sample((900, 900)), xp.arange(1000)
    a = xp.array(host)
    small += 1
    message = r"float32\[900, 900\] at test_budget.py:\d+ needs .* budget is 4.0 MiB.*\[900, 900\], 3.1 MiB"
    with pytest.raises(fl.OutOfMemoryError, match=message):
        fl.evaluate(a @ a)
    assert_same([a + 1, small], [host + 1, np.arange(1, 1001)])


def test_memory_fraction_and_release(device):
    fl.synchronize()
    fl.release_memory()
    pool, total = (
        devices.device_for(fl.get_config()).residency.pool,
        devices.device_for(fl.get_config()).backend.info.total_memory,
    )
    elsewhere = fl.stats().pooled_bytes  # in devices that other tests made and dropped
    fl.evaluate(xp.ones(MIB, "u1"))
    assert fl.stats().pooled_bytes >= elsewhere + MIB and pool.budget == int(total * 0.8)
    fl.release_memory()
    assert fl.stats().pooled_bytes == elsewhere and pool.idle == 0
    with fl.settings(memory_fraction=2.5 * MIB / total), counted() as grown:
        fl.evaluate([xp.ones(MIB, "u1") for _ in range(4)])
    assert grown["bytes_spilled"] >= 2 * MIB


def test_initial_pool_size(device):
    fl.synchronize()
    fl.release_memory()
    elsewhere = fl.stats().pooled_bytes
    with fl.settings(initial_pool_size="8 MiB"), counted() as grown:
        arrays = [xp.arange(50_000 + 9000 * n) for n in range(8)]
        fl.evaluate(arrays)
        assert_same(arrays, [np.arange(50_000 + 9000 * n) for n in range(8)])
    del arrays
    fl.release_memory()
    assert grown["allocations"] == 1 and fl.stats().pooled_bytes == elsewhere


def test_alignment(device):
    fl.configure(alignment="64 KiB")
    arrays = [xp.arange(100) for _ in range(6)]
    fl.evaluate(arrays)
    assert [a._storage.data.buffer.memory.handle % (64 << 10) for a in arrays] == [0] * 6
    assert_same(arrays, [np.arange(100)] * 6)
    del arrays
    fl.release_memory()


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_misfit_is_dropped_even_where_unused_work_runs(device):
    fl.configure(memory_limit="4 MiB", graph_compilation=False)
    a = xp.array(sample((900, 900)))
    with pytest.raises(fl.OutOfMemoryError):
        fl.evaluate(a @ a)
    assert_same(a + 1, sample((900, 900)) + 1)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_the_target_of_what_cannot_fit_keeps_its_values(device):
    fl.configure(memory_limit="4 MiB")
    host = sample((900, 900))
    a, total = xp.array(host), xp.array(host)
    for earlier in (0, 1):
        if earlier:
            total[0] = host[0] = 7
        total += a @ a
        total[1, 1] = (a @ a)[0, 0]
        with pytest.raises(fl.OutOfMemoryError):
            fl.evaluate(total)
        assert_same(total, host)


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_blank_memory_in_the_block_of_a_smaller_value(device):
    def program(xp, a, b):
        first = xp.roll(xp.roll(a, 1).sum(1), 1).sum()
        return xp.concatenate([b + first] * 10)

    hosts = sample((300, 400)), sample(100)
    with budget_of(200_000), fl.settings(graph_compilation=False):
        assert_same(program(xp, *map(xp.array, hosts)), program(np, *hosts))


def test_a_result_that_no_address_could_reach_is_refused_at_the_call(device):
    x = xp.ones(100_000)
    for call in (lambda: xp.tile(x, 1 << 55), lambda: xp.repeat(x, 1 << 55), lambda: xp.pad(x[None], 1 << 40)):
        with pytest.raises(ValueError, match="array is too big"):
            call()
    assert (x + 1).sum() == 200_000
