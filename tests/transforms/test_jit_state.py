"""`jit` reads the state that a function uses, and no other. Numbers and slices that change become arguments."""

import argparse
import collections
import dataclasses
import functools
import json
import logging
import math
import pathlib
import threading
import types
import warnings
import weakref

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp
from fuseline import nn, optim

from support import assert_same, sample

pytestmark = pytest.mark.filterwarnings("error::fuseline.JitWarning")


def check(body, traces, most, **tolerance):
    assert_same(body(xp, fl.jit), body(np, lambda function: function), **tolerance)
    assert 0 < len(traces) <= most


def test_a_class_with_annotations_is_replayed_even_when_its_attributes_are_found_by_name(traces):
    number = float  # From Python 3.14 the class keeps a function that closes over this, to work out its annotations.

    class Scaled:
        scale: number = 2.0

    def body(xp, jit):
        scaled, x = Scaled(), xp.asarray(sample(100))
        step = jit(lambda x, name: x * getattr(scaled, name))
        return [step(x, "scale") for _ in range(4)]

    check(body, traces, 1)


@dataclasses.dataclass
class Options:
    scale: float = 2.0
    step: int = 0
    verbose: bool = False
    folder: pathlib.Path = pathlib.Path("runs")
    log: logging.Logger = logging.getLogger("train")


def scaled(x, options):
    if options.verbose:
        options.log.info("step %d in %s", options.step, options.folder.resolve())
    return xp.log(x) * options.scale


@pytest.mark.parametrize(
    "make", [Options, lambda: argparse.Namespace(**vars(Options()))], ids=["dataclass", "argparse"]
)
@pytest.mark.parametrize(
    "function",
    [
        scaled,
        lambda x, options: scaled(options=options, x=x),
        lambda x, options: fl.grad(lambda x, options: (xp.log(x) * options.scale).sum())(x, options),
        lambda x, options: sum(x * each.scale for each in [options] if x.ndim > 0),
    ],
)
def test_state_that_is_never_read_changes_nothing(traces, make, function):
    options, jitted, x = make(), fl.jit(function), xp.ones(3) + 1
    for options.step in range(30):
        options.folder, options.extra = pathlib.Path(f"run{options.step}"), threading.Lock()
        assert_same(jitted(x, options), np.asarray(function(x, options)), ulp=2)
    assert len(traces) <= 2


def test_a_models_counter_logger_and_history_are_not_read(device, traces):
    class Trainer:
        def __init__(self):
            np.random.seed(0)
            self.model = nn.Sequential(nn.Linear(3, 4), nn.relu, nn.Linear(4, 1))
            self.optimizer, self.step, self.state = optim.Adam(self.model), 0, {"epoch": 0, "weight": 2.0}
            self.model.seen, self.model.losses, self.model.log = 0, [], logging.getLogger("model")

        def train(self, x):
            loss, gradients = fl.value_and_grad(lambda model: model(x).sum() * self.state["weight"])(self.model)
            self.optimizer.step(gradients)
            return loss

    def losses(jit):
        train = jit((trainer := Trainer()).train)
        for trainer.step in range(20):
            trainer.model.losses.append(float(train(xp.ones((2, 3), "f4"))))
            trainer.model.seen, trainer.state["epoch"] = trainer.step * 2, str(trainer.step)
        return np.array(trainer.model.losses)

    assert_same(losses(fl.jit), losses(lambda function: function), rtol=1e-4)
    assert len(traces) <= 2


def test_the_warning_names_what_cannot_be_seen_through():
    options = Options(verbose=True)
    with pytest.warns(fl.JitWarning, match=r"options\.(log|folder)"):
        fl.jit(scaled)(xp.ones(3), options)
    options.lock = threading.Lock()
    with pytest.warns(fl.JitWarning, match=r"options\.lock, a lock object"):
        fl.jit(lambda x: x * options.lock.locked())(xp.ones(3))


def test_a_counter_inside_the_function_is_advanced_by_each_replay(device, traces):
    def body(np, jit):
        class Adam:
            def __init__(self):
                self.t, self.time, self.mean = 0, 0.0, np.zeros(4, "f4")

            @jit
            def step(self, gradient):
                self.t += 1
                self.time += 0.25
                self.mean = 0.9 * self.mean + 0.1 * gradient
                return self.mean / (1 - 0.9**self.t) * self.time + self.t

        adam = Adam()
        found = [adam.step(np.full(4, n, "f4")) for n in range(25)]
        assert (type(adam.t), type(adam.time)) == (int, float)
        return found, adam.t, adam.time

    check(body, traces, 2, rtol=1e-6)


