"""Most of these are marked large: they only combine kernels that other tests run on the emulator."""

import warnings

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp

from support import assert_same, counted, matches_numpy, outcome, pending, sample

METHODS = ["linear", "lower", "higher", "nearest", "midpoint", "inverted_cdf", "averaged_inverted_cdf", "hazen"]
METHODS += ["closest_observation", "interpolated_inverted_cdf", "weibull", "median_unbiased", "normal_unbiased"]


def noise(shape, dtype="float64", seed=0):
    return (np.random.default_rng(seed).normal(size=shape) * 5).astype(dtype)


def with_gaps(dtype="float64"):
    """One row has no NaN, one has nothing else, and the counts of the others are odd and even."""
    values = noise((4, 10), dtype)
    values[1], values[2, ::4], values[3, 3:5] = np.nan, np.nan, np.nan
    return values


@matches_numpy()
def test_where_and_initial(xp):
    a = xp.array(sample((4, 40), "int8"))
    return [
        a.sum(1, where=a > 0, initial=1000),
        a.max(1, where=a[0] > 9, initial=-7),
        xp.all(a > 0, 1, where=a > -1),
        xp.bitwise_and.reduce(a, 1, where=a > 2),
        outcome(lambda: a.min(where=a > 0)),
        outcome(lambda: a.max(initial=300)),
        outcome(lambda: a.sum(where=a)),
        outcome(lambda: a[0].sum(where=a > 0)),
        a.mean(1, dtype="int32"),
    ]


@pytest.mark.large
@matches_numpy(rtol=1e-6)
def test_options_of_mean_and_variance(xp):
    a = xp.array(noise((4, 40), "float32"))
    some = (a > 0) & xp.array([[True], [False], [True], [True]])
    centred = xp.std(a, 1, correction=1, mean=a.mean(1, keepdims=True))
    return (
        a.mean(1, where=some),
        a.var(1, ddof=1, where=some),
        centred,
        outcome(lambda: xp.var(a, ddof=1, correction=1)),
    )


@pytest.mark.large
def test_weighted_covariance_and_any_fractions_stay_on_the_device(device):
    def program(xp):
        a, counts, trust = xp.array(noise((3, 10))), xp.arange(10), xp.array(abs(noise(10, seed=1)))
        weighted = xp.cov(a, fweights=counts), xp.cov(a.T, None, False, aweights=trust, fweights=counts)
        return weighted, xp.quantile(counts, [0, 1]), xp.percentile(a, [[5, 25], [75, 95]], 1), xp.triu(counts, 1)

    fl.configure(host_fallback="raise")
    assert_same(program(fnp), program(np), rtol=1e-12)
    for weights, kind in ((-np.ones(10), ValueError), (np.full(10, 0.5), TypeError), (np.zeros(10), ZeroDivisionError)):
        with pytest.raises(kind):
            float(fnp.cov(fnp.array(noise(10)), fweights=weights))


@pytest.mark.large
@matches_numpy(rtol=1e-6)
def test_functions_that_skip_nan(xp):
    a = xp.array(with_gaps("float32"))
    names = ["nansum", "nanprod", "nanmax", "nanmin", "nanmean", "nanstd", "nancumsum"]
    return [getattr(xp, name)(a, 1) for name in names], xp.nanvar(a, 1, ddof=7), xp.nanargmax(a, 0), xp.nanargmin(a)


@pytest.mark.large
@matches_numpy(rtol=1e-12)
def test_average_covariance_and_correlation(xp):
    a, weights = xp.array(noise((3, 40))), xp.array(abs(noise(40, seed=1)))
    means = (
        xp.average(a, 1, weights, returned=True),
        xp.average(a, returned=True),
        outcome(lambda: xp.average(a, 0, weights)),
    )
    return means, xp.cov(a), xp.cov(a[0]), xp.cov(a.T, rowvar=False, bias=True), xp.corrcoef(a[0], weights)


@pytest.mark.parametrize(
    ("compute", "kind"),
    [
        (lambda a: fnp.nanargmax(a, 1), ValueError),
        (lambda a: fnp.average(a[0], weights=a[0] * 0), ZeroDivisionError),
        (lambda a: fnp.histogram(a)[0], ValueError),
        (lambda a: fnp.histogram(a[0], a[0])[0], ValueError),
        (lambda a: fnp.quantile(a, a[0]), ValueError),
    ],
)
def test_faults_in_the_values_are_raised_by_the_next_read(device, compute, kind):
    with pytest.raises(kind) as caught:
        np.asarray(compute(pending(fnp, with_gaps())))
    assert isinstance(caught.value, fl.FuselineError)


@pytest.mark.large
@matches_numpy(dtypes=["int16", "float32"])
def test_median_and_percentile(xp, dtype):
    a = xp.array(noise((3, 4, 5), dtype))
    medians = xp.median(a), xp.median(a, 2), xp.median(a, (2, 1), keepdims=True)
    return medians, xp.percentile(a, 97.5), xp.percentile(a, [0, 30, 100], 0), outcome(lambda: xp.percentile(a, 101))


@pytest.mark.large
@matches_numpy()
def test_every_quantile_method_with_and_without_nan(xp):
    a, fractions = xp.array(with_gaps()), [0, 0.05, 0.25, 0.3, 0.5, 0.85, 1]
    a[0, 0] = np.inf
    every = [f(a, fractions, 1, method=method) for method in METHODS for f in (xp.quantile, xp.nanquantile)]
    return every, xp.median(a, 1), xp.nanmedian(a, 1), xp.quantile(a, 0.3, 1), xp.quantile(a[0], xp.linspace(0, 1, 5))


@matches_numpy()
def test_a_value_on_an_edge_is_in_numpys_bin(xp):
    edges = np.linspace(np.float32(-0.7), np.float32(1.3), 41)
    a = xp.array(np.concatenate([edges, np.nextafter(edges, 0)]))
    even = xp.histogram(a, 40), xp.histogram(a, 20, (-0.7, 0.3)), xp.histogram(a * 0, 3)
    return even, xp.histogram(a, [0, 0.3, 0.3, 1]), outcome(lambda: xp.histogram(a, 0))


@pytest.mark.large
@matches_numpy(rtol=1e-12)
def test_weighted_and_joint_histograms(xp):
    x, y, weights = xp.array(noise((3, 60)))
    joint = xp.histogram2d(x, y, [3, [-4, 0, 1, 9]]), xp.histogramdd(xp.stack([x, y], 1), 2, [(-3, 3), None], True)
    return xp.histogram(x, 5, density=True, weights=abs(weights)), joint


def test_statistics_read_nothing(device, one_graph):
    def summary(xp, a):
        return xp.nanmean(a, 1), xp.nanstd(a, 1), a.max(1, where=a > 0, initial=0), xp.average(a, 1, a * a)

    fl.configure(host_fallback="raise")
    host = noise((4, 40))
    with counted() as grown:
        results = summary(fnp, pending(fnp, host))
    assert not grown["launches"]
    assert_same(results, summary(np, host), rtol=1e-12)


@pytest.mark.large
def test_order_statistics_and_histograms_replay_under_jit(device):
    def summary(xp, a):
        return xp.median(a), xp.nanpercentile(a, [10, 90]), xp.histogram(a, 5), xp.convolve(a, a[:3] > 0, "same") > 0

    compiled = fl.jit(lambda a: summary(fnp, a))
    with warnings.catch_warnings(action="error", category=fl.JitWarning):
        for seed in range(3):
            assert_same(compiled(fnp.array(noise(40, seed=seed))), summary(np, noise(40, seed=seed)))
