"""Gradients of long loops, against finite differences under NumPy and against the same loops run step by step."""

import math
import runpy
import traceback
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as fnp
from fuseline import nn
from fuseline.transforms.looping import driver, hooks, programs, runs, sites
from fuseline.transforms.tracing.trace import Trace

from support import assert_same, counted, run_python

STEPS = 45


def values(*shape, seed=0):
    return np.random.default_rng(seed).uniform(0.2, 0.9, shape)


WEIGHTS = values(500, seed=9)


def pendulum(xp, y, p):
    return xp.stack([y[1], -p[0] * xp.sin(y[0]) - p[1] * y[1], y[2] * p[2]])


def runge_kutta(xp, y, p):
    for _ in range(STEPS):
        k1 = pendulum(xp, y, p)
        k2 = pendulum(xp, y + 0.05 * k1, p)
        y = y + 0.05 * (k1 + k2)
    return y


def trajectory(xp, y, p):
    path = xp.zeros((STEPS * 3, 3))
    path[0] = y
    for k in range(len(path) - 1):
        path[k + 1] = path[k] + 0.02 * pendulum(xp, path[k], p)
    return path


def wave_with_a_source_and_receivers(xp, u, p):
    before, signal, heard = xp.zeros(3), xp.sin(xp.arange(STEPS) * p[1]), xp.zeros((STEPS, 2))
    receivers = xp.array([2, 0])
    for k in range(STEPS):
        new = 2 * u - before + 0.3 * p * (xp.roll(u, 1) - u)
        new[1] += signal[k]
        before, u = u, new
        heard[k] = u[receivers]
    return heard


def buffers_that_go_round(xp, u, p):
    held = [u.copy(), u * 2, xp.ones(3)]
    a, b, c = held
    for _ in range(STEPS + 1):
        c[1:] = xp.tanh(a[:-1] * p[1:] + b[1:])
        a, b, c = b, c, a
    return held[0] + 2 * held[1] + 3 * a


def written_and_then_dropped(xp, u, p):
    first = u = u * 1
    for _ in range(STEPS):
        u[0] *= p[0]
        u = xp.cos(u + p)
    return u + first


def numbers_that_change(xp, u, p):
    t, total, count = 0, 0.0, 0
    for k in range(3, 3 * STEPS, 2):
        t += 0.1
        u = xp.tanh(u * p + t / k)
        total += u.sum() * t
        count += k % 3
    return total * count + k


def branches_on_the_index(xp, u, p):
    kept = u
    for k in range(3 * STEPS):
        if k % 40 == 7:
            kept = kept + u * p
            continue
        if k == 125:
            break
        u = xp.sin(u + p)
    else:
        u = u * 0
    return u * kept


def rows_and_lists(xp, u, p):
    rows, weights = xp.cos(xp.arange(STEPS)[:, None] * p), [0.5 + k / 100 for k in range(STEPS)]
    for k, row in enumerate(rows):
        u = xp.tanh(u * row + 1 / (k + 1))
    for row, weight in zip(rows, weights):  # noqa: B905
        u = xp.tanh(u * weight + row)
    for row in reversed(rows):
        u = u * 0.9 + row
    return u


def until_a_time(xp, u, p):
    t = 0.0
    while t < 7:
        u, t = u + 0.1 * xp.cos(u * p + t), t + 0.1
    return u


def until_it_converges(xp, u, p):
    change = xp.ones(())
    while change > 1e-3:
        new = 0.93 * u + 0.1 * xp.cos(p * u)
        change, u = abs(new - u).max(), new
    return u


def breaks_on_a_value_and_keeps_states(xp, u, p):
    kept = []
    for k in range(1000):
        u = u + 0.02 * p * xp.cos(0.1 * u) + 0.001 * k
        if k % 20 == 3:
            kept.append(u)
        if u[0] > 3:
            break
    return sum(kept) + u


def appends(xp, u, p):
    path = [u]
    for _ in range(STEPS):
        half = xp.sin(u * p)
        u = u + 0.1 * half
        path.append(u + half)
    return xp.stack(path)


