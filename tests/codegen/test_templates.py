"""Every template and schedule, at sizes on both sides of each choice."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline.graph.passes import spec

from support import assert_same, sample

SHAPES = [
    (1, 1), (3, 2), (2000, 3), (1500, 12), (1100, 31), (70, 33), (2100, 64), (1300, 100), (130, 1024), (67, 1027),
    (17, 4096), (5, 16384), (3, 20001), (2, 140_000), (1, 300_004), (40_000, 7), (300, 5000),
]  # fmt: skip


def reductions(xp, x, axis):
    centred = x - x.max(axis, keepdims=True)
    several_passes = centred * centred.sum(axis, keepdims=True) + x.argmin(axis, keepdims=True).astype(x.dtype)
    return several_passes, (x * 2).sum(axis), (x > 3).any(axis)


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_reductions_and_the_work_around_them(device, shape, axis):
    x = sample(shape) + 4
    if axis is None:
        x = x * (x > 7) / 8  # keeps the sum exact
    assert_same(reductions(fnp, fnp.array(x), axis), reductions(np, x, axis))


def strided(xp, x):
    inner = x[1:, 2:-1, ::2]
    return inner.sum((1, 2)), inner.sum((0, 2)), inner.max(), inner.T.argmax(), inner.min(0), x[::-1].sum(1), inner + 1


@pytest.mark.every_processor
@pytest.mark.parametrize("shape", [(3, 6, 5), (9, 130, 260), (600, 20, 9)], ids=str)
@pytest.mark.parametrize("dtype", ["int8", "float64"])
def test_several_axes_that_do_not_coalesce(device, shape, dtype):
    x = sample(shape, dtype)
    assert_same(strided(fnp, fnp.array(x)), strided(np, x))


@pytest.mark.parametrize("count", [5, 70_000, 600_000, 600_001])
@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "complex128"])
def test_maps_aligned_and_not(device, count, dtype):
    def program(xp, x):
        y = x + x[::-1]
        y[4:] += x[:-4]
        return y, x[1:] - x[:-1], x[: count // 4 * 4].reshape(-1, 4) * x[:4]

    x = sample(count, dtype)
    assert_same(program(fnp, fnp.array(x)), program(np, x))


@pytest.mark.parametrize("rows", [10, 3000])
def test_a_short_reduction_inside_another(device, rows):
    def nearest(points, centres):
        return ((points[:, None] - centres) ** 2).sum(-1).argmin(1)

    points, centres = sample((rows, 5)), sample((40, 5), seed=1)
    assert_same(nearest(fnp.array(points), fnp.array(centres)), nearest(points, centres))


@pytest.mark.parametrize("shape", [(300, 4096), (70_000, 5), (2, 200_000)], ids=str)
def test_a_row_result_stored_over_what_the_row_reads(device, shape):
    def program(xp, x, total):
        y = x - x.max(1, keepdims=True) + total[:, None]
        total += y.sum(1)
        return y, total

    x, total = sample(shape), sample(shape[0], seed=1)
    assert_same(program(fnp, fnp.array(x), fnp.array(total)), program(np, x, total.copy()))


@pytest.mark.parametrize(
    ("shape", "form", "each"),
    [((200, 36), "row", 1), ((1030, 68), "column", 4), ((1030, 67), "column", 1), ((3, 100, 260), "row", 4)],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_columns_in_packs_and_in_one_launch(device, keys, shape, form, each, dtype):
    def program(x, total):
        x *= 2
        total += x.sum(-2, dtype)
        return x, total, x.argmax(-2)

    hosts = sample(shape, dtype), sample((*shape[:-2], shape[-1]), dtype, seed=1)
    assert_same(program(*map(fnp.array, hosts)), program(*map(np.array, hosts)))
    columns = {(own.form, own.rows) for key, own in keys if key.template == "column"} if device == "emulated" else None
    assert columns in (None, {(form, each)})


def test_64_bit_indices(device, monkeypatch):
    monkeypatch.setattr(spec, "NARROW", 0)
    fl.configure(cache_graphs=False)
    x = sample((40, 20_000)) + 4
    for axis in (0, 1):
        assert_same(reductions(fnp, fnp.array(x), axis), reductions(np, x, axis))
    assert_same(fnp.roll(fnp.array(x), 3, 1)[[5, 1]].argmax(), np.roll(x, 3, 1)[[5, 1]].argmax())


@pytest.mark.large
@pytest.mark.parametrize("shape", [(12_001, 101), (200_001, 20)], ids=str)
def test_columns_that_are_too_long_for_the_cache(device, shape):
    x = sample(shape) + 4
    assert_same(reductions(fnp, fnp.array(x), 0), reductions(np, x, 0))


@pytest.mark.large
@pytest.mark.parametrize("shape", [(4_000_000, 3), (3, 4_000_000), (3000, 3000)], ids=str)
@pytest.mark.parametrize("axis", [0, 1, None])
def test_float32_sums_keep_their_digits_and_their_bits(device, shape, axis):
    x = np.random.default_rng(0).random(shape, np.float32) + 1
    sums = [np.asarray(fnp.array(x).sum(axis)) for _ in range(3)]
    np.testing.assert_allclose(sums[0], x.sum(axis, np.float64), rtol=2e-6)
    assert sums[0].tobytes() == sums[1].tobytes() == sums[2].tobytes()


@pytest.mark.parametrize(("length", "lanes"), [(521, 10), (700, 12), (1000, 16), (835, 14), (8201, 18)])
def test_a_row_in_registers_has_few_idle_lanes(device, keys, length, lanes):
    x = sample((70_000 // length + 1, length))
    assert_same(reductions(fnp, fnp.array(x), 1)[0], reductions(np, x, 1)[0])
    assert device != "emulated" or [(own.lanes, own.looped) for _, own in keys] == [(lanes, False)]


def test_a_lone_long_row_takes_few_iterations(device, keys):
    x = sample(6657)
    ours = fnp.array(x)
    assert_same(ours - ours.max(), x - x.max())
    assert device != "emulated" or [(own.subgroup, own.lanes) for _, own in keys] == [(512, 8)]


def test_each_of_many_sliding_windows_is_one_threads(device, keys):
    signal, taps = sample(3000), sample(101, seed=1)
    assert_same(fnp.correlate(fnp.array(signal), fnp.array(taps)) + 0, np.correlate(signal, taps) + 0)
    assert device != "emulated" or "serial" in [own.form for _, own in keys]