def test_a_branch_on_a_number_is_recorded_once_for_each_way(device, traces):
    def body(np, jit):
        step = jit(lambda x, n, t: (x * n if n % 3 else x - n, x[n % 2] + (t if t > 4 else -t), np.arange(4) <= n))
        return [step(np.arange(4.0), n, n / 2) for n in range(40)]

    check(body, traces, 9)


def test_a_rare_call_that_reads_values_leaves_the_others_replayed(traces):
    def body(np, jit):
        step = jit(lambda x, n: x * float(x.sum()) if n % 10 == 9 else x * n)
        return [step(np.arange(4.0), n) for n in range(40)]

    with pytest.warns(fl.JitWarning, match="reads an array's values"):
        check(body, traces, 3)


def each_slice(np, jit, function, *, inside, count=30):
    """`function(rows, data, out)` for windows that move."""
    data, out = np.array(sample((200, 6), "f8")), np.zeros((200, 6))
    starts = [(7 * n) % 190 for n in range(count)]
    if inside:
        step = jit(lambda i: function(np, data[i : i + 8], data[i + 1 : i + 9], out[i : i + 8], data))
        return [step(i) for i in starts], out
    step = jit(functools.partial(function, np))
    return [step(data[i : i + 8], data[i + 1 : i + 9], out[i : i + 8], data) for i in starts], out


def written(np, x, y, out, whole):
    out += x
    out[::2, 1] = 3
    x[1:] = x[:-1] * 0.5
    return out.sum(0) + y[2]


MOVING = [
    lambda np, x, y, out, whole: x * 2 - y,
    lambda np, x, y, out, whole: x.T @ y + whole[:6],
    lambda np, x, y, out, whole: x[::-1, :1] * y[3] + whole.mean(),
    lambda np, x, y, out, whole: np.concatenate([x.ravel(), y[:, -1], whole[0]]),
    lambda np, x, y, out, whole: whole[(x[:, 0] > 0).astype(int)].max(1) + x[2, 3],
    written,
]


@pytest.mark.parametrize("inside", [False, True], ids=["passed", "taken inside"])
@pytest.mark.parametrize("function", MOVING)
def test_moving_slices_are_arguments(device, traces, function, inside):
    check(lambda np, jit: each_slice(np, jit, function, inside=inside), traces, 4, rtol=1e-9)


@pytest.mark.parametrize("inside", [False, True], ids=["passed", "taken inside"])
@pytest.mark.parametrize(
    "function",
    [
        lambda np, x, y, out, whole: x[1:],
        lambda np, x, y, out, whole: x[np.array([3, 1])],
        lambda np, x, y, out, whole: np.sort(x, 0) * np.shares_memory(x, whole[:50]),
        lambda np, x, y, out, whole: out.__setitem__(np.array([3, 1]), y[:2]),
    ],
)
def test_a_slice_that_cannot_move_is_still_right(device, traces, function, inside):
    with warnings.catch_warnings(action="ignore"):
        check(lambda np, jit: each_slice(np, jit, function, inside=inside, count=8), traces, 8)


def test_slices_that_moved_together_may_part_shrink_and_leave(device, traces):
    def body(np, jit):
        data = np.arange(100.0) ** 2
        step = jit(lambda i, j: data[i : i + 4].sum() - data[j : j + 4][::-1][0] + data[3:][i])
        found = [step(i, j) for i, j in [*((n, n + 9) for n in range(8)), (3, 50), (40, 2), (-9, 5), (96, 98), (2, 2)]]
        with pytest.raises(IndexError):
            step(97, 0)
        return found

    check(body, traces, 12)


def test_two_slices_in_turn_keep_their_offsets_in_the_plan(traces):
    u, step = xp.ones((2, 9)), fl.jit(lambda old, new: new.__setitem__(..., old * 2))
    for n in range(10):
        step(u[n % 2], u[1 - n % 2])
    assert u[0, 0] == 2**10 and all(trace._sources for traces in step._traces.values() for trace in traces[1:])
    assert len(traces) == 3


