"""One thread takes a gradient while others use the model, or are handed a part of the work."""

import copy
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn
from fuseline.runtime.log.records import log

from support import assert_same

X = np.arange(8.0).reshape(2, 4)
GRADIENT = {"weight": np.tile(X.sum(0), (3, 1)), "bias": np.full(3, 2.0)}


def elsewhere(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def total(model):
    return model(fnp.array(X)).sum()


@pytest.fixture
def model(device):
    return nn.Linear(4, 3, dtype="f8")


def written_through_a_real_array(model):
    np.asarray(y := model(fnp.array(X)))[0] = 7
    return y.tolist()


def with_errors_raised(model):
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        model(fnp.array(X)) / 0
    return 0


def with_a_custom_gradient(model):
    shifted = fl.custom_gradient(lambda g, result, x: 2 * g)(lambda x: x + total(model))
    return float(fl.grad(shifted)(1.0))


def into_shared_memory(model):
    fnp.asarray(real := np.zeros((2, 3)))[...] = model(fnp.array(X))
    return real


USES = {
    "float": lambda model: float(total(model)),
    "list": lambda model: model(fnp.array(X)).tolist(),
    "elements": lambda model: [float(each) for each in model.bias],
    "weights": lambda model: np.array(model.weight),
    "dlpack": lambda model: np.from_dlpack(model.weight, device="cpu").copy(),
    "pickle": lambda model: float(total(pickle.loads(pickle.dumps(model, 5)))),
    "deepcopy": lambda model: float(total(copy.deepcopy(model))),
    "fallback": lambda model: fnp.polyfit(fnp.arange(3.0), model.bias, 1).tolist(),
    "sort": lambda model: fnp.sort(model.weight).cumsum().tolist(),
    "gradient": lambda model: fl.grad(total)(model)["weight"].tolist(),
    "jit": lambda model: [float(jitted(model)) for jitted in [fl.jit(total)] * 3],
    "real": written_through_a_real_array,
    "errstate": with_errors_raised,
    "custom": with_a_custom_gradient,
    "shared": into_shared_memory,
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_another_thread_uses_the_model(model, use):
    seen = []

    def loss(model):
        first = total(model)
        seen.append(elsewhere(use, model))
        return (first + total(model)) / 2

    assert_same(fl.grad(loss)(model), GRADIENT)
    np.testing.assert_allclose(seen[0], use(model), rtol=1e-9, atol=1e-12)


def test_the_tape_is_this_threads_and_keeps_nothing_of_anothers_work(model):
    def loss(model):
        (tape,) = log.tapes
        assert not elsewhere(lambda: log.tapes)
        elsewhere(lambda: fnp.sort(fnp.tanh(model(fnp.array(X)))))
        assert not tape.steps
        return total(model)

    fl.grad(loss)(model)
    assert not log.tapes and not log.observers


def test_other_work_keeps_numpys_scalars():
    def total():
        with fl.settings(device="cpu"):
            return fnp.ones(10_000).sum()

    def loss(x):
        assert type(elsewhere(total)) is np.float64
        return x

    with fl.settings(device="cpu"):
        fl.grad(loss)(1.0)


def test_a_pool_may_work_on_what_the_function_hands_it(model):
    doubled = fl.custom_gradient(lambda g, result, x: 2 * g)(lambda x: x + 0)

    def loss(model):
        with ThreadPoolExecutor(2) as pool:
            return sum(pool.map(lambda row: (doubled(row) + model.bias).sum(), model(fnp.array(X))))

    assert_same(fl.grad(loss)(model), {"weight": 2 * GRADIENT["weight"], "bias": 3 * GRADIENT["bias"]})


@pytest.mark.parametrize("read", [float, np.asarray, lambda y: fnp.polyfit([0, 1], [y, y], 1)])
def test_a_pool_may_not_read_what_it_is_handed(model, read):
    with pytest.raises(fl.GradientError, match="stop_gradient"):
        fl.grad(lambda model: elsewhere(read, total(model)))(model)


def looked_at(model):
    np.asarray(y := model(fnp.array(X)))
    return y


def in_numpy(model):
    with np.errstate(all="raise"):
        return total(model)


def written(model):
    (out := fnp.zeros(2))[:] = [total(model), 1.0]
    return out


MADE = {
    "scalar": total,
    "list": lambda model: fnp.array([total(model)]),
    "written": written,
    "element": lambda model: model.bias[0],
    "sorted": lambda model: fnp.sort(model.bias),
    "fallback": lambda model: fnp.polyfit(fnp.arange(3.0), model.bias, 1),
    "gradient": lambda model: fl.grad(lambda model: total(model) ** 2)(model)["bias"],
    "errstate": in_numpy,
    "lent": looked_at,
}


@pytest.mark.parametrize("make", MADE.values(), ids=MADE)
def test_what_another_thread_made_from_the_model_is_refused(model, make):
    with pytest.raises(fl.GradientError, match="another thread"):
        fl.grad(lambda model: total(model) + (elsewhere(make, model) * 2).sum())(model)
    assert_same(fl.grad(lambda model: total(model) + fl.stop_gradient(elsewhere(make, model)).sum())(model), GRADIENT)


def test_a_result_of_numbers_that_another_thread_read_is_refused(model):
    with pytest.raises(fl.GradientError, match="another thread"):
        fl.grad(lambda model: elsewhere(lambda: float(total(model))))(model)


def test_threads_predict_save_and_differentiate_at_once():
    model, done = nn.Linear(4, 3, dtype="f8"), threading.Event()
    wanted, weight, interval = float(total(model)), np.array(model.weight), sys.getswitchinterval()

    def use():
        while not done.is_set():
            assert float(total(model)) == pytest.approx(wanted)
            np.testing.assert_array_equal(np.array(model.weight), weight)

    def differentiate():
        for _ in range(100):
            assert_same(fl.grad(total)(model), GRADIENT)

    with ThreadPoolExecutor(3) as pool:
        sys.setswitchinterval(1e-4)
        try:
            using = pool.submit(use)
            for future in [pool.submit(differentiate) for _ in range(2)]:
                future.result()
        finally:
            done.set()
            sys.setswitchinterval(interval)
        using.result()


def test_a_replay_in_another_thread_is_not_taken_for_a_constant(model):
    jitted = fl.jit(total)
    for _ in range(2):
        elsewhere(jitted, model)
    with pytest.raises(fl.GradientError, match="another thread"):
        fl.grad(lambda model: total(model) + elsewhere(jitted, model))(model)


def test_a_replay_in_another_thread_does_not_change_what_was_saved(model):
    @fl.jit
    def advance(x):
        x += 1

    x = fnp.array(X) - 2
    for _ in range(2):
        elsewhere(advance, x)
    assert_same(fl.grad(lambda model: (model(x).sum(), elsewhere(advance, x))[0])(model), GRADIENT)
    assert_same(x, X + 1)
