import copy
import pickle

import numpy as np
import pytest
import scipy.stats as st

import fuseline as fl
import fuseline.numpy as xp
from fuseline.arrays.writing import record_map
from fuseline.numpy.random._bits import random_op
from fuseline.numpy.random._draws import LARGE

from support import INTEGERS, assert_same, counted, matches_numpy, outcome, pending

N = 100_000
UNLIKELY = 1e-4  # Seeds are fixed, so a test that passes always does.


@pytest.fixture(autouse=True)
def counter_based_stream():
    """These tests are of fuseline's own stream. test_seeds.py has NumPy's, which is the default."""
    fl.configure(random_stream="fuseline")


@pytest.fixture
def rng(device):
    fl.configure(host_fallback="raise")
    return xp.random.default_rng(0)


def by_kernels(draw):
    with counted() as grown:
        values = np.asarray(draw())
    assert grown["launches"] and not grown["host_fallbacks"]
    return values


def assert_follows(values, law):
    """Pearson's test, in up to 200 classes of equal chance and two for each tail."""
    chances = np.concatenate([[2e-4, 1e-3], np.linspace(0, 1, 201)[1:-1], [1 - 1e-3, 1 - 2e-4]])
    edges = np.unique(law.ppf(chances))
    edges = edges[law.sf(edges) > 1e-4]
    expected = np.diff([0, *law.cdf(edges), 1]) * values.size
    observed = np.bincount(np.searchsorted(edges, values.ravel()), minlength=len(expected))
    assert law.support()[0] <= values.min() and values.max() <= law.support()[1]
    assert st.chisquare(observed, expected).pvalue > UNLIKELY


def first_word(bits):
    return bits.words()[0]


def second_word(bits):
    return bits.words()[1]


def test_threefry_gives_the_known_answers_of_random123(device):
    full, word = 0xFFFFFFFF, np.dtype(np.uint32)
    counters = [(0, 0), (full, full), (0x243F6A88, 0x85A308D3)]
    keys = [(0, 0), (full, full), (0x13198A2E, 0x03707344)]
    answers = [(0x6B200159, 0x99BA4EFE), (0x1CB996FC, 0xBB002BE7), (0xC4923A9C, 0x483DF7A0)]
    (low, high), key = (xp.array(np.array(rows, word).T) for rows in (counters, keys))
    ops = [random_op(form, 1, False) for form in (first_word, second_word)]
    got = [record_map(op, [*key, high, low], (word,) * 4, (3,), word) for op in ops]
    assert_same(got, list(np.array(answers, word).T))


def test_positions_beyond_32_bits_have_numbers_of_their_own(device):
    word, wide = np.dtype(np.uint32), np.dtype(np.uint64)
    places = xp.array([5, 5 + (1 << 32)], wide)
    op = random_op(first_word, 1, False)
    near, far = np.asarray(record_map(op, [1, 2, 3, places], (word, word, word, wide), (2,), word))
    assert near == np.asarray(record_map(op, [1, 2, 3, 5], (word,) * 4, (1,), word))[0] != far


LAWS = [
    ("random", (), st.uniform()),
    ("uniform", (-3, 5), st.uniform(-3, 8)),
    ("standard_normal", (), st.norm()),
    ("normal", (2, 3), st.norm(2, 3)),
    ("lognormal", (1, 0.5), st.lognorm(0.5, scale=np.e)),
    ("standard_exponential", (), st.expon()),
    ("exponential", (4,), st.expon(scale=4)),
    ("laplace", (1, 2), st.laplace(1, 2)),
    ("logistic", (1, 2), st.logistic(1, 2)),
    ("gumbel", (1, 2), st.gumbel_r(1, 2)),
    ("rayleigh", (2,), st.rayleigh(scale=2)),
    ("weibull", (1.5,), st.weibull_min(1.5)),
    ("pareto", (3,), st.lomax(3)),
    ("power", (3,), st.powerlaw(3)),
    ("standard_cauchy", (), st.cauchy()),
    ("triangular", (1, 2, 5), st.triang(0.25, 1, 4)),
    ("geometric", (0.2,), st.geom(0.2)),
    *(("gamma", (shape, 2), st.gamma(shape, scale=2)) for shape in (0.05, 1, 2.5, 1e6)),
    ("standard_gamma", (3,), st.gamma(3)),
    *(("beta", pair, st.beta(*pair)) for pair in [(2, 3), (0.3, 0.6)]),
    ("chisquare", (1.5,), st.chi2(1.5)),
    ("standard_t", (3,), st.t(3)),
    ("f", (3, 7), st.f(3, 7)),
    *(("poisson", (lam,), st.poisson(lam)) for lam in (0.1, 9.9, 10, 1e9)),
    *(("binomial", pair, st.binom(*pair)) for pair in [(1, 0.3), (19, 0.5), (20, 0.5), (1000, 0.9), (10**9, 1e-9)]),
    *(("integers", pair, st.randint(*pair)) for pair in [(-3, 4), (0, 3 << 30), (5, 3 << 40)]),
]


