"""Python kernels against NumPy."""

import math
import os
import runpy
from pathlib import Path

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline import lang

from support import DTYPES, assert_same, backend, budget_of, counted, run_python, sample

EXAMPLES = Path(__file__).parent.parent.parent / "examples"
everywhere = pytest.mark.every_platform


@fl.kernel
def scale(x, out, factor):
    i = lang.global_id()
    out[i] = x[i] * factor


@everywhere
def test_the_examples(device):
    product, histogram, picture = (
        runpy.run_path(EXAMPLES / f"{file}.py")[name]
        for file, name in [("tiled_product", "product"), ("histogram", "histogram"), ("mandelbrot", "picture")]
    )
    a, b, data = sample((37, 50)), sample((50, 20), seed=1), sample(20_000, "u1")
    re, im = np.arange(40, dtype="f4") * (3 / 40) - 2.25, np.arange(9, dtype="f4") * (2.5 / 9) - 1.25
    escape_time = picture.__globals__["escape_time"].__wrapped__
    with counted() as grown:
        assert_same(product(xp.array(a), xp.array(b)) + 0, a @ b + 0)
        assert_same(histogram(xp.array(data)), np.bincount(data, minlength=256))
        assert_same(picture(9, 40, 50), np.array([[escape_time(x, y, 50) for x in re] for y in im]))
    assert not grown["host_fallbacks"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, dtype):
    x, out = sample(300, dtype), xp.zeros(300, dtype)
    scale.launch(300, xp.array(x), out, dtype.type(3))
    assert_same(out + dtype.type(0), x * dtype.type(3) + dtype.type(0))


@everywhere
def test_strided_views_rows_tuples_and_negative_indices(device):
    def ends(row):
        return row[0], row[-1]

    @fl.kernel
    def stencil(pair, out, weights, shift=1):
        i, j, k = lang.global_id(0), lang.global_id(1), lang.global_id(2)
        a, b = pair
        first, last = ends(a[i, j])
        out[i, j, k] += weights[0] * a[i - shift, j, k - 1] + weights[1] * b.T[k, j] + (last - first) * a.ndim

    host, b = sample((7, 9, 22)), sample((9, 11), seed=1)
    a, whole, wanted = host[::-1, :, ::2], xp.ones((11, 9, 8), "f4"), np.ones((11, 9, 8), "f4")
    stencil.launch(a.shape, (xp.array(host)[::-1, :, ::2], xp.array(b)), whole.T[1:], (2, 0.5))
    wanted.T[1:] += 2 * np.roll(a, (1, 1), (0, 2)) + 0.5 * b + (a[..., -1:] - a[..., :1]) * 3
    assert_same(whole, wanted)


@everywhere
def test_local_arrays_loops_and_early_returns(device):
    def find(values, count, wanted):
        for at in range(count):
            if values[at] == wanted:
                return at
        return -1

    @fl.kernel
    def distinct(rows, out):
        i = lang.global_id()
        if rows[i, 0] < -2:
            return
        seen, count = lang.local_array(9, rows.dtype), 0
        for value in rows[i]:
            if value == 0:
                continue
            if value == 4:
                break
            if find(seen, count, value) < 0:
                seen[count] = value
                count += 1
        else:
            count += 100
        out[i] = count

    def expected(row):
        before = row[: row.index(4)] if 4 in row else row
        return -1 if row[0] < -2 else len(set(before) - {0}) + 100 * (4 not in row)

    rows, out = sample((500, 9), "i1"), xp.full(500, -1, "i2")
    distinct.launch(500, xp.array(rows), out)
    assert_same(out, np.array([expected(row) for row in rows.tolist()], "i2"))


