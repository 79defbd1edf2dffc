"""Loops over rows and elements: NumPy's answers, with work that does not grow with the number of steps."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, budget_of, counted, matches_numpy, pending, sample


def substitute(xp, n):
    a, x = pending(xp, np.tril(sample((n, n), float)) / 64), xp.ones(n * n)[:n]
    for i in range(1, n):
        a[i, :i] -= 0.5 * a[i - 1, :i]
        x[i] -= xp.round(a[i, :i].max())
    return a, x


def read_each(xp, n):
    x = pending(xp, sample(40 * n, float)) * 2
    return [float(x[i]) for i in range(40 * n)]


def add_each(xp, n):
    x, total = pending(xp, sample(40 * n, float)) * 2, 0.0
    for i in range(40 * n):
        total += x[i] * x[i - 1]
        x[i] = total % 7
    return x, total


def knapsack(xp, n):
    best = xp.zeros(20_000, int)
    for weight in range(1, n):
        best[weight:] = xp.maximum(best[weight:], best[:-weight] + weight % 7)
    return best


def swap_rows(xp, n):
    a = pending(xp, sample((n, 50), int)) + 1
    for i in range(n):
        p = i + xp.argmax(a[i:, i % 50])
        a[[i, p]] = a[[p, i]]
    return a


@pytest.mark.parametrize("loop", [substitute, read_each, add_each, knapsack, swap_rows])
def test_a_longer_loop_takes_no_more_plans_or_waits(device, loop):
    fl.configure(min_gpu_elements=None)
    with counted() as grown:
        got = loop(fnp, 400)
        fl.synchronize()
    assert_same(got, loop(np, 400))
    assert grown["plans"] < 40 and grown["launches"] < 100 and grown["compiles"] < 40
    assert grown["host_fallbacks"] == 0


def relax(xp, grid):
    for _ in range(150):
        grid[1:-1] = (grid[2:] + grid[:-2]) // 2
        grid[0] = grid[1]
    return grid


@pytest.mark.large
@pytest.mark.parametrize("rows", [22, 400])
def test_heavy_steps_after_a_loop_are_recorded_again(device, rows):
    fl.configure(min_gpu_elements=None, optimization_level=1)  # so that each step is a launch
    knapsack(fnp, rows)
    start = sample((100, 100), int) // 4
    grid = relax(fnp, relax(fnp, pending(fnp, start)))
    fl.synchronize()
    with counted() as grown:
        fl.evaluate(relax(fnp, grid))
    assert_same(grid, relax(np, relax(np, relax(np, start))))
    assert grown["launches"] >= 150 and grown["plans"] + grown["graph_replays"] < 4


def record_history(xp, steps):
    u, forcing = pending(xp, sample((200, 200), int)), pending(xp, sample((400, 200), int))
    rows, totals = xp.zeros((400, 200), int), xp.zeros(400, int)
    for t in range(steps):
        u = (u * 3 + forcing[t]) % 11
        rows[t], totals[t] = u[5], u.sum() + forcing[t, ::-1].max()
        fl.evaluate(u)
    return u, rows, totals


@pytest.mark.large
def test_steps_that_differ_in_offsets_share_a_plan_and_stay_on_the_device(device, threshold):
    record_history(fnp, 24)
    with counted() as grown:
        got = record_history(fnp, 120)
    assert grown["plans"] < 6 and grown["bytes_to_host"] == 0
    assert_same(got, record_history(np, 120))


@pytest.mark.every_platform
@matches_numpy(dtypes=["int8", "float32", "complex64"])
def test_moving_views_read_and_write_in_any_layout(xp, dtype):
    a, b = pending(xp, sample((20, 3, 5), dtype)), pending(xp, sample((5, 20), dtype, 1))
    for i in range(19):
        a[i + 1, ::-1] = a[i].T[:, ::-1].T + b[:, i]
        fl.evaluate(a)
    return a


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_moving_view_of_an_array_over_the_budget_is_still_cut_into_tiles(device):
    host = sample((20, 500), int)
    with budget_of(30_000):
        a = pending(fnp, host)
        for i in range(20):
            a[i] += 1
        assert_same(a, host + 1)


@matches_numpy()
def test_direct_steps_and_recorded_work_see_each_other(xp):
    big, seen = xp.array(sample((80, 80), float)), []
    small = xp.array([1.0, 2.0, 3.0]) * 2
    row, part = big[3, :3], small[1:]
    for turn in range(3):
        row[0], part[0] = turn, row[1]
        later = big * part[0] + small[:, None, None]  # It must not see the writes below.
        row += small
        big[3, 2], small[2] = 7, -turn
        big[1:] += big[:-1]
        seen += [later, row.copy(), big[3, 1], part.copy()]
    return seen, big, small


@matches_numpy()
def test_direct_results_keep_numpys_layout_and_flags(xp):
    a = xp.array(sample((4, 6), float))
    result = a.T * 2
    view = result[1:, ::-2]
    view.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        view[0, 0] = 1
    flat = (a + 1).ravel()
    flat[0] = 9
    flat.shape = (6, 4)
    facts = view.base is result, xp.shares_memory(view, result), xp.shares_memory(a[[0, 1]], a), view.strides
    return facts, view, flat, flat[1], result.flags.f_contiguous


def test_jit_sees_a_small_array_that_was_written_directly(device):
    fl.configure(min_gpu_elements=None)
    scale = fnp.array([1.0, 2.0]) * 2
    scaled = fl.jit(lambda x: x * scale[1] + scale[:1])
    for value in (3.0, 5.0, 7.0):
        scale[1] = value
        assert_same(scaled(fnp.ones(4)), np.ones(4) * value + 2)


def test_a_large_result_of_small_arrays_is_a_kernel(device):
    fl.configure(min_gpu_elements=None)
    x = fnp.array([1.0, 2.0] * 50) + 1
    results = x[:, None] - x, fnp.outer(x, x), fnp.where(x[:, None] > 2, x, 0), x[:, None] @ x[None]
    assert all(fl.explain(result).kernels for result in results)


@matches_numpy()
def test_an_array_of_no_axes_in_a_key_selects_a_copy(xp):
    a = xp.zeros((5, 5))
    a[0, 0] = 2
    row = a[xp.array(1), :]
    row += 1
    return a, row, a[xp.array(0) :]


def test_a_small_array_under_a_pending_mask_is_no_fallback(device):
    fl.configure(min_gpu_elements=None, host_fallback="raise")
    small = fnp.array(sample(50))
    mask = small > pending(fnp, np.ones(5000)).mean()
    assert_same(
        [small.sum(where=mask), small.mean(where=mask)], [f(sample(50)[sample(50) > 1]) for f in (np.sum, np.mean)]
    )


@pytest.mark.parametrize("device", ["emulated"], indirect=True)
def test_a_short_last_batch_does_not_send_the_others_to_the_host(device):
    def epochs(xp):
        x, w = pending(xp, sample((170, 4200), "i1")), xp.zeros(8, int)
        for start in [*range(0, 170, 8)] * 2:
            w = (w * 3 + 1) % 7 + x[start : start + 8].max()
        return w

    fl.configure(min_gpu_elements=None)
    with counted() as grown:
        fl.evaluate(got := epochs(fnp))
    assert grown["bytes_to_host"] < 4200
    assert_same(got, epochs(np))


def test_small_transforms_of_pending_rows_go_to_numpy(device):
    def derive(xp, rows):
        a = xp.sin(xp.arange(rows * 64.0)).reshape(rows, 64)
        out = xp.zeros_like(a)
        for i in range(rows):
            out[i] = xp.fft.ifft(xp.fft.fft(a[i]) * 1j).real
        return out

    with fl.settings(min_gpu_elements=4096), counted() as grown:
        assert np.allclose(derive(fnp, 600), derive(np, 600))
    assert grown["launches"] < 300
