"""Most of these are marked large: they only combine kernels that other tests run on the emulator."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, counted, matches_numpy, outcome, pending, sample

SPECIAL = np.array([0, -0.0, 1, 1 + 1e-6, -2.5, np.inf, -np.inf, np.nan], "float32")


def noise(shape, dtype="float64", seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * 5).astype(dtype)


@pytest.mark.large
@matches_numpy()
def test_closeness_and_equality(xp):
    a = xp.array(SPECIAL)
    close = xp.isclose(a[:, None], a), xp.isclose(a, 1, rtol=0, atol=1), xp.isclose(a, a, equal_nan=True)
    whole = xp.allclose(a, a), xp.array_equal(a, a, True), xp.array_equal(a, a[1:]), xp.array_equiv(a[:2], [0])
    return close, whole, [type(answer) for answer in whole], xp.array_equal(a, [[1], []])


@pytest.mark.large
@matches_numpy()
def test_kinds_of_number(xp):
    a, z = xp.array(SPECIAL), xp.array(np.array([1, complex(np.nan, -np.inf), 1e-20j]))
    tests = xp.isposinf(a), xp.isneginf(a), xp.isreal(z), xp.iscomplex(z), xp.real_if_close(z[::2]), xp.fix(a)
    replaced = xp.nan_to_num(a), xp.nan_to_num(z, neginf=-1)
    return tests, replaced, xp.nan_to_num(a, False, 7) is a, a


@pytest.mark.large
@matches_numpy()
def test_choices_by_condition(xp):
    a, into = xp.array(sample((3, 8))), xp.zeros((3, 8), "int16")
    xp.copyto(into, a[0], "unsafe", where=a > 0)
    refused = [outcome(lambda: xp.copyto(into, source)) for source in (a, 1.5, 1 << 20, into[:2])]
    pieces = xp.piecewise(a, [a < 0, a > 2], [lambda x: x - x.max(), 9, lambda x: x * 2])
    return into, refused, pieces, xp.select([a > 1, a[0] < 0], [a, 0.1], -1)


@pytest.mark.large
@matches_numpy()
def test_polynomials(xp):
    x = xp.array(noise(9, "float32"))
    return xp.polyval([2, -1.5, 3], x), xp.polyval(x[:3], x), xp.vander(x, 4), xp.vander(x[:3], increasing=True)


@pytest.mark.large
@matches_numpy(rtol=1e-14)
def test_sinc_windows_and_logarithmic_ranges(xp):
    windows = [getattr(xp, name)(9) for name in ("hanning", "hamming", "blackman", "bartlett")]
    return xp.sinc(xp.arange(-4, 5) / 2), windows, xp.logspace(0, 2, 9, base=2), xp.geomspace(-2, -50, 9)


@pytest.mark.large
@matches_numpy()
def test_differences(xp):
    a = xp.array(sample((4, 6), "uint8"))
    ends = xp.diff(a, axis=0, prepend=0), xp.ediff1d(a, to_end=a[0]), outcome(lambda: xp.ediff1d(a, 0.5))
    return xp.diff(a, 2), xp.diff(a > 2), xp.diff(a, 9), ends, outcome(lambda: xp.diff(a, axis=2))


@pytest.mark.large
@pytest.mark.parametrize("order", [1, 2])
@matches_numpy()
def test_gradient_has_numpys_bits(xp, order):
    f, x = xp.array(noise((5, 7), "float32")), xp.array(np.cumsum(abs(noise(7))))
    by_coordinates = [xp.gradient(f, coordinates, axis=1, edge_order=order) for coordinates in (x, xp.arange(7) * 3.0)]
    return xp.gradient(f, 0.1, edge_order=order), by_coordinates, outcome(lambda: xp.gradient(f[:1]))


@pytest.mark.large
@matches_numpy(rtol=1e-14)
def test_trapezoid_and_unwrap(xp):
    y = xp.array(noise((3, 9)))
    return xp.trapezoid(y, y[0]), xp.trapezoid(y, dx=0.1, axis=0), xp.unwrap(y), xp.unwrap(y.astype(int), period=4)


@pytest.mark.every_platform
@matches_numpy()
def test_interp_of_rising_points(xp):
    return xp.interp(xp.array(np.sort(noise(40))), xp.array(np.linspace(-9, 9, 200)), xp.array(noise(200)))


@pytest.mark.large
@matches_numpy()
def test_interp_has_numpys_bits(xp):
    knots, values = np.array([-3, -1, 0.3, 0.3, 2, 4, 5, 7]), np.array([1, 0.1, 2, -1, np.inf, np.inf, 3, 0.7])
    x = xp.array(np.concatenate([noise(40), knots, SPECIAL]))
    knots, values = xp.array(knots), xp.array(values)
    periodic = xp.interp(x[:40], knots[:3], values[:3], period=2.5)
    return (
        xp.interp(x, knots, values),
        xp.interp(x, knots, values, -9, 9),
        periodic,
        xp.interp(1, knots, values),
    )


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@matches_numpy()
def test_convolve_and_correlate(xp, mode):
    a, short, z = xp.array(sample(50)), xp.array(np.array([np.inf, 1, -2, 3], "f4")), xp.array(sample(40, "c8"))
    return xp.convolve(a, short, mode), xp.correlate(short, a, mode), xp.correlate(z, a, mode)


@pytest.mark.large
@matches_numpy()
def test_triangles_and_diagonals(xp):
    a = xp.array(sample((2, 4, 5)))
    made = xp.tril(a), xp.triu(a, 2), xp.tri(4, 5, -1), xp.diag(a[0, 0], -2), xp.diagflat(a[0, :1], 1), xp.diag(a[0], 1)
    xp.fill_diagonal(a[0].T, 9)
    xp.fill_diagonal(a[1], [7, 8, 9])
    return made, a, xp.triu_indices(4, 1), xp.tril_indices_from(a[0]), xp.diag_indices(3)


@pytest.mark.large
@matches_numpy()
def test_grids(xp):
    grids = xp.mgrid[1:4, -1:1:7j], xp.ogrid[0:1:0.3, :3], xp.mgrid[2:9], xp.indices((2, 3), "i4")
    views = xp.meshgrid(xp.arange(3), xp.arange(4), copy=False), xp.ix_(xp.arange(4) > 1, [0, 2])
    return grids, views, xp.fromfunction(lambda i, j, by: i * by + j, (2, 3), by=10)


@pytest.mark.large
@matches_numpy()
def test_linspace_between_arrays_and_into_integers(xp):
    a = xp.array(noise(3, "float32"))
    between = xp.linspace(a, 2, 5, retstep=True, axis=1), xp.linspace(a.min(), a.max(), 5), xp.linspace(a, a, 5)
    return between, xp.linspace(-3, 4, 6, dtype=int), xp.arange(2, stop=9, step=3)


@pytest.mark.large
@matches_numpy()
def test_flat_and_nested_indices(xp):
    places = xp.unravel_index(xp.arange(24), (2, 3, 4), "F")
    flat = [xp.ravel_multi_index(places, shape, mode) for shape, mode in (((2, 3, 4), "raise"), ((2, 2, 2), "wrap"))]
    outside = outcome(lambda: np.asarray(xp.unravel_index(xp.arange(24), 23)[0]))
    return places, flat, outside, xp.unravel_index(xp.arange(24).argmax(), (4, 6))


@pytest.mark.large
@matches_numpy()
def test_assembling(xp):
    a = xp.array(sample((2, 3)))
    joined = xp.block([[a, a[:, :1]], [a[0], 7]]), xp.r_[0.5, a[0], 1:3], xp.c_[a, a[:, 0]], xp.r_["1", a, a]
    return joined, xp.resize(a, (2, 5)), xp.unstack(a, axis=1), outcome(lambda: xp.block([a, [a]]))


@matches_numpy()
def test_windows_are_views(xp):
    a, tricks = xp.array(sample((6, 6))) * 2, xp.lib.stride_tricks
    windows, diagonal = tricks.sliding_window_view(a, (3, 3)), tricks.as_strided(a[0], (6,), (28,))
    diagonal += 1
    return a, windows.max((2, 3)), (windows * a[:3, :3]).sum((2, 3)), tricks.as_strided(a, (9, 4), (4, 4)) @ a[0, :4]


def test_as_strided_stays_inside_the_memory(device):
    a = fnp.zeros(8)
    for shape, strides in [((9,), (8,)), ((2,), (-8,)), ((2, 2), (32, 32))]:
        with pytest.raises(ValueError, match="outside"):
            fnp.lib.stride_tricks.as_strided(a, shape, strides)


def test_composed_functions_fuse_and_read_nothing(device):
    def program(xp, a):
        slope = xp.gradient(xp.nan_to_num(a), axis=1)
        return xp.where(xp.isclose(a, 0), xp.diff(a, prepend=a[:, :1]), xp.triu(slope)) + xp.diag(a[0])

    fl.configure(host_fallback="raise")
    host = sample((8, 8))
    with counted() as recorded:
        result = program(fnp, pending(fnp, host))
    with counted() as run:
        assert_same(result, program(np, host))
    assert not recorded["launches"] and 0 < run["launches"] <= 2


def test_the_cpu_gives_moderate_work_to_numpy_but_never_its_memory():
    fl.configure(device="cpu", host_fallback="raise")
    host = np.where(noise(20_000) > 9, np.nan, 1.0) * noise(20_000, seed=1)
    a = fnp.array(host)
    with counted() as grown:
        results = fnp.diff(a), fnp.nanmedian(a), fnp.diff(a, 0) is a
    assert not grown["launches"]
    assert_same(results, (np.diff(host), np.nanmedian(host), True))
    before = a + 1
    fnp.nan_to_num(a, copy=False)
    assert_same((before, a), (host + 1, np.nan_to_num(host)))


@pytest.mark.parametrize("size", [100, 20_000])
def test_unique_values_are_sorted_where_numpy_does_the_work(size):
    fl.configure(device="cpu")
    host = np.arange(size) % 90 * 977
    assert_same(fnp.unique_values(fnp.array(host)), np.unique(host))


def test_real_arguments_and_long_tables_do_not_keep_moderate_work_from_numpy():
    fl.configure(device="cpu")
    host, edges, table = noise(20_000), np.linspace(-9, 9, 5), np.arange(200_000.0)
    a, long = fnp.array(host), fnp.array(table)
    with counted() as grown:
        results = fnp.histogram(a, edges), fnp.searchsorted(long, a)
        assert_same(results, (np.histogram(host, edges), np.searchsorted(table, host)))
    assert not grown["launches"]


@matches_numpy()
def test_packed_bits(xp):
    a = pending(xp, np.random.default_rng(0).integers(0, 3, (5, 21, 3)))
    packed = [xp.packbits(a), xp.packbits(a > 1, 1, "little"), xp.packbits(a[:, ::-2], axis=-1), xp.packbits(a.T, 0)]
    return packed, xp.unpackbits(packed[0]), xp.unpackbits(packed[1], 1, bitorder="little"), xp.unpackbits(packed[2], 0)


@matches_numpy(["i1", "u2", "i4", "i8", "u8"])
def test_divisors_and_multiples(xp, dtype):
    info = np.iinfo(dtype)
    edges = [0, 1, 12, 90, 127, info.min, info.min + 1, info.max, -18, 7540113804746346429, 4660046610375530309]
    a = pending(xp, np.array([x % (1 << 64) for x in edges], "u8").astype(dtype))
    return xp.gcd(a[:, None], a), xp.lcm(a[:, None], a), xp.gcd(a, 6), xp.lcm(4, a)


@matches_numpy(["c8", "c16"], rtol=2e-6)
def test_complex_powers(xp, dtype):
    z = pending(xp, np.array([0, 1, -1, 0.5 + 2j, -1.5 - 0.25j, 1j], dtype))
    return z[:, None] ** z, z**0.3, 2.0**z, z[:, None] ** pending(xp, np.array([-3, 0, 1, 2, 3, 7], dtype))
