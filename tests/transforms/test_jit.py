"""Each jitted function is called beside the same function unjitted, which runs on real NumPy where it can."""

import collections
import copy
import dataclasses
import enum
import functools
import math
import random
import time
import types
import warnings

import numpy as np
import pytest

import fuseline as fl
import fuseline.numpy as xp

import workloads
from support import assert_same, counted, sample

pytestmark = pytest.mark.filterwarnings("error::fuseline.JitWarning")
SCALE, TABLE = 2.0, None
Pair = collections.namedtuple("Pair", "low high")


@pytest.mark.parametrize("name", workloads.CASES)
def test_workloads(device, threshold, traces, name):
    case = workloads.CASES[name]
    jitted = fl.jit(functools.partial(case.run, xp))
    for seed in range(5):
        inputs = case.inputs("tiny", seed)
        assert_same(jitted(*map(xp.array, inputs)), case.run(np, *inputs), rtol=1e-4)
    assert len(traces) == 1


def test_floats_are_arguments_and_shapes_trace_again(device, traces):
    def update(x, rate, *, decay):
        x[0] = rate
        return xp.clip(x * (1 - rate * decay) + -rate / 2, -decay, decay), rate * 2

    jitted = fl.jit(update)
    fl.evaluate(jitted(xp.ones(9, "f4"), 0.5, decay=0.25))
    with counted() as grown:
        for rate in (0.1, 0.0, -0.0, 7.0):
            got, wanted = jitted(xp.ones(9, "f4"), rate, decay=rate + 9), update(np.ones(9, "f4"), rate, decay=rate + 9)
            assert_same(got, (np.asarray(wanted[0]), wanted[1]))
    assert len(traces) == 1 and grown["graph_replays"] >= 4
    with pytest.warns(fl.JitWarning, match="keeps recording .* the layout of x changes") as caught:
        for size in range(10, 110):
            assert_same(jitted(xp.ones(size, "f4"), 0.5, decay=0.25)[0][1:], np.full(size - 1, 0.25, "f4"))
    assert len(caught) == 1 and 32 <= len(traces) < 40 and len(jitted._traces) == 32


def guarded(t):
    try:
        return 1 / t
    except ZeroDivisionError:
        return 0.0


USES = [
    lambda x, s: x * math.sqrt(s),
    lambda x, s: x + 1 if s > 2 else x - 1,
    lambda x, s: x**s,
    lambda x, s: xp.maximum(x - 2, s - 1),
    lambda x, s: xp.where(x > 1, s, x),
    lambda x, s: x + xp.linspace(0, s, 4) + xp.full(4, s) + xp.exp(s),
    lambda x, s: x.astype("f2") * s,
    lambda x, s: x[: int(s)] * np.float32(2) * (np.float64(3) * s),
    lambda x, s: x * s if type(s) is float else x,
    lambda x, s: x * guarded(s - 2),
    lambda x, s: x * guarded(s - 1),
    lambda x, s: x * s**2 * (1 / s) * round(s),
]


@pytest.mark.parametrize("use", USES)
def test_any_other_use_of_a_float_is_never_stale(device, use):
    jitted, x = fl.jit(use), xp.arange(4.0)
    with warnings.catch_warnings(action="ignore"):
        for s in (2.0, 1.0, 3.0, 2.0, 3.0):
            assert_same(jitted(x, s), np.asarray(use(x, s)), ulp=4)


def test_containers_mutation_and_aliasing(device, traces):
    def train(state, batch):
        state["w"] = state["w"] - batch.high.mean()
        state["history"][0][1:] += batch.low[:-1]
        return {"state": state, "same": batch.low, "view": batch.low[::2], "pair": Pair(state["w"] * 2, None)}

    jitted = fl.jit(train)
    theirs = {"w": sample(4), "history": [sample(4, seed=1)], "name": "a"}
    ours = {"w": xp.array(theirs["w"]), "history": [xp.array(theirs["history"][0])], "name": "a"}
    for seed in range(5):
        host = Pair(sample(4, seed=seed), sample(4, seed=9 + seed))
        batch = Pair(*map(xp.array, host))
        got = jitted(ours, batch)
        assert got["state"] is ours and got["same"] is batch.low and xp.shares_memory(got["view"], batch.low)
        assert_same(got, train(theirs, host))
    assert len(traces) == 1
    add = fl.jit(lambda a, b: (a.__iadd__(1), a + b)[1])
    for _ in range(3):
        a, b = xp.zeros(3), xp.zeros(3)
        assert_same([add(a, b), add(b, b)], [np.ones(3), np.full(3, 2.0)])