def appends_now_and_then(xp, u, p):
    path = []
    for k in range(4 * STEPS):
        half = xp.sin(u * p)
        if k % 50 == 49:
            path.append(u)
        u = u + 0.01 * half
    return xp.stack([*path, u])


class Model:
    def __init__(self, xp, u, p):
        self.xp, self.u, self.p, self.t = xp, u * 1, p, 0.0

    def step(self):
        self.u += 0.1 * self.xp.cos(self.u * self.p + self.t)
        self.t += 0.25

    def run(self):
        for _ in range(STEPS):
            self.step()
        return self.u * self.t


def in_a_method(xp, u, p):
    return Model(xp, u, p).run()


def loops_inside_loops(xp, u, p):
    def force(x):
        return xp.cos(x * p + shot)

    for shot in range(2):  # noqa: B007
        for _ in range(STEPS):
            u = u.copy()
            for j in range(1, 3):
                u[j] = 0.5 * u[j - 1] + 0.3 * force(u)[j]
    return u


def elements_one_by_one(xp, u, p):
    x = xp.linspace(0, 1, 400) * u[0]
    for k in range(1, len(x)):
        x[k] += p[0] * xp.sin(x[k - 1])
    return x


def products(xp, u, p):
    weights = xp.outer(p, u) - 0.3
    for _ in range(STEPS):
        u = xp.tanh(weights @ u + p)
    return u


def indices_that_change(xp, u, p):
    table = xp.concatenate([p, p * p])
    for _ in range(STEPS):
        u = (u + table[(u * 4).astype(int)]) % 1.37
    return u


def spectral_steps(xp, u, p):
    damping = xp.exp(-0.1 * p[0] * xp.arange(4) ** 2)
    u = xp.concatenate([u, u * u])
    for k in range(STEPS):
        u = xp.fft.irfft(xp.fft.rfft(u + 0.1 * xp.sin(u + p[k % 3])) * damping)
    return u


def implicit_steps_and_running_sums(xp, u, p):
    matrix, path = 2 * xp.eye(3) + 0.2 * xp.outer(p, p), xp.ones((STEPS + 1, 3)) * u
    for k in range(STEPS):
        path[k + 1] = xp.linalg.solve(matrix, xp.cos(xp.cumsum(path[k])))
    return path


def functions_of_the_time(xp, u, p):
    dt, t = xp.sqrt(0.01), 0.0
    for k in range(STEPS):
        u = 0.9 * u + p * xp.sin(0.3 * k) + np.exp(-((k * dt) ** 2))
        u = u * p if k > 200 * dt else u
    while t < 4.55:
        t += dt
        u = 0.9 * u + p * xp.cos(t)
    return u


def a_tuple_with_annotations_and_checks(xp, u, p):
    first = state = u, (p, u * 2)
    for k, weight in enumerate(xp.linspace(0, 1, STEPS), 2):
        x, (rate, v) = state
        state: tuple = x + v / k, (rate, v - weight * rate * xp.sin(x))
    for _ in range(STEPS):
        u = xp.sin(u * p + 0.1) * 2
        assert xp.isfinite(u).all()
        if u.max() > 5:
            raise ValueError
    return state[0] + state[1][1] + first[0] + u


LOOPS = [
    functions_of_the_time,
    a_tuple_with_annotations_and_checks,
    spectral_steps,
    implicit_steps_and_running_sums,
    runge_kutta,
    trajectory,
    wave_with_a_source_and_receivers,
    buffers_that_go_round,
    written_and_then_dropped,
    numbers_that_change,
    branches_on_the_index,
    rows_and_lists,
    until_a_time,
    until_it_converges,
    breaks_on_a_value_and_keeps_states,
    appends,
    appends_now_and_then,
    in_a_method,
    loops_inside_loops,
    elements_one_by_one,
    products,
    indices_that_change,
]


def loss_of(loop, xp):
    def loss(u, p):
        result = xp.array(loop(xp, u, p))
        return (result * xp.array(WEIGHTS[: result.size].reshape(result.shape))).sum()

    return loss