USES_OF_AN_INT = """x * n; x.astype("i1") + n * 40; x.astype("u4") * (3 - n); x.astype("f2") / n; x**n; n**x
2**n * x; (x > 1) ** n; x.astype(int) // n; x.astype("i4") < n << 30; np.maximum(x, n); np.where(x > 1, n, x)
np.clip(x, 1, n); x.clip(n, 9); x.astype("u1").clip(-n, 99 * n); np.full(2, n); np.zeros(n)
np.zeros((n, 2)).reshape(2, n); np.arange(n) * 2; np.roll(x, n); x.repeat(n); x.round(n); x.take(n % 4); np.eye(n)
np.array([n, 2]) * 1; np.asarray(n) * x; np.sqrt(n) * x; x[:n] * 1; x[::n] * 1; x[[0, n % 4]]; x[None].sum(n % 2)
x[None].transpose(n % 2, 1 - n % 2) * 1; x[None].swapaxes(0, n % 2) * 1; x * [1, 2, 3, 4, 5, 6][n]
x * len(range(n)); x * len("a" * n); x * {n: 2}[n]; x * float(f"{n}"); x * n.bit_length(); x * isinstance(n, int)
x * (type(n) is int); x * min(n, 3); x * divmod(n, 2)[0]; x * pow(2, n, 5); x * n**-1; x * (n & 1)
np.float32(2) * n * x; np.int8(2) * n * x; np.linspace(0, n, n); np.tile(x, n); x.copy().fill(n)
np.add(n, x, dtype="f8"); np.add.outer(x, n); x.sum(initial=n); np.random.default_rng(n).random(n)
np.random.default_rng(0).integers(n, 9, (n, 2)); np.pad(x, n); np.diff(x, n); x.copy().__iadd__(n)
x * getattr(n, "value", n); x * hasattr(n, "__array__")
x.astype("i4").__setitem__(0, n << 30); np.result_type(x, n).itemsize"""


@pytest.mark.parametrize("text", USES_OF_AN_INT.replace("\n", ";").split(";"), ids=str.strip)
def test_any_use_of_an_int_is_right(text):
    def outcomes(np, jit):
        function, found = jit(eval(f"lambda x, n: {text}", {"np": np})), []
        for n in (1, 3, 2, 4, 5, 1, 2):
            try:
                found.append(function(np.arange(4, dtype="f4"), n))
            except OverflowError:
                found.append("overflow")
        return found

    with warnings.catch_warnings(action="ignore"):
        assert_same(outcomes(xp, fl.jit), outcomes(np, lambda function: function), ulp=4)


USES_IN_THE_REAL_NUMPY = """np.where(real > 1, real, n); np.where(real > 1, n, x); np.result_type(n, "f2").itemsize
np.result_type(x, n).itemsize; np.select([real > 1], [real], default=n); np.choose([0, 1, 0, 1], [real, n])
np.linspace(real[0], n, 3); np.linspace(x[0], n, 3); np.quantile(real, n / 8); np.concatenate([real, n], axis=None)
np.histogram(real, 2, (0, n))[1]; np.clip(x, 0, n); np.clip(n, x, 9); np.add.outer(x, n); np.add.outer(n, real)
np.hstack(UserList([1, n])); np.array([0, 1, 0, 1]).choose([real, n])"""


@pytest.mark.parametrize("numbers", [(1, 3, 2, 4, 2), (1.0, 2.5, 3.1, 2.5)], ids=["int", "float"])
@pytest.mark.parametrize("text", USES_IN_THE_REAL_NUMPY.replace("\n", ";").split(";"), ids=str.strip)
def test_the_real_numpy_takes_a_traced_number_as_a_python_number(text, numbers):
    names = {"np": np, "real": np.arange(4, dtype="f4"), "UserList": collections.UserList}
    jitted = fl.jit(function := eval(f"lambda x, n: {text}", names))
    with warnings.catch_warnings(action="ignore"):
        for n in numbers:
            assert_same(jitted(xp.arange(4, dtype="f4"), n), function(np.arange(4, dtype="f4"), n), ulp=4)