def test_what_the_function_closes_over_is_read_afresh(device, monkeypatch):
    @dataclasses.dataclass
    class Model:
        weight: object
        gain: float = 1.0

        def __call__(self, x):
            return x * self.weight * self.gain

    shift, real, model = xp.zeros(3), np.zeros(3), Model(xp.ones(3))

    def function(x):
        return model(x) * SCALE + shift + TABLE[0] + real * 2

    jitted, x = fl.jit(function), xp.arange(3.0)
    monkeypatch.setitem(globals(), "TABLE", xp.arange(2.0))

    def rebind():
        nonlocal shift
        shift = shift + 5

    changes = [
        lambda: None, lambda: shift.__iadd__(1), rebind, lambda: real.fill(4), lambda: TABLE.fill(7),
        lambda: monkeypatch.setitem(globals(), "SCALE", 3.0), lambda: setattr(model, "gain", 2.0),
        lambda: setattr(model, "weight", xp.full(3, 9.0)), lambda: setattr(Model, "__call__", lambda self, x: -x),
    ]  # fmt: skip
    for change in changes:
        change()
        for _ in range(2):
            assert_same(jitted(x), np.asarray(function(x)))


def test_a_method_that_rebinds_its_state(device, traces):
    class Average:
        def __init__(self):
            self.total = xp.zeros(3)

        @fl.jit
        def add(self, x):
            self.total = self.total + inner(x)

    inner, average = fl.jit(lambda x: x * 2), Average()
    for _ in range(5):
        average.add(xp.ones(3))
    assert_same(average.total, np.full(3, 10.0))
    assert len(traces) == 1


def test_constants_real_arguments_and_index_checks(device, threshold):
    def function(x, index):
        table = xp.array([1.0, 2.0, 3.0])
        table += x
        x *= 2
        return table[index], table

    jitted = fl.jit(function)
    for seed in range(4):
        ours, theirs = sample(3, "f8", seed), sample(3, "f8", seed)
        assert_same(
            [jitted(ours, xp.array([seed % 3])), ours], [[*map(np.asarray, function(theirs, [seed % 3]))], theirs]
        )
    with pytest.raises(IndexError, match=r"test_jit\.py"):
        np.asarray(jitted(np.ones(3), xp.array([3]))[0])


def test_pending_work_on_an_argument_comes_first(device):
    double, x = fl.jit(lambda x: x.__imul__(2)), xp.arange(300.0)
    for turn in range(4):
        x += 1
        earlier, square = x * 1, x[:, None] - x
        wanted = np.asarray(earlier)
        double(x)
        assert_same([x, earlier, square], [wanted * 2, wanted, wanted[:, None] - wanted], label=str(turn))


class Box:
    calls = 0


def branching(x, kept, box):
    return x + 1 if x.sum() > 9 else x - 1


def escaping(x, kept, box):
    kept.append(x * 2)
    return x


def counting(x, kept, box):
    box.calls += 1
    return x * box.calls


def importing(x, kept, box):
    from numpy.random import rand

    return x + rand()


REFUSALS = [
    (importing, "import"),
    (branching, r"reads an array's values at test_jit.py:\d+"),
    (escaping, r"escaping at .*test_jit.py:\d+.*outlives the call"),
    (counting, "changes a Python object"),
    (lambda x, kept, box: xp.poly(-x), r"calls poly, which has no kernel, at test_jit.py:\d+"),
    (lambda x, kept, box: x + xp.random.randint(3), "draws a Python int"),
    (lambda x, kept, box: x + np.random.rand(3), "random"),
    (lambda x, kept, box: x + random.random(), r"random\.random"),
    (lambda x, kept, box: x * (time.time() > 0), r"time\.time"),
    (lambda x, kept, box: print(end="") or x, "print"),
]