def check(loop, transform=lambda function: function, calls=2):
    """Later calls find the loop recorded, and have other values."""
    ours, theirs = transform(fl.value_and_grad(loss_of(loop, fnp), (0, 1))), loss_of(loop, np)
    for seed in range(calls):
        point, direction = values(2, 3, seed=seed), values(2, 3, seed=seed + 5) - 0.5
        with counted() as count:
            value, gradients = ours(*map(fnp.array, point))
        assert count["loop_entries"], fl.explain().loops
        np.testing.assert_allclose(value, theirs(*point.copy()), rtol=1e-10)
        slope = (theirs(*point + 1e-6 * direction) - theirs(*point - 1e-6 * direction)) / 2e-6
        np.testing.assert_allclose((np.array(gradients) * direction).sum(), slope, rtol=1e-5, atol=1e-7)


@pytest.mark.large
@pytest.mark.parametrize("loop", LOOPS)
def test_against_finite_differences(device, threshold, loop):
    check(loop)


@pytest.mark.every_platform
@pytest.mark.parametrize("loop", [wave_with_a_source_and_receivers, buffers_that_go_round])
def test_on_every_platform(device, loop):
    check(loop, calls=1)


@pytest.mark.large
@pytest.mark.parametrize("loop", [trajectory, wave_with_a_source_and_receivers, numbers_that_change, rows_and_lists])
def test_with_checkpoints_in_place_of_stacks(device, monkeypatch, loop):
    monkeypatch.setattr(runs, "_STACKS_SHARE", 1 << 60)
    check(loop)


def diffusion(rate, u, steps):
    for _ in range(steps):
        u = u + rate * fnp.tanh(fnp.roll(u, 1) - u)
    return (u * u).sum()


@pytest.mark.large
def test_a_longer_loop_takes_no_more_plans_or_recorded_work(device):
    gradient, u = fl.grad(diffusion), fnp.array(values(50))
    for _ in range(2):
        gradient(0.1, u, 100)
    with counted() as count:
        found = gradient(0.1, u, 5000)
    assert count["plans"] <= 3 and not count["compiles"] and count["loop_entries"] == 1
    slope = (diffusion(0.1 + 1e-6, u, 5000) - diffusion(0.1 - 1e-6, u, 5000)) / 2e-6
    np.testing.assert_allclose(found, slope, rtol=1e-4)


def test_a_first_call_runs_no_iteration_by_itself_and_leaves_its_constants_readable():
    start = fnp.array(values(7))

    def loss(rate):
        before, u = start * 1, start
        for _ in range(STEPS):
            before, u = u, 2 * u - before - rate * u
        return u.sum() * float(start[0])

    fl.configure(device="cpu")
    fl.evaluate(start)
    launches = []
    for _ in range(2):
        with counted() as count:
            found = np.array(fl.grad(loss)(0.1))
        launches.append(count["launches"])
    assert launches[0] == launches[1]
    np.testing.assert_allclose(found, (loss(0.1 + 1e-7) - loss(0.1 - 1e-7)) / 2e-7, rtol=1e-5)


def test_memory_grows_as_the_root_of_the_steps_once_the_budget_binds():
    code = """
        import sys, fuseline as fl, fuseline.numpy as np
        def loss(rate, u):
            for _ in range(int(sys.argv[1])):
                u = u + rate * np.sin(np.roll(u, 1) - u)
            return (u * u).sum()
        print(fl.grad(loss)(0.1, np.linspace(0, 1, 4096)), fl.stats().peak_device_bytes)
    """
    found = [
        run_python(steps, code=code, FUSELINE_DEVICE="cpu", FUSELINE_MEMORY_LIMIT=limit).stdout.split()
        for steps, limit in (("1000", "1GiB"), ("1000", "32MiB"), ("16000", "32MiB"))
    ]
    (stacked, _), (again, few), (_, many) = found
    assert float(again) == pytest.approx(float(stacked), rel=1e-12)
    assert int(few) < 100 * 4096 * 8 and int(many) < 4.5 * int(few)


