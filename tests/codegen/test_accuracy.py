"""Math functions against NumPy in a wider precision."""

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, flushes_subnormals, is_subnormal, outcome, quiet, ulps

UNARY = (
    "exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh cbrt"
)
BINARY = "arctan2 hypot power"


def arguments(dtype, seed):
    draw, count, info = np.random.default_rng(seed), 20_000, np.finfo(dtype)
    everywhere = 2 ** draw.uniform(np.log2(float(info.smallest_subnormal)), info.maxexp, count) * draw.choice(
        [-1, 1], count
    )
    ranges = [draw.uniform(-limit, limit, count) for limit in (1, 3, 30, 110, 800, 2e6)]
    near_one, quarter_turns = 1 + draw.normal(size=count) * 1e-3, draw.integers(0, 600_000, count) * (np.pi / 2)
    return np.concatenate([everywhere, *ranges, near_one, quarter_turns]).astype(dtype)


@pytest.mark.large
@pytest.mark.every_processor
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", (UNARY + " " + BINARY).split())
def test_within_four_ulp(device, name, dtype):
    with quiet():
        args = [arguments(dtype, seed) for seed in range(1 + (name in BINARY.split()))]
        wanted = getattr(np, name)(*(x.astype(np.longdouble) for x in args)).astype(dtype)
        got = np.asarray(getattr(fnp, name)(*map(fnp.array, args)))
        if flushes_subnormals():
            normal = ~np.any([is_subnormal(x) for x in (*args, wanted)], axis=0)
            got, wanted = got[normal], wanted[normal]
        finite = np.isfinite(wanted)
        np.testing.assert_array_equal(got[~finite], wanted[~finite])
        assert ulps(got[finite], wanted[finite]).max() <= 4


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_our_own_approximations_are_exact_where_the_result_is_whole(dtype):
    fl.configure(device="cpu", min_gpu_elements=0)
    whole = np.arange(11, dtype=dtype)
    np.testing.assert_array_equal(fnp.log2(fnp.array(2**whole)), whole)
    np.testing.assert_array_equal(fnp.log10(fnp.array(10 ** whole.astype("f8"), dtype)), whole)
    np.testing.assert_array_equal(fnp.exp2(fnp.array(whole)), 2**whole)
    np.testing.assert_array_equal(2 ** fnp.array(whole), 2**whole)
    np.testing.assert_array_equal(fnp.hypot(fnp.array(3 * whole), fnp.array(4 * whole)), 5 * whole)


def test_exact_powers_and_logarithms_of_ten_stay_exact():
    fl.configure(device="cpu", min_gpu_elements=0)
    exponents, bases = np.arange(23.0), np.arange(1.0, 1000)
    tens = np.array([10**n for n in range(23)], float)
    assert_same((10.0 ** fnp.array(exponents), fnp.log10(fnp.array(tens))), (tens, exponents))
    assert_same((fnp.array(bases) ** 5.0, fnp.cbrt(fnp.array(bases**3))), ((bases.astype(int) ** 5) * 1.0, bases))


@pytest.mark.large
@pytest.mark.every_processor
@pytest.mark.parametrize("fast_math", [False, True])
def test_remainders_and_whole_quotients_are_exact(device, fast_math):
    fl.configure(fast_math=fast_math and device in ("cpu", "sse2", "avx2"))
    draw = np.random.default_rng(0)
    with quiet():
        for dtype in ("float32", "float64"):
            a, b = arguments(dtype, 0), arguments(dtype, 1)
            a = np.concatenate([a, np.nextafter(b * draw.integers(1, 99, b.size).astype(dtype), 0)])
            a, b = (x[~(is_subnormal(a) | is_subnormal(np.tile(b, 2)))] for x in (a, np.tile(b, 2)))
            assert_same(fnp.fmod(fnp.array(a), fnp.array(b)), np.fmod(a, b))
    for dtype in ("int32", "int64", "uint64"):
        a, b = ((draw.integers(-(2**63), 2**63, 9999) >> draw.integers(0, 64, 9999)).astype(dtype) for _ in "ab")
        multiples = np.arange(9999, dtype=dtype) * 49
        assert_same(divmod(fnp.array(a), fnp.array(b)), outcome(lambda: divmod(a, b)))
        assert_same(divmod(fnp.array(multiples), 49), divmod(multiples, 49))