def test_an_outer_sum_with_a_number_is_replayed(device, traces):
    def body(np, jit):
        step = jit(lambda x, n, t: (np.add.outer(x, n), np.add.outer(t, x)))
        return [step(np.arange(4, dtype="f4"), n % 3, n % 3 / 2) for n in range(12)]

    check(body, traces, 4)


SUMS_OF_PRODUCTS = [lambda terms: math.sumprod(terms, [1.0] * 3)] if hasattr(math, "sumprod") else []


@pytest.mark.parametrize("total", [sum, math.fsum, *SUMS_OF_PRODUCTS])
def test_a_sum_of_floats_rounds_as_pythons_does(total):
    jitted = fl.jit(function := lambda x, t: x * total([1e16, t, -1e16]))
    for t in (1.0, 0.5, 3.0, 1.0):
        assert_same(jitted(xp.ones(2), t), function(np.ones(2), t))


@pytest.mark.parametrize("first", [0, None])
def test_state_that_gets_its_type_in_the_first_call_is_replayed_with_no_warning(traces, first):
    def body(np, jit):
        state = types.SimpleNamespace(t=first, total=first)

        @jit
        def step(x):
            state.t = 0.5 if state.t is None else state.t + 0.5
            state.total = x * state.t if state.total is None else state.total + x * state.t

        for _ in range(20):
            step(np.arange(3.0))
        return state.t, state.total

    check(body, traces, 3)


def test_a_type_that_each_call_changes_gets_its_warning():
    state = types.SimpleNamespace()

    @fl.jit
    def step(x):
        state.t += 0.5
        return x * state.t

    with pytest.warns(fl.JitWarning, match=r"changes the type of state\.t from int to float"):
        found = [step(xp.ones(1)).item() for state.t in range(4)]
    assert found == [0.5, 1.5, 2.5, 3.5]


def test_an_int_reaches_kernels_and_layers(device):
    @fl.kernel
    def add(out, n):
        i = fl.lang.global_id(0)
        out[i] += n

    times = fl.vectorize(lambda a, n: a * n)

    def step(x, n):
        add.launch(n, x, n)
        return nn.softmax(times(x, n)[None], axis=n % 2) + nn.AvgPool2d(n)(xp.ones((1, 1, n, n)))[0, 0]

    jitted = fl.jit(step)
    for n in (1, 2, 3, 4):
        assert_same(jitted(xp.ones(4), n), np.asarray(step(xp.ones(4), n)), rtol=1e-6)


def test_a_function_that_raises_leaves_plain_numbers():
    state = {"n": 0, "seen": []}

    @fl.jit
    def step(x):
        state["n"] += 1
        return x.reshape(3 // (2 - state["n"]))

    step(xp.ones(3))
    with pytest.raises(ZeroDivisionError):
        step(xp.ones(3))
    assert type(state["n"]) is int and state["n"] == 2


def test_a_patched_layer_and_a_weights_file_are_read_afresh(monkeypatch, tmp_path):
    model, x, path = nn.Linear(4, 1, bias=False), xp.ones((1, 4), "f4"), str(tmp_path / "latest.safetensors")
    predict, forward = fl.jit(model), nn.Linear.forward
    before = predict(x).item()
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: forward(self, x) * 2)
    assert predict(x).item() == 2 * before
    from_file, found = fl.jit(lambda x: x @ nn.read_weights(path)["weight"].T), []
    with pytest.warns(fl.JitWarning, match="nn.read_weights"):
        for model.weight[...] in (1, 2, 3):
            nn.save(path, model)
            found.append(from_file(x).item())
    assert found == [4, 8, 12]


def test_batches_and_fit_run_plainly():
    x, model = xp.arange(8, dtype="f4")[:, None], nn.Linear(1, 1)
    optimizer = optim.SGD(model, lr=0.001)
    first = fl.jit(lambda x: next(nn.batches(x, batch_size=8))[0])
    train = fl.jit(lambda x: nn.fit(model, lambda model, x: (model(x) ** 2).mean(), optimizer, (x,), progress=False))
    with pytest.warns(fl.JitWarning, match=r"nn\.batches"):
        assert len({str(first(x)) for _ in range(4)}) > 1
    with pytest.warns(fl.JitWarning, match=r"nn\.fit"):
        assert train(x) > train(x) > train(x)