def test_jit_leaves_a_long_loop_a_loop_and_does_not_warn():
    def long(xp, u, p):
        for _ in range(300):
            u = u + 0.01 * xp.cos(u * p)
        return u

    with warnings.catch_warnings(action="error", category=fl.JitWarning):
        check(long, fl.jit, calls=3)


def test_jit_still_records_a_loop_that_cannot_be_repeated(monkeypatch):
    def loss(u):
        for _ in range(12):
            u = fnp.concatenate([u, u[-1:] * 2])
        return u[-1]

    monkeypatch.setattr(driver, "_TOO_LONG_TO_UNROLL", 10)
    gradient = fl.jit(fl.grad(loss))
    for _ in range(5):
        assert_same(gradient(fnp.ones(1)), np.full(1, 2.0**12))
    assert any(type(each) is Trace for _, each in gradient._oldest_first)


def test_stop_gradient_holds_inside_a_loop():
    def loss(p):
        u = p
        for _ in range(STEPS):
            u = 0.5 * u + fl.stop_gradient(u) * 0.25 + p
        return u.sum()

    assert_same(fl.grad(loss)(fnp.ones(2)), np.full(2, 2 - 0.5**STEPS), ulp=2)


def test_a_custom_gradient_holds_inside_a_loop():
    halved = fl.custom_gradient(lambda gradient, result, x: gradient / 2)(lambda x: x + 0)

    def loss(u):
        for _ in range(STEPS):
            u = halved(u)
        return u.sum()

    assert_same(fl.grad(loss)(fnp.ones(2)), np.full(2, 0.5**STEPS))


def test_a_rule_that_refuses_its_values_does_so_inside_a_loop():
    def loss(x):
        total = x.sum()
        for k in range(STEPS):
            total = total + fnp.linalg.eigh(fnp.diag(x + fnp.arange(2) * (k - 30.0)) + 0 * total)[1][0, 0]
        return total

    with counted() as count, pytest.raises(fl.GradientError, match="repeated"):
        fl.evaluate(fl.grad(loss)(fnp.ones(2)))
    assert count["loop_entries"]


def test_a_second_derivative_through_a_loop():
    def power(x):
        y = 1.0
        for _ in range(STEPS):
            y = y * x
        return y

    assert_same(fl.grad(fl.grad(power))(1.0), np.float64(STEPS * (STEPS - 1)))


def test_a_models_parameters_are_followed_through_a_loop():
    def loss(layer):
        u = fnp.ones((2, 3), "f4")
        for _ in range(STEPS):
            u = fnp.tanh(layer(u))
        return u.sum()

    layer = nn.Linear(3, 3)
    with counted() as count:
        found = fl.grad(loss)(layer)
    with fl.settings(compile_loops=False), counted() as without:
        wanted = fl.grad(loss)(layer)
    assert count["loop_entries"] and not without["loop_entries"]
    assert_same(list(found.values()), list(map(np.array, wanted.values())), rtol=1e-4)


@pytest.mark.large
@pytest.mark.parametrize("by_an_array", [False, True])
def test_a_bad_index_raises_in_its_own_iteration(device, by_an_array):
    def loss(p):
        total, place = p[0] * 0, fnp.zeros(1, int)
        try:
            for k in range(STEPS + 20):
                total = total + p[place if by_an_array else k].sum()
                place = place + 1
        except IndexError:
            total = total * k
        return total

    assert_same(fl.grad(loss)(fnp.ones(STEPS)), np.full(STEPS, float(STEPS)))


def test_a_function_has_its_own_code_back_and_errors_show_its_lines():
    def loss(u):
        for k in range(STEPS):
            u = u * (1 / (k - 40))
        return u.sum()

    code = loss.__code__
    with pytest.raises(ZeroDivisionError) as caught:
        fl.grad(loss)(fnp.ones(2))
    last = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__][-1]
    assert loss.__code__ is code and (last.name, last.line) == ("loss", "u = u * (1 / (k - 40))")


