"""A replay draws what the function itself would have drawn."""

import functools
import warnings

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline.numpy.random import random
from fuseline.numpy.random._draws import LARGE

from support import assert_same, counted

GLOBAL = xp.random.default_rng()


def hosts(results):
    return [np.asarray(x) if isinstance(x, xp.ndarray) else x for x in results]


def assert_replays(run):
    """`run` takes a decorator, seeds its generators and returns a list of calls' results."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", fl.JitWarning)
        assert_same(run(fl.jit), hosts(run(lambda function: function)))


@pytest.mark.parametrize("stream", ["fuseline", "numpy"])
@pytest.mark.parametrize("size", [3, LARGE])
def test_generators_that_are_passed_closed_over_global_or_made(device, threshold, size, stream):
    fl.configure(random_stream=stream)

    def run(decorate):
        xp.random.seed(0)
        GLOBAL.bit_generator.state = np.random.PCG64(1).state
        closed, passed = xp.random.RandomState(2), [xp.random.default_rng(seed) for seed in (3, 4)]

        @decorate
        def step(x, rng):
            made = xp.random.default_rng(5).random(size)
            return x + rng.random(size) + closed.rand(size) + GLOBAL.random(size) + random(size) + made

        results = [step(xp.zeros(size), passed[n % 2]) for n in range(4)]
        assert len({float(x[0]) for x in results}) == 4
        return [*results, closed.rand(), xp.random.rand(), passed[0].random()]

    assert_replays(run)


@pytest.mark.large
@pytest.mark.parametrize("size", [5, LARGE])
def test_parameters_scalars_and_shuffles(device, size):
    def run(decorate):
        rng = xp.random.default_rng(0)

        @decorate
        def step(x, width):
            rng.shuffle(x)
            return rng.uniform(x, x + 1) + rng.uniform(0, width, size) * (2 * rng.random()) + rng.integers(5)

        x = xp.arange(float(size))
        return [*(step(x, 1.0 + n) for n in range(4)), x]

    assert_replays(run)


def test_a_replay_plans_nothing_and_a_bad_float_is_refused_before_it_draws(device):
    rng, twin = (xp.random.default_rng(0) for _ in range(2))
    step = fl.jit(lambda high: rng.random(3)[:1] + rng.uniform(0, high, LARGE))
    step(1.0), step(2.0)
    with counted() as grown:
        step(3.0)
    assert (grown["plans"], grown["compiles"]) == (0, 0)
    with pytest.raises(ValueError, match="high - low < 0"):
        step(-1.0)
    for _ in range(3):
        twin.random(3), twin.random(LARGE)
    twin.random(3)
    assert rng.random() == twin.random()


def test_seeding_inside_the_function_is_replayed(device):
    def run(decorate):
        step = decorate(lambda: xp.random.seed(1) or xp.random.rand(LARGE))
        return [x for _ in range(3) for x in (step(), xp.random.rand())]

    assert_replays(run)


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rng, x: x + (rng.random() < 0.5), "more than arithmetic"),
        (lambda rng, x: x + rng.spawn(1)[0].random(3), "spawn"),
        (lambda rng, x: x + rng.bit_generator.random_raw() % 9, "bit_generator"),
        (lambda rng, x: x + xp.random.RandomState(1).rand(3), "cannot be followed"),
        (lambda rng, x: x + len(rng.choice(["a", "bb"])), "draws a Python str_"),
    ],
)
def test_what_cannot_be_drawn_again_runs_as_python(device, function, message):
    def run(function):
        call = functools.partial(function, xp.random.default_rng(0))
        return [call(xp.zeros(3)) for _ in range(8)]

    with pytest.warns(fl.JitWarning, match=message):
        assert_same(run(fl.jit(function)), hosts(run(function)))


def test_a_named_graph_draws_afresh(device):
    rng, twin = (xp.random.default_rng(0) for _ in range(2))
    with fl.Accelerator() as accelerator:
        drawn = [accelerator.graphs.capture("noise", lambda rng: rng.random(LARGE), rng)]
        drawn += [accelerator.graphs.replay("noise") for _ in range(4)]
        assert_same(drawn, hosts(twin.random(LARGE) for _ in drawn))