@pytest.mark.parametrize(("function", "message"), REFUSALS)
def test_what_cannot_be_captured_runs_as_python_with_one_warning(device, function, message):
    def outcomes(function):
        random.seed(0)
        np.random.seed(0)
        kept, box = [], Box()
        return [np.asarray(function(xp.full(3, float(n)), kept, box)) for n in range(6)], [*map(np.asarray, kept)]

    with pytest.warns(fl.JitWarning, match=message) as caught:
        assert_same(outcomes(fl.jit(function)), outcomes(function))
    assert [warning.filename for warning in caught if warning.category is fl.JitWarning] == [__file__]


def test_an_error_in_the_function_leaves_the_runtime_usable(device):
    jitted = fl.jit(lambda a, b: copy.copy(a) + b)
    with pytest.raises(ValueError, match="broadcast"):
        jitted(xp.ones(2), xp.ones(3))
    assert_same(jitted(xp.ones(3), xp.ones(3)), np.full(3, 2.0))


HIDING_PLACES = """
cell = [1]
read = lambda: cell[0]
module = types.ModuleType("module"); module.k = cell
lazy = types.ModuleType("lazy"); lazy.__getattr__ = lambda name: read()
cached = functools.lru_cache(lambda: [1])
class Wrapper:
    def __init__(self): functools.update_wrapper(self, math.sqrt); self.k = cell
class Table(dict):
    def k(self): return read()
class Colour(enum.Enum):
    RED = 1
    def k(self): return read()
dispatch = functools.singledispatch(lambda v: 0); dispatch.register(int, lambda v: read())
wrapper, table, members, keys = Wrapper(), Table(), {Wrapper()}, {Wrapper(): 0}
turned = np.frompyfunc(lambda v: read(), 1, 1)
factory = collections.defaultdict(read)
"""
READS = """getattr(module, "k")[0]; lazy.k; cached()[0]; wrapper.k[0]; table.k(); Colour.RED.k(); dispatch(1); turned(0)
[*members][0].k[0]; [*keys][0].k[0]; factory.default_factory()"""


@pytest.mark.parametrize("text", READS.replace("\n", ";").split(";"), ids=str.strip)
def test_state_in_odd_places_is_never_stale(text):
    names = {module.__name__: module for module in (collections, enum, functools, math, types)} | {
        "np": np,
        "__name__": "m",
    }
    exec(HIDING_PLACES, names)
    jitted = fl.jit(eval(f"lambda x: x * {text}", names))
    with warnings.catch_warnings(action="ignore"):
        for value in (1, 1, 5):
            names["cell"][0] = names["cached"]()[0] = value
            assert jitted(xp.ones(1))[0] == value


def test_real_arguments_keep_their_identity(device):
    real = np.ones(3)
    with warnings.catch_warnings(action="ignore"):
        aliasing, tail = fl.jit(lambda x: (x.__iadd__(1), x + real)[1]), fl.jit(lambda x: x[1:])
        for turn in range(3):
            assert aliasing(real)[0] == 2 * (turn + 2) == 2 * real[0]
            other = np.zeros(3)
            tail(other)[:] = 1
            assert other.tolist() == [0, 1, 1]


def test_identity_shapes_and_floats_that_are_left_behind(device):
    def reshaping(x):
        x.shape = (1, 1)

    state, a = {}, xp.ones(1)
    same, storing = fl.jit(lambda a, b: a * 2 if a is b else a * 3), fl.jit(lambda x, t: state.update(s=t * 2))
    assert (same(a, a)[0], same(a, xp.array(a)[:])[0], same(a, a)[0]) == (2, 3, 2)
    with pytest.warns(fl.JitWarning):
        storing(a, 1.5)
        reshaping = fl.jit(reshaping)
        for array in (xp.ones(1), xp.ones(1)):
            reshaping(array)
            assert array.shape == (1, 1)
    assert type(state["s"]) is float and state["s"] == 3


def test_an_empty_view_of_a_new_array_replays(device, threshold):
    jitted = fl.jit(lambda x: ((x * 2)[:0], x + 1))
    for seed in range(3):
        assert_same(jitted(xp.array(x := sample(4, seed=seed))), (x[:0], x + 1))