def test_what_a_loop_reads_may_change_between_calls():
    options = types.SimpleNamespace(rate=0.5, function=fnp.negative)

    def loss(u):
        for _ in range(STEPS):
            u = options.function(u) * options.rate
        return u.sum()

    for rate, function, sign in ((0.5, fnp.negative, -1), (2.0, fnp.negative, -1), (0.25, fnp.positive, 1)):
        options.rate, options.function = rate, function
        assert_same(fl.grad(loss)(fnp.ones(2)), np.full(2, (sign * rate) ** STEPS))


def test_threads_take_gradients_of_one_loop():
    u = fnp.array(values(20))
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda rate: fl.grad(diffusion)(rate, u, STEPS), [0.1, 0.2, 0.3] * 2))
    with fl.settings(compile_loops=False):
        assert_same(found, [fl.grad(diffusion)(rate, u, STEPS) for rate in [0.1, 0.2, 0.3] * 2], rtol=1e-10)


def test_under_fuseline_run(tmp_path):
    (tmp_path / "script.py").write_text("""
import numpy as np
import fuseline as fl
def simulate(rate, steps):
    u, out = np.ones(3), np.zeros(steps)
    for k in range(steps):
        u = u * rate
        out[k] = u[0]
    return out
def halved(u):
    def half(x):
        for _ in range(1):
            x = x / 2
        return x
    for _ in range(1):
        u = fl.vectorize(half)(u)
    return u.sum()
assert fl.grad(halved)(np.ones(1)) == 0.5
simulate(1.0, 2000)
before = fl.stats().loop_entries
print(fl.grad(lambda rate: simulate(rate, 2000).sum())(1.0), fl.stats().loop_entries - before)
""")
    assert run_python("-m", "fuseline", "run", "script.py", cwd=tmp_path).stdout.split() == ["2001000.0", "1"]


def test_jit_unrolls_a_short_loop_with_no_warning():
    def loss(u):
        for _ in range(STEPS):
            u = u * 2
        return u.sum()

    with warnings.catch_warnings(action="error", category=fl.JitWarning), counted() as count:
        assert_same(fl.jit(fl.grad(loss))(fnp.ones(3)), np.full(3, 2.0**STEPS))
    assert not count["loop_entries"]


@pytest.mark.parametrize("transform", [lambda function: function, fl.jit])
def test_a_loop_of_little_work_runs_on_the_cpu(device_name, transform):
    fl.configure(device=device_name("emulated"))
    u = fnp.array(values(5), device=fl.get_config().device)
    found = transform(fl.grad(diffusion, 1))(0.1, u, 300)
    (report,) = [each for each in fl.explain().loops if each.line == diffusion.__code__.co_firstlineno + 1]
    assert found.device == u.device and not report.device
    with fl.settings(device="cpu"):
        assert_same(found, np.array(fl.grad(diffusion, 1)(0.1, values(5), 300)), rtol=1e-9)


@pytest.mark.parametrize("loop", [functions_of_the_time, a_tuple_with_annotations_and_checks])
def test_each_of_these_loops_is_repeated_on_every_call(loop):
    gradient = fl.grad(loss_of(loop, fnp))
    for _ in range(2):
        with fl.profile() as profile:
            gradient(*map(fnp.array, values(2, 3)))
        assert [bool(each.entries) for each in profile.loops] == [True, True]


@pytest.mark.large
def test_loops_that_differ_only_in_a_constant_do_not_share_a_graph(device):
    def scaling(rate):
        def loss(u):
            for _ in range(200):
                u = u * rate[0]
            return u.sum()

        return loss

    for rate in (1.001, 1.002) * 4:
        value, found = fl.value_and_grad(scaling((rate,)))(fnp.ones(2))
        np.testing.assert_allclose([value / 2, *found], rate**200, rtol=1e-10)


def reads_an_unbound_variable(u):
    for _ in range(STEPS):
        try:
            total = total + u  # noqa: F821
        except UnboundLocalError:
            total = u
    return total.sum()