@everywhere
@pytest.mark.parametrize("group", [(4, 25), (1, 1)], ids=str)
def test_group_reductions_and_a_scan_with_barriers(device, group):
    @fl.kernel
    def summarise(x, out, scan):
        i, j, size = lang.global_id(0), lang.global_id(1), lang.group_size(0) * lang.group_size(1)
        mine = lang.local_id(0) * lang.group_size(1) + lang.local_id(1)
        out[i, j] = x[i, j] + lang.group_sum(x[i, j]) * (lang.group_max(x[i, j]) - lang.group_min(x[i, j]))
        cells, step = lang.shared_array((2, size), np.int32), 1
        old, new = cells[0], cells[1]
        old[mine] = x[i, j] > 0
        while step < size:
            lang.barrier()
            new[mine] = old[mine] + (old[mine - step] if mine >= step else 0)
            old, new, step = new, old, step * 2
        scan[lang.group_id(0), lang.group_id(1), mine] = old[mine] + lang.group_count(1)

    x, counts = sample((8, 75)), (8 // group[0], 75 // group[1])
    out, scan = xp.empty_like(x), xp.empty((*counts, math.prod(group)), "i8")
    summarise.launch(x.shape, xp.array(x), out, scan, group=group)
    tiles = x.reshape(counts[0], group[0], counts[1], group[1])
    wanted = tiles + tiles.sum((1, 3), keepdims=True) * np.ptp(tiles, (1, 3), keepdims=True)
    assert_same(out + 0, wanted.reshape(x.shape) + 0)
    assert_same(scan, (tiles > 0).swapaxes(1, 2).reshape(scan.shape).cumsum(2) + counts[1])


def test_threads_that_skip_the_rest_of_a_turn_meet_at_the_next_barrier(device):
    @fl.kernel
    def rotate(x):
        i, cells = lang.local_id(), lang.shared_array(8, x.dtype)
        for turn in range(3):
            lang.barrier()
            cells[i] = x[i]
            lang.barrier()
            if i == turn:
                continue
            x[i] = cells[i - 1] / lang.group_size() * 8

    x = np.arange(8, dtype="f4")
    rotate.launch(8, got := xp.array(x), group=8)
    for turn in range(3):
        x = np.where(np.arange(8) == turn, x, np.roll(x, 1))
    assert_same(got, x)


@everywhere
@pytest.mark.parametrize("dtype", ["int32", "uint32", "float32", "int64", "float64"])
def test_atomics(device, dtype):
    @fl.kernel
    def gather(x, cells, tickets, integers):
        i = lang.global_id()
        lang.atomic_add(cells, (0, i % 3), x[i])
        lang.atomic_min(cells, (1, i % 3), x[i])
        lang.atomic_max(cells[2], i % 3, x[i])
        if integers is not None:
            lang.atomic_or(cells, (3, 0), x[i] & 6)
            lang.atomic_xor(cells, (3, 1), x[i])
            lang.atomic_and(cells, (3, 2), x[i] | 1)
        tickets[0, i] = lang.atomic_add(cells, (4, 0), 1)
        tickets[1, i] = lang.atomic_exchange(cells, (4, 1), i + 2)
        tickets[2, i] = lang.atomic_compare_exchange(cells, (4, 2), 1, 7) == 1

    x, cells, tickets = sample(300, dtype), xp.ones((5, 3), dtype), xp.zeros((3, 300), "i4")
    gather.launch(300, xp.array(x), cells, tickets, None if x.dtype.kind == "f" else 1)
    columns, (added, exchanged, won) = x.reshape(-1, 3), np.asarray(tickets)
    assert_same(cells[:3], np.stack([columns.sum(0, dtype) + 1, columns.min(0, initial=1), columns.max(0, initial=1)]))
    assert sorted(added) == list(range(1, 301)) and won.sum() == 1 and cells[4, 2] == 7
    assert sorted([*exchanged, int(cells[4, 1])]) == list(range(1, 302))
    if x.dtype.kind != "f":
        assert cells[3].tolist() == [np.bitwise_or.reduce(x & 6) | 1, np.bitwise_xor.reduce(x) ^ 1, 1]


@fl.kernel
def exchange(a, b, step):
    i = lang.global_id()
    a[i], b[i] = b[i] + step, a[i]


def exchanged(library, a, b, step):
    if library is xp:
        return exchange.launch(len(a), a, b, step)
    a[...], b[...] = b + step, a.copy()


def program(library, a, b, step):
    before, total = a * 2, (a[:, None] * b).max(1)
    for _ in range(3):
        exchanged(library, a, b, step)
        a += before
        exchanged(library, a[:5], a[-5:], 1.0)
        exchanged(library, b, library.roll(a, 1), step)
    exchanged(library, a, a + 1, 0.0)
    return before, total + b, a


@pytest.mark.parametrize("settings", [{}, {"graph_compilation": False}, {"execution_mode": "eager"}], ids=str)
@pytest.mark.parametrize("budget", [None, 16_000])
def test_launches_are_ordered_with_the_arrays_around_them(device, settings, budget):
    with fl.settings(**settings), budget_of(budget if not settings else None):
        for seed in range(4):
            hosts = sample(700, seed=seed), sample(700, seed=9)
            arrays = list(map(xp.array, hosts))
            assert_same([program(xp, *arrays, seed + 0.5), arrays], [program(np, *hosts, seed + 0.5), list(hosts)])


@everywhere
def test_launches_replay_under_jit_with_new_scalars_and_no_compile(device):
    step, hosts = fl.jit(lambda *args: program(xp, *args)), [sample(700), sample(700, seed=9)]
    arrays = list(map(xp.array, hosts))
    for turn in range(6):
        with counted() as grown:
            assert_same([step(*arrays, turn + 0.5), arrays], [program(np, *hosts, turn + 0.5), hosts])
        assert turn < 2 or (grown["graph_replays"] and not grown["compiles"] and not grown["plans"])


def test_reads_and_writes_are_inferred(device):
    x, out = xp.array(sample(99)), xp.zeros(99, "f4")
    x.flags.writeable = False
    scale.launch(99, x, xp.zeros(99, "f4"), 2)
    assert fl.explain().kernels[-1].template != "scale"
    scale.launch(99, x, out, x.max())
    assert fl.explain(out).kernels[-1].template == "scale" and fl.explain(x).kernels == []
    assert_same(out, sample(99) * 4)
    with pytest.raises(ValueError, match="read-only"):
        scale.launch(99, out, x, 2)


def test_real_arrays_are_written_back_and_an_empty_launch_does_nothing(device):
    x, out = sample(10), np.ones(20, "f4")
    scale.launch(10, x, out[::2], 2)
    scale.launch(0, x[:0], xp.zeros(0), 2)
    assert_same(xp.array(out), np.stack([x * 2, np.ones(10, "f4")], 1).reshape(-1))


OFFSET = 1


def test_outer_values_are_in_the_cache_key(device, monkeypatch):
    weights, settings = [1, 2], type("Settings", (), {"gain": 1})

    def helper(x):
        return x + OFFSET

    @fl.kernel
    def fill(out):
        out[lang.global_id()] = helper(weights[1] * settings.gain)

    def filled(launch):
        launch(out := xp.zeros(1, "i4"))
        return int(out[0])

    plain = lambda out: fill.launch(1, out)  # noqa: E731
    for launch in (plain, fl.jit(plain)):
        weights[1], settings.gain, found = 2, 1, []
        for offset, change in [
            (1, lambda: None),
            (5, lambda: None),
            (5, weights.reverse),
            (1, lambda: setattr(settings, "gain", 7)),
        ]:
            monkeypatch.setitem(globals(), "OFFSET", offset)
            change()
            found.append(filled(launch))
        weights.reverse()
        assert found == [3, 7, 6, 8]

    def helper(x):  # noqa: F811
        return -x

    assert filled(plain) == -14


def test_at_the_prompt():
    code = """
        import fuseline as fl, fuseline.numpy as np
        @fl.kernel
        def squares(out):
            i = fl.lang.global_id()
            for k in range(i):
                out[i] += i
        squares.launch(4, out := np.zeros(4, int))
        print(out, fl.vectorize(lambda x: x if x > 2 else -1)(out))
    """
    assert run_python(code=code).stdout.strip() == "[0 1 4 9] [-1 -1  4  9]"


@everywhere
@pytest.mark.parametrize(("shift", "index"), [(1, 50), (-51, -51)])
def test_under_debug_a_stray_index_is_an_error(device, shift, index):
    @fl.kernel
    def shifted(x, out, shift):
        out[lang.global_id()] = x[lang.global_id() + shift]

    fl.configure(debug=True)
    where = f"{os.path.basename(__file__)}:{shifted.__wrapped__.__code__.co_firstlineno + 2}"
    with pytest.raises(
        IndexError, match=f"index {index} .* axis 0 of x with size 50, in the kernel shifted at {where}"
    ):
        shifted.launch(50, xp.ones(50, "f4"), xp.ones(50, "f4"), shift)
    assert_same(xp.ones(3) + 1, np.full(3, 2.0))


def test_threads_beyond_the_shape_cannot_stray_in_silence(device, one_graph):
    @fl.kernel
    def total(x, out):
        out[lang.group_id()] = lang.group_sum(x[lang.global_id()])

    total.launch(100, xp.ones(100), out := xp.zeros(2), group=64)
    with pytest.raises(IndexError, match="out of bounds for axis 0 of x with size 100"):
        np.asarray(out)


@pytest.mark.parametrize(
    ("launch", "error", "message"),
    [
        (lambda x: scale.launch(4, x, x), TypeError, "missing a required argument: 'factor'"),
        (lambda x: scale.launch(4, x, x, [1]), TypeError, "no list"),
        (lambda x: scale.launch(4, x, np.array(["a"]), 1), TypeError, "no <U1 ndarray"),
        (lambda x: scale.launch(4, x, x, 1 << 70), OverflowError, "64 bits"),
        (lambda x: scale.launch(-1, x, x, 1), ValueError, "launch shape is -1"),
        (lambda x: scale.launch(4.0, x, x, 1), TypeError, "launch shape is 4.0"),
        (lambda x: scale.launch(4, x, x, 1, group=(2, 2)), ValueError, "has 1 axes"),
        (lambda x: scale.launch(4, x, x, 1, group=5000), ValueError, "takes at most"),
        (lambda x: scale(x, x, 1), TypeError, r"scale.launch\(shape"),
        (lambda x: lang.global_id(), TypeError, "only inside a kernel"),
    ],
)
def test_a_bad_launch_is_refused_before_it_starts(device, launch, error, message):
    with pytest.raises(error, match=message):
        launch(x := xp.ones(4))
    assert_same(x, np.ones(4))


def test_the_cpu_takes_over_a_kernel_that_needs_what_the_device_lacks(device_name):
    fl.configure(device=device_name("modest"), min_gpu_elements=0)
    for dtype, fallbacks in (("f4", 0), ("f8", 1)):
        with counted() as grown:
            scale.launch(99, xp.array(sample(99, dtype)), out := xp.array(sample(99, dtype)), 0.1)
            assert_same(out, sample(99, dtype) * 0.1)
        assert grown["host_fallbacks"] == fallbacks and backend().target.simt