def test_state_that_is_kept_by_id(traces):
    def body(np, jit):
        a, b = np.zeros(3), np.zeros(3)
        velocity = {id(a): np.zeros(3), id(b): np.ones(3)}
        update = jit(lambda p: p.__iadd__(velocity[id(p)].__iadd__(1)))
        for p in (a, b) * 3:
            update(p)
        return a, b

    check(body, traces, 2)


class Fallback:
    __slots__ = ("kept", "v")

    def __getattr__(self, name):
        return self.kept

    def __float__(self):
        return self.kept


def test_attributes_that_are_found_elsewhere_are_read_afresh():
    local, options, fallback, x = threading.local(), Options(), Fallback(), xp.ones(1)
    proxy = weakref.proxy(options)
    functions = [lambda: x * local.v, lambda: x * proxy.scale, lambda: x * fallback.v, lambda: x * float(fallback)]
    jitted = list(map(fl.jit, functions))
    with warnings.catch_warnings(action="ignore"):
        for local.v in (1.0, 2.0, 3.0):
            options.scale = fallback.kept = local.v
            assert [each().item() for each in jitted] == [local.v] * 4


def test_an_object_that_an_attribute_dict_gives_is_followed():
    config = type("Config", (dict,), {"__getattr__": dict.__getitem__})(options=Options())
    step = fl.jit(lambda x: x * config.options.scale)
    assert [step(xp.ones(1)).item() for config["options"].scale in (1.0, 2.0, 3.0)] == [1, 2, 3]


def test_a_deques_limit_and_an_arrays_flag_are_read():
    x, real = xp.ones(1), np.ones(1)
    step = fl.jit(lambda queue, n: x * len(collections.deque(queue * 2, n)) * real.flags.writeable)
    found = [step(collections.deque([1], limit), n).item() for limit, n in ((1, 5), (2, 5), (2, 1), (2, 2))]
    real.flags.writeable = False
    assert [*found, step(collections.deque([1], 2), 2).item()] == [1, 2, 1, 2, 0]


def test_no_traced_number_is_left_in_the_programs_objects():
    kept, queue, table, seen, slots, cls = [], collections.deque(), {}, set(), Fallback(), type("Made", (), {})

    def step(t):
        kept.append(((t, 1), 2))
        queue.append(t)
        seen.add(t)
        table[t] = slots.kept = cls.last = t
        return lambda: t

    with pytest.warns(fl.JitWarning):
        found = [fl.jit(step)(0.5)(), *fl.jit(lambda t: (yield t))(0.5)]
    found += [kept[0][0][0], *queue, *seen, *table, *table.values(), slots.kept, cls.last]
    assert json.dumps(found) == json.dumps([0.5] * 9)


def test_frozen_records_powers_and_class_names_do_not_record_again(traces):
    record = dataclasses.make_dataclass("Record", ["v"], frozen=True)
    records, owner = [record(1), record(2)], types.SimpleNamespace()
    total = fl.jit(lambda x: sum(x * each.v for each in records))
    step = fl.jit(lambda x, t: x * pow(t, 2) * math.pow(2, len(type(owner).__name__)))
    arrays = [xp.ones(1) for _ in range(5)]
    assert [step(total(x), n / 2).item() for n, x in enumerate(arrays)] == [3 * n**2 * 2**13 for n in range(5)]
    assert len(traces) == 2


def test_recording_for_each_new_id_gets_its_warning():
    step, arrays = fl.jit(lambda x: x * (id(x) > 0)), [xp.ones(1) for _ in range(15)]
    with pytest.warns(fl.JitWarning, match="keeps recording .* the `id` of an object"):
        for x in arrays:
            step(x)


def test_a_tuple_of_arrays_may_be_replaced(traces):
    fl.configure(device="cpu")  # Each array that moves to a GPU costs a recording.

    def body(xp, jit):
        model = types.SimpleNamespace(state=(xp.ones(3), (xp.zeros(3), 2.0)))

        @jit
        def step():
            x, (v, rate) = model.state
            model.state = v + x, (x, *model.state[1][1:])
            return x * rate

        found = [step() for _ in range(4)]
        model.state = model.state[0], (model.state[1][0], 3.0)
        return [*found, step(), step(), model.state[0], *model.state[1]]

    check(body, traces, 2)