def compiles_an_inner_function(u):
    def halved(x):
        for _ in range(3):
            x = x * 0.5
        return x

    for _ in range(2):
        u = fl.vectorize(halved)(u)
    return u.sum()


def mean_of(function):
    total = 0.0
    for k in range(25):
        total = total + function(k / 25)
    return total / 25


def runs_a_loop_inside_itself(u):
    return mean_of(lambda x: mean_of(lambda y: u * (x * y))).sum()


def recurses_deeply(u, depth=400):
    for _ in range(1):
        u = recurses_deeply(u, depth - 1) if depth else u.sum()
    return u


def changes_its_list(u):
    weights = [0.9] * STEPS
    for weight in weights:
        weights[-1] += 0.01
        u = u * weight
    return u.sum()


class Clock:
    ticks = 0

    @property
    def is_due(self):
        self.ticks += 1
        return self.ticks % 7 == 0


def has_a_test_with_an_effect(u):
    clock, kept = Clock(), [u]
    for _ in range(STEPS):
        u = u * 0.9
        if clock.is_due:
            kept.append(u)
    return sum(kept).sum() + clock.ticks


def monitors_what_may_be_infinite(u):
    for k in range(STEPS):
        u = u * 0.99
        unused = (u / (k - 30.0)) @ fnp.outer(u, u)
        last = (u / (k - 20.0)) @ fnp.outer(u, u)
    return u.sum() + last.sum() + len(unused)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    "loss",
    [
        reads_an_unbound_variable,
        compiles_an_inner_function,
        runs_a_loop_inside_itself,
        recurses_deeply,
        changes_its_list,
        has_a_test_with_an_effect,
        monitors_what_may_be_infinite,
    ],
)
def test_a_function_means_what_it_means_without_compiled_loops(loss):
    with fl.settings(compile_loops=False):
        wanted = np.hstack(fl.value_and_grad(loss)(fnp.array(values(3))))
    for _ in range(2):
        np.testing.assert_allclose(np.hstack(fl.value_and_grad(loss)(fnp.array(values(3)))), wanted, equal_nan=False)


def test_a_loop_whose_iterations_all_differ_stays_in_python_and_says_why():
    def loss(u):
        for k in range(STEPS):
            u = fnp.sin(u * 0.9 + math.sin(k)) * 2
        return u.sum()

    with counted() as count:
        for _ in range(2):
            fl.grad(loss)(fnp.ones(2))
    (report,) = [each for each in fl.explain().loops if each.line == loss.__code__.co_firstlineno + 1]
    assert not count["loop_entries"] and "runs as Python, because too few iterations in a row are alike" in str(report)


def test_equal_functions_of_many_files_keep_their_own_code_and_few_sites(tmp_path, monkeypatch):
    monkeypatch.setattr(sites, "_KEPT_SITES", 2)
    losses = []
    for name in "abcd":
        (path := tmp_path / f"{name}.py").write_text("def f(u):\n for _ in range(30): u = u * 2\n return u.sum()")
        losses.append(runpy.run_path(str(path))["f"])
    codes = [loss.__code__ for loss in losses]
    for loss in losses * 2:
        assert_same(fl.grad(loss)(fnp.ones(1)), np.full(1, 2.0**30))
    assert all(loss.__code__ is code for loss, code in zip(losses, codes, strict=True))
    assert len(sites._sites) <= 2


@pytest.mark.parametrize(("module", "name"), [(programs, "start_recording"), (hooks, "_hook")])
def test_the_gradient_after_an_interrupted_one_is_right(monkeypatch, module, name):
    def loss(u):
        for _ in range(STEPS):
            u = u * 2
        return u.sum()

    def interrupted(*args):
        real(*args)
        raise KeyboardInterrupt

    real, code = getattr(module, name), loss.__code__
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, name, interrupted)
        patch.setattr(sites, "_sites", {})
        fl.grad(loss)(fnp.ones(2))
    with counted() as count:
        assert_same(fl.grad(loss)(fnp.ones(2)), np.full(2, 2.0**STEPS))
    assert count["loop_entries"] and loss.__code__ is code
