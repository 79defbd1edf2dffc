"""`mean`, outside a worker and in three. A worker takes a second to start, so one run serves all these tests."""

import functools
import warnings
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ml_dtypes import bfloat16

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import distributed, nn
from fuseline.distributed import mean, rank, size

from support import assert_same, counted

Pair = namedtuple("Pair", "first second")
CASES = {}


def gradients(number):
    """Their mean over 0, 1 and 2 is exact, and is the value for 1."""
    square = np.arange(6, dtype="f4").reshape(2, 3)
    return {
        "layer": Pair((square * number).T, [np.zeros((0, 2)), None]),
        "halves": (np.full(2, 30_000 * number, "f2"), np.full(3, number, bfloat16)),  # Their sum overflows float16.
        "others": (np.array(number * 1j), np.float32(number), np.array(number, "f8")),
    }


def in_each_worker(function):
    CASES[function.__name__] = function
    return function


@pytest.fixture(scope="module")
def results():
    found = distributed.run(lambda: {name: case() for name, case in CASES.items()}, ["cpu"] * 3)
    return {name: [each[name] for each in found] for name in CASES}


@in_each_worker
def containers():
    own = list(gradients(rank()).items())
    return mean(dict(own[rank() :] + own[: rank()])), mean(float(rank())), mean({})


def test_containers_shapes_and_dtypes_are_kept_whatever_the_order_of_a_dict(results):
    for got in results["containers"]:
        assert_same(got, (gradients(1), np.float64(1), {}))
        assert got[0]["layer"]._fields == Pair._fields


TERMS = np.float32(np.random.default_rng(0).normal(size=(3, 1000)))


@in_each_worker
def order():
    return mean(TERMS[rank()])


def test_the_terms_are_added_in_rank_order(results):
    assert_same(results["order"], [(TERMS[0] + TERMS[1] + TERMS[2]) / 3] * 3)
    assert not np.array_equal(results["order"][0], (TERMS[2] + TERMS[1] + TERMS[0]) / 3)


@in_each_worker
def inside_jit():
    step, scaled = fl.jit(lambda x: mean(x * 2) + 1), fl.jit(lambda x: x * distributed.rank() / distributed.size())
    with warnings.catch_warnings(record=True, action="always") as told:
        values = [[f(fnp.full(2, n + 3.0 * rank())) for n in range(4)] for f in (step, scaled)]
    return values, [(each.category, str(each.message)) for each in told]


def test_inside_jit_it_averages_at_every_call_with_one_warning_and_rank_and_size_are_constants(results):
    for number, (values, ((category, message),)) in enumerate(results["inside_jit"]):
        assert_same(values[0], [np.full(2, 2 * n + 7.0) for n in range(4)])
        assert_same(values[1], [np.full(2, (n + 3.0 * number) * number / 3) for n in range(4)])
        assert category is fl.JitWarning and "plain Python" in message and "mean()" in message


@in_each_worker
def inside_grad():
    return fl.grad(lambda x: (mean(x * x) * (rank() + 1)).sum())(fnp.full(2, rank() + 1.0))


def test_inside_grad_each_worker_gets_the_gradient_of_the_sum_of_all_their_losses(results):
    assert_same(results["inside_grad"], [np.full(2, (1 + 2 + 3) * 2 * x / 3) for x in (1, 2, 3)])


@in_each_worker
def refusals():
    with ThreadPoolExecutor(1) as pool:
        return [pool.submit(*call).exception() for call in ((mean, 1.0), (distributed.run, rank))]


def test_another_thread_and_a_run_inside_a_worker_are_refused(results):
    for thread, nested in results["refusals"]:
        assert isinstance(thread, ValueError) and "must be called in the thread" in str(thread)
        assert isinstance(nested, ValueError) and "cannot start workers" in str(nested)


@in_each_worker
def surroundings():
    return nn.Linear(2, 2).weight, fl.get_config().cpu_threads, fl.get_config().memory_fraction


def test_workers_make_the_same_model_and_divide_the_device_that_they_share(results):
    config = fl.get_config()
    wanted = results["surroundings"][0][0], max(config.cpu_threads // 3, 1), config.memory_fraction / 3
    assert_same(results["surroundings"], [wanted] * 3)


def test_outside_a_worker_it_gives_copies_on_the_device(device):
    assert (rank(), size()) == (0, 1)
    assert_same(mean(gradients(2)), gradients(2))
    given = fnp.arange(5.0) * 2
    with counted() as grown:
        (got := mean(given))[0] = 7
        fl.evaluate(got)
    assert not grown["bytes_to_host"]
    assert_same([given, got], [np.arange(5.0) * 2, np.float64([7, 2, 4, 6, 8])])


def test_outside_a_worker_jit_treats_it_as_it_does_inside():
    with pytest.warns(fl.JitWarning, match=r"plain Python.*mean\(\)"):
        assert_same(fl.jit(lambda x: distributed.mean(x * 2))(fnp.ones(2)), np.full(2, 2.0))


@pytest.mark.parametrize(("make", "words"), [
    (lambda: {"count": 3}, "the value at 'count' is of type int"),
    (functools.partial(fnp.arange, 3, dtype="i4"), "its argument is of type int32 array"),
    (lambda: [1.0, nn.Linear(1, 1)], "the value at '1' is of type Linear"),
    (lambda: "text", "is of type str"),
])  # fmt: skip
def test_what_is_no_gradient_is_refused(make, words):
    with pytest.raises(TypeError, match=words):
        mean(make())