@pytest.mark.large
@pytest.mark.parametrize(("name", "args", "law"), LAWS, ids=[f"{name}{args}" for name, args, _ in LAWS])
def test_a_distribution_is_scipys(rng, name, args, law):
    values = by_kernels(lambda: getattr(rng, name)(*args, size=N))
    assert values.dtype == getattr(np.random.default_rng(), name)(*args, size=1).dtype
    assert_follows(values, law)


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "law"), [("random", st.uniform), ("standard_normal", st.norm), ("standard_exponential", st.expon)]
)
def test_float32_into_a_given_array(rng, name, law):
    out = xp.empty((N // 4, 4), np.float32)
    assert getattr(rng, name)(dtype=np.float32, out=out) is out
    assert_follows(by_kernels(lambda: out), law())


@pytest.mark.large
def test_neighbours_and_successive_draws_are_independent(rng):
    a, b, other_seed = (np.asarray(g.integers(0, 16, N)) for g in (rng, rng, xp.random.default_rng(1)))
    for x, y in [(a[:-1], a[1:]), (a[:-256], a[256:]), (a, b), (a, other_seed)]:
        assert_follows(16 * x + y, st.randint(0, 256))


@pytest.mark.large
def test_array_parameters_give_what_plain_numbers_do(rng):
    for name, columns in [
        ("poisson", [[3, 30]]),
        ("binomial", [[9, 90], [0.8, 0.4]]),
        ("gamma", [[0.5, 3]]),
        ("integers", [[-2, 1], [7, 1 << 40]]),
    ]:
        both = by_kernels(
            lambda: getattr(copy.deepcopy(rng), name)(*(pending(xp, c) for c in columns), size=(LARGE, 2))
        )
        for place, args in enumerate(zip(*columns, strict=True)):
            assert_same(
                xp.array(both[:, place]),
                np.asarray(getattr(copy.deepcopy(rng), name)(*args, size=(LARGE, 2)))[:, place],
                ulp=4,
            )


@pytest.mark.large
def test_parameters_at_their_limits_give_numpys_values(rng):
    cases = [("normal", 2, 0), ("normal", 0, np.nan), ("weibull", 0), ("geometric", 1), ("gamma", 0), ("gamma", np.nan)]
    cases += [("gamma", np.inf), ("poisson", 0), ("binomial", 0, 0.5), ("binomial", 7, 0), ("binomial", 7, 1)]
    for name, *args in [*cases, ("uniform", 3, 3), ("integers", 4, 5), ("geometric", 1e-300)]:
        wanted = getattr(np.random.default_rng(), name)(*args, size=LARGE)
        assert_same(getattr(rng, name)(*args, size=LARGE), wanted, label=f"{name}{args}")
    assert abs(float(rng.beta(1e-5, 1e-5, N).mean()) - 0.5) < 0.01


@pytest.mark.large
@pytest.mark.parametrize("dtype", [np.dtype(bool), *INTEGERS], ids=str)
def test_integers_fill_a_dtypes_whole_range(rng, dtype):
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    values = by_kernels(lambda: rng.integers(low, high, N, dtype, endpoint=True))
    bits = np.unpackbits(values.view(np.uint8).reshape(N, -1), axis=1, bitorder="little")[
        :, : (high - low).bit_length()
    ]
    assert values.dtype == dtype and np.abs(bits.mean(axis=0) - 0.5).max() < 0.01


def exact_draws(rng):
    return [
        rng.random((64, 65)),
        rng.random(),
        rng.uniform(-1, 2, LARGE),
        rng.integers(-5, 1 << 50, LARGE),
        rng.normal(size=3),
        *draws_in_32_bits(rng),
    ]


def draws_in_32_bits(rng):
    return [rng.random(LARGE, np.float32), rng.integers(1000, size=LARGE, dtype=np.int32)]


def transformed_draws(rng):
    return [rng.standard_normal(LARGE), rng.gamma(2, size=LARGE)]


@pytest.mark.every_platform
@pytest.mark.parametrize(("draws", "rtol"), [(exact_draws, 0), (transformed_draws, 1e-14)])
def test_every_device_gives_the_cpus_stream(rng, draws, rtol):
    with fl.settings(device="cpu", min_gpu_elements=10**6, fusion=False):
        wanted = [np.asarray(x) if isinstance(x, xp.ndarray) else x for x in draws(xp.random.default_rng(0))]
    assert_same(draws(rng), wanted, rtol=rtol)


@pytest.mark.parametrize("device", ["modest"], indirect=True)
def test_32_bit_draws_need_no_wider_type(rng):
    draws = [*draws_in_32_bits(rng), rng.standard_normal(LARGE, np.float32)]
    sources = [kernel.source for kernel in fl.explain(*draws).kernels]
    assert sources and not any("double" in source or "(unsigned long long)v" in source for source in sources)
    assert all(np.asarray(x).std() > 0 for x in draws)


def test_a_view_of_a_draw_has_the_draws_own_elements(rng):
    whole = np.asarray(copy.deepcopy(rng).random((70, 70)))
    assert_same(rng.random((70, 70)).T[3:, ::-2] + 0, whole.T[3:, ::-2])


@pytest.mark.large
def test_draws_fuse_and_a_new_seed_needs_no_new_plan(device, one_graph):
    def estimate(seed):
        rng = xp.random.default_rng(seed)
        return 4 * (rng.random(10 * N) ** 2 + rng.random(10 * N) ** 2 < 1).mean()

    first = estimate(0)
    assert sum(kernel.bytes_read + kernel.bytes_written for kernel in fl.explain(first).kernels) < 100
    estimates = [float(first)]
    del first
    estimates.append(float(estimate(1)))
    with counted() as grown:
        estimates += [float(estimate(seed)) for seed in range(2, 6)]
    assert (grown["compiles"], grown["plans"]) == (0, 0)
    assert len(set(estimates)) == 6 and np.abs(np.array(estimates) - np.pi).max() < 0.01


@pytest.mark.large
def test_a_kernel_has_few_costly_draws_and_none_is_made_twice(rng):
    def draws_by_kernel(result):
        return [sum("rng." in line.text for line in kernel.lines) for kernel in fl.explain(result).kernels]

    def spread():
        x = rng.normal(size=(300, 300))
        return (x - x.mean(axis=0)).max(axis=1)

    assert sum(draws_by_kernel(spread())) == 1
    walk = sum(rng.normal(size=LARGE) for _ in range(12))
    assert len(draws_by_kernel(walk)) >= 3


def test_a_loop_of_small_draws_launches_nothing(rng):
    with counted() as grown:
        for _ in range(100):
            rng.random(), rng.normal(size=3), xp.random.randint(9), xp.random.randn(2, 2), rng.choice([1, 2, 3])
    assert (grown["launches"], grown["host_fallbacks"], grown["bytes_to_host"]) == (0, 0, 0)


@matches_numpy(ulp=1)
def test_small_draws_are_numpys_own_wherever_their_arguments_are(xp):
    rng, legacy = xp.random.default_rng(1), xp.random.RandomState(2)
    a, p, out = pending(xp, np.arange(12.0).reshape(4, 3)), pending(xp, [0.125, 0.5, 0, 0.375]), xp.zeros(3)
    drawn = [rng.random(), rng.integers(9), legacy.randint(9), legacy.rand(2, 3), rng.random(()), rng.bytes(3)]
    assert [type(x) for x in drawn[:3]] == [float, np.int64, int]
    drawn += [
        rng.normal(a, 2),
        legacy.uniform(a, -1),
        rng.exponential(a, (2, 4, 3)),
        rng.poisson(a),
        rng.random(out=out),
    ]
    drawn += [
        rng.choice(a, 2, False),
        rng.choice(4, p=p),
        legacy.choice(p, 5, p=p),
        rng.choice(a, axis=1),
        rng.choice(p),
    ]
    rng.shuffle(a, axis=1)
    return [*drawn, a, legacy.permutation(a), rng.permuted(a, axis=0), rng.permuted(a), rng.dirichlet([1, 2])]


@pytest.mark.large
def test_permutations_are_uniform(rng):
    order = by_kernels(lambda: rng.permutation(N))
    assert order.dtype == np.int64 and (np.sort(order) == np.arange(N)).all()
    assert_follows(order * 10 // N * 10 + np.arange(N) * 10 // N, st.randint(0, 100))
    rows = by_kernels(lambda: rng.permuted(xp.tile(xp.arange(4), (N, 1)), axis=1))
    orders, counts = np.unique(rows, axis=0, return_counts=True)
    assert len(orders) == 24 and (np.sort(orders) == np.arange(4)).all() and st.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.large
def test_shuffle_moves_whole_rows_in_place(rng):
    host = np.arange(2.0 * LARGE).reshape(LARGE, 2)
    rows, order = pending(xp, host), copy.deepcopy(rng).permutation(LARGE)
    assert rng.shuffle(rows) is None
    assert_same(rows, host[np.asarray(order)])


@pytest.mark.large
def test_choices(rng):
    p = np.array([0, 0.2, 0.3, 0, 0.5, 0])
    counts = np.bincount(by_kernels(lambda: rng.choice(xp.arange(6), (N // 2, 2), p=p)).ravel(), minlength=6)
    assert not counts[p == 0].any() and st.chisquare(counts[p > 0], N * p[p > 0]).pvalue > UNLIKELY
    assert_follows(by_kernels(lambda: rng.choice([3, 4, 5], N)), st.randint(3, 6))
    sample = by_kernels(lambda: rng.choice(N, N // 2, replace=False))
    assert len(set(sample)) == N // 2
    assert_follows(sample, st.randint(0, N))
    weights = np.tile([0, 1, 3], N) / (4 * N)
    ours, theirs = (np.asarray(g.choice(3 * N, N, False, weights)) for g in (rng, np.random.default_rng(0)))
    assert len(set(ours)) == N and (ours % 3).all() and abs((ours % 3).mean() - (theirs % 3).mean()) < 0.01


@pytest.mark.large
def test_multivariate_normal(rng):
    mean, cov = [1, -2, 0], np.array([[2, 1, 3], [1, 1, 2], [3, 2, 5]])  # of rank 2
    values = by_kernels(lambda: rng.multivariate_normal(mean, cov, (N // 2, 2)))
    assert values.shape == (N // 2, 2, 3) and np.abs(values.mean(axis=(0, 1)) - mean).max() < 0.03
    assert np.abs(np.cov(values.reshape(N, 3).T) - cov).max() < 0.1
    with pytest.warns(RuntimeWarning, match="positive-semidefinite"):
        rng.multivariate_normal([0, 0], [[1, 2], [2, 1]], N)


@matches_numpy()
def test_bad_arguments_raise_numpys_errors_and_draw_nothing(xp):
    rng, legacy, n = xp.random.default_rng(0), xp.random.RandomState(0), LARGE
    calls = [
        *(lambda size=size: rng.random(size) for size in (-n, float(n), (n, -1), (n, 2.0), "many", (1 << 40, 1 << 40))),
        *(lambda name=name: getattr(rng, name)(-1, size=n) for name in ("exponential", "gamma", "poisson", "pareto")),
        *(
            lambda args=args: rng.integers(*args)
            for args in [(0, 0, n), (0, 257, n, "u1"), (-1, 5, n, "u8"), (0, 5, n, float)]
        ),
        *(lambda p=p: rng.choice(2, n, p=p) for p in ([0.5, 0.6], [1.5, -0.5], [1.0], [np.nan, 1])),
        lambda: rng.normal(0, [1, -1], (n, 2)),
        lambda: rng.normal(xp.zeros(3), 1, (n, 2)),
        lambda: rng.normal(1j, 1, n),
        lambda: rng.normal(0, 1, n, spread=2),
        lambda: rng.gamma(size=n),
        lambda: rng.uniform(1, 0, n),
        lambda: rng.uniform(0, np.inf, n),
        lambda: rng.binomial(5, 1.5, n),
        lambda: rng.triangular(0, 2, 1, n),
        lambda: rng.random(n, np.int32),
        lambda: rng.random(out=xp.zeros(n, np.float32)),
        lambda: rng.random(n + 1, out=xp.zeros(n)),
        lambda: rng.random(out=xp.zeros(2 * n)[::2]),
        lambda: rng.choice(n, n + 1, replace=False),
        lambda: rng.choice([], n),
        lambda: rng.permutation(xp.zeros(n), axis=1),
        lambda: rng.shuffle(xp.broadcast_to(xp.zeros(1), n)),
        lambda: rng.multivariate_normal([0, 0], np.eye(3), n),
        lambda: legacy.standard_normal(n, np.float32),
        lambda: legacy.choice(xp.zeros((2, 2)), n),
        lambda: legacy.rand((n, 2)),
    ]
    errors = [outcome(call) for call in calls]
    assert all(isinstance(error, str) for error in errors)
    return errors, rng.random(), legacy.rand()


def test_a_bad_parameter_that_the_device_computed_is_raised_at_the_next_read(rng, one_graph):
    values = rng.exponential(xp.arange(LARGE) - 1.0)
    with pytest.raises(ValueError, match=r"exponential was given a parameter .*test_random.py:\d+"):
        np.asarray(values)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("kind", ["PCG64", "MT19937", "Philox", "SFC64"])
def test_the_bit_generator_is_all_the_state(device, kind):
    def draws(g):
        return [np.asarray(x) for x in (g.standard_normal(), g.random(LARGE), g.random(2), g.random(LARGE))]

    bits = getattr(xp.random, kind)(xp.random.SeedSequence(5))
    rng, legacy = xp.random.Generator(bits), xp.random.RandomState(getattr(xp.random, kind)(5))
    for g, save, restore in [
        (rng, lambda: bits.state, lambda state: setattr(rng.bit_generator, "state", state)),
        (legacy, lambda: legacy.get_state(False), legacy.set_state),
    ]:
        draws(g)
        state, twins, wanted = save(), [copy.deepcopy(g), pickle.loads(pickle.dumps(g))], draws(g)
        restore(state)
        for twin in (g, *twins):
            assert type(twin) is type(g)
            np.testing.assert_equal(draws(twin), wanted)
    assert len({float(child.random(LARGE)[0]) for child in [rng, *rng.spawn(2)]}) == 3


def test_legacy_whole_numbers_have_the_dtype_of_a_c_long(rng):
    def dtypes(state):
        counts = state.poisson(3, LARGE), state.binomial(9, 0.5, LARGE), state.geometric(0.5, LARGE)
        chosen = state.choice(3, LARGE, p=[0.5, 0.25, 0.25]), state.choice(2 * LARGE, LARGE, replace=False)
        return [x.dtype for x in (*counts, *chosen, state.permutation(LARGE), state.randint(5, size=LARGE))]

    assert dtypes(xp.random.RandomState(0)) == dtypes(np.random.RandomState(0))


def test_the_legacy_functions_share_numpys_global_state(rng):
    xp.random.seed(7)
    assert np.random.rand() == np.random.RandomState(7).rand()
    twin = xp.random.RandomState()
    twin.set_state(xp.random.get_state())
    assert_same(xp.random.rand(LARGE, 2), by_kernels(lambda: twin.random_sample((LARGE, 2))))
    assert pickle.loads(pickle.dumps(xp.random.rand)) is xp.random.rand


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_library_gets_numpys_own_arrays(rng):
    for ours, real in [(rng, np.random.default_rng(0)), (xp.random.RandomState(0), np.random.RandomState(0))]:
        for size in (3, N):
            values = st.norm.rvs(size=size, random_state=ours)
            assert type(values) is np.ndarray and (values == st.norm.rvs(size=size, random_state=real)).all()


def test_what_has_no_kernel_is_numpys_and_is_no_fallback(rng):
    with counted() as grown:
        values = [rng.vonmises(0, 1, 5), rng.zipf(2, N)]
    real = np.random.default_rng(0)
    assert_same(values, [real.vonmises(0, 1, 5), real.zipf(2, N)])
    assert grown["host_fallbacks"] == 0


@matches_numpy()
def test_a_setting_gives_numpys_numbers_at_any_size(xp):
    with fl.settings(random_stream="numpy"):
        rng, rows = xp.random.default_rng(3), xp.arange(LARGE) * 2
        xp.random.seed(4)
        rng.shuffle(rows)
        return (
            rows,
            rng.normal(rows, 2),
            rng.gamma(2, size=LARGE),
            xp.random.randint(9, size=LARGE),
            rng.choice(rows, LARGE),
        )
