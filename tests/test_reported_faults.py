"""Kinds of fault that users of lazy and fusing array libraries report. Each expected value is NumPy's."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp

f4, nan, inf, host = np.float32, np.nan, np.inf, np.asarray


pytestmark = [pytest.mark.usefixtures("device", "threshold"), pytest.mark.every_platform]


def eq(got, wanted):
    assert host(got).shape == np.shape(wanted)
    np.testing.assert_array_equal(host(got), wanted)


def close(got, wanted, rtol):
    np.testing.assert_allclose(host(got), wanted, rtol=rtol)


def raises(error, compute):
    with pytest.raises(error):
        host(compute())


def test_pending_read_ignores_later_write():
    a = xp.arange(4)
    view = a[2:]
    pending = a * 3
    saved = a.copy()
    view -= 10
    eq(a, [0, 1, -8, -7])
    eq(pending, [0, 3, 6, 9])
    eq(saved, [0, 1, 2, 3])


def test_overlapping_in_place_writes():
    n = 1 << 21
    a = xp.arange(n)
    a += a[::-1]
    eq(a, np.full(n, n - 1))
    b = xp.arange(n)
    b[1:] = b[:-1]
    eq(b[1:], np.arange(n - 1))
    m = xp.ones((600, 600), f4)
    xp.matmul(m, m, out=m)
    eq(m, np.full((600, 600), 600))


def test_many_writes_to_one_address():
    w = xp.broadcast_to(xp.zeros(3), (1000, 3))
    raises(ValueError, lambda: w.__iadd__(1))
    i = xp.zeros(100_000, np.int64)
    a = xp.zeros(2, np.int64)
    a[i] = xp.arange(100_000)
    eq(a, [99_999, 0])  # last wins
    b = xp.zeros(2, np.int64)
    b[i] += 1
    eq(b, [1, 0])
    c = xp.zeros(2, np.int64)
    xp.add.at(c, i, 1)
    eq(c, [100_000, 0])


@pytest.mark.large
def test_very_long_chain():
    x = xp.zeros(4, np.int32)
    dropped = xp.ones(4)
    for _ in range(200_000):
        x = x + 1
        dropped = -dropped
    del dropped
    eq(x, [200_000] * 4)


def test_repeated_stencil_is_not_inlined_without_end():
    u = xp.ones(64, f4)
    for _ in range(60):  # 2**60 loads if inlined naively
        u = xp.roll(u, 1) + xp.roll(u, -1)
    eq(u, np.full(64, 2.0**60))


def test_more_inputs_than_a_kernel_takes():
    for n in (9, 33, 600, 5000):
        parts = [xp.array(np.full(3, k, np.int32)) for k in range(n)]
        eq(sum(parts), [n * (n - 1) // 2] * 3)
        eq(xp.stack(parts)[:, 0], np.arange(n))


def test_jit_keeps_earlier_outputs():
    f = fl.jit(lambda v: v * v)
    kept = [f(xp.full(2, k, f4)) for k in range(6)]
    eq(xp.stack(kept)[:, 0], [0, 1, 4, 9, 16, 25])
    eq(f(f(kept[2])), [256, 256])


def test_jit_sees_new_scalars():
    f = fl.jit(lambda v, s: xp.minimum(v * s, s + 1))
    x = xp.array([1.0, 100.0], f4)
    for s in (1.0, 2.0, 3.0, 4.0, 2.0):
        eq(f(x, s), [s, s + 1])


def test_changing_sizes_and_scalars():
    before = fl.stats().compiles
    x = xp.ones(2000, f4)
    for n in range(1, 1000):
        eq((x[n : 2 * n] * (n + 0.5)).max(), n + 0.5)
    assert fl.stats().compiles - before <= 12


def test_kernel_cache_sees_closures():
    def make(c):
        def shift(v):
            return v + c

        return fl.vectorize(shift)  # same name and source each time

    eq([host(make(c)(xp.arange(2)))[1] for c in (10, 20, 10)], [11, 21, 11])


def test_constants_keep_every_digit():
    for c in (1 / 7, 1 + 2.0**-23, 3.4028234e38, inf, -inf, nan):
        eq(xp.ones(2, f4) * c, np.full(2, c, f4))
    eq(xp.zeros(1, np.int64) + (2**53 + 1) - 2**53, [1])
    eq(xp.zeros(1, np.int64) + -(2**63), [-(2**63)])


def test_floor_division_and_modulo():
    a, b = xp.array([-9, 9, -9, 5], np.int32), xp.array([4, -4, -4, 0], np.int32)
    eq(a // b, [-3, -3, 2, 0])
    eq(a % b, [3, -3, -1, 0])  # NumPy warns on /0
    eq(xp.array([-(2**31)], np.int32) // -1, [-(2**31)])  # traps in x86 C
    eq(xp.array([-5.5], f4) % 2, [0.5])
    eq(xp.array([1.0]) // 0.1, [9])


def test_nan_in_max_and_argmax():
    a = xp.zeros(100_003, f4)
    a[5] = 9
    a[70_001] = nan
    a[99_999] = nan
    eq(a.max(), nan)
    eq(a.argmax(), 70_001)
    eq(a.argmin(), 70_001)
    eq(xp.maximum(xp.array([nan, 0]), xp.array([0, nan])), [nan, nan])
    eq(xp.maximum.accumulate(xp.array([2, nan, 7])), [2, nan, nan])
    eq(xp.full(100_003, -inf, f4).argmax(), 0)  # ties: first index


@pytest.mark.large
def test_long_sums_do_not_stall():
    close(xp.ones(30_000_000, f4).sum(), 3e7, 1e-6)  # serial: 16777216
    close(xp.full(5_000_000, 0.3, f4).mean(), 0.3, 1e-5)
    eq(xp.full(100_000, 2, np.float16).mean(), 2)
    eq(xp.full(1000, 200, np.uint8).sum(), 200_000)


def test_no_fma_contraction():
    x = xp.array([7.7e10, 1.0], f4)
    z = x * 0.37
    e = xp.exp(z - z.max())
    eq(e / e.sum(), [1, 0])
    p, q = xp.array([4097.0], f4), xp.array([4097.0], f4)
    eq(p * p - q * q, [0])  # FMA gives +1 or -1


def test_intermediates_round_to_their_dtype():
    eq(xp.array([2049.0], f4).astype(np.float16).astype(f4), [2048])
    h = xp.array([40000.0], np.float16)
    eq((h + h) / 2, [inf])
    u = xp.array([200], np.uint8)
    eq((u + u) // 2, [72])
    i = xp.array([2**31 - 1], np.int32)
    eq(i + 1 > i, [False])  # undefined in C


def test_no_algebraic_rewrites():
    x = xp.array([inf, nan, 0, 2], f4)
    eq(x * 0, [nan, nan, 0, 0])
    eq(x - x, [nan, nan, 0, 0])
    eq(x / x, [nan, nan, nan, 1])
    eq(x != x, [False, True, False, False])
    eq(xp.isnan(x), [False, True, False, False])
    eq((xp.ones(1, f4) + 1e9) - 1e9, [0])


def test_mixed_integer_comparisons():
    u = xp.array([44], np.uint8)
    eq(u == 300, [False])
    eq(u > -1, [True])
    raises(OverflowError, lambda: u + 300)
    eq(xp.array([2**64 - 1], np.uint64) == xp.array([-1], np.int64), [False])
    assert (xp.ones(1, f4) * 2.5).dtype == f4 and (xp.ones(1, f4) * np.float64(2.5)).dtype == np.float64


@pytest.mark.large
def test_past_32_bit_indices_and_grid_limits():
    k = 65535 * 256 + 1
    eq((xp.ones(k, np.int32) + 1)[-2:], [2, 2])
    n = 2**31 + 9
    a = xp.zeros(n, np.uint8)
    a[n - 2] = 1  # 2 GiB; a clear refusal is fine on a small device
    eq(a.argmax(), n - 2)
    eq(a[:: 2**30], [0, 0, 0])
    eq(xp.broadcast_to(xp.ones(1, np.uint8), (n,)).sum(), n)  # tiny buffer, huge loop


def test_empty_arrays():
    e = xp.zeros((3, 0), f4)
    assert host(e + 1).shape == (3, 0)
    eq(e.sum(1), [0, 0, 0])
    eq(e.prod(1), [1, 1, 1])
    eq(e @ e.T, np.zeros((3, 3)))
    raises(ValueError, lambda: e.max(1))
    x = xp.arange(3)
    eq(x[x > 9].sum(), 0)


def test_unusual_host_layouts():
    h = np.arange(6, dtype=f4).reshape(2, 3)
    odd = np.frombuffer(b"x" + h.tobytes(), f4, offset=1).reshape(2, 3)  # read-only, unaligned
    for src in (np.asfortranarray(h), h.astype(">f4"), h[:, ::-1].copy()[:, ::-1], odd):
        eq(xp.array(src) + xp.array(h), [[0, 2, 4], [6, 8, 10]])
    eq(xp.from_dlpack(h.T[::-1]), [[2, 5], [1, 4], [0, 3]])


def test_bad_index_raises_and_process_lives():
    a = xp.arange(10, 15)
    for bad in (5, -6, 2**32 + 1):
        raises(IndexError, lambda: a[xp.array([0, bad])])
    eq(a[xp.array([-1, -5])], [14, 10])  # still alive


def test_scalars_are_snapshots():
    a = xp.arange(4.0)
    a[0], a[3] = a[3], a[0]
    total = a.sum()
    kept = total
    total += 1
    first = a[0]
    first += 10
    eq(a, [3, 1, 2, 0])
    assert (f"{kept:.1f}", {7.0: "seven"}[total], "abcd"[a.argmin()]) == ("6.0", "seven", "d")
